"""Reaching a goal among near ties, where the safest policies take exponentially long."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import cmdpfast as cf
from differential.structured import iterate_values
from slow_chains import build_lake, make_goal_recurrent


def solve_certified(model, criterion):
    solution = cf.solve(cf.Problem(model, criterion, maximize="reward"), threads=1)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    return solution


def test_a_small_lake_is_crossed_surely():
    assert solve_certified(build_lake(30, 3), cf.Total()).value == pytest.approx(1, rel=2e-6)


@pytest.mark.parametrize(("side", "seed"), [(20, 5), (30, 0), (30, 7), (60, 3), (60, 5), (100, 2)])
def test_a_lake_certifies_in_few_passes(side, seed):
    lake = build_lake(side, seed)
    solution = solve_certified(lake, cf.Total())
    assert iterate_values(lake) * (1 - 1e-6) <= solution.value <= 1 + 1e-9
    assert solution.work < 2_000 * lake._dynamics.entry_count
    assert solution.occupancy.sum() < 1e5


@pytest.mark.parametrize(("side", "seed"), [(30, 0), (30, 3), (60, 5)])
def test_the_average_in_the_goal_is_the_probability_of_reaching_it(side, seed):
    lake = build_lake(side, seed)
    average = solve_certified(make_goal_recurrent(lake), cf.Average())
    assert average.value == pytest.approx(solve_certified(lake, cf.Total()).value, rel=2e-6)
    assert average.mixing_time < 1e7


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_random_gymnasium_map_is_crossed(seed):
    environment = gymnasium.make("FrozenLake-v1", desc=generate_random_map(60, 0.9, seed))
    solution = solve_certified(cf.Model.from_gymnasium(environment), cf.Total())
    assert 0.9999 < solution.value <= 1 + 1e-9


@pytest.mark.parametrize("seed", range(4))
def test_the_least_probability_of_failure_is_certified_to_its_own_scale(seed):
    lake = build_lake(30, seed)
    holes = np.flatnonzero(lake.terminal)[:-1]
    solution = cf.solve(cf.Problem(lake, cf.Total(must_end=True), minimize=cf.Reach(holes)))
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert 1 - solution.value == pytest.approx(solve_certified(lake, cf.Total()).value, rel=2e-6)


def test_a_goal_that_holes_enclose_has_value_zero():
    lake = build_lake(60, 1, density=0.05)
    goal = lake.n_states - 1
    enclosed = cf.Model.from_pairs(
        lake._dynamics.matrix,
        state=(state := lake._dynamics.row_to_state),
        action=np.arange(len(state)) - np.searchsorted(state, state),
        signals={"reward": lake._signals["reward"].expected},
        initial=0,
        terminal=[*np.flatnonzero(lake.terminal), goal - 1, goal - 60],
    )
    solution = solve_certified(enclosed, cf.Total())
    assert (solution.value, solution.bound) == (0, 0)


def test_a_state_that_is_never_visited_heads_for_the_best_visited_one():
    """State 3 chooses between entering state 0, which is worth 5, and ending for 4."""
    model = cf.Model.from_pairs(
        np.eye(4)[[1, 2, 0, 2]],
        state=[0, 1, 3, 3],
        action=[0, 0, 0, 1],
        signals={"reward": [2, 3, 0, 4]},
        initial=0,
        terminal=[2],
    )
    assert solve_certified(model, cf.Total()).policy.probabilities.tolist() == [1, 1, 1, 0]
