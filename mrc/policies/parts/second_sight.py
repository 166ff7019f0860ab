from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Count, Policy, Queues, Setup, policy


@policy
class SecondSight(NamedTuple):
    """Admit a key only on its second miss, or its `sightings`-th.

    Source: the `store_threshold` of vLLM's CPU offload. It remembers `remember` times the capacity of missed keys, and
    forgets the least recently missed first.
    """

    inner: Policy
    missed: Queues
    misses: Array
    sightings: int
    missed_limit: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, sightings: Count = 2, remember: Amount = 4.0) -> Self:
        return cls(inner, setup.queues(1), setup.per_key(np.int32), sightings, setup.share(remember))

    def admit(self, cache: Cache, key: int) -> bool:
        if not (cache.is_prefetching() or cache.holds(key)):
            self.misses[key] = self.misses[key] + 1 if self.missed.home(key) != NONE else 1
            self.missed.push(cache, key, 0)
            self.missed.trim(0, self.missed_limit)
            if self.misses[key] < self.sightings:
                return False
        return self.inner.admit(cache, key)
