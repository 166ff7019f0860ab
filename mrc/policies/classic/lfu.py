from typing import NamedTuple, Self

from mrc.policies.cache import Cache
from mrc.policies.contract import policy
from mrc.policies.setup import Setup
from mrc.policies.structures.heap import Heap


@policy
class Lfu(NamedTuple):
    """Evict the entry with the fewest uses since it came in.

    The count is lost on eviction. Ties evict the least recently used.
    """

    by_uses: Heap

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.heap())

    def expect(self, cache: Cache, key: int) -> None:
        self.by_uses.expect(key)

    def hit(self, cache: Cache, key: int) -> None:
        self.by_uses.put(key, self.by_uses.score(key) + 1)

    def evict(self, cache: Cache, key: int) -> int:
        return self.by_uses.pop(cache)

    def insert(self, cache: Cache, key: int) -> None:
        self.by_uses.put(key, 1.0)

    def remove(self, cache: Cache, key: int) -> None:
        self.by_uses.remove(key)
