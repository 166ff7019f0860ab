"""What a report says, apart from how it is drawn. All of it is plain text; each view escapes it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mrc.units import format_bytes, format_duration, format_number

Row = dict[str, Any]
UNKNOWN = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    cells: list[list[str]]
    #: The unrounded rows, for download.
    data: list[Row]
    #: How many leading columns hold names, not numbers.
    text_columns: int = 1

    @classmethod
    def of(cls, title: str, rows: list[Row], columns: Iterable["Column"], text_columns: int = 1) -> "Table":
        """A table of those columns that have a value in some row."""
        shown = [column for column in columns if any(row.get(column[1]) is not None for row in rows)]
        cells = [[UNKNOWN if row.get(key) is None else show(row[key]) for _, key, show in shown] for row in rows]
        return cls(title, [heading for heading, _, _ in shown], cells, rows, text_columns)


#: Heading, field and formatter.
Column = tuple[str, str, Callable[[Any], str]]


class Note(NamedTuple):
    title: str
    paragraphs: Sequence[str] = ()
    #: Lines to paste into a shell.
    commands: Sequence[str] = ()


class Section(NamedTuple):
    title: str
    notes: list[Note]


@dataclass(frozen=True)
class Page:
    title: str
    #: One line on what was studied.
    subject: str
    #: The answer, a sentence each.
    answers: list[str]
    tables: list[Table]
    #: One line on what the money figures assume.
    basis: str
    warnings: list[str]
    #: Label and value of the few figures that matter most.
    headlines: list[tuple[str, str]] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


def percent(share: float) -> str:
    return f"{share:.1%}"


def usd(amount: float) -> str:
    size = abs(amount)
    digits = f"{size:,.0f}" if size >= 1000 else f"{size:,.2f}" if size >= 1 or size == 0 else f"{size:#.3g}"
    return f"{'-' if amount < 0 else ''}${digits}"


def count(number: float) -> str:
    return f"{number:,.0f}"


def spoken(number: float) -> str:
    """A large count as it is said: 145M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if number >= size:
            return f"{format_number(number / size)}{suffix}"
    return count(number)


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def flatten(document: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """Nested settings as (name, value) lines, without those that are unset."""
    lines = []
    for key, value in document.items():
        name = f"{prefix}{key.removesuffix('_details')}"
        if isinstance(value, dict):
            lines += flatten(value, f"{name}: ")
        elif value not in (None, "", [], ()):
            lines.append((name.replace("_", " "), _setting(key, value)))
    return lines


def _setting(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and key.endswith("bytes"):
        return format_bytes(value)
    if isinstance(value, int | float) and key in ("ttl_s", "retain_s"):
        return format_duration(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return f"{value:,.6g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
