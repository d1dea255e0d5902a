"""A policy whose action depends on the interval in which a real-valued running sum lies."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace as Memory
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from cmdpfast._core.array_types import FloatArray, IndexArray, Int64Array
from cmdpfast._core.array_validation import compute_group_indices, compute_offsets
from cmdpfast._model.frames import INTERVAL_SUFFIXES
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import BasePolicy, Observations, _RowSampler, read_observation
from cmdpfast._policies.running_cost import RunningCostPolicy
from cmdpfast._policies.tables import TableChunks
from cmdpfast._problem.discretisation import CostDiscretizer

MAX_HALVINGS = 24  # of the spacing of a grid


class SumSpec(NamedTuple):
    """The running sum ``sign * sum_t discount**t * signal_t``."""

    signal: str
    sign: int
    discount: float


@dataclass(frozen=True)
class LevelGrid:
    """The nodes of a backward pass over a real-valued level."""

    unit: float  # their spacing at step 0
    steps: int  # the horizon, at which an infinite sum is truncated
    min_start: float  # the range of levels at step 0
    max_start: float
    max_halvings: int  # of the spacing, which shrinks with the discount


@dataclass(frozen=True, eq=False)
class IntervalTable:
    """For each layer and state, a partition of the levels into intervals with one action each."""

    ptr: Int64Array  # (layers * states + 1,)
    upper_ends: FloatArray  # (intervals,) inclusive and ascending; infinite in a state's last
    actions: IndexArray  # (intervals,) the index among the state's rows

    @classmethod
    def from_layers(cls, layers: list[IntervalTable]) -> IntervalTable:
        ptr = compute_offsets(np.concatenate([np.diff(layer.ptr) for layer in layers]))
        upper_ends = np.concatenate([layer.upper_ends for layer in layers])
        return cls(ptr, upper_ends, np.concatenate([layer.actions for layer in layers]))

    def get_layer(self, layer: int, state_count: int) -> IntervalTable:
        ptr = self.ptr[layer * state_count : (layer + 1) * state_count + 1]
        span = slice(ptr[0], ptr[-1])
        return IntervalTable(ptr - ptr[0], self.upper_ends[span], self.actions[span])


@dataclass(frozen=True, eq=False, repr=False)
class IntervalPolicy(RunningCostPolicy):
    """Its *level* is `start_level` plus the running sum, with no rounding.

    Step t uses layer t of `table`. If `repeats`, the last layer applies for ever, and from then on
    the level is divided by the discount after each step. With one layer the policy is stationary in
    the state and the level, which is then minus the remaining threshold (Bäuerle and Ott 2011).
    """

    model: Model
    running_sum: SumSpec
    table: IntervalTable
    repeats: bool
    start_level: float
    grid: LevelGrid  # on which its returns were bounded
    thresholds: FloatArray  # (tails, 2) the mass and the threshold level of each CVaR, likewise

    @cached_property
    def _meters(self) -> tuple[CostDiscretizer, ...]:  # type: ignore[override]
        signal, sign, discount = self.running_sum
        return (CostDiscretizer(signal, sign * self.grid.unit, discount),)

    @property
    def layer_count(self) -> int:
        return (len(self.table.ptr) - 1) // self.model.n_states

    def _get_horizon(self) -> tuple[int, bool]:
        return self.layer_count, self.repeats

    def _create_sampler(self, rng: Generator, observations: Observations) -> _RowSampler:  # noqa: ARG002
        return partial(self._find_row, observations, Memory(step=0, level=self.start_level))

    def _find_row(self, observations: Observations, memory: Memory, state: int) -> int:
        step, level, last = memory.step, memory.level, self.layer_count - 1
        if step > last and not self.repeats:
            raise ValueError(f"policy horizon steps={last + 1} exceeded; start a new episode")
        if step:
            signal, sign, discount = self.running_sum
            level += sign * discount ** min(step - 1, last) * read_observation(observations, signal)
            level /= discount if step > last else 1.0
        memory.step, memory.level = step + 1, level
        node = min(step, last) * self.model.n_states + state
        first, end = self.table.ptr[node : node + 2]
        interval = first + self.table.upper_ends[first:end].searchsorted(level)
        return int(self.model._dynamics.state_ptr[state] + self.table.actions[interval])

    def _iter_table_chunks(self) -> TableChunks:
        """A stationary policy's intervals are of the remaining threshold, another's of the sum."""
        signal, sign, _ = self.running_sum
        is_stationary = self.repeats and self.layer_count == 1
        for step in range(self.layer_count):
            layer = self.table.get_layer(step, self.model.n_states)
            states, count = compute_group_indices(layer.ptr), len(layer.actions)
            lower_ends = np.roll(layer.upper_ends, 1)
            lower_ends[layer.ptr[:-1]] = -np.inf
            levels = np.array([lower_ends, layer.upper_ends])
            if is_stationary:
                chunk = {f"{signal}_initial": np.full(count, -sign * self.start_level)}
                name, ends = f"{signal}_remaining", -sign * levels
            else:
                chunk = {"step": np.full(count, step)}
                name, ends = signal, sign * (levels - self.start_level)
            ends = np.sort(ends, axis=0) + 0.0
            chunk |= {
                name + suffix: end for suffix, end in zip(INTERVAL_SUFFIXES, ends, strict=True)
            }
            rows = self.model._dynamics.state_ptr[states] + layer.actions.astype(np.int64)
            chunk |= {"row": rows, "probability": np.ones(count)}
            order = np.lexsort([ends[0], states])
            yield {name: column[order] for name, column in chunk.items()}

    def _tile_states(self, model: Model, copies: int) -> Self:
        layers = [self.table.get_layer(k, self.model.n_states) for k in range(self.layer_count)]
        table = IntervalTable.from_layers([layer for layer in layers for _ in range(copies)])
        return replace(self, model=model, table=table)


def has_interval_policy(policy: BasePolicy) -> bool:
    """Whether some component of `policy` is an `IntervalPolicy`."""
    return any(
        isinstance(part, IntervalPolicy) and weight > 0
        for weight, part, _ in policy._iter_components()
    )
