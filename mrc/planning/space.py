"""The fleets that a plan may choose from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from mrc.catalog import Catalog
from mrc.catalog.system import System
from mrc.errors import MrcError, unknown_name
from mrc.fleet.routing import parse_router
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


class Candidate(NamedTuple):
    """What is None, or not among `sizes`, stays as the system has it."""

    nodes: int
    gpu: str | None = None
    sizes: tuple[tuple[str, str], ...] = ()
    router: str | None = None
    write: str | None = None
    policy: str | None = None
    ttl: str | None = None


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

    def storages(self) -> list[tuple[tuple[str, str], ...]]:
        """Engines reach an SSD through host memory, and a pool takes the place of both."""
        found = []
        for sizes in product(*self.sizes.values()):
            chosen = dict(zip(self.sizes, sizes, strict=True))
            has = {name for name, size in chosen.items() if size != NONE}
            is_bare_ssd = "nvme" in has and len(self.sizes.get("dram", ())) > 1 and "dram" not in has
            found.append((is_bare_ssd or ("pool" in has and len(has) > 1), tuple(chosen.items())))
        return [sizes for is_odd, sizes in found if not is_odd] or [sizes for _, sizes in found]

    def outer_tiers(self, candidate: Candidate) -> list[str]:
        """The candidate's caches outside the GPUs."""
        kept = {
            level.name: ""
            for level in self.base.levels
            if not (level.hardware.is_in_gpu or level.backing or level.hardware.borrows)
        }
        return [name for name, size in (kept | dict(candidate.sizes)).items() if size != NONE]

    def choices(self, candidate: Candidate, name: str) -> tuple[str | None, ...]:
        """The values of a setting that can make a difference to this candidate."""
        values, tiers = self.settings.get(name, (None,)), self.outer_tiers(candidate)
        if name == "router":
            return values if candidate.nodes > 1 else values[-1:]
        if name == "write" and "pool" in tiers and len(values) > 1:
            return tuple(value for value in values if value != "write-back")
        # At a fixed size, a TTL can pay only by saving writes to a drive.
        return (None,) if not tiers else values[:1] if name == "ttl" and "nvme" not in tiers else values

    def variants(self, hardware: Candidate) -> Iterator[Candidate]:
        for router, write, policy, ttl in product(*(self.choices(hardware, name) for name in SETTINGS)):
            yield hardware._replace(router=router, write=write, policy=policy, ttl=ttl)

    def lead(self, candidate: Candidate) -> Candidate:
        """The candidate with the usual policy, no TTL, and the way of writing that gives it the most room."""
        writes, policies, ttls = (self.choices(candidate, name) for name in SETTINGS[1:])
        write = "write-back" if "write-back" in writes else writes[0]
        return candidate._replace(write=write, policy=policies[0], ttl=ttls[0])

    def changes(self, candidate: Candidate) -> dict[str, Any]:
        """The options of `simulate` that turn the base into the candidate."""
        own = {level.name for level in self.base.levels}
        keys = {
            name: getattr(candidate, name) for name in SETTINGS[1:] if getattr(candidate, name) not in (None, "none")
        }
        sizes, flags = dict(candidate.sizes), []
        for name in self.outer_tiers(candidate):
            priced = keys | ({"usd_per_gb_month": self.prices[name]} if name in self.prices else {})
            words = [
                f"{name}={sizes[name]}" if name in sizes else name,
                *(f"{key}={value}" for key, value in priced.items()),
            ]
            flags += [",".join(words)] * (name in sizes or bool(priced))
        flags += [f"{name}=0" for name, size in sizes.items() if size == NONE and name in own]
        changed = {"nodes": candidate.nodes, "gpu": candidate.gpu, "router": candidate.router, "tier": flags}
        return {name: value for name, value in changed.items() if value}


def choose_space(base: System, catalog: Catalog, allowed: PlanOptions, prices: dict[str, float]) -> Space:
    grids, vary = allowed.to_dict(), allowed.vary
    listed = {name: list(grids[name]) for name in ("nodes", "gpu", *SETTINGS) if grids[name]}
    listed |= _tier_grids(allowed.tier, catalog)
    varied = list(DIMENSIONS) if vary is None else [name.lower() for name in vary]
    varied = ["write" if name == "admission" else name for name in varied]
    for name in varied:
        if name not in (*DIMENSIONS, *listed):
            raise unknown_name("--vary dimension", name, DIMENSIONS)
    options = {name: values for name, values in (PARTS | SHIPPED).items() if name in varied} | listed
    for router in options.get("router", ()):
        parse_router(router)
    for write in options.get("write", ()):
        if write not in WRITES:
            raise unknown_name("way to write", write, WRITES)
    for ttl in options.get("ttl", ()):
        if ttl != "none":
            parse_duration_s(ttl, "--ttl")
    gpus = list(catalog.gpus) if listed.get("gpu") == ["all"] or (vary is not None and "gpu" in varied) else []
    gpus = [catalog.gpu(name).name for name in listed["gpu"]] if listed.get("gpu", ["all"]) != ["all"] else gpus
    nodes = None if "nodes" in varied or base.nodes is None else (base.nodes,)
    return Space(
        base,
        _node_counts(listed["nodes"]) if "nodes" in listed else nodes,
        tuple(gpus) or (None,),
        {name: tuple(options[name]) for name in catalog.tiers if name in options},
        {name: tuple(options[name]) for name in SETTINGS if name in options},
        prices,
    )


def _tier_grids(flags: Iterable[str], catalog: Catalog) -> dict[str, list[str]]:
    grids = {}
    for name, _, sizes in (flag.partition("=") for flag in flags):
        tier = catalog.tier(name.strip())
        if tier.is_in_gpu or tier.borrows:
            raise MrcError(f"a plan cannot buy {tier.name} by size. Set it in a --current system.")
        texts = [NONE if (split_quantity(size) or (1,))[0] == 0 else str(size) for size in as_list(sizes)]
        for text in texts:
            if text != NONE and not (split_quantity(text) or (0, ""))[1].endswith("b"):
                raise MrcError(
                    f"--tier {tier.name}: {text!r} is not a size in bytes. Write such as dram=0,512GiB,1TiB."
                )
        grids[tier.name] = sorted(set(texts), key=size_bytes)
    return grids


def size_bytes(size: str) -> int:
    return 0 if size == NONE else parse_bytes(size, "the size")


def _node_counts(texts: list[str]) -> tuple[int, ...]:
    counts: set[int] = set()
    for text in texts:
        first, _, last = text.partition("-")
        if not (
            first.isdecimal() and (last or first).isdecimal() and 1 <= int(first) <= int(last or first) <= MOST_NODES
        ):
            raise MrcError(f"--nodes {text!r} is not a number of nodes or a range, such as 2-8.")
        counts.update(range(int(first), int(last or first) + 1))
    return tuple(sorted(counts))
