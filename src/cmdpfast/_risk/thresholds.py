"""Each risk as the expected payoff of the final level, for given thresholds.

For a tail of mass q, ``CVaR = min_t E[t + (y - t)+ / q]`` (Rockafellar and Uryasev, 2000), and the
worst case is the limit as q goes to 0. A spectrum is a mixture of such tails. Over a box of
thresholds from l to u, ``max(y, l) + (1 / q - 1) (y - u)+`` is the minimum payoff, and so gives a
bound. Thresholds and y are levels, signed so that larger is worse.

A threshold that is alone on its axis is *shiftable*. Since ``(y - (t - d))+ = ((y + d) - t)+``,
lowering it is equivalent to starting higher, so the value function at the maximum thresholds of a
box bounds every lower threshold too.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray, LevelArray, Window
from cmdpfast._core.tolerances import EPSILON, LATTICE_RTOL
from cmdpfast._problem.constraints import Risk
from cmdpfast._problem.criteria import Total
from cmdpfast._problem.discretisation import CostDiscretizer, floor_to_level, get_window_shape
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import Chance, CVaR, Spectral
from cmdpfast._risk.certificate import Box, Grid
from cmdpfast._risk.discrete_distribution import is_beyond_threshold
from cmdpfast._transforms.augmentation.augmented_dp import INFINITE_LEVEL, Marginal

type Ranges = dict[CostDiscretizer, LevelArray]  # the minimum and maximum final level of each axis


@dataclass(frozen=True, eq=False)
class RiskTerm:
    """One risk measure, as a function of one discretizer's level."""

    index: int  # among the problem's measures
    risk: Risk
    axis: int
    unit: float  # of the discretizer
    side: int
    mean_weight: float  # the weight of the expectation
    thresholds: range

    @property
    def level_sign(self) -> int:
        """The sign that converts a level to y."""
        return self.side if self.unit > 0 else -self.side

    @property
    def signed_unit(self) -> float:
        """The size of one unit of y, in the signal's units."""
        return self.side * abs(self.unit)


def build_discretizers(problem: Problem, grid: Grid, conservative: bool) -> list[CostDiscretizer]:
    """The discretizer of each risk: it rounds to worse sums if `conservative`, else to better."""
    discretizers = []
    for k, risk in problem._risks.items():
        signal, sign = risk.signal, problem._get_tail_sign(k) * (1 if conservative else -1)
        if is_exact := signal in grid.lattices:
            # Risks on one lattice share a discretizer, whose levels rise as the first gets worse.
            first = min(j for j, other in problem._risks.items() if other.signal == signal)
            sign = problem._get_tail_sign(first)
        unit = sign * grid.units[signal]
        discretizers.append(CostDiscretizer(signal, unit, problem._get_discount(k), is_exact))
    return discretizers


