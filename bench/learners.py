"""Primal-dual methods as one would write them with SciPy, or in plain Python."""

import math
import random
from bisect import bisect
from functools import partial
from itertools import accumulate
from operator import add

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import bicgstab, splu, spsolve

ACCURACY = 1e-10


class ProblemArrays:
    """A discounted problem with one budget, and the same number of actions in every state."""

    def __init__(self, problem):
        model, (budget,) = problem.model, problem.subject_to
        dynamics, sense = model._dynamics, 1 if problem.minimize is None else -1
        self.states, self.actions = dynamics.state_count, dynamics.row_count // dynamics.state_count
        assert (np.diff(dynamics.state_ptr) == self.actions).all()
        self.transitions = dynamics.matrix.copy()
        self.reward = sense * model._signals[problem.objective.signal].expected
        self.cost, self.budget = model._signals[budget.signal].expected, budget.at_most
        self.initial, self.discount = model.initial, problem.criterion.discount


def run_scipy_npg_pd(arrays, iterations, rate, dual_rate, solver):
    """The last iterate's reward and cost, by one of `SOLVERS`.

    Like ours, it solves once for the Lagrangian's values and once for the occupancy, which gives
    the cost and the averaged policy.
    """
    states, rows, discount = arrays.states, len(arrays.reward), arrays.discount
    logits, multiplier, total = np.zeros((states, arrays.actions)), 0.0, np.zeros(rows)
    state_occupancy, values = np.full(states, 1 / (1 - discount) / states), np.zeros(states)
    layout = np.arange(rows, dtype=np.int32), np.arange(0, rows + 1, arrays.actions, np.int32)
    identity = sp.eye_array(states, format="csr")
    for iteration in range(iterations + 1):
        policy = np.exp(logits - logits.max(axis=1, keepdims=True))
        policy /= policy.sum(axis=1, keepdims=True)
        choice = sp.csr_array((policy.ravel(), *layout), shape=(states, rows))
        system = identity - discount * (choice @ arrays.transitions)
        forward, backward = SOLVERS[solver](system)
        state_occupancy = forward(arrays.initial, state_occupancy)
        occupancy = (state_occupancy[:, None] * policy).ravel()
        if iteration == iterations:
            break
        total += occupancy
        reward = arrays.reward - multiplier * arrays.cost
        values = backward(choice @ reward, values)
        logits += rate * (reward + discount * (arrays.transitions @ values)).reshape(logits.shape)
        multiplier = max(multiplier + dual_rate * (occupancy @ arrays.cost - arrays.budget), 0.0)
    return occupancy @ arrays.reward, occupancy @ arrays.cost


def build_spsolve_solvers(system):
    return lambda rhs, _: spsolve(system.T, rhs), lambda rhs, _: spsolve(system, rhs)


def build_lu_solvers(system):
    factors = splu(system.T)
    return lambda rhs, _: factors.solve(rhs), lambda rhs, _: factors.solve(rhs, "T")


def build_bicgstab_solvers(system):
    def solve(matrix, rhs, guess):
        solution, failed = bicgstab(matrix, rhs, guess, rtol=ACCURACY)
        assert not failed
        return solution

    return partial(solve, system.T), partial(solve, system)


SOLVERS = {
    "spsolve": build_spsolve_solvers,
    "one LU": build_lu_solvers,
    "BiCGStab": build_bicgstab_solvers,
}


