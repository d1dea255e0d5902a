"""Models small enough to write as a table, and to solve by enumeration."""

from dataclasses import dataclass

import numpy as np

import cmdpfast as cf


def to_distribution(target):
    """A mapping from states to probabilities, given one or a single state."""
    return target if isinstance(target, dict) else {target: 1.0}


def build_cost_budget(limit):
    return [cf.Expected("cost", at_most=limit)]


@dataclass
class Tiny:
    """One row per pair: (state, next state or distribution, then the value of each signal).

    A time-varying value is a tuple. A state with no row is terminal.
    """

    rows: list
    signals: tuple = ("reward", "cost")
    initial: int | dict = 0

    def get_pairs(self, state):
        return [pair for pair, row in enumerate(self.rows) if row[0] == state]

    def get_successors(self, pair):
        return to_distribution(self.rows[pair][1])

    def get_coefficients(self, signal):
        return [row[2 + self.signals.index(signal)] for row in self.rows]

    @property
    def states(self):
        return 1 + max(max(row[0], *to_distribution(row[1])) for row in self.rows)

    def model(self):
        pairs = range(len(self.rows))
        state = [row[0] for row in self.rows]
        signals = {name: np.array(self.get_coefficients(name)) for name in self.signals}
        return cf.Model.from_pairs(
            np.array([self._to_dense(self.get_successors(pair)) for pair in pairs]),
            state=state,
            action=[state[:pair].count(state[pair]) for pair in pairs],
            signals={
                name: cf.per_step(list(values.T)) if values.ndim == 2 else values
                for name, values in signals.items()
            },
            initial=self._to_dense(to_distribution(self.initial)),
            terminal=[s for s in range(self.states) if s not in state] or None,
        )

    def _to_dense(self, probabilities):
        return np.array([probabilities.get(state, 0.0) for state in range(self.states)])


WORK_OR_REST = Tiny([(0, 0, 1, 1), (0, 0, 0, 0)])
STAY_OR_EXIT = Tiny([(0, 0, 1, 1), (0, 1, 0, 0)])
TWO_CYCLE = Tiny([(0, 1, 1, 0), (1, 0, 0, 0)])
# Two states alternate, and each has a fast action and a slow one.
FAST_OR_SLOW = Tiny([(0, 1, 1, 1), (0, 1, 0, 0), (1, 0, 1, 2), (1, 0, 0, 0)])
