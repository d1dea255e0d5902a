"""Solve a tiny problem, and check every guarantee of the solution against the exact oracle."""

import math
import warnings

import numpy as np
import pytest

import cmdpfast as cf
from exact import Oracle, get_limits, get_signal_name
from rational import Fraction

RTOL = 1e-6  # the default gap, relative to the value
FEASIBILITY = 1e-9  # relative to the larger of |budget| and the expected sum of |signal|
ACCURACY = 1e-9  # of a reported return, relative to the expected sum of |signal|
ROUNDING = 1e-11  # of a bound, relative to the scale of the Lagrangian's terms


def approx_value(expected):
    """An optimal value, to the default gap."""
    return pytest.approx(expected, rel=RTOL, abs=1e-12)


def approx_loose(expected):
    """A multiplier or a probability, which the gap determines less tightly than the value."""
    return pytest.approx(np.asarray(expected), rel=1e-4, abs=1e-5)


def solve_and_check(
    tiny,
    criterion,
    subject_to=(),
    *,
    maximize="reward",
    minimize=None,
    exact_limits=None,
    **options,
):
    """Return the solution, having checked it."""
    objective = {"maximize": maximize} if minimize is None else {"minimize": minimize}
    problem = cf.Problem(tiny.model(), criterion, subject_to=subject_to, **objective)
    with warnings.catch_warnings(
        record=True, action="always", category=cf.StoppedWarning
    ) as caught:
        solution = cf.solve(problem, **options)
    assert len(caught) == (solution.status == "stopped")
    if solution.status == "stopped":
        assert is_unattained_zero(solution, tiny, exact_limits or map(get_limits, subject_to)), (
            "status is stopped"
        )
    check_solution(tiny, solution, exact_limits)
    return solution


def check_solution(tiny, solution, exact_limits=None):
    check_claims(build_oracle(tiny, solution.problem), solution, exact_limits)


def check_claims(oracle, solution, exact_limits):
    """Whatever the status, nothing that the solution claims is false.

    `exact_limits` gives each constraint's (low, high) where a float cannot hold it. Rounding a
    boundary budget may make a problem infeasible, so a solution for either version is accepted.
    """
    problem = solution.problem
    sense = 1 if problem.minimize is None else -1
    limits = [get_limits(constraint) for constraint in problem.subject_to]
    limit_sets = [dict(enumerate(limits, 1))]
    if exact_limits not in (None, limits):
        limit_sets.append(dict(enumerate(exact_limits, 1)))
    optima = [oracle.compute_optimum(sense, limits) for limits in limit_sets]
    if solution.status == "infeasible":
        assert -math.inf in optima, "status is infeasible, but the oracle finds a feasible policy"
        check_conflict(solution, oracle, problem.subject_to, limit_sets)
    elif solution.status == "unbounded":
        if math.inf not in optima:  # allowed only if the problem is feasible within tolerance
            assert -math.inf in optima, "status is unbounded, but the optimum is finite"
            assert oracle.compute_optimum(sense, relax_limits(oracle, limits)) == math.inf, (
                "the relaxed problem is bounded"
            )
        assert solution.bound == sense * math.inf
    else:
        if solution.status == "optimal" or not math.isnan(solution.value):
            absolute_returns = check_policy(solution, oracle, sense, limits)
        if solution.status == "optimal":
            check_optimality(solution, oracle, sense, optima, limits, absolute_returns)
        else:
            slack = ROUNDING * compute_scales(oracle)[0]
            assert sense * solution.bound >= min(optima) - slack, "the optimum exceeds the bound"
    report = cf.verify(solution)
    assert report, report.faults


def relax_limits(oracle, limits):
    return {
        k: tuple(
            None if limit is None else limit + sign * Fraction(FEASIBILITY * max(abs(limit), size))
            for limit, sign in zip(pair, (-1, 1), strict=True)
        )
        for k, (pair, size) in enumerate(zip(limits, compute_scales(oracle)[1:], strict=True), 1)
    }


def is_unattained_zero(solution, tiny, exact_limits):
    """Whether the optimum is a 0 that no policy attains, and so none is within `rtol` of."""
    oracle, limits = build_oracle(tiny, solution.problem), dict(enumerate(exact_limits, 1))
    sense = 1 if solution.problem.minimize is None else -1
    return (
        oracle.compute_optimum(sense, limits) == 0
        and oracle.compute_optimum(sense, {0: (0, 0), **limits}) == -math.inf
        and solution.gap <= ROUNDING * compute_scales(oracle)[0]
    )


def build_oracle(tiny, problem):
    return Oracle(tiny, problem.criterion, [problem.objective, *problem.subject_to])


def may_be_rejected(tiny, problem):
    """Rejecting the problem is correct only if a sum can oscillate."""
    return problem.criterion == cf.Total() and build_oracle(tiny, problem).can_oscillate()


def check_budgets(returns, absolute_returns, limits):
    """Check the budgets to tolerance. Returns the limits, relaxed just enough to hold exactly."""
    relaxed = {}
    for k, (low, high) in enumerate(limits, 1):
        for limit, sign in ((low, -1), (high, 1)):
            tolerance = limit is None or FEASIBILITY * max(abs(limit), absolute_returns[k])
            assert limit is None or sign * (returns[k] - limit) <= tolerance, (
                "a constraint is violated"
            )
        relaxed[k] = tuple(
            None if limit is None else outer(limit, returns[k])
            for limit, outer in ((low, min), (high, max))
        )
    return relaxed


