"""Reading and writing UMB, and the limits on archives."""

import gzip
import json
import lzma
import tarfile
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from checker_files import (
    ROVER,
    VALUATIONS,
    build_tar,
    build_umb_members,
    get_action_ids,
    pack_values,
    snapshot_model,
    write_files,
)
from cmdpfast._io.formats import source, umb


def read_model(directory, data, **options):
    return cf.read_umb(write_files(directory, {"rover.umb": data}), **options)


def build_members_with_index_value(keys, value):
    members = build_umb_members()
    *path, last = keys.split(" > ")
    entry = members["index.json"]
    for key in path:
        entry = entry[key]
    entry[last] = value
    return members


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize("directory", ["", "./", "/", "rover/"])
def test_a_file_written_by_the_specification(tmp_path, monkeypatch, compress, directory):
    monkeypatch.setattr(umb, "BLOCK_SIZE", 4)
    members = {directory + name: data for name, data in reversed(build_umb_members().items())}
    model = read_model(tmp_path, compress(build_tar(members)), valuations=True)
    assert snapshot_model(model) == snapshot_model(ROVER)
    assert model.state_labels == VALUATIONS


def test_state_choice_and_branch_rewards_add_up(tmp_path):
    members = build_members_with_index_value(
        "annotations > rewards > f > applies-to", ["branches", "choices", "states"]
    )
    members["annotations/rewards/f/branches/values.bin"] = pack_values(
        0, 0, 8, 0, 0, 0, dtype="<f8"
    )
    assert read_model(tmp_path, build_tar(members))._signals["fuel"].outcomes.tolist() == [
        0,
        4,
        9.5,
        1.5,
        0,
        0,
    ]


def test_wide_fractions(tmp_path):
    members = build_members_with_index_value(
        "annotations > rewards > science > type", {"type": "rational", "size": 256}
    )
    values = [Fraction(0), Fraction(-(3**70), 7**40), Fraction(1, 2**127 + 1), Fraction(0)]
    members["annotations/rewards/science/states/values.bin"] = b"".join(
        v.numerator.to_bytes(16, "little", signed=True) + v.denominator.to_bytes(16, "little")
        for v in values
    )
    science = read_model(tmp_path, build_tar(members)).signals["science"]
    assert science.tolist() == [float(values[state]) for state in ROVER.state]


