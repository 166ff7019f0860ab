"""Parameter grids, spelled out as the policies that they stand for."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mrc.errors import MrcError

_BRACES = re.compile(r"\{([^{}]*)\}")
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{}]*\})")
_MOST_POLICIES = 10_000


def expand_policies(entries: Iterable[Any]) -> list[str]:
    """Each entry is text such as `lru,s3fifo:small={0.1,0.2}`, or a table of a name and lists of values."""
    grids: list[list[list[str]]] = []
    for entry in entries:
        if isinstance(entry, Mapping):
            grids.append(_of_table(entry))
        elif isinstance(entry, str | os.PathLike):
            for item in map(str.strip, _COMMA_OUTSIDE_BRACES.split(str(entry))):
                # As everywhere, a KEY=VALUE after a comma belongs to the policy before it.
                if grids and re.match(r"[\w-]+=", item):
                    grids[-1] += _of_text(f":{item}")
                else:
                    grids.append(_of_text(item))
        else:
            raise MrcError(f"a policy is a name such as lru, or a table with a name, not {entry!r}.")
    if (count := sum(math.prod(map(len, grid)) for grid in grids)) > _MOST_POLICIES:
        raise MrcError(f"the grids make {count:,} policies, and a shootout takes up to {_MOST_POLICIES:,}.")
    return list(dict.fromkeys("".join(pieces) for grid in grids for pieces in itertools.product(*grid)))


def _of_text(text: str) -> list[list[str]]:
    """The alternatives for each stretch of the text."""
    pieces = _BRACES.split(text)
    if re.search(r"[{}]", "".join(pieces)):
        raise MrcError(f"the braces in {text!r} do not pair. Write a grid as s3fifo:small={{0.1,0.2}}.")
    return [[value.strip() for value in piece.split(",")] if at % 2 else [piece] for at, piece in enumerate(pieces)]


def _of_table(table: Mapping[str, Any]) -> list[list[str]]:
    if not isinstance(name := table.get("name"), str):
        raise MrcError('a policy table needs a name, as in { name = "s3fifo", small = [0.1, 0.2] }.')
    grid = _of_text(name.strip())
    for key, entry in table.items():
        values = list(entry) if isinstance(entry, list | tuple | range) else [entry]
        if not values:
            raise MrcError(f"the policy {name}: the list for {key} is empty.")
        if key != "name":
            grid.append([f":{key}={str(value).lower() if isinstance(value, bool) else value}" for value in values])
    return grid
