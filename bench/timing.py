"""Interleaves timed jobs, so that a change in the machine's speed affects all of them equally."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

import cmdpfast as cf
from bench.settings import CORES, MAX_ROUNDS, REPEAT_TIMEOUT, RTOL

SOLVE_TIMEOUT = 600
"""Seconds after which our own solve fails its benchmark."""


@dataclass(frozen=True)
class Job:
    """``read(run(prepare()))``, of which only `run` is timed."""

    run: Callable
    prepare: Callable = lambda: None
    read: Callable = lambda _: None

    def __call__(self):
        """The seconds that one run takes."""
        seconds, result = time_call(self.run, self.prepare())
        self.read(result)
        return seconds


def time_call(function, *arguments):
    started = perf_counter()
    result = function(*arguments)
    return perf_counter() - started, result


def solve(problem, threads=CORES, timeout=SOLVE_TIMEOUT, **options):
    return cf.solve(
        problem, rtol=RTOL, threads=threads, time_limit=timeout, progress=False, **options
    )


def time_scipy_sweep(case):
    """The minimum seconds of one Bellman sweep by SciPy, over nine runs."""
    values = np.random.default_rng(0).random(case.states)

    def run_sweep():
        returns = case.reward + case.discount * (case.transitions @ values)
        return np.maximum.reduceat(returns, case.state_ptr[:-1])

    return min(time_call(run_sweep)[0] for _ in range(9))


def is_within_tolerance(value, optimum, rtol):
    return abs(value - optimum) <= rtol * abs(optimum)


class SolverRunner:
    """Our jobs on one case. The first solution is verified, and every later one must match it."""

    def __init__(self, case, timeout=SOLVE_TIMEOUT):
        self.case, self.timeout, self.value = case, timeout, None

    def check_solution(self, solution):
        assert solution.status == "optimal"
        if self.value is None:
            assert not cf.verify(solution).faults
            self.value = solution.value
            self.binding = int((solution.multipliers > 0).sum())
        assert is_within_tolerance(solution.value, self.value, 2 * RTOL)

    def warm_up(self):
        """Find the optimum, and return the number of rounds to time."""
        self.first_seconds = self.build_job(CORES)()
        return max(1, min(MAX_ROUNDS, int(3 * REPEAT_TIMEOUT / self.first_seconds)))

    def build_job(self, threads):
        run = partial(solve, threads=threads, timeout=self.timeout)
        return Job(run, self.case.problem, self.check_solution)

    def build_jobs(self, name="ours"):
        """The solve on every core and on one, and building the model."""
        return {
            name: self.build_job(CORES),
            f"{name}, 1 thread": self.build_job(1),
            f"{name}, building": Job(lambda _: self.case.problem()),
        }


def time_interleaved(benchmark, timed_jobs, rounds, timeout=REPEAT_TIMEOUT):
    """The median seconds of each job, a function that runs once and returns its seconds.

    The first is a `Job`, which pytest-benchmark times and compares between runs. The others run
    before each of its rounds, until they have used up `timeout`.
    """
    (first_name, first_job), *others = timed_jobs.items()
    samples, elapsed, results = defaultdict(list), defaultdict(float), []

    def prepare_round():
        for name, other_job in others:
            if elapsed[name] < timeout:
                wall, seconds = time_call(other_job)
                elapsed[name] += wall
                samples[name].append(seconds)
        return (first_job.prepare(),), {}

    benchmark.pedantic(
        lambda prepared: results.append(first_job.run(prepared)),
        setup=prepare_round,
        teardown=lambda _: first_job.read(results.pop()),
        rounds=rounds,
    )
    return {first_name: benchmark.stats["median"]} | {
        name: median(s) for name, s in samples.items()
    }
