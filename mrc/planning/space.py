"""The fleets that a plan may choose from."""

from collections.abc import Iterable, Iterator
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
from mrc.options.serving import MOST_NODES, WRITES
from mrc.units import as_list, parse_bytes, parse_duration_s, split_quantity

#: Sizes that can be bought: sets of DIMMs, and data-centre SSDs in fours. A pool's is for the whole fleet.
PARTS = {
    "dram": ("0", "256GiB", "512GiB", "1TiB", "2TiB"),
    "nvme": ("0", "3.84TB", "7.68TB", "15.36TB", "30.72TB", "61.44TB"),
    "pool": ("0", "1TiB", "2TiB", "4TiB", "8TiB", "16TiB", "32TiB", "64TiB"),
}
#: What engines, routers and load balancers offer today. The first of each is tried first.
SHIPPED = {
    "router": ("kv-aware", "cache-aware", "sticky", "round-robin"),
    "write": ("write-through", "write-back", "selective"),
    "policy": ("lru", "arc"),
}
SETTINGS = ("router", "write", "policy", "ttl")
DIMENSIONS = ("nodes", "gpu", *PARTS, *SETTINGS)
NONE = "0"

#: The size of each tier that may be bought, by name.
Storage = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Space:
    base: System
    #: None for any number.
    nodes: tuple[int, ...] | None
    gpus: tuple[str | None, ...] = (None,)
    sizes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    settings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: Dollars per GB-month, where they differ from the catalog's.
    prices: dict[str, float] = field(default_factory=dict)

    def storages(self) -> list[Storage]:
        """Engines reach an SSD through host memory, and a pool takes the place of both."""

        def is_usual(storage: Storage) -> bool:
            has = {name for name, size in storage if size != NONE}
            is_bare_ssd = "nvme" in has and len(self.sizes.get("dram", ())) > 1 and "dram" not in has
            return not (is_bare_ssd or ("pool" in has and len(has) > 1))

        every = [tuple(zip(self.sizes, sizes, strict=True)) for sizes in product(*self.sizes.values())]
        return list(filter(is_usual, every)) or every

    def hbm_only(self, router: str, gpu: str | None) -> "Space":
        outer = [tier.name for tier in self.base.tiers if not tier.hardware.is_in_gpu]
        return Space(self.base, None, (gpu,), dict.fromkeys(outer, (NONE,)), {"router": (router,)})


class Candidate(NamedTuple):
    """What is None, or not in `storage`, stays as the space's base has it."""

    space: Space
    nodes: int
    gpu: str | None = None
    storage: Storage = ()
    router: str | None = None
    write: str | None = None
    policy: str | None = None
    ttl: str | None = None

    @property
    def has_routing(self) -> bool:
        base = self.space.base
        return max(self.nodes, base.prefill_nodes, base.attention_dp or 1, base.prefill_attention_dp or 1) > 1

    def outer_tiers(self) -> list[str]:
        """Its caches outside the GPUs."""
        outer = (tier for tier in self.space.base.tiers if not tier.hardware.is_in_gpu)
        kept = {tier.name: "" for tier in outer if not (tier.backing or tier.hardware.borrows)}
        return [name for name, size in (kept | dict(self.storage)).items() if size != NONE]

    def choices(self, setting: str) -> tuple[str | None, ...]:
        """The values that can make a difference to it."""
        values, tiers = self.space.settings.get(setting, (None,)), self.outer_tiers()
        if setting == "router":
            return values if self.has_routing else values[-1:]
        if setting == "write" and "pool" in tiers and len(values) > 1:
            return tuple(value for value in values if value != "write-back")
        # At a fixed size, a TTL can pay only by saving writes to a drive.
        return (None,) if not tiers else values[:1] if setting == "ttl" and "nvme" not in tiers else values

    def variants(self) -> Iterator["Candidate"]:
        for router, write, policy, ttl in product(*map(self.choices, SETTINGS)):
            yield self._replace(router=router, write=write, policy=policy, ttl=ttl)

    def untuned(self) -> "Candidate":
        """With the usual policy, no TTL, and the way of writing that gives it the most room."""
        writes, policies, ttls = map(self.choices, SETTINGS[1:])
        write = "write-back" if "write-back" in writes else writes[0]
        return self._replace(write=write, policy=policies[0], ttl=ttls[0])

    def changes(self) -> dict[str, Any]:
        """The options of `simulate` that turn the base into it."""
        sizes, flags = dict(self.storage), []
        for name in self.outer_tiers():
            keys = {key: getattr(self, key) for key in SETTINGS[1:]} | {"usd_per_gb_month": self.space.prices.get(name)}
            words = [f"{key}={value}" for key, value in keys.items() if value not in (None, "none")]
            if words or name in sizes:
                flags.append(",".join([f"{name}={sizes[name]}" if name in sizes else name, *words]))
        present = {tier.name for tier in self.space.base.tiers}
        flags += [f"{name}=0" for name, size in sizes.items() if size == NONE and name in present]
        changed = {"nodes": self.nodes, "gpu": self.gpu, "router": self.router, "tier": tuple(flags)}
        return {name: value for name, value in changed.items() if value}


