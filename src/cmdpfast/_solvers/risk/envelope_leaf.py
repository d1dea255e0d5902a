"""A box of threshold offsets in the search on envelopes, with its grid, bounds and policies."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from cmdpfast._core.array_types import FloatArray
from cmdpfast._risk.certificate import EnvelopeCover
from cmdpfast._risk.discrete_distribution import StopLoss
from cmdpfast._risk.envelope.evaluator import IntervalEvaluator
from cmdpfast._risk.envelope.relaxation import AnchorBound, EnvelopeRelaxation, bisect_box
from cmdpfast._solvers.risk.envelope_pricing import POLICY_SPACING, PolicyFamily

logger = logging.getLogger(__name__)

BOX_NODES = 8  # the width of a box whose relaxation errs about as much as its grid

DENSE_MASS_RATIO = 3
"""Chords err by about the width of a range. Vertices err by that times the range's probability,
relative to its tail's, so they are not tried where that ratio exceeds this."""


@dataclass(eq=False)
class Leaf:
    relaxation: EnvelopeRelaxation
    box: FloatArray
    unit: float
    bounds: list[AnchorBound] = field(default_factory=list)  # the first is tightest at `anchor`
    families: list[PolicyFamily] = field(default_factory=list)  # least recently used first
    bound: float = math.inf
    anchor: float = math.nan
    priced: dict[AnchorBound, PolicyFamily] = field(default_factory=dict)  # on this box and grid
    prefers_vertices: bool = False  # to chords, for its bounds

    # These are from its previous box or grid.
    weights: FloatArray | None = None  # the best
    error: float = math.inf  # between the best bound and its column
    gap: float = math.inf  # when a refinement last narrowed it
    gap_unit: float = 0.0  # the spacing at that time
    levels: StopLoss | None = None  # an estimate of that column's final level

    @property
    def width(self) -> float:
        return float(np.diff(self.box).max(initial=0))

    @property
    def is_wide(self) -> bool:
        return self.width > BOX_NODES * self.unit

    @property
    def offsets(self) -> FloatArray:
        """Those of its policies: the previous quantiles, on a policy's nodes and within the box."""
        if self.levels is None:
            return self.box.mean(axis=1)
        quantiles = self.levels.find_quantiles(np.array(self.relaxation.masses))
        spacing = POLICY_SPACING * self.unit
        return (np.trunc(quantiles / spacing) * spacing).clip(*self.box.T)

    def list_mixable_families(self) -> list[PolicyFamily]:
        """A mixture's risk is bounded only at common thresholds. The others still serve as cuts."""
        offsets = self.offsets
        return [f for f in self.families if np.array_equal(f.policy.thresholds[:, 1], offsets)]

    def estimate_levels(self, family: PolicyFamily) -> None:
        relaxation, anchor = self.relaxation, self.anchor
        inputs = relaxation.form, family.build_policy(anchor), relaxation.tracked.backend
        sums = IntervalEvaluator(*inputs).estimate_distribution()
        if not (relaxation.has_fixed_anchor or relaxation.safe_levels):
            anchor = StopLoss(sums, 1).find_quantiles(np.array(relaxation.masses[:1]))[0]
        self.levels = StopLoss(replace(sums, values=sums.values - anchor), 1)

    def tighten_bound(self, cover: EnvelopeCover, cutoff: float) -> AnchorBound:
        """Bound the box at the cover's weights, by chords or vertices. Returns the better."""
        if self.prefers_vertices or not self.width:
            return self._add_bound(cover)
        chords = self._add_bound(replace(cover, uses_chords=True))
        if self.bound <= cutoff or self.is_wide or self._is_dense():
            return chords
        best = self.find_tightest([chords, self._add_bound(cover)])
        self.prefers_vertices = best is not chords
        return best

    def find_tightest(self, bounds: Iterable[AnchorBound]) -> AnchorBound:
        return min(bounds, key=lambda bound: self.relaxation.intersect_bounds(self.box, [bound])[0])

    def _add_bound(self, cover: EnvelopeCover) -> AnchorBound:
        latest = self.relaxation.compute_bound(cover)
        bounds = [*self.bounds, latest]
        self.bound, self.anchor, self.bounds = self.relaxation.intersect_bounds(self.box, bounds)
        # The box limits the anchors, and a certificate records a box only through its covers.
        if not any(np.array_equal(bound.cover.box, self.box) for bound in self.bounds):
            self.bounds.append(latest)
        message = "offsets %s, unit %g, weights %s, chords %s: bound %.10g at anchor %.6g"
        parameters = self.box.tolist(), self.unit, cover.certificate.weights, cover.uses_chords
        logger.debug(message, *parameters, self.bound, self.anchor)
        return latest

    def _is_dense(self) -> bool:
        if self.levels is None:
            return True
        lows, highs = self.box.T
        indices = self.levels.values.searchsorted([lows - self.unit, highs])
        above_low, above_high = np.append(self.levels.survival, 0.0)[indices]
        ratios = (above_low - above_high) / self.relaxation.masses
        return bool((ratios[lows < highs] > DENSE_MASS_RATIO).any())

    def split_box(self) -> list[Leaf]:
        halves = [replace(self, box=box, priced={}) for box in bisect_box(self.box)]
        return [leaf for half in halves for leaf in half.trim_box()]

    def trim_box(self) -> list[Leaf]:
        """The leaf without the halves that the limits exclude; nothing if they exclude it all."""
        box = self.box
        while self.relaxation.is_feasible_box(box):
            halves = list(filter(self.relaxation.is_feasible_box, bisect_box(box)))
            if len(halves) != 1 or np.diff(box).max() <= self.unit:
                return [replace(self, box=box, families=list(self.families))]
            (box,) = halves
        return []
