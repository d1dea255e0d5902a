"""Queues, stocks and walks without a discount: right when small, and no harder when long."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import cmdpfast as cf
import textbook
from guarantees import approx_value

# Each family's budget, which binds, as a function of the number of states.
BUDGETS = {
    textbook.build_admission: lambda _: 3.6,
    textbook.build_overload: lambda _: 4.5,
    textbook.build_critical: lambda _: 6,
    textbook.build_service: lambda _: 0.58,  # too little to keep up, so some runs must give up
    textbook.build_power: lambda _: 4,
    textbook.build_replacement: lambda n: 1.7 / n,
    textbook.build_inventory: lambda _: 0.016,
    textbook.build_age: lambda n: n**-0.5,
    textbook.build_ring: lambda _: 0.16,
    textbook.build_steering: lambda _: 0.27,
    textbook.build_cycle: lambda _: 0.4,
    textbook.build_regimes: lambda _: 1.02,
    textbook.build_tandem: lambda _: 0.34,
    textbook.build_stopping: lambda n: n**2 / 22,
    textbook.build_good_ruin: lambda _: 300,
    textbook.build_draining: lambda n: 24 * n,
    textbook.build_crossing: lambda n: n**0.5 / 3,
}
# The most passes over the model, where 800 will not do. From one budget to the next, the
# grid's count moves between 1,700 and 5,100.
PASSES = dict.fromkeys(
    [
        textbook.build_service,
        textbook.build_replacement,
        textbook.build_age,
        textbook.build_stopping,
    ],
    4000,
) | {textbook.build_tandem: 8000}
BUDGETED = pytest.mark.parametrize("budgeted", [False, True], ids=["free", "budgeted"])


def build_problem(family, states, budgeted):
    criterion = cf.Average() if family in textbook.AVERAGES else cf.Total()
    limits = [cf.Expected("cost", at_most=BUDGETS[family](states))] * budgeted
    return cf.Problem(family(states), criterion, maximize="reward", subject_to=limits)


def compute_optimum(problem):
    """By the textbook's LP, which for an average has a second flow to bring each state its mass."""
    model, dynamics = problem.model, problem.model._dynamics
    leaving = sp.eye_array(model.n_states, format="csr")[dynamics.row_to_state].T
    balance, supply = leaving - dynamics.matrix.T, model.initial
    if problem.criterion == cf.Average():
        balance = sp.block_array([[balance, None], [leaving, balance]])
        supply = np.append(0 * supply, supply)
    else:
        balance, supply = balance.tocsr()[~model.terminal], supply[~model.terminal]
    reward, cost = (
        np.pad(model._signals[name].expected, (0, balance.shape[1] - dynamics.row_count))
        for name in ("reward", "cost")
    )
    limits = [constraint.upper for constraint in problem.subject_to]
    spending = {"A_ub": [cost], "b_ub": limits} if limits else {}
    tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    return -linprog(-reward, A_eq=balance, b_eq=supply, options=tolerances, **spending).fun


@BUDGETED
@pytest.mark.parametrize("family", BUDGETS)
def test_the_optimum_is_the_linear_programs(family, budgeted, method):
    problem = build_problem(family, 100, budgeted)
    assert cf.solve(problem, method=method).value == approx_value(compute_optimum(problem))


@BUDGETED
@pytest.mark.parametrize("family", BUDGETS)
def test_a_long_one_is_certified_in_few_passes(family, budgeted):
    problem = build_problem(family, 10_000, budgeted)
    solution = cf.solve(problem, threads=1)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    most = PASSES.get(family, 800)
    assert solution.work < most * problem.model._dynamics.entry_count


def test_the_average_is_found_from_the_shallower_well():
    """The wider well draws most starts, and the other is deeper by more than floats can hold."""

    def describe_pairs(s, _):
        up = np.where(s < 1000, 0.1, 0.505)
        return textbook.build_walk_outcomes(s, up, 1 - up), s, 0

    model = textbook.build_model(9000, 1, describe_pairs)
    problem = cf.Problem(model, cf.Average(), maximize="reward")
    assert cf.evaluate(problem, cf.Policy(model, np.ones(9000))).value == approx_value(1 / 8)
