"""A vectorized tokenizer, which reads a text file in blocks of whole lines."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import find_first_true
from cmdpfast._core.atomic_write import PathLike
from cmdpfast._io.formats.model_arrays import intern_names
from cmdpfast._io.formats.source import FormatError, SourceFile, open_source

type Tokens = NDArray[np.intp]  # indices into a `TokenBlock`
type Columns = dict[str, NDArray[Any]]

BLOCK_SIZE = 1 << 19  # characters, so that a block's tokens stay in cache
MAX_LINE_LENGTH = 1 << 24
MAX_DIGITS = 18  # of a count or an index, so that it fits 64 bits
BLANK_LINES_PATTERN = re.compile(r"\s*\n")

WHITESPACE, WORD, DELIMITER = range(3)
_NONWORD_CLASSES = dict.fromkeys(b" \t\f\v", WHITESPACE) | dict.fromkeys(b"\n:,[]", DELIMITER)
CHARACTER_CLASSES = bytes(_NONWORD_CLASSES.get(byte, WORD) for byte in range(256))


@contextmanager
def open_text(path: PathLike, comment: str, max_bytes: float | None) -> Iterator[LineReader]:
    with open_source(path, max_bytes) as source:
        file = source.file
        # Storm compresses a text file as a tar archive with one member.
        if (members := source.list_members()) is not None:
            if len(members) != 1:
                cause = f"expected 1 member, but found {len(members)}; for UMB, use read_umb"
                raise FormatError(f"the archive: {cause}")
            (span,) = members.values()
            file.seek(span.start)
            file = io.BytesIO(file.read(len(span)))
        with io.TextIOWrapper(file, "utf-8-sig", "replace") as text_file:
            yield LineReader(source, text_file, comment)


class LineReader:
    """Reads a file line by line or in blocks, with comments removed."""

    def __init__(self, source: SourceFile, file: TextIO, comment: str) -> None:
        self.source, self._file = source, file
        self.line_number = 0  # of the last line read
        self._comment = re.compile(comment, re.ASCII)
        self._text, self._offset = "", 0

    @property
    def location(self) -> str:
        return f"line {max(self.line_number, 1)}"

    def build_error(self, cause: str) -> FormatError:
        return FormatError(f"{self.location}: {cause}")

    def peek_line(self) -> str:
        """The next line that is not blank, with its indentation; "" at the end of the file."""
        while self._fill_buffer():
            if blank_lines := BLANK_LINES_PATTERN.match(self._text, self._offset):
                self._consume_text(blank_lines.end())
            else:
                return self._text[self._offset : self._text.index("\n", self._offset)]
        return ""

    def read_line(self, pattern: str = ".*", expected: str = "") -> str:
        """Consume and strip the line of `peek_line`, which must match `pattern`."""
        length = len(self.peek_line())
        line = self._consume_text(self._offset + length + 1).strip()
        if not re.fullmatch(pattern, line):
            raise self.build_error(describe_mismatch(expected, line))
        return line

    def parse_count(self, word: str, expected: str) -> int:
        """Parse a count from the last line read; `expected` describes it in the error message."""
        if not re.fullmatch(f"[0-9]{{1,{MAX_DIGITS}}}", word):
            raise self.build_error(describe_mismatch(expected, word))
        return int(word)

    def iter_blocks(self, until: re.Pattern[str] | None = None) -> Iterator[TokenBlock]:
        """One or more blocks, up to the end of the file or the first match of `until`."""
        while True:
            stop = until.search(self._text, self._offset) if until else None
            line_offset = self.line_number
            yield TokenBlock(self._consume_text(stop.start() if stop else None), line_offset)
            if stop or not self._fill_buffer():
                return

    def _consume_text(self, end: int | None) -> str:
        consumed = self._text[self._offset : end]
        self._offset += len(consumed)
        self.line_number += consumed.count("\n")
        return consumed

    def _fill_buffer(self) -> bool:
        if self._offset == len(self._text) and (block := self._file.read(BLOCK_SIZE)):
            remainder = self._file.readline(MAX_LINE_LENGTH)
            text = self._comment.sub("", (block + remainder).removesuffix("\n") + "\n")
            for character in "\0", "\N{REPLACEMENT CHARACTER}":
                if character in text:
                    self.line_number += text.count("\n", 0, text.index(character)) + 1
                    hint = "save the file as UTF-8, plain or compressed with gzip or xz"
                    raise self.build_error(f"invalid UTF-8 or NUL byte ({character!r}); {hint}")
            if len(remainder) == MAX_LINE_LENGTH:
                self.line_number += block.count("\n") + 1
                raise self.build_error(f"line length exceeds {MAX_LINE_LENGTH:,} characters")
            self._text, self._offset = text, 0
        return self._offset < len(self._text)


class TokenBlock:
    """Lines split into words and the single-character delimiters ``: , [ ]`` and newline."""

    def __init__(self, text: str, line_offset: int) -> None:
        self._data, self._line_offset = f"\n{text}\n".encode(), line_offset
        classes = np.frombuffer(self._data.translate(CHARACTER_CLASSES), np.uint8)
        is_word = classes == WORD
        joined = is_word[1:] & is_word[:-1]
        is_start, is_end = classes != WHITESPACE, classes != WHITESPACE
        is_start[1:] ^= joined
        is_end[:-1] ^= joined
        self._starts, self._ends = np.flatnonzero(is_start), np.flatnonzero(is_end) + 1
        self.first_bytes = np.frombuffer(self._data, np.uint8)[self._starts]  # of each token
        newlines = self.find_delimiter("\n")
        nonempty = np.diff(newlines) > 1  # these lines get their first token and their newline
        self.line_starts, self.line_ends = newlines[:-1][nonempty] + 1, newlines[1:][nonempty]

    def find_delimiter(self, character: str) -> Tokens:
        return np.flatnonzero(self.first_bytes == ord(character))

    def starts_with(self, tokens: Tokens, character: str) -> BoolArray:
        return np.asarray(self.first_bytes.take(tokens, mode="clip") == ord(character))

    def follows_whitespace(self, tokens: Tokens) -> BoolArray:
        return self._starts[tokens] > self._ends[tokens - 1]

    def check_word(self, tokens: Tokens, word: bytes, expected: str) -> None:
        for group, words in self._group_by_length(tokens, tokens):
            self.check_syntax(words == word, tokens[group], expected)

    def parse_indices(self, tokens: Tokens, expected: str, upper_bound: int) -> IndexArray:
        values = np.empty(len(tokens), np.int32)
        for group, words in self._group_by_length(tokens, tokens):
            digits = words.view(np.uint8).reshape(len(words), -1) - ord("0")
            if digits.max() > 9 or words.itemsize > MAX_DIGITS:
                index = group[find_first_true(digits.max(axis=1) > 9)]
                raise self.build_token_error(tokens[index], expected)
            numbers = digits[:, 0].astype(np.int64)
            for column in digits.T[1:]:
                numbers = 10 * numbers + column
            if numbers.max() >= upper_bound:
                index = find_first_true(numbers >= upper_bound)
                cause = f"expected {expected} below {upper_bound}, but found {numbers[index]}"
                raise self.build_error(tokens[group[index]], cause)
            values[group] = numbers
        return values

    @np.errstate(over="ignore")
    def parse_floats(self, tokens: Tokens, placeholders: Mapping[str, float] = {}) -> FloatArray:
        """Parse decimals, fractions, or keys of `placeholders`."""
        values = np.empty(len(tokens))
        for group, words in self._group_by_length(tokens, tokens):
            try:
                values[group] = words.astype(np.float64)
            except ValueError:
                distinct, codes = np.unique(words, return_inverse=True)
                numbers = [to_number(word.decode(), placeholders) for word in distinct.tolist()]
                values[group] = np.array(numbers)[codes]
        if not (is_finite := np.isfinite(values)).all():
            raise self.build_token_error(tokens[~is_finite][0], "a finite number")
        return values

    def intern_ranges(self, start: Tokens, stop: Tokens, names: dict[str, int]) -> IndexArray:
        """Intern each token range's text in `names`. An empty range is the empty string."""
        codes = np.empty(len(start), np.int32)
        nonempty = np.flatnonzero(start < stop)
        if len(nonempty) < len(start):
            codes[:] = names.setdefault("", len(names))
        for group, words in self._group_by_length(start[nonempty], stop[nonempty] - 1):
            # Integers sort several times as fast as strings.
            keys = words.astype("S8").view(np.uint64) if words.itemsize <= 8 else words
            _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
            strings = map(bytes.decode, words[first_indices].tolist())
            codes[nonempty[group]] = intern_names(strings, names)[inverse]
        return codes

    def check_syntax(self, condition: BoolArray, tokens: Tokens, expected: str) -> None:
        """Raise FormatError for the line of the first token at which `condition` is false."""
        if condition.all():
            return
        token = tokens[find_first_true(~condition)]
        start = self._data.rfind(b"\n", 0, self._starts[token]) + 1
        line = self._data[start : self._data.index(b"\n", start)].decode()
        cause = describe_mismatch(expected, line.strip(" \t"))
        if re.search(r"(:\s*|^[\s\d]+)\[.*,.*\]", line[:200]):
            cause += "; intervals are not supported"
        elif re.search(r"\d,\d", line):
            cause += "; decimals need a point, not a comma"
        raise self.build_error(token, cause)

    def build_token_error(self, token: int, expected: str) -> FormatError:
        word = self._data[self._starts[token] : self._ends[token]].decode()
        return self.build_error(token, describe_mismatch(expected, word))

    def build_error(self, token: int, cause: str) -> FormatError:
        line_number = self._line_offset + self._data.count(b"\n", 0, self._starts[token])
        return FormatError(f"line {line_number}: {cause}")

    def _group_by_length(self, start: Tokens, last: Tokens) -> Iterator[tuple[Tokens, Any]]:
        """Group spans of tokens by their length, so that each group is one array of strings."""
        starts, data = self._starts[start], self._data
        lengths = self._ends[last] - starts
        for length in np.flatnonzero(np.bincount(lengths)).tolist():
            group = np.flatnonzero(lengths == length)
            windows = np.ndarray(len(data) - length + 1, f"S{length}", data, strides=(1,))
            yield group, windows[starts[group]]


