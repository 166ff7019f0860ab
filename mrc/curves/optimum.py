"""The offline optimum, `opt`.

A hit is bought by holding an entry from one use to the next. With equal sizes it is best to drop, after each step,
what is needed last (Belady, 1966; here the newcomer may go too). An entry whose next use is not a scored lookup is
worth nothing until then, since that use brings it back for free.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mrc.curves.bitset import BitSet
from mrc.curves.runs import Runs
from mrc.jit import helper, inplace_kernel
from mrc.jit.arrays import Array, bounds, item_or
from mrc.jit.bits import as_int
from mrc.jit.slices import Slice, run_in_slices
from mrc.trace.accesses import ObjectSteps

_LABEL = "Finding the optimum"
# The cells of a loop's state.
_FREE, _DROPS, _MET_UP_TO = range(3)


class _Solution(NamedTuple):
    capacity_objects: int
    met: BitSet
    #: A row for each need that was dropped, in order: the first access after that step, and the need.
    drops: Array


class RunOptimum:
    """The optimum on a prefix trace. Blocks needed by one request are alike, so only their number is kept."""

    def __init__(self, scored_runs: Runs, request_count: int) -> None:
        self._offsets, self._runs = scored_runs.by_previous_step(request_count)

    def hit_blocks(self, capacity_blocks: int) -> Array:
        held, state = np.zeros(len(self._offsets) - 1, np.int32), np.array([capacity_blocks, 0, 0])
        runs = self._offsets, self._runs.step, self._runs.length
        run_in_slices(_LABEL, partial(_hold, *runs, held, state, BitSet.of_size(len(held)), None), len(held))
        return held


class ObjectOptimum:
    """The optimum on an object trace. `is_scored` marks the reuses that count and have not expired."""

    def __init__(self, steps: ObjectSteps, is_scored: Array) -> None:
        self._steps, self._is_scored = steps, is_scored
        self._needed_by = np.where(is_scored[steps.following], steps.following, np.int32(-1))
        self._latest: _Solution | None = None

    def hits_in_objects(self, capacity_objects: int) -> Array:
        """Which accesses hit.

        A larger optimum holds all that a smaller one does (Mattson et al., 1970), and with its further room the best
        of what that one drops. So after a smaller size, only those drops are replayed.
        """
        steps, smaller, needs = self._steps, self._latest, BitSet.of_size(len(self._steps.keys))
        if smaller is None or smaller.capacity_objects > capacity_objects:
            state, drops = np.array([capacity_objects, 0, 0]), np.empty((len(steps.keys), 2), np.int32)
            loop = partial(_hold, steps.offsets, self._needed_by, None, None, state, needs, drops)
            run_in_slices(_LABEL, loop, len(steps))
        else:
            state, drops = np.array([capacity_objects - smaller.capacity_objects, 0, 0]), np.empty_like(smaller.drops)
            run_in_slices(_LABEL, partial(_hold_dropped, smaller.drops, state, needs, drops), len(drops))
            needs.words[:] |= smaller.met.words
        self._latest = _Solution(capacity_objects, needs, drops[: state[_DROPS]])
        return needs.flags(len(steps.keys))

    def hits_in_bytes(self, capacity_bytes: int) -> Array:
        """Accesses at least as many as any policy hits; the optimum itself if all sizes are equal.

        This is the lesser of two proven bounds. One is the optimum if every object were as small as the smallest.
        The other is PFOO-L (Berger et al., 2018): spend capacity x steps on the reuses with the least size x gap.
        """
        steps = self._steps
        # A hit keeps the stored size, so an entry may be as small as its key ever was.
        key_bytes, largest_bytes = steps.key_sizes_bytes
        smallest_bytes = int(key_bytes.min())
        as_equals = self.hits_in_objects(capacity_bytes // smallest_bytes if smallest_bytes else steps.key_count)
        if smallest_bytes == largest_bytes.max():
            return as_equals
        reuses = np.flatnonzero(self._is_scored & (key_bytes <= capacity_bytes)[steps.keys])
        step_numbers = steps.per_access(np.arange(len(steps), dtype=np.float64))
        byte_steps = key_bytes[steps.keys[reuses]] * (step_numbers[reuses] - step_numbers[steps.previous[reuses]])
        prices = np.sort(byte_steps)
        affordable = int(np.searchsorted(np.cumsum(prices), float(capacity_bytes) * (len(steps) - 1), side="right"))
        if affordable >= np.count_nonzero(as_equals):
            return as_equals
        by_budget = np.zeros(len(steps.keys), np.bool_)
        if affordable:
            is_cheaper = byte_steps < prices[affordable - 1]
            by_budget[reuses[is_cheaper]] = True
            by_budget[reuses[byte_steps == prices[affordable - 1]][: affordable - np.count_nonzero(is_cheaper)]] = True
        return by_budget


@inplace_kernel
def _hold(
    offsets: Array | None,
    needed_by: Array,
    lengths: Array | None,
    held: Array | None,
    state: Array,
    needs: BitSet,
    drops: Array | None,
    part: Slice,
) -> None:
    """Leave in `needs` those that the cache meets. They are requests, with their blocks in `held`, or else accesses."""
    free = state[_FREE]
    for step in range(part.start, part.stop):
        start, end = bounds(offsets, step)
        # Met needs stay in the set. They are lower than any open one, so they never come to the top.
        free += item_or(held, step, 0)
        for entry in range(start, end):
            free += needs.count(entry) if held is None else 0
            need = as_int(needed_by[np.uint64(entry)])
            length = as_int(item_or(lengths, entry, 1)) * (need >= 0)
            free -= length
            needs.add(max(need, 0), need >= 0)
            if held is not None:
                held[need] += length
        while free < 0:
            last = needs.highest()
            dropped = min(as_int(item_or(held, last, 1)), -free)
            free += dropped
            if held is not None:
                held[last] -= dropped
            if item_or(held, last, 0) == 0:
                needs.discard(last)
            if drops is not None:
                _record(drops, state, end, last)
        if part.ends_at(step + 1):
            break
    state[_FREE] = free


@inplace_kernel
def _hold_dropped(offered: Array, state: Array, needs: BitSet, drops: Array, part: Slice) -> None:
    """As `_hold`, for the needs that a smaller cache drops."""
    for index in range(part.start, part.stop):
        end = as_int(offered[index, 0])
        state[_FREE] += needs.count_between(as_int(state[_MET_UP_TO]), end) - 1
        state[_MET_UP_TO] = end
        needs.add(as_int(offered[index, 1]))
        if state[_FREE] < 0:
            last = needs.highest()
            needs.discard(last)
            state[_FREE] += 1
            _record(drops, state, end, last)
        if part.ends_at(index + 1):
            return


@helper
def _record(drops: Array, state: Array, end: int, need: int) -> None:
    drops[state[_DROPS], 0], drops[state[_DROPS], 1] = end, need
    state[_DROPS] += 1
