"""`mrc analyze`."""

from contextlib import nullcontext
from typing import Any

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import AnalyzeOptions
from mrc.progress import on_terminal


@command("analyze", AnalyzeOptions)
def analyze(options: dict[str, Any], as_json: bool) -> None:
    """Show what each cache size would hit and cost.

    Each TRACE is a log or a trace in any supported format. Several are read as one.

    \b
    mrc analyze trace.parquet
    mrc analyze log.jsonl --policy lru,arc,opt --sizes 1TiB,4TiB --html report.html
    """
    from mrc.report.analysis import describe

    # A bar would draw over the debugger's prompt.
    with nullcontext() if options.get("debug") else on_terminal():
        result = mrc.analyze(**options)
    print_result(result, describe, as_json=as_json, html=options.get("html"))
