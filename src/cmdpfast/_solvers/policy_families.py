"""The policies that differ from a given Markov policy only where that one randomises.

A *choice* is one action in a randomised state, or under `FiniteHorizon` in a randomised (step,
state) pair. A family evaluates any probabilities of the choices, and gives each choice's action
values, which are the derivatives of the returns up to the state's occupancy (Kakade and Langford,
2002, lemma 6.1).
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.base import Certifier, PolicyEvaluation
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._core.array_types import AnyArray, FloatArray
from cmdpfast._core.tolerances import MIN_ATOL, SOLVE_RTOL
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._solvers.oracles.base import SolverResult

MAX_DISCOUNT = 1 - 1e-8  # at this discount, differences of values approximate those of the bias
MIN_EXIT_PROBABILITY = 1e-4  # keeps the effect of an absorbing action finite
VALUE_RTOL = 1e-3  # the residual of a value solve, relative to the mean absolute reward


class EvaluatedPolicy(NamedTuple):
    """One policy of a family."""

    probabilities: FloatArray  # (choices,)
    policy: BasePolicy
    evaluation: PolicyEvaluation
    state_occupancy: FloatArray  # (choices,) of each choice's state


class PolicyFamily(ABC):
    def __init__(self, states: AnyArray, probabilities: FloatArray) -> None:
        """`states` is nondecreasing, and has an element for each action that the policy uses."""
        is_repeated = states[1:] == states[:-1]
        is_choice = np.append(is_repeated, False) | np.append(False, is_repeated)
        self._indices, self._all_probabilities = np.flatnonzero(is_choice), probabilities
        self.choice_to_state = np.unique(states[self._indices], return_inverse=True)[1]
        """(choices,) The index of each choice's state among the randomised ones."""
        self.initial_probabilities = probabilities[self._indices]
        self.exit_probabilities = np.ones(len(self._indices))
        """(choices,) One minus the discounted probability of a self-loop."""

    @abstractmethod
    def evaluate_member(self, probabilities: FloatArray) -> EvaluatedPolicy: ...

    @abstractmethod
    def compute_action_values(self, member: EvaluatedPolicy) -> FloatArray:
        """(terms, choices) The Lagrangian's action values, then each constraint's under `member`.

        They are approximate, and may be shifted by a constant in each state.
        """

    def _expand_probabilities(self, probabilities: FloatArray) -> FloatArray:
        expanded = self._all_probabilities.copy()
        expanded[self._indices] = probabilities
        return expanded


def create_family(certifier: Certifier, result: SolverResult) -> PolicyFamily:
    """The family of `result.policy`, a `Policy` or a `TimedPolicy`."""
    policy, certificate = result.policy, result.dual_bound.certificate
    if isinstance(certifier, FiniteHorizonCertifier):
        assert isinstance(policy, TimedPolicy)
        return TimedFamily(certifier, policy, certificate.weights)
    assert isinstance(certifier, StationaryCertifier)
    assert isinstance(policy, Policy)
    assert result.evaluation is not None
    return StationaryFamily(certifier, policy, certificate, result.evaluation.occupancy())


