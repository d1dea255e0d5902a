"""Reduces a randomised discounted policy to at most one extra action per constraint.

Such a policy is a vertex of the occupancy LP (Altman, 1999). Each state's most probable action is
its base action, and the others are extra. The extra rows are split into a few groups. Scaling one
group's occupancy, with the base policy restoring flow balance, changes every return linearly, so
some combination of the groups lies in the null space of the constraints. A ratio test along it
usually removes a whole group, so the number of extra rows falls geometrically.

That takes many linear solves, and on a slowly mixing chain the base rows reach zero first, one at a
time. So if thousands of states tie, a random objective first selects a vertex of the optimal face.
"""

from dataclasses import replace

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.discounted import DiscountedCertifier
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import EVALUATION_RTOL, GAP_FLOOR, MIN_ATOL, SOLVE_RTOL, TINY
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._problem.standard_form import Term
from cmdpfast._solvers.column_generation import ColumnGeneration
from cmdpfast._solvers.oracles.base import SolverResult
from cmdpfast._solvers.oracles.discounted import DiscountedOracle
from cmdpfast._solvers.oracles.stationary import MAX_RELATIVE_ERROR
from cmdpfast._solvers.settings import SolverSettings

TIE_BREAK_THRESHOLD = 50
"""Up to this many surplus extra actions, null-space steps cost less than another solve."""


def count_extra_actions(policy: BasePolicy | None) -> int:
    """How many more actions than one for each state (and step) a Markov policy uses."""
    if isinstance(policy, TimedPolicy):
        table, layout = policy._get_stored_rows(), policy.model._dynamics
        if policy._partial is None:
            return table.nnz - policy.steps * layout.state_count
        steps = np.arange(policy.steps).repeat(np.diff(table.indptr))
        nodes = steps * layout.state_count + layout.row_to_state[table.indices]
        return int(np.count_nonzero(nodes[1:] == nodes[:-1]))
    if isinstance(policy, Policy):
        return int(np.count_nonzero(policy._rows)) - policy.model._dynamics.state_count
    return 0


def reduce_support(
    certifier: DiscountedCertifier, result: SolverResult, rtol: float, context: SolveContext
) -> SolverResult:
    """`result` with at most one extra action per constraint, if rounding allows that."""
    max_count = certifier.form.constraint_count
    if count_extra_actions(result.policy) > max_count + TIE_BREAK_THRESHOLD:
        policy = _break_ties(certifier, result, rtol, context)
        if policy and count_extra_actions(policy) < count_extra_actions(result.policy):
            result = _replace_policy(certifier, result, policy, rtol)
    if count_extra_actions(result.policy) <= max_count:
        return result
    assert isinstance(result.policy, Policy)
    return _replace_policy(
        certifier, result, _take_null_space_steps(certifier, result.policy), rtol
    )


def _replace_policy(
    certifier: DiscountedCertifier, result: SolverResult, policy: BasePolicy, rtol: float
) -> SolverResult:
    """`result` with `policy`, unless that loses optimality."""
    new = replace(result, policy=policy, evaluation=certifier.evaluate_policy(policy))
    old_status, new_status = (r.classify_status(certifier.form, rtol) for r in (result, new))
    return new if new_status == old_status else result


def _break_ties(
    certifier: DiscountedCertifier, result: SolverResult, rtol: float, context: SolveContext
) -> BasePolicy | None:
    """A policy near a vertex of the optimal face, if `result` is optimal."""
    form, (certificate, bound) = certifier.form, result.dual_bound
    weights, values = certificate.weights, certificate.values
    is_optimal = result.classify_status(form, rtol) == Status.OPTIMAL
    if not (is_optimal and result.evaluation) or values is None:
        return None
    means = result.evaluation.expectations
    slack = form.compute_gap_tolerance(means, weights, rtol) - (bound - result.get_objective(form))
    # With the active constraints fixed, the advantages differ from the objective by a constant.
    advantages = certifier.compute_residuals(weights, form.sense * values, roundoff=0)
    advantages -= np.random.default_rng(0).random(len(advantages)) * slack / certifier.horizon / 2
    lower, upper = np.where(weights[1:] != 0, means.returns[1:], [form.lower, form.upper])
    terms = (Term(advantages), *form.terms[1:])
    face = replace(form, terms=terms, sense=1.0, lower=lower, upper=upper)
    oracle = DiscountedOracle(DiscountedCertifier(face, certifier.backend))
    return ColumnGeneration(oracle, SolverSettings(EVALUATION_RTOL), context).solve().policy


