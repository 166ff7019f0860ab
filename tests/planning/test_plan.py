import json
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest

import mrc
from mrc import MrcError
from mrc.catalog.systems import presets
from tests.conftest import ROOT
from tests.traffic import by_name, conversations, poisson_s, requests, simulated, unshared

BLOCK = {"block_size": 1024}
QUICK = "--no-trust", "--confidence", "0"


@pytest.fixture(scope="module")
def agents():
    """Long contexts that return too seldom for HBM to hold them."""
    rng = np.random.default_rng(0)
    cells = sorted((turn * 100 + rng.uniform(0, 100), number, turn) for turn in range(10) for number in range(70))
    paths = [[(number, 30_000 + 2048 * turn)] for _, number, turn in cells]
    return requests([time_s for time_s, _, _ in cells], paths, 50, conversation=[number for _, number, _ in cells])


def planned(trace, **options):
    return mrc.plan(trace, **{"trust": False, "warmup": "10%", "confidence": 0} | BLOCK | options)


def dram_bytes(fleet):
    return sum(
        tier["capacity_bytes"] * tier["instances"] for tier in fleet["tiers"] if tier["name"] in ("dram", "pool")
    )


def test_the_conversation_trace_is_planned_cheaper_and_its_arguments_reproduce_it(shared, run):
    path = shared / "data/mooncake/conversation_trace.jsonl"
    plan = json.loads(run("plan", path, "--ttft-p99", "8s", "--gpus", 8, *QUICK, "--json").stdout)
    assert plan["best"]["ttft_p99_s"] <= 8 and plan["best"]["usd_per_mtok"] <= 0.85 * plan["baseline"]["usd_per_mtok"]
    for fleet in (plan["best"], plan["baseline"], plan["frontier"][0]):
        again = json.loads(run("simulate", path, *fleet["simulate_args"], "--no-tipping", "--json").stdout)
        assert [again[field] for field in ("nodes", "ttft_p99_s", "usd_per_mtok")] == [
            fleet[field] for field in ("nodes", "ttft_p99_s", "usd_per_mtok")
        ]


@pytest.mark.parametrize("target_s", [0.3, 0.8, 3, 6])
def test_the_search_finds_the_optimum_of_a_grid_that_can_be_enumerated(agents, grid, target_s):
    options, results = grid
    meeting = [result.usd_per_mtok for result in results if result.ttft_p99_s <= target_s and not result.overloaded]
    plan = planned(agents, ttft_p99=target_s, **options)
    assert plan.meets_target == bool(meeting)
    assert not meeting or plan.best["usd_per_mtok"] == min(meeting)


@pytest.fixture(scope="module")
def grid(agents):
    drams, pools, routers, writes = (
        ("0", "256GiB", "1TiB"),
        ("0", "2TiB"),
        ("kv-aware", "round-robin"),
        ("write-through", "write-back"),
    )
    results = [
        simulated(
            agents,
            nodes=nodes,
            router=router,
            tier=[f"dram={dram},write={write}", f"pool={pool},write=write-through"],
            warmup="10%",
            **BLOCK,
        )
        for nodes, dram, pool, router, write in product((1, 2, 3), drams, pools, routers, writes)
        if "0" in (dram, pool)
    ]
    options = {
        "nodes": "1-3",
        "tier": {"dram": drams, "pool": pools, "nvme": 0},
        "router": routers,
        "write": writes,
        "policy": "lru",
    }
    return options, results


def test_dearer_dram_never_buys_more_and_a_tighter_target_never_costs_less(agents):
    bought = [
        dram_bytes(planned(agents, ttft_p99="3s", price={"dram": usd}, vary="nodes,dram,pool", router="sticky").best)
        for usd in (0.3, 3, 30, 300)
    ]
    assert bought == sorted(bought, reverse=True) and bought[0] > bought[-1] == 0
    costs = [
        planned(agents, ttft_p99=target_s, vary="nodes,dram,pool", router="sticky").best["usd_per_mtok"]
        for target_s in (0.3, 0.5, 2, 4, 20)
    ]
    assert costs == sorted(costs, reverse=True) and costs[0] > costs[-1]


def test_agents_gain_from_a_tier_and_the_saving_is_split_and_paid_back(agents):
    plan = planned(agents, ttft_p99="3s", purchase="dram=48", policy="lru", router="kv-aware")
    best, saving = plan.best, plan.saving
    assert dram_bytes(best) > 0 and saving["share_over_hbm_kv_router"] > 0.15
    parts = [saving[f"{part}_usd_per_month"] for part in ("routing", "hardware", "policy")]
    assert sum(parts) == pytest.approx(plan.baseline["usd_per_month"] - best["usd_per_month"]) and parts[1] > 0
    assert saving["purchase_usd"] == pytest.approx(48 * dram_bytes(best) / 1e9)
    assert saving["payback_months"] == pytest.approx(
        saving["purchase_usd"] / (saving["usd_per_month"] + saving["purchase_usd"] / 48)
    )


