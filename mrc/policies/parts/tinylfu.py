from typing import NamedTuple, Self

from mrc.policies import NONE, Cache, Count, Policy, Setup, policy
from mrc.policies.parts.deferred import DeferredEvictions
from mrc.policies.structures.sketch import Sketch


@policy(overrules=True)
class TinyLfu(NamedTuple):
    """Admit a key only if it is used more often than the entry that it would evict.

    Source: Einziger et al., 2017. All counts are halved after `period` times the capacity of uses. Ties favour the
    incumbent, which stays the next victim until it is used or beaten.
    """

    inner: Policy
    deferred: DeferredEvictions
    sketch: Sketch

    @classmethod
    def create(cls, setup: Setup, inner: Policy, period: Count = 10) -> Self:
        entries = max(1, setup.capacity // setup.typical_size)
        return cls(inner, DeferredEvictions.empty(setup), Sketch.for_entries(entries, period, setup.seed))

    def hit(self, cache: Cache, key: int) -> None:
        self._count(cache, key)
        self.deferred.hit(self.inner, cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        self._count(cache, key)
        return self.inner.admit(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.deferred.next_victim(self.inner, cache, key)
        if victim == NONE or victim == key or cache.is_prefetching():
            return victim
        if self.sketch.estimate(cache.identity(key)) > self.sketch.estimate(cache.identity(victim)):
            return victim
        self.deferred.doom(cache, victim)
        return key

    def remove(self, cache: Cache, key: int) -> None:
        self.deferred.remove(self.inner, cache, key)

    def _count(self, cache: Cache, key: int) -> None:
        self.sketch.add(cache.identity(key))
        self.sketch.age()
