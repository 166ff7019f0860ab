"""One tier of one node: the only part of a fleet that is compiled for each policy."""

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
    STEP,
    STEP_LENGTH,
    Cache,
    fact,
)
from mrc.policies.structures.heap import Heap

#: What the whole fleet knows of a key. `node` is 1 + the last to use it, and `fate` the cause of its next miss.
KEY = record(i8="used_us", f8="arrives_s", i4="row", u2="node", u1="fate uses")
#: Blocks from `ready_depth` on are not computed yet. The starts and ends mark the parts of the hand's lists to work on.
#: `is_whole` says that the offered keys are a request from its head, as an engine expects. The last line is the answer.
ORDER = record(
    i8="""now_us step row hit_length ready_depth is_whole may_write offered_start offered_end falling_end dropped_end
    left_end prefetched_end written written_bytes evictions expiries"""
)


@struct
class StepBuffers(NamedTuple):
    """What the fleet gives a shelf to do, and what it gets back."""

    orders: Array
    keys: Array
    #: The bytes of each key, or of all.
    sizes_bytes: Array
    #: The bytes that each row gives, or that all do.
    row_sizes_bytes: Array
    #: Keys of the step: blocks head first, objects in row order.
    offered: Array
    #: Keys that left the tier above, oldest first. Those that leave this one are added behind them.
    falling: Array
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
                self.keys[key]["fate"] = EXPIRY if has_expired else CAPACITY
            self.pass_down(key)

    def pass_down(self, key: int) -> None:
        order = self.orders[0]
        if order["left_end"] < len(self.falling):
            self.falling[order["left_end"]] = key
            order["left_end"] += 1


@struct
class SinceLastUse(NamedTuple):
    """Expiry in a tier that entries may enter long after their last use, and in any order."""

    by_last_use: Heap
    keys: Array
    #: 0 for none.
    ttl_us: int

    def start(self, cache: Cache, key: int) -> None:
        if self.ttl_us:
            if cache.is_prefetching():
                self.keys[key]["used_us"] = cache.now_us()
            self.by_last_use.put(key, float(self.keys[key]["used_us"]))

    def stop(self, key: int) -> None:
        if self.ttl_us:
            self.by_last_use.remove(key)

    def due(self, cache: Cache) -> int:
        key = self.by_last_use.victim(cache) if self.ttl_us else NONE
        return key if key != NONE and cache.now_us() - self.by_last_use.score(key) >= self.ttl_us else NONE


@struct
class TierCache(NamedTuple):
    #: Its witness is the fleet's hand.
    store: Any
    ttl_us: int
    is_engine: bool

    def take(self, keys: Array, start: int, end: int, is_falling: bool) -> None:
        """Show the policy some keys as one step."""
        store, cache, hand, order = self.store, self.store.cache, self.store.witness, self.store.witness.orders[0]
        length = end - start
        # The blocks of a request are served last to first, and so fall in that order too.
        is_reversed = hand.is_prefix and is_falling
        for position in range(length):
            cache.step_keys[position] = keys[end - 1 - position if is_reversed else start + position]
        cache.state[STEP_LENGTH] = length
        cache.state[HIT_LENGTH] = 0 if is_falling else order["hit_length"]
        cache.state[ROW] = hand.keys[keys[start]]["row"] if length else order["row"]
        cache.state[ROW_LAG] = order["row"] - cache.row() if is_falling else 0
        if not self.is_engine or (order["is_whole"] and not is_falling):
            store.begin()
        for turn in range(length):
            key = cache.step_key(length - 1 - turn if hand.is_prefix else turn)
            cache.state[ROW] = hand.keys[key]["row"]
            if cache.holds(key):
                store.use(key)
                continue
            is_stale = self.ttl_us > 0 and order["now_us"] - hand.keys[key]["used_us"] >= self.ttl_us
            if order["may_write"] and not is_stale:
                store.offer(key, fact(hand.sizes_bytes, key), False)
            if not cache.holds(key):
                if is_falling:
                    hand.pass_down(key)
            elif not is_falling and cache.depth(key) >= order["ready_depth"]:
                cache.presence[key] = PENDING


def apply_step(shelf: TierCache) -> None:
    """Expire, drop what moved up, take in what fell from above, and then serve the step."""
    store, cache, hand, order = shelf.store, shelf.store.cache, shelf.store.witness, shelf.store.witness.orders[0]
    cache.state[NOW_US] = order["now_us"]
    cache.state[STEP] = order["step"]
    cache.state[PIN_EPOCH] += 1
    store.expire()
    for index in range(order["dropped_end"]):
        if cache.holds(as_int(hand.dropped[index])):
            store.remove(as_int(hand.dropped[index]))
    first_offered, end_offered = as_int(order["offered_start"]), as_int(order["offered_end"])
    for index in range(first_offered, end_offered):
        cache.pins.add(as_int(hand.offered[index]), 1)
    start, is_falling = 0, True
    # One call of `take` serves both, since each call would be compiled with all of the policy's hooks.
    while is_falling:
        is_falling, end = start < order["falling_end"], start + 1
        if is_falling:
            owner = hand.keys[hand.falling[start]]["row"]
            limit = min(order["falling_end"], start + len(cache.step_keys))
            while end < limit and hand.keys[hand.falling[end]]["row"] == owner:
                end += 1
        else:
            start, end = first_offered, end_offered
        if end > start or order["is_whole"]:
            shelf.take(hand.falling if is_falling else hand.offered, start, end, is_falling)
        start = end
    if end_offered > first_offered or order["falling_end"]:
        store.prefetch(fact(hand.row_sizes_bytes, cache.row()))
    for index in range(first_offered, end_offered):
        cache.pins.add(as_int(hand.offered[index]), -1)
