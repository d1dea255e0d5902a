"""Runs a function on each block in parallel threads, within the solve's time limit."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import numpy as np

from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._backends.runtime import SolveContext, resolve_thread_count

POLL_SECONDS = 0.02


class _CancelledError(Exception):
    """Another block's call has failed, or the time limit has expired."""


class Dispatcher(ExitStack):
    """Each of `count` blocks has its own back end, so results do not depend on thread scheduling.

    On exit, the work of those back ends is added to that of the `context`.
    """

    def __init__(
        self, context: SolveContext, count: int, threads: int | None, pool: Executor | None = None
    ) -> None:
        super().__init__()
        self.context, self._cancelled = context, False
        cores = resolve_thread_count(threads)
        block_threads, worker_count = max(cores // count, 1), min(cores, count)
        self.backends = [CpuBackend(block_threads, self._check_cancelled) for _ in range(count)]
        self.callback(self._close_backends)
        if pool is None and worker_count > 1:
            pool = self.enter_context(ThreadPoolExecutor(worker_count, "cmdpfast"))
        self._pool = pool

    def _close_backends(self) -> None:
        for backend in self.backends:
            self.context.backend.add_work(backend.work)
            backend.close()

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise _CancelledError
        self.context.check_interrupt()

    def map_blocks[T](self, function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
        """Call a function for each block. No call is still running when this returns or raises."""

        def call_function(*arguments: Any) -> T:
            self._check_cancelled()
            with np.errstate(all="ignore"):  # as in the job's own thread
                return function(*arguments)

        calls = list(zip(*iterables, strict=True))
        if self._pool is None:
            return [call_function(*call) for call in calls]
        futures: list[Future[T]] = []
        try:
            futures.extend(self._pool.submit(call_function, *call) for call in calls)
            return gather_results(futures, self.context)
        finally:
            self._cancelled = True
            wait([future for future in futures if not future.cancel()])
            self._cancelled = False


def gather_results[T](futures: Sequence[Future[T]], context: SolveContext) -> list[T]:
    """Return the results or raise the first error, polling for the time limit and Ctrl-C."""
    while True:
        done, pending = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]
        context.check_interrupt()
