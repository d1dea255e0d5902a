"""Check a solution's claims from its policy and its certificate alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmdpfast._backends.factored.dynamics import get_max_expanded_entries
from cmdpfast._backends.protocols import Backend
from cmdpfast._backends.runtime import run_job
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.reachable_horizon import restrict_to_reachable
from cmdpfast._problem.factored_form import FactoredForm, can_use_factors
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import Chance
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._results.solution import Solution
from cmdpfast._results.verification import checker
from cmdpfast._risk.certificate import EnvelopeCertificate, RiskCertificate
from cmdpfast._transforms.reach_flags import FlagProduct
from cmdpfast._transforms.uniformisation import Uniformisation
lazy from cmdpfast._certification.ratio_certificate import RatioCertificate
lazy from cmdpfast._coupled.verification import find_coupled_violations
lazy from cmdpfast._results.verification.ratios import RatioChecker, has_ratio_fields
lazy from cmdpfast._results.verification.risks import (
    EnvelopeCertificateChecker,
    RiskCertificateChecker,
)
lazy from cmdpfast._risk.envelope.reduction import list_flagged_signals
lazy from cmdpfast._transforms.ratios import RatioForm


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify`. It is true if there are no `faults`, each of which is a message."""

    faults: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.faults


def verify(solution: Solution, *, threads: int | None = None) -> Verification:
    """Evaluate the policy again and recompute the bound, without solving anything.

    Parameters
    ----------
    solution : Solution
    threads : int, optional
        As in `solve`.
    """
    if not isinstance(solution, Solution):
        raise TypeError(f"solution must be a Solution, not a {type(solution).__name__}")
    if not isinstance(solution.problem, Problem):
        return Verification(tuple(find_coupled_violations(solution, threads)))
    faults = run_job(lambda context: find_solution_violations(solution, context.backend), threads)
    return Verification(tuple(faults))


def find_solution_violations(solution: Solution, backend: Backend) -> list[str]:
    if solution.problem._risks and (signals := list_flagged_signals(solution.problem)):
        # The problem is the same with these flags, but a file before version 6 does not use them.
        faults = _find_violations(solution, backend, StandardForm, signals)
        return faults if faults and _find_violations(solution, backend, StandardForm) else []
    if not can_use_factors(solution.problem):
        return _find_violations(solution, backend, StandardForm)
    faults = _find_violations(solution, backend, FactoredForm)
    # A certificate from the expansion may rely on its end components, or its smaller roundoff.
    if faults and solution.problem.model._dynamics.entry_count <= get_max_expanded_entries():
        return _find_violations(solution, backend, StandardForm)
    return faults


def _find_violations(
    solution: Solution,
    backend: Backend,
    form_type: type[StandardForm],
    flagged_signals: Sequence[str] = (),
) -> list[str]:
    problem, certificate = solution.problem, solution.certificate
    if problem._ratios:
        return _find_ratio_violations(solution, backend, form_type)
    problem = Uniformisation(problem).problem
    flagged = FlagProduct.from_problem(problem, flagged_signals).map_problem(problem)
    certifier = create_certifier(form_type.from_problem(flagged), backend)
    if not checker.is_well_formed(certificate, certifier.form):
        return [checker.CERTIFICATE_MISMATCH]
    if isinstance(certificate, EnvelopeCertificate) and flagged._risks:
        return checker.find_violations(
            solution, EnvelopeCertificateChecker(certifier, certificate, flagged)
        )
    if isinstance(certificate, RiskCertificate) and flagged._risks:
        risk_checker = RiskCertificateChecker(certifier, certificate, flagged)
        return checker.find_violations(solution, risk_checker)
    if certificate.values is not None and np.isnan(certificate.values).any():
        certifier = restrict_to_reachable(certifier)
    # The other risk measures are bounded by the signal's mean, so a linear certificate applies.
    chance_terms = [k for k, risk in flagged._risks.items() if isinstance(risk, Chance)]
    if _uses_terms(certificate, chance_terms) or (problem._risks and certificate.loop is not None):
        return [checker.CERTIFICATE_MISMATCH]
    return checker.find_violations(solution, checker.CertificateChecker(certifier, certificate))


def _find_ratio_violations(
    solution: Solution, backend: Backend, form_type: type[StandardForm]
) -> list[str]:
    problem, claimed = solution.problem, solution.certificate
    if not isinstance(claimed, RatioCertificate) or not has_ratio_fields(claimed, problem):
        return [checker.CERTIFICATE_MISMATCH]
    linearisation, linear = claimed.build_linearisation(problem), claimed.to_linear()
    uniform = Uniformisation(linearisation.problem).problem
    flagged = FlagProduct.from_problem(uniform).map_problem(uniform)
    certifier = create_certifier(form_type.from_problem(flagged), backend)
    if not checker.is_well_formed(linear, certifier.form):
        return [checker.CERTIFICATE_MISMATCH]
    if linear.values is not None and np.isnan(linear.values).any():
        certifier = restrict_to_reachable(certifier)
    form = RatioForm.from_problem(problem)
    return checker.find_violations(
        solution, RatioChecker(certifier, linear, form, linearisation, claimed)
    )


def _uses_terms(certificate: Certificate, terms: list[int]) -> bool:
    """Whether `certificate`, or one of its exclusions, has a nonzero weight on one of `terms`."""
    uses_directly = certificate.values is not None and bool(certificate.weights[terms].any())
    return uses_directly or any(_uses_terms(part, terms) for part in certificate.exclusions)
