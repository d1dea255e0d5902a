"""Under `Average`, a run attains the returns, and `mixing_time` says how soon."""

import math

import numpy as np
import pytest

import cmdpfast as cf
import slow_chains
import textbook
from slow_chains import build_epidemic, build_river, simulate_averages


def build_problem(model, budget=None):
    budgets = [] if budget is None else [cf.Expected("cost", at_most=budget)]
    return cf.Problem(model, cf.Average(), maximize="reward", subject_to=budgets)


def propagate_mixing_time(solution, step_count):
    """The mixing time by its definition, with dense matrices."""
    model, policy = solution.problem.model, solution.policy
    is_mixed = isinstance(policy, cf.MixedPolicy)
    parts = zip(policy.weights, policy.components, strict=True) if is_mixed else [(1, policy)]
    expected = np.append(solution.value, solution.achieved)
    coefficients = np.array([model.signals[name] for name in ("reward", "cost")[: len(expected)]])
    transitions, means = model._dynamics.matrix.toarray(), np.zeros((step_count, len(expected)))
    for weight, component in parts:
        distribution = model.initial
        for step in range(step_count):
            occupancy = distribution[model.state] * component.probabilities
            means[step] += weight * coefficients @ occupancy
            distribution = occupancy @ transitions
    errors = means.cumsum(axis=0) / np.arange(1, step_count + 1)[:, None] - expected
    is_mixed = (np.abs(errors) <= 0.01 * np.abs(coefficients) @ solution.occupancy).all(axis=1)
    assert is_mixed[-1]
    return np.flatnonzero(~is_mixed).max(initial=-1) + 2


@pytest.mark.parametrize(
    ("model", "budget", "expected"),
    [
        (build_river(20), 0.5, 0.43107143),
        (build_river(8), 0.5, 0.4310715),
        (build_epidemic(301), 0.3, -0.3163214),
    ],
    ids=["river", "short river", "epidemic"],
)
def test_a_run_attains_the_returns(model, budget, expected, method):
    problem = build_problem(model, budget)
    solution = cf.solve(problem, method=method)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.value == pytest.approx(expected, rel=1e-6)
    assert solution.mixing_time < 200_000
    means = simulate_averages(problem, solution.policy, steps=200_000, episodes=20)[0]
    assert means == pytest.approx([expected, budget], rel=0.03)


@pytest.mark.parametrize("state_count", [1_000, 10_000])
def test_a_large_epidemic_certifies(state_count):
    solution = cf.solve(build_problem(build_epidemic(state_count), 0.3))
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.mixing_time < 2_000 * state_count


def test_a_start_in_a_metastable_transient_set_is_left_at_once():
    """Both actions have the same average, but the first takes 1e12 steps to get there."""
    transitions = [[1 - 1e-12, 1e-12], [0, 1], [0, 1]]
    model = cf.Model.from_pairs(
        transitions,
        state=[0, 0, 1],
        action=[0, 1, 0],
        signals={"reward": [2, 0, 1]},
        initial=0,
    )
    solution = cf.solve(build_problem(model))
    assert solution.value == 1
    assert solution.policy.probabilities.tolist() == [0, 1, 1]


@pytest.mark.parametrize("length", [20, 40, 200])
def test_a_corridor_to_two_end_components_is_crossed_quickly(length, method):
    """Every policy reaches the goal with probability 0.9, but drifting back takes for ever."""

    def describe_pairs(state, action):
        up, is_last = 0.2 + 0.5 * action, state == length - 1
        outcomes = [(state + 1, up * (1 - 0.1 * is_last)), (length + 1, up * 0.1 * is_last)]
        outcomes.append((state - 1, 1 - up))
        outcomes = [(np.where(state < length, to, state), p) for to, p in outcomes]
        return outcomes, state == length, 0

    solution = cf.solve(
        build_problem(textbook.build_model(length + 2, 2, describe_pairs)), method=method
    )
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(0.9)
    assert solution.mixing_time < 300 * length


def test_a_fleet_attains_its_returns():
    rivers = [build_river(length) for length in range(20, 60)]
    budgets = [cf.Expected("cost", at_most=12.3)]
    fleet = cf.Coupled(rivers, cf.Average(), maximize="reward", subject_to=budgets)
    solution = cf.solve(fleet, method="lagrangian")
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.value == pytest.approx(12.3 * 6 / 7 + (40 - 12.3) * 0.005, rel=1e-6)
    assert solution.mixing_time < 50_000


def test_a_policy_that_mixes_quickly_stays_stationary():
    solution = cf.solve(build_problem(textbook.build_admission(50), 3.6))
    assert type(solution.policy) is cf.Policy
    assert "run" not in str(solution)


@pytest.mark.parametrize(
    ("model", "budget"),
    [
        (build_river(20), 0.5),
        (textbook.build_admission(30), 3.6),
        (textbook.build_ring(10), None),
        (textbook.build_cycle(12), None),
        (textbook.build_regimes(40), 1.02),
    ],
    ids=["mixture", "queue", "periodic", "deterministic", "multichain"],
)
def test_mixing_time_matches_its_definition(model, budget):
    solution = cf.solve(build_problem(model, budget))
    expected = propagate_mixing_time(solution, 25_000)
    assert solution.mixing_time == pytest.approx(expected, rel=1e-3, abs=1)


@pytest.mark.parametrize("rate", [1e-4, 1e-8, 1e-12])
def test_mixing_time_of_a_slow_switch(rate):
    """From the state that pays 0, the running mean falls short of 1/2 by 1 / (4 rate t)."""
    model = slow_chains.build_birth_death(np.array([rate, 0]), np.array([0, rate]), np.arange(2))
    solution = cf.solve(build_problem(model))
    assert solution.mixing_time == pytest.approx(50 / rate, rel=0.01)
    assert "see mixing_time" in str(solution)


def test_mixing_time_beyond_the_limit_is_infinite():
    model = slow_chains.build_birth_death(np.array([1e-20, 0]), np.zeros(2), np.arange(2))
    assert cf.solve(build_problem(model)).mixing_time == math.inf


def test_mixing_time_is_nan_without_an_average_policy():
    discounted = cf.Problem(build_river(5), cf.Discounted(0.9), maximize="reward")
    assert math.isnan(cf.solve(discounted).mixing_time)
    assert math.isnan(cf.solve(build_problem(build_river(5), -1)).mixing_time)


def test_the_printed_solution_names_a_budget_that_holds_over_an_initial_coin(tmp_path):
    solution = cf.solve(build_problem(build_river(20), 0.5))
    note = "cost holds only in expectation over an initial coin, which draws one of 2 policies"
    assert note in str(solution)
    assert "from 0 to 1." in solution._repr_html_()
    cf.save(solution, tmp_path / "river.cmdp")
    loaded = cf.load(tmp_path / "river.cmdp")
    assert (str(loaded), loaded.mixing_time) == (str(solution), solution.mixing_time)


def test_the_printed_solution_names_a_budget_that_holds_over_recurrent_classes():
    model = cf.Model.from_pairs(
        [[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]],
        state=[0, 1, 2],
        action=[0, 0, 0],
        signals={"reward": [0, 1, 2], "cost": [0, 0, 2]},
        initial=0,
    )
    assert "over the recurrent classes" in str(cf.solve(build_problem(model, 1.5)))
    assert "expectation" not in str(cf.solve(build_problem(model, 2)))
