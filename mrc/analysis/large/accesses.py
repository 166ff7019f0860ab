"""The accesses of an object trace in pieces, and the sums that need no cache."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from mrc.analysis.costs import ObjectTariff
from mrc.analysis.large.method import Job
from mrc.analysis.large.timeline import Piece, Timeline
from mrc.curves.numbering import key_identities
from mrc.jit.arrays import Array
from mrc.pricing.sums import ObjectsServed
from mrc.replay.capacities import Scale
from mrc.results import Row
from mrc.trace import ObjectTrace, Trace
from mrc.trace.accesses import group_into_steps


class Accesses(NamedTuple):
    """A piece without the rows that repeat a key within a step."""

    trace: ObjectTrace
    identities: Array
    #: None if each access is a step.
    offsets: Array | None
    sizes_bytes: Array | None

    @classmethod
    def of(cls, trace: Trace, timeline: Timeline) -> "Accesses":
        assert isinstance(trace, ObjectTrace)
        offsets, sizes_bytes = None, None
        if trace.has("step"):
            trace, steps = group_into_steps(trace)
            offsets = steps.offsets
        if (size_bytes := timeline.rules.object_size_bytes) is not None:
            sizes_bytes = np.full(len(trace), size_bytes)
        elif trace.has("size_bytes"):
            sizes_bytes = trace.numbers("size_bytes", np.int64)
        return cls(trace, key_identities(trace.table["key"]), offsets, sizes_bytes)

    def first_row(self, step: int) -> int:
        return step if self.offsets is None else int(self.offsets[step])

    def per_row(self, per_step: Array) -> Array:
        return per_step if self.offsets is None else np.repeat(per_step, np.diff(self.offsets))

    def costs(self) -> Array:
        return self.trace.numbers("cost", np.float64, 1)


def read_accesses(timeline: Timeline, columns: Collection[str] | None) -> Iterator[tuple[Piece, Accesses]]:
    for piece in timeline.read(None if columns is None else {"key", "size_bytes", "cost", *columns}):
        accesses = Accesses.of(piece.trace, timeline)
        yield piece._replace(trace=accesses.trace), accesses


class Totals:
    """Of the scored accesses."""

    def __init__(self, job: Job) -> None:
        self._job, self._rows, self._has_costs = job, 0, False
        self.accesses, self.size_bytes, self._cost = 0, 0, 0.0

    def add(self, piece: Piece, accesses: Accesses) -> None:
        first_row = accesses.first_row(piece.first_scored)
        self._rows += len(accesses.trace)
        self.accesses += len(accesses.trace) - first_row
        self.size_bytes += 0 if accesses.sizes_bytes is None else int(accesses.sizes_bytes[first_row:].sum())
        self._has_costs |= accesses.trace.has("cost")
        if "cost" in self._job.timeline.pieces.columns:
            self._cost += float(accesses.costs()[first_row:].sum())

    @property
    def cost(self) -> float | None:
        return self._cost if self._has_costs else None

    @property
    def counts(self) -> Row:
        return {"requests": self._rows}

    def tariff(self, scale: Scale) -> tuple[ObjectTariff, Row]:
        """With the row for no cache."""
        duration_s = self._job.timeline.scored_duration_s
        tariff = ObjectTariff(self._job.hardware, scale, duration_s, self.accesses, self.size_bytes)
        return tariff, tariff.price(scale.of(0, scale.natural_unit), ObjectsServed(miss_cost=self.cost))
