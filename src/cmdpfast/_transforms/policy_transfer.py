"""A policy on another model, whose states and actions are matched by their labels."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._backends.step_blocks import MAX_BLOCK_ENTRIES
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._model.inputs.layout import gather_values
from cmdpfast._model.inputs.names import to_python_label
from cmdpfast._model.model import Model
from cmdpfast._model.model_data import check_model
from cmdpfast._policies.interval_policy import IntervalPolicy, IntervalTable
from cmdpfast._policies.policy import (
    BasePolicy,
    FlaggedPolicy,
    MixedPolicy,
    Policy,
    TimedPolicy,
    TwoPhasePolicy,
    check_policy,
)
from cmdpfast._policies.running_cost import LevelledPolicy, LevelTablePolicy, Table, TabledPolicy
from cmdpfast._transforms.reach_flags import FlagProduct


def transfer_policy(policy: BasePolicy, model: Model, *, fallback: Any = None) -> BasePolicy:
    """The same policy on another model, such as a larger one or one with other parameters.

    States and actions are matched by their labels, or by their ids if they have none.

    Parameters
    ----------
    policy : policy
        Of any kind. The result is of the same kind.
    model : Model
    fallback : action, mapping or function from states to actions, or Policy on `model`, optional
        It acts in a state that the policy lacks, and takes the probability of an action that the
        state lacks. Without it, either case raises ValueError.

    Examples
    --------
    >>> def step(stock, order):
    ...     yield 1.0, max(stock + order - 1, 0), min(stock, 1) - 0.1 * order
    >>> small, large = (Model.explore(start, [0, 1], step) for start in (1, 3))
    >>> rule = cf.Policy.from_actions(small, {0: 1, 1: 1})
    >>> transfer_policy(rule, large, fallback=0).start().act(3)
    0
    """
    check_policy(policy, None)
    check_model(model)
    transferred = _transfer_component(policy, PairMapping(policy.model, model, fallback))
    for _, component, _ in transferred._iter_components():
        for name in {axis.signal for axis in component._meters} - model._signals.keys():
            raise ValueError(
                f"the policy depends on the running sum of {name!r}, which model lacks"
            )
    return transferred


class PairMapping:
    """Matches a source model's states and rows to a target's.

    Attributes
    ----------
    model : Model
        The target, or its product with flags. Arguments then cover every copy.
    source_states, source_rows : ndarray of int
        The match of each of the target's states and rows; -1 if it has none.
    """

    def __init__(self, source: Model, target: Model, fallback: Any) -> None:
        self.model = self._target = target
        self._source, self._fallback = source, fallback
        self.source_states = _match_states(source, target)
        self.source_rows = _match_rows(source, target, self.source_states)
        self._is_new = (self.source_states < 0) & ~target.terminal
        if not target.terminal.all() and (self.source_rows < 0).all():
            example = f"state {target._get_state_id(0)!r}, action {target._get_action_id(0)!r}"
            raise ValueError(f"policy.model has none of the pairs of model, such as {example}")
        self._target_rows = np.full(source._dynamics.row_count + 1, -1)
        self._target_rows[self.source_rows] = np.arange(len(self.source_rows))
        self._target_rows = self._target_rows[:-1]
        layout = target._dynamics
        self._has_fallback = target.terminal.copy()
        self._fallback_rows = np.zeros(layout.row_count)
        self._fallback_rows[layout.get_first_rows()[target.terminal]] = 1
        if isinstance(fallback, BasePolicy):
            if not isinstance(fallback, Policy):
                raise TypeError(f"fallback must be a stationary Policy, not {fallback!r}")
            check_policy(fallback, target)
            self._has_fallback[:], self._fallback_rows = True, fallback._rows

    def replace_model(self, product: Model) -> PairMapping:
        mapping = copy.copy(self)
        mapping.model = product
        return mapping

    def map_state_values(self, values: AnyArray) -> AnyArray:
        """(states,) The source's values, with 0 in the states that it lacks."""
        by_copy = values.reshape(-1, self._source.n_states)
        return gather_values(by_copy, self.source_states, 0).ravel()

    def map_set(self, mask: BoolArray) -> BoolArray:
        """The target's set of the same name, which may have new states; or else the same states."""
        for name, source_mask in self._source.sets.items():
            if name in self._target.sets and np.array_equal(
                self._source._build_state_mask(source_mask), mask
            ):
                return self._target.sets[name]
        indices = _match_states(self._source, self._target, include_terminal=True)
        return gather_values(mask, indices, False)

    def map_probabilities(
        self, probabilities: FloatArray, new_state_mass: float = 1.0
    ) -> FloatArray:
        """(..., rows) The fallback takes what is unmatched, and `new_state_mass` in new states."""
        source_layout, layout = self._source._dynamics, self._target._dynamics
        by_copy = probabilities.reshape(-1, source_layout.row_count)
        unmatched = np.add.reduceat(
            by_copy * (self._target_rows < 0), source_layout.state_ptr[:-1], axis=1
        )
        masses = gather_values(unmatched, self.source_states, new_state_mass)
        fallback = self._get_fallback_rows(masses.any(axis=0))
        mapped = (
            gather_values(by_copy, self.source_rows, 0) + masses[:, layout.row_to_state] * fallback
        )
        return np.asarray(mapped.reshape(*probabilities.shape[:-1], -1))

    def map_table(self, table: Table) -> Table:
        """(states, cells) The index of each action among its state's rows."""
        source_layout, layout = self._source._dynamics, self._target._dynamics
        by_copy = table.reshape(-1, source_layout.state_count, table.shape[1])
        rows = self._target_rows[source_layout.state_ptr[:-1, None] + by_copy][
            :, self.source_states
        ]
        rows[:, self.source_states < 0] = -1
        is_needed = (rows < 0).any(axis=(0, 2))
        fallback = self._get_fallback_rows(is_needed)
        fallback_rows = layout.argmax_by_state(fallback)
        if (fallback[fallback_rows] < 1)[is_needed & ~self._target.terminal].any():
            raise ValueError("fallback must be deterministic for a policy with running-cost tables")
        indices = np.where(rows < 0, fallback_rows[:, None], rows) - layout.state_ptr[:-1, None]
        dtype = np.min_scalar_type(int(np.diff(layout.state_ptr).max()) - 1)
        return np.asarray(indices.reshape(-1, table.shape[1]), dtype)

    def _get_fallback_rows(self, is_needed: BoolArray) -> FloatArray:
        """(rows,) The fallback's probabilities. It is asked only about the states that need it."""
        target, fallback = self._target, self._fallback
        for state in np.flatnonzero(is_needed & ~self._has_fallback).tolist():
            label = target._get_state_id(state)
            rows = range(*target._dynamics.state_ptr[state : state + 2].tolist())
            action_to_row = {target._get_action_id(row): row for row in rows}
            action = fallback.get(label) if isinstance(fallback, Mapping) else fallback
            action = to_python_label(action(label) if callable(action) else action)
            if action not in action_to_row:
                cause = "lacks it" if self._is_new[state] else "uses an action that it lacks"
                given = "no fallback is given" if action is None else f"fallback gives {action!r}"
                hint = f"pass fallback= with one of its actions {list(action_to_row)}"
                raise ValueError(
                    f"the policy does not cover state {label!r}: it {cause}, and {given}; {hint}"
                )
            self._fallback_rows[action_to_row[action]], self._has_fallback[state] = 1, True
        return self._fallback_rows


