"""Finding and reading recipe documents: presets, files, and the presets that their workloads build on."""

import codecs
import copy
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mrc.errors import MrcError, unknown_name
from mrc.files import PathLike
from mrc.generators.keys import Document, Table, keys_of, text
from mrc.generators.recipe import WORKLOAD

_LARGEST_RECIPE_BYTES = 1 << 22
# How tomllib complains of a value that lacks its quotes.
_UNQUOTED = ("Expected newline", "Invalid value", "Unclosed inline table")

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
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_RECIPE_BYTES + 1)
    except OSError as error:
        raise MrcError(f"{path}: cannot read: {error.strerror}.") from error
    advice = "To imitate a trace, use --like."
    if len(content) > _LARGEST_RECIPE_BYTES:
        raise MrcError(f"{path}: too large to be a recipe. {advice}")
    try:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        written = content.decode("utf-16" if is_wide else "utf-8-sig")
        document = tomllib.loads(written.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise MrcError(f"{path}, line {line}: not UTF-8 text, so not a TOML recipe. {advice}") from error
    except (ValueError, RecursionError) as error:
        quoting = 'Text, durations and sizes go in quotes, as in "5m".' * str(error).startswith(_UNQUOTED)
        hint = quoting if path.suffix == ".toml" else advice
        raise MrcError(f"{path}: not a TOML recipe: {error}. {hint}".strip()) from error
    if not document:
        raise MrcError(f"{path}: the recipe is empty.")
    return document


def _filled(workload: Any, where: str) -> Any:
    if not isinstance(workload, dict):
        return workload
    if "preset" not in workload:
        return {"name": workload.get("kind", WORKLOAD.default)} | workload
    name = text(workload["preset"], f"{where}.preset")
    if name not in presets():
        raise MrcError(f"{where}.preset: {unknown_name('preset', name, presets())}")
    base = load_document(name)[0]["workload"][0]
    return _overlaid(base, {key: workload[key] for key in workload if key != "preset"}, WORKLOAD.section(base, where))


def _overlaid(base: Document, changes: Document, section: type) -> Document:
    """Tables merge key by key. A distribution is one value, and so is replaced whole."""
    merged = base | changes
    for name, item in keys_of(section).items():
        reader = item.metadata["read"]
        if isinstance(reader, Table) and name in base and isinstance(changes.get(name), dict):
            merged[name] = _overlaid(base[name], changes[name], reader.section)
    return merged
