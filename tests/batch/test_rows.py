"""A shootout's rows are those of `analyze` and `simulate`, and its standings follow from them."""

import json

import numpy as np
import polars as pl
import pytest
from scipy import stats

import mrc
from tests.batch.scenes import SAMPLE, keys, written
from tests.traffic import unshared


def fields_of(expected, rows):
    return [{field: row[field] for field in own} for own, row in zip(expected, rows, strict=True)]


@pytest.mark.parametrize(
    ("trace", "sizes", "options"),
    [
        (SAMPLE, "64GiB,10%,3200,3201", {}),
        (SAMPLE, "5%", {"hit_rule": "any", "warmup": "20%", "model": "qwen3-32b", "backing": "nvme", "tier": "cxl"}),
        (SAMPLE, "5%", {"nodes": 3}),
        (SAMPLE, "5%", {"isolate": "tenant", "block_size": 32, "seed": 3}),
        (SAMPLE, "5%,20%", {"sample": "50%"}),
        (keys(), "10,20%", {}),
        (keys(), "10", {"object_size": "1MiB", "rate": 5}),
        (pl.read_parquet(SAMPLE).with_columns(cached_tokens=pl.col("input_tokens") // 2), "5%", {}),
        (unshared(range(5), 200), "2", {}),
    ],
)
def test_a_cell_is_the_row_of_analyze(trace, sizes, options, out):
    expected = mrc.analyze(trace, policy="fifo,lru", sizes=sizes, **options)["curves"]
    mrc.shootout(trace, out, policy="fifo,lru", sizes=sizes, **options)
    assert fields_of(expected, written(out).to_dicts()) == expected


@pytest.mark.parametrize(
    "options",
    [{"clients": 20, "max_context": 90_000}, {"untimed": True, "nodes": 2, "tier": "dram=200GB", "warmup": 50}],
)
def test_a_cell_with_a_system_is_its_simulation_with_the_top_tier_changed(options, out):
    result = mrc.shootout(SAMPLE, out, policy="fifo,lru,opt", sizes="60GB", system="dram-offload", **options)
    fifo, lru, opt = result["curves"]
    tiers = ["hbm=60GB,policy=fifo", *filter(None, [options.get("tier")])]
    expected = mrc.simulate(SAMPLE, system="dram-offload", tipping=False, **options | {"tier": tiers})
    same = ["total", "ttft_p99_s", "usd_per_mtok", "elastic_usd", "miss_bytes_per_token", "effective_latency_ns"]
    same += ["tpot_p99_s", "conversation_mean_s", "refused_requests"]
    assert (fifo["refused_requests"] > 0) == ("max_context" in options)
    assert [fifo[field] for field in same] == [expected[field] for field in same]
    assert (fifo["hits"], fifo["system_hits"]) == (expected["tiers"][0]["hits"], expected["hits"])
    assert fifo["tier_dram_hit_ratio"] == expected["tiers"][1]["hit_ratio"]
    assert fifo["usd_saved_over_lru"] == lru["elastic_usd"] - fifo["elastic_usd"]
    rules = {"sizes": opt["capacity"] * options.get("nodes", 1), "warmup": options.get("warmup")}
    assert fifo["hits"] < lru["hits"] < opt["hits"] == mrc.analyze(SAMPLE, policy="opt", **rules)["curves"][0]["hits"]


def test_seeds_make_new_traffic_and_give_intervals(out):
    result = mrc.shootout("zipf", out, policy="fifo,lru,opt", sizes="5%,20%", seeds=3, requests=3000)
    table = written(out)
    for seed in range(3):
        expected = mrc.analyze(mrc.synth("zipf", seed=seed, requests=3000), policy="fifo", sizes="5%,20%")
        assert table.filter(seed=seed, policy="fifo")["hits"].to_list() == expected.curves["hits"].to_list()
    misses = {name: table.filter(policy=name)["miss_ratio"].to_numpy().reshape(3, 2) for name in table["policy"]}
    reductions = 1 - misses["fifo"] / misses["lru"]
    low, high = stats.t.interval(0.95, 2, reductions.mean(), stats.sem(reductions.mean(axis=1)))
    lru, fifo, opt = result["standings"]
    assert (fifo["miss_reduction"], fifo["miss_reduction_margin"]) == pytest.approx(
        ((low + high) / 2, (high - low) / 2)
    )
    assert fifo["gap_to_opt"] == pytest.approx((misses["fifo"] - misses["opt"]).mean())
    assert fifo["worst_miss_reduction"] == pytest.approx(reductions.mean(axis=0).min())
    assert fifo["worst_size_given"] == ["5%", "20%"][np.argmin(reductions.mean(axis=0))]
    assert [(row["policy"], row["rank"]) for row in (lru, fifo, opt)] == [("lru", 1), ("fifo", 2), ("opt", None)]


def test_a_streamed_trace_is_never_loaded(out):
    result = mrc.shootout(SAMPLE, out, policy="lru", sizes="5%", stream=True)
    assert result["cells"]["trace_loads"] == 0
    assert result["curves"][0]["hits"] == mrc.analyze(SAMPLE, policy="lru", sizes="5%")["curves"][0]["hits"]


def test_a_log_of_expert_routing_is_read_with_the_model(out, tmp_path):
    np.save(log := tmp_path / "routing.npy", np.random.default_rng(0).random((20, 32, 8)).argsort()[..., :2])
    expected = mrc.analyze(log, policy="lru", sizes="20GB", model="mixtral-8x7b")["curves"]
    assert (
        fields_of(expected, mrc.shootout(log, out, policy="lru", sizes="20GB", model="mixtral-8x7b")["curves"])
        == expected
    )


def test_tied_policies_share_their_ranks(out):
    by_size = mrc.shootout(keys(), out, policy="lru,fifo", sizes="20,100%")["by_size"]
    assert [(row["size_given"], row["rank"]) for row in by_size if row["policy"] == "fifo"] == [
        ("20", 2),
        ("100%", 1.5),
    ]


def test_baselines_are_run_but_not_listed_and_each_trace_is_loaded_once(logs, out):
    result = mrc.shootout(logs, out, policy="fifo", sizes="10,20", threads=3)
    assert result["cells"] == {"total": 12, "ran": 12, "reused": 0, "failed": 0, "trace_loads": 2}
    table = pl.read_parquet(out / "results.parquet")
    assert table.select("trace", "policy").unique(maintain_order=True).rows() == [("a.csv", "fifo"), ("b.csv", "fifo")]
    assert (
        table.select((pl.col("miss_reduction") < 0) & (pl.col("gap_to_opt") > 0) & (pl.col("run_s") > 0)).min().item()
    )


def test_traces_and_outputs_may_be_urls(logs, out, tmp_path):
    (folder := tmp_path / "day one").mkdir()
    for log in logs:
        (folder / log.name).write_bytes(log.read_bytes())
    (folder / "README.md").write_text("Not a log.")
    mrc.shootout({"one": logs[0], "both": folder}, out, policy="fifo", sizes=10)
    urls = {"one": logs[0].as_uri(), "both": folder.as_uri()}
    assert mrc.shootout(urls, (tmp_path / "by url").as_uri(), policy="fifo", sizes=10)["cells"]["ran"] == 6
    assert written(tmp_path / "by url").equals(written(out))


def test_against_exits_1_on_a_regression_beyond_the_tolerance(run, logs, out, tmp_path):
    command = "shootout", *logs, "--policy", "lru,fifo", "--sizes", "10", "--out", out, "--json", "--against"
    run(*command[:-1])
    assert json.loads(run(*command, out).stdout)["against"]["compared"] == 4
    is_changed = (pl.col("trace") == "b.csv") & (pl.col("policy") == "fifo")
    better = pl.col("miss_ratio") * pl.when(is_changed).then(0.99).otherwise(1.5)
    written(out).with_columns(better).write_parquet(old := tmp_path / "old.parquet")
    (found,) = json.loads(run(*command, old, status=1).stdout)["regressions"]
    assert (found["trace"], found["policy"], found["measure"]) == ("b.csv", "fifo", "miss_ratio")
    run(*command, old, "--tolerance", "2%")
    assert "no cell of this shootout" in run(*command, old, "--seed", 1, status=2).stderr
    assert "not a shootout's table" in run(*command, SAMPLE, status=2).stderr


def test_a_warning_is_given_once_with_its_code_and_its_traces(out):
    result = mrc.shootout({"a": SAMPLE, "b": SAMPLE}, out, policy="lru", sizes="1,2", system="hbm-only")
    (warning,) = [warning for warning in result.warnings if warning.code == "requests-exceed-hbm"]
    assert warning.startswith("a on hbm-only, b on hbm-only: ")
