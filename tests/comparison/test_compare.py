import json
import random
from itertools import permutations

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import mrc
from mrc.comparison.sides import Cell
from mrc.comparison.split import split_change
from mrc.jit import uncompiled
from tests.diagnosis.fleets import logged
from tests.diagnosis.scenes import chat_log
from tests.traffic import by_name, requests, unshared


def traffic(counts, shared_tokens=None, kept=1.0):
    """By tenant, prompts of 1,280 tokens that begin alike."""
    shared_tokens = {"chat": 1024, "batch": 128} | (shared_tokens or {})
    tenants = [name for name, count in counts.items() for _ in range(count)]
    shares = [shared_tokens.get(name, 0) for name in tenants]
    paths = [
        [(list(counts).index(name), tokens), (9 + row, 1280 - tokens)]
        for row, (name, tokens) in enumerate(zip(tenants, shares, strict=True))
    ]
    cached = [
        int(kept * tokens) * (name in tenants[:row])
        for row, (name, tokens) in enumerate(zip(tenants, shares, strict=True))
    ]
    return requests(range(len(tenants)), paths, 100, tenant=tenants, cached_tokens=cached)


BASE = {"chat": 300, "batch": 100}


@pytest.mark.parametrize(
    ("kind", "part", "after"),
    [
        ("traffic-mix", "mix", lambda: traffic({"chat": 100, "batch": 300})),
        ("traffic-mix", "mix", lambda: traffic(BASE | {"new": 200})),
        ("prompt-sharing", "sharing", lambda: traffic(BASE, {"chat": 256})),
        ("cache", "cache", lambda: traffic(BASE, kept=0.5)),
    ],
)
def test_a_change_is_put_down_to_what_changed(kind, part, after):
    result = mrc.compare(traffic(BASE), after())
    change = result.after["reported_hit_ratio"] - result.before["reported_hit_ratio"]
    split, (finding,) = result["split"][0], result["findings"]
    assert split["mix"] + split["sharing"] + split["cache"] == pytest.approx(change) and change < -0.2
    assert (finding["kind"], split[part]) == (kind, pytest.approx(change, abs=0.005))
    assert finding["tokens_lost"] == pytest.approx(-split[part] * result.after["input_tokens"], abs=1)
    assert result.after["usd_per_mtok"] > result.before["usd_per_mtok"] and finding["usd"] > 0


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_are_the_mean_over_every_order_of_change(seed):
    rng = random.Random(seed)
    factors = [[[rng.uniform(0.1, 1) for _ in range(3)] for _ in range(4)] for _ in range(2)]
    sides = [{(str(at),): Cell(n, n * s * k, n * s) for at, (n, s, k) in enumerate(side)} for side in factors]

    def hit_ratio(changed):
        mix, sharing, cache = (factors[at in changed] for at in range(3))
        return sum(m[0] * s[1] * c[2] for m, s, c in zip(mix, sharing, cache, strict=True)) / sum(m[0] for m in mix)

    orders = list(permutations(range(3)))
    expected = [
        sum(hit_ratio(order[: order.index(at) + 1]) - hit_ratio(order[: order.index(at)]) for order in orders) / 6
        for at in range(3)
    ]
    parts = split_change(*sides)
    assert [part.sum() for part in (parts.mix, parts.sharing, parts.cache)] == pytest.approx(expected)


def test_users_that_come_and_go_are_no_change_of_mix():
    sides = traffic(BASE), traffic(BASE, {"chat": 256})
    named = [
        side.drop_columns("tenant").append_column("tenant", [[f"{at} {row}" for row in range(400)]])
        for at, side in enumerate(sides)
    ]
    result = mrc.compare(*named)
    assert [row["kind"] for row in result["findings"]] == ["prompt-sharing"]
    assert result["groups"][-1]["name"] == "(750 others)" and len(result["groups"]) == 51


