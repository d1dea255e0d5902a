"""Parse the sections of an explicit PRISM model, from separate files or one combined file."""

import re
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_group_indices, compute_offsets, find_first_true
from cmdpfast._io.formats import text
from cmdpfast._io.formats.model_arrays import ModelArrays, Reward, check_model_type, rank_duplicates
from cmdpfast._io.formats.source import FormatError, SourceFile
from cmdpfast._io.formats.text import Columns, LineReader, TokenBlock, Tokens, describe_mismatch
from cmdpfast._model.inputs.matrices import MAX_COUNT

type Keys = tuple[str, ...]  # the names of a file's integer columns
type NameCodes = dict[str, int] | None

SECTION_TITLE = r"(transitions|labels|states|(?:state|transition) +rewards)(?: *\((\w+)\))?"
TITLE = rf' *(?:{SECTION_TITLE}|reward +structure:?(?: *"(.*)")?) *$'.replace(" ", r"[ \t]")
TITLE_PATTERN = rf"(?i)\s*#{TITLE}"
# Any other text after a # is a comment, except the delimiters of Storm's label declarations.
COMMENT_PATTERN = rf"(?im)#(?<!\S#)(?!{TITLE}|(?:DECLARATION|END)[ \t]*$).*"
LABEL_PATTERN = r'([0-9]+)\s*=\s*"([^"]*)"'
REWARD_SECTIONS = {"state rewards", "transition rewards"}
BYTES_PER_STATE = 128  # approximate peak memory while a model is built
HEADING_PATTERN = re.compile(r"#(?<!\S#)", re.ASCII)
ROW_FORM_PATTERN = r"\s*\d+(\s*$|\s+[^\s:]+\s*:)"
MISSING_TRANSITION = "the model has no such transition"


