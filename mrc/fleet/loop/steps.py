"""Both kinds of trace as one kind of step, so that routers are compiled once."""

from typing import NamedTuple, Self

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies.workload import PrefixWorkload, Workload

_ONE = np.ones(1, np.int32)
_ALL = np.ones(1, bool)


@struct(inlined=False)
class Steps(NamedTuple):
    #: Step s has the spans from offsets[s] up to offsets[s + 1]. A span is the first keys of a chain.
    offsets: Array
    #: Per span. An access is a span, and its key a chain.
    chains: Array
    #: Per span, or one for all.
    lengths: Array
    #: Of a prefix trace: each chain's first key, and the depth of that in a prompt.
    first_keys: Array
    depths: Array
    chain_count: int
    time_us: Array
    first_scored: int
    #: Per step, or one for all: whether it is in the phase that is scored.
    is_in_phase: Array

    @classmethod
    def of(cls, workload: Workload, time_us: Array) -> Self:
        if isinstance(workload, PrefixWorkload):
            blocks = workload.steps
            spans = blocks.span_offsets, blocks.span_chains.astype(np.uint32), blocks.span_blocks.astype(np.int32)
            chains = blocks.chain_offsets, blocks.chain_depths.astype(np.int64), len(blocks.chain_depths)
            return cls(*spans, *chains, time_us, workload.first_scored, _ALL)
        steps, is_in_phase = workload.steps, _ALL if workload.is_in_phase is None else workload.is_in_phase
        offsets = np.arange(len(steps) + 1) if steps.offsets is None else steps.offsets
        chains = np.zeros(0, np.int64), np.zeros(0, np.int64), steps.key_count
        return cls(offsets, steps.keys, _ONE, *chains, time_us, workload.first_scored, is_in_phase)

    def span_keys(self, span: int) -> int:
        return as_int(self.lengths[min(span, len(self.lengths) - 1)])

    def chain_of(self, key: int) -> int:
        low, high = 0, self.chain_count
        while high - low > 1:
            middle = (low + high) // 2
            if self.first_keys[middle] <= key:
                low = middle
            else:
                high = middle
        return low
