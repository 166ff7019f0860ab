"""`mrc diagnose`."""

from typing import Any

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import DiagnoseOptions
from mrc.progress import on_terminal


@command("diagnose", DiagnoseOptions)
def diagnose(options: dict[str, Any], as_json: bool) -> None:
    """Rank why tokens are missed, each cause with its cost and a remedy.

    \b
    mrc diagnose server.log --show-text
    mrc diagnose trace.parquet --nodes 4 --tier dram=1TiB --ttl 5m --html findings.html
    """
    from mrc.report.diagnosis import describe

    with on_terminal():
        result = mrc.diagnose(**options)
    print_result(result, describe, as_json=as_json, html=options.get("html"))
