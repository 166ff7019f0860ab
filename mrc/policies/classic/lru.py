from typing import NamedTuple, Self

from mrc.policies.cache import Cache
from mrc.policies.contract import policy
from mrc.policies.setup import Setup
from mrc.policies.structures.queues import Queue


@policy
class Lru(NamedTuple):
    """Evict the least recently used entry.

    Source: Mattson et al., 1970. Within a request the deepest block counts as used first, so tails go before heads.
    """

    order: Queue

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queue())

    def expect(self, cache: Cache, key: int) -> None:
        self.order.expect(key)

    def hit(self, cache: Cache, key: int) -> None:
        self.order.renew(key)

    def evict(self, cache: Cache, key: int) -> int:
        return self.order.pop(cache)

    def insert(self, cache: Cache, key: int) -> None:
        self.order.push(key)

    def remove(self, cache: Cache, key: int) -> None:
        self.order.remove(key)
