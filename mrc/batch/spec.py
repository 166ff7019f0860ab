"""What a shootout is asked to run, from a TOML file and from arguments, which win."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mrc.batch.grids import expand_policies
from mrc.batch.storage import is_url
from mrc.errors import MrcError
from mrc.files import read_toml
from mrc.ingest.paths import as_inputs, is_path
from mrc.options.commands import DEFAULT_SHOOTOUT_POLICIES, DEFAULT_SHOOTOUT_SIZES, CellOptions, ShootoutOptions
from mrc.options.counting import SEED
from mrc.options.tables import with_known_keys
from mrc.units import as_list, parse_size

Table = dict[str, Any]
SPEC_VERSION = 1
#: Among the systems, it stands for one cache as `analyze` models it.
NO_SYSTEM = "none"
_LISTS = ("traces", "policies", "sizes", "systems", "seeds")
_KEYS = ("version", "summary", *_LISTS, "options")
_PATH_OPTIONS = ("model", "catalog", "tokenizer")
_MOST_SEEDS = 10_000


class Listed(NamedTuple):
    items: list[Any]
    #: What their paths are relative to.
    folder: Path


@dataclass(frozen=True)
class Spec:
    traces: Listed
    policies: Listed
    systems: Listed
    sizes: list[str]
    #: None leaves each recipe its own seed, and policies seed 0.
    seeds: list[int] | None
    options: Table
    summary: str = ""


def read_spec(arguments: ShootoutOptions) -> Spec:
    """The inputs are traces, a spec file, or both."""
    inputs, options = arguments.traces, dict(arguments.part(CellOptions).given)
    given = {"policies": arguments.policy, "sizes": arguments.sizes, "systems": arguments.system}
    given["seeds"] = arguments.seeds
    if isinstance(inputs, Mapping):
        inputs = [{"name": name, "path": trace} for name, trace in inputs.items()]
    inputs = as_inputs(inputs)
    files = [Path(item) for item in inputs if _is_spec(item)]
    if len(files) > 1:
        raise MrcError(f"give one spec at a time, not {files[0]} and {files[1]}.")
    table, folder = (_read_file(files[0]), files[0].parent) if files else ({}, Path())
    given = given | {"traces": [item for item in inputs if not _is_spec(item)] or None} | _seed_as_list(options, given)

    def listed(key: str, default: Any = ()) -> Listed:
        value, base = (given[key], Path()) if given[key] is not None else (table.get(key, default), folder)
        is_one = isinstance(value, str | os.PathLike | Mapping) or not isinstance(value, Iterable)
        if not (items := [value] if is_one else list(value)):
            raise MrcError(f"{f'{files[0]}: ' if files else ''}the list of {key} is empty. Give at least one.")
        return Listed(items, base)

    policies, systems = listed("policies", DEFAULT_SHOOTOUT_POLICIES), listed("systems", NO_SYSTEM)
    sizes = [
        parse_size(size).text for item in listed("sizes", DEFAULT_SHOOTOUT_SIZES).items for size in as_list(str(item))
    ]
    return Spec(
        traces=listed("traces"),
        policies=policies._replace(items=expand_policies(policies.items)),
        systems=systems._replace(items=list(dict.fromkeys(_system_names(systems)))),
        sizes=list(dict.fromkeys(sizes)),
        seeds=_seeds(table.get("seeds") if given["seeds"] is None else given["seeds"]),
        options=with_paths_from(folder, table.get("options", {})) | options,
        summary=str(table.get("summary", "")),
    )


def with_paths_from(folder: Path, options: Table) -> Table:
    """A model is a name or a file, and a file is looked for beside the spec."""
    named = {key: folder / options[key] for key in _PATH_OPTIONS if isinstance(options.get(key), str)}
    return options | {key: str(path) for key, path in named.items() if key == "catalog" or path.exists()}


def is_toml(item: Any) -> bool:
    return is_path(item) and str(item).lower().endswith(".toml")


def _is_spec(item: Any) -> bool:
    return is_toml(item) and not is_url(item) and "workload" not in read_toml(item)


def _read_file(path: Path) -> Table:
    stored = read_toml(path)
    if not (version := str(stored.get("version", SPEC_VERSION))).isdecimal() or int(version) > SPEC_VERSION:
        raise MrcError(f"{path} is of version {version}, and this mrc reads up to {SPEC_VERSION}. Upgrade mrc.")
    table = with_known_keys(stored, _KEYS, str(path))
    options = table.get("options", {})
    if isinstance(options, dict) and (late := [key for key in _LISTS if key in options]):
        raise MrcError(f"{path}: {late[0]} stands under [options]. Move it above that line.")
    options = CellOptions.read_table(options, f"{path}, [options]")
    return table | _seed_as_list(options, table) | {"options": options}


def _seed_as_list(options: Table, lists: Table) -> Table:
    """Takes `seed` out of the options."""
    if (seed := options.pop("seed", None)) is not None and lists.get("seeds") is not None:
        raise MrcError("give seed or seeds, not both.")
    return {} if seed is None else {"seeds": [seed]}


def _system_names(systems: Listed) -> Iterable[str]:
    for item in systems.items:
        if not is_path(item):
            raise MrcError(f"a system is a name from `mrc list systems` or a TOML file, not {item!r}.")
        yield from [str(item)] if (systems.folder / item).is_file() else map(str, as_list(str(item)))


def _seeds(given: Any) -> list[int] | None:
    """A single number is how many, counted from 0."""
    if given is None:
        return None
    texts = [str(item) for item in as_list(given)]
    if not texts or not all(text.isdecimal() for text in texts):
        raise MrcError(f"seeds must be a count such as 5, or a list of whole numbers such as 1,2,3, not {given!r}.")
    seeds = list(dict.fromkeys(map(int, texts)))
    if isinstance(given, str | int) and len(texts) == 1:
        if not 1 <= seeds[0] <= _MOST_SEEDS:
            raise MrcError(
                f"a count of seeds must be from 1 to {_MOST_SEEDS:,}, not {given}. For one seed, use --seed."
            )
        return list(range(seeds[0]))
    return [SEED.read(seed, "--seed") for seed in seeds]
