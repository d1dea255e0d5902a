"""Any policy as one table: the rows that match an agent's memory give its action probabilities.

A table is generated in chunks, so that a preview needs only the first. Until `build_policy_table`
joins them, a chunk identifies state and action by one column, "row", of the model's dynamics.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, LevelArray, Window
from cmdpfast._model import frames
from cmdpfast._model.frames import INTERVAL_SUFFIXES, Columns, count_rows, deduplicate_names
from cmdpfast._model.model import Model
from cmdpfast._problem.discretisation import Discretizers, get_window_shape, list_window_levels

TableChunks = Iterator[Columns]
type FlagTrigger = (
    BoolArray | str
)  # the states that set a flag, or a signal whose nonzero values do
type ComponentTable = tuple[float, TableChunks, tuple[FlagTrigger, ...]]  # weight, chunks, flags


def build_policy_table(model: Model, parts: list[ComponentTable], max_rows: int | None) -> Columns:
    """The whole table, or its first `max_rows` rows."""
    chunks = []
    for chunk in _iter_component_chunks(model, parts):
        is_terminal = model.terminal[model._dynamics.find_states(chunk["row"])]
        chunks.append(_take_rows(chunk, np.flatnonzero(~is_terminal)[:max_rows]))
        if max_rows is not None:
            max_rows -= count_rows(chunks[-1])
        if max_rows == 0:
            break
    table: Columns = {}
    for name, column in frames.concatenate_tables(chunks).items():
        if name == "row":
            pairs = column if model._pair_of_row is None else model._pair_of_row[column]
            table |= frames.build_pair_columns(model, pairs)
        else:
            table[name] = column
    return table


def _iter_component_chunks(model: Model, components: Sequence[ComponentTable]) -> TableChunks:
    for index, (weight, chunks, sets) in enumerate(components):
        labels = {"component": index, "weight": weight} if len(components) > 1 else {}
        for chunk in _add_flag_columns(model, sets, chunks) if sets else chunks:
            yield {name: np.full(count_rows(chunk), x) for name, x in labels.items()} | chunk


def _add_flag_columns(
    model: Model, sets: Sequence[FlagTrigger], chunks: TableChunks
) -> TableChunks:
    names = deduplicate_names([_get_set_name(model, *numbered) for numbered in enumerate(sets)])
    for chunk in chunks:
        flags, rows = np.divmod(chunk["row"].astype(np.int64), model._dynamics.row_count)
        entered = {f"entered_{name}": flags >> bit & 1 for bit, name in enumerate(names)}
        states = model._dynamics.row_to_state[rows]
        consistent = [
            (flags >> bit & 1) >= (0 if isinstance(inside, str) else inside[states])
            for bit, inside in enumerate(sets)
        ]
        yield _take_rows(entered | chunk | {"row": rows}, np.logical_and.reduce(consistent))


def _get_set_name(model: Model, index: int, inside: FlagTrigger) -> str:
    if isinstance(inside, str):
        return inside
    for name, mask in model.sets.items():
        if np.array_equal(model._names.include_terminal_copies(mask), inside):
            return name
    return str(index)


def tabulate_actions(model: Model, axes: Discretizers, window: Window, table: AnyArray) -> Columns:
    """`table` is (states, cells): the index of the action among its state's rows."""
    states, action_indices, low, high = _merge_cells_into_boxes(table, window)
    rows = model._dynamics.state_ptr[states] + action_indices.astype(np.int64)
    chunk = _build_ranges(axes, window, low, high) | {"row": rows}
    order = _argsort_boxes(axes, low, states)
    return _take_rows(chunk | {"probability": np.ones(len(rows))}, order)


def build_levelled_chunk(
    model: Model, discretizers: Discretizers, window: Window, probabilities: FloatArray
) -> Columns:
    """`probabilities` is (kinds, cells, rows): phase 1 and, if present, switching and phase 2."""
    cell_probabilities = probabilities.swapaxes(1, 2).reshape(-1, probabilities.shape[1])
    keys, values, low, high = _merge_cells_into_boxes(cell_probabilities, window)
    kind, rows = np.divmod(keys, model._dynamics.row_count)
    chunk = _build_ranges(discretizers, window, low, high) | {"row": rows}
    if len(probabilities) > 1:
        chunk = {"phase": 1 + (kind == 2)} | chunk | {"next_phase": 1 + (kind > 0)}
    order = _argsort_boxes(discretizers, low, model._dynamics.row_to_state[rows], kind == 2)
    return _take_rows(chunk | {"probability": values}, order[values[order] > 0])


def _merge_cells_into_boxes(
    values: AnyArray, window: Window
) -> tuple[AnyArray, AnyArray, LevelArray, LevelArray]:
    """The key, value and (boxes, axes) level bounds of constant boxes that cover (keys, cells)."""
    cells, width = values.shape[1], (1, *get_window_shape(window))[-1]
    lines = values.reshape(-1, width)
    is_run_start = np.ones(lines.shape, np.bool_)
    is_run_start[:, 1:] = lines[:, 1:] != lines[:, :-1]
    firsts = np.flatnonzero(is_run_start)
    lasts = np.append(firsts[1:], lines.size) - 1
    keys, box_values, levels = firsts // cells, lines.ravel()[firsts], list_window_levels(window)
    low, high = levels[firsts % cells], levels[lasts % cells]
    for axis in reversed(range(len(window) - 1)):
        other_levels = np.delete(np.hstack([low, high]), [axis, len(window) + axis], axis=1)
        group_keys: list[AnyArray] = [keys, box_values, *other_levels.T]
        order = np.lexsort([low[:, axis], *group_keys])
        matches = np.all([key[order[1:]] == key[order[:-1]] for key in group_keys], axis=0)
        adjacent = matches & (low[order[1:], axis] == high[order[:-1], axis] + 1)
        firsts, lasts = order[np.append(True, ~adjacent)], order[np.append(~adjacent, True)]
        keys, box_values, low, high = keys[firsts], box_values[firsts], low[firsts], high[lasts]
    return keys, box_values, low, high


def _build_ranges(axes: Discretizers, window: Window, low: LevelArray, high: LevelArray) -> Columns:
    """Boxes of levels as ranges of sums. Each ends between levels, so rounding cannot cross it."""
    ranges: Columns = {}
    names = deduplicate_names([discretizer.signal for discretizer in axes])
    for axis, (name, discretizer) in enumerate(zip(names, axes, strict=True)):
        # A level outside the window maps to the nearest cell, so the outer ranges are unbounded.
        lower_ends = np.where(low[:, axis] == window[axis, 0], -np.inf, low[:, axis] - 0.5)
        upper_ends = np.where(high[:, axis] == window[axis, 1], np.inf, high[:, axis] + 0.5)
        ends = (lower_ends, upper_ends) if discretizer.unit > 0 else (upper_ends, lower_ends)
        if not discretizer.exact:
            ranges[f"{name}_unit"] = np.full(len(low), discretizer.unit)
        for suffix, levels in zip(INTERVAL_SUFFIXES, ends, strict=True):
            ranges[name + suffix] = levels * discretizer.unit
    return ranges


def _argsort_boxes(discretizers: Discretizers, low: LevelArray, *keys: AnyArray) -> AnyArray:
    """The order of the boxes by `keys`, the last one first, and then by their sums."""
    signed_levels = low * np.sign([discretizer.unit for discretizer in discretizers]).astype(int)
    return np.lexsort([*signed_levels.T[::-1], *keys])


def _take_rows(chunk: Columns, rows: AnyArray) -> Columns:
    return {name: column[rows] for name, column in chunk.items()}
