"""Certify a finite-horizon sum by backward induction at the certificate's weights.

``V_t = max_a (r_t + discount P V_{t+1})``, and V_0(start) is the bound (Puterman 1994, section
4.5).
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.cpu import JACOBI, SparsePolicy, StepKernels
from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._backends.protocols import Backend, SignalSet, TransitionOperator
from cmdpfast._backends.step_blocks import MAX_BLOCK_ENTRIES, StepBlock, split_steps
from cmdpfast._backends.time_varying import list_stages
from cmdpfast._backends.time_varying_operator import TimeVaryingOperator
from cmdpfast._certification.base import Certifier, Guess, PolicyEvaluation
from cmdpfast._certification.certificate import Certificate, DualBound
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._policies.running_cost import TabledPolicy
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
lazy from cmdpfast._transforms.augmentation import policy_evaluation

type Schedule = Callable[[StepBlock], SparsePolicy]  # a policy's choices in each block


class BlockDistribution(NamedTuple):
    block: StepBlock
    choices: SparsePolicy
    mass: FloatArray  # the distribution of the state at each step
    next_mass: FloatArray  # (states,) the same after the block


class FiniteHorizonCertifier(Certifier):
    def __init__(self, form: StandardForm, backend: Backend) -> None:
        super().__init__(form, backend)
        assert isinstance(form.criterion, FiniteHorizon)
        self.steps, self.discount = form.criterion.steps, form.criterion.discount
        # Many terms may share a signal, one for each step; kernels read it once.
        unique = {id(term.coefficients): term.coefficients for term in form.terms}
        self._arrays, identities = list(unique.values()), list(unique)
        self.term_to_signal = np.array([identities.index(id(t.coefficients)) for t in form.terms])
        self._is_static = all(array.ndim == 1 for array in self._arrays)
        self.discount_factors = self.discount ** np.arange(self.steps + 1.0)
        self.step_weights = np.array([t.compute_step_weights(form.criterion) for t in form.terms])
        """(terms, steps + 1) The weight of each term at each step, and at the horizon."""

    @cached_property
    def blocks(self) -> list[StepBlock]:
        max_length = MAX_BLOCK_ENTRIES // self.operator.entry_count if self.operator.explicit else 1
        return split_steps(self.layout, self.steps, max(max_length, 1))

    @cached_property
    def _step_kernels(self) -> StepKernels:
        stages = [stage.kernels for stage in list_stages(self.dynamics)]
        return StepKernels(self.backend.thread_pool, stages, self._arrays)

    def get_operator(self, step: int) -> TransitionOperator:
        """The transitions from `step` to the next."""
        operator = self.operator
        return operator.stages[step] if isinstance(operator, TimeVaryingOperator) else operator

    def get_signals(self, step: int) -> SignalSet:
        if self._is_static:
            return self._static_signals
        arrays = (array[step] if array.ndim == 2 else array for array in self._arrays)
        return self.form.create_signals(self.backend, arrays)

    @cached_property
    def _static_signals(self) -> SignalSet:
        return self.form.create_signals(self.backend, self._arrays)

    @property
    def roundoff_factor(self) -> float:
        """A bound, in units of rounding, on the error that all steps add to one reward."""
        return self.steps * self.operator.sweep_roundoff

    def iter_rewards(self, weights: FloatArray, step_weights: FloatArray) -> Iterator[FloatArray]:
        """The Lagrangian's final values, and then its rewards from the last step back, rounded up.

        Each step's array is overwritten by the next.
        """
        by_step, values = self._weight_signals(weights, step_weights)
        yield values
        has_changed = (by_step[:-1] != by_step[1:]).any(axis=1) | (not self._is_static)
        buffer = self.form.allocate_row_buffer(self.backend)
        for step in reversed(range(self.steps)):
            if step == self.steps - 1 or has_changed[step]:
                signals = self.get_signals(step)
                reward = signals.compute_weighted_sum(by_step[step], self._signal_roundoff, buffer)
            yield reward

    @property
    def _signal_roundoff(self) -> float:
        return 1 + self.roundoff_factor / len(self._arrays)

    def _weight_signals(
        self, weights: FloatArray, step_weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """The Lagrangian's (steps, signals) weights, and its final values, rounded up."""
        weighted = weights[:, None] * step_weights
        by_step = np.zeros((self.steps, len(self._arrays)))
        np.add.at(by_step.T, self.term_to_signal, weighted[:, :-1])
        values = self.backend.xp.zeros(self.layout.state_count)
        for term, weight in zip(self.form.terms, weighted[:, -1], strict=True):
            if term.final is not None:
                final = weight * term.final
                values += final + self.roundoff_factor * EPSILON * abs(final)
        return by_step, values

    def factor_discount(self, weights: FloatArray) -> tuple[FloatArray, float]:
        """`step_weights` without the discount, if all weighted terms share one, and that discount.

        Discounting the values, not the rewards, keeps late steps from underflowing to ties.
        """
        terms = [term for term, weight in zip(self.form.terms, weights, strict=True) if weight]
        discounts = {term.get_discount(self.form.criterion) for term in terms}
        if len(discounts) == 1 and all(term.discounted for term in terms):
            return np.ones_like(self.step_weights), discounts.pop()
        return self.step_weights, 1.0

    def run_backward_induction(
        self,
        weights: FloatArray,
        on_policy: Callable[[StepBlock, IndexArray], None] | None = None,
        on_residuals: Callable[[StepBlock, FloatArray], None] | None = None,
    ) -> FloatArray:
        """The Lagrangian's optimal values at step 0, rounded up.

        `on_policy` receives each block's policy, and `on_residuals` its action values, up to a
        constant in each state.
        """
        step_weights, discount = self.factor_discount(weights)
        policy = self.layout.get_first_rows()
        if len(self.blocks) < self.steps:
            by_step, values = self._weight_signals(weights, step_weights)
            arguments = self._signal_roundoff, discount, values, policy, on_residuals is not None
            for block in reversed(self.blocks):
                rows, residuals = self._step_kernels.run_backward_sweeps(
                    block.start, by_step[block.steps], *arguments
                )
                if on_residuals is not None:
                    on_residuals(block, residuals)
                if on_policy is not None:
                    on_policy(block, rows)
            return values
        rewards = self.iter_rewards(weights, step_weights)
        buffer = np.empty_like(values := next(rewards))
        for block, reward in zip(reversed(self.blocks), rewards, strict=True):
            operator = self.get_operator(block.start)
            if on_residuals is not None:
                on_residuals(block, operator.compute_residuals(reward, discount, values))
            operator.run_bellman_sweep(reward, discount, JACOBI, values, buffer, policy)
            values, buffer = buffer, values
            if on_policy is not None:
                on_policy(block, policy)
        return values

    def compute_start_values(self, weights: FloatArray) -> FloatArray:
        """(states,) The values that a certificate with these weights holds, up to their sign."""
        return self.run_backward_induction(weights)

    def iter_distributions(
        self, schedule: Schedule, blocks: list[StepBlock] | None = None
    ) -> Iterator[BlockDistribution]:
        mass = self.form.model.initial
        for block in blocks or self.blocks:
            distribution = self._propagate_mass(block, schedule(block), mass)
            yield distribution
            mass = distribution.next_mass
            self.backend.check_interrupt()

    def _propagate_mass(
        self, block: StepBlock, choices: SparsePolicy, mass: FloatArray
    ) -> BlockDistribution:
        if block.length > 1:
            masses = self._step_kernels.propagate_mass(block.start, block.length, choices, mass)
        else:
            masses = mass, self.get_operator(block.start).propagate_mass(choices, mass)
        return BlockDistribution(block, choices, *masses)

    def compute_expectations(self, schedule: Schedule) -> ExpectedReturns:
        return self._sum_over_steps(self.iter_distributions(schedule))

    def evaluate_occupancies(self, occupancies: Iterable[FloatArray]) -> ExpectedReturns:
        """The returns of a policy that uses each row with these probabilities at each step."""
        by_step, ones = (
            np.empty((self.steps, 2, len(self._arrays))),
            np.ones(self.layout.state_count),
        )
        for step, occupancy in enumerate(occupancies):
            choices = self.layout.to_sparse_policy(occupancy)
            by_step[step] = self.get_signals(step).compute_returns(choices, ones)

        def compute_final_mass() -> FloatArray:
            if not self.steps:
                return self.form.model.initial
            return self.get_operator(self.steps - 1).propagate_mass(choices, ones)

        return self._combine_step_returns(by_step, compute_final_mass)

    def _sum_over_steps(self, distributions: Iterable[BlockDistribution]) -> ExpectedReturns:
        by_step, final_mass = np.empty((self.steps, 2, len(self._arrays))), self.form.model.initial
        for block, choices, mass, next_mass in distributions:
            if block.length > 1:
                by_step[block.steps] = self._step_kernels.compute_returns(
                    block.start, choices, mass
                )
            else:
                by_step[block.start] = self.get_signals(block.start).compute_returns(choices, mass)
            final_mass = next_mass
        return self._combine_step_returns(by_step, lambda: final_mass)

    def _combine_step_returns(
        self, by_step: FloatArray, compute_distribution: Callable[[], FloatArray]
    ) -> ExpectedReturns:
        """`by_step` holds (steps, 2, signals) the mean of each signal and of its absolute value."""
        by_term = by_step[:, :, self.term_to_signal]
        sums = np.einsum("tik,kt->ik", by_term, self.step_weights[:, :-1])
        if any(term.final is not None for term in self.form.terms):
            mass = compute_distribution()
            for k, term in enumerate(self.form.terms):
                if term.final is not None:
                    discounted_mass = self.step_weights[k, -1] * mass
                    sums[:, k] += discounted_mass @ term.final, discounted_mass @ np.abs(term.final)
        returns, absolute_returns = map(self.backend.reduce_returns, sums)
        offsets = self.form.offsets
        return ExpectedReturns(returns + offsets, absolute_returns + np.abs(offsets), self.steps)

    def _evaluate_markov_policy(self, policy: BasePolicy, guess: Guess) -> PolicyEvaluation:  # noqa: ARG002
        schedule = self._build_schedule(policy)
        return self._build_evaluation(schedule, self.compute_expectations(schedule))

    def _build_evaluation(self, schedule: Schedule, means: ExpectedReturns) -> PolicyEvaluation:
        occupancy = partial(self._compute_pair_occupancy, schedule)
        return PolicyEvaluation(means, occupancy, partial(self.run_policy_backups, schedule))

    def evaluate_at_rows(
        self, policy: TimedPolicy, step_ptr: AnyArray, rows: AnyArray
    ) -> tuple[PolicyEvaluation, FloatArray]:
        """Evaluate `policy`, and give the probability of the state of each of `rows` at its step.

        ``rows[step_ptr[t] : step_ptr[t + 1]]`` are those of step t.
        """
        schedule, probabilities = self._build_schedule(policy), np.empty(len(rows))

        def iter_recorded_distributions() -> Iterator[BlockDistribution]:
            for distribution in self.iter_distributions(schedule):
                block, mass = distribution.block, distribution.mass
                span, block_rows = block.select_rows(step_ptr, rows)
                probabilities[span] = mass[block.layout.find_states(block_rows)]
                yield distribution

        means = self._sum_over_steps(iter_recorded_distributions())
        return self._build_evaluation(schedule, means), probabilities

    def compute_action_values(
        self, policy: TimedPolicy, step_ptr: AnyArray, rows: AnyArray
    ) -> FloatArray:
        """(terms, len(rows)) Each term's action values at `rows`, grouped as above."""
        action_values, layout = np.empty((len(self.form.terms), len(rows))), self.layout
        if len(action_values) * self.operator.entry_count <= MAX_BLOCK_ENTRIES:

            def record_rows(out: FloatArray, block: StepBlock, by_row: FloatArray) -> None:
                span, block_rows = block.select_rows(step_ptr, rows)
                out[span] = by_row[block_rows]

            schedule = self._build_schedule(policy)
            for term, out in enumerate(action_values):
                self.run_policy_backups(schedule, term, partial(record_rows, out))
            self.backend.add_work(len(action_values) * self.operator.entry_count * self.steps)
            return action_values
        # A larger model reads only the rows in use, for all terms at once.
        values = np.column_stack([self._compute_final_values(k) for k in range(len(action_values))])
        for step in reversed(range(self.steps)):
            span = slice(step_ptr[step], step_ptr[step + 1])
            used, probabilities = policy._get_step_rows(step)
            both = np.append(used, rows[span])
            signals = np.column_stack([array[both] for array in self.get_signals(step).arrays])
            transitions = self.dynamics.get_stage(step).matrix[both]
            by_row = transitions @ values
            by_row += signals[:, self.term_to_signal] * self.step_weights[:, step]
            action_values[:, span] = by_row[len(used) :].T
            ptr = np.searchsorted(used, layout.state_ptr)
            arrays = probabilities, np.arange(len(used)), ptr
            mixing = sp.csr_array(arrays, shape=(layout.state_count, len(both)))
            values = np.asarray(mixing @ by_row, np.float64)
            self.backend.add_work(transitions.nnz)
            self.backend.check_interrupt()
        return action_values

    def _evaluate_tabled_policy(self, policy: TabledPolicy) -> PolicyEvaluation:
        form, backend, factors = self.form, self.backend, self.discount_factors[:-1, None]
        arguments = form, policy, self.steps, backend
        iter_occupancies = partial(policy_evaluation.iter_step_occupancies, *arguments)
        return PolicyEvaluation(
            self.evaluate_occupancies(iter_occupancies()),
            lambda: factors * np.reshape(list(iter_occupancies()), (-1, self.layout.row_count)),
            lambda: policy_evaluation.compute_tabled_values(
                form, policy, self.step_weights[0, :-1], self._compute_final_values(), backend
            ),
        )

    def _build_schedule(self, policy: BasePolicy) -> Schedule:
        if isinstance(policy, Policy):

            @cache
            def build_choices(length: int, layout: RowLayout) -> SparsePolicy:
                rows = StepBlock(0, length, layout).repeat_rows(*policy._support)
                return layout.build_sparse_policy(*rows)

            return lambda block: build_choices(block.length, block.layout)
        assert isinstance(policy, TimedPolicy)
        return lambda block: block.layout.build_sparse_policy(*block.read_table(policy._rows))

    def _compute_pair_occupancy(self, schedule: Schedule) -> FloatArray:
        occupancy = np.zeros((self.steps, self.layout.row_count))
        for block, choices, mass, _ in self.iter_distributions(schedule):
            assert choices.rows is not None
            assert choices.probabilities is not None
            pair_occupancy = mass[block.layout.find_states(choices.rows)] * choices.probabilities
            occupancy[block.steps].reshape(-1)[choices.rows] = pair_occupancy
        occupancy *= self.discount_factors[:-1, None]
        return occupancy

    def _compute_final_values(self, term: int = 0) -> FloatArray:
        """(states,) The discounted final values of a term, by default the objective."""
        final, weight = self.form.terms[term].final, float(self.step_weights[term, -1])
        return np.zeros(self.layout.state_count) if final is None else weight * final

    def run_policy_backups(
        self,
        schedule: Schedule,
        term: int = 0,
        on_block: Callable[[StepBlock, FloatArray], None] | None = None,
    ) -> FloatArray:
        """(states,) A term's values at step 0. `on_block` receives each block's action values."""
        values, signal = self._compute_final_values(term), self.term_to_signal[term]
        for block in reversed(self.blocks):
            step, choices = block.start, schedule(block)
            if block.length > 1:
                weights = np.zeros((block.length, len(self._arrays)))
                weights[:, signal] = self.step_weights[term, block.steps]
                by_row = self._step_kernels.run_policy_backups(step, weights, choices, values)
            else:
                assert choices.rows is not None
                by_row = self.step_weights[term, step] * self.get_signals(step).arrays[signal]
                by_row += self.get_operator(step).compute_expected_values(values)
                weighted = by_row[choices.rows] * choices.probabilities
                values = np.bincount(self.layout.find_states(choices.rows), weighted).astype(float)
            if on_block is not None:
                on_block(block, by_row)
        return values

    def build_induction_bound(self, weights: FloatArray, values: FloatArray) -> DualBound:
        """The bound of `values` that backward induction at `weights` has just returned."""
        bound = self._compute_initial_value(values) + self._compute_constant_term(weights)
        return DualBound(Certificate(weights, self.form.sense * values), bound)

    def _compute_upper_bound(self, certificate: Certificate, values: FloatArray) -> float:  # noqa: ARG002
        return self._compute_initial_value(self.compute_start_values(certificate.weights))
