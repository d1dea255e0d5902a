"""What `solve` returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._certification import mixing_time
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.certificate import Certificate
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.formatting import Report, format_bracket, format_objective
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._core.tolerances import FEASIBILITY_RTOL, GAP_FLOOR
from cmdpfast._model.frames import Columns, TableBuilders, Tabular, to_label_array
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.constraints import Constraint, Risk, format_budget_rows
from cmdpfast._problem.criteria import Average
from cmdpfast._problem.factored_form import build_form, can_use_factors
from cmdpfast._problem.problem import Problem
from cmdpfast._results.conflict import Conflict
from cmdpfast._results.evaluation import build_measure_table, build_occupancy_table, evaluate
from cmdpfast._results.sampling import describe_sampling
from cmdpfast._transforms.problem_changes import replace_objective
from cmdpfast._transforms.uniformisation import Uniformisation
lazy from cmdpfast._certification.ratio_certificate import RatioCertificate
lazy from cmdpfast._results.action_values import compute_reduced_costs
lazy from cmdpfast._transforms.ratios import expand_ratios, split_denominators


class StoppedWarning(UserWarning):
    """The solver stopped before it had certified a result; see `termination_reason`."""


class NoPolicyError(ValueError):
    """The solution has no feasible policy."""


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Tabular):
    """A policy, its value, and a certificate that bounds the optimal value.

    Attributes
    ----------
    problem : Problem
    status : Status
        "optimal", "infeasible", "unbounded" or "stopped".
    termination_reason : TerminationReason or None
        "converged", or why the status is "stopped". None if a saved file did not record that.
    value : float
        The policy's objective value; NaN if there is no feasible policy.
    bound : float
        A bound on the value of every feasible policy, valid for every status.
    rtol : float
        The gap, relative to the value, within which a policy is optimal.
    achieved : (constraints,) ndarray
        The policy's value of each constrained quantity.
    multipliers : (constraints,) ndarray
        The objective's improvement for each unit by which a budget is loosened; for an equality or
        a range, by which both ends are raised.
    certificate : Certificate
    conflict : Conflict or None
        Why an infeasible problem is so.
    rounds : int
        How many unconstrained problems column generation solved.
    work : int
        How many matrix entries the kernels read: a deterministic measure of cost.
    """

    problem: Problem
    status: Status
    value: float
    bound: float
    rtol: float
    achieved: FloatArray
    multipliers: FloatArray
    certificate: Certificate
    conflict: Conflict | None
    rounds: int
    work: int
    _policy: BasePolicy | None
    _occupancy: Callable[[], FloatArray] | None  # by row, if available without a solve
    _brackets: FloatArray | None = field(default=None, kw_only=True)  # if a risk needs a grid
    termination_reason: TerminationReason | None = field(kw_only=True)
    _warm_start: Any = field(default=None, kw_only=True)  # solver state, which pickles omit
    # It solves again for exact multipliers, and is injected so that this module imports no solver.
    _refine: Callable[[Solution, SolveContext], Solution] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.conflict, Conflict) and self.conflict._problem is None:
            object.__setattr__(self, "conflict", replace(self.conflict, _problem=self.problem))
        if isinstance(self.conflict, Conflict) and getattr(self.certificate, "tree", None):
            object.__setattr__(self, "conflict", replace(self.conflict, _is_deterministic=True))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_warm_start"}

    @property
    def gap(self) -> float:
        """The distance between `value` and `bound`."""
        return abs(self.bound - self.value)

    @property
    def brackets(self) -> FloatArray:
        """(1 + constraints, 2) Lower and upper bounds on `value` and on each of `achieved`.

        They differ only where a risk needs a grid. The one reported is then the safe end.
        """
        if self._brackets is not None:
            return self._brackets
        return np.append(self.value, self.achieved)[:, None].repeat(2, axis=1)

    @property
    def policy(self) -> BasePolicy:
        """The feasible policy. Raises `NoPolicyError` if there is none."""
        if self._policy is None:
            hint = "; conflict.policy is the least violating" if self.conflict else ""
            raise NoPolicyError(f"the status is '{self.status}', with no feasible policy{hint}")
        return self._policy

    @cached_property
    def occupancy(self) -> FloatArray:
        """(pairs,) or (steps, pairs) The policy's occupancy measure under the criterion."""
        if self._occupancy is not None:
            return set_read_only(self.problem.model._to_pairs(self._occupancy()))
        return evaluate(self.problem, self.policy).occupancy

    @cached_property
    def reduced_costs(self) -> FloatArray:
        """(pairs,) or (steps, pairs) What each action loses against its state's best.

        It is the difference of the Lagrangian's optimal action values at the optimal multipliers:
        nonnegative, 0 for every tied optimum, and infinite for a forbidden pair. If `multipliers`
        are too inexact to show the ties, a warm-started solve refines them first.
        """
        self._check_multipliers()
        losses = self._compute_reduced_costs()
        if self._refine is None or not self.multipliers.any():
            return losses
        if not losses[is_used := self.occupancy > 0].any():
            return losses
        is_closed = losses[is_used] @ self.occupancy[is_used] <= GAP_FLOOR * abs(self.value)
        refined = self if is_closed else run_job(partial(self._refine, self))
        return refined._compute_reduced_costs(refined.occupancy)

    def _compute_reduced_costs(self, occupancy: FloatArray | None = None) -> FloatArray:
        problem, certificate, denominator = self.problem, self.certificate, 1.0
        if isinstance(certificate, RatioCertificate):
            if 0 in problem._ratios:
                linear = replace_objective(problem, problem._ratios[0]._parts[1], upwards=True)
                denominator = evaluate(linear, self.policy).value
            problem = certificate.build_linearisation(problem).problem
            certificate = certificate.to_linear()
        compute = partial(compute_reduced_costs, problem, certificate.weights, self._policy)
        losses = run_job(lambda context: compute(context.backend, occupancy))
        return set_read_only(losses / denominator)

    def _check_multipliers(self) -> None:
        """Raise unless the multipliers define an unconstrained problem on the model's states."""
        for measure in self.problem._measures:
            if isinstance(measure, Risk):
                reason = "the best action depends on the running cost"
                raise ValueError(f"reduced_costs is undefined for {measure}: {reason}")
        if self._policy is None:
            raise NoPolicyError(
                f"reduced_costs requires a policy, but the status is '{self.status}'"
            )
        if not np.isfinite(self.multipliers).all():
            hint = "relax the budgets that have no slack"
            raise ValueError(
                f"reduced_costs requires finite multipliers, not {self.multipliers}; {hint}"
            )

    @cached_property
    def mixing_time(self) -> float:
        """Under `Average`, the steps that the policy takes to attain its returns; otherwise NaN.

        From then on, the expected running mean of the objective and of each constraint is within 1%
        of its long-run absolute mean. It is computed on request, and is infinite beyond 1e15.
        Where steps have durations, it is in units of time.
        """
        if not isinstance(self.problem.criterion, Average) or self._policy is None:
            return math.nan
        return run_job(self._compute_mixing_time)

    def _compute_mixing_time(self, context: SolveContext) -> float:
        uniformisation = Uniformisation(expand_ratios(self.problem))
        certifier = _create_average_certifier(uniformisation.problem, context.backend)
        steps = mixing_time.compute_mixing_time(certifier, uniformisation.map_policy(self.policy))
        return steps * uniformisation.step_duration

    @cached_property
    def _run_notes(self) -> list[str]:
        if not isinstance(self.problem.criterion, Average) or self._policy is None:
            return []
        return run_job(lambda context: _describe_runs(self.problem, self.policy, context.backend))

    @cached_property
    def _sampling_notes(self) -> list[str]:
        if self.problem.model.sample_counts is None:
            return []
        occupancies = None if self._policy is None else [self.occupancy]
        return describe_sampling([self.problem.model], occupancies, self.status == Status.OPTIMAL)

    def __repr__(self) -> str:
        return f"<Solution: {self.status}, value {self.value:.8g}, bound {self.bound:.8g}>"

    def __str__(self) -> str:
        report = self._build_report()
        if self.conflict is not None:
            report = replace(report, notes=[self.conflict._format_summary(), *self._sampling_notes])
        return report.to_text()

    def _get_table_builders(self) -> TableBuilders:
        return {
            "summary": self._build_summary_table,
            "policy": lambda: self.policy._build_table("policy"),
            "occupancy": lambda: build_occupancy_table(self.problem.model, self.occupancy),
        }

    def _build_summary_table(self) -> Columns:
        count = len(self.problem.subject_to)
        columns = build_measure_table(self.problem, self.value, self.achieved)
        columns["multiplier"] = np.append(np.nan, self.multipliers)
        columns["bound"] = np.append(self.bound, np.full(count, np.nan))
        columns["status"] = to_label_array([str(self.status)] * (1 + count))
        if self.conflict is not None:
            columns["weight"] = np.append(np.nan, self.conflict._mean_weights)
        return columns

    def _build_report(self) -> Report:
        title = f"{self.status}: {format_objective(self.problem)}"
        constraints = self.problem.subject_to
        if self.conflict is not None:
            report = self.conflict._build_titled_report(title, constraints)
            return replace(report, notes=[*report.notes, *self._sampling_notes])
        gap = "" if self._policy is None else f"  (gap {self.gap:.1e})"
        lines = [title, f"value  {self.value:.8g}", f"bound  {self.bound:.8g}{gap}"]
        slacks = map(_compute_slack, constraints, self.achieved, strict=True)
        rows = format_budget_rows(constraints, self.achieved, slacks, self.multipliers)
        notes = describe_open_gap(self) + self._run_notes
        if self.certificate.tree is not None:
            scope = "The bound holds for deterministic policies only"
            notes.append(f"{scope}; the multipliers are those of the randomised problem.")
        if self.status == Status.UNBOUNDED:
            remedy = "Make it end, or use Discounted or Average."
            notes = [f"A recurrent class has unbounded reward. {remedy}"]
        brackets = zip(self.problem._measures, self.brackets, strict=True)
        notes = notes + [f"{m.name} is {format_bracket(b)}" for m, b in brackets if b[0] < b[1]]
        header = ["constraint", "budget", "achieved", "slack", "multiplier"]
        return Report(lines, header, rows, notes + self._sampling_notes)


