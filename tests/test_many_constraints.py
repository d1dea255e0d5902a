"""Problems with many constraints, on which a second-order method replaces column generation."""

import itertools
import logging
import os
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import child
import cmdpfast as cf
import textbook
from cmdpfast._core import deadline
from cmdpfast._core.deadline import CheckpointError
from cmdpfast._solvers import dispatch
from cmdpfast._solvers.interior import band_cholesky, takeover
from cmdpfast._solvers.interior.band_ordering import find_linking_rows, order_band
from cmdpfast._solvers.interior.dissection import dissect_rows
from cmdpfast._solvers.interior.interior_point import InteriorPoint
from cmdpfast._solvers.interior.normal_equations import NormalEquations
from cmdpfast._solvers.interior.occupancy_method import OccupancyMethod
from draws import ProblemSampler, build_drawn_problem
from guarantees import may_be_rejected, solve_and_check

DISCOUNT, HORIZON = 0.98, 8
CRITERIA = {
    "discounted": cf.Discounted(DISCOUNT),
    "average": cf.Average(),
    "total": cf.Total(),
    "finite": cf.FiniteHorizon(HORIZON),
}


@dataclass(frozen=True)
class Arrays:
    """Four actions in each state, a uniform start, and limits on the mean cost of a step."""

    transitions: sp.csr_array
    reward: np.ndarray
    costs: np.ndarray
    rates: np.ndarray

    @property
    def state(self):
        return np.arange(len(self.reward)) // 4

    @property
    def initial(self):
        return np.full(self.transitions.shape[1], 4 / len(self.reward))


def build_transitions(successors, probabilities):
    rows = np.broadcast_to(np.arange(len(successors))[:, None], successors.shape)
    entries = np.broadcast_to(probabilities, successors.shape).ravel()
    shape = len(successors), len(successors) // 4
    return sp.csr_array((entries, (rows.ravel(), successors.ravel())), shape)


def build_zone_caps(side=12, zones_per_side=4, slip=0.2):
    """A slippery grid with shuffled state numbers, and a cap on the time in each zone."""
    rng = np.random.default_rng(0)
    cell = rng.permutation(side**2)
    row, column = np.divmod(cell.repeat(4), side)
    direction = np.arange(len(row))[:, None] + [0, 1, 3]
    moves = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])[direction % 4]
    targets = (np.column_stack([row, column])[:, None] + moves).clip(0, side - 1)
    transitions = build_transitions(
        np.argsort(cell)[targets @ [side, 1]], [1 - slip, slip / 2, slip / 2]
    )
    zone = row * zones_per_side // side * zones_per_side + column * zones_per_side // side
    costs = 1.0 * (zone == np.arange(zones_per_side**2)[:, None])
    reward = -np.hypot(row / side - 0.4, column / side - 0.55) - 0.01 * rng.random(len(row))
    return Arrays(transitions, reward, costs, np.full(len(costs), 1.5 / len(costs)))


def build_dense_budgets(state_count=100, constraint_count=24):
    rng = np.random.default_rng(0)
    successors = rng.integers(state_count, size=(4 * state_count, 3))
    transitions = build_transitions(successors, rng.dirichlet(np.ones(3), len(successors)))
    signals = rng.random((1 + constraint_count, len(successors)))
    rates = np.full(constraint_count, 0.5 - 0.15 / constraint_count**0.5)
    return Arrays(transitions, signals[0], signals[1:], rates)


def get_budgets(arrays, kind):
    return arrays.rates * {"average": 1, "finite": HORIZON}.get(kind, 1 / (1 - DISCOUNT))


def get_survival_probabilities(arrays):
    """Under `Total` they differ between pairs, so that no discount is equivalent."""
    return 1 - (1 - DISCOUNT) * np.random.default_rng(1).uniform(0.9, 1.1, len(arrays.reward))


