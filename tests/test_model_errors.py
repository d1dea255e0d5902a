"""Invalid model input is rejected with a message that gives its location and the remedy."""

import re

import numpy as np
import pytest
import scipy.sparse as sp

from cmdpfast._model.model import Model
from cmdpfast._model.signals import per_outcome, per_state, per_step

NAN, INF = np.nan, np.inf
VALID_ARGUMENTS = {
    "transitions": [[1, 0], [0.5, 0.5], [0, 1]],
    "state": [1, 0, 0],
    "action": ["fix", "run", "fix"],
    "signals": {"cost": [1, 2, 3]},
    "initial": 0,
    "state_labels": ["new", "worn"],
}
RUN_PAIR_TEXT = "state 'new', action 'run'"


def override_row(*probabilities):
    return {"transitions": [[1, 0], probabilities, [0, 1]]}


def override_cost(values):
    return {"signals": {"cost": values}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (override_row(0.6, 0.6), f"{RUN_PAIR_TEXT} sum to 1.2, not 1"),
        (override_row(0.5, 0.4999), f"{RUN_PAIR_TEXT} sum to 0.9999, not 1"),
        (override_row(0, 0), f"{RUN_PAIR_TEXT} sum to 0, not 1"),
        (override_row(1.5, -0.5), f"{RUN_PAIR_TEXT} leads to state 'worn' with probability -0.5"),
        (override_row(NAN, 1), f"{RUN_PAIR_TEXT} leads to state 'new' with probability NaN"),
        (override_row(INF, 1), f"{RUN_PAIR_TEXT} leads to state 'new' with probability inf"),
        (
            override_row(1e308, 1e308),
            f"{RUN_PAIR_TEXT} leads to state 'new' with probability 1e+308",
        ),
        (override_row(1), "transitions is not a rectangular array"),
        ({"transitions": np.ones((3, 1, 2))}, "from_arrays takes"),
        ({"transitions": np.ones((3, 0)), "state_labels": None}, "at least one state"),
        ({"state": [1, 0]}, "state has shape (2,), but expected (3,)"),
        ({"state": [1, -1, 0]}, "pair 1 has state -1"),
        ({"state": [1, 0, 2]}, "pair 2 has state 2"),
        ({"state": [1, 0.5, 0]}, "must contain integers, but has 0.5"),
        ({"state": [0, 0, 0], "action": [1, 2, 3]}, "state 'worn' has no action; add an action"),
        ({"action": ["fix", "run", "run"]}, f"{RUN_PAIR_TEXT} is duplicated, as pairs 1 and 2"),
        ({"state": [0, 0, 1], "action": [4, 4, 4]}, "action 4 is duplicated, as pairs 0 and 1"),
        ({"action": [0, 1, 2], "action_labels": ["a", "b"]}, "pair 2 has action 2"),
        ({"state_labels": ["new"]}, "1 labels, but there are 2 states"),
        ({"state_labels": ["new", "new"]}, "duplicate label 'new'"),
        (override_cost([1, NAN, 3]), f"signal 'cost' is NaN for {RUN_PAIR_TEXT}"),
        (override_cost([1, INF, 3]), f"signal 'cost' is +inf for {RUN_PAIR_TEXT}"),
        (
            override_cost([-INF, 2, 3]),
            "state 'worn' has no action (all of its actions are forbidden)",
        ),
        (override_cost([1, 2]), "use per_state"),
        (override_cost(np.ones((3, 2))), "has shape (3, 2), but expected (3,)"),
        (override_cost(sp.eye_array(3, 2)), "per_outcome"),
        (override_cost(np.ma.masked_equal([1, 2, 3], 2)), "has masked values"),
        (override_cost(per_state([1, 2, 3])), "one value for each state"),
        (override_cost(per_outcome([1, 2, 3, 4])), "flat values, with COO transitions"),
        (override_cost(per_outcome([[0, 0], [0, NAN], [0, 0]])), f"is NaN for {RUN_PAIR_TEXT}"),
        (override_cost(per_outcome(sp.eye_array(2))), "shaped like the transitions"),
        (
            override_cost(per_outcome(sp.coo_array(([1, 2], ([1, 1], [1, 1])), shape=(3, 2)))),
            f"several values for {RUN_PAIR_TEXT} leading to state 'worn'",
        ),
        (override_cost(per_step([[1, 2, 3], [1, 2]])), "at step 1 has shape (2,)"),
        (override_cost(per_step([[1, 2, 3], [1, NAN, 3]])), f"NaN for {RUN_PAIR_TEXT} at step 1"),
        (override_cost(per_step([[1, 2, 3], [1, -INF, 3]])), f"{RUN_PAIR_TEXT} at only some steps"),
        ({"initial": "old"}, "unknown state 'old'"),
        ({"initial": -1, "state_labels": None}, "unknown state -1; use an integer from 0 to 1"),
        ({"initial": [1]}, "initial has shape (1,)"),
        ({"initial": [0.5, 0.6]}, "initial sum to 1.1"),
        ({"initial": [0, 0]}, "initial sum to 0"),
        ({"initial": [-0.5, 1.5]}, "initial gives state 'new' probability -0.5"),
        ({"terminal": [True]}, "one flag for each state"),
        ({"terminal": [2], "state_labels": None}, "unknown state 2"),
    ],
)
def test_bad_values(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Model.from_pairs(**VALID_ARGUMENTS | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (override_row(1j, 1), "must contain real numbers"),
        (override_cost(["1", "2", "3"]), "must contain real numbers"),
        ({"signals": [1, 2, 3]}, "signals must map names to values"),
        ({"signals": {0: [1, 2, 3]}}, "name must be a string"),
        ({"state": ["worn", "new", "new"]}, "column of transitions"),
        ({"action": [0, "run", 0]}, "mixes strings with other values"),
        ({"action_labels": ["a", "b"]}, "omit action_labels"),
        ({"state_labels": {"new", "worn"}}, "in order of id"),
        ({"state_labels": [[0], [1]]}, "must be hashable"),
        ({"initial": None}, "initial is None"),
        ({"initial": 1.0, "state_labels": None}, "use an integer"),
    ],
)
def test_bad_types(change, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        Model.from_pairs(**VALID_ARGUMENTS | change)


@pytest.mark.parametrize(
    ("form", "part", "damage"),
    [
        ("csr", "indptr", [0, 3, 1, 4]),
        ("csr", "indptr", [1, 1, 3, 4]),
        ("csr", "indptr", [0, 1, 3, 9]),
        ("csr", "indptr", [0, 1, 4]),
        ("csr", "indices", [0, 0, 2, 1]),
        ("csr", "indices", [0, -1, 1, 1]),
        ("csr", "indices", [0, 0, 2**32 + 1, 1]),
        ("csr", "indices", [0, 0, 0.5, 1]),
        ("csr", "data", [1.0]),
        ("csc", "indices", [0, 1, 1, 3]),
        ("csc", "indptr", [0, 9, 4]),
        ("bsr", "indptr", [0, 9, 3, 4]),
        ("coo", "col", [0, 0, 2, 1]),
        ("coo", "row", [0, 1, -1, 2]),
        ("coo", "data", [1.0]),
    ],
)
def test_malformed_sparse_matrices(form, part, damage):
    matrix = sp.coo_array(VALID_ARGUMENTS["transitions"]).asformat(form)
    setattr(matrix, part, np.array(damage))
    with pytest.raises(ValueError, match="transitions is a malformed sparse matrix"):
        Model.from_pairs(**VALID_ARGUMENTS | {"transitions": matrix})


@pytest.mark.parametrize("shape", [(3, 2**31), (2**31, 2)])
def test_oversized_model_is_rejected_before_allocation(shape):
    with pytest.raises(ValueError, match="limit of 2,147,483,647"):
        Model.from_pairs(**VALID_ARGUMENTS | {"transitions": sp.coo_array(shape)})


def test_a_mask_of_integers_is_not_taken_for_state_numbers():
    with pytest.raises(ValueError, match="make it boolean"):
        Model.from_pairs(
            np.eye(3), state=range(3), action=range(3), signals={}, initial=0, terminal=[0, 0, 1]
        )


def test_an_unknown_signal_lists_the_known_ones():
    with pytest.raises(KeyError, match=r"unknown signal 'price'.*\['cost'\]"):
        Model.from_pairs(**VALID_ARGUMENTS).signals["price"]


def test_per_step_needs_a_flat_list_of_steps():
    with pytest.raises(ValueError, match="steps is empty"):
        per_step([])
    with pytest.raises(TypeError, match="nested per_step"):
        per_step([per_step([[1]])])
