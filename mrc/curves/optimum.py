"""The offline optimum, `opt`.

A hit is bought by holding an entry from one use to the next. With equal sizes it is best to drop, after each step,
what is needed last (Belady, 1966; here the newcomer may go too). An entry whose next use is not a scored lookup is
worth nothing until then, since that use brings it back for free.
"""

import numpy as np

from mrc.curves.bitset import BitSet
from mrc.curves.runs import Runs
from mrc.jit import inplace_kernel
from mrc.jit.arrays import Array, bounds, item_or
from mrc.trace.accesses import ObjectSteps


class RunOptimum:
    """The optimum on a prefix trace. Blocks needed by one request are alike, so only their number is kept."""

    def __init__(self, scored_runs: Runs, request_count: int) -> None:
        self._offsets, self._runs = scored_runs.by_previous_step(request_count)

    def hit_blocks(self, capacity_blocks: int) -> Array:
        count = len(self._offsets) - 1
        held = np.zeros(count, np.int32)
        _hold(
            count, self._offsets, self._runs.step, self._runs.length, None, capacity_blocks, held, BitSet.of_size(count)
        )
        return held


class ObjectOptimum:
    """The optimum on an object trace. `is_scored` marks the reuses that count and have not expired."""

    def __init__(self, steps: ObjectSteps, is_scored: Array) -> None:
        self._steps, self._is_scored = steps, is_scored
        self._needed_by = np.where(is_scored[steps.following], steps.following, np.int32(-1))

    def hits_in_objects(self, capacity_objects: int) -> Array:
        """Which accesses hit."""
        steps = self._steps
        held = np.zeros(len(steps.keys), np.uint8)
        needs = BitSet.of_size(len(held))
        _hold(len(steps), steps.offsets, self._needed_by, None, steps.offsets, capacity_objects, held, needs)
        return held.view(np.bool_)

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
    step_count: int,
    entry_offsets: Array | None,
    needed_by: Array,
    lengths: Array | None,
    need_offsets: Array | None,
    capacity: int,
    held: Array,
    needs: BitSet,
) -> None:
    """Fill `held` with how much is in the cache for each need when its step arrives. Needs are in time order."""
    used = 0
    for step in range(step_count):
        start, end = bounds(need_offsets, step)
        # Met needs stay in the set. They are lower than any open one, so they never come to the top.
        for need in range(start, end):
            used -= int(held[need])
        start, end = bounds(entry_offsets, step)
        for entry in range(start, end):
            need = int(needed_by[entry])
            if need >= 0:
                length = int(item_or(lengths, entry, 1))
                held[need] += length
                used += length
                needs.add(need)
        while used > capacity:
            last = needs.highest()
            dropped = min(int(held[last]), used - capacity)
            held[last] -= dropped
            used -= dropped
            if held[last] == 0:
                needs.discard(last)
