"""Tiny problems, against exact fractions."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial import ConvexHull

import cmdpfast as cf
from differential.strata import Stratum
from draws import SIGNALS, ProblemSampler, SamplingOptions, build_drawn_problem
from guarantees import check_solution, may_be_rejected
from histories import draw_problem, is_enumerable
from rational import Fraction
from tiny import Tiny

METHODS = ("lp", "lagrangian", "auto", "lp", "lagrangian")
MANY_ACTIONS = 100_000

FAMILIES = {
    "discounted": (5, ProblemSampler.draw_discounted),
    "average": (4, ProblemSampler.draw_average),
    "total": (2, partial(ProblemSampler.draw_total, must_end=False)),
    "total, must end": (1, partial(ProblemSampler.draw_total, must_end=True)),
    "total, reach": (1, partial(ProblemSampler.draw_total, reach=True)),
    "finite": (3, ProblemSampler.draw_finite_horizon),
    "finite, reach": (1, partial(ProblemSampler.draw_finite_horizon, reach=True)),
}
DISCOUNTING = ("discounted", "finite", "finite, reach")

RARE = SamplingOptions(weights=(1, 1, 2, 1e-4, 1e-8, 2e-12))
HIGH_DISCOUNT = SamplingOptions(discounts=(1 - 1e-9, 1 - 1e-9, 1 - 1e-6))
BOUNDARY = SamplingOptions(
    limit_positions=("edge", "edge", "beyond", "target"),
    overshoots=tuple(sign * Fraction(1, 10**k) for k in (5, 8, 11) for sign in (1, -1)),
)
UNEVEN = tuple(np.random.default_rng(0).uniform(0.1, 1, 40).tolist())
FIFTY_CONSTRAINTS = SamplingOptions(
    signals=(*SIGNALS, *(f"cost{k}" for k in range(48))),
    counts=(50,),
    repeats=(0,),
    sides=(*["binding"] * 16, "at_most", "at_least", "equal_to", "range"),
    limit_positions=(*["target"] * 50, "near"),
)

# Each has its weight, whether it is well-scaled, and its style.
REGIMES = {
    "plain": (20, True, SamplingOptions()),
    "uneven numbers": (
        12,
        True,
        SamplingOptions(UNEVEN, signal_values=(UNEVEN, [x - 0.55 for x in UNEVEN])),
    ),
    "discount 0": (4, True, SamplingOptions(discounts=(0.0,))),
    "units 1e-9 to 1e9": (
        10,
        True,
        SamplingOptions(units=tuple(10.0**k for k in (-9, -9, -6, 0, 6, 9, 9))),
    ),
    "budgets on the edge": (12, True, BOUNDARY),
    "equalities": (
        8,
        True,
        SamplingOptions(sides=("equal_to",), counts=(1, 2, 3), limit_positions=("target",)),
    ),
    "redundant": (
        6,
        True,
        SamplingOptions(counts=(2, 3, 4), repeats=(1, 2, 3), limit_positions=("target", "near")),
    ),
    "50 constraints": (0.5, True, FIFTY_CONSTRAINTS),
    "discount 1 - 1e-9": (10, False, HIGH_DISCOUNT),
    "probabilities to 1e-12": (10, False, RARE),
    "coefficients span 1e9": (
        4,
        False,
        SamplingOptions(signal_values=((0, 1, 1e-4, 1e5), (1, -1, 1e-9, -1e-5, 0))),
    ),
    "rare, patient, on the edge": (
        3,
        False,
        replace(BOUNDARY, weights=RARE.weights, discounts=HIGH_DISCOUNT.discounts),
    ),
}

# Each has its weight. Real coefficients and discounts need a grid.
RISKS = {
    ("whole", "finite"): 60,
    ("dimes", "finite"): 15,
    ("real", "finite"): 8,
    ("whole", "total"): 15,
    ("real", "total"): 0.5,
    ("whole", "discounted"): 8,
}


def run_linear_case(draw_family, style, seed, rtol=None):
    draws = ProblemSampler(seed, style)
    drawn = draw_family(draws)
    problem = build_drawn_problem(drawn)
    try:
        solution = cf.solve(
            problem, method=draws.choice(METHODS), vertex=draws.random() < 0.1, rtol=rtol
        )
    except ValueError:
        if may_be_rejected(drawn["tiny"], problem):
            return "refused"
        raise
    check_solution(drawn["tiny"], solution, drawn["exact_limits"])
    return solution.status


@dataclass
class ManyActionModel(Tiny):
    """One state with very many actions, which differ only in their coefficients.

    Any action is a mixture of the vertices of their hull, so the oracle sees only those, and
    any that the policy uses.
    """

    table: np.ndarray = None  # (actions, signals)
    exit_probability: float = 0.0  # the probability of reaching the terminal state
    visible_actions: tuple = ()

    def get_pairs(self, state):
        return [] if state else self.visible_actions

    def get_successors(self, _):
        return {0: 1 - self.exit_probability, 1: self.exit_probability}

    def get_coefficients(self, signal):
        return self.table[:, self.signals.index(signal)]

    def model(self):
        return cf.Model.from_pairs(
            np.tile([1 - self.exit_probability, self.exit_probability], (len(self.table), 1)),
            state=np.zeros(len(self.table), int),
            action=np.arange(len(self.table)),
            signals={name: self.get_coefficients(name) for name in self.signals},
            initial=0,
            terminal=[1],
        )


def run_many_action_case(criterion, seed):
    draws, rng = ProblemSampler(seed), np.random.default_rng(seed)
    # Integers keep the hull exact.
    table = np.rint(rng.normal(draws.choice([0, 300]), 100, (MANY_ACTIONS, 2)))
    vertices = sorted(ConvexHull(table).vertices.tolist())
    table *= 2.0 ** rng.integers(-30, 30, 2)
    model = ManyActionModel(
        [], SIGNALS[:2], 0, table, 0.25 * isinstance(criterion, cf.Total), vertices
    )
    drawn = draws.draw_problem(model, criterion)
    solution = cf.solve(build_drawn_problem(drawn), method=draws.choice(METHODS))
    if not math.isnan(solution.value):
        model.visible_actions = sorted({*vertices, *np.flatnonzero(solution.occupancy).tolist()})
    check_solution(model, solution, drawn["exact_limits"])
    return solution.status


def run_risk_case(costs, criterion, seed):
    drawn = (draw_problem([seed, retry], costs, criterion) for retry in itertools.count())
    problem, tree = next(each for each in drawn if is_enumerable(*each))
    solution = cf.solve(problem, method=METHODS[seed % len(METHODS)])
    check_risk_solution(solution, tree.compute_optimum(problem))
    return solution.status


def check_risk_solution(solution, optimum):
    """All coefficients are of order 1, so the tolerances are absolute."""
    sense = 1 if solution.problem.minimize is None else -1
    if optimum is None:
        assert solution.status in ("infeasible", "stopped"), "it is infeasible"
        assert math.isnan(solution.value), "it is infeasible"
    else:
        assert solution.status in ("optimal", "stopped"), "it has an optimum"
        assert sense * (optimum - solution.bound) <= 1e-9, "the bound is invalid"
        assert not sense * (solution.value - optimum) > 1e-7, "the value exceeds the optimum"
    if solution.status == "optimal":
        assert solution.gap <= solution.rtol * abs(solution.value) + 1e-9, "the gap is open"
    report = cf.verify(solution)
    assert report, report.faults


MANY_ACTION_CRITERIA = {
    "discounted": cf.Discounted(0.9),
    "average": cf.Average(),
    "total": cf.Total(),
    "finite": cf.FiniteHorizon(1),
}
STRATA = [
    *(
        Stratum(
            family,
            regime,
            well_scaled,
            family_weight * weight,
            partial(run_linear_case, draw_family, style),
        )
        for family, (family_weight, draw_family) in FAMILIES.items()
        for regime, (weight, well_scaled, style) in REGIMES.items()
        if family in DISCOUNTING or not regime.startswith("discount")
    ),
    *(
        Stratum(
            family,
            "rtol 1e-9",
            True,
            4 * family_weight,
            partial(run_linear_case, draw_family, SamplingOptions(), rtol=1e-9),
        )
        for family, (family_weight, draw_family) in FAMILIES.items()
    ),
    *(
        Stratum(family, "1e5 actions", True, 0.3, partial(run_many_action_case, criterion))
        for family, criterion in MANY_ACTION_CRITERIA.items()
    ),
    *(
        Stratum(
            f"{criterion}, risk",
            f"risk, {costs} coefficients",
            True,
            weight,
            partial(run_risk_case, costs, criterion),
        )
        for (costs, criterion), weight in RISKS.items()
    ),
]
