"""Where the blocks of a request go once it uses them."""

from typing import Any, NamedTuple

from mrc.fleet.loop.holders import Holders
from mrc.fleet.loop.kv_finder import EXPIRED, LAST_RANKS, LAST_USES, OF_REPLY, KvFinder
from mrc.fleet.loop.params import CAPACITY, SELECTIVE, WRITE_BACK
from mrc.fleet.loop.run_cache import LruRuns
from mrc.fleet.loop.stack import CACHE
from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.jit.calls import call
from mrc.policies.cache import ABSENT, COMPLETES, NONE, PENDING, RESIDENT

#: A depth before which every block lies.
ALL_BLOCKS = 2**31


@struct(inlined=False)
class KvTiers(NamedTuple):
    """Its methods work on the step that `finder` has open."""

    finder: KvFinder
    lru: LruRuns
    #: The table of calls to caches that see single keys.
    key_caches: Any
    #: The prompts of running requests.
    holders: Holders
    #: By rank and key, where GPU memory sees single keys: how many running requests pin it.
    pins: Array
    #: Per rank: the GPU memory that running requests take outside the cache.
    aside_blocks: Array
    block_bytes: int

    def touch(self, rank: int, row: int, uses: int) -> None:
        finder, stack = self.finder, self.finder.stack
        for position in range(finder.step.length[0] - 1, -1, -1):
            run = finder.step.runs[position]
            chain, start, stop = run["chain"], run["start"], run["stop"]
            finder.chains[chain]["used_stop"] = max(finder.chains[chain]["used_stop"], stop)
            finder.tables.assign(LAST_RANKS, chain, start, stop, rank + 1, rank + 1)
            if stack.has_ttl:
                used = stack.orders[0]["now_us"] + 1
                finder.tables.assign(LAST_USES, chain, start, stop, used, used)
            for tier in range(len(stack.tiers) * uses):
                params = stack.tiers[tier]
                if params["write"] == SELECTIVE:
                    tracker = self._tracker(tier, rank)
                    finder.tables.assign(tracker, chain, start, stop, uses, params["selective_uses"])
                    # Only once all are counted, or a tail would push out the count of its own head.
                    if position == 0:
                        finder.tables.trim(tracker, params["tracked_blocks"] or 2**62)
            for key in range(start, min(stop, len(finder.keys))):
                known = finder.keys[key]
                known["row"], known["used_us"], known["uses"] = row, stack.orders[0]["now_us"], 1

    def _tracker(self, tier: int, rank: int) -> int:
        """The table of uses. A bounded one belongs to one cache, and any other to the whole fleet."""
        params = self.finder.stack.tiers[tier]
        return as_int(params["first_tracker"] + (rank // params["sharing_ranks"] if params["tracked_blocks"] else 0))

    def pin(self, rank: int, change: int) -> int:
        """Pin single keys (1) or let them go (-1). Returns how many this request alone holds and no GPU tier does."""
        finder, unheld = self.finder, 0
        for position in range(finder.step.length[0] * (len(self.pins) > 0)):
            run = finder.step.runs[position]
            for key in range(run["start"], run["stop"]):
                self.pins[rank, key] = as_int(self.pins[rank, key]) + change
                is_unheld = self.pins[rank, key] == 1
                for tier in range(finder.stack.gpu_tiers):
                    is_unheld &= finder.presence[finder.stack.cache_number(tier, rank), key] == ABSENT
                unheld += is_unheld
        return unheld

    def publish(self, rank: int, now_s: float) -> None:
        """The step's blocks that are not marked as pending have been computed."""
        finder, stack, created = self.finder, self.finder.stack, 0
        for position in range(finder.step.length[0]):
            run = finder.step.runs[position]
            chain, start, known = run["chain"], run["start"], finder.chains[run["chain"]]
            end = run["stop"] if run["value"] % OF_REPLY == RESIDENT else 0
            created += max(0, end - max(start, known["computed_stop"]))
            known["computed_stop"] = max(known["computed_stop"], end)
            finder.tables.assign(EXPIRED, chain, start, end * stack.has_ttl, 0, 0)
            for key in range(start, min(end, len(finder.keys))):
                finder.keys[key]["miss_cause"] = CAPACITY
            for tier in range(len(stack.tiers) * stack.is_timed):
                params, cache = stack.tiers[tier], stack.cache_number(tier, rank)
                if params["is_by_key"]:
                    for key in range(start, end):
                        finder.presence[cache, key] -= (PENDING - RESIDENT) * (finder.presence[cache, key] == PENDING)
                elif params["kind"] == CACHE:
                    finder.tables.overwrite(cache, chain, start, end, RESIDENT)
        if stack.last_resort < len(stack.tiers):
            stack.write(stack.last_resort, rank, created, created * self.block_bytes, now_s)

    def place(
        self, rank: int, row: int, hit_blocks: int, ready_depth: int, shown_depth: int, stage: int, now_s: float
    ) -> None:
        """Show the step to each tier of `rank`, from the top down.

        A `shown_depth` marks the end of a request, which was shown that far when it began. With an empty step and
        ALL_BLOCKS, entries only expire, or make way for growing replies.
        """
        stack, moves, order = self.finder.stack, self.lru.moves, self.finder.stack.orders[0]
        order["row"], order["hit_length"], order["ready_depth"] = row, hit_blocks, ready_depth
        order["shown_depth"], is_start = max(shown_depth, 0), shown_depth == NONE
        order["stage"] = stage
        moves.left.length[0] = moves.prefetched.length[0] = 0
        for tier in range(len(stack.tiers)):
            params = stack.tiers[tier]
            if params["kind"] != CACHE:
                continue
            fetched = moves.prefetched.length[0]
            self._gather(tier, rank)
            order["is_whole"] = (
                is_start and params["write"] != SELECTIVE and (tier == 0 or params["write"] != WRITE_BACK)
            )
            order["is_awaited"] = params["sees_ends"] != 0 and stage >= COMPLETES
            order["aside_blocks"] = self.aside_blocks[rank] * (tier == stack.gpu_tiers - 1)
            stack.begin_order(tier, rank, now_s)
            if params["is_by_key"]:
                call(self.key_caches, stack.cache_number(tier, rank))
            else:
                pinning_rank = rank if tier < stack.gpu_tiers else NONE
                self.lru.apply(stack.cache_number(tier, rank), params, order, pinning_rank)
            order["written_bytes"] = order["written"] * self.block_bytes
            stack.end_order(tier, rank, is_start, now_s)
            for position in range(fetched, moves.prefetched.length[0]):
                self._fetch_ahead(tier, rank, moves.prefetched.runs[position], now_s)

    def _gather(self, tier: int, rank: int) -> None:
        """Fill in the moves of a tier, from the step and from what the tier above let go."""
        finder, moves, params = self.finder, self.lru.moves, self.finder.stack.tiers[tier]
        is_exclusive, room = params["write"] == WRITE_BACK, params["room"]
        moves.dropped.length[0] = moves.demoted.length[0] = moves.offered.length[0] = 0
        for position in range(moves.left.length[0] * is_exclusive):
            run = moves.left.runs[position]
            # The step's own blocks are offered by themselves.
            start = max(run["start"], finder.chains[run["chain"]]["step_stop"])
            moves.demoted.add(run["chain"], start, run["stop"], run["value"])
        for position in range(moves.prefetched.length[0] * is_exclusive):
            run = moves.prefetched.runs[position]
            moves.dropped.add(run["chain"], run["start"], run["stop"], run["value"])
        moves.left.length[0] = 0
        for position in range(finder.step.length[0]):
            run = finder.step.runs[position]
            chain, key, value = run["chain"], run["start"], run["value"]
            while key < run["stop"]:
                stop, is_above, is_wanted = run["stop"], False, value < OF_REPLY or params["stores_replies"] != 0
                for above in range(tier * is_exclusive):
                    presence, stop = finder.presence_at(above, rank, chain, key, stop)
                    is_above = is_above or presence != ABSENT
                if params["write"] == SELECTIVE:
                    presence, stop = finder.presence_at(tier, rank, chain, key, stop)
                    uses, stop = finder.tables.at(self._tracker(tier, rank), chain, key, stop)
                    is_wanted = is_wanted and (presence != ABSENT or uses >= params["selective_uses"])
                if is_above:
                    moves.dropped.add(chain, key, stop, value)
                elif is_wanted and room > 0:
                    moves.offered.add(chain, key, min(stop, key + room), value % OF_REPLY)
                    room -= stop - key
                key = stop

    def _fetch_ahead(self, into: int, rank: int, run: Any, now_s: float) -> None:
        """Pay for blocks that a tier's policy took in ahead of demand."""
        stack, chain, key = self.finder.stack, run["chain"], run["start"]
        while key < run["stop"]:
            source, stop = self.finder.locate(rank, chain, key, run["stop"], into + 1)
            size_bytes = (stop - key) * self.block_bytes
            stack.tiers[into]["prefetch_written_bytes"] += size_bytes * stack.links.state[0]["is_counting"]
            if source < len(stack.tiers):
                self.expect(rank, chain, key, stack.read(source, rank, stop - key, size_bytes, False, now_s), now_s)
                stack.tiers[source]["prefetch_read_bytes"] += size_bytes * stack.links.state[0]["is_counting"]
            key = stop

    def expect(self, rank: int, chain: int, start: int, ready_s: float, now_s: float) -> None:
        """Note that a fetch brings the chain's blocks from `start` on, for which other requests must wait too."""
        known = self.finder.chains[chain]
        if known["fetch_rank"] == rank and known["fetched_s"] > now_s:
            start, ready_s = min(start, known["fetch_start"]), max(ready_s, known["fetched_s"])
        known["fetch_rank"], known["fetch_start"], known["fetched_s"] = rank, start, ready_s