class LabelCollector:
    """Builds sets of states from each state's labels. `split_labels` may raise ValueError."""

    def __init__(self, split_labels: Callable[[str], list[str]], names: Iterable[str] = ()) -> None:
        self._split_labels = cache(split_labels)
        self._members = defaultdict[str, list[IndexArray]](list, {name: [] for name in names})

    def add_labels(self, block: TokenBlock, states: IndexArray, start: Tokens, end: Tokens) -> None:
        """Assign each state the labels in its token range from `start` to `end`."""
        texts: dict[str, int] = {}
        codes = block.intern_ranges(start, end, texts)
        groups = np.split(states[codes.argsort()], np.bincount(codes).cumsum())
        for text, code in texts.items():
            try:
                for name in self._split_labels(text):
                    self._members[name].append(groups[code])
            except ValueError as error:
                raise block.build_error(start[codes == code][0], str(error)) from None

    def build_sets(self, source: SourceFile, state_count: int) -> dict[str, BoolArray]:
        description = f"{len(self._members):,} sets of {state_count:,} states"
        source.reserve_memory(len(self._members) * state_count, "the labels", description)
        sets = {name: np.zeros(state_count, np.bool_) for name in sorted(self._members)}
        for name, mask in sets.items():
            for states in self._members[name]:
                mask[states] = True
        return sets


def to_number(word: str, placeholders: Mapping[str, float]) -> float:
    """The value of a decimal, a fraction or a placeholder; NaN for anything else."""
    numerator, slash, denominator = word.partition("/")
    try:
        return int(numerator) / int(denominator) if slash else float(word)
    except ValueError, ArithmeticError:
        return placeholders.get(word, np.nan)


def describe_mismatch(expected: str, found: str) -> str:
    quoted = repr(found if len(found) <= 60 else found[:57] + "...")
    return f"expected {expected}, but found {quoted if found else 'the end of the file'}"


def concatenate_blocks(blocks: list[Columns]) -> Columns:
    """Concatenate each column, and remove it from `blocks` to release its memory."""
    return {key: np.concatenate([block.pop(key) for block in blocks]) for key in list(blocks[0])}
