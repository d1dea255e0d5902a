"""Action values and reduced costs, against dense dynamic programming."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cmdpfast as cf
from cmdpfast import gallery
from slow_chains import build_epidemic
from tiny import Tiny

STATES, ACTIONS = 6, 3
CRITERIA = [cf.Discounted(0.9), cf.Total(), cf.Average(), cf.FiniteHorizon(4, 0.8)]


def draw_model(seed, has_terminal=False):
    """State 1 cannot be reached, so no certificate needs accurate values there."""
    rng = np.random.default_rng(seed)
    transitions = rng.random((STATES, ACTIONS, STATES)) ** 3
    transitions[:, :, 1] = 0
    signals = {name: rng.uniform(0.2, 2, (STATES, ACTIONS)) for name in ("reward", "cost", "time")}
    return cf.Model.from_arrays(
        transitions,
        order="state-action-next",
        signals=signals,
        initial=0,
        terminal=[STATES - 1] if has_terminal else None,
        normalize=True,
    )


def draw_policy(model, seed):
    return cf.Policy(model, np.random.default_rng(seed).dirichlet([1] * ACTIONS, STATES).ravel())


def iterate_values(model, criterion, reward, reduce_actions):
    """Action values by (relative) value iteration."""
    values, by_step = np.zeros(STATES), []
    for _ in range(getattr(criterion, "steps", 3000)):
        by_step.append(reward + criterion.discount * (model.transitions @ values))
        values = reduce_actions(by_step[-1].reshape(STATES, ACTIONS))
        values = values - values[0] * isinstance(criterion, cf.Average)
    return np.array(by_step[::-1]) if isinstance(criterion, cf.FiniteHorizon) else by_step[-1]


def compute_losses(model, criterion, reward):
    values = iterate_values(model, criterion, reward, lambda q: q.max(axis=1))
    by_state = values.reshape(-1, STATES, ACTIONS)
    return (by_state.max(axis=2, keepdims=True) - by_state).reshape(values.shape)


def add_binding_budget(problem, build_limit):
    achieved = cf.solve(replace(problem, subject_to=[build_limit(at_most=math.inf)])).achieved[0]
    least = cf.solve(cf.Problem(problem.model, problem.criterion, minimize=build_limit())).value
    return replace(problem, subject_to=[build_limit(at_most=(achieved + least) / 2)])


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_action_values_of_a_randomised_policy(criterion):
    model = draw_model(0, criterion == cf.Total())
    policy = draw_policy(model, 1)
    evaluation = cf.evaluate(cf.Problem(model, criterion, minimize="cost"), policy)
    weights = policy.probabilities.reshape(STATES, ACTIONS)
    expected = iterate_values(
        model, criterion, model.signals["cost"], lambda q: (weights * q).sum(axis=1)
    )
    if isinstance(criterion, cf.Average):
        expected -= evaluation.occupancy @ expected
    assert_allclose(evaluation.action_values, expected, atol=1e-9)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_reduced_costs_in_every_state(criterion, method):
    model = draw_model(2, criterion == cf.Total())
    problem = cf.Problem(model, criterion, maximize="reward")
    problem = add_binding_budget(problem, lambda **limits: cf.Expected("cost", **limits))
    solution = cf.solve(problem, method=method)
    reward = model.signals["reward"] - solution.multipliers[0] * model.signals["cost"]
    assert_allclose(solution.reduced_costs, compute_losses(model, criterion, reward), atol=1e-8)
    assert solution.multipliers[0] > 0
    assert not solution.reduced_costs[solution.occupancy > 1e-9].any()


@pytest.mark.parametrize(
    "problem",
    [gallery.terrain(300), gallery.garnet(600, constraints=3), gallery.garnet(600, discount=None)],
    ids=["terrain", "garnet", "average"],
)
def test_ties_do_not_depend_on_the_tolerance_of_the_solve(problem, tmp_path):
    exact = cf.solve(problem, method="lp")
    solution = cf.solve(problem, method="lagrangian", rtol=1e-4)
    cf.save(solution, tmp_path / "solution.npz")
    assert not np.allclose(solution.multipliers, exact.multipliers, rtol=1e-7)
    for copy in solution, cf.load(tmp_path / "solution.npz"):
        assert not copy.reduced_costs[exact.occupancy > 1e-9].any()
        assert_allclose(copy.reduced_costs, exact.reduced_costs, atol=1e-7)


@pytest.mark.parametrize(
    "problem",
    [gallery.terrain(1500, seed=5), gallery.garnet(600, constraints=2, discount=None, seed=6)],
    ids=["terrain", "average"],
)
def test_ties_in_states_too_rare_to_affect_the_gap(problem):
    """At a gap of 1e-12, these multipliers still have errors above 1e-9."""
    is_used = cf.solve(problem, method="lp").occupancy > 1e-9
    assert not cf.solve(problem, method="lagrangian").reduced_costs[is_used].any()


@pytest.mark.parametrize("state_count", [400, 10_000])
def test_reduced_costs_of_a_metastable_model_give_other_policies_losses(state_count):
    """The bias of a policy with two metastable sets grows exponentially with `state_count`."""
    model, limits = build_epidemic(state_count), [cf.Expected("cost", at_most=0.3)]
    solution = cf.solve(cf.Problem(model, cf.Average(), maximize="reward", subject_to=limits))
    assert solution.occupancy @ solution.reduced_costs <= solution.gap + 1e-12
    for action in range(3):
        other = cf.evaluate(solution.problem, cf.Policy(model, 1.0 * (model.action == action)))
        lagrangian = other.value - solution.multipliers[0] * (other.achieved[0] - 0.3)
        loss = other.occupancy @ solution.reduced_costs
        assert loss == pytest.approx(solution.value - lagrangian, abs=1e-6)


def test_a_ratio_objective_has_reduced_costs_in_its_own_units():
    model, criterion = draw_model(3), cf.Discounted(0.9)
    solution = cf.solve(cf.Problem(model, criterion, minimize=cf.Ratio("cost", "time")))
    other = cf.evaluate(solution.problem, draw_policy(model, 0))
    denominators = [x.occupancy @ model.signals["time"] for x in (solution, other)]
    loss = other.occupancy @ solution.reduced_costs * denominators[0] / denominators[1]
    assert loss == pytest.approx(other.value - solution.value, rel=1e-6)


def test_semi_markov_values_satisfy_their_equations():
    model = draw_model(4)
    problem = cf.Problem(model, cf.Average("time"), maximize="reward")
    policy = draw_policy(model, 2)
    evaluation = cf.evaluate(problem, policy)
    bias = np.bincount(model.state, policy.probabilities * evaluation.action_values)
    relative = model.signals["reward"] - evaluation.value * model.signals["time"]
    assert_allclose(evaluation.action_values, relative + model.transitions @ bias, atol=1e-9)
    solution = cf.solve(problem)
    relative = model.signals["reward"] - solution.value * model.signals["time"]
    assert_allclose(
        solution.reduced_costs, compute_losses(model, cf.Average(), relative), atol=1e-8
    )


def test_discounted_continuous_values_satisfy_their_equations():
    jumps = draw_model(5)
    exit_rates, reward = jumps.signals["time"], jumps.signals["reward"]
    rates = jumps.transitions.toarray() * exit_rates[:, None]
    arrays = {"state": jumps.state, "action": jumps.action, "initial": 0}
    model = cf.Model.from_rates(rates, signals={"reward": reward}, **arrays)
    problem = cf.Problem(model, cf.Discounted(math.exp(-0.3)), maximize="reward")
    evaluation = cf.evaluate(problem, draw_policy(model, 3))
    expected = (reward + rates @ evaluation.state_values) / (exit_rates + 0.3)
    assert_allclose(evaluation.action_values, expected)


def test_ties_forbidden_pairs_and_dead_ends():
    rows = [(0, 3, 0.3), (0, 1, 0.1), (0, 3, 0.25), (0, 3, -math.inf), (0, 2, 9), (1, 3, 0.2)]
    model = Tiny([*rows, (2, 2, 0)], ("reward",)).model()
    solution = cf.solve(cf.Problem(model, cf.Total(must_end=True), maximize="reward"))
    assert_allclose(solution.reduced_costs[:6], [0, 0, 0.05, math.inf, math.inf, 0])
    assert cf.evaluate(solution.problem, solution.policy).action_values[3] == -math.inf


def test_an_action_that_lowers_the_gain_has_an_infinite_reduced_cost():
    model = Tiny([(0, 1, 0), (0, 2, 100), (0, 1, -1), (1, 1, 2), (2, 2, 1)], ("reward",)).model()
    solution = cf.solve(cf.Problem(model, cf.Average(), maximize="reward"))
    assert_allclose(solution.reduced_costs, [0, math.inf, 1, 0, 0])


@pytest.mark.parametrize("criterion", [cf.Total(), cf.FiniteHorizon(3)], ids=str)
def test_a_reach_objective_counts_a_start_in_its_set(criterion):
    model = draw_model(6, has_terminal=True)
    problem, policy = cf.Problem(model, criterion, maximize=cf.Reach([2])), draw_policy(model, 4)
    evaluation = cf.evaluate(problem, policy)
    first_step = np.atleast_2d(evaluation.action_values)[0]
    assert_allclose(
        np.bincount(model.state, policy.probabilities * first_step), evaluation.state_values
    )
    solution = cf.solve(problem)
    optimal = cf.evaluate(problem, solution.policy).action_values.reshape(-1, STATES, ACTIONS)
    losses = optimal.max(axis=2, keepdims=True) - optimal
    assert_allclose(solution.reduced_costs.reshape(losses.shape), losses, atol=1e-8)


def test_coupled_models_share_the_multipliers():
    models, criterion = {"a": draw_model(7), "b": draw_model(8)}, cf.Discounted(0.9)
    limits = [cf.Expected("cost", at_most=24)]
    solution = cf.solve(
        cf.Coupled(models, criterion, counts=[1, 2], maximize="reward", subject_to=limits)
    )
    assert solution.multipliers[0] > 0
    for name, model in models.items():
        reward = model.signals["reward"] - solution.multipliers[0] * model.signals["cost"]
        assert_allclose(
            solution.reduced_costs[name], compute_losses(model, criterion, reward), atol=1e-8
        )


def test_undefined_values_are_refused():
    with pytest.raises(cf.NoPolicyError, match="infeasible"):
        _ = cf.solve(gallery.two_state(-1)).reduced_costs
    model = draw_model(0)
    evaluation = cf.evaluate(
        cf.Problem(model, cf.Average(), maximize=cf.Ratio("reward", "time")), draw_policy(model, 0)
    )
    with pytest.raises(ValueError, match="action_values is undefined"):
        _ = evaluation.action_values