def test_traffic_that_shares_nothing_buys_nothing():
    plan = planned(unshared(poisson_s(4, 600), 8192, output_tokens=20), ttft_p99="2s")
    assert [tier["name"] for tier in plan.best["tiers"]] == ["hbm"] and plan.best["nodes"] > 1


def test_vary_keeps_the_rest_of_the_current_system(agents, tmp_path):
    (tmp_path / "ours.toml").write_text("nodes = 2\nrouter = 'sticky'\n[[tier]]\nname = 'dram'\ncapacity = '2TiB'")
    plan = planned(agents, ttft_p99="1s", current=tmp_path / "ours.toml", vary="dram")
    assert (plan.best["nodes"], plan.best["router"]) == (2, "sticky")
    assert 0 < dram_bytes(plan.best) < dram_bytes(plan.baseline)
    assert plan.best["simulate_args"].count("--system") == 1


def test_a_drive_that_would_wear_out_is_not_bought_and_budgets_bind(agents):
    only_ssd = {
        "tier": {"dram": 0, "pool": 0, "nvme": "0,3.84TB,61.44TB"},
        "ttft_p99": "2s",
        "policy": "lru",
        "price": "nvme=0.001",
        "write": "write-through",
        "vary": "nodes,router",
    }
    best = planned(agents, **only_ssd).best
    assert by_name(best["tiers"], "size")["nvme"] == "61.44 TB" and best["tiers"][1]["drive_writes_per_day"] <= 1
    limited = planned(agents, budget="nvme=1%", **only_ssd).best
    assert (
        by_name(limited["tiers"], "hit_ratio").get("nvme", 0) <= 0.01 and limited["usd_per_mtok"] > best["usd_per_mtok"]
    )


def test_the_target_holds_in_the_busiest_hour_too():
    calm_s, burst_s = np.linspace(0, 30 * 3600, 3000), 9000 + np.arange(25) / 100
    trace = unshared(np.sort(np.append(calm_s, burst_s)), 8192)
    assert simulated(trace, **BLOCK).ttft_p99_s < 1
    best = planned(trace, ttft_p99="4s", warmup=None, vary="nodes").best
    assert best["nodes"] > 1 and best["busiest_hour_ttft_p99_s"] <= 4


def test_without_a_target_it_takes_the_knee_of_the_frontier():
    plan = planned(unshared(poisson_s(4, 600), 8192, output_tokens=20), vary="nodes")
    points = [(fleet["usd_per_mtok"], fleet["ttft_p99_s"]) for fleet in plan["frontier"]]
    assert len(points) > 2 and all(a[0] <= b[0] and a[1] > b[1] for a, b in pairwise(points))
    assert plan.target["is_knee"] and plan.best["usd_per_mtok"] * plan.best["ttft_p99_s"] == min(
        cost * p99 for cost, p99 in points
    )


def test_a_target_out_of_reach_exits_1_with_what_binds_and_the_nearest(run, tmp_path):
    mrc.convert(unshared(np.arange(50) * 20.0, 100_000), output=tmp_path / "long.parquet")
    done = run("plan", tmp_path / "long.parquet", "--ttft-p99", "1s", "--gpus", 8, "--json", status=1)
    plan = json.loads(done.stdout)
    assert plan["binds"]["kind"] == "cold-prompt" and "100,000 new tokens" in done.stderr
    assert (plan["best"]["nodes"], plan["best"]["meets_target"]) == (1, False)
    assert plan["best"]["ttft_p99_s"] == pytest.approx(plan["binds"]["floor_ttft_p99_s"], rel=0.02)


def test_gpus_are_searched_when_allowed():
    trace = unshared(np.arange(50) * 20.0, 100_000)
    chosen = [
        planned(trace, ttft_p99=target, gpu="a100,h100,b200", vary="nodes").best["gpu"]
        for target in ("30s", "8s", "4s")
    ]
    assert chosen == ["a100", "h100", "b200"]


