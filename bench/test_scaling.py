"""How our own time grows with the states and with the constraints."""

import pytest

from bench.cases import STRUCTURES, build_family
from bench.settings import scale_size
from bench.timing import SolverRunner, time_interleaved


def measure_growth(benchmark, large, small, rounds):
    before = SolverRunner(small)
    before.warm_up()
    seconds = time_interleaved(
        benchmark, SolverRunner(large).build_jobs() | before.build_jobs("before"), rounds
    )
    benchmark.extra_info.update(seconds=seconds)


@pytest.mark.parametrize("name", STRUCTURES)
def test_states(benchmark, name):
    measure_growth(
        benchmark,
        build_family(name, scale_size(1_000_000)),
        build_family(name, scale_size(100_000)),
        rounds=1,
    )


@pytest.mark.parametrize("name", ["garnet", "terrain"])
def test_constraints(benchmark, name):
    large, small = (
        build_family(f"{name}-1", scale_size(100_000), constraints=count) for count in (10, 1)
    )
    measure_growth(benchmark, large, small, rounds=3)
