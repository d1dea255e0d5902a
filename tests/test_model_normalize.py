"""Rows that do not sum to 1: rejected by default, divided by their sum with `normalize=True`."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf

REWARD = np.array([1.0, 5.0])
SIGNALS = {"reward": REWARD}
PAIRS = {"state": [0, 1], "action": [0, 0]}


def build_from_pairs(rows, **options):
    return cf.Model.from_pairs(rows, **PAIRS, signals=SIGNALS, **options)


def build_from_sparse(rows, **options):
    return build_from_pairs(sp.csr_array(rows), copy=False, **options)


def build_from_arrays(rows, **options):
    signals = {"reward": REWARD[:, None]}
    return cf.Model.from_arrays(rows[None], order="action-state-next", signals=signals, **options)


def build_from_table(rows, **options):
    state, next_state = rows.nonzero()
    table = {
        "idstatefrom": state,
        "idaction": 0 * state,
        "idstateto": next_state,
        "probability": rows[state, next_state],
        "reward": REWARD[state],
    }
    return cf.Model.from_table(table, **options)


def build_from_quantecon(rows, **options):
    ddp = SimpleNamespace(R=REWARD[:, None], Q=rows[:, None], s_indices=None, a_indices=None)
    return cf.Model.from_quantecon(ddp, **options)


def build_from_mdptoolbox(rows, **options):
    return cf.Model.from_mdptoolbox(rows[None], REWARD, **options)


def build_from_mdpsolver(rows, **options):
    lists = {"rewards": REWARD[:, None].tolist(), "tranMatWithZeros": rows[:, None].tolist()}
    return cf.Model.from_mdpsolver(**lists, **options)


def build_from_gymnasium(rows, **options):
    table = [[[(rows[s, t], t, REWARD[s], False) for t in range(2)]] for s in range(2)]
    return cf.Model.from_gymnasium(table, **options)


def build_by_exploring(rows, initial, decorate=lambda function: function, **options):
    def step(state, _):
        for next_state in range(2):
            yield rows[state, next_state], next_state, REWARD[state]

    return cf.Model.explore(initial, [0], decorate(step), **options)


BUILDERS = [
    build_from_pairs,
    build_from_sparse,
    build_from_arrays,
    build_from_table,
    build_from_quantecon,
    build_from_mdptoolbox,
    build_from_mdpsolver,
    build_from_gymnasium,
    build_by_exploring,
]
PROBABILITIES = np.array([[0.25, 0.75], [0.5, 0.5]])
STATE_VALUES = np.linalg.solve(np.eye(2) - 0.9 * PROBABILITIES, REWARD)


def solve_value(model, discount=0.9):
    return cf.solve(cf.Problem(model, cf.Discounted(discount), maximize="reward")).value


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("sums", [(0.999, 1), (1, 1.001), (40, 6), (1e-300, 1e300)])
def test_rows_need_normalize(build, sums):
    rows = PROBABILITIES * np.array(sums)[:, None]
    original = rows.copy()
    with pytest.raises(ValueError, match="normalize=True"):
        build(rows, initial=0)
    assert solve_value(build(rows, initial=0, normalize=True)) == pytest.approx(STATE_VALUES[0])
    assert_array_equal(rows, original)


@pytest.mark.parametrize("build", BUILDERS)
def test_initial_needs_normalize(build):
    with pytest.raises(ValueError, match=r"initial sum to 8.*normalize=True"):
        build(PROBABILITIES, initial={0: 2, 1: 6})
    model = build(PROBABILITIES, initial={0: 2, 1: 6}, normalize=True)
    assert_array_equal(model.initial, [0.25, 0.75])


def test_jitted_step_is_normalized():
    model = build_by_exploring(8 * PROBABILITIES, 0, numba.njit, normalize=True)
    assert solve_value(model) == pytest.approx(STATE_VALUES[0])


@pytest.mark.parametrize("total", [0.999, 1 - 1.1e-4, 1 + 1.1e-4])
def test_wide_row_with_missing_mass_is_rejected(total):
    arguments = {"state": np.arange(2000), "action": np.zeros(2000, int), "initial": 0}
    arguments["signals"] = {"reward": np.ones(2000)}
    rows = np.full((2000, 2000), total / 2000)
    with pytest.raises(ValueError, match="normalize=True"):
        cf.Model.from_pairs(rows, **arguments)
    model = cf.Model.from_pairs(rows, normalize=True, **arguments)
    assert solve_value(model, 0.999) == pytest.approx(1000)


def test_wide_row_within_tolerance_is_accepted():
    row = np.full((1, 2000), (1 - 0.9e-4) / 2000)
    model = cf.Model.from_pairs(
        row, state=[0], action=[0], signals={}, initial=row[0], terminal=range(1, 2000)
    )
    assert_allclose(model._dynamics.probabilities[:2000], 1 / 2000, rtol=1e-14)


def test_sum_that_overflows_is_normalized():
    model = build_from_pairs([[1.5e308, 0.5e308], [1, 3]], initial=0, normalize=True)
    assert_allclose(model._dynamics.probabilities, [0.75, 0.25, 0.25, 0.75])


def test_per_outcome_signal_is_weighted_by_normalized_rows():
    signals = {"reward": cf.per_outcome([[4, 8], [0, 2]])}
    model = cf.Model.from_pairs(
        [[1, 3], [5, 5]], **PAIRS, signals=signals, initial=0, normalize=True
    )
    assert_allclose(model.signals["reward"], [7, 1])


@pytest.mark.parametrize(
    ("row", "message"),
    [([0, 0], "sum to 0"), ([3, -1], "-1"), ([np.inf, 1], "inf"), ([np.nan, 1], "NaN")],
)
def test_invalid_weights_are_rejected(row, message):
    with pytest.raises(ValueError, match=message):
        build_from_pairs([row, [1, 1]], initial=0, normalize=True)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("normalize", ["no", 1e-3])
def test_normalize_must_be_a_boolean(build, normalize):
    with pytest.raises(TypeError, match="normalize must be True or False"):
        build(0.5 * PROBABILITIES, initial=0, normalize=normalize)
