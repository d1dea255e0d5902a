"""Saved models of 1e6 and 1e7 nonzeros, held in the page cache, loaded with every check.

The model is that of the other formats' benchmark, and the peer is `Path.read_bytes` of the file.
"Fresh memory" empties the allocator's cache before each read, as in a program that reads one file.
Memory is what one load adds to the peak of a forked process. Growth is per tenfold size.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cmdpfast as cf
from bench.ratios import record_ratio
from bench.test_formats import (
    LARGE,
    MAX_LINEAR_GROWTH,
    SMALL,
    build_random_model,
    format_nonzeros,
    measure_peak_memory,
    trim_heap,
)
from bench.timing import Job, time_interleaved


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each number of states, the model and its file."""
    directory = tmp_path_factory.mktemp("storage")
    files = {
        states: (build_random_model(states), directory / f"{states}.cmdp")
        for states in (SMALL, LARGE)
    }
    for model, path in files.values():
        cf.save(model, path)
    yield files
    for _, path in files.values():
        path.unlink()


def check_model(loaded, model):
    for name in "state_ptr", "row_ptr", "successors", "probabilities":
        assert np.array_equal(getattr(loaded._dynamics, name), getattr(model._dynamics, name))
    for name, values in model.signals.items():
        assert np.array_equal(loaded.signals[name], values)
    assert np.array_equal(loaded.sets["goal"], model.sets["goal"])
    assert np.array_equal(loaded.action, model.action)


def build_jobs(saved, states, prepare):
    model, path = saved[states]
    path, check_loaded = partial(prepare, path), partial(check_model, model=model)
    return {
        ("load", states): Job(cf.load, path, check_loaded),
        ("mapped load", states): Job(partial(cf.load, mmap=True), path, check_loaded),
        ("peer", states): Job(Path.read_bytes, path),
    }


def record_load_ratios(benchmark, seconds, states, memory):
    for mode in "load", "mapped load":
        measure = f"{mode} over reading the bytes, {format_nonzeros(states)}, {memory} memory"
        record_ratio(benchmark, measure, seconds[mode, states], seconds["peer", states], at_most=3)


def test_load(benchmark, saved):
    timed_jobs = build_jobs(saved, LARGE, trim_heap) | build_jobs(saved, SMALL, trim_heap)
    seconds = time_interleaved(benchmark, timed_jobs, 9, timeout=30)
    for states in SMALL, LARGE:
        record_load_ratios(benchmark, seconds, states, "fresh")
    times = (seconds["load", states] for states in (LARGE, SMALL))
    record_ratio(benchmark, "load: growth of time", *times, at_most=MAX_LINEAR_GROWTH)
    peaks = (measure_peak_memory(cf.load, saved[states][1]) for states in (LARGE, SMALL))
    record_ratio(benchmark, "load: growth of memory", *peaks, unit="B", at_most=MAX_LINEAR_GROWTH)


def test_load_recycled_memory(benchmark, saved):
    seconds = time_interleaved(benchmark, build_jobs(saved, SMALL, Path), 21)
    record_load_ratios(benchmark, seconds, SMALL, "recycled")
