"""TensorRT-LLM, by its documentation and by Dynamo 1.6.1's worker for it."""

from mrc.planning.engines.lacks import lacking_blocks, lacking_checkpoints, lacking_credit, lacking_room
from mrc.planning.engines.replicas import Process, Replicas
from mrc.planning.engines.routing import Routing
from mrc.planning.engines.shell import Expanded, flags, line, writing

_LEAST_BLOCK_TOKENS = 32


def commands(side: Replicas, process: Process, routing: Routing) -> list[str]:
    path = f"trtllm{f'-{side.role}' * bool(side.role)}.yaml"
    if routing.is_dynamo:
        words = ["python", "-m", "dynamo.trtllm", "--model", side.model, *routing.worker_flags(side)]
        words += flags(
            disaggregation_mode=side.role,
            kv_block_size=side.block_tokens(_LEAST_BLOCK_TOKENS),
            publish_kv_events=routing.needs_events(side),
            extra_engine_args=path,
        )
    else:
        words = ["trtllm-serve", side.model, *routing.listening(side, process), "--extra_llm_api_options", path]
    variables = routing.variables | side.devices(process)
    if side.parts > 1:
        hosts = (f"{side.address(process.server + part)}:{side.gpus // side.parts}" for part in range(side.parts))
        passed = [word for name in variables for word in ("-x", name)]
        launcher = ["mpirun", "-n", str(side.gpus), "--host", Expanded(",".join(hosts)), *passed]
        words = [*launcher, "trtllm-llmapi-launch", *words]
    return [writing(path, _options(side))] + [line(words, variables)] * (process.part == 0)


def lacks(side: Replicas, routing: Routing) -> list[str]:
    found = ["attention ranks of several GPUs"] * (1 < side.ranks < side.gpus)
    stored = {name: side.node.kv_bytes_per_token(tier.hardware) for name, tier in side.tiers.items()}
    found += lacking_blocks(side, side.block_tokens(_LEAST_BLOCK_TOKENS)) + lacking_room(side, stored)
    return found + lacking_credit(side, routing) + lacking_checkpoints(side)


def _options(side: Replicas) -> dict[str, object]:
    """JSON is also YAML."""
    node, scheduling = side.node, side.group.params.scheduling
    cache = {
        "enable_block_reuse": True,
        "free_gpu_memory_fraction": node.room.memory_share,
        "max_tokens": side.given_rank_tokens,
        "tokens_per_block": side.block_tokens(_LEAST_BLOCK_TOKENS),
        "dtype": "fp8" if node.model.kv_bits == 8 else None,
        # Each GPU has a host pool of its own.
        "host_cache_size": side.size_bytes("dram") // side.gpus if "dram" in side.tiers else None,
    }
    options = {
        "tensor_parallel_size": side.gpus,
        "moe_expert_parallel_size": node.expert_groups if node.model.experts else None,
        "enable_attention_dp": side.ranks > 1,
        "enable_chunked_prefill": True,
        "max_num_tokens": scheduling.chunk_tokens,
        "max_batch_size": side.max_batch,
        "max_seq_len": scheduling.max_context,
        "kv_cache_config": {key: value for key, value in cache.items() if value},
        "cache_transceiver_config": {"backend": "DEFAULT"} if side.role else None,
        "disable_overlap_scheduler": side.role == "prefill",
    }
    return {key: value for key, value in options.items() if value}
