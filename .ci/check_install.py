"""Solves a model with an installed cmdpfast, and checks what the package ships and imports."""

import math
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import cmdpfast as cf

package = Path(cf.__file__).parent
assert package.is_relative_to(sys.prefix), f"imported from {package}, not from the environment"
for name in ("py.typed", "_backends/cpu.pyi"):
    assert (package / name).is_file(), f"{name} is missing"
cores = [package / f"_backends/cpu{suffix}" for suffix in EXTENSION_SUFFIXES if "abi3" in suffix]
assert any(core.is_file() for core in cores), f"the abi3 extension is missing: none of {cores}"

# Two states alternate. Going fast pays 1, and costs 1 in the first and 2 in the second.
model = cf.Model.from_pairs(
    [[0, 1], [0, 1], [1, 0], [1, 0]],
    state=[0, 0, 1, 1],
    action=[0, 1, 0, 1],
    signals={"reward": [1, 0, 1, 0], "cost": [1, 0, 2, 0]},
    initial=0,
)
problem = cf.Problem(
    model, cf.Discounted(0.5), maximize="reward", subject_to=[cf.Expected("cost", at_most=2)]
)
for method in ("auto", "lp", "lagrangian"):
    solution = cf.solve(problem, method=method)
    assert solution.status == "optimal", solution
    assert math.isclose(solution.value, 5 / 3, rel_tol=1e-6), solution
    assert cf.verify(solution), solution
assert "numba" not in sys.modules, "an ordinary solve imported Numba"

# Going fast in both states costs 3, so a sure limit of 2 allows only one of them.
limit = cf.AlmostSure("cost", at_most=2)
sure = cf.solve(cf.Problem(model, cf.FiniteHorizon(2), maximize="reward", subject_to=[limit]))
assert sure.status == "optimal", sure
assert math.isclose(sure.value, 1), sure
assert "numba" in sys.modules, "Numba's kernels were not tried"
print(solution)
