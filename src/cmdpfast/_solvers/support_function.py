"""The support function of the achievable (objective, constraint) returns.

For a direction w it is ``max w @ returns(policy)`` over the policies that meet the other
constraints. Its maximisers are the points of the Pareto frontier.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.base import Certifier, mix_expectations
from cmdpfast._certification.certificate import Certificate, DualBound
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import EVALUATION_RTOL
from cmdpfast._problem.standard_form import ExpectedReturns, Term
from cmdpfast._solvers.column_generation import ColumnGeneration
from cmdpfast._solvers.dispatch import ORACLES
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import Column, Oracle, PricedBound, SolverResult, WarmStart
from cmdpfast._solvers.oracles.total import TotalOracle
from cmdpfast._solvers.restricted_master import MasterSolution
from cmdpfast._solvers.settings import SolverSettings

MIN_RELATIVE_SLACK = 1e-12
"""The minimum slack to request of a dual bound, relative to the Lagrangian's scale."""


type Columns = deque[Column]


class NoSupportError(Exception):
    """No mixture is optimal: a ray is unbounded, or the other constraints are infeasible."""


def build_oracle(certifier: Certifier) -> Oracle | None:
    """The oracle for the certifier's criterion; None if no policy is admissible."""
    if not isinstance(certifier, TotalCertifier):
        return ORACLES[type(certifier.form.criterion)](certifier)
    support = certifier.get_support()
    return TotalOracle(certifier) if support is not None and support.has_proper_policy else None


def maximise_lagrangian(
    oracle: Oracle, weights: FloatArray, slack: float, absolute_returns: FloatArray | None = None
) -> tuple[DualBound, Column]:
    """A bound on the Lagrangian and a policy within about `slack` of it, or an improving ray.

    `absolute_returns` are the terms' absolute returns under a similar policy.
    """
    if absolute_returns is None:
        first_column = oracle.solve_pricing_problem(weights, math.inf)[0]
        absolute_returns = first_column.expectations.absolute_returns
    scale = float(np.abs(weights) @ absolute_returns)
    for _ in range(2):  # the first scale may be far off
        min_slack = MIN_RELATIVE_SLACK * (scale or oracle.form.compute_reward_bound(weights))
        dual_bound, columns = oracle.compute_dual_bound(weights, max(slack, min_slack), -math.inf)
        policies = [column for column in columns if column.ray_states is None]
        if not policies:
            return dual_bound, columns[0]
        best = max(policies, key=lambda column: float(weights @ column.expectations.returns))
        scale = best.expectations.compute_scale(weights)
        if oracle.compute_gap(dual_bound, best) <= 2 * max(slack, MIN_RELATIVE_SLACK * scale):
            break
    return dual_bound, best


class SupportPoint(NamedTuple):
    """An optimal mixture for one linear combination of the terms."""

    expectations: ExpectedReturns  # of the oracle's own terms
    gap: float  # the dual bound minus the mixture's objective
    multipliers: FloatArray  # signed, of the constraints that were enforced
    columns: list[Column]


class Subproblem(NamedTuple):
    """Maximise ``projection[0] @ returns``, with ``lower <= projection[1:] @ returns <= upper``."""

    projection: FloatArray  # (1 + constraints, terms)
    lower: FloatArray
    upper: FloatArray


class SupportFunction:
    """Solves successive subproblems on one warm-started oracle, and builds no policy.

    A term whose weight may take either sign must have finite limits in `oracle.form`.
    """

    def __init__(self, oracle: Oracle, context: SolveContext) -> None:
        self.form, self._oracle, self._context = oracle.form, oracle, context
        capacity = SolverSettings.warm_columns_per_term * self.form.constraint_count
        self._recent_columns: Columns = deque(maxlen=capacity)
        self._curvature: FloatArray | None = None
        terms = self.form.terms
        minima = [replace(self.form, terms=(term,)).min_nonzero_coefficient for term in terms]
        self._coefficient_ranges = np.column_stack([minima, self.form.max_abs_coefficients])

    def find_support_point(
        self,
        subproblem: Subproblem,
        slack: float,
        neighbors: list[SupportPoint],
        multipliers: FloatArray,
    ) -> SupportPoint:
        """Solve `subproblem` within `slack`.

        `neighbors` solve similar subproblems, and `multipliers` is an initial guess.
        """
        if len(subproblem.lower):
            return self._solve_constrained(subproblem, slack, neighbors, multipliers)
        direction = subproblem.projection[0]
        absolute_returns = neighbors[0].expectations.absolute_returns if neighbors else None
        dual_bound, column = maximise_lagrangian(self._oracle, direction, slack, absolute_returns)
        self._context.record_progress()
        is_bounded = column.ray_states is None and dual_bound.bound != math.inf
        if not is_bounded or not column.expectations.accurate:
            raise NoSupportError
        gap = self._oracle.compute_gap(dual_bound, column)
        return SupportPoint(column.expectations, gap, multipliers, [])

    def find_policy(self, direction: FloatArray, accuracy: float) -> SupportPoint:
        """An exactly evaluated policy that nearly maximises `direction`, with no bound."""
        column = self._oracle.solve_pricing_problem(direction, accuracy)[0]
        self._context.record_progress()
        if not (column.is_ray or column.exact):
            self._oracle.refine_column(column)
        if column.is_ray or not column.expectations.accurate:
            raise NoSupportError
        column = replace(column, state_occupancy=None)
        return SupportPoint(column.expectations, math.inf, np.zeros(1), [column])

    def compute_bound(self, direction: FloatArray, slack: float) -> float:
        """A bound on every policy's Lagrangian at the weights `direction`."""
        return self._oracle.compute_dual_bound(direction, slack, math.inf)[0].bound

    def _solve_constrained(
        self, subproblem: Subproblem, slack: float, neighbors: list[SupportPoint], guess: FloatArray
    ) -> SupportPoint:
        ranges, recent = self._coefficient_ranges, self._recent_columns
        oracle = _ProjectedOracle(self._oracle, subproblem, ranges, recent)
        neighbor_columns = [column for support in neighbors for column in support.columns]
        columns = oracle.project_columns(dict.fromkeys([*neighbor_columns, *recent]))
        curvature = self._curvature if neighbors else None
        warm_start = WarmStart(guess, columns=columns, curvature=curvature)
        solver = _MixtureGeneration(oracle, self._context, warm_start, slack)
        certificate, bound = solver.solve().dual_bound
        self._context.check_interrupt()
        solution = solver.master_solution
        if solution is None or not solution.feasible:
            raise NoSupportError
        if bound == math.inf or not solution.expectations.accurate:
            raise NoSupportError
        self._curvature = solver.update.bundle.curvature
        mixture = oracle.restore_mixture(solution.mixture)
        expected = mix_expectations([(weight, column.expectations) for weight, column in mixture])
        columns = [column for _, column in mixture]
        return SupportPoint(expected, bound - solution.value, -certificate.weights[1:], columns)


