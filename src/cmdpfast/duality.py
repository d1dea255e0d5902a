"""The dual function, optimality conditions, and what they say about budgets.

Maximise J_r subject to J_c <= d. With excesses e = J_c - d and multipliers lambda >= 0, the
Lagrangian is L(pi, lambda) = J_r - lambda.e, and the dual function is D(lambda) = max_pi L. It is
convex, never below the optimum, and equal to it at the best multipliers. For a lower limit,
e = d - J_c. When minimising, L = J_r + lambda.e and D is its minimum, which is concave.

Multipliers are signed as in `Solution`. For an equality or a range, a positive one applies to
the upper limit and a negative one to the lower.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._api.solving import warn_if_stopped
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import check_shape, set_read_only, to_real_array
from cmdpfast._core.scalar_validation import validate_real
from cmdpfast._core.status import Status
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.constraints import Constraint, Expected, Linear, Ratio
from cmdpfast._problem.criteria import Average, Discounted, FiniteHorizon, Total
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._results.evaluation import evaluate
from cmdpfast._results.solution import Solution
from cmdpfast._solvers.pipeline import (
    check_denominators,
    misses_default_gap,
    solve_with_tight_tolerance,
)
from cmdpfast._solvers.support_function import build_oracle, maximise_lagrangian
from cmdpfast._transforms import problem_changes as changes
from cmdpfast._transforms.problem_changes import check_linear, with_budget, with_signals
from cmdpfast._transforms.reach_flags import FlagProduct
from cmdpfast._transforms.uniformisation import Uniformisation

__all__ = ["DualValue", "KKTResiduals", "dual_function", "kkt_residuals"]
__all__ += ["SlaterMargin", "attainable_range", "slater_margin"]
__all__ += ["ParametrisationGap", "parametrisation_gap", "with_budget", "with_signals"]

MAX_TIGHTENINGS = 20  # budgets still feasible after this many tenfold ones have unbounded margin


@dataclass(frozen=True, eq=False)
class DualValue:
    """The dual function at some multipliers.

    Attributes
    ----------
    value : float
        A certified bound on the optimum; infinite if the Lagrangian is unbounded.
    subgradient : (constraints,) ndarray
        Of `value` in the multipliers: the policy's slacks, or their negatives when minimising.
        NaN where `value` is infinite.
    gap : float
        The distance from `value` to the policy's own Lagrangian; the true D lies between them.
    policy : policy or None
        A deterministic one that optimises the Lagrangian. It need be neither feasible nor good.
    objective : float
    achieved : (constraints,) ndarray
        That policy's constraint values.
    """

    value: float
    subgradient: FloatArray
    gap: float
    policy: BasePolicy | None
    objective: float
    achieved: FloatArray


def dual_function(
    problem: Problem, multipliers: ArrayLike, *, threads: int | None = None
) -> DualValue:
    """The best Lagrangian that any policy attains at these multipliers.

    Parameters
    ----------
    problem : Problem
    multipliers : (constraints,) array_like
        Not negative for a one-sided constraint. One constraint may have a bare number.
    threads : int, optional

    Examples
    --------
    >>> from cmdpfast import gallery
    >>> dual = dual_function(gallery.two_state(), [0.75])
    >>> round(dual.value, 6), dual.subgradient.round(6)
    (1.233333, array([-0.133333]))
    """
    check_linear(problem, "dual_function")
    input_multipliers = validate_multipliers(problem, multipliers)
    return run_job(lambda c: DualEvaluator(problem, c).evaluate_dual(input_multipliers), threads)


class DualEvaluator:
    """Evaluates the dual function at successive multipliers, on one warm-started oracle."""

    def __init__(self, problem: Problem, context: SolveContext) -> None:
        self._problem, self._uniformisation = problem, Uniformisation(problem)
        self._flagging = FlagProduct.from_problem(uniform := self._uniformisation.problem)
        self._form = StandardForm.from_problem(self._flagging.map_problem(uniform))
        self._oracle = build_oracle(create_certifier(self._form, context.backend))
        self._absolute_returns: FloatArray | None = None

    def evaluate_dual(self, multipliers: FloatArray, slack: float = 0.0) -> DualValue:
        """`dual_function`, with a `gap` of up to about `slack`."""
        form, oracle = self._form, self._oracle
        signed = form.convert_multiplier_signs(multipliers)
        if (invalid := np.flatnonzero(form.project_multipliers(signed) != signed)).size:
            constraint, value = self._problem.subject_to[invalid[0]], multipliers[invalid[0]]
            hint = "a one-sided constraint requires a nonnegative multiplier"
            raise ValueError(f"the multiplier of {constraint} is {value}; {hint}")
        if oracle is None:
            raise ValueError("no proper policy exists, so the Lagrangian has no finite value")
        weights = form.build_lagrangian_weights(signed)
        dual_bound, column = maximise_lagrangian(oracle, weights, slack, self._absolute_returns)
        if column.ray_states is not None:
            unknown = set_read_only(np.full(len(signed), np.nan))
            return DualValue(form.sense * math.inf, unknown, 0.0, None, math.nan, unknown)
        returns = column.expectations.returns
        self._absolute_returns = column.expectations.absolute_returns
        slacks = _compute_slacks(form, signed, returns[1:])
        subgradient = set_read_only(form.sense * form.convert_multiplier_signs(slacks) + 0.0)
        gap = max(dual_bound.bound - form.evaluate_lagrangian(weights, returns), 0.0)
        policy = next(oracle.iter_mixture_policies([(1.0, column)])).policy
        policy = self._uniformisation.lift_policy(self._flagging.lift_policy(policy))
        value, achieved = form.sense * dual_bound.bound + 0.0, set_read_only(returns[1:].copy())
        return DualValue(value, subgradient, gap, policy, float(returns[0]), achieved)


def validate_multipliers(problem: Problem, multipliers: ArrayLike) -> FloatArray:
    array = np.atleast_1d(to_real_array(multipliers, "multipliers")).astype(float)
    check_shape(array, (len(problem.subject_to),), "multipliers", "pass one for each constraint")
    if not np.isfinite(array).all():
        raise ValueError(f"multipliers must be finite, not {array}")
    return array


def _compute_slacks(form: StandardForm, signed: FloatArray, achieved: FloatArray) -> FloatArray:
    """Each multiplier's limit minus `achieved`. 0 takes the only limit, or the nearest point."""
    lower, upper = form.lower, form.upper
    is_one_sided = np.isinf(lower) != np.isinf(upper)
    only_limit = np.where(np.isinf(lower), upper, lower)
    default_limit = np.where(is_one_sided, only_limit, achieved.clip(lower, upper))
    return np.select([signed > 0, signed < 0], [upper, lower], default_limit) - achieved


