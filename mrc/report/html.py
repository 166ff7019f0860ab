"""A page as one HTML file that needs no network."""

import base64
import csv
import io

import jinja2

from mrc.report.figures import Figure
from mrc.report.page import Page, flatten
from mrc.results import Result, Row

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
#: The lists that close a page, by the field that holds each.
SETTINGS = {"rules": "Counting rules", "assumptions": "Assumptions"}


def render(
    result: Result,
    page: Page,
    figures: list[Figure],
    command: str,
    settings: Row | None = None,
    framed: Row | None = None,
) -> bytes:
    """`settings` are (name, value) lines by title, in place of the result's rules and assumptions.

    `framed` are whole reports by title, to show within this one.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mrc.report"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    if settings is None:
        settings = {title: flatten(result[field]) for field, title in SETTINGS.items()}
    parts = {"page": page, "figures": figures, "settings": settings, "command": command, "csv_link": _csv_link}
    parts["framed"] = framed or {}
    text = templates.get_template("page.html").render({"explorer": None} | result.to_dict() | parts)
    return text.encode(errors="backslashreplace")


def as_csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(field for row in rows for field in row)))
    writer.writeheader()
    writer.writerows({field: _inert(value) for field, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _csv_link(rows: list[Row]) -> str:
    return "data:text/csv;base64," + base64.b64encode(as_csv(rows)).decode()


def _inert(value: object) -> object:
    """A spreadsheet would run text that looks like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
