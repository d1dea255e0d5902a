"""A ring graph with three actions: a free short move, a longer one with a toll, and a random jump.

Every size has the same local structure and a uniform start, so the work grows with the states.
"""

import csv
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numba
import numpy as np
import pandas as pd
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast import duality

ACTIONS, OUTCOME_COUNT = 3, 4
STEPS, LONG_HORIZON = 20, 2000
EXIT_PROBABILITY = 0.1

CRITERIA = {
    "Discounted": cf.Discounted(0.9),
    "Discounted(0.99)": cf.Discounted(0.99),
    "Total": cf.Total(),
    "Average": cf.Average(),
    "FiniteHorizon": cf.FiniteHorizon(STEPS),
    f"{LONG_HORIZON:,} steps": cf.FiniteHorizon(LONG_HORIZON),
    "100 steps": cf.FiniteHorizon(100),
}


def count_effective_steps(criterion):
    """How many steps the criterion adds up."""
    if isinstance(criterion, cf.Discounted):
        return 1 / (1 - criterion.discount)
    return getattr(criterion, "steps", 1 / EXIT_PROBABILITY if criterion == cf.Total() else 1)


def step(state, action):
    """Simplified dynamics for `explore`. The state includes the size, so it compiles once."""
    index, state_count = state
    for outcome in range(OUTCOME_COUNT):
        distant = (index * (7 + 2 * outcome) + outcome) % state_count
        yield (
            1 / OUTCOME_COUNT,
            (distant if action == 2 else (index + 1 + outcome * action) % state_count, state_count),
            action,
        )


jitted_step = numba.njit(step)


