"""The back end for one process, and its operator for CSR transitions. Both run on the C core."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from types import ModuleType

import numpy as np

from cmdpfast._backends import cpu
from cmdpfast._backends.cpu import SparsePolicy, ThreadPool
from cmdpfast._backends.dynamics import Dynamics, RowLayout
from cmdpfast._backends.protocols import Backend, SignalSet, TransitionOperator
from cmdpfast._backends.shared_rows import MIN_SHARED_ENTRIES, SharedRowSweep
from cmdpfast._backends.time_varying import TimeVaryingDynamics
from cmdpfast._backends.time_varying_operator import TimeVaryingOperator
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, IndexArray
from cmdpfast._core.backoff import ExponentialBackoff
from cmdpfast._core.tolerances import SOLVE_RTOL

MIN_POWER_ITERATION_STATES = 100
"""Below this many states, the general solver is too fast for power iteration to pay off."""

REORDER_FRACTION = 0.05  # the fraction of states that may switch action before a reordering

# Residuals cannot detect a metastable set whose exit time exceeds the first of these, so it
# requires elimination. Beyond the second, its inflow could underflow and still matter.
MAX_ITERATIVE_EXIT_TIME, MAX_DIRECT_EXIT_TIME = 1e14, 1e280
MAX_REUSED_EXIT_TIME = 1e9  # longer ones are a worse guess than zero for another policy


class CpuBackend:
    """NumPy arrays and a pool of threads. Kernels call `on_poll` periodically."""

    xp: ModuleType = np

    def __init__(self, thread_count: int = 1, on_poll: Callable[[], None] | None = None) -> None:
        self.thread_count, self.thread_pool = thread_count, ThreadPool(thread_count, on_poll)
        self._external_work = 0

    def close(self) -> None:
        self.thread_pool.close()

    @property
    def work(self) -> int:
        return self.thread_pool.work + self._external_work

    def add_work(self, entry_count: int) -> None:
        self._external_work += entry_count

    def check_interrupt(self) -> None:
        self.thread_pool.check_interrupt()

    def create_operator(self, dynamics: Dynamics) -> TransitionOperator:
        if isinstance(dynamics, TimeVaryingDynamics):
            return TimeVaryingOperator(dynamics, self)
        return CsrOperator(dynamics, self)

    def create_signals(self, arrays: Iterable[FloatArray]) -> SignalSet:
        return cpu.Signals(self.thread_pool, arrays)

    def reduce_sum(self, values: FloatArray | np.float64) -> float:
        return float(values.sum())

    def reduce_max(self, values: FloatArray) -> float:
        return float(values.max())

    def reduce_any(self, mask: BoolArray | np.bool_) -> bool:
        return bool(mask.any())

    def reduce_returns(self, returns: FloatArray) -> FloatArray:
        return returns

    def to_host[Array: AnyArray](self, array: Array) -> Array:
        return array.copy()


class CsrOperator:
    def __init__(self, dynamics: Dynamics, backend: Backend) -> None:
        self.backend, self.explicit = backend, dynamics
        self.layout: RowLayout = dynamics
        self.entry_count = dynamics.entry_count
        kernels, thread_pool = dynamics.kernels, backend.thread_pool
        self.run_bellman_sweep: Callable[..., tuple[float, float, int]] = (
            SharedRowSweep(dynamics, thread_pool)
            if dynamics.entry_count >= MIN_SHARED_ENTRIES
            else partial(kernels.run_bellman_sweep, thread_pool)
        )
        self.compute_residuals = partial(kernels.compute_bellman_residuals, thread_pool)
        self.propagate_mass = partial(kernels.propagate_mass, thread_pool)
        # How fast policies mix is a property of the model, so all of its systems share this.
        is_large = dynamics.state_count >= MIN_POWER_ITERATION_STATES
        self._power_iteration = ExponentialBackoff(is_large, growth_factor=7)

    @cached_property
    def sweep_roundoff(self) -> float:
        return float(np.diff(self.explicit.row_ptr).max()) / 4 + 6

    def compute_expected_values(self, values: FloatArray) -> FloatArray:
        return np.asarray(self.explicit.matrix @ values)

    def create_policy_system(self) -> CsrPolicySystem:
        return CsrPolicySystem(self.explicit, self.backend, self._power_iteration)


class CsrPolicySystem:
    """Power iteration while it is fast; otherwise BiCGStab or GTH elimination on each component."""

    def __init__(self, dynamics: Dynamics, backend: Backend, backoff: ExponentialBackoff) -> None:
        self.chain, self._backend = cpu.Chain(backend.thread_pool, dynamics.kernels), backend
        self._power_iteration, self._uses_power_iteration = backoff, False
        self._max_switch_count = REORDER_FRACTION * dynamics.state_count
        self._switch_count = math.inf  # since the last ordering
        self._exit_times: FloatArray | None = None  # (states,) of the last estimate

    @property
    def is_exact(self) -> bool:
        return self.chain.is_exact

    @property
    def is_fast_mixing(self) -> bool:
        return self._power_iteration.last_succeeded

    def set_policy(
        self,
        choices: SparsePolicy,
        discount: float,
        roots: FloatArray | None = None,
        stopped: BoolArray | None = None,
        switch_count: float = math.inf,
    ) -> None:
        self._switch_count += switch_count
        order = cpu.CACHED_ORDER
        if self._switch_count > self._max_switch_count:
            order, self._switch_count = cpu.COMPONENT_ORDER, 0
        self.chain.set_policy(choices, discount, order, stopped, roots)
        self._uses_power_iteration = False

    def find_reached_states(self) -> BoolArray:
        return self.chain.find_recurrent_classes()[1] >= -1

    def load_if_fast_mixing(self, choices: SparsePolicy, discount: float) -> bool:
        if not self._power_iteration.should_attempt():
            return False
        self.chain.set_policy(choices, discount, cpu.NATURAL_ORDER)
        self._uses_power_iteration = True
        return True

    def solve_values(self, rewards: FloatArray, x: FloatArray, atol: float, rtol: float) -> bool:
        return self._record_outcome(self.chain.solve(False, rewards, x, atol, rtol))

    def solve_occupancy(self, source: FloatArray, x: FloatArray, atol: float, rtol: float) -> bool:
        return self._record_outcome(self.chain.solve(True, source, x, atol, rtol))

    def _record_outcome(self, is_solved: bool) -> bool:
        if self._uses_power_iteration:
            self._power_iteration.record_outcome(is_solved)
        return is_solved

    def solve_stationary(self, banded_only: bool, x: FloatArray) -> bool:
        return self.chain.solve_stationary(banded_only, x)

    def find_recurrent_classes(self) -> tuple[int, IndexArray]:
        return self.chain.find_recurrent_classes()

    def estimate_exit_time(self, states: BoolArray) -> float:
        # The residual bounds the error whatever the guess, and successive policies are similar.
        steps = np.zeros(len(states)) if self._exit_times is None else self._exit_times * states
        is_exact, self._exit_times = self.is_exact, None
        is_solved = self.solve_values(states.astype(float), steps, 0.5, SOLVE_RTOL)
        max_time = float(np.abs(steps).max())
        if is_solved and max_time < (MAX_DIRECT_EXIT_TIME if is_exact else MAX_ITERATIVE_EXIT_TIME):
            self._exit_times = steps if max_time < MAX_REUSED_EXIT_TIME else None
            return max_time
        if is_exact:
            return math.inf
        self.chain.force_direct_solve()
        return self.estimate_exit_time(states)
