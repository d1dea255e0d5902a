"""Read the Unified Markov Binary format, UMB: a JSON index, and arrays whose sizes it declares."""

import json
import operator
import posixpath
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.array_validation import find_first_true
from cmdpfast._core.atomic_write import PathLike
from cmdpfast._io.formats import model_arrays
from cmdpfast._io.formats.model_arrays import ModelArrays, Reward, RewardLevel, intern_names
from cmdpfast._io.formats.source import FormatError, SourceFile, open_source
from cmdpfast._model.inputs.matrices import MAX_COUNT
from cmdpfast._model.model import Model

UMB_VERSION = 1
EXTENSION_GROUP = "cmdpfast"  # annotations for what UMB lacks: `initial` and `terminal`
OUTCOME_REWARDS_GROUP = "cmdpfast-rewards"  # overrides the expectations that model checkers read
INDEX_NAME = "index.json"
MAX_INDEX_BYTES = 1 << 24
BLOCK_SIZE = 1 << 16  # integers narrowed at a time, which stay in cache
TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a bool"}
type ActionCodes = tuple[NDArray[Any] | None, dict[str, int]]  # by choice, and by name


def read_umb(
    path: PathLike,
    *,
    initial: Any = None,
    terminal: Any = None,
    normalize: bool = False,
    valuations: bool = False,
    max_bytes: float | None = None,
) -> Model:
    """Read an MDP or a DTMC from a UMB file, plain or compressed with gzip or xz.

    Rewards become signals, per outcome if they apply to branches. Atomic propositions become
    `Model.sets`, and so do the initial states, as "init".

    Parameters
    ----------
    path : str or path
    initial, terminal, normalize, max_bytes : optional
        As in `read_drn`. A file from `write_umb` stores its initial and terminal states.
    valuations : bool
        Label each state with its variables, as a tuple of (name, value) pairs.

    Raises
    ------
    FormatError
        If the file is corrupt, inconsistent, too large or contains an unsupported model type.
    """
    with open_source(path, max_bytes) as source:
        arrays = read_model_arrays(source, valuations)
    return arrays.build_model(path, initial, terminal, normalize)


def read_model_arrays(source: SourceFile, valuations: bool) -> ModelArrays:
    archive = UmbArchive(source)
    index = archive.index
    if (version := index.get_count("format-version")) != UMB_VERSION:
        raise index.build_error(f"unsupported format version {version}; expected {UMB_VERSION}")
    system = index.get_child("transition-system")
    model_arrays.check_model_type(_get_model_type(system), system.location)
    states, choices, branches = map(system.get_count, ("#states", "#choices", "#branches"))
    if not 0 < states <= MAX_COUNT or choices > MAX_COUNT:
        expected = f"'#states' must be from 1 to {MAX_COUNT:,} and '#choices' at most that"
        raise system.build_error(f"{expected}, but they are {states:,} and {choices:,}")

    # In this order, each count is checked against a member's size before it sizes an allocation.
    number_type = system.get_child("branch-probability-type")
    probabilities = archive.read_floats("branch-to-probability.bin", number_type, branches)
    if states == 1 and "branch-to-target.bin" not in archive:
        successors = np.zeros(branches, np.int32)
    else:
        successors = archive.read_indices("branch-to-target.bin", "<u8", branches, states)
    row_ptr = archive.read_offsets("choice-to-branches.bin", choices, branches)
    state_ptr = archive.read_offsets("state-to-choices.bin", states, choices)

    initial_mask = archive.read_bitset("state-is-initial.bin", states)
    marked = int(np.count_nonzero(initial_mask))
    if (declared := system.get_count("#initial-states", marked)) != marked:
        cause = f"{marked:,} bits are set, but '#initial-states' is {declared:,}"
        raise FormatError(f"state-is-initial.bin: {cause}")
    sizes: dict[RewardLevel, int] = {"states": states, "choices": choices, "branches": branches}
    extensions: dict[str, Any] = {}
    for name, directory, entry in _iter_annotations(index, EXTENSION_GROUP):
        member = f"{directory}/states/values.bin"
        if name == "initial":
            extensions[name] = archive.read_floats(member, entry.get_child("type"), states)
        elif name == "terminal":
            extensions[name] = archive.read_bitset(member, states)
    actions = _read_actions(archive, system.get_count("#choice-actions", 0), choices)
    rewards = _read_rewards(archive, sizes)
    sets = {"init": initial_mask} | dict(_iter_labels(archive, states))
    labels = _read_valuations(archive, states) if valuations else None
    transitions = state_ptr, row_ptr, successors, probabilities
    arrays = ModelArrays(*transitions, *actions, rewards, sets, initial_mask, labels, **extensions)
    arrays.add_deadlock_self_loops()
    return arrays


