"""A zero budget on a slippery grid, where costs reach 1e-30 and multipliers are huge."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from tiny import Tiny

SIDE = 40


def build_slippery_grid(seed=1):
    """Moves go sideways one time in five, and three cells in a hundred are hazards."""
    states = SIDE * SIDE
    x, y = np.divmod(np.arange(states), SIDE)
    moves = ((1, 0), (0, 1), (-1, 0), (0, -1))
    neighbours = np.column_stack(
        [(x + i).clip(0, SIDE - 1) * SIDE + (y + j).clip(0, SIDE - 1) for i, j in moves]
    )
    state, action = np.divmod(np.arange(4 * states), 4)
    successors = np.column_stack([neighbours[state, (action + turn) % 4] for turn in (0, 1, 3)])
    parts = (
        np.tile([0.8, 0.1, 0.1], 4 * states),
        successors.ravel(),
        3 * np.arange(len(state) + 1),
    )
    hazard = np.random.default_rng(seed).random(states) < 0.03
    hazard[[0, -1]] = False
    return sp.csr_array(parts), state, action, hazard


@pytest.mark.parametrize(
    ("criterion", "seed"),
    [(cf.Discounted(0.99), 1), (cf.Average(), 1), (cf.Average(), 3), (cf.FiniteHorizon(120), 1)],
)
def test_a_zero_budget_matches_a_prohibitive_penalty(criterion, seed):
    transitions, state, action, hazard = build_slippery_grid(seed)
    goal, risk = transitions @ (np.arange(SIDE**2) == SIDE**2 - 1), transitions @ hazard

    def solve_with_signals(signals, **limits):
        model = cf.Model.from_pairs(
            transitions, state=state, action=action, signals=signals, initial=0
        )
        return cf.solve(cf.Problem(model, criterion, maximize="goal", **limits))

    solution = solve_with_signals(
        {"goal": goal, "risk": risk}, subject_to=[cf.Expected("risk", at_most=0)]
    )
    assert solution.status == "optimal"
    assert solution.achieved[0] == 0
    penalised = solve_with_signals(
        {"goal": goal - (1e3 if isinstance(criterion, cf.Average) else 1e60) * risk}
    )
    assert solution.value == pytest.approx(penalised.value, rel=2e-6)


def test_a_conflict_names_the_budget_that_excludes_a_ray(method):
    rows = [(0, 1, 0, 4, 0), (0, 2, 0, 0, 2), (1, 2, 0, 0, 0), (1, 1, 0, 0, 1)]
    model = Tiny(rows, ("reward", "fuel", "work")).model()
    limits = [cf.Expected("work", at_least=3), cf.Expected("fuel", at_most=0)]
    problem = cf.Problem(model, cf.Total(), maximize="reward", subject_to=limits)
    solution = cf.solve(problem, method=method)
    assert solution.conflict.constraints == tuple(limits)
    assert cf.verify(solution)
