"""`hazard` by full scans."""

import bisect
import itertools
import math

import numpy as np

from tests.naive.policies.base import Twin
from tests.naive.policies.inference import mean_cost
from tests.naive.policies.parts import LeafFirst

BUCKETS = 88
STARTS = sorted({0, 1} | {step << doublings for doublings in range(BUCKETS // 2) for step in (2, 3)})[: BUCKETS + 1]


def bucket(age):
    return bisect.bisect_right(STARTS, age) - 1


def feature_levels(is_prefix, in_bytes):
    """By feature and class, a name for the level, or -1 where the feature does not apply."""
    classes = [
        (min(uses, 1), uses, gap, size if in_bytes else -1, (size * 4 + uses) * 16 + gap)
        for size, uses, gap in itertools.product(range(3 if in_bytes else 1), range(4), range(16))
    ]
    for turn, new, reply, pause in itertools.product(range(4 * is_prefix), range(4), range(3), range(3)):
        classes.append((1000, 1000 + turn, 1000 + 2 * new + (turn > 0), 1000 + reply, 1000 + pause if turn else -1))
    return np.array(classes).T


def fitted_chances(levels, reuses, open_waits):
    """`reuses` is by class and bucket, and `open_waits` are (class, age, weight)."""
    reached = reuses[:, ::-1].cumsum(axis=1)[:, ::-1]
    for kind, age, weight in open_waits:
        reached[kind] += weight * np.clip((age - np.array(STARTS[:-1])) / np.diff(STARTS), 0, 1)
    used = np.flatnonzero(reuses.any(axis=0))
    chances = np.zeros_like(reuses)
    if len(used):
        chances[:, used[0] : used[-1] + 1] = 1
    distance = abs(np.subtract.outer(range(BUCKETS), range(BUCKETS)))
    smoothing = 0.6**distance * (distance <= 3)
    for feature, of_class in enumerate(levels):
        for level in set(of_class) - {-1}:
            seen, expected = reuses[of_class == level].sum(axis=0), (reached * chances)[of_class == level].sum(axis=0)
            overall = (seen.sum() + 10) / (expected.sum() + 10)
            smooth = (smoothing @ seen + 40 * overall) / (smoothing @ expected + 40)
            chances[of_class == level] *= smooth if feature else seen / (expected + 1)
    return chances


def promise(chances, age):
    chances = np.minimum(chances[bucket(age) :], 0.98)
    unused = np.cumprod([1, *(1 - chances[:-1])])
    return max(np.cumsum(unused * chances) / np.cumsum(unused * (1 - chances / 2) * np.diff(STARTS)[bucket(age) :]))


def create(cache, capacity, **parameters):
    hazard = Hazard(cache, capacity, **parameters)
    return LeafFirst(cache, capacity, hazard) if cache.is_prefix else hazard


class Hazard(Twin):
    def start(self, value="hits"):
        self.in_bytes = any(use.size != 1 for step in self.cache.steps for use in step.uses)
        self.levels = feature_levels(self.cache.is_prefix, self.in_bytes)
        self.reuses, self.chances = np.zeros((2, self.levels.shape[1], BUCKETS))
        self.value, self.past, self.shadow = value, {}, Twin(self.cache, 0)
        self.lead, self.credit, self.follows_lru, self.until_fit, self.rest_of_run = 0.0, 0.0, False, 256, None

    @property
    def now(self):
        return self.cache.now_us + self.cache.index if self.cache.is_prefix else self.cache.row["index"]

    def begin(self):
        cache = self.cache
        self.shadow.trim(0, self.capacity)
        in_lru, entries = self.shadow.queues[0], self.capacity / cache.typical_size
        gained = sum((use.key in cache.resident) - (use.key in in_lru) for use in cache.uses)
        self.lead = (self.lead + gained) * max(0.0, 1 - len(cache.uses) / (20 * entries))
        self.credit += gained + 0.004 * len(cache.uses)
        stake = sum(self.home(key) is None for key in in_lru) * (0.25 if cache.is_prefix else 1)
        self.follows_lru = self.lead < -0.02 * entries or stake > self.credit
        if self.until_fit <= 0:
            waits = [(past["kind"], self.now - past["time"], past["weight"]) for past in self.past.values()]
            self.chances = fitted_chances(self.levels, self.reuses, waits)
            self.reuses *= 0.98
            for past in self.past.values():
                past["weight"] = float(np.float32(past["weight"] * 0.98))
            self.until_fit = max(256, len(self.past) // 16)

    def insert(self, key):
        cache, row = self.cache, self.cache.row
        before = self.past.get(key)
        gap = bucket(self.now - before["time"]) if before else 0
        if before:
            self.reuses[before["kind"], gap] += before["weight"]
        uses, users = (before["uses"] + 1, before["users"]) if before else (1, set())
        users.add(row["conversation"])
        if cache.is_prefix and len(users) == 1:
            steps = {
                "turn": [1, 2, 4],
                "new_tokens": [1024, 4096, 16384],
                "output_tokens": [32, 256],
                "pause_s": [45, 180],
            }
            levels = [bisect.bisect_right(edges, row[name]) for name, edges in steps.items()]
            kind = 64 + int(np.ravel_multi_index(levels, (4, 4, 3, 3)))
        else:
            size = (cache.size(key) * 3 >= cache.typical_size) + (cache.size(key) > cache.typical_size * 3)
            gap_level = min(max(gap // 4 - 4 * cache.is_prefix, 0), 15)
            kind = 64 * size * self.in_bytes + 16 * bisect.bisect_right([2, 3, 8], uses) + gap_level
        weight = max(len(cache.uses), 1) ** -0.5 if cache.is_prefix else 1.0
        worth = (mean_cost(cache, key) if self.value == "dollars" else 1.0) / max(cache.size(key), 1)
        self.past[key] = {"time": self.now, "kind": kind, "uses": uses, "users": users}
        self.past[key] |= {"weight": float(np.float32(weight)), "worth": float(np.float32(worth))}
        self.push(key, kind)
        self.shadow.push(key)
        self.until_fit -= 1

    hit = insert

    def rank(self, key):
        past = self.past[key]
        promised = promise(self.chances[past["kind"]], self.now - past["time"]) * past["worth"]
        return 0 if self.follows_lru else promised, past["time"]

    def evict(self, key):
        victim, run_time = self.rest_of_run or (None, math.nan)
        if self.home(victim) is None or victim in self.cache.pinned or self.past[victim]["time"] != run_time:
            free = [[key for key in self.queues[kind] if key not in self.cache.pinned] for kind in sorted(self.queues)]
            victim = min((key for keys in free for key in keys[:1] + keys[-1:]), key=self.rank, default=None)
            if victim is None:
                return None
            for deeper in reversed(self.queues[self.home(victim)][: self.queues[self.home(victim)].index(victim)]):
                if self.past[deeper]["time"] != self.past[victim]["time"] or deeper in self.cache.pinned:
                    break
                victim = deeper
        queue = [*self.queues[self.home(victim)], None]
        self.rest_of_run = queue[queue.index(victim) + 1], self.past[victim]["time"]
        Twin.remove(self, victim)
        return victim

    def remove(self, key):
        super().remove(key)
        self.shadow.remove(key)
