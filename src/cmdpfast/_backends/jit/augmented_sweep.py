"""One step of dynamic programming on the state space augmented with accumulated-cost levels.

    V(s, l) = max_a r(s, a) + sum_e p(e) V'(successor(e), l + shift(e))

Here e ranges over the entries of row (s, a). A table is a flattened (states, cells) array. Its
cells enumerate a window of levels in row-major order, one axis per discretizer. A level outside the
window is clipped to the edge, and the *overflow* is valued linearly with a fixed slope. Inner loops
use unsigned indices so that they vectorise. Importing this module imports Numba.
"""

from typing import NamedTuple

import numpy as np

from cmdpfast._backends import cpu
from cmdpfast._backends.jit.compilation import compile_kernel
from cmdpfast._core.array_types import (
    AnyArray,
    FloatArray,
    IndexArray,
    LevelArray,
    OffsetArray,
    Window,
)
from cmdpfast._core.tolerances import MIN_OCCUPANCY

CHUNK_SIZE = 512
"""The maximum number of cells in one job, chosen so that its masses stay in the L1 cache."""

NO_ACTION = 2**31 - 1

to_index = np.uint64


class AugmentedStep(NamedTuple):
    state_ptr: IndexArray
    row_ptr: OffsetArray
    successors: IndexArray
    probabilities: FloatArray
    shifts: LevelArray  # (entries, axes)
    window: Window  # before the step
    next_window: Window  # after it


class StageRewards(NamedTuple):
    rewards: FloatArray  # (rows,)
    slopes: FloatArray  # (axes, 2) value per level of overflow below and above the window
    penalties: FloatArray  # (entries,) or empty; added where the last axis ends above the threshold
    penalty_threshold: int


def sweep_backward(
    thread_pool: cpu.ThreadPool,
    step: AugmentedStep,
    stage_rewards: StageRewards,
    next_values: FloatArray,
    out: FloatArray,
    actions: AnyArray,
) -> None:
    """Write the Bellman backup to `out` and `actions`. Its register blocking needs the C core."""
    cpu.run_lattice_sweep(thread_pool, step, stage_rewards, next_values, out, actions)


@compile_kernel
def _get_widths(window: Window) -> LevelArray:
    return window[:, 1] - window[:, 0] + 1


@compile_kernel
def _decode_job(job: int, states: int, chunks: int) -> tuple[int, int, int]:
    """A job's state, its line along the last axis, and its first cell in that line."""
    return job % states, job // states // chunks, job // states % chunks * CHUNK_SIZE


