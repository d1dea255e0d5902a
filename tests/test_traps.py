"""Chains with metastable sets, whose exit probability is too small to show in a residual."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import softmax

import cmdpfast as cf
import slow_chains


def build_double_well(levels, probability, width, terminates=False):
    """A double-well walk: it drifts down in its lowest third, and has `width` copies of a level.

    It starts in the shallow well, with reward 2 a step against 1. Returns the model and the log of
    each level's stationary weight, by detailed balance. `terminates` makes the top terminal.
    """
    level = np.arange(levels)
    up = np.where(level < levels // 3, probability, 1 - probability)
    targets = np.append(level + 1, level - 1).clip(0, levels - 1)
    walk = sp.coo_array((np.append(up, 1 - up), (np.tile(level, 2), targets)))
    model = cf.Model.from_pairs(
        sp.kron(walk, np.full((width, width), 1 / width)),
        state=np.arange(levels * width),
        action=np.zeros(levels * width, int),
        signals={"pay": (1.0 + (level < levels // 3)).repeat(width)},
        initial=0,
        terminal=(level == levels - 1).repeat(width) & terminates,
    )
    return model, up, np.append(0, np.log(up[:-1] / (1 - up[1:])).cumsum())


def add_worse_action(model):
    """With a decision to make, the bound needs a bias: the value of one policy no longer does."""
    states = np.append(np.arange(model.n_states), 0)
    return cf.Model.from_pairs(
        model._dynamics.matrix[states],
        state=states,
        action=np.append(np.zeros(model.n_states, int), 1),
        signals={"pay": np.append(model.signals["pay"], 0)},
        initial=0,
    )


def build_only_policy(model):
    return cf.Policy(model, np.ones(len(model.initial)))


METASTABLE_CASES = [(90, 0.1, 1), (90, 0.1, 8), (300, 0.3, 8), (900, 0.45, 3), (900, 0.3, 1)]


OVERFLOW_CASES = [(900, 0.1, 1), (3000, 0.3, 1), (120, 1e-9, 12)]


def compute_average(model, log_weights, width):
    return softmax(log_weights) @ model.signals["pay"][::width]


@pytest.mark.parametrize(("levels", "probability", "width"), METASTABLE_CASES + OVERFLOW_CASES)
@pytest.mark.parametrize("sense", ["minimize", "maximize"])
def test_the_average_is_that_of_the_deeper_well(levels, probability, width, sense):
    model, _, log_weights = build_double_well(levels, probability, width)
    problem = cf.Problem(model, cf.Average(), **{sense: "pay"})
    average = compute_average(model, log_weights, width)
    assert cf.evaluate(problem, build_only_policy(model)).value == pytest.approx(average, rel=1e-10)
    solution = cf.solve(problem)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(average, rel=1e-10)
    assert solution.bound == pytest.approx(average, rel=1e-6)
    assert cf.verify(solution)


@pytest.mark.parametrize(("levels", "probability", "width"), METASTABLE_CASES + OVERFLOW_CASES)
def test_a_better_well_with_an_unrepresentable_bias_leaves_a_finite_gap(levels, probability, width):
    model, _, log_weights = build_double_well(levels, probability, width)
    with pytest.warns(cf.StoppedWarning):
        solution = cf.solve(cf.Problem(add_worse_action(model), cf.Average(), maximize="pay"))
    assert solution.status == "stopped"
    assert solution.value == pytest.approx(compute_average(model, log_weights, width), rel=1e-10)
    assert solution.value <= solution.bound <= 2 + 1e-9
    assert cf.verify(solution)


@pytest.mark.parametrize("reproduction", [0.8, 2.0])
@pytest.mark.parametrize("population", [2_000, 20_000])
def test_the_average_of_a_birth_death_chain(population, reproduction):
    infected = np.arange(population + 1)
    up, down = slow_chains.compute_infection_rates(infected, population, reproduction)
    model = slow_chains.build_birth_death(up, down, infected)
    solution = cf.solve(cf.Problem(model, cf.Average(), minimize="reward"))
    expected = slow_chains.compute_balance_distribution(up, down) @ infected
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(expected, rel=1e-10)
    assert solution.bound == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("levels", "probability", "width"),
    [(90, 0.32, 1), (90, 0.3, 8), (90, 0.27, 1), (900, 0.476, 1)],
)
def test_a_better_well_with_exit_time_1e12_is_excluded(levels, probability, width, method):
    model = add_worse_action(build_double_well(levels, probability, width)[0])
    problem = cf.Problem(model, cf.Average(), maximize="pay")
    solution = cf.solve(problem, method=method)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(1)
    assert solution.bound == pytest.approx(1)
    assert cf.verify(solution)


@pytest.mark.parametrize(("levels", "probability", "width"), METASTABLE_CASES)
def test_a_total_includes_the_metastable_period(levels, probability, width):
    model, up, log_weights = build_double_well(levels, probability, width, terminates=True)
    # The reward until the first step up from a level is the weighted reward below / upward flow.
    weights = np.exp(log_weights - log_weights[0])[:-1]
    level_rewards = (weights * model.signals["pay"][::width][:-1]).cumsum() / (weights * up[:-1])
    evaluation = cf.evaluate(
        cf.Problem(model, cf.Total(), maximize="pay"), build_only_policy(model)
    )
    assert evaluation.value == pytest.approx(level_rewards.sum(), rel=1e-10)
    assert evaluation.state_values[0] == pytest.approx(level_rewards.sum(), rel=1e-10)


@pytest.mark.parametrize(("levels", "probability"), [(900, 0.1), (3000, 0.3)])
def test_a_total_beyond_the_range_of_floats_gets_no_value(levels, probability):
    model = build_double_well(levels, probability, 1, terminates=True)[0]
    problem = cf.Problem(model, cf.Total(), minimize="pay")
    with pytest.raises(ArithmeticError, match="ill-conditioned"):
        cf.evaluate(problem, build_only_policy(model))
    with pytest.warns(cf.StoppedWarning):
        solution = cf.solve(problem)
    assert solution.status == "stopped"
    assert np.isnan(solution.value)
    assert solution.bound == 0
