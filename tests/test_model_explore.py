"""Models from a function, in Python and compiled."""

import enum
import itertools
import pickle
import tracemalloc
from typing import NamedTuple

import numba
import numpy as np
import pytest

import child
import cmdpfast as cf
from model_description import describe_model, describe_outcomes

explore = cf.Model.explore


def step_gamblers_ruin(money, stake):
    yield 0.4, money + stake, 1.0
    yield 0.6, money - stake, 1.0


def test_the_gamblers_ruin_has_its_closed_form():
    model = explore(
        3,
        [1],
        step_gamblers_ruin,
        terminal=lambda money: money in (0, 7),
        sets={"rich": lambda m: m == 7},
    )
    assert model.state_labels == (3, 4, 2, 5, 1, 6, 0, 7)
    wins = cf.solve(cf.Problem(model, cf.Total(), maximize=cf.Reach(model.sets["rich"])))
    win_probability = (1 - 1.5**3) / (1 - 1.5**7)
    assert wins.value == pytest.approx(win_probability)
    steps = cf.solve(cf.Problem(model, cf.Total(), maximize="reward"))
    assert steps.value == pytest.approx((3 - 7 * win_probability) / 0.2)


Move = enum.Enum("Move", "GO WAIT")


def test_any_hashable_states_and_actions_with_named_values():
    def step(state, move):
        if move is Move.WAIT:
            return [(1, state, {})]
        return [(0.5, None, {"fuel": 2}), (0.5, None, {"prize": 3}), (0, "never", {"fuel": 9})]

    home = frozenset("ab")
    model = explore({home: 1, "unused": 0}, Move, step, terminal=lambda state: state is None)
    assert model.state_labels == (home, None)
    assert list(model.signals) == ["fuel", "prize"]
    assert describe_outcomes(model) == {
        (home, Move.GO): [(None, 0.5, 0, 3), (None, 0.5, 2, 0)],
        (home, Move.WAIT): [(home, 1, 0, 0)],
    }
    policy = cf.solve(cf.Problem(model, cf.Discounted(0.5), maximize="prize")).policy
    assert policy.start().act(home) is Move.GO


def test_a_state_with_no_action_is_terminal():
    model = explore("a", lambda s: {"y", "x"} if s == "a" else [], lambda _, to: [(1, to)])
    assert model.state_labels == ("a", "x", "y")
    assert model.terminal.tolist() == [False, True, True]


