"""Fixtures, and the settings of the property tests.

CMDPFAST_SHARED names the directory that holds the yardstick; its tests are skipped without it.
CMDPFAST_EXAMPLES sets how many examples each property test draws.
"""

import importlib
import json
import os
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from cmdpfast._backends.cpu import ThreadPool

pytest.register_assert_rewrite("exact", "guarantees")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("CMDPFAST_EXAMPLES", "60")),
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["lp", "lagrangian"])
def method(request):
    return request.param


@pytest.fixture(scope="session")
def solve(method):
    """Solves a tiny problem by each method, and checks the solution against the exact oracle."""
    from guarantees import solve_and_check

    return partial(solve_and_check, method=method)


@pytest.fixture(scope="session")
def yardstick():
    """The yardstick's modules, with its directory of real models and their index."""
    if "CMDPFAST_SHARED" not in os.environ:
        pytest.skip("CMDPFAST_SHARED is not set")
    directory = Path(os.environ["CMDPFAST_SHARED"]) / "yardstick"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        modules = {name: importlib.import_module(name) for name in ("case", "check", "families")}
    models = directory / "models"
    index = json.loads((models / "index.json").read_text())
    return SimpleNamespace(**modules, models=models, index=index)


@pytest.fixture(params=product([1, 3], [False, True]), ids=lambda p: f"threads{p[0]}-simd{p[1]}")
def thread_pool(request):
    with closing(ThreadPool(request.param[0])) as thread_pool:
        thread_pool.set_simd(request.param[1])
        yield thread_pool


@pytest.fixture
def rounding(monkeypatch):
    """Solve every risk problem by directed rounding, as those outside the envelopes' scope are."""
    monkeypatch.setattr("cmdpfast._solvers.risk.solver.needs_rounding", lambda *_: True)
