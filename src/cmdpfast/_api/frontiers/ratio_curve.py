"""The frontier of a problem with ratios, which is monotone but need not be concave or polygonal.

Between two solved budgets, at a fraction s of the distance, the value has gained the fraction
``k s / (k s + 1 - s)`` of its increase:

- at most, with k the quotient of the two linear multipliers, by combining the certificates;
- at least, with k the quotient of the two policies' denominators, by mixing the policies.

That curve departs from its chord by at most ``(√k - 1) / (√k + 1)`` of the increase, so subdivision
narrows both bounds quadratically.
"""

import math
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._api.frontiers import curve
from cmdpfast._api.frontiers.curve import FRONTIER_RTOL, Frontier
from cmdpfast._api.frontiers.ratio_sampler import Point, RatioSampler
from cmdpfast._api.frontiers.samplers import ROUNDOFF_RTOL, NoFrontierError
from cmdpfast._api.frontiers.sandwich import (
    CORNER_GAP_FRACTION,
    MAX_SUBINTERVALS,
    SAMPLE_GAP_FRACTION,
)
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.ratio_certificate import RatioCertificate
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL, MIN_ATOL, TIGHT_RTOL
from cmdpfast._problem.problem import Problem
from cmdpfast._results.evaluation import EvaluatedPolicy
from cmdpfast._results.solution import Solution
from cmdpfast._solvers.pipeline import solve_with_tight_tolerance
from cmdpfast._solvers.support_function import NoSupportError
from cmdpfast._transforms import problem_changes
from cmdpfast._transforms.ratios import Linearisation, RatioForm, expand_ratios, split_denominators

SMALL_FRONTIER_RTOL = 1e-5  # the default on a small model

END_INSETS = (0.0, 1e-7, 1e-5)
"""Fractions of the range by which successive attempts keep away from the tightest budget."""


def compute_ratio_frontier(
    context: SolveContext, problem: Problem, index: int, limit: str, rtol: float | None
) -> Frontier:
    if not problem._ratios.keys() & {0, 1 + index}:  # the curve is that of the linear problem
        frontier = curve.compute_frontier(
            context, Linearisation(problem).problem, index, limit, rtol
        )
        if frontier.conflict is None:
            return replace(frontier, problem=problem)
    if limit == "equal_to":
        cause = f"a frontier with a Ratio cannot vary the equality {problem.subject_to[index]}"
        raise ValueError(f"{cause}; vary at_most or at_least")
    default_rtol = SMALL_FRONTIER_RTOL if curve.is_small(problem) else FRONTIER_RTOL
    rtol = default_rtol if rtol is None else max(rtol, DEFAULT_RTOL)
    search = _Subdivision(context, problem, index, limit, rtol)
    status, conflict = Status.STOPPED, None
    try:
        with suppress(TimeLimitError):
            search.sample_endpoints()
            search.close_gaps()
    except NoFrontierError as error:
        status, conflict = error.status, error.conflict
    frontier = curve.build_empty_frontier(context, problem, index, limit, status, conflict)
    return search.add_curves(frontier) if len(search.points) > 1 else frontier


