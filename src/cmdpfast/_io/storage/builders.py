"""Build policies, problems, solutions and frontiers from their stored fields.

The builders check that the fields are consistent; only `verify` checks a solution's correctness.
Policies' public constructors would normalise the probabilities again, and change their last bits.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from cmdpfast._api.frontiers.curve import Frontier
from cmdpfast._api.frontiers.risk_curve import RiskFrontier
from cmdpfast._api.frontiers.surface import FrontierGrid
from cmdpfast._core.array_types import BoolArray, FloatArray, LevelArray, Window
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._coupled.certifier import CoupledCertificate, CoupledPolicy
from cmdpfast._coupled.control.building import build_controller
from cmdpfast._coupled.problem import Coupled
from cmdpfast._coupled.solution import CoupledSolution
from cmdpfast._coupled.solving import solve_unconstrained
from cmdpfast._io.storage import checks
from cmdpfast._io.storage.checks import check_condition, check_elements, check_finite, check_shape
from cmdpfast._io.storage.intervals import Intervals, expand_tables
from cmdpfast._model.model import Model
from cmdpfast._policies import policy as policies
from cmdpfast._policies.policy import BasePolicy, FlaggedPolicy, Policy, TimedPolicy, TwoPhasePolicy
from cmdpfast._policies.running_cost import (
    LevelledPolicy,
    LevelTablePolicy,
    Table,
    TabledPolicy,
    get_policy_horizon,
)
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.discretisation import Clock, CostDiscretizer, get_stored_values
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import INTEGRAL_TOLERANCE, Spectrum
from cmdpfast._results.conflict import Conflict
from cmdpfast._results.solution import Solution
from cmdpfast._risk.certificate import Grid
from cmdpfast._solvers.pipeline import refine_multipliers, solve_with_tight_tolerance
lazy from cmdpfast._solvers.risk.solver import solve_subproblem

type Discretizers = tuple[CostDiscretizer, ...]
type Tables = tuple[Table, ...]

MAX_DISCRETIZERS = 30
MAX_UNITS, MAX_LEVEL = 2.0**46, 2**62 - 1  # of a coefficient and a level, so that sums fit 64 bits
MAX_GRID_STEPS = 2**20  # `verify` spends time and memory per step before any check


def get_support(policy: Policy) -> tuple[NDArray[Any], FloatArray | None]:
    """The rows with positive probability, ascending, and their probabilities."""
    rows, weights = policy._choices.rows, policy._choices.probabilities
    if rows is not None and (rows[1:] > rows[:-1]).all() and (weights is None or weights.all()):
        return rows, weights
    rows = np.flatnonzero(policy._rows).astype(np.int32)
    return rows, policy._rows[rows]


def get_probabilities(policy: Policy | TimedPolicy) -> FloatArray | None:
    """The positive probabilities, or None if the policy is deterministic."""
    weights = get_support(policy)[1] if isinstance(policy, Policy) else policy._rows.data
    return None if weights is None or (weights == 1).all() else weights


def build_stationary_policy(
    model: Model, rows: NDArray[Any], probabilities: FloatArray | None
) -> Policy:
    weights = _validate_choices(model, np.array([0, len(rows)]), rows, probabilities)
    return Policy._from_choices(model, model._dynamics.build_sparse_policy(rows, weights))


def build_timed_policy(
    model: Model, step_starts: NDArray[Any], rows: NDArray[Any], probabilities: FloatArray | None
) -> TimedPolicy:
    shape = len(step_starts) - 1, model._dynamics.row_count
    if step_starts.tolist() == [0] and len(rows) == 0 and probabilities is None:
        return TimedPolicy._from_rows(model, sp.csr_array(shape))
    weights = _validate_choices(model, step_starts, rows, probabilities)
    return TimedPolicy._from_rows(model, sp.csr_array((weights, rows, step_starts), shape=shape))


def _validate_choices(
    model: Model, step_starts: NDArray[Any], rows: NDArray[Any], probabilities: FloatArray | None
) -> FloatArray:
    """Check that every step has a distribution in every state, and return the probabilities."""
    check_condition(len(rows), "rows is empty")
    checks.check_offsets(step_starts, len(rows), "step_starts")
    checks.check_indices(rows, model._dynamics.row_count, "rows")
    increasing = rows[1:] > rows[:-1]
    increasing[step_starts[1:-1] - 1] = True
    check_elements(increasing, "rows does not increase after index {}")
    states = model._dynamics.find_states(rows)
    starts_group = np.r_[True, states[1:] != states[:-1], True]
    starts_group[step_starts] = True
    group_count = (len(step_starts) - 1) * model.n_states
    if np.count_nonzero(starts_group) != group_count + 1:
        raise ValueError(f"rows must have {group_count} nonempty (step, state) groups")
    if probabilities is None:
        check_condition(len(rows) == group_count, "a state has several rows, but no probabilities")
        return set_read_only(np.ones(len(rows)))
    check_shape(probabilities, rows.shape, "probabilities")
    group = f"choice {{}} (step * {model.n_states} + state)" if len(step_starts) > 2 else "state {}"
    checks.check_distributions(probabilities, np.flatnonzero(starts_group), group)
    return probabilities


def build_mixed_policy(weights: FloatArray, components: tuple[BasePolicy, ...]) -> BasePolicy:
    policy = policies.MixedPolicy._from_exact_weights(weights, components)
    checks.check_distribution(weights, len(components), "weights")
    return policy


def build_two_phase_policy(first: BasePolicy, switch: FloatArray, then: BasePolicy) -> BasePolicy:
    if not (isinstance(first, Policy) and isinstance(then, Policy)):
        raise TypeError(f"both phases must be stationary, not first={first} and then={then}")
    policies.check_policy(then, first.model)
    check_shape(switch, (first.model.n_states,), "switch")
    is_valid = (switch >= 0) & (switch <= ~first.model.terminal)
    check_elements(is_valid, "switch[{}] is not from 0 to 1, or not 0 in a terminal state")
    return TwoPhasePolicy._from_phases(first, switch, then)


def build_flagged_policy(
    model: Model, sets: tuple[BoolArray, ...], inner: BasePolicy, signals: tuple[str, ...] = ()
) -> FlaggedPolicy:
    state_count = model.n_states << len(sets) + len(signals)
    if inner.model.n_states != state_count:
        raise ValueError(f"inner has {inner.model.n_states} states, not {state_count}")
    for mask in sets:
        check_shape(mask, (model.n_states,), "a set")
    return FlaggedPolicy(model, sets, inner, signals)


def build_discretizer(signal: str, unit: float, discount: float, exact: bool) -> CostDiscretizer:
    check_condition(0 < abs(unit) < math.inf, f"the unit is {unit}, but must be finite and not 0")
    check_condition(0 <= discount <= 1, f"the discount is {discount}, not from 0 to 1")
    return CostDiscretizer(signal, unit, discount, exact)


def build_tabled_policy(
    model: Model,
    meters: Discretizers,
    windows: LevelArray,
    tables: Sequence[Intervals],
    tail: BasePolicy | None,
) -> TabledPolicy:
    check_shape(windows, (len(tables), len(meters), 2), "windows")
    shapes = [(model.n_states, _count_cells(window)) for window in windows]
    return build_dense_tabled_policy(
        model, meters, windows, tuple(expand_tables(tables, shapes)), tail
    )


def _check_actions(model: Model, table: Table, name: str) -> None:
    check_condition(
        table.dtype.kind == "u", f"{name} has type {table.dtype}, not unsigned integers"
    )
    is_valid = table.max(axis=1) < np.diff(model._dynamics.state_ptr)
    check_elements(is_valid, f"{name} has an out-of-range action for state {{}}")


def build_dense_tabled_policy(
    model: Model, meters: Discretizers, windows: LevelArray, tables: Tables, tail: BasePolicy | None
) -> TabledPolicy:
    _check_discretizers(model, meters)
    check_shape(windows, (len(tables), len(meters), 2), "windows")
    for step, table in enumerate(tables):
        name = f"the table of step {step}"
        check_shape(table, (model.n_states, _count_cells(windows[step])), name)
        _check_actions(model, table, name)
    if tail is not None:
        if not (tables and isinstance(tail, Policy)):
            raise ValueError(f"tail must be a stationary Policy after 1 or more tables: {tail}")
        policies.check_policy(tail, model)
    return TabledPolicy(model, meters, windows, tables, tail)


def build_level_table_policy(
    model: Model, meters: Discretizers, window: Window, table: Intervals
) -> LevelTablePolicy:
    _check_discretizers(model, meters)
    check_shape(window, (len(meters), 2), "window")
    (actions,) = expand_tables([table], [(model.n_states, _count_cells(window))])
    _check_actions(model, actions, "the table")
    return LevelTablePolicy(model, meters, window, np.ascontiguousarray(actions.T))


def build_levelled_policy(
    model: Model, meters: Discretizers, window: Window, moves: tuple[Intervals, ...]
) -> LevelledPolicy:
    check_shape(window, (len(meters), 2), "window")
    shapes = [(model._dynamics.row_count, _count_cells(window))] * (3 if len(moves) > 1 else 1)
    tables = [table.T for table in expand_tables(moves, shapes)]
    return build_dense_levelled_policy(
        model, meters, window, np.array(tables, np.float64, order="C")
    )


def build_dense_levelled_policy(
    model: Model, meters: Discretizers, window: Window, moves: FloatArray
) -> LevelledPolicy:
    _check_discretizers(model, meters)
    check_shape(window, (len(meters), 2), "window")
    row_count, cell_count = model._dynamics.row_count, _count_cells(window)
    check_shape(moves, (3 if len(moves) > 1 else 1, cell_count, row_count), "moves")
    check_elements(moves >= 0, "moves is negative or NaN at index {}")
    ends = np.arange(cell_count)[:, None] * row_count + model._dynamics.state_ptr[1:]
    group = f"choice {{}} (cell * {model.n_states} + state)"
    for phase in moves[:2].sum(axis=0), *moves[2:]:
        checks.check_distributions(phase.ravel(), np.append(0, ends), group, allow_zeros=True)
    return LevelledPolicy(model, meters, window, moves)


def _check_discretizers(model: Model, discretizers: tuple[CostDiscretizer, ...]) -> None:
    if not 1 <= len(discretizers) <= MAX_DISCRETIZERS:
        raise ValueError(f"meters must have 1 to {MAX_DISCRETIZERS} items, not {len(discretizers)}")
    for discretizer in discretizers:
        signal, unit = discretizer.signal, discretizer.unit
        check_condition(signal in model._signals, f"model has no signal {signal!r}")
        max_value = np.abs(get_stored_values(model, signal)).max()
        if max_value > MAX_UNITS * abs(unit) and not isinstance(discretizer, Clock):
            raise ValueError(f"unit={unit} is too small to discretize signal {signal!r}")


def _count_cells(window: Window) -> int:
    """The number of cells in `window`, in Python integers, which cannot overflow."""
    spans = window.tolist()
    if not all(-MAX_LEVEL <= low <= high <= MAX_LEVEL for low, high in spans):
        raise ValueError(f"window {spans} requires low <= high, both within ±{MAX_LEVEL}")
    return math.prod(int(high - low + 1) for low, high in spans)


def _check_compatibility(policy: BasePolicy, model: Model | None, criterion: object) -> None:
    """Check that `policy` is for `model`, and covers the horizon, which `verify` allocates."""
    policies.check_policy(policy, model)
    if isinstance(criterion, FiniteHorizon):
        covered, steps = _count_steps(policy), criterion.steps
        check_condition(covered >= steps, f"the policy covers {covered} steps, not all {steps}")


def _count_steps(policy: BasePolicy) -> float:
    if isinstance(policy, policies.MixedPolicy):
        return min(map(_count_steps, policy.components))
    if isinstance(policy, FlaggedPolicy):
        return _count_steps(policy.inner)
    steps, has_tail = get_policy_horizon(policy) or (0, True)
    return math.inf if has_tail else steps


def _is_separable(policy: BasePolicy) -> bool:
    """Whether a model block's `policy` splits into one policy for each model."""
    if isinstance(policy, policies.MixedPolicy):
        return all(map(_is_separable, policy.components))
    return isinstance(policy, Policy | TimedPolicy | TwoPhasePolicy)


