"""One step of an interval policy's distribution over states and equally spaced nodes.

Importing this module imports Numba.
"""

import math
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.envelope_sweep import Rules, Stage
from cmdpfast._backends.jit.compilation import compile_kernel
from cmdpfast._core.array_types import FloatArray, Int64Array

MIN_NODE_MASS = 1e-14  # a lighter node at the end of a row is merged into the next

to_index = np.uint64  # unsigned indices let the inner loops vectorise


class NodeMasses(NamedTuple):
    """The probability of each state and node. Column j is node `first + j`."""

    masses: FloatArray  # (states, columns)
    spans: Int64Array  # (states, 2) the range of columns that have mass, with an exclusive end
    first: int


@compile_kernel
def sweep_forward(
    stage: Stage,
    nodes_per_cost: float,
    rules: Rules,
    source: NodeMasses,
    target: NodeMasses,
    pair_occupancy: FloatArray,
) -> tuple[int, int]:
    """Move the masses by one step, splitting each between two nodes, and zero those of `source`.

    A mass beyond the target's columns goes to the nearest. Returns the range that has mass.
    """
    state_ptr, row_ptr, successors, probabilities, costs = stage
    rule_ptr, upper_ends, rule_actions, nodes_per_level, _ = rules
    masses, spans, _ = source
    next_masses, next_spans, _ = target
    width = next_masses.shape[1]
    min_column, max_end = width, 0
    for state in range(len(spans)):
        next_spans[state, 0], next_spans[state, 1] = min_column, 0
    for state in range(len(spans)):
        low, end = spans[state, 0], spans[state, 1]
        while low < end - 1 and masses[state, low] < MIN_NODE_MASS:
            masses[state, low + 1] += masses[state, low]
            low += 1
        while low < end - 1 and masses[state, end - 1] < MIN_NODE_MASS:
            masses[state, end - 2] += masses[state, end - 1]
            end -= 1
        for rule in range(rule_ptr[state], rule_ptr[state + 1] if low < end else 0):
            upper_end = upper_ends[rule] * nodes_per_level - source.first
            high = math.floor(min(max(upper_end + 1, float(low)), float(end)))
            row = state_ptr[state] + rule_actions[rule]
            for entry in range(row_ptr[row], row_ptr[row + 1] if low < high else 0):
                offset, count = source.first + low - target.first, high - low
                nodes = min(max(costs[entry] * nodes_per_cost, -offset - count), width - offset)
                shift = math.floor(nodes)
                fraction, successor, column = nodes - shift, successors[entry], offset + shift
                next_end = column + count + (fraction > 0)
                is_inside = column >= 0 and next_end <= width
                for side in range(1 + (fraction > 0)):
                    weight = probabilities[entry] * (fraction if side else 1 - fraction)
                    for j in range(count if is_inside else 0):
                        mass = weight * masses[state, to_index(low + j)]
                        next_masses[successor, to_index(column + side + j)] += mass
                    for j in range(0 if is_inside else count):
                        nearest = min(max(column + side + j, 0), width - 1)
                        next_masses[successor, nearest] += weight * masses[state, low + j]
                column, next_end = min(max(column, 0), width - 1), max(min(next_end, width), 1)
                next_spans[successor, 0] = min(next_spans[successor, 0], column)
                next_spans[successor, 1] = max(next_spans[successor, 1], next_end)
                min_column, max_end = min(min_column, column), max(max_end, next_end)
            total = 0.0
            for j in range(low, high):
                total += masses[state, to_index(j)]
            pair_occupancy[row] += total
            low = high
        for j in range(spans[state, 0], spans[state, 1]):
            masses[state, to_index(j)] = 0.0
    return min_column, max_end
