import numpy as np
import polars as pl
import pytest
from scipy import stats

import mrc
from tests.generators.made import frame, recipe, rows, zipf_exponent

WHOLE = {"rate": 1, "end": "1h"}
GROWTH = pl.col("input_tokens").diff().over("conversation")


def lognormal(p50, p90):
    return stats.lognorm(np.log(p90 / p50) / stats.norm.ppf(0.9), scale=p50)


def test_two_percentiles_give_a_lognormal_think_time():
    gaps_s = rows("30d", arrivals=WHOLE, turns=6, think={"p50": "40s", "p90": "5m"})["gap_s"].drop_nulls()
    assert stats.kstest(gaps_s, lognormal(40, 300).cdf).pvalue > 0.001


def test_pauses_take_their_share_and_their_distribution():
    pause = {"p50": "2h", "p90": "9h"}
    gaps_s = rows("300d", arrivals=WHOLE, turns=6, think=1, pause_share=0.2, pause=pause)["gap_s"].drop_nulls()
    pauses_s = gaps_s.filter(gaps_s > 1.001)
    assert stats.binomtest(len(pauses_s), len(gaps_s), 0.2).pvalue > 0.001
    assert stats.kstest(pauses_s, lognormal(7200, 32400).cdf).pvalue > 0.001


def test_every_percentile_and_bound_of_a_length_holds():
    lengths = {"min": 20, "p10": 30, "p50": 100, "p75": 4000, "p99": 9000, "max": 9500}
    made = rows(arrivals={"rate": 8}, message_tokens=lengths)["input_tokens"].to_numpy()
    assert [np.mean(made <= lengths[name]) for name in ("p10", "p50", "p75", "p99")] == pytest.approx(
        [0.1, 0.5, 0.75, 0.99], abs=0.007
    )
    assert (made.min(), made.max()) == (20, 9500)


def test_turns_follow_their_distribution():
    turns = rows("30d", arrivals={"rate": 3, "end": "1h"}, turns={"p50": 4, "p90": 15})["conversation"].unique_counts()
    for count in (1, 4, 15):
        assert (turns <= count).mean() == pytest.approx(lognormal(4, 15).cdf(count + 0.5), abs=0.015)


def test_context_grows_by_reply_and_message_and_all_but_the_message_hits():
    made = rows(turns=5, common_tokens=128, system_tokens=256, first_tokens=640)
    assert made["input_tokens"].to_list() == (1024 + 192 * made["turn"]).to_list()
    follow_ups = made.filter(pl.col("turn") > 0)
    assert (follow_ups["input_tokens"] - follow_ups["hit_tokens"]).unique().to_list() == [64]
    assert made.filter(turn=0)["hit_tokens"][1:].unique().to_list() == [384]


@pytest.mark.parametrize(
    ("keys", "growth", "missed"), [({"cache_replies": False}, 192, 192), ({"reasoning": 0.5}, 128, 128)]
)
def test_replies_that_are_not_cached_or_not_repeated_miss(keys, growth, missed):
    made = rows(turns=3, **keys).with_columns(growth=GROWTH).filter(pl.col("turn") > 0)
    assert made["growth"].unique().to_list() == [growth]
    assert (made["input_tokens"] - made["hit_tokens"]).unique().to_list() == [missed]


def test_tenants_are_zipf_popular_and_share_only_the_preamble():
    made = rows(arrivals={"rate": 10}, tenants=200, tenant_zipf=1.3, common_tokens=64, system_tokens=640)
    assert zipf_exponent(made["tenant"].to_physical()) == pytest.approx(1.3, abs=0.03)
    is_first_use = pl.col("tenant").is_first_distinct()
    assert made.filter(is_first_use)["hit_tokens"][1:].unique().to_list() == [64]
    assert made.filter(~is_first_use)["hit_tokens"].unique().to_list() == [704]


def test_system_share_leaves_the_other_conversations_without():
    lengths = rows(system_tokens=640, system_share=0.3)["input_tokens"]
    assert set(lengths) == {64, 704}
    assert stats.binomtest((lengths == 704).sum(), len(lengths), 0.3).pvalue > 0.001


