"""The `UndiscountedSystem` of a factored model.

One policy has far fewer entries than the model, and often reaches few states. If its entries there
cost little more than a product with the factors, they are written out for a `CsrPolicySystem`.
Otherwise solves use products alone, and fall back on the explicit form if they fail and it fits.
"""

import logging
import math

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.cpu_backend import CsrPolicySystem
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.factored.dynamics import FactoredDynamics, get_max_expanded_entries
from cmdpfast._backends.factored.iterative_solver import IterativeSolver
from cmdpfast._backends.factored.policy_matrix import (
    PolicyMatrix,
    find_reachable_states,
    scatter_values,
)
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, Labelling
from cmdpfast._core.backoff import ExponentialBackoff
from cmdpfast._core.tolerances import MIN_ATOL, SOLVE_RTOL

logger = logging.getLogger(__name__)

MAX_CHAIN_ENTRIES, MAX_CHAIN_COST_RATIO = 1 << 23, 4
"""An explicit chain is preferred up to this many entries, and this multiple of a product's cost."""

MAX_SEARCH_DEPTH = 200  # a deeper search is left to the explicit chain, if all of that fits

MAX_ITERATIONS, MAX_ITERATIONS_WITH_FALLBACK = 3000, 300  # of one run of BiCGStab

MAX_RESIDUAL_HORIZON = 1e4
"""If a residual persists for more steps, products alone cannot reach EVALUATION_RTOL."""

PROBE_ATOL = 1e-7  # far below the difference between two large sets' means of uniform noise


class SlowMixingError(Exception):
    """Explicit chains over all states have taken more than `max_chain_work`."""


