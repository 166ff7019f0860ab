"""The node time that served requests need, whatever time the fleet spent on them.

Node time is that of the nodes that decode. A node that only prefills counts in proportion to its GPUs.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import DECODES, PREFILLS, FleetParams
from mrc.jit.arrays import Array
from mrc.pricing.bill import NodeTime
from mrc.pricing.step_time import GpuWork, attention_pairs


def prefill_weight(layout: Layout) -> float:
    """What a second of a node that prefills counts for."""
    return layout.front.node.gpu_count / layout.node.gpu_count


def paid_nodes(layout: Layout) -> float:
    """Under a schedule, the most in any hour."""
    return layout.nodes + layout.system.prefill_nodes * prefill_weight(layout)


def prefill_node_s(layout: Layout, cached_tokens: Array, input_tokens: Array | None = None) -> float:
    """To compute what follows `cached_tokens` in each scored request, or else in prompts of `input_tokens`."""
    work = layout.front.work
    assert work is not None
    return work.prefill_s(cached_tokens, input_tokens) * prefill_weight(layout)


def gpu_blocks(params: FleetParams) -> int:
    """The room for KV on one rank."""
    return sum(tier.capacity for tier in params.tiers[: params.gpu_tiers])


class Served(NamedTuple):
    """Tokens by scored request, or by step of a model. A request that was not served has none."""

    input_tokens: Array
    cached_tokens: Array
    output_tokens: Array

    def where(self, chosen: Array) -> "Served":
        return Served(*(tokens[chosen] for tokens in self))

    def decode_iterations(self, tokens_per_iteration: float) -> Array:
        return np.asarray(np.ceil((self.output_tokens - 1).clip(0) / tokens_per_iteration))

    def wasted_draft_tokens(self, layout: Layout) -> int:
        options = layout.system.scheduler
        verified = self.decode_iterations(options.tokens_per_iteration).sum() * (1 + options.draft_tokens)
        return int(verified - (self.output_tokens - 1).clip(0).sum())

    def elastic_time(self, layout: Layout) -> NodeTime:
        """As `analyze` prices it: in full batches, and with no waiting."""
        assert layout.work is not None
        work = GpuWork.of_requests(layout.node, self.input_tokens, self.output_tokens)
        work = replace(work, timing=layout.work.timing)
        return NodeTime(
            prefill_s=prefill_node_s(layout, self.cached_tokens, self.input_tokens),
            decode_s=work.decode_s / layout.system.scheduler.tokens_per_iteration,
            wasted_speculation_s=float(work.timing.marginal_s(self.wasted_draft_tokens(layout), 0, 0)),
        )

    def least_s(self, params: FleetParams, block_tokens: int) -> float:
        """What those nodes take for their part, in as few iterations as the batch limit, the chunk and the KV allow.

        Cached tokens count as shared KV.
        """
        options, ranks = params.scheduling, params.attention_ranks
        rounds = self.decode_iterations(options.tokens_per_iteration) * (params.role != PREFILLS)
        own_tokens = (self.input_tokens - self.cached_tokens).astype(float)
        computed = own_tokens * (params.role != DECODES)
        kv_shares = np.minimum((own_tokens + self.output_tokens / 2) / (float(gpu_blocks(params)) * block_tokens), 1)
        fewest = max(
            rounds.sum() / options.max_batch, (rounds * kv_shares).sum(), computed.sum() / options.chunk_tokens
        )
        if not fewest:
            return 0.0
        pairs = attention_pairs(self.cached_tokens, computed).sum()
        context_tokens = (rounds * (self.input_tokens + self.output_tokens / 2)).sum()
        decoding, prompt_tokens = rounds.sum() / fewest, computed.sum() / fewest
        own = decoding, 0, prompt_tokens, pairs / fewest, context_tokens / fewest
        # The mean iteration has a prompt chunk, where most real ones need no launch of their own.
        timing = params.timing._replace(launch_s=0.0)
        return float(timing.rank_s(*own, decoding * ranks, prompt_tokens * ranks) * fewest / params.ranks)
