"""An object trace with dense keys, as arrays for kernels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mrc.jit import kernel
from mrc.jit.arrays import Array
from mrc.trace.pieces import step_starts
from mrc.trace.types import ObjectTrace, dense_ids


@dataclass(frozen=True)
class ObjectSteps:
    #: uint32, from 0 up to key_count.
    keys: Array
    key_count: int
    #: Step s has the accesses from offsets[s] up to offsets[s + 1]. None if each access is a step.
    offsets: Array | None = None
    sizes_bytes: Array | None = None

    def __len__(self) -> int:
        return len(self.keys) if self.offsets is None else len(self.offsets) - 1

    def first_access(self, step: int) -> int:
        return step if self.offsets is None else int(self.offsets[step])

    def per_access(self, per_step: Array) -> Array:
        return per_step if self.offsets is None else np.repeat(per_step, np.diff(self.offsets))

    def per_step(self, per_access: Array) -> Array:
        """The value of each step's first access."""
        return per_access if self.offsets is None else per_access[self.offsets[:-1]]

    @cached_property
    def previous(self) -> Array:
        """For each access, the one before it to the same key, or -1."""
        return _previous_accesses(self.keys, self.key_count)

    @cached_property
    def following(self) -> Array:
        """For each access, the next one to the same key, or -1."""
        # First accesses write to the spare last element.
        following = np.full(len(self.keys) + 1, -1, np.int32)
        following[self.previous] = np.arange(len(self.keys), dtype=np.int32)
        return following[:-1]

    @cached_property
    def key_sizes_bytes(self) -> tuple[Array, Array]:
        """The smallest and the largest size that each key has."""
        assert self.sizes_bytes is not None
        smallest, largest = np.full(self.key_count, np.iinfo(np.int64).max), np.zeros(self.key_count, np.int64)
        np.minimum.at(smallest, self.keys, self.sizes_bytes)
        np.maximum.at(largest, self.keys, self.sizes_bytes)
        return smallest, largest


def group_into_steps(trace: ObjectTrace) -> tuple[ObjectTrace, ObjectSteps]:
    """The steps of `trace`, and the trace without the rows that repeat a key within a step.

    A step is a run of neighbouring rows with the same `step` value.
    """
    keys, distinct = dense_ids(trace.table["key"])
    sizes_bytes = trace.numbers("size_bytes", np.int64) if trace.has("size_bytes") else None
    steps = ObjectSteps(keys.view(np.uint32), len(distinct), None, sizes_bytes)
    starts = step_starts(trace.table)
    if starts is None or len(starts) == len(trace):
        return trace, steps
    offsets = np.append(starts, len(trace))
    steps = replace(steps, offsets=offsets)
    is_first_in_step = steps.previous < steps.per_access(offsets[:-1])
    if is_first_in_step.all():
        return trace, steps
    return group_into_steps(replace(trace, table=trace.table.filter(is_first_in_step)))


@kernel
def _previous_accesses(keys: Array, key_count: int) -> Array:
    latest = np.zeros(key_count, np.int32)
    previous = np.empty(len(keys), np.int32)
    for access in range(len(keys)):
        previous[access] = latest[keys[access]] - 1
        latest[keys[access]] = access + 1
    return previous
