"""The fleets that a plan may choose from."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from mrc.catalog import Catalog
from mrc.catalog.system import System
from mrc.catalog.systems import is_zero
from mrc.errors import MrcError, unknown_name
from mrc.fleet.routing import parse_router
from mrc.fleet.setup import FleetSetup
from mrc.fleet.tiering import parse_tier_policy
from mrc.options.commands import PlanOptions
from mrc.options.serving import DEFAULT_ENGINE, DEFAULT_GPU_COUNT, MOST_NODES, WRITES
from mrc.planning import offered
from mrc.planning.serving import Serving
from mrc.units import as_list, parse_bytes, parse_duration_s, split_quantity

#: What a server can be bought with: sets of DIMMs, and data-centre SSDs in fours. A pool's is for the whole fleet.
PARTS = {
    "dram": ("0", "256GiB", "512GiB", "1TiB", "2TiB"),
    "nvme": ("0", "3.84TB", "7.68TB", "15.36TB", "30.72TB", "61.44TB"),
    "pool": ("0", "1TiB", "2TiB", "4TiB", "8TiB", "16TiB", "32TiB", "64TiB"),
}
SETTINGS = ("router", "write", "policy", "ttl")
_LAYOUT = ("gpus", "attention_dp", "expert_parallel")
DIMENSIONS = ("nodes", "gpu", *_LAYOUT, "prefill_nodes", *PARTS, *SETTINGS)
_OTHER_NAMES = {"admission": "write", "tp": "gpus", "prefill": "prefill_nodes"}
NONE = "0"

#: The size of each tier that may be bought, by name.
Storage = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Space:
    base: System
    #: None for any number. Nodes that only prefill are for the servings that have them.
    nodes: tuple[int, ...] | None
    prefill_nodes: tuple[int, ...] | None = None
    servings: tuple[Serving, ...] = (Serving(),)
    sizes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Of the tiers that each node has, the GPUs that those sizes are for. A replica has its share.
    sized_for_gpus: dict[str, int] = field(default_factory=dict)
    settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The tiers and settings whose values the user listed. Of the others, only what the engine offers is tried.
    listed: frozenset[str] = frozenset()
    #: Dollars per GB-month, where they differ from the catalog's.
    prices: dict[str, float] = field(default_factory=dict)

    @property
    def engine(self) -> str:
        return self.base.engine or DEFAULT_ENGINE

    @property
    def is_recorded(self) -> bool:
        """A logged placement holds only for the logged requests and nodes."""
        return any(parse_router(name).name == "recorded" for name in self.settings.get("router", [self.base.router]))

    def sizes_for(self, serving: Serving, name: str) -> tuple[str, ...]:
        gpus = serving.gpus or self.base.gpus or DEFAULT_GPU_COUNT
        return tuple(_scaled(size, gpus / self.sized_for_gpus.get(name, gpus)) for size in self.sizes[name])

    def designs(self, serving: Serving) -> list["Candidate"]:
        """One node under each choice of tiers and settings, with the least of those tiers. The usual come first."""
        least = [
            sorted({sizes[0], next((size for size in sizes if size != NONE), NONE)}, key=size_bytes)
            for sizes in (self.sizes_for(serving, name) for name in self.sizes)
        ]
        bare = Candidate(self, serving, 1, int(serving.is_disaggregated))
        every = [bare._replace(storage=tuple(zip(self.sizes, sizes, strict=True))) for sizes in product(*least)]
        return [design for fleet in list(filter(self._is_usual, every)) or every for design in self._settings(fleet)]

    def _offered_writes(self, fleet: "Candidate") -> tuple[str, ...]:
        return offered.writes(self.engine, [name for name in fleet.outer_tiers() if name in PARTS])

    def _is_usual(self, fleet: "Candidate") -> bool:
        """The engine offers it, or the user asks for it. An SSD needs host memory, and a pool replaces both."""
        has = {name for name, size in fleet.storage if size != NONE}
        is_bare_ssd = "nvme" in has and len(self.sizes.get("dram", ())) > 1 and "dram" not in has
        is_asked_for = has <= self.listed or len(self.sizes) == 1
        is_sound = not (is_bare_ssd or ("pool" in has and len(has) > 1))
        return is_sound and (is_asked_for or bool(self._offered_writes(fleet)))

    def _settings(self, fleet: "Candidate") -> Iterator["Candidate"]:
        tiers = fleet.outer_tiers()
        routers, writes, policies, ttls = (self.settings.get(name, (None,)) for name in SETTINGS)
        if "router" in self.settings and "router" not in self.listed:
            ranks, is_disaggregated = fleet.attention_ranks, fleet.serving.is_disaggregated
            can_route = offered.routers(self.engine, attention_ranks=ranks, is_disaggregated=is_disaggregated)
            routers = tuple(router for router in routers if router in can_route) or routers
        can_write = self._offered_writes(fleet) or ("write-through",)
        if "write" in self.listed:
            writes = (
                tuple(write for write in self.settings["write"] if write != "write-back" or "pool" not in tiers)
                or writes
            )
        elif "write" in self.settings:
            writes = can_write
        elif not (self.base.write or {tier.name for tier in self.base.tiers} & set(tiers)):
            writes = can_write[:1]
        # At a fixed size, a TTL can pay only by saving writes to a drive.
        of_tiers = product(writes, policies, ttls if "nvme" in tiers else ttls[:1]) if tiers else [(None, None, None)]
        for (write, policy, ttl), router in product(of_tiers, routers):
            yield fleet._replace(router=router, write=write, policy=policy, ttl=ttl)

    def hbm_only(self, routers: Sequence[str], servings: Sequence[Serving]) -> "Space":
        sizes = {tier.name: (NONE,) for tier in self.base.tiers if not tier.hardware.is_in_gpu}
        return Space(self.base, None, self.prefill_nodes, tuple(servings), sizes, settings={"router": tuple(routers)})


class Candidate(NamedTuple):
    """What is None, or not in `storage`, stays as the space's base has it."""

    space: Space
    serving: Serving
    nodes: int
    prefill_nodes: int = 0
    storage: Storage = ()
    router: str | None = None
    write: str | None = None
    policy: str | None = None
    ttl: str | None = None

    @property
    def attention_ranks(self) -> int:
        return self.serving.attention_dp or self.space.base.attention_dp or 1

    @property
    def has_routing(self) -> bool:
        return max(self.nodes, self.prefill_nodes, self.attention_ranks, self.space.base.prefill_attention_dp or 1) > 1

    def outer_tiers(self) -> list[str]:
        """Its caches outside the GPUs."""
        outer = (tier for tier in self.space.base.tiers if not tier.hardware.is_in_gpu)
        kept = {tier.name: "" for tier in outer if not (tier.backing or tier.hardware.borrows)}
        return [name for name, size in (kept | dict(self.storage)).items() if size != NONE]

    def tier_flags(self) -> tuple[str, ...]:
        sizes, flags = dict(self.storage), []
        for name in self.outer_tiers():
            keys = {key: getattr(self, key) for key in SETTINGS[1:]} | {"usd_per_gb_month": self.space.prices.get(name)}
            words = [f"{key}={value}" for key, value in keys.items() if value not in (None, "none")]
            if words or name in sizes:
                flags.append(",".join([f"{name}={sizes[name]}" if name in sizes else name, *words]))
        present = {tier.name for tier in self.space.base.tiers}
        return (*flags, *(f"{name}=0" for name, size in sizes.items() if size == NONE and name in present))

    def changes(self) -> dict[str, Any]:
        """The options of `simulate` that turn the base into it."""
        router = self.router if self.has_routing else self.space.settings.get("router", (None,))[-1]
        changed = {"nodes": self.nodes, "prefill_nodes": self.prefill_nodes, **self.serving.changes()}
        return {
            name: value for name, value in (changed | {"router": router, "tier": self.tier_flags()}).items() if value
        }

    def with_any_nodes(self) -> Space:
        """The same fleet at every size."""
        settings = {name: (value,) for name in SETTINGS if (value := getattr(self, name))}
        sizes = {name: (size,) for name, size in self.storage}
        listed, prices = frozenset((*sizes, *settings)), self.space.prices
        return Space(self.space.base, None, None, (self.serving,), sizes, {}, settings, listed, prices)


