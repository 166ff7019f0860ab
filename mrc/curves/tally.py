"""Sums over the tail of a changing array."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import VECTOR_LANES, add_to_first, load_early

_FANOUT = VECTOR_LANES
_FANOUT_BITS = _FANOUT.bit_length() - 1


@struct
class Tally(NamedTuple):
    """A tree of fanout 16 whose nodes each hold the sum of their later siblings.

    It does a Fenwick tree's job with one vector addition or one load per level, and no branch to mispredict.
    """

    sums: Array
    level_starts: Array

    @classmethod
    def of_size(cls, size: int, dtype: DTypeLike = np.int64) -> "Tally":
        starts = [0]
        while size > 1:
            size = -(-size // _FANOUT)
            starts.append(starts[-1] + size * _FANOUT)
        return cls(np.zeros(starts[-1], dtype), np.array(starts[:-1], np.uint32))

    @classmethod
    def of_amounts(cls, amounts: Array, size: int) -> "Tally":
        """With `amounts` added at the first indexes."""
        tally = cls.of_size(size)
        for start in tally.level_starts.tolist():
            nodes = tally.sums[start : start + -(-len(amounts) // _FANOUT) * _FANOUT]
            nodes[: len(amounts)] = amounts
            siblings = nodes.reshape(-1, _FANOUT)
            np.cumsum(siblings, axis=1, out=siblings)
            amounts = siblings[:, -1].copy()
            np.subtract(amounts[:, None], siblings, out=siblings)
        return tally

    def after_each(self, indexes: Array) -> Array:
        """`after` for an array, outside compiled code."""
        totals = np.zeros(len(indexes), np.int64)
        for level, start in enumerate(self.level_starts.tolist()):
            totals += self.sums[start + (indexes >> level * _FANOUT_BITS)]
        return totals

    def expect(self, index: int) -> None:
        """Start loading the nodes that are least likely to be in the processor's cache."""
        load_early(self.sums, index & -_FANOUT)
        load_early(self.sums, index | (_FANOUT - 1))

    def add(self, index: int, amount: int) -> None:
        for start in self.level_starts:
            add_to_first(self.sums, start + (index & -_FANOUT), index & (_FANOUT - 1), amount)
            index >>= _FANOUT_BITS

    def after(self, index: int) -> int:
        """The sum of all that was added at higher indexes."""
        total = 0
        for start in self.level_starts:
            total += self.sums[np.uint32(start + index)]
            index >>= _FANOUT_BITS
        return total
