"""A finite horizon costs in proportion to the (step, state) pairs that are reachable."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._transforms import time_expansion


def build_clock_model(steps, level_count):
    """A random walk on levels, with a clock, and with shuffled state numbers."""
    rng, state_count = np.random.default_rng(0), (steps + 1) * level_count
    label = rng.permutation(state_count).reshape(steps + 1, level_count)
    clock, level, action = np.indices((steps + 1, level_count, 3)).reshape(3, -1)
    levels = (level[:, None] + action[:, None] + np.arange(-2, 1)) % level_count
    successors = label[np.minimum(clock + 1, steps)[:, None], levels]
    probabilities = rng.dirichlet(np.ones(3), len(action))
    indices = np.arange(len(action)).repeat(3), successors.ravel()
    signals = {"reward": rng.random(len(action)) + action, "cost": action + 0.0}
    return cf.Model.from_pairs(
        sp.csr_array((probabilities.ravel(), indices), shape=(len(action), state_count)),
        state=label[clock, level],
        action=action,
        signals=signals | {"wear": rng.random(len(action))},
        initial=int(label[0, 0]),
    )


def build_clock_problem(steps, level_count=20, criterion=None, limits=None):
    limits = [cf.Expected("cost", at_most=0.5 * steps)] if limits is None else limits
    model, criterion = build_clock_model(steps, level_count), criterion or cf.FiniteHorizon(steps)
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


def solve_on_all_pairs(problem, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time_expansion, "MIN_PASS_ENTRIES", np.inf)
        return cf.solve(problem, method="lagrangian")


def is_restricted(solution):
    return bool(np.isnan(solution.certificate.values).any())


STEPS = 40
FINAL = {"reward": np.linspace(0, 9, (STEPS + 1) * 20)}
VARIANTS = {
    "plain": {},
    "unconstrained": {"limits": []},
    "final": {"criterion": cf.FiniteHorizon(STEPS, discount=0.97, final=FINAL)},
    "one_step": {"limits": [cf.Expected("cost", step=7, at_most=0.3)]},
    "equality": {"limits": [cf.Expected("cost", equal_to=25), cf.Expected("wear", at_most=18)]},
    "per_step": {"limits": [cf.Expected("cost", step=t, at_most=0.5) for t in range(0, STEPS, 5)]},
    "reach": {"limits": [cf.Reach(range(60), at_most=0.5)]},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_optimum_equals_that_over_all_pairs(variant, method, monkeypatch):
    problem = build_clock_problem(STEPS, **VARIANTS[variant])
    solution, expected = cf.solve(problem, method=method), solve_on_all_pairs(problem, monkeypatch)
    assert (is_restricted(solution), is_restricted(expected)) == (True, False)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(expected.value, rel=2e-6)
    assert cf.verify(solution)
    monkeypatch.setattr(time_expansion, "MIN_PASS_ENTRIES", np.inf)
    evaluation = cf.evaluate(problem, solution.policy)
    assert evaluation.value == pytest.approx(solution.value, rel=1e-12)
    assert evaluation.achieved == pytest.approx(solution.achieved, rel=1e-12)


def test_work_is_linear_in_the_horizon():
    short, long = (cf.solve(build_clock_problem(steps), threads=1) for steps in (100, 400))
    assert long.work / long.rounds < 5 * short.work / short.rounds


def test_the_policy_is_completed_only_for_an_unreachable_pair(monkeypatch):
    problem = build_clock_problem(STEPS, limits=[])
    solution, start = cf.solve(problem), int(problem.model.initial.argmax())
    assert cf.verify(solution)
    solution.policy.start(0).act(start)
    assert "_rows" not in vars(solution.policy)
    expected = solve_on_all_pairs(problem, monkeypatch).policy
    assert solution.policy.start(0).act(start - 1) == expected.start(0).act(start - 1)
    assert np.array_equal(solution.policy.probabilities, expected.probabilities)


def test_saved_and_pickled_solutions_verify(tmp_path):
    solution = cf.solve(build_clock_problem(STEPS))
    pickled = pickle.loads(pickle.dumps(solution))
    cf.save(solution, tmp_path / "solution")
    for copy in pickled, cf.load(tmp_path / "solution"):
        assert cf.verify(copy)
        assert np.array_equal(copy.policy.probabilities, solution.policy.probabilities)


@pytest.mark.parametrize("change", [1e-3, np.nan])
def test_verify_rejects_a_wrong_start_value(change):
    solution = cf.solve(build_clock_problem(STEPS))
    certificate = replace(solution.certificate, values=solution.certificate.values + change)
    assert not cf.verify(replace(solution, certificate=certificate))


def test_vertices_conflicts_frontiers_and_warm_starts(monkeypatch):
    problem = build_clock_problem(STEPS, 60, **VARIANTS["equality"])
    vertex = cf.solve(problem, method="lagrangian", rtol=1e-4, vertex=True)
    assert cf.verify(vertex)
    assert np.count_nonzero(vertex.policy.probabilities) <= STEPS * problem.model.n_states + 2
    relaxed = cf.with_budget(problem, "wear", 18.5)
    expected = pytest.approx(solve_on_all_pairs(relaxed, monkeypatch).value, rel=1e-4)
    assert cf.solve(relaxed, warm_start=vertex).value == expected
    assert cf.frontier(problem, "wear", rtol=1e-4).value_at(18.5) == expected
    infeasible = cf.solve(cf.with_budget(problem, "wear", 1))
    assert cf.verify(infeasible)
    assert cf.solve(infeasible.conflict.mended()).status == "optimal"
