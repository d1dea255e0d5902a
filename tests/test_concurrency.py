"""Concurrent solves: in threads, in forked and spawned processes, and after Ctrl-C."""

import ctypes
import itertools
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import child
import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import runtime
from cmdpfast._backends.dynamics import Dynamics

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@cache
def get_problems():
    """One problem for each solver. The first is large enough for multithreaded kernels."""
    cliff, queue = gallery.cliff_walk(slip=0.1), gallery.speed_queue()
    two_state = gallery.two_state()
    objective_and_constraints = {"maximize": "reward", "subject_to": two_state.subject_to}
    return {
        "threaded": gallery.garnet(4000, constraints=2),
        "lp": gallery.garnet(40),
        "average": queue,
        "finite": cliff,
        "total": replace(cliff, criterion=cf.Total()),
        "risk": replace(cliff, subject_to=[cf.CVaR("cost", 0.8, at_most=12)]),
        "coupled": cf.Coupled(
            [two_state.model] * 2,
            two_state.criterion,
            counts=[0.25, 0.75],
            **objective_and_constraints,
        ),
    }


def solve_threaded(problem):
    return cf.solve(problem, threads=2)


def to_bytes(solution):
    assert solution.status == "optimal"
    return np.hstack([solution.value, solution.bound, solution.multipliers]).tobytes()


@cache
def get_serial_results():
    return [to_bytes(solve_threaded(problem)) for problem in get_problems().values()]


