"""Which problems envelopes can solve, and relaxations of them with fewer thresholds.

The search over thresholds grows exponentially with their number. Dropping a constraint relaxes a
problem, and so does replacing a spectrum's distortion by its chords between a few tail masses.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from cmdpfast._backends.protocols import Backend
from cmdpfast._core.array_types import BoolArray, Bracket, FloatArray
from cmdpfast._core.tolerances import LATTICE_RTOL
from cmdpfast._policies.interval_policy import SumSpec
from cmdpfast._problem.constraints import Constraint
from cmdpfast._problem.criteria import Discounted, FiniteHorizon
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance, CVaR, Spectral, Spectrum
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._risk.certificate import get_signed_limit
from cmdpfast._risk.discrete_distribution import StopLoss
from cmdpfast._risk.envelope.tracked_sum import TrackedSum
from cmdpfast._transforms.augmentation.size_limits import Lattice
from cmdpfast._transforms.problem_changes import build_constraint
from cmdpfast._transforms.reach_flags import is_nonzero_event

MAX_TAILS = 5
CANDIDATE_MASSES = np.linspace(0, 1, 66)[1:-1] ** 1.5  # for a spectrum with more tails than these
QUADRATURE_MASSES = np.linspace(0, 1, 258)[1:-1] ** 1.5


def compute_sum_range(problem: Problem, k: int, backend: Backend) -> Bracket:
    """Bounds on the sum of risk `k` times its tail sign, along any path."""
    spec = SumSpec(problem._risks[k].signal, problem._get_tail_sign(k), problem._get_discount(k))
    return TrackedSum(StandardForm.from_problem(problem), spec, backend).sum_range


def convert_to_almost_sure(problem: Problem, backend: Backend) -> tuple[Problem, BoolArray]:
    """The same problem, with an `AlmostSure` for each risk constraint that admits no excess.

    Those are a `Chance` of at most 0, and a tail's mean of at most the least possible sum. No
    envelope proves that an event never occurs. Also returns the mask of those constraints.
    """
    constraints = list(problem.subject_to)
    is_converted = np.zeros(len(constraints), np.bool_)
    for k, risk in problem._risks.items():
        if not k or isinstance(risk, AlmostSure):
            continue
        sign, limit = problem._get_tail_sign(k), get_signed_limit(problem, k)
        if isinstance(risk, Chance):
            is_converted[k - 1], limit = risk.upper == 0, sign * risk._threshold
        else:
            min_sum = compute_sum_range(problem, k, backend)[0]
            is_converted[k - 1] = math.isclose(limit, min_sum, rel_tol=LATTICE_RTOL)
        if is_converted[k - 1]:
            limits = {"at_most" if sign > 0 else "at_least": sign * limit}
            constraints[k - 1] = AlmostSure(risk.signal, discount=risk.discount, **limits)
    return replace(problem, subject_to=constraints), is_converted


def list_flagged_signals(problem: Problem) -> list[str]:
    """The signals whose flags replace a `Chance`, unless a coarse lattice represents every sum."""
    risks = problem._risks.values()
    signals = [risk.signal for risk in risks if is_nonzero_event(problem, risk)]
    if signals and all(Lattice.from_risks(problem, risk.signal).is_coarse for risk in risks):
        return []
    return list(dict.fromkeys(signals))


def has_timed_sums(problem: Problem) -> bool:
    """Whether the criterion has steps for a backward pass."""
    criterion = problem.criterion
    has_horizon = isinstance(criterion, FiniteHorizon) and criterion.steps > 0
    return has_horizon or isinstance(criterion, Discounted)


def find_common_sum(problem: Problem, is_kept: BoolArray | None = None) -> SumSpec | None:
    """The one level that represents the objective and the constraints in `is_kept`, if any does."""
    sums = {k: (risk.signal, problem._get_discount(k)) for k, risk in problem._risks.items()}
    kept = [k for k in sums if not k or is_kept is None or is_kept[k - 1]]
    if len({sums[k] for k in kept}) != 1 or not sums[kept[0]][1]:
        return None
    # A `Chance` takes either sign, but beside an `AlmostSure` only the anchor's.
    kinds = {type(problem._risks[k]) for k in kept}
    tails = [k for k in sums if not isinstance(problem._risks[k], Chance)]
    signs = {problem._get_tail_sign(k) for k in kept if k in tails or AlmostSure in kinds}
    if len(signs) > 1 or (Chance in kinds and isinstance(problem.objective, AlmostSure)):
        return None
    dropped_signs = (problem._get_tail_sign(k) for k in tails if sums[k] == sums[kept[0]])
    signal, discount = sums[kept[0]]
    return SumSpec(signal, signs.pop() if signs else next(dropped_signs, 1), discount)


def split_ranges(problem: Problem) -> tuple[Problem, list[int]]:
    """The same problem with one limit in each constraint, since a column has one safe bound.

    Also returns the source of each measure. The lower limits of ranges follow all other measures.
    """
    constraints, sources = list(problem.subject_to), list(range(len(problem._measures)))
    for index, constraint in enumerate(problem.subject_to):
        if constraint._is_range:
            constraints[index] = build_constraint(constraint, upper=constraint.upper)
            constraints.append(build_constraint(constraint, lower=constraint.lower))
            sources.append(index + 1)
    return replace(problem, subject_to=constraints), sources


def list_spectra(measures: Iterable[Constraint]) -> list[Spectrum]:
    return [measure._spectrum for measure in measures if isinstance(measure, CVaR | Spectral)]


def list_tail_masses(spectra: Sequence[Spectrum]) -> list[float]:
    """The distinct tail masses below 1 of step spectra, descending, so that thresholds ascend."""
    masses = {mass for spectrum in spectra for mass in spectrum.to_cvar_mixture()[0].tolist()}
    return sorted(masses - {1.0}, reverse=True)


def count_tails(spectra: Sequence[Spectrum]) -> float:
    """Infinite if a spectrum is smooth."""
    is_stepwise = all(spectrum.is_piecewise_constant for spectrum in spectra)
    return len(list_tail_masses(spectra)) if is_stepwise else math.inf


def add_tail_mass(
    spectra: Sequence[Spectrum], tail_masses: FloatArray, stop_loss: StopLoss | None
) -> FloatArray:
    """The ascending masses with one more, which adds most risk on `stop_loss`, or on a Gaussian."""
    is_few = count_tails(spectra) <= len(CANDIDATE_MASSES)
    candidates = np.setdiff1d(
        list_tail_masses(spectra) if is_few else CANDIDATE_MASSES, tail_masses
    )
    masses = QUADRATURE_MASSES
    widths = -np.gradient(stop_loss.find_quantiles(masses) if stop_loss else -ndtri(masses))

    def integrate_chords(mass: float) -> float:
        knots = np.union1d(tail_masses, [0, mass, 1])
        heights = np.sum([spectrum.evaluate_distortion(knots) for spectrum in spectra], axis=0)
        return float(np.interp(masses, knots, heights) @ widths)

    return np.union1d(tail_masses, [max(candidates.tolist(), key=integrate_chords)])


def reduce_problem(
    problem: Problem, is_kept: BoolArray | None, tail_masses: FloatArray | None
) -> Problem:
    """The relaxation with the constraints in `is_kept`, and tails at `tail_masses`. None is all."""

    def reduce_measure(measure: Constraint) -> Constraint:
        if tail_masses is None or not isinstance(measure, CVaR | Spectral):
            return measure
        spectrum = measure._spectrum.interpolate_distortion(np.concatenate([[0], tail_masses, [1]]))
        limits = measure._get_limits()
        return Spectral(measure.signal, spectrum, discount=measure.discount, **limits)

    mask = itertools.repeat(True) if is_kept is None else is_kept
    constraints = list(map(reduce_measure, itertools.compress(problem.subject_to, mask)))
    objective = reduce_measure(problem.objective)
    maximize, minimize = (objective, None) if problem._sense > 0 else (None, objective)
    return replace(problem, maximize=maximize, minimize=minimize, subject_to=constraints)
