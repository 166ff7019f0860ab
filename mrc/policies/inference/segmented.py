from typing import NamedTuple, Self

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import Amount, Cache, Queues, Setup, Share, policy
from mrc.policies.cache import fact

_COLD, _MIDDLE, _HOT = range(3)


@policy(needs_times=True)
class Segmented(NamedTuple):
    """Hot, middle and cold LRU segments, with a minimum residency for live conversations.

    A first turn enters cold and a later turn enters the middle; each hit moves an entry up one. A segment's overflow
    moves down, but nothing leaves the middle within `residency_s` of its last use. The victim is the least recently
    used entry of the coldest segment that has one.
    """

    entries: Queues
    last_use_us: Array
    turns: Array
    hot_limit: int
    middle_limit: int
    residency_us: int

    @classmethod
    def create(cls, setup: Setup, hot: Share = 0.2, middle: Share = 0.3, residency_s: Amount = 120) -> Self:
        if hot + middle > 1:
            raise MrcError("hot and middle add up to more than 1")
        limits = setup.share(hot), setup.share(middle), round(residency_s * 1e6)
        return cls(setup.queues(3), setup.per_key(), setup.turns(), *limits)

    def begin(self, cache: Cache) -> None:
        self.entries.spill(cache, _HOT, self.hot_limit, _MIDDLE)
        while self.entries.total(_MIDDLE) > self.middle_limit:
            oldest = self.entries.oldest(_MIDDLE)
            if cache.now_us() - self.last_use_us[oldest] < self.residency_us:
                break
            self.entries.push(cache, oldest, _COLD)

    def hit(self, cache: Cache, key: int) -> None:
        self.last_use_us[key] = cache.now_us()
        self.entries.push(cache, key, min(self.entries.home(key) + 1, _HOT))

    def insert(self, cache: Cache, key: int) -> None:
        self.last_use_us[key] = cache.now_us()
        self.entries.push(cache, key, _MIDDLE if fact(self.turns, cache.row()) > 0 else _COLD)
