"""Solves ``x = rhs + discount P x``, or its transpose, with products alone.

Richardson iteration runs while it converges quickly. After that, BiCGStab (van der Vorst 1992)
solves for corrections. If P is stochastic, both remove its slowest mode: values are stored as
``x - shift / (1 - discount)`` and `shift` is an unknown, and occupancies keep their exact total.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, bicgstab

from cmdpfast._backends import cpu
from cmdpfast._backends.factored.policy_matrix import PolicyMatrix
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import EPSILON

TRIAL_STEPS, MIN_REDUCTION = 10, 0.2
"""Iteration is slow once this many steps reduce the residual to more than this fraction."""

VALUE_RESIDUAL_FLOOR = 16 * EPSILON  # relative to the largest stored value
OCCUPANCY_RESIDUAL_FLOOR = 64 * EPSILON  # relative to each state's occupancy

MIN_CORRECTION_RTOL = 1e-9  # BiCGStab's recurrence drifts from the true residual beyond this
MAX_FAILED_CORRECTIONS = 3


class Step(NamedTuple):
    """One Richardson step from an iterate, whose residual is the step's change."""

    iterate: FloatArray
    total: float  # the sum of the residuals
    norm: float  # the sum of their absolute values
    largest: float  # the maximum ratio of a residual to its tolerance
    low: float  # the minimum residual
    high: float
    magnitude: float  # the largest absolute element of `iterate`


class IterativeSolver:
    """One solve, from the guess `x`, until each residual is within ``atol + rtol |x|``.

    Tolerances below the floors above are raised to them. With a discount of 1 and a stochastic
    matrix, values are a bias and occupancies are a stationary distribution.
    """

    def __init__(
        self,
        matrix: PolicyMatrix,
        discount: float,
        transposed: bool,
        rhs: FloatArray,
        x: FloatArray,
        atol: float,
        rtol: float,
    ) -> None:
        self._matrix, self._discount, self._rhs = matrix, discount, rhs
        self._multiply = matrix.multiply_transposed if transposed else matrix.multiply
        self._is_centred = matrix.is_stochastic and not transposed
        self._has_fixed_total = matrix.is_stochastic and transposed
        self._atol, self._value_floor = atol, 0.0 if transposed else VALUE_RESIDUAL_FLOOR
        self._rtol = max(rtol, OCCUPANCY_RESIDUAL_FLOOR) if transposed else rtol
        self._x, self._shift = x, 0.0
        if self._is_centred:
            offset = float(x.mean())
            self._x, self._shift = x - offset, (1 - discount) * offset
        elif self._has_fixed_total:
            guess = x if x.sum() > 0 else np.ones(len(x))
            total = rhs.sum() / (1 - discount) if discount < 1 else 1.0
            self._x = guess * (total / guess.sum())
        self._magnitude = 0.0

    def get_solution(self) -> FloatArray:
        if self._is_centred and self._discount < 1:
            return self._x + self._shift / (1 - self._discount)
        return self._x

    def extend_values(
        self, matrices: list[PolicyMatrix], rewards: FloatArray, x: FloatArray
    ) -> None:
        """Write the discounted values of every state to `x`, by back substitution.

        `matrices` cover nested sets, from all states to the solver's own. Each set holds the
        successors of the one before it, so no residual exceeds the solver's largest.
        """
        discount, shift = self._discount, self._shift
        x[matrices[-1].states] = self._x
        for matrix in reversed(matrices[1:-1]):
            expectations = matrix.compute_expectations(x)
            x[matrix.states] = (rewards[matrix.states] - shift) + discount * expectations
        np.multiply(discount, matrices[0].compute_expectations(x), out=x)
        x += rewards
        x += shift * discount / (1 - discount)

    def run_richardson(self) -> bool:
        """Iterate until the tolerance is met, or until convergence is slow."""
        history = deque[tuple[float, float]](maxlen=TRIAL_STEPS)
        while math.isfinite((step := self._compute_step()).total):
            self._x, self._magnitude = step.iterate, step.magnitude
            # The next residuals are averages of these, less the change in `shift` (MacQueen 1966).
            if self._is_centred and self._discount * (step.high - step.low) <= 2 * self._atol:
                self._shift += self._discount * (step.high + step.low) / 2
                return True
            if step.largest <= 1:
                return True
            if len(history) == TRIAL_STEPS:
                old_norm, old_largest = history[0]
                if (
                    step.norm > MIN_REDUCTION * old_norm
                    and step.largest > MIN_REDUCTION * old_largest
                ):
                    break
            history.append((step.norm, step.largest))
            if self._is_centred:
                self._shift += step.total / len(self._x)
        return False

    def run_bicgstab(self, max_iterations: int) -> bool:
        """Apply corrections of up to `max_iterations` each, until several have failed."""
        step, failure_count = self._compute_step(), 0
        while step.largest > 1 and math.isfinite(step.total):
            previous = self._x, self._shift, self._magnitude
            self._apply_correction(step, max_iterations)
            corrected = self._compute_step()
            if not (corrected.norm < step.norm / 2 or corrected.largest < step.largest / 2):
                if not corrected.norm < step.norm:
                    self._x, self._shift, self._magnitude = previous
                if (failure_count := failure_count + 1) == MAX_FAILED_CORRECTIONS:
                    return False
                if self.run_richardson():  # otherwise it has at least changed the starting point
                    return True
                corrected = self._compute_step()
            step = corrected
        return math.isfinite(step.total)

    def _compute_step(self) -> Step:
        product, thread_pool = self._multiply(self._x), self._matrix.backend.thread_pool
        atol = max(self._atol, self._value_floor * (self._magnitude + abs(self._shift)))
        arguments = self._rhs, self._shift, self._discount, self._x, atol, self._rtol, product
        return Step(product, *cpu.finish_richardson_step(thread_pool, *arguments))

    def _apply_correction(self, step: Step, max_iterations: int) -> None:
        """The rank-one terms move the eigenvalue 1 - discount of the system to about 1."""
        x, size = self._x, len(self._x)
        distribution = x / x.sum() if self._has_fixed_total else None

        def apply_system(correction: FloatArray) -> FloatArray:
            image = correction - self._discount * self._multiply(correction)
            if self._is_centred:
                image += correction.mean()
            elif distribution is not None:
                image += self._discount * correction.sum() * distribution
            return image

        system = LinearOperator((size, size), apply_system, dtype=np.float64)
        residuals = (step.iterate - x) / step.norm  # SciPy's tests for a breakdown are absolute
        rtol = max(0.1 / step.largest, MIN_CORRECTION_RTOL)
        correction = step.norm * bicgstab(system, residuals, rtol=rtol, maxiter=max_iterations)[0]
        self._x = x + correction
        self._magnitude = float(np.abs(self._x).max())
        if self._is_centred:
            self._shift += float(correction.mean())
