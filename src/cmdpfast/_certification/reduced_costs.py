"""Reduced costs at given multipliers, by row.

A reduced cost is ``max_b Q(s, b) - Q(s, a)`` for the Lagrangian's optimal action values. A
certificate's values are accurate only where its policy goes, so Howard's policy iteration first
makes them so in every state.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._certification.action_values import (
    ActionValues,
    evaluate_stationary_actions,
    run_backward_pass,
    tabulate_expectations,
)
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.base import Certifier
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EVALUATION_RTOL, FEASIBILITY_RTOL, MIN_ATOL, SOLVE_RTOL
from cmdpfast._problem.standard_form import Term
from cmdpfast._transforms.proper_policies import ProperPolicySupport

BIAS_SCALE_FRACTION = 1e-3  # a bias near zero has the error of this fraction of the largest
MAX_BIAS_SCALE = 1e6  # the cap on that largest, over the largest reward: the error is local beyond

MAX_MIXING_TIME = 1e12
"""Beyond this many steps, the rounding error of a bias hides the differences between actions."""

CORRECTION_HORIZONS = (1e8, 1e11, 1e14)
"""1 / (1 - discount) for each correction to a bias. It resolves states that are about that rare."""


class ReducedCosts(NamedTuple):
    losses: FloatArray  # (rows,) or (steps, rows)
    evaluate_losses: Callable[[FloatArray], FloatArray] | None
    """Each row's signed loss against the same optimal policy at other weights, which is linear in
    them. None if that policy is metastable."""


class _Optimum(NamedTuple):
    policy: IndexArray
    values: FloatArray
    losses: FloatArray


def compute_reduced_costs(
    certifier: Certifier, weights: FloatArray, guess: IndexArray
) -> ReducedCosts:
    """Each row's loss at the Lagrangian `weights`.

    `guess` has a row for each state, from which policy iteration starts.
    """
    if isinstance(certifier, FiniteHorizonCertifier):
        return _compute_timed_costs(certifier, weights)
    assert isinstance(certifier, StationaryCertifier)
    lagrangian = _create_lagrangian_certifier(certifier, weights)
    try:
        optimum = _iterate_policies(lagrangian, guess, partial(_evaluate_exactly, lagrangian))
    except ArithmeticError:
        if not isinstance(lagrangian, AverageCertifier):
            raise
        return ReducedCosts(_refine_optimal_bias(lagrangian, guess), None)
    return ReducedCosts(optimum.losses, partial(_evaluate_losses, certifier, optimum.policy))


def _compute_timed_costs(certifier: FiniteHorizonCertifier, weights: FloatArray) -> ReducedCosts:
    layout, policies = certifier.layout, dict[int, IndexArray]()
    losses = np.empty((certifier.steps, layout.row_count))

    def maximise_rows(step: int, by_row: FloatArray, scales: FloatArray) -> FloatArray:
        losses[step] = _compute_losses(layout, by_row, FEASIBILITY_RTOL * scales)
        policies[step] = layout.argmax_by_state(by_row)
        return by_row[policies[step]]

    def evaluate_losses(other_weights: FloatArray) -> FloatArray:
        signed_losses = np.empty_like(losses)

        def follow_policy(step: int, by_row: FloatArray, _scales: FloatArray) -> FloatArray:
            values = by_row[policies[step]]
            signed_losses[step] = values[layout.row_to_state] - by_row
            return values

        run_backward_pass(certifier, other_weights, follow_policy)
        return signed_losses

    run_backward_pass(certifier, weights, maximise_rows)
    return ReducedCosts(losses, evaluate_losses)


def _create_lagrangian_certifier(
    certifier: StationaryCertifier, weights: FloatArray
) -> StationaryCertifier:
    lagrangian = Term(certifier.signals.compute_weighted_sum(weights))
    form = replace(certifier.form, terms=(lagrangian, *certifier.form.terms))
    return type(certifier)(form, certifier.backend)


def _evaluate_exactly(certifier: StationaryCertifier, policy: IndexArray) -> ActionValues:
    probabilities = np.bincount(policy, minlength=certifier.layout.row_count).astype(float)
    choices = SparsePolicy(policy)
    return evaluate_stationary_actions(certifier, choices, probabilities, MAX_MIXING_TIME)


def _evaluate_losses(
    certifier: StationaryCertifier, policy: IndexArray, weights: FloatArray
) -> FloatArray:
    by_row = _evaluate_exactly(_create_lagrangian_certifier(certifier, weights), policy).by_row
    return by_row[policy][certifier.layout.row_to_state] - by_row


def _refine_optimal_bias(certifier: AverageCertifier, policy: IndexArray) -> FloatArray:
    """The rows' losses, by iterative refinement of the bias with discounted corrections.

    A metastable policy's own bias can overflow. A correction is bounded, and the error that its
    discount causes shrinks with it.
    """
    bias = np.zeros(len(policy))
    for horizon in CORRECTION_HORIZONS:
        evaluate = partial(_evaluate_with_correction, certifier, bias, 1 - 1 / horizon)
        policy, bias, losses = _iterate_policies(certifier, policy, evaluate)
    return losses


def _evaluate_with_correction(
    certifier: AverageCertifier, bias: FloatArray, discount: float, policy: IndexArray
) -> ActionValues:
    """Action values from `bias`, plus the discounted sum of its residuals under `policy`."""
    reward, choices = np.asarray(certifier.signals.arrays[0]), SparsePolicy(policy)
    gains = certifier._compute_state_values(choices, reward[policy])
    by_row = reward - gains[certifier.layout.row_to_state]
    by_row += tabulate_expectations(certifier.operator, bias)
    residuals, correction = by_row[policy] - bias, np.zeros(len(bias))
    atol = max(SOLVE_RTOL * float(np.abs(residuals).max()), MIN_ATOL)
    certifier.system.set_policy(choices, discount)
    if not certifier.system.solve_values(residuals, correction, atol, SOLVE_RTOL):
        raise ArithmeticError(f"a correction to the bias did not converge to {atol=:g}")
    by_row += discount * tabulate_expectations(certifier.operator, correction)
    return ActionValues(by_row, bias + correction, gains)


def _compute_losses(layout: RowLayout, by_row: FloatArray, tolerances: FloatArray) -> FloatArray:
    """Each row's distance from its state's best; 0 within the tolerance of either."""
    best = layout.argmax_by_state(by_row)[layout.row_to_state]
    losses = by_row[best] - by_row
    is_tie = np.isfinite(losses) & (losses <= np.maximum(tolerances, tolerances[best]))
    return np.where(is_tie, 0.0, losses)


def _iterate_policies(
    certifier: StationaryCertifier,
    policy: IndexArray,
    evaluate: Callable[[IndexArray], ActionValues],
) -> _Optimum:
    """Maximise the objective from every state."""
    layout, operator, support = certifier.layout, certifier.operator, None
    allowed: BoolArray = np.ones(layout.row_count, np.bool_)
    if isinstance(certifier, TotalCertifier):
        support, policy = _make_proper(certifier, policy)
        allowed = support.rows
    visited = set()  # rounding can make near ties cycle
    while (key := hash(policy.tobytes())) not in visited:
        certifier.backend.check_interrupt()
        visited.add(key)
        by_row, values, gains = evaluate(policy)
        magnitudes = np.where(np.isfinite(values), np.abs(values), 0.0)
        scales = np.abs(np.asarray(certifier.signals.arrays[0]))
        scales += tabulate_expectations(operator, magnitudes)
        if gains is not None:  # an action that lowers the gain loses an unbounded amount
            max_bias = min(
                magnitudes.max(), MAX_BIAS_SCALE * certifier.form.max_abs_coefficients[0]
            )
            scales += np.abs(gains)[layout.row_to_state] + BIAS_SCALE_FRACTION * max_bias
            tolerances = np.full(layout.row_count, FEASIBILITY_RTOL * np.abs(gains).max())
            next_gains = tabulate_expectations(operator, gains)
            allowed = _compute_losses(layout, next_gains, tolerances) == 0
        by_row = np.where(allowed & ~np.isnan(by_row), by_row, -np.inf)
        can_improve = _compute_losses(layout, by_row, EVALUATION_RTOL * scales)[policy] > 0
        policy = np.where(can_improve, layout.argmax_by_state(by_row), policy)
        if support is not None:  # no single step reveals that idling is better
            should_idle = support.absorbing_mask & (values < 0) & ~can_improve
            policy = np.where(should_idle, support.absorbing_policy, policy)
    return _Optimum(policy, values, _compute_losses(layout, by_row, FEASIBILITY_RTOL * scales))


def _make_proper(
    certifier: TotalCertifier, policy: IndexArray
) -> tuple[ProperPolicySupport, IndexArray]:
    """The support of proper policies from any start, and `policy`, redirected where improper."""
    form, dynamics = certifier.form, certifier.dynamics
    initial = np.full(dynamics.state_count, 1 / dynamics.state_count)
    support = ProperPolicySupport.from_form(
        replace(form, model=replace(form.model, initial=initial))
    )
    used = (np.bincount(policy, minlength=dynamics.row_count) > 0) & support.rows
    terminates, _ = dynamics.compute_attractor(form.model.terminal, used, policy)
    should_idle = support.absorbing_mask & ~terminates
    policy = np.where(should_idle, support.absorbing_policy, policy)
    is_absorbed, _ = dynamics.compute_attractor(terminates | should_idle, used, policy)
    return support, dynamics.compute_attractor(is_absorbed, support.rows, policy)[1]
