"""A CVaR limit on terrain, with integer costs from 0 to 5 per step.

At 1e4 states, 50 steps and 128 levels, SciPy's stage is a sparse-times-dense product, a shift and a
maximum; its backward pass is 50 of those. On a smaller terrain, HiGHS solves one LP over the
reachable (step, state, level) for each threshold, by the faster of simplex and interior point, each
under one time limit in all; building them is not timed. The machine's limit for a stage is the
longer of two times: reading as many bytes in order, and doing as many multiply-adds in the first-
level cache.
"""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import cmdpfast as cf
from bench.ratios import record_ratio
from bench.settings import CORES, PEER_TIMEOUT, SIZE_DIVISOR, scale_size
from bench.test_sweep import build_read_job
from bench.timing import Job, is_within_tolerance, solve, time_call, time_interleaved
from cmdpfast import gallery
from cmdpfast._backends.jit.augmented_sweep import AugmentedStep, StageRewards, sweep_backward
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._transforms.augmentation.augmented_dp import NO_PENALTIES

LEVEL, MULTIPLIER = 0.9, 0.5
STAGES_PER_SAMPLE = 20


def build_terrain_problem(states, steps, limit):
    base = gallery.terrain(states).model
    hazard = base.signals["hazard0"]
    model = cf.Model.from_pairs(
        base._dynamics.matrix,
        state=base.state,
        action=base.action,
        signals={"reward": base.signals["harvest"], "cost": np.rint(5 * hazard / hazard.max())},
        initial=base.initial,
    )
    tail = cf.CVaR("cost", LEVEL, at_most=limit)
    return cf.Problem(model, cf.FiniteHorizon(steps), maximize="reward", subject_to=[tail])


def run_scipy_stage(model, next_values):
    """`later` is by state and remaining threshold."""
    costs, remaining = model.signals["cost"].astype(int), np.arange(next_values.shape[1])
    expected = model._dynamics.matrix @ next_values
    for cost in range(costs.max() + 1):
        rows = np.flatnonzero(costs == cost)
        expected[rows] = expected[rows][:, (remaining - cost).clip(0)] - MULTIPLIER * (
            cost - remaining
        ).clip(0)
    expected += model.signals["reward"][:, None]
    return expected.reshape(model.n_states, 4, -1).max(axis=1)


def check_solution(solution):
    assert solution.status == "optimal"
    assert solution.multipliers[0] > 0


def build_stage_arguments(model):
    dynamics, next_values = model._dynamics, np.random.default_rng(0).random((model.n_states, 128))
    shifts = -model.signals["cost"].astype(np.int64).repeat(np.diff(dynamics.row_ptr))[:, None]
    arrays = dynamics.state_ptr, dynamics.row_ptr, dynamics.successors, dynamics.probabilities
    step = AugmentedStep(*arrays, shifts, *[np.array([[0, 127]])] * 2)
    stage_rewards = StageRewards(
        model.signals["reward"], np.array([[-MULTIPLIER, 0]]), NO_PENALTIES, 0
    )
    out, actions = np.empty(next_values.size), np.empty(next_values.size, np.uint8)
    return step, stage_rewards, next_values.ravel(), out, actions


def test_stage(benchmark):
    model = build_terrain_problem(scale_size(10_000), 50, 127).model
    arguments = build_stage_arguments(model)
    next_values, out = arguments[2].reshape(model.n_states, -1), arguments[3]
    backends = {threads: SolveContext(thread_count=threads).backend for threads in (CORES, 1)}

    def run_stage(threads, _):
        sweep_backward(backends[threads].thread_pool, *arguments)

    run_stage(CORES, None)
    assert np.allclose(out, run_scipy_stage(model, next_values).ravel(), rtol=1e-12)
    jobs = {threads: Job(partial(run_stage, threads)) for threads in (CORES, 1)}
    seconds = time_interleaved(
        benchmark, jobs | {"peer": Job(lambda _: run_scipy_stage(model, next_values))}, 30
    )
    record_ratio(benchmark, "SciPy's stage over ours", seconds["peer"], seconds[CORES], at_least=10)
    record_ratio(benchmark, "The same on 1 thread", seconds["peer"], seconds[1])


@numba.njit(nogil=True, fastmath={"contract"})
def repeat_multiply_add(values, passes):
    """Eight multiply-adds for each load from the first-level cache."""
    for pass_index in range(passes):
        factor = 1 / (2 + pass_index)
        for i in range(len(values)):
            x = values[i]
            for _ in range(8):
                x = x * factor + 1
            values[i] = x


