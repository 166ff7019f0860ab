from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import load_early
from mrc.policies import NONE, Cache, Queue, Setup, policy


@policy
class Sieve(NamedTuple):
    """A hand sweeps from old to new, clears used bits and evicts the first entry without one.

    Source: Zhang et al., NSDI 2024. Spared entries keep their place, and the hand wraps. It passes over a pinned entry
    with its bit unchanged.
    """

    order: Queue
    was_used: Array
    hand: Array

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queue(), setup.per_key(np.bool_), np.full(1, NONE))

    def expect(self, cache: Cache, key: int) -> None:
        self.order.expect(key)
        load_early(self.was_used, key)

    def hit(self, cache: Cache, key: int) -> None:
        self.was_used[key] = True

    def evict(self, cache: Cache, key: int) -> int:
        at = int(self.hand[0])
        while True:
            if at == NONE:
                at = self.order.victim(cache)
                if at == NONE:
                    return NONE
            if not cache.is_pinned(at):
                if not self.was_used[at]:
                    break
                self.was_used[at] = False
            at = self.order.newer(at)
        self.hand[0] = at
        self.remove(cache, at)
        return at

    def insert(self, cache: Cache, key: int) -> None:
        self.was_used[key] = False
        self.order.push(key)

    def remove(self, cache: Cache, key: int) -> None:
        if self.hand[0] == key:
            self.hand[0] = self.order.newer(key)
        self.order.remove(key)