def build_spectrum(
    tail_masses: FloatArray, first_heights: FloatArray, last_heights: FloatArray
) -> Spectrum:
    widths = np.diff(tail_masses)
    if not (len(widths) and tail_masses[0] == 0 and tail_masses[-1] == 1 and (widths >= 0).all()):
        raise ValueError(f"tail_masses must be nondecreasing from 0 to 1, not {tail_masses}")
    check_shape(first_heights, widths.shape, "first_heights")
    check_shape(last_heights, widths.shape, "last_heights")
    heights = np.column_stack([first_heights, last_heights]).ravel()
    check_finite(heights, "the spectrum")
    if heights.min() < 0 or (np.diff(heights) > 1e-9 * heights.max()).any():
        raise ValueError(f"the spectrum's heights must be nonnegative and nonincreasing: {heights}")
    total = float(widths @ (first_heights + last_heights)) / 2
    check_condition(abs(total - 1) <= INTEGRAL_TOLERANCE, f"integral is {total}, not 1")
    return Spectrum(tail_masses, first_heights, last_heights)


def build_mapping(keys: tuple[Hashable, ...], values: tuple[Any, ...]) -> dict[Hashable, Any]:
    check_condition(len(set(keys)) == len(keys) == len(values), "expected one unique key per value")
    return dict(zip(keys, values, strict=True))


