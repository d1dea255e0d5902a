"""Orders the rows of A by nested dissection (George, 1973), for a multifrontal factorisation.

On a grid of n states, the Cholesky factor of A D Aᵀ then has n log n entries and takes n^1.5
operations, where a band has n^1.5 and takes n². A sparse linking row joins the lowest front above
all its neighbours, so a limit on one zone costs little.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends import cpu
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._solvers.interior.band_cholesky import DIAGONAL_SHIFT, DROPPED_PIVOT, SparseCholesky
from cmdpfast._solvers.interior.band_ordering import Indices, Ordering, find_column_spans

FRONT_FLOP_COST, SUBSTITUTION_FLOP_COST = 2, 6
"""The time of an operation in a front, and in a solve for the border, relative to one in BLAS."""

FRONT_ENTRY_FLOPS = 15  # the time to clear a front and add it to its parent, for each entry


@dataclass(frozen=True, eq=False)
class Dissection(Ordering):
    """The arrays of a `cf_assembly_tree`, in which `starts` delimits each front's pivots."""

    first_descendants: IndexArray
    index_ptr: Indices
    indices: IndexArray

    @property
    def front_sizes(self) -> Indices:
        return np.diff(self.index_ptr)

    @property
    def call_count(self) -> int:
        return 1

    @property
    def flop_count(self) -> float:
        substitution_flops = 2 * self.factor_size * len(self.border_rows)
        entry_count = np.square(self.front_sizes, dtype=float).sum()
        front_flops = FRONT_FLOP_COST * self._count_front_flops() + FRONT_ENTRY_FLOPS * entry_count
        border_flops = SUBSTITUTION_FLOP_COST * substitution_flops + self._count_corner_flops()
        return float(front_flops + border_flops)


def dissect_rows(
    matrix: sp.csr_array, is_linking: BoolArray, check_interrupt: Callable[[], None]
) -> Dissection:
    """Dissect the graph of the rows that are not linking, and then insert the sparse others."""
    pattern, core_rows = matrix.astype(np.bool_), np.flatnonzero(~is_linking)
    pattern.data[:] = True  # a stored zero is assembled too, so it needs an entry in the factor
    core = pattern[core_rows]
    graph = core @ core.T
    arrays = graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False)
    fronts, parents, first_descendants = cpu.dissect_graph(
        cpu.ThreadPool(1, check_interrupt), *arrays
    )

    # Assembly is quadratic in the length of a column, so the longest rows form the border.
    lengths, linking_rows = np.diff(matrix.indptr), np.flatnonzero(is_linking)
    linking_rows = linking_rows[np.argsort(lengths[linking_rows], kind="stable")]
    is_sparse = lengths[linking_rows].cumsum() <= core.nnz
    linking = pattern[linking_rows[is_sparse]]
    linking_fronts = _find_covering_fronts(core, linking, fronts, parents, first_descendants)

    fronts = np.append(fronts, linking_fronts)
    rows = np.append(core_rows, linking_rows[is_sparse])[np.argsort(fronts, kind="stable")]
    starts = np.append(0, np.bincount(fronts, minlength=len(parents)).cumsum()).astype(np.int32)
    index_ptr, indices = _find_front_indices(pattern[rows], starts, first_descendants)
    return Dissection(rows, linking_rows[~is_sparse], starts, first_descendants, index_ptr, indices)


def _find_covering_fronts(
    core: sp.csr_array,
    linking: sp.csr_array,
    core_fronts: IndexArray,
    parents: IndexArray,
    first_descendants: IndexArray,
) -> Indices:
    """For each linking row, the common ancestor of the lowest fronts of its columns.

    The rows of one column lie on one path to the root, and they still do afterwards.
    """
    root, order = len(parents) - 1, np.argsort(core_fronts, kind="stable")
    lowest = np.append(core_fronts[order], root)[find_column_spans(core[order])[0]]
    row_counts = np.bincount(np.append(core.indices, linking.indices), minlength=len(lowest))
    columns, ptr = linking.indices, linking.indptr[:-1]
    is_shared = row_counts[columns] > 1  # a slack's column couples no rows
    first = np.minimum.reduceat(np.where(is_shared, lowest[columns], root), ptr)
    fronts: Indices = np.maximum(np.maximum.reduceat(is_shared * lowest[columns], ptr), first)
    while (is_too_low := first_descendants[fronts] > first).any():
        fronts[is_too_low] = parents[fronts[is_too_low]]
    return fronts


def _find_front_indices(
    pattern: sp.csr_array, starts: IndexArray, first_descendants: IndexArray
) -> tuple[Indices, IndexArray]:
    """A front holds the rows, from its first pivot on, that are adjacent to its subtree."""
    subtree_starts = starts[first_descendants]
    sizes = starts[1:] - subtree_starts
    ptr = np.append(0, sizes.cumsum())
    members = np.arange(ptr[-1]) + (subtree_starts - ptr[:-1]).repeat(sizes)
    shape = len(sizes), pattern.shape[0]
    subtrees = sp.csr_array((np.ones(len(members), np.bool_), members, ptr), shape=shape)
    adjacent = subtrees @ sp.triu(pattern @ pattern.T, format="csr")
    adjacent.data = adjacent.indices >= starts[:-1].repeat(np.diff(adjacent.indptr))
    adjacent.eliminate_zeros()
    adjacent.sort_indices()
    return adjacent.indptr.astype(np.int64), adjacent.indices.astype(np.int32, copy=False)


class MultifrontalCholesky(SparseCholesky):
    def __init__(self, ordering: Dissection, check_interrupt: Callable[[], None]) -> None:
        self._ordering, self.storage_size = ordering, ordering.factor_size
        self._offsets = np.append(0, np.cumsum(ordering.block_sizes * ordering.front_sizes))
        self._tree = cpu.AssemblyTree(
            cpu.ThreadPool(1, check_interrupt),
            ordering.first_descendants,
            ordering.starts,
            ordering.indices,
            ordering.index_ptr,
            self._offsets,
        )
        fronts = np.arange(len(ordering.first_descendants))
        self._pivot_to_front = fronts.repeat(ordering.block_sizes)
        self._keys = self._encode_entries(fronts.repeat(ordering.front_sizes), ordering.indices)
        self._factor = np.empty(0)

    def _encode_entries(self, fronts: Indices, rows: Indices) -> Indices:
        return fronts * len(self._pivot_to_front) + rows

    def locate_entries(self, rows: Indices, columns: Indices) -> Indices:
        ordering, fronts = self._ordering, self._pivot_to_front[columns]
        positions = self._keys.searchsorted(self._encode_entries(fronts, rows))
        pivots, sizes = columns - ordering.starts[fronts], ordering.front_sizes[fronts]
        positions -= ordering.index_ptr[fronts]
        return np.asarray(self._offsets[fronts] + pivots * sizes + positions)

    def factorise_matrix(self, assemble: Callable[[float], FloatArray]) -> None:
        self._factor = np.empty(0)  # frees the last factor before the next is allocated
        self._factor = assemble(DIAGONAL_SHIFT)
        self._tree.compute_cholesky(self._factor, DROPPED_PIVOT)

    def solve_lower(self, vector: FloatArray) -> None:
        self._tree.solve_lower(self._factor, vector[:, None])

    def solve_upper(self, vector: FloatArray) -> None:
        self._tree.solve_upper(self._factor, vector)

    def solve_lower_rows(self, matrix: FloatArray) -> None:
        self._tree.solve_lower(self._factor, matrix.T)
