"""Tables that people typed, as checked structs. Durations, sizes and shares may be written as they are spoken."""

from collections.abc import Collection, Mapping
from typing import Any

from mrc.errors import MrcError, unknown_name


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
