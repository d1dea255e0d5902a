"""The validation set: families with shuffled states, and five budgets each.

Each takes the approximate number of states. The budgets are the costs of one low-cost policy,
so they are feasible, and the unconstrained optimum violates them.
"""

from dataclasses import replace
from itertools import product
from math import isqrt

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator, bicgstab
from scipy.stats import binom

from bench.builders import shuffle_states
from bench.cases import Case


def build_network(states):
    """Arrivals are rejected or routed to one of two stations that feed a third, at two speeds."""
    side = round(states ** (1 / 3))
    settings = np.array(list(product(range(3), range(4))))
    state, action = _enumerate_pairs(side**3, len(settings))
    route, fast_station = settings[action].T
    queues = np.array(np.unravel_index(state, (side,) * 3))
    has_capacity, busy = queues < side - 1, queues > 0
    speed = np.array([[0.08], [0.11], [0.16]]) * (1 + 0.7 * (fast_station == np.c_[1:4]))
    probabilities = [
        0.25 * (route == 1) * has_capacity[0],
        0.25 * (route == 2) * has_capacity[1],
        speed[0] * busy[0] * has_capacity[2],
        speed[1] * busy[1] * has_capacity[2],
        speed[2] * busy[2],
    ]
    probabilities = np.array([*probabilities, 1 - sum(probabilities)]).T
    steps = np.array([side**2, side, 1 - side**2, 1 - side, -1, 0])
    costs = [*queues, (speed**2).sum(axis=0), fast_station == 3]
    transitions = _build_transitions(
        state[:, None] + steps * (probabilities > 0), probabilities, side**3
    )
    return _build_case(state, transitions, probabilities[:, 4], costs, 0.998, start=0)


def build_drone(states):
    """Survey a windy grid at two speeds, with budgets on energy and four protected areas."""
    rng, side = np.random.default_rng(1), isqrt(states)
    strides = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (3, 0), (0, 3), (-3, 0), (0, -3)])
    state, action = _enumerate_pairs(side**2, len(strides))
    coordinates = np.array(np.divmod(np.arange(side**2), side))

    def draw_field():
        waves = rng.normal(0, 0.08, (8, 2)) @ coordinates + rng.uniform(0, 7, (8, 1))
        return (1 / (1 + np.exp(-np.sin(waves).sum(axis=0))))[state]

    east, north = 0.3 * draw_field(), 0.3 * draw_field()
    probabilities = np.array([east, 0.3 - east, north, 0.3 - north, np.full(len(state), 0.4)]).T
    gusts = strides[[1, 3, 2, 4, 0]]
    x, y = (coordinates.T[state, None] + strides[action, None] + gusts).clip(0, side - 1).T
    effort, interest = np.abs(strides).sum(axis=1)[action], draw_field()
    costs = [effort**2, *(interest * draw_field() * (1 + effort) for _ in range(4))]
    transitions = _build_transitions((x * side + y).T, probabilities, side**2)
    return _build_case(state, transitions, interest * np.sqrt(1 + effort), costs, 0.995)


def build_replacement(states):
    """Three parts wear at their own rates; run gently or hard, or stop to replace one."""
    side = round(states ** (1 / 3))
    state, action = _enumerate_pairs(side**3, 5)
    wear = np.array(np.unravel_index(state, (side,) * 3))
    replaced, hard = action == np.c_[2:5], action == 1
    successors, probabilities = 0, 1
    for part, jump in enumerate(np.array(list(product(range(3), repeat=3))).T):
        level = np.where(replaced[part], 0, wear[part])[:, None]
        rate = (0.1 + 0.06 * part) * (1 + hard)
        successors = successors * side + np.minimum(level + jump, side - 1)
        probabilities = probabilities * binom.pmf(range(3), 2, rate[:, None])[:, jump]
    output = (action < 2) * (1 + 0.6 * hard) * (1 - (wear / side) ** 2).prod(axis=0)
    costs = [*replaced, hard, output * wear.mean(axis=0) / side]
    transitions = _build_transitions(successors, probabilities, side**3)
    return _build_case(state, transitions, output, costs, 0.99, start=0, cost_aversion=1.5)


