"""From one start state, pricing is restricted to a region; the optimum must not change."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from bench.builders import build_case, enumerate_pairs, index_grid
from cmdpfast import gallery
from cmdpfast._backends import cpu_backend
from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._certification.discounted import DiscountedCertifier
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.oracles import regions
from cmdpfast._solvers.policy_iteration import PolicyIteration


def replace_initial_state(problem, start):
    model = problem.model
    same = cf.Model.from_pairs(
        model._dynamics.matrix,
        state=model.state,
        action=model.action,
        signals=dict(model.signals),
        initial=start,
    )
    return cf.Problem(
        same, problem.criterion, maximize=problem.maximize, subject_to=problem.subject_to
    )


PROBLEMS = {
    "inventory": lambda: gallery.inventory(10_000),
    "tandem": lambda: gallery.tandem(20_000),
    "terrain": lambda: replace_initial_state(gallery.terrain(20_000, discount=0.9), 10_070),
}


def solve_with_and_without_regions(problem, monkeypatch):
    """Solve with regions, then with an infinite threshold that disables them. Both must agree."""
    monkeypatch.setattr(cpu_backend, "MIN_SHARED_ENTRIES", np.inf)  # it also reduces the work
    regional = cf.solve(problem, threads=1)
    monkeypatch.setattr(regions, "MIN_REGION_WORK", np.inf)
    full = cf.solve(problem, threads=1)
    assert regional.status == full.status == "optimal"
    assert regional.value == pytest.approx(full.value, rel=1e-6)
    assert cf.verify(regional)
    return regional, full


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_region_changes_nothing_but_the_work(name, monkeypatch):
    problem = PROBLEMS[name]()
    regional, full = solve_with_and_without_regions(problem, monkeypatch)
    if name == "inventory":
        assert regional.work < full.work / 2


@pytest.mark.parametrize("family", [gallery.inventory, gallery.tandem, gallery.freshness])
def test_a_region_changes_nothing_but_the_work_on_average(family, monkeypatch):
    problem = family(10_000, discount=None)
    regional, full = solve_with_and_without_regions(problem, monkeypatch)
    assert regional.work < full.work / 2


@pytest.mark.parametrize(("min_cost", "value"), [(0, 0.5), (0.25, 0.5), (0.75, None)])
def test_the_best_average_may_lie_far_outside_the_region(min_cost, value, monkeypatch):
    # On a line one may step either way or stay. Staying pays a little at the start, and at the far
    # end it pays 1, both as reward and as cost.
    monkeypatch.setattr(regions, "MIN_REGION_WORK", 0)
    states = 4_000
    state, step = np.repeat(np.arange(states), 3), np.tile([0, -1, 1], states)
    far = 1.0 * ((state == states - 1) & (step == 0))
    near = 1.0 * ((state == 0) & (step == 0))
    model = cf.Model.from_pairs(
        sp.eye_array(states, format="csr")[(state + step).clip(0, states - 1)],
        state=state,
        action=step,
        signals={"reward": far + 0.1 * near, "cost": far},
        initial=0,
    )
    limits = [cf.Expected("cost", at_most=0.5), cf.Expected("cost", at_least=min_cost)]
    solution = cf.solve(cf.Problem(model, cf.Average(), maximize="reward", subject_to=limits))
    assert cf.verify(solution)
    if value is None:
        assert solution.status == "infeasible"
    else:
        assert solution.status == "optimal"
        assert solution.value == pytest.approx(value + 0.1 * (1 - value))


def test_states_outside_the_region_act_greedily():
    problem = PROBLEMS["inventory"]()
    solution, model = cf.solve(problem), problem.model
    values, costs = (
        solution.certificate.values,
        [model.signals[c.signal] for c in problem.subject_to],
    )
    reward = model.signals[problem.maximize] - solution.multipliers @ costs
    returns = reward + problem.criterion.discount * (model._dynamics.matrix @ values)
    regrets = (values[model.state] - returns)[solution.policy.probabilities > 0]
    assert regrets.max() < 1e-3 * np.abs(reward).mean()


def test_the_bound_does_not_evaluate_the_first_rounds_actions_outside_the_region(monkeypatch):
    """Without multipliers the queues fill, and that policy is slow to evaluate and to improve."""
    problem = gallery.tandem(100_000)
    redirected = cf.solve(problem, threads=1)
    monkeypatch.setattr(PolicyIteration, "redirect_states", lambda *_: None)
    outdated = cf.solve(problem, threads=1)
    assert redirected.status == "optimal"
    assert redirected.value == pytest.approx(outdated.value, rel=1e-6)
    assert redirected.work < 0.8 * outdated.work


def build_stable_tandem(size, forbids_long_queue=False):
    """Arrivals cannot be refused, so every policy reaches every state, most of them very rarely."""
    state, (first, second), speed = enumerate_pairs((size, size), 3)
    rate = 0.3 + 0.05 * speed
    outcomes = [
        (0.15, index_grid((size, size), first + 1, second)),
        (rate, np.where(first > 0, index_grid((size, size), first - 1, second + 1), state)),
        (0.4, index_grid((size, size), first, second - 1)),
        (0.45 - rate, state),
    ]
    limits = [(speed**2, 0.5)] + [(first >= 70, 0.0)] * forbids_long_queue
    return build_case(state, outcomes, -1.0 * (first + second), limits, 0.999, start=0).problem()


def test_a_column_that_reaches_every_state_is_first_evaluated_on_its_region(monkeypatch):
    problem = build_stable_tandem(250)
    regional = cf.solve(problem, threads=1)
    monkeypatch.setattr(
        DiscountedCertifier,
        "estimate_occupancy",
        lambda self, *arguments: self.compute_occupancy(*arguments[:3]),
    )
    full = cf.solve(problem, threads=1)
    assert regional.status == "optimal"
    assert cf.verify(regional)
    assert regional.value == pytest.approx(full.value, rel=1e-6)
    assert regional.work < 0.8 * full.work


def test_a_zero_budget_far_outside_the_region_is_found_infeasible_in_few_rounds():
    solution = cf.solve(build_stable_tandem(150, forbids_long_queue=True), threads=1)
    assert solution.status == "infeasible"
    assert solution.rounds <= 40


def test_an_occupancy_that_is_cut_short_is_never_exact():
    problem = build_stable_tandem(5)
    certifier = DiscountedCertifier(StandardForm.from_problem(problem), cpu_backend.CpuBackend())
    choices, guess = SparsePolicy(certifier.layout.get_first_rows()), problem.model.initial
    whole = certifier.estimate_occupancy(choices, 1e-3, guess, np.zeros(25, np.bool_))
    cut = certifier.estimate_occupancy(choices, 1e-3, guess, np.arange(25) >= 15)
    assert (whole.exact, cut.exact) == (True, False)
    assert cut.expectations.steps < whole.expectations.steps == pytest.approx(1000)
