"""Seeded risk problems against an LP over the whole history tree, and against simulation."""

import itertools

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import risk
from cmdpfast._policies.interval_policy import has_interval_policy
from histories import draw_model_spec, draw_problem, is_enumerable

KINDS = {
    ("whole", "finite"): 40,
    ("dimes", "finite"): 15,
    ("real", "finite"): 10,
    ("whole", "total"): 20,
    ("real", "total"): 4,
    ("whole", "discounted"): 12,
}
ENVELOPE_KINDS = [("real", "finite"), ("whole", "discounted")]


def generate_cases(costs, criterion, count):
    """The first problems whose choices of thresholds are few enough to list."""

    def is_small(seed):
        return is_enumerable(*draw_problem(seed, costs, criterion))

    return [
        (costs, criterion, seed)
        for seed in itertools.islice(filter(is_small, itertools.count()), count)
    ]


@pytest.mark.parametrize(
    ("costs", "criterion", "seed", "is_rounded"),
    [
        (*case, is_rounded)
        for kind, count in KINDS.items()
        for case in generate_cases(*kind, count)
        for is_rounded in [False, True][: 1 + (kind in ENVELOPE_KINDS)]
    ],
)
def test_against_the_history_tree(costs, criterion, seed, is_rounded, request):
    if is_rounded:
        request.getfixturevalue("rounding")
    problem, tree = draw_problem(seed, costs, criterion)
    solution, optimum = (
        cf.solve(problem, rtol=None if tree.gridded else 1e-9),
        tree.compute_optimum(problem),
    )
    assert cf.verify(solution).faults == ()
    assert solution.status == ("infeasible" if optimum is None else "optimal")
    if optimum is None:
        return
    sense = 1 if problem.minimize is None else -1
    assert sense * solution.value - 1e-8 <= sense * optimum <= sense * solution.bound + 1e-8
    assert solution.gap <= solution.rtol * abs(solution.value) + 1e-9
    sampled = cf.simulate(problem, solution.policy, episodes=20_000, rng=seed)
    for estimate, (min_value, max_value) in zip(
        [sampled.value, *sampled.achieved], solution.brackets, strict=True
    ):
        tolerance = 5 * estimate.stderr + 5e-4
        assert min_value - tolerance <= estimate.mean <= max_value + tolerance
    exact = cf.evaluate(problem, solution.policy)
    assert exact.feasible
    if has_interval_policy(solution.policy):  # its state values and its moments are estimates
        return
    if 0 not in problem._risks:
        assert exact.state_values @ problem.model.initial == pytest.approx(solution.value)
    for signal in ("cost", "reward"):
        check_distribution(problem, solution.policy, signal, exact.returns[signal])


def check_distribution(problem, policy, signal, mean):
    up, down = (
        risk.distribution(problem, policy, signal, rounding=direction)
        for direction in ("up", "down")
    )
    moments = risk.moments(problem, policy, signal)
    assert moments.mean == pytest.approx(mean)
    assert down.mean - 1e-9 <= mean <= up.mean + 1e-9
    width = 4 * (up.mean - down.mean) * np.abs(up.values).max()
    assert up.probabilities @ (up.values - up.mean) ** 2 == pytest.approx(
        moments.variance, abs=1e-9 + width
    )
    assert not up.exact or np.allclose(up.values, down.values)


def build_geometric_horizon_model(seed):
    """A cyclic model in which every step ends the episode with probability 1/2."""
    rng = np.random.default_rng(seed)
    spec = draw_model_spec(rng, lambda rng: {"reward": rng.integers(9), "cost": rng.integers(3)})
    pairs = [
        (state, [(p / 2, s, signals) for p, successor, signals in outcomes for s in (successor, 3)])
        for state, outcomes in spec.pairs
    ]
    return type(spec)(pairs, np.append(spec.initial, 0), (3,)).build_model()


@pytest.mark.parametrize("seed", range(8))
def test_total_matches_long_horizon_for_short_episodes(seed):
    model = build_geometric_horizon_model(seed)
    min_value = cf.solve(cf.Problem(model, cf.Total(), minimize=cf.CVaR("cost", 0.8))).value
    limits = [
        cf.CVaR("cost", 0.8, at_most=1.2 * min_value + 0.1),
        cf.Chance("cost", exceeds=7, at_most=0.2),
    ]
    total, long = (
        cf.solve(cf.Problem(model, criterion, maximize="reward", subject_to=limits), rtol=1e-8)
        for criterion in (cf.Total(), cf.FiniteHorizon(45))
    )
    assert (total.status, total.value) == ("optimal", pytest.approx(long.value, rel=1e-7))


@pytest.mark.parametrize(
    "criterion", [cf.FiniteHorizon(6, 0.5), cf.Discounted(0.6), cf.Total()], ids=repr
)
@pytest.mark.parametrize("kind", ["stationary", "mixed", "two-phase", "flagged"])
def test_distribution_of_every_policy_type(criterion, kind):
    model, rng = build_geometric_horizon_model(3), np.random.default_rng(0)

    def draw_stationary_policy(model):
        weights = rng.random(model.n_pairs) + 0.1
        return cf.Policy(model, weights / np.bincount(model.state, weights)[model.state])

    policy = draw_stationary_policy(model)
    if kind == "mixed":
        policy = cf.MixedPolicy([0.3, 0.7], [policy, draw_stationary_policy(model)])
    elif kind == "two-phase":
        policy = cf.TwoPhasePolicy(
            model, policy.probabilities, np.full(4, 0.3), draw_stationary_policy(model)
        )
    elif kind == "flagged":
        reach_problem = cf.Problem(
            model, cf.Total(), maximize="reward", subject_to=[cf.Reach([1], at_most=1)]
        )
        policy = cf.solve(reach_problem).policy
        assert isinstance(policy, cf.FlaggedPolicy)
    problem = cf.Problem(model, criterion, minimize=cf.CVaR("cost", 0.8))
    exact, sampled = (
        cf.evaluate(problem, policy),
        cf.simulate(problem, policy, episodes=50_000, rng=0),
    )
    check_distribution(problem, policy, "cost", exact.returns["cost"])
    assert np.ptp(exact.brackets) < 1e-3 * exact.value
    assert abs(sampled.value.mean - exact.value) < 4 * sampled.value.stderr + np.ptp(exact.brackets)


def test_multiplier_search_tolerates_a_policy_too_large_to_evaluate():
    problem, tree = draw_problem([1305, 0], "whole", "discounted")
    assert problem.minimize.level == 0
    solution = cf.solve(problem)
    assert solution.status == "optimal"
    assert solution.bound - 1e-8 <= tree.compute_optimum(problem) <= solution.value + 1e-8
