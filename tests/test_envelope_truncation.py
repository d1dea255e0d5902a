"""The truncation of an infinite sum, against the enumerated paths of stationary policies."""

from dataclasses import replace

import numpy as np
import pytest

import cmdpfast as cf
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._policies.interval_policy import (
    MAX_HALVINGS,
    IntervalPolicy,
    IntervalTable,
    LevelGrid,
    SumSpec,
)
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._risk.envelope.backward import BackwardPass
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.tracked_sum import TrackedSum
from cmdpfast._risk.envelope.truncation import bound_overshoot, bound_policy_return

STATE_COUNT, DISCOUNT, DEPTH = 4, 0.45, 16
GRID = LevelGrid(2.0**-9, 2, -2.0, 0.0, MAX_HALVINGS)  # a payoff needs more steps than these
HINGE, NO_TERMS = Payoff(hinges=((0.0, 3.0),)), np.zeros(1)


class RandomChain:
    """Action 0 costs `min_cost`. The policy takes action 1 until that overspends by `excess`."""

    def __init__(self, seed, min_cost, excess):
        rng = np.random.default_rng(seed)
        self.successors = np.array([rng.permutation(STATE_COUNT)[:2] for _ in range(8)])
        self.costs = np.column_stack([np.full(STATE_COUNT, min_cost), 0.3 + rng.random(4)]).ravel()
        self.ends = excess - self.costs[1::2]
        transitions = np.zeros((2 * STATE_COUNT, STATE_COUNT))
        np.put_along_axis(transitions, self.successors, 0.5, axis=1)
        state, action = np.divmod(np.arange(2 * STATE_COUNT), 2)
        model = cf.Model.from_pairs(
            transitions, state=state, action=action, signals={"cost": self.costs}, initial=0
        )
        form = StandardForm.from_problem(
            cf.Problem(model, cf.Discounted(DISCOUNT), minimize="cost")
        )
        spec = SumSpec("cost", 1, DISCOUNT)
        ends = np.column_stack([self.ends, np.full(STATE_COUNT, np.inf)]).ravel()
        table = IntervalTable(np.arange(0, 9, 2), ends, (1 - action).astype(np.int32))
        self.policy = IntervalPolicy(model, spec, table, True, 0.0, GRID, np.empty((0, 2)))
        self.tracked = TrackedSum(form, spec, SolveContext(thread_count=1).backend)

    def enumerate_levels(self, start_level):
        """The equally likely final levels, to within 1e-5."""
        states, levels = np.zeros(1, int), np.array([start_level])
        for weight in DISCOUNT ** np.arange(DEPTH):
            rows = 2 * states + (levels <= weight * self.ends[states])
            states = self.successors[rows].ravel()
            levels = (levels + weight * self.costs[rows]).repeat(2)
        return levels


@pytest.mark.parametrize("excess", [-0.01, 0.004, 0.2])
@pytest.mark.parametrize("min_cost", [0.0, 0.01, -0.01])
@pytest.mark.parametrize("seed", range(2))
def test_the_bound_on_a_hinge_is_valid_and_tight(seed, min_cost, excess):
    chain = RandomChain(seed, min_cost, excess)
    bound = bound_policy_return(chain.tracked, chain.policy, GRID, NO_TERMS, HINGE).start_values
    overshoot, errors = bound_overshoot(chain.tracked, chain.policy), []
    for start_level in np.linspace(-2, 0, 12):
        expected = chain.enumerate_levels(start_level).clip(0).mean()
        assert expected <= overshoot + 1e-5
        errors.append(bound(start_level) - 3 * expected)
    assert min(errors) > -3e-5
    assert np.median(errors) < GRID.unit


def test_a_payoff_that_is_no_hinge_extends_the_horizon():
    chain = RandomChain(0, 0.0, -0.01)
    result = bound_policy_return(chain.tracked, chain.policy, GRID, NO_TERMS, Payoff(slope=1.0))
    expected = chain.enumerate_levels(-1.5).mean()
    assert expected - 1e-5 <= result.start_values(-1.5) <= expected + 2 * GRID.unit


def test_a_policy_that_never_overspends_needs_one_step():
    safe, unsafe = (RandomChain(0, 0.0, excess) for excess in (-0.01, 0.2))
    short, long = (
        bound_policy_return(chain.tracked, chain.policy, GRID, NO_TERMS, HINGE)
        for chain in (safe, unsafe)
    )
    assert short.start_values(np.array([-1.0, -0.5])) == pytest.approx(0, abs=1e-12)
    assert 3 * short.work < long.work


@pytest.mark.parametrize("max_halvings", [0, 1, MAX_HALVINGS])
@pytest.mark.parametrize("is_policy", [False, True])
def test_blocks_of_steps_equal_single_steps(is_policy, max_halvings, monkeypatch):
    chain = RandomChain(1, -0.01, 0.2)
    grid = replace(GRID, steps=12, max_halvings=max_halvings)
    # A block ends at each halving of the spacing, which would otherwise follow every step.
    monkeypatch.setattr("cmdpfast._risk.envelope.backward.GRADING", 0.25)

    def run_pass():
        backward = BackwardPass(chain.tracked, grid, np.ones(1), -1 * HINGE)
        return backward.compute_bound(chain.policy if is_policy else None)

    result = run_pass()
    monkeypatch.setattr(BackwardPass, "_list_block_starts", lambda *_: list(range(13)))
    expected = run_pass()
    assert result.work == expected.work
    assert result.start_values.values == pytest.approx(expected.start_values.values, abs=1e-12)