class _Subdivision:
    def __init__(
        self, context: SolveContext, problem: Problem, index: int, limit: str, rtol: float
    ) -> None:
        self._context, self._problem, self._index, self._limit = context, problem, index, limit
        self._budget_sign, self._rtol = -1 if limit == "at_least" else 1, rtol
        self._latest_solution: Solution | None = None
        self._sampler: RatioSampler | None = None
        self._value_scale = 0.0  # the largest absolute return of the objective
        self.points: list[Point] = []

    @property
    def _tolerance(self) -> float:
        values = [point.y for point in self.points[:2]]  # the endpoints
        scale = self._value_scale or RatioForm.from_problem(self._problem).min_nonzero_coefficient
        return float(max(self._rtol * np.ptp(values), 10 * FEASIBILITY_RTOL * scale, MIN_ATOL))

    def sample_endpoints(self) -> None:
        relaxed, sign = self._build_problem(math.inf), self._budget_sign
        loosest = self._solve_problem(relaxed)
        if loosest.status == Status.INFEASIBLE:
            raise NoFrontierError(Status.INFEASIBLE, loosest.conflict)
        measure = relaxed.subject_to[self._index]
        extreme = self._solve_problem(problem_changes.replace_objective(relaxed, measure, sign < 0))
        if Status.UNBOUNDED in (loosest.status, extreme.status):
            hint = "solve at each budget of interest instead"
            raise ValueError(f"a frontier with a Ratio requires bounded values and budgets; {hint}")
        if math.isnan(loosest.value) or math.isnan(extreme.value):
            raise NoFrontierError(Status.STOPPED)
        max_x = sign * float(loosest.achieved[self._index])
        min_x = min(sign * extreme.value, max_x)
        last = self._build_point(loosest, max_x)
        for inset in END_INSETS if curve.is_small(relaxed) else END_INSETS[1:]:
            if first := self._sample_at_budget(min_x + inset * (max_x - min_x), TIGHT_RTOL):
                self.points = [first, last]
                if first.bound - first.y <= SAMPLE_GAP_FRACTION * self._tolerance / 2:
                    return

    def close_gaps(self) -> None:
        """Bisect breadth first, in case of a timeout; then step evenly through each interval."""
        if not self.points:
            return
        with suppress(NoSupportError):
            self._sampler = RatioSampler(self._context, self._problem, self._index, self._limit)
        tolerance, wide, narrow = self._tolerance, deque(pairwise(self.points)), []
        while wide:
            left, right = wide.popleft()
            if _count_subintervals(left, right, tolerance) <= MAX_SUBINTERVALS:
                narrow.append((left, right))
            elif point := self._split_interval(left, right, 1 / 2, tolerance):
                wide.extend([(point, right), (left, point)])
        narrow.sort(key=lambda ends: ends[0].x)
        is_smooth = True
        while narrow:  # going from right to left keeps each solve close to the last
            left, right = narrow.pop()
            if (count := _count_subintervals(left, right, tolerance)) <= 1:
                continue
            fraction = 1 / math.ceil(count) if is_smooth else 1 / 2
            if point := self._split_interval(left, right, fraction, tolerance):
                narrow += [(left, point), (point, right)]
                counts = [_count_subintervals(*ends, tolerance) for ends in narrow[-2:]]
                is_smooth = min(counts) ** 2 > CORNER_GAP_FRACTION

    def _split_interval(
        self, left: Point, right: Point, fraction: float, tolerance: float
    ) -> Point | None:
        """Add the point at `fraction` of the way from the right, if it can be certified."""
        x, slack = right.x - fraction * (right.x - left.x), SAMPLE_GAP_FRACTION * tolerance
        point = None
        if self._sampler is not None:
            with suppress(NoSupportError):
                point = self._sampler.sample_between(left, right, x, slack)
        rtol = slack / 2 / (max(abs(left.y), abs(right.y)) or 1.0)
        if point := point or self._sample_at_budget(x, max(rtol, TIGHT_RTOL)):
            self.points.append(point)
        return point

    def add_curves(self, frontier: Frontier) -> Frontier:
        """A copy of an empty `frontier` with the curves, in the problem's own signs."""
        points, sense = sorted(self.points, key=lambda point: point.x), self._problem._sense
        upper, lower = np.array([_compute_deviations(*ends) for ends in pairwise(points)]).T
        x, y, bounds = np.array([(point.x, point.y, point.bound) for point in points]).T
        outer_y = bounds + np.maximum(np.append(upper, 0), np.append(0, upper))
        end_gaps = np.maximum((bounds - y)[:-1], (bounds - y)[1:])
        gap = float(max((outer_y - y).max(), (end_gaps + lower).max()))
        # The budget stops binding at the first point that attains the last value.
        roundoff = FEASIBILITY_RTOL * np.abs(y).max()
        corners = slice(1 + int(np.argmax(y >= y[-1] - roundoff)))
        x, y, outer_y = x[corners], y[corners], outer_y[corners]

        def restore_orientation(array: ArrayLike, sign: float = 1.0) -> FloatArray:
            return set_read_only(sign * np.asarray(array, np.float64)[:: self._budget_sign] + 0.0)

        return replace(
            frontier,
            status=Status.OPTIMAL if gap <= self._tolerance else Status.STOPPED,
            budgets=restore_orientation(x, self._budget_sign),
            values=restore_orientation(y, sense),
            prices=restore_orientation(np.diff(y) / np.diff(x)),
            end_prices=restore_orientation([math.inf, 0.0]),
            outer_budgets=restore_orientation(x, self._budget_sign),
            outer_values=restore_orientation(outer_y, sense),
            gap=gap,
            tolerance=self._tolerance,
        )

    def _build_problem(self, x: float) -> Problem:
        constraint = self._problem.subject_to[self._index]
        lower, upper = constraint.lower, constraint.upper
        limits = (lower, max(x, lower)) if self._budget_sign > 0 else (min(-x, upper), upper)
        changed = problem_changes.build_constraint(constraint, *limits)
        return problem_changes.replace_constraint(self._problem, self._index, changed)

    def _solve_problem(self, problem: Problem, rtol: float = TIGHT_RTOL) -> Solution:
        solution = solve_with_tight_tolerance(self._context, problem, rtol, self._latest_solution)
        if self._context.timed_out:
            raise TimeLimitError
        return solution

    def _sample_at_budget(self, x: float, rtol: float) -> Point | None:
        solution = self._solve_problem(self._build_problem(x), rtol)
        if not solution.gap < math.inf:
            return None
        self._latest_solution = solution
        return self._build_point(solution, x)

    def _build_point(self, solution: Solution, x: float) -> Point:
        problem, certificate, term = solution.problem, solution.certificate, 1 + self._index
        assert isinstance(certificate, RatioCertificate)
        expanded, backend = expand_ratios(problem), self._context.backend
        means = EvaluatedPolicy.from_policy(
            expanded, solution.policy, backend
        ).evaluation.expectations
        _, denominators = split_denominators(problem, means.returns)
        self._value_scale = max(self._value_scale, means.absolute_returns[0] / denominators[0])
        objective_denominator, budget_denominator = denominators[[0, term]].tolist()
        multiplier = self._budget_sign * float(certificate.prices()[self._index])
        multiplier *= objective_denominator / budget_denominator
        y, bound = problem._sense * solution.value, problem._sense * solution.bound
        return Point(x, y, bound, max(multiplier, 0.0), objective_denominator, budget_denominator)


