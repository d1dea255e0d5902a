"""The arrays common to all model checkers' formats, and their conversion to a `Model`."""

import os
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._core.atomic_write import PathLike
from cmdpfast._io.formats.source import FormatError
from cmdpfast._model.inputs.layout import RawModel
from cmdpfast._model.inputs.matrices import Matrix, check_count
from cmdpfast._model.inputs.names import parse_names
from cmdpfast._model.model import Model
from cmdpfast._model.signals import PerOutcome, Signal

type RewardLevel = Literal["states", "choices", "branches"]
type Reward = dict[RewardLevel, FloatArray]  # a transition's reward is their sum

UNSUPPORTED_MODEL_TYPES = {
    "a continuous-time model": ("ctmc", "ctmdp", "stochastic"),
    "a Markov automaton": ("ma", "markov automaton", "urgent-stochastic"),
    "a POMDP": ("pomdp",),
    "a model with intervals": ("imdp", "idtmc"),
    "a timed automaton": ("pta", "popta"),
    "a game": ("smg", "csg"),
}
MAX_SORTED_NAMES = 1000  # the topological sort allocates an adjacency matrix of this size squared


def check_model_type(model_type: str, location: str) -> None:
    if (tag := model_type.lower()) not in ("mdp", "dtmc"):
        matches = (text for text, tags in UNSUPPORTED_MODEL_TYPES.items() if tag in tags)
        description = next(matches, f"{model_type[:40]!r}")
        hint = "only MDPs and DTMCs with point-valued probabilities are supported"
        raise FormatError(f"{location}: unsupported model type ({description}); {hint}")


def complete_reward_names(names: list[str]) -> list[str]:
    """Replace a single empty name by "reward", and several by "reward<position>"."""
    is_numbered = names.count("") > 1 or "reward" in names
    known, completed = set(names), []
    for position, name in enumerate(names, 1):
        default = f"reward{position}" if is_numbered else "reward"
        while default in known:
            default += "_"
        completed.append(name or default)
    return completed


@dataclass
class ModelArrays:
    """A model in CSR form, whose offsets and successors are already checked to be in range."""

    state_ptr: NDArray[Any]  # (states + 1,)
    row_ptr: NDArray[Any]  # (choices + 1,)
    successors: IndexArray  # (branches,)
    probabilities: FloatArray  # (branches,)
    action: NDArray[Any] | None  # (choices,) codes in action_names
    action_names: dict[str, int]  # "" is for a choice with no name
    rewards: dict[str, Reward] = field(default_factory=dict)
    sets: dict[str, BoolArray] = field(default_factory=dict)
    initial_mask: BoolArray | None = None  # overrides the label "init"
    state_labels: list[Hashable] | None = None
    initial: FloatArray | None = None
    terminal: BoolArray | None = None

    @property
    def state_count(self) -> int:
        return len(self.state_ptr) - 1

    def add_deadlock_self_loops(self) -> None:
        """Add a self-loop to each state that has no choice, as PRISM does."""
        if (choice_counts := np.diff(self.state_ptr)).all():
            return
        deadlocks = np.flatnonzero(choice_counts == 0)
        rows = self.state_ptr[deadlocks]
        insert_indices = {"choices": rows, "branches": self.row_ptr[rows]}
        self.successors = np.insert(self.successors, insert_indices["branches"], deadlocks)
        self.probabilities = np.insert(self.probabilities, insert_indices["branches"], 1)
        self.row_ptr = compute_offsets(np.insert(np.diff(self.row_ptr), rows, 1))
        self.state_ptr = compute_offsets(np.maximum(choice_counts, 1))
        if self.action is not None:
            unnamed = self.action_names.setdefault("", len(self.action_names))
            self.action = np.insert(self.action, rows, unnamed)
        for reward in self.rewards.values():
            for level in reward.keys() & insert_indices.keys():
                reward[level] = np.insert(reward[level], insert_indices[level], 0)
        self.sets["deadlock"] = self.sets.get("deadlock", False) | (choice_counts == 0)

    def build_model(self, path: PathLike, initial: Any, terminal: Any, normalize: bool) -> Model:
        """The validated model. `path` prefixes error messages."""
        state = np.arange(self.state_count, dtype=np.int32).repeat(np.diff(self.state_ptr))
        action, labels = _assign_action_ids(self.action, self.action_names, state, self.state_ptr)
        shape = len(state), self.state_count
        matrix = Matrix(shape, self.row_ptr, self.successors, self.probabilities)
        signals = {name: self._build_signal(reward) for name, reward in self.rewards.items()}
        try:
            check_count(len(state), "state-action pairs")
            terminal = self._resolve_labels(self.terminal if terminal is None else terminal)
            initial = self._resolve_initial(self.initial if initial is None else initial)
            names = parse_names(self.state_count, self.state_labels, labels)
            raw = RawModel(matrix, state, action, signals, names, initial, terminal, self.sets)
            return Model._from_raw_model(replace(raw, copy=False), normalize)
        except ValueError as error:
            raise FormatError(f"{os.fspath(path)}: {error}") from error

    def _resolve_labels(self, selection: Any) -> Any:
        """The mask of states with any label in `selection`; other values are returned unchanged."""
        labels = [selection] if isinstance(selection, str) else selection
        is_collection = isinstance(labels, list | tuple | set | frozenset) and len(labels) > 0
        if not (is_collection and all(isinstance(label, str) for label in labels)):
            return selection
        if unknown := [label for label in labels if label not in self.sets]:
            known = ", ".join(map(repr, list(self.sets)[:20])) or "none"
            raise ValueError(f"the file has no label {unknown[0]!r}; its labels are {known}")
        return np.logical_or.reduce([self.sets[label] for label in labels])

    def _resolve_initial(self, selection: Any) -> Any:
        if selection is not None:
            mask = self._resolve_labels(selection)
            return selection if mask is selection else mask / max(mask.sum(), 1)
        mask = self.sets.get("init", []) if self.initial_mask is None else self.initial_mask
        marked = np.flatnonzero(mask)
        if len(marked) == 0:
            raise ValueError("no state has the label 'init'; pass initial=")
        if len(marked) > 1:
            cause = f"{len(marked):,} states have the label 'init', and no probabilities"
            hint = "choose with initial=, or pass initial='init' for a uniform distribution"
            raise ValueError(f"{cause}; {hint}")
        return int(marked[0])

    @np.errstate(over="ignore", invalid="ignore")  # Model rejects non-finite values
    def _build_signal(self, reward: Reward) -> Signal:
        by_choice = reward.get("choices")
        if "states" in reward:
            by_choice = reward["states"].repeat(np.diff(self.state_ptr))
            by_choice += reward.get("choices", 0)
        if "branches" not in reward:
            return np.zeros(len(self.row_ptr) - 1) if by_choice is None else by_choice
        if by_choice is None:
            return PerOutcome(reward["branches"])
        return PerOutcome(reward["branches"] + by_choice.repeat(np.diff(self.row_ptr)))


