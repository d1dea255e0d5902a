"""Solve a problem with risk measures: by its means, by envelopes, or on a pair of grids.

`envelope_scope` decides which problems are left to the grids.

A conservative grid gives a feasible policy and an optimistic grid gives a dual bound, so ``value <=
optimum <= bound`` when maximising. The grids are refined until the gap is within `rtol`. On a
lattice they coincide.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.certificate import Certificate
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import TerminationReason
from cmdpfast._core.tolerances import (
    DEFAULT_RTOL,
    ENVELOPE_RTOL,
    MAX_GAP_FLOOR,
    VERIFY_VIOLATION_RTOL,
)
from cmdpfast._problem.constraints import Risk
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._results.conflict import LEAST_VIOLATION_RTOL
from cmdpfast._results.evaluation import EvaluatedPolicy
from cmdpfast._results.solution import Solution
from cmdpfast._risk import relaxations
from cmdpfast._risk.certificate import (
    Cover,
    Grid,
    RiskCertificate,
)
from cmdpfast._risk.envelope.reduction import has_timed_sums
from cmdpfast._risk.level_relaxation import LevelRelaxation
from cmdpfast._risk.product_relaxation import ProductRelaxation
from cmdpfast._risk.relaxations import build_relaxation, is_grid_exact
from cmdpfast._risk.timed_relaxation import TailPolicy, TimedRelaxation
from cmdpfast._solvers.oracles.base import SolverResult
from cmdpfast._solvers.pipeline import solve_with_tight_tolerance
from cmdpfast._solvers.risk.branch_and_bound import BranchAndBound
from cmdpfast._solvers.risk.envelope_phases import SearchStart
from cmdpfast._solvers.risk.envelope_scope import EnvelopeScope, has_narrow_range, needs_rounding
from cmdpfast._solvers.risk.envelope_solver import EnvelopeSolver
from cmdpfast._solvers.risk.grids import MAX_WORK, GridSelector
from cmdpfast._solvers.risk.level_search import LevelSearch
from cmdpfast._solvers.risk.neutral import (
    build_tail_policy,
    evaluate_mean_policy,
    solve_mean_relaxation,
)
from cmdpfast._solvers.risk.product_search import ProductSearch
from cmdpfast._solvers.risk.progress import Candidate, FeasiblePolicy, RiskProgress
from cmdpfast._solvers.risk.timed_search import TimedSearch
from cmdpfast._solvers.settings import SolverSettings
from cmdpfast._transforms.augmentation.level_dp import SlowConvergenceError
from cmdpfast._transforms.augmentation.size_limits import TooLargeError

logger = logging.getLogger(__name__)

SEARCH_RTOL_FRACTION = 0.2
"""The fraction of a grid's tolerance that each of its two searches may leave open."""

MAX_WIDENINGS = 6
"""The maximum number of threshold extensions in the search for the minimum violation."""

MULTIPLIER_GAP_FRACTION = 0.01
"""The gap tolerance of a search for multipliers, relative to the maximum cost of the risks."""

LOCAL_SEARCH_GAP_RATIO = 0.8
"""The threshold search stays local while each grid leaves at most this fraction of the gap."""

STALLED_WORK = 2**24
"""Above this work per pass, refinement stops after two grids that barely reduce the gap."""

SEARCH_TYPES: dict[type, type[BranchAndBound]] = {
    TimedRelaxation: TimedSearch,
    LevelRelaxation: LevelSearch,
    ProductRelaxation: ProductSearch,
}


