"""The pricing oracle for `Discounted` (Puterman, 1994, chapter 6).

It solves V = max_a (r_a + discount * P_a V) for the Lagrangian reward r. For any V, the optimum is
at most ``initial @ V + max(TV - V) / (1 - discount)``, which gives the dual bound.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cmdpfast._backends.cpu import JACOBI, Signals, SmallModels, SparsePolicy
from cmdpfast._certification.base import PolicyEvaluation
from cmdpfast._certification.certificate import Certificate, DualBound, select_tightest_bound
from cmdpfast._certification.discounted import DiscountedCertifier
from cmdpfast._certification.stationary import Occupancy
from cmdpfast._core.array_types import AnyArray, FloatArray
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import EVALUATION_RTOL, GAP_FLOOR
from cmdpfast._problem.factored_form import FactoredForm
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import CandidatePolicy, Column, PricedBound, SolverResult
from cmdpfast._solvers.oracles.regions import CORE_OCCUPANCY, DiscountedRegion, RegionSearch
from cmdpfast._solvers.oracles.stationary import RowScorer, StationaryOracle
from cmdpfast._solvers.policy_iteration import MARGIN_FRACTION, PolicyIteration

INITIAL_VALUE_FRACTION = 0.1  # the first guess at the optimal reward per step, over the largest one

MAX_FIRST_ERROR = 0.03  # of the first pricing problem, over the mean absolute value

INEXACT_FACTOR, MAX_INEXACT_ERROR = 3.0, 1e-2
"""An inexact occupancy's tolerance over the square root of its Lagrangian's, and its maximum."""

GATHER_CALL_COST, GATHER_ROW_COST = 50_000, 20
"""The fixed cost of gathering rows with NumPy, and that of each one, in rows of a full pass."""

MAX_DENSE_STATES = 64  # up to here, one call that eliminates densely finds the LP's basis sooner

MIN_DENSE_ESTIMATE_STATES, DENSE_ESTIMATE_ROUNDS = 30, 4
"""From this size, so many such calls save more pivots than they cost."""


class DiscountedOracle(StationaryOracle):
    certifier: DiscountedCertifier
    is_single_flow = True

    def __init__(
        self, certifier: DiscountedCertifier, iteration: PolicyIteration | None = None
    ) -> None:
        super().__init__(certifier)
        self.horizon, self._reward = certifier.horizon, certifier.workspace
        discount, system = certifier.discount, certifier.system
        self._iteration = iteration or PolicyIteration(self.operator, discount, system)
        dynamics = self.operator.explicit if discount else None
        build_region = partial(DiscountedRegion, self._iteration, certifier.signals)
        self._search = RegionSearch(dynamics, self.entry_count, build_region)
        self._region: DiscountedRegion | None = None  # of the latest pricing problem
        self._has_dual_bound = False
        weights = self.form.build_objective_weights()
        self._latest_certificate = Certificate(weights, np.zeros(self.layout.state_count))

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        accuracy = self._clamp_accuracy(weights, accuracy, self.horizon)
        if (importance := self._latest_occupancy) is None:
            mean_occupancy = self.horizon / self.layout.global_state_count
            importance = np.full_like(self._iteration.values, mean_occupancy)
        arguments = accuracy / self.horizon, importance, accuracy
        regions = self._search.iter_regions(importance, CORE_OCCUPANCY)
        self._region = next((r for r in regions if r.improve_policy(weights, *arguments)), None)
        if self._region is None:
            self._iteration.solve(reward := self._compute_reward(weights), *arguments)
            if self._latest_column is None:
                self._tighten_to_values(reward, importance, accuracy)
        self._record_values(weights, self._iteration.values)
        return [self._build_column(self._iteration.policy.copy(), weights, accuracy)]

    def _tighten_to_values(
        self, reward: FloatArray, importance: FloatArray, accuracy: float
    ) -> None:
        """Continue the first pricing problem until `accuracy` is small beside the mean value.

        It starts relative to the largest reward, which may be far larger, as at a distant goal.
        """
        min_accuracy, backend = EVALUATION_RTOL * accuracy, self.backend
        while accuracy > min_accuracy:
            mean = backend.reduce_sum(importance * np.abs(self._iteration.values)) / self.horizon
            if accuracy <= MAX_FIRST_ERROR * mean:
                return
            accuracy *= MAX_FIRST_ERROR
            self._iteration.solve(reward, accuracy / self.horizon, importance, accuracy)

    def _evaluate_priced_policy(
        self, choices: SparsePolicy, weights: FloatArray, rtol: float
    ) -> Occupancy:
        """An occupancy whose Lagrangian has a relative error of `rtol`, from a less accurate one.

        With the policy's values V, the Lagrangian is x·r + (initial - x (I - discount P))·V for any
        x. Approximate values leave the product of the two errors. The errors of the constraints'
        returns are multiplied by the distance to the optimal multipliers, of order sqrt(rtol).
        """
        guess = self._latest_occupancy
        # If the search continues after a bound, a budget may depend on rare states after all.
        is_regional = rtol > EVALUATION_RTOL and not self._has_dual_bound
        if is_regional and self._region and guess is not None:
            return self.certifier.estimate_occupancy(choices, rtol, guess, ~self._region.inside)
        chain = self.certifier.get_shared_chain(guess)
        if chain is None or rtol <= EVALUATION_RTOL or not weights[0]:
            return super()._evaluate_priced_policy(choices, weights, rtol)
        inexact_rtol = min(INEXACT_FACTOR * math.sqrt(rtol), MAX_INEXACT_ERROR)
        flow = super()._evaluate_priced_policy(choices, weights, inexact_rtol)
        if flow.exact:
            return flow
        means, offsets, values = flow.expectations, self.form.offsets, self._iteration.values
        factor = self.horizon / means.steps  # the total is known, and its error is in every return
        returns = factor * (means.returns - offsets) + offsets
        correction = (self.form.model.initial * values).sum()
        correction -= factor * chain.multiply_vectors(flow.state_occupancy, values)
        returns[0] += correction / weights[0]
        return replace(flow, expectations=replace(means, returns=returns))

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        iteration, certifier, tolerance = self._iteration, self.certifier, slack / self.horizon / 2
        reward, region = self._compute_reward(weights), self._region
        # The states outside the region still have the actions of the first rounds.
        if region and not self._has_dual_bound:
            iteration.redirect_states(region.inside, reward, tolerance)
        iteration.solve(reward, tolerance)
        self._has_dual_bound = True
        dual_bound = certifier.build_dual_bound(self._record_values(weights, iteration.values))
        self.greedy_policy = iteration.policy.copy()
        if dual_bound.bound <= target:
            return dual_bound, []
        column = self._build_column(self.greedy_policy, weights, 0)
        if self.compute_gap(dual_bound, column) <= 2 * slack:
            return dual_bound, [column]
        # Rounding in a few large values has inflated the maximum residual, which covers all states.
        reward = self._compute_reward(weights, roundoff_factor=2)
        values = iteration.compute_supersolution(reward, iteration.values, tolerance)
        second_bound = certifier.build_dual_bound(Certificate(weights, self.form.sense * values))
        columns = [column, self._build_column(iteration.policy.copy(), weights, 0)]
        return select_tightest_bound(dual_bound, second_bound), columns

    def solve_unconstrained(self, rtol: float) -> SolverResult | None:
        """Solve a problem with no constraints from the values alone, without an occupancy solve."""
        weights, iteration = self.form.build_objective_weights(), self._iteration
        reward, max_reward = self._compute_reward(weights), self.form.max_abs_coefficients[0]
        tolerance, required = math.inf, MARGIN_FRACTION * rtol * INITIAL_VALUE_FRACTION * max_reward
        self._initialise_values(reward)
        while required < tolerance / 2:
            iteration.solve(reward, tolerance := required)
            self._record_values(weights, iteration.values)
            value = self.backend.reduce_sum(self.form.model.initial * iteration.values)
            required = MARGIN_FRACTION * rtol * abs(value) / self.horizon
            if required < GAP_FLOOR * max_reward:  # values alone cannot certify that
                return None
        policy = self.build_deterministic_policy(iteration.policy)
        solve, initial = partial(iteration.evaluate_policy, reward), self.form.model.initial
        evaluation: PolicyEvaluation | None
        # A product with factors reads every state, and an occupancy only those that are reached.
        if isinstance(self.form, FactoredForm) and self.certifier.has_small_support(initial):
            evaluation = self.certifier.evaluate_policy(policy, initial)
        else:
            evaluation = self.certifier.evaluate_from_values(policy, iteration.values, solve)
        if evaluation is None and iteration.is_factorised:  # a full guess reuses the factors
            evaluation = self.certifier.evaluate_policy(policy, np.ones_like(initial))
        self._record_values(weights, iteration.values)
        result = SolverResult(self.get_best_bound(), policy, evaluation)
        return result if result.classify_status(self.form, rtol) == Status.OPTIMAL else None

    def evaluate_current_policy(self) -> list[Column]:
        weights = self.form.build_objective_weights()
        return [self._build_column(self._iteration.policy.copy(), weights, 0)]

    def export_state(self) -> dict[str, Any]:
        policy, values = self.pack_actions(self._iteration.policy), self._iteration.values
        return super().export_state() | {"policy": policy, "values": values}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        super().restore_state(state)
        self._iteration.set_state(self.unpack_actions(state["policy"]), state["values"].copy())

    def warm_start_from_column(self, column: Column, weights: FloatArray, accuracy: float) -> None:
        """Start the next pricing problem from the values of a column's policy at `weights`."""
        self._iteration.set_state(self.unpack_actions(column.actions))
        self._iteration.evaluate_policy(self._compute_reward(weights), accuracy / self.horizon)

    def _initialise_values(self, reward: FloatArray) -> None:
        """Start a cold solve from each state's largest reward, which takes no pass over P.

        The first policy to be evaluated then looks one step ahead. The myopic one is arbitrary
        wherever the reward depends only on the state.
        """
        iteration = self._iteration
        if self.backend.reduce_any(iteration.values != 0):
            return
        policy, values = iteration.policy.copy(), np.empty_like(iteration.values)
        self.operator.run_bellman_sweep(reward, 0, JACOBI, iteration.values, values, policy)
        iteration.set_state(policy, values)

    def _build_row_scorer(self, certificate: Certificate, row_count: int) -> RowScorer:
        """Late columns differ in few states, so only the rows in question are read."""
        dynamics, values = self.operator.explicit, certificate.values
        cost = GATHER_CALL_COST + GATHER_ROW_COST * row_count
        if dynamics is None or values is None or cost > self.layout.row_count:
            return super()._build_row_scorer(certificate, row_count)
        discount = self.form.sense * self.certifier.discount

        def score_rows(rows: AnyArray) -> FloatArray:
            coefficients = np.array([signal[rows] for signal in self.certifier.signals.arrays])
            ptr, entries = dynamics.gather_entries(rows)
            terms = dynamics.probabilities[entries] * values[dynamics.successors[entries]]
            return certificate.weights @ coefficients + discount * np.add.reduceat(terms, ptr[:-1])

        return score_rows

    def _record_values(self, weights: FloatArray, values: FloatArray) -> Certificate:
        """The certificate of `values`, which is stored if it bounds the objective."""
        values = self.backend.to_host(values)
        certificate = Certificate(weights, values if self.form.sense > 0 else -values)
        self._latest_certificate = certificate if weights[0] else self._latest_certificate
        return certificate

    def get_best_bound(self) -> DualBound:
        return self.certifier.build_dual_bound(self._latest_certificate)

    @cached_property
    def _dense_model(self) -> SmallModels | None:
        """Exact policy iteration in one call, if the model is small enough."""
        certifier, initial = self.certifier, self.form.model.initial
        if len(initial) > MAX_DENSE_STATES:
            return None
        signals = Signals(self.backend.thread_pool, certifier.signals.arrays)
        arguments = signals, initial, certifier.discount, self._iteration.policy.copy()
        return SmallModels(certifier.dynamics.kernels, np.array([0, len(initial)]), *arguments)

    def _solve_for_basis(self, weights: FloatArray) -> None:
        reward, tolerance = self._compute_reward(weights), self._compute_basis_tolerance(weights)
        if dense := self._dense_model:
            dense.solve(self.backend.thread_pool, weights, reward, tolerance)
        else:
            self._iteration.solve(reward, tolerance)

    @property
    def estimate_round_count(self) -> int:
        is_useful = self._dense_model and self.layout.state_count >= MIN_DENSE_ESTIMATE_STATES
        return DENSE_ESTIMATE_ROUNDS if is_useful else super().estimate_round_count

    def estimate_returns(self, weights: FloatArray) -> FloatArray | None:
        if (dense := self._dense_model) is None:
            return super().estimate_returns(weights)
        self._solve_for_basis(weights)
        choices = SparsePolicy(dense.policy)
        return self.certifier.signals.compute_returns(choices, dense.state_occupancy)[0]

    def build_lp(self, weights: FloatArray) -> base.OccupancyLp:
        certifier, iteration = self.certifier, self._iteration
        self._solve_for_basis(weights)
        if dense := self._dense_model:
            iteration.set_state(dense.policy.copy(), dense.values.copy())
        balance = certifier.dynamics.kernels.build_balance_matrix(certifier.discount)
        terms = np.array(certifier.signals.arrays)
        return base.OccupancyLp(balance, self.form.model.initial, terms, basis=iteration.policy)

    def warm_start_from_lp(self, occupancy: FloatArray, duals: FloatArray) -> None:  # noqa: ARG002
        self._iteration.set_state(values=duals)

    def iter_lp_policies(self, occupancy: FloatArray) -> Iterator[CandidatePolicy]:
        return self._iter_occupancy_policies(occupancy)
