"""`mrc cost`."""

from typing import Any

import click

from mrc.cli.options import json_option, node_options, system_option
from mrc.cli.output import print_result


@click.command()
@node_options
@click.option("--context", type=int, default=8192, show_default=True, metavar="N", help="The prompt length to price.")
@system_option
@click.option("--hits", metavar="TIER=PERCENT,...", help="Each tier's share of accesses, for the effective latency.")
@click.option("--calibrate", metavar="FILE", help="Fit the timing model to a CSV of measured times.")
@click.option("-o", "--output", metavar="FILE", help="Write the fitted GPUs as a file for --catalog.")
@json_option
def cost(as_json: bool, **options: Any) -> None:
    """Show a model's bytes and costs per token. It needs no trace.

    \b
    mrc cost --model deepseek-v3 --gpu h200
    mrc cost --model ./config.json --kv-dtype fp8 --json
    mrc cost --system cxl-four-tier --hits hbm=97,cxl=2.7,nvme=0.3
    mrc cost --calibrate timings.csv -o fitted.toml
    """
    from mrc.analysis.calculator import cost
    from mrc.report.cost import describe

    print_result(cost(**options), describe, as_json=as_json)
