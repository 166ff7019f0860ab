from typing import Literal, NamedTuple, cast

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Policy, Queues, Setup, policy
from mrc.policies.inference.life_table import LifeTable, bucket_of
from mrc.policies.parts.leaf_first import LeafFirst
from mrc.policies.workload import PrefixWorkload

# Where each feature steps up a level.
_TURNS = [1, 2, 4]
_NEW_TOKENS = [1024, 4096, 16384]
_REPLY_TOKENS = [32, 256]
_PAUSES_S = [45, 180]
_USES = (2, 3, 8)
_GAP_LEVELS, _SIZE_LEVELS = 16, 3
_REQUEST_SHAPE = tuple(len(steps) + 1 for steps in (_TURNS, _NEW_TOKENS, _REPLY_TOKENS, _PAUSES_S))
_KEY_CLASSES = (len(_USES) + 1) * _GAP_LEVELS

_SEEN, _UNTIL_FIT, _NEXT_IN_RUN, _RUN_TIME, _AT_RISK, _FOLLOWS_LRU = range(6)
_RECENT_LEAD, _CREDIT = range(2)
_KEPT_PER_FIT = 0.98
# In capacities: the uses over which the lead on LRU is remembered, and the deficit at which it is given up.
_LEAD_MEMORY, _SLACK = 20, 0.02
# The share of uses that may be staked beyond the lead. An object that only LRU holds is staked as a sure miss, which
# bounds the loss. Most blocks never come back, and staking them in full would forgo a third of the gain.
_ALLOWED_LOSS, _BLOCK_RISK = 0.004, 0.25
_LEAST_USES_PER_FIT, _KEYS_PER_USE = 256, 16
_HISTORY = np.dtype(
    [("time", "i8"), ("weight", "f4"), ("worth", "f4"), ("conversation", "i4"), ("uses", "u1"), ("kind", "u1")],
    align=True,
)


def _request_classes(workload: PrefixWorkload) -> Array:
    lineage, blocks = workload.lineage, workload.steps
    time_us = np.zeros(len(blocks)) if workload.time_us is None else workload.time_us
    features = (
        np.digitize(lineage.turns, _TURNS),
        np.digitize(blocks.input_tokens - lineage.known_blocks * blocks.block_tokens, _NEW_TOKENS),
        np.digitize(workload.trace.numbers("output_tokens", np.int64), _REPLY_TOKENS),
        np.digitize((time_us - time_us[lineage.previous]) * (lineage.previous >= 0) / 1e6, _PAUSES_S),
    )
    return np.asarray(_KEY_CLASSES + np.ravel_multi_index(features, _REQUEST_SHAPE))


def _feature_levels(is_prefix: bool, in_bytes: bool) -> Array:
    """By feature and class, with -1 where a feature does not apply. Key classes come first."""
    size, uses, gap = np.indices((_SIZE_LEVELS if in_bytes else 1, len(_USES) + 1, _GAP_LEVELS)).reshape(3, -1)
    absent = np.full(len(uses), -1)
    by_key = np.array([np.minimum(uses, 1), uses, gap, size if in_bytes else absent, np.arange(len(uses))])
    if not is_prefix:
        return by_key
    turn, new, reply, pause = np.indices(_REQUEST_SHAPE).reshape(4, -1)
    is_later = np.minimum(turn, 1)
    by_request = np.array([0 * turn, turn, new * 2 + is_later, reply, np.where(is_later, pause, -1)])
    return np.hstack([by_key, np.where(by_request < 0, -1, by_request + by_key.max(axis=1, keepdims=True) + 1)])


