"""Pricing on a region around the states that recent policies have visited.

From a single start state, or under a stable queueing policy, most of a large model does not affect
the multipliers. Columns are still evaluated on the full model before certification, and the dual
bound comes from a full solve.
"""

import logging
from collections.abc import Callable, Iterator

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.protocols import SignalSet
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.backoff import ExponentialBackoff
from cmdpfast._solvers.oracles.stationary import MAX_RELATIVE_ERROR
from cmdpfast._solvers.policy_iteration import PolicyIteration
from cmdpfast._transforms.regions import Region, expand_region, find_core_states

logger = logging.getLogger(__name__)

MIN_REGION_WORK = 100_000  # with fewer entries, full solves cost less than maintaining a region

CORE_OCCUPANCY, MAX_BOUNDARY_OCCUPANCY = 1e-9, 1e-19
"""Fractions of a discounted occupancy: the minimum in a core state, the maximum on the boundary."""


class RegionSearch[Submodel: Region]:
    """Retains the last adequate region. `build_region` takes a mask of states and an occupancy."""

    def __init__(
        self,
        dynamics: Dynamics | None,
        work: float,
        build_region: Callable[[Dynamics, BoolArray, FloatArray], Submodel],
    ) -> None:
        self._dynamics, self._build_region = dynamics, build_region
        self._backoff = ExponentialBackoff(work >= MIN_REGION_WORK)
        self.region: Submodel | None = None

    def iter_regions(self, occupancy: FloatArray, core_fraction: float) -> Iterator[Submodel]:
        """Growing regions around the core, until the caller accepts one or they are too large."""
        if (dynamics := self._dynamics) is None or not self._backoff.should_attempt():
            return
        if (core := find_core_states(occupancy, core_fraction)) is None:
            return
        if self.region is not None and self.region.inside[core].all():
            yield self.region
        inside = core if self.region is None else core | self.region.inside
        while (expanded := expand_region(dynamics, inside)) is not None:
            self.region, inside = self._build_region(dynamics, expanded, occupancy), expanded
            yield self.region
        logger.info("no small region contains the policy; pricing on the full model")
        self.region = None
        self._backoff.record_outcome(False)


class DiscountedRegion(Region):
    """A region with signals and a policy iteration of its own."""

    def __init__(
        self,
        full: PolicyIteration,
        signals: SignalSet,
        dynamics: Dynamics,
        inside: BoolArray,
        _occupancy: FloatArray,
    ) -> None:
        super().__init__(dynamics, inside)
        self._full = full
        self._signals = full.backend.create_signals(c.take(self.rows) for c in signals.arrays)
        operator = full.backend.create_operator(self.dynamics)
        self._iteration = PolicyIteration(operator, full.discount)

    def improve_policy(
        self, weights: FloatArray, tolerance: float, occupancy: FloatArray, min_improvement: float
    ) -> bool:
        """Improve the full iteration's policy here, unless the result would reach the boundary."""
        full, iteration, states = self._full, self._iteration, self.states
        importance = occupancy[states]
        importance[importance <= CORE_OCCUPANCY * occupancy.sum()] = 0
        iteration.set_state(full.policy[states] - self.row_offsets, full.values[states])
        iteration.solve(
            self._signals.compute_weighted_sum(weights), tolerance, importance, min_improvement
        )
        if self._reaches_boundary(importance / importance.sum()):
            return False
        policy, values = full.policy.copy(), full.values.copy()
        policy[states], values[states] = iteration.policy + self.row_offsets, iteration.values
        full.set_state(policy, values)
        return True

    def _reaches_boundary(self, start: FloatArray) -> bool:
        system, discount = self._iteration.system, self._iteration.discount
        can_exit, x = self.exit_rows[self._iteration.policy], np.zeros(len(start))
        system.set_policy(SparsePolicy(self._iteration.policy), discount, roots=start)
        if not can_exit[system.find_reached_states()].any():
            return False
        atol = MAX_RELATIVE_ERROR * MAX_BOUNDARY_OCCUPANCY * (1 - discount) / len(x)
        is_solved = system.solve_occupancy((1 - discount) * start, x, atol, MAX_RELATIVE_ERROR)
        return not is_solved or bool(np.abs(x[can_exit]).sum() > MAX_BOUNDARY_OCCUPANCY)
