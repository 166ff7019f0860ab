"""The timed loop against a naive one, request by request and to the last bit.

About one seed in 700 differs, in two known ways. The loop keeps one fetch for each chain, so a request may wait for a
later one than it needs. And a prompt that ends at the very instant of a decode node's iteration joins the next at once.
"""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import msgspec
import pytest

from mrc.fleet.loop.event_loop import DONE, FAILED, REFUSED
from mrc.fleet.loop.links import READ, WRITE
from mrc.fleet.loop.run import replay_fleet
from mrc.fleet.loop.schedule import Schedule
from tests.fleet.cases import random_fleet, random_traffic, see_single_keys
from tests.naive.fleet_engines import MOST_HOURS, Fleet
from tests.policies.cases import MODELS

#: A case that names a router has more nodes and requests, so that it has more to choose from and to forget.
CASES = [(seed, None) for seed in range(150)]
CASES += [(seed, router) for router in ("kv-aware", "llm-d", "topology-aware") for seed in range(6)]
CASES += [(seed, "cache-aware") for seed in range(12)]
SCHEDULED_SEEDS, HOUR_S = range(60), 4.0
STATUSES = {DONE: "done", FAILED: "failed", REFUSED: "refused"}
#: Full attention alone, with a state of one block of two tokens, and with a window of four such blocks.
GROUPS_AND_STATE_BLOCKS = [((), 0)] * 4 + [(MODELS[5], 1), (MODELS[1], 4)]
FIELDS = "sent_s node prefill_node attempts preemptions first_token_s finished_s prefill_s wasted_s recomputed_s"
EVENTS = """done, failed, refused, retried, chunked, mixed, decoding paused, lockstep, grouped, held by the reserve,
preempted while decoding, preempted while prefilling, timed out while waiting, timed out while prefilling,
timed out while transferring, transfer of a part, thinks, held for a reply, client goes on, queued fetch, fetched ahead,
waits for the fetch of another, computed in place of a fetch, too few to fetch, resumed at a checkpoint, watermark,
writes behind, forgotten use, imbalanced, history swept, the owner has forgotten, the owner is not the lowest,
estimate forgotten"""


def random_case(rng, router=None):
    """Its runner, fleet and load, and what the naive fleet is told of the traffic."""
    groups, state_blocks = rng.choice(GROUPS_AND_STATE_BLOCKS)
    case, runner = random_traffic(rng, groups, 150 if router else 40, **({"block_size": 2} if groups else {}))
    block_tokens, workload = case.rules.block_size, runner.workload
    params, load = random_fleet(rng, block_tokens, 64 if groups else 32), rng.choice([1, 4, 16])
    if router:
        settings = msgspec.structs.replace(params.router, name=router, load_gap=1, history_tokens=24)
        params, load = replace(params, nodes=4, router=settings), rng.choice([1, 2])
    thinks_s = [None if math.isnan(think_s) else think_s for think_s in workload.think_s.tolist()]
    sizes = block_tokens, lambda tokens: min(math.ceil(tokens / block_tokens), state_blocks)
    return runner, params, (case.naive_steps(), workload.follows, thinks_s, *sizes, load)


@cache
def naive_run(seed, router=None):
    runner, params, traffic = random_case(random.Random(f"{seed} {router}"), router)
    return runner, Fleet(params, *traffic).run()


def under_schedule(rng, params):
    """The nodes by hour, and the same fleet as the loop and as the naive one number it."""
    by_hour, each = tuple(rng.choice([1, 2, 3, 5]) for _ in range(rng.choice([2, 6, 30]))), params.attention_ranks
    schedule, scopes = Schedule.of(by_hour, 2, HOUR_S), [rng.randrange(4) for _ in params.tiers + params.links]

    def sharing(rack_nodes, fleet_nodes, **others):
        ranks = (1, each, rack_nodes * each, fleet_nodes * each)
        parts = zip(params.tiers + params.links, [0, *scopes[1:]], strict=True)
        parts = tuple(replace(part, sharing_ranks=ranks[scope]) for part, scope in parts)
        return replace(params, tiers=parts[: len(params.tiers)], links=parts[len(params.tiers) :], **others)

    starts = len(schedule.places)
    own = sharing(schedule.rack_starts, starts, nodes=starts, schedule=schedule)
    return by_hour, own, sharing(2 * MOST_HOURS, 5 * MOST_HOURS)


