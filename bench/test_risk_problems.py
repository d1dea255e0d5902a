"""The yardstick's nine risk problems at a gap of 0.1%, and how their time grows.

A *stage* is one step of augmented value iteration by SciPy, at 1e4 states and 128 levels. Memory is
what a solve adds to the peak of a fresh process. Each solution is verified, and a million simulated
episodes must agree with the bracket of its risk. `-k simulation` selects those checks. Growth keeps
each limit about equally tight. The envelope sweep has 1e4 states and 512 nodes. Its limit counts
one operation for each entry and node, two for each row, and 16 for each row whose cost falls
between nodes.
"""

import importlib
from functools import partial
from statistics import geometric_mean

import numpy as np
import pytest

import cmdpfast as cf
from bench import yardstick
from bench.memory import measure_added_memory
from bench.ratios import record_ratio
from bench.settings import CORES, SIZE_DIVISOR, scale_size
from bench.test_risk import STAGES_PER_SAMPLE, record_machine_limit
from bench.timing import SOLVE_TIMEOUT, Job, time_interleaved
from cmdpfast._backends.envelope_sweep import PADDING, NodeTable, StepTerms, sweep_backward
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._policies.interval_policy import SumSpec
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._risk.envelope.sweeper import UPPER
from cmdpfast._risk.envelope.tracked_sum import TrackedSum

pytestmark = yardstick.requires_shared_data

problems = importlib.import_module("risk_problems") if yardstick.SHARED else None
NAMES = list(problems.PROBLEMS) if problems else []
if SIZE_DIVISOR > 1:  # their sizes are fixed
    NAMES = [name for name in NAMES if name == "machine_1000_slack_cvar"]

EPISODES, MAX_STANDARD_ERRORS = 10**6 // SIZE_DIVISOR, 4
NODE_COUNT, ENVELOPE_OPERATIONS = 512, 16
stage_counts = {}


def solve_problem(problem):
    solution = cf.solve(problem, rtol=1e-3, threads=CORES, time_limit=SOLVE_TIMEOUT, progress=False)
    assert solution.status == "optimal"
    return solution


def time_scipy_stage():
    return importlib.import_module("timing").time_scipy_stage()


def compare_with_simulation(solution):
    """The distance from the simulated risk to its bracket, and the simulation's standard error."""
    sampled = cf.simulate(solution.problem, solution.policy, episodes=EPISODES, rng=0)
    estimate, (low, high) = [sampled.value, *sampled.achieved][-1], solution.brackets[-1]
    return float(max(low - estimate.mean, estimate.mean - high, 0)), float(estimate.stderr)


@pytest.mark.parametrize("name", NAMES)
def test_problem(benchmark, name):
    problem = problems.PROBLEMS[name]()
    solution = solve_problem(problem)  # this also compiles the kernels
    assert cf.verify(solution).faults == ()
    jobs = {"ours": Job(lambda _: solve_problem(problem)), "stage": time_scipy_stage}
    seconds = time_interleaved(benchmark, jobs, 3)
    stage_counts[name] = seconds["ours"] / seconds["stage"]
    record_ratio(benchmark, "Solve over a stage", seconds["ours"], seconds["stage"], at_most=400)
    memory = measure_added_memory(partial(solve_problem, problem))
    record_ratio(benchmark, "Memory over 2 GB", memory, 2e9, unit="B", at_most=1)


@pytest.mark.parametrize("name", NAMES)
def test_simulation(benchmark, name):
    solution = solve_problem(problems.PROBLEMS[name]())
    distance, standard_error = benchmark.pedantic(compare_with_simulation, [solution])
    measure = "Simulated risk outside its bracket, in standard errors"
    record_ratio(benchmark, measure, distance, standard_error, unit="", at_most=MAX_STANDARD_ERRORS)
    assert distance <= MAX_STANDARD_ERRORS * standard_error


