"""Runs an interior-point method, and certifies a policy and a bound from one of its iterates.

An interior point uses every action, and in a rarely visited state its occupancy is mostly noise. So
the actions with a significant reduced cost are removed. That perturbs the returns slightly, and
iterative refinement with exact evaluations restores them.
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.certificate import DualBound, InfeasibilityProof
from cmdpfast._certification.mixing_time import StationaryComponent, list_components
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL, TINY
from cmdpfast._problem.criteria import Average
from cmdpfast._results.conflict import is_least_violating
from cmdpfast._solvers.fast_mixing import build_mixture_result, find_best_mixture
from cmdpfast._solvers.interior.interior_point import Estimate, InteriorPoint, Rounding
from cmdpfast._solvers.interior.minimal_multipliers import minimise_multipliers
from cmdpfast._solvers.oracles.base import Oracle, SolverResult
from cmdpfast._solvers.settings import SolverSettings

logger = logging.getLogger(__name__)

MAX_STEPS = 150
MAX_STALLED_STEPS = 20  # the steps in which neither the gap nor the primal error has halved
MAX_CERTIFICATIONS = 5
MAX_POLICY_REFINEMENTS = 8
MIN_REFINEMENT_GAIN = 4  # the factor by which two refinements must reduce the violation

MAX_PRIMAL_ERROR = 1e-7  # the relative primal residual from which an iterate may certify

GAP_FRACTION = 0.05
"""The fraction of the allowed gap that an iterate may have; extracting a policy uses the rest."""

MARGIN_GAP_FRACTION = 0.2  # the fraction that a refinement may spend on a margin to the limits

NEGLIGIBLE_GAP_FRACTION = 0.2
"""Multipliers are set to zero while their terms add up to this fraction of the allowed gap."""

type MethodFactory = Callable[[bool], InteriorPoint]  # its argument selects phase one


class BarrierSolver:
    """`solve` can be called again after an interruption, and then resumes."""

    def __init__(
        self,
        oracle: Oracle,
        factory: MethodFactory,
        settings: SolverSettings,
        context: SolveContext,
    ) -> None:
        self._oracle, self._form, self._get_method = oracle, oracle.form, cache(factory)
        self._settings, self._context = settings, context
        self._evaluated_components: list[StationaryComponent] = []

    def solve(self) -> SolverResult | None:
        """A certified optimum or proof of infeasibility, if the method finds one."""
        method = self._get_method(False)
        try:
            result = self._run_method(method, method.is_dual_diverging)
        except TimeLimitError:
            if self._context.timed_out and method.step_count:
                with self._context.use_grace_period():  # the oracle keeps the bound
                    self._bound_iterate(method)
            raise
        if result or not method.is_dual_diverging():
            return result
        logger.info("the interior-point method's dual diverges; minimising the violation")
        return self._run_method(self._get_method(True)) or self._run_method(method)

    def _bound_iterate(self, method: InteriorPoint) -> None:
        """Compute a dual bound that is about as tight as the unfinished iterate allows."""
        weights, slack = (
            method.build_estimate().weights,
            GAP_FRACTION * method.gap * method.objective_unit,
        )
        if np.isfinite(weights).all() and 0 < slack < math.inf:
            self._oracle.compute_dual_bound(weights, slack, math.inf)

    def _iter_steps(self, method: InteriorPoint) -> Iterator[None]:
        """Take steps while they make progress."""
        best, stalled_count = np.full(2, np.inf), 0
        while method.step_count < MAX_STEPS and stalled_count < MAX_STALLED_STEPS:
            method.take_step()
            self._context.record_progress()
            if not np.isfinite(errors := np.array([method.gap, method.primal_error])).all():
                return
            has_halved = errors < best / 2
            best[has_halved] = errors[has_halved]
            stalled_count = 0 if has_halved.any() else stalled_count + 1
            yield

    def _run_method(
        self, method: InteriorPoint, should_stop: Callable[[], bool] = lambda: False
    ) -> SolverResult | None:
        attempt_count, unit = 0, method.objective_unit
        for _ in self._iter_steps(method):
            if should_stop() or attempt_count == MAX_CERTIFICATIONS:
                break
            if method.primal_error > MAX_PRIMAL_ERROR:
                continue
            weights, means, value = estimate = method.build_estimate()
            if not weights[0] and -value <= FEASIBILITY_RTOL * means.compute_scale(weights):
                break
            tolerance = self._compute_gap_tolerance(estimate)
            if method.gap * unit > GAP_FRACTION * tolerance:
                continue
            bound = self._compute_bound(estimate, tolerance)
            reward_scale = means.compute_scale(weights) / means.steps / unit if unit else math.inf
            roundings, attempt_count = (
                method.iter_roundings(reward_scale, attempt_count),
                attempt_count + 1,
            )
            for rounding in roundings:
                results = self._iter_results(method, estimate, bound, rounding)
                if isinstance(self._form.criterion, Average) and bound.has_objective:
                    results = self._iter_with_mixture(results, bound)
                if result := next(filter(self._is_certified, results), None):
                    if not bound.has_objective:
                        return result
                    slack = self._settings.bound_slack_fraction * tolerance
                    return minimise_multipliers(self._oracle, result, slack, self._settings.rtol)
        return None

    def _compute_gap_tolerance(self, estimate: Estimate) -> float:
        """The allowed gap. An iterate identifies the optimal actions only at a small `rtol`."""
        (weights, means, value), rtol = estimate, min(self._settings.rtol, DEFAULT_RTOL)
        if weights[0]:
            return self._form.compute_gap_tolerance(means, weights, rtol)
        return self._form.compute_violation_tolerance(means, weights, rtol, -value)

    def _compute_bound(self, estimate: Estimate, tolerance: float) -> DualBound:
        """The dual bound at the estimate's weights, with zero for the limits that do not bind."""
        settings, budgets, weights = self._settings, self._form.budgets, estimate.weights.copy()
        terms = np.abs(weights[1:]) * np.maximum(
            estimate.expectations.absolute_returns[1:], budgets
        )
        terms[budgets == 0] = np.inf  # such a limit may bind with no absolute return
        order = np.argsort(terms)
        weights[1 + order[terms[order].cumsum() <= NEGLIGIBLE_GAP_FRACTION * tolerance]] = 0
        slack = settings.bound_slack_fraction * tolerance
        target = estimate.value + settings.master_gap_fraction * tolerance + slack
        bound = self._oracle.compute_dual_bound(weights, slack, target)[0]
        logger.debug(
            "the iterate has the value %.10g and the bound %.10g", estimate.value, bound.bound
        )
        return InfeasibilityProof(*bound) if not bound.has_objective and bound.bound < 0 else bound

    def _iter_results(
        self, method: InteriorPoint, estimate: Estimate, bound: DualBound, rounding: Rounding
    ) -> Iterator[SolverResult]:
        """Successive refinements of the policy of `rounding`, while its violation falls."""
        x, targets, errors = rounding.x, estimate.expectations.returns, [math.inf, math.inf]
        for _ in range(MAX_POLICY_REFINEMENTS):
            if (candidate := rounding.build_candidate(x)) is None:
                return
            evaluation = self._oracle.certifier.evaluate_policy(*candidate)
            yield SolverResult(bound, candidate.policy, evaluation)
            returns = evaluation.expectations.returns
            error = self._measure_violation(estimate, returns)
            logger.debug("the policy exceeds a limit by %.3g of its largest coefficient", error)
            if not 0 < error < errors[-2] / MIN_REFINEMENT_GAIN:
                return
            x = x + method.compute_correction(targets - returns)
            targets = self._tighten_returns(estimate)  # the first correction usually suffices
            errors.append(error)

    def _iter_with_mixture(
        self, results: Iterator[SolverResult], bound: DualBound
    ) -> Iterator[SolverResult]:
        """`results`, and then the best mixture of all the policies so far.

        A metastable chain amplifies the rounding errors of an occupancy, so every refinement may
        miss a limit. The misses differ, and a mixture can cancel them exactly.
        """
        for result in results:
            yield result
            assert result.policy is not None
            assert result.evaluation is not None
            self._evaluated_components += list_components(result.policy, result.evaluation)
        if mixture := find_best_mixture(self._form, self._evaluated_components):
            yield build_mixture_result(bound, mixture)

    def _measure_violation(self, estimate: Estimate, returns: FloatArray) -> float:
        """The largest excess over a limit, beyond the violation that phase one has found."""
        form, allowed_excess = self._form, 0.0 if estimate.weights[0] else -estimate.value
        excesses = np.fmax(returns[1:] - form.upper, form.lower - returns[1:]) - allowed_excess
        return float((excesses / form.max_abs_coefficients[1:].clip(TINY)).max())

    def _tighten_returns(self, estimate: Estimate) -> FloatArray:
        """The estimate's returns, with a margin to each inequality for rounding noise."""
        form, (weights, means, _) = self._form, estimate
        cost = MARGIN_GAP_FRACTION * self._compute_gap_tolerance(estimate)
        ratio = cost / max(means.compute_scale(weights), TINY)
        has_margin = np.append(False, form.lower < form.upper)
        margins: FloatArray = ratio * has_margin * np.sign(weights) * means.absolute_returns
        return means.returns + margins

    def _is_certified(self, result: SolverResult) -> bool:
        """Whether `result` is optimal, or else infeasible with a policy of least violation."""
        if (status := result.classify_status(self._form, self._settings.rtol)) != Status.INFEASIBLE:
            return status == Status.OPTIMAL
        certificate, bound = result.dual_bound
        means = result.evaluation.expectations if result.evaluation else None
        return is_least_violating(self._form, means, -bound / np.abs(certificate.weights).sum())
