"""Orders the rows of a sparse matrix A so that A D Aᵀ is a variable band with a dense border.

Two rows are adjacent if they share a column. The band follows a breadth-first search from a
pseudo-peripheral row (George and Liu, 1981, chapter 4). The search runs on the bipartite graph of
rows and columns, so it never forms A Aᵀ.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.csgraph import breadth_first_order, connected_components

from cmdpfast._core.array_types import BoolArray

type Indices = NDArray[np.integer[Any]]

MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 48, 160
"""Smaller blocks cost more in calls than in arithmetic; larger ones store many zeros."""

MAX_SPAN_RATIO = 2
"""A linking row joins the band if its neighbours span at most this many mean bandwidths."""


@dataclass(frozen=True, eq=False)
class Ordering(ABC):
    """Blocks of rows with a sparse Cholesky factor, and then a border with a dense one."""

    sparse_rows: Indices  # in elimination order
    border_rows: Indices
    starts: Indices  # (blocks + 1,) each block's first position in `sparse_rows`

    @property
    def block_sizes(self) -> Indices:
        return np.diff(self.starts)

    @property
    @abstractmethod
    def front_sizes(self) -> Indices:
        """(blocks,) The number of rows that eliminating a block modifies, with its own."""

    @property
    @abstractmethod
    def call_count(self) -> int:
        """The number of blocks that the interpreter loops over."""

    @property
    @abstractmethod
    def flop_count(self) -> float:
        """The time of one factorisation, with the border's, in operations of BLAS."""

    @property
    def factor_size(self) -> int:
        """The number of stored entries in the sparse factor."""
        return int(self.block_sizes @ self.front_sizes)

    def _count_front_flops(self) -> float:
        return float(self.block_sizes @ np.square(self.front_sizes - self.block_sizes / 2))

    def _count_corner_flops(self) -> float:
        border = len(self.border_rows)
        return len(self.sparse_rows) * border**2 + border**3 / 3


@dataclass(frozen=True, eq=False)
class BandOrdering(Ordering):
    front_ends: Indices  # (blocks,) eliminating a block modifies only the positions before this
    bandwidth: int  # the largest distance between two adjacent rows of the band

    @property
    def front_sizes(self) -> Indices:
        return self.front_ends - self.starts[:-1]

    @property
    def call_count(self) -> int:
        return len(self.front_ends)

    @property
    def flop_count(self) -> float:
        substitution_flops = 2 * self.factor_size * len(self.border_rows)
        return self._count_front_flops() + substitution_flops + self._count_corner_flops()


def find_linking_rows(matrix: sp.csr_array, equation_count: int) -> BoolArray:
    """The rows after the first `equation_count`, and the very long ones: shortcuts in the graph."""
    is_linking = np.diff(matrix.indptr) > math.sqrt(matrix.indptr[equation_count]) + MIN_BLOCK_SIZE
    if is_linking[:equation_count].mean() > 0.5:
        is_linking[:] = False
    is_linking[equation_count:] = True
    return is_linking


def order_band(matrix: sp.csr_array, is_linking: BoolArray) -> BandOrdering:
    """Linking rows join the band only where their neighbours are close. No row may be empty."""
    core_rows, linking_rows = np.flatnonzero(~is_linking), np.flatnonzero(is_linking)
    orders = core_rows, core_rows[_search_breadth_first(matrix[core_rows])]
    linking = matrix[linking_rows]
    orderings = [_insert_linking_rows(matrix, order, linking, linking_rows) for order in orders]
    return min(orderings, key=lambda ordering: ordering.flop_count)


def _search_breadth_first(matrix: sp.csr_array) -> Indices:
    """The rows by connected component, and in each by distance from a pseudo-peripheral row."""
    row_count, node_count, columns = matrix.shape[0], sum(matrix.shape), matrix.tocsc()
    neighbours = np.append(matrix.indices + row_count, columns.indices)
    offsets = np.append(matrix.indptr, matrix.nnz + columns.indptr[1:])
    labels = connected_components(_build_graph(neighbours, offsets), connection="strong")[1]
    order: Indices = np.argsort(labels[:row_count], kind="stable")
    last_positions = np.flatnonzero(np.diff(labels[order], append=-1))
    for _ in range(3):  # each search starts where the last one ended
        # An extra node leads to one root in each component.
        targets = np.append(neighbours, order[last_positions])
        graph = _build_graph(targets, np.append(offsets, len(targets)))
        nodes = breadth_first_order(graph, node_count, return_predecessors=False)
        rows = nodes[nodes < row_count]
        order = rows[np.argsort(labels[rows], kind="stable")]
    return order


def _build_graph(neighbours: NDArray[Any], offsets: NDArray[Any]) -> sp.csr_array:
    arrays = np.ones(len(neighbours)), neighbours.astype(np.int32), offsets.astype(np.int32)
    return sp.csr_array(arrays, shape=(len(offsets) - 1,) * 2)


def _insert_linking_rows(
    matrix: sp.csr_array, core_rows: Indices, linking: sp.csr_array, linking_rows: Indices
) -> BandOrdering:
    first, last = find_column_spans(matrix[core_rows])
    bandwidth = np.mean(_find_front_ends(first, last, len(core_rows)) - np.arange(len(core_rows)))
    row_first = np.minimum.reduceat(first[linking.indices], linking.indptr[:-1])
    row_last = np.maximum.reduceat(last[linking.indices], linking.indptr[:-1])
    max_span = min(MAX_SPAN_RATIO * bandwidth + MIN_BLOCK_SIZE, len(core_rows) / 2)
    is_local = (row_first <= row_last) & (row_last - row_first <= max_span)
    positions = np.append(np.arange(len(core_rows)), (row_first + row_last)[is_local] / 2)
    sparse_rows = np.append(core_rows, linking_rows[is_local])[np.argsort(positions, kind="stable")]
    if is_local.any():
        first, last = find_column_spans(matrix[sparse_rows])
    block_size = int(np.clip(bandwidth / 2, MIN_BLOCK_SIZE, MAX_BLOCK_SIZE))
    starts = np.append(np.arange(0, len(sparse_rows), block_size), len(sparse_rows))
    front_ends = _find_front_ends(first, last, len(sparse_rows))[starts[1:] - 1]
    max_distance = int((last - first).max(initial=0))
    return BandOrdering(sparse_rows, linking_rows[~is_local], starts, front_ends, max_distance)


def find_column_spans(matrix: sp.csr_array) -> tuple[Indices, Indices]:
    """Each column's first and last row; the row count and -1 for an empty column."""
    row_count, column_count = matrix.shape
    rows = np.arange(row_count).repeat(np.diff(matrix.indptr))
    first, last = np.full(column_count, row_count), np.full(column_count, -1)
    np.minimum.at(first, matrix.indices, rows)
    np.maximum.at(last, matrix.indices, rows)
    return first, last


def _find_front_ends(first: Indices, last: Indices, row_count: int) -> Indices:
    """For each row, one past the last row that is adjacent to it or to an earlier one."""
    ends = np.arange(1, row_count + 2)
    np.maximum.at(ends, first, last + 1)
    return np.maximum.accumulate(ends[:-1])
