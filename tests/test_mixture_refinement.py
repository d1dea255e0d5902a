"""Refining a mixture must give the LP's optimum, with less work than refining each column."""

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._solvers import mixture_refinement
from cmdpfast._solvers.oracles.stationary import StationaryOracle

DISCOUNTS = [0.99, None]  # None is the average criterion


@pytest.fixture
def refined_columns(monkeypatch):
    """The columns that are evaluated exactly."""
    columns, refine_column = [], StationaryOracle.refine_column

    def record_and_refine(oracle, column):
        columns.append(column)
        refine_column(oracle, column)

    monkeypatch.setattr(StationaryOracle, "refine_column", record_and_refine)
    return columns


def check_against_lp(problem, solution):
    expected = cf.solve(problem, method="lp", rtol=1e-9)
    assert solution.status == expected.status == "optimal"
    assert solution.value == pytest.approx(expected.value, rel=1e-6)
    np.testing.assert_allclose(solution.achieved, expected.achieved, rtol=1e-8)
    assert cf.verify(solution)


@pytest.mark.parametrize("discount", DISCOUNTS)
def test_inexact_columns_meet_the_budgets_exactly(discount, refined_columns):
    problem = gallery.garnet(600, constraints=3, discount=discount)
    solution = cf.solve(problem, method="lagrangian", threads=1)
    assert not refined_columns
    check_against_lp(problem, solution)


@pytest.mark.parametrize("discount", DISCOUNTS)
def test_columns_are_evaluated_exactly_if_refinement_fails(discount, refined_columns, monkeypatch):
    monkeypatch.setattr(mixture_refinement, "MAX_ERROR_RATIO", 0)
    problem = gallery.garnet(600, constraints=3, discount=discount)
    solution = cf.solve(problem, method="lagrangian", threads=1)
    assert len(refined_columns) >= 4
    check_against_lp(problem, solution)


@pytest.mark.parametrize("discount", DISCOUNTS)
def test_refinement_saves_work(discount, monkeypatch):
    problem = gallery.garnet(10_000, constraints=3, discount=discount)
    work = cf.solve(problem, threads=1).work
    monkeypatch.setattr(mixture_refinement, "ACCURACIES", ())
    assert work < 0.9 * cf.solve(problem, threads=1).work
