"""Models as Gymnasium environments, and policies in Gymnasium's own."""

import pickle
from collections import Counter
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
import scipy.sparse as sp
from gymnasium.utils.env_checker import check_env

import child
import cmdpfast as cf
from cmdpfast import gallery
from kinds import EPISODIC_MODEL, KINDS, build_policy_case, build_random_model
from tiny import Tiny


def make_latest_env(name, **options):
    newest = max(key for key in gymnasium.registry if key.startswith(f"{name}-v"))
    return gymnasium.make(newest, **options)


def sample_returns(env, policy, episodes, discount=1.0, label=lambda observation: observation):
    """Each episode's sum of the reward, and of each number in `info`."""
    rng, returns = np.random.default_rng(0), []
    env.reset(seed=0)
    for _ in range(episodes):
        (observation, _), agent, total = env.reset(), policy.start(rng), Counter()
        weight, done = 1.0, False
        while not done:
            observation, reward, *done_flags, info = env.step(agent.act(label(observation)))
            signal_values = {"reward": reward, **info}
            agent.observe(signal_values)
            total.update({name: weight * x for name, x in signal_values.items() if np.isscalar(x)})
            weight, done = weight * discount, any(done_flags)
        returns.append(total)
    return {name: np.array([total[name] for total in returns]) for name in returns[0]}


def assert_mean(samples, expected, max_standard_error):
    error = samples.std(ddof=1) / np.sqrt(len(samples))
    assert abs(samples.mean() - expected) <= 4 * error + 1e-9
    assert error < max_standard_error


def test_mean_return_matches_the_value_in_frozen_lake():
    env = make_latest_env("FrozenLake")
    model = cf.Model.from_gymnasium(env, signals={"steps": lambda _: 1})
    limit, horizon = cf.Expected("steps", at_most=25), cf.FiniteHorizon(env.spec.max_episode_steps)
    problem = cf.Problem(model, horizon, maximize="reward", subject_to=[limit])
    solution = cf.solve(problem)
    assert solution.multipliers[0] > 0
    returns = sample_returns(env, solution.policy, 2000)["reward"]
    assert_mean(returns, cf.evaluate(problem, solution.policy).value, 0.012)


@pytest.mark.parametrize("rainy", [False, True])
def test_mean_return_matches_the_value_in_taxi(rainy):
    env = make_latest_env("Taxi", **({"is_rainy": True} if rainy else {}))
    problem = cf.Problem(cf.Model.from_gymnasium(env), cf.Discounted(0.99), maximize="reward")
    policy = cf.solve(problem).policy
    assert_mean(
        sample_returns(env, policy, 1000, 0.99)["reward"], cf.evaluate(problem, policy).value, 0.2
    )


def test_return_equals_the_value_from_every_initial_state_of_taxi():
    env = make_latest_env("Taxi").unwrapped
    model = cf.Model.from_gymnasium(env)
    problem, model_env = cf.Problem(model, cf.Total(), maximize="reward"), model.to_gymnasium()
    assert model_env.observation_space == env.observation_space
    policy = cf.solve(problem).policy
    values, agent = cf.evaluate(problem, policy).state_values, policy.start(0)
    for start in np.flatnonzero(model.initial):
        model_env.reset(options={"state": start})
        state, episode_return, done = start, 0, False
        env.s = start
        while not done:
            action = agent.act(state)
            state, reward, done, *_ = env.step(action)
            assert model_env.step(action)[:3] == (state, reward, done)
            episode_return += reward
        assert episode_return == pytest.approx(values[start])


@pytest.mark.parametrize("name", KINDS)
def test_sampled_returns_match_evaluation_for_every_policy_type(name):
    problem, policy = build_policy_case(name)
    discount = getattr(problem.criterion, "discount", 1)
    env = problem.model.to_gymnasium(max_steps=getattr(problem.criterion, "steps", 25))
    returns = sample_returns(env, policy, 300, discount, env.states.__getitem__)
    for signal, expected in cf.evaluate(problem, policy).returns.items():
        assert_mean(returns[signal], expected, 0.3)
    assert not returns["action_replaced"].any()
    for limit in problem.subject_to:
        if isinstance(limit, cf.AlmostSure):
            assert returns[limit.signal].max() <= limit.at_most + 1e-9


# State 0 has the actions "b" and "a", state 1 only "c", and state 2 is terminal.
RAGGED_MODEL = cf.Model.from_pairs(
    [[0, 1, 0], [0, 0, 1], [1, 0, 0], [1, 0, 0]],
    state=[0, 1, 0, 1],
    action=["b", "c", "a", "a"],
    signals={"reward": [1, 2, 3, -np.inf], "cost": [4, 5, 6, 7]},
    initial=0,
    terminal=[2],
)
TIMED = Tiny([(0, 0, (1, 2, 3), 5)]).model()
TERMINAL_START_MODEL = Tiny([(0, 1, 1, 0)], initial=1).model()


@pytest.mark.parametrize(
    "model",
    [
        *(RAGGED_MODEL, TIMED, TERMINAL_START_MODEL, EPISODIC_MODEL, gallery.cliff_walk().model),
        cf.Model.from_gymnasium(make_latest_env("Taxi")),
    ],
    ids=repr,
)
def test_gymnasium_check_env_passes(model):
    check_env(model.to_gymnasium())


