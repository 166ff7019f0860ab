"""`mrc shootout`."""

import sys
from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import ShootoutOptions
from mrc.progress import on_terminal
from mrc.warnings import ResultWarning

_INTERRUPTED = 130


@command("shootout", ShootoutOptions)
def shootout(options: dict[str, Any], as_json: bool) -> None:
    """Compare policies over many traces, sizes, systems and seeds.

    Each TRACE is its own: a log, folder, URL, preset or recipe. The same command resumes a run that was cut off. It
    exits 1 if a cell fails.

    \b
    mrc shootout monday.parquet tuesday.parquet --policy lru,arc,opt --sizes 1TiB,4TiB --out results
    mrc shootout reports/classic-shootout.toml --out results --figures figures
    """
    from mrc.batch.run import REPORT
    from mrc.report.shootout import describe

    try:
        with on_terminal():
            result = mrc.shootout(**options, progress=_log)
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Finished cells are saved, and the same command runs the rest.", err=True)
        sys.exit(_INTERRUPTED)
    print_result(result, describe, as_json=as_json, html=f"{result.out.rstrip('/')}/{REPORT}")
    sys.exit(0 if result.passed else 1)


def _log(done: int, total: int, line: str) -> None:
    """A job's log gets every line. A terminal has the bar, and gets only warnings."""
    from mrc.report.terminal import printable

    if isinstance(line, ResultWarning) or not sys.stderr.isatty():
        print(f"[{done}/{total}] {printable(line)}", file=sys.stderr, flush=True)
