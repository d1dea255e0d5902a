"""The distribution of a sum under an interval policy: an estimate, with brackets on request."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cmdpfast._backends.runtime import run_job
from cmdpfast._core.array_types import Bracket
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.constraints import Risk
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import Chance
from cmdpfast._results.evaluation import build_interval_mixture
from cmdpfast._risk.discrete_distribution import Distribution
from cmdpfast._risk.envelope.evaluation import IntervalMixture
from cmdpfast._simulation.simulation import simulate

SAMPLE_COUNT = 2**17  # for a sum that the policy does not track
QUANTILE_STEP, QUANTILE_GROWTH = 2.0**-10, 4  # the first is relative to the estimate's range

ONE_SIDED_MASSES = np.array([1e-4, 1e-3, 0.003, 0.01, 0.025, *np.arange(1, 20) / 20])
"""The tail probabilities at which a one-sided bound takes its values."""


@dataclass(frozen=True, eq=False)
class IntervalDistribution:
    """The distribution of the objective's sum."""

    problem: Problem
    policy: BasePolicy
    threads: int | None

    def estimate_distribution(self) -> Distribution:
        return self._estimate._attach_bounds(self)

    @cached_property
    def _estimate(self) -> Distribution:
        estimate = self._run_job(lambda mixture: mixture.estimate_distribution())
        if estimate is None:
            sampled = simulate(
                self.problem, self.policy, episodes=SAMPLE_COUNT, rng=0, threads=self.threads
            )
            estimate = Distribution.of_samples(sampled.value.samples)
        return estimate

    def bound_distribution(self, direction: int) -> Distribution:
        """A distribution whose quantiles are beyond the true ones in `direction`."""
        estimate = self._estimate
        thresholds = np.unique(
            [
                direction * estimate._compute_quantile(1 - mass, direction)
                for mass in ONE_SIDED_MASSES
            ]
        )

        def bound_masses(mixture: IntervalMixture) -> Distribution:
            worst = max(direction * end for end in mixture.compute_sum_range(0))
            tails = [_bound_tail(mixture, direction, 1, threshold) for threshold in thresholds]
            masses = -np.diff(np.minimum.accumulate([1.0, *tails, 0.0]))
            return Distribution(direction * np.append(thresholds, worst), masses)

        return self._run_job(bound_masses)._attach_bounds(self)

    def bracket_risk(self, risk: Risk, side: int) -> Bracket:
        return self._run_job(lambda mixture: mixture.bracket_objective_risk(risk, side))

    def bracket_quantile(self, level: float, side: int) -> Bracket:
        """Step away from the estimate until a bound on the tail confirms each end."""
        estimate = self._estimate
        centre = side * estimate._compute_quantile(level, side)

        def find_end(sign: int, mixture: IntervalMixture) -> float:
            limit = sign * max(sign * side * end for end in mixture.compute_sum_range(0))
            step = QUANTILE_STEP * (float(np.ptp(estimate.values)) or abs(limit - centre))
            while step < sign * (limit - centre):
                if (
                    sign * (_bound_tail(mixture, side, sign, centre + sign * step) - (1 - level))
                    < 0
                ):
                    return centre + sign * step
                step *= QUANTILE_GROWTH
            return limit

        low, high = sorted(side * self._run_job(partial(find_end, sign)) for sign in (-1, 1))
        return low, high

    def _run_job[Result](self, compute: Callable[[IntervalMixture], Result]) -> Result:
        return run_job(
            lambda context: compute(
                build_interval_mixture(self.problem, self.policy, context.backend)
            ),
            self.threads,
        )


def _bound_tail(mixture: IntervalMixture, side: int, sign: int, threshold: float) -> float:
    """An upper (`sign` 1) or lower bound on the probability that ``side * sum > threshold``."""
    chance = Chance("", exceeds=threshold) if side > 0 else Chance("", below=-threshold)
    return mixture.bound_risk(0, chance, 1, sign, mixture.bounds.estimate_spacing, 0.0)
