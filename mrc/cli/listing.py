"""`mrc list`."""

import json
import shutil

import click

from mrc.cli.options import catalog_option, json_option


@click.command("list")
@click.argument("what", metavar="policies|parts|formats|models|gpus|tiers|systems|routers")
@catalog_option
@json_option
def list_names(what: str, catalog: str | None, as_json: bool) -> None:
    """List the names that other commands accept.

    \b
    mrc list policies
    mrc list gpus --json
    """
    from mrc.api.listing import list_names

    rows = list_names(what, catalog=catalog)
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    lines = []
    for row in rows:
        parameters = " ".join(f":{name}={value}" for name, value in row.get("parameters", {}).items())
        lines.append((row["name"], f"{row['summary']} {parameters}"))
    formatter = click.HelpFormatter(width=shutil.get_terminal_size().columns)
    formatter.write_dl(lines)
    click.echo(formatter.getvalue(), nl=False)
