"""Undiscounted values and occupancies on states and monotone levels, one cell at a time.

    V(l, s) = max_a r(s, a) + sum_e p(e) V(l + shift(e), successor(e))

Shifts are nonnegative, so a cell depends only on itself and on later cells, which enumerate the
levels in row-major order. A level beyond the last is clipped, and its *overflow* is valued
linearly. The last cell has no exit, and is left to the caller. Each kernel stops after about
`max_work` entries, and resumes from its `Workspace`. Importing this module imports Numba.
"""

from typing import NamedTuple

import numpy as np

from cmdpfast._backends.jit.compilation import compile_kernel
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, IndexArray, LevelArray

RESIDUAL_FRACTION = 1 - 1e-12
"""Values rise by this much of a residual, so that roundoff cannot lift one above its successors."""

MASS_RTOL = 1e-13  # the probability left in a cell, relative to the probability that entered it

MIN_ORDER_SWEEPS = 8  # states are ordered again after this many sweeps, then at each doubling

to_index = np.uint64


class LevelGraph(NamedTuple):
    state_ptr: IndexArray
    row_ptr: LevelArray
    successors: IndexArray
    probabilities: FloatArray
    shifts: LevelArray  # (entries, axes)
    max_shifts: LevelArray  # (axes,)
    predecessor_ptr: LevelArray  # (states + 1,) over the entries that can stay in a cell
    predecessors: IndexArray
    states: IndexArray  # the reachable ones, by strongly connected component, sinks first
    is_idle_row: BoolArray  # (rows,) in an end component with no shift and no reward or cost
    idle_rows: IndexArray  # (states,) one such row, or -1


class Workspace(NamedTuple):
    position: LevelArray  # (2,) the current cell, and the number of sweeps over it so far
    capacity: LevelArray  # (axes,) the shift that the current cell can take without overflow
    targets: LevelArray  # (entries,) the successor's index, relative to the current cell's first
    row_rewards: FloatArray  # (rows,) with the value of the overflow
    exit_probabilities: FloatArray  # (rows,) of leaving the state or the cell
    order: IndexArray  # the reachable states, each after its most probable successor
    flags: BoolArray  # (states,) backward: a successor has changed; forward: the state is absorbing


class CellChain(NamedTuple):
    """A policy's transitions to other states of the current cell, without its self-loops."""

    ptr: LevelArray  # (reachable states + 1,) in the reverse of `Workspace.order`
    successors: IndexArray
    probabilities: FloatArray
    visits: FloatArray  # (states,) the probability that has been moved from each
    visit_errors: FloatArray  # (states,) the same for `LevelFlows.errors`


class LevelPayoffs(NamedTuple):
    rewards: FloatArray  # (rows,)
    payoffs: FloatArray  # (cells,) the value of ending in each cell
    slopes: FloatArray  # (axes,) the value of one level of overflow
    min_gains: FloatArray  # (axes, max width) a lower bound on V(l) - V(l + 1) along each axis


class LevelFlows(NamedTuple):
    masses: FloatArray  # (cells * states,) the probability that has yet to be moved
    pair_occupancy: FloatArray  # (rows,) summed over the cells
    inflows: FloatArray  # (cells,) the probability of entering each
    absorbed: FloatArray  # (cells,) and of ending in it
    overflows: FloatArray  # (axes,) expected
    # With one axis, and otherwise empty: a second sum, which is 0 on entries with no shift.
    entry_errors: FloatArray  # (entries,) its values
    errors: FloatArray  # (cells * states,) its expectation on `masses`
    absorbed_errors: FloatArray  # (cells,) and on `absorbed`


