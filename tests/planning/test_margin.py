"""The recommended fleet, and what it is compared with."""

import json

import numpy as np
import pytest

import mrc
from mrc.planning.margin import sample_count
from mrc.report.plan_answers import answers
from tests.traffic import conversations, poisson_s, simulated, unshared

FLEET = {"model": "llama-3.1-8b", "gpus": 1, "router": "kv-aware"}
TARGET_S = 2.0


def traffic(seed, rate=8.0):
    """Its load differs from seed to seed."""
    times_s = poisson_s(rate, round(100 * rate), seed)
    lengths = np.random.default_rng(seed).integers(2000, 20_000, len(times_s))
    return unshared(times_s[times_s < 60], lengths[times_s < 60], output_tokens=50)


def planned(trace, **options):
    return mrc.plan(trace, **{"ttft_p99": TARGET_S, "vary": "nodes", "trust": False} | FLEET | options)


def test_the_recommended_fleet_holds_on_fresh_traffic_where_the_cheapest_does_not():
    plan = planned(traffic(0))
    held = {
        name: sum(
            simulated(traffic(seed), nodes=plan[name]["nodes"], **FLEET).ttft_p99_s <= TARGET_S for seed in range(1, 21)
        )
        for name in ("best", "recommended")
    }
    assert held["best"] < 18 <= held["recommended"]
    margin = plan.margin
    assert margin["holds"] and margin["samples"] == 19 and margin["ttft_p99_s"] <= TARGET_S
    assert margin["usd_per_month"] == pytest.approx(plan.recommended["usd_per_month"] - plan.best["usd_per_month"])
    assert answers(plan)[0].startswith(f"Run {plan.recommended['nodes']} nodes")
    assert plan.assumptions["nodes"] == plan.recommended["nodes"]


def test_more_confidence_takes_more_resamplings():
    assert [sample_count(confidence) for confidence in (0, 0.5, 0.9, 0.99)] == [0, 3, 19, 199]
    assert planned(traffic(0), confidence="50").margin["samples"] == 3


def test_spare_nodes_may_be_lost():
    plain, spared = (planned(traffic(0), confidence=0, spare=spare) for spare in (0, 2))
    assert plain.recommended == plain.best == spared.best
    assert spared.recommended["nodes"] == plain.best["nodes"] + 2
    assert spared.margin["ttft_p99_s"] == plain.best["ttft_p99_s"]


def test_a_margin_that_cannot_be_had_is_not_claimed(run, tmp_path):
    mrc.convert(traffic(0), output=(path := tmp_path / "trace.parquet"))
    nodes = planned(path, confidence=0).best["nodes"]
    plan = planned(path, nodes=nodes)
    assert not plan.margin["holds"] and plan.margin["meeting_target"] < 19 and "no-margin" in plan["warning_codes"]
    assert any(text.startswith("It falls short of 90% confidence") for text in answers(plan))
    flags = "--model", FLEET["model"], "--gpus", 1, "--ttft-p99", TARGET_S, "--vary", "nodes", "--nodes", nodes
    done = run("plan", path, *flags, "--router", FLEET["router"], "--spare", 1, "--no-trust", "--json", status=1)
    assert json.loads(done.stdout)["recommended"] is None and "with 1 of its nodes lost" in done.stderr


def test_slower_gpus_are_replayed_and_given_the_nodes_that_they_need():
    plan = planned(traffic(0), confidence=0, trust=True, gpu_price=2)
    median, p90 = plan["if_slower"]
    assert plan.best["ttft_p99_s"] < median["ttft_p99_s"] < p90["ttft_p99_s"] and not p90["meets_target"]
    assert p90["slower_share"] == pytest.approx(plan.expected_error["nearest"]["tpot_p90_error"])
    assert p90["needed_gpus"] > plan.best["total_gpus"]
    nodes, p99_s = plan.best["nodes"], plan.best["ttft_p99_s"]
    tight, loose = (planned(traffic(0), confidence=0, nodes=nodes, ttft_p99=p99_s * factor) for factor in (1.05, 3))
    assert "within-model-error" in set(tight["warning_codes"]) - set(loose["warning_codes"])


