"""Solves A D Aᵀ y = b for a fixed sparse A and changing diagonals D.

The sparse rows of an `Ordering` get a Cholesky factorisation L Lᵀ, and its border a dense Schur
complement. A band suits a horizon, a queue and a small dense matrix, and nested dissection a grid.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg.blas import dgemv, dsyrk
from scipy.linalg.lapack import dpotrs

from cmdpfast._core.array_types import FloatArray
from cmdpfast._solvers.interior.band_cholesky import (
    DIAGONAL_SHIFT,
    SparseCholesky,
    compute_cholesky,
    create_band_cholesky,
)
from cmdpfast._solvers.interior.band_ordering import BandOrdering, Ordering
from cmdpfast._solvers.interior.dissection import Dissection, MultifrontalCholesky

MIN_DENSE_FRACTION = 0.1  # a border with this fraction of nonzero entries is stored densely
SCHUR_CHUNK_FLOPS = 2e9  # the work between two polls


def _create_factorisation(
    ordering: Ordering, check_interrupt: Callable[[], None]
) -> SparseCholesky:
    if isinstance(ordering, Dissection):
        return MultifrontalCholesky(ordering, check_interrupt)
    assert isinstance(ordering, BandOrdering)
    return create_band_cholesky(ordering, check_interrupt)


class NormalEquations:
    def __init__(
        self, matrix: sp.csr_array, ordering: Ordering, check_interrupt: Callable[[], None]
    ) -> None:
        self._ordering, self._check_interrupt = ordering, check_interrupt
        self._band = matrix[ordering.sparse_rows]
        border = matrix[ordering.border_rows].T
        is_dense = border.nnz >= MIN_DENSE_FRACTION * border.shape[0] * border.shape[1]
        self._border = border.toarray("C") if is_dense else border.tocsr()  # (columns, border rows)
        self._factor = _create_factorisation(ordering, check_interrupt)
        self._assembly = self._build_assembly_matrix()
        positions = np.arange(len(ordering.sparse_rows))
        self._diagonal_indices = self._factor.locate_entries(positions, positions)
        self._coupling = self._corner = np.empty((0, 0))

    def _build_assembly_matrix(self) -> sp.csc_array:
        """The linear map from D to the band's lower triangle, in the factor's storage."""
        band = self._band.tocsc()
        lengths = np.diff(band.indptr).astype(np.intp)
        offsets = np.append(0, np.cumsum(lengths * (lengths + 1) // 2))
        index_dtype: Any = sp.get_index_dtype(maxval=max(offsets[-1], self._factor.storage_size))
        products, indices = np.empty(offsets[-1]), np.empty(offsets[-1], index_dtype)
        for length in np.unique(lengths).tolist():
            columns = np.flatnonzero(lengths == length)
            entries = band.indptr[columns, None] + np.arange(length)
            rows, values, targets = (
                band.indices[entries],
                band.data[entries],
                offsets[columns, None],
            )
            for first in range(length):
                self._check_interrupt()
                pairs = targets + np.arange(length - first)
                products[pairs] = values[:, [first]] * values[:, first:]
                indices[pairs] = self._factor.locate_entries(rows[:, first:], rows[:, [first]])
                targets = targets + length - first
        shape = self._factor.storage_size, len(lengths)
        return sp.csc_array((products, indices, offsets.astype(index_dtype)), shape=shape)

    def factorise_matrix(self, diagonal: FloatArray) -> None:
        """Factorise A D Aᵀ with D = `diagonal`."""

        def assemble_band(shift: float) -> FloatArray:
            self._check_interrupt()
            storage: FloatArray = self._assembly @ diagonal
            storage[self._diagonal_indices] *= 1 + shift
            return storage

        self._factor.factorise_matrix(assemble_band)
        if len(self._ordering.border_rows):
            self._factorise_border(diagonal)

    def _factorise_border(self, diagonal: FloatArray) -> None:
        """Compute L⁻¹ times the border's columns, and factorise the Schur complement."""
        roots = np.sqrt(diagonal)
        scaled_band, scaled = (
            self._band @ sp.diags_array(roots),
            sp.diags_array(roots) @ self._border,
        )
        if isinstance(scaled, np.ndarray):
            coupling, corner = (scaled_band @ scaled).T, dsyrk(1.0, scaled.T, lower=1)
        else:
            coupling, corner = (scaled_band @ scaled).toarray().T, (scaled.T @ scaled).toarray("F")
        corner[np.diag_indices_from(corner)] *= 1 + DIAGONAL_SHIFT
        self._factor.solve_lower_rows(coupling)
        width = math.ceil(SCHUR_CHUNK_FLOPS / corner.size)
        for start in range(0, coupling.shape[1], width):
            self._check_interrupt()
            chunk = coupling[:, start : start + width]
            dsyrk(-1.0, chunk, beta=1.0, c=corner, lower=1, overwrite_c=1)
        self._coupling, self._corner = coupling, compute_cholesky(corner)

    def solve(self, rhs: FloatArray) -> FloatArray:
        """Solve with the latest factorisation."""
        self._check_interrupt()
        band, border = rhs[self._ordering.sparse_rows], rhs[self._ordering.border_rows]
        self._factor.solve_lower(band)
        if len(border):
            border = dgemv(-1.0, self._coupling, band, beta=1.0, y=border)
            border = dpotrs(self._corner, border[:, None], lower=1)[0].ravel()
            band = dgemv(-1.0, self._coupling, border, beta=1.0, y=band, trans=1)
        self._factor.solve_upper(band)
        solution = np.empty_like(rhs)
        solution[self._ordering.sparse_rows], solution[self._ordering.border_rows] = band, border
        return solution
