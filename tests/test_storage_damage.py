"""A corrupt or edited file is rejected, with the location and the cause, or loads a valid object.

CMDPFAST_EXAMPLES sets how long the fuzzing runs.
"""

import os
import pickle
import random
import tracemalloc
import warnings
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast._policies.policy import BasePolicy
from saved import GROUPS, SAVED_FILES_DIRECTORY, EditableFile, encode_header, snapshot_object

EXAMPLES = int(os.environ.get("CMDPFAST_EXAMPLES", "60"))


@cache
def load_samples():
    files = [SAVED_FILES_DIRECTORY / "version1" / f"{group}.cmdp" for group in GROUPS]
    return {name: obj for file in files for name, obj in cf.load(file).items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "bad.cmdp"


@cache
def serialize_sample(name, path):
    cf.save(load_samples()[name], path)
    return path.read_bytes()


def load_bytes(data, path, **options):
    path.unlink(missing_ok=True)  # it may still be mapped
    path.write_bytes(bytes(data))
    return cf.load(path, **options)


def assert_rejected(data, path, message):
    for mmap in False, True:
        with pytest.raises(cf.FormatError, match=message) as caught:
            load_bytes(data, path, mmap=mmap)
        assert str(caught.value).startswith(str(path))


def test_a_file_made_from_the_specification_opens(path):
    loaded = load_bytes(EditableFile(serialize_sample("cvar", path)), path)
    assert snapshot_object(loaded) == snapshot_object(load_samples()["cvar"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "byte 0: the file is truncated"),
        (b"@type: MDP\n", "byte 0: not a cmdpfast.save file"),
        (pickle.dumps([1]), "not a cmdpfast.save file"),
        (encode_header("anything", 7), "format version 7 is newer than version 6.*upgrade"),
        (encode_header("{}", 0), "format version 0 is unknown"),
        (encode_header("{"), "the header: invalid JSON"),
        (encode_header("[" * 100_000), "the header: invalid JSON"),
        (encode_header('{"objects": [NaN], "arrays": []}'), "invalid JSON"),
        (encode_header('{"objects": []}'), "the header: expected the lists"),
        (encode_header('{"objects": [], "arrays": []}'), "the last object"),
        (encode_header('{"objects": [{"kind": "average"}], "arrays": []}'), "is of kind 'average'"),
        (
            encode_header('{"objects": [{"kind": "os.system"}], "arrays": []}'),
            "unknown kind 'os.system'",
        ),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_invalid_headers_are_rejected(path, data, message):
    assert_rejected(data, path, message)


def test_a_file_of_any_other_length(path):
    data = serialize_sample("workshop", path)
    for length in [*range(30), *range(30, len(data), 29), len(data) - 1]:
        assert_rejected(data[:length], path, "truncated")
    assert_rejected(data + b"\0", path, "trailing bytes after the arrays")


def test_bit_flip_is_detected_outside_padding(path):
    data, rng, detected_count = serialize_sample("timed", path), random.Random(0), 0
    for position in [*range(24), *rng.sample(range(len(data)), 300)]:
        changed = bytearray(data)
        changed[position] ^= 1 << rng.randrange(8)
        try:
            assert snapshot_object(load_bytes(changed, path)) == snapshot_object(
                load_samples()["timed"]
            )
        except cf.FormatError:
            detected_count += 1
    assert detected_count > 200


def test_corrupt_large_array_reports_a_checksum_mismatch(path):
    options = {"state": np.zeros(50_000, int), "action": np.arange(50_000), "initial": 0}
    cf.save(cf.Model.from_pairs(np.ones((50_000, 1)), signals={}, **options), path)
    data = path.read_bytes()
    for position in range(10_001, len(data), 200_000):
        changed = bytearray(data)
        changed[position] ^= 64
        assert_rejected(changed, path, r"array \d+, from byte [\d,]+: checksum mismatch")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": [2**40]}, "the file is truncated"),
        ({"shape": [2**62, 2**62, 0]}, ".* not a valid shape"),
        ({"shape": [-1]}, ".* not a valid shape"),
        ({"type": "object"}, "unknown type 'object'"),
        ({"type": "text99999999"}, "the file is truncated"),
        ({"offset": 0}, "offset .* must be"),
    ],
)
def test_array_entry_is_validated_before_allocation(path, entry, message):
    file = EditableFile(serialize_sample("workshop", path))
    file.entry_overrides[2] = entry
    tracemalloc.start()
    try:
        assert_rejected(file, path, f"array 2: {message}")
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("sample", "kind", "field", "position", "value", "message"),
    [
        ("workshop", "transitions", "next_states", 2, 3, r"next_states\[2\] is 3, not from 0 to 2"),
        ("workshop", "transitions", "next_states", 2, -1, r"next_states\[2\] is -1"),
        ("workshop", "transitions", "row_starts", 1, 0, "row_starts does not increase"),
        ("workshop", "transitions", "row_starts", -1, 99, "row_starts must run from 0 to 9"),
        ("workshop", "transitions", "state_starts", 0, 1, "state_starts must run from 0"),
        ("workshop", "transitions", "probabilities", 2, np.nan, "row 1 has a probability of nan"),
        ("workshop", "transitions", "probabilities", 0, 0.75 + 1e-9, "of row 0 sum to"),
        ("workshop", "signal", "by_row", 1, np.inf, "by_row is not finite at index 1"),
        ("workshop", "model", "initial", 0, 1, "of initial sum to 1.25"),
        ("workshop", "model", "terminal", 0, True, "state 0 is terminal, but has a transition"),
        ("workshop", "model", "pair_states", 0, 7, "pair 0 has state 7"),
        ("workshop", "model", "pair_actions", 0, "mend", "is duplicated"),
        ("workshop", "model", "pair_of_row", 0, 0, "row 0 maps to a pair of another state"),
        ("workshop", "model", "pair_of_row", 0, 3, "duplicate pair index"),
        ("workshop", "model", "pair_of_row", 0, -1, "pair_of_row is -1 in state"),
        ("workshop", "model", "pair_of_row", 0, 5, "not from 0 to 5"),
        ("twins", "signal", "by_outcome", 0, 9, "not the mean of by_outcome"),
        ("twins", "signal", "by_row", -1, 9, "is nonzero in a terminal state"),
        ("integers", "integer labels", "values", 0, 30, "has a duplicate label"),
        ("discounted", "stationary policy", "rows", -1, 5, "is 5, not from 0 to 4"),
        ("discounted", "stationary policy", "rows", -1, 3, "does not increase|no row"),
        ("collection", "stationary policy", "probabilities", 0, 0.5, "of state 0 sum to"),
        ("nested", "mixed policy", "weights", 0, -1, "is not from 0 to 1"),
        ("nested", "two-phase policy", "switch", 2, 0.5, r"switch\[2\]"),
        ("timed", "timed policy", "step_starts", 1, 1, "does not increase|no row"),
        ("spectral", "intervals", "values", 0, 2, "out-of-range action for state 0"),
        ("spectral", "intervals", "lengths", 0, 0, "lengths is 0 at index 0"),
        ("spectral", "tabled policy", "windows", 1, 2**60, "table 0 covers"),
        ("spectral", "tabled policy", "windows", 0, 999, "requires low <= high"),
        ("spectral", "spectrum", "first_heights", 0, 9, "integral is"),
        ("chance", "levelled policy", "window", 1, 999, "table 0 covers"),
        ("chance", "intervals", "values", 0, 7, "sum to"),
        ("curve", "frontier", "budgets", 0, 1e9, "budgets decreases"),
    ],
)
def test_an_edited_array(path, sample, kind, field, position, value, message):
    file = EditableFile(serialize_sample(sample, path))
    file.arrays[np.ravel(file.get_last_record(kind)[field])[0]].flat[position] = value
    assert_rejected(file, path, rf"object \d+ \(.*\): .*({message})")


