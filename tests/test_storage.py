"""Saved objects load unchanged, in this release and in every later one."""

import enum
import gzip
import json
import multiprocessing
import pickle
import re
import tracemalloc
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import cmdpfast as cf
import histories
import saved
import strategies
from cmdpfast._io.storage.kinds import KINDS
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._policies.policy import BasePolicy
from cmdpfast.risk import budget_table
from saved import (
    GROUPS,
    RICH_LABELS,
    SAVED_FILES_DIRECTORY,
    Cell,
    EditableFile,
    build_coupled_solutions,
    build_ring,
    build_workshop,
    snapshot_object,
)


@cache
def get_group(group):
    return GROUPS[group]()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("storage") / "saved.cmdp"


def assert_round_trip(obj, path, **options):
    cf.save(obj, path)
    loaded = cf.load(path, **options)
    assert snapshot_object(loaded) == snapshot_object(obj)
    return loaded


def build_large_model(states=20_000):
    rng, pairs = np.random.default_rng(0), 2 * states
    parts = rng.dirichlet(np.ones(20), pairs).ravel(), rng.integers(states, size=20 * pairs)
    return cf.Model.from_pairs(
        sp.csr_array((*parts, 20 * np.arange(pairs + 1)), shape=(pairs, states)),
        state=np.arange(states).repeat(2),
        action=np.tile([0, 1], states),
        signals={"reward": rng.random(pairs), "cost": rng.random(pairs)},
        initial=0,
    )


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("group", GROUPS)
def test_round_trip_is_bit_exact(path, group, mmap):
    for obj in get_group(group).values():
        loaded, written = assert_round_trip(obj, path, mmap=mmap), path.read_bytes()
        cf.save(loaded, path)  # overwrites the file that it may be mapped from
        assert snapshot_object(cf.load(path)) == snapshot_object(loaded) == snapshot_object(obj)
        assert len(path.read_bytes()) <= len(written) + 200


@pytest.mark.parametrize("mmap", [False, True])
def test_loaded_solution_behaves_like_the_original(path, mmap):
    statuses = set()
    for original in get_group("solutions").values():
        loaded = assert_round_trip(original, path, mmap=mmap)
        statuses.add(loaded.status)
        assert cf.verify(loaded)
        assert str(loaded) == str(original)
        if np.isnan(original.value):
            continue
        assert loaded.occupancy == pytest.approx(original.occupancy, rel=1e-9)
        assert cf.solve(loaded.problem, rtol=original.rtol, warm_start=loaded).status == "optimal"
        clock = {"steps": 9} if original.problem.criterion == cf.Average() else {}
        runs = [
            cf.simulate(s.problem, s.policy, episodes=20, rng=1, **clock)
            for s in (original, loaded)
        ]
        assert str(runs[0]) == str(runs[1])
    assert statuses == set(cf.Status)


def test_incorrect_value_loads_and_fails_verification(path):
    original = get_group("solutions")["discounted"]
    assert not cf.verify(assert_round_trip(replace(original, value=original.value + 1), path))


def test_loaded_frontiers_and_conflicts_solve_again(path):
    curve, surface = (
        assert_round_trip(get_group("frontiers")[name], path) for name in ("curve", "surface")
    )
    assert len(curve.budgets) > 1
    assert curve.at(curve.budgets[1]).value == pytest.approx(curve.values[1])
    assert surface.at(*(b[-1] for b in surface.budgets)).value == pytest.approx(
        surface.values[-1, -1]
    )
    conflict = assert_round_trip(get_group("solutions")["infeasible"], path).conflict
    assert cf.solve(conflict.mended()).status == "optimal"


@given(
    st.one_of(
        strategies.draw_discounted_problems(),
        strategies.draw_average_problems(strategies.get_multichain_graph_generator()),
        strategies.draw_total_problems(must_end=False, reach=True),
        strategies.draw_total_problems(must_end=True),
        strategies.draw_finite_horizon_problems(reach=True),
    ),
    st.sampled_from(["lp", "lagrangian"]),
)
def test_random_solutions(path, problem_spec, method):
    arguments = {
        name: part for name, part in problem_spec.items() if name not in ("tiny", "exact_limits")
    }
    check_solution(cf.Problem(problem_spec["tiny"].model(), **arguments), path, method=method)


