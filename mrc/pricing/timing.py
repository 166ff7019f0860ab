"""How long a node takes: a roofline with attention's quadratic term, communication and a fixed overhead."""

from typing import NamedTuple

from mrc.pricing.node import GB, Node

_ACTIVATION_BYTES = 2
# Only the products run in fp8, so engines come less near to that peak than to the one of bf16.
_FP8_SHARE = 0.75


class StepTime(NamedTuple):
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
    def modelled(cls, node: Node, batch: int) -> "StepTime":
        model, gpu, count = node.model, node.gpu, node.gpu_count
        flops_per_s = node.peak_flops_per_s * gpu.compute_efficiency
        flops_per_s *= _FP8_SHARE if node.peak_flops_per_s > count * 1e12 * gpu.bf16_tflops else 1
        bytes_per_s = count * gpu.memory_gb_s * GB * gpu.memory_efficiency
        # Each layer has two all-reduces, and a ring sends each value 2 * (n - 1) / n times.
        exchanged_bytes = model.layers * 2 * model.hidden * _ACTIVATION_BYTES * 2 * (count - 1) / count
        return cls(
            overhead_s=model.layers * gpu.layer_overhead_s,
            weights_s=model.touched_bytes(batch) / bytes_per_s,
            token_s=model.flops_per_token / flops_per_s
            + exchanged_bytes / (gpu.peer_link_gb_s * GB * gpu.link_efficiency),
            pair_s=model.flops_per_token_pair / (count * 1e12 * gpu.bf16_tflops * gpu.attention_efficiency),
            context_s=node.resident_kv_bytes_per_token / bytes_per_s,
        )

    def prefill_s(self, prompt_tokens: float, batch: int = 1) -> float:
        """One step that computes a batch of whole prompts."""
        attention_s = batch * prompt_tokens**2 / 2 * self.pair_s
        return self.overhead_s + max(self.weights_s, batch * prompt_tokens * self.token_s) + attention_s

    def decode_s(self, context_tokens: float, batch: int) -> float:
        """One step that gives each sequence of a batch a token."""
        return self.overhead_s + max(self.weights_s, batch * self.token_s) + batch * context_tokens * self.context_s
