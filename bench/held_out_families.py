"""Families that are only measured: never profile or tune the solver on them.

Each takes the approximate number of states. `HELD_OUT_FAMILIES` are discounted, and
`tuning_families` has the other half of their draw. `SLOWLY_MIXING_FAMILIES` have long diameters.
"""

from functools import partial
from itertools import product
from math import isqrt, log2

import numpy as np
from scipy.stats import binom

from bench.builders import (
    build_case,
    enumerate_pairs,
    index_grid,
    interpolate_linearly,
    make_shuffled_builder,
)


def build_fishery(states):
    """Harvest a stock with random recruitment in four climate regimes (Reed, 1979)."""
    shape = (states // 4, 4)
    state, (level, regime), action = enumerate_pairs(shape, 6)
    stock, effort = (level + 1) / shape[0], action / 8
    escapement = stock * (1 - effort)
    growth = 1.4 + 0.2 * regime
    recruitment = growth * escapement / (1 + (growth - 1) * escapement / 0.8)
    outcomes = [
        (
            binom.pmf(shock, 4, 0.5) * weight * regime_probability,
            index_grid(shape, next_level, (regime + regime_step) % 4),
        )
        for shock in range(5)
        for weight, next_level in interpolate_linearly(
            recruitment * np.exp(0.12 * (shock - 2)) * shape[0] - 1
        )
        for regime_step, regime_probability in enumerate((0.85, 0.15))
    ]
    limits = [(effort, 0.15), (effort**2 * (regime < 2), 0.008)]
    return build_case(state, outcomes, stock * effort, limits, 0.95)


def build_car_rental(states):
    """Move cars overnight between two rental sites (Sutton and Barto, 2018, example 4.2)."""
    side = isqrt(states)
    shape = (side, side)
    state, (first, second), action = enumerate_pairs(shape, 5)
    moved = np.clip(action - 2, -second, first)
    first, second = first - moved, second + moved
    outcomes = [
        (
            binom.pmf(i, 4, 0.6) * binom.pmf(j, 4, 0.35),
            index_grid(shape, first + i - 2, second + j - 2),
        )
        for i, j in product(range(5), repeat=2)
    ]
    rentals = 3 * (1 - np.exp(-4 * first / side)) + 4 * (1 - np.exp(-4 * second / side))
    return build_case(state, outcomes, rentals, [(np.abs(moved), 0.5)], 0.98)


def build_gas_storage(states):
    """Trade a stored commodity at a mean-reverting price (Secomandi, 2010)."""
    price_count = round(states ** (1 / 3))
    shape = (states // price_count, price_count)
    state, (level, price_index), action = enumerate_pairs(shape, 7)
    lot = max(1, shape[0] // 100)
    injected = np.clip(lot * (action - 3), -level, shape[0] - 1 - level)
    deviation = price_index / (price_count - 1) - 0.5
    outcomes = [
        (
            binom.pmf(step, 6, 0.5 - 0.15 * deviation),
            index_grid(shape, level + injected, price_index + step - 3),
        )
        for step in range(7)
    ]
    volume = injected / lot
    profit = -np.exp(deviation) * volume - 0.005 * np.abs(volume)
    return build_case(state, outcomes, profit, [(volume**2, 1.0)], 0.999)


def build_sysadmin(states):
    """Reboot machines on a ring, where a failure spreads to a neighbour (Guestrin et al., 2003)."""
    machine_count = round(log2(states))
    state, _, action = enumerate_pairs((2**machine_count,), 4)
    failed = [(state >> machine) & 1 for machine in range(machine_count)]
    outcomes = []
    for machine in range(machine_count):
        failure_rate = 0.04 + 0.25 * failed[machine - 1]
        repair_rate = 0.05 + 0.9 * (action == 1 + 3 * machine // machine_count)
        rate = np.where(failed[machine], repair_rate, failure_rate)
        outcomes.append((rate / machine_count, state ^ (1 << machine)))
    outcomes.append((1 - sum(probability for probability, _ in outcomes), state))
    uptime = 1 - np.average(failed, axis=0, weights=1 + np.arange(machine_count) % 3)
    return build_case(state, outcomes, uptime, [(action > 0, 0.4), (action == 1, 0.08)], 0.995)


def build_pendulum(states):
    """Swing up a pendulum, discretised by interpolation on a grid (Munos and Moore, 2002)."""
    side = isqrt(states)
    shape = (side, side)
    state, (angle_index, speed_index), action = enumerate_pairs(shape, 5)
    angle, torque = 2 * np.pi * angle_index / side, 0.2 * (action - 2)
    speed = 6 * speed_index / (side - 1) - 3
    next_speed = speed + 0.15 * (torque - np.sin(angle) - 0.05 * speed)
    next_angle = angle + 0.15 * next_speed
    outcomes = [
        (angle_weight * speed_weight, index_grid(shape, i % side, j))
        for angle_weight, i in interpolate_linearly(next_angle * side / (2 * np.pi))
        for speed_weight, j in interpolate_linearly((next_speed + 3) * (side - 1) / 6)
    ]
    return build_case(state, outcomes, (1 - np.cos(angle)) / 2, [(torque**2, 0.012)], 0.99)


def build_pursuit(states):
    """Chase a prey that moves at random on a grid with rough ground (Tan, 1993)."""
    side = round(states ** (1 / 4))
    shape = (side,) * 4
    state, (x, y, prey_x, prey_y), action = enumerate_pairs(shape, 5)
    moves = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)])
    next_x, next_y = x + moves[action, 0], y + moves[action, 1]
    outcomes = [(0.2, index_grid(shape, next_x, next_y, prey_x + i, prey_y + j)) for i, j in moves]
    roughness = np.random.default_rng(3).random((side, side))[x, y]
    proximity = 1 / (1 + np.abs(x - prey_x) + np.abs(y - prey_y))
    limits = [(action > 0, 0.45), (roughness * (action > 0), 0.17), (action % 2, 0.17)]
    return build_case(state, outcomes, proximity, limits, 0.92)


def build_parallel_queues(states):
    """Route arrivals to one of two unequal servers at load 0.93, with a cap on the faster queue."""
    length = isqrt(states // 2)
    shape = (2 * length, length)
    state, (first, second), action = enumerate_pairs(shape, 4)
    route, overtime = np.divmod(action, 2)
    second_rate = 0.18 + 0.06 * overtime
    outcomes = [
        (0.447, index_grid(shape, first + 1 - route, second + route)),
        (0.3, index_grid(shape, first - 1, second)),
        (second_rate, index_grid(shape, first, second - 1)),
        (0.253 - second_rate, state),
    ]
    limits = [(overtime, 0.2), (first, 3.0)]
    return build_case(state, outcomes, -(first + 2 * second), limits, "average", start=0)


def build_criss_cross(states):
    """Schedule the shared server of the criss-cross network (Harrison and Wein, 1989)."""
    side = round(states ** (1 / 3))
    shape = (side,) * 3
    state, (direct, upstream, downstream), action = enumerate_pairs(shape, 3)
    transfers = (action == 1) & (upstream > 0) & (downstream < side - 1)
    outcomes = [
        (0.18, index_grid(shape, direct + 1, upstream, downstream)),
        (0.16, index_grid(shape, direct, upstream + 1, downstream)),
        (
            0.42,
            index_grid(shape, direct - (action == 0), upstream - transfers, downstream + transfers),
        ),
        (0.24, index_grid(shape, direct, upstream, downstream - 1)),
    ]
    holding_cost = 2 * direct + upstream + 1.5 * downstream
    return build_case(state, outcomes, -holding_cost, [(upstream, 1.5)], "average", start=0)


def build_cash_balance(states):
    """Steer a cash balance that diffuses by up to two units a step, within a rate of transfers."""
    shape = (states,)
    state, _, action = enumerate_pairs(shape, 3)
    outcomes = [
        (binom.pmf(step, 4, 0.5), index_grid(shape, state + step - 2 + action - 1))
        for step in range(5)
    ]
    deviation = state - states // 3
    holding_cost = np.maximum(deviation, -3 * deviation)
    limits = [(action != 1, 20 / states)]
    return build_case(state, outcomes, -holding_cost, limits, "average", start=0)


def build_gradual_wear(states):
    """Run a machine that wears by small increments, overhaul it to half its wear, or replace it."""
    shape = (states,)
    state, _, action = enumerate_pairs(shape, 3)
    wear = np.choose(action, [state, state // 2, 0])
    outcomes = [
        (probability, index_grid(shape, wear + increment))
        for increment, probability in ((0, 0.3), (1, 0.5), (3, 0.2))
    ]
    limits = [(np.choose(action, [0, 1, 3]), 10 / states)]
    return build_case(state, outcomes, -((state / states) ** 2), limits, "average", start=0)


def build_investment_timing(states):
    """Choose when to invest or abandon as revenue and cost diffuse (McDonald and Siegel, 1986)."""
    cost_count = isqrt(states // 16)
    shape = (16 * cost_count, cost_count)
    state, (revenue, cost), action = enumerate_pairs(shape, 3)
    stopped = np.prod(shape) - 1
    moves = ((0.4, 1, 0), (0.3, -1, 0), (0.15, 0, 1), (0.15, 0, -1))
    outcomes = [
        (probability, np.where(action > 0, stopped, index_grid(shape, revenue + i, cost + j)))
        for probability, i, j in moves
    ]
    surplus = np.exp(2 * revenue / shape[0]) - 1.5 - cost / shape[1]
    payoff = np.choose(action, [0, surplus, 0.05])
    start = index_grid(shape, shape[0] // 3, shape[1] // 2)
    limits = [(action == 0, 0.0004 * shape[0])]
    return build_case(state, outcomes, payoff, limits, 0.9998, start, [stopped])


def build_sequential_test(states):
    """Sample to decide between two close hypotheses, within a mean sample size (Wald, 1947)."""
    shape = (states - 1,)
    state, _, action = enumerate_pairs((states,), 3)
    log_odds_step = 40 / states**0.75
    log_odds = log_odds_step * (state - states // 2)
    belief = (1 + np.tanh(log_odds / 2)) / 2
    up_probability = 0.5 + (belief - 0.5) * np.tanh(log_odds_step / 2)
    outcomes = [
        (probability, np.where(action > 0, states - 1, index_grid(shape, state + step)))
        for probability, step in ((up_probability, 1), (1 - up_probability, -1))
    ]
    accuracy = np.choose(action, [0, belief, 0.8 * (1 - belief)])
    limits = [(action == 0, 3 / log_odds_step**2)]
    return build_case(state, outcomes, accuracy, limits, "total", states // 2, [states - 1])


def build_minefield(states, max_steps_per_side=None):
    """Maximise the probability of crossing a hexagonal grid with mines; waiting is free."""
    side = isqrt(states // 2)
    shape = (2 * side, side)
    state, (x, y), action = enumerate_pairs(shape, 7)
    moves = np.array([(1, 0), (1, 1), (0, 1), (-1, 0), (-1, -1), (0, -1)])
    waits = action == 6
    outcomes = []
    for turn, probability in ((0, 0.6), (1, 0.25), (-1, 0.15)):
        i, j = moves[(action + turn) % 6].T * ~waits
        outcomes.append((probability, index_grid(shape, x + i, y + j)))
    cell_x = np.arange(np.prod(shape)) // side
    is_goal = cell_x == shape[0] - 1
    is_mine = (np.random.default_rng(4).random(len(cell_x)) < 0.07) & (cell_x > 1)
    reward = sum(probability * is_goal[successor] for probability, successor in outcomes)
    limits = [(~waits, max_steps_per_side * side)] if max_steps_per_side else []
    terminal = np.flatnonzero(is_goal | is_mine)
    return build_case(state, outcomes, reward, limits, "total", side // 2, terminal)


HELD_OUT_FAMILIES = {
    "fishery": build_fishery,
    "car_rental": build_car_rental,
    "gas_storage_shuffled": make_shuffled_builder(build_gas_storage),
    "sysadmin_shuffled": make_shuffled_builder(build_sysadmin),
    "pendulum": build_pendulum,
    "pursuit": build_pursuit,
}
SLOWLY_MIXING_FAMILIES = {
    "parallel_queues_shuffled": make_shuffled_builder(build_parallel_queues),
    "criss_cross": build_criss_cross,
    "cash_balance_shuffled": make_shuffled_builder(build_cash_balance),
    "gradual_wear": build_gradual_wear,
    "investment_timing_shuffled": make_shuffled_builder(build_investment_timing),
    "sequential_test": build_sequential_test,
    "minefield": partial(build_minefield, max_steps_per_side=2.3),
    "minefield_unconstrained_shuffled": make_shuffled_builder(build_minefield),
}
