"""A random model with a policy of every kind, and their returns by dense linear algebra."""

from functools import cache

import numpy as np

import cmdpfast as cf

STATES, ACTIONS, STEPS = 5, 2, 4
RNG = np.random.default_rng(5)
UNSAFE = np.arange(STATES) == 2
INITIAL = np.array([0.5, 0.3, 0.2, 0, 0])
REWARD = RNG.normal(1, 1, (STATES, ACTIONS, STATES))
COST = RNG.random((STATES, ACTIONS))
PRICE = RNG.random((STEPS, STATES, ACTIONS, STATES))
FINAL = RNG.normal(3, 1, STATES)
TRANSITIONS = RNG.dirichlet(np.ones(STATES), (STATES, ACTIONS))
# The pairs are given in this order, so that a result in any other is caught.
ORDER = RNG.permutation(STATES * ACTIONS)

CRITERIA = {
    "discounted": cf.Discounted(0.8),
    "total": cf.Total(),
    "average": cf.Average(),
    "finite": cf.FiniteHorizon(STEPS, discount=0.9, final={"reward": FINAL}),
}
KINDS = ["stationary", "mixed", "two-phase", "flagged", "nested"]
CASES = [(name, kind) for name in CRITERIA for kind in KINDS]
CASES += [("finite", "timed"), ("finite", "flagged timed")]


def to_pair_order(values):
    """(states, actions, ...) as (pairs, ...)."""
    return values.reshape(STATES * ACTIONS, *values.shape[2:])[ORDER]


def get_terminal_mask(name):
    """The last state is terminal, except for the average, which would then be zero."""
    return (np.arange(STATES) == STATES - 1) & (name != "average")


@cache
def build_problem(name):
    signals = {
        "reward": cf.per_outcome(to_pair_order(REWARD)),
        "cost": to_pair_order(COST),
        "price": cf.per_step([cf.per_outcome(to_pair_order(price)) for price in PRICE]),
    }
    model = cf.Model.from_pairs(
        to_pair_order(TRANSITIONS),
        state=ORDER // ACTIONS,
        action=ORDER % ACTIONS,
        signals=signals,
        initial=INITIAL,
        terminal=get_terminal_mask(name),
    )
    limits = [cf.Expected("cost", at_most=100)]
    if name in ("total", "finite"):
        limits.append(cf.Reach(UNSAFE, at_most=1))
    if name == "finite":
        limits += [cf.Expected("price", at_most=100), cf.Expected("price", step=2, at_most=100)]
    return cf.Problem(model, CRITERIA[name], maximize="reward", subject_to=limits)


def build_policy(model, kind, seed=0):
    """A policy, and its parts for `compute_returns`: (weight, act, flagged).

    `act[step, memory, state, action, next memory]` is a probability. A flagged policy's memory is
    set by entering the unsafe set.
    """
    rng = np.random.default_rng(seed)
    if kind in ("mixed", "nested"):
        kinds = ["stationary"] * 2 if kind == "mixed" else ["flagged", "mixed", "two-phase"]
        weights = rng.dirichlet(np.full(len(kinds), 5))
        built = [build_policy(model, each, seed + k + 1) for k, each in enumerate(kinds)]
        parts = [
            (weight * inner_weight, *rest)
            for weight, (_, inner) in zip(weights, built, strict=True)
            for inner_weight, *rest in inner
        ]
        return cf.MixedPolicy(weights, [each for each, _ in built]), parts
    tables = rng.dirichlet(np.full(ACTIONS, 0.4), (STEPS, 2, STATES))
    if "timed" not in kind:
        tables[:] = tables[0]
    act = np.einsum("tmsa,mn->tmsan", tables, np.eye(2))
    first, second = map(to_pair_order, tables[0])
    if kind == "stationary":
        built = cf.Policy(model, first)
    elif kind == "timed":
        built = cf.TimedPolicy(model, [to_pair_order(table) for table in tables[:, 0]])
    elif kind == "two-phase":
        switch = np.array([0.3, 0, 1, 0.6, 0.5])
        built = cf.TwoPhasePolicy(model, first, switch, cf.Policy(model, second))
        switch[model.terminal] = 0
        act[:, 0, ..., 0] *= 1 - switch[:, None]
        act[:, 0, ..., 1] = switch[:, None] * tables[:, 1]
    else:
        copies = cf.Model.from_arrays(
            np.eye(2 * STATES)[:, None].repeat(ACTIONS, 1),
            order="state-action-next",
            signals={},
            initial=0,
        )
        # The inner policy counts a state's actions in the order in which the model lists them.
        listed = tables.reshape(STEPS, 2, -1)[..., ORDER[model.state.argsort(kind="stable")]]
        listed = listed.reshape(STEPS, -1)
        inner = cf.TimedPolicy(copies, listed) if "timed" in kind else cf.Policy(copies, listed[0])
        built = cf.FlaggedPolicy(model, [UNSAFE], inner)
    return built, [(1.0, act, "flagged" in kind)]


