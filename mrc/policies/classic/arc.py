from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Cache, Queues, Setup, policy

_RECENT, _FREQUENT, _RECENT_GHOST, _FREQUENT_GHOST = range(4)


@policy
class Arc(NamedTuple):
    """Two LRU lists, for entries used once and more often, whose split follows the returns of evicted keys.

    Source: Megiddo and Modha, FAST 2003. The target is real-valued and starts at 0; in bytes its step is scaled by the
    returning object's size. When the list whose turn it is has only pinned entries, the other gives the victim.
    """

    entries: Queues
    recent_target: Array
    #: The ghost list in which the newcomer was found, or NONE.
    found_in: Array
    capacity: int

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queues(4), np.zeros(1), np.full(1, NONE), setup.capacity)

    def hit(self, cache: Cache, key: int) -> None:
        self.entries.push(cache, key, _FREQUENT)

    def admit(self, cache: Cache, key: int) -> bool:
        self.found_in[0] = self.entries.home(key)
        if self.found_in[0] != NONE:
            recent, frequent = self.entries.total(_RECENT_GHOST), self.entries.total(_FREQUENT_GHOST)
            if self.found_in[0] == _RECENT_GHOST:
                change = max(frequent / max(recent, 1), 1.0)
            else:
                change = -max(recent / max(frequent, 1), 1.0)
            target = self.recent_target[0] + change * cache.size(key)
            self.recent_target[0] = min(max(target, 0.0), float(self.capacity))
            self.entries.remove(key)
        return True

    def evict(self, cache: Cache, key: int) -> int:
        lists = self.entries
        recent = lists.total(_RECENT)
        if self.found_in[0] == NONE:
            ghost_room = self.capacity - recent - cache.size(key)
            if lists.total(_RECENT_GHOST) <= ghost_room:
                others = recent + lists.total(_FREQUENT) + lists.total(_RECENT_GHOST) + cache.size(key)
                lists.trim(_FREQUENT_GHOST, 2 * self.capacity - others)
            elif lists.total(_RECENT_GHOST) > 0:
                lists.trim(_RECENT_GHOST, ghost_room)
            else:
                return lists.pop(cache, _RECENT, _FREQUENT)
        target = self.recent_target[0]
        is_over = recent > target or (recent == target and self.found_in[0] == _FREQUENT_GHOST)
        source = _RECENT if is_over else _FREQUENT
        victim = lists.victim(cache, source)
        if victim == NONE:
            source = _FREQUENT if is_over else _RECENT
            victim = lists.victim(cache, source)
        if victim != NONE:
            lists.push(cache, victim, _RECENT_GHOST + source)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(cache, key, _RECENT if self.found_in[0] == NONE else _FREQUENT)
