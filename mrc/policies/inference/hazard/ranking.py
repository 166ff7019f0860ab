from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Heap, Queue, Setup
from mrc.policies.inference.hazard.chances import BUCKETS
from mrc.policies.inference.hazard.history import History

_NOW_US, _CLEARED = range(2)


@struct
class Ranking(NamedTuple):
    """The cached blocks without cached children, in a ring for each run, and the runs by what they promise."""

    history: History
    leaves: Queue
    #: By key: 1 + the slot whose ring it is in, or 0.
    rings: Array
    #: Slots by promise, and by the last moment before that changes. One whose ring is empty leaves them late.
    by_promise: Heap
    by_change: Heap
    state: Array

    @classmethod
    def empty(cls, setup: Setup, history: History) -> "Ranking":
        slots = len(history.runs)
        rings = Queue.empty(setup.key_count, slots), setup.per_key(np.int32)
        return cls(history, *rings, Heap.empty(slots), Heap.empty(slots), np.zeros(2, np.int64))

    def now_us(self) -> int:
        return as_int(self.state[_NOW_US])

    def update(self, cache: Cache, now_us: int) -> None:
        """Catch up with the clock, and with the history once that has been shown the step."""
        self.state[_NOW_US] = now_us
        while self.state[_CLEARED] < self.history.first_run():
            slot = as_int(self.state[_CLEARED]) % len(self.history.runs)
            while self.leaves.oldest(slot) != NONE:
                self.remove(self.leaves.oldest(slot))
            self._unrank(slot)
            self.state[_CLEARED] += 1
        while self.history.ended.height():
            self._rank(self.history.ended.pop())
        while self.by_change.first() != NONE and self.by_change.score(self.by_change.first()) < float(now_us):
            self._rank(self.by_change.first())
        for position in range(cache.step_length()):
            if self.rings[cache.step_key(position)]:
                self.add(cache.step_key(position))

    def add(self, key: int) -> None:
        """Make a leaf the last to go of its run."""
        self.remove(key)
        slot = self.history.slot_of(key)
        if slot != NONE:
            self.leaves.push(key, slot)
            self.rings[key] = slot + 1
            if not self.by_promise.holds(slot):
                self._rank(slot)

    def remove(self, key: int) -> None:
        if self.rings[key]:
            self.leaves.remove(key, as_int(self.rings[key]) - 1)
            self.rings[key] = 0

    def victim(self, cache: Cache) -> int:
        while self.by_promise.first() != NONE:
            slot = self.by_promise.first()
            key = self.leaves.victim(cache, slot)
            if key != NONE:
                return key
            # Its leaves are pinned, if it has any, so it is ranked again at the next step.
            self.by_promise.remove(slot)
            self.by_change.put(slot, -1.0)
        return NONE

    def _rank(self, slot: int) -> None:
        run, starts_us = self.history.runs[slot], self.history.chances.starts_us
        if run["ended_us"] == NONE or self.leaves.oldest(slot) == NONE:
            self._unrank(slot)
            return
        bucket = 0
        while bucket < BUCKETS and starts_us[bucket + 1] <= self.now_us() - run["ended_us"]:
            bucket += 1
        promise = float(self.history.promises[slot, bucket]) * float(run["worth"]) if bucket < BUCKETS else 0.0
        self.by_promise.put_ranked(slot, promise, as_int(run["number"]))
        self.by_change.put(slot, float(run["ended_us"] + starts_us[bucket + 1] - 1) if bucket < BUCKETS else np.inf)

    def _unrank(self, slot: int) -> None:
        self.by_promise.remove(slot)
        self.by_change.remove(slot)
