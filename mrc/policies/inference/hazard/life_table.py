"""What `hazard` learns of objects: for each class, the chance of reuse at each age, and what holding one promises."""

from typing import NamedTuple

import numpy as np

from mrc.jit import helper, struct
from mrc.jit.arrays import Array
from mrc.jit.bits import highest_bit

#: Two buckets for each doubling of age.
BUCKETS = 88
# Imagined reuses that pull a sparse level toward the others, and a sparse age toward its level's mean.
_LEVEL_PRIOR, _AGE_PRIOR = 10.0, 40.0
# How much of the next bucket's evidence counts for this one.
_NEIGHBOUR_SHARE, _NEIGHBOURS = 0.6, 3
_MOST_CHANCE = 0.98


@helper
def bucket_of(age: int) -> int:
    if age < 2:
        return max(age, 0)
    doublings = highest_bit(np.uint64(age))
    return min(2 * doublings + (age >> (doublings - 1) & 1), BUCKETS - 1)


@helper
def bucket_start(bucket: int) -> int:
    return bucket if bucket < 2 else (2 + (bucket & 1)) << (bucket // 2 - 1)


@struct
class LifeTable(NamedTuple):
    """Arrays are by class and bucket. Chances are a shared curve times a smooth factor for each feature's level."""

    #: By feature and class.
    levels: Array
    #: The weight of the waits that ended in a reuse at that age.
    reuses: Array
    #: The weight of the waits still open at that age; then, during a fit, the weight of all that reached it.
    waiting: Array
    chances: Array
    #: What `promise` has worked out since the last fit, or NaN.
    promises: Array
    #: By level and bucket, for one feature: the reuses seen, those expected so far, and the factor between them.
    seen: Array
    expected: Array
    factors: Array

    @classmethod
    def empty(cls, levels: Array) -> "LifeTable":
        return cls(levels, *np.zeros((4, levels.shape[1], BUCKETS)), *np.zeros((3, levels.max() + 1, BUCKETS)))

    def promise(self, kind: int, age: int) -> float:
        """The most hits per unit of time that holding an entry can yield, over all lengths of holding it."""
        start = bucket_of(age)
        if np.isnan(self.promises[kind, start]):
            unused, hits, held, best = 1.0, 0.0, 0.0, 0.0
            for bucket in range(start, BUCKETS):
                chance = min(self.chances[kind, bucket], _MOST_CHANCE)
                hits += unused * chance
                held += unused * (1 - chance / 2) * (bucket_start(bucket + 1) - bucket_start(bucket))
                unused *= 1 - chance
                best = max(best, hits / held)
            self.promises[kind, start] = best
        return float(self.promises[kind, start])

    def add_open_wait(self, kind: int, age: int, weight: float) -> None:
        """Before a fit. The wait has passed all earlier buckets and part of its own."""
        bucket = bucket_of(age)
        passed = min(1.0, (age - bucket_start(bucket)) / (bucket_start(bucket + 1) - bucket_start(bucket)))
        self.waiting[kind, bucket] += weight * passed
        if bucket > 0:
            self.waiting[kind, bucket - 1] += weight * (1 - passed)

    def fit(self, kept_share: float) -> None:
        """Renew the chances, forget the open waits, and fade the reuses seen so far."""
        first, end = BUCKETS, 0
        for kind in range(len(self.reuses)):
            reached = 0.0
            for bucket in range(BUCKETS - 1, -1, -1):
                reached += self.waiting[kind, bucket] + self.reuses[kind, bucket]
                self.waiting[kind, bucket] = reached
                if self.reuses[kind, bucket] > 0:
                    first, end = min(first, bucket), max(end, bucket + 1)
        # Outside these buckets nothing was ever reused, so every chance is zero.
        self.chances[:] = 0.0
        self.chances[:, first:end] = 1.0
        for feature in range(len(self.levels)):
            self._fit_feature(feature, first, end)
        for kind in range(len(self.reuses)):
            for bucket in range(first, end):
                self.reuses[kind, bucket] *= kept_share
        self.waiting[:] = 0.0
        self.promises[:] = np.nan

    def _fit_feature(self, feature: int, first: int, end: int) -> None:
        self.seen[:] = 0.0
        self.expected[:] = 0.0
        level_count = 0
        for kind, level in enumerate(self.levels[feature]):
            level_count = max(level_count, level + 1)
            if level >= 0 and self.waiting[kind, 0] > 0:
                for bucket in range(first, end):
                    self.seen[level, bucket] += self.reuses[kind, bucket]
                    self.expected[level, bucket] += self.waiting[kind, bucket] * self.chances[kind, bucket]
        for level in range(level_count):
            all_seen = all_expected = _LEVEL_PRIOR
            for bucket in range(first, end):
                all_seen += self.seen[level, bucket]
                all_expected += self.expected[level, bucket]
            for bucket in range(first, end):
                # The first feature sets the curves, which the others scale smoothly.
                seen, expected = self.seen[level, bucket], self.expected[level, bucket] + 1.0
                if feature > 0:
                    seen, expected = _AGE_PRIOR * all_seen / all_expected, _AGE_PRIOR
                    for near in range(max(first, bucket - _NEIGHBOURS), min(end, bucket + _NEIGHBOURS + 1)):
                        share = _NEIGHBOUR_SHARE ** abs(near - bucket)
                        seen += share * self.seen[level, near]
                        expected += share * self.expected[level, near]
                self.factors[level, bucket] = seen / expected
        for kind, level in enumerate(self.levels[feature]):
            if level >= 0:
                for bucket in range(first, end):
                    self.chances[kind, bucket] *= self.factors[level, bucket]
