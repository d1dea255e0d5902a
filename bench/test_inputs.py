"""Building a model of 1e6 and of 1e7 outcomes by each constructor, against a baseline.

`from_pairs` is timed against copying its arrays, `read_csv` against DuckDB reading the file into
NumPy arrays, and a jitted `explore`, once compiled, against the same function run by Python. Memory
is what a build adds to the peak of a forked process. Linear is at most 13x growth for 10x the size.
"""

from functools import partial

import duckdb
import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.memory import measure_added_memory
from bench.ratios import record_ratio
from bench.settings import scale_size
from bench.timing import Job, time_interleaved

SIZES = {"1e6": 1_000_000, "1e7": 10_000_000}
MAX_LINEAR_GROWTH = 1.3 * scale_size(SIZES["1e7"]) / scale_size(SIZES["1e6"])
ACTIONS, OUTCOME_COUNT = 4, 5


class RandomCase:
    """Random transitions, and a reward for each pair."""

    def __init__(self, outcomes):
        rng, self.states = np.random.default_rng(0), outcomes // (ACTIONS * OUTCOME_COUNT)
        pairs = self.states * ACTIONS
        probabilities = rng.dirichlet(np.ones(OUTCOME_COUNT), pairs).ravel()
        successors = rng.integers(self.states, size=len(probabilities), dtype=np.int32)
        starts = np.arange(pairs + 1, dtype=np.int32) * OUTCOME_COUNT
        self.matrix = sp.csr_array((probabilities, successors, starts), shape=(pairs, self.states))
        self.state, self.action = np.divmod(np.arange(pairs), ACTIONS)
        self.reward = rng.random(pairs).round(4)

    def check_model(self, model):
        nonterminal = ~model.terminal[self.state]
        assert np.array_equal(model.signals["reward"], self.reward * nonterminal)
        mean = model._dynamics.matrix @ np.arange(self.states)
        np.testing.assert_allclose(
            mean[nonterminal], (self.matrix @ np.arange(self.states))[nonterminal], 1e-12
        )

    def build_from_pairs_jobs(self, terminal=None):
        arguments = {"state": self.state, "action": self.action, "signals": {"reward": self.reward}}
        build = partial(cf.Model.from_pairs, self.matrix, **arguments, initial=0, terminal=terminal)
        arrays = self.matrix.data, self.matrix.indices, self.matrix.indptr
        arrays += self.state, self.action, self.reward
        return Job(lambda _: build(), read=self.check_model), Job(
            lambda _: list(map(np.copy, arrays))
        )

    def build_table(self):
        columns = {
            "idstatefrom": self.state.repeat(OUTCOME_COUNT),
            "idaction": self.action.repeat(OUTCOME_COUNT),
            "idstateto": self.matrix.indices,
            "probability": self.matrix.data,
            "reward": self.reward.repeat(OUTCOME_COUNT),
        }
        return pd.DataFrame(columns)

    def build_read_csv_jobs(self, path):
        with duckdb.connect() as database:
            database.from_df(self.build_table()).write_csv(str(path))
        return Job(lambda _: cf.read_csv(path, initial=0), read=self.check_model), build_duckdb_job(
            path
        )


def build_duckdb_job(path):
    def parse_columns(_):
        with duckdb.connect() as database:
            return database.read_csv(str(path)).fetchnumpy()

    def check_columns(columns):
        assert columns["probability"].sum() == pytest.approx(len(columns["reward"]) / OUTCOME_COUNT)

    return Job(parse_columns, read=check_columns)


