"""Risk problems by an exact LP over the history tree's policies, for every choice of thresholds.

It shares nothing with the solver: sums are fractions, and there are no levels and no passes.
"""

import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

import cmdpfast as cf
from rational import Fraction, maximize_lp


@dataclass
class ModelSpec:
    """A model specification: each pair has outcomes of (probability, next state, signals)."""

    pairs: list  # of (state, outcomes)
    initial: np.ndarray
    terminal: tuple = ()

    def build_model(self):
        flat_outcomes = [
            (k, *outcome) for k, (_, outcomes) in enumerate(self.pairs) for outcome in outcomes
        ]
        rows, probabilities, successors, step_signals = zip(*flat_outcomes, strict=True)
        shape = (len(self.pairs), len(self.initial))
        return cf.Model.from_pairs(
            sp.coo_array((probabilities, (rows, successors)), shape=shape),
            state=[state for state, _ in self.pairs],
            action=np.arange(len(self.pairs)),
            signals={
                name: cf.per_outcome([p[name] for p in step_signals]) for name in step_signals[0]
            },
            initial=self.initial,
            terminal=list(self.terminal) or None,
        )


def draw_model_spec(rng, draw_signals, states=3, acyclic=False):
    """`draw_signals(rng)` gives one outcome's signals. If `acyclic`, the last state is terminal."""
    pairs = []
    for state in range(states - acyclic):
        for _ in range(rng.integers(1, 4) if state else 2):
            probabilities = rng.multinomial(8, rng.dirichlet(np.ones(2))) / 8
            first, common = (
                state + 1 if acyclic else 0,
                draw_signals(rng) if rng.random() < 0.5 else None,
            )
            outcomes = [
                (p, rng.integers(first, states), common or draw_signals(rng))
                for p in probabilities
                if p
            ]
            pairs.append((state, outcomes))
    initial = np.eye(states)[0] if rng.random() < 0.7 else np.eye(states)[:2].mean(axis=0)
    return ModelSpec(pairs, initial, (states - 1,) if acyclic else ())


def to_fraction(number):
    """`number` rounded to 11 decimal places, as an exact fraction."""
    return Fraction(f"{number:.11f}")


