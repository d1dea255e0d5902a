"""`verify` passes what `solve` returns, and nothing that has been tampered with."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import cmdpfast as cf
import dense
from cmdpfast import gallery
from cmdpfast._results.verification.checker import WRONG_OCCUPANCY
from histories import ModelSpec
from tiny import TWO_CYCLE, WORK_OR_REST, Tiny, build_cost_budget

every_criterion = pytest.mark.parametrize("name", dense.CRITERIA)
# Its budget leaves no slack to enter the cycle in state 1, which an exclusion certificate proves.
EXCLUDED_CYCLE = Tiny([(0, 2, 1, 1), (0, 1, 0, 2), (1, 1, 1, 0), (1, 2, 0, 0)])
FOUR_ACTION_MODEL = Tiny([(0, 1, 0, 0)] * 4)


def solve_total(tiny, subject_to):
    return cf.solve(cf.Problem(tiny.model(), cf.Total(), maximize="reward", subject_to=subject_to))


@cache
def get_optimal_solution(name):
    """A solution whose one budget binds."""
    problem = replace(dense.build_problem(name), subject_to=[])
    max_cost = cf.evaluate(problem, cf.solve(problem).policy).returns["cost"]
    min_cost = cf.solve(replace(problem, maximize=None, minimize="cost")).value
    solution = cf.solve(replace(problem, subject_to=build_cost_budget((min_cost + max_cost) / 2)))
    assert solution.multipliers[0] > 0
    assert cf.verify(solution)
    return solution


@cache
def get_infeasible_solution(name):
    solution = cf.solve(replace(dense.build_problem(name), subject_to=build_cost_budget(0.01)))
    assert solution.status == "infeasible"
    assert cf.verify(solution)
    return solution


@cache
def get_unbounded_solution():
    solution = solve_total(Tiny([(0, 0, 1, 0), (0, 0, 2, 1), (0, 1, 0, 0)]), build_cost_budget(1))
    assert solution.status == "unbounded"
    assert cf.verify(solution)
    return solution


def replace_certificate_fields(solution, **changes):
    return replace(solution, certificate=replace(solution.certificate, **changes))


def replace_status(solution, status):
    return replace(solution, status=status, value=math.nan, _policy=None)


def replace_policy(solution, **changes):
    """Substitute the optimal policy of a modified problem, with its true returns."""
    policy = cf.solve(replace(solution.problem, **changes)).policy
    evaluation = cf.evaluate(solution.problem, policy)
    return replace(
        solution,
        _policy=policy,
        _occupancy=None,
        value=evaluation.value,
        achieved=evaluation.achieved,
    )


def replace_with_min_cost_policy(solution):
    return replace_policy(solution, maximize=None, minimize="cost")


def scale_multipliers(solution):
    changed = replace_certificate_fields(solution, weights=solution.certificate.weights * [1, 10])
    return replace(changed, multipliers=solution.multipliers * 10)


@every_criterion
@pytest.mark.parametrize(
    ("tamper", "fault"),
    [
        (lambda s: replace(s, value=s.value * (1 + 1e-7)), "of reward"),
        (lambda s: replace(s, value=math.nan), "of reward"),
        (lambda s: replace(s, achieved=s.achieved * (1 - 1e-7)), "of cost"),
        (lambda s: replace(s, bound=s.value * (1 - 1e-7)), "proves only the bound"),
        (lambda s: replace(s, bound=math.nan), "proves only the bound"),
        (lambda s: replace(s, multipliers=s.multipliers * 2), "multipliers"),
        (scale_multipliers, "proves only the bound"),
        (lambda s: replace_certificate_fields(s, values=None), "proves only the bound"),
        (
            lambda s: replace_certificate_fields(s, weights=s.certificate.weights / 2),
            "not for the objective",
        ),
        (lambda s: replace(s, _policy=replace_with_min_cost_policy(s).policy), "of reward"),
        (lambda s: replace(s, _policy=None), "no policy"),
        (replace_with_min_cost_policy, "too wide"),
        (lambda s: replace_policy(s, subject_to=[]), "constraint 0 is violated"),
        (lambda s: replace(s, status=cf.Status.INFEASIBLE), "has no policy"),
        (lambda s: replace_status(s, cf.Status.INFEASIBLE), "no proof"),
        (lambda s: replace_status(s, cf.Status.UNBOUNDED), "no finite bound"),
        (lambda s: replace(replace_status(s, cf.Status.UNBOUNDED), bound=math.inf), "no loop"),
        (lambda s: replace(s, status="great"), "no status"),
    ],
)
def test_a_tampered_optimum(name, tamper, fault):
    assert any(fault in message for message in cf.verify(tamper(get_optimal_solution(name))).faults)


@pytest.mark.parametrize("name", ["discounted", "total", "average"])
def test_tampered_values(name):
    solution = get_optimal_solution(name)
    values = solution.certificate.values - 0.01 * (np.arange(dense.STATES) == 0)
    assert not cf.verify(replace_certificate_fields(solution, values=values))


@every_criterion
def test_suboptimal_policy_verifies_with_status_stopped(name):
    solution = replace_with_min_cost_policy(get_optimal_solution(name))
    assert cf.verify(replace(solution, status=cf.Status.STOPPED, termination_reason="stalled"))


@every_criterion
@pytest.mark.parametrize(
    "tamper",
    [
        lambda s: replace(s, problem=replace(s.problem, subject_to=build_cost_budget(100))),
        lambda s: replace(s, conflict=replace(s.conflict, violation=s.conflict.violation * 1.01)),
        lambda s: replace(s, conflict=replace(s.conflict, weights=-s.conflict.weights)),
        lambda s: replace(s, conflict=replace(s.conflict, weights=np.ones(3))),
        lambda s: replace(s, conflict=replace(s.conflict, constraints=())),
        lambda s: replace(s, conflict=None),
        lambda s: replace(s, status=cf.Status.OPTIMAL),
        lambda s: replace(s, value=1.0),
    ],
)
def test_invalid_conflict_is_rejected(name, tamper):
    assert not cf.verify(tamper(get_infeasible_solution(name)))


@pytest.mark.parametrize(
    "changes",
    [
        {"loop": None},
        {"loop": np.zeros(4)},
        {"loop": np.array([0.0, 1, 0, 0])},
        {"loop": np.array([1.0, 0, 1, 0])},
        {"loop": np.array([np.nan, 0, 0, 0])},
        {"loop": np.ones(2)},
        {"loop": np.ones(99)},
        {"loop": np.ones((4, 4))},
        {"loop": "round"},
        {"entry": None},
        {"entry": "door"},
        {"entry": cf.Policy(TWO_CYCLE.model(), [1, 1])},
        {"entry": cf.Policy(TWO_CYCLE.model(), [1, 1]), "loop": np.ones(2)},
        {"entry": cf.Policy(FOUR_ACTION_MODEL.model(), [1, 0, 0, 0]), "loop": np.ones(5)},
    ],
)
def test_invalid_ray_is_rejected(changes):
    assert not cf.verify(replace_certificate_fields(get_unbounded_solution(), **changes))


def test_ray_in_a_closed_class():
    solution = solve_total(TWO_CYCLE, [])
    assert cf.verify(solution)
    loop = solution.certificate.loop
    assert not cf.verify(replace_certificate_fields(solution, loop=np.append(loop, 0)))
    assert not cf.verify(replace_certificate_fields(solution, loop=loop[:2]))


def test_action_exclusion_requires_its_certificate():
    solution = solve_total(EXCLUDED_CYCLE, build_cost_budget(1))
    assert solution.multipliers[0] == math.inf
    assert cf.verify(solution)
    looser = replace(solution.problem, subject_to=build_cost_budget(1.1))
    assert not cf.verify(replace(solution, problem=looser))


@every_criterion
@pytest.mark.parametrize("field", ["weights", "values", "gains", "exclusions"])
@pytest.mark.parametrize(
    "junk",
    [
        np.zeros(1),
        np.zeros(99),
        np.zeros((5, 5)),
        np.full(5, np.nan),
        np.array(list("abcde")),
        np.ones(5, complex),
        [[1], [2, 3]],
        1.5,
        (cf.Certificate(np.zeros(7)),),
    ],
)
def test_malformed_certificate_is_rejected(name, field, junk):
    report = cf.verify(replace_certificate_fields(get_optimal_solution(name), **{field: junk}))
    assert report.faults == ("the certificate does not fit the problem",)


@pytest.mark.parametrize(
    "changes",
    [
        {"certificate": None},
        {"achieved": np.ones(4)},
        {"multipliers": np.ones(4)},
        {"_policy": "best"},
        {"_policy": cf.Policy(WORK_OR_REST.model(), [1, 0])},
        {"_policy": dense.build_policy(dense.build_problem("total").model, "timed")[0]},
    ],
)
def test_malformed_solution_is_rejected(changes):
    assert not cf.verify(replace(get_optimal_solution("total"), **changes))


CLIFF = gallery.cliff_walk(3, 5, slip=0.02).model
RISK_CRITERIA = {
    "grid": cf.Discounted(0.9),
    "lattice": cf.FiniteHorizon(12),
    "total": cf.Total(),
}
KINDS = [*dense.CRITERIA, "risk grid", "risk lattice", "risk total", "risk means", "coupled"]


def solve_cliff(criterion, *limits):
    return cf.solve(cf.Problem(CLIFF, criterion, maximize="reward", subject_to=limits))


def solve_coupled(limit):
    models = {
        "a": dense.build_problem("discounted").model,
        "b": dense.build_problem("discounted").model,
    }
    criterion = cf.Discounted(0.9)
    problem = cf.Coupled(models, criterion, counts={"a": 2, "b": 1}, maximize="reward")
    total_cost = cf.solve(problem).returns["cost"] @ [2, 1]
    limits = build_cost_budget(limit * total_cost)
    return cf.solve(
        cf.Coupled(models, criterion, counts={"a": 2, "b": 1}, maximize="reward", subject_to=limits)
    )


@cache
def get_feasible_solution(kind):
    if kind == "coupled":
        solution = solve_coupled(0.95)
    elif kind == "risk means":
        solution = solve_cliff(cf.Discounted(0.9), cf.CVaR("cost", 0.8, at_most=50))
    elif kind.startswith("risk"):
        solution = solve_cliff(RISK_CRITERIA[kind[5:]], cf.CVaR("cost", 0.8, at_most=1.5))
    else:
        solution = get_optimal_solution(kind)
    assert (solution.status, cf.verify(solution).faults) == ("optimal", ())
    return solution


@cache
def get_solution_without_policy(kind):
    if kind == "stopped":
        problem = cf.Problem(
            CLIFF, cf.Discounted(0.9), maximize="reward", subject_to=[cf.CVaR("cost", at_most=3)]
        )
        with pytest.warns(cf.StoppedWarning):
            solution = cf.solve(problem, time_limit=0)
    elif kind == "risk conflict":
        outcomes = [[(0.5, 0), (0.5, 8)], [(1, 6)]]
        pairs = [
            (0, [(p, 1, {"reward": 0, "cost": c}) for p, c in action_outcomes])
            for action_outcomes in outcomes
        ]
        model, limit = (
            ModelSpec(pairs, np.eye(2)[0], (1,)).build_model(),
            cf.CVaR("cost", 0.5, at_most=5),
        )
        solution = cf.solve(
            cf.Problem(model, cf.FiniteHorizon(1), maximize="reward", subject_to=[limit])
        )
    elif kind == "coupled conflict":
        solution = solve_coupled(0.001)
    else:
        solution = (
            get_unbounded_solution()
            if kind == "unbounded"
            else get_infeasible_solution("discounted")
        )
    assert math.isnan(solution.value)
    assert cf.verify(solution).faults == ()
    return solution


def shift_brackets(solution, shifts):
    return replace(solution, _brackets=solution.brackets + shifts)


def shift_achieved_and_bracket(solution):
    shifted = shift_brackets(solution, np.outer([0, -0.01], solution.achieved))
    return replace(shifted, achieved=shifted.brackets[1:, 1].copy())


TAMPERS = {
    "brackets up": lambda s: shift_brackets(s, 0.01),
    "brackets down": lambda s: shift_brackets(s, -0.01),
    "constraint bracket": lambda s: shift_brackets(s, [[0], [1e-6]]),
    "wide value bracket": lambda s: shift_brackets(s, [[-1, 1], [0, 0]]),
    "reversed bracket": lambda s: shift_brackets(s, [[0, 0], [1, 0]]),
    "NaN brackets": lambda s: shift_brackets(s, np.nan),
    "brackets shape": lambda s: replace(s, _brackets=np.zeros(3)),
    "achieved with its bracket": shift_achieved_and_bracket,
    "infinite multipliers": lambda s: replace(s, multipliers=s.multipliers + np.inf),
    "negative infinite multipliers": lambda s: replace(s, multipliers=s.multipliers - np.inf),
    "negative multipliers": lambda s: replace(s, multipliers=-s.multipliers - 1),
    "loose bound": lambda s: replace(s, bound=s.bound + abs(s.bound)),
    "infinite rtol": lambda s: replace(s, rtol=math.inf),
    "negative rtol": lambda s: replace(s, rtol=-1.0),
    "NaN rtol": lambda s: replace(s, rtol=math.nan),
    "rounds": lambda s: replace(s, rounds=-1),
    "work": lambda s: replace(s, work=0.5),
    "text value": lambda s: replace(s, value="1"),
    "conflict": lambda s: replace(s, conflict=replace(get_infeasible_solution("total").conflict)),
    "loop": lambda s: replace_certificate_fields(s, loop=np.ones(3)),
    "entry": lambda s: replace_certificate_fields(
        s, entry=get_unbounded_solution().certificate.entry
    ),
}


@pytest.mark.parametrize("field", TAMPERS)
@pytest.mark.parametrize("kind", KINDS)
def test_tampered_field_of_feasible_solution_is_rejected(kind, field):
    assert not cf.verify(TAMPERS[field](get_feasible_solution(kind)))


@pytest.mark.parametrize("kind", ["risk grid", "risk means"])
def test_bracket_that_excludes_the_risk_is_rejected(kind):
    solution = get_feasible_solution(kind)
    brackets = solution.brackets.copy()
    brackets[1] = brackets[1, 1] + 1e-4
    assert not cf.verify(replace(solution, _brackets=brackets, achieved=brackets[1:, 1]))


def test_wider_bracket_is_accepted_only_within_the_limit():
    solution = get_feasible_solution("risk means")
    for high, expected in (49, True), (51, False):
        brackets = np.array([solution.brackets[0], [0, high]])
        widened = replace(solution, _brackets=brackets, achieved=brackets[1:, 1])
        assert bool(cf.verify(widened)) is expected


def test_multiplier_of_almost_sure_limit_must_be_nan():
    solution = solve_cliff(cf.FiniteHorizon(6), cf.AlmostSure("cost", at_most=5))
    assert cf.verify(solution)
    assert not cf.verify(replace(solution, multipliers=np.zeros(1)))


def test_infinite_multiplier_with_a_risk_requires_an_exclusion():
    solution = solve_total(EXCLUDED_CYCLE, [*build_cost_budget(1), cf.CVaR("cost", 0.5, at_most=5)])
    assert solution.multipliers[0] == math.inf
    assert cf.verify(solution).faults == ()
    assert not cf.verify(replace(solution, multipliers=np.full(2, np.inf)))


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_occupancy_of_another_policy_is_rejected(kind):
    solution = get_feasible_solution(kind)
    model = solution.problem.model
    uniform = cf.Policy(model, 1 / np.bincount(model.state)[model.state])
    other = cf.evaluate(replace(solution.problem, subject_to=[]), uniform).occupancy
    rows = np.ones((*other.shape[:-1], model._dynamics.row_count))
    assert cf.verify(replace(solution, _occupancy=lambda: rows)).faults == (WRONG_OCCUPANCY,)
    cached = replace(solution)
    assert cached.occupancy.shape == other.shape
    assert cf.verify(cached)
    vars(cached)["occupancy"] = other
    assert cf.verify(cached).faults == (WRONG_OCCUPANCY,)


def test_tampered_horizon_values_are_rejected():
    solution = get_optimal_solution("finite")
    assert not cf.verify(
        replace_certificate_fields(solution, values=solution.certificate.values + 0.01)
    )


@pytest.mark.parametrize("field", ["occupancy", "policies", "shares"])
def test_tampered_result_by_model_is_rejected(field):
    solution, other = replace(get_feasible_solution("coupled")), solve_coupled(2)
    assert len(getattr(solution, field)) == 2
    assert cf.verify(solution)
    if field == "shares":
        vars(solution)["_model_returns"] = other._model_returns
    else:
        getattr(solution, field)["a"] = getattr(other, field)["a"]
    assert not cf.verify(solution)


@pytest.mark.parametrize(
    "changes",
    [
        {"achieved": np.zeros(1)},
        {"multipliers": np.full(1, np.inf)},
        {"_brackets": np.zeros((2, 2))},
        {"_occupancy": lambda: np.ones(3)},
        {"value": 0.0},
        {"bound": -1e9},
        {"rtol": math.nan},
        {"status": cf.Status.OPTIMAL},
    ],
    ids=lambda changes: next(iter(changes)),
)
@pytest.mark.parametrize(
    "kind", ["conflict", "risk conflict", "coupled conflict", "unbounded", "stopped"]
)
def test_tampered_field_of_solution_without_policy_is_rejected(kind, changes):
    assert not cf.verify(replace(get_solution_without_policy(kind), **changes))


@pytest.mark.parametrize("kind", ["conflict", "risk conflict", "coupled conflict"])
def test_tampered_conflict_is_rejected(kind):
    solution = get_solution_without_policy(kind)
    conflict, problem = solution.conflict, solution.problem
    if kind == "coupled conflict":
        changes = [{"policy": solve_coupled(2).policies}, {"achieved": conflict.achieved / 2}]
    else:
        weights = 1 / np.bincount(problem.model.state)[problem.model.state]
        changes = [{"policy": cf.Policy(problem.model, weights)}]
    changes += [{"violation": conflict.violation * factor} for factor in (-1, 0.5, 2)]
    changes += [{"policy": p} for p in (None, "best", cf.Policy(WORK_OR_REST.model(), [1, 0]))]
    changes += [{"weights": 2 * conflict.weights}, {"constraints": ()}]
    for change in changes:
        assert not cf.verify(replace(solution, conflict=replace(conflict, **change))), change
