"""Limits on the tail of a signal's sum, rather than on its mean.

A spectral risk is the ``integral of phi(u) VaR_u du`` (Acerbi 2002). Here a spectrum is a function
of the tail mass p = 1 - u, so that small tails keep their precision. Its integral from 0, the
*distortion*, is concave and ends at 1.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import to_real_array
from cmdpfast._core.scalar_validation import validate_real
from cmdpfast._problem.constraints import Risk

SEGMENT_TOLERANCE = 1e-13  # the maximum area between a sampled function and one linear segment
MAX_SEGMENTS = 2**18
INTEGRAL_TOLERANCE = 1e-6  # the maximum distance from 1 of an input spectrum's integral


@dataclass(frozen=True, repr=False)
class CVaR(Risk):
    """The mean of the worst ``1 - level`` of the sum, as a constraint or as an objective.

    The worst are the largest with `at_most` or `minimize=`, and the smallest with `at_least` or
    `maximize=`.

    Parameters
    ----------
    signal : str
    level : float
        At least 0, which gives the mean, and below 1.
    at_most, at_least : float, optional
        For a constraint, give one of them.
    discount : float, optional
        As in `Expected`.
    """

    level: float = 0.95

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", validate_level(self.level))
        super().__post_init__()

    @property
    def name(self) -> str:
        return f"CVaR {self.level:g} of {self.signal}{self._discount_suffix}"

    @property
    def _spectrum(self) -> Spectrum:
        return Spectrum.from_cvar(self.level)

    def __repr__(self) -> str:
        return self._format_call(repr(self.signal), level=self.level)


@dataclass(frozen=True, repr=False, eq=False)
class Spectral(Risk):
    """A weighted mean of the sum's quantiles, as a constraint or as an objective.

    Level 1 is the worst outcome: the largest with `at_most` or `minimize=`, and the smallest with
    `at_least` or `maximize=`.

    Parameters
    ----------
    signal : str
    spectrum : callable, sequence or mapping
        The weight of each level from 0 to 1: a function, the heights of equally wide steps, or a
        mapping from the level where each step begins to its height. It must be finite,
        nondecreasing, and integrate to 1.
    at_most, at_least : float, optional
        For a constraint, give one of them.
    discount : float, optional
        As in `Expected`.

    Examples
    --------
    Half the mean and half the CVaR at 0.9:

    >>> Spectral("cost", {0: 0.5, 0.9: 5.5}, at_most=10)
    Spectral('cost', ..., at_most=10.0)
    """

    spectrum: Any = field()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        if not isinstance(self.spectrum, Spectrum):
            object.__setattr__(self, "spectrum", parse_spectrum(self.spectrum))
        super().__post_init__()

    @property
    def name(self) -> str:
        return f"spectral risk of {self.signal}{self._discount_suffix}"

    @property
    def _spectrum(self) -> Spectrum:
        assert isinstance(self.spectrum, Spectrum)
        return self.spectrum

    def __repr__(self) -> str:
        return self._format_call(repr(self.signal), "...")


@dataclass(frozen=True, repr=False)
class Chance(Risk):
    """The probability that the sum passes a threshold, as a constraint or as an objective.

    ``Chance(signal, exceeds=x, at_most=1 - level)`` says that the value at risk is at most x.

    Parameters
    ----------
    signal : str
    exceeds, below : float
        Give one. A sum equal to it does not count.
    at_most, at_least : float, optional
        For a constraint, give one of them.
    discount : float, optional
        As in `Expected`.
    """

    _: KW_ONLY
    exceeds: float | None = None
    below: float | None = None

    def __post_init__(self) -> None:
        if (self.exceeds is None) == (self.below is None):
            found = "neither" if self.below is None else "both"
            raise ValueError(f"Chance requires exactly one of exceeds= and below=, not {found}")
        event = "exceeds" if self.below is None else "below"
        object.__setattr__(self, event, validate_real(self._threshold, event))
        if math.isinf(self._threshold):
            raise ValueError(f"{event} must be finite, not {self._threshold}")
        super().__post_init__()
        for name, limit in self._get_limits().items():
            if not 0 <= limit <= 1:
                raise ValueError(f"{name} must be a probability in [0, 1], not {limit}")

    @property
    def name(self) -> str:
        relation = ">" if self.below is None else "<"
        return f"P({self.signal} {relation} {self._threshold:.6g}){self._discount_suffix}"

    @property
    def _threshold(self) -> float:
        threshold = self.exceeds if self.below is None else self.below
        assert threshold is not None
        return threshold

    @property
    def _is_increasing(self) -> bool:
        return self.below is None

    def __repr__(self) -> str:
        return self._format_call(repr(self.signal), exceeds=self.exceeds, below=self.below)


@dataclass(frozen=True, repr=False)
class AlmostSure(Risk):
    """The worst sum of positive probability, as a constraint or as an objective.

    Parameters
    ----------
    signal : str
    at_most, at_least : float, optional
        For a constraint, give one of them.
    discount : float, optional
        As in `Expected`.
    """

    @property
    def name(self) -> str:
        return f"worst {self.signal}{self._discount_suffix}"

    def __repr__(self) -> str:
        return self._format_call(repr(self.signal))


def validate_level(input_level: Any) -> float:
    level = validate_real(input_level, "level")
    if not 0 <= level < 1:
        hint = "for the worst 5% it is 0.95, and for the worst case use AlmostSure"
        raise ValueError(f"level must be in [0, 1), not {level}; {hint}")
    return level


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Piecewise linear: segment i runs from `first[i]` at `edges[i]` to `last[i]` at the next."""

    edges: FloatArray
    first: FloatArray
    last: FloatArray

    @classmethod
    def from_steps(cls, edges: FloatArray, heights: FloatArray) -> Spectrum:
        nonempty = np.diff(edges) > 0
        return cls(np.append(0.0, edges[1:][nonempty]), heights[nonempty], heights[nonempty])

    @classmethod
    def from_cvar(cls, level: float) -> Spectrum:
        return cls.from_steps(np.array([0, 1 - level, 1]), np.array([1 / (1 - level), 0]))

    @property
    def is_piecewise_constant(self) -> bool:
        return bool((self.first == self.last).all())

    def evaluate_density(self, masses: FloatArray) -> FloatArray:
        segment, offset = self._find_segments(masses)
        slopes = (self.last - self.first) / np.diff(self.edges)
        return np.asarray(self.first[segment] + slopes[segment] * offset)

    def evaluate_distortion(self, masses: FloatArray) -> FloatArray:
        """The integral of the spectrum from 0 to each of the tail `masses`."""
        segment, offset = self._find_segments(masses)
        cumulative = np.append(0.0, (np.diff(self.edges) * (self.first + self.last) / 2).cumsum())
        mean_heights = (self.first[segment] + self.evaluate_density(masses)) / 2
        return np.asarray(cumulative[segment] + offset * mean_heights)

    def to_cvar_mixture(self) -> tuple[FloatArray, FloatArray]:
        """A step spectrum as a mixture of CVaRs: ascending tail masses, and their weights."""
        masses = self.edges[1:]
        weights = masses * (self.first - np.append(self.first[1:], 0.0))
        return masses[weights > 0], weights[weights > 0]

    def approximate_by_steps(self, step_count: int, above: bool) -> Spectrum:
        """A step spectrum whose risk bounds this one's from above if `above`, else from below."""
        if self.is_piecewise_constant:
            return self
        knots = np.array([0.0, 1.0])
        for _ in range(step_count - 1):
            intersections, gaps = self._intersect_tangents(knots)
            knots = np.unique(np.append(knots, intersections[gaps.argmax()]))
        if not above:
            return self.interpolate_distortion(knots)
        edges = np.concatenate([[0], self._intersect_tangents(knots)[0], [1]])
        return self.from_steps(edges, self.evaluate_density(knots))

    def interpolate_distortion(self, knots: FloatArray) -> Spectrum:
        """The step spectrum of the chords between `knots` from 0 to 1. Its risk is no larger."""
        return self.from_steps(knots, np.diff(self.evaluate_distortion(knots)) / np.diff(knots))

    def _intersect_tangents(self, knots: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Where the distortion's tangents at adjacent knots meet, and how far above the chord."""
        slopes, widths = self.evaluate_density(knots), np.diff(knots)
        chords, drops = np.diff(self.evaluate_distortion(knots)) / widths, -np.diff(slopes)
        fractions = np.divide(chords - slopes[1:], drops, out=0 * drops, where=drops > 0).clip(0, 1)
        return knots[:-1] + fractions * widths, fractions * widths * (slopes[:-1] - chords)

    def _find_segments(self, masses: FloatArray) -> tuple[Any, FloatArray]:
        segment = self.edges[1:-1].searchsorted(masses, "right")
        return segment, np.minimum(masses, 1.0) - self.edges[segment]


def parse_spectrum(spectrum: Any) -> Spectrum:
    """From a function of the level, a mapping from levels to heights, or equally wide steps."""
    if callable(spectrum):
        edges, heights = _sample_spectrum(spectrum)
        first, last = heights[:-1], heights[1:]
    else:
        levels, heights = _parse_steps(spectrum)
        edges, first, last = 1 - np.append(levels, 1.0)[::-1], heights[::-1], heights[::-1]
    heights = np.column_stack([first, last]).ravel()
    if not np.isfinite(heights).all() or heights.min() < 0:
        span = f"its values range from {heights.min():g} to {heights.max():g}"
        raise ValueError(f"spectrum must be finite and nonnegative at every level; {span}")
    if (np.diff(heights) > 1e-12 * heights.max()).any():
        raise ValueError("spectrum must be nondecreasing in the level; 1 is the worst outcome")
    total = float(np.diff(edges) @ (first + last)) / 2
    if abs(total - 1) > INTEGRAL_TOLERANCE:
        raise ValueError(f"spectrum must integrate to 1, not {total:.8g}; normalize it")
    return Spectrum(edges, first / total, last / total)


def _parse_steps(spectrum: Any) -> tuple[FloatArray, FloatArray]:
    """The level at which each step begins, and its height."""
    is_mapping = isinstance(spectrum, Mapping)
    values = list(spectrum.values()) if is_mapping else spectrum
    heights = to_real_array(values, "the spectrum").astype(float)
    if heights.ndim != 1 or not len(heights):
        sequence = "a list of the heights of equal-width steps"
        mapping = "a mapping from the level where each step begins to its height"
        raise ValueError(f"spectrum must be a function of the level, {sequence}, or {mapping}")
    if not is_mapping:
        return np.arange(len(heights)) / len(heights), heights
    keys = [validate_real(level, "a level") for level in spectrum]
    steps = {0.0: 0.0} | dict(zip(keys, heights, strict=True))
    if min(steps) < 0 or max(steps) >= 1:
        span = f"they range from {min(steps)} to {max(steps)}"
        raise ValueError(f"spectrum keys must be levels in [0, 1); {span}")
    levels, heights = np.array(sorted(steps.items())).T
    return levels, heights


def _sample_spectrum(function: Callable[[float], float]) -> tuple[FloatArray, FloatArray]:
    """Tail masses and heights, bisected until linear interpolation meets SEGMENT_TOLERANCE."""

    def evaluate_at(masses: FloatArray) -> FloatArray:
        return np.array([float(function(1 - mass)) for mass in masses.tolist()])

    edges = np.linspace(0, 1, 257)
    heights, left = evaluate_at(edges), np.arange(256)  # the left edges of unconverged segments
    while len(left) and len(edges) < MAX_SEGMENTS and np.isfinite(heights).all():
        right = left + 1
        midpoints, widths = (edges[left] + edges[right]) / 2, edges[right] - edges[left]
        midpoint_heights = evaluate_at(midpoints)
        errors = np.abs(midpoint_heights - (heights[left] + heights[right]) / 2) * widths
        edges = np.insert(edges, right, midpoints)
        heights = np.insert(heights, right, midpoint_heights)
        bisected = (left + np.arange(len(left)))[(errors > SEGMENT_TOLERANCE) & (widths > 1e-15)]
        left = np.column_stack([bisected, bisected + 1]).ravel()
    return edges, heights
