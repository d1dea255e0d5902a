"""The restricted master LP: the best mixture of the policies and rays generated so far.

With R_j the objective return and C_j the constraint returns of column j, it is

    max Σ_j μ_j R_j   s.t.   lower <= Σ_j μ_j C_j <= upper,   Σ_{j a policy} μ_j = 1,   μ >= 0.

If that is infeasible, a phase-one LP minimises the largest violation instead.
"""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmdpfast._certification.base import mix_expectations
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.tolerances import FEASIBILITY_RTOL, GAP_FLOOR, TINY
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm
from cmdpfast._solvers.highs import MIN_WARM_START_ROWS, LinearSolver, LpSolution
from cmdpfast._solvers.oracles.base import Column, ColumnMixture

logger = logging.getLogger(__name__)

# HiGHS's tolerances are absolute and at least 1e-10, so each row is scaled by the budget or
# absolute return that its tolerance is relative to, and the objective by a fraction of its absolute
# return.
LP_TOLERANCE = 1e-10
OBJECTIVE_UNIT = 1e-3
MAX_OBJECTIVE_COEFFICIENT = 1e15
MAX_SIMPLEX_ITERATIONS = 100_000

MAX_SCALE_RATIO = 1e6
"""The largest ratio between the scales of two rows at which HiGHS still resolves both."""

HEAVY_SCALING = 1e-3
"""HiGHS's tolerance may hide the reduced cost of a column that is scaled by less than this."""

RAY_MARGIN = 1e-9
"""A bonus on each ray, relative to the objective's absolute return. It shifts the duals to where
the ray's reduced cost is negative: no value function certifies one that is zero within rounding."""


@dataclass(frozen=True, eq=False)
class MasterSolution:
    """The optimal mixture or, if none is feasible, the one with the minimum violation."""

    feasible: bool
    mixture: ColumnMixture
    expectations: ExpectedReturns
    value: float  # the objective, or minus the largest violation
    lagrangian_weights: FloatArray  # the duals, as weights on the terms

    @property
    def columns(self) -> list[Column]:
        """The basic columns."""
        return [column for _, column in self.mixture]


