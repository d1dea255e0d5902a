"""Risk problems with closed-form solutions."""

import json
import os
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery, risk
from histories import ModelSpec

ONE_STEP = cf.FiniteHorizon(1)
ONE_STEP_CRITERIA = [ONE_STEP, cf.Discounted(0), cf.Total()]


def build_one_step_model(*actions):
    """One decision: each action is a reward and a list of (probability, cost)."""
    pairs = [(0, [(p, 1, {"reward": r, "cost": c}) for p, c in costs]) for r, costs in actions]
    return ModelSpec(pairs, np.array([1.0, 0]), (1,)).build_model()


def solve_and_verify(model, criterion, *constraints, rtol=1e-10):
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=constraints)
    solution = cf.solve(problem, rtol=rtol)
    assert cf.verify(solution).faults == ()
    return solution


def load_reference_cases():
    if "CMDPFAST_SHARED" not in os.environ:
        return [pytest.param(None, marks=pytest.mark.skip("CMDPFAST_SHARED is not set"))]
    entries = json.loads((Path(os.environ["CMDPFAST_SHARED"]) / "cases" / "risk.json").read_text())
    return [pytest.param(case, id=case["name"]) for case in entries["cases"]]


@pytest.mark.parametrize("case", load_reference_cases())
def test_reference_case(case):
    signals = {"reward": case["reward"], "cost": case["cost"]}
    model = cf.Model.from_arrays(
        case["P"], order="state-action-next", signals=signals, initial=case["initial"]
    )
    horizon, parameters = cf.FiniteHorizon(case["horizon"]), case["parameters"]
    if case["kind"] == "min_cvar":
        problem = cf.Problem(model, horizon, minimize=cf.CVaR("cost", parameters["alpha"]))
        solution = cf.solve(problem, rtol=1e-10)
    elif case["kind"] == "cvar":
        solution = solve_and_verify(
            model, horizon, cf.CVaR("cost", parameters["alpha"], at_most=parameters["beta"])
        )
    elif case["kind"] == "chance":
        limit = cf.Chance("cost", exceeds=parameters["threshold"], at_most=parameters["delta"])
        solution = solve_and_verify(model, horizon, limit)
        union_solution = solve_and_verify(
            model, horizon, risk.union_bound("cost", horizon, at_most=parameters["delta"])
        )
        assert union_solution.value == pytest.approx(case["union_bound_optimum"], rel=1e-9)
    else:
        solution = solve_and_verify(
            model, horizon, cf.AlmostSure("cost", at_most=parameters["budget"])
        )
        expected = np.array(case["optimum_by_budget"], float)[: parameters["budget"] + 1]
        assert risk.budget_table(solution.problem).values == pytest.approx(
            expected, 1e-9, nan_ok=True
        )
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(float(Fraction(case["optimum_fraction"])), rel=1e-9)
    assert solution.achieved.sum() == pytest.approx(
        case.get("constraint_value_at_optimum", 0), 1e-9
    )


@pytest.mark.parametrize("criterion", ONE_STEP_CRITERIA, ids=repr)
@pytest.mark.parametrize("unit", [1, 0.01, 1e-9, 1e9, np.pi])
def test_kinds_of_risk(criterion, unit):
    model = build_one_step_model((0, [(1, 0)]), (1, [(0.9, 0), (0.1, 10 * unit)]))
    limits = {
        cf.Expected("cost", at_most=unit): (1, None),
        cf.CVaR("cost", 0.8, at_most=2.5 * unit): (0.5, 0.2 / unit),
        cf.Chance("cost", exceeds=5 * unit, at_most=0.02): (0.2, 10),
        cf.AlmostSure("cost", at_most=5 * unit): (0, np.nan),
    }
    for limit, (value, multiplier) in limits.items():
        solution = solve_and_verify(model, criterion, limit)
        assert (solution.status, solution.value) == ("optimal", pytest.approx(value, abs=1e-9))
        assert multiplier is None or solution.multipliers == pytest.approx(
            [multiplier], nan_ok=True
        )


@pytest.mark.parametrize("criterion", ONE_STEP_CRITERIA, ids=repr)
def test_outcomes_that_share_a_successor_keep_their_own_costs(criterion):
    model = build_one_step_model((0, [(0.5, 0), (0.5, 10)]))
    assert cf.solve(cf.Problem(model, criterion, minimize=cf.CVaR("cost", 0.5))).value == 10


