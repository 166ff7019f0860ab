"""`mrc check-policy`."""

import sys
from typing import Any

import click

import mrc
from mrc.cli.commands import command
from mrc.options.commands import CheckPolicyOptions


@command("check-policy", CheckPolicyOptions)
def check_policy(options: dict[str, Any], as_json: bool) -> None:
    """Check a policy against what must hold for all of them. Exits 1 if it fails.

    \b
    mrc check-policy ./policies/lru_k.py
    mrc check-policy s3fifo:small=0.2+second-sight
    """
    result = mrc.check_policy(**options)
    if as_json:
        click.echo(result.to_json())
    else:
        for row in result["checks"]:
            click.echo(f"{'ok' if row['passed'] else 'FAILED':8}{row['check']}")
            if row["problem"]:
                click.echo(f"{'':8}{row['problem']}")
    sys.exit(0 if result["passed"] else 1)
