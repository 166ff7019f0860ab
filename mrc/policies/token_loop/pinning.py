"""Parts that keep some entries whatever the policy says."""

from typing import NamedTuple, Self

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.policies import NONE, Cache, Count, Heap, Policy, Setup, Share, policy
from mrc.policies.parts.deferred import DeferredEvictions
from mrc.policies.token_loop import places


@struct
class _Keeper(NamedTuple):
    deferred: DeferredEvictions
    #: Per key.
    is_kept: Array

    def evict(self, inner: Policy, cache: Cache, key: int) -> int:
        """A kept entry goes only when nothing else can, and never for a prefetch."""
        victim = self.deferred.pop_doomed(cache)
        while victim == NONE:
            victim = inner.evict(cache, key)
            if victim == NONE:
                return NONE if cache.is_prefetching() else self.deferred.pop_held(cache)
            if victim != key and self.is_kept[victim]:
                self.deferred.hold(cache, victim)
                victim = NONE
        return victim

    def surplus(self, inner: Policy, cache: Cache) -> int:
        while True:
            victim = inner.surplus(cache)
            if victim == NONE or not self.is_kept[victim]:
                return victim
            self.deferred.hold(cache, victim)


@policy(kinds=("object",), overrules=True)
class Anchors(NamedTuple):
    """Pin the first `blocks` KV blocks of every head, which draw attention from every token.

    Source: the attention sinks of StreamingLLM (Xiao et al., 2023). Without a position column, the key is the position.
    When only anchors are left, the one that the policy gave up first goes.
    """

    inner: Policy
    keeper: _Keeper

    @classmethod
    def create(cls, setup: Setup, inner: Policy, blocks: Count = 1) -> Self:
        positions = places.positions(setup)
        return cls(inner, _Keeper(DeferredEvictions.empty(setup), (positions >= 0) & (positions < blocks)))

    def hit(self, cache: Cache, key: int) -> None:
        self.keeper.deferred.hit(self.inner, cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        return self.keeper.evict(self.inner, cache, key)

    def surplus(self, cache: Cache) -> int:
        return self.keeper.surplus(self.inner, cache)

    def remove(self, cache: Cache, key: int) -> None:
        self.keeper.deferred.remove(self.inner, cache, key)


@policy(kinds=("object",), overrules=True)
class HotExperts(NamedTuple):
    """Pin the experts with the most uses so far, in up to `share` of the cache.

    An expert takes a pinned one's place once it has more uses. Among the least used, the least recent gives way.
    """

    inner: Policy
    keeper: _Keeper
    #: The pinned keys.
    by_uses: Heap
    uses: Array
    #: What is left of the share.
    room: Array

    @classmethod
    def create(cls, setup: Setup, inner: Policy, share: Share = 0.5) -> Self:
        keeper = _Keeper(DeferredEvictions.empty(setup), setup.per_key(np.bool_))
        return cls(inner, keeper, setup.heap(), setup.per_key(), np.array([setup.share(share)]))

    def hit(self, cache: Cache, key: int) -> None:
        self.uses[key] += 1
        self.keeper.deferred.hit(self.inner, cache, key)
        self._consider(cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        self.uses[key] += not cache.is_prefetching()
        return self.inner.admit(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.keeper.evict(self.inner, cache, key)
        if victim != NONE:
            self._unpin(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.inner.insert(cache, key)
        self._consider(cache, key)

    def surplus(self, cache: Cache) -> int:
        return self.keeper.surplus(self.inner, cache)

    def remove(self, cache: Cache, key: int) -> None:
        self.keeper.deferred.remove(self.inner, cache, key)
        self._unpin(cache, key)

    def _consider(self, cache: Cache, key: int) -> None:
        if not self.keeper.is_kept[key]:
            while cache.size(key) > self.room[0]:
                coldest = self.by_uses.first()
                if coldest == NONE or self.uses[coldest] >= self.uses[key]:
                    return
                self._unpin(cache, coldest)
                self.keeper.deferred.release(cache, coldest)
            self.keeper.is_kept[key] = True
            self.room[0] -= cache.size(key)
        self.by_uses.put(key, float(self.uses[key]))

    def _unpin(self, cache: Cache, key: int) -> None:
        if self.keeper.is_kept[key]:
            self.keeper.is_kept[key] = False
            self.room[0] += cache.size(key)
            self.by_uses.remove(key)
