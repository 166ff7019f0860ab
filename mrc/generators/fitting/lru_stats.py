"""What an LRU cache sees in a prefix trace: the measure by which a recipe is fitted and judged."""

import numpy as np
from numpy.typing import ArrayLike

from mrc.curves.lru import Curve
from mrc.curves.runs import find_runs
from mrc.generators.rng import Floats, Ints
from mrc.options.counting import DEFAULT_BLOCK_TOKENS
from mrc.trace import PrefixTrace
from mrc.trace.blocks import cut_into_blocks


class LruStats:
    def __init__(self, trace: PrefixTrace) -> None:
        self.time_s: Floats = trace.numbers("time_s", np.float64)
        self.blocks = cut_into_blocks(trace, trace.hash_block_tokens or DEFAULT_BLOCK_TOKENS)
        self.runs = find_runs(self.blocks).in_prompts(self.blocks.lookup_blocks)
        self.total_tokens = max(1, int(self.blocks.input_tokens.sum()))

    def keys_at(self, rows: Ints, depth_blocks: Ints | int) -> Ints:
        """The block that each row has at a depth, which must lie within it."""
        steps = self.blocks
        before = np.append(0, np.cumsum(steps.span_blocks, dtype=np.int64))
        position = before[steps.span_offsets[rows]] + depth_blocks
        span = np.searchsorted(before, position, "right") - 1
        return np.asarray(steps.chain_offsets[steps.span_chains[span]] + position - before[span])

    def hit_ratios(self, capacity_blocks: ArrayLike) -> Floats:
        return np.asarray(Curve.of_runs(self.runs, self.blocks).hits_at(capacity_blocks) / self.total_tokens)

    def ttl_hit_ratios(self, ttls_s: Floats) -> Floats:
        """With no limit on size, at each of some ascending TTLs."""
        ages_s = self.time_s[self.runs.step] - self.time_s[self.runs.previous_step]
        hit_blocks = np.bincount(np.searchsorted(ttls_s, ages_s, "right"), self.runs.length, len(ttls_s) + 1)
        return np.cumsum(hit_blocks[:-1]) * self.blocks.block_tokens / self.total_tokens
