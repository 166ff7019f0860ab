"""`mrc analyze`."""

from contextlib import nullcontext
from typing import Any

import click

from mrc.cli.ingest_options import ingest_options
from mrc.cli.options import html_option, json_option, node_options, routing_options, rule_options, token_loop_options
from mrc.cli.output import print_result, progress_bar


@click.command()
@click.argument("traces", nargs=-1, required=True)
@click.option(
    "--policy",
    multiple=True,
    default=["lru,opt"],
    metavar="NAMES",
    help="From `mrc list policies`, or a file.  [default: lru,opt]",
)
@click.option(
    "--sizes",
    multiple=True,
    metavar="SIZES",
    help="Such as 6553,1TiB,3Mtok,10%.  [default: round sizes up to the working set]",
)
@json_option
@html_option
@routing_options
@rule_options
@click.option("--hit-rule", default="leading", metavar="leading|any", help="Whether blocks behind a gap count as hits.")
@node_options
@token_loop_options
@click.option("--target-tokens-per-s", type=float, metavar="N", help="Find the GPU memory that experts need for this.")
@click.option("--cpu-gb-s", type=float, metavar="N", help="How fast the CPU reads experts it computes.  [default: 60]")
@click.option("--tier", metavar="NAME", help="Where the cache lies.  [default: dram; hbm for experts and decode KV]")
@click.option("--tier-price", type=float, metavar="USD", help="Dollars per GB-month of that tier.")
@click.option(
    "--backing",
    metavar="NAME",
    help="A tier that serves misses.  [default: recompute; nvme for objects; dram behind hbm]",
)
@click.option(
    "--decode-batch", type=int, metavar="N", help="Sequences per decode step.  [default: what fits, up to 64]"
)
@click.option(
    "--stream/--no-stream",
    default=None,
    help="Read a Parquet trace in pieces, for exact LRU in little memory.  [default: if it is large]",
)
@click.option("--sample", metavar="RATE", help="Estimate from this share of keys or conversations, such as 1%.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Sizes to replay at once.  [default: all cores]")
@click.option("--debug", is_flag=True, help="Run policies uncompiled, for a debugger.")
@ingest_options
def analyze(traces: tuple[str, ...], sizes: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show what each cache size would hit and cost.

    TRACES are logs or traces in any supported format, and are read as one.

    \b
    mrc analyze trace.parquet
    mrc analyze log.jsonl --policy lru,arc,opt --sizes 1TiB,4TiB --html report.html
    """
    from mrc.analysis.analyze import analyze
    from mrc.report.analysis import chart, describe

    with nullcontext() if options["debug"] else progress_bar("Analyzing") as progress:
        result = analyze(traces, sizes=",".join(sizes) if sizes else None, progress=progress, **options)
    print_result(result, describe, chart, as_json=as_json, html=options["html"])
