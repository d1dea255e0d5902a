"""Frontier samplers: by multiplier on one warm-started oracle, or by a full solve per budget."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.base import Certifier
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.reachable_horizon import restrict_to_reachable
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL, TIGHT_RTOL
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.standard_form import StandardForm, Term
from cmdpfast._results.conflict import Conflict
from cmdpfast._results.solution import Solution
from cmdpfast._solvers import support_function
from cmdpfast._solvers.dispatch import solve_standard_form
from cmdpfast._solvers.pipeline import solve_with_tight_tolerance
from cmdpfast._solvers.settings import SolverSettings
from cmdpfast._solvers.support_function import (
    NoSupportError,
    Subproblem,
    SupportFunction,
    SupportPoint,
)
from cmdpfast._transforms import problem_changes

ROUNDOFF_RTOL = 1e-12  # budgets, and values, this close relative to their magnitude are equal

ENDPOINT_RTOL = 1e-7
"""With rtol > 0, an endpoint's allowed error, relative to both its budget and the budget range."""

ASYMPTOTIC_SLOPE_RTOL = 1e-7  # relative to the asymptotic slope that a ray gives the frontier
MAX_EXTENSIONS = 30  # fourfold steps along an unbounded budget axis in search of that slope

type Sampler = MultiplierSampler | BudgetSampler


@dataclass(frozen=True, eq=False)
class Sample:
    """A point that a policy attains, and a tangent that bounds all policies from above."""

    x: float
    y: float
    slope: float  # infinite at an end with no tangent
    gap: float  # the tangent's height above the point
    x_scale: float  # what rounding errors are relative to
    y_scale: float
    is_optimal: bool = True  # false at an end where only x was optimised
    support: SupportPoint | None = field(default=None, repr=False)

    @property
    def may_jump(self) -> bool:
        """The value may jump where a budget with zero slack excludes the path to a ray."""
        return self.is_optimal and math.isinf(self.slope)

    def evaluate_tangent(self, x: float) -> float:
        return math.inf if math.isinf(self.slope) else self.y + self.gap + self.slope * (x - self.x)

    def compute_chord_slope(self, right: Sample) -> float:
        return (right.y - self.y) / (right.x - self.x)

    def find_crossing(self, right: Sample, origin: float) -> float:
        """The x at which two finite tangents intersect, computed relative to a nearby `origin`."""
        height = right.evaluate_tangent(origin) - self.evaluate_tangent(origin)
        return origin + height / (self.slope - right.slope)

    def intersect_tangents(self, right: Sample) -> float:
        """The x at which two samples' tangents intersect, clipped to their interval."""
        if math.isinf(self.slope) or math.isinf(right.slope):
            return self.x if math.isinf(self.slope) else right.x
        return min(max(self.find_crossing(right, self.x), self.x), right.x)


class NoFrontierError(Exception):
    """A solve has shown that there is no curve, or could not find a point on it."""

    def __init__(self, status: Status, conflict: Conflict | None = None) -> None:
        self.status, self.conflict = status, conflict


class BaseSampler:
    """Varies one limit of one constraint while the others are fixed.

    A subclass's `sample_endpoints` returns samples by ascending x, with both ends and a maximum.
    Its `sample_between` is about `fraction` of the way from the right, or at a likely corner.
    """

    def __init__(self, context: SolveContext, problem: Problem, index: int, limit: str) -> None:
        constraint = problem.subject_to[index]
        if len(constraint._get_limits()) > 1:  # the other end becomes a constraint of its own
            fixed = constraint._replace_fields(**{limit: None})
            problem = replace(problem, subject_to=[*problem.subject_to, fixed])
        self._context, self._problem, self._index, self._limit = context, problem, index, limit
        self._budget_sign = -1.0 if limit == "at_least" else 1.0  # converts a budget to x
        self._is_equality = limit == "equal_to"
        self.tail_slopes = [math.inf, -math.inf if self._is_equality else 0.0]  # beyond each end

    def _build_problem(self, lower: float = -math.inf, upper: float = math.inf) -> Problem:
        new = problem_changes.build_constraint(self._problem.subject_to[self._index], lower, upper)
        return problem_changes.replace_constraint(self._problem, self._index, new)