@pytest.mark.parametrize("criterion", ONE_STEP_CRITERIA, ids=repr)
def test_safe_or_risky(criterion):
    model = build_one_step_model((-1, [(1, 0)]), (0, [(1, 1)]))
    solution = solve_and_verify(model, criterion, cf.CVaR("cost", 0.5, at_most=0.5))
    assert solution.value == pytest.approx(-0.75)
    assert solution.occupancy.ravel() == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize("criterion", ONE_STEP_CRITERIA, ids=repr)
def test_two_local_optima(criterion):
    actions = [(reward, [(1, cost)]) for reward, cost in [(0, 0), (1, 2), (5, 4)]]
    solution = solve_and_verify(
        build_one_step_model(*actions), criterion, cf.CVaR("cost", 0.5, at_most=2)
    )
    assert (solution.value, solution.bound) == pytest.approx((1.25, 1.25))
    # Without the third action the other local optimum is global, and the value is discontinuous.
    for limit, value in [(2, 1), (1.999, 0.49975)]:
        solution = solve_and_verify(
            build_one_step_model(*actions[:2]), criterion, cf.CVaR("cost", 0.5, at_most=limit)
        )
        assert solution.value == pytest.approx(value)


def test_even_mixture_of_local_optima_is_infeasible():
    model = build_one_step_model(
        *[(reward, [(1, cost)]) for reward, cost in [(0, 0), (1, 2), (5, 4)]]
    )
    problem = solve_and_verify(model, ONE_STEP, cf.CVaR("cost", 0.5, at_most=2)).problem
    mixed = cf.evaluate(problem, cf.Policy(model, [0.375, 0.5, 0.125]))
    assert (mixed.achieved[0], mixed.feasible) == (pytest.approx(2.5), False)


def test_chance_optimum_is_three_times_the_union_bound_optimum():
    pairs = [(0, [(1, 0, {"reward": x, "cost": x})]) for x in (0, 1)]
    model, horizon = ModelSpec(pairs, np.ones(1)).build_model(), cf.FiniteHorizon(3)
    union = risk.union_bound("cost", horizon, at_most=0.1)
    assert solve_and_verify(model, horizon, union).value == pytest.approx(0.1)
    assert solve_and_verify(
        model, horizon, cf.Chance("cost", exceeds=0, at_most=0.1)
    ).value == pytest.approx(0.3)
    assert risk.union_bound("cost", cf.Discounted(0.5), at_most=0.1, until=2).at_most == 0.025


@pytest.mark.parametrize(("penalty", "value"), [(0, 1), (40, 0.6), (100, 0), (None, 0)])
def test_finite_penalty_admits_a_risky_action(penalty, value):
    def build_signals(reward, cost):
        return {"reward": reward, "cost": cost}

    last = [(0.99, 2, build_signals(0, 0)), (0.01, 2, build_signals(0, 2))]
    pairs = [(0, [(1, 2, build_signals(0, 0))]), (0, [(1, 1, build_signals(1, 0))]), (1, last)]
    model, limit = (
        ModelSpec(pairs, np.eye(3)[0], (2,)).build_model(),
        cf.AlmostSure("cost", at_most=1),
    )
    problem = cf.Problem(model, cf.FiniteHorizon(2), maximize="reward", subject_to=[limit])
    assert risk.budget_table(problem, penalty=penalty).values[-1] == pytest.approx(value, abs=1e-9)


def test_the_two_state_model_under_each_risk():
    model, half = gallery.two_state().model, cf.Discounted(0.5)
    almost_sure = solve_and_verify(model, half, cf.AlmostSure("cost", at_most=1.2), rtol=1e-6)
    assert almost_sure.value <= 9 / 8 <= almost_sure.bound <= almost_sure.value * (1 + 1e-6)
    tail = solve_and_verify(model, half, cf.CVaR("cost", 0.5, at_most=1.2), rtol=1e-4)
    assert tail.status == "optimal"
    assert tail.bound >= 1.150084
    assert tail.value <= 1.150261
    short = solve_and_verify(model, cf.FiniteHorizon(4), cf.CVaR("cost", 0.5, at_most=2.5))
    assert short.value == pytest.approx(2.125)


def test_a_random_model_with_floored_costs():
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(10), size=(10, 3))
    signals = {"reward": rng.random((10, 3)), "cost": np.floor(4 * rng.random((10, 3)))}
    model = cf.Model.from_arrays(
        transitions, order="state-action-next", signals=signals, initial=np.full(10, 0.1)
    )
    solution = solve_and_verify(model, cf.FiniteHorizon(4), cf.CVaR("cost", 0.5, at_most=5.5))
    assert solution.value == pytest.approx(2.8225, abs=5e-5)


