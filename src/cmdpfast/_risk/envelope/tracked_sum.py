"""The dynamics of a model together with one real-valued running sum, which is its *level*."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from cmdpfast._backends.dynamics import Dynamics, gather_group_members
from cmdpfast._backends.envelope_sweep import Rules, Stage
from cmdpfast._backends.protocols import Backend
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray, Int64Array
from cmdpfast._core.array_validation import compute_group_indices, set_read_only
from cmdpfast._core.tolerances import TINY
from cmdpfast._policies.interval_policy import IntervalPolicy, SumSpec
from cmdpfast._problem import discretisation
from cmdpfast._problem.criteria import Discounted, FiniteHorizon, count_decay_steps
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._transforms.augmentation.size_limits import AugmentationSize, check_steps

NODES_PER_COST = 4
BYTES_PER_NODE = 32  # in two tables, each allocated with space to grow


class TrackedSum:
    """Each step adds ``sign * discount**step * signal`` to the level."""

    def __init__(self, form: StandardForm, spec: SumSpec, backend: Backend) -> None:
        self.form, self.model, self.spec, self.backend = form, form.model, spec, backend
        self.is_infinite = isinstance(form.criterion, Discounted)
        self.is_stationary = discretisation.is_stationary(self.model, spec.signal)
        self._graphs: dict[Dynamics, Stage] = {}

    def build_certifier(self, steps: int) -> FiniteHorizonCertifier:
        """The certifier of the first `steps`, which supplies their rewards."""
        check_steps(steps)
        form = self.form
        if self.is_infinite:
            form = replace(form, criterion=FiniteHorizon(steps, form.criterion.discount))
        return FiniteHorizonCertifier(form, self.backend)

    def get_stage(self, step: int) -> Stage:
        if self.is_stationary:
            return self._sorted_stage
        dynamics = self.model._get_dynamics(step)
        if dynamics not in self._graphs:
            self._graphs[dynamics] = _build_stage(dynamics, slice(None), np.empty(0))
        costs = discretisation.get_entry_values(self.model, self.spec.signal, step)
        return self._graphs[dynamics]._replace(costs=set_read_only(costs.view()))

    @cached_property
    def _sorted_stage(self) -> Stage:
        """With each row's entries in order of cost, so that equal costs are adjacent."""
        dynamics = self.model._dynamics
        costs = discretisation.get_entry_values(self.model, self.spec.signal)
        order = np.lexsort([costs, compute_group_indices(dynamics.row_ptr)])
        return _build_stage(dynamics, order, costs[order])

    @cached_property
    def all_actions(self) -> Rules:
        """The rules under which every action is a candidate at every level."""
        dynamics = self.model._dynamics
        actions = np.arange(dynamics.row_count) - dynamics.state_ptr[dynamics.row_to_state]
        ends = np.full(dynamics.row_count, np.inf)
        arrays = dynamics.state_ptr.astype(np.int64), ends, actions.astype(np.int32)
        return Rules._make((*map(set_read_only, arrays), 1.0, False))

    def get_cost_weight(self, step: int) -> float:
        return float(self.spec.sign * self.spec.discount**step)

    def compute_remainders(self, steps: int) -> FloatArray:
        """(2, states) The least and the greatest change of the level after `steps`."""
        criterion, (signal, _, discount) = self.form.criterion, self.spec
        if isinstance(criterion, FiniteHorizon):
            ends = np.tile(discretisation.get_final_values(self.model, criterion, signal), (2, 1))
        else:
            extremes = discretisation.compute_step_ranges(self.model, signal, 1)[0]
            ends = np.outer(extremes / (1 - discount), ~self.model.terminal)
        return np.sort(self.get_cost_weight(steps) * ends, axis=0)

    def compute_increments(self, steps: int) -> FloatArray:
        """(steps + 1, 2) The least and the greatest change in each step, and after the last."""
        ranges = discretisation.compute_step_ranges(self.model, self.spec.signal, steps)
        weights = self.spec.sign * self.spec.discount ** np.arange(float(steps))
        remainders = self.compute_remainders(steps)
        return np.vstack([np.sort(weights[:, None] * ranges), [remainders.min(), remainders.max()]])

    @cached_property
    def sum_range(self) -> tuple[float, float]:
        """Bounds on the whole sum along any path."""
        low, high = self.compute_increments(getattr(self.form.criterion, "steps", 1)).sum(axis=0)
        return float(low), float(high)

    @cached_property
    def max_remainder(self) -> float:
        """The largest absolute value of an infinite sum."""
        return float(np.abs(self.compute_remainders(0)).max())

    @cached_property
    def has_geometric_remainder(self) -> bool:
        """Whether no episode ends, and the terms and the level share their discount."""
        has_one_discount = self.form.criterion.discount == self.spec.discount
        return self.is_infinite and has_one_discount and not self.model.terminal.any()

    def count_remainder_steps(self, tolerance: float, remainder: float | None = None) -> int:
        """The steps that discount `remainder`, by default the largest sum, to `tolerance`."""
        if remainder is None:
            remainder = max(self.max_remainder, 2 * tolerance)
        ratio = tolerance / max(remainder, tolerance)
        check_steps(steps := count_decay_steps(self.spec.discount, ratio) if ratio < 1 else 1)
        return steps

    @cached_property
    def max_unit(self) -> float:
        """The widest spacing that resolves a typical cost. An envelope can ignore smaller ones."""
        costs = np.abs(discretisation.get_stored_values(self.model, self.spec.signal))
        return float(np.median(costs[costs > 0])) / NODES_PER_COST if costs.any() else 1.0

    def list_reachable_states(self, steps: int) -> tuple[IndexArray, Int64Array]:
        """An order of the states, and for each step the length of a prefix that contains its own.

        Each prefix contains the successors of the one before.
        """
        states, distances = self._states_by_distance
        return states, distances.searchsorted(np.arange(steps + 1), "right").astype(np.int64)

    @cached_property
    def _states_by_distance(self) -> tuple[IndexArray, FloatArray]:
        distances = np.zeros(self.model.n_states)
        if not self.model._is_time_varying:
            distances[:] = math.inf
            dynamics, frontier, step = self.model._dynamics, np.flatnonzero(self.model.initial), 0
            entry_ptr = dynamics.row_ptr[dynamics.state_ptr]
            while len(frontier):
                distances[frontier] = step
                successors = dynamics.successors[gather_group_members(entry_ptr, frontier)[1]]
                frontier, step = np.unique(successors[distances[successors] > step]), step + 1
        order = distances.argsort(kind="stable")
        return order.astype(np.int32), distances[order]


