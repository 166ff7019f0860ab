"""One cache whose policy sees single keys: the only part of a fleet that is compiled for each policy."""

from typing import Any, NamedTuple

from mrc.fleet.loop.params import CAPACITY, EXPIRY
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies.cache import (
    HIT_LENGTH,
    NONE,
    NOW_US,
    PENDING,
    PIN_EPOCH,
    ROW,
    ROW_LAG,
    STAGE,
    STEP,
    WHOLE,
    Cache,
    fact,
)
from mrc.policies.structures.heap import Heap

#: What the whole fleet knows of a key. `rank` is 1 + the last to use it, and `miss_cause` the cause of its next miss.
KEY = record(i8="used_us", f8="arrives_s", i4="row", u2="rank", u1="miss_cause uses")


@struct
class StepBuffers(NamedTuple):
    """What the fleet gives a cache to do, and what it gets back."""

    #: Those of the `Stack`.
    orders: Array
    keys: Array
    #: The bytes of each key, or of all.
    sizes_bytes: Array
    #: The bytes that each row gives, or that all do.
    row_sizes_bytes: Array
    #: Keys of the step: blocks head first, objects in row order.
    offered: Array
    #: Keys that left the tier above, oldest first. Those that leave this one are added behind them.
    demoted: Array
    #: Keys that have moved up.
    dropped: Array
    prefetched: Array
    is_prefix: bool

    def entered(self, cache: Cache, key: int) -> None:
        order = self.orders[0]
        if cache.is_prefetching():
            if self.keys[key]["uses"] == 0:
                self.keys[key]["row"] = order["row"]
                if fact(self.sizes_bytes, key) == 0 and len(self.sizes_bytes) > 1:
                    self.sizes_bytes[key] = fact(self.row_sizes_bytes, cache.row())
            if order["prefetched_end"] < len(self.prefetched):
                self.prefetched[order["prefetched_end"]] = key
                order["prefetched_end"] += 1
        order["written"] += 1
        order["written_bytes"] += fact(self.sizes_bytes, key)

    def leaves(self, cache: Cache, key: int, has_expired: bool) -> None:
        order = self.orders[0]
        order["expiries"] += has_expired
        order["evictions"] += not has_expired
        if cache.presence[key] != PENDING:
            if self.keys[key]["uses"]:
                self.keys[key]["miss_cause"] = EXPIRY if has_expired else CAPACITY
            self.pass_down(key)

    def missed(self, cache: Cache, key: int) -> None:
        order = self.orders[0]
        if order["is_demoting"]:
            if not cache.holds(key):
                self.pass_down(key)
        elif cache.holds(key) and cache.depth(key) >= order["ready_depth"]:
            cache.presence[key] = PENDING

    def pass_down(self, key: int) -> None:
        order = self.orders[0]
        if order["left_end"] < len(self.demoted):
            self.demoted[order["left_end"]] = key
            order["left_end"] += 1


@struct
class SinceLastUse(NamedTuple):
    """Expiry in a tier that entries may enter long after their last use, and in any order."""

    by_last_use: Heap
    keys: Array
    ttl_us: int

    def start(self, cache: Cache, key: int) -> None:
        if cache.is_prefetching():
            self.keys[key]["used_us"] = cache.now_us()
        self.by_last_use.put(key, float(self.keys[key]["used_us"]))

    def stop(self, key: int) -> None:
        self.by_last_use.remove(key)

    def due(self, cache: Cache) -> int:
        # Passing over pinned keys that are not yet due would take most of a replay's time.
        key = self.by_last_use.victim_up_to(cache, float(cache.now_us() - self.ttl_us))
        return key if key != NONE and cache.now_us() - self.by_last_use.score(key) >= self.ttl_us else NONE


@struct
class KeyCache(NamedTuple):
    #: Its witness is the fleet's buffers.
    store: Any
    #: 0 for none.
    ttl_us: int
    is_engine: bool

    def open(self, keys: Array, start: int, length: int) -> None:
        """Make some keys the step at hand."""
        cache, buffers, order = self.store.cache, self.store.witness, self.store.witness.orders[0]
        # The blocks of a request are served last to first, and so are demoted in that order too.
        is_reversed = buffers.is_prefix and order["is_demoting"] != 0
        for position in range(length):
            cache.step_keys[position] = keys[start + (length - 1 - position if is_reversed else position)]
        cache.state[HIT_LENGTH] = 0 if order["is_demoting"] else order["hit_length"]
        cache.state[STAGE] = WHOLE if order["is_demoting"] else order["stage"]
        cache.state[ROW] = buffers.keys[keys[start]]["row"] if length else order["row"]
        cache.state[ROW_LAG] = order["row"] - cache.row() if order["is_demoting"] else 0

    def visit(self, cache: Cache, step: int, turn: int, length: int) -> tuple[int, int]:
        key = cache.step_key(length - 1 - turn if self.store.witness.is_prefix else turn)
        return as_int(self.store.witness.keys[key]["row"]), key

    def size(self, row: int, key: int) -> int:
        buffers, order = self.store.witness, self.store.witness.orders[0]
        is_stale = self.ttl_us > 0 and order["now_us"] - buffers.keys[key]["used_us"] >= self.ttl_us
        return fact(buffers.sizes_bytes, key) if order["may_write"] and not is_stale else NONE

    def apply(self) -> None:
        """Expire, drop what moved up, take in what was demoted, and then serve the step."""
        store = self.store
        cache, buffers, order = store.cache, store.witness, store.witness.orders[0]
        cache.state[NOW_US] = order["now_us"]
        cache.state[STEP] = order["step"]
        cache.state[PIN_EPOCH] += 1
        first_offered, end_offered = as_int(order["offered_start"]), as_int(order["offered_end"])
        for index in range(first_offered, end_offered):
            cache.pins.add(as_int(buffers.offered[index]), 1)
        store.expire()
        for index in range(order["dropped_end"]):
            if cache.holds(as_int(buffers.dropped[index])):
                store.remove(as_int(buffers.dropped[index]))
        start, is_demoting = 0, True
        # One call of `serve` serves both, since each call would be compiled with all of the policy's hooks.
        while is_demoting:
            is_demoting, end = start < order["demoted_end"], start + 1
            if is_demoting:
                owner = buffers.keys[buffers.demoted[start]]["row"]
                limit = min(order["demoted_end"], start + len(cache.step_keys))
                while end < limit and buffers.keys[buffers.demoted[end]]["row"] == owner:
                    end += 1
            else:
                start, end = first_offered, end_offered
            if end > start or order["is_whole"] or order["is_awaited"]:
                order["is_demoting"] = is_demoting
                self.open(buffers.demoted if is_demoting else buffers.offered, start, end - start)
                begins = not self.is_engine or (order["is_whole"] != 0 and not is_demoting)
                store.serve(self, as_int(order["step"]), end - start, begins)
            start = end
        if end_offered > first_offered or order["demoted_end"]:
            store.prefetch(fact(buffers.row_sizes_bytes, cache.row()))
        for index in range(first_offered, end_offered):
            cache.pins.add(as_int(buffers.offered[index]), -1)


def apply_keys(cache: KeyCache) -> None:
    cache.apply()