def intern_names(name_list: Iterable[str], names: dict[str, int]) -> IndexArray:
    """The code of each name in `names`; a new name is inserted with the next code."""
    return np.array([names.setdefault(name, len(names)) for name in name_list], np.int32)


def rank_duplicates(keys: NDArray[Any]) -> IndexArray:
    """For each key, the number of equal keys before it."""
    order = keys.argsort(kind="stable")  # fast, because the keys are nearly sorted
    sorted_keys = keys[order]
    repeated = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1]) + 1
    ranks = np.zeros(len(keys), np.int32)
    ranks[order[repeated]] = repeated - sorted_keys.searchsorted(sorted_keys[repeated])
    return ranks


def _assign_action_ids(
    action: NDArray[Any] | None, names: dict[str, int], state: IndexArray, state_ptr: NDArray[Any]
) -> tuple[NDArray[Any], list[str] | None]:
    """Action ids that are distinct within each state, and their labels (None if numeric).

    `action` holds each choice's code in `names`, where "" means unnamed. Both are overwritten.
    """
    if action is None or "" in names:
        position = np.arange(len(state), dtype=np.int32)
        position -= state_ptr[:-1].astype(np.int32).repeat(np.diff(state_ptr))
        if action is None or len(names) == 1:
            return position, None
        unnamed = action == names[""]
        used = np.flatnonzero(np.bincount(position[unnamed]))
        action[unnamed] = intern_names(map(str, used), names)[used.searchsorted(position[unnamed])]
    labels = _sort_names(action, list(names), state)  # this order lets the model skip its sort
    if labels is None:  # rename a state's second choice named "go" to "go#2", and so on
        name_list, name_count = list(names), np.int64(len(names))
        ranks = rank_duplicates(state * name_count + action)
        repeats = np.flatnonzero(ranks)
        keys, codes = np.unique(ranks[repeats] * name_count + action[repeats], return_inverse=True)
        for rank, code in zip(*np.divmod(keys, name_count), strict=True):
            name = f"{name_list[code]}#{rank + 1}"
            while name in names:
                name += "'"
            names[name] = len(names)
        action[repeats] = name_count + codes
        labels = sorted(names)
    labels = list(filter(None, labels))
    numeric = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels)
    ids = np.zeros(len(names), np.int64 if numeric else np.int32)
    for rank, label in enumerate(labels):
        ids[names[label]] = int(label) if numeric else rank
    return ids.take(action), None if numeric else labels


def _sort_names(action: NDArray[Any], names: list[str], state: IndexArray) -> list[str] | None:
    """A total order of the names that every state follows strictly, or None if there is none."""
    if len(names) > MAX_SORTED_NAMES:
        return None
    has_edge = np.zeros((len(names), len(names)), np.bool_)
    has_edge.put((action[:-1] * len(names) + action[1:])[state[1:] == state[:-1]], True)
    sorter = TopologicalSorter(dict.fromkeys(sorted(names), ()))
    for before, after in sorted((names[i], names[j]) for i, j in np.argwhere(has_edge).tolist()):
        sorter.add(after, before)
    try:
        return list(sorter.static_order())
    except CycleError:
        return None
