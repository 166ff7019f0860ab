from typing import NamedTuple, Self

from mrc.policies.cache import Cache
from mrc.policies.contract import policy
from mrc.policies.setup import Setup
from mrc.policies.structures.queues import Queue


@policy
class Fifo(NamedTuple):
    """Evict the entry that came in first.

    A pinned entry is passed over and keeps its place. There are no ties.
    """

    order: Queue

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queue())

    def expect(self, cache: Cache, key: int) -> None:
        self.order.expect(key)

    def evict(self, cache: Cache, key: int) -> int:
        return self.order.pop(cache)

    def insert(self, cache: Cache, key: int) -> None:
        self.order.push(key)

    def remove(self, cache: Cache, key: int) -> None:
        self.order.remove(key)
