"""A first policy for episodes that can end at a distant goal, or nearby with a lower payoff.

If steps have a cost, a policy that reaches the goal unreliably is worse than one that ends at once.
Policy iteration then takes the nearest exit almost everywhere, the values there have no gradient,
and the region that heads for the goal grows by only a few states per evaluation.

The discounted probability of reaching the goal has no such plateau: it is positive in every state
that can reach the goal. Policy iteration maximises it in a few evaluations, whatever the distance,
provided that each value is accurate relative to itself. Its policy also has short episodes.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cmdpfast._backends.cpu import BACKWARD, FORWARD, SparsePolicy
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.protocols import PolicySystem, TransitionOperator
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import MIN_ATOL

MIN_GOAL_DISTANCE = 30  # in steps; Gauss-Seidel sweeps alone propagate values over fewer

HORIZON_FACTOR = 3
"""The horizon 1 / (1 - discount), relative to the largest distance from the goal."""

INITIAL_SWEEP_PAIRS, SWEEP_PAIRS = 8, 3  # before the first evaluation, and after each

MAX_EVALUATIONS = 10
MIN_GROWTH = 1.2  # the search continues while the median value grows by this factor
VALUE_RTOL = 0.05  # the error of an evaluation, relative to each value or to the median
MAX_OVERESTIMATE = 10  # the factor by which the median of a guess may exceed the solution's


@dataclass(frozen=True, eq=False)
class Goal:
    rows: NDArray[np.intp]  # the exit rows with the highest payoffs
    probabilities: FloatArray  # the exit probability of each
    distances: IndexArray  # (states,) to those rows; the state count if they are unreachable

    def build_reward(self, row_count: int) -> FloatArray:
        """(rows,) The probability of entering the goal."""
        reward = np.zeros(row_count)
        reward[self.rows] = self.probabilities
        return reward


@dataclass(frozen=True, eq=False)
class GoalPolicy:
    goal: Goal
    rows: IndexArray  # (states,)
    values: FloatArray  # (states,) the discounted probability of reaching the goal
    exit_rate: float  # 1 - discount

    def compute_goal_miss_fraction(self, system: PolicySystem, policy: IndexArray) -> float:
        """The fraction of states from which `policy` is far less likely to reach the goal.

        `system` must hold `policy`, with no discount.
        """
        row_count = max(policy[-1], self.goal.rows[-1]) + 1
        rewards, probabilities = self.goal.build_reward(row_count)[policy], self.values.copy()
        system.solve_values(rewards, probabilities, VALUE_RTOL * self.exit_rate, 0.0)
        return float(np.mean(probabilities < self.values / 2))


class GoalSearch:
    """Looks for a distant goal once, under the first reward whose exit payoffs differ enough."""

    def __init__(self, dynamics: Dynamics, is_final: BoolArray) -> None:
        """An episode ends on entering a state in `is_final`."""
        self._dynamics = dynamics
        exit_probabilities = dynamics.matrix @ (is_final * 1.0)
        self._is_internal = exit_probabilities == 0
        exit_probabilities[is_final[dynamics.row_to_state]] = 0
        # An unlikely exit is no quick way to end, and its payoff is mostly the cost of the step.
        self._exit_rows = np.flatnonzero(exit_probabilities * MIN_GOAL_DISTANCE >= 1)
        self._exit_probabilities = exit_probabilities[self._exit_rows]
        self._is_finished = not len(self._exit_rows) or dynamics.state_count <= MIN_GOAL_DISTANCE

    def find_goal(self, reward: FloatArray) -> Goal | None:
        """The exits with the highest payoffs, if some other exit is far from them.

        Their premium over the median payoff must pay for that many steps of median cost.
        """
        if self._is_finished:
            return None
        payoffs = reward[self._exit_rows] / self._exit_probabilities
        premium = payoffs.max() - np.median(payoffs)
        is_affordable = np.abs(reward[self._is_internal]) * MIN_GOAL_DISTANCE < premium
        if 2 * np.count_nonzero(is_affordable) <= len(is_affordable):
            return None
        is_goal = payoffs > payoffs.max() - premium / 2
        self._is_finished, dynamics = True, self._dynamics
        exit_states = dynamics.row_to_state[self._exit_rows]
        goal_mask = np.zeros(dynamics.state_count, np.bool_)
        goal_mask[exit_states[is_goal]] = True
        distances = dynamics.compute_distances(goal_mask)
        exit_distances = distances[exit_states]
        if exit_distances[exit_distances < dynamics.state_count].max() < MIN_GOAL_DISTANCE:
            return None
        return Goal(self._exit_rows[is_goal], self._exit_probabilities[is_goal], distances)


def find_goal_policy(
    operator: TransitionOperator, system: PolicySystem, goal: Goal, default: IndexArray
) -> GoalPolicy | None:
    """A policy that is `default` where the goal is unreachable; None if an evaluation fails."""
    reward, policy = goal.build_reward(operator.layout.row_count), default.copy()
    can_reach = goal.distances < len(policy)
    max_distance = int(goal.distances[can_reach].max())
    exit_rate = 1 / (HORIZON_FACTOR * max_distance)
    # From these optimistic values, the first policy already avoids the other exits.
    values = np.exp(-goal.distances / max_distance) * can_reach
    buffer, discount, median = np.empty_like(values), 1 - exit_rate, 0.0

    def improve_policy(sweep_pairs: int) -> None:
        for _ in range(sweep_pairs):
            operator.run_bellman_sweep(reward, discount, FORWARD, values, buffer, policy)
            operator.run_bellman_sweep(reward, discount, BACKWARD, buffer, values, policy)

    def evaluate_policy() -> float:
        """The median value. Errors are relative to the guess, so an overestimate needs a repeat."""
        system.set_policy(SparsePolicy(policy), discount)
        scale, rtol = float(np.median(values[can_reach])), VALUE_RTOL * exit_rate
        while system.solve_values(reward.take(policy), values, max(rtol * scale, MIN_ATOL), rtol):
            np.abs(values, out=values)
            guessed_scale, scale = scale, float(np.median(values[can_reach]))
            if scale >= guessed_scale / MAX_OVERESTIMATE:
                return scale
        return math.nan

    improve_policy(INITIAL_SWEEP_PAIRS)
    for _ in range(MAX_EVALUATIONS):
        previous_median, median = median, evaluate_policy()
        if math.isnan(median):
            return None
        improve_policy(SWEEP_PAIRS)
        if median < MIN_GROWTH * previous_median:
            break
    return GoalPolicy(goal, policy, values, exit_rate)
