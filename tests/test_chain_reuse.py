"""A `Chain` reuses its matrix between policies, and must still solve each correctly."""

from contextlib import closing

import numpy as np
import pytest
import scipy.sparse as sp

from cmdpfast._backends.cpu import (
    CACHED_ORDER,
    COMPONENT_ORDER,
    NATURAL_ORDER,
    Chain,
    SparsePolicy,
    ThreadPool,
)
from cmdpfast._backends.dynamics import Dynamics

ACTIONS = 3


def build_ragged_dynamics(rng, states, nearly_acyclic):
    """Rows of 1 to 13 entries over permuted states. If `nearly_acyclic`, few close a cycle."""
    widths = rng.integers(1, 14, states * ACTIONS)
    source = np.arange(states).repeat(ACTIONS).repeat(widths)
    target = rng.integers(0, states, len(source))
    if nearly_acyclic:
        is_back_edge = (rng.random(len(widths)) < 0.05).repeat(widths)
        target = (source + np.where(is_back_edge, 1, -1) * rng.integers(0, 6, len(source))).clip(
            0, states - 1
        )
    permutation = rng.permutation(states)
    probabilities, ptr = rng.random(len(source)) + 0.01, np.append(0, widths.cumsum())
    probabilities /= np.add.reduceat(probabilities, ptr[:-1]).repeat(widths)
    matrix = sp.csr_array((probabilities, permutation[target], ptr), shape=(len(widths), states))
    rows = (ACTIONS * permutation.argsort()[:, None] + np.arange(ACTIONS)).ravel()
    return Dynamics.from_matrix(matrix[rows], np.arange(states).repeat(ACTIONS))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("nearly_acyclic", [False, True])
@pytest.mark.parametrize("states", [300, 25_000])
def test_each_successive_policy_satisfies_its_linear_system(states, nearly_acyclic, threads):
    rng = np.random.default_rng(states + nearly_acyclic)
    models = [build_ragged_dynamics(rng, states, nearly_acyclic) for _ in range(2)]
    first_rows = models[0].get_first_rows()
    policy = first_rows.copy()
    with closing(ThreadPool(threads)) as thread_pool:
        chains = [Chain(thread_pool, model.kernels) for model in models]
        for iteration in range(1, 31):
            switched = rng.random(states) < rng.choice([0, 3 / states, 0.02, 0.5])
            policy[switched] = first_rows[switched] + rng.integers(0, ACTIONS, switched.sum())
            model, chain = models[iteration // 13 % 2], chains[iteration // 13 % 2]
            discount = 0.7 if iteration > 20 else 0.6
            used = np.zeros(model.row_count)
            used[policy] = 1
            if iteration % 4 == 0:
                used[: 20 * ACTIONS] = rng.dirichlet(np.ones(ACTIONS), 20).ravel()
            stopped = (rng.random(states) < 0.01) & (iteration % 7 == 0)
            source, roots = rng.random(states), None
            order = (
                NATURAL_ORDER
                if iteration % 10 in (5, 6)
                else rng.choice([COMPONENT_ORDER, CACHED_ORDER, CACHED_ORDER])
            )
            if iteration % 9 == 0:
                source = roots = source * (np.arange(states) < 3)
                order = COMPONENT_ORDER
            stopped &= order != NATURAL_ORDER
            chain.set_policy(model.to_sparse_policy(used), discount, order, stopped, roots)
            weights = used * ~stopped[model.row_to_state]
            transitions = (
                sp.csr_array((weights, np.arange(model.row_count), model.state_ptr)) @ model.matrix
            )
            for transposed in [True] if roots is not None else [False, True]:
                x = np.ones(states)
                assert chain.solve(transposed, source, x, 1e-13, 1e-13)
                step = discount * ((transitions.T if transposed else transitions) @ x)
                np.testing.assert_allclose(x, source + step, rtol=1e-10, atol=1e-10)


def test_incremental_update_costs_little_work():
    rng = np.random.default_rng(0)
    model = build_ragged_dynamics(rng, 25_000, nearly_acyclic=False)
    policy = model.get_first_rows()
    with closing(ThreadPool(1)) as thread_pool:
        chain = Chain(thread_pool, model.kernels)
        chain.set_policy(SparsePolicy(policy), 0.9, NATURAL_ORDER)
        initial_work = thread_pool.work
        policy[:100] += 1
        chain.set_policy(SparsePolicy(policy), 0.9, NATURAL_ORDER)
        assert thread_pool.work - initial_work < initial_work / 5
