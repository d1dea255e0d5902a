"""Coupled problems against HiGHS on the joint LP, and against closed forms."""

import math
import pickle
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast import gallery
from cmdpfast._backends import runtime
from cmdpfast._backends.cpu import Signals, SmallModels, ThreadPool
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._core.deadline import Deadline
from cmdpfast._coupled import block_solver, model_block, solving
from cmdpfast._model.inputs import layout
from coupled_reference import (
    CRITERIA,
    Member,
    check_solution,
    draw_coupled_problem,
    evaluate_members,
    replace_fields,
    solve_joint_lp,
)

DISCOUNTED, FINITE = CRITERIA[:2]
each_criterion = pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
multiple_blocks = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(params=["auto", "lagrangian", "blocks"])
def solve(request, monkeypatch):
    """As one model, by the coupled oracle on one block, and on several."""
    if request.param == "blocks":
        monkeypatch.setattr(model_block, "TARGET_BLOCK_ENTRIES", 50)
    method = "auto" if request.param == "blocks" else request.param
    return lambda coupled, **options: cf.solve(coupled, method=method, **options)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(model_block, "TARGET_BLOCK_ENTRIES", 50)


def build_lamp(light, power):
    return cf.Model.from_pairs(
        [[1], [1]],
        state=[0, 0],
        action=["off", "on"],
        signals={"light": [0, light], "power": [0, power]},
        initial=0,
        state_labels=["hall"],
    )


@pytest.mark.parametrize("criterion", [cf.Discounted(0.999), FINITE, cf.Average()], ids=repr)
@pytest.mark.parametrize("copy_count", [1e6, 1e15])
def test_zero_reward_copies_do_not_widen_the_gap_tolerance(solve, criterion, copy_count):
    off = [cf.Expected("power", at_most=0)]
    models = [build_lamp(0, 0), build_lamp(1, 1)]
    coupled = cf.Coupled(
        models, criterion, counts=[copy_count, 1], maximize="light", subject_to=off
    )
    solution = solve(coupled)
    assert (solution.status, solution.value) == ("optimal", 0)
    assert 0 <= solution.bound <= 1e-9


@each_criterion
@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_the_joint_lp(solve, criterion, seed):
    members, coupled = draw_coupled_problem(seed, criterion, tightness=0.95)
    check_solution(members, solve(coupled))


@each_criterion
def test_minimising_with_an_equality_and_a_lower_limit(solve, criterion):
    members, coupled = draw_coupled_problem(3, criterion)
    fuel, wear = (limit.upper for limit in coupled.subject_to)
    limits = [cf.Expected("fuel", equal_to=fuel), cf.Expected("wear", at_least=wear)]
    check_solution(
        members, solve(replace_fields(coupled, maximize=None, minimize="profit", subject_to=limits))
    )


@each_criterion
def test_no_budgets(solve, criterion):
    members, coupled = draw_coupled_problem(4, criterion)
    check_solution(members, solve(replace_fields(coupled, subject_to=[])))


@each_criterion
def test_a_conflict(solve, criterion):
    members, coupled = draw_coupled_problem(5, criterion, tightness=0.4)
    solution = solve(coupled)
    check_solution(members, solution)
    conflict, budgets = solution.conflict, np.array([c.upper for c in coupled.subject_to])
    achieved = coupled.counts @ [
        evaluation.achieved for evaluation in evaluate_members(coupled, conflict.policy)
    ]
    assert (achieved - budgets).max() == pytest.approx(conflict.violation, rel=1e-5)
    assert solve_joint_lp(members, coupled._criteria, coupled.counts, conflict.constraints) is None
    assert math.isnan(solution.value)
    assert conflict.achieved == pytest.approx(achieved, rel=1e-9)
    assert f"conflict.policy, achieve fuel {achieved[0]:.6g} and wear" in str(solution)
    with pytest.raises(ValueError, match="admit conflict"):
        conflict.mended()
    admitting = [replace(c, at_most=x) for c, x in zip(coupled.subject_to, achieved, strict=True)]
    assert solve(replace_fields(coupled, subject_to=admitting)).status == "optimal"
    for name in ("policies", "returns", "shares", "occupancy"):
        with pytest.raises(cf.NoPolicyError):
            getattr(solution, name)


