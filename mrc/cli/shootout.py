"""`mrc shootout`."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import ShootoutOptions
from mrc.progress import on_terminal, task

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
        with on_terminal(), _progress() as progress:
            result = mrc.shootout(**options, progress=progress)
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Finished cells are saved, and the same command runs the rest.", err=True)
        if threading.active_count() > 1:
            # Python would wait for the replays under way, which cannot be stopped.
            os._exit(_INTERRUPTED)
        sys.exit(_INTERRUPTED)
    print_result(result, describe, as_json=as_json, html=f"{result['out'].rstrip('/')}/{REPORT}")
    sys.exit(0 if result["passed"] else 1)


@contextmanager
def _progress() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on a terminal, and a line for each cell in a job's log."""
    from mrc.report.terminal import printable

    with task("Cells") as advance:

        def tell(done: int, total: int, line: str) -> None:
            advance(done, total)
            if not sys.stderr.isatty() or ": FAILED: " in line or line.startswith("waiting"):
                print(f"[{done}/{total}] {printable(line)}", file=sys.stderr, flush=True)

        yield tell
