"""The policy iteration of the `Total` oracle, and the limit on its attempts to round values up."""

import math
from collections.abc import Callable

from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._solvers.oracles.episodic_iteration import EpisodeIteration
from cmdpfast._transforms.quotient import Quotient

MAX_FAILED_ROUNDING_SWEEPS, MIN_ROUNDING_SWEEPS = 4_000, 50
"""After MAX_FAILED_ROUNDING_SWEEPS in failed attempts, another gets MIN_ROUNDING_SWEEPS."""


class TargetReachedError(Exception):
    """The current policy attains `QuotientIteration.target_value`."""


class QuotientIteration(EpisodeIteration):
    """Policy iteration on a quotient, with the terms and initial distribution mapped onto it."""

    def __init__(
        self,
        quotient: Quotient,
        certifier: TotalCertifier,
        check_rays: Callable[[IndexArray], None] | None,
        collapses_only_zero_rows: bool,
    ) -> None:
        super().__init__(quotient, certifier.backend, check_rays)
        coefficients = map(quotient.map_coefficients, certifier.signals.arrays)
        self.signals = certifier.backend.create_signals(coefficients)
        self.initial = quotient.aggregate_states(certifier.form.model.initial)
        self.collapses_only_zero_rows = collapses_only_zero_rows
        self.target_value = math.inf  # a solve stops at the first policy that is worth this

    @property
    def has_reached_target(self) -> bool:
        return (
            self.target_value < math.inf and float(self.initial @ self.values) > self.target_value
        )

    def evaluate_policy(self, reward: FloatArray, atol: float) -> bool:
        is_solved = super().evaluate_policy(reward, atol)
        if is_solved and self.has_reached_target:
            raise TargetReachedError
        return is_solved


class RoundingBudget:
    """Limits the work that all oracles of one solve spend on failed attempts to round up."""

    def __init__(self) -> None:
        self._remaining_sweeps = float(MAX_FAILED_ROUNDING_SWEEPS)

    def round_up_values(
        self, iteration: EpisodeIteration, reward: FloatArray, slack: float, max_entries: float
    ) -> FloatArray | None:
        initial_work, entry_count = iteration.backend.work, iteration.dynamics.entry_count
        limit = min(max_entries, max(self._remaining_sweeps, MIN_ROUNDING_SWEEPS) * entry_count)
        if (values := iteration.round_up_values(reward, slack, limit)) is None:
            self._remaining_sweeps -= (iteration.backend.work - initial_work) / entry_count
        return values
