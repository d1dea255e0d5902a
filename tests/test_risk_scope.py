"""Ranges, limits that admit no excess, flags of signals, and risks of sums that are not tracked."""

from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import risk
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._risk.certificate import EnvelopeCertificate, RiskCertificate
from cmdpfast._solvers.risk.envelope_search import EnvelopeSearch
from cmdpfast._solvers.risk.solver import RiskSolver
from envelope_problems import (
    DISCOUNTED,
    assert_brackets_enclose_paths,
    assert_encloses,
    build_problem,
    draw_problem,
    enumerate_sums,
)
from histories import ModelSpec


@pytest.fixture
def no_rounding(monkeypatch):
    """Only the proof that a limit with no excess is infeasible may use a grid."""
    monkeypatch.setattr(RiskSolver, "_search_grids", lambda _: pytest.fail("searched by rounding"))


def draw_sums(seed):
    """A problem with no limits, its tree, and each sum under a policy that is partly cautious."""
    problem, tree = draw_problem(seed)
    free = cf.Problem(problem.model, problem.criterion, maximize="reward")
    policies = [cf.solve(p).policy for p in (free, replace(free, maximize=None, minimize="cost"))]
    mixed = cf.MixedPolicy([0.3, 0.7], policies)
    return free, tree, {name: risk.distribution(free, mixed, name) for name in ("cost", "wear")}


def assert_matches_tree(problem, tree, oracle_limits=None):
    """The tree takes `oracle_limits` instead, which have one limit each."""
    solution = cf.solve(problem, rtol=1e-2)
    optimum = tree.compute_optimum(replace(problem, subject_to=oracle_limits or problem.subject_to))
    assert solution.status == ("infeasible" if optimum is None else "optimal")
    assert cf.verify(solution).faults == ()
    if optimum is not None:
        assert_encloses(sorted([solution.value, solution.bound]), optimum)
    if optimum is not None and has_interval_policy(solution.policy):
        assert_brackets_enclose_paths(solution, tree)
    return solution


def limit_cvar(sums, signal="cost"):
    return cf.CVaR(signal, 0.6, at_most=sums[signal].cvar(0.6) + 0.0123)


@pytest.mark.usefixtures("no_rounding")
@pytest.mark.parametrize("seed", range(12))
def test_a_range_matches_the_history_tree(seed):
    free, tree, sums = draw_sums(seed)
    low, high = sums["wear"].mean + np.array([[-0.1, 0.01], [-0.01, 0.1], [0.1, 0.2]][seed % 3])
    cvar, limits = limit_cvar(sums), {"at_least": low, "at_most": high}
    sides = [cf.Expected("wear", **{name: limit}) for name, limit in limits.items()]
    problem = replace(free, subject_to=[cf.Expected("wear", **limits), cvar])
    assert_matches_tree(problem, tree, [*sides, cvar])


@pytest.mark.usefixtures("no_rounding")
@pytest.mark.parametrize("kind", ["zero chance", "two worst cases", "worst case and chance"])
@pytest.mark.parametrize("seed", range(10))
def test_limits_on_the_worst_case_match_the_history_tree(seed, kind):
    free, tree, sums = draw_sums(seed)
    median, high = (sums["cost"].value_at_risk(level) + 0.0123 for level in (0.4, 0.9))
    worst_case, chance = cf.AlmostSure("cost", at_most=high), sums["cost"].chance(exceeds=median)
    limits = {
        "zero chance": [cf.Chance("cost", exceeds=high, at_most=0)],
        "two worst cases": [replace(worst_case, at_most=high + 0.3), worst_case],
        "worst case and chance": [
            worst_case,
            cf.Chance("cost", exceeds=median, at_most=chance + 0.01),
        ],
    }
    assert_matches_tree(replace(free, subject_to=limits[kind]), tree)


def list_event_seeds(count):
    """Finite horizons in which the wear is never negative."""
    problems = ((seed, draw_problem(seed)[0]) for seed in range(4 * count))
    return [
        seed
        for seed, problem in problems
        if isinstance(problem.criterion, cf.FiniteHorizon)
        and problem.model._signals["wear"].compute_range()[0] == 0
    ][:count]


