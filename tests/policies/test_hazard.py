from dataclasses import replace

import numpy as np
import pytest

import mrc
from mrc.ingest import load
from mrc.jit import uncompiled
from mrc.policies.inference.hazard import history
from mrc.policies.inference.hazard.life_table import BUCKETS, LifeTable, bucket_of, bucket_start
from mrc.policies.inference.hazard.objects import _feature_levels
from mrc.policies.spec import PolicySpec
from tests.naive.policies import hazard as naive
from tests.naive.policies.hazard_prefixes import Prefixes
from tests.policies.cases import COMPILES_ALL, Case
from tests.policies.scenes import accesses, agents, beside_lru, conversations, talk
from tests.policies.test_registry import assert_equals_twin

SLOW = pytest.mark.skipif(not COMPILES_ALL, reason="slow, or compiles hazard once more; set MRC_TEST_COMPILE_ALL=1")


def test_buckets_tile_the_ages():
    assert [bucket_start(bucket) for bucket in range(BUCKETS + 1)] == naive.STARTS
    ages = [age for start in naive.STARTS[1:-1] for age in (start - 1, start)]
    assert [bucket_of(age) for age in ages] == [naive.bucket(age) for age in ages]
    assert bucket_of(2**62) == BUCKETS - 1


@pytest.mark.parametrize("in_bytes", [False, True])
def test_the_life_table_equals_its_twin(in_bytes):
    rng, levels = np.random.default_rng(2 * in_bytes), _feature_levels(in_bytes)
    table, kinds = LifeTable.empty(levels), levels.shape[1]
    np.add.at(table.reuses, (rng.integers(kinds, size=400), rng.integers(6, 30, 400)), rng.random(400))
    for _ in range(2):
        waits = [(int(rng.integers(kinds)), int(2 ** rng.uniform(0, 18)), rng.random()) for _ in range(300)]
        reuses = table.reuses.copy()
        expected = naive.fitted_chances(naive.feature_levels(in_bytes), reuses, waits)
        for wait in waits:
            table.add_open_wait(*wait)
        table.fit(0.5)
        np.testing.assert_allclose(table.chances, expected, rtol=1e-9)
        np.testing.assert_allclose(table.reuses, reuses / 2)
        for kind, age, _ in waits[:50]:
            assert table.promise(kind, age) == pytest.approx(naive.promise(expected[kind], age), rel=1e-9)


def test_it_waits_out_pauses_that_lru_cannot():
    trace = conversations(talk("chat", 0.5, first_tokens=4000, think={"p50": "90s", "p90": "110s"}))
    lru, own = beside_lru(trace, "hazard", 2000)
    assert own["hit_ratio"] > lru["hit_ratio"] + 0.25


def test_it_learns_how_turns_end_and_the_plugin_cannot():
    trace = conversations(agents(0.15)).table
    blind = trace.drop_columns(["stop_reason", "after_tool_result"])
    renamed = trace.set_column(
        trace.column_names.index("stop_reason"),
        "stop_reason",
        [[{"tool_use": "function_call", "end_turn": "stop"}[reason] for reason in trace["stop_reason"].to_pylist()]],
    )
    (lru, seeing, plugin), (_, unseeing, _), (_, of_another_provider, _) = (
        [row["hit_ratio"] for row in mrc.analyze(table, policy="lru,hazard,vllm-hazard", sizes=300)["curves"]]
        for table in (trace, blind, renamed)
    )
    assert seeing == of_another_provider > unseeing + 0.05
    assert plugin == unseeing >= lru - 0.005


def test_it_learns_behind_a_system_prompt_that_is_most_of_each_request():
    trace = conversations(talk("chat", 0.5, turns=3, common_tokens=8000, think={"p50": "90s", "p90": "110s"}))
    lru, own = beside_lru(trace, "hazard", 110)
    assert lru["hit_ratio"] < own["hit_ratio"] and own["gap_closed"] > 0.5


def test_without_times_it_counts_steps():
    trace = conversations(talk("chat", 0.5, first_tokens=4000, think={"p50": "90s", "p90": "110s"})).table
    lru, own = beside_lru(trace.drop_columns(["time_s", "think_s"]), "hazard", 2000)
    assert own["hit_ratio"] > lru["hit_ratio"] + 0.2


