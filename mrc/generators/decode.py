"""Sparse attention. Each head reads the top-k blocks among its anchors, its recent window and its heavy hitters."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.dice import Dice, Floats, Ints
from mrc.generators.keys import SHARE, Number, flag, impossible, key
from mrc.generators.token_loop import CORRELATION, COUNT, PULL, SPREAD, TokenLoop, carry_over, dice_grid, normal
from mrc.generators.workload import Setting
from mrc.trace.attention import KEYS_PER_HEAD, KvLayout, spread_layers

_BLOCKS, _SOME_BLOCKS = Number(0, 10**5, whole=True), Number(1, 10**5, whole=True)


@dataclass(frozen=True, kw_only=True)
class Decode(TokenLoop):
    users: int = key(Number(1, 4096, whole=True), "sequences that decode side by side", 1)
    context_tokens: int = key(COUNT, "tokens of each sequence before decoding starts")
    prefill: bool = key(
        flag, "first write each user's context, so that the tiers start as a prefill leaves them", False
    )
    layers: int = key(COUNT, "layers to trace; their blocks are sized to stand for all of the model's", 2)
    block_tokens: int = key(_SOME_BLOCKS, "tokens in a block", 16)
    top_k: int = key(_SOME_BLOCKS, "blocks that a head reads for a token, the one being written included", 16)
    anchor_blocks: int = key(_BLOCKS, "first blocks, which are attention sinks", 1)
    anchor_pull: float = key(PULL, "how strongly they draw a head", -5.5)
    window_blocks: int = key(_SOME_BLOCKS, "recent blocks that a head may read", 32)
    window_slope: float = key(SPREAD, "what a recent block loses in pull each time its distance grows e-fold", 2.6)
    hitters: int = key(_BLOCKS, "passages anywhere in the context that a head may read: its heavy hitters", 32)
    hitter_blocks: int = key(_SOME_BLOCKS, "neighbouring blocks in such a passage", 3)
    hitter_tokens: int = key(COUNT, "tokens until a passage gives way to another", 1200)
    hitter_spread: float = key(SPREAD, "how far passages differ in pull", 1.0)
    drift: float = key(Number(0, 1000), "tokens by which a passage moves on for each token decoded", 0.015)
    retrieval_share: float = key(SHARE, "share of retrieval heads; the rest are streaming heads", 0.25)
    retrieval_pull: float = key(PULL, "how strongly passages draw a retrieval head", -6.0)
    streaming_pull: float = key(PULL, "how strongly passages draw a streaming head", -9.0)
    stickiness: float = key(CORRELATION, "correlation of a head's preferences with those for the token before", 0.69)

    def check(self, where: str) -> None:
        if self.layers > (most := self.model.attention_layers):
            raise impossible(f"{where}.layers", self.layers, f"at most the layers of {self.model.name}", most)
        if self.top_k > (most := self.anchor_blocks + self.window_blocks + self.hitters * self.hitter_blocks):
            raise impossible(f"{where}.top_k", self.top_k, "at most the anchors, window and hitters together", most)

    def tables(self, setting: Setting, tokens: float) -> Iterator[pa.Table]:
        model, users = self.model, max(1, round(self.users * setting.scale.users))
        context = max(1, round(self.context_tokens * setting.scale.context))
        blocks = -(-context // self.block_tokens)
        if blocks > KEYS_PER_HEAD // 2:
            raise MrcError(f"{self.name}: a context of {blocks:,} blocks is too long. Raise block_tokens.")
        block_bytes = max(1, self.block_tokens * model.kv_bytes_per_token // (model.kv_heads * self.layers))
        layout = KvLayout(
            model.short_name, users, spread_layers(model.layers, self.layers), model.kv_heads, block_bytes
        )
        for user in range(users * self.prefill):
            yield layout.prefill(user, context, blocks, user * self.layers)
        heads = _Heads(self, setting.dice, users, context)
        for numbers in self.stretches(0, tokens, heads.draws):
            yield layout.decode(*heads.read(numbers), (users * self.prefill + int(numbers[0])) * self.layers)


class _Heads:
    """Arrays are shaped (tokens, layers, users, heads, candidates)."""

    def __init__(self, workload: Decode, dice: Dice, users: int, context_tokens: int) -> None:
        self._workload, self._context_tokens, heads = workload, context_tokens, workload.model.kv_heads
        self._each = dice_grid(dice.named("heads"), workload.layers, users, heads, 1)
        ranks = np.argsort(dice_grid(dice.named("kinds"), workload.layers * heads).uniform("kind"))
        retrieves = ranks.reshape(workload.layers, 1, heads, 1) < round(workload.retrieval_share * len(ranks))
        self._hitter_pulls = np.where(retrieves, workload.retrieval_pull, workload.streaming_pull)
        self._candidates = workload.anchor_blocks + workload.window_blocks + workload.hitters * workload.hitter_blocks
        self._noise: Floats | None = None
        self.draws = self._each.words.size * self._candidates

    def read(self, numbers: Ints) -> tuple[Ints, Floats]:
        """The top-k positions in order, below zero where there are fewer, and each one's share of attention."""
        workload, now = self._workload, numbers.reshape(-1, 1, 1, 1, 1)
        newest, distances = (self._context_tokens + now) // workload.block_tokens, np.arange(workload.window_blocks)
        parts = [
            (newest - distances, -workload.window_slope * np.log1p(distances)),
            (np.arange(workload.anchor_blocks), np.full(workload.anchor_blocks, workload.anchor_pull)),
            self._hitters(now),
        ]
        shape = (len(numbers), *self._each.words.shape[:-1])
        positions, pulls = (
            np.concatenate([np.broadcast_to(part[side], (*shape, part[side].shape[-1])) for part in parts], axis=-1)
            for side in (0, 1)
        )
        noise = normal(self._each.numbered(now).numbered(np.arange(self._candidates)), "noise")
        self._noise = carry_over(noise, workload.stickiness, self._noise)[-1]
        logits = np.where((positions >= 0) & (positions <= newest), pulls + noise, -np.inf)
        shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        logits[..., 0] = np.inf
        # Of candidates that name the same block, only the strongest counts.
        order = np.lexsort((-logits, positions))
        positions, logits, shares = (np.take_along_axis(own, order, -1) for own in (positions, logits, shares))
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
        pulls = self._hitter_pulls + workload.hitter_spread * normal(passages, "pull")
        return positions.reshape(*starts.shape[:-1], -1), np.repeat(pulls, workload.hitter_blocks, axis=-1)
