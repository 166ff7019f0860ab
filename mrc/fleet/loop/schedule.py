"""Nodes that come and go. Each start of a node has its own number and caches, so none need be emptied."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int

HOUR_S = 3600.0
#: From `at_s` on so many ranks are live, and `rank` is or is not among them, at `place`.
_CHANGE = record(i8="rank place is_live live_ranks", f8="at_s")
_STATE = record(i8="live_ranks changes_made", f8="next_change_s")


@dataclass(frozen=True, eq=False)
class Schedule:
    """By start of a node. The fleet's nodes fill its places from 0 up, so the newest is the first to be taken away."""

    places: Array
    #: From when and until when it gets requests. Racks are padded to one length with nodes that never start.
    starts_s: Array
    stops_s: Array
    #: The starts of a rack are neighbours, and so many.
    rack_starts: int

    @classmethod
    def of(cls, nodes_by_hour: tuple[int, ...], rack_nodes: int, hour_s: float = HOUR_S) -> Self:
        counts, racks = np.array([0, *nodes_by_hour, 0]), list[list[tuple[int, float, float]]]()
        edges_s = np.append(np.arange(len(nodes_by_hour)) * hour_s, np.inf)
        for place in range(counts.max()):
            if place % rack_nodes == 0:
                racks.append([])
            spans_s = edges_s[np.flatnonzero(np.diff(counts > place))].reshape(-1, 2)
            racks[-1] += [(place, start_s, stop_s) for start_s, stop_s in spans_s]
        length = max(map(len, racks))
        for rack in racks[:-1]:
            rack += [(0, np.inf, np.inf)] * (length - len(rack))
        places, starts_s, stops_s = map(np.array, zip(*(start for rack in racks for start in rack), strict=True))
        return cls(places, starts_s, stops_s, length)

    @classmethod
    def fixed(cls, nodes: int) -> Self:
        return cls(np.arange(nodes), np.zeros(nodes), np.full(nodes, np.inf), nodes)

    def at_load(self, load: float) -> Self:
        """Hours are the trace's, so they shrink with the gaps between its arrivals."""
        return replace(self, starts_s=self.starts_s / load, stops_s=self.stops_s / load)

    def mean_nodes(self, from_s: float, until_s: float) -> float:
        """That get requests."""
        if until_s <= from_s:
            return float(np.count_nonzero((self.starts_s <= from_s) & (from_s < self.stops_s)))
        live_s = self.stops_s.clip(from_s, until_s) - self.starts_s.clip(from_s, until_s)
        return float((live_s / (until_s - from_s)).sum())


@struct(inlined=False)
class LiveRanks(NamedTuple):
    """Those that get new requests."""

    #: The first `ranks()` are live, in rising order.
    by_place: Array
    #: By rank.
    is_live: Array
    changes: Array
    #: One record.
    state: Array

    @classmethod
    def of(cls, schedule: Schedule, attention_ranks: int) -> Self:
        places = (schedule.places[:, None] * attention_ranks + np.arange(attention_ranks)).ravel()
        starts_s, stops_s = (np.repeat(times_s, attention_ranks) for times_s in (schedule.starts_s, schedule.stops_s))
        first, by_place = np.flatnonzero(starts_s == 0), np.zeros(places.max() + 1, np.int64)
        by_place[: len(first)] = first
        changes = np.zeros((2, len(places)), _CHANGE)
        changes["rank"], changes["place"], changes["at_s"] = np.arange(len(places)), places, (starts_s, stops_s)
        changes["is_live"][0] = True
        changes = changes[(changes["at_s"] > 0) & (changes["at_s"] < np.inf)]
        changes = np.append(changes[np.argsort(changes["at_s"], kind="stable")], np.zeros(1, _CHANGE))
        changes["live_ranks"], changes["at_s"][-1] = len(first) + np.cumsum(2 * changes["is_live"] - 1), np.inf
        return cls(by_place, starts_s == 0, changes, np.array([(len(first), 0, changes["at_s"][0])], _STATE))

    def ranks(self) -> int:
        return as_int(self.state[0]["live_ranks"])

    def update(self, now_s: float) -> None:
        state = self.state[0]
        while state["next_change_s"] <= now_s and state["changes_made"] + 1 < len(self.changes):
            change = self.changes[state["changes_made"]]
            self.is_live[change["rank"]], self.by_place[change["place"]] = change["is_live"] != 0, change["rank"]
            state["live_ranks"], state["changes_made"] = change["live_ranks"], state["changes_made"] + 1
            state["next_change_s"] = self.changes[state["changes_made"]]["at_s"]
