"""`mrc plan`."""

import sys
from typing import Any

import click

from mrc.cli.ingest_options import ingest_options
from mrc.cli.options import (
    budget_option,
    html_option,
    json_option,
    node_options_but_gpu,
    rule_options_but_ttl,
    scheduler_options,
)
from mrc.cli.output import print_result, progress_bar


@click.command()
@click.argument("traces", nargs=-1, required=True)
@click.option("--ttft-p99", metavar="T", help="The target for the first token.  [default: the knee of the frontier]")
@budget_option
@click.option("--current", metavar="NAME|FILE", help="The system that you have, as the start and the baseline.")
@click.option("--vary", metavar="NAMES", help="Change only these of nodes,gpu,dram,nvme,pool,router,write,policy,ttl.")
@click.option("--nodes", metavar="COUNTS", help="Fleet sizes to choose from, such as 2-8.  [default: any]")
@click.option("--gpu", metavar="NAMES|all", help="GPUs to choose from.  [default: h100]")
@click.option("--tier", multiple=True, metavar="NAME=SIZES", help="Sizes to choose from, such as dram=0,768GiB,1.5TiB.")
@click.option("--router", metavar="NAMES", help="Routers to choose from.  [default: those that are shipped]")
@click.option("--write", metavar="NAMES", help="Of write-through,write-back,selective.  [default: all]")
@click.option("--policy", metavar="NAMES", help="Policies for the tiers behind HBM.  [default: lru,arc]")
@click.option("--ttl", metavar="TIMES", help="TTLs for them, such as none,5m,1h.")
@click.option("--price", multiple=True, metavar="NAME=USD", help="A tier's rent per GB-month, such as dram=2.5.")
@click.option("--purchase", multiple=True, metavar="NAME=USD", help="Per GB or GPU bought, such as dram=9,gpu=32000.")
@click.option("--exhaustive", is_flag=True, help="Replay every candidate that could be cheaper, however unlikely.")
@click.option("--trust/--no-trust", default=True, help="Test the plan under growth, faults and other prices.")
@json_option
@html_option
@node_options_but_gpu
@scheduler_options
@rule_options_but_ttl
@ingest_options
def plan(traces: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find the cheapest fleet that meets a target.

    It exits 1 if none does.

    \b
    mrc plan trace.parquet --ttft-p99 8s --html plan.html
    mrc plan trace.parquet --ttft-p99 2s --current fleet.toml --vary dram,nodes --purchase dram=9
    """
    from mrc.planning.plan import plan
    from mrc.report.plan import describe

    with progress_bar("Replaying fleets") as progress:
        result = plan(traces, progress=progress, **options)
    print_result(result, describe, as_json=as_json, html=options["html"])
    if as_json and result["binds"]:
        click.echo(f"No fleet meets the target. {result['binds']['message']}", err=True)
    sys.exit(0 if result["meets_target"] else 1)
