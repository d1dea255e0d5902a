"""The two searches of a problem on envelopes: for its optimum, and else for its least violation."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import TerminationReason
from cmdpfast._policies.interval_policy import SumSpec
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._risk.envelope.relaxation import EnvelopeRelaxation
from cmdpfast._risk.timed_relaxation import TailPolicy
from cmdpfast._solvers.risk.envelope_pricing import EnvelopePricer
from cmdpfast._solvers.risk.envelope_search import EnvelopeSearch, SearchOptions
from cmdpfast._transforms.augmentation.size_limits import TooLargeError

INITIAL_MULTIPLIER_SCALE = 0.05  # of each risk's first multiplier, relative to the objective


@dataclass(frozen=True)
class SearchStart:
    """What earlier solves provide. Each array has an element for every measure or constraint."""

    tail: TailPolicy | None
    multipliers: FloatArray  # signed
    returns: ExpectedReturns | None  # of the mean relaxation

    def select_measures(self, indices: list[int]) -> SearchStart:
        """The start of a problem with these measures, of which the first is the objective."""
        tail, means = self.tail, self.returns
        if tail is not None:
            tail = TailPolicy(tail.policy, [tail.values[k] for k in indices])
        if means is not None:
            arrays = means.returns[indices], means.absolute_returns[indices]
            means = ExpectedReturns(*arrays, means.steps)
        return SearchStart(tail, self.multipliers[[k - 1 for k in indices[1:]]], means)


class EnvelopePhases:
    def __init__(
        self,
        problem: Problem,
        spec: SumSpec,
        start: SearchStart,
        rtol: float,
        context: SolveContext,
        options: SearchOptions,
    ) -> None:
        relaxation = EnvelopeRelaxation(problem, spec, context.backend, objective=True)
        violation = EnvelopeRelaxation(problem, spec, context.backend, objective=False)
        self._pricer = EnvelopePricer(relaxation, start.tail, start.returns)
        self._multipliers = start.multipliers
        self.search = EnvelopeSearch(relaxation, self._pricer, rtol, context, options)
        self.phase_one = EnvelopeSearch(violation, self._pricer, rtol, context, options)

    @property
    def stop_reason(self) -> TerminationReason | None:
        return self.search.stop_reason or self.phase_one.stop_reason

    def run_searches(self, known_bound: float, known_cutoff: float) -> None:
        """Given an earlier bound, and the bound that would prove an earlier policy optimal."""
        search, phase_one = self.search, self.phase_one
        search.known_cutoff = known_cutoff
        weights = self._build_initial_weights()
        try:
            with suppress(TimeLimitError):
                if known_bound > -math.inf:
                    search.search_tree(weights, known_bound)
                if search.cutoff == -math.inf:
                    guesses = self._guess_multipliers()
                    phase_one.search_tree(search.form.build_lagrangian_weights(guesses, 0.0))
                    if phase_one.incumbent and phase_one.incumbent.solution.feasible:
                        search.adopt_incumbent(phase_one.incumbent)
                        search.search_tree(weights, known_bound)
        except TooLargeError:
            if not (search.incumbent or phase_one.incumbent):
                raise
            search.stop_reason = TerminationReason.MEMORY_LIMIT

    def _build_initial_weights(self) -> FloatArray:
        """The start's, with a guess for each risk constraint that has none."""
        form, relaxation = self.search.form, self.search.relaxation
        multipliers = form.project_multipliers(self._multipliers)
        is_guessed = (multipliers == 0) & ~(relaxation.is_linear | relaxation.is_almost_sure)[1:]
        return form.build_lagrangian_weights(
            np.where(is_guessed, self._guess_multipliers(), multipliers)
        )

    def _guess_multipliers(self) -> FloatArray:
        form, scales = self.search.form, self._pricer.scales
        magnitudes = INITIAL_MULTIPLIER_SCALE * scales[0] / scales[1:]
        return form.project_multipliers(form.convert_multiplier_signs(magnitudes))
