"""Problems whose optimum is exactly 0, so that the allowed gap is below the values' roundoff."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._solvers.policy_iteration import PolicyIteration

TINY_REWARD = 1e-6  # the gap of a zero return is relative to the smallest nonzero coefficient
CRITERIA = [cf.Average(), cf.Discounted(0.999), cf.FiniteHorizon(8), cf.Total()]


def build_storage_model(seed, has_profitable_cycle):
    """A level and a price. Action 0 earns nothing, and the others raise and lower the level.

    Without a profitable cycle, the rewards are differences of a potential less a loss. The chain
    starts at the level of least potential, so no policy earns more than 0.
    """
    rng, level_count, price_count = np.random.default_rng(seed), 12, 3
    shape = (level_count, price_count, 3)
    level, price, action = np.unravel_index(np.arange(np.prod(shape)), shape)
    next_level = np.clip(level + np.array([0, 1, -1])[action], 0, level_count - 1)
    price_matrix = rng.dirichlet(np.ones(price_count), price_count)
    transitions = np.eye(level_count)[next_level][:, :, None] * price_matrix[price][:, None]
    potential = np.append(0, 10 * rng.random(level_count - 1))
    reward = potential[level] - potential[next_level] - 0.01 * rng.random(len(level))
    reward += has_profitable_cycle * rng.random(len(level))
    reward[action == 0], reward[2] = 0, -TINY_REWARD
    return cf.Model.from_pairs(
        sp.csr_array(transitions.reshape(len(level), -1)),
        state=level * price_count + price,
        action=action,
        signals={"reward": reward, "trades": 1.0 * (action > 0)},
        initial=0,
    )


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@pytest.mark.parametrize("method", ["auto", "lagrangian"])
@pytest.mark.parametrize("has_zero_budget", [False, True])
def test_an_optimum_of_zero_is_certified(criterion, method, has_zero_budget):
    limits = [cf.Expected("trades", at_most=0)] * has_zero_budget
    for seed in range(4):
        model = build_storage_model(seed, has_profitable_cycle=has_zero_budget)
        problem = cf.Problem(model, criterion, maximize="reward", subject_to=limits)
        solution = cf.solve(problem, method=method)
        assert (solution.status, solution.value) == ("optimal", 0)
        assert solution.bound <= 1e-9 * TINY_REWARD
        assert cf.verify(solution)


def test_a_tolerance_far_below_rounding_adds_few_evaluations():
    # A zero budget makes pricing as accurate as the policy's cost, which may be 1e-100.
    rng, count = np.random.default_rng(0), 400
    ptr, successors = np.arange(count + 1, dtype=np.int32), rng.integers(count, size=3 * count)
    dynamics = Dynamics(ptr, 3 * ptr, successors.astype(np.int32), np.full(3 * count, 1 / 3))
    reward = rng.normal(size=count) * (rng.random(count) < 0.5)  # some values nearly cancel
    importance, work = np.ones(count), []
    for tolerance in 1e-25, 1e-120:
        backend = CpuBackend()
        iteration = PolicyIteration(backend.create_operator(dynamics), 0.9)
        iteration.solve(reward, tolerance, importance, tolerance)
        work.append(backend.work)
    assert work[1] <= 2 * work[0]
