"""The counts of other tools and of the engines' own code, on real traces."""

import csv
import functools
import json

import pytest

import mrc
from mrc.ingest import load
from mrc.policies.registry import POLICIES
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules

CONVERSATION = "data/mooncake/conversation_trace.jsonl"
CLASSIC = [name for name, place in POLICIES.items() if place.startswith("classic.") and name != "random"]


def read_rows(shared, name):
    with (shared / "reference" / name).open(newline="") as file:
        return list(csv.DictReader(file))


@functools.cache
def object_runner(path):
    return Runner(Rules().prepare(load(path))[0])


def test_prefix_rows(shared, run):
    rows = [row for row in read_rows(shared, "prefix.csv") if "--nodes" not in row["options"]]
    assert len(rows) >= 23
    for policy, options in dict.fromkeys((row["policy"], row["options"]) for row in rows):
        own = [row for row in rows if (row["policy"], row["options"]) == (policy, options)]
        flags = "--policy", policy, "--sizes", ",".join(row["capacity_blocks"] for row in own), *options.split()
        curves = json.loads(run("analyze", shared / CONVERSATION, "--json", *flags).stdout)["curves"]
        expected = [(int(row["hit_tokens"]), int(row["total_tokens"])) for row in own]
        assert [(row["hits"], row["total"]) for row in curves] == expected, flags


@pytest.mark.parametrize("engine", ["vllm", "vllm-0.11", "sglang"])
def test_engine_rows(shared, engine):
    traces = {"conversation": load(shared / CONVERSATION), "edge": load(shared / "reference/edge_trace.jsonl")}
    rows = [row for row in read_rows(shared, "engines.csv") if row["engine"] == engine]
    assert len(rows) >= 8
    for row in rows:
        options = {"policy": engine, "sizes": row["capacity_blocks"], "block_size": int(row["block_tokens"])}
        (found,) = mrc.analyze(traces[row["trace"]], **options)["curves"]
        assert (found["hits"], found["total"]) == (int(row["hit_tokens"]), int(row["total_tokens"])), row


@pytest.mark.parametrize("policy", CLASSIC)
def test_object_rows(shared, policy):
    rows = [row for row in read_rows(shared, "objects.csv") if row["policy"] == policy]
    assert len(rows) == 5
    for row in rows:
        runner = object_runner(shared / f"data/cache2k/{row['trace']}.trace.xz")
        hits = runner.run(Cell(PolicySpec.parse(policy), int(row["capacity"]))).hits
        assert len(hits) == int(row["accesses"])
        tolerance = 0.015 * len(hits) if policy in ("lirs", "wtinylfu") else 0
        assert abs(len(hits) - hits.sum() - int(row["misses"])) <= tolerance, row
