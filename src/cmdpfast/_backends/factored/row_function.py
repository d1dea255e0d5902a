"""Arrays over the rows of a factored model that are stored as sums of smaller arrays.

A row with state s and action a has the value

    by_state[s] + by_action[a] + by_row[row] + Σ_s' P(s' | s, a) by_next_state[s'].

Signals, their weighted sums and Bellman residuals all have this form.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cmdpfast._backends import cpu
from cmdpfast._backends.cpu import SparsePolicy, ThreadPool
from cmdpfast._backends.factored.action_elimination import ActionElimination
from cmdpfast._backends.factored.dynamics import FactoredDynamics, take_elements
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray

PARTS = "by_state", "by_action", "by_row", "by_next_state"
POLL_COST = 2e8  # a sweep polls after each range of states that costs about this many entries


@dataclass(eq=False)
class _PolicyExpectations:
    rows: AnyArray | None  # (states,)
    expectations: FloatArray  # (states,) of `by_next_state`


@dataclass(frozen=True, eq=False)
class RowFunction:
    """An immutable (rows,) array. Only `np.asarray` allocates it, and NumPy's ufuncs reject it.

    One that belongs to a model has no `thread_pool`, and computes on the calling thread.
    """

    dynamics: FactoredDynamics
    by_state: FloatArray
    by_action: FloatArray
    by_row: FloatArray | None = None
    by_next_state: FloatArray | None = None
    thread_pool: ThreadPool | None = None

    ndim: ClassVar[int] = 1
    __array_ufunc__: ClassVar[None] = None

    @classmethod
    def from_rows(cls, dynamics: FactoredDynamics, by_row: FloatArray | None) -> RowFunction:
        """A function with these values; zero if they are None."""
        return cls(
            dynamics, np.zeros(dynamics.state_count), np.zeros(dynamics.action_count), by_row
        )

    @property
    def shape(self) -> tuple[int]:
        return (self.dynamics.row_count,)

    def __add__(self, other: RowFunction | float | FloatArray) -> RowFunction:
        """Add another function, a number, or a number for each state."""
        if not isinstance(other, RowFunction):
            return replace(self, by_state=self.by_state + other)
        parts = {name: _add_parts(getattr(self, name), getattr(other, name)) for name in PARTS}
        return replace(self, **parts, thread_pool=self.thread_pool or other.thread_pool)

    def __sub__(self, other: float | FloatArray) -> RowFunction:
        return self + -other

    def __mul__(self, weight: float) -> RowFunction:
        parts = {name: weight * part for name in PARTS if (part := getattr(self, name)) is not None}
        return replace(self, **parts)

    __rmul__ = __mul__

    def is_equal(self, other: object) -> bool:
        """Whether `other` has equal parts. The transitions are not compared."""
        return isinstance(other, RowFunction) and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in PARTS
        )

    def take(self, rows: AnyArray) -> FloatArray:
        states, actions = self.dynamics.locate_rows(rows)
        values = take_elements(self.by_action, actions)
        values += take_elements(self.by_state, states)
        if self.by_row is not None:
            values += self.by_row.take(rows)
        if self.by_next_state is not None and len(rows):
            is_iterate = isinstance(states, slice) and self.thread_pool is not None
            values += (self._update_expectations if is_iterate else self._compute_expectations)(
                rows
            )
        return values

    def _compute_expectations(self, rows: AnyArray) -> FloatArray:
        assert self.by_next_state is not None
        return self.dynamics.select_rows(rows).multiply(self._get_thread_pool(), self.by_next_state)

    def _update_expectations(self, policy: AnyArray) -> FloatArray:
        """Successive policies of a solve differ in few states, so only those are computed."""
        latest = self._latest_policy
        if latest.rows is None:
            latest.expectations = self._compute_expectations(policy)
        elif len(states := np.flatnonzero(policy != latest.rows)):
            latest.expectations[states] = self._compute_expectations(policy.take(states))
        latest.rows = policy.copy()
        return latest.expectations

    @cached_property
    def _latest_policy(self) -> _PolicyExpectations:
        return _PolicyExpectations(None, np.empty(0))

    __getitem__ = take

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> FloatArray:
        out, kernel = np.empty(self.shape), self._build_kernel(self._compute_table())
        for first, last in self._iter_poll_blocks():
            kernel.tabulate_rows(first, last, out[self.dynamics.state_ptr[first] :])
        return out

    def max(self) -> float:
        return self._maximum

    def min(self) -> float:
        return self._minimum

    @cached_property
    def _maximum(self) -> float:
        return float(self.compute_state_maxima().max())

    @cached_property
    def _minimum(self) -> float:
        return -(self * -1.0).max()

    @cached_property
    def min_nonzero_magnitude(self) -> float:
        """The smallest nonzero absolute value; infinite if every value is zero."""
        kernel, state_ptr, minimum = (
            self._build_kernel(self._compute_table()),
            self.dynamics.state_ptr,
            math.inf,
        )
        for first, last in self.dynamics.iter_state_blocks():
            block = np.empty(state_ptr[last] - state_ptr[first])
            kernel.tabulate_rows(first, last, block)
            minimum = float(np.abs(block).min(where=block != 0, initial=minimum))
        return minimum

    def compute_state_maxima(self) -> FloatArray:
        if self.dynamics.has_all_pairs and self.by_row is None and self.by_next_state is None:
            return self.by_state + float(self.by_action.max())
        maxima = np.empty(self.dynamics.state_count)
        self.maximise_by_state(self.by_state, maxima, None, 0.0)
        return maxima

    def maximise_by_state(
        self,
        old_values: FloatArray,
        out: FloatArray,
        policy: IndexArray | None,
        margin: float,
        importance: FloatArray | None = None,
        offset: float = 0.0,
        elimination: ActionElimination | None = None,
    ) -> tuple[float, float, int]:
        """`TransitionOperator.run_bellman_sweep`, with this function plus `offset` as Q-values."""
        table = self._compute_table()
        kernel = self._build_kernel(table, offset)
        tracker: AbstractContextManager[cpu.ActionRanges | None] = nullcontext()
        if elimination and table is not None:
            tracker = elimination.track_sweep(table, self.by_action, self.by_row)
        with tracker as ranges:
            arguments = old_values, out, policy, margin, importance, ranges
            blocks = self._iter_poll_blocks()
            results = [kernel.run_sweep(first, last, *arguments) for first, last in blocks]
        residuals, improvements, switch_counts = zip(*results, strict=True)
        return max(residuals), sum(improvements), sum(switch_counts)

    def _get_thread_pool(self) -> ThreadPool:
        return self.thread_pool or ThreadPool(1)

    def _iter_poll_blocks(self) -> Iterator[tuple[int, int]]:
        dynamics = self.dynamics
        return dynamics.iter_state_blocks(POLL_COST * dynamics.row_count / dynamics.sweep_plan.cost)

    def _compute_table(self) -> FloatArray | None:
        if self.by_next_state is None:
            return None
        return self.dynamics.sweep_plan.compute_table(self._get_thread_pool(), self.by_next_state)

    def _build_kernel(self, table: FloatArray | None, offset: float = 0.0) -> cpu.FactoredValues:
        dynamics, plan = self.dynamics, self.dynamics.sweep_plan
        parts = self.by_state, self.by_action, self.by_row, offset
        arguments = self._get_thread_pool(), dynamics.state_ptr, dynamics.row_actions, *parts
        if table is None:
            return cpu.FactoredValues(*arguments, plan.has_ordered_actions)
        product = plan.matrix, table, plan.lanes, plan.lane_count
        return cpu.FactoredValues(*arguments, plan.has_ordered_lanes, *product)


def _add_parts(first: FloatArray | None, second: FloatArray | None) -> Any:
    if first is None or second is None:
        return second if first is None else first
    return first + second


@dataclass(frozen=True, eq=False)
class StepFunctions:
    """A (steps, rows) array, as one `RowFunction` for each step."""

    steps: tuple[RowFunction, ...]

    ndim: ClassVar[int] = 2
    __array_ufunc__: ClassVar[None] = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.steps), *self.steps[0].shape

    def __getitem__(self, step: int) -> RowFunction:
        return self.steps[step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> FloatArray:
        return np.array([np.asarray(step) for step in self.steps])

    def is_equal(self, other: object) -> bool:
        if not isinstance(other, StepFunctions) or self.shape != other.shape:
            return False
        return all(map(RowFunction.is_equal, self.steps, other.steps, strict=True))

    def max(self) -> float:
        return max(step.max() for step in self.steps)

    def min(self) -> float:
        return min(step.min() for step in self.steps)

    @property
    def min_nonzero_magnitude(self) -> float:
        return min(step.min_nonzero_magnitude for step in self.steps)


class FactoredSignals:
    """A `SignalSet` of `RowFunction`s."""

    def __init__(self, thread_pool: ThreadPool, functions: Iterable[RowFunction]) -> None:
        self._thread_pool = thread_pool
        self._functions = tuple(replace(f, thread_pool=thread_pool) for f in functions)
        self._dynamics = self._functions[0].dynamics

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self._functions

    def compute_weighted_sum(
        self,
        weights: FloatArray,
        roundoff_factor: float = 0,
        out: FloatArray | None = None,  # noqa: ARG002
    ) -> Any:
        """Each part is rounded up by its own error bound. `out` is not written."""
        sums = {}
        for name in PARTS:
            parts = [getattr(function, name) for function in self._functions]
            if used := [k for k, part in enumerate(parts) if part is not None and weights[k]]:
                signals = cpu.Signals(self._thread_pool, [parts[k] for k in used])
                factor = roundoff_factor * len(parts) / len(used)  # it is multiplied by the count
                sums[name] = signals.compute_weighted_sum(weights[used], factor)
        zero = RowFunction.from_rows(self._dynamics, None)
        return replace(zero, **sums, thread_pool=self._thread_pool)  # type: ignore[arg-type]

    def compute_returns(
        self, choices: SparsePolicy, state_occupancy: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        visited = np.flatnonzero(state_occupancy != 0)
        rows, states, probabilities = self._dynamics.select_choices(choices, visited)
        occupancy = state_occupancy.take(states) * (1 if probabilities is None else probabilities)
        returns, absolute_returns = np.empty((2, len(self._functions)))
        for k, function in enumerate(self._functions):
            terms = function.take(rows) * occupancy
            returns[k], absolute_returns[k] = terms.sum(), np.abs(terms).sum()
        return returns, absolute_returns
