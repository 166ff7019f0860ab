"""How long a node takes: rooflines for the dense weights and the experts, attention, communication and overheads.

Only this file reads the coefficients. The timed loop compiles the methods of `StepTime`, so the formula keeps to
arithmetic that works alike on numbers and on arrays.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mrc.catalog import Engine
from mrc.pricing.node import GB, Node
from mrc.pricing.step_parts import Products, StepParts

#: A number, or an array of them.
Amount: TypeAlias = Any
#: Of a rank whose weights leave no room to go by.
_BATCH_WITHOUT_ROOM = 64


class StepTime(NamedTuple):
    """The coefficients of one iteration of an attention rank, in seconds."""

    #: Per iteration, whatever it holds.
    overhead_s: float = 0.0
    #: To read the weights once, routed experts aside.
    weights_s: float = 0.0
    #: Per token computed: products with those weights, passes over its hidden state, and communication.
    token_s: float = 0.0
    #: Per pair of a prompt token and one before it.
    pair_s: float = 0.0
    #: Per token of context that decoding reads.
    context_s: float = 0.0
    #: As `pair_s`, in layers that attend only to a window or to the top k entries, and the most that it is per token.
    limited_pair_s: float = 0.0
    limited_token_s: float = 0.0
    #: As `context_s`, in those layers, and the most that it is per sequence.
    limited_context_s: float = 0.0
    limited_sequence_s: float = 0.0
    #: Per sequence: to schedule and sample it, and to read and write its recurrent state.
    sequence_s: float = 0.0
    #: The part of `token_s` that does not overlap with reading the weights.
    exposed_token_s: float = 0.0
    #: To read every routed expert once, and the share of those still unread that one more token leaves so.
    experts_s: float = 0.0
    unpicked_share: float = 0.0
    #: Per token of the whole node in routed experts. Each gets too few tokens to hide this behind its weights.
    expert_token_s: float = 0.0
    #: The least that an iteration with a prompt chunk takes if it has more tokens than any CUDA graph.
    launch_s: float = 0.0
    graph_tokens: float = 0.0
    #: The tokens proposed for each sequence. The draft model adds a share of the iteration, and reads the head.
    draft_tokens: float = 0.0
    draft_share: float = 0.0
    draft_s: float = 0.0
    #: Outside the iterations: per request, and per token of its prompt.
    request_overhead_s: float = 0.0
    tokenize_s: float = 0.0
    #: The attention ranks of the node.
    ranks: float = 1.0

    @classmethod
    @lru_cache
    def modelled(cls, node: Node, *, draft_tokens: int = 0) -> Self:
        return cls(*map(float, cls.under(node.engine_details, StepParts.of(node), draft_tokens)))

    @classmethod
    def under(cls, engine: Engine, parts: StepParts, draft_tokens: int = 0) -> Self:
        """The engine's constants and the parts may be arrays, so that a fit times many nodes at once."""
        memory, compute = engine.memory_scale, engine.compute_scale

        def products_s(products: Products, widened_share: Amount) -> Amount:
            quantized_s = products.fp8_s / engine.fp8_share + products.fp4_s / engine.fp4_share
            return compute * (products.bf16_s + quantized_s + products.widened_s / widened_share)

        kernels_s = (
            parts.layers_overhead_s * engine.overhead_scale
            + parts.expert_layers * engine.expert_overhead_s
            + parts.extra_kernels * engine.kernel_s
            + parts.collective_hops * engine.collective_s
        )
        remote_s = parts.remote_collectives * engine.remote_collective_s
        overhead_s = kernels_s * engine.fp4_gpu_overhead_share**parts.has_fp4 + remote_s
        weights_s = parts.weights_s * memory
        exposed_token_s = parts.hidden_s * memory + parts.all_reduce_s + parts.all_to_all_s * engine.all_to_all_scale
        # A dense matrix is widened once for many tokens.
        dense_products_s = products_s(parts.products, 1.0)
        expert_copies_s = parts.expert_copies_s * engine.expert_passes * memory
        return cls(
            overhead_s=overhead_s,
            weights_s=weights_s,
            token_s=dense_products_s + exposed_token_s,
            pair_s=parts.pair_s * compute,
            context_s=np.maximum(parts.context_s * memory, parts.context_compute_s * compute * (1 + draft_tokens)),
            limited_pair_s=parts.limited_pair_s * compute,
            limited_token_s=parts.limited_token_s * compute,
            limited_context_s=parts.limited_context_s * memory,
            limited_sequence_s=parts.limited_sequence_s * memory,
            sequence_s=engine.sequence_s + parts.recurrent_s * memory,
            exposed_token_s=exposed_token_s + dense_products_s * engine.exposed_share,
            experts_s=parts.experts_s * memory,
            unpicked_share=parts.unpicked_share,
            expert_token_s=products_s(parts.expert_products, engine.widened_share) + expert_copies_s,
            launch_s=parts.layers * engine.launch_s + parts.expert_layers * engine.expert_launch_s,
            graph_tokens=engine.graph_tokens,
            # As in EAGLE and multi-token prediction: one more layer and the head, run once for each draft token.
            draft_tokens=draft_tokens,
            draft_share=draft_tokens / parts.layers,
            draft_s=draft_tokens * parts.head_s * memory,
            # The scheduler forms a batch while the one before it runs, so a new request misses an iteration.
            request_overhead_s=engine.request_s + overhead_s + weights_s,
            tokenize_s=engine.tokenize_s,
            ranks=parts.ranks,
        )

    @classmethod
    def of_layers(cls, node: Node, layers: int, model_share: float | None) -> Self:
        """Of some layers alone. Where the model is unknown, so is its share, and only their overhead is left."""
        if model_share is None:
            engine = node.engine_details
            scale = engine.overhead_scale * (engine.fp4_gpu_overhead_share if node.gpu.fp4_tflops else 1)
            return cls(overhead_s=layers * node.gpu.layer_overhead_s * scale)
        return cls.modelled(node).scaled(model_share)

    def scaled(self, factor: float) -> Self:
        return self._replace(**{key: value * factor for key, value in self._asdict().items() if key[-2:] == "_s"})

    def rank_s(
        self,
        decoding: Amount,
        prefilling: Amount,
        prompt_tokens: Amount,
        pairs: Amount,
        context_tokens: Amount,
        node_decoding: Amount,
        node_prompt_tokens: Amount,
    ) -> Amount:
        """One iteration as one rank sees it. The last two are sums over the node's ranks, which share the experts."""
        tokens = prompt_tokens + decoding * (1.0 + self.draft_tokens)
        node_tokens = node_prompt_tokens + node_decoding * (1.0 + self.draft_tokens)
        dense_s = np.maximum(self.weights_s + tokens * self.exposed_token_s, tokens * self.token_s)
        experts_s = self.experts_s * (1.0 - self.unpicked_share**node_tokens) + node_tokens * self.expert_token_s
        gpu_s = self.overhead_s + dense_s + experts_s + (decoding + prefilling) * self.sequence_s
        gpu_s = gpu_s + self.attention_s(prompt_tokens, pairs, decoding, context_tokens)
        gpu_s = gpu_s + (decoding > 0.0) * (gpu_s * self.draft_share + self.draft_s)
        return np.maximum(gpu_s, (prompt_tokens > 0.0) * (tokens > self.graph_tokens) * self.launch_s)

    def attention_s(self, prompt_tokens: Amount, pairs: Amount, decoding: Amount, context_tokens: Amount) -> Amount:
        # Exact where all contexts are within the limit, or all beyond it.
        limited_s = np.minimum(pairs * self.limited_pair_s, prompt_tokens * self.limited_token_s)
        limited_s = limited_s + np.minimum(context_tokens * self.limited_context_s, decoding * self.limited_sequence_s)
        return pairs * self.pair_s + context_tokens * self.context_s + limited_s

    def marginal_s(self, tokens: Amount, pairs: Amount, context_tokens: Amount) -> Amount:
        """The node time that some work adds to iterations that are full without it, on every rank."""
        own_s = tokens * self.token_s + self.attention_s(tokens, pairs, 0.0, context_tokens)
        return own_s / self.ranks + tokens * self.expert_token_s

    def request_s(self, prompt_tokens: Amount) -> Amount:
        """What a request spends outside the engine's iterations."""
        return self.request_overhead_s + prompt_tokens * self.tokenize_s

    def prefill_s(self, prompt_tokens: Amount, batch: int = 1) -> Amount:
        """One iteration in which one rank computes a batch of whole prompts."""
        tokens = batch * prompt_tokens
        return self.rank_s(0, batch, tokens, batch * attention_pairs(0, prompt_tokens), 0, 0, tokens)

    def decode_s(self, context_tokens: Amount, batch: Amount) -> Amount:
        """One iteration of a node's `batch` sequences, spread over its ranks."""
        own = np.maximum(batch / self.ranks, np.minimum(batch, 1))
        return self.rank_s(own, 0, 0, 0, own * context_tokens, batch, 0)

    @property
    def cost_per_depth(self) -> float:
        """The share by which each token before it makes a prompt token slower."""
        return float(self.marginal_s(0, 1, 0) / self.marginal_s(1, 0, 0))

    def behind_gateway(self, engine: Engine) -> Self:
        return self._replace(tokenize_s=self.tokenize_s + engine.gateway_token_s)

    def with_streamed_weights(self, streamed_s: float) -> Self:
        """The weights outside HBM take `streamed_s` to arrive, while the others are read."""
        return self._with_one_read(streamed_s) if streamed_s > self.weights_s + self.experts_s else self

    def with_weights_read(self, node: Node, read_bytes: Amount) -> Self:
        """For a trace that says which weights each iteration reads."""
        return self._with_one_read(read_bytes / _hbm_bytes_per_s(node))

    def _with_one_read(self, weights_s: Amount) -> Self:
        token_s = self.token_s + self.expert_token_s * self.ranks
        return self._replace(weights_s=weights_s, token_s=token_s, experts_s=0.0, expert_token_s=0.0)

    def with_context_in_bytes(self, node: Node) -> Self:
        """For a trace that says which KV is read: `context_tokens` counts its bytes."""
        return self._replace(context_s=self.ranks / _hbm_bytes_per_s(node), limited_context_s=0.0)