@policy
class Hazard(NamedTuple):
    """Learn each class's chance of reuse by age, and evict what promises the fewest hits per byte-second.

    Conversations pause, so that chance first rises with age and then falls, which LRU cannot express. A request's
    class is its turn, the size of its new suffix, its reply's length and the pause before it. Objects, and blocks that
    conversations share, are classed by their number of uses and last gap. Evicted keys are followed too. The promise
    is the best ratio of hits to holding time over all horizons, as in LHD (Beckmann et al., NSDI 2018); `value=dollars`
    weighs it by the cost of a miss. Each class offers its oldest and its youngest run, and only blocks without
    children go. Ties evict the older. It evicts as LRU while a shadow LRU cache has been hitting more, or holds more
    that this one has dropped than its lead so far would pay for.
    """

    by_class: Queues
    table: LifeTable
    history: Array
    seen_keys: Array
    shadow: Queues
    lead_over_lru: Array
    state: Array
    request_classes: Array
    is_prefix: bool
    weighs_cost: bool
    capacity: int
    typical_size: int
    size_levels: int

    @classmethod
    def create(cls, setup: Setup, value: Literal["hits", "dollars"] = "hits") -> Policy:
        is_prefix = isinstance(setup.workload, PrefixWorkload)
        levels = _feature_levels(is_prefix, setup.in_bytes)
        hazard = cls(
            by_class=setup.queues(levels.shape[1]),
            table=LifeTable.empty(levels),
            history=setup.per_key(_HISTORY),
            seen_keys=setup.per_key(np.int32),
            shadow=setup.queues(1),
            lead_over_lru=np.zeros(2),
            state=np.array([0, _LEAST_USES_PER_FIT, NONE, 0, 0, 0]),
            request_classes=_request_classes(setup.requests) if is_prefix else np.zeros(1, np.int64),
            is_prefix=is_prefix,
            weighs_cost=value == "dollars",
            capacity=setup.capacity,
            typical_size=setup.typical_size,
            size_levels=_SIZE_LEVELS if setup.in_bytes else 1,
        )
        return cast(Policy, LeafFirst.create(setup, cast(Policy, hazard)) if is_prefix else hazard)

    def begin(self, cache: Cache) -> None:
        self._compare_with_lru(cache)
        if self.state[_UNTIL_FIT] <= 0:
            self._fit(cache)

    def hit(self, cache: Cache, key: int) -> None:
        self.insert(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = as_int(self.state[_NEXT_IN_RUN])
        is_same_run = victim != NONE and self.history[victim]["time"] == self.state[_RUN_TIME]
        if not (is_same_run and self.by_class.home(victim) != NONE and not cache.is_pinned(victim)):
            victim = self._least_promising(cache)
        if victim != NONE:
            self.state[_NEXT_IN_RUN] = self.by_class.rings.newer(victim)
            self.state[_RUN_TIME] = self.history[victim]["time"]
            self.by_class.remove(victim)
            self.state[_AT_RISK] += self._is_at_risk(victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        past, now = self.history[key], self._now(cache)
        gap_bucket = bucket_of(now - past["time"])
        if past["uses"] == 0:
            self.seen_keys[self.state[_SEEN]] = key
            self.state[_SEEN] += 1
            past["conversation"] = cache.conversation()
            gap_bucket = 0
        else:
            self.table.reuses[past["kind"], gap_bucket] += past["weight"]
        if past["conversation"] != cache.conversation():
            past["conversation"] = NONE
        past["uses"] = min(past["uses"] + 1, _USES[-1])
        past["time"] = now
        # The blocks of a request return or not together, so they count for less than as many objects.
        past["weight"] = max(cache.step_length(), 1) ** -0.5 if self.is_prefix else 1.0
        past["worth"] = self._cost(cache, key) / max(cache.size(key), 1)
        if self.is_prefix and past["conversation"] != NONE:
            past["kind"] = self.request_classes[cache.row()]
        else:
            past["kind"] = self._key_class(cache.size(key), past["uses"], gap_bucket)
        self.state[_AT_RISK] -= self._is_at_risk(key)
        self.by_class.push(cache, key, as_int(past["kind"]))
        self.shadow.push(cache, key, 0)
        self.state[_UNTIL_FIT] -= 1

    def remove(self, cache: Cache, key: int) -> None:
        self.by_class.remove(key)
        self.shadow.remove(key)

    def _is_at_risk(self, key: int) -> bool:
        """Whether only LRU would hit it."""
        return self.shadow.home(key) != NONE and self.by_class.home(key) == NONE

    def _compare_with_lru(self, cache: Cache) -> None:
        while self.shadow.total(0) > self.capacity:
            self.state[_AT_RISK] -= self._is_at_risk(self.shadow.oldest(0))
            self.shadow.remove(self.shadow.oldest(0))
        leads, length, gained = self.lead_over_lru, cache.step_length(), 0
        for position in range(length):
            key = cache.step_key(position)
            gained += as_int(cache.holds(key)) - as_int(self.shadow.home(key) != NONE)
        entries = self.capacity / self.typical_size
        leads[_RECENT_LEAD] = (leads[_RECENT_LEAD] + gained) * max(0.0, 1 - length / (_LEAD_MEMORY * entries))
        leads[_CREDIT] += gained + _ALLOWED_LOSS * length
        is_behind = leads[_RECENT_LEAD] < -_SLACK * entries
        stake = self.state[_AT_RISK] * (_BLOCK_RISK if self.is_prefix else 1.0)
        self.state[_FOLLOWS_LRU] = is_behind or stake > leads[_CREDIT]

    def _now(self, cache: Cache) -> int:
        """Rows for objects, whose logged times are often coarse. For requests, microseconds made distinct."""
        return cache.now_us() + cache.step() if self.is_prefix else cache.accesses()

    def _cost(self, cache: Cache, key: int) -> float:
        if not self.weighs_cost:
            return 1.0
        return cache.cost(cache.step_key(cache.step_length() // 2) if self.is_prefix and cache.step_length() else key)

    def _key_class(self, size: int, uses: int, gap_bucket: int) -> int:
        size_level = min(
            as_int(size * 3 >= self.typical_size) + as_int(size > self.typical_size * 3), self.size_levels - 1
        )
        uses_level = 0
        for least in _USES:
            uses_level += uses >= least
        gap_level = min(max(gap_bucket // 4 - (4 if self.is_prefix else 0), 0), _GAP_LEVELS - 1)
        return size_level * _KEY_CLASSES + uses_level * _GAP_LEVELS + gap_level

    def _fit(self, cache: Cache) -> None:
        for index in range(self.state[_SEEN]):
            past = self.history[self.seen_keys[index]]
            self.table.add_open_wait(as_int(past["kind"]), self._now(cache) - past["time"], past["weight"])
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
                promise = self.table.promise(kind, self._now(cache) - past["time"]) * past["worth"]
                rank = 0.0 if self.state[_FOLLOWS_LRU] else promise, past["time"]
                if rank < lowest:
                    victim, lowest = candidate, rank
        while victim != NONE:
            deeper = self.by_class.rings.older(victim)
            if deeper == NONE or self.history[deeper]["time"] != lowest[1] or cache.is_pinned(deeper):
                break
            victim = deeper
        return victim
