"""The `mrc` command. Command modules import nothing heavy until they run, so `--help` is instant."""

import os
import sys
from typing import Any, NoReturn, TextIO

import click

from mrc.cli.analyze import analyze
from mrc.cli.bill import bill
from mrc.cli.check_policy import check_policy
from mrc.cli.compare import compare
from mrc.cli.convert import convert
from mrc.cli.cost import cost
from mrc.cli.diagnose import diagnose
from mrc.cli.list_names import list_names
from mrc.cli.plan import plan
from mrc.cli.record import record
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
    compare,
    bill,
    shootout,
    check_policy,
    cost,
    list_names,
    convert,
    record,
    synth,
]


class _Mrc(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Bad input, and a disk or a terminal that takes no output, exit 2 with a message."""
        try:
            try:
                return super().main(*args, **kwargs)
            finally:
                sys.stdout.flush()
        except MrcError as error:
            _fail(str(error))
        except OSError as error:
            _drop_unwritten(sys.stdout)
            _fail(f"{error.filename or 'cannot write the output'}: {error.strerror or error}.")


def _fail(message: str) -> NoReturn:
    try:
        click.echo(f"Error: {message}", err=True)
    except OSError:
        _drop_unwritten(sys.stderr)
    sys.exit(2)


def _drop_unwritten(stream: TextIO) -> None:
    """Python would try again at exit, and print a traceback."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@click.group(cls=_Mrc, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mrc")
def main() -> None:
    """Size the caches of an LLM serving fleet from its traffic.

    \b
    mrc synth chat -o trace.parquet
    mrc analyze trace.parquet --html report.html
    """
