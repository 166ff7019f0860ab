"""All work is paid for, and a fleet that falls behind is called overloaded."""

import numpy as np
import pytest

import mrc
from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import FleetOptions
from tests.traffic import by_name, conversations, picker, poisson_s, random_fleet, requests, simulated, unshared

BLOCK = {"block_size": 1024}


def random_case(seed):
    random, pick = np.random.default_rng(seed), picker(seed)
    count, shared_tokens = pick(1, 3, 60, 400), pick(0, 2048, 30_000)
    paths = [[(row % 7, shared_tokens), (7 + row, int(random.integers(1, pick(4, 4000))))] for row in range(count)]
    replies = random.integers(pick(2, 300, 6000), size=count)
    trace = requests(poisson_s(pick(0.2, 20, 5000), count, seed), paths, replies, conversation=np.arange(count) // 4)
    options = {
        **pick({}, {"model": "qwen3-30b-a3b", "gpus": 1}, {"model": "gpt-oss-120b", "gpus": 2}, {"gpus": 1}),
        "nodes": pick(1, 3),
        "draft_tokens": pick(0, 0, 4),
        "max_batch": pick(8, 256, 1024),
        "warmup": pick(None, "40%"),
        "load_factor": pick(1, 0.1, 50),
        "untimed": pick(False, False, True),
        "tier": ["dram=1TiB", *pick([], ["nvme=all,read_gb_s=0.5,write_gb_s=0.2"], ["pool=1TiB,link_scope=fleet"])],
        "write": pick("write-through", "write-back"),
    }
    return trace, options | ({} if options["untimed"] else pick({}, {}, {"timeout": "2s", "retries": 1}))


@pytest.mark.parametrize("seed", range(60))
def test_provisioned_cost_covers_the_elastic_and_nothing_is_used_over_its_whole(seed):
    trace, options = random_case(seed)
    result = simulated(trace, **BLOCK, **options)
    if result.usd is None:
        assert options["untimed"] and len(trace) == 1
        return
    check_nothing_is_free(result)


def test_the_same_holds_in_closed_loops_under_preemption_and_in_every_layout():
    seen = set()
    for seed in range(60):
        pick = picker(seed)
        shape = pick(1, 8, 40), pick(1, 5), pick(0.1, 20.0), pick(None, 0.0, 2.0), pick(1, 300, 3000)
        trace = conversations(*shape, gap_s=pick(0.01, 3), turn_tokens=pick(100, 3000), stores_replies=True)
        options = random_fleet(pick) | pick({}, {}, {"timeout": "2s", "retries": 1}) | {"warmup": pick(None, "40%")}
        result = simulated(trace, **BLOCK, **options, engine=pick("vllm", "sglang", "trtllm"), tier="dram=1TiB")
        check_nothing_is_free(result)
        seen |= {*result["warning_codes"], result.rules["arrivals"], *by_name(result["node_groups"], "nodes", "role")}
    assert seen >= {"preempted", "refused", "timed-out", "overloaded", "think", "closed", "prefill"}


@pytest.mark.parametrize("seed", range(40))
def test_the_loop_itself_works_no_longer_than_is_paid_for(seed):
    """Results cap these times, for the sake of a warm-up that outlasts the scored requests."""
    pick = picker(seed)
    trace = conversations(pick(1, 8, 40), pick(1, 5), pick(0.1, 20.0), pick(None, 2.0), pick(1, 300, 3000))
    setup = FleetSetup(FleetOptions(**BLOCK, **random_fleet(pick), tier="dram=1TiB"))
    run = setup.prepare(load(trace)).run(setup.system)
    engines, requests = run.outcome.engines, run.outcome.requests
    assert (engines["busy_s"] + engines["stalled_s"]).max() <= (run.duration_s or 0) * (1 + 1e-9)
    assert (requests["prefill_s"] + requests["recomputed_s"]).sum() <= engines["busy_s"].sum() * (1 + 1e-9)


def check_nothing_is_free(result):
    assert result.usd >= result.elastic_usd >= 0
    shares = [value for name, value in result.throughput.items() if name.endswith(("_utilisation", "_share"))]
    shares += [link[name] for link in result["links"] for name in ("mean_use", "peak_use")]
    shares += [
        group["busy_share"] + group["stalled_share"] - 1e-9 for group in result["node_groups"] if group["busy_share"]
    ]
    assert len(shares) >= 4 and all(0 <= (share or 0) <= 1 for share in shares)


@pytest.mark.parametrize("model", [{}, {"model": "qwen3-235b-a22b", "gpu": "h200"}])
def test_a_busy_fleet_of_short_requests_costs_no_less_than_analyze_says(model):
    trace = unshared(np.arange(3000) * 0.03, 200, output_tokens=500)
    elastic = mrc.analyze(trace, policy="lru", sizes=1, **model)["curves"][0]["usd_per_mtok"]
    for nodes in (1, 2):
        result = simulated(trace, nodes=nodes, **model)
        assert elastic <= result.usd_per_mtok and result.elastic_usd_per_mtok == pytest.approx(elastic, rel=0.01)


def test_a_closed_loop_that_is_long_in_ending_is_warned_of():
    trace = conversations(100, 8, gap_s=1.0, think_s=6.0)
    assert "no-steady-state" in simulated(trace)["warning_codes"]


def test_a_fleet_is_paid_until_its_last_reply_ends():
    result = simulated(unshared([0, 10], 1024, output_tokens=[1, 5001]), **BLOCK)
    assert result.duration_s == pytest.approx(10 + result.ttft_p99_s + 5000 * result.token_p50_s, rel=1e-3)
    assert result.gpu_hours == pytest.approx(8 * result.duration_s / 3600)


def long_replies(count):
    return unshared(np.arange(count) / 4, 1024, output_tokens=16_000)


def test_a_batch_that_only_grows_is_overload_though_nothing_queues():
    few, many = (simulated(long_replies(200), nodes=nodes, **BLOCK) for nodes in (4, 40))
    assert few.ttft_p99_s < 1 and few.overloaded and not many.overloaded
    assert simulated(long_replies(200), nodes=4, untimed=True, **BLOCK).overloaded
    assert "no-steady-state" in many["warning_codes"]
    assert "no-steady-state" not in simulated(long_replies(4000), nodes=40, **BLOCK)["warning_codes"]


def test_a_short_trace_is_planned_no_cheaper_than_a_long_one():
    options = {"ttft_p99": "10s", "trust": False, "vary": "nodes", "router": "round-robin"} | BLOCK
    short, long = (mrc.plan(long_replies(count), **options) for count in (600, 7200))
    assert short.best["usd_per_mtok"] >= 0.85 * long.best["usd_per_mtok"] and not short.best["overloaded"]
    assert "no-steady-state" in set(short["warning_codes"]) - set(long["warning_codes"])


def test_long_replies_do_not_send_the_search_through_every_fleet():
    options = {"ttft_p99": "10s", "trust": False, "vary": "nodes,dram", "router": "round-robin"} | BLOCK
    quick, thorough = (mrc.plan(long_replies(200), exhaustive=flag, **options) for flag in (False, True))
    assert quick.best == thorough.best and quick.search["replays"] < thorough.search["replays"]
    assert quick.search["replays"] < 32 * len(quick.search["sizes"]["dram"]) / 2