@pytest.mark.parametrize("criterion", ["finite", "discounted", "total"])
@pytest.mark.parametrize("seed", range(2))
def test_random_solutions_with_risks(path, seed, criterion):
    check_solution(histories.draw_problem(seed, "whole", criterion)[0], path, rtol=0.1)


def check_solution(problem, path, **options):
    with warnings.catch_warnings(action="ignore", category=cf.StoppedWarning):
        solution = cf.solve(problem, **options)
    assert cf.verify(assert_round_trip(solution, path, mmap=True))


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.fractions(),
    st.dates(),
    st.floats(width=32).map(np.float32),
    st.integers(-5, 5).map(np.int16),
    st.floats().map(np.float64),
    st.text("ab").map(np.str_),
)


NESTED = st.recursive(ATOMS, lambda part: st.lists(part, max_size=3).map(tuple), max_leaves=5)


@given(st.lists(NESTED, min_size=1, max_size=5))
def test_labels_keep_their_types(path, labels):
    model = build_ring(list({(label,): (label,) for label in labels}.values()))
    assert repr(assert_round_trip(model, path).state_labels) == repr(model.state_labels)


def test_labels_of_thousands_of_digits(path):
    cf.save(build_ring([10**5000, 0]), path)
    assert cf.load(path).state_labels == (10**5000, 0)


@pytest.mark.parametrize("name", ["labels", "cells"])
def test_a_named_tuple_keeps_its_name_and_fields(path, name):
    original = get_group("models")[name]
    model = pickle.loads(pickle.dumps(assert_round_trip(original, path)))
    position = [type(label) for label in original.state_labels].index(Cell)
    label, original_label = model.state_labels[position], original.state_labels[position]
    assert (label, label.row, repr(label)) == (
        original_label,
        original_label.row,
        repr(original_label),
    )
    assert label._replace(row=9) == original_label._replace(row=9)
    assert label._asdict() == original_label._asdict()
    assert model._get_state_index(original_label) == original._get_state_index(label) == position


def test_arrays_in_the_other_byte_order(path):
    state, action = np.array([0, 0], ">i2"), np.array(["a", "bé"], ">U2")
    cf.save(
        cf.Model.from_pairs([[1], [1]], state=state, action=action, signals={}, initial=0), path
    )
    assert cf.load(path).action.tolist() == ["a", "bé"]


class Colour(enum.IntEnum):
    RED = 7


@dataclass(frozen=True, eq=False)
class Unique:
    number: int


def test_labels_of_users_own_classes_still_find_their_states(path):
    pd = pytest.importorskip("pandas")
    plain = Colour.RED, enum.StrEnum("Mode", ["on"]).on, pd.Timestamp("2021-01-01", tz="CET")
    labels = *RICH_LABELS, *plain, pd.Timedelta(hours=1), *enum.Flag("Bits", "A B")
    policy = cf.Policy(build_ring(labels), np.ones(len(labels)))
    cf.save(policy, path)
    loaded = pickle.loads(pickle.dumps(assert_round_trip(cf.load(path), path)))
    assert [loaded.start(0).act(label) for label in labels] == list(labels)
    rich = loaded.model.state_labels[: len(RICH_LABELS)]
    assert (repr(rich), list(map(str, rich))) == (repr(RICH_LABELS), list(map(str, RICH_LABELS)))
    assert (rich[-2].count, rich[-2].last.name, rich[-2].last.value) == (2, "UP", (0, 1))
    assert (
        cf.load(SAVED_FILES_DIRECTORY / "version1" / "rich_labels.cmdp")["ring"].state_labels
        == RICH_LABELS
    )


def test_the_bins_and_periods_of_pandas_still_find_their_states(path):
    pd = pytest.importorskip("pandas")
    labels = *pd.cut([0.2, 0.7], 2), *pd.cut([1], [0, 5]), (pd.Period("2021-03"), "low")
    cf.save(cf.Policy(build_ring(labels), np.ones(len(labels))), path)
    loaded = assert_round_trip(cf.load(path), path)
    assert [loaded.start(0).act(label) for label in labels] == list(labels)
    assert loaded.model.state_labels[2].right == 5


class CustomPolicy(cf.Policy):
    pass


