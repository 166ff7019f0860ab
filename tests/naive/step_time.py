"""One iteration, timed layer by layer, matrix by matrix and token by token. `shape` has the keys of a model's table."""

import math
from typing import NamedTuple


class Batch(NamedTuple):
    """Of one attention rank."""

    #: Each prompt's tokens that are already computed, and those of this iteration.
    chunks: list[tuple[int, int]]
    #: The context of each sequence that decodes.
    contexts: list[int]

    def tokens(self, draft_tokens):
        return sum(tokens for _, tokens in self.chunks) + len(self.contexts) * (1 + draft_tokens)


class Machine:
    def __init__(self, shape, gpu, engine, gpus, ranks, expert_groups):
        self.shape, self.gpu, self.engine = shape, gpu, engine
        self.gpus, self.ranks, self.expert_groups, self.rank_gpus = gpus, ranks, expert_groups, gpus // ranks

    def move_s(self, size_bytes):
        """In one GPU's HBM."""
        return size_bytes / (self.gpu.memory_gb_s * 1e9 * self.gpu.memory_efficiency) * self.engine.memory_scale

    def multiply_s(self, weights, *, is_expert):
        """One token with so many weights on one GPU."""
        gpu, engine, bits = self.gpu, self.engine, self.shape["weight_bits"]
        if bits == 8 and gpu.fp8_tflops:
            tflops = gpu.fp8_tflops * engine.fp8_share
        elif bits == 4 and gpu.fp4_tflops:
            tflops = gpu.fp4_tflops * engine.fp4_share
        else:
            tflops = gpu.bf16_tflops * (engine.widened_share if is_expert and bits < 16 else 1)
        return 2 * weights / (tflops * 1e12 * gpu.compute_efficiency) * engine.compute_scale

    def latency_s(self, gpus):
        """Of one collective: the part that is a kernel's, and that of leaving NVLink."""
        has_nvlink = self.gpu.peer_link_gb_s > self.gpu.host_link_gb_s
        is_remote = gpus > (self.gpu.peer_gpus if has_nvlink else 1)
        return math.log2(gpus) * self.engine.collective_s, is_remote * self.engine.remote_collective_s

    def all_reduce_s(self):
        """Of one token, round a ring: each GPU passes on a slice, to sum it and then to share the sum."""
        gpu, gpus, link_gb_s = self.gpu, self.rank_gpus, self.gpu.peer_link_gb_s
        if gpus > gpu.peer_gpus:
            link_gb_s = min(link_gb_s, gpu.peer_gpus * gpu.fabric_gb_s)
        slice_s = 2 * self.shape["hidden"] / gpus / (link_gb_s * 1e9 * gpu.link_efficiency)
        return sum(slice_s for _phase in ("sum", "share") for _step in range(gpus - 1))

    def all_to_all_s(self):
        """Of one token, one way. The GPUs of its rank share the sending."""
        gpu, servers = self.gpu, math.ceil(self.gpus / self.gpu.peer_gpus)
        receivers = self.gpus * picked_share(1 / self.expert_groups, self.shape["experts"]["top_k"])
        near_s = receivers * (self.gpus - 1) / self.gpus / gpu.peer_link_gb_s
        far_s = min(receivers, servers) * (servers - 1) / servers / gpu.fabric_gb_s
        size_gb = 2 * self.shape["hidden"] / self.rank_gpus / 1e9
        return max(near_s, far_s) * size_gb / gpu.link_efficiency * self.engine.all_to_all_scale

    def attention_s(self, batch, window_tokens, draft_tokens):
        """Of one layer. A prompt token attends to those before it and to half of itself."""
        shape, gpu = self.shape, self.gpu
        pair_flops = 4 * shape["heads"] * shape["head_dim"] / self.rank_gpus
        pair_s = pair_flops / (gpu.bf16_tflops * 1e12 * gpu.attention_efficiency) * self.engine.compute_scale
        entry_bytes = max(1, shape["kv_heads"] / self.rank_gpus) * 2 * shape["head_dim"] * shape["kv_bits"] / 8
        pairs = sum(min(done + token + 0.5, window_tokens) for done, tokens in batch.chunks for token in range(tokens))
        entry_s = self.move_s(entry_bytes)
        if window_tokens == math.inf:
            entry_s = max(entry_s, pair_s * (1 + draft_tokens))
        return pairs * pair_s + sum(min(context, window_tokens) * entry_s for context in batch.contexts)

    def experts_s(self, node_tokens):
        """Of one layer's routed experts, which all GPUs of the node share."""
        shape, experts = self.shape, self.shape["experts"]
        weights = 3 * shape["hidden"] * experts["width"] / self.gpus
        touched = experts["count"] * picked_share(experts["top_k"] / experts["count"], node_tokens)
        copy_bytes = 2 * shape["hidden"] * self.engine.expert_passes / self.expert_groups
        pick_s = self.multiply_s(weights, is_expert=True) + self.move_s(copy_bytes)
        return touched * self.move_s(weights * shape["weight_bits"] / 8) + node_tokens * experts["top_k"] * pick_s

    def iteration_s(self, batch, node_tokens, draft_tokens):
        shape, engine, hidden, experts = self.shape, self.engine, self.shape["hidden"], self.shape.get("experts")
        tokens, weights = batch.tokens(draft_tokens), 0
        kernels_s = other_s = launch_s = 0.0
        for layer in range(shape["layers"]):
            has_experts = experts and layer < experts["layers"]
            weights += 2 * hidden * shape["head_dim"] * (shape["heads"] + shape["kv_heads"])
            weights += hidden * experts["count"] if has_experts else 3 * hidden * shape["ffn"]
            kernels_s += self.gpu.layer_overhead_s * engine.overhead_scale
            kernels_s += 4 * engine.kernel_s if shape["weight_bits"] == 4 and self.gpu.fp4_tflops else 0
            launch_s += engine.launch_s
            other_s += tokens * self.move_s(16 * 2 * hidden)
            window_tokens = shape["window_tokens"] if layer < shape["window_layers"] else math.inf
            other_s += self.attention_s(batch, window_tokens, draft_tokens)
            collectives = [(self.rank_gpus, self.all_reduce_s())] * 2
            if has_experts:
                kernels_s, launch_s = kernels_s + engine.expert_overhead_s, launch_s + engine.expert_launch_s
                other_s += self.experts_s(node_tokens)
                if self.ranks > 1:
                    collectives[1:] = [(self.gpus, self.all_to_all_s())] * 2
            for gpus, token_s in collectives:
                kernel_s, remote_s = self.latency_s(gpus)
                kernels_s, other_s = kernels_s + kernel_s, other_s + remote_s + tokens * token_s
        head_s = self.move_s(shape["vocabulary"] * hidden * shape["weight_bits"] / 8 / self.rank_gpus)
        read_s = self.move_s(weights * shape["weight_bits"] / 8 / self.rank_gpus) + head_s
        products_s = tokens * self.multiply_s(weights / self.rank_gpus, is_expert=False)
        total_s = max(read_s + engine.exposed_share * products_s, products_s) + other_s
        total_s += kernels_s * (engine.fp4_gpu_overhead_share if self.gpu.fp4_tflops else 1)
        total_s += engine.sequence_s * (len(batch.chunks) + len(batch.contexts))
        if batch.contexts:
            total_s += draft_tokens * (total_s / shape["layers"] + head_s)
        return max(total_s, launch_s) if batch.chunks and tokens > engine.graph_tokens else total_s


def picked_share(chance, draws):
    share = 0.0
    for _ in range(draws):
        share += (1 - share) * chance
    return share
