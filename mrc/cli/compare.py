"""`mrc compare`."""

import sys
from typing import Any

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_result
from mrc.options.commands import CompareOptions
from mrc.progress import on_terminal


@command("compare", CompareOptions)
def compare(options: dict[str, Any], as_json: bool) -> None:
    """Set two logs side by side, and say why their hits differ. A side may also be Prometheus counters.

    \b
    mrc compare monday/ tuesday/ --html change.html
    mrc compare main.jsonl branch.jsonl --max-drop 5%
    mrc compare 0900.prom,1000.prom 1400.prom,1500.prom
    """
    from mrc.report.comparison import describe

    with on_terminal():
        result = mrc.compare(**options)
    print_result(result, describe, as_json=as_json, html=options.get("html"))
    sys.exit(0 if result.passed else 1)
