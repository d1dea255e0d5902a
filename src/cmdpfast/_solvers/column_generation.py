"""Dantzig-Wolfe column generation for a constrained MDP (Dantzig and Wolfe, 1960; Altman, 1999).

Let x be an occupancy measure over state-action pairs, r the reward, C the constraint coefficients
and b the budgets. With a discount β and an initial distribution p, the occupancy LP is

    max r·x   subject to   C x <= b,   x in X,
    X = {x >= 0 : Σ_a x(s', a) - β Σ_{s,a} P(s' | s, a) x(s, a) = p(s') for all s'}.

Other criteria change only X; a lower limit changes the sign of its multiplier. The vertices of X
are deterministic policies, and under `Total` its extreme rays are recurrent classes. The Lagrangian
dual is

    min_{λ >= 0} g(λ),   g(λ) = λ·b + max_{x in X} (r - Cᵀλ)·x,

whose inner maximum, the pricing problem, is an unconstrained MDP that an `Oracle` solves. The
restricted master mixes the columns x_j generated so far:

    max Σ_j μ_j r·x_j   subject to   Σ_j μ_j C x_j <= b,   Σ_{j a policy} μ_j = 1,   μ >= 0.

Each round solves one pricing problem, at the master's duals or at a proximal bundle step, and adds
its column, until g(λ) is within the allowed gap of the master's value. The code stores λ as
Lagrangian weights (±1, -λ) on the terms. While the master is infeasible, it minimises the largest
violation and the objective weight is 0; then g < 0 is a Farkas certificate of infeasibility.

Pricing is inexact, only as accurate as the next step needs. The result does not depend on that: the
certifier evaluates the final policy exactly, and checks the bound.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.base import EvaluatedReturns, PolicyEvaluation
from cmdpfast._certification.certificate import DualBound, InfeasibilityProof, select_tightest_bound
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import CheckpointError, Deadline, TimeLimitError
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._core.tolerances import DEFAULT_RTOL, EPSILON
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._solvers.mixture_refinement import refine_mixture
from cmdpfast._solvers.multiplier_update import MultiplierUpdate
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import COLD_START, Column, SolverResult, WarmStart
from cmdpfast._solvers.restricted_master import MasterSolution, RestrictedMaster
from cmdpfast._solvers.settings import ANY_PROOF_RTOL, SolverSettings
from cmdpfast._solvers.warm_start import filter_warm_start

logger = logging.getLogger(__name__)

REPAIR_MARGIN_RATIO = 0.01
"""The loss above which an action is repaired, relative to the Lagrangian's scale per step."""

WEIGHT_NOISE_RATIO = 1e-7  # a contribution below this fraction of the largest may be roundoff
TIE_RTOL = 1e-8  # a change of a multiplier that breaks ties, being far above roundoff


class _MasterError(Exception):
    """HiGHS failed on the restricted master."""


def round_weights(weights: FloatArray, term_scales: FloatArray) -> FloatArray:
    """Round `weights` to 12 digits, and set the negligible multipliers to zero."""
    contributions = np.abs(weights) * term_scales
    is_significant = contributions >= WEIGHT_NOISE_RATIO * contributions.max()
    is_significant[0] = True
    return np.where(is_significant, [float(f"{weight:.12g}") for weight in weights], 0.0)


