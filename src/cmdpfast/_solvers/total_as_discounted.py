"""Solves a total with a constant exit probability p as a sum discounted by 1 - p.

The two are equal (Puterman, 1994, section 5.3), and the discounted oracle is faster.
"""

import logging
from dataclasses import replace

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.certificate import Certificate, DualBound, InfeasibilityProof
from cmdpfast._certification.discounted import DiscountedCertifier
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.status import Status
from cmdpfast._policies.policy import Policy
from cmdpfast._solvers.improper_policies import SolveMethod
from cmdpfast._solvers.oracles.base import SMALL_MODEL_ENTRIES, SolverResult
from cmdpfast._solvers.oracles.discounted import DiscountedOracle
from cmdpfast._transforms.discounting import convert_to_discounted

logger = logging.getLogger(__name__)


def solve_as_discounted(
    certifier: TotalCertifier, rtol: float, context: SolveContext, method: SolveMethod
) -> SolverResult | None:
    """None if there is no equivalent discount, or if the result does not certify as a total."""
    form, is_small = certifier.form, certifier.operator.entry_count <= SMALL_MODEL_ENTRIES
    if is_small or (discounted_form := convert_to_discounted(form)) is None:
        return None
    oracle = DiscountedOracle(DiscountedCertifier(discounted_form, certifier.backend))
    inner = method(oracle)
    dual_bound = _lift_certificate(certifier, inner.dual_bound.certificate, oracle.horizon)
    result = SolverResult(dual_bound, warm_start=inner.warm_start)
    if isinstance(inner.policy, Policy) and inner.evaluation is not None:
        policy, guess = Policy._from_choices(form.model, inner.policy._choices), None
        if inner.evaluation.portable:
            guess = form.dynamics.sum_by_state(inner.evaluation.occupancy())
        evaluation = replace(inner.evaluation, portable=False)  # the same returns, up to rounding
        with context.use_grace_period():
            evaluation = certifier.evaluate_policy(policy, guess)
        result = replace(result, policy=policy, evaluation=evaluation)
    if result.classify_status(form, rtol) != Status.STOPPED:
        return result
    if context.timed_out and dual_bound.has_objective:
        return result
    logger.info("the equivalent discounted solution does not certify; solving the total itself")
    return None


def _lift_certificate(certifier: TotalCertifier, dual: Certificate, horizon: float) -> DualBound:
    """A `Total` certificate allows no residual, so add `horizon` * max residual to each value."""
    if dual.values is None:
        return DualBound.build_infinite(dual.weights)
    form, terminal = certifier.form, certifier.form.model.terminal
    values = np.where(terminal, 0.0, form.sense * dual.values)
    residuals = certifier.compute_residuals(dual.weights, values)
    values[~terminal] += horizon * residuals[~terminal[form.dynamics.row_to_state]].max()
    lifted = certifier.build_dual_bound(Certificate(dual.weights, form.sense * values))
    return InfeasibilityProof(*lifted) if not lifted.has_objective and lifted.bound < 0 else lifted