class ListLearner:
    """The sampled methods on lists and floats, the fastest form in pure Python."""

    def __init__(self, arrays, seed):
        self.actions, self.discount, self.budget = arrays.actions, arrays.discount, arrays.budget
        self.length = math.ceil(math.log(1e-4, self.discount))
        self.transition_tables = [
            self.build_sampling_table(row) for row in arrays.transitions.toarray().tolist()
        ]
        self.initial_table = self.build_sampling_table(arrays.initial.tolist())
        self.reward, self.cost = arrays.reward.tolist(), arrays.cost.tolist()
        self.logits = [[0.0] * arrays.actions for _ in range(arrays.states)]
        self.values, self.pair_occupancy = [0.0] * arrays.states, [0.0] * len(self.reward)
        self.multiplier, self.random = 0.0, random.Random(seed)

    def build_sampling_table(self, probabilities):
        return list(accumulate(probabilities))

    def sample_index(self, cumulative):
        return bisect(cumulative, self.random.random() * cumulative[-1])

    def compute_policy(self, state):
        weights = [math.exp(logit) for logit in self.logits[state]]
        total = sum(weights)
        return [weight / total for weight in weights]

    def run_episode(self, choose_action, update_actor_critic=None):
        """One episode's steps, and its excess over the budget."""
        state, weight, episode_cost, path = self.sample_index(self.initial_table), 1.0, 0.0, []
        for _ in range(self.length):
            action = choose_action(state)
            row = state * self.actions + action
            next_state = self.sample_index(self.transition_tables[row])
            step = state, action, weight, self.reward[row] - self.multiplier * self.cost[row]
            path.append(step)
            if update_actor_critic:
                update_actor_critic(*step, next_state)
            self.pair_occupancy[row] += weight
            state, weight, episode_cost = (
                next_state,
                weight * self.discount,
                episode_cost + weight * self.cost[row],
            )
        return path, episode_cost - self.budget

    def update_logits(self, state, action, step_size, policy):
        logits = self.logits[state]
        logits[action] += step_size
        for other, probability in enumerate(policy):
            logits[other] -= step_size * probability

    def update_multiplier(self, rate, excess, decay=0.0):
        self.multiplier = max(self.multiplier + rate * (excess - decay * self.multiplier), 0.0)

    def run_reinforce(self, episodes, rate, dual_rate, decay):
        for _ in range(episodes):
            policies = [self.compute_policy(state) for state in range(len(self.logits))]
            cumulative = [self.build_sampling_table(policy) for policy in policies]
            path, excess = self.run_episode(
                lambda state, cumulative=cumulative: self.sample_index(cumulative[state])
            )
            return_to_go, baseline = 0.0, self.values.copy()
            for state, action, weight, stage_reward in reversed(path):
                return_to_go = stage_reward + self.discount * return_to_go
                self.update_logits(
                    state, action, rate * weight * (return_to_go - baseline[state]), policies[state]
                )
                self.values[state] += 0.05 * weight * (return_to_go - self.values[state])
            self.update_multiplier(dual_rate, excess, decay)

    def run_rcpo(self, episodes):
        def choose_action(state):
            self.current_policy = self.compute_policy(state)
            return self.sample_index(self.build_sampling_table(self.current_policy))

        def update_actor_critic(state, action, weight, stage_reward, next_state):
            td_error = stage_reward + self.discount * self.values[next_state] - self.values[state]
            self.values[state] += critic_rate * td_error
            self.update_logits(state, action, rate * weight * td_error, self.current_policy)
            self.logits[state] = [min(max(logit, -10.0), 10.0) for logit in self.logits[state]]

        for episode in range(episodes):
            age = 1 + episode / 1000
            critic_rate, rate = 0.5 * age**-0.65, 0.5 * age**-0.8
            self.update_multiplier(
                0.1 * age**-0.95, self.run_episode(choose_action, update_actor_critic)[1]
            )

    def run_parameter_exploration(self, episodes):
        baseline = 0.0
        for _ in range(episodes):
            noise = [[self.random.gauss() for _ in row] for row in self.logits]
            pairs = zip(self.logits, noise, strict=True)
            sums = [list(map(add, logits, draws, strict=True)) for logits, draws in pairs]
            best = [row.index(max(row)) for row in sums]
            path, excess = self.run_episode(best.__getitem__)
            advantage = sum(weight * stage_reward for _, _, weight, stage_reward in path) - baseline
            for logits, draws in zip(self.logits, noise, strict=True):
                for action, draw in enumerate(draws):
                    logits[action] += 0.005 * advantage * draw
            baseline += 0.05 * advantage
            self.update_multiplier(0.05, excess, 0.02)

    def compute_average_policy(self):
        """(rows,) The policy induced by the accumulated occupancy."""
        pair_occupancy = np.reshape(self.pair_occupancy, (-1, self.actions))
        return (pair_occupancy / pair_occupancy.sum(axis=1, keepdims=True)).ravel()


class PlainLearner(ListLearner):
    """The same loops as they are usually written, with `Generator.choice` for each draw."""

    def __init__(self, arrays, seed):
        super().__init__(arrays, seed)
        self.generator = np.random.default_rng(seed)

    def build_sampling_table(self, probabilities):
        return np.array(probabilities)

    def sample_index(self, probabilities):
        return self.generator.choice(len(probabilities), p=probabilities)
