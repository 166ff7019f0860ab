"""One cache of KV blocks, given its work as runs: LRU on the runs themselves, or any policy block by block."""

from typing import Any, NamedTuple

from mrc.fleet.loop.run_expiry import RunExpiry
from mrc.fleet.loop.runs import RunList, RunTables
from mrc.fleet.loop.steps import Steps
from mrc.jit import helper, struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies.cache import PENDING, RESIDENT, USED


@struct
class Moves(NamedTuple):
    """What a cache is to do, in this order, and what it hands back."""

    #: Blocks that have moved up.
    dropped: RunList
    #: Those that left the tier above, oldest first.
    demoted: RunList
    #: Those of the request, head first. Each run's value is the presence that it enters with.
    offered: RunList
    left: RunList
    prefetched: RunList


@struct(inlined=False)
class LruRuns(NamedTuple):
    """The plain LRU caches of a fleet. Each is a table whose values are presences."""

    tables: RunTables
    moves: Moves
    expiry: RunExpiry

    def apply(self, table: int, tier: Any, order: Any, pinning_rank: int) -> None:
        """`pinning_rank` is the rank whose running requests pin blocks here, or NONE."""
        tables, moves, room = self.tables, self.moves, tier["room"] - order["aside_blocks"]
        times, until_us = table + tier["times_offset"], order["now_us"] - tier["ttl_us"]
        if tier["ttl_us"]:
            self.expiry.expire(table, times, until_us, order, pinning_rank, moves.left)
        for index in range(moves.dropped.length[0]):
            run = moves.dropped.runs[index]
            tables.assign(table, run["chain"], run["start"], run["stop"], 0, 0)
        offered, demoted = moves.offered.length[0], moves.demoted.length[0]
        for index in range(offered):
            run = moves.offered.runs[index]
            stop = run["stop"]
            while stop > run["start"]:
                number, stop = tables.cut(table, run["chain"], run["start"], stop)
                tables.shield(number)
        for index in range(demoted + offered):
            is_demoted = index < demoted
            run = moves.demoted.runs[index] if is_demoted else moves.offered.runs[demoted + offered - 1 - index]
            chain, stop = run["chain"], run["stop"]
            while stop > run["start"]:
                start, may_write = run["start"], order["may_write"] != 0
                if tier["ttl_us"]:
                    used_us, start = self.expiry.note(times, chain, start, stop)
                    may_write = may_write and used_us > until_us
                presence, start = tables.take(table, chain, start, stop)
                is_stuck = tables.blocks[table] >= room and tables.runs[1 + table]["newer"] == 1 + table
                if presence:
                    tables.push(table, chain, start, stop, presence)
                elif may_write and not (is_demoted and is_stuck):
                    tables.push(table, chain, start, stop, run["value"])
                    order["written"] += stop - start
                    self._evict(table, room, order, pinning_rank)
                elif is_demoted:
                    moves.left.add(chain, start, stop, run["value"])
                stop = start
        self._evict(table, blocks_to_keep(tier, room, tables.blocks[table]), order, pinning_rank)

    def _evict(self, table: int, room: int, order: Any, pinning_rank: int) -> None:
        tables = self.tables
        while tables.blocks[table] > room:
            number = as_int(tables.runs[1 + table]["newer"])
            if number == 1 + table:
                break
            run = tables.runs[number]
            chain, stop = as_int(run["chain"]), run["stop"]
            start = max(run["start"], stop - (tables.blocks[table] - room))
            start = max(start, self.expiry.first_unpinned(pinning_rank, chain))
            if start >= stop:
                # The last request to let go of it renews it.
                tables.shield(number)
            else:
                order["evictions"] += stop - start
                if tables.take(table, chain, start, stop)[0] != PENDING:
                    self.expiry.leave(chain, start, stop, 0, self.moves.left)


@helper
def blocks_to_keep(tier: Any, room: int, used_blocks: int) -> int:
    """A tier with a watermark frees a share of its blocks once it reaches that."""
    is_over = tier["evict_share"] > 0 and used_blocks >= tier["evict_at"] * tier["room"]
    return min(room, used_blocks - int(used_blocks * tier["evict_share"])) if is_over else room


@struct
class KeysOfRuns(NamedTuple):
    """A cache whose policy sees single blocks."""

    #: A `KeyCache`.
    keys: Any
    moves: Moves
    steps: Steps
    #: One record of `Stack.tiers`.
    tiers: Array

    def expand(self, runs: RunList, keys: Array, is_reversed: bool, least_depth: int) -> int:
        length = 0
        for index in range(runs.length[0]):
            run = runs.runs[index]
            chain, start, stop = run["chain"], run["start"], run["stop"]
            start = max(start, self.steps.first_keys[chain] + least_depth - self.steps.depths[chain])
            for offset in range(min(stop - start, len(keys) - length)):
                keys[length] = stop - 1 - offset if is_reversed else start + offset
                length += 1
        return length

    def compress(self, keys: Array, start: int, stop: int, runs: RunList) -> None:
        for index in range(start, stop):
            key, last = as_int(keys[index]), runs.runs[max(0, runs.length[0] - 1)]
            if runs.length[0] and last["start"] == key + 1 and key >= self.steps.first_keys[last["chain"]]:
                last["start"] = key
            else:
                runs.add(self.steps.chain_of(key), key, key + 1, RESIDENT)

    def shrink(self, room: int) -> None:
        """A policy evicts for the sake of some key. Any that is absent stands for the blocks of growing replies."""
        store, cache, absent = self.keys.store, self.keys.store.cache, 0
        while cache.used() > room and absent < len(cache.presence):
            if cache.holds(absent):
                absent += 1
            elif not store.evict_for(absent):
                break
        store.shed_surplus()


def apply_moves(self: KeysOfRuns) -> None:
    moves, cache, buffers, tier = self.moves, self.keys.store.cache, self.keys.store.witness, self.tiers[0]
    order = buffers.orders[0]
    order["dropped_end"] = self.expand(moves.dropped, buffers.dropped, False, 0)
    order["demoted_end"] = order["left_end"] = self.expand(moves.demoted, buffers.demoted, True, 0)
    # A policy that does not renew a request's blocks when it ends is shown each block once.
    order["offered_end"] = self.expand(
        moves.offered, buffers.offered, False, order["shown_depth"] * (1 - tier["renews"])
    )
    asked_hits, hits, order["prefetched_end"] = order["hit_length"], 0, 0
    while hits < min(asked_hits, order["offered_end"]) and 0 < cache.presence[buffers.offered[hits]] < PENDING:
        hits += 1
    order["hit_length"] = hits
    # Keys enter last to first, so a cache full of pinned ones would turn the head away. It overflows instead: LRU by
    # all that it takes, and any other policy by the checkpoints, as far as its capacity goes.
    spill, end = 0, order["offered_end"]
    while spill < min(end, order["aside_blocks"]) and cache.is_checkpoint(buffers.offered[end - 1 - spill]):
        spill += 1
    spill = cache.used() + order["aside_blocks"] if tier["is_lru"] and order["demoted_end"] == 0 else spill
    cache.state[USED] += order["aside_blocks"] - spill
    self.keys.apply()
    cache.state[USED] += spill
    self.shrink(blocks_to_keep(tier, cache.capacity, min(cache.used(), cache.capacity)))
    cache.state[USED] -= order["aside_blocks"]
    order["hit_length"] = asked_hits
    self.compress(buffers.demoted, order["demoted_end"], order["left_end"], moves.left)
    self.compress(buffers.prefetched, 0, order["prefetched_end"], moves.prefetched)
