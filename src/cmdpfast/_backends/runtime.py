"""Runs a job on a background thread, so that the caller can handle Ctrl-C and the progress bar.

A new thread also gives HiGHS a new scheduler, independent of earlier solves and of forks. A job too
short to amortise a thread can run inline, where Ctrl-C raises KeyboardInterrupt directly.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
lazy from tqdm import tqdm

from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._core.deadline import DEADLINE_CHECK, CheckpointError, Deadline, TimeLimitError
from cmdpfast._core.resource_limits import get_default_thread_count
from cmdpfast._core.scalar_validation import validate_count
from cmdpfast._core.status import TerminationReason

# Seconds before an automatic progress bar appears, and between its updates.
PROGRESS_DELAY, REFRESH_INTERVAL = 2.0, 0.1

# Seconds that Ctrl-C waits for the job to stop.
CANCEL_TIMEOUT = 0.5

# A solve returns within a tenth of its time limit, or half a second. Certification may use this
# much of that; the rest is for the pass that is running when it expires, and for the result.
GRACE_SECONDS, GRACE_FRACTION = 0.25, 0.06


class _CancelledError(Exception):
    """The caller cancelled the job."""


class SolveContext:
    """A job's back end and deadlines, and the progress that it shares with its caller.

    The search has one deadline, and the certification of its result a later one. Once the deadline
    in force has passed, every `check_interrupt` raises `TimeLimitError`.
    """

    def __init__(
        self,
        time_limit: float = math.inf,
        thread_count: int = 1,
        progress: bool | None = False,
        inline: bool = False,
    ) -> None:
        self.inline = inline
        self._time_limit, self._limit = time_limit, Deadline.from_now(time_limit)
        self._search_deadline = self._limit
        self._checkpoint: Deadline | None = None
        self._overrides: list[Deadline] = []
        self.progress_bar = _ProgressBar(progress)
        self.backend = CpuBackend(thread_count, self.check_interrupt)
        self.stop_reason: TerminationReason | None = None
        """Why the search was interrupted, if it was."""
        self.is_cancelled = False
        self.rounds, self.gap = 0, math.nan  # the gap is relative, and only an estimate

    @property
    def deadline(self) -> Deadline:
        if self._overrides:
            return self._overrides[-1]
        return min(self._checkpoint or self._search_deadline, self._search_deadline)

    @property
    def has_time_limit(self) -> bool:
        return self._time_limit < math.inf

    @property
    def timed_out(self) -> bool:
        return self.stop_reason is not None

    def check_interrupt(self) -> None:
        if self.is_cancelled:
            raise _CancelledError
        if self.inline:
            self.progress_bar.refresh_display(self.rounds, self.gap)
        if self.deadline.has_expired():
            self.raise_timeout()

    def raise_timeout(self) -> NoReturn:
        if self._checkpoint and not self._overrides:
            raise CheckpointError
        self.stop_search()
        raise TimeLimitError

    def set_checkpoint(self, checkpoint: Deadline | None) -> None:
        """Interrupt the search early, with `CheckpointError`, until this is called with None."""
        self._checkpoint = checkpoint

    def stop_search(self, reason: TerminationReason = TerminationReason.TIME_LIMIT) -> None:
        """Expire the search's deadline. The first `reason` is the one reported."""
        self._search_deadline, self.stop_reason = Deadline(-math.inf), self.stop_reason or reason

    def cancel_job(self) -> None:
        self.is_cancelled = True

    def create_child(self, thread_count: int) -> SolveContext:
        """A context with the same time limit, for a part of the job on another thread."""
        child = SolveContext(self._time_limit, thread_count)
        child._limit, child._search_deadline = self._limit, self._search_deadline
        return child

    def record_progress(self, rounds: int = 1, gap: float | None = None) -> None:
        """Count `rounds` more pricing problems, and update the relative `gap`."""
        self.rounds += rounds
        self.gap = self.gap if gap is None else gap

    def reserve_time(self, seconds: float) -> None:
        """End the search `seconds` before the limit, or at half of it, to leave time to certify."""
        reserved = self._limit.add_seconds(-min(seconds, self._time_limit / 2))
        self._search_deadline = min(self._search_deadline, reserved)

    @contextmanager
    def use_deadline(self, deadline: Deadline) -> Iterator[None]:
        self._overrides.append(deadline)
        try:
            yield
        finally:
            self._overrides.pop()

    @contextmanager
    def use_grace_period(self) -> Iterator[None]:
        """Run a block under the certification's deadline, and abandon it when that passes."""
        grace = max(GRACE_SECONDS, GRACE_FRACTION * self._time_limit)
        with self.use_deadline(self._limit.add_seconds(grace)), suppress(TimeLimitError):
            yield


