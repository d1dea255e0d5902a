"""Submodels on a neighbourhood of a set of states."""

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import BoolArray, FloatArray

GROWTH_FACTOR, MIN_GROWTH_FACTOR = 3, 1.5  # of a region, and the least that justifies a rebuild
MIN_REGION_STATES, MAX_REGION_FRACTION = 300, 0.25  # the fraction is of the model's states


class Region:
    """A submodel whose outgoing transitions go to `reset_state` or, if None, become self-loops.

    Attributes
    ----------
    states, rows : the index in the full model of each state and row.
    exit_rows : (rows,) mask of the rows that had an outgoing transition.
    row_offsets : (states,) the offset from a state's rows to its rows in the full model.
    """

    def __init__(self, full: Dynamics, inside: BoolArray, reset_state: int | None = None) -> None:
        self.inside, self.states = inside, np.flatnonzero(inside)
        new_index = np.where(inside, inside.cumsum(dtype=np.int32) - 1, -1)
        rows = inside.repeat(np.diff(full.state_ptr))
        arrays = full.kernels.build_quotient(rows, new_index, np.zeros(len(self.states), np.bool_))
        state_ptr, row_ptr, successors, probabilities, self.rows = arrays
        leaving = np.flatnonzero(successors < 0)
        self.exit_rows = np.zeros(len(self.rows), np.bool_)
        self.exit_rows[row_ptr.searchsorted(leaving, "right") - 1] = True
        if reset_state is None:
            successors[leaving] = row_ptr[state_ptr].searchsorted(leaving, "right") - 1
        else:
            successors[leaving] = new_index[reset_state]
        self.dynamics = Dynamics(state_ptr, row_ptr, successors, probabilities)
        self.row_offsets = full.state_ptr[self.states] - state_ptr[:-1]


def find_core_states(state_occupancy: FloatArray, fraction: float) -> BoolArray | None:
    """The states with more than `fraction` of the occupancy, or None if they are too many."""
    core: BoolArray = state_occupancy > fraction * state_occupancy.sum()
    is_small = GROWTH_FACTOR * np.count_nonzero(core) <= MAX_REGION_FRACTION * len(core)
    return core if is_small else None


def expand_region(dynamics: Dynamics, inside: BoolArray) -> BoolArray | None:
    """`inside` and its nearest states, or None if that exceeds MAX_REGION_FRACTION."""
    count = int(np.count_nonzero(inside))
    max_size = int(MAX_REGION_FRACTION * dynamics.state_count)
    size = min(max(GROWTH_FACTOR * count, MIN_REGION_STATES), max_size)
    if size < max(MIN_GROWTH_FACTOR * count, MIN_REGION_STATES):
        return None
    expanded = inside.copy()
    dynamics.kernels.expand_region(size, expanded)
    return expanded
