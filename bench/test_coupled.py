"""10,000 different 50-state models with two shared budgets, against the joint LP in HiGHS.

Our time runs from the list of models to a certified solution, and includes building the `Coupled`;
HiGHS gets a prebuilt LP and a time limit. The machine models mix slowly, and are run against HiPO,
IPX and simplex; the random models (4 actions, 5 successors) only against HiPO, to save time.
"""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.cases import Case
from bench.comparison import time_against_peers
from bench.peers import build_highs_settings
from bench.ratios import record_ratio
from bench.settings import CORES, RTOL, SIZE_DIVISOR
from bench.timing import SOLVE_TIMEOUT, Job, is_within_tolerance

MODELS, STATES, DISCOUNT = max(10_000 // SIZE_DIVISOR, 10), 50, 0.95
SIGNALS = ("reward", "cost0", "cost1")


def draw_machines(rng):
    """Each runs and wears, is serviced, or is replaced; the last two take labour and parts."""
    wear, shape = np.arange(STATES)[:, None], (MODELS, STATES, 3, 3)
    successors, probabilities = np.empty(shape, int), np.empty(shape)
    successors[:, :, 0] = np.minimum(np.add(wear, [0, 1, 3]), STATES - 1)
    successors[:, :, 1] = np.maximum(np.subtract(wear, [0, 2, 6]), 0)
    successors[:, :, 2] = [0, 1, 2]
    rate = rng.uniform(0.2, 0.6, (MODELS, 1))
    probabilities[:, :, 0] = np.stack([1 - rate, 0.7 * rate, 0.3 * rate], axis=-1)
    probabilities[:, :, 1] = rng.dirichlet([1, 3, 3], (MODELS, 1))
    probabilities[:, :, 2] = [0.8, 0.15, 0.05]
    scales = rng.uniform(0.5, 2, (3, MODELS, 1, 1))
    signals = scales * np.reshape([[1, 0.7, 0.2], [0, 1, 2], [0, 0.2, 3]], (3, 1, 1, 3))
    signals = signals.repeat(STATES, axis=2)
    signals[0] *= 1 - (wear / STATES) ** rng.uniform(0.7, 2, (MODELS, 1, 1))
    return successors, probabilities, signals, [3.0, 2.5]


def draw_random_models(rng):
    shape = (MODELS, STATES, 4)
    successors = rng.integers(STATES, size=(*shape, 5))
    return successors, rng.dirichlet(np.ones(5), shape), rng.random((3, *shape)), [8.0, 8.4]


def build_joint_case(successors, probabilities, signals, budgets):
    """Block-diagonal models, each with a uniform start, from (models, states, actions, ...)."""
    models, _, actions, width = successors.shape
    states = models * STATES
    columns = successors + STATES * np.arange(models).reshape(-1, 1, 1, 1)
    starts = width * np.arange(states * actions + 1)
    transitions = sp.csr_array(
        (probabilities.flatten(), columns.ravel(), starts), (states * actions, states)
    )
    reward, *costs = signals.reshape(3, -1)
    return Case(
        actions * np.arange(states + 1),
        transitions,
        reward,
        np.array(costs),
        models * np.array(budgets),
        np.full(states, 1 / STATES),
        "discounted",
        DISCOUNT,
    )


@pytest.mark.parametrize(
    ("family", "peers"),
    [(draw_machines, 3), (draw_random_models, 1)],
    ids=["machines-3", "random_models-1"],
)
def test_coupled_problem(benchmark, family, peers):
    successors, probabilities, signals, budgets = family(np.random.default_rng(0))
    joint = build_joint_case(successors, probabilities, signals, budgets)
    models = [
        build_joint_case(successors[k, None], probabilities[k, None], signals[:, k], budgets)
        .problem()
        .model
        for k in range(MODELS)
    ]
    limits = [cf.Expected(c, at_most=b) for c, b in zip(SIGNALS[1:], joint.budgets, strict=True)]

    def solve(_, threads):
        problem = cf.Coupled(models, cf.Discounted(DISCOUNT), maximize="reward", subject_to=limits)
        return cf.solve(
            problem, rtol=RTOL, threads=threads, time_limit=SOLVE_TIMEOUT, progress=False
        )

    first = solve(None, CORES)
    assert not cf.verify(first).faults
    assert (first.multipliers > 0).all()

    def check_solution(solution):
        assert solution.status == "optimal"
        assert is_within_tolerance(solution.value, first.value, 2 * RTOL)

    ours = {
        "ours": Job(partial(solve, threads=CORES), read=check_solution),
        "ours, 1 thread": Job(partial(solve, threads=1), read=check_solution),
    }
    settings = build_highs_settings(joint, first.value)[::-1][:peers]
    result = time_against_peers(benchmark, ours, settings, first.value, rounds=5)
    benchmark.extra_info.update(result, states=joint.states)
    name, seconds = family.__name__.removeprefix("draw_").replace("_", " "), result["seconds"]
    measure = f"HiGHS on the joint LP over ours, {MODELS:,} {name}"
    record_ratio(benchmark, measure, seconds["peer"], seconds["ours"], at_least=50)