def build_queue_jobs(outcomes):
    """Two queues in a row, with three speeds of service."""
    capacity = round((outcomes / 12) ** 0.5) - 1

    def step(state, speed):
        front, back = state
        waiting = front + back
        yield 0.3, (min(front + 1, capacity), back), waiting, speed
        yield 0.1, (front, min(back + 1, capacity)), waiting, speed
        moved = max(front - 1, 0), min(back + (front > 0), capacity)
        yield 0.2 + 0.1 * speed, moved, waiting, speed
        yield 0.4 - 0.1 * speed, (front, max(back - 1, 0)), waiting - (back > 0), speed

    def check_model(model):
        assert model.n_states == (capacity + 1) ** 2
        front, back = np.array(model.state_labels).T[:, model.state]
        expected = front + back - (0.4 - 0.1 * model.action) * (back > 0)
        np.testing.assert_allclose(model.signals["waiting"], expected, 1e-12)

    def build_model(function, _):
        return cf.Model.explore(
            (0, 0), range(3), function, signals=["waiting", "speed"], progress=False
        )

    return [Job(partial(build_model, f), read=check_model) for f in (numba.njit(step), step)]


def time_both_sizes(benchmark, name, build_jobs, rounds):
    """Time cmdpfast and its baseline at both sizes, and record the growth ratios."""
    jobs = {}
    for label, outcomes in SIZES.items():
        jobs[f"ours, {label}"], jobs[f"baseline, {label}"] = build_jobs(scale_size(outcomes))
        jobs[f"ours, {label}"]()
    memory = [measure_added_memory(partial(jobs[f"ours, {label}"].run, None)) for label in SIZES]
    seconds = time_interleaved(benchmark, jobs, rounds, timeout=15)
    benchmark.extra_info.update(seconds=seconds)
    small, large = (seconds[f"ours, {label}"] for label in SIZES)
    record_ratio(
        benchmark, f"{name}: time, 1e7 / 1e6 outcomes", large, small, at_most=MAX_LINEAR_GROWTH
    )
    growth = f"{name}: memory, 1e7 / 1e6 outcomes"
    record_ratio(benchmark, growth, *memory[::-1], unit="B", at_most=MAX_LINEAR_GROWTH)
    return {label: (seconds[f"ours, {label}"], seconds[f"baseline, {label}"]) for label in SIZES}


@pytest.mark.parametrize("terminal", [None, [5, 17]], ids=["plain", "terminal"])
def test_from_pairs(benchmark, terminal):
    name = "`from_pairs`" + (" with terminal states" if terminal else "")
    times = time_both_sizes(
        benchmark, name, lambda outcomes: RandomCase(outcomes).build_from_pairs_jobs(terminal), 11
    )
    for label, (ours, copying) in times.items():
        record_ratio(
            benchmark, f"{name} / copying its arrays, {label} outcomes", ours, copying, at_most=5
        )


def test_read_csv(benchmark, tmp_path):
    def build_jobs(outcomes):
        return RandomCase(outcomes).build_read_csv_jobs(tmp_path / f"{outcomes}.csv")

    for label, (ours, duckdb_seconds) in time_both_sizes(
        benchmark, "`read_csv`", build_jobs, 5
    ).items():
        record_ratio(
            benchmark,
            f"`read_csv` / DuckDB alone, {label} outcomes",
            ours,
            duckdb_seconds,
            at_most=2,
        )


def test_read_csv_with_names(benchmark, tmp_path):
    case, path = RandomCase(scale_size(SIZES["1e6"])), tmp_path / "named.csv"
    table = case.build_table()
    for column in table.columns[:3]:
        table[column] = "no. " + table[column].astype(str)
    table.to_csv(path, index=False)

    def check_model(model):
        assert model.state_labels[-1] == f"no. {case.states - 1}"
        case.check_model(model)

    jobs = {
        "ours": Job(lambda _: cf.read_csv(path, initial="no. 0"), read=check_model),
        "bare": build_duckdb_job(path),
    }
    seconds = time_interleaved(benchmark, jobs, 5, timeout=15)
    measure = "`read_csv` / DuckDB alone, 1e6 outcomes, ids as text"
    record_ratio(benchmark, measure, seconds["ours"], seconds["bare"], at_most=2)


def test_explore(benchmark):
    for label, (jitted, python) in time_both_sizes(
        benchmark, "Jitted `explore`", build_queue_jobs, 5
    ).items():
        record_ratio(
            benchmark, f"Python / jitted `explore`, {label} outcomes", python, jitted, at_least=20
        )
