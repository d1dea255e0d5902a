"""Problems of 20 to 400 states, on which the LP and column generation must agree.

Budgets are set from a known policy's returns, so each solution is also compared with that policy.
"""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._solvers.improper_policies import DivergentTotalError
from differential import tails
from differential.strata import Stratum
from guarantees import FEASIBILITY, ROUNDING

POLICY_LOSS_RTOL = 1e-3  # allowed loss from a uniform start, relative to the Lagrangian's size


class Regime(NamedTuple):
    weight: float
    well_scaled: bool = True
    min_weight: float = 0.05  # an outcome's least weight, the largest being 1
    discounts: tuple = (0.5, 0.9, 0.99, 0.999)
    decades: int = 0  # units lie within so many powers of ten of 1
    counts: tuple = (1, 1, 2, 3, 5)
    sides: tuple = ("at_most", "at_most", "at_most", "at_least", "range")
    repeats: int = 0
    edge: bool = False  # whether the first budget is the least attainable cost, or just below it


REGIMES = {
    "plain": Regime(6),
    "discount 0": Regime(1, discounts=(0.0,)),
    "units 1e-9 to 1e9": Regime(3, decades=9),
    "budgets on the edge": Regime(3, counts=(1,), edge=True),
    "equalities": Regime(2, sides=("equal_to",)),
    "redundant": Regime(2, repeats=3),
    "50 constraints": Regime(0.3, counts=(50,)),
    "discount 1 - 1e-9": Regime(3, False, discounts=(1 - 1e-9, 1 - 1e-6)),
    "probabilities to 1e-12": Regime(3, False, min_weight=4e-12),
}
FAMILIES = {"discounted": 3, "average": 2, "total": 2, "total, reach": 1, "finite": 2}


def draw_builder(rng, regime, count, terminating):
    """A model builder. Transitions are local or global; `terminating` adds a terminal state."""
    states = int(rng.integers(20, 401 if count < 50 else 60))
    state = np.repeat(np.arange(states - terminating), rng.integers(1, 5, states - terminating))
    shape, width = (len(state), rng.integers(2, 5)), rng.choice([3, states])
    successors = (state[:, None] + rng.integers(-width, width + 1, shape)) % states
    if terminating:
        successors[rng.random(len(state)) < 0.3, 0] = states - 1
        successors[np.unique(state, return_index=True)[1], 0] = np.arange(1, states)
    weights = regime.min_weight ** (rng.random(shape) * (rng.random(shape) < 0.5))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    rows = np.repeat(np.arange(len(state)), shape[1])
    coefficients = rng.random((1 + count, len(state)))
    if rng.random() < 0.4:  # ties and zero costs
        coefficients = np.floor(3 * coefficients)
    coefficients[0] = (
        -1 - coefficients[0] if terminating else coefficients[0] - rng.choice([0, 0.3])
    )
    coefficients *= 10.0 ** rng.integers(-regime.decades, regime.decades + 1, (1 + count, 1))
    return partial(
        cf.Model.from_pairs,
        sp.coo_array((probabilities.ravel(), (rows, successors.ravel())), (len(state), states)),
        state=state,
        action=np.arange(len(state)) - np.searchsorted(state, state),
        signals={f"signal{k}": row for k, row in enumerate(coefficients)},
        initial=0 if rng.random() < 0.6 else np.full(states, 1 / states),
        terminal=[states - 1] if terminating else None,
    )


