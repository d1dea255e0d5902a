"""Certify a discounted sum.

For any values V and the Bellman operator T, the optimum is at most V(start) + max(TV - V) / (1 -
discount) (MacQueen 1966).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from cmdpfast._backends.cpu import Chain, SparsePolicy
from cmdpfast._backends.cpu_backend import CsrPolicySystem
from cmdpfast._backends.protocols import Backend, PolicySystem
from cmdpfast._certification import stationary
from cmdpfast._certification.base import Guess, PolicyEvaluation
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.stationary import FAST_MIXING_HORIZON, Occupancy, StationaryCertifier
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.tolerances import EPSILON, EVALUATION_RTOL
from cmdpfast._policies.policy import Policy
from cmdpfast._policies.running_cost import TabledPolicy
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
lazy from cmdpfast._transforms.augmentation import policy_evaluation

MIN_POWER_ITERATION_SUPPORT = 0.1
"""Power iteration reads every state. If a policy reaches less than this fraction of them, a solve
on those alone is faster."""

MIN_SHARED_SUPPORT = 0.3
"""If it reaches this fraction, ordering them costs more than a solve on all in the cached order."""


class DiscountedCertifier(StationaryCertifier):
    def __init__(self, form: StandardForm, backend: Backend) -> None:
        super().__init__(form, backend)
        self.discount = form.criterion.discount
        self.horizon = 1 / (1 - self.discount)
        self.has_full_initial_support = not backend.reduce_any(form.model.initial == 0)
        self.workspace = form.allocate_row_buffer(backend)
        """A buffer that each bound overwrites. It is the largest array, so the oracle shares it."""

    def compute_occupancy(
        self, choices: SparsePolicy, accuracy: float = EVALUATION_RTOL, guess: Guess = None
    ) -> Occupancy:
        initial = self.form.model.initial
        x = initial * self.horizon if guess is None else guess.copy()
        horizon = FAST_MIXING_HORIZON if accuracy > EVALUATION_RTOL else self.horizon
        start = np.ones_like(x) if guess is None else x  # a point mass mimics slow mixing
        is_local = guess is not None and self.has_small_support(guess)
        if not is_local and (
            result := self._try_power_iteration(choices, start, accuracy, horizon)
        ):
            return result
        return self._solve_on_support(choices, x, accuracy, *self._load_policy(choices, guess))

    def estimate_occupancy(
        self, choices: SparsePolicy, accuracy: float, guess: FloatArray, stopped: BoolArray
    ) -> Occupancy:
        """The occupancy until a `stopped` state, where the caller knows that to be negligible."""
        system = self._rooted_system
        system.set_policy(choices, self.discount, self.form.model.initial, stopped)
        reached = system.find_reached_states()
        result = self._solve_on_support(choices, guess.copy(), accuracy, system, reached)
        return replace(result, exact=result.exact and not (reached & stopped).any())

    def _solve_on_support(
        self,
        choices: SparsePolicy,
        x: FloatArray,
        accuracy: float,
        system: PolicySystem,
        reached: BoolArray | bool,
    ) -> Occupancy:
        x *= reached
        to_occupancy = partial(stationary.clamp_to_support, reached)
        arguments = choices, self.form.model.initial, x, accuracy, to_occupancy, self.horizon
        return self._solve_to_tolerance(*arguments, system=system)

    @cached_property
    def _rooted_system(self) -> PolicySystem:
        """For a policy on the states that it reaches, which would discard `system`'s ordering."""
        return self.operator.create_policy_system()

    def _load_policy(
        self, choices: SparsePolicy, guess: Guess
    ) -> tuple[PolicySystem, BoolArray | bool]:
        """A system that holds the policy, and the states that the policy reaches."""
        system, initial = self.system, self.form.model.initial
        if self.has_full_initial_support:  # the oracle shares the system, and counts the switches
            system.set_policy(choices, self.discount, switch_count=0)
            return system, True
        if chain := self.get_shared_chain(guess):
            system.set_policy(choices, self.discount, switch_count=0)
            return system, chain.find_reached_states(initial)
        system = self._rooted_system
        system.set_policy(choices, self.discount, roots=initial)
        return system, system.find_reached_states() if self.discount else initial > 0

    def get_shared_chain(self, guess: Guess) -> Chain | None:
        """The chain on all states that `compute_occupancy` loads for this guess, if it does."""
        if guess is None or not (self.discount and isinstance(self.system, CsrPolicySystem)):
            return None
        return None if self.has_small_support(guess, MIN_SHARED_SUPPORT) else self.system.chain

    def has_small_support(
        self, state_occupancy: FloatArray, fraction: float = MIN_POWER_ITERATION_SUPPORT
    ) -> bool:
        if self.has_full_initial_support:
            return False
        support_size = self.backend.reduce_sum(np.float64(np.count_nonzero(state_occupancy)))
        return support_size < fraction * self.layout.global_state_count

    def evaluate_from_values(
        self, policy: Policy, values: FloatArray, solve: Callable[[float], bool]
    ) -> PolicyEvaluation | None:
        """Evaluate an unconstrained objective from the policy's values, if rounding allows that.

        `solve(atol)` brings `values` within that residual of the policy's own.
        """
        initial, backend = self.form.model.initial, self.backend
        error = EVALUATION_RTOL * abs(backend.reduce_sum(initial * values))
        roundoff = 16 * EPSILON * self.horizon * backend.reduce_max(np.abs(values))
        if not (roundoff < error and solve(error / self.horizon / 2)):
            return None
        returns = np.array([self.form.sense * backend.reduce_sum(initial * values)])
        means = ExpectedReturns(returns, np.abs(returns), self.horizon)
        evaluate, sense = partial(self.evaluate_policy, policy), self.form.sense
        return PolicyEvaluation(means, lambda: evaluate().occupancy(), lambda: sense * values)

    def _evaluate_tabled_policy(self, policy: TabledPolicy) -> PolicyEvaluation:
        assert policy._tail is not None
        form, backend = self.form, self.backend
        factors = self.discount ** np.arange(policy.steps + 1.0)
        occupancy = np.zeros(self.layout.row_count)
        by_step = policy_evaluation.iter_step_occupancies(form, policy, policy.steps, backend)
        for step, step_occupancy in enumerate(by_step):
            occupancy += factors[step] * step_occupancy
        tail_model = replace(form.model, initial=np.asarray(step_occupancy @ self.dynamics.matrix))
        tail_certifier = DiscountedCertifier(replace(form, model=tail_model), backend)
        tail = tail_certifier.evaluate_policy(policy._tail)
        occupancy += factors[-1] * tail.occupancy()
        coefficients = np.array(self.signals.arrays)
        returns, absolute_returns = coefficients @ occupancy, np.abs(coefficients) @ occupancy
        return PolicyEvaluation(
            ExpectedReturns(returns, absolute_returns, occupancy.sum(), tail.expectations.accurate),
            occupancy.copy,
            lambda: policy_evaluation.compute_tabled_values(
                form, policy, factors[:-1], factors[-1] * tail.state_values(), backend
            ),
        )

    def _compute_state_values(self, choices: SparsePolicy, rewards: FloatArray) -> FloatArray:
        self.system.set_policy(choices, self.discount)
        return self._solve_values(rewards, self.horizon)

    def _compute_upper_bound(self, certificate: Certificate, values: FloatArray) -> float:
        residuals = self.compute_residuals(certificate.weights, values, out=self.workspace)
        residual = self.backend.reduce_max(residuals)
        residual += 2 * EPSILON * abs(residual)
        return self._compute_initial_value(values) + residual * self.horizon
