"""Solve a problem by envelopes, on relaxations that have one real-valued sum and ever more tails.

A relaxation's bound holds for the problem. If its policy violates a dropped constraint, that one is
added. If the policy violates an approximated spectrum, the relaxation is solved again with a
tighter limit, for a policy alone. If a gap remains, the spectra get another tail.
"""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cmdpfast._certification.certificate import Certificate
from cmdpfast._core.array_types import BoolArray, FloatArray, Int64Array
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import TerminationReason
from cmdpfast._core.tolerances import MAX_GAP_FLOOR
from cmdpfast._policies.interval_policy import SumSpec
from cmdpfast._problem.constraints import Risk
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, CVaR, Spectral
from cmdpfast._results.evaluation import EvaluatedPolicy, build_interval_mixture
from cmdpfast._risk.certificate import EnvelopeCertificate, derive_brackets
from cmdpfast._risk.discrete_distribution import Distribution, StopLoss
from cmdpfast._risk.envelope import reduction
from cmdpfast._risk.envelope.evaluation import IntervalMixture
from cmdpfast._solvers.risk.envelope_phases import EnvelopePhases, SearchStart
from cmdpfast._solvers.risk.envelope_scope import EnvelopeScope
from cmdpfast._solvers.risk.envelope_search import EnvelopeSearch, Incumbent, SearchOptions
from cmdpfast._solvers.risk.progress import Candidate, RiskProgress
from cmdpfast._transforms.augmentation.size_limits import TooLargeError
from cmdpfast._transforms.problem_changes import build_constraint

logger = logging.getLogger(__name__)

APPROXIMATE_RTOL_FRACTION = 0.4  # for the search, if the chords of a spectrum need the rest
MAX_TIGHTENINGS, TIGHTENING_MARGIN = 3, 1.1  # the second is relative to the excess over a limit


@dataclass(frozen=True, eq=False)
class _Reduction:
    """A relaxation of the problem, as in `EnvelopeCertificate`."""

    is_kept: BoolArray  # (constraints,)
    tail_masses: FloatArray | None

    def build_problem(self, scope: EnvelopeScope) -> _SearchProblem:
        kept = reduction.reduce_problem(scope.problem, self.is_kept, self.tail_masses)
        problem, sources = reduction.split_ranges(kept)
        indices = np.flatnonzero(np.append(True, self.is_kept))[sources]
        spec = scope.find_sum(self.is_kept)
        assert spec is not None
        return _SearchProblem(self, problem, spec, indices, np.append(False, scope.is_converted))


@dataclass(frozen=True, eq=False)
class _SearchProblem:
    """A relaxation as the search takes it, with one limit in each constraint."""

    relaxed: _Reduction
    problem: Problem
    spec: SumSpec
    indices: Int64Array  # of each measure's source in the whole problem
    is_converted: BoolArray  # by measure of the whole problem

    @property
    def reports_violation(self) -> bool:
        """False with a converted constraint, whose violation is not in the user's units."""
        return not self.is_converted[self.indices].any()

    def expand_weights(self, weights: FloatArray) -> FloatArray:
        """By measure of the whole problem. They prove at least the same bound.

        The two weights of a range partly cancel. A converted constraint only restricts actions.
        """
        sums = np.bincount(self.indices, weights, len(self.is_converted))
        return np.where(self.is_converted, 0.0, sums)

    def expand_returns(self, returns: FloatArray) -> FloatArray:
        """By measure of the whole problem, or NaN. A range has the return of its upper limit."""
        expanded = np.full(len(self.is_converted), math.nan)
        indices, first = np.unique(self.indices, return_index=True)
        expanded[indices] = returns[first]
        return expanded

    def build_certificate(self, weights: FloatArray, search: EnvelopeSearch) -> EnvelopeCertificate:
        covers = tuple(
            replace(cover, certificate=Certificate(self.expand_weights(cover.certificate.weights)))
            for cover in search.get_covers()
        )
        return EnvelopeCertificate(
            weights,
            envelopes=covers,
            is_kept=self.relaxed.is_kept,
            tail_masses=self.relaxed.tail_masses,
        )


