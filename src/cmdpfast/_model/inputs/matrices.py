"""Read a matrix into compressed rows. SciPy's conversions sum duplicates and trust indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from cmdpfast._core import array_validation as arrays

MAX_COUNT = 2**31 - 1  # kernels index states and rows with 32-bit integers
MALFORMED_MESSAGE = "{} is a malformed sparse matrix: {}; rebuild it with scipy.sparse"


@dataclass(frozen=True, eq=False)
class Matrix:
    """Well-formed compressed rows, whose arrays may still be the caller's."""

    shape: tuple[int, int]
    starts: NDArray[Any]  # (rows + 1,)
    columns: NDArray[Any]  # (entries,)
    values: NDArray[Any]  # (entries,) not checked yet
    # Each entry's index in the input; None if the input format has no visible entry order.
    input_order: NDArray[np.intp] | slice | None = slice(None)

    @classmethod
    def from_dense(cls, dense: NDArray[Any]) -> Matrix:
        """The nonzeros of a matrix, or of an array whose first two axes become the rows."""
        # Reshaping a transposed array would copy it, including its zeros.
        indices = dense.nonzero()
        rows = indices[0] if dense.ndim == 2 else indices[0] * dense.shape[1] + indices[1]
        shape = math.prod(dense.shape[:-1]), dense.shape[-1]
        starts = arrays.compute_offsets(np.bincount(rows, minlength=shape[0]))
        return cls(shape, starts, indices[-1], dense[indices], None)

    @classmethod
    def from_coordinates(
        cls, shape: tuple[int, int], coordinates: Sequence[NDArray[Any]], data: Any, name: str
    ) -> Matrix:
        """Group entries by row; within a row they keep their order."""
        rows, columns = coordinates
        values = arrays.to_real_array(data, name)
        _check_indices(rows, shape[0], values, name)
        _check_indices(columns, shape[1], values, name)
        order = arrays.argsort_stable(rows) if (rows[1:] < rows[:-1]).any() else slice(None)
        starts = arrays.compute_offsets(np.bincount(rows, minlength=shape[0]))
        return cls(shape, starts, columns[order], values[order], order)

    def compute_entry_rows(self) -> NDArray[np.intp]:
        return arrays.compute_group_indices(self.starts)

    @cached_property
    def zero_rows(self) -> NDArray[np.intp]:
        """The rows that have no nonzero value."""
        starts = self.starts
        if not self.values.all():
            starts = np.flatnonzero(self.values).searchsorted(starts)
        return np.flatnonzero(starts[1:] == starts[:-1])


def convert_matrix(data: Any, name: str) -> Matrix:
    data = data if sp.issparse(data) else arrays.to_real_array(data, name)
    if data.ndim != 2:
        cause = f"{name} has shape {data.shape}, but must be a matrix with a column for each state"
        raise ValueError(f"{cause}; Model.from_arrays takes arrays with three axes")
    shape = int(data.shape[0]), int(data.shape[1])
    check_count(shape[0], "state-action pairs")
    check_count(shape[1], "states")
    if isinstance(data, np.ndarray):
        return Matrix.from_dense(data)
    match data.format:
        case "coo":
            return Matrix.from_coordinates(shape, data.coords, data.data, name)
        case "csr":
            return _convert_compressed_matrix(data, shape, name)
        case "csc":
            transpose = _convert_compressed_matrix(data, shape[::-1], name)
            coordinates = transpose.columns, transpose.compute_entry_rows()
            return Matrix.from_coordinates(shape, coordinates, transpose.values, name)
        case "bsr":
            height, width = data.blocksize
            _convert_compressed_matrix(data, (shape[0] // height, shape[1] // width), name)
    return replace(convert_matrix(data.tocoo(), name), input_order=None)


def check_count(count: int, noun: str) -> None:
    if count > MAX_COUNT:
        raise ValueError(f"{count:,} {noun} exceed the limit of {MAX_COUNT:,} per model")


def _convert_compressed_matrix(data: Any, shape: tuple[int, int], name: str) -> Matrix:
    starts = np.asarray(data.indptr)
    is_offsets = starts.dtype.kind == "i" and starts.shape == (shape[0] + 1,) and starts[0] == 0
    if not is_offsets or (starts[1:] < starts[:-1]).any() or starts[-1] > len(data.indices):
        cause = f"indptr must be {shape[0] + 1} nondecreasing offsets into indices, from 0"
        raise ValueError(MALFORMED_MESSAGE.format(name, cause))
    indices = np.asarray(data.indices)[: starts[-1]]
    values = arrays.to_real_array(data.data, name)[: starts[-1]]
    _check_indices(indices, shape[1], values[:, 0, 0] if data.format == "bsr" else values, name)
    return Matrix(shape, starts, indices, values)


def _check_indices(indices: NDArray[Any], size: int, values: NDArray[Any], name: str) -> None:
    if indices.dtype.kind != "i" or indices.ndim != 1 or indices.shape != values.shape:
        cause = f"it has {indices.dtype} indices of shape {indices.shape} for {values.shape} values"
        raise ValueError(MALFORMED_MESSAGE.format(name, cause))
    if (entry := arrays.find_first_out_of_range(indices, size)) is not None:
        cause = f"entry {entry} has index {indices[entry]}, outside 0 to {size - 1}"
        raise ValueError(MALFORMED_MESSAGE.format(name, cause))
