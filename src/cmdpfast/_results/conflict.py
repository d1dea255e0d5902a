"""A problem's infeasibility certificate, and the minimum relaxed limits that a policy attains."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._core import formatting
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.formatting import HtmlReprMixin, Report, format_list, join_with_and
from cmdpfast._core.tolerances import DEFAULT_RTOL, TIGHT_RTOL
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.constraints import Constraint, Constraints, format_budget, format_budget_rows
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm
from cmdpfast._results.evaluation import evaluate
from cmdpfast._transforms import problem_changes
from cmdpfast._transforms.problem_changes import build_constraint, replace_objective
lazy from cmdpfast._backends.worker_pool import Job, WorkerPool, choose_worker_count
lazy from cmdpfast._results.least_violation import iter_smaller_violations, measure_violation
lazy from cmdpfast._transforms.ratios import RatioForm, remove_objective_ratio

LEAST_VIOLATION_RTOL = 1e-4  # the error in a policy's maximum excess, relative to the violation
EXCESS_RTOL = 1e-13  # an excess below this fraction of the constraint's value is roundoff
RAY_ACCESS_FRACTION = 1e-4  # the part of the violation reserved for reaching a recurrent class
DETACHED_MESSAGE = "this Conflict is not attached to a problem; use solution.conflict"


def is_least_violating(
    form: LagrangianForm, expectations: ExpectedReturns | None, violation: float, margin: float = 1
) -> bool:
    """Whether no budget is exceeded by more than `violation`, within `margin` tolerances."""
    if expectations is None or not (expectations.accurate and expectations.admissible):
        return False
    excesses = np.fmax(expectations.returns[1:] - form.upper, form.lower - expectations.returns[1:])
    max_excess = violation * (1 + margin * LEAST_VIOLATION_RTOL)
    return bool(violation < math.inf and (excesses <= max_excess).all())


@dataclass(frozen=True, eq=False, repr=False)
class Conflict(HtmlReprMixin):
    """Why no policy meets the budgets.

    Attributes
    ----------
    weights : (constraints,) ndarray
        Signed like multipliers, with absolute values that sum to 1. Under every policy, the
        constraints' excesses over their budgets, so weighted, add up to at least `violation`.
    violation : float
        Infinite if no policy is admissible at all, such as when none terminates.
    constraints : tuple
        Those with a non-zero weight, and any that exclude actions.
    policy : policy or None
        One that minimises the maximum excess, if any policy is admissible.
    """

    weights: FloatArray
    violation: float
    constraints: tuple[Constraint, ...]
    policy: BasePolicy | None
    _solve: SolveFunction | None = field(default=None, kw_only=True, repr=False)  # for `loosening`
    # Whether `policy` attains the minimum violation, which a time limit can prevent.
    _is_policy_least: bool = field(default=False, kw_only=True, repr=False)
    _problem: Problem | None = field(default=None, kw_only=True, repr=False)  # its solution's
    # Whether it was proved only for deterministic policies.
    _is_deterministic: bool = field(default=False, kw_only=True, repr=False)
    _thread_count: int | None = field(default=None, kw_only=True, repr=False)  # of its solve

    @cached_property
    def loosening(self) -> Loosening:
        """The minimum relaxations of the budgets. Takes about one solve per constraint."""
        problem, solve = self._get_linear_problem(), self._solve
        assert solve is not None
        constraints, mask = problem.subject_to, self._get_conflict_mask(problem)
        achieved = self._compute_constraint_values(problem)
        alone, scales = np.full(len(constraints), np.inf), _compute_budget_scales(problem)
        # A certificate stays valid if a budget outside it is relaxed.
        indices = np.flatnonzero(mask & (self.violation < math.inf)).tolist()
        # A budget of little weight seldom suffices alone, which is quick to prove: it goes last.
        indices.sort(key=lambda k: -abs(self.weights[k]) * scales[k])
        jobs: list[Job[Any]] = [partial(self._relax_jointly, problem, achieved, scales, solve)]
        jobs += [partial(_find_nearest_value, problem, k, solve, TIGHT_RTOL) for k in indices]

        def run_jobs(context: SolveContext) -> list[Any]:
            sizes = problem._pass_entry_count, problem._estimate_solve_bytes()
            # With one budget, the joint relaxation needs no solve.
            solve_count = len(jobs) if len(constraints) > 1 else 1
            worker_count = min(choose_worker_count(context, *sizes), solve_count)
            return WorkerPool(context, worker_count).run_independent_jobs(jobs)

        together, *nearest_values = run_job(run_jobs, self._thread_count, progress=None)
        alone[indices] = nearest_values
        excesses = _compute_excesses(constraints, together), _compute_excesses(constraints, alone)
        return Loosening(*map(set_read_only, (*excesses, achieved, together, alone)))

    def _relax_jointly(
        self,
        problem: Problem,
        achieved: FloatArray,
        scales: FloatArray,
        solve: SolveFunction,
        context: SolveContext,
    ) -> FloatArray:
        """(constraints,) Attainable values whose largest excess, divided by its scale, is least."""
        constraints, mask = problem.subject_to, self._get_conflict_mask(problem)
        values, margin_fraction = achieved.copy(), 0.0
        if self.violation < math.inf and np.isnan(achieved).any():
            margin_fraction = RAY_ACCESS_FRACTION  # find a nearly least-violating policy
            slack = self.violation * (1 + margin_fraction)
            limits = [build_constraint(c, c.lower - slack, c.upper + slack) for c in constraints]
            values[:] = solve(context, replace(problem, subject_to=limits), DEFAULT_RTOL).achieved
        elif self.violation < math.inf and self.policy is not None and np.ptp(scales):
            values[:] = _minimise_relative_excess(problem, scales, self.policy, solve, context)
        # That policy may needlessly violate a budget that does not determine the largest excess.
        relative = _compute_excesses(constraints, values) / scales
        is_slack = relative < relative.max(initial=0) * (1 - LEAST_VIOLATION_RTOL)
        for k in np.flatnonzero((is_slack | ~mask) & (relative > 0)).tolist():
            limits = list(map(_extend_limits, constraints, values, strict=True))
            limits[k] = constraints[k]
            # The other limits have an error of DEFAULT_RTOL, which huge multipliers then magnify.
            subproblem = replace(problem, subject_to=limits)
            nearest = _find_nearest_value(subproblem, k, solve, DEFAULT_RTOL, context)
            if math.isfinite(nearest):  # the exact minimum may leave no slack for a recurrent class
                values[k] = nearest + margin_fraction * (values[k] - nearest)
        return values

    @cached_property
    def least_attainable(self) -> FloatArray:
        """(constraints,) For each risk limit in the conflict, the best value of its measure.

        The other limits are kept. It takes one solve each, and on a grid is within the default
        `rtol` of the optimum. Infinite if the other limits conflict; NaN if unknown, or not a risk.
        """
        if (problem := self._problem) is None:
            raise ValueError(DETACHED_MESSAGE)
        values = np.full(len(problem.subject_to), np.nan)
        for k in np.flatnonzero(self._get_conflict_mask(problem)).tolist():
            if k + 1 in problem._risks and self._solve is not None:
                values[k] = _optimise_risk(problem, k, self._solve, self._thread_count)
        return set_read_only(values)

    def mended(self, constraint: int | str | Constraint | None = None) -> Problem:
        """The problem with the budgets that `explain` states, which is feasible.

        Parameters
        ----------
        constraint : int, str or constraint, optional
            Relax only this one. By default, all are relaxed jointly.
        """
        problem = self._get_linear_problem()
        values = dict(enumerate(self.loosening._joint_values.tolist()))
        if constraint is not None:
            index = problem_changes.find_constraint_index(problem, constraint)
            values = {index: self.loosening._individual_values[index]}
        if self.violation == math.inf or not all(map(math.isfinite, values.values())):
            reason = f"no finite relaxation is known for constraint={constraint!r}"
            raise ValueError(f"{reason}. {self.explain()}")
        limits = list(problem.subject_to)
        for index, value in values.items():
            limits[index] = _relax_constraint(limits[index], value)
        return replace(problem, subject_to=limits)

    def explain(self) -> str:
        """Describe the conflicting budgets, their relaxations, and the least-violating policy."""
        title = describe_conflict(self.constraints)
        if self._is_deterministic:
            title = title.replace("No policy", "No deterministic policy", 1)
            return f"{title}\nA randomised policy may: solve without deterministic=True."
        if self._problem is None:
            return title
        if self._problem._risks:
            constraints = self._problem.subject_to
            lines = [
                _describe_attainable(constraints, k, f"is {value:.6g}")
                for k, value in enumerate(self.least_attainable)
                if math.isfinite(value)
            ]
            return "\n".join([title, *lines]) if lines else self._summarise_risks(self._problem)
        if self.violation == math.inf:
            return "No policy terminates with probability 1, so no relaxation restores feasibility."
        constraints, loosening = self._problem.subject_to, self.loosening
        violated = np.flatnonzero(loosening.together > 0).tolist()
        lines = _describe_relaxations(constraints, loosening._joint_values, True)
        for k, value in enumerate(loosening._individual_values):
            if 0 < loosening.alone[k] < math.inf and violated != [k]:
                prefix = "Or relax only" if lines else "It is sufficient to relax"
                lines.append(f"{prefix} {_format_relaxation(constraints[k], value)}.")
        if len(violated) > 1 and np.isinf(loosening.alone).all():
            lines.append("No relaxation of a single budget restores feasibility.")
        return "\n".join([title, *lines, *_describe_policy(constraints, loosening.achieved)])

    def _format_summary(self) -> str:
        """The part of `explain` that needs no solve, so that printing is fast and cannot fail."""
        problem = self._problem
        is_relaxable = self.violation < math.inf and not self._is_deterministic
        if isinstance(problem, Problem) and problem._risks:
            return self._summarise_risks(problem)
        if not isinstance(problem, Problem) or not is_relaxable:
            return self.explain()
        constraints, title = problem.subject_to, describe_conflict(self.constraints)
        achieved = self._compute_constraint_values(problem)
        if not np.isfinite(achieved).all():
            return f"{title}\nconflict.explain() computes the minimum relaxation."
        excesses = _compute_excesses(constraints, achieved)
        is_minimal = not excesses[~self._get_conflict_mask(problem)].any()
        is_minimal &= not np.ptp(_compute_budget_scales(problem))
        lines = _describe_relaxations(constraints, achieved, is_minimal)
        lines += _describe_policy(constraints, achieved)
        if len(constraints) > 1:
            lines.append("conflict.explain() computes the minimum relaxations, joint and single.")
        return "\n".join([title, *lines])

    def _summarise_risks(self, problem: Problem) -> str:
        """What the certificate and the policy show about the values that can be attained."""
        constraints, lines = problem.subject_to, [describe_conflict(self.constraints)]
        achieved = self._compute_constraint_values(problem)
        if len(self.constraints) != 1 or self.violation == math.inf:
            return "\n".join([*lines, *_describe_policy(constraints, achieved)])
        k = int(self._get_conflict_mask(problem).argmax())
        constraint, excesses = constraints[k], _compute_excesses(constraints, achieved)
        if k + 1 not in problem._risks:
            return "\n".join([*lines, *_describe_policy(constraints, achieved)])
        is_upper = constraint.at_most is not None
        bound = constraint.upper + self.violation if is_upper else constraint.lower - self.violation
        text = f"is at {'least' if is_upper else 'most'} {bound:.6g}"
        if math.isfinite(achieved[k]) and not np.delete(excesses, k).any():
            low, high = (f"{value:.6g}" for value in sorted([bound, achieved[k]]))
            text = f"is {low}" if low == high else f"is between {low} and {high}"
        return "\n".join([*lines, _describe_attainable(constraints, k, text)])

    def __repr__(self) -> str:
        names = format_list(self.constraints, lambda constraint: constraint.name)
        return f"<Conflict: budgets {names}; least violation {self.violation:.6g}>"

    @property
    def _mean_weights(self) -> FloatArray:
        """(constraints,) The weights, averaged over a risk's ranges of thresholds."""
        return np.asarray(np.atleast_2d(self.weights).mean(axis=0))

    def _build_report(self) -> Report:
        if self._problem is None:
            rows = format_budget_rows(self.constraints)
            return Report([formatting.format_title(self)], ["constraint", "budget"], rows)
        return self._build_titled_report("Conflict", self._problem.subject_to)

    def _build_titled_report(self, title: str, constraints: Constraints) -> Report:
        """The report without `explain`, so that displaying a conflict runs no solve."""
        suffix = " or more" if self.policy is None and self.violation < math.inf else ""
        lines = [title, f"least violation  {self.violation:.6g}{suffix}"]
        rows = format_budget_rows(constraints, self._mean_weights)
        notes = ["See conflict.explain() for details."]
        return Report(lines, ["constraint", "budget", "weight"], rows, notes)

    def _compute_constraint_values(self, problem: Problem) -> FloatArray:
        """The constraint values of `policy`; NaN if it is None or cannot be evaluated."""
        if self.policy is not None:
            with suppress(ArithmeticError, ValueError):
                return evaluate(remove_objective_ratio(problem), self.policy).achieved
        return np.full(len(problem.subject_to), np.nan)

    def _get_conflict_mask(self, problem: Problem) -> BoolArray:
        return np.array([any(c is d for d in self.constraints) for c in problem.subject_to], bool)

    def _get_linear_problem(self) -> Problem:
        if self._problem is None:
            raise ValueError(DETACHED_MESSAGE)
        if self._is_deterministic:
            hint = "solve without deterministic=True, or raise the budgets"
            raise ValueError(
                f"constraint relaxation is not supported for deterministic policies; {hint}"
            )
        problem_changes.check_linear(self._problem, "constraint relaxation", allow_ratios=True)
        return self._problem


