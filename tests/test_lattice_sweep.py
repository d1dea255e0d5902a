"""The backup on states and levels against NumPy, on every code path."""

import numpy as np
import pytest

from cmdpfast._backends.cpu import ThreadPool
from cmdpfast._backends.jit.augmented_sweep import AugmentedStep, StageRewards, sweep_backward


def build_step(rng, widths, next_widths, state_count=6, max_run_count=3):
    """Each state has runs of rows with the same successors, whose shifts are often equal too."""
    row_counts, successors, shifts, probabilities = [], [], [], []
    max_shift = int(rng.choice([0, 2, 7, 60]))
    for _ in range(state_count):
        heights = rng.integers(1, 7, size=rng.integers(1, max_run_count + 1))
        row_counts.append(heights.sum())
        for height in heights:
            width = rng.integers(1, 10)
            run_successors = rng.integers(state_count, size=width)
            run_shifts = rng.integers(-max_shift, max_shift + 1, size=(width, len(widths)))
            noise = rng.dirichlet(np.ones(width)) * rng.choice([0, 0.3])
            for _ in range(height):
                successors.append(run_successors)
                shifts.append(run_shifts + (rng.random(run_shifts.shape) < 0.03))
                own = np.eye(width)[rng.integers(width)] if noise.any() else rng.random(width)
                probabilities.append(noise + (1 - noise.sum()) * own / own.sum())
    lows = rng.integers(-4, 5, size=(2, len(widths)))
    return AugmentedStep(
        np.cumsum([0, *row_counts], dtype=np.int32),
        np.cumsum([0, *map(len, successors)], dtype=rng.choice([np.int32, np.int64])),
        np.concatenate(successors, dtype=np.int32),
        np.concatenate(probabilities),
        np.concatenate(shifts),
        np.column_stack([lows[0], lows[0] + widths - 1]),
        np.column_stack([lows[1], lows[1] + next_widths - 1]),
    )


def compute_action_values(step, stage_rewards, next_values):
    """(rows, cells), from the (states, *next widths) `next_values`."""
    widths = np.diff(step.window).ravel() + 1
    levels = np.indices(widths).reshape(len(widths), -1).T + step.window[:, 0]
    shifted = levels + step.shifts[:, None]
    clipped = shifted.clip(*step.next_window.T)
    indices = np.moveaxis(clipped - step.next_window[:, 0], -1, 0)
    outcomes = next_values[step.successors[:, None], *indices]
    outcomes += (clipped - shifted).clip(0) @ stage_rewards.slopes[:, 0]
    outcomes += (shifted - clipped).clip(0) @ stage_rewards.slopes[:, 1]
    if len(stage_rewards.penalties):
        is_over = shifted[..., -1] > stage_rewards.penalty_threshold
        outcomes += stage_rewards.penalties[:, None] * is_over
    expected = np.add.reduceat(step.probabilities[:, None] * outcomes, step.row_ptr[:-1])
    return stage_rewards.rewards[:, None] + expected


def run_sweep(step, stage_rewards, next_values, thread_count=1, simd=True, dtype=np.uint8):
    thread_pool = ThreadPool(thread_count)
    thread_pool.set_simd(simd)
    shape = len(step.state_ptr) - 1, int((np.diff(step.window) + 1).prod())
    out, actions = np.full(shape, np.nan), np.zeros(shape, dtype)
    tables = next_values.ravel(), out.ravel(), actions.ravel()
    sweep_backward(thread_pool, step, stage_rewards, *tables)
    return out, actions


def assert_backup(step, stage_rewards, next_values, **options):
    action_values = compute_action_values(step, stage_rewards, next_values)
    expected = np.maximum.reduceat(action_values, step.state_ptr[:-1])
    out, actions = run_sweep(step, stage_rewards, next_values, **options)
    np.testing.assert_allclose(out, expected, rtol=1e-13, atol=1e-13)
    chosen = np.take_along_axis(action_values, step.state_ptr[:-1, None] + actions, axis=0)
    np.testing.assert_allclose(chosen, expected, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("simd", [False, True])
@pytest.mark.parametrize("axis_count", [1, 2, 3])
def test_random_steps(axis_count, simd):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        widths, next_widths = rng.integers(1, 4, size=(2, axis_count))
        widths[-1] = rng.choice([1, 3, 8, 13, 37, 70, 515])
        next_widths[-1] = rng.choice([1, 5, widths[-1], widths[-1] + 9])
        step = build_step(rng, widths, next_widths)
        penalties = -rng.random(len(step.successors) * (seed % 5 == 0))
        rewards, slopes = rng.normal(size=step.state_ptr[-1]), rng.normal(size=(axis_count, 2))
        next_values = rng.normal(size=(6, *next_widths))
        if seed % 3 == 0:
            next_values[rng.random(next_values.shape) < 0.05] = -np.inf
        stage_rewards = StageRewards(rewards, slopes, penalties, int(widths[-1] // 2))
        dtype = [np.uint8, np.uint16, np.uint32][seed % 4 % 3]
        assert_backup(step, stage_rewards, next_values, simd=simd, dtype=dtype)


def test_threads_and_many_actions():
    rng, widths = np.random.default_rng(0), np.array([2, 600])
    step = build_step(rng, widths, widths, state_count=5, max_run_count=150)
    assert np.diff(step.state_ptr).max() > 256
    rewards, slopes = rng.normal(size=step.state_ptr[-1]), rng.normal(size=(2, 2))
    arguments = step, StageRewards(rewards, slopes, np.empty(0), 0), rng.normal(size=(5, *widths))
    assert_backup(*arguments, thread_count=3, dtype=np.uint16)


def build_choice(shifts, width):
    """One state, whose actions each move the level by one of `shifts`."""
    count, window = len(shifts), np.array([[0, width - 1]])
    graph = np.array([0, count], np.int32), np.arange(count + 1), np.zeros(count, np.int32)
    return AugmentedStep(*graph, np.ones(count), np.array(shifts)[:, None], window, window)


def test_the_first_of_equal_actions_is_chosen():
    rewards = np.array([0.0, 1, 1, 1, 1, 1, 1])
    stage_rewards = StageRewards(rewards, np.zeros((1, 2)), np.empty(0), 0)
    assert (run_sweep(build_choice([0] * 7, 50), stage_rewards, np.arange(50.0))[1] == 1).all()


def test_an_infeasible_level_takes_the_action_of_the_nearest_feasible_one():
    stage_rewards = StageRewards(np.array([0.0, 1.0]), np.zeros((1, 2)), np.empty(0), 0)
    next_values = np.where(abs(np.arange(20) - 10) < 4, 0.0, -np.inf)
    out, actions = run_sweep(build_choice([0, 0], 20), stage_rewards, next_values)
    np.testing.assert_array_equal(out[0], next_values + 1)
    assert (actions == 1).all()
