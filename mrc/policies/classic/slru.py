from typing import Annotated, NamedTuple, Self

from msgspec import Meta

from mrc.policies import Cache, Queues, Setup, policy


@policy
class Slru(NamedTuple):
    """Equal LRU segments: a hit moves an entry up one, and overflow cascades down.

    Source: Karedla et al., 1994, with libCacheSim's four segments. A new entry goes to the lowest segment with room.
    The victim is the oldest of the lowest segment that has one. Unlike libCacheSim, the lowest segment takes whatever
    the others leave, so no object is refused for its size.
    """

    entries: Queues
    segment_count: int
    segment_limit: int

    @classmethod
    def create(cls, setup: Setup, segments: Annotated[int, Meta(ge=1, le=255)] = 4) -> Self:
        return cls(setup.queues(segments), segments, setup.capacity // segments)

    def hit(self, cache: Cache, key: int) -> None:
        number = min(self.entries.home(key) + 1, self.segment_count - 1)
        self.entries.push(cache, key, number)
        while number > 0 and self.entries.total(number) > self.segment_limit:
            self.entries.spill(cache, number, self.segment_limit, number - 1)
            number -= 1

    def insert(self, cache: Cache, key: int) -> None:
        number = 0
        while number < self.segment_count and self.entries.total(number) + cache.size(key) > self.segment_limit:
            number += 1
        self.entries.push(cache, key, number if number < self.segment_count else 0)
