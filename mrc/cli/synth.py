"""`mrc synth`."""

from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_warnings
from mrc.options.commands import SynthOptions
from mrc.progress import on_terminal
from mrc.units import format_duration


@command("synth", SynthOptions)
def synth(options: dict[str, Any], as_json: bool) -> None:
    """Generate a trace from a preset or a TOML recipe, or from one fitted to a real trace.

    RECIPE is chat, bursty, agent, rag, moe, decode, zipf or a file. With --like, it lends its sharing to the times
    and lengths of that trace.

    \b
    mrc synth chat -o trace.parquet
    mrc synth agent --arrivals bursty --users 10 --duration 7d -o week.parquet
    mrc synth rag -o mine.toml
    mrc synth --like production.jsonl -o fitted.toml
    """
    from mrc.generators.synthesis import Written

    if "output" not in options:
        raise click.UsageError("Missing option '-o' / '--output'.")
    with on_terminal():
        written = mrc.synth(**options)
    assert isinstance(written, Written)
    print_warnings(written.warnings)
    if as_json:
        click.echo(written.to_json())
        return
    if totals := written.trace:
        rows = f"{totals['requests']:,} {'requests' if totals['kind'] == 'prefix' else 'accesses'}"
        lasting = "" if totals["duration_s"] is None else f" over {format_duration(totals['duration_s'])}"
        click.echo(f"Wrote {rows}{lasting} to {written.output}.")
    else:
        click.echo(f"Wrote the recipe to {written.output}.")
    if fit := written.fit:
        click.echo(
            f"The recipe's LRU hit ratio is within {fit['lru_mean_points']:.1f} points of the real one on average "
            f"({fit['lru_worst_points']:.1f} at worst), and within {fit['ttl_worst_points']:.1f} at every TTL tried. "
            f"Unscaled, it has {fit['requests_ratio']:.0%} of the requests and {fit['input_tokens_ratio']:.0%} of the "
            "input tokens."
        )
