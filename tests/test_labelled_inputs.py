"""Inputs with labels or termination flags are never read as unlabelled arrays."""

from dataclasses import replace

import gymnasium
import numpy as np
import pandas as pd
import pytest

import cmdpfast as cf

TABLE = pd.DataFrame(
    {
        "idstatefrom": ["a", "a", "b", "b"],
        "idaction": ["x", "y", "x", "y"],
        "idstateto": ["a", "b", "a", "b"],
        "probability": 1.0,
        "reward": [1, 0, 0, 5],
    }
)
MODEL = cf.Model.from_table(TABLE, initial="a")
FRACTIONS = pd.Series({"b": 0.75, "a": 0.25})
LABELS = {"state_labels": ["a", "b"], "action_labels": ["x", "y"]}


def build_self_loop_model(states=2, **options):
    options = {"signals": {}, "initial": 0} | options
    return cf.Model.from_pairs(np.eye(states), state=range(states), action=[0] * states, **options)


def test_a_series_of_states_is_aligned_by_label():
    model = cf.Model.from_table(
        TABLE, initial=FRACTIONS, terminal=FRACTIONS > 0.5, sets={"s": FRACTIONS > 0.5}
    )
    assert model.initial.tolist() == [0.25, 0.75]
    assert model.terminal.tolist() == model.sets["s"].tolist() == [False, True]
    changed = MODEL.with_signals({"cost": cf.per_state(FRACTIONS)})
    assert changed.signals["cost"].tolist() == [0.25, 0.25, 0.75, 0.75]
    avoid = cf.Problem(MODEL, cf.FiniteHorizon(1), minimize=cf.Reach(FRACTIONS > 0.5))
    assert cf.solve(avoid).value == 0


def test_a_changed_horizon_keeps_the_labels_of_its_final_values():
    horizon = replace(cf.FiniteHorizon(9, final={"reward": 100 * FRACTIONS}), steps=1)
    assert cf.solve(cf.Problem(MODEL, horizon, maximize="reward")).value == 75


def test_horizons_compare_by_their_final_values_and_labels():
    finals = [None, {"cost": [3, 1]}] + [
        {"reward": values}
        for values in ([3, 1], [1, 3], pd.Series({"a": 3, "b": 1}), pd.Series({"b": 3, "a": 1}))
    ]
    horizons = [cf.FiniteHorizon(2, final=final) for final in finals * 2]
    assert [horizons.index(horizon) for horizon in horizons] == [*range(len(finals))] * 2
    assert len({*horizons, cf.FiniteHorizon(3), cf.FiniteHorizon(2, 0.5)}) == len(finals) + 2


def test_final_values_are_aligned_to_each_models_labels():
    horizon = cf.FiniteHorizon(1, final={"reward": 100 * FRACTIONS})
    models = [MODEL, cf.Model.from_table(TABLE[::-1], initial="a")]
    for model in models:
        assert cf.solve(cf.Problem(model, horizon, maximize="reward")).value == 75
    assert cf.solve(cf.Coupled(models, horizon, maximize="reward")).value == 150


def test_frames_are_aligned_by_label():
    rewards = pd.DataFrame({"y": {"b": 4, "a": 2}, "x": {"b": 3, "a": 1}})
    options = {"signals": {"paid": rewards}, "allowed": rewards < 4, "initial": "a"}
    model = cf.Model.from_arrays([np.eye(2)] * 2, order="action-state-next", **options, **LABELS)
    assert model.signals["paid"].tolist() == [1, 2, 3, 0]

    transitions = pd.DataFrame({"b": [1, 1], "a": [0, 0]})
    signals = {"in_b": cf.per_state([0, 1]), "paid": cf.per_outcome(7 * transitions)}
    model = cf.Model.from_pairs(
        transitions, state=[0, 1], action=[0, 0], signals=signals, initial="a", **LABELS
    )
    assert model.signals["paid"].tolist() == [7, 7]
    assert cf.solve(cf.Problem(model, cf.FiniteHorizon(3), maximize="in_b")).value == 2


