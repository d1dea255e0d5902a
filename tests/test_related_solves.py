"""A conflict's relaxations, frontiers and distant multipliers take few rounds."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import duality, gallery
from cmdpfast._solvers import dispatch, pipeline
from test_vertex import CRITERIA, build_problem


def build_infeasible_problem(criterion, state_count=1500):
    """Three budgets, and a floor on the reward that they exclude."""
    problem = build_problem(criterion, state_count, 3, is_tied=False)
    floor = cf.Expected("reward", at_least=1.005 * cf.solve(problem).value)
    return replace(problem, subject_to=[*problem.subject_to, floor])


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_relaxations_start_from_the_conflict(criterion, monkeypatch):
    conflict = cf.solve(build_infeasible_problem(criterion)).conflict
    cold_conflict = pickle.loads(pickle.dumps(conflict))
    round_counts, solve_in_context = [], pipeline.solve_in_context

    def count_rounds(*arguments):
        solution = solve_in_context(*arguments)
        round_counts[-1] += solution.rounds
        return solution

    monkeypatch.setattr(pipeline, "solve_in_context", count_rounds)
    relaxations = []
    for copy in conflict, cold_conflict:
        round_counts.append(0)
        relaxations.append(copy.loosening.alone)
    assert np.isfinite(relaxations[0]).all()
    assert relaxations[0] == pytest.approx(relaxations[1], abs=1e-7)
    assert round_counts[0] < 0.9 * round_counts[1]


def test_a_tiny_relaxation_is_accurate_relative_to_itself():
    problem = gallery.garnet(2000, constraints=1)
    optimum = cf.solve(problem, rtol=1e-12).value
    floor = cf.Expected("reward", at_least=optimum * (1 + 2e-5))
    conflict = cf.solve(replace(problem, subject_to=[*problem.subject_to, floor])).conflict
    assert conflict.loosening.alone[1] == pytest.approx(2e-5 * optimum, rel=1e-4)


def test_a_budget_that_cannot_restore_feasibility_takes_few_rounds(monkeypatch):
    problem = gallery.garnet(2000, constraints=3)
    for index in range(3):
        problem = cf.with_budget(problem, index, 20)
    conflict, solutions = cf.solve(problem).conflict, []
    solve_in_context = pipeline.solve_in_context

    def record_solution(*arguments):
        solutions.append(solve_in_context(*arguments))
        return solutions[-1]

    monkeypatch.setattr(pipeline, "solve_in_context", record_solution)
    assert np.isinf(conflict.loosening.alone).all()
    assert all(cf.verify(solution) and solution.rounds <= 3 for solution in solutions)


def test_phase_one_prices_no_objective_once_it_has_a_farkas_point(caplog):
    problem = gallery.garnet(3000, constraints=1)
    floor = cf.Expected("reward", at_least=1.01 * cf.solve(problem).value)
    caplog.set_level("DEBUG", "cmdpfast._solvers.column_generation")
    assert cf.solve(replace(problem, subject_to=[*problem.subject_to, floor])).conflict
    rounds = [record.args[2:] for record in caplog.records if record.msg.startswith("round")]
    first = next(k for k, (value, gap, _) in enumerate(rounds) if value + gap < 0)
    assert not any(weights[0] for _, _, weights in rounds[first + 1 :])


def test_only_a_result_with_a_policy_is_made_to_mix_quickly(monkeypatch):
    calls, problem = [], gallery.tandem(100, discount=None)
    monkeypatch.setattr(
        dispatch, "prefer_fast_mixing", lambda _, old, rtol: calls.append(rtol) or old
    )
    duality.attainable_range(problem, "energy")
    assert not calls
    duality.slater_margin(problem)
    assert calls


def test_a_frontier_does_not_sample_a_corner_repeatedly():
    problem = gallery.inventory(2000)
    curve = cf.frontier(replace(problem, subject_to=problem.subject_to[1:]), threads=1)
    assert curve.status == "optimal"
    assert curve.rounds <= 1.6 * len(curve.budgets)


def test_a_multiplier_far_from_the_first_guess_takes_few_rounds():
    """The age of information, whose multiplier is the square of the reciprocal of the budget."""
    state_count = 40_000
    age, sends = np.divmod(np.arange(2 * state_count), 2)
    identity = sp.eye_array(state_count, format="csr")
    resets = sp.diags_array(0.7 * sends)
    older = identity[np.minimum(age + 1, state_count - 1)]
    model = cf.Model.from_pairs(
        older + resets @ (identity[0 * age] - older),
        state=age,
        action=sends,
        signals={"age": age, "sends": sends},
        initial=0,
    )
    limits = [cf.Expected("sends", at_most=20)]
    problem = cf.Problem(model, cf.Discounted(0.9999), minimize="age", subject_to=limits)
    solution = cf.solve(problem, threads=1)
    assert solution.status == "optimal"
    assert solution.rounds <= 16


def build_ratio_problem(criterion, role, limit, budget_count=2):
    """The first budget varies. `role` says which measures are ratios."""
    problem = build_problem(criterion, 300, 2, is_tied=False)
    hours = np.random.default_rng(0).uniform(0.5, 2, len(problem.model.state))
    varied, fixed = problem.subject_to
    signals = {"hours": hours, "saving": -problem.model.signals[varied.signal]}
    numerator = varied.signal if limit == "at_most" else "saving"
    varied = cf.Expected(numerator, **{limit: 0})
    if role != "objective":
        varied = cf.Ratio(numerator, "hours", **{limit: 0})
    objective = "reward" if role == "constraint" else cf.Ratio("reward", "hours")
    return replace(
        cf.with_signals(problem, signals),
        maximize=objective,
        subject_to=[varied, fixed][:budget_count],
    )


@pytest.mark.parametrize(
    ("criterion", "role", "limit"),
    [
        (CRITERIA[0], "objective", "at_least"),
        (CRITERIA[1], "both", "at_most"),
        (CRITERIA[2], "constraint", "at_most"),
        (CRITERIA[3], "constraint", "at_least"),
    ],
)
def test_a_ratio_frontier_needs_full_solves_only_at_its_ends(criterion, role, limit, monkeypatch):
    problem, solve_in_context = (
        build_ratio_problem(criterion, role, limit),
        pipeline.solve_in_context,
    )
    solved_problems = []

    def record_problem(context, subproblem, *arguments):
        solved_problems.append(subproblem)
        return solve_in_context(context, subproblem, *arguments)

    monkeypatch.setattr(pipeline, "solve_in_context", record_problem)
    curve = cf.frontier(problem, rtol=3e-3, threads=1)
    assert curve.status == "optimal"
    assert len(solved_problems) <= 5 < len(curve.budgets)
    assert_curves_enclose_solves(curve)


@pytest.mark.parametrize(
    ("criterion", "role", "limit"),
    [
        (CRITERIA[0], "both", "at_least"),
        (CRITERIA[1], "constraint", "at_most"),
        (CRITERIA[2], "objective", "at_least"),
        (CRITERIA[3], "objective", "at_most"),
    ],
)
def test_a_ratio_frontier_with_one_budget_takes_few_rounds_per_corner(criterion, role, limit):
    curve = cf.frontier(build_ratio_problem(criterion, role, limit, 1), rtol=2e-4, threads=1)
    assert curve.status == "optimal"
    assert curve.rounds <= 2.7 * len(curve.budgets)
    assert_curves_enclose_solves(curve)


def assert_curves_enclose_solves(curve):
    problem, corners = curve.problem, curve.budgets[1:-1]
    for budget in (
        *corners[:: len(corners) // 4],
        *((corners[1:] + corners[:-1]) / 2)[:: len(corners) // 4],
    ):
        solution = cf.solve(cf.with_budget(problem, 0, budget), rtol=1e-9)
        assert solution.value <= np.interp(budget, curve.outer_budgets, curve.outer_values) + 1e-9
        allowed_excess = 1e-8 if budget in corners else curve.gap
        assert curve.value_at(budget) <= solution.bound + allowed_excess


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_a_warm_start_survives_a_change_of_units(criterion):
    problem = build_problem(criterion, 1500, 2, is_tied=False)
    first, limit = cf.solve(problem), problem.subject_to[0]
    scaled = cf.with_signals(problem, {limit.signal: 1e3 * problem.model.signals[limit.signal]})
    warm = cf.solve(cf.with_budget(scaled, 0, 1e3 * limit.at_most), warm_start=first)
    assert warm.status == "optimal"
    assert cf.verify(warm)
    assert warm.value == pytest.approx(first.value, rel=2e-6)
    assert warm.rounds <= 2
