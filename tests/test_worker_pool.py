"""A large model's frontier and relaxations are computed on several threads at once."""

import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import worker_pool
from cmdpfast._backends.runtime import SolveContext, _CancelledError
from cmdpfast._core.deadline import Deadline
from test_related_solves import assert_curves_enclose_solves, build_infeasible_problem
from test_vertex import CRITERIA, build_problem


@pytest.fixture(autouse=True)
def treat_every_model_as_large(monkeypatch):
    monkeypatch.setattr(worker_pool, "MIN_CONCURRENT_ENTRIES", 0)


@pytest.mark.parametrize(
    ("criterion", "budget_count"), list(zip(CRITERIA, [2, 1, 2, 1], strict=True))
)
def test_a_frontier_does_not_depend_on_timing(criterion, budget_count):
    problem = build_problem(criterion, 300, budget_count, is_tied=False)
    curve, repeated = (cf.frontier(problem, rtol=3e-3, threads=3) for _ in range(2))
    serial = cf.frontier(problem, rtol=3e-3, threads=1)
    assert curve.status == "optimal"
    assert np.array_equal(curve.values, repeated.values)
    assert (curve.rounds, curve.work) == (repeated.rounds, repeated.work)
    assert 0.7 * serial.rounds < curve.rounds < 1.4 * serial.rounds
    assert 0.7 * serial.work < curve.work < 2 * serial.work
    assert_curves_enclose_solves(curve)


def test_the_frontier_of_an_equality_has_both_sides():
    problem = replace(gallery.garnet(200), subject_to=[cf.Expected("cost0", equal_to=0)])
    curve, serial = (cf.frontier(problem, rtol=1e-2, threads=count) for count in (2, 1))
    assert curve.status == "optimal"
    assert curve.budgets[[0, -1]] == pytest.approx(serial.budgets[[0, -1]])
    assert_curves_enclose_solves(curve)


def test_conflicting_other_budgets_end_a_frontier():
    problem = cf.with_budget(gallery.garnet(200, constraints=2), 1, -1)
    assert cf.frontier(problem, threads=2).status == "infeasible"


def test_a_timeout_keeps_the_samples_of_every_worker(monkeypatch):
    problem, poll = gallery.garnet(300), SolveContext.check_interrupt

    def poll_with_expiry(context):
        if context.rounds >= 15:
            context._search_deadline = Deadline(-np.inf)
        poll(context)

    with monkeypatch.context() as patch, pytest.warns(cf.StoppedWarning, match="time limit"):  # noqa: PT031
        patch.setattr(SolveContext, "check_interrupt", poll_with_expiry)
        curve = cf.frontier(problem, rtol=1e-5, threads=2, time_limit=1000)
    assert len(curve.budgets) >= 14
    assert_curves_enclose_solves(curve)


def test_concurrent_relaxations_equal_serial_ones():
    conflict, results = cf.solve(build_infeasible_problem(CRITERIA[0], 600), threads=1).conflict, []
    for count in 1, 3:
        loosening = replace(conflict, _thread_count=count).loosening
        results.append(np.array([loosening.alone, loosening.together]))
    assert np.array_equal(*results)


@pytest.mark.parametrize("cause", ["error", "cancellation"])
def test_running_jobs_stop_after_an_error_or_a_cancellation(cause):
    parent, barrier = SolveContext(thread_count=2), threading.Barrier(2, timeout=60)

    def poll_until_cancelled(context):
        barrier.wait()
        while True:
            context.check_interrupt()

    def fail_or_cancel(_context):
        barrier.wait()
        if cause == "error":
            raise ZeroDivisionError("the first error")
        parent.cancel_job()

    pool = worker_pool.WorkerPool(parent, 2)
    with closing(parent.backend), pytest.raises(Exception) as caught:  # noqa: PT011
        pool.run_independent_jobs([poll_until_cancelled, fail_or_cancel])
    assert caught.typename == ("ZeroDivisionError" if cause == "error" else "_CancelledError")


def test_a_cancellation_starts_no_pending_job():
    parent, started = SolveContext(), []

    def cancel_and_poll(context):
        parent.cancel_job()
        while True:
            context.check_interrupt()

    with closing(parent.backend), pytest.raises(_CancelledError):
        worker_pool.WorkerPool(parent, 1).run_independent_jobs([cancel_and_poll, started.append])
    assert not started


def test_the_work_before_an_error_does_not_depend_on_timing():
    parent = SolveContext(thread_count=2)

    def add_work_slowly(context):
        for _ in range(3):
            time.sleep(worker_pool.REFRESH_INTERVAL)
            context.check_interrupt()
            context.backend.add_work(1)

    pool = worker_pool.WorkerPool(parent, 2)
    jobs = [(pool.create_context(), job) for job in (add_work_slowly, lambda _: 1 / 0)]
    with pytest.raises(ZeroDivisionError):
        pool.run_jobs(jobs)
    assert parent.backend.work == 3


def test_a_conflict_is_explained_after_the_main_thread_has_ended():
    script = """
import threading
import cmdpfast as cf
from cmdpfast import gallery

def print_explanation():
    threading.main_thread().join()
    print(cf.solve(gallery.one_state(-1.0)).conflict.explain())

threading.Thread(target=print_explanation).start()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert result.stdout.startswith("No policy"), result.stderr


@pytest.mark.parametrize("threads", [1, 5])
def test_the_relaxation_of_a_single_budget_uses_every_thread_of_its_solve(threads):
    conflict, thread_counts = cf.solve(gallery.one_state(-1.0), threads=threads).conflict, set()

    def record_and_solve(context, *arguments):
        thread_counts.add(context.backend.thread_count)
        return conflict._solve(context, *arguments)

    assert replace(conflict, _solve=record_and_solve).loosening.alone == pytest.approx([1])
    assert thread_counts == {threads}


@pytest.mark.parametrize("threads", [1, 2])
def test_the_progress_of_a_frontier_has_a_shrinking_gap(monkeypatch, threads):
    gaps, record_progress = [], SolveContext.record_progress

    def record_gap(context, rounds=1, gap=None):
        if gap is not None and context.backend.thread_count == threads:  # not a worker's
            gaps.append(gap)
        record_progress(context, rounds, gap)

    monkeypatch.setattr(SolveContext, "record_progress", record_gap)
    cf.frontier(gallery.garnet(300, constraints=1), rtol=1e-4, threads=threads)
    assert 0 < gaps[-1] <= 2e-2 < gaps[0]


def test_workers_fit_in_memory_on_a_model_with_few_outcomes_per_state(monkeypatch):
    rng, state_count = np.random.default_rng(0), 5000
    state, action = np.divmod(rows := np.arange(2 * state_count), 2)
    transitions = sp.csr_array((np.ones(len(rows)), (rows, rng.permutation(state))))
    signals = {name: rng.random(len(rows)) for name in ("reward", "cost")}
    initial = np.full(state_count, 1 / state_count)
    model = cf.Model.from_pairs(
        transitions, state=state, action=action, signals=signals, initial=initial
    )
    limits = [cf.Expected("cost", at_most=4.5)]
    problem = cf.Problem(model, cf.Discounted(0.9), maximize="reward", subject_to=limits)
    # A solve takes over 500 bytes per state, so this limit fits one solve and not two.
    monkeypatch.setattr(worker_pool, "get_memory_limit", lambda: 1000 * state_count)
    curve, serial = (cf.frontier(problem, rtol=0.1, threads=count) for count in (2, 1))
    assert (curve.rounds, curve.work) == (serial.rounds, serial.work)
