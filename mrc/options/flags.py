"""Library options as the flags of the same name, and the command that a report was made by."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Study = TypeVar("Study", bound=Callable[..., Any])

#: The command line that equals the outermost study now running.
running: ContextVar[str | None] = ContextVar("running", default=None)
_REPEATED = ("tier", "budget", "column", "price", "purchase")


def as_flags(options: Mapping[str, Any]) -> list[str]:
    flags: list[str] = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            value = [
                f"{key}={','.join(map(str, item)) if isinstance(item, list | tuple) else item}"
                for key, item in value.items()
            ]
        if isinstance(value, list | tuple):
            values = list(map(str, value))
            flags += [
                part for item in (values if name in _REPEATED else [",".join(values)]) if item for part in (flag, item)
            ]
        elif value is True:
            flags.append(flag)
        elif value is not None and value is not False and not callable(value):
            flags += [flag, str(value)]
    return flags


def recorded(study: Study) -> Study:
    """Let reports that `study` writes name their command."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(study).parameters.items()}

    @functools.wraps(study)
    def run(*traces: Any, **options: Any) -> Any:
        given = next(iter([*traces, options.get("trace")]))
        inputs = given if isinstance(given, list | tuple) else [given]
        words = [os.fspath(item) if isinstance(item, str | os.PathLike) else "TABLE" for item in inputs]
        for name, value in options.items():
            default = defaults.get(name, 0)
            if value is False and (default is True or default is None):
                words += as_flags({f"no_{name}": True})
            elif name != "trace" and as_flags({name: value}) != as_flags({name: default}):
                words += as_flags({name: value})
        token = running.set(running.get() or shlex.join(["mrc", study.__name__, *words]))
        try:
            return study(*traces, **options)
        finally:
            running.reset(token)

    return cast(Study, run)
