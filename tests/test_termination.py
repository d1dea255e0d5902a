"""Why a solve ends, what it logs, and that its time limit holds."""

import itertools
import logging
import math
import warnings
from contextlib import suppress
from dataclasses import FrozenInstanceError, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.features.ring_model import get_benchmark_model
from cmdpfast import gallery
from cmdpfast._api import solving
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core import deadline
from cmdpfast._solvers.highs import LinearSolver
from cmdpfast._solvers.improper_policies import DivergentTotalError
from cmdpfast._solvers.oracles.discounted import DiscountedOracle
from cmdpfast._solvers.restricted_master import RestrictedMaster
from cmdpfast._solvers.settings import SolverSettings
from test_solve_options import CRITERIA, get_problem
from tiny import Tiny


def solve_until_stopped(problem, message, **options):
    with pytest.warns(cf.StoppedWarning, match=message):
        solution = cf.solve(problem, method="lagrangian", **options)
    assert solution.status == "stopped"
    assert cf.verify(solution)
    return solution


@pytest.mark.parametrize(("budget", "status"), [(1, "optimal"), (-1, "infeasible")])
def test_a_certified_result_has_converged(budget, status):
    solution = cf.solve(gallery.one_state(budget=budget))
    assert (solution.status, solution.termination_reason) == (status, "converged")
    assert not cf.verify(replace(solution, termination_reason=cf.TerminationReason.TIME_LIMIT))


def test_the_time_limit_is_reported_and_saved(tmp_path):
    solution = solve_until_stopped(get_problem("discounted"), "time limit reached", time_limit=0)
    cf.save(solution, tmp_path / "solution.cmdp")
    for each in solution, cf.load(tmp_path / "solution.cmdp"):
        assert each.termination_reason is cf.TerminationReason.TIME_LIMIT


def test_the_iteration_limit_is_reported_with_a_feasible_policy(monkeypatch):
    monkeypatch.setattr(solving, "SolverSettings", partial(SolverSettings, max_rounds_per_term=2))
    message = r"iteration limit reached after 6 rounds: gap \S+ exceeds rtol=1e-06"
    solution = solve_until_stopped(get_problem("discounted"), message)
    assert solution.termination_reason == "iteration_limit"
    assert math.isfinite(solution.gap)


def test_a_failure_of_highs_is_reported(monkeypatch):
    monkeypatch.setattr(LinearSolver, "solve_dense", lambda *_: None)
    solution = solve_until_stopped(get_problem("discounted"), "HiGHS failed")
    assert solution.termination_reason == "lp_failure"


def test_a_bound_that_rounding_keeps_loose_is_reported(monkeypatch):
    monkeypatch.setattr("cmdpfast._certification.base.EPSILON", 1e-4)
    with pytest.warns(cf.StoppedWarning, match="numerical precision"):
        solution = cf.solve(get_problem("discounted"), method="lagrangian")
    assert solution.termination_reason == "numerical_precision"


def test_each_round_and_each_fallback_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "cmdpfast"):
        solution = cf.solve(get_problem("discounted"), method="lagrangian")
    expected = [f"round {k}" for k in range(1, solution.rounds + 1)]
    assert [message.split(":")[0] for message in caplog.messages] == expected
    caplog.clear()
    with caplog.at_level(logging.INFO, "cmdpfast"):
        cf.solve(gallery.one_state(budget=-1), method="lp")
    assert caplog.messages == [
        "HiGHS found no optimum of the occupancy LP; trying column generation"
    ]


def test_a_deadline_is_immutable():
    with pytest.raises(FrozenInstanceError):
        deadline.Deadline.from_now(1).timestamp = math.inf


def solve_on_counting_clock(problem, time_limit, **options):
    """The solution and its duration, on a clock that advances by one at each reading."""
    readings = itertools.count()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(deadline, "time", SimpleNamespace(monotonic=readings.__next__))
        return cf.solve(problem, time_limit=time_limit, threads=1, **options), next(readings)


