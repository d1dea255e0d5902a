"""Rows for `solve` and the functions that use its solution, by criterion and kind of constraint."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np

import cmdpfast as cf
from bench.features.ring_model import CRITERIA, LONG_HORIZON, count_effective_steps
from bench.features.rows import COPY, SWEEP, Baseline, Row, build_solve_baseline, is_close
from cmdpfast import duality, risk
from cmdpfast._policies.interval_policy import has_interval_policy

EXPECTED_STATE_COUNTS = {"Discounted": 5000, "Total": 2000, "Average": 1000, "FiniteHorizon": 2000}
RISK_STATE_COUNTS = {"Discounted": 40, "Total": 100, "FiniteHorizon": 300}
RISKS = "CVaR", "Chance", "AlmostSure", "Spectral"

PROBLEMS = {
    **{(criterion, "Expected"): states for criterion, states in EXPECTED_STATE_COUNTS.items()},
    ("Total", "Reach"): 1000,
    ("FiniteHorizon", "Reach"): 1000,
    **{
        (criterion, kind): states
        for criterion, states in RISK_STATE_COUNTS.items()
        for kind in RISKS
    },
}
"""Each criterion with each kind of constraint that it takes, and a medium number of states."""

SOLVED_ONLY = {
    **{(criterion, "no budget"): states for criterion, states in EXPECTED_STATE_COUNTS.items()},
    **{(criterion, "a CVaR objective"): states for criterion, states in RISK_STATE_COUNTS.items()},
    ("Discounted(0.99)", "CVaR"): 12,
    ("FiniteHorizon", "a budget a step"): 1000,
    ("100 steps", "a budget a step"): 500,
    (f"{LONG_HORIZON:,} steps", "Expected"): 100,
}

EPISODES = 5000


def build_backward_pass_baseline(criterion, kind):
    """One SciPy backward pass over every step, and every integer level of the toll."""
    steps = round(count_effective_steps(CRITERIA[criterion]))
    levels = 1 if not any(name in kind for name in RISKS) else round(1.2 * steps)
    if criterion in EXPECTED_STATE_COUNTS and criterion != "FiniteHorizon" and levels == 1:
        return SWEEP
    return Baseline(
        "a pass", lambda ring: lambda: [ring.sweep_with_scipy(levels).max() for _ in range(steps)]
    )


def is_certified(solution, _=None):
    return solution.status == "optimal" and cf.verify(solution)


def build_solve_row(problem, states, case="", **options):
    def check_solution(solution, ring):
        if not options:
            ring.solutions[problem] = solution
        return is_certified(solution)

    return Row(
        "solve",
        ", ".join(filter(None, [*problem, case])),
        lambda ring: partial(cf.solve, ring.problem(*problem), **options),
        check_solution,
        build_backward_pass_baseline(*problem),
        states,
    )


def bind_policy(function, problem, *arguments, **options):
    def prepare_call(ring):
        solution = ring.get_solution(*problem)
        return partial(function, solution.problem, solution.policy, *arguments, **options)

    return prepare_call


def compute_episode_length(criterion):
    if isinstance(criterion, cf.Discounted):
        return round(np.log(1e-9) / np.log(criterion.discount))
    return round(count_effective_steps(criterion))


def draw_random_numbers(steps):
    """One for each action and each outcome."""
    return np.random.default_rng(0).random((EPISODES, steps, 2))


def build_evaluation_rows(problem, states):
    steps = 100 if problem[0] == "Average" else None
    length = steps or compute_episode_length(CRITERIA[problem[0]])
    shared = {
        "case": ", ".join(problem),
        "baseline": build_backward_pass_baseline(*problem),
        "states": states,
    }

    def is_near_mean(sampled, ring):
        solution = ring.get_solution(*problem)
        value = solution.value
        if steps:  # the first steps' mean is not the long run's
            first = cf.Problem(ring.model, cf.FiniteHorizon(steps), maximize="reward")
            value = cf.evaluate(first, solution.policy).value / steps
        return abs(sampled.value.mean - value) <= 5 * sampled.value.stderr

    yield Row(
        "evaluate",
        prepare=bind_policy(cf.evaluate, problem),
        check=lambda result, ring: (
            result.feasible and is_close(result.value, ring.get_solution(*problem).value)
        ),
        **shared,
    )
    yield Row(
        "verify",
        prepare=lambda ring: partial(cf.verify, ring.get_solution(*problem)),
        check=lambda report, _: report,
        **shared,
    )
    yield Row(
        "simulate",
        prepare=bind_policy(cf.simulate, problem, episodes=EPISODES, rng=0, steps=steps),
        check=is_near_mean,
        **shared
        | {
            "baseline": Baseline(
                "its random numbers", lambda _: partial(draw_random_numbers, length)
            )
        },
    )


def read_evaluation(problem, policy):
    return attrgetter("returns", "state_values", "occupancy")(cf.evaluate(problem, policy))


def build_criterion_rows(criterion, states=1000):
    problem, one_solve = (criterion, "Expected"), build_solve_baseline(criterion)

    def build_row(names, prepare, is_correct, states=states):
        def check_result(result, ring):
            return is_correct(result, ring.get_solution(*problem))

        return Row(
            names,
            criterion,
            lambda ring: prepare(ring.get_solution(*problem)),
            check_result,
            one_solve,
            states,
        )

    yield build_row(
        "Evaluation.state_values Evaluation.returns Evaluation.occupancy Solution.occupancy",
        lambda s: partial(read_evaluation, s.problem, s.policy),
        lambda result, s: is_close(result[1] @ s.problem.model.initial, s.value),
    )
    if criterion == "Average":
        yield build_row(
            "Solution.mixing_time",
            lambda s: lambda: replace(s).mixing_time,
            lambda steps, _: 1 <= steps < np.inf,
        )
    yield build_row(
        "frontier",
        lambda s: partial(cf.frontier, s.problem, rtol=1e-4),
        lambda curve, s: is_close(curve.value_at(s.achieved[0]), s.value, 2e-4),
        states // 10,
    )
    yield build_row(
        "duality.dual_function",
        lambda s: partial(duality.dual_function, s.problem, s.multipliers),
        lambda dual, s: is_close(dual.value, s.value, 2e-6),
    )
    yield build_row(
        "duality.kkt_residuals",
        lambda s: partial(duality.kkt_residuals, s.problem, s.policy, s.multipliers),
        lambda residuals, s: residuals.largest <= 1e-5 * s.value,
    )
    yield build_row(
        "duality.attainable_range",
        lambda s: partial(duality.attainable_range, s.problem, "toll"),
        lambda ends, s: np.allclose(
            ends, [0, 3 * count_effective_steps(s.problem.criterion)], atol=1e-4
        ),
    )
    yield build_row(
        "duality.slater_margin",
        lambda s: partial(duality.slater_margin, s.problem),
        lambda slater, s: is_close(slater.margin, s.problem.subject_to[0].at_most, 1e-5),
    )
    if criterion in ("Discounted", "FiniteHorizon"):
        yield build_row(
            "duality.parametrisation_gap",
            lambda s: partial(duality.parametrisation_gap, s.problem, 1e-3),
            lambda gap, s: gap.lower < s.value <= gap.upper * (1 + 1e-6),
        )
    yield Row(
        "Conflict.explain Conflict.loosening Conflict.mended",
        f"{criterion}, with its solve",
        lambda ring: partial(relax_conflict, ring.problem(criterion, "a conflict")),
        lambda relaxed, _: cf.solve(relaxed).status == "optimal",
        one_solve,
        states // 2,
    )
    yield Row(
        "solve CoupledSolution.returns CoupledSolution.policies CoupledSolution.occupancy "
        "CoupledSolution.shares",
        f"{criterion}, weakly coupled",
        lambda ring: partial(solve_coupled, ring.build_coupled_problem(criterion)),
        is_certified,
        one_solve,
        states,
    )


def relax_conflict(problem):
    conflict = cf.solve(problem).conflict
    assert "toll" in conflict.explain()
    return conflict.mended()


def solve_coupled(problem):
    solution = cf.solve(problem)
    assert is_close(solution.returns["reward"].sum(), solution.value)
    assert len(solution.policies) == len(solution.occupancy) == len(solution.shares)
    return solution


def prepare_control(ring):
    solution = cf.solve(ring.build_coupled_problem("Discounted"))
    states = np.zeros(len(solution.problem.models), int)
    return lambda: solution.build_controller(hard=[]).act(states)


def build_distribution_rows(criterion, states):
    for kind in "Expected", "CVaR":
        problem = criterion, kind

        def has_mean(result, ring, problem=problem):
            solution = ring.get_solution(*problem)
            mean = cf.evaluate(solution.problem, solution.policy).returns["toll"]
            if has_interval_policy(solution.policy):  # both means are estimates from a grid
                return is_close(result.mean, mean, 1e-3)
            return is_close(result.mean, mean, 1e-6 if getattr(result, "exact", True) else 0.05)

        for function in risk.distribution, risk.moments:
            name, prepare = f"risk.{function.__name__}", bind_policy(function, problem, "toll")
            baseline = build_backward_pass_baseline(
                criterion, "CVaR" if function is risk.distribution else kind
            )
            yield Row(name, ", ".join(problem), prepare, has_mean, baseline, states)
    if criterion != "Total":
        almost_sure = criterion, "AlmostSure"
        yield Row(
            "risk.budget_table BudgetTable.policy",
            criterion,
            lambda ring: partial(compute_last_table_value, ring.problem(*almost_sure)),
            lambda value, ring: is_close(value, ring.get_solution(*almost_sure).value, 0.02),
            build_backward_pass_baseline(*almost_sure),
            states,
        )


def compute_last_table_value(problem):
    table = risk.budget_table(problem)
    assert table.policy(table.budgets[-1]).signals == ("toll",)
    return table.values[-1]


def measure_samples(samples):
    sums = risk.Distribution.of_samples(samples)
    assert sums.chance(exceeds=sums.value_at_risk(0.5)) <= 0.5 + 1e-9
    return sums.cvar(0.5), sums.spectral([0, 2]), cf.Estimate(samples).interval()


def prepare_warm_solve(ring):
    first = ring.get_solution()
    return partial(cf.solve, cf.with_budget(first.problem, 0, 8.4), warm_start=first)


def build_policies(model, probabilities):
    plain = cf.Policy(model, probabilities)
    phased = cf.TwoPhasePolicy(model, probabilities, np.full(model.n_states, 0.5), plain)
    timed = cf.TimedPolicy(model, np.array([probabilities] * 2))
    cf.MixedPolicy([0.5, 0.5], [plain, plain])
    return [policy.probabilities for policy in (plain, phased, timed)]


ROWS = [
    *(build_solve_row(*each) for each in (PROBLEMS | SOLVED_ONLY).items()),
    build_solve_row(("Discounted", "two budgets"), 1000, "vertex", vertex=True),
    *(
        build_solve_row((criterion, "Expected"), 15, "LP", method="lp")
        for criterion in EXPECTED_STATE_COUNTS
    ),
    Row(
        "CoupledSolution.build_controller Controller.act",
        "",
        prepare_control,
        lambda actions, ring: len(actions) == -(-ring.states // 100),
        build_solve_baseline(),
    ),
    Row(
        "solve", "Discounted, warm", prepare_warm_solve, is_certified, build_solve_baseline(), 5000
    ),
    *(row for each in PROBLEMS.items() for row in build_evaluation_rows(*each)),
    *(row for criterion in EXPECTED_STATE_COUNTS for row in build_criterion_rows(criterion)),
    *(row for each in RISK_STATE_COUNTS.items() for row in build_distribution_rows(*each)),
    Row(
        "frontier",
        "two budgets, 4 by 4",
        lambda ring: partial(cf.frontier, ring.problem(kind="two budgets"), (0, 1), grid=4),
        lambda grid, ring: is_close(
            grid.values[-1, -1], ring.get_solution(kind="no budget").value, 1e-4
        ),
        build_solve_baseline(kind="two budgets"),
        1000,
    ),
    Row(
        "Distribution.of_samples Distribution.chance Distribution.cvar Distribution.spectral "
        "Distribution.value_at_risk Estimate.interval",
        "and its measures",
        lambda ring: partial(measure_samples, ring.probabilities.ravel()),
        lambda result, ring: np.allclose(
            result[:2], np.sort(ring.probabilities, None)[2 * ring.pairs :].mean()
        ),
        Baseline("a sort", lambda ring: partial(np.sort, ring.probabilities, None)),
    ),
    Row(
        "Policy.probabilities TimedPolicy.probabilities TwoPhasePolicy.probabilities",
        "with making each kind of policy",
        lambda ring: partial(build_policies, ring.model, np.full(ring.pairs, 1 / 3)),
        lambda result, _: all(np.allclose(each, 1 / 3) for each in result),
        COPY,
    ),
]
