"""The best value against budgets, its prices, and its conjugate: the dual function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from cmdpfast import duality
from cmdpfast._api.frontiers.frontier import Frontier, FrontierGrid, RiskFrontier
from cmdpfast._api.solving import solve
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import to_real_array
from cmdpfast._core.scalar_validation import validate_count
from cmdpfast._problem.constraints import Constraint
from cmdpfast._problem.problem import Problem
from cmdpfast._results.solution import Solution
from cmdpfast._transforms.problem_changes import check_linear, find_constraint_index
from cmdpfast.plot import _canvas as canvas

MARGIN_FRACTION = 0.12  # how far a curve is extended past its ends, relative to its width
EDGE_FRACTION = 0.01  # prices this near a curve's ends, relative to its width, set no y limit
CHORD_RTOL = 1e-4  # the error bound at which a chord is split, relative to the function's range
POINT_RTOL = 1e-6  # the error of one point of the dual function, relative to the same range
MAX_MARKERS = 30  # a curve with more breakpoints is drawn without markers


def frontier(
    curve: Frontier | FrontierGrid,
    ax: Axes | None = None,
    *,
    prices: int = 5,
    label: str | None = None,
) -> Axes:
    """Draw the best value against a budget, with its prices; or against two, as a map.

    The problem's own budget is marked, and budgets that no policy meets are grey. A curve that
    a risk makes non-concave is drawn as steps, without prices.

    Parameters
    ----------
    curve : Frontier or FrontierGrid
        From `cf.frontier`.
    ax : Axes, optional
    prices : int
        On a curve, the maximum number of segments to label with their price.
    label : str, optional
        A curve's name in the legend, or a map's on its colour bar.
    """
    label_count = validate_count(prices, "prices", 0)
    _check_frontier(curve)
    ax = canvas.to_axes(ax)
    if isinstance(curve, FrontierGrid):
        return _draw_heatmap(curve, ax, label)
    budgets, values, _ = _extend_curve(curve)
    name = "best value" if label is None else canvas.escape_label(label)
    (line,) = ax.plot(budgets, values, label=name)
    if len(curve.budgets) <= MAX_MARKERS:
        line.set(marker="o", markersize=4, markevery=np.isin(budgets, curve.budgets).tolist())
    if curve.gap > max(2e-3 * np.ptp(values), 1e-8 * np.abs(values).max()):
        ax.plot(curve.outer_budgets, curve.outer_values, ":", color=line.get_color(), label="bound")
    if isinstance(curve, RiskFrontier) and not curve.is_concave:
        line.set_drawstyle("steps-pre" if curve.limit == "at_least" else "steps-post")
    else:
        _label_prices(curve, ax, label_count, line.get_color())
    ax.margins(y=0.1)
    return _decorate_axes(curve, ax, curve.problem.objective.name)


def prices(curve: Frontier, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Draw the price of a budget against that budget: the slope of the frontier, as steps.

    The parameters are as in `frontier`. Very large prices near infeasibility exceed the y limits.
    """
    if isinstance(curve, FrontierGrid):
        raise TypeError("curve must be a Frontier, not a FrontierGrid; use curve.multipliers")
    _check_frontier(curve)
    ax = canvas.to_axes(ax)
    edges, _, slopes = _extend_curve(curve)
    previous_limits = ax.get_ylim() if ax.has_data() else ()
    name = "price" if label is None else canvas.escape_label(label)
    ax.plot(np.repeat(edges, 2)[1:-1], np.repeat(slopes, 2), label=name)
    inset = EDGE_FRACTION * np.ptp(edges)
    interior = slopes[(edges[1:] > edges[0] + inset) & (edges[:-1] < edges[-1] - inset)]
    if len(interior) and np.ptp(slopes) > 2 * np.ptp(interior) > 0:
        margin = np.ptp(interior) / 20
        y_limits = [interior.min() - margin, interior.max() + margin, *previous_limits]
        ax.set_ylim(min(y_limits), max(y_limits), auto=None)
    varied = curve.problem.subject_to[curve.constraint].name
    return _decorate_axes(curve, ax, f"price: {curve.problem.objective.name} per unit of {varied}")


