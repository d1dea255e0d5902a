"""Where no budget binds, the policy is optimal from each start state, to its own scale."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
import slow_chains

DISCOUNT = 0.95


def iterate_values(transitions, state, reward, discount, sweep_count):
    values, firsts = np.zeros(transitions.shape[1]), np.unique(state, return_index=True)[1]
    for _ in range(sweep_count):
        values = np.maximum.reduceat(reward + discount * (transitions @ values), firsts)
    return values


def build_growth(state_count, noise):
    """Optimal growth with power utility, whose poorest state is worth under -1e11."""
    capital = np.linspace(1e-6, 2, state_count)
    consumed = capital[:, None] ** 0.65 - capital
    state, saved = np.nonzero(consumed > 0)
    identity = sp.eye_array(state_count, format="csr")
    transitions = (1 - noise) * identity[saved] + noise * identity[
        (saved + 1).clip(max=saved.max())
    ]
    return transitions, state, saved, consumed[state, saved] ** -3 / -3


@pytest.mark.parametrize("criterion", [cf.Discounted(DISCOUNT), cf.Total()], ids=str)
@pytest.mark.parametrize(("state_count", "noise"), [(30, 0), (150, 0.3)])
@pytest.mark.parametrize("budgets", [[], [cf.Expected("time", at_most=21)]], ids=["free", "slack"])
def test_one_huge_value_hides_no_error(criterion, state_count, noise, budgets, method):
    transitions, state, action, utility = build_growth(state_count, noise)
    expected = iterate_values(transitions, state, utility, DISCOUNT, 1500)
    survival = DISCOUNT if isinstance(criterion, cf.Total) else 1
    model = cf.Model.from_pairs(
        sp.hstack([survival * transitions, np.full((len(state), 1), 1 - survival)]),
        state=state,
        action=action,
        signals={"utility": utility, "time": np.ones(len(state))},
        initial=np.append(np.full(state_count, 1 / state_count), 0),
        terminal=[state_count],
    )
    problem = cf.Problem(model, criterion, maximize="utility", subject_to=budgets)
    solution = cf.solve(problem, method=method)
    assert solution.status == "optimal"
    assert cf.verify(solution)
    values = cf.evaluate(problem, solution.policy).state_values[:-1]
    np.testing.assert_allclose(values, expected, rtol=1e-6)


@pytest.mark.parametrize("sense", ["maximize", "minimize"])
def test_states_far_from_the_only_reward(sense):
    """Their values fall to 1e-39."""
    lake, sign = slow_chains.build_lake(60, 0, density=0), 1 if sense == "maximize" else -1
    transitions, state = lake._dynamics.matrix, lake._dynamics.row_to_state
    reward = 1.0 * (state == lake.n_states - 1)
    model = cf.Model.from_pairs(
        transitions,
        state=state,
        action=np.arange(len(state)) - np.searchsorted(state, state),
        signals={"reward": sign * reward},
        initial=np.full(lake.n_states, 1 / lake.n_states),
    )
    problem = cf.Problem(model, cf.Discounted(0.5), **{sense: "reward"})
    values = cf.evaluate(problem, cf.solve(problem).policy).state_values
    expected = iterate_values(transitions, state, reward, 0.5, 400)
    np.testing.assert_allclose(sign * values, expected, rtol=1e-6)


def test_one_huge_gain_hides_no_error_in_another_component(method):
    rng = np.random.default_rng(0)
    transitions = sp.csr_array(rng.dirichlet(np.ones(60), 180))
    state, reward = np.arange(60).repeat(3), rng.random(180)
    values = [iterate_values(transitions, state, reward, 1, count)[0] for count in (100, 101)]
    model = cf.Model.from_pairs(
        sp.block_diag([transitions, sp.eye_array(1)]),
        state=np.append(state, 60),
        action=np.arange(181) % 3,
        signals={"reward": np.append(reward, -1e12)},
        initial=np.full(61, 1 / 61),
    )
    problem = cf.Problem(model, cf.Average(), maximize="reward")
    gains = cf.evaluate(problem, cf.solve(problem, method=method).policy).state_values
    np.testing.assert_allclose(gains[:60], values[1] - values[0], rtol=1e-6)


@pytest.mark.parametrize("criterion", [cf.FiniteHorizon(15), cf.Discounted(0.9)], ids=str)
def test_a_warm_start_leaves_no_price_on_a_slack_budget(criterion):
    rng = np.random.default_rng(0)
    transitions = sp.csr_array(rng.dirichlet(np.ones(60), 180))
    state, reward = np.arange(60).repeat(3), rng.random(180)
    horizon = getattr(criterion, "steps", 400)
    expected = iterate_values(transitions, state, reward, criterion.discount, horizon)
    model = cf.Model.from_pairs(
        sp.block_diag([transitions, sp.eye_array(1)]),
        state=np.append(state, 60),
        action=np.arange(181) % 3,
        signals={"reward": np.append(reward, 1e12), "cost": rng.random(181)},
        initial=np.full(61, 1 / 61),
    )
    budgets = [cf.Expected("cost", at_most=1000)]
    problem = cf.Problem(model, criterion, maximize="reward", subject_to=budgets)
    solution = cf.solve(problem, method="lagrangian", warm_start=[1.0])
    assert solution.multipliers.tolist() == [0]
    values = cf.evaluate(problem, solution.policy).state_values
    np.testing.assert_allclose(values[:60], expected, rtol=1e-6)
