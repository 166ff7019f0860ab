from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import Cache, Count, Distance, Policy, Setup, policy
from mrc.policies.structures.stack import Stack

_NEXT, _END = range(2)


@policy(kinds=("object",), reach=lambda depth, window: depth)
class SequentialPrefetch(NamedTuple):
    """Fetch the next `depth` keys once a key follows its lower neighbour within `window` accesses."""

    inner: Policy
    #: 1 + the row of each key's last use, or 0.
    last_rows: Array
    triggers: Stack
    ahead: Array
    depth: int
    window: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, depth: Distance = 4, window: Count = 32) -> Self:
        return cls(inner, setup.per_key(), Stack.empty(setup.key_count), np.zeros(2, np.int64), depth, window)

    def hit(self, cache: Cache, key: int) -> None:
        self._notice(cache, key)
        self.inner.hit(cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        if not cache.is_prefetching():
            self._notice(cache, key)
        return self.inner.admit(cache, key)

    def prefetch(self, cache: Cache) -> int:
        if self.ahead[_NEXT] == self.ahead[_END]:
            if self.triggers.height() == 0:
                return self.inner.prefetch(cache)
            self.ahead[_NEXT] = self.triggers.pop() + 1
            self.ahead[_END] = self.ahead[_NEXT] + self.depth
        self.ahead[_NEXT] += 1
        return as_int(self.ahead[_NEXT]) - 1

    def _notice(self, cache: Cache, key: int) -> None:
        # Every key within reach of an accessed one exists, in order of value.
        if self.last_rows[key - 1] != 0 and cache.accesses() - self.last_rows[key - 1] < self.window:
            self.triggers.push(key)
        self.last_rows[key] = cache.accesses() + 1