def run_job[Result](
    job: Callable[[SolveContext], Result],
    threads: int | None = None,
    time_limit: float = math.inf,
    progress: bool | None = False,
    inline: bool = False,
) -> Result:
    """Return `job(context)`, or raise what it raises. If `inline`, use the caller's thread."""
    context = SolveContext(time_limit, resolve_thread_count(threads), progress, inline)
    with closing(context.progress_bar):
        return call_and_close(job, context) if inline else _run_in_thread(job, context)


def call_and_close[Result](job: Callable[[SolveContext], Result], context: SolveContext) -> Result:
    with closing(context.backend):
        return call_job(job, context)


def call_job[Result](job: Callable[[SolveContext], Result], context: SolveContext) -> Result:
    deadline_check = context.check_interrupt if context.has_time_limit else None
    # Overflow and 0/0 in a trial step are harmless: every result is certified afterwards.
    with np.errstate(all="ignore"), DEADLINE_CHECK.set(deadline_check):
        return job(context)


def _run_in_thread[Result](job: Callable[[SolveContext], Result], context: SolveContext) -> Result:
    results, errors, done = list[Result](), list[BaseException](), threading.Event()

    def capture_job_result() -> None:
        try:
            results.append(call_and_close(job, context))
        except BaseException as error:  # noqa: BLE001
            errors.append(error)
        done.set()

    try:
        threading.Thread(target=capture_job_result, name="cmdpfast", daemon=True).start()
        context.progress_bar.refresh_display(context.rounds, context.gap)
        while not done.wait(REFRESH_INTERVAL):
            context.progress_bar.refresh_display(context.rounds, context.gap)
    except BaseException:
        context.cancel_job()
        done.wait(CANCEL_TIMEOUT)
        raise
    if errors:
        raise errors.pop()
    return results.pop()


def is_interactive() -> bool:
    """Whether a notebook or a terminal would show a progress bar."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class _ProgressBar:
    """A status line, displayed if `enabled` is true, or if it is None and the job runs long."""

    def __init__(self, enabled: bool | None) -> None:
        self._enabled, self._start_time = enabled, time.monotonic()
        self._next_refresh = PROGRESS_DELAY if enabled is None else 0.0 if enabled else math.inf
        self._bar: Any = None

    def refresh_display(self, rounds: int, gap: float) -> None:
        if (seconds := time.monotonic() - self._start_time) < self._next_refresh:
            return
        self._next_refresh = seconds + REFRESH_INTERVAL
        if self._bar is None:
            if not (self._enabled or is_interactive()):
                return
            self._bar = tqdm(bar_format="{desc}", leave=False)
        gap_text = "not known yet" if math.isnan(gap) else f"{gap:.1e}"
        self._bar.set_description_str(f"cmdpfast: {rounds} rounds, gap {gap_text}, {seconds:.0f} s")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def resolve_thread_count(threads: int | None) -> int:
    """Validate `threads`, or return the process default if it is None."""
    if threads is not None:
        return min(validate_count(threads, "threads", 1), 1 << 16)
    return get_default_thread_count()
