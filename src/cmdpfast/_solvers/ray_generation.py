"""Column generation with extreme rays, for `Total`.

A ray is a circulation on a recurrent class. The LP and the master may use one that no policy in the
mixture reaches. Their bound stays valid, but the result needs a feasible policy that visits the
ray, so an access policy is mixed in with a small weight. If no weight is feasible, the Farkas
certificate excludes some rows, and column generation runs again without them.
"""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cmdpfast._certification import certificate as proofs
from cmdpfast._certification.certificate import Certificate, DualBound, InfeasibilityProof
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL, GAP_FLOOR
from cmdpfast._policies.policy import MixedPolicy, TwoPhasePolicy
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.column_generation import ColumnGeneration, round_weights
from cmdpfast._solvers.highs import LpSolution
from cmdpfast._solvers.oracles.base import Candidates, ColumnMixture, SolverResult, WarmStart
from cmdpfast._solvers.oracles.total import TotalOracle, select_rays
from cmdpfast._solvers.restricted_master import MAX_SCALE_RATIO, MasterSolution, RestrictedMaster

logger = logging.getLogger(__name__)

ACCESS_WEIGHTS = (0.5, 1e-3, 1e-6, 1e-12, 1e-18)
"""The mixture weights of the access policy, tried in turn. A tiny one can pass within the
feasibility tolerance, so a large one comes first to detect exclusions."""

ACCESS_GAP_FRACTION = 0.05  # the fraction of the allowed gap that the access policy may use


class AccessPolicy(NamedTuple):
    """The flows of a policy that reaches each known ray and is then absorbed."""

    returns: FloatArray
    occupancy: FloatArray  # (rows,)
    absorption: FloatArray  # (states,)


class RayMaster(RestrictedMaster):
    _margin_scale = 1.0  # the fraction of RAY_MARGIN that is applied

    def shrink_margin(self, factor: float) -> None:
        self._margin_scale = max(self._margin_scale * factor, 1 / MAX_SCALE_RATIO)

    def _solve_mixture_lp(
        self, objective: FloatArray, rows: FloatArray, rhs: float, margin: float
    ) -> LpSolution | None:
        margin *= self._margin_scale
        # A policy whose cost dwarfs the budget gets the same margin as a ray.
        is_near_ray = (rows[:, -1] > 0) & (rows[:, -1] < 1 / MAX_SCALE_RATIO)
        return super()._solve_mixture_lp(objective + margin * is_near_ray, rows, rhs, margin)


