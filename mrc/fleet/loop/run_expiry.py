"""TTLs of caches that keep runs. A block's time is that of its last use anywhere, as of when the cache last saw it."""

from typing import Any, NamedTuple

from mrc.fleet.loop.holders import Holders
from mrc.fleet.loop.kv_finder import EXPIRED, LAST_USES
from mrc.fleet.loop.runs import RunList, RunTables
from mrc.jit import struct
from mrc.jit.bits import as_int
from mrc.policies.cache import NONE, PENDING, RESIDENT


@struct(inlined=False)
class RunExpiry(NamedTuple):
    """A cache has a second table, of times in rising order. It may still list blocks that the cache has let go."""

    tables: RunTables
    holders: Holders
    #: Whether any tier has a TTL.
    is_on: bool

    def note(self, times: int, chain: int, start: int, stop: int) -> tuple[int, int]:
        """Note the time of the deepest part of a range that has only one. Returns that, and the part's first key."""
        number, start = self.tables.cut(LAST_USES, chain, start, stop)
        value = max(1, as_int(self.tables.runs[number]["value"]))
        self.tables.assign(times, chain, start, stop, 0, 0)
        self.tables.push_sorted(times, chain, start, stop, value)
        return value - 1, start

    def expire(self, table: int, times: int, until_us: int, order: Any, pinning_rank: int, left: RunList) -> None:
        """Drop what has not been used since. A pinned block stays, and gets a new time when its request ends."""
        tables = self.tables
        while tables.blocks[times]:
            run = tables.runs[tables.runs[1 + times]["newer"]]
            if run["value"] - 1 > until_us:
                break
            chain, start, stop = as_int(run["chain"]), run["start"], run["stop"]
            tables.take(times, chain, start, stop)
            start = max(start, self.first_unpinned(pinning_rank, chain))
            while stop > start:
                presence, low = tables.take(table, chain, start, stop)
                order["expiries"] += (stop - low) * (presence != 0)
                if 0 < presence < PENDING:
                    self.leave(chain, low, stop, 1, left)
                stop = low

    def first_unpinned(self, rank: int, chain: int) -> int:
        return 0 if rank == NONE else as_int(self.holders.steps.first_keys[chain] + self.holders.held(rank, chain))

    def leave(self, chain: int, start: int, stop: int, has_expired: int, left: RunList) -> None:
        left.add(chain, start, stop, RESIDENT)
        if self.is_on:
            self.tables.assign(EXPIRED, chain, start, stop, has_expired, has_expired)
