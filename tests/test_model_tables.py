"""Models from data frames."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cmdpfast as cf
from model_description import describe_outcomes

from_table = cf.Model.from_table
TABLE_TYPES = [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]

# Puterman's two-state example, whose values at a discount of 0.95 are -60/7 and -20.
PUTERMAN = {
    "idstatefrom": [1, 0, 0, 0],
    "idaction": [0, 0, 1, 0],
    "idstateto": [1, 0, 1, 1],
    "probability": [1.0, 0.5, 1.0, 0.5],
    "reward": [-1, 4, 10, 6],
    "note": ["a", None, "c", "d"],
}


@pytest.mark.parametrize("kind", TABLE_TYPES)
def test_craams_columns(kind):
    model = from_table(kind(PUTERMAN), initial=0)
    assert (model.state_labels, model.action_labels, list(model.signals)) == (
        None,
        None,
        ["reward"],
    )
    solution = cf.solve(cf.Problem(model, cf.Discounted(0.95), maximize="reward"))
    assert solution.value == pytest.approx(-60 / 7)


def to_categorical_frame(table):
    return pl.DataFrame(table).cast({pl.String: pl.Categorical})


@pytest.mark.parametrize(
    "kind",
    [
        *TABLE_TYPES,
        lambda table: pd.DataFrame(table).convert_dtypes(),
        lambda table: pd.DataFrame(table).astype({"from": "category"}),
        lambda table: pa.concat_tables([pa.table(table)[:1], pa.table(table)[1:]]),
        lambda table: pl.DataFrame(table).to_arrow(),
        to_categorical_frame,
    ],
)
def test_labels_and_further_signals(kind):
    table = {
        "from": ["worn", "new", "worn", "worn"],
        "do": ["run", "run", "fix", "run"],
        "to": ["scrap", "worn", "new", "worn"],
        "p": [0.25, 1.0, 1.0, 0.75],
        "cost": [Decimal(9), Decimal(0), Decimal(3), Decimal(1)],
        "failed": [True, False, False, False],
    }
    names = {"state": "from", "action": "do", "next_state": "to", "probability": "p"}
    with pytest.raises(ValueError, match="no row has source state 'scrap'"):
        from_table(kind(table), **names, initial="new")
    names["terminal"] = "scrap"
    model = from_table(kind(table), **names, initial="new", sets={"up": ["new", "worn"]})
    assert describe_outcomes(model) == {
        ("worn", "run"): [("scrap", 0.25, 9, 1), ("worn", 0.75, 1, 0)],
        ("worn", "fix"): [("new", 1, 3, 0)],
        ("new", "run"): [("worn", 1, 0, 0)],
    }
    assert model.state_labels == ("worn", "new", "scrap")
    assert model.terminal.tolist() == (~model.sets["up"]).tolist() == [False, False, True]
    assert list(from_table(kind(table), **names, initial="new", signals="cost").signals) == ["cost"]


def build_deterministic_table(states, successors, actions=None):
    return {
        "idstatefrom": states,
        "idaction": actions or [0] * len(states),
        "idstateto": successors,
        "probability": [1] * len(states),
    }


def test_only_craam_tables_infer_terminal_states():
    for first in 0, 1:
        model = from_table(build_deterministic_table([first], [first + 1]), initial=first)
        assert model.terminal.tolist() == [False, True]
    for table, options in [
        (build_deterministic_table([0, 1], [1, 10]), {}),
        (build_deterministic_table([0, 1], [1, 2]), {"probability": None}),
        (build_deterministic_table([0, 1], [1, 2]), {"terminal": []}),
        (build_deterministic_table([0, 1], [1, 2]) | {"to": [1, 2]}, {"next_state": "to"}),
    ]:
        with pytest.raises(ValueError, match=r"no row has source state (2|10);"):
            from_table(table, initial=0, **options)
        model = from_table(table, initial=0, **options | {"terminal": "auto"})
        assert model.terminal.tolist() == [False, False, True]


def test_an_unobserved_state_need_not_be_terminal():
    table = build_deterministic_table(["a", "a"], ["a", "b"]) | {"n": [3, 0]}
    assert describe_outcomes(from_table(table, count="n", initial="a")) == {("a", 0): [("a", 1, 1)]}
    with pytest.raises(ValueError, match="no row has source state 'b'"):
        from_table(table, count="n", initial="b")


@pytest.mark.parametrize(
    "misspelt", ["Worn out", "worn out ", "worn  out", "worn\xa0out", "worn out."]
)
def test_one_label_typed_in_two_ways(misspelt):
    correct = "worn out"
    for table, options in [
        (build_deterministic_table([correct], [misspelt]), {"terminal": "auto"}),
        (build_deterministic_table([correct, misspelt], [correct, correct], [0, 1]), {}),
        (
            build_deterministic_table([correct, misspelt], [misspelt, correct]),
            {"probability": None},
        ),
        (
            build_deterministic_table([correct, correct], [correct, correct], [correct, misspelt]),
            {"probability": None},
        ),
    ]:
        with pytest.raises(ValueError, match="use one spelling"):
            from_table(table, initial=correct, **options)


def test_reachable_labels_may_differ_only_by_case():
    assert (
        from_table(build_deterministic_table(["Aa", "aa"], ["aa", "Aa"]), initial="aa").n_states
        == 2
    )


def test_indexed_frames_and_record_arrays():
    frame = pd.DataFrame(PUTERMAN)
    expected = describe_outcomes(from_table(frame, initial=0))
    for table in frame.set_index(["idstatefrom", "idaction"]), frame.to_records(index=False):
        assert describe_outcomes(from_table(table, initial=0)) == expected


def test_dates_stay_dates():
    days = pd.date_range("2024-01-01", periods=2, unit="ns")
    model = from_table(pd.DataFrame(build_deterministic_table(days, days[::-1])), initial=days[1])
    assert model.state_labels == tuple(days)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("unit", ["M8[ns]", "m8[ns]"])
@pytest.mark.parametrize("step", [1, 1000])
def test_nanoseconds_stay_times(kind, unit, step):
    times = np.array([5000 + step, 5000], unit)
    columns = {
        name: np.asarray(column)
        for name, column in build_deterministic_table(times, times[::-1]).items()
    }
    for start in times[1], pd.Index(times)[1]:
        table_model = from_table(kind(columns), initial=start)
        pair_model = cf.Model.from_pairs(
            np.eye(2), state=[0, 1], action=[0, 0], signals={}, initial=start, state_labels=times
        )
        for model in table_model, pair_model:
            assert list(pd.Index(model.state_labels)) == list(pd.Index(times))
            assert model.initial.tolist() == [0, 1]


def test_a_column_of_days_gives_dates():
    days = [date(2024, 2, 29), date(2024, 1, 1)]
    model = from_table(pl.DataFrame(build_deterministic_table(days, days[::-1])), initial=days[1])
    assert model.state_labels == tuple(days)


@pytest.mark.parametrize(
    "ids",
    [
        [1, 2],
        [-3, 2**62],
        np.array([1, 2**64 - 1], np.uint64),
        np.array([-128, 127], np.int8),
        np.array([1.0, 3.0]),
        [0.5, 1.5],
        [(0, 1), (1, 0)],
        [7, "7"],
        pd.Categorical(["b", "a"]),
        pa.array(["b", "a"]).dictionary_encode(),
    ],
    ids=str,
)
def test_input_ids_are_preserved(ids):
    one, other = ids.tolist() if hasattr(ids, "tolist") else ids
    table = {"idstatefrom": ids, "idaction": ids, "idstateto": ids[::-1], "probability": [1, 1]}
    model = from_table(table, initial=other)
    assert describe_outcomes(model) == {(one, one): [(other, 1)], (other, other): [(one, 1)]}
    assert model.initial.tolist() == [0, 1]


def test_rows_of_probability_zero_are_no_actions():
    table = PUTERMAN | {"probability": [0, 0.5, 0, 0.5]}
    model = from_table(table, initial=0)
    assert describe_outcomes(model) == {(0, 0): [(0, 0.5, 4), (1, 0.5, 6)]}


def test_input_arrays_are_copied():
    table = {name: np.array(PUTERMAN[name])[[1, 3, 2, 0]] for name in list(PUTERMAN)[:5]}
    table["reward"] = table["reward"].astype(float)
    model = from_table(table, initial=0)
    before = describe_outcomes(model)
    for column in table.values():
        column[:] = 0
    assert describe_outcomes(model) == before


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4, st.integers(1, 3)), min_size=1, max_size=40))
def test_a_log_gives_the_empirical_model(rows):
    """Samples with different rewards stay different outcomes."""
    expected = {}
    for state, action, successor, reward, _ in rows:
        total = sum(row[4] for row in rows if row[:2] == (state, action))
        times = sum(row[4] for row in rows if row[:4] == (state, action, successor, reward))
        pair_outcomes = expected.setdefault((state, action), set())
        pair_outcomes.add((successor, times / total, float(reward)))
    counted = pd.DataFrame(rows, columns=["idstatefrom", "idaction", "idstateto", "reward", "n"])
    samples = counted.loc[counted.index.repeat(counted.n)].drop(columns="n")
    for model in (
        from_table(counted, count="n", initial=rows[0][0], terminal="auto"),
        from_table(samples, probability=None, initial=rows[0][0], terminal="auto"),
    ):
        assert describe_outcomes(model) == {
            pair: sorted(pair_outcomes, key=repr) for pair, pair_outcomes in expected.items()
        }


@pytest.mark.parametrize("kind", [*TABLE_TYPES, lambda table: pd.DataFrame(table).convert_dtypes()])
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("idstateto", [1, None, 1, 1], "'idstateto' has no value in row 1"),
        ("idaction", ["a", "a", None, "a"], "'idaction' has no value in row 2"),
        ("reward", [None, 4, 10, 6], "'reward' is NaN for state 1, action 0"),
        ("probability", [1.0, 0.5, 1.0, None], "with probability NaN"),
    ],
)
def test_missing_values(kind, column, values, message):
    with pytest.raises(ValueError, match=message):
        from_table(kind(PUTERMAN | {column: values}), initial=0)


@pytest.mark.parametrize(
    ("table", "options", "error", "message"),
    [
        ("model.csv", {}, TypeError, "cf.read_csv reads files"),
        (pl.DataFrame(PUTERMAN).lazy(), {}, TypeError, "collect"),
        (pd.DataFrame(PUTERMAN).iloc[:0], {}, ValueError, "no rows"),
        (
            pd.DataFrame(PUTERMAN).rename(columns={"note": "reward"}),
            {},
            ValueError,
            "duplicate column",
        ),
        (PUTERMAN, {"next_state": "idstatefrom"}, ValueError, "must be distinct"),
        (PUTERMAN, {"state": ["idstatefrom", "note"]}, TypeError, "requires one column"),
        (PUTERMAN, {"state": "s"}, ValueError, "column 's' not found in .* with state="),
        (PUTERMAN, {"probability": "p"}, ValueError, "probability=None for raw samples"),
        (PUTERMAN, {"probability": "p", "count": "n"}, TypeError, "mutually exclusive"),
        (PUTERMAN, {"count": "reward"}, ValueError, "state 1, action 0 has a count of -1"),
        (PUTERMAN, {"signals": ["note"]}, TypeError, "'note' must contain real numbers"),
        (PUTERMAN, {"signals": {"reward": 1}}, TypeError, "list of names"),
        (PUTERMAN | {"idstateto": ["1", "0", "end", "1"]}, {}, ValueError, "one type"),
        (PUTERMAN | {"reward": [1]}, {}, ValueError, "'reward' has 1 rows"),
        (PUTERMAN | {"reward": np.ones((4, 2))}, {}, ValueError, "one value for each row"),
        (PUTERMAN | {"idaction": [[0]] * 4}, {}, TypeError, "hashable"),
        (PUTERMAN | {"probability": [1] * 4}, {}, ValueError, "state 0, action 0 sum to 2"),
        (PUTERMAN | {"probability": [0] * 4}, {}, ValueError, "weight 0"),
    ],
)
def test_bad_tables(table, options, error, message):
    with pytest.raises(error, match=message):
        from_table(table, initial=0, **options)


STRUCTS, LISTS = [{"x": 1, "y": 2}] * 4, [[1, 2]] * 4
NON_NUMERIC = {
    "Polars struct": pl.Series(STRUCTS),
    "Polars struct of one field": pl.Series([{"x": 1}] * 4),
    "Polars list": pl.Series(LISTS, dtype=pl.List(pl.Int128)),
    "Polars array": pl.Series(LISTS, dtype=pl.Array(pl.Int64, 2)),
    "Polars object": pl.Series([object()] * 4, dtype=pl.Object),
    "Arrow struct": pa.array(STRUCTS),
    "Arrow list": pa.array(LISTS, pa.list_(pa.int64(), 2)),
    "Arrow map": pa.array([[("x", 1)]] * 4, pa.map_(pa.string(), pa.int64())),
    "Arrow union": pa.UnionArray.from_sparse(pa.array([0] * 4, pa.int8()), [pa.array(range(4))]),
    "pandas arrays": pd.Series(list(np.array(LISTS))),
    "Python lists": LISTS,
    "Polars binary": pl.Series([b"a", None] * 2),
    "Polars categorical": pl.Series(["1", None] * 2, dtype=pl.Categorical),
    "Polars enum": pl.Series(["1", "2"] * 2, dtype=pl.Enum(["1", "2"])),
    "Polars null": pl.Series([None] * 4),
    "Polars duration": pl.Series([1, None] * 2, dtype=pl.Duration),
    "Polars time": pl.Series([1, None] * 2, dtype=pl.Time),
    "Arrow time": pa.array(range(4), pa.time64("ns")),
    "pandas string view": pd.arrays.ArrowExtensionArray(pa.array(["a"] * 4, pa.string_view())),
    "pandas date out of range": pd.arrays.ArrowExtensionArray(pa.array([2**30] * 4, pa.date32())),
    "Python durations": [np.timedelta64(1, "s")] * 4,
    "Python complex numbers": [1j] * 4,
}


@pytest.mark.parametrize("name", NON_NUMERIC)
@pytest.mark.parametrize("column", ["details", "done"])
@pytest.mark.parametrize("options", [{}, {"count": "probability"}], ids=["model", "log"])
def test_non_numeric_column_is_not_a_signal(name, column, options):
    kinds = {"Polars": pl.DataFrame, "Arrow": pa.table, "pandas": pd.DataFrame, "Python": dict}
    table = kinds[name.split()[0]](PUTERMAN | {column: NON_NUMERIC[name]})
    model = from_table(table, initial=0, **options)
    assert list(model.signals) == ["reward"]
    assert model.signals["reward"].tolist() == [5, 10, -1]


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128, pl.Decimal(38, 0)], ids=str)
def test_wide_polars_numbers_are_ids_and_signals(dtype):
    table = pl.DataFrame(PUTERMAN).with_columns(
        pl.col("idstatefrom", "idaction", "idstateto").cast(dtype),
        large=pl.Series([2**100] * 4, dtype=dtype),
    )
    model = from_table(table, initial=0)
    assert model.state_labels is None
    assert model.signals["reward"].tolist() == [5, 10, -1]
    assert model.signals["large"].tolist() == [2.0**100] * 3


@pytest.mark.parametrize("encode", [pc.dictionary_encode, pc.run_end_encode])
def test_encoded_arrow_numbers_are_a_signal(encode):
    table = pa.table(PUTERMAN | {"reward": encode(pa.array(PUTERMAN["reward"]))})
    assert from_table(table, initial=0).signals["reward"].tolist() == [5, 10, -1]


@pytest.mark.parametrize("kind", TABLE_TYPES)
def test_several_craam_models_are_rejected(kind):
    both = {name: values * 2 for name, values in PUTERMAN.items()}
    with pytest.raises(ValueError, match="column 'idoutcome' has 2 values"):
        from_table(kind(both | {"idoutcome": [0] * 4 + [1] * 4}), initial=0, normalize=True)
    averaged = from_table(kind(both), initial=0, normalize=True)
    selected = from_table(kind(PUTERMAN | {"idoutcome": [1] * 4}), initial=0)
    assert averaged.signals["reward"].tolist() == selected.signals["reward"].tolist() == [5, 10, -1]
