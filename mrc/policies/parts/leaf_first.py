from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Cache, Policy, Setup, policy
from mrc.policies.parts.deferred import DeferredEvictions


@policy(kinds=("prefix",), overrules=True)
class LeafFirst(NamedTuple):
    """Evict only blocks without a cached child, so that eviction strands none.

    A victim that has children is held until the last has gone, and then goes first. A policy that turns newcomers
    away can still leave a gap.
    """

    inner: Policy
    deferred: DeferredEvictions
    children: Array

    @classmethod
    def create(cls, setup: Setup, inner: Policy) -> Self:
        return cls(inner, DeferredEvictions.empty(setup), setup.per_key(np.int32))

    def hit(self, cache: Cache, key: int) -> None:
        self.deferred.hit(self.inner, cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        while True:
            victim = self.deferred.next_victim(self.inner, cache, key)
            if victim == NONE or victim == key or self._can_go(cache, victim):
                return victim

    def insert(self, cache: Cache, key: int) -> None:
        if cache.parent(key) != NONE:
            self.children[cache.parent(key)] += 1
        self.inner.insert(cache, key)

    def surplus(self, cache: Cache) -> int:
        while True:
            victim = self.inner.surplus(cache)
            if victim == NONE or self._can_go(cache, victim):
                return victim

    def remove(self, cache: Cache, key: int) -> None:
        self.deferred.remove(self.inner, cache, key)
        self._leave_parent(cache, key)

    def _can_go(self, cache: Cache, victim: int) -> bool:
        if self.children[victim] > 0:
            self.deferred.hold(cache, victim)
            return False
        self._leave_parent(cache, victim)
        return True

    def _leave_parent(self, cache: Cache, key: int) -> None:
        parent = cache.parent(key)
        if parent != NONE:
            self.children[parent] -= 1
            if self.children[parent] == 0:
                self.deferred.release(cache, parent)
