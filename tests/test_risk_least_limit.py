"""Risk limits near the least attainable value, and episodes whose length depends on the policy."""

import numpy as np
import pytest

import cmdpfast as cf

STATE_COUNT, DISCOUNT = 5, 0.9


def build_model_and_least_sum(seed):
    """A cyclic model with costs of both signs, and its least worst-case sum by value iteration."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((2 * STATE_COUNT, STATE_COUNT))
    for row in transitions:
        np.add.at(row, rng.integers(STATE_COUNT, size=2), rng.dirichlet([2, 2]))
    costs = rng.random(transitions.shape) - 0.6
    values = np.zeros(STATE_COUNT)
    for _ in range(500):
        worst = np.where(transitions > 0, costs + DISCOUNT * values, -np.inf).max(axis=1)
        values = worst.reshape(-1, 2).min(axis=1)
    state, action = np.divmod(np.arange(len(transitions)), 2)
    rewards = 1 + rng.random(len(state)) + (transitions * costs).sum(axis=1)
    signals = {"reward": rewards, "cost": cf.per_outcome(costs)}
    model = cf.Model.from_pairs(transitions, state=state, action=action, signals=signals, initial=0)
    return model, values[0]


@pytest.mark.parametrize("slack", [-1e-5, 0, 1e-3])
@pytest.mark.parametrize("seed", range(2))
def test_an_almost_sure_limit_is_decided_near_the_least_sum(seed, slack):
    model, least_sum = build_model_and_least_sum(seed)
    limit = cf.AlmostSure("cost", at_most=least_sum + slack)
    problem = cf.Problem(model, cf.Discounted(DISCOUNT), maximize="reward", subject_to=[limit])
    solution = cf.solve(problem)
    assert solution.status == ("infeasible" if slack < 0 else "optimal")
    assert cf.verify(solution).faults == ()
    if slack < 0:
        assert solution.conflict.violation == pytest.approx(-slack, rel=1e-3)


def test_a_policy_that_ends_at_once_does_not_shorten_the_horizon_of_the_bound():
    """Either stop for a reward of 1, or take three steps for a reward of 6 and a cost of pi."""
    transitions = np.eye(4)[[3, 1, 2, 3, 3]]
    signals = {"reward": [1, 0, 0, 6, 0], "cost": [0, 0, 0, np.pi, 0]}
    arguments = {"state": [0, 0, 1, 2, 3], "action": [0, 1, 0, 0, 0], "initial": 0, "terminal": 3}
    model = cf.Model.from_pairs(transitions, signals=signals, **arguments)
    limit = cf.CVaR("cost", 0.7, at_most=1)
    problem = cf.Problem(model, cf.Discounted(0.99), maximize="reward", subject_to=[limit])
    probability = 0.3 / (0.99**2 * np.pi)
    solution = cf.solve(problem)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(1 + probability * (0.99**2 * 6 - 1), rel=1e-3)