def build_grid(exact_signals: tuple[str, ...], spectrum_steps: int, **fields: Any) -> Grid:
    grid = Grid(lattices=exact_signals, pieces=spectrum_steps, **fields)
    if not all(0 < unit < math.inf for unit in grid.units.values()):
        raise ValueError(f"units must be finite and positive, not {grid.units}")
    check_condition(not any(map(math.isnan, grid.reach)), "reach has a NaN")
    if (steps := max(grid.steps, spectrum_steps)) > MAX_GRID_STEPS:
        raise ValueError(f"step count {steps:,} exceeds the limit of {MAX_GRID_STEPS:,}")
    return grid


def build_conflict(problem: Problem | None, **fields: Any) -> Conflict:
    solve = solve_subproblem if problem and problem._risks else solve_with_tight_tolerance
    conflict = Conflict(**fields, _solve=solve, _problem=problem)
    if problem is not None:
        _check_conflict(conflict, problem)
    return conflict


def _check_conflict(conflict: Conflict, problem: Problem | Coupled) -> None:
    weights = conflict.weights
    check_shape(weights, (*weights.shape[:-1], len(problem.subject_to)), "the conflict's weights")
    if unknown := set(conflict.constraints) - set(problem.subject_to):
        raise ValueError(f"conflict constraint {unknown.pop()} is not in problem.subject_to")
    if conflict.policy is not None and isinstance(problem, Problem):
        _check_compatibility(conflict.policy, problem.model, problem.criterion)


