"""Exact returns of every kind of policy, against dense linear algebra."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
import dense
from tiny import STAY_OR_EXIT, WORK_OR_REST, Tiny, build_cost_budget


def evaluate_tiny(tiny, probabilities, criterion, subject_to=()):
    model = tiny.model()
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=subject_to)
    return cf.evaluate(problem, cf.Policy(model, probabilities))


@pytest.mark.parametrize(("name", "kind"), dense.CASES)
def test_returns_state_values_and_occupancy(name, kind):
    problem = dense.build_problem(name)
    policy, parts = dense.build_policy(problem.model, kind)
    evaluation = cf.evaluate(problem, policy)
    returns, occupancy = dense.compute_returns(name, parts)
    assert_allclose([evaluation.value, *evaluation.achieved], returns, rtol=1e-9)
    by_signal = {"reward": returns[0], "cost": returns[1]}
    if name == "finite":
        by_signal["price"] = returns[3]
    assert evaluation.returns == pytest.approx(by_signal, rel=1e-9)
    assert_allclose(evaluation.occupancy, occupancy, atol=1e-9)
    values = [dense.compute_returns(name, parts, start)[0][0] for start in np.eye(dense.STATES)]
    assert_allclose(evaluation.state_values, values, atol=1e-9)


@pytest.mark.parametrize("name", ["total", "finite"])
@pytest.mark.parametrize("kind", dense.KINDS)
def test_state_values_of_a_reach(name, kind):
    problem = replace(dense.build_problem(name), maximize=cf.Reach(dense.UNSAFE))
    policy, parts = dense.build_policy(problem.model, kind)
    probabilities = [
        dense.compute_returns(name, parts, start)[0][2] for start in np.eye(dense.STATES)
    ]
    assert_allclose(cf.evaluate(problem, policy).state_values, probabilities, atol=1e-9)


@pytest.mark.parametrize(("limit", "feasible"), [(1, True), (1 - 1e-7, False)])
def test_feasibility(limit, feasible):
    evaluation = evaluate_tiny(
        WORK_OR_REST, [0.5, 0.5], cf.Discounted(0.5), build_cost_budget(limit)
    )
    assert evaluation.feasible is feasible


@pytest.mark.parametrize("must_end", [True, False])
def test_an_idle_policy_is_infeasible_only_with_must_end(must_end):
    assert evaluate_tiny(WORK_OR_REST, [0, 1], cf.Total(must_end)).feasible is not must_end


def test_a_divergent_sum_is_infinite():
    evaluation = evaluate_tiny(STAY_OR_EXIT, [1, 0], cf.Total(), build_cost_budget(5))
    assert (evaluation.value, evaluation.feasible) == (math.inf, False)
    assert_array_equal(evaluation.state_values, [math.inf, 0])


def test_an_oscillating_sum_is_rejected():
    with pytest.raises(ValueError, match="'reward' does not converge"):
        evaluate_tiny(Tiny([(0, 1, 1, 0), (1, 0, -1, 0)]), [1, 1], cf.Total())


def test_averages_differ_by_recurrent_class():
    tiny = Tiny([(0, {1: 0.25, 2: 0.75}, 9, 0), (1, 1, 4, 0), (2, 3, 2, 0), (3, 2, 0, 0)])
    evaluation = evaluate_tiny(tiny, [1, 1, 1, 1], cf.Average())
    assert_allclose(evaluation.state_values, [1.75, 4, 1, 1])
    assert_allclose(evaluation.occupancy, [0, 0.25, 0.375, 0.375])


def test_a_policy_applies_to_a_model_with_the_same_pairs():
    policy = cf.Policy(STAY_OR_EXIT.model(), [0.5, 0.5])
    exiting = Tiny([(0, {0: 0.5, 1: 0.5}, 1, 1), (0, 1, 0, 0)]).model()
    problem = cf.Problem(exiting, cf.Total(), maximize="reward")
    assert cf.evaluate(problem, policy).value == pytest.approx(2 / 3)


def test_an_evaluation_can_be_pickled():
    evaluation = pickle.loads(pickle.dumps(evaluate_tiny(WORK_OR_REST, [1, 0], cf.Discounted(0.5))))
    assert evaluation.returns == pytest.approx({"reward": 2, "cost": 2})


@pytest.mark.parametrize(
    ("criterion", "error", "message"),
    [
        (cf.Total(), TypeError, "requires a FiniteHorizon"),
        (cf.FiniteHorizon(9), ValueError, "steps=4 is below the horizon 9"),
    ],
)
def test_a_timed_policy_must_cover_the_horizon(criterion, error, message):
    model = dense.build_problem("finite").model
    with pytest.raises(error, match=message):
        cf.evaluate(
            cf.Problem(model, criterion, maximize="cost"), dense.build_policy(model, "timed")[0]
        )
