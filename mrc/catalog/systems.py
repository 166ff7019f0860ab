"""Reading a system from a preset or a file, and changing it by flags."""

import tomllib
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from mrc.catalog.hardware import Link, Tier
from mrc.catalog.lookup import Catalog
from mrc.catalog.system import EVERYTHING, SYSTEM_VERSION, Accounting, Budget, Ownership, System, TierConfig
from mrc.errors import MrcError, unknown_name
from mrc.files import PathLike, read_toml
from mrc.options.serving import FleetOptions, SchedulerOptions, SystemSettings
from mrc.options.tables import checked, field_names, spelled_out, with_known_keys
from mrc.units import parse_share, split_quantity

Table = dict[str, Any]
_PARTS = ("tier", "link", "scheduler", "budget", "accounting", "ownership")
_LISTS = ("via", "pinned_classes")


def presets() -> dict[str, Table]:
    return tomllib.loads(files("mrc.catalog").joinpath("systems.toml").read_text("utf-8"))


def load_system(options: FleetOptions, catalog: Catalog) -> System:
    """The preset or file of `--system`, or one node with its HBM, as the other options change it."""
    where, stored = _read(options.system)
    if not isinstance(version := stored.get("version", SYSTEM_VERSION), int):
        raise MrcError(f"{where}: version must be a whole number without quotes, not {version!r}.")
    if version > SYSTEM_VERSION:
        raise MrcError(f"{where} is of version {version}, and this mrc reads up to {SYSTEM_VERSION}. Upgrade mrc.")
    table = with_known_keys(stored, [*System.table_keys(), *_PARTS], where)
    settings = System.read_table({key: table[key] for key in table if key not in _PARTS}, where)
    scheduler = SchedulerOptions.read_table(table.get("scheduler", {}), f"{where}, [scheduler]")
    levels = _with_flags([_named(level, where) for level in _tables(table, "tier", where)], options.tier, catalog)
    for level in levels:
        # A flag speaks for every tier, except those whose own flag says otherwise.
        for key in {"policy", "write", "ttl"} - level.pop("_flagged", set()):
            if key in options.given:
                level.pop(key, None), level.pop(f"{key}_s", None)
    budgets = [*_tables(table, "budget", where), *map(_budget_flag, options.budget)]
    system = System(
        **{**settings, **options.part(SystemSettings).given},
        levels=tuple(_level(level, catalog, where) for level in levels),
        links={name: _link(name, link, where) for name, link in _by_name(table, "link", where).items()},
        scheduler=SchedulerOptions(**{**scheduler, **options.part(SchedulerOptions).given}),
        budgets=tuple(_budget(budget, f"{where}, budget") for budget in budgets),
        accounting={
            name: checked(rule, Accounting, f"{where}, [accounting.{name}]")
            for name, rule in _by_name(table, "accounting", where).items()
        },
        ownership=checked(table["ownership"], Ownership, f"{where}, [ownership]") if "ownership" in table else None,
    )
    _check_stack(system, catalog, where)
    return system


def find_link(system: System, catalog: Catalog, name: str) -> Link:
    own = system.links | {level.name: level.hardware for level in system.levels}
    known: dict[str, Link] = {**catalog.tiers, **own}
    if name not in known:
        raise unknown_name("link", name, known)
    return known[name]


def with_level(system: System, catalog: Catalog, name: str, capacity: str | int | None, **settings: Any) -> System:
    """The system with a tier added or resized, or without it if `capacity` is 0."""
    level = next((level for level in system.levels if level.name == name), None)
    levels = list(system.levels)
    if level is None:
        level = TierConfig(name=name, hardware=catalog.tier(name))
        levels.insert(_place_for(name, [other.name for other in levels], catalog), level)
    changed = replace(level, capacity=capacity, **settings)
    kept = (changed if other.name == name else other for other in levels if other.name != name or capacity != 0)
    return system.changed(levels=tuple(kept))


def _read(given: PathLike | None) -> tuple[str, Table]:
    if given is None:
        return "the system", {}
    if (name := str(given).lower()) in (known := presets()):
        return f"the system {name}", {"name": name} | known[name]
    path = Path(given)
    if not (path.suffix or path.exists()):
        raise MrcError(f"{unknown_name('system', str(given), known)} Or give the path of a TOML file.")
    table = {"name": path.stem} | read_toml(path)
    if isinstance(model := table.get("model"), str) and (path.parent / model).exists():
        table["model"] = str(path.parent / model)
    return str(path), table


def _tables(table: Table, key: str, where: str) -> list[Table]:
    found = table.get(key, [])
    if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
        raise MrcError(f"{where}: write each {key} as a table under [[{key}]].")
    return [dict(item) for item in found]


def _by_name(table: Table, key: str, where: str) -> Table:
    if not isinstance(found := table.get(key, {}), dict):
        raise MrcError(f"{where}: write each {key} as a table under [{key}.NAME].")
    return found


def _named(level: Table, where: str) -> Table:
    if not isinstance(level.get("name"), str):
        raise MrcError(f"{where}: each [[tier]] needs a name, such as dram.")
    return level | {"name": level["name"].strip().lower()}


