"""Reduces, solves, lifts and certifies one problem, within an existing `SolveContext`."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.base import EvaluatedReturns, PolicyEvaluation
from cmdpfast._certification.certificate import InfeasibilityProof
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.reachable_horizon import restrict_to_reachable
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import check_shape, set_read_only, to_real_array
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._core.tolerances import DEFAULT_RTOL, TIGHT_RTOL
from cmdpfast._problem.constraints import Constraint, Risk
from cmdpfast._problem.factored_form import FactoredForm, can_use_factors
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.standard_form import LagrangianForm, StandardForm
from cmdpfast._results.conflict import Conflict, is_least_violating
from cmdpfast._results.solution import Solution
from cmdpfast._solvers.dispatch import solve_standard_form
from cmdpfast._solvers.oracles.base import COLD_START, SolverResult, WarmStart
from cmdpfast._solvers.settings import ANY_PROOF_RTOL, SolverSettings
from cmdpfast._transforms.reach_flags import FlagProduct
from cmdpfast._transforms.uniformisation import Uniformisation
lazy from cmdpfast._solvers.deterministic.solver import solve_deterministic
lazy from cmdpfast._solvers.factored import solve_factored_problem
lazy from cmdpfast._solvers.ratios import RatioSolver
lazy from cmdpfast._solvers.vertex import solve_for_vertex
lazy from cmdpfast._transforms.ratios import RatioForm

EXACT_RTOL = 1e-12  # at this gap, the multipliers make tied actions equal up to roundoff
MAX_REFINEMENT_ROUNDS = 300

type Start = Solution | WarmStart | ArrayLike | None
type AnyResult = SolverResult[object, EvaluatedReturns]


def solve_in_context(
    context: SolveContext, problem: Problem, settings: SolverSettings, start: Start = None
) -> Solution:
    """`solve` within an existing `context`, without a StoppedWarning."""
    if problem._ratios:
        ratio_form = RatioForm.from_problem(problem)
        solver = RatioSolver(context, ratio_form, settings, partial(solve_linear_problem, context))
        ratio_result = solver.solve(parse_warm_start(ratio_form, start))
        return build_solution(Solution, problem, ratio_form, ratio_result, settings.rtol, context)
    form, result = solve_linear_problem(context, problem, settings, start)
    return build_solution(Solution, problem, form, result, settings.rtol, context)


def check_denominators(context: SolveContext, problem: Problem) -> None:
    """Raise if a ratio's denominator need not be positive. Derived problems skip this check."""
    if problem._ratios:
        form, solve = RatioForm.from_problem(problem), partial(solve_linear_problem, context)
        RatioSolver(context, form, SolverSettings(), solve).check_denominators()


def solve_linear_problem(
    context: SolveContext, problem: Problem, settings: SolverSettings, start: Start
) -> tuple[StandardForm, SolverResult]:
    """The form that was solved, and its result with a policy for the problem's own model."""
    solve = partial(_solve_in_form, context, problem, settings, start)
    if can_use_factors(problem):
        return solve_factored_problem(context, problem.model._dynamics, settings, solve)
    return solve(StandardForm)


def _solve_in_form(
    context: SolveContext,
    problem: Problem,
    settings: SolverSettings,
    start: Start,
    form_type: type[StandardForm],
) -> tuple[StandardForm, SolverResult]:
    uniformisation = Uniformisation(problem)
    product = FlagProduct.from_problem(uniformisation.problem)
    form = form_type.from_problem(product.map_problem(uniformisation.problem))
    certifier = create_certifier(form, context.backend)
    with suppress(TimeLimitError):  # the solver then stops at once
        certifier = restrict_to_reachable(certifier)
    solve = solve_for_vertex if settings.vertex else solve_standard_form
    solve = solve_deterministic if settings.deterministic else solve
    result = solve(certifier, settings, context, parse_warm_start(form, start))
    if product.sets or not uniformisation.is_identity:  # the occupancy is that of another model
        evaluation = result.evaluation and replace(result.evaluation, portable=False)
        policy = result.policy and uniformisation.lift_policy(product.lift_policy(result.policy))
        result = replace(result, policy=policy, evaluation=evaluation)
    return form, result


def solve_with_tight_tolerance(
    context: SolveContext,
    problem: Problem,
    rtol: float = TIGHT_RTOL,
    start: Start = None,
    violation_rtol: float = 0.0,
    prefers_fast_mixing: bool = False,
) -> Solution:
    """Solve to `rtol`, or else to the default: too tight a tolerance can give no finite bound."""
    settings = SolverSettings(prefers_fast_mixing=prefers_fast_mixing)
    tight_settings = replace(settings, rtol=rtol, violation_rtol=violation_rtol)
    tight = solve_in_context(context, problem, tight_settings, start)
    if not misses_default_gap(tight) or context.timed_out or rtol >= DEFAULT_RTOL:
        return tight
    default = solve_in_context(context, problem, settings)
    return tight if default.status == Status.STOPPED and tight.gap <= default.gap else default


@dataclass(frozen=True, eq=False)
class RelaxationSolver:
    """Solves the subproblems of a `Conflict`, starting from the search that found the conflict."""

    warm_start: WarmStart | None = None

    def __call__(
        self,
        context: SolveContext,
        problem: Problem,
        rtol: float,
        violation_rtol: float = ANY_PROOF_RTOL,
    ) -> Solution:
        return solve_with_tight_tolerance(context, problem, rtol, self.warm_start, violation_rtol)

    def __reduce__(self) -> tuple[type[RelaxationSolver], tuple[()]]:
        """Like a solution's, the warm start is not pickled."""
        return RelaxationSolver, ()


