"""Layers that mix tokens alike, and what one of them stores, reads and computes."""

import math
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from mrc.catalog.cache_groups import CacheGroup
from mrc.catalog.entry import NotNegative, Strict, Whole, WholeOrZero, doc

Count = Annotated[int, Meta(ge=0, le=2**40)]


class Latent(Strict, frozen=True):
    """Multi-head latent attention, which stores one vector per token and layer."""

    kv_rank: Annotated[Whole, doc("The width of the stored vector, without its rotary part.")]
    rope_dim: Annotated[WholeOrZero, doc("The width of the rotary part.")]
    value_dim: Annotated[Whole, doc("The width of a head's value.")]
    query_rank: Annotated[WholeOrZero, doc("The width that queries are compressed to, if they are.")] = 0


class Indexer(Strict, frozen=True):
    """Scores the whole context cheaply, to pick the entries that sparse attention reads."""

    heads: Annotated[Whole, doc("The indexer's query heads.")]
    head_dim: Annotated[Whole, doc("The width of its queries, and of its one key.")]
    key_bytes: Annotated[Whole, doc("What it stores for each entry, whatever the precision of the KV.")]


class Read(NamedTuple):
    """What some layers do for a new token, per token of context."""

    flops: float
    bytes: float
    #: Context beyond this adds nothing.
    most_tokens: float = math.inf
    #: What decoding computes beyond `flops`: it attends to a latent as it is stored, which is wider than a head.
    absorbed_flops: float = 0

    @property
    def decode_flops(self) -> float:
        return self.flops + self.absorbed_flops

    @property
    def is_limited(self) -> bool:
        return self.most_tokens < math.inf


