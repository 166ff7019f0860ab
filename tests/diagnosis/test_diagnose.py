import json
import random
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc.curves.splicing import common_prefixes, splice_prefixes
from mrc.jit import uncompiled
from mrc.units import format_duration
from tests.diagnosis.scenes import CHAT, FLOOD, WORDS, chat_log, generate
from tests.naive import steps as naive
from tests.traffic import by_name, requests


@pytest.fixture
def generated(tmp_path):
    return lambda more="": generate(tmp_path, CHAT + more)


def kinds(trace, **options):
    return [row["kind"] for row in mrc.diagnose(trace, **options)["findings"]]


@pytest.mark.parametrize("options", [{}, {"nodes": 2, "router": "sticky", "tier": "dram=1TiB", "ttl": "1h"}])
def test_a_healthy_trace_raises_nothing(generated, tmp_path, options):
    assert kinds(generated(), **options) == []
    assert kinds(chat_log(tmp_path / "log.jsonl"), **options) == []


@pytest.mark.parametrize("preset", ["chat", "rag", "agent"])
def test_no_preset_seems_to_have_a_broken_prompt(tmp_path, preset):
    mrc.synth(preset, output=tmp_path / "trace.parquet", requests=1500)
    assert not {"volatile-prefix", "rollout"} & set(kinds(tmp_path / "trace.parquet", block_size=256))


@pytest.mark.parametrize("event", ['kind = "nonce"', 'kind = "timestamp"\nevery = "1m"', 'kind = "session-id"'])
def test_a_volatile_field_is_found_in_paths_with_its_depth_and_its_cost(generated, event):
    healthy = mrc.simulate(generated(), untimed=True).hits
    trace = generated(f"[[event]]\n{event}\ndepth_tokens = 200")
    top = mrc.diagnose(trace)["findings"][0]
    assert (top["kind"], top["depth_tokens"]) == ("volatile-prefix", 200) and top["fan_out"] > 50
    assert top["tokens_lost"] == pytest.approx(healthy - mrc.simulate(trace, untimed=True).hits, rel=0.1)
    assert top["usd"] > 0 and top["remedy"]


@pytest.mark.parametrize(
    "event", ['kind = "prompt-update"\ndepth_tokens = 100', 'kind = "model-rollout"\nmodel = "next"\nover = "10m"']
)
def test_a_rollout_is_found(generated, event):
    top = mrc.diagnose(generated(f'[[event]]\n{event}\nat = "30m"'))["findings"][0]
    assert top["kind"] == "rollout" and 1790 <= top["at_s"] < 2000


@pytest.mark.parametrize(
    ("kind", "more", "options"),
    [
        ("short-ttl", "", {"ttl": "30s"}),
        ("capacity", "", {"tier": "hbm=20GiB"}),
        ("routing", "", {"nodes": 8}),
        ("block-alignment", "", {"block_size": 1024}),
        ("one-hit-wonders", FLOOD, {"tier": "hbm=150GiB"}),
        ("isolation", "", {"isolate": "conversation"}),
    ],
)
def test_a_planted_cause_is_the_top_finding(generated, kind, more, options):
    assert kinds(generated(more), **options)[0] == kind


def test_bursts_that_fill_a_link_are_found_though_its_mean_is_low():
    cells = [(turn, number) for turn in range(4) for number in range(24)]
    times_s = [number * 20 if turn == 0 else turn * 600 + number / 100 for turn, number in cells]
    trace = requests(times_s, [[(number, 64_000)] for _, number in cells])
    top = mrc.diagnose(trace, tier=["hbm=100GiB", "nvme=16TB,read_gb_s=10"], block_size=512)["findings"][0]
    assert (top["kind"], top["link"]) == ("miss-bursts", "nvme") and top["mean_use"] < 0.2 and top["peak_use"] > 0.7
    narrow, wide = (
        mrc.simulate(trace, tier=["hbm=100GiB", f"nvme=16TB,{speeds}"], block_size=512, tipping=False)
        for speeds in ("read_gb_s=10", "read_gb_s=100,write_gb_s=160,random_read_gb_s=140")
    )
    assert top["tokens_lost"] == wide.hits - narrow.hits > 0
    assert f"{format_duration(wide.ttft_p99_s)}, not {format_duration(narrow.ttft_p99_s)}." in top["message"]


@pytest.mark.parametrize(
    "field",
    [
        lambda rng, conversation, time_s: f"The time is {np.datetime64(time_s, 's')}.",
        lambda rng, conversation, time_s: f"Trace {rng.getrandbits(128):032x}",
        lambda rng, conversation, time_s: f"You are talking to {WORDS[conversation] * (1 + conversation % 3)}.",
    ],
    ids=["timestamp", "nonce", "private field"],
)
def test_a_text_log_shows_what_moving_the_field_gains_and_its_text_only_if_asked(run, tmp_path, field):
    planted, fixed = (
        chat_log(tmp_path / "log.jsonl", field),
        chat_log(tmp_path / "fixed.jsonl", lambda *_: field(random.Random(0), 0, 1_790_000_000)),
    )
    done = run("diagnose", planted, "--json", "--html", tmp_path / "r.html")
    top = json.loads(done.stdout)["findings"][0]
    assert top["kind"] == "volatile-prefix" and 8 <= top["depth_tokens"] <= 22
    assert top["tokens_lost"] == pytest.approx(
        mrc.simulate(fixed, untimed=True).hits - mrc.simulate(planted, untimed=True).hits, rel=0.03
    )
    assert "firm" not in done.stdout + (tmp_path / "r.html").read_text()
    assert "firm" in run("diagnose", planted, "--show-text").stdout