@compile_kernel
def sweep_forward(
    step: AugmentedStep,
    table: AnyArray,
    lookup: LevelArray,
    mass: FloatArray,
    next_mass: FloatArray,
    pair_occupancy: FloatArray,
    overflow: FloatArray,
) -> None:
    """Move `mass` to `next_mass`, and add to `pair_occupancy` and the (axes, 2) `overflow`.

    A cell takes the action ``table[state, lookup[cell]]``. No mass underflows to zero.
    """
    state_ptr, row_ptr, successors, probabilities, shifts, window, next_window = step
    states, last, cells = len(state_ptr) - 1, len(window) - 1, len(lookup)
    widths, next_widths = _get_widths(window), _get_widths(next_window)
    width, next_width = widths[last], next_widths[last]
    chunks, levels = (width + CHUNK_SIZE - 1) // CHUNK_SIZE, np.empty(last + 1, np.int64)
    chunk_mass, action_mass = np.empty(CHUNK_SIZE), np.empty(CHUNK_SIZE)
    actions = np.empty(CHUNK_SIZE, np.int32)
    for job in range(states * (cells // width) * chunks):
        state, line, chunk_start = _decode_job(job, states, chunks)
        size, cell = min(CHUNK_SIZE, width - chunk_start), line * width + chunk_start
        first, end, source = size, 0, state * cells + cell
        for j in range(size):
            cell_mass, mass[to_index(source + j)] = mass[to_index(source + j)], 0.0
            chunk_mass[to_index(j)] = max(cell_mass, MIN_OCCUPANCY) if cell_mass > 0 else 0.0
            first = min(first, j if cell_mass > 0 else size)
            end = max(end, j + 1 if cell_mass > 0 else 0)
        for axis in range(last - 1, -1, -1):
            line, levels[axis] = divmod(line, widths[axis])
            levels[axis] += window[axis, 0]
        action = _gather_actions(table[state], lookup[cell:], chunk_mass, first, end, actions)
        # Adjacent cells often differ in action, so process all cells of one action at a time.
        while action < NO_ACTION:
            row = state_ptr[state] + action
            begin, stop, action = _select_mass(actions, action, chunk_mass, first, end, action_mass)
            total, cached_offset = _compute_moments(action_mass, begin, stop, 0)[0], -1 << 62
            pair_occupancy[row] += total
            under = below = over = above = 0.0
            for entry in range(row_ptr[row], row_ptr[row + 1]):
                p, line = probabilities[entry], int(successors[entry])
                for axis in range(last):
                    level = levels[axis] + shifts[entry, axis]
                    clipped = min(max(level, next_window[axis, 0]), next_window[axis, 1])
                    overflow[axis, int(level > clipped)] += p * total * abs(level - clipped)
                    line = line * next_widths[axis] + clipped - next_window[axis, 0]
                offset = window[last, 0] + chunk_start + shifts[entry, last] - next_window[last, 0]
                low = min(max(-offset, begin), stop)
                high = min(max(next_width - offset, begin), stop)
                target, inside_count = line * next_width + offset + low, high - low
                for j in range(inside_count):
                    next_mass[to_index(target + j)] += p * action_mass[to_index(low + j)]
                if offset != cached_offset:
                    under, below = _compute_moments(action_mass, begin, low, -offset)
                    over, above = _compute_moments(action_mass, high, stop, next_width - 1 - offset)
                    cached_offset = offset
                if under:
                    next_mass[line * next_width] += p * under
                    overflow[last, 0] -= p * below
                if over:
                    next_mass[line * next_width + next_width - 1] += p * over
                    overflow[last, 1] += p * above


@compile_kernel
def _gather_actions(
    table: AnyArray, lookup: LevelArray, mass: FloatArray, first: int, end: int, out: IndexArray
) -> int:
    """Write the action of each cell with positive mass, and return the minimum action."""
    min_action = np.int32(NO_ACTION)
    # Along a line the lookup rises by 0 or 1, and mostly by 1, which needs no gather.
    if first < end and lookup[end - 1] - lookup[first] == end - 1 - first:
        offset = lookup[first] - first
        for j in range(first, end):
            out[to_index(j)] = table[to_index(offset + j)]
    else:
        for j in range(first, end):
            out[to_index(j)] = table[to_index(lookup[to_index(j)])]
    for j in range(to_index(first), to_index(end)):
        cell_action = np.int32(out[j] if mass[j] > 0 else NO_ACTION)
        out[j], min_action = cell_action, min(min_action, cell_action)
    return int(min_action)


@compile_kernel
def _select_mass(
    actions: IndexArray, action: int, mass: FloatArray, first: int, end: int, out: FloatArray
) -> tuple[int, int, int]:
    """Copy the mass that takes `action` to `out`; return its range and the next action."""
    begin, stop, next_action = end, first, NO_ACTION
    for j in range(first, end):
        cell_action = actions[to_index(j)]
        out[to_index(j)] = mass[to_index(j)] if cell_action == action else 0.0
        begin = min(begin, j if cell_action == action else end)
        stop = max(stop, j + 1 if cell_action == action else first)
        next_action = min(next_action, cell_action if cell_action > action else NO_ACTION)
    return begin, stop, next_action


@compile_kernel
def _compute_moments(masses: FloatArray, first: int, end: int, origin: int) -> tuple[float, float]:
    """Return the total mass and its first moment about `origin`. Unrolled to hide latency."""
    mass, moment, j = 0.0, 0.0, first
    while j + 4 <= end:
        a, b = masses[to_index(j)], masses[to_index(j + 1)]
        c, d = masses[to_index(j + 2)], masses[to_index(j + 3)]
        x = float(j - origin)
        mass += (a + b) + (c + d)
        moment += (a * x + b * (x + 1)) + (c * (x + 2) + d * (x + 3))
        j += 4
    for remainder in range(j, end):
        mass += masses[to_index(remainder)]
        moment += masses[to_index(remainder)] * (remainder - origin)
    return mass, moment


@compile_kernel
def sweep_moments_backward(
    step: AugmentedStep,
    table: AnyArray,
    lookup: LevelArray,
    increments: FloatArray,
    next_moments: FloatArray,
    out: FloatArray,
) -> None:
    """Back up each cell's mean and variance of the sum of per-entry `increments`.

    `next_moments` and `out` are (states * cells, 2). Actions are as in `sweep_forward`, and
    overflow is ignored.
    """
    state_ptr, row_ptr, successors, probabilities, shifts, window, next_window = step
    cells, axis_count = len(lookup), len(window)
    levels = np.empty((cells, axis_count), np.int64)
    for cell in range(cells):
        remainder = cell
        for axis in range(axis_count - 1, -1, -1):
            remainder, level = divmod(remainder, window[axis, 1] - window[axis, 0] + 1)
            levels[cell, axis] = level + window[axis, 0]
    sums = np.empty(len(successors))
    for state in range(len(state_ptr) - 1):
        for cell in range(cells):
            row, mean, variance = state_ptr[state] + table[state, lookup[cell]], 0.0, 0.0
            for entry in range(to_index(row_ptr[row]), to_index(row_ptr[row + 1])):
                target = np.int64(successors[entry])
                for axis in range(axis_count):
                    low, high = next_window[axis, 0], next_window[axis, 1]
                    clipped = min(max(levels[cell, axis] + shifts[entry, axis], low), high)
                    target = target * (high - low + 1) + clipped - low
                sums[entry] = increments[entry] + next_moments[to_index(target), 0]
                mean += probabilities[entry] * sums[entry]
                variance += probabilities[entry] * next_moments[to_index(target), 1]
            for entry in range(to_index(row_ptr[row]), to_index(row_ptr[row + 1])):
                variance += probabilities[entry] * (sums[entry] - mean) ** 2
            out[state * cells + cell, 0], out[state * cells + cell, 1] = mean, variance


@compile_kernel
def compute_longest_paths(
    order: LevelArray, tails: IndexArray, heads: IndexArray, lengths: FloatArray, out: FloatArray
) -> None:
    """Relax `out` to the longest path from each node; `order` is reverse topological."""
    for edge in order:
        out[tails[edge]] = max(out[tails[edge]], lengths[edge] + out[heads[edge]])
