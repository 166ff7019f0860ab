"""A spec's traces, policies and systems, looked up and checked, each under the name that rows give it."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from mrc.batch.grids import expand_policies
from mrc.batch.spec import Spec, is_toml, with_paths_from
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
from mrc.ingest.paths import STDIN, Input, as_inputs, is_path, with_labels
from mrc.options.commands import CellOptions
from mrc.options.generating import RecipeScaleOptions
from mrc.options.policies import with_class_names
from mrc.options.tables import with_known_keys
from mrc.policies.spec import OPT, PolicySpec, by_name
from mrc.replay.preparation import read_options
from mrc.units import as_list

Entry = TypeVar("Entry")
#: Among the systems, it stands for one cache as `analyze` models it.
_NO_SYSTEM = "none"
_TRACE_KEYS = ["name", "path", "recipe", *(key for key in CellOptions.table_keys() if key != "seed")]


class TraceInput(NamedTuple):
    #: By seed. Only a recipe's differ.
    sources: dict[int, Source]
    options: CellOptions


def find_policies(spec: Spec) -> dict[str, PolicySpec]:
    """Each is `written` with the user's files as this process finds them."""
    found = []
    for label, text in expand_policies(spec.options.policies):
        policy = PolicySpec.parse(with_policy_files(text, lambda name: str(spec.folders["policy"] / name)))
        found.append((label or (with_class_names(text) if policy.layers else OPT), policy.labelled(label)))
    return by_name(found)


def find_systems(spec: Spec) -> dict[str | None, str | None]:
    """The preset or path of each. One cache has neither that nor a name."""
    folder, texts = spec.folders["system"], []
    for item in spec.options.systems:
        if not is_path(item):
            raise MrcError(f"a system is a name from `mrc list systems` or a TOML file, not {item!r}.")
        texts += [str(item)] if (folder / item).is_file() else list(map(str, as_list(str(item))))
    systems: dict[str | None, str | None] = {}
    for name, text in _by_name([(Path(text).stem, text, text) for text in dict.fromkeys(texts)], "system").items():
        is_file = text.lower() not in system_presets() and (Path(text).suffix or (folder / text).exists())
        systems |= {None: None} if text.lower() == _NO_SYSTEM else {name: str(folder / text) if is_file else text}
    return systems


def find_traces(spec: Spec) -> dict[str, TraceInput]:
    folder, shared = spec.folders["traces"], spec.options.part(CellOptions).changed(seed=None)
    # Without a seed, each recipe keeps its own, and policies have seed 0.
    seeds = spec.options.seeds or [spec.options.seed if "seed" in spec.options.given else None]
    tables = _by_name([_as_table(*item, folder) for item in enumerate(as_inputs(spec.options.traces), 1)], "trace")
    if (unused := shared.part(RecipeScaleOptions).given) and not any("recipe" in table for table in tables.values()):
        raise MrcError(f"the option {min(unused)} changes a recipe, and no trace here is one.")
    traces = {}
    for name, table in tables.items():
        inputs, recipe = table.pop("path", None), table.pop("recipe", None)
        if recipe is None and (keys := RecipeScaleOptions.declared.keys() & table):
            raise MrcError(f"{name}: {min(keys)} changes a recipe, and this trace is none.")
        options = shared.changed(**with_paths_from(folder, table))
        reading = read_options(options, Catalog(options.catalog), options.model)
        if recipe is None:
            traces[name] = TraceInput(dict.fromkeys((seed or 0 for seed in seeds), source_of(inputs, reading)), options)
        else:
            recipes = _recipes(recipe, options.part(Overrides).changed(rate=table.get("rate")), seeds)
            # Elsewhere, --rate stands in for missing times, which a recipe never has.
            options = options.changed(rate=None)
            traces[name] = TraceInput({seed: Generated(recipes[seed], reading) for seed in recipes}, options)
    return traces


def _as_table(number: int, item: Any, folder: Path) -> tuple[str, str, dict[str, Any]]:
    """A short name, a long one, and the trace's options with a `recipe` or a list under `path`."""
    where = f"trace {number}"
    table = with_known_keys(item, _TRACE_KEYS, where) if isinstance(item, Mapping) else {"path": item}
    if ("path" in table) == ("recipe" in table):
        raise MrcError(f"{where} needs exactly one of path and recipe.")
    given = [Input(table["recipe"])] if "recipe" in table else with_labels(table.pop("path"), folder)
    parts, labels = [part.item for part in given], [part.label for part in given]
    if not parts or (isinstance(parts[0], str) and not parts[0]) or not is_path(table.get("recipe", "")):
        raise MrcError(f"{where} names no file, URL, preset or recipe.")
    long_name = without_secrets(str(parts[0])) if is_path(parts[0]) else f"table {number}"
    name = PurePosixPath(long_name).name or long_name
    inputs = [_located(part, folder) for part in parts]
    is_preset = long_name in presets() and ("recipe" in table or not Path(inputs[0]).exists())
    if "recipe" in table or (labels == [None] and (is_preset or is_toml(long_name))):
        name, table["recipe"] = PurePosixPath(name).stem, long_name if is_preset else inputs[0]
    else:
        table["path"] = list(map(Input, inputs, labels))
    if "name" in table:
        name = long_name = str(table.pop("name"))
    return name, long_name, table


def _located(item: Any, folder: Path) -> Any:
    return str(folder / Path(item).expanduser()) if is_path(item) and item != STDIN and not is_url(item) else item


def _recipes(recipe: str, changes: Overrides, seeds: Iterable[int | None]) -> dict[int, Document]:
    if is_url(recipe):
        with tempfile.TemporaryDirectory(prefix="mrc-") as folder:
            Path(folder, "recipe.toml").write_bytes(StoragePath.at(recipe).read())
            document, origin = load_document(Path(folder, "recipe.toml"))[0], without_secrets(recipe)
    else:
        document, origin = load_document(recipe)
    recipes = {}
    for seed in seeds:
        recipes[seed or 0] = changes.changed(seed=seed).applied_to(document, origin)
        parse_recipe(recipes[seed or 0], origin)
    return recipes


def _by_name(entries: list[tuple[str, str, Entry]], what: str) -> dict[str, Entry]:
    """Each goes by its short name, or by its long one where the short is not unique."""
    uses, named = Counter(short for short, _, _ in entries), {}
    for short, long, entry in entries:
        # A file name may hold bytes that are no text, which Parquet would refuse.
        if (name := (short if uses[short] == 1 else long).encode(errors="backslashreplace").decode()) in named:
            raise MrcError(f"the {what} {name!r} is listed twice. Drop one, or give it another name.")
        named[name] = entry
    return named
