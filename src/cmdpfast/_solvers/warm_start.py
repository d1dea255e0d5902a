"""Selects the parts of a warm start that remain valid for a modified problem.

A column's returns depend on the model and the terms, so columns are reused only if nothing but the
limits and the terms' roles or units has changed. Values, a policy and the Hessian are initial
guesses, and need only fit.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cmdpfast._backends.factored.dynamics import FactoredDynamics, are_factors_equal
from cmdpfast._backends.factored.row_function import RowFunction, StepFunctions
from cmdpfast._backends.time_varying import list_stages
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import CANCELLATION_RTOL
from cmdpfast._problem.criteria import remove_final
from cmdpfast._problem.standard_form import LagrangianForm, StandardForm, Term
from cmdpfast._solvers.oracles.base import Column, WarmStart

MAX_SCALE_RATIO = 4.0  # a larger change in a term's largest coefficient discards the warm start


def filter_warm_start(warm_start: WarmStart, form: LagrangianForm) -> WarmStart:
    """The part of `warm_start` that is valid for `form`, with the mutable columns copied."""
    if (old_form := warm_start.form) is None:
        return warm_start
    matches = _match_terms(old_form, form)
    if matches is not None and not np.array_equal(matches, np.eye(form.term_count)):
        warm_start = _convert_terms(warm_start, matches, form)
    elif not _is_similar_form(old_form, form):
        return WarmStart(warm_start.multipliers)
    elif matches is None:
        return replace(warm_start, columns=(), trial_points=())
    project = form.project_multipliers
    points = [w for w in warm_start.trial_points if (project(-w[1:]) == -w[1:]).all()]
    columns = [replace(column) for column in warm_start.columns]
    return replace(warm_start, columns=columns, trial_points=points)


def _is_similar_form(old: LagrangianForm, new: LagrangianForm) -> bool:
    if (old.sense, old.term_count) != (new.sense, new.term_count):
        return False
    scales = np.array([old.max_abs_coefficients, new.max_abs_coefficients])
    return bool((scales <= MAX_SCALE_RATIO * scales[::-1]).all()) and _has_same_graph(old, new)


def _has_same_graph(old: LagrangianForm, new: LagrangianForm) -> bool:
    """True for two coupled problems, whose warm starts hold no array over states."""
    if not (isinstance(old, StandardForm) and isinstance(new, StandardForm)):
        return type(old) is type(new)
    has_same_rows = _are_stages_equal(old, new, "state_ptr", "row_ptr", "successors")
    return has_same_rows and remove_final(old.criterion) == remove_final(new.criterion)


def _match_terms(old: LagrangianForm, new: LagrangianForm) -> FloatArray | None:
    """(old terms, new terms) The positive factor between each two terms, or 0 if there is none.

    None unless the models are equal, and every term has a match.
    """
    if not (isinstance(old, StandardForm) and isinstance(new, StandardForm)):
        return None
    has_same_model = (
        _has_same_graph(old, new)
        and _are_stages_equal(old, new, "probabilities")
        and _are_equal(old.model, new.model, "initial", "terminal")
    )
    if not has_same_model:
        return None
    if old.term_count == new.term_count:  # every pair of many terms is too costly to compare
        factors = np.diag([_find_factor(old, new, k) for k in range(old.term_count)])
    else:
        factors = 1.0 * np.array(
            [[_are_equal(a, b, *vars(a)) for b in new.terms] for a in old.terms]
        )
    return factors if factors.any(axis=0).all() and factors.any(axis=1).all() else None


def _find_factor(old_form: StandardForm, new_form: StandardForm, index: int) -> float:
    """The positive factor that turns an old term into the new one, up to roundoff; else 0."""
    old, new = old_form.terms[index], new_form.terms[index]
    if _are_equal(old, new, *vars(old)):
        return 1.0
    if not _are_equal(old, new, "discounted", "step", "discount"):
        return 0.0
    factor = float(new_form.coefficient_scales[index] / old_form.coefficient_scales[index])
    parts = zip(_list_linear_parts(old), _list_linear_parts(new), strict=True)
    return factor * all(_is_multiple(*pair, factor) for pair in parts)


def _list_linear_parts(term: Term) -> list[Any]:
    return [term.offset, 0.0 if term.final is None else term.final, term.coefficients]


def _is_multiple(old: Any, new: Any, factor: float) -> bool:
    if isinstance(old, RowFunction | StepFunctions) or np.shape(old) != np.shape(new):
        return False
    return bool((np.abs(new - factor * old) <= CANCELLATION_RTOL * np.abs(new)).all())


def _convert_terms(warm_start: WarmStart, matches: FloatArray, form: LagrangianForm) -> WarmStart:
    """`warm_start` for `form`, which has the same terms in other roles or units."""
    # Of equal terms, take a constraint: an inexact column's objective absorbs the others' errors.
    sources, targets = len(matches) - 1 - matches[::-1].argmax(axis=0), matches.argmax(axis=1)
    return_factors, weight_factors = matches.max(axis=0), 1 / matches.max(axis=1)

    def convert_column(column: Column) -> Column:
        means = column.expectations
        returns = return_factors * means.returns[sources]
        scales = return_factors * means.absolute_returns[sources]
        return replace(
            column, expectations=replace(means, returns=returns, absolute_returns=scales)
        )

    def convert_state(item: Any, scale: float) -> Any:
        """An oracle's float arrays are values, which are proportional to the weights."""
        if isinstance(item, tuple):
            return tuple(convert_state(part, scale) for part in item)
        if isinstance(item, Column):
            return convert_column(item)
        return item * scale if isinstance(item, np.ndarray) and item.dtype.kind == "f" else item

    def compute_norm(weights: FloatArray) -> float:
        return float(abs(weights[0]) or np.abs(weights).sum() or 1.0)

    old_points = warm_start.trial_points
    points = [np.bincount(targets, weight_factors * w, form.term_count) for w in old_points]
    latest_scale = 1 / compute_norm(points[0]) if points else 1.0
    old_state = warm_start.oracle_state or {}
    return WarmStart(
        columns=[convert_column(column) for column in warm_start.columns],
        trial_points=[w / compute_norm(w) for w in points if form.sense * w[0] >= 0],
        oracle_state={name: convert_state(item, latest_scale) for name, item in old_state.items()},
    )


def _are_stages_equal(old: StandardForm, new: StandardForm, *attributes: str) -> bool:
    """Whether the transitions of every step agree in `attributes`."""
    if isinstance(old.dynamics, FactoredDynamics) or isinstance(new.dynamics, FactoredDynamics):
        compares_values = "probabilities" in attributes
        return type(old) is type(new) and are_factors_equal(
            old.dynamics, new.dynamics, compares_values
        )
    old_stages, new_stages = list_stages(old.dynamics), list_stages(new.dynamics)
    if len(old_stages) != len(new_stages):
        return False
    pairs = dict.fromkeys(zip(old_stages, new_stages, strict=True))
    return all(_are_equal(*pair, *attributes) for pair in pairs)


def _are_equal(old: object, new: object, *attributes: str) -> bool:
    pairs = ((getattr(old, name), getattr(new, name)) for name in attributes)
    return all(a is b or _are_arrays_equal(a, b) for a, b in pairs)


def _are_arrays_equal(old: Any, new: Any) -> bool:
    if isinstance(old, RowFunction | StepFunctions):
        return old.is_equal(new)
    return np.array_equal(old, new)
