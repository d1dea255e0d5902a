"""Model.from_gymnasium."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast._model.model import Model
from model_description import describe_row


def run_value_iteration(model, discount, steps):
    values, dynamics = np.zeros(model.n_states), model._dynamics
    for _ in range(steps):
        action_values = model._signals["reward"].expected + discount * (dynamics.matrix @ values)
        values = np.maximum.reduceat(action_values, dynamics.state_ptr[:-1])
    return values


@pytest.mark.parametrize("name", ["FrozenLake", "CliffWalking", "Taxi"])
def test_real_environments_keep_their_values(name):
    env = gymnasium.make(max(key for key in gymnasium.registry if key.startswith(f"{name}-v")))
    table, start = env.unwrapped.P, env.unwrapped.initial_state_distrib
    values = [0.0] * len(table)
    for _ in range(30):
        values = [
            max(
                sum(p * (reward + (0 if done else 0.9 * values[t])) for p, t, reward, done in row)
                for row in table[state].values()
            )
            for state in range(len(table))
        ]
    model = Model.from_gymnasium(env)
    assert_allclose(model.initial @ run_value_iteration(model, 0.9, 30), start @ values)


def test_frozen_lake_keeps_its_states_and_takes_more_signals():
    model = Model.from_gymnasium(
        gymnasium.make("FrozenLake-v1"),
        signals={"hole": lambda outcome: outcome.terminated and outcome.reward == 0},
    )
    assert model.n_states == 16
    assert_array_equal(np.flatnonzero(model.terminal), [5, 7, 11, 12, 15])
    assert_allclose(model.signals["hole"].reshape(16, 4)[6], [1 / 3, 2 / 3, 1 / 3, 2 / 3])


def test_terminated_ends_the_episode_in_a_state_that_is_also_ordinary():
    table = {0: {0: [(1, 1, -1, True)]}, 1: {0: [(1, 1, -1, False)]}}
    model = Model.from_gymnasium(table, signals={"named": lambda o: o.next_state}, initial=[1, 0])
    assert_allclose(run_value_iteration(model, 0.9, 400), [-1, -10, 0])
    assert_array_equal(model.signals["named"], [1, 1])


def test_an_episode_may_end_where_it_started():
    model = Model.from_gymnasium([[[(1, 0, 5, True)]]], initial=0)
    assert_array_equal(run_value_iteration(model, 0.9, 5), [5, 0])


@pytest.mark.parametrize("criterion", [cf.Total(), cf.FiniteHorizon(2)])
@pytest.mark.parametrize(
    ("states", "probability"), [([1], 0.3), ([2], 0.7), ([1, 2], 1), ([3], 0.5)]
)
def test_reach_counts_an_episode_that_ends_in_an_ordinary_state(criterion, states, probability):
    first = [(0.1, 1, 0, True), (0.2, 1, 0, False), (0.4, 2, 0, True), (0.3, 2, 0, False)]
    last = [(1, 3, 0, True)]
    model = Model.from_gymnasium([[first], [last], [last], [last]], initial=0)
    problem = cf.Problem(model, criterion, maximize=cf.Reach(states))
    assert cf.solve(problem).value == pytest.approx(probability)


def test_the_taxi_reaches_a_delivery():
    env = gymnasium.make(max(key for key in gymnasium.registry if key.startswith("Taxi-v")))
    rows = [row for actions in env.unwrapped.P.values() for row in actions.values()]
    delivered = {state for row in rows for _, state, _, terminated in row if terminated}
    problem = cf.Problem(Model.from_gymnasium(env), cf.Total(), maximize=cf.Reach(delivered))
    solution = cf.solve(problem)
    assert solution.value == pytest.approx(1)
    (path,) = cf.simulate(problem, solution.policy, episodes=1, rng=0, trajectories=1).trajectories
    assert path.states[-1] in delivered


def test_other_keys_become_labels():
    table = {(0, 0): {"go": [(0.5, 7, 1, False), (0.5, 7, 3, True)]}, 7: {"go": [(1, 7, 0, False)]}}
    model = Model.from_gymnasium(table, initial=(0, 0))
    assert model.state_labels == ((0, 0), 7, ("terminated", 7))
    assert describe_row(model, 0) == "state (0, 0), action 'go'"
    assert_array_equal(model._signals["reward"].outcomes[:2], [1, 3])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"env": object()}, TypeError, "has no transition table"),
        ({"env": {0: 3}}, TypeError, "P[0] must be a dict or a list"),
        ({"env": {0: {2: [(1, 0, 0)]}}}, ValueError, "state 0, action 2"),
        ({"env": {0: {2: [(1, 5, 0, False)]}}}, ValueError, "unknown state 5"),
        ({"env": {0: {2: [(0.5, 0, 0, False)]}}}, ValueError, "state 0, action 2 sum to 0.5"),
        ({"env": {0: {}}}, ValueError, "state 0 has no action"),
        ({"initial": None}, TypeError, "initial is None"),
        ({"signals": {"reward": len}}, ValueError, "rename"),
        ({"signals": {"cost": [1]}}, TypeError, "function of an outcome"),
        (
            {"signals": {"cost": lambda _: None}},
            ValueError,
            "signal 'cost' is NaN for state 0, action 2",
        ),
    ],
)
def test_bad_input(change, error, message):
    valid_arguments = {"env": {0: {2: [(1, 0, 0, False)]}}, "initial": 0}
    with pytest.raises(error, match=re.escape(message)):
        Model.from_gymnasium(**valid_arguments | change)


class StepPenalty(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *remainder = self.env.step(action)
        return observation, reward - 1, *remainder


class InheritedPenalty(StepPenalty):
    pass


class TimeLimit(gymnasium.wrappers.TimeLimit):
    """It has the name and the base of a transparent wrapper."""

    step = StepPenalty.step


class Metadata(gymnasium.Wrapper):
    description = "no step of its own"


def patch_step(env):
    wrapped = Metadata(env)
    wrapped.step = partial(StepPenalty.step, wrapped)
    return wrapped


@pytest.mark.parametrize(
    "wrap",
    [
        StepPenalty,
        InheritedPenalty,
        patch_step,
        partial(TimeLimit, max_episode_steps=5),
        gymnasium.wrappers.NormalizeReward,
        gymnasium.wrappers.FlattenObservation,
        partial(gymnasium.wrappers.MaxAndSkipObservation, skip=2),
        partial(gymnasium.wrappers.ClipReward, min_reward=0, max_reward=0.5),
    ],
)
def test_wrapper_that_overrides_step_is_rejected(wrap):
    env = gymnasium.make("FrozenLake-v1")
    env.observation_space = gymnasium.spaces.Box(0, 15, (1,))
    wrapped = wrap(env)
    for outer in wrapped, gymnasium.wrappers.RecordEpisodeStatistics(wrapped):
        with pytest.raises(ValueError, match=f"wrapper {type(wrapped).__name__} "):
            Model.from_gymnasium(outer)


@pytest.mark.parametrize(
    "wrap",
    [
        Metadata,
        gymnasium.Wrapper,
        gymnasium.wrappers.Autoreset,
        gymnasium.wrappers.RecordEpisodeStatistics,
        gymnasium.wrappers.RenderCollection,
    ],
)
def test_transparent_wrapper_is_accepted(wrap):
    env = gymnasium.make("FrozenLake-v1", render_mode="ansi")
    expected = Model.from_gymnasium(env.unwrapped).signals["reward"]
    assert_array_equal(Model.from_gymnasium(wrap(env)).signals["reward"], expected)


class StepPenaltyMixin:
    def step(self, action):
        observation, reward, *remainder = super().step(action)
        return observation, reward - 1, *remainder


class FixedStartMixin:
    def reset(self, **options):
        _, info = super().reset(**options)
        self.unwrapped.s = 4
        return 4, info


class RewardedLake(FrozenLakeEnv):
    """It defines both tables, and both methods follow them."""

    def __init__(self):
        super().__init__()
        self.P = {state: {0: [(1.0, state, 7, False)]} for state in range(16)}
        self.initial_state_distrib = np.eye(16)[4]

    def step(self, _action):
        return self.s, 7, False, False, {}

    def reset(self, **_options):
        self.s = 4
        return 4, {}


TOY_TEXT = [FrozenLakeEnv, CliffWalkingEnv, TaxiEnv, RewardedLake]


@pytest.mark.parametrize("base", TOY_TEXT)
def test_subclass_that_overrides_step_and_inherits_the_table_is_rejected(base):
    class Penalized(StepPenaltyMixin, base):
        pass

    class Overridden(base):
        def step(self, action):
            return super().step(len(self.P[0]) - 1 - action)

    patched = base()
    patched.step = Penalized().step
    for env in Penalized(), Overridden(), patched:
        for outer in env, gymnasium.wrappers.TimeLimit(env, 5):
            with pytest.raises(ValueError, match=f"{type(env).__name__} overrides step but inh"):
                Model.from_gymnasium(outer, initial=0)
        assert Model.from_gymnasium(env.P, initial=0).n_states >= len(env.P)


@pytest.mark.parametrize("base", TOY_TEXT)
def test_overridden_reset_requires_initial(base):
    class Subclass(FixedStartMixin, base):
        pass

    class Wrapper(FixedStartMixin, gymnasium.Wrapper):
        pass

    patched = Metadata(base())
    patched.reset = Subclass().reset
    for env in Subclass(), Wrapper(base()), patched:
        for outer in env, gymnasium.wrappers.TimeLimit(env, 5):
            with pytest.raises(ValueError, match=f"{type(env).__name__} overrides reset.*initial="):
                Model.from_gymnasium(outer)
            assert Model.from_gymnasium(outer, initial=4).initial[4] == 1


class TableOnly(gymnasium.Env):
    def __init__(self):
        self.P = RewardedLake().P
        self.initial_state_distrib = np.eye(16)[4]


class CustomEnvironment(TableOnly):
    step = RewardedLake.step
    reset = RewardedLake.reset


class RenamedLake(RewardedLake):
    description = "no step of its own"


@pytest.mark.parametrize("environment", [RewardedLake, RenamedLake, CustomEnvironment])
def test_environment_that_defines_its_tables_and_methods_is_accepted(environment):
    model = Model.from_gymnasium(environment())
    assert_array_equal(model.signals["reward"], [7] * 16)
    assert model.initial[4] == 1


def test_fickle_passenger_is_rejected():
    with pytest.raises(ValueError, match="fickle_passenger=True"):
        Model.from_gymnasium(TaxiEnv(fickle_passenger=True))


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        (TaxiEnv, {"is_rainy": True, "rainy_probability": 0.6}),
        (TaxiEnv, {"fickle_passenger": True, "fickle_probability": 0}),
        (CliffWalkingEnv, {"is_slippery": True}),
        (FrozenLakeEnv, {"success_rate": 0.5, "reward_schedule": (5, -3, -1)}),
    ],
)
def test_accepted_options_keep_step_consistent_with_the_model(environment, options):
    env = environment(**options)
    model = Model.from_gymnasium(env, signals={"next": lambda outcome: outcome.next_state})
    env.reset(seed=0)
    sample_count, action_count = 400, env.action_space.n
    for pair in np.random.default_rng(0).choice(np.flatnonzero(~model.terminal[model.state]), 10):
        state, action = divmod(pair, action_count)
        samples = []
        for _ in range(sample_count):
            env.reset()
            env.s = state
            samples.append(env.step(action)[:2])
        expected = model.signals["next"][pair], model.signals["reward"][pair]
        tolerance = 5 * np.std(samples, axis=0) / np.sqrt(sample_count) + 1e-9
        assert (abs(np.mean(samples, axis=0) - expected) <= tolerance).all()
