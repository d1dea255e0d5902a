"""Recompute the bound or the conflict that a `RiskCertificate` proves."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cmdpfast._certification.base import Certifier
from cmdpfast._certification.certificate import Certificate
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._problem.criteria import Discounted, FiniteHorizon
from cmdpfast._problem.problem import Problem
from cmdpfast._results.verification.checker import (
    CertificateChecker,
    is_finite_vector,
    is_well_formed,
)
from cmdpfast._risk import relaxations
from cmdpfast._risk.certificate import (
    Cover,
    EnvelopeCertificate,
    EnvelopeCover,
    Grid,
    RiskCertificate,
)
from cmdpfast._risk.envelope.reduction import (
    MAX_TAILS,
    convert_to_almost_sure,
    count_tails,
    find_common_sum,
    has_timed_sums,
    list_spectra,
    reduce_problem,
)
from cmdpfast._risk.envelope.relaxation import EnvelopeRelaxation, contains_box
from cmdpfast._risk.level_relaxation import LevelRelaxation
from cmdpfast._risk.product_relaxation import ProductProblem, ProductRelaxation
from cmdpfast._risk.threshold_tree import ThresholdTree
from cmdpfast._transforms.augmentation.size_limits import MIN_RELATIVE_UNIT, Lattice, TooLargeError


@dataclass(frozen=True, eq=False)
class RiskCertificateChecker(CertificateChecker):
    """Recomputes what a certificate proves, with one pass for each cover."""

    certificate: RiskCertificate
    problem: Problem  # with any flags that it needs

    def compute_bound(self) -> float:
        relaxation = self._build_relaxation()
        return math.inf if relaxation is None else self._replay_covers(relaxation, objective=True)

    def compute_conflict(self) -> tuple[float, FloatArray, BoolArray]:
        relaxation = self._build_relaxation()
        if relaxation and (bound := self._replay_covers(relaxation, objective=False)) < 0:
            return -bound, *relaxations.extract_conflict(
                self.problem, self.form, *self.certificate.covers
            )
        return -math.inf, np.empty(0), np.empty(0, np.bool_)

    def get_ray_certificate(self) -> tuple[Certificate, Certifier] | None:
        """The certificate that one choice of thresholds is unbounded, and its certifier."""
        relaxation, covers = self._build_relaxation(for_ray=True), self.certificate.covers
        if not isinstance(relaxation, ProductRelaxation) or len(covers) != 1:
            return None
        (cover,) = covers
        if not _is_cover_well_formed(cover, relaxation) or np.diff(cover.box).any():
            return None
        certifier = ProductProblem(relaxation, cover.box).certifier
        if certifier is None or not is_well_formed(cover.certificate, certifier.form):
            return None
        return cover.certificate, certifier

    def _build_relaxation(self, for_ray: bool = False) -> relaxations.Relaxation | None:
        problem, grid, backend = self.problem, self.certificate.grid, self.certifier.backend
        if not isinstance(grid, Grid) or not _is_grid_valid(grid, problem):
            return None
        conservative = for_ray and not relaxations.is_grid_exact(problem, grid)
        needs_product = not all(getattr(c, "resolution", 0) for c in self.certificate.covers)
        arguments = problem, grid, conservative, backend, None, needs_product
        relaxation = relaxations.build_relaxation(*arguments)
        return relaxation if relaxation.size.fits_limits() else None

    def _replay_covers(self, relaxation: relaxations.Relaxation, objective: bool) -> float:
        """The bound that the covers prove; malformed ones prove nothing."""
        sense = relaxation.form.sense if objective else 0.0

        def compute_bounds(cover: Cover) -> FloatArray:
            certificate = cover.certificate
            if isinstance(relaxation, LevelRelaxation):
                if not is_well_formed(certificate, relaxation.form):
                    cover = replace(cover, certificate=Certificate(certificate.weights))
                return relaxation.compute_cover_bounds(cover)
            if not isinstance(relaxation, ProductRelaxation):
                return relaxation.run_backward_pass(cover.box, certificate.weights).bounds
            product = ProductProblem(relaxation, cover.box)
            if product.certifier and not is_well_formed(certificate, product.certifier.form):
                certificate = Certificate(certificate.weights)
            return product.compute_bounds(certificate)

        tree, covers = ThresholdTree(relaxation.thresholds, objective), self.certificate.covers
        is_valid = all(_is_cover_well_formed(cover, relaxation) for cover in covers)
        if is_valid and all(cover.certificate.weights[0] in (0, sense) for cover in covers):
            tree.replay_covers(covers, compute_bounds)
        return relaxations.compute_global_bound(relaxation, tree)


@dataclass(frozen=True, eq=False)
class EnvelopeCertificateChecker(CertificateChecker):
    """Recomputes what a certificate proves, with one pass for each envelope."""

    certificate: EnvelopeCertificate
    problem: Problem  # with any flags that it needs

    def compute_bound(self) -> float:
        return self._replay_covers(objective=True)

    def compute_conflict(self) -> tuple[float, FloatArray, BoolArray]:
        if (bound := self._replay_covers(objective=False)) < 0:
            covers = self.certificate.envelopes
            return -bound, *relaxations.extract_conflict(self.problem, self.form, *covers)
        return -math.inf, np.empty(0), np.empty(0, np.bool_)

    def get_ray_certificate(self) -> None:
        return None

    def _replay_covers(self, objective: bool) -> float:
        """The bound that the covers prove; malformed ones prove nothing."""
        certificate, backend, covers = self.certificate, self.certifier.backend, []
        if not _is_reduction_well_formed(certificate, self.form.constraint_count):
            return math.inf
        is_kept = np.ones(self.form.term_count, np.bool_)
        is_kept[1:] = True if certificate.is_kept is None else certificate.is_kept
        if not has_timed_sums(self.problem):
            return math.inf
        converted, is_converted = convert_to_almost_sure(self.problem, backend)
        # A converted constraint has the same policies, but its violation is in other units.
        if not objective and (is_converted & is_kept[1:]).any():
            return math.inf
        problem = reduce_problem(converted, certificate.is_kept, certificate.tail_masses)
        spec = find_common_sum(converted, certificate.is_kept)
        if spec is None or count_tails(list_spectra(problem._measures)) > MAX_TAILS:
            return math.inf
        for cover in certificate.envelopes:
            if not (
                isinstance(cover, EnvelopeCover) and is_well_formed(cover.certificate, self.form)
            ):
                return math.inf
            if (weights := cover.certificate.weights)[
                ~is_kept | np.append(False, is_converted)
            ].any():
                return math.inf
            covers.append(replace(cover, certificate=Certificate(weights[is_kept])))
        relaxation = EnvelopeRelaxation(problem, spec, backend, objective)
        if all(_is_envelope_well_formed(cover, relaxation) for cover in covers):
            with suppress(TooLargeError):
                return relaxation.replay_covers(covers)
        return math.inf


def _is_reduction_well_formed(certificate: EnvelopeCertificate, constraint_count: int) -> bool:
    is_kept, masses = certificate.is_kept, certificate.tail_masses
    has_mask = is_kept is None or (
        isinstance(is_kept, np.ndarray)
        and (is_kept.dtype, is_kept.shape) == (np.dtype(np.bool_), (constraint_count,))
    )
    has_masses = masses is None or (
        is_finite_vector(masses, np.size(masses)) and (np.diff([0, *masses, 1]) > 0).all()
    )
    return bool(has_masses and has_mask)


def _is_envelope_well_formed(cover: EnvelopeCover, relaxation: EnvelopeRelaxation) -> bool:
    form, root = relaxation.form, relaxation.root
    weights, (low, high) = cover.certificate.weights, relaxation.tracked.sum_range
    has_signs = weights[0] == form.sense * relaxation.objective
    has_signs &= np.array_equal(-weights[1:], form.project_multipliers(-weights[1:]))
    has_box = cover.box.shape == root.shape and contains_box(root, cover.box)
    has_steps = 0 < cover.steps == getattr(form.criterion, "steps", cover.steps)
    has_unit = max(-low, high) * MIN_RELATIVE_UNIT < cover.unit < math.inf
    return bool(has_signs and has_box and has_steps and has_unit)


def _is_grid_valid(grid: Grid, problem: Problem) -> bool:
    criterion, signals = problem.criterion, {risk.signal for risk in problem._risks.values()}
    if set(grid.units) != signals or len(grid.reach) != len(problem._measures) or grid.pieces < 1:
        return False
    if isinstance(criterion, FiniteHorizon) and grid.steps != criterion.steps:
        return False
    if isinstance(criterion, Discounted) and grid.steps < 1:
        return False
    for signal, unit in grid.units.items():
        lattice = Lattice.from_risks(problem, signal)
        is_in_range = lattice.max_abs_value * 2.0**-38 < unit < math.inf
        if not is_in_range or (signal in grid.lattices and unit != lattice.unit):
            return False
    return True


def _is_cover_well_formed(cover: object, relaxation: relaxations.Relaxation) -> bool:
    shape = relaxation.thresholds.root.shape
    if not isinstance(cover, Cover) or cover.box.dtype != np.int64 or cover.box.shape != shape:
        return False
    if not (isinstance(cover.resolution, float) and 0 <= cover.resolution < math.inf):
        return False
    return is_well_formed(Certificate(cover.certificate.weights), relaxation.form)
