"""Every public function, on a ring graph with 3 actions of 4 outcomes, at three sizes.

Tiny is 12 states, and large is ten times medium. A *sweep* is one Bellman sweep by SciPy, and a
*pass* is one for each step that the criterion counts, over every integer level of a risk. A *copy*
is of the model's arrays. No line of Python may run once per state, unless the input is Python
objects. A function with many cases shows the slowest relative to its baseline; the JSON has all.
"""

from functools import partial
from unittest import mock

import pytest

from bench.features import ROWS
from bench.features.ring_model import get_benchmark_model
from bench.features.rows import TINY, find_state_loops, measure_loop_lengths
from bench.settings import SIZE_DIVISOR
from bench.timing import Job, time_interleaved

ROW_TIMEOUT = 0.1 / SIZE_DIVISOR
"""Seconds after which a size is not repeated."""

MIN_COUNTED_STATES = 100
"""With fewer medium states, a loop over them is indistinguishable from the solver's own."""


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_row(benchmark, row):
    medium = max(row.states // SIZE_DIVISOR, TINY)
    sizes, checked = {"large": 10 * medium, "medium": medium, "tiny": TINY}, set()

    def check_result(states, result):
        assert states in checked or row.check(result, get_benchmark_model(states))
        checked.add(states)

    def build_job(states):
        return Job(lambda _: calls[states](), read=partial(check_result, states))

    calls = {states: row.prepare(get_benchmark_model(states)) for states in sizes.values()}
    run_baseline = row.baseline.prepare(get_benchmark_model(10 * medium))
    build_job(TINY)()  # which imports and compiles
    run_baseline()
    if medium >= MIN_COUNTED_STATES and not row.allows_loops:
        # Blocks of a horizon's steps shorten as the states grow, so a loop over them would count.
        with mock.patch("cmdpfast._certification.finite_horizon.MAX_BLOCK_ENTRIES", 1):
            smaller, larger = (measure_loop_lengths(calls[n])[1] for n in (medium, 10 * medium))
        assert not find_state_loops(smaller, larger, 10 * medium)
        benchmark.extra_info.update(longest_loops=[max(smaller.values()), max(larger.values())])
    jobs = {name: build_job(states) for name, states in sizes.items()} | {
        "baseline": Job(lambda _: run_baseline())
    }
    rounds = 3 if jobs["medium"]() < ROW_TIMEOUT / 4 else 1
    benchmark.extra_info.update(
        seconds=time_interleaved(benchmark, jobs, rounds, ROW_TIMEOUT),
        function=row.function,
        case=row.case,
        states=medium,
        baseline=row.baseline.name,
    )
