"""Keys ranked by a score."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, load_early
from mrc.policies.cache import NONE, Cache

_COUNT, _END, _PARKED_EPOCH, _PUTS = range(4)
_ARITY = 4


@struct
class Heap(NamedTuple):
    """The lowest score comes first, and among equal scores the one that was put longest ago.

    A raised score is only noted, and its key sinks when it reaches the top: most keys never get there. Pinned keys that
    reach the top are parked behind the heap, from _COUNT up to _END, until a pin is released.
    """

    #: Score, time of putting and key of each place, side by side. Floats hold the two integers exactly.
    places: Array
    #: 0, or 1 + the key's place.
    positions: Array
    #: Each key's true score and time of putting. Its place may still show lower ones.
    ranks: Array
    state: Array

    @classmethod
    def empty(cls, key_count: int) -> "Heap":
        return cls(
            np.zeros((key_count + 1, 3)),
            np.zeros(key_count, np.uint32),
            np.zeros((key_count, 2)),
            np.zeros(4, np.int64),
        )

    def expect(self, key: int) -> None:
        load_early(self.positions, key)
        load_early(self.ranks, 2 * key)

    def holds(self, key: int) -> bool:
        return bool(self.positions[key] != 0)

    def score(self, key: int) -> float:
        return float(self.ranks[key, 0])

    def first(self) -> int:
        """The first key, or NONE. Where keys can be pinned, use `victim`."""
        while self.state[_COUNT] > 0:
            key = as_int(self.places[0, 2])
            if self.places[0, 0] == self.ranks[key, 0] and self.places[0, 1] == self.ranks[key, 1]:
                return key
            self._settle(0, self.ranks[key, 0], self.ranks[key, 1], key)
        return NONE

    def put(self, key: int, score: float) -> None:
        """Add `key`, or give it a new score."""
        self.state[_PUTS] += 1
        self.put_ranked(key, score, as_int(self.state[_PUTS]))

    def put_ranked(self, key: int, score: float, tie_break: int) -> None:
        """Like `put`, but among equal scores the lowest `tie_break` comes first."""
        place = as_int(self.positions[key]) - 1
        is_raised = score > self.ranks[key, 0] or (score == self.ranks[key, 0] and tie_break >= self.ranks[key, 1])
        self.ranks[key, 0] = score
        self.ranks[key, 1] = tie_break
        if place >= 0 and is_raised:
            return
        if place < 0:
            place = as_int(self.state[_COUNT])
            if self.state[_END] > place:
                self._move(place, as_int(self.state[_END]))
            self.state[_COUNT] += 1
            self.state[_END] += 1
        self._settle(place, float(score), float(tie_break), key)

    def remove(self, key: int) -> None:
        """Take `key` out, if it is in."""
        place = as_int(self.positions[key]) - 1
        if place >= 0:
            self.positions[key] = 0
            if place < self.state[_COUNT]:
                place = self._close(place)
            self.state[_END] -= 1
            if place < self.state[_END]:
                self._move(as_int(self.state[_END]), place)

    def victim(self, cache: Cache) -> int:
        """The first key that is not pinned, or NONE."""
        return self.victim_up_to(cache, np.inf)

    def victim_up_to(self, cache: Cache, most_score: float) -> int:
        """Like `victim`, but it stops at a pinned key with a higher score, and returns that."""
        if self.state[_END] > self.state[_COUNT] and self.state[_PARKED_EPOCH] != cache.pin_epoch():
            for place in range(self.state[_COUNT], self.state[_END]):
                self.state[_COUNT] += 1
                self._settle(place, self.places[place, 0], self.places[place, 1], as_int(self.places[place, 2]))
        while True:
            key = self.first()
            if key == NONE or not cache.is_pinned(key) or self.score(key) > most_score:
                return key
            self._write(self._close(0), self.ranks[key, 0], self.ranks[key, 1], key)
            self.state[_PARKED_EPOCH] = cache.pin_epoch()

    def pop(self, cache: Cache) -> int:
        """Remove and return the first key that is not pinned, or NONE."""
        key = self.victim(cache)
        if key != NONE:
            self.remove(key)
        return key

    def _close(self, hole: int) -> int:
        """Fill a hole with the heap's last entry, and return the place that this frees."""
        self.state[_COUNT] -= 1
        last = as_int(self.state[_COUNT])
        if hole < last:
            self._settle(hole, self.places[last, 0], self.places[last, 1], as_int(self.places[last, 2]))
        return last

    def _settle(self, place: int, score: float, tie_break: float, key: int) -> None:
        count = as_int(self.state[_COUNT])
        while 0 < place < count and not self._precedes((place - 1) // _ARITY, score, tie_break):
            self._move((place - 1) // _ARITY, place)
            place = (place - 1) // _ARITY
        while place * _ARITY + 1 < count:
            first = place * _ARITY + 1
            for child in range(first + 1, min(first + _ARITY, count)):
                first = child if self._precedes(child, self.places[first, 0], self.places[first, 1]) else first
            if not self._precedes(first, score, tie_break):
                break
            self._move(first, place)
            place = first
        self._write(place, score, tie_break, key)

    def _precedes(self, place: int, score: float, tie_break: float) -> bool:
        held = self.places[place, 0]
        return bool((held < score) | ((held == score) & (self.places[place, 1] < tie_break)))

    def _move(self, source: int, place: int) -> None:
        self._write(place, self.places[source, 0], self.places[source, 1], as_int(self.places[source, 2]))

    def _write(self, place: int, score: float, tie_break: float, key: int) -> None:
        self.places[place, 0] = score
        self.places[place, 1] = tie_break
        self.places[place, 2] = key
        self.positions[key] = place + 1