@pytest.mark.usefixtures("no_rounding")
@pytest.mark.parametrize("kind", ["alone", "with cvar", "objective"])
@pytest.mark.parametrize("seed", list_event_seeds(10))
def test_a_chance_of_any_wear_matches_the_history_tree(seed, kind):
    free, tree, sums = draw_sums(seed)
    event = cf.Chance("wear", exceeds=0)
    least = tree.compute_optimum(replace(free, maximize=None, minimize=event))
    limit = replace(event, at_most=np.clip(least + [0.05, 0.2, -0.05][seed % 3], 0, 1))
    changes = {
        "alone": {"subject_to": [limit]},
        "with cvar": {"subject_to": [limit, limit_cvar(sums)]},
        "objective": {"maximize": None, "minimize": event, "subject_to": [limit_cvar(sums)]},
    }
    solution = assert_matches_tree(replace(free, **changes[kind]), tree)
    if kind == "alone" and solution.status == "optimal":
        assert solution.brackets[:, 0].tolist() == solution.brackets[:, 1].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_risks_of_two_sums_match_the_history_tree(seed):
    free, tree, sums = draw_sums(seed)
    wear = limit_cvar(sums, "wear")
    wear = replace(wear, at_most=wear.at_most + [0, 1, 2][seed % 3])
    assert_matches_tree(replace(free, subject_to=[limit_cvar(sums), wear]), tree)


@pytest.mark.parametrize("seed", range(20))
def test_brackets_of_an_untracked_sum_enclose_its_paths(seed):
    free, tree, sums = draw_sums(seed)
    objective = cf.CVaR("wear", 0.7)
    policy = cf.solve(replace(free, maximize=None, minimize=objective), rtol=1e-2).policy
    exact, threshold = enumerate_sums(tree, policy)["cost"], sums["cost"].mean + 0.0123
    distribution = risk.distribution(free, policy, "cost")
    for name, arguments in [
        ("cvar", {"level": 0.8}),
        ("cvar", {"level": 0.3, "tail": "lower"}),
        ("spectral", {"spectrum": [0.5, 1.5]}),
        ("chance", {"exceeds": threshold}),
        ("chance", {"below": threshold}),
    ]:
        bracket = getattr(distribution, f"bracket_{name}")(**arguments)
        assert_encloses(bracket, getattr(exact, name)(**arguments))


SPEND_CVAR, FINITE = cf.CVaR("spend", 0.9, at_most=0.8), cf.FiniteHorizon(10)
PROBLEMS = {
    "range": build_problem(DISCOUNTED, SPEND_CVAR, cf.Expected("cost", at_least=4, at_most=4.5)),
    "zero chance": build_problem(DISCOUNTED, cf.Chance("spend", exceeds=1.3, at_most=0)),
    "slack sum": build_problem(DISCOUNTED, SPEND_CVAR, cf.CVaR("profit", 0.3, at_least=0.3)),
    "opposite tail": build_problem(DISCOUNTED, SPEND_CVAR, cf.CVaR("spend", 0.1, at_least=0.01)),
    "flag": build_problem(FINITE, cf.Chance("spend", exceeds=0, at_most=0.4)),
    "flag and cvar": build_problem(
        FINITE, cf.Chance("spend", exceeds=0, at_most=0.4), cf.CVaR("spend", 0.5, at_most=1.5)
    ),
}


@pytest.fixture(scope="module", params=PROBLEMS)
def solution(request):
    return cf.solve(PROBLEMS[request.param], rtol=3e-3)


def test_no_grid_is_needed(solution, tmp_path):
    assert solution.status == "optimal"
    is_rounded = type(solution.certificate) is RiskCertificate
    assert not is_rounded
    cf.save(solution, tmp_path / "solution.cmdp")
    assert cf.verify(cf.load(tmp_path / "solution.cmdp")).faults == ()
    sampled = cf.simulate(solution.problem, solution.policy, episodes=50_000, rng=0)
    estimates = [sampled.value, *sampled.achieved]
    for estimate, (low, high) in zip(estimates, solution.brackets, strict=True):
        assert low - 4 * estimate.stderr <= estimate.mean <= high + 4 * estimate.stderr