@pytest.fixture(scope="module")
def agents():
    """Long contexts that return too seldom for HBM to hold them."""
    return conversations(91, 5, 91.0, gap_s=1.0, turn_tokens=10_240)


def compared(agents, tmp_path=None, current=None, **options):
    if current:
        (tmp_path / "ours.toml").write_text(current)
        options["current"] = tmp_path / "ours.toml"
    quick = {"trust": False, "confidence": 0, "vary": "nodes,pool,router", "purchase": "dram=9"}
    return mrc.plan(agents, ttft_p99="3s", **quick | options)


def test_the_saving_is_against_hbm_only_behind_a_cache_aware_router(agents):
    plan = compared(agents)
    comparison, rival = plan.comparison, plan.hbm_kv_router
    assert comparison["against"] == "hbm_kv_router" and rival["meets_target"] and len(rival["tiers"]) == 1
    assert rival["usd_per_month"] < plan.baseline["usd_per_month"] and plan.baseline["router"] == "round-robin"
    assert comparison["usd_per_month"] == pytest.approx(rival["usd_per_month"] - plan.recommended["usd_per_month"])
    assert comparison["payback_months"] > plan.saving["payback_months"] > 0 == plan.saving["policy_usd_per_month"]
    assert not any("round-robin" in text for text in answers(plan)[1:])


def test_with_the_checks_the_rival_has_the_same_margin(agents):
    plan = compared(agents, trust=True, spare=1, gpu_price=3)
    assert plan.comparison["against"] == "hbm_recommended"
    assert plan.hbm_recommended["nodes"] == plan.hbm_kv_router["nodes"] + 1


def test_no_saving_is_claimed_against_a_current_fleet_that_misses(agents, tmp_path):
    missing, meeting = (compared(agents, tmp_path, f"nodes = {nodes}\nrouter = 'sticky'") for nodes in (2, 12))
    assert (missing.comparison["against"], meeting.comparison["against"]) == ("hbm_kv_router", "baseline")
    assert missing.saving["payback_months"] is None
    assert any(text.startswith("Your current fleet misses the target") for text in answers(missing))


def test_what_is_not_bought_has_no_payback(agents):
    plan = compared(agents, vary="nodes,router")
    assert plan.comparison["payback_months"] is plan.saving["payback_months"] is None
    assert not any("pay" in text for text in answers(plan))


def test_the_three_prices_give_each_fleets_bill(agents):
    plan = compared(agents, spare=1)
    for fleet in (plan.recommended, plan.best, plan.baseline, *plan["frontier"]):
        paid_usd = sum(fleet["prices"][kind] * fleet["tokens"][kind] for kind in ("cached_input", "input", "output"))
        assert paid_usd / 1e6 == pytest.approx(fleet["usd"])
    assert plan.by_class["usd"].sum() == pytest.approx(plan.recommended["usd"])


def test_a_day_has_a_schedule_that_simulate_reproduces_and_that_can_be_the_current_fleet(run, tmp_path):
    times_s = np.concatenate([np.arange(0, 7200, 60.0), 7200 + poisson_s(0.3, 1000)])
    mrc.convert(unshared(times_s, 40_000), output=(path := tmp_path / "day.parquet"))
    day = planned(path, ttft_p99="5s", confidence=0).autoscaling
    again = json.loads(run("simulate", path, *day["simulate_args"], "--no-tipping", "--json").stdout)
    assert day["saving_share"] > 0.2 and again["usd_per_month"] == day["usd_per_month"]
    (tmp_path / "ours.toml").write_text(f"nodes_by_hour = '{day['changes']['nodes_by_hour']}'\nstartup = '5m'")
    current = planned(path, ttft_p99="5s", confidence=0, current=tmp_path / "ours.toml").baseline
    assert current["usd"] < day["fixed"]["usd"] and "--nodes" not in current["simulate_args"]
