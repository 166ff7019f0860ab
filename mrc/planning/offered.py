"""What each engine can be started with: vLLM 0.35.0, SGLang 1.0.1 and TensorRT-LLM."""

from collections.abc import Sequence

#: Those that a real router or load balancer runs, the best first.
ROUTERS = ("kv-aware", "cache-aware", "sticky", "round-robin")
#: Those whose hits were matched with an engine's. vLLM's ARC is another policy than `arc`.
POLICIES = ("lru",)

#: By engine and the tiers behind HBM.
_WRITES: dict[str, dict[frozenset[str], tuple[str, ...]]] = {
    "vllm": {
        frozenset({"dram"}): ("write-through", "selective"),
        frozenset({"dram", "nvme"}): ("write-through",),
        frozenset({"pool"}): ("write-through",),
    },
    "sglang": {
        frozenset({"dram"}): ("write-through", "write-back", "selective"),
        frozenset({"dram", "nvme"}): ("write-through", "selective"),
        frozenset({"dram", "pool"}): ("write-through", "selective"),
    },
    "trtllm": {frozenset({"dram"}): ("write-back",)},
}


def writes(
    engine: str, tiers: Sequence[str], *, attention_ranks: int = 1, is_disaggregated: bool = False
) -> tuple[str, ...]:
    """How `engine` can fill these tiers behind HBM, the usual way first. Empty if it cannot run them."""
    return _WRITES[engine].get(frozenset(tiers), ()) if tiers else ("write-through",)