def refine_multipliers(solution: Solution, context: SolveContext) -> Solution:
    """A solution whose multipliers are exact up to roundoff, or else the nearest one found."""
    rounds_per_term = math.ceil(MAX_REFINEMENT_ROUNDS / len(solution.problem._measures))
    settings = SolverSettings(EXACT_RTOL, max_rounds_per_term=rounds_per_term)
    refined = solve_in_context(context, solution.problem, settings, solution)
    is_tighter = refined.status == Status.OPTIMAL or refined.gap < solution.gap
    return refined if is_tighter and np.isfinite(refined.multipliers).all() else solution


def misses_default_gap(solution: Solution) -> bool:
    """Whether `solution` has status "stopped" and a relative gap above DEFAULT_RTOL."""
    is_within_gap = solution.gap <= DEFAULT_RTOL * abs(solution.value)
    return solution.status == Status.STOPPED and not is_within_gap


def parse_warm_start(form: LagrangianForm, start: Start) -> WarmStart:
    """Validate the `warm_start` argument of `solve`."""
    if isinstance(start, WarmStart):
        return start
    shape, state = (form.constraint_count,), COLD_START
    if start is None or (isinstance(start, Solution) and start.multipliers.shape != shape):
        return state
    if isinstance(start, Solution):
        state, start = start._warm_start or state, start.multipliers
    multipliers: FloatArray = to_real_array(start, "warm_start").astype(float)
    check_shape(multipliers, shape, "warm_start", "give one multiplier for each constraint")
    signed = form.convert_multiplier_signs(np.nan_to_num(multipliers, posinf=0, neginf=0))
    return replace(state, multipliers=form.project_multipliers(signed))


def build_conflict(problem: Problem, form: LagrangianForm, result: AnyResult) -> Conflict:
    """The `Conflict` for a `result` that proves infeasibility."""
    fields = compute_conflict_fields(problem.subject_to, form, result)
    # Under other limits, a region's columns soon lead pricing out of it; a cold start does not.
    is_regional = result.warm_start is not None and result.warm_start.is_regional
    return Conflict(**fields, _solve=RelaxationSolver(None if is_regional else result.warm_start))


def compute_conflict_fields(
    constraints: Sequence[Constraint], form: LagrangianForm, result: AnyResult
) -> dict[str, Any]:
    certificate, bound = result.dual_bound
    weights = form.convert_multiplier_signs(-certificate.weights[1:])
    total = float(np.abs(weights).sum()) or 1.0
    weights, violation = set_read_only(weights / total), -bound / total
    # Under a risk constraint, the evaluation holds only the means.
    has_risk = any(isinstance(constraint, Risk) for constraint in constraints)
    means = result.evaluation.expectations if result.evaluation and not has_risk else None
    constraints = tuple(itertools.compress(constraints, certificate.prices()))
    fields = {"weights": weights, "violation": violation, "constraints": constraints}
    is_least = is_least_violating(form, means, violation)
    return fields | {"policy": result.policy, "_is_policy_least": is_least}


def build_solution[Result: Solution](
    solution_type: type[Result],
    problem: Any,
    form: LagrangianForm,
    result: AnyResult,
    rtol: float,
    context: SolveContext,
    **overrides: Any,
) -> Result:
    """The solution that `result` certifies. `overrides` replace fields, or are a subclass's own."""
    status, (certificate, bound) = result.classify_status(form, rtol), result.dual_bound
    reason = context.stop_reason or result.stop_reason
    returns, multipliers = np.full(form.term_count, np.nan), np.full(form.constraint_count, np.nan)
    policy = occupancy = conflict = None
    if isinstance(result.dual_bound, InfeasibilityProof):
        conflict, bound = build_conflict(problem, form, result), -math.inf
    elif status != Status.UNBOUNDED:
        multipliers = form.convert_multiplier_signs(certificate.prices())
        evaluation, is_optimal = result.evaluation, status == Status.OPTIMAL
        if evaluation and (is_optimal or not form.list_violations(evaluation.expectations)):
            policy, returns = result.policy, evaluation.expectations.returns
            # `verify` compares a stored occupancy over all rows, which a factored form avoids.
            is_stored = not isinstance(form, FactoredForm)
            if isinstance(evaluation, PolicyEvaluation) and evaluation.portable and is_stored:
                occupancy = evaluation.occupancy
            bound = max(bound, form.sense * returns[0])
    fields: dict[str, Any] = {
        "status": status,
        "termination_reason": reason if status == Status.STOPPED else TerminationReason.CONVERGED,
        "value": float(returns[0]),
        "bound": float(form.sense * bound) + 0.0,
        "achieved": set_read_only(returns[1:].copy()),
        "multipliers": set_read_only(multipliers),
        "certificate": certificate,
        "conflict": conflict,
        "rounds": context.rounds,
        "work": context.backend.work,
        "_policy": policy,
        "_occupancy": occupancy,
        "_warm_start": result.warm_start,
        "_refine": refine_multipliers,
    }
    fields |= overrides
    if isinstance(fields["conflict"], Conflict):
        fields["conflict"] = replace(fields["conflict"], _thread_count=context.backend.thread_count)
    return solution_type(problem=problem, rtol=rtol, **fields)
