"""Undiscounted policy iteration over the proper policies of a quotient model.

This is a stochastic shortest path problem (Bertsekas and Tsitsiklis, 1991): V = max_a (r_a + P_a V)
with V = 0 in the sink, and a policy is proper if it reaches the sink with probability 1.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.protocols import Backend, UndiscountedSystem
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON, MIN_ATOL, MIN_OCCUPANCY, SOLVE_RTOL
from cmdpfast._solvers.oracles.goal_policy import GoalPolicy, GoalSearch, find_goal_policy
from cmdpfast._solvers.policy_iteration import MARGIN_FRACTION, PolicyIteration
from cmdpfast._transforms.quotient import SINK, Quotient

logger = logging.getLogger(__name__)

MAX_REVERTED_POLICIES = 50
"""The number of improper policies with no improving ray that one solve reverts before it fails."""

PENALTY_RATIO = 1e3
"""The ratio of successive step penalties, and so roughly the largest factor by which one stage can
lengthen the episodes."""

MAX_VALUE_CHANGE, MAX_ABANDONED_FRACTION = 0.03, 0.03
"""A warm start also uses the goal policy if the new reward changes the values by more than the
first fraction of their range, and more than the second fraction of states abandon the goal."""

MAX_ROUNDING_SWEEPS = 2_000  # the work limit of `round_up_values`, in passes over the model

PLATEAU_MARGIN_RATIO = 1 / 40  # the most margin that a row gets, relative to its values' spread

MAX_EPISODE_LENGTH = 1e10
"""A policy with this many expected steps is more likely a numerical artefact than optimal."""


class ImproperPolicyError(Exception):
    """Policy iteration found an improving ray, or cannot restore a proper policy."""


class EpisodeIteration(PolicyIteration):
    """From a proper policy's values, only an improving ray makes the greedy policy improper.

    `check_rays` receives each improper policy, and raises `ImproperPolicyError` if it has such a
    ray. If it returns, the cycle came from an inexact evaluation and is reverted. It is None if
    every policy is proper.

    With zero-reward steps, a policy can gain a negligible amount by taking exponentially long, and
    its linear system is then singular to working precision. So the iteration solves V = max(r -
    penalty + PV) for decreasing penalties. An improvement of d lengthens the episodes by at most d
    / penalty, and the last penalty is within the tolerance. Small cycles are solved exactly,
    however long a policy stays in them, so they are penalised only with `prefers_short_episodes`.
    A warm start, or a start from a goal policy, takes the last penalty at once.
    """

    system: UndiscountedSystem

    def __init__(
        self,
        quotient: Quotient,
        backend: Backend,
        check_rays: Callable[[IndexArray], None] | None = None,
        prefers_short_episodes: bool = False,
    ) -> None:
        super().__init__(backend.create_operator(quotient.dynamics), 1.0)
        self.quotient, self.dynamics, self.check_rays = quotient, quotient.dynamics, check_rays
        self._ranges = quotient.find_small_cycles()
        has_other_rows = self.dynamics.state_ptr[quotient.stop_states] < quotient.stop_rows
        self.optional_stop_rows = quotient.stop_rows[has_other_rows]
        self._is_sink = np.arange(self.dynamics.state_count) == SINK
        self._revert_count, self._max_residual = 0, math.inf
        has_cycles = self._ranges is None or len(self._ranges) > 0
        self._prefers_short_episodes = prefers_short_episodes and has_cycles
        # Ties keep the initial policy, and an arbitrary one can take exponentially long to end.
        if check_rays is not None or self._ranges is None or self._prefers_short_episodes:
            rows = np.ones(self.dynamics.row_count, np.bool_)
            rows[self.optional_stop_rows] = False  # a reward propagates slowly through those
            reached, self.policy = self.dynamics.compute_attractor(self._is_sink, rows)
            if not reached.all():
                self.policy = self.dynamics.compute_attractor(reached, policy=self.policy)[1]
        self._last_proper_policy = self._initial_policy = self.policy.copy()
        self._evaluates_exactly = self._has_solved = self.is_regularised = False
        self.goal_policy: GoalPolicy | None = None
        self._loaded_policy: IndexArray | None = None  # the policy that `system` holds

    def restart_with_exact_evaluation(self) -> None:
        """Restore the initial policy, and evaluate exactly from now on.

        An inexact evaluation may overestimate values, which leads to very long episodes.
        """
        logger.info("episodes are too long; restarting policy iteration with exact evaluation")
        self._evaluates_exactly, self._last_proper_policy = True, self._initial_policy
        self.set_state(self._initial_policy.copy(), np.zeros_like(self.values))

    def evaluate_policy(self, reward: FloatArray, atol: float) -> bool:
        atol = min(atol, self._max_residual)
        if not self._evaluates_exactly:
            if super().evaluate_policy(reward, atol):
                return True
            self.restart_with_exact_evaluation()
        return super().evaluate_policy(reward, min(atol, EPSILON * np.abs(reward).max()))

    def _load_trial_policy(self, trial_policy: IndexArray) -> bool:
        self._loaded_policy = None
        super()._load_trial_policy(trial_policy)
        return self.check_rays is None or self.system.find_recurrent_classes()[0] == 1

    def solve(
        self,
        reward: FloatArray,
        tolerance: float,
        importance: FloatArray | None = None,
        min_improvement: float = 0,
    ) -> None:
        with self._keep_policy_proper():
            if not self._solve_in_one_pass(reward, MARGIN_FRACTION * tolerance):
                self._solve_iteratively(reward, tolerance, importance, min_improvement)
        self._has_solved = True

    @contextmanager
    def _keep_policy_proper(self) -> Iterator[None]:
        """Restore the last proper policy if the block raises."""
        self._revert_count, self._last_proper_policy = 0, self.policy.copy()
        try:
            yield
        except BaseException:
            if self.check_rays is not None:
                self.policy = self._last_proper_policy.copy()
            raise

    def apply_goal_policy(self, reward: FloatArray, tolerance: float) -> bool:
        """If there is a distant goal, start from its policy wherever that may be far better.

        Returns whether this call found that policy, and replaced the whole current one.
        """
        if self._ranges is not None:
            return False
        atol = max(MARGIN_FRACTION * tolerance, MIN_ATOL)
        with self._keep_policy_proper():
            if self.goal_policy:
                self._merge_goal_policy(self.goal_policy, reward, atol)
                return False
            if (goal := self._goal_search.find_goal(reward)) is None:
                return False
            self._loaded_policy = None
            self.goal_policy = find_goal_policy(self.operator, self.system, goal, self.policy)
            if self.goal_policy is None:
                return False
            self.set_state(self.goal_policy.rows.copy())
            self.evaluate_policy(reward, atol)
            self._initial_policy = self.policy.copy()
        return True

    def _merge_goal_policy(self, goal_policy: GoalPolicy, reward: FloatArray, atol: float) -> None:
        previous_values = self.values.copy()
        self.evaluate_policy(reward, atol)
        if np.abs(self.values - previous_values).max() <= MAX_VALUE_CHANGE * np.ptp(self.values):
            return
        self._load_policy()
        abandoned_fraction = goal_policy.compute_goal_miss_fraction(self.system, self.policy)
        if abandoned_fraction > MAX_ABANDONED_FRACTION:
            self._merge_trial_policy(goal_policy.rows, reward)
            self._load_policy()  # it reverts any cycle that the two policies form

    @cached_property
    def _goal_search(self) -> GoalSearch:
        is_final = np.zeros_like(self._is_sink)
        is_final[self.quotient.stop_states] = True
        is_final[self.dynamics.row_to_state[self.optional_stop_rows]] = False
        return GoalSearch(self.dynamics, is_final)

    def estimate_state_occupancy(
        self, initial: FloatArray, guess: FloatArray, max_residual: float
    ) -> FloatArray | None:
        """The occupancy from `initial`, with residuals that sum to about `max_residual`.

        The next solve starts from this policy, so the two share any factorisation.
        """
        self._load_policy()
        x, atol = guess.copy(), max(max_residual / len(guess), MIN_ATOL)
        rtol = max_residual / max(float(guess.sum()), len(guess))
        return np.maximum(x, 0) if self.system.solve_occupancy(initial, x, atol, rtol) else None

    def compute_state_occupancy(self, initial: FloatArray) -> FloatArray | None:
        """The exact occupancy from the distribution `initial`, if one ordered pass can give it."""
        x, compute = initial.copy(), self.dynamics.kernels.compute_topological_occupancy
        if self._ranges is None:
            return None
        is_solved = compute(self.backend.thread_pool, self._ranges, self.policy, MIN_OCCUPANCY, x)
        return x if is_solved else None

    def _solve_in_one_pass(self, reward: FloatArray, margin: float) -> bool:
        if self._ranges is None:
            return False
        self.is_regularised = self._prefers_short_episodes
        if self._prefers_short_episodes:
            reward = self._add_bonus(reward.copy(), -margin)
        solve, thread_pool = self.dynamics.kernels.solve_topological, self.backend.thread_pool
        if solve(thread_pool, reward, margin, self._ranges, self.values, self.policy):
            return True
        self.set_state(self._last_proper_policy.copy(), np.zeros_like(self.values))
        return False

    def _solve_iteratively(
        self, reward: FloatArray, tolerance: float, importance: FloatArray | None, min_gain: float
    ) -> None:
        margin = max(MARGIN_FRACTION * tolerance, MIN_ATOL)
        self.evaluate_policy(reward, margin)
        penalties = self._schedule_penalties(reward, margin)
        self.is_regularised = bool(penalties)
        if not penalties:
            super().solve(reward, tolerance, importance, min_gain)
        for penalty in penalties:
            penalised = self._add_bonus(reward.copy(), -penalty)
            self._max_residual = penalty / 2  # a larger error would cancel the penalty
            try:
                self.evaluate_policy(penalised, math.inf)
                super().solve(penalised, penalty / MARGIN_FRACTION, importance, min_gain)
            finally:
                self._max_residual = math.inf
        if self.check_rays and not np.array_equal(self.policy, self._last_proper_policy):
            self._load_policy()

    def has_free_steps(self, reward: FloatArray, margin: float) -> bool:
        """Whether some row that cannot end an episode has a reward within `margin` of zero."""
        return bool(np.abs(reward).min(where=self._internal_rows, initial=math.inf) <= margin)

    def _schedule_penalties(self, reward: FloatArray, last: float) -> list[float]:
        """Step penalties from the Bellman residual down to `last`; none if no step is free."""
        if not self.has_free_steps(reward, last):
            return []
        # A goal policy or an earlier optimum is a safe start, and a large penalty only distorts it.
        if self.goal_policy or (self._has_solved and not self._evaluates_exactly):
            return [last]
        residual = self.operator.compute_residuals(reward, 1.0, self.values).max()
        penalties = [last]
        while PENALTY_RATIO * penalties[-1] < residual < math.inf:
            penalties.append(PENALTY_RATIO * penalties[-1])
        return penalties[::-1]

    @cached_property
    def _internal_rows(self) -> BoolArray:
        """The rows that cannot end an episode."""
        return np.equal(self.operator.compute_expected_values(self._is_sink * 1.0), 0)

    def compute_max_episode_length(self) -> float:
        """The policy's largest expected number of steps from any state; infinite on failure."""
        self._load_policy()
        steps = np.zeros_like(self.values)
        is_solved = self.system.solve_values(~self._is_sink * 1.0, steps, 1 / 2, SOLVE_RTOL)
        return float(steps.max(initial=1)) if is_solved else math.inf

    def round_up_values(
        self, reward: FloatArray, slack: float, max_entries: float = math.inf
    ) -> FloatArray | None:
        """Values V >= TV, about `slack` above the policy's own; None if none are found.

        Only a state with a positive residual is raised, to the next point of a grid. Unlike a bonus
        on every step of every policy, that stops once neighbours are equal, however long a policy
        could stay among them. It reads at most `max_entries` entries.
        """
        if (max_steps := self.compute_max_episode_length()) == math.inf:
            return None
        offset, values, is_running = slack / 2, self.values.copy(), ~self._is_sink
        resolution = 2.0 ** math.floor(math.log2(max(offset / max_steps, MIN_ATOL)))
        # The policy's rows get a margin for the grid in advance; sweeps would accumulate it slowly.
        # Among equal values it is not needed, and would tilt a plateau that must end up level.
        margins = np.minimum(resolution / 2, PLATEAU_MARGIN_RATIO * self._compute_spreads(reward))
        rewards = reward.take(self.policy) + np.maximum(margins, EPSILON * abs(values)) * is_running
        self.system.solve_values(rewards, values, MARGIN_FRACTION * resolution / 2, SOLVE_RTOL)
        values = np.ceil((values + offset) / resolution) * resolution * is_running
        limit = int(min(max_entries, MAX_ROUNDING_SWEEPS * self.dynamics.entry_count))
        compute, thread_pool = self.dynamics.kernels.compute_supersolution, self.backend.thread_pool
        return values if compute(thread_pool, reward, resolution, limit, values) else None

    def _compute_spreads(self, reward: FloatArray) -> FloatArray:
        """(states,) A small multiple of the policy's mean absolute change of value in one step."""
        # The bound on a residual's rounding error is that multiple of the machine epsilon.
        residuals = partial(self.operator.compute_residuals, reward, 1.0, self.values)
        return residuals(1 / EPSILON).take(self.policy) - residuals().take(self.policy)

    def _add_bonus(self, reward: FloatArray, bonus: float) -> FloatArray:
        reward += bonus
        reward[SINK] = 0
        return reward

    def _load_policy(self) -> None:
        while True:
            if self._loaded_policy is None or not np.array_equal(self.policy, self._loaded_policy):
                self._loaded_policy = None
                self.system.set_policy(SparsePolicy(self.policy), 1.0)
                self._loaded_policy = self.policy.copy()
            if self.check_rays is None:
                return
            count, label = self.system.find_recurrent_classes()
            if count == 1:
                self._last_proper_policy = self.policy.copy()
                return
            self.check_rays(self.policy)
            self._revert_count += 1
            if self._revert_count > MAX_REVERTED_POLICIES:
                raise ImproperPolicyError
            self.policy = np.where(label >= 0, self._last_proper_policy, self.policy)
