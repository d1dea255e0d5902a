"""Action elimination and evaluation on nested successor sets save work and change no result."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve
from scipy.stats import poisson

import cmdpfast as cf
from cmdpfast._backends.cpu import JACOBI, SparsePolicy
from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._backends.factored import dynamics, row_function
from cmdpfast._backends.factored.action_elimination import ActionElimination
from cmdpfast._backends.factored.operator import KroneckerOperator
from cmdpfast._backends.factored.policy_matrix import PolicyMatrix
from factored_cases import LAYOUTS, build_model_pair

CAPACITY = 60


def build_inventory(order_count, *, has_row_signal=False, is_order_first=True):
    """An order arrives after one step. The state is the order in transit and the stock."""
    available, demand = np.indices((CAPACITY + 1, 30))
    pmf = poisson.pmf(demand, 9) / poisson.cdf(29, 9)
    remaining = np.maximum(available - demand, 0)
    sales = sp.csr_array((pmf.ravel(), (available.ravel(), remaining.ravel())))
    step = 1 if is_order_first else -1
    arriving, stock = np.indices((order_count, CAPACITY + 1)[::step]).reshape(2, -1)[::step]
    rows, order = np.minimum(arriving + stock, CAPACITY), np.arange(order_count)
    sold = (pmf * (available - remaining)).sum(axis=1)
    profit = cf.per_state(3 * sold[rows] - 0.2 * stock) + cf.per_action(-1.0 * order)
    if has_row_signal:
        profit = profit + 0.1 * np.random.default_rng(0).random((len(rows), order_count))
    return cf.Model.from_factors(
        [order_count, sales[rows]][::step],
        post_decision=[order[None, :], np.arange(len(rows))[:, None]][::step],
        signals={"profit": profit},
        initial=0,
    )


def create_operators(model, monkeypatch, thread_count=1):
    """An operator that eliminates actions, and one that does not."""
    eliminating = KroneckerOperator(model._dynamics, CpuBackend(thread_count))
    assert ActionElimination.is_worthwhile(model._dynamics)
    with monkeypatch.context() as patch:
        patch.setattr(ActionElimination, "is_worthwhile", lambda _: False)
        return eliminating, KroneckerOperator(model._dynamics, CpuBackend(thread_count))


def assert_equal_sweeps(operators, reward, values, policy, margin=0.0):
    results = []
    for operator in operators:
        out, new_policy = np.empty(len(values)), policy.copy()
        operator.run_bellman_sweep(reward, 0.95, JACOBI, values, out, new_policy, margin)
        results.append((out, new_policy))
    np.testing.assert_array_equal(results[0], results[1])
    return results[0]


@pytest.mark.parametrize("has_row_signal", [False, True])
@pytest.mark.parametrize(("order_count", "thread_count"), [(40, 1), (41, 3), (43, 1)])
def test_value_iteration_with_elimination(order_count, thread_count, has_row_signal, monkeypatch):
    model = build_inventory(order_count, has_row_signal=has_row_signal)
    operators = create_operators(model, monkeypatch, thread_count)
    values, policy = np.zeros(model.n_states), model._dynamics.get_first_rows()
    for _ in range(30):
        reward = model._signals["profit"].function
        values, policy = assert_equal_sweeps(operators, reward, values, policy)
    assert operators[0].backend.work < 0.6 * operators[1].backend.work


@pytest.mark.parametrize("seed", range(6))
def test_elimination_under_arbitrary_changes(seed, monkeypatch):
    model, rng = build_inventory(30, has_row_signal=seed % 2), np.random.default_rng(seed)
    operators, layout = create_operators(model, monkeypatch), model._dynamics
    reward, values = model._signals["profit"].function, rng.normal(size=model.n_states)
    policy = layout.get_first_rows()
    for _ in range(60):
        scale, change = 10.0 ** rng.uniform(-3, 1), rng.integers(6)
        if change == 0:
            by_action = scale * rng.normal(size=30)
            reward += row_function.RowFunction(layout, np.zeros(model.n_states), by_action)
        elif change == 1:
            reward += row_function.RowFunction.from_rows(layout, scale * rng.random(model.n_pairs))
        elif change == 2:
            policy = layout.get_first_rows() + rng.integers(30, size=len(policy), dtype=np.int32)
        else:
            values = values + scale * rng.normal(size=(30, 1)).repeat(61)
        policy = assert_equal_sweeps(operators, reward, values, policy, rng.choice([0, 5]))[1]


def test_elimination_after_an_interrupted_sweep(monkeypatch):
    model, rng = build_inventory(30), np.random.default_rng(0)
    operators, reward = create_operators(model, monkeypatch), model._signals["profit"].function
    first, second = 20 * rng.normal(size=(2, 30)).repeat(61, axis=1)
    policy = model._dynamics.get_first_rows()
    for _ in range(2):
        policy = assert_equal_sweeps(operators, reward, first, policy)[1]

    def iter_half_of_states(_):
        yield 0, model.n_states // 2
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(row_function.RowFunction, "_iter_poll_blocks", iter_half_of_states)
        with pytest.raises(KeyboardInterrupt):
            assert_equal_sweeps(operators, reward, second, policy)
    for values in first, second:
        assert_equal_sweeps(operators, reward, values, policy)


@pytest.mark.parametrize("is_randomised", [False, True])
@pytest.mark.parametrize("is_order_first", [False, True])
def test_values_on_nested_sets(is_order_first, is_randomised):
    model = build_inventory(30, is_order_first=is_order_first)
    layout, rng = model._dynamics, np.random.default_rng(0)
    stock = np.arange(model.n_states) % 61 if is_order_first else np.arange(model.n_states) // 30
    rows = (layout.get_first_rows() + np.clip(14 - stock, 0, 8)).astype(np.int32)
    choices, matrix = SparsePolicy(rows), layout.matrix[rows]
    if is_randomised:
        ptr = 2 * np.arange(len(rows) + 1, dtype=np.int32)
        pairs = np.column_stack([rows, rows + 1]).ravel()
        choices = SparsePolicy(pairs, ptr, np.tile([0.75, 0.25], len(rows)))
        matrix = 0.75 * matrix + 0.25 * layout.matrix[rows + 1]
    rewards, values = rng.normal(size=(2, model.n_states))
    system = KroneckerOperator(layout, CpuBackend()).create_policy_system()
    assert system.load_if_fast_mixing(choices, 0.8)
    assert system._list_nested_matrices()[-1].size < model.n_states / 2
    assert system.solve_values(rewards, values, 1e-10, 0)
    expected = spsolve(sp.csc_array(sp.eye_array(model.n_states) - 0.8 * matrix), rewards)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("max_table_length", [0, 10**7])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_and_successors_of_a_policy(layout, max_table_length, monkeypatch):
    monkeypatch.setattr(dynamics.FactoredDynamics, "max_table_length", max_table_length)
    model, backend = build_model_pair(layout, 2).factored, CpuBackend()
    rows, values = model._dynamics.get_first_rows(), np.random.default_rng(0).random(model.n_states)
    for states in np.array([3]), np.arange(0, model.n_states, 7), np.arange(model.n_states):
        expected = model._dynamics.matrix[rows[states]]
        matrix = PolicyMatrix(model._dynamics, backend, SparsePolicy(rows), states)
        is_successor = matrix.product.find_nonzero_columns(backend.thread_pool)
        np.testing.assert_array_equal(np.flatnonzero(is_successor), np.unique(expected.indices))
        product = matrix.multiply(values[states])
        np.testing.assert_allclose(product, expected[:, states] @ values[states], atol=1e-14)


def test_rewards_of_successive_policies():
    model = build_model_pair("lanes", 0, has_forbidden=False).factored
    operator, rng = KroneckerOperator(model._dynamics, CpuBackend()), np.random.default_rng(0)
    function = operator.compute_expected_values(rng.normal(size=model.n_states))
    expected, policy = np.asarray(function), model._dynamics.get_first_rows()
    for switch_count in 0, 20, 0, 1:
        policy[rng.choice(len(policy), switch_count, replace=False)] += 1
        np.testing.assert_allclose(function.take(policy), expected[policy], atol=1e-14)
