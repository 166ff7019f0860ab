"""`mrc simulate`."""

import sys
from typing import Any

import click

from mrc.cli.ingest_options import ingest_options
from mrc.cli.options import (
    budget_option,
    html_option,
    json_option,
    node_options,
    rule_options,
    system_options,
    token_loop_options,
)
from mrc.cli.output import print_result


@click.command()
@click.argument("traces", nargs=-1, required=True)
@system_options
@click.option("--untimed", is_flag=True, help="Serve one request at a time, by the counting rules.")
@click.option("--load-factor", type=float, default=1.0, metavar="X", help="Replay the arrivals X times as fast.")
@click.option("--tipping/--no-tipping", default=True, help="Search for the load that overloads it: a few more replays.")
@budget_option
@click.option("--observed-hit-rate", metavar="SHARE", help="What production hits, to explain the gap.")
@json_option
@html_option
@node_options
@rule_options
@token_loop_options
@ingest_options
def simulate(traces: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Replay a trace through a fleet: tiers, links, routing and queues.

    It exits 1 if a budget is broken.

    \b
    mrc simulate trace.parquet --nodes 4 --router kv-aware --tier dram=1TiB
    mrc simulate trace.parquet --system fleet.toml --budget chat:nvme=0.5%,p99=2s --html report.html
    """
    from mrc.api.simulate import simulate
    from mrc.report.simulation import describe

    result = simulate(traces, **options)
    print_result(result, describe, as_json=as_json, html=options["html"])
    sys.exit(0 if result["budgets_met"] else 1)
