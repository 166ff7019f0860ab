"""What the commands that write a report share."""

from typing import TYPE_CHECKING

from mrc.api.commands import command_line
from mrc.errors import MrcError
from mrc.files import atomic_output, check_output
from mrc.ingest import input_paths
from mrc.options.commands import ReportOption
from mrc.policies.spec import parse_policies
from mrc.results import Result

if TYPE_CHECKING:
    import polars as pl

    from mrc.report.html import Report

_NAMING_FILES = ("system", "current", "model", "self_host", "catalog")


def check_report(options: ReportOption, *others: str | None) -> None:
    """Refuse, before any long work, a report or other output that cannot be written or would replace an input."""
    if outputs := [path for path in (options.html, *others) if path is not None]:
        settings = [options.given[name] for name in _NAMING_FILES if name in options.given]
        policies = parse_policies(options.given.get("policy") or "lru")
        policy_files = [file for policy in policies for file in policy.user_files]
        settings += [text.partition("=")[2] for text in getattr(options, "serve", ())]
        inputs = [*(path for given in options.inputs_read for path in input_paths(given)), *settings, *policy_files]
        if len({check_output(path, inputs).resolve() for path in outputs}) < len(outputs):
            raise MrcError(f"two of the outputs {', '.join(outputs)} are the same file. Give each a name of its own.")


def write_table(path: str, table: "pl.DataFrame") -> None:
    with atomic_output(path) as scratch, scratch.open("wb") as file:
        (table.write_csv if path.lower().endswith(".csv") else table.write_parquet)(file)


def write_report(name: str, options: ReportOption, result: Result, report: "Report | None" = None) -> None:
    """If the options of the command `name` ask for one."""
    if options.html is not None:
        from mrc.report.html import render
        from mrc.report.views import report_of

        html = render(report or report_of(result), command_line(name, options))
        with atomic_output(options.html) as scratch:
            scratch.write_bytes(html)
