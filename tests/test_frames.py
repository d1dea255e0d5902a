"""to_frame and to_csv."""

import csv
import math
import re
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._model.inputs.names import PackedLabels
from cmdpfast._policies.running_cost import TabledPolicy
from cmdpfast._problem.discretisation import CostDiscretizer
from kinds import EPISODIC_MODEL, KINDS, build_policy_case


def list_outcomes(model):
    """(state, action) -> [(probability, next state, signal values)], by label."""
    dynamics, by_pair = model._dynamics, {}
    for row in range(dynamics.row_count):
        by_pair[model._get_state_id(dynamics.row_to_state[row]), model._get_action_id(row)] = [
            (
                dynamics.probabilities[entry],
                model._get_state_id(dynamics.successors[entry]),
                {
                    name: s.expected[row] if s.outcomes is None else s.outcomes[entry]
                    for name, s in model._signals.items()
                },
            )
            for entry in range(*dynamics.row_ptr[row : row + 2])
        ]
    return by_pair


def evaluate_policy_table(frame, problem):
    """The expected return of a policy table, interpreted as documented, over all histories."""
    rows, outcomes = frame.to_dict("records"), list_outcomes(problem.model)
    discount, expected_return = getattr(problem.criterion, "discount", 1), 0
    accumulated_signals = [name.removesuffix("_from") for name in frame if name.endswith("_from")]
    last_step = frame["step"].max() if "step" in frame else 0
    weights = {row.get("component"): row.get("weight", 1) for row in rows}
    distribution = {
        (c, 1, False, (0,) * len(accumulated_signals), "dry"): weight
        for c, weight in weights.items()
    }
    for step in range(getattr(problem.criterion, "steps", 40)):
        next_distribution = Counter()
        for (component, phase, is_flagged, running_costs, state), mass in distribution.items():
            lookup_key = {
                "component": component,
                "phase": phase,
                "entered_wet": is_flagged,
                "entered_fault": is_flagged,
                "state": state,
            }
            lookup_key["step"] = min(step, last_step)
            matches = [
                row
                for row in rows
                if all(pd.isna(row.get(key)) or row[key] == lookup_key[key] for key in lookup_key)
                and all(
                    row[f"{name}_from"] <= cost < row[f"{name}_below"]
                    for name, cost in zip(accumulated_signals, running_costs, strict=True)
                )
            ]
            assert sum(row["probability"] for row in matches) == pytest.approx(int(state != "end"))
            for row in matches:
                for probability, successor, signal_values in outcomes[state, row["action"]]:
                    branch_mass = mass * row["probability"] * probability
                    expected_return += branch_mass * discount**step * signal_values["reward"]
                    totals = []
                    for name, total in zip(accumulated_signals, running_costs, strict=True):
                        cost, unit = discount**step * signal_values[name], row.get(f"{name}_unit")
                        cost = unit * math.ceil(cost / unit) if unit else cost
                        totals.append(min(round(total + cost, 11), 100 if last_step else 6))
                    if 0 < last_step <= step:  # the sums no longer matter
                        totals = running_costs
                    next_phase = 2 if row.get("next_phase") == 2 else 1
                    entered = is_flagged or (
                        signal_values["fault"] != 0
                        if "entered_fault" in frame
                        else successor == ("bog", 1)
                    )
                    next_distribution[component, next_phase, entered, tuple(totals), successor] += (
                        branch_mass
                    )
        distribution = {key: mass for key, mass in next_distribution.items() if mass > 1e-13}
    return expected_return