class _MixtureGeneration(ColumnGeneration):
    """Column generation that stops at a mixture within `gap` of a bound, and builds no policy."""

    def __init__(self, oracle: Oracle, context: SolveContext, warm: WarmStart, gap: float) -> None:
        super().__init__(oracle, SolverSettings(EVALUATION_RTOL), context, warm)
        self._min_gap = gap

    def _solve_master(self) -> None:
        super()._solve_master()
        if self._is_master_feasible:
            self._allowed_gap = max(self._allowed_gap, self._min_gap)

    def _recover_policy(self, _: MasterSolution, proof: DualBound, _is_open: bool) -> SolverResult:
        return SolverResult(proof)


class _ProjectedOracle(Oracle):
    """Wraps an oracle, with the objective and the constraints of a subproblem.

    Column generation reads the terms only for their scales, so each is reduced to its row of
    `ranges`: its smallest nonzero and its largest absolute coefficient.
    """

    def __init__(
        self, inner: Oracle, subproblem: Subproblem, ranges: FloatArray, recent: Columns
    ) -> None:
        super().__init__(inner.certifier)
        self._inner, self._recent_columns = inner, recent
        self._projection, lower, upper = subproblem
        terms = tuple(map(Term, np.abs(self._projection) @ ranges))
        self.form = replace(inner.form, terms=terms, sense=1.0, lower=lower, upper=upper)
        self._original_columns: dict[Column, Column] = {}

    @property
    def entry_count(self) -> int:
        return self._inner.entry_count

    def project_columns(self, columns: Iterable[Column]) -> list[Column]:
        originals = {Column(c.actions, self._project_returns(c), c.exact): c for c in columns}
        self._original_columns |= originals
        return list(originals)

    def restore_mixture(self, mixture: base.ColumnMixture) -> base.ColumnMixture:
        return [(weight, self._original_columns[projected]) for weight, projected in mixture]

    def _project_returns(self, column: Column) -> ExpectedReturns:
        returns = self._projection @ column.expectations.returns
        absolute_returns = np.abs(self._projection) @ column.expectations.absolute_returns
        return replace(column.expectations, returns=returns, absolute_returns=absolute_returns)

    def _register_columns(self, columns: list[Column]) -> list[Column]:
        for column in columns:
            if column.ray_states is not None:
                raise NoSupportError
            if column not in self._recent_columns:
                if len(self._recent_columns) == self._recent_columns.maxlen:
                    self._recent_columns[0].discard_occupancy()
                self._recent_columns.append(column)
        return self.project_columns(columns)

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        columns = self._inner.solve_pricing_problem(weights @ self._projection, accuracy)
        return self._register_columns(columns)

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        inner_weights = weights @ self._projection
        shift = self.form.compute_weighted_limits(weights).sum()
        shift -= self._inner.form.compute_weighted_limits(inner_weights).sum()
        dual_bound, columns = self._inner.compute_dual_bound(inner_weights, slack, target - shift)
        bound = float(dual_bound.bound + shift)
        return DualBound(Certificate(weights), bound), self._register_columns(columns)

    def get_best_bound(self) -> DualBound:
        return DualBound.build_infinite(self.form.build_objective_weights())

    def refine_column(self, column: Column) -> None:
        original = self._original_columns[column]
        if not original.exact:
            self._inner.refine_column(original)
        column.set_exact_returns(self._project_returns(original), None)

    def iter_mixture_policies(self, mixture: base.ColumnMixture) -> Iterator[base.CandidatePolicy]:
        return self._inner.iter_mixture_policies(self.restore_mixture(mixture))
