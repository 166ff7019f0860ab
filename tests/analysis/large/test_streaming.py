import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrc
from mrc.analysis.large import route
from mrc.trace import pieces
from tests.analysis.large.files import accesses_file, assert_same, requests_file
from tests.traffic import requests

WINDOW_FIELDS = "window_starts_s", "window_first_steps", "window_totals", "unbounded", "windows"


@pytest.fixture
def piece_rows(monkeypatch):
    return lambda rows: monkeypatch.setattr(pieces, "PIECE_ROWS", rows)


def assert_streams_as_in_memory(file, **options):
    streamed, whole = (mrc.analyze(file, policy="lru", stream=stream, **options).to_dict() for stream in (True, False))
    assert (streamed["method"]["name"], whole["method"]["name"]) == ("streamed", "in-memory")
    assert streamed.keys() == whole.keys()
    assert streamed["over_time"].keys() == whole["over_time"].keys()
    for own, exact in zip(
        streamed["summary"].pop("sizes_reaching"), whole["summary"].pop("sizes_reaching"), strict=True
    ):
        assert exact["capacity"] <= own["capacity"] <= exact["capacity"] * 1.004
    for field in ("trace", "rules", "assumptions", "summary", "curves", "groups", "lru_curve"):
        assert_same(streamed[field], whole[field], field)
    for field in WINDOW_FIELDS:
        assert_same(streamed["over_time"][field], whole["over_time"][field], field)
    assert {text for text in whole["warnings"] if "reuse times" not in text} == set(streamed["warnings"][:-1])
    assert "left out" in streamed["warnings"][-1]


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 1},
        {"block_size": 4, "partial_block": True, "ttl": "8s"},
        {"block_size": 3, "warmup": "30%", "backing": "nvme", "sizes": "40,1,7,7,50%"},
        {"block_size": 2, "warmup": "20s", "ttl": "3s", "partial_block": True, "backing": "object"},
    ],
    ids=str,
)
def test_requests_stream_as_in_memory(tmp_path, piece_rows, options):
    for seed, rows in enumerate([1, 7, 64, 1000]):
        piece_rows(rows)
        assert_streams_as_in_memory(requests_file(tmp_path, seed, 30 if rows == 1 else 200), **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"without": ["step"]}, {"sizes": "30,7B,1,40%,5"}),
        ({"grouped": True}, {"sizes": "100B,30,150B", "ttl": "3s", "warmup": "30%"}),
        ({"sizes": "changing"}, {"sizes": "3,20", "warmup": "20s"}),
        ({"sizes": "equal", "without": ["time_s"]}, {"sizes": "9B,20", "warmup": 7}),
        ({"without": ["time_s", "size_bytes", "cost"]}, {"rate": 3, "ttl": "4s", "warmup": "2s"}),
        ({"without": ["size_bytes", "step"]}, {"object_size": "1KiB", "sizes": "4KiB,50%"}),
    ],
    ids=str,
)
def test_accesses_stream_as_in_memory(tmp_path, piece_rows, shape, options):
    for seed, rows in enumerate([1, 7, 64, 1000]):
        piece_rows(rows)
        assert_streams_as_in_memory(accesses_file(tmp_path, seed, 40 if rows == 1 else 400, **shape), **options)


@pytest.mark.parametrize("key_of", [lambda n: f"/page/{'x' * n}" * (n > 0), lambda n: 2**64 - n if n > 25 else n])
def test_keys_of_text_or_past_int64(tmp_path, piece_rows, key_of):
    keys = [key_of(n) for n in np.random.default_rng(0).integers(0, 30, 200).tolist()]
    table = pa.table({"key": pa.array(keys, pa.string() if isinstance(keys[0], str) else pa.uint64())})
    mrc.trace.write_trace(mrc.trace.from_table(table, "keys"), tmp_path / "keys.parquet")
    piece_rows(5)
    assert_streams_as_in_memory(tmp_path / "keys.parquet")


def test_a_filtered_copy_without_metadata_streams_and_says_what_is_assumed(tmp_path, piece_rows):
    copy = tmp_path / "copy.parquet"
    pl.read_parquet(requests_file(tmp_path)).filter(pl.col("class") != "other").write_parquet(copy, row_group_size=20)
    piece_rows(9)
    assert_streams_as_in_memory(copy, block_size=2)
    assert "no mrc metadata" in mrc.analyze(copy, policy="lru", stream=True).warnings[0]


