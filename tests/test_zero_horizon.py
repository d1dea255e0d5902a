"""Under `FiniteHorizon(0)`, only the start state and its final values count."""

import pytest
from numpy.testing import assert_allclose

import cmdpfast as cf
from cmdpfast import primal_dual, risk

MODEL = cf.Model.from_pairs(
    [[0.5, 0.5, 0], [0, 0, 1], [1, 0, 0]],
    state=[0, 0, 1],
    action=[0, 1, 0],
    signals={"reward": [1, 2, 3], "cost": [1, 0, 2]},
    initial=[0.5, 0.25, 0.25],
    terminal=2,
)
HORIZON = cf.FiniteHorizon(0, 0.5, {"reward": [4, 8, 16], "cost": [0, 2, 6]})


def build_problem(*limits, criterion=HORIZON, maximize="reward"):
    return cf.Problem(MODEL, criterion, maximize=maximize, subject_to=limits)


def check_round_trip(solution, directory):
    assert cf.verify(solution)
    cf.save(solution, directory / "solution.cmdp")
    loaded = cf.load(directory / "solution.cmdp")
    assert cf.verify(loaded)
    assert str(loaded) == str(solution)


def test_reach_counts_the_start():
    model = cf.Model.from_pairs(
        [[0.5, 0.5]], state=[0], action=[0], signals={}, initial=[0.75, 0.25], terminal=1
    )
    solution = cf.solve(cf.Problem(model, cf.FiniteHorizon(0), maximize=cf.Reach([1])))
    assert (solution.status, solution.value) == ("optimal", 0.25)


def test_sums_are_zero_without_final_values(method):
    problem = build_problem(cf.Expected("cost", at_most=0), criterion=cf.FiniteHorizon(0))
    solution = cf.solve(problem, method=method)
    assert (solution.status, solution.value) == ("optimal", 0)
    assert cf.verify(solution)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ({"maximize": "reward"}, 8),
        ({"maximize": cf.Reach([1])}, 0.25),
        ({"minimize": cf.CVaR("cost", 0.5)}, 4),
        ({"minimize": cf.Chance("cost", exceeds=1)}, 0.5),
        ({"minimize": cf.AlmostSure("cost")}, 6),
    ],
    ids=str,
)
def test_objective_is_that_of_the_start_distribution(objective, expected, method, tmp_path):
    problem = cf.Problem(MODEL, HORIZON, **objective)
    solution = cf.solve(problem, method=method)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(expected))
    assert solution.occupancy.shape == (0, MODEL.n_pairs)
    assert len(solution.policy.to_frame()) == 0
    check_round_trip(solution, tmp_path)
    for policy in solution.policy, cf.Policy(MODEL, [0.5, 0.5, 1]):
        assert cf.evaluate(problem, policy).value == pytest.approx(expected)
        simulation = cf.simulate(problem, policy, episodes=20_000, rng=0, trajectories=1)
        assert simulation.value.mean == pytest.approx(expected, rel=0.05)
        assert simulation.trajectories[0].actions == ()
        assert risk.distribution(problem, policy, "cost").cvar(0.5) == pytest.approx(4)
        assert risk.moments(problem, policy, "cost").variance == pytest.approx(6)


@pytest.mark.parametrize(
    ("limit", "attained"),
    [
        (cf.Expected("cost", at_most=1), 2),
        (cf.Reach([1], at_most=0.1), 0.25),
        (cf.CVaR("cost", 0.5, at_most=3), 4),
        (cf.Chance("cost", exceeds=1, at_most=0.4), 0.5),
        (cf.AlmostSure("cost", at_most=5), 6),
    ],
    ids=str,
)
def test_budget_is_met_or_proved_infeasible(limit, attained, method, tmp_path):
    problem = build_problem(limit)
    infeasible = cf.solve(problem, method=method)
    assert infeasible.status == "infeasible"
    assert infeasible.conflict.violation == pytest.approx(attained - limit.at_most)
    check_round_trip(infeasible, tmp_path)
    feasible = cf.solve(cf.with_budget(problem, 0, attained), method=method)
    assert (feasible.status, feasible.value) == ("optimal", pytest.approx(8))
    check_round_trip(feasible, tmp_path)


def test_state_values_are_the_final_values():
    policy = cf.solve(build_problem()).policy
    assert_allclose(cf.evaluate(build_problem(), policy).state_values, [4, 8, 16])


def test_coupled_problem(method, tmp_path):
    limits = [cf.Expected("cost", at_most=6)]
    coupled = cf.Coupled([MODEL] * 2, HORIZON, counts=[1, 2], maximize="reward", subject_to=limits)
    solution = cf.solve(coupled, method=method)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(24))
    assert_allclose(solution.shares, [[2], [2]])
    check_round_trip(solution, tmp_path)


def test_learner_is_rejected():
    with pytest.raises(ValueError, match="steps=0"):
        primal_dual.dual_descent(build_problem(cf.Expected("cost", at_most=3)))


def test_union_bound_is_not_discounted():
    assert risk.union_bound("cost", HORIZON, at_most=0.1) == cf.Expected("cost", at_most=0.1)
