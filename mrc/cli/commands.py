"""A command whose flags and help come from its struct of options."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from mrc.options.kinds import OBJECT, SWITCH
from mrc.options.structs import REQUIRED, Option, Options


class _Command(click.Command):
    struct: type[Options]

    def invoke(self, ctx: click.Context) -> Any:
        """Only the flags that were given are passed on, so that a default never overrides a file's key."""
        assert self.callback is not None
        given = {key: ctx.params[key] for key in ctx.params if ctx.get_parameter_source(key) != ParameterSource.DEFAULT}
        return self.callback(given, as_json=given.pop("json", False))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """In sections, the general one first."""
        declared, sections = self.struct.declared, defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                entry = declared.get(parameter.name or "")
                sections[entry.group.section if entry else Options.section].append(record)
        for title in sorted(sections, key=lambda title: title != Options.section):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def command(name: str, struct: type[Options]) -> Callable[[Callable[..., None]], click.Command]:
    """The function gets the options that were given, unread and by keyword, and `as_json`."""

    def decorate(function: Callable[..., None]) -> click.Command:
        flags = [_parameter(entry, struct) for entry in struct.declared.values() if entry.kind is not OBJECT]
        flags.append(click.Option(["--json"], is_flag=True, help="Print one JSON document."))
        made = _Command(name, callback=function, params=flags, help=function.__doc__)
        made.struct = struct
        return made

    return decorate


def _parameter(entry: Option[Any], struct: type[Options]) -> click.Parameter:
    kind, is_required = entry.kind, entry.default is REQUIRED
    if entry.is_argument:
        count = -1 if kind.repeats else 1
        return click.Argument([entry.keyword], required=is_required, nargs=count, metavar=kind.metavar)
    shown: dict[str, Any] = {"help": entry.describe(), "hidden": entry.group in struct.unlisted}
    if kind is SWITCH:
        flag = entry.flag if entry.default is False else f"{entry.flag}/--no-{entry.flag[2:]}"
        return click.Option([flag], is_flag=True, **shown)
    if kind.bare is not None:
        shown |= {"is_flag": False, "flag_value": kind.bare}
    names = [entry.keyword, entry.flag, *entry.other_flags]
    return click.Option(names, metavar=kind.metavar, multiple=kind.repeats, required=is_required, **shown)
