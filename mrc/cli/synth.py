"""`mrc synth`."""

import json
import sys
from typing import Any

import click

from mrc.units import format_duration


@click.command()
@click.argument("recipe", required=False)
@click.option("-o", "--output", required=True, metavar="FILE", help="A trace (.parquet), or its recipe (.toml).")
@click.option("--like", multiple=True, metavar="TRACE", help="Fit a recipe to a real trace. Repeat it for more files.")
@click.option("--seed", type=int, help="The same seed gives the same trace.  [default: the recipe's, or 0]")
@click.option("--requests", type=int, help="Stop after exactly this many requests or accesses.")
@click.option("--duration", metavar="TIME", help="Stop after this long, such as 90m or 7d.")
@click.option("--users", type=float, metavar="TIMES", help="Multiply the traffic.")
@click.option("--rate", type=float, help="Scale the traffic to this many requests a second, on average.")
@click.option("--context", type=float, metavar="TIMES", help="Multiply prompt lengths and the context limit.")
@click.option("--arrivals", metavar="RECIPE", help="Vary the rate as another recipe does, such as bursty.")
@click.option("--model", metavar="NAME", help="For moe and decode: a catalog name or a config.json.")
@click.option("--set", multiple=True, metavar="KEY=VALUE", help="Change any key, such as pause_share=0.2.")
@click.option("--save-recipe", metavar="FILE", help="Also write the recipe, with all options applied.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def synth(as_json: bool, like: tuple[str, ...], **options: Any) -> None:
    """Generate a trace from a preset or a TOML recipe, or a twin of a real trace.

    RECIPE is chat, bursty, agent, rag, moe, decode, zipf or a file. With --like, it lends its sharing to the times
    and lengths of that trace.

    \b
    mrc synth chat -o trace.parquet
    mrc synth agent --arrivals bursty --users 10 --duration 7d -o week.parquet
    mrc synth rag -o mine.toml
    mrc synth --like production.jsonl -o twin.toml
    """
    from mrc.generators.synthesis import Written, synth

    if like and sys.stderr.isatty():
        click.echo("Fitting a twin ...", err=True)
    written = synth(like=list(like) or None, **options)
    assert isinstance(written, Written)
    for warning in written.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        click.echo(json.dumps(written.to_dict(), indent=2))
        return
    if totals := written.trace:
        rows = f"{totals['requests']:,} {'requests' if totals['kind'] == 'prefix' else 'accesses'}"
        lasting = "" if totals["duration_s"] is None else f" over {format_duration(totals['duration_s'])}"
        click.echo(f"Wrote {rows}{lasting} to {written.output}.")
    else:
        click.echo(f"Wrote the recipe to {written.output}.")
    if fit := written.fit:
        click.echo(
            f"The twin's LRU hit ratio is within {fit['lru_mean_points']:.1f} points of the real one on average "
            f"({fit['lru_worst_points']:.1f} at worst), and within {fit['ttl_worst_points']:.1f} at every TTL tried. "
            f"Unscaled, it has {fit['requests_ratio']:.0%} of the requests and {fit['input_tokens_ratio']:.0%} of the "
            "input tokens."
        )
