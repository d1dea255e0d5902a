"""Policy evaluations over an infinite horizon, by sweeps, on a model that mixes quickly.

Values are split as V = h + g, with a constant g. If a row exits with probability e, by the discount
or by termination, then h + g e = r + P h. With e = 1 that is the equation of `Average`, so relative
value iteration serves every criterion. It converges at the rate at which the chain mixes, whatever
the discount, and so does its transpose for occupancies.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._core.array_types import AnyArray, FloatArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._policies.policy import Policy
from cmdpfast._problem.criteria import Average
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.interior import processes
from cmdpfast._solvers.interior.band_ordering import Indices
from cmdpfast._solvers.interior.processes import (
    MIN_PROBABILITY,
    PolicyEvaluator,
    Process,
    SlowMixingError,
)
from cmdpfast._solvers.oracles.base import CandidatePolicy

MAX_SWEEPS = 250
MAX_VALUE_RTOL = 1e-5  # the largest residual of a direction's values, relative to its reward
MIN_VALUE_RTOL = 64 * EPSILON
COST_RTOL = 0.03  # the residual of each constraint's values, relative to its largest coefficient


def _multiply_in_single_precision(matrix: AnyArray, vector: FloatArray) -> FloatArray:
    scale = np.abs(vector).max() or 1.0
    return np.asarray(scale * (matrix @ (vector / scale).astype(np.float32)).astype(float))


class StationaryProcess(Process):
    def __init__(self, certifier: StationaryCertifier) -> None:
        super().__init__(certifier)
        self._certifier, self.layout = certifier, self.dynamics
        dynamics, model = self.dynamics, self.form.model
        is_average = isinstance(self.form.criterion, Average)
        factors = np.full(dynamics.row_count, self.form.criterion.discount, float)
        if not is_average:
            factors[model.terminal[dynamics.row_to_state]] = 0
        self.matrix = sp.csr_array(sp.diags_array(factors) @ dynamics.matrix)
        self.exits = np.ones(len(factors)) if is_average else 1 - factors
        self.restart = model.initial * (not is_average)
        self.scales = self.form.coefficient_scales[1:]
        # The latest solutions, from which the next chain starts.
        self.distribution = np.full(dynamics.state_count, 1 / dynamics.state_count)
        self.cost_values = np.zeros((dynamics.state_count, self.form.constraint_count), np.float32)

    @cached_property
    def costs(self) -> AnyArray:
        """(rows, constraints) The coefficients over `scales`, in single precision."""
        costs = np.empty((self.form.constraint_count, self.dynamics.row_count), np.float32)
        for out, term, scale in zip(costs, self.form.terms[1:], self.scales, strict=True):
            out[:] = term.coefficients / scale
        return np.ascontiguousarray(costs.T)

    def compute_reward(self, weights: FloatArray) -> FloatArray:
        return self._certifier.signals.compute_weighted_sum(weights)

    # These products are limited by memory bandwidth. Their errors are relative to a direction, and
    # the next step removes them with the other residuals.
    def estimate_costs(self, weights: FloatArray) -> FloatArray:
        self.backend.add_work(self.costs.size // 8)
        return _multiply_in_single_precision(self.costs, weights[1:] * self.scales)

    def estimate_constraint_returns(self, flow: FloatArray) -> FloatArray:
        self.backend.add_work(self.costs.size // 8)
        return self.scales * _multiply_in_single_precision(self.costs.T, flow)

    def compute_expectations(self, occupancy: FloatArray) -> ExpectedReturns:
        choices = self.layout.to_sparse_policy(occupancy)
        means = self._certifier.compute_expectations(choices, np.ones(self.layout.state_count))
        return ExpectedReturns(means.returns, means.absolute_returns, occupancy.sum())

    def build_evaluator(self, probabilities: FloatArray) -> PolicyEvaluator:
        return StationaryEvaluator(self, probabilities)

    def build_candidate(self, probabilities: FloatArray, occupancy: FloatArray) -> CandidatePolicy:
        return CandidatePolicy(Policy._from_rows(self.form.model, probabilities), occupancy)


class StationaryEvaluator(PolicyEvaluator):
    def __init__(self, process: StationaryProcess, probabilities: FloatArray) -> None:
        self._process, self._probabilities, self._layout = process, probabilities, process.layout
        self._averaging = processes.build_averaging_matrix(self._layout, probabilities)
        self._matrix, self._exits = (
            self._averaging @ process.matrix,
            self._averaging @ process.exits,
        )

    def _iter_sweeps(self, entry_count: int) -> Iterator[None]:
        """Yield before each sweep, and raise if the caller does not stop in time."""
        for _ in range(MAX_SWEEPS):
            self._process.backend.check_interrupt()
            self._process.backend.add_work(entry_count)
            yield
        raise SlowMixingError

    def _solve_flow(self, x: FloatArray, source: FloatArray | float, atol: float) -> FloatArray:
        """Iterate from `x` on the chain that restarts whenever it exits; `source` sums to 0."""
        transpose, restart = self._matrix.T, self._process.restart
        for _ in self._iter_sweeps(self._matrix.nnz):
            previous, x = x, transpose @ x + (x * self._exits).sum() * restart + source
            if np.abs(x - previous).sum() <= max(atol, MIN_VALUE_RTOL * np.abs(x).sum()):
                break
        return x

    def compute_occupancy(self, rtol: float) -> FloatArray:
        distribution = self._process.distribution = self._solve_flow(
            self._process.distribution, 0, rtol
        )
        self._occupancy = distribution / (distribution * self._exits).sum()
        return np.asarray(self._occupancy)

    def compute_response(self, flow: FloatArray, atol: float) -> FloatArray:
        process = self._process
        exit_flow = (flow * process.exits).sum()
        source = process.matrix.T @ flow + exit_flow * process.restart
        x = self._solve_flow(source, source, atol * self._occupancy.sum())
        x -= ((x * self._exits).sum() + exit_flow) * self._occupancy  # the total exit rate stays 1
        return flow + self._probabilities * x[self._layout.row_to_state]

    def _solve_values(
        self, matrix: sp.csr_array, rewards: AnyArray, values: AnyArray, atol: float
    ) -> tuple[AnyArray, AnyArray]:
        """The h and g of (states,) or (states, terms) `rewards`, from a guess at h."""
        distribution, exits = self._process.distribution, self._exits.astype(values.dtype)
        weights = (distribution / (distribution * exits).sum()).astype(values.dtype)
        for _ in self._iter_sweeps(matrix.nnz * (1 + values[0].size // 4)):
            change = matrix @ values
            change += rewards
            change -= values
            gain = np.einsum("i,i...->...", weights, change)
            change -= np.multiply.outer(exits, gain)
            values += change
            if max(change.max(), -change.min()) <= atol:
                break
        return values, gain

    def compute_differences(self, reward: FloatArray, atol: float) -> FloatArray:
        process, rewards = self._process, self._averaging @ reward
        scale = float(np.abs(rewards).max())
        atol = min(max(atol, MIN_VALUE_RTOL * scale), MAX_VALUE_RTOL * scale)
        values, gain = self._solve_values(self._matrix, rewards, np.zeros(len(rewards)), atol)
        differences = values[self._layout.row_to_state] - process.matrix @ values
        return np.asarray(differences + gain * process.exits)

    def compute_covariance(self, rows: Indices, weights: FloatArray) -> FloatArray:
        process = self._process
        if not len(rows):
            return np.zeros((len(process.scales), len(process.scales)))
        averaging = processes.build_averaging_matrix(
            self._layout, self._probabilities, MIN_PROBABILITY
        )
        matrix, costs = (
            (averaging @ process.matrix).astype(np.float32),
            averaging.astype(np.float32) @ process.costs,
        )
        values, gains = self._solve_values(matrix, costs, process.cost_values, COST_RTOL)
        action_values = process.costs[rows] + process.matrix[rows].astype(np.float32) @ values
        action_values -= np.outer(process.exits[rows].astype(np.float32), gains)
        covariance = processes.compute_covariance(
            self._layout.row_to_state[rows], weights, action_values
        )
        covariance *= np.outer(process.scales, process.scales)
        return processes.fill_lower_triangle(covariance)
