"""Pins the run to two cores, and adds what the report needs to pytest-benchmark's JSON."""

import os
import shutil
import subprocess
from importlib.metadata import version

import pytest

from bench.settings import CORES, PEER_PYTHON, PEER_TIMEOUT, SIZE_DIVISOR

pytest.register_assert_rewrite("bench.comparison", "bench.peers", "bench.timing")

PACKAGES = ("numpy", "scipy", "highspy", "quantecon", "stormpy")
collected, failed = [], []


def pytest_configure(config):
    # Before any peer is imported, because OpenMP counts the cores as it loads.
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    if len(cores) < CORES:
        raise pytest.UsageError(f"the benchmarks need {CORES} cores")
    os.sched_setaffinity(0, cores)
    # A peer's warning must not stop it, and neither must Python's about forking.
    config.addinivalue_line("filterwarnings", "default")


def pytest_itemcollected(item):
    if not any(mark.args[0] for mark in item.iter_markers("skipif")):
        collected.append(item.nodeid)


def pytest_runtest_logreport(report):
    if report.failed:
        failed.append(report.nodeid)


def pytest_benchmark_update_json(output_json):
    output_json["harness"] = {
        "shrink": SIZE_DIVISOR,
        "limit": PEER_TIMEOUT,
        "collected": collected,
        "failed": failed,
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "versions": {name: version(name) for name in PACKAGES} | _get_peer_versions(),
    }


def _get_peer_versions():
    if not shutil.which(PEER_PYTHON):  # the groups that need it fail on their own
        return {}
    script = "from importlib.metadata import version; print(version('mdpsolver'))"
    return {"mdpsolver": subprocess.check_output([PEER_PYTHON, "-c", script], text=True).strip()}


@pytest.fixture(autouse=True)
def _group_by_file(request, benchmark):
    benchmark.group = request.path.stem.removeprefix("test_")
