"""Split a CSV file into cells with DuckDB, and parse numbers in a spreadsheet's display format."""

import codecs
import glob
import json
import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from compression import bz2, gzip, lzma, zstd
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
lazy import duckdb

from cmdpfast._core.resource_limits import get_default_thread_count
from cmdpfast._model.inputs.outcome_table import IdColumn

SAMPLE_ROWS = 1024  # the rows from which the delimiter and the header are detected
CSV_OPTIONS = "header=false, null_padding=true, quote='\"', escape='\"', comment=''"
CSV_OPTIONS += ", strict_mode=false, compression='none', hive_partitioning=false"
# DuckDB would otherwise fetch extensions, and spill into the working directory.
DUCKDB_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
ENCODING_HINT = (
    "pass its encoding=, such as 'cp1252' for Excel's plain CSV in Western Europe and the "
    "Americas; if it is a workbook, save it as CSV in UTF-8; if it is compressed, give it the "
    "suffix .gz, .bz2, .xz or .zst, or extract it"
)
DECOMPRESSORS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
# DuckDB expands wildcards, splits at backslashes while it does so, and needs a UTF-8 path.
UNSAFE_PATH = re.compile(r"[*?[\\\ud800-\udfff]")
_SPACES = " \xa0\u202f"
# ISO 4217 codes are listed, since other text, as in "SKU 5", does not make a column numeric.
_CODES = "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KRW|MXN"
_CODES += "|MYR|NGN|NOK|NZD|PHP|PLN|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|ZAR"
CURRENCY = f"(?:[A-Z]{{0,2}}[$£¥\u20a0-\u20bf]|{_CODES})"
_UNGROUPED = r"(?:0\d*|\d{4,})?[.,]\d+|\d+[.,](?:\d{1,2}|\d{4,})|\d*[.,]\d+[eE][-+]?\d+"
_GROUPED = r"\d{1,3}(?:(?:,\d{3})+\.|(?:\.\d{3})+,|(?:['" + _SPACES + r"]\d{3})+[.,])\d+"
_AFFIX = f"(?:[-+()%\u2212{_SPACES}]|{CURRENCY})*"
# A number whose last separator may be a thousands separator, and one where it can only be decimal.
AMBIGUOUS_PATTERN = _AFFIX + r"[1-9]\d{0,2}[.,]\d{3}" + _AFFIX + "(?: [a-zA-Z]+)?"
DECIMAL_PATTERN = f"{_AFFIX}(?:{_UNGROUPED}|{_GROUPED}){_AFFIX}"

_PREFIX = rf"(?P<before>[-+( ]*)(?P<currency>{CURRENCY}?)(?P<between>[-+( ]*)"
_MAGNITUDE = r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?P<power>[eE][-+]?\d{1,3})?"
_SUFFIX = rf"(?P<unit> ?(?:%|{CURRENCY})| [^\W\d]\S{{0,11}}?)?(?P<after> ?[-)]?)"
_FORMATTED_NUMBER = re.compile(_PREFIX + _MAGNITUDE + _SUFFIX)
_SIGNS = {"": 1, "+": 1, "-": -1, "()": -1}
_TO_ASCII = str.maketrans("\u2212\u2013\u2019\uff0e\xa0\u2009\u202f", "--'.   ")
MAX_NUMBER_LENGTH = 80  # a longer cell is not a number, and skips the regular expression


class CsvReader:
    """The rows that are not empty, as text in columns c0, c1, ... `head` holds the first rows."""

    def __init__(self, database: Any, path: Path, delimiter: str | None) -> None:
        self._database = database
        self._source = f"{_quote_sql_string(glob.escape(str(path)))}, {CSV_OPTIONS}"
        self._skipped_count = 0
        self.header: list[str] = []
        delimiter_option = "" if delimiter is None else f", delim={_quote_sql_string(delimiter)}"
        options = f"{delimiter_option}, all_varchar=true, parallel=false, sample_size={SAMPLE_ROWS}"
        query = f"SELECT Delimiter, Columns FROM sniff_csv({self._source}{options})"
        self.delimiter, columns = database.execute(query).fetchall()[0]
        # One extra column, to detect rows with too many cells.
        self.columns = [f"c{index}" for index in range(len(columns) + 1)]
        rows = database.execute(f"FROM {self._build_rows_sql()} LIMIT {SAMPLE_ROWS}").fetchall()
        self.head: list[list[str]] = [[(cell or "").strip() for cell in row] for row in rows]

    def add_columns(self, count: int) -> None:
        self.columns = [f"c{index}" for index in range(len(self.columns) + count)]

    def skip_header(self, header: list[str]) -> None:
        """Leave the rows up to `header` out of `head` and of `fetch_columns`."""
        self.header = header
        self._skipped_count = self.head.index(header) + 1
        del self.head[: self._skipped_count]

    def fetch_columns(self, *expressions: str) -> list[Any]:
        """Evaluate each SQL expression on every row: a bare column becomes an `IdColumn`."""
        names = {f"e{index}": sql for index, sql in enumerate(expressions)}
        query = "SELECT " + ", ".join(f"{sql} AS {name}" for name, sql in names.items())
        if has_text := not set(expressions).isdisjoint(self.columns):
            query = f"CREATE OR REPLACE TABLE cells AS {query}"
        try:
            arrays = self._run_query(f"{query} FROM {self._build_rows_sql(parallel=True)}")
        except duckdb.Error:  # the parallel reader fails on line breaks inside cells
            arrays = self._run_query(f"{query} FROM {self._build_rows_sql()}")
        if has_text:
            return [self._read_cells(name, sql in self.columns) for name, sql in names.items()]
        return [array[self._skipped_count :] for array in arrays]

    def find_cell(self, columns: list[str], pattern: str) -> str | None:
        """Some cell of these columns that matches a regular expression."""
        cells = f"SELECT unnest([{', '.join(columns)}]) AS cell FROM {self._build_rows_sql()}"
        query = f"FROM ({cells}) WHERE regexp_full_match(cell, ?) LIMIT 1"
        matches = self._database.execute(query, [rf"\s*(?:{pattern})\s*"]).fetchall()
        return str(matches[0][0]).strip() if matches else None

    def _read_cells(self, name: str, is_text: bool) -> IdColumn | NDArray[Any]:
        """A column of the table `cells`. For text, a join is much faster than an ENUM."""
        if not is_text:
            return self._run_query(f"SELECT {name} FROM cells")[0][self._skipped_count :]
        fields = f"rowid - {self._skipped_count} AS idx, coalesce({name}, '') AS label"
        rows = f"(SELECT {fields} FROM cells WHERE idx >= 0)"
        labels = f"SELECT label FROM {rows} GROUP BY label ORDER BY min(idx)"
        self._run_query(f"CREATE OR REPLACE TABLE labels AS {labels}")
        join = f"SELECT idx, labels.rowid::INTEGER FROM {rows} JOIN labels USING (label)"
        row_indices, joined_codes = self._run_query(join)
        codes = np.empty_like(joined_codes)
        codes[row_indices] = joined_codes  # a join does not preserve row order
        return IdColumn(codes, self._run_query("FROM labels")[0].tolist())

    def _run_query(self, query: str) -> list[NDArray[Any]]:
        result = self._database.sql(query)
        return [] if result is None else list(result.fetchnumpy().values())

    def _build_rows_sql(self, parallel: bool = False) -> str:
        types = ", ".join(f"{column}: 'VARCHAR'" for column in self.columns)
        return (
            f"read_csv({self._source}, auto_detect=false, skip=0, parallel={parallel}, "
            "nullstr='\n', allow_quoted_nulls=false, "  # so that only an absent cell is NULL
            f"delim={_quote_sql_string(self.delimiter)}, columns={{{types}}}) "
            "WHERE CASE WHEN c0 >= '!' THEN true "  # skips the regex for most rows
            f"ELSE regexp_matches(concat({', '.join(self.columns)}), '\\S') END"
        )