class StationaryFamily(PolicyFamily):
    def __init__(
        self,
        certifier: StationaryCertifier,
        policy: Policy,
        certificate: Certificate,
        pair_occupancy: FloatArray,
    ) -> None:
        self._certifier, layout = certifier, certifier.layout
        self._all_rows = np.flatnonzero(policy._rows)
        super().__init__(layout.row_to_state[self._all_rows], policy._rows[self._all_rows])
        self._rows = self._all_rows[self._indices]
        self._transitions = certifier.dynamics.matrix[self._rows]
        self_loops = self._transitions.multiply(
            sp.eye_array(layout.state_count, format="csr")[layout.row_to_state[self._rows]]
        )
        exits = 1 - certifier.form.criterion.discount * self_loops.sum(axis=1)
        self.exit_probabilities = np.maximum(exits, MIN_EXIT_PROBABILITY)
        self._occupancy = layout.sum_by_state(pair_occupancy)  # the latest, as a warm start
        self._values = np.zeros((certifier.form.term_count, layout.state_count))
        self._weights = certificate.weights
        if certificate.values is not None:
            self._values[0] = certifier.form.sense * certificate.values

    def evaluate_member(self, probabilities: FloatArray) -> EvaluatedPolicy:
        certifier, expanded = self._certifier, self._expand_probabilities(probabilities)
        is_used = expanded > 0
        choices = certifier.layout.build_sparse_policy(self._all_rows[is_used], expanded[is_used])
        policy = Policy._from_choices(certifier.form.model, choices)
        evaluation = certifier.evaluate_policy(policy, self._occupancy)
        self._occupancy = certifier.layout.sum_by_state(evaluation.occupancy())
        states = certifier.layout.row_to_state[self._rows]
        return EvaluatedPolicy(probabilities, policy, evaluation, self._occupancy[states])

    def compute_action_values(self, member: EvaluatedPolicy) -> FloatArray:
        assert isinstance(member.policy, Policy)
        certifier, choices = self._certifier, member.policy._choices
        discount = min(certifier.form.criterion.discount, MAX_DISCOUNT)
        if not self._solve_values(member, choices, discount, use_power_iteration=True):
            self._solve_values(member, choices, discount, use_power_iteration=False)
        rewards = np.array([array[self._rows] for array in certifier.signals.arrays])
        rewards[0] = self._weights @ rewards
        expected_values = self._transitions @ self._values.T
        return np.asarray(rewards + certifier.form.criterion.discount * expected_values.T)

    def _solve_values(
        self,
        member: EvaluatedPolicy,
        choices: SparsePolicy,
        discount: float,
        use_power_iteration: bool,
    ) -> bool:
        """Update each constraint's values, and return whether all solves converged."""
        certifier, system = self._certifier, self._certifier.system
        if not use_power_iteration:
            system.set_policy(choices, discount)
        elif not system.load_if_fast_mixing(choices, discount):
            return False
        assert choices.ptr is not None
        assert choices.probabilities is not None
        means = member.evaluation.expectations
        for term, coefficients in enumerate(certifier.signals.arrays[1:], 1):
            weighted = coefficients[choices.rows] * choices.probabilities
            rewards = np.add.reduceat(weighted, choices.ptr[:-1])
            if isinstance(certifier, AverageCertifier):
                rewards -= means.returns[term]
            scale = means.absolute_returns[term] / means.steps or np.abs(rewards).max()
            atol, values = max(VALUE_RTOL * scale, MIN_ATOL), self._values[term].copy()
            if system.solve_values(rewards, values, atol, SOLVE_RTOL):
                self._values[term] = values
            elif use_power_iteration:
                return False
        return True


class TimedFamily(PolicyFamily):
    def __init__(
        self, certifier: FiniteHorizonCertifier, policy: TimedPolicy, weights: FloatArray
    ) -> None:
        self._certifier, self._weights, layout = certifier, weights, certifier.layout
        self._table = table = policy._get_stored_rows()
        self._policy = policy
        steps = np.arange(policy.steps).repeat(np.diff(table.indptr))
        super().__init__(
            steps * layout.state_count + layout.row_to_state[table.indices], table.data
        )
        self._rows = table.indices[self._indices]
        self._step_ptr = self._indices.searchsorted(table.indptr)

    def evaluate_member(self, probabilities: FloatArray) -> EvaluatedPolicy:
        certifier, old = self._certifier, self._table
        arrays = self._expand_probabilities(probabilities), old.indices.copy(), old.indptr.copy()
        table = sp.csr_array(arrays, shape=old.shape)
        table.eliminate_zeros()
        policy = self._policy._replace_stored_rows(table)
        evaluation, occupancy = certifier.evaluate_at_rows(policy, self._step_ptr, self._rows)
        return EvaluatedPolicy(probabilities, policy, evaluation, occupancy)

    def compute_action_values(self, member: EvaluatedPolicy) -> FloatArray:
        assert isinstance(member.policy, TimedPolicy)
        values = self._certifier.compute_action_values(member.policy, self._step_ptr, self._rows)
        values[0] = self._weights @ values
        return values
