"""Policies, their agents and their checks."""

import pickle
import re
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cmdpfast as cf
import dense
from tiny import WORK_OR_REST

MODEL = cf.Model.from_pairs(
    [[0, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]],
    state=[1, 0, 1, 0, 1],
    action=[0, 0, 1, 1, 2],
    signals={"reward": [1, 2, 3, 4, -np.inf]},
    initial="low",
    terminal="gone",
    state_labels=["low", "high", "gone"],
    action_labels=["wait", "move", "fly"],
)
WAIT, MOVE = cf.Policy(MODEL, [1, 1, 0, 0, 0]), cf.Policy(MODEL, [0, 0, 1, 1, 0])
OTHER = cf.Policy(WORK_OR_REST.model(), [1, 0])


def sample_frequencies(policy, states):
    """The frequency of each action sequence on this state sequence."""
    rng = np.random.default_rng(0)
    counts = Counter(" ".join(map(policy.start(rng).act, states)) for _ in range(2000))
    return pytest.approx({actions: count / 2000 for actions, count in counts.items()}, abs=0.04)


def test_an_agent_accepts_and_returns_labels():
    agent = MOVE.start(0)
    agent.observe({"reward": 1})
    assert [agent.act(state) for state in ("low", 1, "gone")] == ["move", "move", None]
    with pytest.raises(ValueError, match="unknown state 'middle'"):
        agent.act("middle")


def test_a_stationary_policy_draws_at_every_step():
    policy = cf.Policy(MODEL, [0.2, 1, 0.8, 0, 0])
    assert_array_equal(policy.probabilities, [0.2, 1, 0.8, 0, 0])
    expected = {"wait wait": 0.04, "wait move": 0.16, "move wait": 0.16, "move move": 0.64}
    assert sample_frequencies(policy, ["high", "high"]) == expected


def test_a_mixture_draws_once():
    policy = cf.MixedPolicy([0.3, 0.7], [WAIT, MOVE])
    assert sample_frequencies(policy, ["low", "high"]) == {"wait wait": 0.3, "move move": 0.7}


def test_a_two_phase_policy_switches_permanently_before_acting():
    policy = cf.TwoPhasePolicy(MODEL, WAIT.probabilities, [0, 0.25, 0], MOVE)
    expected = {"wait wait wait": 0.75, "wait move move": 0.25}
    assert sample_frequencies(policy, ["low", "high", "low"]) == expected


def test_a_timed_policy_counts_its_steps():
    agent = cf.TimedPolicy(MODEL, [MOVE.probabilities, WAIT.probabilities]).start()
    assert [agent.act("low"), agent.act("low")] == ["move", "wait"]
    with pytest.raises(ValueError, match="steps=2 exceeded"):
        agent.act("low")


@pytest.mark.parametrize("kind", [*dense.KINDS, "timed", "flagged timed"])
def test_a_pickled_policy_takes_the_same_actions(kind):
    def sample_actions(policy):
        return [list(map(policy.start(seed).act, [0, 2, 1, 3])) for seed in range(20)]

    policy, _ = dense.build_policy(dense.build_problem("finite").model, kind)
    assert sample_actions(pickle.loads(pickle.dumps(policy))) == sample_actions(policy)


def test_a_policy_copies_its_probabilities():
    probabilities = np.array([1.0, 0.0])
    policy = cf.Policy(OTHER.model, probabilities)
    probabilities[:] = 0.5
    assert_array_equal(policy.probabilities, [1, 0])
    with pytest.raises(ValueError, match="read-only"):
        policy.probabilities[0] = 0


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        (cf.Policy, (None, [1]), TypeError, "must be a Model"),
        (cf.Policy, (MODEL, [1, 1]), ValueError, "one probability for each pair"),
        (
            cf.Policy,
            (MODEL, [1, 1, 0, np.nan, 0]),
            ValueError,
            "nan for state 'low', action 'move'",
        ),
        (
            cf.Policy,
            (MODEL, [1, 1, -0.1, 0, 0]),
            ValueError,
            "-0.1 for state 'high', action 'move'",
        ),
        (cf.Policy, (MODEL, [0.5, 1, 0, 0, 0]), ValueError, "state 'high' sum to 0.5"),
        (cf.Policy, (MODEL, [0, 1, 0, 0, 0]), ValueError, "state 'high' sum to 0"),
        (cf.Policy, (MODEL, [0, 1, 0, 0, 1]), ValueError, "action 'fly', which is forbidden"),
        (cf.TimedPolicy, (None, [[1]]), TypeError, "must be a Model"),
        (cf.TimedPolicy, (MODEL, WAIT.probabilities), ValueError, "shape (steps, pairs)"),
        (cf.TimedPolicy, (MODEL, np.empty((0, 5))), ValueError, "shape (steps, pairs)"),
        (
            cf.TimedPolicy,
            (MODEL, [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0]]),
            ValueError,
            "'high' at step 1",
        ),
        (cf.MixedPolicy, ([], []), ValueError, "at least one component"),
        (cf.MixedPolicy, ([1], [WAIT, MOVE]), ValueError, "one probability for each component"),
        (cf.MixedPolicy, ([0.5, 0.6], [WAIT, MOVE]), ValueError, "sum to 1.1"),
        (cf.MixedPolicy, ([1], [[1, 0]]), TypeError, "policy object, not a list"),
        (cf.MixedPolicy, ([0.5, 0.5], [WAIT, OTHER]), ValueError, "different state-action pairs"),
        (
            cf.TwoPhasePolicy,
            (MODEL, WAIT.probabilities, [0, 2, 0], MOVE),
            ValueError,
            "state 'high'",
        ),
        (cf.TwoPhasePolicy, (MODEL, WAIT.probabilities, [0], MOVE), ValueError, "for each state"),
        (
            cf.TwoPhasePolicy,
            (MODEL, WAIT.probabilities, [0, 0, 0], None),
            TypeError,
            "stationary Policy",
        ),
        (
            cf.TwoPhasePolicy,
            (MODEL, WAIT.probabilities, [0, 0, 0], OTHER),
            ValueError,
            "different state-action pairs",
        ),
        (cf.FlaggedPolicy, (MODEL, [["high"]], WAIT), ValueError, "each combination of flags"),
    ],
)
def test_bad_policies(kind, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kind(*arguments)
