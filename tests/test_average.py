"""Long-run averages with known optima. `solve` also checks each against the exact oracle."""

import numpy as np
import pytest

import cmdpfast as cf
from guarantees import approx_loose, approx_value
from tiny import STAY_OR_EXIT, TWO_CYCLE, Tiny, build_cost_budget

AVERAGE = cf.Average()
# The two-state model and the queue are Example 7.16 and Section 7.10.4 of
# github.com/martyput/MDP_book. Here the cost is time spent in the first state.
TWO_STATES = Tiny(
    [(0, {0: 0.8, 1: 0.2}, 3, 1), (0, 1, -5, 1), (1, 1, -5, 0), (1, {0: 0.4, 1: 0.6}, 2, 0)]
)


def test_two_states_unconstrained(solve):
    assert solve(TWO_STATES, AVERAGE).value == approx_value(8 / 3)


def test_two_states_with_half_the_time_in_the_first(solve):
    solution = solve(TWO_STATES, AVERAGE, build_cost_budget(0.5))
    assert solution.value == approx_value(1.5)
    assert solution.multipliers == approx_loose([7])
    assert solution.policy.probabilities == approx_loose([0.75, 0.25, 0, 1])


def build_queue_problem(states, limit):
    """A queue with three speeds, and a limit on the fraction of time at the fastest."""
    length, action = np.divmod(np.arange(3 * states), 3)
    speed = action + 1
    arrive, serve = 0.35 * (length < states - 1), 0.2 * speed * (length > 0)
    transitions = np.zeros((3 * states, states))
    for change, probability in ((1, arrive), (-1, serve), (0, 1 - arrive - serve)):
        transitions[np.arange(3 * states), (length + change) % states] += probability
    signals = {"cost": length**2 + 5 * speed**3, "fast": 1.0 * (speed == 3)}
    model = cf.Model.from_pairs(transitions, state=length, action=speed, signals=signals, initial=0)
    limits = [] if limit is None else [cf.Expected("fast", at_most=limit)]
    return cf.Problem(model, AVERAGE, minimize="cost", subject_to=limits)


def compute_queue_occupancy(probabilities):
    """The stationary probability of each (length, speed), by detailed balance."""
    departures = probabilities[1:] @ [0.2, 0.4, 0.6]
    weights = np.cumprod([1, *(0.35 / departures)])
    return probabilities * weights[:, None] / weights.sum()


@pytest.mark.parametrize(
    ("limit", "cost", "multipliers", "randomisations"),
    [
        (None, 60.265821, [], {}),
        (0.15, 60.459465, [34.3073], {6: 0.22878}),
        (0.10, 62.852039, [77.0754], {7: 0.79460}),
    ],
)
def test_queue_with_a_choice_of_speed(method, limit, cost, multipliers, randomisations):
    solution = cf.solve(build_queue_problem(21, limit), method=method, rtol=1e-10)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(cost, abs=1e-6)
    assert solution.multipliers == approx_loose(multipliers)
    table = solution.policy.probabilities.reshape(21, 3)
    randomised = np.flatnonzero(table.max(axis=1) < 1 - 1e-4)
    assert randomised.tolist() == list(randomisations)
    assert table[randomised, 1] == approx_loose(list(randomisations.values()))


def test_a_long_queue_is_served_where_its_occupancy_underflows(method):
    problem = build_queue_problem(201, 0.15)
    solution = cf.solve(problem, method=method)
    table = solution.policy.probabilities.reshape(201, 3)
    occupancy = compute_queue_occupancy(table)
    cost = occupancy.ravel() @ problem.model.signals["cost"]
    assert solution.status == "optimal"
    assert cost <= 60.4907
    assert solution.value == pytest.approx(cost, rel=1e-9)
    assert occupancy[:, 2].sum() <= 0.15 * (1 + 1e-9)
    assert table[10:190, 2] == approx_loose(np.ones(180))


