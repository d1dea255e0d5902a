"""Replaces a slowly mixing optimal policy under `Average` by a rapidly mixing one.

An optimal occupancy can lie on metastable sets that the policy connects by almost no flow, or on a
set with a huge hitting time. Each set defines a policy that is unchanged inside it and minimises
the expected hitting time from outside. A mixture of those has the same long-run averages, up to the
flow that was cut, and each component mixes quickly.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from cmdpfast._certification import mixing_time
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.base import mix_evaluations
from cmdpfast._certification.certificate import DualBound
from cmdpfast._certification.mixing_time import MAX_HORIZON, RunningMean, StationaryComponent
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_group_indices
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import FEASIBILITY_RTOL
from cmdpfast._policies.policy import MixedPolicy, Policy
from cmdpfast._problem.standard_form import LagrangianForm
from cmdpfast._solvers.oracles.base import Column, SolverResult
from cmdpfast._solvers.policy_iteration import PolicyIteration
from cmdpfast._solvers.restricted_master import RestrictedMaster
from cmdpfast._transforms.quotient import SINK, merge_into_sink

logger = logging.getLogger(__name__)

MIN_SPEEDUP = 10.0
"""The mixing-time ratio that a replacement needs: a stationary policy meets its budgets on more
sample paths than a mixture."""

FLOW_THRESHOLDS = (1e-4, 1e-7, 1e-10)
"""The flows per step below which transitions are cut, tried in turn until the result certifies."""

HITTING_DISCOUNT, HITTING_TOLERANCE = 1 - 1e-12, 1e-2
"""The discount that keeps hitting times finite, and their Bellman residual in steps."""


def prefer_fast_mixing(certifier: AverageCertifier, old: SolverResult, rtol: float) -> SolverResult:
    """`old`, or one with an equally good feasible policy that mixes much faster."""
    form, policy, evaluation = certifier.form, old.policy, old.evaluation
    if policy is None or evaluation is None or not old.dual_bound.has_objective:
        return old
    components = mixing_time.list_components(policy, evaluation)
    original = RunningMean(certifier, components)
    horizon = mixing_time.compute_accepted_horizon(certifier)
    if original.mixes_within(horizon):
        return old
    logger.info("the policy mixes slowly; splitting it into metastable sets")
    target = old.dual_bound
    if old.classify_status(form, rtol) != Status.OPTIMAL:
        target = DualBound(target.certificate, old.get_objective(form))
    for threshold in FLOW_THRESHOLDS:
        candidates = _iter_split_components(certifier, components, threshold)
        if not (mixture := find_best_mixture(form, candidates)):
            continue
        new = build_mixture_result(target, mixture)
        if new.classify_status(form, rtol) == Status.OPTIMAL:
            required = MIN_SPEEDUP * RunningMean(certifier, mixture).estimate_time(horizon)
            if required > MAX_HORIZON or original.mixes_within(max(required, horizon)):
                break  # a lower threshold keeps more of the original
            return replace(old, policy=new.policy, evaluation=new.evaluation)
    return old


def find_best_mixture(
    form: LagrangianForm, components: Iterable[StationaryComponent]
) -> list[StationaryComponent]:
    """The best feasible mixture of `components`, with new weights; empty if there is none."""
    candidates = {
        Column(np.zeros(0, np.uint8), component.evaluation.expectations, exact=True): component
        for component in components
        if component.evaluation.expectations.accurate
    }
    master = RestrictedMaster(form)
    master.add_columns(list(candidates))
    if (solution := master.solve()) is None or not solution.feasible:
        return []
    return [replace(candidates[column], weight=weight) for weight, column in solution.mixture]


def build_mixture_result(dual_bound: DualBound, mixture: list[StationaryComponent]) -> SolverResult:
    if len(mixture) == 1:
        return SolverResult(dual_bound, mixture[0].policy, mixture[0].evaluation)
    policy = MixedPolicy([c.weight for c in mixture], [c.policy for c in mixture])
    evaluation = mix_evaluations([(c.weight, c.evaluation) for c in mixture])
    return SolverResult(dual_bound, policy, evaluation)


def _iter_split_components(
    certifier: AverageCertifier, components: list[StationaryComponent], threshold: float
) -> Iterator[StationaryComponent]:
    for component in components:
        for policy in _split_policy(certifier, component, threshold):
            yield StationaryComponent(1.0, policy, certifier.evaluate_policy(policy))


def _split_policy(
    certifier: AverageCertifier, component: StationaryComponent, threshold: float
) -> Iterator[Policy]:
    """Policies that are each absorbed in one metastable set of every end component that has any."""
    dynamics, model = certifier.dynamics, certifier.form.model
    occupancy = component.evaluation.occupancy()
    occupancy = np.where(occupancy > threshold, occupancy, 0.0)
    state_occupancy = dynamics.sum_by_state(occupancy)
    set_labels = _find_metastable_sets(certifier, occupancy, threshold)
    for selected_sets in _select_sets(certifier, set_labels, state_occupancy):
        is_target = np.isin(set_labels, selected_sets)
        states, rows = _minimise_hitting_time(certifier, is_target)
        probabilities = component.policy._rows.copy()
        inside = is_target[dynamics.row_to_state]
        probabilities[inside] = occupancy[inside] / state_occupancy[dynamics.row_to_state[inside]]
        probabilities[np.isin(dynamics.row_to_state, states)] = 0
        probabilities[rows] = 1
        yield Policy._from_rows(model, probabilities)


def _find_metastable_sets(
    certifier: AverageCertifier, occupancy: FloatArray, threshold: float
) -> IndexArray:
    """(states,) The strongly connected components of the transitions with flow > `threshold`."""
    dynamics = certifier.dynamics
    entry_rows = compute_group_indices(dynamics.row_ptr)
    entries = np.flatnonzero(occupancy[entry_rows] * dynamics.probabilities > threshold)
    edges = dynamics.row_to_state[entry_rows[entries]], dynamics.successors[entries]
    graph = sp.coo_array((np.ones(len(entries)), edges), (dynamics.state_count,) * 2)
    labels: IndexArray = connected_components(graph, connection="strong")[1]
    return labels


def _select_sets(
    certifier: AverageCertifier, set_labels: IndexArray, state_occupancy: FloatArray
) -> Iterator[NDArray[np.intp]]:
    """Choices of one set in each end component, of which some mixture has the sets' own masses.

    The sets of each end component divide the interval from 0 to 1 in proportion to their masses,
    and each point of it selects one set from every end component.
    """
    masses = np.bincount(set_labels, state_occupancy)
    set_to_component = np.empty(len(masses), np.intp)
    set_to_component[set_labels] = certifier.components.label
    sets = np.flatnonzero(masses)
    if not len(sets):
        return
    sets = sets[np.lexsort((-masses[sets], set_to_component[sets]))]
    _, first_indices, groups = np.unique(set_to_component[sets], True, True)
    fractions = masses[sets] / np.bincount(groups, masses[sets])[groups]
    starts = fractions.cumsum() - fractions
    starts = np.rint((starts - starts[first_indices][groups]) / FEASIBILITY_RTOL)
    points, point_indices = np.unique(starts, return_inverse=True)
    # A basic solution mixes at most one policy more than it has constraints; ties may add some.
    max_count = 2 * len(certifier.form.terms)
    for point in points[np.argsort(-np.bincount(point_indices, masses[sets]))[:max_count]]:
        yield sets[first_indices + np.bincount(groups[starts <= point]) - 1]


def _minimise_hitting_time(
    certifier: AverageCertifier, is_target: BoolArray
) -> tuple[NDArray[np.intp], IndexArray]:
    """The other states that can reach the targets, and the row of each that does so soonest.

    With several end components only their own rows count, so that each keeps its probability.
    """
    dynamics, components = certifier.dynamics, certifier.components
    allowed = components.rows | (components.count == 1)
    is_reaching, first_policy = dynamics.compute_attractor(is_target, allowed)
    is_outside = is_reaching & ~is_target
    outside, source = merge_into_sink(dynamics, allowed & is_outside[dynamics.row_to_state])
    states = np.flatnonzero(is_outside)
    iteration = PolicyIteration(certifier.backend.create_operator(outside), HITTING_DISCOUNT)
    iteration.set_state(np.append(SINK, source.searchsorted(first_policy[states])).astype(np.int32))
    reward = np.where(outside.row_to_state == SINK, 0.0, -1.0)
    iteration.evaluate_policy(reward, HITTING_TOLERANCE)
    iteration.solve(reward, HITTING_TOLERANCE)
    return states, source[iteration.policy[1:]]
