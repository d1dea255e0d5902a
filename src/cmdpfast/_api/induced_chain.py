"""The Markov chain that a policy induces, as a model with one action."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from cmdpfast._backends.dynamics import gather_group_members
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, Int64Array
from cmdpfast._core.array_validation import compute_group_indices, compute_offsets
from cmdpfast._core.tolerances import TINY
from cmdpfast._model.inputs.signals import to_outcome_signal
from cmdpfast._model.model import Model
from cmdpfast._model.signals import Signal, per_outcome, per_step
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy, check_policy, flatten_policy
from cmdpfast._policies.running_cost import TabledPolicy
from cmdpfast._transforms.concatenation import concatenate_coefficients
from cmdpfast._transforms.policy_memory import expand_nodes, follow_rows, get_initial_memory
from cmdpfast._transforms.reach_flags import FlagProduct

MAX_CHAIN_STATES = 10_000_000  # with memory, each of which has a label


class ChainState(NamedTuple):
    """A state of an induced chain: the model's own, and the policy's memory."""

    state: Hashable
    memory: tuple[int, ...]


class Chain(NamedTuple):
    """Nodes, and their transitions grouped by node. A node with none is terminal."""

    states: AnyArray  # (nodes,) in the policy's model
    memory: Int64Array  # (nodes, width)
    initial: FloatArray
    widths: AnyArray  # (nodes,) the number of transitions
    successors: AnyArray  # (transitions,)
    probabilities: FloatArray  # or rates
    signals: dict[str, FloatArray]  # (transitions,) or (steps, transitions)


def build_induced_chain(policy: BasePolicy) -> Model:
    """The model, with the one action 0 in each state, that a policy induces.

    It has the signals and the sets of ``policy.model``, and each signal's sum has the distribution
    that it has under the policy.

    Parameters
    ----------
    policy : policy
        A `Policy` keeps the model's states. For any other, a state is a named tuple
        ``(state, memory)``, only reachable ones exist, and those at the horizon are terminal.

    Examples
    --------
    >>> from cmdpfast import gallery
    >>> chain = build_induced_chain(cf.solve(gallery.two_state()).policy)
    >>> chain.transitions.shape
    (2, 2)
    """
    check_policy(policy, None)
    policy.model._dynamics.check_expandable("build_induced_chain")
    model, components, chains = policy.model, flatten_policy(policy), []
    keeps_states = isinstance(policy, Policy) and not model._is_time_varying
    for index, (weight, component, sets) in enumerate(components):
        if model._exit_rates is not None:
            chain = _build_rate_chain(model, component, bool(sets))
        elif keeps_states:
            chain = _build_stationary_chain(model, component)
        else:
            chain = _search_nodes(FlagProduct(model, sets).model, component)
        flags, states = np.divmod(chain.states, model.n_states)
        columns = [np.full(len(states), index)] * (len(components) > 1) + [flags] * bool(sets)
        memory = np.column_stack([*columns, chain.memory])
        chains.append(chain._replace(states=states, memory=memory, initial=weight * chain.initial))
    chain = _concatenate_chains(chains)
    return _build_model(model, chain, keeps_states and len(chain.states) == model.n_states)


def _build_stationary_chain(model: Model, policy: BasePolicy) -> Chain:
    states = np.arange(model.n_states)
    memory = np.zeros((len(states), 0), np.int64)
    sources, entries, probabilities, _ = expand_nodes(model, policy, 0, states, memory)
    widths, successors = np.bincount(sources), model._dynamics.successors[entries]
    signals = _gather_signals(model, entries, None)
    return Chain(states, memory, model.initial, widths, successors, probabilities, signals)


def _build_rate_chain(model: Model, policy: BasePolicy, has_flags: bool) -> Chain:
    """The holding time depends on the action, so a node is a row, and draws the next at a jump."""
    if has_flags or not isinstance(policy, Policy):
        raise TypeError("a chain from a model from rates requires a Policy, or a mixture of them")
    dynamics, holding_times, rows = (
        model._dynamics,
        model._holding_times,
        np.flatnonzero(policy._rows),
    )
    assert holding_times is not None
    states, weights = dynamics.row_to_state[rows], policy._rows[rows]
    memory = (rows - dynamics.state_ptr[states])[:, None]
    jumps = follow_rows(model, 0, np.arange(len(rows)), rows, 1 / holding_times[rows], memory)
    state_ptr = rows.searchsorted(dynamics.state_ptr)
    ptr, successors = gather_group_members(state_ptr, dynamics.successors[jumps.entries])
    jump_indices = compute_group_indices(ptr)
    sources, rates = (
        jumps.sources[jump_indices],
        jumps.probabilities[jump_indices] * weights[successors],
    )
    signals = _gather_signals(model, jumps.entries[jump_indices], None)
    for name, signal in model._signals.items():
        if signal.outcomes is None:
            signals[name] = signals[name] / holding_times[rows[sources]]
    initial = model.initial[states] * weights
    return Chain(states, memory, initial, np.bincount(sources), successors, rates, signals)


def _search_nodes(model: Model, policy: BasePolicy) -> Chain:
    """Breadth-first search. A node is its state, any step of the model, and memory."""
    is_timed = isinstance(policy, TimedPolicy) or (
        isinstance(policy, TabledPolicy) and not policy._tail
    )
    clock_width = int(model._is_time_varying and not is_timed)
    starts = np.flatnonzero(model.initial)
    if isinstance(policy, Policy) and not clock_width:  # a long chain has too many layers
        starts = _list_reached_states(_build_stationary_chain(model, policy))
    first_memory = np.array((0,) * clock_width + get_initial_memory(policy), np.int64)
    node_to_index: dict[bytes, int] = {}
    _, frontier = _index_nodes(
        np.column_stack([starts, np.tile(first_memory, (len(starts), 1))]), node_to_index
    )
    layers, step = [], 0
    while len(frontier):
        nodes = frontier
        is_open = ~model.terminal[nodes[:, 0]] & (step != model._transition_steps)
        stage = min(step, (model._transition_steps or step + 1) - 1)
        states, memory = nodes[is_open, 0], nodes[is_open, 1 + clock_width :]
        sources, entries, probabilities, next_memory = expand_nodes(
            model, policy, stage, states, memory
        )
        clock = np.full((len(entries), clock_width), step + 1)
        next_nodes = np.column_stack(
            [model._get_dynamics(stage).successors[entries], clock, next_memory]
        )
        successors, frontier = _index_nodes(next_nodes, node_to_index)
        widths = np.bincount(np.flatnonzero(is_open)[sources], minlength=len(nodes))
        signals = _gather_signals(model, entries, stage if is_timed or clock_width else None)
        initial = model.initial[nodes[:, 0]] * (step == 0)
        layers.append(
            Chain(nodes[:, 0], nodes[:, 1:], initial, widths, successors, probabilities, signals)
        )
        step += 1
    return _concatenate_chains(layers, renumber=False)


def _list_reached_states(chain: Chain) -> AnyArray:
    """In breadth-first order, from an extra node that leads to the start states."""
    count, successors = (
        len(chain.states),
        np.append(chain.successors, np.flatnonzero(chain.initial)),
    )
    ptr = np.append(compute_offsets(chain.widths), len(successors))
    graph = sp.csr_array((np.ones(len(successors)), successors, ptr), shape=(count + 1,) * 2)
    return breadth_first_order(graph, count, return_predecessors=False)[1:]


def _index_nodes(nodes: Int64Array, node_to_index: dict[bytes, int]) -> tuple[AnyArray, Int64Array]:
    """The index of each row of `nodes`, and the distinct rows that are new to `node_to_index`."""
    nodes, known_count = np.ascontiguousarray(nodes, np.int64), len(node_to_index)
    keys = nodes.view(f"V{nodes.itemsize * nodes.shape[1]}").ravel().tolist()
    indices = np.array(
        [node_to_index.setdefault(key, len(node_to_index)) for key in keys], np.int64
    )
    if len(node_to_index) > MAX_CHAIN_STATES:
        hint = "use cf.evaluate, cf.simulate or cf.risk on the policy itself"
        raise ValueError(f"the induced chain has over {MAX_CHAIN_STATES:,} states; {hint}")
    is_new = indices >= known_count
    new_nodes = np.empty((len(node_to_index) - known_count, nodes.shape[1]), np.int64)
    new_nodes[indices[is_new] - known_count] = nodes[is_new]
    return indices, new_nodes


def _gather_signals(model: Model, entries: AnyArray, step: int | None) -> dict[str, FloatArray]:
    """Each signal at `entries` of one step, unless it has no such step; or of every step."""
    rows, signals = model._get_dynamics(step or 0).row_ptr.searchsorted(entries, "right") - 1, {}
    for name, signal in model._signals.items():
        if not len(entries) and step is not None:
            signals[name] = np.zeros(0)
        elif step is None or signal.expected.ndim == 1 or step < len(signal.expected):
            values = signal.raw_values if step is None else signal.get_raw_values(step)
            signals[name] = values[..., rows if signal.outcomes is None else entries]
    return signals


def _concatenate_chains(chains: list[Chain], renumber: bool = True) -> Chain:
    """Pad the memory with zeros. With `renumber`, each part's successors are its own nodes."""
    width = max(chain.memory.shape[1] for chain in chains)
    offsets = compute_offsets(np.array([len(chain.states) for chain in chains])) * renumber
    parts = [
        chain._replace(
            memory=np.pad(chain.memory, ((0, 0), (0, width - chain.memory.shape[1]))),
            successors=chain.successors + offset,
        )
        for chain, offset in zip(chains, offsets, strict=False)
    ]
    *columns, signal_parts = zip(*parts, strict=True)
    states, memory, initial, widths, successors, probabilities = map(np.concatenate, columns)
    names = [name for name in signal_parts[0] if all(name in part for part in signal_parts)]
    signals = {
        name: concatenate_coefficients([part[name] for part in signal_parts]) for name in names
    }
    return Chain(states, memory, initial, widths, successors, probabilities, signals)


