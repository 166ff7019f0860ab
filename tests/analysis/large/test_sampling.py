import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrc
from mrc.curves.sampling import LEFT_OUT, PARTS, Sample
from mrc.trace import pieces
from tests.analysis.large.files import accesses_file, assert_same, requests_file
from tests.naive.steps import prefix_trace, random_requests
from tests.traffic import requests

ONLY_IN_ONE = "missed_tokens_p90", "missed_tokens_p99", "hit_ratio_error"


def figures(result):
    return [{name: row[name] for name in row if name not in ONLY_IN_ONE} for row in result["curves"]]


def zipf_keys(count, seed=0):
    return pa.table({"key": np.random.default_rng(seed).zipf(1.1, count) % 40_000})


def conversations(count, at_once, seed=0):
    """Four turns each, behind one system prompt of 10 blocks."""
    rng = np.random.default_rng(seed)
    times_s = (np.arange(count)[:, None] + rng.exponential(at_once / 3, (count, 4)).cumsum(axis=1)).ravel()
    return requests(times_s, [[(0, 640), (1 + turn // 4, 256 * (1 + turn % 4))] for turn in range(4 * count)])


@pytest.mark.parametrize("options", [{}, {"ttl": "8s", "warmup": "30%", "backing": "nvme"}], ids=str)
def test_a_sample_of_everything_is_exact(tmp_path, monkeypatch, options):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 70)
    for make, own in (
        (requests_file, {"block_size": 3, "partial_block": True, "sizes": "4,20,50%"}),
        (accesses_file, {"sizes": "4,20,60B"}),
    ):
        file = make(tmp_path)
        sampled, exact = (mrc.analyze(file, sample=rate, **own, **options) for rate in ("100%", None))
        assert_same(figures(sampled), figures(exact))
        assert_same(sampled["trace"], exact["trace"])
        assert {row["hit_ratio_error"] for row in sampled["curves"]} == {0}


def test_an_estimate_does_not_depend_on_how_a_file_is_laid_out(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 70)
    for make, own in ((requests_file, {"block_size": 2}), (accesses_file, {})):
        file, results = make(tmp_path, count=300), []
        for rows in (23, 1000):
            pq.write_table(pq.read_table(file), file, row_group_size=rows)
            results.append(mrc.analyze(file, sample=0.5, sizes="10,40", warmup=9, **own).to_dict())
        assert_same(*results)


def test_reuses_within_a_piece_are_exact():
    trace, options = conversations(500, 20), {"policy": "lru", "sizes": "50,200,800", "ttl": "15s"}
    sampled, exact = (mrc.analyze(trace, sample=rate, **options).curves["hits"].to_list() for rate in ("10%", None))
    assert sampled == exact


def test_shards_is_the_misses_of_a_shrunken_cache_scaled_up():
    keys, rate = zipf_keys(5000), 0.25
    stack, misses = [], 0
    for key in keys["key"].to_numpy()[Sample(rate, 3).parts(keys["key"].to_numpy()) != LEFT_OUT]:
        misses += key not in stack[:100]
        stack = [key, *(other for other in stack if other != key)]
    row = mrc.analyze(keys, policy="lru", sizes=400, sample=rate, seed=3)["curves"][0]
    assert (row["total"], row["hits"]) == (5000, 5000 - misses / rate)


def test_parts_are_equal_and_seeds_differ():
    first, second = (Sample(0.2, seed).parts(np.arange(100_000)) for seed in (0, 1))
    assert np.bincount(first[first != LEFT_OUT]) == pytest.approx([20_000 / PARTS] * PARTS, rel=0.05)
    assert np.mean((first != LEFT_OUT) & (second != LEFT_OUT)) == pytest.approx(0.04, rel=0.1)


@pytest.mark.parametrize(
    ("make", "sizes"), [(lambda: zipf_keys(100_000), "2000,8000"), (lambda: conversations(3000, 300), "1500,4000")]
)
def test_estimates_are_near_and_their_stated_error_is_of_the_right_size(make, sizes, monkeypatch):
    trace = make()
    # Many reuses must lie across pieces, or there would be little to estimate.
    monkeypatch.setattr(pieces, "PIECE_ROWS", len(trace) // 10)
    exact = mrc.analyze(trace, sizes=sizes).curves["hit_ratio"].to_numpy()
    curves = [mrc.analyze(trace, sizes=sizes, sample="20%", seed=seed).curves for seed in range(6)]
    errors = np.array([own["hit_ratio"].to_numpy() - exact for own in curves])
    stated = np.array([own["hit_ratio_error"].to_numpy() for own in curves])
    assert np.abs(errors).mean() < 0.02
    assert 1 / 3 < np.sqrt((stated**2).mean() / (errors**2).mean()) < 3


def test_the_shared_top_is_counted_for_every_request(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 50)
    trace = requests(range(1000), [[(0, 640), (1 + request, 640)] for request in range(1000)])
    result = mrc.analyze(trace, policy="lru", sizes=20, sample="5%")
    assert result["curves"][0]["hits"] == 999 * 640
    assert result["method"]["top_blocks"] == 10
    assert 20 < result["method"]["sampled_rows"] < 100


def test_few_overlapping_conversations_are_warned_of():
    for at_once in (20, 300):
        result = mrc.analyze(conversations(2000, at_once), policy="lru", sizes=1000, sample="10%")
        assert result["method"]["overlapping_conversations"] == pytest.approx(at_once / 10, rel=0.3)
        assert any("overlap in time" in text for text in result.warnings) == (at_once == 20)


def test_the_command_says_that_it_estimates(tmp_path, run):
    file = accesses_file(tmp_path)
    shown = run("analyze", file, "--html", tmp_path / "report.html", "--sample", "90%", "--sizes", 5)
    assert "Error" in shown.stdout
    assert "estimated from a sample of 90%" in shown.stderr
    assert "fewer than 100 objects" in shown.stderr
    assert json.loads(run("analyze", file, "--sample", 0.9, "--json").stdout)["method"]["sample_rate"] == 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sample": "0%"}, "must be at least"),
        ({"sample": "5"}, "not a share"),
        ({"sample": "0.0001%"}, "has nothing to score"),
        ({"sample": "50%", "nodes": 2}, "cannot be sampled with --nodes"),
    ],
)
def test_a_sample_that_cannot_work_is_refused(options, cause):
    for trace in (zipf_keys(50), prefix_trace(random_requests(0))):
        with pytest.raises(mrc.MrcError, match=cause):
            mrc.analyze(trace, **options)


def test_policies_that_a_sample_would_mislead_are_refused():
    with pytest.raises(mrc.MrcError, match="prefetches neighbouring keys"):
        mrc.analyze(zipf_keys(50), policy="lru+prefetch", sample="50%")
    with pytest.raises(mrc.MrcError, match="Shrunk by --sample, that takes 260 blocks"):
        mrc.analyze(conversations(50, 5), policy="vllm", sizes=100, sample="10%")