class RestrictedMaster:
    def __init__(self, form: LagrangianForm) -> None:
        self.form = form
        self.unbounded_ray: ColumnMixture = []
        """Rays that improve the objective and use no budget; then only feasibility is open."""
        # Each finite limit gives one inequality: sign * returns[term] <= sign * limit.
        limits = np.concatenate([form.upper, form.lower])
        sides = np.flatnonzero(np.isfinite(limits))
        self._term_indices = 1 + sides % max(form.constraint_count, 1)
        self._signs = np.where(sides < form.constraint_count, 1.0, -1.0)
        self._limits = limits[sides]
        self._row_terms = np.concatenate([[0], self._term_indices])
        self._min_row_scales = np.concatenate([[0], abs(self._limits)])
        self._absolute_returns: FloatArray | None = None
        self._was_feasible = False
        self.set_columns([])

    @cached_property
    def _solver(self) -> LinearSolver:
        tolerances = {f"{side}_feasibility_tolerance": LP_TOLERANCE for side in ("primal", "dual")}
        simplex = {"simplex_scale_strategy": 0, "simplex_iteration_limit": MAX_SIMPLEX_ITERATIONS}
        return LinearSolver(None, presolve="off", **simplex, **tolerances)

    def set_columns(self, columns: list[Column]) -> None:
        """Replace the columns, and read their returns again."""
        self.columns = columns
        returns = np.array([column.expectations.returns for column in columns])
        self.returns = returns.reshape(len(columns), self.form.term_count)
        self.is_ray = np.array([column.is_ray for column in columns], np.bool_)

    def add_columns(self, columns: list[Column]) -> None:
        self.set_columns(self.columns + columns)
        if not self.unbounded_ray and any(column.is_ray for column in columns):
            self.unbounded_ray = self._find_unbounded_ray()

    def solve(self) -> MasterSolution | None:
        """Solve the master; None if there is no policy column yet, or if HiGHS fails."""
        if self.is_ray.all():
            return None
        scales = self._absolute_returns
        if scales is None:
            scales = self.columns[int(self.is_ray.argmin())].expectations.absolute_returns
        if (solution := self._solve_scaled(scales)) is None:
            logger.info("HiGHS failed on the master; retrying at the largest column's scale")
            solution = self._solve_scaled(self._stack_absolute_returns().max(axis=0))
        if solution is not None:
            self._absolute_returns = solution.expectations.absolute_returns
        return solution

    def _stack_absolute_returns(self) -> FloatArray:
        return np.array([column.expectations.absolute_returns for column in self.columns])

    def _compute_row_scales(self, absolute_returns: FloatArray) -> FloatArray:
        """The scale of the objective, then of each inequality."""
        scales: FloatArray = np.maximum(absolute_returns[self._row_terms], self._min_row_scales)
        if scales.all():
            return scales
        magnitudes = self._stack_absolute_returns()[:, self._row_terms]
        min_positive = magnitudes.min(axis=0, where=magnitudes > 0, initial=np.inf)
        return np.where(scales > 0, scales, np.where(min_positive < np.inf, min_positive, 1.0))

    def _solve_scaled(self, absolute_returns: FloatArray) -> MasterSolution | None:
        is_policy, scales = ~self.is_ray, self._compute_row_scales(absolute_returns)
        excess = self.returns[:, self._term_indices] - is_policy[:, None] * self._limits
        excess *= self._signs / scales[1:]
        objective = self.form.sense * self.returns[:, 0] / (OBJECTIVE_UNIT * scales[0])
        objective *= not self.unbounded_ray
        if is_policy.all() and (excess[best := int(objective.argmax())] <= 0).all():
            return self._build_solution(np.arange(len(objective)) == best, 0 * self._signs)
        # Column scaling does not change the policy, and stops a very costly one from dominating.
        norms = np.maximum(np.abs(excess).max(axis=1, initial=0), is_policy)
        norms[norms == 0] = np.maximum(np.abs(objective[norms == 0]), TINY)
        rows = np.concatenate([excess, is_policy[:, None]], axis=1) / norms[:, None]
        # Clipping a large objective coefficient would also clip its dual, so scale them all.
        divisor = max(float((objective / norms).max()) / MAX_OBJECTIVE_COEFFICIENT, 1.0)
        objective = np.maximum(objective / norms / divisor, -MAX_OBJECTIVE_COEFFICIENT)
        lp_solution, phase_one = None, None
        # An infeasible LP discards the basis from which phase one would restart.
        is_cheap = len(self._term_indices) < MIN_WARM_START_ROWS - 1
        may_be_feasible = is_cheap and (excess[is_policy] < 0).any(axis=0).all()
        if self._was_feasible or self.is_ray.any() or may_be_feasible:
            lp_solution = self._solve_mixture_lp(objective, rows, 0.0, RAY_MARGIN / OBJECTIVE_UNIT)
        if lp_solution is None:
            if (minimum := self._minimise_violation(rows, norms, scales[1:])) is None:
                return None
            phase_one, mixture_weights = minimum
            if (rhs := float((mixture_weights @ excess).max(initial=0))) < FEASIBILITY_RTOL / 2:
                lp_solution = self._solve_at_feasibility_boundary(objective, rows, rhs)
        self._was_feasible = lp_solution is not None
        if lp_solution is None:
            return phase_one
        duals = divisor * _repair_duals(objective, rows, lp_solution.duals, is_policy)
        duals *= OBJECTIVE_UNIT * scales[0] / scales[1:]
        return self._build_solution(_refine_primal(lp_solution.x, rows) / norms, duals)

    def _solve_at_feasibility_boundary(
        self, objective: FloatArray, rows: FloatArray, rhs: float
    ) -> LpSolution | None:
        """Solve the master when its feasible set has almost no interior."""
        if solution := self._solve_mixture_lp(objective, rows, rhs, RAY_MARGIN / OBJECTIVE_UNIT):
            return solution
        # The columns differ only by tiny violations, on which HiGHS will not pivot.
        logger.info("HiGHS failed on a barely feasible master; retrying with magnified rows")
        sides = np.append(np.full(len(self._term_indices), MAX_SCALE_RATIO), 1.0)
        rhs = (rhs + LP_TOLERANCE) * MAX_SCALE_RATIO
        self._solver.set_options(simplex_scale_strategy=2)
        solution = self._solve_mixture_lp(OBJECTIVE_UNIT * objective, rows * sides, rhs, RAY_MARGIN)
        self._solver.set_options(simplex_scale_strategy=0)
        return solution and LpSolution(solution.x, solution.duals * sides / OBJECTIVE_UNIT)

    def _minimise_violation(
        self, rows: FloatArray, norms: FloatArray, scales: FloatArray
    ) -> tuple[MasterSolution, FloatArray] | None:
        """Phase one. Violations are compared in the signals' own units, as far as HiGHS allows."""
        units = scales.min() / scales
        # The violation is the first variable, so that appending columns keeps the basis valid.
        relaxed = np.vstack([np.append(-units.clip(1 / MAX_SCALE_RATIO), 0.0), rows])
        objective = np.zeros(len(norms))
        lp_solution = self._solve_mixture_lp(np.append(-1.0, objective), relaxed, 0.0, RAY_MARGIN)
        if lp_solution is None:
            return None
        weights = self._normalise_mixture_weights(lp_solution.x[1:] / norms)
        duals = _repair_duals(objective, rows, lp_solution.duals, ~self.is_ray) * units
        violation = lp_solution.x[0] * scales.min()
        return self._build_solution(weights, duals, violation), weights

    def _solve_mixture_lp(
        self, objective: FloatArray, rows: FloatArray, rhs: float, margin: float
    ) -> LpSolution | None:
        """Maximise `objective`, with the last constraint equal to 1 and the others <= `rhs`."""
        lower, upper = np.full(rows.shape[1], -np.inf), np.full(rows.shape[1], rhs)
        lower[-1] = upper[-1] = 1
        if self.is_ray.any() and not self.unbounded_ray:
            bonus = np.zeros(len(objective))
            bonus[-len(self.is_ray) :] = margin * self.is_ray
            if lp_solution := self._solver.solve_dense(objective + bonus, rows, lower, upper):
                return lp_solution
        return self._solver.solve_dense(objective, rows, lower, upper)

    def _find_unbounded_ray(self) -> ColumnMixture:
        drifts = self.returns[self.is_ray][:, np.append(self._term_indices, 0)]
        rows = drifts * np.append(self._signs, self.form.sense)
        rows /= np.abs(rows).max(axis=0).clip(TINY)
        norms = np.abs(rows).max(axis=1).clip(TINY)
        objective, rows = rows[:, -1] / norms, rows / norms[:, None]
        rows[:, -1] = 1
        upper = np.append(np.zeros(len(self._term_indices)), 1.0)
        lp_solution = self._solver.solve_dense(objective, rows, upper - np.inf, upper)
        if lp_solution is None or lp_solution.x @ objective <= FEASIBILITY_RTOL:
            return []
        rays = [column for column in self.columns if column.is_ray]
        return [(x, ray) for x, ray in zip(lp_solution.x / norms, rays, strict=True) if x > 0]

    def _normalise_mixture_weights(self, raw_weights: FloatArray | BoolArray) -> FloatArray:
        mixture_weights: FloatArray = np.maximum(raw_weights, 0.0)
        return mixture_weights / float(mixture_weights[~self.is_ray].sum())

    def _build_solution(
        self, raw_weights: FloatArray | BoolArray, duals: FloatArray, violation: float | None = None
    ) -> MasterSolution:
        fractions = self._normalise_mixture_weights(raw_weights)
        mixture = [(w, self.columns[j]) for j, w in enumerate(fractions.tolist()) if w]
        expectations = mix_expectations([(w, column.expectations) for w, column in mixture])
        signed_duals = self._signs * np.maximum(duals, 0)
        multipliers = np.bincount(self._term_indices - 1, signed_duals, self.form.constraint_count)
        feasible = violation is None
        value = self.form.sense * expectations.returns[0] if violation is None else -violation
        weights = self.form.build_lagrangian_weights(multipliers.astype(float), float(feasible))
        return MasterSolution(feasible, mixture, expectations, float(value), weights)

    def estimate_dual_values(self, points: FloatArray) -> FloatArray:
        """The cutting-plane model of the dual function at each of the (points, terms) weights."""
        lagrangians = points @ self.returns.T
        estimates: FloatArray = lagrangians.max(axis=1, where=~self.is_ray, initial=-np.inf)
        if self.is_ray.any():
            noise = GAP_FLOOR * np.abs(points) @ np.abs(self.returns[self.is_ray]).T
            estimates[(lagrangians[:, self.is_ray] > noise).any(axis=1)] = np.inf
        estimates += self.form.compute_weighted_limits(points).sum(axis=1)
        return estimates


