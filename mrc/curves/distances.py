"""Reuse distances of an object trace, in objects and in bytes.

The distance of an access is the smallest LRU cache that hits it: what lies between it and the previous access to its
key, less the accesses in that gap whose key has recurred since. A step is measured as a whole before it moves anything.
"""

from functools import partial

import numpy as np

from mrc.curves.tally import Tally
from mrc.jit import inplace_kernel
from mrc.jit.arrays import Array, bounds
from mrc.jit.bits import popcount
from mrc.jit.slices import Slice, run_in_slices
from mrc.trace.accesses import ObjectSteps

#: The distance of a first access, which no cache hits.
COLD = -1
_LABEL = "Measuring reuse"


def distances_in_objects(steps: ObjectSteps) -> Array:
    words, distances = len(steps.keys) // 64 + 1, np.empty(len(steps.keys), np.int32)
    recurred = np.zeros(words, np.uint64), Tally.of_size(words, np.int32)
    run_in_slices(_LABEL, partial(_in_objects, steps.previous, steps.offsets, *recurred, distances), len(steps))
    return distances


def distances_in_bytes(steps: ObjectSteps) -> Array:
    assert steps.sizes_bytes is not None
    bytes_before, distances = np.append(0, np.cumsum(steps.sizes_bytes)), np.empty(len(steps.keys), np.int64)
    loop = partial(_in_bytes, steps.previous, steps.offsets, bytes_before, Tally.of_size(len(distances)), distances)
    run_in_slices(_LABEL, loop, len(steps))
    return distances


@inplace_kernel
def _in_objects(
    previous: Array, offsets: Array | None, recurred: Array, per_word: Tally, distances: Array, part: Slice
) -> None:
    # One bit per access keeps the tree 64 times smaller, and so inside the processor's cache.
    for step in range(part.start, part.stop):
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
        if part.ends_at(step + 1):
            return


@inplace_kernel
def _in_bytes(
    previous: Array, offsets: Array | None, bytes_before: Array, recurred: Tally, distances: Array, part: Slice
) -> None:
    for step in range(part.start, part.stop):
        start, end = bounds(offsets, step)
        for access in range(start, end):
            last = int(previous[access])
            distances[access] = COLD if last < 0 else bytes_before[start] - bytes_before[last] - recurred.after(last)
        for access in range(start, end):
            last = int(previous[access])
            if last >= 0:
                recurred.add(last, bytes_before[last + 1] - bytes_before[last])
        if part.ends_at(step + 1):
            return
