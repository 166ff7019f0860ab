"""Small random fleets. Their times are sums of powers of two, so they are exact in whatever order they are added."""

from dataclasses import replace

import pyarrow as pa

from mrc.fleet.loop.params import DECODES, PREFILLS, FleetParams, LinkParams, RouterParams, TierParams
from mrc.options.serving import SchedulerOptions
from mrc.policies.registry import PARTS, POLICIES
from mrc.policies.spec import PolicySpec
from mrc.pricing.step_time import StepTime
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules
from mrc.trace import PrefixTrace, Provenance
from tests.naive.steps import prefix_trace, random_requests
from tests.policies.cases import Case

LRU = PolicySpec.parse("lru")
NAMES = [name for name in POLICIES | PARTS if name != "hybrid"]
TIMING = StepTime(
    overhead_s=2**-6 + 2**-22,
    weights_s=2**-4,
    token_s=2**-5,
    pair_s=2**-11,
    context_s=2**-12,
    limited_context_s=2**-11,
    limited_sequence_s=2**-6,
    sequence_s=2**-14,
    expert_token_s=2**-9,
    request_overhead_s=2**-7 + 2**-26,
    tokenize_s=2**-16,
)
FAST_LINK = LinkParams(1e4, 1e4, 1e4, latency_s=1e-3)
#: A TTL that never comes.
NEVER_US = 10**15


def see_single_keys(monkeypatch):
    """Put LRU tiers on the path of every other policy."""
    monkeypatch.setattr("mrc.fleet.loop.build._sees_single_keys", lambda stack: stack.tiers["is_by_key"])


def fleet_params(tiers, nodes=1, **others):
    return FleetParams(nodes, tuple(tiers), (FAST_LINK,), TIMING, **{"block_bytes": 8} | others)


def tier(capacity, policy=LRU, **others):
    return TierParams(policy, capacity, (0,), **others)


def hits_of(outcome):
    if outcome.prompts is not None:
        return outcome.prompts.tokens[:, :-1].sum(axis=(1, 2))
    return outcome.accesses.outcomes["source"] < len(outcome.tiers)


def random_traffic(rng, groups=(), count=40, **rules):
    """A case of requests, some with think times, and its runner."""
    rows, has_thinks = random_requests(rng.randrange(10**6), count), rng.random() < 0.5
    rows = [row | {"output_tokens": min(row["output_tokens"], rng.choice([3, 12, 30]))} for row in rows]
    rows = [
        row | {"output_tokens": max(row["output_tokens"], len(row["tokens"]) - row["input_tokens"])} for row in rows
    ]
    case = Case("requests", rows, Rules(**{"block_size": rng.choice([1, 2, 2, 4])} | rules), groups)
    table = prefix_trace(rows).table
    if has_thinks:
        table = table.append_column("think_s", pa.array([rng.choice([None, 0, 0.25, 3]) for _ in rows], pa.float64()))
    workload, _ = case.rules.prepare(PrefixTrace.build(table, Provenance(), "requests"), cache_groups=groups)
    return case, Runner(workload)


def random_fleet(rng, block_tokens, least_tokens=32):
    """Of LRU tiers. GPU memory has up to four times `least_tokens`."""
    scheduling = SchedulerOptions(
        chunk_tokens=rng.choice([5, 16, 500]),
        max_batch=rng.choice([3, 64, 64]),
        max_context=rng.choice([None, None, 50]),
        arrivals=rng.choice([None, None, "logged", "think", "closed"]),
        clients=rng.choice([None, None, None, 2, 6]),
        class_order=rng.choice([(), (), ("interactive", "batch")]),
        timeout=rng.choice([None, None, "1s", "3s"]),
        retries=rng.choice([0, 2]),
        group_delay=rng.choice([None, None, None, "2s"]),
        prefetch_lead=rng.choice([None, None, None, "250ms", "2s"]),
        draft_tokens=rng.choice([0, 0, 0, 1]),
        draft_acceptance=0.5,
    )
    params = _random_nodes(rng, block_tokens, least_tokens, scheduling, rng.choice([0, 1, 1, 2]))
    if rng.random() < 0.7:
        return params
    return replace(
        params,
        role=PREFILLS,
        decode=replace(_random_nodes(rng, block_tokens, least_tokens, scheduling, 0), role=DECODES),
        transfer_token_bytes=rng.choice([1.0, 6.0]),
        decode_reuses_prefix=rng.random() < 0.7,
    )


def _random_nodes(rng, block_tokens, least_tokens, scheduling, outer_tiers):
    nodes, attention_ranks = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)])
    scopes = [1, attention_ranks, nodes * attention_ranks]
    ttl_us = rng.choice([None, None, NEVER_US])
    links = [FAST_LINK, *(random_link(rng, rng.choice(scopes)) for _ in range(3))]
    capacity = least_tokens * rng.choice([1, 2, 2, 4]) // block_tokens
    tiers = [tier(capacity, ttl_us=ttl_us, router_credit=1.0)]
    tiers += [_random_tier(rng, block_tokens, rng.choice(scopes), ttl_us) for _ in range(outer_tiers)]
    return FleetParams(
        nodes,
        tuple(tiers),
        tuple(links),
        TIMING._replace(ranks=float(attention_ranks), draft_tokens=float(scheduling.draft_tokens)),
        _random_router(rng),
        scheduling,
        block_bytes=4 * block_tokens,
        attention_ranks=attention_ranks,
        mixes_prefill=rng.random() < 0.6,
        reply_reserve=rng.choice([0, 0, 0.125, 1]),
        transfer_route=(3,),
    )


def random_link(rng, sharing_ranks):
    speed = rng.choice([64, 256, 256, 1024])
    loaded_s = rng.choice([0, 2**-8])
    return LinkParams(
        speed,
        rng.choice([speed, speed, 8]),
        speed / rng.choice([1, 2]),
        transfer_bytes=rng.choice([1, 4]),
        latency_s=rng.choice([2**-9, 2**-3]),
        sharing_ranks=sharing_ranks,
        loaded_ranges_s=((loaded_s, loaded_s),) * 3,
    )


def _random_tier(rng, block_tokens, sharing_ranks, ttl_us):
    return TierParams(
        LRU,
        rng.choice([24, 80, 400]) // block_tokens,
        rng.choice([(1,), (2,), (2, 1)]),
        write=rng.randrange(3),
        ttl_us=ttl_us,
        sharing_ranks=sharing_ranks,
        bytes_factor=rng.choice([1.0, 0.5]),
        router_credit=rng.choice([0.0, 0.75, 0.75]),
        tracked_blocks=rng.choice([0, 40 // block_tokens]),
        stores_replies=rng.random() < 0.7,
        least_fetch_tokens=rng.choice([0, 0, 6]),
        **rng.choice([{}, {"evict_at": 0.75, "evict_share": 0.5}]),
    )


def _random_router(rng):
    names = ["round-robin", "least-loaded", "sticky", "topology-aware", *["kv-aware", "cache-aware", "llm-d"] * 2]
    return RouterParams(
        rng.choice(names),
        prefill_scale=rng.choice([1.0, 4.0]),
        match_share=rng.choice([0.25, 0.75]),
        load_gap=rng.choice([1, 64]),
        history_tokens=rng.choice([24, 1000]),
        offload_credit=0.75,
        estimate_history_tokens=rng.choice([24, 1000]),
        estimate_tokens=rng.choice([0, 0, 12]),
    )
