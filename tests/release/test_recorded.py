"""Today's code against what record.py saw of each release. Anything may be added; nothing recorded may go."""

import inspect
import json
import pkgutil
from functools import cache

import pyarrow.parquet as pq
import pytest

import mrc
from tests.release import surface
from tests.release.correct import read_corrections

CORRECTIONS = read_corrections()
every_release = pytest.mark.parametrize("release", surface.releases(), ids=lambda release: release.name)


@cache
def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def each(name, *, having=None):
    """Parametrize `release` and `key` over the keys of a recorded file."""
    cases = [
        pytest.param(release, key, id=f"{release.name}-{key}")
        for release in surface.releases()
        for key, value in recorded(release, name).items()
        if having is None or value.get(having)
    ]
    return pytest.mark.parametrize(("release", "key"), cases)


def figures_of(release, key):
    """As recorded, but for those that have been corrected since."""
    return recorded(release, "runs")[key]["figures"] | CORRECTIONS.get(release.name, {}).get(key, {})


def changed_figures(figures, document):
    found = surface.values_at(document, figures)
    return {path: (values, found[path]) for path, values in figures.items() if not surface.agree(values, found[path])}


def check_name(path, parameters):
    parent_path, _, name = path.rpartition(".")
    parent = pkgutil.resolve_name(parent_path)
    assert name in (surface.members_of(parent) if inspect.isclass(parent) else parent.__all__), "it is gone"
    found = getattr(parent, name, None) if inspect.isclass(parent) else getattr(parent, name)
    if parameters is None:
        assert not inspect.isroutine(found), "it has become a function"
        return
    if inspect.ismodule(found):
        # In 0.1.0 the packages mrc.cost and mrc.synth stand in for their functions.
        found = parent.__getattr__(name)
    signature = inspect.signature(found)
    instance = [None] * ("self" in signature.parameters)
    names = [parameter.removesuffix("=") for parameter in parameters]
    positional = names[: names.index("*")] if "*" in names else names
    assert list(signature.parameters)[len(instance) :][: len(positional)] == positional
    signature.bind(*instance, *positional, **dict.fromkeys(names[len(positional) + 1 :]))
    required = [name for name in parameters if name.isidentifier()]
    signature.bind(*instance, **dict.fromkeys(required))


@every_release
def test_public_names_keep_their_import_paths_and_parameters(release):
    broken = {}
    for path, parameters in recorded(release, "names").items():
        try:
            check_name(path, parameters)
        except (AssertionError, AttributeError, ImportError, TypeError) as error:
            broken[path] = str(error)
    assert broken == {}


@each("flags")
def test_a_command_keeps_its_flags(release, key):
    flags = surface.flags_of(surface.click_command(key))
    lost = {flag: set(traits) - set(flags.get(flag, ())) for flag, traits in recorded(release, "flags")[key].items()}
    assert {flag: traits for flag, traits in lost.items() if traits or flag not in flags} == {}


@each("catalog")
def test_a_list_keeps_its_names_and_their_parameters(release, key):
    found = {row["name"]: set(row.get("parameters", ())) for row in mrc.list_names(key)}
    released = recorded(release, "catalog")[key]
    assert [name for name in released if name not in found or set(released[name]) - found[name]] == []


@each("runs")
def test_a_command_line_keeps_its_status_fields_and_figures(release, key, files):
    words, run = surface.command_lines(release)[key], recorded(release, "runs")[key]
    status, document = surface.run_command(words)
    # A verdict that has been corrected decides the status.
    verdict = CORRECTIONS.get(release.name, {}).get(key, {}).get("passed")
    assert status == (run["status"] if verdict is None else int(verdict == [False]))
    if "figures" not in run:
        assert document is None
        return
    assert changed_figures(figures_of(release, key), document) == {}

    found, changed = surface.fields_of(document), {}
    if "warnings" in found:
        # A warning may cease to apply.
        found.setdefault("warnings[]", {"string"})
    for group in (group for cases, group in recorded(release, "fields").items() if key in cases.split()):
        for parent, fields in group.items():
            for name, _, kinds in (field.rpartition(":") for field in fields):
                # A value that the release did not know may be known now, but a known one must stay so.
                released, now = set(kinds.split("|")), found.get(parent + name, set())
                if CORRECTIONS.get(release.name, {}).get(key, {}).get(parent + name) == [None]:
                    released = {"null"}
                if not now or (released != {"null"} and not released - {"null"} <= now <= released):
                    changed[parent + name] = (released, now)
    assert changed == {}


@each("runs", having="calls")
def test_keywords_take_the_types_that_they_took(release, key, files):
    run = recorded(release, "runs")[key]
    for call in run["calls"]:
        assert changed_figures(figures_of(release, key), surface.run_call(call)) == {}, call


@every_release
@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("analyze", ["'chat.parquet'"]),
        ("simulate", ["'chat.parquet'"]),
        ("plan", ["'chat.parquet'", "vary='nodes'", "nodes=1"]),
        ("diagnose", ["'chat.parquet'"]),
        ("cost", []),
        ("convert", ["'chat.parquet'", "'out/t.parquet'"]),
        ("synth", ["'keys.recipe.toml'", "'out/t.parquet'"]),
    ],
)
def test_a_keyword_at_its_released_default_changes_nothing(release, command, arguments, files):
    given = {argument.partition("=")[0] for argument in arguments}
    defaults = [
        f"{name}={value}" for name, value in recorded(release, "keywords")[command].items() if name not in given
    ]
    plain, spelt_out = (surface.run_call(f"mrc.{command}({', '.join(arguments + more)})") for more in ([], defaults))
    assert surface.scalars(spelt_out) == surface.scalars(plain)


@pytest.mark.parametrize(
    "recipe",
    [recipe for release in surface.releases() for recipe in sorted(release.glob("files/*.recipe.toml"))],
    ids=lambda recipe: f"{recipe.parent.parent.name}-{recipe.name}",
)
def test_a_recipe_generates_the_same_rows(recipe):
    released = pq.read_table(str(recipe).replace(".recipe.toml", ".parquet"))
    table = mrc.synth(recipe).table
    assert [
        name for name in released.column_names if not surface.agree(released[name].to_pylist(), table[name].to_pylist())
    ] == []