def test_per_step_budgets_with_time_varying_signals_and_per_model_final_values(solve):
    members, coupled = draw_coupled_problem(6, FINITE)
    rng = np.random.default_rng(0)
    for member in members[::2]:
        member.signals["profit"] = member.signals["profit"] * rng.random((5, 1))
    criteria = [replace(FINITE, final={"profit": rng.random(len(m.initial))}) for m in members]
    criteria[1] = FINITE
    limits = [cf.Expected("fuel", at_most=0.45 * coupled.counts.sum(), step=t) for t in range(5)]
    coupled = cf.Coupled(
        [member.build_model() for member in members],
        criteria,
        counts=coupled.counts,
        maximize="profit",
        subject_to=[*limits, coupled.subject_to[1]],
    )
    solution = solve(coupled)
    check_solution(members, solution)
    assert np.count_nonzero(solution.multipliers) >= 3


def test_a_knapsack_of_lamps(solve):
    """All of the best lamps, half of the next, and power priced at that one's efficiency."""
    coupled = cf.Coupled(
        {
            "led": build_lamp(8, 10),
            "tube": build_lamp(12, 40),
            "bulb": build_lamp(6, 60),
            "unsold": build_lamp(9, 9),
        },
        cf.Discounted(0.5),
        counts={"bulb": 50, "unsold": 0, "led": 30, "tube": 10},
        maximize="light",
        subject_to=[cf.Expected("power", at_most=2 * 500)],
    )
    solution = solve(coupled)
    assert solution.value == pytest.approx(2 * (30 * 8 + 5 * 12))
    assert solution.multipliers == pytest.approx([12 / 40])
    on = {name: policy.probabilities[1] for name, policy in solution.policies.items()}
    assert on == pytest.approx({"led": 1, "tube": 0.5, "bulb": 0, "unsold": 1})
    assert solution.returns["power"] == pytest.approx([20, 40, 0, 18])
    assert solution.policies["led"].start(0).act("hall") == "on"
    assert cf.evaluate(coupled.problem("tube"), solution.policy["tube"]).value == pytest.approx(12)
    assert str(solution).splitlines()[:3] == [
        "optimal: maximize light, Discounted(discount=0.5)",
        "coupled problem: 4 models, 90 in all; budgets hold in expectation",
        "value  600",
    ]


@each_criterion
@multiple_blocks
def test_counts_are_copies(criterion):
    _, coupled = draw_coupled_problem(7, criterion, size=3)
    copies = [
        m
        for m, count in zip(coupled.models, coupled.counts, strict=True)
        for _ in range(int(count))
    ]
    expanded = cf.Coupled(copies, criterion, maximize="profit", subject_to=coupled.subject_to)
    assert cf.solve(expanded).value == pytest.approx(cf.solve(coupled).value, rel=2e-6)


@pytest.mark.parametrize("criterion", CRITERIA[:3], ids=lambda c: type(c).__name__)
@pytest.mark.parametrize("fraction", [0, 1])
def test_budgets_on_the_feasibility_boundary(solve, criterion, fraction):
    steps = cf.solve(cf.Problem(build_lamp(1, 1), criterion, maximize="light")).value
    powers, counts = np.linspace(0.1, 3, 40), np.arange(40) / 7
    limit = cf.Expected("power", equal_to=fraction * steps * (counts @ powers))
    models = [build_lamp(3, power) for power in powers]
    solution = solve(
        cf.Coupled(models, criterion, counts=counts, maximize="light", subject_to=[limit])
    )
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(fraction * steps * 3 * counts.sum(), rel=1e-6, abs=0)
    assert cf.verify(solution)


