"""The `mrc` command. Command modules import nothing heavy until they run, so `--help` is instant."""

from typing import Any

import click

from mrc.cli.analyze import analyze
from mrc.cli.check_policy import check_policy
from mrc.cli.convert import convert
from mrc.cli.cost import cost
from mrc.cli.diagnose import diagnose
from mrc.cli.listing import list_names
from mrc.cli.plan import plan
from mrc.cli.shootout import shootout
from mrc.cli.simulate import simulate
from mrc.cli.synth import synth
from mrc.errors import MrcError
from mrc.version import __version__

COMMANDS: list[click.Command] = [
    analyze,
    simulate,
    plan,
    diagnose,
    shootout,
    check_policy,
    cost,
    list_names,
    convert,
    synth,
]


class _BadInput(click.ClickException):
    exit_code = 2


class _Mrc(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MrcError as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_Mrc, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mrc")
def main() -> None:
    """Size the caches of an LLM serving fleet from its traffic.

    \b
    mrc synth chat -o trace.parquet
    mrc analyze trace.parquet --html report.html
    """
