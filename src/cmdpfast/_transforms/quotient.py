"""End components (de Alfaro 1997), and their quotient, which numbers successor states first."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray, Int64Array

SINK = 0

# Cycles are small if dense elimination fits in cache and takes this many operations a state.
MAX_ELIMINATION_COST, MAX_CYCLE_STATES = 60, 200


@dataclass(frozen=True, eq=False)
class EndComponents:
    rows: BoolArray  # (rows,) those that lie in end components
    count: int
    label: IndexArray  # (states,) each one's maximal end component, or -1
    scc_label: IndexArray  # (states,) its strongly connected component, or -1 if unreachable

    @classmethod
    def from_dynamics(
        cls, dynamics: Dynamics, allowed: BoolArray | None = None, roots: FloatArray | None = None
    ) -> EndComponents:
        """The end components of the `allowed` rows reachable from the support of `roots`."""
        count, scc_label = dynamics.find_strong_components(allowed, roots)
        rows = np.ones(dynamics.row_count, np.bool_) if allowed is None else allowed.copy()
        if scc_label.min() < 0:
            rows &= (scc_label >= 0)[dynamics.row_to_state]
        elif count == 1 and allowed is None:
            return cls(rows, 1, scc_label, scc_label)
        return cls(rows, *dynamics.kernels.find_end_components(rows, scc_label), scc_label)


def merge_into_sink(dynamics: Dynamics, rows: BoolArray) -> tuple[Dynamics, IndexArray]:
    """The model restricted to `rows`, and the original row of each new one; -1 for the sink's."""
    # States with none of the rows become the sink. The others follow it, in their original order.
    has_rows = dynamics.any_by_state(rows)
    is_sink = np.arange(np.count_nonzero(has_rows) + 1) == SINK
    node = np.cumsum(has_rows, dtype=np.int32) * has_rows
    *arrays, source = dynamics.kernels.build_quotient(rows, node, is_sink)
    return Dynamics(*arrays), source  # type: ignore[arg-type]


class Quotient:
    """A model in which a policy ends by taking a *stop* row, its state's last, to the sink.

    Parameters
    ----------
    rows : the rows to keep; to solve the model, every state that they lead to must have one.
    collapsed_rows : the subset of `rows` that forms the end components to collapse.
    absorbing_mask : the states, all in those components, that may stop.
    component : the strongly connected components of `rows`, if they are known; -1 for the sink.
    label : the end components, if they are known, or other sets; then `lift_policy` is invalid.

    Attributes
    ----------
    node : (states,) the new state of each old one; the sink for one with no row kept.
    source : (new rows,) the old row of each new one; -1 for a stop.
    stop_states, stop_rows : the new states that may stop, and their stop rows.
    """

    def __init__(
        self,
        original: Dynamics,
        rows: BoolArray,
        collapsed_rows: BoolArray,
        absorbing_mask: BoolArray,
        component: IndexArray | None = None,
        label: IndexArray | None = None,
    ) -> None:
        self._original, self._collapsed_rows = original, collapsed_rows.copy()
        kernels = original.kernels
        if label is None:
            _, label = kernels.find_end_components(self._collapsed_rows)
        if component is None:
            component = original.find_strong_components(None if rows.all() else rows)[1]
        self._label = label
        self._attractor_cache = np.empty(0, np.intp), np.empty(0, np.int32)  # (states, rows)
        count, self.node = kernels.number_quotient_states(component, label)
        stops = np.zeros(count + 1, np.bool_)
        stops[SINK] = stops[self.node[absorbing_mask]] = True
        exit_rows = rows & ~self._collapsed_rows
        *arrays, self.source = kernels.build_quotient(exit_rows, self.node, stops)
        self.dynamics = Dynamics(*arrays)  # type: ignore[arg-type]
        self.stop_states = np.flatnonzero(stops)
        self.stop_rows = self.dynamics.state_ptr[self.stop_states + 1] - 1

    def find_proper_rows(self) -> BoolArray:
        """The original rows after which absorption with probability one is still possible."""
        # With the end components collapsed, every policy stops or reaches a state with no rows.
        retained = np.ones(self.dynamics.row_count, np.bool_)
        self.dynamics.kernels.prune_dead_ends(retained)
        can_stop = self.dynamics.any_by_state(retained)[self.node]
        proper_rows: BoolArray = self._collapsed_rows & can_stop[self._original.row_to_state]
        proper_rows[self.source[retained & (self.source >= 0)]] = True
        return proper_rows

    def find_small_cycles(self) -> IndexArray | None:
        """The ends of each range of states that has a cycle, or None if one is large."""
        ranges = self.dynamics.kernels.find_cycle_ranges()
        sizes = ranges[1::2] - ranges[::2]
        cost = np.square(sizes, dtype=float).sum() / self.dynamics.state_count
        is_small = cost <= MAX_ELIMINATION_COST and sizes.max(initial=0) <= MAX_CYCLE_STATES
        return ranges if is_small else None

    def map_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Map (rows,) coefficients to the new rows; a stop row has coefficient 0."""
        mapped = coefficients.take(self.source)
        mapped[self.stop_rows] = 0
        return mapped

    @cached_property
    def _merged_states(self) -> Int64Array:
        """The original states that are merged with another."""
        merged = np.flatnonzero(self._label >= 0)
        label = self._label[merged]
        return merged[np.bincount(label)[label] > 1]

    @property
    def preserves_occupancy(self) -> bool:
        """Whether no two retained states are merged."""
        return not len(self._merged_states)

    def aggregate_states(self, masses: FloatArray) -> FloatArray:
        """Sum (states,) masses over each new state."""
        return np.bincount(self.node, masses, self.dynamics.state_count).astype(float, copy=False)

    def spread_over_states(self, masses: FloatArray) -> FloatArray:
        """Divide each new state's mass equally among its original states."""
        return masses.take(self.node) / np.bincount(self.node).take(self.node)

    def lift_policy(self, policy: IndexArray, default: IndexArray, goal: BoolArray) -> IndexArray:
        """A policy on the original states: each component routes to the row that `policy` chose.

        One that stops routes to `goal`. Goal states, and those with no row kept, follow `default`.
        """
        selected = self.source.take(policy).take(self.node)
        lifted = np.where(selected < 0, default, selected)
        if self.preserves_occupancy:
            return lifted
        merged, state_ptr = self._merged_states, self._original.state_ptr
        exits = selected[merged]
        owns_exit = (state_ptr[merged] <= exits) & (exits < state_ptr[merged + 1])
        lifted[merged] = np.where(owns_exit, exits, default[merged])
        routed = merged[~(owns_exit | (goal[merged] & (exits < 0)))]
        if not np.array_equal(routed, self._attractor_cache[0]):
            attracted = np.ones(len(lifted), np.bool_)
            attracted[routed] = False
            rows = self._collapsed_rows & ~attracted[self._original.row_to_state]
            _, routes = self._original.compute_attractor(attracted, rows, lifted)
            self._attractor_cache = routed, routes[routed]
        lifted[routed] = self._attractor_cache[1]
        return lifted