def test_gaussian_cvar_is_no_bound_either_way():
    problem = gallery.two_state()
    result = risk.moments(problem, cf.solve(problem).policy, "cost")
    assert (result.mean, result.variance) == pytest.approx((1.2, 0.096))
    assert result.gaussian_cvar(0.9) == pytest.approx(1.743762, abs=1e-6)
    rare = cf.Problem(
        build_one_step_model((0, [(0.99, 0), (0.01, 10)])), ONE_STEP, maximize="reward"
    )
    policy = cf.Policy(rare.model, [1])
    assert risk.moments(rare, policy, "cost").gaussian_cvar(0.99) == pytest.approx(
        2.751855, abs=1e-6
    )
    assert risk.distribution(rare, policy, "cost").cvar(0.99) == pytest.approx(10)


def test_a_smooth_spectrum_and_its_steps():
    uniform = risk.Distribution([0, 1, 2, 3], [0.25] * 4)
    assert uniform.spectral(lambda u: 2 * u) == pytest.approx(2.125, rel=1e-12)
    assert uniform.spectral([0.5, 1.5]) == pytest.approx(2)
    assert uniform.spectral(lambda u: 10.0 * (u >= 0.9)) == pytest.approx(3)
    assert uniform.spectral(lambda u: 2 * u, "lower") == pytest.approx(0.875)
    assert [uniform.value_at_risk(level) for level in (0, 0.5, 0.51, 0.75, 0.99)] == [0, 1, 2, 2, 3]
    assert uniform.value_at_risk(0.6, "lower") == 1
    assert (uniform.chance(exceeds=1), uniform.chance(below=1)) == (0.5, 0.25)


def test_a_limit_on_a_smooth_spectrum_brackets_its_optimum():
    # Taking the risk with probability p has a spectral risk of 1 - (1 - p)^2.
    model = build_one_step_model((0, [(1, 0)]), (1, [(1, 1)]))
    solution = solve_and_verify(
        model, ONE_STEP, cf.Spectral("cost", lambda u: 2 * u, at_most=0.64), rtol=None
    )
    assert (solution.status, solution.rtol) == ("optimal", 0.01)
    assert solution.value <= 0.4 <= solution.bound
    assert solution.achieved == pytest.approx([1 - (1 - solution.value) ** 2])


@pytest.mark.parametrize("criterion", ONE_STEP_CRITERIA, ids=repr)
def test_rare_large_cost_needs_few_levels(criterion):
    model = build_one_step_model((0, [(1, 1)]), (1, [(1 - 1e-9, 0), (1e-9, 1e9)]))
    solution = solve_and_verify(model, criterion, cf.CVaR("cost", 0.9, at_most=5.5), rtol=1e-9)
    assert solution.value == pytest.approx(0.45 / (1 - 1e-9), rel=1e-8)
    assert solve_and_verify(model, criterion, cf.AlmostSure("cost", at_most=5)).value == 0


def test_underflowing_probability_violates_almost_sure_limit():
    def build_signals(reward, cost):
        return {"reward": reward, "cost": cost}

    risky_outcomes = [(1 - 1e-12, 0, build_signals(1, 0)), (1e-12, 0, build_signals(1, 1))]
    model = ModelSpec([(0, risky_outcomes)], np.ones(1)).build_model()
    solution = solve_and_verify(model, cf.FiniteHorizon(40), cf.AlmostSure("cost", at_most=39))
    assert (solution.status, solution.conflict.violation) == ("infeasible", pytest.approx(1))
    assert cf.evaluate(solution.problem, cf.Policy(model, [1])).achieved == [40]


def test_decimal_costs_sum_exactly_to_the_limit():
    pairs = [(0, [(1, 0, {"reward": x, "cost": x / 10})]) for x in (0, 1)]
    model, horizon = ModelSpec(pairs, np.ones(1)).build_model(), cf.FiniteHorizon(5)
    for limit in (
        cf.AlmostSure("cost", at_most=0.3),
        cf.CVaR("cost", at_most=0.3),
        cf.Chance("cost", exceeds=0.3, at_most=0),
    ):
        solution = solve_and_verify(model, horizon, limit)
        assert solution.value == pytest.approx(3)
        sampled = cf.simulate(solution.problem, solution.policy, episodes=9, rng=0)
        assert sampled.achieved[0].mean == pytest.approx(solution.achieved[0])


