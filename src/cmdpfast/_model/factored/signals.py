"""Signals that stay sums of their parts, and their conversion from the caller's forms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from cmdpfast._backends.dynamics import gather_group_members
from cmdpfast._backends.factored.dynamics import FactoredDynamics
from cmdpfast._backends.factored.row_function import PARTS, RowFunction, StepFunctions
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray
from cmdpfast._core.array_validation import find_first_true, set_read_only, to_real_array
from cmdpfast._model import signals as markers
from cmdpfast._model.inputs import signals as signal_inputs
from cmdpfast._model.inputs.names import Names
from cmdpfast._model.signals import RowSignal, Signal


class FactoredSignal(RowSignal):
    """A signal of a factored model. The arrays of a `RowSignal` are built on first use.

    Attributes
    ----------
    function : its expected value by row. The part `by_next_state` is paid on entry.
    by_entry : in a model with one factor, its value at each entry of that factor, if it has those.
    """

    def __init__(
        self, function: RowFunction | StepFunctions, by_entry: FloatArray | None = None
    ) -> None:
        self.function, self.by_entry = function, by_entry
        self.steps = function.steps if isinstance(function, StepFunctions) else (function,)

    def list_arrays(self) -> list[AnyArray | None]:
        return [self.by_entry, *(getattr(step, name) for step in self.steps for name in PARTS)]

    def __reduce__(self) -> tuple[Any, ...]:
        return FactoredSignal, (self.function, self.by_entry)

    def __repr__(self) -> str:
        return f"<FactoredSignal of shape {self.function.shape}>"

    @property
    def step_count(self) -> int | None:
        return len(self.steps) if isinstance(self.function, StepFunctions) else None

    @property
    def is_outcome_dependent(self) -> bool:
        return self.by_entry is not None or any(f.by_next_state is not None for f in self.steps)

    @cached_property
    def expected(self) -> FloatArray:
        return set_read_only(np.asarray(self.function))

    @cached_property
    def outcomes(self) -> FloatArray | None:
        if not self.is_outcome_dependent:
            return None
        dynamics = self.steps[0].dynamics
        widths = np.diff(dynamics.row_ptr)
        if self.by_entry is not None:
            (factor_rows,) = dynamics.find_factor_rows(np.arange(dynamics.row_count))
            entries = gather_group_members(dynamics.factors[0].row_ptr, factor_rows)[1]
            return set_read_only(self.by_entry[entries])
        by_step = np.empty((len(self.steps), dynamics.entry_count))
        for index, step in enumerate(self.steps):
            by_step[index] = np.asarray(replace(step, by_next_state=None)).repeat(widths)
            if step.by_next_state is not None:
                by_step[index] += step.by_next_state[dynamics.successors]
        return set_read_only(by_step if self.step_count else by_step[0])

    def compute_range(self) -> tuple[float, float]:
        """By entry if it has those, and otherwise of the expected values."""
        values = self.function if self.by_entry is None else self.by_entry
        return float(values.min()), float(values.max())


def to_factored_signal(
    dynamics: FactoredDynamics, expected: FloatArray, by_entry: FloatArray | None = None
) -> FactoredSignal:
    """From (rows,) or (steps, rows) values."""
    if expected.ndim == 1:
        return FactoredSignal(RowFunction.from_rows(dynamics, expected), by_entry)
    zero = RowFunction.from_rows(dynamics, None)
    return FactoredSignal(StepFunctions(tuple(replace(zero, by_row=row) for row in expected)))


def needs_entries(signals: Mapping[str, Signal], is_grid: bool) -> bool:
    """Whether a factored model must be expanded to take `signals`."""
    signal_inputs.check_signal_names(signals)
    kinds = (markers.PerOutcome,) if is_grid else (markers.PerOutcome, markers.OnEntry)
    steps = (step for item in signals.items() for _, step in signal_inputs.list_steps(*item))
    return any(isinstance(term, kinds) for step in steps for term in markers.list_terms(step))


@dataclass(frozen=True, eq=False)
class GridSignal:
    """One step of a signal over (states, actions), which may still hold infinities and NaN."""

    description: str
    by_state: FloatArray
    by_action: FloatArray
    by_pair: FloatArray | None  # (states, actions)
    on_entry: FloatArray | None

    def find_forbidden(self) -> BoolArray:
        """The pairs with a value of -inf, as a mask that broadcasts to (states, actions)."""
        parts = self.by_state[:, None], self.by_action[None, :], self.by_pair
        masks = [mask for part in parts if part is not None and (mask := part == -np.inf).any()]
        return reduce(np.logical_or, masks, np.zeros((1, 1), np.bool_))

    def to_function(
        self, dynamics: FactoredDynamics, allowed: BoolArray | None, names: Names
    ) -> RowFunction:
        """The values of the `allowed` pairs, which must be finite."""
        shape = dynamics.state_count, dynamics.action_count
        for part in self.by_state[:, None], self.by_action[None, :], self.by_pair:
            if part is None or np.isfinite(part).all():
                continue
            invalid = np.broadcast_to(~np.isfinite(part), shape)
            if (invalid := invalid if allowed is None else invalid & allowed).any():
                state, action = divmod(find_first_true(invalid), shape[1])
                value = np.broadcast_to(part, shape)[state, action]
                text = "NaN" if np.isnan(value) else f"{value:+}"
                cause = f"{self.description} is {text} for {names.describe_pair(state, action)}"
                raise ValueError(
                    f"{cause}; pass a finite value, or forbid the pair in from_factors"
                )
        by_row = None
        if self.by_pair is not None:
            by_row = self.by_pair.ravel() if allowed is None else self.by_pair[allowed]
        by_action = np.where(np.isfinite(self.by_action), self.by_action, 0)
        parts = [
            part for part in (self.by_state, by_action, by_row, self.on_entry) if part is not None
        ]
        if sum(float(max(part.max(), -part.min())) for part in parts) == np.inf:
            raise ValueError(f"the sum of the parts of {self.description} overflows; rescale it")
        return RowFunction(dynamics, self.by_state, by_action, by_row, self.on_entry)


def parse_grid_step(description: str, signal: Any, names: Names, action_count: int) -> GridSignal:
    by_state, by_action = np.zeros(names.states), np.zeros(action_count)
    by_pair: FloatArray | None = None
    on_entry: FloatArray | None = None
    for term in markers.list_terms(signal):
        if isinstance(term, markers.PerOutcome):
            cause = f"{description} is per_outcome, which a factored model does not store"
            raise TypeError(f"{cause}; use on_entry, or pass its mean for each pair")
        if isinstance(term, markers.PerState):
            by_state += signal_inputs.parse_state_values(term, description, names)
        elif isinstance(term, markers.PerAction):
            actions = np.arange(action_count)
            by_action += signal_inputs.parse_action_values(term, description, names, actions)
        elif isinstance(term, markers.OnEntry):
            values = signal_inputs.parse_state_values(term, description, names).astype(np.float64)
            if not (is_finite := np.isfinite(values)).all():
                state = names.get_state_id(index := find_first_true(~is_finite))
                cause = f"{description} is {values[index]} on entry to state {state!r}"
                raise ValueError(f"{cause}; pass a finite value, and forbid pairs with allowed=")
            on_entry = values if on_entry is None else on_entry + values
        else:
            values = _parse_table(term, description, (names.states, action_count))
            if values.shape[1] == 1:
                by_state += values[:, 0]
            elif values.shape[0] == 1:
                by_action += values[0]
            elif by_pair is None:
                by_pair = np.array(values, np.float64, order="C")
            else:
                by_pair += values
    return GridSignal(description, by_state, by_action, by_pair, on_entry)


def _parse_table(data: Any, description: str, shape: tuple[int, int]) -> AnyArray:
    """Two axes that broadcast to `shape`. One axis must list the pairs, so nothing is inferred."""
    values = to_real_array(data, description)
    if values.shape == (shape[0] * shape[1],):
        return values.reshape(shape)
    if values.ndim != 2 or any(
        n not in (1, full) for n, full in zip(values.shape, shape, strict=True)
    ):
        cause = f"{description} has shape {values.shape}, but (states, actions) is {shape}"
        hint = "pass an array of that shape, or mark it with per_state or per_action"
        raise ValueError(f"{cause}; {hint}")
    return drop_broadcast_axes(values)


def drop_broadcast_axes(array: AnyArray) -> AnyArray:
    """A view with a length of 1 on each axis whose stride is 0."""
    return array[tuple(slice(1) if stride == 0 else slice(None) for stride in array.strides)]


class GridSignals:
    """The caller's signals over (states, actions). A step that repeats is parsed once."""

    def __init__(self, signals: Mapping[str, Signal], names: Names, action_count: int) -> None:
        signal_inputs.check_signal_names(signals)
        self._names, self._inputs = names, signals
        self._steps: dict[str, list[GridSignal]] = {}
        for name, signal in signals.items():
            steps, parsed = signal_inputs.list_steps(name, signal), dict[int, GridSignal]()
            for description, step in steps:
                if id(step) not in parsed:
                    parsed[id(step)] = parse_grid_step(description, step, names, action_count)
            self._steps[name] = [parsed[id(step)] for _, step in steps]

    def find_forbidden(self) -> BoolArray:
        """The pairs that some signal makes -inf at every step."""
        forbidden = np.zeros((1, 1), np.bool_)
        for steps in self._steps.values():
            masks = (step.find_forbidden() for step in dict.fromkeys(steps))
            forbidden = forbidden | reduce(np.logical_and, masks)
        return forbidden

    def to_row_signals(
        self, dynamics: FactoredDynamics, allowed: BoolArray | None
    ) -> dict[str, RowSignal]:
        row_signals: dict[str, RowSignal] = {}
        for name, steps in self._steps.items():
            distinct = {
                s: s.to_function(dynamics, allowed, self._names) for s in dict.fromkeys(steps)
            }
            functions = tuple(distinct[step] for step in steps)
            is_per_step = isinstance(self._inputs[name], markers.PerStep)
            function = StepFunctions(functions) if is_per_step else functions[0]
            row_signals[name] = FactoredSignal(function)
        return row_signals
