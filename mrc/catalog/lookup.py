"""Finding entries by name."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mrc.catalog.entry import Entry
from mrc.catalog.hardware import Gpu, Tier
from mrc.catalog.huggingface import read_config
from mrc.catalog.model import Model
from mrc.errors import MrcError, unknown_name
from mrc.files import PathLike, read_toml

Found = TypeVar("Found", bound=Entry)


class Catalog:
    """The built-in entries. Tables in the TOML file `overrides` change single keys of them, or add new ones."""

    def __init__(self, overrides: PathLike | None = None) -> None:
        own = read_toml(overrides) if overrides else {}
        self.models = _section("models", Model, own.pop("models", {}), overrides)
        self.gpus = _section("gpus", Gpu, own.pop("gpus", {}), overrides)
        self.tiers = _section("tiers", Tier, own.pop("tiers", {}), overrides)
        for name in own:
            raise MrcError(f"{overrides}: {unknown_name('table', name, ['models', 'gpus', 'tiers'])}")

    def model(self, name: PathLike) -> Model:
        """By name, by Hugging Face name such as meta-llama/Llama-3.1-8B-Instruct, or from a config.json."""
        path = Path(name)
        if path.suffix == ".json" or (path / "config.json").is_file():
            return read_config(path / "config.json" if path.is_dir() else path)
        plain = re.sub(r"^meta-|(-(instruct|chat|it|hf|v0\.1|\d{4}))+$", "", path.name.lower())
        return self.models.get(plain) or _find("model", str(name), self.models, " Or give the path of a config.json.")

    def gpu(self, name: str) -> Gpu:
        return _find("GPU", name, self.gpus)

    def tier(self, name: str) -> Tier:
        return _find("tier", name, self.tiers)


def _find(what: str, name: str, entries: dict[str, Found], hint: str = "") -> Found:
    if name.lower() not in entries:
        raise MrcError(f"{unknown_name(what, name, entries)}{hint}")
    return entries[name.lower()]


def _section(section: str, kind: type[Found], own: Any, origin: PathLike | None) -> dict[str, Found]:
    tables = tomllib.loads(files("mrc.catalog").joinpath(f"{section}.toml").read_text("utf-8"))[section]
    if not isinstance(own, dict) or not all(isinstance(table, dict) for table in own.values()):
        raise MrcError(f"{origin}: write each entry as a table, [{section}.NAME].")
    for name, changes in own.items():
        before = tables.get(name.lower(), {})
        credit = f"{', '.join(changes)}: {Path(origin or '').name}" + (f"; else {before['source']}" if before else "")
        tables[name.lower()] = before | {"source": credit} | changes
    entries = {}
    for name, table in tables.items():
        try:
            entries[name] = msgspec.convert(table | {"name": name}, kind)
        except msgspec.ValidationError as error:
            raise MrcError(f"{origin}, [{section}.{name}]: {error}.") from error
    return entries