def build_rules(policy: IntervalPolicy, step: int, unit: float) -> Rules:
    """The policy's intervals at `step`, for levels that are not divided by the discount."""
    table, state_count = policy.table, policy.model.n_states
    layer = min(step, policy.layer_count - 1)
    scale = policy.running_sum.discount ** (step - layer)
    ptr = table.ptr[layer * state_count : (layer + 1) * state_count + 1]
    # An underflow to 0 would turn an infinite end into NaN, which is no valid index.
    return Rules(ptr, table.upper_ends, table.actions, max(scale / unit, TINY), True)


def check_table_size(width: int, state_count: int) -> None:
    """Raise `TooLargeError` if a pass cannot store `width` nodes in each state."""
    size = AugmentationSize(width, float(BYTES_PER_NODE * width * state_count), 0)
    if not size.fits_limits():
        raise size.build_error(state_count, "solve with a larger rtol")


def _build_stage(dynamics: Dynamics, order: AnyArray | slice, costs: FloatArray) -> Stage:
    """Read-only arrays of fixed types, so that the kernels are compiled once."""
    pointers = dynamics.state_ptr.view(), dynamics.row_ptr.astype(np.int64)
    entries = dynamics.successors[order], dynamics.probabilities[order], costs
    return Stage._make(map(set_read_only, (*pointers, *entries)))