def test_the_coarsest_hashed_block_size_holds_for_all_pieces(tmp_path, piece_rows):
    table = requests(range(4), [[(0, 64)]] * 4, hash_block_tokens=[4, 4, 16, None])
    pq.write_table(table, tmp_path / "hashed.parquet")
    piece_rows(1)
    assert_streams_as_in_memory(tmp_path / "hashed.parquet")


def test_lengths_alone_give_no_hit_rate(tmp_path):
    table = requests(range(3), [[]] * 3).set_column(1, "input_tokens", [[100, 200, 300]])
    pq.write_table(table, tmp_path / "lengths.parquet")
    assert mrc.analyze(tmp_path / "lengths.parquet", policy="lru", stream=True)["curves"][0]["hits"] is None


def test_a_large_trace_streams_unasked_unless_it_cannot(tmp_path, monkeypatch, run):
    file = requests_file(tmp_path)
    monkeypatch.setattr(route, "STREAM_ABOVE_BYTES", 1000)

    def method(*arguments):
        return json.loads(run("analyze", *arguments, "--json").stdout)["method"]["name"]

    assert method(file, "--policy", "lru") == "streamed"
    assert method(file, "--policy", "lru", "--no-stream") == method(file) == "in-memory"
    assert method(file, "--policy", "lru", "--nodes", 2) == "in-memory"
    assert method(accesses_file(tmp_path, sizes="changing"), "--policy", "lru") == "in-memory"


@pytest.mark.parametrize("rows", [1, 2, 10])
def test_an_unsorted_file_is_never_misread(tmp_path, monkeypatch, piece_rows, rows):
    file = tmp_path / "unsorted.parquet"
    pq.write_table(requests([0, 5, 1, 6], [[(0, 64)], [(1, 64)], [(0, 64)], [(1, 64)]]), file)
    piece_rows(rows)
    with pytest.raises(mrc.MrcError, match=r"row 3 is earlier.*Sort the file"):
        mrc.analyze(file, policy="lru", stream=True)
    monkeypatch.setattr(route, "STREAM_ABOVE_BYTES", 0)
    assert mrc.analyze(file, policy="lru", sizes=1)["curves"][0]["hits"] == 128
    assert mrc.analyze(file, policy="lru", sizes=1, sample=1)["curves"][0]["hits"] == 128


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (requests(range(3), [[(0, 9)], [(1, 9)], [(1, 9), (0, 9)]]), "row 3 in time order: chain 0 starts at another"),
        (requests(range(3), [[(0, 9)]] * 3, cached_tokens=[0, 0, -1]).slice(2), "row 1: cached_tokens is negative"),
        (requests(range(3), [[(0, 9)], [(0, 9)], [(0, -1), (1, 9)]]), "row 3: a path entry needs"),
        (requests(range(3), [[(0, 9)]] * 3).set_column(0, "time_s", [[0.0, 1.0, None]]), "row 3: time_s is missing"),
    ],
)
def test_a_fault_in_a_later_piece_is_named_by_its_row(tmp_path, piece_rows, table, cause):
    pq.write_table(table, tmp_path / "bad.parquet")
    piece_rows(2)
    with pytest.raises(mrc.MrcError, match=cause):
        mrc.analyze(tmp_path / "bad.parquet", policy="lru", stream=True)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ({}, {"policy": "lru,opt"}, "Only LRU can be streamed"),
        ({}, {"nodes": 2}, "cannot be streamed with --nodes"),
        ({}, {"isolate": "tenant"}, "Only one Parquet trace"),
        ({"sizes": "changing"}, {}, "a key changes its size"),
        ({"grouped": True}, {"sizes": 2}, "its largest step takes"),
        ({"without": ["time_s"]}, {"ttl": "1s"}, "it has no times"),
        ({}, {"block_size": 4}, "are for prefix traces"),
        ({}, {"warmup": "1d"}, "leaves nothing to score"),
    ],
)
def test_what_cannot_be_streamed_is_refused(tmp_path, shape, options, cause):
    with pytest.raises(mrc.MrcError, match=cause):
        mrc.analyze(accesses_file(tmp_path, **shape), **{"policy": "lru", "stream": True} | options)
