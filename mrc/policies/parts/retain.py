from typing import NamedTuple, Self

from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Policy, Queues, Setup, policy
from mrc.policies.parts.deferred import DeferredEvictions

_YOUNG, _OLD = range(2)


@policy(needs_times=True, overrules=True)
class Retain(NamedTuple):
    """Evict nothing within `for_s` of its last use while anything else can go. `--retain` adds this to every policy.

    A victim that is too young is held, and goes first once it is old enough. When all are too young, the one held
    longest goes, or else the policy's own choice.
    """

    inner: Policy
    deferred: DeferredEvictions
    by_age: Queues
    last_use_us: Array
    retain_us: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, for_s: Amount = 60) -> Self:
        return cls(inner, DeferredEvictions.empty(setup), setup.queues(2), setup.per_key(), round(for_s * 1e6))

    def begin(self, cache: Cache) -> None:
        while True:
            key = self.by_age.oldest(_YOUNG)
            if key == NONE or cache.now_us() - self.last_use_us[key] < self.retain_us:
                break
            self.by_age.push(cache, key, _OLD)
            self.deferred.release(cache, key)
        self.inner.begin(cache)

    def hit(self, cache: Cache, key: int) -> None:
        self._renew(cache, key)
        self.deferred.hit(self.inner, cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        while self.by_age.victim(cache, _OLD) != NONE:
            victim = self.deferred.next_victim(self.inner, cache, key)
            if victim == NONE or victim == key or self._can_go(cache, victim):
                return victim
        victim = self.deferred.pop_held(cache)
        if victim == NONE:
            victim = self.inner.evict(cache, key)
        if victim != NONE:
            self.by_age.remove(victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self._renew(cache, key)
        self.inner.insert(cache, key)

    def surplus(self, cache: Cache) -> int:
        while True:
            victim = self.inner.surplus(cache)
            if victim == NONE or self._can_go(cache, victim):
                return victim

    def remove(self, cache: Cache, key: int) -> None:
        self.by_age.remove(key)
        self.deferred.remove(self.inner, cache, key)

    def _renew(self, cache: Cache, key: int) -> None:
        self.last_use_us[key] = cache.now_us()
        self.by_age.push(cache, key, _YOUNG)

    def _can_go(self, cache: Cache, victim: int) -> bool:
        if self.by_age.home(victim) == _YOUNG:
            self.deferred.hold(cache, victim)
            return False
        self.by_age.remove(victim)
        return True
