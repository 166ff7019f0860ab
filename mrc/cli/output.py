"""Results go to standard output; warnings and progress go to standard error."""

from collections.abc import Callable, Iterable
from typing import Any

import click


def print_result(result: Any, describe: Callable[[Any], Any], *, as_json: bool, html: str | None = None) -> None:
    """As JSON, or as the page that `describe` makes of it. `html` names a report already written."""
    from mrc.report.terminal import print_page

    if as_json:
        click.echo(result.to_json())
    else:
        print_page(describe(result))
    print_warnings(result["warnings"])
    if html:
        click.echo(f"Wrote {html}.", err=True)


def print_warnings(warnings: Iterable[str]) -> None:
    from mrc.report.terminal import printable

    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
