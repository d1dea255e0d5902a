"""Models whose policies can take exponentially long: ties on the way to a goal, and metastability.

Each has a `reward` and a `cost`.
"""

import numpy as np
from scipy.special import softmax

import cmdpfast as cf
from textbook import build_model, build_walk_outcomes

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


def build_lake(side, seed, density=0.1, slip=0.2, hole_reward=0.0):
    """Reach the far corner of a slippery grid with holes. The cost is the number of steps."""
    goal = side * side - 1
    is_hole = np.random.default_rng(seed).random(side * side) < density
    is_hole[[0, 1, side, side + 1, goal, goal - 1, goal - side]] = False
    payoffs = hole_reward * is_hole + (np.arange(side * side) == goal)

    def describe_pairs(state, action):
        outcomes = []
        for probability, turn in (1 - slip, 0), (slip / 2, 1), (slip / 2, 3):
            cell = np.divmod(state, side) + MOVES[(action + turn) % 4].T
            outcomes.append((np.ravel_multi_index(cell, (side, side), mode="clip"), probability))
        return outcomes, sum(probability * payoffs[to] for to, probability in outcomes), 1

    return build_model(side * side, 4, describe_pairs, 0, [*np.flatnonzero(is_hole), goal])


def make_goal_recurrent(lake):
    """The lake with a reward of 1 for each step in its goal, whose average is the same optimum."""
    return cf.Model.from_pairs(
        lake._dynamics.matrix,
        state=(state := lake._dynamics.row_to_state),
        action=np.arange(len(state)) - np.searchsorted(state, state),
        signals={"reward": 1.0 * (state == lake.n_states - 1), "cost": 1.0 * ~lake.terminal[state]},
        initial=0,
    )


def build_birth_death(up, down, reward, initial=0):
    """One action, with these probabilities of a step up and down in each state."""
    return build_model(
        len(up), 1, lambda s, _: (build_walk_outcomes(s, up, down), reward, 0), initial
    )


def compute_balance_distribution(up, down):
    """The stationary distribution of a birth-death chain, by detailed balance."""
    return softmax(np.append(0, (np.log(up[:-1]) - np.log(down[1:])).cumsum()))


def compute_infection_rates(state, population, reproduction):
    """The probabilities of a step up and down in an SIS epidemic with imported cases."""
    up = (reproduction * state + 1) * (population - state) / (2 * population**2)
    return up / max(1, np.max(reproduction) / 2), state / (2 * population)


def build_epidemic(state_count, reproductions=(2.0, 1.4, 0.8), initial_fraction=0.1):
    """The least prevalence. The cost is the strength of the lockdown."""
    population = state_count - 1

    def describe_pairs(state, action):
        rates = compute_infection_rates(state, population, np.take(reproductions, action))
        return (
            build_walk_outcomes(state, *rates),
            -state / population,
            action / (len(reproductions) - 1),
        )

    return build_model(
        state_count, len(reproductions), describe_pairs, int(initial_fraction * population)
    )


def build_river(state_count, progress=0.35, setback=0.05, initial=0):
    """RiverSwim (Strehl and Littman 2008). The cost is swimming upstream."""

    def describe_pairs(state, swim):
        reward = 0.005 * (state == 0) * (1 - swim) + (state == state_count - 1) * swim
        return build_walk_outcomes(state, progress * swim, np.where(swim, setback, 1)), reward, swim

    return build_model(state_count, 2, describe_pairs, initial)


def build_steered_grid(side, peaks, drift=0.1, initial=0):
    """A walk on a grid that is steered up or down both axes, with rewards around `peaks`.

    Each peak is (row, column, height), in fractions of the side. The cost is steering upwards.
    """

    def describe_pairs(state, action):
        row, column = np.divmod(state, side)
        up, down = 0.2 + drift * (2 * action - 1), 0.2 - drift * (2 * action - 1)
        outcomes = [
            (state + side * (row < side - 1), up),
            (state - side * (row > 0), down),
            (state + (column < side - 1), up),
            (state - (column > 0), down),
            (state, 0.2),
        ]
        reward = sum(
            height * np.exp(-20 * ((row / side - x) ** 2 + (column / side - y) ** 2))
            for x, y, height in peaks
        )
        return outcomes, reward, action

    return build_model(side * side, 2, describe_pairs, initial)


def shuffle_states(model, rng):
    """The same model with its states numbered at random."""
    order, dynamics = rng.permutation(model.n_states), model._dynamics
    return cf.Model.from_pairs(
        dynamics.matrix[:, order],
        state=order.argsort()[dynamics.row_to_state],
        action=np.arange(dynamics.row_count) - dynamics.state_ptr[dynamics.row_to_state],
        signals={name: signal.expected for name, signal in model._signals.items()},
        initial=model.initial[order],
        terminal=model.terminal[order],
    )


def simulate_averages(problem, policy, steps, episodes, seed=0):
    """The mean and the standard error of the objective and of each constraint.

    Each component of a mixture is simulated alone, so the initial coin adds no variance.
    """
    is_mixed = isinstance(policy, cf.MixedPolicy)
    weights, components = (policy.weights, policy.components) if is_mixed else ([1.0], [policy])
    runs = [cf.simulate(problem, c, episodes=episodes, steps=steps, rng=seed) for c in components]
    estimates = np.array([[(e.mean, e.stderr) for e in (r.value, *r.achieved)] for r in runs])
    return np.tensordot(weights, estimates, 1).T
