"""A problem and a policy for each kind of policy."""

from functools import cache
from unittest import mock

import numpy as np

import cmdpfast as cf


def build_random_model(states=4, exit_probability=0.0, on_lattice=True, **labels):
    """Two actions, in shuffled pairs, whose outcomes have costs. The last state is terminal."""
    rng = np.random.default_rng(3)
    pairs = rng.permutation(2 * (states - 1))
    transitions = np.zeros((len(pairs), states))
    for row in transitions:
        row[rng.choice(states - 1, 2, replace=False)] = (1 - exit_probability) * np.array(
            [0.25, 0.75]
        )
    transitions[:, -1] = exit_probability
    is_second_action = pairs[:, None] % 2
    cost, wear = is_second_action * rng.integers(0, 3, (2, *transitions.shape))
    return cf.Model.from_pairs(
        transitions,
        state=pairs // 2,
        action=pairs % 2,
        signals={
            "reward": 1 + is_second_action[:, 0] * rng.uniform(1, 3, len(pairs)),
            "cost": cf.per_outcome(cost * (0.1 if on_lattice else rng.uniform(1, 2, cost.shape))),
            "wear": cf.per_outcome(wear),
        },
        initial=np.eye(states)[0],
        terminal=np.arange(states) == states - 1,
        sets={"wet": np.arange(states) == 1},
        **labels,
    )


def _solve_for_policy(model, criterion, *limits):
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=limits)
    return problem, cf.solve(problem).policy


def _solve_by_rounding(model, criterion, *limits):
    with mock.patch("cmdpfast._solvers.risk.solver.needs_rounding", return_value=True):
        return _solve_for_policy(model, criterion, *limits)


def _build_probabilities(model, probability):
    return np.where(model.action == 1, probability, 1 - probability)


def _attach_problem(policy):
    return cf.Problem(policy.model, cf.Total(), maximize="reward"), policy


def _build_two_phase(model):
    then = cf.Policy(model, _build_probabilities(model, 0.0))
    return cf.TwoPhasePolicy(model, _build_probabilities(model, 0.8), [0.1, 0.5, 0, 0], then)


def _build_nested_mixture(model):
    inner = cf.MixedPolicy(
        [0.5, 0.5], [cf.Policy(model, _build_probabilities(model, 1.0)), _build_two_phase(model)]
    )
    return cf.MixedPolicy([0.3, 0.7], [cf.Policy(model, _build_probabilities(model, 0.4)), inner])


LABELS = {"state_labels": ["dry", ("bog", 1), 0, "end"], "action_labels": ["walk", "run"]}
CONTINUING_MODEL, EPISODIC_MODEL = (
    build_random_model(**LABELS),
    build_random_model(exit_probability=0.5, **LABELS),
)
NON_LATTICE_MODEL = build_random_model(on_lattice=False, **LABELS)
FAULT_MODEL = NON_LATTICE_MODEL.with_signals(
    {"fault": 0.1 * np.pi * (NON_LATTICE_MODEL.action == 1) * (NON_LATTICE_MODEL.state % 2 == 0)}
)
HORIZON = cf.FiniteHorizon(6)
ALMOST_SURE = cf.AlmostSure("cost", at_most=0.4), cf.AlmostSure("wear", at_most=5)
REACH_LIMIT = cf.Reach(EPISODIC_MODEL.sets["wet"], at_most=1)

KINDS = {
    "stationary": lambda: _solve_for_policy(
        EPISODIC_MODEL, cf.Total(), cf.Expected("cost", at_most=0.05)
    ),
    "timed": lambda: _solve_for_policy(CONTINUING_MODEL, HORIZON, cf.Expected("cost", at_most=0.2)),
    "two phases": lambda: _attach_problem(_build_two_phase(EPISODIC_MODEL)),
    "nested mixture": lambda: _attach_problem(_build_nested_mixture(EPISODIC_MODEL)),
    "flagged": lambda: _solve_for_policy(
        EPISODIC_MODEL, cf.Total(), REACH_LIMIT, cf.Expected("cost", at_most=0.05)
    ),
    "tabled": lambda: _solve_for_policy(
        CONTINUING_MODEL, HORIZON, cf.CVaR("cost", 0.7, at_most=0.35)
    ),
    "two sums": lambda: _solve_for_policy(CONTINUING_MODEL, HORIZON, *ALMOST_SURE),
    "grid": lambda: _solve_by_rounding(
        NON_LATTICE_MODEL, HORIZON, cf.AlmostSure("cost", at_most=6)
    ),
    "falling grid": lambda: _solve_by_rounding(
        NON_LATTICE_MODEL,
        HORIZON,
        cf.Chance("reward", below=9, at_most=0.3),
        cf.Expected("cost", at_most=5),
    ),
    "with a tail": lambda: _solve_by_rounding(
        CONTINUING_MODEL, cf.Discounted(0.3), cf.AlmostSure("wear", at_most=1)
    ),
    "intervals": lambda: _solve_for_policy(
        NON_LATTICE_MODEL, HORIZON, cf.CVaR("cost", 0.7, at_most=6)
    ),
    "levelled": lambda: _solve_for_policy(EPISODIC_MODEL, cf.Total(), *ALMOST_SURE),
    "flagged sums": lambda: _solve_for_policy(EPISODIC_MODEL, HORIZON, REACH_LIMIT, ALMOST_SURE[0]),
    "flagged signal": lambda: _solve_for_policy(
        FAULT_MODEL, cf.FiniteHorizon(6, 0.93), cf.Chance("fault", exceeds=0, at_most=0.4)
    ),
}


@cache
def build_policy_case(name):
    return KINDS[name]()
