"""Policy evaluation for the policy steps: exact, or with overestimated costs."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.jit.learning import extract_support
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._core.tolerances import EPSILON, EVALUATION_RTOL, MIN_ATOL
from cmdpfast.primal_dual._form import LearningForm, build_uniform_policy

RARE_STATE_FRACTION = 1e-2  # of the uniform occupancy: larger occupancies have relative accuracy


class _IterateSystem:
    """``I - discount P`` for one iterate, which serves its occupancy and all of its values."""

    def __init__(self, dynamics: Dynamics, discount: float, backend: Backend) -> None:
        self._dynamics, self._discount = dynamics, discount
        ptr = np.zeros(dynamics.state_count + 1, np.int32)
        rows, probabilities = np.empty(dynamics.row_count, np.int32), np.empty(dynamics.row_count)
        self._support = ptr, rows, probabilities
        self._policy = SparsePolicy(rows, ptr, probabilities)
        self.operator = backend.create_operator(dynamics)
        self._system = self.operator.create_policy_system()

    def load_policy(self, policy: FloatArray) -> None:
        """Set up the system for a policy's (rows,) probabilities."""
        extract_support(self._dynamics.state_ptr, policy, self._support)
        self._load_system(richardson=self._discount < 1)

    def solve(self, adjoint: bool, b: FloatArray, x: FloatArray, atol: float, rtol: float) -> None:
        """Solve ``A x = b`` for values, or its `adjoint` for occupancies, starting from `x`."""
        solve = self._system.solve_occupancy if adjoint else self._system.solve_values
        solved = solve(b, x, atol, rtol)
        if self._uses_richardson and not solved:
            self._load_system(richardson=False)
            solved = solve(b, x, atol, rtol)
        if not solved:
            cause = "the iterate overflowed, or its Markov chain is ill-conditioned"
            hint = "correct the rule, or lower the rates or the discount"
            raise ArithmeticError(f"policy evaluation failed: {cause}; {hint}")

    def _load_system(self, richardson: bool) -> None:
        arguments = self._policy, self._discount
        self._uses_richardson = richardson and self._system.load_if_fast_mixing(*arguments)
        if not self._uses_richardson:
            self._system.set_policy(*arguments)