class Thresholds:
    def __init__(self, problem: Problem, grid: Grid, conservative: bool, ranges: Ranges) -> None:
        self.risk_terms: list[RiskTerm] = []
        self.axis_count, self._initial = len(ranges), problem.model.initial
        self.min_uncovered_risk = np.full(len(problem._measures), math.inf)
        """By measure: the minimum risk, times its side, of a policy outside the root box."""
        tails: list[tuple[float, float, int, int]] = []
        discretizers = build_discretizers(problem, grid, conservative)
        for (k, risk), discretizer in zip(problem._risks.items(), discretizers, strict=True):
            side = problem._get_tail_sign(k)
            masses, weights = _split_into_tails(risk, grid, conservative)
            is_tail = masses < 1
            indices = range(len(tails), len(tails) + int(is_tail.sum()))
            axis, mean_weight = list(ranges).index(discretizer), float(weights[~is_tail].sum())
            term = RiskTerm(k, risk, axis, discretizer.unit, side, mean_weight, indices)
            self.risk_terms.append(term)
            levels = term.level_sign * ranges[discretizer]
            for mass, weight in zip(masses[is_tail], weights[is_tail], strict=True):
                fraction = float(weights @ np.minimum(1, mass / masses)) if mass else 1.0
                ends = self._compute_range(term, mass, fraction, grid.reach[k], levels)
                tails.append((mass, weight, *ends))
        self.masses, self.weights = np.array([tail[:2] for tail in tails]).reshape(-1, 2).T
        self._terms = [term for term in self.risk_terms for _ in term.thresholds]
        self.units = np.array([abs(term.unit) for term in self._terms])
        root = np.array([t[2:] for t in tails], np.int64).reshape(-1, 2)
        self.is_capped_by_objective = self.min_uncovered_risk[0] < math.inf and any(
            self._terms[j].index and not self._terms[i].index and root[i, 1] < root[j, 1]
            for j, i in self._ordered_pairs
        )
        """Whether the objective's partial range truncates that of a constraint's threshold."""
        self.root = self._tighten_box(root)
        axes = [term.axis for term in self.risk_terms]
        # Under `Total` a worst-case limit removes rows from the product, so it cannot shift.
        can_shift = (self.masses > 0) | (not isinstance(problem.criterion, Total))
        is_alone = [axes.count(term.axis) == len(term.thresholds) == 1 for term in self._terms]
        self.shiftable = [j for j in range(len(tails)) if is_alone[j] and can_shift[j]]

    def _compute_range(
        self, term: RiskTerm, mass: float, fraction: float, reach: float, levels: LevelArray
    ) -> tuple[int, int]:
        """A threshold's range. The outcomes from it up have `fraction` of the risk's weight."""
        min_level, max_level = sorted(levels.tolist())
        unit, low = abs(term.unit), min_level
        if mass:
            high = min_level + floor_to_level((reach / unit - min_level) / fraction + 1e-9, 1.0)
        else:
            high = floor_to_level(reach, unit)
            if term.index:  # the largest threshold within the budget is optimal
                limit = term.risk._get_signed_limit(term.side)
                low = min(max(floor_to_level(limit, unit), min_level), max_level)
        high = min(max(high, low), max_level)
        if high < max_level:
            risk = unit * (min_level + fraction * (high + 1 - min_level))
            self.min_uncovered_risk[term.index] = min(self.min_uncovered_risk[term.index], risk)
        return low, high

    @cached_property
    def _ordered_pairs(self) -> list[tuple[int, int]]:
        """Each (j, i) whose threshold j is at most i: a smaller tail has a larger threshold."""
        return [
            (j, i)
            for (j, term), (i, other) in itertools.product(enumerate(self._terms), repeat=2)
            if (other.axis, other.side) == (term.axis, term.side)
            and self.masses[j]
            and self.masses[i] <= self.masses[j]
        ]

    def _tighten_box(self, box: Box) -> Box:
        """Remove misordered thresholds in place."""
        for j, i in self._ordered_pairs:
            box[j, 1] = max(min(box[j, 1], box[i, 1]), box[j, 0])
            box[i, 0] = min(max(box[i, 0], box[j, 0]), box[i, 1])
        return box

    def bisect_box(self, box: Box) -> list[Box]:
        """Bisect the non-shiftable axis of maximum weighted width; [] if there is none."""
        scales = [np.ptp(self.root[term.thresholds]) + 1 for term in self._terms]
        widths = self.weights * np.diff(box).ravel() / scales
        widths[self.shiftable] = 0
        if not widths.any():
            return []
        j, lower, upper = widths.argmax(), box.copy(), box.copy()
        lower[j, 1] = box[j].sum() // 2
        upper[j, 0] = lower[j, 1] + 1
        return [self._tighten_box(lower), self._tighten_box(upper)]

    def find_local_box(self, values: FloatArray) -> Box | None:
        """The root, with each non-shiftable threshold fixed near another grid's `values`.

        None if all are shiftable, or if their number differs, as it can for a smooth spectrum.
        """
        if not len(self.shiftable) < len(self.root) == len(values):
            return None
        levels = np.rint(values / self.units).clip(*self.root.T)
        box: Box = levels.astype(np.int64)[:, None].repeat(2, axis=1)
        box[self.shiftable] = self.root[self.shiftable]
        return box

    def build_upper_box(self, box: Box) -> Box:
        """`box` with each shiftable threshold fixed at its maximum."""
        upper_box = box.copy()
        upper_box[self.shiftable, 0] = box[self.shiftable, 1]
        return upper_box

    def compute_start_levels(self, box: Box, sub_box: Box) -> Window:
        """The start levels that represent the thresholds of `sub_box` at the maximum of `box`."""
        starts = np.zeros((self.axis_count, 2), np.int64)
        for j in self.shiftable:
            term = self._terms[j]
            starts[term.axis] = np.sort(term.level_sign * (box[j, 1] - sub_box[j]))
        return starts

    def compute_breakpoints(self, box: Box) -> Window:
        """Each discretizer's range of levels, outside which every payoff of `box` is affine."""
        breakpoints = np.full((self.axis_count, 2), (INFINITE_LEVEL, -INFINITE_LEVEL))
        for term in self.risk_terms:
            if isinstance(term.risk, Chance):
                level = floor_to_level(term.risk._threshold, abs(term.unit))
                levels = np.array([level - 1, level + 1]) * (1 if term.unit > 0 else -1)
            else:
                margins = np.outer(self.masses[term.thresholds] == 0, (0, 1))
                levels = term.level_sign * (box[term.thresholds] + margins)
            low, high = breakpoints[term.axis]
            breakpoints[term.axis] = levels.min(initial=low), levels.max(initial=high)
        return breakpoints

    def compute_offsets(self, term: RiskTerm, box: Box, lows: Sequence[Any]) -> list[Any]:
        """The constants that `term` adds to the payoff of the upper box, at thresholds `lows`."""
        offset: Any = term.signed_unit * sum(self.weights[j] * lows[j] for j in term.thresholds)
        limit = term.side * term.risk._get_signed_limit(term.side)
        # Snap to the limit, so that 3 * 0.1 does not exceed 0.3 by roundoff.
        offset = np.where(np.abs(offset - limit) <= LATTICE_RTOL * np.abs(offset), limit, offset)
        # Remove the start level's contribution to the mean term.
        shifts = [lows[j] - box[j, 1] for j in term.thresholds if j in self.shiftable]
        return [offset, *(term.signed_unit * term.mean_weight * shift for shift in shifts)]

    def compute_payoff(self, term: RiskTerm, box: Box, levels: LevelArray) -> FloatArray:
        """The payoff without its offset, at each of `levels`."""
        if isinstance(term.risk, Chance):
            sums = levels.astype(float) * term.unit
            return np.where(is_beyond_threshold(term.risk, sums), 1.0, 0.0)
        signed_levels = term.level_sign * levels
        total = term.mean_weight * signed_levels
        for j in term.thresholds:
            above_low, above_high = (np.maximum(signed_levels - end, 0) for end in box[j])
            total += self.weights[j] * (above_low + (1 / (self.masses[j] or 1.0) - 1) * above_high)
        return term.signed_unit * total

    def compute_slopes(self, term: RiskTerm) -> FloatArray:
        """The payoff's change per level outwards: below the breakpoints, and above them."""
        slope = sum(self.weights[j] / self.masses[j] for j in term.thresholds if self.masses[j])
        slopes = [-term.mean_weight, term.mean_weight + slope]
        return term.signed_unit * np.array(slopes[:: term.level_sign], np.float64)

    def find_forbidden_levels(self, axis: int, box: Box, levels: LevelArray) -> BoolArray:
        """The mask of `levels` on `axis` at which no path may end."""
        forbidden = np.zeros(len(levels), np.bool_)
        for j, term in enumerate(self._terms):
            if term.axis == axis and not self.masses[j]:
                forbidden |= term.level_sign * levels > box[j, 1]
        return forbidden

    def compute_risks(
        self, term: RiskTerm, box: Box, marginals: list[Marginal]
    ) -> tuple[FloatArray, BoolArray]:
        """Each marginal's expected payoff, and whether it avoids the forbidden levels."""
        levels, masses = marginals[0].levels, np.array([m.probabilities for m in marginals])
        overflow = np.array([m.overflows for m in marginals]) @ self.compute_slopes(term)
        offset = self.compute_offsets(term, box, list(box[:, 0]))[0]
        risks = offset + (masses @ self.compute_payoff(term, box, levels) + overflow)
        return risks, ~masses[:, self.find_forbidden_levels(term.axis, box, levels)].any(axis=1)

    def compute_quantiles(self, mixture: list[tuple[float, list[Marginal]]]) -> Box:
        """The optimal thresholds for a mixture of policies, given each one's marginals by axis."""
        point = self.root.copy()
        for j, term in enumerate(self._terms):
            masses = np.sum([w * parts[term.axis].probabilities for w, parts in mixture], axis=0)
            levels = term.level_sign * mixture[0][1][term.axis].levels[:: -term.level_sign]
            tails = masses[:: -term.level_sign].cumsum()[:-1]
            point[j] = np.clip(levels[tails.searchsorted(self.masses[j], "right")], *self.root[j])
        return point

    def compute_bounds(
        self, box: Box, weights: FloatArray, values: FloatArray, window: Window
    ) -> FloatArray:
        """The Lagrangian without its budget term, rounded up; one axis per shiftable threshold.

        `values` is (states, cells) over a `window` that contains every start level of `box`.
        """
        initial, used = self._initial, np.flatnonzero(self._initial)
        sums, absolute_sums = initial[used] @ values[used], initial[used] @ np.abs(values[used])
        sums = np.where(sums > -np.inf, sums + (4 + len(used)) * EPSILON * absolute_sums, sums)
        indices, lows = list(-window[:, 0]), list(box[:, 0])
        mesh = np.ix_(*(np.arange(low, high + 1) for low, high in box[self.shiftable]))
        for j, levels in zip(self.shiftable, mesh, strict=True):
            term, lows[j] = self._terms[j], levels
            indices[term.axis] = indices[term.axis] + term.level_sign * (box[j, 1] - levels)
        bounds = sums.reshape(get_window_shape(window))[tuple(indices)]
        for term in self.risk_terms:
            for offset in self.compute_offsets(term, box, lows):
                weighted_offset = weights[term.index] * offset
                bounds = bounds + weighted_offset + 8 * EPSILON * np.abs(weighted_offset)
        return np.asarray(bounds)


def _split_into_tails(risk: Risk, grid: Grid, conservative: bool) -> tuple[FloatArray, FloatArray]:
    """The masses of a risk's tails, and their weights."""
    if not grid.steps and any(map(math.isinf, risk._get_limits().values())):
        return np.zeros(0), np.ones(0)  # no finite limit, and a total may be unbounded
    if isinstance(risk, CVaR | Spectral):
        spectrum = risk._spectrum.approximate_by_steps(grid.pieces, conservative)
        masses, weights = spectrum.to_cvar_mixture()
        return masses, weights / weights.sum()
    count = 0 if isinstance(risk, Chance) else 1
    return np.zeros(count), np.ones(count)
