"""LRU stacks that take a trace a piece at a time, in memory that follows keys or chains and not the trace's length.

Each use takes the next free slot, so slots are in order of time. When they run out, the live ones move to the front.
"""

import numpy as np

from mrc.curves.distances import COLD
from mrc.curves.runs import Runs, SpanStacks
from mrc.curves.tally import Tally
from mrc.jit import inplace_kernel
from mrc.jit.arrays import Array, bounds, item_or
from mrc.jit.bits import as_int, load_early
from mrc.memory import TooLargeError

_ACCESSES_AHEAD = 16
#: A stack has about two slots for each key or span, numbered in 32 bits.
MOST_ENTRIES = 10**9
#: At the peak, which is while slots are packed.
KEY_STACK_BYTES_PER_KEY, CHAIN_STACK_BYTES_PER_CHAIN = 56, 200


class KeyStack:
    """Distances in bytes, given the one size of each key, or else in objects."""

    def __init__(self, key_count: int, key_bytes: Array | None = None) -> None:
        # Slot 0 stands for a key that has not come yet.
        self._slots, self._key_bytes = np.zeros(key_count, np.uint32), key_bytes
        self._held, self._used, self._room = Tally.of_size(1), 1, 1

    def push(self, keys: Array, offsets: Array | None, sizes_bytes: Array | None) -> Array:
        """The distance of each access. No key may come twice in a step."""
        if self._used + len(keys) > self._room:
            self._pack(len(keys))
        distances, sizes = np.empty(len(keys), np.int64), None if self._key_bytes is None else sizes_bytes
        step_count = len(keys) if offsets is None else len(offsets) - 1
        _push_keys(keys, offsets, step_count, sizes, self._slots, self._held, self._used, distances)
        self._used += len(keys)
        return distances

    def _pack(self, coming: int) -> None:
        del self._held
        is_alive = np.zeros(self._used, np.bool_)
        is_alive[self._slots] = True
        is_alive[0] = False
        ranks = np.cumsum(is_alive, dtype=np.uint32)
        self._slots, self._used = ranks[self._slots], int(ranks[-1]) + 1
        del is_alive, ranks
        amounts = np.zeros(self._used, np.int64)
        amounts[self._slots] = 1 if self._key_bytes is None else self._key_bytes
        self._room = 2 * self._used + 8 * coming
        self._held = Tally.of_amounts(amounts, self._room)


class ChainStack:
    """The runs of requests, with their ages."""

    def __init__(self, chain_count: int) -> None:
        self._stacks = SpanStacks.empty(chain_count, 0, 0)
        self._spans = self._owners = 0
        self._time_us = np.zeros(0, np.int64)

    def push(
        self, offsets: Array, chains: Array, lengths: Array, time_us: Array, weights: Array | None = None
    ) -> tuple[Runs, Array]:
        """As `SpanStacks.push`. The runs' `previous_step` means nothing outside the stack."""
        if self._spans + len(chains) > len(self._stacks.lengths) or self._owners + len(time_us) > len(self._time_us):
            self._pack(len(chains), len(time_us))
        self._time_us[self._owners : self._owners + len(time_us)] = time_us
        runs = self._stacks.push(offsets, chains, lengths, weights, self._spans, self._owners)
        self._spans, self._owners = self._spans + len(chains), self._owners + len(time_us)
        return runs, time_us[runs.step] - self._time_us[runs.previous_step]

    def _pack(self, coming_spans: int, coming_requests: int) -> None:
        old = self._stacks
        alive = np.flatnonzero(old.lengths[: self._spans])
        if len(alive) + coming_spans > MOST_ENTRIES:
            raise TooLargeError(f"the LRU stack has over {MOST_ENTRIES:,} entries. Give --sample, or a lower one.")
        owners, owner_ranks = np.unique(old.owners[alive], return_inverse=True)
        # The spare last element turns -1, for no span, into -1.
        ranks = np.full(self._spans + 1, -1, np.int32)
        ranks[alive] = np.arange(len(alive))
        # Blocks that no request can reach again still take room. Each later slot takes on those before it.
        after = old.owned.after_each(owners)
        amounts = np.append(0, after - np.append(after[1:], 0))
        room = 2 * (len(amounts) + coming_requests)
        new = SpanStacks.empty(0, 2 * (len(alive) + coming_spans), 0)
        new.below[: len(alive)] = ranks[old.below[alive]]
        new.owners[: len(alive)] = owner_ranks
        new.lengths[: len(alive)] = old.lengths[alive]
        self._stacks = new._replace(top_spans=ranks[old.top_spans], owned=Tally.of_amounts(amounts, room))
        self._time_us = np.append(self._time_us[owners], np.zeros(room - len(owners), np.int64))
        self._spans, self._owners = len(alive), len(amounts)


def ages_us(keys: Array, time_us: Array, last_use_us: Array) -> Array:
    """The time since each key's last use, which is then brought up to date."""
    ages = np.empty(len(keys), np.int64)
    _find_ages(keys, time_us, last_use_us, ages)
    return ages


@inplace_kernel
def _push_keys(
    keys: Array,
    offsets: Array | None,
    step_count: int,
    sizes: Array | None,
    slots: Array,
    held: Tally,
    first_slot: int,
    distances: Array,
) -> None:
    last = len(keys) - 1
    for step in range(step_count):
        start, end = bounds(offsets, step)
        for access in range(start, end):
            load_early(slots, keys[min(access + 2 * _ACCESSES_AHEAD, last)])
            held.expect(as_int(slots[keys[min(access + _ACCESSES_AHEAD, last)]]))
            slot = as_int(slots[keys[access]])
            distances[access] = COLD if slot == 0 else held.after(slot) + item_or(sizes, access, 1)
        for access in range(start, end):
            size = as_int(item_or(sizes, access, 1))
            # Slot 0 is after no other, so what is taken from it does no harm.
            held.add(as_int(slots[keys[access]]), -size)
            held.add(first_slot + access, size)
            slots[keys[access]] = first_slot + access


@inplace_kernel
def _find_ages(keys: Array, time_us: Array, last_use_us: Array, ages: Array) -> None:
    for access in range(len(keys)):
        ages[access] = time_us[access] - last_use_us[keys[access]]
        last_use_us[keys[access]] = time_us[access]
