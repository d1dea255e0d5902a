"""Frontiers, against closed forms, exact fractions and separate solves."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._transforms.problem_changes import with_budget, with_signals
from guarantees import approx_value
from tiny import FAST_OR_SLOW, STAY_OR_EXIT, Tiny

INF = math.inf


def build_problem(tiny, criterion, *subject_to, **objective):
    objective = objective or {"maximize": "reward"}
    return cf.Problem(tiny.model(), criterion, subject_to=subject_to, **objective)


def check_breakpoints(curve, corners, prices, end_prices):
    assert curve.status == "optimal"
    assert_allclose(np.column_stack([curve.budgets, curve.values]), corners, 1e-14, 1e-14)
    assert_allclose(curve.prices, prices, 1e-13, 1e-14)
    assert_allclose(curve.end_prices, end_prices, 1e-6)
    for budget, value in zip(curve.budgets, curve.values, strict=True):
        solution = curve.at(budget)
        assert (solution.status, solution.value) == ("optimal", approx_value(value))
        assert cf.verify(solution)


def test_two_state():
    curve = cf.frontier(gallery.two_state())
    check_breakpoints(curve, [(0, 0), (4 / 3, 4 / 3), (8 / 3, 2)], [1, 0.5], [INF, 0])
    assert_allclose(curve.outer_budgets, curve.budgets, atol=1e-12)
    assert_allclose(curve.outer_values, curve.values, atol=1e-12)
    assert_allclose(curve.value_at([-1, 1.2, 2, 9, INF]), [math.nan, 1.2, 5 / 3, 2, 2])
    assert curve.at(-1).status == "infeasible"
    assert "reward against cost, 3 corners from (0, 0) to (2.66667, 2)" in repr(curve)


def test_a_lower_limit_with_the_other_enforced():
    curve = cf.frontier(gallery.search_ranking(), "margin")
    check_breakpoints(curve, [(1.25, 9), (2.75, 7.5)], [1], [0, INF])
    assert_allclose(curve.value_at([0, 2, 2.8]), [9, 8.25, math.nan])


def test_monitoring_is_not_unichain():
    curve = cf.frontier(gallery.monitoring())
    assert_allclose([curve.budgets, curve.values], [[1 / 6, 2 / 3], [0.5, 0]], atol=1e-12)
    assert curve.at(1 / 3).value == approx_value(1 / 3)


def test_minimising_against_a_lower_limit():
    lower_limit = cf.Expected("reward", at_least=1)
    curve = cf.frontier(
        build_problem(FAST_OR_SLOW, cf.Discounted(0.5), lower_limit, minimize="cost")
    )
    check_breakpoints(curve, [(0, 0), (4 / 3, 4 / 3), (2, 8 / 3)], [1, 2], [0, INF])


UNIMODAL_MODEL = Tiny([(0, 0, 0, 0), (0, 0, 2, 1), (0, 0, 2, 2), (0, 0, 1, 4)])


@pytest.mark.parametrize(
    ("limits", "limit", "corners", "prices", "end_prices"),
    [
        ({"at_most": 3}, "at_most", [(0, 0), (1, 2)], [2], [INF, 0]),
        ({"at_least": 3}, "at_most", [(2, 2), (4, 1)], [0.5], [0, INF]),
        ({"equal_to": 3}, "at_most", [(0, 0), (1, 2), (2, 2), (4, 1)], [2, 0, -0.5], [INF, -INF]),
        ({"at_least": 0.5, "at_most": 3}, "at_most", [(0.5, 1), (1, 2)], [2], [INF, 0]),
        ({"at_least": 0.5, "at_most": 3}, "at_least", [(2, 2), (3, 1.5)], [0.5], [0, INF]),
        ({"at_least": 3, "at_most": 9}, "at_most", [(3, 1.5)], [], [INF, 0]),
    ],
)
def test_every_kind_of_limit(limits, limit, corners, prices, end_prices):
    problem = build_problem(UNIMODAL_MODEL, cf.Discounted(0), cf.Expected("cost", **limits))
    check_breakpoints(cf.frontier(problem, limit=limit), corners, prices, end_prices)


def test_a_budget_that_never_binds():
    tiny = Tiny([(0, 0, 5, 1), (0, 0, 5, 2), (0, 0, 3, 4)])
    curve = cf.frontier(build_problem(tiny, cf.Average(), cf.Expected("cost", at_most=3)))
    check_breakpoints(curve, [(1, 5)], [], [INF, 0])


def test_the_other_budgets_conflict():
    curve = cf.frontier(gallery.search_ranking(margin=4), "exposure")
    assert (curve.status, len(curve.budgets)) == ("infeasible", 0)
    assert [c.name for c in curve.conflict.constraints] == ["margin"]
    assert curve.at(0).status == "infeasible"
    assert math.isnan(curve.value_at(0))


def test_a_ray_gives_a_positive_asymptotic_slope():
    tiny = Tiny([*STAY_OR_EXIT.rows, (0, 1, 6, 2)])
    curve = cf.frontier(build_problem(tiny, cf.Total(), cf.Expected("cost", at_most=3)))
    check_breakpoints(curve, [(0, 0), (2, 6)], [3], [INF, 1])
    assert curve.value_at(100) == approx_value(104) == curve.at(100).value


def test_a_ray_satisfies_any_lower_limit():
    tiny = Tiny([(0, 0, -2, 1), (0, 1, 0, 0)])
    curve = cf.frontier(build_problem(tiny, cf.Total(), cf.Expected("cost", at_least=3)))
    check_breakpoints(curve, [(0, 0)], [], [0, 2])


@pytest.mark.parametrize("unit", [2.0**-30, 1, 2.0**30])
def test_a_ray_makes_an_equality_unbounded_below(unit):
    """Far along the ray, a solve with too small a tolerance finds no bound."""
    rows = [
        (0, 3, 0, 0),
        (0, {1: 0.5, 2: 0.5}, 0, 0),
        (1, 1, 0, 0),
        (1, 2, -1, -unit),
        (2, 0, 0, -unit),
        (2, {1: 0.5, 3: 0.5}, 0, 2 * unit),
        (2, 3, -2, unit),
    ]
    problem = build_problem(Tiny(rows), cf.Total(), cf.Expected("cost", equal_to=0))
    curve = cf.frontier(problem)
    assert curve.status == "optimal"
    assert_allclose(
        curve.value_at(unit * np.array([-31, -1, 1, 2.5])), [-10, 0, 0, -1.5], atol=1e-6
    )
    assert cf.solve(with_budget(problem, 0, -31 * unit)).value == approx_value(-10)


def test_unbounded():
    tiny = Tiny([(0, 0, 1, 0), (0, 1, 0, 1)])
    curve = cf.frontier(
        build_problem(tiny, cf.Total(must_end=True), cf.Expected("cost", at_most=3))
    )
    assert (curve.status, len(curve.budgets)) == ("unbounded", 0)


LARGE = {
    "garnet": lambda: gallery.garnet(1000, constraints=1),
    "terrain": lambda: gallery.terrain(1600, constraints=2),
    "average": lambda: gallery.freshness(900),
    "finite": lambda: replace(gallery.garnet(200, constraints=1), criterion=cf.FiniteHorizon(8)),
}


@pytest.mark.parametrize("name", LARGE)
def test_separate_solves_lie_between_the_curves(name):
    problem = LARGE[name]()
    curve = cf.frontier(problem, rtol=1e-3)
    assert curve.status == "optimal"
    assert 0 < curve.gap <= curve.tolerance == pytest.approx(1e-3 * np.ptp(curve.values))
    assert (np.diff(curve.prices) < 0).all()
    first, width = curve.budgets[0], np.ptp(curve.budgets)
    for budget in first + width * np.array([0.01, 0.37, 0.9]):
        reference = cf.solve(with_budget(problem, 0, budget))
        assert curve.value_at(budget) <= reference.bound + 1e-9 * abs(reference.bound)
        assert reference.value <= np.interp(budget, curve.outer_budgets, curve.outer_values)
    for budget in first + width * np.array([0, 0.5, 1]):
        solution = curve.at(budget)
        assert solution.status == "optimal"
        assert cf.verify(solution)
        assert abs(solution.value - curve.value_at(budget)) <= curve.tolerance
    assert cf.solve(with_budget(problem, 0, first - 1e-4 * width)).status == "infeasible"
    assert curve.values[-1] == approx_value(cf.solve(with_budget(problem, 0, INF)).value)


@pytest.mark.parametrize("rounds", [0, 30])
@pytest.mark.parametrize("constraints", [1, 2])
def test_a_time_limit_keeps_the_curves_valid(monkeypatch, constraints, rounds):
    problem, poll = gallery.garnet(1000, constraints=constraints), SolveContext.check_interrupt
    budget, reference = problem.subject_to[0].at_most, cf.solve(problem)

    def poll_with_expiry(context):
        if context.rounds >= rounds and not context.timed_out:
            context.stop_search()
        poll(context)

    monkeypatch.setattr(SolveContext, "check_interrupt", poll_with_expiry)
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        curve = cf.frontier(problem)
    assert curve.status == "stopped"
    if len(curve.budgets):
        assert curve.gap > curve.tolerance
        assert curve.value_at(budget) <= reference.bound
        assert reference.value <= np.interp(budget, curve.outer_budgets, curve.outer_values)
    assert len(curve.budgets) or rounds == 0 or constraints == 2
    if (constraints, rounds) == (1, 30):  # the work so far is spread over the whole curve
        assert curve.gap < 0.02 * np.ptp(curve.values)


@pytest.mark.parametrize("criterion", [cf.Discounted(0), cf.Average(), cf.FiniteHorizon(1)])
@pytest.mark.parametrize("reward", [1e-9, 1, 1e9])
@pytest.mark.parametrize("cost", [1e-9, 1, 1e9])
def test_units_do_not_move_the_corners(criterion, reward, cost):
    """The optimum has zero `cost`, and the other budget determines the endpoint."""
    rows = [(0, 0, 2 * reward, 0, 0), (0, 0, 1.75 * reward, cost, 1), (0, 0, 0, 4 * cost, 8)]
    limits = cf.Expected("cost", at_least=0), cf.Expected("wear", at_most=4.5)
    curve = cf.frontier(build_problem(Tiny(rows, ("reward", "cost", "wear")), criterion, *limits))
    assert curve.status == "optimal"
    assert_allclose(curve.budgets / cost, [0, 1, 2.5], atol=1e-9)
    assert_allclose(curve.values / reward, [2, 1.75, 0.875], atol=1e-9)


def test_round_limit_ends_the_exact_search_within_tolerance(monkeypatch):
    monkeypatch.setattr("cmdpfast._api.frontiers.curve.MAX_EXACT_FRONTIER_ROUNDS", 0)
    problem = gallery.garnet(450, constraints=1)
    default, exact = cf.frontier(problem), cf.frontier(problem, rtol=0)
    assert default.status == exact.status == "optimal"
    assert default.rounds < exact.rounds
    assert exact.gap < 1e-7 < default.gap <= 1e-4 * np.ptp(default.values)


def test_a_grid_point_with_a_value_of_zero(yardstick):
    case = yardstick.case.load(yardstick.models / "lra_resources5.npz")
    grid = cf.frontier(yardstick.check.to_problem(case), (0, 1), grid=3)
    assert (grid.status, grid.values[0, 0]) == ("optimal", 0)


def test_a_large_constant_in_the_reward_hides_nothing():
    problem = gallery.garnet(600, constraints=1)
    curve = cf.frontier(with_signals(problem, {"reward": 1e4 + problem.model.signals["reward"]}))
    assert abs(curve.at(40).value - curve.value_at(40)) <= curve.tolerance < 0.02


def test_a_value_that_jumps_at_a_budget_of_zero():
    """Any probability of reaching the cycle lets it use all of the other budget."""
    rows = [(0, 2, 0, 0, 0), (0, 1, 0, 1, 0), (1, 1, 1, 0, 1), (1, 2, 0, 0, 0)]
    limits = cf.Expected("cost", at_most=1), cf.Expected("wear", at_most=5)
    curve = cf.frontier(build_problem(Tiny(rows, ("reward", "cost", "wear")), cf.Total(), *limits))
    assert curve.status == "optimal"
    assert_allclose(curve.value_at([0, 1e-6, 1]), [0, 5, 5], 1e-6)


def test_budgets_that_near_zero_but_cannot_reach_it():
    """Only the cycle meets the lower limit, and reaching it has a positive cost."""
    rows = [(0, 2, 0, 0, 0), (0, 1, 3, 1, 0), (1, 1, 0, 0, 1), (1, 2, 0, 0, 0)]
    limits = cf.Expected("cost", at_most=1), cf.Expected("wear", at_least=2, at_most=5)
    problem = build_problem(Tiny(rows, ("reward", "cost", "wear")), cf.Total(), *limits)
    curve = cf.frontier(problem)
    assert curve.status == "optimal"
    assert_allclose(curve.value_at([0, 1e-6, 0.5, 2]), [math.nan, 3e-6, 1.5, 3], 1e-6)


def test_pickle():
    curve = pickle.loads(pickle.dumps(cf.frontier(gallery.two_state())))
    assert curve.at(1.2).value == approx_value(1.2)


def test_two_budgets():
    """Revenue is 10 - (margin - 1) - 1.5 exposure wherever both lower limits bind."""
    grid = cf.frontier(gallery.search_ranking(), (0, 1), grid=([2.8, 2, 1], [0, 0.5]))
    assert_array_equal(grid.budgets[0], [1, 2, 2.8])
    assert_allclose(grid.values, [[10, 9], [9, 8.25], [8.2, math.nan]])
    assert_allclose(grid.multipliers[1, 1], [1, 1.5])
    assert grid.bounds[2, 1] == -INF
    assert pickle.loads(pickle.dumps(grid)).at(2.5, 0.25).value == approx_value(8.125)
    assert "3 x 2 points, 5 feasible" in repr(grid)


def test_the_default_grid_spans_the_binding_range():
    grid = cf.frontier(gallery.search_ranking(), ["margin", "exposure"], grid=3)
    assert_allclose(grid.budgets, [[1, 2, 3], [0, 1, 2]], atol=1e-12)
    assert_allclose(grid.values, [[10, 8, 6], [9, 7.5, 6], [8, math.nan, math.nan]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraint": 2}, "unknown constraint 2"),
        ({"constraint": "fuel"}, "unknown constraint 'fuel'"),
        ({"constraint": (0, "margin")}, "two distinct keys"),
        ({"grid": 5}, "requires two constraints"),
        ({"constraint": (0, 1), "grid": [[1, INF], 3]}, "finite budgets"),
        ({"rtol": -1}, "rtol"),
        ({"limit": "upper"}, "limit must be 'at_most'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        cf.frontier(gallery.search_ranking(), **options)
