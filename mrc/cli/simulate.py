"""`mrc simulate`."""

import sys
from typing import Any

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import SimulateOptions
from mrc.progress import on_terminal


@command("simulate", SimulateOptions)
def simulate(options: dict[str, Any], as_json: bool) -> None:
    """Replay a trace through a fleet: tiers, links, routing and queues.

    It exits 1 if a budget is broken.

    \b
    mrc simulate trace.parquet --nodes 4 --router kv-aware --tier dram=1TiB
    mrc simulate trace.parquet --system fleet.toml --budget chat:nvme=0.5%,p99=2s --html report.html
    """
    from mrc.report.simulation import describe

    with on_terminal():
        result = mrc.simulate(**options)
    print_result(result, describe, as_json=as_json, html=options.get("html"))
    sys.exit(0 if result["budgets_met"] else 1)
