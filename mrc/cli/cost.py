"""`mrc cost`."""

from typing import Any

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import CostOptions


@command("cost", CostOptions)
def cost(options: dict[str, Any], as_json: bool) -> None:
    """Show a model's bytes and costs per token. It needs no trace.

    \b
    mrc cost --model deepseek-v3 --gpu h200
    mrc cost --model ./config.json --kv-dtype fp8 --json
    mrc cost --system cxl-four-tier --hits hbm=97,cxl=2.7,nvme=0.3
    mrc cost --calibrate timings.csv -o fitted.toml
    """
    from mrc.report.cost import describe

    print_result(mrc.cost(**options), describe, as_json=as_json)
