"""Solves the full occupancy LP with HiGHS, and certifies the solution (Altman, 1999).

The LP is ``max r @ x`` subject to ``lower <= C @ x <= upper``, the oracle's flow-balance equations
and ``x >= 0``. The duals of the constraint rows are the multipliers of the dual bound.
"""

import logging

import numpy as np

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.formatting import format_bytes
from cmdpfast._core.resource_limits import get_memory_limit
from cmdpfast._core.status import Status
from cmdpfast._core.tolerances import FEASIBILITY_RTOL
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.highs import MAX_LP_ENTRIES, LinearSolver
from cmdpfast._solvers.oracles.base import SMALL_MODEL_ENTRIES, LpOracle, SolverResult
from cmdpfast._solvers.settings import SolverSettings

logger = logging.getLogger(__name__)

DEPENDENT_EQUATIONS_RULE = 1 << 10
"""A presolve rule that can run for minutes without checking for an interruption."""

MAX_PRESOLVE_ENTRIES = 250_000
"""Presolve cannot be interrupted, so it is disabled for an LP with more entries."""

INTERIOR_POINT = "ipx"
"""Not "ipm": with highspy's extras that is HiPO, whose factorisations cannot be interrupted."""

MAX_SIMPLEX_EQUATIONS = 5_000  # beyond this many equations, interior point is usually the faster

MAX_DANTZIG_EQUATIONS = 1_000
"""Up to this many equations, Dantzig's rule is the fastest from a policy's basis."""

INITIAL_MULTIPLIER = 0.3
"""The estimate for a violated constraint, relative to max |objective| / max |signal|."""

INITIAL_STEP_FACTOR = 2.0  # by which an estimate changes, until it has overshot

BYTES_PER_ENTRY, BYTES_PER_VARIABLE = 80, 400
"""The memory to build the LP and start HiGHS on it. Factorisations may need far more."""


def solve_occupancy_lp(
    oracle: LpOracle, settings: SolverSettings, context: SolveContext
) -> SolverResult | FloatArray | None:
    """A certified optimum; or else the LP's multipliers, if it has any, for column generation."""
    if oracle.entry_count == 0:  # a horizon of 0 steps has no variables
        return None
    _check_size(oracle)
    if (lp_result := _run_highs(oracle, _estimate_multipliers(oracle), context)) is None:
        logger.info("HiGHS found no optimum of the occupancy LP; trying column generation")
        return None
    form, (occupancy, multipliers, expectations) = oracle.form, lp_result
    weights = form.build_lagrangian_weights(multipliers)
    allowed_gap = form.compute_gap_tolerance(expectations, weights, settings.rtol)
    target_bound = form.sense * expectations.returns[0] + allowed_gap / 2
    slack = settings.bound_slack_fraction * allowed_gap
    dual_bound = oracle.compute_dual_bound(weights, slack, target_bound)[0]
    for policy, guess in oracle.iter_lp_policies(occupancy):
        result = SolverResult(dual_bound, policy, oracle.certifier.evaluate_policy(policy, guess))
        if result.classify_status(form, settings.rtol) == Status.OPTIMAL:
            return result
    logger.info("the occupancy LP's solution does not certify; trying column generation")
    return multipliers


def _check_size(oracle: LpOracle) -> None:
    """Raise ValueError, before building the LP, if it exceeds HiGHS's index range or the memory."""
    variables = oracle.entry_count * oracle.layout.row_count // oracle.operator.entry_count
    entries = oracle.entry_count + variables * len(oracle.form.terms)
    required_bytes = entries * BYTES_PER_ENTRY + variables * BYTES_PER_VARIABLE
    if entries > MAX_LP_ENTRIES:
        cause = f"would have {entries:,} entries, over HiGHS's limit of {MAX_LP_ENTRIES:,}"
    elif required_bytes > (memory := get_memory_limit()):
        cause = f"of {entries:,} entries would take about {format_bytes(required_bytes)} of memory"
        cause += f", and this machine has {format_bytes(memory)}"
    else:
        return
    raise ValueError(f"the LP {cause}; use method='lagrangian'")


