"""A set of integers that finds its highest member at once."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, highest_bit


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
            index = np.uint64(start + (member >> 6))
            before = self.words[index]
            self.words[index] = before | np.uint64(1) << np.uint64(member & 63)
            if before != 0:
                break
            member >>= 6

    def count(self, member: int) -> int:
        """1 for a member, else 0."""
        return as_int(self.words[np.uint64(member >> 6)] >> np.uint64(member & 63) & np.uint64(1))

    def flags(self, size: int) -> Array:
        """Which numbers below `size` are members, outside compiled code."""
        return np.unpackbits(self.words.view(np.uint8), count=size, bitorder="little").view(np.bool_)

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
