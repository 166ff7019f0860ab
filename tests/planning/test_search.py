"""The search against plain enumeration, and the layouts and targets that it works with."""

import json
from itertools import product

import numpy as np
import pytest

import mrc
from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.commands import PlanOptions
from mrc.options.serving import FleetOptions
from mrc.planning import branch_and_bound
from mrc.planning.plan import plan_fleet
from mrc.planning.targets import TPOT, TTFT
from mrc.planning.trials import Replayer, Trial
from tests.traffic import conversations, picker, poisson_s, random_fleet, requests, simulated, unshared

QUICK = {"trust": False, "confidence": 0}
EXPERTS = {"model": "qwen3-30b-a3b", "gpu": "a100"}
FIGURES = ("nodes", "ttft_p99_s", "tpot_p99_s", "usd_per_mtok", "prices")


def chats(count=50, gap_s=1.0):
    return conversations(count, 4, 12.0, output_tokens=300, gap_s=gap_s, turn_tokens=8192)


def reproduced(run, path, fleet):
    again = json.loads(run("simulate", path, *fleet["simulate_args"], "--no-tipping", "--json").stdout)
    return [again[field] for field in FIGURES] == [fleet[field] for field in FIGURES]


@pytest.fixture(scope="module")
def every_layout():
    """Of up to 8 GPUs in all, by `simulate` alone."""
    results = []
    for gpus, nodes, prefill_nodes in product((1, 2, 4, 8), range(1, 9), range(8)):
        layouts = {(1, 1, 1), (1, gpus, 1)}
        layouts |= {(ranks, gpus, prefill) for ranks in (2, 4, 8) if ranks <= gpus for prefill in (1, ranks)}
        for ranks, groups, prefill_ranks in layouts if gpus * (nodes + prefill_nodes) <= 8 else ():
            layout = {"gpus": gpus, "nodes": nodes, "attention_dp": ranks, "expert_parallel": groups}
            if prefill_nodes:
                layout |= {"prefill_nodes": prefill_nodes, "prefill_attention_dp": prefill_ranks}
            if prefill_nodes or prefill_ranks == ranks:
                results.append(simulated(chats(), router="sticky", **layout, **EXPERTS))
    return results


@pytest.mark.parametrize(("ttft_s", "tpot_s"), [(30, 1), (2, 1), (3, 0.03), (10, 0.015)])
def test_the_search_over_layouts_finds_the_cheapest_of_all(every_layout, ttft_s, tpot_s):
    meeting = [one for one in every_layout if one.ttft_p99_s <= ttft_s and one.tpot_p99_s <= tpot_s]
    least = min(one.usd_per_mtok for one in meeting if not one.overloaded)
    vary = "nodes,gpus,attention-dp,expert-parallel,prefill-nodes"
    best = mrc.plan(chats(), ttft_p99=ttft_s, tpot_p99=tpot_s, router="sticky", vary=vary, **EXPERTS, **QUICK).best
    assert best["usd_per_mtok"] == least


@pytest.mark.parametrize("model", ["qwen3-32b", "qwen3-30b-a3b", "gemma-3-27b"])
def test_the_quick_search_equals_the_exhaustive_one_and_its_arguments_reproduce_it(model, run, tmp_path):
    mrc.convert(chats(40), output=(path := tmp_path / "trace.parquet"))
    options = {"model": model, "ttft_p99": "3s", "tier": {"dram": "0,256GiB,1TiB", "nvme": 0, "pool": "0,1TiB"}}
    quick, whole = (mrc.plan(path, exhaustive=flag, **options, **QUICK) for flag in (False, True))
    assert quick.best["usd_per_mtok"] == pytest.approx(whole.best["usd_per_mtok"], rel=0.001)
    assert quick.search["replays"] < whole.search["replays"] and quick.search["gap_share"] == 0
    assert (quick.best["gpus"] < 8 or model == "qwen3-32b") and reproduced(run, path, quick.best)


def test_a_search_that_is_cut_short_bounds_what_it_may_have_missed(monkeypatch):
    options = {"ttft_p99": "3s", "tpot_p99": "30ms", "tier": {"nvme": 0}} | EXPERTS | QUICK
    whole = mrc.plan(chats(), **options)
    monkeypatch.setattr(branch_and_bound, "_REPLAYS", (12, 12))
    monkeypatch.setattr(branch_and_bound, "_LEAD_REPLAYS", 12)
    cut = mrc.plan(chats(), **options)
    gap_share = cut.search["gap_share"]
    assert 0 < gap_share < 1 and cut.best["usd"] * (1 - gap_share) <= whole.best["usd"] < cut.best["usd"]
    assert f"up to {gap_share:.1%} less" in cut.warnings[cut["warning_codes"].index("search-cut-short")]


def test_a_replay_that_is_ended_early_never_claims_more_than_the_whole_one():
    ended = 0
    for seed in range(16):
        pick = picker(seed)
        options = random_fleet(pick) | pick({}, {"timeout": "3s", "retries": 1}) | {"warmup": pick(None, "20%")}
        trace = conversations(250, 3, 2.0, pick(None, 1.0), gap_s=pick(0.05, 0.3), turn_tokens=1500)
        replayer, trial = Replayer(FleetSetup(FleetOptions(**options)).prepare(load(trace))), Trial(())
        whole = replayer.run(trial, {}, None)
        key, margin = pick(TTFT, TPOT), pick(1.0, 1.5)
        assert (
            replayer.run(trial, {key: whole.latencies_s[key] or 1}, 1.0).duration_s is not None or "timeout" in options
        )
        limits = {key: 1.05 * whole.floors_s[key]}
        if (part := replayer.run(trial, limits, margin)).duration_s is None:
            ended += 1
            assert part.latencies_s[key] <= whole.latencies_s[key] + 1e-6, seed
            assert part.miss_factor(limits) > margin, seed
    assert ended >= 6


