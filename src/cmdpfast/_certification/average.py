"""Certify a long-run average.

For gains g with g >= Pg under every action, and any bias h, the optimum is at most g(start) + max(r
+ Ph - h - g), over the rows in end components (Puterman 1994, section 9.3).
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._certification.base import Guess
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.stationary import FAST_MIXING_HORIZON, Occupancy, clamp_to_support
from cmdpfast._certification.undiscounted import SLOW_MIXING_TIME, UndiscountedCertifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import EPSILON, EVALUATION_RTOL
from cmdpfast._transforms.quotient import EndComponents


class AverageCertifier(UndiscountedCertifier):
    _is_unichain = False  # whether an inexact occupancy may ignore the initial distribution

    def compute_occupancy(
        self, choices: SparsePolicy, accuracy: float = EVALUATION_RTOL, guess: Guess = None
    ) -> Occupancy:
        initial = self.form.model.initial
        if self._is_unichain and accuracy > EVALUATION_RTOL and guess is not None:
            result = self._try_power_iteration(choices, guess.copy(), accuracy, FAST_MIXING_HORIZON)
            if result is not None:
                return result
        count, label = self.find_recurrent_classes(choices, initial)
        self._is_unichain = count == 1
        stationary = self.compute_stationary_distributions(choices, count, label, accuracy, guess)
        if count == 1:  # the only class absorbs all the mass
            return stationary
        inside, group = label >= 0, np.maximum(label, -1) + 1

        def to_occupancy(x: FloatArray) -> FloatArray:
            absorbed_mass = np.bincount(group, clamp_to_support(inside, x), count + 1)
            return clamp_to_support(inside, stationary.state_occupancy * absorbed_mass[group])

        self.system.set_policy(choices, 1.0, initial, stopped=inside)
        result = self._solve_transient(choices, initial.copy(), accuracy, label == -1, to_occupancy)
        accurate = result.expectations.accurate and stationary.expectations.accurate
        expectations = replace(result.expectations, accurate=accurate)
        return replace(result, expectations=expectations, exact=result.exact and stationary.exact)

    def _compute_state_values(self, choices: SparsePolicy, rewards: FloatArray) -> FloatArray:
        count, label = self.find_recurrent_classes(choices, None)
        distribution = self.compute_stationary_distributions(choices, count, label).state_occupancy
        gains = np.bincount(label + 1, distribution * rewards, count + 1).astype(float)
        if count == 1:
            return np.full(len(label), gains[1])
        self.system.set_policy(choices, 1.0, stopped=label >= 0)
        return self._solve_values(gains[label + 1], SLOW_MIXING_TIME)

    @cached_property
    def components(self) -> EndComponents:
        """The end components: rows outside them have zero long-run occupancy under any policy.

        Without explicit transitions the model counts as one. The bound holds even if it is not.
        """
        if self.operator.explicit is not None:
            return EndComponents.from_dynamics(self.operator.explicit)
        labels = np.zeros(self.layout.state_count, np.int32)
        return EndComponents(np.ones(self.layout.row_count, np.bool_), 1, labels, labels)

    def _bound_unique_policy(self, weights: FloatArray) -> float:
        """A model with one policy needs no bias, which loses precision across metastable sets."""
        if self.layout.row_count > self.layout.state_count:
            return math.inf
        only = self.compute_occupancy(SparsePolicy(self.layout.get_first_rows())).expectations
        bound = float(weights @ only.returns) + EVALUATION_RTOL * only.compute_scale(weights)
        return bound if only.accurate else math.inf

    def compute_gain_residuals(self, gains: FloatArray, roundoff_factor: float = 0) -> FloatArray:
        """(rows,) Pg - g."""
        zero_reward = self.backend.xp.zeros(self.layout.row_count)
        return self.operator.compute_residuals(zero_reward, 1.0, gains, roundoff_factor)

    def _compute_upper_bound(self, certificate: Certificate, values: FloatArray) -> float:
        residuals = self.compute_residuals(certificate.weights, values)
        if certificate.gains is None:
            return min(float(residuals.max()), self._bound_unique_policy(certificate.weights))
        gains = self.form.sense * certificate.gains
        if gains.min() < gains.max() and not self.compute_gain_residuals(gains, -1).max() <= 0:
            return math.inf
        residuals -= gains[self.layout.row_to_state]
        residual = float(residuals.max())
        if residual > 0:
            residual = float(residuals[self.components.rows].max())
        return self._compute_initial_value(gains) + residual + EPSILON * abs(residual)
