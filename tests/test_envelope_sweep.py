"""The envelope kernel against the exact backup of piecewise linear functions, level by level."""

import numpy as np
import pytest

from cmdpfast._backends import cpu
from cmdpfast._backends.envelope_sweep import (
    PADDING,
    DecayBlock,
    NodeTable,
    PassTotals,
    Rules,
    Stage,
    StepTerms,
    sweep_backward,
    sweep_block,
)
from cmdpfast._core.array_validation import compute_offsets

STATE_COUNT, ACTION_COUNT, SLOPES = 70, 3, (0.5, -2.0)
STATES, NO_ACTIONS = np.arange(STATE_COUNT, dtype=np.int32), np.empty(0, np.int32)


def build_table(first, width, rng):
    stride = width + PADDING
    values = rng.normal(size=STATE_COUNT * stride + PADDING)
    spans = np.tile([float(first), first + width - 1], (STATE_COUNT, 1))
    return NodeTable(values, spans, stride, first, width, *SLOPES)


def evaluate_table(table, state, levels):
    nodes = table.first + np.arange(table.width)
    values = np.interp(levels, nodes, table.values[state * table.stride :][: table.width])
    below, above = (levels - nodes[0]).clip(max=0), (levels - nodes[-1]).clip(min=0)
    return values + SLOPES[0] * below + SLOPES[1] * above


def draw_step(seed, width=None):
    """Rows of 1 to 10 entries, whose costs repeat, and shift by whole or by fractional nodes."""
    rng, row_count = np.random.default_rng(seed), STATE_COUNT * ACTION_COUNT
    sizes = rng.integers(1, 11, row_count)
    costs = [np.sort(rng.choice([0, -3, *rng.normal(0, 9, 2)][: 2 + n % 3], n)) for n in sizes]
    probabilities = np.concatenate([rng.dirichlet(np.ones(size)) for size in sizes])
    successors = rng.integers(STATE_COUNT, size=sizes.sum(), dtype=np.int32)
    ptr = np.arange(0, row_count + 1, ACTION_COUNT)
    row_ptr = compute_offsets(sizes).astype(np.int64)
    stage = Stage(ptr.astype(np.int32), row_ptr, successors, probabilities, np.concatenate(costs))
    actions = np.tile(np.arange(ACTION_COUNT, dtype=np.int32), STATE_COUNT)
    rules = Rules(ptr, np.full(row_count, np.inf), actions, 1.0, False)
    source = build_table(-5, width or int(rng.integers(2, 30)), rng)
    target = build_table(-20, width or int(rng.integers(2, 60)), rng)
    return StepTerms(stage, rng.normal(size=row_count), 1.0, rules), source, target


def compute_action_values(terms, source, state, levels):
    stage, rows = terms.stage, ACTION_COUNT * state + np.arange(ACTION_COUNT)
    values = np.zeros((ACTION_COUNT, len(levels))) + terms.rewards[rows, None]
    for action, row in enumerate(rows):
        for e in range(stage.row_ptr[row], stage.row_ptr[row + 1]):
            next_values = evaluate_table(source, stage.successors[e], levels + stage.costs[e])
            values[action] += stage.probabilities[e] * next_values
    return values


@pytest.fixture(params=[False, True], ids=["baseline", "simd"])
def thread_pool(request):
    thread_pool = cpu.ThreadPool(1, lambda: None)
    thread_pool.set_simd(request.param)
    return thread_pool


@pytest.mark.parametrize("seed", range(4))
def test_interpolation_is_exact_at_the_nodes(seed, thread_pool):
    terms, source, target = draw_step(seed)
    actions = np.empty((STATE_COUNT, target.stride), np.int32)
    sweep_backward(thread_pool, terms, 0.0, 0.0, source, target, actions.ravel(), STATES)
    nodes = target.first + np.arange(target.width, dtype=np.float64)
    for state in STATES:
        expected = compute_action_values(terms, source, state, nodes)
        assert evaluate_table(target, state, nodes) == pytest.approx(expected.max(0), abs=1e-11)
        expected_actions = (expected[:, :-1] + expected[:, 1:]).argmax(axis=0)
        assert actions[state, : target.width - 1].tolist() == expected_actions.tolist()


