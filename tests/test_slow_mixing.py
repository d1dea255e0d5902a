"""Slowly mixing `Average` models: closed-form answers, and few policy evaluations."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._backends.cpu_backend import CsrPolicySystem
from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._solvers.annealing import compute_softmax


def build_model(state, outcomes, signals):
    """`outcomes` holds (probability, successor) pairs of (rows,) arrays; there are two actions."""
    rows, shape = np.arange(len(state)), (len(state), len(state) // 2)
    matrices = [
        sp.csr_array((p + 0.0 * rows, (rows, successor)), shape) for p, successor in outcomes
    ]
    return cf.Model.from_pairs(
        sum(matrices), state=state, action=rows % 2, signals=signals, initial=0
    )


@pytest.fixture
def large_solves(monkeypatch):
    """A list with one element for each solve for the values of at least 10,000 states."""
    calls, solve_values = [], CsrPolicySystem.solve_values

    def record_solve(system, rewards, *arguments):
        calls.extend([len(rewards)] * (len(rewards) >= 10_000))
        return solve_values(system, rewards, *arguments)

    monkeypatch.setattr(CsrPolicySystem, "solve_values", record_solve)
    return calls


def build_two_class_queue(side, load):
    x, y, serves_y = np.indices((side, side, 2)).reshape(3, -1)
    arrival = load / (1 + load) / 2

    def get_state(x, y):
        return np.ravel_multi_index((x, y), (side, side), mode="clip")

    served = get_state(x - (1 - serves_y), y - serves_y)
    outcomes = [
        (arrival, get_state(x + 1, y)),
        (arrival, get_state(x, y + 1)),
        (1 - 2 * arrival, served),
    ]
    return build_model(get_state(x, y), outcomes, {"x": x, "y": y})


@pytest.mark.parametrize(("load", "budget"), [(0.6, 0.7), (0.85, 2.0)])
def test_two_classes_share_the_length_of_one_queue(load, budget, large_solves):
    """Every work-conserving policy has load / (1 - load) customers, so all tie at multiplier 1."""
    limits = [cf.Expected("y", at_most=budget)]
    problem = cf.Problem(
        build_two_class_queue(150, load), cf.Average(), minimize="x", subject_to=limits
    )
    solution = cf.solve(problem, threads=1)
    assert solution.status == "optimal"
    assert len(large_solves) <= 40
    assert solution.value == pytest.approx(load / (1 - load) - budget, rel=2e-6)
    assert cf.verify(solution)


def test_a_distant_better_class_attracts_every_state(large_solves):
    """Swimming holds the last state with probability 1 - 0.1 / 0.4, and resting pays 0.01."""
    state, swims = np.indices((20_000, 2)).reshape(2, -1)
    up, down = np.minimum(state + 1, 19_999), np.maximum(state - 1, 0)
    outcomes = [(0.4 * swims, up), (0.5 * swims, state), (1 - 0.9 * swims, down)]
    reward = np.where(swims, state == 19_999, 0.01 * (state == 0))
    model = build_model(state, outcomes, {"reward": reward})
    solution = cf.solve(cf.Problem(model, cf.Average(), maximize="reward"), threads=1)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(0.75, rel=1e-6)
    assert len(large_solves) <= 25


def test_a_long_cycle_is_found_beyond_the_small_regions():
    """Updating every n steps gives a mean age of (n + 1) / 2."""
    age, updates = np.indices((10_000, 2)).reshape(2, -1)
    outcomes = [(1, np.where(updates, 0, np.minimum(age + 1, 9_999)))]
    model = build_model(age, outcomes, {"age": age + 1, "updates": updates})
    limits = [cf.Expected("updates", at_most=1 / 2000)]
    solution = cf.solve(cf.Problem(model, cf.Average(), minimize="age", subject_to=limits))
    assert solution.value == pytest.approx(1000.5, rel=1e-6)
    assert cf.verify(solution)


def test_softmax_is_normalised_by_state_and_drops_negligible_actions():
    layout = RowLayout(np.array([0, 1, 4], np.int32))
    probabilities = compute_softmax(layout, np.array([-1e300, 1000, 1000 + np.log(3), 900]))
    assert probabilities == pytest.approx([1, 0.25, 0.75, 0], abs=1e-12)
    assert probabilities[-1] == 0
