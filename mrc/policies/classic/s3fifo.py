from typing import NamedTuple, Self

import numpy as np

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Count, Queues, Setup, Share, policy

_SMALL, _MAIN, _GHOST = range(3)
_HAS_RETURNED, _HAS_EVICTED = range(2)
_MOST_USES = 3


@policy
class S3Fifo(NamedTuple):
    """A small FIFO weeds out entries that are used once; a main FIFO gives the rest a round for each use.

    Source: Yang et al., SOSP 2023, with libCacheSim's rules: two hits promote, and until the first eviction the
    overflow of the small queue goes straight to main. When the queue whose turn it is has only pinned entries, the
    other gives the victim. No object is refused for its size.
    """

    entries: Queues
    uses: Array
    flags: Array
    small_limit: int
    main_limit: int
    ghost_limit: int
    promote_at: int

    @classmethod
    def create(cls, setup: Setup, small: Share = 0.1, ghost: Amount = 0.9, promote: Count = 2) -> Self:
        if promote > _MOST_USES:
            raise MrcError(f"promote can be at most {_MOST_USES}, where the counter stops")
        state = setup.queues(3), setup.per_key(np.uint8), np.zeros(2, np.bool_)
        small_limit = max(1, setup.share(small))
        return cls(*state, small_limit, setup.capacity - small_limit, setup.share(ghost), promote)

    def hit(self, cache: Cache, key: int) -> None:
        self.uses[key] = min(self.uses[key] + 1, _MOST_USES)

    def admit(self, cache: Cache, key: int) -> bool:
        self.flags[_HAS_RETURNED] = self.entries.home(key) == _GHOST
        self.entries.remove(key)
        return True

    def evict(self, cache: Cache, key: int) -> int:
        queues = self.entries
        self.flags[_HAS_EVICTED] = True
        if queues.total(_MAIN) <= self.main_limit or queues.victim(cache, _MAIN) == NONE:
            while queues.victim(cache, _SMALL) != NONE:
                victim = queues.victim(cache, _SMALL)
                if self.uses[victim] < self.promote_at:
                    queues.push(cache, victim, _GHOST)
                    queues.trim(_GHOST, self.ghost_limit)
                    return victim
                self.uses[victim] = 0
                queues.push(cache, victim, _MAIN)
        while True:
            victim = queues.pop(cache, _MAIN, _MAIN)
            if victim == NONE or self.uses[victim] == 0:
                return victim
            self.uses[victim] -= 1
            queues.push(cache, victim, _MAIN)

    def insert(self, cache: Cache, key: int) -> None:
        overflows = not self.flags[_HAS_EVICTED] and self.entries.total(_SMALL) >= self.small_limit
        self.uses[key] = 0
        self.entries.push(cache, key, _MAIN if self.flags[_HAS_RETURNED] or overflows else _SMALL)
