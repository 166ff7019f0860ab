import json
import re
import shutil
from pathlib import Path

import pytest

from tests.conftest import ROOT

SAMPLE = ROOT / "traces/sample.parquet"
CURVE_FIELDS = {
    "policy",
    "capacity",
    "capacity_bytes",
    "hits",
    "total",
    "miss_ratio",
    "miss_bytes_per_token",
    "usd_per_mtok",
}
RECORD = '{"timestamp": 0, "input_length": 600, "output_length": 7, "hash_ids": [0, 1]}\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE, "t.parquet")
    Path("cut.parquet").write_bytes(SAMPLE.read_bytes()[:5000])
    Path("empty.jsonl").touch()
    Path("noise.bin").write_bytes(bytes(range(256)) * 9)
    Path("prose.txt").write_text("Dear reader, this is\nnot a trace at all\n")
    Path("broken.jsonl").write_text(RECORD + RECORD[:30] + "\n" + RECORD)
    Path("keys.txt").write_text("1\n2\n1\n")
    Path("own.toml").touch()
    Path("old.html").write_text("kept")
    Path("link.html").symlink_to("t.parquet")
    return lambda: {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_json_keeps_the_contract(run):
    done = run(
        "analyze", SAMPLE, "--json", "--policy", "opt,lru", "--sizes", "1TiB,1000", "--sizes", "5", "--ttl", "5m"
    )
    document = json.loads(done.stdout)
    assert {"trace", "rules", "assumptions", "warnings", "curves"} <= set(document)
    assert (document["trace"]["kind"], document["trace"]["requests"]) == ("prefix", 5887)
    assert document["trace"]["input_tokens"] > document["trace"]["output_tokens"] > 0
    assert (document["rules"]["ttl_s"], document["assumptions"]["model"]) == (300, "llama-3.1-70b")
    rows = document["curves"]
    assert [(row["policy"], row["capacity"]) for row in rows] == [
        (policy, size) for policy in ("opt", "lru") for size in (52428, 1000, 5)
    ]
    for row in rows:
        assert None not in [row[field] for field in CURVE_FIELDS]
        assert row["miss_ratio"] == pytest.approx(1 - row["hits"] / row["total"])


def test_unknown_values_are_null_and_warnings_go_to_standard_error(run, folder):
    done = run("analyze", "keys.txt", "--json", "--sizes", 2, "--policy", "lru")
    document = json.loads(done.stdout)
    known = {
        field: value for field, value in document["curves"][0].items() if field in CURVE_FIELDS and value is not None
    }
    assert known == {"policy": "lru", "capacity": 2, "hits": 1, "total": 3, "miss_ratio": 2 / 3}
    assert (document["trace"]["kind"], document["trace"]["input_tokens"]) == ("object", None)
    assert done.stderr.splitlines() == [f"Warning: {warning}" for warning in document["warnings"]] != []


def test_the_terminal_leads_with_the_answer_and_names_the_default_model(run):
    text = run("analyze", SAMPLE).stdout
    order = ["Ceiling", "50% at", "90% at", "99% at", "Cheapest", "Each policy and size", "Miss ratio under lru"]
    places = [text.index(part) for part in [*order, "llama-3.1-70b (the default"]]
    assert places == sorted(places)


def test_the_readme_shows_what_its_first_command_prints(run):
    shown = re.search(r"Ceiling.*?(?=```)", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    assert shown in run("analyze", SAMPLE).stdout


def test_a_ttl_is_rounded_up_for_display(run, tmp_path):
    (tmp_path / "t.csv").write_text("time_s,key\n0,a\n3,a\n6,a\n")
    assert "A TTL of 3.01 s keeps 95%" in run("analyze", tmp_path / "t.csv").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.jsonl", "absent.jsonl: no such file"),
        ("empty.jsonl", "empty.jsonl: the file is empty"),
        ("cut.parquet", "cut.parquet: the Parquet file is"),
        ("noise.bin", "noise.bin: unknown format"),
        ("prose.txt", "prose.txt, line 1: unknown format"),
        ("broken.jsonl", "broken.jsonl, line 2"),
        ("t.parquet --policy lur", "Did you mean 'lru'?"),
        ("t.parquet --policy absent.py", "absent.py: cannot read the policy"),
        ("t.parquet --policy vllm --sizes 10", "holds the largest request"),
        ("t.parquet --policy vllm --partial-block", "follows its own rules"),
        ("t.parquet --model llama-3.1-7b", "unknown model"),
        ("t.parquet --gpu h1000", "Did you mean 'h100'?"),
        ("t.parquet --tier tape", "unknown tier"),
        ("t.parquet --sizes 0", "above zero"),
        ("t.parquet --sizes -5", "'-5' is not a size"),
        ("t.parquet --sizes 1.5", "'1.5' is not a size"),
        ("t.parquet --sizes lots", "'lots' is not a size"),
        ("t.parquet --sizes 1KB", "less than one block"),
        ("t.parquet --block-size 0", "--block-size must be"),
        ("t.parquet --warmup 100%", "leaves nothing to score"),
        ("t.parquet --ttl soon", "not a duration"),
        ("t.parquet --gpu-price nan", "--gpu-price must be"),
        ("keys.txt --sizes 1GiB", "Give --object-size"),
        ("keys.txt --sizes 3Mtok", "is in tokens"),
        ("keys.txt --ttl 5m", "Give --rate"),
        ("keys.txt --block-size 16", "for prefix traces"),
        ("t.parquet --html ./t.parquet", "would overwrite the input"),
        ("t.parquet --html link.html", "would overwrite the input"),
        ("t.parquet --catalog own.toml --html own.toml", "would overwrite the input"),
        (". --html keys.txt", "would overwrite the input"),
        ("t.parquet --html nowhere/r.html", "does not exist"),
        ("empty.jsonl --html old.html", "is empty"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_changes_no_file(run, folder, arguments, message):
    before = folder()
    done = run("analyze", *arguments.split(), status=2)
    assert message in done.stderr
    assert (done.stdout, folder()) == ("", before)


def test_a_write_that_fails_half_way_leaves_the_old_report(run, folder, monkeypatch):
    def fill_the_disk(path, *_, **__):
        write_bytes(path, b"<html")
        raise OSError(28, "No space left on device")

    before, write_bytes = folder(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "old.html: cannot write: No space" in run("analyze", "keys.txt", "--html", "old.html", status=2).stderr
    assert folder() == before


@pytest.mark.parametrize("what", ["policies", "parts", "formats", "models", "gpus", "tiers"])
def test_lists_have_names_and_summaries(run, what):
    rows, text = json.loads(run("list", what, "--json").stdout), run("list", what).stdout
    assert rows
    assert all(row["summary"] and row["name"] in text for row in rows)


def test_cost_needs_no_trace(run):
    assert json.loads(run("cost", "--model", "deepseek-v3", "--json").stdout)["kv_bytes_per_token"] == 70_272
    assert "163,840 bytes a token" in run("cost", "--kv-dtype", "fp8").stdout
