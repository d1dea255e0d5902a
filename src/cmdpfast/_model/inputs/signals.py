"""Read each form of signal, find the pairs that it forbids, and convert it to row order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from cmdpfast._core import array_validation as arrays
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._model import signals as markers
from cmdpfast._model.inputs.distributions import iter_row_blocks
from cmdpfast._model.inputs.layout import Allgather, Layout, Pairs, compute_row_means, gather_values
from cmdpfast._model.inputs.matrices import Matrix, convert_matrix
from cmdpfast._model.inputs.names import Names, align_to_labels
from cmdpfast._model.signals import PerOutcome, PerState, PerStep, RowSignal, Signal, StateSignal


def to_outcome_signal(values: FloatArray, starts: NDArray[Any]) -> Signal:
    """A signal from (entries,) values, by pair if no pair's outcomes differ in it."""
    if len(values) == 0 or (starts[1:] == starts[:-1]).any():
        return PerOutcome(values)
    for _, span, offsets in iter_row_blocks(starts):
        differs = values[span][1:] != values[span][:-1]
        differs[offsets[1:-1] - 1] = False
        if differs.any():
            return PerOutcome(values)
    return values.take(starts[:-1])


class StepValues(NamedTuple):
    """One step of a signal, in the order of the transition matrix."""

    values: NDArray[Any]  # (pairs,) or (entries,)
    # The pairs with an all-zero row and a value of -inf, which no entry can hold.
    forbidden_pairs: NDArray[np.intp] = arrays.set_read_only(np.empty(0, np.intp))


class DenseOutcomes(NamedTuple):
    """(states, actions, states) Values by outcome, whose shape has been checked."""

    values: NDArray[Any]


@dataclass(frozen=True, eq=False)
class PairSignal:
    """A signal in the caller's order, which may still hold infinities and NaN."""

    name: str
    values: FloatArray  # (pairs,) or (entries,), after a leading axis of steps if it has one
    by_outcome: bool
    finite: bool
    forbidden: BoolArray  # (pairs,) whether the signal is -inf with positive probability

    def to_row_signal(self, layout: Layout) -> RowSignal:
        """Convert to row order. Only the values that `layout` selects must be finite."""
        sources = layout.source_of_entry if self.by_outcome else layout.source_of_row
        values = gather_values(self.values, sources, 0)
        if not self.finite and (invalid := ~np.isfinite(values)).any():
            time, row = divmod(int(invalid.argmax()), values.shape[-1])
            row = arrays.find_group_index(layout.dynamics.row_ptr, row) if self.by_outcome else row
            value = "NaN" if np.isnan(values[invalid][0]) else "+inf"
            location = layout.describe_row(row) + (f" at step {time}" if values.ndim == 2 else "")
            hint = "pass a finite value, or -inf (even in a cost) to forbid the pair"
            raise ValueError(f"signal {self.name!r} is {value} for {location}; {hint}")
        if self.by_outcome:
            return RowSignal(compute_row_means(layout.dynamics, values), values)
        return RowSignal(values)


def check_signal_names(signals: Any) -> None:
    if not isinstance(signals, Mapping):
        raise TypeError(f"signals must map names to values; got a {type(signals).__name__}")
    for name in signals:
        if not isinstance(name, str):
            raise TypeError(f"a signal's name must be a string, not {name!r}")


def prepend_reward(reward: Any, signals: Any) -> dict[str, Any]:
    """Another library's `reward` under the name "reward", followed by `signals`."""
    signals = {} if signals is None else signals
    check_signal_names(signals)
    if "reward" in signals:
        raise ValueError("signal name 'reward' is reserved for the imported reward; rename it")
    return {"reward": reward, **signals}


def parse_signal_names(input_names: Any) -> list[str] | None:
    if input_names is None:
        return None
    if isinstance(input_names, Mapping | set | frozenset) or not isinstance(input_names, Iterable):
        raise TypeError(f"signals must be a list of names, not a {type(input_names).__name__}")
    names = [input_names] if isinstance(input_names, str) else list(input_names)
    check_signal_names(dict.fromkeys(names))
    if len(set(names)) < len(names):
        raise ValueError(f"signals has duplicate name {max(names, key=names.count)!r}")
    return names


def list_steps(name: str, signal: Signal) -> list[tuple[str, markers.StepSignal]]:
    """Each step of a `per_step` signal, or else the signal, with its description for errors."""
    if isinstance(signal, PerStep):
        return [(f"signal {name!r} at step {t}", step) for t, step in enumerate(signal.steps)]
    return [(f"signal {name!r}", signal)]


def is_outcome_dependent(signal: markers.StepSignal) -> bool:
    terms = markers.list_terms(signal)
    return any(isinstance(term, PerOutcome | markers.OnEntry) for term in terms)


def check_forbidden_steps(name: str, by_step: BoolArray, always: BoolArray, pairs: Pairs) -> None:
    """Reject a pair that (steps, pairs) `by_step` forbids, unless it is `always` forbidden."""
    if (partial := by_step.any(axis=0) & ~always).any():
        pair = pairs.describe_pair(int(partial.argmax()))
        hint = "forbid the pair at every step, or use a per-step cost with a budget of 0"
        raise ValueError(f"signal {name!r} is -inf for {pair} at only some steps; {hint}")


