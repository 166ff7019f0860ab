"""The keywords and folders of 0.1.0's shootout. Each call draws a report, so each checks much at once."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import mrc
from tests.release import surface
from tests.release.correct import read_corrections

pytestmark = pytest.mark.usefixtures("files")


def test_a_released_folder_is_run_into_again_with_every_keyword_at_its_default(release):
    keywords = json.loads((release / "keywords.json").read_text())["shootout"]
    defaults = {name: surface.evaluate(value) for name, value in keywords.items()}
    # Giving a seed, even the default one, is refused beside the spec's own.
    del defaults["seed"]
    before = pl.read_parquet("shootout/results.parquet")
    kept = {path: path.read_bytes() for path in Path("shootout").glob("*/*")}
    calls = []

    given = {
        "against": Path("shootout/results.parquet"),
        "tolerance": 1e-9,
        "progress": lambda *call: calls.append(call),
    }
    result = mrc.shootout(Path("spec.toml"), Path("shootout"), **defaults | given)

    # Modelled times and costs have been corrected since, but no cell misses more.
    assert not result["failures"] and not [row for row in result["regressions"] if row["measure"] == "miss_ratio"]
    for name in ("curves", "standings", "by_size", "means", "failures", "regressions"):
        assert isinstance(getattr(result, name), pl.DataFrame)
    after = pl.read_parquet("shootout/results.parquet")
    assert {name: after.schema[name] for name in before.columns} == dict(before.schema)
    counts = ["trace", "system", "seed", "policy", "size_given", "total"]
    assert after["hits"].to_list() == read_corrections()[release.name]["shootout-spec"]["curves[].hits"]
    assert after.select(counts).equals(before.select(counts))
    assert all(path.read_bytes() == content for path, content in kept.items() if path != Path(result["table"]))
    assert Path("shootout/report.html").is_file()
    assert {tuple(isinstance(value, str) for value in call) for call in calls} == {(False, False, True)}
    assert calls[-1][:2] == (len(before), len(before))


def test_cells_take_the_keywords_of_analyze_and_simulate():
    shared = {
        "model": Path("config.json"),
        "catalog": Path("catalog.toml"),
        "gpu": "ours",
        "gpus": 2,
        "kv_dtype": "fp8",
    }
    shared |= {"weight_bits": 8, "gpu_price": 4, "block_size": 32, "warmup": "10", "ttl": 30, "isolate": "tenant"}
    shared |= {"public_prefix": "system", "concurrency": 4, "nodes": 2, "router": "sticky"}
    single = {"tier_price": 2, "backing": "nvme", "decode_batch": 16, "stream": False}
    fleet = {"tier": {"dram": "1GB"}, "write": "write-back", "load_factor": 2, "budget": ["p99=1s"], "retries": 1}
    fleet |= {"chunk_tokens": 256, "max_batch": 4, "group_delay": 1.0, "class_order": ("rag", "chat"), "timeout": "30s"}
    fleet |= {"prefetch_lead": 1, "draft_tokens": 2}
    lists = {"policy": iter(["lru"]), "sizes": (np.int64(60),), "system": ["none", "hbm-only"], "seeds": range(1, 2)}

    traces = {"frame": pl.read_parquet("chat.parquet")}
    one_cache, system = mrc.shootout(traces=traces, out="out", threads=1, **lists, **shared, **single, **fleet)[
        "curves"
    ]

    (analyzed,) = mrc.analyze("chat.parquet", policy="lru", sizes=60, **shared, **single)["curves"]
    assert (one_cache["trace"], one_cache["seed"]) == ("frame", 1)
    assert (one_cache["hits"], one_cache["usd"]) == (analyzed["hits"], pytest.approx(analyzed["usd"]))
    simulated = mrc.simulate("chat.parquet", tipping=False, **shared, **fleet | {"tier": {"hbm": 60, "dram": "1GB"}})
    assert (system["system_hits"], system["usd"]) == (simulated["hits"], pytest.approx(simulated["usd"]))
    assert system["ttft_p99_s"] == pytest.approx(simulated["ttft_p99_s"])