class ExplicitModelParser:
    """Builds a model section by section. The transitions must come first."""

    _arrays: ModelArrays
    _source: SourceFile  # of the transitions, whose byte limit suits the model's size

    def __init__(self, valuations: bool) -> None:
        self._valuations = valuations
        self._parsed: set[str] = set()  # sections, and reward sections with their names
        self._declares_sizes = True  # Storm's dialect declares no sizes
        self._keys: Keys = "state", "choice", "target"  # a DTMC has no choice column
        self._branch_actions: IndexArray | None = None  # of a DTMC with several actions

    def get_missing_sections(self) -> set[str]:
        missing = ({"labels", "states"} if self._valuations else {"labels"}) - self._parsed
        return missing if self._arrays.rewards else missing | REWARD_SECTIONS

    def parse_file(self, reader: LineReader, section: str, default_name: str) -> None:
        """Parse a file as `section`, unless its title lines name other sections."""
        while True:
            name, has_title = default_name, False
            while title := re.match(TITLE_PATTERN, reader.peek_line()):
                reader.read_line()
                check_model_type(title[2] or "mdp", reader.location)
                section = " ".join((title[1] or section).lower().split())
                name, has_title = title[3] or name, True
            self._read_section(reader, section, name, has_title)
            if not reader.peek_line():
                return
            if not re.match(TITLE_PATTERN, reader.peek_line()):
                raise reader.build_error(describe_mismatch("a section title", reader.read_line()))

    def build_arrays(self) -> ModelArrays:
        # Without declared sizes, a state with no choice may indicate a truncated file.
        if self._declares_sizes:
            self._arrays.add_deadlock_self_loops()
        return self._arrays

    def _read_section(self, reader: LineReader, section: str, name: str, has_title: bool) -> None:
        if not self._parsed and section != "transitions":
            raise reader.build_error(f"the first section must be transitions, not {section}")
        key = f"{section} of {name!r}" if section in REWARD_SECTIONS else section
        if key in self._parsed:
            hint = "; name each structure" if section in REWARD_SECTIONS else ""
            raise reader.build_error(f"duplicate section: {key}{hint}")
        self._parsed.add(key)
        if section == "transitions":
            self._read_transitions(reader)
        elif section in REWARD_SECTIONS:
            self._read_rewards(reader, name, section == "state rewards", has_title)
        elif section == "labels":
            sets = _read_labels(reader, self._arrays.state_count, self._source)
            self._arrays = replace(self._arrays, sets=sets)
        elif self._valuations:
            labels = _read_valuations(reader, self._arrays.state_count)
            self._arrays = replace(self._arrays, state_labels=labels)
        else:
            for _ in reader.iter_blocks(HEADING_PATTERN):
                pass

    def _read_transitions(self, reader: LineReader) -> None:
        line = reader.read_line()
        header, words, sizes = reader.location, line.split(), []
        if line.isalpha():
            check_model_type(line, header)
        elif len(words) in (2, 3):
            sizes = [reader.parse_count(word, "the model's sizes") for word in words]
        else:
            cause = describe_mismatch("'states choices transitions' or 'mdp'", line)
            hint = "; four sizes mean a POMDP, which is not supported" * (len(words) == 4)
            raise reader.build_error(cause + hint)
        self._source, self._declares_sizes = reader.source, bool(sizes)
        if len(sizes) == 2 or line.lower() == "dtmc":
            self._keys = "state", "target"
        state_count, names = sizes[0] if sizes else MAX_COUNT, dict[str, int]()
        if not 0 < state_count <= MAX_COUNT:
            raise reader.build_error(f"expected 1 to {MAX_COUNT:,} states, not {state_count:,}")
        entries = _read_entries(reader, self._keys, state_count, names, None)
        if sizes:
            _check_count(reader, len(entries.value), sizes[-1], "transitions", header)
        else:
            state_count = 1 + int(max(entries.state.max(initial=0), entries.target.max(initial=0)))
        size = BYTES_PER_STATE * max(state_count - len(entries.value), 0)
        reader.source.reserve_memory(size, header, f"{state_count:,} states")
        if "choice" not in self._keys:  # a DTMC's choices are unnamed
            if len(names) > 1:
                self._branch_actions = entries.action[entries.state.argsort(kind="stable")]
            entries.action[:], names = 0, {"": 0}
        self._arrays = _group_transitions(entries, state_count, names)
        if len(sizes) == 3:
            _check_count(reader, len(self._arrays.row_ptr) - 1, sizes[1], "choices", header)

    def _read_rewards(self, reader: LineReader, name: str, by_state: bool, has_title: bool) -> None:
        arrays, declared = self._arrays, None
        keys = ("state",) if by_state else self._keys
        if self._declares_sizes or has_title:
            choices = f" {len(arrays.row_ptr) - 1}" if "choice" in keys else ""
            sizes = f"{arrays.state_count}{choices}"
            expected = f"the model's sizes '{sizes}' and the number of rewards"
            line = reader.read_line(sizes.replace(" ", r"\s+") + r"\s+\S+", expected)
            declared = reader.parse_count(line.split()[-1], "the number of rewards")
        header, choice_counts = reader.location, np.diff(arrays.state_ptr)
        entries = _read_entries(reader, keys, arrays.state_count, None, choice_counts)
        if declared is not None:
            _check_count(reader, len(entries.value), declared, "rewards", header)
        size = 8 * (arrays.state_count + len(arrays.successors))
        self._source.reserve_memory(size, f"reward {name!r}", "the rewards")
        reward = arrays.rewards.setdefault(name, {})
        if not by_state:
            reward |= _match_rewards(entries, arrays, self._branch_actions)
        elif (repeats := np.bincount(entries.state) > 1).any():
            raise FormatError(f"state {find_first_true(repeats)}: duplicate reward entry")
        else:
            reward["states"] = np.zeros(arrays.state_count)
            reward["states"][entries.state] = entries.value


def _check_count(reader: LineReader, count: int, declared: int, noun: str, header: str) -> None:
    if count != declared:
        cause = f"{count:,} {noun} were read, but {header} declares {declared:,}"
        raise reader.build_error(cause)


def _read_labels(reader: LineReader, state_count: int, source: SourceFile) -> dict[str, BoolArray]:
    pattern = rf"(?i)#DECLARATION|(?:{LABEL_PATTERN}\s*)++"
    pairs = re.findall(LABEL_PATTERN, reader.read_line(pattern, 'labels, as in 0="init" 1="goal"'))
    declared, is_numbered = dict(pairs), bool(pairs)
    if len(declared) < len(pairs):
        raise reader.build_error(f"duplicate label index in {pairs!r:.60}")
    while not is_numbered and (line := reader.read_line(".+", "#END")).upper() != "#END":
        declared |= {name: name for name in line.split()}

    def split_labels(words: str) -> list[str]:
        try:
            return [declared[word] for word in words.split()]
        except KeyError as error:
            raise ValueError(f"label {error.args[0][:60]!r} is not declared") from None

    labels = text.LabelCollector(split_labels, declared.values())
    for block in reader.iter_blocks(HEADING_PATTERN):
        starts = block.line_starts
        if is_numbered:
            block.check_syntax(block.starts_with(starts + 1, ":"), starts, "'state: label ...'")
        states = block.parse_indices(starts, "a state", state_count)
        labels.add_labels(block, states, starts + 1 + is_numbered, block.line_ends)
    return labels.build_sets(source, state_count)


