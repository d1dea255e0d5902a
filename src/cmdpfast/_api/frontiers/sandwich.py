"""Sandwich approximation of a concave curve (Burkard, Hamacher and Rote, 1991).

Chords between samples bound the curve from below, and tangents y_i + gap_i + slope_i (x - x_i) from
above. y is the objective, signed so that more is better; x is the budget, so that more is looser.
"""

import math
from collections.abc import Callable

import numpy as np

from cmdpfast._api.frontiers.samplers import ENDPOINT_RTOL, ROUNDOFF_RTOL, Sample, Sampler
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray

SAMPLE_GAP_FRACTION, TARGET_GAP_FRACTION = 0.2, 0.9
"""Fractions of the tolerance: for one sample's duality gap, and for the target gap of a split."""

CORNER_GAP_FRACTION = 0.3
"""A split that leaves less of the target gap on one side indicates a corner. Even steps in the
slope would find that corner again, so the next split is at the chord's slope."""

MAX_SUBINTERVALS = 12  # an interval that needs more is bisected first, as its curvature may vary
COARSE_PASS_RTOLS = (1e-2, 9e-5)  # the whole curve reaches these first, in case of a timeout


class Sandwich:
    """Refines both bounds to `rtol` times the range of values; with 0, to every breakpoint."""

    def __init__(self, sampler: Sampler, rtol: float) -> None:
        self.sampler = sampler
        self.samples: list[Sample] = []  # by decreasing slope, so by increasing x up to roundoff
        self._rtol = rtol
        self._value_range = self._budget_range = 0.0  # the range of values is a lower bound

    def close_gaps(self, context: SolveContext, should_stop: Callable[[], bool]) -> None:
        """Refine to the tolerance. After the coarse passes, stop early if `should_stop()`."""
        self.samples = self._sample_endpoints()
        self._budget_range = self.samples[-1].x - self.samples[0].x
        self._narrow_endpoints()
        for rtol in COARSE_PASS_RTOLS:
            self._report_gap(context)
            bisection_gap = MAX_SUBINTERVALS**2 * self._target_gap
            self._refine_intervals(max(rtol * self._value_range, bisection_gap), lambda: False)
            for end in self.samples[0], self.samples[-1]:
                self._update_value_range(end)
        self._report_gap(context)
        self._refine_intervals(self._rtol * self._value_range, should_stop)

    def _report_gap(self, context: SolveContext) -> None:
        """Show the largest gap, relative to the range of values, on the progress bar."""
        gaps = (self._compute_open_gap(k, 0.0) for k in range(len(self.samples) - 1))
        if self._value_range:
            context.record_progress(0, max(gaps, default=0.0) / self._value_range)

    def _sample_endpoints(self) -> list[Sample]:
        return self.sampler.sample_endpoints()

    def _narrow_endpoints(self) -> None:
        """Sample near the ends, whose policies optimise only one of x and y."""
        self._estimate_value_range(0)
        self._estimate_value_range(-1)
        self.samples[-1:-1] = self._sample_near_peak() if self._value_range else []

    def _sample_near_peak(self) -> list[Sample]:
        """Among the unconstrained optima, one with the smallest budget use, if that may differ."""
        ends, last = self.samples[-2:], len(self.samples) - 2
        is_open = self._rtol and ends[-1].slope == 0 and self._compute_open_gap(last, 0.0)
        return [self.sampler.sample_between(ends, 1e-7, 0.0)] if is_open else []

    @property
    def _target_gap(self) -> float:
        return TARGET_GAP_FRACTION * self._rtol * self._value_range

    def _refine_intervals(self, max_gap: float, should_stop: Callable[[], bool]) -> None:
        """Leave no gap above `max_gap`, by steps that suit the final tolerance."""
        target_gap, is_smooth = self._target_gap, True
        k = len(self.samples) - 2  # going from right to left keeps each solve close to the last
        while k >= 0 and not should_stop():
            if gap := self._compute_open_gap(k, max_gap):
                subinterval_count = math.sqrt(gap / target_gap) if target_gap else math.inf
                is_uniform = is_smooth and 2 < subinterval_count <= MAX_SUBINTERVALS
                self._split_interval(k, 1 / math.ceil(subinterval_count) if is_uniform else None)
                min_gap = CORNER_GAP_FRACTION * target_gap
                is_smooth = all(self._compute_open_gap(j, min_gap) for j in (k, k + 1))
            k += 1 if gap else -1

    def _update_value_range(self, end: Sample) -> None:
        """Raise the lower bound on the range of values, by the tangents at the budget of `end`."""
        tangents = (sample.evaluate_tangent(end.x) for sample in self.samples)
        upper_bound = end.y if end.is_optimal else min(tangents)
        max_y = max(sample.y for sample in self.samples)
        self._value_range = max(self._value_range, max_y - upper_bound)

    def _estimate_value_range(self, side: int) -> None:
        """Refine the value at ``samples[side]`` until the bound on the range of values is tight."""
        end = self.samples[side]
        max_y = max(sample.y for sample in self.samples)
        while True:
            self._update_value_range(end)
            k = len(self.samples) - 2 if side else 0
            is_tight = self._value_range >= 0.8 * (max_y - end.y)
            if is_tight or not self._compute_open_gap(k, 0.2 * self._value_range):
                return
            self._split_interval(k, None)

    def _split_interval(self, k: int, fraction: float | None) -> None:
        ends, slack = self.samples[k : k + 2], SAMPLE_GAP_FRACTION * self._rtol * self._value_range
        self.samples.insert(k + 1, self.sampler.sample_between(ends, fraction, slack))

    def _compute_open_gap(self, k: int, tolerance: float) -> float:
        """The gap between samples k and k + 1, or 0 if it is small enough or can get no smaller."""
        if k < 0:
            return 0.0
        left, right = self.samples[k : k + 2]
        if right.x - left.x <= self._compute_min_width(left, right):
            return 0.0
        slope = left.compute_chord_slope(right)
        margin = ROUNDOFF_RTOL * abs(slope)
        if not right.slope + margin < slope < left.slope - margin:
            return 0.0
        x = left.intersect_tangents(right)
        chord_y = left.y + slope * (x - left.x)
        gap = min(left.evaluate_tangent(x), right.evaluate_tangent(x)) - chord_y
        roundoff = max(left.gap, right.gap) + _estimate_roundoff(left, right, slope)
        return gap if gap > max(tolerance, 2 * roundoff) else 0.0

    def _compute_min_width(self, left: Sample, right: Sample) -> float:
        """The width below which an interval is not split."""
        scale = max(left.x_scale, right.x_scale)
        roundoff = ROUNDOFF_RTOL * scale
        for end in self.samples[0], self.samples[-1]:
            if self._rtol and not end.is_optimal and end in (left, right):
                return max(ENDPOINT_RTOL * min(end.x_scale, self._budget_range), roundoff)
        may_jump = left.may_jump or right.may_jump
        return 1e-8 * max(scale, self._budget_range) if may_jump else roundoff

    def find_breakpoints(self) -> list[Sample]:
        """The inner curve's breakpoints: the upper concave hull of the samples and both tails."""
        samples = list(self.samples)
        for side, inward in (0, 1), (-1, -1):
            while len(samples) > 1 and not samples[side].is_optimal:
                end, inner = samples[side], samples[side + inward]
                if inward * (inner.x - end.x) > self._compute_min_width(end, inner):
                    break
                del samples[side]
        hull: list[Sample] = []
        for sample in sorted(samples, key=lambda sample: sample.x):
            if hull and sample.x - hull[-1].x <= ROUNDOFF_RTOL * sample.x_scale:
                if sample.y <= hull[-1].y:
                    continue
                hull.pop()
            while len(hull) > 1:
                if not _is_below_line(hull[-1], hull[-2], hull[-2].compute_chord_slope(sample), 1):
                    break
                hull.pop()
            hull.append(sample)
        for side, inner_side in (-1, -2), (0, 1):
            slope = self.sampler.tail_slopes[side]
            while len(hull) > 1 and _is_below_line(hull[side], hull[inner_side], slope, 1e3):
                del hull[side]
        return hull

    def compute_outer_curve(self, breakpoints: list[Sample], x: FloatArray) -> FloatArray:
        """(2, corners) The minimum of the tangents, over the breakpoints' budgets `x`."""
        # An end whose value jumps is no part of the curve that the tangents bound.
        has_segment = len(breakpoints) > 1
        start = x[1 if has_segment and self._is_jump(breakpoints[0], breakpoints[1]) else 0]
        stop = x[-2 if has_segment and self._is_jump(breakpoints[-1], breakpoints[-2]) else -1]
        return _compute_lower_envelope(self.samples, start, stop)

    def _is_jump(self, end: Sample, inner: Sample) -> bool:
        return end.may_jump and abs(inner.x - end.x) <= self._compute_min_width(end, inner)


