"""Build and validate the saved form of an interval policy."""

import math
from typing import Any

import numpy as np

from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_group_indices
from cmdpfast._io.storage.checks import check_condition, check_elements, check_finite, check_shape
from cmdpfast._model.model import Model
from cmdpfast._policies.interval_policy import (
    MAX_HALVINGS,
    IntervalPolicy,
    IntervalTable,
    LevelGrid,
    SumSpec,
)
from cmdpfast._problem.discretisation import get_stored_values
from cmdpfast._transforms.augmentation.size_limits import MAX_AUGMENTATION_STEPS, MIN_RELATIVE_UNIT


def build_level_grid(**fields: Any) -> LevelGrid:
    grid = LevelGrid(**fields)
    check_condition(0 < grid.unit < math.inf, f"unit is {grid.unit}, not finite and positive")
    check_condition(
        0 < grid.steps <= MAX_AUGMENTATION_STEPS,
        f"steps is {grid.steps}, not from 1 to {MAX_AUGMENTATION_STEPS}",
    )
    is_range = -math.inf < grid.min_start <= grid.max_start < math.inf
    check_condition(
        is_range, f"min_start={grid.min_start} to max_start={grid.max_start} is no finite range"
    )
    check_condition(
        grid.max_halvings <= MAX_HALVINGS,
        f"max_halvings is {grid.max_halvings}, more than {MAX_HALVINGS}",
    )
    return grid


def build_version4_grid(is_graded: bool, **fields: Any) -> LevelGrid:
    return build_level_grid(max_halvings=MAX_HALVINGS * is_graded, **fields)


def build_interval_policy(
    model: Model,
    signal: str,
    sign: float,
    discount: float,
    interval_starts: AnyArray,
    upper_ends: FloatArray,
    actions: IndexArray,
    **fields: Any,
) -> IntervalPolicy:
    check_condition(signal in model._signals, f"model has no signal {signal!r}")
    check_condition(sign in (-1, 1), f"sign is {sign}, not 1 or -1")
    is_discount = 0 < discount < 1 or (discount == 1 and not fields["repeats"])
    check_condition(
        is_discount, f"discount={discount} is out of range for repeats={fields['repeats']}"
    )
    table = IntervalTable(interval_starts.astype(np.int64), upper_ends, actions)
    _check_table(model, table)
    policy = IntervalPolicy(model, SumSpec(signal, int(sign), discount), table, **fields)
    check_shape(policy.thresholds, (len(policy.thresholds), 2), "thresholds")
    check_finite(policy.thresholds, "thresholds")
    grid, ends = policy.grid, upper_ends[upper_ends < np.inf]
    max_cost = np.abs(get_stored_values(model, signal)).max()
    levels = np.array(
        [max_cost, policy.start_level, grid.min_start, grid.max_start, *policy.thresholds[:, 1]]
    )
    is_resolved = np.abs(np.append(levels, ends)) * MIN_RELATIVE_UNIT**1.25 <= grid.unit
    check_condition(is_resolved.all(), f"unit={grid.unit} is too small for the policy's levels")
    return policy


def _check_table(model: Model, table: IntervalTable) -> None:
    ptr, ends = table.ptr, table.upper_ends
    has_layers = len(ptr) > 1 and (len(ptr) - 1) % model.n_states == 0
    is_partition = (
        has_layers and ptr[0] == 0 and ptr[-1] == len(ends) and (ptr[:-1] < ptr[1:]).all()
    )
    check_condition(
        is_partition,
        f"interval_starts must rise from 0 to {len(ends)}, in layers of {model.n_states} states",
    )
    check_shape(table.actions, ends.shape, "actions")
    is_last = np.zeros(len(ends), np.bool_)
    is_last[ptr[1:] - 1] = True
    is_ordered = np.where(is_last, ends == np.inf, (-np.inf < ends) & (ends < np.roll(ends, -1)))
    check_elements(
        is_ordered, "upper_ends must ascend to infinity in each state, but not at index {}"
    )
    counts = np.diff(model._dynamics.state_ptr)[compute_group_indices(ptr) % model.n_states]
    check_elements(
        (table.actions >= 0) & (table.actions < counts), "actions is out of range at index {}"
    )
