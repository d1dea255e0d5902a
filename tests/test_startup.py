"""What a fresh process imports, and where it keeps Numba's compiled kernels."""

import ast
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

import child
import cmdpfast as cf

PACKAGE = Path(cf.__file__).parent


def test_a_solve_imports_only_what_it_needs():
    script = """
        import sys
        import highspy, scipy.sparse.linalg
        baseline = set(sys.modules)
        import cmdpfast as cf
        model = cf.Model.from_pairs(
            [[0.5, 0.5], [0, 1]], state=[0, 0], action=["stay", "go"], initial=0, terminal=1,
            signals={"reward": [2, 1], "cost": [1, 0]},
        )
        for criterion in cf.Discounted(0.9), cf.Total(), cf.Average(), cf.FiniteHorizon(3):
            limits = [cf.Expected("cost", at_most=1)]
            problem = cf.Problem(model, criterion, maximize="reward", subject_to=limits)
            for method in "auto", "lp", "lagrangian":
                solution = cf.solve(problem, method=method)
                assert "optimal" in str(solution) and cf.verify(solution)
        print(*set(sys.modules) - baseline)
    """
    added = set(child.run_script(script, prelude="").stdout.split())
    unneeded = [*cf._SUBMODULES, "_coupled", "_io", "_simulation", "_api.frontiers"]
    assert not added & {f"cmdpfast.{module}" for module in unneeded}
    assert not {name.partition(".")[0] for name in added} & {
        *("duckdb", "gymnasium", "llvmlite", "matplotlib", "mpi4py", "numba", "pandas"),
        *("polars", "pyarrow", "stormpy", "tqdm"),
    }
    scipy_modules = {name for name in added if name.startswith("scipy.")}
    assert all(name.startswith("scipy.sparse.") for name in scipy_modules), scipy_modules


def test_each_lazy_module_can_be_imported_first():
    script = """
        import os
        import sys
        lazy_names = "Coupled", "frontier", "read_drn", "simulate", "save", "read_csv"
        for name in *cf._SUBMODULES, *lazy_names:
            if not os.fork():
                module_count = len(sys.modules)
                assert getattr(cf, name).__name__.endswith(name)
                assert len(sys.modules) > module_count
                os._exit(0)
            assert os.wait()[1] == 0, name
    """
    child.run_script(script, prelude="import cmdpfast as cf\n")


def test_lazy_names_are_listed_and_typed():
    assert set(cf.__all__) <= set(dir(cf))
    imports = ast.walk(ast.parse((PACKAGE / "__init__.py").read_text()))
    typed = {alias.name for node in imports if type(node) is ast.ImportFrom for alias in node.names}
    assert all(hasattr(cf, name) and name in typed for name in cf.__all__)
    with pytest.raises(AttributeError, match="no attribute 'sovle'"):
        _ = cf.sovle


def test_a_second_process_compiles_nothing():
    script = """
        from dataclasses import replace
        from numba.core.event import install_recorder
        with install_recorder("numba:compile") as compilations:
            problem = gallery.two_state()
            cf.simulate(problem, cf.solve(problem).policy, episodes=2)
            cf.primal_dual.rcpo(problem, 2)
            limit = cf.CVaR(problem.subject_to[0].signal, 0.5, at_most=2)
            cf.solve(replace(problem, criterion=cf.FiniteHorizon(4), subject_to=[limit]))
        print(*{event.data["dispatcher"].__name__ for _, event in compilations.buffer})
    """
    exec(child.PRELUDE + textwrap.dedent(script), {})
    assert child.run_script(script).stdout.split() == []


@pytest.fixture(scope="module")
def read_only_install(tmp_path_factory):
    """A read-only directory with a copy of the package and no caches."""
    directory = tmp_path_factory.mktemp("installed")
    shutil.copytree(PACKAGE, directory / "cmdpfast", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    yield directory
    subprocess.run(["chmod", "-R", "u+w", directory], check=True)


def simulate_from_install(directory, home):
    """Return the cache path of the simulator's kernel, and its cache hit count."""
    script = f"""
        import os
        assert cf.__file__.startswith({str(directory)!r})
        assert not os.access(os.path.dirname(cf.__file__), os.W_OK)
        problem = gallery.one_state(budget=None)
        solution = cf.solve(problem)
        assert cf.simulate(problem, solution.policy, episodes=2).value.mean == solution.value
        stats = cf._backends.jit.rollout.run_episodes.stats
        print(stats.cache_path, stats.cache_hits.total())
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    environment |= {"HOME": str(home), "PYTHONPATH": str(directory)}
    # Root bypasses file permissions unless it drops CAP_DAC_OVERRIDE.
    launcher = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    return child.run_script(script, launcher=launcher, env=environment).stdout.split()


def test_a_read_only_install_needs_no_home(read_only_install):
    assert simulate_from_install(read_only_install, home=read_only_install) == ["None", "0"]


def test_a_read_only_install_caches_in_the_home(read_only_install, tmp_path):
    (path, hits), (_, later_hits) = (
        simulate_from_install(read_only_install, home=tmp_path) for _ in range(2)
    )
    assert Path(path).is_relative_to(tmp_path)
    assert (hits, later_hits) == ("0", "1")


def test_cached_kernel_follows_changes_in_other_files(tmp_path):
    package = tmp_path / "cmdpfast"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("*.nb[ci]"))
    header = "from cmdpfast._backends.jit.compilation import compile_kernel\n"
    kernel = "@compile_kernel\ndef compute():\n    return "
    callee = f"{header}from cmdpfast._constant import VALUE\n{kernel}"
    (package / "_constant.py").write_text("VALUE = 1")
    (package / "_callee.py").write_text(f"{callee}VALUE")
    caller = f"{header}from cmdpfast._callee import compute as inner\n{kernel}inner()"
    (package / "_caller.py").write_text(caller)

    def run_kernel():
        """Its result, and the number of cache hits."""
        script = "from cmdpfast._caller import compute as f; print(f(), f.stats.cache_hits.total())"
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        return child.run_script(script, prelude="", env=environment).stdout.split()

    assert run_kernel() == ["1", "0"]
    (package / "_unrelated.py").write_text("VALUE = 5")
    assert run_kernel() == ["1", "1"]
    (package / "_constant.py").write_text("VALUE = 2")
    assert run_kernel() == ["2", "0"]
    (package / "_callee.py").write_text(f"{callee}VALUE + 10")
    assert run_kernel() == ["12", "0"]


def test_no_kernel_uses_numbas_own_cache():
    sources = [path for path in PACKAGE.rglob("*.py") if b"cache=" in path.read_bytes()]
    assert sources == []
