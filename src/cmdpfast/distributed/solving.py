"""`solve` and `verify` for split problems: the serial algorithms, run on every rank's block."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._api.solving import validate_rtol, validate_time_limit, warn_if_stopped
from cmdpfast._api.verification import Verification, find_solution_violations
from cmdpfast._backends.runtime import SolveContext, resolve_thread_count
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._core.deadline import Deadline
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._results.solution import Solution
from cmdpfast._results.verification.checker import CERTIFICATE_MISMATCH, is_well_formed
from cmdpfast._solvers.column_generation import ColumnGeneration
from cmdpfast._solvers.dispatch import ORACLES
from cmdpfast._solvers.oracles.base import WarmStart
from cmdpfast._solvers.pipeline import build_solution, parse_warm_start
from cmdpfast._solvers.settings import SolverSettings
from cmdpfast.distributed._backend import MpiBackend
from cmdpfast.distributed.problem import SplitProblem
from cmdpfast.distributed.solution import SplitSolution


def solve(
    problem: SplitProblem,
    *,
    rtol: float | None = None,
    time_limit: float | None = None,
    threads: int = 1,
    warm_start: SplitSolution | ArrayLike | None = None,
    progress: bool | None = None,
) -> SplitSolution:
    """Find the best policy within the budgets, with a proof, by column generation. Collective.

    Parameters
    ----------
    problem : SplitProblem
    rtol : float, optional
        As in `cmdpfast.solve`.
    time_limit : float, optional
        Seconds. All ranks stop together, as soon as it has passed on any.
    threads : int
        For this rank.
    warm_start : SplitSolution or (constraints,) array_like, optional
        The multipliers to start from.
    progress : bool, optional
        As in `cmdpfast.solve`, on rank 0.

    Warns
    -----
    StoppedWarning
        On every rank, if the status is "stopped".
    """
    if not isinstance(problem, SplitProblem):
        raise TypeError(f"expected a SplitProblem from split(), not a {type(problem).__name__}")
    local, halo = problem._local_problem, problem.block._halo
    form, ranks = StandardForm.from_problem(local), halo.ranks

    def parse_options(_: object) -> tuple[SolverSettings, WarmStart, float]:
        start = warm_start._local_solution if isinstance(warm_start, SplitSolution) else warm_start
        multipliers = parse_warm_start(form, start).multipliers
        settings = SolverSettings(validate_rtol(rtol))
        multiplier_list = None if multipliers is None else multipliers.tolist()
        ranks.check_consistent("options", f"rtol={settings.rtol}, warm_start={multiplier_list}")
        return settings, WarmStart(multipliers), validate_time_limit(time_limit)

    def run_solver(context: SolveContext) -> SplitSolution:
        with closing(MpiBackend(halo, resolve_thread_count(threads))) as backend:
            oracle = ORACLES[type(form.criterion)](create_certifier(form, backend))
            result = ColumnGeneration(oracle, settings, context, start).solve()
            work = int(halo.reduce_sum(backend.work))
        # Each rank solved its own master problem; the certificate needs identical weights.
        weights = result.dual_bound.certificate.weights
        ranks.check_consistent("final multipliers", repr(weights.tolist()))
        part = build_solution(Solution, local, form, result, settings.rtol, context, work=work)
        return SplitSolution(problem, part, replace(ranks.traffic))

    settings, start, seconds = ranks.run_collective(parse_options)
    solution = ranks.run_collective(run_solver, progress if ranks.rank == 0 else False, seconds)
    warn_if_stopped(solution._local_solution)
    return solution


def verify(solution: SplitSolution, *, threads: int = 1) -> Verification:
    """Evaluate the policy again and recompute the bound, without gathering anything. Collective.

    The result is the same on every rank.

    Parameters
    ----------
    solution : SplitSolution
    threads : int
        For this rank.
    """
    if not isinstance(solution, SplitSolution):
        raise TypeError(f"solution must be a SplitSolution, not a {type(solution).__name__}")
    local, halo = solution._build_claims(), solution.problem.block._halo

    def run_checks(context: SolveContext) -> Verification:
        form, ranks = StandardForm.from_problem(local.problem), halo.ranks
        if not all(ranks.allgather_objects(is_well_formed(local.certificate, form))):
            return Verification((CERTIFICATE_MISMATCH,))
        # The checks branch on these fields, and every rank must take the same branches.
        shared = local.status, local.value, local.bound, local.rtol, local.rounds
        arrays = local.achieved, local.multipliers, local.certificate.weights
        text = repr([shared, not local.conflict, [np.asarray(array).tolist() for array in arrays]])
        if len(set(ranks.allgather_objects(text))) > 1:
            return Verification(("the ranks hold different solutions",))
        backend = MpiBackend(halo, resolve_thread_count(threads))
        with closing(backend), context.use_deadline(Deadline()):  # a stall is reported as a fault
            faults = find_solution_violations(local, backend)
        if not np.array_equal(solution.gap, local.gap, equal_nan=True):
            faults.append("the gap is not the distance between value and bound")
        all_faults = [fault for part in ranks.allgather_objects(faults) for fault in part]
        return Verification(tuple(dict.fromkeys(all_faults)))

    return halo.ranks.run_collective(run_checks)
