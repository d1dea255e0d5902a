"""Payoffs in terminal states: `on_entry` counts them, and `per_state` rejects them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP

import cmdpfast as cf

TRANSITIONS = np.array([[0.5, 0.25, 0.25], [0.25, 0, 0.75], [1, 0, 0]])
PAIRS = {"state": [0, 1, 2], "action": [0, 0, 0]}
INITIAL_AND_TERMINAL = {"initial": 0, "terminal": [2]}

BUILDERS = {
    "dense": lambda x: cf.Model.from_pairs(
        TRANSITIONS, **PAIRS, signals={"x": x}, **INITIAL_AND_TERMINAL
    ),
    "sparse": lambda x: cf.Model.from_pairs(
        sp.csc_array(TRANSITIONS[::-1]),
        state=[2, 1, 0],
        action=[0] * 3,
        signals={"x": x},
        **INITIAL_AND_TERMINAL,
    ),
    "arrays": lambda x: cf.Model.from_arrays(
        TRANSITIONS[None], order="action-state-next", signals={"x": x}, **INITIAL_AND_TERMINAL
    ),
    "mdptoolbox": lambda x: cf.Model.from_mdptoolbox(
        TRANSITIONS[None], np.zeros(3), signals={"x": x}, **INITIAL_AND_TERMINAL
    ),
    "mdpsolver": lambda x: cf.Model.from_mdpsolver(
        rewards=[[0]] * 3,
        tranMatWithZeros=TRANSITIONS[:, None].tolist(),
        signals={"x": x},
        **INITIAL_AND_TERMINAL,
    ),
    "quantecon": lambda x: cf.Model.from_quantecon(
        DiscreteDP(np.zeros(3), TRANSITIONS, 0.5, *PAIRS.values()),
        signals={"x": x},
        **INITIAL_AND_TERMINAL,
    ),
    "with_signals": lambda x: cf.with_signals(BUILDERS["sparse"](np.zeros(3)), {"x": x}),
}
each_builder = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def build_goal_model(signal):
    return cf.Model.from_pairs(
        np.eye(2), state=[0, 0], action=[0, 1], signals={"x": signal}, initial=0, terminal=[1]
    )


def solve_value(model, criterion):
    return cf.solve(cf.Problem(model, criterion, maximize="x")).value


def test_goal_payoff_needs_on_entry():
    with pytest.raises(ValueError, match=r"cf\.on_entry"):
        build_goal_model(cf.per_state([-0.04, 1]))
    assert solve_value(build_goal_model(cf.on_entry([0, 100])), cf.Total()) == pytest.approx(100)
    steps = cf.Problem(build_goal_model(cf.per_state([1, 1])), cf.Total(), minimize="x")
    assert cf.solve(steps).value == pytest.approx(1)


@each_builder
def test_on_entry_depends_on_the_next_state(build):
    values = np.array([-1, 2, 100])
    expected = np.linalg.solve(np.eye(2) - 0.9 * TRANSITIONS[:2, :2], TRANSITIONS[:2] @ values)
    assert solve_value(build(cf.on_entry(values)), cf.Discounted(0.9)) == pytest.approx(expected[0])


@each_builder
@pytest.mark.parametrize("value", [4, 0.5, -1, np.inf, -np.inf])
def test_terminal_value_outside_the_range_is_rejected(build, value):
    with pytest.raises(ValueError, match=rf"'x' is {value} in terminal state 2.*cf\.on_entry"):
        build(cf.per_state([1, 3, value]))


@each_builder
@pytest.mark.parametrize("value", [0, 1, 2, 3, np.nan])
def test_other_terminal_values_are_ignored(build, value):
    model = build(cf.per_state([1, 3, value]))
    assert_array_equal(model.signals["x"], np.array([1, 3, 0])[model.state])


def test_range_excludes_every_terminal_state():
    with pytest.raises(ValueError, match="on_entry"):
        cf.Model.from_pairs(
            TRANSITIONS, **PAIRS, signals={"x": cf.per_state([0, 1, 1])}, initial=0, terminal=[1, 2]
        )


def test_state_reward_vector_of_mdptoolbox_is_checked():
    with pytest.raises(ValueError, match="on_entry"):
        cf.Model.from_mdptoolbox(
            TRANSITIONS[None], np.array([-0.04, -0.04, 1]), **INITIAL_AND_TERMINAL
        )


@pytest.mark.parametrize("name", ["dense", "arrays", "with_signals"])
def test_per_step_takes_on_entry_and_checks_per_state(name):
    steps = [cf.on_entry([0, 4, 8]), cf.per_state([2, 4, 0])]
    model = BUILDERS[name](cf.per_step(steps))
    assert solve_value(model, cf.FiniteHorizon(2)) == pytest.approx(3 + 2)
    with pytest.raises(ValueError, match=r"at step 2 is 8.*on_entry"):
        BUILDERS[name](cf.per_step([*steps, cf.per_state([0, 4, 8])]))


def test_series_is_matched_by_its_labels():
    def build_model(signal):
        return cf.Model.from_pairs(
            TRANSITIONS,
            **PAIRS,
            signals={"x": signal},
            state_labels=list("abc"),
            **INITIAL_AND_TERMINAL,
        )

    values = pd.Series({"c": 8, "a": 0, "b": 4})
    assert_allclose(build_model(cf.on_entry(values)).signals["x"], [3, 6, 0])
    with pytest.raises(ValueError, match="8 in terminal state 'c'"):
        build_model(cf.per_state(values))


def test_each_episode_collects_the_whole_payoff_once():
    problem = cf.Problem(BUILDERS["dense"](cf.on_entry([0, 0, 7])), cf.Total(), maximize="x")
    simulation = cf.simulate(problem, cf.solve(problem).policy, episodes=50, rng=0)
    assert_array_equal(simulation.value.samples, 7)


def test_negative_infinity_forbids_the_pairs_that_enter_the_state():
    assert_array_equal(build_goal_model(cf.on_entry([0, -np.inf])).allowed, [True, False])


@pytest.mark.parametrize(
    ("values", "message"), [([1, 2, 3], "one value for each state"), ([0, np.nan], "NaN")]
)
def test_invalid_on_entry_is_rejected(values, message):
    with pytest.raises(ValueError, match=message):
        build_goal_model(cf.on_entry(values))
