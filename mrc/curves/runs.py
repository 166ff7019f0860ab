"""Reuse distances of a prefix trace, by runs of blocks.

Under LRU the blocks last touched by one request lie together in the stack, head first. So a request meets a few runs,
each with one distance and one age, and the work follows requests, not blocks.
"""

from typing import NamedTuple

import numpy as np

from mrc.curves.tally import Tally
from mrc.jit import kernel
from mrc.jit.arrays import Array
from mrc.trace.blocks import BlockSteps


class Runs(NamedTuple):
    """Neighbouring blocks of request `step` that request `previous_step` touched last, ordered by step and depth."""

    step: Array
    previous_step: Array
    #: The position of the run's first block in its request.
    depth: Array
    length: Array
    #: The blocks above the run's first in the LRU stack. A cache of C blocks holds clip(C - distance, 0, length).
    distance: Array

    def where(self, keep: Array) -> "Runs":
        return Runs(*(column[keep] for column in self))

    def in_prompts(self, lookup_blocks: Array) -> "Runs":
        """The runs without the blocks that lie in replies, which nothing looks up."""
        length = np.minimum(self.length, lookup_blocks[self.step] - self.depth).astype(np.int32)
        return self._replace(length=length).where(length > 0)

    def by_previous_step(self, request_count: int) -> tuple[Array, "Runs"]:
        """The runs regrouped by the request that touched them last, and the offsets of the groups."""
        offsets = np.append(0, np.cumsum(np.bincount(self.previous_step, minlength=request_count)))
        return offsets, self.where(np.argsort(self.previous_step))


def find_runs(blocks: BlockSteps) -> Runs:
    most = 2 * len(blocks.span_chains)
    runs = Runs(*(np.empty(most, dtype) for dtype in (np.int32, np.int32, np.int32, np.int32, np.int64)))
    top_spans = np.full(len(blocks.chain_depths), -1, np.int32)
    owned = Tally.of_size(len(blocks))
    count = _find_runs(blocks.span_offsets, blocks.span_chains, blocks.span_blocks, top_spans, owned, runs)
    return Runs(*(column[:count] for column in runs))


@kernel
def _find_runs(offsets: Array, chains: Array, lengths: Array, top_spans: Array, owned: Tally, runs: Runs) -> int:
    # Each chain has a stack of spans: the top one is the latest, and each below it is older and reaches further.
    below = np.empty(len(chains), np.int32)
    owners = np.empty(len(chains), np.int32)
    count = 0
    for request in range(len(offsets) - 1):
        depth = 0
        previous_owner = -1
        for span in range(offsets[request], offsets[request + 1]):
            top = top_spans[chains[span]]
            covered = 0
            while top >= 0 and covered < lengths[span]:
                owner = int(owners[top])
                length = int(min(lengths[top], lengths[span])) - covered
                if owner == previous_owner:
                    runs.length[count - 1] += length
                else:
                    runs.step[count] = request
                    runs.previous_step[count] = owner
                    runs.depth[count] = depth + covered
                    runs.length[count] = length
                    # The blocks before this run are all above it, and have just been taken from their owners.
                    runs.distance[count] = owned.after(owner) + depth + covered
                    count += 1
                    previous_owner = owner
                owned.add(owner, -length)
                covered += length
                if lengths[top] <= lengths[span]:
                    top = below[top]
            below[span] = top
            owners[span] = request
            top_spans[chains[span]] = span
            depth += int(lengths[span])
        owned.add(request, depth)
    return count
