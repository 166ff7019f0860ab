from typing import NamedTuple, Self

from mrc.policies import Cache, Setup, policy
from mrc.policies.structures.array_queue import ArrayQueue


@policy
class Fifo(NamedTuple):
    """Evict the entry that came in first.

    A pinned entry is passed over and keeps its place. There are no ties.
    """

    entries: ArrayQueue

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(ArrayQueue.empty(setup.key_count))

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(key)
