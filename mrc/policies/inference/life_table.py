"""What `hazard` learns: for each class of entry, the chance of reuse at each age, and what holding one promises."""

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
_NEIGHBOUR_SHARE = 0.6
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
    #: The most hits per unit of time that holding an entry of that age can yield.
    promise: Array
    #: By bucket: what was seen, and what was expected, for one level.
    scratch: Array

    @classmethod
    def empty(cls, levels: Array) -> "LifeTable":
        return cls(levels, *np.zeros((4, levels.shape[1], BUCKETS)), np.zeros((2, BUCKETS)))

    def add_open_wait(self, kind: int, age: int, weight: float) -> None:
        """Before a fit. The wait has passed all earlier buckets and part of its own."""
        bucket = bucket_of(age)
        passed = min(1.0, (age - bucket_start(bucket)) / (bucket_start(bucket + 1) - bucket_start(bucket)))
        self.waiting[kind, bucket] += weight * passed
        if bucket > 0:
            self.waiting[kind, bucket - 1] += weight * (1 - passed)

    def fit(self, kept_share: float) -> None:
        """Renew `promise`, forget the open waits, and fade the reuses seen so far."""
        classes = len(self.reuses)
        for kind in range(classes):
            reached = 0.0
            for bucket in range(BUCKETS - 1, -1, -1):
                reached += self.waiting[kind, bucket] + self.reuses[kind, bucket]
                self.waiting[kind, bucket] = reached
                self.chances[kind, bucket] = 1.0
        for feature in range(len(self.levels)):
            highest = 0
            for kind in range(classes):
                highest = max(highest, self.levels[feature, kind])
            for level in range(highest + 1):
                self._fit_level(feature, level)
        for kind in range(classes):
            self._value(kind)
            for bucket in range(BUCKETS):
                self.waiting[kind, bucket] = 0.0
                self.reuses[kind, bucket] *= kept_share

    def _fit_level(self, feature: int, level: int) -> None:
        all_seen = all_expected = _LEVEL_PRIOR
        for bucket in range(BUCKETS):
            self.scratch[0, bucket] = self.scratch[1, bucket] = 0.0
        for kind in range(len(self.reuses)):
            if self.levels[feature, kind] == level:
                for bucket in range(BUCKETS):
                    expected = self.waiting[kind, bucket] * self.chances[kind, bucket]
                    self.scratch[0, bucket] += self.reuses[kind, bucket]
                    self.scratch[1, bucket] += expected
                    all_seen += self.reuses[kind, bucket]
                    all_expected += expected
        for bucket in range(BUCKETS):
            # The first feature sets the curves that the others scale.
            factor = self.scratch[0, bucket] / (self.scratch[1, bucket] + 1.0)
            if feature > 0:
                seen, expected = _AGE_PRIOR * all_seen / all_expected, _AGE_PRIOR
                for near in range(max(0, bucket - 3), min(BUCKETS, bucket + 4)):
                    share = _NEIGHBOUR_SHARE ** abs(near - bucket)
                    seen += share * self.scratch[0, near]
                    expected += share * self.scratch[1, near]
                factor = seen / expected
            for kind in range(len(self.reuses)):
                if self.levels[feature, kind] == level:
                    self.chances[kind, bucket] *= factor

    def _value(self, kind: int) -> None:
        for start in range(BUCKETS):
            unused, hits, held, best = 1.0, 0.0, 0.0, 0.0
            for bucket in range(start, BUCKETS):
                chance = min(self.chances[kind, bucket], _MOST_CHANCE)
                hits += unused * chance
                held += unused * (1 - chance / 2) * (bucket_start(bucket + 1) - bucket_start(bucket))
                unused *= 1 - chance
                best = max(best, hits / held)
            self.promise[kind, start] = best