@pytest.mark.parametrize("text", ["hazard", "hazard:value=dollars", "vllm-hazard:hints=true"])
@pytest.mark.parametrize("forgets", [False, True])
def test_it_equals_its_twin_once_it_has_learnt(monkeypatch, text, forgets):
    if forgets:
        monkeypatch.setattr(history, "history_limits", lambda capacity_blocks: (25, 90))
        monkeypatch.setattr(Prefixes, "most_runs", 25)
        monkeypatch.setattr(Prefixes, "most_keys", 90)
    assert_equals_twin(Case.random("requests", 21, scale=4), PolicySpec.parse(text), [25])


def test_it_equals_its_twin_when_more_waits_are_due_than_a_fit_takes():
    case = Case.random("requests", 22, scale=8)
    rows = [row | {"time_s": row["index"] / 100 + 50 * max(0, row["index"] - 250)} for row in case.rows]
    assert_equals_twin(replace(case, rows=rows), PolicySpec.parse("hazard"), [25])


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_its_twin_with_checkpoints(seed):
    with uncompiled():
        assert_equals_twin(Case.with_checkpoints(seed), PolicySpec.parse("hazard"), [40])


def test_it_loses_little_when_conversations_stop_pausing():
    """It has learnt that nothing comes back within a minute."""
    slow = talk("slow", 0.5, first_tokens=4000, think={"p50": "90s", "p90": "110s"})
    quick = talk("quick", 0.5, first_tokens=4000, think={"p50": "5s", "p90": "10s"})
    slow["arrivals"]["end"] = quick["arrivals"]["start"] = "15m"
    lru, own = beside_lru(conversations(slow, quick, duration="45m"), "hazard", 600, warmup="25m")
    assert own["hit_ratio"] >= lru["hit_ratio"] - 0.005 > 0.5


def test_it_loses_little_when_the_traffic_betrays_what_it_learnt():
    """Keys used once never return, until they all do."""
    rng = np.random.default_rng(0)
    lesson = np.column_stack([rng.integers(30, size=150), 1000 + np.arange(150)]).ravel()
    betrayal = [key for start in range(5000, 5400, 115) for key in [*range(start, start + 115)] * 2]
    lru, own = beside_lru(accesses([*lesson, *betrayal]), "hazard", 120, debug=True)
    assert own["hit_ratio"] >= lru["hit_ratio"] - 0.005


def test_it_closes_the_gap_on_the_conversation_trace(shared):
    rows = mrc.analyze(shared / "data/mooncake", policy="hazard", sizes="1638,3276,6553,13107,26214")["curves"]
    assert np.mean([row["gap_closed"] for row in rows]) >= 0.22
    assert min(row["gap_closed"] for row in rows) > 0


@SLOW
def test_it_closes_the_gap_on_agents_that_it_was_not_tuned_on(shared):
    table = load(shared / "data/weka").table
    held_out = table.filter(table["conversation"].to_numpy() % 2 == 1)
    sizes = "9830,19660,32768,52428,78643"
    rows = mrc.analyze(held_out, concurrency=64, policy="hazard", sizes=sizes)["curves"]
    assert np.mean([row["gap_closed"] for row in rows]) >= 1 / 3
    assert min(row["gap_closed"] for row in rows) > 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mooncake", {"sizes": "0.1%,30%,60%"}),
        ("ragpulse", {"sizes": "0.1%,1%,10%"}),
        ("vllm-log", {"sizes": "3%,10%,30%"}),
        ("dynamo", {"sizes": "10%,30%,60%"}),
        pytest.param("weka", {"sizes": "256GiB,16TiB", "block_size": 512}, marks=SLOW),
        pytest.param("cache2k/web07.trace.xz", {"sizes": "400,5000,10000"}, marks=SLOW),
        pytest.param("cache2k/orm-busy.trace.xz", {"sizes": "1252,20000"}, marks=SLOW),
        pytest.param("moe/qwen.route.csv", {"sizes": "10%,50%,80%"}, marks=SLOW),
        pytest.param("moe/gptoss.route.csv", {"sizes": "10%,30%,50%,80%"}, marks=SLOW),
    ],
)
def test_it_stays_within_half_a_point_of_lru(shared, name, options):
    rows = mrc.analyze(shared / "data" / name, policy="lru,hazard", **options)["curves"]
    for lru, own in zip(rows, rows[len(rows) // 2 :], strict=False):
        assert own["hit_ratio"] >= lru["hit_ratio"] - 0.005, own["size"]
