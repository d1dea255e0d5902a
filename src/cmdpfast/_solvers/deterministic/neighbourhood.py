"""The actions among which local search chooses: the relaxation's, and those nearly as good.

A policy's Lagrangian is below the bound by the reduced costs of its actions, weighted by their
occupancy. So the actions of least reduced cost change the constraints most cheaply.
"""

import numpy as np

from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._backends.step_blocks import StepBlock
from cmdpfast._certification.base import Certifier
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.reachable_horizon import ReachableCertifier
from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._solvers.deterministic import incumbent
from cmdpfast._solvers.oracles.base import SolverResult

MAX_ADDED_ACTIONS = 4_000
MIN_OCCUPANCY_FRACTION = 1e-9  # of the total; switching a rarer state has a negligible effect
ADDED_PROBABILITY = 1e-100  # marks an added action, which rounding never selects


def widen_policy(certifier: Certifier, relaxed: SolverResult) -> BasePolicy:
    """A Markov form of the relaxation's policy, which also gives those actions a probability."""
    policy, certificate = relaxed.policy, relaxed.dual_bound.certificate
    assert policy is not None
    assert relaxed.evaluation is not None
    if isinstance(certifier, FiniteHorizonCertifier):
        assert isinstance(policy, TimedPolicy)
        return _widen_timed_policy(certifier, policy, certificate.weights)
    assert isinstance(certifier, StationaryCertifier)
    layout, usage = certifier.layout, incumbent.compute_row_usage(policy).copy()
    pair_occupancy = np.nan_to_num(relaxed.evaluation.occupancy(), posinf=1.0)
    occupancy = layout.sum_by_state(pair_occupancy)
    if not isinstance(policy, Policy):  # a component's actions count only where it goes
        is_visited = occupancy[layout.row_to_state] > 0
        usage = layout.normalise_by_state(np.where(is_visited, pair_occupancy, usage))
    if certificate.values is not None:
        values = certifier.form.sense * certificate.values
        reduced_costs = -certifier.compute_residuals(certificate.weights, values, 0)
        is_frequent = occupancy > MIN_OCCUPANCY_FRACTION * occupancy.sum()
        rows = np.flatnonzero(is_frequent[layout.row_to_state] & (usage == 0))
        usage[rows[_find_least(reduced_costs[rows])]] = ADDED_PROBABILITY
    return Policy._from_rows(policy.model, usage)


def _widen_timed_policy(
    certifier: FiniteHorizonCertifier, policy: TimedPolicy, weights: FloatArray
) -> TimedPolicy:
    table, layout, used = (
        policy._get_stored_rows(),
        certifier.layout,
        incumbent.get_flat_rows(policy),
    )
    occupancy = certifier.evaluate_at_rows(policy, table.indptr, table.indices)[1]
    is_frequent = occupancy > MIN_OCCUPANCY_FRACTION
    candidates: list[tuple[AnyArray, FloatArray]] = []

    def add_block_candidates(block: StepBlock, action_values: FloatArray) -> None:
        span, block_rows = block.select_rows(table.indptr, table.indices)
        rows = np.flatnonzero(_mask_alternatives(block.layout, block_rows, is_frequent[span]))
        reduced_costs = _compute_reduced_costs(block.layout, action_values)[rows]
        least = _find_least(reduced_costs)
        candidates.append((block.start * layout.row_count + rows[least], reduced_costs[least]))

    if isinstance(certifier, ReachableCertifier):
        expansion, model = certifier.expansion, certifier.model
        values = certifier.maximise_lagrangian(weights)[0]
        action_values = certifier.compute_reward(weights) + model.compute_expected_values(values)
        flat_rows = expansion.row_to_step * np.int64(layout.row_count) + expansion.source_rows
        rows = np.flatnonzero(
            _mask_alternatives(model.layout, flat_rows.searchsorted(used), is_frequent)
        )
        candidates.append(
            (flat_rows[rows], _compute_reduced_costs(model.layout, action_values)[rows])
        )
    else:
        certifier.run_backward_induction(weights, None, add_block_candidates)
    added, reduced_costs = map(np.concatenate, zip(*candidates, strict=True))
    added = np.sort(added[_find_least(reduced_costs)])
    indices = used.searchsorted(added)
    probabilities = np.insert(table.data, indices, ADDED_PROBABILITY)
    return incumbent.replace_flat_rows(policy, np.insert(used, indices, added), probabilities)


def _mask_alternatives(layout: RowLayout, used: AnyArray, is_frequent: BoolArray) -> BoolArray:
    """(rows,) The unused rows in the states of ``used[is_frequent]``."""
    states = np.zeros(layout.state_count, np.bool_)
    states[layout.row_to_state[used[is_frequent]]] = True
    rows = states[layout.row_to_state]
    rows[used] = False
    return rows


def _compute_reduced_costs(layout: RowLayout, action_values: FloatArray) -> FloatArray:
    maxima = np.maximum.reduceat(action_values, layout.state_ptr[:-1])
    return np.asarray(maxima[layout.row_to_state] - action_values)


def _find_least(reduced_costs: FloatArray) -> AnyArray:
    if len(reduced_costs) <= MAX_ADDED_ACTIONS:
        return np.arange(len(reduced_costs))
    return reduced_costs.argpartition(MAX_ADDED_ACTIONS)[:MAX_ADDED_ACTIONS]
