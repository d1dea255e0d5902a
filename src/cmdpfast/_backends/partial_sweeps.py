"""Jacobi sweeps that skip the states whose action cannot change (Hastings and van Nunen, 1977).

Each state stores the gap between its action's value and the next best. While the reward is fixed,
a change ΔV of the values narrows any gap by at most

    drift = discount * (max ΔV - min ΔV).

That bound is tight enough only on a chain that mixes quickly.
"""

import math
from typing import Self

import numpy as np

from cmdpfast._backends.cpu import ThreadPool
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.protocols import TransitionOperator
from cmdpfast._backends.shared_rows import SharedRowSweep
from cmdpfast._core.array_types import FloatArray, IndexArray


class PartialSweep:
    """The gaps of one policy iteration."""

    def __init__(self, dynamics: Dynamics, thread_pool: ThreadPool) -> None:
        self._kernels, self._thread_pool = dynamics.kernels, thread_pool
        self._gaps = np.zeros(dynamics.state_count)
        self._values = np.zeros(dynamics.state_count)  # that the last sweep has read
        self._policy: IndexArray | None = None  # that it has left

    @classmethod
    def from_operator(cls, operator: TransitionOperator) -> Self | None:
        """None unless the model is large and explicit, and sharing its rows would gain less."""
        sweep = operator.run_bellman_sweep
        if not isinstance(sweep, SharedRowSweep) or sweep.has_large_speedup:
            return None
        assert operator.explicit is not None
        return cls(operator.explicit, operator.backend.thread_pool)

    def discard_gaps(self) -> None:
        """Call this before the reward changes."""
        self._policy = None

    def __call__(
        self,
        reward: FloatArray,
        discount: float,
        values: FloatArray,
        out: FloatArray,
        policy: IndexArray,
        margin: float,
        importance: FloatArray | None,
        policy_residual: float,
    ) -> tuple[float, float, int]:
        """`TransitionOperator.run_bellman_sweep`, except that a skipped state keeps its value.

        `policy_residual` bounds the residual of `values` under `policy`, and so that of a skipped
        state. If it is infinite, none is skipped.
        """
        drift, min_residual = math.inf, 0.0
        has_gaps = self._policy is not None and np.array_equal(policy, self._policy)
        if has_gaps and policy_residual < math.inf:
            drift, min_residual = discount * float(np.ptp(values - self._values)), policy_residual
        self._values[:], self._policy = values, None
        arguments = reward, discount, values, out, policy, margin, importance, self._gaps, drift
        residual, gain, switch_count = self._kernels.run_partial_sweep(
            self._thread_pool, *arguments
        )
        self._policy = policy.copy()
        return max(residual, min_residual), gain, switch_count
