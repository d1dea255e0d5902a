"""Modified policy iteration on (state, level), for a payoff that is linear on both sides of 0.

Such a payoff is the same at every scale. So with the level divided by the discount after each step,

    W(s, y) = max_a E[r + discount W(s', (y + c) / discount)]

has one stationary solution (Bäuerle and Ott 2011). Its greedy policy needs no proof, so the values
are interpolated, which makes each step a monotone contraction. Dividing the level needs a
resampling. That is done once for a block of steps, within which the costs decay instead.
"""

import math
from dataclasses import dataclass

import numpy as np

from cmdpfast._backends.envelope_sweep import (
    PADDING,
    DecayBlock,
    NodeTable,
    Rules,
    StepTerms,
    compute_stride,
)
from cmdpfast._core.array_types import FloatArray
from cmdpfast._policies.interval_policy import IntervalTable, LevelGrid
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.safe_levels import SafeLevels
from cmdpfast._risk.envelope.sweeper import (
    INTERPOLATED,
    MARGIN_NODES,
    TableSweeper,
    compute_trim_factor,
    get_matrix,
    interpolate_table,
)
from cmdpfast._risk.envelope.tracked_sum import TrackedSum
from cmdpfast._risk.envelope.truncation import OUTLIER_RATIO

BLOCKS_PER_HORIZON = 12  # a block then about halves the discount factor
MAX_HORIZONS = 2  # the steps of one search, relative to its grid's

GREEDY_FRACTION = 1 / 4
"""Of a block's steps. A better action reaches one more predecessor only in a greedy step."""

CHANGE_TOLERANCE = 1 / 8
"""The change of the values in a block at which a search ends, over their change across a cell."""

SAMPLED_LEVELS = 16  # at which that change is measured

HINGE_MARGIN = 1 / 4
"""In nodes; one node of a policy's evaluation. The bound on its excess errs by about that much, so
the policy aims below the hinge."""


@dataclass(frozen=True, eq=False)
class _Iterate:
    table: NodeTable
    unit: float
    tail_values: FloatArray  # (states,) at the weights of `table`
    policy: IntervalTable