def test_tampered_results_fail(solution):
    problem, certificate = solution.problem, solution.certificate
    first, *others = problem.subject_to
    relaxed = replace(first, at_most=1.5 * first.at_most + 0.1)
    forgeries = [
        replace(solution, bound=solution.value - 1e-3),
        replace(solution, achieved=solution.achieved - 0.01),
        replace(solution, problem=replace(problem, subject_to=[relaxed, *others])),
    ]
    if isinstance(certificate, EnvelopeCertificate):
        forgeries += [
            replace(solution, certificate=replace(certificate, is_kept=is_kept))
            for is_kept in [np.zeros_like(certificate.is_kept), ~certificate.is_kept]
        ]
    assert [bool(cf.verify(forged)) for forged in forgeries] == [False] * len(forgeries)


def test_a_certificate_cannot_keep_risks_of_two_sums():
    solution = cf.solve(PROBLEMS["slack sum"], rtol=1e-2)
    assert solution.certificate.is_kept.tolist() == [True, False]
    certificate = replace(solution.certificate, is_kept=None)
    assert not cf.verify(replace(solution, certificate=certificate))


def test_a_conflict_in_the_units_of_the_sum_proves_nothing_about_a_chance():
    problem = build_problem(DISCOUNTED, cf.AlmostSure("cost", at_most=1.3))
    solution = cf.solve(problem)
    assert isinstance(solution.certificate, EnvelopeCertificate)
    assert solution.conflict.violation > 1
    limits = (cf.Chance("cost", exceeds=1.3, at_most=0),)
    conflict = replace(solution.conflict, constraints=limits)
    forged = replace(solution, problem=replace(problem, subject_to=limits), conflict=conflict)
    assert any("proves a violation of only" in fault for fault in cf.verify(forged).faults)


def test_a_violation_in_the_units_of_the_sum_is_not_minimized(monkeypatch):
    """The conflict comes from a grid, so phase one must stop at its first negative bound."""
    bounds, process_leaf = [], EnvelopeSearch._process_leaf

    def record_and_process(search, *arguments):
        if not search.relaxation.objective:
            bounds.append(search.bound)
        return process_leaf(search, *arguments)

    monkeypatch.setattr(EnvelopeSearch, "_process_leaf", record_and_process)
    pairs = [
        (0, [(1, 2, 0.9)]),
        (0, [(0.75, 1, -0.25), (0.25, 1, np.pi / 5)]),
        (1, [(1, 2, -0.1)]),
        (1, [(1, 2, -1.2)]),
    ]
    pairs = [(s, [(p, end, {"cost": c}) for p, end, c in outcomes]) for s, outcomes in pairs]
    model = ModelSpec(pairs, np.array([0.5, 0.5, 0]), (2,)).build_model()
    limits = cf.Chance("cost", below=-0.22, at_most=0), cf.Expected("cost", at_most=0.2)
    solution = cf.solve(cf.Problem(model, cf.Discounted(0.3), maximize="cost", subject_to=limits))
    assert (solution.status, cf.verify(solution).faults) == ("infeasible", ())
    assert min(bounds) >= 0


def test_a_policy_with_a_signal_flag_needs_observations():
    policy = cf.solve(PROBLEMS["flag"]).policy
    assert policy.signals == ("spend",)
    assert "entered_spend" in policy.to_frame()
    agent = policy.start(0)
    agent.act(0)
    with pytest.raises(ValueError, match=r"agent\.observe"):
        agent.act(0)


def test_an_equality_is_met_exactly():
    limits = cf.CVaR("spend", 0.9, at_most=1.5), cf.Expected("cost", equal_to=3)
    solution = cf.solve(build_problem(cf.FiniteHorizon(5), *limits))
    assert (solution.status, solution.achieved[1]) == ("optimal", pytest.approx(3, rel=1e-9))


def test_a_threshold_that_a_likely_sum_equals_is_resolved():
    """The second action has a sum of exactly 1, which is within the limit. The third exceeds it."""
    signals = {"reward": [0, 1, 3, 0], "cost": [0, 1, 2, 0]}
    pairs = {"state": [0, 0, 0, 1], "action": [0, 1, 2, 0], "signals": signals}
    model = cf.Model.from_pairs([[0, 1]] * 4, **pairs, initial=0)
    limit = cf.Chance("cost", exceeds=1, at_most=0.1)
    problem = cf.Problem(model, cf.Discounted(0.9), maximize="reward", subject_to=[limit])
    solution = cf.solve(problem)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(1.2, rel=1e-3))
