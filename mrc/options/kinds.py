"""The kinds of value that an option takes. Each reads text, as a flag gives it, or the Python value."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from mrc.errors import MrcError, unknown_name
from mrc.units import as_list, format_duration, parse_bytes, parse_duration_s, parse_share, parse_size

#: Times are counted in 64-bit microseconds, with room to add two.
LONGEST_S = 4e12
_SHORTEST_S = 1e-9


class Kind(NamedTuple):
    #: From the value, and what a message calls the option. It raises MrcError.
    read: Callable[[Any, str], Any]
    #: What stands for the value in help.
    metavar: str = ""
    #: The values allowed, where the metavar does not say.
    limits: str = ""
    #: Whether the flag may be given several times.
    repeats: bool = False
    #: Its items are not KEY=VALUE pairs, so a mapping gives its keys, as any iterable would.
    is_plain_list: bool = False
    #: The value of the flag where it stands alone, if it may.
    bare: str | None = None
    #: A mapping stands for LABEL=INPUT texts.
    has_labels: bool = False
    #: From the value to what follows its flags on a command line, where that is not its plain text.
    words: Callable[[Any], Iterable[str]] | None = None


def _converted(annotation: Any, metavar: str, expected: str, limits: str = "") -> Kind:
    def read(value: Any, name: str) -> Any:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, annotation, strict=False)
        raise MrcError(f"{name} must be {expected}, not {value!r}.")

    return Kind(read, metavar, limits)


def _ranged(number_type: Callable[[Any], float], noun: str, least: float, most: float, metavar: str) -> Kind:
    limits = " to ".join(f"{end:,}" if isinstance(end, int) else f"{end:g}" for end in (least, most))
    annotation: Any = Annotated[number_type, msgspec.Meta(ge=least, le=most)]
    kind = _converted(annotation, metavar, f"{noun} from {limits}", limits)

    def read(value: Any, name: str) -> Any:
        # Python reads more spellings than JSON does, such as .5 and 10_000.
        with suppress(ValueError):
            value = number_type(value) if isinstance(value, str) else value
        return kind.read(value, name)

    return kind._replace(read=read)


def whole(least: int, most: int) -> Kind:
    return _ranged(int, "a whole number", least, most, "N")


def logged_whole(least: int, most: int) -> Kind:
    """Also as logs print it, with commas between thousands."""
    kind = whole(least, most)

    def read(value: Any, name: str) -> Any:
        is_grouped = isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value)
        return kind.read(value.replace(",", "") if is_grouped else value, name)

    return kind._replace(read=read)


def wholes(least: int, most: int) -> Kind:
    """Between commas. An empty item is refused, since it would shift those after it."""
    kind = whole(least, most)

    def read(value: Any, name: str) -> tuple[int, ...]:
        items = [part for item in _items(value) for part in str(item).split(",")] or [""]
        return tuple(kind.read(item, f"each item of {name}") for item in items)

    return Kind(read, "N,N,...", f"each {kind.limits}", repeats=True, is_plain_list=True)


def number(least: float, most: float, metavar: str = "X") -> Kind:
    return _ranged(float, "a number", least, most, metavar)


def duration(*, allow_zero: bool = False, most_s: float = LONGEST_S) -> Kind:
    """Read as seconds."""
    limits = f"{0 if allow_zero else format_duration(_SHORTEST_S)} to {format_duration(most_s)}"

    def read(value: Any, name: str) -> float:
        duration_s = parse_duration_s(value, name, allow_zero=allow_zero)
        if duration_s > most_s or (duration_s < _SHORTEST_S and not allow_zero):
            raise MrcError(f"{name} must be from {limits}, not {value!r}.")
        return duration_s

    return Kind(read, "T", limits)


def share(least: float = 0) -> Kind:
    def read(value: Any, name: str) -> float:
        if (part := parse_share(value, name)) < least:
            raise MrcError(f"{name} must be at least {100 * least:g}%, not {value}.")
        return part

    return Kind(read, "SHARE", f"{100 * least:g}% to 100%")


def one_of(names: Collection[str]) -> Kind:
    def read(value: Any, name: str) -> str:
        if (chosen := str(value).strip().lower()) not in names:
            raise unknown_name(name, str(value), names)
        return chosen

    return Kind(read, "|".join(names))


def text(metavar: str = "NAME") -> Kind:
    """A name or a path."""
    kind = _converted(str, metavar, "text")
    return kind._replace(read=lambda value, name: kind.read(os.fspath(value) if _is_path(value) else value, name))


def as_given(metavar: str, *, repeats: bool = False) -> Kind:
    """For a value that only its use can check, such as a size that depends on the trace."""
    return Kind(lambda value, _: value, metavar, repeats=repeats)


def inputs(metavar: str) -> Kind:
    """Logs that are read as one trace."""
    return as_given(metavar, repeats=True)._replace(has_labels=True)


def repeated(metavar: str) -> Kind:
    """Texts, each of which may hold commas. A mapping stands for KEY=VALUE texts."""
    return Kind(lambda value, _: texts_of(value), metavar, repeats=True, is_plain_list=metavar == "NAMES")


def listed(metavar: str = "NAMES") -> Kind:
    """Texts between commas. A path object is never split."""
    return Kind(lambda value, _: _split(value), metavar, repeats=True, is_plain_list="=" not in metavar)


def texts_of(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}={','.join(texts_of(item))}" for key, item in value.items())
    return tuple(map(str, _items(value)))


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike)


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _split(value: Any) -> tuple[str, ...]:
    items = texts_of(value) if isinstance(value, Mapping) else _items(value)
    parts = (part for item in items for part in ([item] if _is_path(item) else as_list(str(item))))
    return tuple(filter(None, map(str, parts)))


def _sizes(value: Any, name: str) -> tuple[Any, ...]:
    if not (sizes := tuple(map(parse_size, _split(value)))):
        raise MrcError(f"give {name} at least one size.")
    return sizes


SWITCH = _converted(bool, "", "true or false")
BYTES = Kind(parse_bytes, "SIZE")
SIZES = Kind(_sizes, "SIZES", repeats=True, is_plain_list=True)
#: For Python callers alone. It has no flag and no key.
OBJECT = as_given("")