class RayGeneration(ColumnGeneration):
    master_type = RayMaster
    master: RayMaster
    oracle: TotalOracle
    form: StandardForm

    def solve(self) -> SolverResult:
        if self.master.columns:  # those may suffice, but absorption needs a greedy policy
            self.oracle.solve_pricing_problem(0 * self.form.offsets, math.inf)
        result = first = super().solve()
        if self._incumbent and not result.policy and result.dual_bound.has_objective:
            result = replace(self._incumbent, dual_bound=result.dual_bound)
        with suppress(TimeLimitError):
            result = self._realise_rays(result)
            if not self._is_conclusive(result) and (exclusions := self._exclude_zero_budget_rows()):
                result = self._select_result(result, self._solve_with_exclusions(exclusions))
        return replace(result, stop_reason=first.stop_reason)

    def _solve_master(self) -> None:
        """Also scale the ray margin, which widens the gap, to a fraction of the allowed gap."""
        super()._solve_master()
        if self._is_master_feasible and not self.master.unbounded_ray:
            cost = self._estimate_gap(self._solution.lagrangian_weights)
            max_cost = self.settings.master_gap_fraction * self._allowed_gap / 2
            if max_cost < cost < math.inf:
                self.master.shrink_margin(max_cost / cost / 2)
                super()._solve_master()

    @property
    def _has_open_gap(self) -> bool:
        """Whether even the master's value, which needs no access policy, misses the bound."""
        return not self.master.unbounded_ray and not self._is_within_gap(self._dual_bound)

    def _is_conclusive(self, result: SolverResult) -> bool:
        return result.classify_status(self.form, self.settings.rtol) != Status.STOPPED

    def _select_result(self, old: SolverResult, new: SolverResult) -> SolverResult:
        is_better = new.get_objective(self.form) > old.get_objective(self.form)
        return new if is_better or self._is_conclusive(new) else old

    def _solve_with_exclusions(self, exclusions: tuple[Certificate, ...]) -> SolverResult:
        logger.info("the budgets exclude some actions; solving again without them")
        self.context.check_interrupt()
        oracle = TotalOracle(self.oracle.certifier, exclusions, self.oracle.rounding_budget)
        warm_start = WarmStart(self._warm_start.multipliers)
        return RayGeneration(oracle, self.settings, self.context, warm_start).solve()

    def _exclude_zero_budget_rows(self) -> tuple[Certificate, ...]:
        """Exclude rows that a zero budget forbids: its multiplier may be too large to compute."""
        form, signs = self.form, np.zeros(len(self.form.terms))
        for k, term in enumerate(form.terms[1:]):
            if form.upper[k] == term.offset and term.coefficients.min() >= 0:
                signs[k + 1] = -1
            elif form.lower[k] == term.offset and term.coefficients.max() <= 0:
                signs[k + 1] = 1
        return self._extend_exclusions(Certificate(signs, np.zeros(form.dynamics.state_count)))

    def _realise_rays(self, result: SolverResult) -> SolverResult:
        if not self._is_master_feasible:
            return result
        mixture, rows = self._solution.mixture, self.oracle.support.rows
        weights, values = self._dual_bound.certificate.weights, self._dual_bound.certificate.values
        if rays := self.master.unbounded_ray:
            if self._visits_rays(mixture, rays) and (proof := self._certify_mixture(mixture)):
                return proof
            no_bound = SolverResult(DualBound.build_infinite(weights))
            return self._mix_with_access_policy(no_bound, rows)
        if not select_rays(mixture) or self._is_conclusive(result):
            return result
        result = self._mix_with_access_policy(result, rows)
        if self._is_conclusive(result) or values is None or (result.policy and self._has_open_gap):
            return result
        # At an optimum of 0 the allowed gap admits no costly access path, at any weight. A longer
        # path may have zero reduced cost.
        residuals = self.oracle.certifier.compute_residuals(weights, self.form.sense * values)
        is_tight = -residuals <= FEASIBILITY_RTOL * self.form.compute_reward_bound(weights)
        return self._mix_with_access_policy(result, rows & is_tight)

    def _iter_candidates(self, solution: MasterSolution) -> Candidates:
        yield from super()._iter_candidates(solution)
        if not solution.feasible and select_rays(solution.mixture):
            # The minimum violation may need an unreached ray; a tiny access weight suffices.
            access = self._build_access_policy(self.oracle.support.rows)
            policy = self._build_two_phase_policy(solution.mixture, ACCESS_WEIGHTS[2], access)
            yield policy, self.oracle.certifier.evaluate_policy(policy)

    def _try_certification(self, centre: FloatArray) -> SolverResult | None:
        """Also stop if the master has converged, but uses a ray that its policies do not reach."""
        result, solution = super()._try_certification(centre), self._solution
        mixture, max_gap = solution.mixture, (1 - 2 * ACCESS_GAP_FRACTION) * self._target_gap
        is_converged = solution.feasible and self._dual_bound.bound - solution.value <= max_gap
        if not result and is_converged and not self._visits_rays(mixture, mixture):
            return SolverResult(self._dual_bound)
        return result

    def _visits_rays(self, mixture: ColumnMixture, rays: ColumnMixture) -> bool:
        """Whether the policies of `mixture` visit every ray in `rays`."""
        pair_occupancy = self.oracle.compute_pair_occupancy(select_rays(mixture, False))
        occupancy = self.oracle.layout.sum_by_state(pair_occupancy)
        return all(occupancy[c.ray_states].sum() >= FEASIBILITY_RTOL for _, c in select_rays(rays))

    def _mix_with_access_policy(self, best: SolverResult, rows: BoolArray) -> SolverResult:
        """`best`, or a better result that reaches the rays by `rows`."""
        logger.info("no policy of the mixture reaches its rays; mixing in an access policy")
        self.context.check_interrupt()
        access, (certificate, bound) = self._build_access_policy(rows), self._dual_bound
        loss = bound - self.form.evaluate_lagrangian(certificate.weights, access.returns)
        max_weight = math.inf  # without a finite bound, no weight is known to fit within the gap
        if not self.master.unbounded_ray and 0 < loss < math.inf:
            max_weight = ACCESS_GAP_FRACTION * self._target_gap / loss
        capped = [min(weight, max_weight) for weight in ACCESS_WEIGHTS]
        # Weights that exceed the gap come last: they are suboptimal, but may be the best found.
        for weight in dict.fromkeys([ACCESS_WEIGHTS[0], *capped, *ACCESS_WEIGHTS]):
            solver = self._build_residual_solver(access, weight)
            proof = ColumnGeneration.solve(solver).dual_bound
            with self.context.use_grace_period():
                if solver._is_master_feasible:
                    self.master.add_columns([ray for _, ray in solver.master.unbounded_ray])
                    if new := self._certify_mixture(solver._solution.mixture, weight, access):
                        best = self._select_result(best, new)
            if self.context.timed_out or self._is_conclusive(best):
                break
            if self._has_open_gap and solver._is_master_feasible and weight <= DEFAULT_RTOL:
                break  # no weight can certify, and a smaller one gains little
            if isinstance(proof, InfeasibilityProof) and (cuts := self._derive_exclusions(proof)):
                return self._select_result(best, self._solve_with_exclusions(cuts))
        return best

    def _build_access_policy(self, rows: BoolArray) -> AccessPolicy:
        oracle, dynamics, model = self.oracle, self.oracle.dynamics, self.form.model
        targets = {c.ray_states[0] for c in self.master.columns if c.ray_states is not None}
        second_phase, components = oracle.build_deterministic_policy(oracle.greedy_policy), []
        for state in sorted(targets):
            goal = np.arange(dynamics.state_count) == state
            can_reach, policy = dynamics.compute_attractor(goal, rows, oracle.greedy_policy)
            first = oracle.build_deterministic_policy(policy).probabilities
            components.append(TwoPhasePolicy(model, first, (goal | ~can_reach) * 1.0, second_phase))
        uniform = np.full(len(targets), 1 / len(targets))
        evaluation = self.oracle.certifier.evaluate_policy(MixedPolicy(uniform, components))
        occupancy = evaluation.occupancy()
        inflow = model.initial + occupancy @ dynamics.matrix
        absorption = inflow - dynamics.sum_by_state(occupancy)
        absorption *= oracle.support.absorbing_mask & (absorption > GAP_FLOOR * inflow)
        return AccessPolicy(evaluation.expectations.returns, occupancy, absorption)

    def _build_residual_solver(self, access: AccessPolicy, weight: float) -> RayGeneration:
        """The solver for the remainder of a mixture that gives `access` this weight."""
        limits = np.array([self.form.lower, self.form.upper])
        lower, upper = (limits - weight * access.returns[1:]) / (1 - weight)
        form = replace(self.form, lower=lower, upper=upper)
        certifier = TotalCertifier(form, self.oracle.backend, parent=self.oracle.certifier)
        oracle = TotalOracle(certifier, self.oracle.exclusions, self.oracle.rounding_budget)
        settings = replace(self.settings, rtol=self.settings.rtol / 2)
        if self._failure_count >= settings.max_certification_failures:  # they would only recur
            settings = replace(settings, max_certification_failures=1)
        warm_start = WarmStart(self._warm_start.multipliers, columns=self.master.columns)
        return RayGeneration(oracle, settings, self.context, warm_start)

    def _certify_mixture(
        self, mixture: ColumnMixture, weight: float = 0.0, access: AccessPolicy | None = None
    ) -> SolverResult | None:
        """A proof of unboundedness or a feasible policy from the combined flows, if either."""
        policy = self._build_two_phase_policy(mixture, weight, access)
        if self.master.unbounded_ray:
            loop = self.oracle.compute_pair_occupancy(self.master.unbounded_ray)
            certificate = Certificate(self._dual_bound.certificate.weights, entry=policy, loop=loop)
            is_valid = not self.oracle.certifier.list_ray_violations(certificate)
            proof = proofs.UnboundednessProof(certificate, math.inf)
            return SolverResult(proof) if is_valid else None
        evaluation = self.oracle.certifier.evaluate_policy(policy)
        is_feasible = not self.form.list_violations(evaluation.expectations)
        return SolverResult(self._dual_bound, policy, evaluation) if is_feasible else None

    def _build_two_phase_policy(
        self, mixture: ColumnMixture, weight: float, access: AccessPolicy | None
    ) -> TwoPhasePolicy:
        occupancy, absorption = self.oracle.split_occupancy(mixture)
        if access is not None:
            occupancy = (1 - weight) * occupancy + weight * access.occupancy
            absorption = (1 - weight) * absorption + weight * access.absorption
        return self.oracle.build_two_phase_policy(occupancy, absorption)

    def _derive_exclusions(self, proof: InfeasibilityProof) -> tuple[Certificate, ...]:
        """The exclusions plus one, if the Farkas weights prove that the budgets have no slack."""
        oracle, farkas = self.oracle, proof.certificate.weights
        # The ray margin gives other constraints tiny multipliers, whose slack would then count.
        for weights in farkas, round_weights(farkas, self.form.max_abs_coefficients):
            slack = GAP_FLOOR * oracle.certifier.compute_slack_scale(weights)
            certificate = oracle.compute_dual_bound(weights, slack, -math.inf)[0].certificate
            if exclusions := self._extend_exclusions(certificate):
                return exclusions
        return ()

    def _extend_exclusions(self, certificate: Certificate) -> tuple[Certificate, ...]:
        """The exclusions plus `certificate`, if valid and it excludes some but not all policies."""
        old, exclusions = self.oracle.support, (*self.oracle.exclusions, certificate)
        new = self.oracle.certifier.get_support(exclusions)
        if new is None or not new.has_proper_policy:
            return ()
        is_same = (new.rows == old.rows).all() and (new.absorbing_mask == old.absorbing_mask).all()
        return () if is_same else exclusions
