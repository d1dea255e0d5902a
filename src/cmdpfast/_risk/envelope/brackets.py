"""Bracket the measures of a mixture of interval policies, by envelopes on either side."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cmdpfast._backends.envelope_sweep import OVERHEAD_NODES
from cmdpfast._core.array_types import Bracket, FloatArray
from cmdpfast._problem.constraints import Risk
from cmdpfast._problem.risk_measures import Chance, CVaR, Spectral, Spectrum
from cmdpfast._risk.discrete_distribution import (
    Distribution,
    StopLoss,
    intersect_brackets,
    is_beyond_threshold,
)
from cmdpfast._risk.envelope.evaluator import IntervalEvaluator
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.relaxation import build_chance_payoff, build_spectrum_payoff

REFINEMENT_FACTOR, MIN_SPACING = 1 / 4, 2.0**-8
ACCURACY_WORK, DECISION_WORK = 2**23, 2**31
"""No finer pass follows one of this work: to narrow a bracket, and to decide a comparison."""

MIN_PROGRESS = 0.9  # a grid that leaves this fraction of a bracket's width is the last
UPPER_SPECTRUM_STEPS, LOWER_SPECTRUM_STEPS = 32, 6  # that approximate a smooth spectrum
RAMP_WIDTH, RAMP_PIECES = 1 / 4, 32  # the first is relative to the range of a quantile

type EndFunction = Callable[[int, float, float], float]
"""One end of a bracket, from its sign (1 for the upper), a spacing, and the opposite end."""


class MixtureBounds:
    """For components that track one sum, Z below, up to its sign.

    With `uses_worst_sum`, the policy's worst sum caps its other risks. That takes another pass.
    """

    def __init__(
        self, components: Sequence[tuple[float, IntervalEvaluator]], uses_worst_sum: bool
    ) -> None:
        self._uses_worst_sum = uses_worst_sum
        self._components, self._first = components, components[0][1]
        self._no_terms = np.zeros(self._first.form.term_count)
        self.estimate_spacing = self._first.estimate_spacing
        self._work = 0.0  # of the latest pass

    def refine_bracket(
        self,
        compute_end: EndFunction,
        safe_sign: int,
        safe_end: float,
        is_narrow: Callable[[Bracket], bool],
        is_decided: Callable[[Bracket], bool],
        known: Bracket = (-math.inf, math.inf),
        is_range: bool = False,
    ) -> Bracket:
        """`safe_end` is the bound on the policy's own grid.

        `known` narrows the other end, and replaces its passes unless they are inexpensive. If
        `is_range`, that end has a limit too, and so starts on the policy's own grid.
        """

        def narrow_other_end(bracket: Bracket) -> Bracket:
            low, high = np.clip(known, *bracket).tolist()
            return (low, bracket[1]) if safe_sign > 0 else (bracket[0], high)

        bracket = narrow_other_end((-math.inf, safe_end) if safe_sign > 0 else (safe_end, math.inf))
        min_work = self._first.form.dynamics.entry_count * self._first.policy.grid.steps
        is_expensive = OVERHEAD_NODES * min_work >= ACCURACY_WORK
        if is_expensive and bracket[1] - bracket[0] < math.inf and is_decided(bracket):
            return bracket
        spacing = 1.0 if is_range else max(self.estimate_spacing, 1.0)
        other_end = compute_end(-safe_sign, spacing, safe_end)
        bracket, spacing = (min(other_end, safe_end), max(other_end, safe_end)), 1.0
        while spacing > MIN_SPACING:
            max_work = ACCURACY_WORK * (not is_narrow(bracket))
            if self._work >= (max_work if is_decided(narrow_other_end(bracket)) else DECISION_WORK):
                break
            spacing *= REFINEMENT_FACTOR
            high = compute_end(1, spacing, bracket[0])
            previous_width = bracket[1] - bracket[0]
            bracket = intersect_brackets([bracket, (compute_end(-1, spacing, high), high)])
            if bracket[1] - bracket[0] >= MIN_PROGRESS * previous_width:
                break
        return narrow_other_end(bracket)

    def bound_term(self, k: int, sign: int, spacing: float) -> float:
        """An upper bound on the expectation of term `k` if `sign` is 1, and a lower one if -1."""
        weights = sign * np.eye(len(self._no_terms))[k]
        return sign * self._bound_payoff(Payoff(), 1, spacing, weights=weights)

    def bound_risk(
        self, risk: Risk, side: int, sign: int, spacing: float, opposite: float
    ) -> float:
        """The same for a risk of Z, whose worst values are the largest if `side` is 1."""
        if isinstance(risk, Chance):
            tail_sign = 1 if risk._is_increasing else -1
            if not is_beyond_threshold(risk, np.array(tail_sign * self._cap_sum(tail_sign))):
                return 0.0  # which no envelope can show
            probability = sign * self._bound_payoff(sign * build_chance_payoff(risk), 1, spacing)
            return min(max(probability, 0.0), 1.0)
        max_sum = max(side * end for end in self.sum_range)
        if not isinstance(risk, CVaR | Spectral):
            return side * self._bound_worst_sum(side, sign == side, spacing, max_sum)
        if sign == side:
            upper = self._bound_spectrum_above(risk._spectrum, side, spacing)
            return side * min(self._cap_sum(side), upper)
        mean, upper = self._bound_mean_below(side, spacing), min(max_sum, side * opposite)
        return side * self._bound_spectrum_below(risk._spectrum, side, spacing, mean, upper)

    def _cap_sum(self, side: int) -> float:
        """An upper bound on ``side Z`` along every path."""
        max_sum = max(side * end for end in self.sum_range)
        return self._bound_worst_sum(side, True, 1.0, max_sum) if self._uses_worst_sum else max_sum

    @property
    def sum_range(self) -> Bracket:
        tracked = self._first.tracked
        low, high = sorted(tracked.spec.sign * end for end in tracked.sum_range)
        return low, high

    def estimate_distribution(self, is_graded: bool = False) -> Distribution:
        """Of Z."""
        parts = [
            (part.policy.running_sum.sign, part.estimate_distribution(is_graded))
            for _, part in self._components
        ]
        signed = [Distribution(sign * part.values, part.probabilities) for sign, part in parts]
        return Distribution._from_mixture([weight for weight, _ in self._components], signed)

    def _bound_payoff(
        self,
        payoff: Payoff,
        side: int,
        spacing: float,
        origin: float = 0.0,
        weights: FloatArray | None = None,
    ) -> float:
        """An upper bound on the expectation of ``payoff(side Z - origin) + weights . terms``."""
        total, weights = 0.0, self._no_terms if weights is None else weights
        for probability, part in self._components:
            sign = side * part.policy.running_sum.sign
            level_payoff = payoff.compose_affine(sign, -sign * part.policy.start_level - origin)
            bound, self._work = part.compute_bound(weights, level_payoff, spacing)
            total += probability * bound
        return total

    def _bound_mean_below(self, side: int, spacing: float) -> float:
        return -self._bound_payoff(Payoff(slope=-1.0), side, spacing)

    def _bound_worst_sum(self, side: int, is_upper: bool, spacing: float, max_sum: float) -> float:
        """A bound on the largest ``side Z``, which is at most `max_sum`."""
        parts = [part for weight, part in self._components if weight > 0]
        if any(part.policy.running_sum.sign != side for part in parts):
            return max_sum if is_upper else self._bound_mean_below(side, spacing)
        return min(max_sum, max(part.worst_sum_bracket[is_upper] for part in parts))

    def _bound_spectrum_above(self, spectrum: Spectrum, side: int, spacing: float) -> float:
        """Any thresholds give an upper bound. The policy's own and its quantiles are the best."""
        steps = spectrum.approximate_by_steps(UPPER_SPECTRUM_STEPS, above=True)
        masses, _ = tails = steps.to_cvar_mixture()
        policy, bounds = self._first.policy, []
        own = {mass: np.full(3, offset) for mass, offset in policy.thresholds.tolist()}
        if policy.running_sum.sign == side and own.keys() >= set(masses.tolist()) - {1.0}:
            anchor, payoff = -policy.start_level, build_spectrum_payoff(tails, own)
            bounds.append(anchor + self._bound_payoff(payoff, side, spacing, anchor))
        if not bounds or spacing < 1:
            quantiles = StopLoss(self.estimate_distribution(), side).find_quantiles(masses)
            thresholds = dict(zip(masses.tolist(), quantiles.repeat(3).reshape(-1, 3), strict=True))
            payoff = build_spectrum_payoff(tails, thresholds)
            bounds.append(self._bound_payoff(payoff, side, spacing))
        return min(bounds)

    def _bound_spectrum_below(
        self, spectrum: Spectrum, side: int, spacing: float, mean: float, upper: float
    ) -> float:
        """Given a lower bound on the `mean` and an `upper` bound on the risk."""
        steps = spectrum.approximate_by_steps(LOWER_SPECTRUM_STEPS, above=False)
        masses, weights = steps.to_cvar_mixture()
        total, (min_sum, max_sum) = 0.0, sorted(side * end for end in self.sum_range)
        for mass, weight in zip(masses.tolist(), (weights / weights.sum()).tolist(), strict=True):
            # No other tail is below the mean, and the quantile is not below the rest's mean.
            high = min(mean + (upper - mean) / weight, max_sum)
            low = max((mean - mass * high) / (1 - mass), min_sum) if mass < 1 else high
            if RAMP_WIDTH * (high - low) > spacing * self._first.policy.grid.unit:
                total += weight * max(
                    self._bound_tail_below(mass, side, spacing, low, high) - mean, 0.0
                )
        return mean + total

    def _bound_tail_below(
        self, mass: float, side: int, spacing: float, low: float, high: float
    ) -> float:
        """A lower bound on a CVaR whose quantile lies from `low` to `high`.

        For any ramp w from 0 to 1 / mass, ``(Z - t)+ / mass >= w(Z) (Z - t)``. That is linear in
        the threshold t, so its worst case is at an end. It is tight if w has mean 1.
        """
        width, stop_loss = RAMP_WIDTH * (high - low), StopLoss(self.estimate_distribution(), side)
        quantile = float(stop_loss.find_quantiles(np.array([mass]))[0])
        starts = np.linspace(quantile - width, quantile, 256)
        means = (stop_loss(starts) - stop_loss(starts + width)) / (width * mass)
        start = float(np.interp(-1.0, -means, starts))
        heights = np.linspace(0, 1 / mass, RAMP_PIECES + 1)
        points, bounds = start + width * mass * heights, []
        for threshold in low, high:
            chords = Payoff.from_points(points, heights * (points - threshold), 1 / mass)
            bounds.append(threshold - self._bound_payoff(-1 * chords, side, spacing))
        return min(bounds) - width / (4 * mass * RAMP_PIECES**2)  # the parabola's sag below a chord


def bracket_risk_by_mean(risk: Risk, side: int, means: Bracket, sums: Bracket) -> Bracket:
    """The bracket of a sum of which only the mean and the range are known (Markov's inequality)."""
    if isinstance(risk, Chance):
        side = 1 if risk._is_increasing else -1
    (min_mean, max_mean), (low, high) = (sorted(side * x for x in ends) for ends in (means, sums))
    if isinstance(risk, Chance):
        threshold = side * risk._threshold
        if not low < threshold < high:
            return (float(threshold < low), float(threshold < high))
        min_probability = max((min_mean - threshold) / (high - threshold), 0)
        return min_probability, min((max_mean - low) / (threshold - low), 1)
    if isinstance(risk, CVaR | Spectral) and high > low:
        mass = min(max((max_mean - low) / (high - low), 0.0), 1.0)
        high = low + (high - low) * float(risk._spectrum.evaluate_distortion(np.array([mass]))[0])
    first, last = sorted([side * min_mean, side * high])
    return first, last
