"""Running, checking and limiting the solutions of risk problems."""

import itertools
import logging
import pickle
import time
import tracemalloc
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.features.ring_model import get_benchmark_model
from cmdpfast import gallery, risk
from cmdpfast._backends import envelope_sweep, runtime
from cmdpfast._backends.jit import augmented_sweep
from cmdpfast._core import deadline
from cmdpfast._risk import projection
from cmdpfast._risk.envelope import backward, forward
from cmdpfast._solvers.risk import (
    branch_and_bound,
    envelope_search,
    grids,
    product_search,
    solver,
    timed_search,
)
from cmdpfast._transforms.augmentation import size_limits

CLIFF_MODEL = gallery.cliff_walk(3, 5, slip=0.02).model
CRITERIA = [cf.FiniteHorizon(12), cf.Discounted(0.95), cf.Total()]


def build_cliff_problem(criterion, *constraints):
    limits = constraints or [cf.CVaR("cost", 0.8, at_most=1.5)]
    return cf.Problem(CLIFF_MODEL, criterion, maximize="reward", subject_to=limits)


@pytest.fixture(scope="module", params=CRITERIA, ids=repr)
def solution(request):
    return cf.solve(build_cliff_problem(request.param))


def test_agent_rollouts_attain_the_cvar_limit(solution):
    rng, dynamics, criterion = (
        np.random.default_rng(0),
        CLIFF_MODEL._dynamics,
        solution.problem.criterion,
    )
    costs, sums = CLIFF_MODEL._signals["cost"].outcomes, []
    for _ in range(1500):
        agent, state, total = solution.policy.start(rng), CLIFF_MODEL.initial.argmax(), 0
        for step in range(getattr(criterion, "steps", 60)):
            row = dynamics.state_ptr[state] + CLIFF_MODEL.action_labels.index(agent.act(state))
            entries = np.arange(*dynamics.row_ptr[row : row + 2])
            entry = entries[dynamics.probabilities[entries].cumsum().searchsorted(rng.random())]
            agent.observe({"cost": np.float32(costs[entry])})
            state = dynamics.successors[entry]
            total += getattr(criterion, "discount", 1) ** step * costs[entry]
            if CLIFF_MODEL.terminal[state]:
                break
        sums.append(total)
    assert solution.multipliers[0] > 0
    assert risk.Distribution.of_samples(sums).cvar(0.8) == pytest.approx(1.5, abs=0.2)


def test_agent_requires_observed_costs(solution):
    agent = solution.policy.start(0)
    agent.act(10)
    with pytest.raises(ValueError, match=r"call agent.observe\(\{'cost': value\}\)"):
        agent.act(5)
    agent.observe({"cost": np.nan})
    with pytest.raises(ValueError, match="NaN"):
        agent.act(5)
    agent.observe({"cost": 1e300, "note": "ignored"})
    assert agent.act(5) in CLIFF_MODEL.action_labels


def test_a_pickled_solution_verifies(solution):
    assert cf.verify(pickle.loads(pickle.dumps(solution)))


@pytest.fixture(params=["rounding", "envelopes"])
def engine(request):
    if request.param == "rounding":
        request.getfixturevalue("rounding")
    return request.param


@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
@pytest.mark.usefixtures("rounding")  # the occupancy of an interval policy is an estimate
def test_the_occupancy_gives_the_value(criterion):
    solution = cf.solve(build_cliff_problem(criterion), rtol=1e-2)
    assert (solution.occupancy @ CLIFF_MODEL.signals["reward"]).sum() == pytest.approx(
        solution.value
    )