@pytest.mark.parametrize("name", KINDS)
def test_policy_table_has_the_value_of_the_policy(name):
    problem, policy = build_policy_case(name)
    expected = cf.evaluate(problem, policy).value
    assert evaluate_policy_table(policy.to_frame(), problem) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("stationary", "state action probability"),
        ("timed", "step state action probability"),
        ("nested mixture", "component weight phase state action next_phase probability"),
        ("flagged", "entered_wet state action probability"),
        ("grid", "step cost_unit cost_from cost_below state action probability"),
        ("levelled", "cost_from cost_below wear_from wear_below state action probability"),
    ],
)
def test_the_columns(name, columns):
    assert list(build_policy_case(name)[1].to_frame()) == columns.split()


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([1, -1])), max_size=3), st.randoms())
def test_ranges_cover_every_level_once_with_the_agents_action(axes, random):
    names, shape = ["cost", "wear", "reward"][: len(axes)], [size for size, _ in axes]
    discretizers = [
        CostDiscretizer(name, 0.5 * sign) for name, (_, sign) in zip(names, axes, strict=True)
    ]
    window = np.array([(-1, size - 2) for size in shape], np.int64).reshape(1, -1, 2)
    table = np.array([random.random() < 0.3 for _ in range(4 * math.prod(shape))], np.uint8)
    table = table.reshape(4, -1) * ~EPISODIC_MODEL.terminal[:, None]
    policy = TabledPolicy(EPISODIC_MODEL, discretizers, window, [table], None)
    rows = policy.to_frame().to_dict("records")
    choose = partial(policy._select_row, None, SimpleNamespace(step=0))
    for index in np.ndindex(*(size + 2 for size in shape)):
        levels = np.array(index, np.int64) - 2
        sums = {m.signal: level * m.unit for m, level in zip(discretizers, levels, strict=True)}
        matches = [
            (row["state"], row["action"])
            for row in rows
            if all(row[f"{n}_from"] <= x < row[f"{n}_below"] for n, x in sums.items())
        ]
        assert matches == [
            (EPISODIC_MODEL.state_labels[s], EPISODIC_MODEL._get_action_id(choose(s, levels)))
            for s in range(3)
        ]


def build_one_state_model(actions, signal="cost", state="here"):
    count = len(actions)
    return cf.Model.from_pairs(
        np.ones((count, 1)),
        state=[0] * count,
        action=range(count),
        signals={"reward": np.arange(count), signal: np.arange(count)},
        initial=[1.0],
        state_labels=[state],
        action_labels=actions,
    )


def build_uniform_policy(model):
    return cf.Policy(model, np.full(model.n_pairs, 1 / model.n_pairs))


def test_a_running_cost_takes_a_row_for_each_range_and_not_for_each_level():
    window, table = np.array([[[0, 999]]]), (np.arange(1000, dtype=np.uint16) < 700)[None]
    discretizers = [CostDiscretizer("cost", 0.01, exact=True)]
    policy = TabledPolicy(
        build_one_state_model(["rest", "work"]), discretizers, window, [table * np.uint8(1)], None
    )
    assert policy.to_frame().to_numpy().tolist() == [
        [0, -math.inf, pytest.approx(6.995), "here", "work", 1],
        [0, pytest.approx(6.995), math.inf, "here", "rest", 1],
    ]


def test_labels_keep_their_type_and_value():
    for labels in ([1, 2.5], ["a", None], [(0, 1), (1, 0)], [2**70, 1], [True, False], [1, "1"]):
        column = build_uniform_policy(build_one_state_model(labels)).to_frame()["action"].tolist()
        assert [(type(x), x) for x in column] == [(type(x), x) for x in labels]


@pytest.mark.parametrize("start", [7, (7, 0)])
def test_labels_that_are_packed_into_an_array(start):
    labels = PackedLabels(np.add.outer([3, 1, 2, 0], start))
    model = replace(EPISODIC_MODEL, _names=replace(EPISODIC_MODEL._names, state_labels=labels))
    frame = cf.Policy(model, model.action == 0).to_frame()
    assert (
        frame.filter(like="state").to_numpy().ravel().tolist() == labels.array[:3].ravel().tolist()
    )


