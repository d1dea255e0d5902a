"""Treat sepsis within budgets on two drugs, and compare with the clinicians' policy.

The model is ICU-Sepsis, which Kartik Choudhary, Dhawal Gupta and Philip S. Thomas estimated from
MIMIC-III. Run it with `make demo`, or after `pip install ".[demo]"`.
"""

import cmdpfast as cf
from cmdpfast import gallery

NOTE = """
Survival is a probability. A dose is the expected sum, over a stay, of levels from 0 to 4.
About 12% of the clinicians' recorded decisions are inadmissible in the benchmark. They are
spread evenly over the admissible actions, which keeps survival and understates the doses."""


def main() -> None:
    model = gallery.icu_sepsis().model
    problem = cf.Problem(
        model,
        cf.Total(),
        maximize="survival",
        subject_to=[cf.Expected("vasopressor", at_most=0.172), cf.Expected("fluid", at_most=10.5)],
    )
    print("ICU-Sepsis: a benchmark, not medical advice.")
    print(f"{model.n_states} states, {model.n_pairs:,} state-action pairs\n")

    solution = cf.solve(problem)
    print(solution)
    print(f"\nverified: {bool(cf.verify(solution))}\n")

    policies = {
        "clinicians": gallery.icu_sepsis_clinicians(model),
        "within budgets": solution.policy,
        "no budgets": cf.solve(cf.Problem(model, cf.Total(), maximize="survival")).policy,
    }
    print("policy".ljust(14) + "".join(name.rjust(13) for name in model.signals))
    for name, policy in policies.items():
        returns = cf.evaluate(problem, policy).returns
        print(name.ljust(14) + "".join(f"{value:13.4f}" for value in returns.values()))
    print(NOTE)


if __name__ == "__main__":
    main()