def _read_valuations(reader: LineReader, state_count: int) -> list[Hashable]:
    line = reader.read_line(r"\(.*\)", "variables, as in (x,y)")
    variables = [name.strip() for name in line[1:-1].split(",")]

    @cache
    def parse_assignment(name: str, word: str) -> tuple[str, int]:
        word = word.strip().lower()
        return name, word == "true" if word in ("true", "false") else int(word)

    labels: list[Hashable] = []
    for block in reader.iter_blocks(HEADING_PATTERN):
        starts, texts, distinct = block.line_starts, dict[str, int](), []
        states = block.parse_indices(starts, "a state", state_count)
        is_next = states == len(labels) + np.arange(len(starts))
        expected = "the next 'state:(values)'"
        block.check_syntax(is_next & block.starts_with(starts + 1, ":"), starts, expected)
        codes = block.intern_ranges(starts + 2, block.line_ends, texts)
        for code, values in enumerate(texts):
            words = values[1:-1].split(",") if re.fullmatch(r"\(.*\)", values) else []
            try:
                distinct.append(tuple(map(parse_assignment, variables, words, strict=True)))
            except ValueError:
                expected = f"{len(variables)} integers or booleans in ()"
                block.check_syntax(codes != code, starts, expected)
        labels += map(distinct.__getitem__, codes.tolist())
    if len(labels) != state_count:
        raise reader.build_error(f"only {len(labels):,} of {state_count:,} states have valuations")
    return labels


class EntryTable(NamedTuple):
    """One entry for each transition or reward. Columns that a file lacks are 0."""

    state: IndexArray
    choice: IndexArray
    target: IndexArray
    action: IndexArray
    value: FloatArray

    def reject_entries(self, violations: BoolArray, cause: str, by_target: bool = True) -> None:
        if violations.any():
            state, choice, target, *_ = (column[find_first_true(violations)] for column in self)
            location = f"state {state}, choice {choice}" + f", target {target}" * by_target
            raise FormatError(f"{location}: {cause}")


def _read_entries(
    reader: LineReader, keys: Keys, state_count: int, names: NameCodes, choice_counts: Tokens | None
) -> EntryTable:
    """Read the columns `keys` and a value, or row form: transitions with `names`, else rewards."""
    is_row_form = "target" in keys and re.match(ROW_FORM_PATTERN, reader.peek_line())
    parse_block = _parse_row_form if is_row_form else _parse_columns
    blocks = [parse_block(b, keys, state_count, names) for b in reader.iter_blocks(HEADING_PATTERN)]
    columns = text.concatenate_blocks(blocks)
    if is_row_form:
        if "choice" in keys:
            columns["choice"] = rank_duplicates(columns["state"])
        if "choice" in keys and choice_counts is not None:
            # A line's position is its choice, so a missing line would shift the later rewards.
            line_counts = np.bincount(columns["state"], minlength=len(choice_counts))
            if (incomplete := (line_counts > 0) & (line_counts < choice_counts)).any():
                state = find_first_true(incomplete)
                expected = f"row form requires one line for each of {choice_counts[state]} choices"
                raise FormatError(f"state {state}: {expected}, but there are {line_counts[state]}")
        for key in columns.keys() & {"state", "choice", "action"}:
            columns[key] = columns[key].repeat(columns["width"])
    zeros = np.zeros(len(columns["value"]), np.int32)
    return EntryTable._make(columns.get(key, zeros) for key in EntryTable._fields)


def _parse_columns(block: TokenBlock, keys: Keys, state_count: int, names: NameCodes) -> Columns:
    starts, ends = block.line_starts, block.line_ends
    values, columns = starts + len(keys), {}
    if names is None:
        block.check_syntax(ends == values + 1, starts, f"'{' '.join(keys)} reward'")
    else:
        expected = f"'{' '.join(keys)} probability' and an optional action"
        block.check_syntax(_is_optional_name(block, values + 1), starts, expected)
        columns["action"] = block.intern_ranges(values + 1, ends, names)
    for index, key in enumerate(keys):
        noun, upper_bound = ("a choice", MAX_COUNT) if key == "choice" else ("a state", state_count)
        columns[key] = block.parse_indices(starts + index, noun, upper_bound)
    return {"value": block.parse_floats(values), **columns}


