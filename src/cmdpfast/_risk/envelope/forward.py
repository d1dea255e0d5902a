"""Estimate what an interval policy does, by pushing its distribution forward over nodes.

Each step splits a mass between the two nodes around its level, which keeps the mean. The policy
then reads the node, so the results are estimates, with an error of the order of the spacing.
A discounted policy distinguishes the levels ever more finely, so the spacing follows the discount.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cmdpfast._backends.jit.mass_sweep import NodeMasses, sweep_forward
from cmdpfast._core.array_types import Bracket, FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._policies.interval_policy import IntervalPolicy
from cmdpfast._risk.discrete_distribution import Distribution
from cmdpfast._risk.envelope.tracked_sum import TrackedSum, build_rules, check_table_size

MIN_GRADED_WEIGHT = 2.0**-12  # the discount factor below which the spacing stays constant

MIN_MARGIN_NODES, MARGIN_CELLS = 2**13, 2**24
"""Levels saturate this far beyond the nearest mass, and beyond every level that affects an action.
Cells are states times nodes."""

MARGIN_UNITS_PER_STEP = 16  # of `max_unit`, which is four typical costs


class ForwardPass:
    """The distribution of the state and the sum, whose nodes start at the policy's start level.

    The spacing halves with the discount factor, if the masses then span at most `max_width` nodes.
    """

    def __init__(
        self, tracked: TrackedSum, policy: IntervalPolicy, unit: float, max_width: int = 0
    ) -> None:
        self._max_width = max_width
        self._tracked, self._policy, self._unit = tracked, policy, unit
        initial, position = tracked.model.initial, policy.start_level / unit
        fraction = position - math.floor(position)
        spans = np.outer(initial > 0, [0, 1 + (fraction > 0)]).astype(np.int64)
        self._table = NodeMasses(
            np.outer(initial, [1 - fraction, fraction]), spans, math.floor(position)
        )
        self._columns = 0, 1 + (fraction > 0)  # the range that has mass
        self._step = 0
        self.is_saturated = False
        """Whether an outlying cost was cut short, which affects the sums but no action."""

    def iter_occupancies(self, steps: int) -> Iterator[FloatArray]:
        """The probability of each row at each step."""
        tracked, state_count = self._tracked, self._tracked.model.n_states
        buffers = [np.empty(0), np.empty(0)]  # the kernel zeroes the one that it has read
        increments, initial_unit = tracked.compute_increments(steps)[:-1], self._unit
        # Read-only arrays, whether or not the policy's are, so that Numba compiles once.
        table = self._policy.table
        views = {name: set_read_only(array.view()) for name, array in vars(table).items()}
        policy = replace(self._policy, table=replace(table, **views))
        min_level, max_level = self._compute_level_limits(increments)
        margin = MARGIN_CELLS / state_count
        if not self._max_width:  # only quantiles are read, so outlying sums need no nodes
            margin = min(margin, MARGIN_UNITS_PER_STEP * steps * tracked.max_unit / initial_unit)
        margin = max(margin, MIN_MARGIN_NODES)
        for step, (min_cost, max_cost) in enumerate(increments.tolist()):
            weight = tracked.get_cost_weight(step)
            self._refine_spacing(initial_unit * max(abs(weight), MIN_GRADED_WEIGHT))
            source, unit, (low, end) = self._table, self._unit, self._columns
            min_node = min(min_level / unit, source.first + end) - margin
            max_node = max(max_level / unit, source.first + low) + margin
            first = (
                math.floor(min(max(source.first + low + min_cost / unit, min_node), max_node)) - 1
            )
            last = math.ceil(min(max(source.first + end + max_cost / unit, min_node), max_node))
            width = last + 1 - first
            buffers.reverse()
            if len(buffers[0]) < state_count * width:
                check_table_size(width, state_count)
                buffers[0] = np.zeros(2 * state_count * width)
            masses = buffers[0][: state_count * width].reshape(state_count, width)
            self._table = NodeMasses(masses, np.empty((state_count, 2), np.int64), first)
            stage, rules = tracked.get_stage(step), build_rules(policy, step, unit)
            occupancy = np.zeros(len(stage.row_ptr) - 1)
            scale = weight / unit
            self._columns = sweep_forward(stage, scale, rules, source, self._table, occupancy)
            low, end = self._columns
            self.is_saturated |= first + low <= min_node or first + end >= max_node
            tracked.backend.add_work(len(stage.costs))
            tracked.backend.check_interrupt()
            self._step = step + 1
            yield occupancy

    def _compute_level_limits(self, increments: FloatArray) -> Bracket:
        """From beyond these, no path returns to a level at which the action changes."""
        ends, (lows, highs) = self._policy.table.upper_ends, increments.T
        levels = np.append(ends[np.isfinite(ends)], self._policy.start_level)
        return levels.min() - highs.clip(min=0).sum(), levels.max() - lows.clip(max=0).sum()

    def _refine_spacing(self, min_unit: float) -> None:
        """Halve the spacing while it stays at least `min_unit`, and the width within its limit."""
        while self._unit >= 2 * min_unit:
            (masses, spans, first), (low, end) = self._table, self._columns
            if (width := 2 * (end - low) - 1) > self._max_width:
                return
            fine_masses = np.zeros((len(masses), width))
            fine_masses[:, ::2] = masses[:, low:end]
            masses[:] = 0  # its buffer is reused
            fine_spans = 2 * (spans - low)
            fine_spans[:, 1] -= 1
            fine_spans[spans[:, 0] >= spans[:, 1]] = 0
            self._table = NodeMasses(fine_masses, fine_spans, 2 * (first + low))
            self._unit, self._columns = self._unit / 2, (0, width)

    def build_distribution(self) -> Distribution:
        """Of the whole running sum: the steps so far, and the middle of each state's remainder."""
        masses, _, first = self._table
        states, columns = masses.nonzero()
        remainders = self._tracked.compute_remainders(self._step).mean(axis=0)
        sums = (first + columns) * self._unit - self._policy.start_level + remainders[states]
        return Distribution(sums.clip(*self._tracked.sum_range), masses[states, columns])