def _with_flags(levels: list[Table], flags: Iterable[str], catalog: Catalog) -> list[Table]:
    """Each flag is NAME=SIZE, and then any keys of that tier, or further tiers, between commas."""
    if not any(level["name"] == "hbm" or level.get("like") == "hbm" for level in levels):
        levels.insert(_place_for("hbm", [level["name"] for level in levels], catalog), {"name": "hbm"})
    for text in flags:
        level: Table | None = None
        for item in text.split(","):
            key, equals, value = (part.strip() for part in item.partition("="))
            names, key = [known["name"] for known in levels], key.lower()
            if level is not None and key not in (*names, *catalog.tiers):
                level[key] = value.split("+") if key in _LISTS else value
                level.pop(f"{key}_s", None)
                level["_flagged"].add(key.removesuffix("_s"))
                continue
            if key not in (*names, *catalog.tiers):
                raise unknown_name("tier", key, dict.fromkeys([*names, *catalog.tiers]))
            if key not in names:
                levels.insert(_place_for(key, names, catalog), {"name": key})
            level = next(known for known in levels if known["name"] == key)
            level |= {"capacity": value} if equals else {}
            level.setdefault("_flagged", set())
    return [level for level in levels if level["name"] == "hbm" or not _is_zero(level.get("capacity"))]


def _is_zero(capacity: object) -> bool:
    return (split_quantity(capacity) or (1,))[0] == 0


def _place_for(name: str, names: list[str], catalog: Catalog) -> int:
    """Before the first tier that the catalog lists later. One that it does not list counts as behind the GPU."""
    order = list(catalog.tiers)
    ranks = [order.index(other) if other in order else order.index("hbm") + 0.5 for other in names]
    return next((place for place, rank in enumerate(ranks) if rank > order.index(name)), len(names))


def _level(table: Table, catalog: Catalog, origin: str) -> TierConfig:
    name, where = table["name"], f"{origin}, tier {table['name']}"
    own_keys = [key for key in field_names(TierConfig) if key != "hardware"]
    table = spelled_out(table, [*own_keys, "like", *field_names(Tier)], where)
    like = catalog.tier(str(table.pop("like"))) if "like" in table else catalog.tiers.get(name)
    own = {key: table.pop(key) for key in own_keys if key in table}
    if like is None and not {"read_gb_s", "rides_on"} & set(table):
        raise MrcError(f"{where} has no link. Give it `read_gb_s` or `rides_on`, or `like` and a tier to copy.")
    if like is None and "usd_per_gb_month" not in table and table.get("rides_on", "host_link") == "host_link":
        raise MrcError(f"{where} has no price. Give it `usd_per_gb_month`, or `like` and a tier to copy.")
    credit = [f"{', '.join(table)}: given"] * bool(table) + ([like.source] if like else [])
    inherited = msgspec.structs.asdict(like) if like else {}
    hardware = checked(inherited | {"name": name, "source": "; else ".join(credit)} | table, Tier, where)
    if str(own.get("capacity")).lower() == EVERYTHING:
        own |= {"capacity": None, "backing": True}
    if isinstance(own.get("capacity"), float):
        own["capacity"] = str(own["capacity"])
    return checked(own | {"hardware": hardware}, TierConfig, where)


def _link(name: str, table: Any, origin: str) -> Link:
    where = f"{origin}, [link.{name}]"
    table = spelled_out(table, field_names(Link), where)
    if not {"read_gb_s", "rides_on"} & set(table):
        raise MrcError(f"{where} has no speed. Give it `read_gb_s` or `rides_on`.")
    return checked(table | {"name": name}, Link, where)


def _budget_flag(text: str) -> Table:
    """`interactive:nvme=0.5%,p99=2s`. Without a class it is for all traffic."""
    class_name, _, limits = text.rpartition(":")
    pairs = [item.replace("<=", "=").replace("<", "=").partition("=") for item in limits.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise MrcError(f"--budget {text!r} is not of the form CLASS:TIER=SHARE,p99=TIME, such as chat:nvme=1%,p99=2s.")
    return {"class": class_name or "*"} | {key.strip(): value.strip() for key, _, value in pairs}


def _budget(table: Table, where: str) -> Budget:
    own = {key: value for key, value in table.items() if key == "class" or key.removesuffix("_s") in ("p50", "p99")}
    shares = {key.lower(): parse_share(value, f"{where}: {key}") for key, value in table.items() if key not in own}
    return checked(own | {"shares": shares}, Budget, where)


def _check_stack(system: System, catalog: Catalog, where: str) -> None:
    names = [level.name for level in system.levels]
    for position, level in enumerate(system.levels):
        tier, problem = level.hardware, None
        if names.count(level.name) > 1:
            problem = "is listed twice. Give the second another name, and `like` to copy the first"
        elif level.backing and (position + 1 < len(names) or position == 0 or tier.is_in_gpu):
            problem = "is a complete backing store, which only the last tier behind the GPU's memory can be"
        elif tier.is_in_gpu and not all(above.hardware.is_in_gpu for above in system.levels[:position]):
            problem = "is in the GPU, so it must come before the tiers outside it"
        elif tier.is_in_gpu and tier.scope != "node":
            problem = "is in the GPU, so nodes cannot share it"
        elif tier.borrows and (level.capacity is not None or level.backing):
            problem = f"reads other nodes' tiers and has no size. Write --tier {level.name}"
        elif level.capacity is None and not (tier.borrows or level.backing or level.name == "hbm"):
            problem = f"needs a size, such as {level.name}=1TiB"
        if problem:
            raise MrcError(f"{where}: the tier {level.name} {problem}.")
        for name in tier.via:
            try:
                find_link(system, catalog, name)
            except MrcError as error:
                raise MrcError(f"{where}: the tier {level.name} has no link to the GPU: {error}") from error
