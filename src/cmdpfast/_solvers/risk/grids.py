"""Select the discretization units, and refine them while the gap exceeds the tolerance."""

import logging
import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._core.status import TerminationReason
from cmdpfast._core.tolerances import DEFAULT_RTOL, GRID_RTOL
from cmdpfast._problem.criteria import FiniteHorizon, Total
from cmdpfast._problem.discretisation import (
    compute_step_ranges,
    get_entry_values,
    get_final_values,
    get_stored_values,
    is_stationary,
)
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._problem.total_sums import has_both_signs
from cmdpfast._risk.certificate import Grid, get_signed_limit
from cmdpfast._risk.level_relaxation import LevelRelaxation
from cmdpfast._risk.relaxations import (
    build_relaxation,
    has_stepwise_spectra,
    is_grid_exact,
    needs_truncation,
)
from cmdpfast._risk.total_levels import has_finite_worst_case
from cmdpfast._transforms.augmentation import size_limits
from cmdpfast._transforms.augmentation.path_bounds import compute_max_total
from cmdpfast._transforms.augmentation.size_limits import MAX_AUGMENTATION_STEPS, Lattice

logger = logging.getLogger(__name__)

LEVEL_RTOL = 1e-3  # the default gap on a grid under `Total`, relative to the objective value

INITIAL_ERROR, MIN_ERROR = 1 / 8, 1e-12
"""The discretization error of a sum, relative to the span to resolve: initially, and at least."""

MIN_LEVELS, MAX_LEVELS = 8, 2**20
"""The fewest levels in a span, and the most at which an objective stays on its lattice."""

INITIAL_WORK, MAX_WORK = 2**30, 2**35
"""Entries times cells of one pass: on the initial grid or an incidental lattice, and at most."""

INITIAL_WORK_PER_SECOND, VECTOR_LEVELS = 2**24, 32
"""A time limit caps the first grid's work, down to the levels below which no time is saved."""

TOTAL_STEPS, MAX_SPECTRUM_STEPS = 8, 6
"""The assumed number of rounded costs on a path under `Total`, and the most steps of a spectrum."""


