"""Nodes by hour: what is lost with a node, and what is paid for."""

import numpy as np
import pytest

import mrc
from mrc import MrcError
from mrc.fleet.loop.params import ROUTERS
from mrc.jit import uncompiled
from tests.fleet.test_no_free_work import check_nothing_is_free
from tests.traffic import by_name, conversations, picker, random_fleet, requests, simulated, unshared

HOUR_S = 3600
BLOCK = {"block_size": 1024}


def twice(chats=2, hours=(0, 2)):
    """The same prompts in each of those hours."""
    times_s = [hour * HOUR_S + 10 * chat for hour in hours for chat in range(chats)]
    return requests(times_s, [[(chat, 4096)] for chat in range(chats)] * len(hours))


def column(result, name):
    return result.requests[name].to_numpy()


@pytest.mark.parametrize("tiers", [[], ["dram=1TiB", "nvme=4TiB"], ["peer-node"]])
def test_a_node_that_is_started_again_is_cold(tiers):
    options = {"tier": tiers, "write": "write-through"} | BLOCK
    assert simulated(twice(), nodes=2, **options).hits == 2 * 4096
    result = simulated(twice(), nodes_by_hour="2,1,2", **options)
    assert column(result, "hit_tokens").tolist() == [0, 0, 4096, 0] and column(result, "node").tolist() == [0, 1, 0, 1]
    assert by_name(result["misses"]["why"], "count")["routing"] == 0


@pytest.mark.parametrize("pool", ["pool=1TiB", "pool=1TiB,scope=rack"])
def test_what_nodes_share_stays_and_is_rented_throughout(pool):
    fixed, scaled = (
        simulated(twice(6), tier=pool, **BLOCK, **fleet) for fleet in ({"nodes": 6}, {"nodes_by_hour": "6,1,6"})
    )
    assert by_name(scaled["tiers"], "hits") == {"hbm": 4096, "pool": 5 * 4096}
    rents = [by_name(result["cost_parts"], "provisioned_usd", "part")["memory"] for result in (fixed, scaled)]
    assert rents[1] == pytest.approx(rents[0], rel=1e-3) and rents[0] > 0


def test_a_policy_fills_only_the_nodes_that_ran_in_the_warm_up():
    options = {"policy": "lru+warm", "warmup": 4, "kv_tokens": 20_000} | BLOCK
    with uncompiled():
        result = simulated(twice(hours=(0, 0.5, 1.5, 3)), nodes_by_hour="2,2,1,2", **options)
    assert column(result, "hit_tokens")[4:].tolist() == [4096, 4096, 4096, 0]


def test_a_node_is_paid_from_its_start_up_until_its_last_reply_and_so_are_its_tiers():
    # The second node is taken away during a long reply.
    trace = unshared([0, HOUR_S + 1, 3 * HOUR_S], 1024, output_tokens=1)
    long = unshared([0, 2 * HOUR_S - 1, 3 * HOUR_S], 1024, output_tokens=[1, 20_000, 1])
    options = {"nodes_by_hour": [1, 2, 1], "startup": "10m", "tier": "dram=1TiB,usd_per_link_hour=2"} | BLOCK
    one = simulated(trace, **options | {"nodes_by_hour": 1})
    for traffic in (trace, long):
        result = simulated(traffic, **options)
        drained_s = max(0, column(result, "end_s")[1] - 2 * HOUR_S)
        assert (drained_s > 100) == (traffic is long)
        node_s = result.duration_s + 600 + HOUR_S + drained_s
        assert result.gpu_hours == pytest.approx(8 * node_s / HOUR_S, rel=1e-4)
        parts, of_one = (by_name(found["cost_parts"], "provisioned_usd", "part") for found in (result, one))
        for part in ("gpu_rental", "memory", "network"):
            assert parts[part] / of_one[part] == pytest.approx(node_s / one.duration_s, rel=1e-4)
        assert result.node_time_s["warmup_s"] == 600


def test_shares_of_time_are_of_the_time_that_nodes_ran():
    trace = unshared(np.arange(0, 4 * HOUR_S, 60), 8192)
    options = {"tier": "nvme=4TiB", "write": "write-through"} | BLOCK
    fixed, scaled = (simulated(trace, **options, **fleet) for fleet in ({"nodes": 2}, {"nodes_by_hour": "1,3,1,3"}))
    for table, field in (("node_groups", "busy_share"), ("links", "mean_use"), ("tiers", "drive_writes_per_day")):
        assert scaled[table][-1][field] == pytest.approx(fixed[table][-1][field], rel=0.01)


