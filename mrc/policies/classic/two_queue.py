from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Queues, Setup, Share, policy

_ENTRY, _MAIN, _GHOST = range(3)


@policy
class TwoQueue(NamedTuple):
    """New entries pass through a FIFO; only those that return after leaving it reach the main LRU.

    Source: Johnson and Shasha, VLDB 1994, with libCacheSim's shares and its cap on the main queue. When the queue whose
    turn it is has only pinned entries, the other gives the victim. No object is refused for its size.
    """

    entries: Queues
    has_returned: Array
    entry_limit: int
    main_limit: int
    ghost_limit: int

    @classmethod
    def create(cls, setup: Setup, entry: Share = 0.25, ghost: Amount = 0.5) -> Self:
        limits = setup.share(entry), setup.capacity - setup.share(entry), setup.share(ghost)
        return cls(setup.queues(3), np.zeros(1, np.bool_), *limits)

    def hit(self, cache: Cache, key: int) -> None:
        if self.entries.home(key) == _MAIN:
            self.entries.push(cache, key, _MAIN)

    def admit(self, cache: Cache, key: int) -> bool:
        self.has_returned[0] = self.entries.home(key) == _GHOST
        self.entries.remove(key)
        return True

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.entries.victim(cache, _ENTRY)
        if victim == NONE or self.entries.total(_ENTRY) <= self.entry_limit:
            from_main = self.entries.pop(cache, _MAIN, _MAIN)
            if from_main != NONE or victim == NONE:
                return from_main
        self.entries.push(cache, victim, _GHOST)
        self.entries.trim(_GHOST, self.ghost_limit)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(cache, key, _MAIN if self.has_returned[0] else _ENTRY)

    def surplus(self, cache: Cache) -> int:
        if self.entries.total(_MAIN) > self.main_limit:
            return self.entries.pop(cache, _MAIN, _MAIN)
        return NONE
