"""The steps of a primal-dual interior-point method, for any way to solve its Newton equations.

It is Mehrotra's (1992) predictor-corrector method, with Gondzio's (1996) centrality correctors. The
primal variables x and their reduced costs z stay positive, and y holds the free dual variables.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.oracles.base import CandidatePolicy

logger = logging.getLogger(__name__)

STEP_FRACTION = 0.995  # the fraction of the step to the boundary that is taken

FULL_CORRECTION_STEP = 0.1  # after a shorter predictor step, the second-order term is damped

MAX_CORRECTORS = 2
CORRECTOR_STEP_INCREASE = 0.2  # a centrality corrector aims at a step that is longer by this
CENTRALITY_RATIO = 10  # it moves each product x z to within this ratio of the target

REDUCED_COST_RATIOS = (1e-4, 1e-2, math.inf)
"""The reduced costs above which actions are removed, relative to the Lagrangian's scale per step.
Each failed certification tries one more of them."""


class Point(NamedTuple):
    """An iterate, or a direction."""

    x: FloatArray
    y: FloatArray
    z: FloatArray

    def add_direction(self, other: Point) -> Point:
        return Point(self.x + other.x, self.y + other.y, self.z + other.z)


class Estimate(NamedTuple):
    """An iterate's uncertified claims. In phase one, the objective's weight is 0."""

    weights: FloatArray
    expectations: ExpectedReturns
    value: float  # the signed objective, or minus the largest violation


class Rounding(NamedTuple):
    """A primal point without negligible actions, and the policy of it or of a point nearby."""

    x: FloatArray
    build_candidate: Callable[[FloatArray], CandidatePolicy | None]


def compute_dot(first: FloatArray, second: FloatArray) -> float:
    """The inner product, without waking the threads of NumPy's BLAS."""
    return float(np.einsum("i,i", first, second))


class InteriorPoint(ABC):
    """An interrupted step leaves the iterate unchanged, so the method can be resumed."""

    point: Point
    objective_unit: float  # the objective's value for one unit of z and of `gap`
    gap: float  # the duality gap, plus the change that the dual residual may cause in it
    primal_error: float  # the relative residual of the primal equations
    step_count = 0

    @abstractmethod
    def build_estimate(self) -> Estimate:
        """The iterate in the problem's own units."""

    @abstractmethod
    def is_dual_diverging(self) -> bool:
        """Whether the dual value is far beyond any plausible one, which suggests infeasibility."""

    def iter_roundings(self, reward_scale: float, attempt: int) -> Iterator[Rounding]:
        """Ways to extract a policy. `reward_scale` is the Lagrangian's per step, in units of z."""
        for ratio in REDUCED_COST_RATIOS[: attempt + 1]:
            x = self._remove_actions(self.point.z > ratio * reward_scale)
            yield Rounding(x, self._build_candidate)

    @abstractmethod
    def _remove_actions(self, is_removed: BoolArray) -> FloatArray:
        """The iterate's x, with zero for the actions in `is_removed` that it can do without."""

    @abstractmethod
    def _build_candidate(self, x: FloatArray) -> CandidatePolicy | None:
        """The policy of `x`."""

    @abstractmethod
    def compute_correction(self, changes: FloatArray) -> FloatArray:
        """A small change in x that adds `changes` to the returns."""

    @abstractmethod
    def _set_point(self, point: Point) -> None:
        """Move to `point`, and compute its residuals."""

    @abstractmethod
    def _factorise_system(self) -> None:
        """Prepare the Newton equations at the current point."""

    @abstractmethod
    def _solve_newton(self, products: FloatArray, removes_residuals: bool) -> Point:
        """The direction with ``z dx + x dz = products``. It may keep the residuals unchanged."""

    def _refine_direction(self, direction: Point) -> Point:
        """`direction`, with less error in the primal equations."""
        return direction

    def take_step(self) -> None:
        x, y, z = self.point
        self._factorise_system()
        products = x * z
        predictor = self._solve_newton(-products, removes_residuals=True)
        sizes = self._find_step_sizes(predictor)
        predicted = self._compute_products(predictor, *sizes)
        target = products.mean() * min(predicted.sum() / products.sum(), 1) ** 3
        # The second-order term assumes a full step, and is far too large after a short one.
        damping = min(sizes[0] * sizes[1] / FULL_CORRECTION_STEP**2, 1)
        change = target - products - damping * predictor.x * predictor.z
        direction = self._solve_newton(change, removes_residuals=True)
        direction = self._refine_direction(self._correct_centrality(direction, target))
        primal, dual = (STEP_FRACTION * size for size in self._find_step_sizes(direction))
        dx, dy, dz = direction
        self._set_point(Point(x + primal * dx, y + dual * dy, z + dual * dz))
        self.step_count += 1
        message = "interior-point step %d: gap %.3g, primal error %.3g, step sizes %.3f and %.3f"
        gap = self.gap * self.objective_unit
        logger.debug(message, self.step_count, gap, self.primal_error, primal, dual)

    def _find_step_sizes(self, direction: Point) -> tuple[float, float]:
        """The longest primal and dual steps, up to 1, that keep x and z nonnegative."""
        x, _, z = self.point
        return 1 / max(-(direction.x / x).min(), 1.0), 1 / max(-(direction.z / z).min(), 1.0)

    def _compute_products(self, direction: Point, primal: float, dual: float) -> FloatArray:
        x, _, z = self.point
        return (x + primal * direction.x) * (z + dual * direction.z)

    def _correct_centrality(self, direction: Point, target: float) -> Point:
        sizes = self._find_step_sizes(direction)
        for _ in range(MAX_CORRECTORS):
            if min(sizes) > 1 - CORRECTOR_STEP_INCREASE:
                break
            longer_sizes = (min(size + CORRECTOR_STEP_INCREASE, 1) for size in sizes)
            products = self._compute_products(direction, *longer_sizes)
            low, high = target / CENTRALITY_RATIO, target * CENTRALITY_RATIO
            change = np.maximum(products.clip(low, high) - products, -high)
            corrected = direction.add_direction(self._solve_newton(change, removes_residuals=False))
            if sum(corrected_sizes := self._find_step_sizes(corrected)) <= sum(sizes):
                break
            direction, sizes = corrected, corrected_sizes
        return direction
