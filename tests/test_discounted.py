"""Discounted problems with known optima. `solve` also checks each against the exact oracle."""

import math
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from guarantees import approx_loose, approx_value
from tiny import FAST_OR_SLOW, STAY_OR_EXIT, WORK_OR_REST, Tiny, build_cost_budget

HALF = cf.Discounted(0.5)
ONE_STEP = cf.Discounted(0)
LAYOUTS = Tiny(
    [(0, 0, 10, 1, 0), (0, 0, 8, 3, 0), (0, 0, 6, 2, 2)], signals=("revenue", "margin", "exposure")
)


def build_one_action_model(transitions, reward, **options):
    """A model in which pair i belongs to state i."""
    state = np.arange(transitions.shape[0], dtype=np.int32)
    action, signals = np.zeros_like(state), {"reward": reward}
    return cf.Model.from_pairs(
        transitions, state=state, action=action, signals=signals, initial=0, **options
    )


def build_ring_transitions(states):
    steps = np.arange(states + 1, dtype=np.int32)
    return sp.csr_array((np.ones(states), steps[1:] % states, steps), shape=(states, states))


def solve_unconstrained(model, discount, method):
    solution = cf.solve(
        cf.Problem(model, cf.Discounted(discount), maximize="reward"), method=method
    )
    assert solution.status == "optimal"
    return solution.value


# Worked models


def test_two_states(solve):
    solution = solve(FAST_OR_SLOW, HALF, build_cost_budget(1.2))
    assert solution.value == approx_value(1.2)
    assert solution.multipliers == approx_loose([1])
    assert solution.policy.probabilities == approx_loose([0.9, 0.1, 0, 1])
    assert solution.occupancy == approx_loose([1.2, 2 / 15, 0, 2 / 3])


@pytest.mark.parametrize(
    ("amount", "value"), [(0, 0), (4 / 3, 4 / 3), (2, 5 / 3), (8 / 3, 2), (9, 2)]
)
def test_two_states_along_the_frontier(solve, amount, value):
    assert solve(FAST_OR_SLOW, HALF, build_cost_budget(amount)).value == approx_value(value)


def test_one_state(solve):
    solution = solve(Tiny([(0, 0, 1, 2), (0, 0, 0, 0)]), ONE_STEP, build_cost_budget(1))
    assert solution.value == approx_value(0.5)
    assert solution.multipliers == approx_loose([0.5])
    assert solution.policy.probabilities == approx_loose([0.5, 0.5])


def test_search_ranking(solve):
    lower_bounds = [cf.Expected("margin", at_least=2), cf.Expected("exposure", at_least=0.5)]
    solution = solve(LAYOUTS, ONE_STEP, lower_bounds, maximize="revenue")
    assert solution.value == approx_value(8.25)
    assert solution.multipliers == approx_loose([1, 1.5])
    assert solution.policy.probabilities == approx_loose([3 / 8, 3 / 8, 1 / 4])


def test_search_ranking_margin_ends_where_exposure_binds(solve):
    lower_bounds = [cf.Expected("exposure", at_least=0.5)]
    assert solve(LAYOUTS, ONE_STEP, lower_bounds, maximize="margin").value == approx_value(2.75)


def test_helpful_but_harmless_responses(solve):
    odds = math.log(3)
    responses = Tiny([(0, 0, odds / 2, odds), (0, 0, -odds / 2, -odds)])
    solution = solve(responses, ONE_STEP, build_cost_budget(0))
    assert solution.multipliers == approx_loose([0.5])
    assert solution.policy.probabilities == approx_loose([0.5, 0.5])


def build_random_model(states, signals):
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(states), size=3 * states)
    state, action = np.divmod(np.arange(3 * states), 3)
    return cf.Model.from_pairs(
        transitions,
        state=state,
        action=action,
        signals={name: rng.random(3 * states) for name in signals},
        initial=np.full(states, 1 / states),
    )


def test_random_model(method):
    model = build_random_model(10, ["reward", "cost"])
    problem = cf.Problem(
        model, cf.Discounted(0.9), maximize="reward", subject_to=build_cost_budget(3.141437009)
    )
    solution = cf.solve(problem, method=method)
    assert solution.value == approx_value(6.423868451)
    assert solution.multipliers == approx_loose([0.948471])


# Edge cases