def _refine_primal(x: FloatArray, rows: FloatArray) -> FloatArray:
    """`x`, after one least-squares correction if it violates a row, as it can with tiny entries."""
    residuals = x @ rows
    residuals[-1] -= 1
    if not (max_residual := residuals[:-1].max(initial=0)) > FEASIBILITY_RTOL / 2:
        return x
    tight, x = residuals >= -2 * max_residual, np.maximum(x, 0)
    tight[-1] = True
    refined = x * (1 - np.linalg.lstsq(rows[:, tight].T * x, residuals[tight])[0]).clip(0)
    return refined if (refined @ rows)[:-1].max() < max_residual else x


def _repair_duals(
    objective: FloatArray, rows: FloatArray, duals: FloatArray, is_policy: BoolArray
) -> FloatArray:
    """Increase `duals` until every heavily scaled policy column has nonpositive reduced cost.

    Scaling can hide such a column's reduced cost within HiGHS's tolerance. The inequality that it
    violates then has slightly too small a dual, and pricing would return that column in every
    round.
    """
    increments = np.zeros(len(duals) - 1)
    for j in (is_policy & (rows[:, -1] < HEAVY_SCALING)).nonzero()[0]:
        side, reduced_cost = rows[j, :-1].argmax(), objective[j] - rows[j] @ duals
        if rows[j, side] > HEAVY_SCALING:
            increments[side] = max(increments[side], 2 * reduced_cost / rows[j, side])
    return duals[:-1] + increments