class Critic:
    """The exact critic of `policy`, a (rows,) array, uniform by default, that a step overwrites.

    It solves ``(I - discount P) V = r`` and the transposed system for the state occupancy. Each
    solve is warm-started from the last solution with the same `cache_key`.
    """

    sample_count = 0  # the sampled transitions that the critic is fitted to

    def __init__(
        self, form: LearningForm, backend: Backend, policy: FloatArray | None = None
    ) -> None:
        self.form, self.backend, dynamics = form, backend, form.dynamics
        self.policy = build_uniform_policy(dynamics) if policy is None else policy
        self.occupancy = np.zeros(dynamics.row_count)  # of each pair, at the last `evaluate_policy`
        self._system = _IterateSystem(dynamics, form.discount, backend)
        self._state_occupancy = np.full(dynamics.state_count, form.horizon / dynamics.state_count)
        self._cached_values: dict[object, FloatArray] = {}
        self._first_rows = dynamics.state_ptr[:-1].astype(np.intp)
        self._row_to_state = dynamics.row_to_state.astype(np.intp)
        self._reward, self._costs = form.signed_coefficients[0], form.signed_coefficients[1:]
        self._max_abs_coefficients = np.abs(form.signed_coefficients).max(axis=1).tolist()
        rtol = max(EVALUATION_RTOL / form.horizon, 8 * EPSILON)
        self._tolerances = rtol * RARE_STATE_FRACTION * form.horizon / dynamics.state_count, rtol

    def evaluate_policy(self) -> None:
        """Load the policy, and compute its `occupancy`."""
        self._system.load_policy(self.policy)
        self._system.solve(True, self.form.initial, self._state_occupancy, *self._tolerances)
        state_occupancy = np.maximum(self._state_occupancy, 0.0)
        np.multiply(state_occupancy.take(self._row_to_state), self.policy, out=self.occupancy)

    def compute_returns(self) -> FloatArray:
        """(terms,) The returns of the evaluated policy."""
        return self.form.compute_returns(self.occupancy)

    def compute_policy_returns(self, policy: FloatArray) -> FloatArray:
        """(terms,) Replace the policy, evaluate it, and compute its returns."""
        self.policy[:] = policy
        self.evaluate_policy()
        return self.compute_returns()

    def compute_violations(self) -> FloatArray:
        """(limits,) The expected costs minus their budgets."""
        return np.asarray(self._costs.dot(self.occupancy) - self.form.budgets)

    def compute_lagrangian_reward(self, multipliers: FloatArray) -> tuple[FloatArray, float]:
        """(rows,) ``reward - multipliers @ costs``, and a bound on its absolute value."""
        bound, *max_abs_costs = self._max_abs_coefficients
        for multiplier, max_abs_cost in zip(multipliers.tolist(), max_abs_costs, strict=True):
            bound += abs(multiplier) * max_abs_cost
        return self._reward - multipliers.dot(self._costs), bound

    def compute_advantages(self, multipliers: FloatArray, bonus: FloatArray | None) -> FloatArray:
        """(rows,) Q - V for the Lagrangian reward, plus a (rows,) `bonus`."""
        reward, bound = self.compute_lagrangian_reward(multipliers)
        if bonus is not None:
            reward += bonus
        return self._solve_advantages(reward, "lagrangian", bound)

    def compute_action_values(self, reward: FloatArray, cache_key: int) -> FloatArray:
        """(rows,) Q for a (rows,) reward."""
        advantages = self._solve_advantages(reward, cache_key, float(np.abs(reward).max()))
        return advantages + self._cached_values[cache_key].take(self._row_to_state)

    def average_over_actions(self, row_values: FloatArray) -> FloatArray:
        """(states,) The expectation of `row_values` under the policy's action probabilities."""
        return np.add.reduceat(self.policy * row_values, self._first_rows)

    def subtract_state_means(self, row_values: FloatArray) -> FloatArray:
        """(rows,) `row_values` minus their expectation in each state."""
        return row_values - self.average_over_actions(row_values).take(self._row_to_state)

    def _solve_advantages(self, reward: FloatArray, cache_key: object, bound: float) -> FloatArray:
        """(rows,) Q - V for a (rows,) reward, to a tolerance relative to its absolute `bound`."""
        if cache_key not in self._cached_values:
            self._cached_values[cache_key] = np.zeros(len(self._state_occupancy))
        values, atol = self._cached_values[cache_key], EVALUATION_RTOL * bound + MIN_ATOL
        self._system.solve(False, self.average_over_actions(reward), values, atol, 8 * EPSILON)
        return self._system.operator.compute_residuals(reward, self.form.discount, values)


class PessimisticCritic(Critic, ABC):
    """Uses the Lagrangian action value ``Q_reward - multipliers @ overestimated Q_costs``."""

    _members: list[Critic]  # auxiliary critics of the same policy

    @abstractmethod
    def estimate_cost(self, limit: int) -> tuple[FloatArray, float]:
        """A cost's (rows,) action values, and the estimate that is compared with its budget."""

    def evaluate_policy(self) -> None:
        super().evaluate_policy()
        for member in self._members:
            member._system.load_policy(self.policy)
        self._cost_values, self._achieved = np.empty_like(self._costs), np.empty(len(self._costs))
        for limit in range(len(self._costs)):
            self._cost_values[limit], self._achieved[limit] = self.estimate_cost(limit)

    def compute_violations(self) -> FloatArray:
        return self._achieved - self.form.budgets

    def compute_advantages(self, multipliers: FloatArray, bonus: FloatArray | None) -> FloatArray:
        reward_advantages = super().compute_advantages(np.zeros(len(multipliers)), bonus)
        return reward_advantages - self.subtract_state_means(multipliers.dot(self._cost_values))


