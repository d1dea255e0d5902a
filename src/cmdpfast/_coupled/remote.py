"""Run block operations on an executor, without resending the models for each call.

An operation is a pure function of its arguments, so any worker may run or retry it. A block's
arrays reach the workers by the first of these methods that is available:

1. A Dask client scatters them, and each call goes to the worker that stores them.
2. Workers memory-map a temporary file.
3. A worker that cannot read the file reports a cache miss, receives the arrays and caches them.
"""

import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError, Executor, Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._coupled.block_solver import BlockOperation, BlockReply, BlockRequest, BlockSolver
from cmdpfast._coupled.certifier import CoupledCertifier
from cmdpfast._coupled.dispatcher import gather_results
from cmdpfast._solvers.oracles.base import Column

MAX_CACHED_SOLVES = 2
"""A worker caches the payloads of this many solves, since it is not notified when a solve ends."""

type Payload = NDArray[np.uint64]  # a block's arrays, concatenated, each aligned to 8 bytes

_payload_cache: dict[str, dict[int, Payload]] = {}
_payload_cache_lock = threading.Lock()


class BlockHandle(NamedTuple):
    """A pickled block without its arrays, and the location of those arrays."""

    solve_id: str
    block_index: int
    pickled: bytes
    spans: list[slice]  # the bytes of each array in the payload
    path: Path | None = None
    is_scattered: bool = False  # whether the executor stores the payload


@runtime_checkable
class DaskClient(Protocol):
    """The methods of `distributed.Client` that a solve calls."""

    def scatter(self, data: list[Payload], *, hash: bool) -> list[Any]: ...  # noqa: A002

    def who_has(self, futures: list[Any]) -> dict[str, Sequence[str]]: ...

    def get_executor(self, **options: object) -> Executor: ...


def validate_executor(executor: object) -> Executor | DaskClient | None:
    if executor is None or isinstance(executor, Executor | DaskClient):
        return executor
    expected = "a concurrent.futures.Executor or a Dask client"
    raise TypeError(f"executor must be {expected}, not {executor!r}")


class RemoteDispatcher(ExitStack):
    def __init__(self, executor: Executor | DaskClient, certifier: CoupledCertifier) -> None:
        super().__init__()
        self._executor, self._blocks = executor, certifier.blocks
        self._context, self._solve_id = certifier.dispatcher.context, uuid.uuid4().hex
        self._handles: list[BlockHandle] = []
        self._executors: list[Executor] = []  # one for each block
        self._scattered: list[Any] = [None] * len(self._blocks)  # Dask's futures of the payloads

    def map_blocks(
        self, operation: BlockOperation, request: BlockRequest, columns: Sequence[Column | None]
    ) -> list[BlockReply]:
        if not self._handles:
            self._distribute_blocks()
        # A pickled call is one opaque argument, which no executor traverses.
        pairs = zip(self._handles, columns, strict=True)
        calls = [pickle.dumps((handle, operation, request, column)) for handle, column in pairs]
        results = self._submit_calls(calls, dict(enumerate(self._scattered)))
        cache_misses = [k for k, result in results.items() if result is None]
        results |= self._submit_calls(calls, {k: self._serialize_block(k)[1] for k in cache_misses})
        self._context.backend.add_work(sum(work for _, work in results.values()))
        return [reply for reply, _ in results.values()]

    def _submit_calls(self, calls: list[bytes], payloads: dict[int, Any]) -> dict[int, Any]:
        self._context.check_interrupt()
        futures: list[Future[Any]] = []
        try:
            for k, payload in payloads.items():
                futures.append(self._executors[k].submit(run_block_operation, calls[k], payload))
            return dict(zip(payloads, gather_results(futures, self._context), strict=True))
        except CancelledError as error:
            cause = "as Dask does when a worker that stores models fails"
            message = f"the executor cancelled a subproblem task, {cause}; call solve again"
            raise RuntimeError(message) from error
        finally:
            for future in futures:
                future.cancel()

    def _distribute_blocks(self) -> None:
        packed = map(self._serialize_block, range(len(self._blocks)))
        if not isinstance(self._executor, Executor):
            self._scatter_blocks(self._executor, list(packed))
            return
        directory = None
        with suppress(OSError):
            directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="cmdpfast-")))
        self._executors = [self._executor] * len(self._blocks)
        self._handles = [_write_payload(handle, payload, directory) for handle, payload in packed]

    def _scatter_blocks(self, client: DaskClient, parts: list[tuple[BlockHandle, Payload]]) -> None:
        self._scattered = client.scatter([payload for _, payload in parts], hash=False)
        for future in self._scattered:
            self.callback(future.release)
        # Without worker restrictions, the scheduler would move the arrays to any idle worker.
        locations = client.who_has(self._scattered)
        options = {"allow_other_workers": True, "pure": False}
        workers = [list(locations[future.key]) for future in self._scattered]
        self._executors = [client.get_executor(workers=names, **options) for names in workers]
        self._handles = [handle._replace(is_scattered=True) for handle, _ in parts]

    def _serialize_block(self, block_index: int) -> tuple[BlockHandle, Payload]:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(self._blocks[block_index], 5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        offsets = compute_offsets(np.array([-(-len(array) // 8) for array in arrays])).tolist()
        payload, spans = np.zeros(offsets.pop(), np.uint64), []
        for offset, array in zip(offsets, arrays, strict=True):
            spans.append(slice(8 * offset, 8 * offset + len(array)))
            payload.view(np.uint8)[spans[-1]] = array
        return BlockHandle(self._solve_id, block_index, pickled, spans), payload


def _write_payload(handle: BlockHandle, payload: Payload, directory: Path | None) -> BlockHandle:
    """If the file cannot be written, workers will request the payload."""
    if directory is not None:
        with suppress(OSError):
            payload.tofile(path := directory / str(handle.block_index))
            return handle._replace(path=path)
    return handle


def run_block_operation(call: bytes, payload: Payload | None) -> tuple[BlockReply, int] | None:
    """In a worker: the operation's reply and work count, or None if the payload is missing."""
    handle, operation, request, column = pickle.loads(call)
    payload = _load_payload(handle) if payload is None else _cache_payload(handle, payload)
    if payload is None:
        return None
    raw = payload.view(np.uint8)
    block = pickle.loads(handle.pickled, buffers=[raw[span] for span in handle.spans])
    with closing(CpuBackend()) as backend, np.errstate(all="ignore"):
        return operation(BlockSolver(block, backend, is_remote=True), request, column), backend.work


def _load_payload(handle: BlockHandle) -> Payload | None:
    with suppress(OSError):
        # On another host the path may belong to another user, and kernels do not validate input.
        if handle.path is not None and handle.path.parent.lstat().st_uid == os.getuid():
            return np.asarray(np.memmap(handle.path, np.uint64, "r"))
    return _payload_cache.get(handle.solve_id, {}).get(handle.block_index)


def _cache_payload(handle: BlockHandle, payload: Payload) -> Payload:
    payload = np.require(payload, requirements=("C", "A"))
    if not handle.is_scattered:
        with _payload_cache_lock:
            _payload_cache.setdefault(handle.solve_id, {})[handle.block_index] = payload
            while len(_payload_cache) > MAX_CACHED_SOLVES:
                del _payload_cache[next(iter(_payload_cache))]
    return payload
