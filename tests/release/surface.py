"""How mrc is called and described, alike when a release is recorded and when today's code is checked against it."""

import inspect
import json
import math
import re
import shlex
import shutil
import tomllib
from contextlib import nullcontext
from pathlib import Path

import click
import numpy as np
from click.testing import CliRunner

import mrc
from mrc.cli import main
from mrc.jit import uncompiled

HERE = Path(__file__).parent
#: Only these kernels are too slow as plain Python, and other tests compile them anyway.
_COMPILED = re.compile(r"(simulate|plan|diagnose).*chat\.parquet|shootout|synth|check.policy")
#: The values that are held, by command. `[]` stands for each row of a list.
FIGURES = {
    "analyze": """trace.requests trace.duration_s trace.working_set rules.ttl_s rules.retain_s assumptions.seed
        method.name curves[].policy curves[].capacity curves[].capacity_bytes curves[].hits curves[].total
        curves[].miss_bytes_per_token curves[].usd_per_mtok curves[].tokens_per_s""",
    "simulate": """hits total duration_s rules.retain_s assumptions.seed tiers[].name tiers[].policy tiers[].hits
        tiers[].read_bytes tiers[].written_bytes ttft_p50_s ttft_p99_s token_p99_s step_p99_s usd_per_mtok elastic_usd
        accounts[].usd budgets[].met throughput.retries observed.hit_ratio""",
    "plan": """meets_target target.ttft_p99_s best.nodes best.gpu best.router best.hit_ratio best.ttft_p99_s
        best.usd_per_mtok baseline.usd_per_mtok frontier[].nodes saving.purchase_usd""",
    "diagnose": "hit_ratio ceiling_hit_ratio findings[].kind findings[].tokens_lost findings[].usd observed.usd",
    "cost": """kv_bytes_per_token parameters hbm_kv_tokens prefill_s prefill_usd_per_mtok decode_usd_per_mtok
        effective_latency_ns calibration[].rows""",
    "convert": "output trace.kind trace.format trace.requests trace.duration_s trace.input_tokens",
    "synth": "output trace.kind trace.requests trace.duration_s trace.input_tokens trace.size_bytes",
    "shootout": "passed cells.total curves[].trace curves[].system curves[].policy curves[].hits curves[].usd_per_mtok",
    "check-policy": "passed checks[].check",
    "list": "",
}


def releases():
    return sorted(path.parent for path in HERE.glob("*/commands.toml"))


def command_lines(release):
    return {name: shlex.split(line) for name, line in tomllib.loads((release / "commands.toml").read_text()).items()}


def click_command(name):
    return main.get_command(click.Context(main), name)


def copy_files(release, folder):
    shutil.copytree(release / "files", folder, dirs_exist_ok=True)
    (folder / "out").mkdir()
    return folder


def members_of(cls):
    """Its public methods, properties and fields."""
    fields = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
    return {name for name in fields.union(dir(cls)) if not name.startswith("_")}


def flags_of(command):
    """For each spelling of a flag: what it takes, and the other spellings. Arguments go by their position."""
    flags = {}
    for place, argument in enumerate(item for item in command.params if isinstance(item, click.Argument)):
        flags[f"argument {place + 1}"] = ["repeated"] * (argument.nargs == -1) + ["optional"] * (not argument.required)
    for option in (item for item in command.params if isinstance(item, click.Option)):
        traits = ["switch" if option.is_flag else "value", *["repeated"] * option.multiple]
        traits += ["optional"] * (not option.required) + [f"opposite {name}" for name in option.secondary_opts]
        for name in option.opts:
            flags[name] = traits + [f"alias {other}" for other in option.opts if other != name]
    return flags


def evaluate(text):
    return eval(text, {"mrc": mrc, "np": np, "Path": Path})


def _mode(text):
    return nullcontext() if _COMPILED.search(text) else uncompiled()


def run_command(words):
    """The exit status and the JSON, which is None if nothing was printed."""
    with _mode(" ".join(words)):
        result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if result.stdout else None


def run_call(call):
    """What a call such as `mrc.cost(gpus=np.int64(2))` returns, as the document that `--json` prints."""
    with _mode(call):
        result = evaluate(call)
    document = result if isinstance(result, list) else result.to_dict()
    return json.loads(json.dumps(document, default=np.generic.item))


def leaves(value, path=""):
    """(path, value) for `value` and all that it holds."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, f"{path}[]")


def scalars(document):
    """All its values, but for the options that a plan repeats as they were given."""
    found = ((path, value) for path, value in leaves(document) if not isinstance(value, dict | list))
    return [(path, value) for path, value in found if "simulate_args" not in path]


def fields_of(document):
    """Each path, with the JSON types found there."""
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    fields = {}
    for path, value in leaves(document):
        fields.setdefault(path, set()).add("null" if value is None else kinds[type(value)])
    return fields


def values_at(document, paths):
    found = {path: [] for path in paths}
    for path, value in leaves(document):
        if path in found:
            found[path].append(value)
    return found


def agree(released, found):
    """Whether two lists of values are equal, but for rounding. A count must still be a whole number."""

    def is_same(old, new):
        if isinstance(old, float) and new is not None:
            return math.isclose(old, new, rel_tol=1e-9)
        return old == new and not (old and isinstance(new, float))

    return len(released) == len(found) and all(map(is_same, released, found))
