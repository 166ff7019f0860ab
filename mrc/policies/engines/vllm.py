from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Count, Queue, Setup, policy
from mrc.policies.engines.vllm_hybrid.pool import make_pool
from mrc.policies.engines.vllm_hybrid.settings import DEFAULTS, LastState, Retention, Scheduling
from mrc.policies.structures.stack import Stack

_SPARE, _SLOTS_MADE, _SET_ASIDE = range(3)
_MOST_SLOTS = 2**31 - 2


@struct
class _Pool(NamedTuple):
    """The engine's slots. Those that hold nothing at the front of its free queue are only counted, as spare."""

    free_queue: Queue
    #: 1 + the slot's key, or 0. Likewise, 1 + a slot: a key's copies are chained from the earliest to the latest.
    slot_keys: Array
    next_copies: Array
    first_copies: Array
    last_copies: Array
    unused_slots: Stack
    lost_keys: Stack
    state: Array
    stored_tokens: Array
    block_tokens: int

    @classmethod
    def empty(cls, setup: Setup) -> "_Pool":
        blocks = setup.requests.steps
        slots = min(setup.capacity, int(blocks.stored_blocks.sum()) + len(blocks) + setup.key_count, _MOST_SLOTS)
        links = np.zeros(slots, np.int32), np.zeros(slots, np.int32), setup.per_key(np.int32), setup.per_key(np.int32)
        stacks = Stack.empty(slots), Stack.empty(setup.key_count)
        return cls(
            Queue.empty(slots),
            *links,
            *stacks,
            np.array([setup.capacity, 0, 0]),
            blocks.stored_tokens,
            blocks.block_tokens,
        )

    def allocate(self, cache: Cache) -> bool:
        """Set the request's hits aside and free slots for the rest. Returns whether it has a partial block."""
        for depth in range(cache.hit_length()):
            self.free_queue.remove(as_int(self.first_copies[cache.step_key(depth)]) - 1)
        self.state[_SET_ASIDE] = cache.hit_length()
        has_partial = self.stored_tokens[cache.row()] % self.block_tokens > 0
        # With its checkpoints, a request may fill the whole cache.
        while self.state[_SPARE] < min(cache.step_length() + has_partial, cache.capacity) - cache.hit_length():
            self._reclaim()
        return bool(has_partial)

    def release(self, cache: Cache, key: int) -> None:
        """A tier that is offered only a part of a request has set nothing aside, and may just have lost the key."""
        if self.first_copies[key] == 0:
            return
        is_block, is_hit = not cache.is_checkpoint(key), cache.depth(key) < cache.hit_length()
        if is_block and is_hit and self.state[_SET_ASIDE]:
            self.state[_SET_ASIDE] -= 1
            self.free_queue.push(as_int(self.first_copies[key]) - 1)
        elif is_block and not is_hit and self.state[_SPARE]:
            self.fill(key)
        else:
            self.free_queue.renew(as_int(self.first_copies[key]) - 1)

    def fill(self, key: int) -> None:
        """Put a new copy of `key`, or with NONE a useless slot, at the back of the queue."""
        if self.state[_SPARE] == 0:
            self._reclaim()
        self.state[_SPARE] -= 1
        slot = self.unused_slots.pop()
        if slot == NONE:
            slot = as_int(self.state[_SLOTS_MADE])
            self.state[_SLOTS_MADE] += 1
        self.free_queue.push(slot)
        self.slot_keys[slot] = key + 1
        self.next_copies[slot] = 0
        if key != NONE:
            if self.first_copies[key] == 0:
                self.first_copies[key] = slot + 1
            else:
                self.next_copies[self.last_copies[key] - 1] = slot + 1
            self.last_copies[key] = slot + 1

    def lose_one(self) -> int:
        while self.lost_keys.height() == 0 and self.free_queue.oldest() != NONE:
            self._reclaim()
        return self.lost_keys.pop()

    def drop(self, key: int) -> None:
        while self.first_copies[key] != 0:
            self._empty(as_int(self.first_copies[key]) - 1)

    def _reclaim(self) -> None:
        key = self._empty(self.free_queue.oldest())
        if key != NONE and self.first_copies[key] == 0:
            self.lost_keys.push(key)

    def _empty(self, slot: int) -> int:
        self.free_queue.remove(slot)
        self.unused_slots.push(slot)
        self.state[_SPARE] += 1
        key = as_int(self.slot_keys[slot]) - 1
        if key != NONE and self.first_copies[key] == slot + 1:
            self.first_copies[key] = self.next_copies[slot]
        elif key != NONE:
            earlier = self.first_copies[key]
            while self.next_copies[earlier - 1] != slot + 1:
                earlier = self.next_copies[earlier - 1]
            self.next_copies[earlier - 1] = self.next_copies[slot]
            if self.last_copies[key] == slot + 1:
                self.last_copies[key] = earlier
        return key


@policy(kinds=("prefix",), engine=True, pool=make_pool)
class Vllm(NamedTuple):
    """vLLM 0.35's prefix cache: one queue of free slots, which a request joins last block first.

    Source: vllm/v1/core/block_pool.py. The partial block's slot returns to the front. A cached block that is computed
    again becomes a second copy, and lookups use the earliest. Capacity is usable blocks, without the null block.

    The parameters are for models with windows or recurrent state (see `vllm_hybrid`), and change nothing for others.
    """

    pool: _Pool
    wastes_partial: bool

    @classmethod
    def create(
        cls,
        setup: Setup,
        retention_tokens: Retention = DEFAULTS.retention_tokens,
        chunk_tokens: Count = DEFAULTS.chunk_tokens,
        scheduling: Scheduling = DEFAULTS.scheduling,
        last_state: LastState = DEFAULTS.last_state,
        move_ends: bool = DEFAULTS.move_ends,
    ) -> "Vllm":
        return cls(_Pool.empty(setup), wastes_partial=False)

    def begin(self, cache: Cache) -> None:
        if self.pool.allocate(cache) and self.wastes_partial:
            self.pool.fill(NONE)

    def hit(self, cache: Cache, key: int) -> None:
        self.pool.release(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        return self.pool.lose_one()

    def insert(self, cache: Cache, key: int) -> None:
        self.pool.fill(key)

    def surplus(self, cache: Cache) -> int:
        return self.pool.lost_keys.pop()

    def remove(self, cache: Cache, key: int) -> None:
        self.pool.drop(key)


@policy(kinds=("prefix",), engine=True)
class OlderVllm(Vllm):
    """vLLM 0.11's prefix cache: as `vllm`, but the partial block's slot joins the back, where it is wasted.

    Source: vllm/v1/core/block_pool.py in 0.11.0.
    """

    @classmethod
    def create(cls, setup: Setup) -> Vllm:  # type: ignore[override]
        return Vllm(_Pool.empty(setup), wastes_partial=True)
