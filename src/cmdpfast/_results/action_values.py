"""Action values and reduced costs by pair, through a problem's flags, durations and ratios."""

from collections.abc import Callable

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._certification import action_values, reduced_costs
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import (
    BasePolicy,
    Policy,
    TimedPolicy,
    TwoPhasePolicy,
    flatten_policy,
)
from cmdpfast._problem.constraints import Expected, Reach
from cmdpfast._problem.criteria import Average
from cmdpfast._problem.factored_form import build_form
from cmdpfast._problem.problem import Problem
from cmdpfast._transforms.ratios import replace_measures
from cmdpfast._transforms.reach_flags import FlagProduct
from cmdpfast._transforms.uniformisation import Uniformisation

MAX_MULTIPLIER_CORRECTION = 1e-5  # relative; a larger one would not be that of a closed gap


def compute_action_values(problem: Problem, policy: BasePolicy, backend: Backend) -> FloatArray:
    """(pairs,) or (steps, pairs) As in `Evaluation.action_values`."""
    model, objective = problem.model, problem.objective
    if not isinstance(objective, Expected | Reach):
        hint = "evaluate a problem whose objective is one signal"
        raise ValueError(f"action_values is undefined for the objective {objective}; {hint}")
    problem, parts = replace_measures(problem, [objective]), []
    for weight, component, sets in flatten_policy(policy):
        if not isinstance(component, Policy | TimedPolicy):
            cause = f"the action values of a {type(component).__name__} depend on its memory"
            raise TypeError(f"{cause}; use the state_values of cf.build_induced_chain(policy)")
        product = FlagProduct(model, sets)
        by_row = _compute_row_values(product.map_problem(problem), component, backend)
        parts.append(weight * _select_start_rows(product, by_row))
    by_row = np.sum(parts, axis=0)
    if isinstance(objective, Reach):  # a start in the set counts
        by_row += model._build_state_mask(objective.states)[model._dynamics.row_to_state]
    return _to_pairs(model, by_row, -problem._sense * np.inf)


def _compute_row_values(problem: Problem, policy: BasePolicy, backend: Backend) -> FloatArray:
    uniformisation = Uniformisation(problem)
    product = FlagProduct.from_problem(uniformisation.problem)
    form = build_form(product.map_problem(uniformisation.problem))
    certifier = create_certifier(form, backend)
    policy = product.map_policy(uniformisation.map_policy(policy))
    assert isinstance(policy, Policy | TimedPolicy)
    if isinstance(certifier, FiniteHorizonCertifier):
        return _select_start_rows(product, action_values.evaluate_timed_actions(certifier, policy))
    assert isinstance(certifier, StationaryCertifier)
    assert isinstance(policy, Policy)
    values = action_values.evaluate_stationary_actions(certifier, policy._choices, policy._rows)
    if uniformisation.sojourn_times is None:
        return _select_start_rows(product, values.by_row)
    state_values = values.by_state[certifier.layout.row_to_state]
    advantages = uniformisation.lift_advantages(values.by_row - state_values)
    bias_scale = uniformisation.step_duration if isinstance(form.criterion, Average) else 1.0
    return bias_scale * state_values + advantages


def compute_reduced_costs(
    problem: Problem,
    weights: FloatArray,
    policy: BasePolicy | None,
    backend: Backend,
    occupancy: FloatArray | None = None,
) -> FloatArray:
    """(pairs,) or (steps, pairs) For a linear problem. The nearly optimal `policy` saves time.

    Given an optimal `occupancy`, the multipliers are corrected so that its pairs tie.
    """
    uniformisation = Uniformisation(problem)
    product = FlagProduct.from_problem(uniformisation.problem)
    form = build_form(product.map_problem(uniformisation.problem))
    certifier, guess = create_certifier(form, backend), form.dynamics.get_first_rows()
    if policy is not None:
        _, component, _ = max(flatten_policy(policy), key=lambda item: item[0])
        component = component.then if isinstance(component, TwoPhasePolicy) else component
        if isinstance(component, Policy) and component.model.n_states == len(guess):
            guess = form.dynamics.argmax_by_state(component._rows)

    def lift_losses(by_row: FloatArray) -> FloatArray:
        lifted = uniformisation.lift_advantages(_select_start_rows(product, by_row))
        return _to_pairs(problem.model, lifted, np.inf)

    by_row, evaluate_losses = reduced_costs.compute_reduced_costs(certifier, weights, guess)
    losses = lift_losses(by_row)
    if occupancy is None or evaluate_losses is None:
        return losses
    is_used = (occupancy > 0) & np.isfinite(losses)
    if not losses[is_used].any():
        return losses
    corrected = _correct_weights(
        weights, occupancy[is_used], lambda w: lift_losses(evaluate_losses(w))[is_used]
    )
    if np.array_equal(corrected, weights):
        return losses
    candidate = lift_losses(reduced_costs.compute_reduced_costs(certifier, corrected, guess).losses)
    is_better = (candidate[is_used] - losses[is_used]) @ occupancy[is_used] < 0
    return candidate if is_better else losses


def _correct_weights(
    weights: FloatArray, occupancy: FloatArray, evaluate_losses: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    """Weights near `weights` at which the nearly tied pairs of `occupancy` lose nothing.

    A duality gap bounds a pair's loss only times its occupancy, which may be tiny. The losses
    against one policy are linear in the weights, so least squares makes them zero.
    """
    losses, corrected = evaluate_losses(weights), weights.copy()
    binding = np.flatnonzero(weights[1:]) + 1
    doubled = weights * (1 + np.eye(len(weights))[binding])
    slopes = np.array([evaluate_losses(w) - losses for w in doubled]).reshape(-1, len(losses))
    is_near = np.abs(losses) < MAX_MULTIPLIER_CORRECTION * np.abs(slopes).sum(axis=0)
    equations = (occupancy * slopes).T[is_near], -(occupancy * losses)[is_near]
    corrections = np.linalg.lstsq(*equations)[0]
    if np.abs(corrections).max(initial=0) <= MAX_MULTIPLIER_CORRECTION:
        corrected[binding] *= 1 + corrections
    return corrected


def _select_start_rows(product: FlagProduct, values: FloatArray) -> FloatArray:
    """(..., rows) Each row's value in the copy where an episode from its state starts."""
    if not product.sets:
        return values
    layout = product.original._dynamics
    copies = (product.starts // layout.state_count)[layout.row_to_state]
    return values[..., copies * layout.row_count + np.arange(layout.row_count)]


def _to_pairs(model: Model, by_row: FloatArray, forbidden_value: float) -> FloatArray:
    return set_read_only(np.where(model.allowed, model._to_pairs(by_row), forbidden_value))
