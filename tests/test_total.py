"""Undiscounted sums with known optima. `solve` also checks each against the exact oracle."""

import math
import warnings
from importlib.metadata import distribution
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._core import deadline
from cmdpfast._solvers import improper_policies
from guarantees import approx_loose, approx_value
from tiny import STAY_OR_EXIT, TWO_CYCLE, WORK_OR_REST, Tiny, build_cost_budget

TOTAL, MUST_END = cf.Total(), cf.Total(must_end=True)
IDLE_OR_FINISH = Tiny([(0, 0, 0, 0), (0, 1, 1, 1)])


def solve_unchecked(tiny, method, subject_to=()):
    """For models with no proper policy, where the exact oracle has no columns."""
    problem = cf.Problem(tiny.model(), TOTAL, maximize="reward", subject_to=subject_to)
    return cf.solve(problem, method=method)


# Termination and idling


@pytest.mark.parametrize("reward", [1, 0])
def test_on_a_tie_with_waiting_the_policy_finishes(solve, reward):
    solution = solve(Tiny([(0, 0, 0, 0), (0, 1, reward, 0)]), TOTAL)
    assert solution.value == approx_value(reward)
    assert solution.occupancy[1] == approx_value(1)


def test_the_policy_crosses_a_zero_reward_component_to_its_best_exit(solve):
    component = [
        (0, 0, 0, 0),
        (0, 1, 0, 0),
        (1, 0, 0, 0),
        (1, {1: 0.5, 2: 0.5}, 0, 0),
        (2, 0, 0, 0),
    ]
    assert solve(Tiny([*component, (0, 3, 1, 0), (2, 3, 2, 0)]), TOTAL).value == approx_value(2)


@pytest.mark.parametrize(("criterion", "value"), [(TOTAL, 0), (MUST_END, -1)])
def test_absorption_beats_a_costly_exit_unless_the_policy_must_end(solve, criterion, value):
    assert solve(Tiny([(0, 0, 0, 0), (0, 1, -1, 0)]), criterion).value == approx_value(value)


def test_idle_or_finish_randomises_once_at_the_start(solve):
    solution = solve(IDLE_OR_FINISH, TOTAL, build_cost_budget(0.5))
    assert solution.value == approx_value(0.5)
    assert solution.multipliers == approx_loose([1])


def test_a_budget_below_the_cost_of_termination(solve):
    assert solve(IDLE_OR_FINISH, MUST_END, build_cost_budget(0.5)).status == "infeasible"


def test_must_end_rejects_any_probability_of_a_dead_end(solve):
    model = Tiny([(0, {1: 0.001, 2: 0.999}, 5, 0), (0, 2, 1, 0), (1, 1, 0, 0)])
    assert solve(model, TOTAL).value == approx_value(5)
    assert solve(model, MUST_END).value == approx_value(1)


def test_must_end_without_a_proper_policy(solve):
    assert solve(Tiny([(0, {1: 0.5, 2: 0.5}, 1, 0), (1, 1, 0, 0)]), MUST_END).status == "infeasible"


def test_a_signal_outside_the_problem_does_not_prevent_absorption(solve):
    assert solve(Tiny([(0, 0, 0, 7), (0, 1, -1, 0)]), TOTAL).value == 0


def test_a_cycle_with_a_nonzero_cost_is_not_absorbing(solve):
    assert solve(
        Tiny([(0, 0, 0, 1), (0, 1, -1, 0)]), TOTAL, build_cost_budget(100)
    ).value == approx_value(-1)


def test_a_small_residual_proves_nothing_when_ending_is_slow(solve):
    model = Tiny([(0, 1, 1, 0), (0, {0: 1 - 2**-30, 1: 2**-30}, 2**-29, 0)])
    assert solve(model, TOTAL).value == approx_value(2)


def test_shortest_path_with_a_fuel_budget(solve):
    model = Tiny([(0, {0: 0.75, 1: 0.25}, 1, 0), (0, 1, 1, 3)], signals=("time", "cost"))
    solution = solve(model, TOTAL, build_cost_budget(1), minimize="time")
    assert solution.value == approx_value(3)
    assert solution.multipliers == approx_loose([1])


