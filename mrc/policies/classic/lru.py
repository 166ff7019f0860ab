from typing import NamedTuple, Self

from mrc.policies import Cache, Queue, Setup, policy


@policy
class Lru(NamedTuple):
    """Evict the least recently used entry.

    Source: Mattson et al., 1970. Within a request the deepest block counts as used first, so tails go before heads.
    """

    entries: Queue

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queue())

    def hit(self, cache: Cache, key: int) -> None:
        self.entries.renew(key)

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(key)
