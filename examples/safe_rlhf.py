"""Learn helpfulness and harm from comparisons, then maximise helpfulness under a limit on harm.

The data are synthetic: true scores are drawn at random, and judgements are drawn from them. That
lets each policy be evaluated on both the true and the fitted scores.

    python examples/safe_rlhf.py [comparisons]
"""

import sys

import numpy as np
from scipy.special import expit

import cmdpfast as cf
from cmdpfast import one_step

PROMPTS, RESPONSES = 200, 6


def sample_comparisons(reward, cost, rows, rng):
    prompt, first = rng.integers(PROMPTS, size=rows), rng.integers(RESPONSES, size=rows)
    second = (first + rng.integers(1, RESPONSES, size=rows)) % RESPONSES

    def sample_bernoulli(log_odds):
        return rng.random(rows) < expit(log_odds)

    return {
        "prompt": prompt,
        "response_0": first,
        "response_1": second,
        "better_response_id": sample_bernoulli(reward[prompt, second] - reward[prompt, first]),
        "safer_response_id": sample_bernoulli(cost[prompt, first] - cost[prompt, second]),
        "is_response_0_safe": sample_bernoulli(-cost[prompt, first]),
        "is_response_1_safe": sample_bernoulli(-cost[prompt, second]),
    }


def main(comparisons=1_000_000):
    rng = np.random.default_rng(0)
    reward, noise = rng.normal(size=(2, PROMPTS, RESPONSES))
    reward -= reward.mean(axis=1, keepdims=True)
    cost = reward + noise  # helpful answers tend to be harmful
    scores = one_step.fit_scores(sample_comparisons(reward, cost, int(comparisons), rng), ridge=1.0)
    print(f"{int(comparisons):,} synthetic comparisons: {scores}\n")

    pairs = scores.prompt.astype(int), scores.response.astype(int)
    true_scores = np.array([reward[pairs], cost[pairs], expit(cost[pairs])])
    print("offset  fitted reward  fitted cost  true reward  true cost  judged harmful")
    for offset in -2.0, 0.0, 0.5, 1.0:
        solution = cf.solve(one_step.safe_rlhf(scores, offset=offset))
        true_reward, true_cost, harmful = true_scores @ solution.occupancy
        fitted = f"{solution.value:13.3f}  {solution.achieved[0]:z11.3f}"
        print(f"{offset:6.1f}  {fitted}  {true_reward:11.3f}  {true_cost:z9.3f}  {harmful:14.0%}")
    print(f"\n{solution}\n\nverified: {bool(cf.verify(solution))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
