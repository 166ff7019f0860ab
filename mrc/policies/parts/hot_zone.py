from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, mix
from mrc.policies import NONE, Cache, Count, Policy, Queues, Setup, Share, policy
from mrc.policies.parts.deferred import DeferredEvictions

_MOST_HEAT = 7


@policy(overrules=True, reserve=lambda share, hits: share)
class HotZone(NamedTuple):
    """A direct-mapped zone that shields hot keys from the policy behind it, which is LRU unless another is named.

    An entry claims its slot with its `hits`-th hit and each one after. A claim on a taken slot cools the holder, which
    its own hits warm; a cold holder gives way and is the next victim. Otherwise the zone gives up an entry, the least
    recently used, only when the policy has none.
    """

    inner: Policy
    deferred: DeferredEvictions
    zone: Queues
    #: 1 + the key in each slot, or 0.
    slots: Array
    #: Hits so far, or in the zone the heat.
    counts: Array
    zone_limit: int
    hits_to_claim: int
    seed: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, share: Share = 0.1, hits: Count = 2) -> Self:
        slots = np.zeros(int(np.clip(setup.share(share) // setup.typical_size, 1, 2**28)), np.int32)
        state = DeferredEvictions.empty(setup), setup.queues(1), slots, setup.per_key(np.int32)
        return cls(inner, *state, setup.share(share), hits, setup.seed << 40)

    def hit(self, cache: Cache, key: int) -> None:
        self.counts[key] += 1
        if self.zone.home(key) != NONE:
            self.counts[key] = min(self.counts[key], _MOST_HEAT)
            self.zone.push(cache, key, 0)
        elif self.counts[key] >= self.hits_to_claim and self._claims(cache, key):
            self.deferred.remove(self.inner, cache, key)
            self.slots[self._slot(cache, key)] = key + 1
            self.counts[key] = 1
            self.zone.push(cache, key, 0)
        else:
            self.deferred.hit(self.inner, cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.deferred.next_victim(self.inner, cache, key)
        if victim == NONE:
            victim = self.zone.victim(cache, 0)
            if victim != NONE:
                self._vacate(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.counts[key] = 0
        self.inner.insert(cache, key)

    def remove(self, cache: Cache, key: int) -> None:
        if self.zone.home(key) != NONE:
            self._vacate(cache, key)
        else:
            self.deferred.remove(self.inner, cache, key)

    def _claims(self, cache: Cache, key: int) -> bool:
        holder = as_int(self.slots[self._slot(cache, key)]) - 1
        if holder != NONE:
            self.counts[holder] -= 1
            if self.counts[holder] >= 0:
                return False
            self._vacate(cache, holder)
            self.deferred.doom(cache, holder)
        return self.zone.total(0) + cache.size(key) <= self.zone_limit

    def _vacate(self, cache: Cache, key: int) -> None:
        self.zone.remove(key)
        self.slots[self._slot(cache, key)] = 0
        self.counts[key] = 0

    def _slot(self, cache: Cache, key: int) -> int:
        return as_int(mix(np.int64(cache.identity(key) ^ self.seed)) % np.uint64(len(self.slots)))