def varied_dimensions(options: PlanOptions) -> list[str]:
    """A flag that gives a part of the layout fixes it. No engine has a TTL on its tiers."""
    if options.vary is None:
        # A count of nodes means little if their size may change, or others may be added.
        kept = ("gpu", "ttl", *(("gpus", "prefill_nodes") if options.nodes else ()))
        names = [name for name in DIMENSIONS if name not in kept]
    else:
        names = [_OTHER_NAMES.get(name, name) for name in (text.lower().replace("-", "_") for text in options.vary)]
    names += ["kv_dtype"] * options.allow_fp8_kv + ["prefill_nodes"] * bool(options.prefill_nodes)
    return [name for name in names if not (name in _LAYOUT and name in options.given)]


def choose_gpus(options: PlanOptions, catalog: Catalog) -> tuple[str | None, ...]:
    gpus = options.gpu or ("all",) * ("gpu" in varied_dimensions(options))
    return tuple(catalog.gpus if gpus == ("all",) else (catalog.gpu(name).name for name in gpus)) or (None,)


def choose_space(setup: FleetSetup, options: PlanOptions, prices: dict[str, float]) -> Space:
    """With the system's own serving. The others depend on the trace."""
    base, catalog, varied = setup.system, setup.catalog, varied_dimensions(options)
    listed = {name: values for name in SETTINGS if (values := getattr(options, name))}
    listed |= _tier_grids(options.tier, catalog)
    for name in varied:
        if name == "kv_dtype" and not options.allow_fp8_kv:
            raise MrcError("fp8 KV changes the model's answers a little, so a plan tries it only with --allow-fp8-kv.")
        if name not in (*DIMENSIONS, "kv_dtype", *listed):
            raise unknown_name("--vary dimension", name, [name.replace("_", "-") for name in DIMENSIONS])
    for router in options.router:
        parse_router(router)
    for policy in options.policy:
        parse_tier_policy(policy, setup.rules)
    for write in options.write:
        if write not in WRITES:
            raise unknown_name("way to write", write, WRITES)
    for ttl in options.ttl:
        if ttl != "none":
            parse_duration_s(ttl, "--ttl")
    shipped = {"router": offered.ROUTERS, "write": WRITES, "policy": offered.POLICIES}
    grids = {name: values for name, values in (PARTS | shipped).items() if name in varied} | listed
    # Nothing can stand behind a backing store.
    names, last = list(catalog.tiers), base.tiers[-1]
    behind = names[names.index(last.name) + 1 :] if last.backing and last.name in names else []
    sizes = {name: grids[name] for name in names if name in grids and (name in listed or name not in behind)}
    of_nodes = (name for name in sizes if catalog.tier(name).scope == "node")
    kept_nodes = None if "nodes" in varied or base.nodes is None else (base.nodes,)
    kept_prefill_nodes = None if "prefill_nodes" in varied else (base.prefill_nodes,)
    return Space(
        base,
        _node_counts(options.nodes, "--nodes", 1) or kept_nodes,
        _node_counts(options.prefill_nodes, "--prefill-nodes", 0) or kept_prefill_nodes,
        (Serving(is_disaggregated=bool(base.prefill_nodes)),),
        sizes,
        {name: (name in listed and base.gpus) or DEFAULT_GPU_COUNT for name in of_nodes},
        {name: grids[name] for name in SETTINGS if name in grids},
        frozenset(listed),
        prices,
    )


