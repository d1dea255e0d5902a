"""Finds the peers' fastest setting and times it against cmdpfast, each in a child process."""

import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter

from bench.settings import CORES, PEER_TIMEOUT, REPEAT_TIMEOUT, RTOL
from bench.timing import Job, is_within_tolerance, time_call, time_interleaved

FORK = multiprocessing.get_context("fork")

PEER_RTOL = 10 * RTOL
"""Allowed relative error of a peer's value, since each peer defines its tolerance differently."""

MIN_TIMEOUT = REPEAT_TIMEOUT / 2
"""Minimum trial timeout in seconds, so that a cold start does not eliminate a fast setting."""

RUNNER_UP_RATIO = 1.5
"""The runner-up is timed too if its trial took at most this many times the winner's."""


@dataclass(frozen=True)
class Setting:
    """One way to run a peer. Its jobs are tried in order until one returns a correct value.

    A peer in another interpreter has no jobs. Its `exec_server(pipe)` replaces the child process
    with a program that answers requests as `Worker._serve_requests` does.
    """

    peer: str
    name: str
    threads: int
    jobs: list[Job]
    exec_server: Callable | None = None


class Worker:
    """A child process that runs one setting on request."""

    def __init__(self, setting, optimum, timeout):
        self.setting, self.optimum, self.timeout, self.job = setting, optimum, timeout, 0
        self.seconds, self.outcome = math.inf, None
        self.pipe, child_pipe = FORK.Pipe()
        self.process = FORK.Process(target=self._serve_requests, args=(child_pipe,), daemon=True)
        self.process.start()
        child_pipe.close()

    def _serve_requests(self, pipe):
        self.pipe.close()
        if self.setting.exec_server:
            self.setting.exec_server(pipe)
        while True:
            job = self.setting.jobs[pipe.recv()]
            prepared = job.prepare()
            pipe.send("started")
            seconds, result = time_call(job.run, prepared)
            pipe.send((seconds, job.read(result)))

    def _run_job(self, get_timeout):
        self.pipe.send(self.job)
        self.pipe.recv()  # a failure before this is the harness's, and is raised
        started = perf_counter()
        while not self.pipe.poll(0.02):
            if (seconds := perf_counter() - started) > get_timeout():
                return min(seconds, self.timeout), "stopped"
        try:
            seconds, value = self.pipe.recv()
        except EOFError:
            return perf_counter() - started, "crashed"
        return seconds, "correct" if is_within_tolerance(
            value, self.optimum, PEER_RTOL
        ) else "wrong"

    def run_trial(self, get_timeout):
        """Run jobs until one is correct or exceeds `get_timeout()`, which may decrease."""
        for job in range(len(self.setting.jobs) or 1):
            self.job = job
            self.seconds, self.outcome = self._run_job(get_timeout)
            if self.outcome != "wrong":
                break
        if self.outcome != "correct":
            self.close()

    def __call__(self):
        """The seconds of one more run."""
        if self.setting.threads == CORES and self.seconds > REPEAT_TIMEOUT:
            return self.seconds  # slow, and its trial ran with no other load
        seconds, outcome = self._run_job(lambda: self.timeout)
        if outcome == "stopped":
            self.close()
            return self.seconds
        assert outcome == "correct", f"{self.label}: {outcome} on a repeat"
        return seconds

    @property
    def label(self):
        return f"{self.setting.peer}, {self.setting.name}"

    def close(self):
        self.process.kill()
        self.process.join()


def _select_fastest(workers, timeout):
    """Give each worker one trial, with one core per thread, stopped at the best time so far."""

    def get_best_seconds():
        return min((w.seconds for w in workers if w.outcome == "correct"), default=math.inf)

    def get_timeout():
        return min(max(get_best_seconds(), MIN_TIMEOUT), timeout)

    for threads, batch in groupby(workers, lambda worker: worker.setting.threads):
        with ThreadPoolExecutor(CORES // threads) as pool:
            list(pool.map(lambda worker: worker.run_trial(get_timeout), batch))
    candidates = [
        w
        for w in workers
        if w.outcome == "correct" and w.seconds <= RUNNER_UP_RATIO * get_best_seconds()
    ]
    return sorted(candidates, key=lambda worker: worker.seconds)[:2]


def time_against_peers(benchmark, our_jobs, settings, optimum, rounds, timeout=PEER_TIMEOUT):
    """Time `our_jobs` against the fastest of `settings` that finds `optimum` within `timeout`."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(s, optimum, timeout))) for s in settings]
        peers = {worker.label: worker for worker in _select_fastest(workers, timeout)}
        assert peers or any(w.outcome == "stopped" for w in workers), "no peer gave a correct value"
        seconds = time_interleaved(benchmark, our_jobs | peers, rounds)
    winner = min(peers, key=seconds.get, default=None)
    trials = [
        {
            "peer": worker.setting.peer,
            "setting": worker.setting.name,
            "outcome": worker.outcome,
            "seconds": seconds.get(worker.label, worker.seconds),
        }
        for worker in workers
    ]
    seconds["peer"] = seconds[winner] if winner else timeout
    return {"seconds": seconds, "winner": winner, "trials": trials}