def build_solution(
    policy: BasePolicy | None, brackets: FloatArray | None, **fields: Any
) -> Solution:
    fields |= {"_policy": policy, "_brackets": brackets, "_occupancy": None}
    solution = Solution(**_parse_status_fields(**fields), _refine=refine_multipliers)
    _check_solution(solution)
    if policy is not None:
        _check_compatibility(policy, solution.problem.model, solution.problem.criterion)
    return solution


def _parse_status_fields(
    status: str, termination_reason: str | None = None, **fields: Any
) -> dict[str, Any]:
    """The fields with enums. Files before version 3 do not say why a solve stopped."""
    default = None if status == Status.STOPPED else TerminationReason.CONVERGED
    reason = TerminationReason(termination_reason) if termination_reason else default
    return fields | {"status": Status(status), "termination_reason": reason}


def _check_solution(solution: Solution) -> None:
    constraint_count = len(solution.problem.subject_to)
    check_shape(solution.achieved, (constraint_count,), "achieved")
    check_shape(solution.multipliers, (constraint_count,), "multipliers")
    check_shape(solution.brackets, (1 + constraint_count, 2), "brackets")
    check_shape(solution.certificate.weights, (1 + constraint_count,), "the certificate's weights")
    if not 0 <= solution.rtol < math.inf:
        raise ValueError(f"rtol must be finite and nonnegative, not {solution.rtol}")
    if solution.conflict is not None:
        _check_conflict(solution.conflict, solution.problem)


def build_frontier(status: str, **fields: Any) -> Frontier:
    return _check_frontier(Frontier(status=Status(status), **fields))


def build_risk_frontier(status: str, **fields: Any) -> RiskFrontier:
    return _check_frontier(RiskFrontier(status=Status(status), **fields))


