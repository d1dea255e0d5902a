"""Models from the textbooks, at any number of states. Each has a `reward` and a `cost`."""

import numpy as np
import scipy.sparse as sp
from scipy.stats import poisson

import cmdpfast as cf


def build_model(states, actions, describe_pairs, initial=0, terminal=None):
    """`describe_pairs(state, action)` gives (successor, probability) pairs, reward and cost."""
    state, action = np.divmod(np.arange(states * actions), actions)
    outcomes, reward, cost = describe_pairs(state, action)
    zero = np.zeros(len(state))
    successors = np.concatenate([zero + to for to, _ in outcomes]).astype(int).clip(0, states - 1)
    probabilities = np.concatenate([zero + probability for _, probability in outcomes])
    pairs = np.tile(np.arange(len(state)), len(outcomes))
    return cf.Model.from_pairs(
        sp.coo_array((probabilities, (pairs, successors)), (len(state), states)),
        state=state,
        action=action,
        signals={"reward": zero + reward, "cost": zero + cost},
        initial=initial,
        terminal=terminal,
    )


def build_walk_outcomes(state, up, down):
    return [(state + 1, up), (state - 1, down), (state, np.maximum(1 - up - down, 0))]


def build_admission(n, load=0.9):
    """Each admitted job pays 1, and the cost is the queue's length."""
    up, down = load / (1 + load), 1 / (1 + load)
    return build_model(
        n,
        2,
        lambda s, a: (build_walk_outcomes(s, up * a, down), up * a * (s < n - 1) - s / n / 10, s),
    )


def build_overload(n):
    return build_admission(n, 1.2)


def build_critical(n):
    return build_admission(n, 1.0)


def build_service(n):
    """The slowest of four speeds cannot keep up, and the cost is energy."""
    return build_model(
        n, 4, lambda s, a: (build_walk_outcomes(s, 0.3, 0.2 + 0.15 * a), -s - 2.0 * a**2, a**2)
    )


def build_power(n):
    """The least energy, with the cost being the queue's length."""
    return build_model(
        n,
        4,
        lambda s, a: (
            build_walk_outcomes(s, 0.3, 0.2 + 0.15 * a),
            -(a**2) - 50.0 * (s == n - 1),
            s,
        ),
    )


def build_replacement(n):
    def describe_pairs(s, a):
        wear = s * (1 - a)
        return [(wear, 0.3), (wear + 1, 0.5), (wear + 2, 0.2)], -10 * wear / n - n / 4 * a, a

    return build_model(n, 2, describe_pairs)


def build_inventory(n):
    """Sales beyond the stock are lost, and are the cost."""
    demand = poisson.pmf(np.arange(10), 3)
    demand /= demand.sum()

    def describe_pairs(s, a):
        stock = np.minimum(s + 4 * a, n - 1)
        lost = np.maximum(np.arange(10) - stock[:, None], 0) @ demand
        outcomes = [(stock - k, probability) for k, probability in enumerate(demand)]
        return outcomes, 4 * (3 - lost) - 5.0 * (a > 0) - 4 * a - 0.1 * stock, lost

    return build_model(n, 4, describe_pairs)


def build_age(n):
    """The age of information, with each transmission a cost."""
    return build_model(
        n, 2, lambda s, a: ([(0, 0.7 * a), (s + 1, 1 - 0.7 * a)], -s - 1 - n / 10 * a, a)
    )


def build_ring(n):
    """Every policy has an even period."""

    def describe_pairs(s, a):
        outcomes = [((s + 1) % n, 0.3 + 0.5 * a), ((s - 1) % n, 0.7 - 0.5 * a)]
        return outcomes, np.sin(2 * np.pi * s / n) + 1 + 0.2 * a, a

    return build_model(n, 2, describe_pairs)


def build_steering(n):
    """Hold a drifting level near a target. The cost is pushing it up."""

    def describe_pairs(s, a):
        return build_walk_outcomes(s, 0.2 + 0.25 * a, 0.5 - 0.2 * a), -np.abs(s - 0.6 * n) - a, a

    return build_model(n, 3, describe_pairs)


