"""The fleet's loops against naive ones, the one-pass curves and the single cache."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from mrc.fleet.loop.event_loop import DONE, FAILED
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
from tests.fleet.cases import LRU, NAMES, fleet_params, hits_of, tier
from tests.naive import fleet as naive
from tests.policies.cases import BLOCK_TOKENS, MODELS, SHAPES, Case, small_policy
from tests.traffic import requests


def unlogged(case):
    """Without conversations no miss is put down to invalidation."""
    return replace(case, rows=[row | {"conversation": None} for row in case.rows])


@pytest.mark.parametrize("seed", range(90))
def test_tiers_on_nodes_equal_the_naive_ones(seed):
    case = Case.random(SHAPES[seed % 2], seed, scale=2) if seed < 60 else Case.with_checkpoints(seed)
    rng = random.Random(seed)
    case = replace(unlogged(case), rules=replace(case.rules, block_size=rng.choice([1, 2, 2, 3, 5])))
    # Without any TTL, LRU works on runs of blocks. With one, it sees single keys.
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


@pytest.mark.parametrize("name", NAMES)
def test_any_policy_runs_in_any_tier_and_tokens_are_conserved(name):
    policy, rng = small_policy(name), random.Random(name)
    with uncompiled():
        for seed, shape in enumerate(["requests", "requests", "groups in bytes"]):
            case = Case.random(shape, seed + len(name), warmup=1)
            if not case.suits(policy):
                continue
            least = 30 if policy.is_engine else 2
            tiers = [
                tier(
                    least + rng.choice([0, 9]),
                    policy,
                    write=write,
                    ttl_us=rng.choice([None, 9_000_000]),
                    sharing_ranks=sharing,
                )
                for write, sharing in ((0, 1), (0, 1), (rng.randrange(3), 2))
            ]
            rules = SchedulerOptions(
                chunk_tokens=8,
                max_batch=4,
                group_delay_s=2,
                class_order=("batch",),
                prefetch_lead_s=0.3,
                timeout_s=6,
                retries=1,
            )
            router = RouterParams(rng.choice(list(ROUTERS)[:-1]))
            fleet = fleet_params(tiers, 2, router=router, scheduling=rules, in_bytes=case.in_bytes)
            outcome = replay_fleet(case.runner(), fleet, timed=seed > 0)
            if case.kind == "object":
                assert (outcome.accesses.ends_s >= outcome.accesses.starts_s).all()
                assert hits_of(outcome).any()
                continue
            is_served = np.arange(len(case.rows)) > 0
            if outcome.requests is not None:
                assert set(outcome.requests["state"][1:]) <= {DONE, FAILED}
                is_served &= outcome.requests["state"] == DONE
            counted = outcome.prompts.tokens.sum(axis=(1, 2))
            assert counted[is_served].tolist() == outcome.workload.steps.input_tokens[is_served].tolist()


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
