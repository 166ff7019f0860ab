from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, mix
from mrc.policies import NONE, Cache, Setup, policy

_END, _PARKED, _PARKED_EPOCH, _DRAWS = range(4)


@policy
class Random(NamedTuple):
    """Evict an entry drawn evenly from those that are not pinned.

    The draws follow `--seed`.
    """

    #: The entries, up to _END. The first _PARKED were drawn while pinned, and sit out until a pin is released.
    members: Array
    positions: Array
    state: Array

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.per_key(np.uint32), setup.per_key(np.uint32), np.array([0, 0, 0, setup.seed << 40]))

    def evict(self, cache: Cache, key: int) -> int:
        if self.state[_PARKED_EPOCH] != cache.pin_epoch():
            self.state[_PARKED_EPOCH] = cache.pin_epoch()
            self.state[_PARKED] = 0
        while self.state[_PARKED] < self.state[_END]:
            parked = as_int(self.state[_PARKED])
            self.state[_DRAWS] += 1
            place = parked + (
                as_int(mix(self.state[_DRAWS]) >> np.uint64(33)) * (as_int(self.state[_END]) - parked) >> 31
            )
            drawn = as_int(self.members[place])
            if not cache.is_pinned(drawn):
                self._fill(place)
                return drawn
            self._place(self.members[parked], place)
            self._place(drawn, parked)
            self.state[_PARKED] += 1
        return NONE

    def insert(self, cache: Cache, key: int) -> None:
        self._place(key, self.state[_END])
        self.state[_END] += 1

    def remove(self, cache: Cache, key: int) -> None:
        self._fill(self.positions[key])
        self.state[_PARKED] = 0

    def _fill(self, hole: int) -> None:
        self.state[_END] -= 1
        self._place(self.members[self.state[_END]], hole)

    def _place(self, key: int, place: int) -> None:
        self.members[place] = key
        self.positions[key] = place
