"""The best value against one budget."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._api.frontiers.concurrent_sandwich import ConcurrentSandwich
from cmdpfast._api.frontiers.samplers import BudgetSampler, MultiplierSampler, NoFrontierError
from cmdpfast._api.frontiers.sandwich import Sandwich
from cmdpfast._api.solving import solve
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._backends.worker_pool import WorkerPool, choose_worker_count
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only, to_real_array
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.scalar_validation import validate_real
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL
from cmdpfast._model.frames import TableBuilders, Tabular
from cmdpfast._problem.problem import Problem
from cmdpfast._results.conflict import Conflict
from cmdpfast._results.solution import Solution
from cmdpfast._solvers.support_function import NoSupportError
from cmdpfast._transforms.problem_changes import build_solver_form, replace_limit

FRONTIER_RTOL = 1e-4  # between the inner and outer curves, relative to the range of values
MAX_EXACT_FRONTIER_SIZE = 20_000  # outcomes * steps * constraints up to which the default is exact
MAX_EXACT_FRONTIER_ROUNDS = 2_000  # after this many, the default search stops once within tolerance


@dataclass(frozen=True, eq=False, repr=False)
class Frontier(Tabular):
    """The best value against one budget, with the others enforced.

    Policies attain the inner curve, which is linear between corners. None beats the outer curve.
    If a `Ratio` is the objective or varies, policies attain the corners, and come within `gap` of
    the segments between them.

    Attributes
    ----------
    problem : Problem
    constraint : int
        The position in `subject_to` of the constraint that varies.
    limit : {"at_most", "at_least", "equal_to"}
        Which of its limits varies.
    status : Status
        "optimal" if the curves are within `tolerance`, and otherwise "stopped". It is "infeasible"
        if the other budgets conflict, and "unbounded" if the value is; then there are no corners.
    budgets, values : (corners,) ndarray
        The inner curve, with ascending budgets.
    prices : (corners - 1,) ndarray
        The multiplier on each segment, signed as in `Solution`.
    end_prices : (2,) ndarray
        The same below the first corner and above the last: infinite where no policy is feasible,
        0 where the budget has stopped binding, and otherwise the slope along an unbounded ray.
    outer_budgets, outer_values : ndarray
        The outer curve's corners, over the same range of budgets.
    gap, tolerance : float
        The greatest distance between the curves, and the one allowed, in the objective's units.
    conflict : Conflict or None
        Why the other budgets cannot be met.
    rounds, work : int
        As in `Solution`.
    """

    problem: Problem
    constraint: int
    limit: str
    status: Status
    budgets: FloatArray
    values: FloatArray
    prices: FloatArray
    end_prices: FloatArray
    outer_budgets: FloatArray
    outer_values: FloatArray
    gap: float
    tolerance: float
    conflict: Conflict | None
    rounds: int
    work: int

    def value_at(self, budgets: ArrayLike) -> FloatArray:
        """The inner curve at any budgets, without solving; NaN where none is feasible."""
        query = to_real_array(budgets, "budgets").astype(float)
        if not len(self.budgets):
            return np.full(query.shape, np.nan)[()]
        nearest = query.clip(self.budgets[0], self.budgets[-1])
        overshoot = query - nearest
        multipliers = self.end_prices[(overshoot > 0).astype(int)]
        sign = -self.problem._sense if self.limit == "at_least" else self.problem._sense
        is_near = np.abs(overshoot) <= FEASIBILITY_RTOL * np.abs(nearest)
        rates = np.where(np.isinf(multipliers), np.where(is_near, 0.0, np.nan), sign * multipliers)
        extrapolation = np.multiply(rates, overshoot, where=rates != 0, out=np.zeros(query.shape))
        values: FloatArray = np.interp(query, self.budgets, self.values) + extrapolation
        return values

    def at(self, budget: float, **options: Any) -> Solution:
        """The solution at a budget, within `tolerance`. `options` are those of `solve`."""
        budget = validate_real(budget, "budget")
        problem = replace_limit(self.problem, self.constraint, self.limit, budget)
        value = float(self.value_at(budget))
        if math.isfinite(value) and value:
            # On the outermost segments the multiplier may be too large for the usual gap.
            inside = len(self.budgets) > 2 and self.budgets[1] <= budget <= self.budgets[-2]
            rtol = DEFAULT_RTOL if inside else max(self.gap / abs(value), DEFAULT_RTOL)
            options.setdefault("rtol", min(rtol, self.tolerance / abs(value), FRONTIER_RTOL))
        if len(self.prices) and len(problem.subject_to) == 1 and math.isfinite(value):
            multiplier = np.interp(budget, (self.budgets[:-1] + self.budgets[1:]) / 2, self.prices)
            flipped = self.limit == "at_least" and problem.subject_to[0].upper < math.inf
            options.setdefault("warm_start", [-multiplier if flipped else multiplier])
        return solve(problem, **options)

    def _get_table_builders(self) -> TableBuilders:
        multipliers = np.append(self.prices, self.end_prices[1])[: len(self.budgets)]
        columns = {"budget": self.budgets, "value": self.values, "price": multipliers}
        return {"corners": columns.copy}

    def __repr__(self) -> str:
        budget_name = self.problem.subject_to[self.constraint].name
        head = f"Frontier: {self.status}, {self.problem.objective.name} against {budget_name}"
        if not (count := len(self.budgets)):
            return f"<{head}>"
        first, last = (f"({self.budgets[k]:.6g}, {self.values[k]:.6g})" for k in (0, -1))
        span = f"corner at {first}" if count == 1 else f"corners from {first} to {last}"
        return f"<{head}, {count} {span}, gap {self.gap:.1e}>"


def compute_frontier(
    context: SolveContext, problem: Problem, index: int, limit: str, rtol: float | None
) -> Frontier:
    """The frontier; with no `rtol`, a small problem's is exact if the iteration limit allows."""
    is_exact_by_default = rtol is None and is_small(problem)
    rtol = FRONTIER_RTOL if rtol is None else rtol
    target_rtol = 0.0 if is_exact_by_default else rtol

    def should_stop() -> bool:
        return is_exact_by_default and context.rounds > MAX_EXACT_FRONTIER_ROUNDS

    sandwich, status, conflict = None, Status.STOPPED, None
    try:
        with suppress(TimeLimitError):
            try:
                with _open_sandwich(context, problem, index, limit, target_rtol) as sandwich:
                    sandwich.close_gaps(context, should_stop)
            except NoSupportError:
                sandwich = Sandwich(BudgetSampler(context, problem, index, limit), target_rtol)
                sandwich.close_gaps(context, should_stop)
    except NoFrontierError as error:
        status, conflict = error.status, error.conflict
    frontier = build_empty_frontier(context, problem, index, limit, status, conflict)
    if sandwich is None or not sandwich.samples or status == Status.UNBOUNDED:
        return frontier
    return _add_curves(frontier, sandwich, rtol)