class MultiplierSampler(BaseSampler):
    """Raises `NoSupportError` if rays, improper policies or other budgets need a full solve."""

    def __init__(self, context: SolveContext, problem: Problem, index: int, limit: str) -> None:
        super().__init__(context, problem, index, limit)
        form = problem_changes.build_solver_form(self._build_problem(0.0, 0.0))
        self._support_function = create_support_function(context, form)
        self._max_abs_coefficient = float(form.max_abs_coefficients[1 + index])

    def sample_endpoints(self) -> list[Sample]:
        loose = self.sample_loose_endpoints()
        return [self.sample_tight_endpoint(), *loose]

    def sample_tight_endpoint(self) -> Sample:
        return self._sample_at_slope(math.inf, 0.0, [])

    def sample_loose_endpoints(self) -> list[Sample]:
        """The maximum and, for an equality, the greatest x."""
        slopes = [0.0, -math.inf] if self._is_equality else [0.0]
        return [self._sample_at_slope(slope, 0.0, []) for slope in slopes]

    def sample_between(self, ends: list[Sample], fraction: float | None, slack: float) -> Sample:
        left, right = ends
        slope = left.compute_chord_slope(right)
        if fraction is not None and math.isfinite(right.slope):
            # Under constant curvature, the slopes at the two ends lie evenly about the chord's.
            slope_range = min(left.slope - right.slope, 2 * (slope - right.slope))
            slope = right.slope + fraction * slope_range
        return self._sample_at_slope(slope, slack, [right, left])

    def _sample_at_slope(self, slope: float, slack: float, neighbors: list[Sample]) -> Sample:
        is_vertical = math.isinf(slope)
        objective, multiplier = (0.0, math.copysign(1.0, slope)) if is_vertical else (1.0, slope)
        supports = [sample.support for sample in neighbors if sample.support is not None]
        others = self._estimate_other_multipliers(slope, neighbors)
        subproblem = self._build_subproblem(objective, multiplier)
        support = self._support_function.find_support_point(subproblem, slack, supports, others)
        terms, signs = [1 + self._index, 0], [self._budget_sign, self._problem._sense]
        x, y = (support.expectations.returns[terms] * signs).tolist()
        x_scale, y_scale = support.expectations.absolute_returns[terms].tolist()
        endpoint_tolerance = DEFAULT_RTOL * max(x_scale, self._max_abs_coefficient)
        if is_vertical and not support.gap <= endpoint_tolerance:
            raise NoSupportError
        gap = 0.0 if is_vertical else max(support.gap, 0.0)
        return Sample(x, y, slope, gap, x_scale, y_scale, not is_vertical, support)

    def _build_subproblem(self, objective_weight: float, multiplier: float) -> Subproblem:
        """Maximise ``objective_weight * y - multiplier * x``, under the other constraints."""
        form, term = self._support_function.form, 1 + self._index
        projection = np.delete(np.eye(form.term_count), term, axis=0)
        projection[0, [0, term]] = objective_weight * form.sense, -multiplier * self._budget_sign
        return Subproblem(projection, *np.delete([form.lower, form.upper], self._index, axis=1))

    def _estimate_other_multipliers(self, slope: float, neighbors: list[Sample]) -> FloatArray:
        """Extrapolate the other budgets' multipliers, which are nearly linear in the slope."""
        if not neighbors:
            return np.zeros(len(self._problem.subject_to) - 1)
        flat, steep = sorted(neighbors, key=lambda sample: abs(sample.slope))
        assert flat.support is not None
        assert steep.support is not None
        rate = steep.support.multipliers
        if math.isfinite(steep.slope):
            rate = (rate - flat.support.multipliers) / abs(steep.slope - flat.slope)
        return flat.support.multipliers + abs(slope - flat.slope) * rate


def create_support_function(context: SolveContext, form: StandardForm) -> SupportFunction:
    """Raises `NoSupportError` if improper policies need a full solve."""
    certifier = restrict_to_reachable(create_certifier(form, context.backend))
    oracle = support_function.build_oracle(certifier)
    if oracle is None or _may_be_improper(certifier):
        raise NoSupportError
    return SupportFunction(oracle, context)


def _may_be_improper(certifier: Certifier) -> bool:
    """Whether an optimal policy might be improper, or have oscillating partial sums."""
    if not isinstance(certifier, TotalCertifier) or certifier.must_end:
        return False
    support = certifier.get_support()
    assert support is not None
    recurrent = (signal[support.end_component_rows] for signal in certifier.signals.arrays)
    has_mixed_signs = any(signal.max(initial=0) > 0 > signal.min(initial=0) for signal in recurrent)
    return has_mixed_signs or bool(support.nonterminating.any())