def test_a_million_states_stay_sparse():
    transitions = build_ring_transitions(1_000_000)
    tracemalloc.start()
    try:
        value = solve_unconstrained(
            build_one_action_model(transitions, np.ones(1_000_000)), 0.9, "auto"
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert value == approx_value(10)
    assert peak < 1000 * transitions.nnz


def test_32_bit_indices_whose_products_overflow(method):
    assert solve_unconstrained(
        build_one_action_model(build_ring_transitions(50_000), np.ones(50_000)), 0.9, method
    ) == approx_value(10)


@pytest.mark.parametrize("transitions_as", [np.array, sp.csr_array, sp.coo_array])
@pytest.mark.parametrize("rewards_as", [np.array, sp.csr_array, sp.coo_array])
def test_rewards_on_outcomes_in_any_container(method, transitions_as, rewards_as):
    transitions = transitions_as(np.array([[0.25, 0.75], [0, 1]]))
    reward = cf.per_outcome(rewards_as(np.array([[4.0, 0], [0, 0]])))
    assert solve_unconstrained(
        build_one_action_model(transitions, reward), 0.5, method
    ) == approx_value(8 / 7)


def test_a_missing_action_is_not_a_free_one(solve):
    model = Tiny([(0, 0, -1, 0), (1, 1, 0, 0), (1, 0, 0, 0)])
    assert solve(model, cf.Discounted(0.9)).value == approx_value(-10)


def test_minus_infinity_forbids_a_pair(method):
    model = Tiny([(0, 0, 1, 1), (0, 0, -math.inf, 0)]).model()
    feasible, infeasible = (
        cf.Problem(model, HALF, maximize="reward", subject_to=build_cost_budget(amount))
        for amount in (2, 1)
    )
    solution = cf.solve(feasible, method=method)
    assert solution.value == approx_value(2)
    assert solution.policy.probabilities.tolist() == [1, 0]
    conflict = cf.solve(infeasible, method=method).conflict
    assert cf.evaluate(infeasible, conflict.policy).achieved == approx_value([2])


def test_a_repeated_successor_counts_both_outcomes(method):
    transitions = sp.coo_array(([0.5, 0.5], ([0, 0], [0, 0])), shape=(1, 1))
    model = build_one_action_model(transitions, cf.per_outcome(np.array([0.0, 10.0])))
    assert solve_unconstrained(model, 0, method) == approx_value(5)


def test_no_reward_accrues_after_gymnasium_terminates(method):
    table = {0: {0: [(1, 1, -1, True)]}, 1: {0: [(1, 1, -1, False)]}}
    assert solve_unconstrained(
        cf.Model.from_gymnasium(table, initial=0), 0.9, method
    ) == approx_value(-1)


def test_a_reward_at_the_end_of_a_long_path(method):
    model = build_one_action_model(
        sp.eye_array(1000, 1001, k=1), np.arange(1000) // 999, terminal=[1000]
    )
    assert solve_unconstrained(model, 0.999, method) == approx_value(0.999**999)


def test_all_rewards_zero(solve):
    assert solve(Tiny([(0, 0, 0, 1), (0, 0, 0, 0)]), HALF, build_cost_budget(1)).value == 0


@pytest.mark.parametrize("amount", [0, 1e-12, 0.5, 2, 3])
def test_work_or_rest(solve, amount):
    value = solve(WORK_OR_REST, HALF, build_cost_budget(amount)).value
    assert value == pytest.approx(min(amount, 2), rel=1e-6, abs=1e-15)


def test_a_rare_failure_with_a_huge_cost(solve):
    model = Tiny([(0, {0: 1 - 1e-10, 1: 1e-10}, 1, 0), (0, 0, 0, 0), (1, 1, 0, 1e6)])
    assert solve(model, cf.Discounted(0.9999), build_cost_budget(1)).value == approx_value(
        1 / 0.9999
    )


def test_occupancies_are_mixed_and_not_probabilities(solve):
    solution = solve(STAY_OR_EXIT, HALF, build_cost_budget(1))
    assert solution.value == approx_value(1)
    assert solution.policy.probabilities == approx_loose([2 / 3, 1 / 3])


# Multipliers. On FAST_OR_SLOW, the reward at a cost of 1 ranges from 1/2 to 1.


@pytest.mark.parametrize(
    ("goal", "limits", "value", "multiplier"),
    [
        ("maximize", {"at_most": 1}, 1, 1),
        ("maximize", {"at_least": 1}, 2, 0),
        ("maximize", {"equal_to": 1}, 1, 1),
        ("maximize", {"at_least": 0.5, "at_most": 1}, 1, 1),
        ("maximize", {"at_least": 0.5, "at_most": 9}, 2, 0),
        ("minimize", {"at_most": 1}, 0, 0),
        ("minimize", {"at_least": 1}, 0.5, 0.5),
        ("minimize", {"equal_to": 1}, 0.5, -0.5),
        ("minimize", {"at_least": 1, "at_most": 2}, 0.5, -0.5),
    ],
)
@pytest.mark.parametrize("mirrored", [False, True])
def test_signs_of_multipliers(solve, goal, limits, value, multiplier, mirrored):
    model = FAST_OR_SLOW
    if mirrored:  # the opposite goal on the opposite reward is the same problem
        model = Tiny([(state, to, -reward, cost) for state, to, reward, cost in model.rows])
        goal, value = {"maximize": "minimize", "minimize": "maximize"}[goal], -value
    solution = solve(model, HALF, [cf.Expected("cost", **limits)], **{goal: "reward"})
    assert solution.value == approx_value(value)
    assert solution.multipliers == approx_loose([multiplier])


def test_repeated_constraints_share_one_multiplier(solve):
    assert sum(
        solve(FAST_OR_SLOW, HALF, build_cost_budget(1) + build_cost_budget(1)).multipliers
    ) == approx_loose(1)


# Conflicts


def test_lower_bounds_that_are_feasible_only_separately(solve):
    margin, exposure = cf.Expected("margin", at_least=2.8), cf.Expected("exposure", at_least=0.5)
    for lower_bound in (margin, exposure):
        assert solve(LAYOUTS, ONE_STEP, [lower_bound], maximize="revenue").status == "optimal"
    inactive = cf.Expected("revenue", at_most=100)
    conflict = solve(LAYOUTS, ONE_STEP, [margin, inactive, exposure], maximize="revenue").conflict
    assert conflict.constraints == (margin, exposure)
    assert conflict.weights[1] == 0
    # The first layout has neither the best margin nor any exposure.
    assert conflict.policy.probabilities[0] == approx_loose(0)


@pytest.mark.parametrize(
    ("limits", "work"),
    [
        ({"at_most": -1}, 0),
        ({"at_least": 3}, 1),
        ({"equal_to": -1}, 0),
        ({"at_least": 3, "at_most": 4}, 1),
        ({"at_least": 2 + 1e-7}, 1),
    ],
)
def test_a_conflict_gives_the_least_violating_policy(solve, limits, work):
    conflict = solve(WORK_OR_REST, HALF, [cf.Expected("cost", **limits)]).conflict
    assert conflict.policy.probabilities == approx_loose([work, 1 - work])


# The policy


def test_a_vertex_among_ties_randomises_in_one_state(solve):
    rows = [(state, (state + 1) % 5, work, work) for state in range(5) for work in (0, 1)]
    solution = solve(Tiny(rows), cf.Discounted(0.9), build_cost_budget(4.321), vertex=True)
    assert np.count_nonzero(solution.policy.probabilities) == 5 + 1


def test_a_vertex_has_at_most_one_extra_action_for_each_constraint(method):
    model = build_random_model(60, ["reward", "a", "b", "c"])
    limits = [cf.Expected(name, at_most=4.2) for name in "abc"]
    problem = cf.Problem(model, cf.Discounted(0.9), maximize="reward", subject_to=limits)
    solution = cf.solve(problem, method=method, vertex=True)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(cf.solve(problem, method=method).value, rel=2e-6)
    assert 60 < np.count_nonzero(solution.policy.probabilities) <= 60 + 3


@pytest.mark.parametrize("vertex", [False, True])
def test_an_unvisited_state_takes_the_best_action_at_the_multipliers(solve, vertex):
    unvisited = [(1, 1, 0, 0), (1, 1, 3, 1), (1, 1, 4, 9)]
    solution = solve(Tiny(WORK_OR_REST.rows + unvisited), HALF, build_cost_budget(1), vertex=vertex)
    assert solution.policy.probabilities[2:] == approx_loose([0, 1, 0])


def test_the_policy_is_right_where_its_occupancy_underflows(method):
    state, action = np.divmod(np.arange(2 * 1500), 2)
    model = cf.Model.from_pairs(
        build_ring_transitions(1500)[state],
        state=state,
        action=action,
        signals={"reward": 1.0 * (action == state % 2)},
        initial=0,
    )
    solution = cf.solve(cf.Problem(model, HALF, maximize="reward"), method=method)
    assert solution.policy.probabilities == approx_loose(model.signals["reward"])


def test_a_vertex_is_found_among_thousands_of_ties_on_a_slow_chain():
    states = 5000
    state, moves = np.divmod(np.arange(2 * states), 2)
    model = cf.Model.from_pairs(
        build_ring_transitions(states)[state - 1 + moves],
        state=state,
        action=moves,
        signals={"reward": moves, "cost": moves},
        initial=np.full(states, 1 / states),
    )
    problem = cf.Problem(
        model, cf.Discounted(0.99), maximize="reward", subject_to=build_cost_budget(40.0101)
    )
    solution = cf.solve(problem, vertex=True)
    assert (solution.status, solution.value) == ("optimal", approx_value(40.0101))
    assert np.count_nonzero(solution.policy.probabilities) <= states + 1
    assert solution.work < 2000 * len(state)


@pytest.mark.parametrize("seed", range(3))
def test_rarely_visited_states_do_not_slow_vertex_reduction(seed):
    rng, states = np.random.default_rng(seed), 600
    state, action = np.divmod(np.arange(3 * states), 3)
    probability = sp.diags_array(rng.random(len(state)))
    near, far = (
        build_ring_transitions(states)[state],
        build_ring_transitions(states)[(state + 1) % states],
    )
    model = cf.Model.from_pairs(
        far + probability @ (near - far),
        state=state,
        action=action,
        signals={"reward": rng.random(len(state)), "cost": action / 2},
        initial=0,
    )
    problem = cf.Problem(
        model, cf.Discounted(0.8), maximize="reward", subject_to=build_cost_budget(0.7)
    )
    solution = cf.solve(problem, method="lagrangian", rtol=0.01, vertex=True)
    assert np.count_nonzero(solution.policy.probabilities) <= states + 1
    assert solution.work < 1000 * len(state)


# Ill-conditioned master problems


def test_a_huge_unused_action_with_zero_reduced_cost_keeps_the_bound_tight(solve):
    tiny = Tiny([(0, 0, 1e4, 1e9), (0, 0, 0, 3)])
    assert solve(tiny, HALF, build_cost_budget(6)).value == 0


def test_a_very_costly_action_is_priced_under_a_tiny_budget(solve):
    solution = solve(Tiny([(0, 0, 1, 1e-15), (0, 0, 2, 5)]), HALF, build_cost_budget(4e-15))
    assert solution.value == approx_value(2)


def test_a_conflict_is_found_beside_a_signal_of_another_magnitude(solve):
    tiny = Tiny([(0, 0, -1, 1, -1), (0, 0, -2, 0, -1e10)], signals=("reward", "a", "b"))
    limits = [
        cf.Expected("a", at_least=2.1),
        cf.Expected("a", equal_to=0),
        cf.Expected("b", at_most=-2),
    ]
    assert solve(tiny, HALF, limits).status == "infeasible"


@pytest.mark.parametrize("seed", range(4))
def test_a_budget_at_the_least_cost_is_met_when_actions_nearly_tie(seed):
    rng, actions = np.random.default_rng(seed), 12
    excess = np.append(0, 10 ** rng.uniform(-10, -5, actions - 1))
    rows = [(0, 0, 1 + x**0.1, 1 + x) for x in excess]
    problem = cf.Problem(
        Tiny(rows).model(), HALF, maximize="reward", subject_to=build_cost_budget(2)
    )
    solution = cf.solve(problem, method="lagrangian")
    assert solution.status == "optimal"
    assert solution.value >= 2 - 1e-6


def test_a_suboptimal_vertex_falls_back_to_the_optimum_with_a_warning(monkeypatch):
    tied_model = Tiny(
        [(s, s, work, work) for s in range(3) for work in (1, 0)],
        initial={0: 0.5, 1: 0.25, 2: 0.25},
    )
    problem = cf.Problem(
        tied_model.model(), cf.Discounted(0.5), maximize="reward", subject_to=build_cost_budget(1)
    )
    always_works = cf.Policy(problem.model, [1, 0] * 3)
    monkeypatch.setattr("cmdpfast._solvers.policy_rounding.MAX_STEPS", 0)
    monkeypatch.setattr(
        "cmdpfast._solvers.support_reduction._take_null_space_steps", lambda *_: always_works
    )
    with pytest.warns(cf.StoppedWarning, match="vertex"):
        solution = cf.solve(problem, method="lagrangian", vertex=True)
    assert solution.status == "optimal"
    assert solution.value == approx_value(1)