def test_geometric_mean(benchmark):
    assert list(stage_counts) == NAMES, "this needs a result of test_problem for every problem"
    mean = benchmark.pedantic(geometric_mean, [stage_counts.values()])
    record_ratio(benchmark, "Stages, geometric mean", mean, 1, unit="", at_most=150)


def build_machine_problem(state_count, discount=0.95):
    limit = cf.CVaR("spend", level=0.9, at_most=0.1 / (1 - discount))
    return problems.limit_machine(state_count, cf.Discounted(discount), limit)


def build_total_problem(state_count):
    """The limit is a tenth of the way from the CVaR at the least mean cost to the unlimited one."""
    problem = problems.build_hazard_grid(round(state_count**0.5), criterion=cf.Total())
    policies = [
        cf.solve(cf.Problem(problem.model, cf.Total(), minimize=signal)).policy
        for signal in ("cost", "steps")
    ]
    low, high = (cf.risk.distribution(problem, policy, "cost").cvar(0.9) for policy in policies)
    limit = cf.CVaR("cost", level=0.9, at_most=low + (high - low) / 10)
    return cf.Problem(problem.model, cf.Total(), minimize="steps", subject_to=[limit])


def record_growth(benchmark, measure, larger, smaller, at_most):
    for problem in larger, smaller:
        assert cf.verify(solve_problem(problem)).faults == ()
    jobs = {
        "larger": Job(lambda _: solve_problem(larger)),
        "smaller": Job(lambda _: solve_problem(smaller)),
    }
    seconds = time_interleaved(benchmark, jobs, 3, timeout=20)
    record_ratio(benchmark, measure, seconds["larger"], seconds["smaller"], at_most=at_most)


@pytest.mark.parametrize(
    "build", [build_machine_problem, build_total_problem], ids=["machine", "total"]
)
def test_growth_with_states(benchmark, build):
    state_count = scale_size(10_000)
    larger, smaller = build(state_count), build(state_count // 10)
    record_growth(benchmark, "Time for 10x the states", larger, smaller, at_most=15)


def test_growth_with_discount(benchmark):
    larger, smaller = (build_machine_problem(scale_size(1000), gamma) for gamma in (0.999, 0.9))
    record_growth(benchmark, "Time at discount 0.999 over 0.9", larger, smaller, at_most=20)


def build_node_table(state_count, rng):
    """Decreasing functions that bend at every node, so that no span is trimmed."""
    stride = NODE_COUNT + 32
    values = -rng.random((state_count, stride)).cumsum(axis=1)
    spans = np.tile([0.0, NODE_COUNT - 1], (state_count, 1))
    return NodeTable(np.append(values, np.zeros(PADDING)), spans, stride, 0, NODE_COUNT, 0.0, -1.0)


@pytest.mark.parametrize("threads", [CORES, 1])
def test_envelope_sweep(benchmark, threads):
    problem, rng = build_machine_problem(scale_size(10_000)), np.random.default_rng(0)
    form, backend = StandardForm.from_problem(problem), SolveContext(thread_count=threads).backend
    tracked = TrackedSum(form, SumSpec("spend", 1, 0.95), backend)
    stage, states = tracked.get_stage(0), np.arange(problem.model.n_states, dtype=np.int32)
    tables = [build_node_table(len(states), rng) for _ in range(2)]
    terms = StepTerms(stage, form.terms[0].coefficients.copy(), 7.3, tracked.all_actions)
    arguments = terms, UPPER, 0.0, *tables, np.empty(0, np.int32), states
    row_costs = stage.costs[stage.row_ptr[:-1]]
    operations = len(stage.costs) + 2 * len(row_costs)
    operations = NODE_COUNT * (operations + ENVELOPE_OPERATIONS * np.count_nonzero(row_costs))

    def run_sweeps(_):
        for _ in range(STAGES_PER_SAMPLE):
            sweep_backward(backend.thread_pool, *arguments)

    byte_count = sum(array.nbytes for array in (*stage, *(table.values for table in tables)))
    record_machine_limit(benchmark, run_sweeps, byte_count, operations, threads)
