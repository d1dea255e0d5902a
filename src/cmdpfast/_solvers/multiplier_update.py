"""Chooses the Lagrangian weights at which column generation prices next.

The stability centre is the best point priced so far. From it, a large model takes a proximal bundle
step; otherwise the next point is the master's duals, as in Kelley's cutting-plane method.
"""

import math
from typing import NamedTuple

import numpy as np

from cmdpfast._core.array_types import FloatArray
from cmdpfast._solvers.bundle import ProximalBundle
from cmdpfast._solvers.oracles.base import SMALL_MODEL_ENTRIES, WarmStart
from cmdpfast._solvers.restricted_master import MasterSolution, RestrictedMaster
from cmdpfast._solvers.settings import SolverSettings

LEVEL_FRACTION = 0.1
"""A step on the phase-one dual must predict a decrease of this fraction of the gap."""

INFEASIBILITY_MARGIN = 0.1
"""A dual value below every column's objective, by their spread plus this fraction of the absolute
return, suggests that the problem is infeasible."""

MAX_SCALE_DRIFT = 1e3
"""BFGS takes several rounds to correct its Hessian by a larger factor than this."""


class Centre(NamedTuple):
    weights: FloatArray
    gap: float  # its estimated dual value minus the master's value


class MultiplierUpdate:
    def __init__(
        self, master: RestrictedMaster, settings: SolverSettings, entry_count: int, warm: WarmStart
    ) -> None:
        self._master, self._settings = master, settings
        self._uses_bundle = entry_count * master.form.constraint_count**2 > settings.min_bundle_work
        self._is_small = entry_count <= SMALL_MODEL_ENTRIES
        self.bundle = ProximalBundle(master, warm.curvature)
        self._phase_one_bundle = ProximalBundle(master)
        self.points = list(warm.trial_points)
        """The weights priced so far, latest first."""
        self._curvature_scales: FloatArray | None = None
        self._centres: dict[bool, tuple[MasterSolution, Centre]] = {}

    def record_point(self, weights: FloatArray) -> None:
        """Record weights at which one of the master's policy columns is optimal."""
        self.points.insert(0, weights)

    def update_curvature(self, weights: FloatArray) -> None:
        self.bundle.update_curvature(weights)
        self._phase_one_bundle.update_curvature(weights)

    def find_centre(self, solution: MasterSolution, has_objective: bool) -> Centre:
        """The priced point with the least estimated dual value."""
        if has_objective not in self._centres or self._centres[has_objective][0] is not solution:
            points = [weights for weights in self.points if bool(weights[0]) == has_objective]
            if not points:
                return Centre(solution.lagrangian_weights, math.inf)
            estimates = self._master.estimate_dual_values(np.array(points))
            best = int(estimates.argmin())
            centre = Centre(points[best], float(estimates[best]) - solution.value)
            self._centres[has_objective] = solution, centre
        return self._centres[has_objective][1]

    def choose_point(
        self, solution: MasterSolution, target_gap: float, allow_bundle: bool = True
    ) -> tuple[FloatArray, float]:
        """The next Lagrangian weights, and the pricing accuracy to request."""
        duals, settings, step = solution.lagrangian_weights, self._settings, None
        uses_bundle = self._uses_bundle and not self._master.unbounded_ray
        if self._is_small and not uses_bundle:
            return duals, settings.bound_slack_fraction * target_gap
        centre = self.find_centre(solution, solution.feasible)
        is_open = settings.master_gap_fraction * target_gap < centre.gap
        if uses_bundle and allow_bundle and solution.feasible and is_open:
            step = self._compute_bundle_step(solution, min(target_gap, centre.gap) / 2)
        elif uses_bundle and allow_bundle and not solution.feasible:
            step = self._compute_phase_one_step(solution, centre, is_open)
        if step is None:
            step = duals, min(centre.gap, solution.expectations.compute_scale(duals))
        return step[0], settings.pricing_accuracy_fraction * max(step[1], target_gap)

    def _compute_bundle_step(
        self, solution: MasterSolution, min_decrease: float
    ) -> tuple[FloatArray, float] | None:
        """A bundle step and its predicted decrease, unless the master's duals are better."""
        centre, means = self.find_centre(solution, True), solution.expectations
        if centre.gap == math.inf or self.bundle.is_model_accurate or not min_decrease > 0:
            return None
        self._discard_stale_curvature(means.absolute_returns)
        return self.bundle.compute_step(centre.weights, means, min_decrease)

    def _discard_stale_curvature(self, absolute_returns: FloatArray) -> None:
        """Estimate the Hessian afresh if the returns have left the scale that it was made for."""
        scales = np.maximum(absolute_returns, np.append(0, self._master.form.budgets))
        curvature_scales = scales[1:] ** 2 / scales[0]
        if self._curvature_scales is not None:
            ratios = np.abs(np.log(curvature_scales / self._curvature_scales))
            if not ratios.max(where=np.isfinite(ratios), initial=0) > math.log(MAX_SCALE_DRIFT):
                return
            self.bundle.curvature = None
        self._curvature_scales = curvature_scales

    def _compute_phase_one_step(
        self, solution: MasterSolution, phase_one_centre: Centre, is_open: bool
    ) -> tuple[FloatArray, float] | None:
        """Descend on the dual until its value suggests infeasibility; then on phase one's dual."""
        centre, expectations = self.find_centre(solution, True), solution.expectations
        needs_only_proof = self._settings.violation_rtol and phase_one_centre.gap == math.inf
        if needs_only_proof and (norm := np.abs(centre.weights[1:]).sum()):
            # The multipliers of an infeasible problem diverge along a Farkas certificate.
            return np.append(0, centre.weights[1:] / norm), -solution.value
        objectives = self._master.form.sense * self._master.returns[:, 0]
        spread = np.ptp(objectives) + INFEASIBILITY_MARGIN * expectations.absolute_returns[0]
        has_farkas_point = phase_one_centre.gap + solution.value < 0
        if centre.gap + solution.value >= objectives.min() - spread and not has_farkas_point:
            min_decrease = self._settings.rtol * expectations.compute_scale(centre.weights) / 2
            if step := self._compute_bundle_step(solution, min_decrease):
                return step
        bundle, (weights, gap) = self._phase_one_bundle, phase_one_centre
        if not is_open or gap == math.inf or bundle.is_model_accurate:
            return None
        return bundle.compute_step(weights, expectations, LEVEL_FRACTION * gap)
