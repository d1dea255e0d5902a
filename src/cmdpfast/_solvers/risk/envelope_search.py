"""Branch and bound with column generation, for risks of one real-valued sum.

A round prices one box of threshold offsets at one set of multipliers, in three steps:

1. The envelope bounds the Lagrangian of every policy, at every anchor.
2. Interpolation gives a greedy interval policy, which is a different policy for each anchor.
3. Envelopes bound that policy's returns from the safe side. Those are the master's columns.

Bounds and columns are valid whatever their grid, so a box keeps them when its grid is refined,
which it is once the discretization accounts for most of its gap.
"""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray, Int64Array
from cmdpfast._core.status import TerminationReason
from cmdpfast._core.tolerances import TINY
from cmdpfast._policies.policy import BasePolicy, MixedPolicy
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._risk.certificate import EnvelopeCover, normalize_violation
from cmdpfast._risk.envelope.relaxation import EnvelopeRelaxation
from cmdpfast._solvers.oracles.base import Column
from cmdpfast._solvers.restricted_master import MasterSolution, RestrictedMaster
from cmdpfast._solvers.risk.envelope_leaf import Leaf
from cmdpfast._solvers.risk.envelope_pricing import EnvelopePricer, PolicyFamily

logger = logging.getLogger(__name__)

GAP_FRACTION = 0.98  # the fraction of the gap tolerance that the search may leave open
MIN_PROGRESS = 0.2  # the fraction of its gap that a step or a refinement must promise to close
STALLED_ERROR_RATIO = 0.9  # an error that a finer grid leaves is that of the truncation
REPEAT_RTOL = 1e-9  # multipliers this close to earlier ones would repeat their round
MIN_STEP = 1e-3  # so would a step that can change the Lagrangian by only this fraction of the gap
STEP_RATIO = 2.0  # the longest step of the multipliers, relative to their norm
MIN_MULTIPLIER_SCALE = 0.01  # the least such norm, relative to the objective's scale
MAX_INFEASIBLE_ROUNDS = 5  # before phase one takes over from growing multipliers
MAX_ROUNDS, MAX_WORK, MAX_WIDTH = 2_000, 2**36, 2**19  # the last two of one pass
JUMP_RATIO, JUMP_WIDTH = 64, 2**12
"""A gap is a jump at an atom if a grid that is so much finer, and has this width, leaves it."""

MAX_POLISHING_ROUNDS, POLISHING_WORK = 8, 2**31
POLISHING_GAP_FRACTION = 0.05  # relative to the cost of the risks
JUMP_NODES = 8  # about the width over which a pass spreads a jump
JUMP_ERROR_RATIO = 4  # an error this much larger than at a nearby anchor is due to a jump
CONVERGENCE_ORDER, MAX_HALVINGS = 1.1, 3  # of the gap in the spacing, and in one refinement
EVALUATION_RATIO = 2.5  # the time to bracket the final policy, relative to that to find it
SAMPLED_ANCHORS = 4096  # at which the pure policies of a family are compared
MAX_FAMILIES = 12  # of one box, plus 3 for each constraint

NO_ROWS = np.empty(0, np.uint8)  # a column's policy is its family's


@dataclass(frozen=True, eq=False)
class Incumbent:
    """The best mixture so far. Its components share their thresholds."""

    solution: MasterSolution
    mixture: list[tuple[float, PolicyFamily]]
    anchor: float
    leaf: Leaf

    def select_better(self, other: Incumbent | None) -> Incumbent:
        return max(other or self, self, key=lambda x: (x.solution.feasible, x.solution.value))

    def build_policy(self) -> BasePolicy:
        parts = [family.build_policy(self.anchor) for _, family in self.mixture]
        return parts[0] if len(parts) == 1 else MixedPolicy([w for w, _ in self.mixture], parts)


class SearchOptions(NamedTuple):
    sources: Int64Array  # by measure, an index that only the two limits of a range share
    stops_at_jump: bool  # since another method follows, which may resolve it
    reports_violation: bool  # if not, phase one stops at any proof of infeasibility


