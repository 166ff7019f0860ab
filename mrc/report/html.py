"""A report as one HTML file that needs no network."""

import base64
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import jinja2

from mrc.report.figures import Chart
from mrc.report.page import Page, file_stem, flatten
from mrc.report.svg import as_figure
from mrc.report.tables import PageTable
from mrc.results import Result, Row

#: The lists that close a page, by the field that holds each.
SETTINGS = {"rules": "Counting rules", "assumptions": "Assumptions"}
#: In digits of the widest usual font: what fits across A4 or Letter, a column of wrapped text, and a cell's padding.
_PRINTED_WIDTH, _WRAPPED_WIDTH, _PADDING = 103, 13, 1.7

Settings = dict[str, list[tuple[str, str]]]


@dataclass(frozen=True)
class Report:
    """A page, with all that the terminal leaves out."""

    page: Page
    #: The main one first.
    charts: Sequence[Chart] = ()
    warnings: Sequence[str] = ()
    #: Lines of a name and a value, by title.
    settings: Settings = field(default_factory=dict)
    #: From `mrc.report.explorer`.
    sliders: Row | None = None
    #: One for each follower of the page.
    followers: Sequence["Report"] = ()

    @classmethod
    def of(cls, result: Result, page: Page, charts: Sequence[Chart], sliders: Row | None = None) -> "Report":
        settings = {title: flatten(result[name]) for name, title in SETTINGS.items() if name in result.to_dict()}
        return cls(page, charts, result["warnings"], settings, sliders)


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mrc.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"downloads": _downloads, "printed_parts": _printed_parts}
    return environment


def render(report: Report, command: str) -> bytes:
    numbers = itertools.count()
    parts = {"report": report, "command": command, "drawn": lambda chart: as_figure(chart, str(next(numbers)))}
    return templates().get_template("page.html").render(parts).encode(errors="backslashreplace")


def data_link(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _downloads(page: Page, table: PageTable) -> list[tuple[str, str, str]]:
    """The text, file name and address of each link."""
    stem = file_stem(f"mrc {page.title} {table.title}")
    found = [("Download CSV", f"{stem}.csv", table.to_csv())]
    if table.whole:
        found.append((f"All {len(table.whole):,} rows", f"{stem}-all.csv", table.to_csv(whole=True)))
    return [(text, name, data_link(content, "text/csv")) for text, name, content in found]


def _printed_parts(table: PageTable) -> list[list[int]]:
    """The positions of the columns, in parts that each fit across a sheet and begin with the rows' names."""
    widths = []
    for heading, style, cells in zip(table.headings, table.styles, zip(*table.cells, strict=True), strict=True):
        width = _WRAPPED_WIDTH if "wraps" in style else max(map(_width, cells))
        # Headings are bold, and wrap between words.
        widths.append(_PADDING + max([width, *(1.15 * _width(word) for word in heading.split())]))
    names = list(range(max(1, table.text_columns)))
    parts = [list(names)]
    for position in range(len(names), len(widths)):
        if sum(widths[at] for at in [*parts[-1], position]) > _PRINTED_WIDTH and parts[-1] != names:
            parts.append(list(names))
        parts[-1].append(position)
    return parts


def _width(text: str) -> float:
    return sum(
        0.6 if letter in " .,:-/()fijlrt" else 1 if letter.isascii() and letter not in "%MWmw" else 1.5
        for letter in text
    )