def _get_model_type(system: IndexNode) -> str:
    if (time := system.get_field("time", str)) != "discrete":
        return time if time.endswith("stochastic") else f"{time} time"
    if system.get_count("#players") > 1:
        return "smg"
    if system.get_count("#observations", 0):
        return "pomdp"
    return "mdp" if "branch-probability-type" in system.fields else "LTS"


def _read_actions(archive: UmbArchive, action_count: int, choice_count: int) -> ActionCodes:
    directory, names = "actions/choices", dict[str, int]()
    if action_count == 0:
        return None, names
    action: NDArray[Any] = np.zeros(choice_count, np.int32)
    if f"{directory}/values.bin" in archive:
        action = archive.read_indices(f"{directory}/values.bin", "<u4", choice_count, action_count)
    if f"{directory}/strings.bin" in archive or f"{directory}/string-mapping.bin" in archive:
        archive.source.reserve_memory(64 * action_count, directory, f"{action_count:,} names")
        strings = archive.read_strings(directory, action_count)
    else:
        used, action = np.unique(action, return_inverse=True)
        strings = list(map(str, used)) if action_count > 1 else [""]
    codes = intern_names(strings, names)
    return action if len(names) == len(strings) else codes[action], names


def _read_rewards(archive: UmbArchive, sizes: dict[RewardLevel, int]) -> dict[str, Reward]:
    rewards: dict[str, Reward] = {}
    for group in "rewards", OUTCOME_REWARDS_GROUP:
        for name, directory, entry in _iter_annotations(archive.index, group):
            levels = entry.get_field("applies-to", list)
            if not levels or any(level not in list(sizes) for level in levels):
                raise entry.build_error(f"a reward must apply to {list(sizes)}, not {levels!r:.60}")
            archive.source.reserve_memory(8 * sizes["choices"], entry.location, "the rewards")
            reward = rewards[name] = {}
            for level, size in sizes.items():
                member = f"{directory}/{level}/values.bin"
                if level in levels and member in archive:  # an all-zero member may be omitted
                    reward[level] = archive.read_floats(member, entry.get_child("type"), size)
    return rewards


def _iter_labels(archive: UmbArchive, state_count: int) -> Iterator[tuple[str, BoolArray]]:
    for name, directory, entry in _iter_annotations(archive.index, "aps"):
        if entry.get_field("applies-to", list) != ["states"]:
            raise entry.build_error(f"the atomic proposition {name!r} must apply to states only")
        archive.source.reserve_memory(state_count, entry.location, "the labels")
        yield name, archive.read_bitset(f"{directory}/states/values.bin", state_count)


def _iter_annotations(index: IndexNode, key: str) -> Iterator[tuple[str, str, IndexNode]]:
    """The name, the directory and the index node of each annotation in the group `key`."""
    group, seen = index.get_child("annotations", {}).get_child(key, {}), set()
    for identifier in group.fields:
        entry = group.get_child(identifier)
        is_unnamed = (key, identifier) == ("rewards", "default")  # Storm's convention
        name = entry.get_field("alias", str, "reward" if is_unnamed else identifier)
        if name in seen:
            raise entry.build_error(f"duplicate annotation name {name!r}")
        if "probability-type" in entry.fields:
            raise entry.build_error("annotations with a 'probability-type' are not supported")
        seen.add(name)
        yield name, f"annotations/{key}/{identifier}", entry


