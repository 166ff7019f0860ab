"""An LRU curve in fixed memory: exact at some capacities, and unknown between them."""

from collections.abc import Iterable

import numpy as np

from mrc.curves.lru import Curve
from mrc.jit import inplace_kernel
from mrc.jit.arrays import Array
from mrc.jit.bits import highest_bit

_MANTISSA_BITS = 8
_UNBOUNDED = 2**62
# Every number with no more than a mantissa after its highest bit, in order. Neighbours differ by at most 0.4%.
_LADDER = np.concatenate(
    [np.arange(1 << _MANTISSA_BITS)]
    + [np.arange(1 << _MANTISSA_BITS, 2 << _MANTISSA_BITS) << shift for shift in range(62 - _MANTISSA_BITS)]
)


class GridCurve:
    """Hits at `capacities` and on a fine ladder of others. The last capacity is for no limit."""

    def __init__(self, capacities: Iterable[int]) -> None:
        self.capacities = np.union1d(_LADDER, np.array([*capacities, _UNBOUNDED], np.int64))
        self._first_from_rung = np.searchsorted(self.capacities, _LADDER)
        self._slopes, self._intercepts = np.zeros((2, len(self.capacities) + 1), np.int64)

    def places(self, distances: Array) -> Array:
        """Where the first capacity is that reaches each distance. One past the last, for a negative distance."""
        places = np.empty(len(distances), np.int64)
        _find_places(distances, self.capacities, self._first_from_rung, places)
        return places

    def add_hits(self, places: Array) -> None:
        self._intercepts += np.bincount(places, minlength=len(self._intercepts))

    def add_corners(self, corners: Array, bends: Array) -> None:
        """From each corner on, the slope is steeper by its bend."""
        places = self.places(corners)
        np.add.at(self._slopes, places, bends)
        # These may wrap around. The hits fit in 64 bits, so they come out right all the same.
        np.subtract.at(self._intercepts, places, bends * corners)

    @property
    def hits(self) -> Array:
        return np.asarray(np.cumsum(self._slopes[:-1]) * self.capacities + np.cumsum(self._intercepts[:-1]))


def stairs(capacities: Array, hits: Array) -> Curve:
    return Curve(capacities, hits, np.zeros(len(hits), np.int64))


@inplace_kernel
def _find_places(distances: Array, capacities: Array, first_from_rung: Array, places: Array) -> None:
    for index in range(len(distances)):
        distance = min(distances[index], _UNBOUNDED - 1)
        place = len(capacities)
        if distance >= 0:
            shift = max(0, highest_bit(np.uint64(distance | 1)) - _MANTISSA_BITS)
            place = first_from_rung[(shift << _MANTISSA_BITS) + (distance >> shift)]
            place += capacities[place] < distance
            while capacities[place] < distance:
                place += 1
        places[index] = place
