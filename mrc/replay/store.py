"""A cache with its policy: admission, eviction, expiry and their counts. Every loop moves entries through this."""

from typing import NamedTuple, Protocol

import numpy as np

from mrc.errors import MrcError
from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.policies.cache import (
    ABSENT,
    IS_PREFETCHING,
    NONE,
    PREFETCHED,
    RESIDENT,
    STATE_CELLS,
    USED,
    Cache,
    NoPins,
    Pins,
)
from mrc.policies.contract import Policy
from mrc.policies.setup import Setup
from mrc.policies.structures.queues import Queue

# The cells of Store.counts. All but EVICTIONS are in the unit of the capacity.
WRITTEN, FETCHED_AHEAD, USED_AHEAD, EVICTIONS, COUNT_CELLS = range(5)


class BrokenPolicyError(MrcError):
    """A hook returned something that the contract forbids."""


@struct
class NoExpiry(NamedTuple):
    unused: bool = False

    def start(self, cache: Cache, key: int) -> None:
        pass

    def stop(self, key: int) -> None:
        pass

    def due(self, cache: Cache) -> int:
        return NONE


@struct
class Expiry(NamedTuple):
    by_last_use: Queue
    last_use_us: Array
    ttl_us: int

    def start(self, cache: Cache, key: int) -> None:
        self.by_last_use.push(key)
        self.last_use_us[key] = cache.now_us()

    def stop(self, key: int) -> None:
        self.by_last_use.remove(key)

    def due(self, cache: Cache) -> int:
        key = self.by_last_use.victim(cache)
        return key if key != NONE and cache.now_us() - self.last_use_us[key] >= self.ttl_us else NONE


class Timer(Protocol):
    def start(self, cache: Cache, key: int) -> None: ...
    def stop(self, key: int) -> None: ...
    def due(self, cache: Cache) -> int: ...


class Witness(Protocol):
    """Learns of each entry that comes, and of each that is about to go."""

    def entered(self, cache: Cache, key: int) -> None: ...
    def leaves(self, cache: Cache, key: int, has_expired: bool) -> None: ...


@struct
class NoWitness(NamedTuple):
    unused: bool = False

    def entered(self, cache: Cache, key: int) -> None:
        pass

    def leaves(self, cache: Cache, key: int, has_expired: bool) -> None:
        pass


@struct
class Store(NamedTuple):
    cache: Cache
    policy: Policy
    expiry: Timer
    witness: Witness
    counts: Array

    @classmethod
    def empty(cls, setup: Setup, policy: Policy, largest_step: int, ttl_us: int | None, *, pins: bool) -> "Store":
        cache = Cache(
            capacity=setup.capacity,
            state=np.zeros(STATE_CELLS, np.int64),
            presence=setup.per_key(np.uint8),
            step_keys=np.zeros(largest_step, np.uint32),
            sizes=setup.sizes(),
            pins=Pins(setup.per_key(np.uint16)) if pins else NoPins(),
            facts=setup.workload.facts,
        )
        expiry = NoExpiry() if ttl_us is None else Expiry(setup.queue(), setup.per_key(), ttl_us)
        return cls(cache, policy, expiry, NoWitness(), np.zeros(COUNT_CELLS, np.int64))

    def expire(self) -> None:
        while True:
            key = self.expiry.due(self.cache)
            if key == NONE:
                break
            self.witness.leaves(self.cache, key, True)
            self.remove(key)

    def remove(self, key: int) -> None:
        """Take out a resident key that the policy did not choose."""
        self.policy.remove(self.cache, key)
        self._forget(key)

    def begin(self) -> None:
        self.policy.begin(self.cache)
        self.shed_surplus()

    def use(self, key: int) -> None:
        """Record a use of a resident key."""
        if self.cache.presence[key] == PREFETCHED:
            self.cache.presence[key] = RESIDENT
            self.counts[USED_AHEAD] += self.cache.size(key)
        self.expiry.stop(key)
        self.expiry.start(self.cache, key)
        self.policy.hit(self.cache, key)

    def offer(self, key: int, size: int, is_prefetch: bool) -> None:
        """Put an absent key in the cache, if it fits and the policy agrees."""
        cache = self.cache
        cache.sizes.store(key, size)
        cache.state[IS_PREFETCHING] = is_prefetch
        if self._makes_room(key):
            cache.presence[key] = PREFETCHED if is_prefetch else RESIDENT
            cache.state[USED] += cache.size(key)
            self.counts[WRITTEN] += cache.size(key)
            if is_prefetch:
                self.counts[FETCHED_AHEAD] += cache.size(key)
            self.expiry.start(cache, key)
            self.policy.insert(cache, key)
            self.witness.entered(cache, key)
        cache.state[IS_PREFETCHING] = False
        self.shed_surplus()

    def _makes_room(self, key: int) -> bool:
        cache = self.cache
        if cache.size(key) > cache.capacity or not self.policy.admit(cache, key):
            return False
        while cache.used() + cache.size(key) > cache.capacity:
            victim = self.policy.evict(cache, key)
            if victim == NONE or victim == key:
                return False
            self.evict(victim)
            if cache.is_pinned(victim):
                raise BrokenPolicyError("its evict hook returned a pinned key")
        return True

    def prefetch(self, unknown_size: int) -> None:
        """Fetch what the policy asks for. A key that was never seen is given `unknown_size`."""
        while True:
            key = self.policy.prefetch(self.cache)
            if key == NONE:
                break
            if not 0 <= key < len(self.cache.presence):
                raise BrokenPolicyError("its prefetch hook returned a key that does not exist")
            if not self.cache.holds(key):
                self.offer(key, self.cache.size(key) or unknown_size, True)

    def shed_surplus(self) -> None:
        while True:
            key = self.policy.surplus(self.cache)
            if key == NONE:
                break
            self.evict(key)

    def evict(self, key: int) -> None:
        if not (0 <= key < len(self.cache.presence) and self.cache.holds(key)):
            raise BrokenPolicyError("it evicted a key that is not in the cache")
        self.counts[EVICTIONS] += 1
        self.witness.leaves(self.cache, key, False)
        self._forget(key)

    def _forget(self, key: int) -> None:
        self.cache.presence[key] = ABSENT
        self.cache.state[USED] -= self.cache.size(key)
        self.expiry.stop(key)
