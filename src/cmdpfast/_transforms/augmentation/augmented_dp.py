"""Backward and forward passes over steps, states and levels. The product is never built.

With l the levels of the running sums, the backward pass computes ``V_t(s, l) = max_a sum_s' P(s' |
s, a) (r_t + V_{t+1}(s', l + shift_t(s, a, s')))`` (Bäuerle and Ott 2011).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.jit import augmented_sweep as kernels
from cmdpfast._backends.jit.augmented_sweep import AugmentedStep, StageRewards
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import AnyArray, FloatArray, LevelArray, Window
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._model.model import Model
from cmdpfast._policies.running_cost import Table, TabledPolicy
from cmdpfast._problem import discretisation
from cmdpfast._problem.criteria import Discounted, FiniteHorizon
from cmdpfast._problem.discretisation import CostDiscretizer, count_window_cells
from cmdpfast._problem.problem import Problem
from cmdpfast._transforms.augmentation.path_bounds import bound_discounted_sum
from cmdpfast._transforms.augmentation.size_limits import check_steps
from cmdpfast._transforms.induced_chain import InducedChain, StageTransitions

INFINITE_LEVEL = 2**61
"""A level that no sum reaches."""

MAX_CACHED_SHIFTS = 2**22
"""The maximum number of cached shifts. On a small model they cost more than the kernels."""

NO_PENALTIES = np.empty(0)


@dataclass(frozen=True, eq=False)
class Marginal:
    """The distribution of one final level. Each edge of the window includes the mass beyond it."""

    levels: LevelArray
    probabilities: FloatArray
    overflows: FloatArray  # (2,) the expected distance below the window, and above it

    def pad_to_range(self, low: int, high: int) -> Marginal:
        """The same distribution, padded with zeros to the levels `low` to `high`."""
        probabilities = np.zeros(high - low + 1)
        probabilities[self.levels - low] = self.probabilities
        return Marginal(np.arange(low, high + 1), probabilities, self.overflows)


class AugmentedDP:
    """The dynamics of the levels over `steps` steps, and a final step that ends every path.

    Windows are arrays of (steps + 2, discretizers, 2): before each step, and after the last.
    """

    def __init__(
        self, model: Model, axes: Sequence[CostDiscretizer], steps: int, finals: list[FloatArray]
    ) -> None:
        """`finals` has each discretizer's signal in each node at time `steps`."""
        check_steps(steps)
        self.model, self.discretizers, self.steps = model, tuple(axes), steps
        self._graphs = {stage: _get_csr_views(stage) for stage in model._dynamics.distinct_stages}
        self._final_shifts = np.empty((len(finals[0]), len(axes)), np.int64)
        self.reachable_levels = np.zeros((steps + 2, len(axes), 2), np.int64)
        """The range of levels reachable from level 0."""
        self._is_stationary = True
        for axis, (discretizer, final) in enumerate(zip(axes, finals, strict=True)):
            self._final_shifts[:, axis] = discretizer.compute_levels(final, steps)
            extremes = np.empty((steps + 1, 2))
            extremes[:-1] = discretisation.compute_step_ranges(model, discretizer.signal, steps)
            extremes[-1] = final.min(), final.max()
            shifts = discretizer.compute_levels(extremes, np.arange(steps + 1)[:, None])
            self.reachable_levels[1:, axis] = np.sort(shifts).cumsum(axis=0)
            self._is_stationary &= discretizer.discount == 1
            self._is_stationary &= discretisation.is_stationary(model, discretizer.signal)
        self._shifts: dict[int, LevelArray] = {}

    @property
    def action_type(self) -> np.dtype[Any]:
        return np.min_scalar_type(int(np.diff(self.model._dynamics.state_ptr).max()) - 1)

    def build_required_levels(self) -> LevelArray:
        """The range of levels to distinguish at each time, initially empty."""
        return np.full_like(self.reachable_levels, (INFINITE_LEVEL, -INFINITE_LEVEL))

    def compute_windows(self, required_levels: LevelArray, starts: Window | int = 0) -> LevelArray:
        """The levels reachable from `starts`, clipped to those that affect `required_levels`."""
        minima, maxima = np.moveaxis(self.reachable_levels, -1, 0)
        low = np.minimum.accumulate((required_levels[..., 0] - maxima)[::-1])[::-1] + maxima
        high = np.maximum.accumulate((required_levels[..., 1] - minima)[::-1])[::-1] + minima
        bottom, top = np.moveaxis(self.reachable_levels + starts, -1, 0)
        low = low.clip(bottom, top)
        return np.stack([low, high.clip(low, top)], axis=-1)

    def _get_shifts(self, step: int) -> LevelArray:
        """(entries, discretizers)"""
        step = 0 if self._is_stationary else step
        if (shifts := self._shifts.get(step)) is None:
            shifts = discretisation.compute_level_shifts(self.model, self.discretizers, step)
            if len(self._shifts) * shifts.size <= MAX_CACHED_SHIFTS:
                self._shifts[step] = shifts
        return shifts

    def build_step(
        self, step: int, stage: StageTransitions | None, windows: LevelArray
    ) -> AugmentedStep:
        """`stage` is None for the final step. `windows` must be read-only."""
        if stage is None:
            dynamics, shifts = self._final_dynamics, self._final_shifts
        else:
            dynamics, shifts = stage.dynamics, self._get_shifts(step)[stage.entries]
        before, after = windows[step], windows[step + 1]
        graph = self._graphs.get(dynamics) or _get_csr_views(dynamics)
        return AugmentedStep._make((*graph, set_read_only(shifts), before, after))

    @cached_property
    def _final_dynamics(self) -> Dynamics:
        spans = np.arange(len(self._final_shifts) + 1, dtype=np.int32)
        return Dynamics(spans, spans, np.zeros(len(spans) - 1, np.int32), np.ones(len(spans) - 1))

    def run_backward(
        self,
        backend: Backend,
        windows: LevelArray,
        payoff: FloatArray,
        get_rewards: Callable[[int], StageRewards],
    ) -> tuple[FloatArray, list[Table]]:
        """The optimal (states, cells) values at step 0, and the actions of each step.

        `payoff` is the value of each final cell. `get_rewards(step)` is called once for each step,
        from the final step down.
        """
        state_count, action_type, tables = self.model._dynamics.state_count, self.action_type, []
        buffers = np.empty((2, state_count * int(count_table_cells(windows[:-1]).max())))
        values, windows = payoff.ravel().copy(), set_read_only(windows.view())
        for step in reversed(range(self.steps + 1)):
            stage = None
            if step < self.steps:
                stage = StageTransitions(self.model._get_dynamics(step), slice(None))
            transitions = self.build_step(step, stage, windows)
            cells = count_window_cells(windows[step])
            out = buffers[step % 2, : state_count * cells]
            actions = np.empty(len(out), action_type)
            arguments = transitions, self._round_up_rewards(get_rewards(step)), values, out, actions
            kernels.sweep_backward(backend.thread_pool, *arguments)
            values = out
            tables.append(actions.reshape(-1, cells))
        return values.reshape(state_count, -1), tables[:0:-1]

    @cached_property
    def _reward_margin(self) -> float:
        """The relative error of a pass that a certifier's rewards do not already allow for.

        They allow ``width / 4 + 6`` machine epsilons a step, for a sum in four parts. The backup
        adds a row's entries in sequence, with an error of up to ``width / 2 + 2``.
        """
        width = max(int(np.diff(stage.row_ptr).max()) for stage in self._graphs)
        return self.steps * max(width / 4 - 4, 0) * EPSILON

    def _round_up_rewards(self, stage_rewards: StageRewards) -> StageRewards:
        if not self._reward_margin:
            return stage_rewards
        rewards = stage_rewards.rewards
        return stage_rewards._replace(rewards=rewards + self._reward_margin * np.abs(rewards))

    def add_policy_levels(self, chain: InducedChain, required_levels: LevelArray) -> LevelArray:
        """Add the levels that a policy distinguishes; its discretizers come first."""
        if isinstance(chain.policy, TabledPolicy):
            policy_windows = chain.policy._windows[: min(self.steps, chain.steps)]
            required_levels[: len(policy_windows), : len(chain.discretizers)] = policy_windows
        return required_levels

    def build_cell_lookup(self, chain: InducedChain, step: int, window: Window) -> LevelArray:
        """The policy's cell for each of a window's."""
        if not isinstance(chain.policy, TabledPolicy) or step >= min(self.steps, chain.steps):
            return np.zeros(count_window_cells(window), np.int64)
        policy_window = chain.policy._windows[step]
        if len(window) == 1:  # the usual case, in a tenth of the time
            [(low, high)], [(first, last)] = policy_window.tolist(), window.tolist()
            offsets: LevelArray = np.arange(first - low, last - low + 1)
            np.minimum(np.maximum(offsets, 0), high - low, out=offsets)
            return offsets
        levels = discretisation.list_window_levels(window[: len(chain.discretizers)])
        cells: LevelArray = discretisation.find_nearest_cell(levels, policy_window)
        return cells.repeat(count_window_cells(window) // len(cells))

    def run_forward(
        self,
        backend: Backend,
        chain: InducedChain,
        windows: LevelArray,
        marginals: list[Marginal] | None = None,
    ) -> Iterator[FloatArray]:
        """The probability of each row at each step, and then that of each node at the end.

        Before that last item, one `Marginal` for each discretizer is appended to `marginals`.
        """
        # The kernel zeroes its input buffer, so two buffers serve every step.
        node_count, windows = len(chain.initial), set_read_only(windows.view())
        buffers = np.zeros((2, node_count * int(count_table_cells(windows).max())))
        mass, overflows = buffers[0, :node_count], np.zeros((len(self.discretizers), 2))
        mass[:] = chain.initial
        single_action: Table = set_read_only(np.zeros((node_count, 1), np.uint8))
        for step in range(self.steps + 1):
            stage = chain.get_stage(step) if step < self.steps else None
            transitions = self.build_step(step, stage, windows)
            table = single_action if stage is None or stage.table is None else stage.table
            lookup = self.build_cell_lookup(chain, step, windows[step])
            size = (node_count if stage else 1) * count_window_cells(windows[step + 1])
            out, occupancy = buffers[(step + 1) % 2, :size], np.zeros(len(transitions.row_ptr) - 1)
            kernels.sweep_forward(transitions, table, lookup, mass, out, occupancy, overflows)
            backend.add_work(len(transitions.successors) * len(mass) // len(occupancy))
            backend.check_interrupt()
            mass = out
            if stage is None and marginals is not None:
                marginals += _iter_marginals(mass, windows[-1], overflows)
            yield occupancy


def build_single_cell_step(dynamics: Dynamics) -> AugmentedStep:
    """A step with one constant level, so that each state has one cell."""
    shifts = set_read_only(np.zeros((dynamics.entry_count, 1), np.int64))
    window = set_read_only(np.zeros((1, 2), np.int64))
    return AugmentedStep._make((*_get_csr_views(dynamics), shifts, window, window))


def _get_csr_views(dynamics: Dynamics) -> tuple[AnyArray, ...]:
    """Read-only views, because each combination with writable arrays would be compiled again."""
    arrays = dynamics.state_ptr, dynamics.row_ptr, dynamics.successors, dynamics.probabilities
    return tuple(set_read_only(array.view()) for array in arrays)


def count_table_cells(windows: LevelArray) -> FloatArray:
    """The number of cells in each window, as floats that cannot overflow."""
    cells: FloatArray = (windows[..., 1] - windows[..., 0] + 1.0).prod(axis=-1)
    return cells


def compute_final_values(
    problem: Problem, signal: str, direction: float, stage: StageTransitions
) -> FloatArray:
    """(nodes,) A signal's value after the last step, or a bound on it in `direction`.

    Under `Discounted` it bounds the infinite sum over repetitions of `stage`.
    """
    model, criterion, nodes = problem.model, problem.criterion, stage.dynamics.state_count
    if isinstance(criterion, Discounted):
        sign = math.copysign(1, direction)
        values = sign * discretisation.get_entry_values(model, signal)[stage.entries]
        return sign * bound_discounted_sum(stage.dynamics, values, criterion.discount)
    assert isinstance(criterion, FiniteHorizon)
    final = discretisation.get_final_values(model, criterion, signal)
    return np.tile(final, nodes // model.n_states)


def _iter_marginals(mass: FloatArray, window: Window, overflows: FloatArray) -> Iterator[Marginal]:
    joint = mass.reshape(discretisation.get_window_shape(window)).copy()
    for axis, (low, high) in enumerate(window):
        others = tuple(other for other in range(len(window)) if other != axis)
        yield Marginal(np.arange(low, high + 1), joint.sum(axis=others), overflows[axis])
