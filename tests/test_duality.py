"""The dual function and related tools, against worked numbers and exact fractions."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import cmdpfast as cf
from cmdpfast import duality, gallery
from cmdpfast.duality import dual_function, kkt_residuals, slater_margin
from test_frontier import UNIMODAL_MODEL, build_problem
from tiny import FAST_OR_SLOW, STAY_OR_EXIT, Tiny, build_cost_budget


def approx_tightly(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-10)


def build_fast_policy(problem, first, second):
    fast = problem.model.signals["reward"] > 0
    probabilities = np.array([first, second])[problem.model.state]
    return cf.Policy(problem.model, np.where(fast, probabilities, 1 - probabilities))


@pytest.mark.parametrize("multiplier", [0, 0.25, 0.5, 0.75, 1, 3])
def test_the_two_state_dual_function(multiplier):
    def compute_closed_form(x):
        return 1.2 * x + 4 / 3 * max(1 - x, 0) + 2 / 3 * max(1 - 2 * x, 0)

    dual = dual_function(gallery.two_state(), multiplier)
    assert dual.value == approx_tightly(compute_closed_form(multiplier))
    for other in np.linspace(0, 4, 17):
        assert (
            compute_closed_form(other)
            >= dual.value + dual.subgradient[0] * (other - multiplier) - 1e-12
        )
    evaluation = cf.evaluate(gallery.two_state(), dual.policy)
    assert (evaluation.value, evaluation.achieved) == (
        approx_tightly(dual.objective),
        approx_tightly(dual.achieved),
    )


def test_dual_descent_on_the_one_state_model_cycles():
    multiplier, path = 0.0, []
    for _ in range(6):
        dual = dual_function(gallery.one_state(), [multiplier])
        assert dual.value == approx_tightly(max(1 - multiplier, multiplier))
        path.append((multiplier, dual.objective))
        multiplier = max(multiplier - 0.2 * dual.subgradient[0], 0)
    assert_allclose(path, [(0, 1), (0.2, 1), (0.4, 1), (0.6, 0), (0.4, 1), (0.6, 0)])


def test_every_monitoring_policy_maximises_the_lagrangian():
    problem = gallery.monitoring()
    assert dual_function(problem, [1, 1]).value == approx_tightly(1 / 3)
    for probability in (0.1, 0.5, 0.9):
        policy = cf.Policy(problem.model, np.tile([probability, 1 - probability], 3))
        assert kkt_residuals(problem, policy, [1, 1]).stationarity == approx_tightly(0)


def test_the_dual_of_a_minimum_is_concave():
    lower_limit = cf.Expected("reward", at_least=1)
    problem = build_problem(FAST_OR_SLOW, cf.Discounted(0.5), lower_limit, minimize="cost")
    dual = dual_function(problem, 1.5)  # fast in the first state only: 4/3 + 1.5 (1 - 4/3)
    assert (dual.value, dual.subgradient[0]) == (approx_tightly(5 / 6), approx_tightly(-1 / 3))


def test_a_ray_makes_the_dual_infinite():
    problem = build_problem(STAY_OR_EXIT, cf.Total(), *build_cost_budget(3))
    assert [dual_function(problem, x).value for x in (0.5, 1, 2)] == approx_tightly(
        [math.inf, 3, 6]
    )
    assert duality.attainable_range(problem, "cost") == (0, math.inf)


def test_kkt_residuals():
    problem = gallery.two_state()
    assert kkt_residuals(problem, build_fast_policy(problem, 0.9, 0), 1).largest == approx_tightly(
        0
    )
    # Always fast earns 2 and spends 8/3, so L = 2 - 0.75 (8/3 - 1.2) = 0.9, against D = 37/30.
    residuals = kkt_residuals(problem, build_fast_policy(problem, 1, 1), 0.75)
    assert (residuals.flow, residuals.violation[0], residuals.sign[0]) == approx_tightly(
        (0, 22 / 15, 0)
    )
    assert (residuals.slackness[0], residuals.stationarity, residuals.largest) == approx_tightly(
        (1.1, 1 / 3, 22 / 15)
    )
    wrong = kkt_residuals(problem, build_fast_policy(problem, 0, 0), -2)
    assert (wrong.sign[0], wrong.slackness[0], wrong.stationarity) == approx_tightly((2, 2.4, 2))


def test_mixing_probabilities_is_not_mixing_policies():
    tiny = Tiny([(0, 0, 1, 1), (0, 1, 0, 0)])
    problem = build_problem(tiny, cf.Discounted(0.5), *build_cost_budget(1))
    stay, leave, coin, right = (cf.Policy(problem.model, [p, 1 - p]) for p in (1, 0, 0.5, 2 / 3))
    assert kkt_residuals(
        problem, cf.MixedPolicy([0.5, 0.5], [stay, leave]), 1
    ).largest == approx_tightly(0)
    assert kkt_residuals(problem, right, 1).largest == approx_tightly(0)
    assert kkt_residuals(problem, coin, 1).slackness[0] == approx_tightly(1 - 2 / 3)


def test_slater_margins():
    slater = slater_margin(gallery.two_state())
    assert (slater.margin, slater.bound, slater.multiplier_bound) == approx_tightly((1.2, 1.2, 1))
    slater = slater_margin(gallery.search_ranking())
    assert slater.margin == approx_tightly(0.5)
    assert cf.evaluate(gallery.search_ranking(), slater.policy).achieved == approx_tightly([2.5, 1])
    assert slater.multiplier_bound == approx_tightly((8.25 - 7) / 0.5)
    slater = slater_margin(gallery.search_ranking(margin=2.8))
    assert (slater.margin, *slater.weights) == approx_tightly((-1 / 30, 2 / 3, 1 / 3))
    assert slater.multiplier_bound == math.inf
    assert slater_margin(gallery.two_state(0)).margin == 0


@pytest.mark.parametrize(
    ("limits", "margin"),
    [({"at_least": 1, "at_most": 2}, 0.5), ({"equal_to": 3}, 0), ({"equal_to": 5}, -1)],
)
def test_the_margin_of_two_limits(limits, margin):
    problem = build_problem(UNIMODAL_MODEL, cf.Discounted(0), cf.Expected("cost", **limits))
    assert slater_margin(problem).margin == approx_tightly(margin)


def test_a_ray_makes_the_slater_margin_unbounded():
    tiny = Tiny([(0, 0, -1, 1), (0, 1, 0, 0)])
    slater = slater_margin(build_problem(tiny, cf.Total(), cf.Expected("cost", at_least=1)))
    assert slater.margin > 1e3
    assert slater.bound == math.inf


@pytest.mark.parametrize("unit", [1, 2.0**30])
def test_a_margin_that_policies_only_approach(unit):
    """The cycle meets any lower limit, but reaching it with any probability has a cost."""
    rows = [(0, 2, 0, 0, 0), (0, 1, 0, 1, 0), (1, 1, -1, 0, unit), (1, 2, 0, 0, 0)]
    limits = cf.Expected("cost", at_most=1), cf.Expected("wear", at_least=3 * unit)
    problem = build_problem(Tiny(rows, ("reward", "cost", "wear")), cf.Total(), *limits)
    slater = slater_margin(problem)
    assert (slater.margin, slater.bound) == pytest.approx((1, 1), abs=1e-5)
    assert cf.evaluate(problem, slater.policy).feasible


def test_attainable_ranges():
    assert duality.attainable_range(gallery.two_state(), "cost") == approx_tightly((0, 8 / 3))
    problem = gallery.search_ranking()
    assert duality.attainable_range(problem, "margin") == approx_tightly((1, 3))
    assert duality.attainable_range(problem, "margin", within_budgets=True) == approx_tightly(
        (2, 2.75)
    )
    with pytest.raises(ValueError, match="no policy is feasible"):
        duality.attainable_range(gallery.search_ranking(4), "margin", within_budgets=True)


def test_the_parametrisation_gap():
    """With both probabilities of going fast in [0.01, 0.99], the problem is still an LP."""
    restricted = -linprog([-4 / 3, -2 / 3], [[4 / 3, 4 / 3]], [1.2], bounds=(0.01, 0.99)).fun
    bound = duality.parametrisation_gap(gallery.two_state(), 0.02)
    assert (bound.lower, bound.upper, *bound.multipliers) == approx_tightly((0.96, 1.2, 1))
    assert bound.lower < restricted == pytest.approx(1.193333) and restricted < bound.upper  # noqa: PT018
    assert duality.parametrisation_gap(gallery.two_state(), 0.5).lower == -math.inf


def test_the_parametrisation_gap_of_a_finite_minimum():
    lower_limit = cf.Expected("reward", at_least=0.5)
    problem = build_problem(FAST_OR_SLOW, cf.FiniteHorizon(2), lower_limit, minimize="cost")
    bound = duality.parametrisation_gap(problem, 0.01)  # Delta = (1 + 2) 0.01, at a multiplier of 1
    assert (bound.lower, bound.upper) == approx_tightly((0.5, 0.5 + (2 + 1) * 0.03))
    with pytest.raises(ValueError, match="no gap bound exists"):
        duality.parametrisation_gap(replace(problem, criterion=cf.Average()), 0.01)


@pytest.mark.parametrize(
    ("multipliers", "message"),
    [([-1], "nonnegative multiplier"), ([1, 2], "one for each"), ([math.nan], "finite")],
)
def test_bad_multipliers(multipliers, message):
    with pytest.raises(ValueError, match=message):
        dual_function(gallery.two_state(), multipliers)


@pytest.mark.parametrize(
    "tool",
    [
        cf.frontier,
        slater_margin,
        lambda problem: dual_function(problem, 1),
        lambda problem: kkt_residuals(problem, build_fast_policy(problem, 1, 1), 1),
        lambda problem: duality.attainable_range(problem, "cost"),
        lambda problem: duality.parametrisation_gap(problem, 0.01),
    ],
)
def test_other_measures_are_refused(tool):
    problem = gallery.two_state()
    vars(problem)["subject_to"] = (SimpleNamespace(name="variance"),)
    with pytest.raises(ValueError, match=r"supports only Expected and Reach.*variance"):
        tool(problem)