@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
@pytest.mark.usefixtures("rounding")
def test_forged_claims_fail(criterion):
    # The tolerance is tight enough that the bound from the mean alone does not close the gap.
    solution = cf.solve(
        build_cliff_problem(criterion), rtol=3e-3 if criterion == CRITERIA[1] else None
    )
    assert cf.verify(solution)
    certificate = solution.certificate
    grid = replace(certificate.grid, reach=(0.0, 0.0))
    forgeries = [
        replace(solution, bound=solution.value - 0.5),
        replace(solution, achieved=solution.achieved - 0.1),
        replace(solution, certificate=replace(certificate, covers=certificate.covers[1:])),
        replace(solution, certificate=replace(certificate, grid=grid)),
        replace(solution, certificate=cf.Certificate(certificate.weights)),
        replace(
            solution,
            problem=build_cliff_problem(
                solution.problem.criterion, cf.CVaR("cost", 0.8, at_most=3)
            ),
        ),
    ]
    assert [bool(cf.verify(forged)) for forged in forgeries] == [False] * len(forgeries)


def test_a_grid_has_its_own_tolerance_and_shows_its_gap():
    solution = cf.solve(build_cliff_problem(cf.Discounted(0.95)))
    assert (solution.status, solution.rtol) == ("optimal", 0.001)
    assert f"gap {solution.gap:.1e}" in str(solution)
    assert solution.brackets[1, 0] < solution.brackets[1, 1] == solution.achieved[0]
    assert cf.solve(build_cliff_problem(cf.FiniteHorizon(12))).rtol == 1e-6


def test_result_is_independent_of_thread_count():
    base = gallery.terrain(2500).model
    signals = {"reward": base.signals["harvest"], "cost": np.rint(6 * base.signals["hazard0"])}
    model = cf.Model.from_pairs(
        base._dynamics.matrix,
        state=base.state,
        action=base.action,
        signals=signals,
        initial=base.initial,
    )
    limit = cf.CVaR("cost", 0.8, at_most=50)
    problem = cf.Problem(model, cf.FiniteHorizon(16), maximize="reward", subject_to=[limit])
    one, three = (cf.solve(problem, threads=threads) for threads in (1, 3))
    assert (one.status, one.bound, one.rounds) == ("optimal", three.bound, three.rounds)
    assert one.rounds <= 25


@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
def test_time_limit_returns_a_valid_solution(criterion):
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        stopped = cf.solve(build_cliff_problem(criterion), time_limit=0)
    assert stopped.bound >= cf.solve(build_cliff_problem(criterion)).value
    assert cf.verify(stopped)


def test_budget_table_matches_solve_at_every_budget():
    def build_problem(budget):
        return build_cliff_problem(cf.FiniteHorizon(6), cf.AlmostSure("cost", at_most=budget))

    table = risk.budget_table(build_problem(7))
    assert table.budgets.tolist() == list(range(7))  # six steps cannot cost more
    for budget, value in zip(table.budgets, table.values, strict=True):
        assert cf.solve(build_problem(budget)).value == pytest.approx(value, nan_ok=True)
        if np.isnan(value):
            with pytest.raises(cf.NoPolicyError):
                table.policy(budget)
        else:
            exact = cf.evaluate(build_problem(budget), table.policy(budget + 0.5))
            assert (exact.feasible, exact.value) == (True, pytest.approx(value))
    assert np.isnan(table.values).sum() == 5


def test_discounted_table_is_feasible_and_near_optimal():
    problem = replace(gallery.two_state(), subject_to=[cf.AlmostSure("cost", at_most=2)])
    table = risk.budget_table(problem)
    exact = cf.evaluate(problem, table.policy(1.2))
    assert exact.achieved[0] <= 1.2
    assert 9 / 8 * 0.99 <= exact.value <= 9 / 8


def test_signals_that_change_with_time_and_budgets_for_each_step():
    multipliers = cf.per_step([[0, 3], [0, 1], [0, 2]])
    signals = {"reward": [0, 1], "cost": multipliers}
    model = cf.Model.from_pairs([[1], [1]], state=[0, 0], action=[0, 1], signals=signals, initial=0)
    limits = [cf.AlmostSure("cost", at_most=4), cf.Expected("reward", step=1, at_most=0.25)]
    problem = cf.Problem(model, cf.FiniteHorizon(3), maximize="reward", subject_to=limits)
    assert cf.solve(problem).value == pytest.approx(1.25)


