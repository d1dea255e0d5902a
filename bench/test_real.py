"""Real models of 700 states or more, against the faster of Storm and HiGHS."""

import pytest

from bench import yardstick
from bench.comparison import time_against_peers
from bench.peers import build_highs_settings, build_storm_settings
from bench.settings import RTOL
from bench.timing import SolverRunner, is_within_tolerance


@yardstick.requires_shared_data
@pytest.mark.parametrize("name", yardstick.list_model_names(min_states=700))
def test_model(benchmark, name):
    case, optimum = yardstick.load_model(name)
    ours = SolverRunner(case)
    rounds = ours.warm_up()
    assert is_within_tolerance(ours.value, optimum, 2 * RTOL)
    settings = build_storm_settings(case, optimum) + build_highs_settings(case, optimum)
    result = time_against_peers(benchmark, ours.build_jobs(), settings, optimum, rounds)
    benchmark.extra_info.update(result, states=case.states)
