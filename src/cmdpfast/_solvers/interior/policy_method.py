"""The interior-point method with action probabilities as its primal variables.

The flow equations then always hold, and nothing over the states is factorised. With z the reduced
costs of the actions, λ the multipliers, and s the slacks of the limits b, the central path is

    z = V - (r - Cᵀλ) - P V,    π z = μ,    Σ_a π = 1,    C x(π) + s = b,    s λ ∝ μ.

The first three linearise to one policy evaluation, under the probabilities w ∝ π / z. With A the
advantages of the constraints under w, and d the state occupancy of π, the Schur complement in λ is
close to Σ d (π / z) A Aᵀ. It is not exact, since C x(π) responds with the advantages under π, and
is not linear. Both errors vanish with the fraction of time spent in states where actions tie.
"""

import math

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dpotrs

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._solvers.interior.band_cholesky import compute_cholesky
from cmdpfast._solvers.interior.band_ordering import Indices
from cmdpfast._solvers.interior.interior_point import Estimate, InteriorPoint, Point, compute_dot
from cmdpfast._solvers.interior.limits import Limits
from cmdpfast._solvers.interior.processes import PolicyEvaluator, Process
from cmdpfast._solvers.oracles.base import CandidatePolicy

NEGLIGIBLE_CURVATURE = 0.02
"""The fraction of the actions' weight that the Schur complement omits. The heaviest action for each
constraint is not counted, since it may outweigh all the others."""

VALUE_RTOL = 1e-3  # the residual of a policy evaluation, relative to the least product π z
MAX_OCCUPANCY_RTOL = 1e-4

MAX_CORRECTIONS = 10
DIRECTION_ATOL = 0.01  # the error in a direction's limits, relative to a state's mean occupancy
CORRECTION_RTOL = 0.1  # the same for the step that is taken, relative to the limits' residual
MIN_SECANT_RATIO = 1e-6  # the least singular value that is used, relative to the largest
DIAGONAL_SHIFT = 1e-12  # relative; it keeps dependent equalities positive definite


