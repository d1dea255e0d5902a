"""Check the caller's pairs, and arrange them as the rows and entries that kernels read."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core import array_validation as arrays
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._model.inputs import distributions
from cmdpfast._model.inputs.distributions import clip_negative_roundoff, correct_row_sums
from cmdpfast._model.inputs.matrices import Matrix, check_count
from cmdpfast._model.inputs.names import Names
from cmdpfast._model.signals import Signal

MAX_INT32_ENTRIES = 2**31 - 1  # a model with more entries gets 64-bit row offsets
MIN_MEAN_RUN_LENGTH = 256  # from here, copying each run as a slice is faster than fancy indexing

type SourceIndices = NDArray[np.intp] | list[tuple[int, int]] | None
"""Indices, or their runs as (first index, length), or None for the identity. -1 is absent."""
type Allgather = Callable[[dict[str, Any]], list[dict[str, Any]]]


@dataclass(frozen=True, eq=False)
class RawModel:
    """The arguments of `Model.from_pairs`, of which only the matrix and the names are checked."""

    matrix: Matrix
    state: Any
    action: Any
    signals: Mapping[str, Signal]
    names: Names
    initial: Any = None
    terminal: Any = None
    sets: Any = None
    forbidden: BoolArray | None = None
    copy: bool = True
    allgather: Allgather | None = None  # for one MPI rank's block of a model
    step_matrices: tuple[Matrix, ...] = ()  # of `per_step` transitions; `matrix` is the first
    sample_counts: FloatArray | None = None  # (pairs,) for a model estimated from a log

    def replace_states(self, initial: Any, terminal: Any, sets: Any) -> RawModel:
        return replace(self, initial=initial, terminal=terminal, sets=sets)

    def merge_forbidden(self, masks: Iterable[BoolArray]) -> BoolArray:
        """(pairs,) The union of `forbidden` and the signals' `masks`."""
        merged = (
            np.zeros(self.matrix.shape[0], np.bool_) if self.forbidden is None else self.forbidden
        )
        for mask in masks:
            merged = merged | mask
        return merged


@dataclass(frozen=True, eq=False)
class Pairs:
    """Distinct state-action pairs, in the caller's order."""

    state: NDArray[Any]  # (pairs,)
    action: NDArray[Any]  # (pairs,) integers or strings
    names: Names
    grouped: bool  # whether `state` is nondecreasing

    def describe_pair(self, pair: int) -> str:
        return self.names.describe_pair(self.state[pair], self.action[pair])


def parse_pairs(state: Any, action: Any, count: int, names: Names, copy: bool) -> Pairs:
    state = arrays.to_integer_array(state, "state (each pair's own column of transitions)")
    action = _parse_actions(action)
    arrays.check_shape(state, (count,), "state", "pass one for each row of transitions")
    arrays.check_shape(action, (count,), "action", "pass one for each row of transitions")
    if (pair := arrays.find_first_out_of_range(state, names.states)) is not None:
        cause = f"pair {pair} has state {state[pair]}, but transitions has {names.states} columns"
        raise ValueError(f"{cause}; number the states from 0 to {names.states - 1}")
    if (labels := names.action_labels) is not None:
        if action.dtype.kind == "U":
            raise TypeError(f"action has string dtype {action.dtype}; omit action_labels")
        if (pair := arrays.find_first_out_of_range(action, len(labels))) is not None:
            cause = f"pair {pair} has action {action[pair]}, but action_labels names only actions"
            raise ValueError(f"{cause} 0 to {len(labels) - 1}; pass a label for each action")
    # NumPy rejects some integer dtypes in bincount and in indexing.
    index_type = state.dtype if np.can_cast(state.dtype, np.intp) else np.dtype(np.intp)
    state = arrays.to_contiguous(state, index_type, copy)
    action = arrays.to_contiguous(action, action.dtype, copy)
    pairs = Pairs(state, action, names, grouped=not (state[1:] < state[:-1]).any())
    if not (pairs.grouped and ((state[1:] != state[:-1]) | (action[1:] > action[:-1])).all()):
        if action.dtype.kind == "U" or action.min() < 0 or action.max() >= 2**32:
            action = np.unique(action).searchsorted(action)
        keys = state.astype(np.int64) << 32 | action.astype(np.int64)
        sorted_keys = np.sort(keys)
        if (repeats := sorted_keys[1:] == sorted_keys[:-1]).any():
            first, second = np.flatnonzero(keys == sorted_keys[repeats.argmax()])[:2]
            cause = f"{pairs.describe_pair(first)} is duplicated, as pairs {first} and {second}"
            raise ValueError(f"{cause}; put all of its outcomes in one row of transitions")
    return pairs


