"""Trial policies that accelerate policy iteration when its switches move slowly.

In optimal stopping on a long random walk, continuing improves only next to a state that already
continues, so the switching boundary moves a few states per iteration. `SwitchingBoundary` moves it
by a growing stride.

In drift control, the boundary overshoots its limit from alternate sides, by slightly less each
time. `Oscillation` bisects the interval of switched states.
"""

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.backoff import ExponentialBackoff

MAX_BOUNDARY_FRACTION = 0.05  # the largest fraction of the states in a narrow boundary
MIN_ACTION_FRACTION = 0.25  # an action that more of a boundary adopts is extended beyond it
MIN_STRIDE = 8  # the first stride, in multiples of the boundary's width

GROWTH_FACTOR = 3
"""The factor between strides. A steady boundary's width changes by less in an iteration."""

MIN_STEADY_ITERATIONS = 3
"""A trial policy needs more than this many consecutive evaluations with a steady boundary."""


def build_access_policy(dynamics: Dynamics, policy: IndexArray, values: FloatArray) -> IndexArray:
    """`policy`, redirected from the lower half of the range of `values` towards the upper half.

    A better recurrent class otherwise attracts only a few more states in each iteration.
    """
    return dynamics.compute_attractor(values >= (values.min() + values.max()) / 2, policy=policy)[1]


class Oscillation:
    """Detects switches that revert those of the previous iteration."""

    def __init__(self, policy: IndexArray) -> None:
        self._previous_policy = self._older_policy = policy.copy()

    def propose_policies(self, policy: IndexArray) -> list[IndexArray]:
        """`policy` without either half of its switches, if most revert the previous ones."""
        previous, older = self._previous_policy, self._older_policy
        self._previous_policy, self._older_policy = policy.copy(), previous
        switched = policy != previous
        reverted = np.flatnonzero(switched & (policy == older))
        if len(reverted) <= max(np.count_nonzero(switched) / 2, MIN_STRIDE):
            return []
        trial_policies = [policy.copy(), policy.copy()]
        for trial_policy, half in zip(trial_policies, np.array_split(reverted, 2), strict=True):
            trial_policy[half] = previous[half]
        return trial_policies


class SwitchingBoundary:
    """Tracks the states that switch action between consecutive iterations."""

    def __init__(self, dynamics: Dynamics, policy: IndexArray, is_expected: bool) -> None:
        """If a moving boundary `is_expected`, one steady iteration is enough for a trial."""
        self._min_steady_count = 0 if is_expected else MIN_STEADY_ITERATIONS
        self._dynamics, self._previous_policy = dynamics, policy.copy()
        self._steady_count, self._stride, self._is_min_stride = 0, 0.0, False
        self._width, self._has_switched = 0, np.zeros(len(policy), np.bool_)
        self._backoff = ExponentialBackoff()

    def propose_policy(self, policy: IndexArray) -> IndexArray | None:
        """`policy`, with the states near its latest switches switched alike, or towards those."""
        dynamics, boundary = self._dynamics, policy != self._previous_policy
        self._previous_policy[:], width = policy, int(np.count_nonzero(boundary))
        is_steady = self._width < GROWTH_FACTOR * width < GROWTH_FACTOR**2 * self._width
        if is_steady and width <= MAX_BOUNDARY_FRACTION * len(boundary):
            self._steady_count += 1
            self._has_switched |= boundary
        else:
            self._steady_count, self._has_switched = 0, boundary.copy()
        self._width = width
        if self._steady_count <= self._min_steady_count or not self._backoff.should_attempt():
            return None
        self._is_min_stride = self._stride <= MIN_STRIDE * width
        self._stride = min(max(self._stride, MIN_STRIDE * width), len(boundary))
        if (trial_policy := self._extend_common_actions(policy, boundary)) is not None:
            return trial_policy
        neighbourhood = boundary.copy()
        dynamics.kernels.expand_region(int(self._stride), neighbourhood)
        unused = (neighbourhood & ~self._has_switched)[dynamics.row_to_state]
        unused[policy] = False
        return dynamics.compute_attractor(boundary, unused, policy)[1]

    def _extend_common_actions(self, policy: IndexArray, boundary: BoolArray) -> IndexArray | None:
        """`policy`, with each action that much of `boundary` has adopted also taken near there."""
        dynamics, trial_policy = self._dynamics, policy.copy()
        first_rows = dynamics.get_first_rows()
        actions = policy - first_rows
        fractions = np.bincount(actions[boundary]) / self._width
        common_actions = np.flatnonzero(fractions > MIN_ACTION_FRACTION)
        for action in common_actions:
            region = boundary & (actions == action)
            dynamics.kernels.expand_region(int(self._stride * fractions[action]), region)
            region &= first_rows + action < dynamics.state_ptr[1:]
            trial_policy[region] = first_rows[region] + action
        return trial_policy if len(common_actions) else None

    def update_stride(self, trial_policy: IndexArray, policy: IndexArray) -> None:
        """Grow the stride if `policy` took most of `trial_policy`; shrink it if very little."""
        accepted = policy != self._previous_policy
        proposed_count = int(np.count_nonzero(trial_policy != self._previous_policy))
        fraction = np.count_nonzero(accepted) / max(proposed_count, 1)
        if not fraction and self._is_min_stride:
            self._backoff.record_outcome(False)
        if fraction > 1 - 1 / GROWTH_FACTOR:
            self._stride *= GROWTH_FACTOR
        elif fraction < 1 / GROWTH_FACTOR:
            self._stride /= GROWTH_FACTOR
        self._has_switched |= accepted
        self._previous_policy[:] = policy
