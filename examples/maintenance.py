"""Plan twelve years of road works from a spreadsheet, within each year's budget.

maintenance.csv says how one section of road wears under each kind of work, what the work costs, and
the damage to the vehicles on it. Over many sections, probabilities are fractions of the network, so
a budget on expected spending limits the total. It needs `pip install ".[csv]"`.

    python examples/maintenance.py [figure.png]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cmdpfast as cf

SECTIONS = 400
INITIAL_DISTRIBUTION = {"good": 0.25, "fair": 0.35, "poor": 0.25, "failed": 0.15}
BUDGETS = np.array([3.2, 3.2, 3.2, 1.6, 1.6, 3.2, 3.6, 3.6, 3.6, 3.0, 3.0, 3.0])  # millions
IN_MILLIONS = SECTIONS / 1000  # from thousands a section


def plot_schedule(model, fractions, path):
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    spending_axes, condition_axes = figure.subplots(1, 2)
    years, below = np.arange(1, len(BUDGETS) + 1), np.zeros(len(BUDGETS))
    for action, name in list(enumerate(model.action_labels))[1:]:
        spending = fractions @ (model.signals["spend"] * (model.action == action)) * IN_MILLIONS
        spending_axes.bar(years, spending, bottom=below, label=name)
        below += spending
    spending_axes.hlines(BUDGETS, years - 0.5, years + 0.5, color="black", label="budget")
    spending_axes.set(title="Spending", xlabel="year", ylabel="millions", xticks=years)
    in_state = [fractions[:, model.state == state].sum(axis=1) for state in range(model.n_states)]
    colours = ["#4d9221", "#b8e186", "#fdb863", "#b2182b"]
    condition_axes.stackplot(
        years, 100 * np.array(in_state), labels=model.state_labels, colors=colours
    )
    condition_axes.set(title="Condition", xlabel="year", ylabel="% of sections", xticks=years)
    condition_axes.margins(0)
    for axes in spending_axes, condition_axes:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=4, frameon=False)
    figure.savefig(path)


def main(path="maintenance.png"):
    model = cf.read_csv(
        Path(__file__).with_name("maintenance.csv"),
        state="condition",
        action="work",
        next_state="next year",
        initial=INITIAL_DISTRIBUTION,
    )
    yearly = [
        cf.Expected("spend", at_most=budget / IN_MILLIONS, step=year)
        for year, budget in enumerate(BUDGETS)
    ]
    # Without a final cost on the roads' condition, the last year's work would have no value.
    final_values = {"damage": [0, 30, 90, 160]}
    horizon = cf.FiniteHorizon(len(BUDGETS), discount=0.97, final=final_values)
    solution = cf.solve(cf.Problem(model, horizon, minimize="damage", subject_to=yearly))
    print(model, solution, f"verified: {bool(cf.verify(solution))}", sep="\n\n")

    print(f"\ndamage: {solution.value * IN_MILLIONS:.2f} million")
    year, saving = solution.multipliers.argmax() + 1, solution.multipliers.max()
    print(f"largest shadow price: year {year}, {saving:.2f} of damage saved per unit of budget")
    # Occupancies are discounted.
    fractions = solution.occupancy / horizon.discount ** np.arange(len(BUDGETS))[:, None]
    for pair in np.flatnonzero((fractions[0] > 1e-9) & (model.signals["spend"] > 0)):
        work, state = model.action_labels[model.action[pair]], model.state_labels[model.state[pair]]
        print(f"this year: {work} {SECTIONS * fractions[0, pair]:.0f} {state} sections")
    plot_schedule(model, fractions, path)
    print("figure saved to", path)


if __name__ == "__main__":
    main(*sys.argv[1:])
