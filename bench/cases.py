"""Problems as plain arrays, from which every solver builds its own model."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import gallery

DISCOUNTED = {
    "garnet-1": partial(gallery.garnet, constraints=1),
    "garnet-3": partial(gallery.garnet, constraints=3),
    "terrain-1": partial(gallery.terrain, constraints=1),
    "terrain-3": partial(gallery.terrain, constraints=3),
    "tandem": gallery.tandem,
    "inventory": gallery.inventory,
}
AVERAGE = {
    f"average-{name}": partial(build_problem, discount=None)
    for name, build_problem in (DISCOUNTED | {"freshness": gallery.freshness}).items()
    if name in ("garnet-3", "tandem", "inventory", "freshness")
}
FAMILIES = DISCOUNTED | AVERAGE
STRUCTURES = ("garnet-3", "terrain-3", "tandem", "inventory")
"""One discounted family for each transition structure."""


@dataclass(frozen=True, eq=False)
class Case:
    """Maximise `reward` with `costs` at most `budgets`. A row is a state-action pair."""

    state_ptr: np.ndarray  # (states + 1,) state s owns rows state_ptr[s]:state_ptr[s + 1]
    transitions: sp.csr_array  # (rows, states)
    reward: np.ndarray  # (rows,)
    costs: np.ndarray  # (constraints, rows)
    budgets: np.ndarray  # (constraints,)
    initial: np.ndarray  # (states,)
    criterion: str  # "discounted", "total", "average" or "finite"
    discount: float
    terminal: np.ndarray | None = None  # (states,) terminal mask of a total-reward case
    steps: int = 0  # of a finite horizon

    @property
    def states(self):
        return len(self.initial)

    @cached_property
    def state(self):
        return np.repeat(np.arange(self.states), np.diff(self.state_ptr))

    @cached_property
    def action(self):
        return np.arange(len(self.reward)) - self.state_ptr[self.state]

    @property
    def nbytes(self):
        """The size of the arrays that `problem` passes to the model."""
        matrix = self.transitions
        arrays = [matrix.data, matrix.indices, matrix.indptr, self.state, self.action]
        return sum(array.nbytes for array in [*arrays, self.reward, self.costs, self.initial])

    def drop_constraints(self):
        return replace(self, costs=self.costs[:0], budgets=self.budgets[:0])

    def problem(self, copy=True):
        """A problem on a new model, which has nothing cached."""
        costs = {f"cost{i}": cost for i, cost in enumerate(self.costs)}
        model = cf.Model.from_pairs(
            self.transitions,
            state=self.state,
            action=self.action,
            signals={"reward": self.reward, **costs},
            initial=self.initial,
            copy=copy,
        )
        if self.criterion == "discounted":
            criterion = cf.Discounted(self.discount)
        elif self.criterion == "finite":
            criterion = cf.FiniteHorizon(self.steps)
        else:
            criterion = {"total": cf.Total, "average": cf.Average}[self.criterion]()
        limits = [cf.Expected(c, at_most=b) for c, b in zip(costs, self.budgets, strict=True)]
        return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


def build_family(name, states, **options):
    """One of `FAMILIES`, in writable arrays as a user would hold them."""
    problem = FAMILIES[name](states, **options)
    model, discounted = problem.model, isinstance(problem.criterion, cf.Discounted)
    return Case(
        model._dynamics.state_ptr.copy(),
        model._dynamics.matrix.copy(),
        model.signals[problem.maximize].copy(),
        np.array([model.signals[limit.signal] for limit in problem.subject_to]),
        np.array([limit.at_most for limit in problem.subject_to]),
        model.initial.copy(),
        "discounted" if discounted else "average",
        problem.criterion.discount if discounted else 1.0,
    )
