"""What was simulated and a command does not start. Each is worded to follow "It does not offer"."""

from collections.abc import Mapping

from mrc.planning import offered
from mrc.planning.engines.replicas import Replicas
from mrc.planning.engines.routing import Routing
from mrc.policies.workload import PrefixWorkload

#: Estimates of the room in HBM are no nearer than this. Elsewhere the room is exact but for rounding.
_NEAR_HBM_SHARE, _NEAR_SHARE = 0.85, 0.95
_SCHEDULING = {
    "draft_tokens": "speculation without a draft model of your choice",
    "group_delay_s": "the simulated grouping of requests",
    "class_order": "an order of classes",
    "prefetch_lead_s": "a prefetch before a conversation returns",
}


def lacking_anywhere(side: Replicas, connector: str) -> list[str]:
    group, bits = side.group, side.node.model.kv_bits
    found = [text for option, text in _SCHEDULING.items() if getattr(group.system.scheduler, option)]
    found += ["weights outside the GPUs"] * bool(group.spill) + [f"KV of {bits:g} bits"] * (bits not in (8, 16))
    model, gpus = side.node.model, side.node.rank_gpus
    if model.heads % gpus or (not model.latent and model.kv_heads % gpus and gpus % model.kv_heads):
        found.append(f"tensor parallelism over {gpus} GPUs (the heads do not split evenly)")
    if side.gpus % side.parts or (side.ranks % side.parts and side.parts % side.ranks):
        found.append(f"{side.ranks} x {side.node.rank_gpus} GPUs spread unevenly over {side.parts} servers")
    for config, tier in zip(group.system.tiers, group.tiers, strict=True):
        name, policy = tier.name, tier.describe()["policy"]
        if name != "hbm" and name not in side.tiers:
            found.append(f"the {name} tier")
            continue
        own = (side.engine,) * (name == "hbm")
        is_in_vllm = (connector, name) == ("vllm", "dram") and side.dram_policy in offered.VLLM_POLICIES
        found += [f"{policy} for {name}"] * (policy not in (None, *offered.POLICIES, *own) and not is_in_vllm)
        found += [f"a TTL on {name}"] * bool(tier.params.ttl_us) + [f"pinned room in {name}"] * (len(tier.parts) > 1)
        found += [f"compression in {name}"] * (config.compression > 1)
        found += [f"{name} that never evicts"] * tier.params.is_complete
        sharing = {"hbm": 1, "dram": 1, "nvme": 1, "pool": group.nodes}[name]
        is_shared_so = group.sharing_nodes(tier.hardware.scope) == sharing
        found += [f"one {name} for each {tier.hardware.scope}"] * (not is_shared_so)
    return found + _lacking_writes(side, connector)


def _lacking_writes(side: Replicas, connector: str) -> list[str]:
    """A connector fills all its tiers in one way."""
    names = list(side.tiers)
    writes = offered.connector_writes(connector, names)
    found = []
    if not writes:
        writes = offered.connector_writes(connector, ["dram"])[:1]
        # vLLM says more closely what is amiss with its nvme.
        alone = [name for name in names if not offered.connector_writes(connector, [name])]
        found = [f"the {name} tier" for name in alone if connector != "vllm"]
        found += [f"both {' and '.join(names[-2:])}"] * (not alone)
    wanted = {name: write for name, tier in side.tiers.items() if (write := tier.describe()["write"])}
    used = next((write for write in wanted.values() if write in writes), writes[0])
    return found + [f"{write} for {name}" for name, write in wanted.items() if write != used]


def lacking_room(side: Replicas, stored_token_bytes: Mapping[str, float]) -> list[str]:
    """Where the same hardware holds fewer tokens than it did in the simulation."""
    simulated, found = side.group.node, []
    remedy = "" if side.is_simulated else f" (plan with --engine {side.engine})"
    if simulated.hbm_kv_tokens:
        given, free = side.given_hbm_bytes, max(0, side.node.free_memory_bytes)
        share = free / (given * simulated.gpu_count if given else simulated.free_memory_bytes)
        found += [f"over {share:.0%} of the simulated room in hbm{remedy}"] * (share < _NEAR_HBM_SHARE)
    for name, token_bytes in stored_token_bytes.items():
        share = side.tiers[name].params.bytes_factor * simulated.model.kv_bytes_per_token / token_bytes
        found += [f"over {share:.0%} of the simulated room in {name}{remedy}"] * (share < _NEAR_SHARE)
    return found


def lacking_blocks(side: Replicas, block_tokens: int) -> list[str]:
    simulated = side.simulated_block_tokens
    return [f"blocks of {simulated} tokens (its kernels need {block_tokens})"] * (block_tokens > simulated)


def lacking_credit(side: Replicas, routing: Routing, *announced: str) -> list[str]:
    """The router hears only of blocks in HBM and in the `announced` tiers."""
    credited = [name for name, tier in side.tiers.items() if tier.params.router_credit and name not in announced]
    has_choice = routing.needs_events(side) and side.count * side.ranks > 1
    return [f"the router's credit for blocks in {name}" for name in credited if has_choice]


def lacking_checkpoints(side: Replicas, policy: str | None = None) -> list[str]:
    """For an engine that gives windows and recurrent state pools of their own."""
    workload, hint = side.group.workload, f": try analyze --policy {policy}" * bool(policy)
    has_any = isinstance(workload, PrefixWorkload) and workload.checkpoints
    return [f"the simulated checkpoints (its fixed pools may hit far less{hint})"] * bool(has_any)