def _check_frontier(curve: object) -> None:
    if not isinstance(curve, Frontier | FrontierGrid):
        raise TypeError(f"curve must be a result of cf.frontier, not a {type(curve).__name__}")
    if not np.isfinite(curve.values).any():
        raise ValueError(f"curve has no finite values to plot; its status is '{curve.status}'")


def _describe_budget(problem: Problem, index: int, limit: str) -> tuple[float, str]:
    """The problem's own value of a limit, and the label of its axis."""
    constraint = problem.subject_to[index]
    return constraint._get_limits()[limit], f"{constraint.name}, {limit.replace('_', ' ')}"


def _compute_budget_range(curve: Frontier) -> FloatArray:
    """The x limits: they span the breakpoints, and the problem's budget unless it is distant."""
    lower, upper = curve.budgets[[0, -1]]
    budget, _ = _describe_budget(curve.problem, curve.constraint, curve.limit)
    width = next(w for w in (upper - lower, abs(budget - upper), abs(upper), 1.0) if 0 < w < np.inf)
    if lower - width <= budget <= upper + width:
        lower, upper = min(lower, budget), max(upper, budget)
    return np.array([lower - MARGIN_FRACTION * width, upper + MARGIN_FRACTION * width])


def _extend_curve(curve: Frontier) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Budgets, values and prices, extended to the x limit on each side that stays feasible."""
    edges = _compute_budget_range(curve)[np.isfinite(curve.end_prices)]
    budgets = np.sort(np.append(curve.budgets, edges))
    slopes = np.r_[curve.end_prices[0], curve.prices, curve.end_prices[1]]
    return budgets, curve.value_at(budgets), slopes[np.isfinite(slopes)]


def _label_prices(curve: Frontier, ax: Axes, count: int, colour: Any) -> None:
    """Label segments at equal arc lengths, on the outer side of the curve."""
    budgets, values, slopes = _extend_curve(curve)
    if not count or not slopes.any():
        return
    points = np.column_stack([budgets, values])
    axis_ranges = np.ptp(_compute_budget_range(curve)), np.ptp(values) or 1.0
    displacements = np.diff(points, axis=0) / axis_ranges
    lengths = np.hypot(*displacements.T) * (slopes != 0)
    arc_lengths = np.append(0, lengths.cumsum())
    segments = np.flatnonzero(slopes)
    if len(segments) > count or lengths[segments].min() <= arc_lengths[-1] / (4 * count):
        label_positions = (np.arange(count) + 0.5) / count * arc_lengths[-1]
        segments = np.unique(arc_lengths.searchsorted(label_positions) - 1)
    inside = -curve.problem._sense
    arrow = {"arrowstyle": "-", "color": colour, "linewidth": 0.6, "shrinkB": 0}
    box = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 0.5}
    for segment in segments:
        normal = inside * displacements[segment, ::-1] * [-1, 1] / lengths[segment]
        text, (x, y) = f"price {slopes[segment]:.3g}", points[segment : segment + 2].mean(axis=0)
        label = ax.annotate(text, (x, y), tuple(10 * normal), "data", "offset points", arrow)
        label.set(ha="left" if normal[0] > 0 else "right", va="bottom" if inside > 0 else "top")
        label.set(color=colour, fontsize="small", bbox=box)


def _decorate_axes(curve: Frontier, ax: Axes, y_label: str) -> Axes:
    x_limits = _compute_budget_range(curve)
    budget, x_label = _describe_budget(curve.problem, curve.constraint, curve.limit)
    extreme_budgets = curve.outer_budgets if isinstance(curve, RiskFrontier) else curve.budgets
    for end in (0, -1):
        if np.isinf(curve.end_prices[end]):
            canvas.shade_interval(ax, x_limits[end], extreme_budgets[end], "infeasible")
    if x_limits[0] <= budget <= x_limits[1]:
        ax.axvline(budget, **canvas.REFERENCE_LINE_STYLE, zorder=1, label=f"budget {budget:.4g}")
    ax.margins(x=0)
    return canvas.finish_axes(ax, x_label, y_label)


def _draw_heatmap(grid: FrontierGrid, ax: Axes, label: str | None) -> Axes:
    values = np.ma.masked_invalid(grid.values.T)
    x_edges, y_edges = map(_compute_cell_edges, grid.budgets)
    mesh = ax.pcolormesh(x_edges, y_edges, values, cmap=canvas.slice_colormap("viridis", 0, 0.75))
    name = grid.problem.objective.name if label is None else label
    ax.figure.colorbar(mesh, ax=ax, label=canvas.escape_label(name))
    if min(values.shape) > 1 and np.ptp(values.compressed()) > 1e-6 * np.abs(values).max():
        lines = ax.contour(*grid.budgets, values, levels=6, colors="white", linewidths=0.8)
        ax.clabel(lines, fmt="%g", fontsize="medium")
    # Only points certified infeasible are grey; undecided points stay blank.
    infeasible = (np.isnan(grid.values) & (grid.bounds == -grid.problem._sense * np.inf)).T
    handles = []
    if infeasible.any():
        cells = np.ma.array(np.zeros(infeasible.shape), mask=~infeasible)
        ax.pcolormesh(x_edges, y_edges, cells, cmap=ListedColormap([canvas.INFEASIBLE_COLOUR]))
        handles.append(Patch(color=canvas.INFEASIBLE_COLOUR, label="infeasible"))
    x, x_label = _describe_budget(grid.problem, grid.constraints[0], grid.limits[0])
    y, y_label = _describe_budget(grid.problem, grid.constraints[1], grid.limits[1])
    if x_edges[0] <= x <= x_edges[-1] and y_edges[0] <= y <= y_edges[-1]:
        ax.plot(x, y, "o", color="white", markeredgecolor="black", label="budgets")
    is_right, is_upper = (limit == "at_least" for limit in grid.limits)
    tightest_corner = f"{'upper' if is_upper else 'lower'} {'right' if is_right else 'left'}"
    return canvas.finish_axes(ax, x_label, y_label, extra_handles=handles, loc=tightest_corner)


def _compute_cell_edges(centres: FloatArray) -> FloatArray:
    if len(centres) == 1:
        half_width = abs(centres[0]) / 10 or 0.5
        return np.append(centres - half_width, centres + half_width)
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return (padded[:-1] + padded[1:]) / 2


def dual_function(
    problem: Problem | Solution,
    ax: Axes | None = None,
    *,
    constraint: int | str | Constraint = 0,
    span: tuple[float, float] | None = None,
    held: ArrayLike | None = None,
    points: int = 40,
) -> Axes:
    """Draw the dual function against one multiplier, and the optimum that it bounds.

    Parameters
    ----------
    problem : Problem or Solution
        A solution saves solving again.
    ax : Axes, optional
    constraint : int, str or constraint
        The constraint whose multiplier varies.
    span : (float, float), optional
        The multiplier's interval; by default, from 0 to 2.5 times the optimal one.
    held : (constraints,) array_like, optional
        The other multipliers; by default the optimal ones, or 0 if the problem is infeasible.
    points : int
        The maximum number of evaluations, each an unconstrained solve, located near breakpoints.
    """
    solution = problem if isinstance(problem, Solution) else None
    problem = problem.problem if isinstance(problem, Solution) else problem
    check_linear(problem, "dual_function")
    index = find_constraint_index(problem, constraint)
    max_points = validate_count(points, "points", 3)
    solution = solve(problem) if solution is None else solution
    optimal = np.where(np.isnan(solution.multipliers), 0.0, solution.multipliers)
    multipliers = optimal.copy() if held is None else duality.validate_multipliers(problem, held)
    if not np.isfinite(np.delete(multipliers, index)).all():
        raise ValueError(f"the optimal multipliers are {optimal}; pass finite values in held=")
    lower, upper = _validate_span(span, solution, index)
    middle = optimal[index] if lower < optimal[index] < upper else (lower + upper) / 2

    def sample_curve(context: SolveContext) -> tuple[FloatArray, FloatArray]:
        evaluator, values = duality.DualEvaluator(solution.problem, context), list[float]()

        def compute_tangent(multiplier: float) -> tuple[float, float, float]:
            multipliers[index] = multiplier
            slack = POINT_RTOL * (max(values) - min(values)) if values else 0.0
            dual = evaluator.evaluate_dual(multipliers, slack)
            values.extend([dual.value] * math.isfinite(dual.value))
            return multiplier, dual.value, dual.subgradient[index]

        return _sample_breakpoints(compute_tangent, [lower, middle, upper], max_points)

    x, y = run_job(sample_curve)
    if not len(finite_x := x[np.isfinite(y)]):
        raise ValueError(f"the dual function is infinite on [{lower:g}, {upper:g}]; change span=")
    ax = canvas.to_axes(ax)
    ax.plot(x, np.where(np.isfinite(y), y, np.nan), label="dual function")
    for start, stop in (lower, finite_x[0]), (finite_x[-1], upper):
        if start < stop:
            canvas.shade_interval(ax, start, stop, "infinite")
    if math.isfinite(solution.value):
        label = f"optimum {solution.value:.4g}"
        ax.axhline(solution.value, **canvas.REFERENCE_LINE_STYLE, label=label)
        if held is None and lower <= optimal[index] <= upper:
            label = f"optimal multiplier {optimal[index]:.4g}"
            ax.plot(optimal[index], solution.value, "o", color="0.25", label=label)
    x_label = f"multiplier of {problem.subject_to[index].name}"
    return canvas.finish_axes(ax, x_label, f"bound on {problem.objective.name}")


def _validate_span(span: ArrayLike | None, solution: Solution, index: int) -> tuple[float, float]:
    if span is not None:
        interval = to_real_array(span, "span")
        if interval.shape != (2,) or not -math.inf < interval[0] < interval[1] < math.inf:
            raise ValueError(f"span must be two finite multipliers in increasing order, not {span}")
        return float(interval[0]), float(interval[1])
    multiplier, varied = float(solution.multipliers[index]), solution.problem.subject_to[index]
    if multiplier and math.isfinite(multiplier):
        return min(0.0, 2.5 * multiplier), max(0.0, 2.5 * multiplier)
    with np.errstate(all="ignore"):
        rate = float(np.abs(solution.value / solution.achieved[index]))
    rate = rate if 0 < rate < math.inf else 1.0
    return -rate if math.isfinite(varied.upper - varied.lower) else 0.0, rate


def _sample_breakpoints(
    compute_tangent: Callable[[float], tuple[float, ...]], start: list[float], max_points: int
) -> tuple[FloatArray, FloatArray]:
    """Points of a convex or concave function, added where neighbouring tangents cross."""
    tangents = [compute_tangent(x) for x in start]
    while True:
        x, y, slope = np.array(sorted(tangents)).T
        finite, width = np.isfinite(y), np.diff(x)
        with np.errstate(all="ignore"):
            chord = np.diff(y) / width
            fraction = (slope[1:] - chord) / np.diff(slope)
            chord_error = np.abs((chord - slope[:-1]) * fraction) * width
            chord_error /= np.ptp(y[finite]) if finite.any() else 0.0
        chord_error[~((fraction > 0) & (fraction < 1) & np.isfinite(chord_error))] = 0.0
        # The function has no tangent where it is infinite, so bisect to find that boundary.
        edge = finite[:-1] != finite[1:]
        chord_error[edge], fraction[edge] = width[edge] / width.sum(), 0.5
        worst = chord_error.argmax()
        if len(tangents) == max_points or chord_error[worst] <= CHORD_RTOL:
            return x, y
        tangents.append(compute_tangent(x[worst] + fraction[worst] * width[worst]))
