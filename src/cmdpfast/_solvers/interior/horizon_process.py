"""Policy evaluations under `FiniteHorizon`, each by one pass over the steps."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._policies.policy import TimedPolicy
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.interior import processes
from cmdpfast._solvers.interior.band_ordering import Indices
from cmdpfast._solvers.interior.processes import MIN_PROBABILITY, PolicyEvaluator, Process
from cmdpfast._solvers.oracles.base import CandidatePolicy


class HorizonProcess(Process):
    """Rewards are in the units of their own step, so late steps are as accurate as early ones."""

    def __init__(self, certifier: FiniteHorizonCertifier) -> None:
        super().__init__(certifier)
        dynamics, self.steps = self.dynamics, certifier.steps
        self._certifier, self.shape = certifier, (self.steps, dynamics.row_count)
        first_rows = dynamics.state_ptr[:-1] + dynamics.row_count * np.arange(self.steps)[:, None]
        self.layout = RowLayout(np.append(first_rows, np.prod(self.shape)).astype(np.int32))
        # With the largest discount in the flows, no term's own discount gives growing weights.
        discount = max(certifier.discount, *(term.discount or 0 for term in self.form.terms))
        matrices = {stage: discount * stage.matrix for stage in dynamics.distinct_stages}
        transposes = {stage: matrix.T.tocsr() for stage, matrix in matrices.items()}
        stages = [dynamics.get_stage(step) for step in range(self.steps)]
        self.matrices = [matrices[stage] for stage in stages]
        self.transposes = [transposes[stage] for stage in stages]
        self._step_weights = certifier.step_weights / discount ** np.arange(self.steps + 1.0)
        self._signals = [
            self.form.terms[k].coefficients
            for k in np.unique(certifier.term_to_signal, return_index=True)[1]
        ]
        self._final_rewards = {
            k: self._step_weights[k, -1] * (self.matrices[-1] @ term.final)
            for k, term in enumerate(self.form.terms)
            if term.final is not None
        }
        last_steps = np.array(
            [self.steps if t.step is None else t.step for t in self.form.terms[1:]]
        )
        self.terms = 1 + np.argsort(-last_steps, kind="stable")
        """The constraints by decreasing last step, so that those still to count are a prefix."""
        self.active_counts = (last_steps >= np.arange(self.steps)[:, None]).sum(axis=1)

    def compute_reward(self, weights: FloatArray) -> FloatArray:
        reward, rewards = (
            np.empty(self.shape),
            self._certifier.iter_rewards(weights, self._step_weights),
        )
        final_values = next(rewards)
        for out, step_reward in zip(reward[::-1], rewards, strict=True):
            out[:] = step_reward
        reward[-1] += self.matrices[-1] @ final_values
        return reward.ravel()

    def estimate_constraint_returns(self, flow: FloatArray) -> FloatArray:
        return self._sum_terms(flow, np.asarray)[1:]

    def _sum_terms(
        self, flow: FloatArray, transform: Callable[[FloatArray], FloatArray]
    ) -> FloatArray:
        by_step = flow.reshape(self.shape)
        signals = (np.broadcast_to(transform(signal), self.shape) for signal in self._signals)
        sums = np.array([np.einsum("tr,tr->t", by_step, signal) for signal in signals])
        self.backend.add_work(flow.size * len(sums) // 4)
        returns = (sums[self._certifier.term_to_signal] * self._step_weights[:, :-1]).sum(axis=1)
        for index, reward in self._final_rewards.items():
            returns[index] += (by_step[-1] * transform(reward)).sum()
        return np.asarray(returns)

    def compute_expectations(self, occupancy: FloatArray) -> ExpectedReturns:
        returns, offsets = self._sum_terms(occupancy, np.asarray), self.form.offsets
        return ExpectedReturns(
            returns + offsets, self._sum_terms(occupancy, np.abs) + abs(offsets), occupancy.sum()
        )

    def build_costs(self, step: int) -> tuple[Indices, FloatArray]:
        """The indices in `terms` of the constraints that count `step`, and their costs by row."""
        positions = np.flatnonzero(self._step_weights[self.terms, step])
        costs = np.empty((len(positions), self.dynamics.row_count))
        for row, index in enumerate(self.terms[positions].tolist()):
            coefficients = np.broadcast_to(self.form.terms[index].coefficients, self.shape)
            costs[row] = self._step_weights[index, step] * coefficients[step]
            if step == self.steps - 1:
                costs[row] += self._final_rewards.get(index, 0)
        return positions, np.ascontiguousarray(costs.T)

    def build_evaluator(self, probabilities: FloatArray) -> PolicyEvaluator:
        return HorizonEvaluator(self, probabilities.reshape(self.shape))

    def build_candidate(self, probabilities: FloatArray, occupancy: FloatArray) -> CandidatePolicy:  # noqa: ARG002
        table = sp.csr_array(probabilities.reshape(self.shape))
        return CandidatePolicy(TimedPolicy._from_rows(self.form.model, table))


class HorizonEvaluator(PolicyEvaluator):
    def __init__(self, process: HorizonProcess, probabilities: FloatArray) -> None:
        self._process, self._probabilities, self._dynamics = (
            process,
            probabilities,
            process.dynamics,
        )

    def _count_pass(self) -> None:
        self._process.backend.check_interrupt()
        self._process.backend.add_work(self._process.steps * self._dynamics.entry_count)

    def _propagate_flow(self, flow: FloatArray, mass: FloatArray) -> FloatArray:
        """Add to (steps, rows) `flow` the occupancy that it and the initial `mass` cause."""
        self._count_pass()
        steps = zip(flow, self._probabilities, self._process.transposes, strict=True)
        for step_flow, probabilities, transpose in steps:
            step_flow[:] += probabilities * mass.take(self._dynamics.row_to_state)
            mass = transpose @ step_flow
        return flow.ravel()

    def compute_occupancy(self, rtol: float) -> FloatArray:  # noqa: ARG002
        process = self._process
        return process.layout.sum_by_state(
            self._propagate_flow(np.zeros(process.shape), process.form.model.initial)
        )

    def compute_response(self, flow: FloatArray, atol: float) -> FloatArray:  # noqa: ARG002
        return self._propagate_flow(
            flow.reshape(self._process.shape).copy(), np.zeros(self._dynamics.state_count)
        )

    def compute_differences(self, reward: FloatArray, atol: float) -> FloatArray:  # noqa: ARG002
        self._count_pass()
        process, dynamics = self._process, self._dynamics
        differences, rewards = np.empty(process.shape), reward.reshape(process.shape)
        values = np.zeros(dynamics.state_count)
        for step in reversed(range(process.steps)):
            expected = process.matrices[step] @ values
            values = dynamics.sum_by_state(self._probabilities[step] * (rewards[step] + expected))
            np.subtract(values.take(dynamics.row_to_state), expected, out=differences[step])
        return differences.ravel()

    def compute_covariance(self, rows: Indices, weights: FloatArray) -> FloatArray:
        process, dynamics = self._process, self._dynamics
        covariance = np.zeros((len(process.terms), len(process.terms)))
        offsets = rows.searchsorted(dynamics.row_count * np.arange(process.steps + 1))
        values = np.zeros((dynamics.state_count, 0))
        for step in reversed(range(np.count_nonzero(process.active_counts))):
            process.backend.check_interrupt()
            count, (positions, costs) = process.active_counts[step], process.build_costs(step)
            selected = slice(offsets[step], offsets[step + 1])
            if len(step_rows := rows[selected] - step * dynamics.row_count):
                action_values = _pad_columns(process.matrices[step][step_rows] @ values, count)
                action_values[:, positions] += costs[step_rows]
                arguments = dynamics.row_to_state[step_rows], weights[selected], action_values
                covariance[:count, :count] += processes.compute_covariance(*arguments)
            averaging = processes.build_averaging_matrix(
                dynamics, self._probabilities[step], MIN_PROBABILITY
            )
            matrix = averaging @ process.matrices[step]
            values = _pad_columns(matrix @ values, count)
            values[:, positions] += averaging @ costs
            process.backend.add_work(matrix.nnz * count // 4)
        order = np.argsort(process.terms)
        return processes.fill_lower_triangle(covariance)[np.ix_(order, order)]


def _pad_columns(matrix: FloatArray, count: int) -> FloatArray:
    """`matrix`, with zero columns appended up to `count`."""
    if matrix.shape[1] == count:
        return matrix
    padded = np.zeros((len(matrix), count))
    padded[:, : matrix.shape[1]] = matrix
    return padded
