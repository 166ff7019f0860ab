from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Distance, Queue, Queues, Setup, Share, policy
from mrc.policies.structures.stack import Stack

_NEXT, _FIRST, _MISSED = range(3)


@policy(reach=lambda recency, extent, fetch: extent - 1 if fetch else 0)
class ExtentLru(NamedTuple):
    """A small recency segment before a large one that keeps and evicts whole extents of neighbouring keys.

    An extent is `extent` aligned integer keys, or blocks that one request made. What leaves the recency segment joins
    its extent, and a use of any key renews the extent. With `fetch=true` a miss also fetches the rest of its extent.
    The victim is the least recently used extent, less its pinned keys; if there is none, the oldest recent entry.
    """

    recent: Queues
    extent_order: Queue
    #: One ring per extent.
    members: Queue
    extents: Array
    leaving: Stack
    #: The keys whose extents are to be fetched, and the way down through the extent at hand.
    missed: Stack
    cursor: Array
    recent_limit: int
    fetched_keys: int

    @classmethod
    def create(cls, setup: Setup, recency: Share = 0.05, extent: Distance = 16, fetch: bool = False) -> Self:
        names, extents = np.unique(setup.workload.facts.identities // extent, return_inverse=True)
        queues = setup.queues(1), Queue.empty(len(names)), Queue.empty(setup.key_count, max(1, len(names)))
        stacks = Stack.empty(setup.key_count), Stack.empty(3 * setup.key_count * fetch)
        return cls(*queues, extents, *stacks, np.array([NONE, 0, 0]), setup.share(recency), extent if fetch else 0)

    def hit(self, cache: Cache, key: int) -> None:
        if self.recent.home(key) != NONE:
            self.recent.push(cache, key, 0)
        self._renew(key)

    def evict(self, cache: Cache, key: int) -> int:
        extent = self.extent_order.oldest()
        while extent != NONE and self.leaving.height() == 0:
            following = self.extent_order.newer(extent)
            while self.members.victim(cache, extent) != NONE:
                member = self.members.victim(cache, extent)
                self.remove(cache, member)
                self.leaving.push(member)
            extent = following
        return self.leaving.pop() if self.leaving.height() else self.recent.pop(cache, 0, 0)

    def insert(self, cache: Cache, key: int) -> None:
        self._renew(key)
        if cache.is_prefetching():
            self._join(key)
            return
        self.recent.push(cache, key, 0)
        while self.recent.total(0) > self.recent_limit:
            self._join(self.recent.oldest(0))
        if self.fetched_keys:
            self.missed.push(key)

    def surplus(self, cache: Cache) -> int:
        return self.leaving.pop()

    def prefetch(self, cache: Cache) -> int:
        cursor = self.cursor
        while cursor[_NEXT] >= cursor[_FIRST] or self.missed.height():
            if cursor[_NEXT] < cursor[_FIRST]:
                cursor[_MISSED] = key = self.missed.pop()
                cursor[_FIRST] = key - cache.identity(key) % self.fetched_keys
                cursor[_NEXT] = cursor[_FIRST] + self.fetched_keys - 1
            cursor[_NEXT] -= 1
            if cursor[_NEXT] + 1 != cursor[_MISSED]:
                return as_int(cursor[_NEXT]) + 1
        return NONE

    def remove(self, cache: Cache, key: int) -> None:
        if self.recent.home(key) != NONE:
            self.recent.remove(key)
            return
        self.members.remove(key, self.extents[key])
        if self.members.oldest(self.extents[key]) == NONE:
            self.extent_order.remove(self.extents[key])

    def _renew(self, key: int) -> None:
        if self.members.oldest(self.extents[key]) != NONE:
            self.extent_order.renew(self.extents[key])

    def _join(self, key: int) -> None:
        self.recent.remove(key)
        if self.members.oldest(self.extents[key]) == NONE:
            self.extent_order.push(self.extents[key])
        self.members.push(key, self.extents[key])
        self._renew(key)
