"""Results go to standard output; warnings and progress go to standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click


def print_result(
    result: Any,
    describe: Callable[[Any], Any],
    chart: Callable[[Any], Any] | None = None,
    *,
    as_json: bool,
    html: str | None = None,
) -> None:
    """As JSON, or as the page and chart that the two functions make of it. `html` names a report already written."""
    from mrc.report.terminal import print_page

    if as_json:
        click.echo(result.to_json())
    else:
        print_page(describe(result), chart and chart(result))
    print_warnings(result["warnings"])
    if html:
        click.echo(f"Wrote {html}.", err=True)


def print_warnings(warnings: Iterable[str]) -> None:
    from mrc.report.terminal import printable

    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None] | None]:
    """A function to call with the finished and the total count, if a person is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
