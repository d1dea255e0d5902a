"""Functions of the final level, whose expectations are risks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmdpfast._core.array_types import FloatArray

type Terms = tuple[tuple[float, float], ...]  # the position and the coefficient of each


@dataclass(frozen=True)
class Payoff:
    """``constant + slope y + sum_k c_k (y - h_k)+ + sum_k d_k [y > s_k]``.

    Its bounds hold whether a step includes its position or not.
    """

    constant: float = 0.0
    slope: float = 0.0
    hinges: Terms = ()
    steps: Terms = ()

    @classmethod
    def from_tail(cls, mass: float, threshold: float, low: float, high: float) -> Payoff:
        """``t + (y - t)+ / mass``, whose least expectation over t is a CVaR, relaxed over a range.

        For t from `low` to `high`, ``(y - t)+`` is below its interpolation in t by at most a
        parabola in y. Less a trapezoid above that, the payoffs at the two ends bound those of
        every t between them, with an error of second order (Rockafellar and Uryasev 2000).
        """
        hinges, quarter = [(threshold, 1.0)], (high - low) / 4
        if quarter:
            hinges += [(low, -1.0), (low + quarter, 1.0), (high - quarter, 1.0), (high, -1.0)]
        return cls(threshold) + 1 / mass * cls(hinges=tuple(hinges))

    @classmethod
    def from_points(cls, levels: FloatArray, values: FloatArray, right_slope: float) -> Payoff:
        """The interpolant of ascending points, constant to their left."""
        slopes = np.concatenate([[0], np.diff(values) / np.diff(levels), [right_slope]])
        hinges = zip(levels.tolist(), np.diff(slopes).tolist(), strict=True)
        return cls(float(values[0]), hinges=tuple(hinges))

    def compose_affine(self, sign: int, offset: float) -> Payoff:
        """The function ``f(sign y + offset)`` of y."""
        hinges = tuple((sign * (position - offset), c) for position, c in self.hinges)
        steps = tuple((sign * (position - offset), sign * d) for position, d in self.steps)
        if sign > 0:
            return Payoff(self.constant + self.slope * offset, self.slope, hinges, steps)
        # (h - y)+ = (y - h)+ + h - y, and likewise a step becomes its complement.
        constant = self.constant + self.slope * offset + sum(h * c for h, c in hinges)
        constant += sum(height for _, height in self.steps)
        return Payoff(constant, -self.right_slope, hinges, steps)

    def __add__(self, other: Payoff) -> Payoff:
        constant, slope = self.constant + other.constant, self.slope + other.slope
        return Payoff(constant, slope, self.hinges + other.hinges, self.steps + other.steps)

    def __rmul__(self, factor: float) -> Payoff:
        if not factor:
            return Payoff()
        hinges, steps = (
            tuple((position, factor * coefficient) for position, coefficient in terms)
            for terms in (self.hinges, self.steps)
        )
        return Payoff(factor * self.constant, factor * self.slope, hinges, steps)

    @property
    def knots(self) -> list[float]:
        return [position for position, _ in self.hinges + self.steps]

    @property
    def right_slope(self) -> float:
        return self.slope + sum(coefficient for _, coefficient in self.hinges)

    def compute_majorant(self, first: int, last: int, unit: float) -> FloatArray:
        """Values at nodes `first` to `last` whose interpolant is nowhere below the payoff."""
        nodes = np.arange(first, last + 1.0)
        values = self.constant + self.slope * unit * nodes
        coefficients = defaultdict[float, float](float)
        for position, coefficient in self.hinges:  # those at one position may cancel
            coefficients[position] += coefficient
        for position, coefficient in coefficients.items():
            distances = nodes - position / unit
            values += coefficient * unit * distances.clip(0)
            if coefficient < 0:  # the chord passes below a concave kink
                fraction = position / unit % 1
                values[abs(distances) < 1] -= coefficient * unit * fraction * (1 - fraction)
        for position, height in self.steps:
            node = position / unit
            first_node = math.floor(node) if height > 0 else math.ceil(node) + 1
            values[nodes >= first_node] += height
        return values


@dataclass(frozen=True, eq=False)
class LevelFunction:
    """A function of the level that is linear between `levels`, and affine beyond them."""

    levels: FloatArray
    values: FloatArray
    left_slope: float
    right_slope: float

    @classmethod
    def from_maximum(cls, functions: Sequence[LevelFunction]) -> LevelFunction:
        """A function above all of `functions`, which share their slopes."""
        levels = np.unique(np.concatenate([function.levels for function in functions]))
        values = np.array([function(levels) for function in functions]).max(axis=0)
        return cls(levels, values, functions[0].left_slope, functions[0].right_slope)

    def __call__(self, levels: FloatArray | float) -> FloatArray:
        below = np.minimum(levels - self.levels[0], 0)
        above = np.maximum(levels - self.levels[-1], 0)
        inside = np.interp(levels, self.levels, self.values)
        return np.asarray(inside + self.left_slope * below + self.right_slope * above)

    def __rmul__(self, factor: float) -> LevelFunction:
        slopes = factor * self.left_slope, factor * self.right_slope
        return LevelFunction(self.levels, self.values * float(factor), *slopes)

    def reflect_argument(self, slope: float, constant: float) -> LevelFunction:
        """The function ``f(-x) + slope x + constant`` of x."""
        levels = np.negative(self.levels[::-1])
        values: FloatArray = self.values[::-1] + levels * slope + constant
        return LevelFunction(levels, values, slope - self.right_slope, slope - self.left_slope)