def check_no_new_forbidden(name: str, newly_forbidden: BoolArray, pairs: Pairs) -> None:
    if newly_forbidden.any():
        pair = pairs.describe_pair(int(newly_forbidden.argmax()))
        hint = "to forbid another pair, build a new model"
        raise ValueError(f"signal {name!r} is -inf for {pair}; {hint}")


def parse_signal(name: str, signal: Signal, matrix: Matrix, pairs: Pairs, copy: bool) -> PairSignal:
    steps = list_steps(name, signal)
    is_array = isinstance(signal, np.ndarray)
    by_outcome = not is_array and any(is_outcome_dependent(step) for _, step in steps)
    forbidden = np.zeros(matrix.shape[0], np.bool_)
    if isinstance(signal, PerStep):
        values = np.empty((len(steps), len(matrix.values) if by_outcome else matrix.shape[0]))
        for time, (description, step) in enumerate(steps):
            values[time], forbidden_pairs = _parse_as(by_outcome, step, description, matrix, pairs)
            forbidden[forbidden_pairs] = True
    else:
        values, forbidden_pairs = parse_step_signal(signal, f"signal {name!r}", matrix, pairs)
        values = arrays.to_contiguous(values, np.float64, copy)
        forbidden[forbidden_pairs] = True
    if not (finite := bool(np.isfinite(values).all())):
        infinite = np.atleast_2d(values == -np.inf)
        if by_outcome:
            times, entries = np.nonzero(infinite & (matrix.values != 0))
            infinite = np.zeros((len(steps), matrix.shape[0]), np.bool_)
            infinite[times, matrix.compute_entry_rows()[entries]] = True
        forbidden |= infinite.all(axis=0)
        check_forbidden_steps(name, infinite, forbidden, pairs)
    return PairSignal(name, values, by_outcome, finite, forbidden)


def parse_state_values(signal: StateSignal, description: str, names: Names) -> NDArray[Any]:
    """(states,) The values of `per_state` or `on_entry`, in the order of the states."""
    aligned = align_to_labels(signal.values, names.state_labels, description)
    values = arrays.to_real_array(aligned, description)
    hint = f"{signal!r} takes one value for each state"
    arrays.check_shape(values, (names.states,), description, hint)
    return values


def parse_action_values(
    signal: markers.PerAction, description: str, names: Names, actions: NDArray[Any]
) -> NDArray[Any]:
    """The value of `per_action` for each of `actions`, which are as the model stores them."""
    if isinstance(signal.values, Mapping):
        distinct, inverse = np.unique(actions, return_inverse=True)
        ids = list(map(names.get_action_id, distinct))
        if missing := [action for action in ids if action not in signal.values]:
            raise ValueError(f"{description} has no value for action {missing[0]!r}; add one")
        return arrays.to_real_array([signal.values[action] for action in ids], description)[inverse]
    if actions.dtype.kind == "U" or actions.min(initial=0) < 0:
        cause = f"{description} lists values by position, but the actions are not 0, 1, ..."
        raise TypeError(f"{cause}; pass per_action a dict from actions to values")
    labels = names.action_labels
    values = arrays.to_real_array(align_to_labels(signal.values, labels, description), description)
    count = int(actions.max(initial=0)) + 1 if labels is None else len(labels)
    arrays.check_shape(values, (count,), description, f"{signal!r} takes one value for each action")
    return values.take(actions)


def _parse_as(
    by_outcome: bool, signal: Any, description: str, matrix: Matrix, pairs: Pairs
) -> StepValues:
    """`parse_step_signal`, with a value by entry if `by_outcome`, whatever the signal's form."""
    step = parse_step_signal(signal, description, matrix, pairs)
    if not by_outcome or is_outcome_dependent(signal):
        return step
    forbidden_pairs = matrix.zero_rows[step.values[matrix.zero_rows] == -np.inf]
    return StepValues(step.values.repeat(np.diff(matrix.starts)), forbidden_pairs)


def _parse_sum(
    signal: markers.SignalSum, description: str, matrix: Matrix, pairs: Pairs
) -> StepValues:
    by_outcome = is_outcome_dependent(signal)
    terms = [_parse_as(by_outcome, term, description, matrix, pairs) for term in signal.terms]
    total = np.zeros(len(terms[0].values))
    with np.errstate(invalid="ignore"):  # opposite infinities are reported as NaN
        for term in terms:
            total += term.values
    return StepValues(total, np.concatenate([term.forbidden_pairs for term in terms]))


