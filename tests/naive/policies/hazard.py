"""`hazard` on objects, by full scans."""

import bisect
import itertools

import numpy as np

from tests.naive.policies.hazard_prefixes import Guarded, Prefixes

BUCKETS = 88
STARTS = sorted({0, 1} | {step << doublings for doublings in range(BUCKETS // 2) for step in (2, 3)})[: BUCKETS + 1]


def bucket(age):
    return bisect.bisect_right(STARTS, age) - 1


def feature_levels(in_bytes):
    """By feature and class, a name for the level, or -1 where the feature does not apply."""
    classes = [
        (min(uses, 1), uses, gap, size if in_bytes else -1, (size * 4 + uses) * 16 + gap)
        for size, uses, gap in itertools.product(range(3 if in_bytes else 1), range(4), range(16))
    ]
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


def create(cache, capacity, value="hits"):
    if cache.is_prefix:
        return Prefixes(cache, capacity, value=value, hints=True, knows_stops=True)
    return Objects(cache, capacity, value=value)


class Objects(Guarded):
    def start(self, value):
        super().start()
        self.in_bytes = any(use.size != 1 for step in self.cache.steps for use in step.uses)
        self.levels = feature_levels(self.in_bytes)
        self.reuses, self.chances = np.zeros((2, self.levels.shape[1], BUCKETS))
        self.value, self.past, self.until_fit = value, {}, 256

    @property
    def now(self):
        return self.cache.row["index"]

    def begin(self):
        self.compare(self.cache.uses, risk=1, slack=0.02)
        if self.until_fit <= 0:
            waits = [(past["kind"], self.now - past["time"], past["weight"]) for past in self.past.values()]
            self.chances = fitted_chances(self.levels, self.reuses, waits)
            self.reuses *= 0.98
            for past in self.past.values():
                past["weight"] = float(np.float32(past["weight"] * 0.98))
            self.until_fit = max(256, len(self.past) // 16)

    def insert(self, key):
        cache, before = self.cache, self.past.get(key)
        gap = bucket(self.now - before["time"]) if before else 0
        if before:
            self.reuses[before["kind"], gap] += before["weight"]
        uses = before["uses"] + 1 if before else 1
        size = (cache.size(key) * 3 >= cache.typical_size) + (cache.size(key) > cache.typical_size * 3)
        kind = 64 * size * self.in_bytes + 16 * bisect.bisect_right([2, 3, 8], uses) + min(gap // 4, 15)
        worth = (cache.cost(key) if self.value == "dollars" else 1.0) / max(cache.size(key), 1)
        self.past[key] = {
            "time": self.now,
            "kind": kind,
            "uses": uses,
            "weight": 1.0,
            "worth": float(np.float32(worth)),
        }
        self.push(key, kind)
        self.shadow.push(key)
        self.until_fit -= 1

    hit = insert

    def rank(self, key):
        past = self.past[key]
        promised = promise(self.chances[past["kind"]], self.now - past["time"]) * past["worth"]
        return 0 if self.follows_lru else promised, past["time"]

    def evict(self, key):
        free = [[key for key in self.queues[kind] if key not in self.cache.pinned] for kind in sorted(self.queues)]
        return self.give_up(min((key for keys in free for key in keys[:1] + keys[-1:]), key=self.rank, default=None))
