from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.plugins.vllm_hazard import ALLOWED_LOSS, LEAD_MEMORY
from mrc.policies import NONE, Cache, Queues, Setup

_STANDING = record(f8="lead credit", i8="at_risk follows_lru")


@struct
class LruGuard(NamedTuple):
    """Follows what LRU would hold, and says when to evict as LRU does.

    That is while LRU has lately been hitting more, or holds more that the policy has dropped than the policy's lead
    so far would pay for.
    """

    shadow: Queues
    #: The policy's own.
    held: Queues
    standing: Array
    capacity: int
    typical_size: int
    #: What an entry that only LRU holds is staked as, in misses.
    risk: float
    #: In capacities: the recent deficit at which it follows LRU.
    slack: float

    @classmethod
    def empty(cls, setup: Setup, held: Queues, risk: float, slack: float) -> "LruGuard":
        return cls(setup.queues(1), held, np.zeros(1, _STANDING), setup.capacity, setup.typical_size, risk, slack)

    def follows_lru(self) -> bool:
        return bool(self.standing[0]["follows_lru"] != 0)

    def compare(self, cache: Cache, length: int) -> None:
        """Look up the first keys of a step in both."""
        standing, gained = self.standing[0], 0
        while self.shadow.total(0) > self.capacity:
            standing["at_risk"] -= self._is_at_risk(self.shadow.oldest(0))
            self.shadow.remove(self.shadow.oldest(0))
        for position in range(length):
            key = cache.step_key(position)
            gained += as_int(cache.holds(key)) - as_int(self.shadow.home(key) != NONE)
        entries = self.capacity / self.typical_size
        standing["lead"] = (standing["lead"] + gained) * max(0.0, 1 - length / (LEAD_MEMORY * entries))
        standing["credit"] += gained + ALLOWED_LOSS * length
        is_behind = standing["lead"] < -self.slack * entries
        standing["follows_lru"] = is_behind or standing["at_risk"] * self.risk > standing["credit"]

    def use(self, cache: Cache, key: int, queue: int) -> None:
        """Make the key the newest of a queue of `held`. `evict` and `remove` also act on `held`."""
        self.standing[0]["at_risk"] -= self._is_at_risk(key)
        self.held.push(cache, key, queue)
        self.shadow.push(cache, key, 0)

    def evict(self, key: int) -> None:
        self.held.remove(key)
        self.standing[0]["at_risk"] += self._is_at_risk(key)

    def remove(self, key: int) -> None:
        self.held.remove(key)
        self.shadow.remove(key)

    def _is_at_risk(self, key: int) -> bool:
        return self.shadow.home(key) != NONE and self.held.home(key) == NONE
