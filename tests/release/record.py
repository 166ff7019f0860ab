"""Pin a release: `python -m tests.release.record`, in a checkout of it.

First make a folder here named after the version, with `commands.toml` and the `files/` that they read; a copy of the
last release's, with its new options added, will do. This writes the rest. Never record a folder again with later code.
"""

import contextlib
import importlib
import inspect
import json
import shutil
import tempfile
import textwrap
from pathlib import Path

import click

import mrc
from mrc.cli import main
from mrc.ingest import ReadOptions
from tests.release import surface

MODULES = ("mrc", "mrc.catalog", "mrc.ingest", "mrc.jit", "mrc.policies", "mrc.trace")
LISTS = ("policies", "parts", "formats", "models", "gpus", "tiers", "systems", "routers")
FUNCTIONS = {"check-policy": "check_policy", "list": "list_names"}
#: Policies are given these and do not make them, so only what the manual shows is public.
DOCUMENTED = {
    "Cache": """capacity used holds is_pinned size depth parent cost identity now_s now_us conversation row_class row
        step step_length step_key hit_length is_prefetching""",
    "Setup": "workload key_count class_names queue queues heap per_key column capacity share block_tokens seed",
    "Queue": "push remove renew oldest newest newer older victim pop expect",
    "Queues": "push home total remove victim pop spill trim expect",
    "Heap": "put score holds remove victim pop expect",
}
#: Too slow to repeat for each type of value. Tests of their own call them.
NOT_CALLED = {"shootout", "check-policy"}
_WIDTH = 120


def function_of(command):
    function = getattr(mrc, name := FUNCTIONS.get(command, command))
    # Once a package of the same name is imported, it stands in for the function.
    return mrc.__getattr__(name) if inspect.ismodule(function) else function


def parameters(function):
    """Their names, with `=` after those that have a default, and `*` before those that cannot be given by position."""
    names = []
    for item in inspect.signature(function).parameters.values():
        if item.kind is item.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD) and item.name != "self":
            names.append(item.name + "=" * (item.default is not item.empty))
    return names


def record_names():
    """Each public name, with its parameters if it is called."""
    names = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if module is mrc and callable(value) and not inspect.isclass(value):
                # The keywords of a command are held by calling it.
                listed = parameters(function_of(name))
                names[path] = listed[: listed.index("*")] if "*" in listed else listed
            elif inspect.isclass(value) and not issubclass(value, Exception):
                names[path] = None if name in DOCUMENTED else parameters(value)
                members = DOCUMENTED[name].split() if name in DOCUMENTED else sorted(surface.members_of(value))
                for member in members:
                    found = getattr(value, member, None)
                    names[f"{path}.{member}"] = parameters(found) if inspect.isroutine(found) else None
            else:
                names[path] = parameters(value) if inspect.isfunction(value) else None
    return names


def record_flags():
    return {name: surface.flags_of(surface.click_command(name)) for name in main.list_commands(click.Context(main))}


def record_catalog():
    """Each name, with its parameters."""
    return {what: {row["name"]: list(row.get("parameters", ())) for row in mrc.list_names(what)} for what in LISTS}


def keyword_defaults(function):
    listed = inspect.signature(function).parameters.values()
    return {item.name: item.default for item in listed if item.kind is item.KEYWORD_ONLY}


def takes(function, arguments, keyword):
    """Whether `keyword` gets through `**options`. No keyword takes this value, but an unknown one is named as such."""
    try:
        function(*arguments, **{keyword: object()})
    except Exception as error:
        return not any(words in str(error) for words in ("unexpected keyword", "unknown key"))
    return True


def record_keywords():
    """Each command's keywords, with their defaults as Python."""
    keywords = {}
    for command in main.list_commands(click.Context(main)):
        function = function_of(command)
        found = keyword_defaults(function)
        if any(item.kind is item.VAR_KEYWORD for item in inspect.signature(function).parameters.values()):
            arguments = ["nothing.parquet", "out/nothing"][: 2 if command in ("convert", "shootout") else 1]
            for source in map(keyword_defaults, (ReadOptions, mrc.simulate, mrc.analyze, function_of("synth"))):
                passed_on = {name: source[name] for name in source if name not in found}
                found |= {name: passed_on[name] for name in passed_on if takes(function, arguments, name)}
        keywords[command] = {name: repr(default) for name, default in found.items()}
    # These get through, and are then overwritten or refused.
    keywords["analyze"].pop("routed_model", None)
    keywords["plan"].pop("system", None)
    return keywords


def _numbers(text):
    if text.isdecimal():
        return [text, f"np.int64({text})", f"{text}.0", f"np.float64({text})"]
    return [text, f"np.float64({text})"] if text.replace(".", "", 1).isdecimal() else []


def _collections(items):
    listed = ", ".join(items)
    return {"list": f"[{listed}]", "tuple": f"({listed},)", "generator": f"(item for item in [{listed}])"}


