"""Our time to solve and verify a family in Bellman sweeps by SciPy, and its growth with size."""

from functools import partial
from statistics import median

import cmdpfast as cf
from bench.settings import CORES, MAX_ROUNDS, scale_size
from bench.timing import Job, SolverRunner, solve, time_call, time_interleaved, time_scipy_sweep

TIMEOUT = 20
"""Seconds after which a solve fails its benchmark: several times the target."""


def time_in_scipy_sweeps(benchmark, build_case):
    small = SolverRunner(build_case(scale_size(10_000)), TIMEOUT)
    small.warm_up()
    case, verify_seconds = build_case(scale_size(100_000)), []

    def verify_solution(solution):
        assert solution.status == "optimal"
        seconds, verification = time_call(partial(cf.verify, threads=CORES), solution)
        assert not verification.faults
        verify_seconds.append(seconds)

    jobs = {
        "ours": Job(partial(solve, timeout=TIMEOUT), case.problem, verify_solution),
        "before": small.build_job(CORES),
        "sweep": partial(time_scipy_sweep, case),
    }
    seconds = time_interleaved(benchmark, jobs, min(3, MAX_ROUNDS))
    seconds["verify"] = median(verify_seconds)
    benchmark.extra_info.update(seconds=seconds, states=case.states)
