"""The blocks that requests in flight hold on each rank, counted once however many share them."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.steps import Steps
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int

_HOLDER = record(i4="blocks longer shorter")


@struct(inlined=False)
class Holders(NamedTuple):
    """Every span starts at the head of its chain, so the longest that is held there covers all others."""

    steps: Steps
    #: Holder 1 + s is span s, in a list of those held on its rank and chain, longest first. Holder 0 is none.
    holders: Array
    #: By rank and chain.
    longest: Array
    #: Per rank.
    blocks: Array

    @classmethod
    def empty(cls, steps: Steps, ranks: int) -> Self:
        holders = np.zeros(1 + len(steps.chains) * bool(ranks), _HOLDER)
        return cls(steps, holders, np.zeros((ranks, steps.chain_count), np.int32), np.zeros(ranks, np.int64))

    def held(self, rank: int, chain: int) -> int:
        return as_int(self.holders[self.longest[rank, chain]]["blocks"])

    def lacking(self, rank: int, step: int, blocks: int) -> int:
        """How many of the step's first blocks are not held there."""
        steps, count = self.steps, 0
        for span in range(steps.offsets[step], steps.offsets[step + 1]):
            length = min(blocks, steps.span_keys(span))
            count += max(0, length - self.held(rank, as_int(steps.chains[span])))
            blocks -= length
        return count

    def hold(self, rank: int, step: int, blocks: int) -> None:
        """Let the step hold its first blocks. With 0 it lets go of them."""
        steps, holders = self.steps, self.holders
        for span in range(steps.offsets[step], steps.offsets[step + 1]):
            chain, holder, length = as_int(steps.chains[span]), holders[1 + span], min(blocks, steps.span_keys(span))
            if length == 0 and holder["blocks"] == 0:
                break
            before, longer, shorter = self.held(rank, chain), as_int(holder["longer"]), as_int(holder["shorter"])
            follower, leader = shorter, longer
            if length:
                longer, shorter = 0, as_int(self.longest[rank, chain])
                while holders[shorter]["blocks"] > length:
                    longer, shorter = shorter, as_int(holders[shorter]["shorter"])
                follower = leader = 1 + span
            holder["blocks"], holder["longer"], holder["shorter"] = length, longer, shorter
            holders[shorter]["longer"] = leader
            if longer:
                holders[longer]["shorter"] = follower
            else:
                self.longest[rank, chain] = follower
            self.blocks[rank] += self.held(rank, chain) - before
            blocks -= length
