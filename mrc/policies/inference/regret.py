from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Heap, Queue, Queues, Setup, policy

_BY_RECENCY, _BY_FREQUENCY, _TURNED_AWAY = range(3)
_RECENCY_SHARE, _ADMITTED_SHARE, _RECENCY_CREDIT, _ADMISSION_CREDIT = range(4)
_USES_RECENCY, _ADMITS = range(2)
_LEAST_SHARE = 1 / 32


@policy
class Regret(NamedTuple):
    """Learn from the keys that come back: whether to evict by recency or frequency, and how many strangers to admit.

    Source: the two experts are LeCaR's (Vietri et al., 2018). A key that returns moves weight from the rule that
    dropped it, by `rate` for each capacity's worth. One that was turned away raises the share of strangers admitted,
    and an evicted one lowers it. Steps take turns in proportion to the shares, so a request is treated as a whole.
    Frequency ties evict the least recently used.
    """

    by_recency: Queue
    by_uses: Heap
    ghosts: Queues
    shares: Array
    choices: Array
    capacity: int
    change_per_unit: float

    @classmethod
    def create(cls, setup: Setup, rate: Amount = 1.0) -> Self:
        state = setup.queue(), setup.heap(), setup.queues(3), np.array([1.0, 1.0, 0.0, 0.0]), np.ones(2, np.bool_)
        return cls(*state, setup.capacity, rate / setup.capacity)

    def begin(self, cache: Cache) -> None:
        for choice in range(2):
            self.shares[_RECENCY_CREDIT + choice] += self.shares[_RECENCY_SHARE + choice]
            self.choices[choice] = self.shares[_RECENCY_CREDIT + choice] >= 1
            self.shares[_RECENCY_CREDIT + choice] -= self.choices[choice]

    def hit(self, cache: Cache, key: int) -> None:
        self.by_recency.renew(key)
        self.by_uses.put(key, self.by_uses.score(key) + 1)

    def admit(self, cache: Cache, key: int) -> bool:
        dropped_by, change = self.ghosts.home(key), self.change_per_unit * cache.size(key)
        if dropped_by == NONE:
            if self.choices[_ADMITS] or cache.used() + cache.size(key) <= cache.capacity or cache.is_prefetching():
                return True
            self._remember(cache, key, _TURNED_AWAY)
            return False
        self.ghosts.remove(key)
        # Each rule is blamed less the more often it is used, as it then has more chances to err.
        admitted, recency = self.shares[_ADMITTED_SHARE], self.shares[_RECENCY_SHARE]
        if dropped_by == _TURNED_AWAY:
            self._shift(_ADMITTED_SHARE, change * admitted)
        else:
            self._shift(_ADMITTED_SHARE, -change * (1 - admitted + _LEAST_SHARE))
            self._shift(
                _RECENCY_SHARE, change * (recency if dropped_by == _BY_FREQUENCY else recency - 1 - _LEAST_SHARE)
            )
        return True

    def evict(self, cache: Cache, key: int) -> int:
        uses_recency = self.choices[_USES_RECENCY]
        victim = self.by_recency.victim(cache) if uses_recency else self.by_uses.victim(cache)
        if victim != NONE:
            self.remove(cache, victim)
            self._remember(cache, victim, _BY_RECENCY if uses_recency else _BY_FREQUENCY)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.by_recency.push(key)
        self.by_uses.put(key, 1.0)

    def remove(self, cache: Cache, key: int) -> None:
        self.by_recency.remove(key)
        self.by_uses.remove(key)

    def _remember(self, cache: Cache, key: int, dropped_by: int) -> None:
        self.ghosts.push(cache, key, dropped_by)
        self.ghosts.trim(dropped_by, self.capacity)

    def _shift(self, share: int, change: float) -> None:
        self.shares[share] = min(max(self.shares[share] + change, _LEAST_SHARE), 1.0)