@each_criterion
def test_models_with_no_copies(solve, criterion):
    members, coupled = draw_coupled_problem(8, criterion)
    counts = coupled.counts * [0, 0, 0, 1, 0, 1.5, 0]
    limits = [replace(c, at_most=0.4 * c.upper) for c in coupled.subject_to]
    check_solution(members, solve(replace_fields(coupled, counts=counts, subject_to=limits)))


@each_criterion
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_counts_and_units_far_apart(solve, criterion, unit):
    """Half of the models have `unit` times the signals and that many times fewer copies."""
    members, coupled = draw_coupled_problem(9, criterion)
    optimum, counts = cf.solve(coupled).value, coupled.counts.copy()
    for member in members[::2]:
        member.signals = {
            name: unit * coefficients for name, coefficients in member.signals.items()
        }
    counts[::2] /= unit
    models = [member.build_model() for member in members]
    solution = solve(
        cf.Coupled(
            models, criterion, counts=counts, maximize="profit", subject_to=coupled.subject_to
        )
    )
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(optimum, rel=2e-6)
    assert counts @ solution.shares == pytest.approx(solution.achieved, rel=1e-9)
    assert cf.verify(solution)


@pytest.mark.parametrize("discount", [0, 0.999])
def test_extreme_discounts(solve, discount):
    members, coupled = draw_coupled_problem(10, cf.Discounted(discount))
    check_solution(members, solve(coupled))


@pytest.mark.parametrize("discount", [0, 0.9, 0.9999])
@pytest.mark.parametrize("tiny", [0, 128], ids=["general", "elimination"])
def test_both_ways_to_solve_small_models(monkeypatch, tiny, discount):
    monkeypatch.setattr(block_solver, "MAX_TINY_MODEL_STATES", tiny)
    members, coupled = draw_coupled_problem(3, cf.Discounted(discount), max_states=128)
    check_solution(members, cf.solve(coupled, method="lagrangian"))


@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("terms", [1, 3, 4, 9])
def test_the_kernel_for_small_models_against_dense_algebra(terms, vectors):
    rng, (_, coupled) = (
        np.random.default_rng(terms),
        draw_coupled_problem(5, DISCOUNTED, max_states=30),
    )
    block = model_block.build_block(coupled, range(len(coupled.models)))
    dynamics, initial = block.form.dynamics, block.form.model.initial
    transitions, coefficients = (
        0.9 * dynamics.matrix.toarray(),
        rng.normal(size=(terms, dynamics.row_count)),
    )
    thread_pool = ThreadPool(1)
    models = SmallModels(
        dynamics.kernels,
        block.state_offsets,
        Signals(thread_pool, coefficients),
        initial,
        0.9,
        dynamics.get_first_rows(),
    )
    with closing(thread_pool):
        thread_pool.set_simd(vectors)
        for weights in 1 + rng.normal(size=(4, terms)) * [[1], [1], [0.01], [0.01]]:
            reward = weights @ coefficients
            models.solve(thread_pool, weights, reward, 0)
            inverse = np.linalg.inv(np.eye(dynamics.state_count) - transitions[models.policy])
            assert models.values == pytest.approx(inverse @ reward[models.policy], abs=1e-12)
            assert models.state_occupancy == pytest.approx(initial @ inverse, abs=1e-14)
            assert (
                reward + transitions @ models.values <= models.values[dynamics.row_to_state] + 1e-12
            ).all()


def test_models_too_large_to_eliminate_beside_small_ones(monkeypatch):
    monkeypatch.setattr(model_block, "TARGET_BLOCK_ENTRIES", 2000)
    members, coupled = draw_coupled_problem(1, DISCOUNTED, size=5, max_states=700)
    assert max(model.n_states for model in coupled.models) > 400
    check_solution(members, cf.solve(coupled))


