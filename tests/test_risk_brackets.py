"""Brackets of real-valued and discounted sums, against enumeration, closed forms and samples."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from matplotlib.figure import Figure
from scipy.stats import binom, norm

import cmdpfast as cf
from cmdpfast import plot, risk
from cmdpfast._backends import runtime
from cmdpfast._risk import projection, refinement, total_absorption
from cmdpfast._transforms.reach_flags import FlagProduct
from histories import ModelSpec, draw_model_spec

ROUNDOFF = 1e-9
RISK_RTOL, CHANCE_ATOL = 1e-3, 5e-3
SPECTRA = [0.5, 1.5], lambda level: 2 * level
TAILS = {"upper": "at_most", "lower": "at_least"}


def build_hazard_grid(side, *limits):
    """Cross a slippery grid in few steps. Entering a hazard cell costs 1."""
    hazard = np.random.default_rng(0).random(side * side) < 0.25
    hazard[[0, -1]] = False
    row, column, action = np.indices((side, side, 4)).reshape(3, -1)
    rows = (row[:, None] + [-1, 0, 1, 0]).clip(0, side - 1)
    successors = (rows * side + (column[:, None] + [0, 1, 0, -1]).clip(0, side - 1)).ravel()
    probabilities = (0.025 + 0.9 * np.eye(4))[action].ravel()
    model = cf.Model.from_pairs(
        sp.coo_array((probabilities, (np.arange(len(action)).repeat(4), successors))),
        state=row * side + column,
        action=action,
        signals={"steps": np.ones(len(action)), "cost": cf.per_outcome(1.0 * hazard[successors])},
        initial=0,
        terminal=side * side - 1,
    )
    return cf.Problem(model, cf.Discounted(0.99), minimize="steps", subject_to=limits)


def build_repeated_draw(criterion, costs, probabilities, stop_probability=0.0):
    """A problem and its only policy: each step has an independent cost, and may be the last."""
    outcomes = [
        (probability * weight, successor, {"cost": cost})
        for cost, probability in zip(costs, probabilities, strict=True)
        for successor, weight in enumerate([1 - stop_probability, stop_probability])
        if weight
    ]
    model = ModelSpec([(0, outcomes)], np.eye(2)[0], (1,)).build_model()
    return cf.Problem(model, criterion, minimize="cost"), cf.Policy(model, np.ones(model.n_pairs))


def evaluate_limit(problem, policy, limit):
    return cf.evaluate(replace(problem, subject_to=[limit]), policy)


def assert_encloses(bracket, expected, max_width=math.inf):
    low, high = bracket
    assert low - ROUNDOFF <= expected <= high + ROUNDOFF
    assert high - low <= max_width + ROUNDOFF


def assert_matches_exact(problem, policy, exact, signal="cost", rtol=RISK_RTOL):
    """Every bracket holds the exact measure, within the range of the sum and the accuracy."""
    result = risk.distribution(problem, policy, signal)
    min_cost, max_cost = exact.values[[0, -1]]
    scale = np.abs(exact.values) @ exact.probabilities
    assert result.mean == pytest.approx(exact.mean, abs=ROUNDOFF)
    assert min_cost - ROUNDOFF <= result.values[0] <= result.values[-1] <= max_cost + ROUNDOFF
    for tail, keyword in TAILS.items():
        for level in 0, 0.5, 0.9, 0.99:
            expected, quantile = exact.cvar(level, tail), exact.value_at_risk(level, tail)
            width = rtol * max(abs(expected), scale)
            assert_encloses(result.bracket_cvar(level, tail), expected, width)
            assert_encloses(result.bracket_value_at_risk(level, tail), quantile)
            for end in (
                *result.bracket_cvar(level, tail),
                *result.bracket_value_at_risk(level, tail),
            ):
                assert_encloses((min_cost, max_cost), end)
        for spectrum in SPECTRA:
            assert_encloses(result.bracket_spectral(spectrum, tail), exact.spectral(spectrum, tail))
        worst = max_cost if tail == "upper" else min_cost
        limits = [
            cf.CVaR(signal, 0.8, **{keyword: worst}),
            cf.AlmostSure(signal, **{keyword: worst}),
        ]
        limits.append(cf.Spectral(signal, SPECTRA[0], **{keyword: worst}))
        evaluation = cf.evaluate(replace(problem, subject_to=limits), policy)
        assert evaluation.feasible is True
        measures = exact.cvar(0.8, tail), worst, exact.spectral(SPECTRA[0], tail)
        for bracket, expected in zip(evaluation.brackets[1:], measures, strict=True):
            assert_encloses(bracket, expected, rtol * max(abs(expected), scale))
        assert evaluation.achieved[1] == pytest.approx(worst, abs=ROUNDOFF)
        assert np.array_equal(evaluation.achieved, evaluation.brackets[1:, int(tail == "upper")])
    for event in {"exceeds": exact.mean + 0.0123}, {"below": exact.mean - 0.0123}:
        assert_encloses(result.bracket_chance(**event), exact.chance(**event))
        evaluation = evaluate_limit(problem, policy, cf.Chance(signal, at_least=0, **event))
        assert_encloses(evaluation.brackets[1], exact.chance(**event))
        assert evaluation.achieved[0] == evaluation.brackets[1, 0]


def enumerate_sums(spec, criterion, list_actions, memory, signal="cost"):
    """The exact distribution. `list_actions(memory, step, state)`: (probability, pair, memory)."""
    paths = [(p, state, 0.0, memory) for state, p in enumerate(spec.initial) if p]
    finished = []
    for step in range(getattr(criterion, "steps", len(spec.initial))):
        finished += [path for path in paths if path[1] in spec.terminal]
        paths = [
            (
                mass * weight * p,
                successor,
                total + criterion.discount**step * signals[signal],
                (next_memory, signals),
            )
            for mass, state, total, past in paths
            if state not in spec.terminal
            for weight, pair, next_memory in list_actions(past, step, state)
            for p, successor, signals in spec.pairs[pair][1]
        ]
    masses, _, totals, _ = zip(*finished, *paths, strict=True)
    return risk.Distribution(totals, masses)


def draw_spec(rng, criterion, sign=1):
    min_cost = 0 if isinstance(criterion, cf.Total) else -1

    def draw_signals(rng):
        return {"reward": rng.uniform(1, 9), "cost": sign * rng.uniform(min_cost, 3)}

    is_acyclic = not isinstance(criterion, cf.FiniteHorizon)
    return draw_model_spec(rng, draw_signals, 7 if is_acyclic else 3, acyclic=is_acyclic)


def draw_policy(rng, spec, kind, criterion):
    """A random policy, and the same as arguments of `enumerate_sums`."""
    model = spec.build_model()
    weights = rng.random((7, model.n_pairs)) + 0.1
    tables = np.array([row / np.bincount(model.state, row)[model.state] for row in weights])
    first, second = (cf.Policy(model, table) for table in tables[:2])

    def list_actions(past, step, state):
        phase = past[0]
        phases = {phase: 1}
        if kind == "timed":
            phases = {step: 1}
        elif not phase and (kind == "two-phase" or (kind == "mixed" and not step)):
            phases = {0: 0.7, 1: 0.3}
        elif kind == "flagged" and state == 1:
            phases = {1: 1}
        pairs = np.flatnonzero(model.state == state)
        return [(w * tables[k, pair], pair, k) for k, w in phases.items() for pair in pairs]

    if kind == "flagged":
        inside = np.arange(model.n_states) == 1
        inner = FlagProduct(model, [inside]).model
        rows = np.concatenate([first._rows, second._rows])
        return cf.FlaggedPolicy(model, [inside], cf.Policy._from_rows(inner, rows)), list_actions
    if kind == "timed":
        return cf.TimedPolicy(model, tables[: criterion.steps]), list_actions
    return {
        "stationary": first,
        "mixed": cf.MixedPolicy([0.7, 0.3], [first, second]),
        "two-phase": cf.TwoPhasePolicy(model, tables[0], np.full(model.n_states, 0.3), second),
    }[kind], list_actions


CRITERIA = [cf.FiniteHorizon(5), cf.FiniteHorizon(5, 0.9), cf.Discounted(0.9), cf.Total()]
KINDS = "stationary", "mixed", "two-phase", "flagged", "timed"


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("criterion", "kind"),
    [(c, k) for c in CRITERIA for k in KINDS if k != "timed" or isinstance(c, cf.FiniteHorizon)],
    ids=str,
)
def test_brackets_enclose_enumerated_paths(criterion, kind, sign):
    rng = np.random.default_rng([KINDS.index(kind), sign + 1])
    spec = draw_spec(rng, criterion, sign)
    policy, list_actions = draw_policy(rng, spec, kind, criterion)
    problem = cf.Problem(policy.model, criterion, maximize="reward")
    assert_matches_exact(problem, policy, enumerate_sums(spec, criterion, list_actions, (0, None)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("criterion", CRITERIA[:3], ids=str)
@pytest.mark.usefixtures("rounding")
def test_running_cost_policy_brackets_enclose_enumerated_paths(criterion, seed):
    # Rounding gives a policy with a finite memory, whose distributions have a stated accuracy.
    spec = draw_spec(np.random.default_rng(seed), criterion)
    model = spec.build_model()
    problem = cf.Problem(model, criterion, minimize=cf.CVaR("cost", 0.8))
    solution = cf.solve(problem, rtol=3e-3)
    assert cf.verify(solution).faults == ()
    assert np.array_equal(solution.brackets, cf.evaluate(problem, solution.policy).brackets)
    policy = getattr(solution.policy, "components", [solution.policy])[0]
    assert isinstance(policy, cf.RunningCostPolicy)

    def list_actions(past, _, state):
        agent = copy.copy(past[0])
        agent.observe(past[1])
        return [(1, agent.act(state), agent)]

    reward_problem = cf.Problem(model, criterion, maximize="reward")
    for signal in "cost", "reward":
        exact = enumerate_sums(spec, criterion, list_actions, (policy.start(0), {}), signal)
        assert_matches_exact(reward_problem, policy, exact, signal)


@pytest.fixture(scope="module")
def hazard_solution():
    return cf.solve(build_hazard_grid(50, cf.Expected("cost", at_most=8.2)))


@pytest.fixture(scope="module")
def hazard_distribution(hazard_solution):
    return risk.distribution(hazard_solution.problem, hazard_solution.policy, "cost")


def test_discounted_distribution_matches_exact_mean_and_sampled_tail(
    hazard_solution, hazard_distribution
):
    problem, policy = hazard_solution.problem, hazard_solution.policy
    samples = cf.simulate(problem, policy, episodes=100_000, rng=0).achieved[0].samples
    sampled = risk.Distribution.of_samples(samples)
    assert hazard_distribution.mean == pytest.approx(8.2, rel=1e-9)
    assert hazard_distribution.cvar(0.9) == pytest.approx(sampled.cvar(0.9), rel=0.005)
    assert hazard_distribution.value_at_risk(0.9) == pytest.approx(
        sampled.value_at_risk(0.9), rel=0.005
    )
    assert hazard_distribution.chance(exceeds=12) == pytest.approx(
        sampled.chance(exceeds=12), abs=0.003
    )
    evaluation = evaluate_limit(
        problem, policy, cf.CVaR("cost", 0.9, at_most=1.04 * sampled.cvar(0.9))
    )
    assert evaluation.feasible is True
    assert evaluation.brackets[1] == pytest.approx([12.486] * 2, rel=RISK_RTOL)
    assert "{:.6g} to {:.6g}".format(*evaluation.brackets[1]) in str(evaluation)


def test_plot_labels_show_brackets(hazard_distribution):
    ax = plot.distribution(hazard_distribution, Figure().subplots(), level=0.9)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert "mean 8.2" in labels
    assert "VaR {:.4g} to {:.4g}".format(*hazard_distribution.bracket_value_at_risk(0.9)) in labels
    assert any(label.startswith("CVaR 12.4") for label in labels)


def build_uniform_sum():
    """Fair bits under the discount 1/2 add up to a uniform value on [0, 2]."""
    return build_repeated_draw(cf.Discounted(0.5), [0, 1], [0.5, 0.5])


def test_uniform_sum_matches_closed_form():
    result = risk.distribution(*build_uniform_sum(), "cost")
    for level in 0.5, 0.9, 0.99:
        assert_encloses(result.bracket_cvar(level), 1 + level, 2 * RISK_RTOL)
        assert_encloses(result.bracket_cvar(level, "lower"), 1 - level, RISK_RTOL)
        assert_encloses(result.bracket_value_at_risk(level), 2 * level, 0.02)
        assert_encloses(result.bracket_chance(below=2 * level), level, 0.01)
    assert_encloses(result.bracket_spectral(SPECTRA[1]), 4 / 3, RISK_RTOL)
    assert result.bracket_value_at_risk(0) == (0, 0)


@pytest.mark.parametrize(("rounding", "sign"), [("up", 1), ("down", -1)])
@pytest.mark.parametrize("unit", [None, 0.01])
def test_rounded_distribution_bounds_every_quantile(rounding, sign, unit):
    result = risk.distribution(*build_uniform_sum(), "cost", rounding=rounding, unit=unit)
    assert 0 <= result.values[0] < result.values[-1] <= 2
    for level in np.linspace(0.001, 0.999, 50):
        assert -ROUNDOFF <= sign * (result.value_at_risk(level) - 2 * level) <= 0.05


def test_rounded_distributions_are_close_under_a_discount_near_one():
    problem = build_hazard_grid(8)
    policy = cf.solve(problem).policy
    low, high = (
        risk.distribution(problem, policy, "cost", rounding=direction)
        for direction in ("down", "up")
    )
    mean = risk.moments(problem, policy, "cost").mean
    assert_encloses((low.mean, high.mean), mean, 0.01 * mean)
    assert_encloses(
        (low.cvar(0.9), high.cvar(0.9)), risk.distribution(problem, policy, "cost").cvar(0.9)
    )


@pytest.mark.parametrize(("offset", "expected"), [(1e-6, True), (-1e-6, False)])
def test_close_limit_is_refined_until_decided(offset, expected):
    problem, policy = build_repeated_draw(cf.Discounted(0.5), [0, np.pi], [0.5, 0.5])
    evaluation = evaluate_limit(problem, policy, cf.CVaR("cost", 0.9, at_most=1.9 * np.pi + offset))
    assert evaluation.feasible is expected


def test_limit_inside_the_finest_bracket_is_undecided(monkeypatch):
    monkeypatch.setattr(refinement, "MAX_WORK", 2**24)
    problem, policy = build_repeated_draw(cf.Discounted(0.9), [-1, 1], [0.5, 0.5])
    limit = cf.Chance("cost", exceeds=0, at_most=0.5)  # which holds with equality, by symmetry
    evaluation = evaluate_limit(problem, policy, limit)
    assert evaluation.feasible is None
    assert_encloses(evaluation.brackets[1], 0.5)
    assert str(evaluation).startswith("undecided")
    infeasible_problem = replace(problem, subject_to=[limit, cf.Expected("cost", at_least=1)])
    assert cf.evaluate(infeasible_problem, policy).feasible is False


@pytest.mark.parametrize("threshold", [0, 1])
def test_chance_resolves_an_atom_at_its_threshold(threshold):
    # The sum is 1 if only the first step has a cost, and two later costs add up to less than 1.
    problem, policy = build_repeated_draw(cf.Discounted(0.5), [0, 1], [0.9, 0.1], 0.5)
    zero_probability = 0.45 / 0.55
    expected = 0.1 * 0.5 * (1 - zero_probability) if threshold else 1 - zero_probability
    limit = cf.Chance("cost", exceeds=threshold, at_most=1.01 * expected)
    evaluation = evaluate_limit(problem, policy, limit)
    assert evaluation.feasible is True
    assert_encloses(evaluation.brackets[1], expected, CHANCE_ATOL)


def test_long_horizon_with_both_signs_matches_binomial():
    steps, costs = 1500, [-math.sqrt(2), math.pi]
    problem, policy = build_repeated_draw(cf.FiniteHorizon(steps), costs, [0.68, 0.32])
    counts = np.arange(steps + 1)
    exact = risk.Distribution(
        counts * costs[1] + counts[::-1] * costs[0], binom.pmf(counts, steps, 0.32)
    )
    result = risk.distribution(problem, policy, "cost")
    assert result.mean == pytest.approx(exact.mean)
    for tail in TAILS:
        expected = exact.cvar(0.95, tail)
        assert_encloses(result.bracket_cvar(0.95, tail), expected, RISK_RTOL * abs(expected))
    worst = evaluate_limit(problem, policy, cf.AlmostSure("cost", at_most=0))
    assert worst.brackets[1] == pytest.approx([steps * math.pi] * 2)


def test_discount_near_one_matches_normal_limit():
    # The sum is symmetric, with an excess kurtosis of -2e-3.
    problem, policy = build_repeated_draw(cf.Discounted(0.999), [0, 1], [0.5, 0.5])
    deviation = 0.5 / math.sqrt(1 - 0.999**2)
    expected = 500 + deviation * norm.pdf(norm.ppf(0.9)) / 0.1
    assert risk.distribution(problem, policy, "cost").cvar(0.9) == pytest.approx(
        expected, abs=0.03 * deviation
    )


@pytest.mark.parametrize("criterion", [cf.Total(), cf.Discounted(1 - 1e-8)], ids=str)
def test_geometric_number_of_real_amounts_matches_closed_form(criterion):
    costs, counts = [1, math.sqrt(2)], np.arange(120)
    problem, policy = build_repeated_draw(criterion, costs, [0.5, 0.5], 0.3)
    steps, large = (index.ravel() for index in np.meshgrid(counts + 1, counts))
    masses = 0.3 * 0.7 ** (steps - 1.0) * binom.pmf(large, steps, 0.5)
    exact = risk.Distribution(steps + large * (costs[1] - 1), masses)
    result = risk.distribution(problem, policy, "cost")
    for tail in TAILS:
        low, high = result.bracket_cvar(0.9, tail)
        expected = exact.cvar(0.9, tail)
        # The discount takes up to 1e-8 x steps^2 from the sum.
        assert_encloses(
            (low, high + 1e-5 * (criterion.discount < 1)),
            expected,
            RISK_RTOL * max(expected, exact.mean),
        )


def test_long_episodes_with_rare_amounts_fall_back_to_rounding(monkeypatch):
    monkeypatch.setattr(refinement, "MAX_WORK", 2**22)
    costs = [1, math.sqrt(2), math.pi]
    outcomes = [(1e-7, 1, {"cost": cost}) for cost in costs]
    model = ModelSpec(
        [(0, [(1 - 3e-7, 0, {"cost": 0}), *outcomes])], np.eye(2)[0], (1,)
    ).build_model()
    problem, policy = cf.Problem(model, cf.Total(), minimize="cost"), cf.Policy(model, [1])
    expected = risk.Distribution(costs, [1 / 3] * 3).cvar(0.5)
    result = risk.distribution(problem, policy, "cost")
    assert result.cvar(0.5) == pytest.approx(expected, abs=0.01)
    assert_encloses(result.bracket_cvar(0.5), expected, 0.01)
    evaluation = evaluate_limit(problem, policy, cf.CVaR("cost", 0.5, at_most=9))
    assert_encloses(evaluation.brackets[1], expected, 0.01)


def test_lower_tail_of_a_total_does_not_resolve_the_upper_tail(monkeypatch):
    monkeypatch.setattr(total_absorption, "MAX_TAIL_LENGTH", 200)
    problem, policy = build_repeated_draw(cf.Total(), [1], [1], 0.02)
    steps = np.arange(1, 3000)
    exact = risk.Distribution(steps, 0.02 * 0.98 ** (steps - 1))
    limits = [cf.CVaR("cost", 0.9, at_least=1), cf.AlmostSure("cost", at_least=1)]
    evaluation = cf.evaluate(replace(problem, subject_to=limits), policy)
    assert evaluation.achieved == pytest.approx([exact.cvar(0.9, "lower"), 1])


def test_sum_that_can_be_infinite_has_brackets():
    outcomes = [(0.05, 1, math.sqrt(2)), (0.5, 2, math.e), (0.45, 2, 1)]
    pairs = [(0, [(p, state, {"cost": cost}) for p, state, cost in outcomes])]
    model = ModelSpec([*pairs, (1, [(1, 1, {"cost": 1})])], np.eye(3)[0], (2,)).build_model()
    problem, policy = cf.Problem(model, cf.Total(), minimize="cost"), cf.Policy(model, [1, 1])
    result = risk.distribution(problem, policy, "cost")
    assert_encloses(result.bracket_value_at_risk(0.9), math.e, 0.01)
    assert result.bracket_cvar(0.9) == (math.inf, math.inf)


def test_rare_large_amount_does_not_coarsen_the_grid():
    costs, probabilities = [0, 1, 1e9], [0.5, 0.5 - 1e-12, 1e-12]
    problem, policy = build_repeated_draw(cf.Discounted(0.5), costs, probabilities)
    evaluation = evaluate_limit(problem, policy, cf.CVaR("cost", 0.9, at_most=2))
    assert_encloses(evaluation.brackets[1], 1.9 + 2e-3 / 0.1, 2 * RISK_RTOL)


def test_cell_limit_keeps_brackets_valid(monkeypatch):
    monkeypatch.setattr(projection, "MAX_CELLS", 200)
    result = risk.distribution(*build_uniform_sum(), "cost", unit=1e-3)
    assert len(result.values) < 300
    assert result.mean == pytest.approx(1)
    assert_encloses(result.bracket_cvar(0.9), 1.9)
    assert_encloses(result.bracket_chance(below=0.5), 0.25)


def test_projection_polls_for_cancellation(monkeypatch):
    steps, project_step = [], projection.project_step

    def record_step(*arguments):
        steps.append(arguments[1])
        return project_step(*arguments)

    def raise_interrupt(_):
        if len(steps) == 3:
            raise InterruptedError

    monkeypatch.setattr(projection, "project_step", record_step)
    monkeypatch.setattr(runtime.SolveContext, "check_interrupt", raise_interrupt)
    with pytest.raises(InterruptedError):
        risk.distribution(*build_uniform_sum(), "cost")
    assert steps[:3] == steps


def test_slack_limit_keeps_the_unconstrained_policy():
    unconstrained = cf.solve(build_hazard_grid(12))
    cvar = risk.distribution(unconstrained.problem, unconstrained.policy, "cost").cvar(0.9)
    solution = cf.solve(build_hazard_grid(12, cf.CVaR("cost", 0.9, at_most=1.01 * cvar)))
    assert isinstance(solution.policy, cf.Policy)
    assert solution.value == pytest.approx(unconstrained.value)
    assert np.array_equal(
        solution.brackets, cf.evaluate(solution.problem, solution.policy).brackets
    )
    assert "{:.6g} to {:.6g}".format(*solution.brackets[1]) in str(solution)
    assert cf.verify(solution).faults == ()


@pytest.mark.parametrize(
    "criterion", [cf.FiniteHorizon(3, 0.7), cf.FiniteHorizon(60, 0.7), cf.Discounted(0.8)], ids=str
)
@pytest.mark.usefixtures("rounding")
def test_running_cost_policy_under_another_criterion_matches_samples(criterion):
    limit = cf.CVaR("cost", 0.8, at_most=0.9)
    problem = replace(build_hazard_grid(5, limit), criterion=cf.Discounted(0.7))
    policy = cf.solve(replace(problem, minimize=cf.CVaR("cost", 0.8), subject_to=[])).policy
    assert isinstance(getattr(policy, "components", [policy])[0], cf.RunningCostPolicy)
    problem = replace(problem, criterion=criterion)
    sampled = cf.simulate(problem, policy, episodes=50_000, rng=0).achieved[0]
    low, high = cf.evaluate(problem, policy).brackets[1]
    assert_encloses((low - 4 * sampled.stderr, high + 4 * sampled.stderr), sampled.mean)
    result = risk.distribution(problem, policy, "cost")
    assert result.mean == pytest.approx(risk.moments(problem, policy, "cost").mean)
    assert (low, high) == pytest.approx([result.cvar(0.8)] * 2, rel=0.01)