def test_zero_cost_limit_under_a_discount():
    pairs = [(0, [(1, 0, {"reward": 1 + x, "cost": x})]) for x in (0, 1)]
    model = ModelSpec(pairs, np.ones(1)).build_model()
    for limit in (cf.AlmostSure("cost", at_most=0), cf.Chance("cost", exceeds=0, at_most=0)):
        solution = solve_and_verify(model, cf.Discounted(0.9), limit, rtol=None)
        assert (solution.status, solution.value) == ("optimal", pytest.approx(10))


def test_loops_under_total():
    work, idle = ({"reward": x, "cost": x} for x in (1, 0))
    model = ModelSpec([(0, [(1, 0, work)]), (0, [(1, 0, idle)])], np.ones(1)).build_model()
    assert solve_and_verify(
        model, cf.Total(), cf.AlmostSure("cost", at_most=3.5)
    ).value == pytest.approx(3)
    capped = solve_and_verify(model, cf.Total(), cf.CVaR("cost", 0.9, at_most=3.5), rtol=1e-6)
    assert capped.value == pytest.approx(3.05, rel=1e-6)
    sampled = cf.simulate(capped.problem, capped.policy, episodes=20_000, rng=0)
    assert abs(sampled.value.mean - 3.05) < 4 * sampled.value.stderr
    assert (
        solve_and_verify(model, cf.Total(), cf.Chance("cost", exceeds=3, at_most=0.1)).status
        == "unbounded"
    )
    nonterminating = cf.evaluate(capped.problem, cf.Policy(model, [1, 0]))
    assert (nonterminating.achieved[0], nonterminating.feasible) == (np.inf, False)


def test_a_geometric_sum_under_total():
    retry_outcomes = [(0.5, 0, {"cost": 1}), (0.5, 1, {"cost": 1})]
    model = ModelSpec([(0, retry_outcomes)], np.eye(2)[0], (1,)).build_model()
    problem = cf.Problem(model, cf.Total(), minimize=cf.CVaR("cost", 0.875))
    solution = cf.solve(problem)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(5))
    result = risk.distribution(problem, solution.policy, "cost")
    assert result.probabilities[:30] == pytest.approx(0.5 ** result.values[:30], rel=1e-9)
    assert risk.moments(problem, solution.policy, "cost").variance == pytest.approx(2)
    assert evaluate_worst_case(model, solution.policy) == np.inf


def evaluate_worst_case(model, policy):
    return cf.evaluate(cf.Problem(model, cf.Total(), minimize=cf.AlmostSure("cost")), policy).value


def test_improper_policy_at_one_threshold_does_not_affect_others():
    wait, go = [(1, 0, {"reward": -1, "cost": 0})], [(1, 1, {"reward": -1, "cost": 2})]
    model = ModelSpec([(0, wait), (0, go)], np.eye(2)[0], (1,)).build_model()
    assert solve_and_verify(
        model, cf.Total(), cf.CVaR("cost", 0.9, at_most=3)
    ).value == pytest.approx(-1)


@pytest.mark.parametrize("criterion", ONE_STEP_CRITERIA, ids=repr)
def test_conflict_reports_minimum_violation(criterion):
    model = build_one_step_model((0, [(0.5, 0), (0.5, 8)]), (1, [(1, 6)]))
    for limit in (cf.CVaR("cost", 0.5, at_most=1), cf.AlmostSure("cost", at_most=1)):
        solution = solve_and_verify(model, criterion, cf.Expected("reward", at_most=5), limit)
        conflict = solution.conflict
        assert (conflict.violation, conflict.constraints) == (pytest.approx(5), (limit,))
        assert cf.evaluate(solution.problem, conflict.policy).achieved[1] == pytest.approx(6)
        assert limit.name in str(solution)


def build_model(*pairs, terminal=()):
    """Each pair is a state, and outcomes of (probability, next state, reward, cost)."""
    entries = [(s, [(p, t, {"reward": r, "cost": c}) for p, t, r, c in o]) for s, *o in pairs]
    states = 1 + max(t for _, outcomes in entries for _, t, _ in outcomes)
    return ModelSpec(entries, np.eye(states)[0], terminal).build_model()


def build_penalty_table(model, criterion, penalty, **limit):
    limits = [cf.AlmostSure("cost", **limit)]
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=limits)
    return risk.budget_table(problem, penalty=penalty)


