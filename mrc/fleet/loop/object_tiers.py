"""The tiers of all nodes under an object trace: where a key is, why it is not nearer, and where it goes after a use."""

from typing import Any, NamedTuple

from mrc.fleet.loop.key_cache import StepBuffers
from mrc.fleet.loop.links import READ
from mrc.fleet.loop.params import CAPACITY, COLD, ROUTING, SELECTIVE, WRITE_BACK
from mrc.fleet.loop.stack import CACHE, PEERS, Stack
from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.jit.calls import call
from mrc.policies.cache import ABSENT, fact


@struct
class ObjectTiers(NamedTuple):
    stack: Stack
    #: By cache and key.
    presence: Array
    stored_bytes: Array
    caches: Any
    buffers: StepBuffers
    identities: Array
    #: Per row.
    keys: Array
    #: The first row of the step at hand and its length, and whether each of its keys has found a tier.
    step: Array
    is_placed: Array
    in_bytes: bool

    def step_key(self, position: int) -> int:
        return as_int(self.keys[self.step[0] + position])

    def holds(self, tier: int, node: int, key: int) -> bool:
        is_cache = self.stack.tiers[tier]["kind"] == CACHE
        return bool(is_cache and self.presence[self.stack.cache_number(tier, node), key] != ABSENT)

    def locate(self, node: int, key: int) -> int:
        """The nearest tier that can give `key` to `node`, or the number of tiers."""
        tiers = self.stack.tiers
        for tier in range(len(tiers)):
            if tiers[tier]["kind"] == CACHE:
                if self.holds(tier, node, key):
                    return tier
            elif tiers[tier]["kind"] == PEERS:
                if self._is_elsewhere(node, key, len(tiers)):
                    return tier
            elif self.buffers.keys[key]["miss_cause"] != COLD:
                return tier
        return len(tiers)

    def cause(self, node: int, key: int, source: int) -> int:
        """Why a key that comes from `source` was not nearer."""
        miss_cause = as_int(self.buffers.keys[key]["miss_cause"])
        return ROUTING if miss_cause != COLD and self._is_elsewhere(node, key, source) else miss_cause

    def _is_elsewhere(self, node: int, key: int, above: int) -> bool:
        """Whether the last node to use the key holds it, out of this node's reach, in a tier above that one."""
        other = as_int(self.buffers.keys[key]["rank"]) - 1
        for tier in range(above if other >= 0 and other != node else 0):
            is_apart = self.stack.cache_number(tier, other) != self.stack.cache_number(tier, node)
            if is_apart and self.holds(tier, other, key):
                return True
        return False

    def credit(self, node: int, credits: Array, now_s: float) -> tuple[float, float]:
        """What the step's keys are worth by each tier's credit, and the longest backlog on the way to them."""
        credit, wait_s, previous = 0.0, 0.0, -1
        for position in range(self.step[1]):
            tier = self.locate(node, self.step_key(position))
            credit += credits[tier]
            if tier != previous and tier < len(self.stack.tiers) and self.stack.is_timed:
                wait_s, previous = max(wait_s, self.stack.links.backlog_s(tier, node, READ, now_s)), tier
        return credit, wait_s

    def read(self, tier: int, node: int, key: int, size_bytes: int, now_s: float) -> float:
        """Returns when the key is there."""
        params, identity = self.stack.tiers[tier], fact(self.identities, key)
        follows, params["last_identity"] = identity == params["last_identity"] + 1, identity
        return self.stack.read(tier, node, 1, size_bytes, follows, now_s)

    def touch(self, node: int, key: int, row: int) -> None:
        known = self.buffers.keys[key]
        known["row"], known["used_us"], known["rank"] = row, self.stack.orders[0]["now_us"], node + 1
        known["uses"] = min(as_int(known["uses"]) + 1, 255)

    def publish(self, node: int, now_s: float) -> None:
        """The step's keys now exist."""
        created = created_bytes = 0
        for position in range(self.step[1]):
            key = self.step_key(position)
            if self.buffers.keys[key]["miss_cause"] == COLD:
                created += 1
                created_bytes += fact(self.buffers.sizes_bytes, key)
            self.buffers.keys[key]["miss_cause"] = CAPACITY
        if self.stack.last_resort < len(self.stack.tiers):
            self.stack.write(self.stack.last_resort, node, created, created_bytes, now_s)

    def place(self, node: int, is_step: bool, now_s: float) -> None:
        """Show the step to each tier of `node`, from the top down. Without a step, entries only expire."""
        stack, order, length = self.stack, self.stack.orders[0], self.step[1] * is_step
        order["row"], order["ready_depth"] = self.step[0], 2**62
        for position in range(length):
            self.is_placed[position] = False
        order["demoted_end"] = order["left_end"] = order["prefetched_end"] = 0
        for tier in range(len(stack.tiers)):
            params = stack.tiers[tier]
            if params["kind"] != CACHE:
                continue
            cache, fetched = stack.cache_number(tier, node), as_int(order["prefetched_end"])
            self._gather_demoted(params["write"] == WRITE_BACK, length)
            self._gather_step(tier, cache, length)
            order["is_whole"] = (
                is_step and params["write"] != SELECTIVE and (tier == 0 or params["write"] != WRITE_BACK)
            )
            stack.begin_order(tier, node, now_s)
            call(self.caches, cache)
            stack.end_order(tier, node, is_step, now_s)
            for position in range(length):
                self.is_placed[position] |= self.presence[cache, self.step_key(position)] != ABSENT
            for index in range(fetched, order["prefetched_end"]):
                self._fetch_ahead(tier, node, as_int(self.buffers.prefetched[index]), now_s)

    def _fetch_ahead(self, into: int, node: int, key: int, now_s: float) -> None:
        """Pay for a key that a tier's policy took in ahead of demand."""
        tiers, is_counting = self.stack.tiers, self.stack.links.state[0]["is_counting"]
        source, size_bytes = self.stack.last_resort, fact(self.buffers.sizes_bytes, key)
        for tier in range(len(tiers) - 1, into, -1):
            if self.holds(tier, node, key):
                source = tier
        tiers[into]["prefetch_written_bytes"] += size_bytes * is_counting
        if source < len(tiers):
            self.buffers.keys[key]["arrives_s"] = self.read(source, node, key, size_bytes, now_s)
            tiers[source]["prefetch_read_bytes"] += size_bytes * is_counting

    def _gather_demoted(self, is_taken: bool, length: int) -> None:
        """What the tier above let go, less the keys of the step, which are offered by themselves."""
        buffers, order, end = self.buffers, self.stack.orders[0], 0
        for index in range(order["demoted_end"], order["left_end"] if is_taken else 0):
            known = buffers.keys[buffers.demoted[index]]
            if not (order["row"] <= known["row"] < order["row"] + length and known["uses"]):
                buffers.demoted[end] = buffers.demoted[index]
                end += 1
        order["demoted_end"] = order["left_end"] = end

    def _gather_step(self, tier: int, cache: int, length: int) -> None:
        buffers, order, params = self.buffers, self.stack.orders[0], self.stack.tiers[tier]
        offered = dropped = 0
        for position in range(length):
            key = self.step_key(position)
            is_here = self.presence[cache, key] != ABSENT
            if params["write"] == WRITE_BACK and self.is_placed[position]:
                buffers.dropped[dropped] = key
                dropped += is_here
            elif params["write"] != SELECTIVE or is_here or buffers.keys[key]["uses"] >= params["selective_uses"]:
                buffers.offered[offered] = key
                offered += 1
        for index in range(order["prefetched_end"] if params["write"] == WRITE_BACK else 0):
            buffers.dropped[dropped + index] = buffers.prefetched[index]
        order["dropped_end"] = dropped + (order["prefetched_end"] if params["write"] == WRITE_BACK else 0)
        # Later objects are more recent, so of the part that fits all tiers, the top one takes the end.
        end = self._fitting(0, offered, 1, params["joint_room"])
        order["offered_start"], order["offered_end"] = end - self._fitting(end - 1, -1, -1, params["room"]), end

    def _fitting(self, start: int, stop: int, stride: int, room: int) -> int:
        """How many offered keys fit. One that is larger than the room never enters, so it takes none."""
        needed = count = 0
        for index in range(start, stop, stride):
            size = fact(self.buffers.sizes_bytes, self.buffers.offered[index]) if self.in_bytes else 1
            needed += size if size <= room else 0
            count += needed <= room
        return count
