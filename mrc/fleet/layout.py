"""A system with the sizes, links and timing that a trace and a model give it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from mrc.catalog import Catalog, Link, Tier
from mrc.catalog.system import System, TierConfig
from mrc.catalog.systems import find_link
from mrc.errors import MrcError, unknown_name
from mrc.fleet.loop.params import FleetParams, LinkParams, TierParams
from mrc.fleet.loop.pinned import Pinned
from mrc.fleet.routing import choose_router
from mrc.jit.arrays import Array
from mrc.options.serving import WRITES
from mrc.policies.spec import Layer, PolicySpec
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.pricing.bill import TierUsage
from mrc.pricing.node import GB, Node
from mrc.pricing.step_time import GpuWork, StepTime
from mrc.replay.capacities import Capacity, Scale
from mrc.replay.scoring import ttl_in_us
from mrc.trace import Trace
from mrc.units import format_bytes, parse_size
from mrc.warnings import ResultWarning

#: Where the weights overflow GPU memory and `hbm` is not given, this share of it is kept for KV.
_KV_SHARE_BESIDE_SPILL = 0.1


class ResolvedTier(NamedTuple):
    """A level of the system, with the one or two tiers of the replay that stand for it."""

    level: TierConfig
    tier: Tier
    numbers: range
    #: Of one instance, without the pinned part. None for a complete store or a view of other nodes.
    capacity: Capacity | None
    #: Of one instance, all parts. None if unknown.
    rented_bytes: float | None
    instances: int

    @property
    def total_bytes(self) -> float:
        """Over all instances. 0 if unknown."""
        return (self.rented_bytes or 0) * self.instances

    def describe(self, params: TierParams) -> dict[str, Any]:
        """`params` are those of its evictable part."""
        capacity = self.capacity
        return {
            "name": self.level.name,
            "size": capacity.label if capacity else "all" if self.level.backing else None,
            "capacity": capacity and capacity.amount,
            "capacity_unit": capacity and capacity.unit,
            "capacity_bytes": self.rented_bytes and round(self.rented_bytes),
            "instances": self.instances,
            "policy": params.choice and params.choice.text,
            "write": WRITES[params.write] if self.numbers[0] and params.choice else None,
            "ttl_s": params.ttl_us and params.ttl_us / 1e6,
        }


class Spill(NamedTuple):
    """Weights that do not fit in GPU memory, and are read from a tier at every iteration."""

    level: int
    stored_bytes: int
    iteration_bytes: float


@dataclass(frozen=True)
class Layout:
    system: System
    node: Node
    scale: Scale
    design: FleetParams
    placed: list[ResolvedTier]
    links: list[Link]
    #: Of a prefix trace.
    work: GpuWork | None
    spill: Spill | None
    #: The logged node of each step, for the `recorded` router.
    placement: Array | None
    warnings: list[str]

    def rented_tiers(self) -> dict[int, TierUsage]:
        """By level. The GPU's price includes its memory."""
        outer = ((level, placed) for level, placed in enumerate(self.placed) if not placed.tier.is_in_gpu)
        return {level: TierUsage(placed.tier, placed.total_bytes) for level, placed in outer}


def lay_out(
    system: System, catalog: Catalog, workload: Workload, seed: int = 0, retain_s: float | None = None
) -> Layout:
    _check_classes(system, workload.trace)
    return _LayoutBuilder(system, catalog, workload, retain_s).build(seed)


