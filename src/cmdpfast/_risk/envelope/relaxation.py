"""A problem whose risks share one real-valued sum, as payoffs of its level for given thresholds.

A CVaR or a step spectrum is the least expectation of a payoff over one threshold for each of its
tails. The level is the sum minus an *anchor*: the worst sum under an `AlmostSure`, or the threshold
of a `Chance`, or else the lowest threshold. Moving the anchor only moves the start level, so one
pass bounds every anchor. The other thresholds are *offsets* from it, and a pass bounds a box of
them. Under an `AlmostSure` the passes are over the policies whose final level is never positive.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import Bracket, FloatArray
from cmdpfast._core.tolerances import EPSILON, LATTICE_RTOL, TINY
from cmdpfast._policies.interval_policy import LevelGrid, SumSpec
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance, CVaR, Spectral, Spectrum
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._risk.certificate import EnvelopeCover, get_signed_limit, normalize_violation
from cmdpfast._risk.envelope.backward import BackwardPass
from cmdpfast._risk.envelope.payoff import LevelFunction, Payoff
from cmdpfast._risk.envelope.reduction import list_spectra, list_tail_masses
from cmdpfast._risk.envelope.safe_levels import SafeLevels
from cmdpfast._risk.envelope.tracked_sum import TrackedSum
from cmdpfast._risk.envelope.truncation import count_max_halvings


class AnchorBound(NamedTuple):
    """What a cover proves: the Lagrangian's bound at each anchor."""

    cover: EnvelopeCover
    by_anchor: LevelFunction
    work: float
    max_width: int


def build_chance_payoff(chance: Chance) -> Payoff:
    """The indicator of the event, as a function of the sum."""
    step = Payoff(steps=((chance._threshold, 1.0),))
    return step if chance._is_increasing else Payoff(1.0) + -1 * step


def build_spectrum_payoff(
    tails: tuple[FloatArray, FloatArray], thresholds: dict[float, FloatArray]
) -> Payoff:
    """`tails` is (masses, weights). `thresholds` has the other arguments of `from_tail`."""
    masses, weights = tails
    payoff = Payoff()
    for mass, weight in zip(masses.tolist(), (weights / weights.sum()).tolist(), strict=True):
        payoff += weight * (
            Payoff.from_tail(mass, *thresholds[mass].tolist()) if mass < 1 else Payoff(slope=1.0)
        )
    return payoff


def build_chord_payoff(spectrum: Spectrum, masses: FloatArray, box: FloatArray) -> Payoff:
    """A payoff whose expectation is at most the risk, if the quantiles at `masses` lie in `box`.

    The risk integrates the distortion of ``P(level > y)`` over y. The box confines that probability
    to a range at each y, on which the concave distortion is above its chord.
    """
    if not len(masses):
        return Payoff(slope=1.0)
    knots = np.unique(box)
    starts = np.append(-np.inf, knots)[:, None]
    lows = np.where(starts < box[:, 0], masses, 0.0).max(axis=1)
    highs = np.where(starts >= box[:, 1], masses, 1.0).min(axis=1)
    heights = spectrum.evaluate_distortion(lows)
    slopes = (spectrum.evaluate_distortion(highs) - heights) / (highs - lows).clip(TINY)
    slopes[highs <= lows] = 0
    constant = knots[0] * (1 - slopes[0]) + (heights - slopes * lows)[1:-1] @ np.diff(knots)
    hinges = tuple(zip(knots.tolist(), np.diff(slopes).tolist(), strict=True))
    return Payoff(float(constant), float(slopes[0]), hinges)