@compile_kernel
def _enter_cell(
    graph: LevelGraph, widths: LevelArray, rewards: FloatArray, slopes: FloatArray, space: Workspace
) -> int:
    """Update the arrays of `space` that depend on the cell. Returns the number of entries read."""
    cell, has_changed, state_count = space.position[0], False, len(graph.state_ptr) - 1
    for axis in range(len(widths) - 1, -1, -1):
        cell, level = divmod(cell, widths[axis])
        capacity = min(widths[axis] - 1 - level, graph.max_shifts[axis])
        has_changed |= capacity != space.capacity[axis]
        space.capacity[axis] = capacity
    if not has_changed:
        return 0
    for state in range(state_count):
        for row in range(graph.state_ptr[state], graph.state_ptr[state + 1]):
            reward, exit_probability = rewards[row], 0.0
            for entry in range(graph.row_ptr[row], graph.row_ptr[row + 1]):
                probability, cell_offset = graph.probabilities[entry], 0
                for axis in range(len(widths)):
                    shift = min(graph.shifts[entry, axis], space.capacity[axis])
                    reward += probability * slopes[axis] * (graph.shifts[entry, axis] - shift)
                    cell_offset = cell_offset * widths[axis] + shift
                space.targets[entry] = target = cell_offset * state_count + graph.successors[entry]
                exit_probability += probability if target != state else 0.0
            space.row_rewards[row], space.exit_probabilities[row] = reward, exit_probability
    return len(space.targets)


