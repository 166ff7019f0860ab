"""A table of a report, and the same rows and columns as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mrc.report.formats import UNITS, UNKNOWN, Format, format_of
from mrc.results import Row
from mrc.units import format_bytes

#: A field, after its heading and before its format where those do not follow from its name.
Column = str | tuple[str, str] | tuple[str, str, Format]
_HEADINGS = {"gpu": "GPU", "usd_per_mtok": "$/Mtok", "usd_per_month": "$/month", "tokens_per_s": "Tokens/s"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LONGEST_UNWRAPPED = 18
#: A longer table is not offered whole, to keep the page small.
_MOST_WHOLE_ROWS = 1100


class Cell(NamedTuple):
    text: str
    #: Unrounded, and in `unit`. None for text.
    number: float | None = None
    unit: str = ""

    @classmethod
    def of(cls, value: Any, show: Format, key: str = "") -> "Cell":
        if isinstance(value, Cell):
            return value
        if value is None:
            return MISSING
        if isinstance(value, str | bool):
            return cls(show(value))
        unit, factor = UNITS.get(show, ("tokens" * bool(re.search("tokens(?!_per)", key)), 1))
        return cls(show(value), value if factor == 1 else float(f"{value * factor:.14g}"), unit)


#: Told by identity, since a name may be a dash too.
MISSING = Cell(UNKNOWN)


class PageTable(NamedTuple):
    title: str
    headings: list[str]
    #: Without any, the table is not shown.
    rows: list[list[Cell]]
    #: How many leading columns hold names, not numbers.
    text_columns: int = 1
    #: What a reader needs to know to read it.
    note: str = ""
    #: Where `rows` are only some, all of them, for download.
    whole: Sequence[list[Cell]] = ()

    @classmethod
    def of(
        cls,
        title: str,
        rows: Sequence[Row],
        columns: Iterable[Column],
        text_columns: int = 1,
        *,
        note: str = "",
        whole: Sequence[Row] = (),
    ) -> "PageTable":
        """A table of those columns that have a value in some row."""
        given = list(map(in_full, columns))
        shown = [column for column in given if any(row.get(column[1]) is not None for row in rows)]
        cells, whole_cells = (
            [[Cell.of(row.get(key), show, key) for _, key, show in shown] for row in part]
            for part in (rows, whole if len(rows) < len(whole) <= _MOST_WHOLE_ROWS else ())
        )
        names = sum(column in shown for column in given[:text_columns])
        return cls(title, [heading for heading, _, _ in shown], cells, names, note, whole_cells)

    @property
    def cells(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.rows]

    @property
    def styles(self) -> list[str]:
        """Of each column: "" for numbers, "text", or "text wraps" where that is long."""
        columns = zip(*self.rows, strict=True)
        lengths = (max(len(cell.text) * (cell.number is None) for cell in column) for column in columns)
        return [
            "text wraps" if length > _LONGEST_UNWRAPPED else "text" * (position < self.text_columns)
            for position, length in enumerate(lengths)
        ]

    def to_csv(self, *, whole: bool = False) -> bytes:
        """A unit stands in the heading, or in the row's name where the rows of a column differ in theirs."""
        rows = self.whole if whole else self.rows
        units = [{cell.unit for cell in column if cell.number is not None} for column in zip(*rows, strict=True)]
        lines: list[list[Any]] = [
            [
                _with_unit(heading, *unit) if len(unit) == 1 else heading
                for heading, unit in zip(self.headings, units, strict=True)
            ]
        ]
        for row in rows:
            line = [None if cell is MISSING else cell.text if cell.number is None else cell.number for cell in row]
            of_mixed_columns = (cell for cell, unit in zip(row, units, strict=True) if len(unit) > 1)
            if own := [cell.unit for cell in of_mixed_columns if cell is not MISSING]:
                line[self.text_columns - 1] = _with_unit(row[self.text_columns - 1].text, own[0])
            lines.append(line)
        return as_csv(lines)


def in_full(column: Column) -> tuple[str, str, Format]:
    if isinstance(column, str):
        column = _HEADINGS.get(column) or re.sub("_(bytes|s)$", "", column).replace("_", " ").capitalize(), column
    return column if len(column) == 3 else (*column, format_of(column[1]))


def with_sizes_in_bytes(rows: Sequence[Row], sizes_bytes: Sequence[int | None]) -> list[Row]:
    """The same `size` on the page, and a number in CSV if all are known."""
    if None in sizes_bytes:
        return list(rows)
    cells = (
        Cell.of(size, format_bytes)._replace(text=row["size"]) for row, size in zip(rows, sizes_bytes, strict=True)
    )
    return [row | {"size": cell} for row, cell in zip(rows, cells, strict=True)]


def _with_unit(name: str, unit: str) -> str:
    is_said = not unit or (unit == "USD" and "$" in name) or unit.lower() in re.findall(r"\w+", name.lower())
    return name if is_said else f"{name} ({unit})"


def as_csv(lines: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(_inert, line) for line in lines)
    return text.getvalue().encode(errors="backslashreplace")


def _inert(value: object) -> object:
    """A spreadsheet would run text that looks like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
