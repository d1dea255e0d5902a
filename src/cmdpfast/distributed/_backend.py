"""The MPI back end: each rank runs the CPU kernels on its block, and exchanges its boundary."""

import logging
import math
from contextlib import suppress
from functools import cached_property

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.cpu_backend import CpuBackend, CsrOperator
from cmdpfast._backends.dynamics import Dynamics, RowLayout
from cmdpfast._backends.protocols import Backend, PolicySystem, TransitionOperator
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast.distributed._halo import Halo

logger = logging.getLogger(__name__)

MAX_REACHABILITY_ROUNDS = 200
"""After this many halo exchanges, plus two per rank, the reachability search marks every state as
reachable. That is safe: an unreachable state gets only a negligible occupancy."""

BASE_MAX_SWEEPS = 2_000
"""An iterative solve has stalled after this many sweeps plus 5 * sqrt(state count)."""

MAX_GATHERED_ENTRIES = 10_000_000
"""A stalled system with at most this many entries is solved on rank 0. A larger one iterates on."""


class _StalledError(Exception):
    """Raised on every rank when an iterative solve exceeds its sweep limit."""


class MpiBackend(CpuBackend):
    """Kernels would poll at different points on each rank, so control messages do it instead."""

    def __init__(self, halo: Halo, thread_count: int) -> None:
        super().__init__(thread_count)
        self._halo = halo

    def create_operator(self, dynamics: Dynamics) -> TransitionOperator:
        return BlockOperator(dynamics, self._halo, self)

    def reduce_sum(self, values: FloatArray | np.float64) -> float:
        return self._halo.reduce_sum(float(values.sum()))

    def reduce_max(self, values: FloatArray) -> float:
        return self._halo.reduce_max(float(values.max()))

    def reduce_any(self, mask: BoolArray | np.bool_) -> bool:
        return self._halo.reduce_max(float(mask.any())) > 0

    def reduce_returns(self, returns: FloatArray) -> FloatArray:
        return self._halo.reduce_sum(returns)


