"""Solves a problem with ratios as a sequence of linear problems, which share their columns.

A ratio objective takes Dinkelbach's (1967) iteration: maximise ``E[n - t d]``, and set the level t
to the best ratio so far. Near the optimum, t is set slightly beyond it. The linear optimum is then
negative, which proves the bound t without a lower bound on E[d].
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.base import EvaluatedReturns
from cmdpfast._certification.certificate import (
    EMPTY_TREE,
    DualBound,
    InfeasibilityProof,
    UnboundednessProof,
)
from cmdpfast._certification.ratio_certificate import RatioCertificate
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import TerminationReason
from cmdpfast._core.tolerances import FEASIBILITY_RTOL, MAX_GAP_FLOOR
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.constraints import Ratio
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
from cmdpfast._results.least_violation import iter_smaller_violations, measure_violation
from cmdpfast._solvers.oracles.base import COLD_START, SolverResult, WarmStart
from cmdpfast._solvers.settings import ANY_PROOF_RTOL, PROOF_RTOL, SolverSettings
from cmdpfast._transforms import ratios
from cmdpfast._transforms.problem_changes import build_constraint, replace_objective
from cmdpfast._transforms.ratios import Linearisation, RatioForm, describe_denominator

logger = logging.getLogger(__name__)

type LinearSolve = Callable[[Problem, SolverSettings, WarmStart], tuple[StandardForm, SolverResult]]
type LevelBound = tuple[float, Linearisation, SolverResult]
type RatioResult = SolverResult[BasePolicy, EvaluatedReturns]

MAX_LEVELS = 100  # convergence is superlinear
MAX_LINEAR_RTOL = 1e-2  # of the solves at levels that are still far from the optimum

LINEAR_GAP_FRACTION = 0.25
LEVEL_SHIFTS = (1e-3, 0.5, 0.5, 0.9)
"""Fractions of the allowed gap: for one linear solve, and by which the level exceeds the best
ratio after each solve that neither improves it nor proves a bound."""

PROOF_FRACTIONS = (1 - 1e-7, 1 - 5e-5, 0.99, 0.5, 1e-1, 1e-2, 1e-4, 1e-6, 1e-8)
"""The fractions of a policy's violation that successive attempts try to prove."""

DENOMINATOR_RTOL = 0.5  # the gap of a solve that only has to show a denominator to be positive


@dataclass(frozen=True, eq=False)
class RatioWarmStart(WarmStart):
    """The warm start of a linear problem, with that problem and the ratio that it attained."""

    linear: WarmStart = field(kw_only=True)
    linearisation: Linearisation = field(kw_only=True)
    level: float = field(kw_only=True)


class Iterate(NamedTuple):
    """A feasible policy, with its returns in the ratios' own units."""

    policy: BasePolicy
    expectations: ExpectedReturns
    denominators: FloatArray  # (measures,)


