"""Corrupt files give a valid model or a FormatError, and nothing else.

CMDPFAST_EXAMPLES scales the number of files.
"""

import gzip
import lzma
import random
import re

import numpy as np
import pytest
from hypothesis import settings

import cmdpfast as cf
from checker_files import (
    DRN,
    PEXP,
    PRISM,
    ROW_FORM,
    STORM,
    build_tar,
    build_umb_members,
    write_files,
)
from cmdpfast._io.formats import text

FILE_COUNT = 3 * settings().max_examples

FRAGMENTS = [
    *(b"0", b"1", b"3", b"-1", b"1e308", b"1e999", b"nan", b"-inf", b"1/3", b"1/0", b"9" * 19),
    *(b"2147483646", b"4294967297", b"[", b"]", b",", b":", b'"', b"(", b")", b"$x", b"//", b"#"),
    *(b"\n", b"\r", b" ", b"", b"\0", b"\xff", b"\xc2\xa0", b"\x1c", b"state", b"action", b"init"),
    *(b"@model", b"@placeholders", b"#END", b"# Labels\n", b"# State rewards\n", b"dtmc"),
]
VALUES = [None, True, -1, 0, 1, 2, 5, 128, 2**31 - 1, 2**32, 2**63, 2**70, 0.5, "", "x", [], {}]
VALUES += ["rational", "double", "bool", "uint", ["branches"], [[]], {"type": "double"}, "\ud800"]


def corrupt_bytes(data, rng):
    pieces = re.findall(rng.choice([rb"(?s).", rb"(?s)[\w.]+|.", rb".*\n|.+"]), data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        index = rng.randrange(len(pieces) + 1)
        new = rng.choice(
            [rng.choice(FRAGMENTS), rng.choice(pieces or [b""]), rng.randbytes(1), b""]
        )
        pieces[index : rng.choice([index, index + 1, index + 1, index + 1, index + 3, None])] = [
            new
        ]
    return b"".join(pieces)


def corrupt_index(entry, rng):
    key = rng.choice(list(entry) if isinstance(entry, dict) else range(len(entry)))
    if isinstance(entry[key], dict | list) and entry[key] and rng.random() < 0.9:
        corrupt_index(entry[key], rng)
    else:
        entry[key] = rng.choice(VALUES)


def build_corrupt_umb(rng):
    members = build_umb_members()
    name = rng.choice(list(members)[1:])
    match rng.randrange(6):
        case 0 | 1 | 2:
            corrupt_index(members["index.json"], rng)
        case 3:
            data = bytearray(members[name])
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 4, 5, 127, 240, 255])
            members[name] = data
        case 4:
            del members[name]
        case 5:
            return corrupt_bytes(
                rng.choice([bytes, gzip.compress, lzma.compress])(build_tar(members)), rng
            )
    return build_tar(members)


def try_read(read, path, **options):
    """Whether the file was read."""
    try:
        model = read(path, **options)
    except cf.FormatError as error:
        assert str(error).startswith(str(path.parent))  # noqa: PT017
        return False
    dynamics = model._dynamics
    assert 0 <= dynamics.successors.min() <= dynamics.successors.max() < model.n_states
    assert np.allclose(dynamics.matrix @ np.ones(model.n_states), 1)
    assert all(np.isfinite(values).all() for values in model.signals.values())
    return True


@pytest.mark.parametrize(
    "files",
    [{"m.drn": DRN}, PRISM, {"rover.tra": ROW_FORM}, STORM, {"m.pexp": PEXP}],
    ids=["drn", "prism", "rows", "storm", "pexp"],
)
def test_text(tmp_path, monkeypatch, files):
    outcomes = set()
    for seed in range(FILE_COUNT):
        rng = random.Random(seed)
        monkeypatch.setattr(text, "BLOCK_SIZE", rng.choice([30, 10**5, 10**5]))
        name = rng.choice(list(files))
        path = write_files(tmp_path, files | {name: corrupt_bytes(files[name].encode(), rng)})
        if path.suffix == ".drn":
            outcomes.add(try_read(cf.read_drn, path))
        else:
            labelled = files is PRISM or path.suffix == ".pexp"
            outcomes.add(try_read(cf.read_prism, path, valuations=labelled, initial=0))
    assert outcomes == {True, False}


def test_umb(tmp_path):
    outcomes = set()
    for seed in range(FILE_COUNT):
        path = write_files(tmp_path, {"m.umb": build_corrupt_umb(random.Random(seed))})
        outcomes.add(try_read(cf.read_umb, path, valuations=True))
    assert outcomes == {True, False}
