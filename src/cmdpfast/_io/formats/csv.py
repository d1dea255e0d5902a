"""Read a model from a CSV file: locate its columns, and infer the type of each."""

import os
import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import find_first_true
from cmdpfast._io.formats import csv_cells
from cmdpfast._io.formats.csv_cells import CsvReader, open_csv
from cmdpfast._model.inputs.outcome_table import ColumnRoles, IdColumn, OutcomeTable, group_outcomes
from cmdpfast._model.model import Model

NUMBER = re.compile(r"[-+.,0-9eE]+")
INTEGER = re.compile(r"0|-?[1-9][0-9]*")
AMBIGUOUS_INTEGER = re.compile(r"-?[1-9][0-9]{0,2}\.000")
ZERO_PADDED = re.compile(r"-?0[0-9]+")
INTEGRAL_NUMBER = re.compile(r"-?[0-9]{1,40}(\.0+)?|-?[0-9](\.[0-9]{1,40})?[eE]\+[0-9]{1,2}")
NOT_INTEGER = 1 - 2**31  # the query result for a cell that is not a canonical integer
MAX_EXTRA_CELLS = 256  # the empty cells that a row may have beyond the longest sampled row
ROW_ERRORS = {
    1: "has a cell in a column with no name; name it, or quote cells that contain the delimiter",
    2: "has an unterminated quote that spans later rows; close the quote",
}


