"""Action values of a policy, by row.

``Q(s, a) = r(s, a) + discount P V``. Under `Average`, V is the bias h with a long-run mean of zero,
and the gain g is subtracted: ``Q = r - g + P h`` (Puterman 1994, section 8.2).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import compute_max_by_label
from cmdpfast._backends.protocols import TransitionOperator
from cmdpfast._backends.step_blocks import StepBlock
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._certification.undiscounted import SLOW_MIXING_TIME
from cmdpfast._core.array_types import FloatArray
from cmdpfast._policies.policy import Policy, TimedPolicy


class ActionValues(NamedTuple):
    by_row: FloatArray
    by_state: FloatArray
    gains: FloatArray | None = None  # (states,) under `Average`


def evaluate_stationary_actions(
    certifier: StationaryCertifier,
    choices: SparsePolicy,
    probabilities: FloatArray,
    max_mixing_time: float = math.inf,
) -> ActionValues:
    """The objective's values under a policy, given both sparsely and by row.

    Raises ArithmeticError if a bias accumulates for more than `max_mixing_time` steps.
    """
    reward, layout, gains = np.asarray(certifier.signals.arrays[0]), certifier.layout, None
    state_rewards = layout.sum_by_state(probabilities * reward)
    values = certifier._compute_state_values(choices, state_rewards)
    if isinstance(certifier, AverageCertifier):
        gains, reward = values, reward - values[layout.row_to_state]
        values = _compute_bias(certifier, choices, state_rewards - gains, max_mixing_time)
    future = tabulate_expectations(certifier.operator, values)
    return ActionValues(reward + certifier.form.criterion.discount * future, values, gains)


def tabulate_expectations(operator: TransitionOperator, values: FloatArray) -> FloatArray:
    """(rows,) ``P values``. A factored operator's result is stored only on request."""
    return np.asarray(operator.compute_expected_values(values))


def _compute_bias(
    certifier: AverageCertifier, choices: SparsePolicy, rewards: FloatArray, max_mixing_time: float
) -> FloatArray:
    """Sum `rewards` until the most frequent state of a class, and subtract the long-run mean."""
    count, label = certifier.find_recurrent_classes(choices, None)
    distribution = certifier.compute_stationary_distributions(choices, count, label).state_occupancy
    is_mode = (label >= 0) & (
        distribution == compute_max_by_label(distribution, label, count)[label]
    )
    anchor_states, anchors = np.empty(count, np.intp), np.zeros(len(label), np.bool_)
    anchor_states[label[is_mode]] = np.flatnonzero(is_mode)
    anchors[anchor_states] = True
    certifier.system.set_policy(choices, 1.0, stopped=anchors)
    if certifier.system.estimate_exit_time(~anchors) > max_mixing_time:
        raise ArithmeticError(f"the policy is metastable for over {max_mixing_time=:g} steps")
    sums = certifier._solve_values(rewards * ~anchors, SLOW_MIXING_TIME)
    return sums - certifier._compute_state_values(choices, sums)


def evaluate_timed_actions(
    certifier: FiniteHorizonCertifier, policy: Policy | TimedPolicy
) -> FloatArray:
    """(steps, rows) The objective's action values, each discounted to its own step."""
    layout, schedule = certifier.layout, certifier._build_schedule(policy)
    action_values = np.empty((certifier.steps, layout.row_count))

    def follow_policy(step: int, by_row: FloatArray, _scales: FloatArray) -> FloatArray:
        choices, action_values[step] = schedule(StepBlock(step, 1, layout)), by_row
        assert choices.probabilities is not None
        weighted = by_row[choices.rows] * choices.probabilities
        return np.bincount(layout.row_to_state[choices.rows], weighted).astype(float)

    run_backward_pass(certifier, np.eye(certifier.form.term_count)[0], follow_policy)
    return action_values


def run_backward_pass(
    certifier: FiniteHorizonCertifier,
    weights: FloatArray,
    reduce_rows: Callable[[int, FloatArray, FloatArray], FloatArray],
) -> None:
    """`reduce_rows` maps a step, its action values and their scales to the state values."""
    step_weights, discount = certifier.factor_discount(weights)
    weighted, values = weights[:, None] * step_weights, np.zeros(certifier.layout.state_count)
    for term, weight in zip(certifier.form.terms, weighted[:, -1], strict=True):
        if term.final is not None:
            values += weight * term.final
    for step in reversed(range(certifier.steps)):
        certifier.backend.check_interrupt()
        signal_weights = np.bincount(certifier.term_to_signal, weighted[:, step]).astype(float)
        reward = np.asarray(certifier.get_signals(step).compute_weighted_sum(signal_weights))
        future = discount * tabulate_expectations(certifier.get_operator(step), values)
        values = reduce_rows(step, reward + future, np.abs(reward) + np.abs(future))
