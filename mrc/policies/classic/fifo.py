from typing import NamedTuple, Self

from mrc.policies import Cache, Queue, Setup, policy


@policy
class Fifo(NamedTuple):
    """Evict the entry that came in first.

    A pinned entry is passed over and keeps its place. There are no ties.
    """

    entries: Queue

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queue())

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(key)