def _tier_grids(flags: Iterable[str], catalog: Catalog) -> dict[str, tuple[str, ...]]:
    grids = {}
    for name, _, sizes in (flag.partition("=") for flag in flags):
        tier = catalog.tier(name.strip())
        if tier.is_in_gpu or tier.borrows:
            raise MrcError(f"a plan cannot buy {tier.name} by size. Set it in a --current system.")
        texts = [NONE if is_zero(size) else str(size) for size in as_list(sizes)]
        for text in texts or [""]:
            if text != NONE and not is_in_bytes(text):
                raise MrcError(f"--tier {tier.name}: {text!r} is not a size in bytes, as in dram=0,512GiB,1TiB.")
        grids[tier.name] = tuple(sorted(set(texts), key=size_bytes))
    return grids


def is_in_bytes(size: object) -> bool:
    return (split_quantity(size) or (0, ""))[1].endswith("b")


@cache
def size_bytes(size: str) -> int:
    return 0 if size == NONE else parse_bytes(size, "the size")


@cache
def _scaled(size: str, factor: float) -> str:
    if factor == 1 or size == NONE:
        return size
    unit, scaled_bytes = re.findall("[A-Za-z]+", size)[-1], size_bytes(size) * factor
    unit = "G" + unit[1:] if unit[0] in "Tt" and scaled_bytes < size_bytes(f"1{unit}") else unit
    return f"{scaled_bytes / size_bytes(f'1{unit}'):.12g}{unit}"


def _node_counts(texts: Iterable[str], flag: str, least: int) -> tuple[int, ...]:
    counts: set[int] = set()
    for text in texts:
        first, _, last = text.partition("-")
        last = last or first
        if not (first.isdecimal() and last.isdecimal() and least <= int(first) <= int(last) <= MOST_NODES):
            raise MrcError(f"{flag} {text!r} is not a number of nodes or a range, such as 2-8.")
        counts.update(range(int(first), int(last) + 1))
    return tuple(sorted(counts))
