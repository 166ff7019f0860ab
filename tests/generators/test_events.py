import numpy as np
import polars as pl
import pytest

import mrc
from mrc.generators.events import rewrite
from mrc.generators.requests import entries_of
from mrc.generators.rng import Rng
from tests.generators.made import EVENTS, frame, hit_ratio, rows
from tests.naive import prompts

CHAT = {"arrivals": {"rate": 0.5, "lead_in": "1h"}, "turns": 20, "think": {"p50": 20, "p90": 40}, "system_tokens": 1280}
AFTER = pl.col("time_s") >= 3600


def spelled(paths):
    return [prompts.spelled(list(zip(*paths.where(paths.rows == row)[1:], strict=True))) for row in range(15)]


@pytest.mark.parametrize("seed", range(20))
def test_rewritten_paths_share_what_rewritten_tokens_share(seed):
    random = np.random.default_rng(seed)
    branch, leaf = random.integers(0, 3, (2, 15))
    columns = [
        (branch * 0, branch * 0 + 3),
        (1 + branch, 2 * branch),
        (4 + 3 * branch + leaf, random.integers(0, 6, 15)),
    ]
    paths, is_changed, versions = entries_of(columns), random.random(15) < 0.7, random.integers(0, 2, 15)
    depth = seed % 10
    expected = [
        prompts.rewrite(tokens, depth, version) if changed else tokens
        for tokens, changed, version in zip(spelled(paths), is_changed, versions, strict=True)
    ]
    rewritten = rewrite(paths, is_changed, depth, Rng.seeded(seed).numbered(versions))
    assert prompts.sharing(spelled(rewritten)) == prompts.sharing(expected)


def test_a_prompt_update_costs_each_live_conversation_one_miss_from_its_depth():
    before, after = rows(**CHAT), rows(events=[{"kind": "prompt-update", "at": "1h", "depth_tokens": 320}], **CHAT)
    assert after.drop("path", "hit_tokens").equals(before.drop("path", "hit_tokens"))
    lost = after.filter(after["hit_tokens"] != before["hit_tokens"])
    live = before.filter(AFTER).filter(pl.col("conversation").is_first_distinct() & (pl.col("gap_s") > 0))
    assert len(live) > 100
    assert set(lost.filter(pl.col("turn") > 0)["time_s"]) == set(live["time_s"])
    assert lost["hit_tokens"].to_list() == [320] + [1280] * (len(lost) - 1)


def test_a_gradual_rollout_dips_less_than_a_sudden_one():
    def deepest_dip(over):
        made = rows(events=[{"kind": "model-rollout", "model": "new", "at": "1h", "over": over}], **CHAT)
        return hit_ratio(made, 1800, 3600) - min(hit_ratio(made, at, at + 20) for at in range(3600, 5400, 20))

    assert deepest_dip(0) > 0.4
    assert deepest_dip("30m") < 0.05


def test_a_rollout_moves_conversations_evenly_and_for_good():
    made = rows(events=[{"kind": "model-rollout", "model": "new", "at": "30m", "over": "1h"}], **CHAT)
    is_new = (made["model"] == "new").to_numpy()
    shares = [is_new[made["time_s"] // 1800 == half_hour].mean() for half_hour in range(4)]
    assert shares == pytest.approx([0, 0.25, 0.75, 1], abs=0.04)
    assert made.select((pl.col("model") == "new").cast(int).diff().over("conversation").min()).item() == 0
    assert made.filter(model="new")["hit_tokens"][0] == 0


def test_an_index_switch_keeps_the_system_prompt_and_loses_the_documents():
    documents = {"count": 10, "zipf": 0, "tokens": 640}
    made = rows(events=[{"kind": "index-switch", "at": "1h"}], system_tokens=320, documents=documents).filter(AFTER)
    assert dict(made["hit_tokens"].value_counts().rows()) == {320: 10, 960: len(made) - 10}


def test_a_nonce_ends_all_sharing_at_its_depth_while_it_lasts():
    made = rows(events=[{"kind": "nonce", "depth_tokens": 1400, "at": "30m", "until": "1h"}], **CHAT)
    assert made.filter(pl.col("time_s").is_between(1800, 3600))["hit_tokens"].max() == 1400 // 64 * 64
    assert hit_ratio(made, 4200) > 0.95


def test_a_timestamp_is_shared_only_within_its_period():
    made = rows(events=[{"kind": "timestamp", "depth_tokens": 128, "every": "5m"}], **CHAT)[1:]
    assert (made["hit_tokens"] == 128).sum() == 23
    is_same_period = (pl.col("time_s") // 300).diff().over("conversation") == 0
    assert made.filter(is_same_period)["hit_tokens"].min() > 1280
    assert made.filter(~is_same_period)["hit_tokens"].max() == 1280


def test_a_session_id_ends_sharing_between_conversations_only():
    made = rows(events=[{"kind": "session-id", "depth_tokens": 128}], **CHAT)
    assert made.filter(turn=0)["hit_tokens"].max() == 128
    assert made.filter(pl.col("turn") > 0)["hit_tokens"].min() > 1280


def test_an_event_can_touch_one_tenant():
    made = rows(events=[{"kind": "nonce", "depth_tokens": 0, "tenant": "b"}], tenants=["a", "b"], **CHAT)
    assert hit_ratio(made.filter(tenant="b")) == 0
    assert hit_ratio(made.filter(tenant="a")) > 0.95


def test_all_events_together_leave_one_consistent_tree():
    needs = {"model-rollout": {"model": "new", "over": "5m"}, "prompt-update": {"depth_tokens": 700, "over": "9m"}}
    needs |= {kind: {"depth_tokens": 3000 * 2**n} for n, kind in enumerate(["timestamp", "session-id", "nonce"])}
    events = [{"kind": kind, "at": 100 * n} | needs.get(kind, {}) for n, kind in enumerate(EVENTS)]
    recipe = {"duration": "20m", "workload": [{"preset": name} for name in ("chat", "agent", "rag")]}
    # Analysis refuses a chain that starts in two places.
    calm, eventful = frame(mrc.synth(recipe)), frame(mrc.synth(recipe | {"event": events}))
    assert (eventful["hit_tokens"] <= calm["hit_tokens"]).all()
    assert hit_ratio(eventful) < hit_ratio(calm) / 2
    lengths = pl.col("path").list.eval(pl.element().struct.field("tokens")).list.sum()
    assert eventful.select((lengths == pl.col("input_tokens") + pl.col("output_tokens")).all()).item()
