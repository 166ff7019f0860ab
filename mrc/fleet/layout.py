"""A system with the sizes, links and timing that a trace and a model give it."""

import re
from dataclasses import replace

import msgspec

from mrc.catalog import Catalog, Link
from mrc.catalog.system import System
from mrc.errors import MrcError
from mrc.fleet.loop.params import DECODES, PREFILLS, FleetParams, RouterParams
from mrc.fleet.routing import choose_router, parse_router, spread_over_ranks
from mrc.fleet.tiering import NodeGroup
from mrc.jit.arrays import Array
from mrc.options.serving import DEFAULT_ENGINE, DEFAULT_GPU_COUNT, MOST_NODES, SCHEDULES
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import TierUsage, usd_per_gpu_hour
from mrc.pricing.node import Node
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules, without_engine_checkpoints
from mrc.results import Row
from mrc.warnings import ResultWarning

#: The link between prefill and decode nodes, unless a system has one of this name.
FABRIC = "fabric"
#: Mooncake's transfers reached 190 GB/s over 8 x 400G, as the catalog's `pool` has it.
_FABRIC_DERATING, _FABRIC_LATENCY_S = 1 - 190 / 400, 20e-6
_LAYOUT_FLAG = r"--(?=gpus|attention-dp|expert-parallel|kv-tokens)"
_FOR_REQUESTS = ("max_context", "arrivals", "clients")


