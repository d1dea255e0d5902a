"""Large chains compute corrections in single precision, and still meet their tolerances."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp

from cmdpfast._backends.cpu import COMPONENT_ORDER, NATURAL_ORDER, Chain, SparsePolicy, ThreadPool
from cmdpfast._backends.dynamics import Dynamics

SIDE, DISCOUNT = 140, 0.99
STATES = SIDE * SIDE


@cache
def build_matrix(kind):
    """A random graph, which mixes quickly, or a grid with a drift, whose far states are rare."""
    rng, states = np.random.default_rng(0), np.arange(STATES)
    if kind == "random":
        successors = rng.integers(STATES, size=(STATES, 5))
        probabilities = rng.dirichlet([3, 3, 3, 3, 1], STATES)
    else:
        x, y = np.divmod(states, SIDE)
        moves = [(-1, 0), (0, -1), (1, 0), (0, 1), (1, 1)]
        cells = [((x + dx).clip(0, SIDE - 1), (y + dy).clip(0, SIDE - 1)) for dx, dy in moves]
        successors = np.column_stack([SIDE * row + column for row, column in cells])
        probabilities = np.tile([0.35, 0.35, 0.15, 0.15, 1e-60], (STATES, 1))
    entries = probabilities.ravel(), (states.repeat(5), successors.ravel())
    return sp.csr_array(entries, shape=(STATES, STATES))


def load_chain(thread_pool, matrix, order, discount=DISCOUNT):
    dynamics = Dynamics.from_matrix(matrix.copy(), np.arange(STATES))
    chain = Chain(thread_pool, dynamics.kernels)
    chain.set_policy(SparsePolicy(dynamics.get_first_rows()), discount, order)
    return chain


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("kind", "order"),
    [("random", NATURAL_ORDER), ("random", COMPONENT_ORDER), ("grid", COMPONENT_ORDER)],
)
@pytest.mark.parametrize(
    ("scale", "atol", "rtol"),
    [(1, 1e-3, 0), (1, 1e-11, 1e-13), (1e-100, 1e-112, 1e-12), (1e100, 1e92, 0), (1, 1e-60, 1e-9)],
)
def test_the_true_residual_meets_the_tolerance(kind, order, transposed, threads, scale, atol, rtol):
    matrix, x = build_matrix(kind), np.full(STATES, float(scale))
    rhs = scale * np.random.default_rng(1).random(STATES) / (SIDE if transposed else 1)
    with closing(ThreadPool(threads)) as thread_pool:
        assert load_chain(thread_pool, matrix, order).solve(transposed, rhs, x, atol, rtol)
    residual = rhs + DISCOUNT * (x @ matrix if transposed else matrix @ x) - x
    assert (np.abs(residual) <= 2 * (atol + rtol * np.abs(x))).all()


def test_a_stationary_distribution_keeps_its_total():
    matrix, x = build_matrix("random"), np.ones(STATES)
    with closing(ThreadPool(2)) as thread_pool:
        chain = load_chain(thread_pool, matrix, NATURAL_ORDER, discount=1.0)
        assert chain.solve(True, np.zeros(STATES), x, 1e-18, 1e-12)
    assert x.sum() == pytest.approx(1, abs=1e-13)
    np.testing.assert_allclose(x @ matrix, x, rtol=2e-12, atol=2e-18)


@pytest.mark.parametrize("order", [NATURAL_ORDER, COMPONENT_ORDER])
def test_the_product_with_two_vectors(order):
    matrix, (occupancy, values) = build_matrix("grid"), np.random.default_rng(2).random((2, STATES))
    with closing(ThreadPool(2)) as thread_pool:
        product = load_chain(thread_pool, matrix, order).multiply_vectors(occupancy, values)
    assert product == pytest.approx(occupancy @ (values - DISCOUNT * matrix @ values), rel=1e-11)


@pytest.mark.parametrize("order", [NATURAL_ORDER, COMPONENT_ORDER])
def test_reached_states_match_a_breadth_first_search(order):
    successors = np.random.default_rng(3).integers(STATES, size=(STATES, 2))
    matrix = sp.csr_array(
        (np.full(2 * STATES, 0.5), (np.arange(STATES).repeat(2), successors.ravel())),
        shape=(STATES, STATES),
    )
    with closing(ThreadPool(1)) as thread_pool:
        reached = load_chain(thread_pool, matrix, order).find_reached_states(np.eye(1, STATES)[0])
    expected = sp.csgraph.breadth_first_order(matrix, 0, return_predecessors=False)
    assert len(expected) < STATES
    np.testing.assert_array_equal(np.flatnonzero(reached), np.sort(expected))


def test_a_state_whose_outflow_is_below_the_range_of_single_precision():
    matrix, sticky = build_matrix("random").tolil(), 7
    matrix[sticky] = 1e-31 * matrix[[sticky]]
    matrix[sticky, sticky] = 1
    dynamics = Dynamics.from_matrix(matrix.tocsr(), np.arange(STATES))
    stopped, rhs = np.arange(STATES) % 10 == 0, np.random.default_rng(4).random(STATES)
    rhs[sticky], x = 0, np.zeros(STATES)
    with closing(ThreadPool(1)) as thread_pool:
        chain = Chain(thread_pool, dynamics.kernels)
        chain.set_policy(SparsePolicy(dynamics.get_first_rows()), 1.0, COMPONENT_ORDER, stopped)
        assert chain.solve(False, rhs, x, 1e-3, 1e-15)
    assert x[sticky] == pytest.approx((build_matrix("random") @ x)[sticky], abs=2e-3)
