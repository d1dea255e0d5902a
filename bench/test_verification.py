"""Solutions of large problems, verified by a checker that uses only SciPy."""

import pytest

from bench import yardstick
from bench.cases import FAMILIES, build_family
from bench.settings import scale_size
from bench.timing import solve

pytestmark = yardstick.requires_shared_data


def solve_and_check(benchmark, case, optimum=None):
    solution = benchmark.pedantic(solve, (case.problem(),))
    assert not yardstick.find_violations(case, solution, optimum)
    benchmark.extra_info.update(seconds={"ours": benchmark.stats["median"]})


@pytest.mark.parametrize("name", FAMILIES)
def test_family(benchmark, name):
    solve_and_check(benchmark, build_family(name, scale_size(100_000)))


@pytest.mark.parametrize("name", yardstick.list_model_names())
def test_model(benchmark, name):
    solve_and_check(benchmark, *yardstick.load_model(name))
