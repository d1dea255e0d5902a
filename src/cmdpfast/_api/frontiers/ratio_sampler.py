"""Points of a ratio's frontier, from linear subproblems on one warm-started oracle.

With the objective n / d and the varying measure m / e, a point's certificate is a multiplier λ with
``E[n - bound d] <= λ E[m - x e]`` for every policy that meets the other constraints. A linear
measure has the denominator 1. Convex combinations of certificates are certificates.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from cmdpfast._api.frontiers.samplers import BaseSampler, create_support_function
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray
from cmdpfast._problem.problem import Problem
from cmdpfast._solvers.support_function import NoSupportError, Subproblem, SupportPoint
from cmdpfast._transforms.problem_changes import build_solver_form
from cmdpfast._transforms.ratios import Linearisation, RatioForm

MAX_LEVELS = 4  # Dinkelbach steps for one point; the first level is nearly exact
PRICING_FRACTION = 0.1  # of the slack, for the accuracy of pricing


@dataclass(frozen=True, eq=False)
class Point:
    """x is the budget and y the value, signed so that more is looser, and better."""

    x: float
    y: float
    bound: float
    multiplier: float  # of the linear constraint
    objective_denominator: float
    budget_denominator: float
    support: SupportPoint | None = field(default=None, repr=False)

    @property
    def denominator_ratio(self) -> float:
        return self.budget_denominator / self.objective_denominator


class RatioSampler(BaseSampler):
    """Raises `NoSupportError` if rays, improper policies or rounding need a full solve."""

    def __init__(self, context: SolveContext, problem: Problem, index: int, limit: str) -> None:
        super().__init__(context, problem, index, limit)
        # At a level and a limit of 0, the two measures' terms are their numerators.
        linearisation = Linearisation(self._build_problem(0.0, 0.0))
        form, limited_count = (
            build_solver_form(linearisation.problem),
            len(linearisation.term_to_measure),
        )
        lower, upper = form.lower.copy(), form.upper.copy()
        lower[limited_count - 1 :] = upper[limited_count - 1 :] = 0  # the denominators
        form = replace(form, lower=lower, upper=upper)
        self._support_function = create_support_function(context, form)
        self._ratio_form = RatioForm.from_problem(problem)
        self._other_terms = np.delete(np.arange(1, limited_count), index)
        identity, terms = np.eye(form.term_count), [0, 1 + index]
        # As weights on the terms: those of y, then those of x. A linear measure's denominator is 0.
        self._numerators = identity[terms] * [[form.sense], [self._budget_sign]]
        self._is_ratio = np.array([term in problem._ratios for term in terms])
        self._denominators = identity[linearisation.denominator_terms[terms]]
        self._denominators[~self._is_ratio] = 0

    def sample_between(self, left: Point, right: Point, x: float, slack: float) -> Point:
        """A point at or near `x`, with a bound that is within `slack` of its value."""
        level, guess = self._predict_point(left, right, x)
        neighbors = [point.support for point in (right, left) if point.support is not None]
        denominator = min(left.objective_denominator, right.objective_denominator)
        linear_slack = slack * denominator / (2 if self._is_ratio[0] else 1)
        if not len(self._other_terms):
            # One policy suffices, if the bound is computed at its own budget and level.
            direction = self._build_direction(level, x, guess[0])
            support = self._support_function.find_policy(direction, PRICING_FRACTION * linear_slack)
            point, neighbors = self._build_point(support), [support, *neighbors]
            if abs(point.x - x) <= min(x - left.x, right.x - x) / 2:
                x, level = point.x, point.y + slack / 2
                direction = self._build_direction(level, x, guess[0])
                linear_bound = self._support_function.compute_bound(direction, linear_slack)
                linear_bound += 0.0 if self._is_ratio[1] else guess[0] * x
                point = self._add_bound(point, level, linear_bound, guess[0], left, right)
                if point.bound - point.y <= slack:
                    return point
        for _ in range(MAX_LEVELS):
            subproblem = self._build_subproblem(level, x)
            arguments = subproblem, linear_slack, neighbors, guess
            support = self._support_function.find_support_point(*arguments)
            point, guess = replace(self._build_point(support), x=x), support.multipliers
            linear_bound = subproblem.projection[0] @ support.expectations.returns + support.gap
            point = self._add_bound(point, level, linear_bound, guess[0], left, right)
            if point.bound - point.y <= slack:
                return point
            level, neighbors = point.y + slack / 2, [support, *neighbors]
            linear_slack = slack * point.objective_denominator / 4
        raise NoSupportError

    def _build_point(self, support: SupportPoint) -> Point:
        """What `support` attains, with no bound."""
        returns = support.expectations.returns
        denominators = np.where(self._is_ratio, self._denominators @ returns, 1.0)
        if not denominators.min() > 0:
            raise NoSupportError
        y, x = (self._numerators @ returns / denominators).tolist()
        return Point(x, y, math.inf, 0.0, float(denominators[0]), float(denominators[1]), support)

    def _build_direction(self, level: float, x: float, multiplier: float) -> FloatArray:
        objective, budget = self._build_subproblem(level, x).projection
        return np.asarray(objective - multiplier * budget)

    def _predict_point(self, left: Point, right: Point, x: float) -> tuple[float, FloatArray]:
        """The value and the multipliers at `x`, on the parabola that is tangent at `right`."""
        fraction = (right.x - x) / (right.x - left.x)
        right_slope = right.multiplier * right.denominator_ratio
        slope_change = fraction * ((right.y - left.y) / (right.x - left.x) - right_slope)
        level = right.y - (right.x - x) * (right_slope + slope_change)
        ratio = fraction * left.denominator_ratio + (1 - fraction) * right.denominator_ratio
        multiplier = max(right_slope + 2 * slope_change, 0.0) / ratio
        known = [point.support.multipliers[1:] for point in (left, right) if point.support]
        others = known or [np.zeros(len(self._other_terms))]
        guess = np.append(multiplier, fraction * others[0] + (1 - fraction) * others[-1])
        return min(max(level, left.y), right.y), guess

    def _build_subproblem(self, level: float, x: float) -> Subproblem:
        form, others = self._support_function.form, self._other_terms
        varying_rows = self._numerators - np.array([[level], [x]]) * self._denominators
        projection = np.vstack([varying_rows, np.eye(form.term_count)[others]])
        lower = np.append(-math.inf, form.lower[others - 1])
        upper = np.append(0.0 if self._is_ratio[1] else x, form.upper[others - 1])
        return Subproblem(projection, lower, upper)

    def _add_bound(
        self,
        point: Point,
        level: float,
        linear_bound: float,
        multiplier: float,
        left: Point,
        right: Point,
    ) -> Point:
        """`point` with a certificate, from a bound on ``E[n - level d]`` at its budget."""
        form, neighbor = self._ratio_form, right if linear_bound > 0 else left
        candidates = [(form.convert_bound(form.sense * level, linear_bound), multiplier)]
        # Under a linear budget, the constant in the neighbor's certificate can cancel the bound.
        constant = neighbor.multiplier * (point.x - neighbor.x)
        if self._is_ratio[0] and not self._is_ratio[1] and constant * linear_bound < 0:
            weight = linear_bound / (linear_bound - constant)
            bound = (1 - weight) * level + weight * neighbor.bound
            candidates.append((bound, (1 - weight) * multiplier + weight * neighbor.multiplier))
        bound, multiplier = min(candidates)
        return replace(point, bound=max(float(bound), point.y), multiplier=float(multiplier))