def spellings(flag, value):
    """The ways in which a flag's value might be written in Python, by kind. The first is what the command passes."""
    if isinstance(value, bool):
        return {"bool": repr(value), "np.bool": f"np.bool_({value})"}
    if isinstance(value, int):
        return {"int": repr(value), "np.int64": f"np.int64({value})"}
    if isinstance(value, float):
        whole = {"int": f"{value:.0f}"} if value.is_integer() else {}
        return {"float": repr(value), "np.float64": f"np.float64({value})"} | whole
    if flag.name == "sizes":
        # The library splits one text at its commas, and not each of several.
        value = ",".join(value)
    texts = [value] if isinstance(value, str) else list(value)
    found = {"given": repr(value)}
    if len(texts) == 1:
        found["text"] = repr(texts[0])
        found |= {f"number {type(surface.evaluate(number)).__name__}": number for number in _numbers(texts[0])}
        found |= {"path": f"Path({texts[0]!r})"} if Path(texts[0]).suffix[1:].isalpha() else {}
    items = texts if any("=" in text for text in texts) else [item for text in texts for item in text.split(",")]
    if len(items) > 1 or not isinstance(value, str) or flag.name in ("vary", "gpu", "router", "write", "policy", "ttl"):
        found |= _collections(map(repr, items))
        if all(item.isdecimal() for item in items):
            found |= {"numbers": _collections(items)["list"], "array": f"np.array({_collections(items)['list']})"}
        if all(Path(item).suffix[1:].isalpha() for item in items):
            found["paths"] = _collections(f"Path({item!r})" for item in items)["list"]
    parts = [part for text in texts for part in (text.split(",") if text.count("=") > 1 else [text])]
    if all("=" in part for part in parts):
        pairs = dict(part.split("=", 1) for part in parts)
        found["mapping"] = repr(pairs)
        for kind, write in (("numbers", lambda text: (_numbers(text) or [repr(text)])[0]), ("lists", _split)):
            found[f"mapping of {kind}"] = f"{{{', '.join(f'{key!r}: {write(text)}' for key, text in pairs.items())}}}"
    return found


def _split(text):
    return repr(text.split(","))


def record_calls(words, document, covered):
    """Calls that give `document`, as the command did, and try each type of value that is not yet in `covered`."""
    name, command = words[0], surface.click_command(words[0])
    context = command.make_context(name, words[1:])
    given = [flag for flag in command.params if context.get_parameter_source(flag.name).name == "COMMANDLINE"]
    options = {flag: spellings(flag, context.params[flag.name]) for flag in given}

    def write(chosen):
        values = {flag: chosen.get(flag) or next(iter(options[flag].values())) for flag in given}
        inputs = [values.pop(flag) for flag in given if isinstance(flag, click.Argument)]
        keywords = [f"{flag.name}={value}" for flag, value in values.items()]
        return f"mrc.{FUNCTIONS.get(name, name)}({', '.join(inputs + keywords)})"

    def works(chosen):
        try:
            return surface.scalars(surface.run_call(write(chosen))) == surface.scalars(document)
        except Exception:
            return False

    assert works({}), write({})
    untried = {}
    for flag, forms in options.items():
        fresh = {kind: text for kind, text in forms.items() if (name, flag.name, kind) not in covered}
        accepted = {kind: text for kind, text in fresh.items() if works({flag: text})}
        covered |= {(name, flag.name, kind) for kind in accepted}
        untried[flag] = list(dict.fromkeys(accepted.values()))
    calls = []
    while chosen := {flag: texts.pop(0) for flag, texts in untried.items() if texts}:
        assert works(chosen), write(chosen)
        calls.append(write(chosen))
    return calls


def record_runs(release):
    """Each command line's exit status, figures and equal calls; and the JSON's fields, by the lines that print them."""
    runs, printers, covered = {}, {}, set()
    for case, words in surface.command_lines(release).items():
        status, document = surface.run_command(words)
        runs[case] = {"status": status}
        if document is None:
            continue
        figures = surface.values_at(document, surface.FIGURES[words[0]].split())
        runs[case]["figures"] = {path: values for path, values in figures.items() if set(values) - {None}}
        runs[case]["calls"] = [] if words[0] in NOT_CALLED else record_calls(words, document, covered)
        for path, kinds in surface.fields_of(document).items():
            printers.setdefault((words[0], path, "|".join(sorted(kinds))), []).append(case)
    fields = {}
    for (_, path, kinds), cases in printers.items():
        if path:
            fields.setdefault(" ".join(cases), []).append((path, kinds))
    return runs, {cases: by_parent(found) for cases, found in fields.items()}


def by_parent(fields):
    grouped = {}
    for path, kinds in sorted(fields):
        parent, dot, name = path.rpartition(".")
        grouped.setdefault(parent + dot, []).append(f"{name}:{kinds}")
    return grouped


def as_json(value, indent=""):
    """With a line for each key, and lists run together."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if not isinstance(value, list) or len(json.dumps(value)) < _WIDTH // 2:
        return json.dumps(value)
    # Lines may break between items only, so the spaces inside them are hidden meanwhile.
    text = ", ".join(json.dumps(item).replace(" ", "\0") for item in value)
    lines = textwrap.wrap(text, _WIDTH - len(inner), break_long_words=False, break_on_hyphens=False)
    return "[\n" + "".join(f"{inner}{line}\n" for line in lines).replace("\0", " ") + f"{indent}]"


def write_files():
    """What the release itself writes: a trace for each recipe, a recipe in its own words, and a shootout's folder."""
    mrc.synth("rag", "written.recipe.toml", requests=10)
    for recipe in sorted(Path().glob("*.recipe.toml")):
        mrc.synth(recipe, recipe.name.replace(".recipe.toml", ".parquet"))
    shutil.rmtree("shootout", ignore_errors=True)
    mrc.shootout("spec.toml", "shootout", threads=1)
    Path("shootout/report.html").unlink()


def record(release):
    with contextlib.chdir(release / "files"):
        write_files()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(surface.copy_files(release, Path(scratch))):
        runs, fields = record_runs(release)
        recorded = {"names": record_names(), "flags": record_flags(), "catalog": record_catalog()}
        recorded |= {"keywords": record_keywords(), "runs": runs, "fields": fields}
    for name, value in recorded.items():
        (release / f"{name}.json").write_text(as_json(value) + "\n")


if __name__ == "__main__":
    record(surface.HERE.resolve() / mrc.__version__)