class EnvelopeSolver:
    def __init__(
        self, progress: RiskProgress, scope: EnvelopeScope, start: SearchStart, rtol: float
    ) -> None:
        self._progress, self._scope, self._start, self._rtol = progress, scope, start, rtol
        self._problem, self._mean_bound = progress.problem, progress.bound
        required = AlmostSure if scope.has_one_sum else ()
        self._is_optional = np.array(
            [isinstance(c, Risk) and not isinstance(c, required) for c in scope.problem.subject_to],
            np.bool_,
        )
        self._is_tried = np.zeros_like(self._is_optional)  # as the only optional constraint
        self._distributions: dict[SumSpec, Distribution] = {}  # estimates, for the latest policies
        self._has_stopped = False

    def solve(self) -> None:
        """Record the outcome in the progress. It stays open if no one sum covers what binds."""
        is_kept: BoolArray | None = ~self._is_optional
        if self._is_optional.sum() == len(self._problem._risks):
            is_kept = self._add_constraint(~self._is_optional, np.abs(self._start.multipliers))
        if is_kept is None or self._scope.find_sum(is_kept) is None:
            return
        relaxed = self._add_tail(_Reduction(is_kept, None))
        with suppress(TimeLimitError):
            while True:
                excesses = self._solve_reduction(relaxed)
                if self._has_stopped or self._progress.is_decided(self._rtol):
                    return
                if (excesses * ~relaxed.is_kept).any():
                    priorities = np.where(excesses > 0, excesses, -1)
                    if (is_kept := self._add_constraint(relaxed.is_kept, priorities)) is None:
                        return
                    relaxed = _Reduction(is_kept, None)
                elif relaxed.tail_masses is None:
                    return
                elif len(relaxed.tail_masses) == reduction.MAX_TAILS:
                    self._progress.record_stop(TerminationReason.STALLED)
                    return
                relaxed = self._add_tail(relaxed)

    def _add_constraint(self, is_kept: BoolArray, priorities: FloatArray) -> BoolArray | None:
        """Each is first tried alone, since it may imply the others. Negative priorities exclude.

        None if no candidate has the sum of the constraints that it would join.
        """
        candidates = np.flatnonzero(self._is_optional & ~is_kept & (priorities >= 0)).tolist()
        for index in sorted(candidates, key=lambda k: (self._is_tried[k], -priorities[k])):
            extended = is_kept.copy() if self._is_tried[index] else ~self._is_optional
            extended[index] = self._is_tried[index] = True
            if self._scope.find_sum(extended):
                return extended
        return None

    def _add_tail(self, relaxed: _Reduction) -> _Reduction:
        """If the spectra have too many tails to keep, one more than `relaxed` has, or the first."""
        whole = replace(relaxed, tail_masses=None).build_problem(self._scope)
        spectra = reduction.list_spectra(whole.problem._measures)
        if reduction.count_tails(spectra) <= reduction.MAX_TAILS:
            return relaxed
        masses = np.empty(0) if relaxed.tail_masses is None else relaxed.tail_masses
        distribution = self._distributions.get(whole.spec)
        stop_loss = StopLoss(distribution, whole.spec.sign) if distribution else None
        return replace(relaxed, tail_masses=reduction.add_tail_mass(spectra, masses, stop_loss))

    def _solve_reduction(self, relaxed: _Reduction) -> FloatArray:
        """Returns by how much its last policy exceeds each limit, relative to that limit."""
        progress = self._progress
        reduced = relaxed.build_problem(self._scope)
        phases = self._run_searches(reduced, progress.compute_cutoff(self._rtol))
        self._record_bound(phases.search, reduced)
        if not phases.search.incumbent:
            self._has_stopped = True
            if reduced.reports_violation:
                self._record_conflict(phases.phase_one, reduced)
        excesses = np.zeros(len(relaxed.is_kept))
        for tightenings_left in reversed(range(MAX_TIGHTENINGS + 1)):
            if not phases.search.incumbent:
                break
            excesses = self._try_policy(phases.search, reduced)
            is_final = self._has_stopped or relaxed.tail_masses is None or not tightenings_left
            if is_final or not excesses.any() or (excesses * ~relaxed.is_kept).any():
                break
            problem = _tighten_limits(reduced.problem, excesses[reduced.indices[1:] - 1])
            reduced = replace(reduced, problem=problem)
            phases = self._run_searches(reduced, -math.inf)
        return excesses / np.where(progress.form.budgets > 0, progress.form.budgets, 1.0)

    def _run_searches(self, reduced: _SearchProblem, cutoff: float) -> EnvelopePhases:
        progress, problem, relaxed = self._progress, reduced.problem, reduced.relaxed
        progress.context.check_interrupt()
        logger.debug("solving %s with tails at %s", problem, relaxed.tail_masses)
        rtol = self._rtol * (1 if relaxed.tail_masses is None else APPROXIMATE_RTOL_FRACTION)
        start = self._start.select_measures(reduced.indices.tolist())
        options = SearchOptions(reduced.indices, self._scope.may_round, reduced.reports_violation)
        phases = EnvelopePhases(problem, reduced.spec, start, rtol, progress.context, options)
        try:
            phases.run_searches(progress.bound, cutoff)
        except TooLargeError:
            if progress.incumbent is None:
                raise
            phases.search.stop_reason = TerminationReason.MEMORY_LIMIT
        progress.record_stop(phases.stop_reason)
        self._has_stopped = bool(phases.stop_reason) or progress.context.timed_out
        return phases

    def _record_bound(self, search: EnvelopeSearch, reduced: _SearchProblem) -> None:
        if -math.inf < search.bound < self._progress.bound:
            certificate = reduced.build_certificate(self._progress.certificate.weights, search)
            self._progress.record_bound(search.bound, certificate)

    def _try_policy(self, search: EnvelopeSearch, reduced: _SearchProblem) -> FloatArray:
        """Offer the search's policy as the incumbent. Returns its excesses over relaxed limits."""
        progress, form, relaxed = self._progress, self._progress.form, reduced.relaxed
        excesses = np.zeros(form.constraint_count)
        is_whole = relaxed.is_kept.all() and relaxed.tail_masses is None
        if is_whole and not self._has_stopped:
            with suppress(TimeLimitError, TooLargeError):
                search.polish_multipliers(self._mean_bound)
            self._record_bound(search, reduced)
        with progress.context.use_grace_period():
            best = search.select_incumbent(progress.bound)
            weights = reduced.expand_weights(search.estimate_weights(progress.bound))
            candidate = Candidate(best.build_policy(), Certificate(weights))
            mixture = build_interval_mixture(
                self._problem, candidate.policy, progress.context.backend
            )
            proven_ends = self._reuse_safe_ends(best, reduced)
            safe_ends = mixture.complete_safe_ends(proven_ends)
            is_unproven = self._is_optional & np.isnan(proven_ends[1:])
            is_unproven &= ~np.array(form.check_budgets(safe_ends, abs(safe_ends)), np.bool_)
            violations = np.maximum(safe_ends[1:] - form.upper, form.lower - safe_ends[1:])
            excesses[is_unproven] = violations[is_unproven].clip(0)
            if not excesses.any():
                self._record_policy(candidate, mixture, safe_ends)
            if not is_whole:
                self._distributions[reduced.spec] = mixture.bounds.estimate_distribution()
                latest = -reduced.expand_weights(best.mixture[0][1].weights)[1:]
                multipliers = np.where(relaxed.is_kept, latest, self._start.multipliers)
                self._start = replace(self._start, multipliers=multipliers)
        return excesses

    def _reuse_safe_ends(self, best: Incumbent, reduced: _SearchProblem) -> FloatArray:
        """By measure, the bound that the search proved; NaN if it proved none."""
        safe_ends = reduced.expand_returns(best.solution.expectations.returns)
        # The search only assumes that its policies keep to the safe levels.
        has_all_tails = reduced.relaxed.tail_masses is None
        unproven = AlmostSure if has_all_tails else AlmostSure | CVaR | Spectral
        safe_ends[[isinstance(m, unproven) for m in self._scope.problem._measures]] = math.nan
        return safe_ends

    def _record_policy(
        self, candidate: Candidate, mixture: IntervalMixture, safe_ends: FloatArray
    ) -> None:
        progress = self._progress
        value = progress.form.sense * float(safe_ends[0])
        # `verify` derives brackets from the final certificate, and a further search may replace it.
        is_open = progress.bound - value > self._rtol * abs(value)
        if is_open and not progress.context.timed_out:
            value = -math.inf
        known = derive_brackets(progress.original, progress.certificate, progress.bound, value)
        # After a timeout, finer grids could overrun the grace period, which would drop the policy.
        evaluated = EvaluatedPolicy.from_interval_mixture(
            mixture,
            safe_ends=safe_ends,
            known=known,
            narrows_brackets=not progress.context.timed_out,
        )
        progress.accept_if_better(candidate, evaluated)
        # If the mean relaxation's bound is attained, its own multipliers are exact.
        is_own = isinstance(progress.certificate, EnvelopeCertificate)
        is_accepted = progress.incumbent and progress.incumbent.candidate is candidate
        if is_accepted and (is_own or not progress.is_decided(MAX_GAP_FLOOR)):
            multipliers = candidate.certificate.prices()
            progress.record_multipliers(np.where(self._scope.is_converted, np.nan, multipliers))

    def _record_conflict(self, phase_one: EnvelopeSearch, reduced: _SearchProblem) -> None:
        progress, best = self._progress, phase_one.incumbent
        if -phase_one.bound > (progress.conflict.violation if progress.conflict else 0):
            certificate = reduced.build_certificate(0 * progress.certificate.weights, phase_one)
            policy = progress.flags.lift_policy(best.build_policy()) if best else None
            progress.record_conflict(
                -phase_one.bound, certificate.envelopes, policy, is_least=False
            )
            progress.record_bound(-np.inf, certificate)


def _tighten_limits(problem: Problem, excesses: FloatArray) -> Problem:
    margins = (TIGHTENING_MARGIN * excesses).tolist()
    constraints = [
        build_constraint(constraint, constraint.lower + margin, constraint.upper - margin)
        for constraint, margin in zip(problem.subject_to, margins, strict=True)
    ]
    return replace(problem, subject_to=constraints)
