"""`analyze --nodes` and `simulate --untimed` count the same hits."""

import random
from itertools import product

import pytest

import mrc
from mrc.analysis.per_node import SplitRunner
from mrc.fleet.loop.params import ROUTERS, RouterParams
from mrc.fleet.loop.run import replay_fleet
from mrc.jit import uncompiled
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from tests.fleet.cases import NAMES, fleet_params, hits_of, tier
from tests.policies.cases import SHAPES, Case, small_policy

ROUTED = [f"{name}:hash_tokens=6" if name == "prefix-hash" else name for name in ROUTERS if name != "recorded"]


def split_runner(runner, case, router, nodes):
    whole = Runner(runner.workload, runner.ttl_us, runner.seed, debug=True)
    return SplitRunner(whole, router, nodes, partial_block=case.rules.partial_block)


def assert_agree(name, seed):
    policy, rng = small_policy(name), random.Random(f"{name} {seed}")
    for shape in SHAPES:
        warmup = 10 if name == "warm" else rng.choice([None, 10])
        case = Case.random(shape, rng.randrange(1000), warmup=warmup, ttl=rng.choice([None, "9s"]))
        if not case.suits(policy):
            continue
        runner, router, nodes = case.runner(seed=3), rng.choice(ROUTED), rng.choice([1, 2, 3, 3])
        capacity = runner.least_capacity([policy]) + rng.choice([3, 8, 16])
        split = split_runner(runner, case, router, nodes)
        tiers = [tier(capacity, policy, ttl_us=runner.ttl_us, router_credit=1)]
        fleet = fleet_params(tiers, nodes, router=split.router, in_bytes=case.in_bytes, seed=3)
        (analyzed,) = split.run_all([Cell(policy, capacity, case.in_bytes)])
        simulated, scored = replay_fleet(runner, fleet, timed=False), runner.workload.scored_rows
        assert analyzed.hits[scored].tolist() == hits_of(simulated)[scored].tolist(), (shape, router, nodes)


@pytest.mark.parametrize("name", [*NAMES, "extent-lru:fetch=true:extent=3"])
def test_every_row_agrees(name):
    """Each node's one tier hits as a single cache does, under every policy and for every shape of trace."""
    with uncompiled():
        assert_agree(name, 0)


@pytest.mark.parametrize(("shape", "router"), [*product(["requests", "groups"], ROUTED), ("requests", "recorded")])
def test_the_commands_agree_whatever_policies_are_analyzed_together(shape, router):
    case = Case.random(shape, 4)
    with uncompiled():
        trace = case.runner().workload.trace.table
        trace = trace.append_column("node", [[f"n{row // 7 % 3}" for row in range(len(trace))]])
        names = ["vllm"] * (shape == "requests") + ["hybrid", "belady", "lru+warm"]
        options = {"nodes": 3, "router": router, "warmup": 10} | ({"block_size": 2} if shape == "requests" else {})
        size = 27 if shape == "requests" else 5
        rows = mrc.analyze(trace, policy=names, sizes=size, debug=True, **options)["curves"]
        simulated = [mrc.simulate(trace, policy=name, tier=[f"hbm={size}"], untimed=True, **options) for name in names]
    assert [(row["policy"], row["hits"]) for row in rows] == [
        (name, result["hits"]) for name, result in zip(names, simulated, strict=True)
    ]


@pytest.mark.parametrize("shape", ["requests", "accesses"])
def test_belady_reads_the_future_of_its_own_node(shape):
    case, belady = Case.random(shape, 6), PolicySpec.parse("belady")
    with uncompiled():
        runner = case.runner()
        hits = hits_of(replay_fleet(runner, fleet_params([tier(6, belady)], 2, router=RouterParams()), timed=False))
        for node in range(2):
            alone = Case(shape, case.rows[node::2], case.rules).runner()
            assert hits[node::2].tolist() == alone.run(Cell(belady, 6)).hits.tolist()
