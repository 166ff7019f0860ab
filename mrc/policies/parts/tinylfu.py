from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies.cache import NONE, Cache
from mrc.policies.contract import Count, Policy, policy
from mrc.policies.parts.deferred import DeferredEvictions
from mrc.policies.setup import Setup
from mrc.policies.structures.sketch import Sketch


@policy(overrules=True)
class TinyLfu(NamedTuple):
    """Admit a key only if it is used more often than the entry that it would evict.

    Source: Einziger et al., 2017. All counts are halved after `period` times the capacity of uses. Ties favour the
    incumbent, which stays the next victim until it is used or beaten.
    """

    inner: Policy
    limbo: DeferredEvictions
    sketch: Sketch
    uses_since_halving: Array
    halving_period: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, period: Count = 10) -> Self:
        entries = max(1, setup.capacity // setup.typical_size)
        state = DeferredEvictions.empty(setup), Sketch.for_entries(entries, setup.seed), np.zeros(1, np.int64)
        return cls(inner, *state, min(period * entries, 2**62))

    def hit(self, cache: Cache, key: int) -> None:
        self._count(cache, key)
        self.limbo.hit(self.inner, cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        self._count(cache, key)
        return self.inner.admit(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.limbo.pop_doomed(cache)
        if victim == NONE:
            victim = self.inner.evict(cache, key)
        if victim == NONE or victim == key or cache.is_prefetching():
            return victim
        if self.sketch.estimate(cache.identity(key)) > self.sketch.estimate(cache.identity(victim)):
            return victim
        self.limbo.doom(cache, victim)
        return key

    def remove(self, cache: Cache, key: int) -> None:
        self.limbo.remove(self.inner, cache, key)

    def _count(self, cache: Cache, key: int) -> None:
        self.sketch.add(cache.identity(key))
        self.uses_since_halving[0] += 1
        if self.uses_since_halving[0] == self.halving_period:
            self.uses_since_halving[0] = 0
            self.sketch.halve()
