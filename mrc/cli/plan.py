"""`mrc plan`."""

import sys
from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import PlanOptions
from mrc.progress import on_terminal


@command("plan", PlanOptions)
def plan(options: dict[str, Any], as_json: bool) -> None:
    """Find the cheapest fleet that meets a target.

    A log with several models gets a fleet for each, unless you name a model. It exits 1 if a target is not met.

    \b
    mrc plan trace.parquet --ttft-p99 8s --tpot-p99 50ms --spare 1 --html plan.html
    mrc plan trace.parquet --ttft-p99 2s --current fleet.toml --vary dram,nodes --purchase dram=9
    """
    from mrc.report import plan, plan_models

    with on_terminal():
        result = mrc.plan(**options)
    describe = plan_models.describe if "models" in result.to_dict() else plan.describe
    print_result(result, describe, as_json=as_json, html=options.get("html"))
    if as_json and result["binds"]:
        click.echo(f"No fleet meets the target. {result['binds']['message']}", err=True)
    recommended = result["total"]["recommended"] if "total" in result.to_dict() else result["recommended"]
    sys.exit(0 if result["meets_target"] and recommended else 1)