def test_members_that_hold_only_defaults_may_be_absent(tmp_path):
    members = build_umb_members()
    members["index.json"]["transition-system"] |= {"#choices": 4, "#branches": 4}
    members["index.json"]["transition-system"] |= {"#players": 0, "#choice-actions": 0}
    members = {
        "index.json": members["index.json"],
        "state-is-initial.bin": pack_values(1),
        "branch-to-target.bin": pack_values(1, 2, 3, 0),
        "branch-to-probability.bin": pack_values(1, 1, 1, 1, dtype="<f8"),
    }
    snapshot = snapshot_model(read_model(tmp_path, build_tar(members)))
    assert snapshot["transitions"] == np.roll(np.eye(4), 1, axis=1).tolist()
    assert snapshot["signals"] == {"fuel": [0] * 4, "science": [0] * 4}
    assert snapshot["sets"] == {"init": [0], "crashed": [], "stopped": []}


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ("format-version", 2, "index.json: unsupported format version 2"),
        ("transition-system > #observations", 3, "transition-system: unsupported .*a POMDP"),
        ("transition-system > #players", 2, "unsupported .*a game"),
        ("transition-system > time", "stochastic", "unsupported .*a continuous-time model"),
        ("transition-system > branch-probability-type > type", "double-interval", "intervals"),
        ("transition-system > #states", "4", "'#states' must be an integer"),
        ("transition-system > #states", 2**31 - 1, "choices.bin: size is 40 bytes, index"),
        ("transition-system > #states", 2**40, "'#states' must be from 1 to"),
        ("transition-system > #branches", 2**60, "probability.bin: size is 48 bytes"),
        ("transition-system > #choices", 2**30, "choice-to-branches.bin: size is 48 bytes"),
        ("transition-system > #choice-actions", 2**31, "names would exceed"),
        ("transition-system > #initial-states", 2, "1 bits are set, but '#initial-states' is 2"),
        ("annotations > rewards > f > alias", "science", "duplicate annotation name 'science'"),
        ("annotations > rewards > f > applies-to", ["players"], "f: a reward must apply to"),
    ],
)
def test_invalid_index_is_rejected_before_allocation(tmp_path, keys, value, message):
    data = build_tar(build_members_with_index_value(keys, value))
    tracemalloc.start()
    try:
        with pytest.raises(cf.FormatError, match=rf"rover\.umb, .*{message}"):
            read_model(tmp_path, data)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("index.json", b"{", "invalid JSON"),
        ("index.json", b"[" * 10**5, "invalid JSON"),
        ("branch-to-target.bin", pack_values(0, 2, 0, 2**32 + 2, 3, 3), "entry 3 is 4,294,967,298"),
        (
            "choice-to-branches.bin",
            pack_values(0, 2, 1, 4, 5, 6),
            "offsets decrease at index 2",
        ),
        (
            "state-to-choices.bin",
            pack_values(0, 1, 3, 4, 4),
            "offsets span 0 to 4, not 0 to 5",
        ),
        ("actions/choices/strings.bin", b"\xff" * 18, "is not UTF-8"),
        ("annotations/rewards/science/states/values.bin", bytes(64), "a denominator of 0"),
        ("branch-to-target.bin", None, "archive member is missing"),
    ],
    ids=range(8),
)
def test_a_bad_member(tmp_path, name, data, message):
    members = {key: value for key, value in (build_umb_members() | {name: data}).items() if value}
    with pytest.raises(cf.FormatError, match=rf"rover\.umb, {name}: .*{message}"):
        read_model(tmp_path, build_tar(members))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_truncated_file_is_rejected(tmp_path, compress):
    archive_bytes = build_tar(build_umb_members())
    data = compress(archive_bytes)
    end = len(archive_bytes.rstrip(b"\0")) + 512 if compress is bytes else len(data)
    for size in range(0, end, 256 if compress is bytes else 23):
        with pytest.raises(cf.FormatError, match=r"rover\.umb"):
            read_model(tmp_path, data[:size])


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (tarfile.REGTYPE, 2**50),
        (tarfile.REGTYPE, -512),
        (tarfile.XHDTYPE, 2**50),
        (tarfile.GNUTYPE_LONGNAME, 2**50),
        (tarfile.GNUTYPE_SPARSE, 0),
        (tarfile.SYMTYPE, 0),
    ],
)
def test_a_bad_header(tmp_path, kind, size):
    member = tarfile.TarInfo("../outside")
    member.type, member.size = kind, size
    with pytest.raises(cf.FormatError, match=r"rover\.umb"):
        read_model(tmp_path, member.tobuf(tarfile.GNU_FORMAT) + build_tar(build_umb_members()))


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
@pytest.mark.parametrize("reader", ["read_umb", "read_drn", "read_prism"])
def test_decompression_bomb_is_rejected(tmp_path, monkeypatch, compress, reader):
    # The decompressors read 128 KiB ahead, which alone allows 200 * 128 KiB = 26 MB of output.
    monkeypatch.setattr(source, "MIN_DEFAULT_MAX_BYTES", 5 * 10**7)
    path = write_files(tmp_path, {"bomb.tra": compress(bytes(2**21)) * 5000})  # 10 GB
    with pytest.raises(cf.FormatError, match=r"bomb\.tra, byte .* 50,000,000 bytes.*max_bytes"):
        getattr(cf, reader)(path)


def test_the_limit_can_be_set(tmp_path):
    archive_bytes = build_tar(build_umb_members())
    assert snapshot_model(
        read_model(tmp_path, gzip.compress(archive_bytes), max_bytes=len(archive_bytes))
    ) == snapshot_model(ROVER)
    with pytest.raises(cf.FormatError, match=r"exceeds? the limit"):
        read_model(tmp_path, gzip.compress(archive_bytes), max_bytes=len(archive_bytes) - 1)