def test_one_gamble_under_a_budget_on_its_mean(solve):
    model = Tiny([(0, 2, 0, 0), (0, {1: 0.1, 2: 0.9}, 1, 0), (1, 2, 0, 10)])
    assert solve(model, TOTAL, build_cost_budget(1)).value == approx_value(1)


def test_an_unvisited_state_moves_to_the_best_exit(solve):
    model = Tiny([(0, 2, 1, 0), (1, 1, -1, 0), (1, 2, 3, 0), (1, 2, 2, 0), (1, 1, 0, 0)])
    assert solve(model, TOTAL).policy.probabilities == approx_loose([1, 0, 1, 0, 0])


# Rays


def test_a_cycle_that_cannot_be_left_is_unbounded(method):
    solution = solve_unchecked(TWO_CYCLE, method)
    assert solution.status == "unbounded"
    assert solution.bound == math.inf


@pytest.mark.parametrize(
    ("goal", "reward"), [("maximize", 1), ("minimize", -1), ("maximize", 1e-9)]
)
def test_unbounded_reward(solve, goal, reward):
    model = Tiny([(0, 0, reward, 0), (0, 0, 0, 0)])
    assert solve(model, TOTAL, build_cost_budget(1), **{goal: "reward"}).status == "unbounded"


def test_an_unreachable_unbounded_ray_changes_nothing(solve):
    assert solve(
        Tiny([(0, 2, 1, 0), (1, 1, 1, 0), (1, 1, 0, 0)]), TOTAL, build_cost_budget(1)
    ).value == approx_value(1)


def test_an_unbounded_ray_with_no_feasible_policy_is_infeasible(solve):
    assert (
        solve(Tiny([(0, 0, 1, 0), (0, 0, 0, 0)]), TOTAL, build_cost_budget(-1)).status
        == "infeasible"
    )


def test_a_budget_caps_a_ray_with_a_two_phase_policy(solve):
    solution = solve(WORK_OR_REST, TOTAL, build_cost_budget(1))
    assert solution.value == approx_value(1)
    assert solution.multipliers == approx_loose([1])
    assert solution.policy.then.probabilities == approx_loose([0, 1])


@pytest.mark.parametrize("criterion", [TOTAL, MUST_END])
def test_a_budget_caps_a_ray_that_has_an_exit(solve, criterion):
    assert solve(STAY_OR_EXIT, criterion, build_cost_budget(1000)).value == approx_value(1000)


@pytest.mark.parametrize(("toll", "value"), [(0, 0), (0.01, 1)])
def test_a_ray_counts_only_if_reaching_it_is_feasible(solve, toll, value):
    rows = [(0, 2, 0, 0, 0), (0, 1, 0, 0, 1), (1, 1, 1, 1, 0), (1, 1, 0, 0, 0)]
    limits = [*build_cost_budget(1), cf.Expected("toll", at_most=toll)]
    assert solve(Tiny(rows, ("reward", "cost", "toll")), TOTAL, limits).value == approx_value(value)


def test_a_budget_with_no_slack_excludes_an_unbounded_ray(solve):
    model = Tiny([(0, 2, 1, 1), (0, 1, 0, 2), (1, 1, 1, 0), (1, 2, 0, 0)])
    assert solve(model, TOTAL, build_cost_budget(1)).value == approx_value(1)
    assert solve(model, TOTAL, build_cost_budget(1.001)).status == "unbounded"


def test_a_ray_with_negative_cost_relaxes_a_budget(solve):
    model = Tiny([(0, 0, -1, -1), (0, 1, 10, 5), (0, 1, 0, 0)])
    assert solve(model, TOTAL, build_cost_budget(2)).value == approx_value(7)


def test_two_rays_whose_costs_cancel_are_unbounded(solve):
    model = Tiny([(0, 0, 2, 1), (0, 0, -1, -1), (0, 1, 0, 0)])
    assert solve(model, MUST_END, build_cost_budget(0)).status == "unbounded"


def test_a_divergent_sum_is_rejected(method):
    with pytest.raises(ValueError, match="limit"):
        solve_unchecked(Tiny([(0, 1, 1, 0), (1, 0, -1, 0)]), method)


