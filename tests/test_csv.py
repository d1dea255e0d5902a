"""CSV files in the formats that spreadsheets and editors write."""

import os
import unicodedata
from compression import bz2, gzip, lzma, zstd

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import child
import cmdpfast as cf
from model_description import describe_model, describe_outcomes

HEADER = "idstatefrom,idaction,idstateto,probability,reward"
CLEAN = f"""{HEADER}
new,run,new,0.875,1200.5
new,run,usé,0.125,1100
usé,run,scrap,1,-1500
usé,repair,new,1,-300
"""
EXPECTED = {
    ("new", "run"): [("new", 0.875, 1200.5), ("usé", 0.125, 1100)],
    ("usé", "run"): [("scrap", 1, -1500)],
    ("usé", "repair"): [("new", 1, -300)],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
LOG_COLUMNS = {"state": "s", "action": "a", "next_state": "n", "probability": None}
MANY_ROWS = "".join(
    f"{state},0,0,1,1\n" for state in range(3000)
)  # longer than the head that is sampled


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read_csv_text(text, name="model.csv", **options):
        path = tmp_path_factory.mktemp("csv") / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return cf.read_csv(path, **{"initial": "new", "terminal": "auto"} | options)

    return read_csv_text


def map_lines(transform, text=CLEAN):
    return "".join(transform(line) + "\n" for line in text.splitlines())


CSV_VARIANTS = {
    "clean": CLEAN,
    "decimal commas": EUROPEAN,
    "quoted decimal commas": map_lines(lambda row: '"' + row.replace(";", '","') + '"', EUROPEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + EUROPEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "capitals": CLEAN.replace(HEADER, HEADER.upper()),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "title": "Pumps, second draft\n\n" + EUROPEAN,
    "padded title": "Pumps;;;;\n;;;;\n" + EUROPEAN,
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "trailing delimiter": map_lines(lambda row: row + ","),
    "index": map_lines(lambda row: ("," if row == HEADER else "7,") + row),
    "notes": map_lines(lambda row: row + (",note" if row == HEADER else ',"one, two\n""3"""')),
    "reversed": map_lines(lambda row: ",".join(row.split(",")[::-1])),
    "NumPy's header": "# " + CLEAN,
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + EUROPEAN).encode("utf-16-be"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"').replace("1100", '"1,100"'),
    "thousands points": EUROPEAN.replace("1200", "1.200").replace("1500", "1.500"),
    "thousands spaces": EUROPEAN.replace("1200", "1\xa0200").replace("1500", "1\u202f500"),
    "minus signs": CLEAN.replace("-", "\u2212"),
    "accounts": CLEAN.replace("-1500", '" $(1,500.00)"').replace("-300", "-$300"),
    "trailing minus": CLEAN.replace("-300", "300-"),
    "percentages": EUROPEAN.replace("0,875", "87,5 %").replace("0,125", "12,50%"),
    "currency prefix": CLEAN.replace("1200.5", "R$ 1200.5").replace("-300", "-R$300"),
    "currency code": map_lines(lambda row: ";EUR ".join(row.rsplit(";", 1)), EUROPEAN).replace(
        "EUR reward", "reward"
    ),
    "currency": map_lines(lambda row: row + " €" * (row[-1] != "d"), EUROPEAN),
    "units": map_lines(lambda row: row + " kWh" * (row != HEADER)),
    "dates": map_lines(
        lambda row: row + (",day,at" if row == HEADER else ",01.02.2024,3 May 2024")
    ),
    "split accents": CLEAN.replace("é", unicodedata.normalize("NFD", "é"), 1),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_saved_forms_read_like_the_clean_one(read, name):
    model = read(CSV_VARIANTS[name])
    assert describe_outcomes(model) == EXPECTED
    assert list(model.signals) == ["reward"]


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250", "mac-roman"])
def test_a_code_page_must_be_named(read, encoding):
    saved = ("“Pumps”\n" + EUROPEAN).encode(encoding)
    with pytest.raises(ValueError, match=r"not UTF-8 text; pass its encoding=, such as 'cp1252'"):
        read(saved)
    assert describe_outcomes(read(saved, encoding=encoding)) == EXPECTED


def test_signals_are_spelled_as_the_caller_spells_the_header(read):
    text = "From,Do,To,Probability,Profit\nnew,run,new,1,2\n"
    model = read(text, state="From", action="Do", next_state="To")
    assert cf.solve(cf.Problem(model, cf.Discounted(0.5), maximize="Profit")).value == 4
    assert list(read(text, state="from", action="do", next_state="to").signals) == ["profit"]
    assert list(read(CLEAN.replace("reward", "Profit")).signals) == ["Profit"]


def test_an_ambiguous_quoted_comma_requires_decimal(read):
    text = f'{HEADER}\nnew,run,new,1,"1,250"\n'
    with pytest.raises(ValueError, match=r"'1,250' in column 'reward'.* pass decimal="):
        read(text)
    assert read(text, decimal=",").signals["reward"][0] == 1.25
    assert read(text, decimal=".").signals["reward"][0] == 1250


def test_state_1000_is_not_state_1(read):
    model = read("s;a;n\n1;0;1.000\n1.000;0;1\n", **LOG_COLUMNS, initial=1)
    assert model.state_labels == (1, "1.000")


def test_columns_that_are_not_read_may_share_a_name(read):
    text = map_lines(lambda row: row + ",note,note")
    assert describe_outcomes(read(text, signals=["reward"])) == EXPECTED


def test_a_path_is_not_a_glob_or_a_partition(tmp_path):
    directory = tmp_path / "reward=5"
    directory.mkdir()
    (directory / "it's 1.csv").write_text("another file")
    (directory / "it's [1].csv").write_text(CLEAN, encoding="utf-8")
    assert (
        describe_outcomes(cf.read_csv(directory / "it's [1].csv", initial="new", terminal="scrap"))
        == EXPECTED
    )
    with pytest.raises(FileNotFoundError):
        cf.read_csv(directory / "*.csv", initial="new")


@pytest.mark.parametrize(
    ("name", "decoy"),
    [
        (r"a\b*.csv", "a/b*.csv"),
        (r"a\b[1].csv", "a/b[1].csv"),
        (r"a\b?.csv", "a/b?.csv"),
        (r"a\b.csv", "a/b.csv"),
        (r"x[1]\y/m.csv", "x[1]/y/m.csv"),
        ("**/m.csv", "a/m.csv"),
        (os.fsdecode(b"caf\xe9.csv"), "café.csv"),
    ],
    ids=ascii,
)
def test_special_characters_in_path_are_literal(tmp_path, name, decoy):
    for file, text in (name, CLEAN), (decoy, CLEAN.replace("1100", "7")):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text, encoding="utf-8")
    assert (
        describe_outcomes(cf.read_csv(tmp_path / name, initial="new", terminal="scrap")) == EXPECTED
    )


COMPRESSORS = {".gz": gzip, ".GZ": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize(
    ("encoding", "option"), [("utf-8", None), ("utf-16", None), ("cp1252", "cp1252")]
)
def test_compressed_file_is_read(read, suffix, encoding, option):
    data = COMPRESSORS[suffix].compress(EUROPEAN.encode(encoding))
    assert describe_outcomes(read(data, f"model.csv{suffix}", encoding=option)) == EXPECTED


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damaged_compressed_file_is_rejected(read, suffix):
    data = COMPRESSORS[suffix].compress(CLEAN.encode())
    for damaged in data[:-9], data[:20] + bytes(30) + data[50:], CLEAN.encode():
        with pytest.raises(ValueError, match=rf"model\.csv{suffix}: {suffix} decompression failed"):
            read(damaged, f"model.csv{suffix}")


@pytest.mark.parametrize("options", [{}, {"signals": ["reward"]}, {"normalize": True}])
@pytest.mark.parametrize("column", ["idoutcome", "IdOutcome"])
def test_several_craam_models_are_rejected(read, column, options):
    text = f"idstatefrom,idaction,idstateto,{column},probability,reward\n0,0,0,0,1,1\n0,0,0,1,1,2\n"
    with pytest.raises(ValueError, match=f"column '{column}' has 2 values"):
        read(text, initial=0, **options)
    one_model = text.removesuffix("0,0,0,1,1,2\n")
    assert read(one_model, initial=0, **options).signals["reward"].tolist() == [1]


def test_normalize_divides_each_row_by_its_sum(read):
    text = CLEAN.replace("0.875", "35").replace("0.125", "5").replace("scrap,1", "scrap,0.25")
    with pytest.raises(ValueError, match="normalize=True"):
        read(text)
    assert describe_outcomes(read(text, normalize=True)) == EXPECTED


def test_an_ambiguous_separator_requires_decimal(read):
    text = f"{HEADER}\n{MANY_ROWS}".replace(",", ";") + "3000;0;0;1;1,250\n"
    with pytest.raises(ValueError, match=r"separator in '1,250' may .* pass decimal=','"):
        read(text, initial=0)
    assert read(text, initial=0, decimal=",").signals["reward"][-1] == 1.25
    assert read(text + "3001;0;0;1;0,5\n", initial=0).signals["reward"][-2] == 1.25


@pytest.mark.parametrize(
    ("cell", "label"),
    [("3000", 3000), ("3000.0", 3000), ("end", "end"), ("1.5", "1.5"), (2**53 + 1, 2**53 + 1)],
)
def test_a_late_id_of_another_kind(read, cell, label):
    model = read(f"{HEADER}\n{MANY_ROWS}5,1,{cell},1,0.5\n", initial=5)
    assert describe_outcomes(model)[5, 1] == [(label, 1, 0.5)]
    assert model._get_state_id(model.initial.argmax()) == 5


def test_labels_that_look_like_something_else(read):
    labels = ["007", "07", "#1", "NA", "a|b|c|d|e|f|g", "it's", "x;y;z;1;2;3;4"]
    model = read(f"{HEADER}\n" + "".join(f"{s},0,{s},1,0\n" for s in labels), initial="007")
    assert list(model.state_labels) == labels


def test_both_columns_of_states_get_one_type(read):
    model = read(f"{HEADER}\n001,0,100,1,0\n100,0,100,1,0\n", initial="001")
    assert model.state_labels == ("001", "100")


def test_a_log_with_its_own_names(read):
    text = "S,A,Next,Hour,CO2,Done\n1,go,2,1,5,False\n1,go,2,2,5,False\n1,go,1,3,2,TRUE\n"
    names = LOG_COLUMNS | {"next_state": "next", "initial": 1}
    assert list(read(text, **names).signals) == ["hour", "co2", "done"]
    model = read(text, **names, signals=["CO2", "done"])
    assert list(model.signals) == ["CO2", "done"]
    assert describe_outcomes(model) == {(1, "go"): [(1, 1 / 3, 2, 1), (2, 2 / 3, 5, 0)]}


def test_a_large_file_of_names_keeps_its_order(read):
    """It has more rows than DuckDB gives one thread."""
    names = np.char.add("s", np.random.default_rng(0).integers(999, size=(300_000, 3)).astype(str))
    frame = pd.DataFrame(names, columns=list("san")).assign(a=lambda rows: rows.a.str[:2])
    csv_model = read(frame.to_csv(index=False), **LOG_COLUMNS, initial="s0")
    frame_model = cf.Model.from_table(frame, **LOG_COLUMNS, initial="s0")
    assert (csv_model.state_labels, csv_model.action_labels) == (
        frame_model.state_labels,
        frame_model.action_labels,
    )
    assert (csv_model._dynamics.matrix != frame_model._dynamics.matrix).nnz == 0


def test_a_large_file_gives_the_frames_model_bit_for_bit(read):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(1, 300, (20_000, 4)), columns=[*HEADER.split(",")[:3], "n"])
    frame["reward"] = rng.normal(size=len(frame)) * 10.0 ** rng.integers(-30, 30, len(frame))
    expected = describe_model(cf.Model.from_table(frame, count="n", initial=1))
    assert (
        describe_model(read(frame.to_csv(sep=";", decimal=","), count="n", initial=1)) == expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("\n\n", "no header"),
        (HEADER, "no rows"),
        (CLEAN.replace(",", " "), "pass delimiter="),
        ("Pumps\n" + CLEAN.replace("probability", "p"), "column 'probability' not found in .*'p'"),
        (CLEAN.replace("reward", "reward,Reward"), "duplicate column 'reward'"),
        (CLEAN.replace("1100", "n/a"), "row 2 below the header has 'n/a' in column 'reward'"),
        (CLEAN.replace("1100", '"11,00"'), "'11,00' in column 'reward'"),
        (EUROPEAN.replace("1100", "0.100"), r"'0\.100' in column 'reward'"),
        (CLEAN.replace("1100", "-(1100)"), r"'-\(1100\)' in column 'reward'"),
        (CLEAN.replace("1100", "$1100").replace("-300", "-300 €"), "'-300 €'; .* one unit"),
        (CLEAN.replace("1100", "1.1 million"), "row 2 .* '1.1 million' .* one unit"),
        (CLEAN.replace("1100", "1100²"), "'1100²' in column 'reward'"),
        (gzip.compress(CLEAN.encode(), mtime=0), "compressed"),
        (CLEAN.encode("utf-16")[:-1], "decoding with encoding=None failed"),
        (CLEAN.replace("1100", "1,100"), "row 2 below the header has a cell in a column with no"),
        (
            f"{HEADER}\n{MANY_ROWS}0,1,0,1,2,5\n",
            "row 3,001 below the header has a cell in a column",
        ),
        (f"{HEADER}\n{MANY_ROWS}0,1,0,1,2,,5\n", "row 3,001 below the header has a cell in a"),
        (f"{HEADER}\n{MANY_ROWS}0,1,0,1,2,,,,,5\n", "row 3,001 below the header has a cell in a"),
        (CLEAN[:-6], "row 4 below the header has no value in column 'reward'"),
        (CLEAN + "Total,,,3,500\n", "row 5 below the header has no value .* 'Total 3 500'"),
        (CLEAN.replace("repair,new", "repair,New"), "states 'new' and 'New'"),
        (CLEAN.replace("reward", "reward,note").replace("1100", '1100,"a'), "quote"),
        (
            f"{HEADER},note\n{MANY_ROWS}" + '0,1,0,1,2,"a\n0,2,0,1,2,b\n',
            "row 3,001 .* unterminated quote",
        ),
        (CLEAN.replace("0.125", "0.25"), "state 'new', action 'run' sum to 1.125"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_errors_name_the_location_and_the_cause(read, text, message):
    with pytest.raises(ValueError, match=rf"model\.csv: .*{message}"):
        read(text)


@settings(max_examples=40)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.lists(st.sampled_from(b'\0\xff\r\n",;.-0 e'))
)
def test_corrupt_input_gives_a_model_or_a_value_error(read, offset, deleted_count, inserted_bytes):
    text = CLEAN.encode()
    try:
        model = read(text[:offset] + bytes(inserted_bytes) + text[offset + deleted_count :])
    except ValueError as error:
        assert "model.csv: " in str(error)  # noqa: PT017
    else:
        np.testing.assert_allclose(model._dynamics.matrix.sum(axis=1), 1)


def test_the_reader_is_an_extra():
    process = child.run_script("""
        import sys
        from cmdpfast._io.formats.csv import read_csv
        assert not {"duckdb", "pandas", "polars", "pyarrow", "numba"} & sys.modules.keys()
        sys.modules["duckdb"] = None
        try:
            read_csv("model.csv", initial=0)
        except ImportError as error:
            print(error)
    """)
    assert "cmdpfast[csv]" in process.stdout


def test_empty_extra_cells_are_ignored_beyond_the_sampled_rows(read):
    assert read(f"{HEADER}\n{MANY_ROWS}0,1,0,1,2,,,\n", initial=0).n_pairs == 3001


@pytest.mark.parametrize("prefix", ["$", "R$ ", "US$", "EUR ", "CHF", "SKU "])
def test_a_column_with_a_prefix_is_a_signal_only_if_that_is_a_currency(read, prefix):
    model = read(f"{HEADER},fee\n0,0,0,1,1,{prefix}5\n0,1,0,1,1,{prefix}7.5\n", initial=0)
    assert list(model.signals.get("fee", [])) == ([] if prefix == "SKU " else [5, 7.5])
