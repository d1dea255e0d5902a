"""Coupled problems on executors: the same answers, and the models sent only once."""

import multiprocessing
import pickle
import tempfile
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._coupled import model_block, remote
from coupled_reference import CRITERIA, check_solution, draw_coupled_problem

WORKERS = 2
shared_criteria = pytest.mark.parametrize("criterion", CRITERIA[:3], ids=lambda c: type(c).__name__)
multiple_blocks = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(model_block, "TARGET_BLOCK_ENTRIES", 70)


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    # Work stealing moves blocks depending on load, which would distort the byte counts.
    with pytest.importorskip("dask").config.set({"distributed.scheduler.work-stealing": False}):
        cluster = distributed.LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
        )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def large(monkeypatch):
    """A coupled problem of four blocks that takes many rounds, and the bytes of its arrays."""
    monkeypatch.setattr(model_block, "TARGET_BLOCK_ENTRIES", 250_000)
    problems = [gallery.garnet(2500, constraints=3, seed=seed) for seed in range(10)]
    limits = [cf.Expected(c.signal, at_most=10 * c.upper) for c in problems[0].subject_to]
    models, first = [problem.model for problem in problems], problems[0]
    coupled = cf.Coupled(models, first.criterion, maximize=first.maximize, subject_to=limits)
    assert len(model_block.partition_models(coupled)) == 4
    return coupled, sum(
        12 * model._dynamics.entry_count + 4 * 8 * model.n_pairs for model in models
    )


class ByteCountingExecutor(Executor):
    """Counts the bytes that another executor has to carry, both ways."""

    def __init__(self, executor):
        self.executor, self.sizes = executor, []

    def submit(self, function, /, *arguments):
        self.sizes.append(len(pickle.dumps((function, arguments))))
        future = self.executor.submit(function, *arguments)
        future.add_done_callback(lambda done: self.sizes.append(len(pickle.dumps(done.result()))))
        return future


class FakeExecutor(Executor):
    """Returns a future for each call, in the state that `complete_future` sets."""

    def __init__(self, complete_future):
        self.complete_future = complete_future

    def submit(self, function, /, *arguments):
        self.complete_future(future := Future(), lambda: function(*arguments))
        return future


def get_fingerprint(solution):
    return solution.value, solution.bound, *solution.multipliers, solution.rounds


@shared_criteria
@multiple_blocks
def test_a_thread_pool(criterion):
    members, coupled = draw_coupled_problem(0, criterion, tightness=0.95)
    with ThreadPoolExecutor(WORKERS) as pool:
        solution = cf.solve(coupled, executor=pool)
        assert pool._threads
    check_solution(members, solution)
    assert get_fingerprint(solution) == get_fingerprint(cf.solve(coupled))


@shared_criteria
@pytest.mark.parametrize("tightness", [0.95, 0.4])
@multiple_blocks
def test_a_process_pool(processes, criterion, tightness):
    members, coupled = draw_coupled_problem(0, criterion, tightness=tightness)
    check_solution(members, cf.solve(coupled, executor=processes))


@shared_criteria
@multiple_blocks
def test_dask_is_bit_identical_to_a_process_pool(processes, client, criterion):
    members, coupled = draw_coupled_problem(1, criterion, tightness=0.95)
    expected = get_fingerprint(cf.solve(coupled, executor=processes))
    for executor in client, client.get_executor():
        solution = cf.solve(coupled, executor=executor)
        check_solution(members, solution)
        assert get_fingerprint(solution) == expected


def test_a_process_pool_is_never_sent_the_models(large, processes, monkeypatch, tmp_path):
    (coupled, size), counting_executor, stored = large, ByteCountingExecutor(processes), []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = remote._write_payload
    monkeypatch.setattr(
        remote, "_write_payload", lambda *a: stored.append(a[1].nbytes) or store(*a)
    )
    solution = cf.solve(coupled, executor=counting_executor)
    assert solution.status == "optimal"
    assert solution.rounds >= 6
    assert size < sum(stored) < 1.1 * size
    assert sum(counting_executor.sizes) < 0.15 * size
    assert not list(tmp_path.iterdir())


