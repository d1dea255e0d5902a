"""Read Storm's direct encoding, DRN."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.atomic_write import PathLike
from cmdpfast._io.formats import model_arrays, text
from cmdpfast._io.formats.model_arrays import ModelArrays, Reward, RewardLevel, intern_names
from cmdpfast._io.formats.source import FormatError
from cmdpfast._io.formats.text import Columns, LineReader, TokenBlock, Tokens, describe_mismatch
from cmdpfast._model.inputs.matrices import MAX_COUNT
from cmdpfast._model.model import Model

COMMENT_PATTERN = r"//(?<!\S//).*"
LABEL_PATTERN = r'"([^"]+)"|([^\s"\[][^\s"]*+)'


def read_drn(
    path: PathLike,
    *,
    initial: Any = None,
    terminal: Any = None,
    normalize: bool = False,
    max_bytes: float | None = None,
) -> Model:
    """Read an MDP or a DTMC from a DRN file, plain or compressed with gzip or xz.

    Reward models become signals, and labels become `Model.sets`.

    Parameters
    ----------
    path : str or path
    initial : optional
        A label, for the uniform distribution on its states, or any value that `Model.from_pairs`
        accepts. By default, the unique state that is labelled "init".
    terminal : optional
        A label, a list of labels, or any value that `Model.from_pairs` accepts.
    normalize : bool
        If true, divide each choice's probabilities, and `initial`, by their sum.
    max_bytes : int, optional
        The maximum decompressed size. By default, the larger of 1 GiB and 200 times the file size.

    Raises
    ------
    FormatError
        If the file is corrupt, inconsistent, too large or contains an unsupported model type.
    """
    with text.open_text(path, COMMENT_PATTERN, max_bytes) as reader:
        arrays = _Parser(reader).read_arrays()
    return arrays.build_model(path, initial, terminal, normalize)


class _Parser:
    """Parses the header line by line, and the lines after @model block by block."""

    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._declared: dict[str, int] = {}  # the header's counts of "states" and "choices"
        self._counts = {"states": 0, "choices": 0, "branches": 0}  # so far
        self._in_choice = False  # whether a transition may come next
        self._placeholders: dict[str, float] = {}
        self._reward_line = ""  # the names, among which an unnamed reward is only a space
        self._reward_count = 0  # the length of each bracketed list, once one is parsed
        self._rewards = defaultdict[RewardLevel, list[tuple[Tokens, FloatArray]]](list)
        self._action_names: dict[str, int] = {}
        self._labels = text.LabelCollector(_split_labels)

    def read_arrays(self) -> ModelArrays:
        reader, seen = self._reader, set()
        while "@model" not in seen:
            keyword, _, value = map(str.strip, reader.read_line().partition(":"))
            if keyword in seen:
                raise reader.build_error(f"duplicate keyword {keyword}")
            seen.add(keyword)
            self._read_header_entry(keyword, value)
        if missing := {"@type", "@nr_states"} - seen:
            raise reader.build_error(f"{max(missing)} must come before @model")
        blocks = list(map(self._parse_block, self._reader.iter_blocks()))
        for noun, declared in self._declared.items():
            if (count := self._counts[noun]) != declared:
                cause = f"the file ends after {count:,} {noun}, but @nr_{noun} is {declared:,}"
                raise self._reader.build_error(cause)
        columns, names = text.concatenate_blocks(blocks), dict[str, int]()
        codes = intern_names(("" if n == "__NOLABEL__" else n for n in self._action_names), names)
        state_ptr = np.append(columns.pop("state_ptr"), self._counts["choices"])
        row_ptr = np.append(columns.pop("row_ptr"), self._counts["branches"])
        branches = columns["successors"], columns["probabilities"]
        action, rewards = codes[columns.pop("action")], self._build_rewards()
        sets = self._labels.build_sets(reader.source, self._counts["states"])
        return ModelArrays(state_ptr, row_ptr, *branches, action, names, rewards, sets)

    def _read_header_entry(self, keyword: str, value: str) -> None:
        reader = self._reader
        match keyword:
            case "@type":
                model_arrays.check_model_type(value, reader.location)
            case "@value_type" if value not in ("double", "rational"):
                cause = f"{value[:60]!r} values are not supported; use double or rational"
                raise reader.build_error(cause)
            case "@parameters" | "@reward_models" if reader.peek_line().lstrip()[:1] in ("", "@"):
                pass  # the list of names is empty
            case "@parameters":
                hint = f"instantiate the parameters {reader.read_line()[:60]!r} in Storm"
                raise reader.build_error(f"parametric models are not supported; {hint}")
            case "@reward_models":
                self._reward_line = reader.peek_line()
                reader.read_line()
            case "@placeholders":
                self._read_placeholders()
            case "@nr_states" | "@nr_choices":
                noun = keyword.removeprefix("@nr_")
                count = reader.parse_count(value or reader.read_line(), f"the number of {noun}")
                if noun == "states" and not 0 < count <= MAX_COUNT:
                    raise reader.build_error(f"{keyword} is {count}, not from 1 to {MAX_COUNT:,}")
                self._declared[noun] = count
            case _ if keyword not in ("@value_type", "@model"):
                expected = "a DRN keyword, such as @type or @model"
                raise reader.build_error(describe_mismatch(expected, keyword or value))

    def _read_placeholders(self) -> None:
        while self._reader.peek_line().lstrip().startswith("$"):
            line = self._reader.read_line()
            name, _, value = map(str.strip, line.partition(":"))
            number = text.to_number(value, self._placeholders)
            if name in self._placeholders or not np.isfinite(number):
                expected = "a new placeholder and a number"
                raise self._reader.build_error(describe_mismatch(expected, line))
            self._placeholders[name] = number

    def _parse_block(self, block: TokenBlock) -> Columns:
        starts, ends = block.line_starts, block.line_ends
        is_state, is_choice = block.starts_with(starts, "s"), block.starts_with(starts, "a")
        states, choices = np.flatnonzero(is_state), np.flatnonzero(is_choice)
        is_branch = ~(is_state | is_choice)
        branches = starts[is_branch]
        expected = "'state', 'action' or 'target : probability'"
        block.check_word(starts[states], b"state", expected)
        block.check_word(starts[choices], b"action", expected)
        is_well_formed = block.starts_with(branches + 1, ":") & (ends[is_branch] == branches + 3)
        block.check_syntax(is_well_formed, branches, expected)
        if self._counts["states"] == 0:
            block.check_syntax(is_state[:1], starts, "'state 0'")
        may_branch = np.append(self._in_choice, ~is_state)
        block.check_syntax(may_branch[:-1] | ~is_branch, starts, "'action'")
        self._in_choice = bool(may_branch[-1])

        self._parse_states(block, starts[states], ends[states])
        name_ends = self._parse_choices(block, starts[choices], ends[choices])
        columns: Columns = {
            "state_ptr": self._counts["choices"] + choices.searchsorted(states),
            "row_ptr": self._counts["branches"] + is_branch.cumsum()[choices],
            "action": block.intern_ranges(starts[choices] + 1, name_ends, self._action_names),
            "successors": block.parse_indices(branches, "a state", self._declared["states"]),
            "probabilities": block.parse_floats(branches + 2, self._placeholders),
        }
        for noun, lines in ("states", states), ("choices", choices), ("branches", branches):
            self._counts[noun] += len(lines)
        return columns

    def _parse_states(self, block: TokenBlock, starts: Tokens, ends: Tokens) -> None:
        block.check_syntax(ends > starts + 1, starts, "the state's number")
        states = block.parse_indices(starts + 1, "a state", self._declared["states"])
        expected = self._counts["states"] + np.arange(len(states))
        if (skips := states != expected).any():
            raise block.build_token_error(starts[skips][0] + 1, f"state {expected[skips][0]} next")
        label_starts = starts + 2
        lines = np.flatnonzero(block.starts_with(label_starts, "["))
        label_starts[lines] = self._parse_rewards(block, "states", lines, label_starts[lines])
        self._labels.add_labels(block, states, label_starts, ends)

    def _parse_choices(self, block: TokenBlock, starts: Tokens, ends: Tokens) -> Tokens:
        """Parse the rewards of 'action' lines, and return the token after each name."""
        brackets = block.find_delimiter("[")
        brackets = np.append(brackets[block.follows_whitespace(brackets)], len(block.first_bytes))
        name_ends: Tokens = np.minimum(brackets[brackets.searchsorted(starts)], ends)
        lines = np.flatnonzero(name_ends < ends)
        reward_ends = self._parse_rewards(block, "choices", lines, name_ends[lines])
        block.check_syntax(reward_ends == ends[lines], starts[lines], "nothing after the rewards")
        # Reject rewards in any other syntax, which would be parsed as part of the name.
        lines = np.flatnonzero((name_ends == ends) & (starts + 2 < ends))
        if len(lines) and self._reward_line:
            word_index = block.follows_whitespace(np.arange(len(block.first_bytes))).cumsum()
            first, last = starts[lines] + 1, ends[lines] - 1
            is_one_word = (word_index[first] == word_index[last]) & ~block.starts_with(last, "]")
            block.check_syntax(is_one_word, first, "'action name [rewards]'")
        return name_ends

    def _parse_rewards(
        self, block: TokenBlock, level: RewardLevel, lines: Tokens, opening: Tokens
    ) -> Tokens:
        """Parse the reward lists that start at `opening`; return the token after each."""
        if len(opening) == 0:
            return opening
        brackets = np.append(block.find_delimiter("]"), len(block.first_bytes))
        closing: Tokens = brackets[brackets.searchsorted(opening)]
        name_count = len(self._reward_line.split())
        count = self._reward_count or max(name_count, int(closing[0] - opening[0]) // 2, 1)
        self._reward_count = count
        expected = f"{count} rewards, as in [1, 2.5]" if count > 1 else "one reward"
        is_closed = (closing == opening + 2 * count) & block.starts_with(closing, "]")
        block.check_syntax(is_closed, opening, expected)
        tokens = opening[:, None] + np.arange(1, 2 * count, 2)
        commas = tokens[:, :-1].ravel() + 1
        block.check_syntax(block.starts_with(commas, ","), commas, expected)
        if count > name_count > 0:
            # Storm allows unnamed rewards, but puts a space after a comma, unlike the decimal 1,5.
            block.check_syntax(block.follows_whitespace(commas + 1), commas, "a reward per name")
        values = block.parse_floats(tokens.ravel(), self._placeholders).reshape(tokens.shape)
        if values.any():
            self._rewards[level].append((self._counts[level] + lines, values))
        return closing + 1

    def _build_rewards(self) -> dict[str, Reward]:
        names = self._reward_line.split()
        count = self._reward_count or len(names)
        if count > len(names):
            names = (re.split("[ \t]", self._reward_line) + [""] * count)[:count]
            if list(filter(None, names)) != self._reward_line.split():
                cause = f"cannot match the names to the {count} rewards; name every reward"
                raise FormatError(f"@reward_models: {cause}")
            names = model_arrays.complete_reward_names(names)
        size = 8 * count * (self._counts["states"] + self._counts["choices"])
        self._reader.source.reserve_memory(size, "@reward_models", f"{count:,} rewards")
        rewards: dict[str, Reward] = {name: {} for name in names}
        if len(rewards) < count:
            raise FormatError(f"@reward_models: duplicate reward name in {names!r:.60}")
        for level, blocks in self._rewards.items():
            table = np.zeros((count, self._counts[level]))
            while blocks:
                indices, values = blocks.pop()
                table[:, indices] = values.T
            for name, row in zip(names, table, strict=True):
                rewards[name][level] = row
        return rewards


def _split_labels(line: str) -> list[str]:
    if not re.fullmatch(rf"(?:\s*(?:{LABEL_PATTERN}))*+\s*", line):
        raise ValueError(describe_mismatch("[rewards] and then labels", line))
    return [quoted or unquoted for quoted, unquoted in re.findall(LABEL_PATTERN, line)]
