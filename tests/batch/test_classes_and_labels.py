"""Shootouts of classes that are given in Python, and of labelled policies."""

import importlib
import json
import sys
import threading

import polars as pl
import pytest

import mrc
from mrc import MrcError
from mrc.batch.parcels import pack
from mrc.policies import variant
from tests.batch.scenes import keys, written
from tests.policies.test_classes import SWITCHED, Mine, defined, python

# `create` draws on a function, a frame and a set, which no compiled code sees.
TRAINED = f"""{SWITCHED.replace("setup.queue()", "setup.queue() if is_fit() else None")}
import polars as pl
WEIGHTS, NAMES = pl.DataFrame({{"weight": range(1000)}}), {{"a", "b", "c", "d"}}
def is_fit():
    return WEIGHTS["weight"].sum() > len(NAMES)
"""


def shoot(out, policy, **options):
    result = mrc.shootout({"keys": keys()}, out, policy=policy, sizes=20, **options)
    assert result["failures"] == []
    return {row["policy"]: row["hits"] for row in result["curves"]}, result["cells"]["ran"]


def test_cells_are_reused_until_the_class_or_what_it_uses_changes(out):
    space = defined()
    hits, _ = shoot(out, ["lru", "fifo", space["Mine"]])
    assert hits["Mine"] == hits["lru"] != hits["fifo"]
    assert shoot(out, {"again": defined()["Mine"]}) == ({"again": hits["lru"]}, 0)
    space["RENEWS"] = False
    assert shoot(out, space["Mine"]) == ({"Mine": hits["fifo"]}, 1)


def test_a_module_goes_as_it_is_in_memory(out, tmp_path, monkeypatch):
    (tmp_path / "switched.py").write_text(SWITCHED)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("switched")
    del sys.modules["switched"]
    monkeypatch.setitem(sys.modules, "switched", module)
    module.RENEWS = False
    hits, _ = shoot(out, ["fifo", module.Mine])
    assert hits["Mine"] == hits["fifo"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return RENEWS", "return not RENEWS"),
        ("setup):", "setup, share=0.5):"),
        ("range(1000)", "[*range(500), 0, *range(501, 1000)]"),
        ('"d"', '"e"'),
        ("> len", ">= len"),
        ("@policy", "@policy(offline=True)"),
    ],
)
def test_an_edit_changes_the_digest(old, new):
    assert old in TRAINED
    assert pack(defined(TRAINED.replace(old, new))["Mine"]).digest != pack(defined(TRAINED)["Mine"]).digest


def test_another_process_or_place_does_not(monkeypatch):
    digests = set()
    for seed in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        source = "\n" * seed + f"{TRAINED}\nfrom mrc.batch.parcels import pack\nprint(pack(Mine).digest)"
        digests.add(python("-c", source).stdout.strip())
    assert list(map(len, digests)) == [64]


def test_annotations_in_quotes_still_give_types_and_ranges(out):
    source = SWITCHED.replace("Queue, helper", "Queue, Share, helper").replace("setup):", "setup, share: Share = 0):")
    hits, _ = shoot(out, ["lru", variant(defined(f"from __future__ import annotations{source}")["Mine"], share=0.5)])
    assert hits["Mine:share=0.5"] == hits["lru"]


def test_a_value_that_cannot_be_sent_is_refused_at_once(out):
    space = defined(TRAINED)
    space["NAMES"] = threading.Lock()
    with pytest.raises(MrcError, match=r"Mine cannot be sent.*lock.*Make that value in `create`"):
        shoot(out, space["Mine"])
    assert not out.exists()


def test_a_class_takes_grids_and_systems(out):
    for grid in (variant(Mine, share=[0.1, 0.9]), {"name": Mine, "share": [0.1, 0.9]}):
        result = mrc.shootout({"keys": keys()}, out, policy=["fifo", "lru", grid], sizes=20)
        fifo, lru, *mine = result["curves"]
        assert [(row["policy"], row["hits"]) for row in mine] == [
            ("Mine:share=0.1", fifo["hits"]),
            ("Mine:share=0.9", lru["hits"]),
        ]
    assert result["cells"]["ran"] == 0
    hits, _ = shoot(out, ["lru", Mine], system="hbm-only", object_size="1MB")
    assert hits["Mine"] == hits["lru"]


def test_a_cluster_keeps_versions_of_one_class_apart_and_leaves_it_as_it_is(out):
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    space, found = defined(), []
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as cluster:
        for number, renews in enumerate((True, False, True)):
            space["RENEWS"] = renews
            hits, _ = shoot(out / str(number), ["lru", space["Mine"]], scheduler=cluster)
            found.append(hits["Mine"] == hits["lru"])
    assert found == [True, False, True]
    assert space["Mine"].hit.__globals__ is space


def test_labels_change_nothing_but_names_and_rerun_nothing(out):
    labels = {"_today, <b>": "lru", "größer {1,2}": "s3fifo:small=0.2", "bound": "opt"}
    plain = mrc.shootout({"keys": keys()}, out, policy=list(labels.values()), sizes=20)
    before = written(out)
    result = mrc.shootout({"keys": keys()}, out, policy=labels, sizes=20)
    assert (plain.labels, result.labels, result["cells"]["ran"]) == ({}, labels, 0)
    assert written(out)["policy"].to_list() == list(labels)
    assert written(out).with_columns(policy=pl.col("stands_for")).drop("stands_for").equals(before)
    assert [row | {"policy": labels[row["policy"]]} for row in result["standings"]] == plain["standings"]


def test_labels_in_a_spec(run, logs, out, tmp_path):
    (spec := tmp_path / "spec.toml").write_text(
        'traces = "a.csv"\nsizes = 20\npolicies = ["{fifo,sieve},today:=lru", { "a, b" = "s3fifo:small=0.2" }]\n'
    )
    result = json.loads(run("shootout", spec, "--out", out, "--json").stdout)
    assert result["labels"] == {"today": "lru", "a, b": "s3fifo:small=0.2"}
    assert written(out)["policy"].to_list() == ["fifo", "sieve", "today", "a, b"]


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        (lambda: "tuned:=s3fifo:small={0.1,0.2}", "one policy, not a grid of 2"),
        (lambda: {"lru": "fifo"}, "name of a built-in"),
        (lambda: [Mine, defined()["Mine"]], "both called 'Mine'"),
    ],
)
def test_refusals(out, policies, message):
    with pytest.raises(MrcError, match=message):
        shoot(out, policies())