def test_monitoring_two_regions(solve):
    """Calvo-Fullana et al. (2024): an optimal vertex of the unichain LP is infeasible here."""
    hub = [(0, 1, 1, 0, 0), (0, 2, 1, 0, 0)]
    regions = [(1, 1, 0, 1, 0), (1, 0, 0, 1, 0), (2, 2, 0, 0, 1), (2, 0, 0, 0, 1)]
    lower_bounds = [cf.Expected(name, at_least=1 / 3) for name in ("left", "right")]
    solution = solve(Tiny(hub + regions, ("reward", "left", "right")), AVERAGE, lower_bounds)
    assert solution.value == approx_value(1 / 3)
    assert solution.multipliers == approx_loose([1, 1])


def test_a_periodic_chain(solve):
    assert solve(TWO_CYCLE, AVERAGE).value == approx_value(0.5)


def test_gains_that_differ_by_state(solve):
    solution = solve(Tiny([(0, {1: 0.5, 2: 0.5}, 0, 0), (1, 1, 1, 0), (2, 2, 0, 0)]), AVERAGE)
    assert solution.value == approx_value(0.5)
    assert solution.bound == approx_value(0.5)
    assert solution.certificate.gains[1:] == approx_loose([1, 0])


def test_several_recurrent_classes_need_initial_randomisation(solve):
    solution = solve(
        Tiny([*STAY_OR_EXIT.rows, (1, 1, 0, 0), (2, 2, 9, 0)]), AVERAGE, build_cost_budget(0.5)
    )
    assert solution.value == approx_value(0.5)
    assert sorted(solution.policy.weights) == approx_loose([0.5, 0.5])


def test_a_terminal_state_has_zero_gain(solve):
    assert solve(Tiny([(0, 0, -1, 0), (0, 1, -100, 0)]), AVERAGE).value == approx_value(0)


def test_a_rare_exit_is_eventually_taken(solve):
    model = Tiny([(0, 0, 1, 0), (0, {0: 1 - 1e-10, 1: 1e-10}, 0, 0), (1, 1, 2, 0)])
    assert solve(model, AVERAGE).value == approx_value(2)


def test_an_unreachable_class_cannot_meet_a_budget(solve):
    assert (
        solve(Tiny([(0, 0, 1, 1), (1, 1, 1, 0)]), AVERAGE, build_cost_budget(0.5)).status
        == "infeasible"
    )


def test_an_unvisited_state_moves_to_the_best_class(solve):
    model = Tiny([(0, 0, 1, 0), (1, 1, 0, 0), (1, 0, -5, 0), (1, 2, 5, 0)])
    assert solve(model, AVERAGE).policy.probabilities == approx_loose([1, 0, 1, 0])


def test_a_metastable_queue(method):
    rows = []
    for state in range(1000):
        for speed in (1, 2, 3):
            down, up = 0.2 * speed * (state > 0) / (1 + (state > 500)), 0.39 * (state < 999)
            moves = {state - 1: down, state: 1 - down - up, state + 1: up}
            moves = {to: probability for to, probability in moves.items() if probability}
            rows.append((state, moves, -state - 5 * speed**3, state >= 20))
    model = Tiny(rows).model()
    unconstrained = cf.Problem(model, AVERAGE, maximize="reward")
    solution = cf.solve(unconstrained, method=method)
    assert solution.value == approx_value(-53.0922449)
    # By detailed balance. Slow service near the full queue would make it metastable.
    speed = solution.policy.probabilities.reshape(-1, 3) @ [1, 2, 3]
    logs = np.log(0.39 / (0.2 * speed / (1 + (np.arange(1000) > 500)))).cumsum()
    assert logs[500:].max() < logs[:500].max() - 50
    problem = cf.Problem(model, AVERAGE, maximize="reward", subject_to=build_cost_budget(0))
    conflict = cf.solve(problem, method=method).conflict
    assert conflict.violation == pytest.approx(0.65**20, rel=1e-4)


def test_a_high_reward_action_with_a_rare_exit_to_a_low_gain_class(solve):
    slow = {0: 1 - 1e-12, 2: 1e-12}
    tiny = Tiny([(0, 1, -0.3, 0), (1, 0, 0.1, 0), (1, slow, 1, 0), (2, 2, -1, 0)])
    assert solve(tiny, AVERAGE).value == approx_value(-0.1)