@multiple_blocks
def test_wide_offsets(monkeypatch):
    monkeypatch.setattr(layout, "MAX_INT32_ENTRIES", 25)
    members, coupled = draw_coupled_problem(0, DISCOUNTED)
    assert model_block.build_block(coupled, range(7)).form.dynamics.row_ptr.dtype == np.int64
    check_solution(members, cf.solve(coupled))


@pytest.mark.parametrize("tightness", [0.9, 0.3])
def test_warm_start_from_a_sample(monkeypatch, tightness):
    monkeypatch.setattr(solving, "SAMPLE_FRACTION", 0.2)
    monkeypatch.setattr(solving, "MIN_SAMPLE_SIZE", 1)
    members, coupled = draw_coupled_problem(11, DISCOUNTED, size=40, tightness=tightness)
    check_solution(members, cf.solve(coupled, method="lagrangian"))


@multiple_blocks
def test_the_lp_and_a_vertex():
    members, coupled = draw_coupled_problem(0, DISCOUNTED, size=12)
    check_solution(members, cf.solve(coupled, method="lp"))
    solution = cf.solve(coupled, vertex=True, method="lagrangian")
    check_solution(members, solution)
    extras = [np.count_nonzero(p.probabilities) - p.model.n_states for p in solution.policies]
    assert sum(extras) <= 2


def test_a_warm_start_saves_rounds():
    problems = [gallery.garnet(50, constraints=2, discount=0.9, seed=seed) for seed in range(60)]
    limits = [replace(c, at_most=60 * c.upper) for c in problems[0].subject_to]
    coupled = cf.Coupled(
        [p.model for p in problems], DISCOUNTED, maximize="reward", subject_to=limits
    )
    before = cf.solve(coupled)
    coupled = replace_fields(coupled, counts=coupled.counts * 1.002)
    cold, warm = (cf.solve(coupled, warm_start=s) for s in (None, before))
    assert warm.value == pytest.approx(cold.value, rel=2e-6)
    assert warm.rounds < cold.rounds
    assert cf.solve(coupled, warm_start=before.multipliers).status == "optimal"


@each_criterion
@multiple_blocks
def test_results_are_bit_identical_across_thread_counts(criterion):
    _, coupled = draw_coupled_problem(0, criterion)
    one, two = (cf.solve(coupled, threads=threads) for threads in (1, 2))
    assert (one.value, one.bound, *one.multipliers) == (two.value, two.bound, *two.multipliers)


def test_many_small_models_make_one_block():
    members, coupled = draw_coupled_problem(0, DISCOUNTED, size=4)
    many = cf.Coupled(coupled.models * 300, DISCOUNTED, maximize="profit")
    assert len(model_block.partition_models(many)) == 1
    optimum = solve_joint_lp(members, [DISCOUNTED] * 4, [300] * 4, [])
    assert cf.solve(many, method="lagrangian").value == pytest.approx(optimum)


@pytest.mark.parametrize("criterion", CRITERIA[:3], ids=lambda c: type(c).__name__)
@pytest.mark.parametrize("polls", [0, 5, 17, 40, 70])
@pytest.mark.filterwarnings("ignore::cmdpfast.StoppedWarning")
@multiple_blocks
def test_a_time_limit_at_any_moment_leaves_a_valid_bound(monkeypatch, criterion, polls):
    members, coupled = draw_coupled_problem(0, criterion, tightness=0.95)
    optimum = solve_joint_lp(members, coupled._criteria, coupled.counts, coupled.subject_to)
    poll, remaining = SolveContext.check_interrupt, [polls]

    def poll_with_expiry(context):
        if context.deadline < Deadline():
            remaining[0] -= 1
            if remaining[0] < 0:
                context.stop_search()
        poll(context)

    monkeypatch.setattr(SolveContext, "check_interrupt", poll_with_expiry)
    solution = cf.solve(coupled, time_limit=1e6, threads=1)
    assert optimum - 1e-9 * abs(optimum) <= solution.bound < math.inf
    assert not solution.value > optimum + 1e-9 * abs(optimum)
    assert cf.verify(solution)


