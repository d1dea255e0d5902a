"""Validate the arguments of `Model.from_factors`."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.factored.dynamics import Axis, FactoredDynamics, PostDecisionIndex
from cmdpfast._backends.factored.kronecker import Factor
from cmdpfast._core import array_validation as arrays
from cmdpfast._core.array_types import AnyArray, BoolArray
from cmdpfast._core.array_validation import find_first_true, set_read_only
from cmdpfast._model import signals as markers
from cmdpfast._model.factored.labels import ProductLabels
from cmdpfast._model.factored.signals import GridSignals, drop_broadcast_axes
from cmdpfast._model.inputs import distributions
from cmdpfast._model.inputs.matrices import Matrix, check_count, convert_matrix
from cmdpfast._model.inputs.names import Names, parse_names
from cmdpfast._model.inputs.signals import check_signal_names, list_steps
from cmdpfast._model.signals import RowSignals, Signal

ROW_INDEX_HINT = "use index[:, None] for one by state, and index[None, :] for one by action"


@dataclass(frozen=True, eq=False)
class FactoredParts:
    """The fields of a factored `Model` that are not common to all constructors."""

    dynamics: FactoredDynamics
    signals: RowSignals
    names: Names
    pair_of_row: AnyArray | None


def parse_factored_model(
    factors: Any,
    post_decision: Any,
    signals: Mapping[str, Signal],
    allowed: Any,
    labels: tuple[Any, Any],
    normalize: bool,
    copy: bool,
) -> FactoredParts:
    """`labels` holds the state labels and the action labels."""
    parsed = _parse_factors(factors, normalize, copy)
    shape = tuple(factor.column_count for factor in parsed)
    check_count(state_count := math.prod(shape), "states")
    names = parse_names(state_count, *labels)
    if names.state_labels is None and len(shape) > 1:
        names = replace(names, state_labels=ProductLabels(shape))
    tables = _parse_index_tables(post_decision, len(parsed))
    if allowed is not None:
        tables["allowed"] = _parse_allowed(allowed)
    check_signal_names(signals)
    action_count = _count_actions(tables, signals, names)
    check_count(state_count * action_count, "state-action pairs")
    tables = {name: np.atleast_2d(table) for name, table in tables.items()}
    grid_signals = GridSignals(signals, names, action_count)
    is_allowed = tables.pop("allowed", np.True_) & ~grid_signals.find_forbidden()
    mask = None if is_allowed.all() else np.broadcast_to(is_allowed, (state_count, action_count))
    indices = [
        _build_index(name, table, factor, mask, names, action_count)
        for (name, table), factor in zip(tables.items(), parsed, strict=True)
    ]
    pair_of_row = row_actions = None
    if mask is None:
        state_ptr = np.arange(state_count + 1, dtype=np.int32) * np.int32(action_count)
    else:
        if not (counts := mask.sum(axis=1)).all():
            state = names.get_state_id(int(counts.argmin()))
            cause = f"state {state!r} has no action (all of its actions are forbidden)"
            raise ValueError(f"{cause}; allow at least one in every state")
        state_ptr, pair_of_row = (
            arrays.compute_offsets(counts).astype(np.int32),
            np.flatnonzero(mask),
        )
        row_actions = (pair_of_row % action_count).astype(np.int32)
    dynamics = FactoredDynamics(state_ptr, parsed, indices, action_count, row_actions)
    return FactoredParts(dynamics, grid_signals.to_row_signals(dynamics, mask), names, pair_of_row)


def check_initial_components(initial: Any, names: Names) -> None:
    """Reject a tuple of components that is no state, which would be read as probabilities."""
    if not (isinstance(labels := names.state_labels, ProductLabels) and isinstance(initial, tuple)):
        return
    if len(initial) != names.states and labels.get(initial) is None:
        cause = f"initial is {initial}, but the components have the sizes {labels.shape}"
        raise ValueError(f"{cause}; pass an integer from 0 to its size - 1 for each")


def _parse_factors(factors: Any, normalize: bool, copy: bool) -> list[Factor]:
    if not isinstance(factors, Sequence) or isinstance(factors, str):
        kind = type(factors).__name__
        raise TypeError(f"factors must be a list of matrices and sizes, not a {kind}; use [matrix]")
    if not factors:
        raise ValueError("factors is empty; pass one for each component of the state")
    parsed: dict[int, Factor] = {}  # identical components often repeat one matrix
    for k, data in enumerate(factors):
        if id(data) not in parsed:
            parsed[id(data)] = _parse_factor(data, f"factors[{k}]", normalize, copy)
    return [parsed[id(data)] for data in factors]


def _parse_factor(data: Any, name: str, normalize: bool, copy: bool) -> Factor:
    if isinstance(data, Integral) and not isinstance(data, bool):
        if int(data) < 1:
            raise ValueError(f"{name} is {data}; the size of an identity must be at least 1")
        check_count(int(data), "states")
        return Factor.build_identity(int(data))
    data = data if sp.issparse(data) else arrays.to_real_array(data, name)
    if data.ndim != 2 or 0 in data.shape:
        expected = "a nonempty matrix, or the integer size of an identity"
        raise ValueError(f"{name} has shape {data.shape}, but must be {expected}")
    return build_factor(convert_matrix(data, name), f"row {{}} of {name}".format, normalize, copy)


def build_factor(
    matrix: Matrix, describe_row: distributions.Describe, normalize: bool, copy: bool
) -> Factor:
    """Drop the zeros of `matrix`, and check that each of its rows is a distribution."""
    starts, columns, values = matrix.starts, matrix.columns, matrix.values
    if not (len(values) and values.min() > 0):
        nonzero = np.flatnonzero(distributions.clip_negative_roundoff(values))
        starts, columns, values = nonzero.searchsorted(starts), columns[nonzero], values[nonzero]
    if (is_empty := starts[1:] == starts[:-1]).any():
        cause = f"the probabilities of {describe_row(find_first_true(is_empty))} sum to 0, not 1"
        raise ValueError(f"{cause}; every row must be a distribution")

    def describe_entry(entry: int) -> str:
        return (
            f"{describe_row(arrays.find_group_index(starts, entry))} gives column {columns[entry]}"
        )

    values = arrays.to_contiguous(values, np.float64, copy)
    distributions.check_probabilities(values, describe_entry, normalize)
    values = distributions.correct_row_sums(values, starts, describe_row, normalize)
    row_ptr = arrays.to_contiguous(starts, np.int64, copy)
    parts = row_ptr, arrays.to_contiguous(columns, np.int32, copy), values
    return Factor(matrix.shape[1], *map(set_read_only, parts))


def _parse_index_tables(post_decision: Any, factor_count: int) -> dict[str, AnyArray]:
    """Each index array, by the name that errors give it."""
    if not isinstance(post_decision, list | tuple):
        kind = type(post_decision).__name__
        raise TypeError(f"post_decision must be a list of index arrays, not a {kind}; use [index]")
    if len(post_decision) != factor_count:
        cause = (
            f"post_decision has {len(post_decision)} index arrays, but factors has {factor_count}"
        )
        raise ValueError(f"{cause}; pass one for each factor")
    tables = {}
    for k, data in enumerate(post_decision):
        name = f"post_decision[{k}]"
        tables[name] = _check_table(arrays.to_integer_array(data, name), name)
    return tables


def _parse_allowed(allowed: Any) -> BoolArray:
    mask = _check_table(arrays.to_real_array(allowed, "allowed"), "allowed")
    if mask.dtype != np.bool_ and not np.isin(mask, (0, 1)).all():
        raise TypeError(f"allowed must contain only True and False, not {np.unique(mask)}")
    return mask.astype(np.bool_, copy=False)


def _check_table(array: AnyArray, name: str) -> AnyArray:
    if array.ndim > 2 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}, but must broadcast to (states, actions)")
    return array


def _count_actions(
    tables: Mapping[str, AnyArray], signals: Mapping[str, Signal], names: Names
) -> int:
    """The length to which the action axes broadcast. Signals decide only if nothing else does.

    A vector with an element for each state decides nothing, since it is probably meant by state.
    """
    shapes = [table.shape for table in tables.values() if table.shape != (names.states,)]
    lengths = [shape[-1] for shape in shapes if shape and shape[-1] > 1]
    if names.action_labels is not None:
        lengths.insert(0, len(names.action_labels))
    count = lengths[0] if lengths else _count_signal_actions(signals)
    for name, table in tables.items():
        row_count, column_count = np.atleast_2d(table).shape
        if row_count not in (1, names.states) or column_count not in (1, count):
            source = "" if names.action_labels is None else f", with {count} action_labels"
            cause = f"{name} has shape {table.shape}, which does not broadcast to (states, actions)"
            raise ValueError(f"{cause} = {(names.states, count)}{source}; {ROW_INDEX_HINT}")
    return count


def _count_signal_actions(signals: Mapping[str, Signal]) -> int:
    steps = (step for name, signal in signals.items() for _, step in list_steps(name, signal))
    count = 1
    for term in (term for step in steps for term in markers.list_terms(step)):
        if isinstance(term, markers.PerAction):
            count = max(count, len(term.values) if isinstance(term.values, Sized) else 1)
        elif not isinstance(term, markers.MarkedSignal):
            shape = arrays.to_array(term, "a signal").shape
            count = max(count, shape[1] if len(shape) == 2 else 1)
    return count


def _build_index(
    name: str,
    table: AnyArray,
    factor: Factor,
    allowed: BoolArray | None,
    names: Names,
    action_count: int,
) -> PostDecisionIndex:
    """Check the rows that allowed pairs select, and store them along the shortest axis."""
    shape, table = (names.states, action_count), drop_broadcast_axes(table)
    if (invalid := (table < 0) | (table >= factor.row_count)).any():
        is_used = np.broadcast_to(invalid, shape) if allowed is None else invalid & allowed
        if is_used.any():
            state, action = divmod(find_first_true(is_used), action_count)
            value, pair = (
                np.broadcast_to(table, shape)[state, action],
                names.describe_pair(state, action),
            )
            factor_name = name.replace("post_decision", "factors")
            cause = f"{name} is {value} for {pair}, but {factor_name} has {factor.row_count} rows"
            hint = f"pass a row from 0 to {factor.row_count - 1}, or forbid the pair with allowed="
            raise ValueError(f"{cause}; {hint}")
        table = np.where(invalid, 0, table)
    axis: Axis
    if (table == table[:1]).all():
        axis, values = "action", np.broadcast_to(table[0], action_count)
    elif (table == table[:, :1]).all():
        axis, values = "state", table[:, 0]
    else:
        axis, values = "row", table.ravel() if allowed is None else table[allowed]
    return PostDecisionIndex(axis, set_read_only(values.astype(np.int32)))
