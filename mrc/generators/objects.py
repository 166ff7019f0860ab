"""Accesses to objects: Zipf-popular keys, mixed with scans, loops and sequential runs."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np
import pyarrow as pa
from msgspec import Meta, field

from mrc.generators.distribution import ObjectSize
from mrc.generators.keys import Count, Exponent, RecipeTable, Share, Text, check_shares
from mrc.generators.rng import GOLDEN_RATIO, Ints, Rng, Zipf
from mrc.generators.workload import BATCH_ROWS, Name, RowBatch, WorkloadArrivals, WorkloadParams
from mrc.options.tables import impossible
from mrc.trace.columns import same_label

ObjectClass = Literal["kv", "weight", "expert", "other"]
_KEYS_PER_WORKLOAD = 1 << 48
_SINGLE, _SCAN, _LOOP, _RUN = range(4)
_EPISODES_AT_ONCE = 1 << 14


class Pattern(RecipeTable, frozen=True, kw_only=True):
    share: Annotated[Share, Meta(description="of accesses")]
    length: Annotated[Count, Meta(description="consecutive keys")]


class Objects(RecipeTable, frozen=True, kw_only=True, tag_field="kind", tag="objects"):
    rows_per_arrival: ClassVar[float] = 1

    name: Name
    arrivals: WorkloadArrivals
    keys: Annotated[int, Meta(ge=1, le=10**8, description="keys for single accesses and runs")]
    zipf: Annotated[Exponent, Meta(description="Zipf exponent of popularity")] = 1.0
    size_bytes: Annotated[ObjectSize | None, Meta(description="fixed for each key")] = None
    scans: Annotated[Pattern | None, Meta(description="keys that never return")] = None
    loops: Annotated[Pattern | None, Meta(description="the same keys each time")] = None
    runs: Annotated[Pattern | None, Meta(description="a popular key and its successors")] = None
    label: Annotated[ObjectClass, Meta(description="kv, weight, expert or other")] = field(
        default="other", name="class"
    )
    tenant: Annotated[Text | None, Meta(description="label; otherwise the workload's name")] = None

    def __post_init__(self) -> None:
        patterns = {".scans.share": self.scans, ".loops.share": self.loops, ".runs.share": self.runs}
        check_shares("scans, loops and runs", {where: each.share for where, each in patterns.items() if each})
        if self.runs and self.runs.length > self.keys:
            raise impossible(".runs.length", self.runs.length, "at most keys", self.keys)

    def batches(self, params: WorkloadParams) -> Iterator[RowBatch]:
        stream = _KeyStream(self, params.rng.named("keys"))
        for starts in params.arrival_process(self.arrivals).starts(BATCH_ROWS):
            keys = stream.take(len(starts.time_s))
            columns = {"time_s": starts.time_s, "key": keys + params.place * _KEYS_PER_WORKLOAD}
            if self.size_bytes:
                columns["size_bytes"] = self.size_bytes.draw_whole(params.rng.numbered(keys), "size")
            columns["class"] = same_label(self.label, len(keys))
            columns["tenant"] = same_label(self.tenant or self.name, len(keys))
            yield RowBatch(pa.table(columns), starts.complete_s)


class _KeyStream:
    """An endless sequence of episodes, each some consecutive keys.

    The popular keys come first in the key space, then the loop's, then those of all scans.
    """

    def __init__(self, workload: Objects, rng: Rng) -> None:
        patterns = [each or Pattern(share=0, length=1) for each in (workload.scans, workload.loops, workload.runs)]
        patterns.insert(_SINGLE, Pattern(share=max(0, 1 - sum(each.share for each in patterns)), length=1))
        self._lengths = np.array([pattern.length for pattern in patterns])
        frequencies = np.cumsum([pattern.share / pattern.length for pattern in patterns])
        self._bounds = frequencies[:-1] / frequencies[-1]
        self._rng, self._keys = rng, workload.keys
        self._popularity = Zipf(workload.keys, workload.zipf)
        # A stride coprime to the number of keys scatters the ranks, so that neighbours are not alike in popularity.
        self._stride = max(1, round(workload.keys * GOLDEN_RATIO))
        while math.gcd(self._stride, workload.keys) > 1:
            self._stride += 1
        self._episodes = self._scans = 0
        self._first_keys = self._counts = np.empty(0, np.int64)

    def take(self, count: int) -> Ints:
        while self._counts.sum() < count:
            self._draw_episodes()
        before = np.cumsum(self._counts) - self._counts
        taken = np.clip(count - before, 0, self._counts)
        keys: Ints = np.repeat(self._first_keys - before, taken) + np.arange(count)
        is_left = taken < self._counts
        self._first_keys, self._counts = (self._first_keys + taken)[is_left], (self._counts - taken)[is_left]
        return keys

    def _draw_episodes(self) -> None:
        rng = self._rng.numbered(np.arange(self._episodes, self._episodes + _EPISODES_AT_ONCE))
        self._episodes += _EPISODES_AT_ONCE
        pattern = np.searchsorted(self._bounds, rng.uniform("pattern"))
        first_keys = self._popularity.ranks(rng.uniform("rank")) * self._stride % self._keys
        np.minimum(first_keys, self._keys - self._lengths[pattern], out=first_keys)
        first_keys[pattern == _LOOP] = self._keys
        scans = self._scans + np.arange(np.count_nonzero(pattern == _SCAN))
        first_keys[pattern == _SCAN] = self._keys + self._lengths[_LOOP] + scans * self._lengths[_SCAN]
        self._scans += len(scans)
        self._first_keys = np.concatenate([self._first_keys, first_keys])
        self._counts = np.concatenate([self._counts, self._lengths[pattern]])
