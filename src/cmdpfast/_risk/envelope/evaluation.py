"""The returns of a policy that has interval policies among its components.

Such a policy reads its running sum without rounding, so it induces no finite chain. Its
expectations are bracketed like its risks, and its occupancy is an estimate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._certification.base import PolicyEvaluation, mix_evaluations, project_evaluation
from cmdpfast._core.array_types import Bracket, FloatArray
from cmdpfast._policies.interval_policy import IntervalPolicy, SumSpec
from cmdpfast._policies.policy import BasePolicy, flatten_policy
from cmdpfast._problem.constraints import Constraint, Risk, SumConstraint
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance, CVaR, Spectral
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
from cmdpfast._risk.discrete_distribution import Distribution
from cmdpfast._risk.envelope.brackets import MixtureBounds, bracket_risk_by_mean
from cmdpfast._risk.envelope.evaluator import IntervalEvaluator
from cmdpfast._risk.envelope.exponential_moments import ExponentialMoments
from cmdpfast._risk.envelope.reduction import convert_to_almost_sure
from cmdpfast._risk.envelope.tracked_sum import TrackedSum
from cmdpfast._risk.refinement import (
    Predicates,
    decides_limit,
    measure_bracket_width,
    to_safe_returns,
)
from cmdpfast._transforms.reach_flags import FlagProduct

MEAN_RTOL = 1e-4  # the width of an expectation's bracket, relative to the expected absolute sum


class IntervalMixture:
    """`evaluate_exactly` evaluates the components of other kinds."""

    def __init__(
        self,
        problem: Problem,
        policy: BasePolicy,
        backend: Backend,
        evaluate_exactly: Callable[[BasePolicy], PolicyEvaluation],
        extra: Sequence[Constraint] = (),
    ) -> None:
        self.problem, self.backend = problem, backend
        self._evaluators: list[tuple[float, IntervalEvaluator]] = []
        self._products: list[tuple[FlagProduct, FlagProduct]] = []
        self._term_bounds: dict[tuple[int, int, float], float] = {}
        self._moments: dict[SumSpec, ExponentialMoments] = {}
        self._others: list[tuple[float, PolicyEvaluation]] = []
        for weight, component, sets in flatten_policy(policy):
            own_flags = FlagProduct(problem.model, sets)
            if not isinstance(component, IntervalPolicy):
                self._others.append((weight, evaluate_exactly(own_flags.lift_policy(component))))
                continue
            flagged = own_flags.map_problem(problem)
            flags = FlagProduct.from_problem(flagged)
            form = StandardForm.from_problem(flags.map_problem(flagged), extra)
            tiled = flags.map_policy(component)
            assert isinstance(tiled, IntervalPolicy)
            self._evaluators.append((weight, IntervalEvaluator(form, tiled, backend)))
            self._products.append((own_flags, flags))
        converted, _ = convert_to_almost_sure(problem, backend)
        uses_worst_sum = any(isinstance(measure, AlmostSure) for measure in converted._measures)
        self.form = self._evaluators[0][1].form
        self.bounds = MixtureBounds(self._evaluators, uses_worst_sum)

    def estimate_returns(self, is_graded: bool = False) -> PolicyEvaluation:
        parts = []
        for (weight, evaluator), products in zip(self._evaluators, self._products, strict=True):
            own_flags, flags = products
            flagged = project_evaluation(flags, evaluator.estimate_returns(is_graded))
            parts.append((weight, project_evaluation(own_flags, flagged)))
        return mix_evaluations(parts + self._others)

    def estimate_distribution(self) -> Distribution | None:
        """Of the objective's sum. None if it is not tracked, or too widely spread for the grid."""
        if not self.tracks_sum(0) or any(e.is_saturated() for _, e in self._evaluators):
            return None
        return self.bounds.estimate_distribution(is_graded=True)

    def tracks_sum(self, k: int) -> bool:
        """Whether every component tracks the sum of measure `k`."""
        sums = {e.policy.running_sum._replace(sign=1) for _, e in self._evaluators}
        return not self._others and sums == {self._get_sum(k)}

    def compute_sum_range(self, k: int) -> Bracket:
        return TrackedSum(self.form, self._get_sum(k), self.backend).sum_range

    def _get_sum(self, k: int) -> SumSpec:
        measure = self.problem._measures[k]
        assert isinstance(measure, SumConstraint)
        return SumSpec(measure.signal, 1, self.problem._get_discount(k))

    def bound_term(self, k: int, sign: int, spacing: float) -> float:
        exact = sum(weight * float(part.expectations.returns[k]) for weight, part in self._others)
        if (key := (k, sign, spacing)) not in self._term_bounds:
            self._term_bounds[key] = self.bounds.bound_term(k, sign, spacing)
        return exact + self._term_bounds[key]

    def complete_safe_ends(self, safe_ends: FloatArray) -> FloatArray:
        """By measure, the bounds on the policy's own grid. Those that are NaN are computed."""
        signs = self.form.safe_signs.astype(int).tolist()
        return np.array(
            [
                self._bound_measure(k, sign, 1.0, -sign * math.inf) if math.isnan(end) else end
                for k, (sign, end) in enumerate(zip(signs, safe_ends.tolist(), strict=False))
            ]
        )

    def bracket_measures(
        self,
        estimates: ExpectedReturns,
        tests: Predicates,
        safe_ends: FloatArray | None,
        known: FloatArray | None,
        narrows_brackets: bool,
    ) -> tuple[ExpectedReturns, FloatArray]:
        """The returns at their safe ends, and the (measures, 2) brackets."""
        problem, form = self.problem, self.form
        brackets = np.empty((len(problem._measures), 2))
        if safe_ends is None:
            safe_ends = self.complete_safe_ends(np.full(len(brackets), math.nan))
        for k, sign in enumerate(form.safe_signs.astype(int).tolist()):
            scale = float(estimates.absolute_returns[k])
            is_narrow: Callable[[Bracket], bool] = (
                partial(_is_narrow, problem._risks.get(k), scale)
                if narrows_brackets
                else lambda _: True
            )
            is_decided = partial(decides_limit, problem, form, k, scale, tests)
            outer = (-math.inf, math.inf) if known is None else tuple(known[k].tolist())
            brackets[k] = self.bounds.refine_bracket(
                partial(self._bound_measure, k),
                sign,
                float(safe_ends[k]),
                is_narrow,
                is_decided,
                outer,
                problem._measures[k]._is_range,
            )
        # Under two limits, the lower end is the safe one if it violates its limit.
        lows = brackets[:, 0]
        holds = np.append(True, form.check_budgets(lows, estimates.absolute_returns)).astype(bool)
        is_low = (form.safe_signs < 0) | (~holds & (lows < np.append(-np.inf, form.lower)))
        returns = np.where(is_low, brackets[:, 0], brackets[:, 1])
        return to_safe_returns(problem, replace(estimates, returns=returns), brackets), brackets

    def bracket_objective_risk(self, risk: Risk, side: int) -> Bracket:
        """The bracket of any risk of the objective's sum."""
        scale = float(self.estimate_returns().expectations.absolute_returns[0])
        compute_end = partial(self.bound_risk, 0, risk, side)
        safe_end = compute_end(side, 1.0, -side * math.inf)
        return self.bounds.refine_bracket(
            compute_end, side, safe_end, partial(_is_narrow, risk, scale), lambda _: True
        )

    def _bound_measure(self, k: int, sign: int, spacing: float, opposite: float) -> float:
        if (risk := self.problem._risks.get(k)) is None:
            return self.bound_term(k, sign, spacing)
        return self.bound_risk(k, risk, self.problem._get_tail_sign(k), sign, spacing, opposite)

    def bound_risk(
        self, k: int, risk: Risk, side: int, sign: int, spacing: float, opposite: float
    ) -> float:
        """One end of the bracket of a risk of measure `k`'s sum, as for `MixtureBounds`."""
        if self.tracks_sum(k):
            return self.bounds.bound_risk(risk, side, sign, spacing, opposite)
        means = sums = self.compute_sum_range(k)
        if not isinstance(self.problem._measures[k], Chance):  # whose term is not a mean
            spacing = max(self.bounds.estimate_spacing, 1.0)  # a finer grid would gain little
            means = self.bound_term(k, -1, spacing), self.bound_term(k, 1, spacing)
        end = bracket_risk_by_mean(risk, side, means, sums)[sign > 0]
        if self._others:
            return end
        if isinstance(risk, Chance):  # its lower end is from the tail that complements its event
            direction = sign if risk._is_increasing else -sign
            tail = self._get_moments(k, direction).bound_probability(direction * risk._threshold)
            return min(end, tail) if sign > 0 else max(end, 1 - tail)
        if isinstance(risk, CVaR | Spectral) and sign == side:
            mean = max(side * mean for mean in means)
            return side * min(
                side * end, self._get_moments(k, side).bound_spectrum(risk._spectrum, mean)
            )
        return end

    def _get_moments(self, k: int, sign: int) -> ExponentialMoments:
        if (spec := self._get_sum(k)._replace(sign=sign)) not in self._moments:
            self._moments[spec] = ExponentialMoments(self._evaluators, spec)
        return self._moments[spec]


def _is_narrow(risk: Risk | None, scale: float, bracket: Bracket) -> bool:
    if risk:
        return measure_bracket_width(bracket, risk, scale) <= 1
    return bracket[1] - bracket[0] <= MEAN_RTOL * scale
