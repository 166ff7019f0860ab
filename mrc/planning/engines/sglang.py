"""SGLang 1.0.1, with HiCache for the tiers."""

from mrc.options.serving import WRITES
from mrc.planning.engines import mooncake
from mrc.planning.engines.lacks import lacking_blocks, lacking_checkpoints, lacking_credit, lacking_room
from mrc.planning.engines.replicas import LEADER, Process, Replicas
from mrc.planning.engines.routing import BOOTSTRAP_PORT, EVENTS_PORT, HTTP_PORT, Routing
from mrc.planning.engines.shell import Words, at, compact, flags, line
from mrc.pricing.node import GB

_WRITE_POLICIES = dict(zip(WRITES, ("write_back", "write_through", "write_through_selective"), strict=True))
_GROUP_PORT, _SELECTIVE_USES = 25000, 2


def commands(side: Replicas, process: Process, routing: Routing) -> list[str]:
    node, options, ranks = side.node, side.group.params.scheduling, side.ranks
    words = ["python", "-m", "dynamo.sglang" if routing.is_dynamo else "sglang.launch_server"]
    words += ["--model-path", side.model, *routing.worker_flags(side)]
    if routing.routers:
        # Under Dynamo too, its own ports follow from this one, and the transfer of KV listens on this host.
        words += flags(host=side.address(), port=process.port(HTTP_PORT))
    words += flags(tp_size=side.gpus) + flags(attn_dp_size=ranks) * (ranks > 1)
    words += flags(ep_size=node.expert_groups) * (node.expert_groups > 1)
    if side.parts > 1:
        words += flags(nnodes=side.parts, node_rank=process.part, dist_init_addr=at(LEADER, _GROUP_PORT))
    words += flags(
        mem_fraction_static=node.room.memory_share,
        max_total_tokens=side.given_rank_tokens,
        kv_cache_dtype=side.kv_dtype("fp8_e4m3"),
        page_size=side.block_tokens(),
        # It divides both limits among the attention ranks, and a chunk must be whole pages.
        chunked_prefill_size=-(-options.chunk_tokens // side.block_tokens()) * side.block_tokens() * ranks,
        max_running_requests=side.max_batch * ranks,
        context_length=options.max_context,
        disaggregation_mode=side.role,
        disaggregation_bootstrap_port=process.port(BOOTSTRAP_PORT) if side.role == "prefill" else None,
    )
    if routing.needs_events(side):
        events = {"publisher": "zmq", "endpoint": f"tcp://*:{process.port(EVENTS_PORT)}"}
        words += flags(kv_events_config=compact(events))
    variables = routing.variables | side.devices(process) | _storage_variables(side, process)
    return [line(words + _hicache_flags(side), variables)]


def lacks(side: Replicas, routing: Routing) -> list[str]:
    node, tiers, found = side.node, side.tiers, []
    stored = {name: float(node.kv_bytes_per_token(tier.hardware)) for name, tier in tiers.items()}
    if "dram" in tiers:
        stored["dram"] *= side.size_bytes("dram") / (_host_gb(side) * GB * side.gpus)
        params = tiers["dram"].params
        if WRITES[params.write] == "selective":
            found += [f"a write at use {params.selective_uses}"] * (params.selective_uses != _SELECTIVE_USES)
            is_in_gpu = params.tracked_blocks == side.group.tiers[0].params.capacity
            found += ["a count of uses that outlasts a block's stay in HBM"] * (not is_in_gpu)
    if "nvme" in tiers and node.kept_copies(tiers["nvme"].hardware) and side.rank_parts > 1:
        found.append("nvme for a latent that spans servers (only the first has the files)")
    if tiers and any(group.is_compressed for group in node.model.cache_groups):
        found.append("a size in bytes for this model's host memory (use --hicache-ratio)")
    found += lacking_blocks(side, side.block_tokens()) + lacking_room(side, stored)
    return found + lacking_credit(side, routing, "dram") + lacking_checkpoints(side, "sglang")


def _host_gb(side: Replicas) -> int:
    """Each GPU has a host pool of its own, in whole decimal GB."""
    return max(1, int(side.size_bytes("dram") / side.gpus / GB))


def _hicache_flags(side: Replicas) -> Words:
    if not (tiers := side.tiers):
        return []
    write = tiers["dram"].describe()["write"] if "dram" in tiers else None
    return flags(
        enable_hierarchical_cache=True,
        hicache_size=_host_gb(side),
        hicache_write_policy=_WRITE_POLICIES[write or "write-through"],
        hicache_host_memory_mode=None if "dram" in tiers else "buffer_only",
        hicache_storage_backend="mooncake" if "pool" in tiers else "file" if "nvme" in tiers else None,
        # By default it gives up on a slow read, and computes the rest.
        hicache_storage_prefetch_policy="wait_complete" if set(tiers) - {"dram"} else None,
    )


def _storage_variables(side: Replicas, process: Process) -> dict[str, object]:
    if "pool" in side.tiers:
        # The GPUs of an attention rank divide the segment among them.
        client = mooncake.client(side, side.size_bytes("pool") // side.ranks)
        return {
            "MOONCAKE_MASTER": client["master_server_address"],
            "MOONCAKE_LOCAL_HOSTNAME": side.address(),
            "MOONCAKE_GLOBAL_SEGMENT_SIZE": client["global_segment_size"],
        }
    if not (nvme := side.tiers.get("nvme")):
        return {}
    # The limit is for each GPU that writes, and only an attention rank's first GPU writes a latent.
    writers = side.ranks if side.node.kept_copies(nvme.hardware) else side.gpus
    return {
        "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": side.folder(process),
        "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": int(side.size_bytes("nvme") * nvme.params.evict_at) // writers,
        "SGLANG_HICACHE_FILE_BACKEND_EVICTION_RATIO": 1 - nvme.params.evict_share,
    }
