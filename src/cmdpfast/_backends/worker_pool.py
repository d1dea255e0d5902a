"""Runs independent parts of one job on separate threads.

Much of a solve is serial, so two solves on one thread each finish sooner than in turn on two.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from cmdpfast._backends.runtime import REFRESH_INTERVAL, SolveContext, call_and_close, call_job
from cmdpfast._core.resource_limits import get_memory_limit

MIN_CONCURRENT_ENTRIES = 100_000  # with fewer in a pass, a solve mostly holds the GIL
MAX_WORKERS = 4  # the parts are unequal, so further threads serve the kernels better
MAX_MEMORY_FRACTION = 0.5  # for all workers together, since the model shares the memory

type Job[Result] = Callable[[SolveContext], Result]


def choose_worker_count(context: SolveContext, entry_count: int, solve_bytes: int) -> int:
    """The number of concurrent solves that each read `entry_count` entries in a pass."""
    if entry_count < MIN_CONCURRENT_ENTRIES:
        return 1
    max_count = int(MAX_MEMORY_FRACTION * get_memory_limit()) // solve_bytes
    return max(min(context.backend.thread_count, MAX_WORKERS, max_count), 1)


class WorkerPool:
    """Divides the threads of `parent` equally, so that results do not depend on timing."""

    def __init__(self, parent: SolveContext, worker_count: int) -> None:
        self._parent, self.worker_count = parent, worker_count

    def create_context(self) -> SolveContext:
        """A context for one worker. The caller must close its back end."""
        return self._parent.create_child(self._parent.backend.thread_count // self.worker_count)

    def run_independent_jobs[Result](self, jobs: Sequence[Job[Result]]) -> list[Result]:
        """Each job's result, in a context of its own. An error cancels the other jobs."""
        pairs = [(self.create_context(), partial(call_and_close, job)) for job in jobs]
        return self._run_on_threads(pairs, cancel_on_error=True)

    def run_jobs[Result](self, jobs: Sequence[tuple[SolveContext, Job[Result]]]) -> list[Result]:
        """Each job's result, in the given context. The parent counts their work.

        An error cancels no job, or else the counts and the error raised would depend on timing.
        """
        initial_work = sum(context.backend.work for context, _ in jobs)
        try:
            return self._run_on_threads(jobs, cancel_on_error=False)
        finally:
            work = sum(context.backend.work for context, _ in jobs)
            self._parent.backend.add_work(work - initial_work)

    def _run_on_threads[Result](
        self, jobs: Sequence[tuple[SolveContext, Job[Result]]], cancel_on_error: bool
    ) -> list[Result]:
        """Return, or raise a job's error, once every thread has stopped."""
        parent, contexts = self._parent, [context for context, _ in jobs]
        other_rounds = parent.rounds - sum(context.rounds for context in contexts)
        futures, failed = [Future[Result]() for _ in jobs], list[Future[Result]]()
        pending, threads = deque(zip(jobs, futures, strict=True)), list[threading.Thread]()
        is_running = True
        try:
            # Unlike these, a ThreadPoolExecutor rejects jobs once the main thread has ended.
            for _ in range(min(self.worker_count, len(jobs))):
                target = partial(_run_pending_jobs, pending)
                (thread := threading.Thread(target=target, name="cmdpfast", daemon=True)).start()
                threads.append(thread)
            while is_running and not parent.is_cancelled and not (cancel_on_error and failed):
                done, running = wait(futures, REFRESH_INTERVAL)
                parent.rounds = other_rounds + sum(context.rounds for context in contexts)
                failed = [future for future in futures if future in done and future.exception()]
                is_running = bool(running)
        finally:
            for context in contexts if is_running else ():
                context.cancel_job()
            for thread in threads:
                thread.join()
        for context in contexts:
            if context.stop_reason is not None:
                parent.stop_search(context.stop_reason)
        return [future.result() for future in failed or futures]


def _run_pending_jobs[Result](
    pending: deque[tuple[tuple[SolveContext, Job[Result]], Future[Result]]],
) -> None:
    with suppress(IndexError):  # `pending` is empty
        while True:
            (context, job), future = pending.popleft()
            try:
                if context.is_cancelled:  # a solve may not poll until after its set-up
                    context.check_interrupt()
                future.set_result(call_job(job, context))
            except BaseException as error:  # noqa: BLE001 (raised again on the parent's thread)
                future.set_exception(error)
