"""Words as a line for a POSIX shell."""

import json
import shlex
from collections.abc import Iterable, Mapping


class Expanded(str):
    """A word in which the shell fills in variables. Never make one of a user's text."""


Words = list[str]


def variable(name: str) -> Expanded:
    """The shell stops if it is not set."""
    return Expanded(f"${{{name}:?}}")


def at(address: str, port: int, scheme: str = "") -> str:
    text = f"{scheme}{'://' * bool(scheme)}{address}:{port}"
    return Expanded(text) if isinstance(address, Expanded) else text


def compact(settings: Mapping[str, object]) -> str:
    """JSON of mrc's own values, which may hold variables."""
    text = json.dumps(settings, separators=(",", ":"))
    return Expanded(text) if "${" in text else text


def flags(**values: object) -> Words:
    """True gives a bare flag. False and None give nothing."""
    words: Words = []
    for name, value in values.items():
        if value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *[_text(value)] * (value is not True)]
    return words


def line(words: Iterable[str], variables: Mapping[str, object] | None = None) -> str:
    settings = (f"{name}={_quoted(_text(value))}" for name, value in (variables or {}).items())
    return " ".join([*settings, *map(_quoted, words)])


def writing(path: str, settings: Mapping[str, object]) -> str:
    return f"{line(['echo', compact(settings)])} > {path}"


def _text(value: object) -> str:
    return value if isinstance(value, str) else f"{value:.10g}" if isinstance(value, float) else str(value)


def _quoted(word: str) -> str:
    return '"' + word.replace('"', '\\"') + '"' if isinstance(word, Expanded) else shlex.quote(word)
