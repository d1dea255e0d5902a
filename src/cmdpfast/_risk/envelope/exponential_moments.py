"""Chernoff bounds on the tail of a sum that an interval policy does not track.

``E exp(r Z)`` is a product along each path. So it is the total mass of one envelope pass whose
probabilities are multiplied by ``exp(r c)``, and it needs no second level. With K its logarithm,
``P(Z >= x) <= exp(K - r x)``, and the mean of a tail of mass q is at most ``(K - log q) / r``
(Ahmadi-Javid 2012). On a Gaussian that adds about 0.4 standard deviations.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from cmdpfast._backends.envelope_sweep import Stage
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._policies.interval_policy import SumSpec
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.discretisation import get_entry_values
from cmdpfast._problem.risk_measures import Spectrum
from cmdpfast._risk.envelope.backward import BackwardPass
from cmdpfast._risk.envelope.brackets import UPPER_SPECTRUM_STEPS
from cmdpfast._risk.envelope.evaluator import IntervalEvaluator
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.tracked_sum import TrackedSum

RELATIVE_RATES = 2.0 ** np.arange(2, 10)  # times the width of the sum's range; none can overflow
REMAINDER_FRACTION = 2.0**-12  # of that width, at which an infinite sum is truncated


class _TiltedSum(TrackedSum):
    """The first `steps` of `tracked`, with each probability times ``exp(rate * increment)``.

    The increments are those of `other`, less the middle of their range, and end with its remainder.
    """

    def __init__(self, tracked: TrackedSum, other: TrackedSum, steps: int, rate: float) -> None:
        form = tracked.form
        if tracked.is_infinite:
            form = replace(form, criterion=FiniteHorizon(steps, form.criterion.discount))
        super().__init__(form, tracked.spec, tracked.backend)
        self.is_stationary, self._other, self._steps, self._rate = False, other, steps, rate
        self.centres = other.compute_increments(steps).mean(axis=1)

    def get_stage(self, step: int) -> Stage:
        stage, other = super().get_stage(step), self._other
        values = get_entry_values(self.model, other.spec.signal, step)
        increments = other.get_cost_weight(step) * values - self.centres[step]
        if step + 1 == self._steps:
            increments += other.compute_remainders(step + 1)[1][stage.successors] - self.centres[-1]
        probabilities = stage.probabilities * np.exp(self._rate * increments)
        return stage._replace(probabilities=set_read_only(probabilities))


class ExponentialMoments:
    """Of the sum `spec`, Z below, under a mixture of interval policies."""

    def __init__(
        self, components: Sequence[tuple[float, IntervalEvaluator]], spec: SumSpec
    ) -> None:
        self._components, self._spec = components, spec
        first = components[0][1]
        self._width = float(np.ptp(TrackedSum(first.form, spec, first.tracked.backend).sum_range))
        self._log_moments: list[float] = []  # at the first few rates

    def bound_probability(self, threshold: float) -> float:
        """An upper bound on ``P(Z >= threshold)``."""
        exponent = self._minimize_bound(lambda rates, logs: (logs - rates * threshold).min())
        return math.exp(min(exponent, 0.0))

    def bound_spectrum(self, spectrum: Spectrum, mean: float) -> float:
        """An upper bound on a spectral risk of Z, given one on its `mean`."""
        masses, weights = spectrum.approximate_by_steps(
            UPPER_SPECTRUM_STEPS, True
        ).to_cvar_mixture()

        def compute_bound(rates: FloatArray, logs: FloatArray) -> float:
            tails = ((logs - np.log(masses)[:, None]) / rates).min(axis=1)
            return float(np.where(masses < 1, tails, mean) @ weights / weights.sum())

        return self._minimize_bound(compute_bound)

    def _minimize_bound(self, compute_bound: Callable[[FloatArray, FloatArray], float]) -> float:
        """Double the rate while that improves a bound, of all rates and log moments so far."""
        best = math.inf
        for count in range(1, len(RELATIVE_RATES) + 1 if self._width else 0):
            rates = RELATIVE_RATES[:count] / self._width
            if count > len(self._log_moments):
                logs = [self._bound_log_moment(part, rates[-1]) for _, part in self._components]
                weights = [weight for weight, _ in self._components]
                self._log_moments.append(float(logsumexp(logs, b=weights)))
            if not (bound := compute_bound(rates, np.array(self._log_moments[:count]))) < best:
                break
            best = float(bound)
        return best

    def _bound_log_moment(self, part: IntervalEvaluator, rate: float) -> float:
        other, policy = TrackedSum(part.form, self._spec, part.tracked.backend), part.policy
        criterion = part.form.criterion
        if isinstance(criterion, FiniteHorizon):
            steps = criterion.steps
        else:
            steps = other.count_remainder_steps(REMAINDER_FRACTION * self._width)
        if not steps:
            return rate * other.sum_range[1]
        tilted, start = _TiltedSum(part.tracked, other, steps, rate), policy.start_level
        unit = max(part.estimate_spacing, 1.0) * policy.grid.unit
        grid = replace(policy.grid, unit=unit, steps=steps, min_start=start, max_start=start)
        backward = BackwardPass(tilted, grid, np.zeros(part.form.term_count), Payoff(1.0))
        mass = float(backward.compute_bound(policy).start_values(start))
        return math.log(mass) + rate * float(tilted.centres.sum())
