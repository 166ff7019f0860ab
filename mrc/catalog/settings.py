"""Tables that people typed, as checked structs. Durations, sizes and shares may be written as they are spoken."""

import re
from typing import Any, TypeVar

import msgspec

from mrc.errors import MrcError, unknown_name
from mrc.units import parse_bytes, parse_duration_s, parse_share

Struct = TypeVar("Struct", bound=msgspec.Struct)


def field_names(kind: type[msgspec.Struct]) -> list[str]:
    return [field.encode_name for field in msgspec.structs.fields(kind)]


def spelled_out(table: Any, known: list[str], where: str) -> dict[str, Any]:
    """`table` under the names in `known`, where `ttl = "5m"` may stand for `ttl_s = 300`."""
    if not isinstance(table, dict):
        raise MrcError(f"{where} must be a table of keys and values.")
    read = {}
    for given, value in table.items():
        key = given.strip().lower().replace("-", "_")
        key = key if key in known else f"{key}_s"
        if key not in known:
            raise MrcError(f"{where}: {unknown_name('key', given, known)}")
        if isinstance(value, str):
            if key.endswith("_s") and not key.endswith("gb_s"):
                value = parse_duration_s(value, f"{where}: {given}", allow_zero=True)
            elif key.endswith("_bytes"):
                value = parse_bytes(value, f"{where}: {given}")
            elif value.endswith("%") and key not in ("capacity", "pinned"):
                value = parse_share(value, f"{where}: {given}")
        read[key] = value
    return read


def checked(table: Any, kind: type[Struct], where: str) -> Struct:
    try:
        return msgspec.convert(spelled_out(table, field_names(kind), where), kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        key = re.split(r"[`\[]", key)[0]
        kinds = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
        allowed = re.findall(r"'([\w-]+)'", str(kinds.get(key))) if "enum" in problem else []
        choices = f" Choose from {', '.join(allowed)}." if allowed else ""
        raise MrcError(f"{where}{', ' + key if key else ''}: {problem}.{choices}") from error