def build_cycle(n):
    """A deterministic cycle, advancing one or two states per step."""
    return build_model(n, 2, lambda s, a: ([((s + 1 + a) % n, 1)], np.cos(6 * s / n) + 2 + a, a))


def build_regimes(n):
    """Four queues in a row, with a one-way transition from each to the next."""

    def describe_pairs(s, a):
        regime, length = np.divmod(s, n // 4)
        exit_probability = (a == 2) * (length == 0) * (regime < 3)
        up, down = 0.3 * (length < n // 4 - 1), (0.35 + 0.2 * (a == 1)) * (length > 0)
        outcomes = [
            (to, probability * (1 - exit_probability))
            for to, probability in build_walk_outcomes(s, up, down)
        ]
        return (
            [*outcomes, (s + n // 4, exit_probability)],
            9 * (regime % 3) - length,
            regime + (a == 1),
        )

    return build_model(n, 3, describe_pairs)


def build_tandem(n):
    """Two queues in series share a fast server."""
    side = round(n**0.5)

    def describe_pairs(s, a):
        first, second = np.divmod(s, side)
        arrive = 0.22 * (first < side - 1)
        move = (0.2 + 0.2 * (a == 1)) * (first > 0) * (second < side - 1)
        leave = (0.2 + 0.2 * (a == 2)) * (second > 0)
        outcomes = [(s + side, arrive), (s - side + 1, move), (s - 1, leave)]
        return [*outcomes, (s, 1 - arrive - move - leave)], -first - 2 * second, a > 0

    return build_model(side**2, 3, describe_pairs)


def build_stopping(n):
    """Stop a fair walk for its prize, at a small fee a step. The cost is time."""

    def describe_pairs(s, a):
        outcomes = [(np.minimum(s + 1, n - 2), (1 - a) / 2), (s - 1, (1 - a) / 2), (n - 1, a)]
        return outcomes, np.where(a, 1 + np.sin(9 * s / n) + s / n, -1 / n**2), 1 - a

    return build_model(n, 2, describe_pairs, n // 2, [n - 1])


def build_ruin(n, probability=0.49):
    """Maximise the probability of the top state with stakes of 1 to 4. Each bet costs 1."""

    def describe_pairs(s, a):
        stake = np.minimum(1 + a, np.minimum(s, n - 1 - s))
        return (
            [(s + stake, probability), (s - stake, 1 - probability)],
            probability * (s + stake == n - 1),
            1,
        )

    return build_model(n, 4, describe_pairs, n - 20, [0, n - 1])


def build_fair_ruin(n):
    return build_ruin(n, 0.5)


def build_good_ruin(n):
    return build_ruin(n, 0.51)


def build_draining(n):
    """Empty a long queue at the least waiting. The cost is energy."""

    def describe_pairs(s, a):
        return build_walk_outcomes(s, 0.3, 0.2 + 0.15 * a), -s / n - a**2, a**2 + a**3

    return build_model(n, 4, describe_pairs, n // 2, [0])


def build_crossing(n):
    """Cross a slippery grid from corner to corner. The cost is a hazard in its middle."""
    side = round(n**0.5)

    def describe_pairs(s, a):
        x, y = np.divmod(s, side)
        outcomes = [
            ((x + dx).clip(0, side - 1) * side + (y + dy).clip(0, side - 1), 0.05 + 0.8 * (a == k))
            for k, (dx, dy) in enumerate([(1, 0), (0, 1), (-1, 0), (0, -1)])
        ]
        return (
            outcomes,
            -1 - 0.5 * np.abs(x - y) / side,
            np.hypot(x - side / 2, y - side / 2) < side / 4,
        )

    return build_model(side**2, 4, describe_pairs, 0, [side**2 - 1])


AVERAGES = (
    *(
        build_admission,
        build_overload,
        build_critical,
        build_service,
        build_power,
        build_replacement,
    ),
    *(
        build_inventory,
        build_age,
        build_ring,
        build_steering,
        build_cycle,
        build_regimes,
        build_tandem,
    ),
)
TOTALS = (
    build_stopping,
    build_ruin,
    build_fair_ruin,
    build_good_ruin,
    build_draining,
    build_crossing,
)
