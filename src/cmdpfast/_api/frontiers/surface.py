"""The best value over a grid of two budgets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._api.frontiers.curve import is_small
from cmdpfast._api.frontiers.samplers import NoFrontierError
from cmdpfast._api.solving import solve
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only, to_real_array
from cmdpfast._core.scalar_validation import validate_count, validate_real
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL, TIGHT_RTOL
from cmdpfast._model.frames import Columns, TableBuilders, Tabular, deduplicate_names
from cmdpfast._problem.problem import Problem
from cmdpfast._results.solution import Solution
from cmdpfast._solvers.pipeline import solve_in_context, solve_with_tight_tolerance
from cmdpfast._solvers.settings import SolverSettings
from cmdpfast._transforms import problem_changes

type Axis = int | FloatArray  # a number of points, or the points themselves

GRID_INSET_FRACTION = 1e-6
"""Of its range: a default grid's distance from the boundary, whose multipliers are too large."""


@dataclass(frozen=True, eq=False, repr=False)
class FrontierGrid(Tabular):
    """The best value at each combination of two budgets, with the others enforced.

    Attributes
    ----------
    problem : Problem
    constraints : (int, int)
        The positions in `subject_to` of the constraints that vary.
    limits : (str, str)
        Which limit of each varies.
    status : Status
        "stopped" if any point is, by more than rounding in the largest value. Otherwise "optimal"
        if any point is, or else that of all of them.
    budgets : ((rows,) ndarray, (columns,) ndarray)
        Each ascending.
    values : (rows, columns) ndarray
        NaN where there is no feasible policy to give.
    bounds : (rows, columns) ndarray
        As in `Solution`, and so infinite where the budgets conflict.
    multipliers : (rows, columns, constraints) ndarray
    rounds, work : int
        As in `Solution`.
    """

    problem: Problem
    constraints: tuple[int, int]
    limits: tuple[str, str]
    status: Status
    budgets: tuple[FloatArray, FloatArray]
    values: FloatArray
    bounds: FloatArray
    multipliers: FloatArray
    rounds: int
    work: int

    def at(self, first: float, second: float, **options: Any) -> Solution:
        """The solution at two budgets, on the grid or off it. `options` are those of `solve`."""
        budgets = validate_real(first, "first budget"), validate_real(second, "second budget")
        if self.values.size:
            axes = zip(self.budgets, budgets, strict=True)
            nearest = tuple(int(np.abs(axis - budget).argmin()) for axis, budget in axes)
            options.setdefault("warm_start", self.multipliers[nearest])
        limits = dict(zip(self.constraints, self.limits, strict=True))
        return solve(_set_budgets(self.problem, limits, budgets), **options)

    def _get_table_builders(self) -> TableBuilders:
        return {"points": self._build_points_table}

    def _build_points_table(self) -> Columns:
        names = deduplicate_names([self.problem.subject_to[k].name for k in self.constraints])
        budgets = np.meshgrid(*self.budgets, indexing="ij")
        columns = {f"{name}_budget": axis for name, axis in zip(names, budgets, strict=True)}
        columns |= {"value": self.values, "bound": self.bounds}
        for name, k in zip(names, self.constraints, strict=True):
            columns[f"{name}_price"] = self.multipliers[..., k]
        return {name: column.ravel() for name, column in columns.items()}

    def __repr__(self) -> str:
        names = " and ".join(self.problem.subject_to[k].name for k in self.constraints)
        shape, feasible = " x ".join(map(str, self.values.shape)), np.isfinite(self.values).sum()
        head = f"FrontierGrid: {self.status}, {self.problem.objective.name} against {names}"
        return f"<{head}, {shape} points, {feasible} feasible>"


def parse_grid_axes(grid: int | Sequence[int | ArrayLike]) -> list[Axis]:
    axes = list(grid) if isinstance(grid, Sequence | np.ndarray) else [grid, grid]
    if len(axes) != 2:
        raise ValueError(f"grid must be a point count or one entry per budget, not {grid!r}")
    return [_parse_axis(axis) for axis in axes]


def _parse_axis(axis: ArrayLike) -> Axis:
    if np.ndim(axis) == 0:
        return validate_count(axis, "grid", 2)
    points = to_real_array(axis, "grid").astype(float)
    if points.ndim != 1 or not points.size or not np.isfinite(points).all():
        raise ValueError(f"each axis of grid must be a list of finite budgets or a count: {axis!r}")
    return np.unique(points)