@pytest.fixture
def short_switch_interval():
    """Switch threads very often, to expose race conditions."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("short_switch_interval")
def test_threads_share_problems_that_were_never_solved():
    barrier = threading.Barrier(4, timeout=child.TIMEOUT)

    def solve_after_barrier(problem):
        barrier.wait()
        solution = solve_threaded(problem)
        assert cf.verify(solution)
        return to_bytes(solution)

    with ThreadPoolExecutor(barrier.parties) as pool:
        for problem, expected in zip(
            get_problems.__wrapped__().values(), get_serial_results(), strict=True
        ):
            assert set(pool.map(solve_after_barrier, [problem] * barrier.parties)) == {expected}


@pytest.mark.usefixtures("short_switch_interval")
def test_threads_share_a_warm_start():
    problem = get_problems()["threaded"]
    start = solve_threaded(problem)

    def solve_with_budget(budget):
        return to_bytes(cf.solve(cf.with_budget(problem, 0, budget), warm_start=start))

    with ThreadPoolExecutor(4) as pool:
        budgets = [48, 49, 51, 52]
        assert list(pool.map(solve_with_budget, budgets)) == list(map(solve_with_budget, budgets))


def test_threads_make_the_first_solves_of_a_process():
    """The threads race in the lazy imports, and in Numba's loading of its kernels."""
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from dataclasses import replace
        pair = gallery.two_state()
        tail = cf.CVaR("cost", at_most=3)
        risky = replace(pair, criterion=cf.FiniteHorizon(4), subject_to=[tail])
        jobs = [
            lambda: cf.solve(risky).value,
            lambda: cf.solve(cf.Coupled([pair.model], pair.criterion, maximize="reward")).value,
            lambda: cf.frontier(pair).values[-1],
            lambda: cf.simulate(pair, cf.solve(pair).policy, episodes=9, rng=0).value.mean,
        ] * 2
        with ThreadPoolExecutor(len(jobs)) as pool:
            assert list(pool.map(lambda job: job(), jobs)) == [job() for job in jobs]
    """
    child.run_script(script)


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_problems_and_solutions_cross_process_boundaries(start):
    expected = get_serial_results()
    with multiprocessing.get_context(start).Pool(2) as pool:
        solutions = pool.map_async(solve_threaded, get_problems().values()).get(child.TIMEOUT)
    assert list(map(to_bytes, solutions)) == expected
    assert all(map(cf.verify, solutions))


def test_a_fork_while_other_threads_solve():
    expected, stop_event = get_serial_results(), threading.Event()

    def keep_solving():
        while not stop_event.is_set():
            assert [
                to_bytes(solve_threaded(problem)) for problem in get_problems().values()
            ] == expected

    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(keep_solving) for _ in range(2)]
        try:
            for _ in range(5):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    solutions = pool.map_async(solve_threaded, get_problems().values()).get(
                        child.TIMEOUT
                    )
                assert list(map(to_bytes, solutions)) == expected
        finally:
            stop_event.set()
    assert [future.exception() for future in futures] == [None, None]


def test_a_fork_while_another_thread_fills_a_cache():
    entered, forked = threading.Event(), threading.Event()

    class BlockingAttributes:
        def __getattr__(self, name):
            entered.set()
            forked.wait(child.TIMEOUT)
            raise LookupError(name)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(Dynamics.kernels.__get__, BlockingAttributes())
        assert entered.wait(child.TIMEOUT)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked.set()
            solution = pool.apply_async(solve_new_problem).get(child.TIMEOUT)
    assert solution.status == "optimal"


def solve_new_problem():
    return solve_threaded(gallery.two_state())


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores cannot be chosen")
@pytest.mark.parametrize("threads", [7, 1000])
def test_more_threads_than_cores(threads):
    problem, cores = gallery.garnet(40_000), os.sched_getaffinity(0)
    unpinned = cf.solve(problem, threads=threads)
    os.sched_setaffinity(0, {min(cores)})  # the threads that this one starts inherit it
    try:
        pinned = cf.solve(problem, threads=threads)
    finally:
        os.sched_setaffinity(0, cores)
    assert to_bytes(pinned) == to_bytes(unpinned)
    assert pinned.value == pytest.approx(cf.solve(problem, threads=1).value, rel=1e-6)


@pytest.mark.parametrize(
    "name", ["threaded", "lp", "average", "finite", "total", "risk", "coupled"]
)
def test_cancellation_at_any_poll_leaves_the_problem_usable(name, monkeypatch):
    """Cancellation takes effect at an interrupt check, so cancel at a sample of those checks."""
    expected, problem = (
        to_bytes(solve_threaded(get_problems()[name])),
        get_problems.__wrapped__()[name],
    )
    poll, remaining_polls = runtime.SolveContext.check_interrupt, 0

    def cancel_after_countdown(context):
        nonlocal remaining_polls
        remaining_polls -= 1
        if remaining_polls < 0:
            context.cancel_job()
        poll(context)

    monkeypatch.setattr(runtime.SolveContext, "check_interrupt", cancel_after_countdown)
    for polls in itertools.chain([0], (2**k for k in itertools.count())):
        remaining_polls = polls
        with suppress(runtime._CancelledError):
            assert to_bytes(solve_threaded(problem)) == expected
            break
    assert polls > 0
    assert remaining_polls >= 0


LONG_PROBLEMS = {
    "total": "replace(gallery.cliff_walk(500, 500, slip=0.5), criterion=cf.Total())",
    "average": "gallery.terrain(90_000, constraints=24, discount=None)",
    "finite": "replace(grid, criterion=cf.FiniteHorizon(2000))",
    "risk": "replace(gallery.cliff_walk(60, 60, steps=400, slip=0.3), subject_to=[tail])",
    "coupled": "cf.Coupled([grid.model] * 8, cf.Discounted(0.99999), maximize='harvest', "
    "subject_to=[cf.Expected(c.signal, at_most=8e3 * c.at_most) for c in grid.subject_to])",
}


@pytest.mark.parametrize("name", LONG_PROBLEMS)
def test_ctrl_c_ends_each_kind_of_solve_and_the_next_one_works(name):
    setup = (
        "from dataclasses import replace; tail = cf.CVaR('cost', 0.9, at_most=300); "
        "grid = gallery.terrain(20_000, constraints=12); "
        "small = replace(gallery.cliff_walk(), subject_to=[tail]); before = cf.solve(small).value; "
        f"problem = {LONG_PROBLEMS[name]}"
    )
    follow_up = "print(cf.solve(small).value == before)"
    assert child.run_interrupted(setup, "cf.solve(problem)", follow_up) == "True"


def test_a_solve_beside_the_callers_own_highs():
    """HiGHS keeps a pool for each calling thread, refuses another size, and loses it in a fork."""
    script = """
        import multiprocessing, highspy
        def run_user_highs():
            highs = highspy.Highs()
            highs.silent()
            highs.setOptionValue("threads", 2)
            highs.addVariable(0, 1, -1)
            assert highs.run() == highspy.HighsStatus.kOk
        def run_solves():
            return [cf.solve(gallery.two_state(), method=m).status for m in ("lp", "lagrangian")]
        assert run_solves() == ["optimal"] * 2
        run_user_highs()
        assert run_solves() == ["optimal"] * 2
        run_user_highs()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(run_solves).get(100) == ["optimal"] * 2
    """
    child.run_script(script)


needs_glibc = pytest.mark.skipif(
    not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33 or later"
)


def run_endurance_script(script):
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    child.run_script(
        script, "from endurance import *\n", cwd=Path(__file__).parent, env=environment
    )


@needs_glibc
def test_consecutive_solves_leak_nothing():
    """`make endurance` makes 10,000."""
    solve_threaded(get_problems()["risk"])  # compiles its kernels, outside the child's time limit
    run_endurance_script("sys.exit(main(840))")


@needs_glibc
@pytest.mark.parametrize("leak", ["LIBC.malloc(1)", "retained.append(object())"])
def test_the_smallest_leak_is_detected(leak):
    rate = f"measure_leak_rate(lambda: ({leak}, solve_with_timeout())[1], 60)"
    run_endurance_script(f"retained = []; assert {rate} > MAX_RETAINED_BLOCKS")


def test_no_ctrl_c_is_lost_among_small_solves():
    """Small solves run inline, so the signal can arrive at any line or inside a callback."""
    script = """
        import signal, sys
        problem = gallery.garnet(4)
        def solve(k):
            return cf.solve(problem, method=["lp", "lagrangian"][k % 2]).value
        expected, lost = [solve(0), solve(1)], []
        sys.unraisablehook = lambda event: lost.append(event.object)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for k in range(1, 600):
            try:
                signal.setitimer(signal.ITIMER_REAL, k * 4e-6)
                while not lost:
                    assert solve(k) == expected[k % 2]
            except KeyboardInterrupt:
                pass
            assert not lost, lost
    """
    child.run_script(script)
