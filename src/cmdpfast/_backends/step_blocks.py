"""Consecutive steps of a horizon, which one call handles together.

A pass over a small model costs less than the Python around it. A block's layout repeats the model's
for each step: row r at its k-th step is ``k * rows + r``, and likewise for states. Policies and
distributions are flat arrays over that layout, so a block of one step is the model itself.
`cpu.StepKernels` runs the kernels on longer blocks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._core.array_types import AnyArray, FloatArray

MAX_BLOCK_ENTRIES = 1 << 17  # a call holds the GIL, and its arrays should stay in the cache

type BlockRows = tuple[AnyArray, FloatArray]  # ascending rows of a block, and a value for each


class StepBlock(NamedTuple):
    start: int
    length: int
    layout: RowLayout

    @property
    def steps(self) -> slice:
        return slice(self.start, self.start + self.length)

    @property
    def step_offsets(self) -> AnyArray:
        """(length + 1,) The first row of each step."""
        return self.layout.state_ptr[:: self.layout.state_count // self.length]

    def read_table(self, table: sp.csr_array[np.float64]) -> BlockRows:
        """This block's part of a (steps, rows) table."""
        span, rows = self.select_rows(table.indptr, table.indices)
        return rows, table.data[span]

    def select_rows(self, step_ptr: AnyArray, rows: AnyArray) -> tuple[slice, AnyArray]:
        """This block's span of the model's `rows`, which are grouped by step, and their indices."""
        ptr = step_ptr[self.start : self.start + self.length + 1]
        span = slice(ptr[0], ptr[-1])
        if self.length == 1:
            return span, rows[span]
        return span, rows[span] + self.step_offsets[:-1].repeat(ptr[1:] - ptr[:-1])

    def repeat_rows(self, rows: AnyArray, values: FloatArray) -> BlockRows:
        """The model's `rows` and their `values`, at every step."""
        if self.length == 1:
            return rows, values
        return (self.step_offsets[:-1, None] + rows).ravel(), np.tile(values, self.length)


def split_steps(layout: RowLayout, step_count: int, max_length: int) -> list[StepBlock]:
    layouts, blocks = {1: layout}, []
    for start in range(0, step_count, max_length):
        if (length := min(max_length, step_count - start)) not in layouts:
            offsets = layout.row_count * np.arange(length + 1, dtype=np.int32)[:, None]
            state_ptr = (offsets + layout.state_ptr[:-1]).ravel()
            layouts[length] = RowLayout(state_ptr[: length * layout.state_count + 1])
        blocks.append(StepBlock(start, length, layouts[length]))
    return blocks


def build_step_table(
    parts: Iterator[tuple[StepBlock, BlockRows]], row_count: int
) -> sp.csr_array[np.float64]:
    """The (steps, rows) table of consecutive blocks."""
    # The empty first parts give the table its leading offset of 0, even with no steps.
    counts, indices, data = [np.zeros(1, np.intp)], [np.empty(0, np.int32)], [np.empty(0)]
    for block, (rows, values) in parts:
        ptr = rows.searchsorted(offsets := block.step_offsets)
        counts.append(ptr[1:] - ptr[:-1])
        indices.append(rows - offsets[:-1].repeat(counts[-1]) if block.length > 1 else rows)
        data.append(values)
    ptr = np.concatenate(counts).cumsum()
    ptr = ptr.astype(sp.get_index_dtype(maxval=ptr[-1]))
    arrays = np.concatenate(data), np.concatenate(indices), ptr
    return sp.csr_array(arrays, shape=(len(ptr) - 1, row_count))
