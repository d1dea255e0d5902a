"""Small cases for `test_gates`, one for each structure that the solver has a method for."""

from functools import partial
from math import isqrt

import numpy as np

from bench import variants
from bench.builders import build_case, enumerate_pairs, index_grid, make_shuffled_builder
from bench.cases import FAMILIES, build_family

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


def build_two_class_queue(states):
    """One server at load 0.9, with a cap on the queue of the slower class."""
    shape = (isqrt(states),) * 2
    state, (first, second), action = enumerate_pairs(shape, 2)
    service_rate = np.choose(action, [0.55, 0.45])
    outcomes = [
        (0.25, index_grid(shape, first + 1, second)),
        (0.2, index_grid(shape, first, second + 1)),
        (service_rate, index_grid(shape, first - 1 + action, second - action)),
        (0.55 - service_rate, state),
    ]
    return build_case(state, outcomes, -first, [(second, 3)], "average", start=0)


def build_three_stations(states):
    """Three queues in series, of which one at a time may be sped up."""
    side = round(states ** (1 / 3))
    shape = (side,) * 3
    state, (x, y, z), action = enumerate_pairs(shape, 4)
    rates = [0.21 + 0.15 * (action == station) for station in (1, 2, 3)]
    outcomes = [
        (0.19, index_grid(shape, x + 1, y, z)),
        (rates[0], index_grid(shape, x - 1, y + (x > 0), z)),
        (rates[1], index_grid(shape, x, y - 1, z + (y > 0))),
        (rates[2], index_grid(shape, x, y, z - 1)),
        (0.81 - sum(rates), state),
    ]
    return build_case(state, outcomes, -(x + y + z), [(action > 0, 0.4)], "average", start=0)


def build_birth_death(states):
    """A pest with logistic growth, which spraying reduces. Each policy is metastable."""
    state, _, spray = enumerate_pairs((states,), 2)
    density = (state + 1) / states
    birth, death = 1.2 * density * (1 - density), (0.3 + 0.35 * spray) * density
    outcomes = [
        (birth, index_grid((states,), state + 1)),
        (death, index_grid((states,), state - 1)),
        (1 - birth - death, state),
    ]
    return build_case(state, outcomes, -density, [(spray, 0.4)], "average", start=states // 2)


def build_renewal(states):
    """A cached copy ages until a refresh succeeds, and refreshes are rare."""
    state, _, refresh = enumerate_pairs((states,), 2)
    outcomes = [(0.5 * refresh, 0), (1 - 0.5 * refresh, index_grid((states,), state + 1))]
    return build_case(state, outcomes, -np.sqrt(state), [(refresh, 7 / states)], "average", start=0)


def build_stopping(states):
    """Sell an asset whose price walks with a slight upward drift, within a holding time."""
    state, _, sell = enumerate_pairs((states,), 2)
    sold = states - 1
    outcomes = [
        (probability, np.where(sell, sold, index_grid((sold,), state + step)))
        for probability, step in ((0.52, 1), (0.48, -1))
    ]
    payoff = sell * np.maximum(state / states - 0.5, 0)
    return build_case(state, outcomes, payoff, [(1 - sell, 0.2)], 0.9999, states // 2, [sold])


def _build_slippery_grid(states, slip):
    shape = (isqrt(states),) * 2
    state, cell, action = enumerate_pairs(shape, 4)
    outcomes = [
        (probability, index_grid(shape, *(cell + MOVES[(action + turn) % 4].T)))
        for probability, turn in ((1 - slip, 0), (slip / 2, 1), (slip / 2, 3))
    ]
    return state, cell / shape[0], outcomes


def build_lake(states, constrained, slip=0.5, hole_density=0.04):
    """Maximise the probability of crossing between holes. Without the budget, most actions tie."""
    state, _, outcomes = _build_slippery_grid(states, slip)
    goal = state[-1]
    holes = np.flatnonzero(np.random.default_rng(5).random(goal) < hole_density)
    reward = sum(probability * (successor == goal) for probability, successor in outcomes)
    limits = [(1, 4 * isqrt(states))] * constrained
    return build_case(state, outcomes, reward, limits, "total", 0, [*holes[holes > 2], goal])


def build_savings(states):
    """Choose next period's assets. All pairs with one choice and one income have equal rows."""
    shape = (states // 2, 2)
    state, (level, income), action = enumerate_pairs(shape, 21)
    saved = np.clip(level + max(1, shape[0] // 200) * (action - 10), 0, shape[0] - 1)
    consumption = 0.6 + income + 10 * (1.02 * level - saved) / shape[0]
    outcomes = [(0.85, 2 * saved + income), (0.15, 2 * saved + 1 - income)]
    return build_case(state, outcomes, np.log(consumption), [(-level / shape[0], -0.5)], 0.95)


def build_zones(states):
    """Gather in a corner of a grid, with a cap on the time in each of 64 zones."""
    state, (x, y), outcomes = _build_slippery_grid(states // 4, 0.3)
    zone = 8 * (8 * x).astype(int) + (8 * y).astype(int)
    limits = [(zone == index, 3 / 64) for index in range(64)]
    return build_case(state, outcomes, -np.hypot(x, y), limits, 0.995)


def build_dense_budgets(states):
    """A random graph with 50 budgets, each on a cost of every pair."""
    rng = np.random.default_rng(6)
    state, _, _ = enumerate_pairs((states // 4,), 3)
    outcomes = [(p, rng.integers(states // 4, size=len(state))) for p in (0.5, 0.3, 0.2)]
    limits = [(rng.random(len(state)), 0.485) for _ in range(50)]
    return build_case(state, outcomes, rng.random(len(state)), limits, 0.9)


def build_finite_terrain(states):
    return variants.convert_to_finite_horizon(build_family("terrain-3", states // 10), 20)


CASES = {name: partial(build_family, name) for name in FAMILIES} | {
    "shuffled-terrain-1": make_shuffled_builder(partial(build_family, "terrain-1")),
    "shuffled-two-class-queue": make_shuffled_builder(build_two_class_queue),
    "three-stations": build_three_stations,
    "birth-death": build_birth_death,
    "shuffled-renewal": make_shuffled_builder(build_renewal),
    "stopping": build_stopping,
    "lake": partial(build_lake, constrained=True),
    "lake-with-ties": partial(build_lake, constrained=False),
    "distant-goal": partial(build_lake, constrained=False, slip=0.1, hole_density=0.2),
    "savings": build_savings,
    "zones": build_zones,
    "dense-budgets": build_dense_budgets,
    "finite-terrain-3": build_finite_terrain,
    "clock-in-state": lambda states: variants.add_clock(build_finite_terrain(states)),
}
"""Each takes the approximate number of states, which those with costly solves reduce."""
