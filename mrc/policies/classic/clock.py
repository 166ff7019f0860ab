from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import load_early
from mrc.policies import NONE, Cache, Setup, policy
from mrc.policies.structures.array_queue import ArrayQueue


@policy
class Clock(NamedTuple):
    """FIFO that gives a used entry one more round.

    Source: Corbató, 1968. The bit is clear on insertion, and a spared entry goes to the newest end. A pinned entry is
    passed over with its bit unchanged.
    """

    entries: ArrayQueue
    was_used: Array

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(ArrayQueue.empty(setup.key_count), setup.per_key(np.bool_))

    def expect(self, cache: Cache, key: int) -> None:
        load_early(self.was_used, key)

    def hit(self, cache: Cache, key: int) -> None:
        self.was_used[key] = True

    def evict(self, cache: Cache, key: int) -> int:
        while True:
            load_early(self.was_used, self.entries.upcoming())
            oldest = self.entries.pop(cache)
            if oldest == NONE or not self.was_used[oldest]:
                return oldest
            self.insert(cache, oldest)

    def insert(self, cache: Cache, key: int) -> None:
        self.was_used[key] = False
        self.entries.push(key)
