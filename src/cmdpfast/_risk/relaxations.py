"""Conservative and optimistic discretizations of a problem, and the bound that covers prove."""

import math

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.tolerances import MIN_ATOL
from cmdpfast._problem.criteria import Discounted, Total
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance, CVaR, Spectral
from cmdpfast._problem.standard_form import LagrangianForm
from cmdpfast._risk.certificate import Cover, EnvelopeCover, Grid, get_signed_limit
from cmdpfast._risk.level_relaxation import LevelRelaxation
from cmdpfast._risk.product_relaxation import ProductRelaxation
from cmdpfast._risk.threshold_tree import ThresholdTree
from cmdpfast._risk.timed_relaxation import TailPolicy, TimedRelaxation

type Relaxation = TimedRelaxation | LevelRelaxation | ProductRelaxation


def build_relaxation(
    problem: Problem,
    grid: Grid,
    conservative: bool,
    backend: Backend,
    tail: TailPolicy | None,
    needs_product: bool = False,
) -> Relaxation:
    if isinstance(problem.criterion, Total):
        by_level = None if needs_product else LevelRelaxation(problem, grid, conservative, backend)
        if by_level and by_level.is_applicable:
            return by_level
        return ProductRelaxation(problem, grid, conservative, backend)
    return TimedRelaxation(problem, grid, conservative, backend, tail)


def needs_truncation(problem: Problem) -> bool:
    """Whether a discounted sum must be truncated."""
    return isinstance(problem.criterion, Discounted) and problem.criterion.discount > 0


def has_stepwise_spectra(problem: Problem) -> bool:
    spectra = [risk._spectrum for risk in problem._risks.values() if isinstance(risk, Spectral)]
    return all(spectrum.is_piecewise_constant for spectrum in spectra)


def is_grid_exact(problem: Problem, grid: Grid) -> bool:
    """Whether the conservative and the optimistic discretization are the same problem."""
    is_stepwise = has_stepwise_spectra(problem)
    return len(grid.lattices) == len(grid.units) and is_stepwise and not needs_truncation(problem)


def compute_uncovered_violations(relaxation: Relaxation) -> FloatArray:
    """By constraint, the minimum violation of a policy with thresholds outside the root box."""
    excess = relaxation.thresholds.min_uncovered_risk[1:].copy()
    for index in np.flatnonzero(excess < math.inf).tolist():
        excess[index] -= get_signed_limit(relaxation.problem, index + 1)
    return excess


def compute_global_bound(relaxation: Relaxation, tree: ThresholdTree) -> float:
    """The bound of `tree`, extended to the policies whose thresholds lie outside the root box."""
    bound = max(float(leaf.bounds.max()) for leaf in tree.leaves)
    min_violation = float(compute_uncovered_violations(relaxation).min(initial=math.inf))
    uncovered_risk = float(relaxation.thresholds.min_uncovered_risk[0])
    objective = relaxation.problem.objective
    # An objective's thresholds exclude no policy, unless it is a worst case or caps a constraint's.
    is_restricted = isinstance(objective, AlmostSure) and uncovered_risk < math.inf
    is_restricted |= relaxation.thresholds.is_capped_by_objective
    if not tree.objective:
        return 0.0 if is_restricted else max(bound, -min_violation)
    if min_violation <= 0:
        return math.inf
    if isinstance(objective, Chance):
        return min(bound, max(relaxation.form.sense, 0.0))
    return max(bound, -uncovered_risk) if is_restricted or bound > -math.inf else -math.inf


def extract_conflict(
    problem: Problem, form: LagrangianForm, *covers: Cover | EnvelopeCover
) -> tuple[FloatArray, BoolArray]:
    """The Farkas weights, with a row per cover under CVaR, and the mask of conflicting budgets."""
    constraints = problem.subject_to
    weights = np.array([form.convert_multiplier_signs(-c.certificate.weights[1:]) for c in covers])
    weights = set_read_only(weights / np.abs(weights).sum(axis=1, keepdims=True).clip(MIN_ATOL))
    has_multiplier = np.array([cover.certificate.prices() for cover in covers]).any(axis=0)
    # A worst-case limit excludes paths directly, and so needs no weight.
    is_almost_sure = np.array([isinstance(c, AlmostSure) for c in constraints], np.bool_)
    by_threshold = any(isinstance(constraint, CVaR | Spectral) for constraint in constraints)
    return weights if by_threshold else weights[0], has_multiplier | is_almost_sure
