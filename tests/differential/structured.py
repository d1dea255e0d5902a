"""Problems of 100 to 5,000 states on which some policies take exponentially long.

Values are compared with detailed balance, SciPy's value iteration and known policies. Policies
under `Average` are also simulated for their mixing time.
"""

import math
from functools import partial

import numpy as np

import cmdpfast as cf
import slow_chains
import textbook
from differential.strata import Stratum
from guarantees import ROUNDING

MIN_STATES, MAX_STATES = 100, 5_000
VALUE_ITERATION_SWEEPS = 300
MAX_SIMULATED_STEPS, MIN_EPISODES, MAX_EPISODES = 4e7, 8, 200
MAX_MIXING_TIME = 1e13
"""Where every metastable set can be left at will, no optimum should take longer."""


def draw_state_count(rng):
    return round(math.exp(rng.uniform(math.log(MIN_STATES), math.log(MAX_STATES))))


def shuffle_sometimes(model, rng):
    return slow_chains.shuffle_states(model, rng) if rng.random() < 0.3 else model


def solve_and_verify(problem, feasible_value):
    """Solve a maximisation in which some feasible policy is known to earn `feasible_value`."""
    solution = cf.solve(problem)
    report = cf.verify(solution)
    assert report, report.faults
    assert solution.status in ("optimal", "stopped"), f"it is {solution.status}"
    assert solution.bound >= feasible_value - ROUNDING * abs(feasible_value), "the bound is too low"
    return solution


def check_by_simulation(solution, seed):
    """Runs as long as the mixing time attain the returns, if they are short enough to simulate."""
    problem, steps = solution.problem, solution.mixing_time
    if not steps * MIN_EPISODES <= MAX_SIMULATED_STEPS:
        return
    episodes = min(int(MAX_SIMULATED_STEPS / steps), MAX_EPISODES)
    means, errors = slow_chains.simulate_averages(
        problem, solution.policy, int(steps), episodes, seed
    )
    coefficients = np.abs(
        [problem.model.signals[name] for name in ("reward", "cost")[: len(means)]]
    )
    # An outcome that no episode shows may still have a probability of a few over their number.
    unsampled_tolerance = 8 / episodes * np.where(errors > 0, 0, coefficients.max(axis=1))
    tolerances = 0.02 * coefficients @ solution.occupancy + 8 * errors + unsampled_tolerance
    expected = np.append(solution.value, solution.achieved)
    assert (np.abs(means - expected) <= tolerances).all(), f"runs earn {means}, not {expected}"


def iterate_values(model):
    """A lower bound on the best total, where a policy may stop collecting at any time."""
    dynamics, reward = model._dynamics, model._signals["reward"].expected
    values = np.where(model.terminal, 0.0, -1.0)
    for _ in range(VALUE_ITERATION_SWEEPS):
        values = np.maximum.reduceat(reward + dynamics.matrix @ values, dynamics.state_ptr[:-1])
    return model.initial @ values


def draw_lake(rng, hole_reward=0.0):
    side, slip = math.isqrt(draw_state_count(rng)), rng.choice([0.1, 0.2, 0.4, 2 / 3])
    density = rng.uniform(0.02, 0.2)
    return slow_chains.build_lake(side, rng.integers(2**32), density, slip, hole_reward)


def run_lake_case(hole_reward, seed):
    rng = np.random.default_rng(seed)
    model = shuffle_sometimes(draw_lake(rng, hole_reward), rng)
    problem = cf.Problem(model, cf.Total(must_end=bool(rng.integers(2))), maximize="reward")
    solution = solve_and_verify(problem, iterate_values(model))
    assert not solution.value > 1 + ROUNDING, "a probability exceeds 1"
    return solution.status


def run_constrained_lake_case(seed):
    """The budget on steps lies between those of the best policy and of the quickest."""
    rng = np.random.default_rng(seed)
    model = shuffle_sometimes(draw_lake(rng), rng)
    build_problem = partial(cf.Problem, model, cf.Total(must_end=True))
    best, min_steps_solution = (
        cf.solve(build_problem(maximize="reward")),
        cf.solve(build_problem(minimize="cost")),
    )
    if best.status != "optimal":
        return best.status
    ends = [cf.evaluate(best.problem, each.policy).returns for each in (best, min_steps_solution)]
    fraction = rng.uniform(0.05, 1)
    reward, cost = (fraction * ends[0][k] + (1 - fraction) * ends[1][k] for k in ("reward", "cost"))
    budgets = [cf.Expected("cost", at_most=cost)]
    return solve_and_verify(build_problem(maximize="reward", subject_to=budgets), reward).status


def run_average_lake_case(seed):
    rng = np.random.default_rng(seed)
    lake = draw_lake(rng)
    problem = cf.Problem(slow_chains.make_goal_recurrent(lake), cf.Average(), maximize="reward")
    solution = solve_and_verify(problem, iterate_values(lake))
    check_by_simulation(solution, seed)
    return solution.status


