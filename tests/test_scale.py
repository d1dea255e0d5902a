"""Large-model behaviour, tested on small ones: memory, 64-bit offsets, and the LP's limits."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._model.inputs import layout
from cmdpfast._solvers import occupancy_lp
from cmdpfast._solvers.column_generation import ColumnGeneration
from cmdpfast._solvers.settings import SolverSettings

STATES = 6_000


def build_episodic_terrain():
    """A grid whose far corner is terminal, and where each step costs."""
    model = gallery.terrain(225).model
    episodic_model = cf.Model.from_pairs(
        model._dynamics.matrix,
        state=model.state,
        action=model.action,
        signals={"time": np.ones(model.n_pairs), "hazard": model.signals["hazard0"]},
        initial=0,
        terminal=224,
    )
    shortest_path = cf.Problem(
        episodic_model, cf.Total(), minimize="time", subject_to=[cf.Expected("hazard", at_most=1e9)]
    )
    budget = 0.95 * cf.solve(shortest_path).achieved[0]
    return replace(shortest_path, subject_to=[cf.Expected("hazard", at_most=budget)])


def build_finite_terrain(constraint):
    return replace(gallery.terrain(225), criterion=cf.FiniteHorizon(12), subject_to=[constraint])


# Each uses different kernels: Richardson, Gauss-Seidel, a region, end components, reach flags.
PROBLEMS = {
    "garnet": lambda: gallery.garnet(STATES, 2),
    "terrain": lambda: gallery.terrain(2_500),
    "tandem": lambda: gallery.tandem(4_000),
    "average": lambda: gallery.freshness(900),
    "total": build_episodic_terrain,
    "finite": lambda: build_finite_terrain(cf.Expected("hazard0", at_most=3)),
    "reach": lambda: build_finite_terrain(cf.Reach(range(100, 130), at_most=0.2)),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_wide_offsets_give_the_same_bits(name, monkeypatch):
    narrow = cf.solve(PROBLEMS[name](), method="lagrangian", threads=2)
    monkeypatch.setattr(layout, "MAX_INT32_ENTRIES", 0)
    problem = PROBLEMS[name]()
    assert problem.model._dynamics.row_ptr.dtype == np.int64
    wide = cf.solve(problem, method="lagrangian", threads=2)
    assert wide.status == "optimal"
    assert wide.rounds > 1
    assert (wide.value, wide.bound, wide.work) == (narrow.value, narrow.bound, narrow.work)
    assert cf.verify(wide)


def build_coupled_garnets(states, constraints):
    problems = [gallery.garnet(50, constraints, seed=seed) for seed in range(states // 50)]
    first, fractions = problems[0], np.full(len(problems), 1 / len(problems))
    return cf.Coupled(
        [problem.model for problem in problems],
        first.criterion,
        counts=fractions,
        maximize=first.maximize,
        subject_to=first.subject_to,
    )


@pytest.mark.parametrize("family", [gallery.garnet, gallery.terrain, build_coupled_garnets])
def test_a_round_adds_about_a_byte_a_state(monkeypatch, family):
    problem, allocated_bytes, learn = family(STATES, 5), [], ColumnGeneration._add_columns

    def record_memory(self, *arguments):
        learn(self, *arguments)
        snapshot = tracemalloc.take_snapshot()
        allocated_bytes.append(
            sum(trace.size for trace in snapshot.traces if trace.size >= STATES / 2)
        )

    cf.solve(problem)  # so that nothing is imported or cached below
    monkeypatch.setattr(ColumnGeneration, "_add_columns", record_memory)
    tracemalloc.start()
    try:
        solution = cf.solve(problem, rtol=1e-11)
    finally:
        tracemalloc.stop()
    # Occupancies are stored for the basic columns and the latest: at most one of each per term.
    warm_up_rounds, occupancy_bytes = 12, 8 * 6
    assert len(allocated_bytes) >= warm_up_rounds + 10  # enough to show a leak of occupancies
    assert max(allocated_bytes) - allocated_bytes[warm_up_rounds] <= STATES * (
        len(allocated_bytes) - warm_up_rounds + occupancy_bytes
    )
    warm = solution._warm_start
    assert len(warm.columns) <= (SolverSettings.warm_columns_per_term + 1) * 6
    assert all(c.state_occupancy is None and c.actions.nbytes <= STATES for c in warm.columns)


@pytest.mark.parametrize(
    ("steps", "memory", "reason"),
    [(60_000, 2**60, "over HiGHS's limit of 2,147,483,647"), (1000, 2**30, "machine has 1.0 GiB")],
)
def test_an_lp_too_large_is_refused_before_any_work(steps, memory, reason, monkeypatch):
    monkeypatch.setattr(occupancy_lp, "get_memory_limit", lambda: memory)
    monkeypatch.setattr(occupancy_lp, "_run_highs", lambda *_: pytest.fail("the LP was built"))
    problem = replace(gallery.garnet(1000), criterion=cf.FiniteHorizon(steps))
    with pytest.raises(ValueError, match=f"{reason}; use method='lagrangian'"):
        cf.solve(problem, method="lp")
