"""The tiers from the top down, with their links and counters. What they hold is kept apart, by the kind of trace."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.links import READ, WRITE, Links
from mrc.fleet.loop.params import NO_LIMIT, WRITE_BACK, FleetParams, TierParams
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int

#: The kinds of tier: one with a policy, a store of all that was ever computed, and a view of other ranks' tiers.
CACHE, COMPLETE, PEERS = range(3)
#: A tier takes no new entries while its writes are this far behind.
WRITE_BACKLOG_LIMIT_S = 10.0

_COPIED = "write sharing_ranks selective_uses tracked_blocks stores_replies least_fetch_tokens"
_COPIED_FLOATS = "bytes_factor router_credit evict_at evict_share"
#: A step is cut to `room`, and before that to the `joint_room` of this tier and those that it overflows into. A tier
#: `is_by_key` if its policy sees single keys, and then `renews` if it sees a request again when that ends, and
#: `sees_ends` if it is told of that even with no key to offer. Otherwise a cache's table of times for `ttl_us` is
#: `times_offset` after its own. The counters leave out the warm-up, and their bytes are before `bytes_factor`.
TIER = record(
    i8=f"""{_COPIED} kind is_by_key is_lru renews sees_ends first_cache times_offset first_tracker ttl_us room
    joint_room last_identity written written_bytes prefetch_read_bytes prefetch_written_bytes checkpoint_reads evictions
    expiries skipped_steps""",
    f8=f"{_COPIED_FLOATS} path_credit",
)
#: What the fleet asks of one cache, and in the last line what the cache reports. `hit_length` counts leading hits, and
#: blocks from `ready_depth` on are not computed yet. Those before `shown_depth` were offered when the request began.
#: `is_whole` says that the offered keys are a request from its head, as an engine expects. `stage` is that of
#: `Cache.stage`, and `is_awaited` says that the policy waits for it. Running requests take `aside_blocks` of the room.
#: The starts and ends mark the parts of `StepBuffers` to work on.
ORDER = record(
    i8="""now_us step row hit_length ready_depth shown_depth is_whole stage is_awaited may_write aside_blocks
    offered_start offered_end demoted_end dropped_end is_demoting left_end prefetched_end
    written written_bytes evictions expiries"""
)


@struct(inlined=False)
class Stack(NamedTuple):
    tiers: Array
    links: Links
    #: One record.
    orders: Array
    top_tiers: int
    gpu_tiers: int
    #: The complete tier, or the number of tiers, which stands for no tier.
    last_resort: int
    has_ttl: bool
    #: Whether any tier's policy is told when a request ends.
    sees_ends: bool
    is_timed: bool

    @classmethod
    def of(cls, params: FleetParams, links: Links, block_s: float | None, *, timed: bool) -> Self:
        """`block_s` is the prefill of a block, or None for objects. Every tier starts as one that sees single keys."""
        tiers, below = np.zeros(len(params.tiers), TIER), 0
        tiers["first_cache"] = np.cumsum([0, *params.cache_counts[:-1]])
        tiers["last_identity"] = -NO_LIMIT
        for number, tier in reversed(list(enumerate(params.tiers))):
            row = tiers[number]
            row["kind"] = CACHE if tier.policy else COMPLETE if tier.is_complete else PEERS
            for field in f"{_COPIED} {_COPIED_FLOATS}".split():
                row[field] = getattr(tier, field)
            row["path_credit"] = 1.0 if number < params.top_tiers else _path_credit(params, tier, block_s)
            if tier.policy:
                row["is_by_key"], row["is_lru"] = True, tier.policy.is_plain_lru
                row["sees_ends"] = tier.policy.sees_ends
                row["ttl_us"] = min(tier.ttl_us or 0, NO_LIMIT)
                row["room"] = NO_LIMIT if tier.is_pinned else tier.capacity
                row["joint_room"] = min(NO_LIMIT, int(row["room"]) + below)
                below = int(row["joint_room"]) if tier.write == WRITE_BACK else 0
        last_resort, has_ttl = len(tiers) - params.tiers[-1].is_complete, any(tier.ttl_us for tier in params.tiers)
        places, sees_ends = (params.top_tiers, params.gpu_tiers, last_resort), bool(tiers["sees_ends"].any())
        return cls(tiers, links, np.zeros(1, ORDER), *places, has_ttl, sees_ends, timed)

    def cache_number(self, tier: int, rank: int) -> int:
        return as_int(self.tiers[tier]["first_cache"] + rank // self.tiers[tier]["sharing_ranks"])

    def read(self, tier: int, rank: int, pieces: int, size_bytes: int, follows: bool, now_s: float) -> float:
        """Fetch `pieces` entries of `size_bytes` in all. Returns when they are there."""
        if tier < self.top_tiers or pieces == 0:
            return now_s
        piece_bytes = size_bytes * self.tiers[tier]["bytes_factor"] / pieces
        return self.links.send(tier, rank, READ, pieces, piece_bytes, follows, now_s)

    def write(self, tier: int, rank: int, pieces: int, size_bytes: int, now_s: float) -> None:
        params, is_counting = self.tiers[tier], self.links.state[0]["is_counting"]
        params["written"] += pieces * is_counting
        params["written_bytes"] += size_bytes * is_counting
        if pieces and tier >= self.top_tiers:
            self.links.send(tier, rank, WRITE, pieces, size_bytes * params["bytes_factor"] / pieces, True, now_s)

    def begin_order(self, tier: int, rank: int, now_s: float) -> None:
        order = self.orders[0]
        may_lag = self.is_timed and tier >= self.top_tiers
        is_behind = may_lag and self.links.backlog_s(tier, rank, WRITE, now_s) > WRITE_BACKLOG_LIMIT_S
        order["may_write"] = not is_behind
        order["written"] = order["written_bytes"] = order["evictions"] = order["expiries"] = 0

    def end_order(self, tier: int, rank: int, is_step: bool, now_s: float) -> None:
        """Count what the cache reports, and send what it took in."""
        params, order = self.tiers[tier], self.orders[0]
        if self.links.state[0]["is_counting"]:
            params["evictions"] += order["evictions"]
            params["expiries"] += order["expiries"]
            params["skipped_steps"] += is_step * (1 - order["may_write"])
        self.write(tier, rank, order["written"], order["written_bytes"], now_s)


def _path_credit(params: FleetParams, tier: TierParams, block_s: float | None) -> float:
    """The share of a block's prefill time that fetching it from this tier saves."""
    slowest = min(params.links[link].read_bytes_per_s for link in tier.route)
    if block_s is None:
        return slowest / params.links[params.tiers[0].route[0]].read_bytes_per_s
    return max(0.0, 1 - params.block_bytes * tier.bytes_factor / slowest / block_s)