def _compute_lower_envelope(samples: list[Sample], start: float, stop: float) -> FloatArray:
    """(2, corners) The minimum of the samples' tangents, from `start` to `stop`."""
    lines: list[tuple[float, Sample]] = []  # each with the x at which it becomes the minimum
    for sample in sorted(samples, key=lambda line: (-line.slope, line.evaluate_tangent(start))):
        if math.isinf(sample.slope) or (lines and lines[-1][1].slope == sample.slope):
            continue
        while lines:
            last_x, last = lines[-1]
            if sample.evaluate_tangent(last_x) > last.evaluate_tangent(last_x):
                break
            lines.pop()
        x = last.find_crossing(sample, last_x) if lines else start
        if lines and x <= last_x:  # three lines through one point, within rounding
            x = lines.pop()[0]
        if not lines or x < stop:
            lines.append((x, sample))
    if not lines:  # a single point
        return np.array([[start], [samples[0].y + samples[0].gap]])
    if stop > start:
        lines.append((stop, lines[-1][1]))
    return np.array([(x, sample.evaluate_tangent(x)) for x, sample in lines]).T


def _estimate_roundoff(first: Sample, second: Sample, slope: float) -> float:
    x_scale = max(first.x_scale, second.x_scale)
    return ROUNDOFF_RTOL * (max(first.y_scale, second.y_scale) + abs(slope) * x_scale)


def _is_below_line(sample: Sample, origin: Sample, slope: float, roundoff_factor: float) -> bool:
    """Whether a sample is at most roundoff above a nonvertical line through `origin`."""
    rise = sample.y - origin.y - slope * (sample.x - origin.x)
    roundoff = roundoff_factor * _estimate_roundoff(sample, origin, slope)
    return math.isfinite(slope) and rise <= roundoff
