from typing import Literal, NamedTuple, cast

import numpy as np

from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Policy, Queues, Setup, policy
from mrc.policies.inference.hazard.guard import LruGuard
from mrc.policies.inference.hazard.life_table import LifeTable, bucket_of
from mrc.policies.inference.hazard.prefixes import VllmHazard, turn_endings
from mrc.policies.workload import PrefixWorkload

# Where the number of uses steps up a level.
_USES = (2, 3, 8)
_GAP_LEVELS, _SIZE_LEVELS = 16, 3
_CLASSES_PER_SIZE = (len(_USES) + 1) * _GAP_LEVELS

_SEEN, _UNTIL_FIT = range(2)
_KEPT_PER_FIT = 0.98
_LEAST_USES_PER_FIT, _KEYS_PER_USE = 256, 16
_HISTORY = record(i8="time", f4="weight worth", u1="uses kind")


def _feature_levels(in_bytes: bool) -> Array:
    """By feature and class, with -1 where a feature does not apply."""
    size, uses, gap = np.indices((_SIZE_LEVELS if in_bytes else 1, len(_USES) + 1, _GAP_LEVELS)).reshape(3, -1)
    return np.array(
        [np.minimum(uses, 1), uses, gap, size if in_bytes else np.full(len(uses), -1), np.arange(len(uses))]
    )


@policy(sees_ends=True)
class Hazard(NamedTuple):
    """Learn the chance of reuse by age, and evict what promises the fewest hits per byte-second.

    Conversations pause, so that chance first rises with age and then falls, which LRU cannot express. A request's
    chances follow from its turn, its new tokens, the pause before it, its reply's length and, where logged, whether
    it follows a tool result and whether its reply stopped for a tool call. Those of objects and shared prefixes follow
    from their uses and last gap. Evicted keys are followed too. The promise is the best ratio of hits to holding time
    over all horizons, as in LHD (Beckmann et al., NSDI 2018); `value=dollars` weighs it by the cost of a miss. Only
    blocks without children go, and each class of objects offers its oldest and its youngest. Ties evict the older. It
    evicts as LRU while a shadow LRU cache has been hitting more, or holds more that this one has dropped than its lead
    so far would pay for.
    """

    by_class: Queues
    guard: LruGuard
    table: LifeTable
    history: Array
    seen_keys: Array
    state: Array
    weighs_cost: bool
    typical_size: int
    size_levels: int

    @classmethod
    def create(cls, setup: Setup, value: Literal["hits", "dollars"] = "hits") -> Policy:
        if isinstance(setup.workload, PrefixWorkload):
            endings = turn_endings(setup, after_tool_result=True, stops_for_tool=True)
            return cast(Policy, VllmHazard.knowing(setup, endings, weighs_cost=value == "dollars"))
        levels = _feature_levels(setup.in_bytes)
        by_class = setup.queues(levels.shape[1])
        hazard = cls(
            by_class=by_class,
            # An object that only LRU holds is staked as a sure miss, which bounds the loss.
            guard=LruGuard.empty(setup, by_class, risk=1.0, slack=0.02),
            table=LifeTable.empty(levels),
            history=setup.per_key(_HISTORY),
            seen_keys=setup.per_key(np.int32),
            state=np.array([0, _LEAST_USES_PER_FIT]),
            weighs_cost=value == "dollars",
            typical_size=setup.typical_size,
            size_levels=_SIZE_LEVELS if setup.in_bytes else 1,
        )
        return cast(Policy, hazard)

    def begin(self, cache: Cache) -> None:
        self.guard.compare(cache, cache.step_length())
        if self.state[_UNTIL_FIT] <= 0:
            self._fit(cache)

    def hit(self, cache: Cache, key: int) -> None:
        self.insert(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self._least_promising(cache)
        if victim != NONE:
            self.guard.evict(victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        """Time is counted in rows, since the logged times of objects are often coarse."""
        past, gap_bucket = self.history[key], 0
        if past["uses"] == 0:
            self.seen_keys[self.state[_SEEN]] = key
            self.state[_SEEN] += 1
        else:
            gap_bucket = bucket_of(cache.accesses() - past["time"])
            self.table.reuses[past["kind"], gap_bucket] += past["weight"]
        past["uses"] = min(past["uses"] + 1, _USES[-1])
        past["time"], past["weight"] = cache.accesses(), 1.0
        past["worth"] = (cache.cost(key) if self.weighs_cost else 1.0) / max(cache.size(key), 1)
        past["kind"] = self._class_of(cache.size(key), past["uses"], gap_bucket)
        self.guard.use(cache, key, as_int(past["kind"]))
        self.state[_UNTIL_FIT] -= 1

    def remove(self, cache: Cache, key: int) -> None:
        self.guard.remove(key)

    def _class_of(self, size: int, uses: int, gap_bucket: int) -> int:
        size_level = min(
            as_int(size * 3 >= self.typical_size) + as_int(size > self.typical_size * 3), self.size_levels - 1
        )
        uses_level = 0
        for least in _USES:
            uses_level += uses >= least
        return size_level * _CLASSES_PER_SIZE + uses_level * _GAP_LEVELS + min(gap_bucket // 4, _GAP_LEVELS - 1)

    def _fit(self, cache: Cache) -> None:
        for index in range(self.state[_SEEN]):
            past = self.history[self.seen_keys[index]]
            self.table.add_open_wait(as_int(past["kind"]), cache.accesses() - past["time"], past["weight"])
            past["weight"] *= _KEPT_PER_FIT
        self.table.fit(_KEPT_PER_FIT)
        self.state[_UNTIL_FIT] = max(_LEAST_USES_PER_FIT, self.state[_SEEN] // _KEYS_PER_USE)

    def _least_promising(self, cache: Cache) -> int:
        victim, lowest = NONE, (np.inf, 0)
        for kind in range(len(self.by_class.totals)):
            oldest = self.by_class.victim(cache, kind)
            if oldest == NONE:
                continue
            youngest = self.by_class.rings.newest(kind)
            while cache.is_pinned(youngest):
                youngest = self.by_class.rings.older(youngest)
            for candidate in (oldest, youngest):
                past = self.history[candidate]
                promise = self.table.promise(kind, cache.accesses() - past["time"]) * past["worth"]
                rank = 0.0 if self.guard.follows_lru() else promise, past["time"]
                if rank < lowest:
                    victim, lowest = candidate, rank
        return victim
