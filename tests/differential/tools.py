"""Frontiers, duality, relaxations, warm starts, readers and coupled problems, checked exactly."""

import itertools
import math
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cmdpfast as cf
from cmdpfast._transforms.problem_changes import build_constraint
from cmdpfast.duality import attainable_range, dual_function, kkt_residuals, slater_margin
from differential import coupled
from differential.readers import check_readers
from differential.small import FAMILIES
from differential.strata import Stratum
from draws import ProblemSampler, build_drawn_problem
from exact import get_limits
from guarantees import build_oracle, check_solution, compute_scales, compute_weighted_excesses
from rational import Fraction


def check_frontier(problem, oracle, _):
    subject_to = problem.subject_to
    sense = 1 if problem.minimize is None else -1
    scale = compute_scales(oracle)

    def compute_optimum(budget, slack):
        """With each limit relaxed by `slack` times its scale, since floats miss the boundary."""
        low, high = get_limits(subject_to[0])
        if low == high:
            low = high = budget
        else:
            low, high = (budget, None) if high is None else (low, budget)
        limits = enumerate([(low, high), *map(get_limits, subject_to[1:])], 1)
        moved = {
            k: tuple(
                None if end is None else Fraction(end) + Fraction(side * slack * scale[k])
                for end, side in zip(pair, (-1, 1), strict=True)
            )
            for k, pair in limits
        }
        return float(oracle.compute_optimum(sense, moved))

    curve = cf.frontier(problem)
    nominal_budget = subject_to[0].upper if subject_to[0].upper < math.inf else subject_to[0].lower
    if curve.status == "infeasible":
        assert compute_optimum(nominal_budget, 0) == -math.inf
        return curve.status
    if curve.status == "unbounded":
        near = nominal_budget + scale[1] * np.array([-1e3, *np.linspace(-1, 1, 17), 1e3])
        other_limits = [
            float(end) for c in subject_to[1:] for end in get_limits(c) if end is not None
        ]
        assert any(compute_optimum(budget, 1e-9) == math.inf for budget in [*near, *other_limits])
        return curve.status
    assert curve.status == "optimal"
    assert (np.diff(curve.budgets) > 0).all()
    midpoints = (curve.budgets[:-1] + curve.budgets[1:]) / 2
    beyond = [
        curve.budgets[k] + s * scale[1] for k, s in [(0, -1e-3), (0, -9), (-1, 1e-3), (-1, 9)]
    ]
    for budget in [*curve.budgets, *midpoints, *beyond]:
        if len(subject_to[0]._get_limits()) > 1 and budget < subject_to[0].lower:
            continue
        value = sense * curve.value_at(budget)
        if math.isnan(value):
            assert compute_optimum(budget, 0) == -math.inf or not scale[1]
        else:
            tolerance = 1e-7 * max(scale[0], abs(value))
            # Next to an endpoint where the value jumps, the curve interpolates the jump.
            nearby_endpoints = [
                x for x in curve.budgets[[0, -1]] if abs(x - budget) <= 1e-9 * scale[1]
            ]
            min_value = min(compute_optimum(x, 0) for x in [budget, *nearby_endpoints])
            assert min_value - tolerance <= value <= compute_optimum(budget, 1e-9) + tolerance
    for budget in [*curve.budgets, *midpoints][:5]:
        solution = curve.at(budget)
        assert solution.status == "optimal"
        assert cf.verify(solution)
    return curve.status


