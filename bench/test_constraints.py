"""Models with 99 to 365 constraints, against the whole LP in HiGHS.

HiGHS is stopped at four times our time, but not before 10 s. A ratio marked † is therefore a bound.
`step_caps` limits a machine's repairs on each of 365 steps.
"""

from types import SimpleNamespace

import pytest

import cmdpfast as cf
from bench import yardstick
from bench.comparison import time_against_peers
from bench.peers import build_highs_settings
from bench.settings import scale_size
from bench.timing import SolverRunner, time_interleaved

pytestmark = yardstick.requires_shared_data

TIMEOUT = 60
"""Seconds after which our own solve fails its benchmark."""

MIN_PEER_TIMEOUT, PEER_TIMEOUT_FACTOR = 10, 4


@pytest.mark.parametrize("states", [1_000, 10_000])
@pytest.mark.parametrize("name", yardstick.list_textbook_names("BY_CONSTRAINT_COUNT"))
def test_model(benchmark, name, states):
    case = yardstick.build_textbook_case(name, scale_size(states))
    ours = SolverRunner(case, TIMEOUT)
    rounds = ours.warm_up()
    timeout = max(PEER_TIMEOUT_FACTOR * ours.first_seconds, MIN_PEER_TIMEOUT)
    settings = build_highs_settings(case, ours.value)[::-1]  # interior point first: it usually wins
    result = time_against_peers(benchmark, ours.build_jobs(), settings, ours.value, rounds, timeout)
    benchmark.extra_info.update(result, states=case.states, constraints=len(case.budgets))


def test_step_caps(benchmark):
    states, steps = 100, 365

    def build_problem():
        caps = [cf.Expected("crew", step=step, at_most=0.1) for step in range(steps)]
        model = yardstick.build_machine_model(states)
        return cf.Problem(model, cf.FiniteHorizon(steps), maximize="profit", subject_to=caps)

    ours = SolverRunner(SimpleNamespace(problem=build_problem), TIMEOUT)
    rounds = ours.warm_up()
    seconds = time_interleaved(benchmark, ours.build_jobs(), rounds)
    benchmark.extra_info.update(seconds=seconds, states=states, constraints=steps)
