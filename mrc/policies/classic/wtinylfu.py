from typing import NamedTuple, Self

from mrc.policies import NONE, Cache, Queues, Setup, Share, policy
from mrc.policies.structures.sketch import Sketch

_PROBATION, _PROTECTED, _WINDOW = range(3)
_PROTECTED_SHARE = 0.8
_HALVING_PERIOD = 32


@policy
class WindowTinyLfu(NamedTuple):
    """Entries leave a small LRU window for the main SLRU only if they are used more often than its victim.

    Source: Einziger et al., 2017, counted as in libCacheSim: a miss, a hit in main and leaving the window each add
    one, and counts are halved after 32 times main's capacity of hits there. Ties favour the incumbent.
    """

    entries: Queues
    sketch: Sketch
    main_limit: int
    protected_limit: int

    @classmethod
    def create(cls, setup: Setup, window: Share = 0.01) -> Self:
        main_limit = setup.capacity - max(1, setup.share(window))
        entries = max(1, main_limit // setup.typical_size)
        sketch = Sketch.for_entries(entries, _HALVING_PERIOD, setup.seed)
        return cls(setup.queues(3), sketch, main_limit, int(main_limit * _PROTECTED_SHARE))

    def expect(self, cache: Cache, key: int) -> None:
        self.entries.expect(key)
        self.sketch.expect(cache.identity(key))

    def hit(self, cache: Cache, key: int) -> None:
        if self.entries.home(key) == _WINDOW:
            self.entries.push(cache, key, _WINDOW)
            return
        self.entries.push(cache, key, _PROTECTED)
        self.entries.spill(cache, _PROTECTED, self.protected_limit, _PROBATION)
        self.sketch.add(cache.identity(key))
        self.sketch.age()

    def evict(self, cache: Cache, key: int) -> int:
        queues = self.entries
        while queues.victim(cache, _WINDOW) != NONE:
            candidate = queues.pop(cache, _WINDOW, _WINDOW)
            uses = self.sketch.estimate(cache.identity(candidate))
            self.sketch.add(cache.identity(candidate))
            if queues.total(_PROBATION) + queues.total(_PROTECTED) + cache.size(candidate) <= self.main_limit:
                is_full = queues.total(_PROBATION) >= self.main_limit - self.protected_limit
                has_room = queues.total(_PROTECTED) + cache.size(candidate) <= self.protected_limit
                queues.push(cache, candidate, _PROTECTED if is_full and has_room else _PROBATION)
                continue
            incumbent = queues.victim(cache, _PROBATION)
            if incumbent == NONE:
                incumbent = queues.victim(cache, _PROTECTED)
            if incumbent == NONE or uses <= self.sketch.estimate(cache.identity(incumbent)):
                return candidate
            queues.remove(incumbent)
            queues.push(cache, candidate, _PROBATION)
            return incumbent
        return queues.pop(cache, _PROBATION, _PROTECTED)

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(cache, key, _WINDOW)
        self.sketch.add(cache.identity(key))