def read_csv(
    path: str | os.PathLike[str],
    *,
    initial: Any,
    state: str = "idstatefrom",
    action: str = "idaction",
    next_state: str = "idstateto",
    probability: str | None = "probability",
    count: str | None = None,
    signals: Sequence[str] | None = None,
    terminal: Any = None,
    sets: Mapping[str, Any] | None = None,
    normalize: bool = False,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
) -> Model:
    """Read a CSV file with one row for each outcome, or for each logged transition.

    It requires the extra ``cmdpfast[csv]``. Columns are matched by name, case-insensitively. Rows
    above the header, empty rows and whitespace around cells are ignored.

    Parameters
    ----------
    path : str or path
        It is decompressed if its suffix is .gz, .bz2, .xz or .zst.
    initial, state, action, next_state, probability, count, terminal, sets, normalize
        As in `Model.from_table`.
    signals : sequence of str, optional
        The signal columns, spelled as the model should name them. By default, every other numeric
        column: spelled as in the header if the id column arguments match the header's case, and
        otherwise in lower case.
    delimiter, decimal : str, optional
        The field delimiter and the decimal separator. By default, detected from the file.
    encoding : str, optional
        Any Python codec, such as "cp1252". By default, UTF-8 or UTF-16.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; for in-memory data use Model.from_table")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    roles = ColumnRoles([state, action, next_state], probability, count, signals)
    try:
        with open_csv(Path(path), delimiter, encoding) as sheet:
            columns = _read_table(sheet, roles, decimal)
        raw = group_outcomes(columns, initial, terminal, sets)
        return Model._from_raw_model(replace(raw, copy=False), normalize)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from error.__cause__


def _read_table(reader: CsvReader, roles: ColumnRoles, decimal: str | None) -> OutcomeTable:
    columns = _read_header(reader, roles)
    for name in filter(roles.is_model_index, columns):
        columns[name].parse_ids(columns[name].fetch_text()).check_single_model(name)
    ids = [columns[name] for name in roles.id_columns]
    number_names = *roles.numeric_columns, *filter(roles.is_optional, columns)
    numbers = [columns[name] for name in number_names]
    separator = decimal or _detect_decimal_separator(reader, numbers)
    parsed = ids + [column for column in numbers if all(map(NUMBER.fullmatch, column.sample))]
    parsed_indices = {column.index for column in parsed}
    id_sql = [column.build_id_sql() for column in ids]
    number_sql = [column.build_number_sql(separator) for column in numbers]
    error_sql = _build_row_error_sql(reader, parsed_indices)
    *arrays, errors = reader.fetch_columns(*id_sql, *number_sql, error_sql)
    if errors.any():  # a row that is longer than the sampled ones is valid if the rest is empty
        reader.add_columns(MAX_EXTRA_CELLS)
        (errors,) = reader.fetch_columns(_build_row_error_sql(reader, parsed_indices))
    if errors.any():
        row = find_first_true(errors != 0)
        raise _build_row_error(row, ROW_ERRORS[errors[row]])
    state, action, next_state = map(_CsvColumn.parse_ids, ids, arrays[:3], strict=True)
    state, next_state = _infer_id_types(separator, state, next_state)
    (action,) = _infer_id_types(separator, action)
    values = {}
    for column, array in zip(numbers, arrays[3:], strict=True):
        if column.required or column.is_numeric(array, separator):
            values[column.name] = column.parse_numbers(array, separator)
    return OutcomeTable(roles, [state, action, next_state], values, hand_edited=True)


class _CsvColumn:
    """The cells below one name of the header."""

    def __init__(self, reader: CsvReader, index: int, name: str, required: bool) -> None:
        self.reader, self.index, self.name, self.required = reader, index, name, required
        self.sql = reader.columns[index]
        self.sample = [row[index] for row in reader.head]

    def fetch_text(self) -> IdColumn:
        return cast(IdColumn, self.reader.fetch_columns(self.sql)[0])

    def build_id_sql(self) -> str:
        """SQL for the text or, if the sample holds only integers, for integers or `NOT_INTEGER`."""
        if not all(map(INTEGER.fullmatch, self.sample)):
            return self.sql
        number = f"try_cast({self.sql} AS INTEGER)"  # alone, it would round 1.5 and accept 007
        return f"CASE WHEN {number}::VARCHAR = {self.sql} THEN {number} ELSE {NOT_INTEGER} END"

    def build_number_sql(self, separator: str | None) -> str:
        text = f"replace(replace({self.sql}, '.', '!'), ',', '.')" if separator == "," else self.sql
        flag = ""
        if not {"true", "false"}.isdisjoint(map(str.lower, self.sample)):
            flag = f"CASE lower(trim({self.sql})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END, "
        return f"coalesce({flag}try_cast({text} AS DOUBLE), 'NaN'::DOUBLE)"

    def parse_ids(self, ids: IdColumn | NDArray[Any]) -> IdColumn:
        if not isinstance(ids, IdColumn):
            if ids.min(initial=0) > NOT_INTEGER:
                return IdColumn(ids)
            ids = self.fetch_text()
        labels = list(map(_normalize_text, cast(list[str], ids.labels)))
        if all(labels) and not re.search("[\r\n]", "".join(labels)):
            return ids.replace_labels(labels)
        invalid = np.array([not re.fullmatch("[^\r\n]+", label) for label in labels])
        row = find_first_true(invalid[ids.codes])
        if labels[ids.codes[row]]:
            raise _build_row_error(row, ROW_ERRORS[2])
        (lines,) = self.reader.fetch_columns(f"concat_ws(' ', {', '.join(self.reader.columns)})")
        hint = "enter a value, or delete the row if it holds totals, units or a remark"
        line = " ".join(lines[row].split())[:80]
        raise _build_row_error(row, f"has no value in column {self.name!r}; {hint}: {line!r}")

    def is_numeric(self, array: FloatArray, separator: str | None) -> bool:
        """Whether the column has a plain number, or mostly formatted numbers."""
        if not np.isnan(array).all():
            return True
        values = [csv_cells.parse_number(cell, separator or ".")[0] for cell in self.sample]
        return bool(2 * np.isfinite(values).sum() > len(values))

    def parse_numbers(self, array: FloatArray, separator: str | None) -> FloatArray:
        """Fill the NaN elements of `array` by parsing their cells as formatted numbers."""
        if not (unparsed := np.isnan(array)).any():
            return array
        texts = self.fetch_text()
        cells = cast(list[str], texts.labels)
        values, units = np.zeros(len(cells)), np.full(len(cells), "", object)
        values[texts.codes] = array

        def build_cell_error(code: int, hint: str) -> ValueError:
            cell = repr(cells[code].strip()[:80]) if cells[code].strip() else "no value"
            hint += "" if self.required else ", or list the columns to read in signals="
            row = find_first_true(texts.codes == code)
            return _build_row_error(row, f"has {cell} in column {self.name!r}; {hint}")

        for code in np.unique(texts.codes[unparsed]).tolist():
            values[code], units[code] = csv_cells.parse_number(cells[code], separator)
            if np.isnan(values[code]):
                hint = f"write a number such as -1234{separator or '.'}5"
                if separator is None and "," in cells[code]:
                    hint += ", or pass decimal=',' or '.'"
                raise build_cell_error(code, hint)
        # A currency sign is only formatting, but a word such as "million" may scale the value.
        first = find_first_true(units != "")
        is_currency = bool(re.fullmatch(csv_cells.CURRENCY, units[first]))
        unit_optional = (units == "") & (is_currency | (values == 0))
        if (differs := (units != units[first]) & ~unit_optional).any():
            other = cells[find_first_true(differs)].strip()
            raise build_cell_error(first, f"another cell is {other!r}; use one unit per column")
        return values.take(texts.codes)


def _read_header(reader: CsvReader, roles: ColumnRoles) -> dict[str, _CsvColumn]:
    """Skip to the row after the header, and return the columns under the model's names for them."""
    keys = set(map(_to_key, roles.required))

    def score_row(row: list[str]) -> tuple[int, int]:
        return len(keys.intersection(map(_to_key, row))), sum(map(bool, row))

    complete_rows = (row for row in reader.head if keys.issubset(map(_to_key, row)))
    header = next(complete_rows, None) or max(reader.head, key=score_row, default=[])
    indices: dict[str, int] = {}
    for index, key in enumerate(map(_to_key, header)):
        is_repeated = key and indices.setdefault(key, index) != index
        if is_repeated and (key in keys or roles.signals is None):
            raise ValueError(f"the header has duplicate column {key!r}; rename one")
    if len(indices) < 2:
        cause = f"parsing with delimiter={reader.delimiter!r} finds no header with the columns"
        hint = "add one, close any unterminated quote, or pass delimiter="
        raise ValueError(f"{cause} {roles.required}; {hint}")
    names = {name: indices[_to_key(name)] for name in roles.required if _to_key(name) in indices}
    roles.check_columns(names, [cell[:80] for cell in header if cell])
    reader.skip_header(header)
    # The other columns keep the header's letter case if the caller's id columns do.
    header = list(map(_normalize_text, header))
    verbatim = all(header[names[name]].endswith(_normalize_text(name)) for name in roles.id_columns)
    names |= {header[i] if verbatim else key: i for key, i in indices.items() if key not in keys}
    return {name: _CsvColumn(reader, i, name, name in roles.required) for name, i in names.items()}