def _compute_deviations(left: Point, right: Point) -> tuple[float, float]:
    """How far the optimum may be above the chord of the bounds, and below that of the values."""
    upper = abs(right.bound - left.bound) * _compute_bulge(left.multiplier, right.multiplier)
    lower = abs(right.y - left.y) * _compute_bulge(right.denominator_ratio, left.denominator_ratio)
    return upper, lower


def _compute_bulge(first: float, second: float) -> float:
    """The maximum of ``k s / (k s + 1 - s) - s`` over s in [0, 1], for k = first / second."""
    if not (0 < first < math.inf and 0 < second < math.inf):
        return 1.0  # only monotonicity is known
    root = math.sqrt(first / second)
    return max((root - 1) / (root + 1), 0.0)


def _count_subintervals(left: Point, right: Point, tolerance: float) -> float:
    """The number of equal parts that would be within `tolerance`, under constant curvature."""
    if right.x - left.x <= ROUNDOFF_RTOL * max(abs(left.x), abs(right.x)):
        return 0.0
    deviation = max(_compute_deviations(left, right))
    if deviation + max(left.bound - left.y, right.bound - right.y) <= tolerance:
        return min(math.sqrt(deviation / tolerance), 1.0)
    return math.sqrt(deviation / ((1 - SAMPLE_GAP_FRACTION) * tolerance))
