"""What building and solving a model of 1e6 states adds to peak memory."""

import pytest

from bench.cases import STRUCTURES, build_family
from bench.memory import measure_memory_and_result
from bench.settings import scale_size
from bench.timing import SolverRunner, solve


@pytest.mark.parametrize("name", STRUCTURES)
def test_peak(benchmark, name):
    case = build_family(name, scale_size(1_000_000))
    inputs = case.nbytes
    added, _ = benchmark.pedantic(
        measure_memory_and_result,
        (lambda: solve(case.problem()), SolverRunner(case).check_solution),
    )
    benchmark.extra_info.update(inputs=inputs, added=added, states=case.states)
