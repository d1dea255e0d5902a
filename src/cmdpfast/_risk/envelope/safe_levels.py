"""The levels from which a final level of at most 0 can be guaranteed.

The least worst-case remainder of the sum solves a minimax equation on the model itself,

    m_t(s) = min_a max_e  cost_t(e) + m_{t+1}(successor(e)),

where e ranges over the entries of row (s, a). A level y is *safe* in state s if ``y <= -m_t(s)``,
and likewise in a row. An almost-sure limit holds if and only if every row is taken at a safe level,
so it restricts the actions and needs no multiplier.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.dynamics import gather_group_members
from cmdpfast._backends.envelope_sweep import Rules
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray
from cmdpfast._core.array_validation import compute_group_indices, set_read_only
from cmdpfast._core.tolerances import LATTICE_RTOL
from cmdpfast._policies.interval_policy import IntervalPolicy
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.discretisation import get_entry_values
from cmdpfast._risk.envelope.tracked_sum import TrackedSum, build_rules
from cmdpfast._transforms.augmentation.path_bounds import solve_discounted_minimax
from cmdpfast._transforms.augmentation.size_limits import check_steps


class _Intervals(NamedTuple):
    """A policy's intervals of the level in one step, each with its state and its row."""

    states: AnyArray
    rows: AnyArray
    lower_ends: FloatArray  # exclusive
    upper_ends: FloatArray


class SafeLevels:
    def __init__(self, tracked: TrackedSum) -> None:
        self._tracked, self._layout = tracked, tracked.model._dynamics

    @property
    def min_worst_sum(self) -> float:
        """The least worst-case sum of any policy."""
        return -float(self._get_state_levels(0)[self._tracked.model.initial > 0].min())

    def build_rules(self, step: int, unit: float) -> Rules:
        """Each row up to its safe level. A state's safest rows also serve its unsafe levels."""
        levels = self._compute_row_levels(step, self._get_state_levels(step + 1))
        max_levels = self._maximize_by_state(levels)[self._layout.row_to_state]
        levels += LATTICE_RTOL * abs(levels)
        ends = set_read_only(np.where(levels >= max_levels, np.inf, levels))
        return self._tracked.all_actions._replace(upper_ends=ends, nodes_per_level=1 / unit)

    def find_safest_rows(self) -> BoolArray:
        """Under `Discounted`, the rows that are safe at every level at which their state is."""
        return np.isinf(self.build_rules(0, 1.0).upper_ends)

    def bound_worst_sum_above(self, policy: IntervalPolicy) -> float:
        """A level's excess over the safe one grows in a step by at most that step's violation."""
        tracked, start = self._tracked, policy.start_level
        steps = getattr(tracked.form.criterion, "steps", policy.layer_count)
        increments = tracked.compute_increments(steps)[:-1, 1]
        max_levels = start + increments.cumsum() - increments
        if tracked.is_infinite:
            max_levels[-1] = np.inf
        violations = [self._measure_violation(policy, *pair) for pair in enumerate(max_levels)]
        if tracked.is_infinite:  # the last layer repeats, at a decreasing scale
            violations[-1] /= 1 - tracked.spec.discount
        return max(self.min_worst_sum, -start) + math.fsum(violations)

    def bound_worst_sum_below(self, policy: IntervalPolicy, steps: int) -> float:
        """The worst of some paths: at each step, only that with the highest level in each state."""
        tracked = self._tracked
        levels = np.where(tracked.model.initial > 0, policy.start_level, -np.inf)
        for step in range(steps):
            tracked.backend.check_interrupt()
            stage = tracked.get_stage(step)
            states, rows, lower_ends, upper_ends = self._list_intervals(policy, step)
            is_taken = (lower_ends < levels[states]) & (levels[states] <= upper_ends)
            offsets, entries = gather_group_members(stage.row_ptr, rows[is_taken])
            next_levels = levels[states[is_taken]].repeat(np.diff(offsets))
            next_levels += tracked.get_cost_weight(step) * stage.costs[entries]
            levels = np.full(len(levels), -np.inf)
            np.maximum.at(levels, stage.successors[entries], next_levels)
        return float((levels - self._get_state_levels(steps)).max()) - policy.start_level

    def _measure_violation(self, policy: IntervalPolicy, step: int, max_level: float) -> float:
        """How far a level that is safe in its state can exceed the safe level of its action."""
        states, rows, lower_ends, upper_ends = self._list_intervals(policy, step)
        levels = np.minimum(upper_ends, self._get_state_levels(step)[states]).clip(max=max_level)
        row_levels = self._compute_row_levels(step, self._get_state_levels(step + 1))
        return float((levels - row_levels[rows]).max(where=lower_ends <= max_level, initial=0.0))

    def _list_intervals(self, policy: IntervalPolicy, step: int) -> _Intervals:
        rules = build_rules(policy, step, 1.0)
        ptr, layer = rules.ptr - rules.ptr[0], slice(rules.ptr[0], rules.ptr[-1])
        states = compute_group_indices(ptr)
        upper_ends = rules.upper_ends[layer] * rules.nodes_per_level
        lower_ends = np.roll(upper_ends, 1)
        lower_ends[ptr[:-1]] = -np.inf
        rows = self._layout.state_ptr[states] + rules.actions[layer]
        return _Intervals(states, rows, lower_ends, upper_ends)

    def _get_state_levels(self, step: int) -> FloatArray:
        """(states,) The greatest safe level."""
        if self._tracked.is_infinite:
            return self._state_levels[0] * float(self._tracked.spec.discount**step)
        return self._state_levels[step]

    @cached_property
    def _state_levels(self) -> list[FloatArray]:
        """At each step, or only at step 0 of an infinite sum."""
        tracked = self._tracked
        if not isinstance(criterion := tracked.form.criterion, FiniteHorizon):
            signal, sign, discount = tracked.spec
            costs = sign * get_entry_values(tracked.model, signal)
            return [-solve_discounted_minimax(self._layout, costs, discount, tracked.backend)]
        check_steps(criterion.steps)
        levels = [-tracked.compute_remainders(criterion.steps)[1]]
        for step in reversed(range(criterion.steps)):
            tracked.backend.check_interrupt()
            levels.append(self._maximize_by_state(self._compute_row_levels(step, levels[-1])))
        return levels[::-1]

    def _compute_row_levels(self, step: int, next_levels: FloatArray) -> FloatArray:
        """(rows,) The greatest safe level, given those of the next step's states."""
        stage = self._tracked.get_stage(step)
        levels = next_levels[stage.successors] - self._tracked.get_cost_weight(step) * stage.costs
        return np.minimum.reduceat(levels, stage.row_ptr[:-1])

    def _maximize_by_state(self, row_levels: FloatArray) -> FloatArray:
        return np.maximum.reduceat(row_levels, self._layout.state_ptr[:-1])