@pytest.mark.parametrize(
    ("sample", "kind", "changes", "message"),
    [
        ("workshop", "model", {"colour": 1}, "the field 'colour' is unknown"),
        ("workshop", "model", {"initial": 0}, "'initial': array 0 is 1-D int32, but must be"),
        ("workshop", "model", {"names": 0}, "'names': object 0 is of kind 'transitions'"),
        ("workshop", "model", {"names": 99}, "99 is not the index of an earlier object"),
        ("workshop", "names", {"state_labels": ["a", "a", "b"]}, "state_labels has duplicates"),
        ("workshop", "names", {"state_labels": ["a", {"code": "x"}]}, "is not a label"),
        ("twins", "names", {"terminal_copies": [2]}, r"terminal_copies\[0\] is 2"),
        ("twins", "names", {"states": 2**60}, "transitions has 3 states"),
        ("cells", "integer labels", {"named_tuple": ["A", "__class__", "b"]}, "named tuple"),
        ("cells", "integer labels", {"named_tuple": ["A", "a", "b=1/0"]}, "named tuple"),
        ("cells", "integer labels", {"named_tuple": ["A(1/0)", "a", "b"]}, "named tuple"),
        ("discounted", "discounted", {"discount": 1}, "below 1"),
        ("discounted", "expected", {"signal": "fuel"}, "unknown signal 'fuel'"),
        ("discounted", "solution", {"status": "fine"}, "'status': 'fine' is not one of"),
        ("spectral", "meter", {"unit": 1e-300}, "too small"),
        ("grid", "risk grid", {"steps": 2**40}, "exceeds the limit"),
        ("reach", "finite horizon", {"steps": 2**24}, "covers 3 steps, not all 16777216"),
        ("cvar", "finite horizon", {"steps": 4}, "covers 3 steps, not all 4"),
        ("curve", "frontier", {"constraint": 2}, "no constraint 2"),
    ],
)
def test_an_edited_field(path, sample, kind, changes, message):
    file = EditableFile(serialize_sample(sample, path))
    file.get_last_record(kind).update(changes)
    assert_rejected(file, path, rf"object \d+ .*{message}")