@pytest.mark.parametrize(("sign", "name"), [(1, "at_most"), (-1, "at_least")])
def test_penalty_applies_to_either_tail(sign, name):
    model = build_model((0, (1, 0, 1, sign)))
    table = build_penalty_table(model, cf.FiniteHorizon(3), 10, **{name: 3 * sign})
    assert table.budgets == pytest.approx(sign * np.arange(4))
    assert table.values == pytest.approx([-30, -19, -8, 3])


def test_a_penalty_takes_final_values_as_a_step():
    criterion = cf.FiniteHorizon(2, final={"reward": [100], "cost": [1]})
    table = build_penalty_table(build_model((0, (1, 0, 1, 1))), criterion, 10, at_most=3)
    assert table.values == pytest.approx([-30, -19, -8, 102])


def test_discounted_penalty_applies_to_all_later_steps():
    table = build_penalty_table(
        build_model((0, (1, 0, 1, 1))), cf.Discounted(0.5), 1e6, at_most=0.5
    )
    assert table.values[-1] == pytest.approx(-2e6, rel=1e-9)


def test_unbounded_worst_case_objective_is_rejected():
    retry, direct, idle = (0, (0.5, 0, 0, 1), (0.5, 1, 0, 1)), (0, (1, 1, 0, 7)), (0, (1, 0, 0, 0))

    def minimize_worst_case(*pairs, must_end=False):
        model, criterion = build_model(*pairs, terminal=(1,)), cf.Total(must_end=must_end)
        return cf.solve(cf.Problem(model, criterion, minimize=cf.AlmostSure("cost"))).value

    assert (
        minimize_worst_case(retry, direct)
        == minimize_worst_case(retry, direct, idle, must_end=True)
        == 7
    )
    assert minimize_worst_case(retry, idle) == 0
    with pytest.raises(ValueError, match="infinite under every policy"):
        minimize_worst_case(retry)
    with pytest.raises(ValueError, match="infinite under every policy"):
        minimize_worst_case(retry, idle, must_end=True)


def test_a_slack_limit_does_not_slow_an_evaluation():
    model = build_model((0, (0.5, 0, 0, 1), (0.5, 1, 0, 1)), terminal=(1,))
    limits = [cf.CVaR("cost", 0.5, at_most=1e12)]
    problem = cf.Problem(model, cf.Total(), maximize="reward", subject_to=limits)
    assert cf.evaluate(problem, cf.Policy(model, np.ones(model.n_pairs))).achieved == pytest.approx(
        [3]
    )


def test_a_distribution_with_too_long_a_tail_is_refused():
    rare = 1e-6
    start, loop = (
        (0, (1 - rare, 2, 0, 1), (rare, 1, 0, 1)),
        (1, (1 - rare, 1, 0, 1), (rare, 2, 0, 1)),
    )
    model = build_model(start, loop, terminal=(2,))
    problem = cf.Problem(model, cf.Total(), maximize="reward")
    with pytest.raises(ValueError, match="tail length"):
        risk.distribution(problem, cf.Policy(model, np.ones(model.n_pairs)), "cost")


@pytest.mark.parametrize("criterion", [cf.FiniteHorizon(2), cf.Total()], ids=repr)
def test_a_policy_is_exact_on_another_lattice(criterion):
    whole, cents = (
        build_model((0, (0.5, 1, 0, a), (0.5, 1, 0, b)), terminal=(1,))
        for a, b in [(1, 2), (1.37, 2.2)]
    )
    policy = cf.solve(cf.Problem(whole, criterion, minimize=cf.CVaR("cost", 0.5))).policy
    result = risk.distribution(cf.Problem(cents, criterion, maximize="reward"), policy, "cost")
    assert result.exact
    assert result.values == pytest.approx([1.37, 2.2])


@pytest.mark.parametrize(
    ("criterion", "unit", "message"),
    [
        (cf.FiniteHorizon(10), 1e-30, "unit must be at least"),
        (cf.Total(), 1e-30, "unit must be at least"),
        (cf.FiniteHorizon(10**7), None, "steps, over the limit"),
        (cf.FiniteHorizon(10**7, 0.9), None, "steps, over the limit"),
    ],
)
def test_a_distribution_past_the_limits_is_refused(criterion, unit, message):
    model = build_model((0, (0.5, 0, 0, 1), (0.5, 1, 0, 1)), terminal=(1,))
    problem = cf.Problem(model, criterion, maximize="reward")
    with pytest.raises(ValueError, match=message):
        risk.distribution(problem, cf.Policy(model, np.ones(model.n_pairs)), "cost", unit=unit)


