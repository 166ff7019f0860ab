"""The spec's lists, looked up and checked: traces, policies and systems, each with the name that rows give it."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mrc.batch.options import TraceOptions, sort_options
from mrc.batch.spec import NO_SYSTEM, Listed, Spec, Table, is_toml, with_paths_from
from mrc.batch.storage import StoragePath, is_url, without_secrets
from mrc.batch.traces import Generated, Source, source_of
from mrc.batch.user_files import with_policy_files
from mrc.catalog import Catalog
from mrc.catalog.systems import presets as system_presets
from mrc.errors import MrcError
from mrc.generators.keys import Document
from mrc.generators.overrides import Overrides
from mrc.generators.recipe import parse_recipe
from mrc.generators.sources import load_document, presets
from mrc.ingest.paths import STDIN, as_inputs, is_path
from mrc.options.commands import CellOptions
from mrc.options.generating import RecipeScaleOptions
from mrc.options.tables import with_known_keys
from mrc.policies.spec import OPT, PolicySpec
from mrc.replay.preparation import read_options

LRU = "lru"


class TraceEntrant(NamedTuple):
    name: str
    #: By seed. Only a recipe's differ.
    sources: dict[int, Source]
    options: TraceOptions


class PolicyEntrant(NamedTuple):
    name: str
    #: Its text names the user's files as this process finds them.
    choice: PolicySpec
    #: False for a baseline that is run only to measure the others against.
    is_asked: bool = True

    @property
    def parameters(self) -> str:
        """As JSON. Those of a part carry its name."""
        layers = list(enumerate(self.choice.layers))
        named = {
            f"{Path(own.name).stem}." * bool(at) + key: own.parameters[key]
            for at, own in layers
            for key in own.parameters
        }
        return json.dumps(named, default=str)


class SystemEntrant(NamedTuple):
    #: Both are None for one cache.
    name: str | None
    given: str | None


def enter_policies(listed: Listed) -> list[PolicyEntrant]:
    """With the baselines that `analyze` adds: LRU, and `opt` if there is any other."""
    found = {}
    for text in listed.items:
        choice = PolicySpec.parse(with_policy_files(text, lambda name: str(listed.folder / name)))
        name = text if choice.layers else OPT
        found[name] = PolicyEntrant(name, choice)
    if not any(own.choice.is_plain_lru for own in found.values()):
        found[LRU] = PolicyEntrant(LRU, PolicySpec.parse(LRU), is_asked=False)
    if OPT not in found and len(found) > 1:
        found[OPT] = PolicyEntrant(OPT, PolicySpec.parse(OPT), is_asked=False)
    return list(found.values())


def enter_systems(listed: Listed) -> list[SystemEntrant]:
    names = _told_apart([Path(text).stem for text in listed.items], listed.items, "system")
    return [
        SystemEntrant(None, None)
        if text.lower() == NO_SYSTEM
        else SystemEntrant(name, _system_given(text, listed.folder))
        for name, text in zip(names, listed.items, strict=True)
    ]


def _system_given(text: str, folder: Path) -> str:
    is_file = text.lower() not in system_presets() and (Path(text).suffix or (folder / text).exists())
    return str(folder / text) if is_file else text


def enter_traces(spec: Spec, systems: list[SystemEntrant]) -> list[TraceEntrant]:
    kinds = {"has_single": any(not own.given for own in systems), "has_fleet": any(own.given for own in systems)}
    tables = [_as_table(item, at, spec.traces.folder) for at, item in enumerate(spec.traces.items, 1)]
    if (unused := set(RecipeScaleOptions.declared) & set(spec.options)) and not any(
        "recipe" in table for table in tables
    ):
        raise MrcError(f"the option {min(unused)} changes a recipe, and no trace here is one.")
    short_names, long_names = ([table.pop(key) for table in tables] for key in ("name", "long_name"))
    found = []
    for name, table in zip(_told_apart(short_names, long_names, "trace"), tables, strict=True):
        inputs, recipe = table.pop("path", None), table.pop("recipe", None)
        if recipe is None and (unused := set(RecipeScaleOptions.declared) & set(table)):
            raise MrcError(f"{name}: {min(unused)} changes a recipe, and this trace is none.")
        rate = None if recipe is None else table.pop("rate", None)
        options = CellOptions(**spec.options | with_paths_from(spec.traces.folder, table))
        # --rate stands in for missing times, which a recipe never has.
        own = sort_options(options if recipe is None else options.changed(rate=None), **kinds)
        reading = read_options(options, Catalog(options.catalog), options.model)
        sources: dict[int, Source]
        if recipe is None:
            sources = dict.fromkeys(spec.seeds or [0], source_of(inputs, reading))
        else:
            recipes = _recipes(recipe, options.part(Overrides).changed(rate=rate), spec.seeds)
            sources = {seed: Generated(document, reading) for seed, document in recipes.items()}
        found.append(TraceEntrant(name, sources, own))
    return found


def _as_table(item: Any, number: int, folder: Path) -> Table:
    """With a `recipe` or a list under `path`, and both a short and a long name."""
    where, known = (
        f"trace {number}",
        ["name", "path", "recipe", *(key for key in CellOptions.table_keys() if key != "seed")],
    )
    table = with_known_keys(item, known, where) if isinstance(item, Mapping) else {"path": item}
    if ("path" in table) == ("recipe" in table):
        raise MrcError(f"{where} needs exactly one of path and recipe.")
    given = [table["recipe"]] if "recipe" in table else as_inputs(table.pop("path"))
    if not given or (isinstance(given[0], str) and not given[0]) or not is_path(table.get("recipe", "")):
        raise MrcError(f"{where} names no file, URL, preset or recipe.")
    long_name = without_secrets(str(given[0])) if is_path(given[0]) else f"table {number}"
    name = PurePosixPath(long_name).name or long_name
    inputs = [_located(part, folder) for part in given]
    is_preset = long_name in presets() and ("recipe" in table or not Path(inputs[0]).exists())
    if "recipe" in table or (len(inputs) == 1 and (is_preset or is_toml(long_name))):
        name = PurePosixPath(name).stem
        table["recipe"] = long_name if is_preset else inputs[0]
    else:
        table["path"] = inputs
    if "name" in table:
        name = long_name = str(table["name"])
    return table | {"name": name, "long_name": long_name}


def _located(item: Any, folder: Path) -> Any:
    return str(folder / Path(item).expanduser()) if is_path(item) and item != STDIN and not is_url(item) else item


def _recipes(recipe: str, changes: Overrides, seeds: list[int] | None) -> dict[int, Document]:
    if is_url(recipe):
        with tempfile.TemporaryDirectory(prefix="mrc-") as folder:
            Path(folder, "recipe.toml").write_bytes(StoragePath.at(recipe).read())
            document, origin = load_document(Path(folder, "recipe.toml"))[0], without_secrets(recipe)
    else:
        document, origin = load_document(recipe)
    recipes = {}
    for seed in seeds or [None]:  # type: ignore[list-item]
        recipes[seed or 0] = changes.changed(seed=seed).applied_to(document, origin)
        parse_recipe(recipes[seed or 0], origin)
    return recipes


def _told_apart(short_names: list[str], long_names: list[str], what: str) -> list[str]:
    uses = Counter(short_names)
    names = [short if uses[short] == 1 else long for short, long in zip(short_names, long_names, strict=True)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise MrcError(f"the {what} {repeated[0]!r} is listed twice. Drop one, or give it another name.")
    # A file name may hold bytes that are no text, which Parquet would refuse.
    return [name.encode(errors="backslashreplace").decode() for name in names]