class BenchmarkModel:
    def __init__(self, states):
        rng, self.states, self.pairs = np.random.default_rng(states), states, states * ACTIONS
        self.state, self.action = np.divmod(np.arange(self.pairs), ACTIONS)
        jumps = np.array([[-2, -1, 1, 2], [-19, -7, 9, 23], [0, 0, 0, 0]])[self.action]
        jumps[2::ACTIONS] = rng.integers(states, size=(states, OUTCOME_COUNT))
        self.successors = ((self.state[:, None] + jumps) % states).astype(np.int32)
        self.probabilities = rng.dirichlet(np.full(OUTCOME_COUNT, 3), self.pairs)
        self.flooded = np.arange(states) % 12 == 5
        base_reward = 1 + np.sin(np.arange(states) / 9) + rng.random(states) + 2 * self.flooded
        self.signals = {
            "reward": base_reward[self.state] * (1 + self.action * rng.uniform(0.4, 1, self.pairs)),
            "toll": np.where(self.action == 1, 1 + self.state % 2, 1.5 * self.action),
            "wear": self.action * rng.random(self.pairs),
        }
        self.initial = np.full(states, 1 / states)
        self.matrix = self._build_matrix(self.probabilities, self.successors, states)
        self.solutions, self._directory = {}, TemporaryDirectory()
        self.directory = Path(self._directory.name)

    def _build_matrix(self, probabilities, successors, states):
        starts = np.arange(self.pairs + 1, dtype=np.int32) * probabilities.shape[1]
        return sp.csr_array(
            (probabilities.ravel(), successors.ravel(), starts), (self.pairs, states)
        )

    @property
    def pair_arguments(self):
        """What `from_pairs` takes beside the transitions."""
        pairs = {"state": self.state, "action": self.action}
        return pairs | {"signals": self.signals, "initial": self.initial}

    @cached_property
    def model(self):
        return cf.Model.from_pairs(self.matrix, **self.pair_arguments)

    @cached_property
    def episodic(self):
        """Exit probabilities depend on the action, so the model is not a discounted one."""
        exit_probabilities = EXIT_PROBABILITY * np.where(self.action == 1, 1.1, 1)
        probabilities = np.column_stack(
            [(1 - exit_probabilities[:, None]) * self.probabilities, exit_probabilities]
        )
        successors = np.column_stack([self.successors, np.full(self.pairs, self.states, np.int32)])
        matrix = self._build_matrix(probabilities, successors, self.states + 1)
        arguments = self.pair_arguments | {"initial": np.append(self.initial, 0)}
        return cf.Model.from_pairs(matrix, **arguments, terminal=self.states)

    def problem(self, criterion="Discounted", kind="Expected"):
        criterion = CRITERIA[criterion]
        model = self.episodic if criterion == cf.Total() else self.model
        unconstrained = cf.Problem(model, criterion, maximize="reward")
        if kind.endswith("objective"):
            min_reward = cf.Expected("reward", at_least=3 * count_effective_steps(criterion))
            return cf.Problem(
                model, criterion, minimize=cf.CVaR("toll", 0.9), subject_to=[min_reward]
            )
        return cf.Problem(
            model,
            criterion,
            maximize="reward",
            subject_to=self._build_constraints(unconstrained, kind),
        )

    def _build_constraints(self, unconstrained, kind):
        steps = count_effective_steps(unconstrained.criterion)
        toll = cf.Expected("toll", at_most=0.8 * steps)
        if kind == "Reach":
            floods = np.flatnonzero(self.flooded)
            return [
                cf.Reach(
                    floods,
                    at_most=np.mean(duality.attainable_range(unconstrained, cf.Reach(floods))),
                )
            ]
        if kind == "a budget a step":
            return [
                cf.Expected("toll", step=ring, at_most=0.6 + ring % 3 / 5) for ring in range(steps)
            ]
        return {
            "no budget": [],
            "Expected": [toll],
            "two budgets": [toll, cf.Expected("wear", at_most=0.2 * steps)],
            "a conflict": [toll, cf.Expected("wear", at_least=0.9 * steps)],
            "CVaR": [cf.CVaR("toll", 0.9, at_most=1.2 * steps)],
            "Chance": [cf.Chance("toll", exceeds=1.2 * steps, at_most=0.05)],
            "AlmostSure": [cf.AlmostSure("toll", at_most=1.2 * steps)],
            "Spectral": [cf.Spectral("toll", [0.5, 1.5], at_most=steps)],
        }[kind]

    def get_solution(self, criterion="Discounted", kind="Expected"):
        if (criterion, kind) not in self.solutions:
            self.solutions[criterion, kind] = cf.solve(self.problem(criterion, kind))
        return self.solutions[criterion, kind]

    def build_coupled_problem(self, criterion):
        """As many states in all, in models of 100."""
        members = [
            get_benchmark_model(min(self.states, 100 + k % 7))
            for k in range(-(-self.states // 100))
        ]
        member_problems = [member.problem(criterion) for member in members[:7]]
        models = [member_problems[k % 7].model for k in range(len(members))]
        budget = cf.Expected("toll", at_most=len(models) * member_problems[0].subject_to[0].at_most)
        return cf.Coupled(models, CRITERIA[criterion], maximize="reward", subject_to=[budget])

    def copy_arrays(self):
        arrays = (
            self.probabilities,
            self.successors,
            self.state,
            self.action,
            *self.signals.values(),
        )
        return [array.copy() for array in arrays]

    def sweep_with_scipy(self, levels=1):
        """One Bellman sweep by SciPy, of `levels` value vectors at once."""
        returns = self.signals["reward"][:, None] + self.matrix @ np.ones((self.states, levels))
        return np.maximum.reduceat(returns, np.arange(0, self.pairs, ACTIONS))

    @cached_property
    def table(self):
        columns = {"idstatefrom": self.state, "idaction": self.action} | self.signals
        columns = {name: values.repeat(OUTCOME_COUNT) for name, values in columns.items()}
        outcomes = {"idstateto": self.successors.ravel(), "probability": self.probabilities.ravel()}
        return pd.DataFrame(columns | outcomes)

    def to_nested_lists(self, values):
        """Lists by state and action."""
        return values.reshape(self.states, ACTIONS, *values.shape[1:]).tolist()

    @cache  # noqa: B019
    def get_file(self, suffix):
        """The model in a format that the package reads but does not write."""
        path, merged = self.directory / f"ring.{suffix}", self.matrix.copy()
        merged.sum_duplicates()
        if suffix == "csv":
            self.table.to_csv(path, index=False)
        elif suffix == "tra":
            entries = merged.tocoo()
            columns = self.state[entries.row], self.action[entries.row], entries.col, entries.data
            with path.open("w") as file:
                file.write(f"{self.states} {self.pairs} {merged.nnz}\n")
                rows = zip(*(column.tolist() for column in columns), strict=True)
                csv.writer(file, delimiter=" ", lineterminator="\n").writerows(rows)
        else:
            path.write_text("\n".join(self._format_drn(merged.tolil())))
        return path

    def _format_drn(self, lists):
        yield f"@type: MDP\n@nr_states\n{self.states}\n@model"
        for pair, row in enumerate(zip(lists.rows, lists.data, strict=True)):
            if pair % ACTIONS == 0:
                yield f"state {pair // ACTIONS}"
            yield f"\taction {pair % ACTIONS}"
            yield from (
                f"\t\t{index} : {probability}" for index, probability in zip(*row, strict=True)
            )


get_benchmark_model = cache(BenchmarkModel)
