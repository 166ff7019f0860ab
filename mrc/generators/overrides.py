"""Changes to a recipe that come from options."""

import copy
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np

from mrc.errors import MrcError, unknown_name
from mrc.generators.keys import Document
from mrc.generators.recipe import Recipe, Workload, parse_recipe
from mrc.generators.sources import load_document
from mrc.options.generating import FACTOR, RecipeOptions
from mrc.options.tables import keys_of

Settings = Mapping[str, Any] | Iterable[str]

_LENGTH_KEYS = ("duration", "requests")
# The keys of `arrivals` that say how it varies, as against how much there is and when it begins and ends.
_SHAPE_KEYS = ("cv", "on_off", "states", "daily", "profile", "crowds")


class Overrides(RecipeOptions):
    """The options of a recipe, with what they do to it."""

    @property
    def settings(self) -> dict[str, Any]:
        """Values by dotted key."""
        return _read_settings(self.set) | ({} if self.model is None else {"model": self.model})

    def applied_to(self, document: Document, origin: str) -> Document:
        """A changed copy of the document."""
        document = copy.deepcopy(document)
        lacks_length = not any(name in document for name in _LENGTH_KEYS)
        original = parse_recipe(document | {"requests": 1} if lacks_length else document, origin)
        if original.token_loop and (self.arrivals is not None or self.rate is not None):
            raise MrcError(f"{origin}: the trace has no times, so --rate and --arrivals do not apply.")
        if self.arrivals is not None:
            donor, donor_origin = load_document(self.arrivals)
            donor = Overrides(requests=1).applied_to(donor, donor_origin)
            if "arrivals" not in donor["workload"][0]:
                raise MrcError(f"--arrivals: {donor_origin} has none.")
            _take_arrival_shape(document, donor)
        for name in self.settings:
            _check_name(name.partition(".")[0], original)
        options = {"seed": self.seed, "requests": self.requests, "duration": self.duration}
        for name, value in [*self.settings.items(), *(pair for pair in options.items() if pair[1] is not None)]:
            _set_key(document, name, value)
        recipe = parse_recipe(document, origin)
        users = self.users
        if self.rate is not None:
            if not recipe.rows_per_s:
                raise MrcError(f"{origin}: --rate needs a workload that does not end. Use --users.")
            users = self.rate / recipe.rows_per_s
        for name, factor in (("users", users), ("context", self.context)):
            if factor is not None:
                _set_key(document, f"scale.{name}", getattr(recipe.scale, name) * FACTOR.read(factor, f"--{name}"))
        return document


def _read_settings(settings: Settings) -> dict[str, Any]:
    """Values by dotted key, from a mapping or from `KEY=VALUE` texts. A value that is not TOML is taken as text."""
    if isinstance(settings, Mapping):
        return dict(settings)
    values = {}
    for setting in [settings] if isinstance(settings, str) else settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not (name and equals):
            raise MrcError(f"--set {setting!r} is not KEY=VALUE, such as arrivals.rate=2.")
        try:
            values[name] = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError as error:
            if value.startswith(("{", "[")):
                raise MrcError(f"--set {name}: {value} is not a TOML value: {error}.") from error
            values[name] = value
    return values


def _check_name(name: str, recipe: Recipe) -> None:
    """The checker sees a key only in the table where it was set, and would suggest none from elsewhere."""
    known = [*keys_of(Recipe), *keys_of(type(recipe.workloads[0])), *(each.name for each in recipe.workloads)]
    if name not in (*known, "kind", "preset") and not any(name in keys_of(kind) for kind in get_args(Workload)):
        raise MrcError(f"--set: {unknown_name('key', name, known)}")


def _set_key(document: Document, dotted: str, value: Any) -> None:
    """Set a key of the recipe, of the workload that `dotted` starts with, or else of every workload."""
    names = dotted.split(".")
    if names[0] in ("workload", "preset") or names[-1] == "preset":
        raise MrcError(f"--set {dotted}: give a workload's key as KEY, or as NAME.KEY for the workload of that name.")
    value = value.item() if isinstance(value, np.generic) else value
    named = [table for table in document["workload"] if table.get("name") == names[0] and len(names) > 1]
    if names[0] in keys_of(Recipe) and not named:
        tables = [document]
        if dotted in _LENGTH_KEYS:
            document.pop(_LENGTH_KEYS[dotted == "duration"], None)
    else:
        tables, names = (named, names[1:]) if named else (document["workload"], names)
    for table in tables:
        for name in names[:-1]:
            # Copied, since tables that were set together are one object.
            inner = table.get(name, {})
            if not isinstance(inner, dict):
                raise MrcError(f"--set {dotted}: {name} is not a table here. Set {name} as a whole.")
            table[name] = table = dict(inner)
        table[names[-1]] = value


def _take_arrival_shape(document: Document, donor: Document) -> None:
    """Make every workload's rate vary as that of the donor's first workload does."""
    shape = {name: value for name, value in donor["workload"][0]["arrivals"].items() if name in _SHAPE_KEYS}
    for table in document["workload"]:
        table["arrivals"] = {
            name: value for name, value in table["arrivals"].items() if name not in _SHAPE_KEYS
        } | shape