class SolutionLike(Protocol):
    """The attributes of a solution that this module reads."""

    @property
    def status(self) -> str: ...

    @property
    def value(self) -> float: ...

    @property
    def achieved(self) -> FloatArray: ...

    @property
    def conflict(self) -> Conflict | None: ...


class SolveFunction(Protocol):
    """Solves a problem to a tolerance. It is injected, so that `Conflict` imports no solver."""

    def __call__(
        self, context: SolveContext, problem: Problem, rtol: float, *, violation_rtol: float = ...
    ) -> SolutionLike: ...


@dataclass(frozen=True, eq=False)
class Loosening:
    """The relaxations of the budgets that restore feasibility. NaN means unknown.

    Attributes
    ----------
    together : (constraints,) ndarray
        Relaxations that make the problem feasible when all are applied. The largest of them,
        relative to its budget, is minimal.
    alone : (constraints,) ndarray
        The minimum relaxation if all other budgets are fixed; infinite if none suffices.
    achieved : (constraints,) ndarray
        The constraint values of the least-violating policy.
    """

    together: FloatArray
    alone: FloatArray
    achieved: FloatArray
    _joint_values: FloatArray = field(repr=False)  # the same two, as constraint values
    _individual_values: FloatArray = field(repr=False)


def _compute_budget_scales(problem: Problem) -> FloatArray:
    """Each budget's magnitude or, if that is 0, its measure's largest coefficient."""
    form = RatioForm.from_problem(problem)
    scales = np.where(form.budgets > 0, form.budgets, form.coefficient_scales[1:])
    is_limited = np.isfinite(form.lower) | np.isfinite(form.upper)
    return np.where(is_limited, scales, scales[is_limited.argmax()]) if len(scales) else scales