@each_criterion
@pytest.mark.filterwarnings("ignore::cmdpfast.StoppedWarning")
def test_an_expired_grace_period_leaves_a_valid_solution(monkeypatch, solve, criterion, tmp_path):
    monkeypatch.setattr(runtime, "GRACE_SECONDS", 0)
    solution = solve(draw_coupled_problem(0, criterion)[1], time_limit=0)
    assert (solution.status, solution.termination_reason) == ("stopped", "time_limit")
    assert cf.verify(solution).faults == ()
    cf.save(solution, tmp_path / "solution.cmdp")


def test_a_warm_start_from_another_problem_type(solve):
    members, coupled = draw_coupled_problem(0, DISCOUNTED, tightness=0.95)
    problem = coupled._build_member_problem(0)
    check_solution(
        members, solution := solve(coupled, warm_start=cf.solve(problem, method="lagrangian"))
    )
    assert cf.solve(problem, method="lagrangian", warm_start=solution).status == "optimal"


@multiple_blocks
def test_zero_time_limit():
    with pytest.warns(cf.StoppedWarning, match="time limit reached"):
        solution = cf.solve(draw_coupled_problem(0, DISCOUNTED)[1], time_limit=0)
    assert solution.status == "stopped"
    assert math.isnan(solution.value)


def test_an_average_that_needs_a_mixture(solve):
    """Each model stays or leaves permanently; no stationary policy leaves half of the time."""

    def build_two_class_model(pay):
        return cf.Model.from_pairs(
            [[1, 0], [0, 1], [0, 1]],
            state=[0, 0, 1],
            action=["stay", "leave", "work"],
            signals={"pay": [0, 0, pay], "away": [0, 0, 1]},
            initial=0,
        )

    limit = cf.Expected("away", at_most=15)
    models = [build_two_class_model(3), build_two_class_model(2), build_two_class_model(1)] * 10
    solution = solve(cf.Coupled(models, cf.Average(), maximize="pay", subject_to=[limit]))
    assert solution.value == pytest.approx(10 * 3 + 5 * 2)
    evaluations = evaluate_members(solution.problem, solution.policies)
    assert sum(evaluation.value for evaluation in evaluations) == pytest.approx(40)
    assert cf.verify(solution)


def build_self_loop_model(pay, cost):
    return cf.Model.from_pairs(
        [[1, 0], [0, 1]],
        state=[0, 0],
        action=["again", "stop"],
        signals={"pay": [pay, 0], "cost": [cost, 0]},
        initial=0,
        terminal=[1],
    )


def test_total_reward_with_cycles_bounded_by_a_budget(solve):
    limit = cf.Expected("cost", at_most=100)
    models = [build_self_loop_model(1, 1), build_self_loop_model(3, 2)]
    solution = solve(
        cf.Coupled(models, cf.Total(), counts=[4, 5], maximize="pay", subject_to=[limit])
    )
    assert solution.value == pytest.approx(150)
    assert solution.returns["cost"] == pytest.approx([0, 20], abs=1e-6)
    assert evaluate_members(solution.problem, solution.policies)[1].value == pytest.approx(30)
    assert cf.verify(solution)


def test_total_reward_without_a_proper_policy():
    non_terminating = cf.Model.from_pairs(
        [[1]], state=[0], action=[0], signals={"pay": [0]}, initial=0
    )
    coupled = cf.Coupled(
        [build_self_loop_model(-1, 0), non_terminating], cf.Total(must_end=True), maximize="pay"
    )
    solution = cf.solve(coupled)
    assert (solution.status, solution.conflict.violation) == ("infeasible", math.inf)
    assert "No policy is admissible" in str(solution)
    assert cf.verify(solution)


