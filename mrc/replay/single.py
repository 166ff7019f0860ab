"""Replay a trace through one cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mrc.jit import inplace_kernel
from mrc.jit.arrays import Array
from mrc.policies.cache import NOW_US, PIN_EPOCH, ROW, STEP, STEP_LENGTH
from mrc.policies.contract import Policy
from mrc.policies.setup import Setup
from mrc.policies.workload import PrefixWorkload
from mrc.replay.store import EVICTIONS, FETCHED_AHEAD, USED_AHEAD, WRITTEN, Store
from mrc.replay.streams import Accesses, AccessGroups, Requests, Stream

UNTIMED_STEP_US = 1000


@dataclass(frozen=True)
class Outcome:
    """What one cache did. The arrays cover all rows; the totals leave out the warm-up and are in capacity units."""

    #: Per row: hit tokens of a request, or whether an access hit.
    hits: Array
    written: int
    #: Per request: tokens that were resident but lay behind a gap.
    stranded: Array | None = None
    evictions: int | None = None
    prefetched: int = 0
    prefetched_unused: int = 0

    def counting_stranded(self) -> "Outcome":
        """As under `--hit-rule any`."""
        return self if self.stranded is None else replace(self, hits=self.hits + self.stranded, stranded=None)


class Replay:
    """A cache part-way through a trace."""

    def __init__(self, setup: Setup, policy: Policy, ttl_us: int | None = None) -> None:
        self._workload = setup.workload
        self.stream, largest_step = _open_stream(setup)
        self.store = Store.empty(setup, policy, largest_step, ttl_us, pins=not isinstance(self.stream, Accesses))
        self._time_us = np.zeros(0, np.int64) if self._workload.time_us is None else self._workload.time_us

    def serve(self, start: int, stop: int) -> None:
        _serve(self.stream, self.store, self._time_us, start, stop)

    def steps(self) -> Iterator[int]:
        """Serve the trace one step at a time, for those who look in between."""
        for step in range(len(self._workload.steps)):
            self.serve(step, step + 1)
            yield step

    def run(self, preloaded: tuple[Array, Array] | None = None) -> Outcome:
        """Serve the whole trace. `preloaded` keys and their sizes take the place of the warm-up."""
        first_scored, counts = self._workload.first_scored, self.store.counts
        if preloaded is None:
            self.serve(0, first_scored)
            counts[:] = 0
        else:
            now_us = int(self._time_us[first_scored]) if len(self._time_us) else first_scored * UNTIMED_STEP_US
            preload(self.store, first_scored, self.stream.first_row(first_scored), now_us, *preloaded)
        for index, (start, stop) in enumerate(pairwise(self._scoring_edges())):
            before = counts.copy()
            self.serve(start, stop)
            if index % 2:
                counts[:] = before
        return Outcome(
            hits=self.stream.hits,
            written=int(counts[WRITTEN]),
            stranded=self.stream.stranded if isinstance(self.stream, Requests) else None,
            evictions=int(counts[EVICTIONS]),
            prefetched=int(counts[FETCHED_AHEAD]),
            # What the warm-up fetched may be used after it.
            prefetched_unused=max(0, int(counts[FETCHED_AHEAD] - counts[USED_AHEAD])),
        )

    def _scoring_edges(self) -> list[int]:
        """The steps after the warm-up at which scoring starts and stops in turn."""
        workload = self._workload
        if isinstance(workload, PrefixWorkload) or workload.is_in_phase is None:
            return [workload.first_scored, len(workload.steps)]
        changes = np.flatnonzero(np.diff(workload.is_in_phase[workload.first_scored :], prepend=True))
        return [workload.first_scored, *(workload.first_scored + changes).tolist(), len(workload.steps)]


def _open_stream(setup: Setup) -> tuple[Stream, int]:
    """A stream with empty results, and the most keys in one of its steps."""
    if isinstance(setup.workload, PrefixWorkload):
        blocks = setup.workload.steps
        spans = blocks.span_offsets, blocks.chain_offsets[blocks.span_chains], blocks.span_blocks
        results = np.zeros(len(blocks), np.int64), np.zeros(len(blocks), np.int64)
        prompts = blocks.lookup_blocks, blocks.input_tokens, blocks.block_tokens
        return Requests(*spans, *prompts, *results), blocks.largest_step
    steps = setup.workload.steps
    columns = steps.keys, steps.sizes_bytes if setup.in_bytes else None, np.zeros(len(steps.keys), np.bool_)
    if steps.offsets is None:
        return Accesses(*columns), 1
    return AccessGroups(*columns, steps.offsets), int(np.diff(steps.offsets).max())


@inplace_kernel
def _serve(stream: Stream, store: Store, time_us: Array, start: int, stop: int) -> None:
    cache = store.cache
    for step in range(max(start, 0), stop):
        cache.state[STEP] = step
        cache.state[ROW] = stream.first_row(step)
        cache.state[NOW_US] = time_us[step] if len(time_us) else step * UNTIMED_STEP_US
        stream.look_ahead(cache, store.policy, step)
        store.expire()
        length = stream.open(cache, step)
        cache.state[STEP_LENGTH] = length
        for position in range(length):
            cache.pins.add(cache.step_key(position), 1)
        store.begin()
        for turn in range(length):
            row, key = stream.visit(cache, step, turn, length)
            cache.state[ROW] = row
            if cache.holds(key):
                store.use(key)
            else:
                store.offer(key, stream.size(row), False)
        store.prefetch(stream.size(cache.row()))
        for position in range(length):
            cache.pins.add(cache.step_key(position), -1)
        cache.state[PIN_EPOCH] += 1


@inplace_kernel
def preload(store: Store, step: int, row: int, now_us: int, keys: Array, sizes: Array) -> None:
    state = store.cache.state
    state[STEP], state[ROW], state[NOW_US] = step, row, now_us
    for index in range(len(keys)):
        store.offer(keys[index], sizes[index], True)
