"""Certify a finite-horizon sum on the reachable (step, state) pairs alone.

No other pair affects a return, so the bound and the evaluations equal those over all pairs. The
certificate's values are NaN outside the support of the initial distribution.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.protocols import Backend
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._backends.step_blocks import StepBlock, build_step_table
from cmdpfast._certification.base import Certifier, Guess, PolicyEvaluation
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._policies.policy import BasePolicy, TimedPolicy
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
from cmdpfast._transforms.time_expansion import TimeExpansion, expand_in_time

MIN_DISCOUNT_FACTOR = 1e-100  # discounts are folded into the rewards, which must not underflow

type NodePolicy = tuple[AnyArray, FloatArray]  # ascending expanded rows, and their probabilities


def restrict_to_reachable(certifier: Certifier) -> Certifier:
    """A `ReachableCertifier` if few (step, state) pairs are reachable; otherwise `certifier`."""
    dynamics, form, backend = certifier.operator.explicit, certifier.form, certifier.backend
    if not isinstance(certifier, FiniteHorizonCertifier) or dynamics is None:
        return certifier
    min_discount = min(term.get_discount(form.criterion) for term in form.terms)
    if min_discount**certifier.steps < MIN_DISCOUNT_FACTOR:
        return certifier
    expansion = expand_in_time(dynamics, form.model.initial, certifier.steps, backend)
    return certifier if expansion is None else ReachableCertifier(form, backend, expansion)


class ReachableCertifier(FiniteHorizonCertifier):
    def __init__(self, form: StandardForm, backend: Backend, expansion: TimeExpansion) -> None:
        super().__init__(form, backend)
        self.expansion, self.model = expansion, expansion.model
        self.initial = form.model.initial[expansion.start_states]
        rows, self._horizon_row = expansion.source_rows, len(expansion.source_rows)
        self._signals = [
            array[rows] if array.ndim == 1 else array[expansion.row_to_step, rows]
            for array in self._arrays
        ]

    def compute_reward(self, weights: FloatArray, roundoff_factor: float = 0) -> FloatArray:
        """(expanded rows,) The weighted terms, plus `roundoff_factor` rounding errors."""
        weighted, expansion = weights[:, None] * self.step_weights, self.expansion
        by_step = np.zeros((len(self._signals), self.steps))
        np.add.at(by_step, self.term_to_signal, weighted[:, :-1])
        reward, row_counts = np.zeros(self.model.layout.row_count), np.diff(expansion.step_ptr[:-1])

        def add_rounded_up(out: FloatArray, contribution: FloatArray) -> None:
            out += contribution
            out += roundoff_factor * EPSILON * np.abs(contribution, out=contribution)

        for signal, signal_weights in zip(self._signals, by_step, strict=True):
            if signal_weights.any():
                contribution = signal_weights.repeat(row_counts) * signal
                add_rounded_up(reward[: self._horizon_row], contribution)
        for term, weight in zip(self.form.terms, weighted[:, -1], strict=True):
            if term.final is not None:
                contribution = weight * term.final[expansion.final_states]
                add_rounded_up(reward[self._horizon_row :], contribution)
        return reward

    def maximise_lagrangian(self, weights: FloatArray) -> tuple[FloatArray, IndexArray]:
        """Each node's optimal value, rounded up, and its optimal row."""
        roundoff_factor = self.roundoff_factor + 2 * self.form.term_count
        reward = self.compute_reward(weights, roundoff_factor)
        return self.model.maximise_reward(reward, self.backend)

    def get_start_values(self, node_values: FloatArray) -> FloatArray:
        """(states,) The values at step 0; NaN in a state with no initial probability."""
        values = np.full(self.layout.state_count, np.nan)
        values[self.expansion.start_states] = node_values[: len(self.initial)]
        return values

    def compute_start_values(self, weights: FloatArray) -> FloatArray:
        return self.get_start_values(self.maximise_lagrangian(weights)[0])

    def _compute_initial_value(self, values: FloatArray) -> float:
        return super()._compute_initial_value(np.where(self.form.model.initial > 0, values, 0.0))

    def sum_returns(self, rows: AnyArray, occupancy: FloatArray) -> ExpectedReturns:
        """The returns of `occupancy` on the ascending expanded `rows`, which cover every node."""
        *starts, stop = rows.searchsorted(self.expansion.step_ptr[:-1])
        by_step = np.empty((self.steps, 2, len(self._signals)))
        for index, signal in enumerate(self._signals):
            weighted = signal[rows[:stop]] * occupancy[:stop]
            by_step[:, 0, index] = np.add.reduceat(weighted, starts)
            by_step[:, 1, index] = np.add.reduceat(np.abs(weighted), starts)
        final_mass = np.zeros(self.layout.state_count)
        final_mass[self.expansion.final_states] = occupancy[stop:]
        return self._combine_step_returns(by_step, lambda: final_mass)

    def build_policy(self, node_policy: NodePolicy, weights: FloatArray) -> TimedPolicy:
        """The policy that is greedy at `weights` in every unreachable (step, state) pair."""
        (rows, probabilities), expansion = node_policy, self.expansion
        ptr = rows.searchsorted(expansion.step_ptr[:-1]).astype(np.int32)
        arrays = probabilities[: ptr[-1]], expansion.source_rows[rows[: ptr[-1]]], ptr
        table = sp.csr_array(arrays, shape=(self.steps, self.layout.row_count))
        complete = partial(_complete_table, self.form, weights)
        return TimedPolicy._from_partial_rows(self.form.model, table, complete)

    def _find_expanded_rows(self, step_ptr: AnyArray, rows: AnyArray) -> AnyArray:
        """The expanded row of each of `rows`, which are grouped by step; -1 if unreachable."""
        expansion, row_count = self.expansion, np.int64(self.layout.row_count)
        keys = expansion.row_to_step * row_count + expansion.source_rows
        queries = np.arange(len(step_ptr) - 1).repeat(np.diff(step_ptr)) * row_count + rows
        indices = keys.searchsorted(queries).clip(max=len(keys) - 1)
        return np.where(keys[indices] == queries, indices, -1)

    def _find_node_policy(self, policy: BasePolicy) -> NodePolicy | None:
        """`policy` on the nodes; None unless its stored table covers them all."""
        if not isinstance(policy, TimedPolicy):
            return None
        table, layout = policy._get_stored_rows(), self.model.layout
        rows = self._find_expanded_rows(table.indptr, table.indices)
        final_rows = np.arange(self._horizon_row, layout.row_count)
        probabilities = np.append(table.data[rows >= 0], np.ones(len(final_rows)))
        rows = np.append(rows[rows >= 0], final_rows)
        return (rows, probabilities) if np.diff(rows.searchsorted(layout.state_ptr)).all() else None

    def _evaluate_markov_policy(self, policy: BasePolicy, guess: Guess) -> PolicyEvaluation:
        if (node_policy := self._find_node_policy(policy)) is None:
            return super()._evaluate_markov_policy(policy, guess)
        return self._evaluate_on_nodes(policy, node_policy)[0]

    def _evaluate_on_nodes(
        self, policy: BasePolicy, node_policy: NodePolicy
    ) -> tuple[PolicyEvaluation, FloatArray]:
        """The evaluation, and the probability of each node."""
        (rows, probabilities), chain = node_policy, self.model.build_chain(*node_policy)
        mass = chain.compute_occupancy(chain.layout.get_first_rows(), self.initial, self.backend)
        means = self.sum_returns(rows, mass[self.model.layout.row_to_state[rows]] * probabilities)
        return self._build_evaluation(self._build_schedule(policy), means), mass

    def evaluate_at_rows(
        self, policy: TimedPolicy, step_ptr: AnyArray, rows: AnyArray
    ) -> tuple[PolicyEvaluation, FloatArray]:
        node_policy = self._find_node_policy(policy)
        assert node_policy is not None
        evaluation, mass = self._evaluate_on_nodes(policy, node_policy)
        nodes = self.model.layout.row_to_state[self._find_expanded_rows(step_ptr, rows)]
        return evaluation, mass[nodes]

    def compute_action_values(
        self, policy: TimedPolicy, step_ptr: AnyArray, rows: AnyArray
    ) -> FloatArray:
        node_policy = self._find_node_policy(policy)
        assert node_policy is not None
        (used, probabilities), chain = node_policy, self.model.build_chain(*node_policy)
        expanded_rows, action_values = self._find_expanded_rows(step_ptr, rows), []
        nodes = self.model.layout.row_to_state[used]
        for weights in np.eye(self.form.term_count):
            reward = self.compute_reward(weights)
            by_node = np.asarray(np.bincount(nodes, reward[used] * probabilities), np.float64)
            values = chain.maximise_reward(by_node, self.backend)[0]
            by_row = reward + self.model.compute_expected_values(values)
            action_values.append(by_row[expanded_rows])
        return np.array(action_values)


def _complete_table(
    form: StandardForm, weights: FloatArray, table: sp.csr_array[np.float64]
) -> sp.csr_array[np.float64]:
    """`table`, with the greedy action at `weights` in each (step, state) pair that it omits."""
    parts = []

    def complete_block(block: StepBlock, greedy_rows: IndexArray) -> None:
        rows, probabilities = block.read_table(table)
        missing = np.delete(greedy_rows, block.layout.find_states(rows))
        indices = missing.searchsorted(rows)
        probabilities = np.insert(np.ones(len(missing)), indices, probabilities)
        parts.append((block, (np.insert(missing, indices, rows), probabilities)))

    def run_induction(context: SolveContext) -> None:
        FiniteHorizonCertifier(form, context.backend).run_backward_induction(
            weights, complete_block
        )

    run_job(run_induction)
    return build_step_table(reversed(parts), form.dynamics.row_count)