def test_returns_of_a_signal_that_diverges_in_a_zero_reward_cycle():
    cycle_model = cf.Model.from_pairs(
        [[0, 1], [1, 0]],
        state=[0, 1],
        action=[0, 0],
        signals={"pay": [0, 0], "cost": [3, -1]},
        initial=0,
    )
    solution = cf.solve(
        cf.Coupled([build_self_loop_model(-1, 1), cycle_model], cf.Total(), maximize="pay")
    )
    assert solution.returns["cost"].tolist() == [0, math.inf]


def test_an_unbounded_total():
    limit = cf.Expected("cost", at_most=100)
    coupled = cf.Coupled(
        [build_self_loop_model(1, 1), build_self_loop_model(1, 0)],
        cf.Total(),
        maximize="pay",
        subject_to=[limit],
    )
    solution = cf.solve(coupled)
    assert (solution.status, solution.bound) == ("unbounded", math.inf)
    assert cf.verify(solution)


def test_divergent_total_error_names_the_model():
    non_terminating = cf.Model.from_pairs(
        [[1]], state=[0], action=[0], signals={"pay": [-1]}, initial=0, state_labels=["pit"]
    )
    with pytest.raises(ValueError, match="state 'pit' of model 'b' lies in"):
        cf.solve(
            cf.Coupled(
                {"a": build_self_loop_model(-1, 0), "b": non_terminating},
                cf.Total(),
                maximize="pay",
            )
        )


@multiple_blocks
def test_a_solution_pickles():
    members, coupled = draw_coupled_problem(0, DISCOUNTED)
    check_solution(members, pickle.loads(pickle.dumps(cf.solve(coupled))))


@multiple_blocks
def test_verify_finds_false_claims():
    _, coupled = draw_coupled_problem(0, DISCOUNTED, tightness=0.95)
    solution, other = cf.solve(coupled), cf.solve(replace_fields(coupled, subject_to=[]))
    certificate = solution.certificate
    lowered = tuple(replace(part, values=part.values * 0.9) for part in certificate.parts)
    short = tuple(replace(part, values=part.values[1:]) for part in certificate.parts)
    fewer = {"members": certificate.members[1:], "parts": certificate.parts[1:]}
    corruptions = [
        ("the policy achieves", {"value": solution.value * 1.001}),
        ("the policy achieves", {"achieved": solution.achieved * 0.999}),
        ("proves only the bound", {"bound": solution.value * 0.999}),
        ("multipliers", {"multipliers": solution.multipliers + 1}),
        ("is violated", {"_policy": other._policy}),
        ("the policy achieves", {"problem": replace_fields(coupled, counts=coupled.counts + 1)}),
        ("too wide", {"certificate": replace(certificate, parts=lowered)}),
        ("does not fit", {"certificate": replace(certificate, parts=short)}),
        ("does not fit", {"certificate": replace(certificate, **fewer)}),
        ("no proof", {"status": "infeasible", "value": math.nan, "_policy": None}),
    ]
    for message, corruption in corruptions:
        assert message in " ".join(cf.verify(replace(solution, **corruption)).faults)


