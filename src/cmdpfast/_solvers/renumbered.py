"""Solves a large model with scattered state numbers on a renumbered copy.

The copy is isomorphic to the model, so its returns and bounds need no second certification.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cmdpfast._certification.base import Certifier, PolicyEvaluation
from cmdpfast._certification.certificate import Certificate, UnboundednessProof
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.reachable_horizon import ReachableCertifier
from cmdpfast._certification.stationary import compute_pair_occupancy
from cmdpfast._policies.policy import BasePolicy, MixedPolicy, Policy
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.improper_policies import DivergentTotalError
from cmdpfast._solvers.oracles.base import SolverResult
from cmdpfast._transforms.renumbering import Renumbering, find_renumbering

logger = logging.getLogger(__name__)

MIN_HORIZON = 5  # the copy takes about as long as this many scattered sweeps

MIN_UNCONSTRAINED_STATES = 300_000
"""With fewer, scattered reads mostly hit a cache, so one round saves about what the copy costs."""

MAX_COPY_ENTRIES = 25_000_000
"""The limit on a copy's entries plus three for each row, at 12 bytes each. A larger model's peak
memory matters more than its time, unless a policy over many steps outweighs the copy anyway."""


def solve_renumbered(
    certifier: Certifier, solve: Callable[[Certifier], SolverResult]
) -> SolverResult | None:
    """None if renumbering would not pay. The result's warm start belongs to the copy."""
    if (renumbering := choose_renumbering(certifier)) is None:
        return None
    logger.info("the states are scattered; solving a renumbered copy")
    form = certifier.form
    try:
        result = solve(create_certifier(renumbering.map_form(form), certifier.backend))
    except DivergentTotalError:  # its message and its result must refer to the original states
        return None
    if isinstance(result.dual_bound, UnboundednessProof):  # its ray may use rows of its own
        return None
    certificate = _lift_certificate(renumbering, result.dual_bound.certificate)
    policy = result.policy and renumbering.lift_policy(result.policy, form.model)
    if (evaluation := result.evaluation) and policy:
        evaluation = _lift_evaluation(renumbering, evaluation, policy)
    dual_bound = result.dual_bound._replace(certificate=certificate)
    return replace(result, dual_bound=dual_bound, policy=policy, evaluation=evaluation)


def choose_renumbering(certifier: Certifier) -> Renumbering | None:
    """The choice does not depend on the coefficients or limits, which a warm start may change."""
    form, dynamics = certifier.form, certifier.operator.explicit
    if dynamics is None or dynamics.is_time_varying or isinstance(certifier, ReachableCertifier):
        return None
    if not form.constraint_count and dynamics.state_count < MIN_UNCONSTRAINED_STATES:
        return None
    if isinstance(form.criterion, FiniteHorizon):
        is_useful = form.criterion.steps >= MIN_HORIZON
    else:
        is_affordable = dynamics.entry_count + 3 * dynamics.row_count <= MAX_COPY_ENTRIES
        is_useful = is_affordable and form.criterion.discount > 1 - 1 / MIN_HORIZON
    return find_renumbering(dynamics) if is_useful and type(form) is StandardForm else None


def _lift_certificate(renumbering: Renumbering, certificate: Certificate) -> Certificate:
    values, gains = (
        None if array is None else renumbering.lift_states(array)
        for array in (certificate.values, certificate.gains)
    )
    exclusions = tuple(_lift_certificate(renumbering, e) for e in certificate.exclusions)
    return Certificate(certificate.weights, values, gains, exclusions)


def _lift_evaluation(
    renumbering: Renumbering, inner: PolicyEvaluation, policy: BasePolicy
) -> PolicyEvaluation:
    """`inner` as an evaluation of the lifted `policy`."""
    lifted = PolicyEvaluation(
        inner.expectations,
        lambda: renumbering.lift_rows(inner.occupancy()),
        lambda: renumbering.lift_states(inner.state_values()),
    )
    if isinstance(policy, MixedPolicy) and inner.parts:
        components = [p for w, p in zip(policy.weights, policy.components, strict=True) if w > 0]
        lift_part = partial(_lift_evaluation, renumbering)
        return replace(lifted, parts=list(map(lift_part, inner.parts, components, strict=True)))
    if not isinstance(policy, Policy) or inner.state_occupancy is None:
        return lifted
    state_occupancy = renumbering.lift_states(inner.state_occupancy)
    occupancy = partial(compute_pair_occupancy, policy, state_occupancy)
    return replace(
        lifted, occupancy=occupancy, portable=inner.portable, state_occupancy=state_occupancy
    )
