"""Vectorised helpers from which the model families build their cases."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from bench.cases import Case


def enumerate_pairs(shape, action_count):
    """Each pair's state, its coordinates on a grid of `shape`, and its action."""
    state, action = np.divmod(np.arange(np.prod(shape) * action_count), action_count)
    return state, np.array(np.unravel_index(state, shape)), action


def index_grid(shape, *coordinates):
    """The state at `coordinates`, each clipped to its axis of `shape`."""
    return np.ravel_multi_index(np.broadcast_arrays(*coordinates), shape, mode="clip")


def interpolate_linearly(position):
    """The two grid points around a fractional `position`, as (weight, index)."""
    lower = np.floor(position).astype(int)
    return [(1 - (position - lower), lower), (position - lower, lower + 1)]


def build_case(state, outcomes, reward, limits, criterion, start=None, terminal=()):
    """A case from `outcomes`, each (probability, successor), and `limits`, each (cost, budget).

    A float `criterion` is a discount, and the budgets are then rates per step. The initial
    distribution is uniform unless `start` is given. `terminal` states absorb, with no signal.
    """
    pair_count, state_count = len(state), state[-1] + 1
    active = ~np.isin(state, terminal)
    probabilities = np.empty((pair_count, len(outcomes)))
    successors = np.empty(probabilities.shape, np.int32)
    for column, (probability, successor) in enumerate(outcomes):
        probabilities[:, column] = probability
        successors[:, column] = np.where(active, successor, state)
    offsets = np.arange(0, successors.size + 1, len(outcomes), dtype=np.int32)
    transitions = sp.csr_array(
        (probabilities.ravel(), successors.ravel(), offsets), (pair_count, state_count)
    )
    transitions.sum_duplicates()
    transitions.eliminate_zeros()
    discounted = isinstance(criterion, float)
    initial = np.ones(state_count) if start is None else np.arange(state_count) == start
    return Case(
        np.searchsorted(state, np.arange(state_count + 1)),
        transitions,
        1.0 * active * reward,
        np.array([1.0 * active * cost for cost, _ in limits]).reshape(-1, pair_count),
        np.array([budget for _, budget in limits], float) / (1 - criterion if discounted else 1),
        initial / initial.sum(),
        "discounted" if discounted else criterion,
        criterion if discounted else 1.0,
        np.isin(np.arange(state_count), terminal),
    )


def shuffle_states(case):
    """The same problem with its states renumbered by a seeded random permutation."""
    permutation = np.random.default_rng(0).permutation(case.states).astype(np.int32)
    inverse = np.argsort(permutation)
    order = np.argsort(permutation[case.state], kind="stable")
    rows = case.transitions[order]
    parts = rows.data, permutation[rows.indices], rows.indptr.astype(np.int32)
    return replace(
        case,
        state_ptr=np.searchsorted(permutation[case.state][order], np.arange(case.states + 1)),
        transitions=sp.csr_array(parts, rows.shape).sorted_indices(),
        reward=case.reward[order],
        costs=case.costs.take(order, axis=1),
        initial=case.initial[inverse],
        terminal=None if case.terminal is None else case.terminal[inverse],
    )


def make_shuffled_builder(build):
    """A builder of the cases of `build`, with their states shuffled."""
    return lambda states: shuffle_states(build(states))
