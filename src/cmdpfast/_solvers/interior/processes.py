"""What `PolicyMethod` needs of a criterion: policy evaluations, forward and backward."""

from abc import ABC, abstractmethod

import numpy as np
import scipy.sparse as sp
from scipy.linalg.blas import dsyrk

from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._certification.base import Certifier
from cmdpfast._core.array_types import AnyArray, FloatArray
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.interior.band_ordering import Indices
from cmdpfast._solvers.oracles.base import CandidatePolicy

MIN_PROBABILITY = 0.01
"""The Schur complement ignores what follows an action that is less likely than this fraction of
uniform."""


class SlowMixingError(Exception):
    """Sweeps do not converge quickly under a policy."""


class PolicyEvaluator(ABC):
    """The Markov chain of a randomised policy. P includes the discount."""

    @abstractmethod
    def compute_occupancy(self, rtol: float) -> FloatArray:
        """(states,) The policy's occupancy."""

    @abstractmethod
    def compute_response(self, flow: FloatArray, atol: float) -> FloatArray:
        """(rows,) `flow`, which sums to 0 in each state, plus the change that it causes later."""

    @abstractmethod
    def compute_differences(self, reward: FloatArray, atol: float) -> FloatArray:
        """(rows,) V - P V, for the policy's values V under (rows,) `reward`."""

    @abstractmethod
    def compute_covariance(self, rows: Indices, weights: FloatArray) -> FloatArray:
        """(constraints, constraints) The sum of `weights` A Aᵀ over the advantages A of `rows`."""


class Process(ABC):
    layout: RowLayout  # under a horizon, each step has its own copy of the states

    def __init__(self, certifier: Certifier) -> None:
        self.form, self.backend, self.dynamics = (
            certifier.form,
            certifier.backend,
            certifier.dynamics,
        )

    @abstractmethod
    def compute_reward(self, weights: FloatArray) -> FloatArray:
        """(rows,) The weighted sum of the terms."""

    def estimate_costs(self, weights: FloatArray) -> FloatArray:
        """`compute_reward` with no objective, as accurately as a Newton direction needs."""
        return self.compute_reward(weights)

    @abstractmethod
    def estimate_constraint_returns(self, flow: FloatArray) -> FloatArray:
        """(constraints,) Each one's sum over the signed (rows,) `flow`, without its offset."""

    @abstractmethod
    def compute_expectations(self, occupancy: FloatArray) -> ExpectedReturns:
        """The returns of a (rows,) `occupancy`."""

    @abstractmethod
    def build_evaluator(self, probabilities: FloatArray) -> PolicyEvaluator:
        """The chain of the policy with these (rows,) `probabilities`."""

    @abstractmethod
    def build_candidate(self, probabilities: FloatArray, occupancy: FloatArray) -> CandidatePolicy:
        """The policy with these probabilities, and a guess at its state `occupancy`."""


def build_averaging_matrix(
    layout: RowLayout, probabilities: FloatArray, min_probability: float = 0
) -> sp.csr_array:
    """(states, rows) The matrix that averages over actions, without those below
    `min_probability` times uniform."""
    action_counts = np.diff(layout.state_ptr)[layout.row_to_state]
    probabilities = probabilities * (probabilities * action_counts > min_probability)
    rows = np.flatnonzero(probabilities)
    states = layout.row_to_state[rows]
    fractions = probabilities[rows] / layout.sum_by_state(probabilities)[states]
    offsets = rows.searchsorted(layout.state_ptr)
    arrays = fractions, rows.astype(np.int32), offsets.astype(np.int32)
    return sp.csr_array(arrays, shape=(layout.state_count, layout.row_count))


def compute_covariance(states: Indices, weights: FloatArray, action_values: AnyArray) -> FloatArray:
    """The weighted covariance of (rows, terms) `action_values` within each state, summed.

    `states` ascend. Only the upper triangle is set.
    """
    is_first = np.diff(states, prepend=-1) > 0
    offsets, groups = np.append(np.flatnonzero(is_first), len(states)), is_first.cumsum() - 1
    fractions = weights / np.bincount(groups, weights)[groups]
    means = sp.csr_array((fractions, np.arange(len(states)), offsets)) @ action_values
    advantages = means[groups]
    advantages -= action_values
    advantages *= np.sqrt(weights)[:, None]
    return dsyrk(1.0, advantages.T)


def fill_lower_triangle(matrix: FloatArray) -> FloatArray:
    return np.triu(matrix) + np.triu(matrix, 1).T
