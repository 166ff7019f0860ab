"""A heap and one number per key. Run it with `mrc analyze TRACE --policy lru,policies/lru_k.py:patience_s=10m`."""

from typing import NamedTuple

import numpy as np

from mrc.policies import Heap, policy


@policy
class LruTwo(NamedTuple):
    """Evict the entry whose last use but one is oldest.

    Source: LRU-K with K = 2 (O'Neil et al., 1993). An entry used once counts as if it had also been used `patience_s`
    earlier. Ties evict the least recently used.
    """

    by_earlier_use: Heap
    last_use_s: np.ndarray
    patience_s: float

    @classmethod
    def create(cls, setup, patience_s=120.0):
        return cls(setup.heap(), setup.per_key(np.float64), patience_s)

    def hit(self, cache, key):
        self.by_earlier_use.put(key, self.last_use_s[key])
        self.last_use_s[key] = cache.now_s()

    def evict(self, cache, key):
        return self.by_earlier_use.pop(cache)

    def insert(self, cache, key):
        self.by_earlier_use.put(key, cache.now_s() - self.patience_s)
        self.last_use_s[key] = cache.now_s()

    def remove(self, cache, key):
        self.by_earlier_use.remove(key)
