"""`mrc convert`."""

import json
from typing import Any

import click

from mrc.cli.ingest_options import ingest_options
from mrc.units import format_duration


@click.command()
@click.argument("inputs", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="FILE", help="The trace to write.")
@ingest_options
@click.option("--block-size", type=int, metavar="N", help="Another name for --source-block-size.")
@click.option("--start", metavar="WHEN", help="Keep requests from this time on: 10m into the trace, or an ISO time.")
@click.option("--end", metavar="WHEN", help="Keep requests before this time.")
@click.option("--tenant", metavar="NAMES", default="", help="Keep these tenants, separated by commas.")
@click.option("--model", metavar="NAMES", default="", help="Keep these models; of expert routing, whose it is.")
@click.option("--sample", metavar="SHARE", help="Keep this share of the conversations, such as 10%.")
@click.option("--scale", type=float, metavar="X", help="Multiply the traffic by copying conversations.")
@click.option("--seed", type=int, default=0, help="For --sample and --scale.")
@click.option("--to", metavar="parquet|mooncake|oracleGeneral", help="The output's format.  [default: by its name]")
@click.option("--export-block-size", type=int, metavar="N", help="Tokens per block in an export.")
@click.option("--json", "as_json", is_flag=True, help="Print a summary as JSON.")
def convert(inputs: tuple[str, ...], output: str, as_json: bool, **options: Any) -> None:
    """Turn logs into one trace, which holds no prompt text or token ids.

    INPUTS are files, folders, patterns or archives, compressed or not, or - for standard input.

    \b
    mrc convert 'logs/*.jsonl.gz' -o trace.parquet
    mrc convert access.csv --column key=url -o trace.parquet
    """
    from mrc.api.convert import convert

    summary = convert(inputs, output, **options).to_dict()
    for warning in summary["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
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