@pytest.mark.parametrize("is_policy", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_upper_envelope_is_above_the_backup_at_every_level(seed, is_policy, thread_pool):
    terms, source, target = draw_step(seed)
    ends = np.sort(np.random.default_rng(seed).normal(0, 15, (STATE_COUNT, ACTION_COUNT)))
    ends[:, -1] = np.inf
    if is_policy:
        rules = terms.rules._replace(upper_ends=ends.ravel(), is_partition=True)
        terms = terms._replace(rules=rules)
    sweep_backward(thread_pool, terms, 1.0, 0.0, source, target, NO_ACTIONS, STATES)
    levels = np.linspace(target.first, target.first + target.width - 1, 1500)
    excesses = []
    for state in STATES:
        values = compute_action_values(terms, source, state, levels)
        actions = ends[state].searchsorted(levels) if is_policy else values.argmax(axis=0)
        excesses.append(evaluate_table(target, state, levels) - np.choose(actions, values))
    assert np.min(excesses) > -1e-11
    assert np.mean(excesses) < 0.5  # the source's values have a standard deviation of 1


def test_prefetching_changes_no_value():
    """Only a large table is prefetched. Here it is large by its stride."""
    results = []
    for stride in 48, 2**13:
        terms, *tables = draw_step(0, width=40)
        for index, table in enumerate(tables):
            values = np.zeros((STATE_COUNT + 1, stride))
            values[:-1, :40] = table.values[:-PADDING].reshape(STATE_COUNT, -1)[:, :40]
            tables[index] = table._replace(values=values.ravel(), stride=stride)
        sweep_backward(
            cpu.ThreadPool(1, lambda: None), terms, 1.0, 0.0, *tables, NO_ACTIONS, STATES
        )
        results.append(values[:, :40].tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("width", [2, 3, 4, 5, 9])
def test_a_narrow_source_is_extended_by_its_asymptotes(width, thread_pool):
    terms, _, target = draw_step(width, width=45)
    source = build_table(-1, width, np.random.default_rng(0))
    sweep_backward(thread_pool, terms, 0.0, 0.0, source, target, NO_ACTIONS, STATES)
    nodes = target.first + np.arange(target.width, dtype=np.float64)
    for state in STATES:
        expected = compute_action_values(terms, source, state, nodes).max(axis=0)
        assert evaluate_table(target, state, nodes) == pytest.approx(expected, abs=1e-11)


def test_the_thread_count_changes_no_value():
    results = []
    for thread_count in 1, 3:
        terms, source, target = draw_step(0, width=500)
        thread_pool = cpu.ThreadPool(thread_count, lambda: None)
        summary = sweep_backward(thread_pool, terms, 1.0, 1e-3, source, target, NO_ACTIONS, STATES)
        results.append((summary, target.values.tolist(), target.spans.tolist()))
    assert results[0] == results[1]


def test_a_long_block_of_steps_is_interrupted():
    def raise_timeout():
        raise TimeoutError

    terms, source, spare = draw_step(0, width=60)
    step_count, rewards = 10_000, np.ones(len(terms.rewards))
    reachable, counts = np.tile([0.0, 9], (step_count, 1)), np.full(step_count + 1, STATE_COUNT)
    block = DecayBlock(np.ones(step_count), reachable, STATES, counts, (0.0, 0.0), 0.0)
    terms = terms._replace(rewards=rewards, nodes_per_cost=0.0)
    thread_pool = cpu.ThreadPool(1, raise_timeout)
    with pytest.raises(TimeoutError):
        sweep_block(thread_pool, terms, block, 0.0, source, spare, NO_ACTIONS, PassTotals())
    assert 10 < spare.values[0] < step_count / 10  # each step adds a reward of 1