def test_integer_indexes():
    starts = pd.Series([1, 1, 1, 0], name="state").value_counts(normalize=True)
    assert build_self_loop_model(initial=starts).initial.tolist() == [0.25, 0.75]
    assert build_self_loop_model(initial=starts, state_labels=[1, 0]).initial.tolist() == [
        0.75,
        0.25,
    ]
    for rows in [0, 1], [7, 3]:  # of some larger table
        assert build_self_loop_model(initial=pd.Series([0.25, 0.75], rows)).initial.tolist() == [
            0.25,
            0.75,
        ]
    with pytest.raises(ValueError, match="initial has a permuted index"):
        build_self_loop_model(initial=pd.Series([0.25, 0.75], [1, 0]))


def test_tuples_as_an_index():
    cells = [(0, 0), (0, 1)]
    start = pd.Series({cells[1]: 0.75, cells[0]: 0.25})
    assert build_self_loop_model(initial=start, state_labels=cells).initial.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("index", [["b", "A"], ["b", "b"]])
def test_an_index_that_lacks_a_label(index):
    with pytest.raises(ValueError, match="the index of initial lacks 'a'"):
        cf.Model.from_table(TABLE, initial=pd.Series([0.5, 0.5], index))


@pytest.mark.parametrize("rows", [[2, 3, 0, 1], [1, 0, 3, 2]])
def test_a_policy_is_not_applied_to_the_same_labels_in_another_order(rows):
    policy = cf.Policy(MODEL, [1, 0, 1, 0])

    def evaluate_on_table(table):
        model = cf.Model.from_table(table, initial="a")
        return cf.evaluate(cf.Problem(model, cf.Discounted(0.5), maximize="reward"), policy).value

    assert evaluate_on_table(TABLE) == pytest.approx(2)
    with pytest.raises(ValueError, match="labels is a permutation"):
        evaluate_on_table(TABLE.iloc[rows])


@pytest.mark.parametrize("signals", [None, ["r"]])
@pytest.mark.parametrize("as_file", [False, True])
def test_a_log_that_terminates_in_a_nonterminal_state_is_rejected(signals, as_file, tmp_path):
    log = pd.DataFrame({"s": [0, 1], "a": 0, "n": [1, 0], "r": 1, "Done": [False, True]})

    def read_log(log, **options):
        options |= {"state": "s", "action": "a", "next_state": "n", "probability": None}
        log.to_csv(path := tmp_path / "log.csv", index=False)
        reader, source = (cf.read_csv, path) if as_file else (cf.Model.from_table, log)
        return reader(source, initial=0, **options)

    with pytest.raises(ValueError, match="ends an episode in state 0, which is not terminal"):
        read_log(log, signals=signals)
    truncated = pd.concat(
        [log, log[1:].assign(n=2)]
    )  # a time limit may set done, but not terminated
    assert read_log(truncated, signals=signals, terminal=2).n_states == 3
    with pytest.raises(ValueError, match="'terminated' ends an episode in state 0"):
        read_log(truncated.rename(columns={"Done": "terminated"}), signals=signals, terminal=2)
    corrected = read_log(log.assign(n=[1, 2]), signals=signals, terminal=2)
    assert cf.solve(cf.Problem(corrected, cf.Total(), maximize="r")).value == pytest.approx(2)
    assert list(corrected.signals) == (signals or ["r", "Done"])
    assert read_log(log, signals=["Done"]).signals["Done"].tolist() == [0, 1]


def test_an_environment_that_does_not_follow_its_table():
    lake = gymnasium.make("FrozenLake-v1")
    costly = gymnasium.wrappers.TransformReward(lake, lambda reward: reward - 1)
    sticky = gymnasium.wrappers.StickyAction(lake, 0.5)
    for wrapped in costly, gymnasium.wrappers.TimeLimit(sticky, 5):
        with pytest.raises(ValueError, match="changes rewards or actions"):
            cf.Model.from_gymnasium(wrapped)
        assert cf.Model.from_gymnasium(wrapped.unwrapped).n_states == 16