def build_hubs(states):
    """A random graph with heavy tails in its actions, its outcomes and its arrivals."""
    rng = np.random.default_rng(2)
    state = np.repeat(np.arange(states), rng.zipf(1.9, states).clip(max=60) + 1)
    widths = rng.zipf(1.7, len(state)).clip(max=200) + 1
    row = np.repeat(np.arange(len(state)), widths)
    weights = rng.exponential(size=len(row))
    successors = (states * rng.random(len(row)) ** 4).astype(int)
    transitions = sp.csr_array(
        (weights / np.bincount(row, weights)[row], (row, successors)), (len(state), states)
    )
    reward = rng.lognormal(0, 0.5, len(state))
    costs = reward * rng.gamma(2, size=(5, len(state)))
    return _build_case(state, transitions, reward, costs, 0.98, cost_aversion=0.3)


def build_reservoir(states):
    """Release water for power over a year of uncertain inflow, within a budget for each season."""
    weeks = min(52, isqrt(states) // 2)
    levels = states // weeks
    state, action = _enumerate_pairs(levels * weeks, 4)
    level, week = np.divmod(state, weeks)
    release = np.minimum(8 * action, level)
    inflow, angle = np.arange(25), 2 * np.pi * np.arange(weeks) / weeks
    probabilities = binom.pmf(inflow, 24, 0.4 + 0.25 * np.sin(angle)[:, None])[week]
    filled = np.minimum((level - release)[:, None] + inflow, levels - 1)
    successors = filled * weeks + ((week + 1) % weeks)[:, None]
    income = release**0.8 * (1.3 + np.cos(angle)[week]) * (1 + level / levels)
    costs = [*(release * (4 * week // weeks == np.c_[:4])), release**2]
    transitions = _build_transitions(successors, probabilities, levels * weeks)
    return _build_case(state, transitions, income, costs, 0.997, cost_aversion=0.8, period=weeks)


VALIDATION_FAMILIES = {
    build.__name__.removeprefix("build_"): build
    for build in (build_network, build_drone, build_replacement, build_hubs, build_reservoir)
}


def _enumerate_pairs(states, actions):
    return np.divmod(np.arange(states * actions), actions)


def _build_transitions(successors, probabilities, states):
    """Transitions from two (rows, outcomes) tables."""
    row, outcome = np.nonzero(probabilities)
    entries = (probabilities[row, outcome], (row, successors[row, outcome]))
    return sp.csr_array(entries, (len(probabilities), states))


def _build_case(
    state, transitions, reward, costs, discount, start=None, cost_aversion=0.5, period=1
):
    """Shuffle the states, and set the budgets from a policy that is a softmin of the costs."""
    states = transitions.shape[1]
    initial = np.ones(states) if start is None else np.arange(states) == start
    case = Case(
        np.searchsorted(state, np.arange(states + 1)),
        transitions,
        reward,
        np.array(costs, float),
        np.zeros(len(costs)),
        initial / initial.sum(),
        "discounted",
        discount,
    )
    case = shuffle_states(case)
    relative_costs = (case.costs / case.costs.mean(axis=1, keepdims=True)).sum(axis=0)
    weights = np.exp(-cost_aversion * relative_costs)
    constraint_values = _compute_costs(
        case, weights / np.bincount(case.state, weights)[case.state], period
    )
    # A little slack, then rounding, so that the evaluation's last digits do not change the case.
    return replace(
        case, budgets=np.array([float(f"{1.001 * cost:.5g}") for cost in constraint_values])
    )


def _compute_costs(case, policy, period):
    """A policy's costs, by SciPy alone. BiCGStab stalls on a cycle, so it takes whole periods."""
    choice = sp.csr_array((policy, np.arange(len(policy)), case.state_ptr))
    step = case.discount * (choice @ case.transitions).T
    first_period = case.initial
    for _ in range(period - 1):
        first_period = case.initial + step @ first_period
    balance = aslinearoperator(sp.eye_array(case.states)) - aslinearoperator(step) ** period
    guess = np.random.default_rng(0).random(case.states)  # a sparse residual can break BiCGStab
    state_occupancy, _ = bicgstab(
        balance, first_period, guess / case.states, rtol=1e-10, maxiter=5000
    )
    assert np.abs(state_occupancy - step @ state_occupancy - case.initial).sum() < 1e-7
    return case.costs @ (state_occupancy[case.state] * policy)
