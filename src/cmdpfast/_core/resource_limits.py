"""The CPU and memory limits of this process, including those of its Linux control groups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MEMBERSHIP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def iterate_cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """The cgroup version (1 or 2) and the directory of this process's group and each ancestor."""
    lines = []
    with suppress(OSError):
        lines = os.fsdecode(MEMBERSHIP_FILE.read_bytes()).splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            version, mounts = 2, {""}
        elif controller in controllers.split(","):
            version, mounts = 1, {controller, controllers}  # such as "cpu" and "cpu,cpuacct"
        else:
            continue
        group = Path(name.lstrip("/"))
        # A directory may not exist: a container can see only its own group, mounted as the root.
        for mount in mounts:
            for directory in (group, *group.parents):
                yield version, CGROUP_ROOT / mount / directory


def get_default_thread_count() -> int:
    """The minimum of the usable CPUs, the cgroup CPU quota and OMP_NUM_THREADS."""
    count = min(os.process_cpu_count() or 1, read_cpu_quota() or math.inf)
    # The variable lists a count for each level of nesting. OpenMP ignores an invalid one too.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        count = min(count, int(outermost))
    return int(count)


@cache  # reading the files takes as long as a tiny solve
def read_cpu_quota() -> int | None:
    """The smallest quota of this process's cgroups, rounded up to whole CPUs; None if unlimited."""
    quotas = []
    for version, directory in iterate_cgroups("cpu"):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        # An unlimited quota is "max" in version 2, and -1 in version 1.
        with suppress(OSError, ValueError):
            words = [word for file in files for word in (directory / file).read_bytes().split()]
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


@cache
def get_memory_limit() -> int:
    """Return the minimum of the physical memory and the cgroup memory limits, in bytes."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for version, directory in iterate_cgroups("memory"):
        file = "memory.max" if version == 2 else "memory.limit_in_bytes"
        with suppress(OSError, ValueError):  # an unlimited group contains "max"
            limit = min(limit, int((directory / file).read_bytes()))
    return limit
