"""Sample episodes. Importing this module imports Numba."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cmdpfast._backends.jit.compilation import compile_borrowing_kernel, compile_kernel
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray, Int64Array
from cmdpfast._core.tolerances import LATTICE_RTOL

SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)

STEPS_PER_TURN = 16
"""Episodes take turns, so that they share the tables of these steps in the cache."""


class TransitionArrays(NamedTuple):
    """The model's transitions. If they vary, the rows of the distinct steps are concatenated."""

    row_ptr: Int64Array
    successors: IndexArray
    cumulative_probabilities: FloatArray  # (entries,) within each row
    terminal: BoolArray
    first_rows: Int64Array  # (stages,) each step's offset in `row_ptr`; the last applies after it


class HoldingTimes(NamedTuple):
    """Exponential times between the jumps of a continuous-time model."""

    means: FloatArray  # (rows,); empty in discrete time
    discount_rate: float
    max_time: float  # an episode ends at the first jump after this


class FiniteStateController(NamedTuple):
    """A policy with a finite memory, its mode. A node is ``mode * states + state``."""

    ptr: Int64Array  # (nodes + 1,) each node's choices
    rows: Int64Array  # (choices,)
    next_modes: Int64Array  # (choices,) the mode after each
    cumulative_probabilities: FloatArray  # (choices,) within each node
    state_flags: Int64Array  # (states,) the mode bits that are set on entering each state
    signal_flags: (
        Int64Array  # (flags, 2) an accumulator column, and the bit that it sets if nonzero
    )


class DiscretizerArrays(NamedTuple):
    """The discretised accumulated costs that a policy observes, and its action tables."""

    columns: Int64Array  # (discretizers,) the accumulator column of each signal; -1 for a clock
    scales: FloatArray  # (steps, discretizers) units per cost; the last row applies to later steps
    exact: BoolArray  # (discretizers,) whether to round to the nearest unit instead of up
    windows: Int64Array  # (steps, discretizers, 2)
    mode_stride: int  # the mode increment per cell, where there is no table
    tables: NDArray[Any]  # concatenated (flags, states, cells) action indices, one for each step
    table_ptr: Int64Array  # (steps with tables + 1,)
    state_ptr: IndexArray


class IntervalArrays(NamedTuple):
    """An `IntervalPolicy`; `ptr` is empty for any other."""

    ptr: Int64Array  # (layers * nodes + 1,)
    upper_ends: FloatArray
    actions: IndexArray
    layer_count: int
    column: int  # the accumulator column of its signal
    sign: float
    discount: float
    start_level: float


class AccumulatorSpec(NamedTuple):
    """The accumulators of an episode: one column for each sum, then one for each state set."""

    coefficients: FloatArray  # all signals, concatenated
    offsets: Int64Array  # (stages, signals) where row 0, or entry 0, is in `coefficients`
    signals: Int64Array  # (sums,) each sum's column of `offsets`
    strides: Int64Array  # (sums,) the offset increment per step
    by_entry: BoolArray  # (sums,) false if by row
    only_step: Int64Array  # (sums,) the one step that counts, undiscounted; -1 for all
    sets: BoolArray  # (states, sets)
    discounts: FloatArray  # (sums,)


class EpisodeBuffers(NamedTuple):
    """What the kernel reads and writes for each episode."""

    seeds: NDArray[np.uint64]
    starts: Int64Array
    totals: FloatArray  # (episodes, columns) zero on entry
    lengths: Int64Array
    last_nodes: Int64Array
    path_ptr: Int64Array  # where each episode's entries go in `paths`
    paths: Int64Array  # empty if no trajectory is recorded
    elapsed_times: FloatArray  # (episodes,) zero on entry, and unchanged in discrete time
    path_durations: FloatArray  # like `paths`, in continuous time


