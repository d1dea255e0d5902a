"""Solves on a renumbered copy of a model with scattered state numbers."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._transforms import renumbering

SIDE = 20
MOVES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])


@pytest.fixture(autouse=True)
def _renumber_small_models(monkeypatch):
    monkeypatch.setattr(renumbering, "MIN_RENUMBERED_STATES", 2)


def build_grid(is_shuffled, side=SIDE, has_goal=False):
    """A slippery grid, and the number that it gives each cell."""
    rng, count = np.random.default_rng(0), side * side
    cells, actions = np.divmod(np.arange(4 * count), 4)
    hazard, numbers = rng.random(4 * count), rng.permutation(count)
    numbers = numbers if is_shuffled else np.arange(count)
    position = np.column_stack(np.divmod(cells, side))
    targets = [(position + MOVES[(actions + k) % 4]).clip(0, side - 1) @ (side, 1) for k in (0, 1)]
    indices = np.tile(np.arange(4 * count), 2), numbers[np.concatenate(targets)]
    model = cf.Model.from_pairs(
        sp.csr_array((np.repeat([0.8, 0.2], 4 * count), indices)),
        state=numbers[cells],
        action=actions,
        signals={"reward": hazard - 2 + cells / count, "hazard": hazard},
        initial=int(numbers[0]),
        terminal=[int(numbers[-1])] if has_goal else None,
    )
    return model, numbers


def build_problem(is_shuffled, criterion, budget):
    model, numbers = build_grid(is_shuffled, has_goal=criterion == cf.Total())
    if criterion == cf.FiniteHorizon(60):
        criterion = cf.FiniteHorizon(60, final={"reward": np.sin(numbers.argsort())})
    limits = [cf.Expected("hazard", at_most=budget)]
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


CASES = [
    (cf.Discounted(0.95), 8),
    (cf.Average(), 0.4),
    (cf.Total(), 19),
    (cf.FiniteHorizon(60), 24),
]


@pytest.mark.parametrize(("criterion", "budget"), CASES, ids=str)
def test_a_shuffled_model_has_the_solution_of_the_ordered_one(criterion, budget, caplog):
    expected = cf.solve(build_problem(False, criterion, budget), method="lagrangian")
    problem = build_problem(True, criterion, budget)
    with caplog.at_level("INFO", "cmdpfast"):
        solution = cf.solve(problem, method="lagrangian")
    assert "renumbered" in caplog.text
    assert solution.multipliers[0] > 0
    assert solution.value == pytest.approx(expected.value, rel=2e-6)
    assert cf.verify(solution)
    occupancy = pickle.loads(pickle.dumps(solution)).occupancy
    assert occupancy == pytest.approx(cf.evaluate(problem, solution.policy).occupancy, abs=1e-8)


@pytest.mark.parametrize(("criterion", "budget"), CASES, ids=str)
def test_a_conflict_is_proved_on_the_original_model(criterion, budget):
    solution = cf.solve(build_problem(True, criterion, budget / 100), method="lagrangian")
    assert solution.status == "infeasible"
    assert cf.verify(solution)


def test_a_divergence_names_a_state_of_the_original_model():
    count = SIDE * SIDE
    numbers = np.random.default_rng(0).permutation(count)
    successors = np.append(numbers[1:], numbers[-1])  # a path into a dead end
    model = cf.Model.from_pairs(
        sp.csr_array((np.ones(count), (np.arange(count), successors))),
        state=numbers,
        action=np.zeros(count, int),
        signals={"reward": np.ones(count), "hazard": np.zeros(count)},
        initial=int(numbers[0]),
    )
    limits = [cf.Expected("hazard", at_most=1)]
    assert renumbering.find_renumbering(model._dynamics) is not None
    with pytest.raises(ValueError, match=f"state {numbers[-1]}\\b"):
        cf.solve(cf.Problem(model, cf.Total(), minimize="reward", subject_to=limits))


def test_a_warm_start_carries_over_to_an_equal_model():
    cold = cf.solve(build_problem(True, *CASES[0]), method="lagrangian")
    warm = cf.solve(build_problem(True, *CASES[0]), method="lagrangian", warm_start=cold)
    assert warm.rounds <= 2 < cold.rounds


def test_the_new_order_is_local():
    dynamics = build_grid(True, side=300)[0]._dynamics
    assert renumbering.is_scattered(dynamics)
    copy = renumbering.find_renumbering(dynamics).dynamics
    states = np.arange(copy.state_count).repeat(np.diff(copy.row_ptr[copy.state_ptr]))
    assert np.abs(copy.successors - states).max() <= 4 * 300


def test_ordered_models_and_expanders_are_not_copied():
    assert renumbering.find_renumbering(build_grid(False, side=300)[0]._dynamics) is None
    assert renumbering.find_renumbering(gallery.garnet(5000).model._dynamics) is None


def test_the_copy_is_freed_with_its_model():
    model = build_grid(True)[0]
    copy = weakref.ref(renumbering.find_renumbering(model._dynamics))
    assert copy() is renumbering.find_renumbering(model._dynamics)
    del model
    gc.collect()
    assert copy() is None
