"""Other paths through the solver, against an ordinary solve of the same model on 2 threads.

Models have 1e5 states, or 2e4 over a horizon of 50 steps. The infeasible problem adds a floor on
the reward, midway between the optima with and without budgets; `explain` is timed after its solve.
A clock case has 500 states and 200 steps, and is solved again with the step number in its state.
"""

import warnings
from functools import cache, partial

import pytest

import cmdpfast as cf
from bench import variants
from bench.cases import build_family
from bench.settings import CORES, MAX_ROUNDS, RTOL, scale_size
from bench.timing import Job, SolverRunner, is_within_tolerance, solve, time_call, time_interleaved
from bench.tuning_families import build_loss_link, build_platelets

TIMEOUT = 20
"""Seconds after which a solve fails its benchmark."""

STATES, ROUNDS = scale_size(100_000), min(3, MAX_ROUNDS)
CASES = {
    "terrain-3": partial(build_family, "terrain-3"),
    "average-tandem": partial(build_family, "average-tandem"),
    "loss_link": build_loss_link,
    "average-platelets": lambda states: variants.convert_to_average(build_platelets(states)),
    "total-platelets": lambda states: variants.convert_to_total(build_platelets(states)),
    "finite-terrain-3": lambda states: variants.convert_to_finite_horizon(
        build_family("terrain-3", states // 5), 50
    ),
}


@cache
def get_runner(name):
    runner = SolverRunner(CASES[name](STATES), TIMEOUT)
    runner.warm_up()
    assert runner.binding, "no budget binds"
    return runner


@pytest.mark.parametrize("name", CASES)
def test_conflict(benchmark, name):
    runner, explain_seconds = get_runner(name), []
    unconstrained = solve(runner.case.drop_constraints().problem(), timeout=TIMEOUT)
    case = variants.add_reward_floor(runner.case, (runner.value + unconstrained.value) / 2)

    def explain_conflict(solution):
        assert solution.status == "infeasible"
        if not explain_seconds:
            explain_seconds.append(time_call(solution.conflict.explain)[0])
            assert not cf.verify(solution).faults

    jobs = {
        "infeasible": Job(partial(solve, timeout=TIMEOUT), case.problem, explain_conflict),
        "solve": runner.build_job(CORES),
    }
    seconds = time_interleaved(benchmark, jobs, ROUNDS)
    benchmark.extra_info.update(seconds=seconds | {"explain": explain_seconds[0]})


@pytest.mark.parametrize("name", CASES)
def test_vertex(benchmark, name):
    runner = get_runner(name)

    def check_vertex(solution):
        runner.check_solution(solution)
        assert not cf.verify(solution).faults

    run = partial(solve, timeout=TIMEOUT, vertex=True)
    jobs = {"vertex": Job(run, runner.case.problem, check_vertex), "solve": runner.build_job(CORES)}
    with warnings.catch_warnings(action="error", category=cf.StoppedWarning):  # not a vertex
        benchmark.extra_info.update(seconds=time_interleaved(benchmark, jobs, ROUNDS))


@pytest.mark.parametrize("name", ["garnet-1", "terrain-3"])
def test_clock(benchmark, name):
    case = variants.convert_to_finite_horizon(build_family(name, 500), max(STATES // 500, 2))
    plain, clocked = SolverRunner(case, TIMEOUT), SolverRunner(variants.add_clock(case), TIMEOUT)
    plain.warm_up()
    jobs = {"clock": clocked.build_job(CORES), "solve": plain.build_job(CORES)}
    seconds = time_interleaved(benchmark, jobs, ROUNDS)
    assert is_within_tolerance(clocked.value, plain.value, 2 * RTOL)
    benchmark.extra_info.update(seconds=seconds)
