import csv
import json

import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc import MrcError
from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import FleetOptions
from tests.conftest import ROOT
from tests.traffic import by_name, poisson_s, requests, simulated, unshared

SAMPLE = ROOT / "traces/sample.parquet"
TOKEN_BYTES = 327_680
STORAGE = {
    "HBM only": [],
    "HBM + one shared 4096 GiB DRAM pool": ["pool=4096GiB"],
    "HBM + 1 TiB DRAM per node": ["dram=1TiB"],
    "HBM + 1 TiB DRAM + 4 TiB SSD per node": ["dram=1TiB", "nvme=4TiB"],
}


@pytest.fixture(scope="module")
def chat():
    return load(SAMPLE).table.slice(0, 1500)


@pytest.fixture(scope="module")
def conversation(shared):
    return load(shared / "data/mooncake/conversation_trace.jsonl").table


def busy_s(result):
    return result["node_groups"][0]["busy_share"] * result.duration_s


def returning(conversations=40, tokens=20_000, turns=3, pause_s=60.0, **columns):
    """Conversations that take turns, each turn a little longer."""
    cells = [(turn, number) for turn in range(turns) for number in range(conversations)]
    times_s = [(turn + number / conversations) * pause_s for turn, number in cells]
    paths = [[(number, tokens + 640 * turn)] for turn, number in cells]
    return requests(times_s, paths, conversation=[number for _, number in cells], **columns)


# The fixed room is 90% of the nominal memory, less the weights. It holds the replay apart from the estimate of room.
@pytest.mark.parametrize("kv_tokens", [None, 1_327_194])
def test_hits_are_within_a_point_of_the_reference_fleets(shared, conversation, kv_tokens):
    with (shared / "reference/fleet.csv").open() as file:
        rows = list(csv.DictReader(file))
    options = FleetOptions(block_size=64, write="write-through", kv_tokens=kv_tokens)
    simulator = FleetSetup(options).prepare(load(conversation))
    for row in rows:
        router, tiers = "kv-aware" if row["router"] == "KV router" else "round-robin", STORAGE[row["storage"]]
        run = simulator.run(FleetSetup(options.changed(nodes=row["nodes"], router=router, tier=tiers)).system)
        assert run.hit_ratio == pytest.approx(float(row["hit_ratio"]), abs=0.01)
        assert (run.is_overloaded or tiers) if row["nodes"] == "2" else not run.is_overloaded
        # The reference is a simulator with quicker steps, a difference that grows near a fleet's limit.
        if row["nodes"] == "4":
            assert run.latency_s(99) == pytest.approx(float(row["ttft_p99_s"]), rel=0.25)


