"""Measures the resident memory of a process."""

import ctypes
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_jobs = []


def get_resident_bytes(field):
    """The field VmRSS is the present size, and VmHWM the peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def measure_memory_and_result(run, read):
    """In a child process: the bytes that `run()` adds to peak memory, and `read` of its result."""
    # A forked child's peak starts at its present size, and it must inherit no free heap to reuse.
    ctypes.CDLL(None).malloc_trim(0)
    _jobs[:] = run, read  # inherited, so that nothing is pickled
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_measure_memory).result()
    finally:
        _jobs.clear()


def measure_added_memory(run):
    return measure_memory_and_result(run, lambda _: None)[0]


def _measure_memory():
    (run, read), before = _jobs, get_resident_bytes("VmRSS")
    result = run()
    return get_resident_bytes("VmHWM") - before, read(result)
