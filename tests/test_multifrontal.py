"""Sparse elimination against SciPy and against closed forms."""

from contextlib import closing

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import cmdpfast as cf
from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._backends.dynamics import Dynamics


def build_grid_edges(*sides):
    """The edges from each cell of a grid to its next neighbour along each axis."""
    cells = np.arange(np.prod(sides)).reshape(sides)
    pairs = [(np.delete(cells, -1, k), np.delete(cells, 0, k)) for k in range(len(sides))]
    return np.hstack([np.array(pair).reshape(2, -1) for pair in pairs])


def build_graph(name, rng):
    grid, states = build_grid_edges(45, 50), np.arange(2250)
    return {
        "plane": lambda: grid,
        "cube": lambda: build_grid_edges(12, 13, 11),
        "plane with a hub": lambda: np.hstack([grid, [states, 0 * states + 7]]),
        "three planes": lambda: np.hstack(
            [grid, grid + 2250, grid + 4500, [[0, 2250], [2250, 4500]]]
        ),
        "sparse plane": lambda: grid[:, rng.random(grid.shape[1]) < 0.7],
        "tree": lambda: np.array([states[1:], states[:-1] // 3]),
        "expander": lambda: rng.integers(500, size=(2, 1500)),
        "complete": lambda: np.indices((90, 90)).reshape(2, -1),
    }[name]()


def build_dynamics(edges, rng, action_count=2, edge_fraction=0.9):
    """Shuffled states, where each action moves along a random part of the edges, both ways."""
    state_count = int(edges.max()) + 1
    edges = rng.permutation(state_count)[np.hstack([edges, edges[::-1]])].astype(np.int32)
    weights = rng.random((action_count, edges.shape[1]))
    weights *= rng.random(weights.shape) < edge_fraction
    shape, loops = (state_count, state_count), 0.1 * sp.eye_array(state_count)
    stacked = sp.vstack([sp.csr_array((w, tuple(edges)), shape) + loops for w in weights], "csr")
    rows = np.arange(stacked.shape[0]).reshape(action_count, -1).T.ravel()
    matrix = sp.csr_array(sp.diags_array(1 / stacked.sum(axis=1)) @ stacked)[rows]
    return Dynamics.from_matrix(matrix, np.arange(state_count).repeat(action_count))


@pytest.fixture(params=[(1, False), (3, True)], ids=["plain", "threads-and-vectors"])
def backend(request):
    with closing(CpuBackend(request.param[0])) as backend:
        backend.thread_pool.set_simd(request.param[1])
        yield backend


def load_direct_system(system, policy, discount, **options):
    system.set_policy(SparsePolicy(policy), discount, **options)
    system.chain.force_direct_solve()
    return system


GRAPHS = ["plane", "cube", "plane with a hub", "three planes", "sparse plane", "tree", "expander"]


@pytest.mark.parametrize("edge_fraction", [0.6, 0.95])
@pytest.mark.parametrize("name", [*GRAPHS, "complete"])
def test_successive_policies_are_solved_exactly(backend, name, edge_fraction):
    """Each policy has another graph, so it repairs or replaces the dissection of the last."""
    rng = np.random.default_rng(0)
    dynamics = build_dynamics(build_graph(name, rng), rng, edge_fraction=edge_fraction)
    system, state_count = (
        backend.create_operator(dynamics).create_policy_system(),
        dynamics.state_count,
    )
    for switch_fraction in 0, 0.02, 0.5:
        policy = dynamics.get_first_rows() + (rng.random(state_count) < switch_fraction)
        matrix = (sp.eye_array(state_count) - 0.9999 * dynamics.matrix[policy]).tocsc()
        load_direct_system(system, policy, 0.9999)
        rhs, x = rng.random(state_count), np.zeros(state_count)
        assert system.solve_values(rhs, x, 1, 1)
        assert np.allclose(x, spsolve(matrix, rhs), rtol=1e-9, atol=0)
        assert system.solve_occupancy(rhs, x, 1, 1)
        assert np.allclose(x, spsolve(matrix.T, rhs), rtol=1e-9, atol=0)


def build_drifting_walk(side, down_probability):
    """Two independent queues, of which one moves in each step."""
    rates = [down_probability, 1 - down_probability]
    line = sp.diags_array(rates, offsets=[-1, 1], shape=(side, side)).tolil()
    line[0, 0], line[-1, -1] = rates
    return Dynamics.from_matrix(sp.csr_array(sp.kronsum(line, line) / 2), np.arange(side**2))


def test_rare_states_have_a_small_relative_error(backend):
    """Between visits to the rarest corner, each state is visited in proportion to 9^-(x + y)."""
    dynamics, is_corner = build_drifting_walk(60, 0.9), np.arange(3600) == 3599
    operator, policy = backend.create_operator(dynamics), dynamics.get_first_rows()
    system = load_direct_system(operator.create_policy_system(), policy, 1.0, stopped=is_corner)
    source, visits = operator.propagate_mass(SparsePolicy(policy), 1.0 * is_corner), np.zeros(3600)
    assert system.solve_occupancy(source, visits, 1, 1)
    assert np.allclose(
        visits, 9.0 ** (118 - np.indices((60, 60)).sum(0).ravel()), rtol=1e-12, atol=0
    )


def measure_solve_work(backend, system, state_count):
    initial_work = backend.work
    assert system.solve_values(np.linspace(0, 1, state_count), np.zeros(state_count), 1e-9, 1e-14)
    return (backend.work - initial_work) / state_count


def test_a_slow_iteration_gives_way_to_factors_that_are_reused(backend):
    dynamics = build_drifting_walk(150, 0.5)
    system, work = backend.create_operator(dynamics).create_policy_system(), []
    for _ in range(2):
        system.set_policy(SparsePolicy(dynamics.get_first_rows()), 1 - 1e-8)
        work += [measure_solve_work(backend, system, 150**2) for _ in range(2)]
    first, second_rhs, second_policy, _ = work
    assert second_rhs < 70
    assert second_policy < 0.6 * first < 1000


def test_a_hub_causes_no_fill_in(backend):
    states, rng = np.arange(5000), np.random.default_rng(0)
    dynamics = build_dynamics(np.hstack([build_grid_edges(5000), [states, 0 * states]]), rng)
    system = backend.create_operator(dynamics).create_policy_system()
    load_direct_system(system, dynamics.get_first_rows(), 0.9999)
    measure_solve_work(backend, system, 5000)
    assert measure_solve_work(backend, system, 5000) < 25


@pytest.mark.parametrize("thread_count", [1, 3])
def test_a_factorisation_can_be_interrupted_and_repeated(thread_count):
    rng, poll_count = np.random.default_rng(0), 0

    def raise_at_second_poll():
        nonlocal poll_count
        if (poll_count := poll_count + 1) == 2:
            raise TimeoutError

    dynamics = build_dynamics(build_grid_edges(25, 25, 25), rng)
    policy, ones, values = dynamics.get_first_rows(), np.ones(25**3), np.zeros(25**3)
    with closing(CpuBackend(thread_count, raise_at_second_poll)) as backend:
        system = backend.create_operator(dynamics).create_policy_system()
        load_direct_system(system, policy, 0.5)
        with pytest.raises(TimeoutError):
            system.solve_values(ones, values, 1, 1)
        assert system.solve_values(ones, values, 1, 1)
    assert np.allclose(values, 2, rtol=1e-13, atol=0)


def test_an_unconstrained_solve_reuses_its_factors_for_the_occupancy():
    # A lazy walk on a strip, whose distant values are too large to certify those near the start.
    length, width = 600, 30
    states = np.arange(length * width)
    x, y = np.divmod(states, width)
    moves = [(1, 0, 0.1), (-1, 0, 0.12), (0, 1, 0.39), (0, -1, 0.39)]
    transitions = sum(
        sp.csr_array(
            (
                np.full(len(states), probability),
                (states, (x + dx).clip(0, length - 1) * width + (y + dy).clip(0, width - 1)),
            ),
            shape=(len(states),) * 2,
        )
        for dx, dy, probability in moves
    )
    cost, discount = 1.0 * x * x + y, 0.9995
    model = cf.Model.from_pairs(
        transitions, state=states, action=0 * states, signals={"cost": cost}, initial=0
    )
    solution = cf.solve(cf.Problem(model, cf.Discounted(discount), minimize="cost"), threads=1)
    expected = spsolve(sp.csc_array(sp.eye_array(len(states)) - discount * transitions), cost)[0]
    assert solution.value == pytest.approx(expected, rel=1e-9)
    assert (solution.status, solution.rounds) == ("optimal", 0)  # a round would factorise again