def test_a_failure_of_highs_does_not_rule_out_a_divergent_sum(monkeypatch):
    """On the cycle the partial sums oscillate between 1 and 0, above the -1 of terminating."""
    model = Tiny([(0, 1, 1, 0), (1, 0, -1, 0), (0, 2, -3, 0), (1, 2, -2, 0)])
    with pytest.raises(ValueError, match="no finite limit"):
        solve_unchecked(model, "lagrangian")
    monkeypatch.setattr(improper_policies.LinearSolver, "solve", lambda *_: None)
    with pytest.warns(cf.StoppedWarning):
        solution = solve_unchecked(model, "lagrangian")
    assert (solution.status, solution.bound) == ("stopped", np.inf)


def test_must_end_gives_an_oscillating_sum_a_limit(solve):
    model = Tiny([(0, 1, 1, 0), (1, 0, -1, 0), (0, 2, -3, 0), (1, 2, -2, 0)])
    assert solve(model, MUST_END).value == approx_value(-1)


def test_an_objective_that_always_diverges_to_minus_infinity_is_rejected(method):
    with pytest.raises(ValueError, match=r"no finite limit.*state 0"):
        solve_unchecked(Tiny([(0, 0, -1, 0)]), method)


def test_a_cost_that_is_always_infinite_is_infeasible(method):
    assert (
        solve_unchecked(Tiny([(0, 0, 0, 1)]), method, build_cost_budget(5)).status == "infeasible"
    )


# The ICU-Sepsis benchmark of Choudhary, Gupta and Thomas


@pytest.fixture(scope="module")
def sepsis():
    """The package's own data, read without importing it, as importing it warns."""
    assets = distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets")
    with np.load(assets / "dynamics.npz") as data:
        arrays = dict(data)
    _, *lines = (assets / "admissible_actions.txt").read_text().splitlines()
    admissible = np.zeros(arrays["expert_policy"].shape, bool)
    for state, line in enumerate(lines):
        admissible[state, list(map(int, line.split()))] = True

    def build_problem(allowed, subject_to=()):
        state, action = np.nonzero(allowed)
        transitions = arrays["tx_mat"][state, action]
        signals = {
            "survival": (transitions * arrays["r_mat"][state, action]).sum(axis=1),
            "vasopressor": action % 5,
            "fluid": action // 5,
        }
        model = cf.Model.from_pairs(
            transitions,
            state=state,
            action=action,
            signals=signals,
            initial=arrays["d_0"],
            terminal=[713, 714, 715],
        )
        return cf.Problem(model, TOTAL, maximize="survival", subject_to=subject_to)

    return build_problem, admissible, arrays["expert_policy"]


def test_sepsis_under_treatment_budgets(sepsis, method):
    build_problem, admissible, _ = sepsis
    limits = [cf.Expected("vasopressor", at_most=0.172), cf.Expected("fluid", at_most=10.5)]
    solution = cf.solve(build_problem(admissible, limits), method=method, rtol=1e-9)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(0.8448754136, abs=2e-9)
    assert solution.multipliers == approx_loose([0.022174, 0.004309])
    assert cf.verify(solution)


def test_sepsis_under_the_clinicians_policy(sepsis):
    build_problem, _, clinicians = sepsis
    observed = build_problem(clinicians > 0)
    policy = cf.Policy(observed.model, clinicians[clinicians > 0])
    assert cf.evaluate(observed, policy).value == pytest.approx(0.782, abs=5e-4)


def test_a_ray_is_entered_too_rarely_for_a_switch_probability(solve):
    tiny = Tiny([(0, {1: 2 / 3, 0: 1 / 3}, 2, 0), (0, 0, 0, 0), (1, 1, 4, 1e5), (1, 1, 0, 0)])
    solution = solve(tiny, TOTAL, [cf.Expected("cost", equal_to=1e5)], minimize="reward")
    assert solution.value == approx_value(4)


def test_a_tiny_slack_suffices_to_reach_an_unbounded_ray(solve):
    tiny = Tiny([(0, 2, 0, 0), (0, 1, 0, 1e6), (1, 1, 1, 0), (1, 2, 0, 0)])
    assert solve(tiny, TOTAL, build_cost_budget(0.01)).status == "unbounded"


def test_a_best_value_of_zero_that_is_only_approached_still_gives_a_policy(method):
    tiny = Tiny([(0, 2, 0, 0), (0, 1, -1, 0), (1, 1, 0, 1), (1, 2, 0, 0)])
    with pytest.warns(cf.StoppedWarning):
        solution = solve_unchecked(tiny, method, [cf.Expected("cost", equal_to=1)])
    assert (solution.value, *solution.achieved) == approx_value((0, 1))


