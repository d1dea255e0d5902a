"""Model.from_arrays."""

import re

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from cmdpfast._model.model import Model
from cmdpfast._model.signals import per_outcome, per_state, per_step

FORMS = {
    "array": np.array,
    "lists": np.ndarray.tolist,
    "csr": lambda stack: [sp.csr_matrix(part) for part in stack],
    "objects": lambda stack: np.fromiter(map(sp.csc_array, stack), object),
}


@pytest.mark.parametrize("actions", [2, 3])  # with 3, the shape alone cannot tell the order
@pytest.mark.parametrize("order", ["state-action-next", "action-state-next"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("outcome_form", FORMS)
def test_every_form_gives_pairs_state_by_state(actions, order, form, outcome_form):
    rng = np.random.default_rng(0)
    transitions = rng.permuted(np.broadcast_to([0.25, 0.75, 0], (3, actions, 3)), axis=2)
    reward, cost = rng.integers(0, 3, transitions.shape), rng.random((3, actions))
    axes = (0, 1, 2) if order == "state-action-next" else (1, 0, 2)
    model = Model.from_arrays(
        FORMS[form](transitions.transpose(axes)),
        order=order,
        signals={
            "prize": per_outcome(FORMS[outcome_form](reward.transpose(axes))),
            "cost": per_step([cost, per_state([1, 2, 3])]),
        },
        initial=0,
    )
    assert_array_equal(model._dynamics.matrix.toarray(), transitions.reshape(-1, 3))
    assert_array_equal(model.action, np.tile(range(actions), 3))
    assert_allclose(model.signals["prize"], (transitions * reward).sum(axis=2).ravel())
    assert_array_equal(model.signals["cost"], [cost.ravel(), model.state + 1])


@pytest.mark.parametrize(
    "missing",
    [
        {"signals": {"reward": [[-np.inf, -1]]}},
        {"signals": {"reward": [[np.nan, -1]]}, "allowed": [[False, True]]},
    ],
)
@pytest.mark.parametrize("filler", [0, np.nan])
def test_a_missing_action_has_no_row(missing, filler):
    model = Model.from_arrays([[[filler], [1]]], order="state-action-next", initial=0, **missing)
    assert_array_equal(model.allowed, [False, True])
    assert_array_equal(model._signals["reward"].expected, [-1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"order": "sas"}, ValueError, "'state-action-next' or 'action-state-next'"),
        ({"order": "state-action-next"}, ValueError, "check the order of its axes"),
        ({"transitions": np.eye(3)}, ValueError, "must have three axes"),
        ({"transitions": sp.eye_array(3)}, TypeError, "pass a list of them"),
        (
            {"transitions": [sp.eye_array(3), sp.eye_array(2)]},
            ValueError,
            "matrix 1 of transitions has shape",
        ),
        (
            {"transitions": [np.eye(3), np.diag([1, 1, 0])]},
            ValueError,
            "state 2, action 'go' sum to 0",
        ),
        ({"signals": {"x": np.ones((2, 3))}}, ValueError, "has shape (2, 3), but expected (3, 2)"),
        ({"signals": {"x": per_outcome(np.ones((3, 2, 3)))}}, ValueError, "but expected (2, 3, 3)"),
        ({"allowed": np.ones((2, 3), bool)}, ValueError, "allowed has shape (2, 3)"),
        ({"allowed": np.full((3, 2), 0.5)}, TypeError, "only True and False"),
    ],
)
def test_bad_input(change, error, message):
    valid_arguments = {"transitions": [np.eye(3)] * 2, "order": "action-state-next", "signals": {}}
    with pytest.raises(error, match=re.escape(message)):
        Model.from_arrays(**valid_arguments | change, initial=0, action_labels=["stay", "go"])
