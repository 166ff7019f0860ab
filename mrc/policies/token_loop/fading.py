"""Two policies that rank an entry by a sum of its uses, which fades with each forward pass."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Amount, Cache, Count, Heap, Queue, Setup, policy
from mrc.policies.token_loop import places

_USES, _GAINED, _STAMPS = range(3)
_LEAST_SUM = 1e-300
# A prefetched entry starts from this share of what a use adds on average.
_PREFETCH_CREDIT = 0.5


@policy(kinds=("object",))
class _Fading(NamedTuple):
    """An entry ages only when its own layer runs. Its layer's entries are ranked anew then."""

    by_rank: Heap
    #: A ring for each layer.
    members: Queue
    #: Per key. They outlive an eviction.
    sums: Array
    used_rounds: Array
    tie_breaks: Array
    layers: Array
    #: Per layer, the round in which it last ran.
    clocks: Array
    #: Per row. `gains` may have one element for all.
    rounds: Array
    gains: Array
    totals: Array
    #: What a round takes off the logarithm of a sum.
    fading: float
    #: 1 to divide a sum by the entry's age and by its size, else 0.
    divides: float
    #: What each round of waiting for the entry's layer takes off the logarithm.
    wait: float

    @classmethod
    def create(cls, setup: Setup, *, gains: Array, fading: float, divides: float, wait: float) -> "_Fading":
        layers = places.groups(setup, "layer")
        count = int(layers.max()) + 1
        per_key = setup.per_key(np.float64), setup.per_key(), setup.per_key(), layers
        per_row = places.rounds(setup), gains
        members = Queue.empty(setup.key_count, count)
        clocks = np.zeros(count, np.int64)
        return _Fading(setup.heap(), members, *per_key, clocks, *per_row, np.zeros(3), fading, divides, wait)

    def hit(self, cache: Cache, key: int) -> None:
        self._arrive(cache, key)
        self._use(cache, key)
        self._put(cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        if not cache.is_prefetching():
            self._arrive(cache, key)
            self._use(cache, key)
        return True

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.by_rank.victim(cache)
        if victim == NONE:
            return NONE
        if cache.is_prefetching() and self._rank(cache, key, self._credit(key), 0) < self.by_rank.score(victim):
            return key
        self.remove(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        if cache.is_prefetching():
            self.sums[key] = self._credit(key)
            self.used_rounds[key] = self.clocks[self.layers[key]]
            self._stamp(key)
        self.members.push(key, as_int(self.layers[key]))
        self._put(cache, key)

    def remove(self, cache: Cache, key: int) -> None:
        self.by_rank.remove(key)
        self.members.remove(key, as_int(self.layers[key]))

    def _arrive(self, cache: Cache, key: int) -> None:
        layer = as_int(self.layers[key])
        if self.rounds[cache.row()] > self.clocks[layer]:
            self.clocks[layer] = self.rounds[cache.row()]
            member = self.members.oldest(layer)
            while member != NONE:
                self._put(cache, member)
                member = self.members.newer(member)

    def _use(self, cache: Cache, key: int) -> None:
        # An entry that moves down a tier is shown again with the row of its last use.
        now = max(self.rounds[cache.row()], self.used_rounds[key])
        gain = self.gains[min(cache.row(), len(self.gains) - 1)]
        self.sums[key] = self.sums[key] * math.exp(-self.fading * (now - self.used_rounds[key])) + gain
        self.used_rounds[key] = now
        self.totals[_USES] += 1
        self.totals[_GAINED] += gain
        self._stamp(key)

    def _stamp(self, key: int) -> None:
        self.totals[_STAMPS] += 1
        self.tie_breaks[key] = -self.totals[_STAMPS]

    def _age(self, key: int) -> int:
        return as_int(self.clocks[self.layers[key]] - self.used_rounds[key])

    def _credit(self, key: int) -> float:
        least = _PREFETCH_CREDIT * self.totals[_GAINED] / max(self.totals[_USES], 1.0)
        return float(max(self.sums[key] * math.exp(-self.fading * self._age(key)), least))

    def _rank(self, cache: Cache, key: int, total: float, age: int) -> float:
        layer = self.layers[key]
        rank = math.log(max(total, _LEAST_SUM)) - self.fading * age
        rank -= self.divides * math.log((age + 1.0) * max(cache.size(key), 1))
        # The later a layer last ran, the longer until it runs again.
        return float(rank - self.wait * (self.clocks[layer] + layer / len(self.clocks)))

    def _put(self, cache: Cache, key: int) -> None:
        self.by_rank.put_ranked(key, self._rank(cache, key, self.sums[key], self._age(key)), self.tie_breaks[key])


class Lfru(_Fading):
    """Evict the expert with the fewest uses per unit of age, where age counts the passes of its own layer.

    Source: the frequency / age rule of arXiv 2608.07911. Here uses outlive an eviction and halve every `half_life`
    passes, the rank is per byte, and it falls by exp(-`wait`) for each pass until the expert's layer runs again. Ties
    evict the most recently used, whose layer is the furthest off.
    """

    @classmethod
    def create(cls, setup: Setup, half_life: Count = 24, wait: Amount = 1.0) -> _Fading:  # type: ignore[override]
        return _Fading.create(setup, gains=np.ones(1), fading=math.log(2) / half_life, divides=1.0, wait=float(wait))


class Ema(_Fading):
    """Evict the KV block with the lowest moving average of its reads, updated at each pass of its layer.

    average = `alpha` x read + (1 - `alpha`) x average, where a read is 1, or with `attention` the row's score. It
    outlives an eviction. Ties evict the most recently used, whose layer is the furthest off.
    """

    @classmethod
    def create(  # type: ignore[override]
        cls, setup: Setup, alpha: Annotated[float, Meta(gt=0, lt=1)] = 0.2, attention: bool = False
    ) -> _Fading:
        reads = np.ones(1)
        if attention:
            reads = setup.column("score", np.float64)
            if not setup.workload.trace.has("score") or not (np.isfinite(reads) & (reads >= 0)).all():
                raise MrcError("attention=true needs a score column of numbers from zero up")
        return _Fading.create(setup, gains=alpha * reads, fading=-math.log1p(-alpha), divides=0.0, wait=0.0)
