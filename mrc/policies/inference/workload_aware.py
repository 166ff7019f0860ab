from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Queues, Setup, policy
from mrc.policies.cache import fact

_TURNS, _MOST_CLASSES = 6, 40
_USES, _REUSES, _SUMMED_AGE_S = range(3)


@policy(kinds=("prefix",))
class WorkloadAware(NamedTuple):
    """Fit an exponential reuse time per request class and turn, and evict the block least likely to return soon.

    Source: KVCache Cache in the Wild (Wang et al., ATC 2025). Here the fit is online and also counts reuses that
    missed. A block's chance is its kind's share of reused blocks, times the chance that a reuse falls within the next
    `horizon_s`. Each kind offers its least recently used block, which within a request is the deepest; ties evict the
    older.
    """

    entries: Queues
    #: Per kind.
    tallies: Array
    #: Per key, kept after eviction: 1 + the kind of its last use, and the time of that.
    kinds: Array
    last_use_s: Array
    turns: Array
    horizon_s: float

    @classmethod
    def create(cls, setup: Setup, horizon_s: Amount = 120) -> Self:
        kinds = _TURNS * min(len(setup.class_names), _MOST_CLASSES)
        per_key = setup.per_key(np.uint8), setup.per_key(np.float64)
        return cls(setup.queues(kinds), np.zeros((kinds, 3)), *per_key, setup.turns(), float(horizon_s))

    def hit(self, cache: Cache, key: int) -> None:
        self.insert(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim, lowest = NONE, (np.inf, 0.0)
        for kind in range(len(self.tallies)):
            candidate = self.entries.victim(cache, kind)
            if candidate != NONE:
                used_s = self.last_use_s[candidate]
                rank = self._chance(kind, cache.now_s() - used_s), used_s
                if rank < lowest:
                    victim, lowest = candidate, rank
        if victim != NONE:
            self.entries.remove(victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        if self.kinds[key] != 0:
            self.tallies[self.kinds[key] - 1, _REUSES] += 1
            self.tallies[self.kinds[key] - 1, _SUMMED_AGE_S] += cache.now_s() - self.last_use_s[key]
        kind = min(cache.row_class(), _MOST_CLASSES - 1) * _TURNS + min(fact(self.turns, cache.row()), _TURNS - 1)
        self.tallies[kind, _USES] += 1
        self.kinds[key] = kind + 1
        self.last_use_s[key] = cache.now_s()
        self.entries.push(cache, key, kind)

    def _chance(self, kind: int, age_s: float) -> float:
        # One imagined reuse after the horizon lets a kind with none yet be ranked.
        reuses = self.tallies[kind, _REUSES] + 1
        mean_s = (self.tallies[kind, _SUMMED_AGE_S] + self.horizon_s) / reuses + 1e-6
        soon = np.exp(-age_s / mean_s) - np.exp(-(age_s + self.horizon_s) / mean_s)
        return float(reuses / (self.tallies[kind, _USES] + 1) * soon)
