"""Several risks of one real-valued sum: boxes of thresholds, and relaxations with fewer tails."""

from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import risk
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._risk.certificate import EnvelopeCertificate, derive_brackets
from cmdpfast._risk.discrete_distribution import StopLoss
from cmdpfast._risk.envelope import reduction
from cmdpfast._risk.envelope.relaxation import build_chord_payoff
from envelope_problems import (
    DISCOUNTED,
    assert_encloses,
    assert_solves_history_tree,
    build_machine,
    build_problem,
    draw_problem,
    enumerate_sums,
)
from histories import build_spectral_risk


def draw_combination(seed):
    """Two risks, with limits between their least values and those of the unconstrained optimum."""
    rng, (problem, tree) = np.random.default_rng([seed, 1]), draw_problem(seed)
    free = cf.Problem(problem.model, problem.criterion, maximize="reward")
    policies = [cf.solve(p).policy for p in (free, replace(free, maximize=None, minimize="cost"))]
    share = rng.uniform(0.2, 0.8)
    mixed = cf.MixedPolicy([share, 1 - share], policies)
    sums = risk.distribution(free, mixed, "cost")
    threshold, level = sums.value_at_risk(0.5) + 0.0123, rng.choice([0.3, 0.6, 0.8])
    spectral = build_spectral_risk("cost", {0: 0.5, 0.7: 0.5})
    limits = [
        cf.CVaR("cost", level, at_most=sums.cvar(level) + 0.0123),
        cf.Chance("cost", exceeds=threshold, at_most=sums.chance(exceeds=threshold) + 0.01),
        cf.AlmostSure("cost", at_most=sums.value_at_risk(0.97) + 0.0123),
        build_spectral_risk(
            "cost", {0: 0.5, 0.7: 0.5}, at_most=sums.spectral(spectral.spectrum) + 0.0123
        ),
    ]
    first, second = (limits[k] for k in rng.choice([[0, 1], [0, 2], [0, 3], [3, 1], [3, 2]]))
    if rng.random() < 0.25:
        objective = cf.CVaR("cost", 0.4)
        return replace(free, maximize=None, minimize=objective, subject_to=[second]), tree
    return replace(free, subject_to=[first, second]), tree


@pytest.mark.parametrize("seed", range(40))
def test_two_risks_agree_with_the_history_tree(seed):
    assert_solves_history_tree(*draw_combination(seed), rtol=2e-2)


def compute_expectation(payoff, sums):
    values = payoff.constant + payoff.slope * sums.values
    values += sum(c * (sums.values - position).clip(0) for position, c in payoff.hinges)
    return values @ sums.probabilities


@pytest.mark.parametrize("seed", range(40))
def test_chords_bound_a_risk_whose_quantiles_lie_in_the_box(seed):
    rng = np.random.default_rng(seed)
    sums = risk.Distribution(rng.normal(size=12), rng.dirichlet(np.full(12, 0.4)))
    masses = np.sort(rng.random(3))[::-1]
    measure = build_spectral_risk(
        "cost", dict(zip([0, *1 - masses], rng.dirichlet(np.ones(4)), strict=True))
    )
    quantiles, expected = StopLoss(sums, 1).find_quantiles(masses), sums.spectral(measure.spectrum)
    margins = rng.exponential(size=(3, 2)) * [-1, 1]
    point, box = (
        compute_expectation(build_chord_payoff(measure.spectrum, masses, ends), sums)
        for ends in (quantiles[:, None] + 0 * margins, quantiles[:, None] + margins)
    )
    assert point == pytest.approx(expected)
    assert sums.mean - 1e-12 <= box <= expected + 1e-12


FINITE = cf.FiniteHorizon(10)
PROBLEMS = {
    "implied cvar": build_problem(
        DISCOUNTED, cf.CVaR("spend", 0.9, at_most=1.3), cf.CVaR("spend", 0.5, at_most=0.8)
    ),
    "cvar and almost sure": build_problem(
        FINITE, cf.CVaR("spend", 0.5, at_most=1.7), cf.AlmostSure("spend", at_most=2.3)
    ),
    "discounted cvar and almost sure": build_problem(
        cf.Discounted(0.7), cf.CVaR("cost", 0.5, at_most=1.8), cf.AlmostSure("cost", at_most=2.3)
    ),
    "smooth limit": build_problem(DISCOUNTED, cf.Spectral("spend", lambda u: 2 * u, at_most=0.8)),
    "smooth objective": cf.Problem(
        build_machine(), FINITE, maximize=cf.Spectral("profit", lambda u: 2 * u)
    ),
    "three steps": cf.Problem(
        build_machine(), DISCOUNTED, maximize=cf.Spectral("profit", {0: 0.5, 0.5: 1.0, 0.9: 3.5})
    ),
    "worst case": cf.Problem(build_machine(), DISCOUNTED, minimize=cf.AlmostSure("cost")),
}