class LayerGroup(Strict, frozen=True, kw_only=True, omit_defaults=True):
    """Its methods need the widths that `Model.layer_groups` fills in."""

    kind: Annotated[Literal["full", "window", "compressed", "recurrent"], doc("What these layers keep.")]
    layers: Annotated[Whole, doc("How many there are.")]
    heads: Annotated[WholeOrZero, doc("Query heads, if not the model's.")] = 0
    kv_heads: Annotated[WholeOrZero, doc("Key and value heads, if not the model's.")] = 0
    head_dim: Annotated[WholeOrZero, doc("The width of a query or key, if not the model's.")] = 0
    value_dim: Annotated[WholeOrZero, doc("The width of a value, if not that of a key.")] = 0
    latent: Annotated[Latent | None, doc("As `latent`, for these layers alone.")] = None
    window_tokens: Annotated[WholeOrZero, doc("The window, which a compressed layer keeps uncompressed.")] = 0
    tokens_per_entry: Annotated[Whole, doc("Tokens that a compressed layer merges into one entry.")] = 1
    top_k: Annotated[WholeOrZero, doc("For sparse attention, the entries that a token attends to.")] = 0
    indexer: Annotated[Indexer | None, doc("Where these layers pick those entries themselves.")] = None
    borrows: Annotated[bool, doc("They read another layer's KV, and store none.")] = False
    kv_values: Annotated[NotNegative, doc("The values in one layer's entry, if the widths do not give them.")] = 0
    quantized_extra_bytes: Annotated[WholeOrZero, doc("What an entry of under 16 bits a value adds, as scales.")] = 0
    state_bytes: Annotated[Count, doc("The state of one sequence in a recurrent or compressed layer.")] = 0
    parameters: Annotated[
        Count, doc("Of one layer, without its feed-forward part, if the widths do not give them.")
    ] = 0

    def __post_init__(self) -> None:
        if self.kind in ("window", "compressed") and not self.window_tokens:
            raise ValueError(f"{self.kind} layers need `window_tokens`")
        if self.indexer and not self.top_k:
            raise ValueError("layers with an indexer need `top_k`")
        kinds_by_key = {
            "window_tokens": ("window", "compressed"),
            "state_bytes": ("recurrent", "compressed"),
            "top_k": ("full", "compressed"),
            "kv_values": ("full", "window", "compressed"),
        }
        for key, kinds in kinds_by_key.items():
            if getattr(self, key) and self.kind not in kinds:
                raise ValueError(f"{self.kind} layers have no `{key}`")
        if (self.kind == "compressed") != (self.tokens_per_entry > 1):
            raise ValueError("`tokens_per_entry` must be above 1 for compressed layers, and for no others")

    @property
    def entry_values(self) -> float:
        if self.latent:
            return self.kv_values or self.latent.kv_rank + self.latent.rope_dim
        return self.kv_values or self.kv_heads * (self.head_dim + self.value_dim)

    def matrices(self, hidden: int, *, is_gated: bool = False) -> dict[str, int]:
        """The parameters of one attention layer, under the names that checkpoints give them."""
        queries, query_rank = self.heads * self.head_dim, self.latent.query_rank if self.latent else 0
        found = {"o_proj": self.heads * self.value_dim * hidden}
        if query_rank:
            found |= {"q_a_proj": hidden * query_rank, "q_b_proj": query_rank * queries}
        else:
            found["q_proj"] = hidden * queries * (2 if is_gated and not self.latent else 1)
        if latent := self.latent:
            found["kv_a_proj_with_mqa"] = hidden * (latent.kv_rank + latent.rope_dim)
            found["kv_b_proj"] = latent.kv_rank * self.heads * (self.head_dim - latent.rope_dim + self.value_dim)
        else:
            found["k_proj"] = hidden * self.kv_heads * self.head_dim
            found["v_proj"] = hidden * self.kv_heads * self.value_dim
        if indexer := self.indexer:
            found["indexer.wq_b"] = (query_rank or hidden) * indexer.heads * indexer.head_dim
            found["indexer.wk"] = hidden * (indexer.head_dim + indexer.heads)
        return found

    def entry_bytes(self, kv_bits: float, gpus: int) -> float:
        """Over all GPUs. Each holds at least one head, and a latent is one."""
        copies = max(1.0, gpus / (1 if self.latent else self.kv_heads))
        return (self.entry_values * kv_bits / 8 + self.quantized_extra_bytes * (kv_bits < 16)) * copies

    def caches(self, kv_bits: float, gpus: int) -> list[CacheGroup]:
        """Recurrent state is split between the GPUs. Each of them holds an indexer's keys and a compressor's state."""
        if self.borrows:
            return []
        if self.kind == "recurrent":
            return [CacheGroup("state", self.layers, self.state_bytes)] * bool(self.state_bytes)
        found, entry_bytes, is_latent = [], self.entry_bytes(kv_bits, gpus), bool(self.latent)
        if self.window_tokens:
            # A compressor's state is kept and dropped with the window.
            token_bytes = entry_bytes + gpus * self.state_bytes / self.window_tokens
            found.append(CacheGroup("window", self.layers, token_bytes, self.window_tokens, is_latent))
        if self.kind != "window":
            entry_bytes += gpus * self.indexer.key_bytes if self.indexer else 0
            token_bytes = entry_bytes / self.tokens_per_entry
            found.append(CacheGroup("full", self.layers, token_bytes, 0, is_latent, self.kind == "compressed"))
        return found

    def reads(self, kv_bits: float, gpus: int) -> list[Read]:
        """Of all its layers."""
        if self.kind == "recurrent":
            return []
        width = stored_width = self.head_dim + self.value_dim
        if self.latent:
            stored_width = max(width, 2 * self.latent.kv_rank + self.latent.rope_dim)
        # Sparse kernels attend to the stored vectors themselves, in prefill too.
        width = stored_width if self.top_k else width
        flops, entry_bytes = 2 * self.heads * width, self.entry_bytes(kv_bits, gpus)
        found = [Read(self.layers * flops, self.layers * entry_bytes, self.window_tokens)] * bool(self.window_tokens)
        entries = self.layers / self.tokens_per_entry
        if self.kind != "window":
            most_tokens, absorbed_flops = self.top_k * self.tokens_per_entry, 2 * self.heads * (stored_width - width)
            found.append(
                Read(entries * flops, entries * entry_bytes, most_tokens or math.inf, entries * absorbed_flops)
            )
        if indexer := self.indexer:
            found.append(Read(entries * 2 * indexer.heads * indexer.head_dim, entries * gpus * indexer.key_bytes))
        return found
