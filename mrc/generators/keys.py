"""What the keys of a recipe are declared with, and the wording of msgspec's refusals in a recipe's own terms."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, inspect

from mrc.errors import MrcError, unknown_name
from mrc.units import parse_duration_s

#: A recipe, or a table of one, as TOML gives it.
Document = dict[str, Any]

LONGEST_S = 100 * 365 * 86400.0

Share = Annotated[float, Meta(ge=0, le=1)]
Exponent = Annotated[float, Meta(ge=0, le=10)]
Tokens = Annotated[int, Meta(ge=0, le=10**9)]
Count = Annotated[int, Meta(ge=1, le=10**9)]
Text = Annotated[str, Meta(min_length=1)]

_EXPECTED: dict[type, str] = {inspect.BoolType: "true or false", inspect.StrType: "text", inspect.StructType: "a table"}


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename=lambda name: name.removesuffix("_s")):
    """A table of a recipe. An error in `__post_init__` is printed after the table's path, so it starts with `.key`."""


AnySection = TypeVar("AnySection", bound=Section)


def impossible(where: str, value: object, rule: str, nearest: object) -> MrcError:
    return MrcError(f"{where} = {value!r} is impossible: it must be {rule}. The nearest valid value is {nearest!r}.")


def check_shares(names: str, shares: dict[str, float]) -> None:
    left = 1.0
    for where, share in shares.items():
        if share > left + 1e-9:
            raise impossible(where, share, f"small enough that {names} sum to at most 1", round(left, 9))
        left -= share


class Number(NamedTuple):
    """A range, which refuses a value with the nearest one inside it."""

    least: float
    most: float
    whole: bool = False

    def __call__(self, value: Any, where: str) -> float:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
            raise MrcError(f"{where} must be a number, with no quotes or unit, not {value!r}.")
        nearest = min(max(value, self.least), self.most)
        nearest = round(nearest) if self.whole else nearest
        if nearest != value:
            kind = "a whole number " if self.whole else ""
            raise impossible(where, value, f"{kind}from {self.least:,.13g} to {self.most:,.13g}", nearest)
        return float(value)


class Seconds(float):
    """A duration, written as seconds or as text such as "5m"."""

    least_s = 0.0

    def __new__(cls, value: Any, where: str = "") -> Self:
        is_negative = str(value).lstrip().startswith("-")
        seconds = -math.inf if is_negative else parse_duration_s(value, where, allow_zero=True)
        if seconds < cls.least_s:
            raise impossible(where, value, f"at least {cls.least_s:g}s", f"{cls.least_s:g}s")
        if seconds > LONGEST_S:
            raise impossible(where, value, "at most 100 years", f"{LONGEST_S / 86400:.0f}d")
        return super().__new__(cls, seconds)


class Period(Seconds):
    least_s = 0.001


class Key(NamedTuple):
    meaning: str
    field: inspect.Field
    #: The types that it, or an item of it, may have.
    types: list[Any]

    @property
    def is_list(self) -> bool:
        return any(isinstance(kind, inspect.VarTupleType) for kind in self.types)

    @property
    def sections(self) -> dict[Any, Any]:
        """The tables that it may hold, by their `kind`, which is None where there is no choice."""
        return {kind.tag: kind.cls for kind in self.types if isinstance(kind, inspect.StructType)}

    def section_of(self, table: Document, where: str = "") -> Any:
        if None in self.sections:
            return self.sections[None]
        if "kind" not in table:
            raise MrcError(f"{where}.kind is missing. Known: {', '.join(self.sections)}.")
        if (kind := str(table["kind"])) not in self.sections:
            raise MrcError(f"{where}.kind: {unknown_name('kind', kind, self.sections)}")
        return self.sections[kind]


@cache
def keys_of(section: Any) -> dict[str, Key]:
    keys, struct = {}, inspect.type_info(section)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        types = list(_types_within(field.type))
        keys[field.encode_name] = Key(types[0].extra_json_schema["description"], field, types)
    return keys


def _types_within(kind: Any) -> Iterator[Any]:
    yield kind
    match kind:
        case inspect.Metadata(type=inner) | inspect.VarTupleType(item_type=inner):
            yield from _types_within(inner)
        case inspect.UnionType(types=choices):
            for choice in choices:
                yield from _types_within(choice)


def read_section(table: Document, section: type[AnySection]) -> AnySection:
    table = _plain(table)
    try:
        return msgspec.convert(table, section, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        raise _refusal(error, table, section) from error


def _plain(value: Any) -> Any:
    """Python's own types for NumPy's, and integers for whole floats, since people write `requests = 1e6`."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _refusal(error: msgspec.ValidationError, value: Any, section: Any) -> MrcError:
    """Follow msgspec's path to the value, and say what would be valid there. People count tables from 1."""
    problem, _, path = str(error).partition(" - at `$")
    where, key, is_table = "", None, True
    for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        if name:
            where, value, key = f"{where}.{name}", value[name], keys_of(section)[name]
            if key.is_list and key.sections and not isinstance(value, list):
                return MrcError(f"{where} must be a list: [...], or [[{name}]] for each table.")
        else:
            where, value = f"{where}[{int(index) + 1}]", value[int(index)]
        assert key is not None
        if is_table := bool(key.sections) and isinstance(value, dict):
            section = key.section_of(value, where)
    if isinstance(error.__cause__, MrcError):
        return MrcError(f"{where}{error.__cause__}")
    if is_table:
        keys = keys_of(section)
        known = [*keys, *["kind"] * bool(section.__struct_config__.tag), *["preset"] * ("name" in keys)]
        if unknown := [name for name in value if name not in known]:
            return MrcError(f"{where or 'top level'}: {unknown_name('key', unknown[0], known)}")
        if missing := [name for name in keys if keys[name].field.required and name not in value]:
            return MrcError(f"{where}.{missing[0]} is missing: {keys[missing[0]].meaning}.")
    for kind in key.types if key and not is_table and not (key.is_list and isinstance(value, list)) else ():
        if isinstance(kind, inspect.IntType | inspect.FloatType):
            Number(kind.ge or 0, kind.le or 0, isinstance(kind, inspect.IntType))(value, where)
        elif isinstance(kind, inspect.LiteralType):
            return MrcError(f"{where}: {unknown_name(where.rpartition('.')[2], str(value), map(str, kind.values))}")
        elif type(kind) in _EXPECTED:
            return MrcError(f"{where} must be {_EXPECTED[type(kind)]}, not {value!r}.")
    return MrcError(f"{where}: {problem}.")