class GridSelector:
    def __init__(self, problem: Problem, rtol: float | None, backend: Backend) -> None:
        self.problem, self.backend = problem, backend
        signals = dict.fromkeys(risk.signal for risk in problem._risks.values())
        self.lattices = {signal: Lattice.from_risks(problem, signal) for signal in signals}
        self.ranges = {k: _compute_signed_range(problem, k) for k in problem._risks}
        is_tight = rtol is None or rtol <= DEFAULT_RTOL
        self.exact_signals = {s for s in signals if is_tight and self.lattices[s].is_coarse}
        """The signals that stay on their lattices, regardless of cost."""
        self.reach = [0.0] * len(problem._measures)
        for k, (min_sum, _) in self.ranges.items():
            self.reach[k] = get_signed_limit(problem, k) if k else min_sum
        self.error, self._incumbent_value = INITIAL_ERROR, math.nan
        self.needs_product = False
        """Under `Total`, whether solving level by level has failed."""
        self.active_limit: TerminationReason | None = None
        """The limit, if any, that made the latest grid coarser than requested."""

    @cached_property
    def default_rtol(self) -> float:
        """The default gap of directed rounding. Solving level by level affords a finer grid."""
        if isinstance(self.problem.criterion, Total) and has_stepwise_spectra(self.problem):
            grid = self.build_grid(self.exact_signals)
            if LevelRelaxation(self.problem, grid, True, self.backend).is_applicable:
                return LEVEL_RTOL
        return GRID_RTOL

    def set_incumbent_value(self, value: float) -> None:
        self._incumbent_value = value

    def build_initial_grid(self, seconds: float = math.inf) -> Grid:
        """The lattices if they are affordable, or else a grid that `seconds` suffice to search."""
        lattice_signals = {signal for signal, lattice in self.lattices.items() if lattice.unit}
        if lattice_signals - self.exact_signals and 0 not in self.problem._risks:
            size = self.estimate_size(self.build_grid(lattice_signals))
            self.exact_signals |= lattice_signals if size.fits_limits(INITIAL_WORK) else set()
        grid = self._fit_grid(self.error, INITIAL_WORK)
        if not (size := self.estimate_size(grid)).fits_limits():
            remedy = "lower the limit or the horizon, or put a risk on fewer signals"
            for signal in grid.lattices[:1]:
                remedy = f"allow a grid with rtol=1e-2, count {signal!r} in coarser units, {remedy}"
            raise size.build_error(self.problem.model.n_states, remedy)
        max_work = max(INITIAL_WORK_PER_SECOND * seconds, size.work * VECTOR_LEVELS / size.levels)
        if max_work < min(size.work, INITIAL_WORK) and not is_grid_exact(self.problem, grid):
            logger.info("%.3g s remain; starting on a coarser grid", seconds)
            return self._fit_grid(self.error * size.work / max_work, INITIAL_WORK)
        return grid

    def rebuild_grid(self) -> Grid | None:
        """The grid after a change of `reach`; None if it is too large."""
        grid = self._fit_grid(self.error, MAX_WORK)
        if not (size := self.estimate_size(grid)).fits_limits() or size.levels > MAX_LEVELS:
            logger.info("the objective needs %g levels; using a grid, not a lattice", size.levels)
            self.exact_signals = set()  # the user set no limit that could be lowered
            grid = self._fit_grid(self.error, MAX_WORK)
        return grid if self.estimate_size(grid).fits_limits() else None

    def build_resolving_grid(self, value: float, step: float) -> Grid | None:
        """A grid within `INITIAL_WORK` that resolves `step` in an objective near `value`."""
        self.reach[0] = value + step
        error = min(INITIAL_ERROR * step / (self._compute_span(0) or step), INITIAL_ERROR)
        grid = self._fit_grid(error, INITIAL_WORK)
        is_fine = self.error <= 4 * error or is_grid_exact(self.problem, grid)
        return grid if is_fine and self.estimate_size(grid).fits_limits(INITIAL_WORK) else None

    def refine_grid(self, grid: Grid, factor: float) -> Grid | None:
        """A grid with about `factor` times the error, or the finest allowed; None at the limit."""
        self.active_limit = None
        if 0 in self.problem._risks and not math.isnan(self._incumbent_value):
            self.reach[0] = -self._incumbent_value
        while not is_grid_exact(self.problem, grid) and self.error > MIN_ERROR:
            previous_error = self.error
            finer = self._fit_grid(previous_error * factor, MAX_WORK)
            if self.error > 0.75 * previous_error or not self.estimate_size(finer).fits_limits():
                break
            if replace(finer, reach=grid.reach) != grid:
                return finer
        return None

    def can_widen(self, k: int) -> bool:
        """Whether some finite threshold of risk `k` admits a policy."""
        is_worst_case = isinstance(self.problem._risks[k], AlmostSure)
        is_finite = self.ranges[k][1] < math.inf or not is_worst_case
        return is_finite or has_finite_worst_case(self.problem, k)

    def widen_thresholds(self, k: int, grid: Grid, required_reach: float) -> None:
        """Extend the threshold range of risk `k`, up to `required_reach`."""
        min_sum, max_sum = self.ranges[k]
        lattice = self.lattices[self.problem._risks[k].signal]
        step = lattice.max_abs_value * (grid.steps or 1)
        if lattice.unit and lattice.is_coarse:
            step = lattice.unit * (512 if grid.steps else 1)
        width = 8 * max(self.reach[k] - min_sum, step)
        self.reach[k] = min(required_reach, max_sum, min_sum + width)

    def estimate_size(self, grid: Grid) -> size_limits.AugmentationSize:
        size_limits.check_steps(grid.steps)
        self.backend.check_interrupt()
        return build_relaxation(
            self.problem, grid, False, self.backend, None, self.needs_product
        ).size

    def _fit_grid(self, error: float, max_work: float) -> Grid:
        """The grid with this `error`, or the finest coarser one within `max_work`."""
        self.error = error
        while True:
            grid = self.build_grid(self.exact_signals)
            is_too_long = grid.steps > MAX_AUGMENTATION_STEPS
            is_coarsest = is_too_long or self.error * MIN_LEVELS >= (grid.steps or TOTAL_STEPS)
            is_all_exact = len(self.exact_signals) == len(self.lattices)
            if is_all_exact or (is_coarsest and self.error >= INITIAL_ERROR):
                return grid
            size = None if is_too_long else self.estimate_size(grid)
            if size and size.fits_limits(max_work):
                return grid
            self.active_limit = TerminationReason.ITERATION_LIMIT
            if size and not size.fits_limits():
                self.active_limit = TerminationReason.MEMORY_LIMIT
            self.error *= math.sqrt(2)

    def build_grid(self, exact_signals: set[str]) -> Grid:
        """The grid with the current `error`, regardless of its size."""
        spans = dict.fromkeys(self.lattices, 0.0)
        for k, risk in self.problem._risks.items():
            spans[risk.signal] = max(spans[risk.signal], self._compute_span(k))
        steps, units = self._compute_step_count(spans), {}
        for signal, lattice in self.lattices.items():
            span = spans[signal] or lattice.max_abs_value or 1.0
            units[signal] = lattice.round_unit(self.error * span / (steps or TOTAL_STEPS))
            if lattice.unit and (signal in exact_signals or units[signal] <= 2 * lattice.unit):
                units[signal] = lattice.unit
        lattices = tuple(s for s, unit in units.items() if unit == self.lattices[s].unit)
        pieces = min(round(1.2 * self.error**-0.25), MAX_SPECTRUM_STEPS)
        return Grid(units, lattices, steps, max(pieces, 2), tuple(self.reach))

    def _compute_span(self, k: int) -> float:
        """The width of the range of sums that risk `k` must resolve."""
        min_sum, max_sum = self.ranges[k]
        if isinstance(risk := self.problem._risks[k], Chance):
            threshold = self.problem._get_tail_sign(k) * risk._threshold
            return max(min(threshold - min_sum, max_sum - threshold), 0.0)
        if (span := min(self.reach[k], max_sum) - min_sum) == math.inf:
            return 0.0
        # Until an objective has a value, all that is known is its range.
        return max(span, 0.0) if k or span > 0 or max_sum == math.inf else max_sum - min_sum

    def _compute_step_count(self, spans: dict[str, float]) -> int:
        """The horizon at which the remainder of each discounted sum is well below `error`."""
        criterion = self.problem.criterion
        if not needs_truncation(self.problem):
            return getattr(criterion, "steps", int(not isinstance(criterion, Total)))
        discount, form = criterion.discount, StandardForm.from_problem(self.problem)
        pairs = [(span, self.lattices[signal].max_abs_value) for signal, span in spans.items()]
        for k, scale in enumerate([abs(self._incumbent_value), *form.budgets]):
            if k not in self.problem._risks:
                pairs.append((scale, form.max_abs_coefficients[k]))
        fractions = [scale * (1 - discount) / peak for scale, peak in pairs if scale > 0 < peak]
        fraction = max(min([1.0, *fractions]), 1e-9)
        return math.ceil(math.log(min(self.error, INITIAL_ERROR) / 8 * fraction, discount))