@contextmanager
def open_csv(path: Path, delimiter: str | None, encoding: str | None) -> Iterator[CsvReader]:
    if find_spec("duckdb") is None:
        raise ImportError("read_csv requires DuckDB: pip install 'cmdpfast[csv]'")
    config = DUCKDB_SETTINGS | {"threads": get_default_thread_count()}
    try:
        with ExitStack() as stack, duckdb.connect(config=config) as database:
            database.execute("SET enable_progress_bar = false")
            yield CsvReader(database, _convert_file(path.absolute(), encoding, stack), delimiter)
    except UnicodeError as error:
        raise ValueError(f"decoding with {encoding=} failed ({error}); {ENCODING_HINT}") from error
    except duckdb.Error as error:
        if "Invalid unicode" in str(error):
            raise ValueError(f"the file is not UTF-8 text; {ENCODING_HINT}") from error
        cause = " ".join(str(error).split("Possible")[0].split("\n\n")[0].split())[:400]
        hint = "close any unterminated quote, pass delimiter=, or save it as plain CSV in"
        raise ValueError(f"CSV parsing failed ({cause}); {hint} UTF-8") from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's message for Ctrl-C
            raise KeyboardInterrupt from None
        raise


def _convert_file(path: Path, encoding: str | None, stack: ExitStack) -> Path:
    """The file, or else an uncompressed UTF-8 copy that DuckDB can read and `stack` deletes."""
    if decompressor := DECOMPRESSORS.get(path.suffix.lower()):
        source = decompressor.open(path)
        try:
            path = stack.enter_context(_copy_file(source, mode="wb"))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise ValueError(f"{path.suffix} decompression failed ({error})") from error
    with path.open("rb") as file:
        if not (head := file.read(4)):
            raise ValueError("the file is empty; expected a header and data rows")
    encoding = encoding or json.detect_encoding(head)  # which reads Unicode's byte-order marks
    if codecs.lookup(encoding).name.startswith("utf-8") and not UNSAFE_PATH.search(str(path)):
        return path
    return stack.enter_context(_copy_file(path.open(encoding=encoding), "w", "utf-8"))


@contextmanager
def _copy_file(source: IO[Any], mode: str, encoding: str | None = None) -> Iterator[Path]:
    with source, tempfile.NamedTemporaryFile(mode, encoding=encoding) as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        yield Path(copy.name)


def _quote_sql_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def parse_number(cell: str, separator: str | None) -> tuple[float, str]:
    """A cell's value, or NaN, and its unit. With no `separator`, "." is decimal, "," invalid."""
    text = cell.translate(_TO_ASCII).strip()
    if len(text) > MAX_NUMBER_LENGTH or (match := _FORMATTED_NUMBER.fullmatch(text)) is None:
        return math.nan, ""
    sign = _SIGNS.get((match["before"] + match["between"] + match["after"]).replace(" ", ""))
    integer_part, _, fraction = match["digits"].partition(separator or ".")
    groups = re.split({".": "[,' ]", ",": "[.' ]", None: "[' ]"}[separator], integer_part)
    grouped = len(groups) == 1 or re.fullmatch(r"[1-9]\d{0,2}(_\d{3})+", "_".join(groups))
    if sign is None or not grouped or not "".join([*groups, fraction]).isdecimal():
        return math.nan, ""
    number = sign * Decimal(f"{''.join(groups)}.{fraction}{match['power'] or ''}")
    unit = match["currency"] + (match["unit"] or "").strip()
    return (float(number / 100), "") if unit == "%" else (float(number), unit)
