"""Two or three tiny models under shared budgets, against exact fractions."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from unittest import mock

import numpy as np

import cmdpfast as cf
from cmdpfast._coupled import model_block
from differential.readers import check_copies
from differential.small import FAMILIES, METHODS, REGIMES
from differential.strata import Stratum
from draws import SIGNALS, ProblemSampler
from exact import START, Oracle, PolicyReturns, compute_weighted_sum
from guarantees import ACCURACY, RTOL, check_claims, compute_scales
from rational import Fraction

COUNTS = (1, 1, 1, 2, 3, 40, 1000, 0.5, 0)
MAX_POLICIES = 100  # deterministic joint policies


@dataclass
class CoupledModels:
    models: tuple
    criteria: tuple
    counts: list
    signals = SIGNALS

    def get_coefficients(self, signal):
        """A model with no copies counts as the states that a single model never reaches do."""
        pairs = zip(self.models, [count or sum(self.counts) for count in self.counts], strict=True)
        return np.concatenate(
            [count * np.ravel(tiny.get_coefficients(signal)) for tiny, count in pairs]
        )


class CoupledOracle(Oracle):
    """A coupled policy has one policy for each member, and its rays are those of any member."""

    def __init__(self, coupled_models, criterion, measures):
        super().__init__(coupled_models, criterion, measures)
        self.members = list(
            map(
                partial(Oracle, measures=measures),
                coupled_models.models,
                coupled_models.criteria,
                strict=True,
            )
        )
        self.counts = {k: Fraction(count) for k, count in enumerate(coupled_models.counts) if count}

    def evaluate(self, policies):
        parts = [self.members[k].evaluate(policies[k]) for k in self.counts]
        return tuple(
            compute_weighted_sum(self.counts.values(), side) for side in zip(*parts, strict=True)
        )

    @cached_property
    def _policies_and_loops(self):
        choices = itertools.product(*(self.members[k].policies for k in self.counts))
        policies = [
            self._combine_members(dict(zip(self.counts, each, strict=True))) for each in choices
        ]
        return policies, [
            self._combine_members({k: x}) for k in self.counts for x in self.members[k].loops
        ]

    def _combine_members(self, parts):
        counts = [self.counts[k] for k in parts]
        return PolicyReturns(
            frozenset(n if n == START else (k, n) for k, b in parts.items() for n in b.nodes),
            compute_weighted_sum(counts, [b.returns for b in parts.values()]),
            compute_weighted_sum(counts, [b.absolute_returns for b in parts.values()]),
        )


class MemberDraws(ProblemSampler):
    """Each family gives just a model and its criterion, with a given unit for each signal."""

    def draw_unit(self, signal):
        return self.units[signal]

    def draw_problem(self, tiny, criterion, **_):
        return tiny, criterion


class CoupledDraws(ProblemSampler):
    oracle = CoupledOracle

    def draw_members(self, draw_family, mixed):
        """Members under one criterion, but for its final values."""
        draws, members, size = MemberDraws(self.random(), self.style), [], self.choice([2, 2, 3])
        while len(members) < size:
            if mixed or not members:
                draws.units = {signal: self.draw_unit(signal) for signal in SIGNALS}
            tiny, criterion = draw_family(draws)
            first = members[0][1] if members else criterion
            if getattr(criterion, "steps", None) != getattr(first, "steps", None):
                continue
            member_criterion = (
                replace(first, final=criterion.final) if hasattr(first, "final") else first
            )
            actions = math.prod(len(tiny.get_pairs(state)) or 1 for state in range(tiny.states))
            if actions ** getattr(member_criterion, "steps", 1) <= MAX_POLICIES ** (1 / size):
                members.append((tiny, member_criterion))
        counts = self.choices((*COUNTS, *[1e-6, 1e9] * mixed), k=size)
        return CoupledModels(*zip(*members, strict=True), counts if any(counts) else [1] * size)


def check_members(solution, oracle):
    """The per-model results match an exact evaluation of each model's policy."""
    signal = solution.problem.objective.signal
    for k, (member, policy) in enumerate(zip(oracle.members, solution.policies, strict=True)):
        if k not in oracle.counts and member.loops:
            continue  # it may have no best policy, and so no finite returns
        returns, absolute_returns = np.array(member.evaluate(policy), float)
        claims = np.array([solution.returns[signal][k], *solution.shares[k]])
        assert (abs(claims - returns) <= ACCURACY * absolute_returns).all(), (
            "a share is not the policy's own"
        )
        weights = solution.certificate.weights
        if k not in oracle.counts and solution.status == "optimal":
            best = max(weights @ np.array(each.returns, float) for each in member.policies)
            assert weights @ returns >= best - RTOL * abs(weights) @ compute_scales(member), (
                "not optimal"
            )


def check_least_violation(conflict, oracle):
    returns, absolute_returns = np.array(oracle.evaluate(conflict.policy), float)[:, 1:]
    assert (abs(conflict.achieved - returns) <= ACCURACY * absolute_returns).all(), (
        "achieved is not its own"
    )


def draw_coupled_problem(draw_family, seed, style=None, mixed=False):
    """The coupled problem, its oracle, and the intended exact limits."""
    draws = CoupledDraws(seed, style)
    coupled_models = draws.draw_members(draw_family, mixed)
    drawn = draws.draw_problem(coupled_models, criterion := coupled_models.criteria[0])
    problem = cf.Coupled(
        [tiny.model() for tiny in coupled_models.models],
        list(coupled_models.criteria) if isinstance(criterion, cf.FiniteHorizon) else criterion,
        counts=coupled_models.counts,
        **{name: drawn.get(name) for name in ("maximize", "minimize", "subject_to")},
    )
    oracle = CoupledOracle(coupled_models, criterion, [problem.objective, *problem.subject_to])
    return problem, oracle, drawn["exact_limits"]


def run_case(draw_family, seed, **options):
    problem, oracle, intended_limits = draw_coupled_problem(draw_family, seed, **options)
    entries = model_block.TARGET_BLOCK_ENTRIES if seed % 3 else 1  # or else a block for each model
    try:
        with mock.patch.object(model_block, "TARGET_BLOCK_ENTRIES", entries):
            solution = cf.solve(problem, method=METHODS[seed % len(METHODS)], vertex=seed % 11 == 0)
    except ValueError:
        if problem.criterion == cf.Total() and oracle.can_oscillate():
            return "refused"
        raise
    check_claims(oracle, solution, intended_limits)
    if not math.isnan(solution.value):
        check_members(solution, oracle)
    elif solution.conflict and solution.conflict.policy:
        check_least_violation(solution.conflict, oracle)
    if seed % 13 == 0:
        check_copies(solution)
    return solution.status


# Each has its weight, whether it is well-scaled, and how it is drawn.
COUPLED_REGIMES = {
    "coupled": (1, True, {}),
    "coupled, uneven numbers": (0.5, True, {"style": REGIMES["uneven numbers"][2]}),
    "coupled, on the edge": (0.5, True, {"style": REGIMES["budgets on the edge"][2]}),
    "coupled, equalities": (0.5, True, {"style": REGIMES["equalities"][2]}),
    "coupled, units differ": (0.5, False, {"mixed": True}),
}
STRATA = [
    Stratum(family, name, well_scaled, weight, partial(run_case, draw_family, **options))
    for family, (_, draw_family) in FAMILIES.items()
    if "reach" not in family
    for name, (weight, well_scaled, options) in COUPLED_REGIMES.items()
]
