"""Random models with one budget, from 1e5 to 1e7 states, against QuantEcon's solve without it.

Each solve runs once, in a child process that already holds the input arrays; memory is what it adds
to the peak. Ours includes building the model with `copy=False`. QuantEcon runs modified policy
iteration at its fastest setting for the smallest size. The last rows have five budgets. Where the
problem is mapped by `cf.load`, the file's resident pages count as inputs and are not in the peak.
"""

import mmap
import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.cases import Case, build_family
from bench.comparison import PEER_RTOL
from bench.memory import measure_memory_and_result
from bench.peers import build_quantecon_settings
from bench.ratios import record_ratio
from bench.settings import scale_size
from bench.timing import SolverRunner, is_within_tolerance, solve, time_call

ACTIONS, OUTCOMES, CHUNK_ROWS = 8, 5, 1 << 20
SIZES = {"1e5": 10**5, "1e6": 10**6, "1e7": 10**7}

UNCONSTRAINED_VALUE = 90.2
"""About the optimum with no budget, at any size. It sets QuantEcon's absolute tolerance."""


def build_garnet_case(states):
    """The gallery's family with one budget, drawn in parts so that nothing else takes memory."""
    rng, rows = np.random.default_rng(0), states * ACTIONS
    probabilities = np.empty((rows, OUTCOMES))
    for part in np.array_split(probabilities, 1 + rows // CHUNK_ROWS):
        part[:] = rng.dirichlet(np.ones(OUTCOMES), len(part))
    successors = rng.integers(states, size=probabilities.size, dtype=np.int32)
    starts = np.arange(0, probabilities.size + 1, OUTCOMES, dtype=np.int32)
    reward, costs = rng.random(rows), rng.random((1, rows))
    costs += reward
    costs /= 2
    return Case(
        np.arange(0, rows + 1, ACTIONS),
        sp.csr_array((probabilities.ravel(), successors, starts), (rows, states)),
        reward,
        costs,
        np.array([50.0]),
        np.full(states, 1 / states),
        "discounted",
        0.99,
    )


def measure_our_solve(case, copy=False):
    """The bytes added, and the seconds."""

    def check_result(result):
        seconds, solution = result
        SolverRunner(case).check_solution(solution)
        assert solution.multipliers.any()
        return seconds

    return measure_memory_and_result(
        partial(time_call, lambda: solve(case.problem(copy))), check_result
    )


def measure_quantecon(case, setting):
    """The bytes added, and the seconds."""

    def run():
        (job,) = build_quantecon_settings(case, UNCONSTRAINED_VALUE)[setting].jobs
        return time_call(job.run, None)

    def check_result(timed):
        # One Bellman sweep brackets the optimum, far more cheaply than another solve.
        seconds, values = timed[0], timed[1].v
        action_values = case.reward + case.discount * (case.transitions @ values)
        residual = action_values.reshape(-1, ACTIONS).max(axis=1) - values
        value = case.initial @ values
        assert np.abs(residual).max() / (1 - case.discount) <= PEER_RTOL * value
        assert is_within_tolerance(value, UNCONSTRAINED_VALUE, 0.01)
        return seconds

    return measure_memory_and_result(run, check_result)


@cache
def find_fastest_setting():
    case = build_garnet_case(scale_size(SIZES["1e5"]))
    settings = build_quantecon_settings(
        case, UNCONSTRAINED_VALUE
    )  # compiles its kernels for every child
    return min(range(len(settings)), key=lambda setting: measure_quantecon(case, setting)[1])


@pytest.mark.parametrize("name", SIZES)
def test_garnet(benchmark, name):
    setting, case = find_fastest_setting(), build_garnet_case(scale_size(SIZES[name]))
    inputs = case.nbytes
    added, seconds = benchmark.pedantic(measure_our_solve, (case,))
    peer_added, peer_seconds = measure_quantecon(case, setting)
    record_ratio(benchmark, f"{name} states: our time over QuantEcon's", seconds, peer_seconds)
    record_ratio(
        benchmark, f"{name} states: our memory over QuantEcon's", added, peer_added, unit="B"
    )
    record_ratio(benchmark, f"{name} states: our memory over the inputs", added, inputs, unit="B")


@pytest.mark.parametrize(("copy", "max_ratio"), [(True, 2.5), (False, 1)])
@pytest.mark.parametrize("name", ["garnet", "terrain"])
def test_five_budgets(benchmark, name, copy, max_ratio):
    case = build_family(f"{name}-1", scale_size(SIZES["1e6"]), constraints=5)
    inputs = case.nbytes
    added, _ = benchmark.pedantic(measure_our_solve, (case, copy))
    measure = f"1e6 {name} states, copy={copy}: memory over the inputs"
    record_ratio(benchmark, measure, added, inputs, unit="B", at_most=max_ratio)


def measure_mapped_bytes(path):
    """How much of a file that this process has mapped is resident."""
    pattern = rf"{re.escape(str(path.resolve()))}\n(?:.*\n)*?Rss:\s*(\d+) kB"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


@pytest.mark.parametrize("name", ["garnet", "terrain"])
def test_five_budgets_mapped(benchmark, name, tmp_path):
    case, path = (
        build_family(f"{name}-1", scale_size(SIZES["1e6"]), constraints=5),
        tmp_path / "problem",
    )
    cf.save(case.problem(), path)

    def check_result(solution):
        mapped = measure_mapped_bytes(
            path
        )  # the load's checks read them all, before the solve's peak
        assert 0 < mapped <= path.stat().st_size + mmap.PAGESIZE
        SolverRunner(case).check_solution(solution)
        return mapped

    added, mapped = benchmark.pedantic(
        measure_memory_and_result, (lambda: solve(cf.load(path, mmap=True)), check_result)
    )
    path.unlink()
    measure = f"1e6 {name} states, mapped: memory over the inputs"
    record_ratio(benchmark, measure, added - mapped, case.nbytes, unit="B", at_most=1)
