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
from tests.fleet.cases import random_fleet, random_traffic, see_single_keys
from tests.naive.fleet_engines import Fleet
from tests.policies.cases import MODELS

#: A case that names a router has more nodes and requests, so that it has more to choose from and to forget.
CASES = [(seed, None) for seed in range(150)]
CASES += [(seed, router) for router in ("kv-aware", "llm-d", "topology-aware") for seed in range(6)]
CASES += [(seed, "cache-aware") for seed in range(12)]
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


@cache
def naive_run(seed, router=None):
    rng = random.Random(f"{seed} {router}")
    groups, state_blocks = rng.choice(GROUPS_AND_STATE_BLOCKS)
    case, runner = random_traffic(rng, groups, 150 if router else 40, **({"block_size": 2} if groups else {}))
    block_tokens, workload = case.rules.block_size, runner.workload
    params, load = random_fleet(rng, block_tokens, 64 if groups else 32), rng.choice([1, 4, 16])
    if router:
        settings = msgspec.structs.replace(params.router, name=router, load_gap=1, history_tokens=24)
        params, load = replace(params, nodes=4, router=settings), rng.choice([1, 2])
    thinks_s = [None if math.isnan(think_s) else think_s for think_s in workload.think_s.tolist()]
    sizes = block_tokens, lambda tokens: min(math.ceil(tokens / block_tokens), state_blocks)
    return runner, Fleet(params, case.naive_steps(), workload.follows, thinks_s, *sizes, load).run()


@pytest.mark.parametrize(("seed", "router"), CASES)
def test_a_fleet_in_time_equals_the_naive_one(seed, router, monkeypatch):
    if seed % 3 == 0:
        see_single_keys(monkeypatch)
    runner, naive = naive_run(seed, router)
    outcome = replay_fleet(runner, naive.params, timed=True, load=naive.load)
    hits = outcome.prompts.tokens[:, :-1].sum(axis=2).tolist()
    for request in sorted(naive.requests, key=lambda request: request.finished_s):
        row = outcome.requests[request.number]
        found = {name: row[name].item() for name in FIELDS.split()} | {"status": STATUSES[row["state"]]}
        found["first_token_s"] = found["first_token_s"] if row["state"] == DONE else None
        found["hits"] = +Counter(dict(enumerate(hits[request.number])))
        assert found == {name: getattr(request, name) for name in found}, f"request {request.number}"
    assert outcome.tiers["written"].tolist() == naive.front.tiers.written
    pools = {naive.back: outcome.transfer_links, naive.front: outcome.links}
    for total in ("iterations", "busy_s"):
        assert outcome.engines[total].tolist() == [amount for pool in pools for amount in getattr(pool, total)]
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
