"""Temporary elimination of actions from successive sweeps (Hastings and van Nunen 1977).

Each state stores a range of actions, and a gap by which all others are below the best. From one
sweep to the next, the difference between two of a state's action values changes by at most

    drift = max_j span_a (ΔT[j, a] + Δby_action[a]),

where T is the sweep's table, since each value is an average over j. A state computes only its range
until the drifts have used up its gap, so the sweep's results are those of a full one.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.cpu import ActionRanges
from cmdpfast._backends.factored.dynamics import FactoredDynamics
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import EPSILON

MIN_LANE_COUNT = 24
MIN_COST_RATIO = 64  # of a sweep's last product to the length of its table, or to the state count


class _Operands(NamedTuple):
    table: FloatArray  # (table rows, actions)
    by_action: FloatArray
    by_row: weakref.ref[FloatArray] | None  # weak, since it is the largest array of a solve
    magnitude: float  # a bound on the absolute action values

    def has_row_part(self, by_row: FloatArray | None) -> bool:
        if self.by_row is None or by_row is None:
            return self.by_row is None and by_row is None
        return self.by_row() is by_row


class ActionElimination:
    def __init__(self, dynamics: FactoredDynamics) -> None:
        self._plan, self._action_count = dynamics.sweep_plan, dynamics.action_count
        self._ranges = ActionRanges(dynamics.state_count)
        self._latest: _Operands | None = None
        self._row_magnitude = 0.0

    @staticmethod
    def is_worthwhile(dynamics: FactoredDynamics) -> bool:
        plan = dynamics.sweep_plan
        if not plan.has_ordered_lanes or plan.lane_count < MIN_LANE_COUNT:
            return False
        return plan.final_cost >= MIN_COST_RATIO * max(plan.table_length, dynamics.state_count)

    @contextmanager
    def track_sweep(
        self, table: FloatArray, by_action: FloatArray, by_row: FloatArray | None
    ) -> Iterator[ActionRanges]:
        """The ranges for one sweep of all states. After an interrupted one, all are reset."""
        latest, self._latest = self._latest, None
        if latest is None or not latest.has_row_part(by_row):
            latest = None
            self._row_magnitude = 0.0 if by_row is None else _find_magnitude(by_row)
        magnitude = _find_magnitude(table) + _find_magnitude(by_action) + self._row_magnitude
        table = table.reshape(-1, self._plan.lane_count)[:, : self._action_count]
        row_part = None if by_row is None else weakref.ref(by_row)
        operands = _Operands(table, by_action, row_part, magnitude)
        self._ranges.drift = math.inf if latest is None else self._compute_drift(latest, operands)
        yield self._ranges
        self._latest = operands

    def _compute_drift(self, old: _Operands, new: _Operands) -> float:
        """It includes the rounding errors of two action values in each sweep, and its own."""
        changes = new.table - old.table
        changes += new.by_action - old.by_action
        roundoff = 4 * self._plan.roundoff * EPSILON * (old.magnitude + new.magnitude)
        drift = float(np.ptp(changes, axis=1).max()) + roundoff
        return math.inf if math.isnan(drift) else drift


def _find_magnitude(values: FloatArray) -> float:
    return float(max(values.max(), -values.min()))
