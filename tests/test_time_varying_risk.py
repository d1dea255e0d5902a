"""Risks under `per_step` transitions and with their own discounts, against the history tree."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
import histories
from cmdpfast import risk
from cmdpfast._risk.certificate import EnvelopeCertificate
from time_varying import draw_arrays

KINDS = {
    "cvar": cf.CVaR("cost", 0.5),
    "chance": cf.Chance("cost", exceeds=2.1),
    "almost sure": cf.AlmostSure("cost"),
    "spectral": histories.build_spectral_risk("cost", {0: 0.5, 0.75: 0.5}),
}


class StepHistoryTree(histories.HistoryTree):
    """The tree of `StepArrays`, in which each measure is summed with its own discount."""

    def __init__(self, arrays, criterion):
        transitions, signals = arrays.get_absorbing_arrays()
        pairs, size = [], arrays.state_count
        for step, pair in np.ndindex(transitions.shape[:2]):
            outcomes = []
            for state in np.flatnonzero(transitions[step, pair]):
                values = {name: x[step, pair, state] for name, x in signals.items()}
                outcomes.append((transitions[step, pair, state], (step + 1) * size + state, values))
            pairs.append((step * size + pair // arrays.action_count, outcomes))
        spec = histories.ModelSpec(pairs, np.pad(arrays.initial, (0, arrays.steps * size)))
        final = arrays.build_clock_criterion(criterion).final
        super().__init__(spec, arrays.steps, criterion.discount, final)

    def enumerate_payoffs(self, measure, side):
        tree = copy.copy(self)
        tree.discount = self.discount if measure.discount is None else measure.discount
        if isinstance(measure, cf.Spectral):
            measure = KINDS["spectral"]
        return histories.HistoryTree.enumerate_payoffs(tree, measure, side)


def draw_tree(seed, integers, discount):
    arrays = draw_arrays(seed, steps=2, states=3, actions=2, integers=integers)
    # Dyadic probabilities sum to exactly 1 as fractions.
    eighths = np.round(8 * arrays.transitions.cumsum(axis=2))
    arrays.transitions = np.diff(eighths, axis=2, prepend=0) / 8
    arrays.signals["cost"] *= 1 if integers else 3
    arrays.signals["reward"] += arrays.signals["cost"]
    criterion = cf.FiniteHorizon(2, discount, {"cost": np.arange(3.0)})
    return arrays.build_model(), criterion, StepHistoryTree(arrays, criterion)


def build_limited_problem(model, criterion, measures):
    """Each limit is a little above the measure's value under the least mean cost."""
    policy, limits = cf.solve(cf.Problem(model, criterion, minimize="cost")).policy, []
    for measure in measures:
        value = cf.evaluate(cf.Problem(model, criterion, minimize=measure), policy).value
        limit = min(value + 0.0123, 1) if isinstance(measure, cf.Chance) else value + 0.0123
        limits.append(replace(measure, at_most=limit))
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


def assert_matches_tree(problem, tree):
    solution, optimum = cf.solve(problem), tree.compute_optimum(problem)
    assert solution.status == "optimal"
    low, high = sorted([solution.value, solution.bound])
    assert low - 1e-8 <= optimum <= high + 1e-8
    assert cf.verify(solution)
    return solution


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("integers", [True, False])
@pytest.mark.parametrize(("seed", "discount"), [(0, None), (1, 1), (2, 0.5), (3, 0.7)])
def test_a_risk_matches_the_history_tree(seed, discount, integers, kind):
    model, criterion, tree = draw_tree(seed, integers, 1 if discount is None else 0.9)
    measure = replace(KINDS[kind], discount=discount)
    assert_matches_tree(build_limited_problem(model, criterion, [measure]), tree)
    assert_matches_tree(cf.Problem(model, criterion, minimize=measure), tree)


@pytest.mark.parametrize(("seed", "discount"), [(0, 1), (2, 0.5), (2, None)])
def test_envelopes_match_the_history_tree(seed, discount):
    model, criterion, tree = draw_tree(seed, False, 0.9)
    measure = replace(KINDS["cvar"], discount=discount)
    solution = assert_matches_tree(build_limited_problem(model, criterion, [measure]), tree)
    assert isinstance(solution.certificate, EnvelopeCertificate)


@pytest.mark.parametrize(("seed", "integers"), [(1, True), (2, True), (0, False), (3, False)])
def test_two_risks_of_one_signal_keep_their_own_discounts(seed, integers, tmp_path):
    model, criterion, tree = draw_tree(seed, integers, 0.9)
    measures = [cf.CVaR("cost", 0.5, discount=1), cf.Chance("cost", exceeds=2.1, discount=0.5)]
    problem = build_limited_problem(model, criterion, measures)
    solution = assert_matches_tree(problem, tree)
    simulation = cf.simulate(problem, solution.policy, episodes=20_000, rng=0)
    estimates = simulation.value, *simulation.achieved
    for estimate, (low, high) in zip(estimates, solution.brackets, strict=True):
        margin = 4.5 * estimate.stderr + 1e-3
        assert low - margin <= estimate.mean <= high + margin
    assert solution.policy.to_frame().columns.is_unique
    cf.save(solution, tmp_path / "solution.cmdp")
    assert cf.verify(cf.load(tmp_path / "solution.cmdp"))


def test_an_agent_keeps_a_discounted_limit_on_undiscounted_observations():
    model, criterion, _ = draw_tree(2, True, 1)
    criterion = replace(criterion, final=None)
    measure = cf.AlmostSure("cost", discount=0.5)
    least = cf.solve(cf.Problem(model, criterion, minimize=measure)).value
    limit = replace(measure, at_most=least)
    policy = cf.solve(cf.Problem(model, criterion, maximize="reward", subject_to=[limit])).policy
    environment = model.to_gymnasium()
    for seed in range(100):
        (state, _), agent, total = environment.reset(seed=seed), policy.start(seed), 0.0
        for step in range(2):
            state, *_, info = environment.step(agent.act(state))
            agent.observe({"cost": info["cost"]})
            total += 0.5**step * info["cost"]
        assert total <= least


@pytest.mark.parametrize("seed", range(2))
def test_a_budget_table_matches_the_history_tree(seed):
    model, criterion, tree = draw_tree(seed, True, 0.9)
    limit = cf.AlmostSure("cost", at_most=8, discount=1)
    objective = cf.Expected("reward", discount=0.5)
    problem = cf.Problem(model, criterion, maximize=objective, subject_to=[limit])
    table = risk.budget_table(problem)
    optima = [tree.compute_optimum(cf.with_budget(problem, 0, b)) for b in table.budgets]
    assert table.values == pytest.approx(np.array(optima, float), nan_ok=True)