class EnvelopeRelaxation:
    """Without `objective`, its bounds are of minus the largest violation."""

    def __init__(self, problem: Problem, spec: SumSpec, backend: Backend, objective: bool) -> None:
        self.problem, self.objective = problem, objective
        self.form = StandardForm.from_problem(problem)
        self.tracked = TrackedSum(self.form, spec, backend)
        risks = problem._risks
        self.masses = list_tail_masses(list_spectra(risks.values()))
        self.is_linear = np.array([k not in risks for k in range(self.form.term_count)])
        self.is_almost_sure = np.array([isinstance(m, AlmostSure) for m in problem._measures])
        self.anchor_slopes = np.zeros(self.form.term_count)
        """By measure, what a unit of the anchor adds to it, beyond the payoff of the level."""
        chance_risks = [risk for risk in risks.values() if isinstance(risk, Chance)]
        tails = [k for k, risk in risks.items() if not isinstance(risk, Chance)]
        self.anchor_slopes[tails] = spec.sign
        is_probability = objective and isinstance(problem.objective, Chance)
        self._max_value = max(self.form.sense, 0.0) if is_probability else math.inf
        self.safe_levels = SafeLevels(self.tracked) if self.is_almost_sure.any() else None
        self._limits = {k: get_signed_limit(problem, k) for k in tails if objective and k}
        low, high = self.tracked.sum_range
        self.has_fixed_anchor = bool(chance_risks) and (objective or not self.safe_levels)
        if chance_risks and not self.safe_levels:
            self.min_anchor = self.max_anchor = spec.sign * chance_risks[0]._threshold
        else:
            self.min_anchor, self.max_anchor = self._compute_anchor_range()
        self.root = np.tile([low - self.max_anchor, high - self.min_anchor], (len(self.masses), 1))
        """(tails, 2) The range of each threshold's offset."""
        if self.safe_levels:
            self.root[:, 1] = 0
        elif not chance_risks:
            self.root[:, 0] = self.root[:1] = 0

    def _compute_anchor_range(self) -> Bracket:
        low, high = self.tracked.sum_range
        if self.safe_levels:
            low = self.safe_levels.min_worst_sum
            indices = np.flatnonzero(self.is_almost_sure).tolist()
            limits = [get_signed_limit(self.problem, k) for k in indices if k]
            has_chance = any(isinstance(risk, Chance) for risk in self.problem._risks.values())
            # Up to the least limit, a larger anchor only admits more policies.
            anchor = max(low, min([high, *limits]))
            if self.objective:
                low, high = low if self.is_almost_sure[0] else anchor, anchor
            elif has_chance:  # its payoff is exact at the least anchor, and optimistic above it
                low = anchor
        else:  # every tail's mean is at least the lowest threshold
            for k, limit in self._limits.items():
                if 1 not in self._get_spectrum(k).to_cvar_mixture()[0]:
                    high = min(high, limit)
        return low, max(low, high)

    def _get_spectrum(self, k: int) -> Spectrum:
        (spectrum,) = list_spectra([self.problem._risks[k]])
        return spectrum

    def compute_max_anchor(self, box: FloatArray) -> float:
        """The largest at which a policy whose quantiles lie in `box` can be feasible.

        A risk is at least that of the distribution with an atom at each of those quantiles.
        """
        max_anchor, low = self.max_anchor, self.tracked.sum_range[0]
        for k, limit in self._limits.items():
            if self.is_almost_sure[k]:
                max_anchor = min(max_anchor, limit)
                continue
            distortions = self._get_spectrum(k).evaluate_distortion(np.array([*self.masses, 0.0]))
            share = float(distortions[0])
            if share > 0:
                slack = limit - (1 - share) * low + float(np.diff(distortions) @ box[:, 0])
                slack += LATTICE_RTOL * max(abs(limit), abs(low))
                max_anchor = min(max_anchor, slack / share)
        return max_anchor

    def is_feasible_box(self, box: FloatArray) -> bool:
        return self.compute_max_anchor(box) >= self.min_anchor

    def build_payoff(
        self, weights: FloatArray, point: FloatArray, box: FloatArray | None = None
    ) -> Payoff:
        """The risks' weighted payoff at offsets `point`, which may be a vertex of `box`."""
        ranges = np.column_stack([point, point, point] if box is None else [point, box])
        thresholds = dict(zip(self.masses, ranges, strict=True))
        return self._sum_payoffs(
            weights, lambda spectrum: build_spectrum_payoff(spectrum.to_cvar_mixture(), thresholds)
        )

    def _sum_payoffs(self, weights: FloatArray, build: Callable[[Spectrum], Payoff]) -> Payoff:
        payoff, sign = Payoff(), self.tracked.spec.sign
        for k, risk in self.problem._risks.items():
            if isinstance(risk, Chance):
                indicator = build_chance_payoff(risk).compose_affine(sign, sign * self.min_anchor)
                payoff += float(weights[k]) * indicator
            elif isinstance(risk, CVaR | Spectral):
                payoff += float(weights[k] * sign) * build(risk._spectrum)
        return payoff

    def _list_box_payoffs(self, cover: EnvelopeCover) -> list[Payoff]:
        """Payoffs of which the best bounds the Lagrangian in the cover's box."""
        weights, box = cover.certificate.weights, cover.box
        if cover.uses_chords:
            build = partial(build_chord_payoff, masses=np.array(self.masses), box=box)
            return [self._sum_payoffs(weights, build)]
        # The relaxed Lagrangian is convex in the offsets, so it is largest at a vertex.
        vertices = dict.fromkeys(itertools.product(*box.tolist()))
        return [self.build_payoff(weights, np.array(vertex), box) for vertex in vertices]

    def build_grid(self, unit: float, steps: int, box: FloatArray | None = None) -> LevelGrid:
        """The grid for offsets in `box`, by default the root."""
        box = self.root if box is None else box
        payoff = self.build_payoff(1.0 - self.is_linear, box[:, 0], box)
        # Beyond the largest feasible anchor, the policies still determine the multipliers.
        min_start = -self.max_anchor - (0 if self.has_fixed_anchor else 4 * unit)
        max_halvings = count_max_halvings(self.tracked, -min_start, payoff)
        return LevelGrid(unit, steps, min_start, -self.min_anchor, max_halvings)

    def build_pass(self, grid: LevelGrid, weights: FloatArray, payoff: Payoff) -> BackwardPass:
        """The pass over the Lagrangian at `weights`, whose risks make up `payoff`."""
        return BackwardPass(self.tracked, grid, weights * self.is_linear, payoff, self.safe_levels)

    def compute_bound(self, cover: EnvelopeCover) -> AnchorBound:
        weights = cover.certificate.weights
        grid = self.build_grid(cover.unit, cover.steps, cover.box)
        payoffs = self._list_box_payoffs(cover)
        results = [self.build_pass(grid, weights, payoff).compute_bound() for payoff in payoffs]
        constant = self.tracked.build_certifier(0)._compute_constant_term(weights)
        constant += max(result.rounding_error for result in results)
        function = LevelFunction.from_maximum([result.start_values for result in results])
        function = function.reflect_argument(float(weights @ self.anchor_slopes), constant)
        if not self.objective:
            function = normalize_violation(weights, 1.0) * function
        return AnchorBound(cover, function, results[0].work, results[0].max_width)

    def intersect_bounds(
        self, box: FloatArray, bounds: Sequence[AnchorBound]
    ) -> tuple[float, float, list[AnchorBound]]:
        """The maximum over the anchors, its anchor, and the bounds in use, that anchor's first."""
        nodes = np.concatenate([bound.by_anchor.levels for bound in bounds])
        max_anchor = max(self.compute_max_anchor(box), self.min_anchor)
        nodes = np.append(nodes, [-np.inf, np.inf]).clip(self.min_anchor, max_anchor)
        anchors, values = _insert_crossings([bound.by_anchor for bound in bounds], nodes)
        # Each function is linear between adjacent anchors, so it is largest at one of the two.
        by_cell = np.maximum(values[:, :-1], values[:, 1:]).clip(max=self._max_value)
        tightest = by_cell.argmin(axis=0)
        cell = int(by_cell.min(axis=0).argmax())
        anchor = anchors[cell + values[tightest[cell], cell : cell + 2].argmax()]
        used = dict.fromkeys([int(tightest[cell]), *np.unique(tightest).tolist()])
        return float(by_cell[tightest[cell], cell]), float(anchor), [bounds[k] for k in used]

    def replay_covers(self, covers: Sequence[EnvelopeCover]) -> float:
        """The bound that `covers` prove. One that matches no box of the bisection is ignored."""
        with np.errstate(all="ignore"):
            bounds = [self.compute_bound(cover) for cover in covers]
        # One that overflows proves nothing, and `max` would skip its NaN.
        finite_bounds = [bound for bound in bounds if np.isfinite(bound.by_anchor.values).all()]
        return max(self._iter_leaf_bounds(self.root, finite_bounds))

    def _iter_leaf_bounds(self, box: FloatArray, bounds: list[AnchorBound]) -> Iterator[float]:
        outer = [bound for bound in bounds if contains_box(bound.cover.box, box)]
        inside = [bound for bound in bounds if contains_box(box, bound.cover.box)]
        inner = [bound for bound in inside if not contains_box(bound.cover.box, box)]
        # Around a cover at offset 0, bisection would otherwise continue down to the subnormals.
        is_resolved = np.diff(box).sum() > EPSILON * np.diff(self.root).sum()
        if not self.is_feasible_box(box):
            yield -math.inf
        elif inner and is_resolved and (halves := bisect_box(box)):
            for half in halves:
                yield from self._iter_leaf_bounds(half, outer + inner)
        else:
            yield self.intersect_bounds(box, outer)[0] if outer else math.inf


