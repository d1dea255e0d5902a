"""The branch-and-bound tree: a partition of the thresholds into boxes, each with its best bound.

A bound is on the objective or, in a proof of infeasibility, on minus the violation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray, LevelArray
from cmdpfast._problem.discretisation import get_window_shape
from cmdpfast._risk.certificate import Box, Cover, normalize_violation
from cmdpfast._risk.thresholds import Thresholds


class Leaf:
    """A box. Its arrays have one *cell* for each value of the `shiftable` thresholds."""

    def __init__(self, box: Box, shiftable: list[int], parent: Leaf | None = None) -> None:
        self.box, self.shiftable = box, shiftable
        shape = get_window_shape(box[shiftable])
        self.bounds: FloatArray = np.full(shape, parent.bounds if parent else np.inf)
        self.cover_indices: LevelArray = np.full(shape, parent.cover_indices if parent else -1)
        self.is_open: BoolArray = np.full(shape, parent.is_open if parent else True)
        self.max_open_bound: float = parent.max_open_bound if parent else math.inf

    def select_best_cell(self) -> Box:
        """The open cell with the maximum bound; the median one among ties."""
        ties = np.argwhere((self.bounds == self.max_open_bound) & self.is_open)
        cell = self.box.copy()
        cell[self.shiftable] = (cell[self.shiftable, 0] + ties[len(ties) // 2])[:, None]
        return cell

    def compute_bounding_box(self, cutoff: float) -> Box:
        """The bounding box of the open cells whose bounds exceed `cutoff`."""
        box, cells = self.box.copy(), np.argwhere((self.bounds > cutoff) & self.is_open)
        box[self.shiftable] = box[self.shiftable, :1] + np.array([cells.min(0), cells.max(0)]).T
        return box

    def get_slices(self, box: Box) -> Any:
        """The index that selects the cells of `box`, as a view."""
        spans = box[self.shiftable] - self.box[self.shiftable, :1]
        return (*(slice(low, high + 1) for low, high in spans), ...)

    def get_bound(self, cell: Box) -> float:
        return float(self.bounds[self.get_slices(cell)].item())

    def tighten_bounds(self, box: Box, bounds: FloatArray, cover_index: int) -> None:
        slices = self.get_slices(box)
        is_tighter = bounds < self.bounds[slices]
        np.copyto(self.bounds[slices], bounds, where=is_tighter)
        np.copyto(self.cover_indices[slices], cover_index, where=is_tighter)
        self.max_open_bound = float(self.bounds.max(where=self.is_open, initial=-math.inf))

    def close_cell(self, cell: Box) -> None:
        self.is_open[self.get_slices(cell)] = False
        self.max_open_bound = float(self.bounds.max(where=self.is_open, initial=-math.inf))


class ThresholdTree:
    def __init__(self, thresholds: Thresholds, objective: bool) -> None:
        self.thresholds, self.objective = thresholds, objective
        self.reset_to_box(thresholds.root)

    def reset_to_box(self, box: Box) -> None:
        """Discard all leaves and covers, and make `box` the root."""
        self.leaves = [Leaf(box, self.thresholds.shiftable)]
        self.covers: list[Cover] = []

    def record_cover(self, leaf: Leaf, cover: Cover, bounds: FloatArray) -> None:
        weights = cover.certificate.weights
        if not self.objective:
            bounds = normalize_violation(weights, bounds)
        elif not weights[0]:
            bounds = np.where(bounds < 0, -np.inf, np.inf)
        leaf.tighten_bounds(cover.box, bounds, len(self.covers))
        self.covers.append(cover)

    def split_leaf(self, leaf: Leaf) -> list[Leaf]:
        """Replace `leaf` by its halves. Returns [] if its cells are single points."""
        halves = [Leaf(box, leaf.shiftable, leaf) for box in self.thresholds.bisect_box(leaf.box)]
        if halves:
            self.leaves.remove(leaf)
            self.leaves += halves
        return halves

    def split_or_close_leaf(self, leaf: Leaf, cell: Box) -> None:
        """Split `leaf` or, if it cannot be split, close `cell`, whose bound cannot improve."""
        if not self.split_leaf(leaf):
            leaf.close_cell(cell)

    def get_cover(self, leaf: Leaf, cell: Box) -> Cover | None:
        index = int(leaf.cover_indices[leaf.get_slices(cell)].item())
        return self.covers[index] if index >= 0 else None

    def find_cover(self, point: Box) -> tuple[Cover | None, float]:
        """The cover that proves the bound at `point`, and that bound."""
        for leaf in self.leaves:
            if contains_box(leaf.box, point) and (cover := self.get_cover(leaf, point)):
                return cover, leaf.get_bound(point)
        return None, math.inf

    def get_active_covers(self) -> tuple[Cover, ...]:
        """The covers that prove the current bounds, starting with that of the maximum bound."""
        sources = np.concatenate([leaf.cover_indices.ravel() for leaf in self.leaves])
        max_index = np.concatenate([leaf.bounds.ravel() for leaf in self.leaves]).argmax()
        used = dict.fromkeys([int(sources[max_index]), *np.unique(sources).tolist()])
        return tuple(self.covers[k] for k in used if k >= 0)

    def replay_covers(
        self, covers: Sequence[Cover], compute_bounds: Callable[[Cover], FloatArray]
    ) -> None:
        """Rebuild the tree from `covers`, ignoring any cover that matches none of its boxes."""
        fixed = [j for j in range(len(self.thresholds.root)) if j not in self.thresholds.shiftable]
        pending = [(self.leaves[0], list(covers))]
        while pending:
            leaf, candidates = pending.pop()
            descendants = []
            for cover in (c for c in candidates if contains_box(leaf.box, c.box)):
                if np.array_equal(cover.box[fixed], leaf.box[fixed]):
                    self.record_cover(leaf, cover, compute_bounds(cover))
                else:
                    descendants.append(cover)
            if descendants:
                pending += [(half, descendants) for half in self.split_leaf(leaf)]


def contains_box(outer: Box, inner: Box) -> Any:
    """Whether box `outer`, or each box of an array of them, contains box `inner`."""
    low, high = inner.T
    return ((outer[..., 0] <= low) & (low <= high) & (high <= outer[..., 1])).all(axis=-1)
