"""When each request and each node is next due."""

from typing import NamedTuple, Self

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array


@struct(inlined=False)
class Timers(NamedTuple):
    #: A binary tree in which each element is the earlier of its two children. Its second half is the timers.
    due_s: Array
    leaves: int

    @classmethod
    def stopped(cls, count: int) -> Self:
        leaves = 1 << (count - 1).bit_length()
        return cls(np.full(2 * leaves, np.inf), leaves)

    def set(self, timer: int, at_s: float) -> None:
        """Infinity stops it."""
        due_s, place = self.due_s, self.leaves + timer
        while place and due_s[place] != at_s:
            due_s[place] = at_s
            at_s, place = min(at_s, due_s[place ^ 1]), place >> 1

    def first_s(self) -> float:
        return float(self.due_s[1])

    def pop(self) -> tuple[int, float]:
        """Stop the timer that is due first, the lowest on a tie. Returns it, and when it is due."""
        place, at_s = 1, self.due_s[1]
        while place < self.leaves:
            place = 2 * place + (self.due_s[2 * place] != at_s)
        self.set(place - self.leaves, np.inf)
        return place - self.leaves, at_s
