"""Six discounted families from the literature, on which the solver may be profiled and tuned.

Each takes the approximate number of states. Twelve families were written in pairs of similar
discount, and a seeded draw sent one of each pair here and the other to `held_out_families`.
"""

from math import isqrt

import numpy as np
from scipy.stats import binom

from bench.builders import (
    build_case,
    enumerate_pairs,
    index_grid,
    make_shuffled_builder,
)


def build_platelets(states):
    """Order blood platelets that expire after five days, oldest issued first (Nahmias, 1975)."""
    side = round(states ** (1 / 5))
    shape = (side,) * 5
    state, stock, order = enumerate_pairs(shape, side)
    max_demand = 3 * side // 2
    cumulative_stock = stock.cumsum(axis=0)
    outcomes, sold, expired = [], 0, 0
    for demand in range(max_demand + 1):
        probability = binom.pmf(demand, max_demand, 0.35)
        remaining = np.clip(cumulative_stock - demand, 0, stock)
        outcomes.append((probability, index_grid(shape, *remaining[1:], order)))
        sold = sold + probability * np.minimum(cumulative_stock[-1], demand)
        expired = expired + probability * remaining[0]
    limits = [(order > 0, 0.5), (order, 0.35 * side)]
    return build_case(state, outcomes, 4 * sold - order - 2 * expired, limits, 0.96)


def build_energy_harvesting(states):
    """Send packets over a fading channel on harvested energy (Sharma et al., 2010)."""
    side = isqrt(states // 4)
    shape = (side, side, 4)
    state, (queue, battery, channel), action = enumerate_pairs(shape, 5)
    power = np.minimum(action, battery)
    sent = np.minimum(np.rint(np.log2(1 + power * (1 + channel))).astype(int), queue)
    outcomes = [
        (
            arrival_probability * harvest_probability * fading_probability,
            index_grid(shape, queue - sent + arrivals, battery - power + harvest, channel + fading),
        )
        for arrivals, arrival_probability in ((0, 0.45), (3, 0.55))
        for harvest, harvest_probability in ((0, 0.5), (3, 0.5))
        for fading, fading_probability in ((-1, 0.2), (0, 0.6), (1, 0.2))
    ]
    limits = [(power**2, 2.0), (power > 0, 0.55), (power * (channel == 3), 0.35)]
    return build_case(state, outcomes, sent - queue / side, limits, 0.98)


def build_dynamic_pricing(states):
    """Price the seats of one flight after another (Gallego and van Ryzin, 1994)."""
    seat_count = isqrt(states // 2)
    shape = (2 * seat_count, seat_count)
    state, (period, seats), action = enumerate_pairs(shape, 8)
    price = 0.4 + 0.25 * action
    purchase_probability = np.exp(-price / (0.7 + 0.6 * period / shape[0]))
    departs = period == shape[0] - 1
    outcomes, sold = [], 0
    for demand in range(3):
        probability = binom.pmf(demand, 2, purchase_probability)
        successor = index_grid(shape, period + 1, seats - demand)
        outcomes.append((probability, np.where(departs, seat_count - 1, successor)))
        sold = sold + probability * np.minimum(demand, seats)
    limits = [(price > 1.2, 0.3), (sold * price**2, 0.7)]
    return build_case(state, outcomes, price * sold, limits, 0.999, start=seat_count - 1)


def build_loss_link(states):
    """Admit four classes of calls to a link of limited bandwidth (Ross and Tsang, 1989)."""
    side = round(states ** (1 / 4))
    shape = (side,) * 4
    state, calls, action = enumerate_pairs(shape, 8)
    bandwidths = np.array([1, 2, 3, 5])
    free_bandwidth = 7 * side - bandwidths @ calls
    admits = [True, action & 1 > 0, action & 2 > 0, action & 4 > 0]
    outcomes, accepted = [], []
    for kind, unit in enumerate(np.eye(4, dtype=int)[:, :, None]):
        fits = (free_bandwidth >= bandwidths[kind]) & (calls[kind] < side - 1)
        accepted.append(0.1 * admits[kind] * fits)
        outcomes.append((accepted[kind], index_grid(shape, *(calls + unit))))
        outcomes.append((0.14 * calls[kind] / side, index_grid(shape, *(calls - unit))))
    outcomes.append((1 - sum(probability for probability, _ in outcomes), state))
    revenue = np.array([1.0, 2.5, 3.0, 7.0]) @ np.array(accepted)
    limits = [((1 - free_bandwidth / (7 * side)) ** 2, 0.22), (calls[3] / side, 0.25)]
    return build_case(state, outcomes, revenue, limits, 0.995, start=0)


def build_racetrack(states):
    """Lap a winding track with unreliable acceleration (Barto, Bradtke and Singh, 1995)."""
    width = max(3, round((states / 100) ** 0.5))
    shape = (states // (25 * width), width, 5, 5)
    state, (x, y, forward, sideways), action = enumerate_pairs(shape, 9)
    throttle, steering = action // 3 - 1, action % 3 - 1
    outcomes, progress = [], 0
    for responds, probability in ((1, 0.85), (0, 0.15)):
        next_forward = np.clip(forward + responds * throttle, 0, 4)
        next_sideways = np.clip(sideways + responds * steering, 0, 4)
        next_x, next_y = (x + next_forward) % shape[0], y + next_sideways - 2
        centre = (width - 1) * (0.5 + 0.25 * np.sin(4 * np.pi * next_x / shape[0]))
        crashes = np.abs(next_y - centre) > 0.3 * width
        successor = np.where(
            crashes,
            index_grid(shape, x, np.rint(centre).astype(int), 0, 2),
            index_grid(shape, next_x, next_y, next_forward, next_sideways),
        )
        outcomes.append((probability, successor))
        progress = progress + probability * next_forward * ~crashes
    limits = [(forward**2, 7.0), (steering != 0, 0.004), (throttle != 0, 0.008)]
    return build_case(state, outcomes, progress, limits, 0.99)


def build_clinical_trial(states):
    """Allocate each cohort's patients to two treatments of unknown efficacy (Berry, 1978)."""
    cohort_size = round((24 * states) ** (1 / 4) - 2.5)
    shape = (cohort_size + 1,) * 4
    counts = np.indices(shape).reshape(4, -1)
    is_valid = counts.sum(axis=0) <= cohort_size
    grid_to_state = is_valid.cumsum() - 1
    state, _, arm = enumerate_pairs((is_valid.sum(),), 2)
    counts = counts[:, is_valid][:, state]
    successes, failures = np.where(arm, counts[2:], counts[:2])
    efficacy = (successes + 1 + arm) / (successes + failures + 3)
    is_last = counts.sum(axis=0) == cohort_size
    outcomes = []
    for failed, probability in enumerate((efficacy, 1 - efficacy)):
        next_counts = counts + (np.c_[:4] == 2 * arm + failed)
        successor = grid_to_state[index_grid(shape, *next_counts)]
        outcomes.append((probability, np.where(is_last, 0, successor)))
    return build_case(state, outcomes, efficacy, [(arm, 0.4)], 0.97, start=0)


TUNING_FAMILIES = {
    "platelets": build_platelets,
    "energy_harvesting": build_energy_harvesting,
    "dynamic_pricing_shuffled": make_shuffled_builder(build_dynamic_pricing),
    "loss_link": build_loss_link,
    "racetrack": build_racetrack,
    "clinical_trial_shuffled": make_shuffled_builder(build_clinical_trial),
}
