"""`Total` with a distant goal and nearby exits: the goal policy, and the bounds that follow it."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import cmdpfast as cf
from cmdpfast._solvers.oracles import episodic_iteration, quotient_iteration
from differential import medium, strata
from slow_chains import build_lake
from textbook import build_model


def solve_certified(model, **problem_options):
    solution = cf.solve(
        cf.Problem(model, cf.Total(), **problem_options), threads=1, method="lagrangian"
    )
    assert solution.status == "optimal"
    assert cf.verify(solution)
    return solution


def count_passes(solution):
    return solution.work / solution.problem.model._dynamics.entry_count


def rebuild_lake(lake, old_states, step_cost=0.0):
    """The lake with its states in the order `old_states`, and each reward less `step_cost`."""
    dynamics, new_states = lake._dynamics, np.argsort(old_states)
    reward, cost = (lake._signals[name].expected for name in ("reward", "cost"))
    return cf.Model.from_pairs(
        dynamics.matrix.copy()[:, old_states],
        state=new_states[dynamics.row_to_state],
        action=np.arange(dynamics.row_count) - dynamics.state_ptr[dynamics.row_to_state],
        signals={"reward": reward - step_cost * cost, "cost": cost},
        initial=lake.initial[old_states],
        terminal=new_states[lake.terminal].tolist(),
    )


def solve_reference_lp(lake, max_steps):
    dynamics, is_running = lake._dynamics, ~lake.terminal
    rows = np.flatnonzero(is_running[dynamics.row_to_state])
    outflow = sp.eye_array(lake.n_states, format="csr")[dynamics.row_to_state[rows]]
    balance = (outflow - dynamics.matrix[rows]).T.tocsr()[is_running]
    reward = lake._signals["reward"].expected[rows]
    result = linprog(
        -reward, np.ones((1, len(rows))), [max_steps], balance, lake.initial[is_running]
    )
    assert result.success
    return -result.fun


@pytest.mark.parametrize(("seed", "max_steps"), [(0, 40), (1, 75), (2, 90)])
def test_a_limit_on_steps_matches_the_lp(seed, max_steps):
    lake = build_lake(28, seed)
    limit = cf.Expected("cost", at_most=max_steps)
    solution = solve_certified(lake, maximize="reward", subject_to=[limit])
    assert solution.value == pytest.approx(solve_reference_lp(lake, max_steps), rel=1e-5)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_goal_that_barely_pays_for_its_steps_takes_few_passes(is_shuffled):
    side = 120
    lake, states = build_lake(side, 0, density=0.05, slip=2 / 3), np.arange(side * side)
    if is_shuffled:
        np.random.default_rng(0).shuffle(states)
    solution = solve_certified(rebuild_lake(lake, states, 1 / (7.5 * side)), maximize="reward")
    assert solution.value > 0
    assert count_passes(solution) < 600


def test_a_limit_on_steps_takes_few_passes():
    side = 120
    lake, limit = build_lake(side, 1, 0.05, 2 / 3), cf.Expected("cost", at_most=6 * side)
    solution = solve_certified(lake, maximize="reward", subject_to=[limit])
    assert solution.achieved[0] == pytest.approx(6 * side)
    assert count_passes(solution) < 1_100


@pytest.mark.parametrize(("seed", "density", "slip"), [(2, 0.1, 2 / 3), (4, 0.2, 0.1)])
def test_ties_below_the_largest_payoff_take_few_passes(seed, density, slip):
    solution = solve_certified(build_lake(100, seed, density, slip), maximize="reward")
    assert solution.bound < 0.99
    assert count_passes(solution) < 1_050


def test_a_cubic_lake_is_solved_without_factorisation():
    """One factorisation costs over 100 passes here, and an iterative solve about 10."""
    side, moves = 24, np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    shape, goal = (side,) * 3, side**3 - 1
    holes = np.flatnonzero(np.random.default_rng(0).random(goal) < 0.15)

    def describe_pairs(state, action):
        outcomes = []
        for probability, turn in (0.6, 0), (0.1, 1), (0.1, 2), (0.1, 4), (0.1, 5):
            cell = np.unravel_index(state, shape) + moves[(action + turn) % 6].T
            outcomes.append((np.ravel_multi_index(cell, shape, mode="clip"), probability))
        return outcomes, sum(probability * (to == goal) for to, probability in outcomes), 1

    lake = build_model(side**3, 6, describe_pairs, 0, [*holes[holes > 0], goal])
    solution = solve_certified(lake, maximize="reward")
    assert solution.value > 0.01
    assert count_passes(solution) < 700


def test_a_shortest_path_with_one_exit_needs_no_goal_policy(monkeypatch):
    monkeypatch.delattr(episodic_iteration, "find_goal_policy")
    solution = solve_certified(build_lake(40, 0, density=0, slip=0.0), minimize="cost")
    assert solution.value == pytest.approx(2 * 39)


def test_failures_to_round_up_have_a_budget(monkeypatch):
    """The problem's certification fails repeatedly, in several oracles."""
    round_up_values, failed_passes = episodic_iteration.EpisodeIteration.round_up_values, []

    def record_failure(iteration, *arguments):
        initial_work = iteration.backend.work
        if (values := round_up_values(iteration, *arguments)) is None:
            work = iteration.backend.work - initial_work
            failed_passes.append(work / iteration.dynamics.entry_count)
        return values

    monkeypatch.setattr(episodic_iteration.EpisodeIteration, "round_up_values", record_failure)
    assert strata.run_seed(medium.STRATA, 59).verdict not in strata.FAILURE_VERDICTS
    assert sum(failed_passes) < 2 * quotient_iteration.MAX_FAILED_ROUNDING_SWEEPS