def solve_grid(
    context: SolveContext, problem: Problem, limits: dict[int, str], grid: list[Axis], rtol: float
) -> FrontierGrid:
    """`limits` maps the index of each of two constraints to the name of the limit that varies."""
    statuses, ranges = set(), np.zeros((2, 2))
    try:
        if any(isinstance(axis, int) for axis in grid):
            ranges = _compute_ranges(context, problem, limits)
    except NoFrontierError as error:
        statuses.add(error.status)
        grid = [0, 0]
    specs = zip(grid, *ranges.T, strict=True)
    points = [np.linspace(low, high, n) if isinstance(n, int) else n for n, low, high in specs]
    rows, columns = map(np.unique, points)
    shape = len(rows), len(columns)
    values, bounds = np.full(shape, np.nan), np.full(shape, problem._sense * math.inf)
    multipliers = np.full((*shape, len(problem.subject_to)), np.nan)
    stopped_gaps, warm_start = [], None
    for i, step in np.ndindex(shape):
        if context.timed_out:
            break
        # Serpentine order warm-starts every solve from an adjacent grid point.
        j = len(columns) - 1 - step if i % 2 else step
        point = _set_budgets(problem, limits, (float(rows[i]), float(columns[j])))
        solution = solve_in_context(context, point, SolverSettings(rtol), warm_start)
        values[i, j], bounds[i, j] = solution.value, solution.bound
        multipliers[i, j] = solution.multipliers
        if solution.status == Status.STOPPED:
            stopped_gaps.append(abs(solution.bound - solution.value))
        else:
            statuses.add(solution.status)
        if solution.status == Status.OPTIMAL:
            warm_start = solution
    # A point whose value is 0 has no relative gap, so its rounding is judged by the others' size.
    roundoff = FEASIBILITY_RTOL * np.abs(values).max(where=np.isfinite(values), initial=0)
    statuses |= {Status.OPTIMAL if gap <= roundoff else Status.STOPPED for gap in stopped_gaps}
    precedence = Status.STOPPED, Status.OPTIMAL, Status.UNBOUNDED, Status.INFEASIBLE
    status = Status.STOPPED if context.timed_out else min(statuses, key=precedence.index)
    axes = set_read_only(rows), set_read_only(columns)
    arrays = set_read_only(values), set_read_only(bounds), set_read_only(multipliers)
    effort = context.rounds, context.backend.work
    indices, names = zip(*limits.items(), strict=True)
    return FrontierGrid(problem, indices, names, status, axes, *arrays, *effort)


def _set_budgets(problem: Problem, limits: dict[int, str], budgets: Sequence[float]) -> Problem:
    for (index, limit), budget in zip(limits.items(), budgets, strict=True):
        problem = problem_changes.replace_limit(problem, index, limit, budget)
    return problem


def _compute_ranges(context: SolveContext, problem: Problem, limits: dict[int, str]) -> FloatArray:
    """(2, 2) Each constraint's range over the optimal policies at the tightest budgets."""

    def set_interval(index: int, lower: float, upper: float) -> Problem:
        constraint = problem_changes.build_constraint(problem.subject_to[index], lower, upper)
        return problem_changes.replace_constraint(problem, index, constraint)

    def solve_subproblem(subproblem: Problem, rtol: float = DEFAULT_RTOL) -> Solution:
        solution = solve_with_tight_tolerance(context, subproblem, rtol)
        if solution.status == Status.UNBOUNDED:
            raise ValueError("the budget range is unbounded; pass explicit budgets in grid=")
        if context.timed_out:
            raise NoFrontierError(Status.STOPPED)
        return solution

    for index, limit in limits.items():
        lower = problem.subject_to[index].lower if limit == "at_most" else -math.inf
        upper = problem.subject_to[index].upper if limit == "at_least" else math.inf
        problem = set_interval(index, lower, upper)
    relaxed = solve_subproblem(problem)
    if math.isnan(relaxed.value):
        raise NoFrontierError(relaxed.status)
    points = [relaxed.achieved[list(limits)]]
    inset = 0.0 if is_small(problem) else GRID_INSET_FRACTION
    for axis, (index, limit) in enumerate(limits.items()):
        constraint = problem.subject_to[index]
        for maximize in [True, False] if limit == "equal_to" else [limit == "at_least"]:
            range_problem = problem_changes.replace_objective(problem, constraint, maximize)
            extreme = solve_subproblem(range_problem, TIGHT_RTOL).value
            if math.isnan(extreme):
                raise NoFrontierError(Status.STOPPED)
            extreme += inset * (points[0][axis] - extreme)
            extreme = min(max(extreme, constraint.lower), constraint.upper)
            interval = (extreme, constraint.upper) if maximize else (constraint.lower, extreme)
            points.append(solve_subproblem(set_interval(index, *interval)).achieved[list(limits)])
            points[-1][axis] = extreme
    lowers = [problem.subject_to[index].lower for index in limits]
    uppers = [problem.subject_to[index].upper for index in limits]
    minima, maxima = np.clip([np.nanmin(points, axis=0), np.nanmax(points, axis=0)], lowers, uppers)
    has_width = maxima - minima > FEASIBILITY_RTOL * np.abs(maxima)
    return np.column_stack([minima, np.where(has_width, maxima, minima)])