def test_edits_regenerations_and_restarts_take_their_shares():
    made = rows(turns=8, first_tokens=6400, edit=0.1, regenerate=0.2, restart=0.15).with_columns(growth=GROWTH)
    made = made.filter(pl.col("turn") > 0)
    missed = made["input_tokens"] - made["hit_tokens"]
    assert (missed == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert (made["growth"] == 192).mean() == pytest.approx(0.55, abs=0.01)
    later = made.filter(pl.col("input_tokens") - pl.col("growth") > 6400)
    assert (later["hit_tokens"] == 0).mean() == pytest.approx(0.15, abs=0.01)
    assert ((later["growth"] == 0) & (later["input_tokens"] - later["hit_tokens"] == 64)).mean() == pytest.approx(
        0.1, abs=0.01
    )
    assert made["path"].list.len().max() <= 3


def test_compaction_keeps_the_limit_and_only_the_system_prompt_survives_it():
    made = rows(turns=40, system_tokens=640, context_limit_tokens=3200, compact_to=0.25).with_columns(growth=GROWTH)
    assert 3200 - 192 < (made["input_tokens"] + made["output_tokens"]).max() <= 3200
    compacted = made.filter(pl.col("growth") < 0)
    assert compacted.select("input_tokens", "hit_tokens").unique().rows() == [(640 + 640 + 64, 640)]


@pytest.mark.parametrize("preset", ["chat", "agent", "rag"])
def test_the_context_limit_holds_however_tight(preset):
    made = frame(mrc.synth(preset, requests=5000, set={"context_limit_tokens": 18000 if preset == "agent" else 5000}))
    assert (made["input_tokens"] + made["output_tokens"]).max() == (18000 if preset == "agent" else 5000)


@pytest.mark.parametrize("inherit", [0, 1])
def test_subagents_fork_and_their_parent_waits(inherit):
    subagents = {"share": 0.25, "count": 2, "inherit": inherit, "turns": 3, "think": 5}
    subagents |= {"message_tokens": 64, "reply_tokens": 0}
    made = rows("1d", arrivals=WHOLE, turns=2, think=30, system_tokens=640, first_tokens=1280, subagents=subagents)
    parents, children = made.filter(pl.col("class") == "plain"), made.filter(pl.col("class") == "plain-subagent")
    forked = children["conversation"].unique()
    assert stats.binomtest(len(forked), len(parents) // 2, 0.25).pvalue > 0.001
    assert len(children) == 6 * len(forked)
    assert (children["input_tokens"] - children["hit_tokens"]).unique().to_list() == [64]
    assert children["hit_tokens"].min() == 640 + inherit * (1280 + 128)
    spans = parents.group_by("conversation").agg(span_s=(pl.col("time_s").max() - pl.col("time_s").min()).round(3))
    assert dict(spans.select(pl.col("conversation").is_in(forked.implode()), "span_s").unique().rows()) == {
        True: 45,
        False: 30,
    }


def test_workloads_mix_without_sharing_or_disturbing_each_other():
    alone = recipe(turns=3, system_tokens=640, tenants=["acme"], model="a")
    other = alone["workload"][0] | {"name": "other", "tenants": ["globex"], "model": "b", "arrivals": {"rate": 3}}
    mixed = frame(mrc.synth(alone | {"workload": [other, *alone["workload"]]}))
    columns = ["time_s", "input_tokens", "hit_tokens", "turn"]
    assert mixed.filter(model="a").select(columns).equals(frame(mrc.synth(alone)).select(columns))
    assert set(mixed.select("class", "tenant", "model").rows()) == {("plain", "acme", "a"), ("other", "globex", "b")}
    assert (mixed["model"] == "b").mean() == pytest.approx(0.75, abs=0.02)
    assert mixed["time_s"].is_sorted()


def test_a_reply_stops_for_a_tool_exactly_when_the_next_turn_brings_its_result():
    waits = {"think": "5s", "pause": "10m", "pause_share": 0.3, "tool_share": 0.9, "pause_tool_share": 0.2}
    lengths = {"turns": 8, "message_tokens": 50, "reply_tokens": 20}
    agent = {"name": "agent", "arrivals": {"rate": 0.5, "end": "1h"}, "regenerate": 0.1, **lengths, **waits}
    agent["subagents"] = {"share": 0.1, "tool_share": 1, **lengths}
    chat = {"name": "chat", "arrivals": {"rate": 0.1, "end": "1h"}, **lengths}
    rows = mrc.synth({"duration": "9h", "workload": [chat, agent]}).table.drop_columns("path").to_pylist()
    turns = {(row["conversation"], row["turn_id"]): row for row in rows}
    results = {(row["conversation"], row["parent_turn_id"]) for row in rows if row["after_tool_result"]}
    for name, row in turns.items():
        assert row["stop_reason"] == (None if row["class"] == "chat" else "tool_use" if name in results else "end_turn")
        if row["class"] == "agent-subagent":
            parent = turns[row["conversation"], row["parent_turn_id"]]
            assert parent["stop_reason"] == "tool_use"
            assert row["after_tool_result"] == (parent["class"] == "agent-subagent")
    for think_s, share in ((5, 0.9), (600, 0.2)):
        waited = [row["after_tool_result"] for row in rows if (row["class"], row["think_s"]) == ("agent", think_s)]
        # A repeated prompt brings no result.
        assert np.mean(waited) == pytest.approx(share * 0.81 / 0.91, abs=0.03)
