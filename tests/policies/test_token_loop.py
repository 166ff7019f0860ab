"""The policies for experts and decode-time KV, on traces that have layers, heads and passes."""

import csv
import random
from dataclasses import replace

import numpy as np
import pytest

import mrc
from mrc import MrcError
from mrc.jit import uncompiled
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell
from mrc.replay.scoring import Rules
from tests.naive.policies.registry import replay
from tests.policies.cases import Case

FOR_EXPERTS = ["least-stale", "lfru:half_life=3", "layer-budget", "layer-budget:window=2", "hot-experts"]
FOR_EXPERTS += ["lfru+next-layer:confidence=0.3", "least-stale+next-layer", "lfru+layer-budget+hot-experts+next-layer"]
FOR_KV = ["ema", "ema:attention=true:alpha=0.4", "anchors:blocks=2", "head-budget:window=3", "rope-prefetch:radius=2"]
FOR_KV += ["ema+anchors+head-budget:window=2+rope-prefetch", "ema+head-budget+anchors"]


def loop_case(passes, shape="groups in bytes"):
    """Each pass is a list, by layer, of the fields of its rows."""
    rows = []
    for number, layers in enumerate(passes):
        for layer, uses in enumerate(layers):
            step = {"step": number * 10 + layer, "time_s": number + layer / 10, "layer": layer, "round": number}
            usual = {"size_bytes": 1 + layer % 2, "tenant": "a", "phase": "decode", "step_tokens": 1}
            rows += [usual | step | use for use in uses]
    return Case(shape, rows, Rules())


def expert_case(seed, shape):
    rng = random.Random(seed)

    def choose(layer, is_prefill):
        ids = {int(rng.paretovariate(0.8)) % 7 for _ in range(6 if is_prefill else 2)}
        return [{"key": layer * 100 + own, "phase": "prefill" if is_prefill else "decode"} for own in sorted(ids)]

    return loop_case([[choose(layer, number % 17 == 0) for layer in range(3)] for number in range(40)], shape)


def kv_case(seed, shape):
    rng = random.Random(seed)

    def read(number, layer, user, head):
        newest = 6 + number // 4
        positions = {newest, rng.choice([0, 0, 1]), *(rng.randrange(newest) for _ in range(head * 2))}
        base, place = ((user * 2 + layer) * 2 + head) * 100, {"tenant": "ab"[user], "head": head}
        return [place | {"key": base + at, "position": at, "score": rng.random()} for at in sorted(positions)]

    heads = [(user, head) for user in range(2) for head in range(2)]
    return loop_case(
        [[[use for own in heads for use in read(n, layer, *own)] for layer in range(2)] for n in range(14)], shape
    )


def run(case, policy, capacity):
    with uncompiled():
        return case.runner().run(Cell(PolicySpec.parse(policy), capacity, case.in_bytes))


@pytest.mark.parametrize(
    ("make", "policy"), [(expert_case, name) for name in FOR_EXPERTS] + [(kv_case, name) for name in FOR_KV]
)
def test_equals_its_twin_and_sees_no_future(make, policy):
    for seed, shape in enumerate(("groups", "groups in bytes")):
        case = make(seed, shape)
        for capacity in (3, 8, 14) if make is expert_case else (9, 40):
            outcome = run(case, policy, capacity)
            cache, hits, _ = replay(PolicySpec.parse(policy).layers, case.naive_steps(), capacity)
            assert outcome.hits.tolist() == hits
            assert (outcome.written, outcome.prefetched) == (cache.written, cache.prefetched)
        half = run(case.first_half(), policy, capacity).hits.tolist()
        assert any(half) and half == hits[: len(half)]


@pytest.mark.parametrize("policy", ["least-stale", "lfru", "ema", "hot-experts"])
def test_there_is_no_cliff_below_what_one_token_touches(policy):
    case = loop_case([[[{"key": layer}] for layer in range(8)]] * 20, "groups")
    case = replace(case, rows=[case.rows[0] | {"key": 99}, *case.rows])
    assert not run(case, "lru", 6).hits.any()
    assert run(case, policy, 6).hits.mean() > 0.3


def test_a_layer_within_its_budget_loses_nothing_to_one_that_churns():
    passes = [[[{"key": n % 2}], [{"key": 100 + 3 * n + i} for i in range(3)]] for n in range(20)]
    case = loop_case(passes, "groups")
    assert (run(case, "lru", 6).hits.sum(), run(case, "layer-budget", 6).hits.sum()) == (0, 18)


def test_next_layer_learns_which_expert_follows_which():
    rng = random.Random(0)
    picks = [rng.randrange(8) for _ in range(200)]
    case = loop_case([[[{"key": pick}, {"key": 50 + pick}], [{"key": 100 + pick}]] for pick in picks], "groups")
    in_second_layer = slice(302, None, 3)
    assert run(case, "lru", 4).hits[in_second_layer].mean() < 0.3
    assert run(case, "next-layer", 4).hits[in_second_layer].all()


def test_rope_prefetch_follows_attention_but_never_fetches_an_unwritten_block():
    passes = [[[{"key": at, "position": at} for at in (n, 50 + n)]] for n in range(20)]
    hits = run(loop_case(passes, "groups"), "rope-prefetch", 8).hits.reshape(-1, 2)
    assert hits[1:, 0].all() and not hits[:, 1].any()


def test_anchors_outlast_a_pause():
    passes = [[[{"key": at, "position": at} for at in (0 if n % 5 == 0 else n, n + 30)]] for n in range(21)]
    case = loop_case(passes, "groups")
    assert (run(case, "lru", 4).hits.sum(), run(case, "anchors", 4).hits.sum()) == (0, 4)


def test_what_a_policy_cannot_use_is_refused():
    scattered = loop_case([[[{"key": 7 * at, "position": at} for at in range(3)]]])
    with pytest.raises(MrcError, match="keys rise by one with their position"):
        run(scattered, "rope-prefetch", 4)
    with pytest.raises(MrcError, match="needs a score column"):
        run(scattered, "ema:attention=true", 4)


@pytest.mark.parametrize(("name", "token_mib"), [("qwen", 785), ("gptoss", 908)])
def test_against_the_curves_of_the_routes_author(shared, name, token_mib):
    with (shared / f"data/moe/{name}-curve.csv").open() as file:
        theirs = list(csv.DictReader(file))

    def percents(policy, sizes_mib, phase):
        sizes = [f"{size}MiB" for size in sizes_mib]
        result = mrc.analyze(shared / f"data/moe/{name}.route.csv", policy=policy, sizes=sizes, phase=phase)
        return 100 * result.curves["hit_ratio"].to_numpy()

    lru = [row for row in theirs if row["policy"] == "lru"]
    for phase, column in (("all", "hit_pct_cum"), ("decode", "hit_pct_decode")):
        ours = percents("lru", [row["budget_mib"] for row in lru], phase)
        assert ours == pytest.approx([float(row[column]) for row in lru], abs=0.3)
    below, above = percents("lru", [token_mib - 15, token_mib + 15], "decode")
    assert below < 1 and above > 15

    sizes = ["1000", "1500", "2000", "2500", "3000", "4000"]
    online = [row for row in theirs if row["policy"] != "belady"]
    best = [max(float(row["hit_pct_decode"]) for row in online if row["budget_mib"] == size) for size in sizes]
    leads = percents("lfru", sizes, "decode") - best
    assert leads.min() > -1 and np.mean(leads) > 0
