"""Tables that people typed, as checked structs. Durations, sizes and shares may be written as they are spoken."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from mrc.errors import MrcError, unknown_name
from mrc.units import parse_bytes, parse_duration_s, parse_share

Struct = TypeVar("Struct", bound=msgspec.Struct)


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
    return [field.encode_name for field in msgspec.structs.fields(kind)]


def spelled_out(table: Any, known: list[str], where: str) -> dict[str, Any]:
    """The same, with the values read too: `ttl = "5m"` may stand for `ttl_s = 300`."""
    read = {}
    for key, value in with_known_keys(table, known, where).items():
        if isinstance(value, str):
            if key.endswith("_s") and not key.endswith("gb_s"):
                value = parse_duration_s(value, f"{where}: {key}", allow_zero=True)
            elif key.endswith("_bytes"):
                value = parse_bytes(value, f"{where}: {key}")
            elif value.endswith("%") and key not in ("capacity", "pinned"):
                value = parse_share(value, f"{where}: {key}")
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
