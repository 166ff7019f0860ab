"""A queue for policies in which a hit moves nothing."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, load_early
from mrc.policies.cache import NONE, Cache

_NEXT, _END, _STALE, _PASSED, _PASSED_EPOCH = range(5)
_SLOTS_AHEAD = 8


@struct
class ArrayQueue(NamedTuple):
    """Victims are read in sequence, where in a `Queue` each waits for the link before it to come from memory.

    The keys lie from _NEXT up to _END. Pinned ones that were passed over wait at the array's start until a pin is
    released. A key that is removed leaves a stale slot, which comes before any later slot of that key.
    """

    slots: Array
    #: Per key.
    stale_slots: Array
    state: Array

    @classmethod
    def empty(cls, key_count: int) -> "ArrayQueue":
        return cls(np.zeros(2 * key_count, np.uint32), np.zeros(key_count, np.uint32), np.zeros(5, np.int64))

    def expect(self, key: int) -> None:
        pass

    def upcoming(self) -> int:
        """For speed alone: a key that will soon be the oldest, whose state the processor may load."""
        return as_int(self.slots[np.uint64(min(self.state[_NEXT] + _SLOTS_AHEAD, len(self.slots) - 1))])

    def push(self, key: int) -> None:
        if self.state[_END] == len(self.slots):
            self._pack()
        self.slots[np.uint64(self.state[_END])] = key
        self.state[_END] += 1

    def remove(self, key: int) -> None:
        self._put_back_passed()
        self.stale_slots[key] += 1
        self.state[_STALE] += 1

    def pop(self, cache: Cache) -> int:
        """Remove and return the oldest key that is not pinned, or NONE."""
        if self.state[_PASSED] and self.state[_PASSED_EPOCH] != cache.pin_epoch():
            self._put_back_passed()
        load_early(cache.presence, self.upcoming())
        while self.state[_NEXT] < self.state[_END]:
            key = as_int(self.slots[np.uint64(self.state[_NEXT])])
            self.state[_NEXT] += 1
            if not self._drops_stale(key):
                if not cache.is_pinned(key):
                    return key
                self.slots[self.state[_PASSED]] = key
                self.state[_PASSED] += 1
                self.state[_PASSED_EPOCH] = cache.pin_epoch()
        return NONE

    def _drops_stale(self, key: int) -> bool:
        if self.state[_STALE] == 0 or self.stale_slots[key] == 0:
            return False
        self.stale_slots[key] -= 1
        self.state[_STALE] -= 1
        return True

    def _put_back_passed(self) -> None:
        while self.state[_PASSED]:
            self.state[_PASSED] -= 1
            self.state[_NEXT] -= 1
            self.slots[self.state[_NEXT]] = self.slots[self.state[_PASSED]]

    def _pack(self) -> None:
        kept = as_int(self.state[_PASSED])
        for slot in range(self.state[_NEXT], self.state[_END]):
            self.slots[kept] = self.slots[slot]
            kept += not self._drops_stale(as_int(self.slots[slot]))
        self.state[_NEXT], self.state[_END] = self.state[_PASSED], kept