def _detect_decimal_separator(reader: CsvReader, columns: list[_CsvColumn]) -> str | None:
    """The decimal separator of the first unambiguous number. All others must agree with it."""
    cells = chain.from_iterable(column.sample for column in columns)
    unambiguous = next(filter(re.compile(csv_cells.DECIMAL_PATTERN).fullmatch, cells), None)
    if unambiguous is None and reader.delimiter != "," and columns:
        names = [column.sql for column in columns]
        cell = reader.find_cell(names, f"{csv_cells.AMBIGUOUS_PATTERN}|{csv_cells.DECIMAL_PATTERN}")
        if cell and not (unambiguous := reader.find_cell(names, csv_cells.DECIMAL_PATTERN)):
            cause = f"the separator in {cell!r} may be a decimal or a thousands separator"
            hint = f"pass decimal={max('.,', key=cell.rfind)!r} if it is decimal, and otherwise"
            raise ValueError(f"{cause}; {hint} the other separator")
    return None if unambiguous is None else max(".,", key=unambiguous.rfind)


def _build_row_error_sql(reader: CsvReader, parsed: set[int]) -> str:
    """SQL for a row's key in `ROW_ERRORS`, or 0. Parsing validates the `parsed` columns."""
    named = [index for index, name in enumerate(reader.header) if name]
    delimiter = f"\\x{{{ord(reader.delimiter[0]):x}}}"
    embedded_row = f"[\\r\\n]([^{delimiter}\\r\\n]*{delimiter}){{{min(len(named) - 1, 100)}}}"
    cases = [f"WHEN {reader.columns[-1]} IS NOT NULL THEN 1::TINYINT"]
    for index, sql in enumerate(reader.columns):
        if index not in parsed:
            pattern, error = (r"\S", 1) if index > named[-1] else (embedded_row, 2)
            condition = f"CASE WHEN {sql} <> '' THEN regexp_matches({sql}, '{pattern}') END"
            cases.append(f"WHEN {condition} THEN {error}::TINYINT")
    return f"CASE {' '.join(cases)} ELSE 0::TINYINT END"


def _infer_id_types(separator: str | None, *columns: IdColumn) -> list[IdColumn]:
    """Columns of one kind of id, with integral numbers as int unless some are zero-padded."""
    texts = cast(list[str], [label for ids in columns for label in ids.labels or ()])
    if not (numerals := list(filter(INTEGRAL_NUMBER.fullmatch, texts))):
        return list(columns)
    if any(map(ZERO_PADDED.fullmatch, numerals)):
        labelled = map(IdColumn.to_labelled, columns)
        return [ids.replace_labels(list(map(str, ids.labels or ()))) for ids in labelled]
    if separator != ".":  # "1.000" may mean 1000, so it must not merge with 1
        numerals = [text for text in numerals if not AMBIGUOUS_INTEGER.fullmatch(text)]
    numbers = {text: Decimal(text) for text in numerals}
    integers: dict[Hashable, int] = {text: int(x) for text, x in numbers.items() if x == int(x)}
    return [
        ids.replace_labels([integers.get(x, x) for x in ids.labels]) if ids.labels else ids
        for ids in columns
    ]


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _to_key(name: str) -> str:
    return _normalize_text(name).removeprefix("# ").lower()  # numpy.savetxt writes "# " first


def _build_row_error(row: int, cause: str) -> ValueError:
    return ValueError(f"row {row + 1:,} below the header {cause}")