def test_a_long_trace_is_previewed_on_its_busiest_hour_to_the_same_end():
    times_s = np.sort(np.concatenate([poisson_s(0.03, 1200), 6 * 3600 + poisson_s(0.25, 700, 1)]))
    options = {"model": "llama-3.1-8b", "gpus": 1, "ttft_p99": "5s", "vary": "nodes,router"} | QUICK
    trace = unshared(times_s, 40_000)
    plan, planner = plan_fleet(PlanOptions(trace, **options))
    assert any(trial.conditions.is_peak for trial in planner.search.replays.done)
    assert plan.best["nodes"] > 1 and plan.best == mrc.plan(trace, exhaustive=True, **options).best


def test_the_busiest_hour_is_no_preview_where_its_hits_come_from_long_before():
    times_s = np.concatenate([np.linspace(0, 8 * 3600, 400), 16 * 3600 + np.arange(200) * 5.0])
    trace = requests(times_s, [[(number % 400, 20_000)] for number in range(600)])
    replayer = Replayer(FleetSetup(FleetOptions()).prepare(load(trace)))
    assert replayer.bounds.busiest_hour.sum() == 200 and replayer.peak(replayer.setup.system, None) is None


def test_a_target_for_tpot_binds_and_both_figures_are_always_shown(run, tmp_path):
    mrc.convert(chats(), output=(path := tmp_path / "trace.parquet"))
    options = {"ttft_p99": "10s", "router": "sticky", "vary": "nodes,prefill-nodes", "gpus": 2} | EXPERTS | QUICK
    loose, tight = (mrc.plan(path, tpot_p99=limit, **options).best for limit in (None, "15ms"))
    assert loose["tpot_p99_s"] > 0.015 >= tight["tpot_p99_s"] and tight["usd"] > loose["usd"]
    assert tight["prefill_nodes"] > 0 == loose["prefill_nodes"] and reproduced(run, path, tight)
    printed = run("plan", path, "--ttft-p99", "60s", "--nodes", 4, "--vary", "nodes", "--no-trust").stdout
    assert "and a p99 TPOT of" in printed
    assert mrc.plan(path, tpot_p99="1ms", **options).binds["kind"] == "step-time"


def test_a_class_has_its_own_target():
    short, long = unshared(poisson_s(2, 120), 1000), unshared(poisson_s(0.5, 30, 1), 50_000)
    options = {"vary": "nodes", "router": "least-loaded"} | QUICK
    mixed = {"chat": short, "documents": long}
    loose, tight = (mrc.plan(mixed, ttft_p99=target, **options) for target in ("20s", {"*": "20s", "chat": "1s"}))
    values_s = {row["class_name"]: row["value_s"] for row in tight["limits"]}
    assert tight.best["nodes"] > loose.best["nodes"] and values_s["chat"] <= 1 < values_s["*"]
    assert tight.best == mrc.plan(mixed, ttft_p99="20s, chat=1s", **options).best


def test_fp8_kv_is_tried_only_where_it_is_allowed():
    options = {"model": "qwen3-32b", "gpus": 2, "ttft_p99": "3s", "router": "sticky", "vary": "nodes"} | QUICK
    plain, halved = (mrc.plan(chats(), allow_fp8_kv=flag, **options).best for flag in (False, True))
    assert (plain["kv_bits"], halved["kv_bits"]) == (16, 8) and halved["usd"] < plain["usd"]


def test_a_replica_must_hold_the_longest_request():
    trace, options = unshared([0, 100, 200], [1000, 150_000, 1000]), {"model": "qwen3-32b", "ttft_p99": "10m"} | QUICK
    assert mrc.cost(model="qwen3-32b", gpus=1).hbm_kv_tokens < 150_000
    assert mrc.plan(trace, vary="nodes,gpus", **options).best["gpus"] == 2
    assert mrc.plan(trace, vary="nodes,gpus", max_context=2000, **options).best["gpus"] == 1
    assert mrc.plan(trace, vary="nodes", gpus=1, **options).binds["kind"] == "room"


def test_a_replica_has_its_share_of_a_servers_memory():
    options = {"model": "llama-3.1-8b", "ttft_p99": "10m", "tier": {"dram": "1TiB", "nvme": 0, "pool": 0}} | QUICK
    shared, given = (mrc.plan(unshared([0, 9], 1000), **options, **gpus).best for gpus in ({}, {"gpus": 1}))
    assert [(fleet["gpus"], fleet["tiers"][1]["size"]) for fleet in (shared, given)] == [(1, "128 GiB"), (1, "1 TiB")]


def test_threads_and_a_cluster_give_the_same_plan():
    distributed = pytest.importorskip("distributed")
    options = {"ttft_p99": "3s", "vary": "nodes,dram,router", "confidence": 0.5, "trust": False, "model": "qwen3-32b"}
    alone, threaded = (mrc.plan(chats(), threads=count, **options).to_json() for count in (1, 3))
    local = {"processes": False, "n_workers": 1, "dashboard_address": None, "protocol": "inproc"}
    with distributed.LocalCluster(**local) as cluster:
        assert alone == threaded == mrc.plan(chats(), scheduler=cluster, **options).to_json()
