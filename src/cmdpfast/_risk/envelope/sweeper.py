"""The two tables between which backward steps alternate, and the greedy policy of a step."""

import math

import numpy as np

from cmdpfast._backends import cpu
from cmdpfast._backends import envelope_sweep as kernels
from cmdpfast._backends.envelope_sweep import PADDING, DecayBlock, NodeTable, StepTerms
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._policies.interval_policy import IntervalTable
from cmdpfast._risk.envelope.tracked_sum import TrackedSum, check_table_size

MARGIN_NODES = 3  # around the reachable levels, since the envelope reads that many neighbours
TRIM_RTOL = 0.02  # the error of trimming in a pass, relative to that of a window's interpolation

UPPER, INTERPOLATED, LOWER = 1.0, 0.0, -1.0  # the side of the true function on which nodes lie


class TableSweeper:
    """Each operation replaces `table`, and reuses the arrays of the table before it."""

    def __init__(self, tracked: TrackedSum, table: NodeTable, side: float) -> None:
        self.table, self.totals, self._side = table, kernels.PassTotals(), side
        self._pool, self._state_count = tracked.backend.thread_pool, tracked.model.n_states
        spans = np.empty((self._state_count, 2))
        self._spare = NodeTable(np.zeros(PADDING), spans, 0, 0, 0, 0.0, 0.0)

    def sweep_block(self, terms: StepTerms, block: DecayBlock) -> None:
        """From the values after the block's last step to those at its first."""
        self._run_kernel(terms, block, records_actions=False)

    def sweep_greedily(self, terms: StepTerms, block: DecayBlock, unit: float) -> IntervalTable:
        """`sweep_block`, which also returns the best actions of the block's first step."""
        actions = self._run_kernel(terms, block, records_actions=True)
        return _merge_cells(actions[: self._state_count * self.table.stride], self.table, unit)

    def double_spacing(self, states: IndexArray) -> None:
        fine = self.table
        first = fine.first // 2 - 1
        width = (fine.first + fine.width) // 2 + 2 - first
        self._reserve_spare(stride := kernels.compute_stride(width))
        slopes = 2 * fine.left_slope, 2 * fine.right_slope
        coarse = NodeTable(self._spare.values, self._spare.spans, stride, first, width, *slopes)
        cpu.double_spacing(self._pool, fine, coarse, self._side, states)
        self.table, self._spare = coarse, fine

    def resample_table(self, node_ratio: float, factor: float, shift: float) -> None:
        """Replace each function f of the node j by ``factor f((j + shift) / node_ratio)``."""
        old = self.table
        first = math.floor(old.first * node_ratio - shift)
        width = math.ceil((old.first + old.width - 1) * node_ratio - shift) + 1 - first
        self._reserve_spare(stride := kernels.compute_stride(width))
        slopes = factor / node_ratio * old.left_slope, factor / node_ratio * old.right_slope
        new = NodeTable(self._spare.values, self._spare.spans, stride, first, width, *slopes)
        new.spans[:, 0] = np.floor(node_ratio * old.spans[:, 0] - shift)
        new.spans[:, 1] = np.ceil(node_ratio * old.spans[:, 1] - shift)
        values = interpolate_table(old, (np.arange(first, first + width) + shift) / node_ratio)
        np.multiply(values, factor, out=get_matrix(new))
        self.table, self._spare = new, old

    def _run_kernel(self, terms: StepTerms, block: DecayBlock, records_actions: bool) -> IndexArray:
        while True:
            actions = np.empty(len(self._spare.values) * records_actions, np.int32)
            self.table, self._spare, self.totals, block, stride = kernels.sweep_block(
                self._pool, terms, block, self._side, self.table, self._spare, actions, self.totals
            )
            if not len(block.decays):
                return actions
            self._reserve_spare(stride)

    def _reserve_spare(self, stride: int) -> None:
        """Make the spare table hold `stride` values for each state, with space to grow."""
        size = stride * self._state_count
        if len(self._spare.values) < size + PADDING:
            check_table_size(stride, self._state_count)
            self._spare = self._spare._replace(values=np.zeros(size * 3 // 2 + PADDING))


def compute_trim_factor(discount: float, steps: int) -> float:
    """The `trim_factor` of the blocks of a pass, which divides `TRIM_RTOL` among its steps."""
    return TRIM_RTOL / min(steps + 1, 1 / max(1 - discount, EPSILON))


def get_matrix(table: NodeTable) -> FloatArray:
    """(states, nodes) A view of the values."""
    rows = table.values[: len(table.spans) * table.stride]
    return rows.reshape(-1, table.stride)[:, : table.width]


def interpolate_table(table: NodeTable, nodes: FloatArray) -> FloatArray:
    """(states, len(nodes)) Each function at real-valued `nodes`, which may be beyond the table."""
    positions = nodes - table.first
    inside = positions.clip(0, table.width - 1)
    columns = inside.astype(np.intp).clip(max=table.width - 2)
    matrix, fractions = get_matrix(table), inside - columns
    values: FloatArray = matrix.take(columns, axis=1) * (1 - fractions)
    values += matrix.take(columns + 1, axis=1) * fractions
    values += (positions - inside) * np.where(positions < 0, table.left_slope, table.right_slope)
    return values


def _merge_cells(actions: IndexArray, table: NodeTable, unit: float) -> IntervalTable:
    """Merge each state's adjacent cells that share an action. The outer ones become unbounded."""
    cell_actions = actions.reshape(-1, table.stride)[:, : table.width - 1]
    is_last = np.ones(cell_actions.shape, np.bool_)
    np.not_equal(cell_actions[:, :-1], cell_actions[:, 1:], out=is_last[:, :-1])
    states, cells = np.divmod(np.flatnonzero(is_last), table.width - 1)
    upper_ends = np.where(cells < table.width - 2, (table.first + cells + 1) * unit, np.inf)
    return IntervalTable(
        compute_offsets(np.bincount(states)), upper_ends, cell_actions[states, cells]
    )