class BlockOperator:
    """A block's rows. The `local` operator sees the ghosts as states with no rows."""

    explicit = None

    def __init__(self, block: Dynamics, halo: Halo, backend: Backend) -> None:
        self.backend, self.halo = backend, halo
        self.layout: RowLayout = block
        self.entry_count = int(halo.reduce_sum(block.entry_count))
        state_ptr = halo.pad_with_ghosts(block.state_ptr, block.row_count)
        padded = Dynamics(state_ptr, block.row_ptr, block.successors, block.probabilities)
        self.local = CsrOperator(padded, backend)
        self._values, self._out = np.empty((2, padded.state_count))

    @cached_property
    def sweep_roundoff(self) -> float:
        return self.halo.reduce_max(self.local.sweep_roundoff)

    def run_bellman_sweep(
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
        values = self.halo.gather_ghost_values(values, self._values)
        arguments = reward, discount, order, values, self._out, policy, margin, importance
        residual, improvement, switches = self.local.run_bellman_sweep(*arguments)
        out[:] = self._out[: len(out)]
        gain, count, residual = self.halo.reduce_scalars(improvement, switches, residual)
        return residual, gain, int(count)

    def compute_residuals(
        self,
        reward: FloatArray,
        discount: float,
        values: FloatArray,
        roundoff_factor: float = 0,
        value_roundoff_factor: float = 0,
        out: FloatArray | None = None,
    ) -> FloatArray:
        values = self.halo.gather_ghost_values(values, self._values)
        factors = roundoff_factor, value_roundoff_factor
        return self.local.compute_residuals(reward, discount, values, *factors, out)

    def compute_expected_values(self, values: FloatArray) -> FloatArray:
        return self.local.compute_expected_values(self.halo.gather_ghost_values(values))

    def propagate_mass(self, choices: SparsePolicy, mass: FloatArray) -> FloatArray:
        self.halo.ranks.allgather_numbers((), timed=True)
        pushed = self.local.propagate_mass(choices, self.halo.pad_with_ghosts(mass))
        return self.halo.accumulate_ghost_values(pushed)

    def create_policy_system(self) -> PolicySystem:
        return BlockPolicySystem(self)

    def find_reachable(self, choices: SparsePolicy, roots: FloatArray) -> BoolArray:
        """The local states that are reachable under `choices` from `roots` on any rank."""
        halo, kernels = self.halo, self.local.explicit.kernels
        ptr = np.arange(len(roots) + 1, dtype=np.int32) if choices.ptr is None else choices.ptr
        ptr = halo.pad_with_ghosts(ptr, ptr[-1])
        choices = SparsePolicy(choices.rows, ptr, choices.probabilities)
        reached, frontier = np.zeros(len(roots), np.bool_), roots != 0
        for _ in range(MAX_REACHABILITY_ROUNDS + 2 * halo.ranks.size):
            sources = halo.pad_with_ghosts(frontier.astype(float))
            _, labels = kernels.find_strong_components(choices, sources)
            reached |= labels[: len(roots)] >= 0
            frontier = (halo.accumulate_ghost_values((labels >= 0).astype(float)) > 0) & ~reached
            if not halo.reduce_scalars(float(frontier.any()), 0, 0)[0]:
                return reached
        return np.ones_like(reached)


class _HaloLink:
    """The halo interface of the C iteration, which raises after `max_sweeps` exchanges."""

    def __init__(self, halo: Halo, max_sweeps: float) -> None:
        self._halo, self._remaining_sweeps = halo, max_sweeps
        self.border_states, self.reduce_scalars = halo.border_states, halo.reduce_scalars
        self.border_buffer, self.ghost_buffer = halo.border_buffer, halo.ghost_buffer

    def exchange_buffers(self, transposed: bool) -> None:
        self._remaining_sweeps -= 1
        if self._remaining_sweeps < 0:
            raise _StalledError
        self._halo.exchange_buffers(transposed)


class BlockPolicySystem:
    """BiCGStab across the ranks. After a stall it solves on rank 0, or removes the sweep limit."""

    is_exact = is_fast_mixing = False

    def __init__(self, operator: BlockOperator) -> None:
        self._operator, self._halo = operator, operator.halo
        self._local = operator.local.create_policy_system()
        self._max_sweeps = BASE_MAX_SWEEPS + 5 * math.sqrt(operator.layout.global_state_count)
        self._is_centralised = self._has_stalled = self._has_failed = False

    def set_policy(
        self,
        choices: SparsePolicy,
        discount: float,
        roots: FloatArray | None = None,
        stopped: BoolArray | None = None,
        switch_count: float = math.inf,
    ) -> None:
        assert choices.rows is not None
        assert stopped is None, "only undiscounted criteria stop in given states"
        halo, self._policy = self._halo, (choices, discount)
        if roots is not None:
            roots = halo.pad_with_ghosts(self._operator.find_reachable(choices, roots) * 1.0)
        # Ghosts are marked as stopped, so their placeholder rows are never read.
        stopped = halo.pad_with_ghosts(np.zeros(len(halo.states), np.bool_), True)
        ptr = None if choices.ptr is None else halo.pad_with_ghosts(choices.ptr, choices.ptr[-1])
        choices = SparsePolicy(halo.pad_with_ghosts(choices.rows), ptr, choices.probabilities)
        self._local.set_policy(choices, discount, roots, stopped, switch_count)

    def load_if_fast_mixing(self, _choices: SparsePolicy, _discount: float) -> bool:
        return False

    def find_reached_states(self) -> BoolArray:
        return self._local.find_reached_states()[: len(self._halo.states)]

    def solve_values(self, rewards: FloatArray, x: FloatArray, atol: float, rtol: float) -> bool:
        return self._solve(False, rewards, x, atol, rtol)

    def solve_occupancy(self, source: FloatArray, x: FloatArray, atol: float, rtol: float) -> bool:
        return self._solve(True, source, x, atol, rtol)

    def _solve(self, transposed: bool, rhs: FloatArray, x: FloatArray, *tolerances: float) -> bool:
        if self._is_centralised:
            return self._solve_on_root(transposed, rhs, x, *tolerances)
        is_limited = self._has_failed or not self._has_stalled  # a failure limits all later work
        halo, link = self._halo, _HaloLink(self._halo, self._max_sweeps if is_limited else math.inf)
        with suppress(_StalledError):
            if self._local.chain.solve_distributed(link, transposed, rhs, x, *tolerances):
                return True
        if self._has_stalled:
            self._has_failed = True
            halo.ranks.abort_search()
            return False
        row_sizes = np.diff(self._operator.local.explicit.row_ptr)[self._policy[0].rows]
        self._is_centralised = halo.reduce_sum(float(row_sizes.sum())) <= MAX_GATHERED_ENTRIES
        self._has_stalled = True
        logger.info("iteration has stalled; solving on rank 0: %s", self._is_centralised)
        return self._solve(transposed, rhs, x, *tolerances)

    def _solve_on_root(
        self, transposed: bool, rhs: FloatArray, x: FloatArray, *tolerances: float
    ) -> bool:
        """Gather the policy's rows on rank 0, which can factorise them, and scatter `x`."""
        halo, block, (choices, discount) = self._halo, self._operator.local.explicit, self._policy
        assert choices.rows is not None
        starts, entries = block.gather_entries(choices.rows)
        row_counts = np.ones_like(choices.rows) if choices.ptr is None else np.diff(choices.ptr)
        weights = np.ones(len(x)) if choices.probabilities is None else choices.probabilities
        successors = halo.to_global_indices(block.successors[entries])
        local_part = row_counts, weights, np.diff(starts), successors, block.probabilities[entries]
        ranks, is_solved, global_x = halo.ranks, False, x[:0]
        send_counts = np.zeros(ranks.size, int)
        if (parts := ranks.gather_objects((*local_part, rhs, x), 0)) is not None:
            joined = map(np.concatenate, zip(*parts, strict=True))
            row_counts, weights, entry_counts, successors, probabilities, rhs, global_x = joined
            ptr = compute_offsets(row_counts).astype(np.int32)
            chain = Dynamics(ptr, compute_offsets(entry_counts), successors, probabilities)
            system = CsrOperator(chain, self._operator.backend).create_policy_system()
            choices = SparsePolicy(None, ptr, weights)
            system.set_policy(choices, discount, rhs if transposed else None)
            is_solved = system.chain.solve(transposed, rhs, global_x, *tolerances)
            send_counts[:] = [len(part[-1]) for part in parts]
        ranks.exchange_arrays((global_x, send_counts), (x, len(x) * (np.arange(ranks.size) == 0)))
        return bool(ranks.allgather_numbers([is_solved]).any())