@pytest.mark.parametrize("width", [1, 2])
def test_deeply_nested_mixtures_are_rejected(path, width):
    file = EditableFile(serialize_sample("nested", path))
    file.arrays.append(np.full(width, 1 / width))
    for _ in range(60 // width):
        parts = {"weights": len(file.arrays) - 1, "components": [len(file.objects) - 1] * width}
        file.objects.append({"kind": "mixed policy", **parts})
    assert_rejected(file, path, "exceeds the limit")


EDGE_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    2**31,
    2**63,
    0.5,
    -0.5,
    1e-300,
    1e300,
    "nan",
    "inf",
    "cost",
]
EDGE_VALUES += [
    [],
    [0],
    [[]],
    {},
    {"cost": 0},
    {"list": [9]},
    {"numpy": ["int8", 999]},
    {"int": "z"},
]


def edit_field(file, rng):
    container = rng.choice([record for record in file.objects if record])
    key = rng.choice(list(container))
    while isinstance(container[key], list | dict) and container[key] and rng.random() < 0.7:
        container = container[key]
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    if rng.random() < 0.1:
        del container[key]
    elif type(container[key]) is int and rng.random() < 0.7:
        container[key] += rng.choice([-3, -2, -1, 1, 2])
    else:
        container[key] = pickle.loads(pickle.dumps(rng.choice(EDGE_VALUES)))


def edit_array(file, rng):
    index = rng.randrange(len(file.arrays))
    array = file.arrays[index]
    if rng.random() < 0.25 or not array.size:
        other = [array[:0], array[1:], array[..., 1:], array[::-1], array[None], array.T]
        file.arrays[index] = rng.choice([*other, np.concatenate([array, array])])
        return
    edge_values = [0, 1, 2, -1, 255, 2**31 - 1, 2**62, -(2**63)]
    edge_values = (
        [*edge_values, 0.5, 1e300, 1e-300, np.nan, np.inf]
        if array.dtype.kind == "f"
        else edge_values
    )
    value = rng.choice([rng.choice(edge_values), rng.choice(array.ravel())])
    with np.errstate(all="ignore"):
        array.flat[rng.randrange(array.size)] = np.array(value).astype(array.dtype)


def exercise_object(obj):
    """Run `obj` through the kernels. An edit may make it incorrect, but never memory-unsafe."""
    repr(obj)
    if isinstance(obj, cf.Solution):
        if getattr(obj.problem.criterion, "steps", 0) > 1000:
            return  # with no policy to contradict it, this is a valid problem, and a huge one
        cf.verify(obj)
        if obj._policy is not None:
            steps = None if isinstance(obj.problem.criterion, cf.FiniteHorizon) else 20
            cf.simulate(obj.problem, obj.policy, episodes=3, steps=steps, rng=0)
    elif isinstance(obj, cf.Model | BasePolicy):
        model = getattr(obj, "model", obj)
        problem = cf.Problem(model, cf.Discounted(0.5), maximize="reward")
        cf.evaluate(problem, cf.solve(problem).policy if obj is model else obj)
    elif isinstance(obj, cf.Frontier):
        obj.value_at(1.0)


@pytest.mark.parametrize("seed", range(max(EXAMPLES // 30, 1)))
def test_fuzzed_files(path, seed):
    rng, loaded_count = random.Random(seed), 0
    for _ in range(500):
        file = EditableFile(serialize_sample(rng.choice(list(load_samples())), path))
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            rng.choice([edit_field, edit_array])(file, rng)
        try:
            obj = load_bytes(file, path, mmap=rng.random() < 0.5)
        except cf.FormatError:
            continue
        loaded_count += 1
        # The package's own errors, such as for a timed policy under a discount.
        with (
            warnings.catch_warnings(action="ignore"),
            suppress(ValueError, TypeError, ArithmeticError),
        ):
            exercise_object(obj)
    assert 25 < loaded_count < 250
