"""How long a node takes: a roofline with attention's quadratic term, communication and a fixed overhead."""

from typing import NamedTuple

from mrc.cost.node import GB, Node

COMPUTE_EFFICIENCY = 0.65
MEMORY_EFFICIENCY = 0.8
LINK_EFFICIENCY = 0.8
_OVERHEAD_PER_LAYER_S = 40e-6
_ACTIVATION_BYTES = 2


class Timing(NamedTuple):
    """The coefficients of one node's step, in seconds."""

    #: Per step, whatever it holds.
    overhead_s: float
    #: To read the weights once.
    weights_s: float
    #: Per token computed: matrix products and all-reduces.
    token_s: float
    #: Per pair of a prompt token and one before it.
    pair_s: float
    #: Per token of context that a decode step reads.
    context_s: float

    @classmethod
    def modelled(cls, node: Node, batch: int) -> "Timing":
        model, gpu, count = node.model, node.gpu, node.gpu_count
        has_fp8 = gpu.fp8_tflops is not None and model.weight_bits <= 8
        flops_per_s = count * 1e12 * COMPUTE_EFFICIENCY
        bytes_per_s = count * gpu.memory_gb_s * GB * MEMORY_EFFICIENCY
        # Each layer has two all-reduces, and a ring sends each value 2 * (n - 1) / n times.
        exchanged_bytes = model.layers * 2 * model.hidden * _ACTIVATION_BYTES * 2 * (count - 1) / count
        touched_bytes = float(model.dense_bytes)
        if model.experts:
            touched_share = 1 - (1 - model.experts.top_k / model.experts.count) ** batch
            touched_bytes += (model.weight_bytes - model.dense_bytes) * touched_share
        return cls(
            overhead_s=model.layers * _OVERHEAD_PER_LAYER_S,
            weights_s=touched_bytes / bytes_per_s,
            token_s=model.flops_per_token / (flops_per_s * ((has_fp8 and gpu.fp8_tflops) or gpu.bf16_tflops))
            + exchanged_bytes / (gpu.peer_link_gb_s * GB * LINK_EFFICIENCY),
            pair_s=model.flops_per_token_pair / (flops_per_s * gpu.bf16_tflops),
            context_s=node.resident_kv_bytes_per_token / bytes_per_s,
        )
