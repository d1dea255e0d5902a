"""Solves for a deterministic policy: relaxation, rounding, repair, and branch and bound."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.base import Certifier
from cmdpfast._certification.branch_tree import convert_leaf_bound
from cmdpfast._certification.certificate import (
    EMPTY_TREE,
    BranchTree,
    Certificate,
    DualBound,
    InfeasibilityProof,
)
from cmdpfast._core.array_types import AnyArray
from cmdpfast._core.deadline import Deadline, TimeLimitError
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._core.tolerances import DEFAULT_RTOL
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._problem.criteria import FiniteHorizon, Total
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.deterministic.branch_and_bound import BranchAndBound
from cmdpfast._solvers.deterministic.columns import try_best_column, try_conservative_policies
from cmdpfast._solvers.deterministic.incumbent import (
    Incumbent,
    build_policy,
    compute_row_usage,
    get_flat_rows,
    get_nodes,
    list_roundings,
    replace_flat_rows,
)
from cmdpfast._solvers.deterministic.local_search import LocalSearch
from cmdpfast._solvers.deterministic.node_lp import NodeLp
from cmdpfast._solvers.dispatch import solve_standard_form
from cmdpfast._solvers.oracles.base import SolverResult, WarmStart
from cmdpfast._solvers.settings import SolverSettings
from cmdpfast._solvers.support_reduction import count_extra_actions
from cmdpfast._transforms.action_restriction import StationaryForm, build_stationary_form

logger = logging.getLogger(__name__)

SEARCH_WORK_FRACTION, MIN_SEARCH_WORK = 0.5, 6e7
"""Given a feasible policy, local search ends after this fraction of the relaxation's work."""

TREE_WORK, NODE_OVERHEAD_ENTRIES = 3e7, 2_000
"""Without a time limit, branch and bound ends once nodes * (entries + overhead) reaches this."""

FILL_IN_FRACTION = 0.05  # of the squared state count: the entries that an LP's factorisation adds
MAX_LP_STATES = 1_000  # a larger node is solved faster by column generation

MILP_DELAY_FRACTION = 0.25  # of TREE_WORK, after which HiGHS's MILP solver seeks a better policy
MAX_MILP_ENTRIES, MILP_NODES = 5_000, 200
MILP_OCCUPANCY_FACTOR = 100.0  # for a total, the big-M over the state count


def solve_deterministic(
    certifier: Certifier, settings: SolverSettings, context: SolveContext, warm_start: WarmStart
) -> SolverResult:
    """`solve_standard_form` over deterministic policies."""
    form, rtol, initial_work = certifier.form, settings.rtol, context.backend.work
    # A loose relaxation rounds badly, and would use up the gap that rounding needs.
    settings = replace(settings, rtol=min(rtol, DEFAULT_RTOL), deterministic=False, vertex=False)
    relaxed = solve_standard_form(certifier, settings, context, warm_start)
    status, (certificate, bound) = relaxed.classify_status(form, rtol), relaxed.dual_bound
    if status == Status.INFEASIBLE:
        return relaxed
    if status == Status.UNBOUNDED and form.criterion == Total(must_end=False):
        with context.use_deadline(Deadline()):
            _check_deterministic_ray(certifier, certificate)
        return relaxed
    if status == Status.UNBOUNDED or not relaxed.dual_bound.has_objective:
        relaxed = SolverResult(DualBound.build_infinite(form.build_objective_weights()))
        certificate, bound = relaxed.dual_bound
    incumbent, reason = Incumbent(certifier, certificate.weights, rtol), relaxed.stop_reason
    relaxation_work = context.backend.work - initial_work
    search_work = max(SEARCH_WORK_FRACTION * relaxation_work, MIN_SEARCH_WORK)
    max_work, local_search = context.backend.work + search_work, None
    with context.use_grace_period():
        local_search = _round_relaxation(incumbent, relaxed, rtol, max_work, context)
    proof = DualBound(replace(certificate, tree=EMPTY_TREE), bound)
    if bound > incumbent.cutoff and not context.timed_out:
        work = context.backend.work
        proof, reason = _search_tree(incumbent, relaxed, proof, rtol, context)
        if local_search and proof.has_objective and proof.bound > incumbent.cutoff:
            with suppress(TimeLimitError):
                local_search.restart_search(max_work + context.backend.work - work)
    return SolverResult(proof, incumbent.policy, incumbent.evaluation, relaxed.warm_start, reason)


def _check_deterministic_ray(certifier: Certifier, certificate: Certificate) -> None:
    """Raise unless a feasible deterministic policy enters the ray, and so has an infinite total."""
    form, dynamics = certifier.form, certifier.dynamics
    ray, entry = certificate.loop, certificate.entry
    assert ray is not None
    assert entry is not None
    ray_rows = dynamics.find_rows_in(entry.model._dynamics)
    is_on_ray = dynamics.sum_by_state(ray[ray_rows]) > 0
    usage = np.where(
        is_on_ray[dynamics.row_to_state], ray[ray_rows], compute_row_usage(entry)[ray_rows]
    )
    rounded = dynamics.argmax_by_state(usage)
    for rows in rounded, dynamics.compute_attractor(is_on_ray, None, rounded)[1]:
        means = certifier.evaluate_policy(build_policy(form, rows)).expectations
        if form.sense * means.returns[0] == math.inf and not form.list_violations(means):
            return
    cause = "a cycle makes the total unbounded for randomised policies, and undecided for others"
    hint = "with deterministic=True, use Total(must_end=True), Discounted or Average"
    raise ValueError(f"{cause}; {hint}")