class HistoryTree:
    """The tree of all histories. A leaf is a complete episode, identified by its index.

    Any other node lists its actions, and an action lists the nodes that can follow.
    """

    def __init__(self, spec, steps, discount=1.0, final=None):
        self.leaves = []  # of (the outcomes' probability, states, signals)
        self.spec, self.steps, self.discount, self.final = spec, steps, discount, final or {}
        starts = np.flatnonzero(spec.initial)
        self.root = [
            [self._build_subtree(Fraction(spec.initial[state]), [state], []) for state in starts]
        ]

    def _build_subtree(self, probability, states, step_signals):
        if len(step_signals) == self.steps or states[-1] in self.spec.terminal:
            self.leaves.append((probability, states, step_signals))
            return len(self.leaves) - 1
        return [
            [
                self._build_subtree(
                    probability * Fraction(p), [*states, successor], [*step_signals, signals]
                )
                for p, successor, signals in outcomes
            ]
            for state, outcomes in self.spec.pairs
            if state == states[-1]
        ]

    def compute_sums(self, signal):
        final_values = np.zeros(len(self.spec.initial)) + self.final.get(signal, 0)
        return np.array(
            [
                sum(self.discount**t * step[signal] for t, step in enumerate(step_signals))
                + self.discount**self.steps * final_values[states[-1]]
                for _, states, step_signals in self.leaves
            ]
        ).round(11)

    def enumerate_payoffs(self, measure, side):
        """Payoffs whose best expectation is `measure`, each with its mask of forbidden leaves."""
        no_leaves = np.zeros(len(self.leaves), bool)
        if isinstance(measure, cf.Reach):
            return [
                ([int(bool(set(s) & set(measure.states))) for _, s, _ in self.leaves], no_leaves)
            ]
        if (t := getattr(measure, "step", None)) is not None:
            step_signals = [p[t][measure.signal] if t < len(p) else 0 for *_, p in self.leaves]
            return [(list(map(to_fraction, step_signals)), no_leaves)]
        sums = np.array(list(map(to_fraction, self.compute_sums(measure.signal))))
        if isinstance(measure, cf.Expected):
            return [(sums, no_leaves)]
        if isinstance(measure, cf.Chance):
            below = measure.below is not None
            beyond = (
                sums < to_fraction(measure.below) if below else sums > to_fraction(measure.exceeds)
            )
            return [(beyond.astype(int).tolist(), no_leaves)]
        signed_sums = side * sums
        if isinstance(measure, cf.AlmostSure):
            return [(side * t + 0 * sums, signed_sums > t) for t in np.unique(signed_sums)]
        mixture = {measure.level: 1} if isinstance(measure, cf.CVaR) else MIXTURES[measure]
        parts = [
            [
                side
                * to_fraction(weight)
                * (t + (signed_sums - t).clip(0) / (1 - to_fraction(level)))
                for t in (np.unique(signed_sums) if level else [signed_sums.min()])
            ]
            for level, weight in mixture.items()
        ]
        # A higher level has a higher threshold.
        return [
            (sum(part[t] for part, t in zip(parts, ts, strict=True)), no_leaves)
            for ts in itertools.product(*(range(len(part)) for part in parts))
            if list(ts) == sorted(ts)
        ]

    def compute_optimum(self, problem):
        """The best value, or None if no policy is feasible. Each constraint has one limit."""
        sense = 1 if problem.minimize is None else -1
        signs = [-sense, *(1 if c.at_least is None else -1 for c in problem.subject_to)]
        limits = [
            to_fraction(c.upper if c.at_least is None else -c.lower) for c in problem.subject_to
        ]
        options = [
            [
                (
                    [sign * x * leaf[0] for x, leaf in zip(payoff, self.leaves, strict=True)],
                    forbidden,
                )
                for payoff, forbidden in self.enumerate_payoffs(measure, sign)
                if min(sign * x for x in payoff) <= limit
            ]
            for measure, sign, limit in zip(
                problem._measures, signs, [math.inf, *limits], strict=True
            )
        ]
        best = -math.inf
        for payoffs in itertools.product(*options):
            costs, forbidden = zip(*payoffs, strict=True)
            policies = _compute_pareto_costs(
                self.root, list(zip(*costs, strict=True)), np.any(forbidden, axis=0)
            )
            if policies and -policies[0][0] > best:
                objective_costs, *constraint_costs = zip(*policies, strict=True)
                rows = [
                    (row, None, limit) for row, limit in zip(constraint_costs, limits, strict=True)
                ]
                best = max(
                    best,
                    maximize_lp(
                        [-x for x in objective_costs], [([1] * len(objective_costs), 1, 1), *rows]
                    ),
                )
        return None if best == -math.inf else sense * float(best)


def _compute_pareto_costs(node, costs, forbidden):
    """The sorted Pareto-minimal cost vectors of the deterministic policies from `node`."""
    if isinstance(node, int):
        return [] if forbidden[node] else [costs[node]]
    options = [
        tuple(map(sum, zip(*parts, strict=True)))
        for action in node
        for parts in itertools.product(
            *(_compute_pareto_costs(after, costs, forbidden) for after in action)
        )
    ]
    options, nondominated = sorted(options), []
    if len(options) > 500:  # ranks keep the exact order, and compare far faster than fractions
        ranks = np.array(
            [np.unique(c, return_inverse=True)[1] for c in np.array(options, object).T]
        )
        remaining = np.arange(len(options))
        while len(remaining):
            nondominated.append(options[remaining[0]])
            remaining = remaining[(ranks[:, remaining] < ranks[:, remaining[:1]]).any(axis=0)]
        return nondominated
    for option in options:
        if not any(
            all(map(operator.le, other, option, strict=True)) for other in reversed(nondominated)
        ):
            nondominated.append(option)
    return nondominated


MIXTURES = {}


def build_spectral_risk(signal, mixture, **limit):
    """The spectral risk that mixes CVaRs, given as ascending levels and their weights."""
    heights = np.cumsum([weight / (1 - level) for level, weight in mixture.items()])
    measure = cf.Spectral(signal, dict(zip(mixture, heights, strict=True)), **limit)
    MIXTURES[measure] = mixture
    return measure


