"""Minimise a shop's inventory cost, subject to serving 97% of demand from stock.

An order placed in the evening can be sold two mornings later, and demand that is not met is lost.
The state is the stock on the shelf and the order on its way.

    python examples/inventory.py [figure.png]
"""

import sys

import numba
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binom

import cmdpfast as cf

DEMAND = binom.pmf(np.arange(13), 12, 1 / 3)  # the probability of each day's demand
MEAN_DEMAND = 4
CAPACITY = 40  # for the shelf and the orders together
DELIVERY_FEE, HOLDING_COST = 12.0, 0.5
SERVICE_LEVEL = 0.97


@numba.njit
def list_orders(state):
    return range(CAPACITY - sum(state) + 1)


@numba.njit
def step(state, order):
    shelf, on_order = state
    for demand, probability in enumerate(DEMAND):
        sold = min(shelf, demand)
        cost = DELIVERY_FEE * (order > 0) + HOLDING_COST * (shelf - sold)
        yield probability, (shelf - sold + on_order, order), cost, sold / MEAN_DEMAND


def minimise_cost(model, level):
    service = cf.Expected("service", at_least=level)
    return cf.solve(cf.Problem(model, cf.Average(), minimize="cost", subject_to=[service]))


def plot_solution(model, solution, path):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    policy_axes, cost_axes = figure.subplots(1, 2)
    position = np.sum(model.state_labels, axis=1)[model.state]
    occupancy = np.zeros((CAPACITY + 1, CAPACITY + 1))
    np.add.at(occupancy, (position, model.action), solution.occupancy)
    stock, order = np.nonzero(occupancy > 1e-6)
    policy_axes.scatter(stock, order, s=10 + 2500 * occupancy[stock, order])
    policy_axes.set(
        xlabel="stock on the shelf and on its way", ylabel="units ordered", yticks=range(0, 21, 4)
    )
    policy_axes.set_title("Optimal orders (marker size shows occupancy)")
    levels = np.array([0.8, 0.84, 0.88, 0.91, 0.94, 0.96, SERVICE_LEVEL, 0.98, 0.99, 0.995, 0.999])
    cost_axes.plot(100 * levels, [minimise_cost(model, level).value for level in levels])
    cost_axes.plot(
        100 * SERVICE_LEVEL, solution.value, "o", label=f"the target, {SERVICE_LEVEL:.0%}"
    )
    cost_axes.set(
        title="Cost against service level",
        xlabel="% of demand served",
        ylabel="minimum cost per day",
    )
    cost_axes.legend()
    figure.savefig(path)


def main(path="inventory.png"):
    model = cf.Model.explore((0, 0), list_orders, step, signals=["cost", "service"])
    solution = minimise_cost(model, SERVICE_LEVEL)
    print(model, solution, f"verified: {bool(cf.verify(solution))}", sep="\n\n")
    print(f"\nserved: {solution.achieved[0]:.1%} of demand, at {solution.value:.3f} a day")
    print(f"at the margin, a point of service costs {solution.multipliers[0] / 100:.3f} a day")
    print("with 6 on the shelf and none coming, order", solution.policy.start(0).act((6, 0)))
    plot_solution(model, solution, path)
    print("figure saved to", path)


if __name__ == "__main__":
    main(*sys.argv[1:])
