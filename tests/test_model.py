"""Model.from_pairs: what it stores, and how it maps back to the caller's order and names."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cmdpfast._model.inputs import distributions, layout
from cmdpfast._model.model import Model
from cmdpfast._model.signals import per_outcome, per_state, per_step
from model_description import describe_row

FORMS = [
    np.array,
    list,
    sp.csr_array,
    sp.csr_matrix,
    sp.csc_array,
    sp.coo_array,
    sp.lil_array,
    sp.dok_array,
    sp.dia_array,
    sp.bsr_array,
]


def build_single_action_model(transitions, **changes):
    states = np.shape(transitions)[0]
    arguments = {"state": np.arange(states), "action": np.zeros(states, int), "signals": {}}
    return Model.from_pairs(transitions, **(arguments | {"initial": 0} | changes))


def build_cycle_matrix(states):
    index = np.arange(states + 1, dtype=np.int32)
    return sp.csr_array((np.ones(states), index[1:] % states, index), shape=(states, states))


@pytest.fixture
def shuffled():
    """Pairs out of order, one forbidden, and a terminal state that has none."""
    return Model.from_pairs(
        [[0, 0, 1], [0.5, 0, 0.5], [0, 0, 0], [0, 1, 0]],
        state=[2, 0, 0, 0],
        action=["wait", "try", "cheat", "quit"],
        signals={"reward": [1, 2, -np.inf, 4], "cost": [5, 6, 7, 8]},
        initial="home",
        terminal="done",
        state_labels=["home", "done", "away"],
    )


@pytest.mark.parametrize("transitions_form", FORMS)
@pytest.mark.parametrize("reward_form", FORMS)
def test_every_pairing_of_containers_gives_the_same_model(transitions_form, reward_form):
    model = build_single_action_model(
        transitions_form([[0.25, 0.75], [0, 1]]),
        signals={"reward": per_outcome(reward_form([[4, 0], [9, 0]]))},
    )
    assert_array_equal(model._dynamics.matrix.toarray(), [[0.25, 0.75], [0, 1]])
    assert model._dynamics.entry_count == 3
    assert_array_equal(model.signals["reward"], [1, 0])


def test_rows_are_grouped_by_state_in_the_callers_order(shuffled):
    assert_array_equal(shuffled._dynamics.state_ptr, [0, 2, 3, 4])
    assert_array_equal(shuffled._pair_of_row, [1, 3, -1, 0])
    expected = [[0.5, 0, 0.5], [0, 1, 0], [0, 1, 0], [0, 0, 1]]
    assert_array_equal(shuffled._dynamics.matrix.toarray(), expected)
    assert_array_equal(shuffled._signals["cost"].expected, [6, 8, 0, 5])


def test_results_are_returned_in_input_order(shuffled):
    assert (shuffled.n_states, shuffled.n_pairs) == (3, 4)
    assert_array_equal(shuffled.state, [2, 0, 0, 0])
    assert_array_equal(shuffled.allowed, [True, True, False, True])
    assert_array_equal(shuffled.signals["reward"], [1, 2, 0, 4])
    values = np.array([[1.0, 2, 3, 4], [5, 6, 7, 8]])
    assert_array_equal(shuffled._to_pairs(values), [[4, 1, 0, 2], [8, 5, 0, 6]])
    assert_array_equal(shuffled._to_rows(values, hidden=9), [[2, 4, 9, 1], [6, 8, 9, 5]])


def test_labels_are_returned_as_python_objects(shuffled):
    assert [shuffled._get_action_id(row) for row in range(4)] == ["try", "quit", None, "wait"]
    assert describe_row(shuffled, 3) == "state 'away', action 'wait'"
    numbered = build_single_action_model(np.eye(2), action=np.array([-7, 2**40]))
    assert describe_row(numbered, np.int32(1)) == f"state 1, action {2**40}"
    labelled = build_single_action_model(
        np.eye(2), action=[1, 0], action_labels=np.array(["a", "b"])
    )
    assert describe_row(labelled, 0) == "state 0, action 'b'"


@pytest.mark.parametrize(
    "states", ["away", ["away"], {"away"}, np.array(["away"]), 2, [False, False, True]]
)
def test_state_mask_accepts_each_form(shuffled, states):
    assert_array_equal(shuffled._build_state_mask(states), [False, False, True])


def test_labels_take_precedence_over_indices():
    cells = build_single_action_model(np.eye(2), state_labels=[(1, 0), (0, 1)], initial=(1, 0))
    assert_array_equal(cells.initial, [1, 0])
    assert_array_equal(cells._build_state_mask((0, 1)), [False, True])
    years = build_single_action_model(np.eye(2), state_labels=[1, 2], initial=1)
    assert_array_equal(years.initial, [1, 0])
    with pytest.raises(ValueError, match="unknown state 0; use a state label"):
        years._get_state_index(0)


@pytest.mark.parametrize("initial", [1, np.int8(1), np.array(1), [0, 1], {1: 1.0}, [0, 0.999999]])
def test_initial_accepts_each_form(initial):
    assert_array_equal(build_single_action_model(np.eye(2), initial=initial).initial, [0, 1])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, np.int32, float, object])
def test_ids_of_any_integral_dtype(dtype):
    ids = np.array([1, 0], dtype)
    model = build_single_action_model(
        np.eye(2), state=ids, action=ids, signals={"x": per_state([3, 4])}
    )
    assert describe_row(model, 0) == "state 0, action 0"
    assert_array_equal(model.signals["x"], [4, 3])


def test_terminal_states_absorb_whatever_was_given():
    model = build_single_action_model(
        [[0, 1, 0], [0.3, 0, np.nan], [0, 0, 0]],
        signals={"x": [1, 2, np.nan], "y": per_outcome(np.full((3, 3), 5))},
        terminal=[1, 2],
    )
    assert_array_equal(model._dynamics.matrix.toarray(), [[0, 1, 0], [0, 1, 0], [0, 0, 1]])
    assert_array_equal(model.signals["x"], [1, 0, 0])
    assert_array_equal(model._signals["y"].outcomes, [5, 0, 0])
    assert model._pair_of_row is None


def test_a_model_of_terminal_states_needs_no_pairs():
    model = Model.from_pairs(
        np.zeros((0, 2)), state=[], action=[], signals={"x": []}, initial=0, terminal=[0, 1]
    )
    assert_array_equal(model._dynamics.matrix.toarray(), np.eye(2))
    assert_array_equal(model._signals["x"].expected, [0, 0])
    assert model.signals["x"].shape == (0,)


@pytest.mark.parametrize("as_matrix", [False, True])
def test_repeated_successors_keep_their_own_values(as_matrix):
    coordinates = ([1, 0, 0, 0], [1, 1, 0, 1])
    costs = [3, 0, -np.inf, 10]  # -inf is ignored at probability 0
    model = build_single_action_model(
        sp.coo_array(([1, 0.5, 0, 0.5], coordinates)),
        signals={"cost": per_outcome(sp.coo_array((costs, coordinates)) if as_matrix else costs)},
    )
    assert_array_equal(model._dynamics.successors, [1, 1, 1])
    assert_array_equal(model._signals["cost"].outcomes, [0, 10, 3])
    assert_array_equal(model.signals["cost"], [5, 3])


def test_steps_may_mix_their_shapes():
    steps = [[1, 2], per_state([3, 4]), per_outcome([[10, 20], [30, 40]])]
    signals = {"mixed": per_step(steps), "plain": per_step(np.array([[1, 2], [3, 4]]))}
    model = build_single_action_model([[0.5, 0.5], [0, 1]], state=[1, 0], signals=signals)
    assert_array_equal(model.signals["mixed"], [[1, 2], [4, 3], [15, 40]])
    assert_array_equal(model._signals["mixed"].outcomes, [[2, 1, 1], [3, 4, 4], [40, 10, 20]])
    assert_array_equal(model._signals["plain"].expected, [[2, 1], [4, 3]])
    assert model._signals["plain"].outcomes is None
    assert all(signal.expected.flags.c_contiguous for signal in model._signals.values())


@pytest.mark.parametrize("width", [3, 7, 3000])
@pytest.mark.parametrize(
    "rounded",
    [np.float32, lambda p: p.round(6), np.vectorize(lambda p: float(f"{p:.6g}"))],
    ids=["float32", "six places", "six digits"],
)
def test_rounded_rows_are_normalised(width, rounded):
    row = rounded(np.full((1, width), 1 / width))
    beyond_rounding = abs(row.sum(dtype=float) - 1) > 1e-4  # six places in 3,000 entries
    model = build_single_action_model(
        row, terminal=range(1, width), initial=row[0], normalize=beyond_rounding
    )
    assert_allclose(model._dynamics.probabilities[:width], 1 / width, rtol=1e-14)
    assert_allclose(model.initial, 1 / width, rtol=1e-14)


def test_only_inexact_rows_are_rescaled(monkeypatch):
    monkeypatch.setattr(distributions, "BLOCK_ROWS", 2)
    near_unit_row = [0.1, 0.2, 0.7 + 3e-16]
    assert sum(near_unit_row) != 1
    rows = sp.csr_array([near_unit_row, near_unit_row, near_unit_row, [0.333333] * 3])
    model = build_single_action_model(rows, state=[0, 1, 2, 2], action=range(4), copy=False)
    assert_array_equal(model._dynamics.probabilities[:9], near_unit_row * 3)
    assert_allclose(model._dynamics.probabilities[9:], 1 / 3, rtol=1e-15)
    assert_array_equal(rows.data[9:], 0.333333)


def pair_inputs_with_stored_arrays(transitions, reward, initial, **options):
    state, action = np.arange(len(reward)), np.arange(len(reward))
    model = Model.from_pairs(
        transitions, state=state, action=action, signals={"x": reward}, initial=initial, **options
    )
    return [
        (transitions.data, model._dynamics.probabilities),
        (transitions.indices, model._dynamics.successors),
        (transitions.indptr, model._dynamics.row_ptr),
        (reward, model.signals["x"]),
        (initial, model.initial),
        (state, model.state),
        (action, model.action),
    ]


@pytest.mark.parametrize("copy", [True, False])
def test_arrays_are_shared_only_on_request(copy):
    for input_array, stored in pair_inputs_with_stored_arrays(
        build_cycle_matrix(4), np.ones(4), np.full(4, 0.25), copy=copy
    ):
        assert np.shares_memory(input_array, stored) != copy
        assert input_array.flags.writeable
        assert not stored.flags.writeable


def test_read_only_memory_maps_are_shared(tmp_path):
    def create_memory_map(name, array):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    parts = tuple(
        create_memory_map(name, getattr(build_cycle_matrix(4), name))
        for name in ("data", "indices", "indptr")
    )
    reward, initial = (
        create_memory_map("reward", np.ones(4)),
        create_memory_map("initial", np.full(4, 0.25)),
    )
    for input_array, stored in pair_inputs_with_stored_arrays(
        sp.csr_array(parts), reward, initial, copy=False
    ):
        assert np.shares_memory(input_array, stored)


def test_strided_arrays_are_made_contiguous():
    model = build_single_action_model(
        build_cycle_matrix(2), signals={"x": np.arange(4.0)[::2]}, copy=False
    )
    assert model._signals["x"].expected.flags.c_contiguous


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_large_cycle_stays_sparse(shuffle):
    states = 200_000
    transitions, state = (
        build_cycle_matrix(states),
        np.arange(states, dtype=np.int32)[:: -1 if shuffle else 1],
    )
    signals = {"x": per_outcome(transitions[::-1] + transitions)}
    tracemalloc.start()
    model = build_single_action_model(transitions, state=state, action=state, signals=signals)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250 * states
    assert model.signals["x"].min() == 1


def test_offsets_widen_only_when_they_must(monkeypatch):
    assert build_single_action_model(np.eye(3))._dynamics.row_ptr.dtype == np.int32
    monkeypatch.setattr(layout, "MAX_INT32_ENTRIES", 2)
    dynamics = build_single_action_model(build_cycle_matrix(3))._dynamics
    assert dynamics.row_ptr.dtype == np.int64
    assert dynamics.successors.dtype == dynamics.state_ptr.dtype == np.int32


def test_a_model_cannot_change_even_after_pickling(shuffled):
    for model in shuffled, pickle.loads(pickle.dumps(shuffled)):
        assert repr(model) == (
            "<Model: 3 states (1 terminal), 4 pairs, 5 outcomes; signals 'reward', 'cost'>"
        )
        assert_array_equal(model.signals["cost"], [5, 6, 0, 8])
        public = [model.state, model.action, model.initial, model.terminal, model.allowed]
        assert not any(array.flags.writeable for array in [*public, *model.signals.values()])
        with pytest.raises(dataclasses.FrozenInstanceError):
            model.initial = None
        with pytest.raises(TypeError):
            model.signals["cost"] = None


def test_an_assembled_models_pairs_are_its_rows(shuffled):
    parts = shuffled._dynamics, shuffled._signals, shuffled.initial, shuffled.terminal
    model = Model._from_dynamics(*parts)
    assert_array_equal(model.state, [0, 0, 1, 2])
    assert_array_equal(model.action, [0, 1, 0, 0])
    assert_array_equal(model.signals["cost"], [6, 8, 0, 5])
    assert describe_row(model, 1) == "state 0, action 1"


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 2**32))
def test_layout_agrees_with_a_loop_over_the_input(seed):
    rng = np.random.default_rng(seed)
    states = int(rng.integers(1, 5))
    state = rng.integers(0, states, rng.integers(1, 9))
    forbidden = rng.random(len(state)) < 0.2
    terminal = (rng.random(states) < 0.2) | ~np.isin(range(states), state[~forbidden])
    probabilities = np.array([[1, 0, 0], [0.5, 0, 0.5], [0.25, 0.25, 0.5]])
    shuffle = rng.permutation(3 * len(state))
    probability = probabilities[rng.integers(0, 3, len(state))].ravel()[shuffle]
    pair, successor, cost = shuffle // 3, rng.integers(0, states, len(shuffle)), shuffle + 1.0
    model = Model.from_pairs(
        sp.coo_array((probability, (pair, successor)), shape=(len(state), states)),
        state=state,
        action=rng.permutation(len(state)),
        signals={"cost": per_outcome(cost), "ban": np.where(forbidden, -np.inf, 0)},
        initial=0,
        terminal=terminal,
    )

    entries = np.stack([successor, probability, cost], axis=1)
    expected = []
    for s in range(states):
        for p in np.flatnonzero((state == s) & ~forbidden).tolist() or [-1]:
            outcomes = (
                [[s, 1, 0]] if terminal[s] else entries[(pair == p) & (probability > 0)].tolist()
            )
            expected.append((s, p, outcomes))
    dynamics, outcomes = model._dynamics, model._signals["cost"].outcomes
    stored = np.stack([dynamics.successors, dynamics.probabilities, outcomes], axis=1)
    rows = [row.tolist() for row in np.split(stored, dynamics.row_ptr[1:-1])]
    pairs = model._to_rows(np.arange(len(state)), hidden=-1)
    assert list(zip(dynamics.row_to_state, pairs, rows, strict=True)) == expected


@pytest.mark.parametrize("ends", [[], [0], [5, 6, 30_000], [39_999], range(0, 40_000, 3)])
def test_a_large_model_keeps_the_right_outcomes(ends):
    """Large enough to use the run-copying and short-row summation paths."""
    rng, states = np.random.default_rng(0), 40_000
    starts = np.append(0, rng.integers(1, 5, 2 * states).cumsum())
    widths, entries = np.diff(starts), starts[-1]
    columns, rewards = rng.integers(states, size=entries), rng.random(entries)
    probabilities = (1 / widths).repeat(widths)
    state, penalty = np.arange(states).repeat(2), np.zeros(2 * states)
    penalty[[3, 50_000]] = -np.inf
    model = Model.from_pairs(
        sp.csr_array((probabilities, columns, starts), shape=(2 * states, states)),
        state=state,
        action=np.tile([1, 0], states),
        signals={"pay": per_outcome(rewards), "toll": penalty},
        initial=1,
        terminal=list(ends),
    )
    rows, is_terminal = np.arange(2 * states).repeat(widths), np.isin(state, ends)
    expected_rewards = np.bincount(rows, probabilities * rewards) * (penalty == 0) * ~is_terminal
    np.testing.assert_allclose(model.signals["pay"], expected_rewards, rtol=1e-14)
    mean_successor = np.where(is_terminal, state, np.bincount(rows, probabilities * columns))
    actual = model._to_pairs(model._dynamics.matrix @ np.arange(states))
    np.testing.assert_allclose(actual[model.allowed], mean_successor[model.allowed], rtol=1e-14)