def test_the_access_weight_is_small_even_if_the_gap_stays_open(method):
    rows = [
        (2, {3: 0.4, 1: 0.2, 2: 0.4}, 0, -1e-9, 1e-9),
        (1, 0, 0, 0, 0),
        (0, 3, 0, 0, 0),
        (2, 1, 0, 0, 0),
        (0, 2, 1, -2e-9, -2e-9),
        (1, {2: 0.4, 0: 0.2, 3: 0.4}, 1, 0, 0),
    ]
    limits = [
        cf.Expected("wear", at_most=0),
        cf.Expected("fuel", at_least=-6.88e-9, at_most=-5.5e-9),
        cf.Expected("reward", equal_to=3.25),
    ]
    model = Tiny(rows, ("reward", "fuel", "wear")).model()
    problem = cf.Problem(model, TOTAL, minimize=cf.Reach([2]), subject_to=limits)
    with pytest.warns(cf.StoppedWarning):
        solution = cf.solve(problem, method=method)
    assert 0 < solution.value <= 1e-6
    assert cf.verify(solution)


def test_a_rarely_entered_metastable_set_contributes_to_the_total():
    rows, steps, passages = [], 0.0, []
    for state in range(199, 0, -1):
        down, up = 0.3 if state > 100 else 0.6, 0.39 * (state < 199)
        moves = {state - 1: down, state: 1 - down - up} | ({state + 1: up} if up else {})
        rows.append((state, moves, 1, 0))
        passages.append(steps := (1 + up * steps) / down)
    model = Tiny(rows, initial=5).model()
    problem = cf.Problem(model, TOTAL, maximize="reward")
    assert cf.evaluate(problem, cf.Policy(model, np.ones(199))).value == pytest.approx(
        sum(passages[-5:]), rel=1e-9
    )


def solve_random_walk_stopping(states):
    """Stopping pays the relative distance from the middle; a symmetric step has a cost."""
    state, half = np.arange(states), states // 2
    sides = np.concatenate([(state - 1).clip(0), (state + 1).clip(max=states - 1)])
    going = sp.coo_array(
        (np.full(2 * states, 0.5), (np.tile(state, 2), sides)), (states, states + 1)
    )
    stopping = sp.eye_array(states + 1, format="csr")[np.full(states + 1, states)]
    reward = np.concatenate([np.full(states, -1 / half**2), np.abs(state - half) / half, [0]])
    model = cf.Model.from_pairs(
        sp.vstack([going, stopping]),
        state=np.concatenate([state, state, [states]]),
        action=np.repeat([0, 1], [states, states + 1]),
        signals={"reward": reward},
        initial=half,
    )
    return cf.solve(cf.Problem(model, TOTAL, maximize="reward"), threads=1)


def test_stopping_on_a_long_walk_is_not_quadratic():
    short, long = solve_random_walk_stopping(1_001), solve_random_walk_stopping(16_001)
    for solution in (short, long):
        # Stopping at a distance d takes d^2 steps, so it earns x - x^2 for x = d / half.
        assert solution.status == "optimal"
        assert solution.value == pytest.approx(0.25, rel=1e-6)
    assert long.work < 4 * 16 * short.work


@pytest.mark.parametrize("method", ["lp", "lagrangian"])
@pytest.mark.parametrize("may_end", [False, True])
def test_a_time_limit_never_makes_an_improper_policy_infeasible(monkeypatch, method, may_end):
    # Only the dead end, whose reward diverges, meets the budget. Each clock read advances time.
    rows = [(0, 1, 0, 0), (1, 1, -1, 0), *[(0, 2, 0, 1)] * may_end]
    problem = cf.Problem(
        Tiny(rows).model(), TOTAL, maximize="reward", subject_to=build_cost_budget(0.5)
    )

    def assert_stops(limit):
        monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=count().__next__))
        with warnings.catch_warnings(action="ignore", category=cf.StoppedWarning):
            solution = cf.solve(problem, method=method, time_limit=limit)
        assert solution.status == "stopped"
        assert cf.verify(solution)

    def sweep_time_limits():
        for limit in range(1000):
            assert_stops(limit)

    assert_stops(0)
    with pytest.raises(ValueError, match="no finite limit"):
        sweep_time_limits()
