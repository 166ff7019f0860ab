from typing import NamedTuple, Self

from mrc.policies import NONE, Cache, Heap, Queue, Setup, policy


@policy
class Lfu(NamedTuple):
    """Evict the entry with the fewest uses since it came in.

    The count is lost on eviction. Ties evict the least recently used.
    """

    #: Most victims have one use. A queue keeps those in order far more cheaply than the heap.
    used_once: Queue
    by_uses: Heap

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queue(), setup.heap())

    def expect(self, cache: Cache, key: int) -> None:
        self.used_once.expect(key)
        self.by_uses.expect(key)

    def hit(self, cache: Cache, key: int) -> None:
        if self.by_uses.holds(key):
            self.by_uses.put(key, self.by_uses.score(key) + 1)
        else:
            self.used_once.remove(key)
            self.by_uses.put(key, 2.0)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.used_once.pop(cache)
        return self.by_uses.pop(cache) if victim == NONE else victim

    def insert(self, cache: Cache, key: int) -> None:
        self.used_once.push(key)

    def remove(self, cache: Cache, key: int) -> None:
        if self.by_uses.holds(key):
            self.by_uses.remove(key)
        else:
            self.used_once.remove(key)
