"""Limits, interruption, progress, threads and the other options of `solve`."""

import itertools
import math
import os
import pickle
import pty
import subprocess
import termios
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import child
import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import runtime
from cmdpfast._core import deadline
from cmdpfast._model.inputs import layout
from guarantees import approx_value

CRITERIA = {
    "discounted": cf.Discounted(0.9),
    "total": cf.Total(),
    "average": cf.Average(),
    "finite": cf.FiniteHorizon(10),
}
every_criterion = pytest.mark.parametrize("name", CRITERIA)


def build_arrays(states):
    """Three actions a state and four outcomes each. The last of those leads to state 0."""
    rng, pairs = np.random.default_rng(0), 3 * states
    successors = rng.integers(1, states, (pairs, 4), np.int32)
    successors[:, -1] = 0
    parts = np.tile([0.5, 0.25, 0.125, 0.125], pairs), successors.ravel()
    offsets = np.arange(pairs + 1, dtype=np.int32) * 4
    signals = dict(zip(["reward", "fuel", "wear"], rng.random((3, pairs)), strict=True))
    return {
        "transitions": sp.csr_array((*parts, offsets), shape=(pairs, states)),
        "state": np.arange(pairs) // 3,
        "action": np.arange(pairs) % 3,
        "signals": signals,
        "initial": np.full(states, 1 / states),
    }


def build_problem(name, arguments):
    model = cf.Model.from_pairs(**arguments, terminal=0 if name == "total" else None)
    steps = {"total": 8, "average": 1}.get(name, 10)
    limits = [cf.Expected(signal, at_most=0.42 * steps) for signal in ("fuel", "wear")]
    return cf.Problem(model, CRITERIA[name], maximize="reward", subject_to=limits)


@cache
def get_problem(name, states=60):
    return build_problem(name, build_arrays(states))


@cache
def get_reference_solution(name):
    solution = cf.solve(get_problem(name), rtol=1e-9)
    assert solution.status == "optimal"
    assert solution.multipliers.all()
    return solution


def serialize_numbers(solution):
    numbers = [solution.value, solution.bound, solution.multipliers, solution.occupancy]
    return [np.asarray(each).tobytes() for each in numbers]


@every_criterion
def test_a_time_limit_of_zero(name, method):
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        solution = cf.solve(get_problem(name), method=method, time_limit=0)
    assert solution.status == "stopped"
    assert solution.bound >= get_reference_solution(name).value
    assert math.isnan(solution.value)
    with pytest.raises(cf.NoPolicyError, match="'stopped'"):
        _ = solution.policy
    assert cf.verify(solution)


@cache
def collect_timed_out_solutions(name, method):
    """Solve with growing time limits until one suffices, on a clock that advances per read."""
    stopped = []
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        clock = SimpleNamespace(monotonic=itertools.count().__next__)
        patch.setattr(deadline, "time", clock)
        for k in range(40):
            solution = cf.solve(get_problem(name), method=method, time_limit=int(1.4**k))
            if solution.status != "stopped":
                break
            stopped.append(solution)
    assert solution.status == "optimal"
    assert [warning.category for warning in caught] == [cf.StoppedWarning] * len(stopped)
    return stopped


@every_criterion
def test_a_time_limit_gives_a_valid_result_whenever_it_expires(name, method):
    stopped = collect_timed_out_solutions(name, method)
    assert stopped
    for solution in stopped:
        assert solution.bound >= get_reference_solution(name).value
        assert not solution.value > get_reference_solution(name).bound
        assert cf.verify(solution).faults == ()
    if method == "lagrangian":
        assert any(math.isfinite(solution.value) for solution in stopped)


@pytest.mark.parametrize(
    "name",
    list(CRITERIA),
)
def test_a_late_time_limit_gives_a_finite_gap(name):
    assert any(math.isfinite(each.gap) for each in collect_timed_out_solutions(name, "lagrangian"))


@pytest.mark.parametrize(
    ("method", "problem", "after"),
    [
        ("lp", "gallery.terrain(40_000)", 1.0),
        ("lp", "gallery.garnet(40_000)", 0.2),  # where presolve would be
        ("lp", "gallery.garnet(20_000)", 2.0),  # where HiPO's first factorisation would be
        ("lagrangian", "gallery.terrain(90_000, constraints=24, discount=0.9999)", 0.7),
    ],
)
def test_ctrl_c_ends_a_solve_and_the_next_one_works(method, problem, after):
    slow_solve = f"cf.solve(problem, method={method!r})"
    next_solve = f"print(cf.solve(gallery.two_state(), method={method!r}).status)"
    assert child.run_interrupted(f"problem = {problem}", slow_solve, next_solve, after) == "optimal"


WITHOUT_DELAY = (
    "cf._backends.runtime.PROGRESS_DELAY = 0; cf.solve(gallery.two_state(), progress={})"
)


@pytest.mark.parametrize(
    ("script", "expects_progress"),
    [
        (WITHOUT_DELAY.format(None), True),
        (WITHOUT_DELAY.format(False), False),
        ("cf.solve(gallery.two_state())", False),
    ],
    ids=["long", "refused", "short"],
)
def test_progress_on_a_terminal(script, expects_progress):
    screen, terminal = pty.openpty()
    try:
        termios.tcsetwinsize(terminal, (24, 80))
        subprocess.run(
            child.build_command(script), stderr=terminal, timeout=child.TIMEOUT, check=True
        )
        os.write(terminal, b"end")
        text = b""
        while not text.endswith(b"end"):
            text += os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
    assert b"rounds, gap" in text if expects_progress else text == b"end"