@dataclass(frozen=True, eq=False)
class KKTResiduals:
    """How far a policy and multipliers are from optimal. All vanish exactly at an optimal pair.

    Attributes
    ----------
    flow : float
        The largest error in a state's balance of the policy's occupancy.
    violation : (constraints,) ndarray
        Each excess over a budget.
    sign : (constraints,) ndarray
        How far each multiplier of a one-sided constraint is below 0.
    slackness : (constraints,) ndarray
        Each multiplier times the distance to its limit, in absolute value.
    stationarity : float
        The best Lagrangian's lead over the policy's; multipliers of the wrong sign count as 0.
    """

    flow: float
    violation: FloatArray
    sign: FloatArray
    slackness: FloatArray
    stationarity: float

    @property
    def largest(self) -> float:
        """The largest of them all, each in its own units."""
        parts = [self.flow, *self.violation, *self.sign, *self.slackness, self.stationarity]
        return float(np.max(parts))


def kkt_residuals(
    problem: Problem, policy: BasePolicy, multipliers: ArrayLike, *, threads: int | None = None
) -> KKTResiduals:
    """The residuals of the optimality conditions, at any policy and any multipliers."""
    check_linear(problem, "kkt_residuals")
    input_multipliers = validate_multipliers(problem, multipliers)
    evaluation = evaluate(problem, policy, threads=threads)
    form, achieved = changes.build_standard_form(problem), evaluation.achieved
    signed = form.convert_multiplier_signs(input_multipliers)
    projected = form.project_multipliers(signed)
    dual = dual_function(problem, form.convert_multiplier_signs(projected), threads=threads)
    with np.errstate(invalid="ignore"):  # under Total, returns may be infinite
        slacks = _compute_slacks(form, projected, achieved)
        weighted_slack = float(np.sum(projected * slacks, where=projected != 0))
        lagrangian = form.sense * evaluation.value + weighted_slack
        violation = np.fmax(np.fmax(achieved - form.upper, form.lower - achieved), 0.0)
        slackness = np.where(signed == 0, 0.0, np.abs(signed * slacks))
    violation, sign, slackness = map(set_read_only, (violation, abs(signed - projected), slackness))
    uniformisation, model = Uniformisation(problem), problem.model
    time_per_visit = uniformisation.project_occupancy(np.ones(model._dynamics.row_count))
    visits = model._to_pairs(model._to_rows(evaluation.occupancy) / time_per_visit)
    flow = _compute_flow_residual(uniformisation.problem, visits)
    stationarity = max(form.sense * dual.value - lagrangian, 0.0)
    return KKTResiduals(flow, violation, sign, slackness, stationarity)