def _build_model(model: Model, chain: Chain, keeps_states: bool) -> Model:
    count, starts = len(chain.states), compute_offsets(chain.widths)
    arrays = chain.probabilities.clip(TINY), chain.successors, starts
    matrix = sp.csr_array(arrays, shape=(count, count))
    sets = {name: model._names.include_terminal_copies(mask) for name, mask in model.sets.items()}
    terminal: BoolArray = model.terminal[chain.states] | (chain.widths == 0)
    arguments: dict[str, Any] = {
        "state": np.arange(count),
        "action": np.zeros(count, np.int64),
        "signals": dict(_iter_signals(model, chain, starts)),
        "initial": chain.initial,
        "terminal": terminal,
        "sets": {name: mask[chain.states] for name, mask in sets.items()},
    }
    if not keeps_states:
        ids = map(model._get_state_id, chain.states.tolist())
        arguments["state_labels"] = map(
            ChainState, ids, map(tuple, chain.memory.tolist()), strict=True
        )
    result = (Model.from_pairs if model._exit_rates is None else Model.from_rates)(
        matrix, **arguments
    )
    return (
        replace(result, _names=replace(model._names, action_labels=None))
        if keeps_states
        else result
    )


def _iter_signals(model: Model, chain: Chain, starts: AnyArray) -> Iterator[tuple[str, Signal]]:
    for name, values in chain.signals.items():
        if values.ndim == 2:
            yield name, per_step([to_outcome_signal(by_step, starts) for by_step in values])
        elif model._exit_rates is not None and model._signals[name].outcomes is not None:
            yield name, per_outcome(values)  # a signal by pair would accrue over time
        else:
            yield name, to_outcome_signal(values, starts)
