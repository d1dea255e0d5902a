"""Named sets of states."""

import pickle

import numpy as np
import pytest

import cmdpfast as cf


def build_gambling_model(**options):
    return cf.Model.from_pairs(
        [[0, 0.25, 0.75], [0, 0.5, 0.5]],
        state=[0, 0],
        action=["bold", "timid"],
        signals={},
        initial=0,
        terminal=[1, 2],
        **options,
    )


@pytest.mark.parametrize("goal", ["won", 2, ["won"], {"won"}, np.array([False, False, True])])
def test_a_set_is_a_mask_that_reach_takes(goal):
    model = build_gambling_model(
        sets={"goal": goal, "none": []}, state_labels=["start", "lost", "won"]
    )
    assert model.sets["goal"].tolist() == [False, False, True]
    assert model.sets["none"].tolist() == [False, False, False]
    problem = cf.Problem(model, cf.Total(), maximize=cf.Reach(model.sets["goal"]))
    assert cf.solve(problem).value == pytest.approx(0.75)


def test_sets_never_change():
    input_mask = np.array([False, False, True])
    original = build_gambling_model(sets={"goal": input_mask}, copy=False)
    input_mask[0] = True
    for model in original, pickle.loads(pickle.dumps(original)):
        assert model.sets["goal"].tolist() == [False, False, True]
        assert not model.sets["goal"].flags.writeable
        with pytest.raises(TypeError):
            model.sets["other"] = input_mask
    assert build_gambling_model().sets == {}


def test_arrays_take_sets():
    model = cf.Model.from_arrays(
        [np.eye(2)], order="action-state-next", signals={}, initial=0, sets={"last": 1}
    )
    assert model.sets["last"].tolist() == [False, True]


def test_a_terminal_copy_joins_the_sets_of_its_state():
    table = [[[(1.0, 1, 0, False)]], [[(1.0, 0, 0, True)]]]
    model = cf.Model.from_gymnasium(table, initial=0, sets={"home": [True, False], "away": 1})
    assert model.sets["home"].tolist() == [True, False, True]
    assert model.sets["away"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("sets", "error", "message"),
    [
        ([1], TypeError, "sets must map names to states"),
        ({1: [1]}, TypeError, "name must be a string"),
        ({"goal": [7]}, ValueError, "set 'goal': unknown state 7"),
        ({"goal": [True]}, ValueError, "set 'goal': a mask of states has shape"),
    ],
)
def test_bad_sets(sets, error, message):
    with pytest.raises(error, match=message):
        build_gambling_model(sets=sets)
