from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Queue, Setup, policy
from mrc.policies.token_loop import places


@policy(kinds=("object",))
class LeastStale(NamedTuple):
    """Evict the expert that its layer has passed over most often since its last use.

    Source: SpecMD (arXiv 2602.03921). Layers run in a cycle, so LRU drops what the next layer is about to need. Here an
    expert is not stale until its layer has run without it. Ties evict from the layer that ran last, and within a layer
    the least recently used.
    """

    #: A ring for each layer.
    order: Queue
    #: Per key.
    layers: Array
    used_rounds: Array
    #: Per layer, the round in which it last ran.
    clocks: Array
    #: Per row.
    rounds: Array

    @classmethod
    def create(cls, setup: Setup) -> Self:
        layers = places.groups(setup, "layer")
        clocks = np.zeros(layers.max() + 1, np.int64)
        return cls(Queue.empty(setup.key_count, len(clocks)), layers, setup.per_key(), clocks, places.rounds(setup))

    def hit(self, cache: Cache, key: int) -> None:
        self.admit(cache, key)
        self.remove(cache, key)
        self.insert(cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        layer = self.layers[key]
        if not cache.is_prefetching():
            self.clocks[layer] = max(self.clocks[layer], self.rounds[cache.row()])
        return True

    def evict(self, cache: Cache, key: int) -> int:
        victim, most_passed, latest = NONE, -1, -1
        for layer in range(len(self.clocks)):
            oldest, clock = self.order.victim(cache, layer), as_int(self.clocks[layer])
            if oldest != NONE:
                passed = clock - as_int(self.used_rounds[oldest])
                if passed > most_passed or (passed == most_passed and clock >= latest):
                    victim, most_passed, latest = oldest, passed, clock
        if victim != NONE:
            self.remove(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.used_rounds[key] = self.clocks[self.layers[key]]
        self.order.push(key, as_int(self.layers[key]))

    def remove(self, cache: Cache, key: int) -> None:
        self.order.remove(key, as_int(self.layers[key]))
