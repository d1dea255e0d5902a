"""Finite horizons with known optima. `solve` also checks each against the exact oracle."""

import numpy as np
import pytest

import cmdpfast as cf
from bench.features.ring_model import get_benchmark_model
from guarantees import approx_loose, approx_value
from tiny import FAST_OR_SLOW, STAY_OR_EXIT, WORK_OR_REST, Tiny, build_cost_budget


def build_cliff_walk(height, width):
    """The grid in the tests of github.com/AlgTUDelft/AlwaysSafe. Row 0 is on top."""
    start, goal = (height - 1) * width, height * width - 1
    rows = []
    for state in range(start + 1):
        for down, right in ((-1, 0), (1, 0), (0, -1), (0, 1)):
            row = min(max(state // width + down, 0), height - 1)
            column = min(max(state % width + right, 0), width - 1)
            cell = row * width + column
            if start < cell < goal:
                rows.append((state, start, -100, 0))
            else:
                rows.append((state, cell, -1, row if 0 < column < width - 1 else 0))
    return Tiny(rows, initial=start).model()


@pytest.mark.parametrize(
    ("shape", "limit", "value"),
    [
        ((3, 4), 0, -7),
        ((3, 4), 1, -6),
        ((3, 4), 2, -5),
        ((4, 12), 0, -17),
        ((4, 12), 5, -16),
        ((4, 12), 10, -15),
        ((4, 12), 15, -14),
        ((4, 12), None, -13),
    ],
)
def test_cliff_walk(method, shape, limit, value):
    limits = [] if limit is None else build_cost_budget(limit)
    model = build_cliff_walk(*shape)
    problem = cf.Problem(model, cf.FiniteHorizon(20), maximize="reward", subject_to=limits)
    solution = cf.solve(problem, method=method)
    assert solution.status == "optimal"
    assert solution.value == approx_value(value)
    assert cf.verify(solution)


def test_the_policy_depends_on_the_step(solve):
    """Investing yields 3 one step later, so it is optimal at every step but the last."""
    model = Tiny([(0, 0, 1, 0), (0, 1, 0, 0), (1, 0, 3, 0)])
    solution = solve(model, cf.FiniteHorizon(3))
    assert solution.value == approx_value(4)
    assert solution.policy.probabilities[2] == approx_loose([1, 0, 1])
    assert solution.occupancy.sum(axis=1) == approx_value(np.ones(3))


def test_a_discount_weighs_rewards_and_costs_alike(solve):
    solution = solve(FAST_OR_SLOW, cf.FiniteHorizon(4, discount=0.5), build_cost_budget(2))
    assert solution.value == approx_value(1.625)
    assert solution.multipliers == approx_loose([0.5])


def test_a_discount_of_zero_is_one_step(solve):
    assert solve(WORK_OR_REST, cf.FiniteHorizon(3, discount=0.0)).value == approx_value(1)


def test_a_terminal_state_ends_the_sum_early(solve):
    model = Tiny([(0, {0: 0.5, 1: 0.5}, 1, 0)])
    assert solve(model, cf.FiniteHorizon(3)).value == approx_value(1.75)


def test_a_budget_for_each_step(solve):
    limits = [
        cf.Expected("cost", at_most=upper_limit, step=t)
        for t, upper_limit in enumerate([0.25, 2, 0.5])
    ]
    solution = solve(WORK_OR_REST, cf.FiniteHorizon(3), limits)
    assert solution.value == approx_value(1.75)
    assert solution.multipliers == approx_loose([1, 0, 1])
    assert solution.occupancy == approx_loose([[0.25, 0.75], [1, 0], [0.5, 0.5]])


def test_a_limit_on_one_step_and_a_budget_for_the_sum(solve):
    model = Tiny([(0, 0, (3, 2, 1), 1), (0, 0, (0, 0, 0), 0)])
    limits = [cf.Expected("cost", at_most=0.5, step=0), *build_cost_budget(1)]
    solution = solve(model, cf.FiniteHorizon(3), limits)
    assert solution.value == approx_value(2.5)
    assert solution.multipliers == approx_loose([1, 2])


def test_an_upper_limit_on_one_step_conflicts_with_a_later_lower_limit(solve):
    upper_limit, lower_limit = (
        cf.Expected("cost", at_most=0.25, step=0),
        cf.Expected("cost", at_least=0.5, step=2),
    )
    conflict = solve(STAY_OR_EXIT, cf.FiniteHorizon(3), [upper_limit, lower_limit]).conflict
    assert conflict.constraints == (upper_limit, lower_limit)


def test_costs_that_change_with_time(solve):
    model = Tiny([(0, 0, 1, (4, 1, 2)), (0, 0, 0, (0, 0, 0))])
    solution = solve(model, cf.FiniteHorizon(3), build_cost_budget(2))
    assert solution.value == approx_value(1.5)
    assert solution.policy.probabilities[:, 0] == approx_loose([0, 1, 0.5])


@pytest.mark.parametrize(("discount", "value"), [(1.0, 11), (0.5, 3.5), (0.25, 1.625)])
def test_final_values_are_discounted_like_one_more_step(solve, discount, value):
    model = Tiny([*STAY_OR_EXIT.rows, (1, 1, 0, 0)])
    horizon = cf.FiniteHorizon(2, discount=discount, final={"reward": [0, 10]})
    assert solve(model, horizon).value == approx_value(value)


def test_final_costs_count_against_the_budget(solve):
    model = Tiny([(0, 0, 0, 0), (0, 1, 1, 0), (1, 1, 1, 0)])
    solution = solve(model, cf.FiniteHorizon(3, final={"cost": [0, 4]}), build_cost_budget(1))
    assert solution.value == approx_value(0.75)
    assert solution.multipliers == approx_loose([0.75])


def test_an_unvisited_state_takes_the_best_action_at_the_multipliers(solve):
    unvisited = [(1, 1, 0, 0), (1, 1, 3, 1), (1, 1, 4, 9)]
    solution = solve(
        Tiny(WORK_OR_REST.rows + unvisited), cf.FiniteHorizon(2), build_cost_budget(0.5)
    )
    assert solution.policy.probabilities[:, 2:] == approx_loose([[0, 1, 0], [0, 1, 0]])


def test_a_zero_budget_contributes_to_a_marginal_conflict(solve):
    rows = [(0, 0, 3, 1e6, 0), (0, 0, 2, 1, 0), (0, 0, 0, 0, 1e-9)]
    limits = [cf.Expected("a", at_most=0), cf.Expected("b", at_most=0.999999e-9)]
    solution = solve(Tiny(rows, signals=("reward", "a", "b")), cf.FiniteHorizon(1), limits)
    assert solution.status == "infeasible"


def test_a_vertex_of_a_large_model_needs_no_lp():
    rng, states, steps = np.random.default_rng(0), 300, 10
    state, action = np.divmod(np.arange(2 * states), 2)
    model = cf.Model.from_pairs(
        rng.dirichlet(np.full(states, 0.01), 2 * states).round(8),
        state=state,
        action=action,
        signals={"reward": rng.random(2 * states), "cost": rng.random(2 * states)},
        initial=0,
    )
    problem = cf.Problem(
        model, cf.FiniteHorizon(steps), maximize="reward", subject_to=build_cost_budget(4)
    )
    solution = cf.solve(problem, vertex=True)
    assert solution.status == "optimal"
    assert solution.rounds > 0
    assert np.count_nonzero(solution.policy.probabilities) == steps * states + 1


def test_a_state_with_negligible_occupancy_gets_the_best_action(solve):
    rare = {1: 1e-20, 2: 1.0}
    rows = [(0, rare, 1, 1), (0, rare, 0, 0), (1, 2, -5, 0), (1, 2, 5, 1e-3)]
    solution = solve(Tiny(rows), cf.FiniteHorizon(2), build_cost_budget(0.5))
    assert solution.policy.probabilities[1, 2:] == approx_loose([0, 1])


@pytest.mark.parametrize(("wear", "status"), [(0.1, "optimal"), (0.9, "infeasible")])
def test_many_budgets_agree_between_the_methods(wear, status):
    """There are enough budgets that the master restarts from its last basis."""
    steps = 33
    limits = [cf.Expected("toll", step=t, at_most=0.6 + t % 3 / 5) for t in range(steps)]
    limits.append(cf.Expected("wear", at_least=wear * steps))
    problem = cf.Problem(
        get_benchmark_model(12).model, cf.FiniteHorizon(steps), maximize="reward", subject_to=limits
    )
    lagrangian, lp = (cf.solve(problem, method=method) for method in ("lagrangian", "lp"))
    assert lagrangian.status == lp.status == status
    assert lagrangian.value == pytest.approx(lp.value, rel=2e-6, nan_ok=True)
    assert cf.verify(lagrangian)
