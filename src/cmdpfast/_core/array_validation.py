"""Convert user input to arrays of a known dtype and shape, and compute index arrays."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike, NDArray

from cmdpfast._core.array_types import BoolArray


def to_array(values: Any, name: str) -> NDArray[Any]:
    """Convert the parameter `name` to a dense ndarray; reject sparse, masked and ragged input."""
    if type(values) is np.ndarray:
        return values
    if sp.issparse(values):
        raise TypeError(f"{name} must be a dense array, not a sparse {type(values).__name__}")
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values; replace them with its filled() method")
    try:
        return np.asarray(values)
    except ValueError as error:
        hint = "all rows must have the same length"
        raise ValueError(f"{name} is not a rectangular array; {hint}") from error


def to_real_array(values: Any, name: str) -> NDArray[Any]:
    """Convert `values` to a real array. A numeric dtype is preserved."""
    array = to_array(values, name)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind == "O":  # Fraction, Decimal, or an object column of a data frame
        with suppress(TypeError, ValueError):
            return array.astype(np.float64)
    raise TypeError(f"{name} must contain real numbers, {_describe_invalid_input(values, array)}")


def _describe_invalid_input(values: Any, array: NDArray[Any]) -> str:
    """Describe non-numeric `values` for the end of an error message."""
    if array.ndim == 0:
        return f"in a list or an array, but is a {type(values).__name__}"
    if array.dtype.kind in "OUT" and (texts := [x for x in array.flat if isinstance(x, str)]):
        non_numeric = (text for text in texts if not text.strip("+- ").replace(".", "").isdigit())
        return f"not text such as {str(next(non_numeric, texts[0]))!r}"
    return f"not values of type {array.dtype}"


def to_integer_array(values: Any, name: str) -> NDArray[Any]:
    """Convert `values` to an integer array; floats are accepted if they are integral."""
    array = to_array(values, name)
    if array.dtype.kind in "iu":
        return array
    if array.dtype.kind == "O":
        array = to_array(array.tolist(), name)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must contain integers, {_describe_invalid_input(values, array)}")
    is_integral = (array == np.trunc(array)) & (np.abs(array) < 2.0**63)
    if not is_integral.all():
        raise ValueError(f"{name} must contain integers, but has {array[~is_integral][0]}")
    return array.astype(np.int64)


def check_shape(array: Any, shape: tuple[int, ...], name: str, hint: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but expected {shape}: {hint}")


def to_contiguous(array: NDArray[Any], dtype: DTypeLike, copy: bool) -> NDArray[Any]:
    """Return a C-contiguous array of `dtype`: a writeable copy, or else a read-only view."""
    if copy or array.dtype != dtype or not (array.flags.c_contiguous and array.flags.aligned):
        return np.array(array, dtype, order="C")
    return set_read_only(array.view())


def set_read_only[Array: NDArray[Any]](array: Array) -> Array:
    array.setflags(write=False)
    return array


def find_first_true(mask: BoolArray) -> int:
    return int(mask.argmax())


def find_first_out_of_range(indices: NDArray[Any], size: int) -> int | None:
    """Return the index of the first element outside range(size), or None."""
    if len(indices) == 0:
        return None
    if indices.dtype.kind == "i" and size < 2 ** (8 * indices.itemsize - 1):
        indices = indices.view(indices.dtype.str.replace("i", "u"))  # negatives wrap around
    if indices.max() < size and (indices.dtype.kind == "u" or indices.min() >= 0):
        return None
    return find_first_true((indices < 0) | (indices >= size))


def compute_offsets(counts: NDArray[Any]) -> NDArray[np.int64]:
    """Return the CSR offsets of groups with these `counts`: their exclusive prefix sum."""
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    return starts


def argsort_stable(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return the stable argsort of non-negative integer `keys`."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        return keys.argsort(kind="stable")
    # np.sort is several times faster than np.argsort, so pack each index below its key.
    packed_keys = keys.astype(np.int64)
    packed_keys <<= index_bits
    packed_keys |= np.arange(len(keys))
    packed_keys.sort()
    packed_keys &= (1 << index_bits) - 1
    return packed_keys


def hash_rows(columns: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    """Hash each row of 64-bit `columns`. Collisions are possible."""
    keys: Any = np.uint64(0)
    for column in columns:
        keys = (keys ^ column.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(32)
    return np.asarray(keys)


def find_group_index(starts: NDArray[Any], index: int) -> int:
    """Return the group that contains element `index`, given the CSR offsets `starts`."""
    return int(np.searchsorted(starts, index, side="right")) - 1


def compute_group_indices(starts: NDArray[Any]) -> NDArray[np.intp]:
    """Return the group of every element, given the CSR offsets `starts`."""
    return np.arange(len(starts) - 1).repeat(starts[1:] - starts[:-1])
