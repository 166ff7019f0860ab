"""What `hazard` learns on a prefix trace: when a run of blocks comes back, given what is known of it."""

import math
from typing import NamedTuple

import numpy as np

from mrc.jit import helper, struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.plugins.vllm_hazard import (
    AGE_PRIOR,
    AGE_STARTS_US,
    FIRST_LOGIT,
    KEPT_PER_FIT,
    KIND_PRIOR,
    LEAST_LOGIT,
    LEVEL_PRIOR,
    LEVELS,
    MOST_LOGIT,
    MOST_STEP,
    MOST_WAITS_PER_FIT,
    NEIGHBOUR_SHARE,
    NEIGHBOURS,
    NEVER_US,
    REPLY,
    STEP_SHARE,
    STEPS,
    WAITS_PER_FIT,
)

BUCKETS = len(AGE_STARTS_US) - 1
#: A run has a level for each feature, and then its kind.
COLUMNS = len(STEPS) + 1
_WAIT = record(i8="began_us lasted_us")
_COUNT, _COUNT_AT_FIT = range(2)


@helper
def _step(surprise: float, evidence: float) -> float:
    return min(max(STEP_SHARE * surprise / evidence, -MOST_STEP), MOST_STEP)


@struct(inlined=False)
class Chances(NamedTuple):
    """The chance of reuse in each bucket of age, as a logistic model with a curve for each level of each feature."""

    starts_us: Array
    #: By level and bucket. The last two are of the fit at hand.
    logits: Array
    evidence: Array
    surprise: Array
    new_evidence: Array
    level_evidence: Array
    #: By bucket: the chances of the run at hand.
    curve: Array
    #: A ring of the latest waits, and the levels of each.
    waits: Array
    levels: Array
    #: By bucket: the first wait that has not been counted there.
    next_waits: Array
    state: Array

    @classmethod
    def empty(cls, most_waits: int) -> "Chances":
        return cls(
            starts_us=np.array(AGE_STARTS_US),
            logits=np.zeros((LEVELS, BUCKETS)),
            evidence=np.zeros((LEVELS, BUCKETS)),
            surprise=np.zeros((LEVELS, BUCKETS)),
            new_evidence=np.zeros((LEVELS, BUCKETS)),
            level_evidence=np.zeros(LEVELS),
            curve=np.zeros(BUCKETS),
            waits=np.zeros(most_waits, _WAIT),
            levels=np.zeros((most_waits, COLUMNS), np.uint8),
            next_waits=np.zeros(BUCKETS, np.int64),
            state=np.zeros(2, np.int64),
        )

    def begin_wait(self, levels: Array, now_us: int) -> int:
        number = as_int(self.state[_COUNT])
        slot = number % len(self.waits)
        self.waits[slot]["began_us"], self.waits[slot]["lasted_us"] = now_us, NEVER_US
        for column in range(COLUMNS):
            self.levels[slot, column] = levels[column]
        self.state[_COUNT] += 1
        return number

    def end_wait(self, number: int, lasted_us: int) -> None:
        """Only the first reuse counts. A negative time withdraws the wait."""
        if number >= max(0, self.state[_COUNT] - len(self.waits)):
            wait = self.waits[number % len(self.waits)]
            wait["lasted_us"] = min(wait["lasted_us"], lasted_us)

    def write_promises(self, levels: Array, promises: Array) -> None:
        """By bucket: the most hits per second that holding a run can yield, over all lengths of holding it."""
        for bucket in range(BUCKETS):
            self.curve[bucket] = self._chance(levels, bucket)
        for start in range(BUCKETS):
            unused, hits, held_us, best = 1.0, 0.0, 0.0, 0.0
            for bucket in range(start, BUCKETS):
                chance = self.curve[bucket]
                hits += unused * chance
                held_us += unused * (1 - chance / 2) * (self.starts_us[bucket + 1] - self.starts_us[bucket])
                unused *= 1 - chance
                best = max(best, hits / held_us)
            promises[start] = best * 1e6

    def fit_if_due(self, now_us: int) -> None:
        if self.state[_COUNT] >= self.state[_COUNT_AT_FIT] + WAITS_PER_FIT:
            self.state[_COUNT_AT_FIT] = self.state[_COUNT]
            for bucket in range(BUCKETS):
                self._count_passed(bucket, now_us)
            for level in range(1, LEVELS):
                self._fit_level(level)

    def _count_passed(self, bucket: int, now_us: int) -> None:
        """A wait counts once the whole bucket is past: any sooner, only reuses would."""
        for level in range(LEVELS):
            self.surprise[level, bucket] = self.new_evidence[level, bucket] = 0.0
        count, end_us = as_int(self.state[_COUNT]), self.starts_us[bucket + 1]
        number = max(as_int(self.next_waits[bucket]), count - len(self.waits))
        end = min(count, number + MOST_WAITS_PER_FIT)
        while number < end and self.waits[number % len(self.waits)]["began_us"] <= now_us - end_us:
            slot = number % len(self.waits)
            number += 1
            if self.waits[slot]["lasted_us"] >= self.starts_us[bucket]:
                chance = self._chance(self.levels[slot], bucket)
                for level in self.levels[slot]:
                    self.surprise[level, bucket] += as_int(self.waits[slot]["lasted_us"] < end_us) - chance
                    self.new_evidence[level, bucket] += chance * (1 - chance)
        self.next_waits[bucket] = number

    def _fit_level(self, level: int) -> None:
        """A kind has a curve of its own. The level of a feature shifts that at all ages, and smoothly by age."""
        is_kind, surprise, evidence = level <= REPLY, 0.0, 0.0
        for bucket in range(BUCKETS):
            surprise += self.surprise[level, bucket]
            evidence += self.new_evidence[level, bucket]
        self.level_evidence[level] = KEPT_PER_FIT * self.level_evidence[level] + evidence
        if evidence == 0 and self.level_evidence[level] == 0:
            return
        shift = 0.0 if is_kind else _step(surprise, self.level_evidence[level] + LEVEL_PRIOR)
        for bucket in range(BUCKETS):
            surprise, evidence, share = self.surprise[level, bucket], self.new_evidence[level, bucket], 1.0
            for distance in range(1, 1 + NEIGHBOURS * (not is_kind)):
                share *= NEIGHBOUR_SHARE
                for near in (bucket - distance, bucket + distance):
                    if 0 <= near < BUCKETS:
                        surprise += share * self.surprise[level, near]
                        evidence += share * self.new_evidence[level, near]
            self.evidence[level, bucket] = KEPT_PER_FIT * self.evidence[level, bucket] + evidence
            prior = KIND_PRIOR if is_kind else AGE_PRIOR
            self.logits[level, bucket] += shift + _step(surprise, self.evidence[level, bucket] + prior)

    def _chance(self, levels: Array, bucket: int) -> float:
        logit = FIRST_LOGIT
        for level in levels:
            logit += self.logits[level, bucket]
        return 1 / (1 + math.exp(-min(max(logit, LEAST_LOGIT), MOST_LOGIT)))
