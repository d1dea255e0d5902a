"""Synchronises the ranks. No other module calls MPI.

Every communication starts with an allgather of one fixed-length control message per rank. So a
failed rank can always match the collective that the others are waiting in, and all ranks detect a
failure, a timeout or mismatched calls at the same point.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
lazy from mpi4py.run import set_abort_status
lazy from mpi4py.util.pkl5 import Intracomm

from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._core.array_types import AnyArray, FloatArray
from cmdpfast._core.status import TerminationReason

MESSAGE_LENGTH, HEADER_LENGTH = 8, 3
"""A control message holds a header (opcode, number count, timeout flag) and up to 5 numbers."""

# Waking from sleep is slow, so a wait spins while its core is uncontended. But spinning starves
# other ranks on an oversubscribed host, so a wait that has been preempted, or is very long,
# sleeps: each time for a fraction of the time waited so far.
PREEMPTION_SECONDS, MAX_SPIN_SECONDS, SLEEP_FRACTION, MAX_SLEEP_SECONDS = 2e-4, 0.2, 0.05, 0.01

PROPAGATED_EXCEPTION_TYPES = (KeyboardInterrupt, MemoryError, OSError, TypeError, ValueError)
"""The exceptions that keep their type on every rank. Any other becomes a RuntimeError."""

Opcode = IntEnum("Opcode", ["FAILURE", "NUMBERS", "OBJECTS", "EXCHANGE", "GATHER", "END"])


@dataclass
class Traffic:
    """What one rank sent during a solve.

    Attributes
    ----------
    exchanges : int
        How often it exchanged boundary values with its neighbours.
    messages, bytes : int
        What it sent in those exchanges.
    reductions : int
        How often all ranks shared a few numbers; that includes once before each exchange.
    """

    exchanges: int = 0
    messages: int = 0
    bytes: int = 0
    reductions: int = 0


type Job[T] = Callable[[SolveContext], T]
type Numbers = Sequence[float] | FloatArray
type Buffer = tuple[AnyArray, AnyArray]
"""The items of an all-to-all exchange in rank order, and their count for each rank."""


class _CollectiveError(Exception):
    """Raised on every rank; its argument is the exception to raise to the caller."""


@atexit.register
def _abort_on_uncaught_error() -> None:
    """Otherwise a rank that fails in its own code waits in MPI_Finalize, and the others for it."""
    error, mpi = getattr(sys, "last_value", None), sys.modules.get("mpi4py.MPI")
    running = mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1
    if running and error is not None:
        set_abort_status(error)


class RankGroup:
    def __init__(self, comm: Any) -> None:
        try:
            from mpi4py import MPI  # importing it starts MPI
        except ImportError as error:
            message = "cmdpfast.distributed requires mpi4py and an MPI library"
            raise ImportError(f"{message}: pip install 'cmdpfast[mpi]'") from error
        self._comm: Any = MPI.COMM_WORLD if comm is None else comm
        if not isinstance(self._comm, MPI.Intracomm):
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
        if (level := MPI.Query_thread()) < MPI.THREAD_SERIALIZED:
            cause = f"MPI thread level {level} is below THREAD_SERIALIZED ({MPI.THREAD_SERIALIZED})"
            raise RuntimeError(f"{cause}; use the default mpi4py.rc.thread_level='multiple'")
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self.traffic, self._context = Traffic(), SolveContext()

    def run_collective[Item](
        self, job: Job[Item], progress: bool | None = False, timeout: float = np.inf
    ) -> Item:
        """Return `job(context)` on every rank, or raise on all. Only a job may communicate."""
        job_lock = threading.Lock()

        def run_synchronized_job(context: SolveContext) -> Item:
            with job_lock:
                self._context, self.traffic = context, Traffic()
                try:
                    result = job(context)
                    self._synchronize_ranks(Opcode.END)
                except _CollectiveError:
                    raise
                except BaseException as error:
                    self._allgather_messages(Opcode.FAILURE)
                    raise self._gather_error(error) from error
                return result

        try:
            return run_job(run_synchronized_job, 1, timeout, progress)
        except _CollectiveError as error:
            raise error.args[0] from error.__cause__
        finally:
            with job_lock:  # after Ctrl-C, wait for the job to notify the other ranks
                pass

    def abort_search(self) -> None:
        """Stop the search as a timeout would. Certification continues."""
        self._context.stop_search(TerminationReason.STALLED)

    def allgather_numbers(self, local: Numbers, timed: bool = False) -> FloatArray:
        """(ranks, numbers) Each rank's numbers. If `timed`, also check the time limit."""
        if len(local) <= MESSAGE_LENGTH - HEADER_LENGTH:
            return self._synchronize_ranks(Opcode.NUMBERS, len(local), local, timed)
        local, table = np.array(local, np.float64), np.empty((self.size, len(local)))
        self._synchronize_ranks(Opcode.NUMBERS, len(local), timed=timed)
        _wait_for_request(self._comm.Iallgather(local, table))
        return table

    def allgather_objects[Item](self, local: Item) -> list[Item]:
        """Each rank's small object."""
        self._synchronize_ranks(Opcode.OBJECTS)
        return list(self._comm.allgather(local))

    def check_consistent(self, description: str, local: str) -> None:
        """Raise ValueError on every rank unless all ranks pass the same text."""
        texts = self.allgather_objects(local)
        for rank, text in enumerate(texts):
            if text != texts[0]:
                details = f"rank 0 has {texts[0]} and rank {rank} has {text}"
                message = f"every rank must have the same {description}, but {details}"
                raise _CollectiveError(ValueError(message))

    def exchange_arrays(self, send: Buffer, receive: Buffer) -> None:
        self._synchronize_ranks(Opcode.EXCHANGE)
        _wait_for_request(self._comm.Ialltoallv(list(send), list(receive)))
        self.traffic.exchanges += 1
        self.traffic.messages += int(np.count_nonzero(send[1]))
        self.traffic.bytes += send[0].nbytes

    def gather_objects[Item](self, local: Item, root: int) -> list[Item] | None:
        """Each rank's object, of any size, on `root`."""
        self._synchronize_ranks(Opcode.GATHER)
        try:
            parts: list[Item] | None = Intracomm(self._comm).gather(local, root)
        except MemoryError:  # the other ranks are blocked in a send and cannot be notified
            traceback.print_exc()
            self._comm.Abort(1)
            raise
        return parts

    def _synchronize_ranks(
        self, opcode: Opcode, count: int = 0, numbers: Numbers = (), timed: bool = False
    ) -> FloatArray:
        context = self._context
        if context.is_cancelled:
            raise KeyboardInterrupt(f"collective operation cancelled on rank {self.rank}")
        expired = timed and context.deadline.has_expired()
        messages = self._allgather_messages(opcode, count, expired, *numbers)
        if expired or (messages[:, :HEADER_LENGTH] != messages[self.rank, :HEADER_LENGTH]).any():
            if (messages[:, 0] == Opcode.FAILURE).any():
                raise self._gather_error(None)
            if (messages[:, :2] != (opcode, count)).any():
                hint = "all ranks must make the same calls, with the same software and processor"
                raise _CollectiveError(RuntimeError(f"mismatched collective calls: {hint}"))
            context.raise_timeout()
        return messages[:, HEADER_LENGTH : HEADER_LENGTH + count]

    def _allgather_messages(self, *fields: float) -> FloatArray:
        message = array("d", fields + (0,) * (MESSAGE_LENGTH - len(fields)))
        messages = np.empty((self.size, MESSAGE_LENGTH))
        _wait_for_request(self._comm.Iallgather(message, messages))
        self.traffic.reductions += 1
        return messages

    def _gather_error(self, error: BaseException | None) -> _CollectiveError:
        """After a control message reports a failure: the error of the lowest failed rank."""
        local = None
        if error is not None:
            matches = (base for base in PROPAGATED_EXCEPTION_TYPES if isinstance(error, base))
            error_type = next(matches, RuntimeError)
            cause = str(error) if error_type is type(error) else f"{type(error).__name__}: {error}"
            local = error_type(f"rank {self.rank}: {cause}")
        return _CollectiveError(next(e for e in self._comm.allgather(local) if e is not None))


def _wait_for_request(request: Any) -> None:
    started, cpu_started = time.monotonic(), time.thread_time()
    while not request.Test():
        waited = time.monotonic() - started
        if waited < min(time.thread_time() - cpu_started + PREEMPTION_SECONDS, MAX_SPIN_SECONDS):
            os.sched_yield()
        else:
            time.sleep(min(SLEEP_FRACTION * waited, MAX_SLEEP_SECONDS))
