"""Leak test: consecutive solves of every kind must retain no memory or file descriptors.

`python tests/endurance.py COUNT` runs COUNT solves, divided among the kinds. It reads the C heap's
exact size from glibc, so that a leak of one small block a solve shows within a few dozen solves.
That size includes glibc's own cache, unless GLIBC_TUNABLES is glibc.malloc.tcache_count=0.
"""

import ctypes
import gc
import math
import sys
import threading
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import cmdpfast as cf
from cmdpfast import gallery

LIBC = ctypes.CDLL(None)
WARM_UP_SOLVES = 10
MIN_BATCHES, MAX_BATCHES = 3, 12
MIN_BLOCK_BYTES = 32
"""The minimum size of a glibc allocation."""
MAX_RETAINED_BLOCKS = 0.5
"""A leak retains at least one block per solve. The measurement retains a few per batch."""


def solve_small(criterion, *constraints, **options):
    """Build a new model for each solve, as a parameter sweep does."""
    problem = gallery.cliff_walk() if criterion == cf.Total() else gallery.garnet(8)
    constraints = constraints or problem.subject_to
    return cf.solve(replace(problem, criterion=criterion, subject_to=constraints), **options).status


def solve_coupled():
    problem = gallery.two_state()
    objective_and_constraints = {"maximize": "reward", "subject_to": problem.subject_to}
    coupled_problem = cf.Coupled(
        [problem.model] * 2, problem.criterion, counts=[0.5, 0.5], **objective_and_constraints
    )
    return cf.solve(coupled_problem, threads=2).status


def solve_risk():
    constraint, problem = cf.CVaR("cost", 0.5, at_most=2), gallery.two_state()
    return cf.solve(replace(problem, criterion=cf.FiniteHorizon(4), subject_to=[constraint])).status


def solve_with_timeout():
    with warnings.catch_warnings(action="ignore", category=cf.StoppedWarning):
        return solve_small(cf.Discounted(0.9), time_limit=0)


def bind_solve(problem, **options):
    return lambda: cf.solve(problem, **options).status


CRITERIA = cf.Discounted(0.9), cf.Total(), cf.Average(), cf.FiniteHorizon(4)
KINDS = {
    **{
        f"{type(criterion).__name__} by {method}": partial(solve_small, criterion, method=method)
        for criterion in CRITERIA
        for method in ("lp", "lagrangian")
    },
    "an LP that polls": bind_solve(gallery.garnet(60), method="lp"),
    "thread pool": bind_solve(gallery.garnet(2000, discount=0.5), threads=3, rtol=0.1),
    "infeasible": bind_solve(gallery.one_state(budget=-1)),
    "stopped": solve_with_timeout,
    "coupled": solve_coupled,
    "risk": solve_risk,
}


class Mallinfo2(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


def measure_resources():
    """Return the C heap size in minimum blocks, Python's block count and the open file count."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    gc.collect()
    sys._clear_type_cache()
    LIBC.mallinfo2.restype = Mallinfo2
    heap = LIBC.mallinfo2()
    file_count = len(list(Path("/proc/self/fd").iterdir()))
    return (heap.uordblks + heap.hblkhd) / MIN_BLOCK_BYTES, sys.getallocatedblocks(), file_count


def measure_leak_rate(solve, count):
    """Return the maximum growth per solve of any resource.

    A leak grows in every batch of solves, whereas a cache or a hash table grows only in some.
    """
    (status,) = {solve() for _ in range(WARM_UP_SOLVES)}
    batch_size, snapshots = math.ceil(count / MIN_BATCHES), [measure_resources()]
    for batch in range(1, MAX_BATCHES + 1):
        assert all(solve() == status for _ in range(batch_size))
        snapshots.append(measure_resources())
        retained = np.diff(snapshots, axis=0).min(axis=0).max() / batch_size
        if batch >= MIN_BATCHES and retained <= MAX_RETAINED_BLOCKS:
            break
    return retained


def main(count):
    gc.freeze()  # or each collection would walk all that the imports made
    retained = {name: measure_leak_rate(solve, count / len(KINDS)) for name, solve in KINDS.items()}
    for name, blocks in retained.items():
        print(f"{name}: {blocks:.2f} blocks retained by each solve")  # noqa: T201
    return int(max(retained.values()) > MAX_RETAINED_BLOCKS)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