def nest_object(obj, wrap, depth):
    return nest_object(wrap(obj), wrap, depth - 1) if depth else obj


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: build_ring([0, (1, range(2))]), TypeError, r"label range\(0, 2\) cannot be saved"),
        (
            lambda: build_ring([Unique(1)]),
            TypeError,
            "its type is Unique and no loaded value would equal it",
        ),
        (lambda: build_ring([nest_object(0, lambda x: (x,), 51)]), ValueError, "depth limit of 50"),
        (
            lambda: nest_object(build_workshop(), lambda x: [x], 60),
            ValueError,
            "nesting depth exceeds the limit of 50",
        ),
        (lambda: {"note": "text"}, TypeError, "type str cannot be saved"),
        (
            lambda: CustomPolicy(build_ring([0]), [1]),
            TypeError,
            "type CustomPolicy cannot be saved",
        ),
        (
            lambda: replace(get_group("solutions")["discounted"], achieved=np.zeros(5)),
            ValueError,
            r"Solution cannot be saved.*achieved has shape \(5,\)",
        ),
    ],
)
def test_failed_save_preserves_the_existing_file(tmp_path, make, error, message):
    (target := tmp_path / "old").write_bytes(b"old")
    with pytest.raises(error, match=message):
        cf.save(make(), target)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_coupled_solution_round_trip(path):
    solutions = build_coupled_solutions()
    cf.save(solutions, path)
    for name, loaded in cf.load(path, mmap=True).items():
        original = solutions[name]
        assert cf.verify(loaded), name
        assert repr(saved.collect_public_values(loaded)) == repr(
            saved.collect_public_values(original)
        ), name
        assert str(loaded) == str(original), name
    assert all(map(cf.verify, cf.load(SAVED_FILES_DIRECTORY / "version1" / "fleets.cmdp").values()))
    edited = EditableFile(path.read_bytes())
    edited.get_last_record("fleet policy")["sizes"] = [1]
    path.with_name("bad").write_bytes(bytes(edited))
    with pytest.raises(cf.FormatError, match="sizes must sum to the model count 2"):
        cf.load(path.with_name("bad"))


def test_coupled_problem_and_policies_round_trip(path):
    solution = cf.solve(get_group("others")["fleet"])
    loaded = assert_round_trip({"fleet": solution.problem, "policies": solution.policies}, path)
    coupled_problem = loaded["fleet"]
    values = [
        cf.evaluate(coupled_problem.problem(n), p).value for n, p in loaded["policies"].items()
    ]
    assert coupled_problem.counts @ values == pytest.approx(solution.value)


def test_shared_objects_are_stored_once(path):
    model, limit = build_workshop(), cf.AlmostSure("cost", at_most=9)
    problem = cf.Problem(model, cf.FiniteHorizon(3), maximize="reward", subject_to=[limit])
    table, other = budget_table(problem), cf.with_signals(model, {"wear": np.ones(5)})
    one, two, changed = assert_round_trip([table.policy(9), table.policy(6), other], path)
    assert one.model is two.model
    assert one._tables[0] is two._tables[0]
    assert changed._dynamics is one.model._dynamics
    kinds = [record["kind"] for record in EditableFile(path.read_bytes()).objects]
    assert [kinds.count(kind) for kind in ("transitions", "model", "signal")] == [1, 2, 5]


