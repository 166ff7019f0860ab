"""Both kinds of trace as one kind of step, so that a fleet is compiled once."""

from typing import NamedTuple, Self

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies.cache import fact
from mrc.policies.workload import PrefixWorkload, Workload

_ONE = np.ones(1, np.int32)
_ALL = np.ones(1, bool)


@struct
class Steps(NamedTuple):
    #: Step s has the spans from offsets[s] up to offsets[s + 1]. A span is neighbouring keys; an access is a span.
    offsets: Array
    first_keys: Array
    span_keys: Array
    time_us: Array
    is_prefix: bool
    first_scored: int
    #: Per step, or one for all: whether it is in the phase that is scored.
    is_in_phase: Array

    @classmethod
    def of(cls, workload: Workload, time_us: Array) -> Self:
        if isinstance(workload, PrefixWorkload):
            blocks = workload.steps
            spans = blocks.span_offsets, workload.span_first_keys.astype(np.uint32), blocks.span_blocks
            return cls(*spans, time_us, True, workload.first_scored, _ALL)
        steps, is_in_phase = workload.steps, _ALL if workload.is_in_phase is None else workload.is_in_phase
        offsets = np.arange(len(steps) + 1) if steps.offsets is None else steps.offsets
        return cls(offsets, steps.keys, _ONE, time_us, False, workload.first_scored, is_in_phase)

    def total(self) -> int:
        return len(self.time_us)

    def first_row(self, step: int) -> int:
        return step if self.is_prefix else as_int(self.offsets[step])

    def expand(self, step: int, keys: Array) -> int:
        """Write the step's keys, and return how many they are."""
        length = 0
        for span in range(self.offsets[step], self.offsets[step + 1]):
            for index in range(fact(self.span_keys, span)):
                keys[length + index] = self.first_keys[span] + index
            length += fact(self.span_keys, span)
        return length
