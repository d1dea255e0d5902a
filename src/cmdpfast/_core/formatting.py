"""Text and HTML formatting of results."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import islice
from typing import Any

MAX_HTML_ROWS = 60  # the maximum number of table rows in an HTML representation
MAX_LISTED_ITEMS = 6  # the maximum number of items that a `repr` lists; the rest are counted


@dataclass(frozen=True)
class Report:
    """Heading lines, a table and notes. All are plain text, which `to_html` escapes."""

    lines: Sequence[str]  # the first is the title
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        notes = ["", *self.notes] if self.notes else []
        return "\n".join([*self.lines, *format_table(self.header, self.rows), *notes])

    def to_html(self) -> str:
        title, *lines = self.lines
        html = f"<div><strong>{escape(title)}</strong></div>{_wrap_in_tags('div', lines)}"
        if self.rows:
            head = f"<tr>{_wrap_in_tags('th', self.header)}</tr>"
            body = "".join(f"<tr>{_wrap_in_tags('td', r)}</tr>" for r in self.rows[:MAX_HTML_ROWS])
            html += f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        if len(self.rows) > MAX_HTML_ROWS:
            html += f"<div>and {len(self.rows) - MAX_HTML_ROWS:,} more</div>"
        html += _wrap_in_tags("div", self.notes)
        # These classes keep MathJax from reading the text between two dollar signs as TeX.
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


class HtmlReprMixin:
    """Provides `_repr_html_` for notebooks from `_build_report`."""

    def _build_report(self) -> Report:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self._build_report().to_html()


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return an empty line and the aligned table lines; no lines if `rows` is empty."""
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    template = "  ".join([f"{{:<{widths[0]}}}", *(f"{{:>{width}}}" for width in widths[1:])])
    return ["", *(template.format(*row) for row in [header, *rows])]


def format_title(instance: object) -> str:
    return repr(instance).removeprefix("<").removesuffix(">")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Collection[Any], format_item: Callable[[Any], str] = repr) -> str:
    """Join the first MAX_LISTED_ITEMS items, and append the count of the rest."""
    text = ", ".join(map(format_item, islice(items, MAX_LISTED_ITEMS))) or "none"
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_bracket(bracket: Iterable[float], format_spec: str = ".6g") -> str:
    """Format both bounds of an interval, or one if they format identically."""
    return " to ".join(dict.fromkeys(format(end, format_spec) for end in bracket))


def format_sense(problem: Any) -> str:
    return "minimize" if problem.maximize is None else "maximize"


def format_objective(problem: Any) -> str:
    """Format the objective and the criterion of a `Problem` or a `Coupled` problem."""
    return f"{format_sense(problem)} {problem.objective.name}, {problem.criterion}"


def _wrap_in_tags(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def join_with_and(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.1f} GiB"
