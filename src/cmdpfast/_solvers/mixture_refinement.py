"""Iterative refinement of a mixture of inexact columns, which saves evaluating each one exactly.

The returns of the mixture's policy differ from the master's by some error e. Nearby mixtures have
almost the same error, so the master is solved again with e added to every column. That divides the
error by about the distance between the columns over their own errors. Each evaluation starts from
the previous one, so together they cost little more than one exact evaluation.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._certification.certificate import DualBound
from cmdpfast._core.array_types import FloatArray
from cmdpfast._policies.policy import Policy
from cmdpfast._solvers.oracles.base import Candidates, Column, PricingOracle
from cmdpfast._solvers.oracles.stationary import StationaryOracle
from cmdpfast._solvers.restricted_master import RestrictedMaster

COLUMN_ACCURACY = 1e-4  # about that of the last rounds' columns
ACCURACIES = (1e-6, 1e-9, None, None)  # of the successive evaluations; None is exact

MAX_ERROR_RATIO = 1e3
"""A relative error above this multiple of its evaluation's accuracy will not vanish in time."""


def refine_mixture(
    oracle: PricingOracle[Any, Any], columns: list[Column], dual: DualBound, margin: float
) -> Candidates[Any, Any]:
    """Yield policies ever closer to the best feasible mixture of the repaired `columns`."""
    if not (isinstance(oracle, StationaryOracle) and oracle.is_single_flow):
        return
    columns = [
        _estimate_column(oracle, new) if new is not old or new.state_occupancy is None else new
        for old, new in zip(columns, oracle.repair_columns(columns, dual, margin), strict=True)
    ]
    master, certifier = RestrictedMaster(oracle.form), oracle.certifier
    occupancy_error: FloatArray | float = 0.0
    for accuracy in ACCURACIES:
        master.set_columns(columns)
        if (solution := master.solve()) is None or not solution.feasible:
            return
        policy, mixed_occupancy = next(oracle.iter_mixture_policies(solution.mixture))
        if not isinstance(policy, Policy):
            return
        assert mixed_occupancy is not None
        guess = np.maximum(mixed_occupancy + occupancy_error, 0)
        if accuracy is None:
            yield policy, (evaluation := certifier.evaluate_policy(policy, guess))
            returns, occupancy = evaluation.expectations.returns, evaluation.state_occupancy
        else:
            flow = certifier.compute_occupancy(policy._choices, accuracy, guess)
            returns, occupancy = flow.expectations.returns, flow.state_occupancy
        assert occupancy is not None
        occupancy_error = occupancy - mixed_occupancy
        error = returns - solution.expectations.returns
        scales = np.maximum(solution.expectations.absolute_returns[1:], oracle.form.budgets)
        if accuracy and (np.abs(error[1:]) > MAX_ERROR_RATIO * accuracy * scales).any():
            return
        columns = [_shift_returns(column, error) for column in columns]


def _estimate_column(oracle: StationaryOracle, column: Column) -> Column:
    """A copy with fresh returns and a stored occupancy."""
    choices = SparsePolicy(oracle.unpack_actions(column.actions))
    guess = oracle.get_occupancy_guess(column)
    flow = oracle.certifier.compute_occupancy(choices, COLUMN_ACCURACY, guess)
    return Column(column.actions, flow.expectations, flow.exact, flow.state_occupancy)


def _shift_returns(column: Column, shift: FloatArray) -> Column:
    means = column.expectations
    return replace(column, expectations=replace(means, returns=means.returns + shift))
