"""Small solves run on the caller's thread and reuse HiGHS's instances, without side effects."""

import signal
import threading

import highspy
import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import runtime
from cmdpfast._solvers.highs import LinearSolver
from cmdpfast._solvers.oracles.base import LpOracle
from cmdpfast._solvers.oracles.discounted import DiscountedOracle

CRITERIA = [cf.Discounted(0.95), cf.Total(), cf.Average(), cf.FiniteHorizon(4)]


def build_problem(criterion, states=12, seed=0):
    """Three actions a state, and two budgets that bind. Under `Total`, state 0 is terminal."""
    rng, pairs = np.random.default_rng(seed), 3 * states
    transitions = rng.dirichlet(np.full(states, 0.3), pairs) + 0.05 * np.eye(states)[0]
    reward, action = rng.random(pairs), np.arange(pairs) % 3
    signals = {name: action + rng.random(pairs) for name in ("fuel", "wear")}
    model = cf.Model.from_pairs(
        sp.csr_array(transitions / 1.05),
        state=np.arange(pairs) // 3,
        action=action,
        signals={"reward": reward + action, **signals},
        initial=1,
        terminal=0 if isinstance(criterion, cf.Total) else None,
    )
    unconstrained = cf.Problem(model, criterion, maximize="reward")
    uniform_returns = cf.evaluate(unconstrained, cf.Policy(model, np.full(pairs, 1 / 3))).returns
    constraints = [cf.Expected(name, at_most=uniform_returns[name]) for name in signals]
    return cf.Problem(model, criterion, maximize="reward", subject_to=constraints)


@pytest.fixture(autouse=True)
def reset_highs_scheduler():
    """An earlier test may have run a private solver on this thread."""
    highspy.Highs.resetThreadScheduler(True)


def get_result_fields(solution):
    return solution.value, solution.bound, solution.multipliers.tobytes(), solution.rounds


@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
def test_a_small_model_needs_one_lp_and_no_thread(criterion, monkeypatch):
    problem = build_problem(criterion)
    by_columns = cf.solve(problem, method="lagrangian")
    monkeypatch.delattr(threading, "Thread")
    solution = cf.solve(problem)
    assert (solution.status, solution.rounds) == ("optimal", 0)
    assert solution.multipliers.any()
    assert solution.value == pytest.approx(by_columns.value, rel=2e-6)


@pytest.mark.parametrize("method", ["lp", "lagrangian"])
def test_earlier_solves_change_no_bit(method):
    problems = [build_problem(criterion, 5 + 9 * k, k) for criterion in CRITERIA for k in range(3)]
    fresh = []
    for problem in problems:
        LinearSolver._instance_pool.clear()
        fresh.append(get_result_fields(cf.solve(problem, method=method)))
    assert LinearSolver._instance_pool
    assert [
        get_result_fields(cf.solve(problem, method=method)) for problem in problems[::-1]
    ] == fresh[::-1]


@pytest.mark.parametrize("method", ["lp", "lagrangian"])
def test_ctrl_c_at_any_poll_ends_a_small_solve_and_the_next_one_works(method, monkeypatch):
    problem, poll = gallery.garnet(10, constraints=2), runtime.SolveContext.check_interrupt
    expected, remaining_polls = get_result_fields(cf.solve(problem, method=method)), 0

    def interrupt_later(context):
        nonlocal remaining_polls
        remaining_polls -= 1
        if remaining_polls == 0:
            signal.raise_signal(signal.SIGINT)
        poll(context)

    monkeypatch.setattr(runtime.SolveContext, "check_interrupt", interrupt_later)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    scheduler = highspy.Highs.getThreadSchedulerNumThreads()
    try:
        cf.solve(problem, method=method)
        polls = -remaining_polls
        assert polls > 1
        for poll_index in range(1, polls + 1):
            remaining_polls = poll_index
            with pytest.raises(KeyboardInterrupt):
                cf.solve(problem, method=method)
            assert highspy.Highs.getThreadSchedulerNumThreads() == scheduler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert get_result_fields(cf.solve(problem, method=method)) == expected


def set_estimate_rounds(monkeypatch, count):
    for oracle_type in LpOracle, DiscountedOracle:
        monkeypatch.setattr(oracle_type, "estimate_round_count", count)


@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
@pytest.mark.parametrize("limit", ["at_most", "at_least", "equal_to", "slack"])
def test_estimated_multipliers_change_no_optimum(criterion, limit, monkeypatch):
    base_problem = build_problem(criterion)
    fuel, wear = (constraint.at_most for constraint in base_problem.subject_to)
    first = {"at_most": 10 * fuel} if limit == "slack" else {limit: fuel}
    objective = {"minimize" if limit == "at_least" else "maximize": "reward"}
    constraints = [cf.Expected("fuel", **first), cf.Expected("wear", at_most=1.2 * wear)]
    problem = cf.Problem(base_problem.model, criterion, **objective, subject_to=constraints)
    set_estimate_rounds(monkeypatch, 0)
    cold_start = cf.solve(problem, method="lp")
    set_estimate_rounds(monkeypatch, 4)
    warm_start = cf.solve(problem, method="lp")
    assert (warm_start.status, warm_start.rounds) == ("optimal", 0)
    assert warm_start.value == pytest.approx(cold_start.value, rel=1e-9)
    assert warm_start.multipliers == pytest.approx(cold_start.multipliers, rel=1e-6)


@pytest.mark.parametrize("states", [49, 196])
def test_estimated_multipliers_save_pivots(monkeypatch, states):
    pivots, run = [], LinearSolver.solve_loaded_lp

    def run_and_count_pivots(solver):
        optimum = run(solver)
        pivots.append(solver._highs.getInfo().simplex_iteration_count)
        return optimum

    monkeypatch.setattr(LinearSolver, "solve_loaded_lp", run_and_count_pivots)
    problem = gallery.terrain(states, constraints=3)
    cf.solve(problem, method="lp")
    set_estimate_rounds(monkeypatch, 0)
    cf.solve(problem, method="lp")
    warm_start, cold_start = pivots
    assert warm_start < 0.75 * cold_start
