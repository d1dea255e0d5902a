"""Fails on a real loss of speed, and not on a busy machine: counts, and ratios within one run."""

from dataclasses import replace

import pytest

import cmdpfast as cf
import gates
from bench.features.ring_model import get_benchmark_model
from gate_cases import CASES

# Upper limits on master rounds, on passes (matrix entries read / model entries) and, in LIMITS, on
# time in Bellman sweeps by SciPy. `PYTHONPATH=. python tests/gates.py` prints both tables afresh.
LIMITS = {
    "garnet-1": (9, 80, 180),
    "garnet-3": (14, 128, 360),
    "terrain-1": (11, 373, 990),
    "terrain-3": (24, 830, 1590),
    "tandem": (23, 136, 420),
    "inventory": (24, 19, 90),
    "average-garnet-3": (14, 210, 700),
    "average-tandem": (36, 46, 280),
    "average-inventory": (27, 26, 140),
    "average-freshness": (51, 420, 1140),
    "shuffled-terrain-1": (12, 499, 1060),
    "shuffled-two-class-queue": (9, 2394, 3220),
    "three-stations": (32, 1008, 2770),
    "birth-death": (5, 279, 1060),
    "shuffled-renewal": (24, 2067, 3420),
    "stopping": (18, 645, 1340),
    "lake": (15, 1311, 2540),
    "lake-with-ties": (2, 101, 420),
    "distant-goal": (2, 1127, 1920),
    "savings": (11, 71, 390),
    "zones": (24, 2376, 7510),
    "dense-budgets": (165, 6912, 17860),
    "finite-terrain-3": (18, 665, 2410),
    "clock-in-state": (18, 27, 270),
}
PATH_LIMITS = {
    ("infeasible", "terrain-3"): (39, 1168),
    ("infeasible", "average-tandem"): (47, 202),
    ("vertex", "terrain-3"): (29, 925),
    ("vertex", "average-tandem"): (29, 44),
    ("vertex", "lake"): (15, 1311),
    ("vertex", "finite-terrain-3"): (18, 733),
    ("frontier", "garnet-1"): (194, 3268),
    ("ratio frontier", "garnet-1"): (165, 2696),
    ("warm", "terrain-3"): (15, 438),
    ("warm", "average-freshness"): (12, 369),
}


@pytest.mark.parametrize("name", CASES)
def test_counts(name):
    solution, (max_rounds, max_passes, _) = gates.get_solution(name), LIMITS[name]
    assert solution.status == "optimal"
    assert solution.rounds <= max_rounds
    assert 0 < gates.count_passes(solution, name) <= max_passes


@pytest.mark.parametrize("name", CASES)
def test_time_against_scipy(name):
    *_, max_sweeps = LIMITS[name]
    assert gates.measure_sweep_count(name) <= max_sweeps


@pytest.mark.parametrize(("path", "name"), gates.PATH_CASES)
def test_path_counts(path, name):
    result, (max_rounds, max_passes) = gates.run_path(path, name), PATH_LIMITS[path, name]
    assert result.status == ("infeasible" if path == "infeasible" else "optimal")
    assert result.rounds <= max_rounds
    assert 0 < gates.count_passes(result, name) <= max_passes


@pytest.mark.parametrize(
    ("wear", "status", "max_rounds"), [(0, "optimal", 160), (70, "infeasible", 280)]
)
def test_rounds_with_a_budget_for_each_of_100_steps(wear, status, max_rounds):
    problem = get_benchmark_model(1000).problem("100 steps", "a budget a step")
    limits = [*problem.subject_to, cf.Expected("wear", at_least=wear)]
    solution = cf.solve(replace(problem, subject_to=limits), threads=1)
    print(f"{solution.rounds} rounds")  # noqa: T201
    assert solution.status == status
    assert cf.verify(solution)
    assert solution.rounds <= max_rounds


def test_a_cost_that_can_be_avoided_is_quick_to_refute():
    """The free actions mix slowly, but the proof needs no bias."""
    problem = get_benchmark_model(10_000).problem("Average")
    solution = cf.solve(cf.with_budget(problem, 0, -0.8), threads=1)
    passes = solution.work / get_benchmark_model(10_000).matrix.nnz
    print(f"{passes:.0f} passes")  # noqa: T201
    assert solution.conflict.violation == pytest.approx(0.8)
    assert cf.verify(solution)
    assert passes <= 1500
