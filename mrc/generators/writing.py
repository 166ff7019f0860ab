"""Writing a recipe as TOML that a person can edit, with each key's meaning beside it."""

from typing import Any

import tomlkit

from mrc.generators.keys import Document
from mrc.generators.recipe import DEFAULT_KIND, RECIPE_VERSION, Recipe
from mrc.options.tables import Key, keys_of


def recipe_toml(document: Document) -> str:
    """The text of a valid document."""
    return tomlkit.dumps(_filled(tomlkit.document(), {"version": RECIPE_VERSION} | document, Recipe))


def _filled(written: Any, table: Document, section: type) -> Any:
    keys, subtables = keys_of(section), {}
    if "kind" in table:
        written.add("kind", table["kind"])
    for name in sorted((name for name in keys if table.get(name) is not None), key=lambda name: name != "name"):
        value, sections = table[name], keys[name].sections
        if len(sections) > 1 and value:
            subtables[name] = tomlkit.aot()
            for item in value:
                subtables[name].append(_filled(tomlkit.table(), item, sections[item.get("kind", DEFAULT_KIND)]))
        elif None in sections and (section is Recipe or len(keys_of(sections[None])) > 4):
            subtables[name] = _filled(tomlkit.table(), value, sections[None])
        else:
            written.add(name, _inline(value).comment(_meaning(keys[name])))
            written.item(name).trivia.comment_ws = "  "
    for name, subtable in subtables.items():
        written.add(name, subtable)
    return written


def _meaning(key: Key) -> str:
    """That of an inline table goes on with those of its keys."""
    inner = keys_of(key.sections[None]) if None in key.sections else {}
    return ". ".join([key.meaning, *(f"{name}: {each.meaning}" for name, each in inner.items())])


def _inline(value: Any) -> Any:
    if isinstance(value, dict):
        (table := tomlkit.inline_table()).update({name: _inline(item) for name, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        (array := tomlkit.array()).extend(map(_inline, value))
        return array
    return tomlkit.item(value)
