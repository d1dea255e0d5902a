"""Variants of a discounted case: other criteria, a conflicting budget, and a clock in the state."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp


def convert_to_average(case):
    """The long-run average, with the same budgets per step."""
    budgets = case.budgets * (1 - case.discount)
    return replace(case, criterion="average", discount=1.0, budgets=budgets)


def convert_to_finite_horizon(case, steps):
    """A horizon of `steps` from a uniform start, with the same budgets per step."""
    return replace(
        case,
        criterion="finite",
        discount=1.0,
        steps=steps,
        budgets=case.budgets * (1 - case.discount) * steps,
        initial=np.full(case.states, 1 / case.states),
    )


def convert_to_total(case):
    """Episodes whose exit probability depends on the action, so that they are not discounted."""
    exit_probabilities = (1 - case.discount) * (1 + 0.1 * (case.action % 2))
    blocks = [
        [
            sp.diags_array(1 - exit_probabilities) @ case.transitions,
            sp.csr_array(exit_probabilities[:, None]),
        ],
        [None, sp.eye_array(1)],
    ]
    return replace(
        case,
        criterion="total",
        discount=1.0,
        state_ptr=np.append(case.state_ptr, len(case.reward) + 1),
        transitions=sp.block_array(blocks, format="csr").sorted_indices(),
        reward=np.append(case.reward, 0),
        costs=np.pad(case.costs, ((0, 0), (0, 1))),
        initial=np.append(case.initial, 0),
        terminal=np.arange(case.states + 1) == case.states,
    )


def add_reward_floor(case, min_reward):
    """One more budget, which conflicts with the others if `min_reward` exceeds the optimum."""
    costs, budgets = np.vstack([case.costs, -case.reward]), np.append(case.budgets, -min_reward)
    return replace(case, costs=costs, budgets=budgets)


def add_clock(case):
    """A finite-horizon case with the step number in its state, and so with the same optimum."""
    steps, pair_count = case.steps, len(case.reward)
    next_step = np.minimum(np.arange(1, steps + 1), steps - 1)
    clock = sp.eye_array(steps, format="csr")[next_step]
    state_ptr = case.state_ptr[:-1] + pair_count * np.arange(steps)[:, None]
    return replace(
        case,
        state_ptr=np.append(state_ptr, steps * pair_count),
        transitions=sp.kron(clock, case.transitions, "csr"),
        reward=np.tile(case.reward, steps),
        costs=np.tile(case.costs, steps),
        initial=np.pad(case.initial, (0, (steps - 1) * case.states)),
        terminal=None,
    )
