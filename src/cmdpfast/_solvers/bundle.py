"""A proximal bundle method with a quasi-Newton metric (Lemaréchal and Sagastizábal, 1997).

The duals of the restricted master oscillate. On a large model the dual function g is nearly smooth,
so a BFGS estimate H of its Hessian gives a better trial point. From the stability centre c, the
step d minimises ``model(c + d) + d @ H @ d / 2``, where the model is the cutting-plane
approximation of g that the master's columns define.
"""

import numpy as np
lazy from scipy.optimize import nnls

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.tolerances import FEASIBILITY_RTOL, GAP_FLOOR, TINY
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.restricted_master import RestrictedMaster

INITIAL_ELASTICITY = 0.3
"""Initially, a multiplier of (objective scale / signal scale) is assumed to change the signal's
return by this fraction."""

MIN_CURVATURE_RATIO, MAX_CURVATURE_RATIO = 0.07, 4.0
"""The limits on observed / predicted curvature in one update. The first limits the growth of steps;
beyond the second, the cutting planes already describe a kink."""

LINEAR_RATIO, NEARLY_LINEAR_RATIO = 0.97, 0.8
"""On a quadratic, an exact step achieves half of the decrease that the linear model predicts. One
ratio above the first value, or two in a row above the second, indicate few linear pieces."""

OVERSHOOT_EXPONENT, HIGH_DIMENSION = 0.15, 8
"""With this many constraints, BFGS corrects an underestimate too slowly, one direction per round. A
step that overshoots then scales the whole Hessian by this power of the curvature ratio."""

DECREASE_WEIGHT = 0.05
"""The weight of the squared decrease, which turns the subproblem into a least-distance problem."""

MIN_RELATIVE_DECREASE = 1e-4
"""A decrease below this fraction of the subproblem's scale is lost in rounding."""


class ProximalBundle:
    """Minimises the dual function; if the objective weight is 0, with a fixed sum of weights."""

    def __init__(self, master: RestrictedMaster, curvature: FloatArray | None = None) -> None:
        self.master, self.form = master, master.form
        self.curvature = None if curvature is None else curvature.copy()
        # The last step's centre, the constraint values there, and its predicted decrease.
        self._last_step: tuple[FloatArray, FloatArray, float] | None = None
        self._decrease_ratio = 0.0  # actual / predicted decrease of the last step
        self.is_model_accurate = False
        """Whether the cutting-plane model is accurate enough to use the master's duals next."""

    def update_curvature(self, weights: FloatArray) -> None:
        """Apply a damped, self-scaling BFGS update from the column priced at `weights`."""
        self.is_model_accurate = False
        if self._last_step is None or self.curvature is None or weights[0] != self._last_step[0][0]:
            return
        (origin, constraint_values, predicted), self._last_step = self._last_step, None
        old_value, new_value = self.master.estimate_dual_values(np.array([origin, weights]))
        ratio = (old_value - new_value) / predicted
        is_nearly_linear = min(self._decrease_ratio, ratio) > NEARLY_LINEAR_RATIO
        self.is_model_accurate = ratio > LINEAR_RATIO or is_nearly_linear
        self._decrease_ratio = ratio
        step = origin[1:] - weights[1:]
        change = constraint_values - self._find_best_returns(weights)[1:]  # of the gradient
        expected_change = self.curvature @ step
        expected, observed = float(step @ expected_change), float(step @ change)
        if not expected > 0:
            return
        damped = min(max(observed, MIN_CURVATURE_RATIO * expected), MAX_CURVATURE_RATIO * expected)
        if damped != observed:
            fraction = (damped - expected) / (observed - expected)
            change = expected_change + fraction * (change - expected_change)
        self.curvature -= np.outer(expected_change, expected_change / expected)
        # Plain BFGS is slow to correct an overestimate, and so takes tiny steps.
        self.curvature *= np.sqrt(min(damped / expected, 1))
        if ratio < 0 and len(step) >= HIGH_DIMENSION:
            self.curvature *= max(damped / expected, 1) ** OVERSHOOT_EXPONENT
        self.curvature += np.outer(change, change / damped)

    def _estimate_curvature(self, centre: FloatArray, means: ExpectedReturns) -> FloatArray:
        maxima = self.form.coefficient_scales
        scales = np.maximum(means.absolute_returns, np.append(0, self.form.budgets))
        scales[1:] = np.minimum(scales[1:], self._compute_max_shifts(means))
        scales = np.where(scales > 0, scales, maxima)
        objective_scale = scales[0] if centre[0] else np.abs(centre) @ scales
        if (count := self.form.constraint_count) >= HIGH_DIMENSION:
            objective_scale /= count  # each constraint affects only a part of the objective
        return np.diag(INITIAL_ELASTICITY * scales[1:] ** 2 / objective_scale)

    def _compute_max_shifts(self, means: ExpectedReturns) -> FloatArray:
        """How far each return can move in its limit's direction; infinite if that is unclear.

        An uptime of at least 99% then has the scale of a downtime of at most 1%.
        """
        form = self.form
        extremes = means.steps * form.max_abs_coefficients[1:]
        is_lower = np.isinf(form.upper)
        limits = np.where(is_lower, form.lower, -form.upper)
        returns = np.where(is_lower, 1, -1) * means.returns[1:]
        is_attainable = limits < (1 - FEASIBILITY_RTOL) * extremes
        return np.where(is_attainable, extremes - np.minimum(returns, limits), np.inf)

    def compute_step(
        self, centre: FloatArray, means: ExpectedReturns, min_decrease: float
    ) -> tuple[FloatArray, float] | None:
        """Weights near `centre` whose predicted decrease is at least `min_decrease`.

        Also returns the predicted decrease. None if the step cannot be computed.
        """
        form, master, multipliers = self.form, self.master, -centre[1:]
        constraint_values = self._find_best_returns(centre)[1:]
        if self.curvature is None:
            self.curvature = self._estimate_curvature(centre, means)
        # Each multiplier keeps its sign; a zero one takes that of the limit violated at the centre.
        may_use_upper = (constraint_values >= form.lower) & (form.upper < np.inf)
        uses_upper = np.where(multipliers == 0, may_use_upper, multipliers > 0)
        limits = np.where(uses_upper, form.upper, form.lower)
        side = np.where(uses_upper, 1.0, -1.0)
        is_fixed = np.isinf(limits)
        is_policy = ~master.is_ray
        slopes = is_policy[:, None] * np.where(is_fixed, 0, limits) - master.returns[:, 1:]
        slopes[:, is_fixed] = 0
        levels = master.returns @ centre
        levels[is_policy] -= levels[is_policy].max()
        is_sign_constrained = (form.lower < form.upper) | (not centre[0])
        sign_rows = -np.diag(side)[is_sign_constrained]
        rhs = (side * multipliers)[is_sign_constrained]
        if not centre[0]:
            sum_row = side * ~is_fixed
            sign_rows = np.vstack([sign_rows, sum_row, -sum_row])
            rhs = np.append(rhs, [0, 0])
        is_cut = np.append(is_policy, np.zeros(len(rhs), np.bool_))
        rows, rhs = np.vstack([slopes, sign_rows]), np.append(-levels, rhs)
        if (solution := _solve_bundle_qp(self.curvature, rows, rhs, is_cut, min_decrease)) is None:
            return None
        step, decrease = solution
        stepped = multipliers + step
        is_zero = is_sign_constrained & (side * stepped <= FEASIBILITY_RTOL * np.abs(step))
        stepped[is_fixed | is_zero] = 0
        if np.array_equal(stepped, multipliers):  # rounding or the sign constraints cancel it
            return None
        self._last_step = (centre, constraint_values, decrease)
        return form.build_lagrangian_weights(stepped, abs(centre[0])), decrease

    def _find_best_returns(self, weights: FloatArray) -> FloatArray:
        returns = self.master.returns[~self.master.is_ray]
        best: FloatArray = returns[(returns @ weights).argmax()]
        return best