def test_overload_is_judged_by_the_nodes_that_run():
    # Only the batches grow. The many nodes come after the last request.
    trace = unshared(np.arange(200) / 4, 1024, output_tokens=16_000)
    assert simulated(trace, nodes_by_hour="4,40", **BLOCK).overloaded
    assert not simulated(trace, nodes_by_hour="40,4", **BLOCK).overloaded


@pytest.mark.parametrize("router", [name for name in ROUTERS if name != "recorded"])
def test_every_router_uses_the_nodes_of_the_hour_and_no_others(router):
    by_hour = np.array([2, 4, 1, 3])
    trace = unshared(np.repeat(np.arange(5) * HOUR_S, 60), 4096, output_tokens=20)
    result = simulated(trace, nodes_by_hour=by_hour, router=router, **BLOCK)
    assert [set(nodes) for nodes in column(result, "node").reshape(5, -1)] == [set(range(n)) for n in [*by_hour, 3]]


def test_prefix_hash_moves_only_the_prefixes_of_nodes_that_come_or_go():
    result = simulated(twice(100, (0, 1, 2)), nodes_by_hour="5,3,4", router="prefix-hash", **BLOCK)
    five, three, four = column(result, "node").reshape(3, -1)
    assert (three == five)[five < 3].all() and (four == three)[four < 3].all() and (four == 3).sum() > 10


def test_hours_shrink_with_the_load():
    assert simulated(twice(), nodes_by_hour="2,1,2", load_factor=10, **BLOCK).hits == 4096


def test_nothing_is_free_under_any_schedule():
    for seed in range(25):
        pick = picker(seed)
        trace = conversations(pick(8, 30), 5, pick(20.0, 900.0), pick(None, 2.0), pick(1, 3000), gap_s=pick(1, 400))
        options = random_fleet(pick) | pick({}, {"timeout": "2s", "retries": 1}) | {"warmup": pick(None, "40%")}
        options |= {"nodes": None, "nodes_by_hour": [pick(1, 2, 5) for _ in range(4)], "load_factor": pick(1, 500)}
        if options.pop("prefill_nodes", 0):
            options["prefill_nodes_by_hour"] = [pick(1, 3) for _ in range(3)]
        check_nothing_is_free(simulated(trace, **BLOCK, **options, tier=["dram=1TiB", "pool=1TiB"]))


def test_a_flag_for_the_nodes_overrides_a_file_either_way(tmp_path):
    (by_hour := tmp_path / "by_hour.toml").write_text("nodes_by_hour = [2, 1, 2]\n")
    (fixed := tmp_path / "fixed.toml").write_text("nodes = 3\n")
    assert simulated(twice(), system=by_hour).hits == 4096
    assert simulated(twice(), system=by_hour, nodes=1).hits == 2 * 4096
    assert simulated(twice(), system=fixed, nodes_by_hour="2,1,2").hits == 4096
    assert mrc.diagnose(twice(), system=by_hour).assumptions["nodes_by_hour"] == [2, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes_by_hour": "2,0"}, "each item of --nodes-by-hour must be a whole number from 1"),
        ({"nodes_by_hour": "2,,3"}, "each item of --nodes-by-hour"),
        ({"nodes_by_hour": [2, 1.5]}, "each item of --nodes-by-hour"),
        ({"nodes": 3}, "--nodes is 3, while --nodes-by-hour goes up to 2"),
        ({"untimed": True}, "Leave out --untimed"),
        ({"router": "recorded"}, "cannot follow --nodes-by-hour"),
        ({"nodes_by_hour": [1, 50_000] * 2}, "starts 99,999 attention ranks"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(options, message):
    with pytest.raises(MrcError, match=message):
        simulated(unshared([0, 1], 1024, node=["a", "b"]), **{"nodes_by_hour": "1,2"} | options)


def test_a_schedule_needs_times():
    with pytest.raises(MrcError, match="--nodes-by-hour needs times"):
        simulated(unshared([0, 0], 1024).drop_columns("time_s"), nodes_by_hour="1,2")
