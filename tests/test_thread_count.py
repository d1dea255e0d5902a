"""The default thread count respects the usable CPUs, the cgroup quota and OMP_NUM_THREADS."""

import os

import duckdb
import pytest

import child
import cmdpfast as cf
from cmdpfast._backends.runtime import resolve_thread_count
from cmdpfast._core import resource_limits

CPU_COUNT = 16


@pytest.fixture(autouse=True)
def _isolate_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: CPU_COUNT)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resource_limits, "MEMBERSHIP_FILE", tmp_path / "self")
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    resource_limits.read_cpu_quota.cache_clear()
    yield
    resource_limits.read_cpu_quota.cache_clear()


def build_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, CPU_COUNT),
        ({"self": "0::/", "cpu.max": "max 100000"}, CPU_COUNT),
        ({"self": "0::/", "cpu.max": "200000 100000"}, 2),
        ({"self": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"self": "0::/", "cpu.max": "1000 100000"}, 1),
        ({"self": "0::/", "cpu.max": "6400000 100000"}, CPU_COUNT),
        ({"self": "0::/a/b", "a/cpu.max": "3000 1000", "a/b/cpu.max": "5000 1000"}, 3),
        ({"self": "0::/job", "other/cpu.max": "1000 1000"}, CPU_COUNT),
        ({"self": "1:cpu:/", **build_v1_files("cpu", -1)}, CPU_COUNT),
        ({"self": "1:cpu:/job\n0::/", **build_v1_files("cpu/job", 200_000)}, 4),
        ({"self": "1:cpu,cpuacct:/docker/1f", **build_v1_files("cpu,cpuacct", 100_000)}, 2),
        ({"self": "1:cpuacct,cpu:/docker/1f", **build_v1_files("cpu", 100_000)}, 2),
        ({"self": "2:cpuset:/job\n1:cpu:/", **build_v1_files("cpu/job", 50_000)}, CPU_COUNT),
    ],
)
def test_default_respects_cgroup_quota(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert resolve_thread_count(None) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [("1", 1), (" 3 ", 3), ("4,2", 4), *((v, CPU_COUNT) for v in ("64", "", "0", "-1", "auto"))],
)
def test_default_respects_omp_num_threads(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert resolve_thread_count(None) == expected
    assert resolve_thread_count(7) == 7


def test_csv_reader_uses_default_count(tmp_path, monkeypatch):
    counts, connect = [], duckdb.connect

    def connect_and_record(**options):
        database = connect(**options)
        counts.extend(database.execute("SELECT current_setting('threads')").fetchone())
        return database

    monkeypatch.setattr(duckdb, "connect", connect_and_record)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    (tmp_path / "model.csv").write_text("idstatefrom,idaction,idstateto,probability\n0,0,0,1\n")
    cf.read_csv(tmp_path / "model.csv", initial=0)
    assert counts == [5]


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "PYTHON_CPU_COUNT"])
def test_solve_keeps_one_thread_busy(variable):
    """Processor time over wall time is the mean number of busy threads."""
    script = """
        import time
        problem = gallery.terrain(states=100_000)
        wall, cpu = time.perf_counter(), time.process_time()
        cf.solve(problem)
        print((time.process_time() - cpu) / (time.perf_counter() - wall))
    """
    environment = os.environ | {variable: "1", "OPENBLAS_NUM_THREADS": "1"}
    assert float(child.run_script(script, env=environment).stdout) < 1.1
