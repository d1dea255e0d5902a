"""Keep two sensors' readings fresh over one lossy channel, with a limit on how often each may send.

The age of a reading is the number of slots since it was taken. In each slot one sensor may send.
The schedule that minimises the long-run mean age is compared with sending at random.

    python examples/freshness.py [figure.png]
"""

import sys

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import cmdpfast as cf

DELIVERY = {"near": 0.9, "far": 0.5}  # the probability that a packet arrives
RATE_LIMIT = {"near": 0.15, "far": 0.3}  # packets a slot, in the long run
ACTIONS = ["wait", "near", "far"]
MAX_AGE = 60  # ages are capped, which keeps the model finite
MAX_PLOTTED_AGE = 14


def step(ages, action):
    near, far = (min(age + 1, MAX_AGE) for age in ages)
    signals = {"age": sum(ages) / 2, "near": action == "near", "far": action == "far"}
    delivery_probability = DELIVERY.get(action, 0)
    yield delivery_probability, ((1, far) if action == "near" else (near, 1)), signals
    yield 1 - delivery_probability, (near, far), signals


def plot_schedule(model, solution, path):
    near, far = np.array(model.state_labels)[model.state].T
    pair_occupancy = np.zeros((MAX_AGE + 1, MAX_AGE + 1, len(ACTIONS)))
    pair_occupancy[far, near, model.action] = solution.occupancy
    pair_occupancy = pair_occupancy[1 : MAX_PLOTTED_AGE + 1, 1 : MAX_PLOTTED_AGE + 1]
    state_occupancy = pair_occupancy.sum(axis=2)
    unvisited, edges = state_occupancy < 1e-9, np.arange(MAX_PLOTTED_AGE + 1) + 0.5

    figure = Figure(figsize=(11, 4.8), layout="constrained")
    policy_axes, occupancy_axes = figure.subplots(1, 2)
    colours = ["lightgrey", "tab:blue", "tab:orange"]
    modal_actions = np.ma.array(pair_occupancy.argmax(axis=2), mask=unvisited)
    policy_axes.pcolormesh(
        edges, edges, modal_actions, cmap=ListedColormap(colours), vmin=0, vmax=2
    )
    rows, columns = np.nonzero(~unvisited & (pair_occupancy.max(axis=2) < 0.999 * state_occupancy))
    random_markers = policy_axes.scatter(columns + 1, rows + 1, color="black", label="randomised")
    names = ["wait", "near sends", "far sends"]
    patches = [Patch(color=colour, label=name) for colour, name in zip(colours, names, strict=True)]
    figure.legend(
        handles=[*patches, random_markers], loc="outside lower left", ncols=4, frameon=False
    )
    mesh = occupancy_axes.pcolormesh(
        edges, edges, np.ma.array(100 * state_occupancy, mask=unvisited), cmap="Greens"
    )
    figure.colorbar(mesh, label="% of slots")
    for axes, title in (policy_axes, "Optimal policy"), (occupancy_axes, "State occupancy"):
        axes.set(title=title, xlabel="age of the near reading", ylabel="age of the far reading")
    figure.savefig(path)


def main(path="freshness.png"):
    model = cf.Model.explore((1, 1), ACTIONS, step)
    limits = [cf.Expected(sensor, at_most=rate) for sensor, rate in RATE_LIMIT.items()]
    problem = cf.Problem(model, cf.Average(), minimize="age", subject_to=limits)
    solution = cf.solve(problem)
    print(model, solution, f"verified: {bool(cf.verify(solution))}", sep="\n\n")

    rates = np.array([1 - sum(RATE_LIMIT.values()), *RATE_LIMIT.values()])
    random_evaluation = cf.evaluate(problem, cf.Policy(model, rates[model.action]))
    print(
        f"\nmean age: {solution.value:.3f} slots, against {random_evaluation.value:.3f} at random"
    )
    print("with ages (9, 2), the action is", solution.policy.start(0).act((9, 2)))
    plot_schedule(model, solution, path)
    print("figure saved to", path)


if __name__ == "__main__":
    main(*sys.argv[1:])
