"""Blocks of steps give the results of single steps, with no line of Python for each step."""

import numpy as np
import pytest

import cmdpfast as cf
from bench.features.rows import find_state_loops, measure_loop_lengths
from cmdpfast._certification import finite_horizon

STATES, ACTIONS, STEPS = 5, 3, 11
ENTRIES = STATES * ACTIONS * STATES


def build_problem(steps, is_time_varying):
    rng = np.random.default_rng(0)

    def draw_input(draw):
        return cf.per_step([draw() for _ in range(steps)]) if is_time_varying else draw()

    cost = np.tile(np.arange(ACTIONS, dtype=float), (STATES, 1))
    model = cf.Model.from_arrays(
        draw_input(lambda: rng.dirichlet(np.ones(STATES), (STATES, ACTIONS))),
        order="state-action-next",
        signals={"reward": draw_input(lambda: cost * rng.random(cost.shape)), "cost": cost},
        initial=np.full(STATES, 1 / STATES),
    )
    criterion = cf.FiniteHorizon(steps, discount=0.999, final={"reward": rng.random(STATES)})
    limits = [cf.Expected("cost", at_most=0.6 * steps), cf.Expected("cost", step=5, at_most=0.1)]
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


def compute_results(problem):
    solution = cf.solve(problem, method="lagrangian", vertex=True)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    uniform = cf.Policy(problem.model, np.full(STATES * ACTIONS, 1 / ACTIONS))
    results = [solution.value, solution.achieved]
    for policy in solution.policy, uniform:
        evaluation = cf.evaluate(problem, policy)
        results += [evaluation.achieved, evaluation.occupancy, evaluation.state_values]
    return results


@pytest.mark.parametrize("is_time_varying", [False, True])
@pytest.mark.parametrize("block_length", [4, 5, STEPS])  # the last block has 3, 1 and all steps
def test_results_do_not_depend_on_the_block_length(monkeypatch, is_time_varying, block_length):
    problem, results = build_problem(STEPS, is_time_varying), []
    for length in 1, block_length:
        monkeypatch.setattr(finite_horizon, "MAX_BLOCK_ENTRIES", length * ENTRIES)
        results.append(compute_results(problem))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_no_line_of_python_runs_once_a_step():
    def use_solution(problem):
        solution = cf.solve(problem, method="lagrangian", vertex=True)
        assert cf.verify(solution)
        policy = cf.transfer_policy(solution.policy, problem.model)
        return cf.evaluate(problem, policy).state_values, policy.to_frame()

    smaller, larger = (
        measure_loop_lengths(lambda steps=steps: use_solution(build_problem(steps, False)))[1]
        for steps in (120, 1200)
    )
    assert not find_state_loops(smaller, larger, 1200)
