"""`explore` rejects a signal name that one branch of `step` misspells."""

import numba
import pytest

import cmdpfast as cf


def explore_branches(*branches, **options):
    """A model with one action for each dict of signals."""
    return cf.Model.explore(
        0, range(len(branches)), lambda _, action: [(1, 0, branches[action])], **options
    )


@pytest.mark.parametrize(
    ("name", "misspelt"),
    [
        ("cost", "cots"),
        ("cost", "ocst"),
        ("cost", "cst"),
        ("cost", "costs"),
        ("cost", "cosy"),
        ("cost", "Cost"),
        ("cost", "cost "),
        ("gas", "gsa"),
        ("reward", "rewrad"),
        ("reward", "eward"),
        ("reward", "teward"),
        ("maintenance", "maintainance"),
        ("penalty", "penality"),
        ("fuel_cost", "fuelCost"),
        ("fuel_cost", "feul_cost"),
        ("fuel_cost", "fuelcots"),
        ("queue1", "qeue1"),
    ],
)
def test_misspelt_name_is_rejected(name, misspelt):
    branches = {"time": 1, name: 1}, {}, {"time": 2, misspelt: 3}
    with pytest.raises(ValueError, match=rf"'{name}'.*'{misspelt}'.*signals="):
        explore_branches(*branches)
    with pytest.raises(ValueError, match=rf"'{misspelt}' is not among the signals"):
        explore_branches(*branches, signals=["time", name])
    model = explore_branches(*branches, signals=["time", name, misspelt])
    assert model.signals[misspelt].tolist() == [0, 0, 3]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("energy", "parcels"),
        ("x", "y"),
        ("cost1", "cost2"),
        ("cost", "cost2"),
        ("cost_a", "cost_b"),
        ("costA", "costB"),
        ("cost", "cost_b"),
        ("cost", "lost"),
        ("min_speed", "max_speed"),
        ("served", "unserved"),
        ("imports", "exports"),
        ("increases", "decreases"),
        ("q_1_11", "q_11_1"),
    ],
)
def test_distinct_sparse_signals_are_accepted(one, other):
    model = explore_branches({one: 1}, {other: 2})
    assert {name: values.tolist() for name, values in model.signals.items()} == {
        one: [1, 0],
        other: [0, 2],
    }


def test_similar_names_in_one_outcome_are_accepted():
    model = explore_branches({"upload": 1}, {"unload": 2}, {"upload": 0, "unload": 0})
    assert list(model.signals) == ["upload", "unload"]


def test_name_that_is_not_a_string_is_rejected():
    with pytest.raises(TypeError, match="must be a string"):
        explore_branches({"cost": 1}, {0: 1})


def test_jitted_step_cannot_name_its_values():
    """Its names come only from `signals`, so no branch can misspell one."""

    @numba.njit
    def step(state, action):
        yield 1.0, state, {"cots" if action else "cost": 1.0}

    with pytest.raises(TypeError, match="int or float if jitted"):
        cf.Model.explore(0, [0, 1], step)
