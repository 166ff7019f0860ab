"""The tables of docs/recipes.md, from the structs that recipes are read into."""

from msgspec import inspect

from mrc.generators.arrivals import Arrivals
from mrc.generators.conversations import Conversations, Subagents
from mrc.generators.decode import Decode
from mrc.generators.dialogue import Dialogue
from mrc.generators.distribution import Distribution
from mrc.generators.documents import Documents
from mrc.generators.events import Event, ModelRollout, PromptUpdate, Rollout, Timestamp, Volatile
from mrc.generators.keys import LONGEST_S
from mrc.generators.moe import Moe
from mrc.generators.objects import Objects
from mrc.generators.recipe import Recipe
from mrc.generators.token_loop import ModelWorkload
from mrc.options.tables import Key, keys_of
from mrc.units import format_duration

#: By heading, the sections of a table, each with the label of the keys that it adds to those before.
TABLES = {
    "Top level": {Recipe: ""},
    "Arrivals": {Arrivals: ""},
    "Conversations": {Conversations: "", Subagents: "subagents.", Documents: "documents."},
    "Events": {
        Event: "",
        Rollout: "",
        PromptUpdate: "prompt-update: ",
        ModelRollout: "model-rollout: ",
        Volatile: "",
        Timestamp: "timestamp: ",
    },
    "Objects": {Objects: ""},
    "Experts and decode-time KV": {ModelWorkload: ""},
    "`moe`": {Moe: ""},
    "`decode`": {Decode: ""},
}
_TABULATED = {section for sections in TABLES.values() for section in sections}


def recipe_tables() -> str:
    """Markdown: a heading and a table for each group of keys."""
    parts = []
    for heading, sections in TABLES.items():
        lines = [f"## {heading}", "", "|Key |Default |Meaning|", "|-|-|-|"]
        for section, label in sections.items():
            base = section.__base__
            is_listed = base in _TABULATED or (base is Dialogue and section is not Conversations)
            for name, key in keys_of(section).items():
                if name not in ("name", "arrivals", "workload", "event") or (name == "workload" and section is Event):
                    lines += [] if is_listed and name in keys_of(base) else _rows(label, name, key)
        parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


def _rows(label: str, name: str, key: Key) -> list[str]:
    inner = key.sections.get(None)
    if inner in _TABULATED:
        return []
    meaning = key.meaning
    if inner is not None:
        meaning += ": " + ", ".join(map(_inline, keys_of(inner).items()))
    is_distribution = any(isinstance(t, inspect.CustomType) and issubclass(t.cls, Distribution) for t in key.types)
    name += "[]" * (key.is_list and inner is not None)
    kind, name = ("", label + name) if label.endswith(".") else (label, name)
    cells = f"{kind}`{name}`{'~' * is_distribution}", _default(key), meaning
    return ["|" + "".join(f"{cell} |" if cell else "|" for cell in cells[:-1]) + f"{cells[-1]}|"]


def _inline(named: tuple[str, Key]) -> str:
    name, key = named
    default = "" if key.field.required else _default(key)
    return f"`{name}{f'={default}' if default else ''}` ({key.meaning})"


def _default(key: Key) -> str:
    value = key.field.default
    if key.field.required:
        return "required"
    if value is None or key.sections:
        return ""
    if isinstance(value, str | bool):
        return str(value).lower()
    value = value.median if isinstance(value, Distribution) else value
    if key.field.name.endswith("_s") and value:
        return "never" if value == LONGEST_S else format_duration(value).replace(" ", "")
    return f"{value:,.10g}"


if __name__ == "__main__":
    print(recipe_tables(), end="")
