"""Solves agree between the SIMD and scalar code paths, at each offset width.

The width changes no bit. The paths sum long vectors in different orders, so their roundoff differs.
`make sanitize` relies on these tests to cover the C core's threaded code.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import cpu_backend
from cmdpfast._backends.cpu import ThreadPool
from cmdpfast._model.inputs import layout

RTOL = 1e-6


def build_finite_horizon_problem():
    problem = gallery.garnet(2000, constraints=2, discount=0.8)
    return replace(problem, criterion=cf.FiniteHorizon(5))


def build_total_problem():
    return replace(gallery.cliff_walk(60, 100, budget=2000, slip=0.1), criterion=cf.Total())


# Each is large enough to use three threads.
PROBLEMS = {
    "fast mixing": partial(gallery.garnet, 13_000, constraints=2),
    "slow mixing": partial(gallery.terrain, 12_000),
    "within a region": partial(gallery.inventory, 10_000),
    "average": partial(gallery.garnet, 3000, discount=None),
    "average of queues": partial(gallery.tandem, 5000, discount=None),
    "total": build_total_problem,
    "finite": build_finite_horizon_problem,
}


def solve_on_path(name, simd, offset_dtype):
    simd_flags = []

    def create_thread_pool(*arguments):
        thread_pool = ThreadPool(*arguments)
        simd_flags.append(thread_pool.set_simd(simd))
        return thread_pool

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_backend, "ThreadPool", create_thread_pool)
        if offset_dtype == np.int64:
            patch.setattr(layout, "MAX_INT32_ENTRIES", 0)
        problem = PROBLEMS[name]()
        solution = cf.solve(problem, method="lagrangian", threads=3, rtol=RTOL)
        assert cf.verify(solution).faults == ()
    assert solution.status == "optimal"
    assert problem.model._dynamics.row_ptr.dtype == offset_dtype
    assert set(simd_flags) == {ThreadPool(1).set_simd(simd)}
    return solution


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_path_gives_the_same_answer(name):
    vector, scalar = (solve_on_path(name, simd, np.int32) for simd in (True, False))
    assert scalar.value == pytest.approx(vector.value, rel=RTOL)
    assert max(scalar.value, vector.value) <= min(scalar.bound, vector.bound)
    for simd, narrow in (True, vector), (False, scalar):
        wide = solve_on_path(name, simd, np.int64)
        for attribute in "value", "bound", "multipliers", "occupancy":
            np.testing.assert_array_equal(getattr(wide, attribute), getattr(narrow, attribute))
