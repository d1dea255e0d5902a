"""Evaluate a stationary policy over an infinite horizon, by solving for its occupancy.

The state occupancy x solves ``x = initial + discount x P`` (Puterman 1994, section 6.9).
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.protocols import Backend, PolicySystem
from cmdpfast._certification.base import Certifier, Guess, PolicyEvaluation
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.backoff import ExponentialBackoff
from cmdpfast._core.tolerances import EPSILON, EVALUATION_RTOL, MIN_ATOL, MIN_OCCUPANCY
from cmdpfast._policies.policy import BasePolicy, Policy
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm

MIN_RELATIVE_RETURN = 1e-6
"""An absolute return below this fraction of its maximum could be noise on an exact zero."""

MAX_CANCELLATION_FACTOR = 100.0
"""The maximum factor by which error cancellation over states loosens an inexact tolerance."""

FAST_MIXING_HORIZON = 3.0
"""The error horizon of an inexact occupancy by power iteration on a rapidly mixing chain."""


@dataclass(frozen=True, eq=False)
class Occupancy:
    expectations: ExpectedReturns
    state_occupancy: FloatArray  # (states,) zero exactly where the criterion counts nothing
    exact: bool  # whether it meets EVALUATION_RTOL, whatever accuracy was requested
    absorption_probabilities: FloatArray | None = None  # (states,), only for a total


class StationaryCertifier(Certifier):
    def __init__(self, form: StandardForm, backend: Backend) -> None:
        super().__init__(form, backend)
        self.signals = form.create_signals(backend, (term.coefficients for term in form.terms))
        self.system = self.operator.create_policy_system()
        self._noise_backoff = ExponentialBackoff()
        self._min_relative_return = 1e-2  # of the last solve: min(absolute return / its maximum)
        self._min_scales = np.zeros(len(form.terms))
        self._min_scales[1 : 1 + form.constraint_count] = form.budgets

    @abstractmethod
    def compute_occupancy(
        self, choices: SparsePolicy, accuracy: float = EVALUATION_RTOL, guess: Guess = None
    ) -> Occupancy:
        """A policy's occupancy; errors are within `accuracy` of each absolute return or budget."""

    @abstractmethod
    def _compute_state_values(self, choices: SparsePolicy, rewards: FloatArray) -> FloatArray:
        """The criterion's value from each state, given each state's reward per step."""

    def compute_residuals(
        self,
        weights: FloatArray,
        values: FloatArray,
        roundoff: float = 1,
        out: FloatArray | None = None,
    ) -> FloatArray:
        """(rows,) The Lagrangian's Bellman residuals, plus `roundoff` rounding errors."""
        reward = self.signals.compute_weighted_sum(weights, roundoff, out)
        discount = self.form.criterion.discount
        return self.operator.compute_residuals(reward, discount, values, roundoff, 0, reward)

    def compute_expectations(
        self, choices: SparsePolicy, state_occupancy: FloatArray, accurate: bool = True
    ) -> ExpectedReturns:
        backend, offsets = self.backend, self.form.offsets
        returns, absolute_returns = self.signals.compute_returns(choices, state_occupancy)
        returns = backend.reduce_returns(returns) + offsets
        absolute_returns = backend.reduce_returns(absolute_returns) + np.abs(offsets)
        steps = backend.reduce_sum(state_occupancy)
        return ExpectedReturns(returns, absolute_returns, steps, accurate)

    def _evaluate_markov_policy(self, policy: BasePolicy, guess: Guess) -> PolicyEvaluation:
        assert isinstance(policy, Policy)
        result = self.compute_occupancy(policy._choices, guess=guess)

        def compute_state_values() -> FloatArray:
            rows, probabilities = policy._support
            weighted = probabilities * self.signals.arrays[0].take(rows)
            rewards = np.asarray(np.bincount(self.layout.find_states(rows), weighted), np.float64)
            return self._compute_state_values(policy._choices, rewards)

        occupancy = partial(compute_pair_occupancy, policy, result.state_occupancy)
        return PolicyEvaluation(
            result.expectations,
            occupancy,
            compute_state_values,
            portable=True,
            state_occupancy=result.state_occupancy,
        )

    def _solve_to_tolerance(
        self,
        choices: SparsePolicy,
        source: FloatArray,
        x: FloatArray,
        accuracy: float,
        to_occupancy: Callable[[FloatArray], FloatArray],
        min_horizon: float,
        horizon_per_step: float = 0.0,
        system: PolicySystem | None = None,
    ) -> Occupancy:
        """Solve `system` for `x` in place, tightening tolerances until every return is accurate.

        `to_occupancy(x)` gives the state occupancy. A residual persists for a horizon of
        ``max(min_horizon, horizon_per_step * x.sum())`` steps, so one of r in each of n states
        changes a return by at most n * r * horizon times the term's largest absolute coefficient.
        """
        backend, state_count = self.backend, self.layout.global_state_count
        system = system or self.system
        exact = accuracy <= EVALUATION_RTOL or system.is_exact
        if not exact:
            norm = math.sqrt(backend.reduce_sum(np.square(x)) or 1.0)
            effective_states = max(backend.reduce_sum(x), 1.0) / norm
            accuracy *= min(max(effective_states / 3, 1.0), MAX_CANCELLATION_FACTOR)

        def compute_tolerances(relative_return: float) -> tuple[float, float]:
            mass = max(backend.reduce_sum(x), 1.0)
            rtol = accuracy / max(min_horizon, horizon_per_step * mass)
            return max(rtol * relative_return * mass / state_count, MIN_ATOL), rtol

        atol, rtol = compute_tolerances(self._min_relative_return)
        while True:
            solved = system.solve_occupancy(source, x, atol, rtol) and min_horizon < math.inf
            state_occupancy = to_occupancy(x)
            expectations = self.compute_expectations(choices, state_occupancy, solved)
            if system.is_exact or not solved:
                break
            is_nonzero = expectations.absolute_returns > 0
            ratio = self._compute_relative_returns(expectations).min(where=is_nonzero, initial=1.0)
            required_atol, required_rtol = compute_tolerances(float(ratio))
            self._min_relative_return = max(float(ratio), 1e-8)
            if not (atol > 3 * required_atol or rtol > 3 * required_rtol):
                break
            # An absolute return that is only noise is a poor scale, so tighten in stages.
            atol, rtol = min(atol, max(required_atol, 1e-10 * atol)), min(rtol, required_rtol)
        return Occupancy(expectations, state_occupancy, exact)

    def _compute_relative_returns(self, expectations: ExpectedReturns) -> FloatArray:
        """Each term's absolute return or budget, relative to the most that it could be."""
        scales = np.maximum(expectations.absolute_returns, self._min_scales)
        return scales / (self.form.max_abs_coefficients * expectations.steps)

    def _try_power_iteration(
        self, choices: SparsePolicy, x: FloatArray, accuracy: float, horizon: float
    ) -> Occupancy | None:
        """The occupancy by power iteration; None if that is slow or a term could be exactly 0."""
        discount = self.form.criterion.discount
        is_attainable = accuracy >= 8 * EPSILON * horizon and self._noise_backoff.should_attempt()
        if not (is_attainable and self.system.load_if_fast_mixing(choices, discount)):
            return None
        source, clip_negatives = self.form.model.initial * (discount < 1), partial(np.maximum, 0)
        result = self._solve_to_tolerance(choices, source, x, accuracy, clip_negatives, horizon)
        if not result.expectations.accurate:
            return None
        is_noise = self._compute_relative_returns(result.expectations) < MIN_RELATIVE_RETURN
        return result if self._noise_backoff.record_outcome(not is_noise.any()) else None

    def _solve_values(self, rewards: FloatArray, horizon: float) -> FloatArray:
        values, rtol = self.backend.xp.zeros(len(rewards)), EVALUATION_RTOL / horizon
        atol = max(rtol * EPSILON**0.5 * float(np.abs(rewards).max()), MIN_ATOL)
        if horizon == math.inf or not self.system.solve_values(rewards, values, atol, rtol):
            raise ArithmeticError(f"state values did not converge to {rtol=:g}: ill-conditioned")
        # The tolerance is relative to the largest reward, which may far exceed some states' values.
        while not self.system.is_exact:
            min_abs_value = float(np.abs(values).min(where=values != 0, initial=math.inf))
            required_atol, refined = max(rtol * min_abs_value, MIN_ATOL), values.copy()
            is_needed = required_atol < atol / 3
            if not (is_needed and self.system.solve_values(rewards, refined, required_atol, rtol)):
                break
            values, atol = refined, required_atol
        return np.asarray(values)


def compute_pair_occupancy(policy: Policy, state_occupancy: FloatArray) -> FloatArray:
    visited = np.where(state_occupancy > MIN_OCCUPANCY, state_occupancy, 0.0)
    (rows, probabilities), layout = policy._support, policy.model._dynamics
    by_row = np.zeros(layout.row_count)
    by_row[rows] = visited[layout.find_states(rows)] * probabilities
    return by_row


def clamp_to_support(support: BoolArray | bool, x: FloatArray) -> FloatArray:
    """``max(x, MIN_OCCUPANCY)`` on `support`, and 0 elsewhere."""
    return np.maximum(x, MIN_OCCUPANCY) * support