def _match_states(source: Model, target: Model, include_terminal: bool = False) -> AnyArray:
    """(target states,) Source indices. A state that is terminal in either needs no match."""
    if source._names.state_labels is target._names.state_labels:
        indices = np.arange(target.n_states)
        indices[source.n_states :] = -1
    else:
        source_ids, target_ids = (
            m._names.state_labels or range(m.n_states) for m in (source, target)
        )
        id_to_index = dict(zip(source_ids, range(source.n_states), strict=True))
        indices = np.array([id_to_index.get(state, -1) for state in target_ids])
    is_terminal = source.terminal[indices] | target.terminal
    return indices if include_terminal else np.where(is_terminal, -1, indices)


def _match_rows(source: Model, target: Model, source_states: AnyArray) -> AnyArray:
    action_to_code: dict[Hashable, int] = {}
    source_codes, target_codes = (_encode_actions(m, action_to_code) for m in (source, target))
    layout: RowLayout = source._dynamics
    stride = np.int64(len(action_to_code) + 1)
    keys = layout.row_to_state * stride + source_codes
    queries = source_states[target._dynamics.row_to_state] * stride + target_codes
    order = keys.argsort()
    rows = order[keys.searchsorted(queries, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[rows] == queries, rows, -1)


def _encode_actions(model: Model, action_to_code: dict[Hashable, int]) -> AnyArray:
    """(rows,) A positive code for each action's label, which is added to `action_to_code`."""
    distinct, inverse = np.unique(model.action, return_inverse=True)
    labels = map(model._names.get_action_id, distinct)
    codes = [action_to_code.setdefault(label, len(action_to_code) + 1) for label in labels]
    return model._to_rows(np.array(codes, np.int64)[inverse])


def _transfer_component(policy: BasePolicy, mapping: PairMapping) -> BasePolicy:
    model, row_count = mapping.model, mapping.model._dynamics.row_count
    match policy:
        case Policy():
            return _transfer_stationary(policy, mapping)
        case MixedPolicy():
            components = [_transfer_component(part, mapping) for part in policy.components]
            return MixedPolicy._from_exact_weights(policy.weights, components)
        case TwoPhasePolicy():
            first, then = (_transfer_stationary(p, mapping) for p in (policy._first, policy.then))
            return TwoPhasePolicy._from_phases(first, mapping.map_state_values(policy.switch), then)
        case TimedPolicy():
            length = max(MAX_BLOCK_ENTRIES // max(policy._rows.shape[1], row_count), 1)
            blocks = (policy._rows[t : t + length] for t in range(0, policy.steps, length))
            parts = [sp.csr_array(mapping.map_probabilities(block.toarray())) for block in blocks]
            table = sp.vstack([sp.csr_array((0, row_count)), *parts], format="csr")
            return TimedPolicy._from_rows(model, table)
        case FlaggedPolicy():
            sets = [model._build_state_mask(mapping.map_set(mask)) for mask in policy.sets]
            product = FlagProduct(model, [*sets, *policy.signals])
            inner_mapping = mapping.replace_model(product.model)
            return FlaggedPolicy(
                model, sets, _transfer_component(policy.inner, inner_mapping), policy.signals
            )
        case TabledPolicy():
            tables = list(map(mapping.map_table, policy._tables))
            tail = policy._tail and _transfer_stationary(policy._tail, mapping)
            return TabledPolicy(model, policy._meters, policy._windows, tables, tail)
        case IntervalPolicy():
            return replace(policy, model=model, table=_transfer_intervals(policy, mapping))
        case LevelTablePolicy():
            table = np.ascontiguousarray(mapping.map_table(policy._table.T).T)
            return LevelTablePolicy(model, policy._meters, policy._window, table)
        case LevelledPolicy():  # a new state never switches phase, which is the move of index 1
            moves = [
                mapping.map_probabilities(x, kind != 1) for kind, x in enumerate(policy._moves)
            ]
            return LevelledPolicy(model, policy._meters, policy._window, np.array(moves))
    raise TypeError(f"transfer_policy is not supported for {type(policy).__name__}")


def _transfer_intervals(policy: IntervalPolicy, mapping: PairMapping) -> IntervalTable:
    layers = []
    for index in range(policy.layer_count):
        layer = policy.table.get_layer(index, policy.model.n_states)
        counts = np.diff(layer.ptr)
        # Pad each state to the same number of intervals, by repeating its last.
        padded = layer.ptr[:-1, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        actions = mapping.map_table(layer.actions[padded].astype(np.uint32))
        sources = mapping.map_state_values(np.arange(1, len(counts) + 1)) - 1
        upper_ends = np.where(sources[:, None] < 0, np.inf, layer.upper_ends[padded][sources])
        is_kept = np.column_stack([np.ones(len(sources), np.bool_), upper_ends[:, :-1] < np.inf])
        ptr = compute_offsets(is_kept.sum(axis=1))
        layers.append(IntervalTable(ptr, upper_ends[is_kept], actions[is_kept].astype(np.int32)))
    return IntervalTable.from_layers(layers)


def _transfer_stationary(policy: Policy, mapping: PairMapping) -> Policy:
    return Policy._from_rows(mapping.model, mapping.map_probabilities(policy._rows))