def build_problem(arrays, kind, limit="at_most"):
    transitions, state, initial, terminal = arrays.transitions, arrays.state, arrays.initial, None
    signals = {"reward": arrays.reward} | {f"cost{k}": c for k, c in enumerate(arrays.costs)}
    if kind == "total":
        survival = get_survival_probabilities(arrays)[:, None]
        exits = sp.csr_array(1 - survival)
        transitions = sp.block_array([[transitions * survival, exits], [None, sp.eye_array(1)]])
        terminal = [len(initial)]
        state, initial = np.append(state, terminal), np.append(initial, 0)
        signals = {name: np.append(values, 0) for name, values in signals.items()}
    options = {"signals": signals, "initial": initial, "terminal": terminal}
    model = cf.Model.from_pairs(
        transitions, state=state, action=np.arange(len(state)) % 4, **options
    )
    budgets = enumerate(get_budgets(arrays, kind))
    subject_to = [cf.Expected(f"cost{k}", **{limit: budget}) for k, budget in budgets]
    return cf.Problem(model, CRITERIA[kind], maximize="reward", subject_to=subject_to)


def solve_reference_lp(arrays, kind, minimises_violation=False):
    """The optimum, or the least possible largest violation, from SciPy."""
    reward, costs, supply = arrays.reward, arrays.costs, arrays.initial
    outflow, inflow = sp.kron(sp.eye_array(len(supply)), np.ones((1, 4))), arrays.transitions.T
    if kind == "finite":
        flow = sp.kron(sp.eye_array(HORIZON), outflow) - sp.kron(
            sp.eye_array(HORIZON, k=-1), inflow
        )
        supply = np.pad(supply, (0, flow.shape[0] - len(supply)))
        reward, costs = np.tile(reward, HORIZON), np.tile(costs, HORIZON)
    elif kind == "average":
        flow = sp.vstack([outflow - inflow, np.ones((1, len(reward)))])
        supply = np.append(0 * supply, 1)
    else:
        flow = outflow - inflow * (
            get_survival_probabilities(arrays) if kind == "total" else DISCOUNT
        )
    flow = sp.hstack([flow, sp.csr_array((len(supply), 1))])
    costs = np.column_stack([costs, np.full(len(costs), -1.0 * minimises_violation)])
    objective = np.append(0 * reward, 1) if minimises_violation else np.append(-reward, 0)
    result = linprog(objective, costs, get_budgets(arrays, kind), flow, supply, method="highs-ipm")
    return result.fun if minimises_violation else -result.fun


@pytest.fixture
def immediate_takeover(monkeypatch):
    monkeypatch.setattr(dispatch, "_should_use_lp", lambda *_: False)
    monkeypatch.setattr(takeover.Takeover, "_is_slower_than", lambda _, work: work < np.inf)


@pytest.fixture(params=["occupancy", "policy"])
def method(request, monkeypatch, immediate_takeover):  # noqa: ARG001
    """Disables the other interior-point method."""
    other = "POLICY" if request.param == "occupancy" else "OCCUPANCY"
    monkeypatch.setattr(takeover, f"EXPECTED_{other}_STEPS", np.inf)
    return request.param