def _parse_row_form(block: TokenBlock, keys: Keys, state_count: int, names: NameCodes) -> Columns:
    """Each line's state, action and width, and each entry's target and value."""
    starts, ends, colons = block.line_starts, block.line_ends, block.find_delimiter(":")
    lines = ends.searchsorted(colons)
    widths = np.bincount(lines, minlength=len(starts))
    expected = "'state value:target ...' and an optional action"
    ranks = np.arange(len(colons)) - compute_offsets(widths)[lines]
    block.check_syntax(colons == starts[lines] + 2 + 3 * ranks, colons, expected)
    name_starts = starts + 1 + 3 * widths
    # A choice without rewards, or a DTMC's deadlock, is a line with only its state.
    is_valid_empty = (name_starts == ends) & (names is None or "choice" not in keys)
    is_valid = np.where(widths > 0, _is_optional_name(block, name_starts), is_valid_empty)
    block.check_syntax(is_valid, starts, expected)
    return {
        "state": block.parse_indices(starts, "a state", state_count),
        "action": block.intern_ranges(name_starts, ends, {} if names is None else names),
        "width": widths.astype(np.int32),
        "target": block.parse_indices(colons + 1, "a state", state_count),
        "value": block.parse_floats(colons - 1),
    }


def _is_optional_name(block: TokenBlock, start: Tokens) -> BoolArray:
    """Whether each line ends at `start`, or continues with a name and not an extra number."""
    first_bytes = block.first_bytes.take(start, mode="clip")
    is_name = (start < block.line_ends) & (first_bytes >= ord("A")) & (first_bytes != ord("]"))
    return np.asarray(is_name | (start == block.line_ends))


def _group_transitions(entries: EntryTable, state_count: int, names: dict[str, int]) -> ModelArrays:
    keys = (entries.state.astype(np.int64) << 32) | entries.choice
    if (keys[1:] < keys[:-1]).any():
        order = keys.argsort(kind="stable")
        keys, entries = keys[order], EntryTable._make(column[order] for column in entries)
    starts_choice = np.ones(len(keys), np.bool_)
    starts_choice[1:] = keys[1:] != keys[:-1]
    starts = np.flatnonzero(starts_choice)
    is_renamed = (entries.action[1:] != entries.action[:-1]) & ~starts_choice[1:]
    entries.reject_entries(is_renamed, "its lines name different actions", by_target=False)
    state, choice = entries.state[starts], entries.choice[starts]
    state_ptr = compute_offsets(np.bincount(state, minlength=state_count))
    position = np.arange(len(starts)) - state_ptr[state]
    if (skips := choice != position).any():
        location = f"state {state[skips][0]}, choice {choice[skips][0]}"
        raise FormatError(f"{location}: the state has no choice {position[skips][0]}")
    row_ptr, action = np.append(starts, len(keys)), entries.action[starts]
    return ModelArrays(state_ptr, row_ptr, entries.target, entries.value, action, names)


def _match_rewards(entries: EntryTable, arrays: ModelArrays, actions: IndexArray | None) -> Reward:
    """Rewards per choice if they are constant on each choice, as PRISM's are; else per branch.

    Branches of one choice with the same target have one line each, in order. They may share a line
    unless their `actions`, which a DTMC may have, differ.
    """
    if len(entries.value) == 0:
        return {}
    state_ptr, row_ptr = arrays.state_ptr, arrays.row_ptr
    entries.reject_entries(entries.choice >= np.diff(state_ptr)[entries.state], MISSING_TRANSITION)
    entry_keys = (state_ptr[entries.state] + entries.choice) * arrays.state_count + entries.target
    branch_keys = compute_group_indices(row_ptr) * arrays.state_count + arrays.successors
    is_repeat = rank_duplicates(entry_keys) > 0
    order = entry_keys.argsort(kind="stable")
    lines = entry_keys.searchsorted(branch_keys, "left", order)
    if is_repeat.any():
        last_lines = entry_keys.searchsorted(branch_keys, "right", order) - 1
        lines = np.minimum(lines + rank_duplicates(branch_keys), last_lines)
    lines = order.take(lines, mode="clip")
    has_line = entry_keys[lines] == branch_keys
    values = np.where(has_line, entries.value[lines], 0)
    branch_counts = np.bincount(lines[has_line], minlength=len(order))
    is_ambiguous = is_repeat & (branch_counts > 1)
    if actions is not None:
        line_actions = np.zeros(len(order), np.int32)
        line_actions[lines[has_line]] = actions[has_line]
        is_ambiguous[lines[(values != 0) & (actions != line_actions[lines])]] = True
    cause = "the reward is ambiguous, since more transitions than reward lines have this target"
    hint = "write one line per transition, in order and including zeros, or export to UMB"
    entries.reject_entries(is_ambiguous, f"{cause}; {hint}")
    entries.reject_entries((branch_counts == 0) & is_repeat, "duplicate reward entry")
    entries.reject_entries(branch_counts == 0, MISSING_TRANSITION)
    by_choice = values[row_ptr[:-1]]
    is_constant = np.array_equal(by_choice.repeat(np.diff(row_ptr)), values)
    return {"choices": by_choice} if is_constant else {"branches": values}
