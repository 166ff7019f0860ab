"""Tables that people typed, as checked structs. Durations, sizes and shares may be written as they are spoken."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec
from msgspec import inspect

from mrc.errors import MrcError, unknown_name
from mrc.units import parse_bytes, parse_duration_s, parse_share

Struct = TypeVar("Struct", bound=msgspec.Struct)

_EXPECTED: dict[type, str] = {
    inspect.BoolType: "true or false",
    inspect.StrType: "some text",
    inspect.StructType: "a table",
}


def with_known_keys(table: Any, known: Collection[str], where: str) -> dict[str, Any]:
    """`table` under the names in `known`, where `Block-Size` may stand for `block_size`, and `ttl` for `ttl_s`."""
    if not isinstance(table, Mapping):
        raise MrcError(f"{where} must be a table of keys and values.")
    read = {}
    for given, value in table.items():
        key = given.strip().lower().replace("-", "_")
        key = key if key in known else f"{key}_s"
        if key not in known:
            raise MrcError(f"{where}: {unknown_name('key', given, known)}")
        if key in read:
            raise MrcError(f"{where}: {key} is given twice.")
        read[key] = value
    return read


def field_names(kind: type[msgspec.Struct]) -> list[str]:
    return list(keys_of(kind))


def spelled_out(table: Any, known: list[str], where: str) -> dict[str, Any]:
    """The same, with the values read too: `ttl = "5m"` may stand for `ttl_s = 300`."""
    read = {}
    for key, value in with_known_keys(table, known, where).items():
        if isinstance(value, str):
            if key.endswith("_s") and not key.endswith("gb_s"):
                value = parse_duration_s(value, f"{where}: {key}", allow_zero=True)
            elif key.endswith("_bytes"):
                value = parse_bytes(value, f"{where}: {key}")
            elif value.endswith("%") and key not in ("capacity", "pinned", "summary", "source"):
                value = parse_share(value, f"{where}: {key}")
        read[key] = value
    return read


def checked(table: Any, kind: type[Struct], where: str) -> Struct:
    """A table that may come from flags, so that any value may be text."""
    return as_struct(spelled_out(table, field_names(kind), where), kind, where, strict=False)


def as_struct(table: Any, kind: type[Struct], where: str, *, strict: bool = True) -> Struct:
    """A type that msgspec does not know is called with the value. A refusal says what would be valid."""
    try:
        return msgspec.convert(table, kind, strict=strict, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        try:
            _explain(error, table, kind, strict)
        except MrcError as refusal:
            raise MrcError(f"{where}: {str(refusal).lstrip('.: ')}") from error


def impossible(where: str, value: object, rule: str, nearest: object) -> MrcError:
    return MrcError(f"{where} = {value!r} is impossible: it must be {rule}. The nearest valid value is {nearest!r}.")


def in_range(value: Any, least: float, most: float, where: str, *, is_whole: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise MrcError(f"{where} must be a number, with no quotes or unit, not {value!r}.")
    nearest = min(max(value, least), most)
    if (nearest := round(nearest) if is_whole else nearest) != value:
        raise impossible(where, value, f"{'a whole number ' * is_whole}from {least:,.13g} to {most:,.13g}", nearest)
    return float(value)


class Key(NamedTuple):
    field: inspect.Field
    #: The types that it, or an item of it, may have.
    types: list[Any]

    @property
    def meaning(self) -> str:
        described = (kind.extra_json_schema for kind in self.types if isinstance(kind, inspect.Metadata))
        return str((next(described, None) or {}).get("description", "it has no default"))

    @property
    def is_list(self) -> bool:
        return any(isinstance(kind, inspect.VarTupleType) for kind in self.types)

    @property
    def sections(self) -> dict[Any, Any]:
        """The tables that it may hold, by their `kind`, which is None where there is only one."""
        return {kind.tag: kind.cls for kind in self.types if isinstance(kind, inspect.StructType)}

    def section_of(self, table: Mapping[str, Any], where: str = "") -> Any:
        if None in self.sections:
            return self.sections[None]
        if "kind" not in table:
            raise MrcError(f"{where}.kind is missing. Known: {', '.join(self.sections)}.")
        if (kind := str(table["kind"])) not in self.sections:
            raise MrcError(f"{where}.kind: {unknown_name('kind', kind, self.sections)}")
        return self.sections[kind]


@cache
def keys_of(section: Any) -> dict[str, Key]:
    struct: Any = inspect.type_info(section)
    return {field.encode_name: Key(field, list(_types_within(field.type))) for field in struct.fields}


def _types_within(kind: Any) -> Iterator[Any]:
    yield kind
    match kind:
        case inspect.Metadata(type=inner) | inspect.VarTupleType(item_type=inner):
            yield from _types_within(inner)
        case inspect.UnionType(types=members):
            for member in members:
                yield from _types_within(member)


def _explain(error: msgspec.ValidationError, value: Any, section: Any, strict: bool) -> NoReturn:
    """Follow msgspec's path to the value, and refuse it with what would be valid there. People count from 1."""
    problem, _, path = str(error).partition(" - at `$")
    where, key, is_table = "", None, True
    for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        if name:
            where, value, key = f"{where}.{name}", value[name], keys_of(section)[name]
            if key.is_list and key.sections and not isinstance(value, list):
                raise MrcError(f"{where} must be a list: [...], or [[{name}]] for each table.")
        else:
            where, value = f"{where}[{int(index) + 1}]", value[int(index)]
        assert key is not None
        if is_table := bool(key.sections) and isinstance(value, dict):
            section = key.section_of(value, where)
    if isinstance(error.__cause__, MrcError):
        raise MrcError(f"{where}{error.__cause__}")
    if is_table:
        keys = keys_of(section)
        known = [*keys, *["kind"] * bool(section.__struct_config__.tag)]
        if unknown := [name for name in value if name not in known]:
            raise MrcError(f"{where}: {unknown_name('key', unknown[0], known)}")
        if missing := [name for name in keys if keys[name].field.required and name not in value]:
            raise MrcError(f"{where}.{missing[0]} is missing: {keys[missing[0]].meaning}.")
    for kind in key.types if key and not is_table and not (key.is_list and isinstance(value, list)) else ():
        if isinstance(kind, inspect.IntType | inspect.FloatType) and kind.ge is not None and kind.le is not None:
            with suppress(msgspec.ValidationError):
                value = value if strict else msgspec.convert(value, int | float, strict=False)
            in_range(value, kind.ge, kind.le, where, is_whole=isinstance(kind, inspect.IntType))
        elif isinstance(kind, inspect.LiteralType):
            raise MrcError(f"{where}: {unknown_name(where.rpartition('.')[2], str(value), map(str, kind.values))}")
        elif type(kind) in _EXPECTED:
            raise MrcError(f"{where} must be {_EXPECTED[type(kind)]}, not {value!r}.")
    raise MrcError(f"{where}: {problem}.")
