"""Check a coupled solution's claims from its policies and its certificate alone."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._certification.base import Certifier, mix_expectations
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL
from cmdpfast._coupled.certifier import CoupledCertificate, CoupledCertifier, CoupledPolicy
from cmdpfast._coupled.dispatcher import Dispatcher
from cmdpfast._coupled.model_block import ModelBlock, build_block
from cmdpfast._coupled.problem import Coupled, PerModel
from cmdpfast._coupled.solution import CoupledConflict, CoupledSolution
from cmdpfast._policies.policy import BasePolicy, check_policy
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm
from cmdpfast._results.conflict import Conflict
from cmdpfast._results.solution import Solution
from cmdpfast._results.verification import checker
from cmdpfast._results.verification.checker import is_close


def find_coupled_violations(solution: Solution, threads: int | None) -> list[str]:
    """Rebuild the blocks, evaluate the policies and recompute the bound, without solving."""
    certificate = solution.certificate
    if not isinstance(solution, CoupledSolution) or not isinstance(certificate, CoupledCertificate):
        return [checker.CERTIFICATE_MISMATCH]
    if not _is_valid_partition(certificate, solution.problem):
        return [checker.CERTIFICATE_MISMATCH]

    def run_checks(context: SolveContext) -> list[str]:
        with Dispatcher(context, len(certificate.members), threads) as dispatcher:
            certifier = CoupledCertifier(solution.problem, certificate.members, dispatcher)
            forms = [block.form for block in certifier.blocks]
            if not all(map(checker.is_well_formed, certificate.parts, forms, strict=True)):
                return [checker.CERTIFICATE_MISMATCH]
            return checker.find_violations(solution, _CoupledChecker(certifier, certificate))

    return run_job(run_checks, 1)


def _is_valid_partition(certificate: CoupledCertificate, problem: Coupled) -> bool:
    """Whether the blocks partition the models, have positive counts and share the weights."""
    members, parts, counts = certificate.members, certificate.parts, problem.counts
    return (
        list(chain(*members)) == list(range(len(counts)))
        and len(parts) == len(members)
        and all(counts[indices].any() for indices in members)
        and all(np.array_equal(part.weights, certificate.weights) for part in parts)
        and all(part.exclusions == certificate.exclusions for part in parts)
        and (len(parts) == 1 or not certificate.exclusions)
    )


def _evaluate_block(block: ModelBlock, backend: Backend, policy: BasePolicy) -> ExpectedReturns:
    return create_certifier(block.form, backend).evaluate_policy(policy).expectations


@dataclass(frozen=True, eq=False)
class _CoupledChecker(checker.ClaimChecker):
    certifier: CoupledCertifier
    certificate: CoupledCertificate

    @property
    def form(self) -> LagrangianForm:
        return self.certifier.form

    def compute_bound(self) -> float:
        certificate = self.certificate
        return self.certifier.build_dual_bound(certificate.weights, certificate.parts).bound

    def get_ray_certificate(self) -> tuple[Certificate, Certifier] | None:
        blocks, backend = self.certifier.blocks, self.certifier.dispatcher.backends[0]
        if len(blocks) > 1:
            return None
        return self.certificate, create_certifier(blocks[0].form, backend)

    def evaluate_policy(self, solution: Solution) -> checker.PolicyReturns:
        assert isinstance(solution, CoupledSolution)
        policy: object = solution._policy
        blocks, dispatcher = self.certifier.blocks, self.certifier.dispatcher
        if not isinstance(policy, CoupledPolicy) or policy.members != self.certifier.members:
            raise ValueError("solution.policy is not a CoupledPolicy for solution.problem")
        for part, block in zip(policy.parts, blocks, strict=True):
            check_policy(part, block.form.model)
        parts = dispatcher.map_blocks(_evaluate_block, blocks, dispatcher.backends, policy.parts)
        total = self.certifier.combine_returns(parts)
        brackets = total.returns[:, None].repeat(2, axis=1)
        return checker.PolicyReturns(total, brackets, self._find_cache_errors(solution, total))

    def evaluate_conflict(self, _solution: Solution, conflict: Conflict) -> ExpectedReturns:
        if not isinstance(conflict, CoupledConflict) or conflict.policy is None:
            raise TypeError(f"expected a CoupledConflict with a policy, not {conflict!r:.60}")
        total = self._evaluate_members(conflict.policy)
        achieved, tolerances = total.returns[1:], FEASIBILITY_RTOL * total.absolute_returns[1:]
        if not is_close(conflict.achieved, achieved, tolerances):
            raise ValueError(f"conflict.policy achieves {achieved}, not {conflict.achieved}")
        return total

    def _find_cache_errors(self, solution: CoupledSolution, total: ExpectedReturns) -> list[str]:
        """Results by model are computed on request, and then held in mutable containers."""
        cached, uncached, faults = vars(solution), replace(solution), []
        if "occupancy" in cached:
            claimed = solution.problem._list_model_items(solution.occupancy, "occupancy")
            expected = solution.problem._list_model_items(uncached.occupancy, "occupancy")
            tolerances = (DEFAULT_RTOL * x[np.isfinite(x)].sum() for x in expected)
            if not all(map(is_close, claimed, expected, tolerances, strict=True)):
                faults.append(checker.WRONG_OCCUPANCY)
        if "_model_returns" in cached:
            returns = uncached._model_returns
            if not is_close(solution._model_returns, returns, DEFAULT_RTOL * np.abs(returns)):
                faults.append("the returns or the shares are not the policies'")
        if "policies" in cached:
            returns = self._evaluate_members(solution.policies).returns
            if not is_close(returns, total.returns, FEASIBILITY_RTOL * total.absolute_returns):
                faults.append(f"the models' own policies achieve {returns}")
        return faults

    def _evaluate_members(self, policies: PerModel[BasePolicy]) -> ExpectedReturns:
        """The total expected returns under one policy for each model."""
        problem, backend = self.certifier.problem, self.certifier.dispatcher.context.backend
        parts = []
        for index, policy in enumerate(problem._list_model_items(policies, "policies")):
            check_policy(policy, problem.models[index])
            if count := float(problem.counts[index]):
                returns = _evaluate_block(build_block(problem, [index]), backend, policy)
                parts.append((count, returns))
        return mix_expectations(parts)