def _compute_signed_range(problem: Problem, k: int) -> list[float]:
    """Bounds on the sum of risk `k` along any path, times its side."""
    model, criterion, risk = problem.model, problem.criterion, problem._risks[k]
    values, side = get_stored_values(model, risk.signal), problem._get_tail_sign(k)
    ends = np.array([values.min(axis=-1), values.max(axis=-1)])
    if isinstance(criterion, FiniteHorizon):
        steps = min(criterion.steps, MAX_AUGMENTATION_STEPS)
        decay = problem._get_discount(k) ** np.arange(steps + 1.0)
        final = get_final_values(model, criterion, risk.signal)
        if is_stationary(model, risk.signal):
            sums = ends * decay[:-1].sum()
        else:
            sums = decay[:-1] @ compute_step_ranges(model, risk.signal, criterion.steps)[:steps]
        return sorted((side * (sums + decay[-1] * np.array([final.min(), final.max()]))).tolist())
    if not isinstance(criterion, Total):
        return sorted((side * ends / (1 - criterion.discount)).tolist())
    values = get_entry_values(model, risk.signal)
    if has_both_signs(values):
        find_extreme = partial(compute_max_total, model._dynamics, initial=model.initial)
        return [-find_extreme(-side * values), find_extreme(side * values)]
    max_sum = compute_max_total(model._dynamics, np.abs(values), model.initial)
    extreme = side * (-max_sum if ends[0] < 0 else max_sum)
    is_almost_sure = isinstance(risk, AlmostSure)
    if extreme < 0 and (is_almost_sure or max_sum == math.inf) and not isinstance(risk, Chance):
        cause = "" if is_almost_sure else " if a cycle can add to the sum"
        message = f"{risk} measures the sum's tail nearest to 0, which Total does not support"
        raise ValueError(f"{message}{cause}; use Chance or FiniteHorizon")
    return sorted([0.0, extreme])
