"""Model geometry from a Hugging Face config.json."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from mrc.catalog.model import Model
from mrc.errors import MrcError
from mrc.files import decode

_LAYER_KINDS = {
    "full": ("full_attention", "attention", "global", "hybrid", "*", 1),
    "window": ("sliding_attention", "chunked_attention", "local"),
    "recurrent": ("linear_attention", "mamba", "conv", "recurrent", "M", 0),
    "none": ("mlp", "moe", "-", "E"),
}
_WINDOW_NAMES = "sliding_window", "attention_chunk_size", "attention_window_size"
_TOP_K_NAMES = (
    "num_experts_per_tok",
    "experts_per_token",
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_k",
)
# Families whose older configs leave the pattern to the code: every n-th layer is full.
_FULL_LAYER_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2, "llama4_text": 4}
# A config nested in a multimodal one leaves out the values that are its family's defaults.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
_LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_FAMILY_DEFAULTS = {
    "gemma2": _GEMMA | {"vocab_size": 256000, "sliding_window": 4096},
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "sliding_window": 4096},
    "llama": _LLAMA | {"intermediate_size": 11008},
    "mistral": _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "llama4_text": {"n_shared_experts": 1},
}
# Their feed-forward layers have two matrices where a gated one has three.
_UNGATED_FAMILIES = {"falcon", "gpt_neox", "nemotron", "persimmon", "phi", "starcoder2"}
_RECURRENT_STATE_BYTES, _CONVOLUTION_STATE_BYTES = 4, 2


class _Config(dict[str, Any]):
    def first(self, *names: str, default: Any = None) -> Any:
        """The value of the first of `names` that is set."""
        return next((self[name] for name in names if self.get(name) is not None), default)

    def require(self, *names: str) -> Any:
        if self.first(*names) is None:
            raise ValueError(f"it has no {names[0]!r}")
        return self.first(*names)


def read_config(path: Path) -> Model:
    try:
        outer = json.loads(decode(path.read_bytes())[0])
        if not isinstance(outer, dict):
            raise ValueError("it is not a JSON object")
        inner = _Config(outer).first("text_config", "llm_config", "language_config", default={})
        config = _Config(outer | inner)
        nested = config.first("attn_config", default={}) | config.first("ffn_config", default={})
        fields = _geometry(_Config(_FAMILY_DEFAULTS.get(config.get("model_type", ""), {}) | nested | config))
        return msgspec.convert({"name": str(path), "source": path.name} | fields, Model)
    except OSError as error:
        raise MrcError(f"{path}: cannot read the model config: {error.strerror}.") from error
    except (ValueError, TypeError, ArithmeticError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise MrcError(f"{path}: not a usable model config: {error}.") from error


def _geometry(config: _Config) -> dict[str, Any]:
    hidden = config.require("hidden_size", "n_embd", "d_model")
    heads = config.require("num_attention_heads", "n_head", "n_heads")
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_names = "kv_n_heads", "num_key_value_heads", "num_kv_heads", "multi_query_group_num", "n_head_kv"
    kv_heads = 1 if is_multi_query else config.first(*kv_names, default=heads)
    head_dim = config.first("head_dim", "attention_head_dim", "kv_channels", default=hidden // heads)
    kinds = _layer_kinds(config)
    borrowing = config.first("num_kv_shared_layers", default=0)
    counts = Counter(kinds[: len(kinds) - borrowing])
    fields = {
        "summary": str(config.first("model_type", default="")),
        "layers": counts["full"] + counts["window"] + counts["recurrent"] + borrowing,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "gated_attention": bool(config.first("attn_output_gate", default="linear_num_value_heads" in config)),
        "full_layer_kv_scale": _full_layer_kv_scale(config, kinds, kv_heads, head_dim),
        "ffn": _ffn_width(config, hidden) // (2 if config.get("model_type") == "falcon_h1" else 1),
        "vocabulary": config.require("vocab_size", "padded_vocab_size"),
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
        "window_layers": counts["window"],
        "window_tokens": config.require(*_WINDOW_NAMES) if counts["window"] else 0,
        "borrowing_layers": borrowing,
        "experts": _experts(config, kinds),
        "recurrent": _recurrent(config, hidden, counts["recurrent"]) if counts["recurrent"] else None,
    }
    if config.get("kv_lora_rank"):
        rope_dim = config.require("qk_rope_head_dim")
        fields |= {"kv_heads": 1, "head_dim": config.require("qk_nope_head_dim") + rope_dim}
        fields["latent"] = {
            "kv_rank": config["kv_lora_rank"],
            "rope_dim": rope_dim,
            "value_dim": config.require("v_head_dim"),
            "query_rank": config.first("q_lora_rank", default=0),
        }
    return fields | _precision(_Config(config.first("quantization_config", default={})), fields["experts"])


def _full_layer_kv_scale(config: _Config, kinds: list[str], kv_heads: int, head_dim: int) -> float:
    by_layer = {int(layer): keys for layer, keys in config.first("per_layer_config", default={}).items()}
    full = _Config(config | by_layer.get(kinds.index("full"), {}) if "full" in kinds else config)
    full_heads = full.first("num_global_key_value_heads", "num_key_value_heads", default=kv_heads)
    full_dim = full.first("global_head_dim", "head_dim", default=head_dim)
    return float(full_heads * full_dim / (kv_heads * head_dim)) if "window" in kinds and kv_heads else 1.0


def _ffn_width(config: _Config, hidden: int) -> int:
    width = config.first("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size")
    if width is None or config.get("model_type") in _UNGATED_FAMILIES:
        return int((width or config.first("n_inner", "ffn_dim", default=4 * hidden)) * 2 // 3)
    return int(sum(width) // len(width) if isinstance(width, list) else width)


def _layer_kinds(config: _Config) -> list[str]:
    listed = config.first("layer_types", "layers_block_type", "hybrid_override_pattern", "attn_type_list")
    if listed is not None:
        kind_of = {name: kind for kind, names in _LAYER_KINDS.items() for name in names}
        if unknown := [name for name in listed if name not in kind_of]:
            raise ValueError(f"the state of a {unknown[0]!r} layer is not known")
        return [kind_of[name] for name in listed]
    layers = range(config.require("num_hidden_layers", "n_layer", "num_layers", "n_layers"))
    if config.get("model_type") == "falcon_h1":
        # Each layer has attention and a state-space mixer side by side, and the two share one feed-forward layer.
        return ["full", "recurrent"] * len(layers)
    if cycle := config.get("block_types"):
        return ["recurrent" if cycle[layer % len(cycle)] == "recurrent" else "window" for layer in layers]
    full = config.first("attn_layer_indices", "full_attn_idxs")
    if "linear_attn_config" in config:
        full = [number - 1 for number in config["linear_attn_config"]["full_attn_layers"]]
    elif period := config.first("attn_layer_period", "full_attention_interval"):
        full = layers[config.first("attn_layer_offset", default=period - 1) :: period]
    if full is not None:
        return ["full" if layer in full else "recurrent" for layer in layers]
    window = config.first(*_WINDOW_NAMES)
    never_slides = window is None or window >= config.first("max_position_embeddings", default=window + 1)
    if never_slides or config.get("use_sliding_window") is False:
        return ["full"] * len(layers)
    period = config.first("sliding_window_pattern", default=_FULL_LAYER_PERIODS.get(config.get("model_type", "")))
    if isinstance(period, str):
        return ["full" if period[layer % len(period)] == "G" else "window" for layer in layers]
    full = layers[period - 1 :: period] if period else layers[: config.first("max_window_layers", default=0)]
    return ["full" if layer in full else "window" for layer in layers]


def _experts(config: _Config, kinds: list[str]) -> dict[str, Any] | None:
    count = config.first("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)
    if count < 2:
        return None
    width = config.require("moe_intermediate_size", "intermediate_size", "ffn_hidden_size")
    period = config.first("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1)
    dense = config.first("first_k_dense_replace", default=0) + len(config.first("mlp_only_layers", default=()))
    shared = config.first("n_shared_experts", "num_shared_experts", default=0) * width
    return {
        "layers": kinds.count("none") or (len(kinds) - dense) // period,
        "count": count,
        "top_k": config.require(*_TOP_K_NAMES),
        "width": width,
        "shared_width": config.first("shared_expert_intermediate_size", "shared_intermediate_size", default=shared),
    }


def _recurrent(config: _Config, hidden: int, layers: int) -> dict[str, int]:
    if "linear_num_value_heads" in config:
        keys = config.require("linear_num_key_heads") * config.require("linear_key_head_dim")
        inner = config["linear_num_value_heads"] * config.require("linear_value_head_dim")
        state, convolved = inner * config["linear_key_head_dim"], 2 * keys + inner
    elif "lru_width" in config:
        inner = state = convolved = config["lru_width"]
    else:
        inner = config.first("mamba_d_ssm", default=int(config.first("mamba_expand", "expand", default=2) * hidden))
        state, convolved = inner * config.first("mamba_d_state", "ssm_state_size", "state_size", default=128), inner
    history = config.first("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", default=4) - 1
    state_bytes = state * _RECURRENT_STATE_BYTES + convolved * history * _CONVOLUTION_STATE_BYTES
    return {"layers": layers, "state_bytes": state_bytes, "parameters": hidden * (convolved + 2 * inner)}


def _precision(quantization: _Config, experts: dict[str, Any] | None) -> dict[str, Any]:
    method = str(quantization.first("quant_algo", "quant_method", default="")).lower()
    groups = [group.get("weights") or {} for group in quantization.first("config_groups", default={}).values()]
    bits = quantization.first("bits", default=groups[0].get("num_bits") if groups else None)
    is_four_bit = "fp4" in method or quantization.get("load_in_4bit")
    is_eight_bit = "fp8" in method or quantization.get("load_in_8bit")
    bits = bits or (4.25 if is_four_bit else 8 if is_eight_bit else 16)
    kv_bits = quantization.first("kv_cache_scheme", default={}).get("num_bits", 16)
    fields = {"kv_bits": 8 if quantization.get("kv_cache_quant_algo") == "FP8" else kv_bits}
    if method == "mxfp4" and experts:
        return fields | {"experts": experts | {"weight_bits": bits}}
    return fields | {"weight_bits": bits}