def check_duality(problem, oracle, _):
    subject_to = problem.subject_to
    sense = 1 if problem.minimize is None else -1
    scale = compute_scales(oracle)
    limits = [get_limits(constraint) for constraint in subject_to]

    values = [float(policy.returns[1]) for policy in oracle.policies]
    values += [float(loop.returns[1]) * math.inf for loop in oracle.loops if loop.returns[1]]
    span = attainable_range(problem, subject_to[0])
    assert_allclose(span, (min(values), max(values)), atol=1e-8 * scale[1])

    signs = [1 if None in pair else (-1) ** k for k, pair in enumerate(limits, 1)]
    multipliers = 0.7 * scale[0] / np.where(scale[1:] > 0, scale[1:], 1) * signs
    pairs = zip(
        oracle.policies, compute_weighted_excesses(oracle, multipliers, limits), strict=True
    )
    best = float(max(sense * policy.returns[0] - excess for policy, excess in pairs))
    rates = [1 if high is not None else -1 for _, high in limits] * multipliers
    for loop in oracle.loops:
        drift = np.array(loop.returns, float)
        best = math.inf if sense * drift[0] - rates @ drift[1:] > 1e-12 * scale[0] else best
    budgets = [float(max(abs(end) for end in pair if end is not None)) for pair in limits]
    tolerance = 1e-8 * scale[0] + 1e-15 * np.abs(multipliers) @ budgets
    assert sense * dual_function(problem, multipliers).value == pytest.approx(
        best, 1e-12, tolerance
    )

    slater, solution = slater_margin(problem), cf.solve(problem)
    if slater.bound == math.inf:
        assert slater.margin > 1e3 * scale[1:].min()
    else:
        unit = max(*scale[1:], *budgets)
        assert slater.bound == pytest.approx(slater.margin, 1e-7, 1e-7 * unit or 1e-14)
    if solution.status == "optimal" and np.isfinite(solution.multipliers).all():
        assert slater.bound >= -1e-9 * scale[1:].max()
        size = scale @ np.abs([1, *solution.multipliers])
        residuals = kkt_residuals(problem, solution.policy, solution.multipliers)
        assert max(residuals.stationarity, *residuals.slackness) <= 2e-6 * size
        assert residuals.flow <= 1e-7
        if slater.margin > 1e-6 * scale[1:].max():
            max_norm = slater.multiplier_bound * (1 + 1e-12) + 2e-6 * size / slater.margin
            assert np.abs(solution.multipliers).sum() <= max_norm
    elif solution.status == "infeasible":
        assert slater.margin < 0
    return solution.status


def check_relaxation(problem, oracle, _):
    subject_to = problem.subject_to
    scale = compute_scales(oracle)
    min_value = min(policy.returns[1] for policy in oracle.policies)
    subject_to = [
        build_constraint(subject_to[0], upper=float(min_value) - scale[1] / 8),
        *subject_to[1:],
    ]
    problem = replace(problem, subject_to=subject_to)
    solution = cf.solve(problem)
    if (conflict := solution.conflict) is None:
        return solution.status
    assert conflict.policy is not None

    def is_feasible(values, slack):
        shifts = [Fraction(x + slack * size) for x, size in zip(values, scale[1:], strict=True)]
        limits = {
            k: (None if low is None else low - shift, None if high is None else high + shift)
            for k, ((low, high), shift) in enumerate(
                zip(map(get_limits, subject_to), shifts, strict=True), 1
            )
        }
        return oracle.compute_optimum(1, limits) > -math.inf

    loosening = conflict.loosening
    assert conflict.explain().startswith("No policy meets")
    assert is_feasible(loosening.together, 1e-9)
    assert cf.solve(conflict.mended()).status in ("optimal", "unbounded")
    for k, relaxation in enumerate(loosening.alone):
        constraint_mask = np.arange(len(subject_to)) == k
        if relaxation == math.inf:
            assert not is_feasible(constraint_mask * 1e3 * scale[1:], 0)
        else:
            assert not is_feasible(constraint_mask * relaxation * (1 - 1e-5), 0)
            assert cf.solve(conflict.mended(k)).status in ("optimal", "unbounded")
    return solution.status


def check_warm_start(problem, oracle, intended_limits):
    looser = [
        build_constraint(c, c.lower - abs(c.lower) / 4, c.upper + abs(c.upper) / 4)
        for c in problem.subject_to
    ]
    first = cf.solve(replace(problem, subject_to=looser), method="lagrangian")
    solution = cf.solve(problem, method="lagrangian", warm_start=first)
    check_solution(oracle.tiny, solution, intended_limits)
    return solution.status


def run_case(check, draw_family, seed):
    """The check on the seed's first problem that has a budget, and no oscillating sum."""
    for retry_seed in itertools.count(seed, 2**32):
        drawn = draw_family(ProblemSampler(retry_seed))
        problem = build_drawn_problem(drawn)
        oracle = build_oracle(drawn["tiny"], problem)
        if problem.subject_to and not oracle.can_oscillate():
            break
    try:
        with warnings.catch_warnings(action="error", category=cf.StoppedWarning):
            return check(problem, oracle, drawn["exact_limits"])
    except cf.StoppedWarning:
        return "stopped"


CHECKS = {
    "frontier": check_frontier,
    "duality": check_duality,
    "mending": check_relaxation,
    "warm start": check_warm_start,
    "readers": check_readers,
}
STRATA = [
    Stratum(family, tool, True, 1, partial(run_case, check, draw_family))
    for family, (_, draw_family) in FAMILIES.items()
    for tool, check in CHECKS.items()
] + coupled.STRATA
