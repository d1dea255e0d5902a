"""Each C kernel against a naive reference, for every SIMD path, offset width and thread count."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import spsolve

from cmdpfast import gallery
from cmdpfast._backends import cpu
from cmdpfast._backends.cpu import Signals, SparsePolicy, ThreadPool
from cmdpfast._backends.dynamics import Dynamics


def build_random_dynamics(states, seed=0, max_entries=11, offset_dtype=np.int32, max_actions=3):
    """Rows of every width up to `max_entries`, with repeated successors and self-loops."""
    rng = np.random.default_rng(seed)
    state_ptr = np.cumsum([0, *rng.integers(1, max_actions + 1, states)], dtype=np.int32)
    row_ptr = np.cumsum([0, *rng.integers(1, max_entries + 1, state_ptr[-1])], dtype=offset_dtype)
    weights = rng.random(row_ptr[-1]) + 0.01
    weights /= np.add.reduceat(weights, row_ptr[:-1]).repeat(np.diff(row_ptr))
    return Dynamics(state_ptr, row_ptr, rng.integers(0, states, len(weights), np.int32), weights)


def build_random_walk(states, right_probability):
    """A random walk on a line that steps right with `right_probability`, and otherwise left."""
    state_indices = np.arange(states)
    successors = (
        np.column_stack([state_indices - 1, state_indices + 1]).clip(0, states - 1).astype(np.int32)
    )
    starts = np.arange(states + 1, dtype=np.int32)
    return Dynamics(
        starts,
        2 * starts,
        successors.ravel(),
        np.tile([1 - right_probability, right_probability], states),
    )


def load_chain(thread_pool, dynamics, policy, discount, order=cpu.COMPONENT_ORDER, stopped=None):
    chain = cpu.Chain(thread_pool, dynamics.kernels)
    chain.set_policy(SparsePolicy(policy), discount, order, stopped)
    return chain


def run_sweep(thread_pool, dynamics, reward, order, values, margin=0):
    after, policy = np.empty_like(values), dynamics.get_first_rows()
    change = dynamics.kernels.run_bellman_sweep(
        thread_pool, reward, 0.9, order, values, after, policy, margin
    )
    return after, policy, change


@pytest.mark.parametrize("offset_dtype", [np.int32, np.int64])
def test_sweep_and_bellman_residuals(thread_pool, offset_dtype):
    dynamics, rng = build_random_dynamics(6000, offset_dtype=offset_dtype), np.random.default_rng(1)
    reward, values = rng.normal(size=dynamics.row_count), rng.normal(size=dynamics.state_count)
    returns = reward + 0.9 * (dynamics.matrix @ values)
    best = np.maximum.reduceat(returns, dynamics.state_ptr[:-1])
    after, policy, (excess, _, switched) = run_sweep(
        thread_pool, dynamics, reward, cpu.JACOBI, values
    )
    assert after == pytest.approx(best, abs=1e-14)
    assert returns[policy] == pytest.approx(best, abs=1e-14)
    assert excess == pytest.approx(np.abs(best - values).max(), abs=1e-12)
    assert switched == np.count_nonzero(policy != dynamics.get_first_rows())
    residuals = dynamics.kernels.compute_bellman_residuals(thread_pool, reward, 0.9, values)
    assert residuals == pytest.approx(returns - values[dynamics.row_to_state], abs=1e-14)


@pytest.mark.parametrize(("order", "step"), [(cpu.FORWARD, 1), (cpu.BACKWARD, -1)])
def test_gauss_seidel_uses_each_new_value_at_once(order, step):
    dynamics, rng = build_random_dynamics(300), np.random.default_rng(2)
    reward, values = rng.normal(size=dynamics.row_count), rng.normal(size=dynamics.state_count)
    after, *_ = run_sweep(ThreadPool(1), dynamics, reward, order, values)
    for state in range(dynamics.state_count)[::step]:
        rows = slice(*dynamics.state_ptr[state : state + 2])
        values[state] = (reward[rows] + 0.9 * (dynamics.matrix[rows] @ values)).max()
    assert after == pytest.approx(values, abs=1e-13)


@pytest.mark.parametrize("order", [cpu.JACOBI, cpu.FORWARD, cpu.BACKWARD])
def test_the_vector_path_gives_the_same_bits(order):
    dynamics, rng = build_random_dynamics(6000), np.random.default_rng(3)
    reward, values = rng.normal(size=dynamics.row_count), rng.normal(size=dynamics.state_count)
    scalar, vector = ThreadPool(3), ThreadPool(3)
    scalar.set_simd(False)
    results = [
        run_sweep(thread_pool, dynamics, reward, order, values)[0]
        for thread_pool in (scalar, vector)
    ]
    assert np.array_equal(*results)


def test_a_state_keeps_its_row_within_the_margin(thread_pool):
    dynamics = build_random_dynamics(50)
    reward = 0.1 * np.arange(dynamics.row_count)
    _, policy, _ = run_sweep(thread_pool, dynamics, reward, cpu.JACOBI, np.zeros(50), margin=0.15)
    widths = np.diff(dynamics.state_ptr)
    assert np.array_equal(policy, dynamics.get_first_rows() + 2 * (widths == 3))


def test_rounded_residuals_bracket_the_exact_ones(thread_pool):
    dynamics, rng = build_random_dynamics(40), np.random.default_rng(4)
    reward, values = (
        rng.normal(size=dynamics.row_count),
        1e6 + 1e3 * rng.normal(size=dynamics.state_count),
    )
    low, high = (
        dynamics.kernels.compute_bellman_residuals(thread_pool, reward, 0.999, values, s)
        for s in (-1, 1)
    )
    for row, (begin, end) in enumerate(pairwise(dynamics.row_ptr)):
        probabilities = list(map(Fraction, dynamics.probabilities[begin:end]))
        next_values = map(Fraction, values[dynamics.successors[begin:end]])
        expected_next = sum(p * v for p, v in zip(probabilities, next_values, strict=True)) / sum(
            probabilities
        )
        state_value = Fraction(values[dynamics.row_to_state[row]])
        assert (
            low[row]
            <= Fraction(reward[row]) + Fraction(0.999) * expected_next - state_value
            <= high[row]
        )


def test_signals_and_occupancies(thread_pool):
    dynamics, rng = build_random_dynamics(30_000), np.random.default_rng(5)
    coefficients, weights = rng.normal(size=(3, dynamics.row_count)), np.array([1.0, 0.0, -2.5])
    probabilities = rng.random(dynamics.row_count) * (rng.random(dynamics.row_count) < 0.7)
    state_occupancy, choices = (
        rng.random(dynamics.state_count),
        dynamics.to_sparse_policy(probabilities),
    )
    pair_occupancy, signals = (
        state_occupancy[dynamics.row_to_state] * probabilities,
        Signals(thread_pool, coefficients),
    )
    assert signals.compute_weighted_sum(weights) == pytest.approx(weights @ coefficients, abs=1e-14)
    returns, absolute_returns = signals.compute_returns(choices, state_occupancy)
    assert returns == pytest.approx(coefficients @ pair_occupancy, abs=1e-10)
    assert absolute_returns == pytest.approx(np.abs(coefficients) @ pair_occupancy, rel=1e-13)
    assert dynamics.kernels.propagate_mass(thread_pool, choices, state_occupancy) == pytest.approx(
        pair_occupancy @ dynamics.matrix
    )
    net_outflow = dynamics.sum_by_state(pair_occupancy) - pair_occupancy @ dynamics.matrix
    assert pair_occupancy @ dynamics.build_balance_matrix() == pytest.approx(net_outflow, abs=1e-12)


CHAINS = {
    "eliminated": lambda: build_random_dynamics(30),
    "medium": lambda: build_random_dynamics(300),
    "many components": lambda: build_random_dynamics(3000, max_entries=2),
    "a grid with metastable sets": lambda: gallery.terrain(22_000).model._dynamics,
    "a long walk": lambda: build_random_walk(40_000, 0.5),
}


@pytest.mark.parametrize("transposed", [False, True], ids=["values", "occupancy"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_solved(thread_pool, name, transposed):
    dynamics, rng = CHAINS[name](), np.random.default_rng(6)
    policy = rng.integers(dynamics.state_ptr[:-1], dynamics.state_ptr[1:], dtype=np.int32)
    system = sp.eye_array(dynamics.state_count) - 0.999 * dynamics.matrix[policy]
    chain, rhs = cpu.Chain(thread_pool, dynamics.kernels), rng.random(dynamics.state_count)
    expected = spsolve((system.T if transposed else system).tocsc(), rhs)
    for order in (cpu.COMPONENT_ORDER, cpu.CACHED_ORDER):
        chain.set_policy(SparsePolicy(policy), 0.999, order)
        x = np.zeros(dynamics.state_count)
        assert chain.solve(transposed, rhs, x, 1e-14, 1e-14)
        assert np.allclose(x, expected, rtol=1e-10, atol=0)


@pytest.mark.parametrize("transposed", [False, True], ids=["values", "occupancy"])
def test_richardson_converges_only_on_a_fast_mixing_chain(thread_pool, transposed):
    for dynamics, fast_mixing in (
        (build_random_dynamics(12_000, max_entries=20), True),
        (build_random_walk(12_000, 0.5), False),
    ):
        policy = dynamics.get_first_rows()
        rhs, x = np.linspace(1, 2, dynamics.state_count), np.ones(dynamics.state_count)
        transitions = 0.999 * dynamics.matrix[policy]
        chain = load_chain(thread_pool, dynamics, policy, 0.999, cpu.NATURAL_ORDER)
        assert chain.solve(transposed, rhs, x, 1e-9, 1e-13) == fast_mixing
        residual = rhs + (x @ transitions if transposed else transitions @ x) - x
        assert (np.abs(residual).max() < 1e-8) == fast_mixing


def build_chain_dynamics(matrix):
    matrix = sp.csr_array(matrix)
    state_ptr = np.arange(matrix.shape[0] + 1, dtype=np.int32)
    return Dynamics(state_ptr, matrix.indptr, matrix.indices, matrix.data)


@pytest.mark.parametrize(("levels", "copies"), [(5000, 1), (1000, 3), (400, 20)])
def test_a_stiff_chain_is_solved_accurately(thread_pool, levels, copies):
    """A fair walk from level i takes i (2n - 1 - i) steps to reach 0, with a reflecting end."""
    state_indices = np.arange(levels).repeat(copies)
    dynamics = build_chain_dynamics(
        sp.kron(build_random_walk(levels, 0.5).matrix, np.full((copies, copies), 1 / copies))
    )
    chain, steps = cpu.Chain(thread_pool, dynamics.kernels), np.zeros(len(state_indices))
    choices = SparsePolicy(dynamics.get_first_rows())
    chain.set_policy(choices, 1.0, cpu.COMPONENT_ORDER, state_indices == 0)
    assert chain.solve(False, (state_indices > 0) * 1.0, steps, 1e-20, 1e-17)
    assert np.allclose(steps, state_indices * (2 * levels - 1 - state_indices), rtol=1e-12, atol=0)


@pytest.mark.parametrize("steps", [(-1, 1), (-3, 1), (-2, 2), (-2, -2, 0, 5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_permuted_band_is_solved_also_when_disconnected(thread_pool, steps, transposed):
    rng, rows = np.random.default_rng(0), np.arange(600).repeat(len(steps))
    permutation, rhs, matrices = rng.permutation(600), rng.normal(size=600), []
    for block_size in 600, 150:  # one action for each
        first = rows - rows % block_size
        columns = (rows + np.tile(steps, 600)).clip(first, first + block_size - 1)
        coordinates = permutation[rows].astype(np.int32), permutation[columns].astype(np.int32)
        matrices.append(sp.coo_array((np.full(len(rows), 1 / len(steps)), coordinates)))
    interleaved = sp.vstack(matrices, format="csr")[np.arange(1200).reshape(2, 600).T.ravel()]
    dynamics = Dynamics.from_matrix(sp.csr_array(interleaved), np.arange(600).repeat(2))
    chain = cpu.Chain(thread_pool, dynamics.kernels)
    for action, order in enumerate([cpu.COMPONENT_ORDER, cpu.CACHED_ORDER]):
        chain.set_policy(SparsePolicy(dynamics.get_first_rows() + action), 0.9999, order)
        x, system = np.zeros(600), np.eye(600) - 0.9999 * matrices[action].toarray()
        assert chain.solve(transposed, rhs, x, 1e-12, 1e-14)
        assert np.allclose(x, np.linalg.solve(system.T if transposed else system, rhs), atol=1e-7)


def test_rare_states_are_as_accurate_as_common_ones(thread_pool):
    """Between returns to 0, a walk that drifts there visits state i (1/3)^i times."""
    dynamics, state_indices = build_random_walk(200, 0.25), np.arange(200)
    choices = SparsePolicy(dynamics.get_first_rows())
    chain = load_chain(thread_pool, dynamics, choices.rows, 1.0, stopped=state_indices == 0)
    state_occupancy, source = (
        np.zeros(200),
        dynamics.kernels.propagate_mass(thread_pool, choices, (state_indices == 0) * 1.0),
    )
    assert chain.solve(True, source, state_occupancy, 1e-120, 1e-14)
    assert np.allclose(state_occupancy, 3.0**-state_indices, rtol=1e-11, atol=0)


def test_a_poll_that_raises_ends_a_solve():
    def raise_timeout():
        raise TimeoutError

    dynamics = build_random_walk(1_000_000, 0.5)
    chain = load_chain(ThreadPool(2, raise_timeout), dynamics, dynamics.get_first_rows(), 1 - 1e-9)
    with pytest.raises(TimeoutError):
        chain.solve(False, np.linspace(0, 1, 1_000_000), np.zeros(1_000_000), 1e-9, 1e-15)


def find_reference_components(dynamics, rows):
    selection = sp.csr_array((rows * 1.0, np.arange(dynamics.row_count), dynamics.state_ptr))
    return connected_components((selection @ dynamics.matrix) > 0, connection="strong")[1]


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


@pytest.mark.parametrize("seed", range(30))
def test_components_and_end_components(seed):
    dynamics = build_random_dynamics(40, seed, max_entries=2, max_actions=2)
    rows = np.ones(dynamics.row_count, bool)
    entry_to_row = np.repeat(np.arange(dynamics.row_count), np.diff(dynamics.row_ptr))
    _, label = dynamics.kernels.find_strong_components(SparsePolicy(None, dynamics.state_ptr))
    assert is_same_partition(label, find_reference_components(dynamics, rows))
    assert (label[dynamics.successors] <= label[dynamics.row_to_state[entry_to_row]]).all()

    for _ in range(dynamics.row_count):
        expected_labels = find_reference_components(dynamics, rows)
        rows[
            entry_to_row[
                expected_labels[dynamics.successors]
                != expected_labels[dynamics.row_to_state[entry_to_row]]
            ]
        ] = False
    inside = dynamics.any_by_state(rows)
    for initial_labels in (None, label):
        allowed = np.ones(dynamics.row_count, bool)
        count, end_labels = dynamics.kernels.find_end_components(allowed, initial_labels)
        assert np.array_equal(allowed, rows)
        assert np.array_equal(end_labels >= 0, inside)
        assert is_same_partition(end_labels[inside], expected_labels[inside])
        assert count == len(set(expected_labels[inside]))
