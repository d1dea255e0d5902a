"""Cross a slippery cliff, with probability at most 0.02 that the total cost exceeds a threshold."""

from dataclasses import replace

import cmdpfast as cf
from cmdpfast import gallery, risk

THRESHOLD, MAX_PROBABILITY = 12, 0.02


def main() -> None:
    chance_constraint = cf.Chance("cost", exceeds=THRESHOLD, at_most=MAX_PROBABILITY)
    model = gallery.cliff_walk(slip=0.1).model
    problem = cf.Problem(
        model, cf.FiniteHorizon(40), maximize="reward", subject_to=[chance_constraint]
    )
    tail_solution = cf.solve(problem)
    print(f"{tail_solution}\n\nverified: {bool(cf.verify(tail_solution))}\n")

    mean = cf.evaluate(problem, tail_solution.policy).returns["cost"]
    mean_solution = cf.solve(replace(problem, subject_to=[cf.Expected("cost", at_most=mean)]))
    print(
        f"{'limit on':10}{'reward':>9}{'mean':>8}{f'P(> {THRESHOLD})':>9}{'sampled':>9}{'VaR':>5}"
    )
    for name, solution in {"the tail": tail_solution, "the mean": mean_solution}.items():
        costs = risk.distribution(problem, solution.policy, "cost")
        sampled = cf.simulate(problem, solution.policy, episodes=200_000, rng=0).achieved[0]
        print(
            f"{name:10}{solution.value:9.3f}{costs.mean:8.3f}{costs.chance(exceeds=THRESHOLD):9.4f}"
            f"{sampled.mean:9.4f}{costs.value_at_risk(1 - MAX_PROBABILITY):5.0f}"
        )


if __name__ == "__main__":
    main()
