"""Policies against each other, and results by tenant or class."""

import itertools

import numpy as np

from mrc.jit.arrays import Array
from mrc.results import Row, ratio
from mrc.trace import Trace

GROUPED_BY = ("tenant", "class", "model")
MOST_GROUPS = 50


def against_baselines(row: Row, lru: Row, opt: Row | None, no_cache: Row) -> Row:
    """What a row gains over LRU at the same size, and over having no cache."""
    has_usd = row["usd"] is not None
    return {
        "gap_closed": None if opt is None else ratio(row["hits"] - lru["hits"], max(0, opt["hits"] - lru["hits"])),
        "usd_saved": no_cache["usd"] - row["usd"] if has_usd else None,
        "usd_saved_over_lru": lru["usd"] - row["usd"] if has_usd else None,
    }


def find_winners(rows_by_size: list[list[Row]]) -> tuple[list[Row], list[Row]]:
    """The online policy with the most hits at each size, and the sizes between which that changes.

    On a tie the winner of the size before stays, or else the first named.
    """
    fields = "size", "capacity", "capacity_unit", "policy", "hit_ratio", "gap_closed", "usd_saved_over_lru"
    winners: list[Row] = []
    for rows in sorted(rows_by_size, key=lambda rows: (rows[0]["capacity_unit"], rows[0]["capacity"])):
        holder = winners[-1]["policy"] if winners else None
        best = max((row["hits"], row["policy"] == holder, -index) for index, row in enumerate(rows))
        winners.append({field: rows[-best[2]][field] for field in fields})
    changes = [
        {"above": lower["size"], "up_to": upper["size"], "from": lower["policy"], "to": upper["policy"]}
        for lower, upper in itertools.pairwise(winners)
        if lower["policy"] != upper["policy"] and lower["capacity_unit"] == upper["capacity_unit"]
    ]
    return winners, changes


class Groups:
    """The scored rows by one label column."""

    def __init__(self, trace: Trace, column: str, first_row: int, demand: Array | None) -> None:
        self._column, self._first_row = column, first_row
        codes, self._names = trace.labels(column)
        self._codes = codes[first_row:]
        self._totals = self._sums(demand)

    def rows(self, hits: Array) -> list[Row]:
        """Empty if all have the same label."""
        return group_rows(self._column, self._names, self._sums(hits), self._totals) if self._names[1:] else []

    def _sums(self, per_row: Array | None) -> Array:
        weights = None if per_row is None else per_row[self._first_row :]
        return np.bincount(self._codes, weights, len(self._names)).astype(np.int64)


def group_rows(column: str, names: list[str | None], hits: Array, totals: Array) -> list[Row]:
    """Beyond the busiest few, labels are added up as one."""
    busiest = np.argsort(-totals, kind="stable")
    members = [(names[code], [code]) for code in busiest[:MOST_GROUPS]]
    if len(rest := busiest[MOST_GROUPS:]):
        members.append((f"({len(rest):,} others)", list(rest)))
    counted = [(name, int(hits[codes].sum()), int(totals[codes].sum())) for name, codes in members]
    return [
        {"by": column, "name": name, "hits": hit, "total": total, "hit_ratio": ratio(hit, total)}
        for name, hit, total in counted
    ]
