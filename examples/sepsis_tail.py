"""Limit the vasopressor given to the 5% of sepsis patients who get the most, not just its mean.

The model is ICU-Sepsis, which Kartik Choudhary, Dhawal Gupta and Philip S. Thomas estimated from
MIMIC-III. It is a benchmark, not medical advice. Run it after `pip install ".[demo]"`.
"""

from dataclasses import replace

import cmdpfast as cf
from cmdpfast import gallery, risk

LEVEL, LIMIT = 0.95, 6


def main() -> None:
    tail = cf.CVaR("vasopressor", level=LEVEL, at_most=LIMIT)
    problem = cf.Problem(
        gallery.icu_sepsis().model, cf.Total(), maximize="survival", subject_to=[tail]
    )
    tail_solution = cf.solve(problem)
    print("ICU-Sepsis: a benchmark, not medical advice.\n")
    print(f"{tail_solution}\n\nverified: {bool(cf.verify(tail_solution))}\n")

    mean = cf.evaluate(problem, tail_solution.policy).returns["vasopressor"]
    mean_solution = cf.solve(
        replace(problem, subject_to=[cf.Expected("vasopressor", at_most=mean)])
    )
    print(f"{'limit on':10}{'survival':>10}{'mean':>8}{'CVaR':>8}{'sampled':>9}{'P(> 12)':>9}")
    for name, solution in {"the tail": tail_solution, "the mean": mean_solution}.items():
        doses = risk.distribution(problem, solution.policy, "vasopressor")
        sampled = cf.simulate(problem, solution.policy, episodes=200_000, rng=0).achieved[0]
        print(
            f"{name:10}{solution.value:10.4f}{doses.mean:8.3f}{doses.cvar(LEVEL):8.3f}"
            f"{sampled.mean:9.3f}{doses.chance(exceeds=12):9.5f}"
        )
    print("\nA dose is the sum, over a stay, of vasopressor levels from 0 to 4.")


if __name__ == "__main__":
    main()
