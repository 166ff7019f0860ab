"""`mrc record`."""

import ipaddress
import signal
from typing import Any
from urllib.parse import urlsplit

import click

import mrc
from mrc.cli.commands import command
from mrc.cli.output import print_warnings
from mrc.options.recording import RecordOptions


@command("record", RecordOptions)
def record(options: dict[str, Any], as_json: bool) -> None:
    """Log the traffic to a server without its text, as a proxy. Ctrl-C ends it.

    \b
    mrc record --upstream http://127.0.0.1:8000 --out traffic
    mrc record --upstream https://api.anthropic.com --out traffic --label tenant=X-Team
    """

    def announce(url: str) -> None:
        # A service manager stops it as a person does. A shell starts a background job with SIGINT ignored.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        click.echo(f"Listening on {url} and recording in {options['out']}. Ctrl-C ends it.", err=True)
        if not ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback:
            print_warnings(["Other machines can reach the upstream through this address, and it has no TLS."])

    result = mrc.record(**options, on_listening=announce)
    click.echo(result.to_json() if as_json else f"Recorded {result.recorded:,} requests in {result.out}.")
    print_warnings(result["warnings"])
