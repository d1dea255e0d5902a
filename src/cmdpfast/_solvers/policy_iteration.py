"""Inexact policy iteration with Gauss-Seidel improvement (Puterman, 1994, chapter 6).

Solves the Bellman equation V = max_a (r_a + discount * P_a V). Each evaluation solves (I - discount
* P_π) V = r_π only to a fraction of the Bellman residual, as in an inexact Newton method.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cmdpfast._backends.cpu import BACKWARD, FORWARD, JACOBI, SparsePolicy
from cmdpfast._backends.partial_sweeps import PartialSweep
from cmdpfast._backends.protocols import PolicySystem, TransitionOperator
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON, MIN_ATOL, SOLVE_RTOL
from cmdpfast._solvers.annealing import anneal_values
from cmdpfast._solvers.switching_boundaries import (
    Oscillation,
    SwitchingBoundary,
    build_access_policy,
)

FORCING_TERM = 0.05  # an evaluation reduces the last Bellman residual to this fraction
SWITCH_FORCING_FACTOR = 0.3  # or to this multiple of the fraction of states that switched action
STALE_FORCING_TERM = 1e-3  # the same for a first evaluation, of the residual of a new reward
SWEEP_DECAY = 0.9  # sweeps repeat while every two reduce the number of switches to this fraction

MARGIN_FRACTION = 0.25
"""The fraction of a tolerance that each source of error may use: an evaluation's residual, or the
improvement that an action needs in order to replace another."""

MAX_RESIDUAL_RATIO = 1e4
"""The largest ratio of residual to tolerance that is accepted in states of low importance."""

MIN_TIGHTENING = 0.9
"""Each evaluation is more accurate than the last by this factor, even if the residual stays."""

ACCELERATION_THRESHOLD = 8
"""After this many evaluations in one solve, check for a wide boundary or an oscillation."""

MIN_EXPENSIVE_SWEEPS = 30  # an evaluation that takes more work than these is worth avoiding
ATTRACTOR_SWEEPS = 5  # the time of a backward search over all rows, in sweeps
MIN_STALE_STATES = 1000  # with fewer states, wrong switches are corrected in few iterations
MIN_ANNEALING_DISCOUNT = 0.9998  # unless evaluations are direct
MIN_BOUNDARY_STATES = 60  # a smaller switching boundary is extrapolated, not annealed
IDLE_SWEEP_FRACTION = 0.1  # a repeated sweep with fewer of the first one's switches is of no use

MAX_STALLS = 8  # the evaluations at the final accuracy that may bring no progress

ROUNDOFF_MARGIN = 4
"""The multiple of their rounding errors by which values must satisfy V >= TV to pass a check."""


@dataclass
class _History:
    """The progress of one solve."""

    switch_counts: list[int] = field(default_factory=list)  # before each evaluation
    boundary: SwitchingBoundary | None = None
    oscillation: Oscillation | None = None
    is_annealed: bool = False


class PolicyIteration:
    """Retains its policy and values between solves, as a warm start for the next reward."""

    def __init__(
        self, operator: TransitionOperator, discount: float, system: PolicySystem | None = None
    ) -> None:
        self.operator, self.backend, self.discount = operator, operator.backend, discount
        self.system = system or operator.create_policy_system()
        self.policy = operator.layout.get_first_rows()
        self.values: FloatArray = self.backend.xp.zeros(len(self.policy))
        self._previous_values = np.empty_like(self.values)
        self._sweep_count = self._switch_count = 0
        self._unloaded_switches = 0  # since `system` last received the policy
        self._evaluation_work, self.is_factorised = 0.0, False
        self._has_moving_boundary = False  # whether an extrapolation has been adopted whole
        self._partial_sweep: PartialSweep | None = None

    @property
    def _is_expensive(self) -> bool:
        """Whether the latest measured evaluation took the work of many sweeps."""
        return self._evaluation_work > MIN_EXPENSIVE_SWEEPS * self.operator.entry_count

    def set_state(self, policy: IndexArray | None = None, values: FloatArray | None = None) -> None:
        """Start the next solve from these arrays, which it overwrites."""
        if policy is not None:
            self._unloaded_switches += int(np.count_nonzero(policy != self.policy))
            self.policy = policy
        if values is not None:
            self.values = values

    def restart_with_discount(self, discount: float) -> None:
        self.discount, self.values = discount, np.zeros_like(self.values)

    def solve(
        self,
        reward: FloatArray,
        tolerance: float,
        importance: FloatArray | None = None,
        min_improvement: float = 0.0,
    ) -> None:
        """Iterate until no Bellman residual exceeds `tolerance`, or rounding stalls progress.

        With `importance`, stop once a sweep's weighted improvement is below `min_improvement`.
        """
        min_margin = MARGIN_FRACTION * tolerance
        if self.discount == 0:
            self._run_sweep(reward, JACOBI, min_margin, None)
            return
        min_improvement = 0.0 if importance is None else min_improvement
        atol, min_atol = math.inf, max(min_margin, MIN_ATOL)
        best_sum, last_improvement, evaluation_count, stall_count = -math.inf, 0.0, 0, 0
        history, policy_residual = _History(), math.inf
        if self._partial_sweep:
            self._partial_sweep.discard_gaps()
        while stall_count < MAX_STALLS:
            is_noisy = min_atol < atol < math.inf and not (min_improvement or self.system.is_exact)
            margin, switches = MARGIN_FRACTION * atol if is_noisy else 0.0, 0
            if not evaluation_count and self.is_factorised:
                margin = math.inf  # values for another reward would suggest many wrong switches
            for order in self._iter_sweep_orders(evaluation_count > 0):
                margin = max(margin, min_margin)
                arguments = reward, order, margin, importance, policy_residual
                residual, improvement = self._run_sweep(*arguments)
                if margin > min_margin and residual <= tolerance:  # the margin may hide switches
                    margin = min_margin
                    residual, improvement = self._run_sweep(reward, order, margin, importance)
                next_improvement = improvement
                if order == JACOBI and last_improvement:  # it then falls faster than geometrically
                    next_improvement *= min(1, improvement / last_improvement)
                is_negligible = evaluation_count > 0 and next_improvement < min_improvement
                if not residual > (MAX_RESIDUAL_RATIO if is_negligible else 1) * tolerance:
                    return
                last_improvement, switches = improvement, max(switches, self._switch_count)
            is_exact_solve = evaluation_count and not min_improvement
            fraction = switches / self.operator.layout.global_state_count if is_exact_solve else 1
            # With no switch, a residual far above the evaluation's is rounding, and will not fall.
            fraction *= bool(switches or FORCING_TERM * residual <= atol)
            forcing_term = min(FORCING_TERM, SWITCH_FORCING_FACTOR * fraction)
            atol = max(min(forcing_term * residual, MIN_TIGHTENING * atol), min_atol)
            evaluation_count += 1
            history.switch_counts.append(switches)
            if is_negligible and self._has_slow_boundary(history):
                return  # it lies in rare states, where only a dual bound needs it
            is_evaluated = self._accelerate_switching(history, reward, tolerance)
            is_within_atol = not is_evaluated and self._evaluate_and_measure(reward, atol)
            policy_residual = atol if is_within_atol else math.inf
            if atol == min_atol:
                value_sum = self.backend.reduce_sum(self.values)
                stall_count = 0 if switches and value_sum > best_sum else stall_count + 1
                best_sum = max(best_sum, value_sum)

    def start_from_inexact_policy(self, reward: FloatArray, atol: float, tolerance: float) -> None:
        """Evaluate a policy that is poor in most states, and anneal it if that was expensive."""
        self._evaluate_and_measure(reward, atol)
        if self._is_expensive:
            self._anneal_policy(reward, tolerance)

    def evaluate_if_cheap(self, reward: FloatArray, atol: float) -> None:
        """Evaluate a new `reward` from zero values, which would suggest many wrong switches."""
        is_cheap = self._evaluation_work > 0 and not self._is_expensive
        if is_cheap and not self.system.is_fast_mixing and len(self.policy) >= MIN_STALE_STATES:
            self._evaluate_new_reward(reward, atol)

    def redirect_states(self, target: BoolArray, reward: FloatArray, atol: float) -> None:
        """Lead the other states to `target`, if their outdated actions were costly to evaluate."""
        is_costly = self._evaluation_work > ATTRACTOR_SWEEPS * self.operator.entry_count
        if is_costly and (dynamics := self.operator.explicit):
            self.set_state(dynamics.compute_attractor(target, policy=self.policy)[1])
            self._evaluate_new_reward(reward, atol)

    def _evaluate_new_reward(self, reward: FloatArray, atol: float) -> None:
        residual = self.backend.reduce_max(np.abs(reward.take(self.policy)))
        self.evaluate_policy(reward, max(atol, STALE_FORCING_TERM * residual))

    def _evaluate_and_measure(self, reward: FloatArray, atol: float) -> bool:
        initial_work = self._get_total_work()
        is_solved = self.evaluate_policy(reward, atol)
        self._evaluation_work = self._get_total_work() - initial_work
        self.is_factorised = self._is_expensive and self.system.is_exact
        return is_solved

    def _has_slow_boundary(self, history: _History) -> bool:
        """Whether only an expensive evaluation finds further switches, and about as many."""
        counts, can_anneal = history.switch_counts, self.operator.explicit and self.discount < 1
        # A short horizon limits how far a boundary moves, and randomising slows down iteration.
        can_anneal = can_anneal and (self.is_factorised or self.discount > MIN_ANNEALING_DISCOUNT)
        if not (self._is_expensive and can_anneal) or history.is_annealed or len(counts) < 3:
            return False
        is_steady = 2 * counts[-1] > counts[-2] > MIN_BOUNDARY_STATES
        return is_steady and self._switch_count < IDLE_SWEEP_FRACTION * counts[-1]

    def _anneal_policy(self, reward: FloatArray, tolerance: float) -> None:
        anneal_values(self.system, self.operator, reward, self.discount, self.values, tolerance)
        self._run_sweep(reward, JACOBI, 0.0, None)
        self._unloaded_switches = len(self.policy)

    def _accelerate_switching(
        self, history: _History, reward: FloatArray, tolerance: float
    ) -> bool:
        """Try a better step than the greedy one, if the number of switches falls too slowly.

        Returns whether that has evaluated the resulting policy.
        """
        dynamics, counts = self.operator.explicit, history.switch_counts
        if self._has_slow_boundary(history):
            history.is_annealed = True
            self._anneal_policy(reward, tolerance)
            return False
        if dynamics is None:
            return False
        is_slow = len(counts) >= ACCELERATION_THRESHOLD
        if is_slow and not history.oscillation:
            if self.discount < 1 and 2 * counts[-1] > counts[-3]:
                access_policy = build_access_policy(dynamics, self.policy, self.values)
                self._merge_trial_policy(access_policy, reward)
            history.oscillation = Oscillation(self.policy)
        is_narrow = len(self.policy) >= MIN_STALE_STATES and counts[-1] <= MIN_BOUNDARY_STATES
        is_evaluated = False
        if history.boundary:
            is_evaluated = self._extrapolate_boundary(history.boundary, reward)
        elif is_slow or is_narrow:
            history.boundary = SwitchingBoundary(dynamics, self.policy, self._has_moving_boundary)
        if history.oscillation:
            for trial_policy in history.oscillation.propose_policies(self.policy):
                is_evaluated = self._merge_trial_policy(trial_policy, reward)
        return is_evaluated

    def _extrapolate_boundary(self, boundary: SwitchingBoundary, reward: FloatArray) -> bool:
        if (trial_policy := boundary.propose_policy(self.policy)) is None:
            return False
        is_evaluated = self._merge_trial_policy(trial_policy, reward)
        boundary.update_stride(trial_policy, self.policy)
        self._has_moving_boundary |= is_evaluated
        return is_evaluated

    def _merge_trial_policy(self, trial_policy: IndexArray, reward: FloatArray) -> bool:
        """Adopt `trial_policy` where its value is higher; the result is no worse than either.

        Returns whether that is all of it, in which case the values are its own.
        """
        values, atol = self.values.copy(), max(EPSILON * np.abs(reward).max(), MIN_ATOL)
        if not self._load_trial_policy(trial_policy):
            return False
        if not self.system.solve_values(reward.take(trial_policy), values, atol, SOLVE_RTOL):
            return False
        better = values > self.values + ROUNDOFF_MARGIN * SOLVE_RTOL * np.abs(values)
        is_adopted = bool((better | (trial_policy == self.policy)).all())
        np.copyto(self.policy, trial_policy, where=better)
        np.copyto(self.values, values, where=better | is_adopted)
        return is_adopted

    def _load_trial_policy(self, trial_policy: IndexArray) -> bool:
        """Load `trial_policy` into the policy system, and return whether it can be evaluated."""
        self.system.set_policy(SparsePolicy(trial_policy), self.discount)
        self._unloaded_switches = len(trial_policy)
        return True

    def _get_total_work(self) -> float:
        return self.operator.layout.communicator.reduce_sum(self.backend.work)

    def _iter_sweep_orders(self, is_evaluated: bool) -> Iterator[int]:
        """The state order of each sweep before the next evaluation.

        Sweeps continue for up to the last evaluation's work, while the switches become fewer, or
        while they are many and the next evaluation needs a factorisation.
        """
        # If the values have a constant error, Gauss-Seidel favours the states updated last.
        if self.discount < 1 and (self.system.is_fast_mixing or not is_evaluated):
            yield JACOBI
            return
        limit, counts = self._get_total_work() + self._evaluation_work, [math.inf, math.inf]
        while True:
            yield BACKWARD if self._sweep_count % 2 else FORWARD
            counts.append(self._switch_count)
            is_useful = self.is_factorised and counts[-1] >= MIN_BOUNDARY_STATES
            is_converging = 0 < counts[-1] < SWEEP_DECAY * counts[-3]
            if not (is_useful or is_converging) or self._get_total_work() >= limit:
                return

    def evaluate_policy(self, reward: FloatArray, atol: float) -> bool:
        """Evaluate the policy to a residual of `atol`, and return whether that succeeded."""
        system, choices, atol = self.system, SparsePolicy(self.policy), max(atol, MIN_ATOL)
        is_loaded = self.discount < 1 and system.load_if_fast_mixing(choices, self.discount)
        if is_loaded and system.solve_values(
            reward.take(self.policy), self.values, atol, SOLVE_RTOL
        ):
            return True
        self._load_policy()
        return system.solve_values(reward.take(self.policy), self.values, atol, SOLVE_RTOL)

    def _load_policy(self) -> None:
        switch_count, self._unloaded_switches = self._unloaded_switches, 0
        self.system.set_policy(SparsePolicy(self.policy), self.discount, switch_count=switch_count)

    def _run_sweep(
        self,
        reward: FloatArray,
        order: int,
        margin: float,
        importance: FloatArray | None,
        policy_residual: float = math.inf,
    ) -> tuple[float, float]:
        """Improve the policy once. Returns the largest residual and the weighted improvement.

        `policy_residual` bounds the residual of the values under the policy and `reward`.
        """
        values, out = self.values, self._previous_values
        # Zero values need no pass over the transitions.
        discount = self.discount * bool(self._sweep_count or self.backend.reduce_any(values != 0))
        arguments = values, out, self.policy, margin, importance
        can_skip_states = order == JACOBI and discount and self.system.is_fast_mixing
        if can_skip_states and not self._partial_sweep:
            self._partial_sweep = PartialSweep.from_operator(self.operator)
        if can_skip_states and self._partial_sweep:
            result = self._partial_sweep(reward, discount, *arguments, policy_residual)
        else:
            result = self.operator.run_bellman_sweep(reward, discount, order, *arguments)
        residual, improvement, self._switch_count = result
        self.values, self._previous_values = out, values
        self._sweep_count += 1
        self._unloaded_switches += self._switch_count
        return residual, improvement

    def compute_supersolution(
        self, reward: FloatArray, values: FloatArray, bonus: float
    ) -> FloatArray:
        """Values V near `values` with V >= TV, for the Bellman operator T, despite rounding.

        They are optimal for `reward` plus `bonus` plus a bound on the rounding errors. Only the
        correction to `values` is solved for, so its own errors are far smaller.
        """
        margins = ROUNDOFF_MARGIN, ROUNDOFF_MARGIN
        residuals = self.operator.compute_residuals(reward, self.discount, values, *margins)
        self.values = np.zeros_like(values)
        try:
            self.solve(self._add_bonus(residuals, bonus), MARGIN_FRACTION * bonus)
            return values + self.values
        finally:
            self.values = values

    def _add_bonus(self, reward: FloatArray, bonus: float) -> FloatArray:
        """Add `bonus` to every step, in place."""
        reward += bonus
        return reward
