"""A frontier, and a warm re-solve, against one cold solve at 100,000 states.

The frontier is over the first budget, at the default tolerance, with any others enforced; a
separate solve must lie between its curves. The re-solve follows a 5% change of the first budget,
is compared with a cold solve of the changed problem, and must agree with it.
"""

import numpy as np
import pytest

import cmdpfast as cf
from bench.cases import FAMILIES
from bench.settings import CORES, MAX_ROUNDS, RTOL, scale_size
from bench.timing import Job, is_within_tolerance, solve, time_interleaved
from bench.tuning_families import TUNING_FAMILIES

STATES = scale_size(100_000)
NAMES = ["garnet-1", "terrain-1", "tandem", "inventory", "loss_link"]


def build_problem(name):
    return FAMILIES[name](STATES) if name in FAMILIES else TUNING_FAMILIES[name](STATES).problem()


@pytest.mark.parametrize("name", NAMES)
def test_frontier(benchmark, name):
    problem = build_problem(name)
    solution, budget = solve(problem), problem.subject_to[0].at_most
    assert cf.verify(solution)

    def check_result(curve):
        assert curve.status == "optimal"
        assert curve.gap <= 1e-4 * np.ptp(curve.values)
        assert curve.value_at(budget) <= solution.bound + 1e-9 * abs(solution.bound)
        assert solution.value <= np.interp(budget, curve.outer_budgets, curve.outer_values)

    jobs = {
        "frontier": Job(
            lambda _: cf.frontier(problem, threads=CORES, progress=False), read=check_result
        ),
        "solve": Job(lambda _: solve(problem)),
    }
    seconds = time_interleaved(benchmark, jobs, rounds=1)
    benchmark.extra_info.update(seconds=seconds)


@pytest.mark.parametrize("factor", [1.05, 0.95])
@pytest.mark.parametrize("name", [*NAMES, "garnet-3", "terrain-3", "average-freshness"])
def test_resolve(benchmark, name, factor):
    problem = build_problem(name)
    changed = cf.with_budget(problem, 0, factor * problem.subject_to[0].at_most)
    first, cold = solve(problem), solve(changed)

    def solve_warm(_):
        return solve(changed, warm_start=first)

    def check_result(warm):
        assert warm.status == cold.status
        assert cf.verify(warm)
        assert warm.status == "infeasible" or is_within_tolerance(warm.value, cold.value, 2 * RTOL)

    jobs = {"warm": Job(solve_warm, read=check_result), "solve": Job(lambda _: solve(changed))}
    seconds = time_interleaved(benchmark, jobs, rounds=min(3, MAX_ROUNDS))
    benchmark.extra_info.update(seconds=seconds)
