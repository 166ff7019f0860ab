"""Sparse attention. Each head reads the top-k blocks among its anchors, its recent window and its heavy hitters."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pyarrow as pa
from msgspec import Meta

from mrc.errors import MrcError
from mrc.generators.keys import Count, Share
from mrc.generators.rng import Floats, Ints, Rng
from mrc.generators.token_loop import Correlation, Deviation, Extent, ModelWorkload, Pull, carry_over, token_batches
from mrc.generators.workload import TrafficScale, WorkloadParams
from mrc.options.tables import impossible
from mrc.trace.attention import KEYS_PER_HEAD, KvLayout, spread_layers

Blocks = Annotated[int, Meta(ge=0, le=10**5)]
SomeBlocks = Annotated[int, Meta(ge=1, le=10**5)]


class Decode(ModelWorkload, frozen=True, kw_only=True, tag="decode"):
    users: Annotated[int, Meta(ge=1, le=4096, description="sequences side by side")] = 1
    context_tokens: Annotated[Count, Meta(description="each one's initial length")]
    prefill: Annotated[bool, Meta(description="first write each context")] = False
    layers: Annotated[Count, Meta(description="layers traced, sized to stand for all")] = 2
    block_tokens: Annotated[int, Meta(ge=1, le=10**5, description="block size")] = 16
    top_k: Annotated[SomeBlocks, Meta(description="blocks per head and token")] = 16
    anchor_blocks: Annotated[Blocks, Meta(description="attention sinks")] = 1
    anchor_pull: Annotated[Pull, Meta(description="pull of the sinks")] = -5.5
    window_blocks: Annotated[SomeBlocks, Meta(description="recent blocks")] = 32
    window_slope: Annotated[Deviation, Meta(description="pull lost per ln(1 + distance)")] = 2.6
    hitters: Annotated[Blocks, Meta(description="heavy-hitter passages")] = 32
    hitter_blocks: Annotated[SomeBlocks, Meta(description="a passage's length")] = 3
    hitter_tokens: Annotated[Count, Meta(description="a passage's lifetime")] = 1200
    hitter_spread: Annotated[Deviation, Meta(description="spread of passages' pulls")] = 1.0
    drift: Annotated[float, Meta(ge=0, le=1000, description="tokens a passage moves per token")] = 0.015
    retrieval_share: Annotated[Share, Meta(description="retrieval heads; the rest stream")] = 0.25
    retrieval_pull: Annotated[Pull, Meta(description="passages' pull on retrieval heads")] = -6.0
    streaming_pull: Annotated[Pull, Meta(description="passages' pull on streaming heads")] = -9.0
    stickiness: Annotated[Correlation, Meta(description="correlation between successive tokens")] = 0.69

    @property
    def candidates(self) -> int:
        return self.anchor_blocks + self.window_blocks + self.hitters * self.hitter_blocks

    def __post_init__(self) -> None:
        if self.layers > (most := self.architecture.attention_layers):
            raise impossible(".layers", self.layers, f"at most the layers of {self.architecture.name}", most)
        if self.top_k > (most := self.candidates):
            raise impossible(".top_k", self.top_k, "at most the anchors, window and hitters together", most)

    def _scaled(self, scale: TrafficScale) -> tuple[int, int, int]:
        """The users, and the tokens and blocks of each one's context."""
        context_tokens = max(1, round(self.context_tokens * scale.context))
        return max(1, round(self.users * scale.users)), context_tokens, -(-context_tokens // self.block_tokens)

    def extent(self, scale: TrafficScale) -> Extent:
        (users, _, blocks), heads = self._scaled(scale), self.layers * self.architecture.kv_heads
        if (most_blocks := blocks + max(blocks, self.tokens // self.block_tokens + 1)) > KEYS_PER_HEAD:
            raise MrcError(f"{self.name}: a context of up to {most_blocks:,} blocks is too long. Raise block_tokens.")
        return Extent(users * heads * self.candidates, users * heads * self.top_k, self.prefill * heads * blocks)

    def tables(self, params: WorkloadParams, tokens: float) -> Iterator[pa.Table]:
        model, (users, context, blocks) = self.architecture, self._scaled(params.scale)
        block_bytes = max(1, self.block_tokens * model.kv_bytes_per_token // (model.kv_heads * self.layers))
        layout = KvLayout(
            model.short_name, users, spread_layers(model.layers, self.layers), model.kv_heads, block_bytes
        )
        for user in range(users * self.prefill):
            yield layout.prefill(user, context, blocks, user * self.layers)
        heads = _Heads(self, params.rng, users, context)
        for numbers in token_batches(0, tokens, self.extent(params.scale).draws_per_token):
            yield layout.decode(*heads.read(numbers), (users * self.prefill + int(numbers[0])) * self.layers)


class _Heads:
    """Arrays are shaped (tokens, layers, users, heads, candidates)."""

    def __init__(self, workload: Decode, rng: Rng, users: int, context_tokens: int) -> None:
        self._workload, self._context_tokens, heads = workload, context_tokens, workload.architecture.kv_heads
        self._each = rng.named("heads").grid(workload.layers, users, heads, 1)
        ranks = np.argsort(rng.named("kinds").grid(workload.layers * heads).uniform("kind"))
        retrieves = ranks.reshape(workload.layers, 1, heads, 1) < round(workload.retrieval_share * len(ranks))
        self._hitter_pulls = np.where(retrieves, workload.retrieval_pull, workload.streaming_pull)
        self._noise: Floats | None = None

    def read(self, numbers: Ints) -> tuple[Ints, Floats]:
        """The top-k positions in order, below zero where there are fewer, and each one's share of attention."""
        workload, now = self._workload, numbers.reshape(-1, 1, 1, 1, 1)
        newest, distances = (self._context_tokens + now) // workload.block_tokens, np.arange(workload.window_blocks)
        parts = [
            (newest - distances, -workload.window_slope * np.log1p(distances)),
            (np.arange(workload.anchor_blocks), np.full(workload.anchor_blocks, workload.anchor_pull)),
            self._hitters(now),
        ]
        shape = (len(numbers), *self._each.states.shape[:-1])
        positions, pulls = (
            np.concatenate([np.broadcast_to(part[side], (*shape, part[side].shape[-1])) for part in parts], axis=-1)
            for side in (0, 1)
        )
        noise = self._each.numbered(now).numbered(np.arange(workload.candidates)).normal("noise")
        self._noise = carry_over(noise, workload.stickiness, self._noise)[-1]
        logits = np.where((positions >= 0) & (positions <= newest), pulls + noise, -np.inf)
        shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        logits[..., 0] = np.inf
        # Of candidates that name the same block, only the strongest counts.
        order = np.lexsort((-logits, positions))
        positions, logits, shares = (np.take_along_axis(values, order, -1) for values in (positions, logits, shares))
        logits[..., 1:][positions[..., 1:] == positions[..., :-1]] = -np.inf
        top = np.sort(np.argsort(-logits, kind="stable")[..., : workload.top_k])
        positions = np.where(logits > -np.inf, positions, -1)
        return np.take_along_axis(positions, top, -1), np.take_along_axis(shares, top, -1).round(4)

    def _hitters(self, now: Ints) -> tuple[Ints, Floats]:
        workload = self._workload
        slots = self._each.named("hitters").numbered(np.arange(workload.hitters))
        lives, ages = np.divmod(
            now + (slots.uniform("age") * workload.hitter_tokens).astype(np.int64), workload.hitter_tokens
        )
        passages = slots.numbered(lives)
        # One that drifts two blocks past the prompt starts over, or a long-lived one would leave the context for good.
        places = passages.uniform("place") * self._context_tokens + ages * workload.drift
        starts = places % (self._context_tokens + 2 * workload.block_tokens) // workload.block_tokens
        positions = starts.astype(np.int64)[..., None] + np.arange(workload.hitter_blocks)
        pulls = self._hitter_pulls + workload.hitter_spread * passages.normal("pull")
        return positions.reshape(*starts.shape[:-1], -1), np.repeat(pulls, workload.hitter_blocks, axis=-1)
