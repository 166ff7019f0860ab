"""Approximate use counts in a fixed amount of memory."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, load_early, mix

_ROWS = 4
_LINE = 32
_COUNTERS_PER_ENTRY = 16
_MOST_COUNTERS = 1 << 27
_MOST_COUNT = 2**16 - 1


@struct
class Sketch(NamedTuple):
    """A count-min sketch (Cormode and Muthukrishnan, 2005) that raises only a key's lowest counters.

    A key's four counters share one line of the processor's cache.
    """

    counters: Array
    #: The events until all counts are halved, and their number from one halving to the next.
    countdown: Array
    period: int
    seed: int

    @classmethod
    def for_entries(cls, entries: int, events_per_entry: int, seed: int) -> "Sketch":
        width = min(1 << (max(entries, 64) * _COUNTERS_PER_ENTRY - 1).bit_length(), _MOST_COUNTERS)
        period = min(events_per_entry * entries, 2**62)
        return cls(np.zeros(width, np.uint16), np.array([period]), period, seed << 40)

    def expect(self, identity: int) -> None:
        load_early(self.counters, as_int(self._slot(self._hash(identity), 0)))

    def estimate(self, identity: int) -> int:
        bits = self._hash(identity)
        lowest = _MOST_COUNT
        for row in range(_ROWS):
            lowest = min(lowest, as_int(self.counters[self._slot(bits, row)]))
        return lowest

    def add(self, identity: int) -> None:
        bits = self._hash(identity)
        raised = min(self.estimate(identity) + 1, _MOST_COUNT)
        for row in range(_ROWS):
            slot = self._slot(bits, row)
            self.counters[slot] = max(as_int(self.counters[slot]), raised)

    def age(self) -> None:
        self.countdown[0] -= 1
        if self.countdown[0] == 0:
            self.countdown[0] = self.period
            for slot in range(len(self.counters)):
                self.counters[slot] >>= 1

    def _hash(self, identity: int) -> int:
        return as_int(mix(np.int64(identity ^ self.seed)) >> np.uint64(1))

    def _slot(self, bits: int, row: int) -> np.uint32:
        line = (bits >> 12) * _LINE & (len(self.counters) - 1)
        return np.uint32(line + row * (_LINE // _ROWS) + (bits >> 3 * row & 7))
