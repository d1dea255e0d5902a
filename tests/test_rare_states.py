"""The policy is optimal also in states that are too rare to affect the gap, at every size."""

import numpy as np
import pytest

import cmdpfast as cf
import textbook
from cmdpfast import gallery
from tiny import Tiny

CRITERIA = [cf.Discounted(0.9), cf.Average(), cf.Total(), cf.FiniteHorizon(6)]


def build_rare_state_model(states, probability, ends):
    """A ring where a cost of 1 gives a reward of 1, with one rarely visited state beside it.

    At a multiplier of 1 that state's middle action is optimal, at lower ones its last, and at
    higher ones its first. Its index is `states`, and the next state is terminal.
    """

    def compute_transitions(s, a):
        is_rare, end_probability = s == states, 0.1 * ends * (s != states)
        rare_probability = probability * ~is_rare
        outcomes = [
            ((s + 1) % states, 1 - rare_probability - end_probability),
            (states, rare_probability),
            (states + 1, end_probability),
        ]
        cost = np.where(is_rare, a, a > 0)
        return outcomes, 1 + np.where(is_rare, np.array([0, 1.6, 2.0])[a], cost), cost

    return textbook.build_model(
        states + 2, 3, compute_transitions, 0, [states + 1] if ends else None
    )


@pytest.mark.parametrize("vertex", [False, True])
@pytest.mark.parametrize("probability", [0, 1e-14, 1e-10, 1e-8, 3e-7])
@pytest.mark.parametrize("states", [5, 700])
@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda c: type(c).__name__)
def test_a_rare_state_gets_its_best_action(criterion, states, probability, vertex, method):
    model = build_rare_state_model(states, probability, criterion == cf.Total())
    steps = {cf.Average: 1, cf.FiniteHorizon: 6}.get(type(criterion), 10)
    budget = cf.Expected("cost", at_most=0.43 * steps)
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=[budget])
    solution = cf.solve(problem, method=method, vertex=vertex)
    assert solution.multipliers[0] == pytest.approx(1, rel=1e-3)
    # The reward of a transient state does not affect an average.
    if probability or criterion != cf.Average():
        assert (solution.policy.probabilities[..., 3 * states + 1] == 1).all()


def test_lp_noise_does_not_select_actions():
    problem = gallery.tandem(1200)
    solution, model = cf.solve(problem, method="lp"), problem.model
    lagrangian = model.signals[problem.objective.signal] * (1 if problem.minimize is None else -1)
    for constraint, multiplier in zip(problem.subject_to, solution.multipliers, strict=True):
        lagrangian = lagrangian - multiplier * model.signals[constraint.signal]
    unconstrained = cf.Problem(
        model.with_signals({"priced": lagrangian}), problem.criterion, maximize="priced"
    )
    actual, expected = (
        cf.evaluate(unconstrained, s.policy).state_values
        for s in (solution, cf.solve(unconstrained))
    )
    assert actual == pytest.approx(expected, rel=1e-5)


def test_a_two_phase_policy_does_not_idle_in_unvisited_states(solve):
    rows = [(0, 0, 1, 1), (0, 2, 0, 0), (1, 1, 0, 0), (1, 2, 5, 0)]
    solution = solve(Tiny(rows), cf.Total(), [cf.Expected("cost", at_most=3)])
    assert cf.evaluate(solution.problem, solution.policy).state_values[1] == 5
