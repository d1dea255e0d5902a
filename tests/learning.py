"""The problems on which the primal-dual methods' accuracies are stated."""

from functools import cache

import numpy as np

import cmdpfast as cf


def generate_random_arrays(seed):
    """Transitions, rewards and costs of ten states with three actions."""
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(10), size=(10, 3)), rng.random((10, 3)), rng.random((10, 3))


def build_model(transitions, **signals):
    initial = np.full(len(transitions), 1 / len(transitions))
    return cf.Model.from_arrays(
        transitions, order="state-action-next", signals=signals, initial=initial
    )


@cache
def build_random_problem(seed):
    """Its budget lies midway between the least cost and that of the unconstrained optimum."""
    transitions, reward, cost = generate_random_arrays(seed)
    model, criterion = build_model(transitions, reward=reward, cost=cost), cf.Discounted(0.9)
    min_cost = cf.solve(cf.Problem(model, criterion, minimize="cost"), method="lp").value
    unconstrained = cf.solve(cf.Problem(model, criterion, maximize="reward"), method="lp")
    budget = (min_cost + unconstrained.occupancy @ cost.ravel()) / 2
    limit = cf.Expected("cost", at_most=budget)
    return cf.Problem(model, criterion, maximize="reward", subject_to=[limit])


def compute_error(result, output=None):
    """The maximum deviation from the optimal value and from the budgets, which must bind."""
    evaluation = getattr(result, output or result.output)
    deviations = np.abs(evaluation.achieved - result.optimum.achieved)
    return max(abs(evaluation.value - result.optimum.value), *deviations)


def build_risk_problem(*limits, steps=4):
    """The random model of seed 0 over a finite horizon, with integer costs from 0 to 3."""
    transitions, reward, cost = generate_random_arrays(0)
    model = build_model(
        transitions, reward=reward, cost=np.floor(4 * cost), thrift=-np.floor(4 * cost), real=cost
    )
    return cf.Problem(model, cf.FiniteHorizon(steps), maximize="reward", subject_to=limits)
