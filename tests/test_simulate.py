"""Sampled episodes, against exact returns."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import child
import cmdpfast as cf
import dense
from cmdpfast import gallery
from tiny import STAY_OR_EXIT, TWO_CYCLE, WORK_OR_REST, Tiny, build_cost_budget


def assert_agrees(simulation, expected):
    for estimate, exact in zip([simulation.value, *simulation.achieved], expected, strict=True):
        assert abs(estimate.mean - exact) <= 4 * estimate.stderr + 1e-8 * abs(exact)


def simulate_policy(tiny, probabilities, criterion=None, subject_to=(), **options):
    model = tiny.model()
    problem = cf.Problem(model, criterion or cf.Total(), maximize="reward", subject_to=subject_to)
    options = {"episodes": 10, "rng": 0} | options
    return cf.simulate(problem, cf.Policy(model, probabilities), **options)


@pytest.mark.parametrize(("name", "kind"), dense.CASES)
def test_means_agree_with_exact_returns(name, kind):
    problem = dense.build_problem(name)
    policy, parts = dense.build_policy(problem.model, kind)
    size = {"episodes": 300, "steps": 5_000} if name == "average" else {"episodes": 100_000}
    simulation = cf.simulate(problem, policy, rng=1, **size)
    assert_agrees(simulation, dense.compute_returns(name, parts)[0])
    assert not simulation.truncated.any()
    assert list(simulation.returns) == ["reward", "cost"] + ["price"] * (name == "finite")
    assert_array_equal(simulation.returns["cost"].samples, simulation.achieved[0].samples)


@pytest.mark.parametrize(
    ("tiny", "limits", "kind"),
    [
        (WORK_OR_REST, build_cost_budget(3), cf.TwoPhasePolicy),
        (
            Tiny([(0, 0, 0, 0), (0, 1, 1, 1)]),
            build_cost_budget(0.5),
            (cf.MixedPolicy, cf.TwoPhasePolicy),
        ),
        (
            Tiny([(0, 0, 0, 0), (0, 1, 0, 0), (1, 0, 1, 1)]),
            [cf.Reach([1], at_most=0.25), *build_cost_budget(2)],
            cf.FlaggedPolicy,
        ),
    ],
)
def test_solved_policies_with_absorbing_classes(tiny, limits, kind):
    problem = cf.Problem(tiny.model(), cf.Total(), maximize="reward", subject_to=limits)
    solution = cf.solve(problem)
    assert isinstance(solution.policy, kind)
    simulation = cf.simulate(problem, solution.policy, episodes=20_000, rng=2)
    assert_agrees(simulation, [solution.value, *solution.achieved])


def test_a_seed_gives_the_same_bits_on_any_threads():
    problem = dense.build_problem("finite")
    policy, _ = dense.build_policy(problem.model, "nested")

    def sample_returns(rng, threads):
        return cf.simulate(problem, policy, episodes=999, rng=rng, threads=threads).value.samples

    assert_array_equal(sample_returns(3, 1), sample_returns(3, 5))
    assert_array_equal(sample_returns(3, 1), sample_returns(np.random.default_rng(3), 2))
    assert not np.array_equal(sample_returns(3, 1), sample_returns(4, 1))


def test_outcomes_with_one_successor_keep_distinct_rewards():
    transitions = sp.coo_array(([0.25, 0.75], ([0, 0], [1, 1])), shape=(1, 2))
    signals = {"win": cf.per_outcome([3, -1])}
    model = cf.Model.from_pairs(
        transitions, state=[0], action=[0], signals=signals, initial=0, terminal=1
    )
    problem = cf.Problem(model, cf.Total(), maximize="win")
    simulation = cf.simulate(problem, cf.Policy(model, [1]), episodes=1000, rng=0)
    assert set(simulation.value.samples) == {3, -1}
    assert_agrees(simulation, [0])


def test_a_wide_row_is_sampled_without_reading_it_all():
    """Reading it at each step would take an hour."""
    script = """
        import numpy as np, scipy.sparse as sp
        width = 2_000_000
        probabilities = np.arange(width) / (width * (width - 1) / 2)
        row = sp.coo_array((probabilities, np.zeros((2, width), int)), shape=(1, 1))
        signals = {"x": cf.per_outcome(np.arange(width) / width)}
        model = cf.Model.from_pairs(row, state=[0], action=[0], signals=signals, initial=0)
        problem = cf.Problem(model, cf.Average(), maximize="x")
        policy = cf.Policy(model, [1])
        print(cf.simulate(problem, policy, episodes=2, steps=10**6, rng=0).value.mean)
    """
    assert float(child.run_script(script).stdout) == pytest.approx(2 / 3, abs=1e-3)


@pytest.mark.parametrize("discount", [0, 0.5, 0.999])
def test_discounted_truncation_error_is_negligible(discount):
    simulation = simulate_policy(WORK_OR_REST, [1, 0], cf.Discounted(discount))
    assert_allclose(simulation.value.samples, 1 / (1 - discount), rtol=1e-9)


@pytest.mark.parametrize(("criterion", "value"), [(cf.Total(), 3), (cf.Discounted(0.5), 1.75)])
def test_a_limit_on_steps_is_reported(criterion, value):
    with pytest.warns(cf.StoppedWarning, match="of 100 episodes were truncated at 3 steps"):
        simulation = simulate_policy(STAY_OR_EXIT, [0.7, 0.3], criterion, steps=3, episodes=100)
    assert_array_equal(simulation.truncated, simulation.value.samples == value)


def test_nonterminating_total_reaches_the_default_step_limit():
    with pytest.warns(cf.StoppedWarning, match="100,000 steps"):
        assert simulate_policy(TWO_CYCLE, [1, 1]).truncated.all()


def test_transient_zero_reward_state_is_not_absorbing():
    simulation = simulate_policy(Tiny([(0, {0: 0.9, 1: 0.1}, 0, 1), (1, 2, 5, 0)]), [1, 1])
    assert_array_equal(simulation.value.samples, 5)
    assert_array_equal(simulation.returns["cost"].samples, simulation.lengths - 1)


def test_absorbing_class_is_fully_visited_and_other_signals_diverge():
    tiny = Tiny([(0, 1, 2, 0), (1, 2, 0, 0), (2, 1, 0, -1)])
    simulation = simulate_policy(tiny, [1, 1, 1], subject_to=[cf.Reach([2], at_most=1)])
    assert_array_equal(simulation.lengths, 1)
    assert (simulation.value.mean, simulation.achieved[0].mean) == (2, 1)
    assert simulation.returns["cost"].mean == -math.inf


def test_an_average_counts_the_steps_after_a_terminal_state():
    simulation = simulate_policy(Tiny([(0, 1, 6, 0)]), [1], cf.Average(), steps=3)
    assert simulation.value.mean == 2


def test_trajectories_are_the_episodes_that_were_summed():
    problem = dense.build_problem("finite")
    policy, _ = dense.build_policy(problem.model, "nested")
    simulation = cf.simulate(problem, policy, episodes=50, rng=0, trajectories=30)
    assert len(simulation.trajectories) == 30
    for k, path in enumerate(simulation.trajectories):
        steps = np.arange(simulation.lengths[k])
        prices = dense.PRICE[steps, path.states[:-1], path.actions, path.states[1:]]
        assert_array_equal(path.signals["price"], prices)
        assert simulation.returns["price"].samples[k] == pytest.approx(prices @ 0.9**steps)


def test_trajectories_use_labels():
    model = cf.Model.from_pairs(
        [[0, 0, 1], [0, 1, 0]],
        state=[1, 0],
        action=["land", "fly"],
        signals={},
        initial="home",
        terminal="away",
        state_labels=["home", "air", "away"],
    )
    problem = cf.Problem(model, cf.Total(), maximize=cf.Reach("away"))
    simulation = cf.simulate(problem, cf.Policy(model, [1, 1]), episodes=2, trajectories=True)
    _, path = pickle.loads(pickle.dumps(simulation)).trajectories
    assert (path.states, path.actions) == (("home", "air", "away"), ("fly", "land"))


def test_intervals_are_students():
    estimate = cf.Estimate(np.array([1.0, 2, 3, 6]))
    half = 3.182446 * math.sqrt(14 / 3) / 2
    assert estimate.interval() == pytest.approx((3 - half, 3 + half), rel=1e-5)
    assert np.isnan(cf.Estimate(np.ones(1)).interval()).all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        estimate.interval(95)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("total", {"episodes": 0}, ValueError, "episodes must be at least 1"),
        ("total", {"steps": 1.5}, TypeError, "steps must be an integer"),
        ("total", {"trajectories": -1}, ValueError, "trajectories must be at least 0"),
        ("total", {"threads": 0}, ValueError, "threads must be at least 1"),
        ("average", {}, ValueError, "pass the episode length"),
        ("finite", {"steps": 2}, ValueError, "steps=2 conflicts with"),
    ],
)
def test_bad_options(name, options, error, message):
    problem = dense.build_problem(name)
    policy, _ = dense.build_policy(problem.model, "stationary")
    with pytest.raises(error, match=message):
        cf.simulate(problem, policy, **{"episodes": 1} | options)


@pytest.mark.parametrize(
    ("criterion", "error", "message"),
    [
        (cf.Total(), TypeError, "requires a FiniteHorizon"),
        (cf.FiniteHorizon(9), ValueError, "steps=4 is below the horizon 9"),
    ],
)
def test_a_clock_must_cover_the_horizon(criterion, error, message):
    model = dense.build_problem("finite").model
    policy, _ = dense.build_policy(model, "flagged timed")
    with pytest.raises(error, match=message):
        cf.simulate(cf.Problem(model, criterion, maximize="cost"), policy, episodes=1)


def test_a_policy_for_another_model_is_rejected():
    policy = cf.solve(gallery.one_state()).policy
    with pytest.raises(ValueError, match="different state-action pairs"):
        cf.simulate(dense.build_problem("total"), policy, episodes=1)


def test_ctrl_c_ends_one_long_episode():
    short_call = "cf.simulate(problem, policy, episodes=2, steps=3).lengths.sum()"
    setup = f"problem = gallery.monitoring(); policy = cf.solve(problem).policy; {short_call}"
    long_call = "cf.simulate(problem, policy, episodes=2, steps=10**15)"
    assert child.run_interrupted(setup, long_call, f"print({short_call})") == "6"
