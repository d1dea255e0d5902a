"""Risks over a finite horizon on 20 to 60 states, against an LP on (step, state, cost so far)."""

import math
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

import cmdpfast as cf
from differential.strata import Stratum

ACTIONS, OUTCOMES, MAX_COST = 2, 3, 2
LEVEL = 0.8
LP_TOLERANCE = 1e-7  # all coefficients are of order 1


class ProductLP:
    """The occupancy LP over the reachable (step, state, accumulated cost, action) tuples."""

    def __init__(self, successors, probabilities, reward, cost, steps):
        nodes, variables, entries, terminal_entries = {(0, 0, 0): 0}, 0, [], []
        self.reward, queue = [], [(0, 0, 0)]
        for node in queue:
            step, state, level = node
            for pair in range(ACTIONS * state, ACTIONS * (state + 1)):
                entries.append((1, nodes[node], variables))
                for successor, probability, stage_cost in zip(
                    successors[pair], probabilities[pair], cost[pair], strict=True
                ):
                    if step + 1 == steps:
                        terminal_entries.append((probability, level + stage_cost, variables))
                        continue
                    if (next_node := (step + 1, successor, level + stage_cost)) not in nodes:
                        nodes[next_node] = len(nodes)
                        queue.append(next_node)
                    entries.append((-probability, nodes[next_node], variables))
                self.reward.append(reward[pair])
                variables += 1
        self.balance, self.terminal_matrix = (
            sp.coo_array((values, indices), (max(indices[0]) + 1, variables))
            for values, *indices in (
                zip(*each, strict=True) for each in (entries, terminal_entries)
            )
        )
        self.levels = np.arange(self.terminal_matrix.shape[0])

    def maximize_objective(self, objective, payoff=None, limit=None):
        """The maximum of `objective`, subject to expected terminal `payoff` <= `limit`."""
        source = np.arange(self.balance.shape[0]) == 0
        inequality = (
            {} if payoff is None else {"A_ub": [payoff @ self.terminal_matrix], "b_ub": [limit]}
        )
        result = linprog(-np.asarray(objective), A_eq=self.balance, b_eq=source, **inequality)
        assert result.status in (0, 2)
        return -math.inf if result.status else -result.fun


def run_case(kind, seed):
    rng = np.random.default_rng(seed)
    states, steps = int(rng.integers(20, 61)), int(rng.integers(4, 7))
    shape = (ACTIONS * states, OUTCOMES)
    successors, cost = rng.integers(0, states, shape), rng.integers(0, MAX_COST + 1, shape)
    probabilities = rng.dirichlet(np.full(OUTCOMES, 3), shape[0])
    reward = rng.random(shape[0]) + (probabilities * cost).sum(axis=1)
    pairs = np.arange(shape[0])
    model = cf.Model.from_pairs(
        sp.coo_array(
            (probabilities.ravel(), (pairs.repeat(OUTCOMES), successors.ravel())),
            (shape[0], states),
        ),
        state=pairs // ACTIONS,
        action=pairs % ACTIONS,
        signals={"reward": reward, "cost": cf.per_outcome(cost.ravel())},
        initial=0,
    )
    product = ProductLP(successors, probabilities, reward, cost, steps)
    if kind == "chance":
        payoffs = [(product.levels > steps) * 1.0]
        measure = partial(cf.Chance, "cost", exceeds=steps)
    else:
        payoffs = [t + (product.levels - t).clip(0) / (1 - LEVEL) for t in product.levels]
        measure = partial(cf.CVaR, "cost", level=LEVEL)
    min_risk = min(
        -product.maximize_objective(-(payoff @ product.terminal_matrix)) for payoff in payoffs
    )
    limit = min_risk * rng.choice([0.98, 1.02, 1.1, 1.2]) + 1e-4
    optimum = max(product.maximize_objective(product.reward, payoff, limit) for payoff in payoffs)
    build_problem = partial(cf.Problem, model, cf.FiniteHorizon(steps))
    method = ("lp", "lagrangian", "auto")[seed % 3]
    statuses = {
        check_optimum(cf.solve(build_problem(minimize=measure()), method=method), min_risk),
        last := check_optimum(
            cf.solve(
                build_problem(maximize="reward", subject_to=[measure(at_most=limit)]), method=method
            ),
            optimum,
        ),
    }
    return "stopped" if "stopped" in statuses else last


def check_optimum(solution, optimum):
    sense = 1 if solution.problem.minimize is None else -1
    assert solution.status in ("stopped", "optimal" if math.isfinite(optimum) else "infeasible")
    assert not sense * (solution.value - optimum) > LP_TOLERANCE, "the value exceeds the optimum"
    assert not sense * (optimum - solution.bound) > LP_TOLERANCE, "the bound is invalid"
    if solution.status == "optimal":
        assert solution.gap <= solution.rtol * abs(solution.value) + 1e-9, "the gap is open"
    report = cf.verify(solution)
    assert report, report.faults
    return solution.status


STRATA = [
    Stratum("finite, risk", f"risk, {kind}", True, 7, partial(run_case, kind))
    for kind in ("chance", "CVaR")
]
