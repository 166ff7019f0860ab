import json

import pytest

import mrc
from mrc.planning import preparation
from mrc.report.plan import describe
from mrc.trace.parquet import write_trace
from tests.naive.commands import started
from tests.policies.scenes import conversations, talk

OPTIONS = {"gpus": 4, "router": "sticky", "warmup": "50%", "confidence": 0, "ttft_p99": "5s"}


@pytest.fixture(scope="module")
def crowded():
    """Long conversations come back after a minute, among prompts that never do."""
    chat = talk("chat", 0.06, turns=12, first_tokens=24000, think={"p50": "60s", "p90": "90s"}, reply_tokens=20)
    return conversations(chat, talk("once", 0.7, turns=1, first_tokens=14000, reply_tokens=20), duration="25m")


def test_the_plugin_is_recommended_where_it_saves_a_part(crowded, run, tmp_path):
    plan = mrc.plan(crowded, **OPTIONS, vary="nodes,dram,policy", block_size=1024)
    fleet, settings = plan.plugin["fleet"], plan.plugin["settings"]
    (dram,), (plain_dram,) = (row["tiers"][1:] for row in (fleet, plan.recommended))
    assert (dram["policy"], plain_dram["policy"]) == ("vllm-hazard", "lru")
    assert fleet["nodes"] == plan.recommended["nodes"] and dram["capacity_bytes"] < plain_dram["capacity_bytes"]
    assert plan.plugin["saving_usd_per_month"] == plan.recommended["usd_per_month"] - fleet["usd_per_month"] > 0

    write_trace(crowded, path := tmp_path / "trace.parquet")
    own, lru = (
        json.loads(run("simulate", path, *arguments, "--no-tipping", "--json").stdout)
        for arguments in (
            fleet["simulate_args"],
            [word.replace("vllm-hazard", "lru") for word in fleet["simulate_args"]],
        )
    )
    assert own["ttft_p99_s"] == fleet["ttft_p99_s"] <= 5 < lru["ttft_p99_s"]
    assert lru["hit_ratio"] == plan.plugin["lru_hit_ratio"] < fleet["hit_ratio"]

    extra = started(settings)[1].connectors["OffloadingConnector"]
    assert (extra["eviction_policy"], extra["cache_policy_module_path"]) == ("HazardPolicy", "mrc.plugins.vllm_hazard")
    assert not settings["lacks"] and "HazardPolicy" not in str(plan["settings"])
    page = describe(plan)
    assert any("plug-in has never run on a GPU" in answer for answer in page.answers)
    assert "never run on a GPU" in str(page.sections[-1]) and "HazardPolicy" in str(page.sections[-1])


def test_it_saves_a_node_with_the_margin_and_in_larger_blocks(crowded, monkeypatch):
    monkeypatch.setattr(preparation, "_MOST_BLOCKS", 30_000)
    plan = mrc.plan(crowded, **OPTIONS | {"spare": 1, "ttft_p99": "10s"}, vary="nodes,policy", tier="dram=128GiB")
    fleet = plan.plugin["fleet"]
    assert 2 < fleet["nodes"] < plan.recommended["nodes"] and "--block-size" in fleet["simulate_args"]


@pytest.mark.parametrize(
    "options",
    [{"tier": "dram=512GiB"}, {"policy": "lru"}, {"engine": "sglang"}, {"vary": "dram"}, {"write": "selective"}],
    ids=["no saving", "a policy is given", "another engine", "the policy is not varied", "another way to write"],
)
def test_it_is_not_recommended_otherwise(crowded, monkeypatch, options):
    for check in ("next_tib", "prices", "resampled", "opportunity", "other_gpus"):
        monkeypatch.setattr(f"mrc.planning.plan.SensitivityChecks.{check}", lambda *arguments: [])
    monkeypatch.setattr("mrc.planning.plan.stress", lambda *arguments: [])
    plan = mrc.plan(crowded, **OPTIONS | {"nodes": 2, "vary": "dram,policy"} | options, block_size=1024)
    assert plan.recommended and plan.plugin is None
