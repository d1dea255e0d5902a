"""The gallery's models are the ones that their descriptions and the yardstick give."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast import gallery


@pytest.mark.parametrize("discount", [{}, {"discount": None}, {"discount": 0.9}])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("garnet", {"constraints": 1}),
        ("garnet", {"constraints": 3, "seed": 5}),
        ("terrain", {"constraints": 3, "seed": 5}),
        ("tandem", {}),
        ("inventory", {}),
        ("freshness", {}),
    ],
)
def test_families_match_the_yardstick(yardstick, name, options, discount):
    case = getattr(yardstick.families, name)(500, **options, **discount)
    problem = getattr(gallery, name)(500, **options, **discount)
    model = problem.model
    assert abs(model._dynamics.matrix - case.transitions).max() < 1e-14
    assert model._dynamics.entry_count == case.transitions.nnz
    assert_array_equal(model.state, case.state)
    assert_allclose(model.initial, case.initial, rtol=1e-14)
    assert_allclose(model.signals[problem.maximize], case.reward, atol=1e-12)
    costs = [model.signals[limit.signal] for limit in problem.subject_to]
    assert_allclose(costs, case.costs, atol=1e-12)
    assert_allclose([limit.at_most for limit in problem.subject_to], case.budgets, rtol=1e-14)
    average = case.criterion == "average"
    assert problem.criterion == (cf.Average() if average else cf.Discounted(case.discount))


@pytest.mark.parametrize("family", [gallery.garnet, gallery.terrain])
def test_the_seed_decides_the_model(family):
    def generate_rewards(seed):
        problem = family(100, seed=seed)
        return problem.model.signals[problem.maximize]

    assert_array_equal(generate_rewards(1), generate_rewards(1))
    assert not np.array_equal(generate_rewards(1), generate_rewards(2))


@pytest.mark.parametrize(
    "family",
    [gallery.garnet, gallery.terrain, gallery.tandem, gallery.inventory, gallery.freshness],
)
def test_families_have_the_size_asked_for(family):
    assert family(144).model.n_states == 144
    with pytest.raises(ValueError, match="states must be at least"):
        family(0)
    with pytest.raises(TypeError, match="states must be an integer"):
        family(1e4)


def test_a_budget_of_none_is_no_constraint():
    assert len(gallery.two_state(budget=None).subject_to) == 0
    assert gallery.two_state(budget=0).subject_to[0].at_most == 0


def test_slip_signals_depend_on_the_successor_cell():
    model = gallery.cliff_walk(rows=3, columns=4, slip=0.2).model
    signals = {name: values.reshape(12, 4) for name, values in model.signals.items()}
    # Cell 5 is above the cliff, with interior cell 6 to its right.
    assert_allclose(signals["falls"][5], [0.05, 0.05, 0.85, 0.05])
    assert_allclose(signals["cost"][5], [0.05, 0.85, 0.05, 0.05])
    assert set(model._signals["reward"].outcomes) == {-100, -1, 0}
    with pytest.raises(ValueError, match="slip must be a probability"):
        gallery.cliff_walk(slip=1.1)


def test_the_clinicians_reach_the_published_survival():
    problem = gallery.icu_sepsis()
    assert (problem.model.n_states, problem.model.n_pairs) == (716, 2313)
    returns = cf.evaluate(problem, gallery.icu_sepsis_clinicians(problem.model)).returns
    # From a dense solve on the package's own arrays, inadmissible actions included.
    assert returns["survival"] == pytest.approx(0.7818448902556909, rel=1e-9)
    assert (round(returns["vasopressor"], 2), round(returns["fluid"], 2)) == (1.46, 16.95)


def test_the_clinicians_policy_needs_its_own_model():
    with pytest.raises(ValueError, match="icu_sepsis"):
        gallery.icu_sepsis_clinicians(gallery.two_state().model)


def test_a_missing_sepsis_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "icu_sepsis", None)
    with pytest.raises(ModuleNotFoundError, match="pip install icu-sepsis"):
        gallery.icu_sepsis()
