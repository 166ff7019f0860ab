"""The fleet's loops against naive ones, the one-pass curves and the single cache."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from mrc.fleet.loop.params import (
    CAUSES,
    ROUTERS,
    RouterParams,
)
from mrc.fleet.loop.run import replay_fleet
from mrc.ingest import load
from mrc.jit import uncompiled
from mrc.options.serving import WRITES, SchedulerOptions
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules
from tests.fleet.cases import LRU, NAMES, fleet_params, hits_of, see_single_keys, tier
from tests.naive import fleet as naive
from tests.policies.cases import BLOCK_TOKENS, MODELS, SHAPES, Case, small_policy
from tests.traffic import requests


def unlogged(case):
    """Without conversations no miss is put down to invalidation."""
    return replace(case, rows=[row | {"conversation": None} for row in case.rows])


@pytest.mark.parametrize("seed", range(90))
def test_tiers_on_nodes_equal_the_naive_ones(seed, monkeypatch):
    if seed % 5 == 0:
        see_single_keys(monkeypatch)
    case = Case.random(SHAPES[seed % 2], seed, scale=2) if seed < 60 else Case.with_checkpoints(seed)
    rng = random.Random(seed)
    case = replace(unlogged(case), rules=replace(case.rules, block_size=rng.choice([1, 2, 2, 3, 5])))
    nodes, ttls_us = rng.choice([1, 2, 3]), [None, None, 4_000_000, 20_000_000] if seed % 3 else [None]
    naive_tiers = [
        naive.Tier(
            rng.choice([1, 3, 8, 30]),
            rng.choice(WRITES) if at else WRITES[0],
            at > 0 and rng.random() < 0.3,
            rng.choice(ttls_us),
        )
        for at in range(rng.choice([1, 2, 3]))
    ]
    fleet = naive.Fleet(naive_tiers, nodes)
    for index, step in enumerate(case.naive_steps()):
        fleet.serve(index, step)
    tiers = [
        tier(
            naive_tier.capacity,
            write=WRITES.index(naive_tier.write),
            sharing_ranks=nodes if naive_tier.is_shared else 1,
            ttl_us=naive_tier.ttl_us,
        )
        for naive_tier in naive_tiers
    ]
    outcome = replay_fleet(case.runner(), fleet_params(tiers, nodes), timed=False)
    counted = outcome.prompts.tokens.sum(axis=0)
    assert (
        +Counter({(source, CAUSES[cause]): counted[source, cause] for source, cause in np.ndindex(counted.shape)})
        == +fleet.counts
    )
    for counter in ("written", "checkpoint_reads"):
        assert outcome.tiers[counter].tolist() == [getattr(naive_tier, counter) for naive_tier in naive_tiers]


@pytest.mark.parametrize("shape", SHAPES[:4])
@pytest.mark.parametrize("ttl", [None, "8s"])
def test_exclusive_lru_tiers_equal_one_cache_of_their_summed_size(shape, ttl):
    for seed in range(12):
        runner, rng = Case.random(shape, seed, ttl=ttl).runner(), random.Random(seed)
        sizes = [rng.choice([1, 2, 5, 13]) for _ in range(3)]
        outcome = replay_fleet(runner, fleet_params(tier(size, ttl_us=runner.ttl_us) for size in sizes), timed=False)
        assert hits_of(outcome).tolist() == runner.run(Cell(LRU, sum(sizes))).hits.tolist()
        if shape == "requests":
            for count in (1, 2):
                above = outcome.prompts.tokens[:, :count].sum()
                assert above == runner.run(Cell(LRU, sum(sizes[:count]))).hits.sum()


@pytest.mark.parametrize("name", [name for name in NAMES if Case.random("groups", 0).suits(small_policy(name))])
def test_any_policy_runs_on_objects_in_any_tier(name):
    rng, case = random.Random(name), Case.random("groups in bytes", len(name), warmup=1)
    tiers = [
        tier(rng.choice([2, 11]), small_policy(name), write=write, ttl_us=rng.choice([None, 9_000_000]), **sharing)
        for write, sharing in ((0, {}), (0, {}), (rng.randrange(3), {"sharing_ranks": 2}))
    ]
    fleet = fleet_params(tiers, 2, router=RouterParams(rng.choice(list(ROUTERS)[:-1])), in_bytes=True)
    with uncompiled():
        outcome = replay_fleet(case.runner(), fleet, timed=True)
    assert (outcome.accesses.ends_s >= outcome.accesses.starts_s).all()
    assert hits_of(outcome).any()


def replay_in_time(trace, tiers, **options):
    runner = Runner(Rules(block_size=BLOCK_TOKENS).prepare(load(trace))[0])
    with uncompiled():
        fleet = fleet_params(tiers, scheduling=SchedulerOptions(**options))
        return replay_fleet(runner, fleet, timed=True)


@pytest.mark.parametrize("name", ["lru", "vllm", "sglang"])
def test_no_policy_makes_room_out_of_a_running_request(name):
    # While the first request holds 40 tokens of 100 and grows, four others of 21 come and go, and one of them returns.
    paths = [[(0, 41)], *([(chat, 21)] for chat in (1, 2, 3, 4, 1))]
    # Once it has ended its blocks are the newest, so they outlast 50 further tokens, but not 99.
    for further_tokens, kept_tokens in ((50, 40), (99, 0)):
        later = [[(5, further_tokens)], [(0, 41)]]
        trace = requests([0, 0.1, 0.2, 0.3, 0.4, 0.5, 60, 90], paths + later, output_tokens=[16, *[1] * 7])
        hits = hits_of(replay_in_time(trace, [tier(50, PolicySpec.parse(name))], max_batch=2))
        assert hits.tolist() == [0] * 7 + [kept_tokens]


def test_grouping_holds_a_request_no_longer_than_its_delay_while_others_only_decode():
    # The last has the longest prefix, and no room until the first has ended.
    trace = requests([0, 2, 2], [[(0, 20)], [(1, 4)], [(0, 98)]], output_tokens=[60, 1, 1])
    first, passed, _ = replay_in_time(trace, [tier(50)], group_delay="1s").requests
    assert 3 <= passed["admitted_s"] < 3.2 < 5 < first["finished_s"]


@pytest.mark.parametrize("name", ["fifo", "arc"])
def test_a_reply_that_is_yet_to_come_does_not_keep_a_head_out(name):
    # Two prompts fit, but not with the replies, which such a policy is shown from the start.
    paths = [[(0, 60)], [(1, 50)], [(1, 50)]]
    trace = requests([0, 0.1, 60], paths, output_tokens=[40, 10, 10], input_tokens=[20, 40, 40])
    assert hits_of(replay_in_time(trace, [tier(50, PolicySpec.parse(name))]))[2] > 0


@pytest.mark.parametrize("name", ["lru", "arc", "sglang"])
def test_requests_that_do_not_overlap_hit_in_time_as_they_do_in_turn(name):
    """Not so under vllm, where the end of a request renews the earliest copy of a block, and not its own."""
    for seed in range(3):
        rows = [row | {"time_s": 99.0 * row["index"]} for row in Case.random("requests", seed).rows]
        rows = [row | {"input_tokens": len(row["tokens"]) // 4 * 4, "output_tokens": 1} for row in rows]
        runner = Case("requests", rows, Rules(block_size=4)).runner()
        fleet = fleet_params([tier(16, PolicySpec.parse(name))])
        with uncompiled():
            in_time, in_turn = (hits_of(replay_fleet(runner, fleet, timed=timed)).tolist() for timed in (True, False))
        assert in_time == in_turn


@pytest.mark.parametrize("name", ["lru", "vllm", "sglang"])
def test_checkpoints_are_fetched_ahead_with_their_blocks(name):
    # A chat returns after others have pushed it down a tier.
    chats = [[(chat, 13)] for chat in range(6)]
    trace = requests([0, 20, 40, 60, 80, 100, 200], [*chats, [(0, 16)]], conversation=[0, 1, 2, 3, 4, 5, 0])
    runner = Runner(Rules(block_size=BLOCK_TOKENS).prepare(load(trace), cache_groups=MODELS[0])[0])
    tiers = [tier(24, PolicySpec.parse(name)), tier(100)]
    with uncompiled():
        late, early = (
            replay_fleet(runner, fleet_params(tiers, scheduling=SchedulerOptions(prefetch_lead=lead)), timed=True)
            for lead in (None, "10s")
        )
    assert late.prompts.tokens[-1].sum(axis=1).tolist() == [0, 12, 4]
    assert early.prompts.tokens[-1].sum(axis=1).tolist() == [12, 0, 4]
    # Six blocks and a state of three, of 8 bytes each.
    assert (late.tiers["checkpoint_reads"].tolist(), early.tiers["checkpoint_reads"].tolist()) == ([0, 3], [3, 0])
    assert early.tiers["prefetch_read_bytes"].tolist() == [0, 72]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_an_engine_runs_in_a_tier_that_is_offered_parts_of_requests(name, write):
    for seed in range(3):
        runner = Case.random("requests", seed, scale=2).runner()
        fleets = [
            fleet_params([tier(4), tier(30, policy, write=WRITES.index(write))])
            for policy in (PolicySpec.parse(name), LRU)
        ]
        with uncompiled():
            own, of_lru = (hits_of(replay_fleet(runner, fleet, timed=False)).sum() for fleet in fleets)
        assert 0.8 * of_lru < own <= of_lru
