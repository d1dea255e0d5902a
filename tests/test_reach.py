"""The probability of reaching a set. `solve` also checks each solution against the exact oracle."""

from collections import Counter

import numpy as np
import pytest

import cmdpfast as cf
from guarantees import approx_loose, approx_value
from tiny import Tiny, build_cost_budget

TOTAL = cf.Total()
# A shortcut enters state 1 with probability 0.2. State 2 is the goal.
SHORTCUT = Tiny([(0, {1: 0.2, 2: 0.8}, 3, 1), (0, 2, 1, 0)])
# State 1 is unsafe, but can be left. Each step that leads there has reward 1.
OPEN_UNSAFE_SET = Tiny([(0, 0, 0, 0), (0, 1, 1, 0), (1, 0, 0, 0), (1, 1, 1, 0)])
# Each visit to state 1 has reward 1, then restarts or terminates with equal probability.
RETURNING = Tiny([(0, 2, 0, 0), (0, 1, 0, 0), (1, {0: 0.5, 2: 0.5}, 1, 0)])
CORRIDOR = Tiny([(state, {state: 0.5, state + 1: 0.5}, 0, 0) for state in range(2)])

both_criteria = pytest.mark.parametrize("criterion", [TOTAL, cf.FiniteHorizon(3)])


@both_criteria
@pytest.mark.parametrize("failure_rows", [[], [(1, 1, 0, 0)]], ids=["terminal", "absorbing"])
def test_an_upper_limit_on_reaching_a_failure_state(solve, criterion, failure_rows):
    solution = solve(Tiny(SHORTCUT.rows + failure_rows), criterion, [cf.Reach([1], at_most=0.05)])
    assert solution.value == approx_value(1.5)
    assert solution.multipliers == approx_loose([10])


@both_criteria
def test_a_lower_limit_on_reaching_the_goal(solve, criterion):
    assert solve(SHORTCUT, criterion, [cf.Reach([2], at_least=0.95)]).value == approx_value(1.5)


@both_criteria
def test_reach_as_the_objective(solve, criterion):
    assert solve(
        SHORTCUT, criterion, build_cost_budget(0.5), maximize=cf.Reach([1])
    ).value == approx_value(0.1)
    assert solve(
        SHORTCUT, criterion, build_cost_budget(0.5), minimize=cf.Reach([2])
    ).value == approx_value(0.9)


@both_criteria
def test_a_goal_that_is_too_unlikely(solve, criterion):
    lower_limit = cf.Reach([1], at_least=0.3)
    assert solve(SHORTCUT, criterion, [lower_limit]).conflict.constraints == (lower_limit,)


@both_criteria
def test_starting_in_the_set_counts(solve, criterion):
    model = Tiny([(0, 2, 1, 0), (1, 2, 0, 0), (1, 0, 0, 0)], initial={0: 0.25, 1: 0.75})
    assert solve(model, criterion, minimize=cf.Reach([0])).value == approx_value(0.25)
    assert solve(model, criterion, [cf.Reach([0], at_most=0.5)]).value == approx_value(0.5)
    assert solve(model, criterion, [cf.Reach([0], at_most=0.2)]).status == "infeasible"


def test_a_flag_gives_a_higher_value_than_the_union_bound(solve):
    assert solve(
        OPEN_UNSAFE_SET, cf.FiniteHorizon(3), [cf.Reach([1], at_most=0.1)]
    ).value == approx_value(0.3)


def test_reentering_the_set_uses_no_budget(solve):
    solution = solve(RETURNING, TOTAL, [cf.Reach([1], at_most=0.25)])
    assert solution.value == approx_value(0.5)
    assert solution.multipliers == approx_loose([2])


def test_the_agent_remembers_having_entered(solve):
    policy = solve(RETURNING, TOTAL, [cf.Reach([1], at_most=0.25)]).policy
    rng = np.random.default_rng(0)
    entries = 0
    for _ in range(400):
        agent = policy.start(rng)
        if agent.act(0) == 1:
            entries += 1
            assert [agent.act(state) for state in (1, 0, 1, 0)] == [0, 1, 0, 1]
    assert 65 <= entries <= 135  # four standard deviations about 100


def test_any_positive_entry_probability_is_unbounded(solve):
    assert solve(OPEN_UNSAFE_SET, TOTAL, [cf.Reach([1], at_most=0)]).value == approx_value(0)
    assert solve(OPEN_UNSAFE_SET, TOTAL, [cf.Reach([1], at_most=0.1)]).status == "unbounded"


def test_passing_through_two_states_of_a_set_counts_once(solve):
    assert solve(CORRIDOR, TOTAL, maximize=cf.Reach([1, 2])).value == approx_value(1)


@pytest.mark.parametrize("discount", [1.0, 0.5])
@pytest.mark.parametrize(("steps", "probability"), [(1, 0), (2, 0.25), (3, 0.5)])
def test_the_last_state_of_a_horizon_counts_undiscounted(solve, steps, probability, discount):
    horizon = cf.FiniteHorizon(steps, discount=discount)
    assert solve(CORRIDOR, horizon, maximize=cf.Reach([2])).value == approx_value(probability)


def test_two_sets_have_a_flag_each(solve):
    """Visiting both rooms needs memory: the hub must act differently the second time."""
    hub = [(0, 1, -1, 0), (0, 2, -1, 0), (0, 3, 0, 0)]
    model = Tiny([*hub, (1, 0, 0, 0), (2, 0, 0, 0)])
    lower_limits = [cf.Reach([1], at_least=1), cf.Reach([2], at_least=0.5)]
    assert solve(model, TOTAL, lower_limits).value == approx_value(-1.5)


def slippery_grid(width, slip):
    """The last cell is terminal."""
    rows, directions = [], [(0, 1), (1, 0), (0, -1), (-1, 0)]
    for state in range(width**2 - 1):
        cells = np.clip(np.add(divmod(state, width), directions), 0, width - 1) @ [width, 1]
        for direction in range(4):
            successors = Counter()
            for turn, probability in ((0, 1 - slip), (1, slip / 2), (-1, slip / 2)):
                successors[int(cells[(direction + turn) % 4])] += probability
            rows.append((state, dict(successors), 0, 0))
    return Tiny(rows).model()


@pytest.mark.parametrize("slip", [0.05, 1e-3])
def test_tied_policies_with_very_long_episodes(method, slip):
    limits = [cf.Reach(range(3, 399, 7), at_most=0.3)]
    model, criterion = slippery_grid(20, slip), cf.Total(must_end=True)
    problem = cf.Problem(model, criterion, maximize=cf.Reach([399]), subject_to=limits)
    solution = cf.solve(problem, method=method)
    assert (solution.status, solution.value) == ("optimal", approx_value(1))
    assert cf.verify(solution)


def test_a_policy_exits_the_loop_that_meets_a_budget(solve):
    tiny = Tiny([(0, 1, 0, 0), (0, 0, 0, -2), (1, {1: 0.5, 0: 0.5}, 0, 0)])
    solution = solve(tiny, TOTAL, build_cost_budget(-0.5), maximize=cf.Reach([0]))
    assert np.isfinite(solution.achieved).all()
