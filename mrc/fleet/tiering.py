"""The nodes of one role, with the tiers, links and timing that a trace and a model give them."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from mrc.catalog import Catalog, Link, Tier
from mrc.catalog.offload import offload_rules
from mrc.catalog.system import System, TierConfig
from mrc.catalog.systems import find_link
from mrc.errors import MrcError
from mrc.fleet.loop.params import WRITE_BACK, FleetParams, LinkParams, TierParams
from mrc.fleet.loop.pinned import Pinned
from mrc.fleet.loop.schedule import Schedule
from mrc.fleet.rows import TierSize
from mrc.options.serving import MOST_NODES, WRITES
from mrc.policies.spec import Layer, PolicySpec
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.pricing.node import GB, Node
from mrc.pricing.step_time import GpuWork, StepTime
from mrc.replay.capacities import Capacity, Scale
from mrc.replay.scoring import Rules, ttl_in_us
from mrc.units import format_bytes, parse_size
from mrc.warnings import ResultWarning

#: Where the weights overflow GPU memory and `hbm` is not given, this share of it is kept for KV.
_KV_SHARE_BESIDE_SPILL = 0.1


class ResolvedTier(NamedTuple):
    name: str
    hardware: Tier
    #: The replay's tiers that stand for it: any pinned part, and then the rest, which `params` describes.
    parts: range
    params: TierParams
    #: Of one instance, without the pinned part. None for a complete store or a view of other nodes.
    capacity: Capacity | None
    #: Of one instance, all parts. None if unknown.
    rented_bytes: float | None
    instances: int
    #: Over all instances. Attention ranks split some tiers, and `params` is of one part.
    caches: int
    kv_copies: float

    @property
    def total_bytes(self) -> float:
        """Over all instances. 0 if unknown."""
        return (self.rented_bytes or 0) * self.instances

    def describe(self) -> TierSize:
        capacity, params = self.capacity, self.params
        return {
            "name": self.name,
            "size": capacity.label if capacity else "all" if params.is_complete else None,
            "capacity": capacity and capacity.amount,
            "capacity_unit": capacity and capacity.unit,
            "capacity_bytes": None if self.rented_bytes is None else round(self.rented_bytes),
            "instances": self.instances,
            "policy": params.policy.text if params.policy else None,
            "write": WRITES[params.write] if self.parts[0] and params.policy else None,
            "ttl_s": params.ttl_us and params.ttl_us / 1e6,
        }


class Spill(NamedTuple):
    """Weights that do not fit in GPU memory, and are read from a tier at every iteration."""

    tier: int
    stored_bytes: int
    iteration_bytes: float


class NodeGroup:
    """`system` gives the tiers and the scheduler, and `node` the rest. `nodes` is the most that run in any hour."""

    def __init__(
        self,
        system: System,
        node: Node,
        nodes_by_hour: tuple[int, ...],
        workload: Workload,
        catalog: Catalog,
        rules: Rules,
    ) -> None:
        self.system, self.node, self.nodes, self.workload = system, node, max(nodes_by_hour), workload
        self._catalog, self._rules = catalog, rules
        #: Of each node. Objects are cached by the node as a whole.
        self.ranks = node.attention_ranks if isinstance(workload, PrefixWorkload) else 1
        self.nodes_by_hour, self.schedule = nodes_by_hour, self._schedule(nodes_by_hour)
        self._starts = len(self.schedule.places) if self.schedule else self.nodes
        self.warnings: list[ResultWarning] = []
        #: `work` is of a prefix trace.
        self.work, timing, self._block_bytes = None, StepTime.modelled(node), 0
        if isinstance(workload, PrefixWorkload):
            inputs, outputs = workload.steps.input_tokens, workload.trace.numbers("output_tokens", int)
            self.work = GpuWork.of_requests(node, inputs[workload.scored_steps], outputs[workload.scored_steps])
            timing = StepTime.modelled(node, draft_tokens=system.scheduler.draft_tokens)
            self._block_bytes = workload.steps.block_tokens * node.model.kv_bytes_per_token
            self.warnings += node.room_warnings()
        self.scale = self._scale(1)
        self._in_bytes = isinstance(workload, ObjectWorkload) and workload.steps.sizes_bytes is not None
        # Counts of objects of unlike sizes cannot be turned into bytes, so then every tier must be a count.
        if self._in_bytes and self.scale.entry_bytes is None:
            sizes = (tier.capacity for tier in system.tiers if tier.capacity is not None and not tier.backing)
            self._in_bytes = not any(parse_size(size).unit == "count" for size in sizes)

        self.spill = self._find_spill(self.work.decode_batch) if self.work else None
        self.links: list[Link] = []
        self._link_params: list[LinkParams] = []
        self._parts: list[TierParams] = []
        self.tiers = [self._add_tier(position, config) for position, config in enumerate(system.tiers)]
        links = tuple(self._link_params)
        if self.spill and self.work:
            route = self.tiers[self.spill.tier].params.route
            speed = min(
                links[link].read_bytes_per_s * max(1, self.ranks // links[link].sharing_ranks) for link in route
            )
            timing = timing.with_streamed_weights(self.spill.iteration_bytes / speed)
            self.work = replace(self.work, timing=timing)
        engine = node.engine_details
        #: With the default router and seed, for nodes that both prefill and decode.
        self.params = FleetParams(
            nodes=self._starts,
            tiers=tuple(self._parts),
            links=links,
            timing=timing,
            scheduling=system.scheduler.changed(max_batch=system.scheduler.max_batch or node.default_max_batch),
            top_tiers=self.tiers[0].parts.stop,
            gpu_tiers=max(tier.parts.stop for tier in self.tiers if tier.hardware.is_in_gpu),
            in_bytes=self._in_bytes,
            block_bytes=self._block_bytes,
            attention_ranks=self.ranks,
            mixes_prefill=engine.mixes_prefill,
            reply_reserve=engine.reply_reserve,
            schedule=self.schedule,
        )

    def _schedule(self, nodes_by_hour: tuple[int, ...]) -> Schedule | None:
        if min(nodes_by_hour) == self.nodes:
            return None
        starts = sum(max(0, later - earlier) for earlier, later in pairwise((0, *nodes_by_hour)))
        if starts * self.ranks > MOST_NODES:
            raise MrcError(
                f"the schedule starts {starts * self.ranks:,} attention ranks, and {MOST_NODES:,} is the most."
            )
        scopes = [tier.hardware.scope for tier in self.system.tiers]
        names = (name for tier in self.system.tiers for name in (tier.name, *tier.hardware.via))
        links = [*self.system.links.values(), *(find_link(self.system, self._catalog, name) for name in names)]
        has_racks = "rack" in [*scopes, *(link.link_scope for link in links)]
        return Schedule.of(nodes_by_hour, self.system.rack_nodes if has_racks else self.nodes)

    def link_params(self, link: Link, *, is_per_gpu: bool) -> LinkParams:
        """Of a link whose speeds are a node's. Where each GPU has a part of it, a rank has only its own GPUs' parts."""
        parts = self.ranks if is_per_gpu and link.link_scope == "node" else 1
        speeds = link.read_gb_s, link.write_gb_s, link.random_read_gb_s or link.read_gb_s
        read, write, random = ((speed or 0) * GB * (1 - link.derating) / parts for speed in speeds)
        sharing = self._sharing_starts(link.link_scope) * self.ranks // parts
        return LinkParams(read, write, random, link.transfer_bytes, link.latency_s, sharing, link.loaded_ranges_s)

    def _scale(self, bytes_factor: float) -> Scale:
        if isinstance(self.workload, ObjectWorkload):
            return Scale.of_objects(self.workload.steps)
        return Scale.of_blocks(self.workload.steps, max(1, round(self._block_bytes * bytes_factor)))

    def _kv_copies(self, config: TierConfig) -> float:
        copies = self.node.kv_bytes_per_token(config.hardware, config.rules) / self.node.model.kv_bytes_per_token
        return copies if self._block_bytes else 1.0

    def _bytes_factor(self, config: TierConfig) -> float:
        return self._kv_copies(config) / config.compression

    def sharing_nodes(self, scope: str) -> int:
        return nodes_sharing(self.system, scope, self.nodes)

    def _sharing_starts(self, scope: str) -> int:
        """Of the replay's nodes, which are one for each start."""
        if self.schedule is None:
            return self.sharing_nodes(scope)
        return {"node": 1, "rack": self.schedule.rack_starts, "fleet": self._starts}[scope]

    def _resolve(self, config: TierConfig, size: str | int, less_bytes: int = 0) -> tuple[Capacity, int]:
        """A size as the user would name it, and the same in the replay's unit."""
        factor = self._bytes_factor(config)
        scale = self._scale(factor)
        try:
            capacity = scale.resolve(parse_size(size))
        except MrcError as error:
            raise MrcError(f"the tier {config.name}: {error}") from error
        if capacity.in_bytes and not self._in_bytes:
            raise MrcError(
                f"the objects differ in size, so give every tier in bytes or every tier as a count, {config.name} too."
            )
        if not self._in_bytes:
            return capacity, max(1, capacity.amount - -(-less_bytes // (scale.entry_bytes or 1)))
        return capacity, min(2**61, int((capacity.size_bytes or 0) / (factor if capacity.in_bytes else 1)))

    def _size_bytes(self, config: TierConfig, size: str | int | None) -> int:
        return 0 if size is None else self._resolve(config, size)[0].size_bytes or 0

    def _hbm_bytes(self) -> int:
        """What the engine leaves. A trace of weights or experts caches those too."""
        node, model, classes = self.node, self.node.model, self.workload.trace.labels("class")[1]
        if isinstance(self.workload, PrefixWorkload):
            has_room = node.free_memory_bytes > 0
            return node.free_memory_bytes if has_room else round(node.usable_memory_bytes * _KV_SHARE_BESIDE_SPILL)
        if not self._in_bytes:
            raise MrcError("give hbm a count of objects, such as --tier hbm=1000, or give --object-size.")
        if node.kv_tokens:
            return node.free_memory_bytes
        resident = 0 if "weight" in classes else model.dense_bytes if "expert" in classes else model.weight_bytes
        if resident >= node.usable_memory_bytes:
            raise self._weights_refusal(model.weight_bytes, node.usable_memory_bytes, "or give --tier hbm=SIZE")
        return node.usable_memory_bytes - resident

    def _weights_refusal(self, weight_bytes: int, usable_bytes: int, other_remedies: str) -> MrcError:
        node = self.node
        copies = f", with the copies of {self.ranks} attention ranks" * (self.ranks > 1)
        remedies = f"Raise --gpus, {'lower --attention-dp, ' * (self.ranks > 1)}{other_remedies}"
        return MrcError(
            f"the weights of {node.model.name} ({format_bytes(weight_bytes)}{copies}) do not fit in the "
            f"{format_bytes(max(0, usable_bytes))} of usable HBM on {node.gpu_count} x {node.gpu.name}. {remedies}."
        )

    def _find_spill(self, batch: int) -> Spill | None:
        node, configs = self.node, self.system.tiers
        hbm = next((config for config in reversed(configs) if config.hardware.is_in_gpu), None)
        if hbm is None:
            raise MrcError('every tier of the system is outside the GPU. The first needs rides_on = "memory".')
        pinned_bytes = self._size_bytes(hbm, hbm.pinned) * bool(hbm.capacity)
        kv_bytes = (self._size_bytes(hbm, hbm.capacity) or self._hbm_bytes()) + pinned_bytes
        if node.free_memory_bytes > 0:
            if kv_bytes > node.free_memory_bytes:
                text = (
                    f"{hbm.name} is given {format_bytes(kv_bytes)}, but the engine leaves "
                    f"{format_bytes(node.free_memory_bytes)} on these GPUs. No such node exists."
                )
                self.warnings.append(ResultWarning("hbm-too-large", text))
            return None
        weight_bytes = node.room.weight_bytes
        stored_bytes = min(weight_bytes, kv_bytes - node.free_memory_bytes)
        for position, config in enumerate(configs):
            if config.hardware.is_in_gpu or config.hardware.borrows:
                continue
            if config.capacity is None or self._size_bytes(config, config.capacity) > stored_bytes:
                text = (
                    f"{format_bytes(stored_bytes)} of the weights do not fit in HBM, and are read from {config.name} "
                    "at every step. They slow the steps, but do not queue with KV on the link."
                )
                self.warnings.append(ResultWarning("weights-offloaded", text))
                touched_share = node.model.touched_bytes(batch) / node.model.weight_bytes
                return Spill(position, stored_bytes, stored_bytes * touched_share)
        remedies = f"give --kv-tokens, or add a tier behind it with over {format_bytes(stored_bytes)}"
        raise self._weights_refusal(weight_bytes, weight_bytes + node.free_memory_bytes, remedies)

    def _add_tier(self, position: int, config: TierConfig) -> ResolvedTier:
        system, hardware, first = self.system, self.node.attach(config.hardware), len(self._parts)
        spilled_bytes = self.spill.stored_bytes if self.spill and self.spill.tier == position else 0
        sharing, ttl_s = self.sharing_nodes(hardware.scope), config.ttl_s or system.ttl_s
        is_offload = self._block_bytes and not hardware.is_gpu_memory
        rules = offload_rules(config.rules or system.engine if is_offload else None)
        write = config.write or system.write or ("write-through" if sharing > 1 else rules.write or "write-back")
        # Each rank is a process with memory of its own, while storage is the node's.
        is_split = hardware.scope == "node" and hardware.path != "storage" and not rules.is_per_node
        caches = self.ranks if is_split else 1
        in_gpu = sum(part.capacity for part in self._parts[:1])
        block_tokens = self._block_bytes // self.node.model.kv_bytes_per_token or 1
        if ttl_s and self.workload.time_us is None:
            raise MrcError(f"the TTL of {config.name} needs times, and the trace has none. Give --rate.")
        params = TierParams(
            policy=None,
            capacity=0,
            route=tuple(map(self._link_number, dict.fromkeys((config.name, *hardware.via)))),
            write=WRITES.index(write) if first else WRITE_BACK,
            sharing_ranks=self._sharing_starts(hardware.scope) * self.ranks // caches,
            bytes_factor=self._bytes_factor(config),
            is_complete=config.backing,
            router_credit=hardware.router_credit,
            selective_uses=config.selective_uses,
            tracked_blocks=in_gpu if rules.tracks_in_gpu else -(-rules.tracked_tokens // block_tokens),
            stores_replies=rules.stores_replies or write == "write-back",
            least_fetch_tokens=rules.least_host_tokens if hardware.path == "next-tier" else rules.least_storage_tokens,
            evict_at=rules.evict_at,
            evict_share=rules.evict_share,
        )
        capacity, instances = None, -(-self.nodes // sharing)
        if config.backing or hardware.borrows:
            rented_bytes, instances = self._store_size(config, instances, spilled_bytes)
        else:
            pinned_bytes = self._size_bytes(config, config.pinned) if self._in_bytes or self._block_bytes else 0
            if config.pinned is not None and set(config.pinned_classes) & set(self.workload.trace.labels("class")[1]):
                pinned = PolicySpec("pinned", (Layer("pinned", Pinned, {"classes": config.pinned_classes}),))
                amount = max(1, self._resolve(config, config.pinned)[1] // caches)
                self._parts.append(replace(params, policy=pinned, capacity=amount, is_pinned=True))
                params = replace(params, write=WRITE_BACK)
            if config.capacity is None and pinned_bytes >= self._hbm_bytes():
                raise MrcError(
                    f"the tier {config.name} pins {format_bytes(pinned_bytes)}, and these GPUs leave only "
                    f"{format_bytes(self._hbm_bytes())}. Pin less, or raise --gpus."
                )
            size = f"{self._hbm_bytes() - pinned_bytes}B" if config.capacity is None else config.capacity
            capacity, amount = self._resolve(config, size, spilled_bytes)
            if config.capacity is None:
                capacity = capacity._replace(label=format_bytes(capacity.size_bytes or 0))
            policy = parse_tier_policy(config.policy or system.policy, self._rules)
            params = replace(params, policy=policy, capacity=max(1, amount // caches), ttl_us=ttl_in_us(ttl_s))
            rented_bytes = None if capacity.size_bytes is None else capacity.size_bytes + pinned_bytes
        self._parts.append(params)
        parts = range(first, len(self._parts))
        counts = instances, instances * caches, self._kv_copies(config)
        return ResolvedTier(config.name, hardware, parts, params, capacity, rented_bytes, *counts)

    def _store_size(self, config: TierConfig, instances: int, spilled_bytes: int) -> tuple[float | None, int]:
        """A complete store without a size is rented once, by what it comes to hold."""
        factor, held_bytes = self._bytes_factor(config), self.scale.working_set_bytes
        if config.hardware.borrows or held_bytes is None:
            return (0 if config.hardware.borrows else None), instances
        needed_bytes = held_bytes * factor + spilled_bytes
        if config.capacity is None:
            return needed_bytes, 1
        size_bytes = self._scale(factor).resolve(parse_size(config.capacity)).size_bytes or 0
        if size_bytes * instances < needed_bytes:
            text = (
                f"{config.name} is taken to hold everything, which is {format_bytes(needed_bytes)}, but it has and is "
                f"priced at {format_bytes(size_bytes * instances)}."
            )
            self.warnings.append(ResultWarning("backing-tier-too-small", text))
        return size_bytes, instances

    def _link_number(self, name: str) -> int:
        if name not in [link.name for link in self.links]:
            link = find_link(self.system, self._catalog, name)
            self.links.append(self.node.connect(link))
            self._link_params.append(self.link_params(self.links[-1], is_per_gpu=link.read_gb_s is None))
        return [link.name for link in self.links].index(name)


def nodes_sharing(system: System, scope: str, nodes: int) -> int:
    """How many of the `nodes` have one instance of a tier or a link between them."""
    return {"node": 1, "rack": min(system.rack_nodes, nodes), "fleet": nodes}[scope]


def parse_tier_policy(text: str, rules: Rules) -> PolicySpec:
    spec = PolicySpec.parse(text)
    if not spec.layers:
        raise MrcError("opt is a bound that `mrc analyze` computes, not a policy that a tier can run. Try belady.")
    if rules.partial_block and spec.is_engine:
        raise MrcError("an engine's policy follows its own rules, which --partial-block would change.")
    return spec if rules.retain_s is None or spec.is_plain_lru else spec.with_part(f"retain:for_s={rules.retain_s}")
