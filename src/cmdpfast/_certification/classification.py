"""Derives the status of a result from the certifier's checks alone."""

from cmdpfast._certification.certificate import DualBound, InfeasibilityProof, UnboundednessProof
from cmdpfast._core.status import Status
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm


def classify_result(
    form: LagrangianForm, proof: DualBound, expectations: ExpectedReturns | None, rtol: float
) -> Status:
    """The status that `proof` gives a problem, with a policy's exact `expectations` if any."""
    if isinstance(proof, UnboundednessProof):
        return Status.UNBOUNDED
    if isinstance(proof, InfeasibilityProof):
        return Status.INFEASIBLE
    if expectations is None or not proof.has_objective or form.list_violations(expectations):
        return Status.STOPPED
    is_closed = form.is_gap_closed(expectations, proof.bound, proof.certificate.weights, rtol)
    return Status.OPTIMAL if is_closed else Status.STOPPED
