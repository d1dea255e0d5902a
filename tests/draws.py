"""Random tiny problems, biased towards degenerate cases.

With the default `SamplingOptions`, weights and values are powers of two, so that ties and
cancellations stay exact in any unit.
"""

import random
from dataclasses import dataclass
from functools import partial

import numpy as np

import cmdpfast as cf
from exact import Oracle, compute_weighted_sum
from rational import Fraction
from tiny import Tiny

SIGNALS = ("reward", "fuel", "wear")
SIDES = ("binding", "binding", "at_most", "at_least", "equal_to", "range")


@dataclass(frozen=True)
class SamplingOptions:
    """The population of each random choice."""

    weights: tuple = (1, 2, 4)  # of outcomes
    units: tuple = (1.0, 1.0, 1e-9, 1e-4, 1e5, 1e9)  # of a signal
    signal_values: tuple = ((1, 0, 2, 4), (1, -1, 0, 2, -2, 4), (-1, 0, -2, -4), (1, 0))
    discounts: tuple = (0.9, 0.5, 0.99, 0.999, 0.0)
    signals: tuple = SIGNALS
    counts: tuple = (1, 2, 3, 1, 2, 0)  # of constraints
    repeats: tuple = (0, 1)  # the number of duplicated constraints
    sides: tuple = SIDES
    limit_positions: tuple = (*["target"] * 6, *["near", "zero", "edge", "edge", "beyond"] * 2)
    overshoots: tuple = (Fraction(1, 1024), 1)  # beyond an edge, relative to the range of returns


