"""What each engine can be started with: vLLM 0.35.0, SGLang 1.0.1, LMCache 0.5.7 and TensorRT-LLM."""

from collections.abc import Sequence

#: Those that a real router or load balancer runs, the best first.
ROUTERS = ("kv-aware", "cache-aware", "sticky", "round-robin")
#: Those that every engine has in every tier.
POLICIES = ("lru",)
PLUGIN_POLICY = "vllm-hazard"
#: Those that vLLM's own connector also has in dram, with their settings. Their hits were matched with its manager's.
VLLM_POLICIES = {
    "vllm-arc": {"eviction_policy": "arc"},
    PLUGIN_POLICY: {"eviction_policy": "HazardPolicy", "cache_policy_module_path": "mrc.plugins.vllm_hazard"},
}

_THROUGH, _SELECTIVE = ("write-through",), ("write-through", "selective")
#: By connector, and by the tiers behind HBM in alphabetical order. vLLM's own disk tier has no size and never evicts.
_WRITES: dict[str, dict[str, tuple[str, ...]]] = {
    "vllm": {"dram": _SELECTIVE, "pool": _THROUGH, "dram pool": _THROUGH},
    "lmcache": dict.fromkeys(("dram", "nvme", "pool", "dram nvme", "dram pool", "dram nvme pool"), _THROUGH),
    "sglang": {"dram": ("write-through", "write-back", "selective"), "nvme": _THROUGH, "pool": _THROUGH}
    # What it writes to host memory goes on to storage at once.
    | dict.fromkeys(("dram nvme", "dram pool"), _SELECTIVE),
    "trtllm": {"dram": ("write-back",)},
}
#: What can run an engine's tiers, its own first.
CONNECTORS = {"vllm": ("vllm", "lmcache"), "sglang": ("sglang",), "trtllm": ("trtllm",)}


def connector_writes(connector: str, tiers: Sequence[str]) -> tuple[str, ...]:
    return _WRITES[connector].get(" ".join(sorted(tiers)), ()) if tiers else _THROUGH


def writes(engine: str, tiers: Sequence[str]) -> tuple[str, ...]:
    """How `engine` can fill these tiers behind HBM, the usual way first. Empty if it cannot run them."""
    return tuple(dict.fromkeys(write for name in CONNECTORS[engine] for write in connector_writes(name, tiers)))


def routers(engine: str, *, attention_ranks: int = 1, is_disaggregated: bool = False) -> tuple[str, ...]:
    """Those of `ROUTERS` that can be put in front of `engine`."""
    # SGLang's router pairs only SGLang's nodes, and reaches an attention rank only on a port of its own, as in vLLM.
    is_reached = (attention_ranks == 1 or engine == "vllm") and (not is_disaggregated or engine == "sglang")
    return tuple(name for name in ROUTERS if name != "cache-aware" or is_reached)