@pytest.mark.parametrize("criterion", [cf.FiniteHorizon(100), cf.Total()], ids=repr)
def test_a_huge_augmentation_is_refused_before_it_is_allocated(criterion):
    states = 10_000
    ring = sp.csr_array((np.ones(states), np.roll(np.arange(states), -1), np.arange(states + 1)))
    costs = np.concatenate([np.arange(states) * 3 + 1, np.full(states, 30_001)])
    model = cf.Model.from_pairs(
        sp.vstack([ring, ring]),
        state=np.tile(np.arange(states), 2),
        action=np.arange(2).repeat(states),
        signals={"reward": np.arange(2).repeat(states), "cost": costs},
        initial=0,
        terminal=states - 1,
    )
    limit = cf.CVaR("cost", at_most=2e8 if criterion == cf.Total() else 1e6)
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=[limit])
    cf.solve(build_cliff_problem(criterion))  # so that imports are not counted
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"levels in each of 10,000 states, and .* GiB.*rtol=1e-2"):
        cf.solve(problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # the mean relaxation comes first


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build_cliff_problem(cf.Average()), "is not supported with Average"),
        (lambda: cf.CVaR("cost", 95), "for the worst 5% it is 0.95"),
        (lambda: cf.CVaR("cost", at_least=0, at_most=1), "one limit"),
        (lambda: cf.AlmostSure("cost", equal_to=1), "one limit"),
        (lambda: cf.Chance("cost", at_most=0.1), "exactly one of exceeds= and below="),
        (lambda: cf.Chance("cost", exceeds=1, at_most=5), "must be a probability"),
        (lambda: cf.Spectral("cost", [1.5, 0.5]), "must be nondecreasing"),
        (lambda: cf.Spectral("cost", [0.25, 0.75]), "integrate to 1, not 0.5"),
        (lambda: cf.Spectral("cost", lambda u: np.inf if u == 1 else 1), "finite"),
        (lambda: cf.Spectral("cost", {1: 1}), r"levels in \[0, 1\)"),
        (
            lambda: build_cliff_problem(cf.Total(), cf.CVaR("price", at_most=1)),
            "unknown signal 'price'",
        ),
        (
            lambda: cf.solve(build_cliff_problem(cf.Total(), cf.CVaR("cost", at_least=1))),
            "if a cycle can add to the sum",
        ),
        (lambda: cf.solve(build_cliff_problem(cf.Discounted(1 - 1e-9))), "steps, over the limit"),
        (lambda: risk.union_bound("cost", cf.Discounted(0.9), at_most=0.1), "until="),
        (lambda: risk.budget_table(build_cliff_problem(cf.FiniteHorizon(3))), "one AlmostSure"),
        (
            lambda: risk.budget_table(
                build_cliff_problem(cf.FiniteHorizon(3), cf.AlmostSure("cost", at_most=1)),
                penalty=1,
            ),
            "at least 100",
        ),
    ],
)
def test_invalid_arguments_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_slack_limit_needs_no_grid(monkeypatch):
    monkeypatch.setattr(grids.GridSelector, "build_initial_grid", pytest.fail)
    for criterion in CRITERIA:
        solution = cf.solve(build_cliff_problem(criterion, cf.CVaR("cost", 0.8, at_most=50)))
        assert (solution.status, solution.multipliers[0]) == ("optimal", 0)
        assert cf.verify(solution).faults == ()


def test_total_refuses_a_signal_of_both_signs():
    model = cf.Model.from_pairs(
        [[1], [1]], state=[0, 0], action=[0, 1], signals={"x": [1, -1]}, initial=0
    )
    with pytest.raises(ValueError, match="takes both signs"):
        cf.Problem(model, cf.Total(), minimize=cf.CVaR("x"))


def test_a_model_without_the_policys_signal_is_refused(solution):
    reward_only_model = cf.Model.from_pairs(
        CLIFF_MODEL._dynamics.matrix,
        state=CLIFF_MODEL.state,
        action=CLIFF_MODEL.action,
        signals={"reward": CLIFF_MODEL.signals["reward"]},
        initial=0,
    )
    with pytest.raises(ValueError, match="sum of 'cost', which is not a signal of this model"):
        cf.evaluate(
            cf.Problem(reward_only_model, solution.problem.criterion, maximize="reward"),
            solution.policy,
        )


