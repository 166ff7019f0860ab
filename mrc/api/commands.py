"""A function that takes a struct of options, as one that takes each option as a keyword."""

import functools
import inspect
import shlex
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from mrc.options.structs import Option, Options

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given", bound=Options)
Returned = TypeVar("Returned")


def command(struct: Callable[Keywords, Given]) -> Callable[[Callable[[Given], Returned]], Callable[Keywords, Returned]]:
    """Type checkers and editors take the keywords from `struct`. `help` reads the signature and the text made here."""
    declared = sorted(cast(type[Options], struct).declared.values(), key=lambda entry: entry.kw_only)

    def decorate(function: Callable[[Given], Returned]) -> Callable[Keywords, Returned]:
        @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Returned:
            return function(struct(*arguments, **keywords))

        lines = (f"{entry.keyword}: {entry.describe()}" for entry in declared)
        described = "\n".join(textwrap.fill(line, 100, subsequent_indent="    ") for line in lines)
        call.__doc__ = f"{inspect.getdoc(function)}\n\nEach option also takes text, as its flag does.\n\n{described}"
        vars(call)["__signature__"] = inspect.signature(function).replace(parameters=list(map(_parameter, declared)))
        return call

    return decorate


def command_line(name: str, options: Options) -> str:
    """What a report says that it was made by."""
    return shlex.join(["mrc", name, *options.to_arguments()])


def _parameter(entry: Option[Any]) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if entry.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(entry.keyword, kind, default=None if entry.default == () else entry.default)