class ColumnGeneration[PolicyType = BasePolicy, Evaluation: EvaluatedReturns = PolicyEvaluation]:
    """Alternates between the restricted master and `oracle` until a result is certified.

    `fallback` is called with the round count before each round, and may return another
    solver's result.
    """

    master_type = RestrictedMaster

    def __init__(
        self,
        oracle: base.PricingOracle[PolicyType, Evaluation],
        settings: SolverSettings,
        context: SolveContext,
        warm_start: WarmStart = COLD_START,
        fallback: Callable[[int], SolverResult[PolicyType, Evaluation] | None] | None = None,
    ) -> None:
        self.oracle, self.form = oracle, oracle.form
        self.settings, self.context, self._fallback = settings, context, fallback
        self._warm_start = warm_start = filter_warm_start(warm_start, self.form)
        if warm_start.oracle_state:
            oracle.restore_state(warm_start.oracle_state)
        self.master = self.master_type(self.form)
        self.master.add_columns(list(warm_start.columns))
        self.master_solution: MasterSolution | None = None
        self.update = MultiplierUpdate(self.master, settings, oracle.entry_count, warm_start)
        self._dual_bound = DualBound.build_infinite(self.form.build_objective_weights())
        self._infeasibility_proof: InfeasibilityProof | None = None
        self._incumbent: SolverResult[PolicyType, Evaluation] | None = None
        self._checkpoint: Deadline | None = None
        self._allowed_gap, self._basic_columns = 0.0, list[Column]()
        self._tolerance_scale = 1.0  # shrinks the target gap after each failed certification
        self._failure_count = self._duplicate_count = 0

    def solve(self) -> SolverResult[PolicyType, Evaluation]:
        try:
            outcome = self._search_with_checkpoints()
        except TimeLimitError:
            outcome = TerminationReason.TIME_LIMIT
        except _MasterError:
            outcome = TerminationReason.LP_FAILURE
            self.master.set_columns(self._basic_columns)  # HiGHS has solved the master with these
        if isinstance(outcome, SolverResult):
            return outcome
        logger.info("column generation ended (%s); certifying the incumbent", outcome)
        return replace(self._certify_incumbent(), stop_reason=outcome)

    def _search_with_checkpoints(self) -> SolverResult[PolicyType, Evaluation] | TerminationReason:
        """Pause after half of the remaining time to certify an incumbent, if there may be one.

        One pricing problem can take all the time, and one evaluation more than the grace period.
        """
        while self._incumbent is None:
            self._checkpoint = self.context.deadline.halve_remaining()
            try:
                return self._generate_columns()
            except CheckpointError:
                logger.info("half of the time has passed; certifying the incumbent")
            finally:
                self.context.set_checkpoint(None)
            # MPI ranks have their own deadlines, and poll them only during sweeps.
            if self.oracle.backend.reduce_any(np.bool_(self.context.deadline.has_expired())):
                self.context.raise_timeout()
            self._checkpoint, result = None, self._certify_master()
            self._incumbent = result if self._is_master_feasible else None
        return self._generate_columns()

    def _generate_columns(self) -> SolverResult[PolicyType, Evaluation] | TerminationReason:
        settings, term_count = self.settings, self.form.term_count
        weights, accuracy = self._choose_initial_point()
        for iteration in range(settings.max_rounds_per_term * term_count):
            if self._fallback and (result := self._fallback(iteration)):
                return result
            self._run_pricing_round(weights, accuracy)
            if self.master.is_ray.all():  # only rays so far; at zero weights none improves
                weights = np.zeros_like(weights)
                continue
            if self.master.unbounded_ray and self._solution.feasible:
                return TerminationReason.NUMERICAL_PRECISION  # unless a policy reaches the ray
            has_stalled = self._duplicate_count > settings.max_duplicate_columns
            if (centre := self._find_converged_centre(weights, has_stalled)) is not None:
                if result := self._try_certification(centre):
                    return result
                if self._failure_count >= settings.max_certification_failures:
                    return TerminationReason("stalled" if has_stalled else "numerical_precision")
            is_safe = not self._failure_count  # otherwise bundle steps may be rounding noise
            weights, accuracy = self.update.choose_point(self._solution, self._target_gap, is_safe)
        return TerminationReason.ITERATION_LIMIT

    def build_warm_start(self) -> WarmStart:
        """The columns, trial points, Hessian and oracle state that a similar problem can reuse."""
        max_count = self.settings.warm_columns_per_term * self.form.term_count
        recent = [column for column in self.master.columns if not column.is_ray][-max_count:]
        unique = dict.fromkeys(recent + self._basic_columns)
        columns = [replace(column, state_occupancy=None) for column in unique if not column.is_ray]
        # Only the latest trial points are sure to have their columns among those stored.
        points = self.update.points[:max_count]
        curvature, state = self.update.bundle.curvature, self.oracle.export_state()
        return WarmStart(None, self.form, columns, points, curvature, state)

    @property
    def _solution(self) -> MasterSolution:
        if self.master_solution is None:
            raise _MasterError
        return self.master_solution

    @property
    def _target_gap(self) -> float:
        return self._tolerance_scale * self._allowed_gap

    @property
    def _is_master_feasible(self) -> bool:
        return self.master_solution is not None and self.master_solution.feasible

    def _choose_initial_point(self) -> tuple[FloatArray, float]:
        """The first Lagrangian weights, and the pricing accuracy to request."""
        self._solve_master()
        if self.master_solution and any(weights[0] for weights in self.update.points):
            return self.update.choose_point(self.master_solution, self._target_gap)
        accuracy = self._target_gap if self._is_master_feasible else math.inf
        if (multipliers := self._warm_start.multipliers) is None:
            return self.form.build_objective_weights(), accuracy
        return self.form.build_lagrangian_weights(multipliers), accuracy

    def _run_pricing_round(self, weights: FloatArray, accuracy: float) -> None:
        self.oracle.backend.check_interrupt()
        if not self.form.constraint_count:  # every iterate is feasible
            self.context.set_checkpoint(self._checkpoint)
        known_returns = self.master.returns
        self._add_columns(weights, self.oracle.solve_pricing_problem(weights, accuracy))
        if self._is_master_feasible:
            self.context.set_checkpoint(self._checkpoint)
        is_duplicate = (known_returns == self.master.returns[-1]).all(axis=1).any()
        self._duplicate_count = self._duplicate_count + 1 if is_duplicate else 0
        self.update.update_curvature(weights)
        value = gap = math.nan
        if solution := self.master_solution:
            value, gap = solution.value, self.update.find_centre(solution, solution.feasible).gap
        self.context.record_progress(gap=abs(gap / value) if value and gap < math.inf else math.nan)
        message = "round %d: phase %d, master value %.10g, estimated gap %.3g, weights %s"
        phase = 2 if self._is_master_feasible else 1
        logger.debug(message, self.context.rounds, phase, value, gap, weights)

    def _add_columns(self, weights: FloatArray, columns: list[Column]) -> None:
        self.master.add_columns(columns)
        if weights.any() and not any(column.is_ray for column in columns):
            self.update.record_point(weights)
        self._solve_master()
        for column in self.master.columns[: -self.form.term_count]:
            if not column.is_ray and column not in self._basic_columns:
                column.discard_occupancy()

    def _solve_master(self) -> None:
        self.master_solution = solution = self.master.solve()
        if solution is None:
            return
        self._basic_columns = solution.columns
        form, rtol, value = self.form, self.settings.rtol, solution.value
        weights, means = solution.lagrangian_weights, solution.expectations
        means = replace(means, absolute_returns=means.absolute_returns * (weights != 0))
        if solution.feasible:
            self._allowed_gap = form.compute_gap_tolerance(means, weights, rtol)
        else:
            tolerance = form.compute_violation_tolerance(means, weights, rtol, -value)
            self._allowed_gap = max(tolerance, self.settings.violation_rtol * -value)

    def _estimate_gap(self, weights: FloatArray) -> float:
        return float(self.master.estimate_dual_values(weights[None])[0]) - self._solution.value

    def _find_converged_centre(self, weights: FloatArray, has_stalled: bool) -> FloatArray | None:
        """The weights at which to compute a bound, if the master's own gap is closed."""
        centre, gap = self.update.find_centre(self._solution, self._solution.feasible)
        max_gap = self.settings.master_gap_fraction * self._target_gap
        if not (has_stalled or gap <= max_gap):
            return None
        # The oracle is warm at the latest weights, so prefer them if they meet the target.
        is_optimal = weights[0] == centre[0] and self._estimate_gap(weights) <= max_gap
        return weights if is_optimal else centre

    def _try_certification(self, centre: FloatArray) -> SolverResult[PolicyType, Evaluation] | None:
        """Try to certify the master's solution, with a dual bound at `centre`."""
        solution, settings, target_gap = self._solution, self.settings, self._target_gap
        centre, slack = self._perturb_weights(centre), settings.bound_slack_fraction * target_gap
        estimate = self.master.estimate_dual_values(centre[None])[0]
        target_bound = solution.value + settings.master_gap_fraction * target_gap + slack
        dual_bound, columns = self.oracle.compute_dual_bound(centre, slack, target_bound)
        self._record_bound(dual_bound)
        if self._infeasibility_proof and settings.violation_rtol >= ANY_PROOF_RTOL:
            return SolverResult(self._infeasibility_proof)
        if columns:
            self._add_columns(centre, columns)
        has_improved = self.master.estimate_dual_values(centre[None])[0] - estimate > slack
        if has_improved and dual_bound.bound - self._solution.value > target_gap:
            return None
        if result := self._try_inexact_columns(dual_bound):
            return result
        was_exact = all(column.exact for column in self._solution.columns)
        originals = self.master.columns
        try:
            self._repair_basic_columns(dual_bound)
        except TimeLimitError:  # the repaired columns alone may leave the gap open
            self.master.set_columns(originals)
            raise
        self._refine_basic_columns()
        if self._solution.feasible != solution.feasible:
            self._failure_count += was_exact
            return None
        result = self._build_result(self._solution, allow_open_gap=False)
        if result is None and was_exact and not has_improved:
            self._failure_count += 1
            self._tolerance_scale /= settings.tightening_factor
            logger.info("certification failed with the bound %.10g; tightening", dual_bound.bound)
        return result

    def _try_inexact_columns(
        self, dual_bound: DualBound
    ) -> SolverResult[PolicyType, Evaluation] | None:
        """A certified result that needs no exact evaluation of each basic column."""
        basic = self._solution.columns
        inexact_count = sum(not column.exact for column in basic)
        if inexact_count < 2 or not (dual_bound.has_objective and self._is_within_gap(dual_bound)):
            return None
        margin = self._compute_repair_margin(dual_bound)
        for policy, evaluation in refine_mixture(self.oracle, basic, dual_bound, margin):
            result = SolverResult(self._dual_bound, policy, evaluation)
            if result.classify_status(self.form, self.settings.rtol) == Status.OPTIMAL:
                return result
        return None

    def _compute_repair_margin(self, dual_bound: DualBound) -> float:
        weights, means = dual_bound.certificate.weights, self._solution.expectations
        margin = REPAIR_MARGIN_RATIO * means.compute_scale(weights) / max(means.steps, 1.0)
        return margin * math.sqrt(max(self.settings.rtol / DEFAULT_RTOL, 1.0))  # if rtol is loose

    def _perturb_weights(self, centre: FloatArray) -> FloatArray:
        """Weights near `centre`, to retry a dual bound that rounding has made too loose."""
        if not (self._failure_count and centre[0]):
            return centre
        if self._failure_count == 1:
            # A zero budget's least multiplier creates ties, and a larger one costs nothing.
            is_unused = self._solution.expectations.absolute_returns[1:] + self.form.budgets == 0
            return self.form.build_lagrangian_weights(-centre[1:] * (1 + TIE_RTOL * is_unused))
        if self._failure_count == 2:  # the exact multipliers are often round numbers
            return round_weights(centre, self.form.max_abs_coefficients)
        # An unused action may have zero reduced cost; if it is huge, rounding loosens the bound.
        increase = EPSILON * self.settings.tightening_factor ** (2 * (self._failure_count - 2))
        return self.form.build_lagrangian_weights(-centre[1:] * (1 + increase))

    def _record_bound(self, dual_bound: DualBound) -> None:
        proof = self._infeasibility_proof
        if dual_bound.has_objective:
            self._dual_bound = select_tightest_bound(dual_bound, self._dual_bound)
        elif dual_bound.bound < (proof.bound if proof else 0):
            self._infeasibility_proof = InfeasibilityProof(*dual_bound)

    def _repair_basic_columns(self, dual_bound: DualBound) -> None:
        """Replace suboptimal actions in rarely visited states, which the gap cannot detect.

        Columns priced at other multipliers contain them. If the repaired columns reopen the gap,
        the originals are added back.
        """
        if not (dual_bound.has_objective and self._is_within_gap(dual_bound)):
            return
        weights, margin = dual_bound.certificate.weights, self._compute_repair_margin(dual_bound)
        repaired: dict[Column, Column] = {}
        while self.master_solution:
            basic, checked = self.master_solution.columns, set(repaired.values())
            columns = [column for column in basic if not column.is_ray and column not in checked]
            replacements = self.oracle.repair_columns(columns, dual_bound, margin)
            if replacements == columns:
                break
            repaired |= zip(columns, replacements, strict=True)
            self.master.set_columns([repaired.get(c, c) for c in self.master.columns])
            self._solve_master()
            self._refine_basic_columns()
        if not self._is_within_gap(dual_bound):
            self._add_columns(0 * weights, [old for old, new in repaired.items() if new is not old])

    def _is_within_gap(self, dual_bound: DualBound) -> bool:
        is_feasible = self._is_master_feasible
        return is_feasible and dual_bound.bound - self._solution.value <= self._allowed_gap

    def _refine_basic_columns(self) -> None:
        """Evaluate basic columns exactly and re-solve the master, until all are exact."""
        while self.master_solution and not all(c.exact for c in self.master_solution.columns):
            for column in self.master_solution.columns:
                if not column.exact:
                    self.oracle.refine_column(column)
            self.master.set_columns(self.master.columns)
            self._solve_master()

    def _build_result(
        self, solution: MasterSolution, allow_open_gap: bool
    ) -> SolverResult[PolicyType, Evaluation] | None:
        """A certified result from `solution`; with `allow_open_gap`, any feasible one."""
        proof = self._dual_bound if solution.feasible else self._infeasibility_proof
        is_closed = proof is not None and proof.bound - solution.value <= self._allowed_gap
        if proof is None or not (is_closed or allow_open_gap):
            return None
        return self._recover_policy(solution, proof, allow_open_gap)

    def _recover_policy(
        self, solution: MasterSolution, proof: DualBound, allow_open_gap: bool
    ) -> SolverResult[PolicyType, Evaluation] | None:
        """The first candidate that certifies, or that attains the master's returns."""
        form, expected, feasible_results = self.form, solution.expectations, []
        scales = expected.absolute_returns.clip(0 if solution.feasible else -solution.value)
        can_certify = proof.bound - solution.value <= self._allowed_gap
        for policy, evaluation in self._iter_candidates(solution):
            result, actual = SolverResult(proof, policy, evaluation), evaluation.expectations
            is_attained = np.abs(actual.returns - expected.returns) <= DEFAULT_RTOL * scales
            if not solution.feasible:
                if is_attained[1:].all() and actual.admissible:
                    return result
            elif result.classify_status(form, self.settings.rtol) == Status.OPTIMAL:
                return result
            elif allow_open_gap and not form.list_violations(actual):
                feasible_results.append(result)
                if is_attained[0] and not can_certify:
                    break
        if not solution.feasible:
            return SolverResult(proof)
        return max(feasible_results, key=lambda result: result.get_objective(form), default=None)

    def _iter_candidates(self, solution: MasterSolution) -> Iterator[tuple[PolicyType, Evaluation]]:
        return self.oracle.iter_evaluated_policies(solution.mixture)

    def _certify_master(self) -> SolverResult[PolicyType, Evaluation] | None:
        """The master's best policy, however wide its gap."""
        is_unpriced = self.master.is_ray.all() and not self.form.constraint_count
        # This also reads the returns again, in case a refinement was interrupted.
        self.master.add_columns(self.oracle.evaluate_current_policy() if is_unpriced else [])
        self._solve_master()
        self._refine_basic_columns()
        return self._build_result(self.master_solution, True) if self.master_solution else None

    def _certify_incumbent(self) -> SolverResult[PolicyType, Evaluation]:
        """The best policy and then the best bound, as far as the grace period allows."""
        result = self._incumbent
        with self.context.use_grace_period():
            if not self.master.unbounded_ray:
                self._record_bound(self.oracle.get_best_bound())
            result = self._certify_master() or result
            solution = self.master_solution
            if solution and self.context.timed_out and not self.master.unbounded_ray:
                centre, gap = self.update.find_centre(solution, True)
                if gap < math.inf:
                    slack = abs(gap) / self.settings.tightening_factor + self._target_gap
                    self._record_bound(self.oracle.compute_dual_bound(centre, slack, math.inf)[0])
        if result is None:
            return SolverResult(self._infeasibility_proof or self._dual_bound)
        is_feasible = result.dual_bound.has_objective
        return replace(result, dual_bound=self._dual_bound) if is_feasible else result
