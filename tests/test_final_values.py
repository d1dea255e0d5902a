"""A finite horizon adds `final` in terminal states too: at the horizon, with its discount."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP, backward_induction

import cmdpfast as cf
from cmdpfast import primal_dual, risk
from saved import SAVED_FILES_DIRECTORY, EditableFile, snapshot_object

TRANSITIONS = np.array(
    [
        [[0.5, 0.25, 0.25, 0], [0, 0.5, 0, 0.5]],
        [[0.25, 0.75, 0, 0], [0, 0, 0.75, 0.25]],
        [[0, 0, 1, 0]] * 2,
        [[0, 0, 0, 1]] * 2,
    ]
)
REWARD = np.array([[1.0, 2], [0, 3], [0, 0], [0, 0]])
COST = np.array([[0.0, 1], [1, 2], [0, 0], [0, 0]])
FINAL = {"reward": np.array([1.0, 2, 16, -8]), "cost": np.array([0.0, 1, 4, 2])}
HORIZON = cf.FiniteHorizon(3, 0.5, FINAL)


def build_model(terminal=(2, 3)):
    return cf.Model.from_arrays(
        TRANSITIONS,
        order="state-action-next",
        signals={"reward": REWARD, "cost": COST},
        initial=[0.5, 0.25, 0.25, 0],
        terminal=terminal,
    )


def build_problem(*limits, terminal=(2, 3), criterion=HORIZON):
    return cf.Problem(build_model(terminal), criterion, maximize="reward", subject_to=limits)


def build_goal_problem(criterion, *limits):
    """One action stays, and the other enters the terminal state."""
    signals = {"reward": [0, 0], "cost": [0, 1]}
    model = cf.Model.from_pairs(
        np.eye(2), state=[0, 0], action=[0, 1], signals=signals, initial=0, terminal=[1]
    )
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


@pytest.mark.parametrize(("discount", "expected"), [(1, 100), (0.5, 12.5)])
def test_final_value_counts_in_a_terminal_state(method, discount, expected):
    problem = build_goal_problem(cf.FiniteHorizon(3, discount, {"reward": [0, 100]}))
    solution = cf.solve(problem, method=method)
    assert solution.value == pytest.approx(expected)
    assert cf.verify(solution)
    assert_array_equal(cf.simulate(problem, solution.policy, episodes=3).value.samples, expected)


def test_values_match_quantecon_backward_induction():
    values, _ = backward_induction(DiscreteDP(REWARD, TRANSITIONS, 0.5), 3, FINAL["reward"])
    problem = build_problem()
    solution = cf.solve(problem)
    assert solution.value == pytest.approx(problem.model.initial @ values[0])
    assert_allclose(cf.evaluate(problem, solution.policy).state_values, values[0])


@pytest.mark.parametrize(
    "limit",
    [
        cf.Expected("cost", at_most=1.2),
        cf.Reach([1], at_most=0.6),
        cf.CVaR("cost", 0.5, at_most=2),
        cf.Chance("cost", exceeds=1.6, at_most=0.3),
        cf.AlmostSure("cost", at_most=2.2),
    ],
    ids=lambda limit: type(limit).__name__,
)
def test_terminal_state_is_an_absorbing_state_with_zero_signals(limit):
    problem, absorbing = build_problem(limit), build_problem(limit, terminal=None)
    solution = cf.solve(problem)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.value == pytest.approx(cf.solve(absorbing).value)
    actual, expected = (
        cf.simulate(each, solution.policy, episodes=200, rng=0).returns
        for each in (problem, absorbing)
    )
    for signal in FINAL:
        assert_array_equal(actual[signal].samples, expected[signal].samples)
    assert risk.distribution(problem, solution.policy, "reward").mean == pytest.approx(
        solution.value
    )
    assert risk.moments(problem, solution.policy, "reward").mean == pytest.approx(solution.value)


def test_coupled_problem_includes_terminal_final_values():
    model = build_goal_problem(cf.Total()).model
    criteria = [cf.FiniteHorizon(2, 0.5, {"reward": [0, amount]}) for amount in (40, 400)]
    limit = cf.Expected("cost", at_most=0.75)
    solution = cf.solve(cf.Coupled([model] * 2, criteria, maximize="reward", subject_to=[limit]))
    assert solution.value == pytest.approx(100 + 0.5 * 10)
    assert cf.verify(solution)


@pytest.mark.parametrize(
    "learn",
    [
        lambda problem: primal_dual.npg_pd(problem, 200),
        lambda problem: primal_dual.policy_gradient(problem, 20_000, rng=0),
        lambda problem: primal_dual.rcpo(problem, 20_000, rng=0),
    ],
    ids=["exact", "policy gradient", "actor-critic"],
)
def test_learner_collects_terminal_final_values(learn):
    """The budget rules out entering the terminal state at the last step."""
    criterion = cf.FiniteHorizon(4, final={"reward": [0.5, 1]})
    problem = build_goal_problem(criterion, cf.Expected("cost", step=3, at_most=0))
    result = learn(problem)
    evaluation = cf.evaluate(problem, result.last.policy)
    assert [evaluation.value, *evaluation.achieved] == pytest.approx([1, 0], abs=0.01)


def test_penalty_replaces_a_terminal_final_value():
    """Within a budget of 1 the final reward is 5. Exceeding it gives -2 for two steps."""
    model = cf.Model.from_pairs(
        [[0, 1]], state=[0], action=[0], signals={"reward": [0], "cost": [1]}, initial=0, terminal=1
    )
    limit = cf.AlmostSure("cost", at_most=1)
    for final, expected in ([0, 5], [-4, 5]), ([5, 0], [-2, 0]):
        horizon = cf.FiniteHorizon(3, final={"reward": final})
        problem = cf.Problem(model, horizon, maximize="reward", subject_to=[limit])
        assert_allclose(risk.budget_table(problem, penalty=2).values, expected, atol=1e-12)


@pytest.fixture(scope="module")
def version1():
    return cf.load(SAVED_FILES_DIRECTORY / "version1" / "terminal_finals.cmdp")


def test_migration_clears_final_in_the_terminal_states_of_each_model(version1):
    assert_array_equal(version1["problem"].criterion.final["reward"], [4, 1, 0])
    assert_array_equal(version1["problem"].criterion.final["cost"], [0, 2, 0])
    assert_array_equal(version1["shared criterion"].criterion.final["reward"], [0, 1, 100])
    assert_array_equal(version1["coupled"].problem("dice").criterion.final["reward"], [1, 0])
    assert cf.solve(version1["shared criterion"]).value == pytest.approx(1 + 0.5 * 100 / 8)


@pytest.mark.parametrize("name", ["solution", "reach", "cvar", "coupled solution"])
def test_migrated_problem_has_its_saved_value(version1, name):
    assert cf.solve(version1[name].problem).value == pytest.approx(version1[name].value)


def test_migrated_frontiers_and_conflicts_solve_again(version1):
    curve, surface = version1["curve"], version1["surface"]
    assert [curve.at(budget).value for budget in curve.budgets] == pytest.approx(curve.values)
    corner = surface.at(*(budgets[-1] for budgets in surface.budgets))
    assert corner.value == pytest.approx(surface.values[-1, -1])
    assert_array_equal(version1["infeasible"].conflict.mended().criterion.final["cost"], [0, 2, 0])


def test_migrated_objects_are_saved_in_the_current_version(version1, tmp_path):
    path = tmp_path / "migrated.cmdp"
    cf.save(version1, path)
    assert EditableFile(path.read_bytes()).version == 6
    assert snapshot_object(cf.load(path)) == snapshot_object(version1)


def test_version_2_keeps_final_in_terminal_states():
    problem = cf.load(SAVED_FILES_DIRECTORY / "version2" / "terminal_finals.cmdp")["problem"]
    assert_array_equal(problem.criterion.final["reward"], [4, 1, 100])
