"""Size checks respect the cgroup memory limit of a container or a batch job."""

import os
from dataclasses import replace

import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._core import resource_limits

PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
LIMIT = 2**27


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    def write_cgroup_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(resource_limits, "MEMBERSHIP_FILE", tmp_path / "self")
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    resource_limits.get_memory_limit.cache_clear()
    yield write_cgroup_files
    resource_limits.get_memory_limit.cache_clear()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, PHYSICAL),
        ({"self": "0::/", "memory.max": "max"}, PHYSICAL),
        ({"self": "0::/", "memory.max": LIMIT}, LIMIT),
        ({"self": "0::/job/step", "job/memory.max": LIMIT, "job/step/memory.max": "max"}, LIMIT),
        ({"self": "0::/job", "other/memory.max": LIMIT}, PHYSICAL),
        ({"self": "4:memory:/job\n0::/", "memory/job/memory.limit_in_bytes": LIMIT}, LIMIT),
        ({"self": "4:memory:/docker/1f", "memory/memory.limit_in_bytes": LIMIT}, LIMIT),
        ({"self": "4:memory:/", "memory/memory.limit_in_bytes": 2**63 - 4096}, PHYSICAL),
    ],
)
def test_the_minimum_limit_applies(write_cgroup_files, files, expected):
    write_cgroup_files(files)
    assert resource_limits.get_memory_limit() == expected


def test_an_lp_and_a_risk_beyond_the_limit_are_refused(write_cgroup_files):
    write_cgroup_files({"self": "0::/", "memory.max": LIMIT})
    problem = replace(gallery.garnet(1000), criterion=cf.FiniteHorizon(100))
    with pytest.raises(ValueError, match=r"has 0\.1 GiB"):
        cf.solve(problem, method="lp")
    model = cf.with_signals(problem.model, {"cost": problem.model.state % 100})
    with pytest.raises(ValueError, match=r"over the limit of 0\.1 GiB"):
        cf.solve(cf.Problem(model, problem.criterion, minimize=cf.Chance("cost", exceeds=4000)))
