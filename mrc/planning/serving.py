"""The ways in which a plan may serve the model: the GPUs of a replica, its parallelism, its KV and its role."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from mrc.catalog import Catalog
from mrc.catalog.system import System
from mrc.options.serving import DEFAULT_GPU_COUNT, KV_BITS
from mrc.pricing.node import Node

_REPLICA_GPUS = (1, 2, 4, 8, 16, 32, 64)
#: Of a replica, outside an NVLink rack and in one. A large model may have twice the fewest that hold it.
_MOST_GPUS, _MOST_GPUS_IN_RACK = 16, 32


class Serving(NamedTuple):
    """Its fields but the last are options of `simulate`. What is None stays as the system has it."""

    gpu: str | None = None
    gpus: int | None = None
    attention_dp: int | None = None
    expert_parallel: int | None = None
    kv_dtype: str | None = None
    prefill_attention_dp: int | None = None
    is_disaggregated: bool = False

    def changes(self) -> dict[str, Any]:
        return {name: value for name, value in zip(self._fields[:-1], self, strict=False) if value is not None}

    def node(self, base: System, catalog: Catalog) -> Node:
        """One that decodes."""
        return Node.choose(catalog, base.changed(**self.changes()))


def holds(node: Node, request_tokens: int) -> bool:
    """An engine refuses a request that is longer than the KV of one rank."""
    return node.hbm_kv_tokens // node.attention_ranks >= request_tokens


def is_pinned_to_layout(base: System) -> bool:
    """Whether the system says something that holds only for its own replicas."""
    has_sized_hbm = any(tier.hardware.is_in_gpu and (tier.capacity or tier.pinned) for tier in base.tiers)
    return bool(base.kv_tokens or has_sized_hbm or base.prefill_nodes or base.router.strip().lower() == "recorded")


def servings_on(
    gpu: str | None, base: System, catalog: Catalog, varied: Collection[str], longest_tokens: int
) -> list[Serving]:
    """Those that hold the longest request, or else the system's own. `varied` names the fields that may change."""
    own = Serving(gpu, is_disaggregated=bool(base.prefill_nodes))
    found: list[Serving] = []
    if not is_pinned_to_layout(base):
        node = Node.choose(catalog, base.changed(gpu=gpu or base.gpu))
        has_fp8 = "kv_dtype" in varied and node.model.kv_bits > KV_BITS["fp8"]
        for kv_dtype in (None, "fp8")[: 1 + has_fp8]:
            found += _layouts(own._replace(kv_dtype=kv_dtype), node, base, catalog, varied, longest_tokens)
    found = found or [own]
    if "prefill_nodes" not in varied or is_pinned_to_layout(base):
        return found
    apart = [serving._replace(is_disaggregated=True) for serving in found]
    # Tensor parallelism computes one prompt sooner, whatever suits decoding.
    in_parallel = [one._replace(prefill_attention_dp=1) for one in apart if one.node(base, catalog).attention_ranks > 1]
    return found + apart + in_parallel


def _layouts(
    own: Serving, node: Node, base: System, catalog: Catalog, varied: Collection[str], longest_tokens: int
) -> list[Serving]:
    found: list[Serving] = []
    most_gpus = max(_MOST_GPUS_IN_RACK if node.gpu.peer_gpus > DEFAULT_GPU_COUNT else _MOST_GPUS, node.gpu_count)
    for gpus in sorted({*_REPLICA_GPUS, node.gpu_count}) if "gpus" in varied else [node.gpu_count]:
        most_gpus = most_gpus if found else max(most_gpus, 2 * gpus)
        if gpus > most_gpus:
            break
        for ranks, groups in _parallelisms(node, gpus, varied):
            is_own = (gpus, ranks, groups) == (node.gpu_count, node.attention_ranks, node.expert_groups)
            if is_own or node.model.heads % (gpus // ranks) == 0:
                serving = own._replace(
                    gpus=None if gpus == node.gpu_count else gpus,
                    attention_dp=None if ranks == node.attention_ranks else ranks,
                    expert_parallel=None if groups == node.expert_groups else groups,
                )
                found += [serving] * holds(serving.node(base, catalog), longest_tokens)
    return found


def _parallelisms(node: Node, gpus: int, varied: Collection[str]) -> Iterator[tuple[int, int]]:
    """Attention ranks and groups of experts. Ranks of a dense model would only be replicas that wait for each other."""
    can_deal_out = node.model.experts is not None and node.model.experts.count % gpus == 0
    all_ranks = {node.attention_ranks}
    if "attention_dp" in varied:
        # TensorRT-LLM has attention either in tensor parallel or on each GPU alone.
        all_ranks |= {1, *([gpus] if node.engine == "trtllm" else _REPLICA_GPUS)} if can_deal_out else {1}
    for ranks in sorted(all_ranks):
        all_groups = {node.expert_groups} if ranks == node.attention_ranks else set()
        if "expert_parallel" in varied:
            all_groups |= {1} if ranks == 1 else set()
            all_groups |= {gpus} if can_deal_out else set()
        else:
            all_groups = {node.expert_groups}
        yield from ((ranks, groups) for groups in sorted(all_groups) if gpus % ranks == gpus % groups == 0)
