"""The pricing oracle for `FiniteHorizon` on the reachable (step, state) pairs alone.

Those form an acyclic model, so one pass in each direction gives the values and the occupancy.
"""

import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from cmdpfast._certification.certificate import DualBound, select_tightest_bound
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.reachable_horizon import ReachableCertifier
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._solvers.highs import to_csc_arrays
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import CandidatePolicy, Column, PricedBound
from cmdpfast._solvers.oracles.finite_horizon import FiniteHorizonOracle


def create_horizon_oracle(certifier: FiniteHorizonCertifier) -> base.LpOracle:
    if isinstance(certifier, ReachableCertifier):
        return ReachableOracle(certifier)
    return FiniteHorizonOracle(certifier)


class ReachableOracle(base.LpOracle):
    certifier: ReachableCertifier

    def __init__(self, certifier: ReachableCertifier) -> None:
        super().__init__(certifier)
        self._model, self.layout = certifier.model, certifier.model.layout
        self._first_rows = self.layout.state_ptr[:-1]
        self._best_bound = DualBound.build_infinite(self.form.build_objective_weights())
        # The latest backward pass: its policy, its values, its bound and its column.
        self._greedy_policy = self.layout.get_first_rows()
        self._values = np.zeros(self.layout.state_count)
        self._latest_bound: DualBound | None = None
        self._latest_column: Column | None = None

    @property
    def entry_count(self) -> int:
        return self._model.entry_count

    @property
    def equation_count(self) -> int:
        return self.layout.state_count

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        return self.compute_dual_bound(weights, accuracy, -math.inf)[1]

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:  # noqa: ARG002
        dual_bound = self._maximise_lagrangian(weights)
        if self._latest_column is None and not dual_bound.bound <= target:
            self._latest_column = self._build_column(self._greedy_policy)
        return dual_bound, [] if self._latest_column is None else [self._latest_column]

    def _maximise_lagrangian(self, weights: FloatArray) -> DualBound:
        latest, certifier = self._latest_bound, self.certifier
        if latest is not None and np.array_equal(weights, latest.certificate.weights):
            return latest
        self._values, self._greedy_policy = certifier.maximise_lagrangian(weights)
        latest = certifier.build_induction_bound(weights, certifier.get_start_values(self._values))
        self._latest_bound, self._latest_column = latest, None
        if weights[0]:
            self._best_bound = select_tightest_bound(self._best_bound, latest)
        return latest

    def _compute_occupancy(self, policy: IndexArray) -> FloatArray:
        return self._model.compute_occupancy(policy, self.certifier.initial, self.backend)

    def _build_column(self, policy: IndexArray) -> Column:
        expectations = self.certifier.sum_returns(policy, self._compute_occupancy(policy))
        return Column(self.pack_actions(policy), expectations, exact=True)

    def evaluate_current_policy(self) -> list[Column]:
        return [self._build_column(self._greedy_policy)] if self._latest_bound else []

    def get_best_bound(self) -> DualBound:
        return self._best_bound

    def refine_column(self, column: Column) -> None:
        """Every column is exact from the start."""

    def repair_columns(self, columns: list[Column], dual: DualBound, margin: float) -> list[Column]:
        weights, repaired = dual.certificate.weights, []
        self._maximise_lagrangian(weights)
        action_values = self._model.compute_expected_values(self._values)
        action_values += self.certifier.compute_reward(weights)
        # Action values are discounted to step 0, so the margin is too.
        row_counts = np.diff(self.certifier.expansion.step_ptr)
        margins = margin * self.certifier.discount_factors.repeat(row_counts)[self._first_rows]
        for column in columns:
            policy = self.unpack_actions(column.actions)
            is_worse = action_values[self._greedy_policy] - action_values[policy] > margins
            policy[is_worse] = self._greedy_policy[is_worse]
            repaired.append(self._build_column(policy) if is_worse.any() else column)
        return repaired

    def iter_mixture_policies(self, mixture: base.ColumnMixture) -> Iterator[CandidatePolicy]:
        occupancy = np.zeros(self.layout.row_count)
        for weight, column in mixture:
            policy = self.unpack_actions(column.actions)
            occupancy[policy] += weight * self._compute_occupancy(policy)
        if self._latest_bound is None:  # warm-start columns, with no time for a backward pass
            self._greedy_policy = self.unpack_actions(mixture[0][1].actions)
        return self.iter_lp_policies(occupancy)

    def iter_lp_policies(self, occupancy: FloatArray) -> Iterator[CandidatePolicy]:
        """The policies with this occupancy, which are greedy where it is negligible."""
        layout, weights = self.layout, (self._latest_bound or self._best_bound).certificate.weights
        by_node = layout.sum_by_state(occupancy.clip(0))
        for threshold in base.OCCUPANCY_THRESHOLDS:
            is_rare = by_node <= threshold / math.sqrt(self.operator.layout.state_count)
            probabilities = occupancy / np.where(is_rare, np.inf, by_node)[layout.row_to_state]
            probabilities[self._greedy_policy[is_rare]] = 1
            rows = np.flatnonzero(probabilities > 0)
            yield CandidatePolicy(self.certifier.build_policy((rows, probabilities[rows]), weights))

    def build_lp(self, weights: FloatArray) -> base.OccupancyLp:
        layout, certifier = self.layout, self.certifier
        self._maximise_lagrangian(weights)
        ptr, successors, probabilities = self._model.gather_transitions(np.arange(layout.row_count))
        shape = layout.row_count, layout.state_count + 1  # with the sink
        inflow = sp.csr_array((probabilities, successors, ptr), shape=shape)[:, :-1]
        inflow.sum_duplicates()
        outflow = sp.eye_array(layout.state_count, format="csr")[layout.row_to_state]
        supply = np.pad(certifier.initial, (0, layout.state_count - len(certifier.initial)))
        rewards = map(certifier.compute_reward, np.eye(self.form.term_count))
        terms: FloatArray | sp.csr_array[np.float64]
        if all(term.step is None for term in self.form.terms):
            terms = np.array(list(rewards))
        else:
            terms = sp.vstack([sp.csr_array(reward[None]) for reward in rewards], format="csr")
        balance = to_csc_arrays(outflow - inflow)
        return base.OccupancyLp(balance, supply, terms, basis=self._greedy_policy, triangular=True)