class Layout:
    """`node`, `nodes` and `work` are of the nodes that decode. Tiers, links and `params` are of those that prefill."""

    def __init__(self, system: System, catalog: Catalog, runner: Runner, rules: Rules) -> None:
        self.system, self.runner, self.workload = system, runner, runner.workload
        self.node = Node.choose(catalog, system)
        nodes = max(system.nodes_by_hour, default=system.nodes)
        router, self.nodes, logged_nodes = choose_router(system.router, nodes, self.workload)
        self._check(router)
        in_gpu = tuple(tier for tier in system.tiers if tier.hardware.is_in_gpu)
        own = system.changed(tiers=in_gpu) if system.prefill_nodes else system
        self.decode = NodeGroup(own, self.node, system.nodes_by_hour or (self.nodes,), self.workload, catalog, rules)
        #: `placement` is the logged rank of each step, for the `recorded` router.
        self.placement = None if logged_nodes is None else spread_over_ranks(logged_nodes, self.decode.ranks)
        self.params = replace(self.decode.params, router=router, seed=runner.seed)
        self.prefill, self.fabric = None, None
        if system.prefill_nodes:
            try:
                node = _prefill_node(system, catalog, self.node)
                by_hour = system.prefill_nodes_by_hour or (system.prefill_nodes,)
                self.prefill = NodeGroup(system, node, by_hour, self.workload, catalog, rules)
            except MrcError as error:
                raise MrcError(f"the nodes that prefill: {re.sub(_LAYOUT_FLAG, '--prefill-', str(error))}") from error
            self.fabric = self._fabric(self.decode)
            self.params, self.placement = self._disaggregated(self.prefill, self.params, self.placement), None
        if "llm-d" in (router.name, self.params.router.name):
            self.params = replace(self.params, timing=self.params.timing.behind_gateway(self.node.engine_details))
        #: The nodes that requests reach first.
        self.front = front = self.prefill or self.decode
        self.tiers, self.links, self.spill, self.scale = front.tiers, front.links, front.spill, front.scale
        self.work, self.warnings = self.decode.work, list(dict.fromkeys([*self.decode.warnings, *front.warnings]))
        if isinstance(self.workload, PrefixWorkload) and self.workload.checkpoints:
            self.warnings += self._checkpoint_warnings(front.node)

    @property
    def total_capacity(self) -> int:
        """Of all caches of the fleet, in the replay's unit and without what is pinned."""
        return sum(tier.params.capacity * tier.caches for tier in self.tiers)

    @property
    def has_backing_store(self) -> bool:
        return self.tiers[-1].params.is_complete

    def rented_tiers(self) -> dict[int, TierUsage]:
        """By position. The GPU's price includes its memory."""
        outer = ((position, tier) for position, tier in enumerate(self.tiers) if not tier.hardware.is_in_gpu)
        return {position: TierUsage(tier.hardware, tier.total_bytes) for position, tier in outer}

    def describe(self) -> Row:
        system, scheduling, prefill = self.system, self.params.scheduling, None
        if self.prefill:
            node = self.prefill.node.describe()
            prefill = {key: node[key] for key in ("gpus", "attention_dp", "expert_parallel", "hbm_kv_tokens")}
            prefill |= {"nodes": self.prefill.nodes, "router": self.params.router.name}
            prefill |= {"fabric": msgspec.to_builtins(self.fabric)}
            prefill |= {"nodes_by_hour": list(system.prefill_nodes_by_hour) or None}
        return self.node.describe() | {
            "model_is_default": system.model is None,
            "system": system.name,
            "nodes": self.nodes,
            "nodes_by_hour": list(system.nodes_by_hour) or None,
            "startup_s": system.startup_s,
            "router": system.router,
            "prefill": prefill,
            "scheduler": msgspec.to_builtins(scheduling.to_dict()) | {"arrivals": scheduling.arrival_rule},
            "timing_s": self.decode.params.timing._asdict(),
            "ownership": msgspec.to_builtins(system.ownership),
            "usd_per_gpu_hour": usd_per_gpu_hour(self.node.gpu, system.ownership),
            "tiers": {tier.name: msgspec.to_builtins(tier.hardware) for tier in self.tiers},
            "links": {link.name: msgspec.to_builtins(link) for link in self.links if link.name in system.links},
        }

    def _check(self, router: RouterParams) -> None:
        system = self.system
        given = [f"--{key.replace('_', '-')}" for key in _FOR_REQUESTS if key in system.scheduler.given]
        schedules = [system.declared[key].flag for key in SCHEDULES.values() if getattr(system, key)]
        given += schedules + ["--prefill-nodes"] * bool(system.prefill_nodes)
        if given and not isinstance(self.workload, PrefixWorkload):
            raise MrcError(f"{given[0]} is for requests, and {self.workload.trace.origin} is a trace of objects.")
        if schedules and self.workload.time_us is None and not system.scheduler.clients:
            raise MrcError(f"{schedules[0]} needs times, and the trace has none. Give --rate or --clients.")
        if system.nodes_by_hour and router.name == "recorded":
            raise MrcError(
                "the recorded router keeps each request on its logged node, so it cannot follow --nodes-by-hour."
            )
        prefill_ranks = system.prefill_nodes * (system.prefill_attention_dp or self.node.attention_ranks)
        if (ranks := max(self.nodes * self.node.attention_ranks, prefill_ranks)) > MOST_NODES:
            raise MrcError(f"{ranks:,} attention ranks are more than the {MOST_NODES:,} that a fleet can have.")

    def _fabric(self, group: NodeGroup) -> Link:
        """As a node of the group has it. A fleet within one NVLink rack uses that."""
        if FABRIC in self.system.links:
            return group.node.connect(self.system.links[FABRIC])
        assert self.prefill is not None
        gpu, gpus = group.node.gpu, sum(side.nodes * side.node.gpu_count for side in (self.prefill, self.decode))
        is_in_rack = gpu.peer_gpus > DEFAULT_GPU_COUNT and gpus <= gpu.peer_gpus
        speed_gb_s = group.node.gpu_count * (gpu.peer_link_gb_s if is_in_rack else gpu.fabric_gb_s)
        link = Link(name=FABRIC, read_gb_s=speed_gb_s, derating=_FABRIC_DERATING, latency_s=_FABRIC_LATENCY_S)
        return group.node.connect(link)

    def _disaggregated(self, prefill: NodeGroup, decode: FleetParams, placement: Array | None) -> FleetParams:
        def connected(params: FleetParams, group: NodeGroup, role: int) -> FleetParams:
            links = (*params.links, group.link_params(self._fabric(group), is_per_gpu=True))
            return replace(params, role=role, links=links, transfer_route=(len(params.links),))

        router = parse_router(self.system.prefill_router) if self.system.prefill_router else decode.router
        if router.name == "recorded" and self.system.prefill_router:
            raise MrcError("a trace's `node` column names the nodes that decode, so --prefill-router cannot follow it.")
        return replace(
            connected(prefill.params, prefill, PREFILLS),
            router=RouterParams() if router.name == "recorded" else router,
            seed=decode.seed,
            decode=replace(connected(decode, self.decode, DECODES), placement=placement, seed=decode.seed + 1),
            # Each GPU that decodes needs its own copy.
            transfer_token_bytes=self.node.resident_kv_bytes_per_token,
            decode_reuses_prefix=self.node.engine_details.decode_reuses_prefix,
        )

    def _checkpoint_warnings(self, node: Node) -> list[ResultWarning]:
        engines = [part.policy.text for part in self.params.tiers if part.policy and part.policy.is_engine]
        engines += [node.engine] * (node.engine != DEFAULT_ENGINE)
        found = without_engine_checkpoints(sorted(set(engines)))
        in_hbm = node.resident_kv_bytes_per_token
        if fewer := [tier.name for tier in self.tiers if node.kv_bytes_per_token(tier.hardware) < in_hbm]:
            text = (
                f"Copies of the KV are dropped in {', '.join(fewer)}, and checkpoints there are shrunk with them. That "
                "gives recurrent state too little room, so check the size with `mrc analyze --tier`."
            )
            found += [ResultWarning("checkpoints-undersized", text)] * bool(node.model.recurrent_bytes_per_sequence)
        return found


def _prefill_node(system: System, catalog: Catalog, decode: Node) -> Node:
    """What is not given is as on the nodes that decode. A logged room holds only for the same layout."""
    layout = {"attention_dp": system.prefill_attention_dp, "expert_parallel": system.prefill_expert_parallel}
    if system.prefill_gpus:
        layout |= {"gpus": system.prefill_gpus}
    else:
        layout = {key: value for key, value in layout.items() if value}
    node = Node.choose(catalog, system.changed(**layout))
    return replace(node, kv_tokens=system.prefill_kv_tokens or (system.kv_tokens if node == decode else None))
