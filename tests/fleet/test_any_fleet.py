"""What holds for every fleet, where the naive one does not reach. Uncompiled, so that every index is checked."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from mrc.fleet.loop import run
from mrc.fleet.loop.event_loop import DONE, FAILED, REFUSED
from mrc.fleet.loop.params import ROUTERS, SERVES, WRITE_BACK, WRITE_THROUGH, RouterParams, TierParams
from mrc.fleet.loop.run import replay_fleet
from mrc.jit import uncompiled
from mrc.plugins.vllm_hazard import REPLY_TOKENS, SHARED
from mrc.policies.cache import COMPLETES, GOES_ON, NONE, PENDING, STARTS
from mrc.policies.inference.hazard.history import History
from tests.fleet.cases import LRU, NAMES, hits_of, random_fleet, random_traffic
from tests.policies.cases import MODELS, Case, small_policy

POLICIES = [name for name in NAMES if Case.random("requests", 0).suits(small_policy(name))]


def widened(rng, params, policy):
    """With the policy in some tiers, and perhaps TTLs, a second tier in the GPU, peers and a complete store."""
    tiers, has_sram = list(params.tiers), rng.random() < 0.25
    if has_sram:
        tiers.insert(0, replace(tiers[0], capacity=rng.choice([1, 6])))
    ttls_us, chosen = rng.choice([[None], [None, 500_000, 9_000_000]]), rng.choice([has_sram, len(tiers) - 1])
    for at, tier in enumerate(tiers):
        own = policy if at == chosen or rng.random() < 0.3 else LRU
        # An engine refuses a cache that is smaller than a request.
        capacity = max(tier.capacity, rng.choice([54, 64]) * own.is_engine)
        tiers[at] = replace(tier, policy=own, capacity=capacity, ttl_us=rng.choice(ttls_us))
    if rng.random() < 0.25:
        tiers.insert(1 + has_sram, TierParams(None, 0, (1,), WRITE_BACK))
    if rng.random() < 0.25:
        tiers.append(TierParams(None, 0, (2,), is_complete=True))
    router = rng.choice([params.router, RouterParams(rng.choice(list(ROUTERS)[:-1]), hash_tokens=6)])
    return replace(params, tiers=tuple(tiers), gpu_tiers=1 + has_sram, router=router)


@pytest.fixture
def fleets(monkeypatch):
    """Those that the loop has been given."""
    seen, serve = [], run.serve_requests
    monkeypatch.setattr(run, "serve_requests", lambda fleet, part: seen.append(fleet.value) or serve(fleet, part))
    return seen


def assert_nothing_is_held(replicas):
    loads, ranks, tiers = replicas.router.loads, replicas.scheduler.ranks, replicas.tiers
    sums = [loads[name] for name in ("requests", "blocks", "prefill_tokens")]
    sums += [ranks[name] for name in ("running", "waiting", "decoding", "private_tokens", "unheld_blocks")]
    sums += [tiers.holders.blocks, replicas.router.active.blocks, tiers.pins, tiers.aside_blocks]
    assert [at for at, amounts in enumerate(sums) if amounts.any()] == []


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("seed", range(2))
def test_every_request_ends_and_gives_back_what_it_held(fleets, name, seed):
    rng, policy = random.Random(f"{name} {seed}"), small_policy(name)
    groups = rng.choice([(), (), rng.choice(MODELS)])
    rules = {"block_size": 2, "warmup": rng.choice([5] if name == "warm" else [None, 5])}
    rules["partial_block"] = not policy.is_engine and rng.random() < 0.25
    case, runner = random_traffic(rng, groups, **rules)
    params, load = widened(rng, random_fleet(rng, 2, 64 if groups else 32), policy), rng.choice([1, 4, 16])
    with uncompiled():
        outcome = replay_fleet(runner, params, timed=True, load=load)
    sent = outcome.requests["attempts"] > 0
    requests, inputs = outcome.requests[sent], np.array([row["input_tokens"] for row in case.rows])
    assert sent[5:].all()
    assert set(requests["state"]) <= {DONE, REFUSED, *[FAILED] * bool(params.scheduling.timeout_s)}
    is_done = outcome.requests["state"] == DONE
    done = outcome.requests[is_done]
    times_s = np.array([done[name] for name in ("sent_s", "admitted_s", "first_token_s", "finished_s")])
    assert (np.diff(times_s, axis=0) >= 0).all()
    # An iteration goes on when its request is given up.
    working_s = outcome.engines["busy_s"] + outcome.engines["stalled_s"]
    assert working_s.max() <= requests["finished_s"].max() or FAILED in requests["state"]
    assert outcome.prompts.tokens.min() >= 0
    assert outcome.prompts.tokens.sum(axis=(1, 2))[is_done].tolist() == inputs[is_done].tolist()

    # A block can be hit only once another request, or an attempt that was given up, has computed it.
    steps = case.naive_steps()
    for number in np.flatnonzero(is_done):
        admitted_s = outcome.requests["admitted_s"][number]
        earlier = (outcome.requests["sent_s"] < admitted_s) | ~sent
        earlier[number] = outcome.requests["attempts"][number] > 1
        known = {use.key for other in np.flatnonzero(earlier) for use in steps[other].uses}
        assert hits_of(outcome)[number] <= sum(use.worth for use in steps[number].uses if use.key in known)
    for replicas in (fleets[-1].front, fleets[-1].back):
        assert_nothing_is_held(replicas)
    if outcome.requests["attempts"].max() == 1 and FAILED not in requests["state"] and not groups:
        assert PENDING not in fleets[-1].front.tiers.finder.presence


@pytest.mark.parametrize("seed", range(12))
def test_hazard_sees_each_request_end_once_and_its_reply_only_then(monkeypatch, seed):
    shown, show = [], History.show

    def noting(history, cache, *more):
        shown.append((cache.row(), cache.stage(), cache.now_s()))
        show(history, cache, *more)
        for made, levels in zip(history.runs[: history.state[1]], history.levels, strict=False):
            if made["row"] == cache.row() and made["size"]:
                assert (made["ended_us"] == NONE) <= (cache.stage() in (STARTS, GOES_ON))
                assert (levels[REPLY_TOKENS] > 0) == (cache.stage() == COMPLETES and made["kind"] != SHARED)

    monkeypatch.setattr(History, "show", noting)
    rng = random.Random(seed)
    _, runner = random_traffic(rng, block_size=2)
    params = random_fleet(rng, 2)
    scheduling = params.scheduling.changed(prefetch_lead_s=None)
    tiers = params.tiers[0], TierParams(small_policy("vllm-hazard"), 20, (1,), WRITE_THROUGH)
    with uncompiled():
        params = replace(params, tiers=tiers, scheduling=scheduling, role=SERVES, decode=None)
        requests = replay_fleet(runner, params, timed=True, load=4).requests
    for row, request in enumerate(requests):
        stages = "".join("WSgCx"[stage] for number, stage, _ in shown if number == row)
        assert re.fullmatch("(Sg*x)*" + "Sg*C" * int(request["state"] == DONE), stages), row
        if request["state"] == DONE:
            *_, (_, _, ended_s) = (event for event in shown if event[0] == row)
            assert ended_s == pytest.approx(request["finished_s"] - request["outside_s"], abs=1e-5)
