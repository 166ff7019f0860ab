"""Exact LRU on an object trace that is read twice: once for its keys, and once for its hits."""

from functools import partial

import numpy as np

from mrc import memory
from mrc.analysis.comparison import GROUPED_BY
from mrc.analysis.costs import ObjectTariff
from mrc.analysis.large.accesses import Accesses, Totals, read_accesses
from mrc.analysis.large.breakdown import Breakdown
from mrc.analysis.large.method import Job
from mrc.analysis.large.timeline import Piece
from mrc.analysis.result import Findings, Measured
from mrc.analysis.summary import drawn_amounts
from mrc.curves.distances import COLD
from mrc.curves.grid import GridCurve, stairs
from mrc.curves.lru import BoundedCurve
from mrc.curves.numbering import Numbering, grown
from mrc.curves.stacks import KEY_STACK_BYTES_PER_KEY, MOST_ENTRIES, KeyStack, ages_us
from mrc.ingest.footprint import in_memory_bytes
from mrc.jit.arrays import Array
from mrc.pricing.sums import ObjectsServed
from mrc.replay.capacities import Capacity, Scale
from mrc.trace.pieces import NotStreamableError
from mrc.units import format_bytes


class ObjectStream:
    def __init__(self, job: Job) -> None:
        self._job, self._origin, self._keys = job, job.timeline.pieces.origin, Numbering()
        #: The largest size of each key.
        self._key_bytes: Array | None = None
        #: By unit, the least capacity at which LRU is a stack: that of the largest step.
        self._smallest_exact: dict[str, float] = {"objects": 1, "bytes": 1}
        for _, trace in job.timeline.read_untimed(("key", "size_bytes", "step")):
            self._survey(Accesses.of(trace, job.timeline))
        self.scale = Scale("objects", len(self._keys), None)
        if self._key_bytes is not None:
            self._key_bytes = sizes = self._key_bytes[: len(self._keys)]
            are_alike = self._smallest_exact["bytes"] < np.inf and sizes.min() == sizes.max()
            self.scale = Scale("objects", len(sizes), int(sizes.sum()), int(sizes[0]) if are_alike else None)

    def default_sizes(self) -> list[Capacity]:
        sizes = self.scale.round_sizes()
        return [size for size in sizes if size.amount >= self._smallest_exact[size.unit]] or sizes

    def measure(self, capacities: list[Capacity]) -> Findings:
        job, ttl_us = self._job, self._job.timeline.rules.ttl_us
        for size in capacities:
            self._require_exact(size)
        units = dict.fromkeys(size.unit for size in capacities)
        self._require_room(len(self._keys) * (KEY_STACK_BYTES_PER_KEY * len(units) + 8 * bool(ttl_us)))
        counters = {unit: _Counter(job, [size for size in capacities if size.unit == unit]) for unit in units}
        stacks = {unit: KeyStack(len(self._keys), self._key_bytes if unit == "bytes" else None) for unit in units}
        totals, last_use_us = Totals(job), np.zeros(len(self._keys) if ttl_us else 0, np.int64)
        for piece, accesses in read_accesses(job.timeline, GROUPED_BY):
            totals.add(piece, accesses)
            keys = self._keys.number(accesses.identities)
            is_live = ages_us(keys, accesses.per_row(piece.time_us), last_use_us) < ttl_us if ttl_us else None
            for unit, stack in stacks.items():
                counters[unit].add(piece, accesses, stack.push(keys, accesses.offsets, accesses.sizes_bytes), is_live)
        tariff, no_cache = totals.tariff(self.scale)
        measured = [counters[size.unit].measured(size, totals, tariff) for size in capacities]
        first = counters[capacities[0].unit]
        return Findings(
            tariff,
            no_cache,
            measured={policy.text: measured for policy in job.policies},
            lru=BoundedCurve(stairs(first.grid.capacities, first.grid.hits), self._smallest_exact[capacities[0].unit]),
            trace=totals.counts,
            windows=first.breakdown.sums(),
        )

    def _survey(self, accesses: Accesses) -> None:
        known, offsets, sizes, least = len(self._keys), accesses.offsets, accesses.sizes_bytes, self._smallest_exact
        if growth_bytes := self._keys.growth_bytes(len(accesses.identities)):
            self._require_room(growth_bytes + known * KEY_STACK_BYTES_PER_KEY)
        if known > MOST_ENTRIES:
            raise memory.TooLargeError(f"{self._origin} has over {MOST_ENTRIES:,} keys. {self._advice()}")
        keys = self._keys.number(accesses.identities)
        if offsets is not None:
            least["objects"] = max(least["objects"], int(np.diff(offsets).max()))
        if sizes is None:
            return
        self._key_bytes = grown(sizes[:0] if self._key_bytes is None else self._key_bytes, len(self._keys))
        is_new = keys >= known
        self._key_bytes[keys[is_new]] = sizes[is_new]
        if not np.array_equal(self._key_bytes[keys], sizes):
            np.maximum.at(self._key_bytes, keys, sizes)
            least["bytes"] = np.inf
        step_bytes = sizes if offsets is None else np.add.reduceat(sizes, offsets[:-1])
        least["bytes"] = max(least["bytes"], int(step_bytes.max()))

    def _require_exact(self, size: Capacity) -> None:
        least = self._smallest_exact[size.unit]
        if least == np.inf:
            raise NotStreamableError(
                f"{self._origin} cannot be streamed in bytes: a key changes its size, so LRU has to be replayed. "
                "Give --sizes as counts of objects, or give --sample."
            )
        if size.amount < least:
            largest = format_bytes(least) if size.in_bytes else f"{least:,} objects"
            raise NotStreamableError(
                f"{self._origin} cannot be streamed at {size.label}: its largest step takes {largest}, and a smaller "
                "cache has to be replayed. Leave that size out."
            )

    def _require_room(self, needed_bytes: int) -> None:
        what = f"Keeping {len(self._keys):,} keys of {self._origin}"
        memory.require(needed_bytes, what, self._advice())

    def _advice(self) -> str:
        return f"Keep only some with {memory.sample_that_fits(in_memory_bytes(self._job.timeline.pieces))}."