def _round_relaxation(
    incumbent: Incumbent, relaxed: SolverResult, rtol: float, max_work: float, context: SolveContext
) -> LocalSearch | None:
    """Offer the incumbent the first policies, and return the local search if there was one."""
    policy, local_search = relaxed.policy, None
    if isinstance(policy, Policy | TimedPolicy) and not count_extra_actions(policy):
        incumbent.try_policy(policy, relaxed.evaluation)
        return None
    columns = relaxed.warm_start.columns if relaxed.warm_start else ()
    if context.timed_out:
        try_best_column(incumbent, columns)
    if policy is not None and relaxed.evaluation is not None:
        if not isinstance(policy, Policy | TimedPolicy):
            for rounded in list_roundings(policy):
                incumbent.try_policy(rounded)
        local_search = LocalSearch(incumbent, relaxed, rtol)
        local_search.improve_incumbent(max_work)
    try_best_column(incumbent, columns)
    if incumbent.policy is None:
        try_conservative_policies(incumbent, relaxed.dual_bound.certificate.weights)
    return local_search


def _search_tree(
    incumbent: Incumbent,
    relaxed: SolverResult,
    proof: DualBound,
    rtol: float,
    context: SolveContext,
) -> tuple[DualBound, TerminationReason]:
    """The best bound after branch and bound, if the problem is small enough for that."""
    form, reason, search = incumbent.certifier.form, TerminationReason.ITERATION_LIMIT, None
    with suppress(TimeLimitError):
        is_explicit = incumbent.certifier.operator.explicit is not None
        stationary = build_stationary_form(form, context.backend) if is_explicit else None
        if stationary is None:
            return proof, reason
        try_rows = partial(_try_rows, incumbent, stationary, relaxed.policy)
        dynamics, is_acyclic = stationary.form.dynamics, stationary.source_rows is not None
        lp_states = 0 if is_acyclic else dynamics.state_count  # a triangular basis has no fill-in
        lp = NodeLp(stationary.form, context) if lp_states <= MAX_LP_STATES else None
        search = BranchAndBound(stationary, lp, incumbent, try_rows, rtol, context)
        fill_in = FILL_IN_FRACTION * lp_states**2 if lp else 0
        max_cost = TREE_WORK / (NODE_OVERHEAD_ENTRIES + dynamics.entry_count + fill_in)
        reason = search.search(MILP_DELAY_FRACTION * max_cost)
        if reason == TerminationReason.ITERATION_LIMIT:
            if lp and dynamics.entry_count <= MAX_MILP_ENTRIES:
                big_m = _estimate_max_occupancy(stationary)
                if (occupancy := lp.solve_integer_program(big_m, rtol, MILP_NODES)) is not None:
                    search.try_occupancy(occupancy)
            reason = search.search(math.inf if context.has_time_limit else max_cost)
    if search is None:
        return proof, reason
    return _attach_tree(form, proof, *search.build_tree(), incumbent.policy is not None), reason


def _estimate_max_occupancy(stationary: StationaryForm) -> float:
    criterion = stationary.form.criterion
    if isinstance(criterion, Total) and stationary.source_rows is None:
        return MILP_OCCUPANCY_FACTOR * stationary.form.dynamics.state_count
    return 1 / (1 - criterion.discount) if criterion.discount < 1 else 1.0


def _try_rows(
    incumbent: Incumbent, stationary: StationaryForm, relaxed: BasePolicy | None, rows: AnyArray
) -> None:
    """Offer `rows` of the stationary form. The relaxation's actions fill in the other states."""
    form, is_set = incumbent.certifier.form, rows >= 0
    if stationary.source_rows is None:
        default = form.dynamics.get_first_rows()
        if relaxed is not None:
            default = form.dynamics.argmax_by_state(compute_row_usage(relaxed))
        incumbent.try_policy(build_policy(form, np.where(is_set, rows, default)))
        return
    if not isinstance(relaxed, TimedPolicy):
        assert isinstance(form.criterion, FiniteHorizon)
        first_rows = np.tile(form.dynamics.get_first_rows(), (form.criterion.steps, 1))
        relaxed = build_policy(form, first_rows)
        assert isinstance(relaxed, TimedPolicy)
    flat_rows = get_flat_rows(relaxed)
    nodes, first_indices = np.unique(get_nodes(relaxed, flat_rows), return_index=True)
    flat_rows, selected = flat_rows[first_indices], stationary.source_rows[rows[:-1][is_set[:-1]]]
    flat_rows[nodes.searchsorted(get_nodes(relaxed, selected))] = selected
    incumbent.try_policy(replace_flat_rows(relaxed, flat_rows, np.ones(len(flat_rows))))


def _attach_tree(
    form: StandardForm, proof: DualBound, tree: BranchTree, bounds: list[float], has_policy: bool
) -> DualBound:
    """`proof` with the tree's bound if that is tighter, or the tree's proof of infeasibility."""
    if not tree.leaves:
        return proof
    certificate, proof_type = replace(proof.certificate, tree=tree), DualBound
    if not (has_policy or any(leaf.weights[0] for leaf in tree.leaves)):
        is_used = np.any([leaf.prices() != 0 for leaf in tree.leaves], axis=0)
        multipliers = form.convert_multiplier_signs(is_used / max(int(is_used.sum()), 1))
        certificate = Certificate(form.build_lagrangian_weights(multipliers, 0.0), tree=tree)
        proof_type = InfeasibilityProof
    pairs = zip(tree.leaves, bounds, strict=True)
    bound = max(convert_leaf_bound(leaf, x, certificate.weights) for leaf, x in pairs)
    is_tighter = proof_type is InfeasibilityProof or bound < proof.bound
    return proof_type(certificate, bound) if is_tighter else proof
