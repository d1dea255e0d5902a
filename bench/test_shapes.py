"""Small models of five further shapes under every criterion, built and solved, against SciPy.

`linprog` gets the prebuilt LP, in its fastest form. Each budget is midway between the costs of the
unconstrained optimum and of a minimum-cost policy. Under `Total`, a model with no goal terminates
with probability 0.02 per step. A finite horizon has 8 steps. Case ids are shape-criterion-size.
"""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

from bench.cases import Case
from bench.occupancy_lp import build_occupancy_lp
from bench.peers import build_linprog_jobs
from bench.ratios import record_ratio
from bench.timing import Job, SolverRunner, solve, time_interleaved

EXIT_PROBABILITY, STEPS, DISCOUNT = 0.02, 8, 0.97


def build_transitions(targets, probabilities):
    """(states, actions, states) transitions, from each outcome's targets and probabilities."""
    states, actions = np.broadcast_shapes(*map(np.shape, [*targets, *probabilities]))
    transitions = np.zeros((states, actions, states))
    for target, probability in zip(targets, probabilities, strict=True):
        index = np.arange(states)[:, None], np.arange(actions), np.clip(target, 0, states - 1)
        np.add.at(transitions, index, probability)
    return transitions


def build_queue(states, _rng):
    """Admit or not, and serve slowly or fast."""
    length, (admit, fast) = np.arange(states)[:, None], np.divmod(np.arange(4), 2)
    up, down = 0.45 * admit, 0.3 + 0.2 * fast
    transitions = build_transitions([length + 1, length - 1, length], [up, down, 1 - up - down])
    return transitions, down * (length > 0), [length + 0 * up, 0.1 + fast + 0 * length]


def build_machine(states, rng):
    """Run gently, run hard, patch or replace."""
    wear = np.arange(states)[:, None]
    jump = np.array([1, 2, -max(states // 4, 1), -states])
    transitions = build_transitions(
        [wear + jump, wear + (jump > 0) * 2 * jump, wear], [0.6, 0.1, 0.3]
    )
    output = np.array([1, 1.5, 0, 0]) * (1 - wear / states) * rng.uniform(0.9, 1.1, (states, 1))
    return transitions, output, [np.array([0.1, 0.3, 2, 5]) + 0 * wear]


def build_battery(states, rng):
    """Send with one of six powers, from a store that the sun fills."""
    charge = np.arange(states)[:, None]
    power = np.minimum(np.arange(6), charge)
    transitions = build_transitions(
        [charge - power + sun for sun in range(5)], rng.dirichlet(np.full(5, 4.0))
    )
    return (
        transitions,
        np.log1p(power),
        [0.1 + power**2.0, np.abs(charge / states - 0.5) + 0 * power],
    )


def build_maze(states, rng):
    """Cross a slippery grid with hazards; the last cell is the goal, and leads to the first."""
    side = math.isqrt(states)
    row, column = np.divmod(np.arange(side**2)[:, None], side)
    down, right = np.array([[0, 1, 0, -1], [1, 0, -1, 0]])
    targets = [
        np.clip(row + np.roll(down, turn), 0, side - 1) * side
        + np.clip(column + np.roll(right, turn), 0, side - 1)
        for turn in (0, 1, -1)
    ]
    transitions = build_transitions(targets, [0.8, 0.1, 0.1])
    transitions[-1] = np.eye(side**2)[0]
    reward = 0.2 * (row + column) / side - 1 + 10 * transitions[:, :, -1]
    return transitions, reward, [transitions @ (0.02 + rng.random(side**2) ** 3)]


def build_dense(states, rng):
    """Every state can follow every other."""
    reward = rng.random((states, 3))
    return rng.dirichlet(np.ones(states), (states, 3)), reward, reward + rng.random((4, states, 3))


def build_shape_case(shape, states, criterion):
    transitions, reward, costs = shape(states, np.random.default_rng(states))
    states, actions = reward.shape
    reward, costs, terminal = reward.astype(float), np.array(costs, float), None
    if criterion == "total":
        terminal = np.arange(states) == states - 1
        if shape is not build_maze:
            transitions = (1 - EXIT_PROBABILITY) * transitions + EXIT_PROBABILITY * terminal
        transitions[-1], reward[-1], costs[:, -1] = terminal, 0, 0
    case = Case(
        np.arange(states + 1) * actions,
        sp.csr_array(transitions.reshape(-1, states)),
        reward.ravel(),
        costs.reshape(len(costs), -1),
        np.zeros(len(costs)),
        np.eye(states)[0],
        criterion,
        DISCOUNT if criterion == "discounted" else 1.0,
        terminal,
        STEPS,
    )
    program = build_occupancy_lp(case)
    unconstrained_costs, min_costs = (
        program.costs @ linprog(loss, A_eq=program.flow, b_eq=program.inflow).x
        for loss in (-program.reward, program.costs.sum(axis=0))
    )
    return replace(
        case, budgets=np.maximum((unconstrained_costs + min_costs) / 2, 1.01 * min_costs)
    )


CRITERIA = ["discounted", "average", "total", "finite"]
CASES = [
    *product([build_queue, build_machine, build_battery, build_maze], CRITERIA, [10, 50, 200]),
    *product([build_dense], CRITERIA, [10, 50]),
]


def format_case_id(value):
    return value.__name__.removeprefix("build_") if callable(value) else None


@pytest.mark.parametrize(("shape", "criterion", "states"), CASES, ids=format_case_id)
def test_shape(benchmark, shape, criterion, states):
    case = build_shape_case(shape, states, criterion)
    ours = SolverRunner(case)
    rounds = 3 * ours.warm_up()
    build_and_solve = Job(lambda _: solve(case.problem()), read=ours.check_solution)
    peers = build_linprog_jobs(case, ours.value)
    seconds = time_interleaved(benchmark, {"ours": build_and_solve} | peers, rounds)
    record_ratio(
        benchmark, "`linprog` over ours", min(map(seconds.get, peers)), seconds["ours"], at_least=1
    )
