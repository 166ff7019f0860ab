"""Reading a system from a preset or a file, and changing it by flags."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mrc.catalog.hardware import Link, Tier
from mrc.catalog.lookup import Catalog, built_in, changed_entry
from mrc.catalog.system import EVERYTHING, SYSTEM_VERSION, Accounting, Budget, Ownership, System, TierConfig
from mrc.errors import MrcError, unknown_name
from mrc.files import read_toml
from mrc.options.serving import (
    DEFAULT_ENGINE,
    DEFAULT_GPU,
    DEFAULT_GPU_COUNT,
    DEFAULT_MODEL,
    SCHEDULES,
    FleetOptions,
    PrefillOptions,
    SchedulerOptions,
    SystemSettings,
)
from mrc.options.tables import checked, field_names, spelled_out, with_known_keys
from mrc.units import parse_share, split_quantity

Table = dict[str, Any]
_PARTS = ("tier", "link", "scheduler", "budget", "accounting", "ownership")
_LISTS = ("via", "pinned_classes")
_ROOM_KEYS = (
    "model",
    "gpu",
    "gpus",
    "attention_dp",
    "expert_parallel",
    "kv_dtype",
    "weight_bits",
    "engine",
    "memory_share",
)
_CONFIG_KEYS = [key for key in field_names(TierConfig) if key != "hardware"]
_TIER_KEYS = [*_CONFIG_KEYS, "like", *field_names(Tier)]


def presets() -> dict[str, Table]:
    return copy.deepcopy(built_in("systems"))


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
    # A flag speaks for every tier, except where the tier's own flag says otherwise.
    flags = options.part(SystemSettings).given
    overridden = {key for key in ("policy", "write", "ttl_s") if key.removesuffix("_s") in flags}
    _check_logged_room(settings, flags, where)
    tiers = [_tier_table(tier, overridden, where) for tier in _tables(table, "tier", where)]
    if "kv_tokens" in flags:
        tiers = [tier | {"capacity": None} if tier["name"] == "hbm" else tier for tier in tiers]
    budgets = [*_tables(table, "budget", where), *map(_budget_flag, options.budget)]
    system = System(
        **_with_peaks(settings, flags),
        tiers=tuple(_tier(tier, catalog, where) for tier in _with_flags(tiers, options.tier, catalog)),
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
    if not system.prefill_nodes and (stray := system.part(PrefillOptions).changed(prefill_nodes=None).changed_flags()):
        raise MrcError(f"{stray[0]} describes the nodes that only prefill, so it needs --prefill-nodes.")
    if "kv_tokens" in flags and any(tier.name == "hbm" and tier.capacity is not None for tier in system.tiers):
        raise MrcError("--kv-tokens and --tier hbm=SIZE both size the KV in HBM. Give one.")
    return system


def find_link(system: System, catalog: Catalog, name: str) -> Link:
    known: dict[str, Link] = {**catalog.tiers, **system.links, **{tier.name: tier.hardware for tier in system.tiers}}
    if name not in known:
        raise unknown_name("link", name, known)
    return known[name]


def with_tier(system: System, catalog: Catalog, name: str, capacity: str | int, **settings: Any) -> System:
    """The system with a tier resized, or added with `settings`."""
    tiers, names = list(system.tiers), [tier.name for tier in system.tiers]
    if name not in names:
        tiers.insert(_place_for(name, names, catalog), TierConfig(name=name, hardware=catalog.tier(name), **settings))
    resized = (replace(tier, capacity=capacity) if tier.name == name else tier for tier in tiers)
    return system.changed(tiers=tuple(resized))


def with_every_tier(system: System, **settings: Any) -> System:
    """`settings` are keys that both a system and a tier have. They hold whatever a tier said."""
    tiers = tuple(replace(tier, **dict.fromkeys(settings)) for tier in system.tiers)
    return system.changed(tiers=tiers, **settings)


def _read(name_or_path: str | None) -> tuple[str, Table]:
    if name_or_path is None:
        return "the system", {}
    if (name := name_or_path.lower()) in (known := presets()):
        return f"the system {name}", {"name": name} | known[name]
    path = Path(name_or_path)
    if not (path.suffix or path.exists()):
        raise MrcError(f"{unknown_name('system', name_or_path, known)} Or give the path of a TOML file.")
    table = {"name": path.stem} | read_toml(path)
    if isinstance(model := table.get("model"), str) and (path.parent / model).exists():
        table["model"] = str(path.parent / model)
    return str(path), table


def _with_peaks(settings: Table, flags: Mapping[str, Any]) -> Table:
    """A flag for a number of nodes, or for its schedule, overrides both of the file's."""
    merged = {**settings, **flags}
    for key, by_hour in SCHEDULES.items():
        if flags.keys() & {key, by_hour}:
            merged |= {key: flags.get(key), by_hour: flags.get(by_hour)}
        if merged.get(by_hour) is not None and merged.get(key) is None:
            merged[key] = max(SystemSettings.declared[by_hour].kind.read(merged[by_hour], by_hour))
    return merged


