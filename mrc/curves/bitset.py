"""A set of integers that finds its highest member at once."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, highest_bit, popcount

_LEVELS = 4


@struct
class BitSet(NamedTuple):
    """Levels of bitmaps. A bit above the lowest level says that a word below it is not empty.

    Their number is fixed, so that loops over them unroll and do not branch. The top has a word for 2**24 members.
    """

    words: Array
    level_starts: tuple[np.uint64, ...]

    @classmethod
    def of_size(cls, size: int) -> "BitSet":
        starts = np.cumsum([0, *((size >> 6 * (level + 1)) + 1 for level in range(_LEVELS))], dtype=np.uint64)
        return cls(np.zeros(starts[-1], np.uint64), tuple(starts[:-1]))

    def add(self, member: int, is_wanted: bool = True) -> None:
        """With `is_wanted` false it adds nothing, which spares the caller a branch."""
        for start in self.level_starts:
            self.words[start + np.uint64(member >> 6)] |= np.uint64(is_wanted) << np.uint64(member & 63)
            member >>= 6

    def count(self, member: int) -> int:
        """1 for a member, else 0."""
        return as_int(self.words[np.uint64(member >> 6)] >> np.uint64(member & 63) & np.uint64(1))

    def count_between(self, start: int, stop: int) -> int:
        """The members from `start` up to `stop`."""
        total = popcount(self.words[stop >> 6] & (np.uint64(1) << np.uint64(stop & 63)) - np.uint64(1))
        for index in range(start >> 6, stop >> 6):
            total += popcount(self.words[index])
        return total - popcount(self.words[start >> 6] & (np.uint64(1) << np.uint64(start & 63)) - np.uint64(1))

    def flags(self, size: int) -> Array:
        """Which numbers below `size` are members, outside compiled code."""
        return np.unpackbits(self.words.view(np.uint8), count=size, bitorder="little").view(np.bool_)

    def discard(self, member: int) -> None:
        is_gone = np.uint64(1)
        for start in self.level_starts:
            index = start + np.uint64(member >> 6)
            self.words[index] &= ~(is_gone << np.uint64(member & 63))
            is_gone = np.uint64(self.words[index] == 0)
            member >>= 6

    def highest(self) -> int:
        """The highest member of a set that is not empty."""
        member = len(self.words) - 1 - as_int(self.level_starts[-1])
        while self.words[self.level_starts[-1] + np.uint64(member)] == 0:
            member -= 1
        for level in range(_LEVELS - 1, -1, -1):
            member = member << 6 | highest_bit(self.words[self.level_starts[level] + np.uint64(member)])
        return member