def varied_dimensions(options: PlanOptions) -> list[str]:
    names = DIMENSIONS if options.vary is None else (name.lower() for name in options.vary)
    return ["write" if name == "admission" else name for name in names]


def choose_space(setup: FleetSetup, options: PlanOptions, prices: dict[str, float]) -> Space:
    base, catalog, varied = setup.system, setup.catalog, varied_dimensions(options)
    listed = {name: values for name in SETTINGS if (values := getattr(options, name))}
    listed |= _tier_grids(options.tier, catalog)
    for name in varied:
        if name not in (*DIMENSIONS, *listed):
            raise unknown_name("--vary dimension", name, DIMENSIONS)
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
    grids = {name: values for name, values in (PARTS | SHIPPED).items() if name in varied} | listed
    gpus = options.gpu or ("all",) * (options.vary is not None and "gpu" in varied)
    nodes = None if "nodes" in varied or base.nodes is None else (base.nodes,)
    return Space(
        base,
        _node_counts(options.nodes) or nodes,
        tuple(catalog.gpus if gpus == ("all",) else (catalog.gpu(name).name for name in gpus)) or (None,),
        {name: grids[name] for name in catalog.tiers if name in grids},
        {name: grids[name] for name in SETTINGS if name in grids},
        prices,
    )


def _tier_grids(flags: Iterable[str], catalog: Catalog) -> dict[str, tuple[str, ...]]:
    grids = {}
    for name, _, sizes in (flag.partition("=") for flag in flags):
        tier = catalog.tier(name.strip())
        if tier.is_in_gpu or tier.borrows:
            raise MrcError(f"a plan cannot buy {tier.name} by size. Set it in a --current system.")
        texts = [NONE if is_zero(size) else str(size) for size in as_list(sizes)]
        for text in texts:
            if text != NONE and not (split_quantity(text) or (0, ""))[1].endswith("b"):
                raise MrcError(f"--tier {tier.name}: {text!r} is not a size in bytes, as in dram=0,512GiB,1TiB.")
        grids[tier.name] = tuple(sorted(set(texts), key=size_bytes))
    return grids


@cache
def size_bytes(size: str) -> int:
    return 0 if size == NONE else parse_bytes(size, "the size")


def _node_counts(texts: Iterable[str]) -> tuple[int, ...]:
    counts: set[int] = set()
    for text in texts:
        first, _, last = text.partition("-")
        last = last or first
        if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last) <= MOST_NODES):
            raise MrcError(f"--nodes {text!r} is not a number of nodes or a range, such as 2-8.")
        counts.update(range(int(first), int(last) + 1))
    return tuple(sorted(counts))
