"""A fault is planted in a plain model of a fleet, and `diagnose` sees only what that fleet logged."""

import json

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import mrc
from tests.diagnosis.fleets import DURATION_S, logged
from tests.traffic import requests

SOON_S = 0.05 * DURATION_S


def gap_in(trace, **options):
    return next((row for row in mrc.diagnose(trace, **options)["findings"] if row["kind"] == "reported-gap"), None)


def reported(trace):
    return int(np.sum(trace["cached_tokens"]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("room_blocks", [10**9, 800])
def test_a_healthy_log_raises_nothing(seed, room_blocks):
    assert mrc.diagnose(logged(seed, room_blocks=room_blocks, has_nodes=seed % 2))["findings"] == []


@pytest.mark.parametrize("has_nodes", [True, False])
@pytest.mark.parametrize("start_s", [700, 1800, 3000])
@pytest.mark.parametrize("fault", ["caching-off", "restart", "routing", "ttl", "capacity"])
def test_a_fall_is_dated_named_and_sized(fault, start_s, has_nodes):
    trace = logged(start_s, fault, start_s, has_nodes=has_nodes)
    gap = gap_in(trace)
    assert gap["since_s"] == pytest.approx(start_s - trace["time_s"][0].as_py(), abs=SOON_S)
    # Under a steady load and with no nodes to go by, a size and a TTL keep nearly the same.
    assert fault == gap["cause"] or (fault == "capacity" and not has_nodes and fault in gap["causes_alike"])
    assert gap["tokens_lost"] == pytest.approx(reported(logged(start_s)) - reported(trace), rel=0.1)
    assert (gap["nodes"], gap["models"], gap["tenants"]) == (None, None, None) and gap["usd"] > 0
    assert (gap["until_s"] is None) == (fault != "restart")


def test_the_report_draws_the_fall(tmp_path):
    windows = mrc.diagnose(logged(0, "caching-off"), html=tmp_path / "r.html").over_time
    early, late = (windows.filter(chosen) for chosen in (windows["start_s"] < 1600, windows["start_s"] > 1800))
    assert early["reported_hit_ratio"].min() > 0.5 and late["reported_hit_ratio"].max() == 0
    assert late["ceiling_hit_ratio"].min() > 0.7 and "reported-gap begins" in (tmp_path / "r.html").read_text("utf-8")


def test_the_ttl_and_the_size_that_fit_are_the_planted_ones():
    assert gap_in(logged(0, "ttl"))["ttl_s"] == pytest.approx(40, rel=0.05)
    assert gap_in(logged(0, "capacity"))["capacity_tokens"] == pytest.approx(150 * 64, rel=0.05)


@pytest.mark.parametrize("start_s", [0, 1800])
@pytest.mark.parametrize(
    "only", [("node", "pod-1"), ("tenant", "team-2"), ("model", "model-1")], ids=lambda only: only[0]
)
def test_a_fault_is_confined_to_its_label(only, start_s):
    gap = gap_in(logged(0, "caching-off", start_s, only=only))
    assert gap[f"{only[0]}s"] == [only[1]] and only[1] in gap["message"]
    assert gap["since_s"] == (pytest.approx(start_s, abs=SOON_S) if start_s else None)
    assert only[0] == "model" or sum(gap[column] is not None for column in ("nodes", "models", "tenants")) == 1


def test_a_fall_that_ended_says_when_and_a_steady_gap_has_no_date():
    gap = gap_in(logged(0, "ttl", 1000, 2000))
    assert [gap["since_s"], gap["until_s"]] == pytest.approx([1000, 2000], abs=SOON_S)
    steady = gap_in(logged(0, "capacity", 0))
    assert (steady["cause"], steady["since_s"], steady["until_s"]) == ("capacity", None, None)


def test_one_replicas_restart_is_found():
    gap = gap_in(logged(0, "restart", 1000, only=("node", "pod-1"), conversations=1500))
    assert (gap["cause"], gap["nodes"], gap["since_s"]) == ("restart", ["pod-1"], pytest.approx(1000, abs=SOON_S))


@pytest.mark.parametrize("seed", range(4))
def test_an_early_fall_in_a_short_log_is_dated(seed):
    trace = logged(seed, "caching-off", 700, conversations=40)
    times_s = trace["time_s"].to_numpy()
    gap = gap_in(trace)
    assert gap["cause"] == "caching-off" and gap["since_s"] + times_s[0] == pytest.approx(
        times_s[times_s >= 700][0], abs=SOON_S
    )


def test_replicas_that_each_see_a_system_prompt_for_the_first_time_are_no_fault():
    pairs = np.random.default_rng(0).integers(8, size=(300, 2)).tolist()
    cached = [4096 * (pair in pairs[:row]) for row, pair in enumerate(pairs)]
    paths = [[(tenant, 4096), (8 + row, 256)] for row, (tenant, _) in enumerate(pairs)]
    assert gap_in(requests(range(0, 3000, 10), paths, cached_tokens=cached)) is None


def test_an_engine_that_omits_zeros_is_read_and_one_that_falls_silent_is_warned_of():
    trace = pl.from_arrow(logged(0, "caching-off"))
    omitting = trace.with_columns(pl.col("cached_tokens").replace(0, None))
    assert gap_in(omitting) == gap_in(trace) and "omitted-zeros" in mrc.diagnose(omitting).warning_codes
    silent = mrc.diagnose(trace.with_columns(cached_tokens=pl.when(pl.col("time_s") < 1800).then("cached_tokens")))
    assert silent["findings"] == [] and "reports-stop" in silent.warning_codes


def test_a_given_system_that_explains_the_reports_leaves_no_gap():
    system = {"router": "recorded", "tier": "hbm=150"}
    assert gap_in(logged(0, "capacity", 0), **system) is None
    found = {
        row["kind"]: row for row in mrc.diagnose(logged(0, "routing"), router="recorded", tier="hbm=9999")["findings"]
    }
    assert list(found) == ["routing"] and found["routing"]["since_s"] == pytest.approx(1800, abs=SOON_S)


def test_an_engine_that_reports_more_than_hbm_holds_is_not_told_to_buy_more():
    result = mrc.diagnose(logged(), kv_tokens=10_000)
    assert result["findings"] == [] and result.hit_ratio == pytest.approx(result.observed["hit_ratio"], abs=0.02)
    assert "capacity" in mrc.diagnose(logged().drop_columns("cached_tokens"), kv_tokens=10_000).findings["kind"]


def test_a_fall_is_dated_without_prompts_and_found_without_times(run, tmp_path):
    trace = logged(0, "caching-off")
    pq.write_table(trace.select(["time_s", "input_tokens", "cached_tokens"]), tmp_path / "usage.parquet")
    (gap,) = json.loads(run("diagnose", tmp_path / "usage.parquet", "--json").stdout)["findings"]
    assert gap["since_s"] == pytest.approx(1800, abs=SOON_S) and gap["cause"] is None
    assert "The reported hits fell" in run("diagnose", tmp_path / "usage.parquet").stdout
    untimed = gap_in(trace.drop_columns("time_s"))
    assert (untimed["since_s"], untimed["cause"]) == (None, "caching-off") and "In a part" in untimed["message"]


def test_on_real_traffic_a_fall_is_dated_and_none_is_invented(shared):
    trace = mrc.ingest.load(next((shared / "data/mooncake").glob("conversation*"))).table
    served = mrc.simulate(trace, nodes=8, router="sticky", tier="dram=512GiB", tipping=False).requests
    assert gap_in(trace.append_column("cached_tokens", [served["hit_tokens"].to_numpy()])) is None
    fallen = served["hit_tokens"].to_numpy() * (trace["time_s"].to_numpy() < 2000)
    assert gap_in(trace.append_column("cached_tokens", [fallen]))["since_s"] == pytest.approx(2000, abs=SOON_S)
