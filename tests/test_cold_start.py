"""A cold solve starts from a good first policy, and from a first step of the right scale."""

from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from bench.builders import build_case, enumerate_pairs, index_grid
from bench.tuning_families import build_racetrack
from cmdpfast import gallery
from cmdpfast._solvers.oracles.discounted import DiscountedOracle


def test_rewards_that_depend_only_on_the_state_cost_no_arbitrary_evaluation(monkeypatch):
    terrain = gallery.terrain(20_000)
    problem = cf.Problem(terrain.model, terrain.criterion, maximize=terrain.maximize)
    solution = cf.solve(problem, threads=1)
    monkeypatch.setattr(DiscountedOracle, "_initialise_values", lambda *_: None)
    from_zero = cf.solve(problem, threads=1)
    assert cf.verify(solution)
    assert solution.value == pytest.approx(from_zero.value, rel=1e-6)
    assert solution.work < 0.9 * from_zero.work


def test_a_floor_near_a_signals_maximum_takes_the_rounds_of_a_cap_on_its_complement():
    case = build_racetrack(5000)
    maxima = case.costs.max(axis=1)
    floors = maxima / (1 - case.discount) - case.budgets
    limits = [cf.Expected(f"cost{index}", at_least=floor) for index, floor in enumerate(floors)]
    complement = replace(case, costs=maxima[:, None] - case.costs).problem()
    capped = cf.solve(case.problem(), threads=1)
    floored = cf.solve(replace(complement, subject_to=limits), threads=1)
    assert floored.status == "optimal"
    assert floored.value == pytest.approx(capped.value, rel=1e-6)
    assert floored.rounds <= 1.4 * capped.rounds


def build_maze(side):
    """The only reward is at the far corner, so the value is far below the largest reward's sum."""
    state, (x, y), action = enumerate_pairs((side, side), 4)
    moves, is_goal = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)]), state == side**2 - 1
    outcomes = []
    for probability, turn in (0.9, 0), (0.05, 1), (0.05, 3):
        step_x, step_y = moves[(action + turn) % 4].T
        successor = index_grid((side, side), x + step_x, y + step_y)
        outcomes.append((probability, np.where(is_goal, 0, successor)))
    hazard = 1 + np.sin(x / 9) * np.cos(y / 7)
    return build_case(state, outcomes, is_goal, [(hazard, 2.0)], 0.999, start=0).problem()


def test_the_first_column_finds_a_distant_reward(monkeypatch):
    values, price = [], DiscountedOracle.solve_pricing_problem

    def record_value(*arguments):
        columns = price(*arguments)
        values.append(columns[0].expectations.returns[0])
        return columns

    monkeypatch.setattr(DiscountedOracle, "solve_pricing_problem", record_value)
    solution = cf.solve(build_maze(150), threads=1)
    assert solution.status == "optimal"
    assert values[0] == pytest.approx(solution.value, rel=0.1)