class PolicyIteration:
    """Each search starts from the table and the policy of the last, whatever its grid and weights.

    The first starts from `tail_policy`. With `safe_levels`, only safe actions are candidates.
    """

    def __init__(
        self, tracked: TrackedSum, tail_policy: IntervalTable, safe_levels: SafeLevels | None
    ) -> None:
        self._tracked, self._safe_levels = tracked, safe_levels
        self.stops_early = True
        """If false, every step is greedy, and a search takes at least its grid's steps."""
        state_count, stride = tracked.model.n_states, compute_stride(3)
        values, spans = np.zeros(state_count * stride + PADDING), np.zeros((state_count, 2))
        table = NodeTable(values, spans, stride, -1, 3, 0.0, 0.0)
        self._iterate = _Iterate(table, 1.0, np.zeros(state_count), tail_policy)
        self._is_cold = True

    def find_policy(
        self, grid: LevelGrid, weights: FloatArray, payoff: Payoff, tail_values: FloatArray
    ) -> IntervalTable:
        """The stationary policy that maximises ``weights . terms + payoff`` in expectation.

        `tail_values` is the tail policy's ``weights . terms`` from each state.
        """
        tracked, unit, policy = self._tracked, self._iterate.unit, self._iterate.policy
        sweeper = TableSweeper(tracked, self._reweight_table(payoff, tail_values), INTERPOLATED)
        length = math.ceil(grid.steps / BLOCKS_PER_HORIZON)
        greedy_count = math.ceil(GREEDY_FRACTION * length) if self.stops_early else length
        block, factor = self._build_block(grid, length), tracked.spec.discount**length
        terms = self._build_greedy_terms(weights, grid.unit)
        shift = 0.0 if self._safe_levels else HINGE_MARGIN * (1 - factor)  # the blocks' add up
        # The first table is too narrow to show a change.
        min_blocks = 1 + self._is_cold if self.stops_early else BLOCKS_PER_HORIZON
        for count in range(1, MAX_HORIZONS * BLOCKS_PER_HORIZON + 1):
            table, node_ratio, unit = sweeper.table, unit / grid.unit, grid.unit
            nodes = table.first + np.linspace(0, table.width - 1, SAMPLED_LEVELS)
            old_values = interpolate_table(table, nodes)
            sweeper.resample_table(factor * node_ratio, factor, shift)
            rules = Rules(policy.ptr, policy.upper_ends, policy.actions, 1 / unit, True)
            sweeper.sweep_block(
                terms._replace(rules=rules), block.select_steps(greedy_count, length)
            )
            sweeper.sweep_block(terms, block.select_steps(1, greedy_count))
            policy = sweeper.sweep_greedily(terms, block.select_steps(0, 1), unit)
            changes = interpolate_table(sweeper.table, nodes * node_ratio) - old_values
            if count >= min_blocks and _is_converged(sweeper.table, changes):
                break
        self._iterate, self._is_cold = _Iterate(sweeper.table, unit, tail_values, policy), False
        return policy

    def _reweight_table(self, payoff: Payoff, tail_values: FloatArray) -> NodeTable:
        """Update the last table in place, by the changes of the payoff and of the tail's values.

        The rest of it is due to the hinge, and shrinks with that.
        """
        table, unit = self._iterate.table, self._iterate.unit
        old_slopes = np.array([table.left_slope, table.right_slope])
        slopes = unit * np.array([payoff.slope, payoff.right_slope])
        scale = np.ptp(slopes) / np.ptp(old_slopes) if np.ptp(slopes) < np.ptp(old_slopes) else 1.0
        nodes, matrix = np.arange(table.first, table.first + table.width), get_matrix(table)
        matrix *= scale
        matrix += (tail_values - scale * self._iterate.tail_values)[:, None]
        matrix += nodes * np.where(nodes < 0, *(slopes - scale * old_slopes))
        spans = table.spans.clip([-np.inf, 0], [0, np.inf])  # each includes the hinge
        return table._replace(spans=spans, left_slope=slopes[0], right_slope=slopes[1])

    def _build_greedy_terms(self, weights: FloatArray, unit: float) -> StepTerms:
        tracked = self._tracked
        terms = zip(weights, tracked.form.terms, strict=True)
        rewards = np.sum([weight * term.coefficients for weight, term in terms], axis=0)
        rules = self._safe_levels.build_rules(0, unit) if self._safe_levels else tracked.all_actions
        return StepTerms(tracked.get_stage(0), rewards, tracked.get_cost_weight(0) / unit, rules)

    def _build_block(self, grid: LevelGrid, length: int) -> DecayBlock:
        """Its nodes cover the levels of all the grid's steps, each divided by its discount."""
        tracked, discount = self._tracked, self._tracked.spec.discount
        lows, highs = tracked.compute_increments(grid.steps)[:-1].T
        low = min(grid.min_start + lows.clip(max=0).sum(), 0.0)
        high = max(grid.max_start + highs.clip(min=0).sum(), 0.0)
        levels = np.array([low, math.inf if self._safe_levels else high]) * discount**-grid.steps
        # Only an outlying cost matters further out, and the discount has by then made it rare.
        levels[0] = max(levels[0], -OUTLIER_RATIO * max(abs(low), tracked.max_unit))
        states = np.arange(tracked.model.n_states, dtype=np.int32)
        return DecayBlock(
            discount ** np.arange(float(length)),
            np.tile(levels / grid.unit + [-MARGIN_NODES, MARGIN_NODES], (length, 1)),
            states,
            np.full(length + 1, len(states), np.int64),
            (lows[0] / grid.unit, highs[0] / grid.unit),
            compute_trim_factor(discount, grid.steps),
        )


def _is_converged(table: NodeTable, changes: FloatArray) -> bool:
    """Whether `changes`, less their mean, are small. A constant does not affect the actions."""
    matrix = get_matrix(table)
    cell_change = np.abs(matrix[:, -1] - matrix[:, 0]).mean() / table.width
    return bool(np.abs(changes - changes.mean()).mean() <= CHANGE_TOLERANCE * cell_change)