class BudgetSampler(BaseSampler):
    """Samples by full solves: slower, but it supports every problem that `solve` does."""

    def __init__(self, context: SolveContext, problem: Problem, index: int, limit: str) -> None:
        super().__init__(context, problem, index, limit)
        self._relaxed_problem = self._build_problem()
        self._relaxed_form = problem_changes.build_solver_form(self._relaxed_problem)
        self._max_abs_coefficient = float(self._relaxed_form.max_abs_coefficients[1 + index])
        self._latest_solution: Solution | None = None

    def sample_endpoints(self) -> list[Sample]:
        min_x = self._find_extreme_budget(-1.0)
        max_x = self._find_extreme_budget(1.0) if self._is_equality else None
        relaxed = self._solve_problem(self._relaxed_problem)
        peak = []
        if relaxed.status != Status.UNBOUNDED:
            peak_x = self._budget_sign * relaxed.achieved[self._index]
            peak = [replace(self._build_sample(relaxed, peak_x), slope=0.0)]
        ends = [self._sample_at_budget(x) for x in (min_x, max_x) if x is not None]
        samples = sorted(ends + peak, key=lambda sample: (sample.x, -sample.slope))
        samples = samples or [self._sample_at_budget(0.0)]
        if min_x is None:
            self._extend_samples(samples, -1)
        if max_x is None and (self._is_equality or not peak):
            self._extend_samples(samples, 1)
        return samples

    def sample_between(self, ends: list[Sample], fraction: float | None, slack: float) -> Sample:
        left, right = ends
        width = right.x - left.x
        x = right.x - max(fraction, 0.01) * width if fraction else left.intersect_tangents(right)
        if abs(x) <= ROUNDOFF_RTOL * width:
            x = 0.0  # a budget of 0 excludes actions; 1e-16 does not
        # A vertical tangent intersects the other at the endpoint, which is already sampled.
        margin = width * (1e-3 if math.isinf(left.slope - right.slope) else 1e-9)
        rtol = slack / (max(abs(left.y), abs(right.y)) or 1.0)
        return self._sample_at_budget(min(max(x, left.x + margin), right.x - margin), rtol)

    def _find_extreme_budget(self, direction: float) -> float | None:
        """The least or the greatest feasible x; None if x is unbounded."""
        relaxed, scale = self._relaxed_problem, self._max_abs_coefficient
        measure, maximize = relaxed.subject_to[self._index], direction * self._budget_sign > 0
        extreme = self._solve_problem(problem_changes.replace_objective(relaxed, measure, maximize))
        if extreme.status == Status.INFEASIBLE:
            conflict = self._solve_problem(relaxed).conflict
            raise NoFrontierError(Status.INFEASIBLE if conflict else Status.STOPPED, conflict)
        if extreme.status == Status.UNBOUNDED:
            return None
        if not extreme.gap <= DEFAULT_RTOL * max(abs(extreme.value), scale):
            raise NoFrontierError(Status.STOPPED)
        # If a ray must be reached with positive probability, the extreme budget is not attained.
        inset = ENDPOINT_RTOL * scale if extreme.status == Status.STOPPED else 0.0
        return self._budget_sign * extreme.value - direction * inset

    def _extend_samples(self, samples: list[Sample], direction: int) -> None:
        """Add samples on one side until the last one has the asymptotic slope."""
        side = -1 if direction > 0 else 0
        step = max(abs(samples[0].x), abs(samples[-1].x), self._max_abs_coefficient)
        for _ in range(MAX_EXTENSIONS):
            sample = self._sample_at_budget(samples[side].x + direction * step)
            samples.insert(len(samples) if direction > 0 else 0, sample)
            if self._is_asymptotic_slope(sample.slope, direction):
                self.tail_slopes[side] = sample.slope
                return
            step *= 4
        raise NoFrontierError(Status.STOPPED)

    def _is_asymptotic_slope(self, slope: float, direction: int) -> bool:
        """Whether a ray improves in `direction` at a multiplier just inside `slope`."""
        form = self._relaxed_form
        objective, term = form.terms[0], form.terms[1 + self._index]
        scale = abs(slope) or (form.max_abs_coefficients[0] or 1.0) / self._max_abs_coefficient
        multiplier = self._budget_sign * (slope - direction * ASYMPTOTIC_SLOPE_RTOL * scale)
        lagrangian = Term(form.sense * objective.coefficients - multiplier * term.coefficients)
        terms = (lagrangian, *form.terms[1:], objective)
        lower, upper = np.append(form.lower, -math.inf), np.append(form.upper, math.inf)
        lagrangian_form = replace(form, terms=terms, sense=1.0, lower=lower, upper=upper)
        certifier = create_certifier(lagrangian_form, self._context.backend)
        result = solve_standard_form(certifier, SolverSettings(1e-3, "lagrangian"), self._context)
        return result.dual_bound.certificate.loop is not None

    def _solve_problem(
        self, problem: Problem, rtol: float = TIGHT_RTOL, warm_start: Solution | None = None
    ) -> Solution:
        solution = solve_with_tight_tolerance(self._context, problem, rtol, warm_start)
        if self._context.timed_out:
            raise TimeLimitError
        return solution

    def _sample_at_budget(self, x: float, rtol: float = 0.0) -> Sample:
        lower = -math.inf if self._limit == "at_most" else self._budget_sign * x
        upper = math.inf if self._limit == "at_least" else self._budget_sign * x
        problem, warm_start = self._build_problem(lower, upper), self._latest_solution
        self._latest_solution = self._solve_problem(problem, max(rtol, TIGHT_RTOL), warm_start)
        return self._build_sample(self._latest_solution, x)

    def _build_sample(self, solution: Solution, x: float) -> Sample:
        if solution.status == Status.UNBOUNDED:
            raise NoFrontierError(Status.UNBOUNDED)
        # These budgets are feasible, so only roundoff at the boundary can make the solve fail.
        if math.isnan(solution.value) or solution.gap == math.inf:
            raise NoFrontierError(Status.STOPPED)
        y, slope = self._problem._sense * solution.value, float(solution.multipliers[self._index])
        return Sample(float(x), y, slope, solution.gap, abs(x), abs(y))
