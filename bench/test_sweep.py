"""One Bellman sweep, against reading as many bytes in order on as many threads."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numba
import numpy as np
import pytest

from bench.cases import build_family
from bench.settings import CORES, SIZE_DIVISOR, scale_size
from bench.timing import Job, time_interleaved
from cmdpfast._backends import cpu

MODELS = {"banded": "terrain-1", "banded-wide": "inventory", "random": "garnet-1"}
WORKING_SETS = {"in-cache": 4 * 10**6, "out-of-cache": 500 * 10**6}
BYTES_PER_SAMPLE = 2 * 10**9 // SIZE_DIVISOR


@numba.njit(nogil=True)
def sum_streams(words, passes):
    """Four streams at once, because a single one does not fill the memory bus."""
    a, b, c, d, total = words[0], words[1], words[2], words[3], 0
    for pass_index in range(passes):
        for i in range(len(a)):
            # `pass_index` prevents the compiler from merging the passes.
            total += (a[i] + b[i] + c[i] + d[i]) ^ pass_index
    return total


def build_read_job(nbytes, passes, threads):
    parts = np.ones((threads, 4, nbytes // (32 * threads)), np.int64)
    sum_streams(parts[0], 1)

    def run(_):
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(sum_streams, parts, [passes] * threads))

    return Job(run)


class ValueIteration:
    """Value iteration, continued from one sample to the next."""

    def __init__(self, case):
        self.case, self.dynamics = case, case.problem().model._dynamics
        self.previous_values, self.values = np.zeros((2, case.states))
        self.policy = self.dynamics.get_first_rows()

    @property
    def nbytes(self):
        """Every array that a sweep touches, counted once."""
        d = self.dynamics
        model = [d.state_ptr, d.row_ptr, d.successors, d.probabilities, self.case.reward]
        return sum(
            array.nbytes for array in [*model, self.previous_values, self.values, self.policy]
        )

    def build_job(self, passes, threads):
        case, sweep = self.case, self.dynamics.kernels.run_bellman_sweep

        def run(_):
            with closing(cpu.ThreadPool(threads)) as thread_pool:
                for _ in range(passes):
                    self.previous_values, self.values = self.values, self.previous_values
                    vectors = (self.previous_values, self.values, self.policy)
                    sweep(thread_pool, case.reward, case.discount, cpu.JACOBI, *vectors)

        def check_values(_):
            returns = case.reward + case.discount * (case.transitions @ self.previous_values)
            best = np.maximum.reduceat(returns, case.state_ptr[:-1])
            np.testing.assert_allclose(self.values, best, rtol=1e-12, atol=1e-9)

        return Job(run, read=check_values)


@pytest.mark.parametrize("working_set", WORKING_SETS)
@pytest.mark.parametrize("model", MODELS)
def test_bandwidth(benchmark, model, working_set):
    bytes_per_state = ValueIteration(build_family(MODELS[model], 2500)).nbytes // 2500
    sweeps = ValueIteration(
        build_family(MODELS[model], scale_size(WORKING_SETS[working_set] // bytes_per_state))
    )
    passes = math.ceil(BYTES_PER_SAMPLE / sweeps.nbytes)
    timed_jobs = {}
    for suffix, threads in (("", CORES), (", 1 thread", 1)):
        timed_jobs[f"ours{suffix}"] = sweeps.build_job(passes, threads)
        timed_jobs[f"reading{suffix}"] = build_read_job(sweeps.nbytes, passes, threads)
    seconds = time_interleaved(benchmark, timed_jobs, rounds=7)
    benchmark.extra_info.update(seconds=seconds, bytes=sweeps.nbytes, passes=passes)
