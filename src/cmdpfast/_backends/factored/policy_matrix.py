"""A policy's transition matrix as a linear operator, and graph searches that need only products."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.factored.dynamics import FactoredDynamics
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, IndexArray, Labelling

MAX_SUCCESSOR_FRACTION = 0.7  # a restriction to more of the states costs more than it saves


class PolicyMatrix:
    """P_π on the ascending `states`, which the policy never leaves; None is every state.

    Vectors have an element for each of `states`. The rows of `stopped` states are zero.
    """

    def __init__(
        self,
        dynamics: FactoredDynamics,
        backend: Backend,
        choices: SparsePolicy,
        states: AnyArray | None = None,
        stopped: BoolArray | None = None,
    ) -> None:
        self.backend, self.states = backend, states
        self._dynamics, self._choices = dynamics, choices
        self.size = dynamics.state_count if states is None else len(states)
        rows, sources, self._weights = dynamics.select_choices(choices, states)
        self.product = dynamics.select_rows(rows)
        self.is_stochastic = stopped is None
        if stopped is not None:
            self._weights = np.where(
                stopped[sources], 0.0, 1.0 if self._weights is None else self._weights
            )
        self._sources: AnyArray | None = None  # each row's position, if a state has several rows
        if len(rows) > self.size:
            self._sources = sources if states is None else states.searchsorted(sources)

    @cached_property
    def _operand(self) -> tuple[FloatArray, AnyArray]:
        """A permuted operand of `product`, which is zero outside `states`, and their indices."""
        assert self.states is not None
        return np.zeros(self._dynamics.state_count), self.product.permute_columns(self.states)

    def multiply(self, x: FloatArray) -> FloatArray:
        if self.states is None:
            return self.compute_expectations(x)
        operand, indices = self._operand
        operand[indices] = x
        return self._sum_by_state(self.product.multiply_permuted(self.backend.thread_pool, operand))

    def compute_expectations(self, values: FloatArray) -> FloatArray:
        """The product with `values`, which has an element for every state of the model."""
        return self._sum_by_state(self.product.multiply(self.backend.thread_pool, values))

    def _sum_by_state(self, by_row: FloatArray) -> FloatArray:
        if self._weights is not None:
            by_row *= self._weights
        if self._sources is None:
            return by_row
        return np.asarray(np.bincount(self._sources, by_row, self.size), np.float64)

    def multiply_transposed(self, mass: FloatArray) -> FloatArray:
        flows = mass if self._sources is None else mass.take(self._sources)
        flows = flows if self._weights is None else flows * self._weights
        inflow = self.product.multiply_transposed(self.backend.thread_pool, flows)
        return inflow if self.states is None else inflow.take(self.states)

    def restrict_to_successors(self) -> PolicyMatrix | None:
        """The matrix on the states that have a predecessor; None if those are most of `states`."""
        is_successor = self.product.find_nonzero_columns(self.backend.thread_pool)
        if np.count_nonzero(is_successor) > MAX_SUCCESSOR_FRACTION * self.size:
            return None
        states = np.flatnonzero(is_successor)
        return PolicyMatrix(self._dynamics, self.backend, self._choices, states)

    def find_recurrent_classes(self) -> Labelling:
        """Their number, and each state's class or -1, by forward and backward searches.

        A state is recurrent if every state that it reaches can reach it. Otherwise one that cannot
        is tried next (Xie and Beerel 1998).
        """
        labels, count = np.full(self.size, -1, np.int32), 0
        unassigned = np.ones(self.size, np.bool_)  # these reach no class found so far
        pivot = 0
        while unassigned.any():
            depths = self._search_from(pivot, self.multiply_transposed)
            ancestors = self._search_from(pivot, self.multiply) >= 0
            unassigned = unassigned & ~ancestors
            candidates = (depths >= 0) & unassigned
            if ancestors[depths >= 0].all():
                labels[depths >= 0] = count
                count += 1
            if candidates.any():
                pivot = int(np.where(candidates, depths, -1).argmax())
            else:
                pivot = int(unassigned.argmax())
        return count, labels

    def _search_from(self, root: int, multiply: Callable[[FloatArray], FloatArray]) -> IndexArray:
        """Each state's breadth-first depth, or -1."""
        depths, depth = np.full(self.size, -1, np.int32), 0
        frontier = np.arange(self.size) == root
        while frontier.any():
            depths[frontier], depth = depth, depth + 1
            frontier = (multiply(frontier.astype(np.float64)) > 0) & (depths < 0)
        return depths


def scatter_values(values: AnyArray, states: AnyArray, count: int, fill: float = 0) -> AnyArray:
    out = np.full(count, fill, values.dtype)
    out[states] = values
    return out


def find_reachable_states(
    dynamics: FactoredDynamics,
    backend: Backend,
    choices: SparsePolicy,
    roots: FloatArray,
    max_depth: float = math.inf,
) -> AnyArray | None:
    """The states that a policy reaches from `roots`; None if some are beyond `max_depth` steps."""
    reached, depth = roots != 0, 0
    frontier = np.flatnonzero(reached)
    while len(frontier):
        if (depth := depth + 1) > max_depth:
            return None
        backend.check_interrupt()
        successors = _list_successors(
            dynamics, backend, dynamics.select_choices(choices, frontier).rows
        )
        frontier = np.sort(np.unique_values(successors[~reached[successors]]))
        reached[frontier] = True
    return np.flatnonzero(reached)


def _list_successors(dynamics: FactoredDynamics, backend: Backend, rows: AnyArray) -> AnyArray:
    """With repeats. A product costs a pass over all states, so a few rows are expanded instead."""
    selected = dynamics.find_factor_rows(rows)
    if dynamics.count_entries(selected) <= dynamics.state_count / 8:
        return dynamics.expand_rows(selected)[1]
    return np.flatnonzero(dynamics.select_rows(rows).find_nonzero_columns(backend.thread_pool))
