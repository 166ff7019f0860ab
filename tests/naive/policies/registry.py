"""The twin of every registered policy and part."""

from tests.naive.cache import Cache
from tests.naive.policies import classic, engines, hazard, hazard_prefixes, inference, parts, token_loop
from tests.naive.policies.base import Twin

TWINS = {
    "lru": classic.Lru,
    "fifo": Twin,
    "random": classic.Random,
    "clock": classic.Clock,
    "sieve": classic.Sieve,
    "lfu": classic.Lfu,
    "slru": classic.Slru,
    "2q": classic.TwoQueue,
    "arc": classic.Arc,
    "lirs": classic.Lirs,
    "s3fifo": classic.S3Fifo,
    "wtinylfu": classic.WindowTinyLfu,
    "gdsf": classic.Gdsf,
    "belady": classic.Belady,
    "vllm-arc": engines.VllmArc,
    "trtllm": engines.TensorRtLlm,
    "length-aware": inference.LengthAware,
    "cost-aware": inference.CostAware,
    "tail-lru": inference.TailLru,
    "workload-aware": inference.WorkloadAware,
    "segmented": inference.Segmented,
    "extent-lru": inference.ExtentLru,
    "hybrid": inference.ExtentLru,
    "residency": inference.Residency,
    "regret": inference.Regret,
    "hazard": hazard.create,
    "vllm-hazard": hazard_prefixes.Prefixes,
    "hot-zone": parts.HotZone,
    "second-sight": parts.SecondSight,
    "tinylfu": parts.TinyLfu,
    "size": parts.SizeLimit,
    "bypass": parts.Bypass,
    "retain": parts.Retain,
    "leaf-first": parts.LeafFirst,
    "warm": parts.WarmStart,
    "prefetch": parts.SequentialPrefetch,
    "least-stale": token_loop.LeastStale,
    "lfru": token_loop.Lfru,
    "ema": token_loop.Ema,
    "layer-budget": token_loop.LayerBudget,
    "hot-experts": token_loop.HotExperts,
    "next-layer": token_loop.NextLayer,
    "anchors": token_loop.Anchors,
    "head-budget": token_loop.HeadBudget,
    "rope-prefetch": token_loop.RopePrefetch,
}

ENGINE_TWINS = {
    "vllm": lambda *args, ttl_us: engines.vllm(*args, wastes_partial=False, ttl_us=ttl_us),
    "vllm-0.11": lambda *args, ttl_us: engines.vllm(*args, wastes_partial=True, ttl_us=ttl_us),
    "sglang": lambda *args, ttl_us: engines.sglang(*args),
}


def replay(layers, steps, capacity, ttl_us=None, first_scored=0, **settings):
    """The cache after the twins of `layers` have served `steps`, each row's hits, and its stranded worth."""
    cache, made = Cache(steps, capacity, **settings), []
    for position, (name, _, parameters) in enumerate(layers, 1):
        zones = [given.get("share", 0.1) for outer, _, given in layers[position:] if outer == "hot-zone"]
        made = [TWINS[name](cache, max(1, capacity - int(capacity * sum(zones))), *made, **parameters)]
    return cache, *cache.run(made[0], ttl_us, first_scored)