class EnvelopeSearch:
    """Maximises the objective or, if the relaxation has none, minus the largest violation."""

    def __init__(
        self,
        relaxation: EnvelopeRelaxation,
        pricer: EnvelopePricer,
        rtol: float,
        context: SolveContext,
        options: SearchOptions,
    ) -> None:
        self.relaxation, self._pricer, self._rtol, self._context = relaxation, pricer, rtol, context
        self.form, self._master = relaxation.form, RestrictedMaster(relaxation.form)
        self._leaves = Leaf(relaxation, relaxation.root, pricer.initial_unit).trim_box()
        self.incumbent: Incumbent | None = None
        self.known_cutoff = -math.inf  # that of a policy from an earlier search
        self._options = options
        self._pure_incumbent: Incumbent | None = None
        self.stop_reason: TerminationReason | None = None
        self._round_count, self._is_polished = 0, False
        self._shared_weights: FloatArray | None = None
        self._pricing_work = 0  # of the latest policies, which is most of a round

    @property
    def bound(self) -> float:
        return max((leaf.bound for leaf in self._leaves), default=-math.inf)

    def get_covers(self) -> tuple[EnvelopeCover, ...]:
        """The covers that prove `bound`, starting with that of the largest."""
        leaves = sorted(self._leaves, key=lambda leaf: -leaf.bound)
        return tuple(dict.fromkeys(bound.cover for leaf in leaves for bound in leaf.bounds))

    @property
    def cutoff(self) -> float:
        """The bound that would prove the incumbent optimal."""
        own = self._compute_cutoff(self.incumbent.solution) if self.incumbent else -math.inf
        return max(own, self.known_cutoff)

    def _compute_cutoff(self, solution: MasterSolution) -> float:
        inputs = solution.expectations, solution.lagrangian_weights, self._rtol
        if self.relaxation.objective:
            return solution.value + GAP_FRACTION * self.form.compute_gap_tolerance(*inputs)
        if solution.feasible:
            return math.inf
        if not self._options.reports_violation:
            return -TINY
        # The tolerance is relative to the least attainable value, not to the violation.
        scale = float(np.abs(solution.expectations.returns[1:]).min()) - solution.value
        tolerance = self.form.compute_violation_tolerance(*inputs, scale)
        # Until the bound is negative, the problem may be feasible.
        return min(solution.value + GAP_FRACTION * tolerance, -TINY)

    def search_tree(self, weights: FloatArray, known_bound: float = math.inf) -> None:
        """Search from `weights` until the gap closes, or no feasible policy seems to exist."""
        infeasible_rounds = 0
        while min(self.bound, known_bound) > self.cutoff and not self.stop_reason:
            if self.cutoff == -math.inf and infeasible_rounds == MAX_INFEASIBLE_ROUNDS:
                return
            leaf = max(self._leaves, key=lambda leaf: leaf.bound)
            infeasible_rounds += self._process_leaf(leaf, weights, self.cutoff, known_bound)

    def polish_multipliers(self, mean_bound: float) -> None:
        """Narrow a gap that is as large as the cost of the risks, and so admits any multipliers."""
        if self.relaxation.is_almost_sure[1:].all():
            return
        backend = self._context.backend
        max_work = backend.work + POLISHING_WORK
        has_shrunk = False
        for _ in range(MAX_POLISHING_ROUNDS):
            assert self.incumbent is not None
            value = self.incumbent.solution.value
            leaf = max(self._leaves, key=lambda leaf: leaf.bound)
            is_expensive = backend.work + self._pricing_work > max_work
            if is_expensive or leaf.bound - value <= POLISHING_GAP_FRACTION * (mean_bound - value):
                return
            self._is_polished = True
            weights, fraction = self._compare_slack_to_gap(mean_bound)
            is_slack = not self.incumbent.solution.lagrangian_weights[1:].any()
            # The trust region would take many rounds to shrink the multipliers that far.
            if leaf.priced and is_slack and fraction < 1 / (1 + STEP_RATIO) and not has_shrunk:
                has_shrunk = True
                multipliers = -weights[1:] * fraction / (1 + STEP_RATIO)
                self._price_leaf(leaf, self.form.build_lagrangian_weights(multipliers), value)
            else:
                self._process_leaf(leaf, self.incumbent.solution.lagrangian_weights, value)

    def _process_leaf(
        self, leaf: Leaf, initial_weights: FloatArray, cutoff: float, known_bound: float = math.inf
    ) -> bool:
        """Take one step on `leaf`. Returns whether that step moved its multipliers."""
        if not leaf.priced:
            weights = initial_weights if leaf.weights is None else leaf.weights
            self._price_leaf(leaf, weights, cutoff, known_bound)
        elif (proposal := self._select_step(leaf)) is not None:
            target = leaf.bound - MIN_PROGRESS * (leaf.bound - cutoff)
            self._price_leaf(leaf, proposal, cutoff)
            if leaf.width and leaf.bound < target:
                self._shared_weights = proposal
            return True
        else:
            self._refine_leaf(leaf)
        return False

    def adopt_incumbent(self, other: Incumbent) -> None:
        """Start from the feasible mixture that phase one found."""
        for leaf in self._leaves:
            if np.array_equal(leaf.box, other.leaf.box):
                leaf.families += [family for _, family in other.mixture]
        self.incumbent = other

    def _select_step(self, leaf: Leaf) -> FloatArray | None:
        """First the weights that last served another box, since their optima are close."""
        shared, (first, *others) = self._shared_weights, leaf.priced.values()
        if shared is None or others or np.allclose(first.weights, shared, REPEAT_RTOL, 0):
            return self._propose_weights(leaf)
        return shared

    def _propose_weights(self, leaf: Leaf) -> FloatArray | None:
        """A cutting-plane step on the bound; None if discretization would leave most of the gap.

        A column lies below the bound at its own weights by the errors of both, which would bias
        the master's duals. So the columns of this grid are raised to touch their bounds, and the
        earlier ones by the least of those errors.
        """
        anchor = self._choose_cut_anchor(leaf)
        self._solve_master(leaf, anchor)
        errors = {
            family: float(bound.by_anchor(leaf.anchor)) - self._evaluate_lagrangian(family, anchor)
            for bound, family in leaf.priced.items()
        }
        families = dict.fromkeys([*leaf.families, *errors])
        cuts = [
            self._build_cut(family, anchor, errors.get(family, min(errors.values())))
            for family in families
        ]
        solution = self._solve_columns(cuts)
        if solution is None or (solution.feasible and not self.relaxation.objective):
            return None
        priced = np.array([family.weights for family in errors])
        weights, nearest = self._limit_step(solution, priced)
        weights = self._cancel_range_weights(weights)
        prediction, error = solution.value, list(errors.values())[nearest]
        gap = leaf.bound - self.incumbent.solution.value if self.incumbent else error
        is_repeat = np.isclose(priced, weights, REPEAT_RTOL, 0).all(axis=1).any()
        if is_repeat or (abs(priced - weights) @ self._pricer.scales).min() < MIN_STEP * gap:
            return None
        if self.relaxation.objective:
            if not solution.feasible:
                prediction = self._master.estimate_dual_values(weights[None])[0]
            # A cut's slope errs too, so its error grows in proportion to the multipliers.
            growth = self._compute_norm(weights) / self._compute_norm(priced[nearest])
            prediction += error * max(growth - 1, 0.0)
        is_promising = leaf.bound - prediction > MIN_PROGRESS * gap
        return weights if is_promising or error < MIN_PROGRESS * gap else None

    def _choose_cut_anchor(self, leaf: Leaf) -> float:
        """The leaf's, unless the returns jump there, and sooner in a bound than in a column."""
        relaxation, offset = self.relaxation, JUMP_NODES * leaf.unit
        if relaxation.safe_levels:
            return min(leaf.anchor + offset, relaxation.max_anchor)
        if relaxation.has_fixed_anchor:
            return leaf.anchor
        bound, family = next(reversed(leaf.priced.items()))
        anchors = leaf.anchor + np.array([0, -offset, offset])
        errors = bound.by_anchor(anchors) - [self._evaluate_lagrangian(family, a) for a in anchors]
        return float(anchors[errors.argmin() if JUMP_ERROR_RATIO * errors.min() < errors[0] else 0])

    def _cancel_range_weights(self, weights: FloatArray) -> FloatArray:
        """What the two limits of a range weigh in common only raises the bound."""
        totals = np.bincount(self._options.sources, weights)[self._options.sources]
        return np.append(weights[0], -self.form.project_multipliers(-totals[1:]))

    def _evaluate_lagrangian(self, family: PolicyFamily, anchor: float) -> float:
        """At the family's own weights, in the units of the bounds."""
        value = self.form.evaluate_lagrangian(family.weights, family.compute_returns(anchor))
        return value if self.relaxation.objective else normalize_violation(family.weights, value)

    def _build_cut(self, family: PolicyFamily, anchor: float, increase: float) -> ExpectedReturns:
        """The family's returns, with its Lagrangian increased at any weights."""
        expectations = family.build_expectations(anchor)
        is_changed = (np.arange(self.form.term_count) == 0) == self.relaxation.objective
        returns = expectations.returns - increase * is_changed * self.form.safe_signs
        return replace(expectations, returns=returns)

    def _limit_step(self, solution: MasterSolution, priced: FloatArray) -> tuple[FloatArray, int]:
        """The master's duals within a trust region, and the row of `priced` at its centre.

        With columns on one side only, the duals overshoot.
        """
        target, scales = solution.lagrangian_weights, self._pricer.scales
        is_ray = self.relaxation.objective and not solution.feasible
        distances = -priced @ (target * scales**2) if is_ray else abs(priced - target) @ scales
        nearest = int(distances.argmin())
        if not self.relaxation.objective:
            return target, nearest
        centre, norm = priced[nearest], self._compute_norm(priced[nearest])
        direction = target if is_ray else target - centre
        fraction = STEP_RATIO * norm / max(float(abs(direction) @ scales), TINY)
        if not is_ray:
            fraction = min(fraction, 1.0 if target[1:].any() else STEP_RATIO / (1 + STEP_RATIO))
        return centre + fraction * direction, nearest

    def _compute_norm(self, weights: FloatArray) -> float:
        """The size of the multipliers in the objective's units, which is never negligible."""
        scales = self._pricer.scales
        return float(max(abs(weights[1:]) @ scales[1:], MIN_MULTIPLIER_SCALE * scales[0]))

    def _refine_leaf(self, leaf: Leaf) -> None:
        """Split the box while it is wide, and otherwise refine the grid or extend the horizon."""
        best = leaf.find_tightest(leaf.priced)
        if leaf.width:
            leaf.estimate_levels(leaf.priced[best])
        error = float(best.by_anchor(leaf.anchor))
        error -= self._evaluate_lagrangian(leaf.priced[best], leaf.anchor)
        leaf.weights, leaf.priced = best.cover.certificate.weights, {}
        if leaf.is_wide:
            self._split_leaf(leaf)
            return
        has_stalled, leaf.error = error > STALLED_ERROR_RATIO * leaf.error, error
        if has_stalled and self._pricer.extend_horizon(leaf.unit):
            return
        gap = leaf.bound - self.incumbent.solution.value if self.incumbent else math.inf
        if gap < STALLED_ERROR_RATIO * leaf.gap or not (self.incumbent or has_stalled):
            leaf.gap, leaf.gap_unit = gap, leaf.unit
        max_factor = min(MAX_WORK / best.work, MAX_WIDTH / best.max_width)
        max_factor *= leaf.unit / best.cover.unit  # an evaluation has the finest grid
        has_jump = leaf.gap_unit >= JUMP_RATIO * leaf.unit and best.max_width >= JUMP_WIDTH
        if max_factor < 2 or (has_jump and self._options.stops_at_jump):
            self.stop_reason = TerminationReason.STALLED
            return
        halvings = 1
        if self.incumbent and not leaf.width:
            value = self.incumbent.solution.value
            excess = max((leaf.bound - value) / max(self.cutoff - value, TINY), 1.0)
            halvings = min(round(math.log2(excess) / CONVERGENCE_ORDER), MAX_HALVINGS)
        leaf.unit /= 2 ** min(max(halvings, 1), math.floor(math.log2(max_factor)))

    def _split_leaf(self, leaf: Leaf) -> None:
        self._leaves.remove(leaf)
        self._leaves += leaf.split_box()

    def _price_leaf(
        self, leaf: Leaf, weights: FloatArray, cutoff: float, known_bound: float = math.inf
    ) -> None:
        """Bound the leaf at `weights` and, unless that prunes it, add their greedy policies.

        The first round starts with the policies, in case `known_bound` proves one optimal. That is
        usual at a discount near 1, where a risk approaches its mean.
        """
        self._round_count += 1
        if self._round_count >= MAX_ROUNDS:
            self.stop_reason = TerminationReason.ITERATION_LIMIT
        cover, family = self._pricer.build_cover(leaf.box, weights, leaf.unit), None
        if self._round_count == 1 and known_bound < math.inf and self.relaxation.is_linear[0]:
            family = self._add_policies(leaf, cover, self.relaxation.max_anchor)
            if known_bound <= self.cutoff:
                leaf.weights = weights
                return
        latest = leaf.tighten_bound(cover, cutoff)
        self._context.record_progress()
        if leaf.bound <= cutoff:
            return
        if leaf.is_wide:  # a policy for its centre would be far from its bound
            leaf.weights = weights
            self._split_leaf(leaf)
            return
        leaf.priced[latest] = family or self._add_policies(leaf, cover, leaf.anchor)
        self._solve_master(leaf, leaf.anchor)
        if best := self.incumbent:
            logger.debug("incumbent %.10g at anchor %.6g", best.solution.value, best.anchor)

    def _add_policies(self, leaf: Leaf, cover: EnvelopeCover, anchor: float) -> PolicyFamily:
        """Add the greedy policies at the cover's weights, whose horizon suits `anchor`."""
        start_time, start_work = time.monotonic(), self._context.backend.work
        family = self._pricer.find_policies(self.relaxation, cover, leaf.offsets, leaf.unit, anchor)
        self._context.reserve_time(EVALUATION_RATIO * (time.monotonic() - start_time))
        self._pricing_work = self._context.backend.work - start_work
        leaf.families = [*leaf.families, family][-MAX_FAMILIES - 3 * self.form.constraint_count :]
        pure_anchor = self._find_best_pure_anchor(leaf, family)
        self._solve_master(leaf, pure_anchor, [family])
        self._solve_master(leaf, pure_anchor)
        return family

    def _find_best_pure_anchor(self, leaf: Leaf, family: PolicyFamily) -> float:
        """The anchor of the family's best feasible policy, or else of its least infeasible one."""
        functions = [*family.returns, *(bound.by_anchor for bound in leaf.bounds)]
        levels = np.concatenate([function.levels[[0, -1]] for function in functions])
        levels = levels.clip(self.relaxation.min_anchor, self.relaxation.max_anchor)
        anchors = np.linspace(levels.min(), levels.max(), SAMPLED_ANCHORS)
        returns = family.compute_returns(anchors)
        violations = np.maximum(returns[:, 1:] - self.form.upper, self.form.lower - returns[:, 1:])
        largest = violations.max(axis=1, initial=0)
        return float(anchors[np.lexsort([-self.form.sense * returns[:, 0], largest])[0]])

    def _solve_master(
        self, leaf: Leaf, anchor: float, families: list[PolicyFamily] | None = None
    ) -> None:
        """Offer the best mixture at `anchor`, of `families` or the leaf's, as the incumbent."""
        columns = {
            Column(NO_ROWS, family.build_expectations(anchor), exact=True): family
            for family in families or leaf.list_mixable_families()
        }
        self._master.set_columns(list(columns))
        if (solution := self._master.solve()) is None:
            return
        mixture = [(weight, columns[column]) for weight, column in solution.mixture]
        leaf.families.sort(key=lambda family: any(family is used for _, used in mixture))
        if solution.feasible or not self.relaxation.objective:
            candidate = Incumbent(solution, mixture, anchor, leaf)
            self.incumbent = candidate.select_better(self.incumbent)
            if len(mixture) == 1:
                self._pure_incumbent = candidate.select_better(self._pure_incumbent)

    def _solve_columns(self, returns: list[ExpectedReturns]) -> MasterSolution | None:
        """The master of columns that stand for no policy."""
        self._master.set_columns([Column(NO_ROWS, means, exact=True) for means in returns])
        return self._master.solve()

    def select_incumbent(self, bound: float) -> Incumbent:
        """The incumbent, or a pure policy if `bound` proves that optimal too: it is simpler."""
        assert self.incumbent is not None
        pure = self._pure_incumbent
        if pure is None or self._is_polished:
            return self.incumbent
        is_optimal = min(bound, self.bound) <= self._compute_cutoff(pure.solution)
        return pure if is_optimal else self.incumbent

    def estimate_weights(self, bound: float) -> FloatArray:
        """The duals of a master that may also mix the anchors next to the incumbent's.

        At a fixed anchor, a policy that spends its whole budget admits any large multiplier.
        """
        assert self.incumbent is not None
        leaf, anchor = self.incumbent.leaf, self.incumbent.anchor
        offsets = [0] if self.relaxation.has_fixed_anchor else np.arange(-2, 3) * leaf.unit
        families = [*leaf.families, *(family for _, family in self.incumbent.mixture)]
        returns = [
            family.build_expectations(anchor + offset) for family in families for offset in offsets
        ]
        solution = self._solve_columns(returns)
        if solution and solution.feasible and solution.lagrangian_weights[1:].any():
            return solution.lagrangian_weights
        weights, fraction = self._compare_slack_to_gap(bound)  # no column exceeds a limit
        return self.form.build_lagrangian_weights(-fraction * weights[1:])

    def _compare_slack_to_gap(self, bound: float) -> tuple[FloatArray, float]:
        """The incumbent's weights, and the fraction at which its slack is worth the gap."""
        assert self.incumbent is not None
        weights, means = self.incumbent.mixture[0][1].weights, self.incumbent.solution.expectations
        value = self.incumbent.solution.value
        slack_value = (
            self.form.evaluate_lagrangian(weights, means.returns) - weights[0] * means.returns[0]
        )
        gap = max(min(self.bound, bound) - value, 0.0)
        return weights, gap / slack_value if slack_value > gap else 1.0
