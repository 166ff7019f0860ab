"""`mrc check-policy`."""

import sys

import click

from mrc.cli.options import json_option


@click.command("check-policy")
@click.argument("policy")
@json_option
def check_policy(policy: str, as_json: bool) -> None:
    """Check a policy against what must hold for all of them. Exits 1 if it fails.

    \b
    mrc check-policy ./policies/lru_k.py
    mrc check-policy s3fifo:small=0.2+second-sight
    """
    from mrc.analysis.policy_checks import check_policy

    result = check_policy(policy)
    if as_json:
        click.echo(result.to_json())
    else:
        for row in result["checks"]:
            click.echo(f"{'ok' if row['passed'] else 'FAILED':8}{row['check']}")
            if row["problem"]:
                click.echo(f"{'':8}{row['problem']}")
    sys.exit(0 if result["passed"] else 1)
