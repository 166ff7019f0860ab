"""`mrc cost`."""

from typing import Any

import click

from mrc.cli.options import json_option, node_options
from mrc.cli.output import print_warnings


@click.command()
@node_options
@click.option("--context", type=int, default=8192, show_default=True, metavar="N", help="The prompt length to price.")
@json_option
def cost(as_json: bool, **options: Any) -> None:
    """Show a model's bytes and costs per token. It needs no trace.

    \b
    mrc cost --model deepseek-v3 --gpu h200
    mrc cost --model ./config.json --kv-dtype fp8 --json
    """
    from mrc.report.cost import describe
    from mrc.report.terminal import print_page
    from mrc.studies.cost import cost

    result = cost(**options)
    if as_json:
        click.echo(result.to_json())
    else:
        print_page(describe(result))
    print_warnings(result["warnings"])
