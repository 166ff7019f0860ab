"""What LRU serves of a prefix trace at several sizes, added up from the runs of each piece."""

import numpy as np

from mrc.analysis.large.method import Job
from mrc.curves.grid import GridCurve
from mrc.curves.lru import corners_of_runs, resident_blocks, resident_by_capacity
from mrc.curves.runs import Runs
from mrc.jit.arrays import Array
from mrc.pricing.sums import PrefixServed, added
from mrc.trace.blocks import BlockSteps


class PrefixCounter:
    """`amounts` are the sizes to price. The curve is also exact at `drawn`."""

    def __init__(self, job: Job, amounts: list[int], drawn: list[int]) -> None:
        self._amounts, self._ttl_us = np.array(amounts, np.int64), job.timeline.rules.ttl_us
        self._has_backing = job.hardware.backing is not None
        self.grid = GridCurve([*amounts, *drawn])
        self.served, self.no_cache, self.new_blocks = [PrefixServed()] * len(amounts), PrefixServed(), 0

    def add(self, blocks: BlockSteps, runs: Runs, ages_us: Array, first_scored: int) -> tuple[Array, Array]:
        """Returns the hits of the scored requests at each size, and those of a cache that never forgets."""
        scored, live = slice(first_scored, None), live_runs(runs, ages_us, self._ttl_us)
        add_to_curve(self.grid, blocks, live, first_scored)
        known_blocks = resident_blocks(runs, len(blocks), 2**62)
        self.new_blocks += int((blocks.stored_blocks - known_blocks)[scored].sum())
        seen_before = blocks.hit_tokens(known_blocks)[scored]
        backed = seen_before if self._has_backing else None
        self.no_cache = added(self.no_cache, PrefixServed.of(np.zeros_like(seen_before), backed, 0))
        hits = resident_by_capacity(live, len(blocks), self._amounts)
        for size, resident in enumerate(hits):
            written = int(np.minimum(blocks.stored_blocks[scored], self._amounts[size]).sum() - resident[scored].sum())
            hits[size] = blocks.hit_tokens(resident)
            self.served[size] = added(self.served[size], PrefixServed.of(hits[size, scored], backed, written))
        return hits[:, scored], seen_before


def live_runs(runs: Runs, ages_us: Array, ttl_us: int | None) -> Runs:
    return runs if ttl_us is None else runs.where(ages_us < ttl_us)


def add_to_curve(grid: GridCurve, blocks: BlockSteps, live: Runs, first_scored: int) -> None:
    scored = live.where(live.step >= first_scored) if first_scored else live
    grid.add_corners(*corners_of_runs(scored.in_prompts(blocks.lookup_blocks), blocks))
