"""Parameter grids, spelled out as the policies that they stand for."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mrc.errors import MrcError
from mrc.options.policies import Listed, split_policies

_BRACES = re.compile(r"\{([^{}]*)\}")
_MOST_POLICIES = 10_000


def expand_policies(entries: Iterable[str | Mapping[str, Any]]) -> list[Listed]:
    """Each entry is text such as `lru,s3fifo:small={0.1,0.2}`, or a table of a name and lists of values."""
    grids: list[tuple[str | None, list[list[str]]]] = []
    for is_text, run in itertools.groupby(entries, lambda entry: isinstance(entry, str)):
        alike: list[Any] = list(run)
        if is_text:
            grids += [(label, _of_text(text)) for label, text in split_policies(alike)]
        else:
            grids += [(None, _of_table(table)) for table in alike]
    counts = [math.prod(map(len, grid)) for _, grid in grids]
    if sum(counts) > _MOST_POLICIES:
        raise MrcError(f"the grids make {sum(counts):,} policies, and a shootout takes up to {_MOST_POLICIES:,}.")
    for (label, _), count in zip(grids, counts, strict=True):
        if label is not None and count > 1:
            raise MrcError(f"the label {label!r} must stand for one policy, not a grid of {count:,}.")
    listed = (Listed(label, "".join(pieces)) for label, grid in grids for pieces in itertools.product(*grid))
    return list(dict.fromkeys(listed))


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
