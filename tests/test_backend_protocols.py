"""The solvers and certifiers run on a back end that shares no kernel with the CPU's.

Its operator has no `explicit` form, and the model's own transition arrays are NaN, so a solve
succeeds only if it reaches the transitions through the protocols alone.
"""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linprog

import cmdpfast as cf
from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._backends.runtime import run_job
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.dispatch import solve_standard_form
from cmdpfast._solvers.settings import SolverSettings

STATE_COUNT, ACTION_COUNT = 30, 3
EPSILON = np.finfo(float).eps


def build_policy_matrix(choices):
    """(states, rows) The probability with which each state takes each row."""
    matrix = np.zeros((STATE_COUNT, STATE_COUNT * ACTION_COUNT))
    probabilities = 1 if choices.probabilities is None else choices.probabilities
    matrix[choices.rows // ACTION_COUNT, choices.rows] = probabilities
    return matrix


class DenseSignals:
    def __init__(self, arrays):
        self.arrays = tuple(arrays)

    def compute_weighted_sum(self, weights, roundoff_factor=0, out=None):
        error = len(weights) * EPSILON * np.abs(weights) @ np.abs(self.arrays)
        return np.add(weights @ np.array(self.arrays), roundoff_factor * error, out=out)

    def compute_returns(self, choices, state_occupancy):
        pair_occupancy = state_occupancy @ build_policy_matrix(choices)
        return np.array(self.arrays) @ pair_occupancy, np.abs(self.arrays) @ pair_occupancy


class DenseSystem:
    """For chains with one recurrent class and no transient state."""

    is_exact, is_fast_mixing = True, False

    def __init__(self, transitions):
        self.transitions = transitions

    def set_policy(self, choices, discount, roots=None, stopped=None, switch_count=math.inf):  # noqa: ARG002
        assert stopped is None
        chain = build_policy_matrix(choices) @ self.transitions
        self.matrix = np.eye(STATE_COUNT) - discount * chain

    def load_if_fast_mixing(self, _choices, _discount):
        return False

    def find_reached_states(self):
        return np.ones(STATE_COUNT, bool)

    def find_recurrent_classes(self):
        return 1, np.zeros(STATE_COUNT, np.int32)

    def solve_values(self, rewards, x, _atol, _rtol):
        x[:] = np.linalg.solve(self.matrix, rewards)
        return True

    def solve_occupancy(self, source, x, _atol, _rtol):
        x[:] = np.linalg.solve(self.matrix.T, source)
        return True

    def solve_stationary(self, _banded_only, x):
        x[:] = np.linalg.solve(self.matrix.T + 1, np.ones(STATE_COUNT))
        return True


class DenseOperator:
    explicit, sweep_roundoff = None, STATE_COUNT

    def __init__(self, transitions, layout, backend):
        self.transitions, self.layout, self.backend = transitions, layout, backend
        self.entry_count = transitions.size

    def compute_expected_values(self, values):
        return self.transitions @ values

    def compute_residuals(self, reward, discount, values, factor=0, value_factor=0, out=None):
        own_values = values.repeat(ACTION_COUNT)
        scale = np.abs(reward) + self.transitions @ np.abs(values) + np.abs(own_values)
        error = (factor * STATE_COUNT + value_factor) * EPSILON * scale
        return np.add(reward + discount * self.transitions @ values - own_values, error, out=out)

    def run_bellman_sweep(
        self, reward, discount, _order, values, out, policy, margin=0, weights=None
    ):
        action_values = reward + discount * self.transitions @ values
        best = self.layout.argmax_by_state(action_values)
        gains = action_values[best] - action_values[policy]
        is_switched = gains > margin
        policy[is_switched], out[:] = best[is_switched], action_values[best]
        improvement = 0.0 if weights is None else weights @ gains
        return np.abs(out - values).max(), improvement, int(is_switched.sum())

    def propagate_mass(self, choices, mass):
        return mass @ build_policy_matrix(choices) @ self.transitions

    def create_policy_system(self):
        return DenseSystem(self.transitions)


class DenseBackend(CpuBackend):
    def __init__(self, transitions):
        super().__init__()
        self.transitions = transitions
        self.thread_pool = SimpleNamespace(work=0, check_interrupt=lambda: None)

    def create_operator(self, dynamics):
        return DenseOperator(self.transitions, RowLayout(dynamics.state_ptr), self)

    def create_signals(self, arrays):
        return DenseSignals(arrays)


def solve_reference_lp(transitions, reward, costs, budgets, criterion):
    """The optimum by SciPy's LP, from a uniform start."""
    leaving = np.eye(STATE_COUNT).repeat(ACTION_COUNT, axis=1)
    supply, step_count = np.full(STATE_COUNT, 1 / STATE_COUNT), getattr(criterion, "steps", 1)
    balance = leaving - criterion.discount * transitions.T
    if isinstance(criterion, cf.Average):
        balance, supply = np.vstack([balance, np.ones(len(reward))]), np.append(0 * supply, 1)
    elif isinstance(criterion, cf.FiniteHorizon):
        balance = np.kron(np.eye(step_count), leaving)
        balance -= np.kron(np.eye(step_count, k=-1), transitions.T)
        supply = np.pad(supply, (0, len(balance) - STATE_COUNT))
    objective, rows = -np.tile(reward, step_count), np.tile(costs, step_count)
    return -linprog(objective, rows, budgets, balance, supply).fun


@pytest.mark.parametrize("constraint_count", [0, 2])
@pytest.mark.parametrize(
    ("criterion", "horizon"),
    [(cf.Discounted(0.9), 10), (cf.FiniteHorizon(5), 5), (cf.Average(), 1)],
    ids=["discounted", "finite", "average"],
)
def test_a_solve_needs_only_the_protocols(criterion, horizon, constraint_count):
    rng, row_count = np.random.default_rng(0), STATE_COUNT * ACTION_COUNT
    transitions = rng.dirichlet(np.full(STATE_COUNT, 0.5), row_count)
    reward, costs = rng.random(row_count), rng.random((constraint_count, row_count))
    budgets = np.full(constraint_count, 0.42 * horizon)
    signals = {f"cost{k}": cost for k, cost in enumerate(costs)}
    state, action = np.divmod(np.arange(row_count), ACTION_COUNT)
    model = cf.Model.from_pairs(
        transitions,
        state=state,
        action=action,
        signals={"reward": reward, **signals},
        initial=np.full(STATE_COUNT, 1 / STATE_COUNT),
    )
    limits = [cf.Expected(name, at_most=b) for name, b in zip(signals, budgets, strict=True)]
    form = StandardForm.from_problem(
        cf.Problem(model, criterion, maximize="reward", subject_to=limits)
    )
    poisoned = replace(form.dynamics, probabilities=form.dynamics.probabilities * np.nan)
    form = replace(form, model=replace(model, _dynamics=poisoned))

    certifier = create_certifier(form, DenseBackend(transitions))
    result = run_job(lambda context: solve_standard_form(certifier, SolverSettings(), context))

    expected = solve_reference_lp(transitions, reward, costs, budgets, criterion)
    assert result.classify_status(form, 1e-6) == "optimal"
    assert result.get_objective(form) == pytest.approx(expected, rel=1e-6)
    assert result.dual_bound.bound >= expected * (1 - 1e-9)
    assert result.dual_bound.certificate.weights.all()
