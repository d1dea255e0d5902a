"""`vertex=True` costs little more than an ordinary solve, under every criterion."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._solvers import dispatch, policy_rounding

STEPS = 10
CRITERIA = [cf.Discounted(1 - 1 / STEPS), cf.Average(), cf.Total(), cf.FiniteHorizon(STEPS)]


def build_problem(criterion, state_count, constraint_count, is_tied, limit="at_most"):
    """A random model. If `is_tied`, the reward is the sum of the costs, so every action ties."""
    rng = np.random.default_rng(0)
    state, action = np.divmod(np.arange(3 * state_count), 3)
    probabilities = rng.dirichlet(np.ones(4), len(state))
    successors = rng.integers(state_count, size=probabilities.shape)
    costs = rng.random((constraint_count, len(state)))
    reward = costs.sum(axis=0) + (not is_tied) * rng.random(len(state))
    terminal = None
    if criterion == cf.Total():
        successors[:, 0] = np.where(rng.random(len(state)) < 4 / STEPS, 0, successors[:, 0])
        terminal = [0]
    indices = np.arange(len(state)).repeat(4), successors.ravel()
    names = [f"cost{k}" for k in range(constraint_count)]
    model = cf.Model.from_pairs(
        sp.csr_array((probabilities.ravel(), indices), shape=(len(state), state_count)),
        state=state,
        action=action,
        signals={"reward": reward, **dict(zip(names, costs, strict=True))},
        initial=np.full(state_count, 1 / state_count),
        terminal=terminal,
    )
    budget = 0.47 * (1 if criterion == cf.Average() else STEPS)
    limits = [cf.Expected(name, **{limit: budget}) for name in names]
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


def count_extra_actions(solution):
    is_used = np.atleast_2d(solution.policy.probabilities) > 0
    return int((is_used.reshape(len(is_used), -1, 3).sum(axis=2) - 1).clip(0).sum())


@pytest.mark.parametrize(("is_tied", "limit"), [(False, "at_most"), (True, "equal_to")])
@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_a_vertex_takes_a_few_evaluations(criterion, is_tied, limit):
    problem = build_problem(criterion, 4000, 3, is_tied, limit)
    ordinary = cf.solve(problem, method="lagrangian", threads=1)
    vertex = cf.solve(problem, method="lagrangian", threads=1, vertex=True)
    assert count_extra_actions(vertex) <= 3 < count_extra_actions(ordinary)
    assert vertex.status == "optimal"
    assert cf.verify(vertex)
    assert vertex.value == pytest.approx(ordinary.value, rel=1e-6)
    # With ties everywhere the ordinary solve takes very few rounds, and every state is rounded.
    assert vertex.work <= (3 if is_tied else 1.6) * ordinary.work


def test_rounding_allows_for_actions_that_never_leave_their_state(caplog):
    state_count = 3000
    state, action = np.divmod(np.arange(3 * state_count), 3)
    model = cf.Model.from_pairs(
        sp.eye_array(state_count, format="csr")[(state + action) % state_count],
        state=state,
        action=action,
        signals={"distance": action},
        initial=np.full(state_count, 1 / state_count),
    )
    limits = [cf.Expected("distance", at_most=123.4)]
    problem = cf.Problem(model, cf.Discounted(0.99), maximize="distance", subject_to=limits)
    with caplog.at_level("DEBUG", "cmdpfast"):
        solution = cf.solve(problem, vertex=True)
    assert solution.value == pytest.approx(123.4, rel=1e-6)
    assert count_extra_actions(solution) <= 1
    assert 0 < caplog.text.count("rounding step") <= 20


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_an_exact_method_takes_over_if_rounding_fails(criterion, monkeypatch):
    monkeypatch.setattr(policy_rounding, "MAX_STEPS", 0)
    monkeypatch.setattr(dispatch, "_should_use_lp", lambda *_: False)
    solution = cf.solve(build_problem(criterion, 60, 2, is_tied=True), vertex=True)
    assert solution.status == "optimal"
    assert count_extra_actions(solution) <= 2


def test_a_timeout_during_the_simplex_fallback_keeps_the_policy(monkeypatch):
    def expire_deadline(_oracle, _settings, context):
        context.stop_search()
        context.check_interrupt()

    monkeypatch.setattr(policy_rounding, "MAX_STEPS", 0)
    monkeypatch.setattr(dispatch, "_should_use_lp", lambda *_: False)
    monkeypatch.setattr(dispatch, "solve_occupancy_lp", expire_deadline)
    with pytest.warns(cf.StoppedWarning, match="time limit .* vertex"):
        solution = cf.solve(build_problem(cf.Average(), 60, 2, is_tied=True), vertex=True)
    assert solution.status == "optimal"
    assert cf.verify(solution)
