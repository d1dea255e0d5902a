"""Settings shared by all benchmarks."""

import os
import sys

RTOL = 1e-6
CORES = 2

PEER_PYTHON = os.environ.get("CMDPFAST_BENCH_PEER_PYTHON", f"{sys.prefix}/peers/bin/python")
"""The interpreter of the peers that have no build for ours, which `make bench` sets up.

An empty value leaves those peers out.
"""

SIZE_DIVISOR = int(os.environ.get("CMDPFAST_BENCH_SHRINK", "1"))
"""Divides every size and every timeout, for a smoke test of the harness."""

PEER_TIMEOUT = float(os.environ.get("CMDPFAST_BENCH_LIMIT", max(60 / SIZE_DIVISOR, 1)))
"""Seconds after which a peer is stopped, and counted as having taken that long."""

REPEAT_TIMEOUT = min(2 / SIZE_DIVISOR, PEER_TIMEOUT)
"""Seconds after which a job is not repeated."""

MAX_ROUNDS = int(os.environ.get("CMDPFAST_BENCH_ROUNDS", "7"))
"""The number of times that a quick solve is timed."""


def scale_size(states):
    # The gallery's inventory is infeasible when much smaller.
    return max(states // SIZE_DIVISOR, 400)
