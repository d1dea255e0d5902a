"""The greedy interval policies of a Lagrangian, with safe bounds on their returns."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from cmdpfast._certification.certificate import Certificate
from cmdpfast._core.array_types import FloatArray
from cmdpfast._policies.interval_policy import IntervalPolicy, IntervalTable, LevelGrid
from cmdpfast._problem.criteria import FiniteHorizon, count_decay_steps
from cmdpfast._problem.risk_measures import Chance
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._risk.certificate import EnvelopeCover
from cmdpfast._risk.envelope.forward import ForwardPass
from cmdpfast._risk.envelope.payoff import LevelFunction
from cmdpfast._risk.envelope.policy_iteration import PolicyIteration
from cmdpfast._risk.envelope.relaxation import EnvelopeRelaxation
from cmdpfast._risk.envelope.truncation import EVALUATION_REMAINDER, bound_policy_return
from cmdpfast._risk.timed_relaxation import TailPolicy
from cmdpfast._transforms.augmentation.size_limits import MIN_RELATIVE_UNIT, TooLargeError

INITIAL_NODES = 16  # across the range of anchors

POLICY_SPACING = 4
"""Relative to the grid on which a policy is evaluated. That must be the finest: a policy's returns
jump where its action changes, which is an error of first order."""

MAX_CHANCE_SPACING = 16  # the same for the bound and the policy of a `Chance`

PRICING_REMAINDER = 1 / 8
"""An infinite sum is truncated where its remainder is at most this many nodes, in expectation."""

TRUNCATION_RTOL = 2.0**-14
"""What truncation may add to an expectation, relative to its scale, on the initial grid."""

HORIZON_MARGIN = 1.15  # the next policy's episodes may be this much longer than earlier ones
HORIZON_GROWTH = 4


@dataclass(frozen=True, eq=False)
class PolicyFamily:
    """One table, and so one policy for each anchor."""

    policy: IntervalPolicy
    weights: FloatArray  # at which it is greedy
    returns: list[LevelFunction]  # by measure, the safe bound at each anchor

    def build_policy(self, anchor: float) -> IntervalPolicy:
        return replace(self.policy, start_level=-anchor)

    def compute_returns(self, anchors: FloatArray | float) -> FloatArray:
        return np.stack([function(anchors) for function in self.returns], axis=-1)

    def build_expectations(self, anchor: float) -> ExpectedReturns:
        returns = self.compute_returns(anchor)
        return ExpectedReturns(returns, abs(returns), self.policy.grid.steps)


class EnvelopePricer:
    """Under a discount, `tail` acts after the truncation."""

    def __init__(
        self, relaxation: EnvelopeRelaxation, tail: TailPolicy | None, means: ExpectedReturns | None
    ) -> None:
        self._tracked, self._tail, form = relaxation.tracked, tail, relaxation.form
        self.scales = np.append(1.0, form.budgets)
        """The magnitude of each measure."""
        if means is not None:
            self.scales = np.maximum(means.absolute_returns, np.append(0.0, form.budgets))
        for k, risk in relaxation.problem._risks.items():
            self.scales[k] = 1.0 if isinstance(risk, Chance) else self.scales[k]
        self.scales = np.where(self.scales > 0, self.scales, form.coefficient_scales)
        low, high = self._tracked.sum_range
        span = min(relaxation.max_anchor, high) - low
        unit = span / INITIAL_NODES if span > 0 else (high - low) / INITIAL_NODES**2
        self.initial_unit = 2.0 ** round(math.log2(min(unit or 1.0, self._tracked.max_unit)))
        self._is_linear = relaxation.is_linear
        self._has_fixed_thresholds = relaxation.has_fixed_anchor and not (
            relaxation.masses or relaxation.safe_levels
        )
        self._safe_levels = relaxation.safe_levels
        self._survival = np.zeros(1)
        """At each step, the greatest probability of running under any policy so far."""
        if tail is not None:
            self._iteration = PolicyIteration(
                self._tracked, self._build_tail_layer(), self._safe_levels
            )
            grid = relaxation.build_grid(self.initial_unit, 1)
            policy = self._build_policy(self._build_tail_layer(), 0.0, grid, np.empty((0, 2)))
            self._count_evaluation_steps(policy, high - low or 1.0)  # it ignores the level

    def build_cover(self, box: FloatArray, weights: FloatArray, unit: float) -> EnvelopeCover:
        """The cover whose accuracy matches an evaluation with spacing `unit`."""
        steps, bound_unit = self._count_pricing_steps(unit), self._compute_bound_unit(unit)
        max_sum = max(map(abs, self._tracked.sum_range))
        if bound_unit <= MIN_RELATIVE_UNIT * max_sum:  # `verify` would reject the cover
            cause = f"a spacing of {bound_unit:g} is too fine for a sum of up to {max_sum:g}"
            raise TooLargeError(f"{cause}; forbid the actions with outlying costs, or reduce those")
        return EnvelopeCover(box, Certificate(weights), bound_unit, steps)

    def _compute_bound_unit(self, unit: float) -> float:
        """The spacing of a bound that errs about as much as an evaluation with spacing `unit`.

        Under a `Chance` their errors are of second and of first order, unless the sum has atoms.
        """
        if not self._has_fixed_thresholds:
            return unit
        halvings = math.ceil(math.log2(self.initial_unit / unit) / 2)
        return min(self.initial_unit / 2.0**halvings, MAX_CHANCE_SPACING * unit)

    def extend_horizon(self, unit: float) -> bool:
        """Allow for longer episodes than any so far. Returns whether that adds steps.

        Otherwise a short horizon can hide a late reward, and so keep every episode short.
        """
        steps = self._count_pricing_steps(unit)
        if self._tail is not None:
            self._iteration.stops_early = False
        if self._tracked.is_infinite:
            self._record_survival([1.0] * HORIZON_GROWTH * steps)
        return self._count_pricing_steps(unit) > steps

    def _record_survival(self, survival: list[float]) -> None:
        curves = itertools.zip_longest(survival, self._survival.tolist(), fillvalue=0.0)
        self._survival = np.array([max(pair) for pair in curves])

    def _count_pricing_steps(self, unit: float) -> int:
        criterion = self._tracked.form.criterion
        if isinstance(criterion, FiniteHorizon):
            return criterion.steps
        steps = self._tracked.count_remainder_steps(PRICING_REMAINDER * unit)
        if not self._tracked.model.terminal.any():
            return steps
        times = np.arange(steps + 1) / HORIZON_MARGIN
        survival = np.interp(times, np.arange(len(self._survival)), self._survival, right=0.0)
        weights = criterion.discount ** np.arange(steps + 1.0) * survival
        remainders = self._tracked.max_remainder * weights
        return min(max(int((remainders > PRICING_REMAINDER * unit).sum()), 1), steps)

    def find_policies(
        self,
        relaxation: EnvelopeRelaxation,
        cover: EnvelopeCover,
        offsets: FloatArray,
        unit: float,
        anchor: float,
    ) -> PolicyFamily:
        """The greedy policies at the cover's weights and horizon, for thresholds at `offsets`."""
        weights = cover.certificate.weights
        grid = relaxation.build_grid(unit, cover.steps, np.column_stack([offsets, offsets]))
        table = self._find_greedy_table(relaxation, grid, weights, offsets)
        thresholds = np.column_stack([relaxation.masses, offsets])
        policy = self._build_policy(table, anchor, grid, thresholds)
        if self._tail is not None:
            steps = self._count_evaluation_steps(policy, self.initial_unit)
            policy = replace(policy, grid=replace(grid, steps=steps))
        indices = range(relaxation.form.term_count)
        returns = [_bound_measure(relaxation, policy, offsets, k) for k in indices]
        return PolicyFamily(policy, weights, returns)

    def _build_policy(
        self, table: IntervalTable, anchor: float, grid: LevelGrid, thresholds: FloatArray
    ) -> IntervalPolicy:
        model, spec, repeats = self._tracked.model, self._tracked.spec, self._tail is not None
        return IntervalPolicy(model, spec, table, repeats, -anchor, grid, thresholds)

    def _find_greedy_table(
        self,
        relaxation: EnvelopeRelaxation,
        grid: LevelGrid,
        weights: FloatArray,
        thresholds: FloatArray,
    ) -> IntervalTable:
        payoff = relaxation.build_payoff(weights, thresholds)
        unit = POLICY_SPACING * grid.unit
        if payoff.steps and self._has_fixed_thresholds:
            unit = self._compute_bound_unit(grid.unit)
        grid = replace(grid, unit=min(unit, self.initial_unit) if relaxation.safe_levels else unit)
        if self._tail is None:
            layers = relaxation.build_pass(grid, weights, payoff).find_greedy_layers(0)
            return IntervalTable.from_layers(layers)
        tail_values = (weights * relaxation.is_linear) @ np.array(self._tail.values)
        if not (any(payoff.knots) or payoff.steps):
            return self._iteration.find_policy(grid, weights * self._is_linear, payoff, tail_values)
        remaining = self._tracked.spec.discount**grid.steps * tail_values
        layers = relaxation.build_pass(grid, weights, payoff).find_greedy_layers(remaining)
        return IntervalTable.from_layers([*layers, self._build_tail_layer()])

    def _build_tail_layer(self) -> IntervalTable:
        assert self._tail is not None
        dynamics = self._tracked.model._dynamics
        preferences = self._tail.policy._rows
        if self._safe_levels:
            preferences = (1 + preferences) * self._safe_levels.find_safest_rows()
        actions = dynamics.argmax_by_state(preferences) - dynamics.state_ptr[:-1]
        return IntervalTable(
            np.arange(len(actions) + 1), np.full(len(actions), np.inf), actions.astype(np.int32)
        )

    def _count_expectation_steps(self, unit: float) -> int:
        """The horizon of the terms that do not depend on the level."""
        form = self._tracked.form
        terms = zip(form.safe_signs, form.terms, strict=True)
        worst = np.array([(sign * term.coefficients).max(initial=0) for sign, term in terms])
        errors = 1 + worst / (1 - form.criterion.discount) / self.scales
        tolerance = TRUNCATION_RTOL * unit / self.initial_unit
        return count_decay_steps(
            form.criterion.discount, tolerance / errors.max(where=self._is_linear, initial=1)
        )

    def _count_evaluation_steps(self, policy: IntervalPolicy, unit: float) -> int:
        """The horizon for `policy`, which is shorter if its episodes terminate.

        Their lengths are estimated on nodes with spacing `unit`.
        """
        model, discount = self._tracked.model, self._tracked.spec.discount
        remainder = EVALUATION_REMAINDER * policy.grid.unit
        steps = self._tracked.count_remainder_steps(remainder)
        if self._tracked.has_geometric_remainder:
            return min(self._count_expectation_steps(policy.grid.unit), steps)
        is_running = ~model.terminal[model._dynamics.row_to_state]
        survival, span = [], self._tracked.max_remainder
        forward = ForwardPass(self._tracked, policy, unit)
        for occupancy in forward.iter_occupancies(steps):
            survival.append(float(occupancy[is_running].sum()))
            if span * discount ** (len(survival) - 1) * survival[-1] <= remainder:
                break
        self._record_survival(survival)
        return len(survival)


def _bound_measure(
    relaxation: EnvelopeRelaxation, policy: IntervalPolicy, thresholds: FloatArray, k: int
) -> LevelFunction:
    """The safe bound on measure `k` at each anchor."""
    form = relaxation.form
    sign = float(form.safe_signs[k])
    if relaxation.is_almost_sure[k]:  # the anchor itself
        function = LevelFunction(np.zeros(1), np.zeros(1), 0.0, 0.0)
    else:
        selector = sign * np.eye(form.term_count)[k]
        payoff = relaxation.build_payoff(selector, thresholds)
        weights = selector * relaxation.is_linear
        result = bound_policy_return(relaxation.tracked, policy, policy.grid, weights, payoff)
        function = sign * result.start_values
    return function.reflect_argument(relaxation.anchor_slopes[k], form.offsets[k])
