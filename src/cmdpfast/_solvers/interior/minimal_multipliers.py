"""Reduces the multipliers of limits that no policy satisfies strictly.

Every larger multiplier of such a limit is dual optimal too, and an interior-point method returns an
arbitrary one. Only the least is the improvement per unit of relaxation.
"""

import math
from dataclasses import replace

from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import DEFAULT_RTOL
from cmdpfast._problem.standard_form import ExpectedReturns, StandardForm
from cmdpfast._solvers.oracles.base import Oracle, SolverResult

MAX_NEWTON_STEPS = 30


def minimise_multipliers(
    oracle: Oracle, result: SolverResult, slack: float, rtol: float
) -> SolverResult:
    """The optimal `result`, with each such multiplier as small as its certificate allows."""
    assert result.evaluation is not None
    form, optimum = oracle.form, result.dual_bound.bound
    for index in _list_extreme_terms(
        form, result.dual_bound.certificate.weights, result.evaluation.expectations
    ):
        original = result.dual_bound.certificate.weights
        weights = original.copy()
        weights[index] = 0
        # The dual function is convex, so Newton's method from zero cannot overshoot.
        for _ in range(MAX_NEWTON_STEPS):
            bound, columns = oracle.compute_dual_bound(weights, slack, optimum)
            if (reduced := replace(result, dual_bound=bound)).classify_status(
                form, rtol
            ) == Status.OPTIMAL:
                result = reduced
                break
            fraction = 0.5
            if columns and not columns[-1].is_ray:
                returns = columns[-1].expectations.returns
                high, low = (form.evaluate_lagrangian(w, returns) for w in (weights, original))
                fraction = (high - optimum) / (high - low) if high > optimum > low else fraction
            weights = weights + fraction * (original - weights)
    return result


def _list_extreme_terms(
    form: StandardForm, weights: FloatArray, means: ExpectedReturns
) -> list[int]:
    """The weighted terms whose limit is zero, or whose best coefficient applies in every step."""
    indices = []
    for index, term in enumerate(form.terms[: form.term_count]):
        if not (index and weights[index]):
            continue
        best = term.coefficients.max() if weights[index] > 0 else term.coefficients.min()
        extreme = term.offset + best * (means.steps if term.step is None else 1)
        if not form.budgets[index - 1] or math.isclose(
            means.returns[index], extreme, rel_tol=DEFAULT_RTOL
        ):
            indices.append(index)
    return indices
