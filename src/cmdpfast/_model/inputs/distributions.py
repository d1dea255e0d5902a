"""Validate probability distributions, and remove the rounding error of their sums."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import check_shape, to_contiguous, to_real_array
from cmdpfast._core.tolerances import REMAINDER_EPSILONS
from cmdpfast._model.inputs.names import Names, align_to_labels

# Absolute tolerances on |sum - 1|.
EXACT_SUM_TOLERANCE = 4 * float(np.finfo(np.float64).eps)  # rescaling cannot reduce a smaller error
BASE_SUM_TOLERANCE = 5e-6  # float32, or six significant digits, for any entry count
SUM_TOLERANCE_PER_ENTRY = 5e-7  # six decimal places
MAX_SUM_TOLERANCE = 1e-4  # in a row of any width, since a long horizon amplifies the missing mass

BLOCK_ROWS = 1 << 15  # the rows summed at a time, which keeps the temporaries in cache
MAX_SHORT_ROW_LENGTH = 16  # up to here SciPy sums rows several times faster than NumPy

type Describe = Callable[[int], str]


def iter_row_blocks(starts: NDArray[Any]) -> Iterator[tuple[int, slice, NDArray[Any]]]:
    """Yield each block's first row, its slice of entries, and its block-relative row offsets."""
    for first_row in range(0, len(starts) - 1, BLOCK_ROWS):
        offsets = starts[first_row : first_row + BLOCK_ROWS + 1]
        yield first_row, slice(offsets[0], offsets[-1]), offsets - offsets[0]


def compute_sum_tolerance(entry_count: Any) -> Any:
    return np.minimum(BASE_SUM_TOLERANCE + SUM_TOLERANCE_PER_ENTRY * entry_count, MAX_SUM_TOLERANCE)


def clip_negative_roundoff(probabilities: NDArray[Any]) -> NDArray[Any]:
    """Replace negative values within rounding error of 0 by 0, without modifying the input."""
    if probabilities.dtype.kind != "f" or not probabilities.min(initial=0) < 0:
        return probabilities
    limit = min(REMAINDER_EPSILONS * float(np.finfo(probabilities.dtype).eps), BASE_SUM_TOLERANCE)
    return np.where((-limit <= probabilities) & (probabilities < 0), 0, probabilities)


def compute_row_sums(values: FloatArray, starts: NDArray[Any]) -> FloatArray:
    """The sum of each of a block of rows, none of them empty."""
    if len(starts) <= BLOCK_ROWS // 8 or np.diff(starts).max() > MAX_SHORT_ROW_LENGTH:
        return np.add.reduceat(values, starts[:-1])
    column: Any = sp.csr_array((len(starts) - 1, 1))  # given slices, it would copy them
    column.data, column.indptr = values, starts.astype(np.int32, copy=False)
    column.indices = np.zeros(len(values), np.int32)
    return np.asarray(column @ np.ones(1))


def check_probabilities(values: FloatArray, describe_entry: Describe, normalize: bool) -> None:
    """Reject NaN, negative values and, unless they are weights to `normalize`, large ones."""
    limit = np.inf if normalize else 2  # slightly above 1 may be rounding error: the sum decides
    if not (values.min() >= 0 and values.max() < limit):
        entry = int(((values >= 0) & (values < limit)).argmin())
        text = "NaN" if np.isnan(values[entry]) else f"{values[entry]:.9g}"
        hint = ", unless you pass normalize=True" if 0 < values[entry] < np.inf else ""
        cause = f"{describe_entry(entry)} probability {text}"
        raise ValueError(f"{cause}; a probability must be a number from 0 to 1{hint}")


@np.errstate(over="ignore")
def correct_row_sums(
    weights: FloatArray, starts: NDArray[Any], describe_row: Describe, normalize: bool | None = None
) -> FloatArray:
    """Make each nonempty row of non-negative numbers sum to 1, in place if they are writeable.

    A sum beyond `compute_sum_tolerance` raises ValueError unless `normalize` is true, which
    requires positive `weights`. None means that the user has no such option.
    """
    for first_row, span, offsets in iter_row_blocks(starts):
        sums = compute_row_sums(weights[span], offsets)
        errors = np.abs(sums - 1)
        if errors.max() <= EXACT_SUM_TOLERANCE:
            continue
        widths = np.diff(offsets)
        if not normalize and (invalid := errors > compute_sum_tolerance(widths)).any():
            row = int(invalid.argmax())
            option = "" if normalize is None else "pass normalize=True to "
            cause = f"the probabilities of {describe_row(first_row + row)} sum to {sums[row]:.9g}"
            raise ValueError(f"{cause}, not 1; correct them, or {option}divide them by their sum")
        weights = np.require(weights, requirements="W")
        block = weights[span]
        if np.isinf(sums).any():
            block *= np.where(np.isinf(sums), 0.5 / widths, 1).repeat(widths)
            sums = compute_row_sums(block, offsets)
        block /= np.where(errors <= EXACT_SUM_TOLERANCE, 1, sums).repeat(widths)
        if normalize:  # every stored probability is positive, even if the quotient underflows
            np.maximum(block, np.finfo(np.float64).smallest_subnormal, out=block)
    return weights


def check_initial_weights(
    input_weights: NDArray[Any], get_state_id: Callable[[int], Any], copy: bool
) -> FloatArray:
    weights = to_contiguous(clip_negative_roundoff(input_weights), np.float64, copy)
    check_probabilities(weights, lambda state: f"initial gives state {get_state_id(state)!r}", True)
    return weights


def parse_initial_weights(initial: Any, names: Names, copy: bool = True) -> FloatArray:
    """(states,) weights, from one state, a mapping or an array. Their sum is not checked."""
    if initial is None:
        raise TypeError("initial is None; pass an initial state or an initial distribution")
    if names.is_single_state(initial):
        return names.build_state_mask(initial).astype(np.float64)
    if isinstance(initial, Mapping):
        states = np.fromiter(map(names.get_state_index, initial), np.intp)
        values = to_real_array(list(initial.values()), "initial")
        initial = np.bincount(states, values, names.states)
    values = to_real_array(align_to_labels(initial, names.state_labels, "initial"), "initial")
    check_shape(values, (names.states,), "initial", "pass one state, or a probability for each")
    if not (weights := check_initial_weights(values, names.get_state_id, copy)).any():
        raise ValueError("the probabilities of initial sum to 0, not 1; pass an initial state")
    return weights


def parse_initial(initial: Any, names: Names, copy: bool, normalize: bool) -> FloatArray:
    """The start distribution, from one state, a mapping of states or a probability for each."""
    weights = parse_initial_weights(initial, names, copy)
    support = weights.nonzero()[0]  # zeros carry no rounding, so they must not add tolerance
    positive, starts = weights[support], np.array([0, len(support)])
    with np.errstate(over="ignore"):
        if abs(compute_row_sums(positive, starts)[0] - 1) <= EXACT_SUM_TOLERANCE:
            return weights
    weights = np.require(weights, requirements="W")
    weights[support] = correct_row_sums(positive, starts, lambda _: "initial", normalize)
    return weights