def test_a_nonce_among_token_ids_is_found(tmp_path):
    rng, head = random.Random(0), list(range(100, 1100))
    prompts = [[*head[:50], *rng.sample(range(5000), 6), *head[50:], *rng.sample(range(5000), 40)] for _ in range(40)]
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps({"prompt_token_ids": ids}) + "\n" for ids in prompts))
    top = mrc.diagnose(tmp_path / "ids.jsonl")["findings"][0]
    assert (top["kind"], top["depth_tokens"], top["span_tokens"], top["tokens_lost"]) == (
        "volatile-prefix",
        50,
        6,
        39 * 960,
    )


def test_salts_in_a_log_are_found_as_isolation(tmp_path):
    assert kinds(chat_log(tmp_path / "log.jsonl", salted=True))[0] == "isolation"


def test_hashes_alone_show_the_fan_out_as_a_suspicion(tmp_path):
    lines = [
        {"timestamp": 1000 * n, "input_length": 4096, "output_length": 9, "hash_ids": [0, *range(1 + 7 * n, 8 + 7 * n)]}
        for n in range(50)
    ]
    (tmp_path / "hashes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (top,) = mrc.diagnose(tmp_path / "hashes.jsonl")["findings"]
    assert (top["kind"], top["depth_tokens"], top["fan_out"], top["is_upper_bound"]) == (
        "volatile-prefix",
        512,
        49,
        True,
    )


def test_a_ttl_is_read_off_the_engines_own_counts():
    rng, rows = random.Random(0), []
    for number in range(150):
        start_s, pause_s = rng.uniform(0, 600) ** 1.3, rng.choice([100, 250, 350, 900])
        rows += [(start_s, number, 0), (start_s + pause_s, number, 1280 * (pause_s < 300))]
    times_s, numbers, cached = zip(*sorted(rows), strict=True)
    result = mrc.diagnose(requests(times_s, [[(number, 1280)] for number in numbers], cached_tokens=cached))
    assert result["findings"][0]["kind"] == "short-ttl" and result.rules["ttl_s"] == 300


def test_a_log_without_prompts_still_gives_its_hit_rate_load_and_cost(run, tmp_path):
    rows = "".join(f"{2 * n},1000,100,250\n" for n in range(61))
    (tmp_path / "usage.csv").write_text("timestamp,input_tokens,output_tokens,cached_tokens\n" + rows)
    result = mrc.diagnose(tmp_path / "usage.csv")
    observed = result.observed
    assert (result["findings"], result.hit_ratio, observed["hit_ratio"]) == ([], None, 0.25)
    assert observed["requests_per_s"] == pytest.approx(61 / 120) and 0 < observed["usd_per_mtok"] < 1
    assert "The engine reported hitting 25.0%" in run("diagnose", tmp_path / "usage.csv").stdout


def test_a_budget_for_a_tier_that_is_not_there_is_refused():
    with pytest.raises(mrc.MrcError, match="Did you mean 'dram'"):
        mrc.diagnose(requests([0], [[(0, 64)]]), tier="dram=1TiB", budget="drm=1%")


def test_locality_tells_a_policy_from_a_layout():
    with uncompiled():
        scattered = mrc.diagnose(pa.table({"key": np.random.default_rng(0).zipf(1.1, 600) % 1000 * 1009})).locality
        scanned = mrc.diagnose(pa.table({"key": np.arange(600)})).locality
        looped = mrc.diagnose(pa.table({"key": np.arange(600) % 100}), tier="hbm=60").locality
    assert [found["pays"] for found in (scattered, scanned, looped)] == ["policy", "layout", "hybrid"]
    assert scattered["prefetch_accuracy"] is None and scanned["prefetch_accuracy"] > 0.99 and looped["mean_run"] == 100
    assert "not modelled" in scanned["note"]


def test_objects_are_diagnosed_too():
    keys = [key for lap in range(40) for key in (*range(0, 40, 2), *range(1000 + 60 * lap, 1060 + 60 * lap, 2))]
    with uncompiled():
        result = mrc.diagnose(pa.table({"key": list(map(str, keys))}), tier="hbm=30")
    assert by_name(result["findings"], "oracle_tokens", "kind") == {"one-hit-wonders": 39 * 20}
    assert result["findings"][0]["tokens_lost"] == 38 * 20 and result.cold_misses["tokens"] == 20 + 40 * 30


@pytest.mark.parametrize("seed", range(25))
def test_comparing_and_splicing_paths_equal_the_naive_ones(seed):
    def spelled(paths):
        offsets, chains, tokens = paths
        return [
            [(chains[at], n) for at in range(start, end) for n in range(tokens[at])] for start, end in pairwise(offsets)
        ]

    def common(first, second):
        return next(
            (n for n, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]),
            min(len(first), len(second)),
        )

    rng, paths = np.random.default_rng(seed), naive.prefix_trace(naive.random_requests(seed)).paths()
    texts = spelled(paths)
    models = np.array([rng.integers(-1, row) if row else -1 for row in range(len(texts))])
    shared = common_prefixes(paths, models)[0]
    assert shared.tolist() == [
        common(text, texts[model]) * (model >= 0) for text, model in zip(texts, models, strict=True)
    ]

    is_chosen, wanted, expected, rebuilt = rng.random(len(texts)) < 0.2, rng.integers(0, 30, len(texts)), [], set()
    for row, (text, model) in enumerate(zip(texts, models, strict=True)):
        if model >= 0 and (is_chosen[row] or model in rebuilt):
            rebuilt.add(row)
            head = expected[model][: min(wanted[row], len(text))]
            text = head + [("new", row, n) for n in range(len(text) - len(head))]
        expected.append(text)
    found = spelled(splice_prefixes(paths, models, wanted, is_chosen))
    assert [[common(a, b) for b in found] for a in found] == [[common(a, b) for b in expected] for a in expected]