def test_the_reference_row_with_nodes(shared, conversation):
    with (shared / "reference/prefix.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if "--nodes" in row["options"])
    size, expected = int(row["capacity_blocks"]), int(row["hit_tokens"])
    assert (
        mrc.analyze(conversation, policy="lru", sizes=size, nodes=4, router="round-robin")["curves"][0]["hits"]
        == expected
    )
    assert simulated(conversation, nodes=4, tier={"hbm": size}, untimed=True).hits == expected


@pytest.mark.parametrize("router", ["round-robin", "sticky", "prefix-hash", "kv-aware", "cache-aware"])
def test_analyze_with_nodes_equals_the_untimed_fleet_and_rents_each_node(chat, router):
    options = {"nodes": 3, "router": router, "warmup": "20%"}
    lru, opt = mrc.analyze(chat, sizes=300, **options)["curves"]
    assert lru["hits"] == simulated(chat, tier="hbm=300", untimed=True, **options).hits < opt["hits"]
    assert lru["rent_usd"] == pytest.approx(3 * mrc.analyze(chat, sizes=300, warmup="20%")["curves"][0]["rent_usd"])


@pytest.mark.parametrize("write", ["write-back", "write-through", "selective"])
@pytest.mark.parametrize("untimed", [False, True])
def test_tokens_and_bytes_are_conserved(chat, write, untimed):
    tiers = ["hbm=1200", "dram=300", "nvme=600,compression=2,ttl=20m", "pool=900"]
    result = simulated(chat, nodes=3, tier=tiers, write=write, untimed=untimed, warmup="10%")
    hits, misses = by_name(result["tiers"], "hits"), result["misses"]
    paths = by_name(misses["path"], "count")
    assert sum(hits.values()) == result.hits == result.total - paths["recompute"]
    assert misses["count"] == result.total - hits["hbm"] and misses["bytes"] == misses["count"] * TOKEN_BYTES
    for axis in ("what", "path", "why"):
        assert [sum(row[field] for row in misses[axis]) for field in ("count", "bytes")] == [
            misses["count"],
            misses["bytes"],
        ]
    assert (paths["next-tier"], paths["storage"], paths["fabric"]) == (hits["dram"], hits["nvme"], hits["pool"])
    assert by_name(result["tiers"], "read_bytes") == {
        name: count * TOKEN_BYTES / (1 + (name == "nvme")) for name, count in hits.items()
    }
    for field in ("read_bytes", "written_bytes"):
        tier, link = by_name(result["tiers"], field), by_name(result["links"], field)
        assert link == pytest.approx({"dram": tier["dram"] + tier["nvme"], "nvme": tier["nvme"], "pool": tier["pool"]})
    assert hits["pool"] > 0


@pytest.mark.parametrize("use", [0.3, 0.6, 0.8])
def test_the_queue_agrees_with_md1_theory(use):
    options = {"chunk_tokens": 1024, "block_size": 1024}
    service_s = busy_s(simulated(unshared([0], 1024), **options))
    result = simulated(unshared(poisson_s(use / service_s, 60_000), 1024), **options)
    mean_depth = np.mean([row["queue_depth"] for row in result["over_time"]])
    assert mean_depth == pytest.approx(use**2 / (2 * (1 - use)), rel=0.06)


def test_the_system_tips_over_where_its_work_fills_its_time():
    service_s = busy_s(simulated(unshared([0], 8192)))
    trace = unshared(poisson_s(0.5 / service_s, 8000), 8192)
    assert mrc.simulate(trace, block_size=1024).tipping_load == pytest.approx(2, rel=0.08)
    overloaded = mrc.simulate(trace, block_size=1024, load_factor=3)
    assert overloaded.overloaded and "overloaded" in overloaded["warning_codes"]
    assert overloaded.tipping_load == pytest.approx(2, rel=0.08)


def test_a_burst_misses_more_timed_than_untimed():
    trace = requests([0] * 12 + [60], [[(0, 2048), (1 + number, 64)] for number in range(13)])
    timed, untimed = (simulated(trace, untimed=flag, nodes=4, tier="pool=1TiB") for flag in (False, True))
    assert untimed.hits == 12 * 2048 and timed.hits == 2048
    assert timed.misses_added_by_queueing["recomputed"] == untimed.hits - timed.hits


def test_queues_let_state_go_cold_which_lengthens_the_queues():
    trace = returning(conversations=30, turns=6, pause_s=20)
    results = [simulated(trace, ttl="25s", gpu=gpu) for gpu in ("b200", "a100")]
    expired = [by_name(result["misses"]["why"], "count")["expiry"] for result in results]
    assert expired[0] == 0 and not results[0].overloaded
    assert expired[1] > 0.5 * results[1].total and results[1].overloaded
    assert not simulated(trace, gpu="a100")["over_time"][-1]["queue_depth"] > 1


def test_running_requests_pin_memory_that_the_cache_then_lacks():
    hits = [simulated(returning(4, 6400, output_tokens=tokens), tier="hbm=480").hits for tokens in (1, 12_000)]
    assert hits[1] < hits[0] == 4 * (6400 + 7040)


def test_grouping_by_prefix_raises_hits_within_its_bound_on_delay():
    trace = requests(np.arange(60) / 1000, [[(number % 6, 12_800), (10 + number, 64)] for number in range(60)])
    plain, grouped, bounded = (simulated(trace, tier="hbm=450", group_delay=delay) for delay in (0, "60s", "2s"))
    assert plain.hits == 0 < bounded.hits < grouped.hits == 54 * 12_800


def test_class_queues_protect_interactive_requests():
    is_batch = np.arange(600) % 10 == 0
    trace = unshared(
        poisson_s(3, 600), np.where(is_batch, 40_000, 500), **{"class": np.where(is_batch, "batch", "chat")}
    )
    mixed, apart = (by_name(simulated(trace, class_order=order)["classes"], "p99_s") for order in (None, "chat"))
    assert apart["chat"] < mixed["chat"] / 2


def test_prefetch_lowers_the_wait_of_a_returning_conversation():
    options = {"tier": ["hbm=2000", "nvme=4TiB"], "warmup": 40}
    plain, ahead = (simulated(returning(), prefetch_lead=lead, **options) for lead in (0, "1s"))
    assert ahead.hits == plain.hits and ahead.ttft_p50_s < plain.ttft_p50_s / 3
    assert by_name(ahead["tiers"], "prefetch_read_bytes")["nvme"] > 0


def test_a_hit_takes_the_quicker_of_fetching_and_recomputing():
    def run(tier):
        return simulated(returning(), tier=["hbm=2000", tier], write="write-through")

    fast, slow, backing = (run(tier) for tier in ("nvme=4TiB", "nvme=4TiB,read_gb_s=1", "nvme=all,read_gb_s=1"))
    assert (fast.quicker_to_recompute, slow.hits) == (0, 0)
    assert slow.quicker_to_recompute == fast.hits == backing.hits
    assert fast.ttft_p50_s < slow.ttft_p50_s < backing.ttft_p50_s
    assert backing.throughput["stalled_share"] > 0.5


def test_nodes_queue_on_a_shared_link_and_derating_slows_it():
    def p50_s(settings):
        trace = requests([0] * 4 + [60] * 4, [[(number, 64_000)] for number in (0, 1, 2, 3, 1, 2, 3, 0)])
        tier = f"pool=1TiB,read_gb_s=50{settings}"
        return simulated(trace, nodes=4, tier=tier, warmup=4).ttft_p50_s

    fetch_s = 64_000 * TOKEN_BYTES / 50e9
    in_hbm_s = simulated(requests([0, 60], [[(0, 64_000)]] * 2), warmup=1).ttft_p50_s
    for settings, fetches in (("", 1), (",link_scope=fleet", 2.5), (",derating=50%", 2)):
        assert p50_s(settings) - in_hbm_s == pytest.approx(fetches * fetch_s, abs=0.015)


def test_pools_reach_as_far_as_their_scope_and_peers_lend():
    trace = requests(np.arange(8) * 10.0, [[(0, 6400)]] * 8)
    computed = {
        tier: (result.total - result.hits) // 6400
        for tier in ("dram=1TiB", "rack-pool=1TiB", "far-pool=1TiB", "peer-node")
        for result in [simulated(trace, nodes=8, tier=tier)]
    }
    assert computed == {"dram=1TiB": 8, "rack-pool=1TiB": 2, "far-pool=1TiB": 1, "peer-node": 1}


def test_each_cause_is_named():
    def causes(trace, **options):
        return {name for name, count in by_name(simulated(trace, **options)["misses"]["why"], "count").items() if count}

    assert causes(returning()) == {"cold"}
    assert causes(returning(), tier="hbm=1000") == {"cold", "capacity"}
    assert causes(returning(), ttl="30s") == {"cold", "expiry"}
    assert causes(returning(), nodes=3) == {"cold", "routing"}
    assert causes(requests([0, 9], [[(0, 640)], [(1, 1280)]], conversation=[5, 5])) == {"cold", "invalidation"}


def test_routers_that_follow_state_hit_more_and_spread_the_load(chat):
    def run(router):
        return simulated(chat, nodes=4, router=router, tier="hbm=1500", load_factor=4)

    blind = run("round-robin")
    for router in ("sticky", "kv-aware", "cache-aware:load_gap=4", "topology-aware", "prefix-hash:hash_tokens=4096"):
        result = run(router)
        assert result.hit_ratio > blind.hit_ratio + 0.03 and not result.overloaded, router


def test_least_loaded_passes_over_a_busy_node():
    trace = unshared(np.arange(9) * 0.5, [100_000] + [640] * 8)
    round_robin, by_load = (
        simulated(trace, nodes=2, router=router).ttft_p90_s for router in ("round-robin", "least-loaded")
    )
    assert by_load < round_robin / 2


def test_the_topology_router_weighs_the_path_to_the_state():
    # The first prompt lies on the SSD of a node that is a little busier when it returns.
    lengths = 64_000, 64, 64_000, 64, 4000
    trace = requests([0, 10, 20, 30, 40, 40.001], [*([entry] for entry in enumerate(lengths)), [(0, 64_064)]])
    fast, slow = (
        simulated(trace, nodes=2, router="topology-aware", tier=["hbm=1010", f"nvme=4TiB,read_gb_s={speed}"])
        for speed in (100, 1)
    )
    assert fast.hits == 64_000
    assert (slow.hits, slow.quicker_to_recompute) == (0, 0)


def test_the_recorded_router_replays_the_log_and_the_gap_to_production_is_explained(chat):
    chat, nodes = chat.drop_columns("think_s"), pa.array([f"pod-{row % 3}" for row in range(len(chat))])
    recorded = simulated(chat.append_column("node", nodes), router="recorded")
    assert (recorded.nodes, recorded.hits) == (3, simulated(chat, nodes=3).hits)
    observed = simulated(chat, nodes=3, router="sticky", observed_hit_rate=recorded.hit_ratio).observed
    assert observed["gap"] < 0 and observed["causes"][0]["cause"] == "routing"
    assert observed["causes"][0]["share_of_gap"] == pytest.approx(1)


def test_timeouts_retry_and_their_waste_is_counted_by_rule():
    trace = unshared(np.arange(40) / 10, 30_000, output_tokens=10)
    result = simulated(trace, timeout="5s", retries=2)
    work, hours = result.throughput, by_name(result["accounts"], "gpu_hours", "rule")
    assert work["retries"] > 0 and work["failed_requests"] + work["completed_requests"] == 40
    assert result.unserved == 30_000 * work["failed_requests"] > 0 and result.overloaded
    assert work["effective_output_tokens"] == 10 * work["completed_requests"]
    assert hours["elastic"] - hours["useful-work"] == pytest.approx(result.node_time_s["failed_retries_s"] * 8 / 3600)
    assert hours["useful-work"] < hours["elastic"] <= hours["provisioned"]


def test_speculation_speeds_decode_and_wastes_tokens():
    plain, drafted = (simulated(unshared([0, 50], 640, output_tokens=501), draft_tokens=count) for count in (0, 3))
    # Drafting and verifying take a little of the gain.
    assert 0.8 < plain.token_p50_s / drafted.token_p50_s / (1 + 0.7 + 0.49 + 0.343) < 1
    assert (plain.throughput["wasted_draft_tokens"], drafted.throughput["wasted_draft_tokens"]) == (
        0,
        2 * (198 * 4 - 500),
    )


def test_dollars_by_part_are_those_of_a_hand_calculation(tmp_path):
    trace = unshared(np.linspace(0, 3600, 100), 64_000, output_tokens=100)
    result = simulated(trace, nodes=2, tier=["dram=1000GB", "nvme=1000GB", "object=all"], write="write-through")
    written_bytes, hours = 6.4e6 * TOKEN_BYTES, 1 + (result.ttft_p50_s + 99 * result.token_p50_s) / 3600
    assert by_name(result["cost_parts"], "provisioned_usd", "part") == pytest.approx(
        {
            "gpu_rental": 16 * 2.95 * hours,
            "power": 0,
            "memory": 2000 * 1.46 / 730 * hours,
            "storage": (2000 * 0.08 + written_bytes / 1e9 * 0.023) / 730 * hours,
            "wear": written_bytes / 1e9 * 0.08 * 24 / 730 - 2000 * 0.08 / 730 * hours,
            "network": 100_000 * 0.005 / 1000,
        },
        rel=1e-4,
    )
    assert result.usd_per_mtok == pytest.approx(result.usd / 6.41)
    nvme = result["tiers"][2]
    assert nvme["drive_writes_per_day"] == pytest.approx(written_bytes / 2e12 * 24 / hours, rel=1e-4)
    assert nvme["lifetime_years"] == pytest.approx(5 / nvme["drive_writes_per_day"])
    assert by_name(result["links"], "joules")["nvme"] == pytest.approx(written_bytes * 8 * 225e-12)

    (tmp_path / "own.toml").write_text(
        "startup = '30m'\n[ownership]\nusd_per_gpu = 35040\n[accounting.mine]\nwarmup = true\nbillable = 'output'"
    )
    owned = simulated(trace, system=tmp_path / "own.toml")
    assert owned.usd == pytest.approx(8 * (1 + 0.7 * 1.2 * 0.1) * hours)
    assert by_name(owned["accounts"], "usd_per_mtok", "rule")["mine"] == pytest.approx(
        (1 + 0.5 / hours) * owned.usd / 0.01
    )


def test_weights_that_overflow_are_streamed_and_count_as_weight_misses():
    trace = unshared([0, 500], 640, output_tokens=11)
    result = simulated(trace, gpus=1, tier=["hbm=10GB", "dram=1TiB"])
    spilled_bytes = result["tiers"][0]["capacity_bytes"] - mrc.cost(gpus=1).room["kv_bytes"]
    # Input embeddings are looked up, and not read whole.
    spilled_bytes *= 1 - 128_256 * 8192 / mrc.cost().parameters
    assert by_name(result["misses"]["what"], "bytes")["weight"] == pytest.approx(22 * spilled_bytes)
    assert result.token_p50_s == pytest.approx(spilled_bytes / 50e9, rel=0.01)


@pytest.mark.parametrize(("hbm", "moves"), [("2MB", 1), ("500KB", 200)])
def test_an_object_moves_once_if_resident_and_at_every_step_if_not(hbm, moves):
    trace = pa.table({"step": range(200), "key": [7] * 200, "size_bytes": [10**6] * 200})
    result = simulated(trace, tier=[f"hbm={hbm}", "dram=all"])
    assert by_name(result["links"], "read_bytes") == {"dram": moves * 10**6}
    assert result["tiers"][1]["written_bytes"] == 0
    assert result.duration_s == pytest.approx(moves * (13e-6 + 1e6 / 400e9))


def test_pinned_classes_stay_and_effective_latency_follows_the_hits():
    keys = [key for lap in range(10) for key in (0, *range(1 + 5 * lap, 6 + 5 * lap))]
    trace = pa.table({"key": keys, "size_bytes": [10**10] * 60, "class": ["kv" if key else "weight" for key in keys]})
    result = simulated(trace, system="cxl-four-tier")
    assert by_name(result["tiers"], "hits") == {"hbm": 9, "cxl": 0, "nvme": 1}
    assert by_name(result["misses"]["what"], "count") == {"kv": 50, "weight": 1, "entry": 0}
    assert result.effective_latency_ns == pytest.approx(0.9 * 100 + 0.1 * 25_000)


def test_neighbouring_objects_are_read_at_the_sequential_speed_and_load_adds_latency():
    def duration_s(keys, **options):
        return simulated(
            pa.table({"step": np.arange(4000) // 1000, "key": keys}), object_size="4KiB", **options
        ).duration_s

    options = {"tier": ["hbm=1", "nvme=all,latency=0s"]}
    assert duration_s(np.arange(4000) * 2, **options) == pytest.approx(
        2 * duration_s(np.arange(4000), **options), rel=0.01
    )
    calm_s = duration_s(np.arange(4000), tier="dram=all")
    assert 4 * 100e-6 < duration_s(np.arange(4000), system="pcie-swap") - calm_s < 4 * 176e-6


def test_a_budget_on_tpot_judges_its_class_and_decides_what_is_on_time(tmp_path):
    classes, outputs = np.array(["chat", "batch"] * 15), np.array([1, 200, 200] * 10)
    trace = unshared(np.arange(30) * 0.7, 9000, output_tokens=outputs.tolist(), **{"class": classes.tolist()})
    rows = simulated(trace).requests
    sent_s, ttft_s, end_s = (np.array(rows[name]) for name in ("sent_s", "ttft_s", "end_s"))
    tpots_s, is_judged = (end_s - sent_s - ttft_s) / 199, (classes == "chat") & (outputs > 1)
    p50_s, p99_s = np.percentile(tpots_s[is_judged], [50, 99])
    result = simulated(trace, budget=f"chat:ttft_p99=1h,tpot_p50=1s,tpot_p99={p50_s}s")
    assert by_name(result["budgets"], "met", "measure") == {"p99": True, "tpot_p50": True, "tpot_p99": False}
    assert [row["value"] for row in result["budgets"][1:]] == pytest.approx([p50_s, p99_s])
    assert by_name(result["classes"], "tpot_p99_s")["chat"] == pytest.approx(p99_s)
    assert result.throughput["effective_output_tokens"] == outputs.sum() - 5 * 200
    system = tmp_path / "fleet.toml"
    system.write_text(f"[[budget]]\nclass = 'chat'\nttft_p99 = '1h'\ntpot_p50_s = 1\ntpot_p99 = '{p50_s}s'")
    assert simulated(trace, system=system)["budgets"] == result["budgets"]


def test_a_budget_on_tpot_needs_replies():
    with pytest.raises(MrcError, match="no output lengths"):
        simulated(pa.table({"input_tokens": [64, 64], "timestamp": [0, 1]}), budget="tpot_p99=1s")
    with pytest.raises(MrcError, match="no TPOT"):
        simulated(pa.table({"key": [1, 2]}), object_size="4KiB", budget="tpot_p99=1s")


def test_a_broken_budget_is_shown_and_exits_1(run, tmp_path):
    flags = ["simulate", SAMPLE, "--no-tipping", "--tier", "hbm=1000", "--tier", "nvme=1TiB"]
    assert "BROKEN" in run(*flags, "--budget", "chat:nvme=0.5%", "--html", tmp_path / "report.html", status=1).stdout
    assert "Throughput against hit ratio" in (tmp_path / "report.html").read_text()
    document = json.loads(run(*flags, "--budget", "nvme=99%,p99=10m", "--json").stdout)
    assert [row["met"] for row in document["budgets"]] == [True, True]
    assert {"hits", "total", "ttft_p50_s", "ttft_p99_s", "usd_per_mtok", "warnings"} <= set(document)
    assert {"name", "hits", "read_bytes", "written_bytes"} <= set(document["tiers"][0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gpus": 1}, "weights of llama-3.1-70b .* do not fit"),
        ({"gpus": 1, "tier": "dram=1GB"}, "add a tier behind it"),
        ({"tier": "drum=1TiB"}, "Did you mean 'dram'"),
        ({"tier": "dram"}, "needs a size"),
        ({"tier": "dram=lots"}, "dram: 'lots' is not a size"),
        ({"tier": "hbm=1GB,rides_on=host_link"}, "every tier of the system is outside the GPU"),
        ({"tier": "hbm=0"}, "above zero"),
        ({"tier": "dram=1TiB,via=pcie9"}, "no link"),
        ({"tier": "dram=1TiB,wrte=selective"}, "Did you mean 'write'"),
        ({"tier": "dram=1TiB,nvem=4TiB"}, "Did you mean 'nvme'"),
        ({"tier": "dram=1TiB,compression=0"}, "from 1 to 1,000"),
        ({"router": "kv-aware:prefil_scale=2"}, "Did you mean 'prefill_scale'"),
        ({"router": "kv-aware:load_gap=2"}, "unknown key 'load_gap'"),
        ({"router": "cache-aware:load_gap=1e30"}, "load_gap .* from 0 to"),
        ({"tier": ["dram=all", "nvme=1TiB"]}, "only the last tier"),
        ({"write": "sideways"}, "write-back, write-through"),
        ({"router": "kv-awar"}, "Did you mean 'kv-aware'"),
        ({"router": "sticky:glue=1"}, "unknown key 'glue'"),
        ({"router": "recorded"}, "needs each request's node"),
        ({"nodes": 0}, "nodes"),
        ({"policy": "opt"}, "opt is a bound"),
        ({"policy": "vllm", "tier": "hbm=2"}, "holds the largest request"),
        ({"budget": "p98=1s"}, "Did you mean 'p99_s'"),
        ({"budget": "nvne=1%"}, "unknown tier in a budget"),
        ({"budget": "p99=1s", "untimed": True}, "cannot be judged"),
        ({"budget": "tpot_p99=1s", "untimed": True}, "cannot be judged"),
        ({"budget": "tpot_p98=1s"}, "Did you mean 'tpot_p99_s'"),
        ({"budget": "p99=1s,ttft_p99=2s"}, "p99 is given twice"),
        ({"system": "cxl"}, "unknown system"),
        ({"observed_hit_rate": "120%"}, "not a share"),
    ],
)
def test_a_system_that_cannot_exist_is_refused_with_the_reason(options, reason):
    with pytest.raises(MrcError, match=reason):
        mrc.simulate(unshared([0, 1], 640), **options)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[[tier]]\nname = 'tape'\ncapacity = '1TB'", "tape has no link"),
        ("[[tier]]\nname = 'dram'\ncapacity = '1TB'\n[[tier]]\nname = 'hbm'", "must come before"),
        ("[tier]\nname = 'dram'", r"\[\[tier\]\]"),
        ("version = 2", "Upgrade mrc"),
        ("version = '1'", "without quotes"),
        ("nodez = 2", "Did you mean 'nodes'"),
        ("[scheduler]\ntimeout = 'soon'", "not a duration"),
        ("[link.spine]\nlatency = '1us'", "no speed"),
    ],
)
def test_a_faulty_system_file_is_refused_with_the_reason(tmp_path, text, reason):
    (tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(MrcError, match=reason):
        mrc.simulate(unshared([0, 1], 640), system=tmp_path / "fleet.toml")


def test_a_flag_speaks_for_every_tier_but_one_whose_own_flag_says_otherwise(tmp_path):
    tiers = "".join(f"[[tier]]\nname = '{name}'\ncapacity = '1TB'\nttl = '1h'\n" for name in ("dram", "nvme"))
    (tmp_path / "fleet.toml").write_text(tiers)

    def ttls_s(**options):
        system = FleetSetup(FleetOptions(system=tmp_path / "fleet.toml", **options)).system
        return [tier.ttl_s or system.ttl_s for tier in system.tiers]

    assert ttls_s() == [None, 3600, 3600]
    assert ttls_s(tier="nvme,ttl_s=60") == [None, 3600, 60]
    assert ttls_s(ttl="5m", tier="nvme,ttl=1m") == [300, 300, 60]


def test_every_number_of_the_scheduler_reaches_the_replay_and_the_result():
    options = {"chunk_tokens": 300, "max_batch": 7, "group_delay_s": 0.5, "retries": 2, "draft_acceptance": 0.25}
    trace, setup = unshared([0, 1], 640), FleetSetup(FleetOptions(**options))
    assert options.items() <= setup.prepare(load(trace)).run(setup.system).params.scheduling.to_dict().items()
    assert options.items() <= simulated(trace, **options).assumptions["scheduler"].items()


def test_objects_that_run_back_to_back_need_no_warning_about_their_duration():
    trace, options = pa.table({"key": [1, 2, 1], "size_bytes": [10**6] * 3}), {"tier": ["hbm=2MB", "dram=all"]}
    assert "unknown-duration" not in simulated(trace, **options)["warning_codes"]
    assert "unknown-duration" in simulated(trace, untimed=True, **options)["warning_codes"]