def test_each_side_and_label_has_the_figures_that_other_commands_give_it():
    trace = logged(0, "ttl")
    result = mrc.compare(logged(1), trace, nodes=2, router="sticky", tier="hbm=300")
    diagnosis = mrc.diagnose(trace, nodes=2, router="sticky", tier="hbm=300")
    assert [result.after[name] for name in ("hit_ratio", "ceiling_hit_ratio")] == [
        diagnosis.hit_ratio,
        diagnosis.ceiling_hit_ratio,
    ]
    for name in ("requests_per_s", "input_tokens_per_s", "usd", "usd_per_mtok"):
        assert result.after[name] == pytest.approx(diagnosis.observed[name])
    own = trace.filter(pa.compute.equal(trace["tenant"], "team-2"))
    assert by_name(result["groups"], "after_reported_hit_ratio")["team-2"] == np.sum(own["cached_tokens"]) / np.sum(
        own["input_tokens"]
    )
    assert by_name(result["groups"], "after_mean_input_tokens")["team-2"] == pytest.approx(np.mean(own["input_tokens"]))
    expiring = mrc.compare(trace, trace, ttl="30s").after["hit_ratio"]
    assert expiring == mrc.analyze(trace, ttl="30s", policy="lru", sizes="100%")["curves"][0]["hit_ratio"]


def test_a_fall_in_the_cache_names_what_fits_and_when():
    finding = mrc.compare(logged(0), logged(0, "ttl"))["findings"][0]
    assert "A TTL of about 40 s" in finding["message"] and finding["since_s"] == pytest.approx(1800, abs=60)


def test_max_drop_guards_a_template(run, tmp_path):
    good, bad = (
        chat_log(tmp_path / "good.jsonl"),
        chat_log(tmp_path / "bad.jsonl", lambda _, __, time_s: f"At {time_s}."),
    )
    failed = json.loads(run("compare", good, bad, "--max-drop", "5%", "--json", status=1).stdout)
    assert failed["before"]["hit_ratio"] > 0.8 > 0.1 > failed["after"]["hit_ratio"] and not failed["passed"]
    assert "at depth 13" in failed["findings"][0]["message"]
    assert "Failed: a fall of more than 5 points" in run("compare", good, bad, "--max-drop", "5", status=1).stdout
    for words in (
        [good, bad],
        [good, bad, "--max-drop", "95%"],
        [bad, good, "--max-drop", "0"],
        [good, good, "--max-drop", "0"],
    ):
        run("compare", *words)
    assert "Write 1% or 100%" in run("compare", good, bad, "--max-drop", "1", status=2).stderr
    assert "overwrite" in run("compare", good, bad, "--html", bad, status=2).stderr


def test_the_guard_holds_reported_and_replayed_hits_alike():
    assert not mrc.compare(traffic(BASE), traffic(BASE, kept=0.5), max_drop=0.05).passed
    from_a_mock = mrc.compare(traffic(BASE, kept=0), traffic(BASE, {"chat": 256}, kept=0), max_drop=0.05)
    assert (from_a_mock.passed, from_a_mock.basis) == (False, "hit_ratio")


def test_a_tenant_that_stops_reporting_changes_nothing():
    whole = pl.from_arrow(traffic(BASE))
    result = mrc.compare(
        whole, whole.with_columns(cached_tokens=pl.when(tenant="batch").then("cached_tokens")), max_drop=0
    )
    assert (result.passed, result["findings"], result.basis) == (True, [], "hit_ratio")
    assert "few-reports" in result.warning_codes


def test_logs_of_lengths_alone_are_compared_but_cannot_pass_a_guard(run, tmp_path):
    (tmp_path / "a.csv").write_text("time_s,input_tokens,output_tokens\n0,100,10\n5,300,10\n")
    result = mrc.compare(tmp_path / "a.csv", unshared([0, 1], 640))
    assert (result.before["hit_ratio"], result.before["mean_input_tokens"], result["split"]) == (None, 200, [])
    assert (
        "only lengths, load and cost" in run("compare", *[tmp_path / "a.csv"] * 2, "--html", tmp_path / "r.html").stdout
    )
    assert "needs hits" in run("compare", *[tmp_path / "a.csv"] * 2, "--max-drop", "5%", status=2).stderr


def test_objects_are_compared_with_objects_alone():
    with uncompiled():
        looped, longer = (pa.table({"key": np.arange(200) % keys}) for keys in (10, 20))
        result = mrc.compare(looped, longer, tier="hbm=15")
        with pytest.raises(mrc.MrcError, match="cannot be compared"):
            mrc.compare(looped, traffic(BASE))
    assert (result.before["hit_ratio"], result.after["hit_ratio"], result["findings"][0]["kind"]) == (0.95, 0, "cache")