class KroneckerPolicySystem:
    def __init__(
        self,
        dynamics: FactoredDynamics,
        backend: Backend,
        backoff: ExponentialBackoff,
        max_chain_work: float = math.inf,
    ) -> None:
        self._remaining_chain_work = max_chain_work
        self._dynamics, self._backend, self._power_iteration = dynamics, backend, backoff
        self._choices = SparsePolicy(None)
        self._discount, self._uses_power_iteration = 0.0, False
        self._roots: FloatArray | None = None
        self._stopped: BoolArray | None = None
        self._states: AnyArray | None = None  # those that the system covers; None for all
        self._matrix: PolicyMatrix | None = None
        self._chain: tuple[CsrPolicySystem, SparsePolicy] | None = None
        self._successor_search = ExponentialBackoff(growth_factor=4)
        self._has_failed = False  # whether products alone have failed on some policy

    @property
    def is_explicit(self) -> bool:
        return self._chain is not None

    @property
    def is_exact(self) -> bool:
        return self._chain is not None and self._chain[0].is_exact

    @property
    def is_fast_mixing(self) -> bool:
        return self._power_iteration.last_succeeded

    def load_if_fast_mixing(self, choices: SparsePolicy, discount: float) -> bool:
        if not self._power_iteration.should_attempt():
            return False
        self._choices, self._discount, self._uses_power_iteration = choices, discount, True
        self._roots = self._stopped = self._states = self._chain = None
        self._matrix = PolicyMatrix(self._dynamics, self._backend, choices)
        return True

    def set_policy(
        self,
        choices: SparsePolicy,
        discount: float,
        roots: FloatArray | None = None,
        stopped: BoolArray | None = None,
        switch_count: float = math.inf,  # noqa: ARG002
    ) -> None:
        is_reusable = self.is_explicit and choices is self._choices and self._covers_roots(roots)
        self._choices, self._discount, self._uses_power_iteration = choices, discount, False
        self._roots, self._stopped = roots, stopped
        if is_reusable:
            self._load_chain()
            return
        self._states = self._chain = self._matrix = None
        arguments = self._dynamics, self._backend, choices
        if roots is not None:
            self._states = find_reachable_states(*arguments, roots, MAX_SEARCH_DEPTH)
            if self._states is None:
                if self._expand_chain(MAX_CHAIN_ENTRIES):
                    return
                self._states = find_reachable_states(*arguments, roots)
        self._matrix = PolicyMatrix(*arguments, self._states, stopped)
        cost = self._matrix.product.cost + self._dynamics.state_count
        max_entries = min(MAX_CHAIN_ENTRIES, MAX_CHAIN_COST_RATIO * cost)
        self._expand_chain(math.inf if self._has_failed else max_entries)

    def _covers_roots(self, roots: FloatArray | None) -> bool:
        if self._states is None or roots is None:
            return self._states is None
        return bool(np.count_nonzero(roots) == np.count_nonzero(roots[self._states]))

    def _expand_chain(self, max_entries: float = math.inf) -> bool:
        """Switch to the explicit chain, unless it has too many entries."""
        dynamics, states = self._dynamics, self._states
        rows, sources, probabilities = dynamics.select_choices(self._choices, states)
        selected = dynamics.find_factor_rows(rows)
        if dynamics.count_entries(selected) > min(max_entries, get_max_expanded_entries()):
            return False
        row_ptr, successors, entries = dynamics.expand_rows(selected)
        if states is not None:
            positions = np.arange(len(states), dtype=np.int32)
            successors = scatter_values(positions, states, dynamics.state_count)[successors]
        is_first = np.append(True, sources[1:] != sources[:-1])
        state_ptr = np.append(np.flatnonzero(is_first), len(rows)).astype(np.int32)
        chain = Dynamics(state_ptr, row_ptr, successors, entries)
        choices = SparsePolicy(np.arange(len(rows), dtype=np.int32), state_ptr, probabilities)
        system = CsrPolicySystem(chain, self._backend, ExponentialBackoff(enabled=False))
        self._chain, self._matrix = (system, choices), None
        self._load_chain()
        return True

    def _load_chain(self) -> None:
        assert self._chain is not None
        system, choices = self._chain
        roots, stopped = (
            x if x is None else self._gather_states(x) for x in (self._roots, self._stopped)
        )
        system.set_policy(choices, self._discount, roots, stopped)

    def _fall_back_on_chain(self) -> bool:
        is_expanded = self._expand_chain()
        outcome = "writing it out" if is_expanded else "it is too large to write out"
        logger.info("a policy's chain is too ill-conditioned for products alone; %s", outcome)
        self._has_failed |= is_expanded
        return is_expanded

    def _gather_states(self, values: AnyArray) -> AnyArray:
        return values if self._states is None else values.take(self._states)

    def _scatter_states(self, values: AnyArray, fill: float = 0) -> AnyArray:
        if self._states is None:
            return values
        return scatter_values(values, self._states, self._dynamics.state_count, fill)

    def find_reached_states(self) -> BoolArray:
        if self._chain is not None:
            return self._scatter_states(self._chain[0].find_reached_states())
        assert self._matrix is not None
        return self._scatter_states(np.ones(self._matrix.size, np.bool_))

    def find_recurrent_classes(self) -> Labelling:
        chain = self._matrix if self._chain is None else self._chain[0]
        assert chain is not None
        count, labels = chain.find_recurrent_classes()
        return count, self._scatter_states(labels, -2)

    def solve_values(self, rewards: FloatArray, x: FloatArray, atol: float, rtol: float) -> bool:
        return self._solve_system(False, rewards, x, atol, rtol)

    def solve_occupancy(self, source: FloatArray, x: FloatArray, atol: float, rtol: float) -> bool:
        """With a discount of 1 and no stopped states, products give a stationary distribution."""
        return self._solve_system(True, source, x, atol, rtol)

    def _solve_system(
        self, transposed: bool, rhs: FloatArray, x: FloatArray, atol: float, rtol: float
    ) -> bool:
        if self._matrix is None:
            return self._solve_chain(transposed, rhs, x, atol, rtol)
        matrices = [self._matrix] if transposed else self._list_nested_matrices()
        matrix = matrices[-1]
        # Steps on few states are cheap, and more accurate values save whole Bellman sweeps.
        local_atol = max(atol * (matrix.size / matrices[0].size) ** 2, min(atol, MIN_ATOL))
        local_rhs, local_x = (y if matrix.states is None else y[matrix.states] for y in (rhs, x))
        arguments = transposed, local_rhs, local_x, local_atol, rtol
        solver = IterativeSolver(matrix, self._discount, *arguments)
        is_solved = solver.run_richardson()
        if self._uses_power_iteration and not self._power_iteration.record_outcome(is_solved):
            return False
        if not (is_solved := is_solved or solver.run_bicgstab(self._get_max_iterations())):
            is_singular = self._discount == 1 and matrix.is_stochastic
            if not is_singular and self._fall_back_on_chain():
                return self._solve_chain(transposed, rhs, x, atol, rtol)
        if len(matrices) > 1:
            solver.extend_values(matrices, rhs, x)
        else:
            x[:] = self._scatter_states(solver.get_solution())
        return is_solved

    def _solve_chain(
        self, transposed: bool, rhs: FloatArray, x: FloatArray, atol: float, rtol: float
    ) -> bool:
        assert self._chain is not None
        system, local_x = self._chain[0], self._gather_states(x)
        solve = system.solve_occupancy if transposed else system.solve_values
        initial_work = self._backend.work
        is_solved = solve(self._gather_states(rhs), local_x, atol, rtol)
        x[:] = self._scatter_states(local_x)
        if self._roots is None:
            self._remaining_chain_work -= self._backend.work - initial_work
        if self._remaining_chain_work < 0:
            raise SlowMixingError
        return is_solved

    def _list_nested_matrices(self) -> list[PolicyMatrix]:
        """The policy's matrix on all states, on their successors, and so on while those shrink.

        A policy that restocks, replaces or rejects leaves most states for good within a few steps.
        Only the last set needs iteration. The cost of tables does not fall with the state count.
        """
        assert self._matrix is not None
        matrices = [self._matrix]
        is_applicable = self._states is None and self._stopped is None and self._discount < 1
        is_applicable &= not self._matrix.product.table_stages
        if is_applicable and self._successor_search.should_attempt():
            while restriction := matrices[-1].restrict_to_successors():
                matrices.append(restriction)
            self._successor_search.record_outcome(len(matrices) > 1)
        return matrices

    def _get_max_iterations(self) -> int:
        rows = self._dynamics.select_choices(self._choices, self._states).rows
        entry_count = self._dynamics.count_entries(self._dynamics.find_factor_rows(rows))
        has_fallback = entry_count <= get_max_expanded_entries()
        return MAX_ITERATIONS_WITH_FALLBACK if has_fallback else MAX_ITERATIONS

    def solve_stationary(self, banded_only: bool, x: FloatArray) -> bool:
        if self._chain is None and (banded_only or not self._fall_back_on_chain()):
            return False
        assert self._chain is not None
        distribution = self._gather_states(x)
        is_solved = self._chain[0].solve_stationary(banded_only, distribution)
        x[:] = self._scatter_states(distribution)
        return is_solved

    def estimate_exit_time(self, states: BoolArray) -> float:
        if self._chain is None:
            steps = np.zeros(len(states))
            is_solved = self.solve_values(states.astype(np.float64), steps, 0.5, SOLVE_RTOL)
            max_time = float(np.abs(steps).max())
            if self._chain is None and is_solved and max_time <= MAX_RESIDUAL_HORIZON:
                return max_time
            if self._chain is None and not self._fall_back_on_chain():
                return math.inf
        assert self._chain is not None
        return self._chain[0].estimate_exit_time(self._gather_states(states))

    def estimate_relaxation_time(self) -> float:
        """About how long a residual persists in one undiscounted class that is not explicit.

        It is the span of the bias of a probe reward with span 2: noise, plus the state's index. A
        metastable set has another mean reward than the rest, so the bias grows with its exit time.
        The result is infinite if products alone cannot be accurate.
        """
        assert self._matrix is not None
        size = self._matrix.size
        probe = np.random.default_rng(0).random(size) + np.linspace(0, 1, size)
        solver = IterativeSolver(self._matrix, 1.0, False, probe, np.zeros(size), PROBE_ATOL, 0)
        is_solved = solver.run_richardson() or solver.run_bicgstab(self._get_max_iterations())
        span = float(np.ptp(solver.get_solution()))
        return max(span, 1.0) if is_solved and span <= MAX_RESIDUAL_HORIZON else math.inf
