"""The arguments of `Model.from_factors`, and `per_action` and sums in every constructor."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf

WEATHER = np.array([[0.9, 0.1], [0.2, 0.8]])
BY_STATE = np.array([[0], [1]] * 3)


def build_model(**changes):
    """Three stock levels, of which the action picks the next, and two kinds of weather."""
    arguments = {"factors": [3, WEATHER], "post_decision": [np.arange(3), BY_STATE]}
    arguments |= {"signals": {"reward": cf.per_action([1, 2, 3])}, "initial": 0} | changes
    return cf.Model.from_factors(arguments.pop("factors"), **arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"factors": [3, [[0.9, 0.1], [0.2, 0.7]]]}, r"row 1 of factors\[1\] sum to 0.9"),
        ({"factors": [3, [[1, 0], [0, 0]]]}, r"row 1 of factors\[1\] sum to 0,"),
        ({"factors": [3, [[1.5, -0.5], [0, 1]]]}, r"row 0 of factors\[1\] gives column 1 .* -0.5"),
        ({"factors": [3, [[np.nan, 1], [0, 1]]]}, r"row 0 of factors\[1\] gives column 0 .* NaN"),
        ({"factors": [0, WEATHER]}, r"factors\[0\] is 0"),
        ({"factors": [3, [0.5, 0.5]]}, r"factors\[1\] has shape \(2,\)"),
        ({"factors": []}, "factors is empty"),
        ({"factors": [2**16, 2**16]}, "4,294,967,296 states exceed"),
        ({"post_decision": [np.arange(3)]}, "has 1 index arrays, but factors has 2"),
        (
            {"post_decision": [[0, 1, 3], BY_STATE]},
            r"post_decision\[0\] is 3 .* action 2, but factors\[0\]",
        ),
        ({"post_decision": [[0, 1, 2], -BY_STATE]}, r"post_decision\[1\] is -1 for state \(0, 1\)"),
        (
            {"post_decision": [[0, 1, 2], BY_STATE[:, 0]]},
            r"post_decision\[1\] has shape .*\[:, None\]",
        ),
        ({"post_decision": [[0, 0.5, 2], BY_STATE]}, r"post_decision\[0\] must contain integers"),
        ({"allowed": np.ones((5, 3), bool)}, r"allowed has shape \(5, 3\)"),
        ({"allowed": BY_STATE == 0}, r"state \(0, 1\) has no action"),
        ({"signals": {"x": np.ones(6)}}, r"'x' has shape \(6,\).*per_state or per_action"),
        ({"signals": {"x": cf.per_action([1, 2])}}, r"'x' has shape \(2,\), but expected \(3,\)"),
        (
            {"signals": {"x": cf.per_action([1, np.nan, 2])}},
            r"'x' is NaN for state \(0, 0\), action 1",
        ),
        ({"signals": {"x": cf.on_entry(np.full(6, -np.inf))}}, "'x' is -inf on entry"),
        ({"initial": (3, 0)}, r"initial is \(3, 0\), but the components have the sizes \(3, 2\)"),
        (
            {
                "post_decision": [np.arange(6) // 2, BY_STATE],
                "signals": {"x": cf.per_state(range(6))},
            },
            r"post_decision\[0\] has shape \(6,\).*\[:, None\]",
        ),
        (
            {"signals": {"x": cf.per_action([1e308] * 3) + cf.per_state([1e308] * 6)}},
            "'x' overflows",
        ),
    ],
)
def test_a_bad_value_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        build_model(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"factors": sp.eye_array(2)}, "factors must be a list"),
        ({"post_decision": BY_STATE}, "post_decision must be a list"),
        ({"allowed": [1, 2, 1]}, "allowed must contain only True and False"),
        ({"signals": {"x": cf.per_outcome(np.ones((18, 6)))}}, "'x' is per_outcome"),
        ({"normalize": "no"}, "normalize must be True or False"),
    ],
)
def test_a_bad_type_is_named(changes, message):
    with pytest.raises(TypeError, match=message):
        build_model(**changes)


def test_a_vector_is_by_action_if_a_signal_has_as_many_actions():
    signals = {"reward": cf.per_action([1, 2, 3])}
    assert build_model(factors=[3], post_decision=[np.arange(3)], signals=signals).n_pairs == 9


def test_a_forbidden_pair_may_have_any_index_and_signal():
    position = np.arange(6)[:, None] // 2 + np.arange(3)
    signals = {"x": np.where(position < 3, 1.0, np.nan), "y": cf.per_action([0, -np.inf, 0])}
    model = build_model(post_decision=[position, BY_STATE], allowed=position < 3, signals=signals)
    expected = (position < 3) & [True, False, True]
    np.testing.assert_array_equal(model.allowed, expected.ravel())
    np.testing.assert_array_equal(model.signals["x"], expected.ravel())
    np.testing.assert_allclose(model.transitions @ np.ones(6), expected.ravel())
    with pytest.raises(ValueError, match=r"state \(1, 0\) has no action 2; pass one of 0"):
        cf.Policy.from_actions(model, [2] * 6)
    with pytest.raises(ValueError, match="'z' is -inf"):
        model.with_signals({"z": cf.per_action([-np.inf, 0, 0])})


def test_labels_sets_and_normalisation():
    options = {"initial": {(2, 1): 3, (0, 0): 1}, "sets": {"empty": [(0, 0), (0, 1)]}}
    signals = {"reward": cf.per_action({"low": 1, "mid": 2, "high": 3})}
    model = build_model(
        factors=[3, 5 * WEATHER],
        normalize=True,
        action_labels=["low", "mid", "high"],
        signals=signals,
        **options,
    )
    assert model.state_labels == tuple(np.ndindex(3, 2))
    np.testing.assert_array_equal(model.initial, [0.25, 0, 0, 0, 0, 0.75])
    np.testing.assert_array_equal(model.sets["empty"], np.arange(6) < 2)
    solution = cf.solve(cf.Problem(model, cf.Average(), maximize="reward"))
    assert solution.policy.start(0).act((1, 1)) == "high"


def test_the_inputs_are_copied():
    factor, index, values = sp.csr_array(WEATHER), BY_STATE.astype(np.int32), np.ones((6, 3))
    model = build_model(
        factors=[3, factor], post_decision=[[0, 1, 2], index], signals={"x": values}
    )
    factor.data[:], index[:], values[:] = 0.5, 0, 0
    np.testing.assert_allclose((model.transitions @ np.eye(6))[[0, 3], :2], WEATHER)
    assert model.signals["x"].all()


def test_a_per_outcome_signal_expands_the_model():
    model = build_model().with_signals({"next": cf.per_outcome(np.tile(np.arange(6), (18, 1)))})
    np.testing.assert_allclose(model.signals["next"], build_model().transitions @ np.arange(6))
    np.testing.assert_array_equal(model.signals["reward"], np.tile([1, 2, 3], 6))


def test_sums_of_signals_in_an_explicit_model():
    rng = np.random.default_rng(0)
    transitions, table = rng.dirichlet(np.ones(4), (4, 3)), rng.random((4, 3))
    by_state, by_action, on_entry = rng.random(4), rng.random(3), rng.random(4)
    signals = {
        "plain": sum([cf.per_state(by_state), cf.per_action(by_action), table]),
        "entered": table + cf.on_entry(on_entry),
        "timed": cf.per_action(by_action) + cf.per_step([table, cf.on_entry(on_entry)]),
    }
    model = cf.Model.from_arrays(transitions, order="state-action-next", signals=signals, initial=0)
    expected = {
        "plain": by_state[:, None] + by_action + table,
        "entered": table + transitions @ on_entry,
        "timed": by_action + np.array([table, transitions @ on_entry]),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(model.signals[name].ravel(), values.ravel())
    with pytest.raises(ValueError, match="per_step signals with 2 and 1 steps"):
        cf.per_step([table, table]) + cf.per_step([table])


def test_per_action_with_named_actions():
    def build_named(values):
        pairs = {"state": [0, 0, 1], "action": ["stay", "go", "stay"]}
        signals = {"cost": cf.per_action(values)}
        return cf.Model.from_pairs([[1, 0], [0, 1], [0, 1]], signals=signals, initial=0, **pairs)

    np.testing.assert_array_equal(build_named({"go": 2, "stay": 1}).signals["cost"], [1, 2, 1])
    with pytest.raises(ValueError, match="'cost' has no value for action 'go'"):
        build_named({"stay": 1})
    with pytest.raises(TypeError, match="pass per_action a dict"):
        build_named([1, 2])
