import re
import tomllib
from pathlib import Path

import pytest

import mrc
from mrc.generators.recipe import parse_recipe
from mrc.generators.sources import load_document, presets
from mrc.generators.writing import recipe_toml
from tests.generators.made import PLAIN, recipe

MANUAL = Path(__file__).parents[2] / "docs/recipes.md"
OBJECTS = {"name": "objects", "kind": "objects", "arrivals": {"rate": 1}, "keys": 10}
FORKS = {"share": 1, "count": 100, "turns": 1000, "message_tokens": 1, "reply_tokens": 1}


def objects(**keys):
    return {"requests": 5, "workload": [OBJECTS | keys]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (recipe() | {"durration": 1}, "unknown key 'durration'. Did you mean 'duration'?"),
        (recipe(pause_shar=0.1), "workload[1]: unknown key 'pause_shar'. Did you mean 'pause_share'?"),
        (recipe(prest="chat"), "Did you mean 'preset'?"),
        (recipe(preset="agents"), "workload[1].preset: unknown preset 'agents'. Did you mean 'agent'?"),
        (recipe(kind="object"), "workload[1].kind: unknown kind 'object'. Did you mean 'objects'?"),
        (
            recipe(arrivals={"rate": 1, "daily": {"swng": 1}}),
            "arrivals.daily: unknown key 'swng'. Did you mean 'swing'?",
        ),
        (recipe(turns={"median": 2, "p90": 4}), "workload[1].turns: unknown key 'median'. Did you mean 'p50'?"),
        (recipe(turns={"p50": 2, "p100": 4}), "unknown key 'p100'. Did you mean 'max'?"),
        (
            recipe(edit=1.5),
            "workload[1].edit = 1.5 is impossible: it must be from 0 to 1. The nearest valid value is 1.",
        ),
        (recipe(edit=0.7, restart=0.5), "restart = 0.5 is impossible: it must be small enough that edit, regenerate"),
        (recipe(arrivals={"rate": -2}), "workload[1].arrivals.rate = -2 is impossible"),
        (recipe(arrivals={"rate": 0}), "rate is missing or 0"),
        (recipe(arrivals={"rate": float("inf")}), "rate = inf is impossible"),
        (recipe(arrivals={"rate": "2"}), "rate must be a number"),
        (recipe(arrivals={"rate": True}), "rate must be a number"),
        (recipe(arrivals=3), "arrivals must be a table"),
        (
            recipe(arrivals={"rate": 1, "start": "2h", "end": "1h"}),
            "end = '3600s' is impossible: it must be after start",
        ),
        (recipe(arrivals={"rate": 1, "states": [{"level": 1, "stay": 1}]}), "two or more states"),
        (recipe(arrivals={"rate": 1, "profile": {"step": 1, "levels": [0]}}), "levels = [0.0] is impossible"),
        (recipe(arrivals={"rate": 1, "profile": {"step": [1, 2], "levels": [1, 2, 3]}}), "one for each level"),
        (recipe("1000d", arrivals={"rate": 1e6}), "duration = '8.64e+07s' is impossible"),
        (recipe(tenants=2.4), "it must be a whole number from 1 to 100,000. The nearest valid value is 2."),
        (recipe(tenants=["a", "a"]), "different names"),
        (recipe(think="-5s"), "think = '-5s' is impossible: it must be at least 0s. The nearest valid value is '0s'."),
        (recipe(think="5 parsecs"), "workload[1].think '5 parsecs' is not a duration"),
        (recipe(think={"p50": "1m", "p90": "9s"}), "p90 = '9s' is impossible: it must be at least p50. The nearest"),
        (recipe(think={"p50": 0, "p90": 9}), "think.p50 = 0 is impossible"),
        (recipe(think={"p50": 4}), "two or more percentiles"),
        (recipe(system_tokens=900, context_limit_tokens=500), "The nearest valid value is 1000."),
        (recipe(cache_replies="no"), "must be true or false"),
        (recipe(documents={"count": 2, "per_request": 3, "tokens": 9}), "per_request = 3 is impossible"),
        (recipe(documents={"count": 2}), "workload[1].documents.tokens is missing"),
        (recipe(turns=1000, subagents=FORKS), "Lower their share, count or turns"),
        (recipe(events=[{"at": 1}]), "event[1].kind is missing"),
        (recipe(events=[{"kind": "rollout"}]), "Did you mean 'model-rollout'?"),
        (recipe(events=[{"kind": "nonce", "depth": 3}]), "Did you mean 'depth_tokens'?"),
        (recipe(events=[{"kind": "nonce", "depth_tokens": 3, "at": 9, "until": 5}]), "event[1].until = '5s' is imposs"),
        (recipe(events=[{"kind": "prompt-update", "workload": "plan"}]), "Did you mean 'plain'?"),
        (recipe(events=[{"kind": "prompt-update", "tenant": "tenant-2"}]), "Did you mean 'tenant-1'?"),
        (recipe(events=[{"kind": "index-switch"}]), "event[1] touches no workload"),
        (recipe() | {"requests": 5}, "exactly one of duration"),
        ({"workload": [PLAIN]}, "exactly one of duration"),
        ({"requests": 5}, "workload is missing"),
        ({"requests": 5, "workload": PLAIN}, "[[workload]]"),
        ({"requests": 5, "workload": [PLAIN, PLAIN]}, "workload[2].name = 'plain' is impossible: it must be unique"),
        ({"requests": 5, "workload": [PLAIN, OBJECTS]}, "both requests and objects"),
        ({"requests": 5, "workload": [OBJECTS, OBJECTS | {"name": "b", "size_bytes": 1}]}, "in every workload or"),
        (objects(size_bytes="big"), "size_bytes must be a number of bytes"),
        (objects(runs={"share": 0.1, "length": 11}), "runs.length = 11 is impossible"),
        (objects(scans={"share": 0.7, "length": 1}, loops={"share": 0.7, "length": 1}), "nearest valid value is 0.3."),
        (objects(**{"class": "weights"}), "Did you mean 'weight'?"),
        (objects() | {"hash_block_tokens": 64}, "objects have no blocks"),
        (recipe(arrivals={"rate": 1, "crowds": [{"at": 0, "times": 2}, {"at": 0, "time": 2}]}), "crowds[2]: unknown"),
        (recipe(arrivals={"rate": 1, "profile": {"step": 1, "levels": [1, -1]}}), "levels[2] = -1 is impossible"),
        (recipe(tenants=["a", 3]), "workload[1].tenants[2]"),
        (recipe(tenants=500, events=[{"kind": "prompt-update", "tenant": "tenant-499x"}]), "mean 'tenant-499'?"),
        (recipe() | {"version": 2, "new_key": 1}, "version = 2, and this mrc reads up to 1. Upgrade mrc."),
    ],
)
def test_a_bad_recipe_is_refused_with_the_key_and_the_nearest_valid_one(document, message):
    with pytest.raises(mrc.MrcError, match=re.escape(message)):
        mrc.synth(document)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the recipe is empty"),
        (b"version = 1\nduration = 5m\n", "line 2.*go in quotes"),
        (b"\x89PNG\x00\xff\x00\x01\x02", "(TOML|text)"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 2**23, "too large"),
        (None, "cannot read: No such file"),
    ],
    ids=["empty", "unquoted", "binary", "nested", "large", "absent"],
)
def test_a_file_that_is_no_recipe_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(mrc.MrcError, match=f"bad.toml.*{message}"):
        mrc.synth(tmp_path / "bad.toml")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_recipe_reads_the_same_however_an_editor_saves_it(tmp_path, encoding, newline):
    (tmp_path / "saved.toml").write_text(presets()["rag"].read_text(), encoding=encoding, newline=newline)
    assert load_document(tmp_path / "saved.toml")[0] == load_document("rag")[0]