@numba.njit
def step_irregular(state, action):
    """Irregular, with repeated, impossible and forbidden outcomes, and negative integers."""
    x, y = state
    cost = -np.inf if action == 5 and x == 3 else float(action)
    yield 0.0, (10**9, x), 0, cost
    for turn in range(4):
        yield (
            0.25,
            ((7 * x + y + turn // 2 * action) % 61 - 9, (x * y + turn // 3) % 53),
            turn,
            cost,
        )


@numba.njit
def list_actions(state):
    return [5, 1, 2][: 0 if state[0] == 11 else 2 + state[1] % 2]


@numba.njit
def is_terminal(state):
    return state[1] == 17


def explore_compiled_and_python(start, actions, step, **options):
    compiled, interpreted = (explore(start, actions, f, **options) for f in (step, step.py_func))
    assert describe_model(compiled) == describe_model(interpreted)
    return compiled


def test_both_searches_give_the_same_model():
    model = explore_compiled_and_python(
        {(0, 1): 0.25, (2, 2): 0.75},
        list_actions,
        step_irregular,
        signals=["turn", "cost"],
        terminal=is_terminal,
        sets={"low": lambda state: state[0] < 0},
    )
    assert model.n_states > 3000  # so that every array has had to grow
    assert model.terminal.tolist() == [x == 11 or y == 17 for x, y in model.state_labels]
    assert not model.allowed.all()
    assert [model._get_state_index(s) for s in model.state_labels] == list(range(model.n_states))


def test_a_forbidden_pair_is_not_expanded():
    @numba.njit
    def step(stock, order):
        yield 1.0, stock + order, -np.inf if stock + order > 2 else 1.0

    def step_with_named_values(stock, order):
        return [(p, to, {"reward": value}) for p, to, value in step.py_func(stock, order)]

    for model in (
        explore_compiled_and_python(0, [0, 1], step, max_states=9),
        explore(0, [0, 1], step_with_named_values, max_states=9),
    ):
        assert model.state_labels == (0, 1, 2)
        assert model.allowed.tolist() == [True] * 5 + [False]


def test_a_pair_with_no_outcome_is_not_forbidden_by_the_next_pair():
    outcomes = [[(1.0, 0, 1.0)], [], [(1.0, 0, -np.inf)]]
    with pytest.raises(ValueError, match="state 0, action 1 sum to 0"):
        explore(0, range(3), lambda _, action: outcomes[action])


class Cell(NamedTuple):
    x: int
    y: int


def test_named_tuples_and_tuples_as_actions():
    @numba.njit
    def step(cell, move):
        return [(1.0, Cell((cell.x + move[0]) % 3, (cell.y + move[1]) % 4), 1 if cell.x else 0)]

    model = explore_compiled_and_python(Cell(0, 0), [(1, 0), (0, -1)], step)
    assert model.action_labels == ((1, 0), (0, -1))
    assert max(cell.y for cell in pickle.loads(pickle.dumps(model)).state_labels) == 3


@numba.njit
def step_counter(state, action):
    """Action 0 counts down to 0; action 1 has 3000 outcomes; the others cause errors."""
    if action == 3 and state == 2:
        raise ZeroDivisionError("from the caller")
    if action == 1:
        for successor in range(3000):
            yield 1 / 3000, successor % 5
    elif action == 4:
        while state == 0:
            yield 0.0, 0
        yield 1.0, 0
    elif action == 5:
        yield 0.5, state
    else:
        yield 1.0, max(state - 1, 0) if action == 0 else state + 1


@pytest.fixture(params=[step_counter, step_counter.py_func], ids=["compiled", "python"])
def counter(request):
    return request.param


def test_ranges_and_flags():
    def step(state, action):
        yield 1.0, ((state[0] + action) % 4, (state[1] + 1) % 3), action > 0

    step = numba.njit(step)
    model = explore_compiled_and_python((0, 0), numba.njit(lambda state: range(state[1] + 1)), step)
    assert describe_outcomes(model) == {
        ((x, y), a): [(((x + a) % 4, (y + 1) % 3), 1, a > 0)]
        for x, y in itertools.product(range(4), range(3))
        for a in range(y + 1)
    }
    assert explore_compiled_and_python((0, 0), [False, True], step).action_labels == (False, True)
    assert explore((0, False), [0], step).state_labels == ((0, 0), (0, 1), (0, 2))


def test_long_chains_and_wide_states():
    assert (
        explore_compiled_and_python(5000, [0], step_counter, action_labels=["down"]).n_states
        == 5001
    )
    assert explore_compiled_and_python(7, [0, 1], step_counter).n_states == 8
    assert explore_compiled_and_python(7, [], step_counter).terminal.tolist() == [True]


def test_max_states_is_exact(counter):
    assert explore(99, [0], counter, max_states=100).n_states == 100
    with pytest.raises(ValueError, match=r"more than 99 states .* the next being 0; .* max_states"):
        explore(99, [0], counter, max_states=99)
    with pytest.raises(ValueError, match="more than 1,000 states"):
        explore(0, [2], counter, max_states=1000)


def test_errors_name_their_state(counter):
    with pytest.raises(ZeroDivisionError, match="from the caller\nwhile exploring state 2"):
        explore(0, [3], counter)
    with pytest.raises(ValueError, match=r"state 8, action 5 sum to 0\.5"):
        explore(8, [5], counter)
    with pytest.raises(ValueError, match="has 0 values after its next state"):
        explore(8, [0], counter, signals=["cost"])


def test_a_nonterminating_compiled_step_is_rejected():
    with pytest.raises(ValueError, match=r"state 0 has more than .* finitely many items"):
        explore(1, [4], step_counter)


def test_progress(counter, capsys):
    explore(9, [0], counter)
    assert capsys.readouterr().err == ""
    explore(9, [0], counter, progress=True)
    assert "exploring" in capsys.readouterr().err


def test_labels_stay_packed_until_accessed():
    explore(1, [0], step_counter)
    tracemalloc.start()
    try:
        model = explore(200_000, [0], step_counter)
        agent = cf.Policy(model, np.ones(model.n_pairs)).start()
        assert agent.act(777) == agent.act(np.int16(777)) == 0
        copy = pickle.loads(pickle.dumps(model))
        objects = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert objects < 20_000
    assert copy.state_labels == tuple(range(200_000, -1, -1))
    for unknown_state in -1, 0.5, "7", (7,), 2**70, None:
        with pytest.raises(ValueError, match="unknown state"):
            agent.act(unknown_state)


@pytest.mark.parametrize("wrap", ["", "numba.njit"])
def test_ctrl_c(wrap):
    body = "lambda s, a: [(1.0, s + 1, np.sin(np.arange(2e4)).sum())]"
    setup = f"import numba, numpy as np; step = {wrap}({body}); "
    setup += "end = " + wrap + "(lambda s: s == -1); cf.Model.explore(-2, [0], step, terminal=end)"
    nonterminating = "cf.Model.explore(0, [0], step, terminal=end)"
    assert child.run_interrupted(setup, nonterminating, "print('stopped')") == "stopped"


def test_exploring_from_python_does_not_import_numba():
    child.run_script("""
        import sys
        cf.Model.explore(0, [0], lambda state, action: [(1, 0)])
        assert "numba" not in sys.modules
    """)


def make_constant_step(*step_outcomes):
    return lambda *_: step_outcomes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"start": [0]}, TypeError, "start must be a hashable state"),
        ({"start": {0: 0.5}}, ValueError, "sum to 0.5"),
        ({"start": {}}, ValueError, "has empty support"),
        ({"actions": 3}, TypeError, "actions must be a list"),
        ({"actions": lambda _: "go"}, TypeError, "not 'go'\nwhile exploring state 0"),
        ({"actions": ["go", "go"]}, ValueError, "state 0, action 'go' is duplicated"),
        ({"actions": ["go"], "action_labels": ["x"]}, TypeError, "requires integer actions"),
        ({"step": None}, TypeError, "step must be a function"),
        ({"step": lambda *_: None}, TypeError, "but it returned None"),
        ({"step": make_constant_step(1.0, 0, 5)}, TypeError, "step must yield .* but yielded 1.0"),
        ({"step": make_constant_step()}, ValueError, "state 0, action 0 sum to 0"),
        ({"step": make_constant_step((1, [0]))}, TypeError, "unhashable"),
        ({"step": make_constant_step(("x", 0))}, TypeError, r"but yielded \('x', 0\)"),
        ({"step": make_constant_step((-1, 0), (2, 0))}, ValueError, "with probability -1"),
        ({"step": make_constant_step((1, 0, np.nan))}, ValueError, "'reward' is NaN for state 0"),
        (
            {"step": make_constant_step((1, 0, 5, False))},
            ValueError,
            "one value for each name in signals",
        ),
        (
            {"step": make_constant_step((0.5, 0, 1), (0.5, 0))},
            ValueError,
            "expected 3 items",
        ),
        ({"step": make_constant_step((0.5, 0, {}), (0.5, 0, 1))}, TypeError, "expected a dict"),
        (
            {"step": make_constant_step((1, 0, {"a": 1})), "signals": ["b"]},
            ValueError,
            "'a' is not among",
        ),
        ({"step": make_constant_step((1, 0, {1: 1}))}, TypeError, "name must be a string"),
        ({"step": lambda *_: ((0.5, n) for n in itertools.count())}, ValueError, "more than 9"),
        ({"signals": ["a", "a"]}, ValueError, "duplicate name"),
        ({"terminal": [0]}, TypeError, "terminal must be a function"),
        ({"sets": {"goal": 0}}, TypeError, "set 'goal' must be a function"),
        ({"max_states": 0}, ValueError, "at least 1"),
        ({"step": step_counter, "start": 0.5}, TypeError, "a state must be an integer"),
        ({"step": step_counter, "actions": ["go"]}, TypeError, "an action must be an integer"),
        ({"step": step_counter, "terminal": lambda s: s is Cell.mro()}, TypeError, "py_func"),
        ({"step": numba.njit(lambda s, _: [(1.0, s / 2)])}, TypeError, "integers, not 0.0"),
        ({"step": numba.njit(lambda s, _: [(1.0, (s, s))])}, TypeError, "differ in length"),
    ],
)
def test_bad_input(changes, error, message):
    arguments = {"start": 0, "actions": [0], "step": make_constant_step((1, 0)), "max_states": 9}
    with pytest.raises(error, match=message):
        explore(**arguments | changes)
