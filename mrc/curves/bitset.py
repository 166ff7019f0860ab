"""A set of integers that finds its highest member at once."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import highest_bit


@struct
class BitSet(NamedTuple):
    """Levels of bitmaps. A bit above the lowest level says that a word below it is not empty."""

    words: Array
    level_starts: Array

    @classmethod
    def of_size(cls, size: int) -> "BitSet":
        starts = [0]
        while size > 1 or len(starts) == 1:
            size = max(1, -(-size // 64))
            starts.append(starts[-1] + size)
        return cls(np.zeros(starts[-1], np.uint64), np.array(starts[:-1], np.uint32))

    def add(self, member: int) -> None:
        for start in self.level_starts:
            self.words[start + (member >> 6)] |= np.uint64(1) << np.uint64(member & 63)
            member >>= 6

    def discard(self, member: int) -> None:
        for start in self.level_starts:
            self.words[start + (member >> 6)] &= ~(np.uint64(1) << np.uint64(member & 63))
            member >>= 6
            if self.words[start + member] != 0:
                break

    def highest(self) -> int:
        """The highest member of a set that is not empty."""
        member = 0
        for level in range(len(self.level_starts) - 1, -1, -1):
            member = member << 6 | highest_bit(self.words[self.level_starts[level] + member])
        return member