def test_workers_without_a_shared_directory_cache_payloads(large, processes, monkeypatch, tmp_path):
    (coupled, size), counting_executor = large, ByteCountingExecutor(processes)
    expected = cf.solve(coupled, executor=processes)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    solution = cf.solve(coupled, executor=counting_executor)
    assert get_fingerprint(solution) == get_fingerprint(expected)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
        cf.solve(coupled, executor=(counting_executor := ByteCountingExecutor(one)))
    assert size < sum(counting_executor.sizes) < 1.25 * size


@multiple_blocks
def test_a_worker_caches_only_the_latest_solves(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(remote, "_payload_cache", {})
    inline_executor = FakeExecutor(lambda future, call: future.set_result(call()))
    for seed in range(3):
        members, coupled = draw_coupled_problem(seed, CRITERIA[0])
        check_solution(members, cf.solve(coupled, executor=inline_executor))
    assert len(remote._payload_cache) == 2


def test_dask_is_sent_the_models_once(large, client, monkeypatch):
    """Counts what the sockets of this process carry; the scheduler runs in it too."""
    from distributed.comm.tcp import TCP

    (coupled, size), written, write = large, [], TCP.write

    async def counting(*arguments, **options):
        written.append(await write(*arguments, **options))
        return written[-1]

    def count_worker_transfer_bytes():
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    before = count_worker_transfer_bytes()
    monkeypatch.setattr(TCP, "write", counting)
    solution = cf.solve(coupled, executor=client)
    assert solution.status == "optimal"
    assert solution.rounds >= 6
    # Once to the scheduler and once on to a worker, with every round's messages.
    assert size < sum(written) < 2 * 1.25 * size
    assert count_worker_transfer_bytes() - before < 0.01 * size
    assert cf.verify(solution)


@multiple_blocks
def test_a_workers_error_reaches_the_caller(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    broken = FakeExecutor(lambda future, _: future.set_exception(MemoryError("out of memory")))
    with pytest.raises(MemoryError, match="out of memory"):
        cf.solve(draw_coupled_problem(0, CRITERIA[0])[1], executor=broken)
    assert not list(tmp_path.iterdir())


def test_a_cancelled_step_is_explained():
    lossy = FakeExecutor(
        lambda future, _: future.cancel() and future.set_running_or_notify_cancel()
    )
    with pytest.raises(RuntimeError, match="a worker that stores models fails"):
        cf.solve(draw_coupled_problem(0, CRITERIA[0])[1], executor=lossy)


@pytest.mark.parametrize("answered", [0, 14])
@multiple_blocks
def test_time_limit_stops_waiting_for_a_blocked_executor(answered):
    call_indices = iter(range(answered))
    blocked = FakeExecutor(
        lambda future, call: next(call_indices, None) is None or future.set_result(call())
    )
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        solution = cf.solve(
            draw_coupled_problem(0, CRITERIA[1])[1], executor=blocked, time_limit=0.2
        )
    assert np.isfinite(solution.bound)
    assert cf.verify(solution)


@pytest.mark.parametrize(
    ("criterion", "options", "message"),
    [
        (cf.Total(), {}, "Total treats"),
        (CRITERIA[0], {"method": "lp"}, "method='lp' treats"),
        (CRITERIA[0], {"vertex": True}, "vertex=True treats"),
    ],
)
def test_options_incompatible_with_executor(criterion, options, message):
    with pytest.raises(ValueError, match=message):
        cf.solve(draw_coupled_problem(0, criterion)[1], executor=FakeExecutor(None), **options)


def test_invalid_executor_type():
    with pytest.raises(TypeError, match="executor must be"):
        cf.solve(draw_coupled_problem(0, CRITERIA[0])[1], executor=4)
