"""A time limit abandons Numba's compilation, which then finishes before a fork or an exit."""

import os

import numba
import pytest

import child
from cmdpfast._backends.jit.compilation import compile_kernel
from cmdpfast._backends.runtime import run_job

KERNEL_MODULE = """
from cmdpfast._backends.jit.compilation import compile_kernel

@compile_kernel
def sum_squares(count):
    return sum([index**2 for index in range(int(count))])
"""

ABANDON_COMPILATION = """
import os
from cmdpfast._backends.runtime import run_job
from cmdpfast._core.deadline import TimeLimitError
from kernel_module import sum_squares

try:
    run_job(lambda _: sum_squares(4), time_limit=0)
except TimeLimitError:
    print("abandoned", flush=True)
"""


@pytest.fixture
def environment(tmp_path):
    """A child's environment, with `kernel_module` on its path and an empty Numba cache."""
    (tmp_path / "kernel_module.py").write_text(KERNEL_MODULE)
    path = os.pathsep.join([str(tmp_path), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    return os.environ | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}


def test_a_risk_solve_stops_at_its_time_limit_while_the_compiler_is_blocked():
    script = """
        from numba.core.compiler_lock import global_compiler_lock
        import cmdpfast._backends.jit.augmented_sweep  # the first decoration takes the lock too
        model = gallery.terrain(100).model
        limit = cf.CVaR("hazard0", 0.9, at_most=2)
        problem = cf.Problem(model, cf.FiniteHorizon(5), maximize="harvest", subject_to=[limit])
        with global_compiler_lock:
            solution = cf.solve(problem, time_limit=0.3)
        print(solution.termination_reason, bool(cf.verify(solution)))
    """
    assert child.run_script(script).stdout.split() == ["time_limit", "True"]


def test_an_abandoned_compilation_fills_the_cache_before_exit(environment):
    first = child.run_script("", ABANDON_COMPILATION, env=environment)
    assert (first.stdout.strip(), first.stderr) == ("abandoned", "")
    script = """
        from kernel_module import sum_squares
        print(sum_squares(4), sum_squares.stats.cache_hits.total())
    """
    assert child.run_script(script, "", env=environment).stdout.split() == ["14", "1"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_after_an_abandoned_compilation_can_compile(environment):
    script = f"""
        import signal
        if not os.fork():
            signal.alarm({child.TIMEOUT // 2})
            print(run_job(lambda _: sum_squares(4.0), time_limit=1000), flush=True)
            os._exit(0)
        os.wait()
    """
    process = child.run_script(script, ABANDON_COMPILATION, env=environment)
    assert process.stdout.split() == ["abandoned", "14"]


def test_a_compilation_error_reaches_a_job_with_a_time_limit():
    @compile_kernel
    def read_missing_attribute(value):
        return value.missing

    with pytest.raises(numba.TypingError, match="missing"):
        run_job(lambda _: read_missing_attribute(1), time_limit=1000)
