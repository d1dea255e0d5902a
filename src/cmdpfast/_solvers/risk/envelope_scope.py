"""Which relaxations of a problem the envelopes solve, and which problems are left to rounding."""

import math
from functools import cached_property

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import BoolArray
from cmdpfast._core.tolerances import LATTICE_RTOL
from cmdpfast._policies.interval_policy import SumSpec
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._risk.certificate import get_signed_limit
from cmdpfast._risk.envelope import reduction
from cmdpfast._transforms.augmentation.size_limits import Lattice

MAX_ACCURATE_TAILS = 3  # a spectrum with more takes the default tolerance of rounding
MAX_FEW_PATHS = 2**10
MIN_EXACT_UNIT = 2.0**-10  # of a limit that is on the rounding grid of a signal with no lattice

MIN_RANGE_RATIO = 0.02
"""The least width of a range that holds a bracket, relative to the expected absolute sum."""


class EnvelopeScope:
    """`problem` is the given one, with the `AlmostSure` constraints that `is_converted` marks."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.is_converted = reduction.convert_to_almost_sure(problem, backend)
        indices = range(len(problem._measures))
        self._is_degenerate = np.array([_is_degenerate(self.problem, k, backend) for k in indices])
        self.has_one_sum = self.find_sum(np.ones_like(self.is_converted)) is not None

    @cached_property
    def may_round(self) -> bool:
        """Whether rounding may resolve a problem that the envelopes leave open."""
        problem = self.problem
        return not self.has_one_sum or any(_can_equal_sum(problem, k) for k in problem._risks)

    @property
    def is_accurate(self) -> bool:
        """Whether envelopes afford a smaller gap than rounding.

        The returns jump at both a `Chance` and an `AlmostSure`, which leaves no second-order error.
        """
        measures = self.problem._measures
        counts = [
            reduction.count_tails([spectrum]) for spectrum in reduction.list_spectra(measures)
        ]
        has_two_jumps = {Chance, AlmostSure} <= set(map(type, measures))
        return max(counts, default=0) <= MAX_ACCURATE_TAILS and not has_two_jumps

    def find_sum(self, is_kept: BoolArray) -> SumSpec | None:
        """The sum on which envelopes solve the relaxation with these constraints, if they do."""
        if self._is_degenerate[np.append(True, is_kept)].any():
            return None
        return reduction.find_common_sum(self.problem, is_kept)


def needs_rounding(problem: Problem, means: ExpectedReturns | None) -> bool:
    """Whether no relaxation on envelopes is worth trying. `means` are the mean relaxation's."""
    return has_narrow_range(problem, means) or _has_many_tails_on_few_paths(problem)


def has_narrow_range(problem: Problem, means: ExpectedReturns | None) -> bool:
    """Whether some constraint needs the exact expectations of a policy with a finite memory."""
    scales = np.zeros(len(problem._measures)) if means is None else means.absolute_returns
    return any(
        c._is_range and c.upper - c.lower <= MIN_RANGE_RATIO * max(abs(c.upper), scale)
        for c, scale in zip(problem.subject_to, scales[1:], strict=True)
    )


def _has_many_tails_on_few_paths(problem: Problem) -> bool:
    """Between two atoms, real thresholds are equally good, so none of their boxes is pruned."""
    tail_count = reduction.count_tails(reduction.list_spectra(problem._measures))
    steps = min(getattr(problem.criterion, "steps", math.inf), math.log2(MAX_FEW_PATHS) + 1)
    return tail_count > 2 and problem.model._dynamics.entry_count**steps <= MAX_FEW_PATHS


def _can_equal_sum(problem: Problem, k: int) -> bool:
    """Whether risk `k` has a threshold or a limit that rounding may place exactly on a likely sum.

    The optimum can jump there, and a continuous envelope never resolves on which side a sum lies.
    """
    risk = problem._risks[k]
    if not k:  # an optimum of 0 acts as such a limit, since it admits no gap
        return True
    limit = risk._threshold if isinstance(risk, Chance) else get_signed_limit(problem, k)
    has_lattice = Lattice.from_risks(problem, risk.signal).base is not None
    return has_lattice or (limit / MIN_EXACT_UNIT).is_integer()


def _is_degenerate(problem: Problem, k: int, backend: Backend) -> bool:
    """Whether measure `k` is a `Chance` that must be 1, or is at an end of its sum's range."""
    if not isinstance(risk := problem._risks.get(k), Chance):
        return False
    threshold = problem._get_tail_sign(k) * risk._threshold
    ends = reduction.compute_sum_range(problem, k, backend)
    return risk.lower == 1 or bool(np.isclose(threshold, ends, LATTICE_RTOL, 0).any())
