"""Best-first branch and bound over the risk thresholds (Land and Doig, 1960).

The optimum is ``max_t v(t)``, where v(t) is the optimum of the linear problem at thresholds t.
Policies can be mixed only at the same t.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._risk.certificate import Box, Cover
from cmdpfast._risk.relaxations import Relaxation
from cmdpfast._risk.threshold_tree import Leaf, ThresholdTree
from cmdpfast._solvers.settings import SolverSettings

GAP_FRACTION = 0.9  # the fraction of the gap tolerance that the search may leave open

INEXACT_GAP_FRACTION = 0.2
"""The gap that an inexact search may leave, relative to the incumbent minus `target_bound`."""

MAX_NODE_VISITS, MAX_LOCAL_SEARCH_STEPS = 20_000, 8


@dataclass(frozen=True, eq=False)
class Incumbent:
    """The best policy so far, which is built lazily."""

    value: float
    expectations: ExpectedReturns
    weights: FloatArray  # Lagrangian
    point: Box
    build_policy: Callable[[], BasePolicy]


@dataclass(eq=False)
class BranchAndBound(ABC):
    """Maximises the objective or, without `objective`, minus the largest violation."""

    relaxation: Relaxation
    settings: SolverSettings
    context: SolveContext
    initial_multipliers: FloatArray | None
    objective: bool

    def __post_init__(self) -> None:
        self.form, self.thresholds = self.relaxation.form, self.relaxation.thresholds
        self.tree = ThresholdTree(self.thresholds, self.objective)
        self.incumbent: Incumbent | None = None
        self.multipliers = self.initial_multipliers  # for the next search to start from
        self.unbounded: Cover | None = None
        self.has_reached_node_limit = self._inexact = False
        self._target_bound, self._gap_tolerance = -math.inf, 0.0

    def search_tree(self, target_bound: float = -math.inf, inexact: bool = False) -> None:
        """Search until no bound exceeds the incumbent's value or `target_bound`, or time ends.

        If `inexact`, the gap tolerance grows with the incumbent's excess over `target_bound`.
        """
        self._target_bound, self._inexact = target_bound, inexact
        with suppress(TimeLimitError):
            for _ in range(MAX_NODE_VISITS):
                leaf = max(self.tree.leaves, key=lambda leaf: leaf.max_open_bound)
                if leaf.max_open_bound <= self.cutoff or self.unbounded:
                    return
                self.context.check_interrupt()
                if self.incumbent and (value := self.incumbent.value):
                    self.context.record_progress(0, abs(leaf.max_open_bound / value - 1))
                self._process_node(leaf, leaf.select_best_cell())
            self.has_reached_node_limit = True

    def run_local_search(self, box: Box) -> Cover | None:
        """Search `box`, then the incumbent's thresholds in turn. Returns the last point's cover."""
        for _ in range(MAX_LOCAL_SEARCH_STEPS):
            self.tree.reset_to_box(box)
            self.search_tree()
            if self.incumbent is None or self.context.timed_out:
                return None
            box = self.incumbent.point
            if cover := self.tree.find_cover(box)[0]:
                return cover
        return None

    @property
    def cutoff(self) -> float:
        if self.incumbent is None:
            return self._target_bound
        slack = GAP_FRACTION * self._gap_tolerance
        if self._inexact:
            slack = max(slack, INEXACT_GAP_FRACTION * (self.incumbent.value - self._target_bound))
        return max(self.incumbent.value + slack, self._target_bound)

    def _update_incumbent(self, candidate: Incumbent) -> None:
        if self.incumbent and candidate.value <= self.incumbent.value:
            return
        self.incumbent = candidate
        inputs = candidate.expectations, candidate.weights, self.settings.rtol
        if self.objective:
            self._gap_tolerance = self.form.compute_gap_tolerance(*inputs)
        else:
            self._gap_tolerance = self.form.compute_violation_tolerance(*inputs, -candidate.value)

    @abstractmethod
    def _process_node(self, leaf: Leaf, cell: Box) -> None:
        """Lower the bound of `cell`, improve the incumbent, or split `leaf`."""


def is_point(box: Box) -> bool:
    return not np.diff(box).any()