def test_a_solutions_tables():
    solution = cf.solve(gallery.one_state(1.0))
    summary = solution.to_frame()
    assert summary["role"].tolist() == ["maximize", "constraint"]
    assert summary["measure"].tolist() == ["reward", "cost"]
    assert set(summary["status"]) == {"optimal"}
    assert_array_equal(
        summary[["at_least", "at_most", "achieved", "multiplier", "bound"]],
        [
            [np.nan, np.nan, solution.value, np.nan, solution.bound],
            [np.nan, 1, solution.achieved[0], solution.multipliers[0], np.nan],
        ],
    )
    pd.testing.assert_frame_equal(solution.to_frame("policy"), solution.policy.to_frame())
    with pytest.raises(ValueError, match=r"unknown table 'flow'.*'summary', 'policy', 'occupancy'"):
        solution.to_frame("flow")


def test_an_infeasible_solution_has_weights_and_no_policy():
    solution = cf.solve(gallery.one_state(-1.0))
    assert_array_equal(solution.to_frame()["weight"], [np.nan, 1])
    with pytest.raises(cf.NoPolicyError):
        solution.to_frame("policy")


@pytest.mark.parametrize("name", ["stationary", "timed"])
def test_occupancies_and_an_evaluations_tables(name):
    problem, policy = build_policy_case(name)
    model, evaluation = problem.model, cf.evaluate(problem, policy)
    pairs = zip(model.state, model.action, model.signals["reward"], strict=True)
    reward = {(model.state_labels[s], model.action_labels[a]): r for s, a, r in pairs}
    used = evaluation.to_frame("occupancy")
    assert ("step" in used) == (name == "timed")
    expected_return = sum(
        row.occupancy * reward[row.state, row.action] for row in used.itertuples()
    )
    assert expected_return == pytest.approx(evaluation.value)
    assert_allclose(evaluation.to_frame()["achieved"], [evaluation.value, *evaluation.achieved])
    assert dict(evaluation.to_frame("returns").to_numpy()) == evaluation.returns
    values = dict(evaluation.to_frame("state_values").to_numpy())
    assert (values["dry"], values["end"]) == pytest.approx((evaluation.value, 0))


def test_coupled_solution_tables_name_each_model():
    models = {
        "small": build_one_state_model([0, 1]),
        "large": build_one_state_model([0.5, 1.5, 2.5]),
    }
    limit = cf.Expected("cost", at_most=100)
    solution = cf.solve(
        cf.Coupled(models, cf.Discounted(0.5), maximize="reward", subject_to=[limit])
    )
    assert solution.to_frame()["achieved"].tolist() == pytest.approx([6, 6])
    assert solution.to_frame("policy").to_numpy().tolist() == [
        ["small", "here", 1, 1],
        ["large", "here", 2.5, 1],
    ]
    assert solution.to_frame("occupancy")["occupancy"].tolist() == pytest.approx([0, 2, 0, 0, 2])


def test_frontiers():
    corners = cf.frontier(gallery.two_state()).to_frame()
    assert list(corners) == ["budget", "value", "price"]
    assert_allclose(corners, [[0, 0, 1], [4 / 3, 4 / 3, 0.5], [8 / 3, 2, 0]], atol=1e-9)
    limits = [cf.Expected(name, at_most=1) for name in ("cost", "wear")]
    problem = cf.Problem(EPISODIC_MODEL, cf.Total(), maximize="reward", subject_to=limits)
    grid = cf.frontier(problem, (1, 0), grid=([0.1, 0.5], [0.01, 0.02, 0.3]))
    points = grid.to_frame()
    assert_array_equal(
        points.pivot(index="wear_budget", columns="cost_budget")["value"], grid.values
    )
    assert_array_equal(points["wear_price"], grid.multipliers[..., 1].ravel())
    assert cf.frontier(cf.with_budget(problem, 1, -1)).to_frame().shape == (0, 3)


