"""Bounds on a sum that hold on every path."""

import math

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.jit.augmented_sweep import compute_longest_paths
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._problem.total_sums import find_final_states, has_both_signs

MIN_RELATIVE_GAIN = 64 * EPSILON
"""Smaller improvements of a policy are rounding errors, and accepting them could cycle."""


def find_rows_with_entries(dynamics: Dynamics, entries: BoolArray) -> BoolArray:
    """The rows that have one of these entries."""
    return np.asarray(np.logical_or.reduceat(entries, dynamics.row_ptr[:-1]))


def bound_discounted_sum(dynamics: Dynamics, values: FloatArray, discount: float) -> FloatArray:
    """(states,) An upper bound on discounted sums of (entries,) values; 0 if none is positive."""
    if (bound := float(values.max()) / (1 - discount)) <= 0:
        return np.full(dynamics.state_count, bound)
    has_positive = dynamics.any_by_state(find_rows_with_entries(dynamics, values > 0))
    return np.where(dynamics.compute_attractor(has_positive)[0], bound, 0.0)


def compute_max_total(dynamics: Dynamics, entry_values: FloatArray, initial: FloatArray) -> float:
    """The largest sum of (entries,) values over consecutive steps of any path from the start."""
    if entry_values.max() <= 0:
        return 0.0
    count, label = dynamics.find_strong_components(None, initial)
    sources = label[dynamics.row_to_state].repeat(np.diff(dynamics.row_ptr))
    targets, edges = label[dynamics.successors], np.flatnonzero(sources >= 0)
    if entry_values[edges[sources[edges] == targets[edges]]].any():
        return math.inf
    longest = np.zeros(count)
    order = edges[sources[edges].argsort(kind="stable")]
    compute_longest_paths(order, sources, targets, entry_values.astype(float), longest)
    return float(longest.max())


def compute_sum_ranges(
    chain: Dynamics, values: FloatArray, discount: float, initial: FloatArray, backend: Backend
) -> tuple[FloatArray, FloatArray]:
    """(nodes,) The minimum and the maximum sum of (entries,) `values` along a chain's paths."""
    if discount < 1:
        minimum = -_maximize_discounted_sums(chain, -values, discount, backend)
        return minimum + 0.0, _maximize_discounted_sums(chain, values, discount, backend)
    if has_both_signs(values):
        return -_maximize_acyclic_sums(chain, -values), _maximize_acyclic_sums(chain, values)
    lengths = np.abs(values)  # they have one sign; the bound far from 0 is that from `initial`
    farthest = np.full(chain.state_count, compute_max_total(chain, lengths, initial))
    nearest = np.where(bound_discounted_sum(chain, lengths, 0.0) > 0, np.inf, 0.0)
    while True:  # Bellman-Ford, towards the nodes from which every value is zero
        backend.check_interrupt()
        shorter = np.minimum.reduceat(lengths + nearest[chain.successors], chain.row_ptr[:-1])
        if np.array_equal(shorter, nearest):
            return (-farthest, 0.0 - nearest) if values.min() < 0 else (nearest, farthest)
        nearest = shorter


def _maximize_acyclic_sums(chain: Dynamics, entry_values: FloatArray) -> FloatArray:
    """(nodes,) The largest sum, where no cycle precedes a nonzero value."""
    _, labels = chain.find_strong_components()
    sources, targets = labels.repeat(np.diff(chain.row_ptr)), labels[chain.successors]
    longest = np.full(labels.max() + 1, -np.inf)
    longest[labels[find_final_states(chain, entry_values)]] = 0
    order = sources.argsort(kind="stable")
    compute_longest_paths(order, sources, targets, entry_values.astype(float), longest)
    return np.asarray(longest[labels])


def _maximize_discounted_sums(
    chain: Dynamics, entry_values: FloatArray, discount: float, backend: Backend
) -> FloatArray:
    """Solve ``v(s) = max (value + discount v(successor))`` over entries, by policy iteration."""
    starts, widths = chain.row_ptr[:-1], np.diff(chain.row_ptr)
    nodes, selected = np.arange(chain.state_count).repeat(widths), starts.astype(np.int64)
    candidates = entry_values
    improved = np.ones(chain.state_count, np.bool_)
    best = np.maximum.reduceat(candidates, starts)
    while True:
        backend.check_interrupt()
        entries = np.flatnonzero((candidates == best[nodes]) & improved[nodes])
        selected[nodes[entries]] = entries
        # Each round of pointer jumping doubles the number of steps that the values cover.
        values, successors, steps = entry_values[selected], chain.successors[selected], 1.0
        while weight := discount**steps:
            values = values + weight * values[successors]
            successors, steps = successors[successors], 2 * steps
        candidates = entry_values + discount * values[chain.successors]
        best = np.maximum.reduceat(candidates, starts)
        improved = best - candidates[selected] > MIN_RELATIVE_GAIN * np.abs(values).max()
        if not improved.any():
            return values


def solve_discounted_minimax(
    dynamics: Dynamics, entry_values: FloatArray, discount: float, backend: Backend
) -> FloatArray:
    """(states,) The least worst-case discounted sum, by policy iteration over the rows."""
    state_count, row_starts = dynamics.state_count, dynamics.row_ptr[:-1]
    state_ptr = np.arange(state_count + 1, dtype=np.int32)
    rows = dynamics.argmax_by_state(-np.maximum.reduceat(entry_values, row_starts))
    while True:
        row_ptr, entries = dynamics.gather_entries(rows)
        successors, probabilities = dynamics.successors[entries], dynamics.probabilities[entries]
        chain = Dynamics(state_ptr, row_ptr, successors, probabilities)
        values = _maximize_discounted_sums(chain, entry_values[entries], discount, backend)
        candidates = entry_values + discount * values[dynamics.successors]
        row_values = np.maximum.reduceat(candidates, row_starts)
        best_rows = dynamics.argmax_by_state(-row_values)
        min_gain = MIN_RELATIVE_GAIN / (1 - discount) * np.abs(values).max()
        improved = row_values[rows] - row_values[best_rows] > min_gain
        if not improved.any():
            return values
        rows = np.where(improved, best_rows, rows)


def can_bound_sum(
    dynamics: Dynamics, nonzero_entries: BoolArray, initial: FloatArray, targets: BoolArray | None
) -> bool:
    """Whether some policy takes a bounded number of `nonzero_entries` on every initial path.

    If `targets` is given, the policy must also enter one of those states with probability one.
    """
    bounded = np.zeros(dynamics.state_count, np.bool_) if targets is None else targets
    while not bounded[initial > 0].all():
        # Each round adds the states whose nonzero entries need only lead to bounded states.
        previous = bounded
        rows = ~find_rows_with_entries(dynamics, nonzero_entries & ~previous[dynamics.successors])
        dynamics.kernels.prune_dead_ends(rows)
        if targets is None:
            bounded = dynamics.any_by_state(rows)
        else:
            bounded = _find_almost_sure_states(dynamics, rows, previous)
        if np.array_equal(previous, bounded):
            return False
    return True


def _find_almost_sure_states(dynamics: Dynamics, rows: BoolArray, goal: BoolArray) -> BoolArray:
    """The states from which these rows can enter the goal with probability one."""
    while True:
        entering, _ = dynamics.compute_attractor(goal, rows)
        leaving_rows = rows & find_rows_with_entries(dynamics, ~entering[dynamics.successors])
        if not leaving_rows.any():
            return entering
        rows = rows & ~leaving_rows
        dynamics.kernels.prune_dead_ends(rows)
