"""A cache with its policy: admission, eviction, expiry and their counts. Every loop moves entries through this."""

from typing import NamedTuple, Protocol

from mrc.errors import MrcError
from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.policies.cache import ABSENT, IS_PREFETCHING, NONE, PREFETCHED, RESIDENT, ROW, STEP_LENGTH, USED, Cache
from mrc.policies.contract import Policy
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


class Step(Protocol):
    """The keys in `cache.step_keys`, as a loop presents them."""

    def visit(self, cache: Cache, step: int, turn: int, length: int) -> tuple[int, int]:
        """The row and the key whose turn it is."""

    def size(self, row: int, key: int) -> int:
        """Of an absent key, or NONE if it may not enter."""


class Witness(Protocol):
    """Learns of each entry that comes, of each that is about to go, and of each miss once it is served."""

    def entered(self, cache: Cache, key: int) -> None: ...
    def leaves(self, cache: Cache, key: int, has_expired: bool) -> None: ...
    def missed(self, cache: Cache, key: int) -> None: ...


@struct
class NoWitness(NamedTuple):
    unused: bool = False

    def entered(self, cache: Cache, key: int) -> None:
        pass

    def leaves(self, cache: Cache, key: int, has_expired: bool) -> None:
        pass

    def missed(self, cache: Cache, key: int) -> None:
        pass


@struct
class Store(NamedTuple):
    cache: Cache
    policy: Policy
    expiry: Timer
    witness: Witness
    counts: Array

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

    def serve(self, keys: Step, step: int, length: int, begins: bool) -> None:
        """Show the policy each key of a step in turn. The loop has looked them up and pinned them."""
        cache = self.cache
        cache.state[STEP_LENGTH] = length
        if begins:
            self.policy.begin(cache)
            self.shed_surplus()
        for turn in range(length):
            row, key = keys.visit(cache, step, turn, length)
            cache.state[ROW] = row
            if cache.holds(key):
                if cache.presence[key] == PREFETCHED:
                    cache.presence[key] = RESIDENT
                    self.counts[USED_AHEAD] += cache.size(key)
                self.expiry.stop(key)
                self.expiry.start(cache, key)
                self.policy.hit(cache, key)
            else:
                size = keys.size(row, key)
                if size != NONE:
                    self.offer(key, size, False)
                self.witness.missed(cache, key)

    def offer(self, key: int, size: int, is_prefetch: bool) -> None:
        """Put an absent key in the cache, if it fits and the policy agrees."""
        cache = self.cache
        cache.sizes.store(key, size)
        cache.state[IS_PREFETCHING] = is_prefetch
        enters = cache.size(key) <= cache.capacity and self.policy.admit(cache, key)
        while enters and cache.used() + cache.size(key) > cache.capacity:
            enters = self.evict_for(key)
        if enters:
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

    def evict_for(self, key: int) -> bool:
        """Evict one entry for the sake of an absent key. Returns whether the policy gave one up."""
        victim = self.policy.evict(self.cache, key)
        if victim == NONE or victim == key:
            return False
        self.evict(victim)
        if self.cache.is_pinned(victim):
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
