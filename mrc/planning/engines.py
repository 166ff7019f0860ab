"""Settings to paste for a plan. Names and units follow vLLM 0.35.0, SGLang 1.0.1, LMCache 0.5.7 and Dynamo 1.6.1."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from mrc.fleet.layout import Layout
from mrc.fleet.rows import TierSize
from mrc.fleet.tiering import NodeGroup
from mrc.options.serving import WRITES
from mrc.planning.result import EngineSettings
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.node import GB, Node

_GIB = 2**30
_MODEL, _FOLDER = "MODEL", "/mnt/nvme/kv"
_ROUTERS = {
    "kv-aware": "python -m dynamo.frontend --router-mode kv",
    "round-robin": "python -m dynamo.frontend --router-mode round-robin",
    "random": "python -m dynamo.frontend --router-mode random",
    "cache-aware": "python -m sglang_router.launch_router --policy cache_aware --worker-urls URLS",
}
_HICACHE_WRITES = dict(zip(WRITES, ("write_back", "write_through", "write_through_selective"), strict=True))
#: Host memory that an engine needs between its GPUs and a further tier.
_STAGING_GIB = 64
#: Estimates of room are no nearer than this.
_NEAR_SHARE = 0.85


Tiers = dict[str, TierSize]
#: None for nodes that do both.
Role = Literal["prefill", "decode"] | None


def settings_for(layout: Layout) -> list[EngineSettings]:
    """For each engine: its commands, and what of the plan it cannot do. Those of nodes that only prefill come first."""
    front = layout.prefill or layout.decode
    tiers = {tier.name: tier.describe() for tier in front.tiers if not tier.hardware.is_in_gpu}
    common = [f"a TTL on {name}" for name, tier in tiers.items() if tier["ttl_s"]]
    common += [f"the {name} tier" for name in tiers if name not in ("dram", "nvme", "pool")]
    engines = {"vLLM": (_vllm, _vllm), "SGLang HiCache": (_sglang, _sglang)}
    engines |= {"vLLM with LMCache": (_lmcache, _vllm)} if tiers else {}
    rows = []
    for name, (with_tiers, only_decoding) in engines.items():
        commands, lacks = with_tiers(front, tiers, "prefill" if layout.prefill else None)
        if layout.prefill:
            more_commands, more_lacks = only_decoding(layout.decode, {}, "decode")
            commands, lacks = commands + more_commands, lacks + more_lacks
        rows.append(EngineSettings(engine=name, commands=commands, lacks=list(dict.fromkeys(common + lacks))))
    if layout.prefill or layout.params.ranks > 1:
        router = layout.params.router.name
        command = None if layout.prefill else _ROUTERS.get(router)
        between = " between nodes that prefill and decode" * bool(layout.prefill)
        lacks = [] if command else [f"{router} routing{between}; use your load balancer's"]
        rows.append({"engine": "Router", "commands": [command] if command else [], "lacks": lacks})
    return rows


def _lacking(tiers: Tiers, field: Literal["policy", "write"], *offered: str, **by_tier: tuple[str, ...]) -> list[str]:
    """An engine has what is `offered` for every tier, and more for some."""
    wanted = ((name, tier[field]) for name, tier in tiers.items())
    return [f"{value} for {name}" for name, value in wanted if value not in (None, *offered, *by_tier.get(name, ()))]


def _node_under(group: NodeGroup, engine: str) -> Node:
    """A share or a capacity that was given holds only for the engine that was simulated."""
    node = group.node
    return node if engine == node.engine else replace(node, engine=engine, memory_share=None, kv_tokens=None)


def _lacking_room(group: NodeGroup, engine: str) -> list[str]:
    """Where the same hardware holds fewer tokens under `engine` than it did in the simulation."""
    simulated, node = group.node, _node_under(group, engine)
    shares = {"hbm": node.hbm_kv_tokens / simulated.hbm_kv_tokens} if simulated.hbm_kv_tokens else {}
    for tier in group.tiers:
        if not tier.hardware.is_gpu_memory and tier.capacity:
            shares[tier.name] = simulated.kv_bytes_per_token(tier.hardware) / node.kv_bytes_per_token(tier.hardware)
    return [
        f"over {share:.0%} of the simulated room in {name} (plan with --engine {engine})"
        for name, share in shares.items()
        if share < _NEAR_SHARE
    ]


def _lacking_in_vllm(group: NodeGroup) -> list[str]:
    groups, gpus = group.node.expert_groups, group.node.gpu_count
    partly = [f"experts in {groups} groups (it deals them out to all {gpus} GPUs)"] * (1 < groups < gpus)
    return partly + _lacking_room(group, "vllm")


def _lacking_checkpoints(group: NodeGroup) -> list[str]:
    has_any = isinstance(group.workload, PrefixWorkload) and group.workload.checkpoints
    return ["the simulated checkpoints (its fixed pools may hit far less: try analyze --policy sglang)"] * bool(has_any)


def _compact(settings: Mapping[str, object]) -> str:
    return json.dumps(settings, separators=(",", ":"))


def _serve(group: NodeGroup, role: Role, *connectors: Mapping[str, object]) -> list[str]:
    options, node = group.params.scheduling, _node_under(group, "vllm")
    words = ["vllm", "serve", _MODEL, "--tensor-parallel-size", str(node.rank_gpus)]
    words += ["--data-parallel-size", str(node.attention_ranks)] * (node.attention_ranks > 1)
    words += ["--enable-expert-parallel"] * (node.expert_groups > 1)
    if node.kv_tokens:
        words += ["--kv-cache-memory-bytes", str(node.free_memory_bytes // node.gpu_count)]
    else:
        words += ["--gpu-memory-utilization", f"{node.room.memory_share:g}"]
    words += ["--enable-prefix-caching", "--max-num-batched-tokens", str(options.chunk_tokens)]
    words += ["--max-num-seqs", str(options.max_batch), *["--kv-cache-dtype", "fp8"] * (node.model.kv_bits == 8)]
    words += ["--max-model-len", str(options.max_context)] * bool(options.max_context)
    if role:
        connectors = ({"kv_connector": "NixlConnector", "kv_role": "kv_both"}, *connectors)
    if len(connectors) > 1:
        extra = {"connectors": connectors}
        connectors = ({"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra},)
    return words + [word for connector in connectors for word in ("--kv-transfer-config", _compact(connector))]


def _size_bytes(tiers: Tiers, name: str) -> int:
    """Only dram may be absent."""
    return tiers[name]["capacity_bytes"] or 0 if name in tiers else _STAGING_GIB * _GIB


def _policy(tiers: Tiers, name: str) -> str:
    return "arc" if name in tiers and tiers[name]["policy"] == "arc" else "lru"


def _vllm(group: NodeGroup, tiers: Tiers, role: Role) -> tuple[list[str], list[str]]:
    words, lacks = _serve(group, role), _lacking(tiers, "policy", "lru", dram=("arc",))
    lacks += _lacking(tiers, "write", "write-through", dram=() if "nvme" in tiers else ("selective",))
    lacks += ["a shared pool"] * ("pool" in tiers) + ["a size limit for nvme"] * ("nvme" in tiers)
    if "dram" in tiers or "nvme" in tiers:
        # Each attention rank is an engine of its own.
        rank_bytes = _size_bytes(tiers, "dram") // group.node.attention_ranks
        is_prompt_only = not all(tier.params.stores_replies for tier in group.tiers)
        extra: dict[str, object] = {"cpu_bytes_to_use": rank_bytes, "offload_prompt_only": is_prompt_only}
        extra["eviction_policy"] = _policy(tiers, "dram")
        if "nvme" in tiers:
            extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs", "root_dir": _FOLDER}]}
        elif tiers["dram"]["write"] == "selective":
            extra["store_threshold"] = 2
        connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
        words = _serve(group, role, connector)
    return [shlex.join(words)], lacks + _lacking_in_vllm(group)


def _sglang(group: NodeGroup, tiers: Tiers, role: Role) -> tuple[list[str], list[str]]:
    options, node, variables = group.params.scheduling, _node_under(group, "sglang"), []
    ranks = node.attention_ranks
    words = ["python", "-m", "sglang.launch_server", "--model-path", _MODEL, "--tp-size", str(node.gpu_count)]
    words += ["--attn-dp-size", str(ranks)] * (ranks > 1)
    words += ["--ep-size", str(node.expert_groups)] * (node.expert_groups > 1)
    words += ["--mem-fraction-static", f"{node.room.memory_share:g}"]
    words += ["--max-total-tokens", str(node.kv_tokens)] * bool(node.kv_tokens)
    # SGLang divides both limits among the attention ranks.
    words += ["--chunked-prefill-size", str(options.chunk_tokens * ranks)]
    words += ["--max-running-requests", str((options.max_batch or node.default_max_batch) * ranks)]
    words += ["--kv-cache-dtype", "fp8_e4m3"] * (node.model.kv_bits == 8)
    words += ["--context-length", str(options.max_context)] * bool(options.max_context)
    words += ["--disaggregation-mode", role] if role else []
    if tiers:
        # Each rank has a host pool of its own, in decimal GB.
        host_gb = max(1, int(_size_bytes(tiers, "dram") / node.gpu_count / GB))
        words += ["--enable-hierarchical-cache", "--hicache-size", str(host_gb)]
        words += ["--hicache-write-policy", _HICACHE_WRITES[next(iter(tiers.values()))["write"] or "write-through"]]
    if "pool" in tiers:
        words += ["--hicache-storage-backend", "mooncake"]
        variables = [f"MOONCAKE_GLOBAL_SEGMENT_SIZE={_size_bytes(tiers, 'pool') // group.nodes // _GIB}gb"]
    elif "nvme" in tiers:
        words += ["--hicache-storage-backend", "file"]
        variables = [f"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR={_FOLDER}"]
        # The limit is for each rank that writes.
        nvme = next(tier.hardware for tier in group.tiers if tier.name == "nvme")
        writers = ranks if node.kept_copies(nvme) else node.gpu_count
        variables.append(f"SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE={_size_bytes(tiers, 'nvme') // writers}")
    lacks = _lacking(tiers, "policy", "lru") + ["both nvme and a pool"] * ({"nvme", "pool"} <= set(tiers))
    lacks += _lacking(tiers, "write", "write-through", "selective", dram=("write-back",))
    lacks += _lacking_room(group, "sglang") + _lacking_checkpoints(group)
    return [" ".join([*variables, shlex.join(words)])], lacks


def _lmcache(group: NodeGroup, tiers: Tiers, role: Role) -> tuple[list[str], list[str]]:
    words = ["lmcache", "server", "--l1-size-gb", f"{_size_bytes(tiers, 'dram') / _GIB:g}"]
    words += ["--eviction-policy", _policy(tiers, "dram").upper()]
    if "nvme" in tiers:
        adapter = {"type": "fs_native", "base_path": _FOLDER, "max_capacity_gb": _size_bytes(tiers, "nvme") // _GIB}
        words += ["--l2-adapter", _compact(adapter | {"eviction": {"eviction_policy": _policy(tiers, "nvme").upper()}})]
    if "pool" in tiers:
        share_bytes = _size_bytes(tiers, "pool") // group.nodes
        words += ["--l2-adapter", _compact({"type": "mooncake_store", "global_segment_size": share_bytes})]
    connector = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    lacks = _lacking(tiers, "policy", "lru", dram=("arc",), nvme=("arc",)) + _lacking(tiers, "write", "write-through")
    lacks += _lacking_in_vllm(group)
    return [shlex.join(words), shlex.join(_serve(group, role, connector))], lacks