def compute_returns(name, parts, initial=INITIAL):
    """The objective and each constraint of `build_problem(name)`, and the occupancy."""
    results = [
        (weight, *_compute_component_returns(name, act, flagged, initial))
        for weight, act, flagged in parts
    ]
    return tuple(sum(result[0] * result[k] for result in results) for k in (1, 2))


def _compute_component_returns(name, act, flagged, initial):
    terminal = get_terminal_mask(name)
    transitions = np.where(terminal[:, None, None], np.eye(STATES)[:, None], TRANSITIONS)
    # remember[memory, next state, next memory]
    memory_update = np.eye(2)[np.arange(2)[:, None] | (UNSAFE & flagged)]
    start = np.einsum("s,sm->ms", initial, memory_update[0]).ravel()
    chains = np.einsum("tmsan,saz,nzk->tmskz", act, transitions, memory_update).reshape(
        STEPS, len(start), -1
    )
    chain, eye, nonterminal = chains[0], np.eye(len(start)), np.tile(~terminal, 2)
    safe = np.tile(~UNSAFE, 2)
    reward, cost = (
        (transitions * REWARD).sum(axis=2) * ~terminal[:, None],
        COST * ~terminal[:, None],
    )

    def to_pair_occupancy(state_occupancy, step=0):
        return np.einsum("ms,msan->sa", state_occupancy.reshape(2, STATES), act[step])

    if name == "finite":
        mass, safe_mass, step_occupancies = start, start * safe, []
        for step in range(STEPS):
            step_occupancies.append(to_pair_occupancy(mass, step))
            mass, safe_mass = mass @ chains[step], safe_mass @ chains[step] * safe
        prices = (transitions * PRICE).sum(axis=3) * ~terminal[:, None]
        occupancy = np.array(step_occupancies) * 0.9 ** np.arange(STEPS)[:, None, None]
        final = 0.9**STEPS * mass @ np.tile(FINAL, 2)
        returns = [
            (occupancy * reward).sum() + final,
            (occupancy * cost).sum(),
            1 - safe_mass.sum(),
        ]
        returns += [(occupancy * prices).sum(), (step_occupancies[2] * prices[2]).sum()]
        return np.array(returns), np.array([to_pair_order(each) for each in occupancy])
    if name == "discounted":
        occupancy = to_pair_occupancy(start @ np.linalg.inv(eye - 0.8 * chain))
    elif name == "average":
        occupancy = to_pair_occupancy(start @ np.linalg.matrix_power(chain, 2**12))
    else:
        occupancy = to_pair_occupancy(
            start @ np.linalg.inv(eye - chain * nonterminal[:, None]) * nonterminal
        )
    returns = [(occupancy * reward).sum(), (occupancy * cost).sum()]
    if name == "total":
        returns.append(start @ np.linalg.inv(eye - chain * (nonterminal & safe)[:, None]) @ ~safe)
    return np.array(returns), to_pair_order(occupancy)