def _compute_slack(constraint: Constraint, achieved: float) -> float:
    if np.isinf(achieved):  # which only an infinite limit allows
        return 0.0
    slack = min(constraint.upper - achieved, achieved - constraint.lower)
    return 0.0 if slack <= FEASIBILITY_RTOL * abs(achieved) else slack


def _create_average_certifier(problem: Problem, backend: Backend) -> AverageCertifier:
    certifier = create_certifier(build_form(problem), backend)
    assert isinstance(certifier, AverageCertifier)
    return certifier


def describe_open_gap(solution: Solution) -> list[str]:
    """A note if a factored model's gap may be open because it is multichain, or nearly so."""
    problem, reasons = solution.problem, ("numerical_precision", "stalled", "iteration_limit")
    is_average = isinstance(problem, Problem) and isinstance(problem.criterion, Average)
    if not (is_average and solution.termination_reason in reasons and can_use_factors(problem)):
        return []
    cause = "the bound for a factored model is the best long-run average from any state"
    hint = "remove the states that the start cannot reach, or use Discounted"
    symptom = "The model may be multichain, or mix too slowly for products to evaluate a policy"
    return [f"{symptom}: {cause}, so it is valid but may be loose; {hint}."]


def _describe_runs(problem: Problem, policy: BasePolicy, backend: Backend) -> list[str]:
    """One note per budget that some sample paths violate, and one if mixing is slow."""
    uniformisation, notes = Uniformisation(expand_ratios(problem)), []
    certifier = _create_average_certifier(uniformisation.problem, backend)
    components = mixing_time.evaluate_components(certifier, uniformisation.map_policy(policy))
    by_class = []
    for component in components:
        choices = component.policy._choices
        count, labels = certifier.find_recurrent_classes(choices, problem.model.initial)
        means = component.evaluation.expectations.returns
        by_class.append(certifier.compute_drifts(choices, count, labels)[0] if count > 1 else means)
    cause = "the recurrent classes that a run can settle in"
    if len(components) > 1:
        cause = f"an initial coin, which draws one of {len(components)} policies"
    ratios = np.divide(*split_denominators(problem, np.vstack(by_class)))
    for constraint, class_ratios in zip(problem.subject_to, ratios.T[1:], strict=True):
        averages = class_ratios[np.isfinite(class_ratios)]
        tolerance = FEASIBILITY_RTOL * np.abs(averages).max()
        low, high = np.sort(np.where(np.abs(averages) > tolerance, averages, 0))[[0, -1]]
        excess = max(constraint.lower - low, high - constraint.upper)
        if min(excess, high - low) > tolerance:
            note = f"The budget on {constraint.name} holds only in expectation over {cause}"
            span = f"from {low:.6g} to {high:.6g}"
            notes.append(f"{note}: the long-run average of one run ranges {span}.")
    horizon = mixing_time.compute_accepted_horizon(certifier)
    if not mixing_time.RunningMean(certifier, components).mixes_within(horizon):
        unit = "units of time" if problem._has_durations else "steps"
        steps = f"{horizon * uniformisation.step_duration:,.0f} {unit}"
        notes.append(f"A run takes over {steps} to attain these averages: see mixing_time.")
    return notes
