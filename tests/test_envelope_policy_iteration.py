"""Stationary policy iteration on (state, level), against value iteration on a dense grid."""

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._policies.interval_policy import MAX_HALVINGS, IntervalTable, LevelGrid, SumSpec
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.policy_iteration import PolicyIteration
from cmdpfast._risk.envelope.safe_levels import SafeLevels
from cmdpfast._risk.envelope.tracked_sum import TrackedSum

NODE_COUNT = 256  # of the search across the range of the sum; the reference has 16 times as many
UNSAFE_VALUE = -1e6


class DenseProblem:
    """Arrays by (state, action). The tail policy takes action 0, which has no reward or cost."""

    def __init__(self, transitions, rewards, costs, discount, is_almost_sure=False):
        self.transitions, self.rewards, self.costs = transitions, rewards, costs
        self.discount, self.is_almost_sure = discount, is_almost_sure
        self.step_count = round(np.log(1e-4) / np.log(discount))
        ends = -np.array([costs.max(), costs.min()]) / (1 - discount)
        self.unit = 2.0 ** np.floor(np.log2(np.ptp(ends) / NODE_COUNT))
        self.levels = np.linspace(*ends, 16 * NODE_COUNT)
        state, action = np.indices(costs.shape).reshape(2, -1)
        signals = {"reward": rewards.ravel(), "cost": costs.ravel()}
        model = cf.Model.from_pairs(
            transitions[state, action], state=state, action=action, signals=signals, initial=0
        )
        problem = cf.Problem(model, cf.Discounted(discount), maximize="reward")
        self.backend = SolveContext(thread_count=1).backend
        tracked = TrackedSum(
            StandardForm.from_problem(problem), SumSpec("cost", 1, discount), self.backend
        )
        count = len(rewards)
        tail = IntervalTable(
            np.arange(count + 1), np.full(count, np.inf), np.zeros(count, np.int32)
        )
        safe_levels = SafeLevels(tracked) if is_almost_sure else None
        self.iteration = PolicyIteration(tracked, tail, safe_levels)

    def find_policy(self, slope, spacing=1):
        """For the payoff ``-slope y+``."""
        grid = LevelGrid(spacing * self.unit, self.step_count, self.levels[0], 0.0, MAX_HALVINGS)
        payoff, tail_values = slope * Payoff(hinges=((0.0, -1.0),)), np.zeros(len(self.rewards))
        return self.iteration.find_policy(grid, np.ones(1), payoff, tail_values)

    def compute_values(self, slope, policy=None):
        """(states, levels) The values of `policy`, or the optimal ones."""
        levels, discount = self.levels, self.discount
        next_levels = (levels + self.costs[..., None]) / discount
        penalties = slope * (next_levels - levels[-1]).clip(0)
        if self.is_almost_sure:
            penalties = -UNSAFE_VALUE * (next_levels > 0)
        if policy is not None:
            actions = np.array(
                [
                    policy.actions[first + policy.upper_ends[first:end].searchsorted(levels)]
                    for first, end in zip(policy.ptr, policy.ptr[1:], strict=False)
                ]
            )
            is_taken = np.arange(self.costs.shape[1])[:, None] == actions[:, None]
            penalties = np.where(is_taken, penalties, np.inf)
        values = np.zeros((len(self.rewards), len(levels)))
        for _ in range(self.step_count):
            means = self.transitions @ values
            for index in np.ndindex(self.costs.shape):
                means[index] = np.interp(next_levels[index], levels, means[index])
            values = (self.rewards[..., None] + discount * (means - penalties)).max(axis=1)
        return values

    def measure_loss(self, slope, policy):
        """The policy's mean loss, relative to the range of the optimal values."""
        optimal = self.compute_values(slope)
        losses = optimal - self.compute_values(slope, policy)
        return losses.mean() / np.ptp(optimal, axis=1).mean()


def build_random_problem(seed, discount, min_cost=0.0, is_almost_sure=False):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(5, 0.3), (5, 3))
    rewards, costs = rng.random((5, 3)), rng.uniform(min_cost, 1, (5, 3))
    rewards[:, 0] = costs[:, 0] = 0
    return DenseProblem(transitions, rewards, costs, discount, is_almost_sure)


@pytest.mark.parametrize(("discount", "min_cost"), [(0.3, 0.0), (0.8, -0.5), (0.95, 0.0)])
@pytest.mark.parametrize("seed", range(2))
def test_the_policy_is_nearly_optimal(seed, discount, min_cost):
    problem = build_random_problem(seed, discount, min_cost)
    assert problem.measure_loss(4.0, problem.find_policy(4.0)) < 1e-4


@pytest.mark.parametrize("seed", range(2))
def test_the_policy_is_safe_and_nearly_optimal_under_an_almost_sure_limit(seed):
    problem = build_random_problem(seed, 0.9, is_almost_sure=True)
    assert problem.measure_loss(0.0, problem.find_policy(0.0)) < 2e-4


@pytest.mark.parametrize("stops_early", [True, False])
def test_a_warm_start_adapts_to_another_multiplier_and_grid(stops_early):
    problem = build_random_problem(2, 0.9)
    problem.iteration.stops_early = stops_early
    policy = problem.find_policy(0.0, spacing=8)
    for slope in 20.0, 0.5, 3.0:
        old_policy, policy = policy, problem.find_policy(slope)
        assert problem.measure_loss(slope, policy) < 1e-4 < problem.measure_loss(slope, old_policy)


def test_a_start_from_a_coarser_grid_saves_work():
    cold, warm = (build_random_problem(3, 0.99) for _ in range(2))
    cold.find_policy(4.0)
    warm.find_policy(4.0, spacing=2)
    coarse_work = warm.backend.work
    warm.find_policy(4.0)
    assert warm.backend.work - coarse_work < cold.backend.work / 2


def test_a_reward_reaches_distant_predecessors():
    """Only the last state has a reward, and the tail policy never moves towards it."""
    length = 40
    states, actions = np.indices((length, 2))
    transitions = np.eye(length)[np.minimum(states + actions, length - 1)]
    rewards, costs = 1.0 * actions * (states == length - 1), actions * np.pi / 10
    problem = DenseProblem(transitions, rewards, costs, 0.95)
    policy = problem.find_policy(10.0)
    assert (policy.actions[policy.ptr[:-1]] == 1).all()