def test_no_output_off_a_terminal_unless_progress_is_requested(method, capfd, monkeypatch):
    monkeypatch.setattr(runtime, "PROGRESS_DELAY", 0)
    cf.solve(get_problem("discounted"), method=method)
    assert capfd.readouterr() == ("", "")
    assert "rounds, gap" in child.run_script(WITHOUT_DELAY.format(True)).stderr


@every_criterion
def test_a_warm_start_saves_rounds(name):
    cold = cf.solve(get_problem(name), method="lagrangian")
    for start in (cold, cold.multipliers.tolist()):
        warm = cf.solve(get_problem(name), method="lagrangian", warm_start=start)
        assert warm.value == approx_value(get_reference_solution(name).value)
        assert warm.rounds < cold.rounds


@every_criterion
@pytest.mark.parametrize("start", [[1e6, 0], [-1, -1], [math.nan, math.inf]])
def test_a_bad_warm_start_still_reaches_the_optimum(name, method, start):
    solution = cf.solve(get_problem(name), method=method, warm_start=start)
    assert solution.value == approx_value(get_reference_solution(name).value)


@every_criterion
def test_rtol_sets_the_gap(name):
    loose, tight = (cf.solve(get_problem(name), method="lagrangian", rtol=r) for r in (1e-2, 1e-10))
    assert (loose.rtol, tight.rtol) == (1e-2, 1e-10)
    assert loose.gap <= 1e-2 * loose.value
    assert tight.gap <= 1e-10 * tight.value
    assert loose.work < tight.work


@every_criterion
def test_the_same_threads_give_the_same_bits(name):
    """The model is large enough for the kernels to use several threads."""
    first, second = (cf.solve(get_problem(name, 20_000), threads=2, rtol=1e-3) for _ in range(2))
    assert serialize_numbers(first) == serialize_numbers(second)


def test_solves_from_several_threads(method):
    def solve_and_serialize(name):
        return serialize_numbers(cf.solve(get_problem(name), method=method, threads=2))

    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(solve_and_serialize, [*CRITERIA] * 2))
            == list(map(solve_and_serialize, CRITERIA)) * 2
        )


def test_solves_after_a_fork():
    script = """
        import multiprocessing
        large, small = gallery.garnet(8_000), gallery.garnet(50)
        def values():
            return cf.solve(large, threads=2, rtol=1e-3).value, cf.solve(small, method="lp").value
        before = values()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(values).get(60) == before
    """
    child.run_script(script)


@every_criterion
def test_wide_offsets_give_the_same_answer(name, method, monkeypatch):
    narrow = cf.solve(get_problem(name), method=method)
    monkeypatch.setattr(layout, "MAX_INT32_ENTRIES", 0)
    problem = build_problem(name, build_arrays(60))
    assert problem.model._dynamics.row_ptr.dtype == np.int64
    wide = cf.solve(problem, method=method)
    assert wide.value == approx_value(narrow.value)
    assert cf.verify(wide)


@pytest.mark.parametrize("name", ["discounted", "average", "finite"])
def test_shared_arrays_are_left_as_they_were(name, method):
    arguments = build_arrays(60)
    problem = build_problem(name, arguments | {"copy": False})
    assert np.shares_memory(problem.model._dynamics.successors, arguments["transitions"].indices)
    assert cf.solve(problem, method=method).value == approx_value(
        get_reference_solution(name).value
    )
    fresh = build_arrays(60)
    assert_array_equal(arguments["transitions"].indices, fresh["transitions"].indices)
    assert_array_equal(arguments["transitions"].data, fresh["transitions"].data)
    np.testing.assert_equal(arguments["signals"], fresh["signals"])


@every_criterion
def test_a_pickled_solution_still_verifies(name):
    solution = pickle.loads(pickle.dumps(get_reference_solution(name)))
    assert serialize_numbers(solution) == serialize_numbers(get_reference_solution(name))
    assert cf.verify(solution)


def format_lines(solution):
    return [" ".join(line.split()) for line in str(solution).splitlines()]


def test_printing_an_optimum():
    problem = gallery.one_state()
    limits = [*problem.subject_to, cf.Expected("reward", at_least=0, at_most=2)]
    lines = format_lines(cf.solve(replace(problem, subject_to=limits)))
    assert lines[:2] == ["optimal: maximize reward, Discounted(discount=0.0)", "value 0.5"]
    assert lines[2].startswith("bound 0.5")
    assert lines[4:] == [
        "constraint budget achieved slack multiplier",
        "cost <= 1 1 0 0.5",
        "reward 0 to 2 0.5 0.5 0",
    ]


def test_printing_a_conflict():
    lines = format_lines(cf.solve(gallery.one_state(budget=-1)))
    assert lines[0].startswith("infeasible")
    assert lines[1:5] == ["least violation 1", "", "constraint budget weight", "cost <= -1 1"]
