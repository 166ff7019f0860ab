"""Settings to paste for a plan. Names and units follow vLLM 0.35.0, SGLang 1.0.1, LMCache 0.5.7 and Dynamo 1.6.1."""

import json
import shlex
from collections.abc import Mapping

from mrc.fleet.layout import Layout
from mrc.options.serving import WRITES
from mrc.pricing.node import GB
from mrc.results import Row

_GIB = 2**30
_MODEL, _FOLDER = "MODEL", "/mnt/nvme/kv"
_ROUTERS = {
    "kv-aware": "python -m dynamo.frontend --router-mode kv",
    "round-robin": "python -m dynamo.frontend --router-mode round-robin",
    "cache-aware": "python -m sglang_router.launch_router --policy cache_aware --worker-urls URLS",
}
_HICACHE_WRITES = dict(zip(WRITES, ("write_back", "write_through", "write_through_selective"), strict=True))
#: Host memory that an engine needs between its GPUs and a further tier.
_STAGING_GIB = 64


def settings_for(layout: Layout) -> list[Row]:
    """For each engine: its commands, and what of the plan it cannot do."""
    tiers = {
        own.level.name: own.describe(layout.design.tiers[own.numbers[-1]])
        for own in layout.placed
        if not own.tier.is_in_gpu
    }
    common = [f"a TTL on {name}" for name, tier in tiers.items() if tier["ttl_s"]]
    common += [f"the {name} tier" for name in tiers if name not in ("dram", "nvme", "pool")]
    engines = {"vLLM": _vllm(layout, tiers), "SGLang HiCache": _sglang(layout, tiers)}
    engines |= {"vLLM with LMCache": _lmcache(layout, tiers)} if tiers else {}
    rows = [
        {"engine": name, "commands": commands, "lacks": [*common, *lacks]}
        for name, (commands, lacks) in engines.items()
    ]
    if layout.design.nodes > 1:
        command = _ROUTERS.get(layout.design.router.name)
        lacks = [] if command else [f"{layout.design.router.name} routing; use your load balancer's"]
        rows.append({"engine": "Router", "commands": [command] if command else [], "lacks": lacks})
    return rows


def _lacking(tiers: dict[str, Row], field: str, offered: dict[str, tuple[str, ...]]) -> list[str]:
    """`offered` lists what an engine has beyond its default, which is the first under the empty name."""
    return [
        f"{tier[field]} for {name}"
        for name, tier in tiers.items()
        if tier[field] not in (None, *offered[""], *offered.get(name, ()))
    ]


def _compact(settings: Mapping[str, object]) -> str:
    return json.dumps(settings, separators=(",", ":"))


def _serve(layout: Layout) -> list[str]:
    rules, node = layout.design.scheduling, layout.node
    words = ["vllm", "serve", _MODEL, "--tensor-parallel-size", str(node.gpu_count), "--gpu-memory-utilization", "0.9"]
    words += ["--enable-prefix-caching", "--max-num-batched-tokens", str(rules.chunk_tokens)]
    return [*words, "--max-num-seqs", str(rules.max_batch), *["--kv-cache-dtype", "fp8"] * (node.model.kv_bits == 8)]


def _host_bytes(tiers: dict[str, Row]) -> int:
    return int(tiers["dram"]["capacity_bytes"] or 0) if "dram" in tiers else _STAGING_GIB * _GIB


def _vllm(layout: Layout, tiers: dict[str, Row]) -> tuple[list[str], list[str]]:
    words, dram = _serve(layout), tiers.get("dram", {})
    lacks = _lacking(tiers, "policy", {"": ("lru",), "dram": ("arc",)})
    lacks += _lacking(tiers, "write", {"": ("write-through",), "dram": () if "nvme" in tiers else ("selective",)})
    lacks += ["a shared pool"] * ("pool" in tiers) + ["a size limit for nvme"] * ("nvme" in tiers)
    if dram or "nvme" in tiers:
        extra: dict[str, object] = {"cpu_bytes_to_use": _host_bytes(tiers), "offload_prompt_only": False}
        extra["eviction_policy"] = "arc" if dram.get("policy") == "arc" else "lru"
        if "nvme" in tiers:
            extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs", "root_dir": _FOLDER}]}
        elif dram["write"] == "selective":
            extra["store_threshold"] = 2
        connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
        words += ["--kv-transfer-config", _compact(connector)]
    return [shlex.join(words)], lacks


def _sglang(layout: Layout, tiers: dict[str, Row]) -> tuple[list[str], list[str]]:
    rules, node, variables = layout.design.scheduling, layout.node, []
    words = ["python", "-m", "sglang.launch_server", "--model-path", _MODEL, "--tp-size", str(node.gpu_count)]
    words += ["--chunked-prefill-size", str(rules.chunk_tokens), "--max-running-requests", str(rules.max_batch)]
    words += ["--kv-cache-dtype", "fp8_e4m3"] * (node.model.kv_bits == 8)
    if tiers:
        # Each rank has a host pool of its own, in decimal GB.
        words += [
            "--enable-hierarchical-cache",
            "--hicache-size",
            str(max(1, int(_host_bytes(tiers) / node.gpu_count / GB))),
        ]
        words += ["--hicache-write-policy", _HICACHE_WRITES[next(iter(tiers.values()))["write"] or "write-through"]]
    if "pool" in tiers:
        words += ["--hicache-storage-backend", "mooncake"]
        variables = [
            f"MOONCAKE_GLOBAL_SEGMENT_SIZE={int((tiers['pool']['capacity_bytes'] or 0) / layout.design.nodes / _GIB)}gb"
        ]
    elif "nvme" in tiers:
        words += ["--hicache-storage-backend", "file"]
        variables = [f"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR={_FOLDER}"]
        variables.append(
            f"SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE={int((tiers['nvme']['capacity_bytes'] or 0) / node.gpu_count)}"
        )
    lacks = _lacking(tiers, "policy", {"": ("lru",)}) + ["both nvme and a pool"] * ({"nvme", "pool"} <= set(tiers))
    lacks += _lacking(tiers, "write", {"": ("write-through", "selective"), "dram": ("write-back",)})
    return [" ".join([*variables, shlex.join(words)])], lacks


def _lmcache(layout: Layout, tiers: dict[str, Row]) -> tuple[list[str], list[str]]:
    def policy(name: str) -> str:
        return "ARC" if tiers.get(name, {}).get("policy") == "arc" else "LRU"

    words = ["lmcache", "server", "--l1-size-gb", f"{_host_bytes(tiers) / _GIB:g}", "--eviction-policy", policy("dram")]
    if "nvme" in tiers:
        limits = {
            "max_capacity_gb": int((tiers["nvme"]["capacity_bytes"] or 0) / _GIB),
            "eviction": {"eviction_policy": policy("nvme")},
        }
        words += ["--l2-adapter", _compact({"type": "fs_native", "base_path": _FOLDER, **limits})]
    if "pool" in tiers:
        share_bytes = int((tiers["pool"]["capacity_bytes"] or 0) / layout.design.nodes)
        words += ["--l2-adapter", _compact({"type": "mooncake_store", "global_segment_size": share_bytes})]
    connector = _compact({"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"})
    lacks = _lacking(tiers, "policy", {"": ("lru",), "dram": ("arc",), "nvme": ("arc",)})
    commands = [shlex.join(words), shlex.join([*_serve(layout), "--kv-transfer-config", connector])]
    return commands, lacks + _lacking(tiers, "write", {"": ("write-through",)})