def solve_without_column_generation(problem, caplog):
    with caplog.at_level(logging.DEBUG, "cmdpfast._solvers.column_generation"):
        solution = cf.solve(problem)
    assert not [message for message in caplog.messages if message.startswith("round ")]
    assert cf.verify(solution)
    return solution


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("kind", CRITERIA)
@pytest.mark.parametrize(
    ("method", "build_arrays"),
    [
        ("occupancy", build_zone_caps),
        ("occupancy", build_dense_budgets),
        ("policy", build_dense_budgets),
    ],
    indirect=["method"],
)
class TestAgainstTheReferenceLp:
    def test_optimum(self, build_arrays, kind, caplog):
        arrays = build_arrays()
        solution = solve_without_column_generation(build_problem(arrays, kind), caplog)
        assert solution.status == "optimal"
        assert solution.value == pytest.approx(solve_reference_lp(arrays, kind), rel=2e-6)
        is_slack = solution.achieved < 0.9 * get_budgets(arrays, kind)
        assert not solution.multipliers[is_slack].any()

    def test_least_violation(self, build_arrays, kind, caplog):
        arrays = build_arrays()
        arrays = replace(arrays, rates=arrays.rates * np.linspace(0.3, 0.9, len(arrays.rates)))
        problem = build_problem(arrays, kind)
        solution = solve_without_column_generation(problem, caplog)
        assert solution.status == "infeasible"
        violation = pytest.approx(solve_reference_lp(arrays, kind, True), rel=1e-4)
        assert solution.conflict.violation == violation
        achieved = cf.evaluate(problem, solution.conflict.policy).achieved
        assert (achieved - get_budgets(arrays, kind)).max() == violation


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("kind", CRITERIA)
def test_equalities_hold(kind, caplog):
    arrays = build_dense_budgets()
    solution = solve_without_column_generation(build_problem(arrays, kind, "equal_to"), caplog)
    assert solution.status == "optimal"
    assert solution.achieved == pytest.approx(get_budgets(arrays, kind), rel=1e-9)


