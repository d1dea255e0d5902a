"""The discounted and average families at 1e4 states, against the whole LP in HiGHS."""

import pytest

from bench.cases import FAMILIES, build_family
from bench.comparison import time_against_peers
from bench.peers import build_highs_settings
from bench.settings import scale_size
from bench.timing import SolverRunner


@pytest.mark.parametrize("name", FAMILIES)
def test_family(benchmark, name):
    case = build_family(name, scale_size(10_000))
    ours = SolverRunner(case)
    rounds = ours.warm_up()
    settings = build_highs_settings(case, ours.value)[
        ::-1
    ]  # HiPO usually wins, and so caps the others
    result = time_against_peers(benchmark, ours.build_jobs(), settings, ours.value, rounds)
    benchmark.extra_info.update(result, states=case.states)
