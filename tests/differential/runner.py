"""Runs seeds on worker processes, so that a hang or a crash affects only one problem."""

import multiprocessing
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait

from differential.strata import FAILURE_VERDICTS, VERDICTS, Outcome, run_seed, select_stratum

MAX_STOPPED_FRACTION = 1e-3
"""The fraction of well-scaled problems with status "stopped" must be below this."""


def _run_worker(strata, pipe):
    pipe.send(None)
    while True:
        pipe.send(run_seed(strata, pipe.recv()))


class _Worker:
    def __init__(self, strata):
        self.pipe, child_pipe = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_run_worker, args=(strata, child_pipe), daemon=True)
        self.process.start()
        child_pipe.close()
        self.pipe.recv()  # it has started, so the time that follows is the problems' own

    def submit_seed(self, seed, timeout):
        self.seed, self.deadline = seed, time.monotonic() + timeout
        self.pipe.send(seed)

    def poll_outcome(self):
        """None while the worker is running. A worker that exceeds its timeout is killed."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except EOFError:
            self.kill_process()
            return Outcome(self.seed, "error", f"the process died: {self.process.exitcode}")
        if time.monotonic() < self.deadline:
            return None
        self.kill_process()
        return Outcome(self.seed, "hang")

    def kill_process(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def iter_outcomes(strata, seeds, processes, timeout):
    """Each seed's outcome, as it comes. One that takes over `timeout` seconds is a hang."""
    waiting, busy, idle = list(reversed(seeds)), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                busy.append(idle.pop() if idle else _Worker(strata))
                busy[-1].submit_seed(waiting.pop(), timeout)
            wait([worker.pipe for worker in busy], timeout=0.5)
            for worker in list(busy):
                if outcome := worker.poll_outcome():
                    busy.remove(worker)
                    idle += [worker] * worker.process.is_alive()
                    yield outcome
    finally:
        for worker in busy + idle:
            worker.kill_process()


def summarize_outcomes(strata, outcomes, max_stopped_fraction=MAX_STOPPED_FRACTION):
    """A table of verdicts by stratum, and whether the run passes."""
    rows = defaultdict(Counter)
    for outcome in outcomes:
        stratum = select_stratum(strata, outcome.seed)
        scaling = "well-scaled" if stratum.well_scaled else "badly scaled"
        for key in enumerate([stratum.family, stratum.regime, scaling, "all"]):
            rows[key][outcome.verdict] += 1
    lines = [f"{'':28}" + "".join(f"{name:>11}" for name in ("count", *VERDICTS))]
    for (_, name), row in sorted(rows.items()):
        counts = [row.total(), *(row[verdict] for verdict in VERDICTS)]
        lines.append(f"{name:28}" + "".join(f"{count:11}" for count in counts))
    well_scaled = rows[2, "well-scaled"]
    stopped = well_scaled["stopped"] / max(well_scaled.total(), 1)
    passes = stopped < max_stopped_fraction and not any(
        rows[3, "all"][failure] for failure in FAILURE_VERDICTS
    )
    lines.append(f"{'passed' if passes else 'FAILED'}: {stopped:.3%} of the well-scaled stopped")
    return "\n".join(lines), passes