def check_policy(solution, oracle, sense, limits):
    """The reported returns are exact and feasible. Returns the absolute returns."""
    returns, absolute_returns = oracle.evaluate(solution.policy)
    reported = [solution.value, *solution.achieved]
    for reported_value, exact_value, size in zip(reported, returns, absolute_returns, strict=True):
        assert abs(reported_value - float(exact_value)) <= ACCURACY * size, (
            "a reported return is inaccurate"
        )
    relaxed = check_budgets(returns, absolute_returns, limits)
    assert sense * returns[0] <= oracle.compute_optimum(sense, relaxed), (
        "the value exceeds the optimum"
    )
    return np.array(absolute_returns, float)


def compute_gap_floor(solution, oracle, weights, absolute_returns, limits):
    """The roundoff of the policy's Lagrangian, capped at a fraction of the objective's scale."""
    budgets = [min(abs(float(limit)) for limit in pair if limit is not None) for pair in limits]
    coefficients = np.abs(get_measure_coefficients(oracle, oracle.measures[0]))
    min_nonzero = coefficients[coefficients > 0].min(initial=coefficients.max())
    if isinstance(criterion := oracle.criterion, cf.Discounted):
        steps = 1 / (1 - criterion.discount)
    else:
        steps = getattr(criterion, "steps", 0) or max(np.hstack(solution.occupancy).sum(), 1)
    scale = weights @ np.maximum(absolute_returns, [0, *budgets]) or min_nonzero * steps
    floor = min(1e-13 + 16 * np.finfo(float).eps * steps, ACCURACY) * scale
    return 1.01 * min(floor, ACCURACY * absolute_returns[0] or RTOL * min_nonzero or math.inf)


def check_optimality(solution, oracle, sense, optima, limits, absolute_returns):
    value, bound = sense * solution.value, sense * solution.bound
    # A constraint that excludes a loop has an infinite multiplier, which must not widen the scale.
    assert oracle.loops or np.isfinite(solution.multipliers).all()
    multipliers = np.nan_to_num(solution.multipliers, nan=np.nan, posinf=0, neginf=0)
    weights = np.abs([1, *multipliers])
    scale = weights @ compute_scales(oracle)
    if bound - value > solution.rtol * abs(value):
        floor = compute_gap_floor(solution, oracle, weights, absolute_returns, limits)
        assert bound - value <= floor, "the gap exceeds its tolerance"
    assert min(optima) < math.inf, "status is optimal, but the problem is unbounded"
    # With no finite optimum, the policy has shown the problem to be feasible within tolerance.
    if finite := [float(optimum) for optimum in optima if math.isfinite(optimum)]:
        assert bound >= min(finite) - ROUNDING * scale, "the optimum exceeds the bound"
    excesses = compute_weighted_excesses(oracle, multipliers, limits)
    if not oracle.loops:
        policies = zip(oracle.policies, excesses, strict=True)
        dual = float(max(sense * policy.returns[0] - excess for policy, excess in policies))
        assert dual <= bound + ROUNDING * scale, "the dual function exceeds the bound"


def check_conflict(solution, oracle, subject_to, limit_sets):
    conflict = solution.conflict
    assert math.isnan(solution.value)
    with pytest.raises(cf.NoPolicyError):
        _ = solution.policy
    if not oracle.policies:  # infeasible because of must_end, not because of a budget
        return
    assert conflict.violation > 0
    named = [k for k, c in enumerate(subject_to, 1) if any(c is x for x in conflict.constraints)]
    assert -math.inf in [
        oracle.compute_optimum(1, {k: limits[k] for k in named}) for limits in limit_sets
    ]
    excesses = compute_weighted_excesses(oracle, conflict.weights, limit_sets[0].values())
    if not oracle.loops:
        assert min(excesses) > 0, "the weights are not a Farkas certificate"


def compute_weighted_excesses(oracle, multipliers, limits):
    """Each deterministic policy's weighted excess over the budgets."""
    terms = []
    for multiplier, (low, high) in zip(map(Fraction, multipliers), limits, strict=True):
        assert multiplier >= 0 or None not in (low, high), (
            "a one-sided constraint has a multiplier < 0"
        )
        signed_multiplier = -multiplier if high is None else multiplier
        terms.append((signed_multiplier, high if low is None or signed_multiplier > 0 else low))
    return [
        sum(
            signed_multiplier * (policy.returns[k] - limit)
            for k, (signed_multiplier, limit) in enumerate(terms, 1)
        )
        for policy in oracle.policies
    ]


def get_measure_coefficients(oracle, measure):
    return (
        [1.0]
        if isinstance(measure, cf.Reach)
        else oracle.tiny.get_coefficients(get_signal_name(measure))
    )


def compute_scales(oracle):
    """For each measure, the largest absolute coefficient or absolute return of a policy."""
    max_abs_coefficients = [
        np.abs(get_measure_coefficients(oracle, measure)).max() for measure in oracle.measures
    ]
    return np.array(
        [max_abs_coefficients, *(policy.absolute_returns for policy in oracle.policies)], float
    ).max(axis=0)
