"""The `TransitionOperator` of a factored model. Its arrays over rows are `RowFunction`s."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cmdpfast._backends import cpu
from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.factored.action_elimination import ActionElimination
from cmdpfast._backends.factored.dynamics import FactoredDynamics
from cmdpfast._backends.factored.policy_system import KroneckerPolicySystem
from cmdpfast._backends.factored.row_function import RowFunction
from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.backoff import ExponentialBackoff
from cmdpfast._core.tolerances import EPSILON

SUM_EPSILONS = 4  # the error of adding the parts of a `RowFunction`, relative to their magnitudes
TIE_EPSILONS = 12  # the most that a sweep loses by keeping an action that is tied within roundoff


class KroneckerOperator:
    explicit = None

    def __init__(
        self, dynamics: FactoredDynamics, backend: Backend, max_chain_work: float = math.inf
    ) -> None:
        self._max_chain_work = max_chain_work
        self.backend, self.layout = backend, dynamics
        self.entry_count = math.ceil(dynamics.sweep_plan.cost)
        self.sweep_roundoff = dynamics.sweep_plan.roundoff + SUM_EPSILONS + TIE_EPSILONS
        self._power_iteration = ExponentialBackoff(growth_factor=3)
        is_worthwhile = ActionElimination.is_worthwhile(dynamics)
        self._elimination = ActionElimination(dynamics) if is_worthwhile else None

    def _to_function(self, reward: Any) -> RowFunction:
        function = (
            reward
            if isinstance(reward, RowFunction)
            else RowFunction.from_rows(self.layout, reward)
        )
        return replace(function, thread_pool=self.backend.thread_pool)

    def run_bellman_sweep(
        self,
        reward: FloatArray,
        discount: float,
        order: int,  # noqa: ARG002
        values: FloatArray,
        out: FloatArray,
        policy: IndexArray,
        margin: float = 0,
        importance: FloatArray | None = None,
    ) -> tuple[float, float, int]:
        """Always a Jacobi sweep."""
        action_values, offset = self._to_function(reward), 0.0
        if discount:
            offset = _find_offset(values)
            next_values = values - offset
            next_values *= discount
            action_values = _add_expectation(action_values, next_values)
        arguments = values, out, policy, margin, importance, discount * offset
        return action_values.maximise_by_state(*arguments, self._elimination)

    def compute_residuals(
        self,
        reward: FloatArray,
        discount: float,
        values: FloatArray,
        roundoff_factor: float = 0,
        value_roundoff_factor: float = 0,
        out: FloatArray | None = None,  # noqa: ARG002
    ) -> Any:
        """`out` is not written.

        With W = values - offset, the error is at most ``eps (c P|W| + 4 (|W| + |reward|))``, where
        c counts the additions in a product and the factors' row-sum errors. That bound has the form
        of a `RowFunction` too, so it is added part by part and needs no second product.
        """
        function, offset = self._to_function(reward), _find_offset(values)
        relative_values, decay = values - offset, (1 - discount) * offset
        residuals = function - (relative_values + decay)
        if relative_values.any():
            residuals = _add_expectation(residuals, discount * relative_values)
        if value_roundoff_factor:
            residuals += value_roundoff_factor * EPSILON * discount * np.abs(values)
        if not roundoff_factor:
            return residuals
        magnitudes = np.abs(relative_values)
        sum_error = roundoff_factor * SUM_EPSILONS * EPSILON
        by_state = sum_error * (np.abs(function.by_state) + magnitudes + abs(decay))
        errors = RowFunction(self.layout, by_state, sum_error * np.abs(function.by_action))
        if residuals.by_next_state is not None:
            magnitudes *= discount
            if function.by_next_state is not None:
                magnitudes += np.abs(function.by_next_state)
            product_error = roundoff_factor * self.sweep_roundoff * EPSILON
            errors = _add_expectation(errors, product_error * magnitudes)
        if function.by_row is not None:  # in one pass, since this is the longest array
            signals = cpu.Signals(self.backend.thread_pool, [function.by_row])
            by_row = signals.compute_weighted_sum(np.ones(1), roundoff_factor * SUM_EPSILONS)
            residuals = replace(residuals, by_row=by_row)
        return residuals + errors

    def compute_expected_values(self, values: FloatArray) -> Any:
        return _add_expectation(self._to_function(None), values)

    def propagate_mass(self, choices: SparsePolicy, mass: FloatArray) -> FloatArray:
        if not len(support := np.flatnonzero(mass != 0)):
            return np.zeros_like(mass)
        rows, states, probabilities = self.layout.select_choices(choices, support)
        flows = mass.take(states) * (1 if probabilities is None else probabilities)
        matrix = self.layout.select_rows(rows)
        return matrix.multiply_transposed(self.backend.thread_pool, flows)

    def create_policy_system(self) -> KroneckerPolicySystem:
        return KroneckerPolicySystem(
            self.layout, self.backend, self._power_iteration, self._max_chain_work
        )


def _find_offset(values: FloatArray) -> float:
    """The number nearest to 0 in the range of `values`. Subtracting it enlarges none of them.

    Every row sums to 1, so a common offset can bypass the product and its rounding errors.
    """
    return float(np.clip(0.0, values.min(), values.max()))


def _add_expectation(function: RowFunction, values: FloatArray) -> RowFunction:
    """``function + P values``."""
    if function.by_next_state is not None:
        values = function.by_next_state + values
    return replace(function, by_next_state=values)
