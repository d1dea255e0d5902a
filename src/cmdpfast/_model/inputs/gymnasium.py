"""Read the transition table of a tabular Gymnasium environment."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cmdpfast._core.array_types import BoolArray
from cmdpfast._core.array_validation import to_real_array
from cmdpfast._model.inputs.distributions import parse_initial_weights
from cmdpfast._model.inputs.layout import RawModel
from cmdpfast._model.inputs.matrices import Matrix
from cmdpfast._model.inputs.names import Names, parse_names, parse_sets
from cmdpfast._model.inputs.signals import prepend_reward
from cmdpfast._model.signals import Outcome, PerOutcome

# Gymnasium's classes whose `step` and `reset` leave actions, states and rewards unchanged.
WRAPPER_NAMES = "Autoreset|HumanRendering|OrderEnforcing|PassiveEnvChecker|RecordEpisodeStatistics"
WRAPPER_NAMES += "|RecordVideo|RenderCollection|TimeLimit|Wrapper"
TRANSPARENT_WRAPPERS = re.compile(rf"(gym|gymnasium)\.(.*\.)?({WRAPPER_NAMES})")
TOY_TEXT_PACKAGES = "gymnasium.envs.toy_text.", "gym.envs.toy_text."
ENTRY_FORMAT = "(probability, next_state, reward, terminated)"
type OutcomeFunctions = Mapping[str, Callable[[Outcome], float]] | None


def convert_environment(env: Any, signals: OutcomeFunctions, initial: Any, sets: Any) -> RawModel:
    _check_overrides(env, has_initial=initial is not None)
    env = getattr(env, "unwrapped", env)
    table = getattr(env, "P", env)
    if not isinstance(table, Mapping | list | tuple) or not table:
        hint = f"pass a tabular environment, whose P[state][action] lists {ENTRY_FORMAT}"
        raise TypeError(f"{type(env).__name__} has no transition table; {hint}, or P itself")
    by_state = dict(_iter_items(table, "P"))
    numbered = by_state.keys() == set(range(len(by_state)))
    names = parse_names(len(by_state), None if numbered else list(by_state), None)
    initial = getattr(env, "initial_state_distrib", None) if initial is None else initial
    initial = parse_initial_weights(initial, names)

    states, actions, starts, successors = [], [], [0], []
    fields: list[Any] = []  # flat, since an object for each outcome slows garbage collection
    for index in range(names.states):
        state = names.get_state_id(index)
        for action, outcomes in _iter_items(by_state[state], f"P[{state!r}]"):
            try:
                for probability, successor, reward, terminated in outcomes:
                    fields += state, action, probability, successor, reward, bool(terminated)
                    successors.append(names.get_state_index(successor))
            except (TypeError, ValueError) as error:
                cause = f"P is invalid for state {state!r}, action {action!r} ({error})"
                hint = f"it must list {ENTRY_FORMAT}, with next states that are in P"
                raise ValueError(f"{cause}; {hint}") from error
            states.append(index)
            actions.append(action)
            starts.append(len(successors))
    width = len(Outcome._fields)
    columns = {name: fields[index::width] for index, name in enumerate(Outcome._fields)}

    values = prepend_reward(PerOutcome(columns["reward"]), signals)
    for name, function in (signals or {}).items():
        if not callable(function):
            example = "lambda outcome: outcome.next_state == 5"
            raise TypeError(f"signal {name!r} must be a function of an outcome, such as {example}")
        values[name] = PerOutcome(list(map(function, map(Outcome, *columns.values(), strict=True))))
    probabilities = to_real_array(columns["probability"], "P's probabilities")
    shape = len(states), names.states
    matrix = Matrix(shape, np.array(starts), np.array(successors, np.intp), probabilities)
    raw = RawModel(matrix, states, actions, values, names, initial, sets=parse_sets(sets, names))
    return _add_terminal_states(raw, np.array(columns["terminated"], np.bool_))


def _add_terminal_states(raw: RawModel, terminated: BoolArray) -> RawModel:
    """Lead each `terminated` outcome to a terminal state or copy, as `from_gymnasium` describes."""
    matrix, names, labels = raw.matrix, raw.names, raw.names.state_labels
    possible = matrix.values != 0
    nonterminal = raw.initial > 0
    nonterminal[matrix.columns[possible & ~terminated]] = True
    redirected = possible & terminated & nonterminal[matrix.columns]
    originals, copy_indices = np.unique(matrix.columns[redirected], return_inverse=True)
    state_count = names.states + len(originals)
    successors = matrix.columns.copy()
    successors[redirected] = names.states + copy_indices
    if labels is not None:
        tag = "terminated"
        while any(names.is_label((tag, labels[state])) for state in originals):
            tag += "_"
        labels = (*labels, *((tag, labels[state]) for state in originals))
    matrix = replace(matrix, shape=(matrix.shape[0], state_count), columns=successors)
    names = Names(state_count, labels, twins=tuple(originals.tolist()))
    initial = np.pad(raw.initial, (0, len(originals)))
    terminal = np.bincount(successors[possible & terminated], minlength=state_count) > 0
    sets = {name: np.append(mask, mask[originals]) for name, mask in raw.sets.items()}
    return RawModel(matrix, raw.state, raw.action, raw.signals, names, initial, terminal, sets)


def _iter_items(table: Any, description: str) -> Iterable[tuple[Any, Any]]:
    if not isinstance(table, Mapping | Sequence):
        raise TypeError(f"{description} must be a dict or a list, not {table!r}")
    return table.items() if isinstance(table, Mapping) else enumerate(table)


def _check_overrides(env: Any, has_initial: bool) -> None:
    """Reject an environment whose `step` or `reset` may depart from its tables."""
    if override := _find_override(env, "step", "P"):
        cause = f"{override} overrides step but inherits the transition table P, which does not"
        cause += " show whether it changes rewards or actions or observations"
        hint = "pass env.unwrapped (for a subclass, its P with initial=), and any new reward"
        raise ValueError(f"{cause}; if P is still correct, {hint} in signals=")
    if not has_initial and (override := _find_override(env, "reset", "initial_state_distrib")):
        cause = f"{override} overrides reset, so episodes may not start from initial_state_distrib"
        raise ValueError(f"{cause}; pass the initial state or distribution as initial=")
    env = getattr(env, "unwrapped", env)
    is_fickle = getattr(env, "fickle_passenger", False) and getattr(env, "fickle_probability", 1)
    if is_fickle and _is_toy_text(env):
        raise ValueError("Taxi's P does not model fickle_passenger=True; set it to False")


def _find_override(env: Any, method: str, table: str) -> str | None:
    """The wrapper, or the toy-text subclass, that replaces `method` but does not define `table`."""
    while env is not getattr(env, "unwrapped", env):
        owners = [f"{c.__module__}.{c.__name__}" for c in type(env).__mro__ if method in vars(c)]
        if method in vars(env) or (owners and not TRANSPARENT_WRAPPERS.fullmatch(owners[0])):
            return f"the wrapper {type(env).__name__}"
        env = getattr(env, "env", env.unwrapped)
    if _is_toy_text(env):
        overridden = method in vars(env)
        for attributes in map(vars, type(env).__mro__):
            if table in (*attributes, *attributes.get("__static_attributes__", ())):
                return type(env).__name__ if overridden else None
            overridden |= method in attributes
    return None


def _is_toy_text(env: Any) -> bool:
    return any(base.__module__.startswith(TOY_TEXT_PACKAGES) for base in type(env).__mro__)