@contextmanager
def _open_sandwich(
    context: SolveContext, problem: Problem, index: int, limit: str, rtol: float
) -> Iterator[Sandwich]:
    """A sandwich that samples by multiplier, on several threads if the model is large."""
    create_sampler = partial(MultiplierSampler, problem=problem, index=index, limit=limit)
    sizes = problem._pass_entry_count, problem._estimate_solve_bytes()
    if (worker_count := choose_worker_count(context, *sizes)) == 1:
        yield Sandwich(create_sampler(context), rtol)
        return
    pool = WorkerPool(context, worker_count)
    with ExitStack() as stack:
        contexts = [pool.create_context() for _ in range(worker_count)]
        for child in contexts:
            stack.callback(child.backend.close)
        samplers = pool.run_jobs([(child, create_sampler) for child in contexts])
        yield ConcurrentSandwich(pool, dict(zip(contexts, samplers, strict=True)), rtol)


def build_empty_frontier(
    context: SolveContext,
    problem: Problem,
    index: int,
    limit: str,
    status: Status,
    conflict: Conflict | None,
) -> Frontier:
    empty, unknown = set_read_only(np.zeros(0)), set_read_only(np.full(2, np.nan))
    arrays = empty, empty, empty, unknown, empty, empty
    summary = math.nan, math.nan, conflict, context.rounds, context.backend.work
    return Frontier(problem, index, limit, status, *arrays, *summary)


def _add_curves(frontier: Frontier, sandwich: Sandwich, rtol: float) -> Frontier:
    """A copy of an empty `frontier` with the sandwich's curves, in the problem's own signs."""
    problem, corners = frontier.problem, sandwich.find_breakpoints()
    x, y = np.array([(corner.x, corner.y) for corner in corners]).T
    constraint = problem.subject_to[frontier.constraint]
    if len(constraint._get_limits()) > 1:  # rounding must not carry one limit past the other
        x = np.maximum(x, constraint.lower if frontier.limit == "at_most" else -constraint.upper)
    outer_x, outer_y = sandwich.compute_outer_curve(corners, x)
    inner_y = np.interp(outer_x, x, y)
    outer_y = np.maximum(outer_y, inner_y)
    gap = float((outer_y - inner_y).max())
    max_y_scale = max(sample.y_scale for sample in sandwich.samples)
    scale = max_y_scale or build_solver_form(problem).min_nonzero_coefficient
    tolerance = max(rtol * float(np.ptp(y)), 10 * FEASIBILITY_RTOL * scale)
    budget_sign = -1 if frontier.limit == "at_least" else 1

    def restore_orientation(array: ArrayLike, sign: float = 1.0) -> FloatArray:
        return set_read_only(sign * np.asarray(array, np.float64)[::budget_sign] + 0.0)

    return replace(
        frontier,
        status=Status.OPTIMAL if gap <= tolerance else Status.STOPPED,
        budgets=restore_orientation(x, budget_sign),
        values=restore_orientation(y, problem._sense),
        prices=restore_orientation(np.diff(y) / np.diff(x)),
        end_prices=restore_orientation(sandwich.sampler.tail_slopes),
        outer_budgets=restore_orientation(outer_x, budget_sign),
        outer_values=restore_orientation(outer_y, problem._sense),
        gap=gap,
        tolerance=tolerance,
    )


def is_small(problem: Problem) -> bool:
    return problem._pass_entry_count * len(problem.subject_to) <= MAX_EXACT_FRONTIER_SIZE
