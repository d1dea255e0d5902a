"""The envelope engine against an LP over the history tree, and against each policy's own paths."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery, risk
from cmdpfast._backends import cpu
from cmdpfast._backends.envelope_sweep import PADDING, NodeTable
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._policies.interval_policy import IntervalPolicy, has_interval_policy
from cmdpfast._policies.policy import flatten_policy
from cmdpfast._risk.certificate import EnvelopeCertificate
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.relaxation import EnvelopeRelaxation
from envelope_problems import (
    DISCOUNTED,
    assert_encloses,
    assert_solves_history_tree,
    build_machine,
    build_problem,
    draw_problem,
)
from histories import is_enumerable


def list_cases(count, *kinds):
    """The arguments of the first `count` draws whose history trees are small enough."""
    cases = ((seed, *kinds) for seed in itertools.count())
    return list(itertools.islice((c for c in cases if is_enumerable(*draw_problem(*c))), count))


# A conflict that two passes prove together, and a jump in the value beside a second constraint.
REGRESSION_CASES = [(168, ["surely"]), (154, ["surely"])]


@pytest.mark.parametrize(
    "case", [*list_cases(60), *list_cases(40, ["surely"]), *REGRESSION_CASES], ids=str
)
def test_brackets_contain_the_optimum_of_the_history_tree(case):
    problem, tree = draw_problem(*case)
    assert_solves_history_tree(problem, tree)


@pytest.mark.parametrize("seed", range(20))
def test_a_majorant_is_nowhere_below_its_payoff(seed):
    rng = np.random.default_rng(seed)
    hinges, steps = (tuple(map(tuple, rng.normal(size=(3, 2)).tolist())) for _ in range(2))
    sign, offset, unit = rng.choice([-1, 1]), rng.normal(), 2.0 ** -rng.integers(4)
    payoff, levels = Payoff(0.3, -0.7, hinges, steps), np.linspace(-8, 8, 4001)
    sums = sign * levels + offset
    expected = 0.3 - 0.7 * sums + sum(c * (sums - h).clip(0) for h, c in hinges)
    expected += sum(height * (sums > position) for position, height in steps)
    last = round(8 / unit)
    nodes = payoff.compose_affine(sign, offset).compute_majorant(-last, last, unit)
    excess = np.interp(levels, np.arange(-last, last + 1) * unit, nodes) - expected
    assert excess.min() > -1e-12
    assert excess[[0, -1]] == pytest.approx(0, abs=1e-12)


PROBLEMS = {
    "stationary": build_problem(DISCOUNTED, cf.CVaR("spend", 0.9, at_most=0.8)),
    "chance": build_problem(DISCOUNTED, cf.Chance("spend", exceeds=1.1, at_most=0.3)),
    "finite": build_problem(cf.FiniteHorizon(10), cf.CVaR("spend", 0.7, at_most=2.1)),
    "almost sure": build_problem(DISCOUNTED, cf.AlmostSure("spend", at_most=1.3)),
    "lower tail": cf.Problem(build_machine(), DISCOUNTED, maximize=cf.CVaR("profit", 0.8)),
}


@pytest.fixture(scope="module", params=PROBLEMS)
def solution(request):
    return cf.solve(PROBLEMS[request.param])


@pytest.fixture(scope="module")
def simulation(solution):
    return cf.simulate(solution.problem, solution.policy, episodes=200_000, rng=1)


def test_the_default_gap_is_closed_by_an_interval_policy(solution):
    assert (solution.status, solution.rtol) == ("optimal", 1e-3)
    assert has_interval_policy(solution.policy)
    for limit, multiplier in zip(solution.problem.subject_to, solution.multipliers, strict=True):
        assert np.isnan(multiplier) if isinstance(limit, cf.AlmostSure) else multiplier > 0
    assert cf.verify(solution).faults == ()


def test_simulation_confirms_the_brackets(solution, simulation):
    estimates = [simulation.value, *simulation.achieved]
    for estimate, (low, high) in zip(estimates, solution.brackets, strict=True):
        assert low - 4 * estimate.stderr <= estimate.mean <= high + 4 * estimate.stderr


def test_evaluate_repeats_the_safe_ends_and_duality_narrows_the_others(solution):
    evaluation = cf.evaluate(solution.problem, solution.policy)
    assert evaluation.feasible
    expected = np.append(evaluation.value, evaluation.achieved)
    assert np.append(solution.value, solution.achieved) == pytest.approx(expected, rel=1e-9)
    assert_encloses(sorted([solution.value, solution.bound]), solution.brackets[0].mean())
    for outer, inner in zip(evaluation.brackets, solution.brackets, strict=True):
        assert outer[0] - 1e-9 <= inner[0] <= inner[1] <= outer[1] + 1e-9


def test_estimates_are_close_to_the_simulation(solution, simulation):
    problem = replace(solution.problem, maximize="profit")
    evaluation, expected = cf.evaluate(problem, solution.policy), simulation.returns["profit"]
    approximately = pytest.approx(expected.mean, abs=4 * expected.stderr + 1e-3 * expected.mean)
    assert evaluation.returns["profit"] == approximately
    assert (evaluation.occupancy @ problem.model.signals["profit"]).sum() == approximately
    assert evaluation.state_values @ problem.model.initial == approximately
    assert risk.moments(problem, solution.policy, "profit").mean == approximately


def test_estimates_stay_accurate_at_a_discount_near_one():
    """The costs shrink far below the spacing of the first step."""
    problem = build_problem(cf.Discounted(0.99), cf.CVaR("spend", 0.9, at_most=2))
    solution = cf.solve(problem, rtol=0.02)
    assert has_interval_policy(solution.policy)
    evaluation = cf.evaluate(problem, solution.policy)
    for estimate in (
        evaluation.returns["profit"],
        solution.occupancy @ problem.model.signals["profit"],
    ):
        assert evaluation.brackets[0] == pytest.approx(estimate, rel=3e-4)
    mean = risk.distribution(problem, solution.policy, "spend").mean
    assert mean == pytest.approx(evaluation.returns["spend"], rel=1e-3)
    assert cf.verify(solution)


@pytest.mark.parametrize("signal", ["spend", "profit"])
def test_a_distribution_brackets_the_sampled_one(solution, simulation, signal):
    distribution = risk.distribution(solution.problem, solution.policy, signal)
    sampled = risk.Distribution.of_samples(simulation.returns[signal].samples)
    threshold = sampled.mean * 0.77
    for name, arguments in {
        "cvar": {"level": 0.6, "tail": "lower"},
        "value_at_risk": {"level": 0.8},
        "chance": {"exceeds": threshold},
    }.items():
        low, high = getattr(distribution, f"bracket_{name}")(**arguments)
        expected = getattr(sampled, name)(**arguments)
        assert low - 0.01 <= expected <= high + 0.01
        assert getattr(distribution, name)(**arguments) == pytest.approx(expected, abs=0.03)
    down, up = (
        risk.distribution(solution.problem, solution.policy, signal, rounding=r)
        for r in ("down", "up")
    )
    for level in 0.2, 0.5, 0.9:
        assert (
            down.value_at_risk(level) - 0.01
            <= sampled.value_at_risk(level)
            <= up.value_at_risk(level) + 0.01
        )


def test_a_saved_solution_verifies_and_acts_alike(solution, tmp_path):
    cf.save(solution, tmp_path / "solution.cmdp")
    loaded = cf.load(tmp_path / "solution.cmdp")
    assert cf.verify(loaded).faults == ()
    first, second = (
        cf.simulate(s.problem, s.policy, episodes=500, rng=0) for s in (solution, loaded)
    )
    assert first.value.mean == second.value.mean


def test_the_table_describes_the_agent(solution):
    (_, policy, _), *_ = flatten_policy(solution.policy)
    table, model, rng = policy.to_frame(), policy.model, np.random.default_rng(0)
    signal, discount = policy.signals[0], solution.problem.criterion.discount
    is_stationary = "step" not in table
    for start in range(0, model.n_states, 3):
        agent, state, total = policy.start(), start, 0.0
        for step in range(10):
            if is_stationary:
                rows, name = table, f"{signal}_remaining"
                level = (table[f"{signal}_initial"][0] - total) / discount**step
            else:
                rows, name, level = table[table.step == step], signal, total
            is_inside = (rows[f"{name}_from"] <= level) & (level <= rows[f"{name}_below"])
            action = agent.act(state)
            assert action in rows[is_inside & (rows.state == state)].action.tolist()
            value = model.signals[signal][3 * state + action]
            agent.observe({signal: value})
            total += discount**step * value
            state = rng.choice(
                model.n_states, p=model.transitions[[3 * state + action]].toarray()[0]
            )


def test_a_discounted_cvar_has_a_small_stationary_policy():
    for _, policy, _ in flatten_policy(cf.solve(PROBLEMS["stationary"]).policy):
        assert isinstance(policy, IntervalPolicy)
        assert len(policy.to_frame()) <= 8 * policy.model.n_states


def test_forged_claims_fail(solution):
    certificate, first = solution.certificate, solution.certificate.envelopes[0]
    forged_covers = [
        (),
        (replace(first, unit=8 * first.unit),),
        (replace(first, unit=1e-300),),
        (replace(first, steps=1),),
        (replace(first, certificate=cf.Certificate(-first.certificate.weights)),),
    ]
    forgeries = [
        replace(solution, certificate=replace(certificate, envelopes=covers))
        for covers in forged_covers
    ]
    forgeries.append(replace(solution, bound=solution.value))
    if solution.problem.subject_to:
        forgeries.append(replace(solution, value=solution.brackets[0, 1]))
    assert [bool(cf.verify(forged)) for forged in forgeries] == [False] * len(forgeries)


def test_results_do_not_depend_on_the_thread_count():
    problem = replace(PROBLEMS["finite"], model=build_machine(3000))
    one, three = (cf.solve(problem, threads=threads, rtol=3e-3) for threads in (1, 3))
    assert isinstance(one.certificate, EnvelopeCertificate)
    assert (one.value, one.bound) == pytest.approx((three.value, three.bound), rel=1e-9)


def test_the_multiplier_is_the_slope_of_the_optimum():
    low, middle, high = (
        cf.solve(
            build_problem(cf.FiniteHorizon(20), cf.CVaR("cost", 0.8, at_most=limit)), rtol=1e-4
        )
        for limit in (10.05, 10.1, 10.15)
    )
    assert middle.multipliers[0] == pytest.approx((high.value - low.value) / 0.1, rel=0.25)


def test_an_infeasible_limit_reports_the_least_attainable_value():
    measure = cf.CVaR("cost", 0.9)
    least = cf.solve(cf.Problem(build_machine(), DISCOUNTED, minimize=measure))
    for limit in 0.99 * least.bound, 0.5 * least.bound:  # the means are feasible, and then not
        solution = cf.solve(build_problem(DISCOUNTED, replace(measure, at_most=limit)))
        assert solution.status == "infeasible"
        assert cf.verify(solution).faults == ()
        assert least.value * (1 - 3e-3) <= limit + solution.conflict.violation <= least.value


def test_a_mixture_with_a_stationary_policy_is_bracketed():
    problem = replace(PROBLEMS["stationary"], subject_to=[])
    solution, free = cf.solve(PROBLEMS["stationary"]), cf.solve(problem)
    mixed = cf.evaluate(problem, cf.MixedPolicy([0.5, 0.5], [solution.policy, free.policy]))
    assert mixed.brackets[0] == pytest.approx((solution.brackets[0] + free.value) / 2, rel=1e-4)


def test_a_policy_transfers_to_a_model_with_more_states():
    solution = cf.solve(PROBLEMS["stationary"])
    policy = cf.transfer_policy(solution.policy, build_machine(32), fallback=2)
    assert policy.start(0).act(31) == 2
    assert [policy.start(0).act(state) for state in range(30)] == [
        solution.policy.start(0).act(state) for state in range(30)
    ]


def test_a_limit_that_a_deterministic_sum_equals_is_met_by_rounding():
    problem = replace(gallery.two_state(), subject_to=[cf.CVaR("cost", 0.5, at_most=1)])
    solution = cf.solve(problem)
    assert solution.status == "optimal"
    assert cf.verify(solution).faults == ()


@pytest.mark.parametrize("seed", range(10))
def test_a_doubled_spacing_covers_a_decreasing_function_without_a_peak(seed):
    drops = np.random.default_rng(seed).exponential(size=40) ** 4
    values, spans = np.append(0, -drops.cumsum()), np.array([[0.0, 40]])
    fine = NodeTable(values, spans, 0, 0, 41, 0.0, 0.0)
    coarse = NodeTable(np.empty(23 + PADDING), np.empty((1, 2)), 0, -1, 23, 0.0, 0.0)
    cpu.double_spacing(SolveContext().backend.thread_pool, fine, coarse, 1.0, np.zeros(1, np.int32))
    chords = np.interp(np.arange(41), 2 * np.arange(-1, 22), coarse.values[:23])
    assert (chords >= values - 1e-9).all()
    assert (np.diff(coarse.values[:23]) <= 1e-9).all()


def test_a_chance_is_solved_where_the_largest_cost_is_optimal_without_a_limit():
    """After its horizon, the policy spends exactly the worst remainder."""
    problem = replace(gallery.tandem(16), criterion=cf.Discounted(0.8))
    limit = cf.Chance("energy", exceeds=0.4321, at_most=0.1)
    solution = cf.solve(replace(problem, subject_to=[limit]), rtol=1e-2)
    assert solution.status == "optimal"
    assert isinstance(solution.certificate, EnvelopeCertificate)
    assert cf.verify(solution).faults == ()


def test_an_almost_sure_bracket_exposes_a_policy_that_overspends():
    problem = PROBLEMS["almost sure"]
    (_, policy, _), *_ = flatten_policy(cf.solve(problem).policy)
    table = replace(policy.table, upper_ends=policy.table.upper_ends + 0.25)
    overspending = replace(policy, table=table)
    evaluation = cf.evaluate(problem, overspending)
    sums = cf.simulate(problem, overspending, episodes=2000, rng=0).returns["spend"].samples
    assert evaluation.feasible is False
    assert 1.3 < sums.max() <= evaluation.brackets[1, 1]


def test_a_policy_that_the_mean_bound_proves_optimal_needs_no_other_bound(monkeypatch):
    """Near a discount of 1, a CVaR limit costs little more than the same limit on the mean."""
    problem = build_problem(cf.Discounted(0.99), cf.CVaR("spend", 0.9, at_most=10))
    monkeypatch.setattr("cmdpfast._solvers.risk.envelope_search.POLISHING_WORK", 0)
    monkeypatch.delattr(EnvelopeRelaxation, "compute_bound")
    solution = cf.solve(problem, rtol=0.05)
    mean = cf.solve(replace(problem, subject_to=[cf.Expected("spend", at_most=10)]))
    assert solution.status == "optimal"
    assert solution.bound == pytest.approx(mean.value, rel=1e-6)
    assert 0 < solution.multipliers[0] < np.inf
    assert cf.verify(solution).faults == ()
