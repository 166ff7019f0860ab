"""`mrc diagnose`."""

from typing import Any

import click

from mrc.cli.ingest_options import ingest_options
from mrc.cli.options import html_option, json_option, node_options, rule_options, system_options
from mrc.cli.output import print_result


@click.command()
@click.argument("traces", nargs=-1, required=True)
@click.option("--show-text", is_flag=True, help="Quote the part of the prompts that breaks sharing.")
@json_option
@html_option
@system_options
@node_options
@rule_options
@ingest_options
def diagnose(traces: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Rank why tokens are missed, each cause with its cost and a remedy.

    \b
    mrc diagnose server.log --show-text
    mrc diagnose trace.parquet --nodes 4 --tier dram=1TiB --ttl 5m --html findings.html
    """
    from mrc.diagnosis.diagnose import diagnose
    from mrc.report.diagnosis import describe

    print_result(diagnose(traces, **options), describe, as_json=as_json, html=options["html"])