def _check_logged_room(settings: Table, flags: Mapping[str, Any], where: str) -> None:
    """A file's kv_tokens holds only for the node that it was logged on."""
    if "kv_tokens" not in settings or "kv_tokens" in flags:
        return
    stored = SystemSettings(model=DEFAULT_MODEL, gpu=DEFAULT_GPU, gpus=DEFAULT_GPU_COUNT, engine=DEFAULT_ENGINE)
    stored = stored.changed(attention_dp=1, expert_parallel=1)
    stored = stored.changed(**{key: settings[key] for key in _ROOM_KEYS if key in settings})
    changed = stored.changed(**{key: flags[key] for key in _ROOM_KEYS if key in flags})
    for key in _ROOM_KEYS:
        if str(getattr(stored, key)).lower() != str(getattr(changed, key)).lower():
            flag = SystemSettings.declared[key].flag
            raise MrcError(f"{where}: its kv_tokens does not hold with another {flag}. Give --kv-tokens, or remove it.")


def _tables(table: Table, key: str, where: str) -> list[Table]:
    found = table.get(key, [])
    if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
        raise MrcError(f"{where}: write each {key} as a table under [[{key}]].")
    return found


def _by_name(table: Table, key: str, where: str) -> Table:
    if not isinstance(found := table.get(key, {}), dict):
        raise MrcError(f"{where}: write each {key} as a table under [{key}.NAME].")
    return found


def _tier_table(table: Table, left_out: set[str], where: str) -> Table:
    if not isinstance(table.get("name"), str):
        raise MrcError(f"{where}: each [[tier]] needs a name, such as dram.")
    name = table["name"].strip().lower()
    keys = with_known_keys(table | {"name": name}, _TIER_KEYS, f"{where}, tier {name}")
    return {key: value for key, value in keys.items() if key not in left_out}


def _with_flags(tiers: list[Table], flags: Iterable[str], catalog: Catalog) -> list[Table]:
    """Each flag is NAME=SIZE, and then any keys of that tier, or further tiers, between commas."""

    def named(name: str) -> Table:
        if name not in (names := [tier["name"] for tier in tiers]):
            tiers.insert(_place_for(name, names, catalog), {"name": name})
        return next(tier for tier in tiers if tier["name"] == name)

    if not any(tier.get("like") == "hbm" for tier in tiers):
        named("hbm")
    known = list(dict.fromkeys([*(tier["name"] for tier in tiers), *catalog.tiers]))
    for flag in flags:
        tier: Table | None = None
        for item in flag.split(","):
            key, equals, value = (part.strip() for part in item.partition("="))
            if (key := key.lower()) in known:
                tier = named(key)
                tier |= {"capacity": value} if equals else {}
            elif tier is None:
                raise unknown_name("tier", key, known)
            else:
                (key,) = with_known_keys({key: value}, [*_TIER_KEYS, *known], f"--tier {flag}")
                tier[key] = value.split("+") if key in _LISTS else value
    return [tier for tier in tiers if tier["name"] == "hbm" or not is_zero(tier.get("capacity"))]


