"""Selects a solver: column generation or the occupancy LP, with the criterion's oracle."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.base import Certifier
from cmdpfast._certification.certificate import DualBound
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.deadline import TimeLimitError
from cmdpfast._problem.criteria import Average, Discounted, FiniteHorizon
from cmdpfast._solvers.column_generation import ColumnGeneration
from cmdpfast._solvers.fast_mixing import prefer_fast_mixing
from cmdpfast._solvers.improper_policies import solve_over_proper_policies, solve_total
from cmdpfast._solvers.occupancy_lp import solve_occupancy_lp
from cmdpfast._solvers.oracles.average_region import RegionalAverageOracle
from cmdpfast._solvers.oracles.base import COLD_START, LpOracle, SolverResult, WarmStart
from cmdpfast._solvers.oracles.discounted import DiscountedOracle
from cmdpfast._solvers.oracles.reachable_horizon import create_horizon_oracle
from cmdpfast._solvers.oracles.total import TotalOracle
from cmdpfast._solvers.ray_generation import RayGeneration
from cmdpfast._solvers.regional_start import build_regional_start
from cmdpfast._solvers.renumbered import solve_renumbered
from cmdpfast._solvers.settings import MIN_TAKEOVER_CONSTRAINTS, SolverSettings
from cmdpfast._solvers.start_states import optimise_start_states
from cmdpfast._solvers.total_as_discounted import solve_as_discounted
lazy from cmdpfast._solvers.interior.takeover import Takeover

logger = logging.getLogger(__name__)

ORACLES: dict[type, Callable[[Any], LpOracle]] = {Discounted: DiscountedOracle}
ORACLES |= {Average: RegionalAverageOracle, FiniteHorizon: create_horizon_oracle}


def solve_standard_form(
    certifier: Certifier,
    settings: SolverSettings,
    context: SolveContext,
    warm: WarmStart = COLD_START,
) -> SolverResult:
    """Solve the certifier's problem. At the time limit, return the best result certified so far."""
    solve = partial(_solve_by_criterion, settings=settings, context=context, warm=warm)
    # A search over deterministic policies reads the columns, which must be the model's own.
    if not settings.deterministic and (result := solve_renumbered(certifier, solve)):
        return result
    return solve(certifier)


def _solve_by_criterion(
    certifier: Certifier, settings: SolverSettings, context: SolveContext, warm: WarmStart
) -> SolverResult:
    form, rtol = certifier.form, settings.rtol
    solve = partial(_solve_with_oracle, settings=settings, context=context, warm_start=warm)
    result = SolverResult(DualBound.build_infinite(form.build_objective_weights()))
    with suppress(TimeLimitError):
        if isinstance(certifier, TotalCertifier):
            uses_lp = settings.method == "lp"
            converted = None if uses_lp else solve_as_discounted(certifier, rtol, context, solve)
            return converted or solve_total(certifier, solve)
        oracle = ORACLES[type(form.criterion)](certifier)
        result = solve(oracle)
        can_replace = settings.prefers_fast_mixing and certifier.operator.explicit is not None
        if isinstance(certifier, AverageCertifier) and can_replace and not context.timed_out:
            return prefer_fast_mixing(certifier, result, rtol)
    return result


def solve_restriction(
    certifier: Certifier, settings: SolverSettings, context: SolveContext
) -> SolverResult:
    """Solve a problem with fewer actions than one that `solve_standard_form` has accepted.

    Improper policies are not examined again, and a policy need not mix quickly.
    """
    solve = partial(_solve_with_oracle, settings=settings, context=context, warm_start=COLD_START)
    if isinstance(certifier, TotalCertifier):
        return solve_over_proper_policies(certifier, solve)
    return solve(ORACLES[type(certifier.form.criterion)](certifier))


def _solve_with_oracle(
    oracle: LpOracle, settings: SolverSettings, context: SolveContext, warm_start: WarmStart
) -> SolverResult:
    def try_lp() -> SolverResult | None:
        nonlocal warm_start
        outcome = solve_occupancy_lp(oracle, settings, context)
        if outcome is None or isinstance(outcome, SolverResult):
            return outcome
        warm_start = replace(warm_start, multipliers=outcome)
        return None

    def try_other_solvers(round_count: int) -> SolverResult | None:
        if takeover and (result := takeover.try_solvers()):
            return result
        is_small = oracle.equation_count <= settings.max_fallback_equations
        is_slow = round_count == settings.fallback_rounds + 2 * oracle.form.term_count
        if use_lp or not (is_small and is_slow):
            return None
        logger.info("slow convergence after %d rounds; trying the LP", round_count)
        return try_lp()

    is_explicit, result = oracle.operator.explicit is not None, None
    is_auto = settings.method == "auto" and is_explicit
    use_lp = settings.method == "lp" or (is_auto and _should_use_lp(oracle, settings))
    with suppress(TimeLimitError):  # column generation then only certifies what the oracle has
        if use_lp:
            result = try_lp()
        elif isinstance(oracle, DiscountedOracle) and not oracle.form.constraint_count:
            result = oracle.solve_unconstrained(settings.rtol)
    if result is None:
        has_many_limits = oracle.form.constraint_count >= MIN_TAKEOVER_CONSTRAINTS
        can_take_over = is_auto and has_many_limits and oracle.equation_count > 0
        takeover = Takeover(oracle, settings, context) if can_take_over else None
        fallback = try_other_solvers if is_explicit else None
        is_cold = warm_start is COLD_START and not has_many_limits
        if is_cold and isinstance(oracle, RegionalAverageOracle):
            with suppress(TimeLimitError):
                warm_start = build_regional_start(oracle, settings, context)
        solver_type = RayGeneration if isinstance(oracle, TotalOracle) else ColumnGeneration
        solver = solver_type(oracle, settings, context, warm_start, fallback)
        result = solver.solve()
        is_regional = isinstance(oracle, RegionalAverageOracle) and oracle.search.region is not None
        next_start = replace(solver.build_warm_start(), is_regional=is_regional)
        result = replace(result, warm_start=next_start)
    return result if context.timed_out else optimise_start_states(oracle, result, settings.rtol)


def _should_use_lp(oracle: LpOracle, settings: SolverSettings) -> bool:
    count = oracle.form.constraint_count
    scale = math.sqrt(min(count, MIN_TAKEOVER_CONSTRAINTS))
    limit_pivots = settings.pivots_per_limit * max(count - MIN_TAKEOVER_CONSTRAINTS, 0)
    pivot_count = max(oracle.equation_count + limit_pivots, settings.min_lp_pivots)
    return oracle.entry_count * pivot_count <= settings.max_lp_work * scale