def test_masks_and_actions_that_a_state_lacks():
    env = RAGGED_MODEL.to_gymnasium({"reward": 1, "cost": -10})
    assert env.actions == ("a", "b", "c")
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [1, 1, 0]
    *first, info = env.step(np.int64(1))
    assert first == [1, -39, False, False]
    assert env.action_space.sample(info.pop("action_mask")) == 2
    assert info == {"reward": 1, "cost": 4, "action_replaced": False}
    *second, info = env.step("a")
    assert (second, info["action_replaced"]) == ([2, -48, True, False], True)
    assert env.step(None)[:3] == (2, 0, True)
    strict = RAGGED_MODEL.to_gymnasium(strict=True)
    strict.reset(options={"state": 1})
    with pytest.raises(ValueError, match="state 1 has no action 'a'"):
        strict.step(0)
    for invalid_action in (3, -1, "d", None, [0], 0.5):
        with pytest.raises(ValueError, match="unknown action"):
            strict.step(invalid_action)
    assert strict.step("c")[:3] == (2, 2, True)


@pytest.mark.parametrize(
    "labels",
    [(2, 0, 3, 1), (1, 2, 3, 4), (-1, 0, 10**12, 1), (0.5, 0.0, 2.0, "x"), (Fraction(1), *"abc")],
    ids=str,
)
def test_indices_never_conflict_with_labels(labels):
    model = build_random_model(state_labels=labels, action_labels=labels[:2])
    env = model.to_gymnasium()
    assert (set(env.states), set(env.actions)) == (set(labels), set(labels[:2]))
    for numbered in env.states, env.actions:
        assert all(n == label or n not in numbered for n, label in enumerate(numbered))
    for state, action, reward in zip(
        model.state, model.action, model.signals["reward"], strict=True
    ):
        for action_id in labels[action], env.actions.index(labels[action]):
            assert env.states[env.reset(options={"state": labels[state]})[0]] == labels[state]
            assert env.step(action_id)[1] == reward


def test_outcome_reward_frequencies_match_their_probabilities():
    duplicate_entries = sp.coo_array(([0.25, 0.75, 1], ([0, 0, 1], [1, 1, 1])))
    signals = {"reward": cf.per_outcome([10, 0, 3])}
    model = cf.Model.from_pairs(
        duplicate_entries, state=[0, 1], action=[0, 0], signals=signals, initial=[0.8, 0.2]
    )
    reward_counts = Counter(
        sample_returns(model.to_gymnasium(max_steps=1), cf.Policy(model, [1, 1]), 2000)["reward"]
    )
    assert reward_counts == pytest.approx({10: 400, 0: 1200, 3: 400}, abs=80)


def test_signals_that_change_with_time_end_the_episode():
    env = TIMED.to_gymnasium()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    for _ in range(2):
        env.reset()
        steps = [env.step(0)[1:4] for _ in range(3)]
        assert steps == [(1, False, False), (2, False, False), (3, False, True)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_seeds_copies_wrappers_and_vectors():
    def sample_trajectory(env, seed):
        return [env.reset(seed=seed)[0], *(env.step(1)[0] for _ in range(30))]

    env = build_random_model().to_gymnasium(max_steps=50)
    made = gymnasium.make(env.spec)
    assert made.spec.make().unwrapped.model is env.model
    assert (
        sample_trajectory(env, 1)
        == sample_trajectory(made, 1)
        == sample_trajectory(pickle.loads(pickle.dumps(env)), 1)
        != sample_trajectory(env, 2)
    )
    vector = gymnasium.vector.SyncVectorEnv([RAGGED_MODEL.to_gymnasium] * 2)
    vector.reset(seed=0)
    assert vector.step(np.array([0, 1]))[4]["cost"].tolist() == [6, 4]


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (
            RAGGED_MODEL,
            {"reward": "profit"},
            ValueError,
            r"unknown signal 'profit'.*\['reward', 'cost'\]",
        ),
        (RAGGED_MODEL, {"reward": ["cost"]}, TypeError, "a signal name or a dict"),
        (RAGGED_MODEL, {"reward": {"cost": np.inf}}, ValueError, "finite"),
        (RAGGED_MODEL, {"max_steps": 0}, ValueError, "at least 1"),
        (TIMED, {"max_steps": 4}, ValueError, "exceeds the 3 steps of 'reward'"),
        (RAGGED_MODEL.with_signals({"action_mask": [0] * 4}), {}, ValueError, "rename"),
    ],
)
def test_bad_arguments(model, options, error, message):
    with pytest.raises(error, match=message):
        model.to_gymnasium(**options)


def test_the_extra_is_named_when_it_is_absent():
    process = child.run_script("""
        import sys
        assert not {"gymnasium", "pandas"} & sys.modules.keys()
        sys.modules["gymnasium"] = None
        try:
            gallery.two_state().model.to_gymnasium()
        except ImportError as error:
            print(error)
    """)
    assert "cmdpfast[gymnasium]" in process.stdout
