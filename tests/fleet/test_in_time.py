"""The timed loop against a naive one, request by request and to the last bit."""

import math
import random
from collections import Counter
from functools import cache

import pytest

from mrc.fleet.loop.event_loop import DONE, FAILED, REFUSED
from mrc.fleet.loop.links import READ, WRITE
from mrc.fleet.loop.run import replay_fleet
from tests.fleet.cases import random_fleet, random_traffic
from tests.naive.fleet_engines import Fleet
from tests.policies.cases import MODELS

SEEDS = range(150)
STATUSES = {DONE: "done", FAILED: "failed", REFUSED: "refused"}
#: Full attention alone, with a state of one block of two tokens, and with a window of four such blocks.
GROUPS_AND_STATE_BLOCKS = [((), 0)] * 4 + [(MODELS[5], 1), (MODELS[1], 4)]


@cache
def naive_run(seed):
    rng = random.Random(seed)
    groups, state_blocks = rng.choice(GROUPS_AND_STATE_BLOCKS)
    case, runner = random_traffic(rng, groups, **({"block_size": 2} if groups else {}))
    block_tokens, workload = case.rules.block_size, runner.workload
    params, load = random_fleet(rng, block_tokens, 64 * bool(groups)), rng.choice([1, 4, 16])
    thinks_s = [None if math.isnan(think_s) else think_s for think_s in workload.think_s.tolist()]
    sizes = block_tokens, lambda tokens: min(math.ceil(tokens / block_tokens), state_blocks)
    return runner, Fleet(params, case.naive_steps(), workload.follows, thinks_s, *sizes, load).run()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fleet_in_time_equals_the_naive_one(seed):
    runner, naive = naive_run(seed)
    outcome = replay_fleet(runner, naive.params, timed=True, load=naive.load)
    hits = outcome.prompts.tokens[:, :-1].sum(axis=2).tolist()
    fields = "sent_s", "node", "prefill_node", "attempts", "preemptions", "first_token_s", "finished_s"
    fields += "prefill_s", "wasted_s", "recomputed_s"
    for request in sorted(naive.requests, key=lambda request: request.finished_s):
        row = outcome.requests[request.number]
        found = {name: row[name].item() for name in fields} | {"status": STATUSES[row["state"]]}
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