@pytest.mark.parametrize("vertex", [False, True])
@pytest.mark.parametrize("name", CRITERIA)
def test_the_time_limit_includes_certification(name, vertex):
    problem, options = get_problem(name, 600), {"method": "lagrangian", "vertex": vertex}
    duration = solve_on_counting_clock(problem, math.inf, **options)[1]
    solutions = []
    for time_limit in range(0, duration, duration // 8):
        solution, elapsed = solve_on_counting_clock(problem, time_limit, **options)
        assert elapsed <= 1.1 * time_limit + 8  # each enclosing stage reads the clock as it ends
        assert solution.termination_reason in ("time_limit", "converged")
        assert cf.verify(solution)
        solutions.append(solution)
    assert math.isfinite(solutions[-2].value)


@pytest.mark.parametrize("name", ["discounted", "total", "average"])
def test_an_unconstrained_solve_returns_its_current_policy(name):
    problem = replace(get_problem(name), subject_to=[])
    solution = solve_until_stopped(problem, "time limit", time_limit=0)
    assert solution.value == pytest.approx(cf.evaluate(problem, solution.policy).value)


def test_a_feasible_policy_survives_a_pricing_problem_that_never_ends(monkeypatch):
    """Certification takes longer than the grace period, so it must start before the limit."""

    def price_then_hang(oracle, *arguments):
        is_hanging = next(call_indices) >= 4
        while is_hanging:
            oracle.backend.check_interrupt()
        return solve_pricing_problem(oracle, *arguments)

    def refine_slowly(oracle, column):
        for _ in range(50):
            oracle.backend.check_interrupt()
        refine_column(oracle, column)

    call_indices, solve_pricing_problem = itertools.count(), DiscountedOracle.solve_pricing_problem
    refine_column = DiscountedOracle.refine_column
    monkeypatch.setattr(DiscountedOracle, "solve_pricing_problem", price_then_hang)
    monkeypatch.setattr(DiscountedOracle, "refine_column", refine_slowly)
    solution, _ = solve_on_counting_clock(get_problem("discounted", 600), 1000, method="lagrangian")
    assert solution.termination_reason == "time_limit"
    assert math.isfinite(solution.value)
    assert cf.verify(solution)


def test_a_warm_start_needs_no_backward_pass_to_give_a_policy():
    problem = get_problem("finite")
    warm = cf.solve(problem, method="lagrangian")
    solution = cf.solve(problem, method="lagrangian", warm_start=warm, time_limit=0)
    assert solution.value == pytest.approx(warm.value)


def test_a_failure_of_highs_keeps_the_last_feasible_mixture(monkeypatch):
    solve = RestrictedMaster.solve
    monkeypatch.setattr(
        RestrictedMaster, "solve", lambda m: solve(m) if len(m.columns) < 8 else None
    )
    assert math.isfinite(solve_until_stopped(get_problem("discounted"), "HiGHS failed").value)


@pytest.mark.parametrize("method", ["lp", "lagrangian"])
def test_no_bound_ignores_an_oscillating_total(method):
    """Staying on the cycle keeps the partial sums at 0 or 1, and each exit pays -5."""
    model = Tiny([(0, 1, 1, 0), (0, 2, -5, 1), (1, 0, -1, 0), (1, 2, -5, 1)]).model()
    problem = cf.Problem(
        model, cf.Total(), maximize="reward", subject_to=[cf.Expected("cost", at_most=2)]
    )
    bounds = []
    with suppress(DivergentTotalError):
        while len(bounds) < 100:
            bounds.append(solve_on_counting_clock(problem, len(bounds), method=method)[0].bound)
    assert 0 < len(bounds) < 100
    assert min(bounds) >= 1


def test_a_total_solved_as_discounted_keeps_its_policy_without_a_second_evaluation(monkeypatch):
    def raise_timeout(*_):
        raise deadline.TimeLimitError

    ring = get_benchmark_model(1000)
    transitions = sp.hstack([0.99 * ring.matrix, np.full((ring.pairs, 1), 0.01)])
    arguments = ring.pair_arguments | {"initial": 0, "terminal": ring.states}
    model = cf.Model.from_pairs(transitions, **arguments)
    with monkeypatch.context() as patch:
        patch.setattr(TotalCertifier, "evaluate_policy", raise_timeout)
        solution = cf.solve(cf.Problem(model, cf.Total(), minimize="toll"))
    assert solution.status == "optimal"
    assert cf.verify(solution)
