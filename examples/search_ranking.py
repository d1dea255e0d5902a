"""Choose a page layout per query to maximise revenue, with lower limits on margin and exposure.

Exposure is the fraction of attention that goes to new sellers. The data are synthetic.

    python examples/search_ranking.py [figure.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import cmdpfast as cf
from cmdpfast import one_step, plot

QUERIES = 2_000
LAYOUTS = {  # typical revenue, margin and exposure of one search
    "best sellers": (10, 1.0, 0.05),
    "own brands": (8, 3.0, 0.02),
    "new sellers": (6, 1.5, 0.60),
    "blended": (8, 1.8, 0.20),
}


def main(path="search_ranking.png"):
    rng = np.random.default_rng(0)
    typical = np.array(list(LAYOUTS.values())).T[:, None]
    revenue, margin, exposure = typical * rng.uniform(0.6, 1.4, (3, QUERIES, len(LAYOUTS)))
    traffic = 1 / np.arange(10, QUERIES + 10)  # a few queries bring most of the searches
    problem = one_step.ranking(
        {"revenue": revenue, "margin": margin, "exposure": exposure},
        floors={"margin": 2.0, "exposure": 0.25},
        weights=traffic,
        layouts=list(LAYOUTS),
    )
    solution = cf.solve(problem)
    print(f"{QUERIES:,} synthetic queries", solution, sep="\n\n")
    print(f"\nverified: {bool(cf.verify(solution))}\n")
    layout_fractions = solution.occupancy.reshape(revenue.shape).sum(axis=0)
    for layout, fraction in zip(LAYOUTS, layout_fractions, strict=True):
        print(f"{layout:12}  {fraction:4.0%} of searches")

    print("\nWith a margin of 2.8 instead:", end=" ")
    print(cf.solve(cf.with_budget(problem, "margin", 2.8)))

    figure = Figure(figsize=(12, 4.8), layout="constrained")
    curve, surface = figure.subplots(1, 2)
    plot.frontier(cf.frontier(problem, "margin", rtol=1e-3), curve)
    plot.frontier(cf.frontier(problem, ("margin", "exposure"), grid=10), surface)
    figure.suptitle("Optimal revenue against the lower limits, on synthetic queries")
    figure.savefig(path)
    print("\nfigure saved to", path)


if __name__ == "__main__":
    main(*sys.argv[1:])