def test_a_mapped_model_solves_without_a_copy(path):
    def solve_model(model):
        limit = cf.Expected("cost", at_most=4.5)
        return cf.solve(
            cf.Problem(model, cf.Discounted(0.9), maximize="reward", subject_to=[limit])
        )

    def measure_peak_memory(job):
        tracemalloc.start()
        try:
            return job(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    cf.save(model := build_large_model(), path)
    size, (original, solving) = path.stat().st_size, measure_peak_memory(lambda: solve_model(model))
    assert measure_peak_memory(lambda: cf.load(path))[1] > size
    solution, both = measure_peak_memory(lambda: solve_model(cf.load(path, mmap=True)))
    assert both < solving + size / 10
    assert (solution.status, solution.value) == ("optimal", original.value)


def test_a_compressed_file(path):
    cf.save(model := build_workshop(), path)
    (packed := path.with_suffix(".gz")).write_bytes(gzip.compress(path.read_bytes()))
    assert snapshot_object(cf.load(packed)) == snapshot_object(model)
    with pytest.raises(ValueError, match="cannot be memory-mapped"):
        cf.load(packed, mmap=True)
    with pytest.raises(cf.FormatError, match="increase max_bytes"):
        cf.load(packed, max_bytes=100)


def test_objects_pickle_to_another_process(path):
    objects = {group: get_group(group) for group in GROUPS}
    loaded = assert_round_trip(objects, path, mmap=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for sent in objects, loaded:
            assert snapshot_object(pool.submit(dict, sent).result()) == snapshot_object(objects)
        assert pool.submit(cf.verify, loaded["solutions"]["reach"]).result()


def test_every_policy_class_is_serializable():
    def find_leaf_classes(kind):
        subclasses = [k for k in kind.__subclasses__() if k.__module__.startswith("cmdpfast")]
        return {leaf for k in subclasses for leaf in find_leaf_classes(k)} or {kind}

    assert find_leaf_classes(BasePolicy) <= {kind.object_type for kind in KINDS}


def test_every_dataclass_field_is_serialized():
    """A class that gains a field needs a new format version, or a reason to be listed here."""
    field_count_differences = {
        "names": -1,  # state labels are in one of two fields
        "model": -1,  # the input pairs take two fields
        "time-varying transitions": 4,  # the rows and entries are those of its steps
        "clock": 3,  # unit, discount and exact are unused
        "conflict": 4,  # the solver, its threads, whether it is least violating or deterministic
        "fleet conflict": 5,  # those four, and the problem
        "solution": 3,  # the occupancy is recomputed; the warm start and the solver are omitted
        "fleet solution": 7,  # those three, the brackets, the threads and two solvers
        "fleet certificate": 1,  # it never has a tree
        "risk certificate": 6,  # the inherited fields are stored in its covers
        "interval policy": -4,  # its running sum and its table take three fields each
        "envelope certificate": 8,  # the inherited fields are unused, except the weights
        "factored transitions": -2,  # its five factored fields replace the three of the entries
        "factored values": 1,  # the thread pool
    }
    for kind in KINDS:
        if is_dataclass(kind.object_type):
            assert len(fields(kind.object_type)) - len(kind.codecs) == field_count_differences.get(
                kind.name, 0
            ), kind.name


def test_the_manual_specifies_every_kind_and_field():
    manual = (Path(__file__).parent.parent / "docs/saved-format.md").read_text(encoding="utf-8")
    for kind in KINDS:
        rows = "".join(re.findall(rf"^\| `{kind.name}` \|.*\n(?:\| \|.*\n)*", manual, re.MULTILINE))
        assert rows, kind.name
        assert [name for name in kind.codecs if f"`{name}`" not in rows] == [], kind.name


# The files below were written once. They and their values must never change.


def test_reference_files_contain_every_kind():
    records = [
        r
        for file in SAVED_FILES_DIRECTORY.glob("*/*.cmdp")
        for r in EditableFile(file.read_bytes()).objects
    ]
    assert {record["kind"] for record in records} == {kind.name for kind in KINDS}


def has_estimated_occupancy(obj):
    if type(obj) is not cf.Solution or np.isnan(obj.value):
        return False
    return isinstance(obj.problem.criterion, cf.Discounted) and has_interval_policy(obj.policy)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "file",
    sorted(SAVED_FILES_DIRECTORY.glob("*/*.cmdp")),
    ids=lambda file: f"{file.parent.name}/{file.name}",
)
def test_files_of_every_format_version_keep_their_values(file, mmap):
    expected = json.loads(file.with_suffix(".json").read_text(encoding="utf-8"))
    loaded = cf.load(file, mmap=mmap)
    assert list(loaded) == list(expected)
    for name, obj in loaded.items():
        actual = saved.collect_public_values(obj)
        if has_estimated_occupancy(obj):  # which is not stored, and may become more accurate
            del expected[name]["occupancy"]
            (low, high), reward = obj.brackets[0], obj.problem.model.signals["reward"]
            assert low * (1 - 5e-4) <= obj.occupancy @ reward <= high * (1 + 5e-4)
        assert {key: actual[key] for key in expected[name]} == {
            key: value if isinstance(value, str) else pytest.approx(value, 1e-9, nan_ok=True)
            for key, value in expected[name].items()
        }, name
        assert not isinstance(obj, cf.Solution) or cf.verify(obj)


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_an_earlier_file_has_no_reason_for_a_stop(version):
    solutions = cf.load(SAVED_FILES_DIRECTORY / version / "solutions.cmdp").values()
    outcomes = {(solution.status, solution.termination_reason) for solution in solutions}
    converged = {(status, "converged") for status in ("optimal", "infeasible", "unbounded")}
    assert outcomes == {("stopped", None), *converged}
