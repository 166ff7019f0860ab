"""Finding and reading recipe documents: presets, files, and the presets that their workloads build on."""

import copy
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mrc.errors import MrcError, unknown_name
from mrc.files import PathLike, read_toml
from mrc.generators.keys import Document
from mrc.generators.recipe import DEFAULT_KIND, Recipe
from mrc.options.tables import keys_of

_LARGEST_RECIPE_BYTES = 1 << 22

RecipeSource = PathLike | Mapping[str, Any]


def presets() -> dict[str, Path]:
    """The recipes in traces/, which the wheel carries as mrc/generators/presets."""
    package = Path(__file__).parent
    folder = package / "presets" if (package / "presets").is_dir() else package.parent.parent / "traces"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def recipe_file(source: PathLike) -> Path:
    path = Path(source)
    if isinstance(source, str) and source in presets():
        return presets()[source]
    if not path.exists() and not path.suffix and len(path.parts) <= 1:
        raise MrcError(f"{unknown_name('preset', str(source), presets())} Or give the path of a TOML recipe.")
    return path


def load_document(source: RecipeSource) -> tuple[Document, str]:
    """The document of a preset, a file or a mapping, with every `preset` filled in, and what messages call it."""
    if isinstance(source, Mapping):
        document, origin = copy.deepcopy(dict(source)), "recipe"
    else:
        document, origin = _read_toml(recipe_file(source)), str(source)
    if isinstance(workloads := document.get("workload"), list):
        try:
            document["workload"] = [_filled(table, f"workload[{n}]") for n, table in enumerate(workloads, 1)]
        except MrcError as error:
            raise MrcError(f"{origin}: {error}") from error
    return document, origin


def _read_toml(path: Path) -> Document:
    advice = "To fit a recipe to a trace, use --like."
    if path.is_file() and path.stat().st_size > _LARGEST_RECIPE_BYTES:
        raise MrcError(f"{path}: too large to be a recipe. {advice}")
    try:
        document = read_toml(path)
    except MrcError as error:
        quoting = 'Text, durations and sizes go in quotes, as in "5m".'
        hint = quoting * isinstance(error.__cause__, tomllib.TOMLDecodeError) if path.suffix == ".toml" else advice
        raise MrcError(f"{error} {hint}".strip()) from error
    except (ValueError, RecursionError) as error:
        raise MrcError(f"{path}: not valid TOML: {error}.") from error
    if not document:
        raise MrcError(f"{path}: the recipe is empty.")
    return document


def _filled(workload: Any, where: str) -> Any:
    if not isinstance(workload, dict):
        return workload
    if "preset" not in workload:
        if misspelt := get_close_matches("preset", map(str, workload), n=1, cutoff=0.8):
            raise MrcError(f"{where}: {unknown_name('key', misspelt[0], ['preset'])}")
        return {"name": workload.get("kind", DEFAULT_KIND)} | workload
    name = str(workload["preset"])
    if name not in presets():
        raise MrcError(f"{where}.preset: {unknown_name('preset', name, presets())}")
    base = load_document(name)[0]["workload"][0]
    section = keys_of(Recipe)["workload"].sections[base.get("kind", DEFAULT_KIND)]
    return _overlaid(base, {key: workload[key] for key in workload if key != "preset"}, section)


def _overlaid(base: Document, changes: Document, section: type) -> Document:
    """Tables merge key by key. A distribution is one value, and so is replaced whole."""
    merged = base | changes
    for name, key in keys_of(section).items():
        if key.sections and isinstance(base.get(name), dict) and isinstance(changes.get(name), dict):
            merged[name] = _overlaid(base[name], changes[name], key.sections[None])
    return merged