@cache
def scheduled_run(seed):
    rng = random.Random(f"{seed} by hour")
    runner, params, traffic = random_case(rng, rng.choice([None] * 12 + ["sticky", "cache-aware", "llm-d"]))
    by_hour, own, naive = under_schedule(rng, params)
    decode_by_hour, own_decode, naive_decode = under_schedule(rng, params.decode) if params.decode else ((), None, None)
    fleet = Fleet(replace(naive, decode=naive_decode), *traffic, (by_hour, decode_by_hour), HOUR_S)
    return runner, replace(own, decode=own_decode), fleet.run()


@pytest.mark.parametrize(("seed", "router"), CASES)
def test_a_fleet_in_time_equals_the_naive_one(seed, router, monkeypatch):
    if seed % 3 == 0:
        see_single_keys(monkeypatch)
    runner, naive = naive_run(seed, router)
    outcome = replay_fleet(runner, naive.params, timed=True, load=naive.load)
    check_equal(outcome, naive, {pool: list(pool.nodes) for pool in (naive.back, naive.front)})


@pytest.mark.parametrize("seed", SCHEDULED_SEEDS)
def test_nodes_by_hour_equal_the_naive_ones(seed, monkeypatch):
    if seed % 3 == 0:
        see_single_keys(monkeypatch)
    runner, params, naive = scheduled_run(seed)
    outcome = replay_fleet(runner, params, timed=True, load=naive.load)
    schedules = {naive.back: (params.decode or params).schedule, naive.front: params.schedule}
    numbers = {pool: (own.places * MOST_HOURS + own.starts_s / HOUR_S).tolist() for pool, own in schedules.items()}
    check_equal(outcome, naive, numbers)
    if not params.scheduling.timeout_s:
        left_s = [pool.left_s[node] for pool, nodes in numbers.items() for node in nodes]
        assert outcome.engines["stretch_start_s"].tolist() == left_s


def check_equal(outcome, naive, numbers):
    """`numbers` has, by pool, the naive fleet's number for each of the loop's nodes."""
    hits = outcome.prompts.tokens[:, :-1].sum(axis=2).tolist()
    for request in sorted(naive.requests, key=lambda request: request.finished_s):
        row = outcome.requests[request.number]
        found = {name: row[name].item() for name in FIELDS.split()} | {"status": STATUSES[row["state"]]}
        found["first_token_s"] = found["first_token_s"] if row["state"] == DONE else None
        for name, pool in (("node", naive.back), ("prefill_node", naive.front)):
            found[name] = -1 if found[name] < 0 else numbers[pool][found[name]]
        found["hits"] = +Counter(dict(enumerate(hits[request.number])))
        assert found == {name: getattr(request, name) for name in found}, f"request {request.number}"
    assert outcome.tiers["written"].tolist() == naive.front.tiers.written
    pools = {naive.back: outcome.transfer_links, naive.front: outcome.links}
    for total in ("iterations", "busy_s"):
        assert outcome.engines[total].tolist() == [
            getattr(pool, total)[node] for pool in pools for node in numbers[pool]
        ]
    for pool, links in pools.items():
        for link in range(1, len(pool.params.links)):
            found = [links.lanes_of(link, direction)["bytes"].sum() for direction in (READ, WRITE)]
            assert found == [pool.tiers.links.bytes[link, direction] for direction in ("read", "write")]


def test_runs_of_blocks_expire_as_single_keys_do(monkeypatch):
    def replayed(seed):
        runner, naive = naive_run(seed, None)
        rng = random.Random(seed)
        tiers = [replace(tier, ttl_us=rng.choice([None, 500_000, 2_000_000, 6_000_000])) for tier in naive.params.tiers]
        outcome = replay_fleet(runner, replace(naive.params, tiers=tuple(tiers)), timed=True, load=naive.load)
        counters = [outcome.tiers[name].tolist() for name in ("expiries", "written")]
        return counters, outcome.requests.tolist(), outcome.prompts.tokens.tolist()

    in_runs = [replayed(seed) for seed in range(150)]
    see_single_keys(monkeypatch)
    assert [seed for seed, found in enumerate(in_runs) if found != replayed(seed)] == []
    assert sum(any(counters[0][1:]) for counters, _, _ in in_runs) > 20


def test_several_cases_reach_each_rule():
    reached = Counter(event for case in CASES for event in +naive_run(*case)[1].reached)
    assert [event for event in map(str.strip, EVENTS.split(",")) if reached[event] < 2] == []
    reached = Counter(event for seed in SCHEDULED_SEEDS for event in +scheduled_run(seed)[2].reached)
    assert min(reached[event] for event in ("drained", "started again", "nowhere to fetch ahead to")) >= 2