def test_the_sensitivity_checks(agents):
    plan = planned(agents, ttft_p99="3s", trust=True, vary="nodes,pool,router")
    stress, drawn = {row["case"]: row for row in plan["stress"]}, plan.resampled
    for factor in (2, 10):
        grown, rival = (stress[f"{factor} times the traffic: {name}"] for name in ("plan", "HBM only, KV router"))
        assert grown["meets_target"] and grown["usd_per_mtok"] < rival["usd_per_mtok"]
    assert not stress["One node lost"]["meets_target"]
    calm, cold = (stress[f"{case}: the next 5 min"] for case in ("No rollout", "Prompt rollout"))
    assert cold["hit_ratio"] < calm["hit_ratio"] - 0.2 and cold["ttft_p99_s"] > calm["ttft_p99_s"]
    assert drawn["ttft_p99_s"]["low"] < drawn["ttft_p99_s"]["high"]
    assert by_name(plan["next_tib"], "hit_ratio_gain", "tier")["dram"] == pytest.approx(0, abs=0.005)
    dearer = by_name(plan["prices"], "usd_per_mtok", "case")["GPUs 30% dearer"]
    assert dearer == pytest.approx(
        plan.best["usd_per_mtok"] * (1 + 0.3 * plan.best["cost_parts"]["gpu_rental"] / plan.best["usd"])
    )
    assert plan.opportunity["policy"] == "hazard" and "too-short-for-slow-tiers" in plan["warning_codes"]
    assert "unclassified" not in plan["warning_codes"]


def test_the_next_tib_breaks_even_where_analyze_says():
    paths = [[(number % 30, 50_000), (100 + number, 1024)] for number in range(300)]
    plan = planned(
        requests(np.arange(300) * 4.0, paths, conversation=range(300)),
        ttft_p99="60s",
        trust=True,
        nodes=1,
        vary="nodes",
    )
    row = plan["next_tib"][0]
    sizes = [plan.best["tiers"][0]["capacity"], "1TiB"]
    small, large = mrc.analyze(requests(np.arange(300) * 4.0, paths), policy="lru", sizes=sizes, warmup="10%", **BLOCK)[
        "curves"
    ]
    saved_usd = small["prefill_usd"] - large["prefill_usd"] - large["waiting_usd"]
    assert row["break_even_usd_per_gb_month"] == pytest.approx(1.46 * saved_usd / large["rent_usd"], rel=0.03)


def test_warming_the_shared_prefixes_softens_a_rollout():
    paths = [[(number % 10, 20_480), (100 + number, 1024)] for number in range(300)]
    plan = planned(requests(np.arange(300) * 4.0, paths), ttft_p99="60s", trust=True, nodes=1, vary="nodes")
    calm, cold, warmed = (row["hit_ratio"] for row in plan["stress"] if "rollout" in row["case"])
    assert cold == pytest.approx(calm * 65 / 75) and warmed == calm


@pytest.mark.parametrize("loop", [{}, {"arrivals": "closed", "max_context": 60_000}, {"clients": 12}])
def test_a_closed_loop_is_planned_as_by_enumeration_and_its_arguments_reproduce_it(loop, run, tmp_path):
    mrc.convert(conversations(60, 4, 20.0, 15.0, turn_tokens=16_000), output=(path := tmp_path / "trace.parquet"))
    plan = planned(path, ttft_p99="3s", nodes="1-8", vary="nodes", router="sticky", warmup=None, **loop)
    results = [simulated(path, nodes=nodes, router="sticky", **loop, **BLOCK) for nodes in range(1, 9)]
    meeting = [result.usd_per_mtok for result in results if result.ttft_p99_s <= 3 and not result.overloaded]
    assert plan.best["usd_per_mtok"] == min(meeting) and len(meeting) < 8 and plan.rules["arrivals"] != "logged"
    again = json.loads(run("simulate", path, *plan.best["simulate_args"], "--no-tipping", "--json").stdout)
    assert all(again[field] == plan.best[field] for field in ("ttft_p99_s", "usd_per_mtok", "conversation_mean_s"))
    assert again["expected_error"] == json.loads(plan.to_json())["expected_error"]