@pytest.mark.parametrize("kind", [cf.CVaR, cf.AlmostSure])
def test_no_limit_at_all_under_total(kind):
    solution = cf.solve(build_cliff_problem(cf.Total(), kind("cost", at_most=np.inf)))
    unconstrained = cf.solve(cf.Problem(CLIFF_MODEL, cf.Total(), maximize="reward"))
    assert solution.value == pytest.approx(unconstrained.value)
    assert cf.verify(solution).faults == ()
    assert "optimal" in str(solution)


def test_unbounded_worst_case_is_infeasible_with_little_work():
    solution = cf.solve(build_cliff_problem(cf.Total(), cf.AlmostSure("cost", at_most=8)))
    assert (solution.status, solution.conflict.policy) == ("infeasible", None)
    assert "or more" in str(solution)
    assert solution.work < 1e6


def test_a_few_solves_bound_every_threshold_under_total():
    model = gallery.cliff_walk(8, 16, slip=0.1).model
    limit = cf.CVaR("cost", 0.9, at_most=30)
    solution = cf.solve(cf.Problem(model, cf.Total(), maximize="reward", subject_to=[limit]))
    assert (solution.status, solution.achieved[0]) == ("optimal", pytest.approx(30))
    assert len(solution.certificate.covers) <= 8  # of 31 thresholds
    assert cf.verify(solution).faults == ()


@pytest.mark.usefixtures("rounding")
def test_finer_grid_reuses_previous_multipliers():
    problem = get_benchmark_model(12).problem("Discounted(0.99)", "CVaR")
    solution = cf.solve(problem, rtol=1e-2)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    assert solution.rounds <= 9


@pytest.mark.usefixtures("rounding")
def test_a_discounted_cvar_objective_takes_no_needless_grid():
    problem = get_benchmark_model(120).problem("Discounted", "a CVaR objective")
    solution = cf.solve(problem, rtol=1e-2)
    assert solution.status == "optimal"
    assert solution.work < 4e9  # staying near the last grid's threshold takes 3e10
    assert cf.verify(solution)


@pytest.fixture
def ticks(monkeypatch):
    """A clock that ticks once for each step of a pass."""
    ticks = SimpleNamespace(now=0)

    def call_and_tick(kernel, *arguments):
        ticks.now += 1
        return kernel(*arguments)

    for name in "sweep_backward", "sweep_forward":
        kernel = partial(call_and_tick, getattr(augmented_sweep, name))
        monkeypatch.setattr(augmented_sweep, name, kernel)
    sweep_block = envelope_sweep.sweep_block

    def sweep_and_tick(*arguments):
        result = call_and_tick(sweep_block, *arguments)
        ticks.now -= len(result.remaining.decays)  # the step is repeated with a larger table
        return result

    monkeypatch.setattr(envelope_sweep, "sweep_block", sweep_and_tick)
    monkeypatch.setattr(
        backward.BackwardPass,
        "_list_block_starts",
        lambda self, *_: list(range(self._grid.steps + 1)),
    )
    monkeypatch.setattr(forward, "sweep_forward", partial(call_and_tick, forward.sweep_forward))
    summarize = partial(call_and_tick, projection.advance_summaries)
    monkeypatch.setattr(projection, "advance_summaries", summarize)
    for module in deadline, envelope_search, product_search, solver, timed_search:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: ticks.now))
    return ticks


@pytest.mark.parametrize(
    "limits", [range(100, 800, 100), range(800, 1400, 100)], ids=["first", "better"]
)
@pytest.mark.usefixtures("engine")
def test_time_limit_interrupts_evaluation_of_a_policy(limits, ticks, monkeypatch):
    monkeypatch.setattr(runtime.SolveContext, "reserve_time", lambda *_: None)
    problem = get_benchmark_model(12).problem("Discounted", "CVaR")
    for limit in limits:
        ticks.now = 0
        with pytest.warns(cf.StoppedWarning, match="time limit"):
            solution = cf.solve(problem, rtol=1e-4, time_limit=limit, threads=1)
        assert ticks.now <= 1.1 * limit + 2
        assert cf.verify(solution)


