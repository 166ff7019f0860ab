"""The options of `analyze` and `simulate`, read from their signatures so that a new one needs no line here."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec

from mrc.analysis.analyze import analyze
from mrc.api.simulate import simulate
from mrc.errors import MrcError, unknown_name
from mrc.ingest import ReadOptions

Options = dict[str, Any]
#: What a shootout sets for each cell, and what changes no figure in a row.
_NOT_PASSED_ON = {"trace", "policy", "sizes", "system", "seed", "html", "progress", "threads", "debug"}
_NOT_PASSED_ON |= {"tipping", "observed_hit_rate", "read_options", "routed_model"}


class _Parameter(NamedTuple):
    default: Any
    hint: Any


class Sorted(NamedTuple):
    """One trace's options by who takes them, without those at their default."""

    reading: Options
    single: Options
    fleet: Options


@cache
def _parameters(taker: Any) -> dict[str, _Parameter]:
    hints, listed = get_type_hints(taker), inspect.signature(taker).parameters
    return {name: _Parameter(item.default, hints[name]) for name, item in listed.items() if name not in _NOT_PASSED_ON}


def spelled(table: Any, known: Iterable[str], where: str) -> Options:
    """`table` with its keys as in `known`, where `Block-Size` may stand for `block_size`."""
    if not isinstance(table, Mapping):
        raise MrcError(f"{where} must be a table of keys and values.")
    names, read = list(known), {}
    for given, value in table.items():
        if (key := given.strip().lower().replace("-", "_")) not in names:
            raise MrcError(f"{where}: {unknown_name('key', given, names)}")
        if key in read:
            raise MrcError(f"{where}: {key} is given twice.")
        read[key] = value
    return read


def option_names() -> list[str]:
    return list(_parameters(analyze) | _parameters(simulate) | _parameters(ReadOptions))


def sort_options(options: Options, *, has_single: bool, has_fleet: bool) -> Sorted:
    """Refuses an option that no cell would heed."""
    found = Sorted({}, {}, {})
    for name, value in options.items():
        takers = [(ReadOptions, found.reading, True), (analyze, found.single, has_single)]
        takers.append((simulate, found.fleet, has_fleet))
        if name == "tier":
            # To `analyze` it is where the cache lies, and to `simulate` a list of NAME=SIZE.
            value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
            takers = [takers[1 if has_single and isinstance(value, str) and "=" not in value else 2]]
        heeding = [(taker, own) for taker, own, is_used in takers if is_used and name in _parameters(taker)]
        if not heeding:
            need = "without" if has_fleet else "with"
            raise MrcError(f"the option {name} is only for cells {need} a system, and this shootout has none.")
        for taker, own in heeding:
            default, hint = _parameters(taker)[name]
            if (typed := _typed(name, value, hint)) != default:
                own[name] = typed
    ReadOptions(**found.reading)
    return found


def taken_by(cls: Any, options: Options) -> Options:
    """The options that are fields of a dataclass."""
    return {field.name: options[field.name] for field in fields(cls) if field.name in options}


def _typed(name: str, value: Any, hint: Any) -> Any:
    kinds = set(get_args(hint) or [hint])
    if hasattr(value, "__fspath__"):
        return str(value)
    if kinds <= {int, float, bool, str, type(None)}:
        try:
            return msgspec.convert(value, hint, strict=False)
        except msgspec.ValidationError as error:
            raise MrcError(f"the option {name} cannot be {value!r}: {error}.") from error
    takes_several = "Iterable" in str(hint)
    if takes_several and isinstance(value, Mapping):
        return dict(value)
    if takes_several and isinstance(value, list | tuple):
        return tuple(map(str, value))
    if isinstance(value, str) or (float in kinds and isinstance(value, int | float)):
        return value
    raise MrcError(f"the option {name} takes text, not {value!r}.")
