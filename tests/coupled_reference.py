"""Random coupled problems as plain arrays, and their joint LP, independent of the package."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog

import cmdpfast as cf

SIGNALS = ("profit", "fuel", "wear")
CRITERIA = [cf.Discounted(0.9), cf.FiniteHorizon(5, 0.95), cf.Average(), cf.Total()]


@dataclass
class Member:
    transitions: np.ndarray
    state: np.ndarray
    action: np.ndarray
    signals: dict
    initial: np.ndarray
    terminal: np.ndarray

    @classmethod
    def draw_random(cls, rng, terminating=False, max_states=9):
        """Pairs come shuffled, and states have different numbers of actions."""
        states = int(rng.integers(2, max_states))
        state = np.arange(states).repeat(rng.integers(1, 4, states))
        action = np.arange(len(state)) - state.searchsorted(state)
        order = rng.permutation(len(state))
        state, action = state[order], action[order] + 10
        transitions = np.zeros((len(state), states))
        for _ in range(2):
            rows = np.arange(len(state))
            transitions[rows, rng.integers(states, size=len(state))] += rng.random(len(state)) + 0.1
        terminal = (np.arange(states) == states - 1) & (terminating or rng.random() < 0.2)
        transitions[:, -1] += 0.2 * terminating
        transitions[terminal[state]] = terminal
        signals = {name: rng.random(len(state)) * ~terminal[state] for name in SIGNALS}
        signals["profit"] -= 0.2 * ~terminal[state]
        initial = rng.dirichlet(np.ones(states)) if rng.random() < 0.5 else np.eye(states)[0]
        transitions /= transitions.sum(axis=1, keepdims=True)
        return cls(transitions, state, action, signals, initial, terminal)

    def build_model(self):
        return cf.Model.from_pairs(
            self.transitions,
            state=self.state,
            action=self.action,
            signals={k: cf.per_step(v) if v.ndim == 2 else v for k, v in self.signals.items()},
            initial=self.initial,
            terminal=self.terminal,
        )

    def build_balance_equations(self, criterion):
        """The balance equations of one copy, and their right-hand side."""
        incidence, inflow = np.eye(len(self.initial))[:, self.state], self.transitions.T
        if isinstance(criterion, cf.Discounted):
            return incidence - criterion.discount * inflow, self.initial
        if isinstance(criterion, cf.Total):
            return (incidence - inflow)[~self.terminal], self.initial[~self.terminal]
        if isinstance(criterion, cf.Average):
            balance = np.block(
                [[incidence - inflow, 0 * incidence], [incidence, incidence - inflow]]
            )
            return balance, np.append(0 * self.initial, self.initial)
        steps = criterion.steps
        balance = np.kron(np.eye(steps), incidence) - np.kron(np.eye(steps, k=-1), inflow)
        return balance, np.append(self.initial, np.zeros((steps - 1) * len(self.initial)))

    def build_coefficients(self, criterion, measure):
        """The coefficient of `measure` for each variable of the balance equations."""
        coefficients = self.signals[measure.signal]
        if isinstance(criterion, cf.Average):
            return np.append(coefficients, 0 * coefficients)
        if not isinstance(criterion, cf.FiniteHorizon):
            return coefficients
        time = np.arange(criterion.steps)[:, None]
        if measure.step is not None:
            return (coefficients * (time == measure.step)).ravel()
        discounted = coefficients * criterion.discount**time
        if measure.signal in (criterion.final or {}):
            final = criterion.final[measure.signal]
            discounted[-1] += criterion.discount**criterion.steps * self.transitions @ final
        return discounted.ravel()


def solve_joint_lp(members, criteria, counts, limits, sense=1):
    """HiGHS's best profit, or None if the limits cannot be met."""
    pairs = list(zip(members, criteria, strict=True))
    balances, sources = zip(
        *(member.build_balance_equations(criterion) for member, criterion in pairs), strict=True
    )

    def build_row(measure):
        return np.concatenate(
            [member.build_coefficients(criterion, measure) for member, criterion in pairs]
        )

    sides = [(build_row(c), c.upper) for c in limits] + [(-build_row(c), -c.lower) for c in limits]
    sides = [side for side in sides if side[1] < np.inf]
    result = linprog(
        -sense * build_row(cf.Expected("profit")),
        [side[0] for side in sides] or None,
        [side[1] for side in sides] or None,
        sp.block_diag([sp.csr_array(balance) for balance in balances]),
        np.concatenate([count * source for count, source in zip(counts, sources, strict=True)]),
    )
    assert result.status in (0, 2)
    return None if result.status else -sense * result.fun


def draw_coupled_problem(seed, criterion, size=7, tightness=1.0, **options):
    """Members, and their coupled problem with the uniform policy's costs as budgets."""
    rng = np.random.default_rng(seed)
    members = [
        Member.draw_random(rng, isinstance(criterion, cf.Total), **options) for _ in range(size)
    ]
    models, counts = [member.build_model() for member in members], rng.integers(1, 40, size)
    achieved = counts @ [compute_uniform_costs(model, criterion) for model in models]
    limits = [
        cf.Expected(name, at_most=tightness * cost)
        for name, cost in zip(SIGNALS[1:], achieved, strict=True)
    ]
    return members, cf.Coupled(
        models, criterion, counts=counts, maximize="profit", subject_to=limits
    )


def compute_uniform_costs(model, criterion):
    uniform = cf.Policy(model, 1 / np.bincount(model.state)[model.state])
    returns = cf.evaluate(cf.Problem(model, criterion, maximize="profit"), uniform).returns
    return [returns[name] for name in SIGNALS[1:]]


def replace_fields(coupled, **changes):
    arguments = {
        "counts": coupled.counts,
        "maximize": coupled.maximize,
        "subject_to": coupled.subject_to,
    }
    return cf.Coupled(
        coupled.models, changes.pop("criterion", coupled.criterion), **arguments | changes
    )


def evaluate_members(coupled, policies):
    """Each model's policy, evaluated alone on the caller's own model."""
    return [
        cf.evaluate(coupled._build_member_problem(k), policy) for k, policy in enumerate(policies)
    ]


def check_solution(members, solution):
    """Compare a solution with HiGHS's optimum, and with each policy's separate evaluation."""
    coupled, sense = solution.problem, 1 if solution.problem.minimize is None else -1
    optimum = solve_joint_lp(members, coupled._criteria, coupled.counts, coupled.subject_to, sense)
    assert cf.verify(solution).faults == ()
    if optimum is None:
        assert solution.status == "infeasible"
        return
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(optimum, rel=1.1e-6)
    assert sense * solution.bound >= sense * optimum - 1e-9 * abs(optimum)
    evaluations = evaluate_members(coupled, solution.policies)
    values, shares = (
        [evaluation.value for evaluation in evaluations],
        np.array([evaluation.achieved for evaluation in evaluations]),
    )
    assert coupled.counts @ values == pytest.approx(solution.value, rel=1e-9)
    assert coupled.counts @ shares == pytest.approx(solution.achieved, rel=1e-9)
    assert solution.returns["profit"] == pytest.approx(values, rel=1e-9, abs=1e-12)
    assert solution.shares == pytest.approx(shares, rel=1e-9, abs=1e-12)
    for evaluation, occupancy in zip(evaluations, solution.occupancy, strict=True):
        assert occupancy == pytest.approx(evaluation.occupancy, rel=1e-8, abs=1e-12)
    for limit, achieved in zip(coupled.subject_to, solution.achieved, strict=True):
        assert limit.lower - 1e-9 * abs(achieved) <= achieved <= limit.upper + 1e-9 * abs(achieved)
