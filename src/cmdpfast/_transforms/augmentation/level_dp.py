"""Backward and forward passes over monotone levels, with no horizon. The product is never built.

Levels are counted from the start, and never decrease. So each cell of levels is a stochastic
shortest path problem on the model's own states, whose exits lead to cells already solved.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.jit import level_sweep as kernels
from cmdpfast._backends.jit.level_sweep import LevelFlows, LevelGraph, LevelPayoffs, Workspace
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray, LevelArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._policies.running_cost import Table

WORK_PER_POLL = 2**24  # in entries

MAX_CELL_WORK = 2**12
"""The entries read in one cell, relative to the model's, beyond which it mixes too slowly."""


class SlowConvergenceError(ArithmeticError):
    """Iteration over one cell, or the linear solve of the last one, did not converge."""


class LevelDP:
    def __init__(
        self, dynamics: Dynamics, shifts: LevelArray, initial: FloatArray, is_idle_row: BoolArray
    ) -> None:
        """`shifts` is (entries, axes) and nonnegative. `is_idle_row` is as in `LevelGraph`."""
        self.dynamics, self.initial = dynamics, initial
        _, labels = dynamics.find_strong_components(None, initial)
        states = labels.argsort(kind="stable")[np.count_nonzero(labels < 0) :]
        sources, successors = self._list_entry_states(), dynamics.successors
        can_stay = (shifts == 0).any(axis=1) & (sources != successors) & (labels[sources] >= 0)
        edges = np.ones(can_stay.sum(), np.bool_), (successors[can_stay], sources[can_stay])
        reverse_graph = sp.csr_array(edges, shape=(len(labels), len(labels)))
        idle_rows = np.full(len(labels), -1, np.int32)
        idle_rows[dynamics.row_to_state[is_idle_row]] = np.flatnonzero(is_idle_row)
        # Read-only arrays of fixed types, so that the kernels are compiled once.
        graph = LevelGraph(
            dynamics.state_ptr,
            dynamics.row_ptr.astype(np.int64),
            successors,
            dynamics.probabilities,
            np.ascontiguousarray(shifts),
            shifts.max(axis=0),
            reverse_graph.indptr.astype(np.int64),
            reverse_graph.indices.astype(np.int32),
            states.astype(np.int32),
            is_idle_row,
            idle_rows,
        )
        self.graph = LevelGraph._make(set_read_only(array.view()) for array in graph)

    def _list_entry_states(self) -> IndexArray:
        return self.dynamics.row_to_state.repeat(np.diff(self.dynamics.row_ptr))

    def run_backward(
        self,
        backend: Backend,
        rewards: FloatArray,
        axis_payoffs: list[FloatArray],
        slopes: FloatArray,
        resolution: float,
        last_cell: tuple[FloatArray, IndexArray],
    ) -> tuple[FloatArray, Table]:
        """(cells, states) Upper bounds on the values, and a policy that nearly attains them.

        An episode ends with the sum of `axis_payoffs` at its levels, extended by `slopes`.
        `last_cell` has the values there, without that payoff, and the row of each state.
        """
        widths, dynamics = np.array(list(map(len, axis_payoffs))), self.dynamics
        min_gains = np.zeros((len(widths), widths.max()))
        for gains, payoff, slope in zip(min_gains, axis_payoffs, slopes, strict=True):
            differences = np.append(np.diff(payoff), slope)
            gains[: len(payoff)] = np.minimum.accumulate(-differences[::-1])[::-1]
        cell_payoffs = np.ravel(sum(np.ix_(*axis_payoffs)))
        action_type = np.min_scalar_type(int(np.diff(dynamics.state_ptr).max()) - 1)
        values = np.empty((len(cell_payoffs), dynamics.state_count))
        actions = np.empty(values.shape, action_type)
        values[-1] = cell_payoffs[-1] + last_cell[0]
        actions[-1] = last_cell[1] - dynamics.get_first_rows()
        payoffs = LevelPayoffs(rewards, cell_payoffs, slopes, min_gains)
        arguments = self.graph, widths, payoffs, resolution, values, actions
        self._run_kernel(backend, partial(kernels.solve_cells, *arguments), len(values) - 2, -1)
        return values, actions

    def run_forward(
        self,
        backend: Backend,
        widths: LevelArray,
        actions: Table,
        lookup: LevelArray,
        entry_errors: FloatArray | None = None,
    ) -> LevelFlows:
        """The flows up to the last cell, where cell c takes the actions ``actions[lookup[c]]``."""
        cell_count, dynamics = math.prod(widths.tolist()), self.dynamics
        sizes = cell_count * len(self.initial), dynamics.row_count, cell_count, cell_count
        arrays = [np.zeros(size) for size in (*sizes, len(widths))]
        entry_errors = np.empty(0) if entry_errors is None else entry_errors
        errors = np.zeros(sizes[0] if len(entry_errors) else 0)
        flows = LevelFlows._make([*arrays, entry_errors, errors, np.zeros(cell_count)])
        flows.masses[: len(self.initial)] = self.initial
        chain = kernels.CellChain(
            np.zeros(dynamics.state_count + 1, np.int64),
            np.empty(dynamics.entry_count, np.int32),
            np.empty(dynamics.entry_count),
            np.zeros(dynamics.state_count),
            np.zeros(dynamics.state_count),
        )
        arguments = self.graph, widths, set_read_only(actions.view()), lookup, flows, chain
        self._run_kernel(backend, partial(kernels.propagate_cells, *arguments), 0, cell_count - 1)
        return flows

    def _run_kernel(
        self, backend: Backend, kernel: Callable[[Workspace, int], int], first: int, end: int
    ) -> None:
        """Run `kernel` from cell `first` until it reaches cell `end`."""
        graph, dynamics = self.graph, self.dynamics
        space = Workspace(
            np.array([first, 0]),
            np.full(len(graph.max_shifts), -1),
            np.empty(dynamics.entry_count, np.int64),
            np.empty(dynamics.row_count),
            np.empty(dynamics.row_count),
            graph.states.copy(),
            np.zeros(dynamics.state_count, np.bool_),
        )
        max_cell_work, cell_work = max(MAX_CELL_WORK * dynamics.entry_count, WORK_PER_POLL), 0
        while (cell := space.position[0]) != end:
            backend.check_interrupt()
            work = kernel(space, WORK_PER_POLL)
            backend.add_work(work)
            cell_work = cell_work + work if space.position[0] == cell else 0
            if cell_work >= max_cell_work:
                raise SlowConvergenceError(f"cell {cell} is open after {space.position[1]} sweeps")
