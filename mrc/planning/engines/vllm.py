"""vLLM 0.35.0, with its own connectors for the tiers."""

from collections.abc import Mapping

from mrc.catalog.cache_groups import vllm_block_tokens
from mrc.planning import offered
from mrc.planning.engines import mooncake
from mrc.planning.engines.lacks import lacking_blocks, lacking_credit, lacking_room
from mrc.planning.engines.replicas import LEADER, Process, Replicas
from mrc.planning.engines.routing import EVENTS_PORT, Routing
from mrc.planning.engines.shell import Words, compact, flags, line, writing
from mrc.plugins.vllm_hazard import VLLM_VERSIONS

_NIXL_PORT, _SUPERVISOR_PORT, _POOL_FILE = 5600, 9256, "mooncake.json"
_LEAST_BLOCK_TOKENS = 16


def commands(side: Replicas, process: Process, routing: Routing) -> list[str]:
    connectors = [_offloading(side, process, routing)] if {"dram", "nvme"} & set(side.tiers) else []
    if "pool" not in side.tiers:
        return [serve(side, process, routing, connectors)]
    # The number names a socket file, which replicas on one server must not share.
    extra = {"save_decode_cache": side.tiers["pool"].params.stores_replies, "lookup_rpc_port": process.first_gpu}
    connectors.append(connector("MooncakeStoreConnector", extra))
    return [
        writing(_POOL_FILE, mooncake.client(side, side.size_bytes("pool") // side.gpus)),
        serve(side, process, routing, connectors, {"MOONCAKE_CONFIG_PATH": _POOL_FILE}),
    ]


def lacks(side: Replicas, routing: Routing) -> list[str]:
    found = ["a size limit for nvme"] * ("nvme" in side.tiers)
    found += ["nvme for an attention rank that spans servers"] * ("nvme" in side.tiers and side.rank_parts > 1)
    sized = {name: tier for name, tier in side.tiers.items() if name != "nvme"}
    stored = {name: side.node.kv_bytes_per_token(tier.hardware) for name, tier in sized.items()}
    return found + engine_lacks(side) + lacking_room(side, stored) + lacking_credit(side, routing, "dram")


def plugin_notes(side: Replicas) -> list[str]:
    policy = side.tiers["dram"].params.policy if side.dram_policy == offered.PLUGIN_POLICY else None
    if not policy:
        return []
    notes = [
        f"mrc's eviction plug-in has never run on a GPU, so try it on one replica first. It needs vLLM "
        f"{' or '.join(VLLM_VERSIONS)}, and `pip install --no-deps .` from a clone of mrc in vLLM's environment."
    ]
    hint = 'Clients send "kv_transfer_params": {"mrc": {"after_tool_result": true}}, or false, with each request.'
    return notes + [hint] * policy.layers[0].settings["hints"]


def engine_lacks(side: Replicas) -> list[str]:
    groups = side.node.expert_groups
    partly = [f"experts in {groups} groups (it deals them out to all {side.gpus} GPUs)"] * (1 < groups < side.gpus)
    return partly + lacking_blocks(side, _block_tokens(side))


def connector(name: str, extra: Mapping[str, object]) -> dict[str, object]:
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def serve(
    side: Replicas,
    process: Process,
    routing: Routing,
    connectors: list[dict[str, object]],
    more_variables: Mapping[str, object] | None = None,
) -> str:
    node, options, given_bytes = side.node, side.group.params.scheduling, side.given_hbm_bytes
    variables = routing.variables | side.devices(process) | dict(more_variables or {})
    if routing.is_dynamo:
        words = ["python", "-m", "dynamo.vllm", "--model", side.model]
        words += flags(disaggregation_mode=side.role) + routing.worker_flags(side)
    else:
        words = ["vllm", "serve", side.model, *routing.listening(side, process)]
    words += flags(tensor_parallel_size=node.rank_gpus, enable_expert_parallel=node.expert_groups > 1)
    words += _parallel_flags(side, process, routing)
    words += flags(
        kv_cache_memory_bytes=given_bytes,
        gpu_memory_utilization=None if given_bytes else node.room.memory_share,
        kv_cache_dtype=side.kv_dtype("fp8"),
        block_size=_block_tokens(side),
        enable_prefix_caching=True,
        max_num_batched_tokens=options.chunk_tokens,
        # It refuses more sequences than tokens.
        max_num_seqs=min(side.max_batch, options.chunk_tokens),
        # It also refuses a context that its room cannot hold.
        max_model_len=options.max_context or "auto",
    )
    if routing.needs_events(side):
        events = {"enable_kv_cache_events": True, "publisher": "zmq"}
        words += flags(kv_events_config=compact(events | {"endpoint": f"tcp://*:{process.port(EVENTS_PORT)}"}))
    if side.role:
        variables |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": side.address()}
        variables |= {"VLLM_NIXL_SIDE_CHANNEL_PORT": process.port(_NIXL_PORT)}
        role = "kv_producer" if side.role == "prefill" else "kv_consumer"
        connectors = [{"kv_connector": "NixlConnector", "kv_role": role}, *connectors]
    if len(connectors) > 1:
        connectors = [connector("MultiConnector", {"connectors": connectors})]
    return line(words + flags(kv_transfer_config=compact(connectors[0]) if connectors else None), variables)


def _block_tokens(side: Replicas) -> int:
    """With recurrent state, vLLM lengthens a block until the state fits in it."""
    if not side.node.model.recurrent:
        return side.block_tokens()
    return vllm_block_tokens(side.node.model.cache_groups_on(side.node.rank_gpus), _LEAST_BLOCK_TOKENS)


def _parallel_flags(side: Replicas, process: Process, routing: Routing) -> Words:
    """Each server answers for its own attention ranks. A rank that spans servers answers on the first."""
    ranks, local = side.ranks, side.ranks // side.parts
    words = flags(data_parallel_size=ranks) * (ranks > 1)
    if side.rank_parts > 1:
        words += flags(nnodes=side.parts, node_rank=process.part, master_addr=LEADER)
        return words + flags(data_parallel_external_lb=ranks > 1, headless=process.part % side.rank_parts > 0)
    words += flags(data_parallel_address=LEADER) * (side.parts > 1)
    if local == 1:
        return words + flags(data_parallel_rank=process.part) * (ranks > 1)
    if routing.is_by_url or side.parts > 1:
        words += flags(data_parallel_size_local=local, data_parallel_start_rank=process.part * local)
    if routing.is_by_url:
        port = process.port(_SUPERVISOR_PORT)
        return words + flags(data_parallel_multi_port_external_lb=True, data_parallel_supervisor_port=port)
    return words + flags(data_parallel_hybrid_lb=side.parts > 1)


def _offloading(side: Replicas, process: Process, routing: Routing) -> dict[str, object]:
    first = side.tiers.get("dram") or side.tiers["nvme"]
    extra: dict[str, object] = {
        # Each attention rank is an engine of its own.
        "cpu_bytes_to_use": side.size_bytes("dram") // side.ranks,
        "offload_prompt_only": not first.params.stores_replies,
        **offered.VLLM_POLICIES.get(side.dram_policy or "", {"eviction_policy": "lru"}),
    }
    if routing.needs_events(side):
        extra["self_describing_kv_events"] = True
    if "nvme" in side.tiers:
        files = {"type": "fs", "root_dir": side.folder(process)}
        extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [files]}
    elif first.describe()["write"] == "selective":
        tracked_blocks = first.params.tracked_blocks or side.group.scale.distinct_entries or 1
        extra["store_threshold"] = first.params.selective_uses
        extra["max_tracker_size"] = -(-tracked_blocks * side.simulated_block_tokens // _block_tokens(side))
    return connector("OffloadingConnector", extra)
