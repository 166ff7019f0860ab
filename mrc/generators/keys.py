"""The keys of a recipe: each is a dataclass field with a reader that checks its value and a note on its meaning."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

import numpy as np

from mrc.errors import MrcError, unknown_name
from mrc.units import parse_duration_s

#: A recipe, or a table of one, as TOML gives it.
Document = dict[str, Any]
#: Takes a value and the dotted name of its key.
Reader = Callable[[Any, str], Any]

LONGEST_S = 100 * 365 * 86400.0


def key(read: Reader, note: str, default: Any = MISSING, name: str | None = None) -> Any:
    """A field that is read from the key `name`. By default that is the field's own name, less a trailing `_s`."""
    return field(default=default, metadata={"read": read, "note": note, "name": name})


def keys_of(section: type) -> dict[str, Any]:
    """The fields of a section, by the key that each is read from."""
    return {item.metadata["name"] or item.name.removesuffix("_s"): item for item in fields(section)}


def impossible(where: str, value: object, rule: str, nearest: object) -> MrcError:
    return MrcError(f"{where} = {value!r} is impossible: it must be {rule}. The nearest valid value is {nearest!r}.")


def within(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def as_table(value: Any, where: str) -> Document:
    if not isinstance(value, Mapping):
        raise MrcError(f"{where} must be a table, not {value!r}.")
    return dict(value)


@dataclass(frozen=True)
class Number:
    least: float = 0
    most: float = 1e12
    whole: bool = False

    def __call__(self, value: Any, where: str) -> Any:
        value = value.item() if isinstance(value, np.number) else value
        if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
            raise MrcError(f"{where} must be a number, with no quotes or unit, not {value!r}.")
        nearest = min(max(value, self.least), self.most)
        nearest = round(nearest) if self.whole else nearest
        if nearest != value:
            kind = "a whole number " if self.whole else ""
            raise impossible(where, value, f"{kind}from {self.least:,.13g} to {self.most:,.13g}", nearest)
        return nearest if self.whole else float(nearest)


@dataclass(frozen=True)
class Duration:
    least_s: float = 0

    def __call__(self, value: Any, where: str) -> float:
        is_negative = str(value).lstrip().startswith("-")
        seconds = -math.inf if is_negative else parse_duration_s(value, where, allow_zero=True)
        if seconds < self.least_s:
            raise impossible(where, value, f"at least {self.least_s:g}s", f"{self.least_s:g}s")
        if seconds > LONGEST_S:
            raise impossible(where, value, "at most 100 years", f"{LONGEST_S / 86400:.0f}d")
        return seconds


@dataclass(frozen=True)
class Table:
    """Reads a table into the dataclass `section`, then calls its `check(where)` if it has one."""

    section: type
    #: Keys that were dealt with before, and that a misspelt one may be near to.
    also: tuple[str, ...] = ()

    def __call__(self, value: Any, where: str) -> Any:
        given, known = as_table(value, where), keys_of(self.section)
        for name in given:
            if name not in known:
                raise MrcError(f"{where or 'top level'}: {unknown_name('key', str(name), [*known, *self.also])}")
        values = {}
        for name, item in known.items():
            if name in given:
                values[item.name] = item.metadata["read"](given[name], within(where, name))
            elif item.default is MISSING:
                raise MrcError(f"{within(where, name)} is missing: {item.metadata['note']}.")
        section = self.section(**values)
        if hasattr(section, "check"):
            section.check(where)
        return section


@dataclass(frozen=True)
class OneOf:
    """Reads a table into the dataclass that its `kind` names."""

    sections: Mapping[str, type]
    default: str | None = None
    also: tuple[str, ...] = ()

    def section(self, table: Document, where: str) -> type:
        kind = table.get("kind", self.default)
        if kind is None:
            raise MrcError(f"{where}.kind is missing. Known: {', '.join(self.sections)}.")
        if text(kind, f"{where}.kind") not in self.sections:
            raise MrcError(f"{where}.kind: {unknown_name('kind', kind, self.sections)}")
        return self.sections[kind]

    def __call__(self, value: Any, where: str) -> Any:
        table = as_table(value, where)
        read = Table(self.section(table, where), ("kind", *self.also))
        return read({name: table[name] for name in table if name != "kind"}, where)


@dataclass(frozen=True)
class ListOf:
    item: Reader

    def __call__(self, value: Any, where: str) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise MrcError(f"{where} must be a list: [...], or [[{where}]] for each table.")
        return tuple(self.item(item, f"{where}[{number}]") for number, item in enumerate(value, 1))


def text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value:
        raise MrcError(f"{where} must be some text in quotes, not {value!r}.")
    return value


def flag(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise MrcError(f"{where} must be true or false, not {value!r}.")
    return value


SHARE = Number(0, 1)
EXPONENT = Number(0, 10)
TOKENS = Number(0, 10**9, whole=True)
INSTANT = Duration()
PERIOD = Duration(least_s=0.001)