def attention_pairs(cached_tokens: Amount, tokens: Amount) -> Amount:
    """Of `tokens` that follow `cached_tokens`, each with all that come before it."""
    return tokens * (cached_tokens + tokens / 2)


def _hbm_bytes_per_s(node: Node) -> float:
    return node.gpu_count * node.gpu.memory_gb_s * GB * node.gpu.memory_efficiency / node.engine_details.memory_scale


@dataclass(frozen=True)
class GpuWork:
    """The node time that some requests take, as if iterations were always full."""

    timing: StepTime
    decode_batch: int
    input_tokens: NDArray[np.float64]
    output_tokens: float
    #: The tokens of context that decoding reads, over all its iterations.
    context_tokens: float

    @classmethod
    def of_requests(cls, node: Node, input_tokens: NDArray[Any], output_tokens: NDArray[Any]) -> Self:
        inputs, outputs = input_tokens.astype(np.float64), output_tokens.astype(np.float64)
        work = cls.of_decoding(node, float(outputs.sum()), float(attention_pairs(inputs, outputs).sum()), None)
        return replace(work, input_tokens=inputs)

    @classmethod
    def of_decoding(cls, node: Node, output_tokens: float, context_tokens: float, decode_batch: int | None) -> Self:
        """From sums alone, with no prompts."""
        if decode_batch is None:
            sequence_bytes = context_tokens / max(output_tokens, 1) * node.resident_kv_bytes_per_token
            fitting = node.free_memory_bytes // max(sequence_bytes + node.model.fixed_bytes_per_sequence, 1)
            most = (node.default_max_batch if fitting >= 0 else _BATCH_WITHOUT_ROOM) * node.attention_ranks
            decode_batch = int(np.clip(fitting, 1, most)) if fitting >= 0 else most
        return cls(StepTime.modelled(node), decode_batch, np.zeros(0), output_tokens, context_tokens)

    @property
    def decode_s(self) -> float:
        iteration_s = self.timing.decode_s(self.context_tokens / (self.output_tokens or 1), self.decode_batch)
        return float(iteration_s * self.output_tokens / self.decode_batch)

    def prefill_s(self, cached_tokens: Amount, input_tokens: Amount = None) -> float:
        """The time to compute what follows `cached_tokens` in each request, or else in prompts of `input_tokens`."""
        tokens = np.asarray(self.input_tokens if input_tokens is None else input_tokens, np.float64) - cached_tokens
        return float(self.timing.marginal_s(tokens.sum(), attention_pairs(cached_tokens, tokens).sum(), 0))