def test_time_limit_reserves_time_for_policy_evaluation(ticks, engine):
    problem = get_benchmark_model(12).problem("Discounted", "CVaR")
    # At most half of a limit is reserved, and bracketing two interval policies takes 450 ticks.
    for limit in (800 if engine == "rounding" else 950), 1100:
        ticks.now = 0
        with pytest.warns(cf.StoppedWarning, match="time limit"):
            solution = cf.solve(problem, rtol=1e-4, time_limit=limit, threads=1)
        assert ticks.now <= limit
        assert cf.evaluate(problem, solution.policy).feasible


@pytest.mark.usefixtures("rounding")
def test_time_limit_reserves_time_for_mean_policy_evaluation(ticks):
    problem = get_benchmark_model(12).problem("Discounted", "a CVaR objective")
    problem = replace(problem, minimize=cf.CVaR(problem.objective.signal, 0.01))
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        solution = cf.solve(problem, rtol=1e-4, time_limit=500, threads=1)
    assert ticks.now <= 500
    assert cf.verify(solution)


@pytest.mark.usefixtures("engine")
def test_a_search_with_no_policy_yet_ends_at_its_time_limit(ticks):
    problem = get_benchmark_model(12).problem("Discounted", "CVaR")
    with pytest.warns(cf.StoppedWarning, match="no feasible policy"):
        cf.solve(problem, time_limit=70, threads=1)
    assert 70 <= ticks.now <= 71


@pytest.mark.filterwarnings("ignore::cmdpfast.StoppedWarning")
@pytest.mark.parametrize("cvar_limit", [1.5, 0.01], ids=["feasible", "infeasible"])
@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
def test_a_solve_interrupted_at_any_point_verifies(criterion, cvar_limit, monkeypatch):
    problem = build_cliff_problem(criterion, cf.CVaR("cost", 0.8, at_most=cvar_limit))
    readings = itertools.count()  # each reading of the clock takes one second
    monkeypatch.setattr(time, "monotonic", lambda: next(readings))
    for limit in (2**power for power in range(1, 12)):
        start_time = time.monotonic()
        solution = cf.solve(problem, time_limit=limit, threads=1, progress=False)
        assert time.monotonic() - start_time <= 1.1 * limit + 30
        assert cf.verify(solution).faults == ()


@pytest.mark.usefixtures("rounding")
def test_a_short_time_limit_starts_on_a_coarser_grid(ticks, monkeypatch, caplog):
    monkeypatch.setattr(grids, "INITIAL_WORK_PER_SECOND", 1)
    problem = get_benchmark_model(12).problem("Discounted", "CVaR")
    with caplog.at_level(logging.INFO, "cmdpfast"):
        unlimited = cf.solve(problem, rtol=1e-2, threads=1)
        assert "coarser grid" not in caplog.text
        limit = 10 * ticks.now
        limited = cf.solve(problem, rtol=1e-2, time_limit=limit, threads=1)
    assert "coarser grid" in caplog.text
    assert (limited.status, limited.value) == ("optimal", pytest.approx(unlimited.value, rel=0.01))


@pytest.mark.parametrize(
    ("module", "name", "value", "criterion", "reason"),
    [
        (size_limits, "MAX_AUGMENTATION_BYTES", 2**21, "Discounted", "memory_limit"),
        (grids, "MAX_WORK", 2**24, "Discounted", "iteration_limit"),
        (branch_and_bound, "MAX_NODE_VISITS", 1, "FiniteHorizon", "iteration_limit"),
        (branch_and_bound, "MAX_NODE_VISITS", 0, "Discounted", "stalled"),
    ],
)
@pytest.mark.usefixtures("rounding")
def test_the_termination_reason_names_the_limit(
    monkeypatch, module, name, value, criterion, reason
):
    monkeypatch.setattr(module, name, value)
    problem = get_benchmark_model(12).problem(criterion, "CVaR")
    with pytest.warns(cf.StoppedWarning):
        assert cf.solve(problem, rtol=1e-5).termination_reason == reason