class ProblemSampler(random.Random):
    """A graph lists, for each state, where its actions lead. A state beyond it is terminal."""

    oracle = Oracle

    def __init__(self, seed, style=None):
        super().__init__(seed)
        self.style = style or SamplingOptions()

    def draw_bool(self):
        return self.random() < 0.5

    def draw_unit(self, _signal):
        return self.choice(self.style.units)

    def draw_subset(self, options, min_count, max_count):
        return sorted(self.sample(options, self.randint(min_count, min(max_count, len(options)))))

    def draw_distribution(self, states, required=()):
        """A distribution on one to three of the states, and on each state in `required`."""
        selected = self.choices(states, k=self.randint(0 if required else 1, 3))
        weights = {state: self.choice(self.style.weights) for state in [*required, *selected]}
        return {state: weight / sum(weights.values()) for state, weight in weights.items()}

    def draw_actions(self, targets, max_count=3):
        """One state's actions, each deterministic or stochastic."""
        count = self.choice([max_count, min(max_count, 2), max_count, 1])
        return [
            self.choice(targets) if self.draw_bool() else self.draw_distribution(targets)
            for _ in range(count)
        ]

    def draw_graph(self, states=4, choices=3):
        count = self.randint(1, states)
        targets = range(count + self.draw_bool())
        return [self.draw_actions(targets, choices) for _ in range(count)]

    def draw_periodic_graph(self):
        """Every action leads to the next layer."""
        period = self.randint(2, 3)
        count = self.randint(period, 4)
        return [self.draw_actions(range((s + 1) % period, count, period)) for s in range(count)]

    def draw_multichain_graph(self):
        """State 0 may stay, or go on to closed blocks."""
        blocks = self.choice([[[1], [2]], [[1, 2], [3]], [[1], [2], [3]], [[1, 2], [3, 4]]])
        closed = [self.draw_actions(block, 2) for block in blocks for _ in block]
        return [self.draw_actions(range(len(closed) + 1)), *closed]

    def draw_episodic_graph(self, states=4, choices=3):
        """Each state's first action may advance; the others need not terminate, and form loops."""
        count = self.randint(1, states)
        return [
            [
                self.draw_distribution(range(count + 1), [self.randint(state + 1, count)]),
                *self.draw_actions(range(count + self.draw_bool()), choices - 1),
            ]
            for state in range(count)
        ]

    def draw_model(self, graph, steps=None):
        """Signals on a graph, with all-zero pairs and duplicate pairs, in any order."""
        style = self.style
        timed = self.draw_subset(style.signals, 0, 3) if steps else ()
        signal_values = {
            name: np.multiply(self.choice(style.signal_values), self.draw_unit(name)).tolist()
            for name in style.signals
        }
        zero_probability = self.choice([0.2, 0, 0.5])

        def draw_values():
            is_zero = self.random() < zero_probability
            for name, candidates in signal_values.items():
                values = self.choices([0.0] if is_zero else candidates, k=steps or 1)
                yield tuple(values) if name in timed else values[0]

        rows = [
            (state, successors, *draw_values())
            for state, choices in enumerate(graph)
            for successors in choices
        ]
        rows += self.choices(rows, k=self.draw_bool())
        self.shuffle(rows)
        return Tiny(
            rows,
            style.signals,
            0 if self.draw_bool() else self.draw_distribution(range(len(graph))),
        )

    def draw_limit(self, outcomes, target, binding):
        """An exact (low, high): at the target, near it, at zero, at an edge, or beyond one."""
        width = max(outcomes) - min(outcomes) or abs(target) or 1
        side = self.choice(self.style.sides).replace("binding", binding)
        direction = self.choice([1, -1, 1 if side == "at_least" else -1])
        edge = max(outcomes) if direction > 0 else min(outcomes)
        end = {
            "target": target,
            "near": target + direction * width * Fraction(1, 8),
            "zero": 0,
            "edge": edge,
            "beyond": edge + direction * width * self.choice(self.style.overshoots),
        }[self.choice(self.style.limit_positions)]
        return {
            "at_most": (None, end),
            "at_least": (end, None),
            "equal_to": (end, end),
            "range": (end - width * Fraction(1, 4), end),
        }[side]

    def draw_problem(self, tiny, criterion, *, reach=False):
        """The arguments of `solve`. Budgets lie about the returns of a mixture of two policies."""
        names = [*tiny.signals[1:] * 2, "reward"]
        steps = [None, None, *range(getattr(criterion, "steps", 0))]
        factories = [
            partial(cf.Expected, self.choice(names), step=self.choice(steps))
            for _ in range(self.choice(self.style.counts))
        ]
        objective = "reward"
        if reach:
            states = self.draw_subset(range(tiny.states), 1, 2)
            if self.draw_bool():
                factories[:1] = [partial(cf.Reach, states)]
            else:
                objective = cf.Reach(states)

        oracle = self.oracle(
            tiny, criterion, [objective, *(factory(at_most=1) for factory in factories)]
        )
        returns = [policy.returns for policy in oracle.policies]
        sense, best = self.choice([("maximize", max), ("minimize", min)])
        unconstrained = best(returns)
        others = [each for each in returns if each[0] != unconstrained[0]] or [unconstrained]
        parents = [self.choice([unconstrained, *others]), self.choice(others)]
        fraction = self.choice([Fraction(1, 2), Fraction(1, 4), 0])
        target = compute_weighted_sum([fraction, 1 - fraction], parents)
        drawn = []
        for k, factory in enumerate(factories, 1):
            binding = "at_most" if target[k] <= unconstrained[k] else "at_least"
            limit = self.draw_limit([each[k] for each in returns], target[k], binding)
            if factory.func is cf.Reach:
                limit = tuple(None if end is None else min(max(end, 0), 1) for end in limit)
            drawn.append((factory, limit))
        if drawn:
            drawn += self.choices(drawn, k=self.choice(self.style.repeats))
        return {
            "tiny": tiny,
            "criterion": criterion,
            "subject_to": [factory(**build_limit_kwargs(*limit)) for factory, limit in drawn],
            "exact_limits": [limit for _, limit in drawn],
            sense: objective,
        }

    def draw_discounted(self):
        criterion = cf.Discounted(self.choice(self.style.discounts))
        return self.draw_problem(self.draw_model(self.draw_graph()), criterion)

    def draw_average(self, graph=None):
        graph = graph or self.choice(
            [
                ProblemSampler.draw_graph,
                ProblemSampler.draw_periodic_graph,
                ProblemSampler.draw_multichain_graph,
            ]
        )
        return self.draw_problem(self.draw_model(graph(self)), cf.Average())

    def draw_total(self, *, must_end=None, reach=False):
        must_end = self.draw_bool() if must_end is None else must_end
        graph = self.draw_episodic_graph(3, 2) if reach else self.draw_episodic_graph()
        return self.draw_problem(self.draw_model(graph), cf.Total(must_end=must_end), reach=reach)

    def draw_finite_horizon(self, *, reach=False):
        steps = self.choice([2, 3, 1])
        tiny = self.draw_model(self.draw_graph(2 if reach and steps == 3 else 3, 2), steps)
        final = {}
        for name in self.draw_subset(tiny.signals, 0, 2):
            values = np.ravel(tiny.get_coefficients(name)).tolist()
            final[name] = [self.choice(values) for _ in range(tiny.states)]
        discount = self.choice([1.0, 1.0, *self.choices(self.style.discounts, k=2)])
        criterion = cf.FiniteHorizon(steps, discount=discount, final=final or None)
        return self.draw_problem(tiny, criterion, reach=reach)


def build_drawn_problem(drawn):
    arguments = {name: part for name, part in drawn.items() if name not in ("tiny", "exact_limits")}
    return cf.Problem(drawn["tiny"].model(), **arguments)


def build_limit_kwargs(low, high):
    if low == high:
        return {"equal_to": float(low)}
    limits = {"at_least": low, "at_most": high}
    return {name: float(end) for name, end in limits.items() if end is not None}
