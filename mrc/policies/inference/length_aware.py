from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import Amount, Cache, Count, Heap, Setup, policy

_WRITTEN, _STEP_SCORE = range(2)


@policy(kinds=("prefix",))
class LengthAware(NamedTuple):
    """LRU that keeps the blocks of long prefixes longer, since missing one stalls the longest.

    Time is counted in blocks written. A request's blocks are dated `weight` capacities ahead for each doubling of
    1 + its length / `scale_tokens`. A use never dates a block back, so a shared head outlives what hangs from it. Ties
    evict the least recently used, which within a request is the deepest.
    """

    entries: Heap
    state: Array
    lead_per_doubling: float
    scale_blocks: float

    @classmethod
    def create(cls, setup: Setup, weight: Amount = 0.25, scale_tokens: Count = 4096) -> Self:
        return cls(setup.heap(), np.zeros(2), weight * setup.capacity, scale_tokens / setup.block_tokens)

    def begin(self, cache: Cache) -> None:
        lead = self.lead_per_doubling * np.log2(1 + cache.step_length() / self.scale_blocks)
        self.state[_STEP_SCORE] = self.state[_WRITTEN] + np.floor(lead)

    def hit(self, cache: Cache, key: int) -> None:
        self.entries.put(key, max(self.entries.score(key), self.state[_STEP_SCORE]))

    def insert(self, cache: Cache, key: int) -> None:
        self.state[_WRITTEN] += 1
        self.entries.put(key, self.state[_STEP_SCORE])
