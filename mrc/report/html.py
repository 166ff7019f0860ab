"""A page as one HTML file that needs no network."""

import base64
import csv
import io
from typing import Any

import jinja2

from mrc.files import PathLike, atomic_output
from mrc.report.figures import Figure
from mrc.report.page import Page, Row, flatten
from mrc.results import Result

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_page(
    page: Page,
    figures: list[Figure],
    settings: dict[str, list[tuple[str, str]]],
    output: PathLike,
    command: str,
    explorer: dict[str, Any] | None = None,
) -> None:
    """`settings` are the titled lists of rules and assumptions that close the page. `explorer` feeds the sliders."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mrc.report"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    parts = {"page": page, "figures": figures, "settings": settings, "explorer": explorer, "command": command}
    text = templates.get_template("page.html").render(**parts, csv_link=_csv_link)
    with atomic_output(output) as scratch:
        scratch.write_text(text, "utf-8", errors="backslashreplace")


def write_result(result: Result, page: Page, figures: list[Figure], output: PathLike, command: str) -> None:
    settings = {"Counting rules": flatten(result["rules"]), "Assumptions": flatten(result["assumptions"])}
    write_page(page, figures, settings, output, command, result.to_dict().get("explorer"))


def csv_text(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(field for row in rows for field in row)))
    writer.writeheader()
    writer.writerows({field: _inert(value) for field, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_link(rows: list[Row]) -> str:
    return "data:text/csv;base64," + base64.b64encode(csv_text(rows).encode(errors="backslashreplace")).decode()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that looks like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
