"""A model's geometry, and the bytes and operations that follow from it."""

from pathlib import PurePath

from mrc.catalog.entry import Entry, Positive, Strict, Whole, WholeOrZero


class Latent(Strict, frozen=True):
    """Multi-head latent attention, which stores one vector per token and layer."""

    kv_rank: Whole
    rope_dim: WholeOrZero
    value_dim: Whole
    query_rank: WholeOrZero = 0


class Experts(Strict, frozen=True):
    layers: Whole
    count: Whole
    top_k: Whole
    width: Whole
    #: The summed width of the experts that every token uses.
    shared_width: WholeOrZero = 0
    #: Where routed experts are stored at another precision than the rest.
    weight_bits: Positive | None = None


class Recurrent(Strict, frozen=True):
    """Linear-attention or state-space layers. The figures are per layer."""

    layers: Whole
    state_bytes: WholeOrZero
    parameters: WholeOrZero


class Model(Entry, frozen=True, kw_only=True):
    #: Layers that mix tokens: full attention, windows and recurrent ones.
    layers: Whole
    hidden: Whole
    heads: Whole
    kv_heads: Whole
    #: The width of a query or key.
    head_dim: Whole
    #: Attention has an output gate, which is a second matrix as large as that of the queries.
    gated_attention: bool = False
    #: The width of a gated feed-forward layer that has no experts.
    ffn: WholeOrZero = 0
    vocabulary: Whole
    tied_embeddings: bool = False
    weight_bits: Positive = 16
    kv_bits: Positive = 16
    window_layers: WholeOrZero = 0
    window_tokens: WholeOrZero = 0
    #: A full layer's KV over a window layer's, where they have other heads.
    full_layer_kv_scale: Positive = 1
    #: Attention layers that read another layer's keys and values.
    borrowing_layers: WholeOrZero = 0
    latent: Latent | None = None
    experts: Experts | None = None
    recurrent: Recurrent | None = None

    def __post_init__(self) -> None:
        if self.attention_layers < 1:
            raise ValueError("the model has no attention layer, so it has no KV blocks to cache")
        if self.full_layers < 0:
            raise ValueError("window, borrowing and recurrent layers add up to more than `layers`")

    @property
    def short_name(self) -> str:
        """Without the folders of a config.json, so that a trace can carry it."""
        path = PurePath(self.name)
        return (path.parent.name or path.name) if path.name == "config.json" else path.name

    @property
    def attention_layers(self) -> int:
        return self.layers - (self.recurrent.layers if self.recurrent else 0)

    @property
    def full_layers(self) -> int:
        return self.attention_layers - self.window_layers - self.borrowing_layers

    @property
    def layer_kv_bytes_per_token(self) -> float:
        values = self.latent.kv_rank + self.latent.rope_dim if self.latent else 2 * self.kv_heads * self.head_dim
        return values * self.kv_bits / 8

    @property
    def kv_bytes_per_token(self) -> int:
        """One copy of the state that grows with the context. Windows count only if there is no other."""
        layers = self.full_layers * self.full_layer_kv_scale or self.window_layers
        return round(layers * self.layer_kv_bytes_per_token)

    @property
    def kv_bytes_per_token_all_layers(self) -> int:
        """As an engine stores it that keeps what has left a window."""
        return round((self.full_layers * self.full_layer_kv_scale + self.window_layers) * self.layer_kv_bytes_per_token)

    @property
    def fixed_bytes_per_sequence(self) -> int:
        """The state that does not grow: full windows and one recurrent checkpoint."""
        windows = self.window_layers * self.window_tokens * self.layer_kv_bytes_per_token if self.full_layers else 0
        return round(windows) + (self.recurrent.layers * self.recurrent.state_bytes if self.recurrent else 0)

    @property
    def reuses_any_block(self) -> bool:
        """Whether a prefix can be resumed at any block, not only where a window or a checkpoint was kept."""
        return not (self.window_layers or self.recurrent)

    def kv_copies(self, gpus: int) -> float:
        """How many times tensor parallelism stores the KV: each GPU holds at least one head, and a latent is one."""
        return max(1.0, gpus / (1 if self.latent else self.kv_heads))

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def expert_parameters(self) -> int:
        """Of one routed expert."""
        return 3 * self.hidden * self.experts.width if self.experts else 0

    @property
    def expert_bytes(self) -> int:
        return round(self.expert_parameters * ((self.experts and self.experts.weight_bits) or self.weight_bits) / 8)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied_embeddings else 2)

    @property
    def dense_parameters(self) -> int:
        """All that every token uses, embeddings included. Norms, biases and vision towers are left out."""
        queries = self.heads * self.head_dim
        attention = self.heads * self.value_dim * self.hidden
        if latent := self.latent:
            attention += (self.hidden + queries) * latent.query_rank or self.hidden * queries
            attention += self.hidden * (latent.kv_rank + latent.rope_dim)
            attention += latent.kv_rank * self.heads * (self.head_dim - latent.rope_dim + latent.value_dim)
        else:
            attention += self.hidden * (queries * (1 + self.gated_attention) + 2 * self.kv_heads * self.head_dim)
        total = self.embedding_parameters + self.attention_layers * attention
        total += max(0, self.layers - (self.experts.layers if self.experts else 0)) * 3 * self.hidden * self.ffn
        if self.experts:
            total += self.experts.layers * self.hidden * (3 * self.experts.shared_width + self.experts.count)
        return total + (self.recurrent.layers * self.recurrent.parameters if self.recurrent else 0)

    @property
    def parameters(self) -> int:
        return self.dense_parameters + self._routed(self.experts.count if self.experts else 0, self.expert_parameters)

    @property
    def active_parameters(self) -> int:
        return self.dense_parameters + self._routed(self.experts.top_k if self.experts else 0, self.expert_parameters)

    @property
    def dense_bytes(self) -> int:
        return round(self.dense_parameters * self.weight_bits / 8)

    @property
    def weight_bytes(self) -> int:
        return self.dense_bytes + self._routed(self.experts.count if self.experts else 0, self.expert_bytes)

    def touched_bytes(self, batch: int) -> float:
        """The weights that a step of `batch` tokens reads, if each token picks its experts at random."""
        untouched_share = (1 - self.experts.top_k / self.experts.count) ** batch if self.experts else 0.0
        return self.weight_bytes - (self.weight_bytes - self.dense_bytes) * untouched_share

    @property
    def flops_per_token(self) -> int:
        """Matrix products with weights, and attention within windows."""
        windows = self.window_layers * self.window_tokens * self._flops_per_pair_and_layer
        return 2 * (self.active_parameters - self.embedding_parameters) + windows

    @property
    def flops_per_token_pair(self) -> int:
        """For one token to attend to one before it. A prompt of n tokens has n * n / 2 such pairs."""
        return (self.attention_layers - self.window_layers) * self._flops_per_pair_and_layer

    @property
    def _flops_per_pair_and_layer(self) -> int:
        return 2 * self.heads * (self.head_dim + self.value_dim)

    def _routed(self, per_layer: int, each: int) -> int:
        return self.experts.layers * per_layer * each if self.experts else 0