def _parse_actions(input_actions: Any) -> NDArray[Any]:
    action = arrays.to_array(input_actions, "action")
    if action.dtype.kind in "OT" or (action.dtype.kind == "U" and action is not input_actions):
        # NumPy would silently convert the integers of a mixed list to strings.
        objects = np.asarray(input_actions, dtype=object)
        is_string = {issubclass(value_type, str) for value_type in set(map(type, objects.flat))}
        if len(is_string) > 1:
            raise TypeError(f"action mixes strings with other values: {objects}; use one type")
        if is_string == {True}:
            action = objects.astype(np.str_)
    is_text = action.dtype.kind == "U"
    return action if is_text else arrays.to_integer_array(action, "action, if not strings,")


@dataclass(frozen=True, eq=False)
class Layout:
    """Dynamics, and the input index of each row and entry."""

    pairs: Pairs
    dynamics: Dynamics
    pair_of_row: NDArray[np.intp] | None  # -1 for the self-loop of a terminal state with no pair
    source_of_row: SourceIndices  # the same, with -1 for every terminal state's row
    source_of_entry: SourceIndices  # -1 for the self-loops of terminal states

    def describe_row(self, row: int) -> str:
        return self.pairs.describe_pair(row if self.pair_of_row is None else self.pair_of_row[row])

    def describe_entry(self, entry: int) -> str:
        pair = self.describe_row(arrays.find_group_index(self.dynamics.row_ptr, entry))
        successor = self.pairs.names.get_state_id(self.dynamics.successors[entry])
        return f"{pair} leads to state {successor!r} with"


def build_layout(
    raw: RawModel, pairs: Pairs, terminal: BoolArray, forbidden: BoolArray, normalize: bool
) -> Layout:
    """Group by state, drop forbidden pairs and zeros, and make terminal states absorbing."""
    state_ptr, pair_of_row = _group_pairs_by_state(pairs, terminal, forbidden)
    source_of_row, source_of_entry, copy = pair_of_row, None, raw.copy
    starts, successors, probabilities = raw.matrix.starts, raw.matrix.columns, raw.matrix.values
    positive = len(probabilities) == 0 or probabilities.min() > 0
    if pair_of_row is not None or terminal.any() or not positive:
        counts = np.diff(state_ptr)
        source_of_row = np.arange(state_ptr[-1]) if pair_of_row is None else pair_of_row.copy()
        terminal_rows = np.flatnonzero(terminal.repeat(counts))
        source_of_row[terminal_rows] = -1
        nonzero = None if positive else np.flatnonzero(clip_negative_roundoff(probabilities))
        starts, source_of_entry = _select_entries(starts, source_of_row, nonzero)
        probabilities = gather_values(probabilities, source_of_entry, 1)
        successors = gather_values(successors.astype(np.int32, copy=False), source_of_entry, 0)
        successors[starts[terminal_rows]] = np.flatnonzero(terminal).repeat(counts[terminal])
        copy = False  # all three arrays are already copies
    starts = arrays.to_contiguous(starts, get_offset_dtype(len(successors)), copy)
    successors = arrays.to_contiguous(successors, np.int32, copy)
    probabilities = arrays.to_contiguous(probabilities, np.float64, copy)
    dynamics = Dynamics(state_ptr, starts, successors, probabilities)
    layout = Layout(pairs, dynamics, pair_of_row, source_of_row, source_of_entry)
    if (corrected := _validate_probabilities(layout, positive, normalize)) is probabilities:
        return layout
    return replace(layout, dynamics=replace(dynamics, probabilities=corrected))


def get_offset_dtype(entries: int) -> type[np.int32 | np.int64]:
    return np.int32 if entries <= MAX_INT32_ENTRIES else np.int64


def gather_values(values: NDArray[Any], sources: SourceIndices, fill: float) -> NDArray[Any]:
    """`values[..., sources]`, with `fill` where a source is -1."""
    if sources is None:
        return values
    if isinstance(sources, list):  # of runs: n values from index i
        filler = np.full_like(values, fill, shape=(*values.shape[:-1], 1))
        runs = [values[..., i : i + n] if i >= 0 else filler.repeat(n, -1) for i, n in sources]
        return np.concatenate(runs, -1)
    if values.shape[-1] == 0:
        return np.full(values.shape[:-1] + sources.shape, fill, values.dtype)
    gathered = values.take(sources, axis=-1)
    np.copyto(gathered, fill, casting="unsafe", where=sources < 0)
    return gathered


