"""The interior-point method on the occupancy LP, by a Cholesky factorisation of A D Aᵀ.

It solves ``min c·x`` subject to ``A x = b`` and ``x >= 0``, whose dual is ``max b·y`` subject to
``Aᵀy + z = c`` and ``z >= 0``. It does not depend on how fast the model mixes, but the factors are
affordable only if the graph is small or has small separators.
"""

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._solvers.interior.interior_point import Estimate, InteriorPoint, Point, compute_dot
from cmdpfast._solvers.interior.normal_equations import NormalEquations
from cmdpfast._solvers.interior.standard_lp import StandardLp
from cmdpfast._solvers.oracles.base import CandidatePolicy, LpOracle

MAX_REFINEMENTS = 3
REFINEMENT_RTOL = 0.1
"""A direction is refined while its error exceeds this fraction of the primal residual."""

MIN_REFINEMENT_ERROR = 1e-13  # and this fraction of the right-hand side

MAX_FLOW_ERROR = 1e-9  # the relative residual of the flow equations above which x is projected
MAX_PROJECTIONS = 5
PROJECTION_RTOL = 1e-14  # the sum of the residuals at which projection stops, relative to that of x
MIN_PROJECTION_RATIO = 0.01  # the least factor on a variable in one projection


class OccupancyMethod(InteriorPoint):
    def __init__(self, oracle: LpOracle, lp: StandardLp) -> None:
        self._oracle, self._lp, self.objective_unit = oracle, lp, lp.objective_unit
        self._matrix, self._transpose = lp.matrix, lp.matrix.T
        self._equations = NormalEquations(lp.matrix, lp.ordering, oracle.backend.check_interrupt)
        self._diagonal, self._step_work = np.ones(len(lp.cost)), int(lp.estimate_step_work())
        self._set_point(self._compute_initial_point())

    def _compute_initial_point(self) -> Point:
        """The least-squares solutions, shifted into the positive orthant."""
        self._equations.factorise_matrix(self._diagonal)
        x = self._solve_least_squares(self._lp.rhs)
        y = self._equations.solve(self._matrix @ self._lp.cost)
        z = self._lp.cost - self._transpose @ y
        x, z = x - 1.5 * min(x.min(), 0), z - 1.5 * min(z.min(), 0)
        if not (product := compute_dot(x, z)) > 0:
            return Point(x + 1, y, z + 1)
        return Point(x + product / z.sum() / 2, y, z + product / x.sum() / 2)

    def _set_point(self, point: Point) -> None:
        lp, (x, y, z), self.point = self._lp, point, point
        self._primal_residual = lp.rhs - self._matrix @ x
        self._dual_residual = lp.cost - self._transpose @ y - z
        self.gap = compute_dot(z + np.abs(self._dual_residual), x)
        self.primal_error = float(np.abs(self._primal_residual).sum() / np.abs(lp.rhs).sum())

    def build_estimate(self) -> Estimate:
        lp, (x, y, _) = self._lp, self.point
        means = lp.compute_expectations(x)
        value = self._oracle.form.sense * means.returns[0]
        if lp.is_phase_one:
            value = -compute_dot(lp.cost, x) * lp.objective_unit
        return Estimate(lp.extract_weights(y), means, value)

    def is_dual_diverging(self) -> bool:
        x, y, _ = self.point
        cost_scale = x.sum() + compute_dot(np.abs(self._dual_residual), x)
        return bool(compute_dot(self._lp.rhs, y) > 2 * cost_scale)

    def _remove_actions(self, is_removed: BoolArray) -> FloatArray:
        """A state that loses all its actions takes the oracle's greedy one."""
        x, flow_rows = self.point.x, slice(self._lp.equation_count)
        flow_error = np.abs(self._primal_residual[flow_rows]).sum() / self._lp.rhs[flow_rows].sum()
        return np.where(
            is_removed, 0.0, self._project_point(x) if flow_error > MAX_FLOW_ERROR else x
        )

    def _project_point(self, x: FloatArray) -> FloatArray:
        """A nearby point that satisfies the equations.

        A step's weights x / z are about x² / μ, so it cannot balance flows below the square root of
        the machine epsilon, which matter if the model mixes slowly. The weights x can.
        """
        residual = self._lp.rhs - self._matrix @ x
        for _ in range(MAX_PROJECTIONS):
            self._factorise_matrix(x)
            x = np.maximum(x + self._solve_least_squares(residual), MIN_PROJECTION_RATIO * x)
            residual = self._lp.rhs - self._matrix @ x
            if np.abs(residual).sum() <= PROJECTION_RTOL * x.sum():
                break
        return x

    def _build_candidate(self, x: FloatArray) -> CandidatePolicy | None:
        return next(self._oracle.iter_lp_policies(self._lp.extract_occupancy(x)), None)

    def compute_correction(self, changes: FloatArray) -> FloatArray:
        return self._solve_least_squares(self._lp.build_residual(changes))

    def _solve_least_squares(self, residual: FloatArray) -> FloatArray:
        return np.asarray(self._diagonal * (self._transpose @ self._equations.solve(residual)))

    def _factorise_system(self) -> None:
        self._factorise_matrix(self.point.x / self.point.z)

    def _factorise_matrix(self, diagonal: FloatArray) -> None:
        self._diagonal = diagonal
        self._equations.factorise_matrix(diagonal)
        self._oracle.backend.add_work(self._step_work)

    def _solve_newton(self, products: FloatArray, removes_residuals: bool) -> Point:
        if removes_residuals:
            return self._solve_system(products, self._primal_residual, self._dual_residual)
        return self._solve_system(products, 0, 0)

    def _solve_system(
        self, products: FloatArray | float, primal: FloatArray | float, dual: FloatArray | float
    ) -> Point:
        """Solve ``z dx + x dz = products``, ``A dx = primal`` and ``Aᵀdy + dz = dual``."""
        x, _, z = self.point
        shift = (products - x * dual) / z
        dy = self._equations.solve(primal - self._matrix @ shift)
        change = self._transpose @ dy
        return Point(shift + self._diagonal * change, dy, dual - change)

    def _refine_direction(self, direction: Point) -> Point:
        error = self._primal_residual - self._matrix @ direction.x
        rtol = max(REFINEMENT_RTOL * self.primal_error, MIN_REFINEMENT_ERROR)
        for _ in range(MAX_REFINEMENTS):
            if (norm := np.abs(error).sum()) <= rtol * np.abs(self._lp.rhs).sum():
                break
            refined = direction.add_direction(self._solve_system(0, error, 0))
            error = self._primal_residual - self._matrix @ refined.x
            if not np.abs(error).sum() < norm:
                break
            direction = refined
        return direction
