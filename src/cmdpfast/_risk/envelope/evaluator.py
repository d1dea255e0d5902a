"""Bounds on the expectations of one interval policy, and estimates of its occupancy."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._certification.base import PolicyEvaluation
from cmdpfast._core.array_types import Bracket, FloatArray
from cmdpfast._policies.interval_policy import IntervalPolicy, LevelGrid
from cmdpfast._policies.running_cost import check_policy_horizon
from cmdpfast._problem.criteria import FiniteHorizon, count_decay_steps
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
from cmdpfast._risk.discrete_distribution import Distribution
from cmdpfast._risk.envelope.backward import BackwardPass
from cmdpfast._risk.envelope.forward import ForwardPass
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.safe_levels import SafeLevels
from cmdpfast._risk.envelope.tracked_sum import TrackedSum
from cmdpfast._risk.envelope.truncation import bound_policy_return, count_max_halvings

TRUNCATION_DISCOUNT = 1e-6
"""Where a sum is truncated, if the policy's own horizon is for another discount."""

ESTIMATE_WORK, MAX_SPACING_RATIO = 2**21, 4.0
"""Estimates use the widest useful spacing from this many entries times steps, and a finer one in
proportion on a smaller model. It stays within that ratio of the policy's own."""

MAX_GRADED_WIDTH, MAX_GRADED_CELLS = 2**11, 2**23  # cells are states times nodes


class _Estimates(NamedTuple):
    expectations: ExpectedReturns
    occupancy: FloatArray
    distribution: Distribution  # of the running sum
    is_saturated: bool


class IntervalEvaluator:
    """A `spacing` is a multiple of the policy's own unit.

    A *graded* estimate is the more accurate under a discount, and the slower. Brackets take their
    thresholds from the other kind, which `verify` must reproduce for a saved solution.
    """

    def __init__(self, form: StandardForm, policy: IntervalPolicy, backend: Backend) -> None:
        check_policy_horizon(policy, form.criterion)
        self.form, self.policy = form, policy
        self.tracked = TrackedSum(form, policy.running_sum, backend)
        criterion, self._steps = form.criterion, policy.grid.steps
        if isinstance(criterion, FiniteHorizon):
            self._steps = criterion.steps
        elif criterion.discount != policy.running_sum.discount:
            self._steps = count_decay_steps(criterion.discount, TRUNCATION_DISCOUNT)
        resolution = self.tracked.max_unit / policy.grid.unit
        size = max(form.dynamics.entry_count * self._steps, 1) / ESTIMATE_WORK
        spacing = 2.0 ** round(math.log2(resolution * min(size, 1.0)))
        self.estimate_spacing = min(max(spacing, 1 / MAX_SPACING_RATIO), MAX_SPACING_RATIO)
        self._estimates: dict[bool, _Estimates] = {}

    def compute_bound(
        self, weights: FloatArray, payoff: Payoff, spacing: float
    ) -> tuple[float, float]:
        """An upper bound on the expectation of ``weights . terms + payoff``, and its work."""
        grid = self._build_grid(spacing)
        # The policy's grid suits its own thresholds, and the knots of `payoff` may be wider apart.
        max_halvings = count_max_halvings(self.tracked, -grid.min_start, payoff)
        grid = replace(grid, max_halvings=min(grid.max_halvings, max_halvings))
        result = bound_policy_return(self.tracked, self.policy, grid, weights, payoff)
        bound = result.start_values(self.policy.start_level) + weights @ self.form.offsets
        return float(bound), result.work

    @cached_property
    def worst_sum_bracket(self) -> Bracket:
        """Bounds on the largest running sum of positive probability."""
        safe_levels = SafeLevels(self.tracked)
        high = safe_levels.bound_worst_sum_above(self.policy)
        return min(safe_levels.bound_worst_sum_below(self.policy, self._steps), high), high

    def _build_grid(self, spacing: float) -> LevelGrid:
        grid, steps, start = self.policy.grid, self._steps, self.policy.start_level
        if self.tracked.is_infinite and spacing < 1:  # the remainder shrinks with the spacing
            steps += count_decay_steps(self.form.criterion.discount, spacing)
        starts = min(grid.min_start, start), max(grid.max_start, start)
        return LevelGrid(spacing * grid.unit, steps, *starts, grid.max_halvings)

    def estimate_returns(self, is_graded: bool) -> PolicyEvaluation:
        """Its occupancy is graded in either case."""
        return PolicyEvaluation(
            self._get_estimates(is_graded).expectations,
            self._estimate_occupancy,
            self._estimate_state_values,
        )

    def estimate_distribution(self, is_graded: bool = False) -> Distribution:
        """Of the policy's running sum."""
        return self._get_estimates(is_graded).distribution

    def is_saturated(self) -> bool:
        """Whether the graded distribution understates sums that lie far beyond the thresholds."""
        return self._get_estimates(is_graded=True).is_saturated

    def _get_estimates(self, is_graded: bool) -> _Estimates:
        if is_graded not in self._estimates:
            max_width = min(MAX_GRADED_WIDTH, MAX_GRADED_CELLS // self.tracked.model.n_states)
            self._estimates[is_graded] = self._run_forward_pass(max_width if is_graded else 0)
        return self._estimates[is_graded]

    def _run_forward_pass(self, max_width: int) -> _Estimates:
        form, steps, discount = self.form, self._steps, self.form.criterion.discount
        unit = self.estimate_spacing * self.policy.grid.unit
        forward = ForwardPass(self.tracked, self.policy, unit, max_width)
        occupancies = forward.iter_occupancies(steps)
        if not self.tracked.is_infinite:
            shape = steps, form.dynamics.row_count
            occupancy: FloatArray = np.array(list(occupancies)).reshape(shape)
            certifier = self.tracked.build_certifier(steps)
            expectations = certifier.evaluate_occupancies(iter(occupancy))
            occupancy *= certifier.discount_factors[:-1, None]
            return _Estimates(
                expectations, occupancy, forward.build_distribution(), forward.is_saturated
            )
        occupancy = np.zeros(form.dynamics.row_count)
        for step, masses in enumerate(occupancies):  # the last step stands for all later ones
            occupancy += discount**step / (1 if step < steps - 1 else 1 - discount) * masses
        coefficients = np.array([term.coefficients for term in form.terms])
        returns = np.einsum("kr,r->k", coefficients, occupancy) + form.offsets
        absolute_returns = np.einsum("kr,r->k", abs(coefficients), occupancy)
        expectations = ExpectedReturns(returns, absolute_returns, float(occupancy.sum()))
        return _Estimates(
            expectations, occupancy, forward.build_distribution(), forward.is_saturated
        )

    def _estimate_occupancy(self) -> FloatArray:
        return self._get_estimates(is_graded=True).occupancy.copy()

    def _estimate_state_values(self) -> FloatArray:
        start = self.policy.start_level
        grid = replace(self._build_grid(self.estimate_spacing), min_start=start, max_start=start)
        weights = np.eye(self.form.term_count)[0]
        backward = BackwardPass(self.tracked, grid, weights, Payoff())
        return backward.estimate_state_values(self.policy)
