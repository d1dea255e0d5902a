"""Changed budgets and signals, and warm solves of them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._transforms.problem_changes import with_budget, with_signals
from test_solve_options import every_criterion, get_problem
from tiny import Tiny


def solve_and_verify(problem, warm_start=None):
    solution = cf.solve(problem, method="lagrangian", warm_start=warm_start)
    assert cf.verify(solution)
    return solution


def check_warm_start(problem, start):
    cold, warm = solve_and_verify(problem), solve_and_verify(problem, start)
    assert warm.status == cold.status
    assert warm.value == pytest.approx(cold.value, rel=2e-6, nan_ok=True)
    return warm


def scale_first_budget(problem, factor):
    limits = {name: factor * x for name, x in problem.subject_to[0]._get_limits().items()}
    return with_budget(problem, 0, *limits.values())


def test_with_budget():
    problem = gallery.search_ranking()
    changed = with_budget(problem, "exposure", 1)
    assert changed.model is problem.model
    assert changed.subject_to == (problem.subject_to[0], cf.Expected("exposure", at_least=1))
    ranged = with_budget(problem, problem.subject_to[0], (1, 2))
    assert ranged.subject_to[0] == cf.Expected("margin", at_least=1, at_most=2)
    with pytest.raises(ValueError, match="is two-sided"):
        with_budget(ranged, 0, 3)


@pytest.mark.parametrize("form", ["pair", "state", "entry", "outcome", "sparse", "step"])
@pytest.mark.parametrize("canonical", [True, False])
def test_with_signals_matches_a_new_model(form, canonical):
    rng, order = np.random.default_rng(0), np.arange(8) if canonical else [5, 0, 7, 2, 3, 6, 1, 4]
    probabilities = rng.random((8, 4 + (not canonical)))
    probabilities *= probabilities > 0.5 * probabilities.max(axis=1, keepdims=True)
    reward = np.where(np.arange(8) == (-1 if canonical else 3), -np.inf, 1.0)
    new = {
        "pair": rng.random(8),
        "state": cf.per_state([1, 4, 2, 3, 2.5][: probabilities.shape[1]]),
        "entry": cf.on_entry(rng.random(probabilities.shape[1])),
        "outcome": cf.per_outcome(rng.random(probabilities.shape)),
        "sparse": cf.per_outcome(sp.csr_array(probabilities * 3)),
        "step": cf.per_step([rng.random(8), cf.per_outcome(rng.random(probabilities.shape))]),
    }[form]

    def build_model(**signals):
        return cf.Model.from_pairs(
            probabilities / probabilities.sum(axis=1, keepdims=True),
            state=np.array(order) // 2,
            action=np.array(order) % 2,
            signals={"reward": reward, **signals},
            initial=0,
            terminal=None if canonical else [2, 4],
        )

    old = build_model(cost=np.zeros(8))
    changed, rebuilt = with_signals(old, {"cost": new}), build_model(cost=new)
    assert changed._dynamics is old._dynamics
    assert not old.signals["cost"].any()
    assert_allclose(changed.signals["cost"], rebuilt.signals["cost"])
    assert_array_equal(changed._signals["cost"].outcomes, rebuilt._signals["cost"].outcomes)


@pytest.mark.parametrize(
    ("values", "message"),
    [([1, 2], "one value for each pair"), ([1, np.nan, 0], "NaN"), ([1, -np.inf, 0], "new model")],
)
def test_a_bad_signal(values, message):
    with pytest.raises(ValueError, match=message):
        with_signals(gallery.search_ranking(), {"margin": values})


@every_criterion
def test_a_changed_budget_does_not_mutate_the_earlier_solution(name):
    problem = get_problem(name)
    first = solve_and_verify(problem)
    before = pickle.dumps(
        (
            first,
            first._warm_start.columns,
            first._warm_start.oracle_state,
            first._warm_start.curvature,
        )
    )
    solutions = [
        check_warm_start(scale_first_budget(problem, factor), first)
        for factor in (1.05, 0.9, -1, 9, 1.05)
    ]
    assert before == pickle.dumps(
        (
            first,
            first._warm_start.columns,
            first._warm_start.oracle_state,
            first._warm_start.curvature,
        )
    )
    assert (solutions[0].value, solutions[0].work) == (solutions[-1].value, solutions[-1].work)
    assert solutions[0].rounds < solve_and_verify(scale_first_budget(problem, 1.05)).rounds
    for start in (solutions[2], pickle.loads(pickle.dumps(first))):
        check_warm_start(problem, start)


@every_criterion
@pytest.mark.parametrize("factor", [1.05, -1, 1e9])
def test_a_changed_signal_invalidates_the_warm_start_cache(name, factor):
    problem = get_problem(name)
    for signal in (problem.objective.signal, problem.subject_to[0].signal):
        values = problem.model.signals[signal].copy()
        values[::2] *= factor
        check_warm_start(with_signals(problem, {signal: values}), solve_and_verify(problem))


@every_criterion
def test_an_unrelated_warm_start_does_not_change_the_result(name):
    problem = get_problem(name)
    moved = replace(problem.model, initial=np.eye(problem.model.n_states)[3])
    flipped = replace(problem, maximize=None, minimize=problem.maximize)
    lower_limit = replace(problem.subject_to[0], at_most=None, at_least=0)
    others = [
        gallery.two_state(),
        gallery.search_ranking(),
        get_problem("total" if name == "average" else "average"),
        replace(problem, model=moved),
        replace(problem, subject_to=problem.subject_to[::-1]),
        flipped,
    ]
    for other in others:
        check_warm_start(problem, solve_and_verify(other))
    check_warm_start(
        replace(problem, subject_to=[lower_limit, *problem.subject_to[1:]]),
        solve_and_verify(problem),
    )


def test_a_warm_solve_reads_less_of_a_large_model():
    problem = gallery.tandem(10_000)
    first = cf.solve(problem, threads=1)
    assert (
        cf.solve(scale_first_budget(problem, 1.05), threads=1, warm_start=first).work
        < first.work / 2
    )


def test_a_warm_start_that_finds_only_rays():
    rows = [(0, 0, 1, 0), (1, {0: 0.8, 2: 0.2}, 1, 1), (1, 3, 0, 1), (2, 1, 1, 0), (0, 2, 0, 1)]
    model, lower_limit = Tiny(rows, initial={1: 1.0}).model(), cf.Expected("cost", at_least=0)
    problem = cf.Problem(model, cf.Total(), maximize="reward", subject_to=[lower_limit])
    first = cf.solve(problem, method="lagrangian")
    warm = cf.solve(problem, method="lagrangian", warm_start=first)
    assert (warm.status, cf.verify(warm).faults) == ("unbounded", ())