def test_a_preset_is_merged_by_table_but_a_distribution_is_replaced_whole():
    changes = {"preset": "rag", "documents": {"count": 7, "tokens": {"p10": 1, "p99": 5}}}
    documents = load_document({"workload": [changes]})[0]["workload"][0]["documents"]
    assert (documents["count"], documents["per_request"], documents["tokens"]) == (7, 5, {"p10": 1, "p99": 5})


@pytest.mark.parametrize("preset", presets())
def test_a_written_recipe_reads_back_the_same(preset):
    document = load_document(preset)[0]
    assert tomllib.loads(recipe_toml(document)) == document


def test_text_in_a_written_recipe_stays_text():
    name = 'a"\n[[workload]] # \\ \x1b \x7f é'
    document = recipe(events=[{"kind": "model-rollout", "model": name}], name=name, tenants=[name])
    assert tomllib.loads(recipe_toml(document)) == document | {"version": 1}


def test_a_written_recipe_has_the_meaning_of_each_key_beside_it():
    lines = recipe_toml(load_document("bursty")[0]).splitlines()
    assert all("  # " in line for line in lines if " = " in line)
    assert "tenant_zipf = 1.1  # Zipf exponent of tenants' popularity" in lines


def test_the_manuals_example_is_a_valid_recipe():
    example = tomllib.loads(re.search(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    assert len(parse_recipe(*load_document(example)).events) == 1
