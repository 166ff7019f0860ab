"""Reuse distances of an object trace, in objects and in bytes.

The distance of an access is the smallest LRU cache that hits it: what lies between it and the previous access to its
key, less the accesses in that gap whose key has recurred since. A step is measured as a whole before it moves anything.
"""

import numpy as np

from mrc.curves.tally import Tally
from mrc.jit import kernel
from mrc.jit.arrays import Array, bounds
from mrc.jit.bits import popcount
from mrc.trace.accesses import ObjectSteps

#: The distance of a first access, which no cache hits.
COLD = -1


def distances_in_objects(steps: ObjectSteps) -> Array:
    words = len(steps.keys) // 64 + 1
    recurred = np.zeros(words, np.uint64)
    return _in_objects(steps.previous, steps.offsets, len(steps), recurred, Tally.of_size(words, np.int32))


def distances_in_bytes(steps: ObjectSteps) -> Array:
    assert steps.sizes_bytes is not None
    bytes_before = np.append(0, np.cumsum(steps.sizes_bytes))
    return _in_bytes(steps.previous, steps.offsets, len(steps), bytes_before, Tally.of_size(len(steps.keys)))


@kernel
def _in_objects(previous: Array, offsets: Array | None, step_count: int, recurred: Array, per_word: Tally) -> Array:
    # One bit per access keeps the tree 64 times smaller, and so inside the processor's cache.
    distances = np.empty(len(previous), np.int32)
    for step in range(step_count):
        start, end = bounds(offsets, step)
        for access in range(start, end):
            last = int(previous[access])
            if last < 0:
                distances[access] = COLD
            else:
                in_word = popcount(recurred[last >> 6] >> np.uint64(last & 63))
                distances[access] = start - last - in_word - per_word.after(last >> 6)
        for access in range(start, end):
            last = int(previous[access])
            if last >= 0:
                recurred[last >> 6] |= np.uint64(1) << np.uint64(last & 63)
                per_word.add(last >> 6, 1)
    return distances


@kernel
def _in_bytes(previous: Array, offsets: Array | None, step_count: int, bytes_before: Array, recurred: Tally) -> Array:
    distances = np.empty(len(previous), np.int64)
    for step in range(step_count):
        start, end = bounds(offsets, step)
        for access in range(start, end):
            last = int(previous[access])
            distances[access] = COLD if last < 0 else bytes_before[start] - bytes_before[last] - recurred.after(last)
        for access in range(start, end):
            last = int(previous[access])
            if last >= 0:
                recurred.add(last, bytes_before[last + 1] - bytes_before[last])
    return distances
