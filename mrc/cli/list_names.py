"""`mrc list`."""

import json
import shutil
from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.options.commands import ListOptions


@command("list", ListOptions)
def list_names(options: dict[str, Any], as_json: bool) -> None:
    """List the names that other commands accept.

    \b
    mrc list policies
    mrc list gpus --json
    """
    rows = mrc.list_names(**options)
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