class _Counter:
    """For sizes of one unit. An access's level is the first size that hits it, or one of two levels after them all."""

    def __init__(self, job: Job, capacities: list[Capacity]) -> None:
        self._amounts = sorted({size.amount for size in capacities})
        self.grid, self.breakdown = GridCurve(drawn_amounts(capacities)), Breakdown(job.timeline, len(self._amounts))
        self._seen, self._cold = len(self._amounts), len(self._amounts) + 1
        self._level_of_place = np.append(np.searchsorted(self._amounts, self.grid.capacities), self._cold)
        self._size_bytes, self._costs = np.zeros(self._cold + 1, np.int64), np.zeros(self._cold + 1)
        self._has_costs = "cost" in job.timeline.pieces.columns

    def add(self, piece: Piece, accesses: Accesses, distances: Array, is_live: Array | None) -> None:
        scored = slice(accesses.first_row(piece.first_scored), None)
        places = self.grid.places(distances[scored])
        levels = self._level_of_place[places]
        if is_live is not None:
            levels[~is_live[scored] & (distances[scored] != COLD)] = self._seen
            places = places[is_live[scored]]
        self.grid.add_hits(places)
        if accesses.sizes_bytes is not None:
            np.add.at(self._size_bytes, levels, accesses.sizes_bytes[scored])
        if self._has_costs:
            np.add.at(self._costs, levels, accesses.costs()[scored])
        self.breakdown.add(piece, accesses.offsets, partial(_tabulate, levels, self._cold + 1))

    def measured(self, size: Capacity, totals: Totals, tariff: ObjectTariff) -> Measured:
        level = self._amounts.index(size.amount)
        hits, hit_bytes = int(self.breakdown.windows[:, level].sum()), int(self._size_bytes[: level + 1].sum())
        miss_cost = None if totals.cost is None else float(self._costs[level + 1 :].sum())
        written = totals.size_bytes - hit_bytes if size.in_bytes else totals.accesses - hits
        return self.breakdown.measured(tariff.price(size, ObjectsServed(hits, hit_bytes, miss_cost, written)), level)


def _tabulate(levels: Array, level_count: int, codes: Array, code_count: int) -> Array:
    cells = np.bincount(codes * np.int64(level_count) + levels, minlength=code_count * level_count)
    return np.asarray(cells.reshape(code_count, level_count).cumsum(axis=1))
