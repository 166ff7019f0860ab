"""`mrc shootout`."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from mrc.cli.analyze import analyze
from mrc.cli.options import json_option
from mrc.cli.output import print_result, progress_bar
from mrc.cli.simulate import simulate

_INTERRUPTED = 130
_NOT_PASSED_ON = {"html", "debug", "tipping", "observed_hit_rate"}


@click.command()
@click.argument("traces", nargs=-1, required=True, metavar="TRACE...|SPEC.toml")
@click.option("--out", "-o", required=True, metavar="DIR", help="A folder or URL for the results and saved cells.")
@click.option(
    "--policy",
    multiple=True,
    metavar="NAMES",
    help="Names, files or grids such as 's3fifo:small={0.1,0.2}'.  [default: lru,fifo,sieve,s3fifo,arc,opt]",
)
@click.option("--sizes", multiple=True, metavar="SIZES", help="Such as 6553,1TiB,10%.  [default: 1%,3%,10%,30%]")
@click.option("--system", multiple=True, metavar="NAMES", help="Presets or files to replay through, or none.")
@click.option("--seeds", metavar="N|LIST", help="How many seeds, or which, for recipes and policies.")
@click.option("--requests", type=int, metavar="N", help="The length of each recipe's trace.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.  [default: local threads]")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Cells to run at once.  [default: all cores]")
@click.option("--figures", metavar="DIR", help="Also write column-width PDF and SVG figures, with their data.")
@click.option("--against", metavar="OLD", help="Exit 1 if a cell is worse than in this earlier folder or table.")
@click.option("--tolerance", metavar="SHARE", help="How much worse it may be, such as 1%.  [default: 0]")
@json_option
@click.option("--tier", multiple=True, metavar="NAME[=SIZE]", help="Where one cache lies, or a tier of the systems.")
@click.pass_context
def shootout(context: click.Context, /, traces: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Compare policies over many traces, sizes, systems and seeds.

    Each TRACE is its own: a log, folder, URL, preset or recipe. The same command resumes a run that was cut off. It
    exits 1 if a cell fails. The options after --tier are those of analyze and simulate.

    \b
    mrc shootout monday.parquet tuesday.parquet --policy lru,arc,opt --sizes 1TiB,4TiB --out results
    mrc shootout reports/classic-shootout.toml --out results --figures figures
    """
    from mrc.batch.run import REPORT, shootout
    from mrc.report.shootout import describe

    # A flag that was left out must not override the spec.
    given = {key: options[key] for key in options if context.get_parameter_source(key) != ParameterSource.DEFAULT}
    try:
        with _progress() as progress:
            result = shootout(traces, progress=progress, **given)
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

    with progress_bar("Cells") as bar:

        def tell(done: int, total: int, line: str) -> None:
            if bar:
                bar(done, total)
            if not bar or ": FAILED: " in line or line.startswith("waiting"):
                print(f"[{done}/{total}] {printable(line)}", file=sys.stderr, flush=True)

        yield tell


for _option in (*analyze.params, *simulate.params):
    if _option.name not in (*_NOT_PASSED_ON, *(own.name for own in shootout.params)):
        shootout.params.append(_option)
