"""A total with a constant exit probability is solved as a discounted sum."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.features.ring_model import get_benchmark_model
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._transforms.discounting import convert_to_discounted

STATES = 500


def build_terminating_model(exit_probability, initial=2, seed=0):
    """Two actions a state, and two terminal states, which come first."""
    rng, pairs = np.random.default_rng(seed), 2 * STATES
    state, exit_probability = (
        2 + np.arange(pairs) // 2,
        np.broadcast_to(exit_probability, pairs)[:, None],
    )
    moves = 2 + (state[:, None] + rng.integers(-9, 9, (pairs, 3))) % STATES
    successors = np.column_stack([moves, np.tile([0, 1], (pairs, 1))])
    probabilities = np.hstack(
        [
            (1 - exit_probability) * rng.dirichlet([1] * 3, pairs),
            exit_probability * rng.dirichlet([1] * 2, pairs),
        ]
    )
    return cf.Model.from_pairs(
        sp.csr_array((probabilities.ravel(), successors.ravel(), 5 * np.arange(pairs + 1))),
        state=state,
        action=np.arange(pairs) % 2,
        signals={"reward": rng.normal(size=pairs), "cost": rng.random(pairs)},
        initial=initial,
        terminal=[0, 1],
    )


@pytest.mark.parametrize("sense", ["maximize", "minimize"])
@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ([], "optimal"),
        ([cf.Expected("cost", at_most=9)], "optimal"),
        ([cf.Expected("cost", equal_to=10), cf.Reach([0], at_most=0.49)], "optimal"),
        ([cf.Expected("cost", at_most=1)], "infeasible"),
    ],
)
def test_it_agrees_with_the_lp(sense, limits, status):
    problem = cf.Problem(
        build_terminating_model(0.05), cf.Total(), subject_to=limits, **{sense: "reward"}
    )
    assert convert_to_discounted(
        StandardForm.from_problem(problem)
    ).criterion.discount == pytest.approx(0.95)
    actual, expected = (cf.solve(problem, method=method) for method in ("lagrangian", "lp"))
    assert actual.status == expected.status == status
    assert cf.verify(actual)
    if status == "optimal":
        assert actual.value == pytest.approx(expected.value, rel=2e-6)
        assert actual.occupancy == pytest.approx(cf.evaluate(problem, actual.policy).occupancy)
    else:
        assert actual.conflict.violation == pytest.approx(expected.conflict.violation, rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        lambda: build_terminating_model(0.05 + 1e-10 * (np.arange(2 * STATES) == 77)),
        lambda: build_terminating_model(
            0.05, initial=np.append([0.5, 0, 0.5], np.zeros(STATES - 1))
        ),
        lambda: build_terminating_model(1e-7),
        lambda: build_terminating_model(1.0),
    ],
)
def test_other_totals_are_left_as_they_are(model):
    problem = cf.Problem(model(), cf.Total(), maximize="reward")
    assert convert_to_discounted(StandardForm.from_problem(problem)) is None


def test_it_takes_about_the_work_of_the_discounted_sum():
    ring, discounted = get_benchmark_model(5000), get_benchmark_model(5000).problem("Discounted")
    moves = sp.hstack([0.9 * ring.matrix, np.full((ring.pairs, 1), 0.1)])
    arguments = ring.pair_arguments | {
        "initial": np.append(ring.initial, 0),
        "terminal": ring.states,
    }
    total = replace(discounted, model=cf.Model.from_pairs(moves, **arguments), criterion=cf.Total())
    first, second = cf.solve(discounted, threads=1), cf.solve(total, threads=1)
    assert second.value == pytest.approx(first.value, rel=2e-6)
    assert second.work <= 1.4 * first.work
    looser = replace(total, subject_to=[cf.Expected("toll", at_most=8.1)])
    warm = cf.solve(looser, warm_start=second, threads=1)
    assert cf.verify(warm)
    assert warm.rounds < second.rounds
