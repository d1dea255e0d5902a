"""Policies that depend on the accumulated sums of signals."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from types import SimpleNamespace as Memory
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator
from numpy.typing import NDArray

from cmdpfast._backends.dynamics import sample_index
from cmdpfast._core.array_types import FloatArray, LevelArray, Window
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.formatting import format_list
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import (
    BasePolicy,
    Observations,
    Policy,
    TimedPolicy,
    _RowSampler,
    read_observation,
)
from cmdpfast._policies.tables import TableChunks, build_levelled_chunk, tabulate_actions
from cmdpfast._problem.criteria import Criterion, Discounted, FiniteHorizon
from cmdpfast._problem.discretisation import Discretizers, count_window_cells, find_nearest_cell

type Table = NDArray[np.unsignedinteger[Any]]  # (states, cells) an index among the state's rows


class RunningCostPolicy(BasePolicy):
    """A policy that tracks the running sums of some signals; `solve` makes these for risk.

    Its agent needs `observe` after each `act`, with the step's undiscounted signals.
    """

    @property
    def signals(self) -> tuple[str, ...]:
        """The signals that `observe` must be given."""
        return tuple(dict.fromkeys(discretizer.signal for discretizer in self._meters))

    def _get_horizon(self) -> tuple[int, bool] | None:
        """See `get_policy_horizon`."""
        return None

    def _format_summary(self) -> str:
        return f"acts on the running {format_list(self.signals)}"


class _DiscretizedPolicy(RunningCostPolicy):
    """It counts each sum in whole units."""

    def _create_sampler(self, rng: Generator, observations: Observations) -> _RowSampler:
        memory = Memory(step=0, levels=np.zeros(len(self._meters), np.int64), switched=False)
        return partial(self._sample_row, rng, observations, memory)

    def _sample_row(self, rng: Generator, signals: Observations, memory: Memory, state: int) -> int:
        step, levels = memory.step, memory.levels
        new_levels = levels + self._compute_observed_shifts(signals, step - 1) if step else levels
        row = self._select_row(rng, memory, state, new_levels)
        memory.step, memory.levels = step + 1, new_levels
        return row

    def _compute_observed_shifts(self, observations: Observations, step: int) -> LevelArray:
        shifts = []
        for discretizer in self._meters:
            value = read_observation(observations, discretizer.signal)
            limit = abs(discretizer.unit) * 2.0**50  # so that levels cannot overflow
            shifts.append(discretizer.compute_levels(min(max(value, -limit), limit), step))
        return np.array(shifts, np.int64)

    @abstractmethod
    def _select_row(self, rng: Generator, memory: Memory, state: int, levels: LevelArray) -> int:
        """The row for this step of an episode, at these levels."""


class TabledPolicy(_DiscretizedPolicy):
    """One action for each step, state and level; after the last table, the stationary `tail`."""

    def __init__(
        self,
        model: Model,
        discretizers: Discretizers,
        windows: LevelArray,
        tables: Sequence[Table],
        tail: Policy | None,
    ) -> None:
        self.model, self._meters, self._tail = model, tuple(discretizers), tail
        self._windows, self._tables = set_read_only(windows), tuple(map(set_read_only, tables))

    @property
    def steps(self) -> int:
        """The number of steps for which it tracks the sums."""
        return len(self._tables)

    def _get_horizon(self) -> tuple[int, bool]:
        return self.steps, self._tail is not None

    def _select_row(self, rng: Generator, memory: Memory, state: int, levels: LevelArray) -> int:
        if memory.step < self.steps:
            cell = find_nearest_cell(levels, self._windows[memory.step])
            action_index = self._tables[memory.step][state, cell]
            return int(self.model._dynamics.state_ptr[state]) + int(action_index)
        if self._tail is None:
            raise ValueError(f"policy horizon steps={self.steps} exceeded; start a new episode")
        return self._tail._sample_row(rng, state)

    def _iter_table_chunks(self) -> TableChunks:
        for step, (table, window) in enumerate(zip(self._tables, self._windows, strict=False)):
            chunk = tabulate_actions(self.model, self._meters, window, table)
            yield {"step": np.full(len(chunk["row"]), step)} | chunk
        if self._tail is not None:
            window = np.zeros((len(self._meters), 2), np.int64)  # one cell, which is unbounded
            probabilities = self._tail._rows[None, None]
            chunk = build_levelled_chunk(self.model, self._meters, window, probabilities)
            yield {"step": np.full(len(chunk["row"]), self.steps)} | chunk

    def _shift_start_levels(self, levels: LevelArray) -> Self:
        """The policy that acts as this one does from accumulated `levels`."""
        windows = self._windows - levels[:, None]
        return type(self)(self.model, self._meters, windows, self._tables, self._tail)

    def _tile_states(self, model: Model, copies: int) -> Self:
        tail = self._tail and self._tail._tile_states(model, copies)
        tables = [np.tile(table, (copies, 1)) for table in self._tables]
        return type(self)(model, self._meters, self._windows, tables, tail)


class LevelledPolicy(_DiscretizedPolicy):
    """A stationary or two-phase policy on states and levels, independent of the step."""

    def __init__(self, model: Model, axes: Discretizers, window: Window, moves: FloatArray) -> None:
        """`moves` has row probabilities: (1, cells, rows); with two phases, (3, cells, rows)."""
        self.model, self._meters, self._window = model, tuple(axes), set_read_only(window)
        shape = len(moves), count_window_cells(window), model._dynamics.row_count
        self._moves = set_read_only(moves.reshape(shape))

    def _select_row(self, rng: Generator, memory: Memory, state: int, levels: LevelArray) -> int:
        first, end = self.model._dynamics.state_ptr[state : state + 2].tolist()
        moves = self._moves[2:] if memory.switched else self._moves[:2]
        probabilities = moves[:, find_nearest_cell(levels, self._window), first:end]
        kind, action_index = divmod(sample_index(probabilities.ravel(), rng), end - first)
        memory.switched = memory.switched or kind > 0
        return int(first + action_index)

    def _list_moves(self) -> sp.coo_array[np.float64]:
        """`_moves` in sparse form, ordered by kind, cell and row."""
        return sp.coo_array(self._moves)

    def _tile_states(self, model: Model, copies: int) -> LevelledPolicy:
        return LevelledPolicy(model, self._meters, self._window, np.tile(self._moves, copies))

    def _iter_table_chunks(self) -> TableChunks:
        yield build_levelled_chunk(self.model, self._meters, self._window, self._moves)


class LevelTablePolicy(LevelledPolicy):
    """One action for each state and level, independent of the step."""

    def __init__(self, model: Model, axes: Discretizers, window: Window, table: Table) -> None:
        """`table` is (cells, states)."""
        self.model, self._meters, self._window = model, tuple(axes), set_read_only(window)
        self._table = set_read_only(table)

    @cached_property
    def _moves(self) -> FloatArray:  # type: ignore[override]
        return set_read_only(self._list_moves().toarray())

    def _list_moves(self) -> sp.coo_array[np.float64]:
        dynamics, cell_count = self.model._dynamics, len(self._table)
        rows = (dynamics.get_first_rows() + self._table).astype(np.int32, copy=False).ravel()
        cells = np.arange(cell_count, dtype=np.int32).repeat(dynamics.state_count)
        moves = np.ones(len(rows)), (np.zeros_like(rows), cells, rows)
        return sp.coo_array(moves, shape=(1, cell_count, dynamics.row_count))

    def _select_row(self, rng: Generator, memory: Memory, state: int, levels: LevelArray) -> int:  # noqa: ARG002
        action_index = self._table[find_nearest_cell(levels, self._window), state]
        return int(self.model._dynamics.state_ptr[state]) + int(action_index)

    def _tile_states(self, model: Model, copies: int) -> Self:
        return type(self)(model, self._meters, self._window, np.tile(self._table, copies))

    def _iter_table_chunks(self) -> TableChunks:
        yield tabulate_actions(self.model, self._meters, self._window, self._table.T)


def get_policy_horizon(policy: BasePolicy) -> tuple[int, bool] | None:
    """A policy's number of steps and whether it acts after them; None if it ignores the step."""
    if isinstance(policy, TimedPolicy):
        return policy.steps, False
    return policy._get_horizon() if isinstance(policy, RunningCostPolicy) else None


def check_policy_horizon(policy: BasePolicy, criterion: Criterion) -> None:
    """Raise if the policy covers fewer steps than the criterion's horizon."""
    if (horizon := get_policy_horizon(policy)) is None:
        return
    steps, has_tail = horizon
    if not isinstance(criterion, (FiniteHorizon, Discounted) if has_tail else FiniteHorizon):
        required = "Discounted or FiniteHorizon" if has_tail else "a FiniteHorizon"
        raise TypeError(f"a {type(policy).__name__} requires {required}, not {criterion}")
    if isinstance(criterion, FiniteHorizon) and steps < criterion.steps and not has_tail:
        raise ValueError(f"policy.steps={steps} is below the horizon {criterion.steps}")