def _minimise_relative_excess(
    problem: Problem,
    scales: FloatArray,
    policy: BasePolicy,
    solve: SolveFunction,
    context: SolveContext,
) -> FloatArray:
    """The constraint values at which the largest excess, divided by its scale, is least."""

    def find_policy(linear: Problem) -> BasePolicy | None:
        conflict = solve(context, linear, DEFAULT_RTOL, violation_rtol=0.0).conflict
        return None if conflict is None else conflict.policy

    start = measure_violation(problem, scales, policy, context.backend)
    improvements = iter_smaller_violations(problem, scales, start, find_policy, context.backend)
    return [start, *improvements][-1].achieved


def _find_nearest_value(
    problem: Problem, index: int, solve: SolveFunction, rtol: float, context: SolveContext
) -> float:
    """The value nearest to budget `index` that the others allow; infinite if they conflict."""
    constraint, limits = problem.subject_to[index], list(problem.subject_to)
    limits[index] = build_constraint(constraint)
    for maximize, limit in (False, constraint.upper), (True, constraint.lower):
        if math.isinf(limit):
            continue
        subproblem = replace_objective(replace(problem, subject_to=limits), constraint, maximize)
        try:
            solution = solve(context, subproblem, rtol)
        except ValueError:  # the optimal policy does not terminate
            return math.nan
        if solution.status == "infeasible":
            return math.inf
        if solution.status == "stopped" and math.isnan(solution.value):
            return math.nan
        if solution.value < limit if maximize else solution.value > limit:
            return solution.value
    return min(max(0.0, constraint.lower), constraint.upper)