def draw_measure(rng, tree, signals, limited, kinds=("cvar", "chance", "surely", "spectral")):
    signal, kind = rng.choice(signals), rng.choice(kinds)
    sums, upper = tree.compute_sums(signal), rng.random() < 0.7
    threshold = float(
        np.quantile(sums, rng.uniform(0.3, 0.95) if upper else rng.uniform(0.05, 0.7))
    )
    # A grid cannot distinguish a sum from a limit that equals it.
    threshold = (
        threshold + 0.0123
        if tree.gridded
        else float(rng.choice([threshold, sums[np.abs(sums - threshold).argmin()]]))
    )
    name = "at_most" if upper else "at_least"
    limit = {name: threshold} if limited else {}
    if kind == "cvar":
        return cf.CVaR(signal, rng.choice([0, 0.5, 0.75, 0.9]), **limit)
    if kind == "surely":
        return cf.AlmostSure(signal, **limit)
    if kind == "spectral":
        mixtures = [{0: 0.5, 0.75: 0.5}, {0.25: 0.3, 0.8: 0.7}]
        return build_spectral_risk(signal, mixtures[rng.integers(2)], **limit)
    if kind == "expected":
        return cf.Expected(signal, **limit)
    limit = {rng.choice(["at_most", "at_most", "at_least"]): rng.choice([0, 0.1, 0.3, 0.6])}
    if kind == "reach":
        return cf.Reach([len(tree.spec.initial) - 2], **(limit if limited else {}))
    return cf.Chance(
        signal, **{"exceeds" if upper else "below": threshold}, **(limit if limited else {})
    )


def draw_problem(seed, costs="whole", criterion="finite"):
    """A problem with up to three risks, and its history tree."""
    rng = np.random.default_rng(seed)
    min_cost = -1 if criterion != "total" and rng.random() < 0.3 else 0
    unit = 0.1 if costs == "dimes" else 1

    def draw_signals(rng):
        cost_values = rng.integers(min_cost, 4, 2) * (rng.random(2) if costs == "real" else unit)
        return {"reward": rng.integers(1, 10), "cost": cost_values[0], "wear": cost_values[1]}

    is_acyclic = criterion != "finite"
    spec = draw_model_spec(
        rng, draw_signals, 3 + is_acyclic, acyclic=is_acyclic or rng.random() < 0.15
    )
    if criterion == "total":
        criterion_object, tree = cf.Total(), HistoryTree(spec, 10)
    elif criterion == "discounted":
        criterion_object = cf.Discounted(rng.choice([0, 0.5, 0.7]))
        tree = HistoryTree(spec, 10, criterion_object.discount)
    else:
        steps, discount = rng.integers(1, 4), rng.choice([1, 1, 0.5])
        final = (
            {"cost": rng.integers(0, 3, 3), "reward": rng.integers(0, 3, 3)}
            if rng.random() < 0.3
            else None
        )
        criterion_object, tree = (
            cf.FiniteHorizon(steps, discount, final),
            HistoryTree(spec, steps, discount, final),
        )
    signals, tree.gridded = ["cost", "cost", "wear"], costs == "real" or criterion == "discounted"
    constraints = [draw_measure(rng, tree, signals, True)]
    kinds = ["cvar", "chance", "surely", "expected", "expected"] + ["reach"] * (
        criterion != "discounted"
    )
    extra_range = range(rng.choice([0, 0, 1, 1, 2]))
    constraints += [draw_measure(rng, tree, signals, True, kinds) for _ in extra_range]
    objective = {"maximize": "reward"}
    if rng.random() < 0.3:
        objective = {
            rng.choice(["maximize", "minimize"]): draw_measure(rng, tree, ["cost", "reward"], False)
        }
        constraints = constraints[1:]
    return cf.Problem(
        spec.build_model(), criterion_object, subject_to=constraints, **objective
    ), tree


def is_enumerable(problem, tree):
    """Whether `solve` supports `problem`, and its thresholds are few enough to enumerate."""
    is_unsupported = isinstance(problem.criterion, cf.Total) and any(
        isinstance(measure, cf.AlmostSure) and problem._get_tail_sign(k) < 0
        for k, measure in problem._risks.items()
    )
    choices = math.prod(len(tree.enumerate_payoffs(measure, 1)) for measure in problem._measures)
    return choices <= 40 and not is_unsupported
