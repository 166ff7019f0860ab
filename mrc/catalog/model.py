"""A model as groups of layers, and the bytes and operations that follow from them."""

from functools import lru_cache
from pathlib import PurePath
from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import asdict, force_setattr, replace

from mrc.catalog.cache_groups import CacheGroup, merged
from mrc.catalog.entry import Entry, Positive, Strict, Whole, WholeOrZero, doc
from mrc.catalog.layers import Count, Latent, LayerGroup, Read
from mrc.warnings import ResultWarning

Bits = Annotated[float, Meta(ge=0.01, le=1024)]
NO_ATTENTION = "the model has no attention layer, so it has no KV blocks to cache"
#: The keys that are short for `groups`, with their defaults.
SHORT_KEYS = {
    "window_layers": 0,
    "window_tokens": 0,
    "full_layer_kv_scale": 1,
    "borrowing_layers": 0,
    "recurrent": None,
}


class Experts(Strict, frozen=True):
    layers: Annotated[Whole, doc("Layers that have experts.")]
    count: Annotated[Whole, doc("Routed experts in each.")]
    top_k: Annotated[Whole, doc("How many of them a token uses.")]
    width: Annotated[Whole, doc("The width of one routed expert.")]
    shared_width: Annotated[WholeOrZero, doc("The summed width of the experts that every token uses.")] = 0
    weight_bits: Annotated[Bits | None, doc("Bits per weight of routed experts, with scales, if not the model's.")] = (
        None
    )
    gated: Annotated[bool, doc("An expert has three matrices, not two.")] = True
    input_width: Annotated[WholeOrZero, doc("The width that tokens are projected to for routed experts, if any.")] = 0

    @property
    def matrices(self) -> int:
        return 3 if self.gated else 2

    def parameters(self, hidden: int) -> int:
        """Of one routed expert."""
        return self.matrices * (self.input_width or hidden) * self.width


class Recurrent(Strict, frozen=True):
    layers: Annotated[Whole, doc("Linear-attention or state-space layers.")]
    state_bytes: Annotated[Count, doc("The state of one sequence in each.")]
    parameters: Annotated[Count, doc("The parameters of each.")]


class PartBits(Strict, frozen=True, omit_defaults=True):
    """Mean bits per weight, with scales, of the parts that a checkpoint does not store at `weight_bits`."""

    embeddings: Annotated[Bits | None, doc("Mean bits per weight, with scales, of the input and output.")] = None
    attention: Annotated[Bits | None, doc("Likewise of attention.")] = None
    recurrent: Annotated[Bits | None, doc("Likewise of recurrent layers.")] = None
    feed_forward: Annotated[Bits | None, doc("Likewise of feed-forward layers without experts.")] = None
    shared_experts: Annotated[Bits | None, doc("Likewise of shared experts, and projections for routed ones.")] = None
    routers: Annotated[Bits | None, doc("Likewise of the matrices that pick experts.")] = None


