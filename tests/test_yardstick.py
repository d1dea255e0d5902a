"""Larger models, judged by a checker that uses SciPy alone."""

from dataclasses import replace

import pytest

import cmdpfast as cf

DISCOUNTED = ["garnet-1", "garnet-3", "terrain-1", "terrain-3", "tandem", "inventory"]
AVERAGE = ["garnet-3", "tandem", "inventory", "freshness"]
SMALL_MODELS = [
    "frozenlake8x8",
    "frozenlake8x8_disc",
    "lra_clients4",
    "lra_resources5",
    "power_q10",
    "rover_time_b100",
    "team3",
    "eajs3",
    "uav_b500",
]
LARGE_MODELS = [
    "icu_sepsis",
    "lra_philosophers4",
    "lra_rabin3",
    "lra_sensors2",
    "lra_virus3",
    "masa_pacman",
    "power_q100",
    "resources_b5",
    "service_robot",
]


def find_violations(yardstick, case, optimum=None, **options):
    solution = cf.solve(yardstick.check.to_problem(case), **options)
    return [*yardstick.check.faults(case, solution, optimum), *cf.verify(solution).faults]


def real_model(yardstick, name):
    return yardstick.case.load(yardstick.models / f"{name}.npz"), yardstick.index[name]["optimum"]


@pytest.mark.parametrize("family", DISCOUNTED)
def test_small_discounted_family(yardstick, family, method):
    states = 300 if family == "inventory" else 100  # the next test has the smaller inventory
    assert not find_violations(
        yardstick, yardstick.families.DISCOUNTED[family](states), method=method
    )


def test_an_inventory_of_100_states_is_too_small_for_its_budgets(yardstick, method):
    case = yardstick.families.DISCOUNTED["inventory"](100)
    solution = cf.solve(yardstick.check.to_problem(case), method=method)
    assert solution.status == "infeasible"
    assert cf.verify(solution)
    # With no reward, the checker's own bound on the weighted slack must be negative.
    slack = replace(case, reward=0 * case.reward)
    weights, values = -solution.certificate.weights[1:], solution.certificate.values
    assert yardstick.check.upper_bound(slack, weights, values) < 0


@pytest.mark.parametrize("family", DISCOUNTED)
def test_large_discounted_family(yardstick, family):
    assert not find_violations(yardstick, yardstick.families.DISCOUNTED[family](10_000))


@pytest.mark.parametrize("family", AVERAGE)
def test_average_family(yardstick, family, method):
    assert not find_violations(yardstick, yardstick.families.AVERAGE[family](1000), method=method)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_real_model(yardstick, name, method):
    assert not find_violations(yardstick, *real_model(yardstick, name), method=method)


@pytest.mark.parametrize("name", LARGE_MODELS)
def test_large_real_model(yardstick, name):
    assert not find_violations(yardstick, *real_model(yardstick, name))
