"""Cholesky factorisations L Lᵀ of a banded positive semidefinite matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dgemm, dgemv, dsyrk, dtbsv, dtrsm, dtrsv
from scipy.linalg.lapack import dpbtrf, dpotrf

from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._solvers.interior.band_ordering import BandOrdering, Indices

DIAGONAL_SHIFT = 8 * EPSILON
"""The relative increase of the diagonal, which keeps the pivots of dependent rows positive."""

RETRY_SHIFTS = (1e-13, 1e-11, 1e-8, 1e-4)  # for LAPACK, which cannot replace a pivot

DROPPED_PIVOT = 1e128
"""It replaces a pivot lost to cancellation, which sets that unknown to zero (Wright, 1999)."""

MAX_UNIFORM_FLOPS = 4e9  # LAPACK cannot be interrupted
MAX_UNIFORM_BORDER = 4  # and solves for one right-hand side at a time


class SparseCholesky(ABC):
    storage_size: int

    @abstractmethod
    def locate_entries(self, rows: Indices, columns: Indices) -> Indices:
        """The indices in the storage of entries with `rows` >= `columns`."""

    @abstractmethod
    def factorise_matrix(self, assemble: Callable[[float], FloatArray]) -> None:
        """`assemble(shift)` gives new storage, with the diagonal multiplied by 1 + shift."""

    @abstractmethod
    def solve_lower(self, vector: FloatArray) -> None:
        """Multiply `vector` by L⁻¹ in place."""

    @abstractmethod
    def solve_upper(self, vector: FloatArray) -> None:
        """Multiply `vector` by L⁻ᵀ in place."""

    @abstractmethod
    def solve_lower_rows(self, matrix: FloatArray) -> None:
        """Multiply each row of the Fortran array `matrix` by L⁻¹ in place."""


def create_band_cholesky(
    ordering: BandOrdering, check_interrupt: Callable[[], None]
) -> SparseCholesky:
    size = len(ordering.sparse_rows) * (ordering.bandwidth + 1)
    is_small = size <= ordering.factor_size and size * ordering.bandwidth <= MAX_UNIFORM_FLOPS
    if is_small and len(ordering.border_rows) <= MAX_UNIFORM_BORDER:
        return UniformBand(len(ordering.sparse_rows), ordering.bandwidth)
    return VariableBand(ordering, check_interrupt)


class UniformBand(SparseCholesky):
    """LAPACK's band storage, which holds fewer zeros than blocks do if the width is constant."""

    def __init__(self, size: int, bandwidth: int) -> None:
        self._bandwidth, self.storage_size = bandwidth, size * (bandwidth + 1)
        self._factor = np.empty((0, 0))

    def locate_entries(self, rows: Indices, columns: Indices) -> Indices:
        return columns.astype(np.intp) * self._bandwidth + rows

    def factorise_matrix(self, assemble: Callable[[float], FloatArray]) -> None:
        for shift in DIAGONAL_SHIFT, *RETRY_SHIFTS:
            self._factor = np.empty((0, 0))  # frees the last factor before the next is allocated
            band = assemble(shift).reshape(-1, self._bandwidth + 1).T
            band[0, band[0] == 0] = DROPPED_PIVOT
            self._factor, failed_pivot = dpbtrf(band, lower=1, overwrite_ab=1)
            if not failed_pivot:
                return

    def solve_lower(self, vector: FloatArray) -> None:
        dtbsv(self._bandwidth, self._factor, vector, lower=1, overwrite_x=1)

    def solve_upper(self, vector: FloatArray) -> None:
        dtbsv(self._bandwidth, self._factor, vector, lower=1, trans=1, overwrite_x=1)

    def solve_lower_rows(self, matrix: FloatArray) -> None:
        for row in matrix:
            row[:] = dtbsv(self._bandwidth, self._factor, row, lower=1)


class _Block(NamedTuple):
    """Columns `start` to `end` of L, as Fortran arrays."""

    start: int
    end: int
    diagonal: FloatArray  # lower triangular
    panel: FloatArray  # the rows from `end` to the end of the front


