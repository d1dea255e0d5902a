"""A risk objective and a risk constraint on one sum, whose thresholds are ordered together."""

import numpy as np
import pytest

import cmdpfast as cf

COSTS, PROBABILITIES = [[0, 20, 30], [24, 24, 24]], [0.25, 0.5, 0.25]


def build_problem(limit, scale):
    """Actions 0 and 1 have a CVaR of 25 and 24 at level 0.5, and of 30 and 24 at level 0.9."""
    model = cf.Model.from_arrays(
        np.tile(PROBABILITIES, (3, 2, 1)),
        order="state-action-next",
        signals={"cost": cf.per_outcome(scale * np.tile(COSTS, (3, 1, 1)))},
        initial=0,
    )
    limits = [cf.CVaR("cost", 0.5, at_most=scale * limit)]
    objective = cf.CVaR("cost", 0.9)
    return cf.Problem(model, cf.FiniteHorizon(1), minimize=objective, subject_to=limits)


@pytest.mark.parametrize("scale", [1, np.pi])
def test_the_range_of_the_objective_excludes_no_feasible_policy(scale):
    solution = cf.solve(build_problem(24.5, scale))
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(24 * scale, rel=solution.rtol)
    assert cf.verify(solution)


@pytest.mark.parametrize("limit", [10, 22])  # the least mean is 17.5
def test_the_range_of_the_objective_does_not_raise_the_least_violation(limit):
    solution = cf.solve(build_problem(limit, 1))
    assert solution.status == "infeasible"
    assert solution.conflict.violation == pytest.approx(24 - limit)
    assert cf.verify(solution)