def read_cells(path):
    """Quoted cells as text, and the others as numbers."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


COERCIBLE_LABELS = [
    *("=1+1", "+1", "-2", "@SUM(A1)", "\t1", "\r1", " =1", "\uff1d1", "'quoted", '"a"', ""),
    *("007", "1e5", ".5", "1,5", "50%", "$5", "(3)", "1/2", "2024-01-02", "12:30", "#N/A"),
    *("TRUE", "false", "NaN", "inf", "SEPT2", "March 1", "Dec-24", "Monday, 5 Jan", "Okt 3"),
]
SAFE_LABELS = ["repair", "s1", "level 3", "may", "a,b", 'say "hi"', "two\nlines", "été", "東京"]


def test_coercible_text_is_escaped_and_numbers_are_not(tmp_path):
    others = {-3: -3, 2.5: 2.5, True: "'True", (1, 2): "'(1, 2)", 10**15: "'1000000000000000"}
    model = build_one_state_model([*COERCIBLE_LABELS, *SAFE_LABELS, *others], state=-(10**16))
    build_uniform_policy(model).to_csv(tmp_path / "policy.csv")
    header, *rows = read_cells(tmp_path / "policy.csv")
    states, actions, probabilities = zip(*rows, strict=True)
    assert header == ["state", "action", "probability"]
    assert list(actions) == [
        *(f"'{text}" for text in COERCIBLE_LABELS),
        *SAFE_LABELS,
        *others.values(),
    ]
    assert set(states) == {"'-10000000000000000"}
    assert list(probabilities) == build_uniform_policy(model).probabilities.tolist()


def test_the_manuals_way_to_read_text_back(tmp_path):
    labels = [*COERCIBLE_LABELS, *SAFE_LABELS, "NA", "None"]
    build_uniform_policy(build_one_state_model(labels)).to_csv(tmp_path / "policy.csv")
    options = {"dtype": {"action": str}, "keep_default_na": False, "na_values": [""]}
    table = pd.read_csv(tmp_path / "policy.csv", **options)
    assert table["action"].str.removeprefix("'").tolist() == labels


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_formula_starts_after_another_delimiter(delimiter, tmp_path):
    tails = ["=1+1", "+1", "-1", "@A1", " =1", '"=1', "'=1", "\uff1d1", ";=1;"]
    labels = [
        head + separator + tail for head in ("a", "") for separator in ";\t\r\n" for tail in tails
    ]
    build_uniform_policy(build_one_state_model(labels)).to_csv(path := tmp_path / "policy.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert len(cells) > len(labels)
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))]

    escape_pattern = r"""^'|(?<=[;\t\r\n])'(?=[ "']*[-+=@\uff0d\uff0b\uff1d\uff20])"""
    assert [re.sub(escape_pattern, "", action) for _, action, _ in read_cells(path)[1:]] == labels


def test_signal_names_and_infinities_are_escaped(tmp_path):
    model, path = build_one_state_model(["rest", "work"], "=evil()"), tmp_path / "table.csv"
    limit = cf.AlmostSure("=evil()", at_most=1)
    problem = cf.Problem(model, cf.FiniteHorizon(3), maximize="reward", subject_to=[limit])
    cf.solve(problem).to_csv(path, "policy")
    header, first, *_ = read_cells(path)
    assert header[1:3] == ["'=evil()_from", "'=evil()_below"]
    assert first[1] == ""
    limit = cf.Expected("=evil()", at_most=-1)
    cf.solve(cf.Problem(model, cf.Average(), maximize="reward", subject_to=[limit])).to_csv(path)
    objective, constraint = (
        dict(zip(read_cells(path)[0], row, strict=True)) for row in read_cells(path)[1:]
    )
    assert (objective["bound"], objective["achieved"]) == ("'-inf", "")
    assert (constraint["measure"], constraint["at_most"]) == ("'=evil()", -1)


def test_a_long_table_is_written_whole(tmp_path):
    model = gallery.garnet(70_000).model
    policy = cf.Policy(model, model.action == 0)
    policy.to_csv(tmp_path / "long.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "long.csv"), policy.to_frame())


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "policy.csv"
    path.write_text("old")
    with pytest.raises(UnicodeEncodeError):
        build_uniform_policy(build_one_state_model(["fine", "\ud800"])).to_csv(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_only_frames_need_pandas(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pandas", None)
    policy = build_uniform_policy(build_one_state_model(["rest", "work"]))
    policy.to_csv(tmp_path / "policy.csv")
    assert "work" in policy._repr_html_()
    with pytest.raises(ImportError, match=r"cmdpfast\[frames\]"):
        policy.to_frame()