def test_nodes_that_only_prefill_are_kept(tmp_path):
    (tmp_path / "ours.toml").write_text("nodes = 5\nprefill_nodes = 2\nprefill_gpus = 2\nprefill_expert_parallel = 2")
    trace, fleet = conversations(40, 3), {"model": "qwen3-30b-a3b", "gpus": 4, "attention_dp": 4, "max_context": 9000}
    plan = planned(trace, ttft_p99="5s", current=tmp_path / "ours.toml", tier="dram=1TiB", vary="nodes", **fleet)
    assert (plan.best["nodes"], plan.best["prefill_nodes"], plan.baseline["nodes"]) == (1, 2, 5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"vary": "drum"}, "Did you mean 'dram'"),
        ({"nodes": "8-2"}, "not a number of nodes"),
        ({"tier": "dram=lots"}, "not a size in bytes"),
        ({"tier": "hbm=1TiB"}, "cannot buy hbm"),
        ({"price": "dram=cheap"}, "not a price"),
        ({"price": "dram=1e30"}, "not a price"),
        ({"price": "drm=2"}, "Did you mean 'dram'"),
        ({"purchase": "gpus=30000"}, "Did you mean 'gpu'"),
        ({"policy": "lru,arx", "vary": "nodes"}, "Did you mean 'arc'"),
        ({"router": "stiky"}, "Did you mean 'sticky'"),
        ({"ttft_p99": "soon"}, "not a duration"),
        ({"ttft_p99": "1s,2s"}, "two targets for all requests"),
        ({"ttft_p99": "chat=1s"}, "unknown class 'chat'"),
        ({"tpot_p99": "50ms"}, "needs replies of over one token"),
        ({"confidence": "100%"}, "at most 99%"),
        ({"vary": "kv-dtype"}, "only with --allow-fp8-kv"),
        ({"prefill_nodes": "some"}, "not a number of nodes"),
        ({"threads": 2, "scheduler": "anywhere"}, "for local runs"),
        ({"gpu": "all", "gpu_price": 2}, "several GPUs"),
        ({"gpus": 1, "vary": "nodes"}, "do not fit"),
        ({"budget": "tape=1%"}, "unknown tier in a budget"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(options, reason):
    with pytest.raises(MrcError, match=reason):
        mrc.plan(unshared([0, 1], 640), **options)


def test_a_plan_needs_requests_in_time():
    with pytest.raises(MrcError, match="Give --rate"):
        mrc.plan(unshared([0, 0], 640))


def test_the_keyword_system_is_ignored_as_in_the_first_release_but_says_so():
    plain, given = (planned(unshared([0, 9], 2048), nodes=1, vary="nodes", system=name) for name in (None, "dram-nvme"))
    assert given.best == plain.best
    assert set(given["warning_codes"]) - set(plain["warning_codes"]) == {"system-ignored"}


def test_a_baseline_that_serves_nothing_is_reported_without_a_price(run, tmp_path):
    mrc.convert(unshared([0, 60], 100_000), output=tmp_path / "long.parquet")
    (tmp_path / "ours.toml").write_text("nodes = 1\ngpu = 'a100'")
    flags = ["--current", tmp_path / "ours.toml", "--gpu", "b200", "--timeout", "10s", "--vary", "nodes", *QUICK]
    assert "Run 1 node of 8 x b200" in run("plan", tmp_path / "long.parquet", *flags).stdout
    plan = json.loads(run("plan", tmp_path / "long.parquet", *flags, "--json").stdout)
    assert plan["baseline"]["usd_per_mtok"] is None and "baseline-misses-target" in plan["warning_codes"]


def test_without_a_target_no_saving_is_claimed(agents):
    plan = planned(agents, vary="nodes,pool")
    assert plan.target["is_knee"] and plan.comparison is None


@pytest.mark.parametrize("vary", ["dram", None])
def test_a_logged_placement_is_planned_on_its_own_nodes(vary, tmp_path):
    (tmp_path / "ours.toml").write_text("router = 'recorded'")
    trace = unshared(np.arange(30.0), 2048, node=["a", "b", "c"] * 10)
    plan = planned(trace, ttft_p99="5s", current=tmp_path / "ours.toml", vary=vary, confidence=0.5, trust=bool(vary))
    assert (plan.baseline["nodes"], plan.best["nodes"]) == (3, 3 if vary else 1)
    assert ("no-margin" in plan["warning_codes"]) == bool(vary)


@pytest.mark.parametrize("system", [*presets(), ROOT / "reports/fleet.toml"], ids=lambda name: Path(name).stem)
def test_every_shipped_system_can_be_the_current_one(system, run, tmp_path):
    mrc.convert(unshared(np.arange(8.0), 2048, **{"class": ["chat"] * 8}), output=(path := tmp_path / "t.parquet"))
    best = planned(path, ttft_p99="60s", current=system, nodes=1, model="llama-3.1-8b", warmup=None).best
    again = json.loads(run("simulate", path, *best["simulate_args"], "--no-tipping", "--json").stdout)
    assert again["usd_per_mtok"] == best["usd_per_mtok"]


def test_logs_that_lie_years_apart_get_no_schedule():
    assert planned(unshared([0, 1, 1e8, 1e8 + 1], 2048), ttft_p99="5s", vary="nodes").autoscaling is None