class RiskSolver:
    def __init__(
        self,
        problem: Problem,
        rtol: float | None,
        method: str,
        multipliers: FloatArray | None,
        context: SolveContext,
    ) -> None:
        self._rtol, self.method, self.multipliers, self.context = rtol, method, multipliers, context
        self.progress = RiskProgress(problem, context)
        self.problem, self.form, self.backend = (
            self.progress.problem,
            self.progress.form,
            context.backend,
        )
        self.selector = GridSelector(self.problem, rtol, context.backend)
        self.grid = self.selector.build_grid(self.selector.exact_signals)
        self._is_on_envelopes = False  # whether the latest search was
        self.empty_certificate = Certificate(self.form.build_objective_weights())
        self.mean_bound = math.inf
        self.mean_returns: ExpectedReturns | None = None
        self.binding_mean_result: SolverResult | None = None  # if a risk constraint is active in it
        self.is_by_level = False  # whether the latest search was a `LevelSearch`

    @property
    def incumbent(self) -> FeasiblePolicy | None:
        return self.progress.incumbent

    @property
    def is_exact(self) -> bool:
        return is_grid_exact(self.problem, self.grid)

    @cached_property
    def scope(self) -> EnvelopeScope | None:
        """None under a criterion that envelopes do not support."""
        if not has_timed_sums(self.problem):
            return None
        return EnvelopeScope(self.problem, self.backend)

    @property
    def rtol(self) -> float:
        if self._rtol is not None:
            return self._rtol
        if self.is_exact:
            return DEFAULT_RTOL
        scope = None if has_narrow_range(self.problem, self.mean_returns) else self.scope
        if scope and scope.is_accurate and (self._is_on_envelopes or scope.has_one_sum):
            return ENVELOPE_RTOL
        return self.selector.default_rtol

    @cached_property
    def tail(self) -> TailPolicy | None:
        return build_tail_policy(self.problem, self.context)

    def solve(self) -> Solution:
        with suppress(TimeLimitError):
            self._solve_mean_relaxation()
            if not self._is_decided and self.problem._risks:  # flags may have replaced them all
                self._search_thresholds()
            elif self.progress.conflict:
                self._tighten_mean_conflict()
        if (
            self.incumbent
            and not self.progress.is_unbounded
            and self.progress.refined_multipliers is None
        ):
            with suppress(TimeLimitError, SlowConvergenceError):
                self._refine_multipliers(self.incumbent)
        return self.progress.build_solution(self.rtol, solve_subproblem)

    @property
    def _is_decided(self) -> bool:
        return self.progress.is_decided(self.rtol)

    @property
    def _target_bound(self) -> float:
        return self.progress.compute_cutoff(self.rtol)

    def _solve_mean_relaxation(self) -> None:
        """Take the mean relaxation's bound, its multipliers as a start, and perhaps its policy."""
        result = solve_mean_relaxation(self.problem, self.form, self.rtol, self.context)
        if result is None:
            return
        if not result.dual_bound.has_objective:
            self.progress.record_mean_conflict(result)
            return
        certificate, self.mean_bound = result.dual_bound
        self.progress.record_bound(self.mean_bound, certificate)
        self.mean_returns = result.evaluation.expectations if result.evaluation else None
        multipliers = np.where(self.progress.is_almost_sure, 0, -certificate.weights[1:])
        if self.multipliers is None and multipliers.any():
            self.multipliers = multipliers
        if any(certificate.prices()[k - 1] for k in self.problem._risks if k):
            self.binding_mean_result = result
        else:
            self._try_mean_policy(result)

    def _search_thresholds(self) -> None:
        """On a lattice if that is affordable, else by envelopes, and by rounding beyond them."""
        scope = None if needs_rounding(self.problem, self.mean_returns) else self.scope
        if all(lattice.unit for lattice in self.selector.lattices.values()):
            self._select_initial_grid()
        if scope and not self.is_exact:
            self._search_envelopes(scope)
            if self._is_finished(scope):
                return
            self.progress.record_multipliers(None)
        self._is_on_envelopes = False
        self._select_initial_grid()
        self._search_by_rounding()

    def _is_finished(self, scope: EnvelopeScope) -> bool:
        """Whether rounding has nothing to add to the search on envelopes."""
        progress = self.progress
        has_own_proof = self.incumbent or isinstance(progress.certificate, RiskCertificate)
        if self.context.timed_out or (self._is_decided and has_own_proof):
            return True
        if not scope.has_one_sum or (scope.is_converted.any() and not self.incumbent):
            return False
        is_too_large = progress.stop_reason == TerminationReason.MEMORY_LIMIT
        return self._is_decided or is_too_large or not scope.may_round

    def _search_by_rounding(self) -> None:
        if self.progress.bound > -math.inf:
            self._run_with_fallback(self._search_grids)
        if self.progress.bound == -math.inf and self.incumbent is None:
            self._run_with_fallback(self._certify_infeasibility)

    def _select_initial_grid(self) -> None:
        seconds = self.context.deadline.timestamp - time.monotonic()
        self.grid = self.selector.build_initial_grid(seconds)

    def _search_envelopes(self, scope: EnvelopeScope) -> None:
        self._is_on_envelopes = True
        self._try_binding_mean_policy()
        if not (self.incumbent and self._is_decided):
            zeros = np.zeros(self.form.constraint_count)
            multipliers = zeros if self.multipliers is None else self.multipliers
            start = SearchStart(self.tail, multipliers, self.mean_returns)
            EnvelopeSolver(self.progress, scope, start, self.rtol).solve()

    def _tighten_mean_conflict(self) -> None:
        """The means' minimum violation is only a lower bound on that of the risks."""
        assert self.progress.conflict is not None
        has_risk = any(isinstance(c, Risk) for c in self.progress.conflict.constraints)
        if has_risk and self.problem._risks:
            with suppress(TooLargeError):
                self._search_thresholds()

    def _run_with_fallback(self, search: Callable[[], None]) -> None:
        """Run `search`, and again on the product if solving level by level does not converge."""
        try:
            search()
            is_stuck = (
                self.progress.stop_reason == TerminationReason.NUMERICAL_PRECISION and self.is_exact
            )
            if not (self.is_by_level and is_stuck) or self._is_decided or self.context.timed_out:
                return
        except SlowConvergenceError as error:
            logger.info("the level-by-level solve failed (%s); trying the product", error)
            self.progress.record_stop(TerminationReason.ITERATION_LIMIT)
        self.selector.needs_product = True
        if self.selector.estimate_size(self.grid).fits_limits():
            self.progress.record_stop(TerminationReason.NUMERICAL_PRECISION)
            search()

    def _try_mean_policy(self, result: SolverResult) -> None:
        with self.context.use_grace_period(), suppress(TooLargeError):
            evaluated = evaluate_mean_policy(self.problem, result, self.rtol, self.backend)
            if evaluated and result.policy:
                candidate = Candidate(result.policy, result.dual_bound.certificate)
                self._accept_if_better(candidate, evaluated)

    def _try_binding_mean_policy(self) -> None:
        """Try the mean policy: a deterministic sum can equal its limit, which rounding violates."""
        result, self.binding_mean_result = self.binding_mean_result, None
        if result and not (self.incumbent or self.context.timed_out or self.is_exact):
            self._try_mean_policy(result)
            if self.incumbent:  # a mean's multiplier is not the risk's
                self.progress.record_multipliers(np.full(self.form.constraint_count, np.nan))

    def _search_grids(self) -> None:
        """Try grids until the gap closes, or the problem proves infeasible or unbounded."""
        gaps: list[float] = []
        start: FloatArray | None = None  # the previous grid's thresholds, in the signals' units
        while True:
            rtol = self.rtol
            if not self.is_exact:
                rtol = SEARCH_RTOL_FRACTION * max(rtol, min(self.selector.error / 8, 0.1))
            search, is_local = self._find_incumbent(rtol, start)
            if self.progress.is_unbounded or self._is_decided:
                return
            start = None
            if self._widen_objective(search):
                continue
            self._search_bound(search)
            gaps.append(self.progress.bound - self.incumbent.value if self.incumbent else math.inf)
            logger.debug("grid %s: bound %.10g, gap %.3g", self.grid, self.progress.bound, gaps[-1])
            if self._is_decided:
                return
            has_progressed = not is_local or gaps[-1] < LOCAL_SEARCH_GAP_RATIO * gaps[-2]
            if has_progressed and self._refine_grid(gaps):
                best = search.incumbent
                start = best.point[:, 0] * search.thresholds.units if best else None
            elif is_local:
                logger.info("the local search left a gap of %.3g; searching globally", gaps.pop())
            else:
                return

    def _build_search(
        self, grid: Grid, conservative: bool, rtol: float, objective: bool = True
    ) -> BranchAndBound:
        self.context.check_interrupt()
        logger.debug("searching %s, conservative=%s, rtol=%.3g", grid, conservative, rtol)
        settings = SolverSettings(rtol, self.method)
        arguments = self.problem, grid, conservative, self.backend, self.tail
        relaxation = build_relaxation(*arguments, self.selector.needs_product)
        self.is_by_level = isinstance(relaxation, LevelRelaxation)
        search_type = SEARCH_TYPES[type(relaxation)]
        return search_type(relaxation, settings, self.context, self.multipliers, objective)

    def _find_incumbent(self, rtol: float, start: FloatArray | None) -> tuple[BranchAndBound, bool]:
        """Search the conservative grid. Also returns whether the search stayed near `start`."""
        search = self._build_search(self.grid, not self.is_exact, rtol)
        box = None if start is None or self.is_exact else search.thresholds.find_local_box(start)
        if box is not None:
            search.run_local_search(box)
        elif self.incumbent and not self.is_exact:
            search.search_tree(self.incumbent.value)
        else:
            search.search_tree(self._target_bound)
        if cover := search.unbounded:
            self._record_bound(math.inf, cover.certificate.weights, (cover,))
            self.progress.record_unboundedness()
        else:
            self._adopt_search_result(search)
            self._try_binding_mean_policy()
        return search, box is not None

    def _search_bound(self, search: BranchAndBound) -> None:
        """Bound the optimum by `search` if the grid is exact, or else on the optimistic grid."""
        if not self.is_exact:
            search = self._build_search(self.grid, False, search.settings.rtol)
            search.search_tree(self._target_bound, inexact=self.incumbent is not None)
        if search.has_reached_node_limit:
            self.progress.record_stop(TerminationReason.ITERATION_LIMIT)
        bound = relaxations.compute_global_bound(search.relaxation, search.tree)
        if bound < self.progress.bound and not search.unbounded:
            self._record_bound(
                bound, self.progress.certificate.weights, search.tree.get_active_covers()
            )

    def _record_bound(self, bound: float, weights: FloatArray, covers: tuple[Cover, ...]) -> None:
        self.progress.record_bound(bound, RiskCertificate(weights, grid=self.grid, covers=covers))

    def _adopt_search_result(self, search: BranchAndBound) -> None:
        self.multipliers = search.multipliers
        if (best := search.incumbent) is None:
            return
        cover, bound = search.tree.find_cover(best.point)
        # Without initial multipliers, a search may end with ones far larger than necessary.
        gap = math.inf if search.initial_multipliers is None else bound - best.value
        certificate = cover.certificate if cover else self.empty_certificate
        certificate = certificate if certificate.weights[0] else self.empty_certificate
        with self.context.use_grace_period():
            self.context.check_interrupt()
            policy, grid = best.build_policy(), search.relaxation.grid
            self._update_incumbent(Candidate(policy, certificate, grid, best.point, gap))

    def _update_incumbent(self, candidate: Candidate) -> None:
        """Evaluate `candidate`, and make it the incumbent if it is feasible and better."""
        try:
            evaluated = EvaluatedPolicy.from_policy(self.problem, candidate.policy, self.backend)
        except TooLargeError as error:
            if self.incumbent is None:
                raise
            logger.info("cannot evaluate a policy (%s); keeping the incumbent", error)
            self.progress.record_stop(TerminationReason.MEMORY_LIMIT)
            return
        self._accept_if_better(candidate, evaluated)

    def _accept_if_better(self, candidate: Candidate, evaluated: EvaluatedPolicy) -> None:
        self.progress.accept_if_better(candidate, evaluated)
        if self.incumbent:
            self.selector.set_incumbent_value(self.incumbent.value)

    def _widen_objective(self, search: BranchAndBound) -> bool:
        """Extend the objective's thresholds to cover every better policy, if necessary."""
        uncovered_risk = search.thresholds.min_uncovered_risk[0]
        required_reach = -self.incumbent.value if self.incumbent else math.inf
        is_covered = uncovered_risk >= (required_reach if self.is_exact else math.inf)
        is_covered = is_covered or self.selector.reach[0] >= required_reach
        can_widen = self.incumbent or isinstance(self.problem.objective, AlmostSure)
        can_widen = can_widen or search.thresholds.is_capped_by_objective
        if is_covered or not can_widen or self.context.timed_out:
            return False
        self.selector.widen_thresholds(0, self.grid, required_reach)
        if (grid := self.selector.rebuild_grid()) is None:
            self.progress.record_stop(TerminationReason.MEMORY_LIMIT)
        if grid is None or grid.reach == self.grid.reach:
            return False
        self.grid = grid
        return True

    def _refine_grid(self, gaps: list[float]) -> bool:
        has_stalled = len(gaps) > 2 and not gaps[-1] < 0.6 * gaps[-3]
        if has_stalled and self.selector.estimate_size(self.grid).work > STALLED_WORK:
            self.progress.record_stop(TerminationReason.STALLED)
            return False
        factor = 0.0
        if self.incumbent and gaps[-1] > 0:
            factor = 0.6 * self.incumbent.compute_gap_tolerance(self.rtol) / gaps[-1]
        if (grid := self.selector.refine_grid(self.grid, min(max(factor, 1 / 8), 1 / 2))) is None:
            self.progress.record_stop(self.selector.active_limit)
            return False
        self.grid = grid
        return True

    def _refine_multipliers(self, incumbent: FeasiblePolicy) -> None:
        """Recompute the multipliers if the gap is so wide that it admits any, even 0."""
        candidate, count = incumbent.candidate, self.form.constraint_count
        if candidate.grid is None and not (0 in self.problem._risks and count):
            return  # the mean relaxation's policy meets every limit at no cost
        cost, gap = self.mean_bound - incumbent.value, self.progress.bound - incumbent.value
        if cost == math.inf or gap <= max(cost / 2, incumbent.compute_gap_tolerance(MAX_GAP_FLOOR)):
            return
        if candidate.gap <= (tolerance := MULTIPLIER_GAP_FRACTION * cost):
            self.progress.record_multipliers(candidate.certificate.prices())
            return
        self.progress.record_multipliers(np.full(count, np.nan))
        if not self._is_decided:
            return
        grid = candidate.grid or self.selector.build_resolving_grid(-incumbent.value, cost)
        if grid is None:
            return
        logger.info("the gap %.3g leaves the multipliers undetermined; searching for them", gap)
        conservative = not is_grid_exact(self.problem, grid)
        search = self._build_search(grid, conservative, tolerance / abs(incumbent.value))
        box = search.thresholds.root if candidate.point is None else candidate.point
        if (cover := search.run_local_search(box)) and search.incumbent:
            self.progress.record_multipliers(cover.certificate.prices())
            if search.incumbent.value - incumbent.value > 5 * tolerance:
                self._adopt_search_result(search)  # complementary slackness

    def _certify_infeasibility(self) -> None:
        """Find the minimum violation, extending the thresholds until they cover it."""
        if (
            self.progress.conflict is None
        ):  # the current covers bound the objective, not the violation
            self.progress.record_bound(math.inf, self.empty_certificate)
        for _ in range(MAX_WIDENINGS):
            search = self._build_violation_search()
            search.search_tree()
            violation = -search.incumbent.value if search.incumbent else math.inf
            self._update_conflict(search, violation)
            is_narrow = relaxations.compute_uncovered_violations(search.relaxation) < violation
            indices = (np.flatnonzero(is_narrow) + 1).tolist()
            if not (indices := [k for k in indices if self.selector.can_widen(k)]):
                return
            for k in indices:
                limit = self.problem._risks[k]._get_signed_limit(self.problem._get_tail_sign(k))
                self.selector.widen_thresholds(k, self.grid, limit + violation)
            grid = replace(self.grid, reach=tuple(self.selector.reach))
            if not self.selector.estimate_size(grid).fits_limits(MAX_WORK):
                return
            self.grid = grid

    def _build_violation_search(self) -> BranchAndBound:
        """First widens the objective's thresholds, until they cap those of no constraint."""
        while True:
            search = self._build_search(self.grid, False, self.rtol, objective=False)
            if not (search.thresholds.is_capped_by_objective and self.selector.can_widen(0)):
                return search
            self.selector.widen_thresholds(0, self.grid, math.inf)
            grid = replace(self.grid, reach=tuple(self.selector.reach))
            if grid == self.grid or not self.selector.estimate_size(grid).fits_limits(MAX_WORK):
                return search
            self.grid = grid

    def _update_conflict(self, search: BranchAndBound, attained_violation: float) -> None:
        violation = -relaxations.compute_global_bound(search.relaxation, search.tree)
        # Wider thresholds may find a better policy for the same violation, up to rounding.
        previous = (
            self.progress.conflict.violation * (1 - VERIFY_VIOLATION_RTOL)
            if self.progress.conflict
            else 0.0
        )
        if violation <= 0 or violation < previous:
            return
        policy, is_least = None, False
        if search.incumbent:
            with self.context.use_grace_period():
                policy = self.progress.flags.lift_policy(search.incumbent.build_policy())
                is_close = math.isclose(attained_violation, violation, rel_tol=LEAST_VIOLATION_RTOL)
                is_least = self.is_exact and is_close
        covers = search.tree.get_active_covers()
        self.progress.record_conflict(violation, covers, policy, is_least)
        self._record_bound(-math.inf, 0 * self.progress.certificate.weights, covers)


def solve_subproblem(
    context: SolveContext, problem: Problem, rtol: float, *, violation_rtol: float = 0.0
) -> Solution:
    """The `SolveFunction` of a risk problem's conflict. A risk takes its default tolerance."""
    if problem._risks:
        return RiskSolver(problem, None, "auto", None, context).solve()
    return solve_with_tight_tolerance(context, problem, rtol, violation_rtol=violation_rtol)