def _solve_bundle_qp(
    curvature: FloatArray,
    slopes: FloatArray,
    rhs: FloatArray,
    is_cut: BoolArray,
    min_decrease: float,
) -> tuple[FloatArray, float] | None:
    """Solve the bundle subproblem for the step d and the predicted decrease v.

    Minimises ``d @ curvature @ d / 2 - v`` subject to ``slopes @ d + is_cut * v <= rhs`` and ``v >=
    min_decrease``, as a least-distance problem by NNLS (Lawson and Hanson, 1974).
    """
    scale = np.sqrt(curvature.diagonal())
    correlation = curvature / np.outer(scale, scale) + GAP_FLOOR * np.eye(len(scale))
    try:  # d = z @ inverse_factor, where the metric is |z|²
        inverse_factor = np.linalg.inv(np.linalg.cholesky(correlation)) / scale
    except np.linalg.LinAlgError:
        return None
    slopes = slopes @ inverse_factor.T
    centre = int(np.where(is_cut, rhs, np.inf).argmin())
    squared_unit = max(float(slopes[centre] @ slopes[centre]), min_decrease)
    target = np.append(np.zeros(len(scale) + 1), -1.0)
    while 0 < squared_unit < np.inf:
        # With y = (v - offset) / sqrt(offset), the objective is (|z|² + y²) / 2.
        offset, unit = squared_unit / DECREASE_WEIGHT, np.sqrt(squared_unit)
        rows = np.column_stack([slopes, is_cut * np.sqrt(offset), (rhs - is_cut * offset) / unit])
        level_row = np.append(0 * scale, [-np.sqrt(offset), (offset - min_decrease) / unit])
        rows = np.vstack([rows, level_row])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(TINY)
        try:
            residual = nnls(rows.T, target)[0] @ rows - target
        except RuntimeError, ValueError:
            return None
        if not residual[-1] > GAP_FLOOR:
            return None
        point = -residual[:-1] / residual[-1] * unit
        decrease = float(offset + np.sqrt(offset) * point[-1])
        if decrease > MIN_RELATIVE_DECREASE * squared_unit:
            return point[:-1] @ inverse_factor, decrease
        if squared_unit <= min_decrease:
            break
        squared_unit = max(MIN_RELATIVE_DECREASE * squared_unit, min_decrease)
    return None
