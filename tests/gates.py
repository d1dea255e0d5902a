"""The measurements that `test_gates` limits. Run this file to print limits for the present code."""

import math
from dataclasses import replace
from functools import cache
from statistics import median
from time import process_time

import numpy as np

import cmdpfast as cf
from bench import variants
from gate_cases import CASES

STATES = 10_000
PAIRS = 3
SWEEPS = 50

COUNT_MARGIN, TIME_MARGIN = 1.5, 3
"""A new limit over its measurement. Counts are repeatable, but times need a wide margin."""

PATH_CASES = [
    ("infeasible", "terrain-3"),
    ("infeasible", "average-tandem"),
    ("vertex", "terrain-3"),
    ("vertex", "average-tandem"),
    ("vertex", "lake"),
    ("vertex", "finite-terrain-3"),
    ("frontier", "garnet-1"),
    ("ratio frontier", "garnet-1"),
    ("warm", "terrain-3"),
    ("warm", "average-freshness"),
]


@cache
def get_case(name):
    return CASES[name](STATES)


@cache
def get_solution(name):
    return cf.solve(get_case(name).problem(), threads=2)


def run_path(path, name):
    """The solution or the frontier that `path` gives for the case `name`."""
    case, solution = get_case(name), get_solution(name)
    match path:
        case "infeasible":
            unconstrained = cf.solve(case.drop_constraints().problem(), threads=2)
            min_reward = (solution.value + unconstrained.value) / 2
            return cf.solve(variants.add_reward_floor(case, min_reward).problem(), threads=2)
        case "vertex":
            return cf.solve(case.problem(), threads=2, vertex=True)
        case "frontier":
            return cf.frontier(case.problem(), threads=2)
        case "ratio frontier":
            hours = np.random.default_rng(0).uniform(0.5, 2, len(case.reward))
            problem = cf.with_signals(case.problem(), {"hours": hours})
            limits = [cf.Ratio("cost0", "hours", at_most=1)]
            return cf.frontier(replace(problem, subject_to=limits), rtol=1e-3, threads=2)
        case "warm":
            changed = cf.with_budget(solution.problem, 0, 1.05 * case.budgets[0])
            return cf.solve(changed, threads=2, warm_start=solution)
    raise ValueError(f"unknown path {path!r}")


def count_passes(result, name):
    """The matrix entries that `result` read, over those of the case `name`."""
    return result.work / get_case(name).transitions.nnz


def measure_sweep_count(name):
    """The time of a solve, in Bellman sweeps by SciPy that are interleaved with it."""
    case = get_case(name)
    return median(_measure_solve_time(case) / _measure_sweep_time(case) for _ in range(PAIRS))


def _measure_sweep_time(case):
    values, started = np.zeros(case.states), process_time()
    for _ in range(SWEEPS):
        returns = case.reward + case.discount * (case.transitions @ values)
        values = np.maximum.reduceat(returns, case.state_ptr[:-1])
    return (process_time() - started) / SWEEPS


def _measure_solve_time(case):
    problem, started = case.problem(), process_time()
    # One thread, like the baseline. Processor time leaves out what other processes take.
    assert cf.solve(problem, threads=1).status == "optimal"
    return process_time() - started


def _fit_count_limits(result, name):
    return tuple(math.ceil(COUNT_MARGIN * x) for x in (result.rounds, count_passes(result, name)))


def format_limits():
    """The lines of `LIMITS` and `PATH_LIMITS` in `test_gates`."""
    yield "LIMITS = {"
    for name in CASES:
        max_sweeps = 10 * math.ceil(TIME_MARGIN * measure_sweep_count(name) / 10)
        yield f'    "{name}": {(*_fit_count_limits(get_solution(name), name), max_sweeps)},'
    yield "}\nPATH_LIMITS = {"
    for path, name in PATH_CASES:
        yield f'    ("{path}", "{name}"): {_fit_count_limits(run_path(path, name), name)},'
    yield "}"


if __name__ == "__main__":
    print(*format_limits(), sep="\n")  # noqa: T201
