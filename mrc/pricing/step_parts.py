"""What one attention rank has to do in an iteration, and how long each part takes at its GPUs' own speeds."""

import math
from typing import NamedTuple, Self

from mrc.catalog import Gpu, Model
from mrc.pricing.node import GB, Node

_ACTIVATION_BYTES = 2
#: A layer's norms, residual sums and casts read or write each token's hidden state about this often, on every GPU.
_HIDDEN_PASSES = 16
#: Kernels that a layer launches beyond those of plain attention and one feed-forward block.
_LATENT_KERNELS, _INDEXER_KERNELS, _SHARED_EXPERT_KERNELS = 3, 6, 3
#: Products in fp4 first quantize the input of each of a layer's four matrices.
_FP4_KERNELS = 4


class Products(NamedTuple):
    """The seconds of one token's products with some weights, by the precision that they run in."""

    bf16_s: float = 0.0
    fp8_s: float = 0.0
    fp4_s: float = 0.0
    #: Quantized weights for which the GPU has no products, so that they are widened to 16 bits on the way.
    widened_s: float = 0.0

    @classmethod
    def of(cls, weights: list[tuple[int, float]], gpu: Gpu, gpus: int) -> Self:
        """`weights` has the count and the bits of each part."""
        seconds = dict.fromkeys(cls._fields, 0.0)
        for count, bits in weights:
            precision, tflops = gpu.products_in(bits)
            seconds[f"{precision}_s"] += 2 * count / (gpus * tflops * 1e12 * gpu.compute_efficiency)
        return cls(**seconds)


class StepParts(NamedTuple):
    """No constant of an engine is in them. `StepTime` says what the times are per."""

    layers: float
    layers_overhead_s: float
    has_fp4: float
    expert_layers: float
    extra_kernels: float
    #: All-reduces and all-to-alls: each counted once for each doubling of its GPUs, and those that leave NVLink.
    collective_hops: float
    remote_collectives: float
    weights_s: float
    #: The part of `weights_s` that reads the output embeddings.
    head_s: float
    products: Products
    hidden_s: float
    all_reduce_s: float
    all_to_all_s: float
    experts_s: float
    unpicked_share: float
    expert_products: Products
    #: Per token of the node, to pass once over the copies of its hidden state that a GPU's experts get.
    expert_copies_s: float
    pair_s: float
    context_s: float
    #: To compute on a token of context, where `context_s` reads it.
    context_compute_s: float
    limited_pair_s: float
    limited_token_s: float
    limited_context_s: float
    limited_sequence_s: float
    recurrent_s: float
    ranks: float

    @classmethod
    def of(cls, node: Node) -> Self:
        model, gpu, gpus, experts = node.model, node.gpu, node.rank_gpus, node.model.experts
        gpu_bytes_per_s = gpu.memory_gb_s * GB * gpu.memory_efficiency
        bytes_per_s, flops_per_s = gpus * gpu_bytes_per_s, gpus * 1e12 * gpu.bf16_tflops * gpu.attention_efficiency
        expert_layers, top_k = (experts.layers, experts.top_k) if experts else (0, 0)
        routed_width = (experts.input_width if experts else 0) or model.hidden
        # Between attention ranks, an all-to-all there and one back take the place of the experts' all-reduce.
        all_to_alls = 2 * expert_layers if node.attention_ranks > 1 else 0
        all_reduces = max(0, 2 * model.layers - all_to_alls // 2)
        collectives = (all_reduces, gpus), (all_to_alls, node.gpu_count)
        reads = model.attention_reads(gpus)
        limited, growing = ([read for read in reads if read.is_limited == is_limited] for is_limited in (True, False))
        products = Products.of(model.dense_matrices, gpu, gpus)
        routed = [(expert_layers * top_k * model.expert_parameters, model.expert_bits)]
        copied_bytes = expert_layers * top_k * routed_width * _ACTIVATION_BYTES
        return cls(
            layers=model.layers,
            layers_overhead_s=model.layers * gpu.layer_overhead_s,
            has_fp4=gpu.fp4_tflops is not None,
            expert_layers=expert_layers,
            extra_kernels=_extra_kernels(model) + model.layers * _FP4_KERNELS * (products.fp4_s > 0),
            collective_hops=sum(count * math.log2(size) for count, size in collectives),
            remote_collectives=sum(count for count, size in collectives if size > gpu.nvlink_gpus),
            weights_s=model.touched_bytes(0) / bytes_per_s,
            head_s=model.head_bytes / bytes_per_s,
            products=products,
            hidden_s=model.layers * _HIDDEN_PASSES * model.hidden * _ACTIVATION_BYTES / gpu_bytes_per_s,
            all_reduce_s=all_reduces * model.hidden * _ACTIVATION_BYTES * _all_reduce_s_per_byte(gpu, gpus),
            all_to_all_s=all_to_alls * routed_width * _ACTIVATION_BYTES * _all_to_all_s_per_byte(node, top_k),
            experts_s=(model.weight_bytes - model.dense_bytes) / (node.gpu_count * gpu_bytes_per_s),
            unpicked_share=max(0.0, 1 - top_k / experts.count) if experts else 0.0,
            expert_products=Products.of(routed, gpu, node.gpu_count),
            expert_copies_s=copied_bytes / node.expert_groups / gpu_bytes_per_s,
            pair_s=sum(read.flops for read in growing) / flops_per_s,
            context_s=sum(read.bytes for read in growing) / bytes_per_s,
            context_compute_s=sum(read.decode_flops for read in growing) / flops_per_s,
            limited_pair_s=sum(read.flops for read in limited) / flops_per_s,
            limited_token_s=sum(read.flops * read.most_tokens for read in limited) / flops_per_s,
            limited_context_s=sum(read.bytes for read in limited) / bytes_per_s,
            limited_sequence_s=sum(read.bytes * read.most_tokens for read in limited) / bytes_per_s,
            recurrent_s=2 * model.recurrent_bytes_per_sequence / bytes_per_s,
            ranks=node.attention_ranks,
        )


def _extra_kernels(model: Model) -> int:
    shared = model.experts.layers if model.experts and model.experts.shared_width else 0
    return shared * _SHARED_EXPERT_KERNELS + sum(
        group.layers * (_LATENT_KERNELS * bool(group.latent) + _INDEXER_KERNELS * bool(group.indexer))
        for group in model.layer_groups
    )


def _all_reduce_s_per_byte(gpu: Gpu, gpus: int) -> float:
    """A ring sends each value 2 * (n - 1) / n times. Between servers it has the NICs of all GPUs of one."""
    gb_s = gpu.peer_link_gb_s if gpus <= gpu.peer_gpus else min(gpu.peer_link_gb_s, gpu.peer_gpus * gpu.fabric_gb_s)
    return 2 * (gpus - 1) / gpus / (gb_s * GB * gpu.link_efficiency)


def _all_to_all_s_per_byte(node: Node, top_k: int) -> float:
    """A token goes to every GPU of each group that holds one of its experts, and crosses once to another server."""
    gpu, gpus, groups = node.gpu, node.gpu_count, node.expert_groups
    receivers = gpus * (1 - (1 - 1 / groups) ** top_k)
    servers = math.ceil(gpus / gpu.peer_gpus)
    near_s = receivers * (1 - 1 / gpus) / gpu.peer_link_gb_s
    far_s = min(receivers, servers) * (1 - 1 / servers) / gpu.fabric_gb_s
    return max(near_s, far_s) / (node.rank_gpus * GB * gpu.link_efficiency)