def _estimate_multipliers(oracle: LpOracle) -> FloatArray:
    """Estimate the multipliers from the limits that the optimum at the last estimate violates.

    Each moves by a factor, whose logarithm halves when its direction changes, as in Rprop.
    """
    form, estimates = oracle.form, np.zeros(oracle.form.constraint_count)
    if not (round_count := oracle.estimate_round_count * bool(form.constraint_count)):
        return estimates
    maxima = form.max_abs_coefficients
    initial = INITIAL_MULTIPLIER * maxima[0] / np.where(maxima[1:] > 0, maxima[1:], np.inf)
    factors, previous = np.full(len(estimates), INITIAL_STEP_FACTOR), estimates
    for _ in range(round_count):
        if (returns := oracle.estimate_returns(form.build_lagrangian_weights(estimates))) is None:
            break
        signs = (returns[1:] > form.upper) * 1.0 - (returns[1:] < form.lower)
        directions = np.where(signs * estimates > 0, 1, -1) * (estimates != 0)
        factors[directions * previous < 0] **= 0.5
        estimates = np.where(directions, estimates * factors**directions, signs * initial)
        previous = directions
    return estimates


def _run_highs(
    oracle: LpOracle, estimates: FloatArray, context: SolveContext
) -> tuple[FloatArray, FloatArray, ExpectedReturns] | None:
    """The LP's occupancy, multipliers and returns. Simplex starts at the multiplier `estimates`."""
    form = oracle.form
    lp = oracle.build_lp(form.build_lagrangian_weights(estimates))
    dense = (
        lp.coefficients if isinstance(lp.coefficients, np.ndarray) else lp.coefficients.toarray()
    )
    equations, magnitudes = len(lp.supply), np.abs(dense)
    scales = magnitudes.max(axis=1)
    scales += scales == 0
    rows = dense / scales[:, None]
    mass = float(np.count_nonzero(lp.supply)) or 1.0  # brings a typical supply near 1
    limits = mass * (np.array([form.lower, form.upper]) - form.offsets[1:]) / scales[1:]
    objective, rows = form.sense * rows[0], rows[1:]
    if lp.normalised:
        rows = np.concatenate([rows, np.ones((1, len(objective)))])
        limits = np.concatenate([limits, np.ones((2, 1))], axis=1)
    use_simplex = lp.triangular or equations <= MAX_SIMPLEX_EQUATIONS
    is_large = oracle.entry_count > SMALL_MODEL_ENTRIES
    solver = LinearSolver(
        context.check_interrupt if is_large and not context.inline else None,
        presolve="on" if is_large and oracle.entry_count <= MAX_PRESOLVE_ENTRIES else "off",
        presolve_rule_off=DEPENDENT_EQUATIONS_RULE,
        solver="simplex" if use_simplex else INTERIOR_POINT,
        primal_feasibility_tolerance=FEASIBILITY_RTOL,
        dual_feasibility_tolerance=FEASIBILITY_RTOL,
    )
    supply = mass * lp.supply
    is_loaded = solver.load_lp(objective, lp.balance, supply, supply)
    if not (is_loaded and solver.add_rows(rows, *limits)):
        return None
    if use_simplex and (basis := lp.basis) is not None:
        # A normalised occupancy has one redundant equation, whose slack stays basic.
        slacks = [0] * lp.normalised
        slacks += [row for row, price in enumerate(estimates.tolist(), equations) if not price]
        if len(active := estimates.nonzero()[0]):
            duals = (estimates * scales[1:])[active] / scales[0]
            basis = np.append(basis, solver.add_fixed_variables(duals, equations + active))
        solver.set_basis(basis, slacks)
        if equations <= MAX_DANTZIG_EQUATIONS:
            solver.set_options(simplex_dual_edge_weight_strategy=0, simplex_scale_strategy=0)
    if (lp_solution := solver.solve_loaded_lp()) is None:
        return None
    occupancy = np.maximum(lp_solution.x[: len(objective)], 0) / mass
    duals, budgets = lp_solution.duals * scales[0], slice(equations, equations + len(estimates))
    oracle.warm_start_from_lp(occupancy, np.concatenate([duals[:equations], duals[budgets.stop :]]))
    returns = dense @ occupancy + form.offsets
    means = ExpectedReturns(returns, magnitudes @ occupancy + form.offsets, occupancy.sum())
    return occupancy, form.project_multipliers(duals[budgets] / scales[1:]), means