def _optimise_risk(
    problem: Problem, index: int, solve: SolveFunction, threads: int | None
) -> float:
    """The best value of risk constraint `index` that the others allow."""
    constraint, others = problem.subject_to[index], list(problem.subject_to)
    del others[index]
    objective, is_upper = (
        replace(constraint, at_least=None, at_most=None),
        constraint.at_most is not None,
    )
    maximize, minimize = (None, objective) if is_upper else (objective, None)
    subproblem = replace(problem, maximize=maximize, minimize=minimize, subject_to=others)
    try:
        solution = run_job(lambda c: solve(c, subproblem, DEFAULT_RTOL), threads, progress=None)
    except ValueError:  # the risk is infinite under every policy, or the problem is too large
        return math.nan
    if solution.status == "infeasible":
        return math.inf if is_upper else -math.inf
    return solution.value if solution.status == "optimal" else math.nan


def _describe_attainable(constraints: Constraints, index: int, predicate: str) -> str:
    prefix = "With the other limits kept, the" if len(constraints) > 1 else "The"
    extreme = "greatest" if constraints[index].at_most is None else "least"
    return f"{prefix} {extreme} attainable {constraints[index].name} {predicate}."


def _compute_excesses(constraints: Constraints, values: FloatArray) -> FloatArray:
    return np.array(list(map(_compute_excess, constraints, values, strict=True)))