def parse_step_signal(signal: Any, description: str, matrix: Matrix, pairs: Pairs) -> StepValues:
    if isinstance(signal, markers.SignalSum):
        return _parse_sum(signal, description, matrix, pairs)
    if isinstance(signal, markers.PerAction):
        return StepValues(parse_action_values(signal, description, pairs.names, pairs.action))
    if isinstance(signal, PerOutcome):
        return _parse_outcomes(signal.values, description, matrix, pairs)
    if isinstance(signal, StateSignal):
        states = pairs.state if isinstance(signal, PerState) else matrix.columns
        return StepValues(parse_state_values(signal, description, pairs.names).take(states))
    hint = "an unmarked signal has one value for each pair; use per_state, per_outcome or per_step"
    is_matrix = getattr(signal, "ndim", 0) == 2 and sp.issparse(signal)
    values = signal if is_matrix else arrays.to_real_array(signal, description)
    arrays.check_shape(values, matrix.shape[:1], description, hint)
    return StepValues(values)


def gather_dense_outcomes(values: NDArray[Any], matrix: Matrix) -> StepValues:
    """The value of each entry, from a (pairs, states) or a (states, actions, states) array."""
    rows = matrix.compute_entry_rows()
    indices = (rows,) if values.ndim == 2 else np.divmod(rows, values.shape[1])
    infinite = values[np.unravel_index(matrix.zero_rows, values.shape[:-1])] == -np.inf
    return StepValues(values[*indices, matrix.columns], matrix.zero_rows[infinite.any(axis=1)])


def _parse_outcomes(data: Any, description: str, matrix: Matrix, pairs: Pairs) -> StepValues:
    if isinstance(data, StepValues):  # a block's, which is parsed before its columns are renumbered
        return data
    if isinstance(data, DenseOutcomes):
        return gather_dense_outcomes(data.values, matrix)
    if isinstance(data, Matrix) or sp.issparse(data):
        table = data if isinstance(data, Matrix) else convert_matrix(data, description)
        hint = "per_outcome is shaped like the transitions"
        arrays.check_shape(table, matrix.shape, description, hint)
        values = _look_up_entries(table, description, matrix, pairs)
    else:
        aligned = align_to_labels(data, pairs.names.state_labels, description, axis=1)
        values = arrays.to_real_array(aligned, description)
        hint = "per_outcome takes a (pairs, states) matrix"
        if matrix.input_order is None or values.ndim != 1:
            hint += " (or flat values, with COO transitions)"
            arrays.check_shape(values, matrix.shape, description, hint)
            return gather_dense_outcomes(values, matrix)
        hint += ", or a value for each stored entry"
        arrays.check_shape(values, matrix.values.shape, description, hint)
        values = values[matrix.input_order]
        table = replace(matrix, values=values)
    rows = table.starts.searchsorted(np.flatnonzero(table.values == -np.inf), "right") - 1
    return StepValues(values, np.intersect1d(rows, matrix.zero_rows) if len(rows) else rows)


def _look_up_entries(table: Matrix, description: str, matrix: Matrix, pairs: Pairs) -> NDArray[Any]:
    """The table's value at each entry of the matrix, or 0 where it stores none."""
    keys = table.compute_entry_rows() * matrix.shape[1] + table.columns
    query_keys = matrix.compute_entry_rows() * matrix.shape[1] + matrix.columns
    if np.array_equal(keys, query_keys):
        return table.values
    order = keys.argsort(kind="stable")
    keys = keys[order]
    if (repeats := keys[1:] == keys[:-1]).any():
        pair, successor = divmod(int(keys[repeats.argmax()]), matrix.shape[1])
        cause = f"{description} has several values for {pairs.describe_pair(pair)} leading to state"
        hint = "use the same sparsity structure as transitions"
        raise ValueError(f"{cause} {pairs.names.get_state_id(successor)!r}; {hint}")
    indices = keys.searchsorted(query_keys)
    matched = np.append(keys, -1)[indices] == query_keys
    return gather_values(table.values[order], np.where(matched, indices, -1), 0)


def check_terminal_values(
    signals: Mapping[str, Signal], names: Names, terminal: BoolArray, allgather: Allgather | None
) -> None:
    """Reject a `per_state` value of a terminal state that is nonzero and outside the others' range.

    No step starts in a terminal state, so its value is never used. A value within the range is
    assumed to come from a formula over all states, and NaN to be a placeholder.
    """
    state_values, ranges = {}, {}
    for name, signal in signals.items():
        for description, step in list_steps(name, signal):
            terms = [term for term in markers.list_terms(step) if isinstance(term, PerState)]
            if terms:
                parts = [parse_state_values(term, description, names) for term in terms]
                values = np.sum(parts, axis=0, dtype=np.float64)
                low = values.min(where=~terminal, initial=np.inf)
                high = values.max(where=~terminal, initial=-np.inf)
                state_values[description], ranges[description] = values, (low, high)
    blocks = [ranges] if allgather is None else allgather(ranges)
    for description, values in state_values.items():
        lows, highs = np.transpose([block[description] for block in blocks if description in block])
        outside = terminal & (values != 0) & ((values < lows.min()) | (values > highs.max()))
        if outside.any():
            value, state_id = values[outside][0], names.get_state_id(int(outside.argmax()))
            cause = f"{description} is {value:.9g} in terminal state {state_id!r}"
            rule = "but per_state values of terminal states are never used"
            hint = "use cf.on_entry for a value received on entering the state, or set it to 0"
            raise ValueError(f"{cause}, outside its range over the other states, {rule}; {hint}")