def draw_problem(family, regime, seed):
    """A problem, the value of a policy known to be feasible (or None), and its model's builder."""
    rng = np.random.default_rng(seed)
    count, discount = rng.choice(regime.counts), rng.choice(regime.discounts)
    build = draw_builder(rng, regime, count, family.startswith("total"))
    model = build()
    criterion = {
        "discounted": cf.Discounted(discount),
        "average": cf.Average(),
        "finite": cf.FiniteHorizon(int(rng.integers(2, 9)), discount),
    }.get(family, cf.Total(must_end=bool(rng.integers(2))))
    steps = [None, None, *range(getattr(criterion, "steps", 0))]
    factories = [
        partial(cf.Expected, f"signal{k + 1}", step=rng.choice(steps)) for k in range(count)
    ]
    if family == "total, reach":
        factories[0] = partial(cf.Reach, rng.integers(1, model.n_states - 1, 3).tolist())
    build_problem = partial(cf.Problem, model, criterion)
    if regime.edge:
        min_cost_solution = cf.solve(build_problem(minimize=factories[0]()))
        policy = min_cost_solution.policy
        if min_cost_solution.bound > 0 and rng.random() < 0.3:
            limit = factories[0](at_most=min_cost_solution.bound * (1 - 1e-5))
            return build_problem(maximize="signal0", subject_to=[limit]), None, build
    else:
        weights = rng.random(model.n_pairs) + 0.05
        policy = cf.Policy(model, weights / np.bincount(model.state, weights)[model.state])
    known = cf.evaluate(
        build_problem(maximize="signal0", subject_to=[m(at_most=1) for m in factories]), policy
    )
    limits = []
    for factory, achieved in zip(factories, known.achieved, strict=True):
        side = "at_most" if regime.edge else rng.choice(regime.sides)
        achieved = min(achieved, 1) if factory.func is cf.Reach else achieved  # noqa: PLW2901
        ends = (
            {"at_least": 0.99 * achieved, "at_most": achieved}
            if side == "range"
            else {side: achieved}
        )
        limits.append(factory(**ends))
    limits += [limits[k] for k in rng.integers(0, count, regime.repeats)]
    return build_problem(maximize="signal0", subject_to=limits), known.value, build


def run_case(family, regime, seed):
    problem, known, build = draw_problem(family, regime, seed)
    solutions = [cf.solve(problem, method=method) for method in ("lp", "lagrangian")]
    for solution in solutions:
        report = cf.verify(solution)
        assert report, report.faults
        assert solution.status in ("stopped", "infeasible" if known is None else "optimal"), (
            f"it is not {solution.status}"
        )
    if known is not None:
        for value, solution in itertools.product([known, *(s.value for s in solutions)], solutions):
            assert not value > solution.bound + compute_bound_tolerance(solution, value), (
                "the bound is invalid"
            )
    for solution in solutions:
        check_every_state(solution, build)
    statuses = {solution.status for solution in solutions}
    return "stopped" if "stopped" in statuses else statuses.pop()


def check_every_state(solution, build):
    """From any state, visited or not, a stationary policy is near-optimal for its Lagrangian."""
    problem, model = solution.problem, solution.problem.model
    if solution.status != "optimal" or type(solution.policy) is not cf.Policy:
        return
    if not all(isinstance(c, cf.Expected) for c in problem.subject_to):
        return
    terms = [model.signals["signal0"]]
    for constraint, multiplier in zip(problem.subject_to, solution.multipliers, strict=True):
        sign = 1 if constraint.upper == math.inf else -1
        terms.append(sign * multiplier * model.signals[constraint.signal])
    if not np.isfinite(terms).all():
        return
    uniform_model = build(
        signals={"priced": np.sum(terms, axis=0), "size": np.abs(terms).sum(axis=0)},
        initial=np.full(model.n_states, 1 / model.n_states),
    )
    unconstrained = cf.Problem(uniform_model, problem.criterion, maximize="priced")
    try:
        best = cf.solve(unconstrained)
    except DivergentTotalError:  # a zero-gain cycle oscillates, so compare only proper policies
        unconstrained = cf.Problem(uniform_model, cf.Total(must_end=True), maximize="priced")
        best = cf.solve(unconstrained)
    if best.status == "optimal":
        evaluation = cf.evaluate(
            unconstrained, cf.Policy(uniform_model, solution.policy.probabilities)
        )
        scale = max(
            each.returns["size"] for each in (evaluation, cf.evaluate(unconstrained, best.policy))
        )
        assert best.value - evaluation.value < math.inf, "some state never terminates"
        assert evaluation.value >= best.value - POLICY_LOSS_RTOL * scale, (
            "some state has a suboptimal action"
        )


def compute_bound_tolerance(solution, value):
    """The objective gain possible from roundoff and from the feasibility tolerance."""
    problem = solution.problem
    budgets = [c.upper if math.isfinite(c.upper) else c.lower for c in problem.subject_to]
    multipliers = np.nan_to_num(np.abs(solution.multipliers), posinf=0)
    return ROUNDING * abs(value) + FEASIBILITY * (multipliers @ np.abs(budgets))


STRATA = [
    Stratum(
        family,
        name,
        regime.well_scaled,
        family_weight * regime.weight,
        partial(run_case, family, regime),
    )
    for family, family_weight in FAMILIES.items()
    for name, regime in REGIMES.items()
    if family in ("discounted", "finite") or not name.startswith("discount")
] + tails.STRATA
