"""Bellman sweeps that evaluate equal and shifted rows together, where that pays.

Rows are equal if their actions lead to one post-decision state, and equal up to a shift of their
successors if the noise is additive, as in queues, inventories and grids. `csrc/shared_rows.h`
describes the representation. Residuals always come from the model's own rows.

Shared rows allow only Jacobi sweeps. Gauss-Seidel sweeps carry values further and so save policy
evaluations; they are replaced only while evaluations are cheap and few.
"""

from functools import cached_property

from cmdpfast._backends.cpu import JACOBI, SharedRows, ThreadPool
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import FloatArray, IndexArray

MIN_SHARED_ENTRIES = 100_000  # a sweep over fewer takes about as long as the call to it

MIN_SPEEDUP, MIN_JACOBI_SWEEPS = 1.8, 6
"""Grouping the rows costs a few sweeps, which this speed-up repays in a run of Jacobi sweeps."""

MIN_GAUSS_SEIDEL_SPEEDUP, MAX_EVALUATIONS = 2.75, 16
"""The speed-up that replaces Gauss-Seidel sweeps, for up to this many evaluations of one solve."""


class SharedRowSweep:
    """A model's `run_bellman_sweep`. The rows are examined only once a sweep could share them."""

    def __init__(self, dynamics: Dynamics, thread_pool: ThreadPool) -> None:
        self._dynamics, self._thread_pool = dynamics, thread_pool
        self._is_sharing = False  # whether any sweep has shared rows
        self._jacobi_count = 0  # since the last Gauss-Seidel sweep
        self._evaluation_count = 0  # since the last Jacobi sweep, with which each solve begins
        self._evaluation_work = 0  # the latest work between two sweeps
        self._work_after_sweep = thread_pool.work

    @cached_property
    def _speedup(self) -> float:
        return self._dynamics.kernels.estimate_shared_speedup(self._thread_pool, MIN_SPEEDUP)

    @property
    def has_large_speedup(self) -> bool:
        """Whether sharing gains more than Gauss-Seidel sweeps or partial ones do."""
        return self._speedup >= MIN_GAUSS_SEIDEL_SPEEDUP

    @cached_property
    def _shared_rows(self) -> SharedRows | None:
        """None if the sample was so misleading that sharing gains nothing."""
        return self._dynamics.kernels.find_shared_rows(self._thread_pool, 1.0)

    def __call__(
        self,
        reward: FloatArray,
        discount: float,
        order: int,
        values: FloatArray,
        out: FloatArray,
        policy: IndexArray,
        margin: float = 0,
        importance: FloatArray | None = None,
    ) -> tuple[float, float, int]:
        self._record_request(order)
        arguments = values, out, policy, margin, importance
        if discount and self._should_share_rows(order) and self._shared_rows:
            self._is_sharing = True
            result = self._shared_rows.run_jacobi_sweep(reward, discount, *arguments)
        else:
            run_sweep = self._dynamics.kernels.run_bellman_sweep
            result = run_sweep(self._thread_pool, reward, discount, order, *arguments)
        self._work_after_sweep = self._thread_pool.work
        return result

    def _record_request(self, order: int) -> None:
        if work := self._thread_pool.work - self._work_after_sweep:
            self._evaluation_work = work
            self._evaluation_count += 1
        if order == JACOBI:
            self._jacobi_count += 1
            self._evaluation_count = 0
        else:
            self._jacobi_count = 0

    def _should_share_rows(self, order: int) -> bool:
        if order == JACOBI and (self._is_sharing or self._jacobi_count >= MIN_JACOBI_SWEEPS):
            return self._speedup >= MIN_SPEEDUP
        is_cheap = self._evaluation_work < self._dynamics.entry_count
        is_brief = self._evaluation_count <= MAX_EVALUATIONS
        return is_cheap and is_brief and self.has_large_speedup
