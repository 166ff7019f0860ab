"""Writing a recipe as TOML that a person can edit, with each key's meaning beside it."""

from typing import Any

import tomlkit

from mrc.generators.keys import Document, ListOf, OneOf, Table, keys_of
from mrc.generators.recipe import RECIPE_VERSION, Recipe


def recipe_toml(document: Document) -> str:
    """The text of a valid document."""
    written = tomlkit.document()
    _fill(written, {"version": RECIPE_VERSION} | document, Recipe)
    return tomlkit.dumps(written)


def _fill(written: Any, table: Document, section: type) -> None:
    known = keys_of(section)
    sections = {}
    if "kind" in table:
        written.add("kind", table["kind"])
    for name in (name for name in known if name in table):
        reader, value = known[name].metadata["read"], table[name]
        if isinstance(reader, ListOf) and isinstance(reader.item, OneOf) and value:
            sections[name] = tomlkit.aot()
            for item in value:
                sections[name].append(_section(item, reader.item.section(item, name)))
        elif isinstance(reader, Table) and (section is Recipe or len(keys_of(reader.section)) > 4):
            sections[name] = _section(value, reader.section)
        else:
            item = _inline(value)
            item.comment(known[name].metadata["note"])
            item.trivia.comment_ws = "  "
            written.add(name, item)
    for name, item in sections.items():
        written.add(name, item)


def _section(table: Document, section: type) -> Any:
    written = tomlkit.table()
    _fill(written, table, section)
    return written


def _inline(value: Any) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(item) for name, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(_inline(item) for item in value)
        return array
    return tomlkit.item(value)