class VariableBand(SparseCholesky):
    """The frontal method (Irons, 1970), in dense blocks."""

    def __init__(self, ordering: BandOrdering, check_interrupt: Callable[[], None]) -> None:
        self._ordering, self._check_interrupt = ordering, check_interrupt
        self._offsets = np.append(0, np.cumsum(ordering.block_sizes * ordering.front_sizes))
        self.storage_size = ordering.factor_size
        self._blocks: list[_Block] = []

    def locate_entries(self, rows: Indices, columns: Indices) -> Indices:
        ordering = self._ordering
        blocks = columns // ordering.starts[1]
        starts, sizes = ordering.starts[blocks], ordering.block_sizes[blocks]
        heights = ordering.front_sizes[blocks] - sizes
        rows, columns = rows - starts, columns - starts
        in_diagonal = rows + columns * sizes
        in_panel = sizes**2 + (rows - sizes) + columns * heights
        return np.asarray(self._offsets[blocks] + np.where(rows < sizes, in_diagonal, in_panel))

    def factorise_matrix(self, assemble: Callable[[float], FloatArray]) -> None:
        self._blocks = []  # frees the last factor before the next is allocated
        storage = assemble(DIAGONAL_SHIFT)
        starts, offsets = self._ordering.starts.tolist(), self._offsets.tolist()
        update = np.empty((0, 0))  # the sum that earlier blocks add to the rows from `start` on
        for index, (start, end) in enumerate(pairwise(starts)):
            self._check_interrupt()
            size = end - start
            front = storage[offsets[index] : offsets[index + 1]].reshape(-1, size)
            diagonal, panel = front[:size].T, front[size:].reshape(size, -1).T
            carried = update[size:, size:]
            diagonal[: len(update), : len(update)] += update[:size, :size]
            diagonal[:] = compute_cholesky(diagonal)
            if len(carried):
                panel[: len(carried)] += update[size:, :size]
            update = np.zeros((len(panel), len(panel)), order="F")
            if len(panel):
                update[: len(carried), : len(carried)] = carried
                dtrsm(1.0, diagonal, panel, side=1, lower=1, trans_a=1, overwrite_b=1)
                dsyrk(-1.0, panel, beta=1.0, c=update, lower=1, overwrite_c=1)
            self._blocks.append(_Block(start, end, diagonal, panel))

    def solve_lower(self, vector: FloatArray) -> None:
        for start, end, diagonal, panel in self._blocks:
            dtrsv(diagonal, vector, offx=start, lower=1, overwrite_x=1)
            if len(panel):
                dgemv(-1.0, panel, vector, beta=1.0, y=vector, offx=start, offy=end, overwrite_y=1)

    def solve_upper(self, vector: FloatArray) -> None:
        for start, end, diagonal, panel in reversed(self._blocks):
            if len(panel):
                dgemv(
                    -1.0,
                    panel,
                    vector,
                    beta=1.0,
                    y=vector,
                    offx=end,
                    offy=start,
                    trans=1,
                    overwrite_y=1,
                )
            dtrsv(diagonal, vector, offx=start, lower=1, trans=1, overwrite_x=1)

    def solve_lower_rows(self, matrix: FloatArray) -> None:
        for start, end, diagonal, panel in self._blocks:
            self._check_interrupt()
            solved, later = matrix[:, start:end], matrix[:, end : end + len(panel)]
            dtrsm(1.0, diagonal, solved, side=1, lower=1, trans_a=1, overwrite_b=1)
            if len(panel):
                dgemm(-1.0, solved, panel, beta=1.0, c=later, trans_b=1, overwrite_c=1)


def compute_cholesky(matrix: FloatArray) -> FloatArray:
    """The Cholesky factor of the lower triangle of `matrix`, whose lost pivots are replaced."""
    factor, failed_pivot = dpotrf(matrix, lower=1, clean=0)
    for _ in range(len(matrix)):
        if not failed_pivot:
            break
        matrix[failed_pivot - 1, failed_pivot - 1] = DROPPED_PIVOT
        factor, failed_pivot = dpotrf(matrix, lower=1, clean=0)
    return factor