def _read_valuations(archive: UmbArchive, state_count: int) -> list[Hashable]:
    if "states" not in archive.index.get_child("valuations", {}).fields:
        raise archive.index.build_error("the file has no state valuations; omit valuations=True")
    node = archive.index.get_child("valuations").get_child("states")
    classes = node.get_children("classes")
    if len(classes) != 1:
        raise node.build_error(f"expected 1 valuation class, but found {len(classes)}")
    variables, width = [], 0
    for variable in classes[0].get_children("variables"):
        if "padding" in variable.fields:
            width += variable.get_count("padding")
            continue
        type_name = variable.get_child("type").get_field("type", str)
        size = variable.get_child("type").get_count("size", 1 if type_name == "bool" else 64)
        is_optional = variable.get_field("is-optional", bool, False)
        if type_name not in ("bool", "int", "uint") or is_optional or not 0 < size <= 64:
            found = f"{'optional ' if is_optional else ''}{type_name!r:.40} of {size} bits"
            raise variable.build_error(f"{found} is not a boolean or integer of up to 64 bits")
        if (name := variable.get_field("name", str)) != "_OutOfBoundsBit":  # internal to Storm
            variables.append((name, type_name, variable.get_field("offset", int, 0), width, size))
        width += size
    if width % 8 or not variables:
        raise node.build_error(f"valuation size must be a positive multiple of 8 bits, not {width}")
    packed = archive.read_array("valuations/states/valuations.bin", "u1", state_count * width // 8)
    archive.source.reserve_memory(16 * state_count * len(variables), node.location, "the labels")
    columns = []
    for name, type_name, offset, start, size in variables:
        window = packed.reshape(state_count, -1)[:, start // 8 : start // 8 + 9]
        bits = np.unpackbits(window, axis=1, bitorder="little")[:, start % 8 :][:, :size]
        bits = np.pad(bits, ((0, 0), (0, 64 - size)), "edge" if type_name == "int" else "constant")
        values = np.packbits(bits, bitorder="little").view("<i8" if type_name == "int" else "<u8")
        distinct, inverse = np.unique(values, return_inverse=True)
        pairs = [(name, v != 0 if type_name == "bool" else v + offset) for v in distinct.tolist()]
        columns.append(map(pairs.__getitem__, inverse.tolist()))
    return list(zip(*columns, strict=True))


@dataclass(frozen=True)
class IndexNode:
    """A JSON object in the index, with its location for error messages."""

    location: str
    fields: dict[str, Any]

    def build_error(self, cause: str) -> FormatError:
        return FormatError(f"{self.location}: {cause}")

    def get_field[T](self, key: str, expected_type: type[T], default: T | None = None) -> T:
        value = default if self.fields.get(key) is None else self.fields[key]
        if value is None:
            raise self.build_error(f"{key!r} is missing")
        if type(value) is not expected_type:
            expected = TYPE_NAMES[expected_type]
            raise self.build_error(f"{key!r} must be {expected}, not {value!r:.40}")
        return value

    def get_count(self, key: str, default: int | None = None) -> int:
        value = self.get_field(key, int, default)
        if not 0 <= value < 2**64:
            raise self.build_error(f"{key!r} must be from 0 to 2^64 - 1, not {value}")
        return value

    def get_child(self, key: str, default: dict[str, Any] | None = None) -> IndexNode:
        return IndexNode(f"{self.location} > {key}", self.get_field(key, dict, default))

    def get_children(self, key: str) -> list[IndexNode]:
        items = {str(number): item for number, item in enumerate(self.get_field(key, list))}
        return list(map(IndexNode(f"{self.location} > {key}", items).get_child, items))


class UmbArchive:
    """Reads members, each only after its size has been checked against the index."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        if (members := source.list_members()) is None:
            expected = "a tar archive, plain or compressed with gzip or xz, as a UMB file must be"
            raise FormatError(f"byte 0: expected {expected}")
        # An archive made from a directory prefixes every member with the directory's name.
        indexes = [name for name in members if posixpath.basename(name) == INDEX_NAME]
        if len(indexes) != 1 and INDEX_NAME not in indexes:
            raise FormatError(f"the archive: expected one {INDEX_NAME}, but found {len(indexes)}")
        root = min(indexes, key=len).removesuffix(INDEX_NAME)
        self._members = {name.removeprefix(root): span for name, span in members.items()}
        if len(self._members[INDEX_NAME]) > MAX_INDEX_BYTES:
            raise FormatError(f"{INDEX_NAME}: size exceeds the limit of {MAX_INDEX_BYTES:,} bytes")
        try:
            fields = json.loads(self._read_bytes(INDEX_NAME))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{INDEX_NAME}: invalid JSON ({error})") from error
        if not isinstance(fields, dict):
            raise FormatError(f"{INDEX_NAME}: expected a JSON object, not {fields!r:.40}")
        self.index = IndexNode(INDEX_NAME, fields)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def _locate_member(self, name: str, dtype: str, count: int) -> int:
        """The offset of the member `name`, which must have `count` items of `dtype`."""
        if name not in self:
            raise FormatError(f"{name}: archive member is missing")
        span, size = self._members[name], count * np.dtype(dtype).itemsize
        if len(span) != size:
            raise FormatError(f"{name}: size is {len(span):,} bytes, index implies {size:,}")
        return span.start

    def _read_bytes(self, name: str) -> bytes:
        return self.read_array(name, "u1", len(self._members.get(name, ()))).tobytes()

    def read_array(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        offset = self._locate_member(name, dtype, count)
        return self.source.fill_array(np.empty(count, dtype), offset)

    def read_indices(self, name: str, dtype: str, count: int, upper_bound: int) -> NDArray[Any]:
        """Read unsigned integers below `upper_bound`, as int32 if they fit and else as int64."""
        offset = self._locate_member(name, dtype, count)
        values = np.empty(count, np.int32 if upper_bound <= 2**31 else np.int64)
        buffer = np.empty(min(count, BLOCK_SIZE), dtype)
        for start in range(0, count, BLOCK_SIZE):
            block = self.source.fill_array(buffer[: count - start], offset)
            offset += block.nbytes
            if block.max() >= upper_bound:
                index = find_first_true(block >= upper_bound)
                cause = f"entry {start + index:,} is {block[index]:,}, not below {upper_bound:,}"
                raise FormatError(f"{name}: {cause}")
            values[start : start + BLOCK_SIZE] = block
        return values

    def read_offsets(self, name: str, group_count: int, item_count: int) -> NDArray[Any]:
        """Each group's start offset. If the member is absent, each group has one item."""
        if name not in self and group_count == item_count:
            return np.arange(group_count + 1)
        starts = self.read_indices(name, "<u8", group_count + 1, item_count + 1)
        if starts[0] != 0 or starts[-1] != item_count:
            cause = f"offsets span {starts[0]:,} to {starts[-1]:,}, not 0 to {item_count:,}"
            raise FormatError(f"{name}: {cause}")
        if len(decreases := np.flatnonzero(starts[1:] < starts[:-1])):
            raise FormatError(f"{name}: offsets decrease at index {decreases[0] + 1:,}")
        return starts

    def read_bitset(self, name: str, count: int) -> BoolArray:
        """One bit for each item. If the member is absent, all are false."""
        if name not in self:
            return np.zeros(count, np.bool_)
        words = self.read_array(name, "u1", -(-count // 64) * 8)
        return np.unpackbits(words, count=count, bitorder="little").view(np.bool_)

    def read_floats(self, name: str, type_node: IndexNode, count: int) -> FloatArray:
        """Read doubles or rationals, as `type_node` declares."""
        type_name = type_node.get_field("type", str)
        bits = type_node.get_count("size", 128 if type_name == "rational" else 64)
        if (type_name, bits) == ("double", 64):
            return self.read_array(name, "<f8", count)
        if type_name != "rational" or bits % 128 or not 0 < bits < 2**32:
            cause = f"expected doubles or rationals, but found {type_name!r} of {bits} bits"
            hint = "; intervals are not supported" if type_name.endswith("interval") else ""
            raise type_node.build_error(cause + hint)
        halves = self.read_array(name, f"V{bits // 16}", 2 * count)
        if (is_zero := halves[1::2] == np.zeros(1, halves.dtype)).any():
            raise FormatError(f"{name}: entry {find_first_true(is_zero):,} has a denominator of 0")
        if bits == 128:
            return np.asarray(halves[::2].view("<i8") / halves[1::2].view("<u8"))
        distinct, inverse = np.unique(halves.view(f"V{bits // 8}"), return_inverse=True)
        parts = distinct.view(halves.dtype).tolist()
        numerators = [int.from_bytes(part, "little", signed=True) for part in parts[::2]]
        denominators = [int.from_bytes(part, "little") for part in parts[1::2]]
        try:
            values = np.array(list(map(operator.truediv, numerators, denominators, strict=True)))
        except OverflowError:
            raise FormatError(f"{name}: a rational value overflows float64") from None
        return values[inverse]

    def read_strings(self, directory: str, count: int) -> list[str]:
        content = self._read_bytes(name := f"{directory}/strings.bin")
        starts = self.read_offsets(f"{directory}/string-mapping.bin", count, len(content))
        try:
            return [content[start:end].decode() for start, end in pairwise(starts.tolist())]
        except UnicodeDecodeError as error:
            raise FormatError(f"{name}: {error.object[:40]!r} is not UTF-8") from None
