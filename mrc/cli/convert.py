"""`mrc convert`."""

import json
from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_warnings
from mrc.options.commands import ConvertOptions
from mrc.progress import on_terminal
from mrc.units import format_duration


@command("convert", ConvertOptions)
def convert(options: dict[str, Any], as_json: bool) -> None:
    """Turn logs into one trace, which holds no prompt text or token ids.

    INPUTS are files, folders, patterns or archives, compressed or not, or - for standard input.

    \b
    mrc convert 'logs/*.jsonl.gz' -o trace.parquet
    mrc convert access.csv --column key=url -o trace.parquet
    """
    with on_terminal():
        summary = mrc.convert(**options).to_dict()
    print_warnings(summary["warnings"])
    click.echo(json.dumps(summary, indent=2) if as_json else _sentence(summary["output"], summary["trace"]))


def _sentence(output: str, trace: dict[str, Any]) -> str:
    facts = [f"{trace['requests']:,} {'requests' if trace['kind'] == 'prefix' else 'accesses'}"]
    if trace["kind"] == "prefix":
        facts.append(f"{'about ' * trace['estimated']}{trace['input_tokens']:,} input tokens")
        if trace["hash_block_tokens"]:
            facts.append(f"hashed in blocks of {trace['hash_block_tokens']}")
        if trace["cached_tokens"] is not None:
            facts.append(f"{trace['cached_tokens']:,} tokens reported as cached")
    if trace["duration_s"]:
        facts.append(f"over {format_duration(trace['duration_s'])}")
    return f"Wrote {output} from {trace['format']}: {', '.join(facts)}."