@pytest.fixture(scope="module")
def solutions():
    return {name: cf.solve(problem) for name, problem in PROBLEMS.items()}


@pytest.mark.parametrize("name", PROBLEMS)
def test_envelopes_close_the_default_gap(solutions, name, tmp_path):
    solution = solutions[name]
    assert (solution.status, solution.rtol) == ("optimal", 1e-2 if "smooth" in name else 1e-3)
    assert isinstance(solution.certificate, EnvelopeCertificate)
    assert has_interval_policy(solution.policy)
    cf.save(solution, tmp_path / "solution.cmdp")
    assert cf.verify(cf.load(tmp_path / "solution.cmdp")).faults == ()
    sampled = cf.simulate(solution.problem, solution.policy, episodes=50_000, rng=0)
    rows = zip(
        solution.problem._measures,
        [sampled.value, *sampled.achieved],
        solution.brackets,
        strict=True,
    )
    for measure, estimate, (low, high) in rows:
        if isinstance(measure, cf.AlmostSure):  # a sample may miss the worst path
            assert estimate.mean <= high
        else:
            assert low - 4 * estimate.stderr <= estimate.mean <= high + 4 * estimate.stderr


def test_a_constraint_that_another_implies_is_dropped(solutions):
    solution = solutions["implied cvar"]
    assert solution.certificate.is_kept.tolist() == [False, True]
    assert solution.multipliers[0] == 0 < solution.multipliers[1]


def test_forged_reductions_fail(solutions):
    implied, smooth = solutions["implied cvar"], solutions["smooth objective"]
    masses = smooth.certificate.tail_masses
    changes = [
        (implied, {"is_kept": np.array([True, False])}),
        (implied, {"is_kept": np.array([True])}),
        (implied, {"is_kept": [False, True]}),
        (smooth, {"tail_masses": None}),
        (smooth, {"tail_masses": masses / 100}),
        (smooth, {"tail_masses": masses + 1}),
        (smooth, {"tail_masses": np.linspace(0.01, 0.99, 40)}),
    ]
    forgeries = [replace(s, certificate=replace(s.certificate, **c)) for s, c in changes]
    assert [bool(cf.verify(forged)) for forged in forgeries] == [False] * len(forgeries)


def test_a_bracket_narrower_than_duality_proves_fails():
    problem = replace(PROBLEMS["implied cvar"], model=build_machine(600))
    solution = cf.solve(replace(problem, subject_to=problem.subject_to[1:]), rtol=1e-2)
    sampled = cf.simulate(solution.problem, solution.policy, episodes=50_000, rng=0).achieved[0]
    (low, high), gap = solution.brackets[1], solution.bound - solution.value
    assert low - 4 * sampled.stderr <= sampled.mean <= high + 4 * sampled.stderr
    assert high - low <= 5 * gap / solution.multipliers[0]
    assert cf.verify(solution).faults == ()
    narrow = np.array([solution.brackets[0], [high, high]])
    assert not cf.verify(replace(solution, _brackets=narrow))


def test_verify_checks_both_limits_of_a_range(solutions):
    solution = solutions["implied cvar"]
    problem = solution.problem
    low, high = cf.evaluate(replace(problem, maximize="cost"), solution.policy).brackets[0]
    limit = cf.Expected("cost", at_least=high + 0.1, at_most=high + 1)
    ranged = replace(problem, subject_to=[limit])
    brackets = np.array([solution.brackets[0, [0, 0]] + [0, 1], [low - 1, high + 0.5]])
    forged = replace(
        cf.solve(replace(ranged, subject_to=[replace(limit, at_least=0)])),
        problem=ranged,
        status="stopped",
        _policy=solution.policy,
        _occupancy=None,
        value=solution.value,
        achieved=brackets[1:, 1],
        _brackets=brackets,
    )
    assert any("constraint 0 is violated" in fault for fault in cf.verify(forged).faults)


def test_selected_tails_follow_the_distribution():
    spectrum = cf.Spectral("cost", [0.2, 0.6, 1, 1.4, 1.8]).spectrum
    for mass in 0.2, 0.8:
        sums = risk.Distribution(np.array([0.0, 1.0]), np.array([1 - mass, mass]))
        assert reduction.add_tail_mass([spectrum], np.empty(0), StopLoss(sums, 1)) == pytest.approx(
            mass
        )


def test_a_multiplier_proves_nothing_about_the_slack_of_an_almost_sure_limit():
    problem, tree = draw_problem(13, ["surely"])
    solution = cf.solve(problem, warm_start=[100.0])
    assert solution.certificate.envelopes[0].certificate.weights[1] != 0
    known = derive_brackets(problem, solution.certificate, solution.bound, solution.value)
    sums = enumerate_sums(tree, solution.policy)["cost"]
    worst_sum = sums._compute_risk(problem.subject_to[0], problem._get_tail_sign(1))
    assert_encloses(known[1], worst_sum)
    assert_encloses(solution.brackets[1], worst_sum)
