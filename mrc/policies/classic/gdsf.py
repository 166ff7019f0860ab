from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import load_early
from mrc.policies import NONE, Cache, Heap, Setup, policy

_INFLATION, _NEWCOMER = range(2)
_SCALE = 1e6


@policy
class Gdsf(NamedTuple):
    """Evict the lowest of uses per byte, plus an inflation that rises to each victim's priority.

    Source: Cherkasova, 1998, with libCacheSim's arithmetic and a constant cost. The newcomer competes too, and may be
    turned away. Ties evict the least recently used.
    """

    entries: Heap
    uses: Array
    priorities: Array

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.heap(), setup.per_key(np.int32), np.zeros(2))

    def expect(self, cache: Cache, key: int) -> None:
        self.entries.expect(key)
        load_early(self.uses, key)

    def hit(self, cache: Cache, key: int) -> None:
        self.uses[key] += 1
        self.entries.put(key, self._priority(cache, key))

    def admit(self, cache: Cache, key: int) -> bool:
        self.uses[key] = 1
        self.priorities[_NEWCOMER] = self._priority(cache, key)
        return True

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.entries.victim(cache)
        if victim == NONE:
            return NONE
        lowest, newcomer = self.entries.score(victim), self.priorities[_NEWCOMER]
        self.priorities[_INFLATION] = min(lowest, newcomer)
        if newcomer < lowest:
            return key
        self.entries.remove(victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.put(key, self.priorities[_NEWCOMER])

    def _priority(self, cache: Cache, key: int) -> float:
        return float(self.priorities[_INFLATION] + self.uses[key] * _SCALE / max(cache.size(key), 1))