def _compute_flow_residual(problem: Problem, occupancy: FloatArray) -> float:
    model, criterion, dynamics = problem.model, problem.criterion, problem.model._dynamics
    pair_occupancy = np.atleast_2d(model._to_rows(occupancy))
    if not np.isfinite(pair_occupancy).all():
        return math.inf
    outflow = np.add.reduceat(pair_occupancy, dynamics.state_ptr[:-1], axis=1)
    if dynamics.is_time_varying:
        inflow = np.array([x @ dynamics.get_stage(t).matrix for t, x in enumerate(pair_occupancy)])
    else:
        inflow = pair_occupancy @ dynamics.matrix
    inflow *= criterion.discount
    if isinstance(criterion, FiniteHorizon):
        residuals = outflow - np.vstack([model.initial, inflow[:-1]])
    else:
        residuals = outflow - inflow - model.initial * (not isinstance(criterion, Average))
    if criterion == Total():  # inflow may exceed outflow in absorbing states
        residuals = residuals.clip(0)
    # A terminal state may have no pair to count.
    return float(np.abs(residuals).max(where=~model.terminal, initial=0.0))


def attainable_range(
    problem: Problem,
    measure: str | Constraint,
    *,
    within_budgets: bool = False,
    threads: int | None = None,
) -> tuple[float, float]:
    """The minimum and the maximum expected return of a signal over all policies.

    Parameters
    ----------
    problem : Problem
    measure : str, Expected, Ratio or Reach
        A signal's name, or a measure, whose limits are ignored.
    within_budgets : bool
        Whether only the policies that meet all of the problem's budgets count.
    threads : int, optional

    Returns
    -------
    least, greatest : float
        Infinite if the return is unbounded. Everything between them is attainable too.

    Raises
    ------
    ValueError
        If no policy is feasible.
    """
    check_linear(problem, "attainable_range", allow_ratios=True)
    if not within_budgets:
        problem = replace(problem, subject_to=[*map(changes.build_constraint, problem.subject_to)])
    if not isinstance(measure, str | Linear | Ratio):
        raise TypeError(f"measure must be a signal name, Expected, Ratio or Reach, not {measure!r}")
    objective = Expected(measure) if isinstance(measure, str) else measure
    extremes = []
    for maximize in False, True:
        variant = changes.replace_objective(problem, objective, maximize)
        if isinstance(objective, Ratio):
            run_job(partial(check_denominators, problem=variant), threads)
        solution = _solve_reference_problem(variant, threads)
        if solution.status == Status.INFEASIBLE:
            raise ValueError("no policy is feasible, so the range is empty; see solve().conflict")
        extremes.append(solution.bound if solution.status == Status.UNBOUNDED else solution.value)
    return extremes[0], extremes[1]