@pytest.mark.usefixtures("immediate_takeover")
def test_rare_states_take_actions_that_are_optimal_at_the_multipliers(caplog):
    arrays = build_zone_caps(side=24)
    problem = build_problem(replace(arrays, rates=2 * arrays.rates), "discounted")
    start = 1.0 * (np.arange(24**2) == arrays.reward.argmax() // 4)
    model = cf.Model.from_pairs(
        arrays.transitions,
        state=arrays.state,
        action=problem.model.action,
        signals=dict(problem.model.signals),
        initial=start,
    )
    problem = cf.Problem(model, problem.criterion, maximize="reward", subject_to=problem.subject_to)
    solution = solve_without_column_generation(problem, caplog)
    assert solution.occupancy.reshape(-1, 4).sum(axis=1).min() < 1e-9
    reward, values = arrays.reward - solution.multipliers @ arrays.costs, np.zeros(24**2)
    for _ in range(1000):
        action_values = reward + DISCOUNT * arrays.transitions @ values
        values = action_values.reshape(-1, 4).max(axis=1)
    losses = values[arrays.state] - action_values
    assert losses[solution.policy.probabilities > 0].max() < 0.01 * np.abs(reward).mean()


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("kind", ["discounted", "average", "total", "finite_horizon"])
def test_degenerate_tiny_problems(kind, monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_TAKEOVER_CONSTRAINTS", 1)
    for seed in range(8):
        drawn = getattr(ProblemSampler(seed), f"draw_{kind}")()
        if not may_be_rejected(drawn["tiny"], build_drawn_problem(drawn)):
            solve_and_check(**drawn)


@pytest.mark.usefixtures("method")
def test_step_caps_with_a_discount_and_final_values(caplog):
    model = build_problem(build_dense_budgets(60, 2), "finite").model
    final = {"reward": np.linspace(0, 1, 60), "cost1": np.linspace(1, 0, 60)}
    caps = [cf.Expected("cost0", at_most=0.3, step=step) for step in range(10)]
    subject_to = [*caps, cf.Expected("cost1", at_most=3)]
    criterion = cf.FiniteHorizon(10, discount=0.9, final=final)
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=subject_to)
    solution = solve_without_column_generation(problem, caplog)
    assert solution.multipliers.all()
    assert solution.value == pytest.approx(cf.solve(problem, method="lp").value, rel=2e-6)


@pytest.mark.usefixtures("immediate_takeover")
def test_a_slowly_mixing_model_passes_from_policies_to_occupancies(monkeypatch, caplog):
    monkeypatch.setattr(takeover, "EXPECTED_POLICY_STEPS", 0)
    with caplog.at_level(logging.INFO, "cmdpfast"):
        solution = solve_without_column_generation(
            build_problem(build_zone_caps(24), "average"), caplog
        )
    assert solution.status == "optimal"
    assert [message.split()[-1] for message in caplog.messages[:2]] == ["policies", "occupancies"]


@pytest.mark.usefixtures("method")
def test_a_checkpoint_resumes_the_method(monkeypatch):
    problem = build_problem(build_dense_budgets(), "discounted")
    expected, take_step, call_counter = (
        cf.solve(problem),
        InteriorPoint.take_step,
        itertools.count(),
    )

    def interrupt_fifth_step(self):
        if next(call_counter) == 4:
            raise CheckpointError
        take_step(self)

    monkeypatch.setattr(InteriorPoint, "take_step", interrupt_fifth_step)
    solution = cf.solve(problem)
    assert (solution.value, solution.rounds) == (expected.value, expected.rounds)


@pytest.mark.usefixtures("immediate_takeover")
@pytest.mark.parametrize("slip", [0, 0.02])
def test_an_average_on_separate_recurrent_sets_is_a_mixture(slip, caplog):
    arrays = build_zone_caps(20, 4, slip)
    arrays = replace(arrays, reward=np.random.default_rng(0).random(400).repeat(4))
    solution = solve_without_column_generation(build_problem(arrays, "average"), caplog)
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(solve_reference_lp(arrays, "average"), rel=1e-5)
    assert isinstance(solution.policy, cf.MixedPolicy)


@pytest.mark.usefixtures("immediate_takeover")
def test_a_mixture_cancels_errors_that_refinement_cannot(monkeypatch, caplog):
    """Noise in each evaluated policy stands in for the rounding errors of a metastable chain."""
    rng, build_candidate = np.random.default_rng(0), OccupancyMethod._build_candidate

    def build_noisy_candidate(method, x):
        return build_candidate(method, x * rng.lognormal(sigma=1e-3, size=len(x)))

    monkeypatch.setattr(OccupancyMethod, "_build_candidate", build_noisy_candidate)
    monkeypatch.setattr(takeover, "EXPECTED_POLICY_STEPS", np.inf)
    arrays = build_dense_budgets(constraint_count=8)
    solution = solve_without_column_generation(build_problem(arrays, "average"), caplog)
    assert isinstance(solution.policy, cf.MixedPolicy)
    assert solution.value == pytest.approx(solve_reference_lp(arrays, "average"), rel=1e-6)
    assert cf.verify(solution)


@pytest.mark.usefixtures("immediate_takeover")
def test_a_discount_near_one_certifies_on_a_metastable_chain(caplog):
    def describe_pairs(state, action):
        up = 0.2 + 0.15 * action
        reward = np.sin(7 * state / 2000) - 0.01 * action
        return textbook.build_walk_outcomes(state, up, 0.7 - up), reward, 0

    walk = textbook.build_model(2000, 3, describe_pairs, initial=np.full(2000, 1 / 2000))
    zones = {f"zone{k}": 1.0 * (walk.state // 40 == k) for k in range(50)}
    caps = [cf.Expected(name, at_most=300) for name in zones]
    problem = cf.Problem(
        walk.with_signals(zones), cf.Discounted(0.9999), maximize="reward", subject_to=caps
    )
    assert solve_without_column_generation(problem, caplog).status == "optimal"


def build_step_caps(state_count, steps):
    model = build_problem(build_dense_budgets(state_count, 1), "finite").model
    caps = [cf.Expected("cost0", at_most=0.3, step=step) for step in range(steps)]
    return cf.Problem(model, cf.FiniteHorizon(steps), maximize="reward", subject_to=caps)


@pytest.mark.parametrize(
    "build",
    [
        lambda: build_problem(build_zone_caps(30, 10), "discounted"),
        lambda: build_problem(build_dense_budgets(400, 100), "average"),
        lambda: build_step_caps(30, 200),
    ],
    ids=["zone_caps", "dense_budgets", "step_caps"],
)
def test_the_default_takes_far_fewer_rounds_than_constraints(build):
    solution = cf.solve(build())
    assert solution.status == "optimal"
    assert solution.rounds <= 60


def test_column_generation_finishes_if_few_constraints_bind(caplog):
    arrays = build_dense_budgets(1000, 50)
    rates = np.where(np.arange(50) < 2, 0.4, 1.0)
    with caplog.at_level(logging.INFO, "cmdpfast"):
        solution = cf.solve(build_problem(replace(arrays, rates=rates), "discounted"))
    assert solution.status == "optimal"
    assert not caplog.messages


@pytest.mark.parametrize("is_uniform", [False, True], ids=["variable_band", "uniform_band"])
@pytest.mark.parametrize("density", [0.01, 1.0], ids=["sparse_border", "dense_border"])
def test_normal_equations_match_a_dense_solve(density, is_uniform, monkeypatch):
    monkeypatch.setattr(band_cholesky, "MAX_UNIFORM_BORDER", np.inf if is_uniform else -1)
    rng = np.random.default_rng(0)
    arrays = build_zone_caps(20, 10)
    flow = sp.kron(sp.eye_array(400), np.ones((1, 4))) - 0.9 * arrays.transitions.T
    border = sp.random_array((7, 1600), density=density, rng=rng)
    matrix = sp.vstack([flow, sp.csr_array(arrays.costs[1:]), border], format="csr")
    ordering = order_band(matrix, find_linking_rows(matrix, 400))
    assert len(ordering.sparse_rows) > 400
    assert len(ordering.border_rows) >= 7
    assert ordering.front_sizes.max() < 200
    diagonal, rhs = rng.lognormal(size=1600), rng.normal(size=matrix.shape[0])
    equations = NormalEquations(matrix, ordering, lambda: None)
    assert isinstance(equations._factor, band_cholesky.UniformBand) == is_uniform
    equations.factorise_matrix(diagonal)
    expected = np.linalg.solve(((matrix * diagonal) @ matrix.T).toarray(), rhs)
    assert equations.solve(rhs) == pytest.approx(expected, rel=1e-6, abs=1e-8)


def assert_ordering_solves(matrix, ordering, rng):
    diagonal, rhs = rng.lognormal(size=matrix.shape[1]), rng.normal(size=matrix.shape[0])
    equations = NormalEquations(matrix, ordering, lambda: None)
    equations.factorise_matrix(diagonal)
    expected = np.linalg.solve(((matrix * diagonal) @ matrix.T).toarray(), rhs)
    assert equations.solve(rhs) == pytest.approx(expected, rel=1e-6, abs=1e-8)


def test_a_dissected_grid_absorbs_zones_and_leaves_dense_rows_to_the_border():
    rng, arrays = np.random.default_rng(0), build_zone_caps(40, 10)
    flow = sp.kron(sp.eye_array(1600), np.ones((1, 4))) - 0.9 * arrays.transitions.T
    zones, dense_rows = sp.csr_array(arrays.costs[1:]), sp.csr_array(rng.random((9, 6400)))
    matrix = sp.vstack([flow, zones, dense_rows], format="csr")
    is_linking = find_linking_rows(matrix, 1600)
    ordering = dissect_rows(matrix, is_linking, lambda: None)
    assert len(ordering.border_rows) > 0
    assert ordering.border_rows.min() >= 1600 + zones.shape[0]
    assert ordering.factor_size < 0.6 * order_band(matrix, is_linking).factor_size
    assert_ordering_solves(matrix, ordering, rng)


@pytest.mark.parametrize("seed", range(30))
def test_a_dissection_solves_any_sparse_system(seed):
    """The graphs may be disconnected or dense, and linking rows may share columns of their own."""
    rng = np.random.default_rng(seed)
    row_count, entries_per_row = rng.integers(1, 300), rng.choice([0.5, 2, 10])
    density = min(entries_per_row / row_count, 1)
    entries = sp.random_array((row_count, row_count), density=density, rng=rng)
    entries.data[:: seed + 2] = 0  # stored zeros
    matrix = sp.hstack([entries, sp.eye_array(row_count)], format="csr")
    is_linking = np.arange(row_count) > rng.uniform(0.5, 1.2) * row_count
    assert_ordering_solves(matrix, dissect_rows(matrix, is_linking, lambda: None), rng)


def test_a_dissection_has_an_entry_for_each_stored_zero():
    matrix = sp.csr_array(sp.eye_array(50, 51) + sp.eye_array(50, 51, k=1))
    arguments = np.zeros(50, np.bool_), lambda: None
    expected = dissect_rows(matrix, *arguments).indices
    matrix.data[::3] = 0
    assert np.array_equal(dissect_rows(matrix, *arguments).indices, expected)


def test_blas_has_one_thread_during_a_solve_and_is_restored():
    script = """
        import cmdpfast as cf, test_many_constraints as tests
        from threadpoolctl import threadpool_info

        def get_thread_counts():
            return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}

        def record_counts(self, take_step=tests.InteriorPoint.take_step):
            observed_counts.update(get_thread_counts())
            take_step(self)

        original_counts, observed_counts = get_thread_counts(), set()
        tests.InteriorPoint.take_step = record_counts
        cf.solve(tests.build_problem(tests.build_zone_caps(30, 10), "discounted"))
        assert observed_counts <= {1} and len(observed_counts) == len(original_counts)
        assert get_thread_counts() == original_counts
    """
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    child.run_script(script, prelude=f"import sys; sys.path[:] = {sys.path!r}\n", env=environment)


@pytest.mark.parametrize("kind", ["discounted", "average"])
@pytest.mark.parametrize("cost", ["one action", "constant"])
def test_a_limit_with_no_slack_has_its_least_multiplier(kind, cost, caplog):
    """Any larger multiplier is dual optimal too, but is not the gain from a relaxation."""
    arrays = build_dense_budgets(300, 40)
    is_constant = cost == "constant"
    extra = np.ones(1200) if is_constant else 1.0 * (np.arange(1200) % 400 == 1)

    def add_limit(rate):
        costs, rates = np.vstack([arrays.costs, extra]), np.append(arrays.rates, rate)
        return Arrays(arrays.transitions, arrays.reward, costs, rates)

    tight, relaxed = add_limit(is_constant), add_limit(is_constant + 1e-5)
    with caplog.at_level("INFO", "cmdpfast"):
        solution = cf.solve(build_problem(tight, kind))
    assert "trying interior point" in caplog.text
    gain = solve_reference_lp(relaxed, kind) - solve_reference_lp(tight, kind)
    relaxation = get_budgets(relaxed, kind)[-1] - get_budgets(tight, kind)[-1]
    assert solution.multipliers[-1] == pytest.approx(gain / relaxation, abs=0.02)
    assert solution.status == "optimal"
    assert cf.verify(solution)


def test_no_steps_and_many_infeasible_limits():
    model = build_problem(build_dense_budgets(50, 40), "finite").model
    limits = [cf.Expected(f"cost{k}", at_most=-1) for k in range(40)]
    solution = cf.solve(
        cf.Problem(model, cf.FiniteHorizon(0), maximize="reward", subject_to=limits)
    )
    assert solution.status == "infeasible"


def test_a_time_limit_keeps_the_bound_of_the_last_iterate(monkeypatch):
    problem, take_step = (
        build_problem(build_zone_caps(30, 10), "discounted"),
        InteriorPoint.take_step,
    )
    optimum, clock = cf.solve(problem).value, SimpleNamespace(now=0)

    def expire_near_the_optimum(self):
        take_step(self)
        if self.gap * self.objective_unit < 1e-3 * abs(optimum):
            clock.now = 100.01

    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(InteriorPoint, "take_step", expire_near_the_optimum)
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        solution = cf.solve(problem, time_limit=100)
    assert optimum <= solution.bound <= optimum + 0.01 * abs(optimum)
