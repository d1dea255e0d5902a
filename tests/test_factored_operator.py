"""The products of a factored model against SciPy's, and their rounding bound against fractions."""

from fractions import Fraction

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast._backends.cpu import JACOBI
from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._backends.factored import dynamics
from cmdpfast._backends.factored.kronecker import Factor, KroneckerProduct
from cmdpfast._backends.factored.operator import KroneckerOperator
from factored_cases import LAYOUTS, build_model_pair


@pytest.mark.parametrize("max_table_length", [0, 2000, 10**7])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sweep_and_both_products(layout, max_table_length, monkeypatch):
    monkeypatch.setattr(dynamics.FactoredDynamics, "max_table_length", max_table_length)
    pair = build_model_pair(layout, 0, size=5, action_count=43)
    model, rng = pair.factored, np.random.default_rng(0)
    values, by_pair = rng.normal(size=model.n_states), rng.normal(size=model.n_pairs)
    np.testing.assert_allclose(model.transitions @ values, pair.matrix @ values, atol=1e-13)
    np.testing.assert_allclose(model.transitions.T @ by_pair, by_pair @ pair.matrix, atol=1e-11)
    action_values = pair.explicit.signals["reward"] + 0.9 * (pair.matrix @ values)
    expected = np.where(model.allowed, action_values, -np.inf).reshape(model.n_states, -1)
    for thread_count, uses_simd in (1, False), (3, True):
        backend = CpuBackend(thread_count)
        backend.thread_pool.set_simd(uses_simd)
        operator = KroneckerOperator(model._dynamics, backend)
        out, policy = np.empty(model.n_states), model._dynamics.get_first_rows()
        reward = model._signals["reward"].function
        residual = operator.run_bellman_sweep(reward, 0.9, JACOBI, values, out, policy)[0]
        np.testing.assert_allclose(out, expected.max(axis=1), atol=1e-13)
        np.testing.assert_array_equal(model._dynamics.row_actions[policy], expected.argmax(axis=1))
        assert residual == pytest.approx(np.abs(out - values).max())


@pytest.mark.parametrize("inner", [1, 3, 45, 1100])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_threaded_products_with_dense_matrices(inner, thread_count):
    rng, item_count = np.random.default_rng(inner), 200_000 // (inner + 10)
    matrices = [rng.dirichlet(np.ones(size), 30) for size in (6, 5, 4)]
    factors = [
        Factor(
            m.shape[1],
            np.arange(31) * m.shape[1],
            np.indices(m.shape, np.int32)[1].ravel(),
            m.ravel(),
        )
        for m in matrices
    ]
    selected = list(rng.integers(30, size=(3, item_count), dtype=np.int32))
    rows = [matrix[index] for matrix, index in zip(matrices, selected, strict=True)]
    dense = np.einsum("ia,ib,ic->iabc", *rows).reshape(item_count, -1)
    x, y = rng.random((120, inner)), rng.random((item_count, inner))
    pool = CpuBackend(thread_count).thread_pool
    for max_table_length in 0, 10**7:
        product = KroneckerProduct(factors, selected, item_count, inner, max_table_length)
        np.testing.assert_allclose(product.multiply(pool, x.ravel()), (dense @ x).ravel())
        np.testing.assert_allclose(
            product.multiply_transposed(pool, y.ravel()), (dense.T @ y).ravel()
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_expansion_is_the_kronecker_product(layout):
    pair = build_model_pair(layout, 1)
    expansion = pair.factored._dynamics.matrix.toarray()
    np.testing.assert_allclose(expansion, pair.matrix.toarray()[pair.factored.allowed], rtol=1e-14)
    assert pair.factored._dynamics.entry_count == pair.explicit._dynamics.entry_count
    for name, values in pair.explicit.signals.items():
        np.testing.assert_allclose(pair.factored.signals[name], values, atol=1e-14)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e12), (-3e5, 1e5)])
def test_rounded_up_residuals_bound_the_exact_ones(offset, scale):
    rng, discount = np.random.default_rng(0), 0.999
    factors = [rng.dirichlet(np.ones(size), 4) for size in (3, 4)]
    indices = [rng.integers(4, size=(12, 1)), rng.integers(4, size=(1, 3))]
    by_state, by_action = scale * rng.normal(size=12), rng.normal(size=3)
    signals = {"reward": cf.per_state(by_state) + cf.per_action(by_action)}
    model = cf.Model.from_factors(factors, post_decision=indices, signals=signals, initial=0)
    values = offset + scale * rng.normal(size=12)
    operator = KroneckerOperator(model._dynamics, CpuBackend())
    reward = model._signals["reward"].function
    upper = np.asarray(operator.compute_residuals(reward, discount, values, 1))
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    first, second = (f / f.sum(axis=1, keepdims=True) for f in map(to_fractions, factors))
    for row, (state, action) in enumerate(np.ndindex(12, 3)):
        probabilities = np.outer(first[indices[0][state, 0]], second[indices[1][0, action]]).ravel()
        exact = Fraction(by_state[state]) + Fraction(by_action[action]) - Fraction(values[state])
        exact += Fraction(discount) * (probabilities @ to_fractions(values))
        assert 0 <= Fraction(upper[row]) - exact <= 1e-12 * (scale + (1 - discount) * abs(offset))


@pytest.mark.parametrize("width", [3, 4, 5, 8, 11])
def test_consecutive_rows_with_the_same_columns(width):
    rng, row_count = np.random.default_rng(width), 700
    patterns = np.array([rng.choice(20, width, replace=False) for _ in range(row_count)], np.int32)
    columns = patterns[np.sort(rng.integers(100, size=row_count))]
    probabilities = rng.dirichlet(np.ones(width), row_count)
    factor = Factor(20, np.arange(row_count + 1) * width, columns.ravel(), probabilities.ravel())
    blocks = (np.arange(row_count, dtype=np.int32) // 9) % 3
    selected = [blocks, np.arange(row_count, dtype=np.int32)]
    for inner in 1, 8, 12, 29:
        x = rng.normal(size=(3, 20, inner))
        product = KroneckerProduct([Factor.build_identity(3), factor], selected, row_count, inner)
        expected = np.einsum("ik,ikj->ij", probabilities, x[blocks[:, None], columns])
        actual = product.multiply(CpuBackend().thread_pool, x.ravel())
        np.testing.assert_allclose(actual, expected.ravel(), atol=1e-14)
