"""Renumbers a model whose states are in no useful order, so that passes read memory locally.

The new order is breadth first (Cuthill and McKee, 1969). It depends only on the graph, so related
problems share it and their warm starts stay valid. Each row keeps the order of its entries, and so
its rounding errors.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import Dynamics, gather_group_members
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import BasePolicy, MixedPolicy, Policy, TimedPolicy, TwoPhasePolicy
from cmdpfast._problem.standard_form import StandardForm

MIN_RENUMBERED_STATES = 50_000  # the values of fewer stay in the L2 cache in any order

SAMPLE_STATES, MAX_LOCAL_JUMP = 64, 1 / 256
"""A numbering is scattered if the mean successors of most sampled pairs of consecutive states
differ by more than this fraction of the states."""

MAX_FRONTIER_FRACTION = 0.25
"""A search that queues a larger fraction of the states finds no locality, as in an expander."""


class Renumbering:
    """A copy of a model's transitions with the states in another order.

    Attributes
    ----------
    source_states, source_rows : the original index of each new state and row.
    """

    def __init__(self, original: Dynamics, source_states: IndexArray) -> None:
        self.source_states, count = source_states, original.state_count
        self._new_states = np.empty(count, np.int32)
        self._new_states[source_states] = np.arange(count, dtype=np.int32)
        rows, stops = np.ones(original.row_count, np.bool_), np.zeros(count, np.bool_)
        arrays = original.kernels.build_quotient(rows, self._new_states, stops)
        state_ptr, row_ptr, successors, probabilities, self.source_rows = arrays
        row_ptr = row_ptr.astype(original.row_ptr.dtype, copy=False)
        self.dynamics = Dynamics(state_ptr, row_ptr, successors, probabilities)

    def map_form(self, form: StandardForm) -> StandardForm:
        initial, terminal = map(self._map_states, (form.model.initial, form.model.terminal))
        model = Model._from_dynamics(self.dynamics, {}, initial, terminal)
        # Terms that share a signal must still do so, for a pass to read it once.
        signals = {id(term.coefficients): term.coefficients for term in form.terms}
        mapped = {key: signal.take(self.source_rows, axis=-1) for key, signal in signals.items()}
        terms = [replace(term, coefficients=mapped[id(term.coefficients)]) for term in form.terms]
        terms = [
            t if t.final is None else replace(t, final=self._map_states(t.final)) for t in terms
        ]
        return replace(form, model=model, terms=tuple(terms))

    def _map_states(self, by_state: AnyArray) -> AnyArray:
        return by_state.take(self.source_states)

    def lift_states(self, by_state: FloatArray) -> FloatArray:
        """An array over the new states, as one over the original states."""
        return by_state.take(self._new_states)

    def lift_rows(self, by_row: FloatArray) -> FloatArray:
        """The same for an array whose last axis is over rows."""
        lifted = np.empty_like(by_row)
        lifted[..., self.source_rows] = by_row
        return lifted

    def lift_policy(self, policy: BasePolicy, model: Model) -> BasePolicy:
        """A solver's `policy` for the copy, as one for the original `model`."""
        if isinstance(policy, MixedPolicy):
            components = [self.lift_policy(component, model) for component in policy.components]
            return MixedPolicy._from_exact_weights(policy.weights, components)
        if isinstance(policy, TwoPhasePolicy):
            first, then = (self._lift_stationary(p, model) for p in (policy._first, policy.then))
            return TwoPhasePolicy._from_phases(first, self.lift_states(policy.switch), then)
        if isinstance(policy, Policy):
            return self._lift_stationary(policy, model)
        assert isinstance(policy, TimedPolicy)
        table = policy._rows
        rows, probabilities = np.empty_like(table.indices), np.empty_like(table.data)
        for step in range(policy.steps):
            span = slice(*table.indptr[step : step + 2])
            rows[span], probabilities[span] = self._lift_support(*policy._get_step_rows(step))
        lifted = sp.csr_array((probabilities, rows, table.indptr), table.shape)
        return TimedPolicy._from_rows(model, lifted)

    def _lift_stationary(self, policy: Policy, model: Model) -> Policy:
        rows, probabilities = self._lift_support(*policy._support)
        if policy._choices.probabilities is None:
            return Policy._from_choices(model, SparsePolicy(rows))
        return Policy._from_choices(model, model._dynamics.build_sparse_policy(rows, probabilities))

    def _lift_support(
        self, rows: AnyArray, probabilities: FloatArray
    ) -> tuple[IndexArray, FloatArray]:
        """Ascending original rows, and their probabilities. Few of those differ from 1."""
        sources, fractional = self.source_rows.take(rows), np.flatnonzero(probabilities != 1)
        ascending, lifted = np.sort(sources), np.ones(len(rows))
        lifted[ascending.searchsorted(sources[fractional])] = probabilities[fractional]
        return ascending, lifted


_renumberings: WeakKeyDictionary[Dynamics, Renumbering | None] = WeakKeyDictionary()


def find_renumbering(dynamics: Dynamics) -> Renumbering | None:
    """None if the model is small or local, or has no local order. It lives as long as the model."""
    if dynamics.state_count < MIN_RENUMBERED_STATES:
        return None
    if dynamics not in _renumberings:
        order = find_local_order(dynamics) if is_scattered(dynamics) else None
        _renumberings[dynamics] = None if order is None else Renumbering(dynamics, order)
    return _renumberings[dynamics]


def is_scattered(dynamics: Dynamics) -> bool:
    """Whether consecutive states read distant values. Short strides suit the cache."""
    count = dynamics.state_count
    states = np.random.default_rng(0).integers(count - 1, size=(SAMPLE_STATES, 1))
    offsets = dynamics.row_ptr[dynamics.state_ptr[states + np.arange(3)]].ravel()
    ptr, entries = gather_group_members(offsets, np.flatnonzero(np.arange(len(offsets)) % 3 < 2))
    means = np.add.reduceat(dynamics.successors[entries], ptr[:-1], dtype=float) / np.diff(ptr)
    return bool(np.median(np.abs(means[1::2] - means[::2])) > MAX_LOCAL_JUMP * count)


def find_local_order(dynamics: Dynamics) -> IndexArray | None:
    """The states in breadth-first order; those that the first search misses, by their anchors."""
    max_frontier = int(MAX_FRONTIER_FRACTION * dynamics.state_count)
    if (search := dynamics.kernels.order_breadth_first(max_frontier)) is None:
        return None
    order, anchors = search
    return order.take(anchors.take(order).argsort(kind="stable"))