class Model(Entry, frozen=True, kw_only=True):
    layers: Annotated[Whole, doc("Layers that mix tokens: full attention, windows and recurrent ones.")]
    hidden: Annotated[Whole, doc("The hidden size.")]
    heads: Annotated[Whole, doc("Query heads.")]
    kv_heads: Annotated[Whole, doc("Key and value heads.")]
    head_dim: Annotated[Whole, doc("The width of a query or key.")]
    gated_attention: Annotated[bool, doc("Attention has an output gate, as large as the queries' matrix.")] = False
    ffn: Annotated[WholeOrZero, doc("The width of a gated feed-forward layer that has no experts.")] = 0
    ffn_layers: Annotated[WholeOrZero | None, doc("Layers that have one, if not all that have no experts.")] = None
    vocabulary: Annotated[Whole, doc("Tokens in the vocabulary.")]
    tied_embeddings: Annotated[bool, doc("Input and output share one embedding matrix.")] = False
    other_embeddings: Annotated[Count, doc("Parameters of further tables, such as embeddings for each layer.")] = 0
    weight_bits: Annotated[Bits, doc("Bits per weight.")] = 16
    scale_bits: Annotated[float, Meta(ge=0, le=64), doc("What scales add to each weight of that precision.")] = 0
    part_bits: Annotated[PartBits | None, doc("For parts that have another precision.")] = None
    kv_bits: Annotated[Bits, doc("Bits per value of the KV.")] = 16
    groups: Annotated[tuple[LayerGroup, ...], doc("The kinds of layer, in order of first appearance.")] = ()
    window_layers: Annotated[WholeOrZero, doc("Layers with a sliding window.")] = 0
    window_tokens: Annotated[WholeOrZero, doc("The length of that window.")] = 0
    full_layer_kv_scale: Annotated[Positive, doc("A full layer's KV over a window layer's.")] = 1
    borrowing_layers: Annotated[WholeOrZero, doc("Attention layers that read another layer's KV.")] = 0
    latent: Annotated[Latent | None, doc("For multi-head latent attention.")] = None
    experts: Annotated[Experts | None, doc("For a mixture of experts.")] = None
    recurrent: Annotated[Recurrent | None, doc("For linear-attention or state-space layers.")] = None
    caveats: Annotated[tuple[str, ...], doc("Doubts about its sizes, which results repeat as warnings.")] = ()

    def __post_init__(self) -> None:
        if self.groups:
            self._summarize_groups()
        if self.full_layers < 0 and self.attention_layers > 0:
            raise ValueError("window, borrowing and recurrent layers add up to more than `layers`")
        if self.attention_layers - self.borrowing_layers < 1:
            raise ValueError(NO_ATTENTION)

    def _summarize_groups(self) -> None:
        """Set the short keys, so that they describe the model however it was given."""
        groups = self.layer_groups
        if (listed := sum(group.layers for group in groups)) != self.layers:
            raise ValueError(f"`groups` has {listed} layers, and `layers` is {self.layers}")
        full, windows, states = (
            [group for group in groups if group.kind == kind and not group.borrows]
            for kind in ("full", "window", "recurrent")
        )
        summary: dict[str, Any] = {
            "window_layers": sum(group.layers for group in windows),
            "window_tokens": max(group.window_tokens for group in groups),
            "full_layer_kv_scale": full[0].entry_values / windows[0].entry_values if full and windows else 1,
            "borrowing_layers": sum(group.layers for group in groups if group.borrows),
            "recurrent": None,
        }
        if states:
            layers = sum(group.layers for group in states)
            summary["recurrent"] = Recurrent(layers, states[0].state_bytes, states[0].parameters)
        for key, value in summary.items():
            if getattr(self, key) not in (SHORT_KEYS[key], value):
                raise ValueError(f"`{key}` disagrees with `groups`. State the layers in `groups` alone")
            force_setattr(self, key, value)

    def warnings(self) -> list[ResultWarning]:
        caveats = list(self.caveats)
        if self.window_layers and not self.window_tokens:
            caveats.append("It has `window_layers` but no `window_tokens`, so its windows take next to no room.")
        if self.experts and self.experts.top_k > self.experts.count:
            caveats.append("Its experts' `top_k` is more than their `count`.")
        if {group.kind for group in self.cache_groups} == {"window"}:
            caveats.append("It has only windows, and is sized as if their KV were kept for the whole context.")
        return [ResultWarning("model-caveat", f"{self.short_name}: {caveat}") for caveat in caveats]

    def with_kv_bits(self, bits: float) -> Self:
        return replace(self, kv_bits=bits)

    def with_weight_bits(self, bits: float) -> Self:
        """`bits` is the mean over all weights, with their scales."""
        experts = self.experts and replace(self.experts, weight_bits=None)
        return replace(self, weight_bits=bits, scale_bits=0, part_bits=None, experts=experts)

    @property
    def short_name(self) -> str:
        """Without the folders of a config.json, so that a trace can carry it."""
        path = PurePath(self.name)
        return (path.parent.name or path.name) if path.name == "config.json" else path.name

    @property
    def layer_groups(self) -> tuple[LayerGroup, ...]:
        """`groups`, or what the short keys stand for, with every width filled in."""
        return _layer_groups(self)

    def _short_groups(self) -> list[LayerGroup]:
        groups = []
        if (state := self.recurrent) is not None:
            groups.append(LayerGroup(kind="recurrent", **asdict(state)))
        if self.window_layers:
            # A token always attends to itself.
            window_tokens = max(1, self.window_tokens)
            groups.append(LayerGroup(kind="window", layers=self.window_layers, window_tokens=window_tokens))
        kv_values = self._plain_layer.entry_values * self.full_layer_kv_scale
        groups.append(LayerGroup(kind="full", layers=self.full_layers, kv_values=kv_values))
        groups.append(LayerGroup(kind="full", layers=self.borrowing_layers, kv_values=kv_values, borrows=True))
        return [group for group in groups if group.layers]

    def _filled(self, group: LayerGroup) -> LayerGroup:
        if group.kind == "recurrent":
            return group
        latent, head_dim = group.latent or self.latent, group.head_dim or self.head_dim
        group = replace(
            group,
            heads=group.heads or self.heads,
            kv_heads=group.kv_heads or self.kv_heads,
            head_dim=head_dim,
            value_dim=group.value_dim or (latent.value_dim if latent else head_dim),
            latent=latent,
        )
        parameters = group.parameters or sum(group.matrices(self.hidden, is_gated=self.gated_attention).values())
        return replace(group, parameters=parameters)

    @property
    def _plain_layer(self) -> LayerGroup:
        return self._filled(LayerGroup(kind="full", layers=1))

    @property
    def attention_layers(self) -> int:
        return self.layers - (self.recurrent.layers if self.recurrent else 0)

    @property
    def full_layers(self) -> int:
        return self.attention_layers - self.window_layers - self.borrowing_layers

    @property
    def value_dim(self) -> int:
        return next(group.value_dim for group in self.layer_groups if group.value_dim)

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """One copy of each."""
        return self.cache_groups_on(1)

    def cache_groups_on(self, gpus: int) -> tuple[CacheGroup, ...]:
        """With the copies that tensor parallelism over `gpus` makes."""
        return _cache_groups(self, gpus)

    @property
    def layer_kv_bytes_per_token(self) -> float:
        """Of a layer that has the model's own widths."""
        return self._plain_layer.entry_bytes(self.kv_bits, 1)

    def _growing_bytes_per_token(self, gpus: int) -> float:
        groups = self.cache_groups_on(gpus)
        return _bytes_of("full", groups) or _bytes_of("window", groups)

    @property
    def kv_bytes_per_token(self) -> int:
        """One copy of the state that grows with the context. Windows count only if there is no other."""
        return round(self._growing_bytes_per_token(1))

    @property
    def kv_bytes_per_token_all_layers(self) -> int:
        """As an engine stores it that keeps what has left a window."""
        return round(sum(group.total_bytes for group in self.cache_groups if group.kind != "state"))

    @property
    def recurrent_bytes_per_sequence(self) -> int:
        return round(_bytes_of("state", self.cache_groups))

    @property
    def fixed_bytes_per_sequence(self) -> int:
        """The state that does not grow: full windows and one recurrent checkpoint."""
        groups = self.cache_groups
        windows = sum(group.total_bytes * group.window_tokens for group in groups) if _bytes_of("full", groups) else 0
        return round(windows) + self.recurrent_bytes_per_sequence

    @property
    def reuses_any_block(self) -> bool:
        """Whether a prefix can be resumed at any block, not only where a window or a checkpoint was kept."""
        return all(group.kind == "full" for group in self.cache_groups)

    def kv_copies(self, gpus: int) -> float:
        """How many times tensor parallelism stores the KV that grows with the context."""
        return self._growing_bytes_per_token(gpus) / self._growing_bytes_per_token(1)

    @property
    def expert_parameters(self) -> int:
        """Of one routed expert."""
        return self.experts.parameters(self.hidden) if self.experts else 0

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied_embeddings else 2) + self.other_embeddings

    @property
    def _dense_parts(self) -> dict[str, int]:
        """Parameters, by the keys of `PartBits`."""
        parts = dict.fromkeys(PartBits.__struct_fields__, 0) | {"embeddings": self.embedding_parameters}
        for group in self.layer_groups:
            parts["recurrent" if group.kind == "recurrent" else "attention"] += group.layers * group.parameters
        ffn_layers = max(0, self.layers - (self.experts.layers if self.experts else 0))
        ffn_layers = ffn_layers if self.ffn_layers is None else self.ffn_layers
        parts["feed_forward"] = ffn_layers * 3 * self.hidden * self.ffn
        if experts := self.experts:
            shared_width = experts.matrices * experts.shared_width + 2 * experts.input_width
            parts["shared_experts"] = experts.layers * self.hidden * shared_width
            parts["routers"] = experts.layers * self.hidden * experts.count
        return parts

    @property
    def dense_parameters(self) -> int:
        """All that every token uses, embeddings included. Norms, biases, draft layers and encoders are left out."""
        return sum(self._dense_parts.values())

    @property
    def parameters(self) -> int:
        return self.dense_parameters + self._routed_experts * self.expert_parameters

    @property
    def active_parameters(self) -> int:
        used_experts = self.experts.layers * self.experts.top_k if self.experts else 0
        return self.dense_parameters + used_experts * self.expert_parameters

    @property
    def _routed_experts(self) -> int:
        return self.experts.layers * self.experts.count if self.experts else 0

    @property
    def _own_bits(self) -> dict[str, Any]:
        """By part. None where it is stored at `weight_bits`."""
        return asdict(self.part_bits or PartBits()) | {"experts": self.experts and self.experts.weight_bits}

    @property
    def weight_parts(self) -> dict[str, int]:
        """The bytes of each part that the model has. `scales` are those of the parts stored at `weight_bits`."""
        parameters = self._dense_parts | {"experts": self._routed_experts * self.expert_parameters}
        own_bits = self._own_bits
        bits = {part: count * (own_bits[part] or self.weight_bits) for part, count in parameters.items()}
        bits["scales"] = sum(count for part, count in parameters.items() if not own_bits[part]) * self.scale_bits
        return {part: round(count / 8) for part, count in bits.items() if count}

    @property
    def weight_bytes(self) -> int:
        return sum(self.weight_parts.values())

    def _bytes(self, parameters: int, part: str) -> int:
        return round(parameters * (self._own_bits[part] or self.weight_bits + self.scale_bits) / 8)

    @property
    def expert_bytes(self) -> int:
        return self._bytes(self.expert_parameters, "experts")

    @property
    def embedding_bytes(self) -> int:
        return self._bytes(self.embedding_parameters, "embeddings")

    @property
    def dense_bytes(self) -> int:
        return sum(self._bytes(count, part) for part, count in self._dense_parts.items())

    @property
    def head_bytes(self) -> int:
        """Of the output embeddings."""
        return self._bytes(self.vocabulary * self.hidden, "embeddings")

    @property
    def expert_bits(self) -> float:
        return (self.experts.weight_bits if self.experts else None) or self.weight_bits

    @property
    def dense_matrices(self) -> list[tuple[int, float]]:
        """The parameters and the bits of each part that every token is multiplied with."""
        parts, own_bits = self._dense_parts, self._own_bits
        return [(count, own_bits[part] or self.weight_bits) for part, count in parts.items() if part != "embeddings"]

    def touched_bytes(self, batch: int) -> float:
        """The weights that a step of `batch` tokens reads, if each token picks its experts at random."""
        untouched_share = (1 - self.experts.top_k / self.experts.count) ** batch if self.experts else 0.0
        # Input embeddings are only looked up.
        unread_bytes = self.embedding_bytes - self.head_bytes
        return self.weight_bytes - (self.weight_bytes - self.dense_bytes) * untouched_share - unread_bytes

    def attention_reads(self, gpus: int = 1) -> list[Read]:
        """Their bytes are over all GPUs."""
        return [read for group in self.layer_groups for read in group.reads(self.kv_bits, gpus)]

    @property
    def weight_flops_per_token(self) -> int:
        return 2 * (self.active_parameters - self.embedding_parameters)

    @property
    def flops_per_token(self) -> int:
        """Matrix products with weights, and attention to a full window or to the top k entries."""
        limited = (read for read in self.attention_reads() if read.is_limited)
        return self.weight_flops_per_token + round(sum(read.flops * read.most_tokens for read in limited))

    @property
    def flops_per_token_pair(self) -> int:
        """For one token to attend to, or index, one before it. A prompt of n tokens has n * n / 2 such pairs."""
        return round(sum(read.flops for read in self.attention_reads() if not read.is_limited))


# A plan asks for these thousands of times.
@lru_cache
def _layer_groups(model: Model) -> tuple[LayerGroup, ...]:
    return tuple(model._filled(group) for group in model.groups or model._short_groups())


@lru_cache
def _cache_groups(model: Model, gpus: int) -> tuple[CacheGroup, ...]:
    return merged(cache for group in model.layer_groups for cache in group.caches(model.kv_bits, gpus))


def _bytes_of(kind: str, groups: tuple[CacheGroup, ...]) -> float:
    return sum(group.total_bytes for group in groups if group.kind == kind)
