from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Cache, Policy, Setup, policy
from mrc.policies.cache import HIT_LENGTH, Pins


@policy
class KeepsRunning(NamedTuple):
    """Keep the blocks of running requests from an engine's policy, which knows only one request at a time.

    A block that the engine gives up stays in the cache, and returns to the engine when a request next shows it.
    """

    inner: Policy
    pins: Pins
    is_given_up: Array

    @classmethod
    def create(cls, setup: Setup, inner: Policy, pins: Pins) -> Self:
        return cls(inner, pins, setup.per_key(np.bool_))

    def begin(self, cache: Cache) -> None:
        known = 0
        while known < cache.hit_length() and not self.is_given_up[cache.step_key(known)]:
            known += 1
        cache.state[HIT_LENGTH] = known
        self.inner.begin(cache)

    def hit(self, cache: Cache, key: int) -> None:
        if self.is_given_up[key]:
            self.is_given_up[key] = False
            self.inner.insert(cache, key)
        else:
            self.inner.hit(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        while True:
            victim = self.surplus(cache)
            victim = self.inner.evict(cache, key) if victim == NONE else victim
            if not self._keeps(victim):
                return victim

    def surplus(self, cache: Cache) -> int:
        while True:
            victim = self.inner.surplus(cache)
            if not self._keeps(victim):
                return victim

    def remove(self, cache: Cache, key: int) -> None:
        if not self.is_given_up[key]:
            self.inner.remove(cache, key)
        self.is_given_up[key] = False

    def _keeps(self, victim: int) -> bool:
        if victim == NONE or not self.pins.holds(victim):
            return False
        self.is_given_up[victim] = True
        return True
