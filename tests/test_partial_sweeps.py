"""Sweeps that skip states by their action gaps choose the actions that full sweeps do."""

import math

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.partial_sweeps import PartialSweep
from test_kernels import build_random_dynamics

DISCOUNT = 0.9


def run_and_check_sweep(sweep, dynamics, reward, values, policy, margin=0.0):
    """Compares one sweep with SciPy's, and returns its number of switches."""
    scores, out = reward + DISCOUNT * (dynamics.matrix @ values), np.empty_like(values)
    greedy, importance = dynamics.argmax_by_state(scores), np.linspace(1, 2, len(values))
    expected = np.where(scores[greedy] - scores[policy] > margin, greedy, policy)
    expected_gain = importance @ (scores[expected] - scores[policy])
    policy_residual = np.abs(scores[policy] - values).max()
    arguments = values, out, policy, margin, importance, policy_residual
    residual, gain, switch_count = sweep(reward, DISCOUNT, *arguments)
    np.testing.assert_array_equal(policy, expected)
    assert gain == pytest.approx(expected_gain)
    assert residual >= np.abs(scores[expected] - values).max() - 1e-13
    assert ((out == values) | np.isclose(out, scores[expected], rtol=0, atol=1e-13)).all()
    return switch_count


@pytest.mark.parametrize("margin", [0.0, 0.01])
@pytest.mark.parametrize("offset_dtype", [np.int32, np.int64])
def test_drifting_values_give_the_switches_of_full_sweeps(thread_pool, margin, offset_dtype):
    dynamics = build_random_dynamics(20_000, max_entries=4, offset_dtype=offset_dtype)
    rng, sweep = np.random.default_rng(0), PartialSweep(dynamics, thread_pool)
    reward, values = rng.normal(size=dynamics.row_count), np.zeros(dynamics.state_count)
    direction, policy = rng.choice([0.0, 0.02], len(values)), dynamics.get_first_rows()
    for step in range(12):  # the drifts add up, and a constant changes no gap
        shifted = values + step * (direction + 5)
        assert run_and_check_sweep(sweep, dynamics, reward, shifted, policy, margin) > 0
    assert thread_pool.work < 12 * (dynamics.state_count + 0.25 * dynamics.entry_count)


def test_a_state_switches_as_soon_as_the_drift_reaches_its_gap(thread_pool):
    """State 0 moves to state 1 for a reward of 1, or to state 2 for none. The others absorb."""
    state_ptr = np.array([0, *range(2, 12)], np.int32)
    successors = np.array([1, 2, *range(1, 10)], np.int32)
    dynamics = Dynamics(state_ptr, np.arange(12, dtype=np.int32), successors, np.ones(11))
    sweep, reward, policy = (
        PartialSweep(dynamics, thread_pool),
        np.eye(11)[0],
        state_ptr[:-1].copy(),
    )
    direction = (np.eye(10)[2] - np.eye(10)[1]) / (2 * DISCOUNT)
    counts = [
        run_and_check_sweep(sweep, dynamics, reward, scale * direction, policy)
        for scale in (0, 0.5, 0.999, 1.001)
    ]
    assert counts == [0, 0, 0, 1]


@pytest.mark.parametrize("changed", ["reward", "policy"])
def test_gaps_do_not_outlive_their_reward_or_their_policy(thread_pool, changed):
    dynamics = build_random_dynamics(500)
    reward = np.random.default_rng(0).normal(size=dynamics.row_count)
    sweep, values = PartialSweep(dynamics, thread_pool), np.zeros(dynamics.state_count)
    policy = dynamics.get_first_rows()
    run_and_check_sweep(sweep, dynamics, reward, values, policy)
    if changed == "reward":
        sweep.discard_gaps()
        reward = -reward
    else:
        policy = dynamics.get_first_rows()
    assert run_and_check_sweep(sweep, dynamics, reward, values, policy) > 100


def test_no_state_is_skipped_without_a_bound_on_its_residual(thread_pool):
    dynamics = build_random_dynamics(500)
    reward = np.random.default_rng(0).normal(size=dynamics.row_count)
    sweep, (values, out) = PartialSweep(dynamics, thread_pool), np.zeros((2, dynamics.state_count))
    policy = dynamics.get_first_rows()
    for _ in range(2):
        sweep(reward, DISCOUNT, values, out, policy, 0.0, None, math.inf)
        np.testing.assert_array_equal(out, np.maximum.reduceat(reward, dynamics.state_ptr[:-1]))


@pytest.mark.parametrize("discount", [0.99, None])
def test_a_solve_agrees_with_full_sweeps_and_reads_less(monkeypatch, discount):
    problem = gallery.garnet(4000, constraints=1, discount=discount)
    solution = cf.solve(problem, threads=1)
    monkeypatch.setattr(PartialSweep, "from_operator", lambda _: None)
    reference = cf.solve(problem, threads=1)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.value == pytest.approx(reference.value, rel=1e-6)
    assert solution.work < 0.95 * reference.work
