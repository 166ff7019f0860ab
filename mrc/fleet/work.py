"""The node time that served requests need, whatever time the fleet spent on them."""

from typing import NamedTuple

import numpy as np

from mrc.fleet.layout import Layout
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import NodeTime
from mrc.pricing.step_time import attention_pairs
from mrc.results import ratio


class Served(NamedTuple):
    """Tokens by scored request, or by step of a model. A request that was not served has none."""

    input_tokens: Array
    cached_tokens: Array
    output_tokens: Array

    def where(self, chosen: Array) -> "Served":
        return Served(*(tokens[chosen] for tokens in self))

    def decode_iterations(self, layout: Layout) -> Array:
        return np.asarray(np.ceil((self.output_tokens - 1).clip(0) / layout.system.scheduler.tokens_per_iteration))

    def wasted_draft_tokens(self, layout: Layout) -> int:
        verified = self.decode_iterations(layout).sum() * (1 + layout.system.scheduler.draft_tokens)
        return int(verified - (self.output_tokens - 1).clip(0).sum())

    def elastic_time(self, layout: Layout) -> NodeTime:
        """As `analyze` prices it: at the usual batch, and with no waiting."""
        work = layout.work
        assert work is not None
        served_share = ratio(int(self.output_tokens.sum()), work.output_tokens) or 0
        return NodeTime(
            prefill_s=work.prefill_s(self.cached_tokens, self.input_tokens),
            decode_s=work.decode_s * served_share / layout.system.scheduler.tokens_per_iteration,
            wasted_speculation_s=float(work.timing.marginal_s(self.wasted_draft_tokens(layout), 0, 0)),
        )

    def least_node_s(self, layout: Layout) -> float:
        """In as few iterations as the batch limit, the chunk and the KV allow. Cached tokens count as shared KV."""
        assert isinstance(layout.workload, PrefixWorkload)
        params, ranks, rounds = layout.params, layout.node.attention_ranks, self.decode_iterations(layout)
        computed = (self.input_tokens - self.cached_tokens).astype(float)
        room_tokens = (
            sum(tier.capacity for tier in params.tiers[: params.gpu_tiers]) * layout.workload.steps.block_tokens
        )
        kv_shares = np.minimum((computed + self.output_tokens / 2) / room_tokens, 1)
        options = params.scheduling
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
        return float(timing.rank_s(*own, decoding * ranks, prompt_tokens * ranks) * fewest / ranks)
