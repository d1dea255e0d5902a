"""A fresh process that imports the package, then builds, solves and prints the README's model.

The peer is a fresh process that runs `import scipy.sparse.linalg, highspy`. Each is timed from its
start to its exit. All modules have their bytecode, as they do after `pip install`.
"""

import compileall
import subprocess
import sys
from pathlib import Path

import cmdpfast as cf
from bench.ratios import record_ratio
from bench.settings import SIZE_DIVISOR
from bench.timing import Job, time_interleaved

BASELINE = "import scipy.sparse.linalg, highspy"
FIRST_SOLVE = """
import sys
import cmdpfast as cf
model = cf.Model.from_pairs(
    [[0.7, 0.3], [1.0, 0.0], [0.0, 1.0], [1.0, 0.0]],
    state=[0, 0, 1, 1],
    action=["fast", "slow", "slow", "repair"],
    signals={"profit": [10, 4, 1, -3], "fuel": [3, 1, 1, 0]},
    initial=0,
)
budgets = [cf.Expected("fuel", at_most=40)]
print(cf.solve(cf.Problem(model, cf.Discounted(0.95), maximize="profit", subject_to=budgets)))
assert "numba" not in sys.modules
"""


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True)


def check_output(output):
    assert output.startswith("optimal")
    assert "value  126.705" in output


def test_first_solve(benchmark):
    assert compileall.compile_dir(Path(cf.__file__).parent, quiet=1)
    timed_jobs = {
        "ours": Job(run_script, lambda: FIRST_SOLVE, check_output),
        "baseline": Job(run_script, lambda: BASELINE),
    }
    seconds = time_interleaved(benchmark, timed_jobs, max(15 // SIZE_DIVISOR, 3), timeout=30)
    measure = "import and first solve, over importing SciPy's solvers and highspy"
    record_ratio(benchmark, measure, seconds["ours"], seconds["baseline"], at_most=1.5)