@dataclass(frozen=True, eq=False)
class SlaterMargin:
    """The largest slack that one policy attains in all budgets simultaneously.

    Attributes
    ----------
    margin : float
        The least slack of `policy`, in the signals' own units. It is negative if the problem is
        infeasible, and at most 0 if there is an equality.
    bound : float
        No policy has a larger margin. It is infinite if the slack is unbounded.
    policy : policy
    weights : (constraints,) ndarray
        They prove `bound`: under every policy, the slacks so weighted add up to no more.
    multiplier_bound : float
        The absolute values of any optimal multipliers sum to at most this: the optimum's distance
        from the value of `policy`, divided by `margin`. Infinite unless the margin is positive.
    """

    margin: float
    bound: float
    policy: BasePolicy
    weights: FloatArray
    multiplier_bound: float


def slater_margin(problem: Problem, *, threads: int | None = None) -> SlaterMargin:
    """The largest margin by which a policy meets every finite budget, and what it bounds.

    Examples
    --------
    >>> from cmdpfast import gallery
    >>> slater = slater_margin(gallery.two_state())
    >>> round(slater.margin, 6), round(slater.multiplier_bound, 6)
    (1.2, 1.0)
    """
    check_linear(problem, "slater_margin")
    form = changes.build_standard_form(problem)
    if np.isinf([form.lower, form.upper]).all():
        raise ValueError("subject_to has no finite budget, so the Slater margin is undefined")
    # Budgets tightened beyond the margin conflict, and their least violation gives it.
    scales = np.where(form.budgets > 0, form.budgets, form.max_abs_coefficients[1:])
    scale = float(scales.min(where=scales > 0, initial=scales.max() or 1.0))
    shift = 2 * scale  # costs that are never negative then conflict at once
    margin, best = -math.inf, None
    bound, weights = math.inf, np.full(form.constraint_count, np.nan)
    # The problem's own objective may be unbounded, so a zero signal replaces it.
    zero_signal = max(problem.model.signals, key=len, default="") + " (zero)"
    extended = with_signals(problem, {zero_signal: np.zeros(problem.model.n_pairs)})
    feasibility = changes.replace_objective(extended, Expected(zero_signal), upwards=True)
    backoff = 0.0
    for _ in range(MAX_TIGHTENINGS):
        solution = _solve_to_tolerance(
            _tighten_constraints(feasibility, shift), threads, for_policy=True
        )
        conflict = solution.conflict
        # A certificate that excludes actions is valid only for these exact budgets.
        if conflict and not solution.certificate.exclusions and shift - conflict.violation < bound:
            bound = float(shift - conflict.violation)
            upper_weights, lower_weights = conflict.weights.reshape(2, -1)[:, :-1]
            weights = form.convert_multiplier_signs(upper_weights - lower_weights)
        policy = solution._policy if conflict is None else conflict.policy
        if policy is not None:
            evaluation = evaluate(problem, policy, threads=threads)
            slacks = np.fmin(form.upper - evaluation.achieved, evaluation.achieved - form.lower)
            if slacks.min() > margin:
                margin, best = float(slacks.min()), evaluation
        if bound == math.inf:
            shift *= 10
            continue
        precision = 1e-8 * max(scale, abs(bound))
        if solution._policy is not None or not bound - margin > max(precision, backoff):
            break
        # Either badly scaled signals were compared after rescaling, or the bound is a supremum that
        # needs a ray. Tighten to the bound, and then back off.
        shift, backoff = bound - backoff, max(100 * backoff, precision)
    if best is None:
        raise ValueError("no policy with finite returns was found; the Slater margin is undefined")
    multiplier_bound = math.inf
    if margin > 0:
        optimum = _solve_reference_problem(problem, threads).bound
        multiplier_bound = max(form.sense * (optimum - best.value), 0.0) / margin
    bound = max(bound, margin)
    return SlaterMargin(margin + 0.0, bound, best.policy, set_read_only(weights), multiplier_bound)


@dataclass(frozen=True, eq=False)
class ParametrisationGap:
    """Where the optimal dual value of a restricted class of policies lies.

    Attributes
    ----------
    lower, upper : float
        One is the optimum, and the other `gap` worse.
    gap : float
        Infinite if the tightened budgets cannot be met.
    multipliers : (constraints,) ndarray
        Those of the problem with the tightened budgets.
    """

    lower: float
    upper: float
    gap: float
    multipliers: FloatArray


