"""Each policy for inference beats LRU on the traffic and the measure that it exists for."""

import numpy as np
import pytest

import mrc
from tests.policies.scenes import accesses, beside_lru, conversations, talk


@pytest.fixture(scope="module")
def flooded():
    """Live conversations among one-off prompts."""
    return conversations(talk("interactive", 0.2, first_tokens=4000), talk("batch", 1, turns=1, message_tokens=4000))


def test_length_aware_spares_the_longest_prompts_their_stall():
    trace = conversations(talk("long", 0.02, first_tokens=64000), talk("short", 0.5, first_tokens=3000))
    lru, own = beside_lru(trace, "length-aware", 2000)
    assert own["missed_tokens_p99"] < lru["missed_tokens_p99"] / 2


def test_cost_aware_spends_less_on_prefill_where_some_contexts_are_very_long():
    trace = conversations(talk("long", 0.01, first_tokens=400_000), talk("short", 1, first_tokens=3000), duration="1h")
    lru, own = beside_lru(trace, "cost-aware", 6000)
    assert own["prefill_usd"] < 0.9 * lru["prefill_usd"]


def test_tail_lru_brings_more_requests_within_its_target():
    lru, own = beside_lru(conversations(talk("chat", 0.3, first_tokens=7000, turns=12)), "tail-lru", 1000)
    assert own["missed_tokens_p90"] <= 8192 < lru["missed_tokens_p90"]


def test_workload_aware_learns_which_class_returns(flooded):
    lru, own = beside_lru(flooded, "workload-aware", 600)
    assert own["hits"] > 3 * lru["hits"]


def test_segmented_keeps_live_conversations_through_a_flood(flooded):
    lru, own = beside_lru(flooded, "segmented", 600)
    assert own["hits"] > 2 * lru["hits"]


def test_residency_protects_the_latency_critical_class(flooded):
    groups = mrc.analyze(flooded, policy="lru,residency", sizes=600)["groups"]
    lru, own = (row["hit_ratio"] for row in groups if (row["by"], row["name"]) == ("class", "interactive"))
    assert own > 2 * lru


def test_residency_infers_which_prefixes_are_shared():
    tenants = talk("a", 0.2, turns=1, tenants=10, system_tokens=4096)
    lru, own = beside_lru(conversations(tenants, talk("b", 2, turns=1, message_tokens=4000)), "residency", 600)
    assert own["hits"] > 2 * lru["hits"]


def test_extent_lru_keeps_an_extent_whose_neighbours_are_in_use():
    """Ten extents are each read in turn, a key at a time, among scans."""
    turns = np.arange(8000)
    slow, scan = turns % 10 * 16 + turns // 10 % 16, 1000 + np.arange(3 * len(turns)).reshape(-1, 3)
    first_reading = np.arange(160)
    lru, own = beside_lru(accesses([*first_reading, *np.column_stack([slow, scan]).ravel()]), "extent-lru", 400)
    assert own["hit_ratio"] > lru["hit_ratio"] + 0.2


def test_hot_zone_shields_hot_keys_from_scans():
    rounds = [[*np.tile(np.arange(20), 3), *range(1000 * turn, 1000 * turn + 600)] for turn in range(1, 30)]
    lru, own = beside_lru(accesses(np.ravel(rounds)), "hot-zone", 500)
    assert own["hits"] > 1.2 * lru["hits"]


def test_regret_learns_that_strangers_push_out_what_returns():
    regulars = np.random.default_rng(0).integers(150, size=10_000)
    trace = accesses(np.column_stack([regulars, 1000 + np.arange(20_000).reshape(-1, 2)]).ravel())
    lru, own = beside_lru(trace, "regret", 200)
    assert own["hits"] > 1.5 * lru["hits"]


def test_residency_loses_where_the_protected_class_never_returns():
    trace = conversations(talk("batch", 0.2, first_tokens=4000), talk("interactive", 1, turns=1, message_tokens=4000))
    lru, own = beside_lru(trace, "residency", 2000)
    assert own["hits"] < lru["hits"]
