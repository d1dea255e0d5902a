"""Problems with real-valued costs, and checks of their solutions against the history tree."""

import copy
from collections import defaultdict

import numpy as np

import cmdpfast as cf
from cmdpfast import risk
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._policies.policy import flatten_policy
from cmdpfast._transforms.reach_flags import FlagProduct
from histories import HistoryTree, draw_measure, draw_model_spec


def draw_problem(seed, kinds=("cvar", "cvar", "chance", "spectral")):
    """A problem with real costs of either sign, whose risks share one signal; and its tree."""
    rng = np.random.default_rng(seed)
    min_cost, is_discounted = -(rng.random() < 0.3), rng.random() < 0.5

    def draw_signals(rng):
        cost, wear = rng.integers(min_cost, 4, 2) * rng.random(2)
        return {"reward": rng.integers(1, 10), "cost": cost, "wear": wear}

    spec = draw_model_spec(rng, draw_signals, 3 + is_discounted, acyclic=is_discounted)
    if is_discounted:
        criterion = cf.Discounted(rng.choice([0.3, 0.7, 0.9]))
        tree = HistoryTree(spec, 10, criterion.discount)
    else:
        steps, discount = rng.integers(2, 4), rng.choice([1, 1, 0.8])
        final = {"cost": rng.random(3), "reward": rng.random(3)} if rng.random() < 0.3 else None
        criterion = cf.FiniteHorizon(steps, discount, final)
        tree = HistoryTree(spec, steps, discount, final)
    tree.gridded = True
    is_objective = rng.random() < 0.3
    measure = draw_measure(rng, tree, ["cost"], not is_objective, kinds)
    extra = [("expected", "wear"), ("reach", "cost")][: 2 - is_discounted]
    constraints = [
        draw_measure(rng, tree, [signal], True, [kind])
        for kind, signal in extra
        if rng.random() < 0.3
    ]
    if is_objective:
        arguments = {rng.choice(["maximize", "minimize"]): measure, "subject_to": constraints}
    else:
        arguments = {"maximize": "reward", "subject_to": [measure, *constraints]}
    return cf.Problem(spec.build_model(), criterion, **arguments), tree


def enumerate_sums(tree, policy):
    """Each signal's exact distribution, from running the policy's agents down every path."""
    atoms = defaultdict(list)

    def follow_paths(agent, state, step, probability, sums):
        if step == tree.steps or state in tree.spec.terminal:
            for name, total in sums.items():
                final = np.zeros(len(tree.spec.initial)) + tree.final.get(name, 0)
                atoms[name].append((total + tree.discount**tree.steps * final[state], probability))
            return
        for mass, successor, signals in tree.spec.pairs[agent.act(state)][1]:
            child = copy.copy(agent)
            child.observe(signals)
            added = {name: sums[name] + tree.discount**step * signals[name] for name in sums}
            follow_paths(child, successor, step + 1, probability * mass, added)

    for weight, component, sets in flatten_policy(policy):
        whole = FlagProduct(policy.model, sets).lift_policy(component)
        for state in np.flatnonzero(tree.spec.initial):
            start = dict.fromkeys(["reward", "cost", "wear"], 0.0)
            follow_paths(whole.start(0), state, 0, weight * tree.spec.initial[state], start)
    return {name: risk.Distribution(*np.array(pairs).T) for name, pairs in atoms.items()}


def assert_encloses(bracket, value):
    assert bracket[0] - 1e-9 <= value <= bracket[1] + 1e-9


def assert_solves_history_tree(problem, tree, rtol=1e-3):
    solution, optimum = cf.solve(problem, rtol=rtol), tree.compute_optimum(problem)
    assert solution.status == ("infeasible" if optimum is None else "optimal")
    assert cf.verify(solution).faults == ()
    if optimum is None:
        return
    assert_encloses(sorted([solution.value, solution.bound]), optimum)
    if not has_interval_policy(solution.policy):
        return
    is_almost_sure = [
        isinstance(limit, cf.AlmostSure) or (isinstance(limit, cf.Chance) and limit.at_most == 0)
        for limit in problem.subject_to
    ]
    assert np.isnan(solution.multipliers).tolist() == is_almost_sure
    assert not np.isinf(solution.multipliers).any()
    assert_brackets_enclose_paths(solution, tree)


def assert_brackets_enclose_paths(solution, tree):
    problem, sums = solution.problem, enumerate_sums(tree, solution.policy)
    for k, (measure, bracket) in enumerate(zip(problem._measures, solution.brackets, strict=True)):
        if k in problem._risks:
            assert_encloses(
                bracket, sums[measure.signal]._compute_risk(measure, problem._get_tail_sign(k))
            )
        elif not isinstance(measure, cf.Reach):
            assert_encloses(bracket, sums[measure.signal].mean)


def build_machine(state_count=30):
    """A wearing machine: run, service or replace. The decision alone fixes what is spent."""
    state, action = np.divmod(np.arange(3 * state_count), 3)
    start, age = np.choose(action, [state, state // 2, 0 * state]), state / state_count
    transitions = np.zeros((len(state), state_count))
    for wear, probability in (0, 0.5), (2, 0.3), (5, 0.2):
        transitions[np.arange(len(state)), np.minimum(start + wear, state_count - 1)] += probability
    signals = {
        "profit": (action == 0) * (1 - age**2),
        "spend": np.array([0, 0.7, np.pi / 2])[action] * (1 + age),
        "cost": np.choose(action, [age, 0.7, np.pi / 2]),
    }
    initial = np.full(state_count, 1 / state_count)
    return cf.Model.from_pairs(
        transitions, state=state, action=action, signals=signals, initial=initial
    )


def build_problem(criterion, *limits):
    return cf.Problem(build_machine(), criterion, maximize="profit", subject_to=limits)


DISCOUNTED = cf.Discounted(0.85)
