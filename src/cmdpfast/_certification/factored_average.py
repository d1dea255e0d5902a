"""Certify a long-run average on a factored model, whose end components are unknown.

The bound ``max(r + Ph - h)`` over all rows holds for any model. It is tight if the optimal gain is
the same from every state, as in a unichain or communicating model.
"""

import math
from functools import cached_property, partial

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.factored.policy_system import KroneckerPolicySystem
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.base import Guess
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.stationary import FAST_MIXING_HORIZON, Occupancy, clamp_to_support
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.tolerances import EVALUATION_RTOL
from cmdpfast._transforms.quotient import EndComponents

RELAXATION_MARGIN = 10  # the factor by which a term's bias may exceed the probe's


class FactoredAverageCertifier(AverageCertifier):
    system: KroneckerPolicySystem
    _is_unichain = True
    _latest_residuals: tuple[FloatArray, FloatArray] | None = None
    _latest_occupancy: tuple[IndexArray, Occupancy] | None = None  # exact, with its policy's rows

    @cached_property
    def components(self) -> EndComponents:
        labels = np.zeros(self.layout.state_count, np.int32)
        return EndComponents(np.broadcast_to(True, self.layout.row_count), 1, labels, labels)

    def compute_occupancy(
        self, choices: SparsePolicy, accuracy: float = EVALUATION_RTOL, guess: Guess = None
    ) -> Occupancy:
        """The latest exact result is reused, since a column often becomes the final policy."""
        rows = choices.rows if choices.ptr is None else None
        if (
            (latest := self._latest_occupancy)
            and rows is not None
            and np.array_equal(rows, latest[0])
        ):
            return latest[1]
        if guess is None and accuracy > EVALUATION_RTOL and self.system.is_fast_mixing:
            guess = self.form.model.initial  # power iteration then reads only the reachable rows
        result = super().compute_occupancy(choices, accuracy, guess)
        if rows is not None and result.exact and result.expectations.accurate:
            self._latest_occupancy = rows.copy(), result
        return result

    def compute_stationary_distributions(
        self,
        choices: SparsePolicy,
        count: int,
        label: IndexArray,
        accuracy: float = EVALUATION_RTOL,
        guess: FloatArray | None = None,
    ) -> Occupancy:
        """One class that is not written out is solved as it is.

        A product of many components has no frequent state, so an anchor would be ill-conditioned.
        """
        system, inside = self.system, label >= 0
        if count == 1 and not system.is_explicit and (label == -1).any():
            system.set_policy(choices, 1.0, roots=inside.astype(np.float64))
        if count == 1 and not system.is_explicit:
            horizon = FAST_MIXING_HORIZON
            if accuracy <= EVALUATION_RTOL:
                horizon = RELAXATION_MARGIN * system.estimate_relaxation_time()
            if horizon < math.inf:
                x = np.where(inside, 1.0 if guess is None else guess, 0.0)
                x /= x.sum() or 1.0
                arguments = (
                    np.zeros(len(x)),
                    x,
                    accuracy,
                    partial(clamp_to_support, inside),
                    horizon,
                )
                result = self._solve_to_tolerance(choices, *arguments)
                if result.expectations.accurate:
                    return result
        return super().compute_stationary_distributions(choices, count, label, accuracy, guess)

    def compute_residuals(
        self,
        weights: FloatArray,
        values: FloatArray,
        roundoff: float = 1,
        out: FloatArray | None = None,
    ) -> FloatArray:
        """The latest result is reused, with its maximum, since that costs a whole sweep."""
        key = np.concatenate([weights, [roundoff], values])
        if self._latest_residuals is None or not np.array_equal(key, self._latest_residuals[0]):
            self._latest_residuals = key, super().compute_residuals(weights, values, roundoff, out)
        return self._latest_residuals[1]

    def _compute_upper_bound(self, certificate: Certificate, values: FloatArray) -> float:
        """Products cannot prove g >= Pg for gains that differ, so `gains` is not used."""
        bound = float(self.compute_residuals(certificate.weights, values).max())
        return min(bound, self._bound_unique_policy(certificate.weights))
