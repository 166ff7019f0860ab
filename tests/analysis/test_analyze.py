import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrc
from tests.conftest import ROOT
from tests.policies.scenes import accesses, conversations, talk
from tests.traffic import unshared

SAMPLE = ROOT / "traces/sample.parquet"


@pytest.fixture(scope="module")
def sample():
    return mrc.analyze(SAMPLE)


def lru_hits(sizes, **options):
    return [row["hits"] for row in mrc.analyze(SAMPLE, policy="lru", sizes=sizes, **options)["curves"]]


def warned(result, text):
    return any(text in warning for warning in result.warnings)


def test_a_path_a_table_and_a_frame_give_the_same_curves(sample):
    for trace in (pq.read_table(SAMPLE), pl.read_parquet(SAMPLE)):
        assert mrc.analyze(trace).curves.equals(sample.curves)


def test_the_default_sizes_are_round_and_span_the_working_set(sample):
    lru = sample.curves.filter(policy="lru")
    assert lru["size"].to_list()[::5] == ["4 GiB", "128 GiB", "4 TiB"]
    assert lru["capacity"][-2] < sample.trace["working_set"] <= lru["capacity"][-1]
    assert lru["hits"][-1] == sample.summary["ceiling_hits"]


def test_sizes_take_every_unit_and_keep_their_order(sample):
    rows = mrc.analyze(SAMPLE, policy="lru", sizes="1TiB,7,500GB,3Mtok,10%,7")["curves"]
    assert [row["capacity"] for row in rows] == [52_428, 7, 23_841, 46_875, sample.trace["working_set"] // 10, 7]


def test_sizes_that_round_alike_are_told_apart():
    assert mrc.analyze(SAMPLE, policy="lru", sizes=[52428, 52429]).curves["size"].n_unique() == 2


def test_a_policy_named_twice_runs_once():
    assert mrc.analyze(SAMPLE, policy="lru,Opt,opt,lru", sizes=9).curves["policy"].to_list() == ["lru", "opt"]


def test_the_sizes_that_reach_the_ceiling_are_the_smallest(sample):
    for row in sample.summary["sizes_reaching"]:
        below, at = lru_hits([row["capacity"] - 1, row["capacity"]])
        assert below < row["share"] * sample.summary["ceiling_hits"] <= at


def test_the_cheapest_size_is_that_of_a_policy_that_can_be_run(sample):
    lru = sample.curves.filter(policy="lru")
    assert sample.summary["cheapest"]["usd"] == lru["usd"].min() > sample.curves["usd"].min()


def test_the_gap_closed_needs_no_baseline_to_be_named():
    loop = accesses(np.tile(np.arange(100), 30))
    lru, lirs, opt = mrc.analyze(loop, policy="lru,lirs,opt", sizes=50)["curves"]
    assert (lru["hits"], lirs["gap_closed"], opt["gap_closed"]) == (0, lirs["hits"] / opt["hits"], 1)
    assert mrc.analyze(loop, policy="lirs", sizes=50)["curves"] == [lirs]


def test_the_winner_changes_with_the_size_and_a_tie_changes_nothing():
    """A loop of 100 keys that moves on after each ten rounds defeats LRU until it fits."""
    loops = accesses([key for start in range(0, 1000, 100) for key in [*range(start, start + 100)] * 10])
    result = mrc.analyze(loops, policy="lirs,lru", sizes="2000,100,50")
    assert result.winners["policy"].to_list() == ["lirs", "lru", "lru"]
    assert result["winner_changes"] == [{"above": "50 objects", "up_to": "100 objects", "from": "lirs", "to": "lru"}]


def test_results_split_by_tenant_add_up():
    result = mrc.analyze(SAMPLE, sizes="64GiB", warmup="10%")
    sums = result.groups.filter(by="tenant").group_by("policy", maintain_order=True).agg(pl.sum("hits", "total"))
    assert result.groups["name"].n_unique() == 8
    assert sums.equals(result.curves.select("policy", "hits", "total"))


def test_retain_wraps_every_policy_but_keeps_its_name():
    trace = accesses(np.random.default_rng(0).zipf(1.3, 400) % 50)
    options = {"sizes": 8, "rate": 1, "debug": True}
    wrapped, plain = mrc.analyze(trace, policy="lfu+retain:for_s=5,lfu", **options)["curves"]
    (row,) = mrc.analyze(trace, policy="lfu", retain="5s", **options)["curves"]
    assert (row["policy"], row["hits"]) == ("lfu", wrapped["hits"]) != ("lfu", plain["hits"])


def test_threads_change_nothing():
    one, many = (mrc.analyze(SAMPLE, policy="segmented", threads=threads) for threads in (1, 4))
    assert one.to_json() == many.to_json()


def test_short_and_warming_traces_are_warned_of(sample):
    assert sample.warnings == []
    assert warned(mrc.analyze(pq.read_table(SAMPLE).slice(0, 100)), "too short to plan on")
    slow = conversations(talk("chat", 1, think={"p50": "4m", "p90": "6m"}), duration="12m")
    assert warned(mrc.analyze(slow), "too short for its reuse times")
    filling = accesses(np.tile(np.arange(1000), 3))
    assert warned(mrc.analyze(filling), "still warming up")
    assert not warned(mrc.analyze(filling, warmup=1000), "still warming up")


def test_bounds_that_are_not_exact_say_so():
    assert warned(mrc.analyze(SAMPLE, sizes=9, partial_block=True), "opt is approximate")
    assert warned(mrc.analyze(pa.table({"key": [1, 2, 1], "size_bytes": [1, 2, 1]}), sizes="2B"), "proven bound")


def test_a_log_of_lengths_has_no_hit_rate_and_says_so_once():
    result = mrc.analyze(pa.table({"time_s": [0, 1], "input_tokens": [900, 900], "output_tokens": [5, 5]}))
    assert result.curves["hits"].null_count() == len(result.curves)
    assert sum("no hit rate can be known" in warning for warning in result.warnings) == 1


def test_it_says_that_attention_ranks_would_split_its_one_cache():
    fleet = {"model": "qwen3-30b-a3b", "sizes": 10}
    whole, split = (mrc.analyze(unshared([0, 1], 640), attention_dp=ranks, **fleet) for ranks in (1, 4))
    assert set(split["warning_codes"]) - set(whole["warning_codes"]) == {"ranks-share-a-cache"}