class RatioSolver:
    def __init__(
        self, context: SolveContext, form: RatioForm, settings: SolverSettings, solve: LinearSolve
    ) -> None:
        self._context, self._form, self._problem = context, form, form.problem
        self._settings, self._solve_linear = settings, solve
        self._warm_start: RatioWarmStart | None = None

    def check_denominators(self) -> None:
        """Raise unless each denominator is positive wherever the other constraints hold.

        A ratio's limits count only once its own denominator is known to be positive.
        """
        ranges, problem = self._form.denominator_ranges, self._problem
        pending = [index for index in problem._ratios if not ranges[index, 0] > 0]
        while pending:
            limits = [
                build_constraint(constraint) if index in pending else constraint
                for index, constraint in enumerate(problem.subject_to, 1)
            ]
            linear = Linearisation(replace(problem, subject_to=limits)).problem
            parts = {index: problem._ratios[index]._parts[1] for index in pending}
            minima = {p: self._find_nonpositive_minimum(linear, p) for p in set(parts.values())}
            failures = [(k, x) for k in pending if (x := minima[parts[k]]) is not None]
            if len(failures) == len(pending):
                index, minimum = failures[0]
                policies = "a policy that the other constraints allow"
                raise ValueError(describe_denominator(problem._ratios[index], minimum, policies))
            pending = [index for index, _ in failures]

    def _find_nonpositive_minimum(self, linear: Problem, denominator: Any) -> float | None:
        """A value of `denominator` that is not positive; None if no feasible policy attains one."""
        minimisation = replace_objective(linear, denominator, upwards=False)
        settings = SolverSettings(DENOMINATOR_RTOL, violation_rtol=ANY_PROOF_RTOL)
        form, result = self._solve_linear(minimisation, settings, COLD_START)
        if isinstance(result.dual_bound, UnboundednessProof):
            return -math.inf
        if result.dual_bound.bound < 0 or result.evaluation is None:
            return None
        means = result.evaluation.expectations
        minimum = float(means.returns[0])
        tolerance = FEASIBILITY_RTOL * max(means.absolute_returns[0], form.min_nonzero_coefficient)
        if minimum > tolerance:  # the bound is loose, and the policy of the main solve is checked
            return None
        return minimum if minimum < -tolerance else 0.0

    def solve(self, warm_start: WarmStart) -> RatioResult:
        self._warm_start = warm_start if isinstance(warm_start, RatioWarmStart) else None
        if 0 in self._problem._ratios:
            result = self._iterate_levels([], self._solve_relaxation())
        else:
            linearisation = Linearisation(self._problem)
            linear, iterate = self._solve_at_level(linearisation, self._settings)
            result = self._build_result(linearisation, linear, iterate)
        return replace(result, warm_start=self._warm_start)

    def _solve_relaxation(self) -> LevelBound | None:
        """For deterministic policies, the bound over all policies, and a warm start at its level.

        A linear gap that stays open says little about a ratio whose denominator may be small.
        """
        if not self._settings.deterministic:
            return None
        settings = replace(self._settings, deterministic=False, vertex=False)
        solver = RatioSolver(self._context, self._form, settings, self._solve_linear)
        bounds: list[LevelBound] = []
        solver._warm_start = self._warm_start
        if not solver._iterate_levels(bounds).dual_bound.has_objective or not bounds:
            return None
        self._warm_start = solver._warm_start
        bound, linearisation, linear = min(bounds, key=lambda item: item[0])
        certificate = replace(linear.dual_bound.certificate, tree=EMPTY_TREE)
        return bound, linearisation, SolverResult(DualBound(certificate, linear.dual_bound.bound))

    def _iterate_levels(
        self, bounds: list[LevelBound], relaxed_bound: LevelBound | None = None
    ) -> RatioResult:
        """Each level's bound is appended to `bounds`."""
        form, sense, rtol = self._form, self._form.sense, self._settings.rtol
        final_rtol = LINEAR_GAP_FRACTION * max(rtol, MAX_GAP_FLOOR)
        level = self._warm_start.level if self._warm_start else 0.0
        linear_rtol, scale, shifts = MAX_LINEAR_RTOL, 0.0, list(LEVEL_SHIFTS)
        best: Iterate | None = None
        ray_level: float | None = None
        reason = TerminationReason.ITERATION_LIMIT
        for _ in range(MAX_LEVELS):
            linearisation = Linearisation(self._problem, level, scale)
            settings = replace(self._settings, rtol=max(linear_rtol, final_rtol))
            linear, iterate = self._solve_at_level(linearisation, settings)
            if isinstance(linear.dual_bound, UnboundednessProof):
                if (ray_level := self._compute_ray_ratio(linear)) is None:
                    return self._build_result(linearisation, linear, None)
                level = ray_level + sense * final_rtol * max(abs(ray_level), abs(level))
                continue
            if linear.dual_bound.has_objective or best is None:
                bound = form.convert_bound(level, linear.dual_bound.bound)
                bounds.append((bound, linearisation, linear))
            if iterate is None:
                reason = linear.stop_reason
                break
            if best is None or sense * _get_value(iterate) >= sense * _get_value(best):
                best = iterate
            value, weights = _get_value(best), linear.dual_bound.certificate.weights
            tolerance = form.compute_gap_tolerance(best.expectations, weights, rtol)
            logger.debug("level %.10g: ratio %.10g, bound %.10g", level, value, bounds[-1][0])
            # Multipliers refer to the level, so a closed gap at a distant level does not suffice.
            is_near = abs(value - level) <= tolerance and linear_rtol <= final_rtol
            if is_near and bounds[-1][0] - sense * value <= tolerance:
                return self._build_result(linearisation, linear, best)
            if is_near and sense * (value - level) <= 0:
                shifts.pop(0)
            # Another level would end at the same limit.
            is_limited = is_near and linear.stop_reason == TerminationReason.ITERATION_LIMIT
            if self._context.timed_out or is_limited or not shifts:
                reason = linear.stop_reason if is_limited else TerminationReason.NUMERICAL_PRECISION
                break
            if ray_level is not None and sense * (ray_level - value) > tolerance:
                raise ValueError(self._describe_unattained_optimum(ray_level))
            change = abs(value - level) / max(abs(value), abs(level), tolerance)
            linear_rtol = min(change**2, MAX_LINEAR_RTOL) if change > rtol else 0.0
            level = value + sense * shifts[0] * tolerance
            scale = abs(level) * float(min(iterate.denominators[0], best.denominators[0]))
        if relaxed_bound and (best or linear.dual_bound.has_objective):
            bounds.insert(0, relaxed_bound)
        _, linearisation, linear = min(reversed(bounds), key=lambda item: item[0])
        return replace(self._build_result(linearisation, linear, best), stop_reason=reason)

    def _solve_at_level(
        self, linearisation: Linearisation, settings: SolverSettings
    ) -> tuple[SolverResult, Iterate | None]:
        """The result of the linear problem, and its policy if that is feasible."""
        warm_start = _convert_warm_start(self._warm_start, linearisation)
        settings = replace(settings, violation_rtol=max(settings.violation_rtol, PROOF_RTOL))
        form, result = self._solve_linear(linearisation.problem, settings, warm_start)
        iterate, level = None, linearisation.level
        if result.policy and result.evaluation and result.dual_bound.has_objective:
            means = result.evaluation.expectations
            if not form.list_violations(means):
                expanded = linearisation.expand_returns(means)
                _, denominators = ratios.split_denominators(self._problem, expanded.returns)
                means = ratios.divide_returns(self._problem, expanded)
                iterate, level = Iterate(result.policy, means, denominators), means.returns[0]
        if iterate is not None:
            multipliers = -result.dual_bound.certificate.weights[1:]
            linear = replace(result.warm_start or COLD_START, multipliers=multipliers)
            self._warm_start = RatioWarmStart(
                linear=linear, linearisation=linearisation, level=level
            )
        return result, iterate

    def _build_result(
        self, linearisation: Linearisation, linear: SolverResult, iterate: Iterate | None
    ) -> RatioResult:
        if isinstance(linear.dual_bound, InfeasibilityProof):
            return self._build_infeasible_result(linear)
        level, (certificate, bound) = linearisation.level, linear.dual_bound
        if iterate is None:  # without denominators, no multiplier of a ratio is known
            denominators = np.ones(self._form.term_count)
            denominators[1:][[isinstance(c, Ratio) for c in self._problem.subject_to]] = 0
            denominators[1:] *= 0 not in self._problem._ratios
        else:
            denominators = iterate.denominators
        converted = RatioCertificate.from_linear(certificate, linearisation, denominators, level)
        dual_bound = type(linear.dual_bound)(converted, self._form.convert_bound(level, bound))
        if iterate is None:
            return SolverResult(dual_bound, stop_reason=linear.stop_reason)
        evaluation = EvaluatedReturns(iterate.expectations)
        return SolverResult(dual_bound, iterate.policy, evaluation, None, linear.stop_reason)

    def _build_infeasible_result(self, linear: SolverResult) -> RatioResult:
        """Find the least violation in the ratios' own units, and prove nearly all of it."""
        problem, backend, proof, level = self._problem, self._context.backend, linear, 0.0
        least, scales = None, np.ones(len(problem.subject_to))
        needs_least = self._settings.violation_rtol < ANY_PROOF_RTOL
        with suppress(TimeLimitError):
            if needs_least and linear.policy is not None:
                start = least = measure_violation(problem, scales, linear.policy, backend)
                arguments = problem, scales, start, self._find_least_violating_policy, backend
                for least in iter_smaller_violations(*arguments):  # noqa: B007
                    backend.check_interrupt()
            if least is not None and 0 < least.max_excess < math.inf:
                upper_bound = least.max_excess
            else:  # the policy's ratios are undefined
                upper_bound = float(self._form.coefficient_scales[1:].min(initial=1.0))
            if needs_least and linear.dual_bound.bound > -math.inf:
                level, proof = self._prove_violation(upper_bound) or (0.0, linear)
        linearisation = Linearisation(ratios.relax_limits(problem, level))
        certificate, bound = proof.dual_bound
        weights = linearisation.sum_by_measure(np.abs(certificate.weights))
        violation = self._form.convert_violation(level, weights, bound)
        denominators, evaluation = np.ones(self._form.term_count), None
        if least is not None and least.max_excess < math.inf:
            denominators = np.where(least.denominators > 0, least.denominators, 1.0)
            returns = np.append(math.nan, least.achieved)
            evaluation = EvaluatedReturns(ExpectedReturns(returns, np.abs(returns), math.nan))
        converted = RatioCertificate.from_linear(certificate, linearisation, denominators, level)
        # A conflict divides the bound by the total weight.
        bound = -violation * (float(np.abs(converted.weights).sum()) or 1.0)
        policy = linear.policy if least is None else least.policy
        return SolverResult(InfeasibilityProof(converted, bound), policy, evaluation)

    def _find_least_violating_policy(self, linear: Problem) -> BasePolicy | None:
        settings = replace(self._settings, vertex=False)
        return self._solve_linear(linear, settings, COLD_START)[1].policy

    def _prove_violation(self, violation: float) -> tuple[float, SolverResult] | None:
        """A relaxation below `violation` that is still infeasible, with its proof."""
        settings = SolverSettings(MAX_LINEAR_RTOL, violation_rtol=PROOF_RTOL)
        for fraction in PROOF_FRACTIONS:
            self._context.check_interrupt()
            level = violation * fraction
            relaxed = Linearisation(ratios.relax_limits(self._problem, level)).problem
            result = self._solve_linear(relaxed, settings, COLD_START)[1]
            if isinstance(result.dual_bound, InfeasibilityProof):
                return level, result
        return None

    def _compute_ray_ratio(self, linear: SolverResult) -> float | None:
        """The objective along an unbounded ray; None if it is infinite."""
        entry, ray = linear.dual_bound.certificate.entry, linear.dual_bound.certificate.loop
        assert entry is not None
        assert ray is not None
        numerator, denominator = ratios.compute_ray_drifts(self._form, entry.model, ray)
        if denominator < 0:
            raise ValueError(
                describe_denominator(self._problem._ratios[0], -math.inf, "a policy that cycles")
            )
        return numerator / denominator if denominator else None

    def _describe_unattained_optimum(self, limit: float) -> str:
        ratio = self._problem._ratios[0]
        cause = f"{ratio} approaches {limit:.6g} only as episodes become infinitely long"
        hint = f"add a constraint such as {build_constraint(ratio._parts[1], upper=1000.0)}"
        return f"{cause}, so no policy is optimal; {hint}, or use Average"


def _get_value(iterate: Iterate) -> float:
    return float(iterate.expectations.returns[0])


def _convert_warm_start(start: RatioWarmStart | None, new: Linearisation) -> WarmStart:
    """Reuse the columns: a term n - b d changes with b by a multiple of d's own return."""
    if start is None or not new.has_same_terms(start.linearisation):
        return COLD_START
    changes, columns = start.linearisation.pivots - new.pivots, []
    for column in start.linear.columns:
        returns = column.expectations.returns
        means = replace(
            column.expectations, returns=returns + changes * returns[new.denominator_terms]
        )
        columns.append(replace(column, expectations=means))
    return replace(start.linear, form=None, columns=columns, trial_points=())
