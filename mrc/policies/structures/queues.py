"""Queues of keys from oldest to newest, with constant-time removal from the middle."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, load_early
from mrc.policies.cache import NONE, Cache, Sizes


@struct
class Queue(NamedTuple):
    """A doubly linked ring. It does not know its members: add only a key that is out, remove only one that is in.

    The `number` arguments are for `Queues`, which keeps several rings in one set of links.
    """

    #: The older and the newer neighbour of each key, side by side. Ring n is closed by the node key_count + n.
    links: Array
    #: Per ring: a node up to which all keys were found pinned, and the pin epoch then. It saves walking them again.
    skipped: Array
    key_count: int

    @classmethod
    def empty(cls, key_count: int, rings: int = 1) -> "Queue":
        links = np.zeros(2 * (key_count + rings), np.uint32)
        links[2 * key_count :] = np.repeat(key_count + np.arange(rings), 2)
        return cls(links, np.full(2 * rings, -1, np.int64), key_count)

    def expect(self, key: int) -> None:
        load_early(self.links, 2 * key)

    def push(self, key: int, number: int = 0) -> None:
        """Add `key` as the newest."""
        end = np.uint64(self.key_count + number)
        newest = as_int(self.links[end + end])
        self.links[2 * key] = newest
        self.links[2 * key + 1] = end
        self.links[2 * newest + 1] = key
        self.links[end + end] = key

    def remove(self, key: int, number: int = 0) -> None:
        older, newer = as_int(self.links[2 * key]), as_int(self.links[2 * key + 1])
        self.links[2 * older + 1] = newer
        self.links[2 * newer] = older
        if self.skipped[2 * number] == key:
            self.skipped[2 * number] = older

    def renew(self, key: int) -> None:
        """Make a member the newest."""
        self.remove(key)
        self.push(key)

    def newer(self, key: int) -> int:
        """The next newer key, or NONE."""
        node = as_int(self.links[2 * key + 1])
        return node if node < self.key_count else NONE

    def older(self, key: int) -> int:
        node = as_int(self.links[2 * key])
        return node if node < self.key_count else NONE

    def oldest(self, number: int = 0) -> int:
        """The oldest key, pinned or not, or NONE."""
        return self.newer(self.key_count + number)

    def newest(self, number: int = 0) -> int:
        return self.older(self.key_count + number)

    def victim(self, cache: Cache, number: int = 0) -> int:
        """The oldest key that is not pinned, or NONE."""
        key = self.oldest(number)
        if key == NONE or not cache.is_pinned(key):
            return key
        passed = key
        if self.skipped[2 * number + 1] == cache.pin_epoch():
            passed = as_int(self.skipped[2 * number])
        key = self.newer(passed)
        while key != NONE and cache.is_pinned(key):
            passed = key
            key = self.newer(key)
        self.skipped[2 * number] = passed
        self.skipped[2 * number + 1] = cache.pin_epoch()
        return key

    def pop(self, cache: Cache) -> int:
        """Remove and return the oldest key that is not pinned, or NONE."""
        key = self.victim(cache)
        if key != NONE:
            self.remove(key)
        return key


@struct
class Queues(NamedTuple):
    """Up to 255 numbered queues that know their members and total sizes. A key is in at most one."""

    rings: Queue
    #: 0, or 1 + the number of the key's queue.
    homes: Array
    totals: Array
    #: Sizes as they were on entry, since the cache may meet a remembered key again with another.
    sizes: Sizes

    @classmethod
    def empty(cls, key_count: int, count: int, sizes: Sizes) -> "Queues":
        if not 1 <= count <= 255:
            raise ValueError(f"there can be 1 to 255 queues, not {count}")
        return cls(Queue.empty(key_count, count), np.zeros(key_count, np.uint8), np.zeros(count, np.int64), sizes)

    def expect(self, key: int) -> None:
        self.rings.expect(key)
        load_early(self.homes, key)

    def home(self, key: int) -> int:
        """The number of the key's queue, or NONE."""
        return as_int(self.homes[key]) - 1

    def total(self, number: int) -> int:
        return as_int(self.totals[number])

    def push(self, cache: Cache, key: int, number: int) -> None:
        """Make `key` the newest of a queue, taking it from wherever it was."""
        self.remove(key)
        self.rings.push(key, number)
        self.homes[key] = number + 1
        self.sizes.store(key, cache.size(key))
        self.totals[number] += cache.size(key)

    def remove(self, key: int) -> None:
        """Take `key` out of its queue, if it is in one."""
        home = self.home(key)
        if home != NONE:
            self.rings.remove(key, home)
            self.homes[key] = 0
            self.totals[home] -= self.sizes.of(key)

    def oldest(self, number: int) -> int:
        return self.rings.oldest(number)

    def victim(self, cache: Cache, number: int) -> int:
        return self.rings.victim(cache, number)

    def pop(self, cache: Cache, first: int = 0, last: int = 254) -> int:
        """Remove and return the oldest unpinned key of the first queue from `first` to `last` that has one."""
        for number in range(first, min(last + 1, len(self.totals))):
            key = self.rings.victim(cache, number)
            if key != NONE:
                self.remove(key)
                return key
        return NONE

    def trim(self, number: int, limit: int) -> None:
        """Forget the oldest keys of a queue until its total is within `limit`. For queues of absent keys."""
        while self.totals[number] > max(limit, 0):
            self.remove(self.oldest(number))

    def spill(self, cache: Cache, number: int, limit: int, into: int) -> None:
        """Move the oldest keys of a queue into another until its total is within `limit`."""
        while self.totals[number] > limit:
            self.push(cache, self.oldest(number), into)