@compile_kernel
def _order_states(graph: LevelGraph, actions: AnyArray, space: Workspace) -> None:
    """Place each state after its most probable successor within the cell, except on cycles."""
    order, state_count, count = space.order, len(actions), 0
    is_placed = np.zeros(state_count + 1, np.bool_)
    is_placed[state_count] = True
    for root in graph.states:
        first, state = count, int(root)
        while not is_placed[state]:
            is_placed[state], order[count] = True, state
            count += 1
            row, best, max_probability = graph.state_ptr[state] + actions[state], state_count, 0.0
            for entry in range(graph.row_ptr[row], graph.row_ptr[row + 1]):
                target, probability = space.targets[entry], graph.probabilities[entry]
                if probability > max_probability and target < state_count and target != state:
                    best, max_probability = target, probability
            state = best
        for k in range((count - first) // 2):
            order[first + k], order[count - 1 - k] = order[count - 1 - k], order[first + k]


@compile_kernel
def _initialize_values(
    graph: LevelGraph,
    widths: LevelArray,
    payoffs: LevelPayoffs,
    resolution: float,
    cell: int,
    values: FloatArray,
    actions: AnyArray,
) -> None:
    """Start from the policy of the next level, at a lower bound on its values, or from idling."""
    axis, stride = len(widths) - 1, 1
    while cell // stride % widths[axis] == widths[axis] - 1:
        axis, stride = axis - 1, stride * widths[axis]
    gain = payoffs.min_gains[axis, cell // stride % widths[axis]]
    idle_value = np.ceil(payoffs.payoffs[cell] / resolution) * resolution
    for state in range(values.shape[1]):
        value = np.floor((values[cell + stride, state] + gain) / resolution) * resolution
        action = np.int64(actions[cell + stride, state])
        if graph.idle_rows[state] >= 0 and value < idle_value:
            value, action = idle_value, graph.idle_rows[state] - graph.state_ptr[state]
        values[cell, state], actions[cell, state] = value, action


@compile_kernel
def _raise_values(
    graph: LevelGraph, resolution: float, values: FloatArray, actions: AnyArray, space: Workspace
) -> int:
    """One Gauss-Seidel sweep over the flagged states. `values` starts at the current cell."""
    state_ptr, row_ptr, probabilities = graph.state_ptr, graph.row_ptr, graph.probabilities
    targets, flags, work = space.targets, space.flags, 0
    for state in space.order:
        s = to_index(state)
        if not flags[s]:
            continue
        flags[s] = False
        value, max_residual, best_row = values[s], 0.0, np.int64(0)
        first_row, end_row = to_index(state_ptr[s]), to_index(state_ptr[s + to_index(1)])
        for row in range(first_row, end_row):
            # Differences are exactly 0 between equal values, as in an end component.
            residual = space.row_rewards[row]
            for entry in range(to_index(row_ptr[row]), to_index(row_ptr[row + to_index(1)])):
                residual += probabilities[entry] * (values[to_index(targets[entry])] - value)
            if residual > max_residual * space.exit_probabilities[row]:
                max_residual, best_row = residual / space.exit_probabilities[row], np.int64(row)
        work += row_ptr[end_row] - row_ptr[first_row]
        if max_residual > 0:
            raised = value + np.ceil(RESIDUAL_FRACTION * max_residual / resolution) * resolution
            values[s] = raised if raised > value else np.nextafter(value, np.inf)
            actions[s] = best_row - state_ptr[s]
            flags[s] = raised - value < max_residual
            for k in range(graph.predecessor_ptr[s], graph.predecessor_ptr[s + to_index(1)]):
                flags[to_index(graph.predecessors[to_index(k)])] = True
    return work


@compile_kernel
def solve_cells(
    graph: LevelGraph,
    widths: LevelArray,
    payoffs: LevelPayoffs,
    resolution: float,
    values: FloatArray,
    actions: AnyArray,
    space: Workspace,
    max_work: int,
) -> int:
    """Fill the (cells, states) `values` and `actions` down to cell 0, so that V >= TV.

    Values only rise, to multiples of `resolution`, and an action changes only when it raises one.
    So the policy stays proper, and its values are within `resolution` per step of V.
    """
    position, flat_values, work = space.position, values.reshape(-1), 0
    while position[0] >= 0 and work < max_work:
        cell = position[0]
        if position[1] == 0:
            work += _enter_cell(graph, widths, payoffs.rewards, payoffs.slopes, space)
            _initialize_values(graph, widths, payoffs, resolution, cell, values, actions)
            space.flags[graph.states] = True
        is_power_of_two = position[1] & (position[1] - 1) == 0
        if len(graph.predecessors) and is_power_of_two and position[1] % MIN_ORDER_SWEEPS == 0:
            _order_states(graph, actions[cell], space)
        cell_values = flat_values[cell * values.shape[1] :]
        work += _raise_values(graph, resolution, cell_values, actions[cell], space)
        work += len(graph.states)
        position[1] += 1
        if not space.flags.any():
            position[0], position[1] = cell - 1, 0
    return work


@compile_kernel
def _flag_absorbing_states(graph: LevelGraph, actions: AnyArray, flags: BoolArray) -> None:
    """Flag the states from which the policy takes only idle rows."""
    stack, count = np.empty(len(actions), np.int64), 0
    for state in graph.states:
        flags[state] = graph.is_idle_row[graph.state_ptr[state] + actions[state]]
        if graph.idle_rows[state] >= 0 and not flags[state]:
            stack[count] = state
            count += 1
    while count:
        count -= 1
        state = stack[count]
        for k in range(graph.predecessor_ptr[state], graph.predecessor_ptr[state + 1]):
            source = graph.predecessors[k]
            row = graph.state_ptr[source] + actions[source]
            for entry in range(graph.row_ptr[row], graph.row_ptr[row + 1]):
                if flags[source] and graph.successors[entry] == state:
                    flags[source], stack[count] = False, source
                    count += 1


@compile_kernel
def _build_chain(graph: LevelGraph, actions: AnyArray, space: Workspace, chain: CellChain) -> None:
    """Every sweep over the cell reads these transitions, which are a fraction of the model's."""
    count = 0
    for k, state in enumerate(space.order[::-1]):
        row = graph.state_ptr[state] + actions[state]
        exit_probability = space.exit_probabilities[row]
        if not space.flags[state] and exit_probability > 0:
            for entry in range(graph.row_ptr[row], graph.row_ptr[row + 1]):
                target = space.targets[entry]
                chain.successors[count] = target
                chain.probabilities[count] = graph.probabilities[entry] / exit_probability
                count += (target < len(actions)) & (target != state)
        elif not space.flags[state]:  # an improper policy, which the caller detects by the work
            chain.successors[count], chain.probabilities[count] = state, 1.0
            count += 1
        chain.ptr[k + 1] = count


@compile_kernel
def _push_masses(
    chain: CellChain, order: IndexArray, masses: FloatArray, errors: FloatArray, min_mass: float
) -> int:
    """Move each mass above `min_mass` by one step within the cell. Returns the work."""
    ptr, successors, probabilities, visits, visit_errors = chain
    work = 0
    for k in range(len(order)):
        state = to_index(order[to_index(len(order) - 1 - k)])
        mass = masses[state]
        if mass <= min_mass:
            continue
        first, end = to_index(ptr[k]), to_index(ptr[k + 1])
        work += 1 + ptr[k + 1] - ptr[k]
        masses[state] = 0.0
        visits[state] += mass
        for entry in range(first, end):
            masses[np.uint32(successors[entry])] += mass * probabilities[entry]
        if len(errors):
            error, errors[state] = errors[state], 0.0
            visit_errors[state] += error
            for entry in range(first, end):
                errors[np.uint32(successors[entry])] += error * probabilities[entry]
    return work


@compile_kernel
def _leave_cell(
    graph: LevelGraph, actions: AnyArray, flows: LevelFlows, space: Workspace, chain: CellChain
) -> None:
    """Add the cell's visits to `flows`, with the masses that they move to later cells."""
    cell, state_count = space.position[0], len(actions)
    masses, errors = flows.masses[cell * state_count :], flows.errors[cell * state_count :]
    can_overflow = (space.capacity < graph.max_shifts).any()
    for state in range(state_count):
        mass, error = chain.visits[state], chain.visit_errors[state]
        if mass == 0:
            continue
        chain.visits[state] = chain.visit_errors[state] = 0.0
        if space.flags[state]:
            flows.absorbed[cell] += mass
            flows.absorbed_errors[cell] += error
            continue
        row = graph.state_ptr[state] + actions[state]
        mass, error = mass / space.exit_probabilities[row], error / space.exit_probabilities[row]
        flows.pair_occupancy[row] += mass
        for entry in range(graph.row_ptr[row], graph.row_ptr[row + 1]):
            target, probability = space.targets[entry], graph.probabilities[entry]
            if target >= state_count:
                masses[target] += probability * mass
                if len(errors):
                    errors[target] += probability * (error + mass * flows.entry_errors[entry])
            for axis in range(len(flows.overflows) if can_overflow else 0):
                overflow = max(graph.shifts[entry, axis] - space.capacity[axis], 0)
                flows.overflows[axis] += mass * probability * overflow


@compile_kernel
def propagate_cells(
    graph: LevelGraph,
    widths: LevelArray,
    actions: AnyArray,
    lookup: LevelArray,
    flows: LevelFlows,
    chain: CellChain,
    space: Workspace,
    max_work: int,
) -> int:
    """Move all probability up to the last cell. A cell acts by ``actions[lookup[cell]]``."""
    position, state_count, work = space.position, actions.shape[1], 0
    no_rewards, no_slopes = np.zeros(len(graph.is_idle_row)), np.zeros(len(widths))
    while position[0] < len(lookup) - 1 and work < max_work:
        cell = position[0]
        cell_actions = actions[lookup[cell]]
        masses = flows.masses[cell * state_count : (cell + 1) * state_count]
        if position[1] == 0:
            flows.inflows[cell] = masses.sum()
            if flows.inflows[cell] == 0:
                position[0] += 1
                continue
            work += _enter_cell(graph, widths, no_rewards, no_slopes, space)
            _flag_absorbing_states(graph, cell_actions, space.flags)
            if len(graph.predecessors):
                _order_states(graph, cell_actions, space)
            _build_chain(graph, cell_actions, space, chain)
        min_mass = MASS_RTOL * flows.inflows[cell] / state_count if position[1] else 0.0
        errors = flows.errors[cell * state_count :]
        entry_count = _push_masses(chain, space.order, masses, errors, min_mass)
        work += entry_count + state_count
        position[1] += 1
        if not entry_count:
            _leave_cell(graph, cell_actions, flows, space, chain)
            position[0], position[1] = cell + 1, 0
    return work