@pytest.mark.parametrize("compression", [None, "gzip", "xz"])
def test_write_read_round_trip(tmp_path, compression):
    cf.write_umb(ROVER, tmp_path / "first.umb", compression=compression)
    assert snapshot_model(cf.read_umb(tmp_path / "first.umb")) == snapshot_model(ROVER)


def build_irregular_model():
    """Unsorted pairs, one of them forbidden, repeated successors, and a terminal state."""
    rows, targets = [0, 1, 1, 1, 2, 3], [2, 2, 0, 2, 0, 1]
    return cf.Model.from_pairs(
        sp.coo_array(([1, 0.25, 0.5, 0.25, 1, 1], (rows, targets)), shape=(4, 3)),
        state=[1, 0, 1, 0],
        action=[5, 9, 7, -3],
        signals={"../Gain €": cf.per_outcome([1, 2, 3, 4, 5, 6]), "": [1, 2, -np.inf, 4]},
        initial=[0.25, 0.75, 0],
        terminal=[2],
        sets={"far away": [1]},
    )


def test_irregular_model_round_trip(tmp_path):
    cf.write_umb(build_irregular_model(), tmp_path / "model.umb")
    model = cf.read_umb(tmp_path / "model.umb")
    assert get_action_ids(model) == [9, -3, 5, 0]
    assert model._dynamics.successors.tolist() == [0, 2, 2, 1, 2, 2]
    assert model._signals["../Gain €"].outcomes.tolist() == [3, 2, 4, 6, 1, 0]
    assert model.signals[""].tolist() == [2, 4, 1, 0]
    assert model.initial.tolist() == [0.25, 0.75, 0]
    assert model.terminal.tolist() == [False, False, True]
    assert snapshot_model(model)["sets"] == {"init": [0, 1], "far away": [1], "terminal": [2]}


@pytest.mark.parametrize("single_start", [False, True])
def test_model_checkers_get_expected_rewards_on_choices(tmp_path, single_start):
    cf.write_umb(build_irregular_model(), tmp_path / "model.umb", single_start=single_start)
    with tarfile.open(tmp_path / "model.umb") as archive:
        entries = json.load(archive.extractfile("index.json"))["annotations"]["rewards"]
        assert [entry["applies-to"] for entry in entries.values()] == [["choices"]] * 2
        (key,) = (key for key, entry in entries.items() if entry["alias"] == "../Gain €")
        data = archive.extractfile(f"annotations/rewards/{key}/choices/values.bin").read()
    expected = [0.25 * 2 + 0.5 * 3 + 0.25 * 4, 6, 1, 0] + [0] * single_start
    assert np.frombuffer(data, "<f8").tolist() == expected


def test_normalize_divides_each_row_by_its_sum(tmp_path):
    weights = pack_values(0.5, 3, 2, 6, 1, 1, dtype="<f8")
    data = build_tar(build_umb_members() | {"branch-to-probability.bin": weights})
    with pytest.raises(cf.FormatError, match="normalize=True"):
        read_model(tmp_path, data)
    assert snapshot_model(read_model(tmp_path, data, normalize=True)) == snapshot_model(ROVER)


def test_a_single_start_takes_one_step(tmp_path):
    cf.write_umb(build_irregular_model(), tmp_path / "model.umb", single_start=True)
    written = cf.read_umb(tmp_path / "model.umb")
    assert written.initial.tolist() == [0, 0, 0, 1]
    delayed, direct = (
        cf.solve(cf.Problem(model, cf.Discounted(0.5), maximize="../Gain €")).value
        for model in (written, build_irregular_model())
    )
    assert delayed == pytest.approx(0.5 * direct)


def test_failed_write_preserves_the_existing_file(tmp_path):
    path = write_files(tmp_path, {"model.umb": "old"})
    signals = {"price": cf.per_step([[1], [2]])}
    model = cf.Model.from_pairs([[1]], state=[0], action=[0], signals=signals, initial=0)
    with pytest.raises(ValueError, match="'price' is time-dependent"):
        cf.write_umb(model, path)
    with pytest.raises(ValueError, match="compression must be"):
        cf.write_umb(ROVER, path, compression="zip")
    assert path.read_text() == "old"
