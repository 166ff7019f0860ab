from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Cache, Heap, Setup, policy

_INFLATION, _AT_STEP_START = range(2)


@policy
class CostAware(NamedTuple):
    """Recency weighed with what a miss costs: prefill at a block's depth, or an object's `cost` per byte.

    Source: GreedyDual-Size (Cao and Irani, 1997). A deep block is dearer than its head but useless without it, so a
    request's blocks all get their mean cost; `holes=true` gives each its own, for use with `--hit-rule any`. A use
    never lowers a priority. Ties evict the least recently used, which within a request is the deepest.
    """

    entries: Heap
    inflation: Array
    averages: bool

    @classmethod
    def create(cls, setup: Setup, holes: bool = False) -> Self:
        return cls(setup.heap(), np.zeros(2), setup.workload.kind == "prefix" and not holes)

    def begin(self, cache: Cache) -> None:
        self.inflation[_AT_STEP_START] = self.inflation[_INFLATION]

    def hit(self, cache: Cache, key: int) -> None:
        self.entries.put(key, max(self.entries.score(key), self._priority(cache, key)))

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.entries.victim(cache)
        if victim != NONE:
            self.inflation[_INFLATION] = max(self.inflation[_INFLATION], self.entries.score(victim))
            self.entries.remove(victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.put(key, self._priority(cache, key))

    def _priority(self, cache: Cache, key: int) -> float:
        # Cost is linear in depth, so the middle block's is the mean.
        cost = cache.cost(cache.step_key(cache.step_length() // 2) if self.averages and cache.step_length() else key)
        return float(self.inflation[_AT_STEP_START] + cost / max(cache.size(key), 1))
