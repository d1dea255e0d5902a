"""The envelope engine on values near the limits of floating point, and at a timeout."""

from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._risk.envelope.evaluator import IntervalEvaluator
from cmdpfast._solvers.risk.envelope_search import EnvelopeSearch
from cmdpfast._transforms.augmentation.size_limits import TooLargeError


def draw_model(seed, scale=1.0):
    """Costs have both signs, and state 3 is terminal."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(4, 0.5), (4, 2))
    costs = rng.random((4, 2, 4)) - 0.5
    rewards = rng.random((4, 2)) + costs.mean(axis=2)

    def step(state, action):
        for successor in range(4):
            entry = state, action, successor
            yield probabilities[entry], successor, rewards[state, action], scale * costs[entry]

    options = {"signals": ["reward", "cost"], "terminal": lambda state: state == 3}
    return cf.Model.explore({0: 0.5, 1: 0.5}, [0, 1], step, **options)


def test_a_cost_that_is_a_negative_rounding_error_counts_as_zero():
    def solve_with_cost(cost):
        def step(_state, action):
            yield 0.7, 0, action, cost
            yield 0.3, 0, action, np.e * action + np.pi / 10

        model = cf.Model.explore(0, [0, 1], step, signals=["reward", "cost"])
        limits = [cf.CVaR("cost", 0.7, at_most=3.1)]
        return cf.solve(cf.Problem(model, cf.Discounted(0.6), maximize="reward", subject_to=limits))

    solution, expected = solve_with_cost(-1e-19), solve_with_cost(0.0)
    assert solution.status == "optimal"
    assert has_interval_policy(solution.policy)
    assert solution.value == pytest.approx(expected.value, rel=2e-3)


@pytest.mark.parametrize("scale", [1.0, 1e25])
def test_a_stationary_policy_is_evaluated_past_the_underflow_of_its_discount(scale):
    objective = cf.CVaR("cost", 0.8)
    problem = cf.Problem(draw_model(0, scale), cf.Discounted(0.1), minimize=objective)
    solution = cf.solve(problem)
    assert has_interval_policy(solution.policy)
    finite = replace(problem, criterion=cf.FiniteHorizon(400, 0.1))
    assert cf.evaluate(finite, solution.policy).value == pytest.approx(solution.value, rel=2e-3)


def test_a_cover_that_overflows_proves_nothing():
    objective = cf.Spectral("cost", [0.2, 0.8, 2.0])
    problem = cf.Problem(draw_model(0), cf.FiniteHorizon(3), minimize=objective)
    solution = cf.solve(problem, rtol=1e-2)
    covers = tuple(
        replace(cover, unit=1.7e308) if cover.box[1, 0] > 0 else cover
        for cover in solution.certificate.envelopes
    )
    assert cf.verify(solution)
    forged = replace(solution, certificate=replace(solution.certificate, envelopes=covers))
    assert not cf.verify(forged)


def test_a_policy_survives_a_timeout_that_leaves_no_time_for_finer_grids(monkeypatch):
    process_leaf, compute_bound = EnvelopeSearch._process_leaf, IntervalEvaluator.compute_bound
    contexts = []

    def time_out_after_incumbent(search, *arguments):
        contexts.append(search._context)
        if search.incumbent:
            search._context.raise_timeout()
        return process_leaf(search, *arguments)

    def time_out_on_finer_grid(evaluator, weights, payoff, spacing):
        if spacing < 1:
            contexts[0].raise_timeout()
        return compute_bound(evaluator, weights, payoff, spacing)

    problem = cf.Problem(draw_model(4), cf.Discounted(0.7), minimize=cf.CVaR("cost", 0.8))
    with monkeypatch.context() as patches:
        patches.setattr(EnvelopeSearch, "_process_leaf", time_out_after_incumbent)
        patches.setattr(IntervalEvaluator, "compute_bound", time_out_on_finer_grid)
        with pytest.warns(cf.StoppedWarning, match="time limit"):
            solution = cf.solve(problem, time_limit=600)
    assert solution.bound < solution.value
    assert has_interval_policy(solution.policy)
    assert cf.verify(solution).faults == ()


EIGHT_STEPS = cf.FiniteHorizon(8)


def build_penalty_problem(penalty, limit, criterion=EIGHT_STEPS):
    """Action 2 has the best reward, and costs `penalty` with probability 0.01."""

    def step(_state, action):
        yield 0.7, 0, action, np.pi / 10 * min(action, 1)
        yield 0.29, 0, action, np.e / 10 * action
        yield 0.01, 0, action, penalty if action == 2 else 0.0

    model = cf.Model.explore(0, range(2 + (penalty < np.inf)), step, signals=["reward", "cost"])
    return cf.Problem(model, criterion, maximize="reward", subject_to=[limit])


@pytest.mark.parametrize("criterion", [EIGHT_STEPS, cf.Discounted(0.9)])
@pytest.mark.parametrize(
    "limit", [cf.CVaR("cost", 0.8, at_most=1.7), cf.AlmostSure("cost", at_most=1.7)]
)
def test_a_huge_cost_is_like_a_forbidden_action(limit, criterion):
    solution, expected = (
        cf.solve(build_penalty_problem(cost, limit, criterion)) for cost in (1e6, np.inf)
    )
    assert solution.status == "optimal"
    assert has_interval_policy(solution.policy)
    assert solution.value == pytest.approx(expected.value, rel=1e-3)
    assert cf.verify(solution)


def test_a_policy_that_incurs_a_huge_cost_has_accurate_estimates(monkeypatch):
    monkeypatch.setattr("cmdpfast._risk.envelope.forward.MARGIN_CELLS", 0)  # as on a large model
    problem = build_penalty_problem(1e6, cf.Chance("cost", exceeds=2.9, at_most=0.06))
    solution = cf.solve(problem)
    assert has_interval_policy(solution.policy)
    returns = cf.evaluate(problem, solution.policy).returns
    assert returns["reward"] == pytest.approx(solution.value, rel=1e-3)
    assert returns["cost"] > 1e4
    distribution = cf.risk.distribution(problem, solution.policy, "cost")
    assert distribution.mean == pytest.approx(returns["cost"], rel=0.05)


def test_multiplier_steps_that_barely_move_give_way_to_a_finer_grid():
    rng, (states, actions) = np.random.default_rng(0), np.divmod(np.arange(36), 3)
    transitions = rng.dirichlet(np.full(12, 0.3), 36)
    signals = {"reward": rng.random(36) * actions, "cost": rng.random(36) * actions + 0.05}
    signals["cost"][5] = 100
    model = cf.Model.from_pairs(
        transitions, state=states, action=actions, signals=signals, initial=0
    )
    limits = [cf.Chance("cost", exceeds=3, at_most=0.1)]
    problem = cf.Problem(model, cf.FiniteHorizon(12), maximize="reward", subject_to=limits)
    solution = cf.solve(problem, rtol=1e-2)
    assert solution.status == "optimal"
    assert solution.rounds <= 30
    assert cf.verify(solution)


def test_a_cost_beyond_the_range_of_the_nodes_is_refused():
    with pytest.raises(TooLargeError, match="too fine for a sum of up to 8e"):
        cf.solve(build_penalty_problem(1e25, cf.CVaR("cost", 0.8, at_most=1.7)))


def test_a_shift_whose_node_index_would_overflow_is_refused():
    limit = cf.CVaR("cost", 0.8, at_most=1.7)
    policy = cf.solve(build_penalty_problem(1e6, limit)).policy
    with pytest.raises(TooLargeError):
        cf.evaluate(build_penalty_problem(1e25, limit), policy)
