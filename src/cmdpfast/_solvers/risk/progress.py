"""The best policy and the best bound of a risk problem so far, and the solution that they make."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification import certificate as proofs
from cmdpfast._certification.certificate import Certificate
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._results.conflict import Conflict, SolveFunction
from cmdpfast._results.evaluation import EvaluatedPolicy
from cmdpfast._results.solution import Solution
from cmdpfast._risk import relaxations
from cmdpfast._risk.certificate import (
    Box,
    Cover,
    EnvelopeCover,
    Grid,
    RiskCertificate,
    find_excluding_constraints,
)
from cmdpfast._risk.envelope.reduction import list_flagged_signals
from cmdpfast._solvers.oracles.base import SolverResult
from cmdpfast._solvers.pipeline import build_conflict, build_solution
from cmdpfast._transforms.reach_flags import FlagProduct


@dataclass(frozen=True, eq=False)
class Candidate:
    """A policy, and the certificate of the multipliers at which it was found."""

    policy: BasePolicy
    certificate: Certificate
    grid: Grid | None = None  # None for the mean relaxation's policy
    point: Box | None = None  # its thresholds
    gap: float = math.inf  # the duality gap of its multipliers at `point`


@dataclass(frozen=True, eq=False)
class FeasiblePolicy:
    """A candidate that is feasible on the caller's model. A larger `value` is better."""

    candidate: Candidate
    evaluated: EvaluatedPolicy
    value: float

    def compute_gap_tolerance(self, rtol: float) -> float:
        form, means = self.evaluated.certifier.form, self.evaluated.evaluation.expectations
        return form.compute_gap_tolerance(means, self.candidate.certificate.weights, rtol)


class RiskProgress:
    """`problem` is the `original` one with the flags that it needs."""

    def __init__(self, problem: Problem, context: SolveContext) -> None:
        self.original, self.flags, self.context = (
            problem,
            FlagProduct.from_problem(problem, list_flagged_signals(problem)),
            context,
        )
        self.problem = self.flags.map_problem(problem)
        self.form = StandardForm.from_problem(self.problem)
        self.is_almost_sure = [isinstance(c, AlmostSure) for c in problem.subject_to]
        self.incumbent: FeasiblePolicy | None = None
        self.bound = math.inf
        self.certificate = Certificate(self.form.build_objective_weights())  # proves `bound`
        self.conflict: Conflict | None = None
        self.is_unbounded = False
        self.stop_reason = TerminationReason.NUMERICAL_PRECISION
        self.refined_multipliers: FloatArray | None = None
        """Signed, if they are not those of the incumbent's certificate."""

    def is_decided(self, rtol: float) -> bool:
        """Whether the gap is closed, or the bound shows that no policy is feasible."""
        status = self.build_result().classify_status(self.form, rtol)
        return status == Status.OPTIMAL or self.bound == -math.inf

    def compute_cutoff(self, rtol: float) -> float:
        """A dual bound that would prove the incumbent optimal."""
        if self.incumbent is None:
            return -math.inf
        return self.incumbent.value + 0.99 * self.incumbent.compute_gap_tolerance(rtol)

    def accept_if_better(self, candidate: Candidate, evaluated: EvaluatedPolicy) -> None:
        means = evaluated.evaluation.expectations
        value = float(self.form.sense * means.returns[0])
        is_better = value > (self.incumbent.value if self.incumbent else -math.inf)
        if is_better and not self.form.list_violations(means):
            self.incumbent = FeasiblePolicy(candidate, evaluated, value)

    def record_bound(self, bound: float, certificate: Certificate) -> None:
        self.bound, self.certificate = bound, certificate

    def record_multipliers(self, multipliers: FloatArray | None) -> None:
        self.refined_multipliers = multipliers

    def record_stop(self, reason: TerminationReason | None) -> None:
        self.stop_reason = reason or self.stop_reason

    def record_unboundedness(self) -> None:
        self.is_unbounded, self.incumbent = True, None

    def record_mean_conflict(self, result: SolverResult) -> None:
        """The mean relaxation is infeasible, as `result` proves."""
        result = replace(result, policy=result.policy and self.flags.lift_policy(result.policy))
        self.bound, self.certificate = -math.inf, result.dual_bound.certificate
        self.conflict = build_conflict(self.original, self.form, result)

    def record_conflict(
        self,
        violation: float,
        covers: Sequence[Cover | EnvelopeCover],
        policy: BasePolicy | None,
        is_least: bool,
    ) -> None:
        weights, mask = relaxations.extract_conflict(self.problem, self.form, *covers)
        constraints = tuple(itertools.compress(self.original.subject_to, mask))
        self.conflict = Conflict(weights, violation, constraints, policy, _is_policy_least=is_least)

    def build_result(self) -> SolverResult:
        certificate, refined = self.certificate, self.refined_multipliers
        if self.conflict:
            return SolverResult(proofs.InfeasibilityProof(certificate, self.bound))
        if self.is_unbounded:
            return SolverResult(proofs.UnboundednessProof(certificate, self.bound))
        policy = evaluation = None
        if incumbent := self.incumbent:
            policy, evaluation = incumbent.candidate.policy, incumbent.evaluated.evaluation
            weights = incumbent.candidate.certificate.weights
            if refined is not None and np.isfinite(refined).all():
                weights = self.form.build_lagrangian_weights(refined)
            if isinstance(certificate, RiskCertificate):
                certificate = replace(certificate, weights=weights)
        proof = proofs.DualBound(certificate, self.bound)
        return SolverResult(proof, policy, evaluation, stop_reason=self.stop_reason)

    def build_solution(self, rtol: float, solve: SolveFunction) -> Solution:
        """A conflict uses `solve` for what it computes on request."""
        result, form, brackets = self.build_result(), self.form, None
        multipliers = np.full(form.constraint_count, np.nan)
        if incumbent := self.incumbent:
            result = replace(result, policy=self.flags.lift_policy(incumbent.candidate.policy))
            is_own = isinstance(self.certificate, RiskCertificate)
            signed = (incumbent.candidate.certificate if is_own else self.certificate).prices()
            signed = signed if self.refined_multipliers is None else self.refined_multipliers
            is_unproven = np.isinf(signed) & ~find_excluding_constraints(self.certificate)
            is_known = ~np.logical_or(is_unproven, self.is_almost_sure)
            multipliers[is_known] = form.convert_multiplier_signs(signed)[is_known]
            if np.less(*incumbent.evaluated.brackets.T).any():
                brackets = set_read_only(incumbent.evaluated.brackets)
        inputs = self.original, form, result, rtol, self.context
        fields: dict[str, Any] = {"multipliers": set_read_only(multipliers), "_brackets": brackets}
        conflict = self.conflict and replace(self.conflict, _solve=solve)
        return build_solution(Solution, *inputs, conflict=conflict, **fields)