def _insert_crossings(
    functions: Sequence[LevelFunction], nodes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Ascending levels between which the least of `functions` is linear, and their values there."""
    levels = np.append(nodes.min(), np.unique(nodes))  # even a single node makes a cell
    values = np.array([function(levels) for function in functions])
    for _ in functions[1:]:  # each round finds a further piece in any unfinished cell
        least, cells = values.argmin(axis=0), np.arange(len(levels) - 1)
        minima = values.min(axis=0)
        left_gaps = values[least[1:], cells] - minima[:-1]
        right_gaps = values[least[:-1], cells + 1] - minima[1:]
        cells = cells[np.minimum(left_gaps, right_gaps) > 4 * EPSILON * abs(minima[1:])]
        if not len(cells):
            break
        fractions = left_gaps[cells] / (left_gaps + right_gaps)[cells]
        crossings = levels[cells] + fractions * np.diff(levels)[cells]
        levels = np.insert(levels, cells + 1, crossings)
        values = np.insert(values, cells + 1, [function(crossings) for function in functions], 1)
    return levels, values


def contains_box(outer: FloatArray, inner: FloatArray) -> bool:
    return bool((outer[:, 0] <= inner[:, 0]).all() and (inner[:, 1] <= outer[:, 1]).all())


def bisect_box(box: FloatArray) -> list[FloatArray]:
    """The halves of the widest range, without any whose thresholds must be in the wrong order."""
    if not len(box):
        return []
    axis = int(np.diff(box).argmax())
    lower, upper = box.copy(), box.copy()
    lower[axis, 1] = upper[axis, 0] = box[axis].mean()
    if not box[axis, 0] < lower[axis, 1] < box[axis, 1]:
        return []
    return [half for half in (lower, upper) if (half[:-1, 0] <= half[1:, 1]).all()]