def test_a_table_has_no_policy_for_an_infinitely_strict_budget():
    table = build_penalty_table(
        build_model((0, (1, 0, 1, 1))), cf.FiniteHorizon(3), None, at_most=3
    )
    with pytest.raises(cf.NoPolicyError):
        table.policy(-np.inf)


@pytest.mark.parametrize("criterion", [*ONE_STEP_CRITERIA, cf.Discounted(0.9)], ids=str)
@pytest.mark.parametrize(("gain", "rtol"), [(1, 1e-2), (1e-4, None)])
@pytest.mark.parametrize("budget", [0.5, 5])
def test_multiplier_is_accurate_when_risk_cost_is_below_the_gap(criterion, gain, rtol, budget):
    # The risky action with probability p gives reward p * gain, CVaR 10 p and mean cost p.
    model = build_one_step_model((1000, [(1, 0)]), (1000 + gain, [(0.9, 0), (0.1, 10)]))
    solution = solve_and_verify(
        model, criterion, cf.CVaR("cost", level=0.9, at_most=budget), rtol=rtol
    )
    assert solution.multipliers == pytest.approx([gain / 10], rel=1e-3)
    assert not cf.verify(replace(solution, multipliers=-solution.multipliers))


@pytest.mark.parametrize("criterion", [*ONE_STEP_CRITERIA, cf.Discounted(0.9)], ids=str)
def test_multiplier_is_accurate_when_objective_is_near_its_mean(criterion):
    # The risky action with probability p gives reward p, CVaR 1000 + 10 p and mean 1000 + p.
    model = build_one_step_model((0, [(1, 1000)]), (1, [(0.9, 1000), (0.1, 1010)]))
    floor = cf.Expected("reward", at_least=0.5)
    problem = cf.Problem(model, criterion, minimize=cf.CVaR("cost", 0.9), subject_to=[floor])
    solution = cf.solve(problem, rtol=1e-2)
    assert (solution.status, solution.bound) == ("optimal", pytest.approx(1000.5))
    assert solution.multipliers == pytest.approx([10], rel=1e-2)
    assert cf.verify(solution).faults == ()


@pytest.mark.parametrize("criterion", [*ONE_STEP_CRITERIA, cf.Discounted(0.9)], ids=str)
@pytest.mark.usefixtures("rounding")  # envelopes improve on that bound
def test_a_bound_from_the_means_is_recomputed(criterion):
    model = build_one_step_model((1000, [(1, 0)]), (1001, [(0.9, 0), (0.1, 10)]))
    solution = solve_and_verify(
        model, criterion, cf.CVaR("cost", level=0.9, at_most=0.5), rtol=1e-2
    )
    certificate = solution.certificate
    assert type(certificate) is cf.Certificate
    assert (solution.value, solution.bound) == pytest.approx((1000.05, 1000.5), abs=0.05)
    for candidate in (
        certificate,
        replace(certificate, values=certificate.values - 0.4),
        replace(certificate, weights=certificate.weights * [1, 0.1]),
        replace(certificate, weights=certificate.weights * [1, -1]),
    ):
        forged = replace(solution, bound=1000.4, certificate=candidate)
        assert any("proves only the bound" in fault for fault in cf.verify(forged).faults)


def build_one_state_model(*actions):
    """The same choice at every step; each action is a reward and a cost."""
    return ModelSpec(
        [(0, [(1, 0, {"reward": r, "cost": c})]) for r, c in actions], np.ones(1)
    ).build_model()


@pytest.mark.parametrize("criterion", [cf.Discounted(0.9), cf.FiniteHorizon(10, 0.9)], ids=str)
@pytest.mark.parametrize("kind", [cf.AlmostSure, cf.CVaR])
@pytest.mark.parametrize("cost", [1, 2])
def test_a_limit_that_equals_the_least_or_the_greatest_sum(criterion, kind, cost):
    exact_sum = cost * (1 - 0.9 ** getattr(criterion, "steps", np.inf)) / 0.1
    solution = solve_and_verify(
        build_one_state_model((1, 1), (2, 2)), criterion, kind("cost", at_most=exact_sum), rtol=None
    )
    assert solution.status == "optimal"
    assert (solution.value, *solution.achieved) == pytest.approx((exact_sum, exact_sum), rel=1e-9)
