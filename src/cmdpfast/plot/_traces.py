"""Primal-dual runs against the exact optimum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from cmdpfast._core.array_types import FloatArray
from cmdpfast._problem.constraints import Constraint
from cmdpfast._transforms.problem_changes import find_constraint_index
from cmdpfast.plot import _canvas as canvas
lazy from cmdpfast.primal_dual import Result, Trace

type Runs = Result | Iterable[Result] | Mapping[str, Result]

_QUANTITIES = {  # the attribute of `Trace`, and the label of the y axis
    "value": ("values", "{}"),
    "gap": ("gaps", "{}, short of the optimum"),
    "error": ("errors", "larger of |gap| and violation"),
    "achieved": ("achieved", "{}"),
    "violation": ("violations", "violation of {}"),
    "multiplier": ("multipliers", "current multiplier of {}"),
}
_PER_CONSTRAINT_QUANTITIES = ("achieved", "violation", "multiplier")
_BURN_IN_LABEL = "iterates before averaging"
_BUDGET_STYLE = canvas.REFERENCE_LINE_STYLE | {"linestyle": ":", "linewidth": 1.5}
_REFERENCE_LINE_STYLES = {"exact optimum": canvas.REFERENCE_LINE_STYLE, "budget": _BUDGET_STYLE}
_LINE_STYLES = ("-", "-.", ":")

MIN_DRAWN_ERROR = 1e-16  # smaller errors are clipped, because a logarithmic axis cannot show 0


def traces(
    runs: Runs,
    axes: Axes | Iterable[Axes] | None = None,
    *,
    show: str | Sequence[str] = ("value", "achieved", "multiplier"),
    constraint: int | str | Constraint | None = None,
    policy: Literal["output", "last", "average"] = "output",
) -> NDArray[Any]:
    """Draw primal-dual runs in panels side by side, with the exact optimum and the budgets.

    Parameters
    ----------
    runs : Result, or a list of them, or a mapping from names to them
        Runs on one problem.
    axes : Axes, or one for each panel, optional
    show : str or sequence of str
        The panels: "value", "gap" and "error" make one each, and "achieved", "violation" and
        "multiplier" one for each constraint. They are the arrays of `Trace`.
    constraint : int, str or constraint, optional
        Make panels only for this one.
    policy : {"output", "last", "average"}
        Whether to draw the iterates or their average; by default, each result's `output`.
        The iterates of a burn-in are drawn faintly. Multipliers are never averaged.

    Returns
    -------
    (panels,) ndarray of Axes
    """
    named_runs = _parse_runs(runs)
    if policy not in ("output", "last", "average"):
        raise ValueError(f"policy must be 'output', 'last' or 'average', not {policy!r}")
    problem = named_runs[0][1].problem
    indices = [] if constraint is None else [find_constraint_index(problem, constraint)]
    panels = _parse_panels(show, indices or range(len(problem.subject_to)))
    if axes is None:
        axes = canvas.create_axes(len(panels), 4.0 * len(panels) + 2, 4.0)
    all_axes = [canvas.to_axes(ax) for ax in np.ravel(np.asarray(axes, object))]
    if len(all_axes) != len(panels):
        raise ValueError(f"got {len(all_axes)} axes for {len(panels)} panels; set axes= or show=")
    for ax, (quantity, index) in zip(all_axes, panels, strict=True):
        for number, (name, run) in enumerate(named_runs):
            averaged = (run.output if policy == "output" else policy) == "average"
            trace = run.average_trace if averaged and quantity != "multiplier" else run.trace
            label = canvas.escape_label(name) + (", averaged" if averaged else "")
            style = _LINE_STYLES[number // 10 % len(_LINE_STYLES)]  # colours repeat after ten
            (line,) = ax.plot(*_get_series(trace, quantity, index), style, label=label)
            if (early := run.trace.iterations <= trace.iterations[0]).sum() > 2:
                x, y = _get_series(run.trace, quantity, index)
                ax.plot(x[early], y[early], style, color=line.get_color(), linewidth=0.8, alpha=0.5)
                ax.plot([], [], color="0.6", linewidth=0.8, label=_BURN_IN_LABEL)
        _decorate_axes(ax, [run for _, run in named_runs], quantity, index)
    shared_labels = {*_REFERENCE_LINE_STYLES, _BURN_IN_LABEL}
    shared = [line for ax in all_axes for line in ax.lines if line.get_label() in shared_labels]
    curves = [line for line in all_axes[-1].get_legend_handles_labels()[0] if line not in shared]
    canvas.draw_legend(all_axes[-1], [*curves, *shared], **canvas.LEGEND_RIGHT)
    return np.array(all_axes, object)


def _parse_runs(runs: Runs) -> list[tuple[str, Result]]:
    if isinstance(runs, Mapping):
        named_runs = list(runs.items())
    else:
        listed = runs if isinstance(runs, Iterable) else [runs]
        named_runs = [(getattr(run, "method", ""), run) for run in listed]
    if not named_runs or not all(isinstance(run, Result) for _, run in named_runs):
        raise TypeError(f"runs must be results of primal_dual methods, not {runs!r:.60}")
    problems = [run.problem for _, run in named_runs]  # equal copies come from other processes
    keys = [(p.model.n_pairs, p.criterion, p.maximize, p.minimize, p.subject_to) for p in problems]
    if len(set(map(repr, keys))) > 1:
        raise ValueError("runs contains results for different problems; plot them separately")
    return named_runs


def _parse_panels(show: str | Sequence[str], indices: Sequence[int]) -> list[tuple[str, int]]:
    panels = []
    for quantity in [show] if isinstance(show, str) else show:
        if quantity not in _QUANTITIES:
            raise ValueError(f"unknown show={quantity!r}; use any of {list(_QUANTITIES)}")
        panel_indices = indices if quantity in _PER_CONSTRAINT_QUANTITIES else [0]
        panels += [(quantity, index) for index in panel_indices]
    if not panels:
        raise ValueError(f"show={show!r} selects no panel for this problem; add 'value'")
    return panels


def _get_series(trace: Trace, quantity: str, index: int) -> tuple[NDArray[Any], FloatArray]:
    """The iterations, and the quantity at each."""
    if quantity in ("gap", "error") and math.isnan(trace.optimum):
        raise ValueError(f"show={quantity!r} is undefined for a run with no optimum; use 'value'")
    values = getattr(trace, _QUANTITIES[quantity][0])
    if quantity == "error":
        values = np.maximum(values, MIN_DRAWN_ERROR)
    return trace.iterations, values[:, index] if quantity in _PER_CONSTRAINT_QUANTITIES else values


def _decorate_axes(ax: Axes, runs: list[Result], quantity: str, index: int) -> None:
    problem, is_constraint = runs[0].problem, quantity in _PER_CONSTRAINT_QUANTITIES
    measure = problem.subject_to[index] if is_constraint else problem.objective
    for optimum in filter(None, (run.optimum for run in runs)):
        if quantity in ("value", "gap"):
            _draw_reference_line(ax, "exact optimum", optimum.value if quantity == "value" else 0.0)
        elif quantity == "multiplier":
            _draw_reference_line(ax, "exact optimum", optimum.multipliers[index])
    if quantity == "achieved":
        _draw_reference_line(ax, "budget", measure.lower)
        _draw_reference_line(ax, "budget", measure.upper)
    if quantity == "error":
        ax.set_yscale("log")
    ax.set_xscale("symlog", linthresh=1, linscale=0.6)
    ax.set_xlim(left=0)
    y_label = _QUANTITIES[quantity][1].format(measure.name)
    ax.set(xlabel="iteration", ylabel=canvas.escape_label(y_label))


def _draw_reference_line(ax: Axes, label: str, height: float) -> None:
    """Draw a horizontal line, unless `height` is not finite or the line exists."""
    drawn = [np.asarray(line.get_ydata()) for line in ax.lines if line.get_label() == label]
    if math.isfinite(height) and not any(math.isclose(y[0], height) for y in drawn):
        ax.axhline(height, **_REFERENCE_LINE_STYLES[label], label=label, zorder=3)