def is_zero(size: object) -> bool:
    return (split_quantity(size) or (1,))[0] == 0


def _place_for(name: str, names: list[str], catalog: Catalog) -> int:
    """Before the first tier that the catalog lists later. One that it does not list counts as behind the GPU."""
    order = list(catalog.tiers)
    ranks = [order.index(other) if other in order else order.index("hbm") + 0.5 for other in names]
    return next((place for place, rank in enumerate(ranks) if rank > order.index(name)), len(names))


def _tier(table: Table, catalog: Catalog, origin: str) -> TierConfig:
    name, where = table["name"], f"{origin}, tier {table['name']}"
    table = spelled_out(table, _TIER_KEYS, where)
    like = catalog.tier(str(table.pop("like"))) if "like" in table else catalog.tiers.get(name)
    config = {key: table.pop(key) for key in _CONFIG_KEYS if key in table}
    if like is None and not {"read_gb_s", "rides_on"} & set(table):
        raise MrcError(f"{where} has no link. Give it `read_gb_s` or `rides_on`, or `like` and a tier to copy.")
    if like is None and "usd_per_gb_month" not in table and table.get("rides_on", "host_link") == "host_link":
        raise MrcError(f"{where} has no price. Give it `usd_per_gb_month`, or `like` and a tier to copy.")
    config["hardware"] = changed_entry(like, table | {"name": name}, Tier, "given", where)
    if str(config.get("capacity")).lower() == EVERYTHING:
        config |= {"capacity": None, "backing": True}
    if isinstance(config.get("capacity"), float):
        config["capacity"] = str(config["capacity"])
    return checked(config, TierConfig, where)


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
    """Any key but the class and percentiles, such as p99 or tpot_p99, is a tier. ttft_p99 is p99."""
    tiers = [key for key in table if not re.fullmatch(r"(?i)class|((ttft|tpot)[-_])?p\d+(_s)?", key)]
    shares = {key.lower(): parse_share(table[key], f"{where}: {key}") for key in tiers}
    limits: Table = {}
    for key in (key for key in table if key not in tiers):
        if (name := re.sub(r"(?i)^ttft[-_]", "", key)) in limits:
            raise MrcError(f"{where}: {name} is given twice, as it is the TTFT's.")
        limits[name] = table[key]
    return checked(limits | {"shares": shares}, Budget, where)


def _check_stack(system: System, catalog: Catalog, where: str) -> None:
    names = [tier.name for tier in system.tiers]
    for position, tier in enumerate(system.tiers):
        hardware, problem = tier.hardware, None
        if names.count(tier.name) > 1:
            problem = "is listed twice. Give the second another name, and `like` to copy the first"
        elif tier.backing and (position + 1 < len(names) or position == 0 or hardware.is_in_gpu):
            problem = "is a complete backing store, which only the last tier behind the GPU's memory can be"
        elif hardware.is_in_gpu and not all(above.hardware.is_in_gpu for above in system.tiers[:position]):
            problem = "is in the GPU, so it must come before the tiers outside it"
        elif hardware.is_in_gpu and hardware.scope != "node":
            problem = "is in the GPU, so nodes cannot share it"
        elif hardware.borrows and (tier.capacity is not None or tier.backing):
            problem = f"reads other nodes' tiers and has no size. Write --tier {tier.name}"
        elif tier.capacity is None and not (hardware.borrows or tier.backing or tier.name == "hbm"):
            problem = f"needs a size, such as {tier.name}=1TiB"
        if problem:
            raise MrcError(f"{where}: the tier {tier.name} {problem}.")
        for name in hardware.via:
            try:
                find_link(system, catalog, name)
            except MrcError as error:
                raise MrcError(f"{where}: the tier {tier.name} has no link to the GPU: {error}") from error