def _compute_excess(constraint: Constraint, value: float) -> float:
    if not math.isfinite(value):
        return abs(value)
    excess = max(value - constraint.upper, constraint.lower - value)
    return excess if excess > EXCESS_RTOL * abs(value) else 0.0


def _extend_limits(constraint: Constraint, value: float) -> Constraint:
    return build_constraint(constraint, min(constraint.lower, value), max(constraint.upper, value))


def _relax_constraint(constraint: Constraint, value: float) -> Constraint:
    """Extend a limit to `value`, rounded outwards to a short decimal. NaN changes nothing."""
    excess = _compute_excess(constraint, value)
    if not excess > 0:
        return constraint
    # A small change to a large budget needs more digits to show.
    digits = max(6, 4 + math.ceil(math.log10(abs(value) / excess or 1.0)))
    sign, rounding = (1, ROUND_CEILING) if value > constraint.upper else (-1, ROUND_FLOOR)
    limit = Context(digits, rounding).create_decimal(value - sign * EXCESS_RTOL * abs(value))
    return _extend_limits(constraint, float(limit))


def describe_conflict(constraints: Constraints) -> str:
    if not constraints:
        return "No policy is admissible."
    budgets = [f"{c.name} {_format_limits(c, '.12g', 'from ')}" for c in constraints]
    return f"No policy meets {join_with_and(budgets)}{' together' if len(budgets) > 1 else ''}."


def _describe_relaxations(budgets: Constraints, values: FloatArray, is_minimal: bool) -> list[str]:
    violated = np.flatnonzero(_compute_excesses(budgets, values) > 0).tolist()
    changes = [_format_relaxation(budgets[k], values[k]) for k in violated]
    prefix = "The minimum" if is_minimal else "A"
    return [f"{prefix} relaxation for feasibility: {join_with_and(changes)}."] if changes else []


def _describe_policy(constraints: Constraints, achieved: FloatArray) -> list[str]:
    if np.isnan(achieved).any():
        return []
    values = [f"{c.name} {x:.6g}" for c, x in zip(constraints, achieved, strict=True)]
    return [f"The least-violating policy, conflict.policy, achieves {join_with_and(values)}."]


def _format_relaxation(constraint: Constraint, value: float) -> str:
    relaxed = _relax_constraint(constraint, value)
    limit = relaxed.upper if value > constraint.upper else relaxed.lower
    amount = Context(6, ROUND_CEILING).create_decimal(f"{_compute_excess(constraint, limit):.9g}")
    budget = _format_limits(relaxed, "", "the range ")
    return f"{constraint.name} to {budget} (by {float(amount):g})"


def _format_limits(constraint: Constraint, format_spec: str, range_prefix: str) -> str:
    prefix = range_prefix if len(constraint._get_limits()) > 1 else ""
    return prefix + format_budget(constraint, format_spec)
