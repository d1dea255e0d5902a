"""Sweeps over equal and shifted rows, against SciPy and against the sweep over the model's rows."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import cpu_backend
from cmdpfast._backends.cpu import BACKWARD, FORWARD, JACOBI, SparsePolicy
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.shared_rows import MAX_EVALUATIONS, MIN_GAUSS_SEIDEL_SPEEDUP, MIN_SPEEDUP
from cmdpfast._core.tolerances import EPSILON
from test_kernels import build_random_dynamics

ANY_SPEEDUP = 1e-3


def build_shifted_dynamics(state_count, seed=0, offset_dtype=np.int32):
    """Rows of 1 to 13 unsorted entries, copied from a few patterns to random bases."""
    rng = np.random.default_rng(seed)
    patterns = build_random_dynamics(20, seed, max_entries=13)
    state_ptr = np.cumsum([0, *rng.integers(1, 6, state_count)], dtype=np.int32)
    ptr, entries = patterns.gather_entries(rng.integers(0, patterns.row_count, state_ptr[-1]))
    shifts = rng.integers(0, state_count - 19, state_ptr[-1]).repeat(np.diff(ptr))
    successors = (patterns.successors[entries] + shifts).astype(np.int32)
    probabilities = patterns.probabilities[entries]
    return Dynamics(state_ptr, ptr.astype(offset_dtype), successors, probabilities)


def shuffle_states(dynamics, seed=0):
    """The dynamics with renumbered successors, so that only equal rows are shared."""
    permutation = np.random.default_rng(seed).permutation(dynamics.state_count).astype(np.int32)
    successors = permutation[dynamics.successors]
    return Dynamics(dynamics.state_ptr, dynamics.row_ptr, successors, dynamics.probabilities)


def check_sweep(thread_pool, dynamics, margin=0.0):
    rng = np.random.default_rng(1)
    reward = rng.normal(size=dynamics.row_count)
    values, importance = rng.random((2, dynamics.state_count))
    scores, incumbent = reward + 0.9 * (dynamics.matrix @ values), dynamics.get_first_rows()
    greedy = dynamics.argmax_by_state(scores)
    expected = np.where(scores[greedy] - scores[incumbent] > margin, greedy, incumbent)
    out, policy = np.empty_like(values), incumbent.copy()
    shared = dynamics.kernels.find_shared_rows(thread_pool, ANY_SPEEDUP)
    result = shared.run_jacobi_sweep(reward, 0.9, values, out, policy, margin, importance)
    np.testing.assert_array_equal(policy, expected)
    np.testing.assert_allclose(out, scores[expected], rtol=0, atol=1e-14)
    improvement = importance @ (scores[expected] - scores[incumbent])
    switch_count = np.count_nonzero(expected != incumbent)
    assert result == pytest.approx((np.abs(out - values).max(), improvement, switch_count))


@pytest.mark.parametrize("offset_dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("state_count", "margin"), [(20, 0), (37, 0.5), (5000, 0), (5000, 0.5)])
def test_shifted_rows_match_scipy(thread_pool, state_count, margin, offset_dtype):
    check_sweep(thread_pool, build_shifted_dynamics(state_count, 0, offset_dtype), margin)


@pytest.mark.parametrize("state_count", [1, 9, 6000])
def test_rows_with_nothing_in_common_match_scipy(thread_pool, state_count):
    check_sweep(thread_pool, build_random_dynamics(state_count))


@pytest.mark.parametrize("width", range(2, 11))
def test_rows_that_differ_in_one_entry_are_not_merged(thread_pool, width):
    """Each state but the first changes the successor or the probability of one entry."""
    changes = np.vstack([np.zeros((1, 2 * width)), np.eye(2 * width)])
    successors = 2 * np.arange(width) + changes[:, :width].astype(np.int32)
    probabilities = (1 + 1e-9 * changes[:, width:]) / width
    state_ptr = np.arange(len(changes) + 1, dtype=np.int32)
    arrays = width * state_ptr, successors.ravel().astype(np.int32), probabilities.ravel()
    check_sweep(thread_pool, Dynamics(state_ptr, *arrays))


def test_infinite_values_reach_only_the_rows_that_lead_to_them(thread_pool):
    dynamics = build_shifted_dynamics(200)
    values, reward = np.where(np.arange(200) % 50, 1.0, -np.inf), np.zeros(dynamics.row_count)
    out, policy = np.empty(200), dynamics.get_first_rows()
    shared = dynamics.kernels.find_shared_rows(thread_pool, ANY_SPEEDUP)
    shared.run_jacobi_sweep(reward, 1.0, values, out, policy)
    expected = np.maximum.reduceat(dynamics.matrix @ values, dynamics.state_ptr[:-1])
    np.testing.assert_allclose(out, expected)


def test_rounding_stays_within_the_bound_of_a_sweep():
    """Terms just under half an ulp of the running sum are all lost, which is the worst case."""
    width, backend = 400, cpu_backend.CpuBackend()
    state_ptr = np.arange(width + 1, dtype=np.int32)
    successors = np.tile(state_ptr[:-1], width)
    dynamics = Dynamics(state_ptr, width * state_ptr, successors, np.full(width**2, 1 / 512))
    values = np.where(np.arange(width) < 2, 1, 0.499 * EPSILON)
    operator, out = backend.create_operator(dynamics), np.empty(width)
    operator.run_bellman_sweep(np.zeros(width), 1.0, JACOBI, values, out, state_ptr[:-1].copy())
    assert backend.work < 1.1 * dynamics.entry_count  # one pass groups the rows, and little else
    exact = sum(map(Fraction, values)) / 512
    assert 0 < abs(Fraction(out[0]) / exact - 1) <= operator.sweep_roundoff * EPSILON


def test_the_estimate_finds_equal_rows_under_any_numbering(thread_pool):
    rng, state_count, action_count = np.random.default_rng(0), 4000, 40
    distinct = sp.random_array((1500, state_count), density=0.003, rng=rng, format="csr")
    distinct = distinct[np.diff(distinct.indptr) > 0]
    matrix = distinct[rng.integers(0, distinct.shape[0], state_count * action_count)]
    dynamics = Dynamics.from_matrix(matrix, np.arange(state_count).repeat(action_count))
    speedup = dynamics.kernels.estimate_shared_speedup(thread_pool, MIN_SPEEDUP)
    assert speedup > MIN_GAUSS_SEIDEL_SPEEDUP


@pytest.mark.parametrize("name", ["garnet", "terrain"])
def test_a_failed_estimate_reads_a_small_part_of_one_sweep(thread_pool, name):
    dynamics = shuffle_states(getattr(gallery, name)(20_000, constraints=1).model._dynamics)
    assert dynamics.kernels.estimate_shared_speedup(thread_pool, MIN_SPEEDUP) == 0
    assert thread_pool.work < 0.1 * dynamics.entry_count
    assert dynamics.kernels.find_shared_rows(thread_pool, MIN_SPEEDUP) is None


@pytest.mark.parametrize("criterion", [cf.Discounted(0.995), cf.FiniteHorizon(30)], ids=str)
def test_a_solve_over_shared_rows_agrees_and_reads_far_less(monkeypatch, criterion):
    problem = cf.Problem(gallery.inventory(3000).model, criterion, maximize="profit")
    solution = cf.solve(problem, threads=2)
    monkeypatch.setattr(cpu_backend, "MIN_SHARED_ENTRIES", np.inf)
    reference = cf.solve(problem, threads=2)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.value == pytest.approx(reference.value, rel=1e-6)
    assert solution.work < 0.6 * reference.work


def list_shared_sweeps(requests):
    """Whether each sweep shared rows; a request is an order and the passes that precede it."""
    dynamics, backend = gallery.inventory(1000).model._dynamics, cpu_backend.CpuBackend()
    operator, policy = backend.create_operator(dynamics), dynamics.get_first_rows()
    reward, (values, out) = np.zeros(dynamics.row_count), np.ones((2, dynamics.state_count))
    is_shared = []
    for order, pass_count in requests:
        for _ in range(pass_count):
            operator.compute_residuals(reward, 0.9, values)
        if not pass_count:  # a cheap evaluation
            operator.propagate_mass(SparsePolicy(policy), values)
        initial_work = backend.work
        operator.run_bellman_sweep(reward, 0.9, order, values, out, policy)
        is_shared.append(backend.work - initial_work != dynamics.entry_count)
    return is_shared


def test_gauss_seidel_is_kept_while_evaluations_cost_more_than_sweeps():
    requests = [(FORWARD, 2), (BACKWARD, 2), (FORWARD, 0), (BACKWARD, 2), (JACOBI, 2)]
    assert list_shared_sweeps(requests) == [False, False, True, False, True]


def test_gauss_seidel_returns_when_one_solve_takes_many_evaluations():
    requests = [(JACOBI, 0), *[(FORWARD, 0)] * (MAX_EVALUATIONS + 2), (JACOBI, 0), (FORWARD, 0)]
    assert list_shared_sweeps(requests) == [True] * (MAX_EVALUATIONS + 1) + [
        False,
        False,
        True,
        True,
    ]


def test_rounds_on_a_region_read_a_small_part_of_the_model():
    problem = gallery.inventory(30_000)
    constrained = cf.solve(problem, threads=1)
    unconstrained = cf.solve(replace(problem, subject_to=()), threads=1)
    assert constrained.status == "optimal"
    assert constrained.rounds > 10
    assert constrained.work < 2 * unconstrained.work