def _check_frontier[Curve: Frontier](frontier: Curve) -> Curve:
    _check_axis(frontier.problem, frontier.constraint, frontier.budgets)
    check_shape(frontier.values, frontier.budgets.shape, "values")
    check_shape(frontier.prices, frontier.budgets[1:].shape, "prices")
    check_shape(frontier.end_prices, (2,), "end_prices")
    check_shape(frontier.outer_values, frontier.outer_budgets.shape, "outer_values")
    return frontier


def build_frontier_grid(status: str, **fields: Any) -> FrontierGrid:
    grid = FrontierGrid(status=Status(status), **fields)
    for constraint, budgets in zip(grid.constraints, grid.budgets, strict=True):
        _check_axis(grid.problem, constraint, budgets)
    shape = tuple(map(len, grid.budgets))
    check_shape(grid.values, shape, "values")
    check_shape(grid.bounds, shape, "bounds")
    check_shape(grid.multipliers, (*shape, len(grid.problem.subject_to)), "multipliers")
    return grid


def _check_axis(problem: Problem, index: int, budgets: FloatArray) -> None:
    check_condition(index < len(problem.subject_to), f"the problem has no constraint {index}")
    check_finite(budgets, "budgets")
    check_elements(budgets[1:] >= budgets[:-1], "budgets decreases after index {}")


def build_coupled_problem(models: tuple[Model, ...], names: Any, **fields: Any) -> Coupled:
    members = models if names is None else build_mapping(names, models)
    return Coupled(members, fields.pop("criteria"), **fields)


def _build_member_ranges(sizes: tuple[int, ...], parts: tuple[Any, ...]) -> tuple[range, ...]:
    check_condition(len(sizes) == len(parts) and all(sizes), "sizes must be positive, one per part")
    return tuple(range(*ends) for ends in pairwise(accumulate(sizes, initial=0)))


def build_coupled_certificate(sizes: tuple[int, ...], **fields: Any) -> CoupledCertificate:
    return CoupledCertificate(members=_build_member_ranges(sizes, fields["parts"]), **fields)


def build_coupled_policy(sizes: tuple[int, ...], parts: tuple[BasePolicy, ...]) -> CoupledPolicy:
    check_condition(all(map(_is_separable, parts)), "a part cannot have flags or running costs")
    return CoupledPolicy(_build_member_ranges(sizes, parts), parts)


def build_coupled_solution(policy: Any, **fields: Any) -> CoupledSolution:
    problem, conflict = fields["problem"], fields["conflict"]
    for blockwise in fields["certificate"], policy:
        if blockwise is not None and sum(map(len, blockwise.members)) != len(problem.models):
            raise ValueError(f"sizes must sum to the model count {len(problem.models)}")
    if policy is not None:
        _check_block_policies(policy, problem)
    if conflict is not None:
        check_shape(conflict.achieved, (len(problem.subject_to),), "the conflict's achieved")
        if conflict.policy is not None:
            _check_model_policies(conflict.policy, problem)
    fields |= {"_policy": policy, "_brackets": None, "_occupancy": None, "_threads": None}
    fields |= {"_solve": solve_unconstrained, "_build_controller": build_controller}
    solution = CoupledSolution(**_parse_status_fields(**fields))
    _check_solution(solution)
    return solution


def _check_model_policies(collection: Any, problem: Coupled) -> None:
    items = list(collection.values() if isinstance(collection, dict) else collection)
    if len(items) != len(problem.models) or collection != problem._arrange_model_items(items):
        raise ValueError(f"conflict requires one policy per model, in order; it has {len(items)}")
    for policy, model in zip(items, problem.models, strict=True):
        _check_compatibility(policy, model, problem.criterion)


def _check_block_policies(policy: CoupledPolicy, problem: Coupled) -> None:
    for members, part in zip(policy.members, policy.parts, strict=True):
        models = problem.models[members.start : members.stop]
        action_counts = np.concatenate([np.diff(model._dynamics.state_ptr) for model in models])
        if not np.array_equal(np.diff(part.model._dynamics.state_ptr), action_counts):
            raise ValueError(f"the block policy's action counts do not match models {members}")
        _check_compatibility(part, None, problem.criterion)
