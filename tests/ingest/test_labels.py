"""Inputs that are labelled with a class."""

import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc import MrcError
from mrc.api.commands import command_line
from mrc.options.commands import SimulateOptions
from tests.ingest.logs import column, hashed, jsonl, read
from tests.traffic import by_name, simulated, unshared

EARLY, LATE = jsonl([hashed(0, [4, 5, 6]), hashed(2000, [4, 7])]), jsonl([hashed(1000, [4, 5, 8])])


@pytest.fixture(autouse=True)
def _logs(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(EARLY, "a.jsonl")
    write(gzip.compress(LATE.encode()), "b/late.jsonl.gz")
    write(LATE, "date=1/late.jsonl")


@pytest.mark.parametrize(
    ("inputs", "late"),
    [
        (["chat=a.jsonl", "agents=b/"], "agents"),
        (["chat=a.jsonl", "agents=b/*.gz"], "agents"),
        (["chat=a.jsonl", "chat=b"], "chat"),
        (["chat=a.jsonl", "b"], None),
        (["chat=a.jsonl", "date=1"], None),
        (["chat=a.jsonl", "date=*/late.jsonl"], None),
        (["chat=a.jsonl", "old agents=date=1"], "old agents"),
        (["chat=a.jsonl", "agents=-"], "agents"),
        ({"chat": Path("a.jsonl"), "agents": ["date=1"]}, "agents"),
        ([{"chat": "a.jsonl"}, Path("date=1")], None),
    ],
)
def test_a_label_sets_the_class_and_nothing_else(inputs, late, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(LATE.encode()))))
    trace, bare = read(inputs), read(["a.jsonl", "b"])
    assert column(trace, "class") == ["chat", late, "chat"]
    assert trace.table.drop_columns("class").equals(bare.table) and trace.provenance == bare.provenance


def test_a_label_replaces_the_class_of_its_own_input_alone(write):
    logged = write(jsonl([hashed(500, [4], **{"class": "batch"})]))
    table = unshared([3.0], 64, **{"class": ["old"]})
    mrc.convert(table, output="old.parquet")
    inputs = ["chat=a.jsonl", logged, {"new": [table, "old.parquet", read(table)]}, table]
    assert column(read(inputs), "class") == ["chat", "batch", "chat", "new", "new", "new", "old"]


def test_rotated_logs_keep_their_order_and_their_labels(write):
    write(jsonl([hashed(0, [1])]), "app.log.1")
    write(jsonl([hashed(0, [1, 2])]), "app.log")
    assert column(read(["new=app.log", "old=app.log.1"]), "class") == ["old", "new"]


def test_keys_take_a_label_unless_they_have_classes(write):
    write("key\n1\n2\n", "keys.csv")
    assert column(read(["web=keys.csv", {"db": pa.table({"key": [2]})}]), "class") == ["web", "web", "db"]
    with pytest.raises(MrcError, match="cannot be labelled web"):
        read({"web": pa.table({"key": [2], "class": ["expert"]})})


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ("date=2", "date=2: no such file or folder, nor is there 2"),
        ("chat=", "chat=: no such file"),
        (Path("chat=a.jsonl"), "no such file"),
        (["chat=b", "agents=b/late.jsonl.gz"], "as chat and as agents"),
        ({"*": "a.jsonl"}, "cannot be '\\*'"),
        ({"chat": []}, "has no input"),
    ],
)
def test_a_wrong_label_is_refused(inputs, reason):
    with pytest.raises(MrcError, match=reason):
        read(inputs)


def test_commands_take_labels(run):
    inputs = ["chat=a.jsonl", "agents=b"]
    flags = ["--no-tipping", "--class-order", "chat", "--budget", "chat:p99=1m", "--html", "report.html", "--json"]
    assert set(by_name(json.loads(run("simulate", *inputs, *flags).stdout)["by_class"], "usd")) == {"chat", "agents"}
    assert "mrc simulate chat=a.jsonl agents=b " in Path("report.html").read_text()
    options = SimulateOptions({"chat": Path().glob("a.*"), "agents": ["b", pa.table({})]})
    assert command_line("simulate", options) == "mrc simulate chat=a.jsonl agents=b agents=TABLE"
    assert mrc.diagnose(inputs, budget="chat:p99=1m").trace["requests"] == 3
    assert column(mrc.convert(inputs, output="mix.parquet").trace, "class") == ["chat", "agents", "chat"]
    with pytest.raises(MrcError, match="without a label"):
        mrc.analyze("renamed=mix.parquet", policy="lru", stream=True)
    with pytest.raises(MrcError, match="input"):
        mrc.convert("chat=mix.parquet", output="mix.parquet")


def test_a_shootout_reads_labels_beside_its_spec(write, monkeypatch):
    spec = write('[[traces]]\nname = "mix"\npath = ["chat=a.jsonl", "date=1"]\nbudget = "chat:p99=1ms"', "spec.toml")
    monkeypatch.chdir("b")
    cells = mrc.shootout(spec, "out", policy="lru", sizes="9GB", system="hbm-only").curves
    assert cells["budgets_met"].to_list() == [False]


def test_each_log_of_a_mix_keeps_its_way_of_arriving(write):
    def turn(number):
        ids = list(range(8 * number + 8))
        return {"t": 9.0 * number, "in": 64 * len(ids), "out": 5, "api_time": 7.0, "think_time": 2.0, "hash_ids": ids}

    for name in "xy":
        write(json.dumps({"block_size": 64, "requests": [turn(0), turn(1)]}), f"weka/{name}.json")
    write(jsonl([hashed(70_000 + 4000 * at, [at], output_length=5) for at in range(5)]), "chat.jsonl")
    inputs = ["chat=chat.jsonl", "agents=weka"]
    is_chat = np.array(column(read(inputs, concurrency=1), "class")) == "chat"
    rows = simulated(inputs, concurrency=1).requests
    assert rows.filter(is_chat)["sent_s"].to_list() == [0, 4, 8, 12, 16]
    agents = rows.filter(~is_chat).sort("conversation", "sent_s")
    assert agents["sent_s"].to_list() == pytest.approx([0, agents["end_s"][0] + 2, 9, agents["end_s"][2] + 2])
