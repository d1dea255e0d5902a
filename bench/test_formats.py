"""Files of 1e6 and 1e7 nonzeros, written by Storm and held in the page cache, read into a model.

The model is random, with 4 named actions per state, 5 successors per action, 2 rewards and a label.
UMB is uncompressed, against `Path.read_bytes`; DRN is against `stormpy.build_model_from_drn`.
"Fresh memory" empties the allocator's cache before each read, as in a program that reads one file.
Memory is what one read adds to the peak of a forked process. Growth is per tenfold size.
"""

import ctypes
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import stormpy

import cmdpfast as cf
from bench.memory import measure_added_memory
from bench.ratios import record_ratio
from bench.settings import scale_size
from bench.timing import Job, time_interleaved

ACTIONS, SUCCESSORS = ("wait", "send", "idle", "repair"), 5
SMALL, LARGE = scale_size(50_000), scale_size(500_000)
MAX_LINEAR_GROWTH = 1.3 * LARGE / SMALL
"""The largest ratio that counts as linear growth, given that the smaller file fits in cache."""


def build_random_model(states):
    rng = np.random.default_rng(0)
    pairs = states * len(ACTIONS)
    band = states // SUCCESSORS  # one successor in each, so that none repeats
    successors = rng.integers(band, size=(pairs, SUCCESSORS)) + band * np.arange(SUCCESSORS)
    probabilities = rng.dirichlet(np.ones(SUCCESSORS), pairs)
    starts = SUCCESSORS * np.arange(pairs + 1)
    return cf.Model.from_pairs(
        sp.csr_array((probabilities.ravel(), successors.ravel(), starts), shape=(pairs, states)),
        state=np.arange(states).repeat(len(ACTIONS)),
        action=np.tile(np.arange(len(ACTIONS)), states),
        action_labels=ACTIONS,
        signals={"reward": rng.random(pairs), "cost": rng.random(pairs)},
        sets={"goal": rng.random(states) < 0.01},
        initial=0,
    )


@pytest.fixture(scope="module")
def get_model_files(tmp_path_factory):
    """For a number of states: the model, and the directory that holds Storm's files of it."""
    directories = []

    @cache
    def write_files(states):
        model, directory = build_random_model(states), tmp_path_factory.mktemp("formats")
        directories.append(directory)
        cf.write_umb(model, directory / "model.umb")
        storm_model = stormpy.build_model_from_umb(directory / "model.umb")
        options = stormpy.io.UmbExportOptions()
        options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
        stormpy.io.export_to_umb(storm_model, directory / "model.umb", options=options)
        stormpy.io.export_to_drn(storm_model, directory / "model.drn")
        return model, directory

    yield write_files
    for directory in directories:
        for file in directory.iterdir():
            file.unlink()


def check_model(loaded, model):
    """Storm prints ten digits."""
    assert np.array_equal(loaded._dynamics.successors, model._dynamics.successors)
    assert np.abs(loaded._dynamics.probabilities - model._dynamics.probabilities).max() < 1e-9
    for name, values in model.signals.items():
        assert np.abs(loaded.signals[name] - values).max() < 1e-9
    assert np.array_equal(loaded.sets["goal"], model.sets["goal"])
    numbers = np.array([ACTIONS.index(label) for label in loaded.action_labels])
    assert np.array_equal(numbers[loaded.action], model.action)


def measure_peak_memory(read, path):
    return measure_added_memory(partial(read, path))


def trim_heap(path):
    ctypes.CDLL(None).malloc_trim(0)
    return path


def build_jobs(get_model_files, read, peer, file, states, prepare=lambda path: path):
    model, directory = get_model_files(states)
    path = partial(prepare, directory / file)
    return {
        ("ours", states): Job(read, path, partial(check_model, model=model)),
        ("peer", states): Job(peer, path),
    }


def format_nonzeros(states):
    return f"{states * len(ACTIONS) * SUCCESSORS:,} nonzeros"


def record_growth(benchmark, name, get_model_files, read, seconds):
    times = (seconds["ours", states] for states in (LARGE, SMALL))
    record_ratio(benchmark, f"{name}: growth of time", *times, at_most=MAX_LINEAR_GROWTH)
    peaks = (
        measure_peak_memory(read, get_model_files(states)[1] / f"model.{name.lower()}")
        for states in (LARGE, SMALL)
    )
    record_ratio(
        benchmark, f"{name}: growth of memory", *peaks, unit="B", at_most=MAX_LINEAR_GROWTH
    )


def test_umb(benchmark, get_model_files):
    build_size_jobs = partial(
        build_jobs, get_model_files, cf.read_umb, Path.read_bytes, "model.umb"
    )
    seconds = time_interleaved(
        benchmark,
        build_size_jobs(LARGE, trim_heap) | build_size_jobs(SMALL, trim_heap),
        9,
        timeout=30,
    )
    for states in SMALL, LARGE:
        measure = f"UMB over reading the bytes, {format_nonzeros(states)}, fresh memory"
        record_ratio(
            benchmark, measure, seconds["ours", states], seconds["peer", states], at_most=3
        )
    record_growth(benchmark, "UMB", get_model_files, cf.read_umb, seconds)


def test_umb_recycled_memory(benchmark, get_model_files):
    timed_jobs = build_jobs(get_model_files, cf.read_umb, Path.read_bytes, "model.umb", SMALL)
    seconds = time_interleaved(benchmark, timed_jobs, 21)
    measure = f"UMB over reading the bytes, {format_nonzeros(SMALL)}, recycled memory"
    record_ratio(benchmark, measure, seconds["ours", SMALL], seconds["peer", SMALL], at_most=3)


def test_drn(benchmark, get_model_files):
    build_size_jobs = partial(
        build_jobs, get_model_files, cf.read_drn, stormpy.build_model_from_drn, "model.drn"
    )
    seconds = time_interleaved(
        benchmark, build_size_jobs(LARGE) | build_size_jobs(SMALL), 3, timeout=30
    )
    for states in SMALL, LARGE:
        measure = f"DRN over Storm's reader, {format_nonzeros(states)}"
        record_ratio(
            benchmark, measure, seconds["ours", states], seconds["peer", states], at_most=1
        )
    record_growth(benchmark, "DRN", get_model_files, cf.read_drn, seconds)