class EnsembleCritic(PessimisticCritic):
    """Estimates cost action values as ``mean + caution * std`` over bootstrapped models."""

    def __init__(
        self, exact: Critic, samples: int, models: int, caution: float, rng: np.random.Generator
    ) -> None:
        form = exact.form
        true_dynamics, coefficients = form.dynamics, form.get_entry_coefficients()
        row_ptr, widths = true_dynamics.row_ptr, np.diff(true_dynamics.row_ptr)

        def sample_frequencies(probabilities: FloatArray) -> FloatArray:
            """(entries,) Each outcome's frequency in `samples` draws from its row."""
            counts = np.empty(len(probabilities), np.int64)
            for width in np.unique(widths):
                entries = row_ptr[:-1][widths == width, None] + np.arange(width)
                rows = probabilities[entries]
                counts[entries] = rng.multinomial(samples, rows / rows.sum(axis=1, keepdims=True))
            return counts / samples

        def build_empirical_form(frequencies: FloatArray) -> LearningForm:
            observed = frequencies > 0
            ptr, successors = compute_offsets(observed)[row_ptr], true_dynamics.successors[observed]
            dynamics = Dynamics(true_dynamics.state_ptr, ptr, successors, frequencies[observed])
            terms = np.add.reduceat(coefficients * frequencies, row_ptr[:-1], axis=1)
            getter = partial(coefficients.compress, observed, axis=1)
            return replace(form, dynamics=dynamics, terms=terms, get_entry_coefficients=getter)

        frequencies = sample_frequencies(true_dynamics.probabilities)
        super().__init__(build_empirical_form(frequencies), exact.backend, exact.policy)
        forms = (build_empirical_form(sample_frequencies(frequencies)) for _ in range(models))
        self._members = [Critic(resampled, self.backend, self.policy) for resampled in forms]
        self._caution = caution
        self.sample_count = samples * true_dynamics.row_count

    def estimate_cost(self, limit: int) -> tuple[FloatArray, float]:
        table = np.array([m.compute_action_values(m._costs[limit], limit) for m in self._members])
        action_values = table.mean(axis=0) + self._caution * table.std(axis=0, ddof=1)
        return action_values, self.form.initial.dot(self.average_over_actions(action_values))


class GaussianCritic(PessimisticCritic):
    """Estimates the cost-to-go as its mean plus `factors` times its standard deviation.

    The variance is the value function, at ``discount**2``, of the squared temporal-difference
    error. Unlike ``E[Z**2] - E[Z]**2``, that has no cancellation when the variance is small.
    """

    def __init__(self, form: LearningForm, backend: Backend, factors: FloatArray) -> None:
        super().__init__(form, backend)
        self._factors = factors[form.limits.constraint]
        self._members = [Critic(replace(form, discount=form.discount**2), backend, self.policy)]
        self._entry_costs = form.apply_signs(form.get_entry_coefficients())[1:]
        self._entry_to_state = self._row_to_state.repeat(np.diff(form.dynamics.row_ptr))

    def estimate_cost(self, limit: int) -> tuple[FloatArray, float]:
        form, dynamics, factor = self.form, self.form.dynamics, self._factors[limit]
        means = self.compute_action_values(self._costs[limit], limit)
        values = self.average_over_actions(means)
        mean = form.initial.dot(values)
        if not factor:
            return means, mean
        next_values = form.discount * values.take(dynamics.successors)
        td_errors = self._entry_costs[limit] + (next_values - values.take(self._entry_to_state))
        squares = np.add.reduceat(dynamics.probabilities * td_errors**2, dynamics.row_ptr[:-1])
        second_moments = self._members[0].compute_action_values(squares, limit)
        variances = second_moments - (means - values.take(self._row_to_state)) ** 2
        state_moments = self.average_over_actions(second_moments) + (values - mean) ** 2
        std = np.sqrt(max(form.initial.dot(state_moments), 0.0))
        return means + factor * np.sqrt(np.maximum(variances, 0.0)), mean + factor * std

    def compute_returns(self) -> FloatArray:
        """(terms,) The policy's returns, with the Gaussian estimate for each constraint."""
        returns, limits = super().compute_returns(), self.form.limits
        returns[1 + limits.constraint] = limits.sign * (self.compute_violations() + limits.budget)
        return returns