def _take_null_space_steps(certifier: DiscountedCertifier, policy: Policy) -> Policy:
    """A policy that achieves the same in each constraint and no less in the objective."""
    layout, form, rows = certifier.layout, certifier.form, policy._rows
    state_occupancy = certifier.compute_occupancy(layout.to_sparse_policy(rows)).state_occupancy
    occupancy, base = state_occupancy[layout.row_to_state] * rows, layout.argmax_by_state(rows)
    while True:
        state_occupancy = layout.sum_by_state(occupancy)
        base = np.where(state_occupancy > 0, layout.argmax_by_state(occupancy), base)
        extra = np.setdiff1d(np.flatnonzero(occupancy), base)
        if len(extra) <= form.constraint_count:
            break
        group_count = min(len(extra), len(form.terms) + 1)
        groups = np.array_split(extra[occupancy[extra].argsort()], group_count)
        _take_null_space_step(certifier, occupancy, base, groups)
        certifier.backend.check_interrupt()
    occupancy[base[state_occupancy == 0]] = state_occupancy[state_occupancy == 0] = 1
    return Policy._from_rows(form.model, occupancy / state_occupancy[layout.row_to_state])


def _take_null_space_step(
    certifier: DiscountedCertifier, x: FloatArray, base: IndexArray, groups: list[IndexArray]
) -> None:
    """Update the occupancy `x` in place so that at least one more entry is zero."""
    form, arrays = certifier.form, certifier.signals.arrays
    certifier.system.set_policy(SparsePolicy(base), certifier.discount)
    shifts = np.array([_solve_shift(certifier, x, np.sort(group)) for group in groups])
    changes = np.array([shifts @ a[base] + [x[g] @ a[g] for g in groups] for a in arrays])
    # With enough groups the objective is invariant too, so the direction's sign is free.
    is_sign_free = len(groups) > len(form.terms)
    invariants = changes[0 if is_sign_free else 1 :]
    invariants = invariants / np.abs(invariants).max(axis=1, keepdims=True, initial=TINY)
    norms = np.abs(invariants).max(axis=0, initial=MIN_ATOL)
    direction = np.linalg.svd(np.vstack([invariants / norms, np.zeros(len(groups))]))[2][-1] / norms
    direction /= -direction[np.abs(direction).argmax()]
    if not is_sign_free and form.sense * changes[0] @ direction < 0:
        direction = -direction
    rows, sizes = np.concatenate([base, *groups]), [len(group) for group in groups]
    change = np.append(direction @ shifts, direction.repeat(sizes) * x[rows[len(base) :]])
    # In a state with no extra row the base occupancy stays nonnegative, so skip its ratio test.
    states = certifier.layout.row_to_state[rows]
    is_decreasing = (change < 0) & (x[rows] > 0) & np.isin(states, states[len(base) :])
    step_limits = np.where(is_decreasing, x[rows] / -change, np.inf)
    is_blocking = step_limits <= step_limits.min() * (1 + GAP_FLOOR)
    x[rows] = np.where(is_blocking, 0, np.maximum(x[rows] + step_limits.min() * change, 0))


def _solve_shift(certifier: DiscountedCertifier, x: FloatArray, rows: IndexArray) -> FloatArray:
    """(states,) The change in the base rows' occupancy when that of `rows` is doubled."""
    layout, shift = certifier.layout, np.zeros(certifier.layout.state_count)
    extra = layout.build_sparse_policy(rows, x[rows])
    inflow = certifier.discount * certifier.operator.propagate_mass(extra, np.ones_like(shift))
    outflow = np.bincount(layout.row_to_state[rows], x[rows], len(shift))
    atol = max(MAX_RELATIVE_ERROR * SOLVE_RTOL * outflow.mean(), MIN_ATOL)
    certifier.system.solve_occupancy(inflow - outflow, shift, atol, SOLVE_RTOL)
    return shift