class _LayoutBuilder:
    def __init__(self, system: System, catalog: Catalog, workload: Workload, retain_s: float | None) -> None:
        self._system, self._catalog, self._workload, self._retain_s = system, catalog, workload, retain_s
        self._node = Node.choose(catalog, system)
        self._router, self._nodes, self._placement = choose_router(system.router, system.nodes, workload)
        self._links: dict[str, Link] = {}
        self._tiers: list[TierParams] = []
        self._warnings: list[str] = []
        self._block_bytes = 0
        if isinstance(workload, PrefixWorkload):
            self._block_bytes = workload.steps.block_tokens * self._node.model.kv_bytes_per_token
        self._in_bytes = isinstance(workload, ObjectWorkload) and workload.steps.sizes_bytes is not None
        # Counts of objects of unlike sizes cannot be turned into bytes, so then every tier must be a count.
        if self._in_bytes and self._scale(1).entry_bytes is None:
            self._in_bytes = not any(parse_size(size).unit == "count" for size in self._given_sizes())

    def build(self, seed: int) -> Layout:
        system, workload, work = self._system, self._workload, None
        timing = StepTime.modelled(self._node, 1)
        if isinstance(workload, PrefixWorkload):
            scored = slice(workload.first_scored, None)
            outputs = workload.trace.numbers("output_tokens", int)[scored]
            work = GpuWork.of_requests(self._node, workload.steps.input_tokens[scored], outputs)
            timing = work.timing
            self._warnings += self._node.warnings()[: not self._node.model.reuses_any_block]
        spill = self._find_spill(work.decode_batch) if work else None
        placed = [
            self._place(level, spill.stored_bytes if spill and spill.level == at else 0)
            for at, level in enumerate(system.levels)
        ]
        links = [self._design_link(link) for link in self._links.values()]
        if spill and work:
            speed = min(links[link].read_bytes_per_s for link in self._tiers[placed[spill.level].numbers[-1]].route)
            timing = timing.with_streamed_weights(spill.iteration_bytes / speed)
            work = replace(work, timing=timing)
        design = FleetParams(
            nodes=self._nodes,
            tiers=tuple(self._tiers),
            links=tuple(links),
            timing=timing,
            router=self._router,
            scheduling=system.scheduler,
            top_tiers=placed[0].numbers.stop,
            gpu_tiers=max(resolved.numbers.stop for resolved in placed if resolved.tier.is_in_gpu),
            in_bytes=self._in_bytes,
            block_bytes=self._block_bytes,
            step_compute_s=system.scheduler.step_compute_s,
            seed=seed,
        )
        used, scale = list(self._links.values()), self._scale(1)
        return Layout(system, self._node, scale, design, placed, used, work, spill, self._placement, self._warnings)

    def _given_sizes(self) -> list[str | int]:
        return [level.capacity for level in self._system.levels if level.capacity is not None and not level.backing]

    def _scale(self, bytes_factor: float) -> Scale:
        if isinstance(self._workload, ObjectWorkload):
            return Scale.of_objects(self._workload.steps)
        return Scale.of_blocks(self._workload.steps, max(1, round(self._block_bytes * bytes_factor)))

    def _bytes_factor(self, level: TierConfig) -> float:
        copies = self._node.kv_bytes_per_token(level.hardware) / self._node.model.kv_bytes_per_token
        return (copies if self._block_bytes else 1.0) / level.compression

    def _sharing_nodes(self, scope: str) -> int:
        return {"node": 1, "rack": min(self._system.rack_nodes, self._nodes), "fleet": self._nodes}[scope]

    def _resolve(self, level: TierConfig, size: str | int, less_bytes: int = 0) -> tuple[Capacity, int]:
        """A size as the user would name it, and the same in the replay's unit."""
        factor = self._bytes_factor(level)
        scale = self._scale(factor)
        try:
            capacity = scale.resolve(parse_size(size))
        except MrcError as error:
            raise MrcError(f"the tier {level.name}: {error}") from error
        if capacity.in_bytes and not self._in_bytes:
            raise MrcError(
                f"the objects differ in size, so give every tier in bytes or every tier as a count, {level.name} too."
            )
        if not self._in_bytes:
            return capacity, max(1, capacity.amount - -(-less_bytes // (scale.entry_bytes or 1)))
        return capacity, min(2**61, int((capacity.size_bytes or 0) / (factor if capacity.in_bytes else 1)))

    def _hbm_bytes(self) -> int:
        """What the weights leave. A trace of weights or experts caches those too."""
        node, classes = self._node, self._workload.trace.labels("class")[1]
        if isinstance(self._workload, PrefixWorkload):
            has_room = node.free_memory_bytes > 0
            return node.free_memory_bytes if has_room else round(node.usable_memory_bytes * _KV_SHARE_BESIDE_SPILL)
        if not self._in_bytes:
            raise MrcError(
                "give the size of hbm as a count of objects, such as --tier hbm=1000, or give --object-size."
            )
        resident = (
            0 if "weight" in classes else node.model.dense_bytes if "expert" in classes else node.model.weight_bytes
        )
        if resident >= node.usable_memory_bytes:
            raise self._weights_refusal("Raise --gpus, or give --tier hbm=SIZE")
        return node.usable_memory_bytes - resident

    def _weights_refusal(self, remedy: str) -> MrcError:
        node = self._node
        return MrcError(
            f"the weights of {node.model.name} ({format_bytes(node.model.weight_bytes)}) do not fit in the "
            f"{format_bytes(node.usable_memory_bytes)} of usable HBM on {node.gpu_count} x {node.gpu.name}. {remedy}."
        )

    def _size_bytes(self, level: TierConfig, size: str | int | None) -> int:
        return 0 if size is None else self._resolve(level, size)[0].size_bytes or 0

    def _find_spill(self, batch: int) -> Spill | None:
        node, levels = self._node, self._system.levels
        hbm = next(level for level in reversed(levels) if level.hardware.is_in_gpu)
        pinned_bytes = self._size_bytes(hbm, hbm.pinned) * bool(hbm.capacity)
        kv_bytes = (self._size_bytes(hbm, hbm.capacity) or self._hbm_bytes()) + pinned_bytes
        if node.free_memory_bytes > 0:
            if kv_bytes > node.free_memory_bytes:
                text = (
                    f"{hbm.name} is given {format_bytes(kv_bytes)}, but the weights leave "
                    f"{format_bytes(node.free_memory_bytes)} on these GPUs. No such node exists."
                )
                self._warnings.append(ResultWarning("hbm-too-large", text))
            return None
        stored_bytes = min(node.model.weight_bytes, kv_bytes - node.free_memory_bytes)
        for position, level in enumerate(levels):
            if level.hardware.is_in_gpu or level.hardware.borrows:
                continue
            if (level.backing and level.capacity is None) or self._size_bytes(level, level.capacity) > stored_bytes:
                text = (
                    f"{format_bytes(stored_bytes)} of the weights do not fit in HBM, and are read from {level.name} "
                    "at every step. They slow the steps, but do not queue with KV on the link."
                )
                self._warnings.append(ResultWarning("weights-offloaded", text))
                touched_share = node.model.touched_bytes(batch) / node.model.weight_bytes
                return Spill(position, stored_bytes, stored_bytes * touched_share)
        raise self._weights_refusal(f"Raise --gpus, or add a tier behind it with over {format_bytes(stored_bytes)}")

    def _place(self, level: TierConfig, spilled_bytes: int) -> ResolvedTier:
        system, tier, first = self._system, self._node.attach(level.hardware), len(self._tiers)
        sharing = self._sharing_nodes(tier.scope)
        write = level.write or system.write or ("write-through" if sharing > 1 else "write-back")
        ttl_s = level.ttl_s or system.ttl_s
        if ttl_s and self._workload.time_us is None:
            raise MrcError(f"the TTL of {level.name} needs times, and the trace has none. Give --rate.")
        common = TierParams(
            choice=None,
            capacity=0,
            route=tuple(self._link_number(name) for name in dict.fromkeys((level.name, *tier.via))),
            write=WRITES.index(write if first else "write-back"),
            sharing_nodes=sharing,
            bytes_factor=self._bytes_factor(level),
            is_complete=level.backing,
            router_credit=tier.router_credit,
            selective_uses=level.selective_uses,
        )
        instances = -(-self._nodes // sharing)
        if level.backing or tier.borrows:
            self._tiers.append(common)
            return ResolvedTier(
                level, tier, range(first, first + 1), None, *self._store_size(level, instances, spilled_bytes)
            )
        pinned_bytes = self._size_bytes(level, level.pinned) if self._in_bytes or self._block_bytes else 0
        if level.pinned is not None and set(level.pinned_classes) & set(self._workload.trace.labels("class")[1]):
            pinned = PolicySpec("pinned", (Layer("pinned", Pinned, {"classes": level.pinned_classes}),))
            self._tiers.append(
                replace(common, choice=pinned, capacity=self._resolve(level, level.pinned)[1], is_pinned=True)
            )
            common = replace(common, write=WRITES.index("write-back"))
        size = f"{max(1, self._hbm_bytes() - pinned_bytes)}B" if level.capacity is None else level.capacity
        capacity, amount = self._resolve(level, size, spilled_bytes)
        if level.capacity is None:
            capacity = capacity._replace(label=format_bytes(capacity.size_bytes or 0))
        spec = self._policy(level.policy or system.policy)
        self._tiers.append(replace(common, choice=spec, capacity=amount, ttl_us=ttl_in_us(ttl_s)))
        rented_bytes = None if capacity.size_bytes is None else capacity.size_bytes + pinned_bytes
        return ResolvedTier(level, tier, range(first, len(self._tiers)), capacity, rented_bytes, instances)

    def _store_size(self, level: TierConfig, instances: int, spilled_bytes: int) -> tuple[float | None, int]:
        """A complete store without a size is rented once, by what it comes to hold."""
        factor = self._bytes_factor(level)
        held_bytes = self._scale(1).working_set_bytes
        if level.hardware.borrows or held_bytes is None:
            return (0 if level.hardware.borrows else None), instances
        needed_bytes = held_bytes * factor + spilled_bytes
        if level.capacity is None:
            return needed_bytes, 1
        given_bytes = self._scale(factor).resolve(parse_size(level.capacity)).size_bytes or 0
        if given_bytes * instances < needed_bytes:
            text = (
                f"{level.name} is taken to hold everything, which is {format_bytes(needed_bytes)}, but it has and is "
                f"priced at {format_bytes(given_bytes * instances)}."
            )
            self._warnings.append(ResultWarning("backing-tier-too-small", text))
        return given_bytes, instances

    def _policy(self, text: str) -> PolicySpec:
        spec = PolicySpec.parse(text)
        if not spec.layers:
            raise MrcError("opt is a bound that `mrc analyze` computes, not a policy that a tier can run. Try belady.")
        if self._retain_s is None or spec.is_plain_lru:
            return spec
        return spec.with_part(f"retain:for_s={self._retain_s}")

    def _link_number(self, name: str) -> int:
        self._links.setdefault(name, self._node.connect(find_link(self._system, self._catalog, name)))
        return list(self._links).index(name)

    def _design_link(self, link: Link) -> LinkParams:
        speeds = link.read_gb_s, link.write_gb_s, link.random_read_gb_s or link.read_gb_s
        read, write, random = ((speed or 0) * GB * (1 - link.derating) for speed in speeds)
        sharing = self._sharing_nodes(link.link_scope)
        return LinkParams(read, write, random, link.transfer_bytes, link.latency_s, sharing, link.loaded_ranges_s)


def _check_classes(system: System, trace: Trace) -> None:
    known = [name for name in trace.labels("class")[1] if name]
    named = {
        "--budget": [budget.class_name for budget in system.budgets if budget.class_name != "*"],
        "--class-order": [name for name in system.scheduler.class_order if name != "*"],
        # Presets pin weights by default, which does no harm to a trace without any.
        "pinned_classes": [
            name for level in system.levels if level.pinned_classes != ("weight",) for name in level.pinned_classes
        ],
    }
    for option, names in named.items():
        if absent := [name for name in names if name not in known]:
            raise MrcError(f"{option} on {trace.origin}: {unknown_name('class', absent[0], known)}")


def without_absent_classes(system: System, trace: Trace) -> System:
    """For a sample of the user's trace, which may have lost a rare class."""
    known = {*trace.labels("class")[1], "*"}

    def present(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if name in known)

    return system.changed(
        budgets=tuple(budget for budget in system.budgets if budget.class_name in known),
        scheduler=system.scheduler.changed(class_order=present(system.scheduler.class_order)),
        levels=tuple(
            msgspec.structs.replace(level, pinned_classes=present(level.pinned_classes)) for level in system.levels
        ),
    )


def describe(layout: Layout) -> dict[str, Any]:
    system = layout.system
    return layout.node.describe() | {
        "model_is_default": system.model is None,
        "system": system.name,
        "nodes": layout.design.nodes,
        "router": system.router,
        "scheduler": msgspec.to_builtins(system.scheduler.to_dict()),
        "timing_s": layout.design.timing._asdict(),
        "ownership": msgspec.to_builtins(system.ownership),
        "tiers": {resolved.level.name: msgspec.to_builtins(resolved.tier) for resolved in layout.placed},
        "links": {link.name: msgspec.to_builtins(link) for link in layout.links if link.name in system.links},
    }
