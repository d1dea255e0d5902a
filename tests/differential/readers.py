"""Checks of the functions that consume a solution or a policy, on every kind of tiny problem."""

import math
import pickle
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.testing import assert_equal

import cmdpfast as cf
from cmdpfast import risk
from guarantees import ACCURACY
from tiny import to_distribution

EPISODES = 100
STEPS = 20  # of an episode under Average
TRUNCATION_RTOL = (
    2e-6  # truncation error relative to the largest coefficient, at a discount of 0.999
)


def check_copies(solution):
    """Saved or pickled, it still verifies, and shows the same text and tables."""
    with TemporaryDirectory() as directory:
        cf.save(solution, path := Path(directory, "solution.cmdp"))
        copies = [cf.load(path), pickle.loads(pickle.dumps(solution))]
        expected = _render_solution(solution)
        for copy in copies:
            assert cf.verify(copy)
            assert_equal(_render_solution(copy), expected)


def _render_solution(solution):
    tables = ["summary"] if math.isnan(solution.value) else ["summary", "policy"]
    frames = [solution.to_frame(table).to_dict("list") for table in tables]
    return [str(solution), solution._repr_html_(), frames]


def check_agent(problem, policy, tiny, rng):
    agent, probabilities = policy.start(rng), to_distribution(tiny.initial)
    for _ in range(getattr(problem.criterion, "steps", 5)):
        state = int(rng.choice(list(probabilities), p=list(probabilities.values())))
        action = agent.act(state)
        if not (pairs := tiny.get_pairs(state)):
            assert action is None
            break
        probabilities = tiny.get_successors(pairs[action])


def check_sums(problem, policy, oracle, rng):
    """Evaluation, moments, samples and the distribution agree on the mean of each sum."""
    exact, absolute_returns = np.array(oracle.evaluate(policy), float)
    evaluation = cf.evaluate(problem, policy)
    assert (
        abs([evaluation.value, *evaluation.achieved] - exact) <= ACCURACY * absolute_returns
    ).all()
    steps = STEPS if isinstance(problem.criterion, cf.Average) else None
    with warnings.catch_warnings(action="ignore", category=cf.StoppedWarning):
        sampled = cf.simulate(problem, policy, episodes=EPISODES, rng=rng, steps=steps, threads=1)
    if steps:
        problem = replace(problem, criterion=cf.FiniteHorizon(steps))
        evaluation = cf.evaluate(problem, policy)
    for signal, estimate in sampled.returns.items():
        mean, moments = evaluation.returns[signal], risk.moments(problem, policy, signal)
        if not math.isfinite(mean):
            assert_equal(moments.mean, mean)
            continue
        coefficients = np.ravel(oracle.tiny.get_coefficients(signal))
        max_abs_coefficient = abs(coefficients).max()
        tolerance = ACCURACY * max(max_abs_coefficient, abs(mean))
        assert abs(moments.mean - mean) <= tolerance, "the moments have another mean"
        samples = estimate.samples * (steps or 1)
        # A rare event that is sampled, or that is not, makes one of these too small.
        error = max(moments.std, samples.std()) / math.sqrt(EPISODES)
        if not sampled.truncated.any():
            assert (
                abs(samples.mean() - mean) <= 6 * error + TRUNCATION_RTOL * max_abs_coefficient
            ), "the samples are off"
        if signal == "reward" and _is_distribution_tractable(
            problem.criterion, coefficients, moments
        ):
            low, high = (
                risk.distribution(
                    problem, policy, signal, rounding=rounding, unit=max_abs_coefficient / 4 or 1
                ).mean
                for rounding in ("down", "up")
            )
            assert low - tolerance <= mean <= high + tolerance, "the distribution has another mean"
            if getattr(problem.criterion, "discount", 1) == 1:  # the coefficients are integers
                assert high - low <= tolerance, "the distribution is not exact"


def _is_distribution_tractable(criterion, coefficients, moments):
    """Whether the sum's distribution is offered, and has few steps or levels."""
    if isinstance(criterion, cf.Total):
        return (
            coefficients.min() * coefficients.max() >= 0
            and moments.std <= 10 * abs(coefficients).max()
        )
    return isinstance(criterion, cf.FiniteHorizon) or criterion.discount <= 0.9


def check_readers(problem, oracle, _):
    with warnings.catch_warnings(action="ignore", category=cf.StoppedWarning):
        solution, rng = cf.solve(problem), np.random.default_rng(0)
    check_copies(solution)
    if solution.conflict is not None:
        policy = solution.conflict.policy
    else:
        policy = None if math.isnan(solution.value) else solution.policy
    if policy is not None:
        assert len(policy.to_frame())
        assert type(policy).__name__ in policy._repr_html_()
        check_agent(problem, policy, oracle.tiny, rng)
        check_sums(problem, policy, oracle, rng)
    return solution.status
