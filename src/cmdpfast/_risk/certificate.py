"""Certificates of dual bounds for problems with risk measures."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cmdpfast._certification.certificate import Certificate
from cmdpfast._core.array_types import BoolArray, FloatArray, LevelArray
from cmdpfast._core.tolerances import VERIFY_RTOL
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance

type Box = LevelArray  # (thresholds, 2) The minimum and maximum level of each threshold


@dataclass(frozen=True)
class Grid:
    """The discretization parameters of a problem with risk measures."""

    units: Mapping[str, float]  # of each signal that has a risk
    lattices: tuple[str, ...]  # the signals that their units represent exactly
    steps: int  # the truncation horizon of a discounted sum; 0 under `Total`
    pieces: int  # of the step function that approximates a smooth spectrum
    reach: tuple[float, ...]  # by measure: the maximum risk, times its side, that thresholds cover


@dataclass(frozen=True, eq=False)
class Cover:
    """A dual bound for every policy whose thresholds lie in `box`."""

    box: Box
    certificate: Certificate  # only weights, except under `Total`
    resolution: float = 0.0
    """If positive, the certificate's values are those of the last cell of `LevelRelaxation`, which
    rounds the others up to multiples of this. If 0, they are those of the whole product."""


@dataclass(frozen=True, eq=False)
class RiskCertificate(Certificate):
    """The Lagrangian weights of each backward pass, with the box of thresholds that it bounds.

    Attributes
    ----------
    weights : (1 + constraints,) ndarray
        The Lagrangian weights at the selected thresholds.
    grid, covers
        The discretization, and one certificate for each box of thresholds.
    """

    grid: Grid | None = field(default=None, repr=False)
    covers: tuple[Cover, ...] = field(default=(), repr=False)


@dataclass(frozen=True, eq=False)
class EnvelopeCover:
    """A dual bound, at every anchor, for the threshold offsets in `box`."""

    box: FloatArray  # (tails, 2)
    certificate: Certificate  # only weights
    unit: float  # of the pass's nodes
    steps: int
    uses_chords: bool = False  # in one pass, and not a pass for each vertex of the box


@dataclass(frozen=True, eq=False)
class EnvelopeCertificate(RiskCertificate):
    """The Lagrangian weights of each pass over a real-valued sum, with the thresholds it bounds.

    The passes are of a relaxation. It keeps the constraints in the mask `is_kept`, and replaces
    each distortion by its chords between `tail_masses`. None keeps all constraints, or all tails.
    """

    envelopes: tuple[EnvelopeCover, ...] = field(default=(), repr=False)
    is_kept: BoolArray | None = field(default=None, repr=False)
    tail_masses: FloatArray | None = field(default=None, repr=False)


def derive_brackets(
    problem: Problem, certificate: Certificate, bound: float, value: float
) -> FloatArray:
    """(measures, 2) What a dual `bound` proves about a feasible policy of at least `value`.

    Both are of the objective times its sense. The gap between them bounds each multiplier times
    its constraint's slack (complementary slackness), in whichever pass covers the policy.
    """
    brackets = np.tile([-np.inf, np.inf], (len(problem._measures), 1))
    brackets[0] = np.sort(problem._sense * np.array([-np.inf, bound]))
    weights = [certificate.weights]
    if isinstance(certificate, RiskCertificate):
        covers = certificate.envelopes if isinstance(certificate, EnvelopeCertificate) else ()
        weights = [cover.certificate.weights for cover in covers]
    # The bound on a probability may be the trivial one, which has no multipliers.
    if not weights or isinstance(problem.objective, Chance):
        return brackets
    gap = max(bound - value, 0.0) + VERIFY_RTOL * abs(bound)
    for k, constraint in enumerate(problem.subject_to, 1):
        # A pass charges the limit of an `AlmostSure`, not the worst sum. The feasibility of a range
        # depends on both ends of its bracket, so neither may assume it.
        if isinstance(constraint, AlmostSure) or constraint._is_range:
            continue
        if (multiplier := -max(row[k] for row in weights)) > 0:
            brackets[k, 0] = constraint.upper - gap / multiplier
        if (multiplier := min(row[k] for row in weights)) > 0:
            brackets[k, 1] = constraint.lower + gap / multiplier
    return brackets


def find_excluding_constraints(certificate: Certificate) -> BoolArray:
    """The mask of constraints that provably exclude actions, and so have infinite multipliers."""
    covers = certificate.covers if isinstance(certificate, RiskCertificate) else ()
    parts = [certificate, *(cover.certificate for cover in covers)]
    is_excluding: BoolArray = np.isinf([part.prices() for part in parts]).any(axis=0)
    return is_excluding


def get_conservative_index(problem: Problem, k: int) -> int:
    """The index (0 or 1) of the conservative end of the bracket of risk measure `k`."""
    return int((problem._get_tail_sign(k) > 0) == problem._risks[k]._is_increasing)


def get_signed_limit(problem: Problem, k: int) -> float:
    """The limit of risk constraint `k`, signed so that a larger sum is worse."""
    return problem._risks[k]._get_signed_limit(problem._get_tail_sign(k))


def normalize_violation[Bound: (float, FloatArray)](weights: FloatArray, bound: Bound) -> Bound:
    """``bound / |weights|_1``: minus the proven violation, if the objective's weight is 0."""
    return bound / (float(abs(weights).sum()) or 1.0)