def parametrisation_gap(
    problem: Problem, error: float, *, threads: int | None = None
) -> ParametrisationGap:
    """Bound what is lost by learning within a class of policies, such as a neural network's.

    Such a class moves each occupancy by at most some Delta in L1 norm, which is
    error / (1 - discount)^2 when discounted. Its optimal dual value is then within
    ``(max|r| + |lambda|_1 max|c|) Delta`` of the optimum, where lambda solves the problem with
    every budget tightened by ``max|c| Delta`` (Paternain et al., 2019).

    Parameters
    ----------
    problem : Problem
        Under `Discounted` or `FiniteHorizon`. No such bound holds without a horizon.
    error : float
        The class comes within this L1 distance of any policy's probabilities, in every state.
    threads : int, optional
    """
    check_linear(problem, "parametrisation_gap")
    problem.model._check_discrete_time("parametrisation_gap")
    if not 0 <= (error := validate_real(error, "error")) <= 2:
        raise ValueError(f"error must be an L1 distance from 0 to 2, not {error}")
    form = changes.build_standard_form(problem)
    max_deviations = error * _compute_sensitivities(form)
    optimum = _solve_reference_problem(problem, threads)
    if math.isnan(optimum.value):
        raise ValueError(f"the gap requires an optimal value, but status is '{optimum.status}'")
    shift = float(max_deviations[1:].max(initial=0.0))
    tightened = _solve_reference_problem(_tighten_constraints(problem, shift), threads)
    upper_multipliers, lower_multipliers = tightened.multipliers.reshape(2, -1)
    loss = float(max_deviations[0] + (upper_multipliers + lower_multipliers).sum() * shift)
    gap = math.inf if math.isnan(tightened.value) else loss
    lower, upper = sorted([optimum.value - form.sense * gap, optimum.bound])
    multipliers = form.convert_multiplier_signs(upper_multipliers - lower_multipliers)
    return ParametrisationGap(lower, upper, gap, set_read_only(multipliers))


def _compute_sensitivities(form: StandardForm) -> FloatArray:
    """(terms,) How far a return can move for each unit of L1 distance between two policies.

    The distribution of step t's state and action moves by at most t + 1 such units.
    """
    criterion = form.criterion
    if isinstance(criterion, Discounted):
        return form.max_abs_coefficients / (1 - criterion.discount) ** 2
    if not isinstance(criterion, FiniteHorizon):
        cause = f"under {criterion}, returns are not Lipschitz continuous in the policy"
        raise ValueError(f"{cause}, so no gap bound exists; use Discounted or FiniteHorizon")
    certifier = run_job(lambda context: FiniteHorizonCertifier(form, context.backend), 1)
    finals = [0.0 if term.final is None else np.abs(term.final).max() for term in form.terms]
    steps = certifier.step_weights[:, :-1] @ np.arange(1.0, criterion.steps + 1)
    final_sensitivities: FloatArray = criterion.steps * certifier.step_weights[:, -1] * finals
    return form.max_abs_coefficients * steps + final_sensitivities


def _tighten_constraints(problem: Problem, shift: float) -> Problem:
    """Each limit moved inwards, as a constraint of its own: the upper ones, then the lower."""
    upper = [changes.build_constraint(c, upper=c.upper - shift) for c in problem.subject_to]
    lower = [changes.build_constraint(c, lower=c.lower + shift) for c in problem.subject_to]
    return replace(problem, subject_to=upper + lower)


def _solve_to_tolerance(problem: Problem, threads: int | None, *, for_policy: bool) -> Solution:
    solve = partial(solve_with_tight_tolerance, problem=problem, prefers_fast_mixing=for_policy)
    return run_job(solve, threads, progress=None)


def _solve_reference_problem(problem: Problem, threads: int | None) -> Solution:
    solution = _solve_to_tolerance(problem, threads, for_policy=False)
    if misses_default_gap(solution):
        warn_if_stopped(solution, stacklevel=3)
    return solution