@compile_kernel
def compute_segment_cumsum(ptr: Int64Array, probabilities: FloatArray) -> FloatArray:
    """Restart the cumulative sum in each segment: a global one would lose small probabilities."""
    out = np.empty(len(probabilities))
    for segment in range(len(ptr) - 1):
        total = 0.0
        for index in range(ptr[segment], ptr[segment + 1]):
            total += probabilities[index]
            out[index] = total
    return out


@compile_kernel
def _sample_uniform(counter: np.uint64) -> float:
    """The SplitMix64 output at `counter`, in [0, 1)."""
    hash_value = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    hash_value = (hash_value ^ (hash_value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    hash_value ^= hash_value >> np.uint64(31)
    return (hash_value >> np.uint64(11)) * 2.0**-53


@compile_kernel
def _sample_holding_time(
    mean: float, rate: float, counter: np.uint64
) -> tuple[float, float, float]:
    """An exponential time, its discounted length over `mean`, and the discount at its end."""
    duration = -mean * math.log1p(-_sample_uniform(counter))
    discounted = -math.expm1(-rate * duration) / rate if rate else duration
    return duration, discounted / mean, math.exp(-rate * duration)


@compile_borrowing_kernel
def _sample_index(cumulative: FloatArray, first: int, end: int, counter: np.uint64) -> int:
    """Sample an index in [first, end) by bisection, with the SplitMix64 output at `counter`."""
    last = end - 1
    if first == last:
        return first
    target = _sample_uniform(counter) * cumulative[last]
    while first < last:
        middle = (first + last) >> 1
        in_upper_half = cumulative[middle] <= target
        first, last = (middle + 1 if in_upper_half else first), (last if in_upper_half else middle)
    return first


@compile_kernel
def run_episodes(  # noqa: C901 (one loop, which calls would slow)
    transitions: TransitionArrays,
    holding_times: HoldingTimes,
    controller: FiniteStateController,
    discretizers: DiscretizerArrays,
    intervals: IntervalArrays,
    accumulators: AccumulatorSpec,
    absorbing: BoolArray,
    max_steps: int,
    episodes: EpisodeBuffers,
    episode_indices: Int64Array,
    stop: BoolArray,
) -> None:
    """Run each episode for `max_steps` steps, or until a terminal state or an absorbing node.

    `absorbing` may be empty. Another thread sets `stop[0]` to cancel the call.
    """
    row_ptr, successors, outcome_sums, terminal, first_rows = transitions
    ptr, rows, next_modes, choice_sums, state_flags, signal_flags = controller
    coefficients, offsets, signals, strides, by_entry, only_step, sets, discounts = accumulators
    seeds, starts, totals, lengths, last_nodes, path_ptr, paths, elapsed_times, path_durations = (
        episodes
    )
    mean_times, discount_rate, max_time = holding_times
    is_continuous = len(mean_times) > 0
    duration, accrual, decay = 1.0, 1.0, 1.0
    state_count, sum_count = len(terminal), len(signals)
    columns, scales, exact, windows, mode_stride, tables, table_ptr, state_ptr = discretizers
    levels, stage_values = np.empty(len(columns), np.int64), np.empty(sum_count)
    weights = np.empty(sum_count)
    layer_size = (len(intervals.ptr) - 1) // intervals.layer_count
    # A round-robin queue of episodes, with the variables of each one between its turns.
    count = len(episode_indices)
    counters = seeds[episode_indices]
    integers, reals = np.zeros((count, 3 + len(levels)), np.int64), np.ones((count, 2 + sum_count))
    for slot, episode in enumerate(episode_indices):
        integers[slot, 0] = starts[episode]
        reals[slot, 0], reals[slot, 1] = intervals.start_level, intervals.sign
    queue, queued_count, position = np.arange(count), count, 0
    while queued_count:
        position = position if position < queued_count else 0
        slot = queue[position]
        episode, counter = episode_indices[slot], counters[slot]
        state, mode, step = integers[slot, 0], integers[slot, 1], integers[slot, 2]
        level, level_weight = reals[slot, 0], reals[slot, 1]
        for k in range(len(levels)):
            levels[k] = integers[slot, 3 + k]
        for k in range(sum_count):
            weights[k] = reals[slot, 2 + k]
        for _ in range(STEPS_PER_TURN):
            mode |= state_flags[state]
            window_index, cell, cells = min(step, len(windows) - 1), 0, 1
            for k in range(len(columns)):
                low, high = windows[window_index, k, 0], windows[window_index, k, 1]
                cell = cell * (high - low + 1) + min(max(levels[k], low), high) - low
                cells *= high - low + 1
            node = (mode + cell * mode_stride) * state_count + state
            for k in range(sets.shape[1]):
                if sets[state, k]:
                    totals[episode, sum_count + k] = 1.0
            is_absorbed = len(absorbing) > 0 and absorbing[node]
            is_absorbed |= is_continuous and elapsed_times[episode] >= max_time
            if step == max_steps or terminal[state] or is_absorbed or stop[0]:
                lengths[episode], last_nodes[episode] = step, node
                queued_count -= 1
                queue[position] = queue[queued_count]
                break
            if layer_size > 0:
                interval = intervals.ptr[min(step, intervals.layer_count - 1) * layer_size + node]
                while level > intervals.upper_ends[interval]:
                    interval += 1
                row = state_ptr[state] + np.int64(intervals.actions[interval])
            elif step < len(table_ptr) - 1:
                row = state_ptr[state] + np.int64(tables[table_ptr[step] + node * cells + cell])
            else:
                choice = _sample_index(choice_sums, ptr[node], ptr[node + 1], counter)
                row, mode, counter = rows[choice], next_modes[choice], counter + SPLITMIX_INCREMENT
            stage = min(step, len(first_rows) - 1)
            stage_row = first_rows[stage] + row
            entry = _sample_index(outcome_sums, row_ptr[stage_row], row_ptr[stage_row + 1], counter)
            if is_continuous:
                counter += SPLITMIX_INCREMENT
                duration, accrual, decay = _sample_holding_time(
                    mean_times[row], discount_rate, counter
                )
                elapsed_times[episode] += duration
            for k in range(sum_count):
                first = offsets[stage, signals[k]] + step * strides[k]
                stage_values[k] = coefficients[first + (entry if by_entry[k] else row)]
                if is_continuous:  # a signal by entry is paid at the jump; one by row accrues
                    totals[episode, k] += (
                        weights[k] * stage_values[k] * (decay if by_entry[k] else accrual)
                    )
                    weights[k] *= decay
                elif only_step[k] < 0:
                    totals[episode, k] += weights[k] * stage_values[k]
                    weights[k] *= discounts[k]
                elif only_step[k] == step:
                    totals[episode, k] = stage_values[k]
            for k in range(len(signal_flags)):
                mode |= signal_flags[k, 1] * (stage_values[signal_flags[k, 0]] != 0)
            for k in range(len(columns)):
                scaled = stage_values[columns[k]] * scales[window_index, k]
                slack = 0.5 if exact[k] else LATTICE_RTOL * abs(scaled)
                levels[k] += 1 if columns[k] < 0 else math.ceil(scaled - slack)
            if layer_size > 0:
                level += level_weight * stage_values[intervals.column]
                if step < intervals.layer_count - 1:
                    level_weight *= intervals.discount
                else:
                    level /= intervals.discount
            if len(paths):
                paths[path_ptr[episode] + step] = entry
                path_durations[path_ptr[episode] + step] = duration
            state, counter = successors[entry], counter + SPLITMIX_INCREMENT
            step += 1
        else:
            integers[slot, 0], integers[slot, 1], integers[slot, 2] = state, mode, step
            counters[slot], reals[slot, 0], reals[slot, 1] = counter, level, level_weight
            for k in range(len(levels)):
                integers[slot, 3 + k] = levels[k]
            for k in range(sum_count):
                reals[slot, 2 + k] = weights[k]
            position += 1
