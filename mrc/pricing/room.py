"""The GPU memory that an engine leaves for KV, and the copies of it that the engine keeps outside the GPUs.

The rules are those of vLLM 0.35.0 and SGLang 1.0.1. The sizes that they measure at start-up come from their logs.
"""

import math
from typing import NamedTuple

from mrc.catalog import Gpu, Model, Tier

_MIB, _GIB = 2**20, 2**30
#: vLLM's gpu_memory_utilization as most logs have it, and TensorRT-LLM's free_gpu_memory_fraction.
USUAL_SHARE = 0.9
#: A model that nearly fills the GPUs is served with a higher share: enough to give KV this much of the memory.
_LEAST_KV_SHARE, _HIGHEST_SHARE = 0.05, 0.97
#: On each GPU: what the driver keeps, and NCCL's buffers for each doubling of the GPUs that NVLink joins.
_DRIVER_BYTES, _NVLINK_BYTES = _GIB // 2, _GIB
#: vLLM's profiling run peaks when it samples a full batch, which takes several fp32 copies of the logits.
_BYTES_PER_LOGIT = 38
#: In a usual server, and in each server of an NVL72 rack.
_HOST_GPUS, _TRAY_GPUS = 8, 4


class Room(NamedTuple):
    """Over all GPUs of a node. The last five parts add up to `memory_bytes`."""

    memory_bytes: int
    #: The engine's own setting.
    memory_share: float
    is_share_raised: bool
    #: What the share leaves out. SGLang's activations are in it.
    reserved_bytes: int
    weight_bytes: int
    activation_bytes: int
    runtime_bytes: int
    #: Negative if the weights do not fit.
    kv_bytes: int


def estimate_room(model: Model, gpu: Gpu, gpus: int, engine: str, share: float | None = None, ranks: int = 1) -> Room:
    """Under the engine's default batch limits. A `share` that is given is never raised."""
    # Each attention rank has all the weights but the routed experts.
    memory, weights = gpus * gpu.memory_bytes, model.weight_bytes + (ranks - 1) * model.dense_bytes
    runtime = gpus * _runtime_bytes(gpu, gpus)
    activations = 0 if engine == "sglang" else gpus * _default_batch(gpu) * model.vocabulary * _BYTES_PER_LOGIT
    taken = weights + activations + runtime
    # The share is of all memory, of what is free before the weights are loaded, or of what is free in the end.
    base = max(1, memory - {"vllm": 0, "sglang": runtime, "trtllm": taken}[engine])

    def room_at(share: float, *, is_raised: bool = False) -> Room:
        reserved = round(base * (1 - share))
        return Room(memory, share, is_raised, reserved, weights, activations, runtime, memory - taken - reserved)

    if share is not None:
        return room_at(share)
    usual = room_at(_sglang_share(model, gpu, gpus) if engine == "sglang" else USUAL_SHARE)
    if (lacking := _LEAST_KV_SHARE * memory - usual.kv_bytes) <= 0:
        return usual
    raised = room_at(
        min(_HIGHEST_SHARE, math.ceil(1000 * (usual.memory_share + lacking / base)) / 1000), is_raised=True
    )
    return raised if raised.kv_bytes > max(0, usual.kv_bytes) else usual


def _runtime_bytes(gpu: Gpu, gpus: int) -> int:
    return _DRIVER_BYTES + round(_NVLINK_BYTES * math.log2(min(gpus, gpu.nvlink_gpus, _HOST_GPUS)))


def _default_batch(gpu: Gpu) -> int:
    """vLLM's max_num_seqs."""
    return 1024 if gpu.takes_large_batches else 256


def _sglang_share(model: Model, gpu: Gpu, gpus: int) -> float:
    """Its default mem_fraction_static, which sets memory aside for a chunk's activations and for CUDA graphs."""
    memory_mib = gpu.memory_bytes / _MIB
    if memory_mib < 20 * 1024:
        chunk_tokens, batch, prefill_graphs = 2048, 8, 42
    elif memory_mib < 60 * 1024:
        chunk_tokens, batch, prefill_graphs = 4096, 128 if gpus < 4 else 160, 50
    elif memory_mib < 160 * 1024:
        chunk_tokens, batch, prefill_graphs = 8192, 256 if gpus < 4 else 512, 58
    else:
        chunk_tokens, batch, prefill_graphs = 16384, 512, 74
    graphs_mib = 2 * batch + (1536 if model.latent else 8 * prefill_graphs)
    return max(0.0, round(1 - (512 + 1.5 * chunk_tokens + 128 * gpus + graphs_mib) / memory_mib, 3))


def server_gpus(gpu: Gpu) -> int:
    """Those that share one host's memory."""
    return _TRAY_GPUS if gpu.peer_gpus > 2 * _HOST_GPUS else gpu.peer_gpus


def copies_kept(model: Model, gpu: Gpu, gpus: int, connector: str, tier: Tier) -> int | None:
    """Where an engine or LMCache drops copies on the way to `tier`, those that remain. Else each GPU's is stored."""
    is_host_memory, groups = tier.path == "next-tier", model.cache_groups
    is_latent, servers = all(group.is_latent for group in groups), math.ceil(gpus / server_gpus(gpu))
    # Of the GPUs that hold the same heads or the same latent, vLLM lets only one write each block to Mooncake.
    if connector == "vllm" and tier.path == "fabric" and not tier.borrows:
        return 1
    if connector == "vllm" and is_host_memory and gpu.platform == "rocm":
        return None
    # Elsewhere both drop copies only if every GPU holds the same in every layer. Each server reads its own copy.
    if connector in ("vllm", "lmcache") and is_latent:
        return servers if tier.scope == "node" else 1
    # In SGLang each GPU has a host pool of its own, and only the first writes a latent on to storage.
    if connector == "sglang" and all(group.is_latent or group.kind == "state" for group in groups):
        return None if is_host_memory else 1
    return None