def compute_row_means(dynamics: Dynamics, outcomes: FloatArray) -> FloatArray:
    """The mean of (..., entries) values over each row."""
    starts, probabilities = dynamics.row_ptr, dynamics.probabilities
    if outcomes.ndim > 1 or dynamics.row_count < distributions.BLOCK_ROWS:
        return np.add.reduceat(outcomes * probabilities, starts[:-1], axis=-1)
    means = np.empty(dynamics.row_count)
    for first_row, span, offsets in distributions.iter_row_blocks(starts):
        sums = distributions.compute_row_sums(outcomes[span] * probabilities[span], offsets)
        means[first_row : first_row + len(sums)] = sums
    return means


def _group_pairs_by_state(
    pairs: Pairs, terminal: BoolArray, forbidden: BoolArray
) -> tuple[IndexArray, NDArray[np.intp] | None]:
    """Each state's first row, and each row's pair."""
    state, selected = pairs.state, None
    if forbidden.any():
        selected = np.flatnonzero(~forbidden)
        state = state[selected]
    if not pairs.grouped:
        order = arrays.argsort_stable(state)
        selected = order if selected is None else selected[order]
    counts = np.bincount(state, minlength=len(terminal))
    if (has_no_pairs := counts == 0).any():
        for index in np.flatnonzero(has_no_pairs & ~terminal).tolist():
            detail = " (all of its actions are forbidden)" if index in pairs.state else ""
            cause = f"state {pairs.names.get_state_id(index)!r} has no action{detail}"
            raise ValueError(f"{cause}; add an action, or list it in terminal=")
        selected = np.arange(len(state)) if selected is None else selected
        selected = np.insert(selected, counts.cumsum()[has_no_pairs], -1)
        counts[has_no_pairs] = 1
        check_count(len(selected), "state-action pairs")
    return arrays.compute_offsets(counts).astype(np.int32), selected


def _select_entries(
    starts: NDArray[Any], source_of_row: NDArray[np.intp], nonzero: NDArray[np.intp] | None
) -> tuple[NDArray[np.int64], SourceIndices]:
    """Row offsets and each entry's source: a pair's `nonzero` entries, or -1 for a self-loop."""
    starts = starts if nonzero is None else nonzero.searchsorted(starts)
    widths = gather_values(np.diff(starts), source_of_row, 1)
    row_ptr = arrays.compute_offsets(widths)
    is_self_loop = source_of_row < 0
    if nonzero is None:
        continues_run = np.diff(source_of_row) == 1
        np.copyto(continues_run, is_self_loop[1:], where=is_self_loop[:-1])
        run_starts = np.flatnonzero(np.append(True, ~continues_run))
        if len(run_starts) * MIN_MEAN_RUN_LENGTH <= row_ptr[-1]:
            firsts = gather_values(starts, source_of_row[run_starts], -1)
            lengths = np.diff(row_ptr[run_starts], append=row_ptr[-1])
            return row_ptr, list(zip(firsts.tolist(), lengths.tolist(), strict=True))
    entries = (starts[source_of_row] - row_ptr[:-1]).repeat(widths)
    entries += np.arange(len(entries))
    entries[row_ptr[:-1][is_self_loop]] = -1
    return row_ptr, entries if nonzero is None else gather_values(nonzero, entries, -1)


def _validate_probabilities(layout: Layout, positive: bool, normalize: bool) -> FloatArray:
    """Check the rows, and make them sum to 1. `positive` says that every entry is positive."""
    probabilities, starts = layout.dynamics.probabilities, layout.dynamics.row_ptr
    if (empty := starts[1:] == starts[:-1]).any():
        cause = f"the probabilities of {layout.describe_row(int(empty.argmax()))} sum to 0, not 1"
        hint = "add a successor, forbid it with a signal of -inf, or list its state in"
        raise ValueError(f"{cause}; {hint} terminal=")
    if positive and not normalize:
        # On failure, look for an invalid entry first: it gives a more specific error than the sum.
        with suppress(ValueError):
            return correct_row_sums(probabilities, starts, layout.describe_row)
    distributions.check_probabilities(probabilities, layout.describe_entry, normalize)
    return correct_row_sums(probabilities, starts, layout.describe_row, normalize)