class PolicyMethod(InteriorPoint):
    """x holds π, the slacks and in phase one the violation. y holds V - P V by row, then λ.

    Each term is divided by its largest coefficient, and by the mean occupancy of a state.
    """

    def __init__(self, process: Process, is_phase_one: bool = False) -> None:
        self._process, self._layout, self._is_phase_one = process, process.layout, is_phase_one
        self._form = form = process.form
        self._limits = limits = Limits.from_form(form, splits_equalities=is_phase_one)
        scales = form.coefficient_scales
        self._row_count, limit_count = self._layout.row_count, len(limits.terms)
        self._extra_columns = sp.eye_array(limit_count, format="csr")[:, ~limits.is_equality]
        self._extra_costs = np.zeros(self._extra_columns.shape[1])
        self.objective_unit = float(form.max_abs_coefficients[0])
        self._factors = limits.signs / scales[limits.terms]
        self._objective_weight = 0.0 if is_phase_one else form.sense / scales[0]
        if is_phase_one:
            self.objective_unit, units = limits.compute_violation_units(scales)
            violation = sp.csr_array(-units[:, None])
            self._extra_columns = sp.hstack([self._extra_columns, violation], format="csr")
            self._extra_costs = np.append(self._extra_costs, 1.0)
        probabilities = self._layout.normalise_by_state(np.ones(self._row_count))
        chain = process.build_evaluator(probabilities)
        self._mass = float(chain.compute_occupancy(MAX_OCCUPANCY_RTOL).mean())
        self._set_point(self._build_initial_point(probabilities, chain))

    def _build_initial_point(self, probabilities: FloatArray, chain: PolicyEvaluator) -> Point:
        """The reduced costs are a policy's losses, shifted to be positive."""
        multiplier = 1 / math.sqrt(len(self._factors))
        multipliers = np.where(self._limits.is_equality, 0.0, multiplier)
        weights = self._build_weights(multipliers, self._objective_weight)
        reward = self._process.compute_reward(weights)
        differences = chain.compute_differences(reward, VALUE_RTOL)
        losses = differences - reward
        shift = 2 * (np.abs(losses).max() or 1.0)
        extra_z = np.full(len(self._extra_costs), multiplier)
        x = np.append(probabilities, shift * probabilities.mean() / extra_z)
        return Point(x, np.append(differences, multipliers), np.append(losses + shift, extra_z))

    def _build_weights(self, multipliers: FloatArray, objective_weight: float) -> FloatArray:
        signed = self._limits.combine_multipliers(multipliers * np.abs(self._factors))
        return np.append(objective_weight, -signed)

    def _set_point(self, point: Point) -> None:
        process, limits, count = self._process, self._limits, self._row_count
        probabilities = point.x[:count] = self._layout.normalise_by_state(point.x[:count])
        rtol = VALUE_RTOL * float((point.x * point.z).mean()) / math.sqrt(self._layout.state_count)
        rtol = min(rtol, MAX_OCCUPANCY_RTOL)
        chain = process.build_evaluator(probabilities)
        state_occupancy = chain.compute_occupancy(rtol)
        row_masses = state_occupancy[self._layout.row_to_state]
        expectations = process.compute_expectations(row_masses * probabilities)
        multipliers = point.y[count:]
        reward = process.compute_reward(self._build_weights(multipliers, self._objective_weight))
        extra_residual = self._extra_costs + self._extra_columns.T @ multipliers
        self.point, self._chain, self._row_masses = point, chain, row_masses
        self._expectations, self._rtol = expectations, rtol
        self._dual_residual = np.append(point.y[:count] - reward, extra_residual) - point.z
        slacks = self._factors * (limits.values - expectations.returns[limits.terms])
        self._primal_residual = slacks / self._mass - self._extra_columns @ point.x[count:]
        self._occupancy = point.x * np.append(row_masses, np.full(len(extra_residual), self._mass))
        self.gap = compute_dot(point.z + np.abs(self._dual_residual), self._occupancy)
        self.gap += self._mass * compute_dot(np.abs(multipliers), np.abs(self._primal_residual))
        max_residual = float(np.abs(self._primal_residual).max())
        self.primal_error = max_residual * self._mass / expectations.steps

    def build_estimate(self) -> Estimate:
        form, means = self._form, self._expectations
        signed = -self._build_weights(self.point.y[self._row_count :] * self.objective_unit, 0)[1:]
        weights = form.build_lagrangian_weights(
            form.project_multipliers(signed), float(not self._is_phase_one)
        )
        if self._is_phase_one:
            return Estimate(weights, means, -self._occupancy[-1] * self.objective_unit)
        return Estimate(weights, means, form.sense * means.returns[0])

    def is_dual_diverging(self) -> bool:
        penalty = -compute_dot(self.point.y[self._row_count :], self._primal_residual) * self._mass
        return bool(
            penalty > compute_dot(self.point.z, self._occupancy) + 2 * self._expectations.steps
        )

    def _remove_actions(self, is_removed: BoolArray) -> FloatArray:
        x = np.where(is_removed, 0.0, self.point.x)
        likeliest = self._layout.argmax_by_state(self.point.x[: self._row_count])
        x[likeliest] = self.point.x[likeliest]
        return x

    def _build_candidate(self, x: FloatArray) -> CandidatePolicy:
        probabilities = self._layout.normalise_by_state(x[: self._row_count].clip(0))
        return self._process.build_candidate(
            probabilities, self._row_masses[self._layout.state_ptr[:-1]]
        )

    def compute_correction(self, changes: FloatArray) -> FloatArray:
        residual = self._factors * changes[self._limits.terms] / self._mass + self._primal_residual
        zero = Point(*map(np.zeros_like, self.point))
        return self._correct_limits(zero, residual, CORRECTION_RTOL**2 * np.abs(residual).max()).x

    def _factorise_system(self) -> None:
        count, (x, _, z) = self._row_count, self.point
        self._reduced_costs, self._diagonal, self._min_product = z, x / z, float((x * z).min())
        ratios = self._diagonal[:count]
        self._fractions = self._layout.normalise_by_state(ratios)
        self._newton_chain = self._process.build_evaluator(self._fractions)
        weights = self._row_masses * ratios / self._mass
        rows = self._select_rows(weights)
        indices = self._limits.terms - 1
        covariance = self._newton_chain.compute_covariance(rows, weights[rows])
        schur = covariance[np.ix_(indices, indices)] * np.outer(self._factors, self._factors)
        schur += ((self._extra_columns * self._diagonal[count:]) @ self._extra_columns.T).toarray()
        schur[np.diag_indices_from(schur)] *= 1 + DIAGONAL_SHIFT
        self._schur_factor = compute_cholesky(schur)
        self._secants: list[tuple[FloatArray, FloatArray]] = []

    def _select_rows(self, weights: FloatArray) -> Indices:
        """The rows that matter to the Schur complement, each with its state's heaviest row."""
        layout = self._layout
        heaviest = layout.argmax_by_state(weights)
        others = weights.copy()
        others[heaviest] = 0
        ascending = np.sort(others)[: max(len(others) - len(self._factors), 1)]
        sums = ascending.cumsum()
        is_selected = (
            others > ascending[max(sums.searchsorted(NEGLIGIBLE_CURVATURE * sums[-1]) - 1, 0)]
        )
        is_selected[heaviest[layout.any_by_state(is_selected)]] = True
        return np.flatnonzero(is_selected)

    def _solve_schur(self, residual: FloatArray) -> FloatArray:
        """The change in the multipliers that adds `residual` to the limits' left-hand sides."""
        known = np.zeros(len(residual))
        if (
            self._secants and np.isfinite(residual).all()
        ):  # the exact responses to this step's earlier changes
            multipliers, changes = np.transpose(self._secants, (1, 2, 0))
            coefficients = np.linalg.lstsq(changes, residual, MIN_SECANT_RATIO)[0]
            known, residual = multipliers @ coefficients, residual - changes @ coefficients
        return known - dpotrs(self._schur_factor, residual, lower=1)[0]

    def _build_direction(
        self, multipliers: FloatArray, products: FloatArray | float, dual: FloatArray | float
    ) -> Point:
        """The direction with this change in the multipliers that satisfies all but the limits."""
        layout, count, states = self._layout, self._row_count, self._layout.row_to_state
        shift, dz = products / self._reduced_costs, dual + np.zeros(len(self._diagonal))
        if multipliers.any():
            dz[:count] -= self._process.estimate_costs(self._build_weights(multipliers, 0))
            dz[count:] += self._extra_columns.T @ multipliers
        # The mean of dz under w at which each state's probabilities keep their sum.
        means = layout.sum_by_state(shift[:count]) / layout.sum_by_state(self._diagonal[:count])
        differences = self._newton_chain.compute_differences(
            means[states] - dz[:count], VALUE_RTOL * self._min_product
        )
        dz[:count] += differences
        dx = shift - self._diagonal * dz
        dx[:count] -= self._fractions * layout.sum_by_state(dx[:count])[states]
        return Point(dx, np.append(differences, multipliers), dz)

    def _compute_limit_changes(self, dx: FloatArray) -> FloatArray:
        """The linearised change in the limits' left-hand sides."""
        count = self._row_count
        flow = self._chain.compute_response(self._row_masses * dx[:count], self._rtol)
        changes = self._process.estimate_constraint_returns(flow)[self._limits.terms - 1]
        return self._factors * changes / self._mass + self._extra_columns @ dx[count:]

    def _solve_newton(self, products: FloatArray, removes_residuals: bool) -> Point:
        primal, dual = (self._primal_residual, self._dual_residual) if removes_residuals else (0, 0)
        direction = self._build_direction(0 * self._factors, products, dual)
        error = primal - self._compute_limit_changes(direction.x)
        return self._correct_limits(direction, error, DIRECTION_ATOL)

    def _correct_limits(self, direction: Point, error: FloatArray, atol: float) -> Point:
        """Add directions that remove `error` from the limits, with Anderson acceleration."""
        for _ in range(MAX_CORRECTIONS):
            if np.abs(error).max() <= atol:
                break
            multipliers = self._solve_schur(error)
            correction = self._build_direction(multipliers, 0, 0)
            change = self._compute_limit_changes(correction.x)
            if not 0 < (norm := np.linalg.norm(change)) < math.inf:
                break
            self._secants.append((multipliers / norm, change / norm))
            direction, error = direction.add_direction(correction), error - change
        return direction

    def _refine_direction(self, direction: Point) -> Point:
        error = self._primal_residual - self._compute_limit_changes(direction.x)
        atol = CORRECTION_RTOL * max(np.abs(self._primal_residual).max(), self._min_product)
        return self._correct_limits(direction, error, atol)