LAMPS = {"a": build_lamp(1, 1), "b": build_lamp(2, 1)}
OTHER = Member.draw_random(np.random.default_rng(0)).build_model()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"models": []}, ValueError, "at least one model"),
        ({"models": LAMPS["a"]}, TypeError, "a list or a mapping"),
        ({"models": [(LAMPS["a"], 3)]}, TypeError, "model 0 is a tuple.*counts="),
        ({"models": LAMPS | {"c": OTHER}}, ValueError, "model 'c': unknown signal 'light'"),
        ({"counts": [1]}, ValueError, "one count for each model"),
        ({"counts": [1, -1]}, ValueError, "the count of model 'b' is -1"),
        ({"counts": [math.nan, 1]}, ValueError, "the count of model 'a' is nan"),
        ({"counts": [1e308, 1e308]}, ValueError, "sum of counts overflows"),
        ({"counts": [0, 0]}, ValueError, "every count is 0"),
        ({"counts": {"a": 1}}, ValueError, "no entry for model 'b'"),
        ({"counts": {"a": 1, "b": 1, "c": 1}}, ValueError, "key 'c'"),
        ({"criterion": 0.9}, TypeError, "criterion must be"),
        ({"criterion": [FINITE]}, ValueError, "1 criteria for 2 models"),
        ({"criterion": [FINITE, cf.FiniteHorizon(2)]}, ValueError, "only in their final values"),
        ({"criterion": cf.FiniteHorizon(2, final={"light": [1, 2]})}, ValueError, "'a': final"),
        ({"maximize": None}, ValueError, "exactly one"),
        ({"maximize": cf.Reach(0)}, ValueError, "not supported by Coupled"),
        ({"subject_to": [cf.Reach(0, at_most=1)]}, ValueError, "not supported by Coupled"),
        ({"subject_to": [cf.CVaR("power", level=0.9, at_most=1)]}, ValueError, "by Coupled"),
        ({"subject_to": [cf.AlmostSure("power", at_most=1)]}, ValueError, "by Coupled"),
        ({"subject_to": cf.Expected("power", at_most=1)}, TypeError, "must be a list"),
        ({"subject_to": ["power"]}, TypeError, "neither an objective nor a constraint"),
        ({"subject_to": [cf.Expected("power", at_most=1, step=5)]}, ValueError, "steps > 5"),
    ],
)
def test_invalid_coupled_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        cf.Coupled(**{"models": LAMPS, "criterion": FINITE, "maximize": "light"} | arguments)


def build_one_step_model(light, power):
    """One step, with the lamp off or on."""
    signals = {"light": [0, light], "power": [0, power]}
    return cf.Model.from_pairs(
        [[0, 1]] * 2, state=[0, 0], action=["off", "on"], signals=signals, initial=0, terminal=[1]
    )


@pytest.mark.parametrize("light", [3, -3])
def test_divergent_zero_count_model_does_not_affect_others(solve, light):
    signals = {"light": [light], "power": [0]}
    divergent = cf.Model.from_pairs([[1]], state=[0], action=["on"], signals=signals, initial=0)
    models = [
        build_one_step_model(1, 1),
        divergent,
        build_one_step_model(5, 1),
        build_one_step_model(1, 2),
    ]
    limits = [cf.Expected("power", at_most=0.5)]
    coupled = cf.Coupled(
        models, cf.Total(), counts=[1, 0, 0, 0], maximize="light", subject_to=limits
    )
    solution = solve(coupled)
    assert solution.multipliers == pytest.approx([1])
    assert solution.returns["light"][2:] == pytest.approx([5, 0])
    assert solution.shares[2:, 0] == pytest.approx([1, 0])
    assert solution.occupancy[2] == pytest.approx([0, 1])
    assert solution.policies[2].start(rng=0).act(0) == "on"


@each_criterion
@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_zero_count_models_are_optimal_in_any_units(solve, criterion, unit):
    members, coupled = draw_coupled_problem(0, criterion, tightness=0.95)
    copies = [replace(m, signals={k: unit * v for k, v in m.signals.items()}) for m in members]
    models, counts = (
        [*coupled.models, *(m.build_model() for m in copies)],
        np.pad(coupled.counts, (0, 7)),
    )
    solution = solve(
        cf.Coupled(
            models, criterion, counts=counts, maximize="profit", subject_to=coupled.subject_to
        )
    )
    multipliers = solution.multipliers
    for k, member in enumerate(members, 7):
        profit, *costs = member.signals.values()
        lagrangian_member = replace(member, signals={"profit": profit - multipliers @ costs})
        evaluation = cf.evaluate(solution.problem._build_member_problem(k), solution.policies[k])
        best = solve_joint_lp([lagrangian_member], [criterion], [1], [])
        assert (evaluation.value - multipliers @ evaluation.achieved) / unit == pytest.approx(
            best, abs=1e-5
        )
        assert solution.shares[k] == pytest.approx(evaluation.achieved, rel=1e-8, abs=1e-12 * unit)