def build_multiply_add_job(count, threads):
    parts = np.ones((threads, 1024))
    repeat_multiply_add(parts[0], 1)

    def run(_):
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(repeat_multiply_add, parts, [count // (8 * parts.size)] * threads))

    return Job(run)


def record_machine_limit(benchmark, run_stages, byte_count, multiply_add_count, threads):
    """The counts are of one stage, and `run_stages` runs `STAGES_PER_SAMPLE`."""
    run_stages(None)
    jobs = {
        "ours": Job(run_stages),
        "memory": build_read_job(byte_count, STAGES_PER_SAMPLE, threads),
        "multiply-add": build_multiply_add_job(STAGES_PER_SAMPLE * multiply_add_count, threads),
    }
    seconds = time_interleaved(benchmark, jobs, 9)
    limit = max("memory", "multiply-add", key=seconds.get)
    benchmark.extra_info.update(seconds=seconds)
    measure = f"The stage's fraction of the {limit} limit"
    record_ratio(benchmark, measure, seconds[limit], seconds["ours"], at_least=0.5)


@pytest.mark.parametrize("threads", [CORES, 1])
def test_machine_limit(benchmark, threads):
    model = build_terrain_problem(scale_size(10_000), 50, 127).model
    dynamics, arguments = model._dynamics, build_stage_arguments(model)
    step, stage_rewards, *tables = arguments
    byte_count = sum(array.nbytes for array in (*step, stage_rewards.rewards, *tables))
    multiply_add_count, backend = (
        128 * dynamics.entry_count,
        SolveContext(thread_count=threads).backend,
    )

    def run_stages(_):
        for _ in range(STAGES_PER_SAMPLE):
            sweep_backward(backend.thread_pool, *arguments)

    record_machine_limit(benchmark, run_stages, byte_count, multiply_add_count, threads)


def test_solve(benchmark):
    problem = build_terrain_problem(scale_size(10_000), 50, 127)
    tracemalloc.start()
    solution = solve(problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cf.verify(solution)

    def run_backward_pass(_):
        values = np.zeros((problem.model.n_states, 128))
        for _ in range(50):
            values = run_scipy_stage(problem.model, values)

    jobs = {
        "ours": Job(lambda _: solve(problem), read=check_solution),
        "peer": Job(run_backward_pass),
    }
    seconds = time_interleaved(benchmark, jobs, 3, timeout=20)
    record_ratio(
        benchmark,
        "Our solve over SciPy's backward pass",
        seconds["ours"],
        seconds["peer"],
        at_most=3,
    )
    record_ratio(benchmark, "Peak of its arrays over 1 GB", peak, 1e9, unit="B", at_most=1)


def build_augmented_lp(problem, threshold):
    """The occupancy LP over the reachable steps, states and remaining thresholds."""
    model, steps, levels = problem.model, problem.criterion.steps, threshold + 1
    costs, remaining = model.signals["cost"].astype(int), np.arange(levels)
    transitions = 0
    for cost in np.unique(costs):
        cost_transitions = sp.diags_array((costs == cost) * 1.0) @ model._dynamics.matrix
        transitions = transitions + sp.kron(
            cost_transitions, sp.eye_array(levels, format="csr")[(remaining - cost).clip(0)], "csr"
        )
    transitions.eliminate_zeros()
    pair_to_state = (model.state[:, None] * levels + remaining).ravel()
    supply = np.kron(model.initial, remaining == threshold)
    reachable = [supply > 0]
    for _ in range(steps - 1):
        reachable.append(reachable[-1][pair_to_state] @ transitions > 0)
    nodes, used = (
        np.concatenate(reachable),
        np.concatenate([states[pair_to_state] for states in reachable]),
    )
    incidence = sp.kron(sp.eye_array(steps), sp.eye_array(len(supply), format="csr")[pair_to_state])
    balance = (incidence - sp.kron(sp.eye_array(steps, k=1), transitions)).tocsr()[used][:, nodes].T
    rewards = np.tile(model.signals["reward"].repeat(levels), steps)[used]
    excess = np.tile((costs[:, None] - remaining).clip(0).ravel(), steps)[used]
    slack = (1 - LEVEL) * (problem.subject_to[0].at_most - threshold)
    return (
        -rewards,
        excess[None],
        [slack],
        balance,
        np.pad(supply, (0, len(nodes) - len(supply)))[nodes],
    )


@pytest.mark.parametrize(
    ("states", "steps", "limit"), [(49, 10, 26) if SIZE_DIVISOR == 1 else (16, 4, 12)]
)
def test_programs(benchmark, states, steps, limit):
    problem = build_terrain_problem(states, steps, limit)
    solution = solve(problem)
    programs = [build_augmented_lp(problem, threshold) for threshold in range(limit + 1)]

    def time_all_thresholds(method):
        elapsed, values = 0.0, []
        for program in programs:
            options = {"time_limit": PEER_TIMEOUT - elapsed}
            seconds, result = time_call(partial(linprog, method=method, options=options), *program)
            if (elapsed := elapsed + seconds) >= PEER_TIMEOUT:
                return PEER_TIMEOUT
            values += [-result.fun] if result.status == 0 else []
        assert is_within_tolerance(max(values), solution.value, 1e-5)
        return elapsed

    peers = {method: time_all_thresholds(method) for method in ("highs-ds", "highs-ipm")}
    peer = min(peers.values())
    benchmark.extra_info.update(peers=peers)
    seconds = time_interleaved(
        benchmark, {"ours": Job(lambda _: solve(problem), read=check_solution)}, 9
    )
    record_ratio(
        benchmark, "HiGHS on every threshold over our solve", peer, seconds["ours"], at_least=100
    )