def run_ruin_case(seed):
    rng = np.random.default_rng(seed)
    model = textbook.build_ruin(draw_state_count(rng), rng.choice([0.4, 0.49, 0.5, 0.51, 0.6]))
    problem = cf.Problem(shuffle_sometimes(model, rng), cf.Total(), maximize="reward")
    return solve_and_verify(problem, iterate_values(model)).status


def draw_epidemic_rates(rng, state):
    return slow_chains.compute_infection_rates(state, state[-1], rng.uniform(0.3, 3))


def draw_queue_rates(rng, state):
    """A queue with several servers, and customers who may renege."""
    servers, reneging = rng.integers(1, len(state)), rng.choice([0, 0.1, 1])
    down = np.minimum(state, servers) + reneging * np.maximum(state - servers, 0)
    up = np.full(len(state), servers * rng.uniform(0.3, 1.5))
    return up / (up + down).max(), down / (up + down).max()


def draw_random_rates(rng, state):
    """A walk in a random environment, which has metastable sets of every depth."""
    return rng.uniform(0.05, 0.5, (2, len(state)))


def run_birth_death_case(draw_rates, seed):
    rng = np.random.default_rng(seed)
    state = np.arange(draw_state_count(rng))
    up, down = draw_rates(rng, state)
    reward = rng.choice([-1, 1]) * (1.0 + state) ** rng.choice([0.5, 1, 2])
    model = slow_chains.build_birth_death(up, down, reward, int(rng.choice(state[[0, -1]])))
    expected = slow_chains.compute_balance_distribution(up, down) @ reward
    problem = cf.Problem(shuffle_sometimes(model, rng), cf.Average(), maximize="reward")
    solution = solve_and_verify(problem, expected)
    assert abs(solution.value - expected) <= 1e-9 * abs(expected), f"the value is not {expected}"
    check_by_simulation(solution, seed)
    return solution.status


def draw_epidemic(rng):
    reproductions = rng.uniform(1.5, 3), rng.uniform(1.1, 1.5), rng.uniform(0.5, 0.9)
    return slow_chains.build_epidemic(draw_state_count(rng), reproductions, rng.random())


def draw_river(rng):
    state_count, progress = draw_state_count(rng), rng.uniform(0.2, 0.6)
    initial = int(rng.choice([0, state_count // 2, state_count - 1]))
    return slow_chains.build_river(state_count, progress, progress * rng.uniform(0.1, 0.7), initial)


def draw_steered_grid(rng):
    side = math.isqrt(draw_state_count(rng))
    peaks = [(position, position, rng.uniform(0.3, 1)) for position in rng.random(3)]
    initial = int(rng.integers(side * side))
    return slow_chains.build_steered_grid(side, peaks, rng.uniform(0.05, 0.15), initial)


def run_metastable_case(draw_model, seed):
    """The budget is that of a mixture of the two policies that keep one action throughout."""
    rng = np.random.default_rng(seed)
    model = shuffle_sometimes(draw_model(rng), rng)
    build_problem = partial(cf.Problem, model, cf.Average(), maximize="reward")
    extremes = [
        cf.Policy.from_actions(model, [action] * model.n_states)
        for action in (0, model.action.max())
    ]
    fraction = rng.uniform(0.05, 0.95)
    known = cf.evaluate(build_problem(), cf.MixedPolicy([fraction, 1 - fraction], extremes)).returns
    budgets = [cf.Expected("cost", at_most=known["cost"])] * (rng.random() < 0.8)
    solution = solve_and_verify(build_problem(subject_to=budgets), known["reward"])
    if solution.status == "optimal":
        assert solution.mixing_time <= MAX_MIXING_TIME, "no run attains the returns"
        check_by_simulation(solution, seed)
    return solution.status


CASES = {
    "goal with ties": {
        "lake": partial(run_lake_case, 0.0),
        "lake, holes cost": partial(run_lake_case, -1.0),
        "lake, budget on steps": run_constrained_lake_case,
        "lake as an average": run_average_lake_case,
        "ruin": run_ruin_case,
    },
    "birth-death": {
        "infections": partial(run_birth_death_case, draw_epidemic_rates),
        "random rates": partial(run_birth_death_case, draw_random_rates),
        "queue": partial(run_birth_death_case, draw_queue_rates),
    },
    "metastable average": {
        "epidemic": partial(run_metastable_case, draw_epidemic),
        "river": partial(run_metastable_case, draw_river),
        "steered grid": partial(run_metastable_case, draw_steered_grid),
    },
}
STRATA = [
    Stratum(family, name, True, 1, attempt)
    for family, attempts in CASES.items()
    for name, attempt in attempts.items()
]
