"""vLLM with its tiers in a server of LMCache 0.5.7, one beside each replica on each of its servers."""

from mrc.planning.engines import mooncake, vllm
from mrc.planning.engines.lacks import lacking_credit, lacking_room
from mrc.planning.engines.replicas import Process, Replicas
from mrc.planning.engines.routing import Routing
from mrc.planning.engines.shell import at, compact, flags, line

_GIB, _PORT, _CHUNK_TOKENS = 2**30, 6500, 256


def commands(side: Replicas, process: Process, routing: Routing) -> list[str]:
    if not side.tiers:
        return vllm.commands(side, process, routing)
    port, spans = process.port(_PORT), side.rank_parts > 1
    fullest, evicted = mooncake.eviction(side, "dram")
    words = ["lmcache", "server"]
    words += flags(
        host=side.address() if spans else None,
        port=port,
        http_port=port + 1,
        prometheus_port=port + 2,
        l1_size_gb=side.size_bytes("dram") / side.parts / _GIB,
        eviction_policy="LRU",
        eviction_trigger_watermark=fullest,
        eviction_ratio=evicted,
        separate_object_groups=not side.node.model.reuses_any_block,
    )
    if "nvme" in side.tiers:
        fullest, evicted = mooncake.eviction(side, "nvme")
        files = {"type": "fs_native", "base_path": side.folder(process)}
        size = {"max_capacity_gb": round(side.size_bytes("nvme") / side.parts / _GIB, 3)}
        eviction = {"eviction_policy": "LRU", "trigger_watermark": fullest, "eviction_ratio": evicted}
        words += flags(l2_adapter=compact(files | size | {"eviction": eviction}))
    if "pool" in side.tiers:
        client = mooncake.client(side, side.size_bytes("pool") // side.parts, "master_server_addr")
        words += flags(l2_adapter=compact({"type": "mooncake_store", "local_hostname": side.address()} | client))
    stores_replies = all(tier.params.stores_replies for tier in side.tiers.values())
    extra: dict[str, object] = {"lmcache.mp.save_decode_cache": stores_replies}
    extra |= {"lmcache.mp.server_urls": _urls(side, process, port)} if spans else {"lmcache.mp.port": port}
    return [line(words), vllm.serve(side, process, routing, [vllm.connector("LMCacheMPConnector", extra)])]


def lacks(side: Replicas, routing: Routing) -> list[str]:
    node = side.node
    stored = {name: node.kv_bytes_per_token(tier.hardware, "lmcache") for name, tier in side.tiers.items()}
    found = vllm.engine_lacks(side) + lacking_room(side, stored) + lacking_credit(side, routing, "dram")
    if side.tiers and side.simulated_block_tokens < _CHUNK_TOKENS:
        found.append(f"blocks of {side.simulated_block_tokens} tokens outside the GPUs (it stores {_CHUNK_TOKENS})")
    is_refused = bool(side.tiers) and side.rank_parts > 1 and side.ranks > 1
    return found + ["several attention ranks that each span servers"] * is_refused


def _urls(side: Replicas, process: Process, port: int) -> list[str]:
    first = process.server - process.part
    return [at(side.address(first + part), port, "tcp") for part in range(side.parts)]
