"""Models of 10 to 200 states, built and solved, against SciPy on the prebuilt LP."""

from itertools import product

import pytest

from bench.cases import build_family
from bench.peers import build_linprog_jobs
from bench.settings import CORES
from bench.timing import Job, SolverRunner, solve, time_interleaved

CASES = [
    *product(["garnet-1", "garnet-3"], [10, 50, 200]),
    *product(["terrain-3", "tandem", "average-tandem"], [16, 49, 196]),  # these are square
]


@pytest.mark.parametrize(("name", "states"), CASES)
def test_family(benchmark, name, states):
    case = build_family(name, states)
    ours = SolverRunner(case)
    rounds = 3 * ours.warm_up()

    def build_end_to_end_job(threads):
        return Job(lambda _: solve(case.problem(), threads), read=ours.check_solution)

    end_to_end_jobs = {
        "ours": build_end_to_end_job(CORES),
        "ours, 1 thread": build_end_to_end_job(1),
    }
    peers = build_linprog_jobs(case, ours.value)
    seconds = time_interleaved(benchmark, ours.build_jobs() | end_to_end_jobs | peers, rounds)
    winner = min(peers, key=seconds.get)
    seconds["peer"] = seconds[winner]
    benchmark.extra_info.update(seconds=seconds, winner=winner, states=case.states)
